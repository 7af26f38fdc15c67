"""Floating-point formats: how their bits become values, and how values are rounded to them.

Narrow formats are held as their bits and computed on in f32 or f64. To round twice without harm, the first
rounding is "to odd": an inexact result gets its last bit set, so that the second can still see which side
of a tie the exact value was on (Boldo and Melquiond, 2008).
"""

from __future__ import annotations

from dataclasses import dataclass

from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import Value

ROUNDINGS = {name: name for name in ("RN", "RM", "RP", "RZ")}


@dataclass(frozen=True)
class Format:
    """A floating-point format.

    Attributes:
        specials: how many of the highest magnitudes are not numbers, where that is not as IEEE 754 has it.
    """

    exponent_bits: int
    fraction_bits: int
    specials: int | None = None

    @property
    def storage(self) -> ir.Type:
        return ir.unsigned(max(self.stride, 8))

    @property
    def stride(self) -> int:
        """The bits that one takes in a register."""
        return 1 << (self.exponent_bits + self.fraction_bits).bit_length()

    @property
    def sign(self) -> int:
        return 1 << self.exponent_bits + self.fraction_bits

    @property
    def nan(self) -> int:
        """The one NaN that a GPU produces, except in f64. In a format with none, it is the largest number."""
        return self.sign - 1

    @property
    def infinity(self) -> int:
        return self.sign - (1 << self.fraction_bits)

    @property
    def bias(self) -> int:
        return (1 << self.exponent_bits - 1) - 1

    @property
    def largest(self) -> float:
        bits = self.infinity - 1 if self.specials is None else self.nan - self.specials
        exponent, fraction = divmod(bits, 1 << self.fraction_bits)
        return 2.0 ** (exponent - self.bias) * (1 + fraction / (1 << self.fraction_bits))


HALF, BFLOAT, SINGLE, DOUBLE = Format(5, 10), Format(8, 7), Format(8, 23), Format(11, 52)
TENSOR_FLOAT = Format(8, 10)
FLOAT_FORMATS = {"F16": HALF, "BF16": BFLOAT, "F32": SINGLE, "F64": DOUBLE}
BYTE_FORMATS = {
    "E5M2": Format(5, 2),
    "E4M3": Format(4, 3, specials=1),
    "E3M2": Format(3, 2, specials=0),
    "E2M3": Format(2, 3, specials=0),
    "E2M1": Format(2, 1, specials=0),
}


def bits_of(value: Value) -> Value:
    return value.bitcast(ir.unsigned(value.type.bits))


def is_nan(value: Value) -> Value:
    return value != value


def value_of(bits: Value, form: Format) -> Value:
    """The number that the bits stand for, exactly: an f64 for doubles, and otherwise an f32."""
    if form == HALF:
        return bits.bitcast(ir.F16).to(ir.F32)
    if form in (BFLOAT, TENSOR_FLOAT):
        return (bits.to(ir.U32) << SINGLE.fraction_bits - form.fraction_bits).bitcast(ir.F32)
    if form.storage == ir.U8:
        # Lined up with a half's fields, it lacks only the difference between the two biases.
        wide = bits.to(ir.U16)
        magnitude = wide & form.sign - 1
        half = magnitude << HALF.fraction_bits - form.fraction_bits | (wide & form.sign) * (
            HALF.sign // form.sign
        )
        half = ir.select(magnitude == form.nan, HALF.nan, half) if form.specials else half
        return value_of(half, HALF) * 2.0 ** (HALF.bias - form.bias)
    return bits.bitcast(ir.F64 if form == DOUBLE else ir.F32)


def flushed(bits: Value, form: Format) -> Value:
    """A denormal becomes a zero of the same sign."""
    return ir.select(bits & form.infinity == 0, bits & form.sign, bits)


def normal(single: Value) -> Value:
    """An f32 with denormals flushed."""
    return flushed(bits_of(single), SINGLE).bitcast(ir.F32)


def saturated(value: Value) -> Value:
    """Clamped to [+0, 1], with NaN as +0."""
    return ir.select(value > 0.0, ir.select(value < 1.0, value, 1.0), 0.0)


