"""A plan's submissions, outlined and held against its launches."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wholeprog.encoding.semaphores import SEMAPHORE_BYTES
from wholeprog.errors import PlanError
from wholeprog.image.sites import Dims, Offsets, distinct, spread
from wholeprog.image.symbols import BatchLoop, BatchSymbol
from wholeprog.plan.submissions import (
    AppendBatches,
    Batch,
    NoBatches,
    OneBatch,
    Profiled,
    RepeatBatches,
    SubmissionSchedule,
)
from wholeprog.plan.trees import walk
from wholeprog.realize import protocol
from wholeprog.realize.addresses import DATA_ADDRESS_LIMIT
from wholeprog.realize.outline import Loop, Outline, Stream

_NO_SUCCESSOR = -1
_UNSUBMITTED = -2


@dataclass(frozen=True, eq=False)
class PlacedBatch:
    """A batch on the first pass of its loop. `profile` is the semaphore offset of its timestamps, if any."""

    batch: Batch
    loop: Loop
    profile: int | None

    @cached_property
    def sweep(self) -> Dims:
        """The steps that its repeats take along the launches, whichever way each goes."""
        repeats = (each for each in self.loop.path() if each.source.reference_stride)
        return tuple((each.count, abs(each.source.reference_stride)) for each in repeats)

    @cached_property
    def least_shift(self) -> int:
        return sum((each.count - 1) * min(each.source.reference_stride, 0) for each in self.loop.path())

    @cached_property
    def distinct_shifts(self) -> Offsets:
        """What its passes add to the references."""
        return distinct(spread(self.sweep) + self.least_shift)

    def semaphores(self) -> Offsets:
        strides = tuple((each.count, each.source.semaphore_stride) for each in self.loop.path())
        return spread(strides) + self.batch.semaphore_offset


class Batches:
    """A plan's batches, with one leaf for each place in its submissions.

    Attributes:
        numbers: a stream of one byte a batch, whose offsets therefore count batches.
        passes: the count of a repeat that holds every batch, or 1.
    """

    def __init__(
        self, launch_count: int, submissions: SubmissionSchedule, *, unrolling: bool = False
    ) -> None:
        """With `unrolling`, a repeat that moves along the launches gets leaves for every pass."""
        self.launch_count, self._submissions, self._unrolling = launch_count, submissions, unrolling
        self.outline: Outline[PlacedBatch] = Outline()
        self.placed = self.outline.leaves
        self.semaphore_bytes = 0
        with self.outline.repeat(1) as root:
            self._outline(submissions, root, None, 0, 0)
        self.numbers = Stream(self.outline, 1)
        self.passes = root.items[0].count if len(root.items) == 1 and isinstance(root.items[0], Loop) else 1

    def unrolled(self) -> Batches:
        batches = Batches(self.launch_count, self._submissions, unrolling=True)
        batches.passes = self.passes
        return batches

    def _outline(
        self, schedule: SubmissionSchedule, loop: Loop, profile: int | None, shift: int, signal: int
    ) -> None:
        """Unrolled passes add `shift` to the references and `signal` to the semaphore offsets."""

        def one(node: OneBatch) -> None:
            batch = node.batch
            if shift or signal:
                moved = [range(each.start + shift, each.stop + shift) for each in batch.references]
                batch = Batch(batch.source, batch.semaphore_offset + signal, moved)
            self._place(batch, loop, profile)

        def repeated(node: RepeatBatches) -> None:
            if node.count == 1 or (self._unrolling and node.reference_stride):
                for number in range(node.count):
                    moved = shift + number * node.reference_stride, signal + number * node.semaphore_stride
                    self._outline(node.body, loop, profile, *moved)
            elif node.batch_count:
                with self.outline.repeat(node.count, node) as inner:
                    self._outline(node.body, inner, profile, shift, signal)

        handlers: dict[type, Callable[[Any], None]] = {
            NoBatches: lambda node: None,
            OneBatch: one,
            RepeatBatches: repeated,
            Profiled: lambda node: self._outline(node.body, loop, node.offset, shift, signal),
        }
        walk(schedule, AppendBatches, handlers)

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

        semaphore = batch.semaphore_offset
        semaphore += sum((each.count - 1) * each.source.semaphore_stride for each in loop.path())
        slot = 0 if profile is None else profile + last * SEMAPHORE_BYTES
        if max(semaphore, slot) >= DATA_ADDRESS_LIMIT:
            raise PlanError(f"{what} signals at offset {max(semaphore, slot):#x}, past every address")
        self.semaphore_bytes = max(self.semaphore_bytes, max(semaphore, slot) + SEMAPHORE_BYTES)
        self.placed.append(PlacedBatch(batch, loop, profile))

    def check_one_entry_each(self) -> None:
        for each in self.placed:
            if (count := each.batch.reference_count) > (
                most := protocol.most_launches(each.profile is not None)
            ):
                raise PlanError(
                    f"batch {each.batch.source!r} has {count} launches, and one GPFIFO entry holds {most}; "
                    'under dispatch="graph" a batch may have several'
                )

    def unsubmitted(self) -> Offsets:
        return np.flatnonzero(~self._covered(self.placed))

    def check_all_submitted(self) -> None:
        missing = self.unsubmitted()
        if len(missing):
            raise PlanError(
                f"no batch submits launch {missing[0]} ({len(missing)} of {self.launch_count} are left out); "
                "pass allow_unsubmitted=True if that is meant"
            )

    def check_profile_slots(self) -> None:
        profiles = sorted({each.profile for each in self.placed if each.profile is not None})
        if not profiles:
            return
        taken = distinct(np.concatenate([each.semaphores().reshape(-1) for each in self.placed]))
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
        firsts = [
            each.distinct_shifts + each.batch.references[0].start
            for each in self.placed
            if each.batch.references
        ]
        return distinct(np.concatenate([np.zeros(0, np.int64), *firsts]))

    def cuts(self) -> Offsets:
        """The ordinals at which some reference starts or ends, rising."""
        ends = [
            each.distinct_shifts + end
            for each in self.placed
            for part in each.batch.references
            for end in (part.start, part.stop)
        ]
        return distinct(np.concatenate([np.array([0, self.launch_count]), *ends]))

    def check_one_successor(self) -> None:
        """Refuse submissions that follow one launch with two others, where none counts as one."""
        if len(self.placed) == 1 and len(self.placed[0].batch.references) == 1 and not self.placed[0].sweep:
            return
        found = np.full(self.launch_count, _UNSUBMITTED, np.int64)
        for each in self.placed:
            if not each.batch.references:
                continue
            order = np.concatenate([np.arange(part.start, part.stop) for part in each.batch.references])
            # Passes may overlap, so they are taken in groups that never hold much more than the table does.
            shifts = each.distinct_shifts
            for group in np.array_split(shifts, min(len(shifts), 1 + len(shifts) * len(order) // len(found))):
                ordinals = group[:, None] + order
                wanted = np.roll(ordinals, -1, axis=1)
                wanted[:, -1] = _NO_SUCCESSOR
                before = found[ordinals]
                found[ordinals] = wanted
                other = np.where((before == _UNSUBMITTED) | (before == wanted), found[ordinals], before)
                if (clashes := other != wanted).any():
                    raise _two_successors(*(int(array[clashes][0]) for array in (ordinals, wanted, other)))

    def symbols(self) -> tuple[BatchSymbol, ...]:
        return tuple(
            BatchSymbol(
                each.batch.source,
                int(self.numbers.offsets[leaf]),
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
            loop.count, self.numbers.strides[loop], repeat.reference_stride, repeat.semaphore_stride
        )


def _two_successors(ordinal: int, *successors: int) -> PlanError:
    one, other = ("nothing" if each == _NO_SUCCESSOR else f"launch {each}" for each in successors)
    return PlanError(
        f'dispatch="chained" gives each QMD one successor, and the submissions follow launch {ordinal} '
        f'both with {one} and with {other}; use dispatch="v1" or "graph"'
    )
