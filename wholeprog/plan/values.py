"""The one rule by which users' numbers and arrays become device bytes.

Integers are checked by value, floats are rounded, and a float for an integer is refused.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from wholeprog.dlpack import host_array
from wholeprog.dtypes import DType, integer_range, is_float, is_integer
from wholeprog.errors import PlanError


def as_array(value: Any, what: str) -> NDArray[Any]:
    try:
        array = host_array(value)
    except (TypeError, ValueError) as error:
        raise PlanError(f"{what} is not an array: {error}") from None
    if array.dtype.kind == "f" and isinstance(value, list | tuple):
        # numpy makes floats of Python integers that no one integer type holds, such as [1, 2**63].
        exact = np.array(value, dtype=object)
        if all(isinstance(item, int) for item in exact.flat):
            return exact
    return array


def converted(value: Any, dtype: DType, what: str) -> NDArray[Any]:
    """`value` as a C-ordered array of `dtype`, which may share its memory."""
    array = as_array(value, what)
    given = array.dtype
    if given == dtype:
        return np.asarray(array, order="C")
    if dtype.names is not None:
        return _converted_struct(array, dtype, what)
    integers = is_integer(given) or (given.kind == "O" and all(isinstance(item, int) for item in array.flat))
    if is_integer(dtype) and integers:
        least, most = integer_range(dtype)
        for extreme in (int(array.min()), int(array.max())) if array.size else ():
            if not least <= extreme <= most:
                raise PlanError(f"{what} is {dtype}, which holds {least} to {most}, and was given {extreme}")
        return array.astype(dtype, order="C")
    if not is_integer(dtype) and (integers or is_float(given) or given.kind == dtype.kind == "c"):
        return _rounded(array, dtype, what)
    raise PlanError(f"{what} is {dtype}, and was given {_describe(array)}")


def _rounded(array: NDArray[Any], dtype: DType, what: str) -> NDArray[Any]:
    try:
        source = array.astype(np.float64) if array.dtype.kind == "O" else array
    except OverflowError:
        raise PlanError(f"{what} is {dtype}, and was given an integer too large for it") from None
    with np.errstate(all="ignore"):
        result = source.astype(dtype, order="C")
        overflowed = ~np.isfinite(result) & np.isfinite(source)
    if overflowed.any():
        raise PlanError(f"{what} is {dtype}, which cannot hold {source[overflowed].flat[0]}")
    return result


def _converted_struct(array: NDArray[Any], dtype: DType, what: str) -> NDArray[Any]:
    if array.dtype.names != dtype.names:
        raise PlanError(f"{what} has the fields {dtype.names}, and was given {_describe(array)}")
    result = np.zeros(array.shape, dtype)
    for name in dtype.names or ():
        if array[name].shape != result[name].shape:
            raise PlanError(f"field {name!r} of {what} has the shape {dtype[name].shape}")
        result[name] = converted(array[name], dtype[name].base, f"field {name!r} of {what}")
    return result


def _describe(array: NDArray[Any]) -> str:
    return repr(array.item()) if array.ndim == 0 else f"an array of {array.dtype}"


def byte_view(array: NDArray[Any]) -> memoryview:
    """The bytes of a C-ordered array. Unlike `memoryview.cast`, this takes every dtype and empty arrays."""
    return array.reshape(-1).view(np.uint8).data
