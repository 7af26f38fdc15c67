"""Checks the plain loads and stores that are plainly in order, eight words at a time.

It never reports anything. A stretch that leaves any doubt is left for `races.py` to judge by lane.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from wholeprog.encoding.targets import WARP_SIZE
from wholeprog.simulator.checks import clocks, footprints, locks, shadow
from wholeprog.simulator.checks.clocks import ANY_LANE, WRITTEN, Ordering
from wholeprog.simulator.checks.shadow import BYTES, SERIAL_SHIFT, THREAD_BITS, ShadowEntry, ShadowSlot
from wholeprog.simulator.checks.stretches import Stretch, each_stretch
from wholeprog.simulator.engine.state import Block, Order, Record, Space, Touch, Warp, Worker
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import BOOL, POINTER, S32, U8, U32, U64, WORDS, Value
from wholeprog.simulator.jit.native.functions import NativeLoop
from wholeprog.simulator.opcodes.addressing import mapping_at, resolve
from wholeprog.simulator.opcodes.emitter import HANDLER_PARAMETERS

_WIDTH = 8  # words
_VECTOR = U32.vector(_WIDTH)
_POSITIONS = ir.constant_vector(U32, range(_WIDTH))
EACH_BYTE = 0x0101_0101


def owner_of(warp: Warp, space: Space) -> Block:
    """The block whose shared or local memory the warp now accesses."""
    return Block(warp.block.pointer + warp.peer_offset.bitcast(U64)) if space == Space.SHARED else warp.block


def states_at(worker: Worker, warp: Warp, space: Space, pointer: Value) -> Value:
    """The state of the shared or local byte to which `resolve` has given this pointer."""
    block = owner_of(warp, space)
    pointers = [ir.compute(U64, f"ptrtoint {each} to i64") for each in (pointer, block.shared)]
    return clocks.byte_states(worker, block) + (pointers[0] - pointers[1])


def writer_of(worker: Worker, warp: Warp, space: Space, address: Value) -> ShadowSlot:
    if space == Space.SHARED:
        return clocks.shared_writer(worker, owner_of(warp, space), address)
    return shadow.writer_at(mapping_at(worker, address), address)


def spread_bits(bits: Value) -> Value:
    """Four bits, each moved to the low end of a byte."""
    return (bits * 0x0020_4081) & EACH_BYTE


@cache
def check_in_bulk(space: Space, touch: Touch, size: int) -> ir.Routine:
    """Takes a pointer to the lanes' U64 addresses, and their links. Gives the lanes that are left."""

    @ir.routine(U32, *HANDLER_PARAMETERS, POINTER, U32, U32, name=f"bulk.{space.name}.{touch.name}.{size}")
    def write(
        warp: Warp, worker: Worker, record: Record, mask: Value, addresses: Value, *links: Value
    ) -> Value:
        own = clocks.own_checks(worker, warp)
        special = own.holders | own.doubted if touch == Touch.STORE else own.holders
        with ir.when((record.order != Order.PLAIN) | (special & mask != 0), rare=True):
            ir.give(mask)
        if space == Space.GLOBAL:
            locks.lock(worker, mask, addresses, ir.constant(U32, size))
        left, request = ir.Variable(mask), _BulkCheck(warp, worker, record, space, touch, size)
        last_address, last_length = ir.Variable(0, U64), ir.Variable(0)
        for stretch in each_stretch(mask, addresses, ir.constant(U32, size), links):
            with ir.forever() as attempt:
                # The rows of a tile often load the same words, and a word remembers only its first reader.
                again = (stretch.address == last_address) & (stretch.length == last_length)
                with ir.when(~(again & request.holds_for_any_lanes)):
                    request.check(stretch, attempt)
                if touch == Touch.LOAD and space != Space.LOCAL:
                    last_address.set(stretch.address)
                    last_length.set(stretch.length)
                left.set(left & ~stretch.lanes)
                attempt.leave()
        if space == Space.GLOBAL and touch == Touch.LOAD:
            locks.unlock(worker)
        return left.get()

    return write


