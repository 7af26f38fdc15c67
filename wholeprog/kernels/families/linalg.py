"""Factorisations of many small matrices, over the leading axes.

Where a matrix fails, its output is NaN. `info`, with one integer a matrix, gets 0 or the failed step from 1.
"""

from __future__ import annotations

from wholeprog.dsl.buffers import View
from wholeprog.dsl.schedule import Schedule
from wholeprog.kernels.dtypes import FLOATS, INTEGERS
from wholeprog.kernels.operands import CatalogCall
from wholeprog.kernels.selection import CatalogOperation, Entry, at_most
from wholeprog.kernels.variants import KernelTemplate, blocks

_FACTOR = KernelTemplate("linalg.cu", "cholesky")
_ELIMINATE = KernelTemplate("linalg.cu", "solve")
_SUBSTITUTE = KernelTemplate("linalg.cu", "cholesky_solve")

_GROUPS = {f"lanes_{lanes}": lanes for lanes in (4, 8, 16, 32)}
_THREADS = 64


def _operation(name: str, template: KernelTemplate) -> CatalogOperation:
    def entry(entry_name: str, lanes: int) -> Entry:
        summary = f"{lanes} lanes for each matrix"
        return Entry(entry_name, FLOATS, summary, lambda t: [template(t, lanes)], limit=at_most("n", lanes))

    return CatalogOperation(name, "n [batch]", *map(entry, _GROUPS, _GROUPS.values()))


_CHOLESKY = _operation("cholesky", _FACTOR)
_CHOLESKY_SOLVE = _operation("cholesky_solve", _SUBSTITUTE)
_SOLVE = _operation("solve", _ELIMINATE)
_INVERSE = _operation("inverse", _ELIMINATE)


def cholesky(a: View, out: View, *, info: View | None = None, using: str | None = None) -> Schedule:
    """The lower factor L of a = L @ L.T. Only the lower triangle of `a` is read."""
    call = CatalogCall("cholesky", {"a": a}, {"out": out, "info": info}, optional=["info"])
    batch, n, lanes = _planned(_CHOLESKY, call, using, out="*batch n n")
    if not batch:
        return call.nothing()
    return _FACTOR(a.dtype, lanes).launch(
        a, out, info, batch, n, grid=blocks(batch * lanes, _THREADS), block=_THREADS
    )


def solve(a: View, b: View, out: View, *, info: View | None = None, using: str | None = None) -> Schedule:
    """Solve a @ out = b, with partial pivoting. `b` is vectors (..., n) or matrices (..., n, k)."""
    call = CatalogCall("solve", {"a": a, "b": b}, {"out": out, "info": info}, optional=["info"])
    return _eliminate(call, *_planned_system(_SOLVE, call, using))


def cholesky_solve(factor: View, b: View, out: View, *, using: str | None = None) -> Schedule:
    """Solve a @ out = b, given the lower factor of `a` from `cholesky`. `b` is as in `solve`."""
    call = CatalogCall("cholesky_solve", {"factor": factor, "b": b}, {"out": out})
    batch, n, lanes, columns = _planned_system(_CHOLESKY_SOLVE, call, using)
    if not out.size:
        return call.nothing()
    grid = blocks(batch * blocks(columns, lanes) * lanes, _THREADS)
    return _SUBSTITUTE(out.dtype, lanes).launch(factor, b, out, batch, n, columns, grid=grid, block=_THREADS)


def inverse(a: View, out: View, *, info: View | None = None, using: str | None = None) -> Schedule:
    """The inverse of each matrix, with partial pivoting."""
    call = CatalogCall("inverse", {"a": a}, {"out": out, "info": info}, optional=["info"])
    batch, n, lanes = _planned(_INVERSE, call, using, out="*batch n n")
    return _eliminate(call, batch, n, lanes, n)


def _planned(
    operation: CatalogOperation, call: CatalogCall, using: str | None, **patterns: str
) -> tuple[int, int, int]:
    """The batch, the order of the matrices, and the lanes that take one."""
    matrices = next(iter(call.views))
    sizes = call.match(**{matrices: "*batch n n"}, **patterns)
    call.shaped("info", call.shapes[matrices][:-2], squeeze=True)
    call.dtype_among(INTEGERS, "info")
    entry = operation.choose(call.dtype(matrices, "b", "out"), (sizes["n"], sizes["batch"]), using)
    return sizes["batch"], sizes["n"], _GROUPS[entry]


def _planned_system(
    operation: CatalogOperation, call: CatalogCall, using: str | None
) -> tuple[int, int, int, int]:
    """As `_planned`, and then the right-hand sides of each matrix."""
    matrices, b, *_ = call.shapes.values()
    vectors = len(b) < len(matrices)
    pattern = "*batch n" if vectors else "*batch n k"
    return *_planned(operation, call, using, b=pattern, out=pattern), 1 if vectors else b[-1]


def _eliminate(call: CatalogCall, batch: int, n: int, lanes: int, columns: int) -> Schedule:
    if not batch:
        return call.nothing()
    grid = blocks(batch * max(1, blocks(columns, lanes)) * lanes, _THREADS)
    views = map(call.views.get, ("a", "b", "out", "info"))
    return _ELIMINATE(call.dtype("a"), lanes).launch(*views, batch, n, columns, grid=grid, block=_THREADS)
