"""Gathers and scatters. An index out of range reads zero and writes nothing, where PyTorch would raise."""

from __future__ import annotations

from typing import Any

import wholeprog.tensor as wt
from wholeprog.dtypes import is_float
from wholeprog.errors import PlanError
from wholeprog.kernels.dtypes import BOOL, I32, U8
from wholeprog.pytorch.rules.table import Site, converted, rule, with_axis
from wholeprog.pytorch.sizes import actual
from wholeprog.tensor.shapes import window
from wholeprog.tensor.tape import Tensor, with_pullback


@rule("embedding")
def embedding(_: Site, table: Tensor, indices: Tensor, padding: int, by_frequency: bool, *__: Any) -> Tensor:
    rows = wt.take(table, indices, 0)
    if by_frequency:  # The gradient alone changes, as it does for the padding's row.
        counts = wt.scatter_add(wt.zeros(len(table), I32), indices, 1)[indices][..., None]
        rows = with_pullback(rows, [rows], lambda gradient: [gradient / counts])
    if padding >= 0:
        rows = with_pullback(
            rows, [rows], lambda gradient: [wt.where(indices[..., None] == padding, 0, gradient)]
        )
    return rows


@rule("index_select")
def index_select(_: Site, x: Tensor, axis: int, indices: Tensor) -> Tensor:
    return wt.take(with_axis(x), indices.reshape(-1), axis)


@rule("index_copy")
def index_copy(_: Site, x: Tensor, axis: int, indices: Tensor, new: Tensor) -> Tensor:
    return wt.scatter(with_axis(x), indices.reshape(-1), new.astype(x.dtype), axis, unique=True)


@rule("gather")
def gather(_: Site, x: Tensor, axis: int, indices: Tensor, *__: Any) -> Tensor:
    if not indices.size:
        return wt.zeros(indices.shape, x.dtype)
    x, indices = with_axis(x), with_axis(indices)
    shape = tuple(
        x.shape[each] if each == axis % x.ndim else length for each, length in enumerate(indices.shape)
    )
    return wt.take_along_axis(window(x, [0] * x.ndim, shape), indices, axis)


def is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (BOOL, U8)


def _key(at: Site, x: Tensor, indices: list[Tensor | None]) -> tuple[Any, ...]:
    """With negative indices counted from the end."""
    if any(map(is_mask, indices)):
        raise PlanError("it takes a mask only as its one index")
    return tuple(
        slice(None) if index is None else wt.where(index < 0, index + actual(length), index)
        for index, length in zip(indices, at.lengths(x), strict=False)
    )


@rule("index.Tensor _unsafe_index.Tensor")
def index(at: Site, x: Tensor, indices: list[Tensor | None]) -> Tensor:
    return x[_key(at, x, indices)]


@rule("index_put _unsafe_index_put")
def index_put(at: Site, x: Tensor, indices: list[Tensor | None], new: Tensor, accumulate: bool) -> Tensor:
    *skipped, last = indices
    if last is not None and is_mask(last) and all(each is None for each in skipped):
        return _put_where(x, len(skipped), last.astype(BOOL), new, accumulate)
    key, scatter = _key(at, x, indices), wt.scatter_add if accumulate else wt.scatter
    first = next(axis for axis, each in enumerate(indices) if each is not None)
    adjacent = all(each is not None for each in indices[first:])
    positions = _positions(x)[key] - 1
    new = new.reshape(new.shape[max(new.ndim - positions.ndim, 0) :]).astype(x.dtype)
    return scatter(x, key[first:], new, first) if adjacent else scatter(x.reshape(-1), positions, new)


def _positions(x: Tensor) -> Tensor:
    """Each element's position plus 1, so that what is gathered from outside it stands out as 0."""
    return wt.arange(1, x.size + 1).reshape(x.shape)


def _put_where(x: Tensor, first: int, mask: Tensor, new: Tensor, accumulate: bool) -> Tensor:
    after = x.shape[first + mask.ndim :]
    values = x.reshape((*x.shape[:first], mask.size, *after))
    if new.ndim > len(after) and new.shape[-len(after) - 1] != 1:
        new = wt.take(new, wt.cumsum(mask) - 1, -len(after) - 1)
    return wt.where(mask.reshape((-1,) + (1,) * len(after)), values + new if accumulate else new, values)


