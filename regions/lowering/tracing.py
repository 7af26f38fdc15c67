"""Where a register's value comes from."""

from __future__ import annotations

import math
from collections.abc import Iterator

from wholeprog.encoding.sass import (
    Constant,
    Immediate,
    Instruction,
    Label,
    Operand,
    Register,
    UniformRegister,
)
from wholeprog.encoding.sass.bits import signed
from wholeprog.encoding.sass.flow import TRANSFERS, always_true
from wholeprog.encoding.sass.liveness import register_mask
from wholeprog.encoding.sass.operands import RZ, ZERO_REGISTER
from wholeprog.encoding.targets import MAX_BANK_BYTES
from wholeprog.regions.typed.code import TypedCode

AnyRegister = Register | UniformRegister

_DEEPEST = 100  # definitions followed in a row
_LOADS = frozenset({"LD", "LDC", "LDG", "LDL", "LDS", "ULDC"})
_ADDITIONS = frozenset({"IADD3", "IMAD", "MOV"})


def mask_of(register: AnyRegister, width: int = 1) -> int:
    if register.index == ZERO_REGISTER:
        return 0
    return register_mask("R" if isinstance(register, Register) else "UR", register.index, width)


def moved(instruction: Instruction) -> Operand | None:
    """What an instruction copies, if that is all it does. ptxas often moves by a multiply-add."""
    operands = instruction.operands
    if instruction.opcode in ("MOV", "UMOV", "R2UR"):
        return operands["a"]
    is_plain = instruction.opcode == "IMAD" and instruction.modifiers["mode"] == "LO"
    if is_plain and not instruction.modifiers["x"] and operands["a"] == operands["b"] == RZ:
        return None if getattr(operands["c"], "negate", False) else operands["c"]
    return None


def constant_term(program: TypedCode, at: int, register: AnyRegister) -> float:
    """The least number that is added into a register on the ways to an instruction. The rest counts as 0.

    It tells which object an index points into, as the 0x160 does in `0x160 + 4 * i`.
    """
    terms: dict[int, float] = {}

    def of_operand(at: int, operand: Operand, depth: int) -> float:
        if isinstance(operand, Immediate):
            return signed(operand.bits & 0xFFFF_FFFF, 32)
        if not isinstance(operand, AnyRegister) or operand.negate or depth > _DEEPEST:
            return 0
        return min((of_writer(each, operand, depth) for each in _writers(program, at, operand)), default=0)

    def of_writer(index: int, register: AnyRegister, depth: int) -> float:
        instruction = program.instructions[index]
        if getattr(instruction.operands.get("d"), "index", None) != register.index:
            return 0
        if index not in terms:
            terms[index] = math.inf  # a loop only steps on from where it starts
            terms[index] = min(
                sum(of_operand(index, each, depth + 1) for each in addends) for addends in _sums(instruction)
            )
        return terms[index]

    return of_operand(at, register, 0)


def _known_value(program: TypedCode, at: int, register: AnyRegister) -> int | None:
    """The number that the register holds on every way to an instruction, if moves alone put it there."""
    values, waiting, seen = set(), [(at, register)], {(at, register)}
    while waiting:
        at, register = waiting.pop()
        if not mask_of(register):
            values.add(0)
        for index in _writers(program, at, register):
            source = moved(program.instructions[index])
            if isinstance(source, Immediate):
                values.add(signed(source.bits & 0xFFFF_FFFF, 32))
            elif not isinstance(source, AnyRegister):
                return None
            elif (index, source) not in seen:
                seen.add((index, source))
                waiting.append((index, source))
    return values.pop() if len(values) == 1 else None


def known_place(program: TypedCode, at: int, constant: Constant) -> Constant:
    """Without its index, if that is known. Unoptimised code reads even the header through a register."""
    if constant.bank != 0 or constant.index is None:
        return constant
    value = _known_value(program, at, constant.index)
    if value is None or not 0 <= constant.offset + value < MAX_BANK_BYTES:
        return constant
    return Constant(0, constant.offset + value)


def arithmetic_behind(program: TypedCode, at: int, register: AnyRegister) -> int | None:
    """An instruction that makes the register's value by other means than a label, a load or a copy."""
    waiting, seen = [(at, register)], set[int]()
    while waiting:
        for index in set(_writers(program, *waiting.pop())) - seen:
            seen.add(index)
            instruction = program.instructions[index]
            sources = [] if instruction.opcode in _LOADS else _choices(instruction)
            if sources is None or not all(isinstance(s, AnyRegister | Label | Constant) for s in sources):
                return index
            waiting += [(index, each) for each in sources if isinstance(each, AnyRegister)]
    return None


def comes_to_nothing(program: TypedCode, at: int) -> bool:
    """Whether an instruction's result only goes into sums that die, or that a trap follows."""
    liveness = program.liveness
    derived = liveness.written[at]
    for index in range(at + 1, len(program)):
        instruction = program.instructions[index]
        traps = instruction.opcode == "BPT" and always_true(instruction.guard)
        if traps or not derived & liveness.before[index]:
            return True
        is_used = derived & liveness.read[index]
        if instruction.opcode in TRANSFERS or (is_used and instruction.opcode not in _ADDITIONS):
            return False
        if is_used:
            derived |= liveness.written[index]
    return False


def _writers(program: TypedCode, at: int, register: AnyRegister) -> Iterator[int]:
    """The instructions whose results an instruction may find in the register."""
    mask, predecessors = mask_of(register), program.flow.predecessors
    waiting = list(predecessors[at]) if mask else []
    seen = set(waiting)
    while waiting:
        index = waiting.pop()
        if program.liveness.written[index] & mask:
            yield index
            if always_true(program.instructions[index].guard):
                continue
        waiting += [each for each in predecessors[index] if each not in seen]
        seen.update(predecessors[index])


def _choices(instruction: Instruction) -> list[Operand] | None:
    """The operands of which the result is a copy."""
    if instruction.opcode in ("SEL", "USEL"):
        return [instruction.operands["a"], instruction.operands["b"]]
    source = moved(instruction)
    return None if source is None else [source]


def _sums(instruction: Instruction) -> list[list[Operand]]:
    """The result is one of these sums, plus products and whatever else is not followed."""
    if choices := _choices(instruction):
        return [[each] for each in choices]
    opcode, modifiers = instruction.opcode.removeprefix("U"), instruction.modifiers
    roles = {"IADD3": "abc", "LEA": "b", "IMAD": "c"}.get(opcode, "")
    if modifiers.get("x") or "HI" in modifiers.values():
        roles = ""
    elif opcode == "IMAD" and instruction.operands["b"] == Immediate(1):
        roles = "ac"
    return [[instruction.operands[role] for role in roles]]
