"""Slots for numbers: integers, floats and branch targets."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any, ClassVar

from wholeprog.encoding.sass.bits import Bits, bits, signed
from wholeprog.encoding.sass.instruction import SCOREBOARDS
from wholeprog.encoding.sass.operands import CodeOffset, Immediate, Label, Operand
from wholeprog.encoding.sass.slots import Slot
from wholeprog.encoding.sass.syntax import NUMBER, is_number, parse_integer, parse_operand
from wholeprog.encoding.targets import INSTRUCTION_BYTES
from wholeprog.errors import SassError

_NAN = re.compile(r"[-+]?[QS]NAN(?:\((?P<bits>.*)\))?")
_DECIMAL = re.compile(r"[-+]?(?:INF|(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)")


class HiddenBitsError(SassError):
    """Text in nvdisasm's own style that leaves out bits of the word."""


@dataclass(frozen=True)
class IntegerSlot(Slot):
    """An integer.

    Attributes:
        is_signed: it prints with a sign, and is sign-extended if the field is narrower than the operation.
        scale: the field holds the value divided by this.
        excluded: a value that belongs to another form.
    """

    field: Bits
    is_signed: bool = False
    scale: int = 1
    excluded: int | None = None

    @property
    def kinds(self) -> tuple[str, ...]:
        return (NUMBER, "label") if self.field.count >= 32 else (NUMBER,)

    @property
    def mask(self) -> int:
        return self.field.mask

    def decode(self, word: int) -> Operand:
        value = self.field.get_signed(word) if self.is_signed else self.field.get(word)
        return self.convert(value * self.scale)

    def encode(self, operand: Immediate | Label) -> int:
        if isinstance(operand, Label):
            return 0
        if operand.bits == self.excluded:
            raise SassError(f"{operand} is written by leaving the operand out")
        if not 0 <= operand.bits < 1 << 32 * self.count:
            raise SassError(f"{operand} is not {32 * self.count} unsigned bits")
        return put_number(self.field, self._value(operand), self.is_signed, self.scale, "the immediate")

    def text(self, operand: Immediate | Label, vendor: bool) -> str:
        return hex(self._value(operand)) if isinstance(operand, Immediate) else str(operand)

    def read(self, token: str) -> Operand:
        return self.convert(parse_integer(token)) if is_number(token) else parse_operand(token)

    def convert(self, value: Any) -> Operand:
        if isinstance(value, Immediate | Label):
            return value
        if not isinstance(value, int):
            raise SassError(f"{value} is not an integer")
        size = 32 * self.count
        if not -(1 << size - 1) <= value < 1 << size:
            raise SassError(f"the immediate {value:#x} does not fit in {size} bits")
        return Immediate(value % (1 << size))

    def _value(self, operand: Immediate) -> int:
        return signed(operand.bits, 32 * self.count) if self.is_signed else operand.bits


@dataclass(frozen=True)
class ScoreboardSetSlot(IntegerSlot):
    """A mask of scoreboards, printed as `{3,0}`."""

    def text(self, operand: Any, vendor: bool) -> str:
        boards = [str(board) for board in reversed(range(SCOREBOARDS)) if operand.bits >> board & 1]
        return "{" + ",".join(boards) + "}"

    def read(self, token: str) -> Operand:
        if not re.fullmatch(r"\{[0-5](,[0-5])*\}", token):
            raise SassError(f"{token} is not a set of scoreboards, such as {{2,0}}")
        return Immediate(sum({1 << int(board) for board in token[1:-1].split(",")}))


