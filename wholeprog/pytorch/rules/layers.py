"""Products, softmax and the norms, which reach the catalog whole."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import wholeprog.tensor as wt
from wholeprog.dtypes import is_float
from wholeprog.kernels.dtypes import wide
from wholeprog.pytorch.rules.pointwise import scaled
from wholeprog.pytorch.rules.table import Site, rule, with_axis
from wholeprog.tensor.conversion import widened
from wholeprog.tensor.layers import batch_norm
from wholeprog.tensor.tape import Tensor


@rule("mm bmm matmul mv dot _int_mm", rounded=True)
def matmul(_: Site, a: Tensor, b: Tensor) -> Tensor:
    return wt.matmul(a, b, dtype=wide(a.dtype) if is_float(a.dtype) else None)


@rule("linear", rounded=True)
def linear(at: Site, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = matmul(at, x, weight.T)
    return product if bias is None else product + at.computed(bias)


@rule("addmm", rounded=True)
def addmm(at: Site, addend: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Tensor:
    product = scaled(at, matmul(at, a, b), alpha)
    return product if beta == 0 else product + scaled(at, addend, beta)


@rule("_trilinear")
def trilinear(at: Site, *arguments: Any) -> Tensor:
    """The sum over some axes of a product of three, each of which first gets new axes of one element."""
    product, rank = at.computed(1), arguments[0].ndim + len(arguments[3])
    for factor, new_axes in zip(arguments[:3], arguments[3:6], strict=True):
        product = product * factor[tuple(None if axis in new_axes else slice(None) for axis in range(rank))]
    return wt.sum(product, arguments[6])


@rule("_softmax")
def softmax(at: Site, x: Tensor, axis: int, *_: Any) -> Tensor:
    return wt.softmax(with_axis(x), axis)


@rule("_log_softmax")
def log_softmax(at: Site, x: Tensor, axis: int, *_: Any) -> Tensor:
    return wt.log_softmax(with_axis(x), axis)


def _rows(x: Tensor, shape: list[int]) -> Tensor:
    """With the normalized axes made one."""
    return x.reshape((*x.shape[: x.ndim - len(shape)], math.prod(shape)))


def _flat(*vectors: Tensor | None) -> list[Tensor | None]:
    return [None if each is None else each.reshape(-1) for each in vectors]


@rule("native_layer_norm")
def layer_norm(at: Site, x: Tensor, shape: list[int], weight: Any, bias: Any, epsilon: float) -> list[Tensor]:
    """The statistics are dead work unless a backward pass wants them."""
    rows = _rows(x, shape)
    mean = wt.mean(widened(rows), -1, keepdims=True) if rows.shape[-1] else wt.zeros((*rows.shape[:-1], 1))
    inverse = wt.rsqrt(wt.var(widened(rows), -1, keepdims=True) + epsilon)
    if epsilon >= 0 and x.dtype == at.dtype:
        return [wt.layer_norm(rows, *_flat(weight, bias), epsilon=epsilon), mean, inverse]
    # A 16-bit operand that is still in float32 stays so, and its weight and bias fuse with what follows.
    # The catalog takes no negative epsilon.
    normal = wt.layer_norm(rows, epsilon=epsilon) if epsilon >= 0 else (rows - mean) * inverse
    normal = normal.reshape(x.shape) * (1 if weight is None else weight)
    return [normal + (0 if bias is None else bias), mean, inverse]


@rule("_fused_rms_norm", rounded=True)
def rms_norm_and_scale(
    _: Site, x: Tensor, shape: list[int], weight: Any, epsilon: float | None
) -> list[Tensor]:
    rows = _rows(x, shape)
    epsilon = float(np.finfo(wide(x.dtype)).eps) if epsilon is None else epsilon
    return [
        wt.rms_norm(rows, *_flat(weight), epsilon=epsilon),
        wt.rsqrt(wt.mean(widened(rows) ** 2, -1) + epsilon),
    ]


@rule("rms_norm", rounded=True)
def rms_norm(at: Site, *arguments: Any) -> Tensor:
    return rms_norm_and_scale(at, *arguments)[0]


@rule("_native_batch_norm_legit_no_training")
def stored_batch_norm(
    at: Site, x: Tensor, scale: Any, bias: Any, mean: Tensor, variance: Tensor, _: float, epsilon: float
) -> list[Tensor]:
    vectors = (
        mean,
        variance,
        wt.ones(mean.shape) if scale is None else scale,
        wt.zeros(mean.shape) if bias is None else bias,
    )
    mean, variance, scale, bias = map(at.computed, vectors)
    return [batch_norm(at.computed(x), mean, variance, scale, bias, epsilon), wt.zeros(0), wt.zeros(0)]
