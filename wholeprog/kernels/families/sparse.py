"""Segment sums and sparse products.

An entry whose row or column is out of range is left out. An offset outside the stored entries counts as
their end, and a segment that ends before it starts is empty.
"""

from __future__ import annotations

from wholeprog.dsl.buffers import View, updates
from wholeprog.dsl.schedule import Schedule
from wholeprog.encoding.targets import WARP_SIZE
from wholeprog.kernels.dtypes import INDICES, NUMBERS, DType, widths, wrapping
from wholeprog.kernels.families.elementwise import FILL, fill
from wholeprog.kernels.families.indexing import INDEX_TYPES, accumulated, index_type, narrowing_variants
from wholeprog.kernels.operands import MAX_ELEMENTS, CatalogCall, width_for
from wholeprog.kernels.selection import CatalogOperation, Entry
from wholeprog.kernels.variants import KernelTemplate, blocks

_SEGMENTS = KernelTemplate("sparse.cu", "sum_segments")
_COO = KernelTemplate("sparse.cu", "spmv_coo")
_SLICES = KernelTemplate("sparse.cu", "spmv_slices")
_SPMM = KernelTemplate("sparse.cu", "spmm_csr")

_GROUPS = {"thread": 1, "warp": WARP_SIZE}
_WARP_DENSITY = 8  # entries a row, on average, from which a warp beats a thread
_AXES = "rows entries"


def _segment_operation(name: str, sparse: bool) -> CatalogOperation:
    return CatalogOperation(
        name,
        _AXES,
        Entry(
            "thread",
            NUMBERS,
            "a thread for each row",
            lambda t: _SEGMENTS.each(wrapping(t), INDEX_TYPES, sparse, _GROUPS["thread"]),
            suits=lambda request: request["entries"] < _WARP_DENSITY * request["rows"],
        ),
        Entry(
            "warp",
            NUMBERS,
            "a warp for each row",
            lambda t: _SEGMENTS.each(wrapping(t), INDEX_TYPES, sparse, _GROUPS["warp"]),
        ),
    )


_SEGMENT_SUM = _segment_operation("segment_sum", sparse=False)
_SPMV_CSR = _segment_operation("spmv_csr", sparse=True)
_SPMV_COO = CatalogOperation(
    "spmv_coo",
    _AXES,
    Entry(
        "atomic",
        NUMBERS,
        "one atomic for each run of a row in a warp",
        lambda t: [*FILL.variants(t), *_COO.each(wrapping(t), INDEX_TYPES), *narrowing_variants(t)],
    ),
)
_BY_SLICES = Entry(
    "thread", NUMBERS, "a thread for each row", lambda t: _SLICES.each(wrapping(t), INDEX_TYPES)
)
_SPMV_ELL = CatalogOperation("spmv_ell", _AXES, _BY_SLICES)
_SPMV_SELL = CatalogOperation("spmv_sell", _AXES, _BY_SLICES)
_SPMM_CSR = CatalogOperation(
    "spmm_csr",
    "rows entries n",
    Entry(
        "warp",
        NUMBERS,
        "a warp for each strip of a row",
        lambda t: _SPMM.each(wrapping(t), INDEX_TYPES, widths(t)),
    ),
)


def segment_sum(values: View, offsets: View, out: View, *, using: str | None = None) -> Schedule:
    """out[i] = values[offsets[i]:offsets[i + 1]].sum()."""
    call = CatalogCall("segment_sum", {"values": values, "offsets": offsets}, {"out": out})
    call.match(values="entries", out="segments")
    return _by_segments(_SEGMENT_SUM, call, using)


def spmv_csr(
    offsets: View, columns: View, values: View, x: View, out: View, *, using: str | None = None
) -> Schedule:
    """out = A @ x. The arrays are SciPy's `indptr`, `indices` and `data`."""
    call = CatalogCall(
        "spmv_csr", {"offsets": offsets, "columns": columns, "values": values, "x": x}, {"out": out}
    )
    call.match(columns="entries", values="entries", x="columns", out="rows")
    return _by_segments(_SPMV_CSR, call, using)


