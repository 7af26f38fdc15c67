"""Logic, shifts and bit fields."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import S32, U32, U64, Value
from wholeprog.simulator.opcodes.emitter import Op, Unit
from wholeprog.simulator.opcodes.semantics.definition import (
    INTEGER_TYPES,
    computes,
    flag,
    pick,
    refuse_results,
)

# PRMT's modes as ordinary selectors, 16 bits for each value of the low two bits of `b`.
PERMUTE_MODES = {
    "IDX": None,
    "F4E": 0x6543_5432_4321_3210,
    "B4E": 0x0123_7012_6701_5670,
    "RC8": 0x3333_2222_1111_0000,
    "ECL": 0x3333_3222_3211_3210,
    "ECR": 0x3210_2210_1110_0000,
    "RC16": 0x3232_1010_3232_1010,
}


def look_up(table: int, inputs: Sequence[Value]) -> Value:
    """The bitwise function with this truth table. The first input is the highest bit of the row number."""
    first, *rest = inputs
    if not rest:
        return (ir.constant(first.type, 0), ~first, first, ir.constant(first.type, -1))[table]
    half = 1 << len(rest)
    if_set, if_clear = divmod(table, 1 << half)
    base = look_up(if_clear, rest)
    return base if if_set == if_clear else base ^ first & look_up(if_set ^ if_clear, rest)


@computes("LOP3 ULOP3", Unit.INTEGER, "style pand")
def logic(op: Op) -> None:
    result = look_up(op.literal("lut"), [op.read(role) for role in "abc"])
    op.write("d", result)
    if not op.discards("pd"):
        combine = operator.and_ if flag(op, "pand") else operator.or_
        op.write("pd", combine(result != 0, op.predicate("ps")))


@computes("PLOP3 UPLOP3", Unit.INTEGER, "style", swizzles="abc")
def predicate_logic(op: Op) -> None:
    """Each input is a predicate, or a register's sign."""
    inputs = [
        op.predicate(predicate) if op.has(predicate) else op.raw(register, S32) < 0
        for predicate, register in (("ps", "a"), ("ps2", "b"), ("ps3", "c"))
    ]
    for result, table in (("pd", "lut"), ("pd2", "lut2")):
        if not op.discards(result):
            op.write(result, look_up(op.literal(table), inputs))


def limited(op: Op, amount: Value, width: int = 32) -> Value:
    """A count of bits wraps with .W, and otherwise stops at the width."""
    return amount & width - 1 if flag(op, "wrap") else ir.minimum(amount, width)


@computes("SHF USHF", Unit.INTEGER, "direction wrap type hi")
def funnel_shift(op: Op) -> None:
    """A word of `c:a` shifted by `b`. The type gives the sign, and the width at which `b` is limited."""
    type_, left = pick(op, "type", INTEGER_TYPES), pick(op, "direction", {"L": True, "R": False})
    amount, low, high = limited(op, op.read("b"), type_.bits), op.read("a"), op.read("c")
    zero = ir.constant(U32, 0)
    fill = (high.bitcast(S32) >> 31).bitcast(U32) if type_.is_signed else zero
    # The wanted word, then those that the shift brings toward it.
    words = [high, low, zero, zero, zero] if left else [low, high, fill, fill, fill]
    words = words if flag(op, "hi") == left else words[1:]
    near, far = words[:2]
    for skipped in range(1, type_.bits // 32 + 1):
        reached = amount >= 32 * skipped
        near, far = ir.select(reached, words[skipped], near), ir.select(reached, words[skipped + 1], far)
    op.write(
        "d", ir.intrinsic("fshl", near, far, amount) if left else ir.intrinsic("fshr", far, near, amount)
    )


@computes("PRMT UPRMT", Unit.INTEGER, "mode")
def permute_bytes(op: Op) -> None:
    """Each nibble of `b` picks a byte of `c:a`, or with its top bit set that byte's sign."""
    low, selector, high = (op.read(role) for role in "abc")
    if (mode := pick(op, "mode", PERMUTE_MODES)) is not None:
        selector = (ir.constant(U64, mode) >> (selector & 3) * 16).to(U32)
    chosen = []
    for place in range(4):
        nibble = selector >> 4 * place
        word = ir.select(nibble & 4 == 0, low, high)
        at_top = (word << (~nibble & 3) * 8).bitcast(S32)
        byte = at_top >> ir.select(nibble & 8 == 0, 24, 31)
        chosen.append((byte.bitcast(U32) & 255) << 8 * place)
    op.write("d", chosen[0] | chosen[1] | chosen[2] | chosen[3])


def low_mask(width: Value) -> Value:
    return ir.select(width < 32, (1 << (width & 31)) - 1, -1)


@computes("BMSK UBMSK", Unit.INTEGER, "wrap")
def bit_mask(op: Op) -> None:
    """`b` ones, from bit `a` up."""
    position, width = limited(op, op.read("a")), limited(op, op.read("b"))
    op.write("d", ir.select(position < 32, low_mask(width) << (position & 31), 0))


@computes("SGXT USGXT", Unit.INTEGER, "wrap type")
def extend(op: Op) -> None:
    """The low `b` bits of `a`, extended."""
    width = limited(op, op.read("b"))
    unused = 32 - width & 31
    op.write("d", ir.select(width == 0, 0, op.read("a", pick(op, "type", INTEGER_TYPES)) << unused >> unused))


@computes("FLO UFLO", Unit.CONVERSION, "type shift")
def find_leading_one(op: Op) -> None:
    """The place of the highest bit that is not a sign, or with .SH its distance from the top; else -1."""
    refuse_results(op, "pd")
    value = op.read("a", pick(op, "type", INTEGER_TYPES))
    digits = value ^ value >> 31 if value.type.is_signed else value
    zeros = ir.leading_zeros(digits)
    op.write("d", ir.select(digits == 0, -1, zeros) if flag(op, "shift") else 31 - zeros)


@computes("POPC UPOPC", Unit.CONVERSION)
def count_ones(op: Op) -> None:
    op.write("d", ir.popcount(op.read("a")))


@computes("BREV UBREV", Unit.CONVERSION)
def reverse(op: Op) -> None:
    op.write("d", ir.intrinsic("bitreverse", op.read("a")))


@computes("CLMAD", Unit.INTEGER, "mode")
def carryless_multiply_add(op: Op) -> None:
    """Half of the product of two polynomials over GF(2), plus a third."""
    a, b, high = op.raw("a", U64), op.raw("b", U64), pick(op, "mode", {"LO": False, "HI": True})
    total = ir.Variable(ir.per_lane(op.raw("c", U64)))
    for place in ir.counting(64):
        term = a >> 1 >> 63 - place if high else a << place
        total.set(total ^ ir.select(b >> place & 1 == 0, 0, term))
    op.write("d", total.get())
