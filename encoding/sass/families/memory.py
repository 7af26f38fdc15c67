"""Loads, stores, asynchronous copies and cache control."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from wholeprog.encoding.sass.addresses import AddressSlot, ConstantSlot, FollowingPolicySlot
from wholeprog.encoding.sass.bits import Bits, Choice, always, bits, flag
from wholeprog.encoding.sass.families.addressing import (
    EVICTION,
    LOAD_ORDER,
    OFFSET,
    SIZE,
    STORE_ORDER,
    AddressMode,
    E,
    global_modes,
    plain_global_mode,
    size_width,
    uniform_field,
    window_modes,
)
from wholeprog.encoding.sass.families.common import NO_A, PD, PS, UD, D, printed, register, result
from wholeprog.encoding.sass.form import UNIFORM_BIT
from wholeprog.encoding.sass.immediates import IntegerSlot
from wholeprog.encoding.sass.isa import AMPERE, BEFORE_BLACKWELL, BLACKWELL, EVERY_ISA, ISAS, SINCE_HOPPER
from wholeprog.encoding.sass.operands import PT, Address
from wholeprog.encoding.sass.rows import OpcodeRow, row
from wholeprog.encoding.sass.slots import Operands, PredicateSlot, RegisterField, Slot
from wholeprog.errors import SassError

LOADED, DATA = result(size_width), register(32, size_width)
PREFETCH_SIZES = "- LTC64B LTC128B LTC256B"
LOAD = (E, EVICTION, Choice("prefetch", bits(68, 2), PREFETCH_SIZES), SIZE, LOAD_ORDER)
STORE = (E, EVICTION, SIZE, STORE_ORDER)
LOAD_IF = PredicateSlot(64, complemented=True, default=PT)  # where it is false the result is zero
_LOAD_ROLES = ("pd", "d2", "d", "address", "mask", "ps")
LONG_OFFSET = bits(32, 32)

# A 256-bit access has two quads of registers: d2 and data2 are the upper 16 bytes, though d2 is printed
# first. It also has a mask of its eight words, which is printed unless it is full. The words of
# each half that the mask selects are in consecutive registers.
START_256 = (always("extended", "E"), EVICTION, Choice("l2_eviction", bits(81, 2), "EFL2 ENL2 ELL2"))
LOAD_256 = (*START_256, Choice("prefetch", bits(73, 2), PREFETCH_SIZES), always("size", "256"), LOAD_ORDER)
STORE_256 = (*START_256, always("size", "256"), STORE_ORDER)
LOADED_WORDS, STORED_WORDS = bits(57, 7) + bits(72), bits(59, 5) + bits(88, 3)
LOWER_WORDS, UPPER_WORDS = 0x0F, 0xF0

CONSTANT_SIZE = SIZE.only("U8 S8 U16 S16 32 64")
CONSTANT = ConstantSlot(bits(38, 16), width=size_width)
LOADED_UD = UD.but(width=size_width)


def _asynchronous_copies() -> Iterator[OpcodeRow]:
    """LDGSTS copies from `address` to `shared`, or writes zeros where ps is false.

    It has one uniform field, which either address may use. With .ZFILL the low bits of `address`
    say how many of the last bytes are zeros.
    """
    shared = AddressSlot(bits(44, 20), RegisterField(16), signs_alone=True)
    order = LOAD_ORDER.only("WEAK CONSTANT CONSTANT.CTA CONSTANT.SM CONSTANT.GPU")
    for isas, wide_bit, prefetch, size in (
        (BEFORE_BLACKWELL, 70, bits(71, 2), SIZE.only("32 64 128")),
        (BLACKWELL, 83, bits(72, 2), Choice("size", bits(74, 2), "32 64 128", default="32")),
    ):
        modifiers = [
            always("extended", "E"),
            Choice("bypass", bits(81), "BYPASS -"),
            EVICTION,
            Choice("prefetch", prefetch, PREFETCH_SIZES),
            size,
            flag("zfill", 82),
            order,
        ]
        # fmt: off
        for mode in global_modes(0xFAE, 64, wide_bit, 76, isas, offset=bits(32, 12)):
            address = mode.address.but(names_zero_on=EVERY_ISA, hides_zero=True,
                                       catches_bare=bool(mode.address.descriptor))
            yield row("LDGSTS", mode.code, modifiers, isas=mode.isas, ones=mode.ones,
                      shared=shared, address=address, ps=PS)
        yield row("LDGSTS", 0xDAE, modifiers, isas=isas, ones=UNIFORM_BIT | 1 << wide_bit,
                  shared=shared.but(uniform=uniform_field(64)),
                  address=AddressSlot(bits(32, 12), width=2, marks_wide=True), ps=PS)
        described = FollowingPolicySlot(bits(32, 12), width=2, marks_wide=True, descriptor=uniform_field(64))
        for isa in isas:
            borrowed = uniform_field(64).on(ISAS[isa]).mask
            yield row("LDGSTS", 0xDAE, modifiers, isas=(isa,), agree=_policy_follows,
                      ones=UNIFORM_BIT | 1 << wide_bit | 1 << 76,
                      shared=shared.but(uniform=uniform_field(64)),
                      address=described.but(borrowed=borrowed, explicit=101 if isa in AMPERE else None),
                      ps=PS)
        # fmt: on


def _policy_follows(operands: Operands) -> None:
    shared, address = operands["shared"], operands["address"]
    assert isinstance(shared, Address) and isinstance(address, Address) and address.descriptor
    if not shared.uniform or address.descriptor.index != shared.uniform.index + 1:
        raise SassError(f"the descriptor of {address} must be the register after the one in {shared}")


CACHE_OPERATION = Choice("op", bits(87, 4), "PF1 PF2 WB IV IVALL RS IVALLP WBALL WBALLP PML2 DML2 RML2")
ON_ONE_LINE = CACHE_OPERATION.only("PF1 PF2 WB IV RS PML2 DML2 RML2")


# fmt: off
def _loads(
    opcode: str, modifiers: Sequence[Choice], modes: Iterable[AddressMode], **others: Slot
) -> Iterator[OpcodeRow]:
    for mode in modes:
        slots = {"d": LOADED, "address": mode.address, **others}
        operands: dict[str, Any] = {role: slots[role] for role in _LOAD_ROLES if role in slots}
        yield row(opcode, mode.code, modifiers, isas=mode.isas, ones=mode.ones, **operands)


def _stores(
    opcode: str, modifiers: Sequence[Choice], modes: Iterable[AddressMode], **data: Any
) -> Iterator[OpcodeRow]:
    for mode in modes:
        yield row(opcode, mode.code, modifiers, isas=mode.isas, ones=mode.ones, scoreboards="R",
                  address=mode.address, **(data or {"data": DATA}))


def _modes_256(code: int, uniform_start: int, offset: Bits, word_mask: int) -> Iterator[AddressMode]:
    for mode in global_modes(code, uniform_start, 75, 76, BLACKWELL, offset, unit=32, needs_base=True):
        yield replace(mode, address=mode.address.but(names_zero_on=()), ones=mode.ones | word_mask)


ROWS = [
    *_loads("LDG", LOAD, [*global_modes(0x981, 32, 90, 76), plain_global_mode(0x381)], pd=PD, ps=LOAD_IF),
    *_stores("STG", STORE, [*global_modes(0x986, 64, 90, 76), plain_global_mode(0x386)]),
    *_loads("LDG", LOAD_256, _modes_256(0x97E, 32, bits(40, 17), LOADED_WORDS.mask),
            d2=register(64, 4, written=True), d=result(4), ps=PS.but(complemented=True)),
    *_stores("STG", STORE_256, _modes_256(0x97F, 64, bits(40, 19), STORED_WORDS.mask),
             data=register(32, 4), data2=register(16, 4)),
    *_loads("LDG", LOAD_256, _modes_256(0x97E, 32, bits(40, 17), 0),
            d2=register(64, written=True, counted_by=UPPER_WORDS), d=D.but(counted_by=LOWER_WORDS),
            mask=IntegerSlot(LOADED_WORDS, excluded=0xFF), ps=PS.but(complemented=True)),
    *_stores("STG", STORE_256, _modes_256(0x97F, 64, bits(40, 19), 0),
             data=register(32, counted_by=LOWER_WORDS), data2=register(16, counted_by=UPPER_WORDS),
             mask=IntegerSlot(STORED_WORDS, excluded=0xFF)),

    # Generic addresses, which reach shared and local memory through their windows.
    *_loads("LD", LOAD, [*global_modes(0x980, 32, 90, 76), plain_global_mode(0x980, LONG_OFFSET)],
            ps=LOAD_IF),
    *_stores("ST", STORE, global_modes(0x985, 64, 90, 76)),
    *_stores("ST", STORE, [plain_global_mode(0x385, LONG_OFFSET)], data=register(64, size_width)),
    *(row("QSPC", code, [E, Choice("space", bits(73, 2), spaces)], isas=isas, ones=ones,
          pd=printed(PD), d=D, address=address)
      for isas, spaces in ((AMPERE, "G L S"), (SINCE_HOPPER, "G L S D"))
      for code, ones, address in (
          (0x3AA, 0, AddressSlot(OFFSET, width=2)),
          (0x9AA, UNIFORM_BIT, AddressSlot(OFFSET, width=2, uniform=uniform_field(32), wide=90)))),

    *_loads("LDS", [SIZE], window_modes(0x984, 0x984, 32, scaled=True)),
    *_stores("STS", [SIZE], window_modes(0x388, 0x988, 64, scaled=True)),
    *_loads("LDL", [EVICTION, SIZE], window_modes(0x983, 0x983, 32)),
    *_stores("STL", [EVICTION, SIZE], window_modes(0x387, 0x987, 64)),

    row("LDC", 0xB82, [CONSTANT_SIZE, Choice("mode", bits(78, 2), "IA IL IS ISL", default="IA")],
        d=LOADED, a=CONSTANT.but(index=RegisterField(24))),
    row("ULDC", 0xAB9, [CONSTANT_SIZE], isas=BEFORE_BLACKWELL, uniform=True, d=LOADED_UD, a=CONSTANT),
    row("ULDC", 0xABB, [CONSTANT_SIZE], isas=BEFORE_BLACKWELL, uniform=True, ones=UNIFORM_BIT,
        d=LOADED_UD, a=CONSTANT.but(index=uniform_field(24), needs_index=True)),
    row("LDCU", 0x7AC, [SIZE], isas=BLACKWELL, scoreboards="W", uniform=True, ones=UNIFORM_BIT,
        d=LOADED_UD, a=CONSTANT.but(offset=bits(37, 17), index=uniform_field(24))),

    *_asynchronous_copies(),
    row("LDGDEPBAR", 0x9AF),

    row("CCTL", 0x98F, [E, ON_ONE_LINE], scoreboards="R", address=AddressSlot(LONG_OFFSET, width=2)),
    row("CCTL", 0x98F, [CACHE_OPERATION.only("IVALL IVALLP WBALL WBALLP")], unused=[NO_A], scoreboards=""),
    row("CCTLL", 0x990, [CACHE_OPERATION.only("PF1 PF2 WB IV RS")], scoreboards="R",
        address=AddressSlot(OFFSET)),
]
# fmt: on
