"""A slot is where a word keeps an operand. It codes, prints and reads it, and lists its accesses."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self, TypeAlias

from wholeprog.encoding.sass.bits import Bits, Choice, Modifiers, bits
from wholeprog.encoding.sass.instruction import Access, RegisterFile
from wholeprog.encoding.sass.isa import EVERY_ISA, Isa
from wholeprog.encoding.sass.operands import (
    TRUE_PREDICATE,
    ZERO_REGISTER,
    ConvergenceBarrier,
    Immediate,
    Operand,
    Predicate,
    Register,
    Source,
    SpecialRegister,
    UniformPredicate,
    UniformRegister,
)
from wholeprog.encoding.sass.syntax import kind_of, parse_operand
from wholeprog.errors import SassError

Width: TypeAlias = int | Callable[[Modifiers], int]
Operands: TypeAlias = Mapping[str, Operand]


@dataclass(frozen=True, kw_only=True)
class Slot:
    """What all slots have.

    Attributes:
        width: how many registers the operand spans, or a function from the modifiers to that.
        default: what the operand is when it is left out. Without one it must be given.
        printed_on: the ISAs on which nvdisasm prints the operand even when it has its default.
        added: it is added to the operand before, and no comma stands between them.
        borrowed: those of its bits that another slot owns. The row's `agree` holds the two together.
        counted_by: for a register, the bits of the `mask` operand that each stand for one of a run.
    """

    written: bool = False
    width: Width = 1
    default: Operand | None = None
    printed_on: tuple[str, ...] = ()
    added: bool = False
    borrowed: int = 0
    counted_by: int = 0

    tokens: ClassVar[int] = 1  # how many comma-separated pieces its text has
    accesses_follow: ClassVar[str | None] = None  # the role whose operand `accesses` takes, if not its own

    def but(self, **changes: Any) -> Self:
        return replace(self, **changes)

    def on(self, isa: Isa, uniform: bool) -> Self:
        """This slot as `isa` has it; with `uniform`, as the opcode's twin on the uniform datapath has it."""
        return replace(self, printed_on=EVERY_ISA if isa.name in self.printed_on else ())

    def under(self, modifiers: Modifiers) -> Self:
        return replace(self, width=self.width(modifiers)) if callable(self.width) else self

    @property
    def count(self) -> int:
        assert isinstance(self.width, int), "the modifiers have not been applied"
        return self.width

    @property
    def kinds(self) -> tuple[str, ...]:
        """The results of `kind_of` that it takes, the usual one first."""
        raise NotImplementedError

    @property
    def mask(self) -> int:
        raise NotImplementedError

    def decode(self, word: int) -> Operand:
        raise NotImplementedError

    def encode(self, operand: Any) -> int:
        """The bits for an operand of one of `kinds`, or a PlanError that says why there are none."""
        raise NotImplementedError

    def text(self, operand: Any, vendor: bool) -> str:
        """With `vendor`, leave out what nvdisasm leaves out."""
        return str(operand)

    def read(self, token: str) -> Operand:
        return parse_operand(token)

    def convert(self, value: Any) -> Operand:
        """The operand that a caller of `build` means by `value`."""
        operand: Operand = value
        return operand

    def accesses(self, role: str, operand: Any) -> Iterator[Access]:
        return iter(())


@dataclass(frozen=True, kw_only=True)
class DecoratedSlot(Slot):
    """A slot for a `Source`. Each decoration that it can take has the number of its bit."""

    negate: int | None = None
    absolute: int | None = None
    invert: int | None = None
    swizzle: Choice | None = None

    @cached_property
    def decoration_mask(self) -> int:
        signs = sum(1 << bit for bit in (self.negate, self.absolute, self.invert) if bit is not None)
        return signs | (self.swizzle.field.mask if self.swizzle else 0)

    def decode_decorations(self, word: int) -> dict[str, Any]:
        swizzle = ""
        if self.swizzle:
            code = self.swizzle.field.get(word)
            if code not in self.swizzle.values:
                raise SassError(f"{code} is no known swizzle")
            swizzle = self.swizzle.values[code]
        return {
            "negate": _is_set(word, self.negate),
            "absolute": _is_set(word, self.absolute),
            "invert": _is_set(word, self.invert),
            "swizzle": swizzle,
        }

    def encode_decorations(self, operand: Source) -> int:
        word = (
            _set(operand.negate, self.negate, operand, "be negated")
            | _set(operand.absolute, self.absolute, operand, "take an absolute value")
            | _set(operand.invert, self.invert, operand, "be inverted")
        )
        codes = self.swizzle.codes if self.swizzle else {"": 0}
        if operand.swizzle not in codes:
            choices = ", ".join(f".{name}" if name else "no suffix" for name in codes)
            raise SassError(f"{operand} has the wrong suffix; here it takes {choices}")
        return word | (self.swizzle.field.put(codes[operand.swizzle]) if self.swizzle else 0)


