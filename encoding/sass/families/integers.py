"""Integer arithmetic, logic and comparisons."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from wholeprog.encoding.sass.bits import Choice, always, bits, flag, implied
from wholeprog.encoding.sass.families.common import (
    BITS32,
    COMBINE,
    COMPARISON_RESULTS,
    INT32,
    NEEDED_PS,
    NO_C,
    PD,
    PD2,
    PS,
    SIGNEDNESS,
    SIZE_32,
    SIZE_64,
    A,
    B,
    C,
    D,
    printed,
    result,
    sources,
    type_width,
    unsigned,
)
from wholeprog.encoding.sass.form import Alias
from wholeprog.encoding.sass.isa import BEFORE_BLACKWELL, BLACKWELL, HOPPER
from wholeprog.encoding.sass.operands import PT, RZ, Immediate, Register, UniformRegister
from wholeprog.encoding.sass.rows import OpcodeRow, row, with_twin
from wholeprog.encoding.sass.slots import Operands, PredicateSlot, Slot

SIGNED_B = B.but(immediate=INT32)
CARRY = printed(PS.but(default=~PT))
CARRY2 = printed(PredicateSlot(77, default=~PT))
A_AND_B_SIGNS = 1 << 72 | 1 << 63
WRAP = flag("wrap", 75, "W")
X = flag("x", 74)


def _carries(extended: bool, *unused: Slot, **carries: PredicateSlot) -> dict[str, Any]:
    """With .X the carries come in as operands. Without it their fields are unused, and hold !PT."""
    return {"unused": unused, **carries} if extended else {"unused": (*unused, *carries.values())}


def _imad_alias(operands: Operands) -> str:
    a, b, c = operands["a"], operands["b"], operands["c"]
    if isinstance(b, UniformRegister) or isinstance(c, UniformRegister):
        return ""
    a_is_zero, b_is_zero, c_is_zero = (isinstance(x, Register) and x.index == RZ.index for x in (a, b, c))
    factor = b.bits if isinstance(b, Immediate) else None
    if a_is_zero or b_is_zero or factor == 0 or (factor == 1 and c_is_zero):
        return "MOV"
    if factor == 1:
        return "IADD"
    is_shift = factor is not None and factor.bit_count() == 1 and factor not in (1 << 16, 1 << 31)
    return "SHL" if is_shift and c_is_zero else ""


# fmt: off
def _adders(extended: bool) -> Iterator[OpcodeRow]:
    """Under .X a source's sign bit inverts it, and otherwise negates it."""
    x, sign = (X.only("X"), "~") if extended else (X.only("-"), "-")
    carry = _carries(extended, ps=CARRY)

    for size, width in ((SIZE_32, 1), (SIZE_64, 2)):
        a, b, c = sources(INT32, sign, width=width)
        iadd3 = row("IADD3", 0x010, [size, x], not_both=A_AND_B_SIGNS,
                    d=result(width), pd=PD.but(printed_on=BLACKWELL), pd2=PD2.but(printed_on=BLACKWELL),
                    a=a, b=b, c=c.but(takes="R"), **_carries(extended, ps=CARRY, ps2=CARRY2))
        yield from with_twin(iadd3, 0x090) if width == 1 else [iadd3.twin(0x097)]

    a, b, _ = sources(INT32, sign, width=type_width("size"))
    yield row("IADD", 0x035, [Choice("size", bits(73), "32 64", default="32"), x], isas=BLACKWELL,
              not_both=A_AND_B_SIGNS, d=result(type_width("size")), pd=PD, a=a, b=b, **carry)

    addend = C.but(immediate=INT32, signs=sign)
    wide_addend = addend.but(width=2, takes="RCU")
    yield from with_twin(row("IMAD", 0x024, [implied("mode", "LO"), SIGNEDNESS, x],
                             alias=None if extended else Alias(("MOV", "SHL", "IADD"), _imad_alias),
                             d=D, a=A, b=SIGNED_B, c=addend, **_carries(extended, PD, ps=CARRY)), 0x0A4)
    yield from with_twin(row("IMAD", 0x025, [always("mode", "WIDE"), SIGNEDNESS, x],
                             d=result(2), pd=PD, a=A, b=SIGNED_B, c=wide_addend, **carry), 0x0A5)
    yield from with_twin(row("IMAD", 0x027, [always("mode", "HI"), SIGNEDNESS, x],
                             d=D, pd=PD, a=A, b=SIGNED_B, c=wide_addend, **carry), 0x0A6, BLACKWELL)

    # LEA adds b to a shifted left. With .HI the shift is of the pair c:a, or with .SX32 of a sign-extended.
    a, b, _ = sources(BITS32, sign)
    for hi, sx32, middle in (
        ("-",  "-",    {"b": b}),
        ("HI", "SX32", {"b": b}),
        ("HI", "-",    {"b": b, "c": C.but(takes="R")}),
        ("HI", "-",    {"b": B.but(takes="R"), "c": C.but(takes="I")}),  # the shift covers b's sign bit
    ):
        modifiers = [flag("hi", 80).only(hi), x, flag("sx32", 73).only(sx32)]
        unused = [] if "c" in middle else [NO_C]
        operands: dict[str, Any] = {"d": D, "pd": PD, "a": a, **middle, "shift": unsigned(75, 5)}
        yield from with_twin(row("LEA", 0x011, modifiers, not_both=A_AND_B_SIGNS,
                                 **operands, **_carries(extended, *unused, ps=CARRY)), 0x091)


