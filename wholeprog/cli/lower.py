"""`wholeprog lower`: a module's SM86 code as SM121 code."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import asdict
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any

import typer

from wholeprog.cli.output import JsonOption, print_json, print_table, visible
from wholeprog.compiler.lowered import Source
from wholeprog.compiler.sources import printable
from wholeprog.dsl.module import load
from wholeprog.encoding.sass import format_instruction
from wholeprog.encoding.targets import INSTRUCTION_BYTES, Target
from wholeprog.errors import PlanError
from wholeprog.regions.cubin.reader import RefusedKernel
from wholeprog.regions.listing.cubin_writer import write_cubin
from wholeprog.regions.listing.writer import write_sass
from wholeprog.regions.lowering.kernels import lowering_of, lowering_target
from wholeprog.regions.lowering.passes import Lowering
from wholeprog.regions.lowering.refusals import Refusal
from wholeprog.regions.typed.program import Program

Outcome = Lowering[Program] | Refusal | RefusedKernel


def command(
    source: Annotated[
        Path, typer.Argument(help="A .cubin, .fatbin, .ptx, .cu or .sass file with SM86 code.")
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Write the lowered kernels to a .cubin or .sass file."),
    ] = None,
    target: Annotated[str, typer.Option("--target", "-t", help="sm_121 or sm_120.")] = "sm_121",
    kernel: Annotated[
        list[str] | None, typer.Option("--kernel", "-k", help="Only this kernel; may repeat.")
    ] = None,
    side_by_side: Annotated[
        bool, typer.Option("--side-by-side", "-s", help="Show each instruction beside what it becomes.")
    ] = False,
    json: JsonOption = False,
) -> None:
    """Lower SM86 kernels to SM121. If one is refused the others are still written, and the status is 1."""
    chosen = lowering_target(target)
    if output and output.suffix.lower() not in (".cubin", ".sass"):
        raise PlanError(f"the output is a .cubin or a .sass file, not {printable(output)}")
    if output and output.exists() and source.exists() and output.samefile(source):
        raise PlanError(f"the output would replace {printable(source)}: name another with -o")
    module = load(source)
    sources = module._sources_to_lower()
    keys = dict.fromkeys(module[name]._key for name in kernel) if kernel else sources
    if not keys or not all(key in sources for key in keys):
        raise PlanError(f"{module.name} has no {'such ' * bool(kernel)}kernels for sm_86")
    outcomes = [(sources[key].name, _outcome(sources[key], chosen)) for key in keys]

    programs = [each.program for _, each in outcomes if isinstance(each, Lowering)]
    written = printable(output) if output and programs else None
    if output and programs and output.suffix.lower() == ".sass":
        output.write_text(write_sass(programs), encoding="utf-8")
    elif output and programs:
        output.write_bytes(write_cubin([program.image(chosen) for program in programs]))

    if json:
        kernels = [_described(name, each, side_by_side) for name, each in outcomes]
        print_json({"target": chosen.name, "output": written, "kernels": kernels})
    else:
        _print_report(outcomes, chosen, side_by_side, written)
    if len(programs) < len(outcomes):
        raise typer.Exit(1)


def _outcome(source: Source, target: Target) -> Outcome:
    if isinstance(source, RefusedKernel):
        return source
    try:
        outcome = lowering_of(source, target)
        if isinstance(outcome, Lowering):
            outcome.program.image(target)  # what is reported has passed the hazard checker
    except PlanError as error:
        return RefusedKernel(source.name, source.symbol, str(error))
    return outcome


def _print_report(
    outcomes: list[tuple[str, Outcome]], target: Target, side_by_side: bool, written: str | None
) -> None:
    lowered = [(name, each) for name, each in outcomes if isinstance(each, Lowering)]
    for name, each in lowered if side_by_side else ():
        print(visible(name))
        print_table([("", each.source.target, "", target), *_listing(each)], "><><")
        print()
    print(f"Lowered {len(lowered)} of {len(outcomes)} kernels to {target}")
    rows = [(name, *(f"{old} -> {new}" for old, new in _sizes(each).values())) for name, each in lowered]
    if rows:
        print_table([("name", "instructions", "registers", "barriers", "shared"), *rows], "<>>>>")
    if written:
        print(f"Wrote {visible(written)}")
    for name, outcome in outcomes:
        if isinstance(outcome, Refusal):
            print(f"wholeprog: {visible(outcome)}", file=sys.stderr)
        elif isinstance(outcome, RefusedKernel):
            print(f"wholeprog: kernel {name!r} cannot be loaded: {visible(outcome.reason)}", file=sys.stderr)


def _described(name: str, outcome: Outcome, with_listing: bool) -> dict[str, Any]:
    if isinstance(outcome, RefusedKernel):
        unloaded = {"instruction": None, "offset": None, "cause": "not loaded", "reason": outcome.reason}
        return {"name": name, "lowered": False, "refusal": {"kernel": name, **unloaded, "origin": ""}}
    if isinstance(outcome, Refusal):
        return {"name": name, "lowered": False, "refusal": asdict(outcome)}
    described: dict[str, Any] = {"name": name, "lowered": True}
    described |= {what: {"source": old, "lowered": new} for what, (old, new) in _sizes(outcome).items()}
    if with_listing:
        described["listing"] = [
            {"offset": offset, "source": old, "lowered": [_text(outcome.program, index) for index in span]}
            for offset, old, span in _pairs(outcome)
        ]
    return described


def _sizes(lowering: Lowering[Program]) -> dict[str, tuple[int, int]]:
    old, new = lowering.source.encoded(), lowering.program.image(lowering.program.target)
    return {
        "instructions": (len(lowering.source), len(lowering.program)),
        "registers": (old.registers, new.registers),
        "barriers": (old.barriers, new.barriers),
        "shared": (old.static_shared, new.static_shared),
    }


def _pairs(lowering: Lowering[Program]) -> Iterator[tuple[int | None, str | None, range]]:
    """Each source instruction's offset and text, and what it becomes. The prologue stands for none."""
    if prologue := range(lowering.spans[0].start):
        yield None, None, prologue
    for index, span in enumerate(lowering.spans):
        yield index * INSTRUCTION_BYTES, _text(lowering.source, index), span


def _listing(lowering: Lowering[Program]) -> Iterator[tuple[str, ...]]:
    for offset, text, span in _pairs(lowering):
        left = [("", "") if offset is None else (f"{offset:04x}", str(text))]
        right = [(f"{index * INSTRUCTION_BYTES:04x}", _text(lowering.program, index)) for index in span]
        yield from (old + new for old, new in zip_longest(left, right, fillvalue=("", "")))


def _text(program: Program, index: int) -> str:
    return format_instruction(program.instructions[index].with_control(None), program.target).strip(" ;")
