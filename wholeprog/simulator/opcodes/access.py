"""The routines through which instructions load and store. Bounds and alignment are always checked."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache

from wholeprog.encoding.sass.operands import TRUE_PREDICATE
from wholeprog.encoding.targets import LOCAL_WINDOW_BYTES, WARP_SIZE
from wholeprog.figures import SECTOR_BYTES
from wholeprog.simulator.checks.entries import call_check
from wholeprog.simulator.engine import clusters
from wholeprog.simulator.engine.state import STAMP_BYTES, Record, Space, Stop, Touch, Warp, Watch, Worker
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import POINTER, S32, U32, U64, WORDS, Value
from wholeprog.simulator.jit.native.structs import advance, exchange
from wholeprog.simulator.opcodes import banks, patterns
from wholeprog.simulator.opcodes.addressing import Addresses, is_wide, mapping_at, resolve
from wholeprog.simulator.opcodes.emitter import HANDLER_PARAMETERS, WORD, Move, blame, describe_access
from wholeprog.simulator.opcodes.patterns import element_of, words_in

ADDRESS_PARAMETERS = (WORDS, WORDS, U64)  # those of `Addresses`
WINDOW_BYTES = LOCAL_WINDOW_BYTES  # of either window that can hold valid addresses


def pass_on(status: Value) -> None:
    """Return from the routine with a callee's fault."""
    with ir.when(status != Stop.CONTINUE, rare=True):
        ir.give(status)


class Request:
    """One warp's access, inside a routine."""

    def __init__(
        self,
        warp: Warp,
        worker: Worker,
        record: Record,
        space: Space,
        touch: Touch,
        size: int,
        addresses: Addresses,
    ) -> None:
        self.warp, self.worker, self.record = warp, worker, record
        self.space, self.touch, self.size, self.addresses = space, touch, size, addresses
        self._listed = ir.Elements(ir.scratch(WARP_SIZE * U64.size), U64)

    def announce(self, mask: Value, data: Value) -> None:
        """Account for the access, and show it to whatever watches. `data` is as `races.check` takes it."""
        if self.space == Space.GLOBAL:
            self.worker.global_bytes += (ir.popcount(mask) * self.size).to(U64)
        if self.space == Space.SHARED:
            offsets = ir.per_lane(self.addresses.low + self.addresses.addend.to(U32))
            banks.charge_conflicts(self.size)(self.worker, mask, offsets)
        with ir.when(self.worker.watch != 0, rare=True):
            self._list_addresses()
            listed, worker = self._listed.pointer, self.worker
            with ir.when(worker.watch != Watch.CHECK):
                watched(self.space, self.touch)(worker, self.record, mask, listed, self.size)
            with ir.when(worker.watch & Watch.CHECK != 0):
                call_check(
                    self.space, self.touch, self.size, self.warp, worker, self.record, mask, listed, data
                )

    def each_pointer(self, mask: Value) -> Iterator[tuple[Value, Value]]:
        """A loop over lanes and their host pointers. The first lane whose address is wrong faults."""
        self._list_addresses()
        for lane in ir.each_lane(mask):
            address = self._listed[lane]
            exists, pointer = resolve(self.worker, self.warp, self.space, address, self.size)
            aligned = address % self.size == 0
            with ir.when(~(exists & aligned), rare=True):
                describe_access(self.worker, self.space, self.touch, self.size)
                blame(self.worker, self.record.pc, lane, address)
                ir.give(ir.select(aligned, Stop.OUT_OF_BOUNDS, Stop.MISALIGNED))
            yield lane, pointer

    def _list_addresses(self) -> None:
        addresses = self.addresses.of_all()
        if self.space == Space.SHARED:
            addresses = addresses & ~self.worker.launch.rank_bits.to(U64)
        ir.store(self._listed.pointer, addresses if is_wide(self.space) else addresses & WORD)


