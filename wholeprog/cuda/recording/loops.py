"""Finds the loops in a sequence of steps, and the formulas by which their numbers change.

A step is a form, which is all that a repeat cannot vary, and a row of numbers, which it can.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from wholeprog.plan.expressions import table

_Form = TypeVar("_Form", bound=Hashable)

_PERIODS_TRIED = 16  # a loop's first step may come this many times in one pass, apart from inner loops
# By round. Short bodies go first, or a long one would take an inner loop's passes for steps of its own.
_LONGEST_BODIES = (1, 2, 4, 16, 64, 4096, 4096, 4096)


@dataclass(frozen=True, eq=False, slots=True)
class RecordedStep(Generic[_Form]):
    """A step. Its `numbers` have an axis for each loop around it, outermost first, and one for the row."""

    form: _Form
    numbers: NDArray[np.int64]


@dataclass(frozen=True, eq=False, slots=True)
class RecordedLoop(Generic[_Form]):
    count: int
    body: Sequence[RecordedStep[_Form] | RecordedLoop[_Form]]


def rolled(steps: Sequence[RecordedStep[_Form]]) -> Sequence[RecordedStep[_Form] | RecordedLoop[_Form]]:
    """The same steps, with runs of like ones as loops. Each round finds the loops around the last round's."""
    parts: Sequence[RecordedStep[_Form] | RecordedLoop[_Form]] = steps
    for longest in _LONGEST_BODIES:
        numbering: dict[Hashable, int] = {}
        shapes = [numbering.setdefault(_shape(part), len(numbering)) for part in parts]
        found: list[RecordedStep[_Form] | RecordedLoop[_Form]] = []
        for start, period, count in _runs(shapes, longest):
            if count == 1:
                found.append(parts[start])
            else:
                end = start + period * count
                found.append(
                    RecordedLoop(
                        count, [_stacked(parts[at:end:period]) for at in range(start, start + period)]
                    )
                )
        parts = found
    return parts


def _shape(part: RecordedStep[_Form] | RecordedLoop[_Form]) -> Hashable:
    return part.form if isinstance(part, RecordedStep) else (part.count, *map(_shape, part.body))


def _runs(shapes: list[int], longest: int) -> Iterator[tuple[int, int, int]]:
    """Cuts the sequence into runs, each a start, a period and a count. The one that saves most is taken."""
    following = [len(shapes)] * len(shapes)
    seen: dict[int, int] = {}
    for position in reversed(range(len(shapes))):
        following[position], seen[shapes[position]] = seen.get(shapes[position], len(shapes)), position
    start = 0
    while start < len(shapes):
        best_period, best_count, again = 1, 1, start
        for _ in range(_PERIODS_TRIED):
            again = following[again]
            period = again - start
            if period > longest or again + period > len(shapes):
                break
            covered = period % best_period == 0 and 2 * period <= best_period * best_count
            if covered or shapes[again - 1] != shapes[again + period - 1]:
                continue
            body, count = shapes[start:again], 1
            while shapes[start + count * period : start + (count + 1) * period] == body:
                count += 1
            if (count - 1) * period > (best_count - 1) * best_period:
                best_period, best_count = period, count
        yield start, best_period, best_count
        start += best_period * best_count


def _stacked(passes: Sequence[Any]) -> Any:
    """One part that stands for the like parts of every pass."""
    first = passes[0]
    if isinstance(first, RecordedStep):
        return RecordedStep(first.form, np.stack([each.numbers for each in passes]))
    return RecordedLoop(
        first.count, [_stacked(parts) for parts in zip(*(each.body for each in passes), strict=True)]
    )


def formula(values: NDArray[np.int64], indices: Sequence[Any]) -> Any:
    """An integer, or an expression of the loops' indices, that takes these values."""
    first = int(values.flat[0])
    if (values == first).all():
        return first
    linear, rest = 0, values
    for axis, index in enumerate(indices):
        steps = np.diff(rest, axis=axis)
        if steps.size and (steps == steps.flat[0]).all():
            linear = linear + int(steps.flat[0]) * index if steps.flat[0] else linear
            rest = rest.take([0], axis)
    if rest.size == 1:
        return linear + first
    position: Any = 0
    for size, index in zip(rest.shape, indices, strict=True):
        position = position * size + index if size > 1 else position
    return linear + table(rest.reshape(-1))[position]
