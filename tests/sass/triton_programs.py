"""Triton's ways to multiply matrices on GB10."""

import triton
import triton.language as tl


@triton.jit
def descriptor_matmul(a, b, c, m, n, k, BLOCK: tl.constexpr, SPECIALISED: tl.constexpr):
    """The maps are made on the device. `b` is stored transposed."""
    left = tl.make_tensor_descriptor(a, [m, k], [k, 1], [BLOCK, BLOCK])
    right = tl.make_tensor_descriptor(b, [n, k], [k, 1], [BLOCK, BLOCK])
    out = tl.make_tensor_descriptor(c, [m, n], [n, 1], [BLOCK, BLOCK])
    row, column = tl.program_id(0) * BLOCK, tl.program_id(1) * BLOCK
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for step in tl.range(tl.cdiv(k, BLOCK), warp_specialize=SPECIALISED):
        total = tl.dot(left.load([row, step * BLOCK]), right.load([column, step * BLOCK]).T, total)
    out.store([row, column], total.to(tl.float16))


@triton.jit
def scaled_matmul(
    a, a_scales, b, b_scales, c, FORMAT: tl.constexpr, PACKING: tl.constexpr, GROUP: tl.constexpr
):
    """128 x 128 x 128. A byte holds PACKING elements, and a scale serves GROUP. `b` is stored transposed."""
    rows, along, groups = tl.arange(0, 128)[:, None], tl.arange(0, 128 // PACKING), tl.arange(0, 128 // GROUP)
    elements, scales = rows * (128 // PACKING) + along[None, :], rows * (128 // GROUP) + groups[None, :]
    left, right = tl.load(a + elements), tl.load(b + elements).T
    total = tl.dot_scaled(left, tl.load(a_scales + scales), FORMAT, right, tl.load(b_scales + scales), FORMAT)
    tl.store(c + rows * 128 + tl.arange(0, 128)[None, :], total)
