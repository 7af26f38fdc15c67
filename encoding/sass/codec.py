"""Words to instructions and back, building instructions, and what they read and write."""

from __future__ import annotations

import numbers
import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import numpy as np

from wholeprog.encoding.sass.bits import Modifiers
from wholeprog.encoding.sass.control import CONTROL_MASK, DECODED_CONTROLS, ENCODED_CONTROLS, check_types
from wholeprog.encoding.sass.form import WORD_MASK, Form, Variant
from wholeprog.encoding.sass.immediates import TargetSlot
from wholeprog.encoding.sass.instruction import Access, Control, FrozenDict, Instruction
from wholeprog.encoding.sass.operands import (
    PT,
    UPT,
    Address,
    CodeOffset,
    Immediate,
    Label,
    Predicate,
    UniformPredicate,
)
from wholeprog.encoding.sass.selection import select, variant_of
from wholeprog.encoding.sass.slots import Operands, RegisterSlot, Slot
from wholeprog.encoding.sass.syntax import kind_of
from wholeprog.encoding.sass.table import OPERATION_MASK, InstructionTable, table_of
from wholeprog.encoding.targets import INSTRUCTION_BYTES, Target
from wholeprog.errors import PlanError, SassError

NO_LABELS: Mapping[str, int] = MappingProxyType({})


def words_of(code: bytes | bytearray | memoryview) -> list[int]:
    try:
        code = memoryview(code).tobytes()
    except TypeError:
        raise SassError(f"machine code must be bytes, not {type(code).__name__}") from None
    if code.startswith(b"\x7fELF"):
        raise SassError("this is a whole cubin, not raw machine code; open it with wp.load")
    if len(code) % INSTRUCTION_BYTES:
        raise SassError(f"{len(code)} bytes are not a whole number of {INSTRUCTION_BYTES}-byte instructions")
    return [upper << 64 | lower for lower, upper in struct.iter_unpack("<QQ", code)]


def code_of(words: Iterable[int]) -> bytes:
    return b"".join([word.to_bytes(INSTRUCTION_BYTES, "little") for word in words])


def decode(word: int, target: str | Target, offset: int = 0) -> Instruction:
    """The instruction in a 128-bit word that stands `offset` bytes into the code."""
    if not 0 <= word <= WORD_MASK:
        raise SassError(f"{word:#x} is not a 128-bit word")
    return decode_word(word, table_of(target), offset)


def decode_all(code: bytes | bytearray | memoryview, target: str | Target) -> list[Instruction]:
    table = table_of(target)
    return [decode_word(word, table, at * INSTRUCTION_BYTES) for at, word in enumerate(words_of(code))]


def decode_only(
    code: bytes | bytearray | memoryview, target: str | Target, *opcodes: str
) -> Iterator[tuple[int, Instruction]]:
    """The instructions with these opcodes, each with its offset. The other words need not decode."""
    table = table_of(target)
    for offset, word in words_with(code, table.operations(*opcodes)):
        if (instruction := decode_word(word, table, offset)).opcode in opcodes:
            yield offset, instruction


