"""Operations that rearrange elements. Most only change how a later kernel finds them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from wholeprog.dsl.expressions import Expression, as_sum, simplest
from wholeprog.dsl.schedule import sequence
from wholeprog.errors import PlanError
from wholeprog.kernels.families.transpose import strides_of
from wholeprog.plan.declarations import checked_shape
from wholeprog.tensor.conversion import of_one_dtype, operand
from wholeprog.tensor.graph import (
    Call,
    Node,
    Number,
    Offset,
    Read,
    Shape,
    Strided,
    Window,
    copy_of,
    is_part,
    is_zero,
    number,
)
from wholeprog.tensor.tape import Axes, Pullback, Tensor, TensorLike, checked_size, record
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
class Placement:
    """Where a tensor's elements lie in a node. Rearranging it again needs no further node."""

    node: Node
    strides: Sequence[int]
    offset: Offset = 0


def placement(x: Tensor) -> Placement:
    node, operation = x._node, x._node.operation
    if isinstance(operation, Strided) and is_part(node):
        return Placement(node.operands[0], strides_of(x.shape), operation.offset)
    if isinstance(operation, Strided) and operation.shape == x.shape:
        return Placement(node.operands[0], operation.strides, operation.offset)
    return Placement(node, strides_of(x.shape))


def restrided(
    x: Tensor, shape: Shape, strides: Iterable[int], pullback: Pullback, shift: Offset = 0
) -> Tensor:
    """`x` through other strides, which count as those of `placement(x)` do."""
    place, size = placement(x), checked_size(shape)
    source, offset = place.node, simplest(as_sum(place.offset + shift))
    operation = Strided(shape, tuple(strides), offset)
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


def transpose(x: TensorLike, axes: Sequence[int] | None = None) -> Tensor:
    """By default the axes are reversed."""
    tensor = operand("transpose", x)
    order = checked_axes("transpose", axes, tensor.shape)[:: -1 if axes is None else 1]
    if len(order) != tensor.ndim:
        raise PlanError(f"transpose: {axes} does not name each axis of the shape {tensor.shape}")
    strides, back = placement(tensor).strides, [order.index(axis) for axis in range(tensor.ndim)]
    shape = tuple(tensor.shape[axis] for axis in order)
    return restrided(tensor, shape, (strides[axis] for axis in order), lambda g: [transpose(g, back)])


def swapaxes(x: TensorLike, axis1: int, axis2: int) -> Tensor:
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
    tensor = operand("flip", x)
    axes, strides = checked_axes("flip", axis, tensor.shape), placement(tensor).strides
    backward = (-stride if each in axes else stride for each, stride in enumerate(strides))
    last = sum((tensor.shape[each] - 1) * strides[each] for each in axes)
    return restrided(tensor, tensor.shape, backward, lambda gradient: [flip(gradient, axes)], last)


def broadcast_to(x: TensorLike, shape: Any) -> Tensor:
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
    return restrided(x, shape, strides, lambda gradient: [gradient.sum(spread).reshape(x.shape)])


def window(x: Tensor, starts: Sequence[Offset], shape: Shape) -> Tensor:
    """The box of `shape` whose corner is at `starts`, with zeros outside `x`: both a slice and a padding."""
    starts = [simplest(as_sum(start)) for start in starts]
    if shape == x.shape and all(map(is_zero, starts)):
        return x

    def pullback(gradient: Tensor) -> list[Tensor]:
        return [window(gradient, [-start for start in starts], x.shape)]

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


def pad(x: TensorLike, pad_width: Any, *, constant_values: TensorLike = 0) -> Tensor:
    """As numpy pads with a constant. A negative width cuts instead."""
    tensor = operand("pad", x)
    try:
        pairs = np.broadcast_to(np.asarray(pad_width, object), (tensor.ndim, 2)).tolist()
    except (TypeError, ValueError):
        raise PlanError(
            f"pad: the widths {pad_width} are not (before, after) for each axis of the shape {tensor.shape}"
        ) from None
    widths = [[checked_integer(width, "pad: a width") for width in pair] for pair in pairs]
    shape = tuple(length + sum(pair) for length, pair in zip(tensor.shape, widths, strict=True))
    if min(shape, default=0) < 0:
        raise PlanError(f"pad: the widths {pad_width} turn the shape {tensor.shape} into {shape}")
    starts = [-before for before, _ in widths]
    if type(constant_values) is int and constant_values == 0:
        return window(tensor, starts, shape)

    from wholeprog.tensor.elementwise import where  # which broadcasts with this module

    tensor, filler = of_one_dtype("pad", tensor, constant_values)
    if filler.shape:
        raise PlanError(f"pad: constant_values has the shape {filler.shape}, and must be one number")
    inside = window(broadcast_to(True, tensor.shape), starts, shape)
    return where(inside, window(tensor, starts, shape), filler)


def concatenate(tensors: Iterable[TensorLike], axis: int = 0) -> Tensor:
    return _joined("concatenate", _pieces("concatenate", tensors), axis)


def stack(tensors: Iterable[TensorLike], axis: int = 0) -> Tensor:
    pieces = _pieces("stack", tensors)
    for piece in pieces:
        if piece.shape != pieces[0].shape:
            raise PlanError(f"stack: the shapes {pieces[0].shape} and {piece.shape} differ")
    stacked = _joined("stack", [piece.reshape((1, *piece.shape)) for piece in pieces], 0)
    return moved(stacked, 0, checked_axis("stack", axis, stacked.shape))


def _pieces(operation: str, tensors: Iterable[TensorLike]) -> list[Tensor]:
    listed = list(tensors) if isinstance(tensors, Iterable) and not isinstance(tensors, Expression) else []
    if not listed:
        raise PlanError(f"{operation}: it takes a list of one tensor or more, not {tensors!r}")
    return of_one_dtype(operation, *listed)


def _joined(operation: str, pieces: list[Tensor], axis: int) -> Tensor:
    """Each piece is computed straight into its own rows of the result, so the join launches nothing."""
    first = pieces[0].shape
    axis = checked_axis(operation, axis, first)
    row = first[:axis] + first[axis + 1 :]
    for piece in pieces:
        if piece.ndim != len(first) or piece.shape[:axis] + piece.shape[axis + 1 :] != row:
            raise PlanError(f"{operation}: the shapes {first} and {piece.shape} differ outside axis {axis}")
    pieces = [moved(piece, axis, 0) for piece in pieces]
    *starts, rows = accumulate(map(len, pieces), initial=0)
    shape = (rows, *row)

    def pullback(gradient: Tensor) -> list[Tensor]:
        return [gradient[start : start + len(piece)] for start, piece in zip(starts, pieces, strict=True)]

    join = Call(lambda *_: sequence([]), (*(piece.shape for piece in pieces), shape), held=len(pieces))
    node = Node(join, tuple(copy_of(piece._node) for piece in pieces), checked_size(shape), pieces[0].dtype)
    return moved(Tensor(node, shape, pieces, pullback), 0, axis)
