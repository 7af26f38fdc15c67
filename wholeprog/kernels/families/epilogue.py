"""What may follow a product in the same launch: a scale, a bias, a residual and an activation."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from wholeprog.dsl.buffers import View
from wholeprog.kernels.dtypes import F32, FLOATS, HALVES, DType, wide, with_wide, wrapping
from wholeprog.kernels.operands import CatalogCall, Number, record

# In the order of the enum in activation.cuh. The first release's plain kernels know only the first five.
ACTIVATIONS = (None, "relu", "gelu", "gelu_tanh", "silu", "relu6", "sigmoid", "tanh", "hardswish")
_PLAIN_ACTIVATIONS = 5
_TYPED_APART = ("bias", "residual", "out")
_OPTIONS = np.dtype([("activation", "i4"), *((name, "i4") for name in _TYPED_APART)])


def activation_code(call: CatalogCall, activation: str | None, dtype: DType) -> int:
    code = call.among("activation", activation, ACTIVATIONS)
    if code and dtype not in FLOATS:
        call.refuse(f"the activation {activation!r} needs floating-point operands, not {dtype}")
    return code


def call_with_residual(
    operation: str,
    factors: Mapping[str, View],
    vectors: Mapping[str, View | None],
    residual: View | None,
    out: View,
    in_place: bool,
) -> CatalogCall:
    """A call in which only the residual may be the output, since each of its elements is read just once."""
    CatalogCall(operation, {**factors, **vectors}, {"out": out}, optional=vectors)
    reads = {**factors, **vectors, "residual": residual}
    call = CatalogCall(operation, reads, {"out": out}, optional=[*vectors, "residual"], in_place=in_place)
    call.shaped("residual", out.shape)
    return call


def factor_types(dtype: DType) -> list[tuple[DType, DType]]:
    """The template arguments of the general kernels that serve a dtype."""
    return [(wrapping(dtype), wrapping(dtype)), *([(F32, dtype), (dtype, F32)] if dtype in HALVES else [])]


@dataclass(frozen=True)
class ProductCall:
    """A checked call of a matrix or vector product.

    Attributes:
        dtype: the narrower of the two factors'.
        mixed: whether the other factor is float32.
        plain: whether it needs only a PlainEpilogue, as epilogue.cuh has it.
    """

    call: CatalogCall
    dtype: DType
    mixed: bool
    plain: bool
    activation: int
    scale: Number

    @property
    def epilogue(self) -> tuple[Any, ...]:
        """EPILOGUE_PARAMETERS in epilogue.cuh."""
        views = [self.call.views.get(name) for name in _TYPED_APART]
        widened = (view is not None and view.dtype != self.dtype for view in views)
        return *views, record(_OPTIONS, self.activation, *widened), self.scale


def checked_product(
    operation: str,
    factors: Mapping[str, View],
    out: View,
    *,
    bias: View | None,
    activation: str | None,
    scale: Number | None,
    residual: View | None,
    in_place: bool,
) -> ProductCall:
    """All operands share a dtype, except that any may be float32 beside a factor of 16 bits."""
    call = call_with_residual(operation, factors, {"bias": bias}, residual, out, in_place)
    narrow = next((view.dtype for view in factors.values() if view.dtype in HALVES), None)
    dtype = narrow if narrow is not None else call.dtype()
    call.dtype_among(with_wide(dtype), *factors)
    return with_epilogue(call, dtype, activation, scale)


def with_epilogue(
    call: CatalogCall, dtype: DType, activation: str | None, scale: Number | None
) -> ProductCall:
    call.dtype_among(with_wide(dtype), *_TYPED_APART)
    code = activation_code(call, activation, dtype)
    if scale is not None:
        if dtype not in FLOATS:
            call.refuse(f"a scale needs floating-point operands, not {dtype}")
        call.number("scale", scale, wide(dtype))
    others = {name for name, view in call.views.items() if view.dtype != dtype}
    plain = not others and scale is None and "residual" not in call.views and code < _PLAIN_ACTIVATIONS
    return ProductCall(
        call, dtype, not others <= set(_TYPED_APART), plain, code, 1 if scale is None else scale
    )
