"""Attention and its backward pass, which reach the catalog whole."""

from __future__ import annotations

import math
from typing import Any

import wholeprog.tensor as wt
from wholeprog import kernels
from wholeprog.errors import PlanError
from wholeprog.kernels.dtypes import BOOL
from wholeprog.pytorch.rules.table import Site, rule
from wholeprog.tensor.attending import spelled_out
from wholeprog.tensor.gradients import pulled_back
from wholeprog.tensor.graph import copy_of
from wholeprog.tensor.shapes import common_shape, placement
from wholeprog.tensor.tape import Tensor


@rule("scaled_dot_product_attention", rounded=True)
def attention(
    at: Site,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    dropout: float,
    causal: bool,
    scale: Any,
    grouped: bool,
    **options: Any,
) -> Tensor:
    """`options` are the tape's own, for callers that know how many of the keys are real."""
    q, k, v = _with_one_batch(q, k, v, grouped)
    scale = 1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale
    mask, bias = (mask, None) if mask is None or mask.dtype == BOOL else (None, mask)
    if dropout or not _catalog_takes(q, v):
        keys = wt.arange(k.shape[-2])
        visible = (keys < options.get("length", keys.size)) & (True if mask is None else mask)
        visible = visible & (keys <= wt.arange(q.shape[-2])[:, None]) if causal else visible
        dropped = (lambda weights: wt.dropout(weights, dropout, *at.draws.next())) if dropout else wt.asarray
        return spelled_out(q, k, v, scale, visible, bias, dropped)
    # Models put the tokens first again straight afterwards, so the result is made to lie that way.
    turned = (each.swapaxes(-2, -3) for each in (q, *_without_repeats(k, v)))
    out = wt.attention(
        *turned, causal=causal, scale=scale, heads_first=False, mask=mask, bias=bias, **options
    )
    return out.swapaxes(-2, -3)


def _catalog_takes(q: Tensor, v: Tensor) -> bool:
    try:
        kernels.select("attention", q.dtype, (1, 1, 1, max(q.shape[-1], v.shape[-1])))
    except PlanError:
        return False
    return True


def _with_one_batch(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> list[Tensor]:
    """Broadcast to one batch, with an axis of heads. Keys and values keep as few heads as they both can."""
    rank = max(q.ndim, k.ndim, v.ndim, 3)
    q, k, v = (each.reshape((1,) * (rank - each.ndim) + each.shape) for each in (q, k, v))
    batch = common_shape("attention", *(each.shape[:-3] for each in (q, k, v)))
    key_heads = math.lcm(k.shape[-3], v.shape[-3])

    def spread(x: Tensor, heads: int) -> Tensor:
        if x.shape[-3] not in (1, heads):
            x = wt.take(x, wt.arange(heads) // (heads // x.shape[-3]), -3)
        return wt.broadcast_to(x, (*batch, heads, *x.shape[-2:]))

    return [
        spread(q, q.shape[-3] if grouped else max(q.shape[-3], key_heads)),
        spread(k, key_heads),
        spread(v, key_heads),
    ]


def _without_repeats(k: Tensor, v: Tensor) -> list[Tensor]:
    """Models repeat each key head for its group of query heads. The catalog reads it in place instead."""
    heads = k.shape[-3]
    for repeats in (count for count in range(heads, 1, -1) if heads % count == 0):
        split = [
            each.reshape((*each.shape[:-3], heads // repeats, repeats, *each.shape[-2:])) for each in (k, v)
        ]
        if all(each.size and placement(each).strides[-3] == 0 for each in split):
            return [each[..., 0, :, :] for each in split]
    return [k, v]


@rule("_scaled_dot_product_flash_attention_for_cpu", rounded=True)
def flash_attention(
    at: Site, q: Tensor, k: Tensor, v: Tensor, dropout: float, causal: bool, mask: Any, scale: Any
) -> list[Tensor | None]:
    """What autograd makes of attention. Its second result serves only PyTorch's own backward kernel."""
    return [attention(at, q, k, v, mask, dropout, causal, scale, True), None]


@rule("_scaled_dot_product_flash_attention_for_cpu_backward", rounded=True)
def flash_attention_backward(
    at: Site, gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, _: Any, __: Any, *options: Any
) -> list[Tensor]:
    # A repeat here is PyTorch's to sum, so each head needs its own gradient.
    own = [
        Tensor(copy_of(each._node), each.shape) if each is not _without_repeats(each, each)[0] else each
        for each in (k, v)
    ]
    return pulled_back(lambda *qkv: wt.asarray(flash_attention(at, *qkv, *options)[0]), [q, *own], gradient)
