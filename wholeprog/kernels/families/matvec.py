"""Products of a matrix and a vector, for both layouts of the matrix."""

from __future__ import annotations

from wholeprog.dsl.buffers import View
from wholeprog.dsl.schedule import Schedule
from wholeprog.encoding.targets import WARP_SIZE, round_up
from wholeprog.kernels.dtypes import NUMBERS, DType, wide, widths, wrapping
from wholeprog.kernels.families.epilogue import activation_code
from wholeprog.kernels.operands import Call, temporary, width_for
from wholeprog.kernels.selection import ENOUGH_BLOCKS, Entry, Operation, Request
from wholeprog.kernels.variants import THREADS, Template, Variant, blocks

_MATVEC = Template("matvec.cu", "matvec")
_VECMAT = Template("matvec.cu", "vecmat")
_VECMAT_FINISH = Template("matvec.cu", "vecmat_finish")

_ROWS = 16  # for each block of matvec
_PACKS_A_LANE = 2  # the least of a row that makes another warp worth its reduction
_SPLIT_THREADS = 128


def _matvec_variants(dtype: DType) -> list[Variant]:
    return _MATVEC.each(wrapping(dtype), widths(dtype))


def _vecmat_variants(dtype: DType) -> list[Variant]:
    return [*_VECMAT.each(wrapping(dtype), widths(dtype)), _VECMAT_FINISH(wrapping(dtype))]


def _worth_splitting(request: Request) -> bool:
    strips = blocks(request["n"], WARP_SIZE * widths(request.dtype)[1])
    return request["k"] > THREADS and strips < ENOUGH_BLOCKS // 2


MATVEC = Operation(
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
VECMAT = Operation(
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
    using: str | None = None,
) -> Schedule:
    """out = activation(matrix @ x + bias), for a matrix of shape (m, k)."""
    call = Call("matvec", {"matrix": matrix, "x": x, "bias": bias}, {"out": out}, optional=["bias"])
    dtype = call.dtype()
    m, k = call.match(matrix="m k", x="k", bias="m", out="m").values()
    entry = MATVEC.choose(dtype, (m, k), using)
    code = activation_code(call, activation, dtype)
    if not m:
        return call.nothing()
    width = width_for(dtype, [matrix, x], k)
    threads = WARP_SIZE * max(1, k // (WARP_SIZE * width * _PACKS_A_LANE)) if entry == "block" else WARP_SIZE
    return _MATVEC(wrapping(dtype), width).launch(
        matrix, x, bias, out, m, k, code, grid=blocks(m, _ROWS), block=min(threads, THREADS)
    )


def vecmat(
    x: View,
    matrix: View,
    out: View,
    *,
    bias: View | None = None,
    activation: str | None = None,
    using: str | None = None,
) -> Schedule:
    """out = activation(x @ matrix + bias), for a matrix of shape (k, n)."""
    call = Call("vecmat", {"x": x, "matrix": matrix, "bias": bias}, {"out": out}, optional=["bias"])
    dtype = call.dtype()
    k, n = call.match(x="k", matrix="k n", bias="n", out="n").values()
    entry = VECMAT.choose(dtype, (k, n), using)
    code = activation_code(call, activation, dtype)
    if not n:
        return call.nothing()
    width = width_for(dtype, [matrix, bias, out], n)
    kernel, strips = _VECMAT(wrapping(dtype), width), blocks(n, WARP_SIZE * width)
    piece_length = round_up(blocks(k, blocks(2 * ENOUGH_BLOCKS, strips)), _SPLIT_THREADS)
    if entry == "block" or k <= piece_length:
        threads = min(THREADS, round_up(max(k, 1), WARP_SIZE))
        return kernel.launch(x, matrix, bias, out, None, n, k, k, code, grid=strips, block=threads)

    pieces = blocks(k, piece_length)
    partials = temporary(wide(dtype), (pieces, n), "vecmat_partials")
    products = kernel.launch(
        x, matrix, None, None, partials, n, k, piece_length, 0, grid=(strips, pieces), block=_SPLIT_THREADS
    )
    return products + _VECMAT_FINISH(wrapping(dtype)).launch(
        partials, bias, out, n, pieces, code, grid=blocks(n)
    )
