"""Moves bytes to and from the GPU's own memory with the copy engine.

The CPU's window on video memory is often only 256 MiB, and every read through it crosses the bus. GB10 has
no video memory, but the CPU does not see what the GPU's L2 holds of system memory, and the copy engine does.
So data passes through two uncached staging slots: the CPU works on one while the GPU works on the other.
"""

from __future__ import annotations

import array
import time

from wholeprog.driver import memory, system
from wholeprog.driver.channel import GpuChannel
from wholeprog.driver.faults import explain_xid
from wholeprog.encoding.gpfifo import gpfifo_entry
from wholeprog.errors import DeviceError

RING_ENTRIES = 64
SLOT_BYTES = 2 << 20
SEGMENT_BYTES = 256
MOST_CLEARED_BYTES = 1 << 30  # by one transfer
SEMAPHORE_OFFSET = RING_ENTRIES * SEGMENT_BYTES

# Methods and LAUNCH_DMA's fields, from clc7b5.h. The later copy classes keep them.
SUBCHANNEL = 4
SET_OBJECT, SET_SEMAPHORE_A, LAUNCH_DMA = 0x000, 0x240, 0x300
OFFSET_IN_UPPER, OFFSET_OUT_UPPER, LINE_LENGTH_IN, SET_REMAP_CONST_B = 0x400, 0x408, 0x418, 0x704
TRANSFER = 0x182  # after the previous one has ended; both sides linear
REMAP = 0x400
RELEASE = 0x14  # flush to the whole system, then write the semaphore
FILL_WORDS_WITH_CONST_B = 0x3_0005


def method(offset: int, *data: int) -> list[int]:
    return [1 << 29 | len(data) << 16 | SUBCHANNEL << 13 | offset >> 2, *data]


def high_low(address: int) -> tuple[int, int]:
    return divmod(address, 1 << 32)


class Copier:
    """Every operation has ended by the time it returns."""

    def __init__(
        self, channel: GpuChannel, allocator: memory.Allocator, patience: float, undo: system.Undo
    ) -> None:
        self._channel, self._patience = channel, patience
        self._commands = allocator.allocate_private(SEMAPHORE_OFFSET + 16, memory.SYSTEM, undo)
        self._slots = [allocator.allocate_private(SLOT_BYTES, memory.SYSTEM, undo) for _ in range(2)]
        self._finished = self._commands.view[SEMAPHORE_OFFSET:][:4].cast("I")
        self._submitted = 0

    def restart(self) -> None:
        """The channel is new."""
        self._submitted = self._finished[0] = 0

    def clear(self, address: int, size: int) -> None:
        """Zero whole words."""
        self.drain()
        for start in range(0, size, MOST_CLEARED_BYTES):
            self._submit(
                method(SET_REMAP_CONST_B, 0, FILL_WORDS_WITH_CONST_B)
                + method(OFFSET_OUT_UPPER, *high_low(address + start))
                + method(LINE_LENGTH_IN, min(size - start, MOST_CLEARED_BYTES) // 4)
                + method(LAUNCH_DMA, TRANSFER | REMAP)
            )
            self._wait(outstanding=0)

    def write(self, address: int, data: memoryview) -> None:
        self.drain()
        for turn, start in enumerate(range(0, len(data), SLOT_BYTES)):
            slot, piece = self._slots[turn % 2], data[start : start + SLOT_BYTES]
            self._wait(outstanding=1)
            slot.view[: len(piece)] = piece
            self._copy(slot.address, address + start, len(piece))
        self._wait(outstanding=0)

    def read(self, address: int, into: memoryview) -> None:
        def fetch(turn: int) -> int:
            """Returns the number of copies that it started."""
            size = min(len(into) - turn * SLOT_BYTES, SLOT_BYTES)
            if size > 0:
                self._copy(address + turn * SLOT_BYTES, self._slots[turn % 2].address, size)
            return int(size > 0)

        self.drain()
        fetch(0)
        for turn, start in enumerate(range(0, len(into), SLOT_BYTES)):
            self._wait(outstanding=fetch(turn + 1))
            piece = into[start : start + SLOT_BYTES]
            piece[:] = self._slots[turn % 2].view[: len(piece)]

    def drain(self) -> None:
        """Finish what an interrupted operation left, which may not even have rung the doorbell."""
        if self._outstanding():
            self._channel.submit(self._submitted)
            self._wait(outstanding=0)

    def _copy(self, source: int, destination: int, size: int) -> None:
        self._submit(
            method(OFFSET_IN_UPPER, *high_low(source), *high_low(destination))
            + method(LINE_LENGTH_IN, size)
            + method(LAUNCH_DMA, TRANSFER)
        )

    def _submit(self, transfer: list[int]) -> None:
        semaphore = self._commands.address + SEMAPHORE_OFFSET
        words = method(SET_OBJECT, self._channel.engine) if self._submitted == 0 else []
        words += transfer
        words += method(SET_SEMAPHORE_A, *high_low(semaphore), (self._submitted + 1) % (1 << 32))
        words += method(LAUNCH_DMA, RELEASE)
        index = self._submitted % RING_ENTRIES
        start = index * SEGMENT_BYTES
        self._commands.view[start : start + 4 * len(words)] = array.array("I", words).tobytes()
        self._channel.ring[index] = gpfifo_entry(self._commands.address + start, 4 * len(words))
        self._submitted += 1
        self._channel.submit(self._submitted)

    def _outstanding(self) -> int:
        return (self._submitted - self._finished[0]) % (1 << 32)

    def _wait(self, outstanding: int) -> None:
        started = time.monotonic()
        while self._outstanding() > outstanding:
            if (xid := self._channel.xid()) is not None:
                raise DeviceError(f"a copy to or from the GPU failed: {explain_xid(xid).detail}")
            if time.monotonic() - started > self._patience:
                raise DeviceError(f"a copy to or from the GPU did not end in {self._patience:g} seconds")
            self._channel.ring_again_if_stalled()
            system.pause(started)
        system.fence()
