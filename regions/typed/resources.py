"""The register and barrier counts that code needs."""

from __future__ import annotations

from collections.abc import Iterable

from wholeprog.encoding.sass import accesses, decode_only
from wholeprog.encoding.sass.instruction import Instruction
from wholeprog.encoding.sass.operands import Immediate
from wholeprog.encoding.targets import (
    INSTRUCTION_BYTES,
    MAX_BARRIERS,
    RESERVED_REGISTERS,
    Target,
)
from wholeprog.errors import PlanError

_FEWEST_REGISTERS = 4  # what ptxas gives an empty kernel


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
    return barriers_needed(each for _, each in decode_only(code, target, "BAR"))
