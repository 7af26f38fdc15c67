"""What differs between instruction sets, apart from which rows each has."""

from __future__ import annotations

from dataclasses import dataclass

from wholeprog.encoding.targets import Target, find_target

SM86_ONLY = ("sm_86",)
ADA = ("sm_89",)  # Ampere's encodings, and 8-bit floats
AMPERE = SM86_ONLY + ADA
HOPPER = ("sm_90",)
BLACKWELL = ("sm_121",)
BEFORE_BLACKWELL = AMPERE + HOPPER
SINCE_HOPPER = HOPPER + BLACKWELL
SINCE_ADA = ADA + SINCE_HOPPER
EVERY_ISA = AMPERE + HOPPER + BLACKWELL


@dataclass(frozen=True)
class Isa:
    """One instruction set.

    Attributes:
        uniform_bits: the width of a uniform register's field. URZ is that field's highest number.
        uniform_registers: how many there are, URZ apart.
        constant_operands: arithmetic may read `c[bank][offset]` directly.
        counts_bytes: an mbarrier counts the bytes of copies as well as arrivals, and has another layout.
        lowered_from: the instruction set whose code can be lowered to this one.
    """

    name: str
    uniform_bits: int
    uniform_registers: int
    constant_operands: bool = True
    counts_bytes: bool = False
    lowered_from: str | None = None


ISAS = {
    isa.name: isa
    for isa in (
        Isa("sm_86", uniform_bits=6, uniform_registers=63),
        Isa("sm_89", uniform_bits=6, uniform_registers=63),
        Isa("sm_90", uniform_bits=6, uniform_registers=63, counts_bytes=True),
        Isa(
            "sm_121",
            uniform_bits=8,
            uniform_registers=80,
            constant_operands=False,
            counts_bytes=True,
            lowered_from="sm_86",
        ),
    )
}


def find_isa(target: str | Target) -> Isa:
    found = find_target(target)
    return ISAS[found.extended_isa or found.isa]


def can_lower(source: Target, target: Target) -> bool:
    return find_isa(target).lowered_from == source.isa
