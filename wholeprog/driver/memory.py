"""Allocating memory, and mapping it for the CPU and the GPU."""

from __future__ import annotations

import mmap
import re
from contextlib import suppress
from dataclasses import dataclass, replace

from wholeprog.device import GRANULE, USER_ADDRESSES
from wholeprog.driver import nodes, system
from wholeprog.driver.constants import Class
from wholeprog.driver.gpu import Gpu
from wholeprog.driver.uvm import HUGE_PAGE, UvmAddressSpace
from wholeprog.encoding.targets import ADDRESS_LIMIT, round_up
from wholeprog.errors import DeviceError

# The driver pins system memory, so using it up can freeze the machine before the OOM killer can act.
HOST_MARGIN_SHARE = 16  # a sixteenth of all RAM is left alone
VIDEO_MARGIN_BYTES = 64 << 20  # for page tables, and for sizes rounded up to whole pages

# Fields of NV_MEMORY_ALLOCATION_PARAMS.
TYPE_IMAGE, TYPE_NOTIFIER = 0, 13
GENERIC_FORMAT = 6
USUAL_FLAGS = 0xC101  # ignore bank placement, force alignment, handle provided, no GPU mapping by RM
PERSISTENT_VIDMEM = 0x1_0000
PAGES_4K, PAGES_64K, PAGES_HUGE = 1 << 23, 2 << 23, 3 << 23
LOCATION_PCI = 1 << 25
NONCONTIGUOUS, CONTIGUOUS, ALLOW_NONCONTIGUOUS = 1 << 27, 2 << 27, 3 << 27
CPU_CACHED = 1 << 29
NO_ZBC = 1
GPU_CACHED, GPU_UNCACHED = 1 << 2, 2 << 2
HUGE_IS_2MB = 1 << 20


@dataclass(frozen=True)
class MemoryKind:
    """Where memory lives and how it is cached, as the driver is asked for it."""

    kind: Class
    type: int
    flags: int
    attr: int
    attr2: int
    page: int = 4096

    @property
    def in_video_memory(self) -> bool:
        return self.kind is Class.NV01_MEMORY_LOCAL_USER


SYSTEM = MemoryKind(
    Class.NV01_MEMORY_SYSTEM,
    TYPE_IMAGE,
    USUAL_FLAGS,
    attr=LOCATION_PCI | NONCONTIGUOUS | PAGES_4K | CPU_CACHED,
    attr2=GPU_UNCACHED | NO_ZBC,
)
# What the kernel writes too: this type gives it a mapping of its own.
SYSTEM_CONTROL = replace(SYSTEM, type=TYPE_NOTIFIER, attr=SYSTEM.attr & ~CPU_CACHED)
VIDEO = MemoryKind(
    Class.NV01_MEMORY_LOCAL_USER,
    TYPE_IMAGE,
    USUAL_FLAGS | PERSISTENT_VIDMEM,
    attr=ALLOW_NONCONTIGUOUS,
    attr2=GPU_CACHED | NO_ZBC,
)
VIDEO_CONTROL = replace(VIDEO, attr=CONTIGUOUS)
VIDEO_HUGE = replace(VIDEO, attr=VIDEO.attr | PAGES_HUGE, attr2=VIDEO.attr2 | HUGE_IS_2MB, page=HUGE_PAGE)
# GB10's stand-in for video memory. The GPU's L2 holds it, so the CPU must never read or write it directly.
SYSTEM_CACHED = replace(SYSTEM, attr=LOCATION_PCI | ALLOW_NONCONTIGUOUS, attr2=VIDEO.attr2)
SYSTEM_HUGE = replace(
    SYSTEM_CACHED, attr=SYSTEM_CACHED.attr | PAGES_HUGE, attr2=VIDEO_HUGE.attr2, page=HUGE_PAGE
)
# Past this size, system memory in huge pages has been found to leave 64 KiB unmapped, cause unknown.
LARGEST_HUGE_BYTES = (4 << 30) - HUGE_PAGE
SYSTEM_64K = replace(SYSTEM_CACHED, attr=SYSTEM_CACHED.attr | PAGES_64K, page=GRANULE)
SYSTEM_4K = replace(SYSTEM_CACHED, attr=SYSTEM_CACHED.attr | PAGES_4K)


@dataclass(frozen=True)
class GpuAllocation:
    """Memory that the GPU has mapped, and how to give it back.

    Attributes:
        view: the CPU's mapping; empty if it has none.
    """

    address: int
    handle: int
    view: memoryview
    undo: system.Undo


