"""Tensor maps as kernel arguments: the descriptors through which tensor copies (TMA) reach a buffer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Literal

import numpy as np

from wholeprog.dsl.arguments import POINTER_BYTES, StructArgument
from wholeprog.dsl.buffers import View
from wholeprog.encoding.tensor_map import GRANULE, TENSOR_MAP_BYTES, ElementType, TensorMap
from wholeprog.errors import PlanError
from wholeprog.validation import checked_integer

# A map is a struct that starts with a pointer, so it relocates and varies as any such struct does.
_AS_STRUCT = np.dtype([("address", np.uint64), ("description", np.uint8, TENSOR_MAP_BYTES - POINTER_BYTES)])

_NAMED_TYPES = {
    "int32": ElementType.S32,
    "int64": ElementType.S64,
    "float16": ElementType.F16,
    "bfloat16": ElementType.BF16,
    "float32": ElementType.F32,
    "float64": ElementType.F64,
}
# The rest are copied as bits.
_TYPES_BY_SIZE = {1: ElementType.U8, 2: ElementType.U16, 4: ElementType.U32, 8: ElementType.U64}


@dataclass(frozen=True, repr=False)
class TensorMapArgument(StructArgument):
    """What `tensor_map` gives: the view that it describes, and its box in numpy's order."""

    view: View
    box: tuple[int, ...]

    def __repr__(self) -> str:
        return f"<tensor map of {self.view!r}, in boxes of {list(self.box)}>"


def tensor_map(
    view: View,
    box: int | Sequence[int],
    swizzle: int = 0,
    *,
    shape: int | Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    fill: Literal["zero", "nan"] = "zero",
    round_to_tf32: bool = False,
) -> TensorMapArgument:
    """A TMA descriptor, for a `const __grid_constant__ CUtensorMap` parameter. It relocates with its buffer.

    Shapes are in numpy's order, so a kernel's coordinate 0 runs along the last axis.

    Args:
        box: the elements that one copy moves along each axis.
        swizzle: 0, or the 32, 64 or 128 bytes within which a tile's rows are permuted in shared memory.
        shape: of a tensor that starts where the view starts, and lies inside it. By default, the view's.
        strides: of that tensor, in elements. The last is 1. By default the tensor is contiguous.
        fill: what a load gives outside the tensor.
        round_to_tf32: loads round float32 to TF32.
    """
    if not isinstance(view, View):
        raise PlanError(f"wp.tensor_map takes a buffer or a view, not {view!r:.80}")
    try:
        box = _integers(box, "box")
        sizes = view.shape if shape is None else _integers(shape, "shape")
        element = _NAMED_TYPES.get(view.dtype.name, _TYPES_BY_SIZE.get(view.dtype.itemsize))
        if element is None:
            raise PlanError(f"its elements have {view.dtype.itemsize} bytes, and must have 1, 2, 4 or 8")
        if fill not in ("zero", "nan"):
            raise PlanError(f'fill is "zero" or "nan", not {fill!r}')
        if round_to_tf32 and element is not ElementType.F32:
            raise PlanError("only float32 can be rounded to TF32")
        if view.alignment % GRANULE:
            raise PlanError(f"it is aligned to {view.alignment} bytes, and must be to {GRANULE}")
        if len(box) != len(sizes):
            raise PlanError(f"it has {len(sizes)} dimensions, and its box has {len(box)}")
        described = TensorMap(
            address=0,
            element=element,
            sizes=sizes[::-1],
            strides=_byte_strides(view, sizes, strides)[::-1],
            box=box[::-1],
            element_strides=(1,) * len(sizes),
            swizzle=checked_integer(swizzle, "the swizzle"),
            nan_fill=fill == "nan",
            tf32=bool(round_to_tf32),
        )
    except PlanError as error:
        raise PlanError(f"wp.tensor_map of {view!r}: {error}") from None
    fields = {"address": view, "description": described.encode()[POINTER_BYTES:]}
    return TensorMapArgument(_AS_STRUCT, fields, view, box)


def _integers(values: Any, what: str) -> tuple[int, ...]:
    listed = values if isinstance(values, Sequence) else [values]
    return tuple(checked_integer(each, f"each number of its {what}", 0) for each in listed)


def _byte_strides(view: View, sizes: tuple[int, ...], strides: Sequence[int] | None) -> tuple[int, ...]:
    """Of every axis but the last."""
    contiguous = tuple(prod(sizes[axis + 1 :]) for axis in range(len(sizes)))
    steps = contiguous if strides is None else _integers(strides, "strides")
    if len(steps) != len(sizes) or steps[-1:] not in ((), (1,)):
        raise PlanError(f"its strides are {steps}; there must be {len(sizes)}, and the last must be 1")
    if (reach := 1 + sum((size - 1) * step for size, step in zip(sizes, steps, strict=True))) > view.size:
        raise PlanError(f"the tensor spans {reach:,} elements, and the view has {view.size:,}")
    return tuple(step * view.dtype.itemsize for step in steps[:-1])
