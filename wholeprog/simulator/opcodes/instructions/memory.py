"""Loads and stores in every space, constant banks included, and the matrix loads of shared memory."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from wholeprog.encoding.sass.operands import Constant
from wholeprog.encoding.targets import WARP_SIZE
from wholeprog.simulator.engine.state import Record, Space, Stop, Touch, Warp, Worker
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import POINTER, U16, U32, U64, WORDS, Value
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


@emits("QSPC", unit=Unit.INTEGER)
def query_space(op: Op) -> None:
    addresses = addresses_of(op, Space.GENERIC).of_all()
    shared, local = (
        access.in_window(op.worker, space, addresses)[0] for space in (Space.SHARED, Space.LOCAL)
    )
    inside = {"G": ~(shared | local), "L": local}.get(op.modifiers["space"], shared)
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


@emits("LDSM", "STSM", unit=Unit.SHARED)
def move_matrices(op: Op) -> None:
    if op.modifiers["size"] != "16":
        raise Unsupported(f"{op.opcode}.{op.modifiers['size']}")
    loads, count = op.opcode == "LDSM", int(op.modifiers["count"])
    addresses = addresses_of(op, Space.SHARED)
    registers = op.registers_in_memory("d" if loads else "data", count, written=loads)
    mover = _matrix_mover(Touch.LOAD if loads else Touch.STORE, count, op.modifiers["layout"] == "MT88")
    op.call(mover, addresses.low, addresses.addend, registers)


@cache
def _matrix_mover(touch: Touch, count: int, transposed: bool) -> ir.Routine:
    """Eight lanes give the rows of each 8 x 8 matrix of halves. Row after row, one is a whole register."""
    halves = U16.vector(2 * WARP_SIZE)
    order = [
        index % _MATRIX_ROWS * _MATRIX_ROWS + index // _MATRIX_ROWS if transposed else index
        for index in range(halves.lanes)
    ]

    def copy_matrices(to: Value, source: Value) -> None:
        for matrix in range(count):
            ir.Elements(to, halves)[matrix] = ir.shuffle(ir.Elements(source, halves)[matrix], order)

    @ir.routine(
        U32, *HANDLER_PARAMETERS, WORDS, U64, POINTER, name=f"matrices.{touch.name}.{count}.{transposed}"
    )
    def write(
        warp: Warp, worker: Worker, record: Record, mask: Value, low: Value, addend: Value, data: Value
    ) -> int:
        addresses = Addresses(low, ir.constant(U32, 0), addend)
        request = access.Request(warp, worker, record, Space.SHARED, touch, _QUAD_BYTES, addresses)
        rows, lanes = ir.scratch(count * WORDS.size), mask & (1 << _MATRIX_ROWS * count) - 1
        request.announce(lanes, ir.constant(POINTER, 0))
        if touch == Touch.STORE:
            copy_matrices(rows, data)
        for lane, pointer in request.each_pointer(lanes):
            row = rows + lane * _QUAD_BYTES
            copy(*((row, pointer) if touch == Touch.LOAD else (pointer, row)), _QUAD_BYTES)
        if touch == Touch.LOAD:
            copy_matrices(data, rows)
        return Stop.CONTINUE

    return write
