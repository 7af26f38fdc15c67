"""Softmax and normalisation along the last axis.

With `in_place=True` an output may be exactly an input. With `rows=`, which may vary at run time, only so many
rows are computed, counting through all the leading axes, and the rest are left alone.
"""

from __future__ import annotations

from wholeprog.dsl.buffers import View, updates
from wholeprog.dsl.schedule import Schedule
from wholeprog.encoding.targets import KIB, WARP_SIZE
from wholeprog.kernels.dtypes import FLOATS, wide, widths
from wholeprog.kernels.operands import CatalogCall, Number, width_for
from wholeprog.kernels.selection import (
    ENOUGH_BLOCKS,
    OPERATIONS,
    CatalogOperation,
    Entry,
    KernelRequest,
    at_most,
)
from wholeprog.kernels.variants import THREADS, KernelTemplate, blocks
from wholeprog.plan.expressions import maximum

_SOFTMAX = KernelTemplate("rows.cu", "softmax")
_NORMALIZE = KernelTemplate("rows.cu", "normalize")

# For each operation, its template and that template's switch.
_KERNELS = {
    "softmax": (_SOFTMAX, False),
    "log_softmax": (_SOFTMAX, True),
    "layer_norm": (_NORMALIZE, True),
    "rms_norm": (_NORMALIZE, False),
    "residual_rms_norm": (_NORMALIZE, False),
}
# For each entry, the threads that take a row and whether they keep it in shared memory.
_GROUPS = {"warp": (WARP_SIZE, True), "block": (THREADS, True), "streaming": (512, False)}
_WARPS = THREADS // WARP_SIZE
_WARP_ROW_BYTES = 4 * KIB
_BLOCK_ROW_BYTES = 96 * KIB
_MOST_ROWS_A_WARP = 4
_BLOCKS_BEFORE_PASSES = 96  # beyond about one for each SM, a warp takes several rows


def _suits_warps(request: KernelRequest) -> bool:
    return request["columns"] <= THREADS or request["rows"] >= ENOUGH_BLOCKS


def _register(name: str) -> None:
    template, switch = _KERNELS[name]

    def entry(entry_name: str, summary: str, row_bytes: int | None = None) -> Entry:
        return Entry(
            entry_name,
            FLOATS,
            summary,
            lambda t: template.each(t, switch, *_GROUPS[entry_name], widths(t)),
            limit=at_most("columns", lambda t: row_bytes // t.itemsize) if row_bytes else lambda _: None,
            suits=_suits_warps if entry_name == "warp" else lambda _: True,
        )

    CatalogOperation(
        name,
        "rows columns",
        entry("warp", "a warp for each row, which it reads once", _WARP_ROW_BYTES),
        entry("block", "a block for each row, which it reads once", _BLOCK_ROW_BYTES),
        entry("streaming", "a block for each row, which it reads again for each pass"),
    )


for _name in _KERNELS:
    _register(_name)


def softmax(
    x: View, out: View, *, rows: Number | None = None, in_place: bool = False, using: str | None = None
) -> Schedule:
    """out = exp(x) / sum(exp(x)), without overflow."""
    return _softmax(CatalogCall("softmax", {"x": x}, {"out": out}, in_place=in_place), rows, using)


def log_softmax(
    x: View, out: View, *, rows: Number | None = None, in_place: bool = False, using: str | None = None
) -> Schedule:
    """out = x - log(sum(exp(x))), without overflow."""
    return _softmax(CatalogCall("log_softmax", {"x": x}, {"out": out}, in_place=in_place), rows, using)


def layer_norm(
    x: View,
    out: View,
    *,
    weight: View | None = None,
    bias: View | None = None,
    epsilon: Number = 1e-5,
    rows: Number | None = None,
    in_place: bool = False,
    using: str | None = None,
) -> Schedule:
    """out = (x - mean) / sqrt(variance + epsilon) * weight + bias."""
    reads = {"x": x, "weight": weight, "bias": bias}
    call = CatalogCall("layer_norm", reads, {"out": out}, optional=["weight", "bias"], in_place=in_place)
    return _normalize(call, epsilon, rows, using)


def rms_norm(
    x: View,
    out: View,
    *,
    weight: View | None = None,
    epsilon: Number = 1e-5,
    rows: Number | None = None,
    in_place: bool = False,
    using: str | None = None,
) -> Schedule:
    """out = x / sqrt(mean(x * x) + epsilon) * weight."""
    call = CatalogCall(
        "rms_norm", {"x": x, "weight": weight}, {"out": out}, optional=["weight"], in_place=in_place
    )
    return _normalize(call, epsilon, rows, using)


def residual_rms_norm(
    x: View,
    residual: View,
    out: View,
    total: View,
    *,
    weight: View | None = None,
    epsilon: Number = 1e-5,
    rows: Number | None = None,
    in_place: bool = False,
    using: str | None = None,
) -> Schedule:
    """total = x + residual, and out = rms_norm(total)."""
    reads = {"x": x, "residual": residual, "weight": weight}
    call = CatalogCall(
        "residual_rms_norm", reads, {"out": out, "total": total}, optional=["weight"], in_place=in_place
    )
    CatalogCall(
        call.operation, {"weight": weight}, {"total": total}, optional=["weight"]
    )  # written before it is read
    return _normalize(call, epsilon, rows, using)


def _planned(call: CatalogCall, using: str | None) -> tuple[int, int, int, bool]:
    """The rows and columns, the threads that take a row, and whether they cache it."""
    matrices = dict.fromkeys(("x", "residual", "out", "total"), "*rows columns")
    rows, columns = call.match(**matrices, weight="columns", bias="columns").values()
    return rows, columns, *_GROUPS[OPERATIONS[call.operation].choose(call.dtype(), (rows, columns), using)]


def _softmax(call: CatalogCall, wanted: Number | None, using: str | None) -> Schedule:
    rows, columns, group, cached = _planned(call, using)
    x, out = call.views.values()
    used = call.count("rows", wanted, rows)
    if not x.size:
        return call.nothing()
    kernel = _SOFTMAX(
        x.dtype, _KERNELS[call.operation][1], group, cached, width_for(x.dtype, [x, out], columns)
    )
    threads = max(group, THREADS)
    shared = threads // group * columns * x.dtype.itemsize * cached
    return kernel.launch(
        x, out, used, columns, grid=maximum(blocks(used, threads // group), 1), block=threads, shared=shared
    )


def _normalize(call: CatalogCall, epsilon: Number, wanted: Number | None, using: str | None) -> Schedule:
    rows, columns, group, cached = _planned(call, using)
    dtype = call.dtype()
    call.number("epsilon", epsilon, wide(dtype), negative=False)
    used = call.count("rows", wanted, rows)
    if not rows * columns:
        return call.nothing()
    block_rows, shared_rows = 1, int(cached)
    if group == WARP_SIZE:  # the weight and bias are staged too, once for all of a block's rows
        block_rows = _WARPS * min(_MOST_ROWS_A_WARP, blocks(rows, _WARPS * _BLOCKS_BEFORE_PASSES))
        shared_rows = _WARPS + 2
    width = width_for(dtype, call.views.values(), columns)
    views = map(call.views.get, ("x", "residual", "weight", "bias", "out"))
    total = updates(call.views["total"]) if "total" in call.views else None  # a long row is read back from it
    return _NORMALIZE(dtype, _KERNELS[call.operation][1], group, cached, width).launch(
        *views,
        total,
        used,
        columns,
        block_rows,
        epsilon,
        grid=maximum(blocks(used, block_rows), 1),
        block=max(group, THREADS),
        shared=shared_rows * columns * dtype.itemsize,
    )
