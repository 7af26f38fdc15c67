"""Sums, means, extremes and running sums."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import prod

from wholeprog import kernels
from wholeprog.dsl.schedule import Schedule
from wholeprog.errors import PlanError
from wholeprog.kernels.dtypes import wide
from wholeprog.tensor.calls import from_catalog, summable
from wholeprog.tensor.conversion import arange, of_one_dtype, operand
from wholeprog.tensor.elementwise import where
from wholeprog.tensor.graph import Shape
from wholeprog.tensor.shapes import broadcast_to, checked_axes, checked_axis, flip
from wholeprog.tensor.tape import Axes, Pullback, Tensor, TensorLike
from wholeprog.validation import checked_integer


def _reduced(
    function: Callable[..., Schedule], x: Tensor, axes: tuple[int, ...], pullback: Pullback
) -> Tensor:
    """The reduced axes stay, with one element each."""
    shape = tuple(1 if axis in axes else length for axis, length in enumerate(x.shape))
    return x if shape == x.shape else from_catalog(partial(function, axis=axes), [x], shape, pullback)


def _without(shape: Shape, axes: tuple[int, ...]) -> Shape:
    return tuple(length for axis, length in enumerate(shape) if axis not in axes)


def sum(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    terms = summable("sum", operand("sum", x))
    axes = checked_axes("sum", axis, terms.shape)
    total = _reduced(kernels.sum, terms, axes, lambda gradient: [broadcast_to(gradient, terms.shape)])
    return total if keepdims else total.reshape(_without(terms.shape, axes))


def mean(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    (terms,) = of_one_dtype("mean", x, least="f")
    axes = checked_axes("mean", axis, terms.shape)
    total = sum(terms.astype(wide(terms.dtype)), axes, keepdims=keepdims)  # a half's sum may overflow
    return (total / prod(terms.shape[each] for each in axes)).astype(terms.dtype)


def var(x: TensorLike, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """The sum of squared distances from the mean, over their number less `ddof`."""
    (given,) = of_one_dtype("var", x, least="f")
    values, axes = given.astype(wide(given.dtype)), checked_axes("var", axis, given.shape)
    count = prod(given.shape[each] for each in axes) - checked_integer(ddof, "var: ddof")
    squares = sum((values - mean(values, axes, keepdims=True)) ** 2, axes, keepdims=keepdims)
    return (squares / (count if count > 0 else 0)).astype(given.dtype)


def max(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Equal greatest elements share the gradient."""
    return _extreme("max", kernels.amax, x, axis, keepdims)


def min(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Equal least elements share the gradient."""
    return _extreme("min", kernels.amin, x, axis, keepdims)


def _extreme(
    name: str, function: Callable[..., Schedule], x: TensorLike, axis: Axes, keepdims: bool
) -> Tensor:
    given = operand(name, x)
    values, axes = summable(name, given), checked_axes(name, axis, given.shape)
    if not all(given.shape[each] for each in axes):
        raise PlanError(f"{name}: the shape {given.shape} has no elements along the axes {axes}")

    def pullback(gradient: Tensor) -> list[Tensor]:
        winners = values == extreme
        return [where(winners, gradient / winners.sum(axes, keepdims=True), 0)]

    extreme: Tensor = _reduced(function, values, axes, pullback)
    return (extreme if keepdims else extreme.reshape(_without(given.shape, axes))).astype(given.dtype)


def argmax(x: TensorLike, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The int32 position of the first greatest element. As in numpy, a NaN is the greatest."""
    return _position_of_extreme("argmax", kernels.amax, x, axis, keepdims)


def argmin(x: TensorLike, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The int32 position of the first least element. As in numpy, a NaN is the least."""
    return _position_of_extreme("argmin", kernels.amin, x, axis, keepdims)


def _position_of_extreme(
    name: str, function: Callable[..., Schedule], x: TensorLike, axis: int | None, keepdims: bool
) -> Tensor:
    values = operand(name, x)
    if axis is None:
        position = _position_of_extreme(name, function, values.reshape(-1), 0, keepdims=False)
        return position.reshape((1,) * values.ndim if keepdims else ())
    axis = checked_axis(name, axis, values.shape)
    extreme = _extreme(name, function, values, axis, keepdims=True)
    length = values.shape[axis]
    positions = arange(length).reshape((length,) + (1,) * (values.ndim - axis - 1))
    return min(where((values == extreme) | (values != values), positions, length), axis, keepdims=keepdims)


def cumsum(x: TensorLike, axis: int | None = None) -> Tensor:
    """With no axis, the running sum of the flattened tensor."""
    terms = summable("cumsum", operand("cumsum", x))
    if axis is None:
        return cumsum(terms.reshape(-1), 0)
    along = checked_axis("cumsum", axis, terms.shape)

    def pullback(gradient: Tensor) -> list[Tensor]:
        return [flip(cumsum(flip(gradient, along), along), along)]

    return from_catalog(partial(kernels.prefix_sum, axis=along), [terms], terms.shape, pullback)
