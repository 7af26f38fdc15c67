"""A buffer on a device, as the host sees it."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wholeprog.errors import PlanError
from wholeprog.plan.values import DType, as_array, byte_view, checked_dtype, converted
from wholeprog.runtime.memory import Allocation


class DeviceArray:
    """Reading and writing wait for whatever is in flight, so they never disturb it.

    Attributes:
        typed: False for a module's variable whose type nothing tells. It takes any array of its size.
    """

    def __init__(
        self,
        name: str,
        dtype: DType,
        shape: tuple[int, ...],
        allocation: Allocation,
        offset: int,
        settle: Callable[[], None],
        written: Callable[[], None],
        typed: bool = True,
    ) -> None:
        self.name, self.dtype, self.shape, self.typed = name, dtype, shape, typed
        self.allocation, self._offset = allocation, offset
        self._settle, self._written = settle, written

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def address(self) -> int:
        return self.allocation.address + self._offset

    def __repr__(self) -> str:
        return f"<device array {self.name!r}: {self.dtype}{list(self.shape)} at {self.address:#x}>"

    def __len__(self) -> int:
        return len(self._stand_in())

    def get(self) -> NDArray[Any]:
        """A copy on the host."""
        self._settle()
        array = np.empty(self.shape, self.dtype)
        if self.allocation.memory and array.size:
            self.allocation.memory.read(self._offset, byte_view(array))
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return self.get() if dtype is None else self.get().astype(dtype)

    def set(self, value: Any) -> None:
        """Copy in an array of exactly this shape."""
        self.prepare(value)()

    def prepare(self, value: Any) -> Callable[[], None]:
        """Check a value now, and return what writes it."""
        what = f"buffer {self.name!r}"
        array = as_array(value, what)
        if not self.typed and isinstance(value, np.ndarray | np.generic) and array.nbytes == self.nbytes:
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
            self._settle()
            if self.allocation.memory and array.size:
                self.allocation.memory.write(self._offset, byte_view(array))
            self._written()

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
        return DeviceArray(
            self.name, dtype, shape, self.allocation, self._offset + offset, self._settle, self._written
        )