@dataclass(frozen=True)
class FloatFormat:
    """An IEEE binary format. `exact` refuses a number that would have to be rounded."""

    name: str
    exponent_bits: int
    fraction_bits: int
    exact: bool = False

    @property
    def size(self) -> int:
        return 1 + self.exponent_bits + self.fraction_bits

    @property
    def _infinity(self) -> int:
        return (1 << self.exponent_bits) - 1 << self.fraction_bits

    @property
    def _least_exponent(self) -> int:
        """The power of two that the last bit of a denormal stands for."""
        return 2 - (1 << self.exponent_bits - 1) - self.fraction_bits

    def text(self, pattern: int, vendor: bool) -> str:
        """As nvdisasm prints it, but that a NaN is followed by its bits, which nvdisasm hides."""
        negative, magnitude = divmod(pattern, 1 << self.size - 1)
        sign = "-" if negative else "+"
        if magnitude > self._infinity:
            name = "QNAN" if magnitude >> self.fraction_bits - 1 & 1 else "SNAN"
            return sign + name + ("" if vendor else f"({pattern:#x})")
        if magnitude == self._infinity:
            return f"{sign}INF"
        if magnitude == 0:
            return "-0.0" if negative else "0"
        steps = max(magnitude >> self.fraction_bits, 1) - 1
        value = math.ldexp(magnitude - (steps << self.fraction_bits), steps + self._least_exponent)
        return "-" * negative + (f"{value:.20e}" if value >= 1e9 else f"{value:.20g}")

    def read(self, token: str) -> int:
        """The bits of a decimal number, an infinity, a NaN with its bits, or a hexadecimal pattern."""
        if match := _NAN.fullmatch(token):
            if match["bits"] is None:
                example = self.text((1 << self.size - 1) - 1, vendor=False)
                raise HiddenBitsError(f"the bits of the {token} are missing; write them out, as in {example}")
            pattern = self._pattern(match["bits"])
            if self.text(pattern, vendor=True).lstrip("+") != token.partition("(")[0].lstrip("+"):
                raise SassError(f"the bits in {token} are those of {self.text(pattern, vendor=True)}")
            return pattern
        if token.startswith(("0x", "0X")):
            return self._pattern(token)
        if not _DECIMAL.fullmatch(token):
            raise SassError(f"{token} is not a floating-point number")
        value = float(token)
        if math.isinf(value) and not token.endswith("INF"):
            raise SassError(f"{token} is too large for {self.name}")
        return self.round(value)

    def round(self, value: float) -> int:
        """The bits of the nearest number, ties to even. Any NaN becomes the GPU's own."""
        if isinstance(value, int) and value.bit_length() > 1023:
            raise SassError(f"an integer of {value.bit_length()} bits is too large for {self.name}")
        if math.isnan(value):
            return (1 << self.size - 1) - 1
        sign = (math.copysign(1, value) < 0) << self.size - 1
        if math.isinf(value) or value == 0:
            return sign | (self._infinity if value else 0)
        steps = max(math.frexp(value)[1] - 1 - self.fraction_bits - self._least_exponent, 0)
        significand = math.ldexp(abs(value), -steps - self._least_exponent)
        if self.exact and not significand.is_integer():
            raise SassError(f"{value} needs more bits than {self.name} holds; load it from a constant bank")
        magnitude = (steps << self.fraction_bits) + round(significand)
        if magnitude >= self._infinity:
            raise SassError(f"{value} is too large for {self.name}")
        return sign | magnitude

    def _pattern(self, token: str) -> int:
        pattern = parse_integer(token)
        if not 0 <= pattern < 1 << self.size:
            raise SassError(f"{token} is not the {self.size} bits of {self.name}")
        return pattern


F16 = FloatFormat("f16", 5, 10)
BF16 = FloatFormat("bf16", 8, 7)
F32 = FloatFormat("f32", 8, 23)
F64_HIGH = FloatFormat("the upper half of an f64", 11, 20, exact=True)


@dataclass(frozen=True)
class FloatSlot(Slot):
    """A float at bit 32. A double, of width 2, keeps only its upper half there."""

    format: FloatFormat

    @property
    def kinds(self) -> tuple[str, ...]:
        return (NUMBER,)

    @property
    def mask(self) -> int:
        return bits(32, self.format.size * self.tokens).mask

    @property
    def _dropped(self) -> int:
        return 32 * (self.count - 1)

    def decode(self, word: int) -> Operand:
        return Immediate((word & self.mask) >> 32 << self._dropped)

    def encode(self, operand: Immediate) -> int:
        word = operand.bits >> self._dropped << 32
        if word & ~self.mask or operand.bits % (1 << self._dropped):
            raise SassError(f"the bits {operand} do not fit in {self.format.name}")
        return word

    def text(self, operand: Immediate, vendor: bool) -> str:
        return self.format.text(operand.bits >> self._dropped, vendor)

    def read(self, token: str) -> Operand:
        return Immediate(self.format.read(token) << self._dropped)

    def convert(self, value: Any) -> Operand:
        if isinstance(value, tuple):
            raise SassError(f"{value} is a pair, and here one number is wanted")
        return value if isinstance(value, Immediate) else Immediate(self.format.round(value) << self._dropped)


