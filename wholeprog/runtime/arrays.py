"""A buffer on a device, as the host sees it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wholeprog.dlpack import CPU_DEVICE, capsule_of
from wholeprog.dtypes import DType, checked_dtype
from wholeprog.errors import PlanError, PlanWarning
from wholeprog.plan.values import as_array, byte_view, converted
from wholeprog.runtime.channel import Channel
from wholeprog.runtime.memory import Allocation


@dataclass(frozen=True, eq=False, repr=False)
class DeviceArray:
    """A buffer on a device, or a contiguous part of one. `program[name]` gives one.

    Reading and writing wait for the submissions that may use the buffer, and for no others. Comparisons
    read the array, and give what numpy's would.

    Attributes:
        offset: where it starts in its allocation, in bytes.
        typed: False for a module's variable whose type nothing tells. It takes any array of its size.
    """

    name: str
    dtype: DType
    shape: tuple[int, ...]
    allocation: Allocation
    offset: int
    channel: Channel
    typed: bool = True

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def address(self) -> int:
        """Where it is on the device. Any launch may be given this, so later accesses wait for all of them."""
        self.allocation.exposed = True
        return self.allocation.address + self.offset

    def __repr__(self) -> str:
        address = self.allocation.address + self.offset
        return f"<device array {self.name!r}: {self.dtype}{list(self.shape)} at {address:#x}>"

    def __len__(self) -> int:
        return len(self._stand_in())

    def __iter__(self) -> Iterator[DeviceArray]:
        return (self[index] for index in range(len(self)))

    def get(self, *, wait: bool = True) -> NDArray[Any]:
        """A copy on the host. With `wait=False` it is of whatever the running work has written so far."""
        if wait:
            self.channel.settle(self.allocation)
        self.channel.check_open()
        array = np.empty(self.shape, self.dtype)
        if self.allocation.memory and array.size:
            self.allocation.memory.read(self.offset, byte_view(array))
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            return np.asarray(self._in_place(ValueError), dtype, copy=False)
        return np.asarray(self.get(), dtype)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        """The array itself where the host can reach it. Anywhere else, ask for a copy with `copy=True`."""
        given = {name: value for name, value in options.items() if value is not None}
        return capsule_of(self.get() if copy else self._in_place(BufferError), **given)

    def __dlpack_device__(self) -> tuple[int, int]:
        return CPU_DEVICE

    def _in_place(self, refusal: type[Exception]) -> NDArray[Any]:
        """A numpy array over the device's own bytes, which keeps them mapped."""
        self.channel.settle(self.allocation)
        view = self.allocation.view()
        if view is None:
            raise refusal(f"the host cannot reach {self!r} without a copy; use .get()")
        self.allocation.unset = False  # the caller may fill it through the array
        memory = np.frombuffer(view, np.uint8)[self.offset : self.offset + self.nbytes]
        return np.asarray(_MappedBytes(memory, self.allocation)).view(self.dtype).reshape(self.shape)

    def __eq__(self, other: object) -> Any:
        return self.get() == other

    def __ne__(self, other: object) -> Any:
        return self.get() != other

    def __lt__(self, other: Any) -> Any:
        return self.get() < other

    def __le__(self, other: Any) -> Any:
        return self.get() <= other

    def __gt__(self, other: Any) -> Any:
        return self.get() > other

    def __ge__(self, other: Any) -> Any:
        return self.get() >= other

    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        if self.size == 1:
            return bool(self.get())
        advice = "use .get().any(), .get().all(), .size or `is not None`"
        warnings.warn(
            f"the truth of {self!r} says nothing of its values; {advice}", PlanWarning, stacklevel=2
        )
        return self.size > 0

    def __int__(self) -> int:
        return int(self.get().item())

    def __float__(self) -> float:
        return float(self.get().item())

    def set(self, value: Any) -> None:
        """Copy in an array of exactly this shape."""
        self.prepare(value)()

    def prepare(self, value: Any) -> Callable[[], None]:
        """Check a value now, and return what writes it."""
        what = f"buffer {self.name!r}"
        array = as_array(value, what)
        if not self.typed and hasattr(value, "dtype") and array.nbytes == self.nbytes:
            array = np.asarray(array, checked_dtype(array.dtype, what), order="C")
        elif array.shape == self.shape or (array.ndim == 0 and self.size == 1):
            array = converted(array, self.dtype, what) if array.size else array
        else:
            advice = (
                "" if self.typed else f"; its type is not known, so give a numpy array of {self.nbytes} bytes"
            )
            raise PlanError(
                f"{what} has the shape {self.shape}, and was given the shape {array.shape}{advice}"
            )

        def write() -> None:
            self.channel.settle(self.allocation)
            if self.allocation.memory and array.size:
                self.allocation.memory.write(self.offset, byte_view(array))
            self.allocation.unset = False

        return write

    def view(self, dtype: Any, shape: Any = -1) -> DeviceArray:
        """The same bytes as another dtype, flat unless a shape is given."""
        dtype = checked_dtype(dtype, repr(self))
        try:
            if self.nbytes % dtype.itemsize:
                raise ValueError
            shape = np.broadcast_to(False, self.nbytes // dtype.itemsize).reshape(shape).shape
        except (TypeError, ValueError):
            raise PlanError(
                f"the {self.nbytes} bytes of {self!r} are no {dtype} array of shape {shape}"
            ) from None
        return self._part(dtype, shape, 0)

    def __getitem__(self, key: Any) -> DeviceArray:
        part = self._contiguous(key)
        if part is None:
            raise PlanError(f"{self!r}[{key}] is not contiguous; index what .get() returns")
        return part

    def __setitem__(self, key: Any, value: Any) -> None:
        """As numpy assigns: any index, with broadcasting."""
        what = f"buffer {self.name!r}"
        array, part = converted(value, self.dtype, what), self._contiguous(key)
        whole = self.get() if part is None else np.empty(part.shape, self.dtype)
        try:
            whole[key if part is None else ...] = array
        except (IndexError, ValueError) as error:
            raise PlanError(f"{what} of shape {self.shape}: {error}") from None
        (self if part is None else part).set(whole)

    def _contiguous(self, key: Any) -> DeviceArray | None:
        keys = key if isinstance(key, tuple) else (key,)
        basic = (isinstance(each, int | np.integer | slice) or each is Ellipsis for each in keys)
        if not all(basic) or any(isinstance(each, bool) for each in keys):
            return None
        whole = self._stand_in()
        try:
            part = whole[keys if any(each is Ellipsis for each in keys) else (*keys, Ellipsis)]
        except (IndexError, TypeError, ValueError) as error:
            raise PlanError(f"buffer {self.name!r} of shape {self.shape}: {error}") from None
        if not part.flags.c_contiguous:
            return None
        return self._part(
            self.dtype, part.shape, (part.ctypes.data - whole.ctypes.data) * self.dtype.itemsize
        )

    def _stand_in(self) -> NDArray[Any]:
        """An array of this shape with no memory behind it, for numpy to work out what an index selects."""
        strides = [prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        return np.lib.stride_tricks.as_strided(np.zeros(1, np.uint8), self.shape, strides, writeable=False)

    def _part(self, dtype: DType, shape: tuple[int, ...], offset: int) -> DeviceArray:
        return replace(self, dtype=dtype, shape=shape, offset=self.offset + offset, typed=True)


class _MappedBytes:
    """The base of a numpy array over device memory. While it lives, the memory is not given back."""

    def __init__(self, memory: NDArray[np.uint8], allocation: Allocation) -> None:
        self.__array_interface__ = memory.__array_interface__
        self._held = (memory, allocation)
