"""A plan's submissions, outlined and held against its launches."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from wholeprog.encoding.semaphores import SEMAPHORE_BYTES
from wholeprog.encoding.targets import round_up
from wholeprog.errors import PlanError
from wholeprog.image.sites import Offsets, spread
from wholeprog.image.symbols import BatchLoop, BatchSymbol
from wholeprog.plan.plan import TypedPlan
from wholeprog.plan.submissions import (
    AppendBatches,
    Batch,
    OneBatch,
    Profiled,
    RepeatBatches,
    SubmissionSchedule,
)
from wholeprog.plan.trees import flattened
from wholeprog.realize import protocol
from wholeprog.realize.addresses import DATA_ADDRESS_LIMIT
from wholeprog.realize.outline import Loop, Outline, Stream

NO_SUCCESSOR = -1
_UNSUBMITTED = -2


@dataclass(frozen=True, eq=False)
class PlacedBatch:
    """A batch on the first pass of its loop.

    Attributes:
        sent: the ordinals that the pushbuffer names: all of its references, or the head of their chain.
    """

    batch: Batch
    loop: Loop
    profile: int | None
    sent: tuple[range, ...]

    @property
    def record_bytes(self) -> int:
        return protocol.record_bytes(self.profile is not None)

    @property
    def size(self) -> int:
        return protocol.BATCH_OVERHEAD + self.record_bytes * sum(map(len, self.sent))

    @cached_property
    def ordinal_shifts(self) -> Offsets:
        """What each pass adds to the references, with an axis for each repeat."""
        return spread(tuple((each.count, each.source.reference_stride) for each in self.loop.path()))

    @cached_property
    def distinct_shifts(self) -> Offsets:
        return np.unique(self.ordinal_shifts)

    def semaphores(self) -> Offsets:
        strides = tuple((each.count, each.source.semaphore_stride) for each in self.loop.path())
        return spread(strides) + self.batch.semaphore_offset


class Batches:
    """Attributes:
    segments: the pushbuffer, with its last batch still padded.
    entries: a stream of one byte a batch, whose offsets are therefore GPFIFO indices.
    """

    def __init__(self, plan: TypedPlan, submissions: SubmissionSchedule, chained: bool) -> None:
        self.launch_count = plan.launches.launch_count
        self.chained = chained
        self.outline: Outline[PlacedBatch] = Outline()
        self.placed = self.outline.leaves
        self.semaphore_bytes = 0
        with self.outline.repeat(1) as root:
            self._outline(submissions, root, None)
        padded = [round_up(each.size, protocol.BATCH_ALIGNMENT) for each in self.placed]
        self.segments = Stream(self.outline, np.array(padded, np.int64))
        self.entries = Stream(self.outline, 1)
        self.size = self.segments.size - (padded[-1] - self.placed[-1].size if padded else 0)

    def _outline(self, schedule: SubmissionSchedule, loop: Loop, profile: int | None) -> None:
        for node in flattened(schedule, AppendBatches):
            if isinstance(node, OneBatch):
                self._place(node.batch, loop, profile)
            elif isinstance(node, Profiled):
                self._outline(node.body, loop, node.offset)
            elif isinstance(node, RepeatBatches) and node.count == 1:
                self._outline(node.body, loop, profile)
            elif isinstance(node, RepeatBatches) and node.batch_count:
                with self.outline.repeat(node.count, node) as inner:
                    self._outline(node.body, inner, profile)

    def _place(self, batch: Batch, loop: Loop, profile: int | None) -> None:
        what = f"batch {batch.source!r}"
        reaches = [(each.count - 1) * each.source.reference_stride for each in loop.path()]
        last = 0
        for reference in batch.references:
            first = reference.start + sum(reach for reach in reaches if reach < 0)
            last = max(last, reference.stop - 1 + sum(reach for reach in reaches if reach > 0))
            if first < 0 or last >= self.launch_count:
                raise PlanError(
                    f"{what} refers to launch {first if first < 0 else last}, "
                    f"and the plan has {self.launch_count} launches"
                )
        if self.chained and profile is not None:
            raise PlanError(f'{what} is profiled, and dispatch="chained" leaves no place for timestamps')
        if not self.chained and batch.reference_count > (most := protocol.most_launches(profile is not None)):
            raise PlanError(f"{what} has {batch.reference_count} launches, and one GPFIFO entry holds {most}")

        semaphore = batch.semaphore_offset
        semaphore += sum((each.count - 1) * each.source.semaphore_stride for each in loop.path())
        slot = 0 if profile is None else profile + last * SEMAPHORE_BYTES
        if max(semaphore, slot) >= DATA_ADDRESS_LIMIT:
            raise PlanError(f"{what} signals at offset {max(semaphore, slot):#x}, past every address")
        self.semaphore_bytes = max(self.semaphore_bytes, max(semaphore, slot) + SEMAPHORE_BYTES)
        sent = (
            tuple(reference[:1] for reference in batch.references[:1]) if self.chained else batch.references
        )
        self.placed.append(PlacedBatch(batch, loop, profile, sent))

    def check_all_submitted(self) -> None:
        missing = np.flatnonzero(~self._covered(self.placed))
        if len(missing):
            raise PlanError(
                f"no batch submits launch {missing[0]} ({len(missing)} of {self.launch_count} are left out); "
                "pass allow_unsubmitted=True if that is meant"
            )

    def check_profile_slots(self) -> None:
        profiles = sorted({each.profile for each in self.placed if each.profile is not None})
        if not profiles:
            return
        taken = np.unique(np.concatenate([each.semaphores().reshape(-1) for each in self.placed]))
        for profile in profiles:
            ordinals = np.flatnonzero(
                self._covered([each for each in self.placed if each.profile == profile])
            )
            slots = profile + SEMAPHORE_BYTES * ordinals
            if (clashes := np.isin(slots, taken)).any():
                raise PlanError(
                    f"the profile slot of launch {ordinals[clashes][0]}, at semaphore offset "
                    f"{slots[clashes][0]:#x}, overlaps a batch's semaphore or another profile's slot"
                )
            taken = np.concatenate([taken, slots])

    def _covered(self, batches: list[PlacedBatch]) -> NDArray[np.bool_]:
        edges = np.zeros(self.launch_count + 1, np.int64)
        for each in batches:
            for reference in each.batch.references:
                edges[each.distinct_shifts + reference.start] += 1
                edges[each.distinct_shifts + reference.stop] -= 1
        return np.cumsum(edges[:-1]) > 0

    def first_ordinals(self) -> Offsets:
        """The launches that open a batch, rising."""
        firsts = [each.distinct_shifts + each.sent[0].start for each in self.placed if each.sent]
        return np.unique(np.concatenate([np.zeros(0, np.int64), *firsts]))

    def successors(self) -> Offsets:
        """For each ordinal, the launch that follows it in a chain, or NO_SUCCESSOR."""
        found = np.full(self.launch_count, _UNSUBMITTED, np.int64)
        for each in self.placed:
            if not each.sent:
                continue
            order = np.concatenate([np.arange(part.start, part.stop) for part in each.batch.references])
            # Passes may overlap, so they are taken in groups that never hold much more than the table does.
            shifts = each.distinct_shifts
            for group in np.array_split(shifts, min(len(shifts), 1 + len(shifts) * len(order) // len(found))):
                ordinals = group[:, None] + order
                wanted = np.roll(ordinals, -1, axis=1)
                wanted[:, -1] = NO_SUCCESSOR
                before = found[ordinals]
                found[ordinals] = wanted
                other = np.where((before == _UNSUBMITTED) | (before == wanted), found[ordinals], before)
                if (clashes := other != wanted).any():
                    raise _two_successors(*(int(array[clashes][0]) for array in (ordinals, wanted, other)))
        return np.maximum(found, NO_SUCCESSOR)

    def symbols(self) -> tuple[BatchSymbol, ...]:
        return tuple(
            BatchSymbol(
                each.batch.source,
                int(self.entries.offsets[leaf]),
                each.batch.semaphore_offset,
                each.batch.references,
                each.profile,
                tuple(self._batch_loop(loop) for loop in each.loop.path()),
            )
            for leaf, each in enumerate(self.placed)
        )

    def _batch_loop(self, loop: Loop) -> BatchLoop:
        repeat: RepeatBatches = loop.source
        return BatchLoop(
            loop.count, self.entries.strides[loop], repeat.reference_stride, repeat.semaphore_stride
        )

    @property
    def passes(self) -> int:
        """The count of a repeat that holds every batch, or 1."""
        items = self.outline.root.items
        return items[0].count if len(items) == 1 and isinstance(items[0], Loop) else 1


def _two_successors(ordinal: int, *successors: int) -> PlanError:
    one, other = ("nothing" if each == NO_SUCCESSOR else f"launch {each}" for each in successors)
    return PlanError(
        f'dispatch="chained" gives each QMD one successor, and the submissions follow launch {ordinal} '
        f'both with {one} and with {other}; use dispatch="v1"'
    )
