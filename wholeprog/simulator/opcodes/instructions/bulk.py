"""Bulk copies of consecutive bytes, and the small stores to a cluster that an mbarrier counts likewise."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

from wholeprog.encoding.sass.operands import Address
from wholeprog.simulator.engine import clusters
from wholeprog.simulator.engine.clusters import RANK_SHIFT
from wholeprog.simulator.engine.state import Record, Space, Stop, Touch, Warp, Worker
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import POINTER, U32, U64, WORDS, Value
from wholeprog.simulator.jit.native.structs import fill
from wholeprog.simulator.opcodes import access
from wholeprog.simulator.opcodes.addressing import addresses_of, mapping_at
from wholeprog.simulator.opcodes.emitter import HANDLER_PARAMETERS, OFFSET, UNIFORM, Op, Unit, emits, pair
from wholeprog.simulator.opcodes.instructions import transfers
from wholeprog.simulator.opcodes.instructions.deliveries import Delivery
from wholeprog.simulator.opcodes.instructions.mbarriers import count_bytes
from wholeprog.simulator.opcodes.instructions.transfers import PIECE, Transfer, in_block_of, move

_SPACES = {"G": Space.GLOBAL, "S": Space.SHARED}
_PLACE_BITS = (1 << RANK_SHIFT) - 1
_EVERY_BYTE = 0xFFFF


def run_of(op: Op, role: str, count: int) -> list[Value]:
    """The words of an operand such as `[UR8]`."""
    operand = op.operand(role)
    assert isinstance(operand, Address)
    return [op.register(operand.uniform, role, UNIFORM, part) for part in range(count)]


def each_receiver(transfer: Transfer, blocks: Value | None) -> Iterator[None]:
    """A loop that aims a multicast copy at each block in a mask. Without a mask it has one pass."""
    if blocks is None:
        yield
        return
    for rank in ir.each_lane(blocks):
        transfer.shared = (transfer.shared & _PLACE_BITS) | (rank << RANK_SHIFT)
        transfer.barrier = (transfer.barrier & _PLACE_BITS) | (rank << RANK_SHIFT)
        yield


@emits("UBLKCP", "UBLKRED", unit=Unit.GLOBAL)
def copy_bytes(op: Op) -> None:
    modifiers = op.modifiers
    source = _SPACES[modifiers["from"]]
    delivery = Delivery(_SPACES[modifiers["to"]], modifiers.get("op", ""), modifiers.get("type", ""))
    starter = _starter(source, delivery, bool(modifiers.get("multicast")), bool(modifiers.get("masked")))
    start = pair(*run_of(op, "source", 2)) if source == Space.GLOBAL else run_of(op, "source", 1)[0].to(U64)
    op.call(starter, pair(*run_of(op, "destination", 2)), start, op.raw("size"))


@cache
def _starter(source: Space, delivery: Delivery, multicast: bool, masked: bool) -> ir.Routine:
    name = f"bulk.start.{source.name}.{delivery}.{multicast}.{masked}"

    @ir.routine(U32, *HANDLER_PARAMETERS, U64, U64, U32, name=name)
    def write(
        warp: Warp, worker: Worker, record: Record, mask: Value, to: Value, start: Value, size: Value
    ) -> Value | int:
        transfer = transfers.new_transfer(warp, record, ir.trailing_zeros(mask), _lander(source, delivery))
        transfer.bytes = transfer.span = (size & 0xFFFF) * PIECE
        with ir.when(transfer.bytes == 0, rare=True):  # no barrier would wait for it
            ir.give(Stop.CONTINUE)
        transfer.words[0] = size >> 16 if masked else _EVERY_BYTE
        transfers.require_aligned(worker, transfer, source, start, PIECE)
        if delivery.space == Space.GLOBAL:
            transfers.require_aligned(worker, transfer, Space.GLOBAL, to, PIECE)
            transfer.shared, transfer.other = start.to(U32), to
            return transfers.start_to_global(worker, transfer)
        transfer.shared, transfer.barrier, transfer.other = to.to(U32), (to >> 32).to(U32), start
        transfers.require_aligned(worker, transfer, Space.SHARED, transfer.shared, PIECE)
        for _ in each_receiver(transfer, size >> 16 if multicast else None):
            overwritten = 0 if delivery.operation else transfer.span
            access.pass_on(transfers.start_to_shared(worker, transfer, overwritten))
        return Stop.CONTINUE

    return write


def _load_piece(worker: Worker, transfer: Transfer, space: Space, address: Value, data: Value) -> None:
    """A buffer may end inside a piece, whose other bytes then read as zeros.

    CUB rounds its copies up to whole pieces, which is safe on a GPU, where allocations are aligned.
    """
    if space != Space.GLOBAL:
        move(worker, transfer, space, Touch.LOAD, PIECE, address, data)
        return
    mapping = mapping_at(worker, address)
    left = mapping.start + mapping.length - address
    is_last = (left > 0) & (left < PIECE)
    with ir.when(~is_last):
        move(worker, transfer, space, Touch.LOAD, PIECE, address, data)
    with ir.when(is_last, rare=True):
        fill(data, 0, PIECE)
        for byte in ir.counting(left.to(U32)):
            move(worker, transfer, space, Touch.LOAD, 1, address + byte.to(U64), data + byte)


@cache
def _lander(source: Space, delivery: Delivery) -> ir.Routine:
    @ir.routine(U32, Worker, Transfer, name=f"bulk.land.{source.name}.{delivery}")
    def write(worker: Worker, transfer: Transfer) -> int:
        data, whole, shared = ir.scratch(PIECE), ir.constant(U32, PIECE), transfer.shared.to(U64)
        start, to = (shared, transfer.other) if delivery.space == Space.GLOBAL else (transfer.other, shared)
        if source == delivery.space:
            clusters.require_live(worker, transfer.warp.block, transfer.record, transfer.lane)
        for piece in ir.counting(transfer.span // PIECE):
            offset = (piece * PIECE).to(U64)
            _load_piece(worker, transfer, source, start + offset, data)
            if delivery.space == Space.SHARED:
                for _ in in_block_of(worker, transfer, transfer.shared):
                    delivery.deliver(worker, transfer, to + offset, data, whole)
                continue
            with ir.when(transfer.words[0] == _EVERY_BYTE):
                delivery.deliver(worker, transfer, to + offset, data, whole)
            with ir.when(transfer.words[0] != _EVERY_BYTE, rare=True):
                for byte in ir.each_lane(transfer.words[0]):
                    place = to + offset + byte.to(U64)
                    move(worker, transfer, Space.GLOBAL, Touch.STORE, 1, place, data + byte)
        if delivery.space == Space.SHARED:
            for _ in in_block_of(worker, transfer, transfer.shared):
                count_bytes(worker, transfer)
        return Stop.CONTINUE

    return write


@emits("UBLKPF", "UTMACCTL", unit=Unit.CONTROL)
def control_caches(op: Op) -> None:
    """There are no caches to fill or to invalidate."""


@emits("STAS", "REDAS", unit=Unit.SHARED)
def store_and_count(op: Op) -> None:
    type_name = op.modifiers.get("type", "")
    size = int((type_name or op.modifiers["size"]).lstrip("US")) // 8
    data = ir.Elements(ir.scratch(PIECE // U32.size * WORDS.size), WORDS)
    for part in range(size // U32.size):
        data[part] = op.raw("data", part=part)
    address = op.operand("address")
    assert isinstance(address, Address)
    shared, barriers = (op.register(address.base, "address", part=part) for part in range(2))
    storer = _storer(Delivery(Space.SHARED, op.modifiers.get("op", ""), type_name), size)
    op.call(storer, shared + op.number("address", OFFSET), barriers, data.pointer)


@cache
def _storer(delivery: Delivery, size: int) -> ir.Routine:
    @ir.routine(U32, *HANDLER_PARAMETERS, WORDS, WORDS, POINTER, name=f"bulk.store.{delivery}.{size}")
    def write(
        warp: Warp, worker: Worker, record: Record, mask: Value, shared: Value, barriers: Value, data: Value
    ) -> int:
        for lane in ir.each_lane(mask):
            transfer = _small_store(warp, record, lane, delivery, size, shared[lane], barriers[lane])
            for part in range(size // U32.size):
                transfer.words[part] = ir.Elements(data + part * WORDS.size, U32)[lane]
            transfers.require_aligned(worker, transfer, Space.SHARED, transfer.shared, size)
            access.pass_on(transfers.start_to_shared(worker, transfer, 0 if delivery.operation else size))
        return Stop.CONTINUE

    return write


def _small_store(
    warp: Warp, record: Record, lane: Value, delivery: Delivery, size: int, shared: Value, barrier: Value
) -> Transfer:
    """A copy that brings its data with it, in `words`."""

    @ir.routine(U32, Worker, Transfer, name=f"bulk.land.{delivery}.{size}")
    def land(worker: Worker, transfer: Transfer) -> int:
        data = transfer.words.pointer
        for _ in in_block_of(worker, transfer, transfer.shared):
            if delivery.operation:
                delivery.deliver(worker, transfer, transfer.shared, data, ir.constant(U32, size))
            else:
                move(worker, transfer, Space.SHARED, Touch.STORE, size, transfer.shared, data)
            count_bytes(worker, transfer)
        return Stop.CONTINUE

    transfer = transfers.new_transfer(warp, record, lane, land)
    transfer.shared, transfer.barrier, transfer.bytes, transfer.span = shared, barrier, size, size
    return transfer


@emits("UGETNEXTWORKID", unit=Unit.CONTROL)
def take_over_a_cluster(op: Op) -> None:
    op.call(_canceller(op.modifiers["mode"] == "BROADCAST"), *run_of(op, "destination", 2))


@cache
def _canceller(broadcasts: bool) -> ir.Routine:
    """The answer has the first block's x, then y and z in 16 bits each, then 1 if a cluster was cancelled."""

    @ir.routine(U32, *HANDLER_PARAMETERS, U32, U32, name=f"bulk.cancel.{broadcasts}")
    def write(warp: Warp, worker: Worker, record: Record, mask: Value, shared: Value, barrier: Value) -> int:
        lane, plain = ir.trailing_zeros(mask), Delivery(Space.SHARED)
        transfer = _small_store(warp, record, lane, plain, PIECE, shared, barrier)
        transfers.require_aligned(worker, transfer, Space.SHARED, shared, PIECE)
        fill(transfer.words.pointer, 0, PIECE)
        found, first = clusters.take_next(worker)
        with ir.when(found):
            x, y, z = clusters.position_of(worker.launch, first)
            transfer.words[0], transfer.words[1], transfer.words[2] = x, y | (z << 16), 1
            worker.last_exit = worker.spent  # for the watchdog, this is as good as a block's end
        everyone = (1 << worker.launch.cluster_blocks) - 1
        for _ in each_receiver(transfer, everyone if broadcasts else None):
            access.pass_on(transfers.start_to_shared(worker, transfer, PIECE))
        return Stop.CONTINUE

    return write


@emits("UMEMSETS", unit=Unit.SHARED)
def clear_shared(op: Op) -> None:
    op.call(_clear, addresses_of(op, Space.SHARED).addend, op.raw("size"))


@ir.routine(U32, *HANDLER_PARAMETERS, U64, U32)
def _clear(warp: Warp, worker: Worker, record: Record, mask: Value, start: Value, count: Value) -> int:
    transfer, zeros = Transfer(ir.scratch(Transfer.size)), ir.scratch(U64.size)
    transfer.warp, transfer.record, transfer.lane = warp, record, ir.trailing_zeros(mask)
    fill(zeros, 0, U64.size)
    for index in ir.counting(count):
        move(worker, transfer, Space.SHARED, Touch.STORE, U64.size, start + index.to(U64) * U64.size, zeros)
    return Stop.CONTINUE
