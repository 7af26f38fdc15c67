"""Operations that bring their own kernels: the catalog's, and the user's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from wholeprog.dsl.buffers import View
from wholeprog.dsl.schedule import Schedule
from wholeprog.errors import PlanError
from wholeprog.kernels.dtypes import I32, NUMBERS, listing
from wholeprog.plan.declarations import checked_shape
from wholeprog.tensor.conversion import operand
from wholeprog.tensor.dtypes import tensor_dtype
from wholeprog.tensor.graph import Call, Shape
from wholeprog.tensor.tape import Pullback, Tensor, TensorLike, record


def summable(operation: str, x: Tensor) -> Tensor:
    """In a dtype that the catalog adds. Booleans and short integers become int32."""
    if x.dtype in NUMBERS:
        return x
    if x.dtype.itemsize < I32.itemsize:
        return x.astype(I32)
    raise PlanError(f"{operation}: it takes {listing(NUMBERS)}, not {x.dtype}; convert it with astype")


def from_catalog(
    function: Callable[..., Schedule], inputs: Sequence[Tensor], shape: Shape, pullback: Pullback
) -> Tensor:
    """`function(*inputs, out)`, where the result has the first input's dtype."""
    operation = Call(function, (*(each.shape for each in inputs), shape))
    return record(operation, inputs, shape, inputs[0].dtype, pullback)


def call(
    function: Callable[..., Schedule],
    *operands: TensorLike,
    shape: Any = None,
    dtype: Any = None,
    gradient: Callable[..., Any] | None = None,
) -> Tensor:
    """The result of your own kernels. `shape` and `dtype` are the first operand's by default.

    Args:
        function: gets a view of each operand and then one for the result, and returns a schedule. That must
            write all of the result, and change nothing else that the assignment uses.
        gradient: gets the result's gradient, the result and the operands. It returns a tensor or None for
            each operand.
    """
    if not callable(function) or not (gradient is None or callable(gradient)):
        raise PlanError("call: it takes functions, such as `lambda x, out: kernel.launch(x, out, ...)`")
    name = f"call of {getattr(function, '__name__', type(function).__name__)}"
    inputs = [operand(name, each) for each in operands]
    if not inputs and (shape is None or dtype is None):
        raise PlanError(f"{name}: with no operands, it needs shape= and dtype=")
    shape = inputs[0].shape if shape is None else checked_shape(shape, name)
    dtype = inputs[0].dtype if dtype is None else tensor_dtype(name, dtype)

    def schedule(*views: View) -> Schedule:
        made = function(*views)
        if not isinstance(made, Schedule):
            raise PlanError(f"{name}: it returned {made!r}, and must return a schedule")
        return made

    def pullback(upstream: Tensor) -> list[Tensor | None]:
        if gradient is None:
            raise PlanError(f"{name}: it has no gradient; pass gradient=, or wrap it in stop_gradient")
        returned = gradient(upstream, result, *inputs)
        listed = returned if isinstance(returned, list | tuple) else [returned]
        if len(listed) != len(inputs):
            raise PlanError(f"{name}: it has {len(inputs)} operands, and got {len(listed)} gradients")
        return [_checked_gradient(name, *pair) for pair in zip(listed, inputs, strict=True)]

    operation = Call(schedule, (*(each.shape for each in inputs), shape))
    result: Tensor = record(operation, inputs, shape, dtype, pullback)
    return result


def _checked_gradient(name: str, value: TensorLike, source: Tensor) -> Tensor | None:
    if value is None:
        return None
    gradient = operand(name, value)
    if gradient.shape != source.shape:
        raise PlanError(
            f"{name}: an operand of shape {source.shape} got a gradient of shape {gradient.shape}"
        )
    return gradient.astype(source.dtype)
