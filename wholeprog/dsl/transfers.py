"""Copies and fills. The planner carries them out with kernels of its own, so they need no compiler."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from wholeprog.dsl.arguments import Extras, encode
from wholeprog.dsl.buffers import View
from wholeprog.dsl.schedule import Mention, Schedule
from wholeprog.errors import PlanError
from wholeprog.plan.algebra import Sum
from wholeprog.plan.expressions import Expression, Requirement
from wholeprog.plan.steps import MAX_FILL_BYTES
from wholeprog.plan.trees import checked_parts
from wholeprog.plan.values import converted
from wholeprog.regions.kernel import Parameter


@dataclass(frozen=True, eq=False, repr=False)
class _Transfer(Schedule):
    name: str
    destination: View
    nesting = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "launch_count", 1 if self.destination.nbytes else 0)

    def renamed(self, name: str) -> Schedule:
        return replace(self, name=name)


@dataclass(frozen=True, eq=False, repr=False)
class CopyStep(_Transfer):
    source: View

    def mentions(self) -> Iterable[Mention]:
        return self.source, self.destination


@dataclass(frozen=True, eq=False, repr=False)
class FillStep(_Transfer):
    """A fill with `element`, or with the bits of `varying` where that differs between passes or runs."""

    element: bytes
    varying: Sum | None = None
    requirements: tuple[Requirement, ...] = ()

    def mentions(self) -> Iterable[Mention]:
        return [self.destination, *self.requirements, *([self.varying] if self.varying else [])]


def copy(source: View, destination: View) -> Schedule:
    """Copy one view to another of the same dtype and shape. Either may be flat. They may not overlap."""
    checked_parts([source, destination], View, "wp.copy")
    shapes = [tuple(length for length in view.shape if length != 1) for view in (source, destination)]
    alike = source.size == destination.size and (shapes[0] == shapes[1] or min(map(len, shapes)) <= 1)
    if source.dtype != destination.dtype or not alike:
        raise PlanError(
            f"wp.copy takes views of one dtype and shape, and was given {source!r} and {destination!r}; "
            "use .view() or .reshape() if the same bytes are meant"
        )
    return CopyStep("copy", destination, source)


def fill(destination: View, value: Any) -> Schedule:
    """Set every element of a view to a number, a `wp.Scalar` or an expression."""
    checked_parts([destination], View, "wp.fill")
    dtype, what = destination.dtype, f"the value to fill {destination!r} with"
    if dtype.itemsize > MAX_FILL_BYTES:
        raise PlanError(f"{what} has {dtype.itemsize} bytes, and the limit is {MAX_FILL_BYTES}")
    if not isinstance(value, Expression):
        if (element := converted(value, dtype, what)).ndim:
            raise PlanError(f"{what} is one element, not an array of shape {element.shape}")
        return FillStep("fill", destination, element.tobytes())
    extras = Extras()
    try:
        constant = encode(value, Parameter(0, dtype.itemsize, "value", dtype, False), 0, extras)
    except PlanError as error:
        raise PlanError(f"{what}: {error}") from None
    varying = extras.varying[0].value if extras.varying else None
    return FillStep("fill", destination, constant, varying, tuple(extras.requirements))
