"""Products of a matrix and a vector, for both layouts of the matrix."""

from __future__ import annotations

import itertools

from wholeprog.dsl.buffers import View, temporary
from wholeprog.dsl.schedule import Schedule
from wholeprog.encoding.targets import WARP_SIZE, round_up
from wholeprog.kernels.dtypes import NUMBERS, DType, wide, widths, wrapping
from wholeprog.kernels.families.epilogue import ProductCall, checked_product, factor_types
from wholeprog.kernels.operands import Number, width_for
from wholeprog.kernels.selection import ENOUGH_BLOCKS, CatalogOperation, Entry, KernelRequest
from wholeprog.kernels.variants import THREADS, KernelTemplate, KernelVariant, blocks

_MATVEC = KernelTemplate("matvec.cu", "matvec")
_VECMAT = KernelTemplate("matvec.cu", "vecmat")
VECMAT_FINISH = KernelTemplate("matvec.cu", "vecmat_finish")

_ROWS = 16  # for each block of matvec
_PACKS_A_LANE = 2  # the least of a row that makes another warp worth its reduction
_SPLIT_THREADS = 128


def _variants(template: KernelTemplate, dtype: DType) -> list[KernelVariant]:
    general = (template.general.each(matrix, x, widths(matrix)) for matrix, x in factor_types(dtype))
    return [*template.each(wrapping(dtype), widths(dtype)), *itertools.chain(*general)]


def _matvec_variants(dtype: DType) -> list[KernelVariant]:
    return _variants(_MATVEC, dtype)


def _vecmat_variants(dtype: DType) -> list[KernelVariant]:
    return [
        *_variants(_VECMAT, dtype),
        VECMAT_FINISH(wrapping(dtype)),
        VECMAT_FINISH.general(wrapping(dtype)),
    ]


def _worth_splitting(request: KernelRequest) -> bool:
    strips = blocks(request["n"], WARP_SIZE * widths(request.dtype)[1])
    return request["k"] > THREADS and strips < ENOUGH_BLOCKS // 2


MATVEC = CatalogOperation(
    "matvec",
    "m k",
    Entry(
        "warp",
        NUMBERS,
        "a warp for 16 rows",
        _matvec_variants,
        suits=lambda r: r["m"] >= 2 * _ROWS * ENOUGH_BLOCKS,
    ),
    Entry("block", NUMBERS, "up to eight warps share 16 rows", _matvec_variants),
)
VECMAT = CatalogOperation(
    "vecmat",
    "k n",
    Entry(
        "split",
        NUMBERS,
        "several blocks share k, then a second launch",
        _vecmat_variants,
        suits=_worth_splitting,
    ),
    Entry("block", NUMBERS, "a block for each strip of columns", _vecmat_variants),
)


def matvec(
    matrix: View,
    x: View,
    out: View,
    *,
    bias: View | None = None,
    activation: str | None = None,
    scale: Number | None = None,
    residual: View | None = None,
    in_place: bool = False,
    using: str | None = None,
) -> Schedule:
    """out = activation(scale * matrix @ x + bias + residual), for a matrix of shape (m, k). See `matmul`."""
    product = checked_product(
        "matvec",
        {"matrix": matrix, "x": x},
        out,
        bias=bias,
        activation=activation,
        scale=scale,
        residual=residual,
        in_place=in_place,
    )
    product.call.match(matrix="m k", x="k", bias="m", out="m")
    return matrix_times_vector(product, matrix, x, using)


def vecmat(
    x: View,
    matrix: View,
    out: View,
    *,
    bias: View | None = None,
    activation: str | None = None,
    scale: Number | None = None,
    residual: View | None = None,
    in_place: bool = False,
    using: str | None = None,
) -> Schedule:
    """out = activation(scale * x @ matrix + bias + residual), for a matrix of shape (k, n). See `matmul`."""
    product = checked_product(
        "vecmat",
        {"x": x, "matrix": matrix},
        out,
        bias=bias,
        activation=activation,
        scale=scale,
        residual=residual,
        in_place=in_place,
    )
    product.call.match(x="k", matrix="k n", bias="n", out="n")
    return vector_times_matrix(product, x, matrix, using)


def matrix_times_vector(product: ProductCall, matrix: View, x: View, using: str | None = None) -> Schedule:
    (m, k), views = matrix.shape, product.call.views
    entry = MATVEC.choose(product.dtype, (m, k), using)
    if not m:
        return product.call.nothing()
    width = width_for(matrix.dtype, [matrix, x], k)
    threads = WARP_SIZE * max(1, k // (WARP_SIZE * width * _PACKS_A_LANE)) if entry == "block" else WARP_SIZE
    grid, block = blocks(m, _ROWS), min(threads, THREADS)
    if product.plain:
        return _MATVEC(wrapping(product.dtype), width).launch(
            matrix, x, views.get("bias"), views["out"], m, k, product.activation, grid=grid, block=block
        )
    kernel = _MATVEC.general(wrapping(matrix.dtype), wrapping(x.dtype), width)
    return kernel.launch(matrix, x, m, k, *product.epilogue, grid=grid, block=block)


def vector_times_matrix(product: ProductCall, x: View, matrix: View, using: str | None = None) -> Schedule:
    (k, n), views, computed = matrix.shape, product.call.views, wrapping(product.dtype)
    entry = VECMAT.choose(product.dtype, (k, n), using)
    if not n:
        return product.call.nothing()
    bias, out = views.get("bias"), views["out"]
    width = width_for(matrix.dtype, [matrix, bias, views.get("residual"), out], n)
    strips = blocks(n, WARP_SIZE * width)
    piece_length = round_up(blocks(k, blocks(2 * ENOUGH_BLOCKS, strips)), _SPLIT_THREADS)
    if entry == "block" or k <= piece_length:
        partials, piece_length = None, k
        grid: int | tuple[int, int] = strips
        block = min(THREADS, round_up(max(k, 1), WARP_SIZE))
    else:
        partials = temporary(wide(product.dtype), (blocks(k, piece_length), n), "vecmat_partials")
        grid, block = (strips, len(partials)), _SPLIT_THREADS

    if product.mixed or (partials is None and not product.plain):
        kernel = _VECMAT.general(wrapping(matrix.dtype), wrapping(x.dtype), width)
        arguments = x, matrix, partials, n, k, piece_length, *product.epilogue
    else:
        ends = (bias, out, product.activation) if partials is None else (None, None, 0)
        kernel, arguments = (
            _VECMAT(computed, width),
            (x, matrix, *ends[:2], partials, n, k, piece_length, ends[2]),
        )
    sums = kernel.launch(*arguments, grid=grid, block=block)
    if partials is None:
        return sums
    if product.plain:
        return sums + VECMAT_FINISH(computed).launch(
            partials, bias, out, n, len(partials), product.activation, grid=blocks(n)
        )
    return sums + VECMAT_FINISH.general(computed).launch(
        partials, n, len(partials), *product.epilogue, grid=blocks(n)
    )
