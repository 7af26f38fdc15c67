"""Changing words of loaded tables, by inline uploads that travel through the ring.

The tables live in video memory, where earlier submissions may still be reading them. So the host never
writes them in place. It fills in a prepared run of commands, and the next submission carries a copy of those
ahead of its batches. The launcher's fence after every entry waits for the engine, so an upload starts after
all earlier work and ends before all later work.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wholeprog.device import USER_ADDRESSES, DeviceFacts, Switch, Usage
from wholeprog.encoding import methods
from wholeprog.encoding.gpfifo import ENTRY, MAX_SEGMENT_BYTES, SIZE, gpfifo_entry
from wholeprog.encoding.methods import HeaderKind
from wholeprog.encoding.targets import round_up
from wholeprog.image.sites import Offsets, Sites, distinct
from wholeprog.runtime.channel import Channel, Submission, Submittable, Uses
from wholeprog.runtime.memory import Allocation, DeviceHeap, MemoryRequest

_WORD = 4
_PITCH_NO_SYSMEMBAR = 0x41  # LAUNCH_DMA's data, as the CUDA driver sends it for a launch's parameters
_PIECE_BYTES = 1 << 20  # a patch's commands are cut into pieces of at most this, which any segment holds

_SIZE_SHIFT = SIZE.low - SIZE.shift
_CHUNK_BYTES = 1 << 20
_MOST_STAGED_BYTES = 256 << 20  # with more than this in flight, a submission waits for the oldest
_STAGING_ADDRESS = USER_ADDRESSES.stop - (4 << 30)  # far from where layouts start

_INVALIDATES = methods.INVALIDATE_SHADER_CACHES.send_fields(
    INSTRUCTION=1, DATA=1, CONSTANT=1
) + methods.INVALIDATE_SKED_CACHES.send(0)


@dataclass(frozen=True)
class _Commands:
    """Inline uploads of equal size.

    Attributes:
        pieces: the commands' bytes.
        data: the words among them that are uploaded, a row for each upload.
        sites: for each of those words, the index of its site among the flattened sites.
    """

    pieces: list[memoryview]
    data: NDArray[Any]
    sites: Offsets


class WordPatch:
    """The unsigned words of `size` bytes at some sites of device memory, counted from `address`."""

    def __init__(self, owner: Patches, address: int, sites: Sites, size: int, *, fetched: bool) -> None:
        """`fetched` says that the words are in a pushbuffer, which the GPU reads ahead of executing it."""
        self._owner, self._address, self._sites, self._size = owner, address, sites, size
        self.fetched = fetched

    @cached_property
    def commands(self) -> _Commands:
        by_lines = self._size % _WORD == 0 and self._owner.pitched
        numbers, pitch = _lines(self._sites, methods.MOST_DATA_WORDS * _WORD // self._size if by_lines else 1)
        uploads, lines = numbers.shape
        data_words = round_up(lines * self._size, _WORD) // _WORD
        head = (
            methods.LINE_LENGTH_IN.send(self._size, lines, 0, 0, max(pitch, self._size))
            + methods.LAUNCH_DMA.send(_PITCH_NO_SYSMEMBAR)
            + methods.LOAD_INLINE_DATA.header(data_words, HeaderKind.NON_INC_METHOD).to_bytes(_WORD, "little")
        )
        words = np.zeros((uploads, len(head) // _WORD + data_words), np.uint32)
        words[:, : len(head) // _WORD] = np.frombuffer(head, np.uint32)
        upper = 1 + (methods.OFFSET_OUT_UPPER.offset - methods.LINE_LENGTH_IN.offset) // _WORD
        addresses = self._address + self._sites.offsets().reshape(-1)[numbers[:, 0]]
        words[:, upper], words[:, upper + 1] = np.divmod(addresses, 1 << 32)
        row_bytes = words.strides[0]
        data: NDArray[Any] = np.ndarray(
            numbers.shape, f"<u{self._size}", words, len(head), (row_bytes, self._size)
        )
        rows = _PIECE_BYTES // row_bytes
        pieces = [words[first : first + rows].data.cast("B") for first in range(0, uploads, rows)]
        return _Commands(pieces, data, numbers)

    def write(self, values: int | NDArray[Any]) -> None:
        """Set the words for every later submission. An array broadcasts against the sites' shape."""
        commands = self.commands
        if isinstance(values, int):
            commands.data.fill(values % (1 << 8 * self._size))
        else:
            commands.data[:] = np.broadcast_to(values, self._sites.shape).reshape(-1)[commands.sites]
        self._owner.note(self)