@dataclass(frozen=True)
class RegisterField:
    """The bits of a register's number. The highest number is the zero register, illegal with `nonzero`."""

    start: int
    uniform: bool = False
    size: int = 8
    registers: int = ZERO_REGISTER
    nonzero: bool = False

    def on(self, isa: Isa, uniform: bool = False) -> RegisterField:
        if self.uniform or uniform:
            return RegisterField(self.start, True, isa.uniform_bits, isa.uniform_registers)
        return self

    @property
    def mask(self) -> int:
        return (1 << self.size) - 1 << self.start

    def index(self, word: int) -> int:
        number = word & self.mask
        return ZERO_REGISTER if number == self.mask else number >> self.start

    def encode(self, register: Register | UniformRegister, count: int) -> int:
        index, file = register.index, "UR" if self.uniform else "R"
        if index == ZERO_REGISTER:
            if self.nonzero:
                raise SassError(f"{file}Z cannot stand here")
            return self.mask
        if not 0 <= index <= self.registers - count:
            span = f"{file}{index}" if count == 1 else f"{file}{index} to {file}{index + count - 1}"
            raise SassError(f"{span} is out of range; the last register is {file}{self.registers - 1}")
        alignment = min(1 << (count - 1).bit_length(), 4)
        if index % alignment:
            raise SassError(
                f"{file}{index} is misaligned: {count} registers must start at a multiple of {alignment}"
            )
        return index << self.start


def register_access(role: str, register: object, count: int, written: bool = False) -> Iterator[Access]:
    if isinstance(register, Register | UniformRegister) and register.index != ZERO_REGISTER:
        yield Access(role, "R" if isinstance(register, Register) else "UR", register.index, count, written)


@dataclass(frozen=True)
class RegisterSlot(DecoratedSlot):
    """A register or a uniform register. `reuse` is the bit of its hint, on the ISAs in `reuse_on`.

    With `swizzle_inside` it prints as `|R0.H1|` and not as `|R0|.H1`.
    """

    field: RegisterField
    reuse: int | None = None
    reuse_on: tuple[str, ...] = EVERY_ISA
    swizzle_inside: bool = False

    def on(self, isa: Isa, uniform: bool) -> Self:
        field = self.field.on(isa, uniform)
        reuse = self.reuse if isa.name in self.reuse_on and not field.uniform else None
        default = self.default
        if field.uniform and isinstance(default, Register):
            default = UniformRegister(default.index)
        return replace(super().on(isa, uniform), field=field, reuse=reuse, default=default)

    @property
    def kinds(self) -> tuple[str, ...]:
        return ("UR",) if self.field.uniform else ("R",)

    @property
    def mask(self) -> int:
        return self.field.mask | self.decoration_mask | (1 << self.reuse if self.reuse else 0)

    def decode(self, word: int) -> Operand:
        if self.field.uniform:
            return UniformRegister(self.field.index(word), **self.decode_decorations(word))
        return Register(self.field.index(word), _is_set(word, self.reuse), **self.decode_decorations(word))

    def encode(self, operand: Register | UniformRegister) -> int:
        reuse = _set(isinstance(operand, Register) and operand.reuse, self.reuse, operand, "take .reuse")
        return self.field.encode(operand, self.count) | self.encode_decorations(operand) | reuse

    def text(self, operand: Register | UniformRegister, vendor: bool) -> str:
        if self.swizzle_inside and operand.absolute:
            return "".join(str(operand).rsplit("|", 1)) + "|"
        return str(operand)

    def accesses(self, role: str, operand: Any) -> Iterator[Access]:
        return register_access(role, operand, self.count, self.written)


@dataclass(frozen=True)
class RepeatedRegisterSlot(RegisterSlot):
    """One register that holds two arguments, and that nvdisasm prints once for each."""

    tokens: ClassVar[int] = 2

    def text(self, operand: Register | UniformRegister, vendor: bool) -> str:
        return f"{operand}, {operand}"

    def read(self, token: str) -> Operand:
        first, second = token.split(",")
        if first != second:
            raise SassError(f"one register holds both arguments, so {first} and {second} cannot differ")
        return parse_operand(first)


