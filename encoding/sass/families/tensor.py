"""Tensor cores: d = a * b + c on matrices spread over a warp, and the loads and stores of such matrices."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from wholeprog.encoding.sass.bits import Choice, Modifiers, always, bits, flag, implied
from wholeprog.encoding.sass.families.addressing import window_modes
from wholeprog.encoding.sass.families.common import ROUND, D, register, result, unsigned
from wholeprog.encoding.sass.isa import (
    ADA,
    AMPERE,
    BEFORE_BLACKWELL,
    BLACKWELL,
    EVERY_ISA,
    HOPPER,
    ISAS,
    SINCE_HOPPER,
)
from wholeprog.encoding.sass.operands import URZ, UniformRegister
from wholeprog.encoding.sass.rows import OpcodeRow, row
from wholeprog.encoding.sass.slots import NamedSlot, Width

# The 6- and 4-bit floats are padded to a byte.
_TYPES_BY_BITS = {
    64: "F64",
    32: "F32 S32 TF32",
    16: "F16 BF16",
    8: "U8 S8 E4M3 E5M2 E3M2 E2M3 E2M1",
    4: "U4 S4",
    1: "B1",
}
_ELEMENT_BITS = {name: size for size, names in _TYPES_BY_BITS.items() for name in names.split()}
_BITS_PER_WARP_REGISTER = 32 * 32


def _fragment(matrix: str) -> Width:
    """The registers in which each thread holds its share of matrix a, b or c."""

    def width(modifiers: Modifiers) -> int:
        shape = re.fullmatch(r"(16|8)x?(8)x?(\d+)", modifiers["shape"])
        assert shape
        m, n, k = map(int, shape.groups())
        elements = {"a": m * k // (2 if modifiers.get("sparse") else 1), "b": k * n, "c": m * n}[matrix]
        element = modifiers["dtype" if matrix == "c" else "atype"]
        return max(elements * _ELEMENT_BITS[element] // _BITS_PER_WARP_REGISTER, 1)

    return width


def _matrices(a: dict[str, Any], b: dict[str, Any], c: dict[str, Any] | None = None) -> dict[str, Any]:
    return {
        "d": result(_fragment("c")),
        "a": register(24, _fragment("a"), **{"reuse": 122, "reuse_on": BEFORE_BLACKWELL, **a}),
        "b": register(32, _fragment("b"), reuse=123, **b),
        "c": register(64, _fragment("c"), **(c or {})),
    }


FLOATS = _matrices({"negate": 72}, {"negate": 63})
INTEGERS = _matrices(
    {"swizzle": Choice("layout", bits(73), "ROW")}, {"swizzle": Choice("layout", bits(74), "? COL")}
)
DOUBLES = _matrices(
    {"negate": 72, "absolute": 73},
    {"negate": 63, "absolute": 62, "reuse_on": BEFORE_BLACKWELL},
    {"negate": 75, "absolute": 74},
)
# A sparse a keeps two of every four elements. `metadata` says which, in the threads that `selector` picks.
SPARSITY: dict[str, Any] = {
    "metadata": register(40, reuse=50, reuse_on=BEFORE_BLACKWELL),
    "selector": unsigned(48, 2),
}


def _half_rows() -> Iterator[OpcodeRow]:
    dtype = Choice("dtype", bits(76), "F16 F32")
    atype = Choice("atype", bits(82, 2), "F16 BF16 TF32", default="F16")
    for sparse, atypes, shapes in (
        ("-", "F16 BF16", "1688 16816"),
        ("-", "TF32", "1688 ? 1684"),
        ("SP", "F16 BF16", "? 16816 ? 16832"),
        ("SP", "TF32", "1688 16816"),
    ):
        shape = Choice("shape", bits(75) + bits(78), shapes)
        dtypes = "F32" if atypes == "TF32" else "F16 F32"
        yield row(
            "HMMA",
            0x23C,
            [flag("sparse", 73, "SP").only(sparse), shape, dtype.only(dtypes), atype.only(atypes)],
            legal=lambda modifiers: modifiers["dtype"] == "F32" or modifiers["atype"] == "F16",
            **FLOATS,
            **(SPARSITY if sparse == "SP" else {}),
        )


def _integer_rows() -> Iterator[OpcodeRow]:
    atype = Choice("atype", bits(76) + bits(83), "U8 S8 U4 S4")
    btype = Choice("btype", bits(78) + bits(84), "U8 S8 U4 S4")
    shape = Choice("shape", bits(75) + bits(85, 2), "8816 ? 8832 ? 16816 16832 16864 168128")
    for isas, sparse, types, shapes in (
        (BEFORE_BLACKWELL, "-", "U8 S8", "8816"),
        (EVERY_ISA, "-", "U8 S8", "16816 16832"),
        (AMPERE, "-", "U4 S4", "8832 16832 16864"),
        (EVERY_ISA, "SP", "U8 S8", "16832 16864"),
        (AMPERE, "SP", "U4 S4", "16864 168128"),
    ):
        modifiers = [flag("sparse", 72, "SP").only(sparse), shape.only(shapes), implied("dtype", "S32")]
        modifiers += [atype.only(types), btype.only(types), flag("sat", 82)]
        yield row("IMMA", 0x237, modifiers, isas=isas, **INTEGERS, **(SPARSITY if sparse == "SP" else {}))


def _matrix_count(modifiers: Modifiers) -> int:
    return int(modifiers["count"]) * (2 if modifiers["layout"] == "MT1616" else 1)


BIT_OPERATION = Choice("op", bits(77, 2), "XOR ? AND")
DOUBLE_TYPES = (implied("dtype", "F64"), implied("atype", "F64"))
DOUBLE_SHAPES = {AMPERE: "884", HOPPER: "8x8x4 16x8x4 16x8x8 16x8x16", BLACKWELL: "8x8x4"}

SMALL_SHAPE = Choice("shape", bits(75, 2), "16816 16832 16864")
SMALL_DENSE = (SMALL_SHAPE.only("16816 16832"),)
SMALL_SPARSE = (flag("sparse", 80, "SP").only("SP"), SMALL_SHAPE.only("16832 16864"))
SMALL_TYPES = (
    Choice("dtype", bits(77), "F16 F32"),
    Choice("atype", bits(78) + bits(82, 2), "E4M3 E5M2 ? E3M2 E2M3 E2M1"),
    Choice("btype", bits(79) + bits(84, 2), "E4M3 E5M2 ? E3M2 E2M3 E2M1"),
)
ADA_SMALL_TYPES = [choice.only("F16 F32 E4M3 E5M2") for choice in SMALL_TYPES]


def _scaled_rows() -> Iterator[OpcodeRow]:
    """Each block of a row of a, and of a column of b, is multiplied by a byte of `scale_a` or `scale_b`.

    `choice` says which: from its low end, 2 bits for a's byte, 1 for a's threads, and 2 and 2 for b's.
    A sparse a has its metadata in the first register of `scale_a`, and its scales in the second.
    """
    registers = (*map(UniformRegister, range(ISAS["sm_121"].uniform_registers)), URZ)
    choice = NamedSlot(bits(60, 3) + bits(73, 5), tuple((each.index, each) for each in registers))
    four_bits = [always("atype", "E2M1"), always("btype", "E2M1")]
    four_bits += [Choice("scale", bits(82), "E8 UE4M3"), Choice("blocks", bits(83), "4X 2X", default="2X")]
    for opcode, code, shapes, types in (
        ("QMMA", 0x47A, ("16832", "16864"), [*SMALL_TYPES[1:], always("scale", "E8")]),
        ("OMMA", 0x47F, ("16864", "168128"), four_bits),
    ):
        for sparse, shape in enumerate(shapes):
            start = [always("scaled", "SF"), flag("sparse", 80, "SP").only("SP" if sparse else "-")]
            operands: dict[str, Any] = {
                "d": result(4),
                "a": register(24, 4, negate=72),
                "b": register(32, 4 if sparse else 2, negate=63, reuse=123),
                "c": register(64, 4),
                "scale_a": register(40, 1 + sparse),
                "scale_b": register(52, reuse=51),
                "choice": choice,
                **({"selector": SPARSITY["selector"]} if sparse else {}),
            }
            modifiers = [*start, always("shape", shape), always("dtype", "F32"), *types]
            yield row(opcode, code, modifiers, isas=BLACKWELL, **operands)


# A layout with T transposes. The sizes that end in TO8 widen packed elements to bytes.
LOADED_SIZE = Choice("size", bits(75, 3), "16 ? ? ? ? U4x16P64TO8 U6x16P32TO8 8")
LOADED_LAYOUT = Choice("layout", bits(78, 3), "M88 MT88 M816 ? MT1616")
STORED_SIZE = Choice("size", bits(75), "16 8")
STORED_LAYOUT = Choice("layout", bits(78, 2), "M88 MT88 MT168")
COUNT = Choice("count", bits(72, 2), "1 2 4", default="1")

# fmt: off
ROWS = [
    *_half_rows(),
    *_integer_rows(),
    *(row("BMMA", 0x23D, [Choice("shape", bits(75, 2), "88128 168128 168256"), implied("dtype", "S32"),
                          implied("atype", "B1"), BIT_OPERATION.only(ops), flag("popc", 80).only("POPC")],
          isas=isas, **INTEGERS)
      for isas, ops in ((AMPERE, "XOR AND"), (HOPPER, "AND"))),
    *(row("DMMA", 0x23F, [Choice("shape", bits(76, 2), shapes), *DOUBLE_TYPES, ROUND], isas=isas, **DOUBLES)
      for isas, shapes in DOUBLE_SHAPES.items()),
    row("QMMA", 0x27A, [*SMALL_DENSE, *ADA_SMALL_TYPES], isas=ADA, **INTEGERS),
    row("QMMA", 0x27A, [*SMALL_SPARSE, *ADA_SMALL_TYPES], isas=ADA, **INTEGERS, **SPARSITY),
    row("QMMA", 0x27A, [*SMALL_DENSE, *SMALL_TYPES], isas=BLACKWELL, ones=1 << 74, **FLOATS),
    row("QMMA", 0x27A, [*SMALL_SPARSE, *SMALL_TYPES], isas=BLACKWELL, ones=1 << 74, **FLOATS, **SPARSITY),
    *_scaled_rows(),

    *(row("LDSM", mode.code, [LOADED_SIZE.only(sizes), LOADED_LAYOUT.only(layouts), COUNT.only(counts)],
          isas=isas, ones=mode.ones, d=result(_matrix_count), address=mode.address)
      for isas, sizes, layouts, counts in ((EVERY_ISA, "16",                        "M88 MT88", "1 2 4"),
                                           (BLACKWELL, "U4x16P64TO8 U6x16P32TO8",   "M816",     "1 2 4"),
                                           (BLACKWELL, "U4x16P64TO8 U6x16P32TO8 8", "MT1616",   "1 2"))
      for mode in window_modes(0x83B, 0x83B, 32, signs_alone=True)),
    *(row("STSM", mode.code, [STORED_SIZE.only(size), STORED_LAYOUT.only(layouts), COUNT],
          isas=isas, ones=mode.ones, scoreboards="R", address=mode.address, data=register(32, _matrix_count))
      for isas, size, layouts in ((SINCE_HOPPER, "16", "M88 MT88"), (BLACKWELL, "8", "MT168"))
      for mode in window_modes(0x844, 0x844, 64, signs_alone=True)),
    row("MOVM", 0x23A, [always("size", "16"), always("layout", "MT88")], d=D, a=register(24)),
    row("MOVM", 0x23A, [Choice("size", bits(75), "? U4TO8"), Choice("layout", bits(78), "? M832")],
        isas=BLACKWELL, d=result(2), a=register(24)),
]
# fmt: on
