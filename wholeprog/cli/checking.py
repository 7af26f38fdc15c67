"""The options and the report of the checks, for the commands that run kernels."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from wholeprog.analysis.profiles import checked_output
from wholeprog.cli.output import visible
from wholeprog.files import replacing
from wholeprog.findings import Checks

KeepGoingOption = Annotated[
    bool, typer.Option("--keep-going", help="Check, and report every distinct finding instead of the first.")
]
SuppressOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="RULE", help="Check, and ignore findings that match: kind=...,kernel=...,source=..."
    ),
]
FindingsOption = Annotated[
    Path | None, typer.Option(metavar="FILE.json", help="Check, and write the findings here as JSON.")
]


@contextmanager
def checking(
    check: bool, keep_going: bool, suppress: list[str] | None, findings: Path | None
) -> Iterator[Checks | bool]:
    """Gives the value for `check=`, and afterwards reports what was found. Errors make the exit status 1."""
    if not (check or keep_going or suppress or findings):
        yield False
        return
    checks = Checks(keep_going=keep_going, suppress=suppress or ())
    path = findings and checked_output(findings)
    try:
        yield checks
    finally:
        if keep_going:
            print(*map(visible, checks.text().split("\n")), sep="\n", file=sys.stderr)
        if path:
            with replacing(path) as file:
                file.write(f"{checks.json()}\n".encode())
    if checks.errors:
        raise typer.Exit(1)
