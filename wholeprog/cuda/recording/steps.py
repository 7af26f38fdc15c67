"""What a recording holds: memory with its first and last contents, and the forms of its steps."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from wholeprog.cuda.blocks import MemoryBlock
from wholeprog.cuda.operations import LaunchShape
from wholeprog.dsl.arguments import POINTER_BYTES
from wholeprog.regions.kernel import KernelImage


@dataclass(eq=False)
class Store:
    """The memory of a block, which becomes a buffer of the plan or a section of one of its modules.

    Attributes:
        first: its contents when a step first used it.
        last: its contents after the last step, once that is known.
        seen_by_host: the program has copied to it or from it.
        temporary: the program freed it without the host having seen it.
    """

    block: MemoryBlock
    first: bytearray
    last: bytearray | None = None
    seen_by_host: bool = False
    temporary: bool = False


class LaunchForm(NamedTuple):
    """Its numbers are its grid and the `cells` of its arguments.

    Attributes:
        shape: has a grid of zeros if the grid may vary, which that of clusters or a cooperative one may not.
        pointers: the place and store of each.
    """

    shape: LaunchShape
    pointers: tuple[tuple[int, Store], ...]


class CopyForm(NamedTuple):
    """Its numbers are the two offsets. With no `source`, the bytes come from the recording's uploads."""

    source: Store | None
    destination: Store
    size: int


class FillForm(NamedTuple):
    """Its number is the offset."""

    destination: Store
    size: int
    element: bytes


Form: TypeAlias = LaunchForm | CopyForm | FillForm


class Cell(NamedTuple):
    """A number among a launch's arguments: which parameter it is part of, and where it stands in them all."""

    parameter: int
    offset: int
    size: int


@lru_cache(4096)
def cells(kernel: KernelImage, pointers: tuple[int, ...]) -> tuple[list[Cell], struct.Struct]:
    """Cuts the arguments into pointers, signed words, and bytes where no word fits. Padding is left out."""
    found, code, end = [], "<", 0
    for number, parameter in enumerate(kernel.parameters):
        offset = start = parameter.offset - kernel.target.bank0.parameters
        while (left := start + parameter.size - offset) > 0:
            size = POINTER_BYTES if offset in pointers else 4 if left >= 4 and start % 4 == 0 else 1
            found.append(Cell(number, offset, size))
            code += "x" * (offset - end) + {1: "b", 4: "i", POINTER_BYTES: "q"}[size]
            end = offset = offset + size
    return found, struct.Struct(code)
