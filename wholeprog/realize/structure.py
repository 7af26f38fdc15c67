"""One walk of a launch schedule, which gives its outline and the structure that ordering follows.

Ordinals here are those of the first pass of every repeat.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from wholeprog.errors import PlanError
from wholeprog.plan.algebra import Index, Sum, combined
from wholeprog.plan.effects import Span
from wholeprog.plan.expressions import Requirement, count_reason, required_range
from wholeprog.plan.launches import Append, Concurrent, Empty, LaunchSchedule, Many, One, Repeat
from wholeprog.plan.plan import TypedPlan
from wholeprog.plan.steps import Copy, Fill, Indirect, Replay, When
from wholeprog.plan.templates import LaunchTemplate
from wholeprog.plan.trees import flattened, walk
from wholeprog.realize.outline import Loop, Outline
from wholeprog.realize.own_launches import NO_GUARD, OwnLaunches


@dataclass(frozen=True, eq=False)
class Run:
    """Launches that follow one another in the schedule, with nothing between them."""

    ordinals: range
    leaves: range


@dataclass(frozen=True, eq=False)
class Fork:
    """The branches of a Concurrent, none of them empty."""

    ordinals: range
    leaves: range
    loop: Loop
    branches: list[Body]


@dataclass(frozen=True, eq=False)
class Passes:
    """A repeat. Its `ordinals` are those of every pass.

    Attributes:
        stride: what a pass adds to the ordinals: 0 if it runs the same launches again.
        gate: for `until`, the launch that starts each pass. It opens or shuts `guard`.
    """

    ordinals: range
    leaves: range
    loop: Loop
    index: Index
    stride: int
    body: Body
    gate: Run | None
    guard: int

    @property
    def fixed(self) -> bool:
        """Whether its passes are known when the plan is made, and each has launches of its own."""
        return bool(self.stride) and self.gate is None and self.index.limit is None


@dataclass(frozen=True, eq=False)
class Decision:
    """A condition. `gate` opens `guard` for the first branch, or the guard after it for the second."""

    ordinals: range
    leaves: range
    gate: Run
    guard: int
    branches: list[Body]


@dataclass(frozen=True, eq=False)
class Resized:
    """An indirect launch, after the one that writes its grid."""

    ordinals: range
    leaves: range
    gate: Run
    launch: Run


Part: TypeAlias = Run | Fork | Passes | Decision | Resized
Body: TypeAlias = list[Part]


def parts_within(body: Body) -> Iterator[Part]:
    """Every part at any depth, outer ones first."""
    for part in body:
        yield part
        if isinstance(part, Passes):
            yield from parts_within(part.body)
        elif isinstance(part, Fork | Decision):
            yield from (inner for branch in part.branches for inner in parts_within(branch))


def is_control(part: Part) -> bool:
    """Whether it is decided at run time, and so has to be submitted whole."""
    return isinstance(part, Decision | Resized) or (isinstance(part, Passes) and not part.fixed)


class Structure:
    """A schedule's launches, with the planner's own put in.

    Attributes:
        outline: its leaves are launch templates, and a loop's source is its `Repeat` or `Replay`.
        data: from some leaves on, the parameter bytes that stand in for their templates'.
        guards: how many there are. A guard is a segment that turns launches on or off; a gate writes it.
        requirements: what scalars must keep to for the steps to be safe; `counts` are those of repeats.
    """

    def __init__(self, plan: TypedPlan) -> None:
        self.outline: Outline[LaunchTemplate] = Outline()
        self.own = OwnLaunches(plan.target)
        self.guards = 0
        self.data: dict[int, list[bytes]] = {}
        self.forks: list[Fork] = []
        self.counts: list[Requirement] = []
        self.requirements: list[Requirement] = []
        self._sizes = {buffer.name: buffer.nbytes for buffer in plan.buffers}
        self._templates = self.outline.leaves
        self._ordinal = self._settled = 0  # the next ordinal, as of so many leaves
        with self.outline.repeat(1) as root:
            self._loop = root
            self.body = self._walk(plan.launches)

    def is_own(self, leaf: int) -> bool:
        """Whether a leaf launches one of the planner's own kernels."""
        return self._templates[leaf] in self.own.templates

    def _walk(self, schedule: LaunchSchedule) -> Body:
        body: Body = []
        templates = self._templates

        def nested(build: Callable[[Any], Part], node: LaunchSchedule) -> None:
            if node.launch_count:
                body.extend(self._pending_run())
                body.append(build(node))

        builders: dict[type, Callable[[Any], Part]] = {
            Concurrent: self._fork,
            Repeat: self._passes,
            Replay: self._passes,
            When: self._choice,
            Indirect: self._resized,
        }
        handlers: dict[type, Callable[[Any], None]] = {
            One: lambda node: templates.append(node.template),
            Many: self._many,
            Empty: lambda node: None,
            Copy: self._copy,
            Fill: self._fill,
            **{kind: partial(nested, build) for kind, build in builders.items()},
        }
        walk(schedule, Append, handlers)
        return body + self._pending_run()

    def _pending_run(self) -> list[Run]:
        leaves, first = range(self._settled, len(self._templates)), self._ordinal
        self._ordinal, self._settled = first + len(leaves), leaves.stop
        return [Run(range(first, self._ordinal), leaves)] if leaves else []

    def _alone(self, template: LaunchTemplate) -> Run:
        self._templates.append(template)
        return self._pending_run()[0]

    def _since(self, ordinal: int, leaf: int) -> tuple[range, range]:
        return range(ordinal, self._ordinal), range(leaf, self._settled)

    def _inside(self, span: Span, what: str) -> Span:
        if span.buffer not in self._sizes:
            raise PlanError(f"{what} is in buffer {span.buffer!r}, which is not declared")
        reason = f"the start of {what} in buffer {span.buffer!r}"
        self.requirements += required_range(span.position, 0, self._sizes[span.buffer] - span.size, reason)
        return span

    def _many(self, node: Many) -> None:
        self.data[len(self._templates)] = node.data
        self._templates += node.templates

    def _copy(self, step: Copy) -> None:
        if not step.launch_count:
            return
        source = self._inside(step.source, "a copy's source")
        destination = self._inside(step.destination, "a copy's destination")
        if source.buffer == destination.buffer:
            offset = destination.position.minus(source.position)
            distance = combined("max", offset, offset.times(-1))
            shared = combined("max", Sum(source.size).minus(distance), Sum())
            overlap = combined("*", combined("min", distance, Sum(1)), shared)  # onto itself is harmless
            reason = f"the number of bytes by which a copy within buffer {source.buffer!r} overlaps itself"
            self.requirements += required_range(overlap, 0, 0, reason)
        self._templates.append(self.own.copy(step))

    def _fill(self, step: Fill) -> None:
        if step.launch_count:
            self._inside(step.destination, "a fill's destination")
            self._templates.append(self.own.fill(step))

    def _fork(self, node: Concurrent) -> Fork:
        start = self._ordinal, self._settled
        branches = [self._walk(branch) for branch in flattened(node, Concurrent)]
        self.forks.append(Fork(*self._since(*start), self._loop, [branch for branch in branches if branch]))
        return self.forks[-1]

    def _resized(self, node: Indirect) -> Resized:
        start = self._ordinal, self._settled
        self._inside(node.grid, "an indirect grid")
        gate, launch = self._alone(self.own.resize(node)), self._alone(node.template)
        return Resized(*self._since(*start), gate, launch)

    def _choice(self, node: When) -> Decision:
        start = self._ordinal, self._settled
        gate, guard, branches = self._gated("when", node.flag, [node.body, node.otherwise], 0, 1)
        return Decision(*self._since(*start), gate, guard, branches)

    def _passes(self, node: Repeat | Replay) -> Passes:
        start, index, outer = (self._ordinal, self._settled), node.index, self._loop
        if index.limit:
            if not index.limit.indices <= {each.source.index for each in outer.path()}:
                raise PlanError(
                    f"the count of a repeat, {index.limit}, uses a repeat's index outside that repeat"
                )
            self.counts += required_range(index.limit, 0, index.count, count_reason(index.count))
        copies = node.count if isinstance(node, Repeat) else 1
        with self.outline.repeat(copies, node) as loop:
            self._loop = loop
            if node.until is None:
                gate, guard, body = None, NO_GUARD, self._walk(node.body)
            else:
                gate, guard, (body,) = self._gated("until", node.until, [node.body], NO_GUARD, 0)
        self._loop, self._ordinal = outer, start[0] + node.launch_count
        stride = node.launch_count // copies if isinstance(node, Repeat) else 0
        return Passes(*self._since(*start), loop, index, stride, body, gate, guard)

    def _gated(
        self, name: str, flag: Span, schedules: list[LaunchSchedule], if_set: int, if_clear: int
    ) -> tuple[Run, int, list[Body]]:
        """A gate shuts the guards inside its branches too: where it skips their gates, nothing else would."""
        self._inside(flag, f"the flag of `{name}`")
        guard = self.guards
        self.guards += len(schedules)

        def template() -> LaunchTemplate:
            return self.own.gate(name, flag, range(guard, self.guards), if_set, if_clear)

        gate = self._alone(template())
        bodies = [self._walk(schedule) for schedule in schedules]
        self._templates[gate.leaves.start] = template()
        return gate, guard, bodies
