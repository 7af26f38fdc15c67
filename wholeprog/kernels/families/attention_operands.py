"""The operands and options that attention and its gradient share, checked and laid out for the kernels."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from wholeprog.dsl.arguments import StructArgument, struct
from wholeprog.dsl.buffers import View
from wholeprog.kernels.dtypes import BOOL, I32, I64, DType, wide, with_wide
from wholeprog.kernels.operands import CatalogCall, Number, number_or_view, record, width_for
from wholeprog.kernels.strided import Strided, effective_strides
from wholeprog.plan.expressions import Expression

Operand: TypeAlias = "View | Strided"

STRIDES = np.dtype(("i4", 5))
_SIZES = ("heads", "key_heads", "queries", "keys", "depth", "value_depth")
_PROBLEM = np.dtype([(name, "i4") for name in (*_SIZES, "heads_first", "causal")])
_LAID_OUT = ("q", "k", "v", "out", "mask", "bias")
_LAYOUT = np.dtype(
    [
        ("inner_sequences", "i4"),
        ("wide_bias", "i4"),
        *((name, "i4", 2) for name in ("length", "offset")),
        *((name, STRIDES) for name in _LAID_OUT),
    ]
)
_BATCH_AXES = 2  # that Strides in attention.cuh has
# The last three axes of the operands that hold tokens. A gradient has those of its operand.
_AXES = {
    "q": ("heads", "queries", "depth"),
    "k": ("key_heads", "keys", "depth"),
    "v": ("key_heads", "keys", "value_depth"),
    "out": ("heads", "queries", "value_depth"),
}
_OPTIONAL = ("mask", "bias", "length", "offset", "bias_gradient")


@dataclass(frozen=True)
class AttentionCall:
    """One checked call of attention or of its gradient.

    Attributes:
        sizes: by the names of the axes, with "batch" for the number of sequences.
        strides: each operand's, as Strides in attention.cuh has them.
        numbers: the scale, the length and the offset.
        queries: how many of each head's are computed.
        plain: whether its operands are contiguous and used whole, with no mask or bias and no number in
            memory.
    """

    call: CatalogCall
    dtype: DType
    sizes: dict[str, int]
    strides: dict[str, list[int]]
    numbers: tuple[Number, Number, Number]
    queries: int | Expression
    problem: bytes | StructArgument
    layout: bytes
    plain: bool

    @property
    def all_heads(self) -> int:
        return self.sizes["batch"] * self.sizes["heads"]

    @property
    def deepest(self) -> int:
        return max(self.sizes["depth"], self.sizes["value_depth"])

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """What an entry is chosen by."""
        return self.all_heads, self.sizes["queries"], self.sizes["keys"], self.deepest

    @property
    def general_arguments(self) -> tuple[Any, ...]:
        """GENERAL_PARAMETERS in attention.cuh."""
        views = map(self.call.views.get, ("q", "k", "v", "mask", "bias", "length", "offset"))
        return *views, self.problem, self.layout, *self.numbers

    def width(self, *names: str, most: int | None = None) -> int:
        """The elements that a thread may move at once in these operands."""
        steps = (stride for name in names for stride in self.strides[name][:-1])
        views = [self.call.views[name] for name in names]
        return width_for(self.dtype, views, self.sizes["depth"], self.sizes["value_depth"], *steps, most=most)


def checked_attention(
    operation: str,
    reads: Mapping[str, Operand | None],
    writes: Mapping[str, Operand | None],
    *,
    causal: bool,
    scale: Number | None,
    length: Number | View | None,
    offset: Number | View,
    heads_first: bool,
    queries: Number | None = None,
) -> AttentionCall:
    stored_length = length if isinstance(length, View) else None
    offset, stored_offset = number_or_view(offset)
    operands = {**reads, **writes}
    call = CatalogCall(
        operation,
        {**reads, "length": stored_length, "offset": stored_offset},
        writes,
        optional=_OPTIONAL,
        strided=[name for name in operands if name != "bias_gradient"],
    )
    call.flags(causal=causal, heads_first=heads_first)
    tokens = [name for name in operands if name not in _OPTIONAL]
    dtype, rank = call.dtype(*tokens), len(call.shapes["q"])
    sizes = _sizes(call, tokens, heads_first)
    batch = call.shapes["q"][:-3]
    scores = (*batch, sizes["heads"], sizes["queries"], sizes["keys"])

    call.dtype_among((BOOL,), "mask")
    call.dtype_among(with_wide(dtype), "bias")
    if "bias_gradient" in call.views:
        if "bias" not in call.views:
            call.refuse("there is a bias_gradient, but no bias")
        call.dtype("bias", "bias_gradient")
        call.shaped("bias_gradient", scores[-rank:])
    strides = {}
    for name, operand in operands.items():
        if operand is not None and name in tokens:
            strides[name] = _token_strides(call, name, operand, heads_first)
        elif operand is not None and name != "bias_gradient":
            strides[name] = [0] * (rank == 2) + _broadcast_strides(call, name, operand, scores[-rank:])
    inner_sequences, strides = _with_two_batch_axes(call, batch, strides)

    scale = 1 / math.sqrt(max(sizes["depth"], 1)) if scale is None else scale
    length = call.count("length", None if isinstance(length, View) else length, sizes["keys"])
    call.number("scale", scale, wide(dtype))
    call.number("offset", offset, I32)
    if not causal and (stored_offset is not None or isinstance(offset, Expression) or offset):
        given = offset if stored_offset is None else stored_offset
        call.refuse(f"offset is {given!r}, which shifts the causal mask; pass causal=True too")

    layout = record(
        _LAYOUT,
        inner_sequences,
        "bias" in call.views and call.views["bias"].dtype != dtype,
        *(_stored_integers(call, name, batch) for name in ("length", "offset")),
        *(strides.get(name, 0) for name in _LAID_OUT),
    )
    used = call.count("queries", queries, sizes["queries"])
    fields = {name: sizes[name] for name in _SIZES} | {
        "heads_first": bool(heads_first),
        "causal": bool(causal),
    }
    problem = (
        record(_PROBLEM, *fields.values())
        if queries is None
        else struct(_PROBLEM, **{**fields, "queries": used})
    )
    windows = any(isinstance(each, Strided) for each in operands.values())
    plain = list(call.views) == tokens and not windows and queries is None
    return AttentionCall(call, dtype, sizes, strides, (scale, length, offset), used, problem, layout, plain)


def _sizes(call: CatalogCall, names: list[str], heads_first: bool) -> dict[str, int]:
    def pattern(heads: str, tokens: str, depth: str) -> str:
        leading = f"*batch {heads} {tokens}" if heads_first else f"*batch {tokens} {heads}"
        return f"{leading if len(call.shapes['q']) > 2 else tokens} {depth}"

    patterns = {name: pattern(*_AXES[name.removesuffix("_gradient")]) for name in names}
    sizes = {"batch": 1, "heads": 1, "key_heads": 1} | call.match(**patterns)
    heads, key_heads = sizes["heads"], sizes["key_heads"]
    if heads and (not key_heads or heads % key_heads):
        q, k = call.shapes["q"], call.shapes["k"]
        call.refuse(f"q {q} has {heads} heads, which is no multiple of the {key_heads} of k {k}")
    return sizes


def _token_strides(call: CatalogCall, name: str, operand: Operand, heads_first: bool) -> list[int]:
    """Along the batch's axes, the heads, the tokens and the depth."""
    *leading, along_depth = effective_strides(operand)
    if along_depth != 1 and operand.shape[-1] > 1:
        call.refuse(f"{name} has a stride of {along_depth} along its last axis; it must be 1")
    if len(leading) == 1:
        return [0, *leading, 1]
    return [*leading, 1] if heads_first else [*leading[:-2], leading[-1], leading[-2], 1]


