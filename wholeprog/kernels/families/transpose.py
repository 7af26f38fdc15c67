"""Copies, and copies that reorder axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wholeprog.dsl.buffers import View
from wholeprog.dsl.schedule import Schedule
from wholeprog.kernels.dtypes import ANYTHING, WORDS, words
from wholeprog.kernels.operands import CatalogCall, listed, raw, record, word_bytes
from wholeprog.kernels.selection import CatalogOperation, Entry, KernelRequest
from wholeprog.kernels.strided import strides_of
from wholeprog.kernels.variants import KernelTemplate, blocks

_COPY_STRIDED = KernelTemplate("transpose.cu", "copy_strided")
_TRANSPOSE_TILES = KernelTemplate("transpose.cu", "transpose_tiles")

_TILE = 32
_MAX_AXES = 8
_AXES = np.dtype([("count", "i4"), *((name, "u4", _MAX_AXES) for name in ("extents", "source", "target"))])


def _needs_turning(request: KernelRequest) -> str | None:
    return "the innermost axis stays innermost" if request["rows"] == 1 else None


_DIRECT = Entry("direct", ANYTHING, "a thread moves up to 16 bytes", lambda t: _COPY_STRIDED.each(words(t)))
_COPY = CatalogOperation("copy", "size", _DIRECT)
TRANSPOSE = CatalogOperation(
    "transpose",
    "rows columns [batch]",
    Entry(
        "tiled",
        ANYTHING,
        "32 x 32 tiles turn in shared memory",
        lambda t: _TRANSPOSE_TILES.each(WORDS[t.itemsize]),
        limit=_needs_turning,
        suits=lambda request: request["rows"] * request["columns"] >= 2 * _TILE,
    ),
    _DIRECT,
)


class _Axis(NamedTuple):
    extent: int
    source_stride: int
    target_stride: int


def copy(x: View, out: View, *, using: str | None = None) -> Schedule:
    """out = x."""
    call = CatalogCall("copy", {"x": x}, {"out": out})
    call.match(x="*shape", out="*shape")
    _COPY.choose(call.dtype(), (x.size,), using)
    return _directly(x, out, [_Axis(x.size, 1, 1)]) if x.size else call.nothing()


def transpose(x: View, out: View, *, axes: Sequence[int] | None = None, using: str | None = None) -> Schedule:
    """out = numpy.transpose(x, axes). By default the axes are reversed."""
    call = CatalogCall("transpose", {"x": x}, {"out": out})
    call.dtype()
    rank = len(x.shape)
    order = [call.axis(axis, rank) for axis in listed(range(rank)[::-1] if axes is None else axes)]
    if sorted(order) != list(range(rank)):
        call.refuse(f"axes is {axes!r}; it must name each axis of x {x.shape} once")
    call.shaped("out", tuple(x.shape[axis] for axis in order))
    return copy_with_strides(call, x, out, [strides_of(x.shape)[axis] for axis in order], using)


def copy_with_strides(
    call: CatalogCall, x: View, out: View, strides: Sequence[int], using: str | None = None
) -> Schedule:
    """Fill `out` from `x`, where a step along each of its axes is so many elements."""
    axes = _merged(out.shape, strides)
    if len(axes) > _MAX_AXES:
        call.refuse(f"it moves {len(axes)} groups of axes apart, and the limit is {_MAX_AXES}")
    # A tile spans the axes that are contiguous in the target (rows) and in the source (columns).
    columns = next((axis for axis in axes if axis.source_stride == 1), axes[0])
    rows = _Axis(1, 0, 0) if columns is axes[0] else axes[0]
    others = [axis for axis in axes if axis is not rows and axis is not columns]
    batch = math.prod(axis.extent for axis in others)
    entry = TRANSPOSE.choose(x.dtype, (rows.extent, columns.extent, batch), using)
    if not out.size:
        return call.nothing()
    if entry == "direct":
        return _directly(x, out, axes)
    sizes = rows.extent, columns.extent, rows.source_stride, columns.target_stride
    grid = blocks(rows.extent, _TILE) * blocks(columns.extent, _TILE) * batch
    return _TRANSPOSE_TILES(WORDS[x.dtype.itemsize]).launch(
        raw(x), raw(out), *sizes, _argument(others), grid=grid
    )


def _merged(shape: Sequence[int], strides: Sequence[int]) -> list[_Axis]:
    """The fewest axes that describe the copy, from the innermost out."""
    axes: list[_Axis] = []
    for axis in reversed(list(map(_Axis, shape, strides, strides_of(shape)))):
        if axes and axis.source_stride == axes[-1].source_stride * axes[-1].extent:
            axes[-1] = axes[-1]._replace(extent=axes[-1].extent * axis.extent)
        elif axis.extent != 1:
            axes.append(axis)
    return axes or [_Axis(1, 1, 1)]


def _directly(x: View, out: View, axes: list[_Axis]) -> Schedule:
    inner, *outer = axes
    itemsize = word = x.dtype.itemsize
    if inner.source_stride == 1:
        word = word_bytes(
            [x, out], inner.extent * itemsize, *(axis.source_stride * itemsize for axis in outer)
        )
    ratio = word // itemsize
    axes = [inner._replace(extent=inner.extent // ratio)]
    axes += [_Axis(extent, source // ratio, target // ratio) for extent, source, target in outer]
    size = out.size // ratio
    return _COPY_STRIDED(WORDS[word]).launch(raw(x), raw(out), size, _argument(axes), grid=blocks(size))


def _argument(axes: list[_Axis]) -> bytes:
    padded = axes + [_Axis(1, 0, 0)] * (_MAX_AXES - len(axes))
    return record(_AXES, len(axes), *zip(*padded, strict=True))
