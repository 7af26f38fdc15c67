"""Rows moved by index. An index outside the rows, a negative one included, reads zeros and writes nothing."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from wholeprog.dsl.buffers import View, temporary, updates
from wholeprog.dsl.schedule import Schedule
from wholeprog.encoding.targets import KIB, round_up
from wholeprog.kernels.dtypes import (
    ANYTHING,
    F32,
    HALVES,
    I32,
    INDICES,
    NUMBERS,
    U32,
    U64,
    WORDS,
    DType,
    wide,
    words,
    wrapping,
)
from wholeprog.kernels.families.elementwise import FILL, fill
from wholeprog.kernels.operands import CatalogCall, raw, word_bytes
from wholeprog.kernels.selection import ENOUGH_BLOCKS, CatalogOperation, Entry, KernelRequest
from wholeprog.kernels.variants import THREADS, KernelTemplate, KernelVariant, blocks

_GATHER = KernelTemplate("indexing.cu", "gather")
_CLAIM_ROWS = KernelTemplate("indexing.cu", "claim_rows")
_SCATTER = KernelTemplate("indexing.cu", "scatter")
_SCATTER_ADD = KernelTemplate("indexing.cu", "scatter_add")
_SCATTER_ADD_BINS = KernelTemplate("indexing.cu", "scatter_add_bins")
_ADD_NARROWING = KernelTemplate("indexing.cu", "add_narrowing")

INDEX_TYPES = (U32, U64)  # a negative index is a large unsigned one, and so out of range
BINS_BYTES = 32 * KIB
_VALUES_A_BIN = 16  # what a block must add for its private bins to pay


def _along_any_axis(template: KernelTemplate, *choices: object) -> list[KernelVariant]:
    return [*template.each(*choices, INDEX_TYPES), *template.each(*choices, INDEX_TYPES, I32)]


def narrowing_variants(dtype: DType) -> list[KernelVariant]:
    """What `accumulated` may launch."""
    return [*FILL.variants(F32), _ADD_NARROWING(dtype)] if dtype in HALVES else []


def _adding_variants(template: KernelTemplate, dtype: DType) -> list[KernelVariant]:
    return [*_along_any_axis(template, wrapping(dtype)), *narrowing_variants(dtype)]


def _too_many_bins(request: KernelRequest) -> str | None:
    size = request["rows"] * request["width"] * wide(request.dtype).itemsize
    return f"the output needs {size:,} bytes and its limit is {BINS_BYTES:,}" if size > BINS_BYTES else None


_AXES = "count rows [width]"
_GATHER_ROWS = CatalogOperation(
    "gather",
    _AXES,
    Entry("packed", ANYTHING, "up to 16 bytes a thread", lambda t: _along_any_axis(_GATHER, words(t))),
)
_SCATTER_ROWS = CatalogOperation(
    "scatter",
    _AXES,
    Entry(
        "packed",
        ANYTHING,
        "up to 16 bytes a thread, after a pass that finds each row's last writer",
        lambda t: [
            *_along_any_axis(_SCATTER, words(t)),
            *_CLAIM_ROWS.each(INDEX_TYPES),
            *FILL.variants(I32),
        ],
    ),
)
_SCATTER_ADD_ROWS = CatalogOperation(
    "scatter_add",
    _AXES,
    Entry(
        "shared_bins",
        NUMBERS,
        "each block adds into its own copy of the output first",
        lambda t: _adding_variants(_SCATTER_ADD_BINS, t),
        limit=_too_many_bins,
        suits=lambda request: request["count"] >= max(4 * _VALUES_A_BIN * request["rows"], 4 * THREADS),
    ),
    Entry(
        "atomic", NUMBERS, "one global atomic for each element", lambda t: _adding_variants(_SCATTER_ADD, t)
    ),
)


@dataclass(frozen=True)
class _Lookup:
    """The entry of a call, and the rows and width of each table that it indexes.

    Attributes:
        count: the kernels' last argument, which they have only where there are several tables.
    """

    entry: str
    rows: int
    width: int
    count: tuple[int, ...]

    def kernel(self, template: KernelTemplate, element: object, indices: View) -> KernelVariant:
        return template(element, index_type(indices), *[I32] * len(self.count))


def gather(table: View, indices: View, out: View, *, axis: int = 0, using: str | None = None) -> Schedule:
    """out = numpy.take(table, indices, axis)."""
    call = CatalogCall("gather", {"table": table, "indices": indices}, {"out": out})
    lookup = _planned(_GATHER_ROWS, call, "table", "out", axis, using)
    if not out.size:
        return call.nothing()
    row_bytes = lookup.width * out.dtype.itemsize
    word = word_bytes([table, out], row_bytes)
    size = out.nbytes // word
    return lookup.kernel(_GATHER, WORDS[word], indices).launch(
        raw(table), indices, raw(out), size, lookup.rows, row_bytes // word, *lookup.count, grid=blocks(size)
    )


def scatter(
    values: View, indices: View, out: View, *, axis: int = 0, unique: bool = False, using: str | None = None
) -> Schedule:
    """out[indices] = values, along an axis. Other rows keep their contents.

    Where an index repeats, the last one wins. `unique` promises that none does, which saves two launches.
    """
    call = CatalogCall("scatter", {"values": values, "indices": indices}, {"out": out})
    call.flags(unique=unique)
    lookup = _planned(_SCATTER_ROWS, call, "out", "values", axis, using)
    if not values.size or not out.size:
        return call.nothing()
    rows, row_bytes = lookup.rows, lookup.width * out.dtype.itemsize
    word = word_bytes([values, out], row_bytes)
    size, count = values.nbytes // word, indices.size
    owners = None if unique or count == 1 else temporary(I32, rows, "scatter_owners")
    moves = lookup.kernel(_SCATTER, WORDS[word], indices).launch(
        raw(values),
        indices,
        owners,
        raw(out),
        size,
        rows,
        row_bytes // word,
        *lookup.count,
        grid=blocks(size),
    )
    if owners is None:
        return moves
    claims = _CLAIM_ROWS(index_type(indices)).launch(
        indices, updates(owners), count, rows, grid=blocks(count)
    )
    return fill(owners) + claims + moves


def scatter_add(
    values: View, indices: View, out: View, *, axis: int = 0, using: str | None = None
) -> Schedule:
    """numpy.add.at(out, indices, values), along an axis: it adds to what `out` holds, in no fixed order."""
    call = CatalogCall("scatter_add", {"values": values, "indices": indices}, {"out": out})
    lookup = _planned(_SCATTER_ADD_ROWS, call, "out", "values", axis, using)
    if not values.size or not out.size:
        return call.nothing()
    computed, size = wrapping(out.dtype), values.size

    def add_into(sums: View) -> Schedule:
        arguments = values, indices, updates(sums), size, lookup.rows, lookup.width
        if lookup.entry == "atomic":
            return lookup.kernel(_SCATTER_ADD, computed, indices).launch(
                *arguments, *lookup.count, grid=blocks(size)
            )
        share = block_share(size, out.size)
        return lookup.kernel(_SCATTER_ADD_BINS, computed, indices).launch(
            *arguments, share, *lookup.count, grid=blocks(size, share), shared=sums.nbytes
        )

    return accumulated(out, add_into)


def accumulated(out: View, add_into: Callable[[View], Schedule]) -> Schedule:
    """Add into `out` with atomics. Half precision is accumulated apart, in single, and rounded once."""
    if out.dtype not in HALVES:
        return add_into(out)
    sums = temporary(F32, out.shape, "wide_sums")
    return (
        fill(sums)
        + add_into(sums)
        + _ADD_NARROWING(out.dtype).launch(sums, updates(out), out.size, grid=blocks(out.size))
    )


def block_share(size: int, bins: int) -> int:
    """How many of `size` values a block with private bins takes."""
    return round_up(max(blocks(size, 2 * ENOUGH_BLOCKS), 2 * _VALUES_A_BIN * bins), 4 * THREADS)


def _planned(
    operation: CatalogOperation, call: CatalogCall, indexed: str, listed: str, axis: int, using: str | None
) -> _Lookup:
    call.dtype_among(INDICES, "indices")
    call.match(**{indexed: "rows *row"})
    shape, indices = call.shapes[indexed], call.views["indices"]
    axis = call.axis(axis, len(shape))
    call.shaped(listed, (*shape[:axis], *indices.shape, *shape[axis + 1 :]))
    tables, rows, width = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    entry = operation.choose(
        call.dtype(indexed, listed), (tables * indices.size, tables * rows, width), using
    )
    return _Lookup(entry, rows, width, (indices.size,) * (tables > 1))


def index_type(indices: View) -> DType:
    return U32 if indices.dtype.itemsize == U32.itemsize else U64
