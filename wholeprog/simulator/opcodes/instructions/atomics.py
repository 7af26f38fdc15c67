"""Atomics, and the barriers in shared memory (mbarrier) that are built on them.

Lanes go in order, lowest first. A launch with global atomics runs on one core, so none needs a host atomic.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

from wholeprog.encoding.targets import WARP_SIZE
from wholeprog.simulator.engine.state import Record, Space, Stop, Touch, Warp, Worker
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.handlers import stand_in_registers
from wholeprog.simulator.jit.ir import F16, F32, F64, POINTER, U16, U32, U64, WORDS, Value
from wholeprog.simulator.opcodes import access
from wholeprog.simulator.opcodes.addressing import Addresses, addresses_of, is_wide
from wholeprog.simulator.opcodes.emitter import HANDLER_PARAMETERS, Op, Unit, Unsupported, emits
from wholeprog.simulator.opcodes.instructions.copies import finish_copies

# From what is in memory, the data and the value to compare with: what to store, and the thread's result.
Update: TypeAlias = Callable[[Value, Value, Value], tuple[Value, Value]]

_SPACES = {"ATOM": Space.GENERIC, "ATOMS": Space.SHARED}
_BITS = {"U32": 32, "S32": 32, "32": 32, "64": 64, "S64": 64, "128": 128}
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
class _Atomic:
    """`name` tells it from every other. One whose result is `observed` can take a lock."""

    name: str
    space: Space
    bits: int
    observed: bool
    touch: Touch = Touch.ATOMIC


def _routine(atomic: _Atomic, update: Update) -> ir.Routine:
    """After the addresses, it takes pointers to the registers of the result, the data and the comparand."""
    name = f"atomic.{atomic.space.name}.{atomic.name}.{atomic.observed}"
    if atomic.space == Space.GENERIC:
        return access.generic(
            name, lambda space: _routine(replace(atomic, space=space), update), (Space.SHARED,)
        )
    type_, words = ir.unsigned(atomic.bits), atomic.bits // 32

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
        request.announce(mask, data if shows_data else ir.constant(POINTER, 0))
        for lane, pointer in request.each_pointer(mask):
            new, result = update(ir.load(pointer, type_), gather(data, lane), gather(comparands, lane))
            ir.store(pointer, new)
            for part in range(words):
                ir.Elements(results, U32)[lane + part * WARP_SIZE] = (result >> 32 * part).to(U32)
        return Stop.CONTINUE

    return write


def _perform(
    op: Op, name: str, bits: int, update: Update, space: Space, touch: Touch = Touch.ATOMIC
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
    atomic = _Atomic(name, space, bits, not (op.discards("d") and op.discards("pd")), touch)
    op.call(_routine(atomic, update), addresses.low, addresses.high, addresses.addend, results, *sources)
    return ir.load(results, WORDS)


@emits("ATOM", "ATOMG", "ATOMS", "RED", "REDG", unit=Unit.ATOMIC)
def atomic(op: Op) -> None:
    operation, type_name = op.modifiers["op"], op.modifiers["type"]
    update: Update
    if operation == "ARRIVE":
        bits, update = 64, _arrive_before_hopper
    elif type_name in _BITS:
        bits, update = _BITS[type_name], _integer_update(operation, type_name.startswith("S"))
    else:
        bits, update = _float_update(operation, type_name)
    result = _perform(op, f"{operation}.{type_name}", bits, update, _SPACES.get(op.opcode, Space.GLOBAL))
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


# An mbarrier's layout is as ptxas initialises and tests it. Counts are negative, so that arrivals add.


def _arrive_before_hopper(old: Value, data: Value, comparand: Value) -> tuple[Value, Value]:
    """The low word is 2**30 - expected. The high one is the phase bit, over 2**31 - pending."""
    new = old + (1 << 32)
    refill = ((old & 0xFFFF_FFFF) + (1 << 30) & 0x7FFF_FFFF) << 32
    return ir.select(new >> 32 & 0x7FFF_FFFF == 0, new | refill, new), old


# From sm_90: the lowest bit and the width of each count. The phase is the top bit.
_EXPECTED, _TRANSACTIONS, _PENDING = (1, 20), (21, 21), (43, 20)
# What each kind of arrival adds to the pending count and to the transactions, given its register.
_ARRIVALS: dict[str, Callable[[Value], tuple[Value | int, Value | int]]] = {
    "A1TR": lambda data: (1, data),
    "A1T0": lambda data: (1, 0),
    "A0T1": lambda data: (0, 1),
    "A0TR": lambda data: (0, data),
    "A0TX": lambda data: (0, -data),
    "ART0": lambda data: (data, 0),
    "ARVCNT": lambda data: (1, 0),
    "TRANSCNT": lambda data: (0, -1),
}


def _arrival(kind: str, *, drops: bool = False, masked: bool = False) -> Update:
    def update(old: Value, data: Value, comparand: Value) -> tuple[Value, Value]:
        def count(field: tuple[int, int], added: Value | int) -> Value:
            return (old >> field[0]) + added & (1 << field[1]) - 1

        arrivals, bytes_ = _ARRIVALS[kind](data)
        expected = count(_EXPECTED, arrivals if drops else 0)
        pending, transactions = count(_PENDING, arrivals), count(_TRANSACTIONS, bytes_)
        complete = (pending == 0) & (transactions == 0)
        phase = (old >> 63 ^ complete.to(U64)) << 63
        pending = ir.select(complete, expected, pending)
        new = phase | pending << _PENDING[0] | transactions << _TRANSACTIONS[0] | expected << _EXPECTED[0]
        # TMASK puts the lanes that shared one update in the low word. Here each lane has its own.
        return new, old >> 32 << 32 if masked else old

    return update


@emits("ARRIVES", unit=Unit.ATOMIC)
def arrive_after_copies(op: Op) -> None:
    op.call(finish_copies, op.warp.commits + 1)
    kind = op.modifiers["count"]
    if op.isa == "sm_86":
        _perform(op, "ARRIVE.64", 64, _arrive_before_hopper, Space.SHARED)
    else:
        _perform(op, f"SYNCS.{kind}", 64, _arrival(kind or "ARVCNT"), Space.SHARED)


@emits("SYNCS", unit=Unit.ATOMIC)
def use_mbarrier(op: Op) -> None:
    operation = op.modifiers["op"]
    if operation == "ARRIVE":
        kind, drops, masked = (
            op.modifiers["count"],
            bool(op.modifiers["optout"]),
            op.modifiers["result"] == "TMASK",
        )
        update = _arrival(kind, drops=drops, masked=masked)
        _perform(op, f"SYNCS.{kind}.{drops}.{masked}", 64, update, Space.SHARED)
    elif operation == "PHASECHK":
        passed = _perform(
            op, "PHASECHK", 64, lambda old, data, _: (old, old >> 63 ^ data >> 31), Space.SHARED
        )
        op.write("pd", passed != 0)
    elif operation == "EXCH":
        if not op.discards("d"):
            raise Unsupported("SYNCS.EXCH with a result")
        op.mask = op.mask & -op.mask  # a uniform instruction runs once for the warp
        _perform(op, "INIT", 64, lambda old, data, _: (data, old), Space.SHARED, Touch.STORE)
