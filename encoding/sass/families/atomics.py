"""Atomic operations. RED is one with no result; before sm_90 its name does not end in G."""

from __future__ import annotations

from collections.abc import Iterator

from wholeprog.encoding.sass.addresses import AddressSlot
from wholeprog.encoding.sass.bits import Choice, Modifiers, always, bits
from wholeprog.encoding.sass.families.addressing import (
    EVICTION,
    OFFSET,
    STORE_ORDER,
    E,
    global_modes,
    plain_global_mode,
    uniform_field,
    window_modes,
)
from wholeprog.encoding.sass.families.common import PD, printed, register, result
from wholeprog.encoding.sass.form import UNIFORM_BIT
from wholeprog.encoding.sass.isa import AMPERE, BLACKWELL, HOPPER, SINCE_HOPPER
from wholeprog.encoding.sass.rows import OpcodeRow, row

_WIDTHS = {
    **dict.fromkeys(("64", "S64", "F64", "F32x2", "F16x4", "BF16x4"), 2),
    **dict.fromkeys(("128", "F32x4", "F16x8", "BF16x8"), 4),
}


def _width(modifiers: Modifiers) -> int:
    return _WIDTHS.get(modifiers["type"].partition(".")[0], 1)


OLD, DATA, NEW = result(_width), register(32, _width), register(64, _width)

OPERATION = Choice("op", bits(87, 4), "ADD MIN MAX INC DEC AND OR XOR EXCH")
REDUCTION = Choice("op", bits(87, 3), "ADD MIN MAX INC DEC AND OR XOR")
FLOAT_OPERATION = Choice("op", bits(88, 2), "ADD MIN MAX")
SWAP = Choice("op", bits(87, 2), "CAS CAST ? CAST.SPIN")  # CAST gives whether it stored, not the old value

AMPERE_TYPE = Choice("type", bits(73, 3), "U32 S32 64 F32.FTZ.RN F16x2.RN S64 F64.RN", default="U32")
INTEGER_TYPE = Choice("type", bits(73, 3), "U32 S32 64 S64 128", default="U32")
FLOAT_TYPE = Choice(
    "type",
    bits(73, 4),
    "F16x2.RN F16x4.RN F16x8.RN BF16x2.RN BF16x4.RN BF16x8.RN ? ? ? "
    "F32.FTZ.RN F32x2.FTZ.RN F32x4.FTZ.RN F32.RN F32x2.RN F32x4.RN F64.RN",
)
SWAPPED_TYPES = {AMPERE: INTEGER_TYPE.only("U32 S32 64"), SINCE_HOPPER: INTEGER_TYPE.only("U32 S32 64 128")}
SCALED = AddressSlot(OFFSET, stride=bits(78, 2))


