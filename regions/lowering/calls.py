"""Calls through pointers that no table explains.

A debug build keeps functions' offsets as bare numbers, in data and in immediates, where they cannot be told
from other numbers. They stay what they are, and each call looks up where its function has gone.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from wholeprog.encoding.sass import PT, RZ, CodeOffset, Instruction, Label, SpecialRegister
from wholeprog.encoding.targets import INSTRUCTION_BYTES
from wholeprog.regions.lowering.rewriter import Rewriter
from wholeprog.regions.typed.addresses import FUNCTION_ENTRY_BYTES, JumpTable, LabelMaker
from wholeprog.regions.typed.code import TypedCode


@dataclass(frozen=True)
class BareCalls:
    """Such calls of one kernel. Most kernels have none.

    Attributes:
        program: the kernel, with a table that says that these calls may enter any of its functions.
        bases: for each call, the offset to which it adds its register.
        functions: the label at each function's offset.
    """

    program: TypedCode
    bases: dict[int, int]
    functions: dict[int, str]

    def look_up(self, out: Rewriter, call: Instruction) -> Instruction:
        """A pointer to anything but the start of a function traps."""
        base, pointer = self.bases[out.index], call.operands["a"]
        moved, found = out.register(2), out.predicate()
        out.emit("CS2R", moved, SpecialRegister("SRZ"))
        for offset, name in self.functions.items():
            out.emit("ISETP.EQ.AND", found, pointer, offset - base)
            out.emit("MOV", moved, Label(name), guard=found)
        out.emit("ISETP.EQ.AND", found, moved, RZ, call.guard)
        out.emit("BPT.TRAP", 1, guard=found)
        return call.with_operands(a=moved)


def bare_calls(program: TypedCode) -> BareCalls:
    flow, instructions, bases = program.flow, list(program.instructions), {}
    for index in flow.unresolved & flow.calls.keys():
        base = instructions[index].operands.get("target")
        if isinstance(base, CodeOffset) and instructions[index].operands["ps"] == PT:
            bases[index] = base.offset
            instructions[index] = instructions[index].with_operands(target=CodeOffset(0))
    names = LabelMaker(program.labels)
    functions = {offset: names.at(offset) for offset in _function_offsets(program)} if bases else {}
    if not functions:
        return BareCalls(program, {}, {})
    tables = (*program.tables, JumpTable(0, tuple(functions.values()), FUNCTION_ENTRY_BYTES))
    explained = replace(program, instructions=tuple(instructions), labels=names.labels, tables=tables)
    return BareCalls(explained, bases, functions)


def _function_offsets(program: TypedCode) -> list[int]:
    """The places to which nothing earlier leads but calls and padding."""
    flow, offsets, padding = program.flow, [], set[int]()
    for index in range(1, len(program)):
        ways_in = (each for each in flow.predecessors[index] if each < index and each not in padding)
        if index - 1 in flow.calls or any(each not in flow.calls for each in ways_in):
            continue
        if program.instructions[index].opcode == "NOP" or flow.successors[index] == (index,):
            padding.add(index)
        else:
            offsets.append(index * INSTRUCTION_BYTES)
    return offsets
