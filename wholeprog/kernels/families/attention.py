"""Scaled dot-product attention. No entry stores the scores."""

from __future__ import annotations

from wholeprog.dsl.buffers import View, temporary
from wholeprog.dsl.launches import Grid
from wholeprog.dsl.schedule import Schedule
from wholeprog.encoding.targets import round_up
from wholeprog.kernels.dtypes import F16, F64, FLOATS, HALVES, PACK_BYTES, DType, wide, widths
from wholeprog.kernels.families.attention_operands import AttentionCall, checked_attention
from wholeprog.kernels.operands import Number
from wholeprog.kernels.selection import ENOUGH_BLOCKS, CatalogOperation, Entry, KernelRequest, at_most
from wholeprog.kernels.strided import Strided
from wholeprog.kernels.variants import KernelTemplate, KernelVariant, blocks

_ROWS = KernelTemplate("attention_rows.cu", "attention_rows")
_MERGE = KernelTemplate("attention_rows.cu", "attention_merge")
_TILED = KernelTemplate("attention_tiled.cu", "attention_tiled")
_TENSOR = KernelTemplate("attention_tensor.cu", "attention_tensor")

BLOCK_THREADS = 128
QUAD = 4
OWN_ROWS = 32  # of a block of the tiled kernels
_DEPTHS = (32, 64, 128, 256)  # a head is padded to the first of these that holds it
_TENSOR_DEPTHS = _DEPTHS[:-1]
_TENSOR_QUERIES = 64
_OPERANDS = ("q", "k", "v", "out")
_FEW_QUERIES = 4
_LEAST_PIECE = 256  # keys


def padded_depth(depth: int) -> int:
    return next(each for each in _DEPTHS if each >= depth)


def tiled_depths(dtype: DType) -> tuple[int, ...]:
    return _DEPTHS[:-1] if dtype == F64 else _DEPTHS


def tile_bytes(dtype: DType, depth: int, own_rows: int, other_rows: int) -> int:
    """The shared memory of a tiled kernel: its own rows, the rows that it walks over, and their shares."""
    return ((own_rows + other_rows) * (depth + QUAD) + other_rows * (OWN_ROWS + QUAD)) * wide(dtype).itemsize


def _tiled_keys(dtype: DType, depth: int) -> int:
    """The deepest heads fit in shared memory only with half the keys."""
    return 32 if depth == tiled_depths(dtype)[-1] else 64


def _tensor_variants(dtype: DType) -> list[KernelVariant]:
    plain = _TENSOR.each(_TENSOR_DEPTHS, widths(dtype)) if dtype == F16 else []
    return [*plain, *_TENSOR.general.each(dtype, _TENSOR_DEPTHS, widths(dtype))]


def _tiled_variants(dtype: DType) -> list[KernelVariant]:
    return [
        template(dtype, depth, _tiled_keys(dtype, depth), width)
        for template in (_TILED, _TILED.general)
        for depth in tiled_depths(dtype)
        for width in (1, QUAD)
    ]


def _row_variants(dtype: DType) -> list[KernelVariant]:
    return [
        variant
        for rows, merge in ((_ROWS, _MERGE), (_ROWS.general, _MERGE.general))
        for variant in (*rows.each(dtype, _DEPTHS, widths(dtype)), *merge.each(dtype, _DEPTHS))
    ]


def _many_queries(request: KernelRequest) -> bool:
    return request["queries"] > _FEW_QUERIES


def _worth_splitting(request: KernelRequest) -> bool:
    return request["heads"] * request["queries"] < ENOUGH_BLOCKS // 2 and request["keys"] > 4 * _LEAST_PIECE


