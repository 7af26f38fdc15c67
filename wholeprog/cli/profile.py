"""`wholeprog profile`: run a profiled image, and say where its time went and what it could cost at best."""

from __future__ import annotations

from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from wholeprog import analysis
from wholeprog.analysis import Advice, Profile
from wholeprog.analysis.profiles import checked_output
from wholeprog.analysis.tables import caveats, peaks, plain_report, tables, verdicts
from wholeprog.analysis.text import counted, duration, quantity, shortened
from wholeprog.analysis.timings import GROUPINGS
from wholeprog.cli.arrays import InputArguments, set_inputs
from wholeprog.cli.output import DeviceOption, JsonOption, print_json, print_table, progress_bar, visible
from wholeprog.errors import PlanError
from wholeprog.image.description import SIZE_LIMIT
from wholeprog.image.image import Image
from wholeprog.runtime.device import open_device
from wholeprog.runtime.program import Program

_LONGEST_NAME = 56
_HEADLINE_ARITHMETIC = ("f32", "f64", "tensor_f16")


def command(
    file: Annotated[Path, typer.Argument(metavar="FILE.wplan", help="Built with --profile.")],
    inputs: InputArguments = None,
    device: DeviceOption = "software",
    batch: Annotated[str | None, typer.Option(help="Run only the batches of this name.")] = None,
    index: Annotated[int | None, typer.Option(help="Run only this pass of a repeated batch.")] = None,
    counters: Annotated[
        bool | None,
        typer.Option(
            help="Count each launch's work, for the cost model. The software device does by default; "
            "for a GPU this adds a run on the software device."
        ),
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="FIGURE=VALUE", help="Override a figure, such as memory_gbps=760."),
    ] = None,
    transfer_bytes: Annotated[
        int | None,
        typer.Option(min=0, help="What offloading would move, for the advice. By default, every buffer."),
    ] = None,
    top: Annotated[int, typer.Option(min=0, help="The most rows in a table or a JSON list; 0 for all.")] = 20,
    trace: Annotated[Path | None, typer.Option(help="Write a trace for Perfetto: .json or .json.gz.")] = None,
    html: Annotated[Path | None, typer.Option(help="Write a self-contained report.")] = None,
    svg: Annotated[Path | None, typer.Option(help="Write the timeline as a picture.")] = None,
    lanes: Annotated[str, typer.Option(help="The timeline's: kernel, name, batch or launch.")] = "kernel",
    timeout: Annotated[float | None, typer.Option(help="Seconds after which a batch is stopped.")] = None,
    size_limit: Annotated[int, typer.Option(help="Refuse tables of more bytes than this.")] = SIZE_LIMIT,
    json: JsonOption = False,
) -> None:
    """Run a profiled image, and show its time by kernel and by launch beside the cost model's estimates."""
    image = Image.load(file, size_limit=size_limit)
    if all(each.profile is None for each in image.description.batches):
        raise PlanError(
            f"{file} has no timestamps; build it again with `wholeprog build PLAN.py --profile`, "
            "or save plan.profiled().realize(...)"
        )
    if lanes not in GROUPINGS:
        raise PlanError(f"--lanes is {lanes!r}, and must be one of {', '.join(GROUPINGS)}")
    written = [checked_output(path) for path in (trace, html, svg) if path]
    read = [file, *(Path(part) for each in inputs or () for part in (each, each.partition("=")[2]))]
    if len({path.resolve() for path in written} - {path.resolve() for path in read}) < len(written):
        raise PlanError(
            "--trace, --html and --svg must each be a different file, and not the image or an input"
        )
    overrides = dict(map(_override, settings or ()))
    analysis.figures(image.target, **overrides)  # a mistake is found before the run

    with ExitStack() as devices:

        def loaded_on(kind: str) -> Program:
            program = devices.enter_context(open_device(kind, image.target)).load(image)
            set_inputs(program, inputs)
            return program

        program = loaded_on(device)
        facts = program.device.facts
        counting = loaded_on("software") if counters and not facts.modelled else counters
        figures = analysis.figures(image.target, **{"sm_count": facts.sm_count, **overrides})
        with progress_bar(program.launches_in(batch, index)) as progress:
            profile = analysis.profile(
                program, batch, index, timeout, counters=counting, figures=figures, progress=progress
            )

    if trace:
        profile.save_trace(trace)
    if html:
        profile.save_html(html, title=f"Profile of {file.name}", by=lanes, transfer_bytes=transfer_bytes)
    if svg:
        profile.save_timeline(svg, title=file.name, by=lanes)
    advice = profile.advise(transfer_bytes) if profile.estimate else None
    if json:
        print_json({**plain_report(profile, top or None, advice), "written": list(map(str, written))})
    else:
        _print(profile, top or None, advice, written)


def _override(setting: str) -> tuple[str, Any]:
    name, equals, text = setting.partition("=")
    if not equals:
        raise PlanError(f"--set takes FIGURE=VALUE, such as memory_gbps=760, not {setting!r}")
    if name != "card":
        for read in (int, float):
            with suppress(ValueError):
                return name, read(text)
    return name, None if text.lower() == "none" else text


def _print(profile: Profile, top: int | None, advice: Advice | None, written: list[Path]) -> None:
    print(f"{counted(len(profile.launches), 'launch')} in {duration(profile.seconds)} on: {profile.device}")
    print(*caveats(profile), sep="\n")
    for table in tables(profile, top):
        print(f"\n{table.title}")
        cells = [
            [shortened(column.cell(row), _LONGEST_NAME) for column in table.columns] for row in table.rows
        ]
        align = "".join("<" if column.kind in ("name", "words") else ">" for column in table.columns)
        print_table([[column.heading for column in table.columns], *cells], align)
    if advice and (estimate := profile.estimate):
        card = profile.figures
        bandwidth = quantity(card.memory_gbps * 1e9, "B/s")
        print(f"\nFigures of {visible(card.card)}: {card.sm_count} SMs, {bandwidth}")
        shown = [row for row in peaks(card) if row[0] in _HEADLINE_ARITHMETIC]
        print_table([("arithmetic", "peak", "ridge, FLOP/B"), *shown], "<>>")
        print("", *verdicts(estimate, advice), sep="\n")
    for path in written:
        print(f"Wrote {visible(path)}")
