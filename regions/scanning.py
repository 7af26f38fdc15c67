"""Finds instructions in machine code without decoding all of it. Every bit pattern comes from the table."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache

import numpy as np

from wholeprog.encoding.sass import Constant, Form, Instruction, Register, decode
from wholeprog.encoding.sass.addresses import ConstantSlot
from wholeprog.encoding.sass.slots import RegisterSlot
from wholeprog.encoding.sass.table import table_of
from wholeprog.encoding.targets import INSTRUCTION_BYTES, Target
from wholeprog.errors import PlanError

# A mask, and the bits that a word must have under it.
_Pattern = tuple[int, int]
# Between them, these have every way in which an instruction spells a constant's offset.
_CONSTANT_READERS = ("MOV", "LDC", "ULDC", "LDCU")


def find_instructions(
    code: bytes, target: Target, *opcodes: str, **registers: int
) -> list[tuple[int, Instruction]]:
    """Each instruction that has one of the opcodes and these registers in these roles, with its offset."""
    return list(_matching(code, target, _patterns(target, opcodes, tuple(registers.items()))))


def constants_read(code: bytes, target: Target, bank: int, offsets: tuple[int, ...]) -> set[int]:
    """Those of these offsets of a constant bank that some instruction names."""
    return {
        operand.offset
        for _, instruction in _matching(code, target, _offset_patterns(target, offsets))
        for operand in instruction.operands.values()
        if isinstance(operand, Constant) and operand.bank == bank and operand.offset in offsets
    }


def _forms(target: Target, opcodes: Iterable[str]) -> Iterator[Form]:
    table = table_of(target)
    return (form for opcode in opcodes if opcode in table.opcodes for form in table.by_name[opcode])


@cache
def _patterns(
    target: Target, opcodes: tuple[str, ...], registers: tuple[tuple[str, int], ...]
) -> frozenset[_Pattern]:
    patterns = set()
    for form in _forms(target, opcodes):
        mask, bits = form.constant_mask, form.constant
        for role, index in registers:
            slot = form.slots.get(role)
            if not isinstance(slot, RegisterSlot) or slot.field.uniform:
                break
            mask, bits = mask | slot.field.mask, bits | slot.field.encode(Register(index), 1)
        else:
            patterns.add((mask, bits))
    return frozenset(patterns)


@cache
def _offset_patterns(target: Target, offsets: tuple[int, ...]) -> frozenset[_Pattern]:
    return frozenset(
        (slot.offset.mask, slot.offset.put(offset // slot.scale))
        for form in _forms(target, _CONSTANT_READERS)
        for slot in form.slots.values()
        if isinstance(slot, ConstantSlot)
        for offset in offsets
    )


def _matching(code: bytes, target: Target, patterns: Iterable[_Pattern]) -> Iterator[tuple[int, Instruction]]:
    """A word that fits a pattern but does not decode is passed over."""
    low, high = np.frombuffer(code, "<u8", len(code) // INSTRUCTION_BYTES * 2).reshape(-1, 2).T
    found = np.zeros(len(low), np.bool_)
    for mask, bits in patterns:
        (high_mask, low_mask), (high_bits, low_bits) = divmod(mask, 1 << 64), divmod(bits, 1 << 64)
        found |= ((low & np.uint64(low_mask)) == low_bits) & ((high & np.uint64(high_mask)) == high_bits)
    for at in (np.flatnonzero(found) * INSTRUCTION_BYTES).tolist():
        with suppress(PlanError):
            yield at, decode(int.from_bytes(code[at : at + INSTRUCTION_BYTES], "little"), target, at)
