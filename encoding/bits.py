"""Little-endian bit layouts: construct defines each one, and integer arithmetic applies it quickly."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import construct

from wholeprog.errors import PlanError


@dataclass(frozen=True)
class PackedField:
    """Bits `low` to `low + width - 1` hold a value shifted right by `shift`."""

    name: str
    low: int
    width: int
    shift: int = 0

    @cached_property
    def mask(self) -> int:
        return (1 << self.width) - 1 << self.low

    def encode(self, value: int) -> int:
        """The value in its place. No bit is ever dropped, at either end."""
        if not 0 <= value >> self.shift < 1 << self.width:
            limit = (1 << self.width) - 1 << self.shift
            raise PlanError(f"{self.name} is {value:#x}, and its field holds 0 to {limit:#x}")
        if value % (1 << self.shift):
            raise PlanError(f"{self.name} is {value:#x}, and must be a multiple of {1 << self.shift}")
        return value >> self.shift << self.low

    def decode(self, word: int) -> int:
        return (word & self.mask) >> self.low << self.shift


class BitLayout:
    """A record of `size` bytes, with fields given as NVIDIA's headers give them: (high bit, low bit).

    Attributes:
        struct: the construct layout. Bits that no field names are padding.
        fields: the positions that `struct` gives its fields, lowest first.
    """

    def __init__(self, size: int, /, **ranges: tuple[int, int]) -> None:
        self.size = size
        members: list[Any] = []
        top = 8 * size
        for name, (high, low) in sorted(ranges.items(), key=lambda item: item[1], reverse=True):
            if high >= top:
                raise ValueError(f"{name} overlaps the field above it")
            members.append(construct.Padding(top - high - 1))
            members.append(name / construct.Default(construct.BitsInteger(high - low + 1), 0))
            top = low
        bits = construct.Struct(*members, construct.Padding(top))
        self.struct = construct.ByteSwapped(construct.Bitwise(bits))
        self.fields = _positions(bits)

    def __getitem__(self, name: str) -> PackedField:
        return self.fields[name]

    def pack(self, **values: int) -> int:
        return sum(self.fields[name].encode(value) for name, value in values.items())

    def unpack(self, word: int) -> dict[str, int]:
        return {name: field.decode(word) for name, field in self.fields.items()}

    @cached_property
    def mask(self) -> int:
        """Every bit that belongs to a field."""
        return sum(field.mask for field in self.fields.values())


def _positions(bits: Any) -> Mapping[str, PackedField]:
    fields, low = {}, 0
    for member in reversed(bits.subcons):
        if member.name:
            fields[member.name] = PackedField(member.name, low, member.sizeof())
        low += member.sizeof()
    return fields


def array_field(name: str, high: int, low: int, *, count: int, stride: int) -> dict[str, tuple[int, int]]:
    """The ranges of `name_0`, `name_1` and so on, `stride` bits apart."""
    return {f"{name}_{i}": (high + i * stride, low + i * stride) for i in range(count)}
