"""The program's allocations, and which of them an address belongs to."""

from __future__ import annotations

from bisect import bisect_right, insort
from collections import Counter, deque
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

from wholeprog.cuda.abi import CudaError, Status
from wholeprog.device import GRANULE, USER_ADDRESSES, Memory, Usage
from wholeprog.encoding.targets import round_up
from wholeprog.errors import DeviceError
from wholeprog.regions.cubin.data import ADDRESS_BYTES
from wholeprog.regions.kernel import KernelImage
from wholeprog.runtime.device import Device
from wholeprog.runtime.memory import Allocation, MemoryRequest

# A recording finds pointers by their values, so these should resemble no pair of likely integers or floats.
# Addresses rise, and come round again only after 200 GiB: a stale pointer meets nothing until then.
ADDRESSES = range(0xB7_9A00_0000, USER_ADDRESSES.stop - (4 << 30))
_GUARD_BYTES = 16 * GRANULE
_REMEMBERED_FREES = 4096


class BlockKind(Enum):
    DEVICE = "device"
    MANAGED = "managed"
    PINNED = "pinned"
    REGISTERED = "registered"  # the program's own memory, with a mirror on the device
    MODULE = "module"  # a section that holds __device__ or __constant__ variables


_PREFIXES = {
    BlockKind.DEVICE: "alloc",
    BlockKind.MANAGED: "alloc",
    BlockKind.PINNED: "host",
    BlockKind.REGISTERED: "host",
    BlockKind.MODULE: "module",
}


class Origin(NamedTuple):
    """A call of the program: the function's name, and the return addresses that lead to it."""

    call: str
    frames: bytes


@dataclass(eq=False)
class MemoryPool:
    """A memory pool. It caches nothing, so that a freed address stays invalid."""

    options: dict[int, int] = field(default_factory=dict)
    used: int = 0
    peak: int = 0


@dataclass(eq=False)
class MemoryBlock:
    """One allocation.

    Attributes:
        number: counts the device's allocations, the host's and the modules' apart.
        allocation: None once it is freed.
        host_address: where the program itself reaches it, if it can.
        variables: of a module's section, as name, offset and size.
        in_graph: a graph's node allocates it anew, at the same address, in every launch.
    """

    kind: BlockKind
    number: int
    address: int
    size: int
    origin: Origin
    allocation: Allocation | None = None
    freed: Origin | None = None
    host_address: int | None = None
    flags: int = 0
    variables: tuple[tuple[str, int, int], ...] = ()
    in_graph: bool = False
    pool: MemoryPool | None = None

    @property
    def name(self) -> str:
        return f"{_PREFIXES[self.kind]}{self.number}"

    @property
    def label(self) -> str:
        """Its name for a message. A module's section is better known by its variables."""
        return ", ".join(name for name, _, _ in self.variables[:3]) or self.name

    @property
    def is_shared(self) -> bool:
        """Whether the program and the device use the very same pages."""
        return self.host_address == self.address

    @property
    def memory(self) -> Memory:
        assert self.allocation and self.allocation.memory
        return self.allocation.memory

    def contents(self) -> bytearray:
        data = bytearray(self.size)
        self.memory.read(0, memoryview(data))
        return data


class BlockTable:
    """The live blocks by address, and the last few that were freed."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._starts: list[int] = []
        self._blocks: dict[int, MemoryBlock] = {}
        self._freed: deque[MemoryBlock] = deque(maxlen=_REMEMBERED_FREES)
        self._counts: Counter[str] = Counter()
        self._next = ADDRESSES.start

    def live(self) -> list[MemoryBlock]:
        return [block for block in dict.fromkeys(self._blocks.values()) if block.allocation]

    def reserve(self, kind: BlockKind, size: int, origin: Origin) -> MemoryBlock:
        """A block with an address of its own, which `map` gives its memory."""
        if size > min(self._device.raw.free_bytes(), len(ADDRESSES) // 2):
            raise CudaError(Status.MemoryAllocation)
        span = round_up(size, GRANULE) + _GUARD_BYTES
        self._next = self._room_from(self._next, span) or self._room_from(ADDRESSES.start, span)
        if not self._next:
            self._next = ADDRESSES.start
            raise CudaError(
                Status.MemoryAllocation, "exec's addresses are used up: each allocation takes 1 MiB"
            )
        prefix = _PREFIXES[kind]
        block = MemoryBlock(kind, self._counts[prefix], self._next, size, origin)
        self._counts[prefix] += 1
        self._next += span
        return block

    def _room_from(self, address: int, span: int) -> int:
        """The first address from there on with so many free bytes, or 0."""
        while (last := self._starting_by(address + span)) and last.address + last.size + GRANULE > address:
            address = round_up(last.address + last.size, GRANULE) + _GUARD_BYTES
        return address if address + span <= ADDRESSES.stop else 0

    def map(self, block: MemoryBlock, backing: memoryview | None = None) -> MemoryBlock:
        try:
            (allocation,) = self._device.allocate(
                [MemoryRequest(block.size, Usage.DATA, block.address, backing)]
            )
        except DeviceError as error:
            raise CudaError(Status.MemoryAllocation, str(error)) from None
        if allocation.address != block.address:
            raise CudaError(Status.MemoryAllocation, f"the device's address {block.address:#x} is taken")
        block.allocation, block.freed = allocation, None
        for start in self._starts_of(block) - self._blocks.keys():
            insort(self._starts, start)
            self._blocks[start] = block
        return block

    def free(self, block: MemoryBlock, origin: Origin) -> None:
        """The device must be idle."""
        block.allocation, block.freed = None, origin
        if not block.in_graph:
            for start in self._starts_of(block):
                del self._starts[bisect_right(self._starts, start) - 1], self._blocks[start]
            self._freed.append(block)
        self._device.collect()

    def find(self, address: int) -> tuple[MemoryBlock, int] | None:
        """The block that holds an address, and the offset in it."""
        position = bisect_right(self._starts, address)
        if position:
            start = self._starts[position - 1]
            if address - start < (block := self._blocks[start]).size:
                return block, address - start
        return None

    def pointees(self, kernel: KernelImage, arguments: bytes) -> dict[int, MemoryBlock]:
        """By offset, the block that each aligned word of a launch's arguments points into, or just past."""
        found = {}
        for place in _pointer_places(kernel):
            value = int.from_bytes(arguments[place : place + ADDRESS_BYTES], "little")
            if value in ADDRESSES and (pointee := self.find(value) or self.find(value - 1)):
                found[place] = pointee[0]
        return found

    def nearest(self, address: int) -> MemoryBlock | None:
        """For a report: the block, live or freed, that holds a device address or that it has just missed."""
        reach = _GUARD_BYTES // 2
        near = (self._starting_by(address + reach), *reversed(self._freed))
        return next(
            (b for b in near if b and b.address - reach <= address < b.address + b.size + reach), None
        )

    def _starting_by(self, address: int) -> MemoryBlock | None:
        position = bisect_right(self._starts, address)
        block = self._blocks[self._starts[position - 1]] if position else None
        return block if block and block.address == self._starts[position - 1] else None

    def _starts_of(self, block: MemoryBlock) -> set[int]:
        return {block.address, block.host_address or block.address}


@lru_cache(4096)
def _pointer_places(kernel: KernelImage) -> list[int]:
    """The offsets among a launch's arguments at which a pointer could stand."""
    first = kernel.target.bank0.parameters
    return [
        offset - first
        for each in kernel.parameters
        if each.offset % ADDRESS_BYTES == 0
        for offset in range(each.offset, each.offset + each.size - ADDRESS_BYTES + 1, ADDRESS_BYTES)
    ]
