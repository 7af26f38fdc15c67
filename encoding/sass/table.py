"""The table of one ISA: its forms by name and by opcode bits, unfolded from the rows on first use."""

from __future__ import annotations

import difflib
from collections import defaultdict

from wholeprog.encoding.sass.bits import Memo
from wholeprog.encoding.sass.form import OPCODE_MASK, Form, Variant
from wholeprog.encoding.sass.isa import Isa, find_isa
from wholeprog.encoding.sass.refused import REFUSED
from wholeprog.encoding.targets import Target
from wholeprog.errors import SassError

OPERATION_MASK = 0x1FF  # the opcode's bits without those that tell its operand kinds


def _refusal(opcode: str, feature: str) -> str:
    return f"{opcode} is not supported: it is for {feature}"


class InstructionTable:
    """The forms of one instruction set, by opcode and by their bits."""

    def __init__(self, isa: Isa) -> None:
        from wholeprog.encoding.sass.families import ROWS  # making them takes longer than most imports

        self.isa = isa
        self._rows = defaultdict(list)
        self._opcodes: dict[int, dict[str, None]] = defaultdict(dict)
        for row in ROWS:
            self._rows[row.opcode].append(row)
            if isa.name in row.isas:
                self._opcodes[row.code & OPERATION_MASK][row.opcode] = None
        self.opcodes = sorted({opcode for opcodes in self._opcodes.values() for opcode in opcodes})
        self.by_name: Memo[str, tuple[Form, ...]] = Memo(self._unfold)
        self._by_code: Memo[int, tuple[Form, ...]] = Memo(self._with_code)

    def variant_of_word(self, word: int) -> Variant:
        for form in self._by_code[word & OPCODE_MASK]:
            if word & form.constant_mask == form.constant and (
                variant := form.variants[word & form.modifier_mask]
            ):
                return variant
        raise SassError(self._why_unknown(word))

    def operations(self, *opcodes: str) -> list[int]:
        """The values that these opcodes have under `OPERATION_MASK`."""
        return [code for code, names in self._opcodes.items() if not names.keys().isdisjoint(opcodes)]

    def _unfold(self, opcode: str) -> tuple[Form, ...]:
        if opcode not in self.opcodes:
            raise SassError(self._why_absent(opcode))
        rows = self._rows[opcode]
        names = tuple(dict.fromkeys(choice.name for row in rows for choice in row.modifiers))
        return tuple(form for row in rows if self.isa.name in row.isas for form in row.forms(self.isa, names))

    def _with_code(self, code: int) -> tuple[Form, ...]:
        forms = (form for name in self._opcodes.get(code & OPERATION_MASK, ()) for form in self.by_name[name])
        return tuple(form for form in forms if form.constant & OPCODE_MASK == code)

    def _why_absent(self, opcode: str) -> str:
        for feature, opcodes in REFUSED.items():
            if opcode in opcodes:
                return _refusal(opcode, feature)
        if opcode in self._rows:
            isas = dict.fromkeys(name for row in self._rows[opcode] for name in row.isas)
            return f"{self.isa.name} has no {opcode}; it is in {' and '.join(isas)}"
        close = difflib.get_close_matches(opcode.upper(), self.opcodes, n=1)
        return f"unknown opcode {opcode}" + (f"; did you mean {close[0]}?" if close else "")

    def _why_unknown(self, word: int) -> str:
        forms = self._by_code[word & OPCODE_MASK]
        if not forms:
            for feature, opcodes in REFUSED.items():
                if refused := [name for name, codes in opcodes.items() if word & OPERATION_MASK in codes]:
                    return _refusal(" or ".join(refused), feature)
            if names := self._opcodes.get(word & OPERATION_MASK):
                return f"{' or '.join(names)} has no known form with the opcode {word & 0xFFF:#05x}"
            return f"unknown opcode {word & 0xFFF:#05x}"
        nearest = min(forms, key=lambda form: (word & form.constant_mask ^ form.constant).bit_count())
        if wrong := word & nearest.constant_mask ^ nearest.constant:
            positions = ", ".join(str(bit) for bit in range(128) if wrong >> bit & 1)
            return f"no known form of {nearest.opcode} has these values in bits {positions}"
        for choice in nearest.modifiers:
            if (code := choice.field.get(word)) not in choice.values:
                return f"{code} is no known value of {nearest.opcode}'s modifier {choice.name!r}"
        return f"these modifiers of {nearest.opcode} do not go together"


_TABLES: dict[str, InstructionTable] = {}


def table_of(target: str | Target) -> InstructionTable:
    isa = find_isa(target)
    if isa.name not in _TABLES:
        _TABLES[isa.name] = InstructionTable(isa)
    return _TABLES[isa.name]


def forms(target: str | Target) -> tuple[Form, ...]:
    """Every form that the target has."""
    table = table_of(target)
    return tuple(form for opcode in table.opcodes for form in table.by_name[opcode])


def describe(opcode: str, target: str | Target) -> str:
    """An opcode's forms: the roles and kinds of their operands, under the values of their modifiers."""
    groups: dict[str, list[str]] = defaultdict(list)
    for form in table_of(target).by_name[opcode]:
        fields = (
            f"{choice.name}="
            + "|".join(f"({value})" if value == choice.unprinted else value for value in choice.codes)
            for choice in form.modifiers
        )
        groups[" ".join([opcode, *fields])].append(f"    {form}")
    return "\n".join(line for heading, lines in groups.items() for line in (heading, *lines))