def spmv_coo(
    rows: View, columns: View, values: View, x: View, out: View, *, using: str | None = None
) -> Schedule:
    """out = A @ x. Entries may come in any order and may repeat; those sorted by row are fastest."""
    call = CatalogCall("spmv_coo", {"rows": rows, "columns": columns, "values": values, "x": x}, {"out": out})
    call.match(rows="entries", columns="entries", values="entries", x="columns", out="rows")
    types = _types(call, "rows", "columns")
    _SPMV_COO.choose(out.dtype, (out.size, values.size), using)
    if not out.size or not values.size:
        return fill(out) + call.nothing()

    def add_into(sums: View) -> Schedule:
        sizes = out.size, values.size, x.size
        return _COO(*types).launch(rows, columns, values, x, updates(sums), *sizes, grid=blocks(values.size))

    return fill(out) + accumulated(out, add_into)


def spmv_ell(columns: View, values: View, x: View, out: View, *, using: str | None = None) -> Schedule:
    """out = A @ x. `columns[j, i]` and `values[j, i]` are entry j of row i. Pad with the column -1."""
    call = CatalogCall("spmv_ell", {"columns": columns, "values": values, "x": x}, {"out": out})
    call.match(columns="width rows", values="width rows", x="columns", out="rows")
    return _by_slices(_SPMV_ELL, call, out.size, using)


def spmv_sell(
    offsets: View,
    columns: View,
    values: View,
    x: View,
    out: View,
    *,
    slice_height: int = WARP_SIZE,
    using: str | None = None,
) -> Schedule:
    """out = A @ x, in sliced ELL: slice s is an ELL matrix of `slice_height` rows, from `offsets[s]` on."""
    call = CatalogCall(
        "spmv_sell", {"offsets": offsets, "columns": columns, "values": values, "x": x}, {"out": out}
    )
    call.match(columns="entries", values="entries", x="columns", out="rows")
    height = call.integer("slice_height", slice_height, 1, MAX_ELEMENTS)
    call.shaped("offsets", (blocks(out.size, height) + 1,))
    return _by_slices(_SPMV_SELL, call, height, using)


def spmm_csr(
    offsets: View, columns: View, values: View, dense: View, out: View, *, using: str | None = None
) -> Schedule:
    """out = A @ dense."""
    call = CatalogCall(
        "spmm_csr", {"offsets": offsets, "columns": columns, "values": values, "dense": dense}, {"out": out}
    )
    entries, k, n, rows = call.match(columns="entries", values="entries", dense="k n", out="rows n").values()
    call.shaped("offsets", (rows + 1,))
    types = _types(call, "offsets", "columns")
    _SPMM_CSR.choose(out.dtype, (rows, entries, n), using)
    if not out.size:
        return call.nothing()
    width = width_for(out.dtype, [dense, out], n)
    grid = blocks(rows * blocks(n, WARP_SIZE * width) * WARP_SIZE)
    return _SPMM(*types, width).launch(*call.views.values(), rows, entries, k, n, grid=grid)


def _types(call: CatalogCall, *indices: str) -> tuple[DType, DType]:
    """The template arguments for the values, and for these arrays of indices."""
    present = [name for name in indices if name in call.views]
    call.dtype_among(INDICES, *present)
    call.dtype(*present)
    return wrapping(call.dtype("values", "x", "dense", "out")), index_type(call.views[present[0]])


def _arguments(call: CatalogCall) -> list[View | int | None]:
    views = call.views
    sizes = [views[name].size if name in views else 0 for name in ("out", "values", "x")]
    return [*map(views.get, ("offsets", "columns", "values", "x", "out")), *sizes]


def _by_segments(operation: CatalogOperation, call: CatalogCall, using: str | None) -> Schedule:
    out = call.views["out"]
    call.shaped("offsets", (out.size + 1,))
    types = _types(call, "offsets", "columns")
    group = _GROUPS[operation.choose(out.dtype, (out.size, call.views["values"].size), using)]
    if not out.size:
        return call.nothing()
    return _SEGMENTS(*types, "x" in call.views, group).launch(
        *_arguments(call), grid=blocks(out.size * group)
    )


def _by_slices(operation: CatalogOperation, call: CatalogCall, height: int, using: str | None) -> Schedule:
    out, types = call.views["out"], _types(call, "offsets", "columns")
    operation.choose(out.dtype, (out.size, call.views["values"].size), using)
    if not out.size:
        return call.nothing()
    return _SLICES(*types).launch(*_arguments(call), height, grid=blocks(out.size))
