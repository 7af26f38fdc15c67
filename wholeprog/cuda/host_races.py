"""Races with the host, which uses pinned or managed memory although work on it has not been waited for.

The host's loads and stores are not instrumented. But work is still waiting when they happen, and they leave
traces: pages come back into the program's page table, and bytes change. Only what is certain is reported.
"""

from __future__ import annotations

import socket
import zlib
from collections.abc import Iterable
from typing import Any

from numpy.typing import NDArray

from wholeprog.cuda.blocks import MemoryBlock
from wholeprog.cuda.host import HostProcess
from wholeprog.cuda.operations import Operation, QueuedCopy


class HostRaces:
    """Watches memory from the issue of an operation until it runs."""

    def __init__(self, host: HostProcess) -> None:
        self._host = host
        # For each block, the operations that wait to use it, and the pages that the host has touched since.
        self._touched: dict[MemoryBlock, dict[Operation, range]] = {}
        self._checksums: dict[MemoryBlock, dict[QueuedCopy, int]] = {}

    def forget(self) -> None:
        self._touched.clear()
        self._checksums.clear()

    def watch(self, thread: socket.socket, operation: Operation, blocks: Iterable[MemoryBlock]) -> None:
        """`blocks` are those that an operation which has just been issued may write."""
        for block in blocks:
            if block.is_shared:
                if self._poll(block):
                    self._host.evict(thread, block.address, block.size)
                self._touched.setdefault(block, {})[operation] = range(0)

    def watch_source(self, copy: QueuedCopy, data: bytearray) -> None:
        assert copy.source.block
        self._checksums.setdefault(copy.source.block, {})[copy] = zlib.crc32(data)

    def has_changed(self, copy: QueuedCopy, data: bytearray) -> bool:
        """Whether the host has written to a copy's source since the copy was issued."""
        checksum = self._checksums.get(copy.source.block, {}).pop(copy, None) if copy.source.block else None
        return checksum is not None and checksum != zlib.crc32(data)

    def note_change(self, block: MemoryBlock) -> None:
        """The device has changed a block, so a difference no longer tells of the host."""
        self._checksums.pop(block, None)

    def early_use(self, operation: Operation, block: MemoryBlock, written: NDArray[Any]) -> int | None:
        """An offset near which the host used what an operation has only now written, if it did.

        Linux maps neighbouring pages too, so the write has to cover every page that came back.
        """
        if operation not in self._touched.get(block, ()):
            return None
        self._poll(block)
        pages = self._touched[block].pop(operation)
        covered = (written["start"] <= pages.start) & (written["stop"] >= min(pages.stop, block.size))
        return pages.start if pages and covered.any() else None

    def _poll(self, block: MemoryBlock) -> range:
        if pages := self._host.resident(block.address, block.size):
            waiting = self._touched.get(block, {})
            waiting.update({operation: pages for operation, seen in waiting.items() if not seen})
        return pages
