"""A uniform two-dimensional grid, composed from the histogram, the prefix sum and the sort."""

from __future__ import annotations

import math
from numbers import Real

import numpy as np

from wholeprog.dsl.buffers import View, temporary
from wholeprog.dsl.schedule import Schedule
from wholeprog.kernels.dtypes import F32, F64, INTEGERS, U32, DType
from wholeprog.kernels.families.histogram import HISTOGRAM, histogram
from wholeprog.kernels.families.indexing import gather
from wholeprog.kernels.families.scan import prefix_sum
from wholeprog.kernels.families.sort import sorted_by
from wholeprog.kernels.operands import MAX_ELEMENTS, CatalogCall, Number, record
from wholeprog.kernels.selection import OPERATIONS, CatalogOperation, Entry
from wholeprog.kernels.variants import KernelTemplate, KernelVariant, blocks
from wholeprog.plan.values import converted

_FIND_CELLS = KernelTemplate("grid.cu", "find_cells")
_COUNT_NEIGHBOURS = KernelTemplate("grid.cu", "count_neighbours")


def _variants(dtype: DType) -> list[KernelVariant]:
    parts = [
        *HISTOGRAM.variants(U32),
        *OPERATIONS["argsort"].variants(U32),
        *OPERATIONS["gather"].variants(dtype),
    ]
    return [_FIND_CELLS(dtype), *parts, _COUNT_NEIGHBOURS(dtype)]


_UNIFORM_GRID = CatalogOperation(
    "uniform_grid",
    "points cells",
    Entry("sorted", (F32, F64), "histogram, prefix sum and sort by cell", _variants),
)


def uniform_grid(
    points: View,
    starts: View,
    order: View,
    *,
    cells: tuple[int, int],
    cell_size: float,
    origin: tuple[float, float] = (0, 0),
    neighbours: View | None = None,
    radius: Number | None = None,
    using: str | None = None,
) -> Schedule:
    """Sort (x, y) points into square cells, so that cell c holds `order[starts[c]:starts[c + 1]]`.

    Args:
        cells: how many there are along x and along y. They are numbered along x first, and a point
            outside them goes to the nearest.
        neighbours: gets, for each point, how many others lie within `radius` (by default `cell_size`).
    """
    writes = {"starts": starts, "order": order, "neighbours": neighbours}
    call = CatalogCall("uniform_grid", {"points": points}, writes, optional=["neighbours"])
    call.dtype_among(INTEGERS, *writes)
    count = call.match(points="points coordinates", order="points", neighbours="points")["points"]
    call.shaped("points", (count, 2))
    cells = call.pair("cells", cells)
    total = math.prod(call.integer("a count of cells", each, 1, MAX_ELEMENTS) for each in cells)
    call.shaped("starts", (total + 1,))
    _UNIFORM_GRID.choose(points.dtype, (count, total), using)
    grid = _layout(call, points.dtype, origin, cell_size, cells)
    reach = float(cell_size) if radius is None else radius
    call.number("radius", reach, points.dtype, negative=False)

    cell_of, counts = temporary(U32, count, "grid_cells"), temporary(U32, total + 1, "grid_counts")
    counted = histogram(cell_of, counts) + prefix_sum(counts, starts.view(U32), exclusive=True)
    if not count:
        return counted + call.nothing()
    sorting = CatalogCall("argsort", {"keys": cell_of}, {"out": order})
    built = (
        _FIND_CELLS(points.dtype).launch(points, cell_of, count, grid, grid=blocks(count))
        + counted
        + sorted_by(sorting, cell_of, None, None, order, bits=max(1, (total - 1).bit_length()))
    )
    if neighbours is None:
        return built
    in_order = temporary(points.dtype, points.shape, "grid_points")
    counting = _COUNT_NEIGHBOURS(points.dtype).launch(
        in_order, starts, order, neighbours, count, grid, reach, grid=blocks(count)
    )
    return built + gather(points, order, in_order) + counting


def _layout(
    call: CatalogCall, dtype: DType, origin: tuple[float, float], cell_size: float, cells: tuple[int, int]
) -> bytes:
    if not isinstance(cell_size, Real):
        call.refuse(f"cell_size is {cell_size!r:.60}; it must be a constant number")
    given = [*call.pair("origin", origin), cell_size]
    x, y, size = numbers = converted(given, dtype, f"{call.operation}: origin or cell_size")
    if not np.isfinite(numbers).all() or size <= 0:
        call.refuse(f"origin {origin!r} must be finite in {dtype}, and cell_size {cell_size!r} positive too")
    return record(
        np.dtype([("origin", dtype, 2), ("cell_size", dtype), ("cells", "i4", 2)]), (x, y), size, cells
    )
