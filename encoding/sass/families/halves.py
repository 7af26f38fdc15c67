"""Arithmetic on pairs of f16 or bf16."""

from __future__ import annotations

from wholeprog.encoding.sass.bits import Choice, always, bits, flag
from wholeprog.encoding.sass.families.common import (
    COMPARISON_RESULTS,
    FLOAT_COMPARE,
    FMZ_OR_FTZ,
    FTZ,
    MIN_MAX_OPTIONS,
    NEEDED_PS,
    PS,
    SAT,
    D,
    printed,
    sources,
)
from wholeprog.encoding.sass.immediates import BF16, F16, FloatFormat, FloatPairSlot, FloatSlot
from wholeprog.encoding.sass.isa import BEFORE_BLACKWELL, EVERY_ISA, HOPPER, SINCE_HOPPER
from wholeprog.encoding.sass.rows import WIDE_PLACE, OpcodeRow, SourcePlace, row

# A swizzle names the halves that make the upper and the lower lane. With none, they stay where they are.
SWIZZLES = "- ? H0_H0 H1_H1"
LAST_PLACE = SourcePlace(64, negate=84, absolute=83, swizzle=bits(81, 2))

FORMAT = Choice("format", bits(78) + bits(85), "F16_V2 F32 BF16_V2", default="F16_V2")
COMPARED_FORMAT = Choice("format", bits(64, 2), "F16_V2 ? BF16_V2", default="F16_V2")
COMBINE = Choice("combine", bits(69, 2), "AND OR XOR")
RELU = flag("relu", 79).only("RELU")
OUT_OF_BOUNDS = Choice("ftz", FMZ_OR_FTZ.field, "? ? ? OOB")  # the NaN that TMA pads with gives zero


def _rows(name: str, lanes: FloatFormat, isas: tuple[str, ...]) -> list[OpcodeRow]:
    """All the operations on one format. `isas` have them all; the others have only HFMA2 and HMNMX2."""
    a, b, c = sources(FloatPairSlot(lanes), "-|", swizzles=SWIZZLES, last_place=LAST_PLACE)
    addend = c.but(last_place=WIDE_PLACE)
    factor = b.but(swizzles=f"{SWIZZLES} H0_NH1", swizzle_top=bits(86))  # H0_NH1 also negates a lane
    format, compared = FORMAT.only(name), COMPARED_FORMAT.only(name)
    plain_a, plain_b, plain_c = (source.but(swizzles=None) for source in (a, b, c))
    mma_isas = BEFORE_BLACKWELL if lanes is F16 else HOPPER
    # fmt: off
    return [
        row("HADD2", 0x030, [format, FTZ, SAT], isas=isas, d=D, a=a, b=addend),
        row("HMUL2", 0x032, [format, FMZ_OR_FTZ, SAT], isas=isas, d=D, a=a, b=b),
        row("HFMA2", 0x031, [format, FMZ_OR_FTZ, SAT], d=D, a=a, b=factor, c=c),
        row("HFMA2", 0x031, [format, FMZ_OR_FTZ, RELU], d=D, a=a, b=factor, c=c, ps=PS),
        row("HFMA2", 0x031, [format, OUT_OF_BOUNDS, SAT], isas=SINCE_HOPPER, d=D, a=a, b=factor, c=c),
        row("HFMA2", 0x031, [format, OUT_OF_BOUNDS, RELU], isas=SINCE_HOPPER, d=D, a=a, b=factor, c=c, ps=PS),
        row("HFMA2", 0x035, [always("pipe", "MMA"), format, FMZ_OR_FTZ, SAT], isas=mma_isas,
            d=D, a=plain_a, b=plain_b, c=plain_c),
        row("HFMA2", 0x035, [always("pipe", "MMA"), format, FMZ_OR_FTZ, RELU], isas=mma_isas,
            d=D, a=plain_a, b=plain_b, c=plain_c, ps=PS),
        row("HMNMX2", 0x040, [format, *MIN_MAX_OPTIONS], d=D, a=a, b=b, ps=NEEDED_PS),
        row("HSET2", 0x033, [compared, flag("bf", 71), FLOAT_COMPARE, FTZ, COMBINE], isas=isas,
            d=D, a=a, b=addend, ps=printed(PS)),
        row("HSETP2", 0x034, [compared, FLOAT_COMPARE, flag("h_and", 71), FTZ, COMBINE], isas=isas,
            **COMPARISON_RESULTS, a=a, b=addend, ps=printed(PS)),
    ]
    # fmt: on


_WIDENED_A, _, _WIDENED_B = sources(FloatSlot(F16), "-|", swizzles=SWIZZLES, last_place=WIDE_PLACE)

ROWS = [
    *_rows("F16_V2", F16, EVERY_ISA),
    *_rows("BF16_V2", BF16, SINCE_HOPPER),
    # One f32 from the lower lanes. With -RZ for a, it is how compilers widen an f16.
    row(
        "HADD2",
        0x030,
        [FORMAT.only("F32"), FTZ, SAT],
        d=D,
        a=_WIDENED_A.but(signs="-", reuse_on=()),
        b=_WIDENED_B,
    ),
]