@dataclass(frozen=True)
class _Piece:
    """Eight neighbouring words of a stretch. Each field has a lane for each word.

    Attributes:
        touched: a mask of the word's bytes that any lane touches; `others`, those that any lane but one does.
        entry: what the shadow should say of that one lane.
    """

    touched: Value
    others: Value
    entry: ShadowEntry


class _BulkCheck:
    """Writes the checks of one warp's access."""

    def __init__(
        self, warp: Warp, worker: Worker, record: Record, space: Space, touch: Touch, size: int
    ) -> None:
        self.warp, self.worker, self.record = warp, worker, record
        self.space, self.touch, self.size = space, touch, size
        # Loaded once: LLVM cannot know that stores to the shadow leave them alone.
        self.block, self.index = warp.block.number.to(U32), warp.index
        self.serial, self.now = worker.serial, worker.checker.now
        self.floor = clocks.checks_of(worker, warp.block).floor
        self.all_synced = clocks.own_checks(worker, warp).all_synced
        self.place = record.pc << THREAD_BITS | self.index * WARP_SIZE
        self.holds_for_any_lanes = ir.Variable(ir.TRUE)  # of all that has been confirmed so far
        self.unused_words = record.unused_words.to(U32)

    def check(self, stretch: Stretch, attempt: NativeLoop) -> None:
        """Leaves `attempt` at the first doubt."""
        worker, space = self.worker, self.space
        exists, pointer = resolve(worker, self.warp, space, stretch.address, stretch.length.to(U64))
        attempt.leave_if(~exists | (stretch.address % self.size != 0))
        shared_word = stretch.count * self.size > stretch.length
        if space == Space.LOCAL:
            attempt.leave_if((stretch.length != self.size) | ir.constant(BOOL, self.size < U32.size))
            self._check_local(states_at(worker, self.warp, space, pointer), stretch.lanes, attempt)
            return
        if self.touch == Touch.STORE:
            attempt.leave_if(shared_word)
        if space == Space.GLOBAL:
            mapping = mapping_at(worker, stretch.address)
            with ir.when(mapping.unwritten != 0, rare=True):
                for word, bits in footprints.each_unwritten_word(mapping, stretch):
                    if self.touch == Touch.LOAD:
                        attempt.leave_if(word[0] & bits != 0)
                    else:
                        word[0] &= ~bits
            footprints.mark(worker, self.record, self.touch, mapping, stretch)

        skipped = stretch.address.to(U32) % U32.size if self.size < U32.size else ir.constant(U32, 0)
        writers = writer_of(worker, self.warp, space, stretch.address)
        if space == Space.GLOBAL:
            for ahead in (0, 2 * _WIDTH):
                writers.reader[ahead].prefetch()
        if space == Space.SHARED:
            states = ir.Elements(states_at(worker, self.warp, space, pointer) + -skipped.to(U64), _VECTOR)
        for number in ir.counting((skipped + stretch.length + (_VECTOR.size - 1)) // _VECTOR.size):
            piece = self._piece(stretch, skipped, number * _WIDTH + _POSITIONS, shared_word)
            if space == Space.SHARED:
                wanted = (
                    spread_bits(piece.touched) if self.size < U32.size else (piece.touched & 1) * EACH_BYTE
                )
            if space == Space.SHARED and self.touch == Touch.LOAD:
                attempt.leave_if(_bits(states[number] & wanted != wanted * WRITTEN) != 0)
            self._check_piece(writers[number * _WIDTH], piece, attempt)
            if space == Space.SHARED and self.touch == Touch.STORE:
                states[number] = states[number] & ~(wanted * 0xFF) | wanted * WRITTEN

    def _check_local(self, states: Value, lanes: Value, attempt: NativeLoop) -> None:
        """The lanes all use one address, and local memory keeps their words side by side."""
        words, active = ir.Elements(states, WORDS), ir.lanes_in(lanes)
        for part in range(self.size // U32.size):
            if self.touch == Touch.LOAD:
                attempt.leave_if(ir.mask_of(words[part] != WRITTEN * EACH_BYTE) & lanes != 0)
            else:
                words[part] = ir.select(active, WRITTEN * EACH_BYTE, words[part])

    def _piece(self, stretch: Stretch, skipped: Value, words: Value, shared_word: Value) -> _Piece:
        size, offsets = self.size, (words * U32.size - skipped).bitcast(S32)
        if size >= U32.size:
            used = offsets < stretch.length.bitcast(S32)
            if size > U32.size:
                used &= (self.unused_words >> (words % (size // U32.size))) & 1 == 0
            touched = own = ir.select(used, BYTES, 0)
        else:
            first = ir.maximum(-offsets, 0).bitcast(U32)
            end = ir.minimum(ir.maximum(stretch.length.bitcast(S32) - offsets, 0), U32.size).bitcast(U32)
            touched = ((1 << end) - 1) & (BYTES << first)
            own, offsets = touched & (((1 << size) - 1) << first), ir.maximum(offsets, 0)
        place = self.place + stretch.lane + offsets.bitcast(U32) // size
        entry = ShadowEntry(self.serial << SERIAL_SHIFT | own, self.now, self.block, place)
        return _Piece(touched, ir.select(shared_word, touched, touched & ~own), entry)

    def _check_piece(self, writers: ShadowSlot, piece: _Piece, attempt: NativeLoop) -> None:
        used, readers = piece.touched != 0, writers.reader
        self._require_order(writers, piece, attempt, ir.TRUE)
        if self.touch == Touch.STORE:
            self._require_order(readers, piece, attempt, ir.FALSE)
            _note(writers, piece.entry, used)
            if self.space == Space.SHARED:  # whatever races with that read now races with this write
                tags = ir.load(readers.pointer, _VECTOR)
                ir.store(readers.pointer, ir.select(tags & BYTES & ~piece.touched == 0, 0, tags))
            return
        # Of two reads, keep the one that a later write by this thread would race with.
        earlier = readers.load(_WIDTH)
        replaced = used & (
            self._is_past(earlier) | self._is_own(earlier, piece) | (earlier.tag & shadow.STRONG != 0)
        )
        with ir.when(_bits(replaced) != 0):
            _note(readers, piece.entry, replaced)

    def _is_past(self, earlier: ShadowEntry) -> Value:
        """Whether each access is ordered before all this warp's lanes, for a reason that takes no look-up."""
        same_warp = earlier.thread // WARP_SIZE == self.index
        here = (earlier.block == self.block) & (
            earlier.time <= ir.select(same_warp, self.all_synced, self.floor)
        )
        if self.space == Space.SHARED:  # which a block clears when it starts
            return (earlier.tag == 0) | here
        return clocks.in_finished_launch(self.worker, earlier) | (here & (earlier.serial == self.serial))

    def _is_own(self, earlier: ShadowEntry, piece: _Piece) -> Value:
        """Whether the one thread that now touches those bytes of each word made the earlier access too."""
        same_thread = (earlier.thread == piece.entry.thread) & (earlier.block == self.block)
        return same_thread & (earlier.serial == self.serial) & (earlier.tag & piece.others == 0)

    def _require_order(self, slots: ShadowSlot, piece: _Piece, attempt: NativeLoop, wrote: Value) -> None:
        earlier = slots.load(_WIDTH)
        overlaps = earlier.tag & piece.touched != 0
        if self.space == Space.GLOBAL:
            overlaps &= ~clocks.in_finished_launch(self.worker, earlier)
        with ir.when(_bits(overlaps) != 0):
            recent = overlaps & ~self._is_past(slots.load(_WIDTH))
            with ir.when(_bits(recent) != 0):
                self.holds_for_any_lanes.set(ir.FALSE)
                for word in ir.each_lane(_bits(recent & ~self._is_own(slots.load(_WIDTH), piece)).to(U32)):
                    order = clocks.order_of(
                        self.worker, self.warp, ANY_LANE, slots[word].pointer, slots.stride, wrote
                    )
                    attempt.leave_if(order != Ordering.YES)


def _note(slots: ShadowSlot, entry: ShadowEntry, where: Value) -> None:
    old = slots.load(_WIDTH)
    slots.store(
        ShadowEntry(*(ir.select(where, new, kept) for new, kept in zip(entry.words, old.words, strict=True)))
    )


def _bits(condition: Value) -> Value:
    return condition.bitcast(U8)
