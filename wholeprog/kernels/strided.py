"""Operands whose elements are not side by side."""

from __future__ import annotations

import math
from collections.abc import Sequence

from wholeprog.dsl.buffers import View
from wholeprog.errors import PlanError
from wholeprog.plan.declarations import checked_shape
from wholeprog.validation import checked_integer


class Strided:
    """A window on a view, in which a step along each axis is so many elements.

    Attention takes these, so that it can read a part of a fused projection or a broadcast mask where it lies.
    The window starts at the view's first element; slice the view to start later. A stride of 0 repeats an
    element, which only an input may do.

    Attributes:
        span: the elements from the window's first to its last, as a flat view.
    """

    def __init__(self, view: View, shape: Sequence[int], strides: Sequence[int]) -> None:
        if not isinstance(view, View):
            raise PlanError(f"Strided takes a wp.Buffer or a view of one, not {type(view).__name__}")
        self.shape = checked_shape(shape, f"a window on {view!r}")
        if not isinstance(strides, Sequence) or len(strides) != len(self.shape):
            raise PlanError(f"the strides are {strides!r}; the shape {self.shape} needs one for each axis")
        self.strides = tuple(
            checked_integer(stride, f"a stride of a window on {view!r}", 0) for stride in strides
        )
        reach = 1 + sum(
            (extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True)
        )
        reach = reach if math.prod(self.shape) else 0
        if reach > view.size:
            raise PlanError(
                f"the shape {self.shape} with strides {self.strides} spans {reach:,} elements, "
                f"and {view!r} has {view.size:,}"
            )
        self.span = view.reshape(view.size)[:reach]

    def __repr__(self) -> str:
        return f"<window of shape {self.shape} and strides {self.strides} on {self.span!r}>"


def strides_of(shape: Sequence[int]) -> list[int]:
    """Those of a contiguous array, in elements."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def effective_strides(operand: View | Strided) -> list[int]:
    """With 0 for an axis of one element, which is never stepped along, and so may be broadcast."""
    strides = operand.strides if isinstance(operand, Strided) else strides_of(operand.shape)
    return [stride * (extent > 1) for extent, stride in zip(operand.shape, strides, strict=True)]


def may_repeat_elements(window: Strided) -> bool:
    """False if each axis steps past all that the axes with smaller strides reach."""
    reach = 1
    for stride, extent in sorted(zip(window.strides, window.shape, strict=True)):
        if extent > 1 and stride < reach:
            return bool(window.span.size)
        reach += (extent - 1) * stride
    return False
