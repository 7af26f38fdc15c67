"""Operations that rearrange elements. Most only change how a later kernel finds them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from wholeprog.errors import PlanError
from wholeprog.kernels.strided import strides_of
from wholeprog.plan.declarations import checked_shape
from wholeprog.plan.expressions import as_sum, simplest
from wholeprog.tensor.conversion import operand
from wholeprog.tensor.graph import (
    Node,
    Number,
    Offset,
    Read,
    Restride,
    Shape,
    Window,
    is_part,
    is_zero,
    number,
)
from wholeprog.tensor.tape import (
    Axes,
    Inset,
    Pullback,
    Tensor,
    TensorLike,
    checked_size,
    record,
    tensor_method,
)
from wholeprog.validation import checked_integer


def checked_axis(operation: str, axis: Any, shape: Shape) -> int:
    """An axis as numpy counts it, made non-negative."""
    found = checked_integer(axis, f"{operation}: the axis")
    if not -len(shape) <= found < len(shape):
        raise PlanError(f"{operation}: the shape {shape} has no axis {found}")
    return found % len(shape)


def checked_axes(operation: str, axes: Axes, shape: Shape) -> tuple[int, ...]:
    listed = range(len(shape)) if axes is None else axes if isinstance(axes, Iterable) else [axes]
    found = tuple(checked_axis(operation, axis, shape) for axis in listed)
    if len(set(found)) < len(found):
        raise PlanError(f"{operation}: {axes} names an axis of the shape {shape} twice")
    return found


def common_shape(operation: str, *shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join([", ".join(map(str, shapes[:-1])), str(shapes[-1])])
        raise PlanError(f"{operation}: the shapes {listed} do not broadcast") from None


@dataclass(frozen=True, eq=False)
class Striding:
    """Where a tensor's elements lie in a node. Rearranging it again needs no further node."""

    node: Node
    strides: Sequence[int]
    offset: Offset = 0


def placement(x: Tensor) -> Striding:
    node, operation = x._node, x._node.operation
    if isinstance(operation, Restride) and is_part(node):
        return Striding(node.operands[0], strides_of(x.shape), operation.offset)
    if isinstance(operation, Restride) and (strides := _reshaped_strides(operation, x.shape)) is not None:
        return Striding(node.operands[0], strides, operation.offset)
    return Striding(node, strides_of(x.shape))


def _reshaped_strides(operation: Restride, shape: Shape) -> list[int] | None:
    """The strides that see the same elements in another shape, unless an axis would straddle two."""
    axes, strides = iter(operation.merged_axes), []
    left = stride = 1
    for length in reversed(shape):
        if left == 1 and length > 1:
            left, stride = next(axes)
        if left % length:
            return None
        strides.append(stride)
        left, stride = left // length, stride * length
    return strides[::-1]


def restrided(
    x: Tensor, shape: Shape, strides: Iterable[int], pullback: Pullback, shift: Offset = 0
) -> Tensor:
    """`x` through other strides, which count as those of `placement(x)` do."""
    place, size = placement(x), checked_size(shape)
    source, offset = place.node, simplest(as_sum(place.offset + shift))
    operation = Restride(shape, tuple(strides), offset)
    if not size:
        node = number(0, 0, x.dtype)
    elif isinstance(source.operation, Number):
        node = Node(source.operation, (), size, x.dtype)
    elif operation.contiguous and size == source.size:
        node = source
    elif operation.contiguous and isinstance(source.operation, Read):
        node = Node(Read(source.operation.view[offset : offset + size]), (), size, x.dtype)
    else:
        node = Node(operation, (source,), size, x.dtype)
    return Tensor(node, shape, [x], pullback)


@tensor_method
def reshape(x: TensorLike, shape: Any) -> Tensor:
    """The same elements in another shape. One dimension may be -1."""
    tensor = operand("reshape", x)
    asked = tuple(shape) if isinstance(shape, Sequence) or getattr(shape, "ndim", 0) > 0 else (shape,)
    lengths = [checked_integer(length, "reshape: a dimension", -1) for length in asked]
    if lengths.count(-1) == 1 and 0 not in lengths:
        lengths[lengths.index(-1)] = tensor.size // prod(length for length in lengths if length != -1)
    if prod(lengths) != tensor.size or -1 in lengths:
        raise PlanError(f"reshape: the shape {tensor.shape} cannot become {asked}")
    new_shape = checked_shape(lengths, "reshape")
    return Tensor(tensor._node, new_shape, [tensor], lambda gradient: [gradient.reshape(tensor.shape)])


@tensor_method
def transpose(x: TensorLike, axes: Sequence[int] | None = None) -> Tensor:
    """By default the axes are reversed."""
    tensor = operand("transpose", x)
    order = checked_axes("transpose", axes, tensor.shape)[:: -1 if axes is None else 1]
    if len(order) != tensor.ndim:
        raise PlanError(f"transpose: {axes} does not name each axis of the shape {tensor.shape}")
    strides, back = placement(tensor).strides, [order.index(axis) for axis in range(tensor.ndim)]
    shape = tuple(tensor.shape[axis] for axis in order)
    return restrided(tensor, shape, (strides[axis] for axis in order), lambda g: [transpose(g, back)])


