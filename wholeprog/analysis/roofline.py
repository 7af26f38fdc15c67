"""The roofline plot: each costly kernel's rate against its arithmetic intensity, under the card's peaks."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from wholeprog.analysis.markup import PALETTE, colour, element, label, picture
from wholeprog.analysis.text import number, quantity, shortened
from wholeprog.analysis.timings import Row, TimedRun
from wholeprog.figures import Figures

_WIDTH, _HEIGHT = 1000, 420
_LEFT, _RIGHT, _TOP, _BOTTOM = 96, 680, 12, 372
_LEGEND, _LEGEND_ROW, _LONGEST_NAME = 712, 26, 35
_LABEL_ROOM = 8  # the axis runs on to this multiple of the last ridge point, for the roofs' labels
_ALWAYS_DRAWN = ("f32", "f64", "tensor_f16")


@dataclass(frozen=True)
class _Axis:
    """Whole powers of ten, from `low` at the coordinate `start` to `high` at `end`."""

    low: int
    high: int
    start: int
    end: int

    @classmethod
    def holding(cls, values: Iterable[float], start: int, end: int) -> _Axis:
        powers = [math.log10(value) for value in values]
        return cls(math.floor(min(powers) - 0.2), math.ceil(max(powers) + 0.2), start, end)

    def __call__(self, value: float) -> float:
        return self.start + (self.end - self.start) * (math.log10(value) - self.low) / (self.high - self.low)

    @property
    def ticks(self) -> list[float]:
        return [10.0**power for power in range(self.low, self.high + 1)]


def roofline(profile: TimedRun) -> Element:
    """The profile must have counters."""
    assert profile._load
    card, rows = profile.figures, profile.by("kernel", len(PALETTE))
    used = profile._load.kinds_used()
    roofs: dict[float, list[str]] = defaultdict(list)
    for kind in dict.fromkeys([*used, *_ALWAYS_DRAWN]):
        roofs[card.peak(kind)].append(kind)

    points = {rank: point for rank, row in enumerate(rows) if (point := _point(row))}
    ridges = [peak / (card.memory_gbps * 1e9) for peak in roofs]
    x = _Axis.holding(
        [*ridges, _LABEL_ROOM * max(ridges), *(each for each, _ in points.values())], _LEFT, _RIGHT
    )
    lowest_roof = x.ticks[0] * card.memory_gbps * 1e9
    y = _Axis.holding([*roofs, lowest_roof, *(each for _, each in points.values())], _BOTTOM, _TOP)
    return picture(
        _WIDTH,
        _HEIGHT,
        "Roofline plot of the kernels",
        _grid(x, y, "modelled" if profile.modelled else "measured"),
        _roofs(x, y, card, roofs, used),
        (
            _dot(rank, x(intensity), y(rate), 8 + 7 * math.sqrt(rows[rank].share), _hint(rows[rank]))
            for rank, (intensity, rate) in reversed(points.items())
        ),
        _legend(rows),
    )


def _point(row: Row) -> tuple[float, float] | None:
    """Intensity and rate, where logarithmic axes have a place for them."""
    if row.estimate and row.estimate.flops and row.estimate.bytes and row.seconds:
        return row.estimate.intensity, row.estimate.flops / row.seconds
    return None


def _hint(row: Row) -> str:
    point = _point(row)
    where = f"{number(point[0])} FLOP/B, {quantity(point[1], 'FLOP/s')}" if point else "not plotted"
    return f"{shortened(row.name, 200)}: {where}"


def _grid(x: _Axis, y: _Axis, timing: str) -> Iterator[Element]:
    for tick in x.ticks:
        yield element("line", x1=x(tick), x2=x(tick), y1=_TOP, y2=_BOTTOM, kind="rule")
        yield label(f"{tick:g}", x(tick), _BOTTOM + 14, "soft", "middle")
    for tick in y.ticks:
        yield element("line", x1=_LEFT, x2=_RIGHT, y1=y(tick), y2=y(tick), kind="rule")
        value, unit = quantity(tick, "FLOP/s").split()
        yield label(f"{float(value.replace(',', '')):g} {unit}", _LEFT - 8, y(tick), "soft", "end")
    caption = f"arithmetic intensity (FLOP/B), against the {timing} rate"
    yield label(caption, (_LEFT + _RIGHT) / 2, _BOTTOM + 36, "soft", "middle")


def _roofs(
    x: _Axis, y: _Axis, card: Figures, roofs: dict[float, list[str]], used: list[str]
) -> Iterator[Element]:
    bandwidth, leftmost = card.memory_gbps * 1e9, x.ticks[0]
    start = x(leftmost), y(leftmost * bandwidth)
    end = x(max(roofs) / bandwidth), y(max(roofs))
    yield element("line", x1=start[0], y1=start[1], x2=end[0], y2=end[1], kind="roof")
    slope = math.degrees(math.atan2(end[1] - start[1], end[0] - start[0]))
    along = f"translate({start[0]:.1f} {start[1]:.1f}) rotate({slope:.1f})"
    yield element("g", label(f"memory, {quantity(bandwidth, 'B/s')}", 14, -11), transform=along)

    label_height = -math.inf
    for peak, kinds in sorted(roofs.items(), reverse=True):
        in_use = any(kind in used for kind in kinds)
        style = "roof" if in_use else "roof unused"
        yield element("line", x1=x(peak / bandwidth), x2=_RIGHT, y1=y(peak), y2=y(peak), kind=style)
        # Above its line, or below it if the last label is in the way.
        crowded = y(peak) - label_height < 32
        label_height = max(y(peak) + 9, label_height + 13) if crowded else y(peak) - 9
        text = f"{', '.join(kinds)}: {quantity(peak, 'FLOP/s')}"
        yield label(text, _RIGHT - 6, label_height, "clear" if in_use else "clear soft", "end")


def _dot(rank: int, x: float, y: float, radius: float, hint: str) -> Element:
    disc = element("circle", cx=x, cy=y, r=radius, fill=colour(rank), stroke="#ffffff", stroke_opacity=0.7)
    return element("g", element("title", hint), disc, label(str(rank + 1), x, y - 0.5, "rank", "middle"))


def _legend(rows: list[Row]) -> Iterator[Element]:
    for rank, row in enumerate(rows):
        middle, plotted = _TOP + 10 + rank * _LEGEND_ROW, _point(row)
        yield _dot(rank, _LEGEND, middle, 9, _hint(row))
        name = shortened(row.name, _LONGEST_NAME)
        yield label(name, _LEGEND + 16, middle, "name" if plotted else "name absent", hint=_hint(row))
    if not all(map(_point, rows)):
        note = "Faint names have no flops or no bytes to plot."
        yield label(note, _LEGEND - 9, _TOP + 14 + len(rows) * _LEGEND_ROW, "soft")
