"""Reading whole listings: ours, hand-written ones, and what nvdisasm and cuobjdump print."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

from wholeprog.encoding.sass.codec import code_of, place_bits
from wholeprog.encoding.sass.form import OPCODE_MASK
from wholeprog.encoding.sass.immediates import HiddenBitsError, TargetSlot
from wholeprog.encoding.sass.instruction import Instruction
from wholeprog.encoding.sass.operands import CodeOffset, Immediate, Label
from wholeprog.encoding.sass.parsing import Parsed, Parser, TextError
from wholeprog.encoding.sass.pasted import (
    CUOBJDUMP_LINE,
    CodeSections,
    restore_hidden,
    without_resource_usage,
)
from wholeprog.encoding.sass.syntax import LABEL_NAME
from wholeprog.encoding.sass.table import InstructionTable, table_of
from wholeprog.encoding.targets import INSTRUCTION_BYTES, Target, find_target
from wholeprog.errors import PlanError, SassError

_ADDRESS_COMMENT = re.compile(r"\s*/\*([0-9a-fA-F]{4,16})\*/")
_HALF_WORD = re.compile(r"/\*\s*0x([0-9a-fA-F]{16})\s*\*/")
_COMMENT = re.compile(r'"[^"]*"|//.*|#.*|/\*.*?(?:\*/|$)|\(\*.*?\*\)')
_LABEL = re.compile(rf"({LABEL_NAME}):")
_DIRECTIVE = re.compile(r"(\.\w+)(.*)")

_NO_CONTROL = (
    "the control fields (bits 105-121) are missing. Write them, as in [B------:R-:W-:-:S01], "
    "or keep the hex comments of `nvdisasm -hex`, or let wp.load schedule a .sass file"
)

# Address comments start again in each function, so an address is the function's number and the comment.
_Address: TypeAlias = tuple[int, int]

_parser = cache(Parser)


@dataclass(frozen=True)
class Directive:
    """A line that starts with a dot: `name` is ".kernel", say, and `text` is the rest, unread."""

    name: str
    text: str


@dataclass(frozen=True)
class Statement:
    """One thing in a listing, and where it starts. A `Label` here is a definition."""

    line: int
    column: int
    item: Instruction | Label | Directive


@dataclass(slots=True)
class _Entry:
    """A statement as it is being read. `address` and `pasted_word` are from an instruction's comments."""

    line: int
    column: int
    item: Parsed | Label | Directive
    address: _Address | None = None
    pasted_word: int | None = None

    def fault(self, cause: object) -> SassError:
        return SassError(f"line {self.line}, column {self.column}: {cause}")


def parse_instruction(text: str, target: str | Target) -> Instruction:
    """One instruction. Its `control` is None if the text gives none."""
    statements = parse_listing(text, target)
    instructions = [statement.item for statement in statements if isinstance(statement.item, Instruction)]
    if len(instructions) != 1:
        raise SassError(f"expected one instruction, and {text[:60]!r} has {len(instructions)}")
    return instructions[0]


def parse_listing(text: str, target: str | Target) -> list[Statement]:
    """The instructions, label definitions and directives of a listing.

    A numbered branch target that is the address comment of another line becomes a label on that line.
    """
    entries = list(_entries(text, table_of(target)))
    addresses = {entry.address for entry in entries}
    labels: dict[_Address | None, Label] = {}
    for entry in entries:
        if (address := _numbered_target(entry)) and address in addresses:
            labels[address] = _retarget(entry, address)
    statements = []
    for entry in entries:
        if entry.address in labels:
            statements.append(Statement(entry.line, entry.column, labels[entry.address]))
        item = entry.item.instruction() if isinstance(entry.item, Parsed) else entry.item
        statements.append(Statement(entry.line, entry.column, item))
    return statements


def assemble(text: str, target: str | Target) -> bytes:
    """Raw SASS from a listing in which each instruction has its control fields or nvdisasm's hex comments."""
    sections = CodeSections(find_target(target))
    words: list[int] = []
    labels: dict[str, int] = {}
    offsets: dict[_Address | None, int] = {}
    unplaced: dict[int, _Entry] = {}
    for entry in _entries(text, table_of(target)):
        item, offset = entry.item, len(words) * INSTRUCTION_BYTES
        if isinstance(item, Parsed):
            if item.control is None:
                raise entry.fault(_NO_CONTROL)
            if item.has_places:
                unplaced[len(words)] = entry
            offsets[entry.address] = offset
            words.append(item.word)
        elif isinstance(item, Directive):
            try:
                sections.follow(item.name, item.text)
            except PlanError as error:
                raise entry.fault(error) from None
        elif sections.in_code:
            if item.name in labels:
                raise entry.fault(f"the label {item.name} is defined twice")
            labels[item.name] = offset
    for position, entry in unplaced.items():
        if (address := _numbered_target(entry)) and address in offsets:
            labels[_retarget(entry, address).name] = offsets[address]
        words[position] = _placed_word(entry, position * INSTRUCTION_BYTES, labels)
    return code_of(words)


