"""Allocating memory, and mapping it for the CPU and the GPU."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from wholeprog.device import GRANULE, USER_ADDRESSES
from wholeprog.driver import nodes, system
from wholeprog.driver.constants import Class
from wholeprog.driver.gpu import Gpu
from wholeprog.driver.uvm import HUGE_PAGE, AddressSpace
from wholeprog.encoding.targets import round_up
from wholeprog.errors import DeviceError

# The driver pins system memory, so using it up can freeze the machine before the OOM killer can act.
HOST_MARGIN_SHARE = 16  # a sixteenth of all RAM is left alone
VIDEO_MARGIN_BYTES = 64 << 20  # for page tables, and for sizes rounded up to whole pages

# Fields of NV_MEMORY_ALLOCATION_PARAMS.
TYPE_IMAGE, TYPE_NOTIFIER = 0, 13
GENERIC_FORMAT = 6
USUAL_FLAGS = 0xC101  # ignore bank placement, force alignment, handle provided, no GPU mapping by RM
PERSISTENT_VIDMEM = 0x1_0000
PAGES_4K, PAGES_HUGE = 1 << 23, 3 << 23
LOCATION_PCI = 1 << 25
NONCONTIGUOUS, CONTIGUOUS, ALLOW_NONCONTIGUOUS = 1 << 27, 2 << 27, 3 << 27
CPU_CACHED = 1 << 29
NO_ZBC = 1
GPU_CACHED, GPU_UNCACHED = 1 << 2, 2 << 2
HUGE_IS_2MB = 1 << 20


@dataclass(frozen=True)
class Placement:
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


SYSTEM = Placement(
    Class.NV01_MEMORY_SYSTEM,
    TYPE_IMAGE,
    USUAL_FLAGS,
    attr=LOCATION_PCI | NONCONTIGUOUS | PAGES_4K | CPU_CACHED,
    attr2=GPU_UNCACHED | NO_ZBC,
)
# What the kernel writes too: this type gives it a mapping of its own.
SYSTEM_CONTROL = replace(SYSTEM, type=TYPE_NOTIFIER, attr=SYSTEM.attr & ~CPU_CACHED)
VIDEO = Placement(
    Class.NV01_MEMORY_LOCAL_USER,
    TYPE_IMAGE,
    USUAL_FLAGS | PERSISTENT_VIDMEM,
    attr=ALLOW_NONCONTIGUOUS,
    attr2=GPU_CACHED | NO_ZBC,
)
VIDEO_CONTROL = replace(VIDEO, attr=CONTIGUOUS)
VIDEO_HUGE = replace(VIDEO, attr=VIDEO.attr | PAGES_HUGE, attr2=VIDEO.attr2 | HUGE_IS_2MB, page=HUGE_PAGE)


@dataclass(frozen=True)
class Allocation:
    """Attributes:
    view: the CPU's mapping, of whole granules; empty if it has none.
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


class Allocator:
    def __init__(self, gpu: Gpu, space: AddressSpace) -> None:
        self._gpu, self._space = gpu, space
        self._next_private = USER_ADDRESSES.stop

    def private_addresses(self, size: int) -> range:
        """Addresses that no plan can use, followed by a gap."""
        start = self._next_private
        self._next_private = round_up(start + size + 1, HUGE_PAGE)
        return range(start, start + size)

    def allocate_private(self, size: int, placement: Placement, undo: system.Undo) -> Allocation:
        allocation = self.allocate(self.private_addresses(size).start, size, placement, visible=True)
        undo.add(allocation.undo.run)
        return allocation

    def allocate(self, address: int, size: int, placement: Placement, *, visible: bool) -> Allocation:
        """System memory comes back zeroed. Video memory does not, since the CPU may not reach it."""
        size = round_up(size, GRANULE)  # also a whole number of CPU pages, which are 64 KiB on some hosts
        if not placement.in_video_memory and size > (free := free_host_bytes()):
            raise DeviceError(f"{size:,} bytes of system memory are needed, and only {free:,} can be spared")
        client, undo = self._gpu.client, system.Undo()
        with undo.on_failure():
            parameters = self._parameters(round_up(size, placement.page), placement)
            handle = client.allocate(self._gpu.device, placement.kind, parameters)
            undo.add(client.free, self._gpu.device, handle)
            view = self._map_for_cpu(handle, size, placement, undo) if visible else memoryview(b"")
            self._space.map(address, size, handle, undo)
        return Allocation(address, handle, view, undo)

    def _parameters(self, size: int, placement: Placement) -> bytes:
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

    def _map_for_cpu(self, handle: int, size: int, placement: Placement, undo: system.Undo) -> memoryview:
        gpu = self._gpu
        node = gpu.card.node if placement.in_video_memory else nodes.CONTROL_NODE
        mapping = gpu.client.map(gpu.device, handle, size, node)
        undo.add(mapping.close)
        if not placement.in_video_memory:
            mapping.clear()  # the driver does too, unless a module option says otherwise
        return mapping.view
