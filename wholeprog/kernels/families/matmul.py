"""Matrix products, alone and in batches."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from wholeprog.dsl.buffers import View
from wholeprog.dsl.schedule import Schedule
from wholeprog.kernels.dtypes import F16, NUMBERS, DType, widths, wrapping
from wholeprog.kernels.families.epilogue import activation_code
from wholeprog.kernels.families.matvec import MATVEC, VECMAT, matvec, vecmat
from wholeprog.kernels.operands import Call, record, width_for
from wholeprog.kernels.selection import Entry, Operation, Request, at_most
from wholeprog.kernels.variants import Template, Variant, blocks

_TILED = Template("matmul_tiled.cu", "matmul_tiled")
_TENSOR = Template("matmul_tensor.cu", "matmul_tensor")

_PRODUCT = np.dtype([(name, "i4") for name in ("m", "n", "k", "a_stride", "b_stride", "activation")])
_QUAD = 4
_EITHER = (False, True)


@dataclass(frozen=True)
class _Tiling:
    """Attributes:
    depth: the steps of k in a slab; None for tensor cores.
    least_tiles: with fewer than this, a smaller tile keeps more SMs busy.
    """

    m: int
    n: int
    depth: int | None
    threads: int
    dtypes: tuple[DType, ...]
    least_tiles: int

    def tiles(self, m: int, n: int) -> int:
        return blocks(m, self.m) * blocks(n, self.n)

    def width(self, dtype: DType) -> int:
        return _QUAD if self.depth else widths(dtype)[1]

    def variants(self, dtype: DType, *choices: object) -> list[Variant]:
        """`choices` are whether each operand is transposed, and the width."""
        if self.depth is None:
            return _TENSOR.each(self.m, *choices)
        return _TILED.each(wrapping(dtype), self.m, self.n, self.depth, self.threads, *choices)

    def entry(self, name: str) -> Entry:
        def suits(request: Request) -> bool:
            fills_tile = request["m"] > self.m // 2 and request["n"] > self.n // 2
            tiles = self.tiles(request["m"], request["n"]) * request.sizes.get("batch", 1)
            return not self.least_tiles or (fills_tile and tiles >= self.least_tiles)

        each_thread = f"{self.m * self.n // self.threads} sums a thread"
        summary = f"register tiles, {each_thread}" if self.depth else "tensor cores, asynchronous copies"
        return Entry(
            name,
            self.dtypes,
            summary,
            lambda t: self.variants(t, _EITHER, _EITHER, (1, self.width(t))),
            suits=suits,
        )


_TILINGS = {
    "tensor_128x128": _Tiling(128, 128, None, 256, (F16,), least_tiles=96),
    "tensor_64x64": _Tiling(64, 64, None, 128, (F16,), least_tiles=0),
    "tiled_128x128": _Tiling(128, 128, 8, 128, tuple(t for t in NUMBERS if t.itemsize <= 4), least_tiles=96),
    "tiled_64x64": _Tiling(64, 64, 16, 128, NUMBERS, least_tiles=48),
    "tiled_32x64": _Tiling(32, 64, 16, 128, NUMBERS, least_tiles=0),
}
_ENTRIES = [tiling.entry(name) for name, tiling in _TILINGS.items()]
_VECTOR = Entry(
    "vector",
    NUMBERS,
    "one row: matvec or vecmat",
    lambda t: [*MATVEC.variants(t), *VECMAT.variants(t)],
    limit=at_most("m", 1),
)
_MATMUL = Operation("matmul", "m n k", _VECTOR, *_ENTRIES)
_BATCHED_MATMUL = Operation("batched_matmul", "batch m n k", *_ENTRIES)


def matmul(
    a: View,
    b: View,
    out: View,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    bias: View | None = None,
    activation: str | None = None,
    using: str | None = None,
) -> Schedule:
    """out = activation(a @ b + bias), with one bias for each column.

    With `transpose_a`, `a` is stored as (k, m); with `transpose_b`, `b` is stored as (n, k).
    """
    return _product(_MATMUL, a, b, out, transpose_a, transpose_b, bias, activation, using)


def batched_matmul(
    a: View,
    b: View,
    out: View,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    bias: View | None = None,
    activation: str | None = None,
    using: str | None = None,
) -> Schedule:
    """`matmul` over the leading axes. An operand with only two axes is shared by the whole batch."""
    return _product(_BATCHED_MATMUL, a, b, out, transpose_a, transpose_b, bias, activation, using)


def _product(
    operation: Operation,
    a: View,
    b: View,
    out: View,
    transpose_a: bool,
    transpose_b: bool,
    bias: View | None,
    activation: str | None,
    using: str | None,
) -> Schedule:
    call = Call(operation.name, {"a": a, "b": b, "bias": bias}, {"out": out}, optional=["bias"])
    call.flags(transpose_a=transpose_a, transpose_b=transpose_b)
    transpose_a, transpose_b = bool(transpose_a), bool(transpose_b)
    dtype = call.dtype()
    batched = operation is _BATCHED_MATMUL
    many_a, many_b = (batched and len(view.shape) > 2 for view in (a, b))
    sizes = call.match(
        a="*batch " * many_a + ("k m" if transpose_a else "m k"),
        b="*batch " * many_b + ("n k" if transpose_b else "k n"),
        out="*batch " * (many_a or many_b) + "m n",
        bias="n",
    )
    batch, m, n, k = sizes.get("batch", 1), sizes["m"], sizes["n"], sizes["k"]
    traits = ["transpose_a"] * transpose_a + ["transpose_b"] * transpose_b
    entry = operation.choose(dtype, (batch, m, n, k) if batched else (m, n, k), using, traits)
    code = activation_code(call, activation, dtype)
    if not out.size:
        return call.nothing()
    if entry == "vector" and transpose_b:
        return matvec(b, a.reshape(k), out.reshape(n), bias=bias, activation=activation)
    if entry == "vector":
        return vecmat(a.reshape(k), b, out.reshape(n), bias=bias, activation=activation)

    tiling = _TILINGS[entry]
    width = width_for(dtype, call.views.values(), a.shape[-1], b.shape[-1], n, most=tiling.width(dtype))
    (kernel,) = tiling.variants(dtype, transpose_a, transpose_b, width)
    product = record(_PRODUCT, m, n, k, m * k * many_a, k * n * many_b, code)
    return kernel.launch(a, b, bias, out, product, grid=tiling.tiles(m, n) * batch, block=tiling.threads)
