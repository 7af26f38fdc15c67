"""A kernel's arguments, checked against its parameters and turned into bytes that suit any target."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from wholeprog.dsl.buffers import Promise, View
from wholeprog.dtypes import BY_NAME, DType, checked_dtype, integer_range, is_float, is_integer
from wholeprog.errors import PlanError
from wholeprog.plan.algebra import Entries, FloatBits, Sum, looked_up
from wholeprog.plan.expressions import Expression, Requirement, Scalar, TableEntry, as_sum, required_range
from wholeprog.plan.parameters import PART_SIZES
from wholeprog.plan.templates import VaryingGrid
from wholeprog.plan.values import converted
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
    """What a launch's arguments hold beside constant bytes. `pointers` is as in `Launch`.

    Attributes:
        doubts: about the argument that is being encoded. Each becomes a warning.
        promises: each with its argument and the offset in that, or None if it came in `touches`.
    """

    pointers: list[Any] = field(default_factory=list)
    varying: list[Varying] = field(default_factory=list)
    requirements: list[Requirement] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    promises: list[tuple[Promise, tuple[int, int] | None]] = field(default_factory=list)
    grid: VaryingGrid = ()


@dataclass(frozen=True)
class StructArgument:
    """A by-value struct whose fields are arguments. `struct` makes one."""

    dtype: DType
    fields: Mapping[str, Any]


def struct(dtype: Any, /, **fields: Any) -> StructArgument:
    """A struct argument with a numpy dtype: use `align=True` for C's layout, and uint64 for a pointer."""
    dtype = checked_dtype(dtype, "a struct")
    if dtype.names is None:
        raise PlanError(f"wp.struct takes a dtype with fields, not {dtype}")
    if set(fields) != set(dtype.names):
        raise PlanError(f"the struct has the fields {list(dtype.names)}, and was given {list(fields)}")
    return StructArgument(dtype, fields)


_FORMATS = {"b1": "?", "i1": "b", "u1": "B", "i2": "h", "u2": "H", "i4": "i", "u4": "I", "i8": "q", "u8": "Q"}


def struct_code(parameter: Parameter, given: type) -> str:
    """The `struct` code that packs a number of this type as `encode` would, or raises. Empty if none does."""
    dtype = parameter.dtype
    if dtype is None or parameter.pointer is not False:
        return ""
    if dtype.kind in "iu" and given in (int, dtype.type):
        return _FORMATS[dtype.str[1:]]
    # A float32 would pass through a double, which changes a signalling NaN.
    return dtype.char if dtype.kind == "f" and dtype.itemsize in (4, 8) and issubclass(given, float) else ""


def encode(value: Any, parameter: Parameter, position: int, extras: Extras, inner: int = 0) -> bytes:
    """One argument's constant bytes. Whatever else it holds is added to `extras`."""

    def varying(word: Sum) -> bytes:
        if not word.terms:
            return (word.constant % (1 << 8 * parameter.size)).to_bytes(parameter.size, "little")
        if parameter.size not in PART_SIZES or inner % parameter.size:
            raise PlanError(f"{value!r} varies, so it must fill an aligned field of 1, 2, 4 or 8 bytes")
        extras.varying.append(Varying(position, inner, parameter.size, word))
        return bytes(parameter.size)

    if isinstance(value, Promise):
        extras.promises.append((value, (position, inner)))
        value = value.view
    if value is None or isinstance(value, View):
        extras.doubts += check_pointer(value, parameter, inner)
        if value is None:
            return bytes(POINTER_BYTES)
        extras.pointers += position, inner, value.buffer
        extras.requirements += value.requirements
        return varying(as_sum(value.offset))
    if isinstance(value, bytes | bytearray | memoryview):
        _check_size(value, memoryview(value).nbytes, parameter)
        return bytes(value)
    if parameter.vector is not None and not parameter.pointer:
        if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
            return _field_bytes(value, parameter.vector, position, extras, inner)
        extras.doubts += _vector_doubts(value, parameter.vector)
    if isinstance(value, StructArgument):
        if parameter.pointer and value.dtype.itemsize != POINTER_BYTES:
            raise PlanError(
                f"it takes {describe(parameter)}, and a struct or a tensor map is passed by value; "
                "to take its address, declare the parameter `const __grid_constant__`"
            )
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
    known = str(parameter.dtype) if parameter.dtype is not None else _vector_text(parameter.vector)
    if parameter.pointer:
        return f"a pointer to {known}" if known else "a pointer"
    return known or f"{parameter.size} bytes"


