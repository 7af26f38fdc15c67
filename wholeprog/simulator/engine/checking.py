"""The host's side of `check=True`: what it remembers from one launch to the next, and whom it tells."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wholeprog.device import RawFault
from wholeprog.errors import DeviceFault
from wholeprog.findings import Checks
from wholeprog.simulator.checks import clocks, entries, footprints, locks, shadow
from wholeprog.simulator.checks.findings import LOG_BYTES, FindingLog, RawFinding, Suspicion
from wholeprog.simulator.engine import reports
from wholeprog.simulator.engine.launches import Loader, Scheduled
from wholeprog.simulator.engine.memory import host_address, reserve
from wholeprog.simulator.engine.state import Checker
from wholeprog.simulator.jit.native.linker import entry_point

_RECENT_LAUNCHES = 4096
_PUBLISHED_BYTES = clocks.PUBLISHERS * clocks.Published.size
_UNWRITTEN_READS = (Suspicion.NEVER_WRITTEN, Suspicion.IN_FLIGHT)


class CoreChecks:
    """One core's clock, and its log of findings."""

    def __init__(self, worker: Any) -> None:
        self.worker, self._memory = worker, reserve(LOG_BYTES)
        self.log = FindingLog.host.from_buffer(self._memory)
        self.checker = Checker.host(log=ctypes.addressof(self.log), entries=ctypes.addressof(entries.TABLE))
        self.held: list[Any] = []
        worker.checker = ctypes.addressof(self.checker)

    def take_findings(self, *, stopped: bool) -> list[Any]:
        """Empty the log. Races come first, and the unwritten reads that they explain are left out.

        If a race has cut a block short, other unwritten reads are held back, as one may yet explain them.
        """
        found = self.held + list(
            (RawFinding.host * self.log.count).from_buffer_copy(self._memory, FindingLog.size)
        )
        ctypes.memset(ctypes.addressof(self.log), 0, FindingLog.size)
        races = [each for each in found if each.problem < Suspicion.NEVER_WRITTEN]
        racing = {pc for each in races for pc in (each.pc, each.other_pc)}
        reads = {each.pc: each for each in reversed(found) if each.problem in _UNWRITTEN_READS}
        unexplained = [each for each in reversed(reads.values()) if each.pc not in racing]
        self.held = unexplained if races and not stopped else []
        others = [each for each in found if each.problem > max(_UNWRITTEN_READS)]
        return races + ([] if self.held else unexplained) + others

    def release_locks(self) -> None:
        if self.checker.locks_held:
            entry_point(locks.release_locks)(ctypes.addressof(self.worker))


