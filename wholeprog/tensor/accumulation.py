"""Adds up the parts of a gradient, in time that grows with the parts and not with the whole for each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from wholeprog.dtypes import DType
from wholeprog.kernels.dtypes import I64
from wholeprog.plan.algebra import Sum
from wholeprog.plan.expressions import as_sum, simplest
from wholeprog.tensor.conversion import zeros
from wholeprog.tensor.elementwise import add
from wholeprog.tensor.graph import Shape
from wholeprog.tensor.indexing import scatter_add
from wholeprog.tensor.joining import concatenate
from wholeprog.tensor.shapes import window
from wholeprog.tensor.tape import Inset, Part, Scattered, Tensor

_FEW = 4  # So many patches are each padded to the whole, which takes no launch of its own.


class _Box(NamedTuple):
    """Values, and the position of their first corner."""

    starts: Shape
    values: Tensor

    def end(self, axis: int) -> int:
        return self.starts[axis] + self.values.shape[axis]

    def within(self, starts: Sequence[int], ends: Sequence[int]) -> Tensor:
        corner = [start - own for start, own in zip(starts, self.starts, strict=True)]
        return window(
            self.values, corner, tuple(end - start for start, end in zip(starts, ends, strict=True))
        )


def accumulated(parts: Sequence[Part], shape: Shape, dtype: DType) -> Tensor:
    """The gradient of this shape whose parts these are."""
    terms = [part for part in parts if isinstance(part, Tensor)]
    by_motion: dict[tuple[Sum, ...], list[_Box]] = defaultdict(list)
    for patch in (part for part in parts if isinstance(part, Inset)):
        starts = [as_sum(start) for start in patch.starts]
        motion = tuple(Sum(0, start.terms) for start in starts)
        by_motion[motion].append(_Box(tuple(start.constant for start in starts), patch.values))
    for motion, boxes in by_motion.items():
        for box in boxes if len(boxes) <= _FEW else [_merged(boxes)]:
            corner = [-simplest(moving) - start for moving, start in zip(motion, box.starts, strict=True)]
            terms.append(window(box.values, corner, shape))
    total = reduce(add, terms) if terms else zeros(shape, dtype)
    scattered = [part for part in parts if isinstance(part, Scattered)]
    if len(scattered) > _FEW:
        rows = concatenate([each.rows.reshape(-1).astype(I64) for each in scattered])
        values = concatenate([each.values.reshape(each.rows.size, *shape[1:]) for each in scattered])
        scattered = [Scattered(values, rows)]
    for each in scattered:
        total = scatter_add(total, each.rows, each.values)
    return total


def _merged(boxes: list[_Box]) -> _Box:
    """Their sum, in the smallest box that holds them all."""
    if len(boxes) == 1:
        return boxes[0]
    axes = range(len(boxes[0].starts))
    starts = tuple(min(box.starts[axis] for box in boxes) for axis in axes)
    ends = tuple(max(box.end(axis) for box in boxes) for axis in axes)
    for axis in axes:
        if len(clusters := _clusters(boxes, axis)) > 1:
            merged = [_merged(cluster) for cluster in clusters]
            cuts = [*(box.starts[axis] for box in merged), ends[axis]]
            slabs = [
                box.within(
                    (*starts[:axis], low, *starts[axis + 1 :]), (*ends[:axis], high, *ends[axis + 1 :])
                )
                for box, low, high in zip(merged, cuts, cuts[1:], strict=False)
            ]
            return _Box(starts, concatenate(slabs, axis))
    # Every cut would cross a box, as with sliding windows. Each half spans about half of the whole.
    boxes, middle = sorted(boxes, key=lambda box: box.starts), len(boxes) // 2
    first, second = (_merged(half).within(starts, ends) for half in (boxes[:middle], boxes[middle:]))
    return _Box(starts, first + second)


def _clusters(boxes: list[_Box], axis: int) -> list[list[_Box]]:
    """The boxes, cut apart wherever none spans a position of the axis."""
    clusters: list[list[_Box]] = []
    reach = 0
    for box in sorted(boxes, key=lambda box: box.starts[axis]):
        if not clusters or box.starts[axis] >= reach:
            clusters.append([])
            reach = box.end(axis)
        clusters[-1].append(box)
        reach = max(reach, box.end(axis))
    return clusters
