"""The HTML report: one file that needs no network and no script."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from xml.etree.ElementTree import Element, tostring

from wholeprog.analysis.markup import PICTURE_STYLE, Child, colour, element, style
from wholeprog.analysis.roofline import roofline
from wholeprog.analysis.tables import ReportColumn, ReportTable, causes, caveats, peaks, tables, verdicts
from wholeprog.analysis.text import duration, quantity, shortened
from wholeprog.analysis.timeline import Timeline
from wholeprog.analysis.timings import Row, TimedRun

_MOST_ROWS = 50
_CLOSE_UP = 100  # launches
_LONGEST_NAME = 200
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"

_STYLE = """
body { margin: 0; background: var(--band); color: var(--ink);
  font: 14px/1.5 system-ui, "Segoe UI", "Liberation Sans", Arial, sans-serif; }
main { max-width: 1120px; margin: 0 auto; padding: 28px 16px 48px; }
h1 { margin: 0; font-size: 24px; overflow-wrap: anywhere; }
h2 { margin: 0 0 10px; font-size: 16px; }
p { margin: 4px 0; }
p.soft { color: var(--soft); }
section, .tile, aside { background: var(--paper); border: 1px solid var(--rule); border-radius: 8px; }
section { margin-top: 16px; padding: 16px 19px; overflow-x: auto; }
section svg { display: block; width: 100%; min-width: 720px; height: auto; margin: 8px 0; }
aside { margin-top: 16px; padding: 8px 16px; border-left: 4px solid #ef8a17; }
.tiles { display: grid; grid-template-columns: repeat(auto-fit, minmax(150px, 1fr));
  gap: 12px; margin-top: 16px; }
.tile { padding: 10px 14px; color: var(--soft); font-size: 13px; white-space: nowrap; }
.tile b { display: block; color: var(--ink); font-size: 20px; font-weight: 600; }
.beside { display: flex; flex-wrap: wrap; gap: 0 40px; align-items: start; }
.beside table { flex: 1 1 320px; width: auto; }
table { width: 100%; margin-top: 6px; border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 4px 9px; text-align: left; white-space: nowrap; border-bottom: 1px solid var(--rule); }
th { color: var(--soft); font-size: 12px; }
.scrolling { overflow-x: auto; }
tbody tr:last-child td { border-bottom: 0; }
tbody tr:hover { background: var(--band); }
.number, .share { text-align: right; }
td.name { min-width: 260px; white-space: pre-wrap; overflow-wrap: anywhere;
  font: 12.5px/1.5 ui-monospace, Menlo, Consolas, "Liberation Mono", monospace; }
.swatch { display: inline-block; width: 10px; height: 10px; margin-right: 8px; border-radius: 2px; }
.meter { display: inline-block; width: 90px; height: 7px; margin-left: 10px; border-radius: 4px;
  background: var(--rule); overflow: hidden; }
.meter span { display: block; height: 100%; }
.causes { display: flex; gap: 2px; margin-bottom: 10px; border-radius: 6px; overflow: hidden; }
.causes span { flex-basis: 0; padding: 5px 0; background: var(--rule); font-size: 13px; text-indent: 8px;
  white-space: nowrap; overflow: hidden; text-overflow: ellipsis; }
.causes span:first-child { background: var(--ink); color: var(--paper); }
@media print { * { print-color-adjust: exact; } svg, tr { break-inside: avoid; } }
"""


def page(profile: TimedRun, title: str, by: str, transfer_bytes: float | None) -> str:
    title = title or "Profile"
    head = element(
        "head",
        element("meta", charset="utf-8"),
        element("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        element("title", title),
        style(PICTURE_STYLE + _STYLE),
    )
    main = element(
        "main",
        element("h1", title),
        _note(f"An image for {profile.image.target}, run on: {profile.device}"),
        element("div", _tiles(profile), kind="tiles"),
        element("aside", (element("p", caveat) for caveat in caveats(profile))),
        _timelines(profile, by),
        _roofline_section(profile),
        _estimate_section(profile, transfer_bytes),
        (_section(table.title, _rows_table(table, by)) for table in tables(profile, _MOST_ROWS)),
        _assumptions(profile, transfer_bytes) if profile.estimate else None,
    )
    document = element("html", head, element("body", main), lang="en")
    return f"<!DOCTYPE html>\n{tostring(document, encoding='unicode', method='html')}\n"


def _tiles(profile: TimedRun) -> Iterator[Element]:
    facts = {
        "modelled time" if profile.modelled else "measured time": duration(profile.seconds),
        "launches": f"{len(profile.launches):,}",
        "kernels": f"{len(profile._groups('kernel').ranking):,}",
    }
    if estimate := profile.estimate:
        facts["arithmetic"] = quantity(estimate.flops, "FLOP")
        facts["least memory traffic"] = quantity(estimate.bytes, "B")
        facts["estimate, at best"] = duration(estimate.seconds)
    return (element("div", element("b", value), what, kind="tile") for what, value in facts.items())


def _timelines(profile: TimedRun, by: str) -> Iterator[Element]:
    whole = Timeline(profile, by)
    yield _section("Timeline", whole.picture(), _note(whole.caption) if whole.sliced else None)
    if whole.sliced:
        yield _section(f"The first {_CLOSE_UP} launches", Timeline(profile, by, _CLOSE_UP).picture())


def _roofline_section(profile: TimedRun) -> Element | None:
    if not profile.estimate:
        return None
    return _section(
        f"Roofline of {profile.figures.card}",
        roofline(profile),
        _note("A dot's size grows with the kernel's share of the time. Rates include the launch overhead."),
    )


def _estimate_section(profile: TimedRun, transfer_bytes: float | None) -> Element | None:
    if not (estimate := profile.estimate):
        return None
    shares = (
        element("span", name, title=f"{name}: {share:.0%}", style=f"flex-grow: {100 * share:.1f}")
        for name, share in causes(estimate).items()
    )
    return _section(
        "Where the time goes, at best",
        element("div", shares, kind="causes"),
        (element("p", verdict) for verdict in verdicts(estimate, profile.advise(transfer_bytes))),
    )


def _assumptions(profile: TimedRun, transfer_bytes: float | None) -> Iterator[Element]:
    card = profile.figures
    machine = [
        ("SMs", f"{card.sm_count} at {card.gigahertz:g} GHz"),
        ("memory", quantity(card.memory_gbps * 1e9, "B/s")),
        ("link to the host", quantity(card.link_gbps * 1e9, "B/s") if card.link_gbps else "shared memory"),
        ("launch overhead", duration(card.launch_microseconds / 1e6)),
        ("CPU arithmetic", quantity(card.cpu_tflops * 1e12, "FLOP/s")),
        ("CPU memory", quantity(card.cpu_gbps * 1e9, "B/s")),
    ]
    both = (
        _table({"arithmetic": "words", "peak": "number", "ridge point, FLOP/B": "number"}, peaks(card)),
        _table({"figure": "words", "value": "number"}, machine),
    )
    yield _section("Figures of the cost model", element("div", both, kind="beside"))

    buffers = sorted(profile._buffers, key=lambda buffer: -buffer.size)
    if buffers and card.link_gbps and transfer_bytes is None:
        rows = [
            (
                shortened(each.name, _LONGEST_NAME),
                shortened(f"{each.dtype}{list(each.shape)}", 60),
                f"{each.size:,}",
            )
            for each in buffers[:_MOST_ROWS]
        ]
        part = f" (the largest {len(rows)} of {len(buffers):,})" if len(rows) < len(buffers) else ""
        headings = {"buffer": "name", "type": "words", "bytes": "number"}
        yield _section(f"Buffers that the advice takes to be transferred{part}", _table(headings, rows))


def _rows_table(table: ReportTable, lanes: str) -> Element:
    """Rows have the colours of their lanes in the timeline, or of their dots in the roofline plot."""
    coloured = table.grouping in ("kernel", lanes) and table.grouping != "launch"

    def cell(column: ReportColumn, rank: int, row: Row) -> Sequence[Child]:
        fill = f"background: {colour(rank) if coloured else 'var(--soft)'}"
        if column.kind == "name":
            return element("span", kind="swatch", style=fill) if coloured else None, shortened(
                row.name, _LONGEST_NAME
            )
        if column.kind == "share":
            bar = element("span", style=f"width: {row.share:.1%}; {fill}")
            return column.cell(row), element("span", bar, kind="meter")
        return [column.cell(row)]

    cells = [[cell(column, rank, row) for column in table.columns] for rank, row in enumerate(table.rows)]
    kinds = {column.heading: column.kind for column in table.columns}
    return element("div", _table(kinds, cells), kind="scrolling", tabindex="0")


def _table(kinds: dict[str, str], rows: Iterable[Sequence[str | Sequence[Child]]]) -> Element:
    """`kinds` has the class of each heading's column."""
    headings = element("tr", (element("th", heading, kind=kind) for heading, kind in kinds.items()))
    body = (
        element(
            "tr", (element("td", cell, kind=kind) for cell, kind in zip(row, kinds.values(), strict=True))
        )
        for row in rows
    )
    return element("table", element("thead", headings), element("tbody", body))


def _section(title: str, *children: Child | Iterable[Child]) -> Element:
    return element("section", element("h2", title), *children)


def _note(text: str) -> Element:
    return element("p", text, kind="soft")
