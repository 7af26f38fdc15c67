"""`wholeprog disasm`: a module as a .sass file, or raw code as a listing."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from wholeprog.cli.output import TargetOption, visible
from wholeprog.compiler.sources import printable, read_file
from wholeprog.dsl.module import Kernel, load
from wholeprog.encoding.sass import disassemble
from wholeprog.encoding.targets import find_target
from wholeprog.errors import PlanError
from wholeprog.regions.listing.writer import write_sass
from wholeprog.regions.typed.program import Program


def command(
    source: Annotated[
        Path, typer.Argument(help="A .cubin, .fatbin, .ptx, .cu or .sass file, or raw code (.bin).")
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="By default, standard output.")
    ] = None,
    target: TargetOption = "",
    kernel: Annotated[
        list[str] | None, typer.Option("--kernel", "-k", help="Only this kernel; may repeat.")
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="The file is instruction words alone.")] = False,
) -> None:
    """Print kernels, with their data and control fields, as text that `asm` and wp.load take back."""
    if output and output.exists() and output.samefile(source):
        raise PlanError(f"the output would replace {printable(source)}: name another with -o")
    if raw or source.suffix.lower() == ".bin":
        if not target:
            raise PlanError("raw code does not say what it is for: give --target")
        text = f".target {find_target(target)}\n{disassemble(read_file(source), target)}"
    else:
        text = _module_text(source, target, kernel or [])
    if output:
        output.write_text(text, encoding="utf-8")
    else:
        sys.stdout.write(text)


def _module_text(source: Path, target: str, names: list[str]) -> str:
    """With no names given, kernels that cannot be loaded or decoded are left out, and reported."""
    module = load(source)
    kernels = dict.fromkeys(module[name] for name in names or module)
    if not kernels:
        raise PlanError(f"{module.name} has no kernels")
    programs, errors = [], []
    for kernel in kernels:
        try:
            programs.append(_program(kernel, target))
        except PlanError as error:
            errors.append(error)
    if errors and (names or not programs):
        raise errors[0]
    for left_out in errors:
        print(f"wholeprog: left out: {visible(left_out)}", file=sys.stderr)
    return write_sass(programs)


def _program(kernel: Kernel, target: str) -> Program:
    image = kernel.image(target or kernel._first_target)
    try:
        return Program.from_image(image)
    except PlanError as error:
        raise PlanError(f"kernel {kernel.name!r}: {error}") from error