def rectified(value: Value) -> Value:
    """ReLU. NaN stays NaN."""
    return ir.select(value <= 0.0, 0.0, value)


def made_finite(value: Value, form: Format) -> Value:
    """Clamped to the format's finite range. NaN stays NaN."""
    value = ir.select(value > form.largest, form.largest, value)
    return ir.select(value < -form.largest, -form.largest, value)


def rounded(value: Value, form: Format, rounding: str = "RN") -> Value:
    """An f32 or f64 in a format of at most 32 bits. One of 8 or fewer needs `made_finite` first."""
    if value.type.bits == 64 and form != SINGLE:
        value = _single_to_odd(value)
    bits = _nearest(value, form)
    if rounding != "RN":
        back = abs(value_of(bits, form).to(value.type.scalar))
        outward = {"RZ": ir.FALSE, "RP": value > 0.0, "RM": value < 0.0}[rounding]
        bits = bits + (outward & (back < abs(value))).to(form.storage)
        bits = bits - (~outward & (back > abs(value))).to(form.storage)
    return ir.select(is_nan(value), form.nan, bits)


def sum_to_odd(first: Value, second: Value) -> Value:
    """A sum rounded to odd. Knuth's two-sum gives its error, which is NaN if the sum is not finite."""
    total = first + second
    share = total - first
    error = (first - (total - share)) + (second - share)
    inexact = abs(error) > 0.0
    overshot = inexact & ((error < 0.0) != (total < 0.0))
    return _jammed(total, inexact, overshot)


def _single_to_odd(value: Value) -> Value:
    single = value.to(ir.F32)
    back = abs(single.to(ir.F64))
    overshot = back > abs(value)
    return _jammed(single, overshot | (back < abs(value)), overshot)


def _jammed(value: Value, inexact: Value, overshot: Value) -> Value:
    bits = bits_of(value)
    return (bits - overshot.to(bits.type) | inexact.to(bits.type)).bitcast(value.type.scalar)


def _nearest(value: Value, form: Format) -> Value:
    if form in (SINGLE, HALF):
        return bits_of(value.to(ir.F32 if form == SINGLE else ir.F16))
    dropped = SINGLE.fraction_bits - form.fraction_bits
    if form.exponent_bits == SINGLE.exponent_bits:
        return _drop_bits(bits_of(value), dropped).to(form.storage)
    # A denormal is found by adding a number whose last place is worth the format's least step.
    anchor = ir.constant(ir.F32, 2.0 ** (1 - form.bias + dropped))
    denormal = bits_of(abs(value) + anchor) - bits_of(anchor)
    normal = _drop_bits(bits_of(abs(value)), dropped) - (SINGLE.bias - form.bias << form.fraction_bits)
    magnitude = ir.select(abs(value) < 2.0 ** (1 - form.bias), denormal, normal)
    return (magnitude | (bits_of(value) >> 31) * form.sign).to(ir.U8)


def _drop_bits(bits: Value, count: int) -> Value:
    """A right shift that rounds to nearest, ties to even."""
    return bits + ((1 << count - 1) - 1) + (bits >> count & 1) >> count


def extreme(first: Value, second: Value, form: Format, least: Value, *, keeps_nan: bool) -> Value:
    """The least or greatest of two floats' bits. -0 is below +0, and a NaN loses unless `keeps_nan`."""
    x, y = value_of(first, form), value_of(second, form)
    chosen = ir.select(ir.select(least, x < y, x > y) | is_nan(y), first, second)
    chosen = ir.select(x == y, ir.select(least, first | second, first & second), chosen)
    return ir.select(is_nan(x) | is_nan(y) if keeps_nan else is_nan(x) & is_nan(y), form.nan, chosen)


def with_xor_of_signs(bits: Value, first: Value, second: Value, form: Format) -> Value:
    """For .XORSIGN, which takes the operands' signs from before `|x|` applies."""
    return ir.select(bits == form.nan, bits, bits & form.sign - 1 | (first ^ second) & form.sign)