def _broadcast_strides(call: CatalogCall, name: str, operand: Operand, scores: tuple[int, ...]) -> list[int]:
    missing = len(scores) - len(operand.shape)
    if missing < 0 or any(
        own not in (1, wanted) for own, wanted in zip(operand.shape, scores[missing:], strict=True)
    ):
        call.refuse(f"{name} has shape {operand.shape}, which does not broadcast to the scores' {scores}")
    return [0] * missing + effective_strides(operand)


def _with_two_batch_axes(
    call: CatalogCall, batch: tuple[int, ...], strides: dict[str, list[int]]
) -> tuple[int, dict[str, list[int]]]:
    """The extent of the inner one, and the strides. Axes merge where every operand steps evenly over them."""
    merged: list[tuple[int, list[int]]] = []  # from the innermost out: an extent, and each operand's stride
    for axis, extent in reversed(list(enumerate(batch))):
        steps = [each[axis] for each in strides.values()]
        if merged and steps == [merged[-1][0] * step for step in merged[-1][1]]:
            merged[-1] = merged[-1][0] * extent, merged[-1][1]
        elif extent > 1:
            merged.append((extent, steps))
    if len(merged) > _BATCH_AXES:
        call.refuse(
            f"the batch {batch} has {len(merged)} axes that do not merge, and the limit is {_BATCH_AXES}"
        )
    (extent, inner), (_, outer) = merged + [(1, [0] * len(strides))] * (_BATCH_AXES - len(merged))
    return extent, {name: [outer[at], inner[at], *own[-3:]] for at, (name, own) in enumerate(strides.items())}


def _stored_integers(call: CatalogCall, name: str, batch: tuple[int, ...]) -> tuple[int, int]:
    """StoredIntegers in attention.cuh."""
    if name not in call.views:
        return 0, 0
    view = call.views[name]
    call.dtype_among((I32, I64), name)
    if view.size != 1:
        call.shaped(name, batch, squeeze=True)
    return int(view.size != 1), view.dtype.itemsize
