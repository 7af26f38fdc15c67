"""Launch schedules. A launch holds only a kernel and its arguments, so a schedule suits any target."""

from __future__ import annotations

import struct
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

from wholeprog.dsl.algebra import Index, Sum
from wholeprog.dsl.arguments import (
    POINTER_BYTES,
    Extras,
    Varying,
    check_pointer,
    describe,
    encode,
    quick_packers,
)
from wholeprog.dsl.buffers import Buffer, View
from wholeprog.dsl.expressions import Expression, Requirement
from wholeprog.encoding.targets import MAX_BLOCK, MAX_GRID, Target
from wholeprog.errors import PlanError, PlanWarning
from wholeprog.plan.templates import checked_extents, checked_grouping
from wholeprog.plan.trees import checked_nesting, checked_parts
from wholeprog.plan.values import DType
from wholeprog.regions.kernel import KernelImage, Parameter
from wholeprog.validation import checked_identity, checked_integer

_MAX_GRID_X = MAX_GRID[0]


class Schedule:
    """Launches in order, each seeing the last one's writes. `a + b` is one after the other."""

    __slots__ = ()
    launch_count: int
    nesting: int

    def __add__(self, other: Schedule) -> Schedule:
        return Ordered((self, other)) if isinstance(other, Schedule) else NotImplemented

    def __radd__(self, other: int) -> Schedule:
        return self if isinstance(other, int) and other == 0 else NotImplemented  # so that sum() works

    def __repr__(self) -> str:
        return f"<schedule of {self.launch_count} launches>"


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
    """

    __slots__ = ("form", "grid", "name", "pointers", "requirements", "values", "varying")
    launch_count = 1
    nesting = 0

    form: Form
    name: str
    grid: tuple[int, int, int]
    values: tuple[bytes, ...]
    pointers: tuple[Any, ...]
    varying: Sequence[Varying]
    requirements: Sequence[Requirement]

    def each_pointer(self) -> Iterator[tuple[int, int, Buffer]]:
        return zip(self.pointers[::3], self.pointers[1::3], self.pointers[2::3], strict=True)


def launch(
    kernel: Launchable,
    args: Sequence[Any],
    grid: Any,
    block: Any,
    shared: Any,
    name: str | None,
    cluster: Any = None,
    cooperative: bool | None = None,
) -> Launch:
    """Plans hold thousands of these, so usual arguments take a short path. The rest go to `encode`."""
    made = Launch()
    made.form = form = _form(kernel, block, shared, cluster, cooperative)
    made.name = kernel.name if name is None else checked_identity(name, f"a launch of {kernel.name}")
    if type(grid) is int and 0 < grid <= _MAX_GRID_X:
        made.grid = (grid, 1, 1)
    else:
        made.grid = checked_extents(grid, MAX_GRID, f"the grid of {kernel.name}")
    if len(args) != len(form.parameters):
        wanted = ", ".join(
            f"{each.name}: {describe(each)}" if each.name else describe(each) for each in form.parameters
        )
        raise PlanError(
            f"{kernel.name} takes {len(form.parameters)} arguments ({wanted}), and was given {len(args)}"
        )

    values: list[bytes] = []
    pointers: list[Any] = []
    extras = None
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
    made.values, made.pointers = tuple(values), tuple(pointers)
    made.varying, made.requirements = (extras.varying, extras.requirements) if extras else ((), ())
    return made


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


class Ordered(Schedule):
    __slots__ = ("launch_count", "nesting", "parts")

    def __init__(self, parts: tuple[Schedule, ...]) -> None:
        self.parts = parts
        self.launch_count = sum([part.launch_count for part in parts])
        self.nesting = max([part.nesting for part in parts], default=0)


class Branches(Schedule):
    __slots__ = ("launch_count", "nesting", "parts")

    def __init__(self, parts: tuple[Schedule, ...]) -> None:
        self.parts = parts
        self.launch_count = sum([part.launch_count for part in parts])
        deepest = max([part.nesting + (type(part) is not Branches) for part in parts], default=0)
        self.nesting = checked_nesting(deepest)


class Repetition(Schedule):
    __slots__ = ("body", "index", "launch_count", "nesting")

    def __init__(self, index: Index, body: Schedule) -> None:
        self.index, self.body = index, body
        self.launch_count = index.count * body.launch_count
        self.nesting = checked_nesting(body.nesting + 1)


class Declaration(Schedule):
    __slots__ = ("buffers",)
    launch_count = 0
    nesting = 0

    def __init__(self, buffers: tuple[Buffer, ...]) -> None:
        self.buffers = buffers


def sequence(schedules: Iterable[Schedule]) -> Schedule:
    """One after another."""
    return Ordered(checked_parts(schedules, Schedule, "wp.sequence"))


def concurrent(schedules: Iterable[Schedule]) -> Schedule:
    """Branches that may overlap. Overlap is allowed, never promised."""
    return Branches(checked_parts(schedules, Schedule, "wp.concurrent"))


def repeat(count: int, body: Callable[[Expression], Schedule]) -> Schedule:
    """`body(i)` for i from 0 to `count` - 1. The function is called once, with a symbolic index."""
    index = Index(checked_integer(count, "a repeat's count", 0))
    if not callable(body):
        raise PlanError(
            f"wp.repeat takes a function of the index, such as `lambda i: schedule`, not {body!r}"
        )
    schedule = body(Expression(Sum(0, {index: 1})))
    if not isinstance(schedule, Schedule):
        raise PlanError(f"the function given to wp.repeat returned {schedule!r}, and must return a schedule")
    return Repetition(index, schedule)


def declare(*views: View) -> Schedule:
    """No launch, but the plan has these buffers even if no launch names them."""
    return Declaration(tuple(view.buffer for view in checked_parts(views, View, "wp.declare")))
