"""Memory, and structs that native code and Python share.

A `Struct` subclass lists its fields once. An instance wraps a native pointer, so that `warp.live` writes a
load and `warp.live = x` a store. `Warp.host` is the same layout as a ctypes class.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any, ClassVar, Generic, Self, TypeVar

from wholeprog.simulator.jit.native.types import F64, POINTER, U8, U64, Type
from wholeprog.simulator.jit.native.values import Operand, Value, as_value, compute, emit, writing

VECTOR_ALIGNMENT = 64
Pointee = TypeVar("Pointee", bound="Struct")

_UNSIGNED = {8: ctypes.c_uint8, 16: ctypes.c_uint16, 32: ctypes.c_uint32, 64: ctypes.c_uint64}
_SIGNED = {8: ctypes.c_int8, 16: ctypes.c_int16, 32: ctypes.c_int32, 64: ctypes.c_int64}


def load(pointer: Value, type_: Type) -> Value:
    return compute(type_, f"load {type_.text}, {pointer}, align 1")


def store(pointer: Value, value: Value) -> None:
    emit(f"store {value}, {pointer}, align 1")


def fetch_add(pointer: Value, amount: Value) -> Value:
    """Add atomically, and give what was there."""
    return compute(amount.type, f"atomicrmw add {pointer}, {amount} monotonic")


def exchange(pointer: Value, value: Value) -> Value:
    """Store atomically, and give what was there."""
    return compute(value.type, f"atomicrmw xchg {pointer}, {value} monotonic")


def prefetch(pointer: Value) -> None:
    """Ask for the cache line. The address need not be valid."""
    writing.body.declarations["declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"] = None
    emit(f"call void @llvm.prefetch.p0({pointer}, i32 0, i32 3, i32 1)")


def fill(pointer: Value, byte: int, size: Value | int) -> None:
    writing.body.declarations["declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)"] = None
    emit(
        f"call void @llvm.memset.p0.i64({pointer}, {as_value(byte, U8)}, {as_value(size, U64).to(U64)}, i1 0)"
    )


def copy(to: Value, source: Value, size: int) -> None:
    writing.body.declarations["declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)"] = None
    emit(f"call void @llvm.memcpy.p0.p0.i64({to}, {source}, i64 {size}, i1 0)")


def advance(pointer: Value, index: Value | int, stride: Value | int) -> Value:
    """`pointer + index * stride`, in 64 bits."""
    if isinstance(index, int) and isinstance(stride, int):
        return pointer + index * stride
    return pointer + as_value(index, U64).to(U64) * as_value(stride, U64).to(U64)


def _host_type(type_: Type) -> Any:
    if type_ == F64:
        return ctypes.c_double
    element: Any = (_SIGNED if type_.is_signed else _UNSIGNED)[type_.bits]
    return element * type_.lanes if type_.lanes else element


class Member:
    """Where a field lies. `Struct` fills in `offset`."""

    offset: int

    def __init__(self, host: Any, alignment: int) -> None:
        self.host, self.alignment = host, alignment

    def pointer(self, owner: Struct) -> Value:
        return owner.pointer + self.offset


class Field(Member):
    def __init__(self, type_: Type) -> None:
        super().__init__(_host_type(type_), min(type_.size, VECTOR_ALIGNMENT))
        self.type = type_

    def __get__(self, owner: Struct, _: type) -> Value:
        return load(self.pointer(owner), self.type)

    def __set__(self, owner: Struct, value: Operand) -> None:
        Elements(self.pointer(owner), self.type)[0] = value


class Elements:
    """The values of one type that start at a pointer."""

    def __init__(self, pointer: Value, type_: Type) -> None:
        self.pointer, self.type = pointer, type_

    def at(self, index: Value | int) -> Value:
        return advance(self.pointer, index, self.type.size)

    def __getitem__(self, index: Value | int) -> Value:
        return load(self.at(index), self.type)

    def __setitem__(self, index: Value | int, element: Operand) -> None:
        value = as_value(element, self.type).spread(self.type.lanes)
        if value.type != self.type:
            raise TypeError(f"{value.type} stored as {self.type}")
        store(self.at(index), value)


class Array(Member):
    def __init__(self, type_: Type, count: int) -> None:
        super().__init__(_host_type(type_) * count, min(type_.size, VECTOR_ALIGNMENT))
        self.type = type_

    def __get__(self, owner: Struct, _: type) -> Elements:
        return Elements(self.pointer(owner), self.type)


class Link(Member, Generic[Pointee]):
    """A pointer to a struct. The function lets a class name one that is defined later."""

    def __init__(self, pointee: Callable[[], type[Pointee]]) -> None:
        super().__init__(ctypes.c_uint64, POINTER.size)
        self.pointee = pointee

    def __get__(self, owner: Struct, _: type) -> Pointee:
        return self.pointee()(load(self.pointer(owner), POINTER))

    def __set__(self, owner: Struct, value: Pointee) -> None:
        store(self.pointer(owner), value.pointer)


class Embedded(Member, Generic[Pointee]):
    """A struct inside another, or `count` of them, of which this is the first."""

    def __init__(self, struct: type[Pointee], count: int = 1) -> None:
        super().__init__(struct.host * count if count > 1 else struct.host, struct.alignment)
        self.struct = struct

    def __get__(self, owner: Struct, _: type) -> Pointee:
        return self.struct(self.pointer(owner))


class Struct:
    size: ClassVar[int]
    alignment: ClassVar[int]
    host: ClassVar[Any]

    def __init__(self, pointer: Value) -> None:
        self.pointer = pointer

    def __init_subclass__(cls) -> None:
        members = {name: member for name, member in vars(cls).items() if isinstance(member, Member)}
        cls.alignment = max(member.alignment for member in members.values())
        fields, end = [], 0
        for name, member in members.items():
            gap = -end % member.alignment
            fields += [(f"_before_{name}", ctypes.c_uint8 * gap), (name, member.host)]
            member.offset = end + gap
            end = member.offset + ctypes.sizeof(member.host)
        fields.append(("_padding", ctypes.c_uint8 * (-end % cls.alignment)))
        cls.host = type(cls.__name__, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})
        cls.size = ctypes.sizeof(cls.host)

    def __getitem__(self, index: Value | int) -> Self:
        """The struct `index` places further on in an array."""
        return type(self)(advance(self.pointer, index, self.size))

    def address_of(self, field: str) -> Value:
        member: Member = vars(type(self))[field]
        return member.pointer(self)

    @property
    def is_null(self) -> Value:
        return self.pointer == 0
