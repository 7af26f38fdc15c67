"""What orders one access before another. docs/executor.md explains the rules.

Time is a counter that ticks whenever threads make their past known to others. Inside a block, a `Clock` says
for each thread up to what time its accesses are ordered before those of the clock's owner. Between blocks, an
access is ordered if its block has published it, and the later thread has since heard from a flag.
"""

from __future__ import annotations

from enum import IntEnum

from wholeprog.encoding.targets import MAX_BARRIERS, WARP_SIZE
from wholeprog.simulator.checks import findings, locks, shadow
from wholeprog.simulator.checks.findings import RawFinding
from wholeprog.simulator.checks.shadow import Guard, ShadowEntry, ShadowSlot
from wholeprog.simulator.engine.state import LIBRARY_SCRATCH, Block, Warp, Worker
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import BOOL, POINTER, U32, U64, WORDS, Value
from wholeprog.simulator.jit.native.structs import Array, Embedded, Field, Struct, advance, fill

FLAG_CLOCKS = 64  # a block's flags and locks share so many; a collision can only hide a race
PUBLISHERS = 1 << 15  # likewise the warps of a grid
WRITTEN, IN_FLIGHT = 1, 2  # the state of a shared or local byte; 0 is never written
ANY_LANE = WARP_SIZE  # for `order_of`: only what holds for every lane of the warp


class Ordering(IntEnum):
    """How well an earlier access is ordered before a later one. The two in between are from other blocks."""

    NO = 0
    POLLED = 1  # a volatile or relaxed load has seen the flag, and no fence has followed
    CLAIMED = 2  # an atomic has seen it, and no fence has followed
    YES = 3


