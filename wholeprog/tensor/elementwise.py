"""Arithmetic, comparisons and activations, each with its derivative. At a kink it is PyTorch's."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from wholeprog.errors import PlanError
from wholeprog.tensor.conversion import of_one_dtype, ones, operand, require_flags
from wholeprog.tensor.dtypes import BOOL
from wholeprog.tensor.graph import Apply
from wholeprog.tensor.shapes import broadcast, common_shape
from wholeprog.tensor.tape import Tensor, TensorLike, record, with_pullback

# From the result's gradient, the result and the operands to the operands' gradients.
_Derivative = Callable[..., Sequence[Tensor | None]]

_LARGEST_MULTIPLIED_POWER = 4  # of a float: beyond it, multiplying rounds more than `pow` does
_GELU_CUBIC = 0.044715


def _broadcast_together(name: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    shape = common_shape(name, *(each.shape for each in tensors))
    return [broadcast(name, each, shape) for each in tensors]


def _apply(
    name: str, values: Sequence[TensorLike], derivative: _Derivative | None, least: str = "i"
) -> Tensor:
    """The function of that name in functions.cuh. `least` is the lowest kind of dtype that it computes in."""
    inputs = _broadcast_together(name, of_one_dtype(name, *values, least=least))
    pullback = (lambda gradient: derivative(gradient, result, *inputs)) if derivative else None
    result: Tensor = record(Apply(name), inputs, inputs[0].shape, inputs[0].dtype, pullback)
    return result


def add(a: TensorLike, b: TensorLike) -> Tensor:
    return _apply("add", [a, b], lambda g, *_: [g, g])


def subtract(a: TensorLike, b: TensorLike) -> Tensor:
    return _apply("subtract", [a, b], lambda g, *_: [g, -g])


def multiply(a: TensorLike, b: TensorLike) -> Tensor:
    return _apply("multiply", [a, b], lambda g, _, a, b: [g * b, g * a])


def divide(a: TensorLike, b: TensorLike) -> Tensor:
    return _apply("divide", [a, b], lambda g, y, _, b: [g / b, -(g / b) * y], least="f")


def floor_divide(a: TensorLike, b: TensorLike) -> Tensor:
    return _apply("floor_divide", [a, b], None)


def remainder(a: TensorLike, b: TensorLike) -> Tensor:
    return _apply("remainder", [a, b], lambda g, _, a, b: [g, -g * (a // b)])


def power(base: TensorLike, exponent: TensorLike) -> Tensor:
    base, other = of_one_dtype("power", base, exponent, least="i")
    exact = base.dtype.kind != "f"
    if isinstance(exponent, int | np.integer) and 0 <= exponent <= (
        math.inf if exact else _LARGEST_MULTIPLIED_POWER
    ):
        return _multiplied_power(base, int(exponent))
    if exact:
        raise PlanError(
            f"power: a power of {base.dtype} must be a constant from 0 up; convert it with astype"
        )

    def derivative(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> list[Tensor]:
        return [where(b == 0, 0, g * b * a ** (b - 1)), where((a == 0) & (b >= 0), 0, g * y * log(a))]

    return _apply("power", [base, other], derivative)


def _multiplied_power(base: Tensor, exponent: int) -> Tensor:
    if exponent <= 1:
        return base if exponent else with_pullback(ones(base.shape, base.dtype), [base], None)
    half = _multiplied_power(base, exponent // 2)
    return half * half * base if exponent % 2 else half * half


def negative(x: TensorLike) -> Tensor:
    return _apply("negative", [x], lambda g, *_: [-g])


def abs(x: TensorLike) -> Tensor:
    return _apply("abs", [x], lambda g, _, x: [where(x > 0, g, where(x < 0, -g, 0))])


def floor(x: TensorLike) -> Tensor:
    return _apply("floor", [x], None)


def ceil(x: TensorLike) -> Tensor:
    return _apply("ceil", [x], None)


def exp(x: TensorLike) -> Tensor:
    return _apply("exp", [x], lambda g, y, _: [g * y], least="f")


def log(x: TensorLike) -> Tensor:
    return _apply("log", [x], lambda g, _, x: [g / x], least="f")


def sqrt(x: TensorLike) -> Tensor:
    return _apply("sqrt", [x], lambda g, y, _: [g / (y + y)], least="f")


def sin(x: TensorLike) -> Tensor:
    return _apply("sin", [x], lambda g, _, x: [g * cos(x)], least="f")


def cos(x: TensorLike) -> Tensor:
    return _apply("cos", [x], lambda g, _, x: [-g * sin(x)], least="f")


def tanh(x: TensorLike) -> Tensor:
    return _apply("tanh", [x], lambda g, y, _: [g * (1 - y * y)], least="f")


def erf(x: TensorLike) -> Tensor:
    return _apply("erf", [x], lambda g, _, x: [g * exp(-x * x) * (2 / math.sqrt(math.pi))], least="f")


def sigmoid(x: TensorLike) -> Tensor:
    return _apply("sigmoid", [x], lambda g, y, _: [g * y * (1 - y)], least="f")


def relu(x: TensorLike) -> Tensor:
    # By the result, so that training keeps no copy of the operand.
    return _apply("relu", [x], lambda g, y, _: [where(y <= 0, 0, g)])


def silu(x: TensorLike) -> Tensor:
    def derivative(g: Tensor, _: Tensor, x: Tensor) -> list[Tensor]:
        gate = sigmoid(x)
        return [g * gate * (1 + x * (1 - gate))]

    return _apply("silu", [x], derivative, least="f")


def gelu(x: TensorLike, *, approximate: bool = False) -> Tensor:
    """x times the normal distribution's share below x. `approximate` takes the tanh form, as GPT-2 does."""
    require_flags("gelu", approximate=approximate)

    def exact(g: Tensor, _: Tensor, x: Tensor) -> list[Tensor]:
        density = exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
        return [g * (0.5 + 0.5 * erf(x * math.sqrt(0.5)) + x * density)]

    def by_tanh(g: Tensor, _: Tensor, x: Tensor) -> list[Tensor]:
        scaled, cubic = x * math.sqrt(8 / math.pi), _GELU_CUBIC * x * x
        gate = sigmoid(scaled * (1 + cubic))
        return [g * gate * (1 + (1 - gate) * scaled * (1 + 3 * cubic))]

    return _apply("gelu_tanh", [x], by_tanh, "f") if approximate else _apply("gelu", [x], exact, "f")


