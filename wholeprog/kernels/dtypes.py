"""The sets of dtypes that entries take, and their names in C++."""

from __future__ import annotations

import numpy as np

from wholeprog.dtypes import BY_NAME
from wholeprog.dtypes import DType as DType

F16, F32, F64, BF16 = FLOATS = tuple(
    BY_NAME[name].dtype for name in ("float16", "float32", "float64", "bfloat16")
)
HALVES = (F16, BF16)  # Tensor cores multiply these, and everything else computes them as float32.
I32, U32 = INTEGERS = tuple(map(np.dtype, ("int32", "uint32")))
I64, U64 = LONG_INTEGERS = tuple(map(np.dtype, ("int64", "uint64")))
U8, BOOL = np.dtype("uint8"), np.dtype("bool")
INDICES = (*INTEGERS, *LONG_INTEGERS)
NUMBERS = (*FLOATS, *INDICES)
# What kernels that only move bits take.
ANYTHING = (*NUMBERS, *map(np.dtype, ("int16", "uint16", "int8", "uint8", "bool")))

PACK_BYTES = 16  # the most that one instruction moves

WORDS = {1: "unsigned char", 2: "unsigned short", 4: "unsigned", 8: "u64", 16: "uint4"}


def wide(dtype: DType) -> DType:
    """The dtype in which `dtype` is computed and accumulated."""
    return F32 if dtype in HALVES else dtype


def with_wide(dtype: DType) -> tuple[DType, ...]:
    """What an operand may hold where a kernel takes it either as `dtype` or widened."""
    return (dtype, F32) if dtype in HALVES else (dtype,)


def wrapping(dtype: DType) -> DType:
    """The dtype that adds and multiplies to the same bits. C++ defines overflow only for unsigned types."""
    return {I32: U32, I64: U64}.get(dtype, dtype)


def widths(dtype: DType) -> tuple[int, int]:
    """The elements that a thread moves at once: from any address, and from aligned ones."""
    return 1, PACK_BYTES // dtype.itemsize


def words(dtype: DType) -> list[str]:
    """The C++ types in which rows of `dtype` may be moved."""
    return [word for size, word in WORDS.items() if size >= dtype.itemsize]


def listing(dtypes: tuple[DType, ...]) -> str:
    return ", ".join(dtype.name for dtype in dtypes)
