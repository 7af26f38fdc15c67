"""The ring: feeding it, learning from a semaphore what has finished, and waiting with a deadline.

A batch's own releases write the same bytes on every replay. So each batch is followed by an entry of ours
that releases a rising 64-bit counter, and that counter is the only thing that we wait on.

Ctrl-C can leave the ring half written, so every way in catches it and starts again from an empty ring.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, Protocol

from wholeprog.device import Memory, RawDevice, RawFault
from wholeprog.encoding import methods
from wholeprog.encoding.gpfifo import gpfifo_entry
from wholeprog.encoding.semaphores import RELEASE_BYTES, RELEASE_OFFSETS, SEMAPHORE_BYTES, release
from wholeprog.errors import DeviceError, DeviceFault, PlanError
from wholeprog.runtime.memory import Allocation

Uses = frozenset[Allocation] | None  # the memory that work may touch; None stands for any

# The control page: the counter, the start mark of a profile, short segments, then a fence for each slot.
_COUNTER, _MARK, _MARK_SEGMENT, _RESET_SEGMENT, _FENCES = 0, SEMAPHORE_BYTES, 64, 128, 256
_FENCE_BYTES = 32
_FENCE_PADDING = -RELEASE_OFFSETS["payload"] % 8  # so that one aligned store sets the payload
_FENCE_WORDS = _FENCE_BYTES // 8
_FIRST_PAYLOAD = (_FENCES + _FENCE_PADDING + RELEASE_OFFSETS["payload"]) // 8


def control_bytes(ring_entries: int) -> int:
    return _FENCES + ring_entries // 2 * _FENCE_BYTES


class OpenEnded:
    """Entries whose number is not known beforehand. They count as `len` of them: more than will run.

    `find` gives them one by one. It is handed a function that says whether so many of them have ended.
    """

    def __init__(self, find: Callable[[Callable[[int], bool]], Iterator[int]], most: int) -> None:
        self.find, self._most = find, most

    def __len__(self) -> int:
        return min(self._most + 1, 1 << 44)  # years of entries, and the counter has room for a million such


class Submittable(Protocol):
    """Batches that can be submitted together."""

    @property
    def entries(self) -> Sequence[int] | OpenEnded: ...

    def name_fault(self, fault: RawFault, finished: int) -> DeviceFault:
        """`finished` of the entries had ended."""


class Submission:
    """Batches on their way to the device. `Program.submit` makes one."""

    __slots__ = ("_channel", "_dropped", "_error", "_last", "_uses", "_work")

    _channel: Channel
    _work: Submittable
    _uses: Uses
    _dropped: Callable[[], None] | None
    _last: int  # the counter's value once they have ended
    _error: DeviceFault | DeviceError | None

    def wait(self, timeout: float | None = None) -> None:
        """Return once they have ended. A fault, or `timeout` seconds passing, drops all pending work and
        raises `DeviceFault`. With no time-out, each batch is allowed the device's own patience."""
        self._channel.wait(self, timeout)

    @property
    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return self._channel.has_ended(self)


