"""The buffers and run-time scalars that a plan's parameter blocks refer to by name."""

from __future__ import annotations

from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wholeprog.dtypes import DType, checked_dtype, integer_range, is_float, is_integer
from wholeprog.errors import PlanError
from wholeprog.plan.values import byte_view, converted
from wholeprog.validation import checked_identity, checked_integer

MAX_DIMENSIONS = 32
TEMPORARIES = "<temporaries>"  # the buffer that all of a plan's temporaries share

# Scalars' names, each with the integer that it is multiplied by.
Terms = tuple[tuple[str, int], ...]


def checked_shape(shape: Any, what: str) -> tuple[int, ...]:
    lengths = shape if isinstance(shape, tuple | list) else (shape,)
    checked_integer(len(lengths), f"the number of dimensions of {what}", most=MAX_DIMENSIONS)
    return tuple(checked_integer(length, f"a dimension of {what}", 0) for length in lengths)


@dataclass(frozen=True, eq=False, init=False)
class BufferDeclaration:
    """Device memory with a name. `init` is 0 for zeros, an array to store in the image, another number to
    fill it with, or None if it must be supplied before a run.

    Attributes:
        contents: a private read-only copy of `init`, or None if it starts as zeros or must be supplied.
        fill: one element's bytes, where `init` is a number. `contents` then repeats it, and takes no room.
        scratch: it holds only intermediate results, so `run` does not read it back.
        temporary: it holds a value only from its first use to its last, and shares memory with others.
    """

    name: str
    dtype: DType
    shape: tuple[int, ...]
    contents: NDArray[Any] | None = field(repr=False)
    fill: bytes
    required: bool
    scratch: bool
    temporary: bool

    def __init__(
        self,
        name: str,
        dtype: Any,
        shape: Any,
        init: Any = 0,
        *,
        scratch: bool = False,
        temporary: bool = False,
    ) -> None:
        what = f"buffer {checked_identity(name, 'a buffer')!r}"
        dtype, shape = checked_dtype(dtype, what), checked_shape(shape, what)
        contents, fill = None, b""
        if init is not None and not (isinstance(init, int) and init == 0):
            array = converted(init, dtype, what)
            if array.ndim and array.shape != shape:
                raise PlanError(f"{what} has the shape {shape}, and its init has the shape {array.shape}")
            if array.ndim or any(array.tobytes()):
                try:
                    contents = np.broadcast_to(array.copy(), shape)
                except (MemoryError, ValueError) as error:
                    size = prod(shape) * dtype.itemsize
                    raise PlanError(
                        f"the host has no room for the {size:,} bytes of the init of {what}"
                    ) from error
                fill = b"" if array.ndim else array.tobytes()
        if temporary and (init is None or contents is not None):
            raise PlanError(f"{what} is a temporary, which starts with no value, so it takes no init")
        vars(self).update(
            name=name,
            dtype=dtype,
            shape=shape,
            contents=contents,
            fill=fill,
            required=init is None,
            scratch=scratch or temporary,
            temporary=temporary,
        )

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def starts_as(self, other: BufferDeclaration) -> bool:
        """Whether the two start with the same bits, or must both be supplied."""
        if self.contents is None or other.contents is None:
            return self.contents is other.contents and self.required == other.required
        if self.fill and other.fill:
            return self.fill == other.fill
        ours, theirs = (byte_view(np.ascontiguousarray(each)) for each in (self.contents, other.contents))
        return np.array_equal(ours, theirs)


@dataclass(frozen=True, init=False)
class ScalarDeclaration:
    """A number that is supplied at run time.

    Attributes:
        least: an integer's least value, and `most` its greatest. For a float they bound its bits.
    """

    name: str
    dtype: DType
    least: int
    most: int

    def __init__(self, name: str, dtype: Any, *, least: int | None = None, most: int | None = None) -> None:
        what = f"scalar {checked_identity(name, 'a scalar')!r}"
        dtype = checked_dtype(dtype, what)
        if not (is_integer(dtype) or is_float(dtype)) or dtype.itemsize > 8:
            raise PlanError(f"{what} is {dtype}; a scalar is an integer or a float of at most 8 bytes")
        if is_float(dtype) and (least, most) != (None, None):
            raise PlanError(f"{what} is {dtype}, and only an integer takes least= and most=")
        low, high = integer_range(dtype) if is_integer(dtype) else (0, (1 << 8 * dtype.itemsize) - 1)
        low = low if least is None else checked_integer(least, f"least= of {what}", low, high)
        high = high if most is None else checked_integer(most, f"most= of {what}", low, high)
        vars(self).update(name=name, dtype=dtype, least=low, most=high)

    @property
    def narrowed(self) -> bool:
        """Whether it may take only some of its dtype's values."""
        return is_integer(self.dtype) and (self.least, self.most) != integer_range(self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype} from {self.least} to {self.most}" if self.narrowed else str(self.dtype)


@dataclass(frozen=True)
class ScalarBound:
    """The sum of integer scalars, each times its factor, must lie in `least` to `most`.

    Attributes:
        reason: what would leave its range otherwise, such as "index 0 of buffer 'cache'".
    """

    terms: Terms
    least: int
    most: int
    reason: str
