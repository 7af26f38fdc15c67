"""Integers that differ from lane to lane by fixed amounts, as thread indices and most addresses do.

Such a value is one scalar and a tuple of constants, so arithmetic on it costs one scalar instruction in place
of a vector's worth. Where that holds only if no lane wraps round, the condition is noted as an assumption,
and whoever asked for the simplification must test it before the result has any effect.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from wholeprog.encoding.targets import WARP_SIZE
from wholeprog.simulator.jit.native.lanes import MaskedLanes, maximum, minimum
from wholeprog.simulator.jit.native.types import BOOL, U32, U64, Type, unsigned
from wholeprog.simulator.jit.native.values import Deferred, Value, constant, constant_vector, writing

_WIDEST_SPAN = 1 << 20  # of the offsets: with a wider one, lanes would wrap too often
_RARELY_CROSSED = 28  # lanes are assumed to lie between two multiples of 2 to this power, or to a higher one
# By the names of LLVM's instructions and intrinsics for unsigned operands. Python's numbers have their signs.
_FOLDS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "and": operator.and_, "or": operator.or_,
    "xor": operator.xor, "umin": min, "umax": max,
}  # fmt: skip
_COMPARISONS = {"eq": operator.eq, "ne": operator.ne, "ult": operator.lt, "uge": operator.ge}


class Ramp(Deferred):
    """Lane i has `base + offsets[i]`, and `offsets[0]` is 0. The vector is made only where it is used."""

    def __init__(self, base: Value, offsets: tuple[int, ...]) -> None:
        vector = base.type.vector(len(offsets))
        super().__init__(vector, self._spread_out)
        self.base, self.offsets = base, offsets

    def _spread_out(self) -> Value:
        with simplifying(None):
            return self.base + constant_vector(self.base.type, self.offsets)

    def __getitem__(self, lane: Value | int) -> Value:
        return self.base + self.offsets[lane] if isinstance(lane, int) else super().__getitem__(lane)

    def bitcast(self, type_: Type) -> Value:
        if type_.bits == self.type.bits and type_.kind in ("signed", "unsigned"):
            return Ramp(self.base.bitcast(type_.scalar), self.offsets)
        return super().bitcast(type_)

    def to(self, type_: Type) -> Value:
        simplifier = writing.body.simplifier
        if type_.kind not in ("signed", "unsigned") or type_.bits < 32:
            return super().to(type_)
        if type_.bits > self.type.bits:
            if not isinstance(simplifier, RampArithmetic):
                return super().to(type_)
            simplifier.assume_within(self, self.type.bits)
        return Ramp(self.base.to(type_), self.offsets)


def ramp(base: Value, offsets: Sequence[int]) -> Value:
    """A plain scalar, if the lanes all agree."""
    return Ramp(base, tuple(offsets)) if any(offsets) else base


def scaled(value: Value, factor: int) -> Value:
    """A product that keeps a ramp a ramp, which takes no assumption."""
    with simplifying(RampArithmetic()):
        return value * factor


def carry_of(first: Value, second: Value, total: Value) -> Value:
    """Whether the unsigned sum of two values, which is `total`, has wrapped."""
    simplifier, values = writing.body.simplifier, (first, second, total)
    if not isinstance(simplifier, RampArithmetic) or not all(map(_is_simple, values)):
        return total < second
    for value in values:  # then the lanes' sums differ by just their offsets, and so carry alike
        simplifier.assume_within(value, value.type.bits)
    return total[0] < second[0]


@contextmanager
def simplifying(simplifier: RampArithmetic | None) -> Iterator[None]:
    outer, writing.body.simplifier = writing.body.simplifier, simplifier
    yield
    writing.body.simplifier = outer


class RampArithmetic:
    """Folds constants and keeps ramps as ramps, while it is `simplifying`."""

    def __init__(self) -> None:
        self.assumptions: list[Value] = []

    def assume_within(self, value: Value, bits: int) -> None:
        """That no multiple of 2**bits, counted from the type's least value, parts two of the lanes."""
        if isinstance(value, Ramp):
            low, high, plain = min(value.offsets), max(value.offsets), unsigned(value.type.bits)
            least = value.base.bitcast(plain) + (low + (value.type.is_signed << (plain.bits - 1)))
            self.assumptions.append(least & ((1 << bits) - 1) < (1 << bits) - (high - low))

    def _below(self, ascending: Value, limit: Value) -> Value:
        """A bounds test of consecutive numbers holds in the first so many lanes."""
        self.assume_within(ascending, ascending.type.bits)
        room = (maximum(limit, ascending[0]) - ascending[0]).bitcast(unsigned(limit.type.bits))
        return MaskedLanes(((1 << minimum(room, WARP_SIZE).to(U64)) - 1).to(U32))

    def __call__(self, operation: str, *operands: Value) -> Value | None:
        """The result, or None to have the instruction written as usual."""
        if operands[0].type.kind not in ("signed", "unsigned") or not all(map(_is_simple, operands)):
            return None
        if not any(isinstance(each, Ramp) for each in operands):
            return _folded(operation, operands)
        first, second, amount = operands[0], operands[1 % len(operands)], operands[-1].known
        bits = first.type.bits
        if operation in ("add", "sub"):
            combine = _FOLDS[operation]
            return _checked(combine(first[0], second[0]), list(map(combine, *_offsets_of(first, second))))
        if (
            operation in ("ult", "uge")
            and not second.type.lanes
            and _offsets_of(first)[0] == tuple(range(WARP_SIZE))
        ):
            return self._below(first, second) if operation == "ult" else ~self._below(first, second)
        if operation == "mul" and first.known is not None:
            return second * first
        if amount is None:
            return None
        if operation == "mul":
            factor = (amount + (1 << (bits - 1))) % (1 << bits) - (1 << (bits - 1))
            return _checked(first[0] * second, [each * factor for each in _offsets_of(first)[0]])
        if operation == "shl" and 0 <= amount < bits:
            return first * (1 << amount)
        if operation == "lshr" and _RARELY_CROSSED <= amount < bits:
            self.assume_within(first, amount)
            return first[0] >> amount
        if operation in ("fshl", "fshr") and 0 < amount < bits and not first.type.is_signed:
            right = bits - amount if operation == "fshl" else amount
            if right >= _RARELY_CROSSED or not isinstance(second, Ramp):
                return (first << (bits - right)) + (second >> right)
        return None


def _is_simple(value: Value) -> bool:
    return isinstance(value, Ramp) or not value.type.lanes


def _offsets_of(*values: Value) -> list[tuple[int, ...]]:
    lanes = max(value.type.lanes for value in values)
    return [value.offsets if isinstance(value, Ramp) else (0,) * lanes for value in values]


def _checked(base: Value, offsets: Sequence[int]) -> Value | None:
    return ramp(base, offsets) if max(offsets) - min(offsets) <= _WIDEST_SPAN else None


def _folded(operation: str, operands: Sequence[Value]) -> Value | None:
    numbers = [each.known for each in operands if each.known is not None]
    if len(numbers) != 2 or len(operands) != 2:
        return None
    if operation in _COMPARISONS:
        return constant(BOOL, int(_COMPARISONS[operation](*numbers)))
    return constant(operands[0].type, _FOLDS[operation](*numbers)) if operation in _FOLDS else None