def _global_rows() -> Iterator[OpcodeRow]:
    # Blackwell's wider uniform field pushes out the bits that choose the kind of address.
    # fmt: off
    for opcode, code, isas, operation, types, wide_bit, descriptor_bit in (
        ("ATOM",  0x18A, AMPERE,    OPERATION,       AMPERE_TYPE,  70, 71),
        ("ATOM",  0x18A, HOPPER,    OPERATION,       INTEGER_TYPE, 70, 71),
        ("ATOM",  0x18A, BLACKWELL, OPERATION,       INTEGER_TYPE, 63, 76),
        ("ATOM",  0x1A2, HOPPER,    FLOAT_OPERATION, FLOAT_TYPE,   70, 71),
        ("ATOM",  0x1A2, BLACKWELL, FLOAT_OPERATION, FLOAT_TYPE,   63, 90),
        ("ATOMG", 0x1A8, AMPERE,    OPERATION,       AMPERE_TYPE,  70, 71),
        ("ATOMG", 0x1A8, HOPPER,    OPERATION,       INTEGER_TYPE, 70, 71),
        ("ATOMG", 0x1A8, BLACKWELL, OPERATION,       INTEGER_TYPE, 63, 76),
        ("ATOMG", 0x1A3, HOPPER,    FLOAT_OPERATION, FLOAT_TYPE,   70, 71),
        ("ATOMG", 0x1A3, BLACKWELL, FLOAT_OPERATION, FLOAT_TYPE,   63, 90),
    ):
        offset = bits(40, 23) if wide_bit == 63 else OFFSET
        modes = global_modes(0x800 | code, 64, wide_bit, descriptor_bit, isas, offset, needs_base=True)
        for mode in (*modes, plain_global_mode(0x200 | code, isas=isas)):
            yield row(opcode, mode.code, [E, operation, EVICTION, types, STORE_ORDER], isas=mode.isas,
                      ones=mode.ones, pd=printed(PD), d=OLD, address=mode.address, data=DATA)

    integer_type = INTEGER_TYPE.only("U32 S32 64 S64")
    for opcode, code, isas, operation, types, descriptor_bit in (
        ("RED",  0x98E, AMPERE,    REDUCTION,       AMPERE_TYPE,  71),
        ("REDG", 0x98E, HOPPER,    REDUCTION,       integer_type, 71),
        ("REDG", 0x98E, BLACKWELL, REDUCTION,       integer_type, 81),
        ("REDG", 0x9A6, HOPPER,    FLOAT_OPERATION, FLOAT_TYPE,   71),
        ("REDG", 0x9A6, BLACKWELL, FLOAT_OPERATION, FLOAT_TYPE,   81),
    ):
        for mode in (*global_modes(code, 64, 90, descriptor_bit, isas), plain_global_mode(code, isas=isas)):
            yield row(opcode, mode.code, [E, operation, EVICTION, types, STORE_ORDER], isas=mode.isas,
                      ones=mode.ones, scoreboards="R", address=mode.address, data=DATA)

    for isas, types in SWAPPED_TYPES.items():
        for opcode, code, swap in (("ATOM", 0x38B, SWAP), ("ATOMG", 0x3A9, always("op", "CAS"))):
            yield row(opcode, code, [E, swap, EVICTION, types, STORE_ORDER], isas=isas,
                      pd=printed(PD), d=OLD, address=AddressSlot(OFFSET, width=2), compare=DATA, data=NEW)
    # fmt: on


COUNTED = SCALED.but(uniform=uniform_field(64))
COUNT_THREADS = (always("op", "POPC.INC"), always("type", "32"))

# fmt: off
ROWS = [
    *_global_rows(),
    *(row("ATOMS", mode.code, [OPERATION, types], isas=isas, ones=mode.ones,
          d=OLD, address=mode.address, data=DATA)
      for isas, types in SWAPPED_TYPES.items() for mode in window_modes(0x38C, 0x98C, 64, scaled=True)),
    *(row("ATOMS", 0x38D, [SWAP, types], isas=isas, d=OLD, address=SCALED, compare=DATA, data=NEW)
      for isas, types in SWAPPED_TYPES.items()),
    row("ATOMS", 0x58D, [SWAP.only("CAST CAST.SPIN"), SWAPPED_TYPES[SINCE_HOPPER]], isas=BLACKWELL,
        pd=printed(PD), address=SCALED, compare=DATA, data=NEW),

    # POPC.INC adds the number of threads that name an address. ARRIVE is sm_86's arrival at an mbarrier.
    row("ATOMS", 0xF8C, COUNT_THREADS, isas=AMPERE, ones=UNIFORM_BIT | 10 << 87, d=OLD, address=COUNTED),
    row("ATOMS", 0xF8C, COUNT_THREADS, isas=SINCE_HOPPER, ones=UNIFORM_BIT | 11 << 87,
        d=OLD, address=COUNTED),
    row("ATOMS", 0xF8C, [always("op", "ARRIVE"), INTEGER_TYPE.only("64")], isas=AMPERE,
        ones=UNIFORM_BIT | 9 << 87, d=OLD, address=COUNTED),
    *(row("ATOM", 0xF8A, [E, always("op", operation), EVICTION, size, STORE_ORDER], isas=AMPERE,
          ones=UNIFORM_BIT | code << 87, pd=printed(PD), d=OLD,
          address=AddressSlot(OFFSET, width=2, uniform=uniform_field(64), wide=70))
      for operation, code, size in (("ARRIVE", 9, INTEGER_TYPE.only("64")),
                                    ("POPC.INC", 10, always("type", "32")))),
]
# fmt: on
