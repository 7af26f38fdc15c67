"""The compute engine: runs the launches that have been sent, and keeps the modelled clock."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from wholeprog.device import Counters, RawFault
from wholeprog.encoding.semaphores import SEMAPHORE_BYTES
from wholeprog.qmd.descriptor import ReleaseSize
from wholeprog.qmd.versions import RELEASE_COUNT
from wholeprog.simulator.commands.qmd_cache import QmdCache
from wholeprog.simulator.engine.counters import ModelledClock
from wholeprog.simulator.engine.execution import Core, Execution, Host
from wholeprog.simulator.engine.faults import Faulted, Kind, faulted
from wholeprog.simulator.engine.launches import Scheduled
from wholeprog.simulator.engine.scheduler import FIRST_SLICE
from wholeprog.simulator.engine.series import SeriesRunner
from wholeprog.simulator.engine.state import Watch

MOST_IN_FLIGHT = 128  # launches, as on the GPUs


@dataclass(slots=True)
class _Chain:
    """Dependent QMDs, one of which is running. `landmark` is an earlier one, for noticing a cycle."""

    execution: Execution
    landmark: int
    length: int = 1


class ComputeEngine:
    """Runs launches when something waits for them, and follows their chains of dependent QMDs.

    Attributes:
        deadline: when a generator of this class next yields, on `time.monotonic`'s clock.
        announced: the end of a launch has been written to a semaphore since the last wait.
    """

    def __init__(self, host: Host) -> None:
        self.host, self.loader = host, host.loader
        self.sent: list[Scheduled] = []
        self.qmds = QmdCache(self.loader.memory, self.loader.version)
        self._live: set[int] = set()  # the QMDs that have been sent since the engine was last idle
        self.clock = ModelledClock(self.loader.target, self.loader.sm_count)
        self.series = SeriesRunner(host, self.clock)
        self.deadline = 0.0
        self.announced = False
        self.launches_ended = 0
        self._running: deque[_Chain] = deque()
        self.observe(None)

    def observe(self, observer: Callable[[int, Counters], None] | None) -> None:
        self._observer = observer
        self.host.watch = Watch.COUNT * bool(observer) | Watch.CHECK * bool(self.host.checking)
        self.host.idle_cores.clear()
        self.series.promising = False
        self.loader.instrumented = self.host.watch
        self.loader.forget()
        self.loader.memory.keep_stamps(bool(observer))

    @property
    def busy(self) -> bool:
        return bool(self.sent or self._running)

    def send(self, qmd: int) -> Iterator[None] | None:
        """Schedule a QMD. If the engine is full, the generator that makes room is returned."""
        if qmd in self._live:
            raise faulted(
                Kind.BAD_QMD, "the QMD was sent again while its last launch may be running", qmd=qmd
            )
        self.qmds.read(qmd)
        try:
            self.sent.append(self.loader.fetch(qmd))
        except Faulted:
            if not self._is_empty(qmd):
                raise
        self._live.add(qmd)
        return self.drain() if len(self._live) >= MOST_IN_FLIGHT else None

    def send_series(self, words: memoryview, group_words: int) -> int:
        """Run a pushbuffer's launches as a `Series`. Gives how many were sent; the last needs its wait."""
        if self.busy or not self.qmds.is_fresh:
            return 0
        core = self.series.run(0, words, group_words)
        self.launches_ended += self.series.state.ended
        if core:
            self._live.add(qmd := self.series.state.qmd)
            self._running.append(_Chain(self._see_out(core), qmd))
        return int(self.series.state.ended) + bool(core)

    def _see_out(self, core: Core) -> Execution:
        state = self.series.state
        self.qmds.read_earlier(state.qmd, bytes(state.before))
        return Execution(self.host, self.loader.fetch(state.qmd), 0, None, core)

    def _is_empty(self, qmd: int) -> bool:
        """A grid of zero runs nothing. No source shows what becomes of its successor or its releases."""
        version = self.loader.version
        data = self.loader.memory.view(qmd, version.size)
        word = int.from_bytes(data or b"", "little")
        follows = ("dependent0_enable", *(f"release{index}_enable" for index in range(RELEASE_COUNT)))
        return (
            version.layout["QMD_MAJOR_VERSION"].decode(word) == version.major
            and not all(version[f"grid_{axis}"].decode(word) for axis in "xyz")
            and not any(version[quantity].decode(word) for quantity in follows)
        )

    def drain(self) -> Iterator[None]:
        """Finish all that was sent, the latest first: a missing wait should change the result."""
        running = self._running
        while self.sent or running:
            if self.sent and (not running or running[0].execution.starved):
                launch = self.sent.pop()
                running.appendleft(_Chain(self._start(launch, None), launch.qmd))
            execution = running[0].execution
            if not execution.finished:
                execution.advance(self.deadline)
            if execution.finished:
                self._finish(running[0])
            elif execution.starved and not self.sent:
                running.rotate()
            if time.monotonic() > self.deadline:
                yield
        if self._live:
            self._live.clear()
            self.qmds.notice_writes()

    def order_all(self) -> None:
        """Something has waited for every launch so far."""
        self.announced = False
        if self.host.checking:
            self.host.checking.order_all()

    def abandon(self) -> RawFault | None:
        unfinished = [chain.execution for chain in self._running if not chain.execution.finished]
        position = (
            unfinished[0].position(Kind.TIMEOUT, "the launch was still running") if unfinished else None
        )
        self.sent.clear()
        self._running.clear()
        self._live.clear()
        self.qmds.clear()
        self.order_all()
        return position

    def write_semaphore(self, address: int, payload: int, size: int, *, stamped: bool) -> None:
        """`size` is the payload's. With a timestamp, the structure is 16 bytes whatever that is."""
        length = SEMAPHORE_BYTES if stamped else size
        memory = self.semaphore(address, length)
        if stamped:
            memory[8:] = self.clock.nanoseconds.to_bytes(8, "little")
        memory[:8] = (payload % (1 << 8 * size)).to_bytes(min(length, 8), "little")

    def semaphore(self, address: int, size: int) -> memoryview:
        memory = self.loader.memory.view(address, size)
        if memory is None or address % size:
            wrong = "is not in mapped memory" if memory is None else f"is not aligned to {size}"
            raise faulted(
                Kind.BAD_SEMAPHORE, f"the {size}-byte semaphore at {address:#x} {wrong}", address=address
            )
        return memory

    def _start(self, launch: Scheduled, chain_start: int | None) -> Execution:
        return Execution(self.host, launch, self.clock.cycles, chain_start)

    def _finish(self, chain: _Chain) -> None:
        execution = chain.execution
        launch, cores = execution.launch, execution.cores
        template, elapsed = launch.template, execution.charge(self.clock)
        self.launches_ended += 1
        if self._observer:
            self._observer(launch.qmd, execution.counters(elapsed))
        for index in template.releases:
            self._release(launch.word, index)
        if not self.host.watch:
            self.series.note(launch, small=cores[0].worker.spent < FIRST_SLICE)
        execution.retire()
        if template.descriptor.successor is None:
            self._running.popleft()
            return
        successor = self.loader.version["dependent0_address"].decode(launch.word)
        if successor == chain.landmark:
            raise faulted(
                Kind.BAD_QMD, f"a chain of dependent QMDs comes back to {successor:#x}", qmd=launch.qmd
            )
        chain.length += 1
        if chain.length.bit_count() == 1:
            chain.landmark = successor
        if self.series.promising and self.qmds.is_fresh:
            core = self.series.run(successor)
            self.launches_ended += self.series.state.ended
            if core:
                chain.execution = self._see_out(core)
                return
            successor = self.series.state.qmd
        self.qmds.read(successor)
        chain.execution = self._start(self.loader.fetch(successor), cores[0].worker.chain_start)

    def _release(self, word: int, index: int) -> None:
        address, payload, structure, wide = (
            self.loader.version[f"release{index}_{part}"].decode(word)
            for part in ("address", "payload", "size", "wide")
        )
        size = 8 if wide and structure != ReleaseSize.SEMAPHORE_ONE_WORD else 4
        self.write_semaphore(address, payload, size, stamped=structure == ReleaseSize.SEMAPHORE_FOUR_WORDS)
        self.announced = True
