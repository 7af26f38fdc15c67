"""Operators that work element by element."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch

import wholeprog.tensor as wt
from wholeprog.dtypes import is_float
from wholeprog.errors import PlanError
from wholeprog.kernels.dtypes import I64
from wholeprog.pytorch.arrays import numpy_dtype
from wholeprog.pytorch.rules.table import Function, Site, converted, rule
from wholeprog.pytorch.sizes import Dynamic
from wholeprog.tensor.elementwise import applied
from wholeprog.tensor.tape import Tensor


def _is_negative(x: Tensor) -> Tensor:
    return wt.copysign(1, x) < 0 if is_float(x.dtype) else x < 0


# Each gets its operands in the dtype in which the result is computed.
_ARITHMETIC: dict[str, Function] = {
    "abs": wt.abs,
    "acos": wt.arccos,
    "acosh": wt.arccosh,
    "asin": wt.arcsin,
    "asinh": wt.arcsinh,
    "atan": wt.arctan,
    "atan2": wt.arctan2,
    "atanh": wt.arctanh,
    "bitwise_and.Tensor bitwise_and.Scalar bitwise_and.Scalar_Tensor": operator.and_,
    "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar": operator.lshift,
    "__lshift__.Scalar __lshift__.Tensor": operator.lshift,
    "bitwise_not": operator.invert,
    "bitwise_or.Tensor bitwise_or.Scalar bitwise_or.Scalar_Tensor": operator.or_,
    "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar": operator.rshift,
    "__rshift__.Scalar __rshift__.Tensor": operator.rshift,
    "bitwise_xor.Tensor bitwise_xor.Scalar bitwise_xor.Scalar_Tensor": operator.xor,
    "copysign.Tensor copysign.Scalar": wt.copysign,
    "cos": wt.cos,
    "cosh": wt.cosh,
    "div.Tensor div.Scalar": operator.truediv,
    "erf": wt.erf,
    "erfc": wt.erfc,
    "erfinv": wt.erfinv,
    "exp": wt.exp,
    "exp2": wt.exp2,
    "expm1": wt.expm1,
    "fmax": lambda a, b: wt.where((a != a) | (b > a), b, a),
    "fmin": lambda a, b: wt.where((a != a) | (b < a), b, a),
    "hypot": wt.hypot,
    "lgamma": lambda x: applied("lgamma", [x], _no_derivative),
    "log": wt.log,
    "log10": wt.log10,
    "log1p": wt.log1p,
    "log2": wt.log2,
    "maximum": wt.maximum,
    "minimum": wt.minimum,
    "mul.Tensor mul.Scalar": operator.mul,
    "neg": operator.neg,
    "reciprocal": lambda x: 1 / x,
    "relu": wt.relu,
    "rsqrt": wt.rsqrt,
    "sigmoid": wt.sigmoid,
    "sign": lambda x: (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype),
    "silu": wt.silu,
    "sin": wt.sin,
    "sinh": wt.sinh,
    "sqrt": wt.sqrt,
    "tan": wt.tan,
    "tanh": wt.tanh,
}
# These jump, so a 16-bit operand's last bit matters.
_ROUNDING: dict[str, Function] = {
    "ceil": wt.ceil,
    "floor": wt.floor,
    "floor_divide floor_divide.Scalar": operator.floordiv,
    "fmod.Tensor fmod.Scalar": wt.fmod,
    "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": operator.mod,
    "round": wt.rint,
    "trunc": wt.trunc,
}
_LOGICAL: dict[str, Function] = {
    "logical_and": operator.and_,
    "logical_not": operator.invert,
    "logical_or": operator.or_,
    "logical_xor": operator.xor,
}
_TESTS: dict[str, Function] = {
    "isinf": lambda x: abs(x) == math.inf,
    "isnan": lambda x: x != x,
    "signbit": _is_negative,
}


def _no_derivative(*_: Tensor) -> list[Tensor]:
    raise PlanError("lgamma has no gradient on the tape")


def _computing(function: Function) -> Function:
    return lambda at, *operands: function(*map(at.computed, operands))


def _testing(function: Function) -> Function:
    return lambda _, x: function(x)


def _comparing(function: Function) -> Function:
    def compare(at: Site, a: Tensor, b: Any) -> Any:
        other = at.examples[b] if isinstance(b, Tensor) else b
        if isinstance(b, Dynamic):
            other = 0.0 if is_float(b.value.dtype) else 0
        dtype = numpy_dtype(torch.result_type(at.examples[a], other))
        return function(converted(a, dtype), converted(b, dtype))

    return compare


for _table, _wrapped, _rounded in (
    (_ARITHMETIC, _computing, False),
    (_ROUNDING, _computing, True),
    (_LOGICAL, _computing, True),
    (_TESTS, _testing, True),
    (
        {
            f"{name}.Tensor {name}.Scalar": getattr(operator, name)
            for name in ("eq", "ne", "lt", "le", "gt", "ge")
        },
        _comparing,
        True,
    ),
):
    for _names, _function in _table.items():
        rule(_names, rounded=_rounded)(_wrapped(_function))


@rule("add.Tensor add.Scalar")
def add(at: Site, a: Any, b: Any, alpha: Any) -> Tensor:
    return at.computed(a) + scaled(at, b, alpha)


@rule("sub.Tensor sub.Scalar")
def subtract(at: Site, a: Any, b: Any, alpha: Any) -> Tensor:
    return at.computed(a) - scaled(at, b, alpha)


def scaled(at: Site, x: Any, factor: Any) -> Tensor:
    return at.computed(x) if factor == 1 else at.computed(x) * at.computed(factor)


@rule("div.Tensor_mode div.Scalar_mode", rounded=True)
def divide(at: Site, a: Any, b: Any, rounding_mode: str | None) -> Tensor:
    a, b = at.computed(a), at.computed(b)
    if rounding_mode == "trunc":
        return wt.trunc((a / b).astype(at.dtype)) if is_float(a.dtype) else (a - wt.fmod(a, b)) // b
    return wt.asarray(a // b if rounding_mode else a / b)


@rule("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar")
def power(at: Site, base: Any, exponent: Any) -> Tensor:
    base = at.computed(base)
    if isinstance(exponent, int | float):
        if exponent in (0, 1, 2, 3):
            return wt.asarray(base ** int(exponent))
        if exponent in (0.5, -0.5):
            return wt.sqrt(base) if exponent > 0 else wt.rsqrt(base)
    exponent = at.computed(exponent)
    return wt.asarray(base**exponent) if is_float(base.dtype) else applied("power", [base, exponent], None)


@rule("clamp clamp.Tensor")
def clamp(at: Site, x: Tensor, least: Any, most: Any) -> Tensor:
    return wt.clip(at.computed(x), *(None if each is None else at.computed(each) for each in (least, most)))


@rule("gelu")
def gelu(at: Site, x: Tensor, approximate: str) -> Tensor:
    return wt.gelu(at.computed(x), approximate=approximate == "tanh")


@rule("where.self")
def where(at: Site, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return wt.where(condition, at.computed(a), at.computed(b))


@rule("_to_copy prims.convert_element_type")
def convert(at: Site, x: Tensor) -> Tensor:
    if is_float(x.dtype) and at.dtype.kind in "iu" and at.dtype.itemsize < I64.itemsize:
        x = x.astype(I64)  # As on a CPU, a value that does not fit then wraps.
    return x.astype(at.dtype)


@rule("copy")
def copy(at: Site, _: Tensor, source: Any) -> Tensor:
    values = converted(source, at.dtype)
    return wt.broadcast_to(values.reshape(values.shape[max(values.ndim - len(at.shape), 0) :]), at.shape)


@rule("detach")
def detach(_: Site, x: Tensor) -> Tensor:
    return wt.stop_gradient(x)
