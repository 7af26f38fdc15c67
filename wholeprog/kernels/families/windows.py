"""The windows that convolution and pooling slide over the spatial axes of (batch, channels, ...) operands."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from wholeprog.kernels.operands import CatalogCall, listed

# One value for all spatial axes, or one for each.
PerAxis: TypeAlias = "int | Sequence[int]"
Padding: TypeAlias = "int | Sequence[int | tuple[int, int]]"

MOST_AXES = 3
_MOST_REACH = 1 << 29  # Kernels add two coordinates, and mark a point outside with a larger one.


@dataclass(frozen=True)
class Sliding:
    """A window along one axis: `taps` elements `dilation` apart, moved by `stride` over the padded axis."""

    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def room(self, extent: int) -> int:
        """How far the window can move. Below zero it does not fit."""
        return extent + self.before + self.after - self.span

    def positions(self, extent: int, *, ceil_mode: bool = False) -> int:
        """With `ceil_mode` the last window may overhang, if it starts before the padding at the end."""
        count = (self.room(extent) + (self.stride - 1) * ceil_mode) // self.stride + 1
        return count - (ceil_mode and (count - 1) * self.stride >= extent + self.before)


def spatial_axes(call: CatalogCall, *names: str) -> int:
    """How many axes these operands have after their first two."""
    rank = len(call.shapes[names[0]])
    for name in names:
        if not 1 <= len(call.shapes[name]) - 2 <= MOST_AXES or len(call.shapes[name]) != rank:
            alike = f", as {names[0]} {call.shapes[names[0]]} has" if name != names[0] else ""
            call.refuse(f"{name} has shape {call.shapes[name]}; it must have 3, 4 or 5 axes{alike}")
    return rank - 2


def per_axis(call: CatalogCall, name: str, value: object, count: int) -> list[object]:
    items = listed(value)
    if len(items) not in (1, count):
        call.refuse(
            f"{name} is {value!r:.60}; it must be one value, or one for each of the {count} spatial axes"
        )
    return items if len(items) == count else items * count


def slidings(
    call: CatalogCall,
    extents: Sequence[int],
    window: PerAxis,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
) -> list[Sliding]:
    """The window along each of these axes."""

    def positive(name: str, value: object) -> list[int]:
        return [
            call.integer(name, each, 1, _MOST_REACH) for each in per_axis(call, name, value, len(extents))
        ]

    def sides(value: object) -> list[int]:
        both = call.pair("padding", value) if isinstance(value, list | tuple) else (value, value)
        return [call.integer("padding", each, 0, _MOST_REACH) for each in both]

    options = positive("window", window), positive("stride", stride), positive("dilation", dilation)
    paddings = map(sides, per_axis(call, "padding", padding, len(extents)))
    found = [Sliding(*numbers, *both) for *numbers, both in zip(*options, paddings, strict=True)]
    for sliding, extent in zip(found, extents, strict=True):
        if (reach := max(extent + sliding.before + sliding.after, sliding.span)) > _MOST_REACH:
            call.refuse(
                f"a padded axis or a window spans {reach:,} elements, and the limit is {_MOST_REACH:,}"
            )
    return found
