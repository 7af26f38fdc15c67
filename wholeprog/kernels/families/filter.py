"""Stable filters. They write the survivors from the start of `out`, and leave the rest of it alone."""

from __future__ import annotations

from wholeprog.dsl.buffers import View
from wholeprog.dsl.schedule import Schedule
from wholeprog.kernels.dtypes import I32, INTEGERS, NUMBERS, U32
from wholeprog.kernels.families.elementwise import FILL
from wholeprog.kernels.families.scan import with_lookback
from wholeprog.kernels.operands import CatalogCall, Number
from wholeprog.kernels.selection import CatalogOperation, Entry
from wholeprog.kernels.variants import KernelTemplate, blocks

_FILTER = KernelTemplate("filter.cu", "filter")
_TILE = 4096

_LOOKBACK = Entry(
    "lookback", NUMBERS, "tiles of 4,096 in one pass", lambda t: [_FILTER(t), *FILL.variants(U32)]
)
_NONZERO = CatalogOperation("filter_nonzero", "size", _LOOKBACK)
_GREATER = CatalogOperation("filter_greater", "size", _LOOKBACK)


def filter_nonzero(
    x: View, out: View, count: View, *, indices: View | None = None, using: str | None = None
) -> Schedule:
    """out = x[x != 0]. `count` gets how many there are, and `indices` their flat positions."""
    return _filter(_NONZERO, x, 0, out, count, indices, using)


def filter_greater(
    x: View,
    threshold: Number,
    out: View,
    count: View,
    *,
    indices: View | None = None,
    using: str | None = None,
) -> Schedule:
    """out = x[x > threshold]. `count` gets how many there are, and `indices` their flat positions."""
    return _filter(_GREATER, x, threshold, out, count, indices, using)


def _filter(
    operation: CatalogOperation,
    x: View,
    threshold: Number,
    out: View,
    count: View,
    indices: View | None,
    using: str | None,
) -> Schedule:
    call = CatalogCall(
        operation.name, {"x": x}, {"out": out, "count": count, "indices": indices}, optional=["indices"]
    )
    call.dtype_among(INTEGERS, "count", "indices")
    call.shaped("count", (), squeeze=True)
    for name in ("out", "indices"):
        call.shaped(name, (x.size,))
    operation.choose(call.dtype("x", "out"), (x.size,), using)
    call.number("threshold", threshold, x.dtype)
    tiles = max(1, blocks(x.size, _TILE))
    kernel, numbers = _FILTER(x.dtype), (x.size, int(operation is _GREATER), threshold)
    return with_lookback(
        I32,
        tiles,
        tiles > 1,
        lambda state: kernel.launch(x, out, indices, count, state, *numbers, grid=tiles),
    )
