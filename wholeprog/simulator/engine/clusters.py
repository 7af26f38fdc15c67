"""Clusters: blocks that are resident together, and can reach each other's shared memory.

A launch without clusters is run as one whose clusters have one block.
"""

from __future__ import annotations

from collections.abc import Iterator

from wholeprog.simulator.engine.faults import Misuse
from wholeprog.simulator.engine.state import Block, Record, Stop, Warp, Worker
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import S32, S64, U64, Value
from wholeprog.simulator.opcodes.emitter import blame, pair

RANK_SHIFT = 24  # a shared address has its block's rank in its top byte


def refuse(worker: Worker, record: Record, lane: Value, misuse: Misuse, value: Value | int = 0) -> None:
    """Return from the routine with a fault."""
    worker.fault.misuse = misuse
    blame(worker, record.pc, lane, value)
    ir.give(Stop.MISUSE)


def _distance(worker: Worker, block: Block, rank: Value) -> Value:
    return (rank - block.rank).bitcast(S32).to(S64) * worker.launch.slot_bytes.bitcast(S64)


def peer(worker: Worker, block: Block, rank: Value) -> Block:
    """The block of this rank in the same cluster."""
    return Block(block.pointer + _distance(worker, block, rank).bitcast(U64))


def by_block(warp: Warp, worker: Worker, record: Record, mask: Value, addresses: Value) -> Iterator[Value]:
    """A loop over the blocks that lanes' shared addresses name, which gives the lanes of each.

    Inside it, the warp's shared accesses go to that block.
    """
    launch, left = worker.launch, ir.Variable(mask)
    ranks = ir.per_lane((addresses & launch.rank_bits) >> RANK_SHIFT)
    with ir.forever() as blocks:
        blocks.leave_if(left == 0)
        lane = ir.trailing_zeros(left)
        rank = ranks[lane]
        lanes = left & ir.mask_of(ranks == rank)
        left.set(left & ~lanes)
        with ir.when(rank != warp.block.rank, rare=True):
            with ir.when(rank >= launch.cluster_blocks):
                refuse(worker, record, lane, Misuse.NO_SUCH_BLOCK, pair(launch.cluster_blocks, rank))
            with ir.when(peer(worker, warp.block, rank).live == 0):
                refuse(worker, record, lane, Misuse.EXITED_BLOCK, rank)
            warp.peer_offset = _distance(worker, warp.block, rank)
        yield lanes
        warp.peer_offset = 0
