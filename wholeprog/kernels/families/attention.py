"""Scaled dot-product attention. No entry stores the scores."""

from __future__ import annotations

import math

import numpy as np

from wholeprog.dsl.buffers import View
from wholeprog.dsl.expressions import Expression
from wholeprog.dsl.schedule import Schedule
from wholeprog.encoding.targets import round_up
from wholeprog.kernels.dtypes import F16, F64, FLOATS, I32, PACK_BYTES, DType, wide, widths
from wholeprog.kernels.operands import Call, Number, record, temporary, width_for
from wholeprog.kernels.selection import ENOUGH_BLOCKS, Entry, Operation, Request, at_most
from wholeprog.kernels.variants import Template, Variant, blocks

_ROWS = Template("attention_rows.cu", "attention_rows")
_MERGE = Template("attention_rows.cu", "attention_merge")
_TILED = Template("attention_tiled.cu", "attention_tiled")
_TENSOR = Template("attention_tensor.cu", "attention_tensor")

_FIELDS = ("heads", "key_heads", "queries", "keys", "depth", "value_depth", "heads_first", "causal")
_PROBLEM = np.dtype([(name, "i4") for name in _FIELDS])
_DEPTHS = (32, 64, 128, 256)  # a head is padded to the first of these that holds it
_TENSOR_DEPTHS = _DEPTHS[:-1]
_THREADS = 128
_QUAD = 4
_TILED_QUERIES, _TENSOR_QUERIES = 32, 64
_FEW_QUERIES = 4
_LEAST_PIECE = 256  # keys


def _tiled_depths(dtype: DType) -> tuple[int, ...]:
    return _DEPTHS[:-1] if dtype == F64 else _DEPTHS


def _tiled_keys(dtype: DType, depth: int) -> int:
    """The deepest heads fit in shared memory only with half the keys."""
    return 32 if depth == _tiled_depths(dtype)[-1] else 64


def _tiled_bytes(dtype: DType, depth: int) -> int:
    keys = _tiled_keys(dtype, depth)
    return ((_TILED_QUERIES + keys) * (depth + _QUAD) + keys * (_TILED_QUERIES + _QUAD)) * wide(
        dtype
    ).itemsize


def _tiled_variants(dtype: DType) -> list[Variant]:
    depths = _tiled_depths(dtype)
    return [
        _TILED(dtype, depth, _tiled_keys(dtype, depth), width) for depth in depths for width in (1, _QUAD)
    ]


def _row_variants(dtype: DType) -> list[Variant]:
    return [*_ROWS.each(dtype, _DEPTHS, widths(dtype)), *_MERGE.each(dtype, _DEPTHS)]


def _many_queries(request: Request) -> bool:
    return request["queries"] > _FEW_QUERIES


def _worth_splitting(request: Request) -> bool:
    return request["heads"] * request["queries"] < ENOUGH_BLOCKS // 2 and request["keys"] > 4 * _LEAST_PIECE


_ANY_DEPTH = at_most("depth", _DEPTHS[-1])
_ATTENTION = Operation(
    "attention",
    "heads queries keys depth",
    Entry(
        "tensor",
        (F16,),
        "64 queries a block, on tensor cores",
        lambda t: _TENSOR.each(_TENSOR_DEPTHS, widths(t)),
        limit=at_most("depth", _TENSOR_DEPTHS[-1]),
        suits=_many_queries,
    ),
    Entry(
        "tiled",
        FLOATS,
        "32 queries a block, in register tiles",
        _tiled_variants,
        limit=at_most("depth", lambda t: _tiled_depths(t)[-1]),
        suits=_many_queries,
    ),
    Entry(
        "split",
        FLOATS,
        "several blocks for each query, then a merge",
        _row_variants,
        _ANY_DEPTH,
        _worth_splitting,
    ),
    Entry("rows", FLOATS, "a block for each query, as in decoding", _row_variants, _ANY_DEPTH),
)