@tensor_method
def swapaxes(x: TensorLike, axis1: int, axis2: int) -> Tensor:
    """With two axes exchanged."""
    tensor = operand("swapaxes", x)
    one, other = (checked_axis("swapaxes", axis, tensor.shape) for axis in (axis1, axis2))
    return transpose(tensor, [{one: other, other: one}.get(axis, axis) for axis in range(tensor.ndim)])


def moved(x: Tensor, source: int, destination: int) -> Tensor:
    """As numpy.moveaxis."""
    order = list(range(x.ndim))
    axis = order.pop(source)
    order.insert(destination % x.ndim, axis)
    return transpose(x, order)


def flip(x: TensorLike, axis: Axes = None) -> Tensor:
    """With these axes reversed; by default, all of them."""
    tensor = operand("flip", x)
    axes, strides = checked_axes("flip", axis, tensor.shape), placement(tensor).strides
    backward = (-stride if each in axes else stride for each, stride in enumerate(strides))
    last = sum((tensor.shape[each] - 1) * strides[each] for each in axes)
    return restrided(tensor, tensor.shape, backward, lambda gradient: [flip(gradient, axes)], last)


def broadcast_to(x: TensorLike, shape: Any) -> Tensor:
    """Repeated to fill a shape, as numpy broadcasts. It takes no memory."""
    return broadcast("broadcast_to", operand("broadcast_to", x), checked_shape(shape, "broadcast_to"))


def broadcast(operation: str, x: Tensor, shape: Shape) -> Tensor:
    if x.shape == shape:
        return x
    added = len(shape) - x.ndim
    lengths = (1,) * added + x.shape
    if added < 0 or any(own not in (1, wanted) for own, wanted in zip(lengths, shape, strict=True)):
        raise PlanError(f"{operation}: the shape {x.shape} does not broadcast to {shape}")
    spread = [axis for axis, own in enumerate(lengths) if own != shape[axis]]
    own_strides = [0] * added + list(placement(x).strides)
    strides = (0 if axis in spread else stride for axis, stride in enumerate(own_strides))
    return restrided(x, shape, strides, lambda gradient: [summed_to(gradient, x.shape)])


def summed_to(x: Tensor, shape: Shape) -> Tensor:
    """The gradient of broadcasting from `shape`."""
    lengths = (1,) * (x.ndim - len(shape)) + shape
    return x.sum([axis for axis, own in enumerate(lengths) if own != x.shape[axis]]).reshape(shape)


def window(x: Tensor, starts: Sequence[Offset], shape: Shape) -> Tensor:
    """The box of `shape` whose corner is at `starts`, with zeros outside `x`: both a slice and a padding."""
    starts = [simplest(as_sum(start)) for start in starts]
    if shape == x.shape and all(map(is_zero, starts)):
        return x

    def pullback(gradient: Tensor) -> list[Inset]:
        return [Inset(gradient, tuple(starts))]

    if all(map(_always_inside, starts, shape, x.shape)):
        strides = placement(x).strides
        shift = sum(start * stride for start, stride in zip(starts, strides, strict=True))
        return restrided(x, shape, strides, pullback, shift)
    if not x.size:
        return Tensor(number(0, checked_size(shape), x.dtype), shape, [x], pullback)
    return record(Window(shape, x.shape, tuple(starts)), [x], shape, x.dtype, pullback)


def _always_inside(start: Offset, count: int, length: int) -> bool:
    position = as_sum(start)
    if position.scalars or position.never_runs:
        return False
    low, high = position.bounds_within(0, length - count)
    return low >= 0 and high <= length - count


def along(x: Tensor, axis: int, start: Offset, count: int) -> Tensor:
    """A window on one axis."""
    starts = [start if each == axis else 0 for each in range(x.ndim)]
    return window(x, starts, (*x.shape[:axis], count, *x.shape[axis + 1 :]))


def spaced(x: Tensor, axis: int, step: int) -> Tensor:
    """With `step - 1` zeros between each element of the axis and the next."""
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if step == 1 or length <= 1:
        return x
    rows = along(x.reshape((*before, length, 1, *after)), axis + 1, 0, step)
    return along(rows.reshape((*before, length * step, *after)), axis, 0, (length - 1) * step + 1)


def stepped(x: Tensor, axis: int, start: int, count: int, step: int) -> Tensor:
    """`count` elements of the axis, `step` apart. All of them lie inside it."""
    strides = list(placement(x).strides)
    shift, strides[axis] = start * strides[axis], strides[axis] * step
    corner = tuple(start if each == axis else 0 for each in range(x.ndim))
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    return restrided(x, shape, strides, lambda gradient: [Inset(spaced(gradient, axis, step), corner)], shift)
