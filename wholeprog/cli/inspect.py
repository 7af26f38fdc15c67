"""`wholeprog inspect`: what is in a .wplan file, down to every field, or how two of them differ."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from itertools import groupby, islice
from math import inf
from pathlib import Path
from typing import Annotated, Any

import typer

from wholeprog.cli.output import JsonOption, print_json, print_table, table_sizes, visible
from wholeprog.errors import FileError, PlanError
from wholeprog.files import replacing
from wholeprog.image.batch_order import BatchOrder
from wholeprog.image.dependencies import Dependencies
from wholeprog.image.description import SIZE_LIMIT
from wholeprog.image.diff import differences
from wholeprog.image.drawing import dot_text
from wholeprog.image.dump import DecodedValue, Dump
from wholeprog.image.image import Image
from wholeprog.image.stages import StageReader

_SHOWN = 4  # launches and batches, where none are chosen
_SHOWN_WORDS = 120  # of a batch that was not chosen: its set-up and its first launches
_SHOWN_STAGES = _SHOWN_CHAINS = 16
_READ_LAUNCHES = 5000  # of a batch, for its stages, unless all are asked for
_LINE_WIDTH = 100


def command(
    file: Annotated[Path, typer.Argument(metavar="FILE.wplan")],
    launch: Annotated[str | None, typer.Option(help="Decode these launches: N or FIRST:STOP.")] = None,
    batch: Annotated[str | None, typer.Option(help="Decode these batches: N or FIRST:STOP.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Decode all, zero QMD fields included.")] = False,
    diff: Annotated[
        Path | None, typer.Option(help="List how another image differs. Exits with 1 if it does.")
    ] = None,
    graph: Annotated[
        Path | None,
        typer.Option(metavar="FILE.dot", help="Draw the first chosen batch's launches, for Graphviz."),
    ] = None,
    limit: Annotated[int, typer.Option(min=1, help="The most differences to list.")] = 100,
    size_limit: Annotated[int, typer.Option(help="Refuse tables of more bytes than this.")] = SIZE_LIMIT,
    json: JsonOption = False,
) -> None:
    """Show an image's memory map and symbols, and decode its QMDs, parameter blocks and methods."""
    image = Image.load(file, size_limit=size_limit)
    if diff is not None:
        _print_differences(image, Image.load(diff, size_limit=size_limit), limit, json)
        return
    dump, description = Dump(image), image.description
    default = None if everything else _SHOWN if launch is None and batch is None else 0
    launches = _chosen(launch, description.launch_count, default, "launch")
    batches = _chosen(batch, description.batch_count, default, "batch")
    words = None if everything or batch else _SHOWN_WORDS
    reader, finder = StageReader(dump), Dependencies(description)

    def order_of(number: int) -> BatchOrder:
        return BatchOrder(reader, finder, number, inf if everything else _READ_LAUNCHES)

    if graph is not None:
        if not (chosen := _chosen(batch or "0", description.batch_count, None, "batch")):
            raise PlanError(f"--batch {batch} chooses no batch to draw")
        _draw(order_of(chosen[0]), graph)
        return
    if json:
        decoded = {
            "decoded_launches": [_launch(dump, ordinal, everything) for ordinal in launches],
            "decoded_batches": [_batch(dump, index, order_of(index), words) for index in batches],
        }
        print_json({**_summary(dump), **decoded})
        return
    _print_summary(_summary(dump))
    for ordinal in launches:
        found = _launch(dump, ordinal, everything)
        print(f"\nLaunch {ordinal}: {visible(found['source'])}, in region {visible(found['region'])}")
        _print_lines("Effects", found["effects"])
        _print_entries("QMD", found["qmd"])
        _print_entries("Bank 0", found["bank0"])
    for index in batches:
        found = _batch(dump, index, order_of(index), words)
        print(f"\nBatch {index}: {visible(found['name'])}, {found['size']:,} bytes at {found['address']:#x}")
        _print_lines("Entries", found["feed"] if description.feeds else [])
        _print_lines("Stages" if found["all_stages"] else "First stages", _stage_lines(found["stages"]))
        _print_entries("Methods" if found["whole"] else "First methods", found["methods"])
    if default and (len(launches), len(batches)) != (description.launch_count, description.batch_count):
        print("\nFor the rest, use --launch, --batch or --all.")