def _vector_text(vector: DType | None) -> str:
    return "" if vector is None else f"a vector of {vector.shape[0]} {vector.base}"


def check_pointer(view: View | None, parameter: Parameter, inner: int = 0) -> list[str]:
    """Refuse a pointer that cannot be right, and return the doubts about one that probably is not."""
    if parameter.size != POINTER_BYTES or parameter.pointer is False:
        raise PlanError(f"it takes {describe(parameter)}, and was given {view!r}, which is a pointer")
    if view is None:
        return []
    if inner % POINTER_BYTES:
        raise PlanError(f"a pointer stands at byte {inner} of a struct; lay the dtype out with align=True")
    pointee = parameter.dtype if parameter.vector is None else parameter.vector.base
    if not parameter.pointer or pointee is None or _is_bytes(pointee) or _is_bytes(view.dtype):
        return []
    if _reads_as(view.dtype, pointee):
        return []
    problem = (
        f"it takes {describe(parameter)}, and was given {view!r}; if that is meant, pass .view('{pointee}')"
    )
    if parameter.vector is None and _is_other_width(pointee, view.dtype):
        raise PlanError(problem)
    return [problem]


def _is_bytes(dtype: DType) -> bool:
    """Bytes may stand for anything, and anything for bytes."""
    return dtype.kind in "iu" and dtype.itemsize == 1


def _reads_as(given: DType, wanted: DType) -> bool:
    """Whether every number in `given` keeps its meaning, or only its sign, when it is read as `wanted`."""
    if given.names is not None:
        return all(_reads_as(given[name].base, wanted) for name in given.names)
    if given.kind == "c" and wanted.kind != "c":
        given = np.dtype(f"f{given.itemsize // 2}")
    return given == wanted or (is_integer(given) and is_integer(wanted) and given.itemsize == wanted.itemsize)


def _vector_doubts(value: Any, vector: DType) -> list[str]:
    """About one value that is given for all of a vector's lanes."""
    if isinstance(value, StructArgument | Scalar | np.generic | np.ndarray):
        given = value.dtype
    elif isinstance(value, Expression):
        given = (
            value.table.dtype if isinstance(value, TableEntry) else np.dtype(f"i{min(vector.itemsize, 8)}")
        )
    else:
        return []
    # What varies cannot be passed as bytes, so there an unsigned integer stands for the bits.
    if _reads_as(given, vector.base) or (isinstance(value, Expression) and given.kind == "u"):
        return []
    return [
        f"it takes {_vector_text(vector)}, and was given {given}; pass a tuple with a value for each lane, "
        "or bytes if the bits are meant"
    ]


def _is_other_width(one: DType, other: DType) -> bool:
    """As numpy's default float64 and int64 are to `float` and `int`."""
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
    if (vector := parameter.vector) is not None:
        is_complex = vector.shape == (2,) and is_float(vector.base)
        if is_complex and isinstance(value, complex):
            return converted([value.real, value.imag], vector.base, "it").tobytes()
        if vector.shape == (1,):
            return converted(value, vector.base, "it").tobytes()
        raise PlanError(
            f"it takes {describe(parameter)}, and was given {value!r}; "
            f"pass a tuple of {vector.shape[0]} numbers{', or a complex number' * is_complex}"
        )
    if parameter.dtype is None:
        kind = "int" if isinstance(value, int) else "float" if isinstance(value, float) else "complex"
        name = f"{kind}{8 * parameter.size}"
        example = f"a numpy number such as np.{name}({value!r}) if that is its type, or else "
        raise PlanError(
            f"nothing tells the type of its {parameter.size} bytes, so {value!r} is ambiguous; "
            f"pass {example * (name in BY_NAME)}wp.struct or bytes"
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


def _struct_bytes(value: StructArgument, position: int, extras: Extras, inner: int) -> bytes:
    data = bytearray(value.dtype.itemsize)
    for name, (dtype, offset, *_) in (value.dtype.fields or {}).items():
        try:
            encoded = _field_bytes(value.fields[name], dtype, position, extras, inner + offset)
        except PlanError as error:
            raise PlanError(f"field {name!r}: {error}") from None
        data[offset : offset + dtype.itemsize] = encoded
    return bytes(data)


def _field_bytes(value: Any, dtype: DType, position: int, extras: Extras, inner: int) -> bytes:
    if not dtype.shape or isinstance(value, bytes | StructArgument):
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
