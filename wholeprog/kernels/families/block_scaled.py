"""Products of 8-bit and 4-bit floats with a scale for each short block: MXFP8, MXFP4 and NVFP4."""

from __future__ import annotations

from wholeprog.dsl.buffers import View
from wholeprog.dsl.schedule import Schedule
from wholeprog.dtypes import BY_SHORT_NAME
from wholeprog.kernels.dtypes import BF16, HALVES, U8, DType, widths
from wholeprog.kernels.families.epilogue import call_with_residual, with_epilogue
from wholeprog.kernels.families.matmul import PRODUCT, TILINGS
from wholeprog.kernels.operands import Number, raw, record, width_for
from wholeprog.kernels.selection import CatalogOperation, Entry
from wholeprog.kernels.variants import KernelTemplate, KernelVariant

_SCALED = KernelTemplate("matmul_scaled.cu", "matmul_scaled")

E4M3, E5M2, E8M0 = (BY_SHORT_NAME[name].dtype for name in ("e4m3", "e5m2", "e8m0"))
_ELEMENTS = (E4M3, E5M2, U8)  # in the order of the enum in matmul_scaled.cu; a uint8 holds two e2m1
# The bytes of elements that share a scale, by whether they are 4-bit and by the scales' dtype.
_BLOCK_BYTES = {(False, E8M0): 32, (True, E8M0): 16, (True, E4M3): 8}
_FRAGMENT_BYTES = 32
_PAIR = 2  # The kernel moves bytes in pairs.


def _partners(dtype: DType) -> tuple[DType, ...]:
    return (U8,) if dtype == U8 else (E4M3, E5M2)


def _scale_dtypes(dtype: DType) -> tuple[DType, ...]:
    return tuple(scales for packed, scales in _BLOCK_BYTES if packed == (dtype == U8))


def _kernel(narrow: DType, a: DType, b: DType, scales: DType, tile: int, width: int) -> KernelVariant:
    a_fragment = _FRAGMENT_BYTES // _BLOCK_BYTES[a == U8, scales]
    return _SCALED(narrow, _ELEMENTS.index(a), _ELEMENTS.index(b), a_fragment, tile, width)


def _entry(name: str) -> Entry:
    def variants(dtype: DType) -> list[KernelVariant]:
        return [
            _kernel(narrow, dtype, other, scales, TILINGS[name].m, width)
            for narrow in HALVES
            for other in _partners(dtype)
            for scales in _scale_dtypes(dtype)
            for width in widths(narrow)
        ]

    summary = "block-scaled tensor cores on Blackwell, and bfloat16 ones before it"
    return Entry(name, _ELEMENTS, summary, variants, suits=TILINGS[name].suits)


_BLOCK_SCALED_MATMUL = CatalogOperation(
    "block_scaled_matmul", "m n k", _entry("tensor_128x128"), _entry("tensor_64x64")
)


def block_scaled_matmul(
    a: View,
    a_scales: View,
    b: View,
    b_scales: View,
    out: View,
    *,
    bias: View | None = None,
    activation: str | None = None,
    scale: Number | None = None,
    residual: View | None = None,
    in_place: bool = False,
    using: str | None = None,
) -> Schedule:
    """`matmul` of `a` and the transpose of `b`, after each block of a row is multiplied by its scale.

    The dtypes tell the format. MXFP8 has float8_e4m3fn or float8_e5m2 elements, and a float8_e8m0fnu scale
    for each 32. MXFP4 has two e2m1 elements in each uint8, the first in the low bits, and the same scales.
    NVFP4 has those elements, and a float8_e4m3fn scale for each 16. The scales are plain (rows, blocks)
    matrices, and `out` is float32, float16 or bfloat16.
    """
    factors = {"a": a, "a_scales": a_scales, "b": b, "b_scales": b_scales}
    call = call_with_residual("block_scaled_matmul", factors, {"bias": bias}, residual, out, in_place)
    call.dtype_among(_ELEMENTS, "a")
    call.dtype_among(_partners(a.dtype), "b")
    call.dtype_among(_scale_dtypes(a.dtype), "a_scales")
    block = _BLOCK_BYTES[a.dtype == U8, call.dtype("a_scales", "b_scales")]
    m, row_bytes, n = call.match(a="m k", b="n k", out="m n", bias="n").values()
    if row_bytes % block:
        call.refuse(f"a has shape {a.shape}, and its rows must be whole blocks of {block} bytes")
    call.shaped("a_scales", (m, row_bytes // block))
    call.shaped("b_scales", (n, row_bytes // block))
    if min(a.alignment, b.alignment) < _PAIR:
        call.refuse("a and b must each start on an even byte")
    following = [each for each in (out, bias, residual) if each is not None]
    narrow = next((view.dtype for view in following if view.dtype in HALVES), BF16)
    product = with_epilogue(call, narrow, activation, scale)
    k = row_bytes * (2 if a.dtype == U8 else 1)
    tiling = TILINGS[_BLOCK_SCALED_MATMUL.choose(a.dtype, (m, n, k), using)]
    if not out.size:
        return call.nothing()

    a_pairs, b_pairs = (raw(each).view("uint16") for each in (a, b))
    width = width_for(narrow, [a_pairs, b_pairs, *following], row_bytes // _PAIR, n)
    shape = record(PRODUCT, m, n, row_bytes // _PAIR, 0, 0, product.activation)
    return _kernel(narrow, a.dtype, b.dtype, a_scales.dtype, tiling.m, width).launch(
        a_pairs,
        raw(a_scales),
        b_pairs,
        raw(b_scales),
        shape,
        *product.epilogue,
        grid=tiling.tiles(m, n),
        block=tiling.threads,
    )
