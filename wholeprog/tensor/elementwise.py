"""Arithmetic, comparisons and activations, each with its derivative. At a kink it is PyTorch's."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from wholeprog.dtypes import is_float
from wholeprog.errors import PlanError
from wholeprog.kernels.dtypes import BOOL
from wholeprog.tensor.conversion import of_one_dtype, ones, operand, require_flags, widened
from wholeprog.tensor.graph import Apply
from wholeprog.tensor.shapes import broadcast, common_shape
from wholeprog.tensor.tape import Tensor, TensorLike, record, tensor_method, with_pullback

# From the result's gradient, the result and the operands to the operands' gradients.
_Derivative = Callable[..., Sequence[Tensor | None]]

_LARGEST_MULTIPLIED_POWER = 4  # of a float: beyond it, multiplying rounds more than `pow` does
_GELU_CUBIC = 0.044715
_GELU_SATURATES = 40  # Beyond it the slope is 0 or 1 even in float64, and the cubic might overflow.
# Their derivatives are one operation, so they gain nothing from being computed in float32.
_EXACT_DERIVATIVES = {"add", "subtract", "multiply", "negative", "abs", "relu", "maximum", "minimum"}


def _broadcast_together(name: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    shape = common_shape(name, *(each.shape for each in tensors))
    return [broadcast(name, each, shape) for each in tensors]


def applied(
    name: str, values: Sequence[TensorLike], derivative: _Derivative | None, least: str = "i"
) -> Tensor:
    """The function of that name in functions.cuh. `least` is the lowest kind of dtype that it computes in."""
    inputs = _broadcast_together(name, of_one_dtype(name, *values, least=least))

    def pullback(gradient: Tensor) -> Sequence[Tensor | None]:
        assert derivative
        if name in _EXACT_DERIVATIVES:
            return derivative(gradient, result, *inputs)
        # The steps of a 16-bit derivative may overflow where the derivative itself does not.
        parts = derivative(*map(widened, (gradient, result, *inputs)))
        return [None if part is None else part.astype(result.dtype) for part in parts]

    result: Tensor = record(Apply(name), inputs, inputs[0].shape, inputs[0].dtype, derivative and pullback)
    return result


@tensor_method
def add(a: TensorLike, b: TensorLike) -> Tensor:
    return applied("add", [a, b], lambda g, *_: [g, g])


@tensor_method
def subtract(a: TensorLike, b: TensorLike) -> Tensor:
    return applied("subtract", [a, b], lambda g, *_: [g, -g])


@tensor_method
def multiply(a: TensorLike, b: TensorLike) -> Tensor:
    return applied("multiply", [a, b], lambda g, _, a, b: [g * b, g * a])


@tensor_method
def divide(a: TensorLike, b: TensorLike) -> Tensor:
    return applied("divide", [a, b], lambda g, y, _, b: [g / b, -(g / b) * y], least="f")


@tensor_method
def floor_divide(a: TensorLike, b: TensorLike) -> Tensor:
    return applied("floor_divide", [a, b], None)


@tensor_method
def remainder(a: TensorLike, b: TensorLike) -> Tensor:
    return applied("remainder", [a, b], lambda g, _, a, b: [g, -g * (a // b)])


@tensor_method
def power(base: TensorLike, exponent: TensorLike) -> Tensor:
    base, other = of_one_dtype("power", base, exponent, least="i")
    exact = not is_float(base.dtype)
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

    return applied("power", [base, other], derivative)


def _multiplied_power(base: Tensor, exponent: int) -> Tensor:
    if not exponent:
        return with_pullback(ones(base.shape, base.dtype), [base], None)
    result = base
    for bit in f"{exponent:b}"[1:]:
        result = result * result * base if bit == "1" else result * result
    return result


@tensor_method
def negative(x: TensorLike) -> Tensor:
    return applied("negative", [x], lambda g, *_: [-g])


@tensor_method
def abs(x: TensorLike) -> Tensor:
    """The magnitude."""
    return applied("abs", [x], lambda g, _, x: [where(x > 0, g, where(x < 0, -g, 0))])


def floor(x: TensorLike) -> Tensor:
    """The greatest whole number that is not above `x`."""
    return applied("floor", [x], None)


def ceil(x: TensorLike) -> Tensor:
    """The least whole number that is not below `x`."""
    return applied("ceil", [x], None)


def exp(x: TensorLike) -> Tensor:
    """e to the power of `x`."""
    return applied("exp", [x], lambda g, y, _: [g * y], least="f")


def log(x: TensorLike) -> Tensor:
    """The natural logarithm."""
    return applied("log", [x], lambda g, _, x: [g / x], least="f")


def sqrt(x: TensorLike) -> Tensor:
    """The square root."""
    return applied("sqrt", [x], lambda g, y, _: [g / (y + y)], least="f")


def sin(x: TensorLike) -> Tensor:
    """The sine of an angle in radians."""
    return applied("sin", [x], lambda g, _, x: [g * cos(x)], least="f")


def cos(x: TensorLike) -> Tensor:
    """The cosine of an angle in radians."""
    return applied("cos", [x], lambda g, _, x: [-g * sin(x)], least="f")


def tanh(x: TensorLike) -> Tensor:
    """The hyperbolic tangent."""
    return applied("tanh", [x], lambda g, y, _: [g * (1 - y * y)], least="f")


def erf(x: TensorLike) -> Tensor:
    """The error function."""
    return applied("erf", [x], lambda g, _, x: [g * exp(-x * x) * (2 / math.sqrt(math.pi))], least="f")


def sigmoid(x: TensorLike) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return applied("sigmoid", [x], lambda g, y, _: [g * y * (1 - y)], least="f")


def relu(x: TensorLike) -> Tensor:
    """`maximum(x, 0)`."""
    # By the result, so that training keeps no copy of the operand.
    return applied("relu", [x], lambda g, y, _: [where(y <= 0, 0, g)])


def silu(x: TensorLike) -> Tensor:
    """`x * sigmoid(x)`."""

    def derivative(g: Tensor, _: Tensor, x: Tensor) -> list[Tensor]:
        gate = sigmoid(x)
        return [g * gate * (1 + x * (1 - gate))]

    return applied("silu", [x], derivative, least="f")


def gelu(x: TensorLike, *, approximate: bool = False) -> Tensor:
    """x times the normal distribution's share below x. `approximate` takes the tanh form, as GPT-2 does."""
    require_flags("gelu", approximate=approximate)

    def exact(g: Tensor, _: Tensor, x: Tensor) -> list[Tensor]:
        density = exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
        return [g * (0.5 + 0.5 * erf(x * math.sqrt(0.5)) + x * density)]

    def by_tanh(g: Tensor, _: Tensor, x: Tensor) -> list[Tensor]:
        x = clip(x, -_GELU_SATURATES, _GELU_SATURATES)
        scaled, cubic = x * math.sqrt(8 / math.pi), _GELU_CUBIC * x * x
        gate = sigmoid(scaled * (1 + cubic))
        return [g * gate * (1 + (1 - gate) * scaled * (1 + 3 * cubic))]

    return applied("gelu_tanh", [x], by_tanh, "f") if approximate else applied("gelu", [x], exact, "f")