def _comparisons(isas: tuple[str, ...], types: Choice) -> Iterator[OpcodeRow]:
    """With .EX it compares upper halves, and ps2 is what comparing the lower halves gave."""
    operands: dict[str, Any] = {**COMPARISON_RESULTS, "a": TYPED_A, "b": TYPED_B, "ps": printed(PS)}
    yield from with_twin(row("ISETP", 0x00C, [COMPARE, types, COMBINE, EX.only("-")], isas=isas,
                             unused=[PredicateSlot(68, default=PT)], **operands), 0x08C)
    yield from with_twin(row("ISETP", 0x00C, [COMPARE, types, COMBINE, EX.only("EX")], isas=isas,
                             **operands, ps2=PredicateSlot(68)), 0x08C)
# fmt: on


COMPARE = Choice("compare", bits(76, 3), "F LT EQ LE GT NE GE T")
EX = flag("ex", 72)
TYPED_A, TYPED_B, _ = sources(INT32, width=type_width("type"))

RELU = flag("relu", 76)
HOPPER_LANES = Choice("type", bits(72, 2), "U32 S32 U16x2 S16x2", default="S32")
BLACKWELL_LANES = Choice("type", bits(72, 3), "U32 S32 U16x2 S16x2 U8x4 S8x4")
DOT_PRODUCT = Choice("mode", bits(76, 2), "4A 2A.LO ? 2A.HI")
DOT_B_TYPE = Choice("btype", bits(74), "U8 S8")
CARRYLESS_A, CARRYLESS_B, CARRYLESS_C = sources(BITS32, takes="RCU", width=2, reuse_on=BEFORE_BLACKWELL)
UNCACHED_B = B.but(reuse_on=())  # the slower units have no operand cache

