"""The profiled form of any typed plan."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from typing import Any

from wholeprog.encoding.semaphores import SEMAPHORE_BYTES
from wholeprog.plan.plan import TypedPlan
from wholeprog.plan.submissions import (
    AppendBatches,
    NoBatches,
    OneBatch,
    Profiled,
    RepeatBatches,
    SubmissionSchedule,
)
from wholeprog.plan.trees import walk
from wholeprog.realize import protocol


def profiled(plan: TypedPlan) -> TypedPlan:
    """With a timestamp after every launch, in slots that follow the plan's own semaphores."""
    count = plan.launches.launch_count
    submissions = plan.submissions or protocol.in_order(plan.launches, profiled=True)
    changed = copy(plan)
    vars(changed)["submissions"] = Profiled(_semaphore_end(submissions, count), submissions)
    return changed


def _semaphore_end(schedule: SubmissionSchedule, launch_count: int) -> int:
    def of_repeat(node: RepeatBatches) -> int:
        return (
            node.count and _semaphore_end(node.body, launch_count) + (node.count - 1) * node.semaphore_stride
        )

    ends: dict[type, Callable[[Any], int]] = {
        NoBatches: lambda node: 0,
        OneBatch: lambda node: node.batch.semaphore_offset + SEMAPHORE_BYTES,
        RepeatBatches: of_repeat,
        Profiled: lambda node: max(
            _semaphore_end(node.body, launch_count), node.offset + launch_count * SEMAPHORE_BYTES
        ),
    }
    return max(walk(schedule, AppendBatches, ends), default=0)
