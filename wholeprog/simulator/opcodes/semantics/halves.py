"""Arithmetic on pairs of f16 or bf16, and Blackwell's sums of one of them with an f32."""

from __future__ import annotations

from collections.abc import Callable

from wholeprog.simulator.jit.ir import F32, F64, U16, Value
from wholeprog.simulator.opcodes.emitter import Op, Unit
from wholeprog.simulator.opcodes.semantics import directed
from wholeprog.simulator.opcodes.semantics.definition import (
    computes,
    flag,
    joined,
    part_of,
    pick,
    pick_swizzle,
    refuse_predicate,
)
from wholeprog.simulator.opcodes.semantics.floats import factors, write_single
from wholeprog.simulator.opcodes.semantics.formats import (
    BFLOAT,
    HALF,
    ROUNDINGS,
    Format,
    extreme,
    flushed,
    rectified,
    rounded,
    saturated,
    sum_to_odd,
    value_of,
    with_xor_of_signs,
)

FORMATS = {"F16": HALF, "F16_V2": HALF, "F32": HALF, "BF16": BFLOAT, "BF16_V2": BFLOAT}

# The half of an operand that the low result takes, and the one that the high result takes.
SWIZZLES = {"": (0, 1), "H0_H0": (0, 0), "H1_H1": (1, 1), "H0_NH1": (0, 1), "H1": (1,)}


def format_of(op: Op) -> Format:
    return pick(op, "format" if "format" in op.modifiers else "type", FORMATS)


def selected(op: Op, role: str, side: int) -> Value:
    return part_of(op.raw(role), U16, pick_swizzle(op, role, SWIZZLES)[side])


def half_bits(op: Op, role: str, side: int) -> Value:
    """What the low (0) or high (1) result takes from an operand."""
    form, source, bits = format_of(op), op.source(role), selected(op, role, side)
    bits = bits & form.sign - 1 if source.absolute else bits
    bits = bits ^ form.sign if source.negate != (side == 1 and source.swizzle == "H0_NH1") else bits
    return flushed(bits, form) if flag(op, "ftz") else bits


def half(op: Op, role: str, side: int) -> Value:
    return value_of(half_bits(op, role, side), format_of(op))


def product(op: Op, side: int) -> Value:
    """Exact: f32 has room for a product of two f16, and f64 for one of two bf16."""
    a, b = factors(op, half(op, "a", side), half(op, "b", side))
    return a * b if format_of(op) == HALF else a.to(F64) * b.to(F64)


def write_halves(op: Op, result: Callable[[int], Value]) -> None:
    """`result` gives each side's value, exact or close enough to round again. .F32 keeps only the low one."""
    if op.modifiers.get("format") == "F32":
        write_single(op, result(0).to(F32))
        return
    form, sides = format_of(op), []
    for value in map(result, (0, 1)):
        value = saturated(value) if flag(op, "sat") else value
        bits = rounded(rectified(value) if flag(op, "relu") else value, form)
        sides.append(flushed(bits, form) if flag(op, "ftz") else bits)
    op.write("d", joined(*sides))


@computes("HADD2", Unit.FP16, "format ftz sat", swizzles="ab", flops=2)
def add(op: Op) -> None:
    """f32 has more than twice the digits, so rounding a sum to it first changes nothing (Figueroa, 1995)."""
    write_halves(op, lambda side: half(op, "a", side) + half(op, "b", side))


@computes("HMUL2", Unit.FP16, "format ftz sat", swizzles="ab", flops=2)
def multiply(op: Op) -> None:
    write_halves(op, lambda side: product(op, side))


@computes("HFMA2", Unit.FP16, "format ftz sat relu pipe", swizzles="abc", flops=4)
def multiply_add(op: Op) -> None:
    """.MMA only chooses the pipe."""
    refuse_predicate(op, "ps", unless=True)

    def result(side: int) -> Value:
        exact = product(op, side)
        addend = half(op, "c", side).to(exact.type.scalar)
        # Compilers load constants with -RZ * RZ + constant, which needs no care.
        return exact + addend if op.is_zero("a") else sum_to_odd(exact, addend)

    write_halves(op, result)


@computes("HMNMX2", Unit.FP16, "format ftz nan xorsign", swizzles="ab", flops=2)
def least_or_greatest(op: Op) -> None:
    form, sides = format_of(op), []
    for side in (0, 1):
        a, b = half_bits(op, "a", side), half_bits(op, "b", side)
        chosen = extreme(a, b, form, op.predicate("ps"), keeps_nan=flag(op, "nan"))
        if flag(op, "xorsign"):
            chosen = with_xor_of_signs(chosen, selected(op, "a", side), selected(op, "b", side), form)
        sides.append(chosen)
    op.write("d", joined(*sides))


@computes("FHADD UFHADD", Unit.FP32, "type round sat", swizzles="a", flops=1)
def add_to_single(op: Op) -> None:
    write_single(op, directed.add(half(op, "a", 0), op.read("b", F32), pick(op, "round", ROUNDINGS)))


@computes("FHFMA UFHFMA", Unit.FP32, "type round sat", swizzles="ab", flops=2)
def multiply_add_to_single(op: Op) -> None:
    a, b, c = half(op, "a", 0), half(op, "b", 0), op.read("c", F32)
    write_single(op, directed.multiply_add(a, b, c, pick(op, "round", ROUNDINGS)))