# fmt: off
ROWS = [
    *_adders(extended=False),
    *_adders(extended=True),
    *_comparisons(BEFORE_BLACKWELL, SIGNEDNESS),
    *_comparisons(BLACKWELL, Choice("type", bits(73) + bits(80), "U32 S32 U64 S64", default="S32")),

    # Minimum and maximum: the minimum where ps is true.
    row("IMNMX", 0x017, [SIGNEDNESS], isas=BEFORE_BLACKWELL, d=D, a=A, b=SIGNED_B, ps=NEEDED_PS),
    *with_twin(row("IMNMX", 0x017, [Choice("type", bits(73, 2), "U32 S32 U64 S64", default="S32")],
                   isas=BLACKWELL, pd=printed(PD), pd2=printed(PD2), d=result(type_width("type")),
                   a=TYPED_A, b=TYPED_B, ps=NEEDED_PS, ps2=CARRY2), 0x085),
    row("VIMNMX", 0x048, [HOPPER_LANES, RELU], isas=HOPPER, unused=[PD, PD2],
        d=D, a=A, b=SIGNED_B, ps=NEEDED_PS),
    *with_twin(row("VIMNMX", 0x048, [BLACKWELL_LANES, RELU], isas=BLACKWELL, unused=[PD, PD2],
                   d=D, a=A, b=SIGNED_B, ps=NEEDED_PS), 0x04A),
    row("VIMNMX3", 0x00F, [HOPPER_LANES, RELU], isas=HOPPER,
        d=D, a=A, b=B, c=C.but(takes="R"), ps=NEEDED_PS),
    row("VIADDMNMX", 0x046, [HOPPER_LANES, RELU], isas=HOPPER,
        d=D, a=A, b=B.but(signs="-"), c=C, ps=NEEDED_PS),
    row("VIADD", 0x036, [Choice("type", bits(73), "32 16x2", default="32")], isas=HOPPER,
        d=D, a=A, b=B.but(signs="-")),
    *with_twin(row("VIADD", 0x036, [Choice("type", bits(73, 3), "32 16x2 S32 S16x2 U8x4 S8x4"),
                                    flag("sat", 80, "ISAT")],
                   isas=BLACKWELL, not_both=A_AND_B_SIGNS,
                   d=D, a=A.but(signs="-"), b=B.but(signs="-")), 0x049),

    *with_twin(row("IABS", 0x013, d=D, a=SIGNED_B), 0x04D, BLACKWELL),
    row("VABSDIFF", 0x014, [SIGNEDNESS], isas=BEFORE_BLACKWELL, d=D, pd=PD, a=A, b=B, c=C),
    row("VABSDIFF4", 0x015, [Choice("type", bits(73), "U8 S8", default="S8"), flag("accumulate", 75, "ACC")],
        isas=BEFORE_BLACKWELL, d=D, pd=PD, a=A, b=B, c=C),
    *(row("IDP", 0x026, [DOT_PRODUCT.only(modes), Choice("atype", bits(73), types), DOT_B_TYPE],
          d=D, a=A, b=B.but(takes="RCU"), c=C.but(takes="R", signs="-"))
      for modes, types in (("4A", "U8 S8"), ("2A.LO 2A.HI", "U16 S16"))),
    row("CLMAD", 0x02C, [Choice("mode", bits(77), "LO HI")], d=result(2),  # a product without carries
        a=CARRYLESS_A, b=CARRYLESS_B, c=CARRYLESS_C),

    # pd is whether the result is not zero, ORed with ps, or with .PAND ANDed.
    *with_twin(row("LOP3", 0x012, [always("style", "LUT"), flag("pand", 80)],
                   pd=PD, d=D, a=A, b=B, c=C.but(takes="R"), lut=unsigned(72, 8), ps=CARRY), 0x092),
    *with_twin(row("SHF", 0x019, [Choice("direction", bits(76), "L R"), WRAP,
                                  Choice("type", bits(73, 2), "S64 U64 S32 U32"), flag("hi", 80)],
                   d=D, a=A, b=B, c=C), 0x099),
    row("PRMT", 0x016, [Choice("mode", bits(72, 3), "IDX F4E B4E RC8 ECL ECR RC16", default="IDX")],
        d=D, a=A, b=B, c=C),
    row("PRMT", 0x016, [implied("mode", "IDX")], d=D, a=A, b=B, c=C.but(takes="R")).twin(0x096),
    *with_twin(row("SGXT", 0x01A, [WRAP, SIGNEDNESS], d=D, a=A, b=B), 0x09A),
    *with_twin(row("BMSK", 0x01B, [WRAP], d=D, a=A, b=B), 0x09B),
    *with_twin(row("FLO", 0x100, [SIGNEDNESS, flag("shift", 74, "SH")],
                   d=D, pd=PD, a=UNCACHED_B.but(signs="~")), 0x0BD),
    *with_twin(row("BREV", 0x101, d=D, a=UNCACHED_B), 0x0BE),
    *with_twin(row("POPC", 0x109, d=D, a=UNCACHED_B.but(signs="~")), 0x0BF),
]
# fmt: on
