"""A kernel's arguments, checked against its parameters and turned into bytes that suit any target."""

from __future__ import annotations

import struct as packing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from wholeprog.dsl.algebra import Entries, FloatBits, Sum, looked_up
from wholeprog.dsl.buffers import View
from wholeprog.dsl.expressions import Expression, Requirement, Scalar, TableEntry, as_sum, required_range
from wholeprog.errors import PlanError
from wholeprog.plan.parameters import PART_SIZES
from wholeprog.plan.values import DType, checked_dtype, converted, integer_range, is_float, is_integer
from wholeprog.regions.kernel import Parameter

POINTER_BYTES = 8


class Varying(NamedTuple):
    """A word that differs between passes or runs, `inner` bytes into argument `position`."""

    position: int
    inner: int
    size: int
    value: Sum


@dataclass
class Extras:
    """What a launch's arguments hold beside constant bytes. `pointers` is as in `Launch`."""

    pointers: list[Any] = field(default_factory=list)
    varying: list[Varying] = field(default_factory=list)
    requirements: list[Requirement] = field(default_factory=list)


@dataclass(frozen=True)
class Struct:
    """A by-value struct whose fields are arguments. `struct` makes one."""

    dtype: DType
    fields: Mapping[str, Any]


def struct(dtype: Any, /, **fields: Any) -> Struct:
    """A struct argument with a numpy dtype: use `align=True` for C's layout, and uint64 for a pointer."""
    dtype = checked_dtype(dtype, "a struct")
    if dtype.names is None:
        raise PlanError(f"wp.struct takes a dtype with fields, not {dtype}")
    if set(fields) != set(dtype.names):
        raise PlanError(f"the struct has the fields {list(dtype.names)}, and was given {list(fields)}")
    return Struct(dtype, fields)


_FORMATS = {"b1": "?", "i1": "b", "u1": "B", "i2": "h", "u2": "H", "i4": "i", "u4": "I", "i8": "q", "u8": "Q"}


def quick_packers(parameter: Parameter) -> dict[type, Callable[[Any], bytes]]:
    """For the commonest types of argument, a function that packs one or raises. `encode` says why."""
    dtype = parameter.dtype
    if dtype is None or parameter.pointer is not False:
        return {}
    packers: dict[type, Callable[[Any], bytes]] = {}
    if dtype.kind == "f" and dtype.itemsize in (4, 8):
        pack = packing.Struct("<" + dtype.char).pack
        packers = {float: pack, dtype.type: pack if dtype.itemsize == 8 else np.generic.tobytes}
    elif dtype.kind in "iu":
        pack = packing.Struct("<" + _FORMATS[dtype.str[1:]]).pack
        packers = {int: pack, dtype.type: pack}
    return packers


def encode(value: Any, parameter: Parameter, position: int, extras: Extras, inner: int = 0) -> bytes:
    """One argument's constant bytes. Whatever else it holds is added to `extras`."""

    def varying(word: Sum) -> bytes:
        if not word.terms:
            return (word.constant % (1 << 8 * parameter.size)).to_bytes(parameter.size, "little")
        if parameter.size not in PART_SIZES or inner % parameter.size:
            raise PlanError(f"{value!r} varies, so it must fill an aligned field of 1, 2, 4 or 8 bytes")
        extras.varying.append(Varying(position, inner, parameter.size, word))
        return bytes(parameter.size)

    if value is None or isinstance(value, View):
        check_pointer(value, parameter, inner)
        if value is None:
            return bytes(POINTER_BYTES)
        extras.pointers += position, inner, value.buffer
        extras.requirements += value.requirements
        return varying(as_sum(value.offset))
    if isinstance(value, bytes | bytearray | memoryview):
        _check_size(value, memoryview(value).nbytes, parameter)
        return bytes(value)
    if isinstance(value, Struct):
        _check_size(value.dtype, value.dtype.itemsize, parameter)
        return _struct_bytes(value, position, extras, inner)
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.ndim == 0):
        dtype = checked_dtype(value.dtype, "the argument")
        _check_type(value, dtype, parameter)
        return np.asarray(value).astype(dtype).tobytes()
    if isinstance(value, Scalar):
        _check_type(value, value.dtype, parameter)
        return varying(Sum(0, {value.declaration: 1}))
    if isinstance(value, Expression):
        return varying(_expression_bits(value, parameter, extras))
    if isinstance(value, int | float | complex):
        return _python_number(value, parameter)
    if isinstance(value, np.ndarray):
        raise PlanError("a numpy array is host memory: declare wp.Buffer(name, dtype, shape, init=array)")
    raise PlanError(f"{value!r} is no kernel argument")


def describe(parameter: Parameter) -> str:
    if parameter.pointer:
        return "a pointer" + (f" to {parameter.dtype}" if parameter.dtype is not None else "")
    return f"{parameter.size} bytes" if parameter.dtype is None else str(parameter.dtype)