def free_host_bytes() -> int:
    try:
        sizes = dict(re.findall(r"^(\w+): +(\d+) kB", system.read_text("/proc/meminfo"), re.MULTILINE))
        available, total = int(sizes["MemAvailable"]) * 1024, int(sizes["MemTotal"]) * 1024
    except (OSError, KeyError) as error:
        raise DeviceError(f"cannot read the host's free memory from /proc/meminfo: {error}") from None
    return max(available - total // HOST_MARGIN_SHARE, 0)


def free_bytes(gpu: Gpu) -> int:
    """Memory for buffers that can be taken without harm."""
    if gpu.has_video_memory:
        return max(gpu.free_video_bytes() - VIDEO_MARGIN_BYTES, 0)
    return free_host_bytes()


# The allocators that map memory for the CPU at the GPU's addresses. There is room for one in a process.
_mirroring: set[Allocator] = set()


class Allocator:
    """Gets memory from the driver, and maps it into the GPU's address space."""

    def __init__(self, gpu: Gpu, space: UvmAddressSpace) -> None:
        self._gpu, self._space = gpu, space
        self._next_private = USER_ADDRESSES.stop

    def use_same_addresses(self, undo: system.Undo) -> None:
        """From now on, the CPU sees memory at the address that it has on the GPU."""
        if _mirroring:
            raise DeviceError("only one device at a time can be open with the switch same-addresses")
        try:
            system.reserve(range(USER_ADDRESSES.start, ADDRESS_LIMIT))
        except OSError as error:
            raise DeviceError(f"cannot keep the GPU's addresses free on the CPU: {error.strerror}") from None
        undo.add(_mirroring.discard, self)
        _mirroring.add(self)

    def private_addresses(self, size: int) -> range:
        """Addresses that no plan can use, followed by a gap."""
        start = self._next_private
        self._next_private = round_up(start + size + 1, HUGE_PAGE)
        return range(start, start + size)

    def allocate_private(self, size: int, placement: MemoryKind, undo: system.Undo) -> GpuAllocation:
        allocation = self.allocate(self.private_addresses(size).start, size, placement, visible=True)
        undo.add(allocation.undo.run)
        return allocation

    def allocate_for_gpu(self, address: int, size: int) -> GpuAllocation:
        """The memory that is fastest for kernels. It is not zeroed, and only the copy engine reaches it."""
        if self._gpu.has_video_memory:
            small, large = VIDEO, VIDEO_HUGE
        else:  # left to choose, as for SYSTEM_CACHED, the driver may take huge pages
            small, large = (
                (SYSTEM_CACHED, SYSTEM_HUGE) if size <= LARGEST_HUGE_BYTES else (SYSTEM_4K, SYSTEM_64K)
            )
        if size >= HUGE_PAGE:
            with suppress(DeviceError):  # a host that has run for long may have no large pages left
                return self.allocate(address, size, large, visible=False)
        return self.allocate(address, size, small, visible=False)

    def adopt(self, address: int, size: int, backing: memoryview) -> GpuAllocation:
        """Map the process's own pages, which must stay where they are until they are given back."""
        gpu, undo = self._gpu, system.Undo()
        usable = not backing.readonly and backing.c_contiguous and backing.nbytes >= size
        if not usable or system.address_of(backing) % mmap.PAGESIZE:
            raise DeviceError(
                f"the host memory must be {size:,} contiguous, writable bytes that start a page"
            )
        pages = round_up(size, mmap.PAGESIZE)
        with undo.on_failure():
            handle = gpu.client.pin(gpu.node, gpu.device, system.address_of(backing), pages)
            undo.add(gpu.client.free, gpu.device, handle)
            self._space.map(address, pages, handle, undo)
        return GpuAllocation(address, handle, backing.cast("B"), undo)

    def allocate(self, address: int, size: int, placement: MemoryKind, *, visible: bool) -> GpuAllocation:
        """System memory that is visible to the CPU comes back zeroed."""
        size = round_up(size, GRANULE)  # also a whole number of CPU pages, which are 64 KiB on some hosts
        if not placement.in_video_memory and size > (free := free_host_bytes()):
            raise DeviceError(f"{size:,} bytes of system memory are needed, and only {free:,} can be spared")
        client, undo = self._gpu.client, system.Undo()
        with undo.on_failure():
            parameters = self._parameters(round_up(size, placement.page), placement)
            handle = client.allocate(self._gpu.device, placement.kind, parameters)
            undo.add(client.free, self._gpu.device, handle)
            view = self._map_for_cpu(handle, address, size, placement, undo) if visible else memoryview(b"")
            self._space.map(address, size, handle, undo)
        return GpuAllocation(address, handle, view, undo)

    def _parameters(self, size: int, placement: MemoryKind) -> bytes:
        client = self._gpu.client
        return client.layouts.memory.build(
            owner=client.handle,
            type=placement.type,
            flags=placement.flags,
            attr=placement.attr,
            attr2=placement.attr2,
            format=GENERIC_FORMAT,
            size=size,
            alignment=placement.page,
            limit=size - 1,
        )

    def _map_for_cpu(
        self, handle: int, address: int, size: int, placement: MemoryKind, undo: system.Undo
    ) -> memoryview:
        gpu = self._gpu
        node = gpu.card.node if placement.in_video_memory else nodes.CONTROL_NODE
        mapping = gpu.client.map(gpu.device, handle, size, node, address if self in _mirroring else None)
        undo.add(mapping.close)
        if not placement.in_video_memory:
            mapping.clear()  # the driver does too, unless a module option says otherwise
        return mapping.view
