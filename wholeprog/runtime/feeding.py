"""Feeds the ring with batches that have loops, a pass at a time.

The device decides every pass for itself. The launcher only notices, some passes late, that a loop's guard is
shut, and spares the device the passes that it would drop.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from wholeprog.device import RawFault
from wholeprog.errors import DeviceFault
from wholeprog.image.control import Feed, FeedLoop, Segment
from wholeprog.image.description import Description
from wholeprog.image.effects import passes_at
from wholeprog.image.symbols import Anchor
from wholeprog.runtime.channel import OpenEnded
from wholeprog.runtime.faults import Namer
from wholeprog.runtime.loaded import Loaded

_MODE_BYTE = 12  # of a guard, whose last word turns launches on or off


class Feeder:
    """One submission of some batches. It is its own entries, which it finds as the ring has room."""

    def __init__(
        self,
        description: Description,
        loaded: Loaded,
        numbers: Sequence[int],
        scalars: Mapping[str, int],
        namer: Namer,
    ) -> None:
        """`numbers` are the batches'. `scalars` are copied, since they may be set again at once."""
        self.entries = OpenEnded(self._entries, len(numbers) * description.most_entries)
        self._description, self._numbers, self._scalars, self._namer = (
            description,
            numbers,
            dict(scalars),
            namer,
        )
        self._table, self._semaphores = loaded.entries, loaded.allocations[Anchor.SEMAPHORES]
        self._found = 0
        self._batch_ends: list[int] = []
        self._have_ended: Callable[[int], bool] = lambda count: True

    def segments(self, number: int) -> Iterator[Segment]:
        """Those of one batch, in order. Outside a submission, each must end before the next is taken."""
        feed, entry_shift = self._description.feed_of(number)
        return self._walk(feed, entry_shift, self._description.batch_at(number)[1])

    def is_open(self, guard: int | None) -> bool:
        return guard is None or bool((self._semaphores.view() or b"")[guard + _MODE_BYTE])

    def batches_ended(self, entries: int) -> int:
        return bisect_right(self._batch_ends, entries)

    def name_fault(self, fault: RawFault, finished: int) -> DeviceFault:
        return self._namer.fault(fault, self._numbers, self.batches_ended(finished))

    def _entries(self, have_ended: Callable[[int], bool]) -> Iterator[int]:
        self._have_ended = have_ended
        for number in self._numbers:
            yield from (int(self._table[segment.entry]) for segment in self.segments(number))
            self._batch_ends.append(self._found)

    def _walk(self, feed: Feed, entry_shift: int, shift: int) -> Iterator[Segment]:
        for step in feed:
            if isinstance(step, Segment):
                self._found += 1
                ordinals = tuple(range(each.start + shift, each.stop + shift) for each in step.ordinals)
                yield Segment(step.entry + entry_shift, ordinals, step.guard)
                continue
            for number in range(self._count(step, shift)):
                yield from self._walk(
                    step.body, entry_shift + number * step.entry_stride, shift + number * step.ordinal_stride
                )
                if not number:
                    first_pass = self._found  # until that has ended, the guard may be an earlier run's
                if self._have_ended(first_pass) and not self.is_open(step.guard):
                    break

    def _count(self, loop: FeedLoop, shift: int) -> int:
        index = loop.pass_index
        if index.limit is None:
            return index.count
        passes = {
            outer: np.array([number]) for outer, number in passes_at(loop.repeats, loop.first + shift).items()
        }
        return min(int(index.limit.evaluate(passes, self._scalars)[0]), index.count)
