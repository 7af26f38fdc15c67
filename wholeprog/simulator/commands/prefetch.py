"""The channel reads pushbuffer segments ahead of executing them, and misses what is written after that.

An entry with SYNC is read only when the channel reaches it. Even then the engine may lag behind, unless a
method has made the channel wait for it. A GPU would execute the old words; the software device faults.
"""

from __future__ import annotations

from wholeprog.encoding import gpfifo
from wholeprog.simulator.engine.faults import Kind, faulted
from wholeprog.simulator.engine.memory import PageTable

_ENTRIES_AHEAD = 3
_BYTES_AHEAD = 256  # of each segment
_SYNC = gpfifo.ENTRY["SYNC"].mask


class Prefetcher:
    def __init__(self, memory: PageTable, ring: memoryview) -> None:
        self._memory, self._ring = memory, ring
        self._read: dict[int, tuple[memoryview, bytes]] = {}  # by index in the ring
        self._covered: tuple[int, int] | None = None

    def read_ahead(self, get: int, put: int) -> None:
        """Before a launch or an upload, since only those write behind the channel's back."""
        if self._covered == (get, put):
            return
        entries, self._covered = len(self._ring), (get, put)
        for ahead in range(min((put - get) % entries, _ENTRIES_AHEAD)):
            index = (get + ahead) % entries
            entry = self._ring[index]
            if index not in self._read:
                address, size = gpfifo.segment_of(entry)
                if size and (view := self._memory.view(address, min(size, _BYTES_AHEAD))):
                    self._read[index] = view, view.tobytes()
            if entry & _SYNC:
                return

    def caught_up(self) -> None:
        """The channel has waited for the engine, so an entry with SYNC will be read as it now stands."""
        if self._read and self._ring[last := next(reversed(self._read))] & _SYNC:
            del self._read[last]
            self._covered = None

    def check(self, index: int, address: int) -> None:
        """Before the entry at `index` is executed."""
        (view, words), self._covered = self._read.pop(index), None
        if view.tobytes() != words:
            missing = "a wait by the channel before it" if self._ring[index] & _SYNC else "SYNC in its entry"
            detail = (
                f"the segment at {address:#x} was written after the channel had read it; it lacks {missing}"
            )
            raise faulted(Kind.STALE_PUSHBUFFER, detail, address=address)

    def __contains__(self, index: int) -> bool:
        return index in self._read
