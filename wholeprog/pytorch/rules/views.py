"""Operators that rearrange elements."""

from __future__ import annotations

from itertools import accumulate
from typing import Any

import wholeprog.tensor as wt
from wholeprog.errors import PlanError
from wholeprog.pytorch.rules.table import Site, converted, rule
from wholeprog.tensor.shapes import along, moved, stepped
from wholeprog.tensor.tape import Tensor

# Only the shape changes, if anything does, and the site has that.
RESHAPES = (
    "alias clone lift_fresh_copy view _unsafe_view view_copy squeeze squeeze.dim squeeze.dims unsqueeze "
    "prims.view_of prims.squeeze prims.collapse_view prims.split_dim prims.reshape"
)


@rule(RESHAPES)
def reshape(_: Site, x: Tensor, *__: Any) -> Tensor:
    return x


@rule("view.dtype", rounded=True)
def bit_cast(at: Site, x: Tensor) -> Tensor:
    return wt.bit_cast(x, at.dtype)


@rule("permute prims.transpose")
def permute(_: Site, x: Tensor, axes: list[int]) -> Tensor:
    return wt.transpose(x, axes)


@rule("expand")
def expand(at: Site, x: Tensor, *_: Any) -> Tensor:
    return wt.broadcast_to(x, at.shape)


@rule("prims.broadcast_in_dim")
def broadcast_in_dim(at: Site, x: Tensor, shape: list[int], axes: list[int]) -> Tensor:
    lengths = dict(zip(axes, x.shape, strict=True))
    return wt.broadcast_to(x.reshape([lengths.get(axis, 1) for axis in range(len(shape))]), at.shape)


@rule("repeat")
def repeat(at: Site, x: Tensor, counts: list[int]) -> Tensor:
    lengths = (1,) * (len(counts) - x.ndim) + x.shape
    spread = x.reshape([each for length in lengths for each in (1, length)])
    return wt.broadcast_to(spread, [each for pair in zip(counts, lengths, strict=True) for each in pair])


@rule("flip prims.rev")
def flip(_: Site, x: Tensor, axes: list[int]) -> Tensor:
    return wt.flip(x, axes) if x.ndim else x


@rule("select.int")
def select(_: Site, x: Tensor, axis: int, index: int) -> Tensor:
    return along(x, axis % x.ndim, index % x.shape[axis], 1)


@rule("slice.Tensor")
def slice_(_: Site, x: Tensor, axis: int, start: int | None, end: int | None, step: int) -> Tensor:
    return x[(*[slice(None)] * (axis % x.ndim), slice(start, end, step))]


@rule("slice_scatter")
def slice_scatter(
    _: Site, x: Tensor, new: Tensor, axis: int, start: int | None, end: int | None, step: int
) -> Tensor:
    positions = range(x.shape[axis])[start:end:step]
    if len(positions) in (0, x.shape[axis]):
        return new if positions else x
    widths, gaps = [(0, 0)] * x.ndim, [0] * x.ndim
    widths[axis], gaps[axis] = (positions[0], x.shape[axis] - 1 - positions[-1]), step - 1
    chosen = wt.pad(wt.ones(len(positions), bool), [widths[axis]], interior=gaps[axis])
    return wt.where(
        chosen.reshape((-1,) + (1,) * (x.ndim - axis % x.ndim - 1)), wt.pad(new, widths, interior=gaps), x
    )


@rule("split_with_sizes")
def split(_: Site, x: Tensor, lengths: list[int], axis: int) -> list[Tensor]:
    starts = accumulate(lengths, initial=0)
    return [along(x, axis % x.ndim, start, length) for start, length in zip(starts, lengths, strict=False)]


@rule("cat")
def concatenate(at: Site, pieces: list[Tensor], axis: int) -> Tensor:
    pieces = [piece for piece in pieces if piece.size]  # An empty piece may have any shape.
    if not pieces:
        return wt.zeros(at.shape, at.dtype)
    alike = all(piece.dtype == at.dtype for piece in pieces)
    return wt.concatenate(pieces if alike else map(at.computed, pieces), axis)


@rule("constant_pad_nd")
def pad(_: Site, x: Tensor, widths: list[int], value: Any) -> Tensor:
    pairs = [(0, 0)] * (x.ndim - len(widths) // 2) + list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    return wt.pad(x, pairs, constant_values=0 if value == 0 else converted(value, x.dtype)) if x.ndim else x


@rule("diagonal")
def diagonal(at: Site, x: Tensor, offset: int, rows: int, columns: int) -> Tensor:
    rows, columns = rows % x.ndim, columns % x.ndim
    matrices = wt.transpose(
        x, [*(axis for axis in range(x.ndim) if axis not in (rows, columns)), rows, columns]
    )
    *batch, height, width = matrices.shape
    first = offset if offset >= 0 else -offset * width
    if not at.shape[-1]:
        return wt.zeros(at.shape, at.dtype)
    return stepped(matrices.reshape((*batch, height * width)), len(batch), first, at.shape[-1], width + 1)


@rule("unfold")
def unfold(at: Site, x: Tensor, axis: int, length: int, step: int) -> Tensor:
    if not x.ndim:
        return x.reshape(1)[:length]
    axis %= x.ndim
    return moved(
        wt.take(x, wt.arange(at.shape[axis])[:, None] * step + wt.arange(length), axis), axis + 1, -1
    )


@rule("as_strided prims.as_strided")
def as_strided(at: Site, x: Tensor, shape: list[int], strides: list[int], offset: int | None) -> Tensor:
    """The strides count in PyTorch's storage, which the tape has only if the operand fills a run of it."""
    if 0 in shape:
        return wt.zeros(shape, x.dtype)
    own, start = (
        list(map(at.sizes.value, at.examples[x].stride())),
        at.sizes.value(at.examples[x].storage_offset()),
    )
    order = sorted(range(x.ndim), key=lambda axis: -own[axis])
    first = 0 if offset is None else offset - start
    last = first + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    run = 1
    for axis in reversed(order):
        run *= x.shape[axis] if own[axis] == run else 1
    if run != x.size or first < 0 or last >= x.size:
        raise PlanError("it may read storage that lies outside its operand")
    positions = wt.asarray(first)
    for length, stride in zip(shape, strides, strict=True):
        positions = positions[..., None] + wt.arange(length) * stride
    return wt.take(wt.transpose(x, order), positions)
