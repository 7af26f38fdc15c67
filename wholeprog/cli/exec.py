"""`wholeprog exec`: run an unchanged CUDA program on our own runtime, and perhaps record it as a plan."""

from __future__ import annotations

import contextlib
import resource
import signal
from pathlib import Path
from typing import Annotated

import typer

from wholeprog.cli.checking import FindingsOption, KeepGoingOption, SuppressOption, checking
from wholeprog.cli.output import DeviceOption
from wholeprog.cuda.context import Settings
from wholeprog.cuda.running import execute
from wholeprog.findings import Checks
from wholeprog.runtime.device import open_device

# Everything after the program's name is the program's.
SETTINGS = {"allow_interspersed_args": False}


def command(
    program: Annotated[
        Path, typer.Argument(help="A .cu file, or a program linked with `nvcc -cudart shared`.")
    ],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGUMENT]...")] = None,
    target: Annotated[
        str | None, typer.Option("--target", "-t", help="The default is the GPU's own, or else sm_86.")
    ] = None,
    device: DeviceOption = "software",
    check: Annotated[
        bool, typer.Option("--check", help="Look for races, in kernels and between streams.")
    ] = False,
    keep_going: KeepGoingOption = False,
    suppress: SuppressOption = None,
    findings: FindingsOption = None,
    record: Annotated[
        Path | None, typer.Option(metavar="FILE.wplan", help="Save the launches, copies and fills as a plan.")
    ] = None,
    nvcc: Annotated[
        str | None, typer.Option(help='Options for building a .cu file: "-Iinclude -DN=4".')
    ] = None,
) -> None:
    """Run a CUDA program. The output and exit status are its own, unless a fault or finding fails it."""
    with open_device(device, target, check=check or keep_going or bool(suppress or findings)) as opened:
        chosen = opened.target
    # `execute` counts the findings in its status, and keeps the program's own if that is not 0.
    with contextlib.suppress(typer.Exit), checking(check, keep_going, suppress, findings) as checks:
        settings = Settings(chosen, device, checks if isinstance(checks, Checks) else None, record)
        status = execute(program, arguments or (), settings, nvcc)
    if status < 0:  # Ending by the same signal tells the shell, and needs no core dump of Python.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    raise typer.Exit(status if status >= 0 else 128 - status)
