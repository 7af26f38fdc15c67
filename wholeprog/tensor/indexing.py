"""Slices, gathers and scatter-add.

An index that is known when it is recorded is checked then, and counts from the end if it is negative. One
that comes from a buffer or a run-time scalar cannot be: out of range, it reads zero and adds nowhere.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from wholeprog import kernels
from wholeprog.dsl.buffers import View
from wholeprog.dsl.expressions import Expression, Scalar, as_sum, required_range, simplest
from wholeprog.dsl.schedule import Schedule
from wholeprog.errors import PlanError
from wholeprog.kernels.dtypes import I32, I64, INDICES
from wholeprog.tensor.calls import summable
from wholeprog.tensor.conversion import asarray, of_one_dtype, operand, weak_kind, zeros
from wholeprog.tensor.elementwise import where
from wholeprog.tensor.graph import Call, Gather, Node, Offset, Shape, copy_of
from wholeprog.tensor.shapes import broadcast, checked_axis, common_shape, flip, transpose, window
from wholeprog.tensor.tape import Tensor, TensorLike, record, with_pullback


def select(x: Tensor, key: Any) -> Tensor:
    """`x[key]` as numpy reads it, but for masks: their result's shape would depend on values."""
    keys = key if isinstance(key, tuple) else (key,)
    gathers = any(not (_is_position(each) or _is_shaping(each)) for each in keys)
    picking = [place for place, each in enumerate(keys) if not _is_shaping(each)]
    picked: dict[int, TensorLike] = {}  # by axis of `result`
    result, axis = x, 0
    for each in _spelled_out(keys, x.shape):
        what = f"indexing the shape {x.shape}"
        if each is None:
            result = result.reshape((*result.shape[:axis], 1, *result.shape[axis:]))
        elif isinstance(each, slice):
            result = _sliced(what, result, axis, each)
        elif gathers:
            picked[axis] = each
        else:
            row = _along(result, axis, _position(what, each, result.shape[axis]), 1)
            result = row.reshape(row.shape[:axis] + row.shape[axis + 1 :])
            continue
        axis += 1
    if not picked:
        return result
    together = picking[-1] - picking[0] < len(picking)
    return _picked(f"indexing the shape {x.shape}", result, picked, min(picked) if together else 0)


def take(x: TensorLike, indices: TensorLike, axis: int | None = None) -> Tensor:
    """`x[:, ..., indices]` along one axis, or of the flattened tensor."""
    table = operand("take", x)
    what = f"take from the shape {table.shape}"
    if axis is None:
        return _picked(what, table.reshape(-1), {0: indices}, 0)
    axis = checked_axis("take", axis, table.shape)
    return _picked(what, table, {axis: indices}, axis)


def scatter_add(x: TensorLike, indices: TensorLike, values: TensorLike) -> Tensor:
    """`x` with `values` added to `x[indices]`, as by numpy.add.at: a repeated index adds each time.

    `indices` names rows, or is a tuple with an index for each of the leading axes.
    """
    base, addends = (summable("scatter_add", each) for each in of_one_dtype("scatter_add", x, values))
    listed = indices if isinstance(indices, tuple) else (indices,)
    if not 0 < len(listed) <= base.ndim:
        raise PlanError(f"scatter_add: the shape {base.shape} cannot take {len(listed)} indices")
    leading, row = base.shape[: len(listed)], base.shape[len(listed) :]
    rows = _flat_index(f"scatter_add into the shape {base.shape}", listed, leading)
    addends = broadcast("scatter_add", addends, rows.shape + row)
    table = base.reshape((prod(leading), *row))

    def add_rows(_: View, addends: View, rows: View, out: View) -> Schedule:
        return kernels.scatter_add(addends, rows, out)

    operation = Call(add_rows, (table.shape, addends.shape, rows.shape, table.shape), held=1)
    node = Node(operation, (copy_of(table._node), addends._node, rows._node), table.size, table.dtype)
    added = Tensor(node, table.shape, [table, addends, rows], lambda g: [g, _gathered(g, rows), None])
    return added.reshape(base.shape)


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


def _spelled_out(keys: tuple[Any, ...], shape: Shape) -> list[Any]:
    """With whole slices in the place of `...`."""
    used = sum(each is not None and each is not Ellipsis for each in keys)
    if used > len(shape):
        raise PlanError(f"indexing the shape {shape}: it has {len(shape)} axes, and got {used} indices")
    if sum(each is Ellipsis for each in keys) > 1:
        raise PlanError(f"indexing the shape {shape}: only one ... is allowed")
    rest = [slice(None)] * (len(shape) - used)
    return [part for each in keys for part in (rest if each is Ellipsis else [each])]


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


def _along(x: Tensor, axis: int, start: Offset, count: int) -> Tensor:
    starts = [start if each == axis else 0 for each in range(x.ndim)]
    return window(x, starts, (*x.shape[:axis], count, *x.shape[axis + 1 :]))


def _sliced(what: str, x: Tensor, axis: int, key: slice) -> Tensor:
    length = x.shape[axis]
    if isinstance(key.start, Expression) or isinstance(key.stop, Expression):
        start = 0 if key.start is None else key.start
        count = simplest(as_sum((length if key.stop is None else key.stop) - start))
        if isinstance(count, Expression) or count < 0 or key.step not in (None, 1):
            raise PlanError(
                f"{what}: a slice that moves must have a constant length and no step, unlike {key}"
            )
        _require_inside(what, start, count, length)
        return _along(x, axis, start, count)
    try:
        positions = range(length)[key]
    except (TypeError, ValueError):
        raise PlanError(
            f"{what}: {key} must be made of integers or index expressions, with no step of 0"
        ) from None
    if len(positions) <= 1 or positions.step == 1:
        return _along(x, axis, max(positions.start, 0), len(positions))

    # Rows of `step` elements, of which the first column is wanted.
    step, before, after = abs(positions.step), x.shape[:axis], x.shape[axis + 1 :]
    rows = _along(x, axis, min(positions[0], positions[-1]), len(positions) * step)
    column = _along(rows.reshape((*before, len(positions), step, *after)), axis + 1, 0, 1)
    ascending = column.reshape((*before, len(positions), *after))
    return ascending if positions.step > 0 else flip(ascending, axis)


def _picked(what: str, x: Tensor, indices: dict[int, TensorLike], place: int) -> Tensor:
    """Gather along the axes that have indices. The indices' own axes stand at `place` among the others."""
    others = [axis for axis in range(x.ndim) if axis not in indices]
    lengths = tuple(x.shape[axis] for axis in indices)
    rows = _flat_index(what, list(indices.values()), lengths)
    table = transpose(x, [*indices, *others]).reshape((prod(lengths), *(x.shape[axis] for axis in others)))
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

    def pullback(gradient: Tensor) -> list[Tensor | None]:
        return [scatter_add(zeros(table.shape, table.dtype), rows, gradient), None]

    if not table.size:
        return with_pullback(zeros(shape, table.dtype), [table, rows], pullback)
    return record(Gather(prod(table.shape[1:])), [table, rows], shape, table.dtype, pullback)
