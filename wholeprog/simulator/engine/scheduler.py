"""Runs a launch's blocks and warps, natively. Python is entered for a time slice, never for a warp.

One block, or one cluster, is resident at first, and runs to its end while its data is in the cache. Only when
blocks keep yielding, as those that wait for other blocks do, are more made resident, up to the number that
the GPU would hold. Turns are counted in modelled cycles, so the order is the same in both tiers and in every
run.
"""

from __future__ import annotations

from wholeprog.encoding.sass.operands import TRUE_PREDICATE
from wholeprog.encoding.targets import MAX_BARRIERS, WARP_SIZE
from wholeprog.simulator.checks import clocks
from wholeprog.simulator.engine import clusters, divergence
from wholeprog.simulator.engine.clusters import warp_of
from wholeprog.simulator.engine.state import (
    RECENT_MAPPINGS,
    UNIFORM_PREDICATES,
    WARP_TURN,
    Block,
    LaunchState,
    Progress,
    Reduction,
    Stop,
    Warp,
    Watch,
    Worker,
)
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import BOOL, POINTER, U32, U64, Value
from wholeprog.simulator.jit.native.functions import call_through
from wholeprog.simulator.jit.native.structs import advance, copy, fill
from wholeprog.simulator.opcodes.access import pass_on
from wholeprog.simulator.opcodes.emitter import Unit, blame
from wholeprog.simulator.opcodes.instructions import cluster_barrier, transfers

FIRST_SLICE = 1 << 17  # cycles, after which a launch is worth waking other cores for
YIELDS_A_TURN = 64  # of a block, while none of its warps exits
JUNK = 0xFF  # in shared memory at first: a NaN or -1, so that a kernel which counts on zeros fails here too


def _checking(worker: Worker) -> Value:
    return worker.standing_watch & Watch.CHECK != 0


def _lowest(count: Value) -> Value:
    """A mask of 1 to 32 bits."""
    return ir.ALL_LANES >> WARP_SIZE - count


@ir.routine(U32, Worker, LaunchState, POINTER, U32, U32, U32, U32)
def begin(worker: Worker, template: LaunchState, bank0: Value, bank0_size: Value, *grid: Value) -> Value:
    """Take up a launch that differs from its template in these, and run its first slice."""
    launch, blocks = worker.launch, ir.constant(U64, 1)
    copy(launch.pointer, template.pointer, LaunchState.size)
    launch.banks[0], launch.bank_sizes[0] = bank0, bank0_size
    for axis, extent in enumerate(grid):
        launch.grid[axis] = extent
        blocks = blocks * extent.to(U64)
    launch.blocks = blocks
    worker.progress = Progress(worker.own_progress.pointer)
    worker.progress.next_block, worker.progress.stop_block = 0, blocks
    _reset(worker)
    return run(worker)


@ir.routine(None, Worker, Worker)
def assist(worker: Worker, leader: Worker) -> None:
    """Join in another worker's launch."""
    copy(worker.launch.pointer, leader.launch.pointer, LaunchState.size)
    worker.progress = leader.progress
    _reset(worker)


def _reset(worker: Worker) -> None:
    fill(worker.pointer, 0, Worker.host.standing_watch.offset)
    worker.slots_open, worker.pause_at = worker.launch.cluster_blocks, FIRST_SLICE
    for slot in ir.counting(worker.slots_open):
        _block_in(worker, slot).live = 0
    _block_in(worker, ir.constant(U32, 0)).number = -2  # no block follows on from the last launch's


def _block_in(worker: Worker, slot: Value) -> Block:
    """The first cluster's slots are kept from launch to launch, and the others are made when needed."""
    slots = ir.select(slot < worker.launch.cluster_blocks, worker.first_slot, worker.more_slots)
    return Block(advance(slots, slot, worker.launch.slot_bytes))


@ir.routine(U32, Worker)
def run(worker: Worker) -> None:
    """Run until the worker's blocks are finished, it must pause, or something needs Python."""
    for place in range(RECENT_MAPPINGS):
        worker.recent[place].length = 0
    with ir.forever() as rounds:
        slot = worker.current_slot
        with ir.when(slot == worker.slots_open):
            worker.current_slot = 0
            with ir.when(worker.round_finished == 0):
                _make_room(worker)
            worker.round_finished = 0
            rounds.again()
        block = _block_in(worker, slot)
        with ir.when(block.live == 0), ir.when(_starts_cluster(worker, slot)):
            start_cluster(worker, slot)
        with ir.when(block.live == 0):
            with ir.when((worker.resident == 0) & _starts_cluster(worker, slot)):
                ir.give(Stop.FINISHED)
            worker.current_slot = slot + 1
            rounds.again()
        status = run_block(worker, block)
        with ir.when(status > Stop.FINISHED):
            ir.give(status)
        with ir.when(status == Stop.FINISHED):
            worker.resident -= 1
            worker.round_finished = 1
        worker.current_slot, worker.turn_yields, worker.turn_started = slot + 1, 0, worker.spent


