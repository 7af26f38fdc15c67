"""What a builder hands out: registers that know their width, and the sums that make addresses."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, SupportsIndex

import numpy as np

from wholeprog.encoding.sass.operands import (
    RZ,
    Address,
    Constant,
    Predicate,
    Register,
    UniformPredicate,
    UniformRegister,
)
from wholeprog.errors import PlanError
from wholeprog.regions.typed.allocation import Lease

WORD_BYTES = 4


@dataclass(frozen=True, repr=False)
class Flag:
    """A predicate register. `~flag` reads as its opposite."""

    predicate: Predicate | UniformPredicate
    lease: Lease

    def __invert__(self) -> Flag:
        return replace(self, predicate=~self.predicate)

    def __bool__(self) -> bool:
        raise PlanError(f"{self} has a value only when the kernel runs: use guard=, when() or if_()")

    def __repr__(self) -> str:
        return str(self.predicate)


@dataclass(frozen=True, repr=False)
class Value:
    """Consecutive 32-bit registers, or words of a constant bank.

    `v[0]` and `v[2:4]` are parts of it. `-v`, `abs(v)`, `~v` and `v.select("H1_H1")` are done as it is read.
    `v + 16` and `v * 4 + base` are for addresses.
    """

    first: Register | UniformRegister | Constant
    width: int
    lease: Lease

    def __len__(self) -> int:
        return self.width

    def __bool__(self) -> bool:
        raise PlanError(f"{self} has a value only when the kernel runs: compare it with ISETP or FSETP")

    def __eq__(self, other: object) -> bool:
        """Whether two values are the same registers. `if v == 0:` must not quietly be false."""
        if isinstance(other, numbers.Number):
            return bool(self)
        return isinstance(other, Value) and vars(self) == vars(other)

    def __lt__(self, other: object) -> bool:
        return bool(self)

    __le__ = __gt__ = __ge__ = __lt__

    def __getitem__(self, which: SupportsIndex | slice) -> Value:
        which = which if isinstance(which, slice) else operator.index(which)
        if isinstance(which, int) and not -self.width <= which < self.width:
            raise PlanError(f"{self} has {self.width} word{'s' * (self.width > 1)}, so it has no [{which}]")
        words = range(self.width)[which]
        words = range(words, words + 1) if isinstance(words, int) else words
        if not words or words.step != 1:
            raise PlanError(f"a part of {self} is one or more consecutive words, and {which} is not")
        if isinstance(self.first, Constant):
            return Value(
                replace(self.first, offset=self.first.offset + words[0] * WORD_BYTES), len(words), self.lease
            )
        return Value(replace(self.first, index=self.first.index + words[0]), len(words), self.lease)

    def __iter__(self) -> Iterator[Value]:
        return (self[word] for word in range(self.width))

    def __neg__(self) -> Value:
        return replace(self, first=-self.first)

    def __abs__(self) -> Value:
        return replace(self, first=self.first.__abs__())

    def __invert__(self) -> Value:
        return replace(self, first=~self.first)

    def select(self, swizzle: str) -> Value:
        """Halves or bytes of the value, as nvdisasm spells them: "H0_H0", "H1", "B2"."""
        return replace(self, first=replace(self.first, swizzle=swizzle))

    def __add__(self, other: Value | AddressSum | SupportsIndex) -> AddressSum:
        return AddressSum.of(self) + other

    __radd__ = __add__

    def __sub__(self, other: SupportsIndex) -> AddressSum:
        return AddressSum.of(self) - other

    def __mul__(self, scale: SupportsIndex) -> AddressSum:
        return AddressSum.of(self) * scale

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return str(self.first) + (f" ({self.width} words)" if self.width > 1 else "")


@dataclass(frozen=True)
class AddressSum:
    """Scaled registers and a byte offset. In brackets it is an address: `[row * 4 + tile]`."""

    terms: tuple[tuple[Value, int], ...] = ()
    offset: int = 0

    @classmethod
    def of(cls, term: Value | AddressSum | SupportsIndex) -> AddressSum:
        if isinstance(term, AddressSum):
            return term
        return cls(((term, 1),)) if isinstance(term, Value) else cls((), _whole(term))

    def __add__(self, other: Value | AddressSum | SupportsIndex) -> AddressSum:
        other = AddressSum.of(other)
        return AddressSum(self.terms + other.terms, self.offset + other.offset)

    __radd__ = __add__

    def __sub__(self, other: SupportsIndex) -> AddressSum:
        return self + -_whole(other)

    def __mul__(self, scale: SupportsIndex) -> AddressSum:
        factor = _whole(scale)
        return AddressSum(tuple((value, old * factor) for value, old in self.terms), self.offset * factor)

    __rmul__ = __mul__

    def address(self) -> Address:
        bases = [
            (value.first, value.width, scale)
            for value, scale in self.terms
            if isinstance(value.first, Register)
        ]
        uniforms = [
            value.first
            for value, scale in self.terms
            if isinstance(value.first, UniformRegister) and scale == 1
        ]
        fits = len(bases) <= 1 and len(uniforms) <= 1 and len(bases) + len(uniforms) == len(self.terms)
        base, width, scale = bases[0] if bases else (RZ, 1, 1)
        if not fits or width > 2:
            terms = " + ".join(f"{value}{f' * {scale}' * (scale != 1)}" for value, scale in self.terms)
            raise PlanError(
                f"[{terms}] is not an address, which has at most one register or pair, one uniform register "
                "and a number. Load a parameter into registers first"
            )
        return Address(
            base, self.offset, wide=width == 2, scale=scale, uniform=uniforms[0] if uniforms else None
        )


def _whole(number: SupportsIndex) -> int:
    try:
        return operator.index(number)
    except TypeError:
        raise PlanError(f"an address is scaled and offset by whole numbers, not by {number!r}") from None


def single_bits(number: float | np.floating[Any]) -> int:
    with np.errstate(over="ignore"):
        single = np.float32(number)
    if np.isinf(single) and math.isfinite(number):
        raise PlanError(f"{number} does not fit a 32-bit float")
    return int(single.view(np.uint32))


def double_words(number: Any) -> tuple[int, int]:
    if isinstance(number, float | np.floating):
        number = np.float64(number).view(np.uint64)
    if not isinstance(number, int | np.integer) or not -(2**63) <= int(number) < 2**64:
        raise PlanError(f"a pair starts as two words, a 64-bit integer or a float, not as {number!r}")
    high, low = divmod(int(number) % 2**64, 2**32)
    return low, high
