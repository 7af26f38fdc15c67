"""MUFU, the special function unit."""

from __future__ import annotations

import math
from collections.abc import Callable

from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import F32, F64, U32, Value
from wholeprog.simulator.opcodes.emitter import Op, Unit
from wholeprog.simulator.opcodes.semantics import approximations
from wholeprog.simulator.opcodes.semantics.conversions import source_float, write_float
from wholeprog.simulator.opcodes.semantics.definition import computes, pick
from wholeprog.simulator.opcodes.semantics.formats import (
    DOUBLE,
    FLOAT_FORMATS,
    SINGLE,
    bits_of,
    flushed,
    is_nan,
    normal,
)

FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "RCP": lambda x: 1.0 / x,
    "RSQ": lambda x: 1.0 / ir.intrinsic("sqrt", x),
    "SQRT": lambda x: ir.intrinsic("sqrt", x),
    "EX2": approximations.exp2,
    "LG2": approximations.log2,
    "SIN": approximations.sine,
    "COS": approximations.cosine,
    "TANH": approximations.tanh,
}
HIGH_WORD_FUNCTIONS = {"RCP64H": FUNCTIONS["RCP"], "RSQ64H": FUNCTIONS["RSQ"]}


@computes("MUFU", Unit.TRANSCENDENTAL, "function type", swizzles="a", flops=1)
def approximate(op: Op) -> None:
    """Denormal operands and results are zero, except for f16 and for TANH."""
    name = op.modifiers["function"]
    function, form = pick(op, "function", FUNCTIONS | HIGH_WORD_FUNCTIONS), pick(op, "type", FLOAT_FORMATS)
    if name in HIGH_WORD_FUNCTIONS:
        op.write("d", on_high_word(function, bits_of(op.read("a", F32))))
    elif name == "TANH":
        write_float(op, function(source_float(op, "a", form)), form)
    elif name == "EX2" and form != SINGLE:
        # Recorded 16-bit results are cut, not rounded. Overflow still gives infinity.
        power = function(normal(source_float(op, "a", form)))
        too_large = power.to(F64) >= 2.0 ** (form.bias + 1)
        write_float(op, ir.select(too_large, math.inf, power), form, "RZ")
    else:
        write_float(op, normal(function(normal(source_float(op, "a", form)))), form)


def on_high_word(function: Callable[[Value], Value], word: Value) -> Value:
    """The high word of a double's first approximation, from the operand's high word alone."""
    result = function(flushed(word.to(ir.U64) << 32, DOUBLE).bitcast(F64))
    return ir.select(is_nan(result), SINGLE.nan, (flushed(bits_of(result), DOUBLE) >> 32).to(U32))
