"""Buffers, and the contiguous views of them that kernels are given."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import gcd, prod
from typing import Any

from wholeprog.dtypes import DType, checked_dtype
from wholeprog.errors import PlanError
from wholeprog.plan.algebra import Sum
from wholeprog.plan.declarations import BufferDeclaration, checked_shape
from wholeprog.plan.effects import Use
from wholeprog.plan.expressions import Expression, Requirement, as_sum, required_range, simplest
from wholeprog.plan.layout import BUFFER_ALIGNMENT
from wholeprog.plan.trees import checked_parts
from wholeprog.validation import checked_integer


class View:
    """A contiguous part of a buffer. Which part may differ from pass to pass, or from run to run.

    Attributes:
        start: bytes from the buffer's start; `offset` is its public form.
        requirements: what run-time scalars must keep to for the view to stay inside its buffer.
    """

    __slots__ = ("_row", "buffer", "dtype", "requirements", "shape", "start")

    def __init__(
        self,
        buffer: Buffer,
        dtype: DType,
        shape: tuple[int, ...],
        start: int | Sum,
        requirements: tuple[Requirement, ...],
    ) -> None:
        self.buffer = buffer
        self.dtype = dtype
        self.shape = shape
        self.start = start
        self.requirements = requirements
        self._row: tuple[tuple[int, ...], int] | None = None  # the shape and bytes of one

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def offset(self) -> int | Expression:
        """Bytes from the start of the buffer."""
        return simplest(self._start_sum)

    @property
    def alignment(self) -> int:
        """The largest power of two, up to 256, that divides its address on every pass."""
        return gcd(self._start_sum.granule, BUFFER_ALIGNMENT)

    @property
    def _start_sum(self) -> Sum:
        return self.start if isinstance(self.start, Sum) else Sum(self.start)

    def __repr__(self) -> str:
        return f"<view of {self.buffer.name!r}: {self.dtype}{list(self.shape)} at byte {self.start}>"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self!r} has no dimensions")
        return self.shape[0]

    def __iter__(self) -> Iterator[View]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, key: Any) -> View:
        shape, start = self.shape, self.start
        if type(key) is int and type(start) is int and shape and 0 <= key < shape[0]:
            # The commonest case, kept cheap: a plan may hold many thousands.
            if (row := self._row) is None:
                row = self._row = shape[1:], prod(shape[1:]) * self.dtype.itemsize
            return View(self.buffer, self.dtype, row[0], start + key * row[1], self.requirements)

        keys = key if isinstance(key, tuple) else (key,)
        if keys and keys[-1] is Ellipsis:
            keys = keys[:-1]
        if len(keys) > len(shape):
            raise PlanError(f"{self!r} has {len(shape)} dimensions, and was given {len(keys)} indices")
        position, requirements = self._start_sum, self.requirements
        kept: list[int] = []
        for axis, each in enumerate(keys):
            what = f"index {axis} of buffer {self.buffer.name!r}"
            first, length = _selection(each, shape[axis], what)
            if prod(kept) > 1 and length != shape[axis] and self.size and length:
                raise PlanError(f"{what} makes a view that is not contiguous; a kernel gets only a pointer")
            requirements += required_range(first, 0, shape[axis] - length, what)
            position = position.plus(first.times(prod(shape[axis + 1 :]) * self.dtype.itemsize))
            kept += [length] if isinstance(each, slice) else []
        start = position if position.terms else position.constant
        return View(self.buffer, self.dtype, (*kept, *shape[len(keys) :]), start, requirements)

    def reshape(self, *shape: Any) -> View:
        """The same elements in another shape. One dimension may be -1."""
        lengths = list(shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape)
        lengths = [checked_integer(length, f"a new dimension of {self!r}", -1) for length in lengths]
        if lengths.count(-1) == 1 and prod(lengths):
            lengths[lengths.index(-1)] = self.size // -prod(lengths)
        if prod(lengths) != self.size or -1 in lengths:
            raise PlanError(f"{self!r} has {self.size} elements, and cannot take the shape {shape}")
        return View(
            self.buffer, self.dtype, checked_shape(lengths, repr(self)), self.start, self.requirements
        )

    def view(self, dtype: Any) -> View:
        """The same bytes as another dtype. The last dimension changes to suit."""
        dtype = checked_dtype(dtype, repr(self))
        shape = self.shape
        if dtype.itemsize != self.dtype.itemsize:
            last, leftover = divmod((shape or (1,))[-1] * self.dtype.itemsize, dtype.itemsize)
            if leftover or self.alignment % dtype.alignment:
                raise PlanError(f"{self!r} is not a whole number of aligned {dtype} elements in each row")
            shape = (*shape[:-1], last)
        return View(self.buffer, dtype, shape, self.start, self.requirements)

    def same_as(self, other: View) -> bool:
        """Whether the two are exactly the same bytes on every pass."""
        return self.buffer.is_same(other.buffer) and (self.start, self.nbytes) == (other.start, other.nbytes)

    def may_overlap(self, other: View) -> bool:
        """False only if the two share no byte on any pass, whatever the scalars are."""
        if not (self.buffer.is_same(other.buffer) and self.nbytes and other.nbytes):
            return False
        distance = other._start_sum.minus(self._start_sum)
        if distance.scalars or distance.never_runs:
            return not distance.never_runs
        low, high = distance.loose_bounds
        if low >= self.nbytes or high <= -other.nbytes:
            return False
        distances = distance.on_every_pass(distance.indices)
        return bool(((distances < self.nbytes) & (distances > -other.nbytes)).any())


def _selection(key: Any, length: int, what: str) -> tuple[Sum, int]:
    """The first position and the number of positions. Constants below zero count from the end."""

    def position(value: Any) -> Sum:
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise PlanError(f"{what} is {value!r}; it must be an integer, an index expression or a slice")
        found = as_sum(value)
        return Sum(found.constant + length) if not found.terms and -length <= found.constant < 0 else found

    if not isinstance(key, slice):
        return position(key), 1
    if key.step is not None and checked_integer(key.step, f"the step of {what}") != 1:
        raise PlanError(f"{what} has a step of {key.step}, so the view is not contiguous")
    first = position(0 if key.start is None else key.start)
    stop = position(length if key.stop is None else key.stop)
    count = stop.minus(first)
    if count.terms:
        raise PlanError(f"{what} is a slice of {count} elements; a view's shape must be constant")
    if count.constant < 0 or (not stop.terms and stop.constant > length):
        raise PlanError(f"{what} is the slice {first}:{stop}, and the dimension has {length} elements")
    if count.constant > length:
        raise PlanError(f"{what} is a slice of {count} elements, and the dimension has {length}")
    return first, count.constant


class Buffer(View):
    """Device memory with a name. Its contents last between runs.

    `init` is 0 for zeros, an array to store in the image, another number to fill it with, or None if it must
    be supplied before a run.
    """

    __slots__ = ("declaration",)

    def __init__(self, name: str, dtype: Any, shape: Any, init: Any = 0) -> None:
        self._declare(BufferDeclaration(name, dtype, shape, init))

    def _declare(self, declaration: BufferDeclaration) -> None:
        self.declaration = declaration
        super().__init__(self, declaration.dtype, declaration.shape, 0, ())

    @property
    def name(self) -> str:
        return self.declaration.name

    def is_same(self, other: Buffer) -> bool:
        """Whether the two mean the same memory in a plan."""
        return self is other or (
            self.name == other.name and not (self.declaration.scratch or other.declaration.scratch)
        )

    def __repr__(self) -> str:
        return f"<buffer {self.name!r}: {self.dtype}{list(self.shape)}>"


def scratch(dtype: Any, shape: Any, hint: str = "scratch", init: Any = 0) -> Buffer:
    """A buffer of its own for intermediate results. A plan names it `hint#n`; `run` does not read it back."""
    buffer = Buffer.__new__(Buffer)
    buffer._declare(BufferDeclaration(hint, dtype, shape, 0 if init is None else init, scratch=True))
    return buffer


def temporary(dtype: Any, shape: Any, hint: str = "temporary") -> Buffer:
    """A buffer that holds a value only from its first use to its last, and then gives way to others.

    It starts with no value: write it before you read it. If one repeat holds all its uses, each pass starts
    it afresh. The host cannot read or write it.
    """
    buffer = Buffer.__new__(Buffer)
    buffer._declare(BufferDeclaration(hint, dtype, shape, temporary=True))
    return buffer


@dataclass(frozen=True)
class Promise:
    """A view as an argument, with how the launch touches it. `reads`, `writes` and `updates` make one."""

    view: View
    use: Use

    def __post_init__(self) -> None:
        checked_parts([self.view], View, f"wp.{str(self.use.name).lower()}")


def reads(view: View) -> Promise:
    """The view as an argument, with the promise that the launch only reads through it, and only inside."""
    return Promise(view, Use.READS)


def writes(view: View) -> Promise:
    """The view as an argument, with the promise that the launch only writes through it, and only inside."""
    return Promise(view, Use.WRITES)


def updates(view: View) -> Promise:
    """The view as an argument, with the promise that the launch reads and writes only within it."""
    return Promise(view, Use.UPDATES)
