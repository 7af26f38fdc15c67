"""Loads and stores in every space, constant banks included, and the matrix loads of shared memory."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from wholeprog.encoding.sass.operands import Constant
from wholeprog.encoding.targets import WARP_SIZE
from wholeprog.simulator.engine.clusters import RANK_SHIFT
from wholeprog.simulator.engine.state import Record, Space, Stop, Touch, Warp, Worker
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.handlers import stand_in_registers
from wholeprog.simulator.jit.ir import POINTER, U8, U16, U32, U64, WORDS, Value
from wholeprog.simulator.jit.native.structs import copy
from wholeprog.simulator.opcodes import access
from wholeprog.simulator.opcodes.addressing import Addresses, addresses_of
from wholeprog.simulator.opcodes.emitter import (
    BANK,
    HANDLER_PARAMETERS,
    INDEX,
    OFFSET,
    Move,
    Op,
    Unit,
    Unsupported,
    blame,
    describe_access,
    emits,
    file_of,
)
from wholeprog.simulator.opcodes.patterns import element_of, widen, words_in

_SPACES = {"G": Space.GLOBAL, "S": Space.SHARED, "L": Space.LOCAL, "": Space.GENERIC}
_QUAD_BYTES = 16
_MATRIX_ROWS = 8


def size_of(op: Op) -> tuple[int, bool]:
    """The bytes that each lane moves, and whether they are signed."""
    size = op.modifiers["size"]
    return int(size.lstrip("US")) // 8, size.startswith("S")


@emits("LDG", "STG", "LD", "ST", unit=Unit.GLOBAL)
@emits("LDS", "STS", unit=Unit.SHARED)
@emits("LDL", "STL", unit=Unit.LOCAL)
def load_or_store(op: Op) -> None:
    if not op.discards("pd"):
        raise Unsupported(f"{op.opcode} with a predicate result")
    loads = op.opcode.startswith("LD")
    move = Move(_SPACES[op.opcode[2:]], Touch.LOAD if loads else Touch.STORE, *size_of(op))
    roles = [role for role in (("d", "d2") if loads else ("data", "data2")) if op.has(role)]
    condition = op.predicate("ps") if op.has("ps") else ir.TRUE
    if op.has("mask"):
        _move_some_words(op, move, roles, condition)
        return
    if len(roles) == 1 and condition.known == 1 and op.move_directly(move):
        return
    addresses, move = addresses_of(op, move.space), replace(move, size=move.size // len(roles))
    if condition.known != 1:  # where it is false, a load gives zeros
        for role in roles:
            for part in range(words_in(move.size)):
                op.write(role, ir.constant(U32, 0), part)
        op.commit()
        op.mask = op.mask & ir.mask_of(condition)
    for position, role in enumerate(roles):
        registers = op.registers_in_memory(role, words_in(move.size), written=loads)
        addend = addresses.addend + position * move.size
        op.call(access.mover(move), addresses.low, addresses.high, addend, registers)


def _move_some_words(op: Op, move: Move, roles: list[str], condition: Value) -> None:
    """A 256-bit access with a mask. The chosen words of each half are in consecutive registers."""
    addresses, loads = addresses_of(op, move.space), move.touch == Touch.LOAD
    words = ir.Elements(stand_in_registers(move.size // U32.size), WORDS)
    places = [
        (role, part, word)
        for half, role in enumerate(roles)
        for part, word in enumerate(
            each for each in range(4 * half, 4 * half + 4) if op.literal("mask") >> each & 1
        )
    ]
    for role, part, word in () if loads else places:
        words[word] = op.raw(role, part=part)
    mover = _word_mover(move, op.literal("mask"))
    op.call(mover, addresses.low, addresses.high, addresses.addend, ir.mask_of(condition), words.pointer)
    for role, part, word in places if loads else ():
        op.write(role, words[word], part)


@cache
def _word_mover(move: Move, chosen: int) -> ir.Routine:
    name = f"words.{move.touch.name}.{chosen}"

    @ir.routine(U32, *HANDLER_PARAMETERS, *access.ADDRESS_PARAMETERS, U32, POINTER, name=name)
    def write(
        warp: Warp,
        worker: Worker,
        record: Record,
        mask: Value,
        low: Value,
        high: Value,
        addend: Value,
        acting: Value,
        data: Value,
    ) -> int:
        mask, starts = mask & acting, Addresses(low, high, addend).of_all()
        with ir.when((wrong := mask & ir.mask_of(starts % move.size != 0)) != 0, rare=True):
            describe_access(worker, move.space, move.touch, move.size)
            blame(worker, record.pc, ir.trailing_zeros(wrong), starts[ir.trailing_zeros(wrong)])
            ir.give(Stop.MISALIGNED)
        mover = access.mover(replace(move, size=U32.size))
        for word in ir.each_lane(ir.constant(U32, chosen)):
            start, register = addend + (word * U32.size).to(U64), ir.Elements(data, WORDS).at(word)
            access.pass_on(mover(warp, worker, record, mask, low, high, start, register))
        return Stop.CONTINUE

    return write


@emits("QSPC", unit=Unit.INTEGER)
def query_space(op: Op) -> None:
    addresses = addresses_of(op, Space.GENERIC).of_all()
    shared, local = (
        access.in_window(op.worker, space, addresses)[0] for space in (Space.SHARED, Space.LOCAL)
    )
    ranks = (addresses - op.worker.launch.shared_window).to(U32) >> RANK_SHIFT
    own = shared & (ranks == op.warp.block.rank)
    inside = {"G": ~(shared | local), "L": local, "S": own, "D": shared}[op.modifiers["space"]]
    op.write("pd", inside)
    op.write("d", inside.to(U32))


@emits("LDC", "ULDC", unit=Unit.CONSTANT)
@emits("LDCU", unit=Unit.UNIFORM)
def load_constant(op: Op) -> None:
    if op.modifiers.get("mode", "IA") != "IA":
        raise Unsupported(f"LDC.{op.modifiers['mode']}")
    (size, signed), constant = size_of(op), op.operand("a")
    assert isinstance(constant, Constant)
    if file_of(constant.index) == "R":
        offsets = op.register(constant.index, "a", INDEX) + op.number("a", OFFSET)
        registers = op.registers_in_memory("d", words_in(size), written=True)
        op.call(_gather_constants(size, signed), op.number("a", BANK), offsets, registers)
        return
    for part in range(words_in(size)):
        op.write("d", widen(op.load_constant("a", element_of(size), 4 * part), signed), part)


@cache
def _gather_constants(size: int, signed: bool) -> ir.Routine:
    @ir.routine(U32, *HANDLER_PARAMETERS, U32, WORDS, POINTER, name=f"constants.{size}.{signed}")
    def write(
        warp: Warp, worker: Worker, record: Record, mask: Value, bank: Value, offsets: Value, data: Value
    ) -> int:
        outside = offsets.to(U64) + size > worker.launch.bank_sizes[bank].to(U64)
        for stop, wrong in ((Stop.OUT_OF_BOUNDS, outside), (Stop.MISALIGNED, offsets % size != 0)):
            with ir.when(ir.mask_of(wrong) & mask != 0, rare=True):
                lane = ir.trailing_zeros(ir.mask_of(wrong) & mask)
                describe_access(worker, Space.CONSTANT, Touch.LOAD, size)
                blame(worker, record.pc, lane, bank.to(U64) << 32 | offsets[lane].to(U64))
                ir.give(stop)
        left, registers = ir.Variable(mask), ir.Elements(data, WORDS)
        with ir.forever() as distinct:
            offset = offsets[ir.trailing_zeros(left)]
            lanes = ir.mask_of(offsets == offset) & left
            for part in range(words_in(size)):
                word = widen(ir.Elements(worker.launch.banks[bank] + offset, element_of(size))[part], signed)
                registers[part] = ir.select(ir.lanes_in(lanes), word, registers[part])
            left.set(left & ~lanes)
            distinct.leave_if(left == 0)
        return Stop.CONTINUE

    return write


# For each layout of a matrix, whose rows have 16 bytes: its rows, the type of an element, and the row and
# column of element `place` of a lane's registers.
_LAYOUTS: dict[str, tuple[int, ir.Type, Callable[[int, int], tuple[int, int]]]] = {
    "M88": (8, U16, lambda lane, place: (lane // 4, lane % 4 * 2 + place)),
    "MT88": (8, U16, lambda lane, place: (lane % 4 * 2 + place, lane // 4)),
    "M816": (8, U8, lambda lane, place: (lane // 4, lane % 4 * 4 + place)),
    "MT168": (8, U8, lambda lane, place: (lane % 4 * 2 + place % 2, lane // 4 + place // 2 * 8)),
    "MT1616": (16, U8, lambda lane, place: (lane % 4 * 4 + place % 4, lane // 4 + place // 4 * 8)),
}
# Sixteen narrow elements are packed at the start of a row, and each is loaded into the low end of a byte.
_PACKED_BITS = {"U4x16P64TO8": 4, "U6x16P32TO8": 6}


@emits("LDSM", "STSM", unit=Unit.SHARED)
def move_matrices(op: Op) -> None:
    loads, count, layout = op.opcode == "LDSM", int(op.modifiers["count"]), op.modifiers["layout"]
    addresses, words = addresses_of(op, Space.SHARED), count * _LAYOUTS[layout][0] // _MATRIX_ROWS
    registers = op.registers_in_memory("d" if loads else "data", words, written=loads)
    packed = _PACKED_BITS.get(op.modifiers["size"], 0)
    mover = _matrix_mover(Touch.LOAD if loads else Touch.STORE, count, layout, packed)
    op.call(mover, addresses.low, addresses.addend, registers)


@cache
def _matrix_mover(touch: Touch, count: int, layout: str, packed_bits: int) -> ir.Routine:
    """The first lanes give the addresses of the rows, matrix after matrix."""
    height, element, locate = _LAYOUTS[layout]
    width, in_word = _QUAD_BYTES // element.size, U32.size // element.size
    matrix = element.vector(height * width)
    places = (
        locate(lane, word * in_word + place)
        for word in range(height // _MATRIX_ROWS)
        for lane in range(WARP_SIZE)
        for place in range(in_word)
    )
    order = [row * width + column for row, column in places]
    if touch == Touch.STORE:
        order = [order.index(place) for place in range(len(order))]

    def copy_matrices(to: Value, source: Value) -> None:
        for index in range(count):
            ir.Elements(to, matrix)[index] = ir.shuffle(ir.Elements(source, matrix)[index], order)

    @ir.routine(
        U32,
        *HANDLER_PARAMETERS,
        WORDS,
        U64,
        POINTER,
        name=f"matrices.{touch.name}.{count}.{layout}.{packed_bits}",
    )
    def write(
        warp: Warp, worker: Worker, record: Record, mask: Value, low: Value, addend: Value, data: Value
    ) -> int:
        addresses = Addresses(low, ir.constant(U32, 0), addend)
        request = access.Request(warp, worker, record, Space.SHARED, touch, _QUAD_BYTES, addresses)
        rows, lanes = ir.scratch(count * matrix.size), mask & ((1 << height * count) - 1)
        request.announce(lanes, ir.constant(POINTER, 0))
        if touch == Touch.STORE:
            copy_matrices(rows, data)
        for lane, pointer in request.each_pointer(lanes):
            row = rows + lane * _QUAD_BYTES
            if packed_bits:
                ir.store(row, _unpacked(ir.load(pointer, U8.vector(_QUAD_BYTES)), packed_bits))
            else:
                copy(*((row, pointer) if touch == Touch.LOAD else (pointer, row)), _QUAD_BYTES)
        if touch == Touch.LOAD:
            copy_matrices(data, rows)
        return Stop.CONTINUE

    return write


def _unpacked(row: Value, bits: int) -> Value:
    starts = range(0, _QUAD_BYTES * bits, bits)
    low, high = (ir.shuffle(row, [start // 8 + step for start in starts]).to(U16) for step in (0, 1))
    shifts = ir.constant_vector(U16, [start % 8 for start in starts])
    return (((low | (high << 8)) >> shifts) & ((1 << bits) - 1)).to(U8)
