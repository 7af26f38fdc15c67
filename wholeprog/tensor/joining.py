"""Padding, concatenating and stacking."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import numpy as np

from wholeprog.dsl.schedule import sequence
from wholeprog.errors import PlanError
from wholeprog.plan.expressions import Expression
from wholeprog.tensor.conversion import arange, of_one_dtype, operand
from wholeprog.tensor.elementwise import where
from wholeprog.tensor.graph import Delegate, Node, Shape, copy_of
from wholeprog.tensor.shapes import along, broadcast_to, checked_axis, moved, spaced, window
from wholeprog.tensor.tape import Tensor, TensorLike, checked_size, with_pullback
from wholeprog.validation import checked_integer

_MOST_CHOSEN_PIECES = 4  # A kernel that chooses among pieces computes an element of every one.


def pad(x: TensorLike, pad_width: Any, *, constant_values: TensorLike = 0, interior: Any = 0) -> Tensor:
    """As numpy pads with a constant. A negative width cuts instead.

    Args:
        interior: how many elements go between each two of an axis: one number, or one for each axis.
    """
    tensor = operand("pad", x)
    widths = _for_each_axis(pad_width, tensor.shape, "the widths", "(before, after)", (2,))
    gaps = _for_each_axis(interior, tensor.shape, "the interior widths", "a number", ())
    if (gaps < 0).any():
        raise PlanError(f"pad: the interior widths {interior} cannot be negative")

    def padded(values: Tensor) -> Tensor:
        for axis, gap in enumerate(gaps):
            values = spaced(values, axis, gap + 1)
        shape = tuple(length + sum(pair) for length, pair in zip(values.shape, widths, strict=True))
        if min(shape, default=0) < 0:
            raise PlanError(f"pad: the widths {pad_width} turn the shape {tensor.shape} into {shape}")
        return window(values, [-before for before, _ in widths], shape)

    if type(constant_values) is int and constant_values == 0:
        return padded(tensor)
    tensor, filler = of_one_dtype("pad", tensor, constant_values)
    if filler.shape:
        raise PlanError(f"pad: constant_values has the shape {filler.shape}, and must be one number")
    return where(padded(broadcast_to(True, tensor.shape)), padded(tensor), filler)


def _for_each_axis(given: Any, shape: Shape, what: str, each: str, each_shape: Shape) -> np.ndarray:
    try:
        spread = np.broadcast_to(np.asarray(given, object), (len(shape), *each_shape))
    except (TypeError, ValueError):
        raise PlanError(f"pad: {what} {given} are not {each} for each axis of the shape {shape}") from None
    return np.array([checked_integer(width, "pad: a width") for width in spread.flat], object).reshape(
        spread.shape
    )


def concatenate(tensors: Iterable[TensorLike], axis: int = 0) -> Tensor:
    """The tensors one after another, along an axis that they have."""
    return _joined("concatenate", _pieces("concatenate", tensors), axis)


def stack(tensors: Iterable[TensorLike], axis: int = 0) -> Tensor:
    """The tensors side by side, along a new axis."""
    pieces = _pieces("stack", tensors)
    for piece in pieces:
        if piece.shape != pieces[0].shape:
            raise PlanError(f"stack: the shapes {pieces[0].shape} and {piece.shape} differ")
    axis = checked_axis("stack", axis, (len(pieces), *pieces[0].shape))
    shape = (*pieces[0].shape[:axis], 1, *pieces[0].shape[axis:])
    return _joined("stack", [piece.reshape(shape) for piece in pieces], axis)


def _pieces(operation: str, tensors: Iterable[TensorLike]) -> list[Tensor]:
    listed = list(tensors) if isinstance(tensors, Iterable) and not isinstance(tensors, Expression) else []
    if not listed:
        raise PlanError(f"{operation}: it takes a list of one tensor or more, not {tensors!r}")
    return of_one_dtype(operation, *listed)


def _joined(operation: str, pieces: list[Tensor], axis: int) -> Tensor:
    first = pieces[0].shape
    axis = checked_axis(operation, axis, first)
    row = first[:axis] + first[axis + 1 :]
    for piece in pieces:
        if piece.ndim != len(first) or piece.shape[:axis] + piece.shape[axis + 1 :] != row:
            raise PlanError(f"{operation}: the shapes {first} and {piece.shape} differ outside axis {axis}")
    *starts, length = accumulate((piece.shape[axis] for piece in pieces), initial=0)
    placed = [(start, piece) for start, piece in zip(starts, pieces, strict=True) if piece.shape[axis]]

    def pullback(gradient: Tensor) -> list[Tensor]:
        return [
            along(gradient, axis, start, each.shape[axis]) for start, each in zip(starts, pieces, strict=True)
        ]

    if len(placed) == 1 or (axis and 1 < len(placed) <= _MOST_CHOSEN_PIECES):
        return with_pullback(_chosen(placed, axis, length), pieces, pullback)
    return with_pullback(_laid_out([moved(piece, axis, 0) for piece in pieces], axis), pieces, pullback)


def _chosen(placed: list[tuple[int, Tensor]], axis: int, length: int) -> Tensor:
    """Whatever reads the result chooses each element from its piece, so the join fuses with its readers."""
    (_, first), *rest = placed
    result = along(first, axis, 0, length)
    positions = arange(length).reshape((length,) + (1,) * (first.ndim - axis - 1))
    for start, piece in rest:
        result = where(positions < start, result, along(piece, axis, -start, length))
    return result


def _laid_out(pieces: list[Tensor], axis: int) -> Tensor:
    """Each piece is computed straight into its own rows of the result, so the join launches nothing."""
    shape = (sum(map(len, pieces)), *pieces[0].shape[1:])
    join = Delegate(lambda *_: sequence([]), (*(piece.shape for piece in pieces), shape), held=len(pieces))
    node = Node(join, tuple(copy_of(piece._node) for piece in pieces), checked_size(shape), pieces[0].dtype)
    return moved(Tensor(node, shape), 0, axis)
