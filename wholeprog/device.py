"""What a device is: memory, a ring, a doorbell and a raw fault.

A device knows addresses, never names. The launcher in `wholeprog.runtime` chooses the addresses, owns every
wait and its deadline, and turns a raw fault into a `DeviceFault`.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import Any, Protocol

from wholeprog.encoding.targets import Target
from wholeprog.errors import DeviceFault
from wholeprog.findings import Checks

__all__: list[str] = []

# The launcher maps memory only here; the rest of the address space is the device's own.
USER_ADDRESSES = range(0x10_0000_0000, 0xF0_0000_0000)
# A mapping starts at a multiple of this, and no two mappings share one granule.
GRANULE = 64 * 1024


class Usage(Enum):
    """What memory is for, from which a device decides where it lives."""

    DATA = "data"  # buffers and local-memory backing: the host only copies to and from it
    TABLE = "table"  # code, parameters, QMDs and pushbuffers: the host copies them in once
    STAGING = "staging"  # commands that the host writes in place
    SEMAPHORE = "semaphore"  # the host polls it


class Switch(Enum):
    """A way to undo one choice that has not met a GPU, in favour of what launchers that run on GPUs do."""

    NO_SPA_VERSION = "no-spa-version"
    NO_NULL_LOCAL_MEMORY = "no-null-local-memory"
    SAME_ADDRESSES = "same-addresses"
    BAR0_DOORBELL = "bar0-doorbell"
    DEFAULT_PREEMPTION = "default-preemption"
    SHARED_COPY_GROUP = "shared-copy-group"
    HOST_TABLES = "host-tables"
    HOST_BUFFERS = "host-buffers"
    SINGLE_LINE_UPLOADS = "single-line-uploads"


@dataclass(frozen=True)
class DeviceFacts:
    """What a device says of itself.

    Attributes:
        name: the product, with nothing that identifies one card.
        modelled: timestamps come from a model, not from a clock.
        patience: the seconds that a wait with no stated time-out allows.
        switches: those that it was opened with. The launcher obeys the ones that concern commands.
    """

    kind: str
    name: str
    target: Target
    sm_count: int
    tpc_count: int
    ring_entries: int
    modelled: bool
    patience: float
    switches: frozenset[Switch] = frozenset()


@dataclass(frozen=True)
class RawFault:
    """A fault in the device's own terms. What it cannot tell is None.

    Attributes:
        kind: becomes `DeviceFault.kind`.
        detail: one clause with the values and limits, such as "4-byte load from 0x1000200000".
        qmd: the address of the launch's QMD.
        pc: the device address of the instruction.
        address: the global address that was accessed. Other spaces are described in `detail`.
        other: the second party of a race.
        operands: the thread's values of the registers that the instruction reads, such as ("R2", 0x10).
        severity: "error"; or, for what the checks find that never stops a run, "warning" or "note".
    """

    kind: str
    detail: str
    qmd: int | None = None
    pc: int | None = None
    instruction: str | None = None
    block: tuple[int, int, int] | None = None
    thread: tuple[int, int, int] | None = None
    address: int | None = None
    other: RawFault | None = None
    operands: tuple[tuple[str, int], ...] = ()
    severity: str = "error"


@dataclass(frozen=True)
class Counters:
    """What one launch did.

    Attributes:
        instructions: warp instructions executed, by class.
        opcodes: the same, by opcode.
        global_bytes_read: the bytes that threads asked for; likewise the other byte counts.
        sectors_read: distinct 32-byte sectors in each warp's request, summed. Coalesced access makes
            32 * sectors equal the bytes.
        distinct_sectors: the different sectors that the whole launch read, plus those that it wrote.
        flops: floating-point operations of active threads; a fused multiply-add is two.
        flops_by_kind: the same, by `figures.ARITHMETIC`, without zeros.
        bank_conflicts: the extra passes that shared memory made for lanes that wanted different words of
            one bank. A warp whose 32 lanes all do so adds 31.
        grid: the one that ran, which may have been worked out during the run.
    """

    instructions: Mapping[str, int]
    opcodes: Mapping[str, int]
    thread_instructions: int
    global_bytes_read: int
    global_bytes_written: int
    sectors_read: int
    sectors_written: int
    distinct_sectors: int
    shared_bytes: int
    local_bytes: int
    flops: int
    flops_by_kind: Mapping[str, int]
    modelled_nanoseconds: int
    bank_conflicts: int = 0
    grid: tuple[int, int, int] = (1, 1, 1)


class Memory(Protocol):
    """One mapping. It starts as zeros."""

    @property
    def address(self) -> int: ...

    @property
    def size(self) -> int: ...

    def view(self) -> memoryview:
        """The bytes themselves, writable. Only STAGING and SEMAPHORE memory is sure to have a view."""

    def write(self, offset: int, data: memoryview) -> None: ...

    def read(self, offset: int, into: memoryview) -> None: ...


class RawDevice(Protocol):
    """One address space and one channel. Failures other than faults in a run are `DeviceError`s."""

    @property
    def facts(self) -> DeviceFacts: ...

    def free_bytes(self) -> int:
        """Memory that can still be mapped without harm."""

    def map(self, address: int, size: int, usage: Usage, backing: memoryview | None = None) -> Memory:
        """Back `size` bytes (at least one) at a GRANULE-aligned address in USER_ADDRESSES.

        `backing` is the caller's own memory, aligned to a page, for the device to use in place.
        """

    def unmap(self, memory: Memory) -> None: ...

    @property
    def ring(self) -> memoryview:
        """The GPFIFO: `facts.ring_entries` writable 64-bit entries (format "Q")."""

    def doorbell(self, put: int) -> None:
        """Publish every earlier host write, then the ring entries before index `put`. Does not block."""

    def poll(self) -> RawFault | None:
        """Let some milliseconds of work happen at most, and return the fault that stopped the channel.

        The caller reads its semaphore between polls. Once it has seen the value it waits for, it calls
        `acquire` before it reads results.
        """

    def acquire(self) -> None:
        """Make what the device has written visible to the host."""

    def abandon(self) -> RawFault | None:
        """Drop all pending work and start an empty channel, whose next put counts from 0.

        Memory stays mapped. Returns where the work stood, if the device can tell.
        """

    def observe(self, observer: Callable[[int, Counters], None] | None) -> None:
        """Report each finished launch's QMD address and counters; None stops. A GPU has none and refuses."""

    @property
    def checks(self) -> Checks | None:
        """The options and findings of its checks, if it makes any."""

    def name_findings(self, name: Callable[[RawFault], DeviceFault]) -> None:
        """Say how a finding of the checks gets its names. It is called inside `poll`."""

    def launches_ended(self) -> int | None:
        """How many since the device was opened, if it can tell. Only a progress bar depends on it."""

    def close(self) -> None: ...


class Touch(IntEnum):
    """What an access does to memory."""

    LOAD = 0
    STORE = 1
    ATOMIC = 2


Touched = tuple[int, int, Touch, int]  # a first address, the one after the last, how, and an instruction's


class CheckedDevice(Protocol):
    """What a device whose `checks` are not None also offers. `SoftwareDevice` documents each method."""

    def on_launch(self, callback: Callable[[int, int], object] | None) -> None: ...

    def on_footprint(self, callback: Callable[[int, int, Any], object] | None) -> None: ...

    def mark_unwritten(self, address: int, size: int) -> None: ...

    def unordered_launches(self) -> Container[int]: ...

    def report(self, finding: RawFault) -> None: ...