def words_with(code: bytes | bytearray | memoryview, operations: list[int]) -> Iterator[tuple[int, int]]:
    """The words that have one of these values under `OPERATION_MASK`, each with its offset."""
    found = np.isin(np.frombuffer(code, "<u2")[:: INSTRUCTION_BYTES // 2] & OPERATION_MASK, operations)
    for offset in (np.flatnonzero(found) * INSTRUCTION_BYTES).tolist():
        yield offset, int.from_bytes(code[offset : offset + INSTRUCTION_BYTES], "little")


def decode_word(word: int, table: InstructionTable, offset: int) -> Instruction:
    try:
        variant = table.variant_of_word(word)
        variant.form.check_signs(word)
        variant.form.controls.check(word)
        operands = {role: codec.decoded[word & codec.mask] for role, codec in variant.codecs.items()}
        control = DECODED_CONTROLS[word & CONTROL_MASK]
    except PlanError as error:
        raise undecodable(word, table, offset, error) from None
    if role := variant.target_role:
        distance = operands[role]
        assert isinstance(distance, Immediate)
        operands[role] = TargetSlot.locate(distance, offset)
    guard = variant.guard.decoded[word & variant.guard.mask]
    assert isinstance(guard, Predicate | UniformPredicate)
    return Instruction(variant.form.opcode, variant.modifiers, FrozenDict(operands), guard, control)


def undecodable(word: int, table: InstructionTable, offset: int, reason: PlanError) -> SassError:
    return SassError(f"cannot decode the {table.isa.name} word {word:#034x} at offset {offset:#x}: {reason}")


def encode(
    instruction: Instruction, target: str | Target, offset: int = 0, labels: Mapping[str, int] = NO_LABELS
) -> int:
    """The word for a scheduled instruction that stands `offset` bytes into the code."""
    return _encode(instruction, table_of(target), offset, labels)


def encode_all(
    instructions: Iterable[Instruction], target: str | Target, labels: Mapping[str, int] = NO_LABELS
) -> bytes:
    """Machine code. `labels` gives the byte offset of each label that is used."""
    table = table_of(target)
    words = []
    for position, instruction in enumerate(instructions):
        offset = position * INSTRUCTION_BYTES
        try:
            words.append(_encode(instruction, table, offset, labels))
        except PlanError as error:
            raise SassError(
                f"cannot encode the {instruction.opcode} at offset {offset:#x}: {error}"
            ) from None
    return code_of(words)


def _encode(instruction: Instruction, table: InstructionTable, offset: int, labels: Mapping[str, int]) -> int:
    if instruction.control is None:
        raise SassError(f"{instruction.opcode} has no control fields; schedule it first")
    variant = variant_of(instruction, table)
    word = _unplaced_word(instruction, variant)
    for role, operand in instruction.operands.items():
        if isinstance(operand, (Label, CodeOffset)):
            word |= place_bits(variant.codecs[role].slot, operand, offset, labels)
    return word


def place_bits(slot: Slot, place: Label | CodeOffset, offset: int, labels: Mapping[str, int]) -> int:
    """The bits of an operand that names a place in the code, for an instruction at `offset`."""
    if isinstance(place, Label) and place.name not in labels:
        raise SassError(f"the label {place.name} is not defined")
    destination = labels[place.name] if isinstance(place, Label) else place.offset
    if isinstance(slot, TargetSlot):
        return slot.encode(slot.resolve(destination, offset))
    return slot.encode(slot.convert(destination))


def _unplaced_word(instruction: Instruction, variant: Variant) -> int:
    """The word, checked, with zeros for labels, branch targets and absent control fields."""
    word = variant.constant | variant.guard.encoded[guard_for(instruction.guard, variant)]
    for role, operand in complete(instruction.operands, variant).items():
        try:
            if isinstance(operand, (int, float, tuple)):
                raise SassError(f"{operand} must be an Immediate; only `build` converts numbers")
            word |= variant.codecs[role].encoded[operand]
        except PlanError as error:
            raise _about(variant, role, error) from None
    if variant.form.agree:
        variant.form.agree(instruction.operands)
    if instruction.control:
        word |= ENCODED_CONTROLS[instruction.control]
        variant.form.controls.check(word)
    variant.form.check_signs(word)
    return word


def _about(variant: Variant, role: str, error: PlanError) -> SassError:
    return SassError(f"operand {role} of {variant.mnemonic}: {error}")


def complete(operands: Operands, variant: Variant) -> Operands:
    """All the variant's operands in order, with defaults for those left out."""
    if list(operands) == variant.roles:
        return operands
    chosen = ((role, operands.get(role, slot.default)) for role, slot in variant.form.slots.items())
    return {role: operand for role, operand in chosen if operand is not None}


def guard_for(guard: object, variant: Variant) -> Predicate | UniformPredicate:
    uniform = variant.form.uniform
    if guard in (None, PT, UPT):
        return UPT if uniform else PT
    if not isinstance(guard, Predicate | UniformPredicate) or isinstance(guard, UniformPredicate) != uniform:
        wanted = "a uniform predicate" if uniform else "a predicate that is not uniform"
        raise SassError(f"{guard} cannot guard {variant.mnemonic}, which takes {wanted}")
    return guard


def check(instruction: Instruction, target: str | Target) -> Form:
    """The form that encodes the instruction on this target, or a PlanError that says why none does."""
    variant = variant_of(instruction, table_of(target))
    _unplaced_word(instruction, variant)
    return variant.form


def build(
    mnemonic: str,
    target: str | Target,
    /,
    *listed: Any,
    guard: Predicate | UniformPredicate | None = None,
    control: Control | None = None,
    modifiers: Modifiers | None = None,
    **named: Any,
) -> Instruction:
    """A complete, checked instruction: `build("ISETP.GE.AND", "sm_86", P0, R1, 16)`.

    Operands are listed in the order of the text, or named by role. Those with defaults may be left out. A
    Python number becomes an immediate of the type that the instruction reads.
    """
    if control is not None:
        check_types(control)
    values = [_plain_number(value) for value in listed]
    given: dict[str, Any] = {role: _plain_number(value) for role, value in named.items()}
    variant, roles = select(
        table_of(target),
        mnemonic,
        FrozenDict(modifiers or {}),
        tuple(map(kind_of, values)),
        tuple((role, kind_of(value)) for role, value in given.items()),
    )
    given.update(zip(roles, values, strict=True))
    for role, value in given.items():
        try:
            given[role] = variant.codecs[role].slot.convert(value)
        except PlanError as error:
            raise _about(variant, role, error) from None
    operands = FrozenDict(complete(given, variant))
    instruction = Instruction(
        variant.form.opcode, variant.modifiers, operands, guard_for(guard, variant), control
    )
    _unplaced_word(instruction, variant)
    return instruction


def _plain_number(value: object) -> object:
    """numpy's numbers as Python's."""
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else value


def accesses(instruction: Instruction, target: str | Target) -> tuple[Access, ...]:
    """The registers, predicates and convergence barriers read and written, but for RZ, URZ, PT and UPT."""
    variant = variant_of(instruction, table_of(target))
    operands = complete(instruction.operands, variant)
    found = variant.guard.accessed["guard", instruction.guard]
    for role, codec in variant.codecs.items():
        accessed = codec.accessed[role, operands[codec.slot.accesses_follow or role]]
        if codec.slot.counted_by:
            count = _counted(codec.slot, operands)
            accessed = tuple(replace(each, count=count) for each in accessed if count)
        found += accessed
    return found


def _counted(slot: Slot, operands: Operands) -> int:
    mask = operands["mask"]
    assert isinstance(mask, Immediate)
    return (mask.bits & slot.counted_by).bit_count()


def cached_sources(instruction: Instruction, target: str | Target) -> dict[int, Access]:
    """The registers that are read through the operand cache, by the bit of their `.reuse` flag."""
    return {
        codec.slot.reuse: access
        for role, codec in variant_of(instruction, table_of(target)).codecs.items()
        if isinstance(codec.slot, RegisterSlot) and codec.slot.reuse and role in instruction.operands
        for access in codec.accessed[role, instruction.operands[role]]
    }


def operand_width(instruction: Instruction, role: str, target: str | Target) -> int:
    """How many 32-bit registers an operand, or the base of an address, spans."""
    operand = instruction.operands[role]
    if isinstance(operand, Address):
        return 1 + operand.wide
    slot = variant_of(instruction, table_of(target)).codecs[role].slot
    return _counted(slot, instruction.operands) if slot.counted_by else slot.count
