"""Inline uploads: lines of bytes that travel in the pushbuffer. They do not wait for running launches."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from wholeprog.encoding import methods
from wholeprog.encoding.targets import round_up
from wholeprog.simulator.engine.faults import Kind, faulted
from wholeprog.simulator.engine.memory import PageTable


class Upload:
    """One that LAUNCH_DMA has started. `latched` holds the words that the methods before it were sent."""

    def __init__(self, memory: PageTable, latched: Mapping[int, int], fields: Mapping[str, int]) -> None:
        def sent(method: methods.Method) -> int:
            return latched.get(method.offset, 0)

        self._length, self._lines = sent(methods.LINE_LENGTH_IN), sent(methods.LINE_COUNT)
        self._pitch = sent(methods.PITCH_OUT) if self._lines > 1 else self._length
        if not fields["DST_MEMORY_LAYOUT"] or fields["COMPLETION_TYPE"] > 1:
            raise faulted(Kind.BAD_METHOD, "the software device uploads to pitch memory, with no release")
        if not self._length * self._lines or (self._lines > 1 and self._length % 4):
            detail = f"an upload has {self._lines} lines of {self._length} bytes; several must be whole words"
            raise faulted(Kind.BAD_METHOD, detail)
        self.address = sent(methods.OFFSET_OUT_UPPER) << 32 | sent(methods.OFFSET_OUT)
        self.extent = (self._lines - 1) * self._pitch + self._length
        if (region := memory.find(self.address, self.extent)) is None:
            detail = f"an upload to {self.extent} bytes at {self.address:#x} is not in mapped memory"
            raise faulted(Kind.OUT_OF_BOUNDS, detail, address=self.address)
        self._region, self._offset = region, self.address - region.address
        self._data = bytearray()

    def take(self, words: memoryview) -> bool:
        """Returns whether that completed it."""
        self._data += words
        wanted = round_up(self._length * self._lines, 4)
        if len(self._data) > wanted:
            raise faulted(Kind.BAD_METHOD, f"an upload of {wanted} bytes was sent {len(self._data)}")
        if len(self._data) == wanted:
            shape = (self._lines, self._length)
            lines = np.ndarray(shape, np.uint8, self._region.data, self._offset, (self._pitch, 1))
            lines[...] = np.ndarray(shape, np.uint8, self._data)
            for line in range(self._lines):
                self._region.note_written(self._offset + line * self._pitch, self._length)
        return len(self._data) == wanted
