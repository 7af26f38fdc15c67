"""What a report says, in words, tables and JSON. The terminal and the HTML page only lay it out."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from math import inf, prod
from typing import Any, NamedTuple

from wholeprog.analysis.cost import Advice, Estimate
from wholeprog.analysis.text import counted, duration, number, quantity
from wholeprog.analysis.timings import GROUPINGS, Row, TimedRun
from wholeprog.figures import ARITHMETIC, Figures


class ReportColumn(NamedTuple):
    """`kind` is "name" for a user's text, "words" for ours, and otherwise "number" or "share"."""

    heading: str
    kind: str
    cell: Callable[[Row], str]


@dataclass(frozen=True)
class ReportTable:
    title: str
    grouping: str
    columns: tuple[ReportColumn, ...]
    rows: list[Row]


def _estimated(heading: str, kind: str, cell: Callable[[Estimate, Row], str]) -> ReportColumn:
    return ReportColumn(heading, kind, lambda row: cell(row.estimate, row) if row.estimate else "")


def _rate(amount: float, row: Row) -> str:
    return number(amount / row.seconds / 1e9) if row.seconds else "-"


def _extents(extents: tuple[int, int, int]) -> str:
    x, y, z = extents
    return f"{x}x{y}x{z}" if z > 1 else f"{x}x{y}" if y > 1 else str(x)


_RUNS = ReportColumn("launches", "number", lambda row: f"{row.runs:,}")
_SHARE = ReportColumn("share", "share", lambda row: f"{row.share:.1%}")
_MEAN = ReportColumn("mean", "number", lambda row: duration(row.seconds / row.runs))
_TIMES = (
    _RUNS,
    ReportColumn("total", "number", lambda row: duration(row.seconds)),
    _SHARE,
    _MEAN,
    ReportColumn("shortest", "number", lambda row: duration(row.shortest)),
    ReportColumn("longest", "number", lambda row: duration(row.longest)),
)
_OCCUPANCY = ReportColumn("occupancy", "number", lambda row: f"{row.occupancy.fraction:.0%}")
_INTENSITY = _estimated("FLOP/B", "number", lambda cost, _: number(cost.intensity))
_BOUND = _estimated("bound", "words", lambda cost, _: cost.bound)
_COSTS = (
    _estimated("GFLOP/s", "number", lambda cost, row: _rate(cost.flops, row)),
    _estimated("GB/s", "number", lambda cost, row: _rate(cost.bytes, row)),
    _INTENSITY,
    _estimated("ridge", "number", lambda cost, _: number(cost.ridge_point)),
    _BOUND,
    _estimated("estimate", "number", lambda cost, _: duration(cost.seconds)),
    _estimated("its largest part", "words", lambda cost, _: max(cost.parts, key=cost.parts.__getitem__)),
    ReportColumn("bank conflicts", "number", lambda row: f"{row.bank_conflicts or 0:,}"),
)
_SHAPE = (
    ReportColumn("grid", "number", lambda row: _extents(row.grid)),
    ReportColumn("block", "number", lambda row: _extents(row.block)),
)


def caveats(profile: TimedRun) -> Iterator[str]:
    if profile.modelled:
        yield "These times are modelled by the software device. They were not measured on a GPU."
    yield "Profiling makes each launch wait for the last, so the total is not the production time."
    if profile.untimed:
        yield f"Left out: {counted(profile.untimed, 'launch')} in batches that are not profiled."
    if not profile._load:
        yield (
            "Intensity, bounds and estimates are missing: they need counters, which only a run on the "
            "software device gives (--counters)."
        )


def causes(estimate: Estimate) -> dict[str, float]:
    """The shares of the estimate's parts that round to 1% or more, the largest first."""
    parts = sorted(estimate.parts.items(), key=lambda part: -part[1])
    return {name: seconds / estimate.seconds for name, seconds in parts if seconds > estimate.seconds / 200}


