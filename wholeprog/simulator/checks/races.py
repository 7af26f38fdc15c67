"""Judges an access lane by lane: races, and reads of memory that was never written.

docs/executor.md has the rules. The checks of an instruction come before any of its lanes' loads or stores.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

from wholeprog.encoding.targets import WARP_SIZE
from wholeprog.simulator.checks import clocks, findings, footprints, locks
from wholeprog.simulator.checks.bulk import EACH_BYTE, spread_bits, states_at, writer_of
from wholeprog.simulator.checks.clocks import FLAG_CLOCKS, IN_FLIGHT, WRITTEN, Ordering
from wholeprog.simulator.checks.findings import RawFinding, Suspicion
from wholeprog.simulator.checks.shadow import (
    AGREEMENT_SHIFT,
    BYTES,
    GUARD_SHIFT,
    NARROW,
    SERIAL_SHIFT,
    STRONG,
    THREAD_BITS,
    Agreement,
    Guard,
    ShadowEntry,
    ShadowSlot,
)
from wholeprog.simulator.checks.stretches import Stretch
from wholeprog.simulator.engine.state import Mark, Order, Record, Space, Stop, Touch, Warp, Worker
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import BOOL, POINTER, U8, U32, U64, WORDS, Value
from wholeprog.simulator.jit.native.structs import Field, Link, Struct, copy, fill
from wholeprog.simulator.opcodes.addressing import mapping_at, resolve
from wholeprog.simulator.opcodes.emitter import HANDLER_PARAMETERS


class LaneAccess(Struct):
    """One lane's part in an access, for the routines that judge and report it."""

    worker = Link(lambda: Worker)
    warp = Link(lambda: Warp)
    record = Link(lambda: Record)
    address = Field(U64)
    lane = Field(U32)
    space = Field(U32)
    touch = Field(U32)
    bytes = Field(U32)
    tag = Field(U32)  # as its `ShadowEntry` will have it

    def is_marked(self, marks: int) -> Value:
        return self.record.marks & marks != 0

    def shares_block(self, earlier: ShadowEntry) -> Value:
        return (earlier.serial == self.worker.serial) & (earlier.block == self.warp.block.number.to(U32))

    def shares_warp(self, earlier: ShadowEntry) -> Value:
        return self.shares_block(earlier) & (earlier.thread // WARP_SIZE == self.warp.index)

    def order_of(self, slot: ShadowSlot, wrote: Value) -> Value:
        return clocks.order_of(self.worker, self.warp, self.lane, slot.pointer, slot.stride, wrote)

    def judge(self, slot: ShadowSlot, wrote: Value) -> Value:
        return _judge(self, slot.pointer, slot.stride, wrote)

    def report(
        self, problem: Value | int, slot: ShadowSlot | None = None, touch: Value | int = Touch.STORE
    ) -> None:
        """`slot` and `touch` are the earlier access of a race."""
        _report(self, problem, *((slot.pointer, slot.stride) if slot else (0, 0)), touch)


@ir.routine(U32, LaneAccess, POINTER, U64, BOOL)
def _judge(access: LaneAccess, pointer: Value, stride: Value, wrote: Value) -> Value:
    """The `Suspicion` between this access and the one in a slot, of which at least one writes."""
    slot, worker, tag = ShadowSlot(pointer, stride), access.worker, access.tag
    earlier = slot.load()
    with ir.when(earlier.tag & tag & BYTES == 0):
        ir.give(Suspicion.NONE)
    here = access.shares_block(earlier)
    strong = (earlier.tag & STRONG != 0) & ((tag & STRONG != 0) | (access.record.order == Order.SIGNAL))
    with ir.when(strong & (here | ((earlier.tag | tag) & NARROW == 0))):
        ir.give(Suspicion.NONE)
    order = access.order_of(slot, wrote)
    with ir.when(order == Ordering.NO):
        with ir.when(access.shares_warp(earlier)):
            collective = worker.launch.records[earlier.pc].marks & Mark.FRAGMENT != 0
            with ir.when(collective | access.is_marked(Mark.FRAGMENT | Mark.PRODUCT)):
                access.report(Suspicion.FRAGMENT)
                ir.give(Suspicion.NONE)
        ir.give(ir.select(strong, Suspicion.NARROW_SCOPE, Suspicion.UNORDERED))

    # Either thread could have had the lock first, so each needs a fence after taking it.
    weakest = ir.minimum(earlier.guard, (tag >> GUARD_SHIFT) & 3)
    with ir.when(
        (weakest != Guard.NO_LOCK) & (weakest < ir.select(here, Guard.BLOCK, Guard.DEVICE)), rare=True
    ):
        thread = access.warp.index * WARP_SIZE + access.lane
        settled = (earlier.thread == thread) | (
            earlier.time <= clocks.checks_of(worker, access.warp.block).floor
        )
        plain = (earlier.tag | tag) & STRONG == 0
        with ir.when(plain & (earlier.serial == worker.serial) & ~(here & settled)):
            ir.give(Suspicion.UNFENCED_LOCK)

    with ir.when((order == Ordering.YES) | (tag & STRONG != 0) | ~access.is_marked(Mark.CACHED)):
        ir.give(Suspicion.NONE)
    read, invalidated = slot.reader.load(), clocks.checks_of(worker, access.warp.block).invalidated
    cached = access.shares_block(read) & (read.tag & STRONG == 0) & (read.time > invalidated)
    unfenced = ir.select(order == Ordering.POLLED, Suspicion.UNFENCED_READ, Suspicion.NONE)
    return ir.select(cached & (read.time <= earlier.time), Suspicion.STALE_CACHE, unfenced)


@ir.routine(None, LaneAccess, U32, POINTER, U64, U32)
def _report(access: LaneAccess, problem: Value, pointer: Value, stride: Value, touch: Value) -> None:
    worker, warp, finding = access.worker, access.warp, findings.new_finding()
    findings.describe(finding, warp, access.record.pc, access.lane, problem, access.address)
    finding.space, finding.touch, finding.bytes = access.space, access.touch, access.bytes
    with ir.when(pointer != 0):
        earlier = ShadowSlot(pointer, stride).load()
        finding.other_serial, finding.other_block = earlier.serial, earlier.block
        finding.other_thread, finding.other_pc, finding.other_touch = earlier.thread, earlier.pc, touch
        # Triton has surplus threads load what others store, and drop it. Only a store makes that a race.
        harmless = (problem == Suspicion.UNORDERED) & access.is_marked(Mark.ONLY_STORED)
        with ir.when(harmless & access.shares_block(earlier)):
            own = clocks.own_checks(worker, warp)
            with ir.when(own.doubted == 0):
                findings.copy_registers(worker, warp, finding)
                copy(own.doubt.pointer, finding.pointer, RawFinding.size)
            own.doubted |= 1 << access.lane
            ir.give()
    findings.keep(worker, finding, warp)


@cache
def check(space: Space, touch: Touch) -> ir.Routine:
    """Takes a pointer to the lanes' U64 addresses, the bytes of each, and the registers of the data.

    The last is null for an atomic whose result is discarded, and may be for a store. Addresses that will
    fault are passed over.
    """

    @ir.routine(U32, *HANDLER_PARAMETERS, POINTER, U32, POINTER, name=f"check.{space.name}.{touch.name}")
    def write(
        warp: Warp, worker: Worker, record: Record, mask: Value, addresses: Value, size: Value, data: Value
    ) -> int:
        request = _Request(warp, worker, record, space, touch, mask, addresses, size)
        if space == Space.GLOBAL:
            locks.lock(worker, mask, addresses, size)
        if space == Space.LOCAL:
            for lane in request.lanes():
                lane.check_written()
        else:
            request.check(data)
        if space == Space.GLOBAL and touch != Touch.STORE:
            locks.unlock(worker)
        return Stop.CONTINUE

    return write


@ir.routine(U32, *HANDLER_PARAMETERS, WORDS, U32)
def start_copy(warp: Warp, worker: Worker, record: Record, mask: Value, shared: Value, size: Value) -> int:
    """A GPU may write at any time from now to the wait. Reads must be over, and none may begin."""
    addresses = ir.scratch(WARP_SIZE * U64.size)
    ir.store(addresses, (shared & ~worker.launch.rank_bits).to(U64))
    for lane in _Request(warp, worker, record, Space.SHARED, Touch.STORE, mask, addresses, size).lanes():
        for part in ir.counting(size // U32.size):
            with ir.when(lane.writers[part].reader.load().tag != 0):
                lane.check_reader(lane.writers[part])
        fill(lane.states, IN_FLIGHT, size)
    return Stop.CONTINUE


class _Request:
    """Writes the checks of a warp's access. `addresses` points to a U64 for each lane."""

    def __init__(
        self,
        warp: Warp,
        worker: Worker,
        record: Record,
        space: Space,
        touch: Touch,
        mask: Value,
        addresses: Value,
        size: Value,
    ) -> None:
        self.warp, self.worker, self.record, self.space, self.touch = warp, worker, record, space, touch
        self.mask, self.addresses, self.size = mask, addresses, size
        self.own = clocks.own_checks(worker, warp)
        self.order = ir.constant(U32, Order.STRONG) if touch == Touch.ATOMIC else record.order.to(U32)
        self.access = access = LaneAccess(ir.scratch(LaneAccess.size))
        access.worker, access.warp, access.record = worker, warp, record
        access.space, access.touch, access.bytes = space, touch, size

    def lanes(self) -> Iterator[_Lane]:
        size = self.size.to(U64)
        for lane in ir.each_lane(self.mask):
            address = ir.Elements(self.addresses, U64)[lane]
            exists, pointer = resolve(self.worker, self.warp, self.space, address, size)
            with ir.when(exists & (address & (size - 1) == 0)):
                yield _Lane(self, lane, address, pointer)

    def check(self, data: Value) -> None:
        worker, own = self.worker, self.own
        if self.touch != Touch.LOAD:
            with ir.when(own.doubted & self.mask != 0, rare=True):
                findings.keep(worker, own.doubt, Warp(ir.constant(POINTER, 0)))
                own.doubted = 0
        communicates = (self.order != Order.PLAIN) & (self.order != Order.SEED)
        with ir.when(communicates):
            self._communicate(data != 0)
        for lane in self.lanes():
            if self.space == Space.SHARED:
                lane.check_written()
            else:
                lane.check_temporary()
            with ir.when(self.order != Order.SEED):
                lane.check_races(data)
        if self.touch != Touch.LOAD:
            with ir.when(communicates):
                clocks.tick(worker)

    def _communicate(self, observed: Value) -> None:
        """Release into the flags that the lanes write, and acquire from those that they read."""
        worker, warp, mask = self.worker, self.warp, self.mask
        found, heard = ir.Variable(0, U64), ir.Variable(0)
        for lane in self.lanes():
            number = ((lane.address >> 3) * 0x9E37_79B1).to(U32) // ((1 << 32) // FLAG_CLOCKS)
            found.set(found | 1 << number.to(U64))
            writer = lane.writers.load()
            is_flag = (writer.serial == worker.serial) & (writer.tag & STRONG != 0)
            heard.set(ir.maximum(heard, ir.select(is_flag, writer.time, 0)))
            if self.touch == Touch.ATOMIC:
                lane.check_initial()
            if self.space == Space.SHARED and self.touch != Touch.STORE:
                with ir.when(observed):
                    lane.note_signal()

        is_global = ir.constant(BOOL, self.space == Space.GLOBAL)
        # In a cluster, a flag in shared memory reaches other blocks too, and needs no fence of its own.
        reaches_blocks = is_global | (worker.launch.rank_bits != 0)
        flags = ir.select(is_global | (warp.peer_offset == 0), found, 0)
        if self.touch != Touch.LOAD:
            clocks.release(worker, warp, mask, flags, is_global)
            with ir.when(reaches_blocks):
                clocks.publish(worker, warp, mask, ~is_global)
        if self.touch != Touch.STORE:
            how = ir.select(
                is_global, Ordering.CLAIMED if self.touch == Touch.ATOMIC else Ordering.POLLED, Ordering.YES
            )
            with ir.when(observed):
                clocks.acquire(worker, warp, mask, flags, ir.select(reaches_blocks, heard, 0), how)
        if self.space == Space.GLOBAL and self.touch != Touch.LOAD:
            own, takes_lock = self.own, self.access.is_marked(Mark.LOCK)
            own.holders = ir.select(takes_lock, own.holders | mask, own.holders & ~mask)
            guard = ir.select(takes_lock, Guard.UNFENCED, Guard.NO_LOCK)
            own.guards = ir.select(ir.lanes_in(mask), guard, own.guards)


class _Lane:
    """Writes the checks of one lane's access."""

    def __init__(self, request: _Request, lane: Value, address: Value, pointer: Value) -> None:
        self.request, self.lane, self.address, self.pointer = request, lane, address, pointer
        self.warp, self.worker, self.record = request.warp, request.worker, request.record
        self.space, self.touch, self.access = request.space, request.touch, request.access
        self.word_bytes, self.words = ir.minimum(request.size, U32.size), (request.size + 3) // U32.size
        self.skipped = address.to(U32) % U32.size
        self.touched = ((1 << self.word_bytes) - 1) << self.skipped
        scope = ir.select(self.access.is_marked(Mark.NARROW), NARROW * (self.space == Space.GLOBAL), 0)
        guard = ir.Elements(request.own.address_of("guards"), U32)[lane]
        self.tag = self.worker.serial << SERIAL_SHIFT | guard << GUARD_SHIFT | self.touched
        self.tag |= ir.select(request.order == Order.STRONG, STRONG | scope, 0)
        self.access.lane, self.access.address, self.access.tag = lane, address, self.tag
        if self.space != Space.GLOBAL:
            self.states = states_at(self.worker, self.warp, self.space, pointer)
        if self.space == Space.LOCAL:
            self.states += lane * U32.size
        else:
            self.writers = writer_of(self.worker, self.warp, self.space, address)

    def check_written(self) -> None:
        """Compilers widen loads over padding, so of a wide load only the words that it computes with count.

        Any load is wrong if none of its bytes was written.
        """
        spacing, own = WORDS.size if self.space == Space.LOCAL else U32.size, spread_bits(self.touched)
        seen, unwritten = ir.Variable(0), ir.Variable(0)  # the states together, and a mask of words
        for part in ir.counting(self.words):
            # The states of a whole word are read at once, and those of the other bytes masked out.
            word = ir.Elements(self.states + part * spacing + -self.skipped.to(U64), U32)
            seen.set(seen | word[0] & own * 0xFF)
            unwritten.set(unwritten | (word[0] & own * WRITTEN == 0).to(U32) << part)
            if self.touch != Touch.LOAD:
                word[0] = word[0] & ~(own * 0xFF) | own * WRITTEN
        if self.touch == Touch.STORE:
            return
        wrong = (seen & EACH_BYTE * WRITTEN == 0) | (unwritten & self.record.computed_words.to(U32) != 0)
        with ir.when(wrong, rare=True):
            excused = ir.Variable(ir.FALSE)
            if self.space == Space.SHARED:
                with ir.when(self.access.is_marked(Mark.LOOKS_AHEAD) & (self.address != 0)):
                    excused.set(ir.Elements(self.states, U8)[-1] == WRITTEN)
            with ir.when(~excused):
                in_flight = seen & EACH_BYTE * IN_FLIGHT != 0
                self.access.report(ir.select(in_flight, Suspicion.IN_FLIGHT, Suspicion.NEVER_WRITTEN))

    def check_temporary(self) -> None:
        """Also adds the bytes to the footprint."""
        mapping = mapping_at(self.worker, self.address)
        stretch = Stretch(self.address, self.request.size, self.lane, ir.constant(U32, 1))
        footprints.mark(self.worker, self.record, self.touch, mapping, stretch)
        with ir.when(mapping.unwritten != 0, rare=True):
            for word, bits in footprints.each_unwritten_word(mapping, stretch):
                if self.touch != Touch.STORE:
                    with ir.when(word[0] & bits == bits):
                        self.access.report(Suspicion.UNWRITTEN_TEMPORARY)
                if self.touch != Touch.LOAD:
                    word[0] &= ~bits

    def check_initial(self) -> None:
        """What an atomic reads cannot order it after the word's first value: it might have come earlier."""
        for part in ir.counting(self.words):
            with ir.when(self.writers[part].reader.load().agreement == Agreement.INITIAL):
                self.check_reader(self.writers[part])

    def note_signal(self) -> None:
        """Say so if all that orders this read after the word's last write is the guess that it was a flag."""
        writer = self.writers.load()
        with ir.when(self.access.shares_block(writer) & (writer.tag & STRONG == 0)):
            signals = self.worker.launch.records[writer.pc].order == Order.SIGNAL
            with ir.when(signals), ir.when(self.access.order_of(self.writers, ir.TRUE) == Ordering.NO):
                self.access.report(Suspicion.SHARED_FLAGS, self.writers)

    def check_races(self, data: Value) -> None:
        for part in ir.counting(self.words):
            with ir.when((self.record.unused_words.to(U32) >> part) & 1 == 0):
                if self.touch == Touch.STORE:
                    self._check_store(self.writers[part], data, part)
                else:
                    self._check_load_or_atomic(self.writers[part])

    def check_reader(self, writer: ShadowSlot) -> None:
        problem = self.access.judge(writer.reader, ir.FALSE)
        with ir.when(problem != Suspicion.NONE, rare=True):
            wrote = writer.reader.load().agreement == Agreement.INITIAL
            self.access.report(problem, writer.reader, ir.select(wrote, Touch.STORE, Touch.LOAD))

    def _check_load_or_atomic(self, writer: ShadowSlot) -> None:
        problem, polls = self.access.judge(writer, ir.TRUE), self.request.order == Order.POLL
        with ir.when(problem != Suspicion.NONE, rare=True), ir.when(~self._may_have_stored(writer.load())):
            self.access.report(ir.select(polls, Suspicion.UNCHECKED_LOAD, problem), writer)
        if self.touch == Touch.ATOMIC:
            self.check_reader(writer)
            self._keep_initial(writer)
            self._note(writer)
            return
        # Of two reads, keep the one that a later write by this thread would race with.
        ordered = self.access.order_of(writer.reader, ir.FALSE) != Ordering.NO
        with ir.when(~polls & (ordered | (writer.reader.load().tag & STRONG > self.tag & STRONG))):
            self._note(writer.reader)

    def _keep_initial(self, slot: ShadowSlot) -> None:
        """Later atomics must also follow the plain write that this one replaces, or a plain read of it."""
        writer, reader = slot.load(), slot.reader.load()
        read_since = self._is_plain_and_ours(reader) & (reader.time >= writer.time)
        with ir.when(self._is_plain_and_ours(writer) & ~read_since):  # noqa: SIM117
            with ir.when(self.worker.launch.records[writer.pc].order == Order.PLAIN):
                tag = writer.tag | Agreement.INITIAL << AGREEMENT_SHIFT
                slot.reader.store(ShadowEntry(tag, *writer.words[1:]))

    def _is_plain_and_ours(self, entry: ShadowEntry) -> Value:
        return (entry.serial == self.worker.serial) & (entry.tag & STRONG == 0)

    def _check_store(self, writer: ShadowSlot, data: Value, part: Value) -> None:
        """Threads may store one value together. That races with a read only if it changes the word."""
        agreement, changes = ir.Variable(Agreement.NOBODY), ir.Variable(ir.TRUE)
        problem = self.access.judge(writer, ir.TRUE)
        with ir.when(problem != Suspicion.NONE):
            disagrees = ir.Variable(ir.TRUE)
            with ir.when((data != 0) & (problem != Suspicion.UNFENCED_LOCK)):
                self._compare(
                    ir.Elements(data, WORDS)[part], self.pointer + part * U32.size, changes, disagrees
                )
            with ir.when(disagrees.get(), rare=True):
                self.access.report(problem, writer)
            here = ir.select(self.access.shares_warp(writer.load()), Agreement.LANES, Agreement.WARPS)
            agreement.set(
                ir.select(disagrees.get(), Agreement.NOBODY, ir.maximum(writer.load().agreement, here))
            )
        with ir.when(changes.get()):
            self.check_reader(writer)
        self._note(writer, agreement.get())

    def _compare(self, words: Value, pointer: Value, changes: ir.Variable, disagrees: ir.Variable) -> None:
        """The first lane that stores to a word is held against memory, and the others against that lane."""
        stored = ir.Variable(0)
        for byte in ir.counting(self.word_bytes):
            stored.set(stored | ir.Elements(pointer, U8)[byte].to(U32) << 8 * byte)
        values = words & (ir.ALL_LANES >> (32 - 8 * self.word_bytes))
        addresses = ir.load(self.request.addresses, U64.vector(WARP_SIZE))
        twins = ir.mask_of(addresses == self.address) & self.request.mask
        first, any_will_do = ir.trailing_zeros(twins), self.access.is_marked(Mark.REPLICA)
        changes.set(ir.mask_of(values == stored) & ir.select(any_will_do, twins, 1 << self.lane) == 0)
        differs = (values[self.lane] != values[first]) & ~any_will_do
        disagrees.set(ir.select(first == self.lane, changes.get(), differs))

    def _may_have_stored(self, writer: ShadowEntry) -> Value:
        """Whether this thread may be among those that stored a word's value. Only the last is on record."""
        worker = self.worker
        together = (worker.slots_open > 1) | (worker.checker.locks != 0)
        among_warps = self.access.shares_block(writer) | ((writer.serial == worker.serial) & together)
        return ir.select(
            writer.agreement == Agreement.LANES,
            self.access.shares_warp(writer),
            (writer.agreement == Agreement.WARPS) & among_warps,
        )

    def _note(self, slot: ShadowSlot, agreement: Value | int = Agreement.NOBODY) -> None:
        place = self.record.pc << THREAD_BITS | self.warp.index * WARP_SIZE + self.lane
        tag = self.tag | agreement << AGREEMENT_SHIFT
        slot.store(ShadowEntry(tag, self.worker.checker.now, self.warp.block.number.to(U32), place))
