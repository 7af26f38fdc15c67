"""Histograms."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from wholeprog.dsl.buffers import View, updates
from wholeprog.dsl.schedule import Schedule
from wholeprog.kernels.dtypes import F32, F64, FLOATS, INDICES, INTEGERS, U8, U32, DType, listing, wide
from wholeprog.kernels.families.elementwise import FILL, fill
from wholeprog.kernels.families.indexing import BINS_BYTES, block_share
from wholeprog.kernels.operands import CatalogCall, Number, listed, number_or_view, record
from wholeprog.kernels.selection import CatalogOperation, Entry, at_most
from wholeprog.kernels.variants import THREADS, KernelTemplate, KernelVariant, blocks
from wholeprog.plan.expressions import Expression, Scalar

_COUNT = KernelTemplate("histogram.cu", "histogram")

_RANGE = np.dtype([(name, "f8") for name in ("low", "high", "step", "bins_a_unit", "margin")])
_VALUES = (*FLOATS, *INDICES, U8)
_ROUNDINGS = 4  # at most, between a value and its position among the bins


def _limit_dtypes(dtype: DType) -> tuple[DType, ...]:
    """What a Scalar may hold as a limit of the range."""
    return tuple(dict.fromkeys([F64, F32, wide(dtype)]))


def _variants(dtype: DType, private: bool) -> list[KernelVariant]:
    constant = _COUNT.each(dtype, True if dtype in FLOATS else (False, True), private)
    return [*constant, *_COUNT.general.each(dtype, _limit_dtypes(dtype), private), *FILL.variants(U32)]


HISTOGRAM = CatalogOperation(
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
    values: View,
    out: View,
    *,
    range: tuple[Number | View, Number | View] | View | None = None,
    using: str | None = None,
) -> Schedule:
    """Count values into the bins of `out`, leaving out those that belong in none.

    With a `range` the bins are those of numpy.histogram. With none, each integer is its own bin. A limit may
    be a run-time number, or a view of one element of the values' dtype, and a view of two gives both. If such
    a range turns out to be reversed or not finite, nothing is counted.
    """
    limits = (
        []
        if range is None
        else list(range)
        if isinstance(range, View) and range.shape == (2,)
        else listed(range)
    )
    varies = len(limits) == 2 and any(isinstance(limit, View | Expression) for limit in limits)
    numbers, stored = zip(*map(number_or_view, limits if varies else (0, 0)), strict=True)
    reads = {"values": values, "low": stored[0], "high": stored[1]}
    call = CatalogCall("histogram", reads, {"out": out}, optional=["low", "high"])
    call.dtype_among(INTEGERS, "out")
    bins, dtype = call.match(out="bins")["bins"], call.dtype(*reads)
    private = HISTOGRAM.choose(dtype, (values.size, bins), using) == "shared_bins"
    choices: tuple[object, ...]
    if varies:
        for name in ("low", "high"):
            call.shaped(name, (), squeeze=True)
        choices, template = (dtype, _limit_dtype(call, dtype, numbers), private), _COUNT.general
        edges: tuple[Any, ...] = (*numbers, *stored, *_precision(dtype))
    elif range is None and dtype in FLOATS:
        call.refuse(f"{dtype} values need a range=(low, high)")
    else:
        choices, template = (dtype, range is not None, private), _COUNT
        edges = (bytes(_RANGE.itemsize) if range is None else _equal_bins(call, dtype, range, max(bins, 1)),)
    cleared = fill(out.view(U32))
    if not values.size or not bins:
        return cleared + call.nothing()
    share = block_share(values.size, bins) if private else 4 * THREADS
    return cleared + template(*choices).launch(
        values,
        updates(out),
        values.size,
        bins,
        share,
        *edges,
        grid=blocks(values.size, share),
        shared=out.nbytes * private,
    )


def _limit_dtype(call: CatalogCall, dtype: DType, numbers: tuple[Number, ...]) -> DType:
    found = next((each.dtype for each in numbers if isinstance(each, Scalar)), F64)
    if found not in _limit_dtypes(dtype):
        call.refuse(f"range has a Scalar of {found}; it must be one of {listing(_limit_dtypes(dtype))}")
    for number in numbers:
        call.number("range", number, found)
    return found


def _edge_dtype(dtype: DType) -> DType:
    return dtype if dtype in FLOATS else F64


def _precision(dtype: DType) -> tuple[float, float]:
    """How far rounding may move a value, relative to its size, and the least size for which that holds."""
    limits = ml_dtypes.finfo(_edge_dtype(dtype))  # type: ignore[no-untyped-call]
    return _ROUNDINGS * float(limits.eps), float(limits.smallest_normal)


def _equal_bins(call: CatalogCall, dtype: DType, bounds: object, bins: int) -> bytes:
    low, high = call.pair("range", bounds)
    for bound in (low, high):
        call.number("range", bound, F64)
    low, high, edge_dtype = float(low), float(high), _edge_dtype(dtype)
    with np.errstate(all="ignore"):
        edges = np.linspace(low, high, bins + 1).astype(edge_dtype)
    if not (np.isfinite(edges).all() and (edges[:-1] < edges[1:]).all()):
        call.refuse(f"range is {bounds!r}, which does not give {bins:,} finite, rising bins in {edge_dtype}")
    bins_a_unit, (rounding, least_normal) = bins / (high - low), _precision(dtype)
    margin = rounding * (max(abs(low), abs(high), least_normal) * bins_a_unit + bins)
    return record(_RANGE, low, high, (high - low) / bins, bins_a_unit, margin)
