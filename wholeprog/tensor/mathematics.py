"""The rarer functions of the C library, under numpy's names, each with its derivative."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from wholeprog.errors import PlanError
from wholeprog.kernels.dtypes import BOOL
from wholeprog.tensor.conversion import arange, operand
from wholeprog.tensor.dtypes import tensor_dtype
from wholeprog.tensor.elementwise import applied, exp, sqrt, where
from wholeprog.tensor.graph import Apply
from wholeprog.tensor.tape import Tensor, TensorLike, record


def rsqrt(x: TensorLike) -> Tensor:
    """`1 / sqrt(x)`."""
    return applied("rsqrt", [x], lambda g, y, _: [-0.5 * g * y * y * y], least="f")


def expm1(x: TensorLike) -> Tensor:
    """`exp(x) - 1`, which keeps its precision near 0."""
    return applied("expm1", [x], lambda g, _, x: [g * exp(x)], least="f")


def exp2(x: TensorLike) -> Tensor:
    """2 to the power of `x`."""
    return applied("exp2", [x], lambda g, y, _: [g * y * math.log(2)], least="f")


def log1p(x: TensorLike) -> Tensor:
    """`log(1 + x)`, which keeps its precision near 0."""
    return applied("log1p", [x], lambda g, _, x: [g / (1 + x)], least="f")


def log2(x: TensorLike) -> Tensor:
    """The logarithm to base 2."""
    return applied("log2", [x], lambda g, _, x: [g / (x * math.log(2))], least="f")


def log10(x: TensorLike) -> Tensor:
    """The logarithm to base 10."""
    return applied("log10", [x], lambda g, _, x: [g / (x * math.log(10))], least="f")


def tan(x: TensorLike) -> Tensor:
    """The tangent of an angle in radians."""
    return applied("tan", [x], lambda g, y, _: [g * (1 + y * y)], least="f")


def arcsin(x: TensorLike) -> Tensor:
    """The inverse of `sin`."""
    return applied("asin", [x], lambda g, _, x: [g * rsqrt(1 - x * x)], least="f")


def arccos(x: TensorLike) -> Tensor:
    """The inverse of `cos`."""
    return applied("acos", [x], lambda g, _, x: [-g * rsqrt(1 - x * x)], least="f")


def arctan(x: TensorLike) -> Tensor:
    """The inverse of `tan`."""
    return applied("atan", [x], lambda g, _, x: [g / (1 + x * x)], least="f")


def arctan2(y: TensorLike, x: TensorLike) -> Tensor:
    """The angle of the point (x, y), from -pi to pi."""

    def derivative(g: Tensor, _: Tensor, y: Tensor, x: Tensor) -> list[Tensor]:
        share = g / (x * x + y * y)
        return [share * x, -share * y]

    return applied("atan2", [y, x], derivative, least="f")


def hypot(a: TensorLike, b: TensorLike) -> Tensor:
    """`sqrt(a * a + b * b)`, without overflow."""
    return applied("hypot", [a, b], lambda g, y, a, b: [g * (a / y), g * (b / y)], least="f")


def sinh(x: TensorLike) -> Tensor:
    """The hyperbolic sine."""
    return applied("sinh", [x], lambda g, _, x: [g * cosh(x)], least="f")


def cosh(x: TensorLike) -> Tensor:
    """The hyperbolic cosine."""
    return applied("cosh", [x], lambda g, _, x: [g * sinh(x)], least="f")


def arcsinh(x: TensorLike) -> Tensor:
    """The inverse of `sinh`."""
    return applied("asinh", [x], lambda g, _, x: [g / hypot(x, 1)], least="f")


def arccosh(x: TensorLike) -> Tensor:
    """The inverse of `cosh`."""
    return applied("acosh", [x], lambda g, _, x: [g / (sqrt(x - 1) * sqrt(x + 1))], least="f")


def arctanh(x: TensorLike) -> Tensor:
    """The inverse of `tanh`."""
    return applied("atanh", [x], lambda g, _, x: [g / (1 - x * x)], least="f")


def erfc(x: TensorLike) -> Tensor:
    """`1 - erf(x)`, which keeps its precision for large `x`."""
    return applied("erfc", [x], lambda g, _, x: [g * exp(-x * x) * (-2 / math.sqrt(math.pi))], least="f")


def erfinv(x: TensorLike) -> Tensor:
    """The inverse of `erf`."""
    return applied("erfinv", [x], lambda g, y, _: [g * exp(y * y) * (math.sqrt(math.pi) / 2)], least="f")


def rint(x: TensorLike) -> Tensor:
    """The nearest whole number; of two, the even one."""
    return applied("rint", [x], None)


def trunc(x: TensorLike) -> Tensor:
    """The nearest whole number towards zero."""
    return applied("trunc", [x], None)


def fmod(a: TensorLike, b: TensorLike) -> Tensor:
    """The remainder that has the sign of `a`, as in C."""
    return applied("fmod", [a, b], lambda g, _, a, b: [g, -g * trunc(a / b)])


def copysign(a: TensorLike, b: TensorLike) -> Tensor:
    """The magnitude of `a` with the sign of `b`."""
    return applied("copysign", [a, b], lambda g, y, a, _: [where(a == 0, 0, g * (y / a)), None], least="f")


def bit_cast(x: TensorLike, dtype: Any) -> Tensor:
    """The same bits as another dtype, as numpy's `view` gives them: the last axis changes to suit.

    It passes no gradient.
    """
    source, wanted = operand("bit_cast", x), tensor_dtype("bit_cast", dtype)
    if source.dtype.itemsize == wanted.itemsize:
        if wanted == BOOL:  # A bool of any other byte than 0 or 1 is undefined in C++.
            return source != 0
        return record(Apply("bit_cast"), [source], source.shape, wanted, None)
    narrow, broad = sorted([source.dtype.itemsize, wanted.itemsize])
    if not source.ndim or source.shape[-1] * source.dtype.itemsize % wanted.itemsize:
        raise PlanError(f"bit_cast: the rows of {source!r} are not a whole number of {wanted} elements")
    shape = (*source.shape[:-1], source.shape[-1] * source.dtype.itemsize // wanted.itemsize)
    bits, shifts = (
        bit_cast(source, f"u{source.dtype.itemsize}"),
        arange(0, 8 * broad, 8 * narrow, f"u{broad}"),
    )
    if wanted.itemsize == narrow:
        words = bits[..., None] >> shifts
    else:
        words = (bits.reshape((*shape, broad // narrow)) << shifts).sum(-1)
    return bit_cast(words.astype(np.dtype(f"u{wanted.itemsize}")), wanted).reshape(shape)