def _starts_cluster(worker: Worker, slot: Value) -> Value:
    starts = ir.Variable(ir.TRUE)
    with ir.when(slot != 0):  # which spares most launches a division
        starts.set(slot % worker.launch.cluster_blocks == 0)
    return starts.get()


def _make_room(worker: Worker) -> None:
    launch = worker.launch
    blocks_left = (worker.own_next < worker.own_end) | (worker.progress.next_block < launch.blocks)
    grows = blocks_left & (worker.slots_open < launch.most_resident)
    worker.starved = (~grows).to(U32)
    with ir.when(grows):
        with ir.when(worker.more_slots == 0):
            worker.current_slot = worker.slots_open
            ir.give(Stop.NEEDS_ROOM)
        worker.current_slot = worker.slots_open
        worker.slots_open = ir.minimum(2 * worker.slots_open, launch.most_resident)


@ir.routine(None, Worker, U32)
def start_cluster(worker: Worker, first_slot: Value) -> None:
    """Put the next cluster in the slots from this one on, if they are all free and a cluster is left."""
    size = worker.launch.cluster_blocks
    for rank in ir.counting(size):
        with ir.when(_block_in(worker, first_slot + rank).live != 0):
            ir.give()
    found, first = clusters.take_next(worker)
    with ir.when(found):
        worker.resident += size
        for rank in ir.counting(size):
            block = _block_in(worker, first_slot + rank)
            block.slot, block.rank = first_slot + rank, rank
            order = first + rank.to(U64)
            # Dividing takes as long as a short warp does, and the next block is usually one further along x.
            follows = (order == block.number + 1) & (block.position[0] + 1 < worker.launch.grid[0])
            follows &= (size == 1) & (first_slot == 0)
            with ir.when(follows):
                block.position[0] += 1
                block.number = order
            with ir.when(~follows):
                _place_block(worker.launch, block, clusters.position_of(worker.launch, order))
            _start_block(worker, block)


def _place_block(launch: LaunchState, block: Block, position: list[Value]) -> None:
    for axis, each in enumerate(position):
        block.position[axis] = each
    x, y, z = (each.to(U64) for each in position)
    block.number = (z * launch.grid[1].to(U64) + y) * launch.grid[0].to(U64) + x


def _start_block(worker: Worker, block: Block) -> None:
    launch = worker.launch
    block.live = block.runnable = _lowest(launch.warps)
    block.next_warp = block.barriers_in_use = block.at_cluster_barrier = block.cluster_arrivals = 0
    block.bulk_copies = transfers.queue_of(worker, block).vain_tests = 0
    block.shared = block.pointer + launch.shared_at
    with ir.when(launch.shared_limit > launch.shared_base):
        fill(block.shared + launch.shared_base, JUNK, launch.shared_limit - launch.shared_base)
    predicates = [ir.ALL_LANES * (index == TRUE_PREDICATE) for index in range(UNIFORM_PREDICATES)]
    for index in ir.counting(launch.warps):
        warp = warp_of(worker, block, index)
        fill(warp.pointer, 0, Warp.host.index.offset)
        warp.index, warp.block = index, block
        warp.live = warp.group = _lowest(ir.minimum(launch.threads - index * WARP_SIZE, WARP_SIZE))
        ir.store(warp.predicates.pointer, ir.constant_vector(U32, 2 * predicates))
    with ir.when(_checking(worker), rare=True):
        clocks.start_block(worker, block)
        worker.pause_at -= ir.minimum(worker.pause_at, launch.slot_bytes >> 12)  # clearing takes host time


@ir.routine(U32, Worker, Block)
def run_block(worker: Worker, block: Block) -> None:
    """One turn of a block, in which its warps take turns. YIELD says that it is not finished."""
    with ir.forever():
        runnable = block.runnable
        with ir.when(runnable == 0):
            _end_turn(worker, block)
        with ir.when(worker.spent >= worker.pause_at, rare=True):
            ir.give(Stop.PAUSED)
        later = runnable & (ir.ALL_LANES << block.next_warp)
        index = ir.trailing_zeros(ir.select(later != 0, later, runnable))
        worker.fault.warp = warp = warp_of(worker, block, index)
        worker.fuel, worker.watch = WARP_TURN, worker.standing_watch
        status = _run_warp(worker, block, warp)
        worker.spent += (WARP_TURN - worker.fuel).bitcast(U64)
        with ir.when(status > Stop.FINISHED, rare=True):
            ir.give(status)
        block.next_warp = (index + 1) % WARP_SIZE
        with ir.when(status != Stop.REGROUP):
            worker.turn_yields += (status != Stop.OUT_OF_FUEL).to(U32)
            worker.spent += ir.select(status == Stop.SPINNING, Unit.SLEEP.cycles, 0).to(U64)
            too_long = worker.spent - worker.turn_started > worker.launch.longest_turn
            with ir.when((worker.turn_yields >= YIELDS_A_TURN) | too_long):
                ir.give(Stop.YIELD)


