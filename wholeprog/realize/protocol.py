"""The words of a batch. Under the v1 protocol one of n launches is 628 + 24n bytes, or 628 + 48n profiled."""

from __future__ import annotations

from dataclasses import dataclass

from wholeprog.encoding import methods
from wholeprog.encoding.gpfifo import MAX_SEGMENT_BYTES
from wholeprog.encoding.semaphores import RELEASE_BYTES, RELEASE_OFFSETS, SEMAPHORE_BYTES
from wholeprog.encoding.targets import LOCAL_WINDOW, SHARED_WINDOW, Target, local_bytes_per_tpc
from wholeprog.plan.launches import LaunchSchedule
from wholeprog.plan.submissions import Batch, NoBatches, OneBatch, RepeatBatches, SubmissionSchedule

DISPATCHES = ("v1", "chained", "graph")
BATCH_OVERHEAD = 628
OPENING_BYTES = BATCH_OVERHEAD - 2 * RELEASE_BYTES
BATCH_ALIGNMENT = 256
STARTED, FINISHED = 1, 2
DEFAULT_BATCH_NAME = "main"

REFERENCE_COUNTERS = 64
_WORD = 4
_ANY_SM_COUNT = 0xFF

# Only this orders one launch after another. Its twin of the same size lets the two overlap.
WAIT = methods.INVALIDATE_SHADER_CACHES.send_fields(DATA=1, FLUSH_DATA=1, CONSTANT=1)
NO_WAIT = methods.INVALIDATE_SHADER_CACHES_NO_WFI.send_fields(GLOBAL_DATA=1, CONSTANT=1)

LAUNCHES_ON = methods.SET_GLOBAL_RENDER_ENABLE_A.send(0, 0, 1)

QMD_SHIFT = 8
_SCHEDULE = methods.SEND_SIGNALING_PCAS2_B.send_fields(
    PCAS_ACTION=methods.PcasAction.INVALIDATE_COPY_SCHEDULE
)


def launch(qmd_address: int) -> bytes:
    return methods.SEND_PCAS_A.send(qmd_address >> QMD_SHIFT) + _SCHEDULE + WAIT


LAUNCH_BYTES = len(launch(0))

# Offsets in one launch's record. A profiled launch's release follows its three methods.
QMD_OFFSET = _WORD
WAIT_OFFSET = LAUNCH_BYTES - len(WAIT)
SLOT_OFFSET = LAUNCH_BYTES + RELEASE_OFFSETS["address"]
ORDINAL_OFFSET = LAUNCH_BYTES + RELEASE_OFFSETS["payload"]


def after_patching(target: Target) -> bytes:
    """What NVK sends between a kernel that writes QMDs or methods and their use."""
    host_wait: methods.Method = getattr(methods, target.host_wait)
    return WAIT + methods.INVALIDATE_SKED_CACHES.send(0) + host_wait.send(0)


def record_bytes(profiled: bool) -> int:
    return LAUNCH_BYTES + profiled * RELEASE_BYTES


def most_launches(profiled: bool) -> int:
    """How many fit the one GPFIFO entry of a v1 batch."""
    return (MAX_SEGMENT_BYTES - BATCH_OVERHEAD) // record_bytes(profiled)


@dataclass(frozen=True)
class Initialisation:
    """What every batch starts with, so that each can run alone.

    Attributes:
        counters: the offset of the first reference counter's data word. Each depends on the SM count.
        local_memory: the offset of the upper word of the backing's address. The lower word follows.
    """

    words: bytes
    counters: int
    local_memory: int


def initialisation(
    target: Target, compute_class: int, spa_version: int, local_address: int, local_bytes: int
) -> Initialisation:
    """The order follows the CUDA driver's channel set-up, then its local-memory set-up."""
    opening = (
        methods.SET_OBJECT.send_fields(NVCLASS=compute_class)
        + methods.SET_SHADER_SHARED_MEMORY_WINDOW_A.send_address(SHARED_WINDOW)
        + methods.SET_SPA_VERSION.send(spa_version)
    )
    counters = b"".join(
        methods.SET_CWD_REF_COUNTER.send_fields(SELECT=select, VALUE=target.sm_count * target.warps_per_sm)
        for select in reversed(range(REFERENCE_COUNTERS))
    )
    local = (
        methods.SET_SHADER_LOCAL_MEMORY_A.send_address(local_address)
        + methods.SET_SHADER_LOCAL_MEMORY_NON_THROTTLED_B.send(local_bytes_per_tpc(target, local_bytes))
        + methods.SET_SHADER_LOCAL_MEMORY_NON_THROTTLED_C.send(_ANY_SM_COUNT)
        + methods.SET_SHADER_LOCAL_MEMORY_WINDOW_A.send_address(LOCAL_WINDOW)
    )
    return Initialisation(opening + counters + local, len(opening) + _WORD, len(opening + counters) + _WORD)


def in_order(launches: LaunchSchedule, dispatch: str = "v1", *, profiled: bool = False) -> SubmissionSchedule:
    """Every launch once, with semaphores from offset 0. The v1 protocol gives a batch only one entry."""
    launch_count = launches.launch_count
    most = most_launches(profiled) if dispatch == "v1" and not launches.controlled else launch_count
    full, rest = divmod(launch_count, most) if launch_count > most else (0, launch_count)
    schedule: SubmissionSchedule = NoBatches()
    if full:
        schedule += RepeatBatches(
            full, most, SEMAPHORE_BYTES, OneBatch(Batch(DEFAULT_BATCH_NAME, 0, [range(most)]))
        )
    if rest:
        schedule += OneBatch(
            Batch(DEFAULT_BATCH_NAME, full * SEMAPHORE_BYTES, [range(full * most, launch_count)])
        )
    return schedule
