"""Conversions between integer and floating-point types."""

from __future__ import annotations

import math

from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import F32, F64, S32, U8, U32, Value
from wholeprog.simulator.opcodes.emitter import Op, Unit, Unsupported
from wholeprog.simulator.opcodes.semantics import directed
from wholeprog.simulator.opcodes.semantics.definition import (
    INTEGER_TYPES,
    computes,
    flag,
    limits_of,
    part_of,
    pick,
    pick_swizzle,
    saturated_to,
    with_signs,
)
from wholeprog.simulator.opcodes.semantics.floats import QUIET
from wholeprog.simulator.opcodes.semantics.formats import (
    BYTE_FORMATS,
    DOUBLE,
    FLOAT_FORMATS,
    ROUNDINGS,
    SINGLE,
    TENSOR_FLOAT,
    Format,
    bits_of,
    flushed,
    is_nan,
    made_finite,
    normal,
    rectified,
    rounded,
    sum_to_odd,
    value_of,
)

# LLVM's name for each way to reach a whole number.
TO_WHOLE = {"ROUND": "roundeven", "FLOOR": "floor", "CEIL": "ceil", "TRUNC": "trunc"}
PARTS = {8: {"": 0, "B1": 1, "B2": 2, "B3": 3}, 16: {"": 0, "H1": 1}}
PACKED_FORMATS = FLOAT_FORMATS | BYTE_FORMATS | {"TF32": TENSOR_FLOAT}
LEAST_SCALE = 2.0**-127
MERGE_SHIFTS = {"": 0, "H1": 16, "24": 0, "28": 0}  # .24 and .28 only say how many bits are kept


def source_bits(op: Op, role: str, type_: ir.Type) -> Value:
    """An operand of any width. A narrow one is the part that its swizzle names."""
    place = pick_swizzle(op, role, PARTS.get(type_.bits, {"": 0}))
    return op.raw(role, type_) if type_.bits >= 32 else part_of(op.raw(role), type_, place)


def source_float(op: Op, role: str, form: Format) -> Value:
    """.FTZ applies to f32 alone."""
    value = value_of(source_bits(op, role, form.storage), form)
    return with_signs(op, role, normal(value) if form == SINGLE and flag(op, "ftz") else value)


def source_keeping_nan(op: Op, form: Format) -> Value:
    """The operand of F2F or FRND, in which `-x` and `|x|` leave a NaN's sign alone."""
    plain = value_of(source_bits(op, "a", form.storage), form)
    return ir.select(is_nan(plain), plain, source_float(op, "a", form))


def write_extended(op: Op, value: Value) -> None:
    """A narrow result fills its register, with its sign if it is a signed integer."""
    op.write("d", value.to(U32) if value.type.bits < 32 else value)


def write_float(op: Op, value: Value, form: Format, rounding: str = "RN") -> None:
    if form == DOUBLE:
        # The payload of a NaN is kept.
        wide = bits_of(value.to(F64))
        op.write("d", ir.select(is_nan(value), wide | QUIET, wide))
    else:
        write_extended(op, narrowed(op, value, form, rounding))


def narrowed(op: Op, value: Value, form: Format, rounding: str) -> Value:
    bits = rounded(value, form, rounding)
    return flushed(bits, form) if form == SINGLE and flag(op, "ftz") else bits


def to_integer(op: Op, value: Value, type_: ir.Type) -> Value:
    """Saturating. NaN gives the top bit alone, or zero with .NTZ."""
    whole = ir.intrinsic(pick(op, "round", TO_WHOLE), value)
    low, high = limits_of(type_)
    result = type_.vector(value.type.lanes)
    # Not `to`, whose saturation LLVM does a lane at a time.
    exact = ir.compute(result, f"{'fptosi' if type_.is_signed else 'fptoui'} {whole} to {result.text}")
    limited = ir.select(whole >= float(high + 1), high, ir.select(whole > float(low), exact, low))
    return ir.select(is_nan(value), 0 if flag(op, "ntz") else 1 << type_.bits - 1, limited)


@computes("F2I UF2I", Unit.CONVERSION, "dtype atype round ftz ntz", swizzles="a")
def float_to_integer(op: Op) -> None:
    value = source_float(op, "a", pick(op, "atype", FLOAT_FORMATS))
    write_extended(op, to_integer(op, value, pick(op, "dtype", INTEGER_TYPES)))


@computes("I2F I2FP UI2F UI2FP", Unit.CONVERSION, "dtype atype round", swizzles="a")
def integer_to_float(op: Op) -> None:
    number = source_bits(op, "a", pick(op, "atype", INTEGER_TYPES))
    form, rounding = pick(op, "dtype", FLOAT_FORMATS), pick(op, "round", ROUNDINGS)
    if rounding == "RN" and form in (SINGLE, DOUBLE):
        op.write("d", number.to(F32 if form == SINGLE else F64))
    elif number.type.bits < 64:
        write_float(op, number.to(F64), form, rounding)
    else:
        high, low = (number & -(1 << 32)).to(F64), number.to(U32).to(F64)
        value = directed.add(high, low, rounding) if form == DOUBLE else sum_to_odd(high, low)
        write_float(op, value, form, rounding)


