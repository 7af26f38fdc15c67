"""One launch, as the compute scheduler is told of it, in terms that no QMD version changes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum


class DependentAction(IntEnum):
    QMD_INCREMENT_PUT = 0
    QMD_SCHEDULE = 1
    QMD_INVALIDATE_COPY_SCHEDULE = 3
    QMD_DECREMENT_DEPENDENCE = 4


class ReleaseSize(IntEnum):
    SEMAPHORE_FOUR_WORDS = 0
    SEMAPHORE_ONE_WORD = 1
    SEMAPHORE_TWO_WORDS = 2


@dataclass(frozen=True)
class ConstantBank:
    address: int
    size: int


@dataclass(frozen=True)
class Descriptor:
    """What a QMD says of one launch. Addresses and sizes are in bytes, whatever unit a version stores.

    Attributes:
        grid: as the QMD holds it: in blocks, or in clusters if the launch has them.
        shared_bytes: with the reserved KiB, rounded up to 128.
        local_bytes: for each thread, at the top of the local window.
        prefetch_bytes: of code, from `program_address`. The QMD holds it rounded to whole units of 256.
        successor: the QMD that starts when this launch ends.
        cluster: the blocks along each side of a cluster, or None for a launch without clusters.
    """

    program_address: int
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    registers: int
    barriers: int
    shared_bytes: int
    local_bytes: int = 0
    prefetch_bytes: int = 0
    banks: Mapping[int, ConstantBank] = field(default_factory=dict)
    invalidate_instructions: bool = False
    successor: int | None = None
    cluster: tuple[int, int, int] | None = None
