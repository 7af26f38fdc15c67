"""Softmax, norms and cross-entropy. The catalog computes them; the tape, their gradients."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from wholeprog import kernels
from wholeprog.dsl.buffers import View
from wholeprog.dsl.schedule import Schedule
from wholeprog.errors import PlanError
from wholeprog.kernels.dtypes import I64
from wholeprog.plan.expressions import Expression
from wholeprog.tensor.calls import from_catalog
from wholeprog.tensor.conversion import arange, asarray, of_one_dtype, require_number, weak_kind, widened
from wholeprog.tensor.elementwise import applied, exp, sqrt, where
from wholeprog.tensor.indexing import checked_index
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
    require_number(f"{operation}: epsilon", epsilon)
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


def batch_norm(
    x: Tensor, mean: Tensor, variance: Tensor, scale: Tensor, bias: Tensor, epsilon: float
) -> Tensor:
    """With statistics that are given, one for each element of axis 1. It can fold into a convolution."""

    def derivative(g: Tensor, _: Tensor, *operands: Tensor) -> list[Tensor | None]:
        x, mean, variance, scale, _, epsilon = operands
        inverse = 1 / sqrt(variance + epsilon)
        by_x, by_scale = g * scale * inverse, g * (x - mean) * inverse
        return [by_x, -by_x, -0.5 * by_scale * scale * inverse * inverse, by_scale, g, None]

    vectors = (each.reshape((-1,) + (1,) * (x.ndim - 2)) for each in (mean, variance, scale, bias))
    return applied("batch_norm", [x, *vectors, epsilon], derivative, least="f")
