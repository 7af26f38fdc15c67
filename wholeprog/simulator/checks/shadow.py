"""Shadow memory: for each word of global and shared memory, its last write and one read.

An entry has four words, and each is kept in a plane of its own, so that one vector holds that word of the
entries of eight neighbours.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import TypeVar

from wholeprog.simulator.engine.state import Mapping
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import U32, U64, Value
from wholeprog.simulator.jit.native.structs import advance, prefetch

# The bits of `ShadowEntry.tag`, below the launch's serial number.
BYTES = 0xF  # those of the word that were touched
STRONG = 1 << 4  # volatile or atomic
NARROW = 1 << 5  # strong, but only within its block
AGREEMENT_SHIFT, GUARD_SHIFT, SERIAL_SHIFT = 6, 8, 10
SERIALS = 1 << (32 - SERIAL_SHIFT)
THREAD_BITS = 10  # of `ShadowEntry.place`, below the PC

Size = TypeVar("Size", int, Value)

_ENTRY_PLANES = 4
# After each plane: room for a vector to overhang, and a skew, so that planes do not compete for a cache set.
_GAP = 320


class Agreement(IntEnum):
    """Who else has stored the value of a word's last write, and so may read it back."""

    NOBODY = 0
    LANES = 1  # of the same warp
    WARPS = 2
    INITIAL = 3  # in a reader's place: the plain write that atomics have since built on


class Guard(IntEnum):
    """Whether a thread holds a lock, and the widest fence that it has passed since it took the lock."""

    NO_LOCK = 0
    UNFENCED = 1
    BLOCK = 2
    DEVICE = 3


@dataclass(frozen=True)
class ShadowEntry:
    """Who touched a word, and when. Each field is a U32, or a vector of them for neighbouring words."""

    tag: Value
    time: Value
    block: Value
    place: Value

    @property
    def serial(self) -> Value:
        return self.tag >> SERIAL_SHIFT

    @property
    def thread(self) -> Value:
        return self.place & ((1 << THREAD_BITS) - 1)

    @property
    def pc(self) -> Value:
        return self.place >> THREAD_BITS

    @property
    def agreement(self) -> Value:
        return (self.tag >> AGREEMENT_SHIFT) & 3

    @property
    def guard(self) -> Value:
        return (self.tag >> GUARD_SHIFT) & 3

    @property
    def words(self) -> tuple[Value, ...]:
        return self.tag, self.time, self.block, self.place


@dataclass(frozen=True)
class ShadowSlot:
    """Where an entry lies: a pointer into its first plane, and the U64 distance to the next."""

    pointer: Value
    stride: Value

    def load(self, lanes: int = 0) -> ShadowEntry:
        return ShadowEntry(
            *(ir.load(self._plane(plane), U32.vector(lanes)) for plane in range(_ENTRY_PLANES))
        )

    def store(self, entry: ShadowEntry) -> None:
        for plane, word in enumerate(entry.words):
            ir.store(self._plane(plane), word)

    def prefetch(self) -> None:
        for plane in range(_ENTRY_PLANES):
            prefetch(self._plane(plane))

    def __getitem__(self, words: Value | int) -> ShadowSlot:
        """The same slot of a later word."""
        return ShadowSlot(advance(self.pointer, words, U32.size), self.stride)

    @property
    def reader(self) -> ShadowSlot:
        """Of a writer's slot, that of the same word's reader."""
        return ShadowSlot(self._plane(_ENTRY_PLANES), self.stride)

    def _plane(self, plane: int) -> Value:
        return advance(self.pointer, plane, self.stride)


def plane_bytes(size: Size) -> Size:
    """For memory of this size, which is a Python number or a U64."""
    return ((size + 63) & -64) + _GAP


def shadow_bytes(size: Size) -> Size:
    return plane_bytes(size) * (2 * _ENTRY_PLANES)


def writer_in(shadow: Value, size: Value, offset: Value) -> ShadowSlot:
    """The writer's slot for the word that holds a byte of some memory."""
    return ShadowSlot(shadow + (offset & -U32.size), plane_bytes(size.to(U64)))


def writer_at(mapping: Mapping, address: Value) -> ShadowSlot:
    return writer_in(mapping.shadow, mapping.length, address - mapping.start)
