"""Triton programs as people write them for a GPU."""

import torch
import triton
import triton.language as tl


@triton.jit
def axpy(x, y, a, n, stride, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = a * tl.load(x + at * stride, at < n) + tl.load(y + at, at < n)
    tl.store(y + at, total, at < n)


def blocks(arguments):
    return (triton.cdiv(arguments["n"], arguments["BLOCK"]),)


@triton.jit
def assorted(out, pair, missing, flag, wide, half: tl.float16, double: tl.float64, BLOCK: tl.constexpr = 1):
    tl.store(out, tl.load(pair[0]) + pair[1])
    tl.store(out + 1, 1 if missing is None else 0)
    tl.store(out + 2, tl.where(flag, 5, 6))
    tl.store(out + 3, wide)
    tl.store(out + 4, half)
    tl.store(out + 5, double)


@triton.jit
def write_then_read(written, read, out):
    tl.store(written, 7.0)
    tl.debug_barrier()
    tl.store(out, tl.load(read, volatile=True))


@triton.jit
def racing(x):
    tl.store(x, tl.load(x) + tl.program_id(0))


@triton.jit
def row_softmax(x, out, n, BLOCK: tl.constexpr):
    at, inside = tl.program_id(0) * n + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < n
    tl.store(out + at, tl.softmax(tl.load(x + at, inside, other=-float("inf")).to(tl.float32)), inside)


@triton.jit
def row_softmax_gradient(y, dy, out, n, BLOCK: tl.constexpr):
    at, inside = tl.program_id(0) * n + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < n
    shares, given = tl.load(y + at, inside, other=0), tl.load(dy + at, inside, other=0)
    tl.store(out + at, shares * (given - tl.sum(shares * given)), inside)


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        y = torch.empty_like(x)
        row_softmax[(len(x),)](x, y, x.shape[1], triton.next_power_of_2(x.shape[1]))
        context.save_for_backward(y)
        return y

    @staticmethod
    def backward(context, dy):
        (y,), dx = context.saved_tensors, torch.empty_like(dy)
        row_softmax_gradient[(len(y),)](
            y, dy.contiguous(), dx, y.shape[1], triton.next_power_of_2(y.shape[1])
        )
        return dx


def tuned_sum(**settings):
    """A new one each time, since an autotuner remembers. The first configuration does not compile."""
    configs = [triton.Config({"BLOCK": size}, num_warps=1) for size in (1, 2, 256)]

    @triton.autotune(configs, key=["n"], **settings)
    @triton.heuristics({"EVEN": lambda arguments: arguments["x"].numel() % arguments["BLOCK"] == 0})
    @triton.jit
    def total(x, out, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
        tl.static_assert(BLOCK > 1)
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.atomic_add(out, tl.sum(tl.load(x + at) if EVEN else tl.load(x + at, at < n, other=0)))

    return total


@triton.jit
def doubled_tiles(source, destination, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    corner = [tl.program_id(0) * ROWS, tl.program_id(1) * COLUMNS]
    destination.store(corner, 2 * source.load(corner))


@triton.jit
def doubled_by_own_descriptor(x, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    tiles = tl.make_tensor_descriptor(x, [rows, columns], [columns, 1], [ROWS, COLUMNS])
    corner = [tl.program_id(0) * ROWS, 0]
    tiles.store(corner, 2 * tiles.load(corner))


@triton.jit
def matmul(a, b, out, k, TILE: tl.constexpr):
    rows, columns = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, TILE):
        total += tl.dot(tl.load(a + rows * k + start + columns), tl.load(b + (start + rows) * TILE + columns))
    tl.store(out + rows * TILE + columns, total)


@triton.jit(debug=True)
def talkative(x):
    value = tl.load(x)
    tl.device_print("value", value)
    tl.device_assert(value > 0, "not positive")
