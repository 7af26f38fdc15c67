"""One launch in progress: its workers, their time slices, and whatever native code stops to ask for."""

from __future__ import annotations

import ctypes
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

from wholeprog.device import Counters, RawFault
from wholeprog.simulator.engine import reports, scheduler
from wholeprog.simulator.engine.checking import Checking, CoreChecks
from wholeprog.simulator.engine.counters import ModelledClock, counters_of
from wholeprog.simulator.engine.faults import Faulted, Kind
from wholeprog.simulator.engine.launches import Loader, Scheduled, Template
from wholeprog.simulator.engine.memory import host_address, reserve
from wholeprog.simulator.engine.state import Stop, Tally, Warp, Worker
from wholeprog.simulator.jit.native.linker import entry_point

_SLICE, _INSTRUMENTED_SLICE = 1 << 21, 1 << 17  # cycles: a few milliseconds of the host's time
# A chunk's guess is dropped if it fails so often in a launch, and at least once in so many cycles.
TOLERATED_MISSES, _CYCLES_A_MISS = 256, 2000
_WORTH_A_CORE = 1 << 18  # cycles


@dataclass
class Host:
    """What the launches of one device share."""

    loader: Loader
    cores: int
    checking: Checking | None
    watch: int = 0
    launches_started: int = 0
    idle_cores: list[Core] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._pools: dict[int, ThreadPoolExecutor] = {}

    @property
    def threads(self) -> ThreadPoolExecutor:
        """One pool for each process, as a fork inherits no threads. They start when first needed."""
        if os.getpid() not in self._pools:
            self._pools[os.getpid()] = ThreadPoolExecutor(self.cores, "wholeprog")
        return self._pools[os.getpid()]

    def close(self) -> None:
        self.threads.shutdown()
        self.idle_cores.clear()

    def take_core(self, slot_bytes: int, start_cycle: int, stamp: int) -> Core:
        core = self.idle_cores.pop() if self.idle_cores else Core(self)
        if core.slot_bytes < slot_bytes:
            core.first_slot = reserve(slot_bytes)
            core.slot_bytes, core.worker.first_slot = slot_bytes, host_address(core.first_slot)
        core.worker.start_cycle = start_cycle
        if self.watch:
            core.worker.tally = Tally.host(stamp=stamp)
        return core


class Core:
    """A worker and the memory of its resident blocks. It serves one launch after another."""

    def __init__(self, host: Host) -> None:
        self.worker = Worker.host(pages=host.loader.memory.page_table, standing_watch=host.watch)
        self.address = ctypes.addressof(self.worker)
        self.checks = CoreChecks(self.worker) if host.checking else None
        self.status: int = Stop.PAUSED
        self.slot_bytes = 0
        self.first_slot: memoryview | None = None
        self.more_slots: memoryview | None = None


