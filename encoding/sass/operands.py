"""The values that an instruction's operands take. All are frozen, hashable and the same on every target."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self, TypeAlias

ZERO_REGISTER = 255  # the index of RZ, and of URZ whatever number a target encodes it as
TRUE_PREDICATE = 7  # the index of PT and UPT


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class Source:
    """What may be done to a value as it is read: `-x`, `|x|`, `~x` and a selection such as `x.H0_H0`.

    The swizzle applies first, then `absolute`, then `negate`. An empty swizzle is the whole value, or for
    a conversion from a narrow type its lowest part.
    """

    negate: bool = False
    absolute: bool = False
    invert: bool = False
    swizzle: str = ""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self}>"

    def __neg__(self) -> Self:
        return replace(self, negate=not self.negate)

    def __abs__(self) -> Self:
        return replace(self, negate=False, absolute=True)

    def __invert__(self) -> Self:
        return replace(self, invert=not self.invert)

    @property
    def _suffix(self) -> str:
        return f".{self.swizzle}" if self.swizzle else ""

    def _with_signs(self, text: str) -> str:
        return "-" * self.negate + "~" * self.invert + (f"|{text}|" if self.absolute else text)


@dataclass(frozen=True, slots=True, repr=False)
class Register(Source):
    """R0 to R254, or RZ. A wide operand is named by its first register. `reuse` is the operand-cache hint."""

    index: int
    reuse: bool = False

    def __str__(self) -> str:
        name = "RZ" if self.index == ZERO_REGISTER else f"R{self.index}"
        return self._with_signs(name) + ".reuse" * self.reuse + self._suffix


@dataclass(frozen=True, slots=True, repr=False)
class UniformRegister(Source):
    """A register that a whole warp shares: UR0 and up, or URZ."""

    index: int

    def __str__(self) -> str:
        name = "URZ" if self.index == ZERO_REGISTER else f"UR{self.index}"
        return self._with_signs(name + self._suffix)


@dataclass(frozen=True, slots=True)
class Predicate:
    """P0 to P6, or PT. `~P0` is `!P0`."""

    index: int
    negate: bool = False

    def __invert__(self) -> Self:
        return replace(self, negate=not self.negate)

    def __str__(self) -> str:
        return "!" * self.negate + ("PT" if self.index == TRUE_PREDICATE else f"P{self.index}")


@dataclass(frozen=True, slots=True)
class UniformPredicate:
    """UP0 to UP6, or UPT."""

    index: int
    negate: bool = False

    def __invert__(self) -> Self:
        return replace(self, negate=not self.negate)

    def __str__(self) -> str:
        return "!" * self.negate + ("UPT" if self.index == TRUE_PREDICATE else f"UP{self.index}")


@dataclass(frozen=True, slots=True)
class Immediate:
    """The bits that the operation sees, as an unsigned number.

    An integer is in two's complement at the operation's width. A float is its IEEE pattern: all 64 bits of
    a double, though a word may hold only the upper 32, and two halves packed with the second in bits 16-31.
    """

    bits: int

    def __str__(self) -> str:
        return hex(self.bits)


@dataclass(frozen=True, slots=True, repr=False)
class Constant(Source):
    """`c[bank][index + offset]`, in bytes. `index` is None where only zero would be added."""

    bank: int
    offset: int
    index: Register | UniformRegister | None = None

    def __str__(self) -> str:
        place = _sum_text([self.index] if self.index else [], self.offset)
        return self._with_signs(f"c[{self.bank:#x}][{place}]{self._suffix}")


@dataclass(frozen=True, slots=True)
class Address:
    """`desc[descriptor][base * scale + uniform + offset]`, in bytes.

    Attributes:
        wide: `base` is a 64-bit pair, written `R2.64`. Otherwise it is one register, zero-extended.
        uniform: is a pair in global and generic addresses, and one register in shared and local ones.
        descriptor: the pair that holds the cache policy of a global or generic access.
        explicit: sm_86 marks a descriptor that the program chose itself, and nvdisasm prints only those.
            It is written `desc.explicit[UR4]`. Other targets have no such mark, and ignore this.
    """

    base: Register
    offset: int = 0
    wide: bool = False
    scale: int = 1
    uniform: UniformRegister | None = None
    descriptor: UniformRegister | None = None
    explicit: bool = False

    def __str__(self) -> str:
        base = f"{self.base}{'.64' * self.wide}" + (f".X{self.scale}" if self.scale != 1 else "")
        terms: list[object] = [] if base == "RZ" and (self.uniform or self.offset) else [base]
        if self.uniform:
            terms.append(self.uniform)
        descriptor = f"desc{'.explicit' * self.explicit}[{self.descriptor}]" if self.descriptor else ""
        return f"{descriptor}[{_sum_text(terms, self.offset)}]"


@dataclass(frozen=True, slots=True)
class CachePolicy:
    """`desc[UR4]` as an operand by itself: the pair that holds the cache policy of a bulk copy."""

    register: UniformRegister

    def __str__(self) -> str:
        return f"desc[{self.register}]"


@dataclass(frozen=True, slots=True)
class SpecialRegister:
    """A name as nvdisasm prints it: "SR_TID.X", "SR_LANEID", "SRZ"; also "PR" and "UPR", the predicates."""

    name: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, slots=True)
class ConvergenceBarrier:
    """B0 to B15, as BSSY and BSYNC use them."""

    index: int

    def __str__(self) -> str:
        return f"B{self.index}"


@dataclass(frozen=True, slots=True)
class Scoreboard:
    """SB0 to SB5, as DEPBAR names them."""

    index: int

    def __str__(self) -> str:
        return f"SB{self.index}"


@dataclass(frozen=True, slots=True)
class CodeOffset:
    """A branch target, in bytes from the start of the code. A word holds it as a distance."""

    offset: int

    def __str__(self) -> str:
        return hex(self.offset)


@dataclass(frozen=True, slots=True)
class Label:
    """A named place in the code. It stands for a branch target, or for an immediate that holds its offset."""

    name: str

    def __str__(self) -> str:
        return f"`({self.name})"


Operand: TypeAlias = (
    Register
    | UniformRegister
    | Predicate
    | UniformPredicate
    | Immediate
    | Constant
    | Address
    | CachePolicy
    | SpecialRegister
    | ConvergenceBarrier
    | Scoreboard
    | CodeOffset
    | Label
)

RZ = Register(ZERO_REGISTER)
URZ = UniformRegister(ZERO_REGISTER)
PT = Predicate(TRUE_PREDICATE)
UPT = UniformPredicate(TRUE_PREDICATE)


def _sum_text(terms: list[object], offset: int) -> str:
    return "+".join(map(str, [*terms, hex(offset)] if offset or not terms else terms))