def verdicts(estimate: Estimate, advice: Advice) -> Iterator[str]:
    work = f"{quantity(estimate.flops, 'FLOP')} and {quantity(estimate.bytes, 'B')}"
    shares = [f"{name} {share:.0%}" for name, share in causes(estimate).items()]
    yield f"At best, {work} take {duration(estimate.seconds)}" + (
        f": {', '.join(shares)}." if shares else "."
    )
    yield f"Run it on the {advice.device.upper()}: {advice.reason}."


def peaks(card: Figures) -> list[tuple[str, str, str]]:
    """Each kind of arithmetic that the card has, its peak and its ridge point."""
    return [
        (kind, quantity(card.peak(kind), "FLOP/s"), number(card.ridge_point(kind)))
        for kind in ARITHMETIC
        if getattr(card, f"{kind}_tflops")
    ]


def tables(profile: TimedRun, top: int | None) -> Iterator[ReportTable]:
    def table(title: str, grouping: str, rows: list[Row], *columns: ReportColumn) -> ReportTable:
        if len(rows) < (count := len(profile._groups(grouping).ranking)):
            title += f" (the costliest {len(rows):,} of {count:,})"
        heading = "name" if grouping == "launch" else grouping
        return ReportTable(
            title, grouping, (ReportColumn(heading, "name", lambda row: row.name), *columns), rows
        )

    description, kernels = profile.image.description, profile.by("kernel", top)
    yield table("Time by kernel", "kernel", kernels, *_TIMES)
    if any(label.source != description.kernels[label.kernel].name for label in description.labels):
        yield table("Time by launch name", "name", profile.by("name", top), *_TIMES)
    if len(profile._groups("batch").ranking) > 1:
        yield table("Time by batch", "batch", profile.by("batch", top), *_TIMES[:4])
    if profile._load:
        yield table("Cost model by kernel", "kernel", kernels, *_COSTS)

    def waves(row: Row) -> str:
        return f"{prod(row.grid) / max(row.occupancy.blocks, 1) / profile.figures.sm_count:,.2f}"

    residency = (
        ReportColumn("blocks/SM", "number", lambda row: str(row.occupancy.blocks)),
        _OCCUPANCY,
        ReportColumn("waves", "number", waves),
        ReportColumn("limited by", "words", lambda row: ", ".join(row.occupancy.limiters)),
    )
    yield table("Occupancy of each kernel's longest launch", "kernel", kernels, *_SHAPE, *residency)

    launches = profile.by("launch", top)
    if len(launches) == len(profile._groups("launch").ranking):
        launches.sort(key=lambda row: row.launch)
    replayed = any(row.runs > 1 for row in launches)
    times = (_RUNS._replace(heading="runs"), _MEAN) if replayed else (_MEAN._replace(heading="time"),)
    each = _estimated("estimate", "number", lambda cost, row: duration(cost.seconds / row.runs))
    ordinal = ReportColumn("launch", "number", lambda row: str(row.launch))
    costs = (each, _INTENSITY, _BOUND) if profile._load else ()
    yield table("Time by launch", "launch", launches, ordinal, *_SHAPE, _OCCUPANCY, *times, *costs)


def plain_report(profile: TimedRun, top: int | None, advice: Advice | None) -> dict[str, Any]:
    """Of JSON's types alone."""
    report = {
        "device": profile.device,
        "target": profile.image.target.name,
        "modelled": profile.modelled,
        "notes": list(caveats(profile)),
        "launches": len(profile.launches),
        "untimed": profile.untimed,
        "seconds": profile.seconds,
        "figures": _plain(profile.figures),
        "estimate": _plain(profile.estimate),
        "advice": _plain(advice),
    }
    for grouping in GROUPINGS:
        rows = [_plain(row) for row in profile.by(grouping, top)]
        report[f"by_{grouping}"] = {"count": len(profile._groups(grouping).ranking), "rows": rows}
    return report


def _plain(record: Any) -> dict[str, Any] | None:
    """JSON has no infinity, so the intensity of work with no bytes becomes null."""

    def finite(items: list[tuple[str, Any]]) -> dict[str, Any]:
        return {name: None if value == inf else value for name, value in items}

    return None if record is None else asdict(record, dict_factory=finite)