def _shared_by_winners(g: Tensor, first_loses: Tensor, second_loses: Tensor, tie: Tensor) -> list[Tensor]:
    share = where(tie, 0.5 * g, g)
    return [where(first_loses, 0, share), where(second_loses, 0, share)]


def maximum(a: TensorLike, b: TensorLike) -> Tensor:
    """The greater of each pair, or NaN if either is. A tie shares the gradient."""
    return applied("maximum", [a, b], lambda g, _, a, b: _shared_by_winners(g, a < b, b < a, a == b), "b")


def minimum(a: TensorLike, b: TensorLike) -> Tensor:
    """The lesser of each pair, or NaN if either is. A tie shares the gradient."""
    return applied("minimum", [a, b], lambda g, _, a, b: _shared_by_winners(g, a > b, b > a, a == b), "b")


def clip(x: TensorLike, min: TensorLike = None, max: TensorLike = None) -> Tensor:
    """A value that equals a limit keeps its whole gradient. As in numpy, a limit of NaN gives NaN."""
    limits = [limit for limit in (min, max) if limit is not None]
    clipped, *limits = _broadcast_together("clip", of_one_dtype("clip", x, *limits))
    if min is not None:
        clipped = where(_or_nan(clipped < limits[0], limits[0]), limits[0], clipped)
    return clipped if max is None else where(_or_nan(clipped > limits[-1], limits[-1]), limits[-1], clipped)


def _or_nan(beyond: Tensor, limit: Tensor) -> Tensor:
    return beyond | (limit != limit) if is_float(limit.dtype) else beyond


def where(condition: TensorLike, a: TensorLike, b: TensorLike) -> Tensor:
    """`a` where the condition is not zero, and `b` elsewhere."""
    choice = operand("where", condition).astype(BOOL)
    choice, a, b = inputs = _broadcast_together("where", [choice, *of_one_dtype("where", a, b)])
    return record(
        Apply("where"), inputs, a.shape, a.dtype, lambda g: [None, where(choice, g, 0), where(choice, 0, g)]
    )


def _comparison(name: str) -> Callable[[TensorLike, TensorLike], Tensor]:
    def compare(a: TensorLike, b: TensorLike) -> Tensor:
        inputs = _broadcast_together(name, of_one_dtype(name, a, b))
        return record(Apply(name), inputs, inputs[0].shape, BOOL, None)

    compare.__name__ = name
    return tensor_method(compare)


def _bitwise(name: str, least: str = "b") -> Callable[..., Tensor]:
    def combine(*values: TensorLike) -> Tensor:
        result = applied(name, values, None, least)
        if is_float(result.dtype):
            raise PlanError(f"{name}: it takes booleans and integers, not {result.dtype}")
        return result

    combine.__name__ = name
    return tensor_method(combine)


less, less_equal, equal = map(_comparison, ["less", "less_equal", "equal"])
greater, greater_equal, not_equal = map(_comparison, ["greater", "greater_equal", "not_equal"])
bitwise_and, bitwise_or, bitwise_xor, invert = map(
    _bitwise, ["bitwise_and", "bitwise_or", "bitwise_xor", "invert"]
)
left_shift, right_shift = _bitwise("left_shift", least="i"), _bitwise("right_shift", least="i")
