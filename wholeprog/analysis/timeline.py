"""The timeline picture: a lane for each of the costliest groups. Its size does not grow with the profile."""

from __future__ import annotations

import math
from collections.abc import Iterator
from xml.etree.ElementTree import Element, tostring

import numpy as np

from wholeprog.analysis.markup import (
    CHARACTER_WIDTH,
    OTHERS,
    PALETTE,
    PICTURE_STYLE,
    colour,
    element,
    label,
    picture,
    style,
)
from wholeprog.analysis.text import counted, duration, shortened, time_unit
from wholeprog.analysis.timings import TimedRun
from wholeprog.analysis.trace import batch_bounds

MOST_DRAWN = 600  # launches; of more, a lane shows its share of each slice of the time

_WIDTH, _MARGIN, _TOTALS_WIDTH, _HEADING_HEIGHT = 1000, 20, 124, 62
_LANE, _BAR, _AXIS = 24, 16, 30
_LONGEST_NAME, _LONGEST_HINT, _LONGEST_TITLE = 40, 200, 90
_SLICES = 240
_MOST_BATCHES = 80
_MOST_TICKS = 8


def timeline_file(profile: TimedRun, title: str, by: str) -> str:
    """With a heading and a background of its own."""
    timeline = Timeline(profile, by)
    height = _HEADING_HEIGHT + timeline.height + _MARGIN / 2
    facts = (
        f"{counted(len(profile.launches), 'launch')} in {duration(profile.seconds)}, one at a time, "
        f"{'modelled by the' if profile.modelled else 'measured on'} {profile.device}. {timeline.caption}"
    )
    made = picture(
        _WIDTH,
        height,
        facts,
        style(PICTURE_STYLE),
        element("rect", x=0.5, y=0.5, width=_WIDTH - 1, height=height - 1, rx=8, kind="paper rule"),
        label(shortened(title or "Timeline", _LONGEST_TITLE), _MARGIN, 26, "heading"),
        label(facts, _MARGIN, 46, "soft"),
        element("g", timeline.parts(), transform=f"translate(0 {_HEADING_HEIGHT})"),
    )
    made.set("xmlns", "http://www.w3.org/2000/svg")
    return tostring(made, encoding="unicode") + "\n"


