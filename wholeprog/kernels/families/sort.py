"""Stable sorts and top-k along the last axis, in numpy's order: the zeros are equal and NaN is greatest."""

from __future__ import annotations

from typing import TypeVar

import numpy as np

from wholeprog.dsl.buffers import View, temporary
from wholeprog.dsl.schedule import Schedule, sequence
from wholeprog.kernels.dtypes import ANYTHING, FLOATS, INDICES, NUMBERS, U32, WORDS, DType
from wholeprog.kernels.families.scan import PREFIX_SUM, prefix_sum
from wholeprog.kernels.operands import CatalogCall, raw, record
from wholeprog.kernels.selection import OPERATIONS, CatalogOperation, Entry, at_most
from wholeprog.kernels.variants import KernelTemplate, KernelVariant, blocks

_BY_RANK = KernelTemplate("sort_counts.cu", "sort_by_rank")
_COUNT_DIGITS = KernelTemplate("sort_counts.cu", "count_digits")
_IN_BLOCK = KernelTemplate("sort_tiles.cu", "sort_in_block")
_BY_DIGIT = KernelTemplate("sort_tiles.cu", "sort_by_digit")
_TOP_K = KernelTemplate("top_k.cu", "top_k")

_ORDER = np.dtype([(name, "u8") for name in ("sign", "infinity", "reverse")])
_DIGIT_BITS = 8
_TILE = 2048
_SHORT = 128
_MAX_K = 1024
_MaybeView = TypeVar("_MaybeView", View, "View | None")


def _word(dtype: DType) -> str:
    return WORDS[dtype.itemsize]


_INDEX_WORDS = list(dict.fromkeys(map(_word, INDICES)))
_VALUE_WORDS = {
    "sort": [_word(U32)],
    "argsort": _INDEX_WORDS,
    "sort_pairs": [WORDS[size] for size in (1, 2, 4, 8)],
}


def _register(name: str) -> None:
    def radix_variants(dtype: DType) -> list[KernelVariant]:
        passes = _BY_DIGIT.each(_word(dtype), _VALUE_WORDS[name])
        return [_COUNT_DIGITS(_word(dtype)), *PREFIX_SUM.variants(U32), *passes]

    CatalogOperation(
        name,
        "length [rows]",
        Entry(
            "rank",
            NUMBERS,
            "each key counts those before it",
            lambda t: _BY_RANK.each(_word(t), _VALUE_WORDS[name]),
            limit=at_most("length", _TILE),
            suits=lambda request: request["length"] <= _SHORT,
        ),
        Entry(
            "block",
            NUMBERS,
            "a block for each row, on CUB's block radix sort",
            lambda t: _IN_BLOCK.each(_word(t), _VALUE_WORDS[name]),
            limit=at_most("length", _TILE),
        ),
        Entry(
            "radix",
            NUMBERS,
            "device-wide, a byte a pass: count, scan, then place by CUB's ranking",
            radix_variants,
        ),
    )


for _name in _VALUE_WORDS:
    _register(_name)

_SELECT = CatalogOperation(
    "top_k",
    "length k [rows]",
    Entry(
        "block",
        NUMBERS,
        "a block for each row, by radix selection",
        lambda t: [*_TOP_K.each(_word(t), _INDEX_WORDS), *_TOP_K.general.each(_word(t), _INDEX_WORDS)],
        limit=at_most("k", _MAX_K),
    ),
)


def sort(keys: View, out: View, *, descending: bool = False, using: str | None = None) -> Schedule:
    """out = numpy.sort(keys). Equal keys keep their order, in either direction."""
    call = CatalogCall("sort", {"keys": keys}, {"out": out})
    call.dtype()
    return sorted_by(call, keys, None, out, None, descending, using)


def argsort(keys: View, out: View, *, descending: bool = False, using: str | None = None) -> Schedule:
    """out = numpy.argsort(keys, stable=True)."""
    call = CatalogCall("argsort", {"keys": keys}, {"out": out})
    call.dtype_among(INDICES, "out")
    return sorted_by(call, keys, None, None, out, descending, using)


def sort_pairs(
    keys: View,
    values: View,
    keys_out: View,
    values_out: View,
    *,
    descending: bool = False,
    using: str | None = None,
) -> Schedule:
    """Sort the keys, and move a value with each."""
    call = CatalogCall(
        "sort_pairs", {"keys": keys, "values": values}, {"keys_out": keys_out, "values_out": values_out}
    )
    call.dtype("keys", "keys_out")
    call.dtype("values", "values_out")
    call.dtype_among(ANYTHING, "values")
    return sorted_by(call, keys, values, keys_out, values_out, descending, using)


