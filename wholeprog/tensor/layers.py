"""Softmax, layer norm, attention and cross-entropy. The catalog computes them; the tape, their gradients."""

from __future__ import annotations

import math
from collections.abc import Callable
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
from wholeprog.tensor.conversion import arange, asarray, of_one_dtype, require_flags, weak_kind, widened
from wholeprog.tensor.elementwise import exp, sqrt, where
from wholeprog.tensor.indexing import checked_index
from wholeprog.tensor.products import einsum
from wholeprog.tensor.shapes import checked_axis, moved
from wholeprog.tensor.tape import Tensor, TensorLike, with_pullback
from wholeprog.validation import checked_integer


def softmax(x: TensorLike, axis: int = -1) -> Tensor:
    """`exp(x) / sum(exp(x))` along the axis, without overflow."""
    rows, axis = _rows("softmax", x, axis)

    def pullback(gradient: Tensor) -> list[Tensor]:
        weights, gradient = widened(result), widened(gradient)
        return [(weights * (gradient - (gradient * weights).sum(-1, keepdims=True))).astype(rows.dtype)]

    result: Tensor = from_catalog(kernels.softmax, [rows], rows.shape, pullback)
    return moved(result, -1, axis)


def log_softmax(x: TensorLike, axis: int = -1) -> Tensor:
    """`x - log(sum(exp(x)))` along the axis, without overflow."""
    rows, axis = _rows("log_softmax", x, axis)

    def pullback(gradient: Tensor) -> list[Tensor]:
        gradient = widened(gradient)
        return [(gradient - exp(widened(result)) * gradient.sum(-1, keepdims=True)).astype(rows.dtype)]

    result: Tensor = from_catalog(kernels.log_softmax, [rows], rows.shape, pullback)
    return moved(result, -1, axis)


def _rows(operation: str, x: TensorLike, axis: int) -> tuple[Tensor, int]:
    """With that axis last, where the catalog wants it."""
    (values,) = of_one_dtype(operation, x, least="f")
    axis = checked_axis(operation, axis, values.shape)
    return moved(values, axis, -1), axis


def cross_entropy(logits: TensorLike, labels: TensorLike, *, ignore_index: int | None = None) -> Tensor:
    """The mean of `-log_softmax(logits)[..., label]`. The classes are the last axis.

    A label that is out of range at run time adds nothing and gets no gradient, but still counts in the mean.
    One that equals `ignore_index` does not count either, as in PyTorch.
    """
    if ignore_index is not None:
        ignore_index = checked_integer(ignore_index, "cross_entropy: ignore_index")
    scores, _ = _rows("cross_entropy", logits, -1)
    *leading, classes = scores.shape
    what = f"cross_entropy of the shape {scores.shape}"
    if not isinstance(labels, Tensor | View | Expression):
        weak_kind(what, labels)  # refuses what is no array
        counted = np.asarray(labels)[np.asarray(labels) != ignore_index]
        checked_index(what, counted, classes)
        if np.any(counted < 0):
            # As an index it would be the last class, and in a buffer it would be no class.
            raise PlanError(f"cross_entropy: the label {np.min(counted)} is negative; classes count from 0")
        labels = asarray(labels, I64)
    wanted = checked_index(what, labels, classes)
    if wanted.shape != tuple(leading):
        raise PlanError(
            f"cross_entropy: logits of shape {scores.shape} need labels of shape {tuple(leading)}, "
            f"not {wanted.shape}"
        )
    rows, wanted = wanted.size, wanted.reshape(-1).astype(I64)
    count: TensorLike = rows
    if ignore_index is not None:
        count, wanted = (wanted != ignore_index).sum(), where(wanted == ignore_index, -1, wanted)
    logs = log_softmax(scores).reshape(rows, classes)
    loss = (widened(logs[arange(rows), wanted]).sum() / -count).astype(scores.dtype)

    def pullback(gradient: Tensor) -> list[Tensor | None]:
        label = wanted[:, None]
        errors = (exp(widened(logs)) - (arange(classes) == label)) * (widened(gradient) / count)
        errors = where((label >= 0) & (label < classes), errors, 0)
        return [errors.astype(scores.dtype).reshape(scores.shape), None]

    return with_pullback(loss, [scores, wanted], pullback)


def layer_norm(
    x: TensorLike, weight: TensorLike = None, bias: TensorLike = None, *, epsilon: float = 1e-5
) -> Tensor:
    """`(x - mean) / sqrt(variance + epsilon) * weight + bias`, along the last axis."""
    return _normalized("layer_norm", x, {"weight": weight, "bias": bias}, epsilon)


def rms_norm(x: TensorLike, weight: TensorLike = None, *, epsilon: float = 1e-5) -> Tensor:
    """`x / sqrt(mean(x * x) + epsilon) * weight`, along the last axis."""
    return _normalized("rms_norm", x, {"weight": weight}, epsilon)


def _normalized(operation: str, x: TensorLike, given: dict[str, TensorLike], epsilon: float) -> Tensor:
    """The catalog's norm of that name."""
    given = {name: value for name, value in given.items() if value is not None}
    rows, *others = of_one_dtype(operation, x, *given.values(), least="f")
    affine = dict(zip(given, others, strict=True))
    checked_axis(operation, -1, rows.shape)
    _require_number(f"{operation}: epsilon", epsilon)
    for name, each in affine.items():
        if each.shape != rows.shape[-1:]:
            raise PlanError(
                f"{operation}: the shape {rows.shape} needs a {name} of shape {rows.shape[-1:]}, "
                f"not {each.shape}"
            )

    def normalize(rows: View, *views: View) -> Schedule:
        function: Callable[..., Schedule] = getattr(kernels, operation)
        return function(rows, views[-1], epsilon=epsilon, **dict(zip(affine, views, strict=False)))

    def centred(values: Tensor) -> Tensor:
        return values - values.mean(-1, keepdims=True) if operation == "layer_norm" else values

    def pullback(gradient: Tensor) -> list[Tensor]:
        values, gradient = centred(widened(rows)), widened(gradient)
        spread = sqrt((values * values).mean(-1, keepdims=True) + epsilon)
        normal, scaled = values / spread, gradient * affine["weight"] if "weight" in affine else gradient
        terms = {"weight": gradient * normal, "bias": gradient}
        found = [
            (centred(scaled) - normal * (scaled * normal).mean(-1, keepdims=True)) / spread,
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