class Execution:
    """One launch in progress. Creating one runs its first slice, which finishes a small launch."""

    __slots__ = ("_fault", "_host", "_interrupted", "_replaced", "cores", "finished", "launch")

    def __init__(
        self,
        host: Host,
        launch: Scheduled,
        start_cycle: int,
        chain_start: int | None,
        core: Core | None = None,
    ) -> None:
        """`chain_start` is the serial number of the first launch in this one's chain of dependent QMDs.

        If a `core` is given, the launch has had its first slice there already.
        """
        self._host, self.launch = host, launch
        self._fault: tuple[int, RawFault] | None = None
        self._replaced: list[Template] = []  # pending copies may still point into their records
        host.launches_started += 1
        if core is None:
            core = host.take_core(launch.template.slot_bytes, start_cycle, host.launches_started)
            if host.checking and core.checks:
                host.checking.admit(launch, core.checks, chain_start)
            _, bank0, bank0_size = launch.bank0
            begin = entry_point(scheduler.begin)
            core.status = begin(core.address, launch.template.address, bank0, bank0_size, *launch.grid)
        self.cores, worker = [core], core.worker
        self.finished = core.status == Stop.FINISHED
        if not self.finished or worker.misses or worker.hot or host.checking:
            self._attend()

    @property
    def starved(self) -> bool:
        """Whether its blocks seem to wait for something outside the launch."""
        return bool(self.cores[0].worker.starved)

    def advance(self, deadline: float) -> None:
        """Run until about the deadline, or until something needs attention."""
        self._recruit()
        self._interrupted = False
        if self._host.checking:
            self._host.checking.resume([core.checks for core in self.cores if core.checks])
        own, *others = [core for core in self.cores if core.status == Stop.PAUSED]
        futures = [self._host.threads.submit(self._run, core, deadline) for core in others]
        try:
            self._run(own, deadline)
        except BaseException:
            self._interrupted = True
            raise
        finally:
            if futures:
                _wait_uninterrupted(futures)
        self._attend()

    def charge(self, clock: ModelledClock) -> int:
        """Add the finished launch to the modelled time. Gives its nanoseconds."""
        cycles = global_bytes = conflicts = 0
        for core in self.cores:
            worker = core.worker
            cycles += worker.spent
            global_bytes += worker.global_bytes
            conflicts += worker.bank_conflicts
        return clock.charge(self.cores[0].address, cycles, global_bytes, conflicts)

    def counters(self, nanoseconds: int) -> Counters:
        workers = [core.worker for core in self.cores]
        conflicts = sum(worker.bank_conflicts for worker in workers)
        return counters_of([worker.tally for worker in workers], nanoseconds, conflicts, self.launch.grid)

    def retire(self) -> None:
        for core in self.cores:
            core.more_slots = None
        self._host.idle_cores += self.cores

    def position(self, kind: Kind, detail: str) -> RawFault:
        core = next((core for core in self.cores if core.status != Stop.FINISHED), self.cores[0])
        return reports.position_report(kind, detail, core.worker, self.launch)

    def _recruit(self) -> None:
        """Wake as many cores as the work that seems to be left will pay for."""
        host, template, leader = self._host, self.launch.template, self.cores[0]
        if not template.program.independent or self._fault:
            return
        worker = leader.worker
        blocks_left = worker.launch.blocks - worker.own_progress.next_block
        cycles_left = blocks_left * worker.spent * len(self.cores) // max(worker.own_next, 1)
        for _ in range(min(host.cores - len(self.cores), blocks_left, cycles_left // _WORTH_A_CORE)):
            core = host.take_core(template.slot_bytes, worker.start_cycle, worker.tally.stamp)
            core.status = Stop.PAUSED
            entry_point(scheduler.assist)(core.address, leader.address)
            self.cores.append(core)

    def _run(self, core: Core, deadline: float) -> None:
        worker, run = core.worker, entry_point(scheduler.run)
        while not self._interrupted:
            worker.pause_at = worker.spent + (_INSTRUMENTED_SLICE if self._host.watch else _SLICE)
            core.status = run(core.address)
            if core.checks:
                core.checks.release_locks()
                self._interrupted |= bool(core.checks.log.urgent)
            if core.status == Stop.FINISHED:
                return
            if core.status != Stop.PAUSED or worker.hot or self._overdue(core) or time.monotonic() > deadline:
                self._interrupted = True

    def _overdue(self, core: Core) -> bool:
        return bool(core.worker.spent - core.worker.last_exit > self._host.loader.watchdog)

    def _attend(self) -> None:
        for core in self.cores:
            self._tune(core)
            if core.checks and (checking := self._host.checking):
                # A finding goes before a fault, which may have come of it.
                stopped = core.status == Stop.FINISHED or core.status > Stop.UNDECODED or self._overdue(core)
                if found := checking.collect(core.checks, self.launch, stopped=stopped):
                    self._fail(core, found[1], found[0])
            if core.status == Stop.NEEDS_ROOM:
                core.more_slots = reserve(core.worker.launch.slot_bytes * core.worker.launch.most_resident)
                core.status, core.worker.more_slots = Stop.PAUSED, host_address(core.more_slots)
            elif core.status == Stop.UNDECODED:
                self._decode_more(core)
            elif core.status > Stop.UNDECODED:
                self._fail(core, reports.stop_report(Stop(core.status), core.worker, self.launch))
            elif core.status == Stop.PAUSED and self._overdue(core):
                detail = f"no warp has finished in {self._host.loader.watchdog:,} modelled cycles"
                self._fail(core, reports.position_report(Kind.WATCHDOG, detail, core.worker, self.launch))
        self.finished = all(core.status == Stop.FINISHED for core in self.cores)
        if self._fault and not any(self._may_fail_sooner(core, self._fault[0]) for core in self.cores):
            raise Faulted(self._fault[1])
        if self.finished and self._host.checking:
            leader = self.cores[0].worker
            self._host.checking.finish(leader.serial, leader.chain_start, self.launch)

    def _tune(self, core: Core) -> None:
        worker, tiering = core.worker, self.launch.template.program.tiering
        if tiering and worker.hot:
            worker.hot = 0
            tiering.compile_hot(self.launch.template.thread_ids, worker.launch.block_shape)
        if tiering and worker.misses > max(TOLERATED_MISSES, worker.spent // _CYCLES_A_MISS):
            worker.misses = 0
            tiering.distrust(worker.missed)

    def _decode_more(self, core: Core) -> None:
        self._replaced.append(self.launch.template)
        self._host.loader.extend(self.launch, Warp.host.from_address(core.worker.fault.warp).pc)
        for name in ("records", "record_count", "shared_limit", "longest_turn"):
            setattr(core.worker.launch, name, getattr(self.launch.template.native, name))
        core.status = Stop.PAUSED

    def _fail(self, core: Core, fault: RawFault, block: int | None = None) -> None:
        """Of the faults on several cores, the one in the first block is reported, as on one core."""
        block = reports.stopped_block(core.worker).number if block is None else block
        if self._fault is None or block < self._fault[0]:
            self._fault = block, fault
            self.cores[0].worker.own_progress.stop_block = block
        core.status = Stop.FINISHED

    def _may_fail_sooner(self, core: Core, block: int) -> bool:
        return core.status == Stop.PAUSED and core.worker.own_next <= block


def _wait_uninterrupted(futures: list[Future[None]]) -> None:
    """Other threads are in native code, whose memory must not be freed under them, even by Ctrl-C."""
    try:
        wait(futures)
    finally:
        wait(futures)
