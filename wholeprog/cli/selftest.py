"""`wholeprog selftest`: prints each step's outcome, and keeps the report on disk as it grows."""

from __future__ import annotations

import json as json_text
import shlex
from pathlib import Path
from typing import Annotated

import typer

from wholeprog.cli.output import DeviceOption, JsonOption, TargetOption, print_json, visible
from wholeprog.device import Switch
from wholeprog.errors import Error
from wholeprog.files import replacing, user_path
from wholeprog.runtime.device import raw_opener
from wholeprog.selftest.report import Outcome, Report, Session, climb

SWITCH_HELP = f"Undo one choice that has not met a GPU: {', '.join(each.value for each in Switch)}."


def print_outcome(outcome: Outcome) -> None:
    reason = f": {visible(outcome['reason'])}" if "reason" in outcome else ""
    print(f"  {outcome['result']:7} {outcome['name']}{reason}", flush=True)
    for label, value in outcome.get("figures", {}).items():
        print(f"            {value:,.2f} {label}")


def failure_text(outcome: Outcome) -> str:
    lines = [f"selftest failed at {outcome['name']!r}: {outcome['error']}"]
    if switches := outcome.get("switches_to_try"):
        lines.append("try again with " + ", then also ".join(f"--switch {name}" for name in switches))
    return "\n".join([*lines, outcome.get("advice", "")]).rstrip()


def save(report: Report, path: Path) -> str | None:
    """Returns why the report cannot be written, if it cannot."""
    try:
        with replacing(user_path(path), durable=True) as file:  # the next step may hang the machine
            file.write(json_text.dumps(report, indent=2).encode() + b"\n")
    except OSError as error:
        return f"the report cannot be written to {visible(path)}: {error.strerror}; use --report or --json"
    return None


def command(
    device: DeviceOption = "software",
    target: TargetOption = "",
    index: Annotated[int, typer.Option(min=0, help="Which GPU.")] = 0,
    report: Annotated[Path, typer.Option(dir_okay=False, help="Where the JSON report goes.")] = Path(
        "wholeprog-selftest.json"
    ),
    json: JsonOption = False,
    full: Annotated[
        bool, typer.Option("--full", help="Also compare hundreds of kernels, and time launches and kernels.")
    ] = False,
    switch: Annotated[list[str] | None, typer.Option(help=SWITCH_HELP)] = None,
    skip: Annotated[list[str] | None, typer.Option(help="Leave out the step of this name.")] = None,
) -> None:
    """Test a device one feature at a time, and write a report that is safe to paste."""
    open_raw = raw_opener(device, target or None, index, switches=switch or None)

    def after_step(so_far: Report, outcome: Outcome) -> None:
        save(so_far, report)
        if not json:
            print_outcome(outcome)

    session = Session(skipped=skip or ())
    if full:
        from wholeprog.selftest.full import further_steps  # the catalog is slow to import

    found = climb(open_raw, after_step, session, further_steps(session, index) if full else ())
    if json:
        print_json(found)
    unsaved = save(found, report)
    saved = unsaved or f"the report is in {visible(report)}"
    if failures := [each for each in found["steps"] if "error" in each]:
        lines = [*map(failure_text, failures)]
        if found["steps"][-1]["result"] == "not run" and failures[-1]["name"] not in ("open", "reopen"):
            lines.append(f"to run the steps after it, add --skip {shlex.quote(failures[-1]['name'])}")
        raise Error("\n".join([*lines, saved]))
    if unsaved and not json:
        raise Error(f"every step passed, but {unsaved}")
    if not json:
        print(f"Every step passed on {visible(found['device']['name'])}; {saved}")