@cache
def mover(move: Move) -> ir.Routine:
    """A load or store. After the addresses it takes a pointer to the registers."""
    space, touch, size, signed = move.space, move.touch, move.size, move.signed
    name = f"move.{space.name}.{touch.name}.{size}.{signed}"
    if space == Space.GENERIC:
        return generic(name, lambda space: mover(replace(move, space=space)), (Space.SHARED, Space.LOCAL))

    @ir.routine(U32, *HANDLER_PARAMETERS, *ADDRESS_PARAMETERS, POINTER, name=name)
    def write(
        warp: Warp,
        worker: Worker,
        record: Record,
        mask: Value,
        low: Value,
        high: Value,
        addend: Value,
        data: Value,
    ) -> int:
        high = high if is_wide(space) else ir.constant(U32, 0)
        request = Request(warp, worker, record, space, touch, size, Addresses(low, high, addend))
        request.announce(mask, data)
        left = ir.Variable(mask)
        for lanes, stride in _likely_shapes(space, touch, size):
            _try_shape(request, move, left, lanes, stride, data)
        for lane, pointer in request.each_pointer(left):
            spacing = WORDS.size if space == Space.LOCAL else U32.size
            for part in range(words_in(size)):
                register, memory = (
                    ir.Elements(data, U32).at(lane + part * WARP_SIZE),
                    pointer + part * spacing,
                )
                memory = memory + lane * U32.size if space == Space.LOCAL else memory
                if touch == Touch.LOAD:
                    ir.store(register, patterns.widen(ir.load(memory, element_of(size)), signed))
                else:
                    ir.store(memory, ir.load(register, element_of(size)))
        return Stop.CONTINUE

    return write


def _likely_shapes(space: Space, touch: Touch, size: int) -> list[tuple[range, int]]:
    """Lanes, and the stride of their addresses. A block 16 threads wide makes half-warps."""
    whole, half = range(WARP_SIZE), WARP_SIZE // 2
    if space == Space.LOCAL:
        return [(whole, 0)] if size >= U32.size else []
    strides = (size, 0) if touch == Touch.LOAD else (size,)
    return [(lanes, stride) for lanes in (whole, whole[:half], whole[half:]) for stride in strides]


def _try_shape(
    request: Request, move: Move, left: ir.Variable, lanes: range, stride: int, data: Value
) -> None:
    space, size, whole = move.space, move.size, request.addresses
    low, high = (ir.shuffle(ir.per_lane(words), lanes) for words in (whole.low, whole.high))
    addresses = Addresses(low, high, whole.addend)
    distances = tuple(stride * position for position in range(len(lanes)))
    bits = (1 << len(lanes)) - 1 << lanes.start
    with ir.when((left & bits == bits) & patterns.follows(addresses, space, distances)):
        first = addresses.of_lane(0)
        valid, pointer = patterns.locate(
            request.worker, request.warp, space, first, distances, size, range(size)
        )
        with ir.when(valid):
            registers = [
                data + (part * WORDS.size + lanes.start * U32.size) for part in range(words_in(size))
            ]
            if move.touch == Touch.LOAD:
                words = [patterns.load_word(pointer, move, distances, part) for part in range(len(registers))]
                loaded = [Value(word.type, word.evaluate()) for word in words]
                for register, word in zip(registers, loaded, strict=True):
                    ir.store(register, word.spread(len(lanes)))
            else:
                stored = [ir.load(register, U32.vector(len(lanes))) for register in registers]
                patterns.store_words(pointer, move, distances, stored)
            left.set(left & ~bits)
            with ir.when(left == 0):
                ir.give(Stop.CONTINUE)


def in_window(worker: Worker, space: Space, addresses: Value) -> tuple[Value, Value]:
    """Whether generic addresses lie in the shared or the local window, and their offsets there."""
    offsets = addresses - (
        worker.launch.shared_window if space == Space.SHARED else worker.launch.local_window
    )
    ranks = worker.launch.rank_bits.to(U64) if space == Space.SHARED else 0
    return offsets < WINDOW_BYTES + ranks, offsets.to(U32)


