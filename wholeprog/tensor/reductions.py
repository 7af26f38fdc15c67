"""Sums, means, extremes and running sums."""

from __future__ import annotations

from functools import partial
from math import inf
from math import prod as product
from typing import Any

from wholeprog import kernels
from wholeprog.dtypes import DType, integer_range, is_float
from wholeprog.encoding.targets import WARP_SIZE
from wholeprog.errors import PlanError
from wholeprog.kernels.dtypes import BOOL
from wholeprog.kernels.variants import THREADS, blocks
from wholeprog.tensor.calls import from_catalog, summable
from wholeprog.tensor.conversion import arange, of_one_dtype, operand, widened
from wholeprog.tensor.elementwise import where
from wholeprog.tensor.graph import Lines, Reduce, Shape, number
from wholeprog.tensor.joining import pad
from wholeprog.tensor.shapes import broadcast_to, checked_axes, checked_axis, flip, transpose
from wholeprog.tensor.tape import Axes, Pullback, Tensor, TensorLike, record, tensor_method, with_pullback
from wholeprog.validation import checked_integer

# The longest line that one thread, one warp and one block reduce. Longer lines are cut into pieces.
_THREAD_LENGTH, _WARP_LENGTH, _BLOCK_LENGTH = 16, 2048, 1 << 16
# Where this many lines lie side by side, a thread for each reads whole sectors, and takes a longer line.
_SIDE_BY_SIDE, _COLUMN_LENGTH = 16, 256
_CACHED = 1 << 16  # An operand of so few elements stays in the cache, in whatever order it is read.


def identity_of(function: str, dtype: DType) -> Any:
    """The value that changes no result of `add`, `multiply`, `maximum` or `minimum`."""
    least, most = (-inf, inf) if is_float(dtype) else integer_range(dtype)
    return dtype.type({"add": 0, "multiply": 1, "maximum": least, "minimum": most}[function])


