"""Matrix products, alone and in batches."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from wholeprog.dsl.buffers import View
from wholeprog.dsl.schedule import Schedule
from wholeprog.kernels.dtypes import F16, HALVES, NUMBERS, DType, widths, wrapping
from wholeprog.kernels.families.epilogue import ProductCall, checked_product, factor_types
from wholeprog.kernels.families.matvec import MATVEC, VECMAT, matrix_times_vector, vector_times_matrix
from wholeprog.kernels.operands import Number, record, width_for
from wholeprog.kernels.selection import CatalogOperation, Entry, KernelRequest, at_most
from wholeprog.kernels.variants import KernelTemplate, KernelVariant, blocks
from wholeprog.plan.expressions import maximum

_TILED = KernelTemplate("matmul_tiled.cu", "matmul_tiled")
_TENSOR = KernelTemplate("matmul_tensor.cu", "matmul_tensor")

PRODUCT = np.dtype([(name, "i4") for name in ("m", "n", "k", "a_stride", "b_stride", "activation")])
_QUAD = 4
_EITHER = (False, True)


def _needs_one_dtype(request: KernelRequest) -> str | None:
    return "tensor cores multiply two operands of one dtype" if "mixed" in request.traits else None


@dataclass(frozen=True)
class _Tiling:
    """The part of the output that a block computes, and how.

    Attributes:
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

    def has_plain_kernel(self, dtype: DType) -> bool:
        return self.depth is not None or dtype == F16

    def kernel(self, a: DType, b: DType, plain: bool, *choices: object) -> KernelVariant:
        """`choices` are whether each operand is transposed, and the width."""
        if self.depth is None:
            return _TENSOR(self.m, *choices) if plain else _TENSOR.general(a, self.m, *choices)
        choices = self.m, self.n, self.depth, self.threads, *choices
        return _TILED(wrapping(a), *choices) if plain else _TILED.general(wrapping(a), wrapping(b), *choices)

    def variants(self, dtype: DType) -> list[KernelVariant]:
        forms = [(a, b, False) for a, b in factor_types(dtype) if self.depth or a == b]
        forms += [(dtype, dtype, True)] * self.has_plain_kernel(dtype)
        choices = itertools.product(forms, _EITHER, _EITHER, (1, self.width(dtype)))
        return [self.kernel(*form, *rest) for form, *rest in choices]

    def suits(self, request: KernelRequest) -> bool:
        fills_tile = request["m"] > self.m // 2 and request["n"] > self.n // 2
        tiles = self.tiles(request["m"], request["n"]) * request.sizes.get("batch", 1)
        return not self.least_tiles or (fills_tile and tiles >= self.least_tiles)

    def entry(self, name: str) -> Entry:
        each_thread = f"{self.m * self.n // self.threads} sums a thread"
        summary = f"register tiles, {each_thread}" if self.depth else "tensor cores, asynchronous copies"
        return Entry(
            name,
            self.dtypes,
            summary,
            self.variants,
            limit=_needs_one_dtype if self.depth is None else lambda _: None,
            suits=self.suits,
        )


TILINGS = {
    "tensor_128x128": _Tiling(128, 128, None, 256, HALVES, least_tiles=96),
    "tensor_64x64": _Tiling(64, 64, None, 128, HALVES, least_tiles=0),
    "tiled_128x128": _Tiling(128, 128, 8, 128, tuple(t for t in NUMBERS if t.itemsize <= 4), least_tiles=96),
    "tiled_64x64": _Tiling(64, 64, 16, 128, NUMBERS, least_tiles=48),
    "tiled_32x64": _Tiling(32, 64, 16, 128, NUMBERS, least_tiles=0),
}
_SMALLEST = TILINGS["tiled_32x64"]
_ENTRIES = [tiling.entry(name) for name, tiling in TILINGS.items()]
_VECTOR = Entry(
    "vector",
    NUMBERS,
    "one row: matvec or vecmat",
    lambda t: [*MATVEC.variants(t), *VECMAT.variants(t)],
    limit=at_most("m", 1),
)
_MATMUL = CatalogOperation("matmul", "m n k", _VECTOR, *_ENTRIES)
_BATCHED_MATMUL = CatalogOperation("batched_matmul", "batch m n k", *_ENTRIES)


