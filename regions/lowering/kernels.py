"""The ways in to the lowering, for typed programs and for compiled kernels."""

from __future__ import annotations

from wholeprog.encoding.sass import decode
from wholeprog.encoding.sass.codec import words_of
from wholeprog.encoding.sass.isa import find_isa
from wholeprog.encoding.targets import (
    INSTRUCTION_BYTES,
    SM121,
    TARGETS,
    Target,
    find_target,
)
from wholeprog.errors import PlanError
from wholeprog.regions.kernel import KernelImage
from wholeprog.regions.lowering.passes import Lowering, lowered
from wholeprog.regions.lowering.refusals import Refusal
from wholeprog.regions.typed.program import Program


def lower(kernel: Program | KernelImage, target: str | Target = SM121) -> Program | Refusal:
    """The scheduled SM121 program that does what an SM86 kernel does, or the reason that there is none."""
    found = lowering_of(kernel, target)
    return found if isinstance(found, Refusal) else found.program


def lowering_target(target: str | Target) -> Target:
    found = find_target(target)
    if not find_isa(found).lowered_from:
        names = " or ".join(name for name, each in TARGETS.items() if find_isa(each).lowered_from)
        raise PlanError(f"code is lowered to {names}, not to {found}")
    return found


def lowering_of(kernel: Program | KernelImage, target: str | Target) -> Lowering[Program] | Refusal:
    target = lowering_target(target)
    if not isinstance(kernel, Program | KernelImage):
        raise PlanError(f"what is lowered is a Program or a KernelImage, not {type(kernel).__name__}")
    if kernel.target.isa != (origin := find_isa(target).lowered_from):
        raise PlanError(f"kernel {kernel.name!r} is for {kernel.target}, and only {origin} code is lowered")
    if isinstance(kernel, Program):
        kernel.image(kernel.target)  # a hazard is its author's mistake, whatever the target
        return lowered(kernel.scheduled().labelled(), target)
    try:
        source = Program.from_image(kernel)
    except PlanError:
        if refusal := _undecodable(kernel):
            return refusal
        raise
    return lowered(source, target)


def _undecodable(kernel: KernelImage) -> Refusal | None:
    for index, word in enumerate(words_of(kernel.code)):
        offset = index * INSTRUCTION_BYTES
        try:
            decode(word, kernel.target, offset)
        except PlanError as error:
            reason = str(error).partition(": ")[2]
            return Refusal(kernel.name, f"{word:#034x}", offset, "unknown instruction", reason)
    return None
