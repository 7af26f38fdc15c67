"""Turns a word that depends on repeat indices into deltas where it can, and into a table where it cannot."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from wholeprog.plan.algebra import Atom, Index, Operation, Sum, indices_of
from wholeprog.plan.iterations import Adjustment, Affine, Column, Iteration, QuotientRemainder, Scope, Table


@dataclass(frozen=True)
class Steps:
    """Pass i adds i * affine, and for each divisor d, (i % d) * remainder + (i // d) * quotient."""

    affine: int = 0
    remainders: dict[int, int] = field(default_factory=dict)
    quotients: dict[int, int] = field(default_factory=dict)


class OpenRepeat:
    """Gathers the adjustments of one repeat while its body is bound."""

    def __init__(self, index: Index) -> None:
        self.index = index
        self.columns: list[Column] = []
        self._affine: list[Adjustment] = []
        self._remainders: dict[int, list[Adjustment]] = defaultdict(list)
        self._quotients: dict[int, list[Adjustment]] = defaultdict(list)

    def add(self, scope: Scope, offset: int, size: int, steps: Steps) -> None:
        wanted = [
            (self._affine, steps.affine),
            *((self._remainders[divisor], step) for divisor, step in steps.remainders.items()),
            *((self._quotients[divisor], step) for divisor, step in steps.quotients.items()),
        ]
        for adjustments, step in wanted:
            if step:
                adjustments.append(Adjustment(scope, offset, step % (1 << 8 * size), size))

    def iterations(self) -> list[Iteration]:
        divided = [
            QuotientRemainder(divisor, remainder=self._remainders[divisor], quotient=self._quotients[divisor])
            for divisor in sorted({*self._remainders, *self._quotients})
        ]
        return [Table(self.columns), Affine(self._affine), *divided]


def first_value(value: Sum) -> int:
    """On the first pass of every repeat."""
    if all(isinstance(atom, Index) for atom in value.terms):
        return value.constant
    return int(value.evaluate({})[0])


def adjust(value: Sum, scope: Scope, offset: int, size: int, repeats: Sequence[OpenRepeat]) -> None:
    """Make the word follow `value`, given that it starts as `first_value`. `repeats` are outermost first.

    A table sets the whole word, and inner repeats apply first. So one table, at the outermost repeat that
    needs any, takes over everything further in; the repeats outside it then add their deltas.
    """
    for depth, repeat in enumerate(repeats):
        if repeat.index not in value.indices:
            continue
        own = value.only(lambda atom, index=repeat.index: index in indices_of(atom))  # type: ignore[misc]
        steps = _steps(own, repeat.index) if len(own.indices) == 1 else None
        if steps is None:
            repeat.columns.append(Column(scope, offset, _frames(value, size, repeats[depth:]), size))
            return
        repeat.add(scope, offset, size, steps)
        value = value.minus(own).plus(Sum(first_value(own)))


def _frames(value: Sum, size: int, repeats: Sequence[OpenRepeat]) -> np.ndarray:
    """One value a pass, or a row with one for each copy of the launch if inner indices matter too."""
    axes = [repeat.index for repeat in repeats]
    values = value.on_every_pass(axes)
    bits = (values % (1 << 8 * size) if values.dtype == object else values).astype(f"u{size}")
    if len(value.indices) == 1:
        return bits.reshape(-1)
    return np.broadcast_to(bits, [index.count for index in axes]).reshape(axes[0].count, -1)


def _steps(value: Sum, index: Index) -> Steps | None:
    """The deltas of a sum that depends on one index, if it has any."""
    plain = Sum(0, {index: 1})
    by_symbol: dict[str, dict[int, int]] = {"%": {}, "//": {}}
    others: dict[Atom, int] = {}
    for atom, factor in value.terms.items():
        if isinstance(atom, Operation) and atom.left == plain and (divisor := _divisor(atom)):
            by_symbol[atom.symbol][divisor] = factor
        elif atom is not index:
            others[atom] = factor
    remainders, quotients = by_symbol.values()
    if others:
        fitted = _fitted(Sum(0, others), index)
        if fitted is None:
            return None
        divisor, remainder, quotient = fitted
        remainders[divisor] = remainders.get(divisor, 0) + remainder
        quotients[divisor] = quotients.get(divisor, 0) + quotient
    return Steps(value.terms.get(index, 0), remainders, quotients)


def _fitted(value: Sum, index: Index) -> tuple[int, int, int] | None:
    """A divisor and two deltas that give the same values, as they do for (i + 1) % 2."""
    values = value.on_every_pass([index])
    if max(map(abs, value.loose_bounds)) * index.count >= 1 << 60:
        return None  # the comparison below could wrap
    passes = np.arange(index.count)
    for divisor in sorted(_divisors(value)):
        remainder = int(values[1] - values[0]) if index.count > 1 else 0
        quotient = int(values[divisor] - values[0]) if index.count > divisor else 0
        divisor = min(divisor, index.count)
        if np.array_equal(values - values[0], passes % divisor * remainder + passes // divisor * quotient):
            return divisor, remainder, quotient
    return None


def _divisor(atom: Operation) -> int | None:
    constant = atom.symbol in ("//", "%") and not atom.right.terms and atom.right.constant > 0
    return atom.right.constant if constant else None


def _divisors(value: Sum) -> set[int]:
    return {divisor for atom in value.atoms() if isinstance(atom, Operation) and (divisor := _divisor(atom))}
