"""Fused multiply-adds in all four rounding modes.

For f32, which `expf` rounds down, they are worked out in f64. For f64 the host's rounding mode is changed.
LLVM assumes round-to-nearest, and moves arithmetic across a change of mode even when asked not to. So the
arithmetic stands in a routine of its own, which is compiled apart, and the mode changes only round its call.
"""

from __future__ import annotations

from functools import cache

from wholeprog.encoding.targets import WARP_SIZE
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import Value
from wholeprog.simulator.jit.native.values import alike, emit, writing
from wholeprog.simulator.opcodes.semantics.formats import SINGLE, rounded, sum_to_odd

DOUBLES = ir.F64.vector(WARP_SIZE)
_LLVM_MODES = {"RZ": 0, "RN": 1, "RP": 2, "RM": 3}


def multiply_add(a: Value, b: Value | float, c: Value | float, rounding: str) -> Value:
    if rounding == "RN":
        return ir.intrinsic("fma", a, b, c)
    if a.type.bits == 64:
        return _in_mode(rounding)(*alike(a, b, c))
    a, b, c = (each.to(ir.F64) for each in alike(a, b, c))
    # Negating both terms changes nothing but the zero that they cancel to, which must be -0 under .RM.
    total = -sum_to_odd(-a * b, -c) if rounding == "RM" else sum_to_odd(a * b, c)
    return rounded(total, SINGLE, rounding).bitcast(ir.F32)


def add(a: Value, b: Value, rounding: str) -> Value:
    return a + b if rounding == "RN" else multiply_add(a, 1.0, b, rounding)


def multiply(a: Value, b: Value, rounding: str) -> Value:
    """The addend is the zero that, in this mode, leaves the sign of either zero as it is."""
    return a * b if rounding == "RN" else multiply_add(a, b, 0.0 if rounding == "RM" else -0.0, rounding)


@cache
def _in_mode(rounding: str) -> ir.Routine:
    @ir.routine(DOUBLES, DOUBLES, DOUBLES, DOUBLES, name=f"directed.{rounding}")
    def switch(a: Value, b: Value, c: Value) -> Value:
        _set_mode(rounding)
        result = _in_host_mode(a, b, c)
        _set_mode("RN")
        return result

    return switch


@ir.routine(DOUBLES, DOUBLES, DOUBLES, DOUBLES)
def _in_host_mode(a: Value, b: Value, c: Value) -> Value:
    return ir.intrinsic("fma", a, b, c)


def _set_mode(rounding: str) -> None:
    writing.body.declarations["declare void @llvm.set.rounding(i32)"] = None
    emit(f"call void @llvm.set.rounding(i32 {_LLVM_MODES[rounding]})")
