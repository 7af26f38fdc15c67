"""Launch schedules. Expanded left to right they give each launch its ordinal: its place in the QMD table."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from wholeprog.errors import PlanError
from wholeprog.plan.algebra import Index
from wholeprog.plan.effects import Span
from wholeprog.plan.expressions import PassIndex
from wholeprog.plan.iterations import BlockAt, Iteration, Table, adjusted_places
from wholeprog.plan.parameters import PART_SIZES
from wholeprog.plan.templates import LaunchTemplate
from wholeprog.plan.trees import checked_nesting, checked_parts


class LaunchSchedule:
    """Counts come from the structure; nothing is expanded to find them.

    Attributes:
        controlled: it holds a step that is decided at run time.
    """

    launch_count: int = 0
    nesting: int = 0
    controlled: bool = False

    def _count(self, launches: int, nesting: int = 0, controlled: bool = False) -> None:
        """For the constructors of frozen subclasses."""
        vars(self).update(launch_count=launches, nesting=nesting, controlled=controlled and bool(launches))

    def __add__(self, other: LaunchSchedule) -> LaunchSchedule:
        return Append(self, other) if isinstance(other, LaunchSchedule) else NotImplemented

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.launch_count} launches>"


@dataclass(frozen=True, repr=False)
class Empty(LaunchSchedule):
    """No launch."""


@dataclass(frozen=True, eq=False, repr=False, init=False)
class One(LaunchSchedule):
    template: LaunchTemplate
    launch_count = 1

    def __init__(self, template: LaunchTemplate) -> None:
        if type(template) is not LaunchTemplate:
            raise PlanError(f"One takes a LaunchTemplate, not {template!r}")
        object.__setattr__(self, "template", template)


@dataclass(frozen=True, eq=False, repr=False)
class Many(LaunchSchedule):
    """Launches in order, each a template with other parameter bytes. It spares the DSL an object a launch."""

    templates: list[LaunchTemplate]
    data: list[bytes]

    def __post_init__(self) -> None:
        self._count(len(self.templates))


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Append(LaunchSchedule):
    """Left, then right, then any more. Each launch sees the last one's writes."""

    parts: tuple[LaunchSchedule, ...]

    def __init__(self, *parts: LaunchSchedule) -> None:
        parts = checked_parts(parts, LaunchSchedule, "Append")
        object.__setattr__(self, "parts", parts)
        others = [part for part in parts if type(part) is not One]
        self._count(
            len(parts) - len(others) + sum(part.launch_count for part in others),
            max((part.nesting for part in others), default=0),
            any(part.controlled for part in others),
        )


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Concurrent(LaunchSchedule):
    """Branches whose launches may overlap those of the other branches. Overlap is never promised."""

    parts: tuple[LaunchSchedule, ...]

    def __init__(self, branches: Iterable[LaunchSchedule]) -> None:
        parts = checked_parts(branches, LaunchSchedule, "Concurrent")
        deepest = max([part.nesting + (type(part) is not Concurrent) for part in parts], default=0)
        count = sum([part.launch_count for part in parts])
        object.__setattr__(self, "parts", parts)
        self._count(count, checked_nesting(deepest), any(part.controlled for part in parts))


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Repeat(LaunchSchedule):
    """The body `count` times, with its parameter words changed by each of the iterations.

    Give a `PassIndex` as the count where expressions in the body use the pass number, or where the count is
    set at run time. `until` is a flag, read on the device before each pass; the repeat ends once it is set.

    Attributes:
        count: the most passes that it makes. The tables hold launches for them all.
    """

    count: int
    iterations: tuple[Iteration, ...]
    body: LaunchSchedule
    index: Index
    until: Span | None

    def __init__(
        self,
        count: int | PassIndex,
        iterations: Iteration | Iterable[Iteration],
        body: LaunchSchedule,
        *,
        until: Span | None = None,
    ) -> None:
        index = (count if isinstance(count, PassIndex) else PassIndex(count)).index
        count = index.count
        if until is not None:
            checked_flag(until, "until=")
        checked_parts([body], LaunchSchedule, "Repeat")
        iterations = tuple(iterations) if isinstance(iterations, Iterable) else (iterations,)
        for place in (place for iteration in iterations for place in adjusted_places(iteration)):
            if isinstance(place.scope, BlockAt) and place.scope.ordinal >= body.launch_count:
                raise PlanError(
                    f"a scope names block {place.scope.ordinal} of a body of {body.launch_count} launches"
                )
        for iteration in iterations:
            if isinstance(iteration, Table):
                iteration.check_count(count)
        vars(self).update(count=count, iterations=iterations, body=body, index=index, until=until)
        each_pass = body.launch_count and body.launch_count + (until is not None)
        controlled = body.controlled or until is not None or index.limit is not None
        self._count(count * each_pass, checked_nesting(body.nesting + 1), controlled)


def checked_flag(flag: Span, what: str) -> None:
    checked_parts([flag], Span, what)
    if flag.size not in PART_SIZES or flag.position.granule % flag.size:
        raise PlanError(
            f"the flag of {what} is {flag.size} bytes at byte {flag.position} of buffer {flag.buffer!r}, "
            "and must be one aligned integer of 1, 2, 4 or 8 bytes"
        )
