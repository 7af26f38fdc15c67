"""A GPU as a raw device."""

from __future__ import annotations

import os
import time
import weakref
from collections.abc import Callable, Iterable

from wholeprog.device import GRANULE, USER_ADDRESSES, Counters, DeviceFacts, Memory, RawFault, Switch, Usage
from wholeprog.driver import channel, copier, faults, memory, rm, system
from wholeprog.driver.constants import Class
from wholeprog.driver.gpu import COPY_CLASSES, Gpu, list_cards
from wholeprog.driver.uvm import UvmAddressSpace
from wholeprog.encoding.targets import Target, find_target, round_up
from wholeprog.errors import DeviceError

RING_SIZES = tuple(1 << bits for bits in range(3, 21))
SWITCHES_VARIABLE = "WHOLEPROG_NVIDIA_SWITCHES"
SM_CHECK_SECONDS = 0.1  # between readings of the SMs' error states, where no notifier would tell of them


def read_switches(given: Iterable[str | Switch] | None = None) -> frozenset[Switch]:
    """The switches of these names, or of those in the environment. One string may list several, by commas."""
    given = os.environ.get(SWITCHES_VARIABLE, "") if given is None else given
    texts = [
        each.value if isinstance(each, Switch) else str(each)
        for each in ([given] if isinstance(given, str) else given)
    ]
    names, known = ",".join(texts).replace(",", " ").split(), [switch.value for switch in Switch]
    if unknown := [name for name in names if name not in known]:
        raise DeviceError(f"there is no switch {unknown[0]!r}; the switches are {', '.join(known)}")
    return frozenset(map(Switch, names))


def open_nvidia(
    target: str | Target | None = None,
    index: int = 0,
    *,
    ring_entries: int = 1024,
    patience: float = 60.0,
    assume_branch: int | None = None,
    switches: Iterable[str | Switch] | None = None,
) -> NvidiaDevice:
    """Open a GPU through NVIDIA's kernel driver.

    Args:
        target: what the GPU must be. By default it may be any target.
        index: counts the GPUs that this process can see, in PCI order.
        ring_entries: the GPFIFO's size, a power of two.
        patience: the seconds that a wait with no stated time-out allows.
        assume_branch: the known driver branch whose layouts to try if the driver's own is unknown. The
            environment variable WHOLEPROG_NVIDIA_BRANCH says the same.
        switches: the names of choices to undo, for finding out why a GPU misbehaves. The default is the
            environment variable WHOLEPROG_NVIDIA_SWITCHES.
    """
    chosen = read_switches(switches)
    wanted = None if target is None else find_target(target)
    if not isinstance(ring_entries, int) or ring_entries not in RING_SIZES:
        limits = f"from {RING_SIZES[0]} to {RING_SIZES[-1]}"
        raise DeviceError(f"ring_entries is {ring_entries!r}, and must be a power of two {limits}")
    if not patience > 0:
        raise DeviceError(f"patience is {patience!r}, and must be a positive number of seconds")
    undo = system.Undo()
    with undo.on_failure():
        client = rm.Client(undo, assume_branch)
        cards = list_cards(client)
        if not isinstance(index, int) or not 0 <= index < len(cards):
            raise DeviceError(f"there is no GPU {index!r}: the highest index here is {len(cards) - 1}")
        gpu = Gpu(client, cards[index], undo)
        if wanted is not None and wanted.name != gpu.target.name:
            raise DeviceError(f"GPU {index} ({gpu.name}) is {gpu.target}, and {wanted} was asked for")
        return NvidiaDevice(gpu, ring_entries, patience, chosen, undo)


class NvidiaMemory:
    """One mapping. The CPU reaches it through a view if it has one, and else through the copy engine."""

    def __init__(self, allocation: memory.GpuAllocation, size: int, engine: copier.Copier | None) -> None:
        self.address, self.size = allocation.address, size
        self._allocation, self._engine = allocation, engine
        self._mapped = True

    def view(self) -> memoryview:
        self._check(0, self.size)
        if self._engine is not None:
            raise DeviceError(f"the GPU's memory at {self.address:#x} can only be copied to and from")
        return self._allocation.view[: self.size]

    def write(self, offset: int, data: memoryview) -> None:
        if self._check(offset, data.nbytes):
            if self._engine is None:
                self._allocation.view[offset : offset + data.nbytes] = data.cast("B")
            else:
                self._engine.write(self.address + offset, data.cast("B"))

    def read(self, offset: int, into: memoryview) -> None:
        if self._check(offset, into.nbytes):
            if self._engine is None:
                into.cast("B")[:] = self._allocation.view[offset : offset + into.nbytes]
            else:
                self._engine.read(self.address + offset, into.cast("B"))

    def _check(self, offset: int, size: int) -> bool:
        """Returns whether there is anything to copy."""
        if not self._mapped:
            raise DeviceError(f"the memory at {self.address:#x} is no longer mapped")
        if offset < 0 or offset + size > self.size:
            raise DeviceError(f"{size:,} bytes at offset {offset:,} do not fit a mapping of {self.size:,}")
        return size > 0

    def release(self) -> None:
        self._mapped = False
        self._allocation.undo.run()


