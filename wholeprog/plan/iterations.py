"""How the parameter words of a repeat's body change from pass to pass.

Within one repeat, tables apply first and then deltas add. Inner repeats apply before outer ones. Arithmetic
wraps within the adjusted part: a 32-bit argument that goes from -1 to 0 never carries into its neighbour.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wholeprog.dtypes import is_integer
from wholeprog.errors import PlanError
from wholeprog.plan.parameters import WORD_BYTES, checked_bits, checked_part
from wholeprog.plan.templates import LaunchTemplate
from wholeprog.plan.values import as_array
from wholeprog.validation import checked_integer


@dataclass(frozen=True)
class EveryBlock:
    """Every parameter block of the body."""


@dataclass(frozen=True)
class BlockAt:
    """One block, by its ordinal in the expanded body."""

    ordinal: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "ordinal", checked_integer(self.ordinal, "a scope's ordinal", 0))


@dataclass(frozen=True)
class CopiesOf:
    """Every copy of one template in the body."""

    template: LaunchTemplate


Scope = EveryBlock | BlockAt | CopiesOf


def _check_place(adjustment: Adjustment | Column) -> None:
    if not isinstance(adjustment.scope, Scope):
        raise PlanError(f"a scope is EveryBlock(), BlockAt(...) or CopiesOf(...), not {adjustment.scope!r}")
    offset, size = checked_part(adjustment.offset, adjustment.size, "an adjustment")
    vars(adjustment).update(offset=offset, size=size)


@dataclass(frozen=True)
class Adjustment:
    """A value for a word, or an aligned part of one, in the blocks of a scope. It may be negative."""

    scope: Scope
    offset: int
    value: int
    size: int = WORD_BYTES

    def __post_init__(self) -> None:
        _check_place(self)
        what = f"the value of the adjustment at {self.offset:#x}"
        object.__setattr__(self, "value", checked_bits(self.value, self.size, what))


@dataclass(frozen=True, eq=False)
class Column:
    """One word's exact value on each pass. For a pointer that names a buffer, it is the offset in it.

    Attributes:
        values: one integer a pass, or a row a pass with one for each block in scope, in ordinal order.
        passes: the rising numbers of the passes that `values` are for, or None for all. On the others, the
            word keeps its value.
    """

    scope: Scope
    offset: int
    values: NDArray[np.uint64] = field(repr=False)
    size: int = WORD_BYTES
    passes: Sequence[int] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        _check_place(self)
        what = f"the table at {self.offset:#x}"
        values: NDArray[Any] = as_array(self.values, what)
        if values.ndim not in (1, 2) or not (is_integer(values.dtype) or values.dtype.kind == "O"):
            raise PlanError(f"{what} must be a list of integers, or of rows of them")
        if values.dtype.kind == "O":
            exact = [checked_bits(value, self.size, f"a value of {what}") for value in values.flat]
            values = np.array(exact, np.uint64).reshape(values.shape)
        for extreme in (int(values.min()), int(values.max())) if values.size else ():
            checked_bits(extreme, self.size, f"a value of {what}")
        bits = values.astype(f"u{self.size}").astype(np.uint64)
        bits.flags.writeable = False
        object.__setattr__(self, "values", bits)
        if self.passes is not None:
            passes = tuple(checked_integer(each, f"a pass of {what}", 0) for each in self.passes)
            if len(passes) != len(bits) or any(one >= other for one, other in pairwise(passes)):
                raise PlanError(f"{what} has {len(bits)} values, so it needs as many passes, in rising order")
            object.__setattr__(self, "passes", passes)


def _all_of(kind: type, items: Iterable[Any]) -> tuple[Any, ...]:
    members = (items,) if isinstance(items, kind) else tuple(items)
    for member in members:
        if not isinstance(member, kind):
            raise PlanError(f"expected {kind.__name__} values, and was given {member!r}")
    return members


@dataclass(frozen=True)
class Unchanged:
    """Every pass is the same."""


@dataclass(frozen=True, init=False)
class Affine:
    """On pass i a word becomes itself + i * delta."""

    deltas: tuple[Adjustment, ...]

    def __init__(self, deltas: Iterable[Adjustment]) -> None:
        vars(self).update(deltas=_all_of(Adjustment, deltas))


@dataclass(frozen=True, init=False)
class QuotientRemainder:
    """On pass i a word gains (i mod divisor) * remainder delta + (i div divisor) * quotient delta."""

    divisor: int
    remainder: tuple[Adjustment, ...]
    quotient: tuple[Adjustment, ...]

    def __init__(
        self, divisor: int, *, remainder: Iterable[Adjustment] = (), quotient: Iterable[Adjustment] = ()
    ) -> None:
        vars(self).update(
            divisor=checked_integer(divisor, "a repeat's divisor", 1),
            remainder=_all_of(Adjustment, remainder),
            quotient=_all_of(Adjustment, quotient),
        )


@dataclass(frozen=True, init=False)
class Table:
    """On pass i a word becomes entry i of its column. Where two meet, the narrower scope's holds.

    Attributes:
        frame_count: how many passes its repeat must have, if it was given frame by frame.
    """

    columns: tuple[Column, ...]
    frame_count: int | None

    def __init__(self, columns: Iterable[Column], frame_count: int | None = None) -> None:
        vars(self).update(columns=_all_of(Column, columns), frame_count=frame_count)

    @classmethod
    def of_frames(cls, frames: Iterable[Iterable[Adjustment]]) -> Table:
        """From one frame a pass. A word that a frame omits keeps its value on that pass."""
        rows = [_all_of(Adjustment, frame) for frame in frames]
        by_place: dict[tuple[Scope, int, int], dict[int, int]] = defaultdict(dict)
        for number, row in enumerate(rows):
            for each in row:
                values = by_place[each.scope, each.offset, each.size]
                if number in values:
                    raise PlanError(f"frame {number} of a table sets the word at {each.offset:#x} twice")
                values[number] = each.value
        columns = [
            Column(
                scope,
                offset,
                np.array(list(values.values()), np.uint64),
                size,
                None if len(values) == len(rows) else list(values),
            )
            for (scope, offset, size), values in by_place.items()
        ]
        return cls(columns, len(rows) if columns else None)

    def check_count(self, count: int) -> None:
        """Refuse a repeat of `count` passes unless the table fits it."""
        for frames in (self.frame_count, *(len(each.values) for each in self.columns if each.passes is None)):
            if frames not in (None, count):
                raise PlanError(f"a table has {frames} frames, and its repeat has {count} passes")
        for column in self.columns:
            if column.passes and column.passes[-1] >= count:
                raise PlanError(f"a table sets pass {column.passes[-1]}, and its repeat has {count} passes")


Iteration = Unchanged | Affine | QuotientRemainder | Table


def adjusted_places(iteration: Iteration) -> tuple[Adjustment | Column, ...]:
    match iteration:
        case Unchanged():
            return ()
        case Affine():
            return iteration.deltas
        case QuotientRemainder():
            return iteration.remainder + iteration.quotient
        case Table():
            return iteration.columns
    raise PlanError(f"an iteration is Unchanged, Affine, QuotientRemainder or Table, not {iteration!r}")
