"""Arithmetic on f32 and f64."""

from __future__ import annotations

from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import F32, F64, S32, U64, Value
from wholeprog.simulator.opcodes.emitter import Op, Unit
from wholeprog.simulator.opcodes.semantics import directed
from wholeprog.simulator.opcodes.semantics.definition import computes, flag, pick
from wholeprog.simulator.opcodes.semantics.formats import (
    DOUBLE,
    ROUNDINGS,
    SINGLE,
    bits_of,
    extreme,
    is_nan,
    normal,
    rounded,
    saturated,
    with_xor_of_signs,
)

SCALES = {"": 1.0, "D2": 1 / 2, "D4": 1 / 4, "D8": 1 / 8, "M2": 2.0, "M4": 4.0, "M8": 8.0}
ABSORBS = {"": False, "FTZ": False, "FMZ": True}  # with .FMZ, zero times anything is +0
QUIET = 1 << DOUBLE.fraction_bits - 1
INVALID_DOUBLE = DOUBLE.sign | DOUBLE.infinity | QUIET


def single(op: Op, role: str) -> Value:
    """An operand for arithmetic, to which one NaN is as good as another."""
    return normal(op.read_float(role)) if flag(op, "ftz") else op.read_float(role)


def write_single(op: Op, value: Value) -> None:
    value = saturated(value) if flag(op, "sat") else value
    op.write_float("d", normal(value) if flag(op, "ftz") else value, SINGLE.nan)


def factors(op: Op, a: Value, b: Value) -> tuple[Value, Value]:
    if not pick(op, "ftz", ABSORBS):
        return a, b
    absorbed = (a == 0.0) | (b == 0.0)
    return ir.select(absorbed, 0.0, a), ir.select(absorbed, 0.0, b)


@computes("FADD UFADD", Unit.FP32, "ftz round sat", flops=1)
def add(op: Op) -> None:
    write_single(op, directed.add(single(op, "a"), single(op, "b"), pick(op, "round", ROUNDINGS)))


@computes("FMUL UFMUL", Unit.FP32, "ftz round sat scale", flops=1)
def multiply(op: Op) -> None:
    a, b = factors(op, single(op, "a"), single(op, "b"))
    rounding, scale = pick(op, "round", ROUNDINGS), pick(op, "scale", SCALES)
    if scale == 1 and rounding == "RN":
        write_single(op, a * b)
    else:
        write_single(op, rounded(a.to(F64) * scale * b.to(F64), SINGLE, rounding).bitcast(F32))


@computes("FFMA UFFMA", Unit.FP32, "ftz round sat", flops=2)
def multiply_add(op: Op) -> None:
    a, b = factors(op, single(op, "a"), single(op, "b"))
    write_single(op, directed.multiply_add(a, b, single(op, "c"), pick(op, "round", ROUNDINGS)))


@computes("FMNMX UFMNMX", Unit.INTEGER, "ftz nan xorsign", flops=1)
def least_or_greatest(op: Op) -> None:
    a, b = bits_of(single(op, "a")), bits_of(single(op, "b"))
    chosen = extreme(a, b, SINGLE, op.predicate("ps"), keeps_nan=flag(op, "nan"))
    if flag(op, "xorsign"):
        chosen = with_xor_of_signs(chosen, op.raw("a"), op.raw("b"), SINGLE)
    op.write("d", chosen)


@computes("FSEL UFSEL", Unit.INTEGER, "ftz")
def choose(op: Op) -> None:
    """NaNs pass unchanged: compilers also select the halves of doubles with it."""
    chosen = ir.select(op.predicate("ps"), op.read("a", F32), op.read("b", F32))
    op.write("d", normal(chosen) if flag(op, "ftz") else chosen)


@computes("FCHK", Unit.TRANSCENDENTAL)
def check_division(op: Op) -> None:
    """Whether a / b needs the slow path, because a step of the fast one could leave the normal range."""
    a, b = ((op.raw(role, S32) >> SINGLE.fraction_bits & 255) - SINGLE.bias for role in "ab")
    op.write("pd", (a <= -103) | (a >= 128) | (b <= -126) | (b >= 125) | (a - b <= -125) | (a - b >= 127))


def write_double(op: Op, value: Value, roles: str) -> None:
    """A NaN result is the first NaN among `roles`, made quiet. Operand modifiers leave its sign alone."""
    nan = ir.constant(U64, INVALID_DOUBLE)
    for role in reversed(roles):
        nan = ir.select(is_nan(op.raw(role, F64)), op.raw(role, U64) | QUIET, nan)
    op.write("d", ir.select(is_nan(value), nan, bits_of(value)))


@computes("DADD", Unit.FP64, "round", flops=1)
def add_doubles(op: Op) -> None:
    write_double(op, directed.add(op.read("a", F64), op.read("b", F64), pick(op, "round", ROUNDINGS)), "ba")


@computes("DMUL", Unit.FP64, "round", flops=1)
def multiply_doubles(op: Op) -> None:
    product = directed.multiply(op.read("a", F64), op.read("b", F64), pick(op, "round", ROUNDINGS))
    write_double(op, product, "ba")


@computes("DFMA", Unit.FP64, "round", flops=2)
def multiply_add_doubles(op: Op) -> None:
    a, b, c = (op.read(role, F64) for role in "abc")
    write_double(op, directed.multiply_add(a, b, c, pick(op, "round", ROUNDINGS)), "bca")
