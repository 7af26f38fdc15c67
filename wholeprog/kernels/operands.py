"""Checks on a call's operands, made while its schedule is built."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, NoReturn, TypeAlias

import numpy as np

from wholeprog.dsl.buffers import View
from wholeprog.dsl.schedule import Schedule, declare
from wholeprog.dtypes import is_integer
from wholeprog.errors import PlanError
from wholeprog.kernels.dtypes import BF16, PACK_BYTES, U8, WORDS, DType, listing, wide
from wholeprog.kernels.strided import Strided, may_repeat_elements
from wholeprog.plan.expressions import Expression, Scalar, maximum, minimum
from wholeprog.plan.values import converted

# A kernel's numeric argument: a constant, a run-time value, or one that changes with a repeat's index.
Number: TypeAlias = "int | float | np.number[Any] | Expression"

MAX_ELEMENTS = 2_000_000_000  # kernels index with `int`, and their loops may step past the end


class CatalogCall:
    """The operands of one call, by name. Making one checks their kinds, their sizes and their overlap.

    Args:
        optional: the names of the operands that may be None.
        strided: the names of those that may be windows. `views` then holds their spans.
        in_place: lets an output be exactly one of the inputs.
    """

    def __init__(
        self,
        operation: str,
        reads: Mapping[str, View | Strided | None],
        writes: Mapping[str, View | Strided | None],
        *,
        optional: Iterable[str] = (),
        strided: Iterable[str] = (),
        in_place: bool | None = None,
    ) -> None:
        self.operation = operation
        self.flags(in_place=False if in_place is None else in_place)
        self.views: dict[str, View] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for name, operand in {**reads, **writes}.items():
            if operand is None and name in optional:
                continue
            if not isinstance(operand, View | Strided) or (
                isinstance(operand, Strided) and name not in strided
            ):
                self.refuse(f"{name} must be a wp.Buffer or a view of one, not {type(operand).__name__}")
            view = operand.span if isinstance(operand, Strided) else operand
            if max((view.size, math.prod(operand.shape), *operand.shape)) > MAX_ELEMENTS:
                self.refuse(f"{name} has shape {operand.shape}, and the limit is {MAX_ELEMENTS:,} elements")
            if isinstance(operand, Strided) and name in writes and may_repeat_elements(operand):
                self.refuse(
                    f"the output {name} has the strides {operand.strides}, so its elements may overlap"
                )
            self.views[name], self.shapes[name] = view, operand.shape
        for first, second in itertools.combinations(self.views, 2):
            if second in writes:
                self._keep_apart(first, second, None if first in writes else in_place)

    def refuse(self, problem: str) -> NoReturn:
        raise PlanError(f"{self.operation}: {problem}")

    def dtype(self, *names: str) -> DType:
        """The dtype that these operands must share; all of them, if none is named."""
        first, *others = (name for name in names or self.views if name in self.views)
        dtype = self.views[first].dtype
        for name in others:
            if self.views[name].dtype != dtype:
                self.refuse(f"{name} is {self.views[name].dtype} but {first} is {dtype}")
        return dtype

    def dtype_among(self, allowed: tuple[DType, ...], *names: str) -> None:
        for name in names:
            if name in self.views and self.views[name].dtype not in allowed:
                self.refuse(f"{name} is {self.views[name].dtype}; it must be one of {listing(allowed)}")

    def match(self, **patterns: str) -> dict[str, int]:
        """Hold shapes to patterns such as "*batch m k", and give each name's size.

        A starred name stands for any number of axes, and its size is their product.
        """
        bound: dict[str, tuple[tuple[int, ...], str]] = {}
        for name, pattern in patterns.items():
            if name not in self.views:
                continue
            for axis, extents in self._split(name, pattern.split()):
                earlier, source = bound.setdefault(axis, (extents, name))
                if extents != earlier:
                    theirs = "" if source == name else f" and {self._described(source, patterns[source])}"
                    self.refuse(f"{axis} does not agree: {self._described(name, pattern)}{theirs}")
        return {axis: math.prod(extents) for axis, (extents, _) in bound.items()}

    def shaped(self, name: str, expected: tuple[int, ...], *, squeeze: bool = False) -> None:
        """Hold an operand to a shape that follows from the others. `squeeze` ignores axes of one element."""
        if name not in self.views:
            return
        shape = self.shapes[name]
        if shape != expected and not (squeeze and _squeezed(shape) == _squeezed(expected)):
            others = " and ".join(
                f"{other} {theirs}" for other, theirs in self.shapes.items() if other != name
            )
            self.refuse(f"{name} has shape {shape}; with {others} it must have {expected}")

    def integer(self, name: str, value: object, least: int, most: int) -> int:
        """A constant option."""
        if isinstance(value, bool) or not isinstance(value, int | np.integer) or not least <= value <= most:
            self.refuse(f"{name} is {value!r}; it must be an integer from {least:,} to {most:,}")
        return operator.index(value)

    def flags(self, **options: object) -> None:
        """Truth alone will not do: BLAS's "N", PyTorch's "none" and a mask would all count as yes."""
        for name, value in options.items():
            if not isinstance(value, int | np.integer | np.bool) or value not in (False, True):
                self.refuse(f"{name} is {value!r:.60}; it must be True or False")

    def number(self, name: str, value: object, dtype: DType, *, negative: bool = True) -> None:
        """An option that may vary at run time, and reaches its kernel as `wide(dtype)`."""
        if isinstance(value, Scalar):
            integers = {value.dtype.kind, dtype.kind} <= {"i", "u"}
            if value.dtype != wide(dtype) and not (integers and value.dtype.itemsize == dtype.itemsize):
                self.refuse(f"{name} is a Scalar of {value.dtype}; it must be one of {wide(dtype)}")
        elif isinstance(value, int | float | np.integer | np.floating | np.bool | BF16.type):
            converted(value, dtype, f"{self.operation}: {name}")
            if not (negative or value >= 0):
                self.refuse(f"{name} is {value!r}; it must be zero or more")
        elif not isinstance(value, Expression):
            self.refuse(f"{name} is {value!r:.60}; it must be a number, a wp.Scalar or an index expression")

    def count(self, name: str, value: Number | None, most: int) -> int | Expression:
        """How much of an axis is in use: all of it by default. A run-time value is clamped to the axis."""
        if not isinstance(value, Expression):
            return most if value is None else self.integer(name, value, 0, most)
        if isinstance(value, Scalar) and not is_integer(value.dtype):
            self.refuse(f"{name} is a Scalar of {value.dtype}; it must be an integer")
        return maximum(minimum(value, most), 0)

    def pair(self, name: str, value: object) -> tuple[Any, Any]:
        """A constant option of two numbers."""
        items = listed(value)
        if len(items) != 2 or not all(isinstance(item, Real) for item in items):
            self.refuse(f"{name} is {value!r:.60}; it must be two numbers")
        return items[0], items[1]

    def axis(self, axis: object, rank: int) -> int:
        """An axis as numpy counts it, made non-negative."""
        if rank == 0:
            self.refuse(f"axis is {axis!r}, but the operand has no axes")
        return self.integer("axis", axis, -rank, rank - 1) % rank

    def among(self, name: str, value: object, choices: tuple[str | None, ...]) -> int:
        """The position of a named option."""
        if not isinstance(value, str | None) or value not in choices:
            self.refuse(f"{name} is {value!r}; it must be one of {', '.join(map(repr, choices))}")
        return choices.index(value)

    def nothing(self) -> Schedule:
        """The schedule of a call with no work to do. Its buffers are still part of the plan."""
        return declare(*self.views.values())

    def _keep_apart(self, other: str, output: str, in_place: bool | None) -> None:
        first, second = self.views[other], self.views[output]
        if not first.size or not second.size or not first.may_overlap(second):
            return
        identical = first.same_as(second) and first.shape == second.shape
        if not (identical and in_place):
            advice = "; pass in_place=True if that is meant" if identical and in_place is not None else ""
            self.refuse(f"the output {output} overlaps {other}, in buffer {second.buffer.name!r}{advice}")

    def _split(self, name: str, axes: list[str]) -> Iterable[tuple[str, tuple[int, ...]]]:
        shape = self.shapes[name]
        starred = any(axis.startswith("*") for axis in axes)
        spare = len(shape) - len(axes) + starred
        if spare < 0 or (spare and not starred):
            self.refuse(f"{name} has shape {shape}; it must have the axes ({_spelled(' '.join(axes))})")
        for axis in axes:
            count = spare if axis.startswith("*") else 1
            yield axis.lstrip("*"), shape[:count]
            shape = shape[count:]

    def _described(self, name: str, pattern: str) -> str:
        return f"{name} ({_spelled(pattern)}) has shape {self.shapes[name]}"


def number_or_view(value: Number | View) -> tuple[Number, View | None]:
    """An option that may also be read from device memory, as a kernel takes it: a number, and a pointer."""
    return (0, value) if isinstance(value, View) else (value, None)


def listed(value: object) -> list[Any]:
    """The items of a list, tuple, range or array, and anything else as the only item."""
    items = value.tolist() if isinstance(value, np.ndarray) else value
    return list(items) if isinstance(items, list | tuple | range) else [items]


def _spelled(pattern: str) -> str:
    return ", ".join(f"{axis[1:]}..." if axis.startswith("*") else axis for axis in pattern.split())


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [extent for extent in shape if extent != 1]


def width_for(dtype: DType, views: Iterable[View | None], *lengths: int, most: int | None = None) -> int:
    """The elements that a thread may move at once: a pack if views are aligned and lengths whole, or 1."""
    width = most or PACK_BYTES // dtype.itemsize
    aligned = all(
        view.alignment >= min(width * view.dtype.itemsize, PACK_BYTES) for view in views if view is not None
    )
    return width if aligned and all(length % width == 0 for length in lengths) else 1


def word_bytes(views: Iterable[View], *byte_counts: int) -> int:
    """The size of the largest word in which these views and lengths can be moved."""
    return math.gcd(max(WORDS), *(view.alignment for view in views), *byte_counts)


def raw(view: View) -> View:
    """A view as plain bytes, for a kernel that moves it in words of another size."""
    return view.reshape(view.size).view(U8)


def record(layout: np.dtype[Any], *fields: object) -> bytes:
    """A struct argument of constants."""
    return np.array(fields, layout).tobytes()
