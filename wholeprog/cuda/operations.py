"""What a stream or a graph can be given to do."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from wholeprog.cuda.abi import Shape
from wholeprog.cuda.blocks import MemoryBlock, Origin
from wholeprog.regions.kernel import KernelImage


class LaunchShape(NamedTuple):
    """All of a launch but its arguments."""

    kernel: KernelImage
    grid: Shape
    block: Shape
    shared: int
    cluster: Shape | None = None
    cooperative: bool = False


@dataclass(slots=True, eq=False)
class QueuedLaunch:
    """A kernel with its arguments, which are the bytes of bank 0 from the first parameter on.

    Attributes:
        function: the handle by which the program named the kernel.
        attributes: the value of each cudaLaunchAttributeID that the program gave. `shape` has their effect.
    """

    origin: Origin
    function: int
    shape: LaunchShape
    arguments: bytes
    attributes: Mapping[int, bytes]


@dataclass(frozen=True, slots=True, eq=False)
class PostedLaunches:
    """Launches in one stream. Each is the model that its entry in `kinds` names, with its own arguments."""

    models: Sequence[QueuedLaunch]
    kinds: NDArray[np.intp]
    arguments: NDArray[np.uint8]

    def __len__(self) -> int:
        return len(self.kinds)

    @property
    def origin(self) -> Origin:
        return self.launch(0).origin

    def launch(self, position: int) -> QueuedLaunch:
        model = self.models[self.kinds[position]]
        arguments = self.arguments[position, : len(model.arguments)].tobytes()
        return QueuedLaunch(model.origin, model.function, model.shape, arguments, model.attributes)


@dataclass(frozen=True, slots=True)
class Rows:
    """One side of a copy or a fill: `depth` layers of `height` rows of `width` bytes.

    Attributes:
        block: None for the program's pageable memory, and then `start` is an address, not an offset.
    """

    block: MemoryBlock | None
    start: int
    width: int
    height: int = 1
    depth: int = 1
    pitch: int = 0
    layer_pitch: int = 0

    @property
    def address(self) -> int:
        """Of the first byte, as the program knows it."""
        return self.start + ((self.block.host_address or self.block.address) if self.block else 0)

    @property
    def size(self) -> int:
        return self.width * self.height * self.depth

    @property
    def end(self) -> int:
        return self.start + (self.depth - 1) * self.layer_pitch + (self.height - 1) * self.pitch + self.width

    @property
    def is_contiguous(self) -> bool:
        return self.end - self.start == self.size

    def starts(self) -> Iterator[int]:
        for layer in range(self.depth):
            for row in range(self.height):
                yield self.start + layer * self.layer_pitch + row * self.pitch

    def runs(self) -> Iterator[tuple[int, int]]:
        """The start and length of each contiguous part, in order."""
        if self.is_contiguous:
            yield self.start, self.size
        else:
            yield from ((start, self.width) for start in self.starts())


@dataclass(slots=True, eq=False)
class QueuedCopy:
    """A copy.

    Attributes:
        kind: its cudaMemcpyKind.
        box: the cudaMemcpy3DParms that it was made from, if any, for a graph's node to give back.
        staged: a pageable source's bytes, which the program may change after the call.
    """

    origin: Origin
    source: Rows
    destination: Rows
    kind: int
    box: bytes | None = None
    staged: bytearray | None = None


@dataclass(slots=True, eq=False)
class QueuedFill:
    origin: Origin
    destination: Rows
    element: bytes


@dataclass(slots=True, eq=False)
class HostCall:
    origin: Origin
    function: int
    arguments: tuple[int, ...]


@dataclass(slots=True, eq=False)
class Allocate:
    """The point in a stream or a graph from which a block may be used."""

    origin: Origin
    block: MemoryBlock


@dataclass(slots=True, eq=False)
class Free:
    origin: Origin
    block: MemoryBlock


@dataclass(slots=True, eq=False)
class Timestamp:
    """An event's record. `nanoseconds` is the device's time once the stream has reached it."""

    origin: Origin
    nanoseconds: int = 0


Operation: TypeAlias = (
    QueuedLaunch | PostedLaunches | QueuedCopy | QueuedFill | HostCall | Allocate | Free | Timestamp
)
