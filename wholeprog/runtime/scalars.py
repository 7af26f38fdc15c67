"""Run-time scalars: checking a value, and writing it into every word that depends on it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wholeprog.dtypes import DType, integer_range, is_integer
from wholeprog.errors import PlanError
from wholeprog.image.control import ComputedSites
from wholeprog.image.description import Description
from wholeprog.image.sites import Sites
from wholeprog.plan.algebra import Index, Sum, Values, passes_that_run, scalars_behind
from wholeprog.plan.declarations import ScalarBound, Terms
from wholeprog.plan.expressions import Requirement
from wholeprog.plan.values import converted
from wholeprog.runtime.loaded import Loaded, TableWords

_Evaluated = tuple[dict[Index, Values], Values]  # the passes that run, and a value for each


@dataclass(frozen=True, eq=False)
class _Dependent:
    """Words that hold their base plus the scalars in `terms`, each times its factor."""

    words: TableWords
    terms: Terms


class _Computed:
    """Words that hold their base plus the value of an expression, on the passes that run."""

    def __init__(self, computed: ComputedSites, loaded: Loaded) -> None:
        self._value, self._axes, self._shape = computed.value, computed.axes, computed.sites.shape
        sites, window = computed.sites, computed.window
        self._inside = None
        if sites.first < window.start or sites.last >= window.stop:
            offsets = sites.offsets()
            self._inside = (window.start <= offsets) & (offsets < window.stop)
            sites = Sites(offsets[self._inside])
        self._words = loaded.patchable(computed.table, sites, computed.size)

    def write(self, evaluated: Callable[[Sum], _Evaluated]) -> None:
        passes, values = evaluated(self._value)
        bits = (values % (1 << 64) if values.dtype == object else values).astype(np.uint64)
        added = np.zeros([*(axis.count if axis in passes else 1 for axis in self._axes), 1], np.uint64)
        added[(*(passes.get(axis, 0) for axis in self._axes), slice(None) if not passes else 0)] = bits
        if self._inside is not None:
            added = np.broadcast_to(added, self._shape)[self._inside]
        base = self._words.base
        self._words.write(added + (np.uint64(base) if isinstance(base, int) else base))


class Scalars:
    """A program's scalars. Setting one only notes its value; `flush` writes the words for a submission."""

    def __init__(self, description: Description, loaded: Loaded) -> None:
        self.dtypes = {scalar.name: scalar.dtype for scalar in description.scalars}
        self._plain = {name: _plain_numbers(dtype) for name, dtype in self.dtypes.items()}
        self.values: dict[str, NDArray[Any]] = {}
        self.numbers = dict.fromkeys(self.dtypes, 0)  # an integer's value, or a float's bits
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
        self._computed = [
            (_Computed(each, loaded), scalars_behind(each.value)) for each in description.computed_sites
        ]
        self._requirements = [(each, scalars_behind(each.value)) for each in description.requirements]
        self._all_changed = True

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
        for requirement, names in self._requirements:
            if len(names) == 1 and name in names:
                _require(requirement, {name: int(array)})
        return array

    def write(self, name: str, value: NDArray[Any]) -> None:
        number = int(value) if is_integer(value.dtype) else int.from_bytes(value.tobytes(), "little")
        self._changed.add(name)
        self.values[name], self.numbers[name] = value, number

    def check_together(self) -> None:
        """Bounds on several scalars wait until a run: setting them one by one may pass through bad states."""
        for bound in self._joint_bounds:
            _check(bound, self.numbers)
        for requirement, names in self._requirements:
            if len(names) != 1 and (self._all_changed or names & self._changed):
                _require(requirement, self.numbers)

    def rewrite_all(self) -> None:
        """Have the next flush write every word, since their bases have changed."""
        self._changed.update(self.values)
        self._all_changed = True

    def flush(self) -> None:
        """Write the words of the scalars that have been set since the last flush."""
        for dependent in {each: None for name in self._changed for each in self._dependents[name]}:
            total = sum([self.numbers[each] * factor for each, factor in dependent.terms]) % (1 << 64)
            dependent.words.write(dependent.words.base + total)
        if self._computed:
            evaluated = cache(partial(_evaluated, numbers=self.numbers))
            for computed, names in self._computed:
                if self._all_changed or names & self._changed:
                    computed.write(evaluated)
        self._changed.clear()
        self._all_changed = False

    def release(self) -> None:
        """Let go of the tables."""
        self._dependents.clear()
        self._computed.clear()


def _evaluated(value: Sum, numbers: Mapping[str, int]) -> _Evaluated:
    try:
        passes = passes_that_run(value.indices, numbers)
        return passes, value.evaluate(passes, numbers)
    except PlanError as error:
        raise PlanError(f"{_given(sorted(scalars_behind(value)), numbers)}, with which {error}") from None


def _require(requirement: Requirement, numbers: Mapping[str, int]) -> None:
    _, values = _evaluated(requirement.value, numbers)
    if len(outside := values[(values < requirement.least) | (values > requirement.most)]):
        given = _given(sorted(scalars_behind(requirement.value)), numbers)
        raise PlanError(
            f"{given}, which takes {requirement.reason} out of its range: {requirement.value} reaches "
            f"{outside[0]}, which overflows {requirement.least} to {requirement.most}"
        )


def _given(names: Iterable[str], numbers: Mapping[str, int]) -> str:
    return " and ".join(f"scalar {name!r} is {numbers[name]}" for name in names)


def _plain_numbers(dtype: DType) -> tuple[Any, float, float]:
    """The type and range of the Python numbers that a dtype takes with no further check."""
    if is_integer(dtype):
        return int, *integer_range(dtype)
    most = float(np.finfo(dtype).max) if issubclass(dtype.type, np.floating) else 0
    return float if most else None, -most, most


def _check(bound: ScalarBound, numbers: dict[str, int]) -> None:
    if bound.least <= sum(numbers[name] * factor for name, factor in bound.terms) <= bound.most:
        return
    given = _given(dict(bound.terms), numbers)
    allowed = ""
    if len(bound.terms) == 1 and (factor := bound.terms[0][1]):
        low, high = (bound.least, bound.most) if factor > 0 else (bound.most, bound.least)
        allowed = f"; it may be {-(-low // factor)} to {high // factor}"
    raise PlanError(f"{given}, which takes {bound.reason} out of its range{allowed}")
