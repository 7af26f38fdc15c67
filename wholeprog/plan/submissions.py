"""Submission schedules: which launches go into which pushbuffer batch, and where each batch signals."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from wholeprog.encoding.semaphores import SEMAPHORE_BYTES
from wholeprog.errors import PlanError
from wholeprog.plan.trees import checked_nesting, checked_parts
from wholeprog.validation import checked_identity, checked_integer


def checked_references(references: Iterable[range], what: str) -> tuple[range, ...]:
    """Ranges of consecutive ordinals, with empty ones dropped and neighbours joined."""
    joined: list[range] = []
    for reference in (references,) if isinstance(references, range) else references:
        if not isinstance(reference, range):
            raise PlanError(f"{what} refers to launches by range objects, not by {reference!r}")
        if reference and (reference.step != 1 or reference.start < 0):
            raise PlanError(f"{what} refers to {reference}; ordinals start at 0 and a range's step is 1")
        if reference and joined and joined[-1].stop == reference.start:
            joined[-1] = range(joined[-1].start, reference.stop)
        elif reference:
            joined.append(reference)
    return tuple(joined)


@dataclass(frozen=True, init=False)
class Batch:
    """One pushbuffer segment. It writes 1 at its semaphore offset when it starts, and 2 when it ends."""

    source: str
    semaphore_offset: int
    references: tuple[range, ...]

    def __init__(self, source: str, semaphore_offset: int, references: Iterable[range]) -> None:
        what = f"batch {checked_identity(source, 'a batch')!r}"
        offset = checked_integer(
            semaphore_offset, f"the semaphore offset of {what}", 0, multiple=SEMAPHORE_BYTES
        )
        vars(self).update(
            source=source, semaphore_offset=offset, references=checked_references(references, what)
        )

    @property
    def reference_count(self) -> int:
        return sum(reference.stop - reference.start for reference in self.references)


class SubmissionSchedule:
    """Counts come from the structure; nothing is expanded to find them."""

    batch_count: int = 0
    reference_count: int = 0
    nesting: int = 0

    def __add__(self, other: SubmissionSchedule) -> SubmissionSchedule:
        return AppendBatches(self, other) if isinstance(other, SubmissionSchedule) else NotImplemented

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.batch_count} batches>"

    def _wrap(self, body: SubmissionSchedule, times: int) -> None:
        checked_parts([body], SubmissionSchedule, type(self).__name__)
        vars(self).update(
            body=body,
            batch_count=times * body.batch_count,
            reference_count=times * body.reference_count,
            nesting=checked_nesting(body.nesting + 1),
        )


@dataclass(frozen=True, repr=False)
class NoBatches(SubmissionSchedule):
    """Nothing is submitted."""


@dataclass(frozen=True, eq=False, repr=False, init=False)
class OneBatch(SubmissionSchedule):
    batch: Batch

    def __init__(self, batch: Batch) -> None:
        checked_parts([batch], Batch, "OneBatch")
        vars(self).update(batch=batch, batch_count=1, reference_count=batch.reference_count)


@dataclass(frozen=True, eq=False, repr=False, init=False)
class AppendBatches(SubmissionSchedule):
    """Left, then right, then any more."""

    parts: tuple[SubmissionSchedule, ...]

    def __init__(self, *parts: SubmissionSchedule) -> None:
        vars(self).update(
            parts=checked_parts(parts, SubmissionSchedule, "AppendBatches"),
            batch_count=sum(part.batch_count for part in parts),
            reference_count=sum(part.reference_count for part in parts),
            nesting=max((part.nesting for part in parts), default=0),
        )


@dataclass(frozen=True, eq=False, repr=False, init=False)
class RepeatBatches(SubmissionSchedule):
    """Pass i adds i * `reference_stride` to every ordinal and i * `semaphore_stride` to every batch's
    semaphore offset. With a reference stride of 0 the same QMDs are submitted again."""

    count: int
    reference_stride: int
    semaphore_stride: int
    body: SubmissionSchedule

    def __init__(
        self, count: int, reference_stride: int, semaphore_stride: int, body: SubmissionSchedule
    ) -> None:
        vars(self).update(
            count=checked_integer(count, "a repeated submission's count", 0),
            reference_stride=checked_integer(reference_stride, "a reference stride"),
            semaphore_stride=checked_integer(
                semaphore_stride, "a semaphore stride", 0, multiple=SEMAPHORE_BYTES
            ),
        )
        self._wrap(body, self.count)


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Profiled(SubmissionSchedule):
    """Follows each launch with a release that waits for it and writes its ordinal and a timestamp, at
    `offset` + 16 * ordinal. That serialises launches, so a profile's total is not the production time."""

    offset: int
    body: SubmissionSchedule

    def __init__(self, offset: int, body: SubmissionSchedule) -> None:
        vars(self).update(offset=checked_integer(offset, "a profile's offset", 0, multiple=SEMAPHORE_BYTES))
        self._wrap(body, 1)