def top_k(
    x: View,
    values: View,
    indices: View | None = None,
    *,
    largest: bool = True,
    payload: View | None = None,
    payload_out: View | None = None,
    using: str | None = None,
) -> Schedule:
    """The first k of each row in descending order, or ascending without `largest`. Ties go to the earlier.

    k is the last axis of `values`. `payload` has the shape of `x` and any dtype, and `payload_out` gets the
    items that stand at the chosen positions.
    """
    writes = {"values": values, "indices": indices, "payload_out": payload_out}
    call = CatalogCall(
        "top_k", {"x": x, "payload": payload}, writes, optional=["indices", "payload", "payload_out"]
    )
    call.flags(largest=largest)
    call.dtype_among(INDICES, "indices")
    if (payload is None) != (payload_out is None):
        call.refuse("payload and payload_out go together")
    patterns = dict.fromkeys(("x", "payload"), "*rows length") | dict.fromkeys(writes, "*rows k")
    rows, length, k = call.match(**patterns).values()
    if k > length:
        call.refuse(f"values has shape {values.shape}, so k is {k}, but x {x.shape} has rows of {length}")
    _SELECT.choose(call.dtype("x", "values"), (length, k, rows), using)
    template, moved = _TOP_K, []
    if payload is not None and payload_out is not None:
        template = _TOP_K.general
        moved = [raw(payload), raw(payload_out), call.dtype("payload", "payload_out").itemsize]
    if not values.size:
        return call.nothing()
    kernel = template(_word(x.dtype), _word(U32 if indices is None else indices.dtype))
    return kernel.launch(
        _bits(x), _bits(values), indices, length, k, _order(x.dtype, largest), *moved, grid=rows
    )


def sorted_by(
    call: CatalogCall,
    keys: View,
    values: View | None,
    keys_out: View | None,
    values_out: View | None,
    descending: bool = False,
    using: str | None = None,
    bits: int | None = None,
) -> Schedule:
    """With no `values`, `values_out` gets positions. `bits` promises that unsigned keys have no more."""
    call.flags(descending=descending)
    rows, length = call.match(**dict.fromkeys(call.views, "*rows length")).values()
    entry = OPERATIONS[call.operation].choose(keys.dtype, (length, rows), using)
    if not keys.size:
        return call.nothing()
    types = _word(keys.dtype), _word(U32 if values_out is None else values_out.dtype)
    order = _order(keys.dtype, descending)
    keys, values, keys_out, values_out = _bits(keys), _bits(values), _bits(keys_out), _bits(values_out)
    arrays = keys, values, keys_out, values_out
    if entry == "rank":
        return _BY_RANK(*types).launch(*arrays, keys.size, length, order, grid=blocks(keys.size))
    if entry == "block":
        return _IN_BLOCK(*types).launch(*arrays, length, order, grid=rows)

    def spare(like: View | None) -> View | None:
        return None if like is None else temporary(like.dtype, like.shape, "sort_pass")

    shifts = range(0, bits or 8 * keys.dtype.itemsize, _DIGIT_BITS)
    tiles = rows * blocks(length, _TILE)
    counts, offsets = (temporary(U32, tiles << _DIGIT_BITS, hint) for hint in ("sort_counts", "sort_offsets"))
    scan = prefix_sum(counts, offsets, exclusive=True)
    # Passes alternate between two sides, so that the last one lands in the outputs.
    sides = [(spare(keys) if keys_out is None else keys_out, values_out), (spare(keys), spare(values_out))]
    source: tuple[View | None, View | None] = keys, values
    steps = []
    for remaining, shift in zip(reversed(range(len(shifts))), shifts, strict=True):
        target = sides[remaining % 2] if remaining else arrays[2:]
        steps += [
            _COUNT_DIGITS(types[0]).launch(source[0], counts, length, _TILE, shift, order, grid=tiles),
            scan,
            _BY_DIGIT(*types).launch(*source, *target, offsets, length, shift, order, grid=tiles),
        ]
        source = target
    return sequence(steps)


def _bits(view: _MaybeView) -> _MaybeView:
    """The kernels take keys and values as unsigned integers of their size."""
    return view if view is None else view.view(f"u{view.dtype.itemsize}")


def _order(dtype: DType, descending: bool) -> bytes:
    sign = 0 if dtype.kind == "u" else 1 << (8 * dtype.itemsize - 1)
    infinity = np.array(np.inf, dtype).view(f"u{dtype.itemsize}") if dtype in FLOATS else 0
    return record(_ORDER, sign, infinity, 2**64 - 1 if descending else 0)