def _numbered_target(entry: _Entry) -> _Address | None:
    """The address that a branch names, if it gives a number and has an address comment of its own."""
    parsed = entry.item
    if not (entry.address and isinstance(parsed, Parsed) and (role := parsed.variant.target_role)):
        return None
    (function, own_address), place = entry.address, parsed.operands[role]
    if isinstance(place, Immediate):
        place = TargetSlot.locate(place, own_address)
    return (function, place.offset) if isinstance(place, CodeOffset) else None


def _retarget(entry: _Entry, address: _Address) -> Label:
    """Make a numbered branch go to a label for that address, so that lines can be added and removed."""
    parsed, label = entry.item, Label(".L_{}_at_{:x}".format(*address))
    assert isinstance(parsed, Parsed) and parsed.variant.target_role
    role = parsed.variant.target_role
    word = parsed.word & ~parsed.variant.codecs[role].mask
    entry.item = parsed._replace(operands={**parsed.operands, role: label}, word=word)
    return label


def _placed_word(entry: _Entry, offset: int, labels: dict[str, int]) -> int:
    parsed = entry.item
    assert isinstance(parsed, Parsed)
    word, pasted = parsed.word, entry.pasted_word or 0
    for role, operand in parsed.operands.items():
        slot = parsed.variant.codecs[role].slot
        is_outside = isinstance(operand, Label) and operand.name not in labels
        is_pasted = pasted and (pasted ^ word) & OPCODE_MASK == 0
        if is_outside and is_pasted and isinstance(slot, TargetSlot):
            word |= pasted & slot.mask  # the label was not pasted, but the distance to it was
        elif isinstance(operand, Label | CodeOffset):
            # A number outside a pasted fragment counts from where the fragment was.
            origin = entry.address[1] if isinstance(operand, CodeOffset) and entry.address else offset
            try:
                word |= place_bits(slot, operand, origin, labels)
            except PlanError as error:
                raise entry.fault(error) from None
    return word


def _entries(listing: str, table: InstructionTable) -> Iterator[_Entry]:
    if not isinstance(listing, str):
        raise SassError(f"a listing must be text, not {type(listing).__name__}")
    listing = listing.removeprefix("\ufeff").replace("\N{NO-BREAK SPACE}", " ")
    lines = without_resource_usage(listing.replace("\r\n", "\n").replace("\r", "\n")).split("\n")
    parser = _parser(table)
    function, last_address = 0, -1
    for number, line, address in _without_comments(lines):
        text = line.lstrip()
        while ":" in text and text[0] != "[" and (label := _LABEL.match(text)):
            yield _Entry(number, len(line) - len(text) + 1, Label(label[1]))
            text = text[label.end() :].lstrip()
        if not text:
            continue
        column = len(line) - len(text) + 1
        if text[0] != "[" and (directive := _directive(text)):
            yield _Entry(number, column, directive)
            continue
        if address is not None:
            function += address <= last_address
            last_address = address
        try:
            word = _hex_comments(lines, number) if "*/" in lines[number - 1][column:] else None
            parsed = parser.parse(text) if word is None else restore_hidden(text, word, address or 0, parser)
        except TextError as error:
            hint = "; or keep the hex comments of `nvdisasm -hex`" * isinstance(error.cause, HiddenBitsError)
            raise SassError(f"line {number}, column {column + error.position}: {error}{hint}") from None
        yield _Entry(number, column, parsed, None if address is None else (function, address), word)


def _without_comments(lines: list[str]) -> Iterator[tuple[int, str, int | None]]:
    """Each line's number, its text with spaces in place of comments, and the address in its first comment."""
    opened: int | None = None
    for number, line in enumerate(lines, 1):
        address = None
        if opened:
            before, end, after = line.partition("*/")
            if not end:
                continue
            line, opened = " " * len(before + end) + after, None
        elif match := _ADDRESS_COMMENT.match(line):
            address, line = int(match[1], 16), " " * match.end() + line[match.end() :]
        if "/" in line or "#" in line or "*" in line:
            for comment in _COMMENT.finditer(line):
                found = comment[0]
                if not found.startswith('"'):
                    line = line[: comment.start()] + " " * len(found) + line[comment.end() :]
                if found.startswith("/*") and not found[2:].endswith("*/"):
                    opened = number
        yield number, line, address
    if opened:
        raise SassError(f"line {opened}, column {lines[opened - 1].rfind('/*') + 1}: this comment never ends")


def _directive(line: str) -> Directive | None:
    if match := _DIRECTIVE.fullmatch(line):
        return Directive(match[1], match[2].strip())
    if match := CUOBJDUMP_LINE.fullmatch(" ".join(line.split())):
        name = match.lastgroup
        return Directive(f".{name}", match[name]) if name else Directive(".headerflags", match[0])
    return None


def _hex_comments(lines: list[str], number: int) -> int | None:
    """The word that nvdisasm prints in two halves, beside an instruction and on the line below."""
    halves = _HALF_WORD.findall(lines[number - 1])
    if not halves:
        return None
    below = next((line for line in lines[number : number + 2] if line.strip()), "")
    if len(halves) == 1 and (upper := _HALF_WORD.match(below.strip())):
        halves.append(upper[1])
    if len(halves) != 2:
        raise TextError("the hex comment on the next line, which holds bits 64-127, is missing", 0)
    return int(halves[1] + halves[0], 16)
