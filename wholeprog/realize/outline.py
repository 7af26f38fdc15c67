"""A schedule's repeat structure, and tables that have a record for each of its leaves on every pass.

A leaf is a launch template or a batch, at one place in the schedule. Work is done once for each leaf, in
arrays, and repeats become strides: no Python runs for each pass.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from wholeprog.image.recipe import Block, Edit, Literal, Recipe, Repeated
from wholeprog.image.sites import Bytes, Dims, Offsets, Sites

Leaf = TypeVar("Leaf")


@dataclass(eq=False)
class Loop:
    """A repeat. The whole schedule is the body of a loop of one pass.

    Attributes:
        source: the schedule's own node.
        items: the body, as runs of leaves and inner loops.
        leaves: all of those in the body, however deep.
    """

    count: int
    source: Any
    parent: Loop | None
    leaves: range
    items: list[range | Loop] = field(default_factory=list)

    def path(self, within: Loop | None = None) -> list[Loop]:
        """The repeats that lie inside `within` and round this one's body, outermost first."""
        return [] if self is within or self.parent is None else [*self.parent.path(within), self]


class Outline(Generic[Leaf]):
    """Built by appending to `leaves`, inside `with outline.repeat(...)` where a repeat holds them.

    Attributes:
        loops: inner ones before outer ones, so the root is last.
    """

    def __init__(self) -> None:
        self.leaves: list[Leaf] = []
        self.loops: list[Loop] = []
        self._open: Loop | None = None
        self._claimed = 0

    @contextmanager
    def repeat(self, count: int, source: Any = None) -> Iterator[Loop]:
        self._end_run()
        first = len(self.leaves)
        loop = self._open = Loop(count, source, self._open, range(first, first))
        yield loop
        self._end_run()
        loop.leaves, self._open = range(first, len(self.leaves)), loop.parent
        self.loops.append(loop)
        if loop.parent:
            loop.parent.items.append(loop)

    def _end_run(self) -> None:
        if self._open and self._claimed < len(self.leaves):
            self._open.items.append(range(self._claimed, len(self.leaves)))
            self._claimed = len(self.leaves)

    @property
    def root(self) -> Loop:
        return self.loops[-1]

    def runs(self) -> Iterator[tuple[int, Loop, range]]:
        for number, loop in enumerate(self.loops):
            yield from ((number, loop, item) for item in loop.items if isinstance(item, range))

    @cached_property
    def loop_numbers(self) -> Offsets:
        """For each leaf, the index of its innermost loop."""
        numbers = np.zeros(len(self.leaves), np.int64)
        for number, _, run in self.runs():
            numbers[run.start : run.stop] = number
        return numbers


class Stream:
    """The table that holds each leaf's record, of `sizes` bytes, once for every pass of its loops.

    Attributes:
        packed: where each leaf's record starts when there is just one of each, and where the last ends.
        offsets: where each leaf's record starts in the table, on the first pass.
        starts: where each loop's first pass starts; `strides` has the size of one pass.
    """

    def __init__(self, outline: Outline[Any], sizes: ArrayLike) -> None:
        self.outline = outline
        self.packed = np.zeros(len(outline.leaves) + 1, np.int64)
        np.cumsum(np.broadcast_to(sizes, len(outline.leaves)), out=self.packed[1:])
        self.offsets = self.packed[:-1].copy()
        self.starts: dict[Loop, int] = {}
        self.strides: dict[Loop, int] = {}
        self.size = self._lay_out(outline.root, 0)

    def _lay_out(self, loop: Loop, start: int) -> int:
        position = self.starts[loop] = start
        for item in loop.items:
            if isinstance(item, Loop):
                position += self._lay_out(item, position)
            else:
                self.offsets[item.start : item.stop] += position - self.packed[item.start]
                position += int(self.packed[item.stop] - self.packed[item.start])
        self.strides[loop] = position - start
        return loop.count * (position - start)

    def dims(self, loop: Loop, within: Loop | None = None) -> Dims:
        return tuple((each.count, self.strides[each]) for each in loop.path(within))

    def sites(
        self, leaves: Offsets, inner: ArrayLike = 0, within: Loop | None = None
    ) -> Iterator[tuple[Sites, Offsets]]:
        """Byte `inner` of every copy of these leaves, in the table or in one pass of `within`.

        Each set of sites comes with the positions in `leaves` that its starts belong to.
        """
        starts = self.offsets[leaves] + np.asarray(inner, np.int64) - (self.starts[within] if within else 0)
        for number, members in grouped(self.outline.loop_numbers[leaves]):
            yield Sites(starts[members], self.dims(self.outline.loops[number], within)), members

    def every(self, inner: int, within: Loop | None = None) -> list[Sites]:
        """Byte `inner` of every record."""
        leaves = (within or self.outline.root).leaves
        return [sites for sites, _ in self.sites(np.arange(leaves.start, leaves.stop), inner, within)]

    def recipe(self, records: Bytes, edits: Callable[[Loop], Sequence[Edit]]) -> Recipe:
        """The table's recipe, from one record for each leaf, packed."""

        def body(loop: Loop) -> Recipe:
            found: list[Block] = []
            for item in loop.items:
                if isinstance(item, Loop):
                    found.append(Repeated(item.count, body(item), tuple(edits(item))))
                else:
                    found.append(Literal(records[self.packed[item.start] : self.packed[item.stop]]))
            return Recipe(found)

        return body(self.outline.root)


def grouped(keys: Offsets) -> Iterator[tuple[int, Offsets]]:
    """Each distinct key, rising, with the positions at which it stands."""
    if len(keys) and (len(keys) == 1 or keys.min() == keys.max()):
        yield int(keys[0]), np.arange(len(keys))
    elif len(keys):
        order = np.argsort(keys, kind="stable")
        for members in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
            yield int(keys[members[0]]), members


def numbered(keys: Sequence[Any]) -> tuple[list[Any], Offsets]:
    """The distinct keys in order of first use, and each key's index among them."""
    numbers: defaultdict[Any, int] = defaultdict(count().__next__)
    found = np.fromiter(map(numbers.__getitem__, keys), np.int64, len(keys))
    return list(numbers), found
