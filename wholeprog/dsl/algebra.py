"""The normal form of index expressions: a constant plus multiples of atoms, with bounds and evaluation."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count as counter
from math import gcd, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wholeprog.errors import PlanError
from wholeprog.plan.declarations import ScalarDeclaration
from wholeprog.plan.values import DType, converted

Bounds = tuple[int, int]
Values = NDArray[Any]

# The most passes on which one expression is evaluated, to find its range or to make its table.
MAX_EVALUATIONS = 1 << 27
_INT64 = range(-(1 << 63), 1 << 63)
_serials = counter()


@dataclass(frozen=True, eq=False)
class Index:
    """The pass number of one repeat."""

    count: int
    serial: int = field(default_factory=lambda: next(_serials))


@dataclass(frozen=True)
class Operation:
    """`*`, `//` or `%` of two sums, where no sum can express it."""

    symbol: str
    left: Sum
    right: Sum


@dataclass(frozen=True, eq=False)
class Entries:
    """A table's integers. Two tables are the same only if they are one object."""

    values: Values

    @cached_property
    def bounds(self) -> Bounds:
        return (int(self.values.min()), int(self.values.max())) if len(self.values) else (0, 0)


@dataclass(frozen=True)
class Lookup:
    entries: Entries
    position: Sum


@dataclass(frozen=True)
class FloatBits:
    """The bit pattern of an integer sum once it is rounded to a float type, as a signed integer."""

    dtype: DType
    operand: Sum


Atom = Index | ScalarDeclaration | Operation | Lookup | FloatBits
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
}


@dataclass(frozen=True, eq=False)
class Sum:
    """No factor is 0. Run-time scalars stand only here, at the top, never inside another atom."""

    constant: int = 0
    terms: Mapping[Atom, int] = field(default_factory=dict)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sum) and (self.constant, self.terms) == (other.constant, other.terms)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.constant, frozenset(self.terms.items())))

    def plus(self, other: Sum) -> Sum:
        terms = dict(self.terms)
        for atom, factor in other.terms.items():
            terms[atom] = terms.get(atom, 0) + factor
        return Sum(self.constant + other.constant, {atom: factor for atom, factor in terms.items() if factor})

    def minus(self, other: Sum) -> Sum:
        return self.plus(other.times(-1))

    def times(self, multiplier: int) -> Sum:
        terms = {atom: factor * multiplier for atom, factor in self.terms.items()} if multiplier else {}
        return Sum(self.constant * multiplier, terms)

    def only(self, wanted: Callable[[Atom], bool], constant: int = 0) -> Sum:
        return Sum(constant, {atom: factor for atom, factor in self.terms.items() if wanted(atom)})

    @cached_property
    def indices(self) -> frozenset[Index]:
        return frozenset().union(*map(indices_of, self.terms))

    @cached_property
    def scalars(self) -> dict[ScalarDeclaration, int]:
        return {atom: factor for atom, factor in self.terms.items() if isinstance(atom, ScalarDeclaration)}

    @cached_property
    def static(self) -> Sum:
        """Without the run-time scalars."""
        return self.only(lambda atom: atom not in self.scalars, self.constant) if self.scalars else self

    @property
    def never_runs(self) -> bool:
        return any(index.count == 0 for index in self.indices)

    @property
    def granule(self) -> int:
        """What divides it on every pass; 0 if it is always 0."""
        return gcd(self.constant, *self.terms.values())

    @cached_property
    def loose_bounds(self) -> Bounds:
        """By interval arithmetic, of a sum with no scalars. They are exact for an affine one."""
        ends = [sorted(factor * end for end in _loose_bounds(atom)) for atom, factor in self.terms.items()]
        return self.constant + sum(low for low, _ in ends), self.constant + sum(high for _, high in ends)

    @cached_property
    def bounds(self) -> Bounds:
        """The least and greatest value on any pass, of a sum with no scalars."""
        low = high = self.constant
        for part in self._independent_parts():
            if all(isinstance(atom, Index) for atom in part.terms):
                least, most = part.loose_bounds
            else:
                values = part.on_every_pass(sorted(part.indices, key=lambda index: index.serial))
                least, most = int(values.min()), int(values.max())
            low, high = low + least, high + most
        return low, high

    def bounds_within(self, least: int, most: int) -> Bounds:
        """Bounds that lie within these limits if the true ones do. Only then may they be loose."""
        low, high = self.loose_bounds
        return (low, high) if least <= low and high <= most else self.bounds

    def _independent_parts(self) -> list[Sum]:
        parts: list[Sum] = []
        for atom, factor in self.terms.items():
            joined = Sum(0, {atom: factor})
            for part in [part for part in parts if part.indices & joined.indices]:
                parts.remove(part)
                joined = joined.plus(part)
            parts.append(joined)
        return parts

    def on_every_pass(self, axes: Iterable[Index]) -> Values:
        """Its values, with an axis for each of these indices: of length 1 where it does not depend on one."""
        axes = list(axes)
        lengths = [index.count if index in self.indices else 1 for index in axes]
        if prod(lengths) > MAX_EVALUATIONS:
            raise PlanError(
                f"{self} would be evaluated on {prod(lengths):,} passes; the limit is {MAX_EVALUATIONS:,}"
            )
        grids = np.ix_(*(np.arange(length) for length in lengths))
        return np.broadcast_to(self.evaluate(dict(zip(axes, grids, strict=True))), lengths or [1])

    def evaluate(self, passes: Mapping[Index, Values]) -> Values:
        """An index that is not given is on its first pass. Values past 64 bits are Python's integers."""
        reach = abs(self.constant) + sum(
            abs(factor) * max(1, *map(abs, _loose_bounds(atom))) for atom, factor in self.terms.items()
        )
        kind = np.int64 if reach in _INT64 else object
        total = np.full(1, self.constant, kind)
        for atom, factor in self.terms.items():
            total = total + _evaluate(atom, passes).astype(kind, copy=False) * factor
        return total

    def __str__(self) -> str:
        parts = [
            _text(atom) if factor == 1 else f"{factor} * {_text(atom)}" for atom, factor in self.terms.items()
        ]
        if self.constant or not parts:
            parts.append(str(self.constant))
        return " + ".join(parts).replace("+ -", "- ")


