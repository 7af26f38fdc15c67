"""The ways to address each memory space, and the modifiers that loads, stores and atomics share."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from wholeprog.encoding.sass.addresses import AddressSlot
from wholeprog.encoding.sass.bits import Bits, Choice, Modifiers, bits, flag
from wholeprog.encoding.sass.form import UNIFORM_BIT
from wholeprog.encoding.sass.isa import AMPERE, EVERY_ISA
from wholeprog.encoding.sass.slots import RegisterField

OFFSET = bits(40, 24)

E = flag("extended", 72, "E").only("E")  # a 64-bit address; compute code has no other global kind
SIZE = Choice("size", bits(73, 3), "U8 S8 U16 S16 32 64 128", default="32")
EVICTION = Choice("eviction", bits(84, 3), "EF EN EL LU EU NA", default="EN")

_ORDERS = (
    "WEAK CONSTANT.PRIVATE CONSTANT.CTA CONSTANT.CTA.PRIVATE {} STRONG.SM STRONG.GPU.PRIVATE STRONG.GPU "
    "MMIO.GPU CONSTANT.SM STRONG.SYS CONSTANT.SM.PRIVATE MMIO.SYS {}"
)
LOAD_ORDER = Choice(
    "order",
    bits(77, 4),
    _ORDERS.format("CONSTANT", "CONSTANT.VC CONSTANT.VC.PRIVATE CONSTANT.GPU"),
    default="WEAK",
)
STORE_ORDER = Choice("order", bits(77, 4), _ORDERS.format("STRONG.SM.PRIVATE", ""), default="WEAK")


def size_width(modifiers: Modifiers) -> int:
    return {"64": 2, "128": 4}.get(modifiers["size"], 1)


@dataclass(frozen=True)
class AddressMode:
    """One way to give an address: the opcode and the other bits that choose it."""

    code: int
    address: AddressSlot
    ones: int = 0
    isas: tuple[str, ...] = EVERY_ISA


def uniform_field(start: int) -> RegisterField:
    return RegisterField(start, uniform=True)


def global_modes(
    code: int,
    uniform_start: int,
    wide_bit: int,
    descriptor_bit: int,
    isas: tuple[str, ...] = EVERY_ISA,
    offset: Bits = OFFSET,
    unit: int = 1,
    needs_base: bool = False,
) -> Iterator[AddressMode]:
    """`desc[UR][R.64]`, and `[R.64+UR]` or `[R.U32+UR]`: one uniform field serves either."""
    field = uniform_field(uniform_start)
    address = AddressSlot(offset, unit=unit, width=2)
    for isa in isas:
        described = address.but(
            base=RegisterField(24, nonzero=needs_base),
            descriptor=field,
            marks_wide=True,
            explicit=101 if isa in AMPERE else None,
        )
        yield AddressMode(code, described, UNIFORM_BIT | 1 << wide_bit | 1 << descriptor_bit, (isa,))
    yield AddressMode(code, address.but(uniform=field, wide=wide_bit), UNIFORM_BIT, isas)


def plain_global_mode(code: int, offset: Bits = OFFSET, isas: tuple[str, ...] = EVERY_ISA) -> AddressMode:
    """`[R]`, where R is a pair and there is no descriptor."""
    return AddressMode(code, AddressSlot(offset, width=2), isas=isas)


def window_modes(
    code: int, uniform_code: int, uniform_start: int, scaled: bool = False, signs_alone: bool = False
) -> list[AddressMode]:
    """`[R]` and `[R+UR]` in shared or local memory. A `scaled` base may be multiplied by 4, 8 or 16."""
    address = AddressSlot(OFFSET, stride=bits(78, 2) if scaled else None, signs_alone=signs_alone)
    return [
        AddressMode(code, address),
        AddressMode(uniform_code, address.but(uniform=uniform_field(uniform_start)), UNIFORM_BIT),
    ]
