"""A call of a compiled Triton kernel, as a launch: its parameters, block, shared size and scratch memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from wholeprog.dsl.buffers import View, scratch
from wholeprog.dsl.module import Kernel
from wholeprog.dsl.schedule import Schedule, declare
from wholeprog.dsl.tensor_maps import tensor_map
from wholeprog.dtypes import BY_NAME, NUMBER_TYPES, DType, is_float
from wholeprog.encoding.targets import WARP_SIZE
from wholeprog.errors import PlanError
from wholeprog.plan.expressions import Expression, TableEntry, table
from wholeprog.plan.values import converted

_ROWS = {row.triton: row for row in NUMBER_TYPES if row.triton}
_SWIZZLE_BYTES = (0, 32, 64, 128)  # by the value of CUtensorMapSwizzle
_SPELLINGS = {"i1": "u1", "f32": "fp32"}

ViewOf = Callable[[Any], Any]
"""Gives the view that starts at a tensor's first element, or None for a tensor that has none."""


@dataclass(frozen=True)
class TritonCall:
    """What Triton hands to its launcher.

    Attributes:
        metadata: what Triton's compiler says of the kernel.
        signature: for each argument its Triton type, such as "*fp16" or "constexpr", or a tuple of those.
    """

    kernel: Kernel
    metadata: Any
    grid: tuple[Any, Any, Any]
    names: Sequence[str]
    signature: Sequence[Any]
    arguments: Sequence[Any]

    def leaves(self) -> Iterator[tuple[str, str, Any]]:
        """The name, type and value of each argument that is passed at run time, with tuples opened."""
        for name, kind, value in zip(self.names, self.signature, self.arguments, strict=True):
            yield from _leaves(name, kind, value)

    def tensors(self) -> Iterator[tuple[str, Any]]:
        for name, kind, value in self.leaves():
            if kind.startswith("tensordesc"):
                yield name, value.base
            elif kind.startswith("*") and value is not None:
                yield name, value

    def schedule(self, view_of: ViewOf) -> Schedule:
        metadata, blocks_each = self.metadata, self.metadata.num_ctas
        layouts = iter(getattr(metadata, "tensordesc_meta", None) or ())
        values: list[Any] = []
        for name, kind, value in self.leaves():
            if kind.startswith("tensordesc"):
                values += _descriptor(value, view_of(value.base), next(layouts, None))
            elif kind.startswith("*"):
                values.append(None if value is None else view_of(value))
            else:
                values.append(_number(value, _ROWS[_SPELLINGS.get(kind, kind)].dtype, name))
        grid = [_plain(extent) for extent in self.grid]
        if any(isinstance(extent, int) and extent == 0 for extent in grid):
            return declare(*(value for value in values if isinstance(value, View)))
        grid[0] *= blocks_each
        for size in (metadata.global_scratch_size, metadata.profile_scratch_size):
            if size and not all(isinstance(extent, int) for extent in grid):
                raise PlanError(
                    f"{self.kernel.name} needs scratch memory for each block, so its grid cannot vary"
                )
            values.append(scratch(np.uint8, size * prod(grid), "triton") if size else None)
        return self.kernel.launch(
            *values,
            grid=grid,
            block=WARP_SIZE * metadata.num_warps,
            shared=metadata.shared,
            cluster=blocks_each if blocks_each > 1 else None,
            cooperative=metadata.launch_cooperative_grid or None,
        )


def _leaves(name: str, kind: Any, value: Any) -> Iterator[tuple[str, str, Any]]:
    if isinstance(kind, tuple):
        for position, (inner_kind, inner) in enumerate(zip(kind, value, strict=True)):
            yield from _leaves(f"{name}.{position}", inner_kind, inner)
    elif kind != "constexpr":
        yield name, kind, value


def _plain(value: Any) -> Any:
    """The expression that a stand-in is for, or else the number, which Triton takes of any integer type."""
    value = getattr(value, "expression", value)
    return value if isinstance(value, Expression) else int(value)


def _number(value: Any, dtype: DType, name: str) -> Any:
    if hasattr(value, "expression"):
        value = value.expression
        if isinstance(value, TableEntry) and is_float(
            value.table.dtype
        ):  # A cubin tells no types to convert to.
            return TableEntry(table(converted(value.table.values, dtype, f"argument {name}")), value.position)
        return value
    if dtype.kind in "iub":
        return converted(value, dtype, f"argument {name}")[()]
    with np.errstate(over="ignore"):  # Triton's own launcher rounds a large number to infinity too.
        return np.float64(value).astype(dtype)


def _descriptor(descriptor: Any, base: View | None, layout: dict[str, Any] | None) -> list[Any]:
    """Where the target has no TMA, Triton takes a descriptor apart. Either way its extents follow it."""
    shape, strides = list(descriptor.shape), list(descriptor.strides)
    extents = [*map(np.int32, shape), *map(np.int64, strides)]
    if layout is None:
        flags = map(np.bool_, (descriptor.padding == "nan", descriptor.round_f32_to_tf32))
        return [base, *map(np.int64, shape + strides), *flags, *extents]
    if base is None or layout["fp4_padded"] or layout.get("is_im2col"):
        raise PlanError("a descriptor of no memory, of padded 4-bit floats or for im2col has no tensor map")
    dtype = BY_NAME[str(descriptor.base.dtype).removeprefix("torch.")].dtype
    whole = base.reshape(-1).view(np.uint8)[: base.nbytes - base.nbytes % dtype.itemsize]
    described = tensor_map(
        whole.view(dtype),
        layout["block_size"],
        _SWIZZLE_BYTES[layout["swizzle"]],
        shape=shape,
        strides=strides,
        fill=descriptor.padding,
        round_to_tf32=descriptor.round_f32_to_tf32,
    )
    return [described, *extents]