_ANY_DEPTH = at_most("depth", _DEPTHS[-1])
_ATTENTION = CatalogOperation(
    "attention",
    "heads queries keys depth",
    Entry(
        "tensor",
        HALVES,
        "64 queries a block, on tensor cores",
        _tensor_variants,
        limit=at_most("depth", _TENSOR_DEPTHS[-1]),
        suits=_many_queries,
    ),
    Entry(
        "tiled",
        FLOATS,
        "32 queries a block, in register tiles",
        _tiled_variants,
        limit=at_most("depth", lambda t: tiled_depths(t)[-1]),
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
    q: View | Strided,
    k: View | Strided,
    v: View | Strided,
    out: View | Strided,
    *,
    causal: bool = False,
    scale: Number | None = None,
    length: Number | View | None = None,
    offset: Number | View = 0,
    heads_first: bool = True,
    mask: View | Strided | None = None,
    bias: View | Strided | None = None,
    queries: Number | None = None,
    using: str | None = None,
) -> Schedule:
    """out = softmax(scale * q @ k.T + bias) @ v, for each head.

    Operands are (..., heads, tokens, depth), or (tokens, depth) for one head. `k` and `v` may have fewer
    heads than `q`, each then serving a run of query heads. What a hidden key or its value holds has no
    effect, even if it is NaN, and a query that sees no key gives zeros.

    Args:
        causal: query i sees only the keys up to i + offset.
        scale: 1 / sqrt(depth) by default.
        length: only this many keys are read, as from a cache that is partly filled. Like `offset`, it may be
            a view of one int32 or int64, or of one for each sequence.
        heads_first: False for operands of (..., tokens, heads, depth).
        mask: booleans that broadcast to (..., heads, queries, keys), true where a query sees a key.
        bias: broadcasts likewise, and is added to the scores. Minus infinity hides a key.
        queries: only this many are computed, and the rest of `out` is left alone. It may vary at run time.
    """
    checked = checked_attention(
        "attention",
        {"q": q, "k": k, "v": v, "mask": mask, "bias": bias},
        {"out": out},
        causal=causal,
        scale=scale,
        length=length,
        offset=offset,
        heads_first=heads_first,
        queries=queries,
    )
    entry = _ATTENTION.choose(checked.dtype, checked.shape, using, ["causal"] * bool(causal))
    if 0 in out.shape:
        return checked.call.nothing()
    return _by_tiles(checked, entry) if entry in ("tensor", "tiled") else _by_rows(checked, entry)


def _by_tiles(checked: AttentionCall, entry: str) -> Schedule:
    dtype, depth, plain = checked.dtype, padded_depth(checked.deepest), checked.plain
    if entry == "tensor":
        plain, width = plain and dtype == F16, checked.width(*_OPERANDS)
        kernel = _TENSOR(depth, width) if plain else _TENSOR.general(dtype, depth, width)
        rows, shared = _TENSOR_QUERIES, 0
    else:
        keys, template = _tiled_keys(dtype, depth), _TILED if plain else _TILED.general
        kernel = template(dtype, depth, keys, checked.width(*_OPERANDS, most=QUAD))
        rows, shared = OWN_ROWS, tile_bytes(dtype, depth, OWN_ROWS, keys)
    q, k, v, out = (checked.call.views[name] for name in _OPERANDS)
    arguments = (
        (q, k, v, out, checked.problem, *checked.numbers) if plain else (*checked.general_arguments, out)
    )
    grid = checked.all_heads * blocks(checked.queries, rows)
    return kernel.launch(*arguments, grid=grid, block=BLOCK_THREADS, shared=shared)


def _by_rows(checked: AttentionCall, entry: str) -> Schedule:
    dtype, depth, keys = checked.dtype, padded_depth(checked.deepest), checked.sizes["keys"]
    q, k, v, out = (checked.call.views[name] for name in _OPERANDS)
    rows, choices = checked.all_heads * checked.sizes["queries"], (dtype, depth, checked.width("q", "k", "v"))

    used = checked.all_heads * checked.queries

    def over_keys(partials: View | None, piece_length: int, grid: Grid) -> Schedule:
        arguments: tuple[object, ...]
        if checked.plain:
            kernel, arguments = _ROWS(*choices), (q, k, v, out, partials, checked.problem, *checked.numbers)
        else:
            kernel, arguments = _ROWS.general(*choices), (*checked.general_arguments, out, partials)
        return kernel.launch(*arguments, piece_length, grid=grid, block=BLOCK_THREADS)

    piece_length = round_up(blocks(keys, blocks(2 * ENOUGH_BLOCKS, rows)), _LEAST_PIECE)
    if entry == "rows" or keys <= piece_length:
        return over_keys(None, keys, used)
    pieces = blocks(keys, piece_length)
    state = depth + PACK_BYTES // wide(dtype).itemsize  # the sums, then the peak and the weight
    partials = temporary(wide(dtype), (rows, pieces, state), "attention_partials")
    merge, layout = (_MERGE, ()) if checked.plain else (_MERGE.general, (checked.layout,))
    return over_keys(partials, piece_length, (used, pieces)) + merge(dtype, depth).launch(
        partials, out, checked.problem, pieces, *layout, grid=used, block=depth
    )
