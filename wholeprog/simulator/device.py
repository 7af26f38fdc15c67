"""The software device, as the launcher sees it."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable

from wholeprog.device import Counters, DeviceFacts, Memory, RawFault, Usage
from wholeprog.encoding.targets import Target, find_target
from wholeprog.errors import DeviceError, DeviceFault
from wholeprog.findings import Checks
from wholeprog.simulator.checks.footprints import Ranges
from wholeprog.simulator.commands.channel import ChannelReader
from wholeprog.simulator.commands.compute import ComputeEngine
from wholeprog.simulator.engine.checking import Checking
from wholeprog.simulator.engine.execution import Host
from wholeprog.simulator.engine.faults import Faulted, Kind
from wholeprog.simulator.engine.launches import Loader
from wholeprog.simulator.engine.memory import PageTable

WATCHDOG_CYCLES = 1 << 33  # about five seconds of one SM partition
_SLICE_SECONDS = 0.02
_MOST_SMS = 1024
_PATIENCE_SECONDS = 7 * 24 * 3600.0  # the watchdog stops endless loops, so a wait need not


class SoftwareDevice:
    """A `RawDevice` that executes SASS on the CPU. All its work happens inside `poll`.

    Args:
        check: also report races, and reads of shared or local memory that was never written. A `Checks`
            gives options. Either way, the attribute `checks` has the findings.
        cores: for launches whose blocks are independent. The default is $WHOLEPROG_CORES, or all.
        watchdog: the modelled cycles that may pass with no warp finishing. The default is
            $WHOLEPROG_WATCHDOG, or 2**33.
        sm_count: the default is that of the target's card.
    """

    def __init__(
        self,
        target: str | Target,
        *,
        check: bool | Checks = False,
        ring_entries: int = 1024,
        cores: int | None = None,
        watchdog: int | None = None,
        sm_count: int | None = None,
    ) -> None:
        target = find_target(target)
        if not isinstance(ring_entries, int) or ring_entries < 2 or ring_entries.bit_count() != 1:
            raise DeviceError(f"ring_entries is {ring_entries}, and must be a power of two from 2 up")
        cores = _setting("cores", cores, len(os.sched_getaffinity(0)))
        watchdog = _setting("watchdog", watchdog, WATCHDOG_CYCLES)
        sm_count = target.sm_count if sm_count is None else _setting("sm_count", sm_count, target.sm_count)
        if sm_count > _MOST_SMS:
            raise DeviceError(f"sm_count is {sm_count}, and the limit is {_MOST_SMS}")
        self.facts = DeviceFacts(
            kind="software",
            name=f"software device ({target})",
            target=target,
            sm_count=sm_count,
            tpc_count=-(-sm_count // 2),
            ring_entries=ring_entries,
            modelled=True,
            patience=_PATIENCE_SECONDS,
        )
        self.ring = memoryview(bytearray(8 * ring_entries)).cast("Q")
        self._memory = PageTable(shadowed=bool(check))
        self._loader = Loader(target, self._memory, sm_count, min(watchdog, 1 << 63))
        self.checks = check if isinstance(check, Checks) else Checks() if check else None
        self._checking = Checking(self._loader, self.checks) if self.checks else None
        self._engine = ComputeEngine(Host(self._loader, cores, self._checking))
        self._lock = threading.RLock()
        self._closed = False
        self._fault: RawFault | None = None
        self._open_channel()

    def free_bytes(self) -> int:
        """The host's available memory. A mapping costs it only as it is touched."""
        with open("/proc/meminfo") as lines:
            kib = {name: int(rest.split()[0]) for name, _, rest in (line.partition(":") for line in lines)}
        return 1024 * (kib["MemAvailable"] + kib["SwapFree"])

    def map(
        self, address: int, size: int, usage: Usage = Usage.DATA, backing: memoryview | None = None
    ) -> Memory:
        """Any multiple of 4 KiB below 2**40 will do. `backing` is the caller's memory, to use in place."""
        with self._lock:
            self._require_open()
            return self._memory.map(address, size, backing)

    def unmap(self, memory: Memory) -> None:
        with self._lock:
            if not self._closed:
                self._memory.unmap(memory)
                self._loader.forget()
                self._engine.series.forget_if_outdated()
                if self._checking:
                    self._checking.forget()

    def doorbell(self, put: int) -> None:
        self._require_open()
        if not 0 <= put < len(self.ring):
            raise DeviceError(f"put is {put}, and the ring has {len(self.ring)} entries")
        self._loader.doorbells += 1
        self._channel.put = put

    def poll(self) -> RawFault | None:
        with self._lock:
            self._require_open()
            if self._fault is None:
                self._engine.deadline = time.monotonic() + _SLICE_SECONDS
                try:
                    next(self._work)
                except Faulted as error:
                    self._fault = error.fault
                except BaseException as error:
                    self._fault = RawFault(Kind.INTERRUPTED.value, f"{type(error).__name__} stopped the work")
                    raise
            return self._fault

    def acquire(self) -> None:
        """The host's own cores made the writes, so they are visible. The checks' warnings are given now."""
        if self.checks:
            self.checks._announce()

    def abandon(self) -> RawFault | None:
        with self._lock:
            self._work.close()
            position = self._engine.abandon()
            self._open_channel()
            return position

    def launches_ended(self) -> int:
        return self._engine.launches_ended

    def observe(self, observer: Callable[[int, Counters], None] | None) -> None:
        with self._lock:
            if self._engine.busy and self._fault is None:
                raise DeviceError("counters cannot be turned on or off while a launch is running")
            self._engine.observe(observer)

    def name_findings(self, name: Callable[[RawFault], DeviceFault]) -> None:
        """Say how a finding gets its kernel and source line, by which it may be suppressed."""
        if self._checking:
            self._checking.name = name

    def on_launch(self, callback: Callable[[int, int], object] | None) -> None:
        """With `check=True`, have each launch's QMD address and grid id reported just before it starts."""
        self._require_checks().on_launch = callback

    def mark_unwritten(self, address: int, size: int) -> None:
        """With `check=True`, say that these bytes are temporary memory that holds nothing now.

        A kernel that reads them before anything has written them gets an `unwritten-temporary` warning.
        """
        self._require_checks()
        if size == 0:  # An empty buffer may lie at the very end of its mapping.
            return
        region = self._memory.find(address, size)
        if region is None or size < 0:
            raise DeviceError(f"the {size} bytes at {address:#x} are not inside one mapping")
        region.mark_unwritten(address - region.address, size)

    def unordered_launches(self) -> set[int]:
        """Inside `on_footprint`'s callback: the QMDs of the launches that may have overlapped this one."""
        return self._require_checks().unordered_launches()

    def report(self, finding: RawFault) -> None:
        """Inside a callback: add a finding to the checks', and stop the run if one of theirs would."""
        checking = self._require_checks()
        if not checking.checks._consider(checking.name(finding)):
            raise Faulted(finding)

    def on_footprint(self, callback: Callable[[int, int, Ranges], object] | None) -> None:
        """With `check=True`, have each launch's footprint in global memory reported when the launch ends.

        The callback is given the QMD's address, the grid id in the launch's constant bank, and a record array
        of merged byte ranges, ordered by kind and then by address. Its fields are `start` and `stop`; `kind`,
        which is 0 for reads, 1 for writes and 2 for atomics; and `pc`, the address of the first instruction
        that touched the range's first 4 KiB page in that way. None stops the reports.
        """
        self._require_checks().on_footprint = callback

    def close(self) -> None:
        with self._lock:
            self.abandon()
            for region in self._memory.regions:
                self.unmap(region)
            self._engine.host.close()
            self._closed = True

    def _open_channel(self) -> None:
        self._channel = ChannelReader(self._engine, self.ring)
        self._work = self._channel.work()
        self._fault = None

    def _require_checks(self) -> Checking:
        if self._checking is None:
            raise DeviceError("this needs a software device that was opened with check=True")
        return self._checking

    def _require_open(self) -> None:
        if self._closed:
            raise DeviceError("the software device is closed")


def _setting(name: str, given: int | None, default: int) -> int:
    variable = f"WHOLEPROG_{name.upper()}"
    text = os.environ.get(variable) or str(default) if given is None else str(given)
    if not text.isdecimal() or int(text) < 1:
        raise DeviceError(
            f"{variable if given is None else name} is {text!r}, and must be a whole number from 1 up"
        )
    return int(text)
