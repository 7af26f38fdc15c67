"""Moves between registers, predicates and special registers; selection; logic on predicates."""

from __future__ import annotations

from typing import Any

from wholeprog.encoding.sass.bits import Bits, Choice, always, bits, flag
from wholeprog.encoding.sass.families.common import (
    COMPARISON_RESULTS,
    INT32,
    NEEDED_PS,
    PD,
    SIZE_32,
    SIZE_64,
    UD,
    A,
    B,
    C,
    D,
    printed,
    register,
    result,
    type_width,
    uniform_register,
    unsigned,
)
from wholeprog.encoding.sass.form import UNIFORM_BIT
from wholeprog.encoding.sass.immediates import IntegerSlot
from wholeprog.encoding.sass.isa import AMPERE, BLACKWELL, EVERY_ISA, HOPPER, SINCE_HOPPER
from wholeprog.encoding.sass.operands import Immediate, SpecialRegister
from wholeprog.encoding.sass.rows import OpcodeRow, row, with_twin
from wholeprog.encoding.sass.slots import NamedSlot, PredicateFileSlot, PredicateSlot, Slot

# Runs of consecutive special registers, by the number of the first. Those for graphics are left out.
_SPECIAL_RUNS = {
    0: "LANEID CLOCK VIRTCFG VIRTID",
    32: "TID TID.X TID.Y TID.Z",
    37: "CTAID.X CTAID.Y CTAID.Z NTID",
    44: "SM_SPA_VERSION",
    46: "LWINHI SWINHI SWINLO SWINSZ SMEMSZ SMEMBANKS LWINLO LWINSZ LMEMLOSZ LMEMHIOFF",
    56: "EQMASK LTMASK LEMASK GTMASK GEMASK REGALLOC BARRIERALLOC",
    64: "GLOBALERRORSTATUS",
    66: "WARPERRORSTATUS VIRTUALSMID VIRTUALENGINEID",
    80: "CLOCKLO CLOCKHI GLOBALTIMERLO GLOBALTIMERHI",
    100: " ".join(f"PM{counter} PM_HI{counter}" for counter in range(8)),
    116: " ".join(f"SNAP_PM{counter} SNAP_PM_HI{counter}" for counter in range(8)),
}
_LATER_SPECIAL_RUNS = {
    AMPERE: {},
    HOPPER: {136: "CgaCtaId GpcLocalCgaId"},
    BLACKWELL: {136: "CgaCtaId GpcLocalCgaId CgaSize"},
}


def _special_registers(runs: dict[int, str]) -> NamedSlot:
    names = {
        code: f"SR_{name}"
        for first, run in runs.items()
        for code, name in enumerate(run.split(), start=first)
    }
    return NamedSlot(
        bits(72, 8), tuple((code, SpecialRegister(name)) for code, name in {**names, 255: "SRZ"}.items())
    )


SPECIAL = {isas: _special_registers(_SPECIAL_RUNS | later) for isas, later in _LATER_SPECIAL_RUNS.items()}
SPECIAL_SIZE = Choice("size", bits(80), "32 64", default="64")
SIZED_D = result(type_width("size"))

WHOLE_QUAD = 0xF << 72  # MOV can leave out lanes of each quad, which only graphics does
WIDE_BIT = Choice("size", bits(80), "? 64")
WIDE_A, WIDE_IMMEDIATE = A.but(width=2), unsigned(24, 64, width=2)
WIDE_UD = UD.but(width=2)
SELECTED_IMMEDIATE = IntegerSlot(bits(32, 33), is_signed=True, width=2)

BYTE = Choice("byte", bits(76, 2), "B0 B1 B2 B3", default="B0")
PREDICATE_BYTE = A.but(swizzles="- B1 B2 B3", swizzle_field=bits(76, 2))
SIGNED_MASK = B.but(immediate=INT32)
PREDICATE_MASK = B.but(immediate=unsigned(32, 32, default=Immediate(0xFF)))

LUT = always("style", "LUT")
LUTS: dict[str, Any] = {
    "lut": unsigned(72, 8),
    "lut2": unsigned(16, 8, default=Immediate(0), printed_on=EVERY_ISA),
}
SPLIT_LUTS = {**LUTS, "lut": IntegerSlot(bits(64, 3) + bits(72, 5))}
PS3 = PredicateSlot(68)
PREDICATES: dict[str, Any] = {**COMPARISON_RESULTS, "ps": NEEDED_PS, "ps2": PredicateSlot(77), "ps3": PS3}
SIGN_A, SIGN_B, SIGN_C = (
    source.but(takes=takes, swizzles="SIGN", swizzle_field=Bits())
    for source, takes in ((A, "R"), (B, "RCU"), (C, "R"))
)


def _to_uniform(isas: tuple[str, ...], code: int, source: Slot, *options: Choice) -> list[OpcodeRow]:
    accumulate = flag("accumulate", 84, "OR").only("OR")
    return [
        row("R2UR", code, options, isas=isas, pd=PD, d=UD, a=source),
        row(
            "R2UR",
            code,
            [accumulate, *options],
            isas=isas,
            pd=printed(PD).but(also_read=True),
            d=UD,
            a=source,
        ),
    ]


