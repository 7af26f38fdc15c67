"""Run-time scalars: checking a value, and writing it into every word that depends on it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wholeprog.dtypes import DType, integer_range, is_integer
from wholeprog.errors import PlanError
from wholeprog.image.description import Description
from wholeprog.plan.declarations import ScalarBound, Terms
from wholeprog.plan.values import converted
from wholeprog.runtime.loaded import Loaded, TableWords


@dataclass(frozen=True, eq=False)
class _Dependent:
    """Words that hold their base plus the scalars in `terms`, each times its factor."""

    words: TableWords
    terms: Terms


class Scalars:
    """A program's scalars. Setting one only notes its value; `flush` writes the words for a submission."""

    def __init__(self, description: Description, loaded: Loaded) -> None:
        self.dtypes = {scalar.name: scalar.dtype for scalar in description.scalars}
        self._plain = {name: _plain_numbers(dtype) for name, dtype in self.dtypes.items()}
        self.values: dict[str, NDArray[Any]] = {}
        self._numbers = dict.fromkeys(self.dtypes, 0)  # an integer's value, or a float's bits
        self._dependents: dict[str, list[_Dependent]] = {name: [] for name in self.dtypes}
        self._changed: set[str] = set()
        self._bounds: dict[str, list[ScalarBound]] = {name: [] for name in self.dtypes}
        self._joint_bounds = [bound for bound in description.bounds if len(bound.terms) != 1]
        for bound in description.bounds:
            if len(bound.terms) == 1:
                self._bounds[bound.terms[0][0]].append(bound)
        for each in description.scalar_sites:
            dependent = _Dependent(loaded.patchable(each.table, each.sites, each.size), each.terms)
            for name, _ in each.terms:
                self._dependents[name].append(dependent)

    def checked(self, name: str, value: Any) -> NDArray[Any]:
        kind, least, most = self._plain[name]
        if type(value) is kind and least <= value <= most:  # the usual case, at a tenth of the cost
            array = np.array(value, self.dtypes[name])
        else:
            array = converted(value, self.dtypes[name], f"scalar {name!r}").copy()
        if array.ndim:
            raise PlanError(f"scalar {name!r} is one number, and was given an array of shape {array.shape}")
        for bound in self._bounds[name]:
            _check(bound, {name: int(array)})
        return array

    def write(self, name: str, value: NDArray[Any]) -> None:
        number = int(value) if is_integer(value.dtype) else int.from_bytes(value.tobytes(), "little")
        self._changed.add(name)
        self.values[name], self._numbers[name] = value, number

    def check_together(self) -> None:
        """Bounds on several scalars wait until a run: setting them one by one may pass through bad states."""
        for bound in self._joint_bounds:
            _check(bound, self._numbers)

    def rewrite_all(self) -> None:
        """Have the next flush write every word, since their bases have changed."""
        self._changed.update(self.values)

    def flush(self) -> None:
        """Write the words of the scalars that have been set since the last flush."""
        for dependent in {each: None for name in self._changed for each in self._dependents[name]}:
            total = sum([self._numbers[each] * factor for each, factor in dependent.terms]) % (1 << 64)
            dependent.words.write(dependent.words.base + total)
        self._changed.clear()

    def release(self) -> None:
        """Let go of the tables."""
        self._dependents.clear()


def _plain_numbers(dtype: DType) -> tuple[type | None, float, float]:
    """The type and range of the Python numbers that a dtype takes with no further check."""
    if is_integer(dtype):
        return int, *integer_range(dtype)
    most = float(np.finfo(dtype).max) if issubclass(dtype.type, np.floating) else 0
    return float if most else None, -most, most


def _check(bound: ScalarBound, numbers: dict[str, int]) -> None:
    if bound.least <= sum(numbers[name] * factor for name, factor in bound.terms) <= bound.most:
        return
    given = " and ".join(f"scalar {name!r} is {numbers[name]}" for name, _ in bound.terms)
    allowed = ""
    if len(bound.terms) == 1 and (factor := bound.terms[0][1]):
        low, high = (bound.least, bound.most) if factor > 0 else (bound.most, bound.least)
        allowed = f"; it may be {-(-low // factor)} to {high // factor}"
    raise PlanError(f"{given}, which takes {bound.reason} out of its range{allowed}")
