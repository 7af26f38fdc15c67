"""What an image leaves until it runs: words that are computed from scalars, and how batches are fed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from wholeprog.image.effects import Repeats
from wholeprog.image.sites import Sites
from wholeprog.image.symbols import TableName
from wholeprog.plan.algebra import Index, Sum


@dataclass(frozen=True, eq=False)
class ComputedSites:
    """Words to which the launcher adds the value of an expression.

    Attributes:
        axes: the index that runs along each of the sites' dimensions.
        window: only the sites at these offsets are in the table. The others' blocks are in another.
    """

    table: TableName
    sites: Sites
    size: int
    value: Sum
    axes: tuple[Index, ...]
    window: range


class Segment(NamedTuple):
    """One GPFIFO entry of a batch, on the first pass of every loop.

    Attributes:
        ordinals: the launches that it sends, if the batch is profiled.
        guard: the semaphore offset of the guard that turns those launches on or off, if there is one.
    """

    entry: int
    ordinals: tuple[range, ...] = ()
    guard: int | None = None


class FeedLoop(NamedTuple):
    """Entries that the launcher puts in the ring once for each pass.

    Attributes:
        entry_stride: what a pass adds to their GPFIFO indices, and `ordinal_stride` to their ordinals.
        repeats: those round it, on which its count may depend. `first` is its first ordinal.
        guard: the semaphore offset of the innermost guard over its passes. Once that is shut, none runs.
    """

    pass_index: Index
    entry_stride: int
    ordinal_stride: int
    first: int
    repeats: Repeats
    guard: int | None
    body: Feed

    def entry_shifts(self) -> range:
        """What is added to the body's GPFIFO indices, for each pass that has entries of its own."""
        return range(0, max(self.pass_index.count * self.entry_stride, 1), self.entry_stride or 1)


Feed: TypeAlias = tuple["Segment | FeedLoop", ...]


class BatchFeed(NamedTuple):
    """A batch's entries. `strides` has what a pass of each repeat round the batch adds to their indices."""

    steps: Feed
    strides: tuple[int, ...]


def steps_within(feed: Feed) -> Iterator[Segment | FeedLoop]:
    for step in feed:
        yield step
        if isinstance(step, FeedLoop):
            yield from steps_within(step.body)


def segments_of(feed: Feed, shift: int = 0) -> Iterator[Segment]:
    """Each entry once, in order, with its index in the GPFIFO table."""
    for step in feed:
        if isinstance(step, Segment):
            yield step._replace(entry=step.entry + shift)
        else:
            for entry_shift in step.entry_shifts():
                yield from segments_of(step.body, shift + entry_shift)


def most_entries(feed: Feed) -> int:
    return sum(
        1 if isinstance(step, Segment) else step.pass_index.count * most_entries(step.body) for step in feed
    )
