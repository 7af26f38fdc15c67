"""The typed plan: one target, one layout, and everything that is realized for them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from wholeprog.dtypes import is_integer
from wholeprog.encoding.targets import Target, find_target
from wholeprog.errors import PlanError
from wholeprog.plan.declarations import TEMPORARIES, BufferDeclaration, ScalarBound, ScalarDeclaration
from wholeprog.plan.expressions import Requirement
from wholeprog.plan.launches import LaunchSchedule
from wholeprog.plan.layout import DEFAULT_PROGRAM_BASE, Layout
from wholeprog.plan.submissions import SubmissionSchedule
from wholeprog.plan.trees import checked_parts
from wholeprog.regions.region import Placement, Region


@dataclass(frozen=True, kw_only=True)
class Expected:
    """What a compiler believes that it emitted. A mismatch is refused; None is not checked.

    Attributes:
        submissions: batches, once repeats are expanded.
        references: launches submitted, counting each time that one is submitted.
        qmd_bytes: the QMD table's size without spilled parameter blocks.
    """

    launches: int | None = None
    submissions: int | None = None
    references: int | None = None
    qmd_bytes: int | None = None


def place(regions: Iterable[Region], layout: Layout | None = None) -> Placement:
    """The canonical placement of regions, from the layout's program base or the default one."""
    return Placement(regions, (layout and layout.program_base) or DEFAULT_PROGRAM_BASE)


@dataclass(frozen=True, eq=False, init=False)
class TypedPlan:
    """With no `submissions`, every launch is submitted once, in order, in batches named "main"."""

    target: Target
    placement: Placement
    launches: LaunchSchedule
    submissions: SubmissionSchedule | None
    layout: Layout
    buffers: tuple[BufferDeclaration, ...]
    scalars: tuple[ScalarDeclaration, ...]
    bounds: tuple[ScalarBound, ...]
    requirements: tuple[Requirement, ...]
    expected: Expected
    allow_unsubmitted: bool

    def __init__(
        self,
        target: str | Target,
        regions: Iterable[Region],
        launches: LaunchSchedule,
        submissions: SubmissionSchedule | None = None,
        *,
        layout: Layout | None = None,
        buffers: Iterable[BufferDeclaration] = (),
        scalars: Iterable[ScalarDeclaration] = (),
        bounds: Iterable[ScalarBound] = (),
        requirements: Iterable[Requirement] = (),
        expected: Expected | None = None,
        allow_unsubmitted: bool = False,
    ) -> None:
        checked_parts([launches], LaunchSchedule, "a typed plan")
        if submissions is not None:
            checked_parts([submissions], SubmissionSchedule, "a typed plan")
        (layout,) = checked_parts([layout or Layout()], Layout, "layout=")
        vars(self).update(
            target=find_target(target),
            placement=place(regions, layout),
            launches=launches,
            submissions=submissions,
            layout=layout,
            buffers=checked_parts(buffers, BufferDeclaration, "buffers="),
            scalars=checked_parts(scalars, ScalarDeclaration, "scalars="),
            bounds=checked_parts(bounds, ScalarBound, "bounds="),
            requirements=checked_parts(requirements, Requirement, "requirements="),
            expected=expected or Expected(),
            allow_unsubmitted=allow_unsubmitted,
        )
        self._check_names()

    def _check_names(self) -> None:
        buffers = [buffer.name for buffer in self.buffers]
        seen: set[str] = set()
        for name in buffers + [scalar.name for scalar in self.scalars]:
            if name in seen:
                raise PlanError(f"the name {name!r} is declared twice; one name cannot mean two things")
            seen.add(name)
        if strangers := sorted(self.layout.buffers.keys() - {*buffers, TEMPORARIES}):
            raise PlanError(f"the layout places buffer {strangers[0]!r}, which the plan does not have")
        for buffer in self.buffers:
            if buffer.temporary and buffer.name in self.layout.buffers:
                raise PlanError(
                    f"the layout places buffer {buffer.name!r}, a temporary, which shares its memory"
                )
        integers = {scalar.name for scalar in self.scalars if is_integer(scalar.dtype)}
        for name, _ in (term for bound in self.bounds for term in bound.terms):
            if name not in integers:
                raise PlanError(f"a bound names {name!r}, which is no integer scalar of the plan")
