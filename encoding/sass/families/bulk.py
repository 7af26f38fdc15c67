"""Bulk and tensor copies (TMA), and what else a whole warp asks of its block or cluster, from Hopper on.

Most operands are runs of uniform registers. A `destination` in shared memory is its address and then that of
the mbarrier which counts its bytes, and a `size` has the bytes / 16 in its low half and a mask in its high.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from wholeprog.encoding.sass.addresses import AddressSlot, PolicySlot, RunSlot, SplitRunSlot
from wholeprog.encoding.sass.bits import Choice, Modifiers, always, bits, flag
from wholeprog.encoding.sass.families.addressing import OFFSET, SIZE, size_width, uniform_field
from wholeprog.encoding.sass.families.atomics import REDUCTION
from wholeprog.encoding.sass.families.common import PD, register, type_width, uniform_register, unsigned
from wholeprog.encoding.sass.form import UNIFORM_BIT
from wholeprog.encoding.sass.isa import BLACKWELL, SINCE_HOPPER
from wholeprog.encoding.sass.operands import URZ
from wholeprog.encoding.sass.rows import OpcodeRow, row
from wholeprog.encoding.sass.slots import NamedSlot, RegisterField, Slot

uniform_row = partial(row, isas=SINCE_HOPPER, uniform=True, ones=UNIFORM_BIT)

TO, FROM = Choice("to", bits(73), "G S"), Choice("from", bits(74), "G S")
MULTICAST = flag("multicast", 75)
REDUCED_TYPE = Choice(
    "type", bits(81, 4), "U32 S32 U64 S64 F16.RN F32.RN F32.FTZ.RN F64.RN BF16.RN", default="U32"
)
RANK = Choice("rank", bits(79, 3), "1D 2D 3D 4D 5D")
LOAD_MODE = Choice("mode", bits(82, 3), "- IM2COL ? ? GATHER4")
STORE_MODE = Choice("mode", bits(82, 2), "- IM2COL SCATTER4")
L2 = always("level", "L2")

BYTES = uniform_register(64)
POINTER = RunSlot(uniform_field(24), width=2)
BULK: dict[str, Any] = {
    "destination": RunSlot(uniform_field(32), width=2),
    "source": POINTER.but(width=lambda modifiers: 2 if modifiers["from"] == "G" else 1),
    "size": BYTES,
}


def _tile(addresses: int) -> RunSlot:
    """So many shared addresses, and then the coordinates. To gather is to name a column and four rows."""

    def width(modifiers: Modifiers) -> int:
        return addresses + (5 if modifiers.get("mode", "").endswith("4") else int(modifiers["rank"][0]))

    return RunSlot(uniform_field(32), width=width)


def _with_policy(
    opcode: str, code: int, modifiers: Sequence[Choice], isas: tuple[str, ...] = SINCE_HOPPER, **slots: Slot
) -> Iterator[OpcodeRow]:
    operands: dict[str, Any] = slots
    yield uniform_row(opcode, code, modifiers, isas=isas, **operands)
    policy = PolicySlot(uniform_field(40))
    yield uniform_row(
        opcode, code, modifiers, isas=isas, ones=UNIFORM_BIT | 1 << 76, **operands, policy=policy
    )


PAIRED = AddressSlot(OFFSET, RegisterField(24, nonzero=True), width=2, marks_wide=True)
NO_UNIFORM = uniform_register(64, default=URZ)
POOL = flag("pool", 74, "CTAPOOL").only("CTAPOOL")
RESIZE = Choice("mode", bits(72, 2), "? DEALLOC TRY_ALLOC")
ALONE = AddressSlot(OFFSET, base=None, uniform=uniform_field(24), hides_zero=True, signs_alone=True)
TWO_D = RANK.only("2D")

# fmt: off
ROWS = [
    *_with_policy("UBLKCP", 0x3BA, [TO.only("S"), FROM, MULTICAST], **BULK),
    *_with_policy("UBLKCP", 0x3BA, [TO.only("G"), FROM.only("S")], **BULK),
    *_with_policy("UBLKCP", 0x3BA, [TO.only("G"), FROM.only("S"),
                                    flag("masked", 84, "DST_G_BYTE_MASK").only("DST_G_BYTE_MASK")],
                  BLACKWELL, **BULK),
    *_with_policy("UBLKRED", 0x3BB, [TO, FROM.only("S"), REDUCTION, REDUCED_TYPE], **BULK),
    *_with_policy("UBLKPF", 0x3BC, [L2], source=POINTER, size=BYTES),

    *_with_policy("UTMALDG", 0x5B4, [RANK], tile=_tile(2), map=POINTER),
    *_with_policy("UTMALDG", 0x5B4, [TWO_D, LOAD_MODE.only("GATHER4")], BLACKWELL,
                  tile=_tile(2), map=POINTER),
    # `extra` has the mask of the blocks in its high half, and IM2COL's offsets in its low one.
    *_with_policy("UTMALDG", 0x3B4, [RANK, LOAD_MODE.only("- IM2COL"), MULTICAST],
                  tile=_tile(2), map=POINTER, extra=BYTES),
    *_with_policy("UTMASTG", 0x3B5, [RANK, STORE_MODE.only("- IM2COL")], tile=_tile(1), map=POINTER),
    *_with_policy("UTMAREDG", 0x3B6, [RANK, STORE_MODE.only("- IM2COL"), REDUCTION],
                  tile=_tile(1), map=POINTER),
    *_with_policy("UTMAPF", 0x5B8, [L2, RANK], tile=_tile(0), map=POINTER),
    *_with_policy("UTMAPF", 0x5B8, [L2, TWO_D, LOAD_MODE.only("GATHER4")], BLACKWELL,
                  tile=_tile(0), map=POINTER),
    *_with_policy("UTMAPF", 0x3B8, [L2, RANK, LOAD_MODE.only("IM2COL")],
                  tile=_tile(0), map=POINTER, extra=BYTES),
    # It closes a group of stores, which DEPBAR then counts on this instruction's scoreboard.
    uniform_row("UTMACMDFLUSH", 0x9B7, ones=0),
    uniform_row("UTMACCTL", 0x9B9, [Choice("op", bits(82), "IV PF")], map=POINTER),
    row("CCTL", 0x540, [always("extended", "E"), always("cache", "C.LDCU"), always("op", "IV.DEEP")],
        isas=BLACKWELL, ones=UNIFORM_BIT | 1 << 79 | 7 << 86, map=POINTER),
    # Zeros, for `size` times 8 bytes of shared memory.
    uniform_row("UMEMSETS", 0x3CB, [always("size", "64")], isas=BLACKWELL, scoreboards="R",
                address=ALONE, data=NamedSlot(bits(32, 8), ((0xFF, URZ),)), size=BYTES),

    # The pair is a shared address in any block of the cluster, and the mbarrier there that counts the bytes.
    row("STAS", 0xDBD, [SIZE.only("32 64 128")], isas=SINCE_HOPPER, ones=UNIFORM_BIT | 1 << 90,
        unused=[NO_UNIFORM], address=PAIRED, data=register(32, size_width)),
    row("REDAS", 0xDBE, [REDUCTION, Choice("type", bits(73, 2), "U32 S32 64", default="U32")],
        isas=SINCE_HOPPER, ones=UNIFORM_BIT | 1 << 72, unused=[NO_UNIFORM],
        address=PAIRED, data=register(32, type_width("type"))),
    uniform_row("UCGABAR_ARV", 0x9C7),
    uniform_row("UCGABAR_WAIT", 0xDC7),
    # It cancels a cluster that has yet to start, and answers with its position.
    uniform_row("UGETNEXTWORKID", 0x3CA, [Choice("mode", bits(72), "SELFCAST BROADCAST")], isas=BLACKWELL,
                scoreboards="R", destination=SplitRunSlot(uniform_field(24), width=2)),

    # A warp gives registers to its block's pool, or asks for some and learns whether it got them.
    uniform_row("USETMAXREG", 0x9C8, [RESIZE.only("DEALLOC"), POOL], unused=[PD], a=unsigned(32, 10)),
    uniform_row("USETMAXREG", 0x9C8, [RESIZE.only("TRY_ALLOC"), POOL],
                pd=PD.but(uniform=True, default=None), a=unsigned(32, 10)),
    # It lowers the block's shared size, in bytes. cuBLAS has it, and PTX has no way to ask for it.
    uniform_row("USETSHMSZ", 0x9C9, [flag("flush", 72).only("-")], a=unsigned(32, 20)),
    uniform_row("USETSHMSZ", 0x9C9, [flag("flush", 72).only("FLUSH")]),
]
# fmt: on