def _chosen(text: str | None, count: int, default: int | None, what: str) -> range:
    if text is None:
        return range(count)[:default]
    first, colon, stop = text.partition(":")
    try:
        if colon:
            return range(count)[int(first) if first else None : int(stop) if stop else None]
        return range(range(count)[int(first)], count)[:1]
    except ValueError:
        raise PlanError(f"--{what} takes N or FIRST:STOP, not {text!r}") from None
    except IndexError:
        raise PlanError(f"there is no {what} {text}: the image has {count}") from None


def _summary(dump: Dump) -> dict[str, Any]:
    description = dump.image.description
    counts = ("registers", "barriers", "static_shared", "stack")
    return {
        "target": description.target.name,
        "dispatch": description.dispatch,
        "launches": description.launch_count,
        "batches": {name: len(entries) for name, entries in description.entries_by_name.items()},
        "profiled": any(each.profile is not None for each in description.batches),
        "tables": table_sizes(dump.image),
        "memory": [asdict(span) for span in dump.spans],
        "scalars": {scalar.name: str(scalar.dtype) for scalar in description.scalars},
        "variables": [
            {"name": each.name, "size": each.size, "in": description.storages[each.storage].name}
            for each in description.variables
        ],
        "kernels": [
            {"name": each.name, "offset": each.offset, "size": each.size}
            | {name: getattr(each.resources, name) for name in counts}
            for each in description.kernels
        ],
        "temporaries": [
            {"name": each.name, "size": each.size, "offset": each.offset} for each in description.temporaries
        ],
    }


def _print_summary(summary: dict[str, Any]) -> None:
    profiled = ", profiled" if summary["profiled"] else ""
    print(f"{summary['target']}, {summary['dispatch']} dispatch{profiled}: {summary['launches']:,} launches")
    memory = [
        (f"{each['address']:#x}", f"{each['size']:,}", each["kind"], each["name"], each["detail"])
        for each in summary["memory"]
    ]
    kernels = [
        (each["name"], f"{each['offset']:#x}", *list(each.values())[2:]) for each in summary["kernels"]
    ]
    for title, heading, rows, align in (
        ("Tables", (), [(name, f"{size:,}", "bytes") for name, size in summary["tables"].items()], "<><"),
        ("Memory", ("address", "bytes", "kind", "name", ""), memory, ">><<<"),
        (
            "Kernels",
            ("name", "offset", "bytes", "registers", "barriers", "shared", "stack"),
            kernels,
            "<>>>>>>",
        ),
        ("Scalars", (), list(summary["scalars"].items()), "<<"),
        (
            "Variables",
            ("name", "bytes", "in"),
            [tuple(each.values()) for each in summary["variables"]],
            "<><",
        ),
        (
            "Temporaries",
            ("name", "bytes", "offset"),
            [tuple(each.values()) for each in summary["temporaries"]],
            "<>>",
        ),
        (
            "Batches",
            ("name", "count"),
            [(name, f"{count:,}") for name, count in summary["batches"].items()],
            "<>",
        ),
    ):
        if rows:
            print(f"\n{title}")
            print_table([heading, *rows] if heading else rows, align)


def _launch(dump: Dump, ordinal: int, zeros: bool) -> dict[str, Any]:
    label = dump.image.description.label_of(ordinal)
    return {
        "ordinal": ordinal,
        "source": label.source,
        "region": label.region,
        "effects": dump.touches(ordinal),
        "qmd": _records(entry for entry in dump.qmd(ordinal) if entry.value or zeros),
        "bank0": _records(dump.block(ordinal)),
    }