@dataclass(frozen=True)
class PredicateSlot(Slot):
    """Three bits of number, and for a source the bit above them negates. `complemented` makes zero PT.

    `also_read` marks a result whose old value matters.
    """

    start: int
    uniform: bool = False
    complemented: bool = False
    also_read: bool = False

    def on(self, isa: Isa, uniform: bool) -> Self:
        uniform = uniform or self.uniform
        default = self.default
        if uniform and isinstance(default, Predicate):
            default = UniformPredicate(default.index, default.negate)
        return replace(super().on(isa, uniform), uniform=uniform, default=default)

    @property
    def kinds(self) -> tuple[str, ...]:
        return ("UP",) if self.uniform else ("P",)

    @property
    def mask(self) -> int:
        return bits(self.start, 3 if self.written else 4).mask

    def decode(self, word: int) -> Predicate | UniformPredicate:
        code = (word & self.mask) >> self.start
        index = code & 7 ^ 7 * self.complemented
        return (UniformPredicate if self.uniform else Predicate)(index, bool(code & 8))

    def encode(self, operand: Predicate | UniformPredicate) -> int:
        if not 0 <= operand.index <= TRUE_PREDICATE:
            raise SassError(f"there is no {operand}; the last predicate is number {TRUE_PREDICATE - 1}")
        negate = _set(operand.negate, None if self.written else self.start + 3, operand, "be negated")
        return (operand.index ^ 7 * self.complemented) << self.start | negate

    def accesses(self, role: str, operand: Any) -> Iterator[Access]:
        if operand.index != TRUE_PREDICATE:
            for written in (False,) * self.also_read + (self.written,):
                yield Access(role, "UP" if self.uniform else "P", operand.index, 1, written)


@dataclass(frozen=True)
class NamedSlot(Slot):
    """One of a list of (code, operand): special registers, barriers, scoreboards or uniform registers.

    `also_read` marks a written barrier whose old value matters.
    """

    field: Bits
    names: tuple[tuple[int, Operand], ...]
    also_read: bool = False

    @cached_property
    def _codes(self) -> dict[Operand, int]:
        return {operand: code for code, operand in self.names}

    @property
    def kinds(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(kind_of(operand) for _, operand in self.names))

    @property
    def mask(self) -> int:
        return self.field.mask

    def decode(self, word: int) -> Operand:
        code = self.field.get(word)
        if (operand := dict(self.names).get(code)) is None:
            raise SassError(f"{code} is the number of no known {self.kinds[0]}")
        return operand

    def encode(self, operand: Operand) -> int:
        if operand not in self._codes:
            first, last = self.names[0][1], self.names[-1][1]
            raise SassError(f"{operand} is not among the {len(self.names)} names here, {first} to {last}")
        return self.field.put(self._codes[operand])

    def accesses(self, role: str, operand: Any) -> Iterator[Access]:
        if isinstance(operand, ConvergenceBarrier):
            if self.also_read:
                yield Access(role, "B", operand.index, 1, False)
            yield Access(role, "B", operand.index, 1, self.written)
        yield from register_access(role, operand, 1)


@dataclass(frozen=True)
class PredicateFileSlot(Slot):
    """PR or UPR: the predicates that the instruction's `mask` selects. It takes no bits."""

    name: str = "PR"

    accesses_follow: ClassVar[str | None] = "mask"

    def on(self, isa: Isa, uniform: bool) -> Self:
        name = "UPR" if uniform else self.name
        return replace(self, name=name, default=SpecialRegister(name), printed_on=EVERY_ISA)

    @property
    def kinds(self) -> tuple[str, ...]:
        return ("SR",)

    @property
    def mask(self) -> int:
        return 0

    def decode(self, word: int) -> Operand:
        return SpecialRegister(self.name)

    def encode(self, operand: SpecialRegister) -> int:
        if operand.name != self.name:
            raise SassError(f"{operand} cannot stand here; only {self.name} can")
        return 0

    def accesses(self, role: str, operand: Any) -> Iterator[Access]:
        file: RegisterFile = "UP" if self.name == "UPR" else "P"
        for index in range(TRUE_PREDICATE):
            if isinstance(operand, Immediate) and not operand.bits >> index & 1:
                continue
            if self.written and not isinstance(operand, Immediate):  # it may keep its old value
                yield Access(role, file, index, 1, False)
            yield Access(role, file, index, 1, self.written)


def _is_set(word: int, bit: int | None) -> bool:
    return bit is not None and bool(word >> bit & 1)


def _set(wanted: bool, bit: int | None, operand: object, action: str) -> int:
    if not wanted:
        return 0
    if bit is None:
        raise SassError(f"{operand} cannot {action} here")
    return 1 << bit
