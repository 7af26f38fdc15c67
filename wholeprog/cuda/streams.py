"""Streams: what each piece of work has to follow, and what the host has waited for."""

from __future__ import annotations

from dataclasses import dataclass, field

from wholeprog.cuda.abi import CudaError, Status
from wholeprog.cuda.backlog import Backlog
from wholeprog.cuda.graphs import Capture, CudaGraph, EventRecord, EventWait, GraphNode, Work
from wholeprog.cuda.operations import Operation, QueuedLaunch, Timestamp
from wholeprog.cuda.ordering import START, Clock, Lanes, later

LEGACY_HANDLE, PER_THREAD_HANDLE = 1, 2
NON_BLOCKING = 1  # cudaStreamNonBlocking
DISABLE_TIMING = 2  # cudaEventDisableTiming


@dataclass(eq=False)
class CudaStream:
    """A stream. `clock` follows all that it has been given, and `attributes` are hints that we only keep."""

    name: str
    handle: int
    flags: int = 0
    priority: int = 0
    clock: Clock = START
    capture: Capture | None = None
    attributes: dict[int, bytes] = field(default_factory=dict)


class Streams:
    """Issues work to the backlog, with the order that CUDA promises for it and no more."""

    def __init__(self, backlog: Backlog, *, check: bool) -> None:
        self._backlog, self._lanes = backlog, Lanes(exact=check)
        self.legacy = CudaStream("the default stream", LEGACY_HANDLE)
        self.capturing: list[CudaStream] = []
        self._blocking = START  # follows all work of the streams that synchronise with the legacy stream
        self._waited = START  # the host has seen all this end, so whatever it issues now follows it

    @property
    def everything(self) -> Clock:
        return self._lanes.ends

    def clock_of(self, stream: CudaStream) -> Clock:
        """What the next work in a stream follows."""
        if stream.flags & NON_BLOCKING:
            return stream.clock
        if stream is not self.legacy:
            return later(stream.clock, self.legacy.clock)
        for other in self.capturing:
            if other.capture and not other.flags & NON_BLOCKING:
                raise other.capture.invalidate(Status.StreamCaptureImplicit)
        return later(stream.clock, self._blocking)

    def enqueue(self, stream: CudaStream, work: Work, after: Clock = START) -> None:
        if not stream.capture:
            self._backlog.make_room()
        self.add(stream, work, after)

    def add(self, stream: CudaStream, work: Work, after: Clock = START) -> None:
        """Unlike `enqueue`, this never waits, however long the queue."""
        if capture := stream.capture:
            if capture.invalidated:
                raise CudaError(Status.StreamCaptureInvalidated)
            capture.tails[stream.handle] = [capture.graph.add(work, capture.tails[stream.handle])]
            return
        stream.clock = self._issue(work, stream.name, later(self.clock_of(stream), after))
        if not stream.flags & NON_BLOCKING:
            self._blocking = later(self._blocking, stream.clock)

    def run_now(self, operation: Operation) -> None:
        """After everything else, as cudaFree does."""
        self.wait(self._issue(operation, self.legacy.name, self.everything))

    def wait(self, clock: Clock) -> None:
        self._backlog.finish(max(clock))
        self._note_wait(clock)

    def query(self, clock: Clock) -> None:
        if not self._backlog.has_finished(max(clock)):
            raise CudaError(Status.NotReady)
        self._note_wait(clock)

    def _note_wait(self, clock: Clock) -> None:
        self._waited = later(self._waited, clock)
        if self._backlog.recorder:
            self._backlog.recorder.waits += 1

    def _issue(self, work: Work, place: str, after: Clock) -> Clock:
        """Returns the clock that follows the work."""
        match work:
            case QueuedLaunch():  # first, since it is by far the commonest
                pass
            case None:
                return after
            case CudaGraph():
                return self._issue_graph(work, f"a graph in {place}", after)
            case EventWait(event):
                return later(after, event.clock)
            case EventRecord(origin, event):
                event.timestamp = None if event.flags & DISABLE_TIMING else Timestamp(origin)
                event.clock, event.captured = self._issue(event.timestamp, place, after), None
                return event.clock
        issued = self._lanes.issue(work, place, later(after, self._waited))
        self._backlog.add(issued)
        return issued.clock

    def _issue_graph(self, graph: CudaGraph, place: str, start: Clock) -> Clock:
        clocks: dict[GraphNode, Clock] = {}
        end = start
        for node in graph.in_order():
            after = start
            for parent in node.parents:
                after = later(after, clocks[parent])
            clocks[node] = self._issue(node.work if node.enabled else None, place, after)
            end = later(end, clocks[node])
        return end