# fmt: off
ROWS = [
    row("MOV", 0x002, [SIZE_32], ones=WHOLE_QUAD, d=D, a=B),
    row("MOV", 0x002, [WIDE_BIT], isas=BLACKWELL, ones=WHOLE_QUAD, d=result(2), a=B.but(width=2, takes="RU")),
    # ptxas parks a uniform register with it, and takes it back with R2UR.FILL.
    row("MOV", 0x002, [SIZE_32, flag("spill", 88).only("SPILL")], isas=BLACKWELL, ones=WHOLE_QUAD,
        d=D, a=B.but(takes="U")),
    row("MOV", 0x402, [SIZE_64], isas=BLACKWELL, d=result(2), a=WIDE_IMMEDIATE),
    row("UMOV", 0x882, [SIZE_32], uniform=True, d=UD, a=unsigned(32, 32)),
    row("UMOV", 0xC82, [SIZE_32], uniform=True, ones=UNIFORM_BIT, d=UD, a=uniform_register(32)),
    row("UMOV", 0xC82, [WIDE_BIT], isas=BLACKWELL, uniform=True, ones=UNIFORM_BIT,
        d=WIDE_UD, a=uniform_register(32, 2)),
    row("UMOV", 0x482, [SIZE_64], isas=BLACKWELL, uniform=True, ones=UNIFORM_BIT,
        d=WIDE_UD, a=WIDE_IMMEDIATE),

    # a where ps is true, and otherwise b.
    *with_twin(row("SEL", 0x007, [SIZE_32], d=D, a=A, b=B, ps=NEEDED_PS), 0x087),
    *with_twin(row("SEL", 0x607, [SIZE_64], isas=BLACKWELL,
                   d=result(2), a=WIDE_A, b=B.but(width=2), ps=NEEDED_PS), 0xC87),
    *with_twin(row("SEL", 0x407, [SIZE_64], isas=BLACKWELL,
                   d=result(2), a=WIDE_A, b=SELECTED_IMMEDIATE, ps=NEEDED_PS), 0x487),
    row("SEL", 0xE07, [SIZE_64], isas=BLACKWELL, ones=UNIFORM_BIT,
        d=result(2), a=WIDE_A, b=uniform_register(32, 2), ps=NEEDED_PS),

    *(row("S2R", 0x919, isas=isas, d=D, a=special) for isas, special in SPECIAL.items()),
    *(row("S2UR", 0x9C3, isas=isas, uniform=True, d=UD, a=special) for isas, special in SPECIAL.items()),
    *(row("CS2R", 0x805, [SPECIAL_SIZE], isas=isas, d=SIZED_D, a=special)
      for isas, special in SPECIAL.items()),
    row("CS2UR", 0x8CB, [SPECIAL_SIZE], isas=BLACKWELL, uniform=True,
        d=UD.but(width=type_width("size")), a=SPECIAL[BLACKWELL]),

    *_to_uniform(AMPERE, 0x3C2, register(24)),
    *_to_uniform(HOPPER, 0x2CA, register(24, reuse=122)),
    *_to_uniform(BLACKWELL, 0x2CA, register(24, reuse=122), Choice("mode", bits(86, 2), "- FILL BROADCAST")),

    # The predicates that `mask` selects, to or from one byte of a register.
    row("P2R", 0x003, [BYTE], isas=AMPERE, d=D, predicates=PredicateFileSlot(), a=A, mask=SIGNED_MASK),
    row("P2R", 0x003, [BYTE], isas=SINCE_HOPPER, d=D, predicates=PredicateFileSlot(), a=A, mask=B),
    row("R2P", 0x004, predicates=PredicateFileSlot(written=True), a=PREDICATE_BYTE, mask=PREDICATE_MASK),
    row("P2R", 0x003, [BYTE], d=D, predicates=PredicateFileSlot(), a=A,
        mask=B.but(takes="I")).twin(0x083, opcode="UP2UR"),
    row("R2P", 0x004, predicates=PredicateFileSlot(written=True), a=PREDICATE_BYTE,
        mask=PREDICATE_MASK.but(takes="I")).twin(0x084, opcode="UR2UP"),

    # pd is lut of the three sources, and pd2 is lut2 of them. A register gives its sign bit.
    row("PLOP3", 0x81C, [LUT], **PREDICATES, **SPLIT_LUTS),
    row("PLOP3", 0x81C, [LUT], ones=1 << 67, **{**PREDICATES, "ps3": PS3.but(uniform=True)}, **SPLIT_LUTS),
    row("UPLOP3", 0x89C, [LUT], uniform=True,
        **{role: slot.but(uniform=True) for role, slot in PREDICATES.items()}, **SPLIT_LUTS),
    *with_twin(row("PLOP3", 0x01D, [LUT], **COMPARISON_RESULTS,
                   ps=NEEDED_PS, b=SIGN_B, ps3=PS3, **LUTS), 0x09D),
    *with_twin(row("PLOP3", 0x01E, [LUT], **COMPARISON_RESULTS,
                   ps=NEEDED_PS, b=SIGN_B, c=SIGN_C, **LUTS), 0x09E),
    *with_twin(row("PLOP3", 0x01F, [LUT], **COMPARISON_RESULTS,
                   a=SIGN_A, b=SIGN_B, c=SIGN_C, **LUTS), 0x09F),
]
# fmt: on
