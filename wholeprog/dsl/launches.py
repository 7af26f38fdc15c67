"""One launch as a schedule. It holds only a kernel and its arguments, so it suits any target."""

from __future__ import annotations

import struct
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from wholeprog.dsl.arguments import (
    Extras,
    describe,
    encode,
    struct_code,
)
from wholeprog.dsl.buffers import Buffer, Promise, View
from wholeprog.dsl.schedule import Mention, Schedule
from wholeprog.dtypes import DType
from wholeprog.encoding.targets import MAX_BLOCK, MAX_GRID, Target
from wholeprog.errors import PlanError, PlanWarning
from wholeprog.plan.effects import Use
from wholeprog.plan.expressions import Expression
from wholeprog.plan.templates import checked_extents, checked_grid, checked_grouping
from wholeprog.plan.trees import checked_parts
from wholeprog.regions.kernel import KernelImage, Parameter
from wholeprog.validation import checked_identity, checked_integer

_MAX_GRID_X = MAX_GRID[0]
_NOTHING: tuple[View, ...] = ()


@dataclass(frozen=True)
class IndirectGrid:
    """A grid that a kernel leaves in memory. `indirect` makes one."""

    view: View
    most: tuple[int, int, int]


Grid: TypeAlias = int | Expression | Sequence[int | Expression] | IndirectGrid


def indirect(view: View, most: int | Sequence[int] | None = None) -> IndirectGrid:
    """A grid that is read on the device when its launch is reached.

    `view` holds its one to three sizes, as int32 or uint32. Each is clamped to between 0 and `most`'s.
    """
    checked_parts([view], View, "wp.indirect")
    if view.dtype.name not in ("int32", "uint32") or not 1 <= view.size <= 3:
        raise PlanError(f"an indirect grid is one to three int32 or uint32, not {view!r}")
    if most is None:
        raise PlanError(f"the indirect grid {view!r} needs most=, the greatest size on each axis")
    limits = checked_extents(most, MAX_GRID, "`most` of an indirect grid")
    if np.size(most) < view.size:
        raise PlanError(
            f"the indirect grid {view!r} has {view.size} sizes, and most= has only {np.size(most)}"
        )
    return IndirectGrid(view, limits)


class Launchable(ABC):
    """The part of a `wp.Kernel` that makes launches."""

    name: str

    def __init__(self) -> None:
        self._forms: dict[object, KernelSetting] = {}  # what `launch` has checked, by block and shared size

    @property
    @abstractmethod
    def parameters(self) -> tuple[Parameter, ...]: ...

    @abstractmethod
    def image(self, target: str | Target) -> KernelImage: ...

    def launch(
        self,
        *args: Any,
        grid: Grid,
        block: int | Sequence[int],
        shared: int = 0,
        name: str | None = None,
        cluster: int | Sequence[int] | None = None,
        cooperative: bool | None = None,
        touches: Iterable[View | Promise] = _NOTHING,
    ) -> Schedule:
        """A schedule of one launch. `grid` counts blocks, with or without clusters.

        Args:
            grid: one to three integers or expressions, or `wp.indirect(...)`. A size of zero runs nothing.
            shared: bytes of dynamic shared memory.
            cluster: the shape of its clusters, where the kernel does not fix it.
            cooperative: whether all its blocks must be resident at once. By default they must if the
                kernel uses `grid.sync()`.
            touches: the views that it reaches through pointers stored in memory, or promises about them.
        """
        # Plans hold many thousands of launches, so one like an earlier one skips what that has checked.
        plain = type(block) is type(shared) is int and cluster is cooperative is None
        form = (plain and self._forms.get((block, shared))) or _form(
            self, block, shared, cluster, cooperative
        )
        usual = form.usual.get(tuple(map(type, args)))
        if usual and type(grid) is int and 0 < grid <= _MAX_GRID_X and touches is _NOTHING:
            values = list(args)
            pointers: tuple[Any, ...] = ()
            for position, dtype in usual.views:
                view = values[position]
                if view.dtype is not dtype or view.requirements:
                    break
                values[position] = view.start
                pointers += position, 0, view.buffer
            else:
                source = self.name if name is None else checked_identity(name, f"a launch of {self.name}")
                try:
                    return Launch(form, source, (grid, 1, 1), usual.pack(*values), pointers, None)
                except (struct.error, OverflowError):
                    pass
        return _checked_launch(form, args, grid, name, touches)


class _Usual(NamedTuple):
    """How to pack arguments of some types: plain numbers, and views with the dtypes that have passed."""

    pack: Callable[..., bytes]
    views: tuple[tuple[int, DType], ...]


class KernelSetting:
    """A kernel with one block and shared size. Its launches share a region, and the work of checking."""

    def __init__(self, kernel: Launchable, block: Any, shared: Any, grouping: dict[str, Any]) -> None:
        self.kernel = kernel
        self.grouping = grouping  # the template's fields for clusters and cooperation, if they were given
        self.block = checked_extents(block, MAX_BLOCK, f"the block of {kernel.name}")
        self.shared = checked_integer(shared, f"the dynamic shared size of {kernel.name}", 0)
        self.parameters = kernel.parameters
        self.packer = packer_of(self.parameters)
        self.usual: dict[tuple[type, ...], _Usual] = {}  # by the arguments' types

    def learn(self, args: Sequence[Any]) -> None:
        """From arguments that have passed every check."""
        codes = [
            "Q" if isinstance(value, View) else struct_code(parameter, type(value))
            for value, parameter in zip(args, self.parameters, strict=True)
        ]
        if all(codes):
            views = tuple(
                (position, value.dtype) for position, value in enumerate(args) if isinstance(value, View)
            )
            self.usual[tuple(map(type, args))] = _Usual(packer_of(self.parameters, codes).pack, views)

    def argument_name(self, position: int) -> str:
        name = self.parameters[position].name
        return f"argument {position}{f' ({name})' if name else ''} of {self.kernel.name}"


