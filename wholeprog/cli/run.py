"""`wholeprog run`: load a .wplan file, set its inputs, run it and write its buffers."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Annotated

import typer

from wholeprog.cli.arrays import InputArguments, planned_outputs, set_inputs, write_output
from wholeprog.cli.checking import FindingsOption, KeepGoingOption, SuppressOption, checking
from wholeprog.cli.output import DeviceOption, JsonOption, print_json, print_table, progress_bar, visible
from wholeprog.image.description import SIZE_LIMIT
from wholeprog.image.image import Image
from wholeprog.runtime.device import open_device

_PREVIEW = 6


def command(
    file: Annotated[Path, typer.Argument(metavar="FILE.wplan")],
    inputs: InputArguments = None,
    outputs: Annotated[
        list[str] | None,
        typer.Option(
            "--output", "-o", help="NAME=FILE.npy, NAME.npy, or a .npz or .safetensors file for every buffer."
        ),
    ] = None,
    device: DeviceOption = "software",
    batch: Annotated[str | None, typer.Option(help="Run only the batches of this name.")] = None,
    index: Annotated[int | None, typer.Option(help="Run only this pass of a repeated batch.")] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Look for races and reads of unwritten memory.")
    ] = False,
    keep_going: KeepGoingOption = False,
    suppress: SuppressOption = None,
    findings: FindingsOption = None,
    timeout: Annotated[float | None, typer.Option(help="Seconds after which the run is stopped.")] = None,
    size_limit: Annotated[int, typer.Option(help="Refuse tables of more bytes than this.")] = SIZE_LIMIT,
    json: JsonOption = False,
) -> None:
    """Run an image. With no output file, the start of each buffer is printed."""
    image = Image.load(file, size_limit=size_limit)
    with (
        checking(check, keep_going, suppress, findings) as checks,
        open_device(device, image.target, check=checks) as opened,
    ):
        program, name = opened.load(image), opened.facts.name
        planned = planned_outputs(outputs or (), program)
        set_inputs(program, inputs)
        launches, started = program.launches_in(batch, index), time.monotonic()
        with progress_bar(launches) as progress:
            program.run(batch, index, timeout, progress=progress)
        seconds = time.monotonic() - started
        for output in planned:
            write_output(output, program)
        shown = {} if planned else {each: program[each] for each in program}
        starts = {each: array.view(array.dtype)[:_PREVIEW].get() for each, array in shown.items()}

    if json:
        buffers = {
            each: {"dtype": str(array.dtype), "shape": array.shape, "start": list(map(str, starts[each]))}
            for each, array in shown.items()
        }
        written = {str(output.path): output.names for output in planned}
        print_json(
            {
                "device": name,
                "launches": launches,
                "host_seconds": seconds,
                "outputs": written,
                "buffers": buffers,
            }
        )
        return
    print(f"Ran {launches:,} launches in {seconds:.2f} s on: {name}")
    for output in planned:
        print(f"Wrote {visible(', '.join(output.names))} to {visible(output.path)}")
    print_table(
        [
            (
                each,
                f"{array.dtype}{list(array.shape)}",
                " ".join(map(str, starts[each])) + " ..." * (array.size > _PREVIEW),
            )
            for each, array in shown.items()
        ],
        "<<<",
    )
