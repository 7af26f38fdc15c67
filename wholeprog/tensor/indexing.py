"""Slices, gathers and scatters.

An index that is known when it is recorded is checked then, and counts from the end if it is negative. One
that comes from a buffer or a run-time scalar cannot be: out of range, it reads zero and adds nowhere.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from wholeprog import kernels
from wholeprog.dsl.buffers import View
from wholeprog.dsl.schedule import Schedule
from wholeprog.errors import PlanError
from wholeprog.kernels.dtypes import I32, I64, INDICES
from wholeprog.plan.expressions import Expression, Scalar, as_sum, required_range, simplest
from wholeprog.tensor.calls import summable
from wholeprog.tensor.conversion import (
    arange,
    asarray,
    of_one_dtype,
    operand,
    require_flags,
    weak_kind,
    zeros,
)
from wholeprog.tensor.elementwise import where
from wholeprog.tensor.graph import Delegate, Gather, Node, Offset, Shape, copy_of
from wholeprog.tensor.shapes import (
    along,
    broadcast,
    checked_axis,
    common_shape,
    flip,
    moved,
    stepped,
    transpose,
    window,
)
from wholeprog.tensor.tape import Scattered, Tensor, TensorLike, record, tensor_method, with_pullback


@tensor_method
def select(x: Tensor, key: Any) -> Tensor:
    """`x[key]` as numpy reads it, but for masks: their result's shape would depend on values."""
    keys = key if isinstance(key, tuple) else (key,)
    gathers = any(not (_is_position(each) or _is_shaping(each)) for each in keys)
    picking = [place for place, each in enumerate(keys) if not _is_shaping(each)]
    what, keys = f"indexing the shape {x.shape}", _spelled_out(keys, x.shape)
    x = x.reshape(_with_new_axes(x.shape, keys)) if any(each is None for each in keys) else x
    picked: dict[int, TensorLike] = {}  # by axis of `result`
    starts: list[Offset] = [0] * x.ndim
    counts, dropped, steps = list(x.shape), set(), {}
    for axis, each in enumerate(keys):
        if isinstance(each, slice):
            starts[axis], counts[axis], steps[axis] = _span(what, each, x.shape[axis])
        elif each is not None and gathers:
            picked[axis] = each
        elif each is not None:
            starts[axis], counts[axis] = _position(what, each, x.shape[axis]), 1
            dropped.add(axis)
    # One window serves all the axes, so that its gradient is no larger than what was selected.
    result = window(x, starts, tuple(counts))
    for axis, step in steps.items():
        if abs(step) > 1:
            result = stepped(result, axis, 0, -(-counts[axis] // abs(step)), abs(step))
        result = flip(result, axis) if step < 0 else result
    if dropped:
        result = result.reshape([length for axis, length in enumerate(result.shape) if axis not in dropped])
    if not picked:
        return result
    together = picking[-1] - picking[0] < len(picking)
    return _picked(what, result, picked, min(picked) if together else 0)


def take(x: TensorLike, indices: TensorLike, axis: int | None = None) -> Tensor:
    """`x[:, ..., indices]` along one axis, or of the flattened tensor."""
    table = operand("take", x)
    what = f"take from the shape {table.shape}"
    if axis is None:
        return _picked(what, table.reshape(-1), {0: indices}, 0)
    axis = checked_axis("take", axis, table.shape)
    return _picked(what, table, {axis: indices}, axis)


def take_along_axis(x: TensorLike, indices: TensorLike, axis: int = -1) -> Tensor:
    """As numpy's, and PyTorch's `gather`: an element of the axis for each position of the other axes."""
    table = operand("take_along_axis", x)
    return _gathered(table.reshape(-1), positions_along("take_along_axis", table.shape, indices, axis))


def put_along_axis(x: TensorLike, indices: TensorLike, values: TensorLike, axis: int = -1) -> Tensor:
    """`x` with `values` where `take_along_axis` would read. Of repeated indices, the last wins."""
    base = operand("put_along_axis", x)
    positions = positions_along("put_along_axis", base.shape, indices, axis)
    return scatter(base.reshape(-1), positions, values).reshape(base.shape)


def positions_along(operation: str, shape: Shape, indices: TensorLike, axis: int) -> Tensor:
    """Where indices along one axis point in the flattened array: -1 for one that is out of range."""
    axis, what = checked_axis(operation, axis, shape), f"{operation} with the shape {shape}"
    index = checked_index(what, indices, shape[axis])
    if index.ndim != len(shape):
        raise PlanError(f"{what}: the indices have the shape {index.shape}, and need {len(shape)} axes")
    common_shape(what, (*shape[:axis], 1, *shape[axis + 1 :]), index.shape)
    firsts = along(arange(prod(shape)).reshape(shape), axis, 0, 1)
    positions = firsts + index.astype(I32) * prod(shape[axis + 1 :])
    return where((index >= 0) & (index < shape[axis]), positions, -1)


def scatter_add(x: TensorLike, indices: TensorLike, values: TensorLike, axis: int = 0) -> Tensor:
    """`x` with `values` added to `x[indices]`, as by numpy.add.at: a repeated index adds each time.

    `indices` names positions along `axis`, or is a tuple with an index for each axis from there on.
    """

    def added(table: Tensor, rows: Tensor, addends: Tensor) -> Tensor:
        node = _updated(kernels.scatter_add, table, rows, addends)
        return Tensor(node, table.shape, [table, addends, rows], lambda g: [g, _gathered(g, rows), None])

    base, addends = (summable(each) for each in of_one_dtype("scatter_add", x, values))
    return _by_rows("scatter_add", added, base, indices, addends, axis)


def scatter(
    x: TensorLike, indices: TensorLike, values: TensorLike, axis: int = 0, *, unique: bool = False
) -> Tensor:
    """`x` with `x[indices]` replaced by `values`. The indices are as in `scatter_add`.

    Of repeated indices the last wins, and it alone gets a gradient. `unique` promises that there are none.
    """
    require_flags("scatter", unique=unique)

    def replaced(table: Tensor, rows: Tensor, new: Tensor) -> Tensor:
        distinct = unique or rows.size <= 1

        def pullback(gradient: Tensor) -> list[Tensor | None]:
            taken = _gathered(gradient, rows)
            if not distinct:
                order = arange(rows.size).reshape(rows.shape)
                won = _gathered(scatter(zeros(len(table), I32), rows, order), rows) == order
                taken = where(won.reshape(rows.shape + (1,) * (table.ndim - 1)), taken, 0)
            return [scatter(gradient, rows, 0, unique=distinct), taken, None]

        node = _updated(partial(kernels.scatter, unique=distinct), table, rows, new)
        return Tensor(node, table.shape, [table, new, rows], pullback)

    base, new = of_one_dtype("scatter", x, values)
    return _by_rows("scatter", replaced, base, indices, new, axis)


def _by_rows(
    operation: str, update: Callable[..., Tensor], x: Tensor, indices: TensorLike, values: Tensor, axis: int
) -> Tensor:
    """`update(table, rows, values)`, where the indexed axes have been moved to the front and made one."""
    listed = indices if isinstance(indices, tuple) else (indices,)
    first = checked_axis(operation, axis, x.shape) if x.ndim else 0
    last = first + len(listed)
    if not first < last <= x.ndim:
        raise PlanError(f"{operation}: the shape {x.shape} cannot take {len(listed)} indices")
    before, indexed, after = x.shape[:first], x.shape[first:last], x.shape[last:]
    rows = _flat_index(f"{operation} into the shape {x.shape}", listed, indexed)
    values = broadcast(operation, values, before + rows.shape + after).reshape((*before, rows.size, *after))
    table = moved(x.reshape((*before, prod(indexed), *after)), first, 0)
    return moved(update(table, rows.reshape(-1), moved(values, first, 0)), 0, first).reshape(x.shape)


def _updated(function: Callable[..., Schedule], table: Tensor, rows: Tensor, values: Tensor) -> Node:
    """What `function(values, rows, out)` makes of a copy of the table."""
    shapes = (table.shape, values.shape, rows.shape, table.shape)
    operation = Delegate(lambda _, values, rows, out: function(values, rows, out), shapes, held=1)
    return Node(operation, (copy_of(table._node), values._node, rows._node), table.size, table.dtype)


def checked_index(what: str, index: TensorLike, length: int) -> Tensor:
    """An index along an axis of `length`, in a dtype that kernels take."""
    if _is_position(index):
        position = _position(what, index, length)
        return asarray(position, I64 if as_sum(position).scalars else I32)
    if not isinstance(index, Tensor | View):
        weak_kind(what, index)  # refuses what is no array
        return asarray(_constant_index(what, np.asarray(index), length), I32)
    tensor = operand(what, index)
    _require_integers(what, tensor.dtype)
    return tensor if tensor.dtype in INDICES else tensor.astype(I32)


def _constant_index(what: str, array: np.ndarray, length: int) -> np.ndarray:
    if array.size:
        _require_integers(what, array.dtype)
        for extreme in (array.min(), array.max()):
            _position(what, int(extreme), length)
    return np.asarray(array.astype(I64) % max(length, 1))


def _require_integers(what: str, dtype: np.dtype) -> None:
    if dtype.kind not in "iu":
        advice = "use where for a mask" if dtype.kind == "b" else "convert it with astype"
        raise PlanError(f"{what}: an index is {dtype}, and must be an integer; {advice}")


def _is_position(key: Any) -> bool:
    return isinstance(key, int | np.integer | Expression) and not isinstance(key, bool)


def _is_shaping(key: Any) -> bool:
    return key is None or key is Ellipsis or isinstance(key, slice)


def _spelled_out(keys: tuple[Any, ...], shape: Shape) -> tuple[Any, ...]:
    """With whole slices in the place of `...`, or else at the end."""
    used = sum(each is not None and each is not Ellipsis for each in keys)
    if used > len(shape):
        raise PlanError(f"indexing the shape {shape}: it has {len(shape)} axes, and got {used} indices")
    if sum(each is Ellipsis for each in keys) > 1:
        raise PlanError(f"indexing the shape {shape}: only one ... is allowed")
    rest = [slice(None)] * (len(shape) - used)
    keys = keys if any(each is Ellipsis for each in keys) else (*keys, Ellipsis)
    return tuple(part for each in keys for part in (rest if each is Ellipsis else [each]))


def _with_new_axes(shape: Shape, keys: tuple[Any, ...]) -> list[int]:
    lengths = iter(shape)
    return [1 if each is None else next(lengths) for each in keys]


def _position(what: str, index: Any, length: int) -> Offset:
    if isinstance(index, Scalar):
        _require_integers(what, index.dtype)
    position = simplest(as_sum(index))
    if isinstance(position, Expression):
        _require_inside(what, position, 1, length)
        return position
    if not -length <= position < length:
        raise PlanError(f"{what}: the index {position} is outside an axis of {length} elements")
    return position % length


def _require_inside(what: str, start: Offset, count: int, length: int) -> None:
    """A repeat's index is known on every pass, and so is checked as a constant is."""
    if not as_sum(start).scalars:
        required_range(as_sum(start), 0, length - count, f"{what}: the index {start}")


def _span(what: str, key: slice, length: int) -> tuple[Offset, int, int]:
    """The first element that a slice touches, how many lie from there to its last, and its step."""
    if isinstance(key.start, Expression) or isinstance(key.stop, Expression):
        start = 0 if key.start is None else key.start
        count = simplest(as_sum((length if key.stop is None else key.stop) - start))
        if isinstance(count, Expression) or count < 0 or key.step not in (None, 1):
            raise PlanError(
                f"{what}: a slice that moves must have a constant length and no step, unlike {key}"
            )
        _require_inside(what, start, count, length)
        return start, count, 1
    try:
        positions = range(length)[key]
    except (TypeError, ValueError):
        raise PlanError(
            f"{what}: {key} must be made of integers or index expressions, with no step of 0"
        ) from None
    if len(positions) <= 1:
        return max(positions.start, 0), len(positions), 1
    return min(positions[0], positions[-1]), abs(positions[-1] - positions[0]) + 1, positions.step


def _picked(what: str, x: Tensor, indices: dict[int, TensorLike], place: int) -> Tensor:
    """Gather along the axes that have indices. The indices' own axes stand at `place` among the others."""
    others = [axis for axis in range(x.ndim) if axis not in indices]
    lengths = tuple(x.shape[axis] for axis in indices)
    rows = _flat_index(what, list(indices.values()), lengths)
    table = x  # If it stays the same tensor, the gradients of many gathers are added at once.
    if list(indices) != [0]:
        table = transpose(x, [*indices, *others]).reshape(
            (prod(lengths), *(x.shape[axis] for axis in others))
        )
    order = list(range(rows.ndim, rows.ndim + len(others)))
    order[place:place] = range(rows.ndim)
    return transpose(_gathered(table, rows), order)


def _flat_index(what: str, indices: Sequence[TensorLike], lengths: Shape) -> Tensor:
    """One index for several axes. If any is out of range, so is the result: none may spill into the next."""
    checked = [checked_index(what, index, length) for index, length in zip(indices, lengths, strict=True)]
    common_shape(what, *(index.shape for index in checked))
    if len(checked) == 1:
        return checked[0]
    flat, inside = asarray(0), asarray(True)
    for index, length in zip(checked, lengths, strict=True):
        flat, inside = flat * length + index.astype(I32), inside & (index >= 0) & (index < length)
    return where(inside, flat, -1)


def _gathered(table: Tensor, rows: Tensor) -> Tensor:
    shape = rows.shape + table.shape[1:]

    def pullback(gradient: Tensor) -> list[Scattered | None]:
        return [Scattered(gradient, rows), None]

    if not table.size:
        return with_pullback(zeros(shape, table.dtype), [table, rows], pullback)
    return record(Gather(prod(table.shape[1:])), [table, rows], shape, table.dtype, pullback)
