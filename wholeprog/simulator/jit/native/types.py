"""The types of native values. Unlike LLVM's, an integer type knows whether it is signed."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal

_FLOAT_NAMES = {16: "half", 32: "float", 64: "double"}


@dataclass(frozen=True)
class Type:
    """A scalar, or with `lanes` a vector of them."""

    kind: Literal["bool", "unsigned", "signed", "float", "pointer"]
    bits: int
    lanes: int = 0

    def vector(self, lanes: int) -> Type:
        return self if lanes == self.lanes else _shared_type(self.kind, self.bits, lanes)

    @cached_property
    def scalar(self) -> Type:
        return self.vector(0)

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_signed(self) -> bool:
        return self.kind == "signed"

    @property
    def size(self) -> int:
        return self.bits // 8 * max(self.lanes, 1)

    @cached_property
    def text(self) -> str:
        if self.lanes:
            return f"<{self.lanes} x {self.scalar.text}>"
        if self.kind == "pointer":
            return "ptr"
        return _FLOAT_NAMES[self.bits] if self.is_float else f"i{self.bits}"

    @property
    def mangled(self) -> str:
        """As the name of an overloaded intrinsic spells it."""
        return (f"v{self.lanes}" if self.lanes else "") + f"{'f' if self.is_float else 'i'}{self.bits}"

    def spell(self, number: float) -> str:
        """One element's literal. Integers wrap, and floats round to nearest."""
        if self.kind == "pointer":
            return "null"
        if not self.is_float:
            if not isinstance(number, int):
                raise TypeError(f"{number!r} is not an integer")
            sign = 1 << self.bits - 1
            return str((number + sign) % (2 * sign) - sign)
        if self.bits == 16:
            return "0xH" + struct.pack(">e", number).hex()
        if self.bits == 32:
            (number,) = struct.unpack("f", struct.pack("f", number))
        return "0x" + struct.pack(">d", number).hex()


_shared_type = cache(Type)  # so that each type spells its text once


def unsigned(bits: int) -> Type:
    return Type("unsigned", bits)


def signed(bits: int) -> Type:
    return Type("signed", bits)


BOOL = Type("bool", 1)
U8, U16, U32, U64 = unsigned(8), unsigned(16), unsigned(32), unsigned(64)
S8, S16, S32, S64 = signed(8), signed(16), signed(32), signed(64)
F16, F32, F64 = Type("float", 16), Type("float", 32), Type("float", 64)
POINTER = Type("pointer", 64)