class Channel:
    """The launcher's side of a device's ring.

    Slot s of the ring is entries 2s, a batch, and 2s + 1, its fence. Batches are counted from 1.

    Attributes:
        submitted: the counter's value once everything submitted so far has ended.
        reset_entry: binds the compute class and drops what the GPU has cached of code, constants and QMDs.
        bare_reset_entry: the same, with no word about local memory.
        after_wait: called at the end of every wait, even one that raises a fault.
    """

    def __init__(self, raw: RawDevice, control: Memory) -> None:
        self._raw = raw
        self._control = control
        self._slots = raw.facts.ring_entries // 2
        self._pending: deque[Submission] = deque()
        self._backlog: deque[Iterator[int]] = deque()  # entries that the ring has no room for yet
        self._leaps: deque[tuple[int, int]] = deque()  # where the counter skips, and by how much
        self._unreported: DeviceFault | DeviceError | None = None
        self._latest: dict[Uses, Submission] = {}  # of the pending submissions that use the same memory
        self._restarting = False  # still true afterwards if Ctrl-C cut a restart short
        self.closed = False
        self.after_wait: list[Callable[[], None]] = []
        self.submitted = self._sent = 0
        self._room = self._slots - 1  # batches that may still be sent before the counter is read again

        view, address = control.view(), control.address
        self._words = view.cast("Q")
        fence = bytes(_FENCE_PADDING) + release(address + _COUNTER, 0, wide=True)
        view[_FENCES:] = fence.ljust(_FENCE_BYTES, b"\0") * self._slots
        # The v1 set-up has no room for the upper size word, and GB10 has run stale code at a reused address.
        bare = (
            methods.SET_OBJECT.send(raw.facts.target.compute_class)
            + methods.INVALIDATE_SHADER_CACHES.send_fields(INSTRUCTION=1, DATA=1, CONSTANT=1)
            + methods.INVALIDATE_SKED_CACHES.send(0)
        )
        upper_size = methods.SET_SHADER_LOCAL_MEMORY_NON_THROTTLED_A.send(0)
        self.reset_entry = self._segment(_RESET_SEGMENT, bare + upper_size)
        self.bare_reset_entry = self._segment(_RESET_SEGMENT, bare)
        self.mark_entry = self._segment(_MARK_SEGMENT, release(address + _MARK, 0))
        self._start_ring()

    def _segment(self, offset: int, words: bytes) -> int:
        self._control.view()[offset : offset + len(words)] = words
        return gpfifo_entry(self._control.address + offset, len(words))

    def _start_ring(self) -> None:
        self._ring, self._doorbell, self._slot = self._raw.ring, self._raw.doorbell, 0
        first = self._control.address + _FENCES + _FENCE_PADDING
        for slot in range(self._slots):
            self._ring[2 * slot + 1] = gpfifo_entry(first + slot * _FENCE_BYTES, RELEASE_BYTES)

    @property
    def mark_nanoseconds(self) -> int:
        """When `mark_entry` last ran."""
        return int(self._words[_MARK // 8 + 1])

    @property
    def idle(self) -> bool:
        return not self._pending

    def submit(
        self,
        work: Submittable,
        uses: Uses = None,
        ahead: list[int] | None = None,
        dropped: Callable[[], None] | None = None,
    ) -> Submission:
        """Never blocks: what the ring cannot take now is sent by later calls.

        The entries in `ahead` run before the work's own. `dropped` is called if the submission never ends.
        """
        if self._unreported or self._restarting or self.closed:
            self._report()
        try:
            entries = work.entries
            count = len(entries) + len(ahead) if ahead else len(entries)
            submission = Submission()
            submission._channel, submission._work, submission._error = self, work, None
            submission._uses, submission._dropped = uses, dropped
            submission._last = self.submitted = self.submitted + count
            self._pending.append(submission)
            self._latest[uses] = submission
            if count > self._room or self._backlog or isinstance(entries, OpenEnded):
                own = (
                    self._up_to(entries, self.submitted) if isinstance(entries, OpenEnded) else iter(entries)
                )
                self._backlog += iter(ahead or ()), own
                self._feed()
            else:
                self._send([*ahead, *entries] if ahead else entries)
            return submission
        except KeyboardInterrupt:
            self.interrupt()
            raise

    def _up_to(self, entries: OpenEnded, last: int) -> Iterator[int]:
        """The entries, and then one whose fence takes the counter to `last`."""
        before = last - len(entries)
        yield from entries.find(lambda count: self.has_reached(before + count))
        self._leaps.append((last, last - 1 - self._sent))
        self._sent = last - 1
        yield self.mark_entry

    def _send(self, entries: Iterable[int]) -> None:
        slot = first = self._slot
        for entry in entries:
            self._ring[2 * slot] = entry
            self._words[_FIRST_PAYLOAD + slot * _FENCE_WORDS] = self._sent = self._sent + 1
            slot = (slot + 1) % self._slots
        if slot != first:
            self._room -= (slot - first) % self._slots
            self._slot = slot
            self._doorbell(2 * slot)

    def _feed(self) -> int:
        """Read the counter, forget what has ended and fill the ring. Returns the counter."""
        finished = int(self._words[_COUNTER // 8])
        while self._pending and self._pending[0]._last <= finished:
            ended = self._pending.popleft()
            if self._latest.get(ended._uses) is ended:
                del self._latest[ended._uses]
        self._room = self._slots - 1 - (self._sent - finished)
        if self._leaps:
            self._leaps = deque(leap for leap in self._leaps if leap[0] > finished)
            self._room += sum(skipped for _, skipped in self._leaps)
        while self._backlog and self._room:
            self._send(islice(self._backlog[0], self._room))
            if self._room:
                self._backlog.popleft()
        return finished

    def has_reached(self, count: int) -> bool:
        """Whether the counter has come so far. The device is not polled."""
        return self._words[_COUNTER // 8] >= count

    def has_ended(self, submission: Submission) -> bool:
        if self._restarting:
            self.interrupt()
        try:
            if not submission._error and self._feed() < submission._last and (fault := self._raw.poll()):
                self._fail(fault)
            return bool(submission._error) or self._feed() >= submission._last
        except KeyboardInterrupt:
            self.interrupt()
            raise

    def wait(
        self, submission: Submission, timeout: float | None, progress: Callable[[int], Any] | None = None
    ) -> None:
        """`progress` is told how many of the submission's batches have ended."""
        allowed = self._raw.facts.patience if timeout is None else checked_timeout(timeout)
        if self._restarting:
            self.interrupt()
        try:
            deadline, seen = time.monotonic() + allowed, self._feed() if not submission._error else 0
            while not submission._error and seen < submission._last:
                fault, finished = self._raw.poll(), self._feed()
                if progress:
                    progress(max(finished - submission._last + len(submission._work.entries), 0))
                if finished > seen and timeout is None:
                    deadline = time.monotonic() + allowed
                seen = finished
                if fault:
                    self._fail(fault)
                elif seen < submission._last and time.monotonic() > deadline:
                    self._fail(RawFault("timeout", f"the run did not end within {allowed:g} s"), locate=True)
        except KeyboardInterrupt:
            self.interrupt()
            raise
        if submission._error is None:
            self._raw.acquire()
        elif submission._error is self._unreported:
            self._unreported = None
        for hook in self.after_wait:
            hook()
        if submission._error:
            raise submission._error

    def wait_until(self, count: int) -> None:
        """Wait for the submission that takes the counter so far."""
        if submission := next((each for each in self._pending if each._last >= count), None):
            self.wait(submission, None)

    def drain(self) -> None:
        """Wait for everything. An unseen fault is raised here."""
        if self._pending:
            self.wait(self._pending[-1], None)
        self._report()

    def settle(self, allocation: Allocation) -> None:
        """Wait for whatever may touch this memory, before the host does. An unseen fault is raised here."""
        users = [
            submission
            for uses, submission in self._latest.items()
            if uses is None or allocation.exposed or allocation in uses
        ]
        if users:
            self.wait(max(users, key=lambda submission: submission._last), None)
        self._report()
        self._raw.acquire()

    def interrupt(self) -> None:
        """Drop all pending work after Ctrl-C. Only the dropped submissions remember it."""
        self._fail(RawFault("interrupted", "the run was interrupted"), locate=True)
        self._unreported = None

    def check_open(self) -> None:
        if self.closed:
            raise DeviceError("the device has been closed")

    def _report(self) -> None:
        self.check_open()
        if self._restarting:
            self.interrupt()
        error, self._unreported = self._unreported, None
        if error:
            raise error

    @property
    def running(self) -> Submission:
        """The one that the device is working on. Only for what the device calls while it is polled."""
        return next(each for each in self._pending if not self.has_reached(each._last))

    def is_over(self, submission: Submission) -> bool:
        """Whether it has ended or been dropped. The device is not polled."""
        return self.has_reached(submission._last)

    def name_finding(self, finding: RawFault) -> DeviceFault:
        """Give names to something that the checks have found in the batch that is now running."""
        finished, running = int(self._words[_COUNTER // 8]), self.running
        return running._work.name_fault(finding, finished - running._last + len(running._work.entries))

    def _fail(self, fault: RawFault, *, locate: bool = False) -> None:
        """Drop all pending work. Every submission that had not ended gets the fault of the first."""
        self._restarting = True
        self._backlog.clear()
        stood = self._raw.abandon()
        finished = self._feed()
        if locate and stood:
            # A GPU can stop on an error that reaches no notifier, and only tells of it now.
            cause = "" if stood.kind == "timeout" else f"; {stood.detail}"
            fault = replace(stood, kind=fault.kind, detail=fault.detail + cause)
        if self._pending:
            first = self._pending[0]
            self._unreported = first._work.name_fault(
                fault, finished - first._last + len(first._work.entries)
            )
            self._end_pending(self._unreported)
        self._leaps.clear()
        self._words[_COUNTER // 8] = self._sent = self.submitted
        self._room = self._slots - 1
        self._start_ring()
        self._restarting = False

    def _end_pending(self, error: DeviceFault | DeviceError) -> None:
        for submission in self._pending:
            submission._error = error
            if submission._dropped:
                submission._dropped()
        self._latest.clear()
        self._pending.clear()

    def close(self) -> None:
        """Before the device unmaps the control page."""
        self._backlog.clear()
        self.closed, self._restarting = True, False
        finished = self._feed()
        self._end_pending(DeviceError("the device was closed before the submission ended"))
        self._words = memoryview(finished.to_bytes(8, "little")).cast("Q")
        self._ring = memoryview(b"")


def checked_timeout(timeout: Any) -> float:
    try:
        if float(timeout) >= 0 and not isinstance(timeout, str):
            return float(timeout)
    except (TypeError, ValueError):
        pass
    raise PlanError(f"a time-out is a number of seconds, or None, not {timeout!r}")
