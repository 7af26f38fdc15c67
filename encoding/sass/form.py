"""A form is an opcode with one choice of operand kinds. A variant is a form with its modifiers chosen too."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise, product
from typing import NamedTuple

from wholeprog.encoding.sass.bits import Choice, Memo, Modifiers
from wholeprog.encoding.sass.control import CONTROL_MASK, REUSE_MASK, ControlRules, control_rules
from wholeprog.encoding.sass.immediates import TargetSlot
from wholeprog.encoding.sass.instruction import Access, FrozenDict
from wholeprog.encoding.sass.isa import Isa
from wholeprog.encoding.sass.operands import PT, Operand
from wholeprog.encoding.sass.slots import Operands, PredicateSlot, Slot
from wholeprog.errors import SassError

WORD_MASK = (1 << 128) - 1
UNIFORM_BIT = 1 << 91  # set where a form reads a uniform register
OPCODE_MASK = 0xFFF | UNIFORM_BIT

_GUARD = PredicateSlot(12, default=PT)


class Alias(NamedTuple):
    """Suffixes that change no bit: nvdisasm picks one, or "", by looking at the operands."""

    suffixes: tuple[str, ...]
    choose: Callable[[Operands], str]


@dataclass(frozen=True, eq=False)
class Form:
    """One encoding. Each bit is in the guard, the control fields, a modifier or a slot, or is in `constant`.

    Attributes:
        modifier_names: those of all the opcode's forms. The ones that this form lacks are always "".
        slots: by role, in the order of the text.

    `row` describes the rest.
    """

    isa: Isa
    opcode: str
    constant: int
    modifiers: tuple[Choice, ...]
    modifier_names: tuple[str, ...]
    slots: dict[str, Slot]
    uniform: bool
    legal: Callable[[Modifiers], bool] | None
    not_both: int
    agree: Callable[[Operands], None] | None
    alias: Alias | None
    scoreboards: str

    def __str__(self) -> str:
        operands = (
            f"{role}:{slot.kinds[0]}" + ("" if slot.default is None else f"={slot.text(slot.default, True)}")
            for role, slot in self.slots.items()
        )
        suffixes = "".join(
            f".{choice.spellings}"
            for choice in self.modifiers
            if not choice.field.runs and not choice.default
        )
        return f"{self.opcode}{suffixes} {', '.join(operands)}".rstrip()

    @cached_property
    def guard(self) -> PredicateSlot:
        return _GUARD.on(self.isa, self.uniform)

    @cached_property
    def controls(self) -> ControlRules:
        return control_rules(self.opcode, self.scoreboards, bool(self.modifier_mask & REUSE_MASK))

    @cached_property
    def modifier_mask(self) -> int:
        return sum(choice.field.mask for choice in self.modifiers)

    @cached_property
    def constant_mask(self) -> int:
        slots = sum(slot.mask ^ slot.borrowed for slot in self.slots.values())
        return WORD_MASK ^ (self.guard.mask | CONTROL_MASK | self.modifier_mask | slots)

    @cached_property
    def lookalikes(self) -> tuple[tuple[int, str], ...]:
        """The position and default of each operand that, if left out, would seem to be the next one.

        nvdisasm prints IADD3 with one carry-out the same whichever of the two it is.
        """
        pairs = enumerate(pairwise(self.slots.values()))
        return tuple(
            (position, str(slot.default))
            for position, (slot, following) in pairs
            if slot.kinds == following.kinds and None not in (slot.default, following.default)
        )

    @cached_property
    def spaces_last(self) -> bool:
        """The last operand is added to the one before, and follows it after a space: `BRX R4 -0x440`."""
        return any(slot.added for slot in self.slots.values())

    @cached_property
    def variants(self) -> Memo[int, Variant | None]:
        """By the bits under `modifier_mask`; None where those are not legal."""
        return Memo(self._variant)

    def check_signs(self, word: int) -> None:
        if self.not_both and word & self.not_both == self.not_both:
            raise SassError(f"{self.opcode} cannot negate or invert both a and b")

    def variant(self, modifiers: Modifiers) -> Variant | None:
        """None unless this form has these modifiers. One that is left out, or "", takes its default."""
        word, unclaimed = 0, dict(modifiers)
        for choice in self.modifiers:
            value = unclaimed.pop(choice.name, "") or choice.unprinted
            if value not in choice.codes:
                return None
            word |= choice.field.put(choice.codes[value])
        return None if any(unclaimed.values()) else self.variants[word]

    def every_variant(self) -> Iterator[Variant]:
        codes = [[choice.field.put(code) for code in choice.values] for choice in self.modifiers]
        return filter(None, (self._variant(sum(parts)) for parts in product(*codes)))

    def _variant(self, word: int) -> Variant | None:
        modifiers = dict.fromkeys(self.modifier_names, "")
        for choice in self.modifiers:
            if (value := choice.values.get(choice.field.get(word))) is None:
                return None
            modifiers[choice.name] = value
        if self.legal and not self.legal(modifiers):
            return None
        return Variant(self, FrozenDict(modifiers), self.constant | word)


class Codec:
    """A slot with memos of its work. Code repeats few registers and offsets, so nearly every look-up hits."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot
        self.mask = slot.mask
        self.decoded: Memo[int, Operand] = Memo(self._decode)
        self.encoded: Memo[Operand, int] = Memo(slot.encode)
        self.accessed: Memo[tuple[str, Operand], tuple[Access, ...]] = Memo(
            lambda key: tuple(slot.accesses(*key))
        )
        self.printed: Memo[int, str] = Memo(lambda word: self.text(self.decoded[word], vendor=False))
        self.parsed: Memo[str, tuple[Operand, int]] = Memo(self._parse)

    def text(self, operand: Operand, vendor: bool) -> str:
        """Empty where the operand is left out."""
        slot = self.slot
        left_out = slot.default is not None and not slot.printed_on and operand == slot.default
        return "" if left_out else slot.text(operand, vendor)

    def _decode(self, word: int) -> Operand:
        operand = self.slot.decode(word)
        # What could not be assembled is not disassembled either: a misaligned pair, say.
        if self.slot.encode(operand) != word:
            raise SassError(f"{operand} has another encoding")
        return operand

    def _parse(self, token: str) -> tuple[Operand, int]:
        operand = self.slot.read(token)
        return operand, self.slot.encode(operand)


codec_of = cache(Codec)


class Variant:
    """A form with its modifiers chosen, and so with the widths of its operands known.

    Attributes:
        constant: the word with its guard, control fields and operands left zero.
        target_role: the role that holds a branch target, if one does.
    """

    def __init__(self, form: Form, modifiers: FrozenDict[str], constant: int) -> None:
        self.form = form
        self.modifiers = modifiers
        self.constant = constant
        self.guard = codec_of(form.guard)
        self.codecs = {role: codec_of(slot.under(modifiers)) for role, slot in form.slots.items()}
        self.roles = list(form.slots)
        self.target_role = next(
            (role for role, slot in form.slots.items() if isinstance(slot, TargetSlot)), None
        )
        printed = (choice.name for choice in form.modifiers if modifiers[choice.name] != choice.unprinted)
        self.suffixes = "".join(f".{modifiers[name]}" for name in printed)
        self.mnemonic = form.opcode + self.suffixes
        hidden = (f".{modifiers[choice.name]}" for choice in form.modifiers if choice.hidden)
        self.hidden_suffix = next((suffix for suffix in hidden if suffix != "."), "")
