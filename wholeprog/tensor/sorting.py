"""Sorting, and the greatest few. The catalog finds the order; values are gathered, and so have gradients."""

from __future__ import annotations

from functools import partial

from wholeprog import kernels
from wholeprog.errors import PlanError
from wholeprog.kernels.dtypes import I32
from wholeprog.tensor.calls import summable, with_results
from wholeprog.tensor.conversion import operand, require_flags
from wholeprog.tensor.indexing import take_along_axis
from wholeprog.tensor.shapes import checked_axis, moved
from wholeprog.tensor.tape import Tensor, TensorLike, with_pullback
from wholeprog.validation import checked_integer


def argsort(x: TensorLike, axis: int = -1, *, descending: bool = False) -> Tensor:
    """The int32 positions that sort the axis. Equal elements keep their order, and NaN is the greatest."""
    require_flags("argsort", descending=descending)
    keys = summable(operand("argsort", x))
    axis = checked_axis("argsort", axis, keys.shape)
    rows = moved(keys, axis, -1)
    (order,) = with_results(
        partial(kernels.argsort, descending=descending), [rows], [(rows.shape, I32)], None
    )
    return moved(order, -1, axis)


def sort(x: TensorLike, axis: int = -1, *, descending: bool = False) -> Tensor:
    """The elements in the order that `argsort` gives."""
    values = operand("sort", x)
    checked_axis("sort", axis, values.shape)
    return take_along_axis(values, argsort(values, axis, descending=descending), axis)


def top_k(x: TensorLike, k: int, axis: int = -1, *, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` greatest or least elements of the axis, in that order, and their int32 positions."""
    require_flags("top_k", largest=largest)
    given = operand("top_k", x)
    axis = checked_axis("top_k", axis, given.shape)
    rows = moved(summable(given), axis, -1)
    k = checked_integer(k, f"top_k of the shape {given.shape}: k", 0, rows.shape[-1])
    try:
        kernels.select("top_k", rows.dtype, (rows.shape[-1], k))
    except PlanError:  # too many for one block to keep
        positions = argsort(rows, descending=largest)[..., :k]
        values = take_along_axis(rows, positions)
    else:
        results = [((*rows.shape[:-1], k), dtype) for dtype in (rows.dtype, I32)]
        found, positions = with_results(partial(kernels.top_k, largest=largest), [rows], results, None)
        values = with_pullback(found, [take_along_axis(rows, positions)], lambda gradient: [gradient])
    return moved(values.astype(given.dtype), -1, axis), moved(positions, -1, axis)
