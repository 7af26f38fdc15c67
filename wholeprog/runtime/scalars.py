"""Run-time scalars: checking a value, and writing it into every word that depends on it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wholeprog.errors import PlanError
from wholeprog.image.description import Description
from wholeprog.image.sites import Bytes, Words
from wholeprog.plan.declarations import ScalarBound, Terms
from wholeprog.plan.values import converted, is_integer


@dataclass(frozen=True)
class _Dependent:
    """Words, and what they hold with every scalar at 0. Writing base + sum anew is safe to interrupt."""

    words: Words
    base: int | NDArray[np.uint64]
    terms: Terms


class Scalars:
    def __init__(self, description: Description, tables: Sequence[Bytes]) -> None:
        self.dtypes = {scalar.name: scalar.dtype for scalar in description.scalars}
        self.values: dict[str, NDArray[Any]] = {}
        self._numbers = dict.fromkeys(self.dtypes, 0)  # an integer's value, or a float's bits
        self._dependents: dict[str, list[_Dependent]] = {name: [] for name in self.dtypes}
        self._bounds: dict[str, list[ScalarBound]] = {name: [] for name in self.dtypes}
        self._joint_bounds = [bound for bound in description.bounds if len(bound.terms) != 1]
        for bound in description.bounds:
            if len(bound.terms) == 1:
                self._bounds[bound.terms[0][0]].append(bound)
        for each in description.scalar_sites:
            words = each.sites.words(tables[each.table], each.size)
            base = words.read().astype(np.uint64)
            dependent = _Dependent(words, int(base.flat[0]) if base.min() == base.max() else base, each.terms)
            for name, _ in each.terms:
                self._dependents[name].append(dependent)

    def checked(self, name: str, value: Any) -> NDArray[Any]:
        array = converted(value, self.dtypes[name], f"scalar {name!r}")
        if array.ndim:
            raise PlanError(f"scalar {name!r} is one number, and was given an array of shape {array.shape}")
        for bound in self._bounds[name]:
            _check(bound, {name: int(array)})
        return array.copy()

    def write(self, name: str, value: NDArray[Any]) -> None:
        self.values[name] = value
        self._numbers[name] = (
            int(value) if is_integer(value.dtype) else int.from_bytes(value.tobytes(), "little")
        )
        for dependent in self._dependents[name]:
            total = sum([self._numbers[each] * factor for each, factor in dependent.terms]) % (1 << 64)
            dependent.words.write(dependent.base + total)

    def check_together(self) -> None:
        """Bounds on several scalars wait until a run: setting them one by one may pass through bad states."""
        for bound in self._joint_bounds:
            _check(bound, self._numbers)

    def release(self) -> None:
        """Let go of the tables."""
        self._dependents.clear()


def _check(bound: ScalarBound, numbers: dict[str, int]) -> None:
    if bound.least <= sum(numbers[name] * factor for name, factor in bound.terms) <= bound.most:
        return
    given = " and ".join(f"scalar {name!r} is {numbers[name]}" for name, _ in bound.terms)
    allowed = ""
    if len(bound.terms) == 1 and (factor := bound.terms[0][1]):
        low, high = (bound.least, bound.most) if factor > 0 else (bound.most, bound.least)
        allowed = f"; it may be {-(-low // factor)} to {high // factor}"
    raise PlanError(f"{given}, which takes {bound.reason} out of its range{allowed}")
