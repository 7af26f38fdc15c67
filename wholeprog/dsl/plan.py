"""A whole program: what is launched, and how it is submitted."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, replace

from wholeprog.dsl.batches import Submissions, with_semaphores
from wholeprog.dsl.binding import Binder
from wholeprog.dsl.schedule import Schedule
from wholeprog.encoding.semaphores import SEMAPHORE_BYTES
from wholeprog.encoding.targets import Target, find_target
from wholeprog.errors import PlanError
from wholeprog.image.description import SIZE_LIMIT
from wholeprog.image.image import Image
from wholeprog.plan.declarations import ScalarBound
from wholeprog.plan.layout import Layout
from wholeprog.plan.plan import Expected, TypedPlan, place
from wholeprog.plan.trees import collector_paused
from wholeprog.realize import profiled, realize
from wholeprog.realize.geometry import check_least_size


@dataclass(frozen=True)
class Plan:
    """By default every launch is submitted once, in order, under the name "main"."""

    launches: Schedule
    submissions: Submissions | None = None
    _: KW_ONLY
    allow_unsubmitted: bool = False
    expected: Expected | None = None
    profile: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.launches, Schedule):
            raise PlanError(
                f"wp.Plan takes a schedule, not {self.launches!r}; wp.sequence joins a list of them"
            )
        if not isinstance(self.submissions, Submissions | None):
            raise PlanError(
                f"a plan's submissions come from wp.batch, and were given as {self.submissions!r}"
            )

    def profiled(self) -> Plan:
        """The same plan with a timestamp after every launch."""
        return replace(self, profile=True)

    def bind(
        self, target: str | Target, layout: Layout | None = None, *, size_limit: int = SIZE_LIMIT
    ) -> TypedPlan:
        """The typed plan for one target. Source is compiled for it if need be."""
        return self._bound(target, layout, size_limit, compact=False)

    def _bound(
        self, target: str | Target, layout: Layout | None, size_limit: int, *, compact: bool
    ) -> TypedPlan:
        target = find_target(target)
        if not isinstance(layout, Layout | None):
            raise PlanError(f"a layout is a wp.Layout, not {layout!r}")
        batch_count = self.submissions.batch_count if self.submissions else 0
        check_least_size(self.launches.launch_count, batch_count, size_limit)
        binder = Binder(target, place([], layout).base, compact=compact)
        launches = binder.bind(self.launches)
        ranges = [requirement.simplest() for requirement in binder.requirements]
        typed = TypedPlan(
            target,
            binder.regions,
            launches,
            with_semaphores(self.submissions, 0, batch_count * SEMAPHORE_BYTES) if self.submissions else None,
            layout=layout,
            buffers=binder.buffers.values(),
            scalars=binder.scalars.values(),
            bounds=[each for each in ranges if isinstance(each, ScalarBound)],
            requirements=[each for each in ranges if not isinstance(each, ScalarBound)],
            expected=self.expected,
            allow_unsubmitted=self.allow_unsubmitted,
        )
        return profiled(typed) if self.profile else typed

    @collector_paused()
    def realize(
        self,
        target: str | Target,
        layout: Layout | None = None,
        dispatch: str | None = None,
        *,
        size_limit: int = SIZE_LIMIT,
    ) -> Image:
        """The image for one target.

        Args:
            dispatch: "v1" (the default) waits after each launch. "graph" waits only where the launches'
                effects need it, and "chained" links every QMD to the next.
            size_limit: tables that would pass this many bytes are refused before any is allocated.
        """
        return realize(self._bound(target, layout, size_limit, compact=True), dispatch, size_limit=size_limit)
