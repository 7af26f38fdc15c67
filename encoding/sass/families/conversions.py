"""Conversions between types. `dtype` is the result's type and `atype` the source's."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from wholeprog.encoding.sass.bits import Choice, always, bits, flag
from wholeprog.encoding.sass.families.common import (
    FTZ,
    INT32,
    NO_A,
    NO_C,
    ROUND,
    A,
    B,
    C,
    D,
    register,
    result,
    type_width,
)
from wholeprog.encoding.sass.immediates import BF16, F16, F32, F64_HIGH, FloatSlot, LowHalfSlot
from wholeprog.encoding.sass.isa import (
    AMPERE,
    BLACKWELL,
    EVERY_ISA,
    HOPPER,
    SINCE_ADA,
    SINCE_HOPPER,
    SM86_ONLY,
)
from wholeprog.encoding.sass.rows import OpcodeRow, row, with_twin

TYPED_D = result(type_width("dtype"))
SOURCE = B.but(reuse_on=())
FLOAT_SOURCES = {
    "F16": SOURCE.but(immediate=FloatSlot(F16), signs="-|", swizzles="- H1", swizzle_inside=True),
    "BF16": SOURCE.but(immediate=FloatSlot(BF16), signs="-|", swizzles="- H1", swizzle_inside=True),
    "F32": SOURCE.but(immediate=FloatSlot(F32), signs="-|"),
    "F64": SOURCE.but(immediate=FloatSlot(F64_HIGH), signs="-|", width=2),
}
INTEGER_SOURCES = {
    "U8 S8": SOURCE.but(takes="RCU", swizzles="- B1 B2 B3"),
    "U16 S16": SOURCE.but(takes="RCU", swizzles="- H1"),
    "U32": SOURCE,
    "S32": SOURCE.but(immediate=INT32),
    "U64 S64": SOURCE.but(takes="RCU", width=2),
}

FLOAT_DTYPE = Choice("dtype", bits(75, 3), "? F16 F32 F64 BF16")
FLOAT_ATYPE = Choice("atype", bits(84, 3), "? F16 F32 F64 BF16")
UNPRINTED_FLOAT_DTYPE = replace(FLOAT_DTYPE, default="F32")
UNPRINTED_FLOAT_ATYPE = replace(FLOAT_ATYPE, default="F32")
INTEGER_TYPES = "U8 S8 U16 S16 U32 S32 U64 S64"
INTEGER_DTYPE = Choice("dtype", bits(72) + bits(75, 2), INTEGER_TYPES, default="S32")
INTEGER_ATYPE = Choice("atype", bits(74) + bits(84, 2), INTEGER_TYPES, default="S32")
TO_INTEGER = Choice("round", bits(78, 2), "ROUND FLOOR CEIL TRUNC", default="ROUND")
NTZ = flag("ntz", 77)  # a NaN becomes zero


def _has_bf16(*types: str) -> tuple[str, ...]:
    return SINCE_HOPPER if "BF16" in types else EVERY_ISA


def _scalar_rows() -> Iterator[OpcodeRow]:
    """Each conversion has one opcode for 32 bits or fewer, and another for when either type has 64."""
    for atype, source in FLOAT_SOURCES.items():
        for dtype in FLOAT_SOURCES:
            wide = "F64" in (atype, dtype)
            if dtype != atype:
                modifiers = [FTZ, FLOAT_DTYPE.only(dtype), FLOAT_ATYPE.only(atype), ROUND]
                isas = EVERY_ISA if (dtype, atype) == ("BF16", "F32") else _has_bf16(atype, dtype)
                convert = row("F2F", 0x110 if wide else 0x104, modifiers, isas=isas, d=TYPED_D, a=source)
                yield from [convert] if wide else with_twin(convert, 0x05B, BLACKWELL)
                continue
            # FRND fills both type fields, and prints one.
            same = replace(FLOAT_DTYPE.only(dtype), default=dtype)
            modifiers = [FTZ, UNPRINTED_FLOAT_ATYPE.only(atype), same, TO_INTEGER]
            rounding = row(
                "FRND", 0x113 if wide else 0x107, modifiers, isas=_has_bf16(atype), d=TYPED_D, a=source
            )
            yield from [rounding] if wide else with_twin(rounding, 0x05D, BLACKWELL)

        for dtypes in ("U8 S8 U16 S16 U32 S32", "U64 S64"):
            wide = "64" in atype + dtypes
            modifiers = [FTZ, INTEGER_DTYPE.only(dtypes), UNPRINTED_FLOAT_ATYPE.only(atype), TO_INTEGER, NTZ]
            convert = row(
                "F2I", 0x111 if wide else 0x105, modifiers, isas=_has_bf16(atype), d=TYPED_D, a=source
            )
            yield from [convert] if wide else with_twin(convert, 0x05C, BLACKWELL)

    for atypes, source in INTEGER_SOURCES.items():
        for dtypes in ("F16 F32", "BF16", "F64"):
            wide = "64" in atypes + dtypes
            modifiers = [UNPRINTED_FLOAT_DTYPE.only(dtypes), INTEGER_ATYPE.only(atypes), ROUND]
            convert = row(
                "I2F", 0x112 if wide else 0x106, modifiers, isas=_has_bf16(dtypes), d=TYPED_D, a=source
            )
            yield from [convert] if wide else with_twin(convert, 0x05A, BLACKWELL)


# The packing conversions put a above b in the result. MERGE_C takes the upper half from c, and UNPACK_B
# reads two narrow floats from one part of b.
FLOAT_B, FLOAT_C = B.but(immediate=FloatSlot(F32)), C.but(immediate=FloatSlot(F32))
HALF_OF_C = FLOAT_C.but(swizzles="- H1", swizzle_field=bits(72))
PACK_MODE = Choice(
    "mode", bits(78) + bits(89, 2), "PACK_AB MERGE_C UNPACK_B PACK_B UNPACK_B_MERGE_C PACK_AB_MERGE_C"
)
PACK_ROUND = Choice("round", bits(79, 2), "RN ? RP RZ", default="RN")

# The uniform datapath has fewer conversions, and its fields lie elsewhere.
PACK_FIELDS = {
    "SATFINITE": flag("satfinite", 77),
    "FINITE": flag("satfinite", 77).only("SATFINITE"),  # where it cannot be left out
    "RELU": flag("relu", 75),
    "dtype": Choice("dtype", bits(76) + bits(85, 3), "F16 BF16 ? E2M1 ? TF32 E2M3 E3M2 E5M2 E4M3 ? ? E8"),
    "atype": Choice("atype", bits(73, 2) + bits(82, 2), "F32 F16 E5M2 E4M3 ? E2M1 E2M3 E3M2 ? BF16 ? E8"),
}
UNIFORM_PACK_FIELDS = {
    "SATFINITE": flag("satfinite", 82),
    "RELU": flag("relu", 74),
    "dtype": Choice("dtype", bits(75, 3), "BF16 F16 ? TF32 E5M2 E4M3"),
    "atype": Choice("atype", bits(84, 2), "E5M2 E4M3 F32 F16"),
}


class _Packing(NamedTuple):
    isas: tuple[str, ...]
    mode: str
    dtypes: str
    atypes: str
    options: str
    rounds: str


# fmt: off
PACKINGS = (
    _Packing(SM86_ONLY, "PACK_AB",          "F16 BF16",  "F32",       "SATFINITE RELU", "RN RZ"),
    _Packing(SM86_ONLY, "MERGE_C",          "F16 BF16",  "F32",       "SATFINITE RELU", "RN RZ"),
    _Packing(SINCE_ADA, "PACK_AB",          "F16 BF16",  "F32",       "SATFINITE RELU", "RN RZ"),
    _Packing(SINCE_ADA, "MERGE_C",          "F16 BF16",  "F32",       "SATFINITE RELU", "RN RZ"),
    _Packing(HOPPER,    "PACK_B",           "TF32",      "F32",       "RELU",           "RN RZ"),
    _Packing(BLACKWELL, "PACK_B",           "TF32",      "F32",       "SATFINITE RELU", "RN RZ"),
    _Packing(SINCE_ADA, "PACK_AB_MERGE_C",  "E5M2 E4M3", "F32",       "SATFINITE RELU", "RN"),
    _Packing(SINCE_ADA, "UNPACK_B_MERGE_C", "E5M2 E4M3", "F16",       "SATFINITE RELU", "RN"),
    _Packing(SINCE_ADA, "UNPACK_B",         "F16",       "E5M2 E4M3", "RELU",           "RN"),
    _Packing(BLACKWELL, "PACK_AB_MERGE_C",  "E2M3 E3M2", "F32",       "SATFINITE RELU", "RN"),
    _Packing(BLACKWELL, "UNPACK_B_MERGE_C", "E2M3 E3M2", "F16",       "SATFINITE RELU", "RN"),
    _Packing(BLACKWELL, "UNPACK_B",         "F16",       "E2M3 E3M2", "RELU",           "RN"),
    _Packing(BLACKWELL, "PACK_AB_MERGE_C",  "E2M1",      "F32",       "FINITE RELU",    "RN"),
    _Packing(BLACKWELL, "UNPACK_B_MERGE_C", "E2M1",      "F16",       "FINITE RELU",    "RN"),
    _Packing(BLACKWELL, "UNPACK_B",         "F16",       "E2M1",      "RELU",           "RN"),
    _Packing(BLACKWELL, "PACK_AB_MERGE_C",  "E8",        "F32",       "SATFINITE",      "RP RZ"),
    _Packing(BLACKWELL, "UNPACK_B_MERGE_C", "E5M2 E4M3", "BF16",      "SATFINITE RELU", "RN"),
    _Packing(BLACKWELL, "UNPACK_B_MERGE_C", "E2M3 E3M2", "BF16",      "SATFINITE RELU", "RN"),
    _Packing(BLACKWELL, "UNPACK_B_MERGE_C", "E2M1",      "BF16",      "FINITE RELU",    "RN"),
    _Packing(BLACKWELL, "UNPACK_B_MERGE_C", "E8",        "BF16",      "SATFINITE",      "RP RZ"),
    _Packing(BLACKWELL, "UNPACK_B",         "BF16",      "E8",        "",               "RN"),
)
# fmt: on


def _packing_row(packing: _Packing, fields: dict[str, Choice], half_of_b: int) -> OpcodeRow:
    dtype, atype = fields["dtype"].only(packing.dtypes), fields["atype"].only(packing.atypes)
    if packing.isas == SM86_ONLY:
        dtype, atype = replace(dtype, default="F16"), replace(atype, default="F32")
    modifiers = [fields[option] for option in packing.options.split()]
    modifiers += [dtype, atype, PACK_MODE.only(packing.mode), PACK_ROUND.only(packing.rounds)]

    operands: dict[str, Any] = {"a": A, "b": FLOAT_B} if "_AB" in packing.mode else {"b": FLOAT_B}
    if packing.atypes == "E2M1":
        operands["b"] = FLOAT_B.but(swizzles="- B1 B2 B3", swizzle_field=bits(72) + bits(half_of_b))
    elif packing.mode == "UNPACK_B":
        operands["b"] = FLOAT_B.but(swizzles="- H1", swizzle_field=bits(half_of_b))
    if "MERGE_C" in packing.mode:
        operands["c"] = FLOAT_C if packing.dtypes == "E2M1" else HALF_OF_C
    unused = [slot for role, slot in (("a", NO_A), ("c", NO_C)) if role not in operands]
    return row("F2FP", 0x03E, modifiers, isas=packing.isas, unused=unused, d=D, **operands)


def _packing_rows() -> Iterator[OpcodeRow]:
    dtypes, atypes = (set(UNIFORM_PACK_FIELDS[name].codes) for name in ("dtype", "atype"))
    for packing in PACKINGS:
        yield _packing_row(packing, PACK_FIELDS, half_of_b=88)
        if dtypes.issuperset(packing.dtypes.split()) and atypes.issuperset(packing.atypes.split()):
            yield _packing_row(packing, UNIFORM_PACK_FIELDS, half_of_b=72).twin(0x0BA, BLACKWELL)


def _scaled_unpacking_rows() -> Iterator[OpcodeRow]:
    """Two narrow floats become bf16, each times a power of two that a byte of `scale` gives."""
    halves, bytes_ = Choice("swizzle", bits(88), "- H1"), Choice("swizzle", bits(72) + bits(88), "- B1 B2 B3")
    in_register = register(64, swizzle=Choice("swizzle", bits(24), "H0 H1"))
    for atypes, part in (("E5M2 E4M3 E2M3 E3M2", halves), ("E2M1", bytes_)):
        modifiers = [PACK_FIELDS["SATFINITE"], PACK_FIELDS["RELU"], PACK_FIELDS["dtype"].only("BF16")]
        modifiers += [PACK_FIELDS["atype"].only(atypes), PACK_MODE.only("UNPACK_B"), PACK_ROUND.only("RN")]
        for code, start, scale in ((0x63E, 32, in_register), (0xE3E, 64, LowHalfSlot(F32))):
            b = register(start, swizzle=part)
            yield row("F2FP", code, modifiers, isas=BLACKWELL, d=D, b=b, scale=scale)


PACKED_INTEGER = Choice("dtype", bits(76, 3), "U8 S8 U16 S16 U2 S2 U4 S4")
FROM_S32 = always("atype", "S32")
SIGNED_B = B.but(immediate=INT32)


# fmt: off
def _integer_packing_rows() -> Iterator[OpcodeRow]:
    """a and b, narrowed, below what is kept of c."""
    for dtypes, kept in (("U8 S8 U16 S16", "- H1"), ("U4 S4", "? ? 24"), ("U2 S2", "? ? ? 28")):
        c = C.but(takes="R", swizzles=kept, swizzle_field=bits(72, 2))
        for isas, saturations, uniform in (
            (AMPERE,       "SAT - SATRELU", False),
            (SINCE_HOPPER, "- SAT SATRELU", False),
            (BLACKWELL,    "- SAT",         True),
        ):
            modifiers = [PACKED_INTEGER.only(dtypes), FROM_S32, Choice("sat", bits(74, 2), saturations)]
            pack = row("I2IP", 0x039, modifiers, isas=isas, d=D, a=A, b=SIGNED_B, c=c)
            yield pack.twin(0x04F) if uniform else pack


ROWS = [
    *_scalar_rows(),
    *with_twin(row("I2FP", 0x045, [FLOAT_DTYPE.only("F32"), INTEGER_ATYPE.only("U32"), ROUND.only("RN RZ")],
                   d=D, a=B), 0x05E, BLACKWELL),
    *with_twin(row("I2FP", 0x045, [FLOAT_DTYPE.only("F32"), replace(INTEGER_ATYPE.only("S32"), default=None),
                                   ROUND.only("RN RZ")], d=D, a=SIGNED_B), 0x05E, BLACKWELL),
    *_packing_rows(),
    *_scaled_unpacking_rows(),
    *with_twin(row("F2IP", 0x043, [Choice("dtype", bits(76), "U8 S8"), always("atype", "F32"),
                                   TO_INTEGER.only("ROUND TRUNC"), flag("ntz", 74), flag("relu", 75)],
                   d=D, a=A, b=FLOAT_B, c=HALF_OF_C), 0x059, BLACKWELL),
    *with_twin(row("I2I", 0x038, [PACKED_INTEGER.only("U8 S8 U16 S16"), FROM_S32, always("sat", "SAT")],
                   d=D, a=SIGNED_B), 0x04E, BLACKWELL),
    *_integer_packing_rows(),
]
# fmt: on
