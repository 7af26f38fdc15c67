"""Products, norms, attention, convolution, pooling and resampling, which reach the catalog whole."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import ml_dtypes

import wholeprog.tensor as wt
from wholeprog import kernels
from wholeprog.dtypes import is_float
from wholeprog.errors import PlanError
from wholeprog.kernels.dtypes import BOOL, I32, wide
from wholeprog.pytorch.rules.pointwise import scaled
from wholeprog.pytorch.rules.table import Function, Site, rule, with_axis
from wholeprog.tensor.attending import spelled_out
from wholeprog.tensor.conversion import widened
from wholeprog.tensor.gradients import pulled_back
from wholeprog.tensor.graph import copy_of
from wholeprog.tensor.layers import batch_norm
from wholeprog.tensor.shapes import common_shape, placement
from wholeprog.tensor.spatial import unpooled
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


@rule("native_layer_norm", rounded=True)
def layer_norm(_: Site, x: Tensor, shape: list[int], weight: Any, bias: Any, epsilon: float) -> list[Tensor]:
    """The statistics are dead work unless a backward pass wants them."""
    rows = _rows(x, shape)
    mean = wt.mean(widened(rows), -1, keepdims=True) if rows.shape[-1] else wt.zeros((*rows.shape[:-1], 1))
    inverse = wt.rsqrt(wt.var(widened(rows), -1, keepdims=True) + epsilon)
    if epsilon >= 0:  # The catalog takes no other.
        return [wt.layer_norm(rows, *_flat(weight, bias), epsilon=epsilon), mean, inverse]
    normal = ((rows - mean) * inverse).reshape(x.shape) * (1 if weight is None else weight)
    return [normal + (0 if bias is None else bias), mean, inverse]


@rule("_fused_rms_norm", rounded=True)
def rms_norm_and_scale(
    _: Site, x: Tensor, shape: list[int], weight: Any, epsilon: float | None
) -> list[Tensor]:
    rows = _rows(x, shape)
    epsilon = float(ml_dtypes.finfo(wide(x.dtype)).eps) if epsilon is None else epsilon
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
    return [batch_norm(at.computed(x), *map(at.computed, vectors), epsilon), wt.zeros(0), wt.zeros(0)]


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


@rule("convolution", rounded=True)
def convolution(
    _: Site,
    x: Tensor,
    weight: Tensor,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    extra: Any,
    groups: int,
) -> Tensor:
    options = {
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "output_padding": extra if transposed else 0,
    }
    return wt.convolution(x, weight, bias, groups=groups, transposed=transposed, **options)


@rule("convolution_backward", rounded=True)
def convolution_backward(
    at: Site, gradient: Tensor, x: Tensor, weight: Tensor, _: Any, *arguments: Any
) -> list[Tensor | None]:
    *options, wanted = arguments
    inputs = [x, weight, wt.zeros(gradient.shape[1], x.dtype)]
    found = pulled_back(lambda *inputs: convolution(at, *inputs, *options), inputs, gradient)
    return [each if is_wanted else None for each, is_wanted in zip(found, wanted, strict=True)]


def _planes(x: Tensor, axes: int) -> Tensor:
    """With a batch, which PyTorch lets an input leave out."""
    return x if x.ndim == axes + 2 else x[None]


def _max_pool(
    axes: int, _: Site, x: Tensor, window: Any, stride: Any, padding: Any, dilation: Any, ceil: bool
) -> Any:
    options = {"stride": stride or None, "padding": padding, "dilation": dilation, "ceil_mode": ceil}
    return wt.max_pool(_planes(x, axes), window, return_indices=True, **options)


def _max_pool_backward(
    axes: int, _: Site, gradient: Tensor, x: Tensor, window: Any, stride: Any, *arguments: Any
) -> Tensor:
    *given, indices = arguments
    each = [tuple(option) * (axes // len(option)) for option in (window, stride or window, *given[:2])]
    options = dict(
        zip(("window", "stride", "padding", "dilation", "ceil_mode"), (*each, given[2]), strict=True)
    )
    return unpooled(
        _planes(gradient, axes), _planes(indices, axes).astype(I32), _planes(x, axes).shape, options
    )


def _adaptive_max_pool(axes: int, _: Site, x: Tensor, size: Any) -> Any:
    return wt.max_pool(_planes(x, axes), size=size, return_indices=True)


def _average_pool(
    axes: int,
    _: Site,
    x: Tensor,
    window: Any,
    stride: Any,
    padding: Any,
    ceil: bool,
    count_padding: bool,
    divisor: int | None,
) -> Tensor:
    options = {"stride": stride or None, "padding": padding, "ceil_mode": ceil, "divisor": divisor}
    return wt.average_pool(_planes(x, axes), window, count_padding=count_padding, **options)


def _adaptive_average_pool(axes: int, _: Site, x: Tensor, size: Any) -> Tensor:
    return wt.average_pool(_planes(x, axes), size=size)


def _pool_backward(pool: Function, axes: int, at: Site, gradient: Tensor, x: Tensor, *options: Any) -> Tensor:
    options = options or (gradient.shape[-axes:],)  # An adaptive pool's one option is the size of its result.
    return pulled_back(lambda x: pool(axes, at, x, *options), [x], _planes(gradient, axes))[0]


def _resample(mode: str, _: Site, x: Tensor, size: Any, *arguments: Any) -> Tensor:
    corners, *scales = arguments if mode in ("linear", "cubic") else (False, *arguments)
    factors = scales if all(scales) else None
    return wt.resample(x, size, mode=mode, align_corners=corners, scale_factor=factors)


def _resample_backward(
    mode: str, at: Site, gradient: Tensor, size: Any, shape: Any, *arguments: Any
) -> Tensor:
    return pulled_back(
        lambda x: _resample(mode, at, x, size, *arguments), [wt.zeros(shape, gradient.dtype)], gradient
    )[0]


for _axes in (2, 3):
    rule(f"max_pool{_axes}d_with_indices", rounded=True)(partial(_max_pool, _axes))
    rule(f"max_pool{_axes}d_with_indices_backward")(partial(_max_pool_backward, _axes))
    rule(f"adaptive_max_pool{_axes}d", rounded=True)(partial(_adaptive_max_pool, _axes))
    for _name, _pool in (
        (f"avg_pool{_axes}d", _average_pool),
        (f"_adaptive_avg_pool{_axes}d", _adaptive_average_pool),
    ):
        rule(_name)(partial(_pool, _axes))
        rule(f"{_name}_backward")(partial(_pool_backward, _pool, _axes))

for _mode, _names in {
    "nearest": "upsample_nearest1d upsample_nearest2d upsample_nearest3d",
    "nearest_exact": "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d",
    "linear": "upsample_linear1d upsample_bilinear2d upsample_trilinear3d",
    "cubic": "upsample_bicubic2d",
}.items():
    rule(_names)(partial(_resample, _mode))
    rule(" ".join(f"{name}_backward" for name in _names.split()))(partial(_resample_backward, _mode))