def release_all(mappings: dict[int, NvidiaMemory]) -> None:
    steps = system.Undo()
    while mappings:
        steps.add(mappings.popitem()[1].release)
    steps.run()


def tear_down(undo: system.Undo, owner: int) -> None:
    if os.getpid() == owner:  # a forked child shares the descriptors, and would free its parent's objects
        undo.run()


class NvidiaDevice:
    """One address space and one compute channel, with a copy channel for what the CPU cannot reach."""

    def __init__(
        self, gpu: Gpu, ring_entries: int, patience: float, switches: frozenset[Switch], undo: system.Undo
    ) -> None:
        self._gpu = gpu
        self.facts = DeviceFacts(
            kind="nvidia",
            name=gpu.name,
            target=gpu.target,
            sm_count=gpu.sm_count,
            tpc_count=gpu.tpc_count,
            ring_entries=ring_entries,
            modelled=False,
            patience=patience,
            switches=switches,
        )
        self._clocks_raised = gpu.raise_clocks()
        self._space = UvmAddressSpace(gpu, undo)
        self._allocator = memory.Allocator(gpu, self._space)
        if Switch.SAME_ADDRESSES in switches:
            self._allocator.use_same_addresses(undo)
        doorbell = channel.map_doorbell(gpu, switches, undo)

        def new_channel(engine: Class, entries: int) -> channel.GpuChannel:
            return channel.GpuChannel(gpu, self._allocator, doorbell, engine, entries, undo)

        self._compute = new_channel(Class(gpu.target.compute_class), ring_entries)
        self._channels = [self._compute]
        self._copier = self._copy_engine = None
        undone = {Usage.DATA: Switch.HOST_BUFFERS, Usage.TABLE: Switch.HOST_TABLES}
        self._on_gpu = {usage for usage, switch in undone.items() if switch not in switches}
        if self._on_gpu:
            self._channels.append(new_channel(gpu.choose_class("copy", COPY_CLASSES), copier.RING_ENTRIES))
            self._copier = copier.Copier(self._channels[-1], self._allocator, patience, undo)
            if Switch.SHARED_COPY_GROUP not in switches:
                self._copy_engine = gpu.independent_copy_engine()
        self._mappings: dict[int, NvidiaMemory] = {}
        undo.add(release_all, self._mappings)
        self._group = system.Undo()
        undo.add(self._group.run)  # first at teardown: the GPU must stop before its memory goes
        self._unusable: str | None = None
        self._start_group()
        self._tear_down = weakref.finalize(self, tear_down, undo, os.getpid())
        self._tear_down.atexit = False  # the kernel does it then

    def _start_group(self) -> None:
        self._fault: RawFault | None = None
        self._sms_read_at = time.monotonic()
        if self._copier is not None:
            self._copier.restart()
        together = self._channels if self._copy_engine is None else [self._compute]
        with self._group.on_failure() as undo:
            self._granted = channel.start_group(self._gpu, self._space, together, self.facts.switches, undo)
            if self._copy_engine is not None:
                channel.start_copy_group(self._gpu, self._space, self._channels[-1], self._copy_engine, undo)

    def _check_open(self) -> None:
        if self._unusable is not None:
            raise DeviceError(self._unusable)

    def driver_facts(self) -> dict[str, object]:
        """For a bug report: nothing here identifies one card."""
        gpu = self._gpu
        return {
            "driver": gpu.client.version,
            "pci_id": gpu.card.pci_id,
            "sm_version": f"{gpu.sm_version:#x}",
            "warps_per_sm": gpu.warps_per_sm,
            "video_memory": gpu.has_video_memory,
            "classes": [self._compute.kind.name, *(each.engine.name for each in self._channels)],
            "clocks_raised": self._clocks_raised,
            "independent_copy_engine": self._copy_engine is not None,
            "preemptible": self._granted.preemptible,
            "debugger": self._granted.debugger is not None,
            "debugger_defers_faults": self._granted.defers_faults,
        }

    def free_bytes(self) -> int:
        self._check_open()
        return memory.free_bytes(self._gpu)

    def map(self, address: int, size: int, usage: Usage, backing: memoryview | None = None) -> Memory:
        self._check_open()
        if (
            size < 1
            or address % GRANULE
            or address not in USER_ADDRESSES
            or address + size > USER_ADDRESSES.stop
        ):
            raise DeviceError(
                f"cannot map {size:,} bytes at {address:#x}: a mapping starts at a multiple of {GRANULE:#x} "
                f"and lies between {USER_ADDRESSES.start:#x} and {USER_ADDRESSES.stop:#x}"
            )
        try:
            self._mappings[address] = self._allocate(address, size, usage, backing)
        except DeviceError as error:
            raise DeviceError(f"cannot map {size:,} bytes at {address:#x}: {error}") from None
        return self._mappings[address]

    def _allocate(self, address: int, size: int, usage: Usage, backing: memoryview | None) -> NvidiaMemory:
        if backing is not None:
            return NvidiaMemory(self._allocator.adopt(address, size, backing), size, None)
        if self._copier is None or usage not in self._on_gpu:
            allocation = self._allocator.allocate(address, size, memory.SYSTEM, visible=True)
            return NvidiaMemory(allocation, size, None)
        allocation = self._allocator.allocate_for_gpu(address, size)
        with allocation.undo.on_failure():
            self._copier.clear(address, round_up(size, GRANULE))
        return NvidiaMemory(allocation, size, self._copier)

    def unmap(self, memory: Memory) -> None:
        mapping = self._mappings.get(memory.address)
        if mapping is memory:
            del self._mappings[memory.address]
            steps = system.Undo()
            steps.add(mapping.release)
            if self._copier is not None:
                steps.add(self._copier.drain)  # an interrupted copy may still be using it
            steps.run()

    @property
    def ring(self) -> memoryview:
        return self._compute.ring

    def doorbell(self, put: int) -> None:
        if self._unusable is not None:  # not through _check_open, whose call shows in a submission's time
            raise DeviceError(self._unusable)
        self._compute.submit(put)

    def poll(self) -> RawFault | None:
        self._check_open()
        if self._fault is None:
            self._compute.ring_again_if_stalled()
            system.pause(self._compute.submitted_at)
            if (xid := self._compute.xid()) is not None:
                self._fault = self._with_detail(faults.explain_xid(xid))
            elif self._granted.defers_faults:
                self._fault = self._deferred_fault()
        return self._fault

    def _deferred_fault(self) -> RawFault | None:
        if time.monotonic() - self._sms_read_at < SM_CHECK_SECONDS:
            return None
        self._sms_read_at = time.monotonic()
        quiet = RawFault("exception", "the SMs have stopped")
        found = self._with_detail(quiet)
        return None if found is quiet else found

    def _with_detail(self, fault: RawFault) -> RawFault:
        found = faults.add_detail(fault, self._gpu, self._granted.debugger, self._compute.handle)
        if fault.kind == "out-of-bounds" and found.address is None:
            return faults.add_channels_address(found, self._gpu, self._compute.handle)
        return found

    def acquire(self) -> None:
        system.fence()

    def abandon(self) -> RawFault | None:
        self._check_open()
        # An SM can stop on an error without the notifier being written.
        stall = RawFault("timeout", "the error notifier is clean")
        standing = self._fault or self._with_detail(stall)
        self._group.run()
        try:
            self._start_group()
        except DeviceError as error:  # raising it now would hide the fault, which is probably its cause
            self._unusable = f"the device has had no channel since its last fault or time-out: {error}"
        return None if standing is stall else standing

    def launches_ended(self) -> int | None:
        return None

    @property
    def checks(self) -> None:
        return None

    def name_findings(self, name: object) -> None:
        """A GPU makes no checks, and so finds nothing."""

    def observe(self, observer: Callable[[int, Counters], None] | None) -> None:
        if observer is not None:
            raise DeviceError("a GPU has no instruction counters here; the software device has")

    def close(self) -> None:
        self._unusable = "the device is closed"  # its descriptors' numbers may soon belong to other files
        self._tear_down()
