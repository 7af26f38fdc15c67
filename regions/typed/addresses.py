"""Finds where code holds its own addresses, so that labels can stand for them and instructions can move.

There are four such places: branch targets, the MOV that gives a call its return address, a switch's table of
32-bit offsets in constant bank 2, and the table of 64-bit function offsets there. All count from the start
of the code.
"""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from wholeprog.encoding.sass.bits import signed
from wholeprog.encoding.sass.flow import (
    INDIRECT_JUMPS,
    TRANSFERS,
    ControlFlow,
    is_indirect,
)
from wholeprog.encoding.sass.instruction import Instruction
from wholeprog.encoding.sass.operands import CodeOffset, Immediate, Label
from wholeprog.encoding.targets import INSTRUCTION_BYTES
from wholeprog.errors import PlanError

TABLE_BANK = 2
SWITCH_ENTRY_BYTES, FUNCTION_ENTRY_BYTES = 4, 8


@dataclass(frozen=True)
class JumpTable:
    """The offsets of `labels`, stored from byte `offset` of constant bank 2. BRX reads 4 bytes, CALL 8.

    Attributes:
        jump: a label just before the one BRX that reads the table. With None, any may.
    """

    offset: int
    labels: tuple[str, ...]
    entry_bytes: int = SWITCH_ENTRY_BYTES
    jump: str | None = None

    @property
    def end(self) -> int:
        return self.offset + len(self.labels) * self.entry_bytes


class LabelMaker:
    """Names places in the code, keeping the labels that they already have."""

    def __init__(self, labels: Mapping[str, int]) -> None:
        self.labels = dict(labels)
        self._names = {index: name for name, index in labels.items()}

    def at(self, offset: int) -> str:
        index = offset // INSTRUCTION_BYTES
        if index not in self._names:
            name = f".L_{offset:04x}"
            while name in self.labels:
                name += "_"
            self._names[index], self.labels[name] = name, index
        return self._names[index]


def is_place(offset: int, instructions: Sequence[Instruction]) -> bool:
    return offset % INSTRUCTION_BYTES == 0 and 0 <= offset <= len(instructions) * INSTRUCTION_BYTES


def adds_a_register(instruction: Instruction) -> bool:
    """Then the target operand is only a base, which compilers make the start of the code."""
    return instruction.opcode == "RET" or is_indirect(instruction)


def _base(instruction: Instruction, index: int, labels: Mapping[str, int]) -> int:
    """The offset to which a register is added. A plain number is a distance from the next instruction."""
    target = instruction.operands.get("target")
    if isinstance(target, Immediate):
        return (index + 1) * INSTRUCTION_BYTES + signed(target.bits, 64)
    if isinstance(target, Label):
        return labels[target.name] * INSTRUCTION_BYTES
    return target.offset if isinstance(target, CodeOffset) else 0


def label_operands(
    instructions: Sequence[Instruction], flow: ControlFlow, names: LabelMaker
) -> list[Instruction]:
    """The instructions with labels for their branch targets and return addresses."""
    labelled = list(instructions)
    taken = _taken(instructions, names.labels)
    for index, instruction in enumerate(instructions):
        target = instruction.operands.get("target")
        if target is not None and adds_a_register(instruction):
            base = CodeOffset(_base(instruction, index, names.labels))
            labelled[index] = instruction.with_operands(target=base)
        elif isinstance(target, CodeOffset) and is_place(target.offset, instructions):
            labelled[index] = instruction.with_operands(target=Label(names.at(target.offset)))
    for call in flow.calls:
        back = (call + 1) * INSTRUCTION_BYTES
        movers = return_address_movers(instructions, call)
        if len(movers) == 1 and call + 1 not in taken:
            labelled[movers[0]] = instructions[movers[0]].with_operands(a=Label(names.at(back)))
    return labelled


def return_address_movers(instructions: Sequence[Instruction], call: int) -> list[int]:
    back = Immediate((call + 1) * INSTRUCTION_BYTES)
    moves = (index for index in _run_before(instructions, call) if instructions[index].opcode == "MOV")
    return [index for index in moves if instructions[index].operands["a"] == back]


def _run_before(instructions: Sequence[Instruction], index: int) -> Iterator[int]:
    """Backwards, as far as the previous call or return."""
    for earlier in reversed(range(index)):
        if instructions[earlier].opcode in ("CALL", "RET"):
            return
        yield earlier


def _taken(instructions: Iterable[Instruction], labels: Mapping[str, int]) -> set[int]:
    """The places whose labels are used as values."""
    return {
        labels[operand.name]
        for instruction in instructions
        if instruction.opcode not in TRANSFERS and instruction.opcode not in ("BSSY", "WARPSYNC")
        for operand in instruction.operands.values()
        if isinstance(operand, Label)
    }


def find_switch_tables(
    bank: bytes, branch_targets: Iterable[tuple[int, Sequence[int]]], names: LabelMaker
) -> list[JumpTable]:
    """The compiler lists each BRX's targets. Its table is where bank 2 holds that list."""
    tables = []
    for jump, targets in branch_targets:
        packed = struct.pack(f"<{len(targets)}I", *targets)
        for offset in range(0, len(bank), SWITCH_ENTRY_BYTES):
            if targets and bank.startswith(packed, offset):
                tables.append(JumpTable(offset, tuple(map(names.at, targets)), jump=names.at(jump)))
    return tables


