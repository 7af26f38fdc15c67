"""Bank conflicts in shared memory.

Shared memory has 32 banks, each one word wide, and serves one word of each bank in a pass. Lanes that want
the same word share it. A warp's access is served in phases of 128 bytes: all lanes together if each moves a
word or less, half-warps for 8 bytes and quarter-warps for 16. Every further pass that a phase needs is one
conflict.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import cache

from wholeprog.encoding.targets import WARP_SIZE
from wholeprog.simulator.engine.state import Worker
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import S64, U8, U32, U64, WORDS, Value
from wholeprog.simulator.jit.native.structs import fill
from wholeprog.simulator.opcodes.emitter import Unit

PASS_BYTES = 128
CONFLICT_CYCLES = Unit.SHARED.cycles  # a further pass costs what the first does
_MOST_PHASES = 4


def charge(worker: Worker, conflicts: Value) -> None:
    worker.bank_conflicts += conflicts.to(U64)
    worker.fuel -= (conflicts * CONFLICT_CYCLES).to(S64)


def conflicts_of(addresses: Sequence[int], size: int) -> int:
    """For a whole warp whose addresses are known while code is written."""
    unit = max(size, U32.size)
    lanes = PASS_BYTES // unit
    phases = (addresses[first : first + lanes] for first in range(0, WARP_SIZE, lanes))
    wanted = ({address // unit for address in phase} for phase in phases)
    return sum(max(Counter(each % lanes for each in units).values()) - 1 for units in wanted)


@cache
def charge_conflicts(size: int) -> ir.Routine:
    """`conflicts_of` at run time, for the lanes of a mask. It charges the worker for them."""
    unit = max(size, U32.size)
    lanes = PASS_BYTES // unit

    @ir.routine(None, Worker, U32, WORDS, name=f"banks.{unit}")
    def write(worker: Worker, mask: Value, addresses: Value) -> None:
        # Each phase has banks of its own here, so that one sweep serves all phases.
        phases = ir.LANE_IDS // lanes
        banks = addresses // unit % lanes + phases * lanes
        busy = ir.reduce("or", ir.select(ir.lanes_in(mask), 1 << banks, 0))
        # Lanes that all lie within one pass's bytes cannot conflict either.
        first = ir.reduce("umin", ir.select(ir.lanes_in(mask), addresses, -1)) & -unit
        close = ir.mask_of(addresses - first >= PASS_BYTES) & mask == 0
        with ir.when(close | (ir.popcount(busy) == ir.popcount(mask))):
            ir.give()
        wanted = addresses // unit * _MOST_PHASES + phases
        listed = ir.Elements(ir.scratch(WORDS.size), U32)
        ir.store(listed.pointer, wanted)
        queues = ir.Elements(ir.scratch(WARP_SIZE), U8)
        fill(queues.pointer, 0, WARP_SIZE)
        left = ir.Variable(mask)
        with ir.forever() as words:
            words.leave_if(left == 0)
            word = listed[ir.trailing_zeros(left)]
            left.set(left & ~ir.mask_of(wanted == word))
            queues[word // _MOST_PHASES % lanes + word % _MOST_PHASES * lanes] += 1
        longest = ir.Elements(queues.pointer, U8.vector(lanes))
        passes = (ir.maximum(ir.reduce("umax", longest[phase]), 1) for phase in range(WARP_SIZE // lanes))
        charge(worker, sum((each.to(U32) - 1 for each in passes), ir.constant(U32, 0)))

    return write
