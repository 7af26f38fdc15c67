"""`wholeprog asm`: a .sass module to a cubin, or to one kernel's raw code."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from wholeprog.cli.output import JsonOption, TargetOption, print_json, print_table, visible
from wholeprog.compiler.sources import decode, printable, read_file
from wholeprog.encoding.targets import INSTRUCTION_BYTES
from wholeprog.errors import PlanError
from wholeprog.regions.listing.cubin_writer import write_cubin
from wholeprog.regions.listing.reader import read_sass, stated_target


def command(
    source: Annotated[Path, typer.Argument(help="A .sass file.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="By default, beside the source.")
    ] = None,
    target: TargetOption = "",
    raw: Annotated[
        bool, typer.Option("--raw", help="Write one kernel's instruction words, not a cubin.")
    ] = False,
    json: JsonOption = False,
) -> None:
    """Schedule, check and assemble a .sass file."""
    name = printable(source)
    text = decode(read_file(source), name)
    programs = read_sass(text, name, None if stated_target(text) else target or None)
    kernels = [program.image(target or program.target) for program in programs]
    output = output or source.with_suffix(".bin" if raw else ".cubin")
    raw = raw or output.suffix.lower() == ".bin"
    if raw and len(kernels) > 1:
        raise PlanError(f"raw code is one kernel, and {name} has {len(kernels)}")
    if output.exists() and output.samefile(source):
        raise PlanError(f"the output would replace {name}: name another with -o")
    output.write_bytes(kernels[0].code if raw else write_cubin(kernels))

    columns = ("name", "instructions", "registers", "barriers", "shared", "stack")
    rows = [
        (
            each.name,
            len(each.code) // INSTRUCTION_BYTES,
            each.registers,
            each.barriers,
            each.static_shared,
            each.stack,
        )
        for each in kernels
    ]
    if json:
        described = [dict(zip(columns, row, strict=True)) for row in rows]
        print_json({"output": printable(output), "target": kernels[0].target.name, "kernels": described})
    else:
        print(f"Wrote {visible(printable(output))} for {kernels[0].target}")
        print_table([columns, *rows], "<>>>>>")
