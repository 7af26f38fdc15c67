"""Operations that bring their own kernels: the catalog's, and the user's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from wholeprog.dsl.buffers import View
from wholeprog.dsl.schedule import Schedule
from wholeprog.dtypes import DType
from wholeprog.errors import PlanError
from wholeprog.kernels.dtypes import F32, I32, NUMBERS
from wholeprog.plan.declarations import checked_shape
from wholeprog.tensor.conversion import operand, zeros
from wholeprog.tensor.dtypes import tensor_dtype
from wholeprog.tensor.graph import Delegate, Further, Node, Shape, number
from wholeprog.tensor.tape import Pullback, Share, Tensor, TensorLike, checked_size, record


def summable(x: Tensor) -> Tensor:
    """In a dtype that kernels add. Booleans and short integers become int32."""
    return x if x.dtype in NUMBERS else x.astype(I32)


def from_catalog(
    function: Callable[..., Schedule], inputs: Sequence[Tensor], shape: Shape, pullback: Pullback
) -> Tensor:
    """`function(*inputs, out)`, where the result has the first input's dtype."""
    operation = Delegate(function, (*(each.shape for each in inputs), shape))
    return record(operation, inputs, shape, inputs[0].dtype, pullback)


def with_results(
    function: Callable[..., Schedule],
    inputs: Sequence[Tensor],
    results: Sequence[tuple[Shape, DType]],
    pullback: Callable[[list[Tensor]], Sequence[Tensor | None]] | None,
) -> tuple[Tensor, ...]:
    """`function(*inputs, *results)`. `pullback` runs once, with a gradient for every result."""
    first, *further = ((checked_size(shape), dtype) for shape, dtype in results)
    shapes = (*(each.shape for each in inputs), *(shape for shape, _ in results))
    node = Node(
        Delegate(function, shapes, further=tuple(further)), tuple(each._node for each in inputs), *first
    )
    nodes = [node, *(Node(Further(position), (node,), *each) for position, each in enumerate(further))]

    def joint_pullback(gradients: dict[int, Tensor]) -> Sequence[Tensor | None]:
        assert pullback
        return pullback([gradients[n] if n in gradients else zeros(*each) for n, each in enumerate(results)])

    # An empty tensor stands for the call itself on the tape, and collects the results' shares.
    joint = Tensor(
        Node(number(0, 0, F32).operation, (), 0, F32, node.name), (0,), inputs, pullback and joint_pullback
    )

    def result(position: int, shape: Shape, dtype: DType) -> Tensor:
        own = nodes[position] if nodes[position].size else number(0, 0, dtype)
        return Tensor(own, shape, [joint], lambda gradient: [Share(gradient, position)])

    return tuple(result(position, *each) for position, each in enumerate(results))


def call(
    function: Callable[..., Schedule],
    *operands: TensorLike,
    shape: Any = None,
    dtype: Any = None,
    gradient: Callable[..., Any] | None = None,
    results: Sequence[Any] | None = None,
) -> Any:
    """The result of your own kernels. `shape` and `dtype` are the first operand's by default.

    Args:
        function: gets a view of each operand and then one for each result, and returns a schedule. That must
            write all of every result, and change nothing else that the assignment uses.
        gradient: gets the result's gradient, the result and the operands. It returns a tensor or None for
            each operand.
        results: a (shape, dtype) for each of several results. They are returned as a tuple, and `gradient`
            then gets a tuple of gradients and a tuple of results.
    """
    if not callable(function) or not (gradient is None or callable(gradient)):
        raise PlanError("call: it takes functions, such as `lambda x, out: kernel.launch(x, out, ...)`")
    name = f"call of {getattr(function, '__name__', type(function).__name__)}"
    inputs = [operand(name, each) for each in operands]

    def schedule(*views: View) -> Schedule:
        made = function(*views)
        if not isinstance(made, Schedule):
            raise PlanError(f"{name}: it returned {made!r}, and must return a schedule")
        return made

    def pullback(upstream: list[Tensor]) -> list[Tensor | None]:
        if gradient is None:
            raise PlanError(f"{name}: it has no gradient; pass gradient=, or wrap it in stop_gradient")
        given = (upstream[0], made[0]) if results is None else (tuple(upstream), made)
        returned = gradient(*given, *inputs)
        listed = returned if isinstance(returned, list | tuple) else [returned]
        if len(listed) != len(inputs):
            raise PlanError(f"{name}: it has {len(inputs)} operands, and got {len(listed)} gradients")
        return [_checked_gradient(name, *pair) for pair in zip(listed, inputs, strict=True)]

    made = with_results(schedule, inputs, _described(name, inputs, shape, dtype, results), pullback)
    return made[0] if results is None else made


def _described(
    name: str, inputs: list[Tensor], shape: Any, dtype: Any, results: Sequence[Any] | None
) -> list[tuple[Shape, DType]]:
    """The shape and dtype of each result."""
    if results is None:
        if not inputs and (shape is None or dtype is None):
            raise PlanError(f"{name}: with no operands, it needs shape= and dtype=")
        results = [(inputs[0].shape if shape is None else shape, inputs[0].dtype if dtype is None else dtype)]
    elif shape is not None or dtype is not None:
        raise PlanError(f"{name}: results= gives every shape and dtype, so leave out shape= and dtype=")
    listed = results if isinstance(results, list | tuple) else []
    if not listed or not all(isinstance(each, list | tuple) and len(each) == 2 for each in listed):
        raise PlanError(f"{name}: results is {results!r:.60}, and must be a list of (shape, dtype) pairs")
    return [(checked_shape(shape, name), tensor_dtype(name, dtype)) for shape, dtype in listed]


def _checked_gradient(name: str, value: TensorLike, source: Tensor) -> Tensor | None:
    if value is None:
        return None
    gradient = operand(name, value)
    if gradient.shape != source.shape:
        raise PlanError(
            f"{name}: an operand of shape {source.shape} got a gradient of shape {gradient.shape}"
        )
    return gradient.astype(source.dtype)
