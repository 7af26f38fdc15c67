"""Convolution, pooling and resampling of (batch, channels, *spatial) arrays, with one to three spatial axes.

Layouts, options and values are PyTorch's. The catalog computes each of them, and each gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

from wholeprog import kernels
from wholeprog.dsl.schedule import Schedule
from wholeprog.errors import PlanError
from wholeprog.kernels.dtypes import I32
from wholeprog.tensor.calls import from_catalog, with_results
from wholeprog.tensor.conversion import of_one_dtype, require_flags
from wholeprog.tensor.graph import Lines, Product, Shape
from wholeprog.tensor.indexing import take_along_axis
from wholeprog.tensor.tape import Tensor, TensorLike, record, with_pullback
from wholeprog.validation import checked_integer

PerAxis = int | Sequence[int]  # one number for all the spatial axes, or one for each


def convolution(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    *,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    transposed: bool = False,
    output_padding: PerAxis = 0,
) -> Tensor:
    """As PyTorch's `conv1d` to `conv3d`, or its `conv_transpose1d` to `conv_transpose3d`.

    `weight` is (outputs, inputs / groups, *window), or (inputs, outputs / groups, *window) if transposed.
    """
    x, weight, *biases = of_one_dtype("convolution", x, weight, *([] if bias is None else [bias]), least="f")
    require_flags("convolution", transposed=transposed)
    groups, axes = checked_integer(groups, "convolution: groups", 1), _Axes("convolution", x)
    strides, pads, gaps = (
        axes.each("stride", stride, 1),
        axes.each("padding", padding, 0),
        axes.each("dilation", dilation, 1),
    )
    extras = axes.each("output_padding", output_padding, 0)
    shapes = f"convolution: the shapes {x.shape} and {weight.shape}"
    if weight.ndim != x.ndim or weight.shape[0] % groups:
        raise PlanError(
            f"{shapes} need the same number of axes, and the weight's first a multiple of {groups}"
        )
    outputs, inputs = (weight.shape[0], weight.shape[1] * groups)[:: -1 if transposed else 1]
    if inputs != x.shape[1]:
        raise PlanError(f"{shapes} do not fit: in {groups} groups, the weight takes {inputs} channels")
    if any(
        extra >= max(step, gap) * transposed and extra
        for extra, step, gap in zip(extras, strides, gaps, strict=True)
    ):
        raise PlanError(
            "convolution: output_padding needs transposed=True, and must be below stride or dilation"
        )
    if biases and biases[0].shape != (outputs,):
        raise PlanError(f"{shapes} need a bias of shape {(outputs,)}, not {biases[0].shape}")

    def length(own: int, window: int, step: int, pad: int, gap: int, extra: int) -> int:
        reach = gap * (window - 1) + 1
        return (
            (own - 1) * step + reach - 2 * pad + extra if transposed else (own + 2 * pad - reach) // step + 1
        )

    lengths = axes.positive(map(length, x.shape[2:], weight.shape[2:], strides, pads, gaps, extras))
    options = {
        "stride": strides,
        "padding": pads,
        "dilation": gaps,
        "groups": groups,
        "transposed": transposed,
    }
    return _Convolution(options, x.shape, weight.shape, (len(x), outputs, *lengths)).result(
        x, weight, *biases
    )


@dataclass(frozen=True)
class _Convolution:
    """A convolution and its two gradients. Each of the three has the other two as its gradients."""

    options: dict[str, Any]
    x: Shape
    weight: Shape
    out: Shape

    def result(self, x: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
        def pullback(gradient: Tensor) -> list[Tensor]:
            by_bias = [gradient.sum([0, *range(2, gradient.ndim)]) for _ in bias]
            return [self._by_input(gradient, weight), self._by_weight(x, gradient), *by_bias]

        operation = Product(
            partial(kernels.convolution, **self.options),
            (self.x, self.weight, self.out),
            Lines(self.out[0], self.out[1], prod(self.out[2:])),
            epilogue=("bias",) * len(bias),
            normalizes=True,
        )
        return record(operation, [x, weight, *bias], self.out, x.dtype, pullback)

    def _by_input(self, gradient: Tensor, weight: Tensor) -> Tensor:
        function = partial(kernels.convolution_input_gradient, **self.options)
        return from_catalog(
            function,
            [gradient, weight],
            self.x,
            lambda g: [self.result(g, weight), self._by_weight(g, gradient)],
        )

    def _by_weight(self, x: Tensor, gradient: Tensor) -> Tensor:
        function = partial(kernels.convolution_weight_gradient, **self.options)
        return from_catalog(
            function, [x, gradient], self.weight, lambda g: [self._by_input(gradient, g), self.result(x, g)]
        )


def max_pool(
    x: TensorLike,
    window: PerAxis | None = None,
    *,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    size: PerAxis | None = None,
    return_indices: bool = False,
) -> Any:
    """The greatest element of each window. With `size` instead of a window, it is PyTorch's adaptive pooling.

    Args:
        stride: the window by default.
        return_indices: also gives where each greatest element lies in its flattened plane, as int32.
    """
    (planes,) = of_one_dtype("max_pool", x, least="f")
    require_flags("max_pool", return_indices=return_indices)
    shape, options = _pooling("max_pool", planes, window, stride, padding, dilation, ceil_mode, size)
    values, indices = with_results(
        lambda x, out, indices: kernels.max_pool(x, out, indices=indices, **options),
        [planes],
        [(shape, planes.dtype), (shape, I32)],
        None,
    )

    def pullback(gradient: Tensor) -> list[Tensor]:
        return [unpooled(gradient, indices, planes.shape, options)]

    result = with_pullback(values, [planes], pullback)
    return (result, indices) if return_indices else result


def unpooled(gradient: Tensor, indices: Tensor, shape: Shape, options: dict[str, Any]) -> Tensor:
    """The gradient of `max_pool`, for an input of this shape."""

    def pullback(second: Tensor) -> list[Tensor | None]:
        planes, positions = (
            each.reshape(prod(shape[:2]), prod(each.shape[2:])) for each in (second, indices)
        )
        return [take_along_axis(planes, positions).reshape(indices.shape), None]

    return from_catalog(partial(kernels.max_pool_gradient, **options), [gradient, indices], shape, pullback)


def average_pool(
    x: TensorLike,
    window: PerAxis | None = None,
    *,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    size: PerAxis | None = None,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Tensor:
    """The mean of each window, with the options of `max_pool`.

    Args:
        count_padding: whether the padding counts as zeros.
        divisor: divides every window's sum, in the place of its count.
    """
    (planes,) = of_one_dtype("average_pool", x, least="f")
    require_flags("average_pool", count_padding=count_padding)
    shape, options = _pooling("average_pool", planes, window, stride, padding, 1, ceil_mode, size)
    options.pop("dilation", None)
    options |= {"count_padding": count_padding, "divisor": divisor}
    return _linear(
        partial(kernels.average_pool, **options),
        partial(kernels.average_pool_gradient, **options),
        planes,
        shape,
    )


def resample(
    x: TensorLike,
    size: PerAxis,
    *,
    mode: str = "nearest",
    align_corners: bool = False,
    scale_factor: Any = None,
) -> Tensor:
    """As PyTorch's `interpolate`, with no low-pass filter.

    Args:
        mode: "nearest", "nearest_exact", "linear" or "cubic".
        scale_factor: maps positions in the place of the ratio of the sizes, which may be rounded.
    """
    (planes,) = of_one_dtype("resample", x, least="f")
    require_flags("resample", align_corners=align_corners)
    shape = (*planes.shape[:2], *_Axes("resample", planes).each("size", size, 1))
    options = {"mode": mode, "align_corners": align_corners, "scale_factor": scale_factor}
    return _linear(
        partial(kernels.resample, **options), partial(kernels.resample_gradient, **options), planes, shape
    )


def _linear(
    function: Callable[..., Schedule], adjoint: Callable[..., Schedule], x: Tensor, shape: Shape
) -> Tensor:
    return from_catalog(
        function, [x], shape, lambda gradient: [_linear(adjoint, function, gradient, x.shape)]
    )


def _pooling(
    operation: str,
    x: Tensor,
    window: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
    size: Any,
) -> tuple[Shape, dict[str, Any]]:
    """The result's shape, and the catalog's options."""
    axes = _Axes(operation, x)
    require_flags(operation, ceil_mode=ceil_mode)
    if (window is None) == (size is None):
        raise PlanError(f"{operation}: it takes either a window or a size=")
    if window is None:
        if (stride, padding, dilation, ceil_mode) != (None, 0, 1, False):
            raise PlanError(f"{operation}: size= chooses the windows, so they take no other option")
        return (*x.shape[:2], *axes.each("size", size, 0)), {}
    windows = axes.each("window", window, 1)
    strides = windows if stride is None else axes.each("stride", stride, 1)
    pads, gaps = axes.each("padding", padding, 0), axes.each("dilation", dilation, 1)

    def length(own: int, window: int, step: int, pad: int, gap: int) -> int:
        steps = (own + 2 * pad - gap * (window - 1) - 1 + (step - 1) * ceil_mode) // step
        return steps + (not ceil_mode or steps * step < own + pad)  # No window starts in the padding.

    shape = (*x.shape[:2], *axes.positive(map(length, x.shape[2:], windows, strides, pads, gaps)))
    return shape, {
        "window": windows,
        "stride": strides,
        "padding": pads,
        "dilation": gaps,
        "ceil_mode": ceil_mode,
    }


class _Axes:
    """Checks options against the spatial axes of one operation's input."""

    def __init__(self, operation: str, x: Tensor) -> None:
        self._what, self._count = f"{operation} of the shape {x.shape}", x.ndim - 2
        if not 1 <= self._count <= 3:
            raise PlanError(f"{self._what}: it takes a batch, channels, and one to three spatial axes")

    def each(self, name: str, value: Any, least: int) -> tuple[int, ...]:
        values = value if isinstance(value, Sequence) else [value]
        if len(values) not in (1, self._count):
            raise PlanError(f"{self._what}: {name} is {value!r}; it must be one number, or {self._count}")
        checked = tuple(checked_integer(each, f"{self._what}: {name}", least) for each in values)
        return checked * (self._count // len(checked))

    def positive(self, lengths: Any) -> tuple[int, ...]:
        if min(found := tuple(lengths)) < 1:
            raise PlanError(f"{self._what}: no window fits; the result's spatial axes would be {found}")
        return found