def check_pointer(view: View | None, parameter: Parameter, inner: int = 0) -> None:
    if parameter.size != POINTER_BYTES or parameter.pointer is False:
        raise PlanError(f"it takes {describe(parameter)}, and was given {view!r}, which is a pointer")
    if view is None:
        return
    if inner % POINTER_BYTES:
        raise PlanError(f"a pointer stands at byte {inner} of a struct; lay the dtype out with align=True")
    pointee = parameter.dtype if parameter.pointer else None
    if pointee is not None and _is_other_width(pointee, view.dtype):
        raise PlanError(
            f"it takes {describe(parameter)}, and was given {view!r}; "
            f"if that is meant, pass .view('{pointee}')"
        )


def _is_other_width(one: DType, other: DType) -> bool:
    """As numpy's default float64 and int64 are to `float` and `int`. Bytes may stand for anything."""
    same_class = (is_float(one) and is_float(other)) or (is_integer(one) and is_integer(other))
    return same_class and one.itemsize != other.itemsize and min(one.itemsize, other.itemsize) > 1


def _check_size(value: Any, size: int, parameter: Parameter) -> None:
    if size != parameter.size:
        raise PlanError(
            f"it takes {describe(parameter)} ({parameter.size} bytes), and {value!r} has {size} bytes"
        )


def _check_type(value: Any, dtype: DType, parameter: Parameter) -> None:
    """Integers of one size pass for each other: PTX spells `int` as unsigned. A u64 may be a raw address."""
    _check_size(value, dtype.itemsize, parameter)
    wanted = np.dtype(np.uint64) if parameter.pointer else parameter.dtype
    if wanted is not None and wanted != dtype and not (is_integer(wanted) and is_integer(dtype)):
        raise PlanError(f"it takes {describe(parameter)}, and {value!r} is {dtype}")


def _python_number(value: complex, parameter: Parameter) -> bytes:
    if parameter.pointer:
        raise PlanError(
            f"it takes {describe(parameter)}, and was given {value!r}; pass a buffer, or None for null"
        )
    if parameter.dtype is None:
        bits = 8 * parameter.size
        example = f"np.{'int' if isinstance(value, int) else 'float'}{bits}({value!r})"
        advice = (
            f"pass a numpy number such as {example}" if bits in (16, 32, 64) else "pass wp.struct or bytes"
        )
        raise PlanError(
            f"nothing tells the type of its {parameter.size} bytes, so {value!r} is ambiguous; {advice}"
        )
    return converted(value, parameter.dtype, "it").tobytes()


def _expression_bits(value: Expression, parameter: Parameter, extras: Extras) -> Sum:
    dtype = parameter.dtype
    if parameter.pointer or parameter.size not in PART_SIZES:
        raise PlanError(f"it takes {describe(parameter)}, and was given the number {value!r}")
    if isinstance(value, TableEntry) and is_float(value.table.dtype):
        if dtype is None:
            _check_size(value.table.dtype, value.table.dtype.itemsize, parameter)
            dtype = value.table.dtype
        bits = converted(value.table.values, dtype, "it").view(f"i{parameter.size}")
        return looked_up(Entries(bits), value.position)
    word = as_sum(value)
    if dtype is not None and not is_integer(dtype):
        if word.scalars or not is_float(dtype):
            raise PlanError(f"it takes {dtype}, and {value!r} is an integer")
        if not word.terms:
            return Sum(converted(word.constant, dtype, "it").view(f"i{parameter.size}").item())
        return Sum(0, {FloatBits(dtype, word): 1})
    limit = 1 << 8 * parameter.size
    least, most = (-limit // 2, limit - 1) if dtype is None else integer_range(dtype)
    extras.requirements += required_range(word, least, most, f"the argument {parameter.name or value!r}")
    return word


def _struct_bytes(value: Struct, position: int, extras: Extras, inner: int) -> bytes:
    data = bytearray(value.dtype.itemsize)
    for name, (dtype, offset, *_) in (value.dtype.fields or {}).items():
        try:
            encoded = _field_bytes(value.fields[name], dtype, position, extras, inner + offset)
        except PlanError as error:
            raise PlanError(f"field {name!r}: {error}") from None
        data[offset : offset + dtype.itemsize] = encoded
    return bytes(data)


def _field_bytes(value: Any, dtype: DType, position: int, extras: Extras, inner: int) -> bytes:
    if not dtype.shape or isinstance(value, bytes):
        maybe_pointer = None if dtype.kind in "iu" and dtype.itemsize == POINTER_BYTES else False
        return encode(
            value, Parameter(inner, dtype.itemsize, None, dtype, maybe_pointer), position, extras, inner
        )
    if isinstance(value, np.ndarray) and value.shape == dtype.shape:
        return converted(value, dtype.base, "it").tobytes()
    if not isinstance(value, list | tuple) or len(value) != dtype.shape[0]:
        raise PlanError(f"it is an array of shape {dtype.shape}, and was given {value!r}")
    item = np.dtype((dtype.base, dtype.shape[1:]))
    return b"".join(
        _field_bytes(each, item, position, extras, inner + at * item.itemsize)
        for at, each in enumerate(value)
    )
