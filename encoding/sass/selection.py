"""Choosing the variant that a mnemonic and some operands mean."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import TypeAlias

from wholeprog.encoding.sass.bits import Choice, Modifiers
from wholeprog.encoding.sass.form import Form, Variant
from wholeprog.encoding.sass.instruction import FrozenDict, Instruction
from wholeprog.encoding.sass.slots import Slot
from wholeprog.encoding.sass.syntax import kind_of
from wholeprog.encoding.sass.table import InstructionTable
from wholeprog.errors import SassError

Named: TypeAlias = tuple[tuple[str, str], ...]  # (role, kind)

_SELECTIONS_KEPT = 1 << 13
_FORMS_SHOWN = 8


def variant_of(instruction: Instruction, table: InstructionTable) -> Variant:
    named = tuple([(role, kind_of(operand)) for role, operand in instruction.operands.items()])
    return select(table, instruction.opcode, instruction.modifiers, (), named)[0]


@lru_cache(_SELECTIONS_KEPT)
def select(
    table: InstructionTable,
    mnemonic: str,
    modifiers: FrozenDict[str],
    listed: tuple[str, ...],
    named: Named = (),
    from_text: bool = False,
) -> tuple[Variant, tuple[str, ...]]:
    """The variant that takes these kinds of operand, and the roles of those that are listed in order.

    In text, an operand may be several of the listed pieces.
    """
    variants = list(_variants(table, mnemonic, modifiers))
    for variant in variants:
        slots = dict(variant.form.slots)
        if all(role in slots and kind in slots.pop(role).kinds for role, kind in named):
            roles = _align(list(slots.items()), listed, from_text)
            if roles is not None:
                return variant, roles
    given = ", ".join([*listed, *(f"{role}:{kind}" for role, kind in named)]) or "no operands"
    known = list(dict.fromkeys(str(variant.form) for variant in variants))
    shown = "".join(f"\n    {form}" for form in known[:_FORMS_SHOWN]) + "\n    ..." * (
        len(known) > _FORMS_SHOWN
    )
    raise SassError(f"no form of {variants[0].mnemonic} on {table.isa.name} takes {given}; it has{shown}")


def _variants(table: InstructionTable, mnemonic: str, modifiers: Modifiers) -> Iterator[Variant]:
    opcode, *suffixes = mnemonic.split(".")
    forms = table.by_name[opcode]
    found = False
    for form in forms:
        aliased = form.alias and suffixes and suffixes[0] in form.alias.suffixes
        for spelled in _spell(form.modifiers, suffixes[1:] if aliased else suffixes):
            if variant := form.variant({**spelled, **modifiers}):
                found = True
                yield variant
    if not found:
        given = mnemonic + "".join(f" {name}={value}" for name, value in modifiers.items() if value)
        fault = f"{table.isa.name} has no {given}" if given != opcode else f"{opcode} needs a suffix"
        raise SassError(f"{fault}; in order, its suffixes are {_suffixes(forms)}")


def _spell(choices: Sequence[Choice], suffixes: list[str]) -> Iterator[dict[str, str]]:
    """Each way to give the suffixes, in order, to modifier fields. One value may be several suffixes."""
    if not suffixes:
        yield {}
        return
    for position, choice in enumerate(choices):
        for length in range(min(len(suffixes), 3), 0, -1):
            value = ".".join(suffixes[:length])
            if value and value in choice.codes:
                for rest in _spell(choices[position + 1 :], suffixes[length:]):
                    yield {choice.name: value, **rest}


def _align(slots: list[tuple[str, Slot]], kinds: tuple[str, ...], from_text: bool) -> tuple[str, ...] | None:
    """Roles for the kinds, earliest first, passing over slots that have a default where that is needed."""
    if not slots:
        return None if kinds else ()
    (role, slot), later = slots[0], slots[1:]
    pieces = slot.tokens if from_text else 1
    fits = len(kinds) >= pieces and all(kind in slot.kinds for kind in kinds[:pieces])
    if fits and (rest := _align(later, kinds[pieces:], from_text)) is not None:
        return (role, *rest)
    return None if slot.default is None else _align(later, kinds, from_text)


def _suffixes(forms: Sequence[Form]) -> str:
    def pattern(choice: Choice) -> str:
        if not (values := "|".join(value for value in choice.codes if value)):
            return ""
        return f".{{{values}}}" if choice.unprinted is None else f"[.{values}]"

    patterns = dict.fromkeys("".join(map(pattern, form.modifiers)) or "none" for form in forms)
    return " or ".join(patterns)
