"""Convolution, pooling and resampling, and their backward passes."""

from __future__ import annotations

from functools import partial
from typing import Any

import wholeprog.tensor as wt
from wholeprog.kernels.dtypes import I32
from wholeprog.pytorch.rules.table import Function, Site, rule
from wholeprog.tensor.gradients import pulled_back
from wholeprog.tensor.spatial import unpooled
from wholeprog.tensor.tape import Tensor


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
