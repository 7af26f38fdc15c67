"""DLPack exchange for every number type, including those that numpy's own DLPack code refuses.

numpy does all the work on unsigned integers of the same width. Only the type code in the capsule is changed.
"""

from __future__ import annotations

import ctypes
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wholeprog.dtypes import checked_dtype

CPU_DEVICE = (1, 0)  # kDLCPU, and its index

# DLDataTypeCode, from dlpack.h.
_UNSIGNED = 1
_CODES = {
    "bfloat16": 4,
    "float8_e3m4": 7,
    "float8_e4m3": 8,
    "float8_e4m3b11fnuz": 9,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}
_NAMES = {code: name for name, code in _CODES.items()}
# The offset of the type code behind each kind of capsule: 20 bytes into its DLTensor.
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 32 + 20}
# PyTorch will not export a tensor that records gradients, and exports a lazily negated one without its sign.
_SETTLING_METHODS = ("detach", "resolve_conj", "resolve_neg")

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _type_code(capsule: object) -> ctypes.c_uint8:
    name = _capsule_name(capsule)
    if name not in _CODE_OFFSETS:
        raise BufferError(f"its __dlpack__ gave a capsule named {name!r}, which holds no tensor")
    return ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _CODE_OFFSETS[name])


class _AsUnsigned:
    """A producer whose unusual floats numpy sees as unsigned integers. `name` is then their true type."""

    def __init__(self, producer: Any) -> None:
        self._producer = producer
        self.name: str | None = None

    def __dlpack__(self, **options: Any) -> Any:
        if self._producer.__dlpack_device__()[0] != CPU_DEVICE[0]:
            options |= {"dl_device": CPU_DEVICE, "max_version": (1, 0)}
        capsule = self._producer.__dlpack__(**options)
        code = _type_code(capsule)
        if code.value in _NAMES:
            self.name, code.value = _NAMES[code.value], _UNSIGNED
        return capsule


def host_array(value: Any) -> NDArray[Any]:
    """As `np.asarray`, and also any DLPack producer's array. The result may share the value's memory."""
    if not hasattr(value, "__dlpack__"):
        return np.asarray(value)
    if hasattr(value, "__array__"):
        with suppress(TypeError, RuntimeError):  # PyTorch's refusals, of bfloat16 and of parameters
            return np.asarray(value)
    for method in _SETTLING_METHODS:
        value = getattr(value, method)() if hasattr(value, method) else value
    producer: Any = _AsUnsigned(value)
    try:
        array = np.from_dlpack(producer)
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"it cannot be read through DLPack: {error}") from None
    return array if producer.name is None else array.view(checked_dtype(producer.name, "a DLPack array"))


def capsule_of(array: NDArray[Any], **options: Any) -> Any:
    """What `array.__dlpack__(**options)` would return if numpy knew every number type."""
    if array.dtype.name not in _CODES:
        return array.__dlpack__(**options)
    capsule = array.view(f"u{array.itemsize}").__dlpack__(**options)
    _type_code(capsule).value = _CODES[array.dtype.name]
    return capsule
