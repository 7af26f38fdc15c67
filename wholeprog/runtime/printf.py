"""The host's half of printf and of failed asserts: it reads what kernels have left, and prints it."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from wholeprog.image.sites import Bytes
from wholeprog.image.symbols import Anchor
from wholeprog.regions import output
from wholeprog.regions.formatting import formatted
from wholeprog.regions.output import Failure
from wholeprog.regions.services import FAILURE_LOG, PRINTF_RING, Service
from wholeprog.runtime.channel import Channel
from wholeprog.runtime.loaded import Loaded
from wholeprog.runtime.memory import Allocation

_LONGEST_NAME = 4096
_REASONS = {
    Failure.FREE: "free or delete was given a pointer that is not null, and there is no device heap.",
    Failure.REMOTE_COPY: "a bulk copy to another block's shared memory needs a routine of the CUDA driver.",
}


def _allocation_of(service: Service, loaded: Loaded) -> Allocation | None:
    wanted = (True, service.section.name, service.section.size)
    for anchor, storage in enumerate(loaded.description.storages, Anchor.FIRST_STORAGE):
        if (storage.host_reads, storage.name, storage.size) == wanted:
            return loaded.allocations[anchor]
    return None


def _bytes_of(allocation: Allocation) -> Bytes:
    assert allocation.memory
    return np.frombuffer(allocation.memory.view(), np.uint8)


class PrintfRing:
    """The records of one loaded image's printf calls, in the order in which they took their room."""

    def __init__(self, allocation: Allocation) -> None:
        self._allocation = allocation
        self._read = self._dropped = 0

    def flush(self, idle: bool) -> None:
        _write(self.take(idle).decode(errors="replace"))

    def take(self, idle: bool) -> bytes:
        """The text that is new. The ring is emptied only while no kernel can be writing to it.

        If calls were dropped, it says so on standard error.
        """
        memory = _bytes_of(self._allocation)
        header, records = memory[: output.RING_HEADER.itemsize], memory[output.RING_HEADER.itemsize :]
        reserved, dropped = header.view(output.RING_HEADER)[0].tolist()
        if not reserved:
            return b""
        end = min(reserved, output.RING_CAPACITY)
        text = b"".join(self._texts(records[self._read : end].tobytes(), idle))
        newly_dropped, self._dropped = dropped - self._dropped, dropped
        if idle:
            records[:end] = header[:] = self._read = self._dropped = 0
        if newly_dropped:
            print(
                f"wholeprog: the printf buffer of {output.PRINTF_RING_BYTES:,} bytes was full, and the "
                f"output of {newly_dropped:,} calls was dropped. It is emptied whenever the device is idle.",
                file=sys.stderr,
            )
        return text

    def _texts(self, data: bytes, idle: bool) -> list[bytes]:
        """A record that is not whole is still being written, or if the device is idle, met a fault."""
        texts, at = [], 0
        while at < len(data):
            start = at + output.RECORD_ALIGNMENT
            end = start + int.from_bytes(data[at:start], "little")
            text = formatted(data[start:end]) if end > start else None
            if text is not None:
                texts.append(text)
            elif not idle:
                break
            at = end
        self._read += at
        return texts


class FailureLog:
    """Why threads of one loaded image stopped a launch: failed asserts, above all.

    Args:
        allocation: is referred to weakly, so that what names a closed program's faults keeps no memory.
        constants: the address and initial bytes of the data in which an assert's strings may lie.
    """

    def __init__(self, allocation: Allocation, constants: Sequence[tuple[int, bytes | memoryview]]) -> None:
        self._allocation = weakref.ref(allocation)
        self._constants = constants

    @classmethod
    def of(cls, loaded: Loaded) -> FailureLog | None:
        if (allocation := _allocation_of(FAILURE_LOG, loaded)) is None:
            return None
        placed = zip(loaded.anchors[Anchor.FIRST_STORAGE :], loaded.description.storages, strict=True)
        return cls(allocation, [(address, storage.contents) for address, storage in placed])

    def lines(self) -> list[str]:
        """A line for each thread that failed, in CUDA's words."""
        if (allocation := self._allocation()) is None:
            return []
        memory = _bytes_of(allocation)
        if not (count := int(memory[:4].view("<u4")[0])):
            return []
        records = memory[: output.FAILURE_LOG_BYTES].view(output.FAILURE_RECORD)[1:]
        lines = [self._line(record) for record in records if record["failure"] in tuple(Failure)]
        return lines + [f"{count - len(lines):,} more threads failed."] * (count > output.MOST_FAILURES)

    def flush(self, idle: bool) -> None:
        """A failure ends its launch in a fault, after which the device is idle."""
        if idle and (lines := self.lines()) and (allocation := self._allocation()):
            _bytes_of(allocation)[:] = 0
            _write("".join(f"{line}\n" for line in lines))

    def _line(self, record: Any) -> str:
        block, thread = (",".join(map(str, record[name].tolist())) for name in ("block", "thread"))
        place = f"block: [{block}], thread: [{thread}]"
        if reason := _REASONS.get(Failure(record["failure"])):
            return f"{place}: {reason}"
        message, file, function = (
            self._string(int(record[name])) for name in ("message", "file", "function")
        )
        return f"{file}:{record['line']}: {function}: {place} Assertion `{message}` failed."

    def _string(self, address: int) -> str:
        """An assert's strings are literals, so they are looked up in the image, and nowhere else."""
        for start, contents in self._constants:
            if 0 <= address - start < len(contents):
                text = bytes(contents[address - start : address - start + _LONGEST_NAME])
                return text.partition(b"\0")[0].decode(errors="replace")
        return "?"


class Printer:
    """Prints what the kernels of one device have to say, at the end of every wait."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._watched: list[tuple[weakref.ref[Loaded], Allocation, PrintfRing | FailureLog]] = []
        channel.after_wait.append(self.flush)

    def watch(self, loaded: Loaded) -> None:
        """Its buffers are kept until it is gone and they have been read for the last time."""
        if ring := _allocation_of(PRINTF_RING, loaded):
            self._watched.append((weakref.ref(loaded), ring, PrintfRing(ring)))
        if (memory := _allocation_of(FAILURE_LOG, loaded)) and (log := FailureLog.of(loaded)):
            self._watched.append((weakref.ref(loaded), memory, log))

    def flush(self) -> None:
        if not self._watched:
            return
        idle = self._channel.idle
        for _, _, buffer in self._watched:
            buffer.flush(idle)
        if idle:
            self._watched = [each for each in self._watched if each[0]()]

    def close(self) -> None:
        try:
            self.flush()
        finally:
            self._watched = []


def _write(text: str) -> None:
    if text:
        print(text, end="", flush=True)