def packer_of(parameters: Sequence[Parameter], codes: Sequence[str] = ()) -> struct.Struct:
    """Lays arguments out as in bank 0, from the first one on. With no `codes`, each is given as bytes."""
    layout, position = "<", parameters[0].offset if parameters else 0
    for parameter, code in zip(parameters, codes or [f"{each.size}s" for each in parameters], strict=True):
        layout += f"{parameter.offset - position}x{code}"
        position = parameter.offset + parameter.size
    return struct.Struct(layout)


@dataclass(slots=True, eq=False, repr=False)
class Launch(Schedule):
    """One launch of a kernel, with its arguments checked and packed.

    Attributes:
        data: the arguments' constant bytes, as its form packs them. A pointer's are its offset in its buffer.
        pointers: the argument, the offset in it, and the buffer of each pointer, all in one flat tuple. The
            fewer objects a launch holds, the less the garbage collector has to scan.
        extras: what only some launches have.
    """

    launch_count = 1
    nesting = 0

    form: KernelSetting
    name: str
    grid: tuple[int, int, int]
    data: bytes
    pointers: tuple[Any, ...]
    extras: Extras | None

    def each_pointer(self) -> Iterator[tuple[int, int, Buffer]]:
        return zip(self.pointers[::3], self.pointers[1::3], self.pointers[2::3], strict=True)

    def mentions(self) -> Iterator[Mention]:
        yield from self.pointers[2::3]
        if extras := self.extras:
            yield from (promise.view for promise, _ in extras.promises)
            yield from (word.value for word in extras.varying)
            yield from (size for _, size in extras.grid)
            yield from extras.requirements

    def renamed(self, name: str) -> Launch:
        return replace(self, name=name)


class IndirectLaunch(Schedule):
    """A launch, after the one that sets its grid."""

    __slots__ = ("grid", "launch")
    launch_count = 2
    nesting = 0

    def __init__(self, grid: View, launch: Launch) -> None:
        self.grid, self.launch = grid, launch

    def mentions(self) -> Iterator[Mention]:
        yield self.grid

    @property
    def children(self) -> tuple[Schedule, ...]:
        return (self.launch,)

    def renamed(self, name: str) -> Schedule:
        return IndirectLaunch(self.grid, self.launch.renamed(name))


def _checked_launch(
    form: KernelSetting, args: Sequence[Any], grid: Any, name: str | None, touches: Any
) -> Schedule:
    kernel, extras = form.kernel, Extras()
    name = kernel.name if name is None else checked_identity(name, f"a launch of {kernel.name}")
    if isinstance(grid, IndirectGrid):
        sizes = grid.most
    else:
        sizes, extras.grid = checked_grid(grid, f"the grid of {kernel.name}")
    if len(args) != len(form.parameters):
        wanted = ", ".join(
            f"{each.name}: {describe(each)}" if each.name else describe(each) for each in form.parameters
        )
        raise PlanError(
            f"{kernel.name} takes {len(form.parameters)} arguments ({wanted}), and was given {len(args)}"
        )

    values, doubted = [], False
    for position, (value, parameter) in enumerate(zip(args, form.parameters, strict=True)):
        try:
            values.append(encode(value, parameter, position, extras))
        except PlanError as error:
            raise PlanError(f"{form.argument_name(position)}: {error}") from None
        while extras.doubts:
            doubted = True
            warnings.warn(
                f"{form.argument_name(position)}: {extras.doubts.pop(0)}", PlanWarning, stacklevel=3
            )
    extras.promises += ((promise, None) for promise in _touched(touches, kernel.name))
    plain = not (extras.varying or extras.requirements or extras.promises or extras.grid)
    if plain and not doubted:
        form.learn(args)
    made = Launch(
        form, name, sizes, form.packer.pack(*values), tuple(extras.pointers), None if plain else extras
    )
    return IndirectLaunch(grid.view, made) if isinstance(grid, IndirectGrid) else made


def _touched(touches: Any, kernel: str) -> Iterator[Promise]:
    listed = isinstance(touches, Iterable) and not isinstance(touches, View)
    for each in touches if listed else [touches]:
        if not isinstance(each, View | Promise):
            raise PlanError(f"touches= of {kernel} takes views, or wp.reads and the like, not {each!r}")
        yield each if isinstance(each, Promise) else Promise(each, Use.UPDATES)


def _form(kernel: Launchable, block: Any, shared: Any, cluster: Any, cooperative: Any) -> KernelSetting:
    # 256.0 and True equal integers as keys, so anything but plain integers is checked first.
    if type(block) is not int or type(shared) is not int:
        block = checked_extents(block, MAX_BLOCK, f"the block of {kernel.name}")
        shared = checked_integer(shared, f"the dynamic shared size of {kernel.name}", 0)
    plain = cluster is None and cooperative is None
    grouping = {} if plain else checked_grouping(cluster, cooperative, kernel.name)
    key = (block, shared) if plain else (block, shared, *grouping.values())
    form = kernel._forms.get(key)
    if form is None:
        form = kernel._forms[key] = KernelSetting(kernel, block, shared, grouping)
    return form
