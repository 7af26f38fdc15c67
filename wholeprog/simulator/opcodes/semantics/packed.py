"""Integer arithmetic on the bytes or halves of a word. A whole word counts as one piece."""

from __future__ import annotations

from collections.abc import Callable

from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import S8, S16, S32, U8, U16, U32, Value
from wholeprog.simulator.opcodes.emitter import Op, Unit
from wholeprog.simulator.opcodes.semantics.definition import (
    INTEGER_TYPES,
    computes,
    flag,
    joined,
    part_of,
    pick,
    refuse_results,
    saturated_to,
    with_signs,
)

PIECE_TYPES = {
    "32": U32,
    "U32": U32,
    "S32": S32,
    "16x2": U16,
    "U16x2": U16,
    "S16x2": S16,
    "U8x4": U8,
    "S8x4": S8,
}


def pieces(op: Op, role: str, type_: ir.Type) -> list[Value]:
    return [part_of(op.raw(role), type_, place) for place in range(32 // type_.bits)]


def write_each(op: Op, roles: str, function: Callable[..., Value]) -> None:
    """Apply a function to the operands piece by piece, and then .RELU."""
    type_ = pick(op, "type", PIECE_TYPES)
    results = [function(*row) for row in zip(*(pieces(op, role, type_) for role in roles), strict=True)]
    op.write("d", joined(*(ir.maximum(each, 0) if flag(op, "relu") else each for each in results)))


def signed_sum(op: Op, a: Value, b: Value) -> Value:
    return with_signs(op, "a", a) + with_signs(op, "b", b)


def extreme(op: Op, a: Value, b: Value) -> Value:
    return ir.select(op.predicate("ps"), ir.minimum(a, b), ir.maximum(a, b))


@computes("VIADD UVIADD", Unit.INTEGER, "type sat")
def add(op: Op) -> None:
    def total(a: Value, b: Value) -> Value:
        if not flag(op, "sat"):
            return signed_sum(op, a, b)
        return saturated_to(signed_sum(op, a.to(ir.S64), b.to(ir.S64)), a.type.scalar)

    write_each(op, "ab", total)


@computes("VIMNMX UVIMNMX", Unit.INTEGER, "type relu")
def least_or_greatest(op: Op) -> None:
    write_each(op, "ab", lambda a, b: extreme(op, a, b))


@computes("VIMNMX3", Unit.INTEGER, "type relu")
def least_or_greatest_of_three(op: Op) -> None:
    write_each(op, "abc", lambda a, b, c: extreme(op, extreme(op, a, b), c))


@computes("VIADDMNMX", Unit.INTEGER, "type relu")
def add_then_limit(op: Op) -> None:
    write_each(op, "abc", lambda a, b, c: extreme(op, signed_sum(op, a, b), c))


@computes("VABSDIFF4", Unit.INTEGER, "type accumulate")
def byte_differences(op: Op) -> None:
    """Four absolute differences, or with .ACC their sum added to `c`."""
    refuse_results(op, "pd")
    type_ = pick(op, "type", {"U8": U8, "S8": S8})
    pairs = zip(pieces(op, "a", type_), pieces(op, "b", type_), strict=True)
    differences = [(ir.maximum(a, b) - ir.minimum(a, b)).bitcast(U8) for a, b in pairs]
    total = sum((each.to(U32) for each in differences), op.read("c"))
    op.write("d", total if flag(op, "accumulate") else joined(*differences))


@computes("IDP", Unit.INTEGER, "mode atype btype")
def dot_product(op: Op) -> None:
    """Four bytes by four, or two halves by the low or high two bytes, added to `c`."""
    a, b = (pieces(op, role, pick(op, f"{role}type", INTEGER_TYPES)) for role in "ab")
    used = pick(op, "mode", {"4A": b, "2A.LO": b[:2], "2A.HI": b[2:]})
    op.write("d", sum((x.to(U32) * y.to(U32) for x, y in zip(a, used, strict=True)), op.read("c")))
