"""The dtypes that tensors have, and the dtype in which two of them meet."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from typing import Any

import numpy as np

from wholeprog.dtypes import DType, checked_dtype, is_float
from wholeprog.errors import PlanError
from wholeprog.kernels.dtypes import ANYTHING, BOOL, F32, I32, listing

TENSOR_DTYPES = ANYTHING

# What a value with no dtype of its own gets, by numpy's letter for its kind. GPUs are slow at 64 bits.
DEFAULTS: dict[str, DType] = {"b": BOOL, "i": I32, "u": I32, "f": F32}
_RANKS = {"b": 0, "i": 1, "u": 1, "f": 2}


def kind_of(dtype: DType) -> str:
    """numpy's letter for a dtype's kind, except that bfloat16 is a float too."""
    return "f" if is_float(dtype) else dtype.kind


def tensor_dtype(operation: str, dtype: Any) -> DType:
    found = checked_dtype(dtype, operation)
    if found not in TENSOR_DTYPES:
        raise PlanError(f"{operation}: a tensor cannot be {found}; it is one of {listing(TENSOR_DTYPES)}")
    return found


def promoted(operation: str, dtypes: Iterable[DType], weak_kinds: Iterable[str] = ()) -> DType:
    """As numpy promotes, except that an integer never widens a float. The two 16-bit floats meet in float32.

    A Python number has only a kind, which counts if it is above every dtype's.
    """

    def meet(one: DType, other: DType) -> DType:
        if one == other or _rank(one) != _rank(other):
            return max(one, other, key=_rank)
        if is_float(one):
            return max(F32, one, other, key=lambda dtype: dtype.itemsize)
        both = np.promote_types(one, other)
        if is_float(both):
            raise PlanError(f"{operation}: no integer holds both {one} and {other}; convert one with astype")
        return both

    result = reduce(meet, dtypes, BOOL)
    highest = max([kind_of(result), *weak_kinds], key=_RANKS.__getitem__)
    return result if highest == kind_of(result) else DEFAULTS[highest]


def _rank(dtype: DType) -> int:
    return _RANKS[kind_of(dtype)]
