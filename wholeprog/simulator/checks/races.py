"""`check=True`: races, and reads of memory that was never written. docs/executor.md has the rules.

Each word has a shadow cell with its last write and one read. Time is a counter that ticks whenever a warp
releases its past to others. Within a block each warp has a vector clock: for every warp, the time up to which
that warp's accesses are ordered before its own. Between blocks an access is ordered if its block has since
published it, and the later warp has made a strong read since. Between the lanes of a warp it is ordered if
both lanes have synchronised since.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cache

from wholeprog.encoding.targets import MAX_BARRIERS, WARP_SIZE
from wholeprog.simulator.engine.state import (
    LIBRARY_SCRATCH,
    Access,
    Block,
    Cell,
    Fault,
    Order,
    Record,
    Space,
    Stop,
    Touch,
    Warp,
    Watch,
    Worker,
)
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.handlers import tally_and_interpret
from wholeprog.simulator.jit.ir import BOOL, POINTER, U8, U32, U64, WORDS, Value
from wholeprog.simulator.jit.native.structs import Array, Embedded, Field, Struct, advance, copy, fill
from wholeprog.simulator.opcodes.addressing import mapping_at, resolve
from wholeprog.simulator.opcodes.emitter import HANDLER_PARAMETERS, blame, describe_access

# `Access.launch` is the serial number, an `Agreement`, the word's bytes that were touched, and a strong flag.
BYTES_SHIFT, AGREEMENT_SHIFT, SERIAL_SHIFT = 1, 5, 7
SERIALS = 1 << 32 - SERIAL_SHIFT
# `Access.place` is the PC, then the thread.
THREAD_BITS = 10
FLAG_CLOCKS = 64  # a block's flags and locks share so many; a collision can only hide a race
PUBLISHERS = 1 << 20  # likewise the warps of a grid
PUBLISHED_BYTES = 2 * U32.size * (PUBLISHERS + WARP_SIZE)
_WRITTEN, _IN_FLIGHT = 1, 2  # a shared or local byte's flag; 0 is never written


class Agreement(IntEnum):
    """Who else has stored the value of a word's last write, and so may read it back."""

    NOBODY = 0
    LANES = 1  # of the same warp
    WARPS = 2
    INITIAL = 3  # in a reader's place: the plain write that atomics have since built on


class Clock(Struct):
    """`horizon` is the time of the last strong global read that this clock has heard of."""

    warps = Field(WORDS)
    horizon = Field(U32)

    def join(self, other: Clock) -> None:
        self.warps = ir.maximum(self.warps, other.warps)
        self.horizon = ir.maximum(self.horizon, other.horizon)


class BlockChecks(Struct):
    """`cells` has shared memory's cells, and then a flag for each shared and each local byte."""

    warps = Embedded(Clock, WARP_SIZE)
    barriers = Embedded(Clock, MAX_BARRIERS)
    flags = Embedded(Clock, FLAG_CLOCKS)
    exited = Embedded(Clock)
    lanes_synced = Array(WORDS, WARP_SIZE)  # when each last did, by warp
    cells = Array(WORDS, 0)


