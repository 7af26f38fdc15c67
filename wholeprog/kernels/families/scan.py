"""Prefix sums."""

from __future__ import annotations

import math
from collections.abc import Callable

from wholeprog.dsl.buffers import Promise, View, temporary, updates
from wholeprog.dsl.schedule import Schedule
from wholeprog.encoding.targets import WARP_SIZE
from wholeprog.kernels.dtypes import NUMBERS, U32, U64, DType, wide, wrapping
from wholeprog.kernels.families.elementwise import FILL, fill
from wholeprog.kernels.families.transpose import TRANSPOSE, transpose
from wholeprog.kernels.operands import CatalogCall
from wholeprog.kernels.selection import ENOUGH_BLOCKS, CatalogOperation, Entry, KernelRequest, at_most
from wholeprog.kernels.variants import KernelTemplate, KernelVariant, blocks

_TILES = KernelTemplate("scan_tiles.cu", "scan_tiles")
_ROWS = KernelTemplate("scan_lines.cu", "scan_rows")
_COLUMNS = KernelTemplate("scan_lines.cu", "scan_columns")

_TILE = 4096
_SHORT = 1024


def _lookback_variants(dtype: DType) -> list[KernelVariant]:
    return [_TILES(wrapping(dtype)), *FILL.variants(U32)]


def _suits_threads(request: KernelRequest) -> bool:
    return request["length"] <= _SHORT or request["outer"] * request["inner"] >= WARP_SIZE * ENOUGH_BLOCKS


_LAST_AXIS = at_most("inner", 1)
PREFIX_SUM = CatalogOperation(
    "prefix_sum",
    "length [outer] [inner]",
    Entry(
        "warp",
        NUMBERS,
        "a warp for each row",
        lambda t: [_ROWS(wrapping(t))],
        limit=_LAST_AXIS,
        suits=lambda request: request["length"] <= _SHORT,
    ),
    Entry(
        "lookback", NUMBERS, "tiles of 4,096 in one pass, on CUB's block scan", _lookback_variants, _LAST_AXIS
    ),
    Entry(
        "thread", NUMBERS, "a thread for each line", lambda t: [_COLUMNS(wrapping(t))], suits=_suits_threads
    ),
    Entry(
        "transposed",
        NUMBERS,
        "lookback between two transposes, for a few long columns",
        lambda t: [*_lookback_variants(t), *TRANSPOSE.variants(t)],
    ),
)


def prefix_sum(
    x: View, out: View, *, exclusive: bool = False, axis: int | None = None, using: str | None = None
) -> Schedule:
    """out = numpy.cumsum(x, axis). An `exclusive` sum leaves out each element itself, and so starts at 0.

    With no axis it runs through all of `x`, and `out` has the same shape or is flat.
    """
    call = CatalogCall("prefix_sum", {"x": x}, {"out": out})
    call.flags(exclusive=exclusive)
    dtype = call.dtype()
    outer, length, inner = 1, x.size, 1
    if axis is not None:
        axis = call.axis(axis, len(x.shape))
        outer, length, inner = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    if axis is not None or out.shape != (x.size,):
        call.shaped("out", x.shape)
    entry = PREFIX_SUM.choose(dtype, (length, outer, inner), using)
    if not x.size:
        return call.nothing()

    lines, flag = outer * inner, int(bool(exclusive))
    if entry == "warp":
        return _ROWS(wrapping(dtype)).launch(x, out, lines, length, flag, grid=blocks(lines * WARP_SIZE))
    if entry == "thread":
        return _COLUMNS(wrapping(dtype)).launch(x, out, lines, length, inner, flag, grid=blocks(lines))
    if entry == "lookback":
        return _by_lookback(x, out, length, flag)
    rows, sums = (temporary(dtype, (outer, inner, length), hint) for hint in ("scan_rows", "scan_sums"))
    return (
        transpose(x.reshape(outer, length, inner), rows, axes=(0, 2, 1))
        + _by_lookback(rows, sums, length, flag)
        + transpose(sums, out.reshape(outer, length, inner), axes=(0, 2, 1))
    )


def with_lookback(
    dtype: DType, tiles: int, needed: bool, launch: Callable[[Promise | None], Schedule]
) -> Schedule:
    """A launch with the zeroed state that lookback.cuh describes. Tiles with no predecessor need none."""
    if not needed:
        return launch(None)
    state = temporary(U64, 1 + tiles * wide(dtype).itemsize // U32.itemsize, "lookback")
    return fill(state.view(U32)) + launch(updates(state))


def _by_lookback(x: View, out: View, length: int, exclusive: int) -> Schedule:
    kernel, tiles = _TILES(wrapping(x.dtype)), x.size // length * blocks(length, _TILE)
    return with_lookback(
        x.dtype,
        tiles,
        length > _TILE,
        lambda state: kernel.launch(x, out, state, length, exclusive, grid=tiles),
    )
