"""The header of constant bank 0. The hardware fills none of it: compiled code reads blockDim from here."""

from __future__ import annotations

from functools import cache
from math import prod
from typing import Any

from construct import Array, Default, Float32l, Int32ul, Int64ul, Padding, Struct

from wholeprog.encoding.offsets import byte_offsets
from wholeprog.encoding.targets import (
    LOCAL_WINDOW,
    RESERVED_SHARED_BYTES,
    SHARED_WINDOW,
    STACK_POINTER,
    Target,
    block_shared_bytes,
)

_XYZ = Array(3, Int32ul)

# Each member's type and, where it is the same for every launch, its value.
_MEMBERS: dict[str, tuple[Any, Any]] = {
    "block_dim": (_XYZ, (0, 0, 0)),
    "grid_dim": (_XYZ, (0, 0, 0)),
    "shared_window": (Int64ul, SHARED_WINDOW),
    "local_window": (Int64ul, LOCAL_WINDOW),
    "stack_pointer": (Int32ul, STACK_POINTER),
    "dynamic_shared": (Int32ul, 0),
    "grid_id": (Int64ul, 0),
    "own_address": (Int64ul, 0),
    "bank3_address": (Int64ul, 0),
    "sm_count": (Int32ul, 0),
    "reserved_shared": (Int32ul, RESERVED_SHARED_BYTES),
    "scratch_end": (Int32ul, 0),
    "scratch_start": (Int32ul, 0),
    "memory_descriptor": (Int64ul, 0),
    "grid_workspace": (Array(2, Int32ul), (0, 0)),
    "printf_ring": (Int64ul, 0),
    "failure_log": (Int64ul, 0),
    "cluster_launch": (Int32ul, 0),
    "cluster_dim": (_XYZ, (1, 1, 1)),
    "cluster_inverse": (Array(3, Float32l), (1, 1, 1)),
    "cluster_count": (_XYZ, (0, 0, 0)),
    "cluster_blocks": (Int32ul, 1),
}
_MIRRORED = (
    "scratch_end",
    "scratch_start",
    "dynamic_shared",
    "grid_workspace",
    "cluster_dim",
    "cluster_inverse",
    "cluster_count",
    "cluster_blocks",
)
MIRROR_SUFFIX = "_mirror"
_SCRATCH_BYTES = 0x120  # as the CUDA driver writes on GB10


@cache
def header_layout(target: Target) -> Any:
    """The construct layout of everything before the first parameter."""
    row = target.bank0
    placed = [(getattr(row, name), name, name) for name in _MEMBERS if getattr(row, name) is not None]
    if row.cluster_mirror:
        placed += [
            (getattr(row, name) - row.cluster_mirror, name + MIRROR_SUFFIX, name) for name in _MIRRORED
        ]
    members, position = [], 0
    for offset, label, name in sorted(placed):
        member = Default(*_MEMBERS[name])
        members += [Padding(offset - position), label / member]
        position = offset + member.sizeof()
    return Struct(*members, Padding(row.parameters - position))


@cache
def header_offsets(target: Target, *names: str) -> tuple[int, ...]:
    """Where these members stand, mirrors included. A member that the target lacks stands nowhere."""
    offsets = byte_offsets(header_layout(target))
    return tuple(offset for label, offset in offsets.items() if label.removesuffix(MIRROR_SUFFIX) in names)


def header_bytes(
    target: Target,
    *,
    block: tuple[int, int, int],
    grid: tuple[int, int, int],
    dynamic_shared: int,
    static_shared: int = 0,
    cluster: tuple[int, int, int] | None = None,
    **others: Any,
) -> bytes:
    """The header of one launch. With no clusters, each block is a cluster of its own."""
    # The reserved KiB stands before the kernel's shared memory, or else after it.
    last_kib = block_shared_bytes(static_shared + dynamic_shared) - RESERVED_SHARED_BYTES
    scratch = 0 if target.shared_base else last_kib
    shape = cluster or (1, 1, 1)
    values = {
        "block_dim": block,
        "grid_dim": grid,
        "cluster_launch": int(cluster is not None),
        "cluster_dim": shape,
        "cluster_inverse": [1 / size for size in shape],
        "cluster_count": [blocks // size for blocks, size in zip(grid, shape, strict=True)],
        "cluster_blocks": prod(shape),
        "dynamic_shared": dynamic_shared,
        "scratch_start": scratch,
        "scratch_end": scratch + _SCRATCH_BYTES,
        **others,
    }
    mirrors = {name + MIRROR_SUFFIX: value for name, value in values.items()}
    return bytes(header_layout(target).build({"sm_count": target.sm_count, **values, **mirrors}))
