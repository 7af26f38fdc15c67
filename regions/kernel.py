"""A kernel's machine code for one target, with everything that a launch of it needs."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from wholeprog.encoding.targets import MAX_BARRIERS, MAX_REGISTERS, MAX_STACK_BYTES, Target
from wholeprog.errors import PlanError


@dataclass(frozen=True)
class Parameter:
    """One argument of a kernel.

    Attributes:
        offset: bytes from the start of constant bank 0.
        dtype: of the value, or of what a pointer points to. None for a struct, a `void *` or an unknown type.
        pointer: None where nothing says.
        vector: for one of CUDA's vectors or a complex number, or a pointer to one, an array dtype such as
            `("float32", 2)`. `dtype` is then None.
        const: it is a pointer to const.
    """

    offset: int
    size: int
    name: str | None = None
    dtype: np.dtype[Any] | None = None
    pointer: bool | None = None
    vector: np.dtype[Any] | None = None
    const: bool = False


@dataclass(frozen=True)
class Relocation:
    """The 64-bit word at `offset` receives the device address of a place in the same module.

    Attributes:
        target: the name of one of the kernel's `sections`, or CODE for its own machine code.
    """

    offset: int
    target: str
    addend: int = 0


CODE = ".text"


@dataclass(frozen=True)
class Symbol:
    """A `__device__` or `__constant__` variable, under the name that the source gives it."""

    name: str
    offset: int
    size: int
    dtype: np.dtype[Any] | None = None


@dataclass(frozen=True, eq=False)
class Section:
    """Data that code reaches. Kernels of one module hold the same object, and so share its memory.

    Attributes:
        contents: the initial bytes; zeros follow up to `size`.
        bank: the constant bank that it is bound to, or None for global memory.
    """

    name: str
    size: int
    contents: bytes = b""
    bank: int | None = None
    relocations: tuple[Relocation, ...] = ()
    symbols: tuple[Symbol, ...] = ()


@dataclass(frozen=True)
class SourceLine:
    """The instructions from `offset` up to the next entry's come from this line.

    Attributes:
        inlined_at: the file and line of each call that the line's function is inlined into, innermost first.
    """

    offset: int
    file: str
    line: int
    inlined_at: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True)
class Resources:
    """What a kernel needs of the GPU, and what it asks of a launch.

    Attributes:
        registers: for each thread, the reserved ones included.
        barriers: the highest barrier id + 1.
        static_shared: the kernel's own bytes, without the reserved KiB. Dynamic shared memory starts there.
        stack: bytes for each thread.
        required_block: from `__block_size__` or `.reqntid`; `max_threads` is from `__launch_bounds__`.
        cluster: the shape of its clusters, from `__cluster_dims__` or `.reqnctapercluster`.
    """

    registers: int
    barriers: int = 1
    static_shared: int = 0
    stack: int = 0
    required_block: tuple[int, int, int] | None = None
    max_threads: int | None = None
    cluster: tuple[int, int, int] | None = None

    def check(self, target: Target) -> None:
        """Refuse what no launch on the target could supply."""
        for count, limit, what in (
            (self.registers, MAX_REGISTERS, "registers"),
            (self.barriers, MAX_BARRIERS, "barriers"),
            (self.static_shared, target.max_shared_bytes, "shared bytes"),
            (self.stack, MAX_STACK_BYTES, "bytes of stack"),
        ):
            if count > limit:
                raise PlanError(f"it needs {count:,} {what}; the limit is {limit:,}")


@dataclass(frozen=True, eq=False)
class KernelImage:
    """Machine code and its resources. Two images are the same kernel only if they are the same object.

    Its constructor spells out the fields of `resources`, which describes them.

    Attributes:
        name: as the source spells it; `symbol` is the name in the cubin.
        branch_targets: for each BRX, its offset and those of its targets, in the order of its table.
    """

    name: str
    target: Target
    code: bytes
    registers: int
    barriers: int = 1
    static_shared: int = 0
    stack: int = 0
    parameters: tuple[Parameter, ...] = ()
    sections: tuple[Section, ...] = ()
    required_block: tuple[int, int, int] | None = None
    max_threads: int | None = None
    lines: tuple[SourceLine, ...] = ()
    symbol: str = ""
    branch_targets: tuple[tuple[int, tuple[int, ...]], ...] = ()
    cluster: tuple[int, int, int] | None = None

    @property
    def resources(self) -> Resources:
        return Resources(**{each.name: getattr(self, each.name) for each in fields(Resources)})

    @property
    def bank_extent(self) -> int:
        """Bytes of constant bank 0 up to the end of the last parameter."""
        return max((p.offset + p.size for p in self.parameters), default=self.target.bank0.parameters)
