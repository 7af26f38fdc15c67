"""Reductions in the forms that Inductor writes, on its own helpers. Each takes a matrix and works by row."""

import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers


@triton.jit
def indices(columns, X: tl.constexpr, R: tl.constexpr):
    rows = tl.program_id(0) * X + tl.arange(0, X)[:, None]
    along = tl.arange(0, R)[None, :]
    return rows, along, rows * columns + along


@triton.jit
def squares_in_place(x, out, columns, X: tl.constexpr, R: tl.constexpr):
    rows, along, at = indices(columns, X, R)
    values, before = tl.load(x + at, along < columns, 0.0), tl.load(out + rows, eviction_policy="evict_last")
    total = tl.sum(values * values, 1)[:, None]
    tl.debug_barrier()
    tl.store(out + rows, total + before)


@triton.jit
def variance(x, out, columns, X: tl.constexpr, R: tl.constexpr):
    rows, along, at = indices(columns, X, R)
    mean, m2, weight = (
        tl.zeros([X, R], tl.float32),
        tl.zeros([X, R], tl.float32),
        tl.zeros([X, R], tl.float32),
    )
    for start in range(0, columns, R):
        inside = start + along < columns
        values = tl.load(x + at + start, inside, 0.0)
        next_mean, next_m2, next_weight = triton_helpers.welford_reduce(values, mean, m2, weight, start == 0)
        mean, m2 = tl.where(inside, next_mean, mean), tl.where(inside, next_m2, m2)
        weight = tl.where(inside, next_weight, weight)
    mean, m2, weight = triton_helpers.welford(mean, m2, weight, 1)
    tl.store(out + rows, (m2 / weight)[:, None])


@triton.jit
def argmax(x, out, columns, X: tl.constexpr, R: tl.constexpr):
    rows, along, at = indices(columns, X, R)
    values = tl.load(x + at, along < columns, float("-inf"))
    _, place = triton_helpers.max_with_index(values, tl.broadcast_to(along, values.shape), 1)
    tl.store(out + rows, place[:, None].to(tl.float32))


@triton.jit
def logsumexp(x, out, columns, X: tl.constexpr, R: tl.constexpr):
    rows, along, at = indices(columns, X, R)
    values = tl.load(x + at, along < columns, float("-inf"))
    largest = triton_helpers.max2(values, 1)[:, None]
    tl.store(out + rows, tl.log(tl.sum(tl.exp(values - largest), 1)[:, None]) + largest)


@triton.jit
def scanned_squares(x, out, columns, X: tl.constexpr, R: tl.constexpr):
    rows, along, at = indices(columns, X, R)
    values = tl.load(x + at, along < columns, 0.0)
    tl.store(out + rows, tl.max(tl.cumsum(values * values, 1), 1)[:, None])


@triton.jit
def split_squares(x, out, columns, X: tl.constexpr, R: tl.constexpr):
    rows, along, at = indices(columns, X, R)
    values = tl.load(x + at, along < columns, 0.0)
    tl.atomic_add(out + rows, tl.sum(values * values, 1)[:, None], sem="relaxed")


@triton.jit
def first_plus_one(x, out, columns, X: tl.constexpr, R: tl.constexpr):
    rows = tl.program_id(0) * X + tl.arange(0, X)
    tl.store(out + rows, tl.load(out + rows) + tl.load(x + rows * columns) + 1)
