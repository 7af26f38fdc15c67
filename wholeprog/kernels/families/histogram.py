"""Histograms."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from wholeprog.dsl.buffers import View
from wholeprog.dsl.schedule import Schedule
from wholeprog.kernels.dtypes import F64, FLOATS, INDICES, INTEGERS, U8, U32, DType
from wholeprog.kernels.families.elementwise import FILL, fill
from wholeprog.kernels.families.indexing import BINS_BYTES, block_share
from wholeprog.kernels.operands import Call, record
from wholeprog.kernels.selection import Entry, Operation, at_most
from wholeprog.kernels.variants import THREADS, Template, Variant, blocks

_COUNT = Template("histogram.cu", "histogram")

_RANGE = np.dtype([(name, "f8") for name in ("low", "high", "step", "bins_a_unit", "margin")])
_VALUES = (*FLOATS, *INDICES, U8)
_ROUNDINGS = 4  # at most, between a value and its position among the bins


def _variants(dtype: DType, private: bool) -> list[Variant]:
    return [*_COUNT.each(dtype, True if dtype in FLOATS else (False, True), private), *FILL.variants(U32)]


HISTOGRAM = Operation(
    "histogram",
    "size bins",
    Entry(
        "shared_bins",
        _VALUES,
        "each block counts in shared memory first",
        lambda t: _variants(t, True),
        limit=at_most("bins", BINS_BYTES // U32.itemsize),
        suits=lambda request: request["size"] >= 16 * request["bins"],
    ),
    Entry("atomic", _VALUES, "one global atomic for each value", lambda t: _variants(t, False)),
)


def histogram(
    values: View, out: View, *, range: tuple[float, float] | None = None, using: str | None = None
) -> Schedule:
    """Count values into the bins of `out`, leaving out those that belong in none.

    With a `range` the bins are those of numpy.histogram. With none, each integer is its own bin.
    """
    call = Call("histogram", {"values": values}, {"out": out})
    call.dtype_among(INTEGERS, "out")
    bins = call.match(out="bins")["bins"]
    private = HISTOGRAM.choose(values.dtype, (values.size, bins), using) == "shared_bins"
    if range is None and values.dtype in FLOATS:
        call.refuse(f"{values.dtype} values need a range=(low, high)")
    edges = bytes(_RANGE.itemsize) if range is None else _equal_bins(call, values.dtype, range, max(bins, 1))
    cleared = fill(out.view(U32))
    if not values.size or not bins:
        return cleared + call.nothing()
    share = block_share(values.size, bins) if private else 4 * THREADS
    return cleared + _COUNT(values.dtype, range is not None, private).launch(
        values,
        out,
        values.size,
        bins,
        share,
        edges,
        grid=blocks(values.size, share),
        shared=out.nbytes * private,
    )


def _equal_bins(call: Call, dtype: DType, bounds: tuple[float, float], bins: int) -> bytes:
    edge_dtype = dtype if dtype in FLOATS else F64
    for bound in call.pair("range", bounds):
        call.number("range", bound, F64)
    low, high = map(float, bounds)
    with np.errstate(all="ignore"):
        edges = np.linspace(low, high, bins + 1).astype(edge_dtype)
    if not (np.isfinite(edges).all() and (edges[:-1] < edges[1:]).all()):
        call.refuse(f"range is {bounds!r}, which does not give {bins:,} finite, rising bins in {edge_dtype}")
    bins_a_unit, precision = bins / (high - low), ml_dtypes.finfo(edge_dtype)
    largest = max(abs(low), abs(high), float(precision.smallest_normal))
    margin = _ROUNDINGS * float(precision.eps) * (largest * bins_a_unit + bins)
    return record(_RANGE, low, high, (high - low) / bins, bins_a_unit, margin)
