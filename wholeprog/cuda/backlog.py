"""Work that has been issued and has not run.

It runs in the order of issue, and only once something asks for it. So a launch returns before its kernel has
run, as on a GPU, and a host that reads results with no wait reads stale ones.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable

from wholeprog.cuda.abi import CudaError, Status
from wholeprog.cuda.engine import ASSERT, USE_AFTER_FREE, Engine
from wholeprog.cuda.host import HostProcess, ProgramGone
from wholeprog.cuda.operations import HostCall, QueuedCopy
from wholeprog.cuda.ordering import Issued
from wholeprog.cuda.recording.recorder import Recorder
from wholeprog.cuda.reports import Reporter, describe_work
from wholeprog.errors import DeviceFault, Error
from wholeprog.findings import Checks
from wholeprog.runtime.device import Device

# A call that would leave more than this waiting runs it first, as a GPU's full queue makes the host wait.
_MOST_OPERATIONS = 1024
_MOST_STAGED_BYTES = 1 << 26
_QUIET_SECONDS = 0.2  # a program that has issued nothing for this long may be waiting in its own way
_EXIT_SECONDS = 2.0
_TURN_SECONDS = 0.01  # how long running work keeps other threads' calls waiting

# By a fault's kind. Any other is cudaErrorLaunchFailure.
_FAULT_STATUSES = {
    "out-of-bounds": Status.IllegalAddress,
    "shared-out-of-bounds": Status.IllegalAddress,
    "local-out-of-bounds": Status.IllegalAddress,
    "constant-out-of-bounds": Status.IllegalAddress,
    USE_AFTER_FREE: Status.IllegalAddress,
    "misaligned": Status.MisalignedAddress,
    "illegal-instruction": Status.IllegalInstruction,
    "bad-jump": Status.InvalidPc,
    ASSERT: Status.Assert,
    "deadlock": Status.LaunchTimeout,
    "watchdog": Status.LaunchTimeout,
    "timeout": Status.LaunchTimeout,
}


class Backlog:
    """Every method is called with `lock` held. One that waits lets go of it meanwhile.

    Attributes:
        finished: every operation up to this number has ended.
        sticky: the error of the first fault. Nothing runs after it.
        recorder: sees each operation on its way to the engine.
        when_quiet: issues what the program has posted.
    """

    def __init__(
        self,
        lock: threading.Lock,
        device: Device,
        host: HostProcess,
        reporter: Reporter,
        checks: Checks | None,
    ) -> None:
        self._lock, self._host, self._reporter = lock, host, reporter
        self._progress, self._demand = threading.Condition(lock), threading.Condition(lock)
        self.engine = Engine(device, host, reporter, self._pause, checks)
        self.recorder: Recorder | None = None
        self.when_quiet: Callable[[], None] = lambda: None
        self._waiting: deque[Issued] = deque()
        self._issued = self._wanted = self._staged_bytes = self.finished = 0
        self.sticky = Status.Success
        self._running = self.closed = False
        self._turn_ends = self._host_call_started = 0.0
        threading.Thread(target=self._work_unasked, daemon=True).start()

    def add(self, issued: Issued) -> None:
        self._issued = issued.number
        if not self.sticky:  # a launch that was posted after a fault never runs
            self._waiting.append(issued)
        if isinstance(issued.operation, QueuedCopy) and issued.operation.staged:
            self._staged_bytes += len(issued.operation.staged)

    def make_room(self) -> None:
        if self._issued - self.finished >= _MOST_OPERATIONS or self._staged_bytes > _MOST_STAGED_BYTES:
            self.finish(self._issued)

    def finish(self, number: int) -> None:
        """Return once every operation up to `number` has ended, or raise the sticky error."""
        while self.finished < number and not self.sticky:
            if self.closed:
                raise ProgramGone
            if self._running:
                self._progress.wait()
            else:
                self._run_through(number)
        if self.sticky:
            raise CudaError(self.sticky)

    def has_finished(self, number: int) -> bool:
        """Sets the work going, and gives it a moment, since a caller that asks once will ask again."""
        if self.finished < number:
            self._wanted = max(self._wanted, number)
            self._demand.notify()
            self._progress.wait_for(lambda: self.finished >= number or self.sticky, _TURN_SECONDS)
        if self.sticky:
            raise CudaError(self.sticky)
        return self.finished >= number

    def finish_before_exit(self) -> None:
        """What the program never waited for still runs, so that its faults are seen.

        A host function may be waiting for a thread that has now ended, so it gets only a moment.
        """
        self._wanted = self._issued
        self._demand.notify()
        while self.finished < self._wanted and not (self.sticky or self.closed):
            if self._host_call_started and time.monotonic() > self._host_call_started + _EXIT_SECONDS:
                return
            self._progress.wait(_QUIET_SECONDS)

    def recover(self) -> None:
        self.sticky, self.finished = Status.Success, self._issued

    def close(self) -> None:
        self.closed = True
        self._host.hang_up()
        self._demand.notify()
        self._progress.notify_all()
        self._progress.wait_for(lambda: not self._running)

    def _run_through(self, number: int) -> None:
        self._running, self._turn_ends = True, time.monotonic() + _TURN_SECONDS
        try:
            while self._waiting and self._waiting[0].number <= number:
                issued = self._waiting.popleft()
                self._run_one(issued)
            self.engine.dispatcher.flush()
            if self.recorder:
                self.recorder.settle()
            self.finished = number
            if not self._waiting:
                self._staged_bytes = 0
                self._excuse_host()
        except DeviceFault as fault:
            self._fail(_FAULT_STATUSES.get(fault.kind, Status.LaunchFailure), str(fault))
        except CudaError as error:
            reason = error.reason or "the program's memory cannot be reached"
            self._fail(error.status, f"{reason}\n  in {describe_work(self._host, issued)}")
        except Error as error:
            self._fail(Status.LaunchFailure, str(error))
        except BaseException as error:
            self.closed = True
            self._reporter.failed |= not isinstance(error, ProgramGone)
            raise
        finally:
            self._running = False
            self._progress.notify_all()

    def _run_one(self, issued: Issued) -> None:
        (self.recorder or self.engine).run(issued)
        if isinstance(call := issued.operation, HostCall):
            self.finished = issued.number - 1
            self._progress.notify_all()
            self._host_call_started = time.monotonic()
            self._lock.release()
            try:
                self._host.attend_to(call.function, *call.arguments)
            finally:
                self._lock.acquire()
                self._host_call_started = 0.0
                self._excuse_host()

    def _excuse_host(self) -> None:
        """A host function is ordered with the work that waits, and a quiet host may be polling a flag."""
        if self.engine.host_races:
            self.engine.host_races.forget()

    def _fail(self, status: Status, message: str) -> None:
        self._reporter.finding(message)
        self.sticky = status
        self._waiting.clear()
        self.engine.dispatcher.discard()

    def _pause(self, _: int) -> None:
        """Between polls of a long kernel, let the program's other threads make their calls."""
        if time.monotonic() > self._turn_ends:
            self._lock.release()
            time.sleep(0.0001)  # Python's locks are not fair: a waiting thread needs time to wake
            self._lock.acquire()
            self._turn_ends = time.monotonic() + _TURN_SECONDS
        if self.closed:
            raise ProgramGone

    def _work_unasked(self) -> None:
        """Runs what a query wants, and all that is waiting once the program falls quiet."""
        with self._lock:
            while not self.closed:
                seen = self._issued
                if self._wanted <= self.finished or self.sticky:
                    notified = self._demand.wait(_QUIET_SECONDS)
                    if not notified and seen == self._issued and not self._running:
                        self.when_quiet()
                        self._wanted = self._issued
                        self._excuse_host()
                try:
                    self.finish(self._wanted)
                except CudaError:
                    pass  # it is sticky, so the program's next call returns it
                except ProgramGone:
                    return