def checks_bytes(shared_size: int, local_bytes: int) -> int:
    return BlockChecks.size + shared_size * (Cell.size // 4 + 1) + local_bytes


def _checks(worker: Worker, block: Block) -> BlockChecks:
    return BlockChecks(block.pointer + worker.launch.checks_at)


def _written_flags(worker: Worker, block: Block) -> Value:
    return advance(_checks(worker, block).cells.pointer, worker.launch.shared_size, Cell.size // 4)


def _release(worker: Worker, warp: Warp) -> Clock:
    """The warp's clock, made to cover all that it has done."""
    clock, checker = _checks(worker, warp.block).warps[warp.index], worker.checker
    ir.Elements(clock.pointer, U32)[warp.index] = checker.now
    checker.now += 1
    return clock


def _published(worker: Worker, block: Value, *, writes: Value) -> ir.Elements:
    """For each warp of a block, the time up to which other blocks may come after its writes, or reads."""
    first = block * worker.launch.warps % PUBLISHERS
    table = worker.checker.published + ir.select(writes, PUBLISHED_BYTES // 2, 0)
    return ir.Elements(advance(table, first, U32.size), U32)


def _publish(worker: Worker, warp: Warp, clock: Clock, *, writes: Value) -> None:
    times = _published(worker, warp.block.number.to(U32), writes=writes).pointer
    ir.store(times, ir.maximum(ir.load(times, WORDS), clock.warps))


@ir.routine(None, Worker, Block)
def start_block(worker: Worker, block: Block) -> None:
    fill(_checks(worker, block).pointer, 0, worker.launch.slot_bytes - worker.launch.checks_at)
    with ir.when(worker.launch.reserved_at + LIBRARY_SCRATCH <= worker.launch.shared_size):
        fill(_written_flags(worker, block) + worker.launch.reserved_at, _WRITTEN, LIBRARY_SCRATCH)


@ir.routine(None, Worker, Warp)
def retire(worker: Worker, warp: Warp) -> None:
    _checks(worker, warp.block).exited.join(_release(worker, warp))


@ir.routine(None, Worker, Warp, U32)
def arrive(worker: Worker, warp: Warp, barrier: Value) -> None:
    _checks(worker, warp.block).barriers[barrier].join(_release(worker, warp))


@ir.routine(None, Worker, Block, U32, U32, BOOL)
def open_barrier(worker: Worker, block: Block, barrier: Value, waiting: Value, whole: Value) -> None:
    checks = _checks(worker, block)
    clock = checks.barriers[barrier]
    with ir.when(whole):
        clock.join(checks.exited)
    for index in ir.each_lane(waiting):
        checks.warps[index].join(clock)
    fill(clock.pointer, 0, Clock.size)


@ir.routine(None, Worker, Warp)
def fence(worker: Worker, warp: Warp) -> None:
    """A MEMBAR that reaches other blocks."""
    clock = _release(worker, warp)
    for writes in (ir.FALSE, ir.TRUE):
        _publish(worker, warp, clock, writes=writes)


@ir.routine(None, Worker, Warp)
def arrive_in_cluster(worker: Worker, warp: Warp) -> None:
    """The warp has arrived at its cluster's barrier."""
    fence(worker, warp)


@ir.routine(None, Worker, Block)
def open_cluster_barrier(worker: Worker, first: Block) -> None:
    """Every live warp of the cluster whose first block this is has arrived."""


@ir.routine(None, Worker, Warp)
def leave_cluster_barrier(worker: Worker, warp: Warp) -> None:
    """The warp has waited for the phase that opened last."""
    _checks(worker, warp.block).warps[warp.index].horizon = worker.checker.now - 1


@ir.routine(U32, *HANDLER_PARAMETERS)
def syncing(warp: Warp, worker: Worker, record: Record, group: Value) -> None:
    """Stands in place of `tallying` at the PCs of `ordering.lane_syncs`."""
    with ir.when(worker.watch & Watch.CHECK != 0):
        synced = _checks(worker, warp.block).lanes_synced
        lanes = ir.lanes_in(group | ~warp.live)
        synced[warp.index] = ir.select(lanes, worker.checker.now, synced[warp.index])
        worker.checker.now += 1
    tally_and_interpret(warp, worker, record, group)


def _synced(worker: Worker, warp: Warp) -> ir.Elements:
    return ir.Elements(_checks(worker, warp.block).lanes_synced.at(warp.index), U32)


def _thread_of(access: Access) -> Value:
    return access.place & (1 << THREAD_BITS) - 1


@ir.routine(BOOL, Worker, Warp, U32, Access, BOOL)
def is_ordered(worker: Worker, warp: Warp, lane: Value, earlier: Access, writes: Value) -> Value:
    serial = earlier.launch >> SERIAL_SHIFT
    with ir.when(serial != worker.serial):
        chained = (serial >= worker.chain_start) & (serial < worker.serial)
        ir.give((serial < worker.ordered_before) | chained)
    clock = _checks(worker, warp.block).warps[warp.index]
    index, other_lane = _thread_of(earlier) // WARP_SIZE, _thread_of(earlier) % WARP_SIZE
    with ir.when(earlier.block == warp.block.number.to(U32)):
        with ir.when(index != warp.index):
            ir.give(earlier.time <= ir.Elements(clock.pointer, U32)[index])
        synced = _synced(worker, warp)
        ir.give((other_lane == lane) | (earlier.time <= ir.minimum(synced[lane], synced[other_lane])))
    return (earlier.time <= clock.horizon) & (
        earlier.time <= _published(worker, earlier.block, writes=writes)[index]
    )


@cache
def check(space: Space, touch: Touch) -> ir.Routine:
    """Takes a pointer to the lanes' U64 addresses, the bytes of each, and the registers of the data.

    The last may be null, and is for an atomic whose result is discarded.
    Addresses that will fault are passed over.
    """

    @ir.routine(U32, *HANDLER_PARAMETERS, POINTER, U32, POINTER, name=f"check.{space.name}.{touch.name}")
    def write(
        warp: Warp, worker: Worker, record: Record, mask: Value, addresses: Value, size: Value, data: Value
    ) -> int:
        for access in _Request(warp, worker, record, space, touch, mask, addresses, size).lanes():
            if space != Space.GLOBAL:
                access.check_written()
            if space != Space.LOCAL:
                access.check_races(data)
        return Stop.CONTINUE

    return write


@ir.routine(U32, *HANDLER_PARAMETERS, WORDS, U32)
def start_copy(warp: Warp, worker: Worker, record: Record, mask: Value, shared: Value, size: Value) -> int:
    """A GPU may write at any time from now to the wait. Reads must be over, and none may begin."""
    addresses = ir.scratch(WARP_SIZE * U64.size)
    ir.store(addresses, shared.to(U64))
    for access in _Request(warp, worker, record, Space.SHARED, Touch.STORE, mask, addresses, size).lanes():
        for part in ir.counting(size // U32.size):
            access.check_reader(access.cells[part])
        fill(access.flags, _IN_FLIGHT, size)
    return Stop.CONTINUE


@dataclass(frozen=True)
class _Request:
    """A warp's access. `addresses` points to a U64 for each lane."""

    warp: Warp
    worker: Worker
    record: Record
    space: Space
    touch: Touch
    mask: Value
    addresses: Value
    size: Value

    def lanes(self) -> Iterator[_LaneAccess]:
        size = self.size.to(U64)
        for lane in ir.each_lane(self.mask):
            address = ir.Elements(self.addresses, U64)[lane]
            exists, pointer = resolve(self.worker, self.warp, self.space, address, size)
            with ir.when(exists & (address & size - 1 == 0)):
                yield _LaneAccess(self, lane, address, pointer)


class _LaneAccess:
    """Writes the checks of one lane's access. They come before any lane's load or store."""

    def __init__(self, request: _Request, lane: Value, address: Value, pointer: Value) -> None:
        self.request, self.lane, self.address, self.pointer = request, lane, address, pointer
        self.warp, self.worker, self.record = request.warp, request.worker, request.record
        self.space, self.touch, self.size = request.space, request.touch, request.size
        atomic = self.touch == Touch.ATOMIC
        self.order = ir.constant(U32, Order.STRONG) if atomic else self.record.order.to(U32)
        self.checks = _checks(self.worker, self.warp.block)
        self.word_bytes = ir.minimum(self.size, U32.size)
        self.words = (self.size + 3) // U32.size
        self.touched = ((1 << self.word_bytes) - 1 << address.to(U32) % U32.size) << BYTES_SHIFT
        self.strong = (self.order == Order.STRONG).to(U32)

    @property
    def cells(self) -> Cell:
        if self.space == Space.SHARED:
            return Cell(self.checks.cells.pointer)[self.address // U32.size]
        mapping = mapping_at(self.worker, self.address)
        return Cell(mapping.shadow)[(self.address - mapping.start) // U32.size]

    @property
    def flags(self) -> Value:
        offset = _as_number(self.pointer) - _as_number(self.warp.block.shared)
        flags = _written_flags(self.worker, self.warp.block) + offset
        return flags + self.lane * U32.size if self.space == Space.LOCAL else flags

    def check_written(self) -> None:
        """Compilers widen loads over padding, so of a wide load only the words that it computes with count.

        Any load is wrong if none of its bytes was written.
        """
        flags, spacing = self.flags, WORDS.size if self.space == Space.LOCAL else U32.size
        seen, unwritten = ir.Variable(0), ir.Variable(0)  # the flags together, and a mask of words
        for part in ir.counting(self.words):
            # The flags of a whole word are read at once, and those of the other bytes masked out.
            word = ir.Elements(flags + part * spacing + -(self.address % U32.size), U32)
            own = (ir.ALL_LANES >> 32 - 8 * self.word_bytes) << 8 * (self.address.to(U32) % U32.size)
            seen.set(seen | word[0] & own)
            unwritten.set(unwritten | (word[0] & own & _in_each_byte(_WRITTEN) == 0).to(U32) << part)
            if self.touch != Touch.LOAD:
                word[0] = word[0] & ~own | _in_each_byte(_WRITTEN) & own
        if self.touch == Touch.STORE:
            return
        wrong = (seen & _in_each_byte(_WRITTEN) == 0) | (unwritten & self.record.computed_words.to(U32) != 0)
        with ir.when(wrong & self.worker.suspect.warp.is_null, rare=True):
            in_flight, excused = seen & _in_each_byte(_IN_FLIGHT) != 0, ir.Variable(ir.FALSE)
            if self.space == Space.SHARED:
                with ir.when((self.record.looks_ahead != 0) & (self.address.to(U32) != 0)):
                    excused.set(ir.Elements(flags, U8)[-1] == _WRITTEN)
            with ir.when(~excused):
                self._describe()
                self.worker.fault.in_flight = in_flight.to(U32)
                copy(self.worker.suspect.pointer, self.worker.fault.pointer, Fault.size)

    def check_races(self, data: Value) -> None:
        flag = self.checks.flags[((self.address >> 3) * 0x9E37_79B1).to(U32) // ((1 << 32) // FLAG_CLOCKS)]
        cells = self.cells
        if self.touch == Touch.ATOMIC:
            # What it reads cannot order it after the word's first value: it might have come earlier.
            for part in ir.counting(self.words):
                with ir.when(_agreement_of(cells[part].reader) == Agreement.INITIAL):
                    self.check_reader(cells[part])
        if self.touch != Touch.STORE:
            with ir.when((self.order != Order.PLAIN) & (self.order != Order.SEED) & (data != 0)):
                self._acquire(flag)
        with ir.when((self.order != Order.POLL) & (self.order != Order.SEED)):
            for part in ir.counting(self.words):
                with ir.when(self.record.unused_words >> part & 1 == 0):
                    if self.touch == Touch.STORE:
                        self._check_store(cells[part], data, part)
                    else:
                        self._check_load_or_atomic(cells[part])
        if self.touch != Touch.LOAD:
            with ir.when(self.order != Order.PLAIN):
                _synced(self.worker, self.warp)[self.lane] = self.worker.checker.now
                clock = _release(self.worker, self.warp)
                flag.join(clock)
                if self.space == Space.GLOBAL:  # a read needs no fence to be over
                    _publish(self.worker, self.warp, clock, writes=ir.FALSE)

    def check_reader(self, cell: Cell) -> None:
        with ir.when(self._conflicts(cell.reader, ir.FALSE), rare=True):
            wrote = _agreement_of(cell.reader) == Agreement.INITIAL
            self._report(cell.reader, ir.select(wrote, Touch.STORE, Touch.LOAD))

    def _acquire(self, flag: Clock) -> None:
        clock, last_tick = self.checks.warps[self.warp.index], self.worker.checker.now - 1
        clock.join(flag)
        _synced(self.worker, self.warp)[self.lane] = last_tick
        if self.space == Space.GLOBAL:
            clock.horizon = last_tick

    def _check_load_or_atomic(self, cell: Cell) -> None:
        unordered = self._conflicts(cell.writer, ir.TRUE)
        with ir.when(unordered, rare=True), ir.when(~self._may_have_stored(cell.writer)):
            self._report(cell.writer, Touch.STORE)
        if self.touch == Touch.ATOMIC:
            self.check_reader(cell)
            self._keep_initial(cell)
            self._note(cell.writer)
            return
        # Of two reads, keep the one that a later write by this thread would race with.
        ordered = is_ordered(self.worker, self.warp, self.lane, cell.reader, ir.FALSE)
        with ir.when(ordered | (cell.reader.launch & 1 > self.strong)):
            self._note(cell.reader)

    def _keep_initial(self, cell: Cell) -> None:
        """Later atomics must also follow the plain write that this one replaces, or a plain read of it."""
        writer, reader = cell.writer, cell.reader
        read_since = self._is_plain_and_ours(reader) & (reader.time >= writer.time)
        with ir.when(self._is_plain_and_ours(writer) & ~read_since):
            store = self.worker.launch.records[writer.place >> THREAD_BITS]
            with ir.when(store.order.to(U32) == Order.PLAIN):
                copy(reader.pointer, writer.pointer, Access.size)
                reader.launch |= Agreement.INITIAL << AGREEMENT_SHIFT

    def _is_plain_and_ours(self, access: Access) -> Value:
        return (access.launch >> SERIAL_SHIFT == self.worker.serial) & (access.launch & 1 == 0)

    def _check_store(self, cell: Cell, data: Value, part: Value) -> None:
        """Threads may store one value together. That races with a read only if it changes the word."""
        agreement, changes = ir.Variable(Agreement.NOBODY), ir.Variable(ir.TRUE)
        with ir.when(self._conflicts(cell.writer, ir.TRUE), rare=True):
            with ir.when(data == 0):
                self._report(cell.writer, Touch.STORE)
            words = ir.Elements(ir.Elements(data, WORDS).at(part), U32)
            changes.set(self._differ(words.at(self.lane), self.pointer + part * U32.size))
            addresses = ir.load(self.request.addresses, U64.vector(WARP_SIZE))
            twins = ir.mask_of(addresses == self.address) & self.request.mask
            first = ir.trailing_zeros(twins)
            differs = self._differ(words.at(self.lane), words.at(first))
            with ir.when(ir.select(first == self.lane, changes.get(), differs)):
                self._report(cell.writer, Touch.STORE)
            here = ir.select(self._in_this_warp(cell.writer), Agreement.LANES, Agreement.WARPS)
            agreement.set(ir.maximum(_agreement_of(cell.writer), here))
        with ir.when(changes.get()):
            self.check_reader(cell)
        self._note(cell.writer, agreement.get())

    def _differ(self, first: Value, second: Value) -> Value:
        differ = ir.Variable(ir.FALSE)
        for byte in ir.counting(self.word_bytes):
            differ.set(differ | (ir.Elements(first, U8)[byte] != ir.Elements(second, U8)[byte]))
        return differ.get()

    def _may_have_stored(self, writer: Access) -> Value:
        """Whether this thread may be among those that stored a word's value. Only the last is on record."""
        agreement, worker = _agreement_of(writer), self.worker
        in_turn = (writer.block == self.warp.block.number.to(U32)) | (worker.slots_open > 1)
        among_warps = (writer.launch >> SERIAL_SHIFT == worker.serial) & in_turn
        return ir.select(
            agreement == Agreement.LANES,
            self._in_this_warp(writer),
            (agreement == Agreement.WARPS) & among_warps,
        )

    def _in_this_warp(self, earlier: Access) -> Value:
        return (
            (earlier.launch >> SERIAL_SHIFT == self.worker.serial)
            & (earlier.block == self.warp.block.number.to(U32))
            & (_thread_of(earlier) // WARP_SIZE == self.warp.index)
        )

    def _conflicts(self, earlier: Access, writes: Value) -> Value:
        verdict = ir.Variable(ir.FALSE)
        strong = self.strong | (self.order == Order.SIGNAL).to(U32)
        with ir.when((earlier.launch & self.touched != 0) & (earlier.launch & strong == 0)):
            verdict.set(~is_ordered(self.worker, self.warp, self.lane, earlier, writes))
        return verdict.get()

    def _note(self, entry: Access, agreement: Value | int = Agreement.NOBODY) -> None:
        entry.time, entry.block = self.worker.checker.now, self.warp.block.number.to(U32)
        entry.launch = (
            self.worker.serial << SERIAL_SHIFT | self.touched | self.strong | agreement << AGREEMENT_SHIFT
        )
        entry.place = self.record.pc << THREAD_BITS | self.warp.index * WARP_SIZE + self.lane

    def _describe(self) -> None:
        describe_access(self.worker, self.space, self.touch, self.size)
        blame(self.worker, self.record.pc, self.lane, self.address)

    def _report(self, earlier: Access, touch: Touch | Value) -> None:
        copy(self.worker.fault.other.pointer, earlier.pointer, Access.size)
        self.worker.fault.other_touch = touch
        self._describe()
        ir.give(Stop.RACE)


def _agreement_of(access: Access) -> Value:
    return access.launch >> AGREEMENT_SHIFT & (1 << SERIAL_SHIFT - AGREEMENT_SHIFT) - 1


def _in_each_byte(flag: int) -> int:
    return flag * 0x0101_0101


def _as_number(pointer: Value) -> Value:
    return ir.compute(U64, f"ptrtoint {pointer} to i64")
