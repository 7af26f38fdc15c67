"""One launch as a schedule. It holds only a kernel and its arguments, so it suits any target."""

from __future__ import annotations

import struct
import warnings
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np

from wholeprog.dsl.arguments import (
    POINTER_BYTES,
    Extras,
    check_pointer,
    describe,
    encode,
    quick_packers,
)
from wholeprog.dsl.buffers import Buffer, Promise, View
from wholeprog.dsl.schedule import Mention, Schedule
from wholeprog.encoding.targets import MAX_BLOCK, MAX_GRID, Target
from wholeprog.errors import PlanError, PlanWarning
from wholeprog.plan.effects import Use
from wholeprog.plan.expressions import Expression
from wholeprog.plan.templates import checked_extents, checked_grid, checked_grouping
from wholeprog.plan.trees import checked_parts
from wholeprog.plan.values import DType
from wholeprog.regions.kernel import KernelImage, Parameter
from wholeprog.validation import checked_identity, checked_integer

_MAX_GRID_X = MAX_GRID[0]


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


class Launchable(Protocol):
    """What a launch needs of a `wp.Kernel`. `_forms` is where launches keep what they have checked."""

    name: str
    _forms: dict[object, Form]

    @property
    def parameters(self) -> tuple[Parameter, ...]: ...

    def image(self, target: str | Target) -> KernelImage: ...


class Form:
    """A kernel with one block and shared size. Its launches share a region, and the work of checking."""

    def __init__(self, kernel: Launchable, block: Any, shared: Any, grouping: dict[str, Any]) -> None:
        self.kernel = kernel
        self.grouping = grouping  # the template's fields for clusters and cooperation, if they were given
        self.block = checked_extents(block, MAX_BLOCK, f"the block of {kernel.name}")
        self.shared = checked_integer(shared, f"the dynamic shared size of {kernel.name}", 0)
        self.parameters = kernel.parameters
        self.packers = [quick_packers(parameter) for parameter in self.parameters]
        self.pointees: list[DType | None] = [None] * len(self.parameters)  # the last dtype that each accepted

    def argument_name(self, position: int) -> str:
        name = self.parameters[position].name
        return f"argument {position}{f' ({name})' if name else ''} of {self.kernel.name}"


class Launch(Schedule):
    """One launch of a kernel, with its arguments checked and packed.

    Attributes:
        values: each argument's constant bytes; a pointer's are its offset in its buffer.
        pointers: the argument, the offset in it, and the buffer of each pointer, all in one flat tuple. The
            fewer objects a launch holds, the less the garbage collector has to scan.
        extras: what only some launches have.
    """

    __slots__ = ("extras", "form", "grid", "name", "pointers", "values")
    launch_count = 1
    nesting = 0

    form: Form
    name: str
    grid: tuple[int, int, int]
    values: tuple[bytes, ...]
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
        launch = copy(self)
        launch.name = name
        return launch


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


def launch(
    kernel: Launchable,
    args: Sequence[Any],
    grid: Any,
    block: Any,
    shared: Any,
    name: str | None,
    cluster: Any = None,
    cooperative: bool | None = None,
    touches: Iterable[View | Promise] = (),
) -> Schedule:
    """Plans hold thousands of these, so usual arguments take a short path. The rest go to `encode`."""
    made = Launch()
    made.form = form = _form(kernel, block, shared, cluster, cooperative)
    made.name = kernel.name if name is None else checked_identity(name, f"a launch of {kernel.name}")
    pointers: list[Any] = []
    extras = None
    if type(grid) is int and 0 < grid <= _MAX_GRID_X:
        made.grid = (grid, 1, 1)
    elif isinstance(grid, IndirectGrid):
        made.grid = grid.most
    else:
        made.grid, varying = checked_grid(grid, f"the grid of {kernel.name}")
        extras = Extras(pointers, grid=varying) if varying else None
    if len(args) != len(form.parameters):
        wanted = ", ".join(
            f"{each.name}: {describe(each)}" if each.name else describe(each) for each in form.parameters
        )
        raise PlanError(
            f"{kernel.name} takes {len(form.parameters)} arguments ({wanted}), and was given {len(args)}"
        )

    values: list[bytes] = []
    for position, value in enumerate(args):
        try:
            if pack := form.packers[position].get(type(value)):
                try:
                    values.append(pack(value))
                    continue
                except (struct.error, OverflowError):
                    pass
            elif isinstance(value, View) and type(value.start) is int and not value.requirements:
                if value.dtype is not form.pointees[position]:
                    doubts = check_pointer(value, form.parameters[position])
                    form.pointees[position] = None if doubts else value.dtype
                    _warn(doubts, form, position)
                values.append(value.start.to_bytes(POINTER_BYTES, "little"))
                pointers += position, 0, value.buffer
                continue
            extras = extras or Extras(pointers)
            values.append(encode(value, form.parameters[position], position, extras))
            _warn(extras.doubts, form, position)
        except PlanError as error:
            raise PlanError(f"{form.argument_name(position)}: {error}") from None
    if type(touches) is not tuple or touches:
        extras = extras or Extras(pointers)
        extras.promises += ((promise, None) for promise in _touched(touches, kernel.name))
    made.values, made.pointers, made.extras = tuple(values), tuple(pointers), extras
    return IndirectLaunch(grid.view, made) if type(grid) is IndirectGrid else made


def _touched(touches: Any, kernel: str) -> Iterator[Promise]:
    listed = isinstance(touches, Iterable) and not isinstance(touches, View)
    for each in touches if listed else [touches]:
        if not isinstance(each, View | Promise):
            raise PlanError(f"touches= of {kernel} takes views, or wp.reads and the like, not {each!r}")
        yield each if isinstance(each, Promise) else Promise(each, Use.UPDATES)


def _warn(doubts: list[str], form: Form, position: int) -> None:
    """Turn doubts into warnings at the user's call of `kernel.launch`."""
    while doubts:
        warnings.warn(f"{form.argument_name(position)}: {doubts.pop(0)}", PlanWarning, stacklevel=4)


def _form(kernel: Launchable, block: Any, shared: Any, cluster: Any, cooperative: Any) -> Form:
    # 256.0 and True equal integers as keys, so anything but plain integers is checked first.
    if type(block) is not int or type(shared) is not int:
        block = checked_extents(block, MAX_BLOCK, f"the block of {kernel.name}")
        shared = checked_integer(shared, f"the dynamic shared size of {kernel.name}", 0)
    plain = cluster is None and cooperative is None
    grouping = {} if plain else checked_grouping(cluster, cooperative, kernel.name)
    key = (block, shared) if plain else (block, shared, *grouping.values())
    form = kernel._forms.get(key)
    if form is None:
        form = kernel._forms[key] = Form(kernel, block, shared, grouping)
    return form
