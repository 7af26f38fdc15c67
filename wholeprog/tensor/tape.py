"""Tensors. Each remembers its inputs and how to pass a gradient back to them, and that is the tape."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NoReturn, TypeAlias, TypeVar

from wholeprog.dsl.buffers import View
from wholeprog.dtypes import DType, is_float
from wholeprog.errors import PlanError
from wholeprog.kernels.operands import MAX_ELEMENTS
from wholeprog.tensor.graph import Node, Offset, Operation, Shape, number

# A tensor, a buffer or view, a number, an array, a `wp.Scalar`, a repeat's index or a table's entry.
TensorLike: TypeAlias = Any
Axes: TypeAlias = int | Sequence[int] | None
Part: TypeAlias = "Tensor | Inset | Scattered | Share"  # one term of a gradient
# From the gradient of a result to a part of each input's. None is no gradient.
Pullback: TypeAlias = Callable[[Any], Sequence["Part | None"]]

_Function = TypeVar("_Function", bound=Callable[..., "Tensor"])
_methods: dict[str, Callable[..., Tensor]] = {}


def tensor_method(function: _Function) -> _Function:
    """Marks a function that `Tensor` calls for a method or an operator. Its module imports this one."""
    _methods[function.__name__] = function
    return function


def _operator(name: str, reflected: bool = False) -> Callable[[Tensor, TensorLike], Tensor]:
    def method(self: Tensor, other: TensorLike) -> Tensor:
        return _methods[name](other, self) if reflected else _methods[name](self, other)

    return method


class Tensor:
    """An array that has been recorded, not computed. `asarray` makes one, and `assign` computes it."""

    __slots__ = ("_inputs", "_node", "_pullback", "_shape", "_view")
    __array_ufunc__ = None  # so that numpy's arrays and index expressions defer to the reflected operators

    def __init__(
        self,
        node: Node,
        shape: Shape,
        inputs: Sequence[Tensor] = (),
        pullback: Pullback | None = None,
        view: View | None = None,
    ) -> None:
        self._node, self._shape, self._inputs, self._view = node, shape, tuple(inputs), view
        self._pullback = pullback if is_float(node.dtype) else None

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def dtype(self) -> DType:
        return self._node.dtype

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> int:
        return self._node.size

    @property
    def T(self) -> Tensor:
        return _methods["transpose"](self)

    def __repr__(self) -> str:
        return f"<tensor {self.dtype}{list(self.shape)}>"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self!r} has no dimensions")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, key: Any) -> Tensor:
        return _methods["select"](self, key)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise PlanError(f"{self!r} never changes; use where or scatter_add, or assign to a view of a buffer")

    def _has_no_value(self, *_: Any, **__: Any) -> NoReturn:
        raise PlanError(
            f"{self!r} has no value until a plan runs; assign it to a buffer, or choose with where"
        )

    __bool__ = __int__ = __float__ = __array__ = _has_no_value

    def astype(self, dtype: Any) -> Tensor:
        return _methods["astype"](self, dtype)

    def reshape(self, *shape: Any) -> Tensor:
        return _methods["reshape"](self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Tensor:
        return _methods["transpose"](self, axes[0] if len(axes) == 1 else axes or None)

    def swapaxes(self, axis1: int, axis2: int) -> Tensor:
        return _methods["swapaxes"](self, axis1, axis2)

    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return _methods["sum"](self, axis, keepdims=keepdims)

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return _methods["mean"](self, axis, keepdims=keepdims)

    def var(self, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
        return _methods["var"](self, axis, ddof=ddof, keepdims=keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return _methods["max"](self, axis, keepdims=keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return _methods["min"](self, axis, keepdims=keepdims)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        return _methods["argmax"](self, axis, keepdims=keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        return _methods["argmin"](self, axis, keepdims=keepdims)

    def cumsum(self, axis: int | None = None) -> Tensor:
        return _methods["cumsum"](self, axis)

    def __matmul__(self, other: TensorLike) -> Tensor:
        return _methods["matmul"](self, other)

    def __rmatmul__(self, other: TensorLike) -> Tensor:
        return _methods["matmul"](other, self)

    def __pos__(self) -> Tensor:
        return self

    def __neg__(self) -> Tensor:
        return _methods["negative"](self)

    def __abs__(self) -> Tensor:
        return _methods["abs"](self)

    def __invert__(self) -> Tensor:
        return _methods["invert"](self)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", reflected=True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", reflected=True)
    __pow__, __rpow__ = _operator("power"), _operator("power", reflected=True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", reflected=True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", reflected=True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", reflected=True)
    __lshift__, __rlshift__ = _operator("left_shift"), _operator("left_shift", reflected=True)
    __rshift__, __rrshift__ = _operator("right_shift"), _operator("right_shift", reflected=True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__


@dataclass(frozen=True, eq=False)
class Inset:
    """A part of a gradient that is zero outside one box: `values`, with their corner at `starts`."""

    values: Tensor
    starts: tuple[Offset, ...]


@dataclass(frozen=True, eq=False)
class Scattered:
    """A part of a gradient that adds `values` to the rows that `rows` names."""

    values: Tensor
    rows: Tensor


@dataclass(frozen=True, eq=False)
class Share:
    """The gradient of one of a call's several results."""

    values: Tensor
    position: int


def record(
    operation: Operation, inputs: Sequence[Tensor], shape: Shape, dtype: DType, pullback: Pullback | None
) -> Tensor:
    """The result of one operation on its inputs' values."""
    size = checked_size(shape)
    node = Node(operation, tuple(each._node for each in inputs), size, dtype) if size else number(0, 0, dtype)
    return Tensor(node, shape, inputs, pullback)


def with_pullback(value: Tensor, inputs: Sequence[Tensor], pullback: Pullback | None) -> Tensor:
    """The same value, differentiated by another rule than the operations that made it would give."""
    return Tensor(value._node, value.shape, inputs, pullback)


def checked_size(shape: Shape) -> int:
    if prod(shape) > MAX_ELEMENTS:
        raise PlanError(
            f"a tensor of shape {shape} has {prod(shape):,} elements, and the limit is {MAX_ELEMENTS:,}"
        )
    return prod(shape)
