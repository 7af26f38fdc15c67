"""Making tensors: from buffers, numbers and arrays, from nothing, and from tensors of another dtype."""

from __future__ import annotations

from typing import Any

import numpy as np

from wholeprog.dsl.buffers import View, scratch
from wholeprog.dtypes import DType, is_float
from wholeprog.errors import PlanError
from wholeprog.kernels.dtypes import F32, I32, I64, wide
from wholeprog.plan.declarations import checked_shape
from wholeprog.plan.expressions import Expression, Scalar, TableEntry
from wholeprog.plan.values import as_array, converted
from wholeprog.tensor.dtypes import DEFAULTS, kind_of, promoted, tensor_dtype
from wholeprog.tensor.graph import Apply, Iota, Node, Read, number
from wholeprog.tensor.tape import Tensor, TensorLike, checked_size, record, tensor_method
from wholeprog.validation import checked_integer


def asarray(value: TensorLike, dtype: Any = None) -> Tensor:
    """A tensor of a buffer or view, a run-time scalar, an index expression, a number or an array.

    An array is copied, and stored in the image. Python's numbers and lists are float32 or int32 by default.
    """
    return _as_tensor("asarray", value, None if dtype is None else tensor_dtype("asarray", dtype))


def operand(operation: str, value: TensorLike) -> Tensor:
    return _as_tensor(operation, value, None)


def of_one_dtype(operation: str, *values: TensorLike, least: str = "b") -> list[Tensor]:
    """The values in the dtype where they meet, which is at least of the kind `least`."""
    kinds = [weak_kind(operation, value) for value in values]
    values = tuple(v if kind else operand(operation, v) for v, kind in zip(values, kinds, strict=True))
    dtypes = [value.dtype for value in values if isinstance(value, Tensor)]
    dtype = promoted(operation, dtypes, [least, *filter(None, kinds)])
    return [_as_tensor(operation, value, dtype) for value in values]


def weak_kind(operation: str, value: TensorLike) -> str | None:
    """The kind of a value that takes its dtype from what it meets. None for one that has its own."""
    if isinstance(value, Expression) and not isinstance(value, Scalar):
        return "f" if isinstance(value, TableEntry) and value.table.dtype.kind not in "biu" else "i"
    if isinstance(value, Tensor | View | Scalar | np.ndarray):
        return None
    if isinstance(value, np.generic) and not isinstance(value, float):  # as np.sqrt(2) is: it is a float too
        return None
    if isinstance(value, list | tuple) and _holds_tensors(value):
        raise PlanError(f"{operation}: a list of tensors or views is no tensor; join them with stack")
    array = as_array(value, operation)
    whole = array.dtype.kind == "O" and all(isinstance(item, int) for item in array.flat)  # of any size
    kind = "i" if whole else kind_of(array.dtype)
    if kind not in DEFAULTS:
        raise PlanError(f"{operation}: {value!r:.60} is not a tensor, a buffer, a number or an array")
    return kind


def require_flags(operation: str, **flags: Any) -> None:
    """Not just anything with a truth value: PyTorch's `approximate="none"` would mean its opposite."""
    for name, value in flags.items():
        if not isinstance(value, bool | np.bool_):
            raise PlanError(f"{operation}: {name} is {value!r:.60}, and must be True or False")


def require_number(what: str, value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, int | float | np.number | Expression):
        raise PlanError(f"{what} is {value!r}; it must be a number, a wp.Scalar or a table's entry")
    return float(value) if isinstance(value, np.number) else value


def _holds_tensors(values: list[Any] | tuple[Any, ...]) -> bool:
    return any(
        _holds_tensors(each)
        if isinstance(each, list | tuple)
        else isinstance(each, Tensor | View | Expression)
        for each in values
    )


def _as_tensor(operation: str, value: TensorLike, dtype: DType | None) -> Tensor:
    if isinstance(value, Tensor):
        tensor = value
    elif isinstance(value, View):
        own = tensor_dtype(operation, value.dtype)
        node = Node(Read(value.reshape(value.size)), (), checked_size(value.shape), own)
        tensor = Tensor(node, value.shape, view=value)
    elif isinstance(value, Expression):
        tensor = Tensor(number(value, 1, _argument_dtype(operation, value, dtype)), ())
    else:
        kind = weak_kind(operation, value)
        own = tensor_dtype(operation, value.dtype) if kind is None else DEFAULTS[kind]
        # Numbers go straight to the wanted dtype, unless that is a cast: 0.1 must not pass through float32.
        if kind and dtype is not None and promoted(operation, [dtype], [kind]) == dtype:
            own = dtype
        tensor = _constant(
            converted(value, own, f"an operand of {operation}") if np.size(value) else value, own
        )
    return tensor if dtype is None else astype(tensor, dtype)


def _argument_dtype(operation: str, value: Expression, wanted: DType | None) -> DType:
    """The dtype in which an expression is passed to a kernel."""
    if isinstance(value, Scalar):
        return tensor_dtype(operation, value.dtype)
    if weak_kind(operation, value) == "f":
        return wanted if wanted is not None and is_float(wanted) else F32
    if wanted is None:
        return I32
    return wanted if wanted.kind in "iu" else I64  # converted on the device, so that it needs no table


def _constant(value: Any, dtype: DType) -> Tensor:
    array = np.asarray(value, dtype)
    if array.size <= 1:
        return Tensor(number(array.flat[0] if array.size else 0, array.size, dtype), array.shape)
    stored = scratch(dtype, checked_size(array.shape), "constant", init=array.reshape(-1))
    return Tensor(Node(Read(stored), (), array.size, dtype), array.shape)


@tensor_method
def astype(x: Tensor, dtype: Any) -> Tensor:
    dtype = tensor_dtype("astype", dtype)
    if dtype == x.dtype:
        return x
    return record(Apply("copy"), [x], x.shape, dtype, lambda gradient: [gradient.astype(x.dtype)])


def widened(x: Tensor) -> Tensor:
    """A 16-bit float as float32, in which it is computed. Any other tensor is returned as it is."""
    return astype(x, wide(x.dtype))


def zeros(shape: Any, dtype: Any = np.float32) -> Tensor:
    """A tensor of zeros, which takes no memory."""
    shape = checked_shape(shape, "zeros")
    return Tensor(number(0, checked_size(shape), tensor_dtype("zeros", dtype)), shape)


def ones(shape: Any, dtype: Any = np.float32) -> Tensor:
    """A tensor of ones, which takes no memory."""
    shape = checked_shape(shape, "ones")
    return Tensor(number(1, checked_size(shape), tensor_dtype("ones", dtype)), shape)


def arange(start: int, stop: int | None = None, step: int = 1, dtype: Any = np.int32) -> Tensor:
    """The integers of `range(start, stop, step)`. They take no memory."""
    limits = (0, start) if stop is None else (start, stop)
    first, end, stride = (checked_integer(each, "an argument of arange") for each in (*limits, step))
    if not stride:
        raise PlanError("arange: the step is 0")
    values = record(Iota(), [], (len(range(first, end, stride)),), I32, None)
    if max(abs(first), abs(end), abs(stride)) > np.iinfo(I32).max:
        values = values.astype(I64)
    values = values if stride == 1 else values * stride
    return (values + first if first else values).astype(tensor_dtype("arange", dtype))