def find_function_tables(
    bank: bytes, instructions: Sequence[Instruction], flow: ControlFlow, names: LabelMaker
) -> list[JumpTable]:
    """The words of bank 2 that hold the start of a function: a place that nothing before it leads to."""
    if not any(index in flow.unresolved for index in flow.calls):
        return []

    def starts_function(offset: int) -> bool:
        index = offset // INSTRUCTION_BYTES
        if not is_place(offset, instructions) or not 0 < index < len(instructions):
            return False
        entered_from = (each for each in flow.predecessors[index] if each not in flow.calls)
        return index - 1 not in flow.calls and all(each >= index for each in entered_from)

    words = struct.unpack_from(f"<{len(bank) // FUNCTION_ENTRY_BYTES}Q", bank)
    entries = {position: word for position, word in enumerate(words) if starts_function(word)}
    if any(count > 1 for count in Counter(entries.values()).values()):
        return []  # one of them is a number that only looks like an address
    return [
        JumpTable(position * FUNCTION_ENTRY_BYTES, (names.at(word),), FUNCTION_ENTRY_BYTES)
        for position, word in entries.items()
    ]


def own_tables(
    instructions: Sequence[Instruction], labels: Mapping[str, int], tables: Sequence[JumpTable]
) -> dict[int, list[str]]:
    """For each BRX that some table is said to be for, that table's labels."""
    own: dict[int, list[str]] = {}
    for table in tables:
        if table.jump is None:
            continue
        following = range(labels[table.jump], len(instructions))
        jump = next((index for index in following if instructions[index].opcode in TRANSFERS), None)
        if jump is None or instructions[jump].opcode not in INDIRECT_JUMPS:
            raise PlanError(f"a jump table is for the BRX at {table.jump!r}, and that label leads to none")
        if own.setdefault(jump, list(table.labels)) != list(table.labels):
            own[jump] += table.labels
    return own


def indirect_targets(
    instructions: Sequence[Instruction], labels: Mapping[str, int], tables: Sequence[JumpTable]
) -> dict[int, list[int]]:
    """Where each jump or call through a register may go: by its own table, or to any address taken."""
    indirect = [index for index, each in enumerate(instructions) if is_indirect(each)]
    return_points = {index + 1 for index, each in enumerate(instructions) if each.opcode == "CALL"}
    taken = _taken(instructions, labels) - return_points if indirect else set()
    own = own_tables(instructions, labels, tables)
    targets = {jump: [labels[name] for name in names] for jump, names in own.items()}
    for index in (index for index in indirect if index not in own):
        entry_bytes = FUNCTION_ENTRY_BYTES if instructions[index].opcode == "CALL" else SWITCH_ENTRY_BYTES
        fitting = (each for each in tables if each.entry_bytes == entry_bytes and each.jump is None)
        targets[index] = sorted(taken | {labels[name] for table in fitting for name in table.labels})
    return targets


def first_pinned(
    instructions: Sequence[Instruction], labels: Mapping[str, int], flow: ControlFlow
) -> tuple[int, str] | None:
    """An instruction that would go wrong if the code moved, and why."""
    taken = _taken(instructions, labels)
    for index, instruction in enumerate(instructions):
        target = instruction.operands.get("target")
        if index in flow.unresolved:
            return index, "its targets are in no jump table and have no labels"
        if adds_a_register(instruction) and target is not None:
            if target != CodeOffset(0):
                return index, "its register does not count from the start of the code"
        elif isinstance(target, CodeOffset):
            return index, "its target is not an instruction"
        if (
            index in flow.calls
            and index + 1 not in taken
            and flow.predecessors[index + 1 : index + 2] != ((),)
        ):
            return index, "its return address is not a label or a plain MOV"
        if instruction.opcode == "LEPC" and target is None:
            return index, "it reads the program counter"
    return None


def first_stale(
    instructions: Sequence[Instruction],
    labels: Mapping[str, int],
    flow: ControlFlow,
) -> tuple[int, str] | None:
    """An instruction whose code address is wrong, as happens when lines are added to a disassembly."""
    taken = _taken(instructions, labels)
    reads_counter = any(each.opcode == "LEPC" for each in instructions)
    for index, instruction in enumerate(instructions):
        is_known_jump = instruction.opcode in INDIRECT_JUMPS and index not in flow.unresolved
        counts_from_start = is_known_jump or index in flow.returns
        if counts_from_start and (base := _base(instruction, index, labels)):
            return index, f"it adds {base:#x} to an address that counts from the kernel's first instruction"
        comes_back = index in flow.calls and any(flow.predecessors[index + 1 : index + 2])
        if comes_back and not (
            index + 1 in taken or reads_counter or return_address_movers(instructions, index)
        ):
            return (
                index,
                "nothing gives it a return address: put a label after it, and MOV that to a register",
            )
    return None
