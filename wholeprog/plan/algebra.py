"""The normal form of index expressions: a constant plus multiples of atoms, with bounds and evaluation.

An expression may use one part many times, so written out as a tree it can be exponentially large. Nothing
here recurses: a compound atom works out its facts when it is made, and `Sum.fold` visits each atom once.
"""

from __future__ import annotations

import hashlib
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import count as counter
from math import gcd, prod
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from wholeprog.dtypes import DType, integer_range
from wholeprog.errors import PlanError
from wholeprog.plan.declarations import ScalarDeclaration, Terms
from wholeprog.plan.values import converted

Bounds = tuple[int, int]
Values = NDArray[Any]
Result = TypeVar("Result")

# The most passes on which one expression is evaluated, to find its range or to make its table.
MAX_EVALUATIONS = 1 << 27
# How deep operations may nest, and how many bits an intermediate value may need.
MAX_DEPTH = 1000
MAX_BITS = 8192
_USE_A_TABLE = "compute its values in numpy, and use wp.table(values)[...]"
_LONGEST_TEXT = 400
_INT64 = range(-(1 << 63), 1 << 63)
_serials = counter()


@dataclass(frozen=True, eq=False)
class Index:
    """The pass number of one repeat.

    Attributes:
        count: the most passes that the repeat can make.
        limit: how many it does make, where that depends on scalars or on outer repeats.
    """

    count: int
    limit: Sum | None = None
    serial: int = field(default_factory=lambda: next(_serials))


@dataclass(frozen=True, eq=False)
class Entries:
    """A table's integers. Two tables are the same only if they are one object."""

    values: Values
    serial: int = field(default_factory=lambda: next(_serials))

    @cached_property
    def bounds(self) -> Bounds:
        return (int(self.values.min()), int(self.values.max())) if len(self.values) else (0, 0)


class Compound:
    """An atom that is a function of sums. Two are equal if they apply one function to equal sums.

    Attributes:
        depth: how many compounds nest in it, itself included.
        fingerprint: a digest of the function and the operands, so that comparing does not descend.
    """

    def __init__(self, function: str, operands: tuple[Sum, ...], loose_bounds: Bounds) -> None:
        self.operands = operands
        self.loose_bounds = loose_bounds
        self.indices: frozenset[Index] = frozenset().union(*(operand.indices for operand in operands))
        self.scalars = _scalars_of(atom for operand in operands for atom in operand.terms)
        self.depth: int = 1 + max(operand.depth for operand in operands)
        if self.depth > MAX_DEPTH:
            raise PlanError(f"an expression nests more than {MAX_DEPTH:,} operations deep; {_USE_A_TABLE}")
        if max(end.bit_length() for end in loose_bounds) > MAX_BITS:
            raise PlanError(f"part of an expression may need more than {MAX_BITS:,} bits; {_USE_A_TABLE}")
        spelling = repr([function, *map(_spelling, operands)])
        self.fingerprint = hashlib.blake2b(spelling.encode(), digest_size=16).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Compound) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)


class Operation(Compound):
    """`*`, `//`, `%`, `min` or `max` of two sums, where no sum can express it."""

    def __init__(self, symbol: str, left: Sum, right: Sum) -> None:
        self.symbol, self.left, self.right = symbol, left, right
        super().__init__(symbol, (left, right), _interval(symbol, left.loose_bounds, right.loose_bounds))


class Lookup(Compound):
    """The entry of a table at a position."""

    def __init__(self, entries: Entries, position: Sum) -> None:
        self.entries = entries
        super().__init__(f"table {entries.serial}", (position,), entries.bounds)


class FloatBits(Compound):
    """The bit pattern of an integer sum once it is rounded to a float type, as a signed integer."""

    def __init__(self, dtype: DType, operand: Sum) -> None:
        self.dtype = dtype
        super().__init__(dtype.name, (operand,), integer_range(np.dtype(f"i{dtype.itemsize}")))