def matmul(
    a: View,
    b: View,
    out: View,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    bias: View | None = None,
    activation: str | None = None,
    scale: Number | None = None,
    residual: View | None = None,
    rows: Number | None = None,
    in_place: bool = False,
    using: str | None = None,
) -> Schedule:
    """out = activation(scale * a @ b + bias + residual), rounded once.

    Where `a` or `b` is float16 or bfloat16, each of the other operands may have that dtype or be float32.

    Args:
        transpose_a: `a` is stored as (k, m).
        transpose_b: `b` is stored as (n, k).
        bias: one for each column.
        residual: has the shape of `out`. With `in_place` it may be `out` itself.
        rows: only this many rows of `out` are computed, and the rest are left alone. It may vary at run time.
    """
    product = checked_product(
        "matmul",
        {"a": a, "b": b},
        out,
        bias=bias,
        activation=activation,
        scale=scale,
        residual=residual,
        in_place=in_place,
    )
    return _by_tiles(_MATMUL, product, transpose_a, transpose_b, rows, using)


def batched_matmul(
    a: View,
    b: View,
    out: View,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    bias: View | None = None,
    activation: str | None = None,
    scale: Number | None = None,
    residual: View | None = None,
    rows: Number | None = None,
    in_place: bool = False,
    using: str | None = None,
) -> Schedule:
    """`matmul` over the leading axes. An operand with only two axes is shared by the whole batch."""
    product = checked_product(
        "batched_matmul",
        {"a": a, "b": b},
        out,
        bias=bias,
        activation=activation,
        scale=scale,
        residual=residual,
        in_place=in_place,
    )
    return _by_tiles(_BATCHED_MATMUL, product, transpose_a, transpose_b, rows, using)


def _by_tiles(
    operation: CatalogOperation,
    product: ProductCall,
    transpose_a: bool,
    transpose_b: bool,
    rows: Number | None,
    using: str | None,
) -> Schedule:
    call, dtype = product.call, product.dtype
    a, b, out = (call.views[name] for name in ("a", "b", "out"))
    call.flags(transpose_a=transpose_a, transpose_b=transpose_b)
    transpose_a, transpose_b = bool(transpose_a), bool(transpose_b)
    batched = operation is _BATCHED_MATMUL
    many_a, many_b = (batched and len(view.shape) > 2 for view in (a, b))
    sizes = call.match(
        a="*batch " * many_a + ("k m" if transpose_a else "m k"),
        b="*batch " * many_b + ("n k" if transpose_b else "k n"),
        out="*batch " * (many_a or many_b) + "m n",
        bias="n",
    )
    batch, m, n, k = sizes.get("batch", 1), sizes["m"], sizes["n"], sizes["k"]
    wanted_rows = call.count("rows", rows, m)
    traits = ["transpose_a"] * transpose_a + ["transpose_b"] * transpose_b + ["mixed"] * product.mixed
    entry = operation.choose(dtype, (batch, m, n, k) if batched else (m, n, k), using, traits)
    if not out.size:
        return call.nothing()
    if entry == "vector" and rows is None:
        return matrix_times_vector(product, b, a) if transpose_b else vector_times_matrix(product, a, b)

    tiling = TILINGS.get(entry, _SMALLEST)  # the vector kernels cannot leave their one row alone
    width = width_for(dtype, call.views.values(), a.shape[-1], b.shape[-1], n, most=tiling.width(dtype))
    plain = product.plain and rows is None and tiling.has_plain_kernel(dtype)
    kernel = tiling.kernel(a.dtype, b.dtype, plain, transpose_a, transpose_b, width)
    shape = record(PRODUCT, m, n, k, m * k * many_a, k * n * many_b, product.activation)
    arguments = (call.views.get("bias"), out, shape) if plain else (shape, wanted_rows, *product.epilogue)
    # A batch's blocks find their matrix by the whole of m. One block at least keeps the launch in its chain.
    down = blocks(m, tiling.m) if batch > 1 else maximum(blocks(wanted_rows, tiling.m), 1)
    return kernel.launch(a, b, *arguments, grid=down * blocks(n, tiling.n) * batch, block=tiling.threads)
