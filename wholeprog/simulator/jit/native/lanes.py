"""Operations on the 32 lanes of a warp, and on masks of them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeGuard

from wholeprog.encoding.targets import WARP_SIZE
from wholeprog.simulator.jit.native.functions import Variable, forever, routine
from wholeprog.simulator.jit.native.types import BOOL, U32
from wholeprog.simulator.jit.native.values import (
    Deferred,
    Operand,
    Value,
    alike,
    call_intrinsic,
    constant,
    constant_vector,
    intrinsic,
    select,
    shuffle,
)

ALL_LANES = (1 << WARP_SIZE) - 1
WORDS = U32.vector(WARP_SIZE)  # one register of a warp
LANE_IDS = constant_vector(U32, range(WARP_SIZE))
TRUE, FALSE = constant(BOOL, 1), constant(BOOL, 0)


class MaskedLanes(Deferred):
    """A BOOL for each lane, held as a mask. Without AVX-512, LLVM may take such a mask apart bit by bit."""

    def __init__(self, mask: Value) -> None:
        bits = constant_vector(U32, [1 << lane for lane in range(WARP_SIZE)])
        super().__init__(BOOL.vector(WARP_SIZE), lambda: mask & bits != 0)
        self.mask = mask

    def __invert__(self) -> Value:
        return MaskedLanes(~self.mask)

    def __and__(self, other: Operand) -> Value:
        return MaskedLanes(self.mask & mask_of(other)) if _has_mask(other) else super().__and__(other)

    def __or__(self, other: Operand) -> Value:
        return MaskedLanes(self.mask | mask_of(other)) if _has_mask(other) else super().__or__(other)


def _has_mask(value: Operand) -> TypeGuard[Value]:
    return isinstance(value, MaskedLanes) or (isinstance(value, Value) and not value.type.lanes)


def per_lane(value: Value) -> Value:
    return value.spread(WARP_SIZE)


def mask_of(condition: Value) -> Value:
    """A bit for each lane in which the condition holds."""
    if isinstance(condition, MaskedLanes):
        return condition.mask
    return condition.bitcast(U32) if condition.type.lanes else select(condition, ALL_LANES, 0)


def lanes_in(mask: Value) -> Value:
    """The inverse of `mask_of`."""
    return TRUE if mask.known == ALL_LANES else mask.bitcast(BOOL.vector(WARP_SIZE))


def each_lane(mask: Value) -> Iterator[Value]:
    """`for lane in each_lane(mask):` is a loop at run time over the set bits, lowest first."""
    left = Variable(mask)
    with forever() as loop:
        loop.leave_if(left == 0)
        lane = trailing_zeros(left)
        left.set(left & (left - 1))
        yield lane


def popcount(value: Value) -> Value:
    return intrinsic("ctpop", value)


def trailing_zeros(value: Value) -> Value:
    """The width, for zero."""
    return call_intrinsic(f"cttz.{value.type.mangled}", value.type, value, FALSE)


def leading_zeros(value: Value) -> Value:
    """The width, for zero."""
    return call_intrinsic(f"ctlz.{value.type.mangled}", value.type, value, FALSE)


def minimum(first: Operand, second: Operand) -> Value:
    """Of integers."""
    first, second = alike(first, second)
    return intrinsic("smin" if first.type.is_signed else "umin", first, second)


def maximum(first: Operand, second: Operand) -> Value:
    """Of integers."""
    first, second = alike(first, second)
    return intrinsic("smax" if first.type.is_signed else "umax", first, second)


def reduce(operation: str, vector: Value) -> Value:
    """Fold the lanes of integers: "add", "and", "or", "xor", "umin", "umax", "smin" or "smax"."""
    return call_intrinsic(f"vector.reduce.{operation}.{vector.type.mangled}", vector.type.scalar, vector)


def concatenate(first: Value, second: Value) -> Value:
    return shuffle(first, range(2 * first.type.lanes), second)


@routine(WORDS, WORDS, WORDS)
def permute(words: Value, sources: Value) -> Value:
    """Lane i takes the word of lane `sources[i] % 32`. Use `shuffle` where the sources are constants."""
    # Written half by half, which LLVM recognises as the variable permutes that a CPU has.
    half = WARP_SIZE // 2
    tables = [shuffle(words, range(start, start + half)) for start in (0, half)]
    results = []
    for start in (0, half):
        wanted = shuffle(sources, range(start, start + half))
        places = wanted & (half - 1)
        picked = list(tables)
        for lane in range(half):
            place = places[lane]
            picked = [into.with_lane(lane, table[place]) for into, table in zip(picked, tables, strict=True)]
        results.append(select((wanted & half) == 0, *picked))
    return concatenate(*results)
