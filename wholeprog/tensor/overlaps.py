"""Finds the views that may overlap a given one, without comparing every pair."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from operator import itemgetter
from typing import Generic, TypeVar

from wholeprog.dsl.buffers import View
from wholeprog.plan.algebra import Sum
from wholeprog.plan.expressions import as_sum

_Item = TypeVar("_Item")
_START = itemgetter(0)


class Overlaps(Generic[_Item]):
    """Items filed by the view that each stands for.

    Views of one buffer that move alike, and are about as long, lie on one shelf in the order of their starts.
    """

    def __init__(self, entries: Iterable[tuple[View, _Item]]) -> None:
        self._shelves: dict[Hashable, dict[tuple[Sum, int], list[tuple[int, View, _Item]]]] = defaultdict(
            dict
        )
        for view, item in sorted(entries, key=lambda entry: as_sum(entry[0].offset).constant):
            start, longest = as_sum(view.offset), 1 << view.nbytes.bit_length()
            shelf = self._shelves[_memory_of(view)].setdefault((Sum(0, start.terms), longest), [])
            shelf.append((start.constant, view, item))

    def near(self, view: View) -> Iterator[_Item]:
        """The items whose views may share a byte with this one, on some pass."""
        for (motion, longest), shelf in self._shelves[_memory_of(view)].items():
            distance = as_sum(view.offset).minus(motion)
            first, last = 0, len(shelf)
            if not distance.scalars:
                low, high = distance.loose_bounds
                first = bisect_right(shelf, low - longest, key=_START)
                last = bisect_left(shelf, high + view.nbytes, key=_START)
            yield from (item for _, other, item in shelf[first:last] if view.may_overlap(other))


def _memory_of(view: View) -> Hashable:
    """Scratch buffers may share a name and still be different memory."""
    return id(view.buffer) if view.buffer.declaration.scratch else view.buffer.name
