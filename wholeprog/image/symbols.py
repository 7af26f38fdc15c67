"""What an image says about its bytes: names for them, and the sites that change when it is loaded."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from math import prod
from typing import NamedTuple

from wholeprog.dtypes import DType
from wholeprog.errors import PlanError
from wholeprog.image.sites import Offsets, Sites, spread
from wholeprog.plan.declarations import Terms
from wholeprog.regions.kernel import Parameter, Resources, SourceLine

_PIECE_BYTES = 4 << 20


class TableName(IntEnum):
    PROGRAM = 0
    QMD = 1
    PUSHBUFFER = 2
    GPFIFO = 3


class Anchor(IntEnum):
    """A number that the tables hold and that loading may change. Storage n is anchor FIRST_STORAGE + n."""

    PROGRAM = 0
    QMD = 1
    PUSHBUFFER = 2
    SEMAPHORES = 3
    LOCAL_MEMORY = 4
    SM_COUNT = 5
    FIRST_STORAGE = 6


@dataclass(frozen=True, eq=False)
class AnchoredSites:
    """Words that hold scale * (anchor >> shift), plus something that loading leaves alone."""

    table: TableName
    sites: Sites
    size: int
    anchor: int
    shift: int = 0
    scale: int = 1


@dataclass(frozen=True, eq=False)
class ScalarSites:
    """Words to which the run-time scalars in `terms`, each times its factor, are added."""

    table: TableName
    sites: Sites
    size: int
    terms: Terms


class Role(IntEnum):
    BUFFER = 0  # starts as zeros, or as its contents
    INPUT = 1  # must be supplied
    SCRATCH = 2
    MODULE = 3  # a constant bank, or a module's globals


@dataclass(frozen=True, eq=False)
class Storage:
    """Device memory other than the tables.

    Attributes:
        contents: the initial bytes; zeros follow.
        pointers: the offset and anchor of each address in `contents`.
        bank: the constant bank that module data is bound to.
        fill: one element, with which a buffer that has no `contents` starts all over.
        pinned: the layout chose its address, so the plan may hold raw addresses into it.
        host_reads: kernels leave text here, which the host must be able to read even after a fault.
    """

    name: str
    role: Role
    address: int
    dtype: DType
    shape: tuple[int, ...]
    contents: bytes | memoryview = field(default=b"", repr=False)
    pointers: tuple[tuple[int, int], ...] = ()
    bank: int | None = None
    fill: bytes = b""
    pinned: bool = False
    host_reads: bool = False

    @property
    def size(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def filled_pieces(self) -> Iterator[tuple[int, memoryview]]:
        """The offset and bytes of each write that spreads `fill` over it, a bounded piece at a time."""
        if self.fill and self.size:
            piece = memoryview(self.fill * min(prod(self.shape), max(_PIECE_BYTES // len(self.fill), 1)))
            for offset in range(0, self.size, len(piece)):
                yield offset, piece[: self.size - offset]


class Residency(NamedTuple):
    """A cooperative launch, all of whose blocks must be on the GPU at once."""

    source: str
    blocks: int
    blocks_per_sm: int

    def check(self, sm_count: int) -> None:
        if self.blocks > self.blocks_per_sm * sm_count:
            raise PlanError(
                f"launch {self.source!r} is cooperative, so its {self.blocks:,} blocks must be resident at "
                f"once, and only {self.blocks_per_sm * sm_count:,} can be: {self.blocks_per_sm} on each of "
                f"{sm_count} SMs. If it never waits for the whole grid, launch it with cooperative=False"
            )


@dataclass(frozen=True)
class VariableSymbol:
    """A `__device__` or `__constant__` variable, `offset` bytes into a storage."""

    name: str
    storage: int
    offset: int
    size: int
    dtype: DType | None


@dataclass(frozen=True)
class KernelSymbol:
    """Code in the program table, and what it needs of a QMD.

    Attributes:
        resources: a file keeps only the four counts, since the QMDs hold each launch's shape.
        storages: the module data that it reaches, as indices into the image's storages.
        branch_targets: for each BRX, its offset and those of its targets.
    """

    name: str
    offset: int
    size: int
    resources: Resources
    parameters: tuple[Parameter, ...]
    lines: tuple[SourceLine, ...]
    storages: tuple[int, ...]
    branch_targets: tuple[tuple[int, tuple[int, ...]], ...]


class LaunchLabel(NamedTuple):
    """What a launch is called, its region's identity, and its index among the image's kernels."""

    source: str
    region: str
    kernel: int


class BatchLoop(NamedTuple):
    """A repeat round a batch, and what each pass adds."""

    passes: int
    entry_stride: int
    reference_stride: int
    semaphore_stride: int


@dataclass(frozen=True)
class BatchSymbol:
    """A batch on the first pass of the repeats round it, which are given outermost first.

    Attributes:
        entry: its number among the batches, which under the v1 protocol is its index in the GPFIFO table.
        profile: the semaphore offset of ordinal 0's timestamp, if it is profiled.
    """

    name: str
    entry: int
    semaphore: int
    references: tuple[range, ...]
    profile: int | None
    loops: tuple[BatchLoop, ...]

    def entries(self) -> Offsets:
        """Its GPFIFO indices on every pass, in order."""
        return self.entry + spread(tuple((loop.passes, loop.entry_stride) for loop in self.loops)).reshape(-1)

    def ordinal_shifts(self) -> Offsets:
        """What every pass adds to the references, in the same order."""
        return spread(tuple((loop.passes, loop.reference_stride) for loop in self.loops)).reshape(-1)
