"""Rows moved by index. An index outside the rows, a negative one included, reads zeros and writes nothing."""

from __future__ import annotations

import math
from collections.abc import Callable

from wholeprog.dsl.buffers import View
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
from wholeprog.kernels.operands import Call, raw, temporary, word_bytes
from wholeprog.kernels.selection import ENOUGH_BLOCKS, Entry, Operation, Request
from wholeprog.kernels.variants import THREADS, Template, Variant, blocks

_GATHER = Template("indexing.cu", "gather")
_CLAIM_ROWS = Template("indexing.cu", "claim_rows")
_SCATTER = Template("indexing.cu", "scatter")
_SCATTER_ADD = Template("indexing.cu", "scatter_add")
_SCATTER_ADD_BINS = Template("indexing.cu", "scatter_add_bins")
_ADD_NARROWING = Template("indexing.cu", "add_narrowing")

INDEX_TYPES = (U32, U64)  # a negative index is a large unsigned one, and so out of range
BINS_BYTES = 32 * KIB
_VALUES_A_BIN = 16  # what a block must add for its private bins to pay


def adding_variants(template: Template, dtype: DType) -> list[Variant]:
    narrowing = [*FILL.variants(F32), _ADD_NARROWING(dtype)] if dtype in HALVES else []
    return [*template.each(wrapping(dtype), INDEX_TYPES), *narrowing]


def _too_many_bins(request: Request) -> str | None:
    size = request["rows"] * request["width"] * wide(request.dtype).itemsize
    return f"the output needs {size:,} bytes and its limit is {BINS_BYTES:,}" if size > BINS_BYTES else None


_AXES = "count rows [width]"
_GATHER_ROWS = Operation(
    "gather",
    _AXES,
    Entry("packed", ANYTHING, "up to 16 bytes a thread", lambda t: _GATHER.each(words(t), INDEX_TYPES)),
)
_SCATTER_ROWS = Operation(
    "scatter",
    _AXES,
    Entry(
        "packed",
        ANYTHING,
        "up to 16 bytes a thread, after a pass that finds each row's last writer",
        lambda t: [
            *_SCATTER.each(words(t), INDEX_TYPES),
            *_CLAIM_ROWS.each(INDEX_TYPES),
            *FILL.variants(I32),
        ],
    ),
)
_SCATTER_ADD_ROWS = Operation(
    "scatter_add",
    _AXES,
    Entry(
        "shared_bins",
        NUMBERS,
        "each block adds into its own copy of the output first",
        lambda t: adding_variants(_SCATTER_ADD_BINS, t),
        limit=_too_many_bins,
        suits=lambda request: request["count"] >= max(4 * _VALUES_A_BIN * request["rows"], 4 * THREADS),
    ),
    Entry(
        "atomic", NUMBERS, "one global atomic for each element", lambda t: adding_variants(_SCATTER_ADD, t)
    ),
)


def gather(table: View, indices: View, out: View, *, using: str | None = None) -> Schedule:
    """out = table[indices], along the first axis."""
    call = Call("gather", {"table": table, "indices": indices}, {"out": out})
    _, rows, width = _planned(_GATHER_ROWS, call, "table", "out", using)
    if not out.size:
        return call.nothing()
    word = word_bytes([table, out], width * out.dtype.itemsize)
    size = out.nbytes // word
    kernel = _GATHER(WORDS[word], index_type(indices))
    return kernel.launch(raw(table), indices, raw(out), size, rows, size // indices.size, grid=blocks(size))


def scatter(
    values: View, indices: View, out: View, *, unique: bool = False, using: str | None = None
) -> Schedule:
    """out[indices] = values, along the first axis. Other rows keep their contents.

    Where an index repeats, the last one wins. `unique` promises that none does, which saves two launches.
    """
    call = Call("scatter", {"values": values, "indices": indices}, {"out": out})
    call.flags(unique=unique)
    _, rows, width = _planned(_SCATTER_ROWS, call, "out", "values", using)
    if not values.size or not rows:
        return call.nothing()
    word = word_bytes([values, out], width * out.dtype.itemsize)
    size, count, index = values.nbytes // word, indices.size, index_type(indices)
    owners = None if unique or count == 1 else temporary(I32, rows, "scatter_owners")
    moves = _SCATTER(WORDS[word], index).launch(
        raw(values), indices, owners, raw(out), size, rows, size // count, grid=blocks(size)
    )
    if owners is None:
        return moves
    return fill(owners) + _CLAIM_ROWS(index).launch(indices, owners, count, rows, grid=blocks(count)) + moves


def scatter_add(values: View, indices: View, out: View, *, using: str | None = None) -> Schedule:
    """numpy.add.at(out, indices, values): it adds to what `out` holds, in no fixed order."""
    call = Call("scatter_add", {"values": values, "indices": indices}, {"out": out})
    entry, rows, width = _planned(_SCATTER_ADD_ROWS, call, "out", "values", using)
    if not values.size or not rows:
        return call.nothing()
    types, size = (wrapping(out.dtype), index_type(indices)), values.size

    def add_into(sums: View) -> Schedule:
        arguments = values, indices, sums, size, rows, width
        if entry == "atomic":
            return _SCATTER_ADD(*types).launch(*arguments, grid=blocks(size))
        share = block_share(size, out.size)
        return _SCATTER_ADD_BINS(*types).launch(
            *arguments, share, grid=blocks(size, share), shared=sums.nbytes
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
        + _ADD_NARROWING(out.dtype).launch(sums, out, out.size, grid=blocks(out.size))
    )


def block_share(size: int, bins: int) -> int:
    """How many of `size` values a block with private bins takes."""
    return round_up(max(blocks(size, 2 * ENOUGH_BLOCKS), 2 * _VALUES_A_BIN * bins), 4 * THREADS)


def _planned(
    operation: Operation, call: Call, indexed: str, listed: str, using: str | None
) -> tuple[str, int, int]:
    """The entry, and the rows and width of the operand that is indexed."""
    call.dtype_among(INDICES, "indices")
    call.match(**{indexed: "rows *row"})
    (rows, *row), indices = call.views[indexed].shape, call.views["indices"]
    call.shaped(listed, (*indices.shape, *row))
    width = math.prod(row)
    return operation.choose(call.dtype(indexed, listed), (indices.size, rows, width), using), rows, width


def index_type(indices: View) -> DType:
    return U32 if indices.dtype.itemsize == U32.itemsize else U64
