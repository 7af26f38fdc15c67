"""The little of the driver API that programs of the runtime API need.

The codes of CUresult that these return equal those of cudaError_t.
"""

from __future__ import annotations

from dataclasses import replace

from wholeprog.cuda.abi import CudaError, Signed, Status, require
from wholeprog.cuda.api.calls import call_without_device
from wholeprog.cuda.api.registration import error_text
from wholeprog.cuda.context import Caller
from wholeprog.cuda.host import run_on
from wholeprog.encoding.tensor_map import (
    INTERLEAVE_BYTES,
    MAX_RANK,
    TENSOR_MAP_ALIGNMENT,
    TENSOR_MAP_BYTES,
    ElementType,
    TensorMap,
)
from wholeprog.errors import PlanError

_FOUND, _NOT_FOUND = 0, 1  # cudaDriverEntryPointQueryResult

# By CUtensorMapDataType, with whether the elements are rounded to tf32.
_ELEMENTS = [
    *(
        (ElementType[name], False)
        for name in ("U8", "U16", "U32", "S32", "U64", "S64", "F16", "F32", "F64", "BF16", "F32_FTZ")
    ),
    (ElementType.F32, True),
    (ElementType.F32_FTZ, True),
    *((ElementType[name], False) for name in ("B4X16", "B4X16_P64", "B6X16_P32")),
]
# By CUtensorMapSwizzle: its bytes, and the code of its atom.
_SWIZZLES = ((0, 0), (32, 0), (64, 0), (128, 0), (128, 1), (128, 2), (128, 3))


@call_without_device
def cudaGetDriverEntryPoint(caller: Caller, name: int, out: int, flags: int, result: int) -> None:
    """Every function of cuda.h is found. One that is not implemented says so when it is called."""
    is_drivers = caller.host.text(name).startswith("cu") and not caller.host.text(name).startswith("cuda")
    address = run_on(caller.thread, caller.host.greeting.lookup, name) if is_drivers else 0
    caller.host.put(out, address)
    if result:
        caller.host.put(result, _FOUND if address else _NOT_FOUND, code="i")


@call_without_device
def cudaGetDriverEntryPointByVersion(
    caller: Caller, name: int, out: int, version: int, flags: int, result: int
) -> None:
    cudaGetDriverEntryPoint(caller, name, out, flags, result)


@call_without_device
def cuGetProcAddress_v2(caller: Caller, name: int, out: int, version: int, flags: int, result: int) -> None:
    cudaGetDriverEntryPoint(caller, name, out, flags, result)


@call_without_device
def cuInit(caller: Caller, flags: int) -> int:
    return Status.InvalidValue if flags else Status.Success


@call_without_device
def cuGetErrorName(caller: Caller, code: Signed, out: int) -> None:
    """In the runtime's spelling: the driver's own needs the driver."""
    caller.host.put(out, error_text(caller, code, name=True))


@call_without_device
def cuGetErrorString(caller: Caller, code: Signed, out: int) -> None:
    caller.host.put(out, error_text(caller, code, name=False))


@call_without_device
def cuTensorMapEncodeTiled(
    caller: Caller, out: int, data_type: int, rank: int, address: int, sizes: int, strides: int, box: int,
    element_strides: int, interleave: int, swizzle: int, promotion: int, nan_fill: int,
) -> None:  # fmt: skip
    require(out % TENSOR_MAP_ALIGNMENT == 0 and 0 < rank <= MAX_RANK and data_type < len(_ELEMENTS))
    require(interleave < len(INTERLEAVE_BYTES) and swizzle < len(_SWIZZLES))
    numbers = caller.host.numbers
    try:
        tensor_map = TensorMap(
            address,
            _ELEMENTS[data_type][0],
            numbers(sizes, rank),
            numbers(strides, rank - 1),
            numbers(box, rank, "I"),
            numbers(element_strides, rank, "I"),
            swizzle=_SWIZZLES[swizzle][0],
            swizzle_atom=_SWIZZLES[swizzle][1],
            interleave=INTERLEAVE_BYTES[interleave],
            nan_fill=bool(nan_fill),
            tf32=_ELEMENTS[data_type][1],
        )
    except PlanError as error:
        raise CudaError(Status.InvalidValue, str(error)) from None
    caller.host.write(out, tensor_map.encode())


@call_without_device
def cuTensorMapReplaceAddress(caller: Caller, out: int, address: int) -> None:
    try:
        moved = replace(TensorMap.decode(caller.host.read(out, TENSOR_MAP_BYTES)), address=address)
    except PlanError as error:
        raise CudaError(Status.InvalidValue, str(error)) from None
    caller.host.write(out, moved.encode())
