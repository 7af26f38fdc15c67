"""What a launch touches. Graph dispatch derives the order of launches from it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntFlag

from wholeprog.errors import PlanError
from wholeprog.plan.algebra import Sum
from wholeprog.plan.expressions import Expression, as_sum
from wholeprog.validation import checked_identity, checked_integer


class Use(IntFlag):
    """How memory is touched. An atomic operation updates it."""

    READS = 1
    WRITES = 2
    UPDATES = 3


@dataclass(frozen=True)
class Span:
    """`size` bytes of a buffer. `start` is in bytes too, and may depend on scalars and on passes."""

    buffer: str
    start: int | Expression
    size: int

    def __post_init__(self) -> None:
        checked_identity(self.buffer, "a span's buffer")
        checked_integer(self.size, f"the size of a span of buffer {self.buffer!r}", 0)
        as_sum(self.start)

    @property
    def position(self) -> Sum:
        return as_sum(self.start)


@dataclass(frozen=True)
class Effect:
    """A promise that a launch touches a span, in one way.

    Attributes:
        pointer: the offset in bank 0 of the pointer through which it does, and through which it touches
            nothing else. With None, the effect is added to those of the launch's pointers.
    """

    span: Span
    use: Use = Use.UPDATES
    pointer: int | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.span, Span) and isinstance(self.use, Use) and self.use):
            raise PlanError(f"an effect takes a Span and a Use, not {self.span!r} and {self.use!r}")