class Clock(Struct):
    """What some threads know of the past.

    Attributes:
        horizons: for each `Ordering`, the time of the last write to a flag that has been seen that well.
        rows: a mask of the warps whose `times` count. All others' are zero.
    """

    horizons = Field(U32.vector(len(Ordering)))
    rows = Field(U32)
    times = Array(WORDS, WARP_SIZE)  # by warp and lane

    def clear(self) -> None:
        self.horizons, self.rows = 0, 0

    def row(self, index: Value) -> Value:
        return ir.select((self.rows >> index) & 1 != 0, self.times[index], 0)

    def raise_row(self, index: Value, times: Value) -> None:
        self.times[index] = ir.maximum(self.row(index), times)
        self.rows |= 1 << index

    def time_of(self, thread: Value) -> Value:
        counts = (self.rows >> (thread // WARP_SIZE)) & 1 != 0
        return ir.select(counts, ir.Elements(self.times.pointer, U32)[thread], 0)

    def hear(self, time: Value, up_to: Value | int) -> None:
        levels = ir.constant_vector(U32, range(len(Ordering)))
        self.horizons = ir.maximum(self.horizons, ir.select(levels <= up_to, time, 0))


@ir.routine(None, Clock, Clock)
def join(clock: Clock, other: Clock) -> None:
    clock.horizons = ir.maximum(clock.horizons, other.horizons)
    for index in ir.each_lane(other.rows):
        clock.raise_row(index, other.times[index])


class WarpChecks(Struct):
    """What the checks know of one warp.

    Attributes:
        synced, fenced: when each lane last synchronised with other lanes, and when it last passed a fence.
        all_synced: the least of `synced`.
        knowers: the lanes that know `acquired`. All lanes know `known`.
        holders: the lanes that hold a lock, and `guards` each one's `Guard`.
        doubted: lanes whose racing read is reported, as `doubt`, only if they go on to store something.
        gathered: the lanes that are waiting for the rest of the warp at a barrier, the one at `barrier_pc`.
    """

    synced = Field(WORDS)
    fenced = Field(WORDS)
    guards = Field(WORDS)
    all_synced = Field(U32)
    knowers = Field(U32)
    holders = Field(U32)
    doubted = Field(U32)
    gathered = Field(U32)
    barrier_pc = Field(U32)
    known = Embedded(Clock)
    acquired = Embedded(Clock)
    doubt = Embedded(RawFinding)


class BlockChecks(Struct):
    """What the checks know of one block. Shared memory's shadow follows, and then each byte's state.

    Attributes:
        floor: all that the block did up to this time is ordered before all that it does now.
        invalidated: when it last dropped the lines of its L1 cache.
        barrier_pc: 1 more than the PC at which a warp waits for the whole block, or 0.
        cluster_opened: when its cluster's barrier last opened.
    """

    floor = Field(U32)
    invalidated = Field(U32)
    barrier_pc = Field(U32)
    cluster_opened = Field(U32)
    flags_in_use = Field(U64)
    exited = Embedded(Clock)
    barriers = Embedded(Clock, MAX_BARRIERS)
    flags = Embedded(Clock, FLAG_CLOCKS)
    warps = Embedded(WarpChecks, WARP_SIZE)


class Published(Struct):
    """For each lane of a warp, the times up to which other blocks may come after its accesses."""

    reads = Field(WORDS)
    writes = Field(WORDS)
    fenced_at = Field(WORDS)  # when `writes` last grew
    earlier_writes = Field(WORDS)  # what it was until then


def checks_bytes(shared_size: int, local_bytes: int) -> int:
    """The room that the checks need in a block's slot."""
    return BlockChecks.size + shadow.shadow_bytes(shared_size) + shadow.plane_bytes(shared_size + local_bytes)


def checks_of(worker: Worker, block: Block) -> BlockChecks:
    return BlockChecks(block.pointer + worker.launch.checks_at)


def own_checks(worker: Worker, warp: Warp) -> WarpChecks:
    return checks_of(worker, warp.block).warps[warp.index]


def shared_writer(worker: Worker, block: Block, offset: Value) -> ShadowSlot:
    return shadow.writer_in(checks_of(worker, block)[1].pointer, worker.launch.shared_size, offset)


def byte_states(worker: Worker, block: Block) -> Value:
    """A byte for each of the block's shared memory, and then for each of its local memory."""
    return checks_of(worker, block)[1].pointer + shadow.shadow_bytes(worker.launch.shared_size.to(U64))


def tick(worker: Worker) -> None:
    worker.checker.now += 1


def published_by(worker: Worker, block: Value, index: Value) -> Published:
    return Published(worker.checker.published)[(block * worker.launch.warps + index) % PUBLISHERS]


# What the scheduler calls.


@ir.routine(None, Worker, Block)
def start_block(worker: Worker, block: Block) -> None:
    launch, checks = worker.launch, checks_of(worker, block)
    checks.floor = checks.invalidated = checks.barrier_pc = checks.cluster_opened = 0
    checks.flags_in_use = 0
    checks.exited.clear()
    for number in ir.counting(launch.barrier_count):
        checks.barriers[number].clear()
    for index in ir.counting(launch.warps):
        own = checks.warps[index]
        fill(own.pointer, 0, WarpChecks.host.known.offset)
        own.known.clear()
    writers = shared_writer(worker, block, ir.constant(U64, 0))
    for tags in (writers, writers.reader):
        fill(tags.pointer, 0, launch.shared_size)
    states = byte_states(worker, block)
    fill(states, 0, launch.shared_size.to(U64) + launch.warps.to(U64) * launch.local_bytes)
    with ir.when(launch.reserved_at + LIBRARY_SCRATCH <= launch.shared_size):
        fill(states + launch.reserved_at, WRITTEN, LIBRARY_SCRATCH)


@ir.routine(None, Worker, Warp)
def retire(worker: Worker, warp: Warp) -> None:
    _give_everything(worker, warp, checks_of(worker, warp.block).exited)
    with ir.when((warp.block.live == 0) & (findings.log_of(worker).count != 0), rare=True):
        findings.ask_for_pause(worker)


@ir.routine(None, Worker, Warp, U32)
def arrive(worker: Worker, warp: Warp, barrier: Value) -> None:
    _give_everything(worker, warp, checks_of(worker, warp.block).barriers[barrier])
    own_checks(worker, warp).gathered = 0


def _give_everything(worker: Worker, warp: Warp, clock: Clock) -> None:
    """The whole warp has come together, and the clock learns all that its lanes have done and know."""
    own = own_checks(worker, warp)
    clock.raise_row(warp.index, ir.per_lane(worker.checker.now))
    synchronise(worker, warp, ir.constant(U32, ir.ALL_LANES))
    join(clock, own.known)
    locks.unlock(worker)


@ir.routine(None, Worker, Block, U32, U32, BOOL)
def open_barrier(worker: Worker, block: Block, barrier: Value, waiting: Value, whole: Value) -> None:
    checks = checks_of(worker, block)
    clock = checks.barriers[barrier]
    with ir.when(whole):
        join(clock, checks.exited)
        checks.barrier_pc = 0
    # If every warp is here, the floor says all that the rows would.
    everyone = ir.select(whole, waiting == block.live, ir.popcount(waiting) == worker.launch.warps)
    with ir.when(everyone):
        checks.floor, clock.rows, checks.exited.rows = worker.checker.now, 0, 0
        tick(worker)
    for index in ir.each_lane(waiting):
        known = checks.warps[index].known
        known.rows = ir.select(everyone, 0, known.rows)
        join(known, clock)
    clock.clear()


@ir.routine(None, Worker, Warp)
def arrive_in_cluster(worker: Worker, warp: Warp) -> None:
    """The warp has arrived at its cluster's barrier."""
    everyone = ir.constant(U32, ir.ALL_LANES)
    publish(worker, warp, everyone, ir.TRUE)
    synchronise(worker, warp, everyone)


@ir.routine(None, Worker, Block)
def open_cluster_barrier(worker: Worker, first: Block) -> None:
    """Every live warp of the cluster whose first block this is has arrived. Exited ones count as well."""
    for rank in ir.counting(worker.launch.cluster_blocks):
        block = Block(advance(first.pointer, rank, worker.launch.slot_bytes))
        checks = checks_of(worker, block)
        for index in ir.each_lane(checks.exited.rows):
            _publish_row(worker, block, index, checks.exited.times[index], ir.TRUE)
        checks.cluster_opened = worker.checker.now
    tick(worker)


@ir.routine(None, Worker, Warp)
def leave_cluster_barrier(worker: Worker, warp: Warp) -> None:
    """The warp has waited for the phase that opened last."""
    own_checks(worker, warp).known.hear(checks_of(worker, warp.block).cluster_opened, Ordering.YES)


# What lanes do.


@ir.routine(None, Worker, Warp, U32)
def synchronise(worker: Worker, warp: Warp, lanes: Value) -> None:
    """These lanes have come together. That is also a fence within the block."""
    own, now = own_checks(worker, warp), worker.checker.now
    own.synced = synced = ir.select(ir.lanes_in(lanes), now, own.synced)
    own.all_synced = ir.reduce("umin", synced)
    with ir.when(own.knowers & lanes != 0, rare=True):
        _add_knowers(warp, own, lanes)
    guard_lanes(own, lanes, Guard.BLOCK)
    tick(worker)


def guard_lanes(own: WarpChecks, lanes: Value, guard: Value | int) -> None:
    """Those of the lanes that hold a lock have passed a fence."""
    with ir.when(own.holders & lanes != 0, rare=True):
        own.guards = ir.select(ir.lanes_in(own.holders & lanes), ir.maximum(own.guards, guard), own.guards)


def _add_knowers(warp: Warp, own: WarpChecks, lanes: Value) -> None:
    own.knowers |= lanes
    with ir.when(warp.live & ~own.knowers == 0):
        join(own.known, own.acquired)
        own.knowers = 0


def flag_clock(checks: BlockChecks, number: Value) -> Clock:
    bit = ir.constant(U64, 1) << number
    with ir.when(checks.flags_in_use & bit == 0):
        checks.flags[number].clear()
        checks.flags_in_use |= bit
    return checks.flags[number]


@ir.routine(None, Worker, Warp, U32, U64, U32, U32)
def acquire(worker: Worker, warp: Warp, lanes: Value, flags: Value, heard: Value, how: Value) -> None:
    """The lanes have read the flags in this mask, one of which was last written at the time `heard`."""
    own, checks = own_checks(worker, warp), checks_of(worker, warp.block)
    with ir.when(own.knowers == 0):
        own.acquired.clear()
    for number in ir.each_lane(flags & checks.flags_in_use):
        join(own.acquired, checks.flags[number])
    own.acquired.hear(heard, how)
    _add_knowers(warp, own, lanes)


def _own_past(own: WarpChecks, lanes: Value, until: Value) -> Value:
    """What lanes can vouch for in their warp: their own past, and others' until both last synchronised."""
    mine, synced = ir.lanes_in(lanes), own.synced
    return ir.select(mine, until, ir.minimum(synced, ir.reduce("umax", ir.select(mine, synced, 0))))


@ir.routine(None, Worker, Warp, U32, U64, BOOL)
def release(worker: Worker, warp: Warp, lanes: Value, flags: Value, needs_fence: Value) -> None:
    """The lanes write the flags in this mask. The caller ticks."""
    own, checks = own_checks(worker, warp), checks_of(worker, warp.block)
    until = ir.select(needs_fence, ir.maximum(own.fenced, own.synced), worker.checker.now)
    past = _own_past(own, lanes, until)
    for number in ir.each_lane(flags):
        flag = flag_clock(checks, number)
        flag.raise_row(warp.index, past)
        join(flag, own.known)
        with ir.when(own.knowers & lanes != 0):
            join(flag, own.acquired)


@ir.routine(None, Worker, Warp, U32, BOOL)
def publish(worker: Worker, warp: Warp, lanes: Value, writes: Value) -> None:
    """Let other blocks follow the reads that the lanes know of, and perhaps the writes. The caller ticks."""
    own, floor = own_checks(worker, warp), checks_of(worker, warp.block).floor
    past = _own_past(own, lanes, worker.checker.now)
    for index in ir.counting(worker.launch.warps):
        times = ir.maximum(
            own.known.row(index), ir.select(own.knowers & lanes != 0, own.acquired.row(index), 0)
        )
        times = ir.maximum(ir.maximum(times, floor), ir.select(index == warp.index, past, 0))
        _publish_row(worker, warp.block, index, times, writes)


def _publish_row(worker: Worker, block: Block, index: Value, times: Value, writes: Value) -> None:
    published = published_by(worker, block.number.to(U32), index)
    published.reads = ir.maximum(published.reads, times)
    with ir.when(writes):
        grows = times > published.writes
        published.earlier_writes = ir.select(grows, published.writes, published.earlier_writes)
        published.fenced_at = ir.select(grows, worker.checker.now, published.fenced_at)
        published.writes = ir.maximum(published.writes, times)


def in_finished_launch(worker: Worker, earlier: ShadowEntry) -> Value:
    """Whether a wait, or a chain of dependent QMDs, puts the entry's launch before this one."""
    chained = earlier.serial - worker.chain_start < worker.serial - worker.chain_start
    return (earlier.serial < worker.ordered_before) | chained


@ir.routine(U32, Worker, Warp, U32, POINTER, U64, BOOL)
def order_of(worker: Worker, warp: Warp, lane: Value, pointer: Value, stride: Value, wrote: Value) -> Value:
    """How well the access in a slot is `Ordering` before what a lane does now."""
    earlier = ShadowSlot(pointer, stride).load()
    with ir.when(earlier.serial != worker.serial):
        ir.give(ir.select(in_finished_launch(worker, earlier), Ordering.YES, Ordering.NO))
    own, time = own_checks(worker, warp), earlier.time
    index, other_lane = earlier.thread // WARP_SIZE, earlier.thread % WARP_SIZE
    knows = (own.knowers.to(U64) >> lane) & 1 != 0
    here = earlier.block == warp.block.number.to(U32)
    with ir.when(here):
        until = ir.maximum(checks_of(worker, warp.block).floor, own.known.time_of(earlier.thread))
        until = ir.maximum(until, ir.select(knows, own.acquired.time_of(earlier.thread), 0))
        synced = ir.Elements(own.address_of("synced"), U32)
        both = ir.select(lane == ANY_LANE, own.all_synced, ir.minimum(synced[lane], synced[other_lane]))
        with ir.when((time <= until) | ((index == warp.index) & ((other_lane == lane) | (time <= both)))):
            ir.give(Ordering.YES)

    published = published_by(worker, earlier.block, index)
    reads, writes, fenced_at, earlier_writes = (
        ir.Elements(published.address_of(name), U32)[other_lane]
        for name in ("reads", "writes", "fenced_at", "earlier_writes")
    )
    # A read needs no fence to be over, and within a block neither does a strong write.
    needs_fence = wrote & ~(here & (earlier.tag & shadow.STRONG != 0))
    since = ir.select(needs_fence & (time > earlier_writes), fenced_at, time)
    horizons = ir.maximum(own.known.horizons, ir.select(knows, own.acquired.horizons, 0))
    level = ir.Variable(Ordering.NO)
    with ir.when(time <= ir.select(needs_fence, writes, reads)):
        for each in (Ordering.POLLED, Ordering.CLAIMED, Ordering.YES):
            level.set(ir.select(since <= horizons[each], each, level))
    # Only a read of what another block wrote can be served from a stale cache.
    return ir.select((level != Ordering.NO) & (here | ~wrote), Ordering.YES, level)
