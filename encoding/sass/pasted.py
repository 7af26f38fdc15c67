"""What is peculiar to the output of nvdisasm and cuobjdump: hidden bits, headers and bookkeeping."""

from __future__ import annotations

import re

from wholeprog.encoding.sass.codec import decode_word
from wholeprog.encoding.sass.immediates import HiddenBitsError
from wholeprog.encoding.sass.instruction import Instruction
from wholeprog.encoding.sass.operands import Address
from wholeprog.encoding.sass.parsing import Parsed, Parser, TextError
from wholeprog.encoding.sass.printing import format_instruction
from wholeprog.encoding.targets import TARGETS, Target
from wholeprog.errors import PlanError, SassError

# A named group becomes the directive of that name.
CUOBJDUMP_LINE = re.compile(
    r"Function : (?P<function>\S+)|(?:code for|arch =) (?P<target>sm_\w+)|Fatbin \w+ code:|={4,}|\.{4,}"
    r"|(?:code version|host|compile_size|producer|identifier|ptxasOptions) =.*|compressed|has debug info"
)
_RESOURCE_USAGE = re.compile(r"Resource\susage:\s+Common:(?:\s+(?:Function\s\S+:|[A-Z]+(?:\[\d+\])?:\d+))*")

_BOOKKEEPING = {
    *(".align", ".elftype", ".function", ".global", ".headerflags", ".other", ".sectionflags"),
    *(".sectioninfo", ".sectionentsize", ".size", ".type", ".weak"),
}
_BARE_WIDE_ADDRESS = re.compile(r"(?<!\])\[R\w+\.64(?![^\]]*UR)")
_BARE_NAN = re.compile(r"[-+][QS]NAN(?!\()")
_FULL_NAN = re.compile(r"([-+][QS]NAN)\(\w+\)")


class CodeSections:
    """Follows a pasted listing's directives, to know whether its lines are code or some other section."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self.in_code = True

    def follow(self, name: str, text: str) -> None:
        if name == ".section":
            self.in_code = text.startswith(".text")
        elif name == ".target":
            self._check_target(text)
        elif self.in_code and name not in _BOOKKEEPING:
            raise SassError(f"{name} has no meaning in raw code; a .sass module is opened with wp.load")

    def _check_target(self, text: str) -> None:
        number = re.fullmatch(r"sm_([0-9]{2,3})[af]?", text)
        family = [target for target in TARGETS.values() if target.isa == self._target.isa]
        if not number or not any(int(number[1]) in target.runs for target in family):
            raise SassError(f"this listing is for {text}, not {self._target}")


def without_resource_usage(listing: str) -> str:
    """Blank lines in place of what `cuobjdump -res-usage` adds, which would read as labels."""
    return _RESOURCE_USAGE.sub(lambda found: "\n" * found[0].count("\n"), listing)


def restore_hidden(line: str, word: int, address: int, parser: Parser) -> Parsed:
    """Read a line whose hex comments hold `word`. The text decides all that it shows, even if edited."""
    try:
        original = decode_word(word, parser.table, address)
    except PlanError as error:
        raise TextError(error, 0) from None
    isa = parser.table.isa.name
    full_text = format_instruction(original, isa, offset=address)
    if _squeeze(line) == _squeeze(format_instruction(original, isa, vendor=True, offset=address)):
        return parser.parse(full_text)
    control = "" if line.startswith("[") else f"{original.control} "
    try:
        return _parse_after(control, line, parser)
    except TextError as error:
        if not isinstance(error.cause, HiddenBitsError):
            raise
        restored = _with_hidden_operands(line, original, full_text)
        if restored == line:
            raise
    return _parse_after(control, restored, parser)


def _parse_after(control: str, line: str, parser: Parser) -> Parsed:
    try:
        return parser.parse(control + line)
    except TextError as error:
        raise TextError(error.cause, max(error.position - len(control), 0)) from None


def _with_hidden_operands(line: str, original: Instruction, full_text: str) -> str:
    for operand in original.operands.values():
        if isinstance(operand, Address) and operand.descriptor:
            line = _BARE_WIDE_ADDRESS.sub(rf"desc[{operand.descriptor}]\g<0>", line)
    nans = list(_FULL_NAN.finditer(full_text))
    if [nan[1] for nan in nans] == _BARE_NAN.findall(line):
        line = _BARE_NAN.sub(lambda _: nans.pop(0)[0], line)
    return line


def _squeeze(text: str) -> str:
    return "".join(text.split()).rstrip(";")
