"""Clusters: blocks that are resident together, and can reach each other's shared memory.

A launch without clusters is run as one whose clusters have one block.
"""

from __future__ import annotations

from collections.abc import Iterator

from wholeprog.simulator.engine.faults import Misuse
from wholeprog.simulator.engine.state import WARPS_AT, Block, LaunchState, Record, Stop, Warp, Worker
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import S32, S64, U32, U64, Value
from wholeprog.simulator.jit.native.structs import advance, fetch_add
from wholeprog.simulator.opcodes.emitter import blame, pair

RANK_SHIFT = 24  # a shared address has its block's rank in its top byte
BATCHES = 256  # into which a grid is cut for sharing out among cores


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


def warp_of(worker: Worker, block: Block, index: Value) -> Warp:
    return Warp(advance(block.pointer + WARPS_AT, index, worker.launch.warp_bytes))


def owner(worker: Worker, block: Block, address: Value) -> Block:
    """The block that a valid shared address names."""
    return peer(worker, block, (address & worker.launch.rank_bits) >> RANK_SHIFT)


def each_block(worker: Worker, block: Block) -> Iterator[Block]:
    """A loop over the cluster that this block is in."""
    for rank in ir.counting(worker.launch.cluster_blocks):
        yield peer(worker, block, rank)


def require_live(worker: Worker, block: Block, record: Record, lane: Value) -> None:
    with ir.when(block.live == 0, rare=True):
        refuse(worker, record, lane, Misuse.EXITED_BLOCK, block.rank)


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
            require_live(worker, peer(worker, warp.block, rank), record, lane)
            warp.peer_offset = _distance(worker, warp.block, rank)
        yield lanes
        warp.peer_offset = 0


def take_next(worker: Worker) -> tuple[Value, Value]:
    """Whether the worker has a cluster yet to start, and how many blocks start before it. It is used up."""
    launch, progress, size = worker.launch, worker.progress, worker.launch.cluster_blocks.to(U64)
    with ir.when((worker.own_next == worker.own_end) & (progress.next_block < launch.blocks)):
        batch = (launch.blocks // size // BATCHES + 1) * size
        worker.own_next = fetch_add(progress.address_of("next_block"), batch)
        worker.own_end = worker.own_next + batch
    first = worker.own_next
    found = first < ir.minimum(worker.own_end, progress.stop_block)
    worker.own_next = first + ir.select(found, size, 0)
    return found, first


def position_of(launch: LaunchState, order: Value) -> list[Value]:
    """Where in the grid lies the block before which `order` others start. Clusters start whole, x first."""
    size = launch.cluster_blocks.to(U64)
    cluster, rank, position = order // size, (order % size).to(U32), []
    for axis in range(2):
        side = launch.cluster[axis]
        count = (launch.grid[axis] // side).to(U64)
        position.append((cluster % count).to(U32) * side + rank % side)
        cluster, rank = cluster // count, rank // side
    return [*position, cluster.to(U32) * launch.cluster[2] + rank]