def _batch(dump: Dump, index: int, order: BatchOrder, words: int | None) -> dict[str, Any]:
    """A method's offset counts from the start of the batch, through all its entries in the pushbuffer."""
    indices = [each.entry for each in dump.segments_of(index) if dump.guard_of(each.entry) is None]
    places = list(map(dump.segment_place, indices))
    address = places[0][0] if places else 0
    entries = (
        replace(entry, offset=entry.offset + start - address)
        for segment, (start, _) in zip(indices, places, strict=True)
        for entry in dump.segment(segment)
    )
    shown, sound = _records(islice(entries, words)), order.launches_what_is_listed()
    stages = order.stages[: words and _SHOWN_STAGES]
    # The reason for a wait lies in the stage after it, which must have been read.
    explained = len(order.stages) - 2 * (not order.whole) if sound else 0
    return {
        "index": index,
        "name": dump.image.description.batch_at(index)[0].name,
        "address": address,
        "size": sum(size for _, size in places),
        "methods": shown,
        "whole": next(entries, None) is None,
        "feed": dump.feed_lines(index),
        "stages": [
            {
                "chains": stage.chains,
                "wait": order.reason_for_wait(number) if stage.waited and number < explained else None,
            }
            for number, stage in enumerate(stages)
        ],
        "all_stages": order.whole and len(stages) == len(order.stages),
    }


def _stage_lines(stages: list[dict[str, Any]]) -> Iterator[str]:
    """Stages in a row that wait for one reason give it once."""
    for reason, alike in groupby(stages, key=lambda stage: stage["wait"]):
        sent = [_stage_text(stage["chains"]) for stage in alike]
        yield from textwrap.wrap(", wait, ".join(sent), _LINE_WIDTH)
        if reason:
            yield f"  wait: {reason}"


def _stage_text(chains: list[list[int]]) -> str:
    more = [f"{len(chains) - _SHOWN_CHAINS:,} more chains"] * (len(chains) > _SHOWN_CHAINS)
    return " | ".join([*map(_chain_text, chains[:_SHOWN_CHAINS]), *more])


def _chain_text(chain: list[int]) -> str:
    if len(chain) > 3 and chain == list(range(chain[0], chain[-1] + 1)):
        return f"{chain[0]} > ... > {chain[-1]}"
    return " > ".join(map(str, chain))


def _draw(order: BatchOrder, path: Path) -> None:
    if not order.launches_what_is_listed():
        raise PlanError("the batch does not launch what the image lists for it; `wholeprog verify` says more")
    try:
        with replacing(path) as file:
            file.write(dot_text(order).encode())
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror or error}") from error
    print(f"Wrote {visible(path)}; `dot -Tsvg` draws it.")


def _print_lines(title: str, lines: Iterable[str]) -> None:
    if shown := [f"    {visible(line)}" for line in lines]:
        print(f"  {title}", *shown, sep="\n")


def _records(entries: Iterable[DecodedValue]) -> list[dict[str, Any]]:
    return [vars(entry) for entry in entries]


def _print_entries(title: str, entries: list[dict[str, Any]]) -> None:
    print(f"  {title}")
    rows = [
        (f"{each['offset']:#05x}", each["name"], f"{each['value']:#x}", each["meaning"]) for each in entries
    ]
    print_table(rows, "><<<", indent="    ")


def _print_differences(left: Image, right: Image, limit: int, json: bool) -> None:
    remaining = differences(left, right)
    found, more = list(islice(remaining, limit)), next(remaining, None) is not None
    if json:
        print_json({"differences": [asdict(each) for each in found], "more": more})
    else:
        print("\n".join(map(visible, found)) if found else "The images are the same.")
        if more:
            print(f"There are more than {limit}; raise --limit to see them.")
    raise typer.Exit(1 if found else 0)
