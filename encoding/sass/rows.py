"""A row of the instruction table, and how it unfolds into one form for each choice of operand kinds."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from wholeprog.encoding.sass.addresses import ConstantSlot
from wholeprog.encoding.sass.bits import Bits, Choice, Modifiers, bits
from wholeprog.encoding.sass.form import UNIFORM_BIT, Alias, Form
from wholeprog.encoding.sass.isa import EVERY_ISA, Isa
from wholeprog.encoding.sass.slots import Operands, RegisterField, RegisterSlot, Slot, Width

# Bits 9-11 of an arithmetic opcode say what its second and third sources are: Register, Immediate, Constant
# or Uniform register. The one that is not a register takes bits 32-63, and moves the other to bit 64.
_LAYOUTS = {"RR": 1, "RI": 2, "RC": 3, "IR": 4, "CR": 5, "UR": 6, "RU": 7}
_REUSE_BITS = {1: 122, 2: 123, 3: 124}


@dataclass(frozen=True)
class SourcePlace:
    """Where an arithmetic source lies, with the bits that decorate it there."""

    start: int
    negate: int
    absolute: int
    swizzle: Bits


FIRST_PLACE = SourcePlace(24, negate=72, absolute=73, swizzle=bits(74, 2))
WIDE_PLACE = SourcePlace(32, negate=63, absolute=62, swizzle=bits(60, 2))
LAST_PLACE = SourcePlace(64, negate=75, absolute=74, swizzle=Bits())


@dataclass(frozen=True)
class AluSource:
    """A source of an arithmetic instruction, whose place depends on the kinds of the others.

    Attributes:
        position: 1, 2 or 3, as the hardware counts. An opcode with fewer sources skips some.
        signs: which of "-", "|" and "~" it takes.
        takes: which of the kinds R, I, C and U it can be.
        swizzles: their spellings, as for a `Choice`, in the place's field or else in `swizzle_field`.
        last_place: where it lies when it is a register and not in the first or the wide place.
    """

    position: Literal[1, 2, 3]
    immediate: Slot
    signs: str = ""
    takes: str = "RICU"
    width: Width = 1
    swizzles: str | None = None
    swizzle_field: Bits | None = None
    swizzle_top: Bits = Bits()  # noqa: RUF009 (it is frozen)
    swizzle_inside: bool = False
    last_place: SourcePlace = LAST_PLACE
    reuse_on: tuple[str, ...] = EVERY_ISA

    def but(self, **changes: Any) -> AluSource:
        return replace(self, **changes)

    def placed(self, layout: str) -> Slot:
        kind = "R" if self.position == 1 else layout[self.position - 2]
        if kind == "I":
            return self.immediate.but(width=self.width)
        if self.position == 1:
            place = FIRST_PLACE
        elif kind != "R" or (self.position == 2 and layout == "RR"):
            place = WIDE_PLACE
        else:
            place = self.last_place
        swizzle_field = (self.swizzle_field or place.swizzle) + self.swizzle_top
        decorations: dict[str, Any] = {
            "width": self.width,
            "negate": place.negate if "-" in self.signs else None,
            "absolute": place.absolute if "|" in self.signs else None,
            "invert": place.negate if "~" in self.signs else None,
            "swizzle": Choice("swizzle", swizzle_field, self.swizzles) if self.swizzles else None,
        }
        if kind == "C":
            return ConstantSlot(bits(40, 14), scale=4, **decorations)
        field = RegisterField(place.start, uniform=kind == "U")
        return RegisterSlot(
            field, _REUSE_BITS[self.position], self.reuse_on, self.swizzle_inside, **decorations
        )


@dataclass(frozen=True)
class OpcodeRow:
    """See `row`."""

    opcode: str
    code: int
    modifiers: tuple[Choice, ...]
    operands: dict[str, Slot | AluSource]
    isas: tuple[str, ...]
    ones: int
    unused: tuple[Slot, ...]
    legal: Callable[[Modifiers], bool] | None
    not_both: int
    agree: Callable[[Operands], None] | None
    alias: Alias | None
    scoreboards: str
    uniform: bool
    is_twin: bool = False

    def twin(self, code: int, isas: tuple[str, ...] = EVERY_ISA, opcode: str | None = None) -> OpcodeRow:
        """The same operation on the uniform datapath, where every register and predicate is uniform."""
        return replace(
            self,
            opcode=opcode or f"U{self.opcode}",
            code=code,
            isas=tuple(name for name in self.isas if name in isas),
            ones=self.ones | UNIFORM_BIT,
            alias=None,
            uniform=True,
            is_twin=True,
        )

    def forms(self, isa: Isa, modifier_names: tuple[str, ...]) -> Iterator[Form]:
        unused = [slot.on(isa, self.is_twin) for slot in self.unused]
        constant = self.code | self.ones | sum(slot.encode(slot.default) for slot in unused)
        for layout, layout_bits in self._layouts(isa):
            slots = {
                role: (slot.placed(layout) if isinstance(slot, AluSource) else slot).on(isa, self.is_twin)
                for role, slot in self.operands.items()
            }
            yield Form(
                isa=isa,
                opcode=self.opcode,
                constant=constant | layout_bits,
                modifiers=self.modifiers,
                modifier_names=modifier_names,
                slots=slots,
                uniform=self.uniform,
                legal=self.legal,
                not_both=self.not_both if layout in ("RR", "CR", "UR") else 0,
                agree=self.agree,
                alias=self.alias,
                scoreboards=self.scoreboards,
            )

    def _layouts(self, isa: Isa) -> Iterator[tuple[str, int]]:
        if self.code >> 9:
            yield "RR", 0
            return
        takes = {
            source.position: source.takes
            for source in self.operands.values()
            if isinstance(source, AluSource)
        }
        available = "RI" if self.is_twin else "RICU" if isa.constant_operands else "RIU"
        for layout, code in _LAYOUTS.items():
            second, third = layout[0], layout[1]
            if second in takes.get(2, "R") and third in takes.get(3, "R") and set(layout) <= set(available):
                yield layout, code << 9 | (UNIFORM_BIT if "U" in layout else 0)


def row(
    opcode: str,
    code: int,
    modifiers: Sequence[Choice] = (),
    *,
    isas: tuple[str, ...] = EVERY_ISA,
    ones: int = 0,
    unused: Sequence[Slot] = (),
    legal: Callable[[Modifiers], bool] | None = None,
    not_both: int = 0,
    agree: Callable[[Operands], None] | None = None,
    alias: Alias | None = None,
    scoreboards: str = "RW",
    uniform: bool = False,
    **operands: Slot | AluSource,
) -> OpcodeRow:
    """One line of the table. Every bit that it does not mention must be zero.

    Args:
        code: bits 0-11 of the word; or bits 0-8, where the kinds of the `AluSource`s decide the rest.
        modifiers: in the order of their suffixes.
        ones: other bits that are always set.
        unused: slots that the encoding has but this operation ignores. They must hold their defaults.
        legal: whether some modifiers go together.
        not_both: two bits that cannot be set together.
        agree: raises if operands that share bits want different values in them.
        alias: a suffix that nvdisasm adds for certain operands.
        scoreboards: which of the Read and Write scoreboards it can set.
        uniform: it runs on the uniform datapath, so its guard is a uniform predicate.
        operands: by role, in the order of the text.
    """
    return OpcodeRow(
        opcode,
        code,
        tuple(modifiers),
        operands,
        isas,
        ones,
        tuple(unused),
        legal,
        not_both,
        agree,
        alias,
        scoreboards,
        uniform,
    )


def with_twin(plain: OpcodeRow, code: int, isas: tuple[str, ...] = EVERY_ISA) -> tuple[OpcodeRow, OpcodeRow]:
    return plain, plain.twin(code, isas)