class Timeline:
    """Of a profile's first `count` launches, or of all."""

    def __init__(self, profile: TimedRun, by: str, count: int | None = None) -> None:
        self._profile, self._launches = profile, profile.launches[:count]
        self._lengths = profile._lengths[:count]
        self._total = max(int(self._launches["end"][-1]), 1)

        groups = profile._groups(by)
        ranks = np.flatnonzero(np.isin(groups.ranking, groups.keys[:count]))
        own = groups.ranking[ranks[: len(PALETTE)]]
        self._colours = [*map(colour, ranks[: len(PALETTE)].tolist()), OTHERS]
        lane_of = np.full(groups.keys.max() + 1, len(own))
        lane_of[own] = np.arange(len(own))
        self._lanes = lane_of[groups.keys[:count]]
        self._names = [groups.name_of(key) for key in own.tolist()]
        if others := len(ranks) - len(own):
            self._names.append(counted(others, "other"))

        firsts, lasts = batch_bounds(profile)
        within = firsts < len(self._launches)
        firsts, lasts = firsts[within], np.minimum(lasts[within], len(self._launches) - 1)
        drawn = 1 < len(firsts) <= _MOST_BATCHES
        self._batches = list(zip(firsts.tolist(), lasts.tolist(), strict=True)) if drawn else []

        longest = max(len(shortened(name, _LONGEST_NAME)) for name in (*self._names, "batches"))
        self._left = _MARGIN + round(longest * CHARACTER_WIDTH) + 14
        self._right = _WIDTH - _MARGIN - _TOTALS_WIDTH
        self._first_lane = _LANE * bool(self._batches)
        self.height = self._first_lane + _LANE * len(self._names) + _AXIS
        self.sliced = len(self._launches) > MOST_DRAWN

    @property
    def caption(self) -> str:
        slice_length = duration(self._total / _SLICES / 1e9)
        return f"A lane shows its time in each {slice_length}, scaled to its own peak." if self.sliced else ""

    def picture(self) -> Element:
        return picture(_WIDTH, self.height, "Timeline of the launches", self.parts())

    def parts(self) -> Iterator[Element]:
        tops = [self._first_lane + _LANE * lane for lane in range(len(self._names))]
        for top in tops[::2]:
            yield element(
                "rect", x=_MARGIN - 6, y=top, width=_WIDTH - 2 * _MARGIN + 12, height=_LANE, rx=4, kind="band"
            )
        yield from self._axis()
        yield from self._batch_boxes()
        for lane, top in enumerate(tops):
            name, middle = self._names[lane], top + _LANE / 2
            nanoseconds = int(self._lengths[self._lanes == lane].sum())
            yield label(
                shortened(name, _LONGEST_NAME), _MARGIN, middle, "name", hint=shortened(name, _LONGEST_HINT)
            )
            yield label(duration(nanoseconds / 1e9), self._right + 72, middle, anchor="end")
            yield label(f"{nanoseconds / self._total:.1%}", _WIDTH - _MARGIN, middle, "soft", "end")
            draw = self._shares if self.sliced else self._bars
            yield element("g", draw(lane, middle - _BAR / 2), fill=self._colours[lane])

    def _x(self, nanoseconds: float) -> float:
        return self._left + (self._right - self._left) * nanoseconds / self._total

    def _box(self, start: int, end: int, top: float, hint: str, **attributes: str) -> Element:
        """A wide one leaves a gap, to stand apart from the next; a thin one stays thick enough to see."""
        width = self._x(end) - self._x(start)
        width = width - 1 if width > 4 else max(width, 0.75)
        return element(
            "rect",
            element("title", hint),
            x=self._x(start),
            y=top,
            width=width,
            height=_BAR,
            rx=1.5,
            **attributes,
        )

    def _bars(self, lane: int, top: float) -> Iterator[Element]:
        labels = self._profile.image.description.labels
        for position in np.flatnonzero(self._lanes == lane).tolist():
            ordinal, _, start, end = self._launches[position].tolist()
            name = shortened(labels[self._profile._label_numbers[position]].source, _LONGEST_HINT)
            yield self._box(start, end, top, f"launch {ordinal}, {name}: {duration((end - start) / 1e9)}")

    def _shares(self, lane: int, top: float) -> Iterator[Element]:
        edges = np.linspace(0, self._total, _SLICES + 1)
        so_far = np.cumsum(self._lengths * (self._lanes == lane))
        shares = (
            np.diff(np.interp(edges, np.append(0, self._launches["end"]), np.append(0, so_far))) / edges[1]
        )
        heights = np.where(shares > 0, np.maximum(shares / (shares.max() or 1) * _BAR, 0.75), 0)
        steps = (
            f"V{top + _BAR - height:.2f}H{self._x(edge):.1f}"
            for height, edge in zip(heights, edges[1:], strict=True)
        )
        yield element("path", d=f"M{self._left} {top + _BAR}{''.join(steps)}V{top + _BAR}Z")

    def _batch_boxes(self) -> Iterator[Element]:
        groups, middle = self._profile._groups("batch"), _LANE / 2
        if self._batches:
            yield label("batches", _MARGIN, middle, "soft")
        for first, last in self._batches:
            name = groups.name_of(int(groups.keys[first]))
            start, end = int(self._launches["start"][first]), int(self._launches["end"][last])
            hint = f"{shortened(name, _LONGEST_HINT)}: {duration((end - start) / 1e9)}"
            yield self._box(start, end, middle - _BAR / 2, hint, kind="box")
            if (room := int((self._x(end) - self._x(start) - 8) / CHARACTER_WIDTH)) >= min(len(name), 8):
                yield label(shortened(name, max(room, 8)), self._x(start) + 4, middle, "name")

    def _axis(self) -> Iterator[Element]:
        power = 10 ** math.floor(math.log10(max(self._total / _MOST_TICKS, 1)))
        step = next(each * power for each in (1, 2, 5, 10) if each * power * _MOST_TICKS >= self._total)
        (scale, unit), bottom = time_unit(self._total / 1e9), self.height - _AXIS + 4
        for tick in range(0, self._total + 1, step):
            x = self._x(tick)
            yield element("line", x1=x, x2=x, y1=self._first_lane, y2=bottom, kind="rule")
            yield label(f"{tick / 1e9 / scale:g} {unit}" if tick else "0", x, bottom + 11, "soft", "middle")
