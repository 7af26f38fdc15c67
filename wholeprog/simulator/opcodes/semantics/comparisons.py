"""Comparisons of integers and of floats, into predicates or registers."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TypeAlias

from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import F32, F64, S64, U16, Value
from wholeprog.simulator.opcodes.emitter import Op, Unit
from wholeprog.simulator.opcodes.semantics.definition import INTEGER_TYPES, computes, flag, joined, pick
from wholeprog.simulator.opcodes.semantics.floats import single
from wholeprog.simulator.opcodes.semantics.formats import is_nan
from wholeprog.simulator.opcodes.semantics.halves import format_of, half

Test: TypeAlias = Callable[[Value, Value], Value]

COMBINATIONS: dict[str, Test] = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}

INTEGER_TESTS: dict[str, Test] = {
    "F": lambda a, b: ir.FALSE,
    "LT": operator.lt,
    "EQ": operator.eq,
    "LE": operator.le,
    "GT": operator.gt,
    "NE": operator.ne,
    "GE": operator.ge,
    "T": lambda a, b: ir.TRUE,
}

# Those that end in U also hold when either operand is NaN.
FLOAT_TESTS: dict[str, Test] = {
    **INTEGER_TESTS,
    "NE": lambda a, b: (a < b) | (a > b),
    "NUM": lambda a, b: ~(is_nan(a) | is_nan(b)),
    "NAN": lambda a, b: is_nan(a) | is_nan(b),
    "LTU": lambda a, b: ~(a >= b),
    "EQU": lambda a, b: ~((a < b) | (a > b)),
    "LEU": lambda a, b: ~(a > b),
    "GTU": lambda a, b: ~(a <= b),
    "NEU": operator.ne,
    "GEU": lambda a, b: ~(a < b),
}


def combined(op: Op, holds: Value) -> Value:
    return pick(op, "combine", COMBINATIONS)(holds, op.predicate("ps"))


def write_predicates(op: Op, first: Value, second: Value | None = None) -> None:
    """Unless it has a meaning of its own, `pd2` takes the opposite of the comparison."""
    op.write("pd", combined(op, first))
    op.write("pd2", combined(op, ~first if second is None else second))


@computes("ISETP UISETP", Unit.INTEGER, "compare type combine ex")
def compare_integers(op: Op) -> None:
    """.EX compares high words. Where they are equal, the low words' result in `ps2` decides."""
    type_ = pick(op, "type", INTEGER_TYPES)
    a, b = op.read("a", type_), op.read("b", type_)
    holds = pick(op, "compare", INTEGER_TESTS)(a, b)
    if flag(op, "ex") and op.modifiers["compare"] not in ("F", "T"):
        holds = ir.select(a == b, op.predicate("ps2"), holds)
    write_predicates(op, holds)


def singles_compare(op: Op) -> Value:
    return pick(op, "compare", FLOAT_TESTS)(single(op, "a"), single(op, "b"))


@computes("FSETP UFSETP", Unit.INTEGER, "compare ftz combine")
def compare_singles(op: Op) -> None:
    write_predicates(op, singles_compare(op))


@computes("FSET UFSET", Unit.INTEGER, "compare ftz combine bf")
def compare_singles_to_float(op: Op) -> None:
    op.write("d", ir.select(combined(op, singles_compare(op)), ir.constant(F32, 1.0), 0.0))


@computes("DSETP", Unit.FP64, "compare combine")
def compare_doubles(op: Op) -> None:
    """MIN and MAX tell whether `a` is the one to take, and in `pd2` whether both are NaN."""
    a, b, test = op.read("a", F64), op.read("b", F64), op.modifiers["compare"]
    if test not in ("MIN", "MAX"):
        write_predicates(op, pick(op, "compare", FLOAT_TESTS)(a, b))
        return
    low, high = (a, b) if test == "MIN" else (b, a)
    in_order = (low < high) | (low == high) & (low.bitcast(S64) <= high.bitcast(S64))
    write_predicates(op, in_order | is_nan(b) & ~is_nan(a), is_nan(a) & is_nan(b))


def halves_compare(op: Op) -> list[Value]:
    return [pick(op, "compare", FLOAT_TESTS)(half(op, "a", side), half(op, "b", side)) for side in (0, 1)]


@computes("HSETP2", Unit.FP16, "format compare ftz combine h_and", swizzles="ab")
def compare_halves(op: Op) -> None:
    """A predicate for each side, or with .H_AND one for both."""
    low, high = halves_compare(op)
    if flag(op, "h_and"):
        write_predicates(op, low & high)
    else:
        write_predicates(op, low, high)


@computes("HSET2", Unit.FP16, "format compare ftz combine bf", swizzles="ab")
def compare_halves_to_halves(op: Op) -> None:
    """Truth is all ones, or with .BF the number 1."""
    form = format_of(op)
    truth = ir.constant(U16, form.bias << form.fraction_bits if flag(op, "bf") else -1)
    op.write("d", joined(*(ir.select(combined(op, holds), truth, 0) for holds in halves_compare(op))))
