"""Instructions and machine code as text."""

from __future__ import annotations

from itertools import count

from wholeprog.encoding.sass.codec import complete, guard_for, undecodable, words_of
from wholeprog.encoding.sass.control import CHECKED_MASK, CONTROL_MASK
from wholeprog.encoding.sass.form import WORD_MASK, Codec, Variant
from wholeprog.encoding.sass.immediates import TargetSlot
from wholeprog.encoding.sass.instruction import Instruction
from wholeprog.encoding.sass.operands import CodeOffset, Immediate, Label
from wholeprog.encoding.sass.selection import variant_of
from wholeprog.encoding.sass.slots import Operands
from wholeprog.encoding.sass.table import InstructionTable, table_of
from wholeprog.encoding.targets import INSTRUCTION_BYTES, Target
from wholeprog.errors import PlanError

_GUARD_COLUMNS = 5
_UNSCHEDULED_MASK = WORD_MASK ^ CONTROL_MASK


def format_instruction(
    instruction: Instruction, target: str | Target, vendor: bool = False, offset: int = 0
) -> str:
    """One line of text: `[B------:R-:W2:-:S04] @P0 LDG.E R2, desc[UR4][R2.64] ;`.

    Args:
        vendor: print as nvdisasm does, without the control fields and whatever else it hides.
        offset: where the instruction stands. BRX needs it, to print a numbered target as a distance.
    """
    guard, body = _guard_and_body(instruction, table_of(target), vendor, offset)
    control = "" if vendor or not instruction.control else str(instruction.control)
    return " ".join(filter(None, (control, guard, body, ";")))


def _guard_and_body(
    instruction: Instruction, table: InstructionTable, vendor: bool, offset: int
) -> tuple[str, str]:
    variant = variant_of(instruction, table)
    operands = complete(instruction.operands, variant)
    texts = []
    for role, codec in variant.codecs.items():
        operand, slot = operands[role], codec.slot
        if isinstance(operand, CodeOffset) and isinstance(slot, TargetSlot) and slot.prints_distance:
            operand = slot.resolve(operand.offset, offset)
        texts.append(codec.text(operand, vendor))
    guard = variant.guard.text(guard_for(instruction.guard, variant), vendor)
    mnemonic = _mnemonic(variant, operands).removesuffix(variant.hidden_suffix if vendor else "")
    return guard and f"@{guard}", _body(variant, mnemonic, texts, vendor)


def _mnemonic(variant: Variant, operands: Operands) -> str:
    alias = variant.form.alias
    suffix = alias.choose(operands) if alias else ""
    return f"{variant.form.opcode}.{suffix}{variant.suffixes}" if suffix else variant.mnemonic


def _body(variant: Variant, mnemonic: str, texts: list[str], vendor: bool) -> str:
    for position, default in variant.form.lookalikes:
        if not vendor and texts[position + 1] and not texts[position]:
            texts[position] = default
    if variant.form.spaces_last and texts[-1]:
        texts[-2:] = [f"{texts[-2]} {texts[-1]}"]
    listed = ", ".join(filter(None, texts))
    return f"{mnemonic} {listed}" if listed else mnemonic


def disassemble(code: bytes | bytearray | memoryview, target: str | Target) -> str:
    """Raw SASS as text that `assemble` turns back into the same bytes.

    Each line has an instruction's offset, its control fields and nvdisasm's text for it, with whatever
    nvdisasm hides written out. Branch targets within the code become labels.
    """
    table = table_of(target)
    words = words_of(code)
    known: dict[int, tuple[Variant, str]] = {}
    lines: list[str] = []
    branches: dict[int, tuple[Variant, int]] = {}
    for offset, word in zip(count(0, INSTRUCTION_BYTES), words):
        try:
            if not (found := known.get(unscheduled := word & _UNSCHEDULED_MASK)):
                variant = table.variant_of_word(word)
                found = known[unscheduled] = variant, _word_text(word, variant)
            variant, text = found
            lines.append(_line(offset, word, variant, text))
        except PlanError as error:
            raise undecodable(word, table, offset, error) from None
        if variant.target_role:
            branches[offset] = variant, _destination(word, variant.codecs[variant.target_role], offset)

    places = range(0, len(words) * INSTRUCTION_BYTES + 1, INSTRUCTION_BYTES)
    reached = sorted({place for _, place in branches.values() if place in places})
    labels = {place: Label(f".L_x_{number}") for number, place in enumerate(reached)}
    for offset, (variant, place) in branches.items():
        position = offset // INSTRUCTION_BYTES
        word = words[position]
        text = _word_text(word, variant, str(labels.get(place) or _unlabelled(variant, place)))
        lines[position] = _line(offset, word, variant, text)
    lines.append("")
    for place, label in labels.items():
        position = place // INSTRUCTION_BYTES
        lines[position] = f"{label.name}:\n{lines[position]}"
    return "".join(lines)


def _destination(word: int, codec: Codec, offset: int) -> int:
    distance = codec.decoded[word & codec.mask]
    assert isinstance(distance, Immediate)
    return TargetSlot.locate(distance, offset).offset


def _unlabelled(variant: Variant, place: int) -> str:
    """A target outside the code, or nothing where the distance in the word is what gets printed."""
    slots = variant.form.slots.values()
    as_distance = any(isinstance(slot, TargetSlot) and slot.prints_distance for slot in slots)
    return "" if as_distance else str(CodeOffset(place))


def _word_text(word: int, variant: Variant, destination: str = "") -> str:
    """What `_guard_and_body` would give, straight from the memos and without an Instruction."""
    form, codecs, mnemonic = variant.form, variant.codecs, variant.mnemonic
    form.check_signs(word)
    if form.alias:
        mnemonic = _mnemonic(
            variant, {role: codec.decoded[word & codec.mask] for role, codec in codecs.items()}
        )
    texts = [codec.printed[word & codec.mask] for codec in codecs.values()]
    if destination and variant.target_role:
        texts[variant.roles.index(variant.target_role)] = destination
    guard = variant.guard.printed[word & variant.guard.mask]
    return f"{(guard and '@' + guard).rjust(_GUARD_COLUMNS)} {_body(variant, mnemonic, texts, False)}"


def _line(offset: int, word: int, variant: Variant, text: str) -> str:
    return f"    /*{offset:04x}*/ {variant.form.controls.printed[word & CHECKED_MASK]} {text} ;\n"
