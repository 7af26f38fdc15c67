"""How the parameter words of a repeat's body change from pass to pass.

Within one repeat, tables apply first and then deltas add. Inner repeats apply before outer ones. Arithmetic
wraps within the adjusted part: a 32-bit argument that goes from -1 to 0 never carries into its neighbour.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wholeprog.errors import PlanError
from wholeprog.plan.parameters import WORD_BYTES, checked_bits, checked_part
from wholeprog.plan.templates import LaunchTemplate
from wholeprog.plan.values import as_array, is_integer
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
    """One word's exact value on every pass. For a pointer that names a buffer, it is the offset in it.

    Attributes:
        values: one integer a pass, or a row a pass with one for each block in scope, in ordinal order.
    """

    scope: Scope
    offset: int
    values: NDArray[np.uint64] = field(repr=False)
    size: int = WORD_BYTES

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
    """On pass i a word becomes entry i of its column."""

    columns: tuple[Column, ...]

    def __init__(self, columns: Iterable[Column]) -> None:
        vars(self).update(columns=_all_of(Column, columns))

    @classmethod
    def of_frames(cls, frames: Iterable[Iterable[Adjustment]]) -> Table:
        """From one frame a pass. Every frame sets the same words, in the same order."""
        rows = [_all_of(Adjustment, frame) for frame in frames]
        places = [[(each.scope, each.offset, each.size) for each in row] for row in rows]
        for number, frame_places in enumerate(places):
            if frame_places != places[0]:
                raise PlanError(f"frame {number} of a table does not set the same words as frame 0")
        return cls(
            Column(
                each[0].scope, each[0].offset, np.array([one.value for one in each], np.uint64), each[0].size
            )
            for each in zip(*rows, strict=True)
        )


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
