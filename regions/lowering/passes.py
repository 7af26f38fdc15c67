"""The passes that lower a whole kernel."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Generic, TypeVar, cast

from wholeprog.encoding.sass import Instruction, build, format_instruction
from wholeprog.encoding.targets import (
    INSTRUCTION_BYTES,
    MAX_BARRIERS,
    RESERVED_SHARED_BYTES,
    Target,
)
from wholeprog.errors import PlanError
from wholeprog.regions.kernel import CODE
from wholeprog.regions.lowering.calls import bare_calls
from wholeprog.regions.lowering.constants import Constants
from wholeprog.regions.lowering.opcodes import Rules
from wholeprog.regions.lowering.refusals import Refusal, Unsound
from wholeprog.regions.lowering.rewriter import Rewriter
from wholeprog.regions.lowering.tracing import comes_to_nothing
from wholeprog.regions.timing.scheduler import schedule
from wholeprog.regions.typed.addresses import first_pinned
from wholeprog.regions.typed.code import TypedCode
from wholeprog.regions.typed.resources import barriers_needed

Code = TypeVar("Code", bound=TypedCode)


@dataclass(frozen=True)
class Lowering(Generic[Code]):
    """A kernel before and after, both scheduled.

    Attributes:
        spans: for each instruction of `source`, those of `program` that stand for it. A prologue is first.
    """

    source: Code
    program: Code
    spans: tuple[range, ...]


def lowered(source: Code, target: Target) -> Lowering[Code] | Refusal:
    """`source` is scheduled, and has labels for its code addresses."""
    calls = bare_calls(_without_idle_counters(source))
    if pinned := first_pinned(calls.program.instructions, calls.program.labels, calls.program.flow):
        return _refusal(source, pinned[0], "code address", pinned[1])
    for section in source.sections:
        for each in (each for each in section.relocations if each.target == CODE):
            index = min(max(each.addend // INSTRUCTION_BYTES, 0), len(source) - 1)
            return _refusal(source, index, "code address", f"{section.name} holds its absolute address")

    out = Rewriter(calls.program, target)
    constants = Constants(out)
    constants.hoist()
    rules = Rules(out, constants, calls)
    for index, instruction in enumerate(calls.program.unscheduled().instructions):
        try:
            with out.at(index):
                rules.lower(instruction)
        except Unsound as error:
            return _refusal(source, index, error.cause, str(error))
        except PlanError as error:
            return _refusal(source, index, "no encoding", str(error).partition("; it has\n")[0])
    return _assembled(source, out, constants)


def _without_idle_counters(source: Code) -> Code:
    """A failed `assert` works out a return address from the program counter, and then traps."""
    idle = {}
    for index, each in enumerate(source.instructions):
        if each.opcode == "LEPC" and comes_to_nothing(source, index):
            idle[index] = build("NOP", source.target, control=each.control)
    if not idle:
        return source
    instructions = tuple(idle.get(index, each) for index, each in enumerate(source.instructions))
    return replace(source, instructions=instructions)


def _assembled(source: Code, out: Rewriter, constants: Constants) -> Lowering[Code]:
    prologue = out.prologue.instructions
    first, *others = out.replacements
    program = out.source.rewritten(
        [[*prologue, *first], *others],
        target=out.target,
        parameters=[replace(each, offset=each.offset + constants.shift) for each in source.parameters],
        shared=source.shared + RESERVED_SHARED_BYTES * constants.needs_reserve,
        stack=out.stack,
        tables=source.tables,
        registers=None,
        barriers=barriers_needed(source.instructions, source.barriers or MAX_BARRIERS),
    )
    # A jump back to the first instruction must not run the prologue again, with the warp diverged.
    program = replace(program, labels={name: max(at, len(prologue)) for name, at in program.labels.items()})
    groups = schedule(program.instructions, program.flow, out.target)

    counts = (sum(isinstance(item, Instruction) for item in items) for items in out.replacements)
    padded = [0, *accumulate(map(len, groups))]
    starts = [padded[start] for start in accumulate(counts, initial=len(prologue))]
    spans = tuple(range(*ends) for ends in pairwise(starts))
    return Lowering(source, cast(Code, program.rewritten(groups)), spans)  # rewriting keeps the class


def _refusal(source: TypedCode, index: int, cause: str, reason: str) -> Refusal:
    text = format_instruction(source.instructions[index].with_control(None), source.target).strip(" ;")
    origin = source.origins[index] if source.origins else None
    place = f"{origin[0]}:{origin[1]}" if origin else ""
    return Refusal(source.name, text, index * INSTRUCTION_BYTES, cause, reason, place)
