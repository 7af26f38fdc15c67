"""Instructions and machine code as text."""

from __future__ import annotations

from wholeprog.encoding.sass.bits import Memo
from wholeprog.encoding.sass.codec import complete, decode_word, guard_for, undecodable, words_of
from wholeprog.encoding.sass.control import CHECKED_MASK, CONTROL_MASK
from wholeprog.encoding.sass.form import WORD_MASK, Variant
from wholeprog.encoding.sass.immediates import TargetSlot
from wholeprog.encoding.sass.instruction import Instruction
from wholeprog.encoding.sass.operands import CodeOffset, Label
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
    texts: Memo[int, tuple[Variant, str]] = Memo(lambda word: _word_text(word, table))
    lines: list[str] = []
    branches: dict[int, tuple[Instruction, str, int]] = {}
    for position, word in enumerate(words):
        offset = position * INSTRUCTION_BYTES
        try:
            variant, text = texts[word & _UNSCHEDULED_MASK]
            lines.append(_line(offset, variant.form.controls.printed[word & CHECKED_MASK], text))
        except PlanError as error:
            raise undecodable(word, table, offset, error) from None
        if role := variant.target_role:
            branch = decode_word(word, table, offset)
            destination = branch.operands[role]
            assert isinstance(destination, CodeOffset)
            branches[position] = branch, role, destination.offset

    places = range(0, len(words) * INSTRUCTION_BYTES + 1, INSTRUCTION_BYTES)
    reached = sorted({place for _, _, place in branches.values() if place in places})
    labels = {place: Label(f".L_x_{number}") for number, place in enumerate(reached)}
    for position, (branch, role, place) in branches.items():
        offset = position * INSTRUCTION_BYTES
        named = branch.with_operands(**{role: labels[place]}) if place in labels else branch
        text = _in_columns(*_guard_and_body(named, table, False, offset))
        lines[position] = _line(offset, str(branch.control), text)
    lines.append("")
    for place, label in labels.items():
        position = place // INSTRUCTION_BYTES
        lines[position] = f"{label.name}:\n{lines[position]}"
    return "".join(lines)


def _word_text(word: int, table: InstructionTable) -> tuple[Variant, str]:
    """What `_guard_and_body` would give, straight from the memos and without an Instruction."""
    variant = table.variant_of_word(word)
    variant.form.check_signs(word)
    codecs, mnemonic = variant.codecs, variant.mnemonic
    if variant.form.alias:
        mnemonic = _mnemonic(
            variant, {role: codec.decoded[word & codec.mask] for role, codec in codecs.items()}
        )
    body = _body(variant, mnemonic, [codec.printed[word & codec.mask] for codec in codecs.values()], False)
    guard = variant.guard.printed[word & variant.guard.mask]
    return variant, _in_columns(guard and f"@{guard}", body)


def _in_columns(guard: str, body: str) -> str:
    return f"{guard.rjust(_GUARD_COLUMNS)} {body}"


def _line(offset: int, control: str, text: str) -> str:
    return f"    /*{offset:04x}*/ {control} {text} ;\n"
