"""The one table of number types: what numpy, C++, safetensors and Triton call each."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from wholeprog.errors import PlanError

__all__: list[str] = []

DType = np.dtype[Any]


@dataclass(frozen=True)
class NumberType:
    """A row of the table. An empty column means that its language has no such type.

    Attributes:
        name: numpy's and PyTorch's. The ml_dtypes package supplies those that numpy lacks.
        short: as listings print it and command lines take it.
        cxx: the C++ spelling that generated source uses, followed by the others that a demangler prints.
        header: declares the C++ type.
        vector: the name of CUDA's vectors of this type, with {} for the number of lanes.
    """

    name: str
    short: str
    safetensors: str
    triton: str
    cxx: tuple[str, ...] = ()
    header: str = ""
    vector: str = ""

    @property
    def dtype(self) -> DType:
        return _numpy_dtype(self.name)


# fmt: off
NUMBER_TYPES = (
    NumberType("bool",    "bool", "BOOL", "u1",   ("bool",)),
    NumberType("int8",    "i8",   "I8",   "i8",   ("signed char", "char"), vector="char{}"),
    NumberType("uint8",   "u8",   "U8",   "u8",   ("unsigned char", "char8_t"), vector="uchar{}"),
    NumberType("int16",   "i16",  "I16",  "i16",  ("short",), vector="short{}"),
    NumberType("uint16",  "u16",  "U16",  "u16",  ("unsigned short", "char16_t"), vector="ushort{}"),
    NumberType("int32",   "i32",  "I32",  "i32",  ("int",), vector="int{}"),
    NumberType("uint32",  "u32",  "U32",  "u32",  ("unsigned", "unsigned int", "char32_t"), vector="uint{}"),
    NumberType("int64",   "i64",  "I64",  "i64",  ("long long", "long"), vector="longlong{}"),
    NumberType("uint64",  "u64",  "U64",  "u64",  ("unsigned long long", "unsigned long"), "", "ulonglong{}"),
    NumberType("float16", "f16",  "F16",  "fp16", ("__half", "_Float16"), "cuda_fp16.h", "__half{}"),
    NumberType("float32", "f32",  "F32",  "fp32", ("float",), vector="float{}"),
    NumberType("float64", "f64",  "F64",  "fp64", ("double",), vector="double{}"),
    NumberType("complex64",  "c64",  "C64", ""),
    NumberType("complex128", "c128", "",    ""),
    NumberType("bfloat16",        "bf16",     "BF16",        "bf16",
               ("__nv_bfloat16",), "cuda_bf16.h", "__nv_bfloat16{}"),
    NumberType("float8_e4m3fn",   "e4m3",     "F8_E4M3",     "fp8e4nv",
               ("__nv_fp8_e4m3",), "cuda_fp8.h", "__nv_fp8x{}_e4m3"),
    NumberType("float8_e5m2",     "e5m2",     "F8_E5M2",     "fp8e5",
               ("__nv_fp8_e5m2",), "cuda_fp8.h", "__nv_fp8x{}_e5m2"),
    NumberType("float8_e8m0fnu",  "e8m0",     "F8_E8M0",     "",
               ("__nv_fp8_e8m0",), "cuda_fp8.h", "__nv_fp8x{}_e8m0"),
    NumberType("float8_e4m3fnuz", "e4m3fnuz", "F8_E4M3FNUZ", "fp8e4b8"),
    NumberType("float8_e5m2fnuz", "e5m2fnuz", "F8_E5M2FNUZ", "fp8e5b16"),
)
# fmt: on

BY_NAME = {row.name: row for row in NUMBER_TYPES}
BY_SHORT_NAME = {row.short: row for row in NUMBER_TYPES}
BY_SAFETENSORS_NAME = {row.safetensors: row for row in NUMBER_TYPES if row.safetensors}
BY_CXX_NAME = {spelling: row for row in NUMBER_TYPES for spelling in row.cxx}


@cache
def number_type(dtype: DType) -> NumberType | None:
    """A dtype's row. Structs have none, nor have the narrow floats that only ml_dtypes knows."""
    return BY_NAME.get(dtype.name)


def cxx_name(dtype: DType) -> str:
    row = number_type(dtype)
    if row is None or not row.cxx:
        raise PlanError(f"CUDA C++ has no number type for {dtype}")
    return row.cxx[0]


def _numpy_dtype(dtype: Any) -> DType:
    if isinstance(dtype, str) and dtype.startswith(("bfloat", "float8", "float6", "float4")):
        import_module("ml_dtypes")  # It teaches numpy those names, and is too slow to import for every plan.
    found: DType = np.dtype(dtype)
    return found


def checked_dtype(dtype: Any, what: str) -> DType:
    """A little-endian dtype of plain bytes: numbers, or a struct of them."""
    try:
        if dtype is None:
            raise TypeError
        found = _numpy_dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        raise PlanError(f"the dtype of {what} is {dtype!r}, which numpy does not know") from None
    if found.names is not None and found.itemsize:
        for name in found.names:
            checked_dtype(found[name].base, f"field {name!r} of {what}")
        return found.newbyteorder("<")
    if found.kind not in "biuc" and not is_float(found):
        raise PlanError(f"the dtype of {what} is {found}, which a device cannot hold")
    return found.newbyteorder("=") if found.byteorder == ">" else found


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "biu"


def is_float(dtype: DType) -> bool:
    """Unlike `dtype.kind == "f"`, this holds for bfloat16 and the 8-bit floats too."""
    return dtype.kind == "f" or (dtype.type.__module__ == "ml_dtypes" and "float" in dtype.name)


def integer_range(dtype: DType) -> tuple[int, int]:
    if dtype.kind == "b":
        return 0, 1
    bits = 8 * dtype.itemsize
    return (-(1 << (bits - 1)), (1 << (bits - 1)) - 1) if dtype.kind == "i" else (0, (1 << bits) - 1)
