"""Slots for places in memory: constant-bank operands and addresses."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from wholeprog.encoding.sass.bits import Bits, bits, signed
from wholeprog.encoding.sass.immediates import HiddenBitsError, put_number
from wholeprog.encoding.sass.instruction import Access
from wholeprog.encoding.sass.isa import EVERY_ISA, SINCE_HOPPER, Isa
from wholeprog.encoding.sass.operands import (
    RZ,
    URZ,
    ZERO_REGISTER,
    Address,
    CachePolicy,
    Constant,
    Operand,
    Register,
    UniformRegister,
)
from wholeprog.encoding.sass.slots import DecoratedSlot, RegisterField, Slot, register_access
from wholeprog.encoding.sass.syntax import parse_operand
from wholeprog.errors import SassError

_BANK = bits(54, 5)
_BANKS = 18
_SCALES = (1, 4, 8, 16)


@dataclass(frozen=True)
class ConstantSlot(DecoratedSlot):
    """`c[bank][offset]`, with an index register if `index` is given.

    An offset is signed where a register is added to it. Alone it is unsigned, though it prints with a sign.
    """

    offset: Bits
    scale: int = 1
    index: RegisterField | None = None
    needs_index: bool = False

    def on(self, isa: Isa, uniform: bool) -> Self:
        return replace(super().on(isa, uniform), index=self.index and self.index.on(isa))

    @property
    def kinds(self) -> tuple[str, ...]:
        if not self.index:
            return ("c[][]",)
        indexed = "c[][UR]" if self.index.uniform else "c[][R]"
        return (indexed,) if self.needs_index else (indexed, "c[][]")

    @property
    def mask(self) -> int:
        return _BANK.mask | self.offset.mask | self.decoration_mask | (self.index.mask if self.index else 0)

    def decode(self, word: int) -> Operand:
        index: Register | UniformRegister | None = None
        if self.index and (number := self.index.index(word)) != ZERO_REGISTER:
            index = UniformRegister(number) if self.index.uniform else Register(number)
        offset = self.offset.get_signed(word) if index else self.offset.get(word)
        return Constant(_BANK.get(word), offset * self.scale, index, **self.decode_decorations(word))

    def encode(self, operand: Constant) -> int:
        if not 0 <= operand.bank < _BANKS:
            raise SassError(f"there is no constant bank {operand.bank}; the last is {_BANKS - 1}")
        word = put_number(self.offset, operand.offset, bool(operand.index), self.scale, "the offset")
        if self.needs_index and not operand.index:
            raise SassError(f"{operand} needs an index register in this encoding")
        if self.index:
            word |= self.index.encode(_plain(operand.index or RZ), 1)
        return word | _BANK.put(operand.bank) | self.encode_decorations(operand)

    def text(self, operand: Constant, vendor: bool) -> str:
        if operand.index:
            return str(operand)
        if self.index and not operand.offset:
            return str(replace(operand, index=URZ if self.index.uniform else RZ))
        offset = signed(operand.offset // self.scale, self.offset.count) * self.scale
        return str(operand if offset == operand.offset else replace(operand, offset=offset))

    def read(self, token: str) -> Operand:
        constant = parse_operand(token)
        span = (1 << self.offset.count) * self.scale
        if isinstance(constant, Constant) and not constant.index and -span // 2 <= constant.offset < 0:
            return replace(constant, offset=constant.offset + span)
        return constant

    def accesses(self, role: str, operand: Constant) -> Iterator[Access]:
        return register_access(role, operand.index, 1)


@dataclass(frozen=True)
class AddressSlot(Slot):
    """An address. Its `width` is 2 in the global and generic spaces, and 1 in the shared and local ones.

    Attributes:
        unit: the offset's field holds it divided by this.
        wide: the bit that makes the base a pair. Without one, the base has the address's width.
        marks_wide: a base that is always a pair is printed with `.64`.
        stride: the field that scales the base.
        explicit: the bit without which nvdisasm hides the descriptor, where there is one.
        signs_alone: an offset with no register beside it is printed with a sign.
        names_zero_on: the ISAs on which nvdisasm prints `RZ.U32+UR4` in full.
        hides_zero: nvdisasm leaves out `+URZ`.
        catches_bare: it is chosen for an address without a descriptor too, only to say what is missing.
    """

    offset: Bits
    base: RegisterField | None = RegisterField(24)  # noqa: RUF009 (it is frozen)
    unit: int = 1
    wide: int | None = None
    marks_wide: bool = False
    stride: Bits | None = None
    uniform: RegisterField | None = None
    descriptor: RegisterField | None = None
    explicit: int | None = None
    signs_alone: bool = False
    names_zero_on: tuple[str, ...] = SINCE_HOPPER
    hides_zero: bool = False
    catches_bare: bool = False

    def on(self, isa: Isa, uniform: bool) -> Self:
        return replace(
            super().on(isa, uniform),
            uniform=self.uniform and self.uniform.on(isa),
            descriptor=self.descriptor and self.descriptor.on(isa),
            names_zero_on=EVERY_ISA if isa.name in self.names_zero_on else (),
        )

    @property
    def kinds(self) -> tuple[str, ...]:
        kind = "desc[UR]" * bool(self.descriptor) + ("[R+UR]" if self.uniform else "[R]")
        return (kind, "[R]") if self.catches_bare else (kind,)

    @property
    def mask(self) -> int:
        fields = (self.offset, self.base, self.stride, self.uniform, self.descriptor)
        flags = sum(1 << bit for bit in (self.wide, self.explicit) if bit)
        return sum(field.mask for field in fields if field) | flags

    def decode(self, word: int) -> Operand:
        return Address(
            Register(self.base.index(word)) if self.base else RZ,
            self.offset.get_signed(word) * self.unit,
            bool(word >> self.wide & 1) if self.wide else self.count == 2,
            _SCALES[self.stride.get(word)] if self.stride else 1,
            UniformRegister(self.uniform.index(word)) if self.uniform else None,
            UniformRegister(self.descriptor.index(word)) if self.descriptor else None,
            bool(self.explicit and word >> self.explicit & 1),
        )

    def encode(self, operand: Address) -> int:
        word = put_number(self.offset, operand.offset, True, self.unit, "the offset")
        if self.wide:
            if operand.wide and operand.base == RZ and self.names_zero_on:
                raise SassError(f"in {operand}, RZ cannot be a 64-bit base")
            word |= operand.wide << self.wide
        elif operand.wide != (self.count == 2):
            raise SassError(f"the base of {operand} must have {32 * self.count} bits here")
        if self.base:
            word |= self.base.encode(_plain(operand.base), 1 + operand.wide)
        elif operand.base != RZ:
            raise SassError(f"{operand} cannot have a base register here")
        scales = _SCALES if self.stride else (1,)
        if operand.scale not in scales:
            raise SassError(f"the base of {operand} can be scaled only by {', '.join(map(str, scales))}")
        if self.stride:
            word |= self.stride.put(scales.index(operand.scale))
        if self.uniform and operand.uniform:
            word |= self.uniform.encode(_plain(operand.uniform), self.count)
        if self.descriptor:
            if not operand.descriptor:
                raise _missing_descriptor(operand, "or add URZ for an access without one")
            word |= self.descriptor.encode(_plain(operand.descriptor), 2)
        return word | (operand.explicit << self.explicit if self.explicit else 0)

    def text(self, operand: Address, vendor: bool) -> str:
        if vendor and self.explicit:
            return str(
                replace(operand, descriptor=operand.descriptor if operand.explicit else None, explicit=False)
            )
        if vendor and self.hides_zero and operand.uniform == URZ:
            operand = replace(operand, uniform=None)
        if vendor and operand.base == RZ and not operand.uniform:
            operand = replace(operand, scale=1)
        if vendor and self.wide and operand.base == RZ and not self.names_zero_on:
            return str(replace(operand, wide=False))
        if self.wide and not operand.wide:
            return str(replace(operand, wide=True)).replace(".64", ".U32")
        if self._unmarked:
            operand = replace(operand, wide=False)
        if operand.offset < 0 and self._is_bare(operand) and not (self.signs_alone or operand.wide):
            operand = replace(operand, offset=operand.offset + self._span)
        return str(operand)

    def read(self, token: str) -> Operand:
        address = parse_operand(token)
        assert isinstance(address, Address)
        if self._unmarked and address.wide:
            raise _missing_descriptor(address, "or drop the .64 for an access without one")
        return self.convert(replace(address, wide=True) if self._unmarked else address)

    def convert(self, value: Any) -> Operand:
        address: Address = value
        if self._span // 2 <= address.offset < self._span and self._is_bare(address):
            return replace(address, offset=address.offset - self._span)
        return address

    def accesses(self, role: str, operand: Address) -> Iterator[Access]:
        yield from register_access(role, operand.base, 1 + operand.wide)
        yield from register_access(role, operand.uniform, self.count)
        yield from register_access(role, operand.descriptor, 2)

    @property
    def _unmarked(self) -> bool:
        return self.count == 2 and not (self.wide or self.marks_wide)

    @property
    def _span(self) -> int:
        return (1 << self.offset.count) * self.unit

    @staticmethod
    def _is_bare(address: Address) -> bool:
        """An offset with no register, which nvdisasm prints without a sign."""
        return address.base == RZ and address.scale == 1 and not (address.uniform or address.descriptor)


@dataclass(frozen=True)
class FollowingPolicySlot(AddressSlot):
    """`desc[UR5][R2.64]`, whose descriptor is the one register after the UR4 that another address adds.

    The field is the other address's. ptxas leaves the upper word of a cache policy in that register.
    """

    def decode(self, word: int) -> Operand:
        address = super().decode(word)
        assert isinstance(address, Address) and address.descriptor
        return replace(address, descriptor=UniformRegister(address.descriptor.index + 1))

    def encode(self, operand: Address) -> int:
        assert operand.descriptor
        if operand.descriptor.index % 2 == 0 or operand.descriptor == URZ:
            raise SassError(f"the descriptor of {operand} must be the second register of a pair")
        return super().encode(replace(operand, descriptor=UniformRegister(operand.descriptor.index - 1)))

    def accesses(self, role: str, operand: Address) -> Iterator[Access]:
        yield from register_access(role, operand.base, 2)
        yield from register_access(role, operand.descriptor, 1)


@dataclass(frozen=True)
class _UniformSlot(Slot):
    """One field of a uniform register, which the text puts in brackets."""

    field: RegisterField

    def on(self, isa: Isa, uniform: bool) -> Self:
        return replace(super().on(isa, uniform), field=self.field.on(isa))

    @property
    def mask(self) -> int:
        return self.field.mask


@dataclass(frozen=True)
class RunSlot(_UniformSlot):
    """`[UR8]`: a run of `width` uniform registers, as an address with nothing else in it."""

    @property
    def kinds(self) -> tuple[str, ...]:
        return ("[R+UR]",)

    def decode(self, word: int) -> Operand:
        return Address(RZ, uniform=UniformRegister(self.field.index(word)))

    def encode(self, operand: Address) -> int:
        assert operand.uniform
        if operand != Address(RZ, uniform=operand.uniform) or operand.uniform == URZ:
            raise SassError(f"{operand} must be one numbered uniform register in brackets")
        return self.field.encode(_plain(operand.uniform), self.count)

    def accesses(self, role: str, operand: Address) -> Iterator[Access]:
        return register_access(role, operand.uniform, self.count)


@dataclass(frozen=True)
class SplitRunSlot(RunSlot):
    """A run of two that nvdisasm prints as two operands: `[UR4], [UR5]`."""

    tokens: ClassVar[int] = 2

    def text(self, operand: Address, vendor: bool) -> str:
        assert operand.uniform
        return f"{operand}, [{UniformRegister(operand.uniform.index + 1)}]"

    def read(self, token: str) -> Operand:
        first = parse_operand(token.partition(",")[0])
        assert isinstance(first, Address)
        if self.text(first, True).replace(" ", "") != token:
            raise SassError(f"{token} must name two uniform registers in a row")
        return first


@dataclass(frozen=True)
class PolicySlot(_UniformSlot):
    """`desc[UR4]`."""

    @property
    def kinds(self) -> tuple[str, ...]:
        return ("desc[UR]",)

    def decode(self, word: int) -> Operand:
        return CachePolicy(UniformRegister(self.field.index(word)))

    def encode(self, operand: CachePolicy) -> int:
        return self.field.encode(_plain(operand.register), 2)

    def accesses(self, role: str, operand: CachePolicy) -> Iterator[Access]:
        return register_access(role, operand.register, 2)


def _missing_descriptor(address: Address, otherwise: str) -> HiddenBitsError:
    return HiddenBitsError(
        f"the descriptor register of {address} is missing; write desc[UR4]{address} with the pair that "
        f"holds it, {otherwise}"
    )


def _plain(register: Register | UniformRegister) -> Register | UniformRegister:
    if register != type(register)(register.index):
        raise SassError(f"{register} cannot be decorated inside brackets")
    return register
