"""Lowering a whole kernel."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from wholeprog.encoding.sass import Instruction, build, decode, format_instruction
from wholeprog.encoding.sass.codec import words_of
from wholeprog.encoding.targets import (
    INSTRUCTION_BYTES,
    MAX_BARRIERS,
    RESERVED_SHARED_BYTES,
    SM86,
    SM121,
    TARGETS,
    Target,
    find_target,
)
from wholeprog.errors import PlanError
from wholeprog.regions.kernel import CODE, KernelImage
from wholeprog.regions.lowering.calls import bare_calls
from wholeprog.regions.lowering.constants import Constants
from wholeprog.regions.lowering.opcodes import Rules
from wholeprog.regions.lowering.refusals import Refusal, Unsound
from wholeprog.regions.lowering.rewriter import Rewriter
from wholeprog.regions.lowering.tracing import comes_to_nothing
from wholeprog.regions.timing.scheduler import schedule
from wholeprog.regions.typed.addresses import first_pinned
from wholeprog.regions.typed.program import Program
from wholeprog.regions.typed.resources import barriers_needed


@dataclass(frozen=True)
class Lowering:
    """A kernel before and after, both scheduled.

    Attributes:
        spans: for each instruction of `source`, those of `program` that stand for it. A prologue is first.
    """

    source: Program
    program: Program
    spans: tuple[range, ...]


def lower(kernel: Program | KernelImage, target: str | Target = SM121) -> Program | Refusal:
    """The scheduled SM121 program that does what an SM86 kernel does, or the reason that there is none."""
    found = lowering_of(kernel, target)
    return found if isinstance(found, Refusal) else found.program


def lowering_target(target: str | Target) -> Target:
    found = find_target(target)
    if found.isa != SM121.isa:
        names = " or ".join(name for name, each in TARGETS.items() if each.isa == SM121.isa)
        raise PlanError(f"code is lowered to {names}, not to {found}")
    return found


def lowering_of(kernel: Program | KernelImage, target: str | Target) -> Lowering | Refusal:
    target = lowering_target(target)
    if not isinstance(kernel, Program | KernelImage):
        raise PlanError(f"what is lowered is a Program or a KernelImage, not {type(kernel).__name__}")
    if kernel.target.isa != SM86.isa:
        raise PlanError(f"kernel {kernel.name!r} is for {kernel.target}, and only {SM86} code is lowered")
    if isinstance(kernel, Program):
        kernel.image(kernel.target)  # a hazard is its author's mistake, whatever the target
        return _lowered(kernel.scheduled().labelled(), target)
    try:
        source = Program.from_image(kernel)
    except PlanError:
        if refusal := _undecodable(kernel):
            return refusal
        raise
    return _lowered(source, target)


def _lowered(source: Program, target: Target) -> Lowering | Refusal:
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


def _without_idle_counters(source: Program) -> Program:
    """A failed `assert` works out a return address from the program counter, and then traps."""
    idle = {}
    for index, each in enumerate(source.instructions):
        if each.opcode == "LEPC" and comes_to_nothing(source, index):
            idle[index] = build("NOP", source.target, control=each.control)
    if not idle:
        return source
    instructions = tuple(idle.get(index, each) for index, each in enumerate(source.instructions))
    return replace(source, instructions=instructions)


def _assembled(source: Program, out: Rewriter, constants: Constants) -> Lowering:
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
    return Lowering(source, program.rewritten(groups), tuple(range(*ends) for ends in pairwise(starts)))


def _refusal(source: Program, index: int, cause: str, reason: str) -> Refusal:
    text = format_instruction(source.instructions[index].with_control(None), source.target).strip(" ;")
    origin = source.origins[index] if source.origins else None
    place = f"{origin[0]}:{origin[1]}" if origin else ""
    return Refusal(source.name, text, index * INSTRUCTION_BYTES, cause, reason, place)


def _undecodable(kernel: KernelImage) -> Refusal | None:
    for index, word in enumerate(words_of(kernel.code)):
        offset = index * INSTRUCTION_BYTES
        try:
            decode(word, kernel.target, offset)
        except PlanError as error:
            reason = str(error).partition(": ")[2]
            return Refusal(kernel.name, f"{word:#034x}", offset, "unknown instruction", reason)
    return None