def combined(symbol: str, left: Sum, right: Sum) -> Sum:
    """`left * right`, `left // right` or `left % right`, with Python's rounding."""
    if symbol == "*" and not (left.terms and right.terms):
        return left.times(right.constant) if left.terms else right.times(left.constant)
    if scalars := {**left.scalars, **right.scalars}:
        raise PlanError(
            f"scalar {next(iter(scalars)).name!r} stands in ({left}) {symbol} ({right}); "
            "a run-time scalar may only be added, and multiplied by constants"
        )
    may_be_zero = not right.never_runs and right.loose_bounds[0] <= 0 <= right.loose_bounds[1]
    if symbol != "*" and may_be_zero and not right.on_every_pass(right.indices).all():
        raise PlanError(f"({left}) {symbol} ({right}) divides by zero")
    if not (left.terms or right.terms):
        return Sum(_OPERATORS[symbol](left.constant, right.constant))
    if symbol == "*" or right.terms or right.constant < 0:
        return Sum(0, {Operation(symbol, left, right): 1})

    # Multiples of the divisor leave the operation, so that (4 * i + j) // 4 is i + j // 4, and then just i.
    divisor = right.constant
    whole = Sum(
        left.constant // divisor, {a: f // divisor for a, f in left.terms.items() if f % divisor == 0}
    )
    rest = left.plus(whole.times(-divisor))
    if rest.loose_bounds[0] >= 0 and rest.loose_bounds[1] < divisor and not rest.never_runs:
        return whole if symbol == "//" else rest
    remaining = Sum(0, {Operation(symbol, rest, right): 1})
    return remaining.plus(whole) if symbol == "//" else remaining


def looked_up(entries: Entries, position: Sum) -> Sum:
    return (
        Sum(0, {Lookup(entries, position): 1})
        if position.terms
        else Sum(int(entries.values[position.constant]))
    )


def operands_of(atom: Atom) -> tuple[Sum, ...]:
    match atom:
        case Operation():
            return atom.left, atom.right
        case Lookup():
            return (atom.position,)
        case FloatBits():
            return (atom.operand,)
    return ()


def indices_of(atom: Atom) -> frozenset[Index]:
    if isinstance(atom, Index):
        return frozenset([atom])
    return frozenset().union(*(operand.indices for operand in operands_of(atom)))


def _loose_bounds(atom: Atom) -> Bounds:
    match atom:
        case Index():
            return 0, max(atom.count - 1, 0)
        case Lookup():
            return atom.entries.bounds
        case FloatBits():
            return -(1 << 8 * atom.dtype.itemsize - 1), (1 << 8 * atom.dtype.itemsize - 1) - 1
        case Operation("%"):
            low, high = atom.right.loose_bounds
            return min(low + 1, 0), max(high - 1, 0)
        case Operation():
            low, high = atom.right.loose_bounds
            rights = {low, high} if atom.symbol == "*" else {low, high, -1, 1} - {0}
            corners = [
                _OPERATORS[atom.symbol](left, right)
                for left in atom.left.loose_bounds
                for right in rights
                if low <= right <= high
            ]
            return min(corners, default=0), max(corners, default=0)
    raise PlanError(f"scalar {atom.name!r} has no value until the program runs")


def _evaluate(atom: Atom, passes: Mapping[Index, Values]) -> Values:
    match atom:
        case Index():
            return passes.get(atom, np.zeros(1, np.int64))
        case Lookup():
            found: Values = atom.entries.values[atom.position.evaluate(passes).astype(np.int64)]
            return found
        case FloatBits():
            rounded = converted(atom.operand.evaluate(passes), atom.dtype, f"the argument {atom.operand}")
            return rounded.view(f"i{atom.dtype.itemsize}")
        case Operation():
            left, right = atom.left.evaluate(passes), atom.right.evaluate(passes)
            if any(end not in _INT64 for end in _loose_bounds(atom)):
                left = left.astype(object)
            result: Values = _OPERATORS[atom.symbol](left, right)
            return result
    raise PlanError(f"scalar {atom.name!r} has no value until the program runs")


def _text(atom: Atom) -> str:
    match atom:
        case Index():
            return f"<index of {atom.count}>"
        case Operation():
            sides = (
                f"({side})" if len(side.terms) + bool(side.constant) > 1 else side
                for side in operands_of(atom)
            )
            return f"({next(sides)} {atom.symbol} {next(sides)})"
        case Lookup():
            return f"table[{atom.position}]"
        case FloatBits():
            return f"{atom.dtype}({atom.operand})"
    return atom.name
