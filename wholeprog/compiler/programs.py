"""Typed programs as the kernels of a module."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from wholeprog.encoding.targets import Target
from wholeprog.errors import PlanError
from wholeprog.regions.cubin.reader import RefusedKernel
from wholeprog.regions.kernel import KernelImage
from wholeprog.regions.typed.program import Program


def program_images(programs: Sequence[Program], target: Target) -> list[KernelImage | RefusedKernel]:
    """A program with a hazard, or one that cannot be lowered, fails only the plans that launch it."""
    for name, uses in Counter(program.symbol or program.name for program in programs).items():
        if uses > 1:
            raise PlanError(f"{uses} of its programs are named {name!r}")
    return [_image(program, target) for program in programs]


def _image(program: Program, target: Target) -> KernelImage | RefusedKernel:
    try:
        return program.image(target)
    except PlanError as error:
        return RefusedKernel(program.name, program.symbol, str(error))