@dataclass(frozen=True)
class FloatPairSlot(FloatSlot):
    """Two 16-bit floats, printed upper half first. `build` takes (upper, lower), or one number for both."""

    tokens: ClassVar[int] = 2

    def text(self, operand: Immediate, vendor: bool) -> str:
        return ", ".join(self.format.text(half, vendor) for half in divmod(operand.bits, 1 << 16))

    def read(self, token: str) -> Operand:
        upper, lower = map(self.format.read, token.split(","))
        return Immediate(upper << 16 | lower)

    def convert(self, value: Any) -> Operand:
        if isinstance(value, Immediate):
            return value
        halves = value if isinstance(value, tuple) else (value, value)
        if len(halves) != 2 or not all(isinstance(half, int | float) for half in halves):
            raise SassError(f"{value} is not a pair of numbers")
        return Immediate(self.format.round(halves[0]) << 16 | self.format.round(halves[1]))


@dataclass(frozen=True)
class LowHalfSlot(FloatSlot):
    """Bits of which only the low half is used. nvdisasm prints them as an f32, and then `.H0`."""

    def text(self, operand: Immediate, vendor: bool) -> str:
        return f"{super().text(operand, vendor)}.H0"

    def read(self, token: str) -> Operand:
        return super().read(token.removesuffix(".H0"))


@dataclass(frozen=True)
class TargetSlot(Slot):
    """A place in the code, kept as its distance from the next instruction.

    An `Immediate` here is that distance itself, in 64 bits. Only `resolve` and `locate` know where the
    instruction stands, so they turn one into the other.

    Attributes:
        prints_distance: nvdisasm prints the distance and not the place, as it does for BRX.
    """

    field: Bits
    scale: int = 4
    prints_distance: bool = False

    @property
    def kinds(self) -> tuple[str, ...]:
        return ("label", "offset", NUMBER)

    @property
    def mask(self) -> int:
        return self.field.mask

    def decode(self, word: int) -> Operand:
        return Immediate(self.field.get_signed(word) * self.scale % (1 << 64))

    def encode(self, operand: Immediate | CodeOffset | Label) -> int:
        if not isinstance(operand, Immediate):
            return 0
        return put_number(
            self.field, signed(operand.bits, 64), True, self.scale, "the distance to the target"
        )

    @staticmethod
    def locate(distance: Immediate, offset: int) -> CodeOffset:
        return CodeOffset(offset + INSTRUCTION_BYTES + signed(distance.bits, 64))

    def resolve(self, place: int, offset: int) -> Immediate:
        return self._distance(place - offset - INSTRUCTION_BYTES)

    def text(self, operand: Operand, vendor: bool) -> str:
        return hex(signed(operand.bits, 64)) if isinstance(operand, Immediate) else str(operand)

    def read(self, token: str) -> Operand:
        return self.convert(parse_integer(token)) if is_number(token) else parse_operand(token)

    def convert(self, value: Any) -> Operand:
        if isinstance(value, Immediate | CodeOffset | Label):
            return value
        if not isinstance(value, int):
            raise SassError(f"{value} is not a place in the code")
        return self._distance(value) if self.prints_distance else CodeOffset(value)

    @staticmethod
    def _distance(distance: int) -> Immediate:
        if abs(distance) >= 1 << 63:
            raise SassError(f"the distance to the target, {distance:#x}, does not fit in 64 bits")
        return Immediate(distance % (1 << 64))


def put_number(field: Bits, value: int, is_signed: bool, scale: int, what: str) -> int:
    span = (1 << field.count) * scale
    least = -(span // 2) if is_signed and field.count else 0
    if not least <= value < least + span:
        raise SassError(f"{what}, {value:#x}, is outside {least:#x} to {least + span - scale:#x}")
    if value % scale:
        raise SassError(f"{what}, {value:#x}, is not a multiple of {scale}")
    return field.put(value // scale)