def _lines(sites: Sites, most: int) -> tuple[Offsets, int]:
    """The sites' flat indices in equal rows of at most `most`, and the bytes between a row's neighbours."""
    steps = distinct(np.diff(sites.starts))
    axes = [*sites.dims, (len(sites.starts), int(steps[0]) if len(steps) == 1 else 0)]
    usable = [count if 0 < stride < 1 << 31 else 0 for count, stride in axes]
    axis, numbers = int(np.argmax(usable)), np.arange(sites.count).reshape(sites.shape)
    count, pitch = axes[axis]
    if usable[axis] < 2 or most == 1:
        return numbers.reshape(-1, 1), 0
    rows = -(-count // most)
    lines = -(-count // rows)
    # Where the count does not divide, the last row overlaps the one before, and writes the same values.
    along = np.minimum(np.arange(rows) * lines, count - lines)[:, None] + np.arange(lines)
    return np.moveaxis(numbers, axis, -1)[..., along].reshape(-1, lines), pitch


class Patches:
    """One program's patches. Where two overlap, the one that was written last wins.

    Attributes:
        waiting: those that the next submission must carry, oldest first.
    """

    def __init__(self, stage: CommandStage) -> None:
        self.pitched = Switch.SINGLE_LINE_UPLOADS not in stage.facts.switches
        self.waiting: dict[WordPatch, None] = {}
        self._written: dict[WordPatch, None] = {}
        self._stage = stage

    def note(self, patch: WordPatch) -> None:
        for patches in (self._written, self.waiting):
            patches.pop(patch, None)
            patches[patch] = None

    def submit(self, work: Submittable, uses: Uses) -> Submission:
        """Submit work behind the patches that are waiting."""
        submission = self._stage.submit(self.waiting, work, uses, self._resend)
        self.waiting = {}
        return submission

    def _resend(self) -> None:
        """A submission was dropped, and nothing says whether its uploads had run."""
        self.waiting = dict(self._written)


@dataclass
class _StagingChunk:
    """Host memory that holds commands. `busy_until` is the channel's count once they have all been read."""

    allocation: Allocation
    view: memoryview
    busy_until: int = 0


class CommandStage:
    """Host memory in which copies of patches wait for the GPU. One serves all of a device's programs."""

    def __init__(self, heap: DeviceHeap, channel: Channel, facts: DeviceFacts) -> None:
        self.facts, self._heap, self._channel = facts, heap, channel
        self._opening = methods.SET_OBJECT.send(facts.target.compute_class)  # the channel may be new
        self._chunks: deque[_StagingChunk] = deque()  # oldest first; the last is being filled
        self._used = 0

    def submit(
        self, patches: Iterable[WordPatch], work: Submittable, uses: Uses, dropped: Callable[[], None]
    ) -> Submission:
        parts: list[bytes | memoryview] = [self._opening]
        fetched = False
        for patch in patches:
            parts += patch.commands.pieces
            fetched |= patch.fetched
        parts.append(_INVALIDATES)
        size = sum(map(len, parts))
        chunk, start = self._room_for(size), self._used
        chunk.view[start : start + size] = b"".join(parts)
        address = chunk.allocation.address + start
        if size <= MAX_SEGMENT_BYTES:
            entries = [address | size << _SIZE_SHIFT]  # gpfifo_entry's checks would be a tenth of the time
        else:
            ends = accumulate(map(len, parts), initial=address)
            entries = [gpfifo_entry(first, last - first) for first, last in pairwise(ends)]
        if fetched:  # an entry with SYNC is not fetched, nor is any after it, until those before have ended
            entries.append(gpfifo_entry(address, len(self._opening)) | ENTRY["SYNC"].mask)
        self._used, chunk.busy_until = start + size, self._channel.submitted + len(entries)
        return self._channel.submit(work, uses, entries, dropped)

    def _room_for(self, size: int) -> _StagingChunk:
        chunks, channel = self._chunks, self._channel
        if channel.idle:
            self._used = 0
        if chunks and self._used + size <= len(chunks[-1].view):
            return chunks[-1]
        if chunks and sum(len(chunk.view) for chunk in chunks) > _MOST_STAGED_BYTES:
            channel.wait_until(chunks[0].busy_until)
        spare = chunks.popleft() if chunks and channel.has_reached(chunks[0].busy_until) else None
        if spare is None or len(spare.view) < size:
            spare = self._new_chunk(round_up(size, _CHUNK_BYTES))
        chunks.append(spare)
        self._used = 0
        return spare

    def _new_chunk(self, size: int) -> _StagingChunk:
        ends = (chunk.allocation.address + chunk.allocation.size for chunk in self._chunks)
        address = max(ends, default=_STAGING_ADDRESS) + _CHUNK_BYTES
        (allocation,) = self._heap.allocate([MemoryRequest(size, Usage.STAGING, address)])
        assert allocation.memory
        return _StagingChunk(allocation, allocation.memory.view())