class Checking:
    """The checks' state for one device.

    Attributes:
        checks: the user's options, which also collect the findings.
        name: gives a finding the names that `checks` goes by.
        on_launch: told each launch's QMD address and grid id before it starts.
        on_footprint: told the same, and the launch's ranges, when it ends.
    """

    def __init__(self, loader: Loader, checks: Checks) -> None:
        self._loader, self.checks = loader, checks
        self.name: Callable[[RawFault], DeviceFault] = _unnamed
        self.on_launch: Callable[[int, int], object] | None = None
        self.on_footprint: Callable[[int, int, footprints.Ranges], object] | None = None
        self._recent: dict[int, Scheduled] = {}  # the launches that nothing has waited for, by serial number
        self._passed: set[Hashable] = set()  # findings that need not be named again
        self._locks = reserve(locks.LOCKS * locks.LOCK_BYTES)
        self._pool = reserve(footprints.pool_bytes(0))
        self._ending = 0, 0  # the serial number of the launch that ended last, and of its chain's first
        self._marking = 0  # the launch whose marks are in the pool
        self._marks: dict[int, list[NDArray[np.uint64]]] = {}  # taken out of it, for launches that go on
        self._now = self._next_serial = self._ordered_before = 1
        self._published = reserve(_PUBLISHED_BYTES)

    def admit(self, launch: Scheduled, core: CoreChecks, chain_start: int | None) -> None:
        """Give a launch that is about to start its serial number."""
        serial, self._next_serial = self._next_serial, self._next_serial + 1
        self._recent[serial] = launch
        self._recent.pop(serial - _RECENT_LAUNCHES, None)
        worker = core.worker
        worker.serial, worker.chain_start, worker.ordered_before = (
            serial,
            chain_start or serial,
            self._ordered_before,
        )
        if self.on_launch:
            self.on_launch(launch.qmd, self._grid_id(launch))
        self.resume([core])

    def resume(self, cores: list[CoreChecks]) -> None:
        """A launch runs next, on these cores. Launches that wait for each other take turns with the pool."""
        leader = cores[0].worker
        if self._marking not in (0, leader.serial):
            self._put_marks_aside()
        if self.on_footprint:
            if len(self._pool) < (needed := footprints.pool_bytes(self._loader.memory.mapped_pages)):
                self._put_marks_aside()
                self._pool = reserve(2 * needed)
            self._marking = leader.serial
        for core in cores:
            checker, worker = core.checker, core.worker
            checker.now, checker.published = self._now, host_address(self._published)
            checker.mark_pool = host_address(self._pool) if self.on_footprint else 0
            checker.locks = host_address(self._locks) if len(cores) > 1 else 0
            worker.serial, worker.chain_start = leader.serial, leader.chain_start
            worker.ordered_before = leader.ordered_before

    def collect(self, core: CoreChecks, launch: Scheduled, *, stopped: bool) -> tuple[int, RawFault] | None:
        """After a core has run. Gives any finding that must stop the launch, after its block's number."""
        self._now = max(self._now, core.checker.now)
        if not ((core.log.count or core.held) and (stopped or core.log.urgent)):
            return None
        for finding in core.take_findings(stopped=stopped):
            code = launch.template.descriptor.program_address, launch.template.program
            key = *code, finding.problem, finding.pc, finding.other_pc
            among_launches = finding.other_serial not in (0, core.worker.serial)
            if among_launches or key not in self._passed:
                raw = reports.finding_report(finding, core.worker.serial, launch, self._recent)
                if not self.checks._consider(self.name(raw)):
                    core.held = []
                    return finding.block, raw
                if not among_launches:
                    self._passed.add(key)
        return None

    def unordered_launches(self) -> set[int]:
        serial, chain_start = self._ending
        return {launch.qmd for number, launch in self._recent.items() if not chain_start <= number <= serial}

    def finish(self, serial: int, chain_start: int, launch: Scheduled) -> None:
        self._put_marks_aside()
        marks, self._ending = self._marks.pop(serial, None), (serial, chain_start)
        if marks and self.on_footprint:
            self.on_footprint(launch.qmd, self._grid_id(launch), footprints.ranges_of(marks))

    def order_all(self) -> None:
        """Every launch so far has ended or been dropped, and is ordered before those to come."""
        self._ordered_before = self._next_serial
        self._recent.clear()
        self._put_marks_aside()
        self._marks.clear()
        if self._next_serial > shadow.SERIALS // 2 or self._now > 1 << 31:
            self._now = self._next_serial = self._ordered_before = 1
            self._published = reserve(_PUBLISHED_BYTES)
            for region in self._loader.memory.regions:
                region.renew_shadow()

    def forget(self) -> None:
        """Other code may come to lie at the same addresses."""
        self._passed.clear()

    def _put_marks_aside(self) -> None:
        if self._marking:
            self._marks.setdefault(self._marking, []).append(footprints.take_marks(self._pool))
            self._marking = 0

    def _grid_id(self, launch: Scheduled) -> int:
        _, bank0, size = launch.bank0
        offset = self._loader.target.bank0.grid_id
        return ctypes.c_uint64.from_address(bank0 + offset).value if offset + 8 <= size else 0


def _unnamed(raw: RawFault) -> DeviceFault:
    """For a device that is driven without the launcher."""
    return DeviceFault(f"{raw.kind}: {raw.detail}", raw.kind, pc=raw.pc, severity=raw.severity)
