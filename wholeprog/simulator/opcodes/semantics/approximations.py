"""The functions of the special function unit, as Taylor series, so that every host gives the same bits.

Each takes and gives f32, and is within one ulp. A GPU's tables are a little less accurate, and differ.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from wholeprog.encoding.targets import WARP_SIZE
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import F32, F64, S32, Value
from wholeprog.simulator.opcodes.semantics.formats import SINGLE, bits_of

SINGLES = F32.vector(WARP_SIZE)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    total = ir.constant(x.type, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = ir.intrinsic("fma", total, x, coefficient)
    return total


def exp2(x: Value) -> Value:
    """Results below the least normal number are zero."""
    # Adding 1.5 * 2**23 rounds to a whole number, and leaves that in the low bits.
    shifted = x + 1.5 * 2**23
    fraction = x - (shifted - 1.5 * 2**23)
    power = polynomial(fraction, [math.log(2) ** n / math.factorial(n) for n in range(8)])
    scaled = (bits_of(power) + (bits_of(shifted) << SINGLE.fraction_bits)).bitcast(F32)
    return ir.select(x >= -126.0, ir.select(x < 128.0, scaled, math.inf), ir.select(x < 0.0, 0.0, x))


@ir.routine(SINGLES, SINGLES)
def log2(x: Value) -> Value:
    """Of a number that is not denormal."""
    root_half = bits_of(ir.constant(F32, math.sqrt(0.5)))
    exponent = (bits_of(x) - root_half).bitcast(S32) >> SINGLE.fraction_bits
    mantissa = (x.bitcast(S32) - (exponent << SINGLE.fraction_bits)).bitcast(F32).to(F64)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    series = polynomial(ratio * ratio, [2 / math.log(2) / n for n in range(1, 14, 2)])
    result = ir.intrinsic("fma", series, ratio, exponent.to(F64)).to(F32)
    result = ir.select(x > 0.0, result, ir.select(x == 0.0, ir.constant(F32, -math.inf), math.nan))
    return ir.select(x == math.inf, x, result)


@ir.routine(SINGLES, SINGLES)
def sine(turns: Value) -> Value:
    """The angle is in whole turns: compilers multiply by 1 / 2 pi first."""
    angle = _within_half_turn(turns)
    folded = ir.select(abs(angle) > 0.25, ir.intrinsic("copysign", 0.5, angle) - angle, angle)
    return ir.select(turns == 0.0, turns, _sine_within_quarter_turn(folded))


@ir.routine(SINGLES, SINGLES)
def cosine(turns: Value) -> Value:
    return _sine_within_quarter_turn(0.25 - abs(_within_half_turn(turns)))


def _within_half_turn(turns: Value) -> Value:
    return (turns - ir.intrinsic("roundeven", turns)).to(F64)


def _sine_within_quarter_turn(turns: Value) -> Value:
    coefficients = [(-1) ** (n // 2) * math.tau**n / math.factorial(n) for n in range(1, 16, 2)]
    return (polynomial(turns * turns, coefficients) * turns).to(F32)


@ir.routine(SINGLES, SINGLES)
def tanh(x: Value) -> Value:
    """From m = exp(2x) - 1 as m / (m + 2). The series gives m at x / 32, and five doublings follow."""
    wide = abs(x).to(F64)
    small = ir.select(wide > 10.0, 10.0, wide) * (2 / 32)
    excess = polynomial(small, [1 / math.factorial(n) for n in range(1, 11)]) * small
    for _ in range(5):
        excess = excess * (excess + 2.0)
    return ir.intrinsic("copysign", (excess / (excess + 2.0)).to(F32), x)