Atom = Index | ScalarDeclaration | Operation | Lookup | FloatBits
OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "min": np.minimum,
    "max": np.maximum,
}
_DIVISIONS = ("//", "%")
_CHOICES: dict[str, Callable[[int, int], int]] = {"min": min, "max": max}


@dataclass(frozen=True, eq=False, repr=False)
class Sum:
    """A constant plus atoms, each times its factor. No factor is 0."""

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

    @property
    def depth(self) -> int:
        return max((atom.depth for atom in self.terms if isinstance(atom, Compound)), default=0)

    def atoms(self) -> list[Atom]:
        """Every atom in it at any depth, once each, and after the atoms of its operands."""
        found = dict.fromkeys(self.terms)
        pending = list(found)
        while pending:
            fresh = [atom for atom in _inner_atoms(pending.pop()) if atom not in found]
            found.update(dict.fromkeys(fresh))
            pending += fresh
        return sorted(found, key=lambda atom: atom.depth if isinstance(atom, Compound) else 0)

    def fold(
        self,
        of_atom: Callable[[Atom, list[Result]], Result],
        of_sum: Callable[[Sum, list[Result]], Result],
    ) -> Result:
        """A result built from the inside out: an atom's from its operands', and a sum's from its atoms'.

        Each atom is visited once, and its result is let go after its last use.
        """
        atoms = self.atoms()
        uses = Counter([*self.terms, *(inner for atom in atoms for inner in _inner_atoms(atom))])
        results: dict[Atom, Result] = {}

        def result_of(value: Sum) -> Result:
            return of_sum(value, [results[atom] for atom in value.terms])

        for atom in atoms:
            results[atom] = of_atom(atom, [result_of(operand) for operand in operands_of(atom)])
            for inner in _inner_atoms(atom):
                uses[inner] -= 1
                if not uses[inner]:
                    del results[inner]
        return result_of(self)

    @cached_property
    def scalars(self) -> tuple[ScalarDeclaration, ...]:
        """The run-time scalars in it, at any depth."""
        return _scalars_of(self.terms)

    @cached_property
    def static(self) -> Sum:
        """The terms that no run-time scalar affects."""
        return self.only(lambda atom: not _scalars_of([atom]), self.constant) if self.scalars else self

    @cached_property
    def scalar_terms(self) -> Terms | None:
        """The other terms, if they are plain multiples of scalars."""
        terms = self.minus(self.static).terms.items()
        plain = tuple((atom.name, factor) for atom, factor in terms if isinstance(atom, ScalarDeclaration))
        return plain if len(plain) == len(terms) else None

    @property
    def never_runs(self) -> bool:
        return any(index.count == 0 for index in self.indices)

    @property
    def granule(self) -> int:
        """What divides it on every pass; 0 if it is always 0."""
        return gcd(self.constant, *self.terms.values())

    @cached_property
    def loose_bounds(self) -> Bounds:
        """By interval arithmetic. They are exact for an affine one."""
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
        """Its terms, grouped so that no two groups share an index."""
        groups: list[frozenset[Index]] = []
        for indices in dict.fromkeys(map(indices_of, self.terms)):
            joined = indices.union(*(group for group in groups if group & indices))
            groups = [*(group for group in groups if not group & indices), joined]
        return [
            Sum(0, {atom: factor for atom, factor in self.terms.items() if indices_of(atom) & group})
            for group in groups
        ]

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

    def evaluate(self, passes: Mapping[Index, Values], scalars: Mapping[str, int] | None = None) -> Values:
        """An index that is not given is on its first pass. Values past 64 bits are Python's integers."""
        return self.fold(partial(_atom_values, passes, scalars or {}), _sum_values)

    def substituted(self, bindings: Mapping[Index, Sum]) -> Sum:
        """With sums in place of some indices."""
        if self.indices.isdisjoint(bindings):
            return self
        if self.depth:
            return self.fold(partial(_rebuilt_atom, bindings), _rebuilt_sum)
        return _rebuilt_sum(self, [_rebuilt_atom(bindings, atom, []) for atom in self.terms])

    def __repr__(self) -> str:
        return self.fold(_atom_text, _sum_text)