def _shared_by_winners(g: Tensor, first_loses: Tensor, second_loses: Tensor, tie: Tensor) -> list[Tensor]:
    share = where(tie, 0.5 * g, g)
    return [where(first_loses, 0, share), where(second_loses, 0, share)]


def maximum(a: TensorLike, b: TensorLike) -> Tensor:
    return _apply("maximum", [a, b], lambda g, _, a, b: _shared_by_winners(g, a < b, b < a, a == b), "b")


def minimum(a: TensorLike, b: TensorLike) -> Tensor:
    return _apply("minimum", [a, b], lambda g, _, a, b: _shared_by_winners(g, a > b, b > a, a == b), "b")


def clip(x: TensorLike, min: TensorLike = None, max: TensorLike = None) -> Tensor:
    """A value that equals a limit keeps its whole gradient."""
    limits = [limit for limit in (min, max) if limit is not None]
    clipped, *limits = _broadcast_together("clip", of_one_dtype("clip", x, *limits))
    if min is not None:
        clipped = where(clipped < limits[0], limits[0], clipped)
    return clipped if max is None else where(clipped > limits[-1], limits[-1], clipped)


def where(condition: TensorLike, a: TensorLike, b: TensorLike) -> Tensor:
    choice = operand("where", condition).astype(BOOL)
    choice, a, b = inputs = _broadcast_together("where", [choice, *of_one_dtype("where", a, b)])
    return record(
        Apply("where"), inputs, a.shape, a.dtype, lambda g: [None, where(choice, g, 0), where(choice, 0, g)]
    )


def _comparison(name: str) -> Callable[[TensorLike, TensorLike], Tensor]:
    def compare(a: TensorLike, b: TensorLike) -> Tensor:
        inputs = _broadcast_together(name, of_one_dtype(name, a, b))
        return record(Apply(name), inputs, inputs[0].shape, BOOL, None)

    return compare


def _bitwise(name: str, least: str = "b") -> Callable[..., Tensor]:
    def combine(*values: TensorLike) -> Tensor:
        result = _apply(name, values, None, least)
        if result.dtype.kind == "f":
            raise PlanError(f"{name}: it takes booleans and integers, not {result.dtype}")
        return result

    return combine


less, less_equal, equal = map(_comparison, ["less", "less_equal", "equal"])
greater, greater_equal, not_equal = map(_comparison, ["greater", "greater_equal", "not_equal"])
bitwise_and, bitwise_or, bitwise_xor, invert = map(
    _bitwise, ["bitwise_and", "bitwise_or", "bitwise_xor", "invert"]
)
left_shift, right_shift = _bitwise("left_shift", least="i"), _bitwise("right_shift", least="i")