@computes("F2F UF2F", Unit.CONVERSION, "dtype atype round ftz", swizzles="a")
def float_to_float(op: Op) -> None:
    source, form = (pick(op, name, FLOAT_FORMATS) for name in ("atype", "dtype"))
    value, rounding = source_keeping_nan(op, source), pick(op, "round", ROUNDINGS)
    if source != DOUBLE or form == DOUBLE:
        write_float(op, value, form, rounding)
        return
    # A NaN that is narrowed from f64 keeps its sign, and of its payload has only the quiet bit.
    quiet = form.infinity | (1 << (form.fraction_bits - 1))
    nan = (bits_of(value) >> 63).to(form.storage) * form.sign | quiet
    write_extended(op, ir.select(is_nan(value), nan, narrowed(op, value, form, rounding)))


@computes("FRND UFRND", Unit.CONVERSION, "dtype atype round ftz", swizzles="a")
def round_to_whole(op: Op) -> None:
    form = pick(op, "atype", FLOAT_FORMATS)
    write_float(op, ir.intrinsic(pick(op, "round", TO_WHOLE), source_keeping_nan(op, form)), form)


@computes("I2I UI2I", Unit.INTEGER, "dtype atype sat")
def narrow_integer(op: Op) -> None:
    write_extended(op, saturated_to(op.read("a", S32), pick(op, "dtype", INTEGER_TYPES)))


def write_packed(op: Op, parts: list[Value], bits: int) -> None:
    """Parts of `bits` each, the first at the low end. What room is left takes the low end of `c`."""
    word = ir.constant(U32, 0)
    for place, part in enumerate(parts):
        word = word | (part.to(U32) & (1 << bits) - 1) << bits * place
    if op.has("c") and bits * len(parts) < 32:
        word = word | op.raw("c") >> pick_swizzle(op, "c", MERGE_SHIFTS) << bits * len(parts)
    op.write("d", word)


@computes("I2IP UI2IP", Unit.INTEGER, "dtype atype sat", swizzles="c")
def pack_integers(op: Op) -> None:
    type_ = pick(op, "dtype", INTEGER_TYPES)
    low, high = limits_of(type_)
    low = pick(op, "sat", {"SAT": low, "SATRELU": 0})
    write_packed(op, [ir.minimum(ir.maximum(op.read(role, S32), low), high) for role in "ba"], type_.bits)


@computes("F2IP UF2IP", Unit.INTEGER, "dtype atype round ntz relu", swizzles="c")
def pack_floats_as_integers(op: Op) -> None:
    type_, values = pick(op, "dtype", INTEGER_TYPES), [source_float(op, role, SINGLE) for role in "ba"]
    values = list(map(rectified, values)) if flag(op, "relu") else values
    write_packed(op, [to_integer(op, value, type_) for value in values], type_.bits)


def scale_of(op: Op, value: Value) -> Value:
    """An E8 is an exponent alone: no sign and no zero, and all ones for NaN."""
    magnitude, nudge = (
        bits_of(abs(value)),
        pick(op, "round", {"RZ": 0, "RP": (1 << SINGLE.fraction_bits) - 1}),
    )
    exponent = ir.select(abs(value) <= LEAST_SCALE, 0, magnitude + nudge >> SINGLE.fraction_bits)
    return ir.select(is_nan(value), 255, ir.minimum(exponent, 254) if flag(op, "satfinite") else exponent)


def value_of_scale(exponent: Value) -> Value:
    value = (exponent.to(U32) << SINGLE.fraction_bits).bitcast(F32)
    return ir.select(exponent == 0, LEAST_SCALE, ir.select(exponent == 255, math.nan, value))


def packing_sources(op: Op) -> list[Value]:
    """One or two f32, or with UNPACK_B a pair of narrower floats."""
    if op.modifiers["atype"] == "E8":
        return [value_of_scale(part_of(source_bits(op, "b", ir.U16), U8, place)) for place in (0, 1)]
    form = pick(op, "atype", PACKED_FORMATS)
    if form == SINGLE:
        return [source_float(op, role, SINGLE) for role in "ba" if op.has(role)]
    pair = source_bits(op, "b", ir.unsigned(2 * form.stride))
    return [value_of((pair >> form.stride * place).to(form.storage), form) for place in (0, 1)]


@computes("F2FP UF2FP", Unit.INTEGER, "dtype atype mode round relu satfinite", swizzles="bc")
def pack_floats(op: Op) -> None:
    values = packing_sources(op)
    if op.has("scale"):  # a byte for each of the two
        scales = op.raw("scale") >> pick_swizzle(op, "scale", {"": 0, "H0": 0, "H1": 16})
        values = [value * value_of_scale(part_of(scales, U8, place)) for place, value in enumerate(values)]
    if op.modifiers["dtype"] == "E8":
        write_packed(op, [scale_of(op, value) for value in values], 8)
        return
    form = pick(op, "dtype", PACKED_FORMATS)
    if form.storage == U8 and not flag(op, "satfinite"):
        raise Unsupported(f"F2FP.{op.modifiers['dtype']} without .SATFINITE")
    values = list(map(rectified, values)) if flag(op, "relu") else values
    values = [made_finite(value, form) for value in values] if flag(op, "satfinite") else values
    results = [rounded(value, form, pick(op, "round", ROUNDINGS)) for value in values]
    if form == TENSOR_FLOAT:
        op.write("d", results[0] << SINGLE.fraction_bits - form.fraction_bits)
    else:
        write_packed(op, results, form.stride)
