"""The register and barrier counts that code needs."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from wholeprog.encoding.sass import accesses, decode
from wholeprog.encoding.sass.instruction import Instruction
from wholeprog.encoding.sass.operands import Immediate
from wholeprog.encoding.targets import (
    INSTRUCTION_BYTES,
    MAX_BARRIERS,
    RESERVED_REGISTERS,
    Target,
    find_target,
)
from wholeprog.errors import PlanError

_FEWEST_REGISTERS = 4  # what ptxas gives an empty kernel
_OPCODE_BITS, _BAR = 0x1FF, 0x11D  # the same from SM80 to SM121


def registers_needed(instructions: Iterable[Instruction], target: Target) -> int:
    ends = (
        access.index + access.count
        for instruction in instructions
        for access in accesses(instruction, target)
        if access.file == "R"
    )
    return max(max(ends, default=0) + RESERVED_REGISTERS, _FEWEST_REGISTERS)


def barriers_needed(instructions: Iterable[Instruction], computed: int = MAX_BARRIERS) -> int:
    """The highest barrier id + 1, and at least 1. An id that comes from a register counts as `computed`."""
    ids = [each.operands.get("a") for each in instructions if each.opcode == "BAR"]
    return max((each.bits + 1 if isinstance(each, Immediate) else computed for each in ids), default=1)


def barrier_count(code: bytes, target: str | Target) -> int:
    """The barriers that raw code needs. Only its BAR instructions have to be ones that can be decoded."""
    if len(code) % INSTRUCTION_BYTES:
        raise PlanError(f"the code has {len(code):,} bytes, which is not a multiple of {INSTRUCTION_BYTES}")
    opcodes = np.frombuffer(code, "<u2")[:: INSTRUCTION_BYTES // 2] & _OPCODE_BITS
    offsets = (np.flatnonzero(opcodes == _BAR) * INSTRUCTION_BYTES).tolist()
    words = {
        offset: int.from_bytes(code[offset : offset + INSTRUCTION_BYTES], "little") for offset in offsets
    }
    return barriers_needed(decode(word, find_target(target), offset) for offset, word in words.items())
