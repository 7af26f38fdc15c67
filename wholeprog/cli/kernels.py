"""`wholeprog kernels`: the catalog's registry."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wholeprog.cli.output import JsonOption, print_json, print_table, visible
from wholeprog.dtypes import BY_NAME
from wholeprog.errors import PlanError

if TYPE_CHECKING:
    from wholeprog.kernels import Entry


def command(
    operation: Annotated[str | None, typer.Argument(help="Show only this one, such as matmul.")] = None,
    dtype: Annotated[str | None, typer.Option(help="Show only entries that take it.")] = None,
    shape: Annotated[
        str | None, typer.Option(help="Sizes such as 512,512,512: say which entry is selected, and why.")
    ] = None,
    save: Annotated[
        Path | None, typer.Option(help="Compile the entries into this file, for use with no compiler.")
    ] = None,
    target: Annotated[
        list[str] | None,
        typer.Option("--target", "-t", help="With --save; may repeat. [default: sm_86, sm_121]"),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List the kernel catalog, explain a selection, or save compiled entries."""
    from wholeprog import kernels
    from wholeprog.compiler.builders import MAIN_TARGETS

    if target and save is None:
        raise typer.BadParameter("--target goes with --save: every entry suits every target")
    if shape is not None and operation is None:
        raise typer.BadParameter(
            "--shape needs an operation, as in `wholeprog kernels matmul --shape 64,64,64`"
        )

    verdicts = {}
    if operation is not None and shape is not None:
        dtype = dtype or _usual_dtype(kernels.entries(operation))
        kernels.select(operation, dtype, _sizes(shape))  # says why, where there is no kernel
        verdicts = kernels.explain(operation, dtype, _sizes(shape))
    entries = kernels.entries(operation, None if verdicts else dtype)
    if not entries:
        raise PlanError(f"{operation or 'the catalog'} has no entry that takes {dtype}")

    if save is not None:
        names = kernels.save_compiled(
            save, entries, targets=target or MAIN_TARGETS, dtypes=[dtype] if dtype else None
        )
        if as_json:
            print_json({"file": str(save), "kernels": names})
        else:
            print(f"saved {len(names)} kernels to {visible(save)}")
    elif as_json:
        print_json([_described(entry, verdicts) for entry in entries])
    else:
        _print_entries(entries, verdicts)


def _sizes(text: str) -> list[int]:
    if not re.fullmatch(r"\s*[0-9]{1,19}(\s*[,x]\s*[0-9]{1,19})*\s*", text):
        raise typer.BadParameter(f"--shape is {text!r}; it must be sizes such as 512,512,512")
    return [int(size) for size in re.split("[,x]", text)]


def _usual_dtype(entries: Sequence[Entry]) -> str:
    names = [dtype.name for entry in entries for dtype in entry.dtypes]
    return "float32" if "float32" in names else names[0]


def _described(entry: Entry, verdicts: dict[str, str]) -> dict[str, object]:
    described: dict[str, object] = {
        "operation": entry.operation,
        "axes": entry.axes,
        "name": entry.name,
        "dtypes": [dtype.name for dtype in entry.dtypes],
        "summary": entry.summary,
    }
    return {**described, "verdict": verdicts[entry.name]} if verdicts else described


def _print_entries(entries: Sequence[Entry], verdicts: dict[str, str]) -> None:
    from wholeprog.kernels.dtypes import ANYTHING

    def row(entry: Entry) -> tuple[str, str, str]:
        short = " ".join(BY_NAME[dtype.name].short for dtype in entry.dtypes)
        return (
            entry.name,
            verdicts.get(entry.name, "any" if entry.dtypes == ANYTHING else short),
            entry.summary,
        )

    for (operation, axes), group in groupby(entries, lambda entry: (entry.operation, entry.axes)):
        print(f"{operation} ({', '.join(axes.split())})")
        print_table(map(row, group), "<<<")
