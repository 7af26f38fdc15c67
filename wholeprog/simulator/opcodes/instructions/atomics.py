"""Atomics.

Lanes go in order, lowest first. A launch with global atomics runs on one core, so none needs a host atomic.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

from wholeprog.encoding.targets import WARP_SIZE
from wholeprog.simulator.engine import clusters
from wholeprog.simulator.engine.state import Record, Space, Stop, Touch, Warp, Worker
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.handlers import stand_in_registers
from wholeprog.simulator.jit.ir import F16, F32, F64, POINTER, U16, U32, U64, WORDS, Value
from wholeprog.simulator.opcodes import access
from wholeprog.simulator.opcodes.addressing import Addresses, addresses_of, is_wide
from wholeprog.simulator.opcodes.emitter import HANDLER_PARAMETERS, Op, Unit, Unsupported, emits

# From what is in memory, the data and the value to compare with: what to store, and the thread's result.
Update: TypeAlias = Callable[[Value, Value, Value], tuple[Value, Value]]

_SPACES = {"ATOM": Space.GENERIC, "ATOMS": Space.SHARED}
_BITS = {"U32": 32, "S32": 32, "32": 32, "64": 64, "U64": 64, "S64": 64, "128": 128}
_FLOAT_BITS = {"F16": 16, "BF16": 16, "F32": 32, "F64": 64}
_INTEGER_OPERATIONS: dict[str, Callable[[Value, Value], Value]] = {
    "ADD": lambda old, data: old + data,
    "MIN": ir.minimum,
    "MAX": ir.maximum,
    "INC": lambda old, data: ir.select(old >= data, 0, old + 1),
    "DEC": lambda old, data: ir.select((old == 0) | (old > data), data, old - 1),
    "AND": lambda old, data: old & data,
    "OR": lambda old, data: old | data,
    "XOR": lambda old, data: old ^ data,
    "EXCH": lambda old, data: data,
    "POPC.INC": lambda old, data: old + 1,
}
_FLOAT_OPERATIONS: dict[str, Callable[[Value, Value], Value]] = {
    "ADD": lambda old, data: old + data,
    "MIN": lambda old, data: ir.select((data < old) | (old != old), data, old),
    "MAX": lambda old, data: ir.select((data > old) | (old != old), data, old),
}


@dataclass(frozen=True)
class Atomic:
    """One kind of atomic, which `name` tells from every other.

    One whose result is `observed` can take a lock. One `in_cluster` goes to the block that its address names.
    """

    name: str
    space: Space
    bits: int
    observed: bool
    touch: Touch = Touch.ATOMIC
    in_cluster: bool = False


def _routine(atomic: Atomic, update: Update) -> ir.Routine:
    """After the addresses, it takes pointers to the registers of the result, the data and the comparand."""
    name = f"atomic.{atomic.space.name}.{atomic.name}.{atomic.observed}"
    if atomic.space == Space.GENERIC:
        return access.generic(
            name, lambda space: _routine(replace(atomic, space=space), update), (Space.SHARED,)
        )
    type_, words = ir.unsigned(atomic.bits), max(atomic.bits // 32, 1)

    def gather(registers: Value, lane: Value) -> Value:
        parts = (
            ir.Elements(registers, U32)[lane + part * WARP_SIZE].to(type_) << 32 * part
            for part in range(words)
        )
        return sum(parts, ir.constant(type_, 0))

    @ir.routine(U32, *HANDLER_PARAMETERS, *access.ADDRESS_PARAMETERS, POINTER, POINTER, POINTER, name=name)
    def write(
        warp: Warp,
        worker: Worker,
        record: Record,
        mask: Value,
        low: Value,
        high: Value,
        addend: Value,
        results: Value,
        data: Value,
        comparands: Value,
    ) -> int:
        addresses = Addresses(low, high if is_wide(atomic.space) else ir.constant(U32, 0), addend)
        request = access.Request(
            warp, worker, record, atomic.space, atomic.touch, atomic.bits // 8, addresses
        )
        shows_data = atomic.observed or atomic.touch == Touch.STORE
        parts = clusters.by_block(warp, worker, record, mask, low + addend.to(U32))
        for lanes in parts if atomic.in_cluster else [mask]:
            request.announce(lanes, data if shows_data else ir.constant(POINTER, 0))
            for lane, pointer in request.each_pointer(lanes):
                new, result = update(ir.load(pointer, type_), gather(data, lane), gather(comparands, lane))
                ir.store(pointer, new)
                for part in range(words):
                    ir.Elements(results, U32)[lane + part * WARP_SIZE] = (result >> 32 * part).to(U32)
        return Stop.CONTINUE

    return write


def perform(
    op: Op,
    name: str,
    bits: int,
    update: Update,
    space: Space,
    touch: Touch = Touch.ATOMIC,
    *,
    in_cluster: bool = False,
) -> Value:
    """Gives the first word of the result, for an instruction that has no register to put it in."""
    words, addresses = bits // 32, addresses_of(op, space)
    results = op.registers_in_memory("d", words, written=True)
    sources = []
    for role in ("data", "compare"):
        sources.append(stand_in_registers(words))
        if op.has(role):
            for part in range(1 if op.modifiers.get("type") == "TRANS64" else words):
                ir.Elements(sources[-1], WORDS)[part] = op.raw(role, part=part)
    atomic = Atomic(name, space, bits, not (op.discards("d") and op.discards("pd")), touch, in_cluster)
    op.call(_routine(atomic, update), addresses.low, addresses.high, addresses.addend, results, *sources)
    return ir.load(results, WORDS)


def perform_alone(
    worker: Worker,
    warp: Warp,
    record: Record,
    lane: Value,
    atomic: Atomic,
    update: Update,
    address: Value,
    data: Value,
) -> None:
    """One thread's atomic with no result, from inside a routine."""
    words = max(atomic.bits // 32, 1)
    results, operand = ir.scratch(words * WORDS.size), ir.Elements(ir.scratch(words * WORDS.size), WORDS)
    for part in range(words):
        operand[part] = (data >> 32 * part).to(U32)
    where = warp, worker, record, 1 << lane, 0, 0, address.to(U64)
    access.pass_on(_routine(atomic, update)(*where, results, operand.pointer, operand.pointer))


def update_for(operation: str, type_name: str) -> tuple[int, Update]:
    """The width of an atomic with these modifiers, and what it does."""
    if operation == "ARRIVE":
        return 64, arrive_before_hopper
    if type_name in _BITS:
        return _BITS[type_name], _integer_update(operation, type_name.startswith("S"))
    return _float_update(operation, type_name)


@emits("ATOM", "ATOMG", "ATOMS", "RED", "REDG", unit=Unit.ATOMIC)
def atomic(op: Op) -> None:
    operation, type_name = op.modifiers["op"], op.modifiers["type"]
    bits, update = update_for(operation, type_name)
    result = perform(op, f"{operation}.{type_name}", bits, update, _SPACES.get(op.opcode, Space.GLOBAL))
    op.write("pd", result != 0 if operation.startswith("CAST") else ir.TRUE)


def _integer_update(operation: str, signed: bool) -> Update:
    def update(old: Value, data: Value, comparand: Value) -> tuple[Value, Value]:
        if operation.startswith("CAS"):  # CAST says whether it stored
            equal = old == comparand
            return ir.select(equal, data, old), old if operation == "CAS" else equal.to(old.type)
        type_ = ir.signed(old.type.bits) if signed else old.type
        return _INTEGER_OPERATIONS[operation](old.bitcast(type_), data.bitcast(type_)), old

    return update


def _float_update(operation: str, type_name: str) -> tuple[int, Update]:
    """`type_name` is like "F32.FTZ.RN" or "BF16x4.RN"."""
    if operation not in _FLOAT_OPERATIONS:
        raise Unsupported(f"the atomic {operation}.{type_name}")
    form, _, count = type_name.partition(".")[0].partition("x")
    elements = ir.unsigned(_FLOAT_BITS[form]).vector(int(count or 1))

    def flushed(bits: Value) -> Value:
        return ir.select(bits & 0x7F80_0000 == 0, bits & 0x8000_0000, bits) if "FTZ" in type_name else bits

    def update(old: Value, data: Value, comparand: Value) -> tuple[Value, Value]:
        operands = (_widened(flushed(each.bitcast(elements)), form) for each in (old, data))
        return flushed(_narrowed(_FLOAT_OPERATIONS[operation](*operands), form)), old

    return 8 * elements.size, update


def _widened(bits: Value, form: str) -> Value:
    """A sum of halves is rounded twice by way of f32, which is wide enough for that to do no harm."""
    if form == "BF16":
        return (bits.to(U32) << 16).bitcast(F32)
    return bits.bitcast(F16).to(F32) if form == "F16" else bits.bitcast(F32 if form == "F32" else F64)


def _narrowed(value: Value, form: str) -> Value:
    if form == "F64":
        return value.bitcast(U64)
    bits = value.bitcast(U32)
    if form == "BF16":
        bits = (bits + 0x7FFF + (bits >> 16 & 1) >> 16).to(U16)
    elif form == "F16":
        bits = value.to(F16).bitcast(U16)
    return ir.select(value == value, bits, (1 << bits.type.bits - 1) - 1)


def arrive_before_hopper(old: Value, data: Value, comparand: Value) -> tuple[Value, Value]:
    """An mbarrier's low word is 2**30 - expected. The high one is the phase bit, over 2**31 - pending."""
    new = old + (1 << 32)
    refill = ((old & 0xFFFF_FFFF) + (1 << 30) & 0x7FFF_FFFF) << 32
    return ir.select(new >> 32 & 0x7FFF_FFFF == 0, new | refill, new), old
