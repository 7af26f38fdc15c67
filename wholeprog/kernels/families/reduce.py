"""Sums, extremes and dot products. None uses atomics, so results repeat exactly."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from wholeprog.dsl.buffers import View, temporary
from wholeprog.dsl.schedule import Schedule
from wholeprog.encoding.targets import WARP_SIZE, round_up
from wholeprog.kernels.dtypes import NUMBERS, DType, wide, widths, wrapping
from wholeprog.kernels.families.transpose import TRANSPOSE, transpose
from wholeprog.kernels.operands import CatalogCall, listed, width_for
from wholeprog.kernels.selection import (
    ENOUGH_BLOCKS,
    OPERATIONS,
    CatalogOperation,
    Entry,
    KernelRequest,
    at_most,
)
from wholeprog.kernels.variants import THREADS, KernelTemplate, KernelVariant, blocks

_ROWS = KernelTemplate("reduce.cu", "reduce_rows")
_COLUMNS = KernelTemplate("reduce.cu", "reduce_columns")
_PARTIALS = KernelTemplate("reduce.cu", "reduce_partials")

_FUNCTORS = {"sum": "Sum", "amax": "Max", "amin": "Min", "dot": "Dot"}
_GROUPS = {"warp": WARP_SIZE, "block": THREADS, "split": THREADS}
_LEAST_ROW_PIECE = 8192  # elements: a whole number of packs for each thread, and enough to hide its latency
_LEAST_ROWS_A_THREAD = 16
_WARP_LENGTH = 1024


def _computed(name: str, dtype: DType) -> DType:
    return dtype if name in ("amax", "amin") else wrapping(dtype)


def _pieces(length: int, least: int, blocks_a_piece: int) -> tuple[int, int]:
    """How many pieces an axis is cut into, so that there are enough blocks, and their length."""
    piece_length = round_up(blocks(max(length, 1), blocks(2 * ENOUGH_BLOCKS, max(blocks_a_piece, 1))), least)
    return blocks(max(length, 1), piece_length), piece_length


def _worth_splitting(request: KernelRequest) -> bool:
    return request["outer"] < ENOUGH_BLOCKS and request["length"] > 2 * _LEAST_ROW_PIECE


def _register(name: str) -> None:
    def entry(entry_name: str, summary: str, **rules: Any) -> Entry:
        def variants(dtype: DType) -> list[KernelVariant]:
            common = _computed(name, dtype), _FUNCTORS[name]
            group = _GROUPS.get(entry_name)
            first = (
                _ROWS.each(*common, group, widths(dtype)) if group else _COLUMNS.each(*common, widths(dtype))
            )
            return [*first, _PARTIALS(*common), *TRANSPOSE.variants(dtype)]

        return Entry(entry_name, NUMBERS, summary, variants, **rules)

    last_axis = at_most("inner", 1) if name != "dot" else lambda _: None
    rows = [
        entry("warp", "a warp for each row", limit=last_axis, suits=lambda r: r["length"] <= _WARP_LENGTH),
        entry(
            "split",
            "several blocks for each row, then a second launch",
            limit=last_axis,
            suits=_worth_splitting,
        ),
        entry("block", "a block for each row", limit=last_axis),
    ]
    if name == "dot":
        CatalogOperation(name, "length [outer]", *rows)
    else:
        CatalogOperation(
            name, "length [outer] [inner]", *rows, entry("columns", "lanes side by side, for an inner axis")
        )


for _name in _FUNCTORS:
    _register(_name)


def sum(x: View, out: View, *, axis: int | Sequence[int] | None = None, using: str | None = None) -> Schedule:
    """out = numpy.sum(x, axis). Axes of one element may be kept or dropped in `out`."""
    return _over_axes("sum", x, out, axis, using)


def amax(
    x: View, out: View, *, axis: int | Sequence[int] | None = None, using: str | None = None
) -> Schedule:
    """out = numpy.amax(x, axis)."""
    return _over_axes("amax", x, out, axis, using)


def amin(
    x: View, out: View, *, axis: int | Sequence[int] | None = None, using: str | None = None
) -> Schedule:
    """out = numpy.amin(x, axis)."""
    return _over_axes("amin", x, out, axis, using)


def dot(a: View, b: View, out: View, *, using: str | None = None) -> Schedule:
    """The dot product of two vectors, or of each pair of rows."""
    call = CatalogCall("dot", {"a": a, "b": b}, {"out": out})
    rows, length = call.match(a="*rows length", b="*rows length").values()
    call.shaped("out", a.shape[:-1], squeeze=True)
    entry = OPERATIONS["dot"].choose(call.dtype(), (length, rows), using)
    return _reduce("dot", entry, a, b, out, length, 1) if out.size else call.nothing()


def _over_axes(
    name: str, x: View, out: View, axis: int | Sequence[int] | None, using: str | None
) -> Schedule:
    call = CatalogCall(name, {"x": x}, {"out": out})
    everything = range(len(x.shape))
    reduced = sorted(call.axis(each, len(x.shape)) for each in listed(everything if axis is None else axis))
    if len(set(reduced)) < len(reduced):
        call.refuse(f"axis is {axis!r}, which names an axis twice")
    kept = [each for each in everything if each not in reduced]
    call.shaped("out", tuple(x.shape[each] for each in kept), squeeze=True)

    length = math.prod(x.shape[each] for each in reduced)
    spanned = [each for each in reduced if x.shape[each] != 1] or [len(x.shape)]
    adjacent = all(x.shape[each] == 1 for each in kept if spanned[0] < each < spanned[-1])
    inner = math.prod(x.shape[spanned[-1] + 1 :]) if adjacent else 1
    entry = OPERATIONS[name].choose(call.dtype(), (length, out.size // max(inner, 1), inner), using)
    if not length and name != "sum":
        call.refuse(f"x has shape {x.shape}, and an empty axis has no extreme")
    if not out.size:
        return call.nothing()
    if adjacent:
        return _reduce(name, entry, x, None, out, length, inner)
    gathered = temporary(x.dtype, tuple(x.shape[each] for each in kept + reduced), f"{name}_axes")
    return transpose(x, gathered, axes=kept + reduced) + _reduce(name, entry, gathered, None, out, length, 1)


def _reduce(name: str, entry: str, x: View, y: View | None, out: View, length: int, inner: int) -> Schedule:
    common, results = (_computed(name, x.dtype), _FUNCTORS[name]), out.size

    def in_pieces(pieces: int, first: Callable[[View | None], Schedule]) -> Schedule:
        if pieces == 1:
            return first(None)
        partials = temporary(wide(x.dtype), (results, pieces), f"{name}_partials")
        return first(partials) + _PARTIALS(*common).launch(
            partials, out, results, pieces, grid=blocks(results * WARP_SIZE)
        )

    if entry == "columns":
        width = width_for(x.dtype, [x, out], inner)
        across = _threads_across(length, inner // width)
        kernel, strips, down = _COLUMNS(*common, width), blocks(results, across * width), THREADS // across
        pieces, piece_length = _pieces(length, _LEAST_ROWS_A_THREAD * down, strips)
        numbers = results, length, inner, pieces, piece_length
        return in_pieces(
            pieces,
            lambda partials: kernel.launch(
                x, out, partials, *numbers, grid=strips * pieces, block=(across, down)
            ),
        )

    group = _GROUPS[entry]
    kernel = _ROWS(*common, group, width_for(x.dtype, [x, y], length if results > 1 else 0))
    pieces, piece_length = _pieces(length, _LEAST_ROW_PIECE, results) if entry == "split" else (1, length)
    sizes, grid = (results, length, pieces, piece_length), blocks(results * pieces * group)
    return in_pieces(pieces, lambda partials: kernel.launch(x, y, out, partials, *sizes, grid=grid))


def _threads_across(length: int, packs: int) -> int:
    """A power of two: a warp, or fewer where rows are narrow, or more where there are few rows to share."""
    by_rows = THREADS >> max(length // 2 - 1, 0).bit_length()
    return max(by_rows, min(WARP_SIZE, 1 << (packs - 1).bit_length()))
