"""Which work comes before which: vector clocks over streams, events, graphs and the host's waits."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import TypeAlias

from wholeprog.cuda.operations import Operation, PostedLaunches

# Operations are numbered from 1 as they are issued, and each joins a lane whose operations are all in order.
# A clock holds, for each lane, the number of the last operation that is known to come before.
Clock: TypeAlias = tuple[int, ...]
START: Clock = (0,)


def later(one: Clock, other: Clock) -> Clock:
    """The clock that follows both."""
    if len(one) == len(other) == 1:
        return one if one > other else other
    return tuple(map(max, zip_longest(one, other, fillvalue=0)))


@dataclass(slots=True, eq=False)
class Issued:
    """An operation that the program has asked for. `place` names its stream or graph, for reports.

    Posted launches take a number each, and `number` is the last.
    """

    operation: Operation
    place: str
    number: int
    lane: int
    clock: Clock

    def single(self, position: int) -> Issued:
        """One of the posted launches."""
        posted = self.operation
        assert isinstance(posted, PostedLaunches)
        return replace(
            self, operation=posted.launch(position), number=self.number - len(posted) + 1 + position
        )

    def follows(self, earlier: Issued) -> bool:
        return earlier.lane < len(self.clock) and self.clock[earlier.lane] >= earlier.number


class Lanes:
    """Numbers operations and gives them clocks. Unless it is `exact`, it puts them all in one lane.

    Attributes:
        ends: the clock that follows everything issued so far.
    """

    def __init__(self, *, exact: bool) -> None:
        self._exact = exact
        self.count = 0
        self.ends = START

    def issue(self, operation: Operation, place: str, after: Clock) -> Issued:
        """A lane is taken again once its end is known, so there are only as many as may overlap."""
        self.count = number = self.count + (len(operation) if isinstance(operation, PostedLaunches) else 1)
        if not self._exact:
            self.ends = (number,)
            return Issued(operation, place, number, 0, self.ends)
        known = (lane for lane, (seen, end) in enumerate(zip(after, self.ends, strict=False)) if seen == end)
        lane = next(known, len(self.ends))
        clock = later(after, (0,) * lane + (number,))
        self.ends = later(self.ends, clock)
        return Issued(operation, place, number, lane, clock)