def combined(symbol: str, left: Sum, right: Sum) -> Sum:
    """`left * right`, `left // right` or `left % right`, with Python's rounding, or their `min` or `max`."""
    if symbol in _CHOICES:
        low, high = left.minus(right).loose_bounds
        if low < 0 < high:
            return Sum(0, {Operation(symbol, left, right): 1})
        return left if (high <= 0) == (symbol == "min") else right
    if symbol == "*" and not (left.terms and right.terms):
        return left.times(right.constant) if left.terms else right.times(left.constant)
    may_be_zero = (
        not (right.never_runs or right.scalars) and right.loose_bounds[0] <= 0 <= right.loose_bounds[1]
    )
    if symbol != "*" and may_be_zero and not right.on_every_pass(right.indices).all():
        raise PlanError(f"({left}) {symbol} ({right}) divides by zero")
    if not (left.terms or right.terms):
        return Sum(OPERATORS[symbol](left.constant, right.constant))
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
    """A position outside the table takes the nearest entry, as it does when it is evaluated."""
    if position.terms:
        return Sum(0, {Lookup(entries, position): 1})
    return Sum(int(entries.values[min(max(position.constant, 0), len(entries.values) - 1)]))


def passes_that_run(indices: Iterable[Index], scalars: Mapping[str, int]) -> dict[Index, Values]:
    """Every combination of these indices that runs, as flat arrays, with the indices that bound them."""
    passes: dict[Index, Values] = {}
    size = 1
    for index in with_limits(indices):
        limit = index.count if index.limit is None else index.limit.evaluate(passes, scalars)
        counts = np.broadcast_to(np.clip(limit, 0, index.count), size).astype(np.int64)
        if (size := int(counts.sum())) > MAX_EVALUATIONS:
            raise PlanError(f"an expression would be evaluated on over {MAX_EVALUATIONS:,} passes")
        passes = {outer: np.repeat(values, counts) for outer, values in passes.items()}
        passes[index] = np.arange(size) - np.repeat(np.cumsum(counts) - counts, counts)
    return passes


def with_limits(indices: Iterable[Index]) -> list[Index]:
    """These indices and those that their limits depend on, outermost first."""
    found = set(indices)
    pending = list(found)
    while pending:
        if limit := pending.pop().limit:
            pending += limit.indices - found
            found |= limit.indices
    return sorted(found, key=lambda index: index.serial)


def scalars_behind(value: Sum) -> set[str]:
    """The names of the scalars that decide a sum's values, or the passes on which it has them."""
    limits = [index.limit for index in with_limits(value.indices) if index.limit]
    return {scalar.name for each in (value, *limits) for scalar in each.scalars}


def operands_of(atom: Atom) -> tuple[Sum, ...]:
    return atom.operands if isinstance(atom, Compound) else ()


def indices_of(atom: Atom) -> frozenset[Index]:
    if isinstance(atom, Compound):
        return atom.indices
    return frozenset([atom] if isinstance(atom, Index) else [])


def _scalars_of(atoms: Iterable[Atom]) -> tuple[ScalarDeclaration, ...]:
    found: dict[ScalarDeclaration, None] = {}
    for atom in atoms:
        if not isinstance(atom, Index):
            found.update(dict.fromkeys(atom.scalars if isinstance(atom, Compound) else [atom]))
    return tuple(found)


def _rebuilt_atom(bindings: Mapping[Index, Sum], atom: Atom, operands: list[Sum]) -> Sum:
    match atom:
        case Index() if atom in bindings:
            return bindings[atom]
        case Operation():
            return combined(atom.symbol, *operands)
        case Lookup():
            return looked_up(atom.entries, *operands)
        case FloatBits():
            return Sum(0, {FloatBits(atom.dtype, *operands): 1})
    return Sum(0, {atom: 1})


def _rebuilt_sum(value: Sum, atoms: list[Sum]) -> Sum:
    total = Sum(value.constant)
    for atom, factor in zip(atoms, value.terms.values(), strict=True):
        total = total.plus(atom.times(factor))
    return total


