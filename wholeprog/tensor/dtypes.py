"""The dtypes that tensors have, and the dtype in which two of them meet."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from typing import Any

import numpy as np

from wholeprog.errors import PlanError
from wholeprog.kernels.dtypes import C_TYPES as CATALOG_C_TYPES
from wholeprog.kernels.dtypes import F32, I32, DType, listing
from wholeprog.plan.values import checked_dtype

BOOL = np.dtype(bool)
C_TYPES: dict[DType, str] = {
    **CATALOG_C_TYPES,
    np.dtype(np.int16): "short",
    np.dtype(np.uint16): "unsigned short",
    np.dtype(np.int8): "signed char",
    BOOL: "bool",
}

# What a value with no dtype of its own gets, by numpy's letter for its kind. GPUs are slow at 64 bits.
DEFAULTS: dict[str, DType] = {"b": BOOL, "i": I32, "u": I32, "f": F32}
_RANKS = {"b": 0, "i": 1, "u": 1, "f": 2}


def tensor_dtype(operation: str, dtype: Any) -> DType:
    found = checked_dtype(dtype, operation)
    if found not in C_TYPES:
        raise PlanError(f"{operation}: a tensor cannot be {found}; it is one of {listing(tuple(C_TYPES))}")
    return found


def promoted(operation: str, dtypes: Iterable[DType], weak_kinds: Iterable[str] = ()) -> DType:
    """As numpy promotes, except that an integer never widens a float.

    A Python number has only a kind, which counts if it is above every dtype's.
    """

    def meet(one: DType, other: DType) -> DType:
        if _RANKS[one.kind] != _RANKS[other.kind]:
            return max(one, other, key=lambda dtype: _RANKS[dtype.kind])
        both = np.promote_types(one, other)
        if _RANKS[both.kind] != _RANKS[one.kind]:
            raise PlanError(f"{operation}: no integer holds both {one} and {other}; convert one with astype")
        return both

    result = reduce(meet, dtypes, BOOL)
    highest = max([result.kind, *weak_kinds], key=_RANKS.__getitem__)
    return result if highest == result.kind else DEFAULTS[highest]
