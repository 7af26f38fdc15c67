"""The scheduler's cache of QMDs, which does not see what kernels and uploads write.

A GPU would go on with the old bytes. The software device faults instead, so that a missing wait or
INVALIDATE_SKED_CACHES has a name. What the host writes before a doorbell is always seen.
"""

from __future__ import annotations

from wholeprog.qmd.versions import QmdVersion
from wholeprog.simulator.engine.faults import Kind, faulted
from wholeprog.simulator.engine.memory import PageTable

_MOST_HELD = 512


class QmdCache:
    """Holds each QMD from when it is scheduled, and the one after it, which a prefetch may have read."""

    def __init__(self, memory: PageTable, version: QmdVersion) -> None:
        self._memory, self._size, self._slot = memory, version.size, version.slot
        self._held: dict[int, tuple[memoryview, bytes]] = {}
        self._stale: list[range] = []

    def read(self, qmd: int) -> None:
        for written in self._stale:
            if qmd < written.stop and written.start < qmd + self._size:
                detail = "the device wrote this QMD, and INVALIDATE_SKED_CACHES did not follow the write"
                raise faulted(Kind.STALE_QMD, detail, qmd=qmd)
        if len(self._held) >= _MOST_HELD:
            self.notice_writes()
        if region := self._memory.find(qmd):
            start = qmd - region.address
            view = region.data[start : start + self._slot + self._size]
            self._held[qmd] = view, view.tobytes()

    @property
    def is_fresh(self) -> bool:
        """Whether the device has written nothing that may be a QMD since the cache was last invalidated."""
        return not self._stale

    def read_earlier(self, qmd: int, contents: bytes) -> None:
        """For a launch that has already started, with what its QMD and the next held until then."""
        self.read(qmd)
        view, _ = self._held[qmd]
        self._held[qmd] = view, contents[: len(view)]

    def notice_writes(self) -> None:
        """Once the launches that were scheduled have run."""
        held, self._held = self._held, {}
        for qmd, (view, before) in held.items():
            if (now := view.tobytes()) != before:
                if now[: self._size] != before[: self._size]:
                    detail = "this QMD was written after it had been scheduled; a wait is missing before it"
                    raise faulted(Kind.STALE_QMD, detail, qmd=qmd)
                self.written(qmd + self._slot, self._size)

    def written(self, address: int, size: int) -> None:
        self._stale = [*self._stale[-_MOST_HELD:], range(address, address + size)]

    def invalidate(self) -> None:
        self._stale = []

    def clear(self) -> None:
        self._held, self._stale = {}, []
