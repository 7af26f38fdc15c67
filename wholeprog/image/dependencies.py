"""Which launches must follow which, worked out from an image's effects alone.

It shares nothing with the planner's own ordering, which it is there to check and to explain. It takes each
scalar at one value, so whatever it finds is a real conflict, and it may miss one that needs another value.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from wholeprog.dtypes import integer_range, is_integer
from wholeprog.errors import PlanError
from wholeprog.image.description import Description
from wholeprog.image.effects import NOT_TEMPORARY, Effects, ForkSymbol, StorageAccess, passes_at
from wholeprog.plan.effects import Use

# The pieces of memory and the forks that are looked at, in all. Past that, nothing more is found.
MOST_STEPS = 1_000_000

# Every launch reads this storage, and one that may touch anything writes it.
_ANYTHING = -1


class Dependency(NamedTuple):
    """The launch at position `later` must follow the one at `earlier`, because of these accesses."""

    earlier: int
    later: int
    first: StorageAccess
    second: StorageAccess


@dataclass
class _Memory:
    """A storage in pieces. Each has the launch that last wrote it, and then those that have read it."""

    starts: list[int] = field(default_factory=lambda: [0])
    users: list[list[tuple[int, StorageAccess]]] = field(default_factory=lambda: [[]])

    def pieces(self, low: int, high: int) -> slice:
        for edge in (low, high):
            if self.starts[at := bisect_right(self.starts, edge) - 1] != edge:
                self.starts.insert(at + 1, edge)
                self.users.insert(at + 1, list(self.users[at]))
        return slice(bisect_left(self.starts, low), bisect_left(self.starts, high))


class Dependencies:
    """Finds dependencies among an image's launches, until it has taken MOST_STEPS steps."""

    def __init__(self, description: Description) -> None:
        self._description, self._steps = description, 0
        self._numbers = description.effect_recipe.expanded().view(np.uint32)
        self._written = {_ANYTHING} if any(each.anything for each in description.effects) else set()
        self._written |= {
            access.storage
            for each in description.effects
            for access in each.accesses
            if access.use & Use.WRITES
        }

    @property
    def exhausted(self) -> bool:
        return self._steps > MOST_STEPS

    def among(self, ordinals: Iterable[int]) -> Iterator[Dependency]:
        """Of launches in the order in which they were written. Those that follow from others are left out."""
        memories = {storage: _Memory() for storage in self._written}
        for position, ordinal in enumerate(ordinals if self._description.effects else ()):
            if self.exhausted:
                return
            for access, low in self._extents(self._description.effects[self._numbers[ordinal]], ordinal):
                memory, writes = memories[access.storage], bool(access.use & Use.WRITES)
                pieces = memory.pieces(low, low + access.size)
                for users in memory.users[pieces]:
                    self._steps += 1
                    for earlier, first in users if writes else users[:1]:
                        if earlier != position and (writes or first.use & Use.WRITES):
                            yield Dependency(earlier, position, first, access)
                    users.append((position, access))
                if writes:
                    memory.starts[pieces], memory.users[pieces] = [low], [[(position, access)]]

    def _extents(self, effects: Effects, ordinal: int) -> Iterator[tuple[StorageAccess, int]]:
        """Each access that could conflict with any other, and where it starts."""
        self._steps += 1
        anything = StorageAccess(_ANYTHING, 0, 1, Use.UPDATES if effects.anything else Use.READS)
        for access in (*effects.accesses, anything):
            if not (access.size and access.storage in self._written):
                continue
            if isinstance(access.start, int):
                yield access, max(access.start, 0)
                continue
            self._steps += 20  # An expression takes about as long as that many pieces.
            passes = {index: np.array([at]) for index, at in passes_at(effects.repeats, ordinal).items()}
            try:
                start = int(access.start.evaluate(passes, self._scalars)[0])
            except PlanError:  # It divides by zero at these values of the scalars.
                continue
            if start >= 0:
                yield access, start

    @cached_property
    def _scalars(self) -> dict[str, int]:
        """For each integer scalar, the value nearest to 1 that its own bounds allow."""
        scalars = self._description.scalars
        ranges = {each.name: integer_range(each.dtype) for each in scalars if is_integer(each.dtype)}
        for bound in self._description.bounds:
            if len(bound.terms) == 1 and bound.terms[0][1] == 1:
                least, most = ranges[name := bound.terms[0][0]]
                ranges[name] = max(least, bound.least), min(most, bound.most)
        return {name: min(max(least, 1), most) for name, (least, most) in ranges.items()}

    def in_different_branches(self, one: int, other: int) -> bool:
        """Whether two launches are concurrent, and so need no order whatever they touch."""
        lows, highs = self._fork_spans
        for number in np.flatnonzero((lows <= min(one, other)) & (max(one, other) < highs)).tolist():
            self._steps += 1
            branches = {self._branch(self._description.forks[number], each, one) for each in (one, other)}
            if len(branches - {None}) == 2:
                return True
        return False

    def _branch(self, fork: ForkSymbol, ordinal: int, beside: int) -> int | None:
        """The branch that holds a launch, in the copy of a fork that holds `beside`."""
        passes = passes_at(fork.repeats, beside)
        if not all(0 <= number < index.count for index, number in passes.items()):
            return None
        first_pass = ordinal - sum(passes[index] * stride for index, _, stride in fork.repeats)
        return bisect_right(fork.edges, first_pass) if fork.edges[0] <= first_pass < fork.edges[-1] else None

    @cached_property
    def _fork_spans(self) -> np.ndarray:
        """For each fork, its first ordinal on its first pass and the end of its last pass."""
        spans = [
            (
                each.edges[0],
                each.edges[-1] + sum((index.count - 1) * stride for index, _, stride in each.repeats),
            )
            for each in self._description.forks
        ]
        return np.array(spans, np.int64).reshape(-1, 2).T

    def subject(self, dependency: Dependency) -> str:
        """What two launches share, in words."""
        first, second = dependency.first, dependency.second
        if second.storage == _ANYTHING:
            return "any memory, since one holds a raw address or is cooperative"
        if second.temporary == NOT_TEMPORARY:
            return f"buffer {self._description.storages[second.storage].name!r}"
        names = [self._description.temporaries[each.temporary].name for each in (first, second)]
        if first.temporary == second.temporary:
            return f"temporary {names[0]!r}"
        return f"the memory that temporary {names[1]!r} takes over from {names[0]!r}"