def _inner_atoms(atom: Atom) -> list[Atom]:
    return [inner for operand in operands_of(atom) for inner in operand.terms]


def _spelling(value: Sum) -> list[str]:
    """The same for equal sums, whatever the order of their terms."""

    def name(atom: Atom) -> str:
        if isinstance(atom, Compound):
            return atom.fingerprint
        return f"index {atom.serial}" if isinstance(atom, Index) else f"{atom.dtype} {atom.name}"

    return [hex(value.constant), *sorted(f"{factor:x} {name(atom)}" for atom, factor in value.terms.items())]


def _loose_bounds(atom: Atom) -> Bounds:
    if isinstance(atom, Compound):
        return atom.loose_bounds
    if isinstance(atom, Index):
        return 0, max(atom.count - 1, 0)
    return atom.least, atom.most


def _interval(symbol: str, lefts: Bounds, rights: Bounds) -> Bounds:
    """Bounds on an operation's result, from bounds on its operands."""
    low, high = rights
    if symbol in _CHOICES:
        return _CHOICES[symbol](lefts[0], low), _CHOICES[symbol](lefts[1], high)
    if symbol == "%":
        return min(low + 1, 0), max(high - 1, 0)
    extremes = {low, high} if symbol == "*" else {low, high, -1, 1} - {0}
    corners = [OPERATORS[symbol](left, right) for left in lefts for right in extremes if low <= right <= high]
    return min(corners, default=0), max(corners, default=0)


def _sum_values(value: Sum, atoms: list[Values]) -> Values:
    reach = abs(value.constant) + sum(
        abs(factor) * max(1, *map(abs, _loose_bounds(atom))) for atom, factor in value.terms.items()
    )
    kind = np.int64 if reach in _INT64 else object
    total = np.full(1, value.constant, kind)
    for values, factor in zip(atoms, value.terms.values(), strict=True):
        total = total + values.astype(kind, copy=False) * factor
    return total


def _atom_values(
    passes: Mapping[Index, Values], scalars: Mapping[str, int], atom: Atom, operands: list[Values]
) -> Values:
    match atom:
        case Index():
            return passes.get(atom, np.zeros(1, np.int64))
        case Lookup():
            found: Values = atom.entries.values.take(operands[0].astype(np.int64), mode="clip")
            return found
        case FloatBits():
            rounded = converted(operands[0], atom.dtype, f"the argument {atom.operands[0]}")
            return rounded.view(f"i{atom.dtype.itemsize}")
        case Operation():
            left, right = operands
            if any(end not in _INT64 for end in atom.loose_bounds):
                left = left.astype(object)
            if atom.symbol in _DIVISIONS and not right.all():
                raise PlanError(f"{Sum(0, {atom: 1})} divides by zero")
            result: Values = OPERATORS[atom.symbol](left, right)
            return result
    if atom.name not in scalars:
        raise PlanError(f"scalar {atom.name!r} has no value until the program runs")
    return np.full(1, scalars[atom.name], np.int64 if scalars[atom.name] in _INT64 else object)


def _sum_text(value: Sum, atoms: list[str]) -> str:
    parts = [
        text if factor == 1 else f"{factor} * {text}"
        for text, factor in zip(atoms, value.terms.values(), strict=True)
    ]
    if value.constant or not parts:
        parts.append(str(value.constant))
    text, half = " + ".join(parts).replace("+ -", "- "), _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]} ... {text[-half:]}"


def _atom_text(atom: Atom, operands: list[str]) -> str:
    match atom:
        case Index():
            return f"<index of {atom.count}>"
        case Operation() if atom.symbol in _CHOICES:
            return f"{atom.symbol}({', '.join(operands)})"
        case Operation():
            left, right = (
                f"({text})" if len(side.terms) + bool(side.constant) > 1 else text
                for side, text in zip(atom.operands, operands, strict=True)
            )
            return f"({left} {atom.symbol} {right})"
        case Lookup():
            return f"table[{operands[0]}]"
        case FloatBits():
            return f"{atom.dtype}({operands[0]})"
    return atom.name
