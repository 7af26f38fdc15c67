"""Launch schedules. Expanded left to right they give each launch its ordinal: its place in the QMD table."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from wholeprog.errors import PlanError
from wholeprog.plan.iterations import BlockAt, Iteration, Table, adjusted_places
from wholeprog.plan.templates import LaunchTemplate
from wholeprog.plan.trees import checked_nesting, checked_parts
from wholeprog.validation import checked_integer


class LaunchSchedule:
    """Counts come from the structure; nothing is expanded to find them."""

    launch_count: int = 0
    nesting: int = 0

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


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Append(LaunchSchedule):
    """Left, then right, then any more. Each launch sees the last one's writes."""

    parts: tuple[LaunchSchedule, ...]

    def __init__(self, *parts: LaunchSchedule) -> None:
        parts = checked_parts(parts, LaunchSchedule, "Append")
        vars(self).update(
            parts=parts,
            launch_count=sum([part.launch_count for part in parts]),
            nesting=max([part.nesting for part in parts], default=0),
        )


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Concurrent(LaunchSchedule):
    """Branches whose launches may overlap those of the other branches. Overlap is never promised."""

    parts: tuple[LaunchSchedule, ...]

    def __init__(self, branches: Iterable[LaunchSchedule]) -> None:
        parts = checked_parts(branches, LaunchSchedule, "Concurrent")
        deepest = max([part.nesting + (type(part) is not Concurrent) for part in parts], default=0)
        count = sum([part.launch_count for part in parts])
        vars(self).update(parts=parts, launch_count=count, nesting=checked_nesting(deepest))


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Repeat(LaunchSchedule):
    """The body `count` times, with its parameter words changed by each of the iterations."""

    count: int
    iterations: tuple[Iteration, ...]
    body: LaunchSchedule

    def __init__(self, count: int, iterations: Iteration | Iterable[Iteration], body: LaunchSchedule) -> None:
        count = checked_integer(count, "a repeat's count", 0)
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
        vars(self).update(
            count=count,
            iterations=iterations,
            body=body,
            launch_count=count * body.launch_count,
            nesting=checked_nesting(body.nesting + 1),
        )