def _reduced(function: str, x: Tensor, axes: tuple[int, ...], pullback: Pullback) -> Tensor:
    """The reduced axes stay, with one element each."""
    shape = tuple(1 if axis in axes else length for axis, length in enumerate(x.shape))
    if shape == x.shape:
        return x
    if not x.size:
        nothing = number(identity_of(function, x.dtype), product(shape), x.dtype)
        return Tensor(nothing, shape, [x], pullback)
    first, *_, last = 2 * [axis for axis in range(x.ndim) if shape[axis] != x.shape[axis]]
    values, inner = x, product(x.shape[last + 1 :])
    if product(shape[first:last]) > 1:  # A kept axis lies between the reduced ones.
        values, inner = transpose(x, sorted(range(x.ndim), key=lambda axis: axis in axes)), 1
    lines = Lines(product(shape) // inner, x.size // product(shape), inner)
    return with_pullback(
        _folded(function, widened(values), lines).astype(x.dtype).reshape(shape), [x], pullback
    )


def _folded(function: str, x: Tensor, lines: Lines) -> Tensor:
    identity = identity_of(function, x.dtype)
    columns = lines.inner >= _SIDE_BY_SIDE and (lines.length <= _COLUMN_LENGTH or lines.size > _CACHED)
    longest = _COLUMN_LENGTH if columns else _BLOCK_LENGTH
    if lines.length > longest:
        length = longest // 4
        pieces = blocks(lines.length, length)
        x = x.reshape(lines.outer, lines.length, lines.inner)
        if spare := pieces * length - lines.length:
            x = pad(x, [(0, 0), (0, spare), (0, 0)], constant_values=identity)
        partials = _folded(function, x, Lines(lines.outer * pieces, length, lines.inner))
        return _folded(function, partials, Lines(lines.outer, pieces, lines.inner))
    lanes = WARP_SIZE if lines.length <= _WARP_LENGTH else THREADS
    lanes = 1 if columns or lines.length <= _THREAD_LENGTH else lanes
    return record(Reduce(function, identity, lines, lanes), [x], (lines.count,), x.dtype, None)


def _without(shape: Shape, axes: tuple[int, ...]) -> Shape:
    return tuple(length for axis, length in enumerate(shape) if axis not in axes)


@tensor_method
def sum(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The sum along some axes; by default, all of them.

    Booleans and integers under 32 bits are added as int32, and 16-bit floats as float32.
    """
    terms = summable(operand("sum", x))
    axes = checked_axes("sum", axis, terms.shape)
    total = _reduced("add", terms, axes, lambda gradient: [broadcast_to(gradient, terms.shape)])
    return total if keepdims else total.reshape(_without(terms.shape, axes))


def prod(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The product of the elements. Its gradient is right where some are zero."""
    factors = summable(operand("prod", x))
    axes = checked_axes("prod", axis, factors.shape)

    def pullback(gradient: Tensor) -> list[Tensor]:
        is_zero = factors == 0
        nonzero = where(is_zero, 1, widened(factors))
        others = prod(nonzero, axes, keepdims=True) / nonzero
        return [
            where(sum(is_zero, axes, keepdims=True) == is_zero, gradient * others, 0).astype(factors.dtype)
        ]

    total = _reduced("multiply", factors, axes, pullback)
    return total if keepdims else total.reshape(_without(factors.shape, axes))


def any(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether some element is not zero."""
    return sum(operand("any", x).astype(BOOL), axis, keepdims=keepdims) != 0


def all(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether no element is zero."""
    return sum(~operand("all", x).astype(BOOL), axis, keepdims=keepdims) == 0


@tensor_method
def mean(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The sum over the number of terms. Integers give float32."""
    (terms,) = of_one_dtype("mean", x, least="f")
    axes = checked_axes("mean", axis, terms.shape)
    total = sum(widened(terms), axes, keepdims=keepdims)  # a half's sum may overflow
    return (total / product(terms.shape[each] for each in axes)).astype(terms.dtype)


@tensor_method
def var(x: TensorLike, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """The sum of squared distances from the mean, over their number less `ddof`."""
    (given,) = of_one_dtype("var", x, least="f")
    values, axes = widened(given), checked_axes("var", axis, given.shape)
    count = product(given.shape[each] for each in axes) - checked_integer(ddof, "var: ddof")
    squares = sum((values - mean(values, axes, keepdims=True)) ** 2, axes, keepdims=keepdims)
    return (squares / (count if count > 0 else 0)).astype(given.dtype)


@tensor_method
def max(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Equal greatest elements share the gradient."""
    return _extreme("max", "maximum", x, axis, keepdims)


@tensor_method
def min(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Equal least elements share the gradient."""
    return _extreme("min", "minimum", x, axis, keepdims)


def _extreme(name: str, function: str, x: TensorLike, axis: Axes, keepdims: bool) -> Tensor:
    given = operand(name, x)
    values, axes = summable(given), checked_axes(name, axis, given.shape)
    if not product(given.shape[each] for each in axes):
        raise PlanError(f"{name}: the shape {given.shape} has no elements along the axes {axes}")

    def pullback(gradient: Tensor) -> list[Tensor]:
        winners = values == extreme
        return [where(winners, gradient / winners.sum(axes, keepdims=True), 0)]

    extreme: Tensor = _reduced(function, values, axes, pullback)
    return (extreme if keepdims else extreme.reshape(_without(given.shape, axes))).astype(given.dtype)


@tensor_method
def argmax(x: TensorLike, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The int32 position of the first greatest element. As in numpy, a NaN is the greatest."""
    return _position_of_extreme("argmax", "maximum", x, axis, keepdims)


@tensor_method
def argmin(x: TensorLike, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The int32 position of the first least element. As in numpy, a NaN is the least."""
    return _position_of_extreme("argmin", "minimum", x, axis, keepdims)


def _position_of_extreme(name: str, function: str, x: TensorLike, axis: int | None, keepdims: bool) -> Tensor:
    values = operand(name, x)
    if axis is None:
        position = _position_of_extreme(name, function, values.reshape(-1), 0, keepdims=False)
        return position.reshape((1,) * values.ndim if keepdims else ())
    axis = checked_axis(name, axis, values.shape)
    extreme = _extreme(name, function, values, axis, keepdims=True)
    length = values.shape[axis]
    positions = arange(length).reshape((length,) + (1,) * (values.ndim - axis - 1))
    return min(where((values == extreme) | (values != values), positions, length), axis, keepdims=keepdims)


@tensor_method
def cumsum(x: TensorLike, axis: int | None = None) -> Tensor:
    """With no axis, the running sum of the flattened tensor."""
    terms = summable(operand("cumsum", x))
    if axis is None:
        return cumsum(terms.reshape(-1), 0)
    along = checked_axis("cumsum", axis, terms.shape)

    def pullback(gradient: Tensor) -> list[Tensor]:
        return [flip(cumsum(flip(gradient, along), along), along)]

    return from_catalog(partial(kernels.prefix_sum, axis=along), [terms], terms.shape, pullback)
