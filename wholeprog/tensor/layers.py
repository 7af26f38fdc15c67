"""Softmax, layer norm, attention and cross-entropy. The catalog computes them; the tape, their gradients."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from wholeprog import kernels
from wholeprog.dsl.buffers import View
from wholeprog.dsl.expressions import Expression, Scalar
from wholeprog.dsl.schedule import Schedule
from wholeprog.errors import PlanError
from wholeprog.kernels.dtypes import I64, wide
from wholeprog.kernels.operands import Number
from wholeprog.tensor.calls import from_catalog
from wholeprog.tensor.conversion import arange, asarray, of_one_dtype, require_flags
from wholeprog.tensor.elementwise import exp, sqrt, where
from wholeprog.tensor.indexing import checked_index
from wholeprog.tensor.products import einsum
from wholeprog.tensor.shapes import checked_axis, moved
from wholeprog.tensor.tape import Tensor, TensorLike, with_pullback
from wholeprog.validation import checked_integer


def softmax(x: TensorLike, axis: int = -1) -> Tensor:
    rows, axis = _rows("softmax", x, axis)

    def pullback(gradient: Tensor) -> list[Tensor]:
        return [result * (gradient - (gradient * result).sum(-1, keepdims=True))]

    result: Tensor = from_catalog(kernels.softmax, [rows], rows.shape, pullback)
    return moved(result, -1, axis)


def log_softmax(x: TensorLike, axis: int = -1) -> Tensor:
    rows, axis = _rows("log_softmax", x, axis)

    def pullback(gradient: Tensor) -> list[Tensor]:
        return [gradient - exp(result) * gradient.sum(-1, keepdims=True)]

    result: Tensor = from_catalog(kernels.log_softmax, [rows], rows.shape, pullback)
    return moved(result, -1, axis)


def _rows(operation: str, x: TensorLike, axis: int) -> tuple[Tensor, int]:
    """With that axis last, where the catalog wants it."""
    (values,) = of_one_dtype(operation, x, least="f")
    axis = checked_axis(operation, axis, values.shape)
    return moved(values, axis, -1), axis


def cross_entropy(logits: TensorLike, labels: TensorLike) -> Tensor:
    """The mean of `-log_softmax(logits)[..., label]`. The classes are the last axis.

    A label that is out of range at run time adds nothing and gets no gradient, but still counts in the mean.
    """
    scores, _ = _rows("cross_entropy", logits, -1)
    *leading, classes = scores.shape
    wanted = checked_index(f"cross_entropy of the shape {scores.shape}", labels, classes)
    if not isinstance(labels, Tensor | View | Expression) and np.any(np.asarray(labels) < 0):
        # As an index it would be the last class, and in a buffer it would be no class.
        raise PlanError(f"cross_entropy: the label {np.min(labels)} is negative; classes count from 0")
    if wanted.shape != tuple(leading):
        raise PlanError(
            f"cross_entropy: logits of shape {scores.shape} need labels of shape {tuple(leading)}, "
            f"not {wanted.shape}"
        )
    count, wanted = wanted.size, wanted.reshape(-1)
    logs = log_softmax(scores).reshape(count, classes)
    loss = (logs[arange(count), wanted].astype(wide(scores.dtype)) / -count).sum().astype(scores.dtype)

    def pullback(gradient: Tensor) -> list[Tensor | None]:
        label = wanted.astype(I64 if wanted.dtype.kind == "u" else wanted.dtype)[:, None]
        errors = where((label >= 0) & (label < classes), exp(logs) - (arange(classes) == label), 0)
        share = gradient.astype(wide(scores.dtype)) / count
        return [(errors * share).astype(scores.dtype).reshape(scores.shape), None]

    return with_pullback(loss, [scores, wanted], pullback)


def layer_norm(
    x: TensorLike, weight: TensorLike = None, bias: TensorLike = None, *, epsilon: float = 1e-5
) -> Tensor:
    """`(x - mean) / sqrt(variance + epsilon) * weight + bias`, along the last axis."""
    given = {name: value for name, value in (("weight", weight), ("bias", bias)) if value is not None}
    rows, *others = of_one_dtype("layer_norm", x, *given.values(), least="f")
    affine = dict(zip(given, others, strict=True))
    checked_axis("layer_norm", -1, rows.shape)
    _require_number("layer_norm: epsilon", epsilon)
    for name, each in affine.items():
        if each.shape != rows.shape[-1:]:
            raise PlanError(
                f"layer_norm: the shape {rows.shape} needs a {name} of shape {rows.shape[-1:]}, "
                f"not {each.shape}"
            )

    def normalize(rows: View, *views: View) -> Schedule:
        named: dict[str, Any] = dict(zip(affine, views, strict=False))
        return kernels.layer_norm(rows, views[-1], epsilon=epsilon, **named)

    def pullback(gradient: Tensor) -> list[Tensor]:
        values, gradient = (each.astype(wide(rows.dtype)) for each in (rows, gradient))
        centred = values - values.mean(-1, keepdims=True)
        spread = sqrt((centred * centred).mean(-1, keepdims=True) + epsilon)
        normal, scaled = centred / spread, gradient * affine["weight"] if "weight" in affine else gradient
        through_statistics = scaled.mean(-1, keepdims=True) + normal * (scaled * normal).mean(
            -1, keepdims=True
        )
        terms = {"weight": gradient * normal, "bias": gradient}
        found = [
            (scaled - through_statistics) / spread,
            *(terms[name].sum(range(rows.ndim - 1)) for name in affine),
        ]
        return [each.astype(rows.dtype) for each in found]

    return from_catalog(normalize, [rows, *others], rows.shape, pullback)


def attention(
    q: TensorLike,
    k: TensorLike,
    v: TensorLike,
    *,
    causal: bool = False,
    scale: Number | None = None,
    length: Number | None = None,
    offset: Number = 0,
    heads_first: bool = True,
) -> Tensor:
    """`softmax(scale * q @ k.T) @ v` for each head, with the operands and options of `kernels.attention`.

    The result is computed without storing the scores. Its gradient stores them.
    """
    q, k, v = of_one_dtype("attention", q, k, v, least="f")
    require_flags("attention", causal=causal, heads_first=heads_first)
    heads, keys = _heads_and_keys(q, k, v, heads_first)
    kernels.select("attention", q.dtype, (heads, 1, keys, max(q.shape[-1], v.shape[-1])))  # too deep a head
    scale = (
        1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else _require_number("attention: scale", scale)
    )
    length = keys if length is None else _integer("attention: length", length, 0, keys)
    offset = _integer("attention: offset", offset)

    def pullback(gradient: Tensor) -> list[Tensor]:
        visible = seen = arange(keys) < length
        if causal:
            queries = q.shape[-2 if heads_first or q.ndim == 2 else -3]
            visible = seen & (arange(keys) - arange(queries)[:, None] <= offset)
            seen = seen & (arange(keys) - (queries - 1) <= offset)
        split = [_by_heads(each.astype(wide(q.dtype)), k, heads_first) for each in (gradient, q, k, v)]
        found = _attention_gradients(*split, visible=visible, seen=seen, scale=asarray(scale, wide(q.dtype)))
        return [_as_given(each, given, heads_first) for each, given in zip(found, (q, k, v), strict=True)]

    function = partial(
        kernels.attention, causal=causal, scale=scale, length=length, offset=offset, heads_first=heads_first
    )
    return from_catalog(function, [q, k, v], q.shape[:-1] + v.shape[-1:], pullback)


def _heads_and_keys(q: Tensor, k: Tensor, v: Tensor, heads_first: bool) -> tuple[int, int]:
    def refuse(other: str, tensor: Tensor, problem: str) -> PlanError:
        return PlanError(f"attention: k of shape {k.shape} and {other} of shape {tensor.shape} {problem}")

    if k.ndim < 2 or q.ndim != k.ndim:
        raise refuse("q", q, "must have the same number of axes, and at least (tokens, depth)")
    if q.shape[:-3] != k.shape[:-3] or q.shape[-1] != k.shape[-1]:
        raise refuse("q", q, "must agree in batch and depth")
    if v.shape[:-1] != k.shape[:-1]:
        raise refuse("v", v, "must agree in all but depth")
    if k.ndim == 2:
        return 1, k.shape[0]
    head_axis, token_axis = (-3, -2) if heads_first else (-2, -3)
    if not k.shape[head_axis] or q.shape[head_axis] % k.shape[head_axis]:
        raise refuse("q", q, "do not fit: q's heads must be a multiple of k's")
    return q.shape[head_axis], k.shape[token_axis]


def _by_heads(x: Tensor, k: Tensor, heads_first: bool) -> Tensor:
    """As (batch and key heads, query heads for each of those, tokens, depth)."""
    if x.ndim == 2:
        return x[None, None]
    if not heads_first:
        x, k = moved(x, -2, -3), moved(k, -2, -3)
    return x.reshape(math.prod(k.shape[:-2]), x.shape[-3] // k.shape[-3], *x.shape[-2:])


def _as_given(x: Tensor, given: Tensor, heads_first: bool) -> Tensor:
    """Undoes `_by_heads`."""
    if heads_first or given.ndim == 2:
        return x.reshape(given.shape).astype(given.dtype)
    return moved(x.reshape(moved(given, -2, -3).shape), -2, -3).astype(given.dtype)


def _attention_gradients(*tensors: Tensor, visible: Tensor, seen: Tensor, scale: Tensor) -> list[Tensor]:
    gradient, q, k, v = tensors
    # Keys that no query sees may be anything, as in a cache that is partly filled, and 0 * NaN is NaN.
    k, v = (where(seen[:, None], each[:, 0], 0) for each in (k, v))
    scores = where(visible, einsum("hgqd,hkd->hgqk", q, k) * scale, -math.inf)
    weights = where(visible, softmax(scores), 0)
    by_weight = einsum("hgqd,hkd->hgqk", gradient, v)
    by_score = weights * (by_weight - (weights * by_weight).sum(-1, keepdims=True)) * scale
    return [
        einsum("hgqk,hkd->hgqd", by_score, k),
        einsum("hgqk,hgqd->hkd", by_score, q),
        einsum("hgqk,hgqd->hkd", weights, gradient),
    ]


def _require_number(what: str, value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, int | float | np.number | Expression):
        raise PlanError(f"{what} is {value!r}; it must be a number, a wp.Scalar or a table's entry")
    return float(value) if isinstance(value, np.number) else value


def _integer(what: str, value: Any, least: int | None = None, most: int | None = None) -> Number:
    if isinstance(value, Scalar):
        return value + 0  # as an expression it suits an argument of any width
    return value if isinstance(value, Expression) else checked_integer(value, what, least, most)
