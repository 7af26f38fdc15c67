"""Occupancy: how many of a launch's blocks one SM holds at once, and what keeps it from holding more."""

from __future__ import annotations

from dataclasses import dataclass

from wholeprog.encoding import targets
from wholeprog.encoding.targets import WARP_SIZE, Target
from wholeprog.validation import checked_integer


@dataclass(frozen=True)
class Occupancy:
    """What one SM holds, if the grid has blocks enough. `blocks` is 0 for a launch that cannot run.

    Attributes:
        fraction: `warps` over the most that the SM can hold.
        limiters: each of "warps", "registers", "shared memory", "blocks" and "barriers" that has no room for
            another block.
    """

    blocks: int
    warps: int
    fraction: float
    limiters: tuple[str, ...]


def occupancy(
    target: str | Target, *, threads: int, registers: int, shared_bytes: int = 0, barriers: int = 1
) -> Occupancy:
    """For blocks of `threads` threads. `shared_bytes` is the kernel's static and dynamic shared memory."""
    target = targets.find_target(target)
    threads = checked_integer(threads, "the number of threads in a block", 1, targets.MAX_BLOCK_THREADS)
    registers = checked_integer(registers, "the register count", 0, targets.MAX_REGISTERS)
    shared_bytes = checked_integer(shared_bytes, "the shared size", 0)
    barriers = checked_integer(barriers, "the barrier count", 0, targets.MAX_BARRIERS)

    warps = targets.round_up(threads, WARP_SIZE) // WARP_SIZE
    limits = targets.residency_limits(
        target, threads, registers, targets.block_shared_bytes(shared_bytes), barriers
    )
    blocks = min(limits.values())
    limiters = tuple(name for name, limit in limits.items() if limit == blocks)
    return Occupancy(blocks, blocks * warps, blocks * warps / target.warps_per_sm, limiters)