def generic(name: str, routine_for: Callable[[Space], ir.Routine], windows: tuple[Space, ...]) -> ir.Routine:
    """Sends each lane of a generic access to the routine for its space."""

    def write(
        warp: Warp,
        worker: Worker,
        record: Record,
        mask: Value,
        low: Value,
        high: Value,
        addend: Value,
        *rest: Value,
    ) -> int:
        def send(space: Space, lanes: Value, *addresses: Value | int) -> None:
            with ir.when(lanes != 0):
                pass_on(routine_for(space)(warp, worker, record, lanes, *addresses, *rest))

        for space in windows:
            inside, offsets = in_window(worker, space, Addresses(low, high, addend).of_all())
            lanes = mask & ir.mask_of(inside)
            parts = (
                clusters.by_block(warp, worker, record, lanes, offsets) if space == Space.SHARED else [lanes]
            )
            for part in parts:
                send(space, part, offsets, 0, 0)
            mask = mask & ~ir.mask_of(inside)
        send(Space.GLOBAL, mask, low, high, addend)
        return Stop.CONTINUE

    return ir.Routine(name, U32, routine_for(Space.GLOBAL).parameters, write)


@cache
def watched(space: Space, touch: Touch) -> ir.Routine:
    """Samples and counts an access, given a pointer to the lanes' U64 addresses and the bytes of each."""

    @ir.routine(None, Worker, Record, U32, POINTER, U32, name=f"watched.{space.name}.{touch.name}")
    def write(worker: Worker, record: Record, mask: Value, addresses: Value, size: Value) -> None:
        with ir.when(worker.watch & Watch.SAMPLE != 0):
            sample(record, mask, addresses)
        with ir.when(worker.watch & Watch.COUNT != 0):
            for written in (0, 1) if touch == Touch.ATOMIC else (touch.value,):
                worker.tally.bytes[2 * space + written] += (ir.popcount(mask) * size).to(U64)
                if space == Space.GLOBAL:
                    count_sectors(worker, mask, addresses, written)

    return write


@ir.routine(None, Record, U32, POINTER)
def sample(record: Record, mask: Value, listed: Value) -> None:
    """Vote for the pattern of these addresses. Lanes that have diverged say nothing about a whole warp."""
    pattern = record.pattern
    with ir.when(pattern.is_null | (mask != ir.ALL_LANES) & (record.guard == TRUE_PREDICATE)):
        ir.give()
    pattern.samples += 1
    addresses = ir.load(listed, U64.vector(WARP_SIZE))
    distances = addresses - addresses[0]
    with ir.when((mask != ir.ALL_LANES) | (ir.mask_of(distances + (1 << 30) >= 1 << 31) != 0)):
        ir.give()
    with ir.when(pattern.lead == 0):
        pattern.distances, pattern.matches = distances.to(S32), 0
    same = ir.mask_of(pattern.distances != distances.to(S32)) == 0
    pattern.matches += same.to(U32)
    pattern.lead += ir.select(same, 1, -1)


@ir.routine(None, Worker, U32, POINTER, U32)
def count_sectors(worker: Worker, mask: Value, listed: Value, written: Value) -> None:
    tally, left = worker.tally, ir.Variable(mask)
    sectors = ir.load(listed, U64.vector(WARP_SIZE)) // SECTOR_BYTES
    with ir.forever() as loop:
        loop.leave_if(left == 0)
        address = ir.Elements(listed, U64)[ir.trailing_zeros(left)]
        left.set(left & ~ir.mask_of(sectors == address // SECTOR_BYTES))
        tally.sectors[written] += 1
        mapping = mapping_at(worker, address)
        with ir.when(address - mapping.start < mapping.length):
            stamps = advance(mapping.stamps, (address - mapping.start) // SECTOR_BYTES, STAMP_BYTES)
            stamp = ir.Elements(stamps, U32).at(written)
            with ir.when(ir.load(stamp, U32) != tally.stamp):
                tally.distinct_sectors += (exchange(stamp, tally.stamp) != tally.stamp).to(U64)
