"""Reading the text of one instruction."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from wholeprog.encoding.sass.bits import Memo
from wholeprog.encoding.sass.codec import complete, guard_for
from wholeprog.encoding.sass.control import PARSED_CONTROLS
from wholeprog.encoding.sass.form import Codec, Variant
from wholeprog.encoding.sass.instruction import Control, FrozenDict, Instruction
from wholeprog.encoding.sass.operands import Operand
from wholeprog.encoding.sass.selection import select
from wholeprog.encoding.sass.slots import Operands
from wholeprog.encoding.sass.syntax import NUMBER, is_number, kind_of, parse_operand
from wholeprog.encoding.sass.table import InstructionTable
from wholeprog.errors import PlanError, SassError

_INSTRUCTION = re.compile(
    r"\s*(?:@(?P<guard>\S*)\s+)?(?P<mnemonic>[A-Za-z_][\w.]*)(?P<operands>\s[^;]*|)(?:;\s*)?"
)
# A comma outside braces, or the space in `RET.REL R4 0x0`.
_SEPARATOR = re.compile(r",(?![^{},]*(?:,[^{},]*){0,5}\})|(?<=[\dZ])\s+(?=-?\d|[`.$A-Za-z_])(?![^\[]*\])")
_NO_MODIFIERS: FrozenDict[str] = FrozenDict()


class TextError(SassError):
    """What is wrong in an instruction, and how many characters into its text."""

    def __init__(self, cause: PlanError | str, position: int) -> None:
        super().__init__(str(cause))
        self.cause = cause
        self.position = position


@dataclass(frozen=True)
class _Reading:
    """How to read the lines that share a mnemonic and the kinds of their operands.

    Attributes:
        fields: for each operand in the text: its role, its codec, its first token, and whether it has two.
        constant: the variant's bits, and those of the operands left out.
        has_places: some operand may be a label or a branch target.
    """

    variant: Variant
    fields: tuple[tuple[str, Codec, int, bool], ...]
    constant: int
    has_places: bool


class Parsed(NamedTuple):
    """An instruction's text, understood. `word` has zeros for labels, targets and absent control fields."""

    variant: Variant
    operands: Operands
    guard: Any
    has_places: bool
    word: int
    control: Control | None = None

    def instruction(self) -> Instruction:
        variant = self.variant
        operands = FrozenDict(complete(self.operands, variant))
        return Instruction(variant.form.opcode, variant.modifiers, operands, self.guard, self.control)


class Parser:
    """Reads instructions for one ISA, and remembers how it read each shape of line."""

    def __init__(self, table: InstructionTable) -> None:
        self.table = table
        self._tokens: Memo[str, tuple[str, str]] = Memo(_classify)
        self._readings: Memo[tuple[str, ...], _Reading] = Memo(self._reading)
        self._guards: Memo[tuple[Variant, str | None], tuple[Operand, int]] = Memo(_guard)
        self._unscheduled: Memo[str, Parsed] = Memo(self._parse_unscheduled)

    def parse(self, text: str) -> Parsed:
        """`text` is one instruction with no comments or leading spaces. A fault is a `TextError`."""
        end = text.find("]") + 1 if text.startswith("[") else 0
        try:
            parsed = self._unscheduled[text[end:]]
        except TextError as error:
            raise TextError(error.cause, end + error.position) from None
        if not end:
            return parsed
        variant, operands, guard, has_places, word, _ = parsed
        try:
            control, control_bits = PARSED_CONTROLS[text[:end]]
            variant.form.controls.check(word | control_bits)
        except PlanError as error:
            raise TextError(error, 0) from None
        return Parsed(variant, operands, guard, has_places, word | control_bits, control)

    def _parse_unscheduled(self, text: str) -> Parsed:
        match = _INSTRUCTION.fullmatch(text)
        if not match:
            raise _malformed(text)
        guard_text, mnemonic, listed = match.groups()
        pieces = _split(listed)
        # `blamed` follows the work, so that a fault can be given its column without slowing the rest.
        blamed: int | str = 0
        try:
            tokens, shape = [], [mnemonic]
            for blamed, piece in enumerate(pieces):  # noqa: B007
                token, kind = self._tokens[piece]
                tokens.append(token)
                shape.append(kind)
            blamed = "mnemonic"
            reading = self._readings[tuple(shape)]
            word, operands = reading.constant, {}
            for role, codec, blamed, is_pair in reading.fields:
                token = f"{tokens[blamed]},{tokens[blamed + 1]}" if is_pair else tokens[blamed]
                operands[role], operand_bits = codec.parsed[token]
                word |= operand_bits
            blamed = "guard"
            guard, guard_bits = self._guards[reading.variant, guard_text]
            blamed = "mnemonic"
            reading.variant.form.check_signs(word)
            if reading.variant.form.agree:
                reading.variant.form.agree(operands)
        except PlanError as error:
            raise TextError(error, _position(match, pieces, blamed)) from None
        return Parsed(reading.variant, operands, guard, reading.has_places, word | guard_bits)

    def _reading(self, shape: tuple[str, ...]) -> _Reading:
        variant, roles = select(self.table, shape[0], _NO_MODIFIERS, shape[1:], from_text=True)
        left_out = (codec.slot for role, codec in variant.codecs.items() if role not in roles)
        fields, position = [], 0
        for role in roles:
            codec = variant.codecs[role]
            fields.append((role, codec, position, codec.slot.tokens == 2))
            position += codec.slot.tokens
        constant = variant.constant | sum(slot.encode(slot.default) for slot in left_out)
        return _Reading(variant, tuple(fields), constant, bool(variant.target_role) or "label" in shape)


def _split(listed: str) -> list[str]:
    if not listed or listed.isspace():
        return []
    pieces = listed.split(",")
    return _SEPARATOR.split(listed) if "{" in listed or len(pieces[-1].split()) > 1 else pieces


def _classify(piece: str) -> tuple[str, str]:
    """An operand's text without its spaces, and its kind."""
    if re.search(r"@(lo|hi|srel|fdesc)\b|\[\s*`", piece):
        raise SassError(f"the bits of {piece.strip()} are missing: a linker fills them in")
    if re.search(r"\w\s+\w", piece):
        raise SassError(f"a comma is missing in {piece.strip()!r}")
    token = "".join(piece.split())
    return token, NUMBER if is_number(token) else kind_of(parse_operand(token))


def _guard(key: tuple[Variant, str | None]) -> tuple[Operand, int]:
    variant, text = key
    guard = guard_for(None if text is None else parse_operand(text), variant)
    return guard, variant.guard.slot.encode(guard)


def _position(match: re.Match[str], pieces: list[str], blamed: int | str) -> int:
    if isinstance(blamed, str):
        return match.start(blamed)
    start = match.start("operands")
    for piece in pieces[:blamed]:
        start = match.string.index(piece, start) + len(piece)
    return match.string.index(pieces[blamed].strip(), start)


def _malformed(text: str) -> TextError:
    before, _, after = text.partition(";")
    if after.strip():
        return TextError("a line holds one instruction", len(text) - len(after.lstrip()))
    return TextError(f"cannot read {before.strip()[:60]!r} as an instruction", len(text) - len(text.lstrip()))
