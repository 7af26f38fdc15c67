"""Submissions: which launches are sent together, under what name, and how often."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from wholeprog.encoding.semaphores import SEMAPHORE_BYTES
from wholeprog.plan.submissions import (
    AppendBatches,
    Batch,
    OneBatch,
    Profiled,
    RepeatBatches,
    SubmissionSchedule,
)
from wholeprog.plan.trees import checked_nesting, walk
from wholeprog.validation import checked_integer


@dataclass(frozen=True, eq=False, repr=False)
class Submissions:
    """Batches in order. `a + b` is one after the other. Every batch gets a semaphore of its own."""

    batch_count: int
    nesting: int

    def __add__(self, other: Submissions) -> Submissions:
        if not isinstance(other, Submissions):
            return NotImplemented
        return _Joined(self.batch_count + other.batch_count, max(self.nesting, other.nesting), (self, other))

    def __radd__(self, other: int) -> Submissions:
        return self if isinstance(other, int) and other == 0 else NotImplemented  # so that sum() works

    def repeat(self, count: int, reference_stride: int = 0) -> Submissions:
        """Pass i adds i * `reference_stride` to every ordinal. With 0, the same launches run again."""
        count = checked_integer(count, "a repeated submission's count", 0)
        stride = checked_integer(reference_stride, "a reference stride")
        return _Repeated(count * self.batch_count, checked_nesting(self.nesting + 1), self, count, stride)

    def profiled(self) -> Submissions:
        """With a timestamp after every launch. That serialises them."""
        return _Profiled(self.batch_count, checked_nesting(self.nesting + 1), self)

    def __repr__(self) -> str:
        return f"<submissions of {self.batch_count} batches>"


@dataclass(frozen=True, eq=False, repr=False)
class _Single(Submissions):
    batch: Batch


@dataclass(frozen=True, eq=False, repr=False)
class _Joined(Submissions):
    parts: tuple[Submissions, ...]


@dataclass(frozen=True, eq=False, repr=False)
class _Repeated(Submissions):
    body: Submissions
    count: int
    stride: int


@dataclass(frozen=True, eq=False, repr=False)
class _Profiled(Submissions):
    body: Submissions


def batch(name: str, *ranges: range) -> Submissions:
    """One batch of the launches with these ordinals, in this order."""
    return _Single(1, 0, Batch(name, 0, ranges))


def with_semaphores(submissions: Submissions, offset: int, profile: int) -> SubmissionSchedule:
    """The typed schedule: batches signal in turn from `offset`, and timestamps go from `profile`."""

    def typed(part: SubmissionSchedule) -> SubmissionSchedule:
        nonlocal offset
        offset += part.batch_count * SEMAPHORE_BYTES
        return part

    def repeated(node: _Repeated) -> SubmissionSchedule:
        body = with_semaphores(node.body, offset, profile)
        return typed(RepeatBatches(node.count, node.stride, body.batch_count * SEMAPHORE_BYTES, body))

    handlers: dict[type, Callable[[Any], SubmissionSchedule]] = {
        _Single: lambda node: typed(OneBatch(Batch(node.batch.source, offset, node.batch.references))),
        _Repeated: repeated,
        _Profiled: lambda node: typed(Profiled(profile, with_semaphores(node.body, offset, profile))),
    }
    return AppendBatches(*walk(submissions, _Joined, handlers))
