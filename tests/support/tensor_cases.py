"""One case for each tensor operation, written once for any module with `wholeprog.tensor`'s names.

`NUMPY` and `pytorch()` are such modules. A case's inputs are floats, which get gradients, then indices.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
from scipy import special

import wholeprog.tensor as wt
from tests.support.tensors import buffer, evaluate, normal


@dataclass(frozen=True)
class Case:
    function: Callable
    shapes: list[tuple[int, ...]]
    indices: list = field(default_factory=list)

    def inputs(self, dtype=np.float32):
        floats = [normal(*shape, seed=seed, dtype=dtype) for seed, shape in enumerate(self.shapes)]
        return floats, [np.asarray(each, np.int32) for each in self.indices]

    def on_device(self, dtype=np.float32, **options):
        """The value, a seed of its shape, and the gradient of each float input."""
        floats, indices = self.inputs(dtype)
        tensors = [wt.asarray(buffer(f"in{n}", each)) for n, each in enumerate(floats + indices)]
        result = self.function(wt, *tensors)
        seed = normal(*result.shape, seed=99, dtype=result.dtype)
        gradients = wt.grad(result, tensors[: len(floats)], buffer("seed", seed))
        value, *gradients = evaluate(result, *gradients, **options)
        return value, seed, gradients


def _as(x, dtype):
    """PyTorch spells it otherwise."""
    return x.astype(dtype) if hasattr(x, "astype") else x.to(getattr(sys.modules["torch"], dtype))


def _transformer_block(m, x, qkv, gain, bias, out, labels):
    heads = m.transpose((m.layer_norm(x, gain, bias) @ qkv).reshape(6, 3, 2, 4), (1, 2, 0, 3))
    mixed = m.transpose(m.attention(heads[0], heads[1], heads[2], causal=True), (1, 0, 2)).reshape(6, 8)
    return m.cross_entropy(m.gelu(x + mixed) @ out, labels)


ROWS = [4, 0, 4, 2, 4, 0]
CASES = {
    "add": Case(lambda m, a, b: a + b, [(3, 5), (5,)]),
    "subtract": Case(lambda m, a, b: 1 - (a - b), [(3, 1, 5), (4, 1)]),
    "multiply": Case(lambda m, a, b: -a * b, [(3, 5), ()]),
    "divide": Case(lambda m, a, b: a / (b * b + 1) + 2 / (3 + a * a), [(3, 5), (3, 1)]),
    "floor_divide": Case(lambda m, a, b: 4 * a // b, [(3, 5), (3, 5)]),
    "remainder": Case(lambda m, a, b: 4 * a % b, [(3, 5), (3, 5)]),
    "power": Case(lambda m, a, b: (a * a + 0.5) ** b + a**3 + 2**b + b**0, [(3, 5), (3, 5)]),
    "exp_log_sqrt": Case(lambda m, a, b, c: m.exp(a) + m.log(b * b) + m.sqrt(m.abs(c)), [(37,)] * 3),
    "sin_cos": Case(lambda m, a, b: m.sin(a) + m.cos(b), [(37,)] * 2),
    "tanh_erf_sigmoid": Case(lambda m, a, b, c: m.tanh(a) + m.erf(b) + m.sigmoid(c), [(37,)] * 3),
    "logarithms": Case(
        lambda m, a, b: m.expm1(a) + m.exp2(b) + m.log1p(a * a) + m.log2(b * b) * m.log10(1 + a * a),
        [(37,)] * 2,
    ),
    "angles": Case(
        lambda m, a, b: m.tan(m.sin(a)) + m.arcsin(a / 4) * m.arccos(b / 4) + m.arctan(b) * m.arctan2(a, b),
        [(37,)] * 2,
    ),
    "hyperbolic": Case(
        lambda m, a, b: m.sinh(a) * m.cosh(b) + m.arcsinh(a) + m.arccosh(2 + b * b) + m.arctanh(a / 4),
        [(37,)] * 2,
    ),
    "rarities": Case(
        lambda m, a, b: m.erfc(a) + m.erfinv(b / 4) + m.hypot(a, b) * m.rsqrt(1 + a * a) + m.copysign(a, b),
        [(37,)] * 2,
    ),
    # A product with 4 is exact, so no dtype rounds it across a step.
    "rounding": Case(lambda m, a, b: m.rint(4 * a) * b + m.trunc(4 * b) + m.fmod(4 * a, b), [(37,)] * 2),
    "floor_ceil": Case(lambda m, a, b: m.floor(3 * a) * b + m.ceil(3 * b), [(37,)] * 2),
    "minimum_maximum": Case(lambda m, a, b, c: m.minimum(a, b) + 3 * m.maximum(b, c), [(37,)] * 3),
    "clip": Case(lambda m, a, b: m.clip(a, b * 0.1 - 0.5, b * 0.1 + 0.5), [(37,)] * 2),
    "where": Case(lambda m, a, b: m.where((a > b) & ~(a >= 1) | (b <= -1), a, 2 * b), [(37,)] * 2),
    "relu_silu": Case(lambda m, a, b: m.relu(a) + m.silu(b), [(300,)] * 2),
    "gelu": Case(lambda m, a, b: m.gelu(2 * a) + m.gelu(2 * b, approximate=True), [(37,)] * 2),
    "casts": Case(lambda m, a: _as(a, "float64") * _as(3 * a, "int32"), [(37,)]),
    "iota": Case(lambda m, a: a * m.arange(5) + m.arange(9, 0, -3)[:, None], [(3, 5)]),
    "stop_gradient": Case(lambda m, a: m.floor(a) * m.stop_gradient(m.ceil(a)) + a, [(37,)]),
    "sum": Case(lambda m, a: m.sum(a), [(7, 45)]),
    "sum_axes": Case(lambda m, a: m.sum(a, (0, 2), keepdims=True), [(3, 5, 7)]),
    "prod": Case(lambda m, a: m.prod(a, 0), [(3, 5)]),
    "mean": Case(lambda m, a: m.mean(a, 0), [(9, 5)]),
    "var": Case(lambda m, a: m.var(m.swapaxes(a, 0, -1), 1, ddof=1), [(9, 5)]),
    "max": Case(lambda m, a: m.max(a, -1), [(3, 45)]),
    "min": Case(lambda m, a: m.min(a), [(3, 15)]),
    "argmax": Case(lambda m, a: a[0] * m.argmax(a, 0) + a[1] * m.argmin(a, 0), [(9, 5)]),
    "cumsum": Case(lambda m, a: m.cumsum(a, 1), [(3, 45)]),
    "cumsum_columns": Case(lambda m, a: m.cumsum(a, 0), [(9, 5)]),
    "matmul": Case(lambda m, a, b: a @ b, [(5, 7), (7, 3)]),
    "matmul_transposed": Case(lambda m, a, b: a.T @ b.T, [(7, 5), (3, 7)]),
    "matmul_epilogue": Case(lambda m, a, b, c: m.relu(a @ b + c), [(2, 5, 7), (7, 3), (3,)]),
    "matmul_vectors": Case(lambda m, a, b, c: (a @ b @ c) * (b @ c), [(5,), (5, 7), (7,)]),
    "matmul_batches": Case(lambda m, a, b: a @ b, [(2, 1, 5, 7), (3, 7, 3)]),
    "einsum": Case(lambda m, a, b: m.einsum("bij,kjb->kbi", a, b), [(3, 5, 7), (3, 7, 3)]),
    "einsum_chain": Case(lambda m, a, b, c: m.einsum("ij,jk,kl", a, b, c), [(5, 7), (7, 3), (3, 5)]),
    "einsum_diagonal": Case(lambda m, a, b: m.einsum("iji,kl->ki", a, b), [(5, 3, 5), (3, 7)]),
    "softmax": Case(lambda m, a: m.softmax(3 * a), [(3, 45)]),
    "log_softmax": Case(lambda m, a: m.log_softmax(3 * a, 0), [(9, 5)]),
    "layer_norm": Case(lambda m, a, w, b: m.layer_norm(a, w, b), [(2, 3, 15), (15,), (15,)]),
    "layer_norm_plain": Case(lambda m, a: m.layer_norm(a, epsilon=0.5), [(15,)]),
    "rms_norm": Case(lambda m, a, w: m.rms_norm(a, w, epsilon=0.1), [(2, 3, 15), (15,)]),
    "attention": Case(lambda m, *qkv: m.attention(*qkv, scale=0.7), [(3, 5), (7, 5), (7, 3)]),
    "attention_causal": Case(lambda m, *qkv: m.attention(*qkv, causal=True), [(2, 2, 7, 5)] * 3),
    "attention_cached": Case(
        lambda m, *qkv: m.attention(*qkv, causal=True, offset=2, length=4, heads_first=False),
        [(3, 4, 5), (7, 2, 5), (7, 2, 3)],
    ),
    "attention_masked": Case(
        lambda m, q, k, v, bias, mask: m.attention(q, m.flip(k, (0,)), v[..., :3], mask=mask > 0, bias=bias),
        [(2, 3, 5), (2, 6, 5), (2, 6, 5), (3, 6)],
        [ROWS],
    ),
    "convolution": Case(
        lambda m, x, w, b: m.relu(m.convolution(x, w, b, stride=(2, 1), padding=1, groups=2)),
        [(2, 4, 5, 3), (6, 2, 3, 2), (6,)],
    ),
    "pooling": Case(lambda m, x: m.max_pool(x, 2) * m.average_pool(x, 2), [(2, 3, 4, 6)]),
    "resample": Case(lambda m, x: m.resample(x, (8, 12)), [(2, 3, 4, 6)]),
    "cross_entropy": Case(lambda m, a, labels: m.cross_entropy(3 * a, labels), [(6, 5)], [ROWS]),
    "cross_entropy_ignoring": Case(
        lambda m, a, labels: m.cross_entropy(a, labels, ignore_index=4), [(6, 5)], [ROWS]
    ),
    "sort": Case(lambda m, a: m.sort(a, 0), [(9, 5)]),
    "top_k": Case(lambda m, a: m.top_k(a, 3, 0)[0], [(9, 5)]),
    "reshape_transpose": Case(lambda m, a: m.transpose(a.T.reshape(3, -1, 2), (1, 2, 0)), [(6, 5)]),
    "broadcast_flip": Case(lambda m, a: m.flip(m.broadcast_to(a, (3, 7, 5)), (1, 2)), [(7, 1)]),
    "pad": Case(lambda m, a: m.pad(a, ((1, 2), (0, 3))), [(3, 5)]),
    "pad_negative": Case(lambda m, a: m.pad(a, ((-1, 2), (3, -2)), constant_values=7), [(3, 5)]),
    "concatenate": Case(lambda m, a, b: m.concatenate([a, m.exp(b), a]), [(3, 5), (1, 5)]),
    "concatenate_columns": Case(lambda m, a, b: m.concatenate([a, b], 1), [(3, 5), (3, 2)]),
    "stack": Case(lambda m, a, b: m.stack([a, a * b], -1), [(3, 5), (5,)]),
    "slices": Case(lambda m, a: a[1:-1] * a[2:] + a[-1], [(7, 5)]),
    "slices_inner": Case(lambda m, a: a[1::3, None, ..., 1:4], [(7, 2, 5)]),
    "gather_scalar": Case(lambda m, a, at: a[at], [(5,)], [3]),
    "gather_row": Case(lambda m, a, at: a[at], [(5, 7)], [3]),
    "gather_scalars": Case(lambda m, a, at: m.exp(a)[at] * 2, [(5,)], [ROWS]),
    "gather_rows": Case(lambda m, a, at: a[at.reshape(2, 3)], [(5, 7)], [ROWS]),
    "gather_pairs": Case(lambda m, a, i, j: a[i, :, j], [(5, 2, 3)], [ROWS, [2, 1, 2, 0, 0, 1]]),
    "take": Case(lambda m, a, at: m.take(a, at, 1), [(3, 5, 2)], [ROWS]),
    "take_along_axis": Case(lambda m, a, at: m.take_along_axis(a, at.reshape(3, 2), 1), [(3, 5)], [ROWS]),
    "put_along_axis": Case(
        lambda m, a, b, at: m.put_along_axis(a, at.reshape(3, 2), b, 1), [(3, 5), (3, 2)], [ROWS]
    ),
    "scatter_add_element": Case(lambda m, a, b, at: m.scatter_add(a, at, b), [(5,), ()], [3]),
    "scatter_add_row": Case(lambda m, a, b, at: m.scatter_add(a, at, b), [(5, 7), (7,)], [3]),
    "scatter_add_rows": Case(lambda m, a, b, at: m.scatter_add(a * a, at, b) * a, [(5, 7), (6, 7)], [ROWS]),
    "transformer_block": Case(_transformer_block, [(6, 8), (8, 24), (8,), (8,), (8, 5)], [ROWS]),
}


def _visible(queries, keys, causal, length, offset):
    query, key = np.indices((queries, keys))
    return (key < (keys if length is None else length)) & ((key <= query + offset) | (not causal))


def _numpy_attention(
    q, k, v, causal=False, scale=None, length=None, offset=0, heads_first=True, mask=True, bias=0
):
    if not heads_first:
        turned = (each.swapaxes(-2, -3) for each in (q, k, v))
        return _numpy_attention(*turned, causal, scale, length, offset).swapaxes(-2, -3)
    if q.ndim > 2:
        k, v = (np.repeat(each, q.shape[-3] // k.shape[-3], -3) for each in (k, v))
    scores = q @ k.swapaxes(-1, -2) * (scale or q.shape[-1] ** -0.5) + bias
    visible = _visible(*scores.shape[-2:], causal, length, offset) & mask
    return special.softmax(np.where(visible, scores, -np.inf), -1) @ v


def _numpy_convolution(x, weight, bias, stride, padding, groups):
    padded = np.pad(x, [(0, 0), (0, 0), (padding, padding), (padding, padding)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, weight.shape[2:], (2, 3))
    pairs = zip(
        np.split(windows[:, :, :: stride[0], :: stride[1]], groups, 1), np.split(weight, groups), strict=True
    )
    return np.concatenate([np.einsum("nchwij,ocij->nohw", *pair) for pair in pairs], 1) + bias[:, None, None]


def _numpy_pool(function):
    return lambda x, side: function(x.reshape(*x.shape[:2], -1, side, x.shape[3] // side, side), (3, 5))


def _numpy_gelu(x, approximate=False):
    if approximate:
        return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return x * special.ndtr(x)


def _numpy_pad(x, widths, constant_values=0):
    cut = x[tuple(slice(max(-before, 0), after if after < 0 else None) for before, after in widths)]
    return np.pad(cut, np.maximum(widths, 0), constant_values=constant_values)


def _numpy_scatter_add(x, indices, values):
    result = x.copy()
    np.add.at(result, indices, values)
    return result


def _numpy_put_along_axis(x, indices, values, axis):
    result = x.copy()
    np.put_along_axis(result, indices, values, axis)
    return result


def _numpy_cross_entropy(x, labels, ignore_index=None):
    return -special.log_softmax(x, -1)[np.arange(len(x)), labels][labels != ignore_index].mean()


def _numpy_layer_norm(x, weight=1, bias=0, epsilon=1e-5):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon) * weight + bias


def _names_of(module):
    return {name: getattr(module, name) for name in wt.__all__ if hasattr(module, name)}


NUMPY = SimpleNamespace(
    **_names_of(np)
    | {
        "attention": _numpy_attention,
        "cross_entropy": _numpy_cross_entropy,
        "average_pool": _numpy_pool(np.mean),
        "convolution": _numpy_convolution,
        "max_pool": _numpy_pool(np.max),
        "resample": lambda x, size: x.repeat(size[0] // x.shape[2], 2).repeat(size[1] // x.shape[3], 3),
        "erfc": special.erfc,
        "erfinv": special.erfinv,
        "put_along_axis": _numpy_put_along_axis,
        "rms_norm": lambda x, weight, epsilon: (
            x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * weight
        ),
        "rsqrt": lambda x: x**-0.5,
        "top_k": lambda x, k, axis: [np.take(-np.sort(-x, axis), range(k), axis)],
        "erf": special.erf,
        "gelu": _numpy_gelu,
        "layer_norm": _numpy_layer_norm,
        "log_softmax": lambda x, axis=-1: special.log_softmax(x, axis),
        "pad": _numpy_pad,
        "relu": lambda x: np.maximum(x, 0),
        "scatter_add": _numpy_scatter_add,
        "sigmoid": special.expit,
        "silu": lambda x: x * special.expit(x),
        "softmax": lambda x, axis=-1: special.softmax(x, axis),
        "stop_gradient": lambda x: x,
    }
)


def pytorch():
    import torch
    from torch.nn import functional

    def attention(
        q, k, v, causal=False, scale=None, length=None, offset=0, heads_first=True, mask=True, bias=None
    ):
        if not heads_first:
            turned = (each.transpose(-2, -3) for each in (q, k, v))
            return attention(*turned, causal, scale, length, offset).transpose(-2, -3)
        mask = torch.tensor(_visible(q.shape[-2], k.shape[-2], causal, length, offset)) & mask
        mask = mask if bias is None else bias.masked_fill(~mask, -math.inf)
        return functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=q.ndim > 2)

    def pad(x, widths, constant_values=0):
        return functional.pad(x, [width for pair in widths[::-1] for width in pair], value=constant_values)

    def layer_norm(x, weight=None, bias=None, epsilon=1e-5):
        return functional.layer_norm(x, x.shape[-1:], weight, bias, epsilon)

    return SimpleNamespace(
        **_names_of(torch)
        | {
            "attention": attention,
            "cross_entropy": functional.cross_entropy,
            "gelu": lambda x, approximate=False: functional.gelu(
                x, approximate="tanh" if approximate else "none"
            ),
            "layer_norm": layer_norm,
            "log_softmax": lambda x, axis=-1: functional.log_softmax(x, axis),
            "max": torch.amax,
            "min": torch.amin,
            "average_pool": functional.avg_pool2d,
            "convolution": functional.conv2d,
            "max_pool": functional.max_pool2d,
            "resample": functional.interpolate,
            "pad": pad,
            "put_along_axis": lambda x, indices, values, axis: x.scatter(axis, indices, values),
            "rint": torch.round,
            "rms_norm": lambda x, weight, epsilon: functional.rms_norm(x, x.shape[-1:], weight, epsilon),
            "sort": lambda x, axis: x.sort(axis).values,
            "take_along_axis": torch.take_along_dim,
            "top_k": torch.topk,
            "scatter_add": lambda x, indices, values: x.index_put((indices,), values, accumulate=True),
            "silu": functional.silu,
            "softmax": lambda x, axis=-1: functional.softmax(x, axis),
            "stop_gradient": torch.Tensor.detach,
            "take": lambda x, indices, axis: x.index_select(axis, indices),
            "transpose": torch.permute,
            "var": lambda x, axis, ddof: torch.var(x, axis, correction=ddof),
        }
    )


def finite_differences(function, arrays, step=1e-6):
    """The gradient of a scalar function of float64 arrays, by central differences."""
    gradients = [np.zeros(each.shape) for each in arrays]
    for array, gradient in zip(arrays, gradients, strict=True):
        for position in np.ndindex(array.shape):
            middle = array[position].copy()
            for sign in (1, -1):
                array[position] = middle + sign * step
                gradient[position] += sign * function(*arrays) / (2 * step)
            array[position] = middle
    return gradients