def attention(
    q: View,
    k: View,
    v: View,
    out: View,
    *,
    causal: bool = False,
    scale: Number | None = None,
    length: Number | None = None,
    offset: Number = 0,
    heads_first: bool = True,
    using: str | None = None,
) -> Schedule:
    """out = softmax(scale * q @ k.T) @ v, for each head. A query that sees no key gives zeros.

    Operands are (..., heads, tokens, depth), or (tokens, depth) for one head. `k` and `v` may have fewer
    heads than `q`, each then serving a run of query heads.

    Args:
        causal: query i sees only the keys up to i + offset.
        scale: 1 / sqrt(depth) by default.
        length: only this many keys are read, as from a cache that is partly filled.
        heads_first: False for operands of (..., tokens, heads, depth).
    """
    call = Call("attention", {"q": q, "k": k, "v": v}, {"out": out})
    call.flags(causal=causal, heads_first=heads_first)
    dtype = call.dtype()

    def pattern(heads: str, tokens: str, depth: str) -> str:
        leading = f"*batch {heads} {tokens}" if heads_first else f"*batch {tokens} {heads}"
        return f"{leading if len(q.shape) > 2 else tokens} {depth}"

    sizes = {"batch": 1, "heads": 1, "key_heads": 1} | call.match(
        q=pattern("heads", "queries", "depth"),
        k=pattern("key_heads", "keys", "depth"),
        v=pattern("key_heads", "keys", "value_depth"),
        out=pattern("heads", "queries", "value_depth"),
    )
    heads, key_heads, queries, keys, depth, value_depth = (sizes[name] for name in _FIELDS[:6])
    if heads and (not key_heads or heads % key_heads):
        call.refuse(f"q {q.shape} has {heads} heads, which is no multiple of the {key_heads} of k {k.shape}")
    all_heads, deepest = sizes["batch"] * heads, max(depth, value_depth)
    entry = _ATTENTION.choose(dtype, (all_heads, queries, keys, deepest), using, ["causal"] * bool(causal))
    scale = 1 / math.sqrt(max(depth, 1)) if scale is None else scale
    length = keys if length is None else length
    call.number("scale", scale, wide(dtype))
    call.number("length", length, I32)
    call.number("offset", offset, I32)
    if not isinstance(length, Expression):
        call.integer("length", length, 0, keys)
    if not causal and (isinstance(offset, Expression) or offset):
        call.refuse(f"offset is {offset!r}, which shifts the causal mask; pass causal=True too")
    if not out.size:
        return call.nothing()

    problem = record(
        _PROBLEM, heads, key_heads, queries, keys, depth, value_depth, bool(heads_first), bool(causal)
    )
    numbers = scale, length, offset
    padded = next(each for each in _DEPTHS if each >= deepest)
    if entry == "tensor":
        kernel = _TENSOR(padded, width_for(dtype, call.views.values(), depth, value_depth))
        grid = all_heads * blocks(queries, _TENSOR_QUERIES)
        return kernel.launch(q, k, v, out, problem, *numbers, grid=grid, block=_THREADS)
    if entry == "tiled":
        width = width_for(dtype, call.views.values(), depth, value_depth, most=_QUAD)
        kernel = _TILED(dtype, padded, _tiled_keys(dtype, padded), width)
        grid, shared = all_heads * blocks(queries, _TILED_QUERIES), _tiled_bytes(dtype, padded)
        return kernel.launch(q, k, v, out, problem, *numbers, grid=grid, block=_THREADS, shared=shared)

    kernel, rows = _ROWS(dtype, padded, width_for(dtype, [q, k, v], depth, value_depth)), all_heads * queries
    piece_length = round_up(blocks(keys, blocks(2 * ENOUGH_BLOCKS, rows)), _LEAST_PIECE)
    if entry == "rows" or keys <= piece_length:
        return kernel.launch(q, k, v, out, None, problem, *numbers, keys, grid=rows, block=_THREADS)
    pieces = blocks(keys, piece_length)
    state = padded + PACK_BYTES // wide(dtype).itemsize  # the sums, then the peak and the weight
    partials = temporary(wide(dtype), (rows, pieces, state), "attention_partials")
    first = kernel.launch(
        q, k, v, out, partials, problem, *numbers, piece_length, grid=(rows, pieces), block=_THREADS
    )
    return first + _MERGE(dtype, padded).launch(partials, out, problem, pieces, grid=rows, block=padded)