def _end_turn(worker: Worker, block: Block) -> None:
    """None of the block's warps can run."""
    with ir.when(block.live == 0):
        with ir.when(block.bulk_copies != 0, rare=True):
            pass_on(transfers.land_all(worker, block))
        ir.give(Stop.FINISHED)
    with ir.when(block.at_cluster_barrier != 0):
        for each in clusters.each_block(worker, block):
            with ir.when(each.runnable != 0):
                ir.give(Stop.YIELD)
    worker.fault.warp = warp_of(worker, block, ir.trailing_zeros(block.live))
    ir.give(Stop.DEADLOCK)


def _run_warp(worker: Worker, block: Block, warp: Warp) -> Value:
    """One turn of a warp. REGROUP says that it has exited or waits."""
    status = ir.Variable(0)
    with ir.forever() as groups:
        with ir.when(warp.pc >= worker.launch.record_count, rare=True):
            status.set(Stop.UNDECODED)
            groups.leave()
        record = worker.launch.records[warp.pc]
        status.set(call_through(record.handler, [warp.pointer, worker.pointer, record.pointer, warp.group]))
        with ir.when(status == Stop.REGROUP):
            with ir.when(warp.live == 0):
                _retire(worker, block, warp)
                groups.leave()
            with ir.when((warp.at_barrier == warp.live) & (warp.barrier < MAX_BARRIERS)):
                warp.ready, warp.at_barrier = warp.live, 0
                status.set(Stop.ARRIVED)
            divergence.regroup(warp)
            with ir.when(warp.group == 0, rare=True):
                block.runnable &= ~(1 << warp.index)
                groups.leave()
            with ir.when(status == Stop.REGROUP):
                with ir.when(worker.fuel > 0):
                    groups.again()
                status.set(Stop.OUT_OF_FUEL)
        with ir.when(status == Stop.ARRIVED):
            status.set(_arrive(worker, block, warp))
            groups.leave()
        with ir.when((status < Stop.FINISHED) & (warp.group != warp.live)):
            rotate(warp, status == Stop.YIELD)
        groups.leave()
    return status.get()


@ir.routine(None, Warp, BOOL)
def rotate(warp: Warp, yielded: Value) -> None:
    """Let other lanes of the warp run."""
    group = warp.group
    with ir.when(yielded):
        warp.yielded |= group
        warp.yields += 1
    divergence.park(warp, group, warp.pc)
    divergence.regroup(warp, passed_over=group)


def _retire(worker: Worker, block: Block, warp: Warp) -> None:
    block.live &= ~(1 << warp.index)
    block.runnable &= block.live
    worker.last_exit, worker.turn_yields = worker.spent, 0
    with ir.when(_checking(worker), rare=True):
        clocks.retire(worker, warp)
    with ir.when((worker.launch.rank_bits | block.cluster_arrivals) != 0, rare=True):
        cluster_barrier.open_if_full(worker, block)
    for number in ir.each_lane(block.barriers_in_use):
        _open_if_full(worker, block, number)


def _arrive(worker: Worker, block: Block, warp: Warp) -> Value:
    """Every live lane of the warp has reached its barrier, and is set to go on after it."""
    number, whole = warp.barrier, warp.barrier_threads == 0
    threads = ir.select(whole, worker.launch.warps * WARP_SIZE, warp.barrier_threads)
    barrier, status = block.barriers[number], ir.Variable(Stop.REGROUP)
    with ir.when(block.barriers_in_use >> number & 1 == 0):
        fill(barrier.pointer, 0, barrier.size)
        barrier.expected = threads
        block.barriers_in_use |= 1 << number
    with ir.when(barrier.expected != threads, rare=True):
        counts = barrier.expected.to(U64) << 32 | threads.to(U64)
        blame(worker, warp.pc - 1, ir.trailing_zeros(warp.group), counts)
        status.set(Stop.BARRIER_MISMATCH)
    waiting = warp.barrier_blocks << warp.index
    barrier.arrived += WARP_SIZE
    barrier.whole |= whole.to(U32)
    barrier.waiting |= waiting
    block.runnable &= ~waiting
    with ir.when(warp.barrier_reduction != Reduction.NONE, rare=True):
        barrier.reducing |= waiting
        barrier.voters += ir.popcount(warp.live)
        barrier.votes += ir.popcount(warp.barrier_votes & warp.live)
    with ir.when(_checking(worker), rare=True):
        clocks.arrive(worker, warp, number)
    _open_if_full(worker, block, number)
    return status.get()


def _open_if_full(worker: Worker, block: Block, number: Value) -> None:
    """A barrier with no thread count does not wait for warps that have exited."""
    barrier = block.barriers[number]
    whole = barrier.whole != 0
    with ir.when(barrier.arrived >= ir.select(whole, ir.popcount(block.live) * WARP_SIZE, barrier.expected)):
        block.barriers_in_use &= ~(1 << number)
        block.runnable |= barrier.waiting
        with ir.when(_checking(worker), rare=True):
            clocks.open_barrier(worker, block, number, barrier.waiting, whole)
        for index in ir.each_lane(barrier.reducing):
            warp, votes = warp_of(worker, block, index), barrier.votes
            truth = ir.select(warp.barrier_reduction == Reduction.AND, votes == barrier.voters, votes != 0)
            warp.barrier_result = ir.select(warp.barrier_reduction == Reduction.POPC, votes, truth.to(U32))
