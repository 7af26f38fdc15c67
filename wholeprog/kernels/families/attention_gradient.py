"""The gradients of attention, in memory that grows with the tokens and not with their square."""

from __future__ import annotations

import numpy as np

from wholeprog.dsl.buffers import View, temporary
from wholeprog.dsl.schedule import Schedule, sequence
from wholeprog.kernels.dtypes import FLOATS, DType, wide
from wholeprog.kernels.families.attention import (
    BLOCK_THREADS,
    OWN_ROWS,
    QUAD,
    padded_depth,
    tile_bytes,
    tiled_depths,
)
from wholeprog.kernels.families.attention_operands import STRIDES, checked_attention
from wholeprog.kernels.families.elementwise import FILL, fill
from wholeprog.kernels.operands import Number, record
from wholeprog.kernels.selection import CatalogOperation, Entry, at_most
from wholeprog.kernels.strided import Strided
from wholeprog.kernels.variants import KernelTemplate, KernelVariant, blocks

_BY_QUERIES = KernelTemplate("attention_gradient.cu", "attention_query_gradient")
_BY_KEYS = KernelTemplate("attention_gradient.cu", "attention_key_gradient")

_GRADIENTS = ("out_gradient", "q_gradient", "k_gradient", "v_gradient")
_GRADIENT_LAYOUT = np.dtype([(name, STRIDES) for name in _GRADIENTS])
_STATISTICS = 4  # numbers for each query


def _other_rows(dtype: DType, depth: int) -> int:
    """The rows of the tile that a block walks over. The deepest heads leave shared memory room for few."""
    return 16 if depth == tiled_depths(dtype)[-1] else 32


def _variants(dtype: DType) -> list[KernelVariant]:
    kernels = [
        template(dtype, depth, _other_rows(dtype, depth), width)
        for template in (_BY_QUERIES, _BY_KEYS)
        for depth in tiled_depths(dtype)
        for width in (1, QUAD)
    ]
    return [*kernels, *FILL.variants(dtype), *FILL.variants(wide(dtype))]


_ATTENTION_GRADIENT = CatalogOperation(
    "attention_gradient",
    "heads queries keys depth",
    Entry(
        "tiled",
        FLOATS,
        "one launch owns queries and another keys; both compute the scores again",
        _variants,
        limit=at_most("depth", lambda t: tiled_depths(t)[-1]),
    ),
)


def attention_gradient(
    q: View | Strided,
    k: View | Strided,
    v: View | Strided,
    out: View | Strided,
    out_gradient: View | Strided,
    q_gradient: View | Strided,
    k_gradient: View | Strided,
    v_gradient: View | Strided,
    *,
    causal: bool = False,
    scale: Number | None = None,
    length: Number | View | None = None,
    offset: Number | View = 0,
    heads_first: bool = True,
    mask: View | Strided | None = None,
    bias: View | Strided | None = None,
    bias_gradient: View | None = None,
    using: str | None = None,
) -> Schedule:
    """The gradients of `q`, `k` and `v`, given the result `out` of `attention` and its gradient.

    The options must be those of that call. A key that no query sees gets zeros.

    Args:
        bias_gradient: gets the gradient of every score, so its shape is (..., heads, queries, keys) in full.
    """
    reads = {"q": q, "k": k, "v": v, "out": out, "out_gradient": out_gradient, "mask": mask, "bias": bias}
    writes = {"q_gradient": q_gradient, "k_gradient": k_gradient, "v_gradient": v_gradient}
    checked = checked_attention(
        "attention_gradient",
        reads,
        {**writes, "bias_gradient": bias_gradient},
        causal=causal,
        scale=scale,
        length=length,
        offset=offset,
        heads_first=heads_first,
    )
    dtype, sizes, views = checked.dtype, checked.sizes, checked.call.views
    _ATTENTION_GRADIENT.choose(dtype, checked.shape, using, ["causal"] * bool(causal))
    if sizes["key_heads"] and not sizes["heads"]:
        checked.call.refuse(f"q {q.shape} has no heads, and k {k.shape} has some")

    depth = padded_depth(checked.deepest)
    others = _other_rows(dtype, depth)
    choices = dtype, depth, others, checked.width("q", "k", "v", *_GRADIENTS, most=QUAD)
    layout = record(_GRADIENT_LAYOUT, *(checked.strides[name] for name in _GRADIENTS))
    statistics = temporary(
        wide(dtype), (checked.all_heads, sizes["queries"], _STATISTICS), "attention_statistics"
    )

    def over(template: KernelTemplate, heads: int, tokens: int, *arguments: View | None) -> Schedule:
        if not heads * tokens:
            return checked.call.nothing()
        return template(*choices).launch(
            *checked.general_arguments,
            layout,
            views["out_gradient"],
            *arguments,
            grid=heads * blocks(tokens, OWN_ROWS),
            block=BLOCK_THREADS,
            shared=tile_bytes(dtype, depth, 2 * OWN_ROWS, others),
        )

    q_found, k_found, v_found = (views[name] for name in writes)
    return sequence(
        [
            *([] if bias_gradient is None else [fill(bias_gradient)]),
            over(
                _BY_QUERIES,
                checked.all_heads,
                sizes["queries"],
                views["out"],
                statistics,
                q_found,
                bias_gradient,
            ),
            over(_BY_KEYS, sizes["batch"] * sizes["key_heads"], sizes["keys"], statistics, k_found, v_found),
        ]
    )
