"""Steps that the planner carries out with kernels of its own: copies, fills, and control by the device.

Each such kernel is a launch, with an ordinal. A condition's kernel reads the flag, and comes first.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from wholeprog.errors import PlanError
from wholeprog.plan.algebra import Index
from wholeprog.plan.effects import Span
from wholeprog.plan.expressions import Expression, PassIndex
from wholeprog.plan.launches import Empty, LaunchSchedule, checked_flag
from wholeprog.plan.parameters import PART_SIZES
from wholeprog.plan.templates import LaunchTemplate
from wholeprog.plan.trees import checked_nesting, checked_parts
from wholeprog.validation import checked_identity

MAX_FILL_BYTES = 1024  # of one element: each of its pieces takes a thread of the block
GRID_WORD_BYTES = 4


@dataclass(frozen=True, eq=False, repr=False)
class Copy(LaunchSchedule):
    """One span's bytes go to another of the same size. The two may not overlap in part."""

    source: Span
    destination: Span
    name: str = "copy"

    def __post_init__(self) -> None:
        checked_parts([self.source, self.destination], Span, "Copy")
        checked_identity(self.name, "a copy")
        if self.source.size != self.destination.size:
            raise PlanError(f"a copy reads {self.source.size} bytes and writes {self.destination.size}")
        self._count(1 if self.source.size else 0)


@dataclass(frozen=True, eq=False, repr=False)
class Fill(LaunchSchedule):
    """A span becomes copies of one element. `added` is added to an element of 1, 2, 4 or 8 bytes."""

    destination: Span
    element: bytes
    added: Expression | None = None
    name: str = "fill"

    def __post_init__(self) -> None:
        checked_parts([self.destination], Span, "Fill")
        checked_identity(self.name, "a fill")
        size = len(checked_parts([self.element], bytes, "Fill")[0])
        if not 0 < size <= MAX_FILL_BYTES or self.destination.size % size:
            raise PlanError(
                f"a fill of {self.destination.size} bytes has an element of {size}, "
                f"which must divide them and be 1 to {MAX_FILL_BYTES}"
            )
        if self.added is not None and size not in PART_SIZES:
            raise PlanError(f"a fill's value varies, so its element must have 1, 2, 4 or 8 bytes, not {size}")
        self._count(1 if self.destination.size else 0)


@dataclass(frozen=True, eq=False, repr=False)
class Indirect(LaunchSchedule):
    """A launch whose grid is the one to three 32-bit integers in a span when the launch is reached.

    Each is clamped to between 0 and the template's own grid. A size that the span lacks is 1.
    """

    grid: Span
    template: LaunchTemplate
    signed: bool = True

    def __post_init__(self) -> None:
        checked_parts([self.grid], Span, "Indirect")
        checked_parts([self.template], LaunchTemplate, "Indirect")
        what = f"the indirect grid of launch {self.template.source!r}"
        if self.grid.size not in (4, 8, 12) or self.grid.position.granule % GRID_WORD_BYTES:
            raise PlanError(
                f"{what} has {self.grid.size} bytes, and must be one to three aligned 32-bit integers"
            )
        if self.template.varying_grid:
            raise PlanError(f"{what} is bounded by the template's grid, which must be constant")
        self._count(2, controlled=True)


@dataclass(frozen=True, eq=False, repr=False)
class When(LaunchSchedule):
    """The body if the integer in `flag` is not zero when the step is reached, and `otherwise` if it is."""

    flag: Span
    body: LaunchSchedule
    otherwise: LaunchSchedule = field(default_factory=Empty)

    def __post_init__(self) -> None:
        checked_flag(self.flag, "When")
        branches = checked_parts([self.body, self.otherwise], LaunchSchedule, "When")
        launches = sum(branch.launch_count for branch in branches)
        self._count(
            launches and 1 + launches,
            checked_nesting(1 + max(each.nesting for each in branches)),
            controlled=True,
        )


@dataclass(frozen=True, eq=False, repr=False)
class Replay(LaunchSchedule):
    """The very same launches, `count` times or until a flag is set. The tables hold them once.

    A count that is an expression needs `most`. `until` is read on the device before each pass.
    """

    count: int | Expression
    body: LaunchSchedule
    most: int | None = None
    until: Span | None = None
    index: Index = field(init=False)

    def __post_init__(self) -> None:
        checked_parts([self.body], LaunchSchedule, "Replay")
        if self.until is not None:
            checked_flag(self.until, "until=")
        object.__setattr__(self, "index", PassIndex(self.count, self.most).index)
        launches = self.body.launch_count if self.index.count else 0
        self._count(
            launches and launches + (self.until is not None),
            checked_nesting(self.body.nesting + 1),
            controlled=True,
        )