@rule("masked_scatter")
def masked_scatter(at: Site, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    mask = wt.broadcast_to(mask, at.shape)
    return wt.where(mask, wt.take(source, wt.cumsum(mask) - 1).reshape(at.shape), x)


def _scattered(at: Site, x: Tensor, axis: int, indices: Tensor, source: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The operand, the positions in it and the values for them, all flat."""
    positions = gather(at, _positions(x), axis, indices) - 1
    values = converted(source, x.dtype)
    if not indices.size:
        values = wt.zeros(0, x.dtype)
    elif values.size > 1:
        values = window(values, [0] * values.ndim, with_axis(indices).shape)
    return x.reshape(-1), positions.reshape(-1), wt.broadcast_to(values.reshape(-1), indices.size)


@rule("scatter.src scatter.value")
def scatter(at: Site, *arguments: Any) -> Tensor:
    return wt.scatter(*_scattered(at, *arguments))


@rule("scatter_add")
def scatter_add(at: Site, x: Tensor, *arguments: Any) -> Tensor:
    return wt.scatter_add(*_scattered(at, at.computed(x), *arguments))


@rule("scatter.reduce scatter.value_reduce")
def scatter_combined(at: Site, x: Tensor, axis: int, indices: Tensor, source: Any, how: str) -> Tensor:
    return scatter_reduce(at, x, axis, indices, source, {"add": "sum", "multiply": "prod"}[how], True)


@rule("scatter_reduce.two")
def scatter_reduce(
    at: Site, x: Tensor, axis: int, indices: Tensor, source: Any, how: str, with_own: bool
) -> Tensor:
    return reduced_into(*_scattered(at, at.computed(x), axis, indices, source), how, with_own)


def reduced_into(x: Tensor, positions: Tensor, values: Tensor, how: str, with_own: bool) -> Tensor:
    """Flat `x`, with each element combined with the values whose position it is."""
    if not positions.size:
        return x
    counts = wt.scatter_add(wt.zeros(x.size, I32), positions, 1)
    if how in ("sum", "mean"):
        total = wt.scatter_add(x if with_own else wt.where(counts > 0, 0, x), positions, values)
        shares = wt.maximum(counts + int(with_own), 1)
        return wt.asarray(total if how == "sum" else total / shares if is_float(x.dtype) else total // shares)
    # Sorting brings the values for one position together, and a scan of doubling reach combines each run.
    combine = {"prod": Tensor.__mul__, "amax": wt.maximum, "amin": wt.minimum}[how]
    order = wt.argsort(positions)
    positions, values, reach = positions[order], values[order], 1
    while reach < positions.size:
        earlier = [window(each, [-reach], each.shape) for each in (positions + 1, values)]
        values, reach = wt.where(earlier[0] == positions + 1, combine(values, earlier[1]), values), 2 * reach
    combined = wt.scatter(x, positions, values.astype(x.dtype))
    return wt.where(counts > 0, combine(combined, x), x) if with_own else combined


@rule("_embedding_bag _embedding_bag_forward_only", rounded=True)
def embedding_bag(
    at: Site,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool,
    mode: int,
    _: bool,
    weights: Tensor | None,
    with_end: bool,
    padding: int,
) -> list[Tensor | None]:
    """The other results are notes for PyTorch's own backward kernel, which differ from device to device."""
    count, width = at.shape
    bags = (offsets <= wt.arange(indices.size)[:, None]).sum(1) - 1
    rows = at.computed(embedding(at, table, indices, padding, by_frequency))
    positions = wt.where((indices == padding)[:, None], -1, bags[:, None] * width + wt.arange(width))
    values = rows if weights is None else rows * weights[:, None]
    how = ("sum", "mean", "amax")[mode]
    return [
        reduced_into(
            wt.zeros(count * width, rows.dtype), positions.reshape(-1), values.reshape(-1), how, False
        ),
        None,
        None,
        None,
    ]


@rule("nonzero")
def nonzero(at: Site, _: Tensor) -> Tensor:
    """Unless the operand is empty, the result has a dynamic size, and padded.py has its rule."""
    return wt.zeros(at.shape, at.dtype)
