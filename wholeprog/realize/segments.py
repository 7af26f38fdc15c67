"""Encodes the batches' commands as words, and cuts those into the segments that GPFIFO entries point at.

Nothing has an address yet, so a word that will hold one holds its offset, and its place is noted.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from wholeprog.encoding.gpfifo import MAX_SEGMENT_BYTES
from wholeprog.encoding.semaphores import RELEASE_BYTES, RELEASE_OFFSETS, SEMAPHORE_BYTES, release
from wholeprog.encoding.targets import Target
from wholeprog.image.control import BatchFeed, FeedLoop, Segment
from wholeprog.image.sites import Offsets
from wholeprog.plan.algebra import Index
from wholeprog.plan.trees import MAX_REPEAT_DEPTH
from wholeprog.qmd.versions import qmd_version
from wholeprog.realize import protocol
from wholeprog.realize.batches import PlacedBatch
from wholeprog.realize.commands import Again, Command, GuardSwitch, Heads, Pause, Serial
from wholeprog.realize.dispatch import Dispatched
from wholeprog.realize.outline import Loop, Outline, Stream
from wholeprog.realize.own_launches import GUARD_BYTES, NO_GUARD
from wholeprog.validation import checked_integer

_ROOM = MAX_SEGMENT_BYTES - RELEASE_BYTES  # a segment always has room for the batch's closing release
_HEADS_AT_ONCE = 1 << 16


class Word(Enum):
    """The places in the words that differ from pass to pass, or that loading changes."""

    OPENING = auto()
    SEMAPHORE = auto()
    QMD = auto()
    SLOT = auto()
    ORDINAL = auto()


class Strides(NamedTuple):
    """What each pass of a loop adds to ordinals and to semaphore offsets."""

    ordinals: int
    semaphores: int = 0


class RingEntry(NamedTuple):
    """A GPFIFO entry: `size` bytes from a leaf of the words, or the guard at a semaphore offset."""

    leaf: int | None
    size: int
    guard: int = 0
    sync: bool = False


class Segments:
    """The pushbuffer and the GPFIFO table in outline.

    Attributes:
        words: a stream of the leaves of `outline`, with the last batch still padded; `size` is without.
        places: the leaves, and offsets in them, of each kind of word.
        waits: for each leaf that sends one launch and waits for it, that launch's ordinal.
        entries: a stream of one byte an entry. The source of one of its loops is that loop among the words.
        feeds: for each batch, how its entries are put in the ring.
    """

    def __init__(self, target: Target, dispatched: Dispatched, guards_at: int) -> None:
        self.outline: Outline[bytes] = Outline()
        self.places: dict[Word, list[tuple[int, ArrayLike]]] = {word: [] for word in Word}
        self.waits: dict[int, int] = {}
        self._entries: Outline[RingEntry] = Outline()
        self._target, self._guards_at, self._dispatched = target, guards_at, dispatched
        self._slot = qmd_version(target).slot
        self._steps: list[list[Segment | FeedLoop]] = []
        self._next_entry = self._open_leaf = self._open_bytes = self._batch_bytes = self._padding = 0
        self._times = 1  # how often the words being written stand in their segment
        self._copies = 1  # and how often that segment stands in its batch
        self._entry_strides: dict[Loop, int] = {}
        batches = dispatched.batches
        with self.outline.repeat(1), self._entries.repeat(1):
            self._batches(batches.outline.root)
        self.words = Stream(self.outline, np.array(list(map(len, self.outline.leaves)), np.int64))
        self.entries = Stream(self._entries, 1)
        self.size = self.words.size - self._padding
        self.feeds = tuple(
            BatchFeed(tuple(steps), tuple(self._entry_strides[loop] for loop in each.loop.path()))
            for steps, each in zip(self._steps, batches.placed, strict=True)
        )

    def _batches(self, loop: Loop) -> None:
        for item in loop.items:
            if isinstance(item, range):
                for leaf in item:
                    self._batch(self._dispatched.batches.placed[leaf], self._dispatched.commands[leaf])
                continue
            first = self._next_entry
            with self._looping_entries(
                item.count, Strides(item.source.reference_stride, item.source.semaphore_stride)
            ):
                self._batches(item)
            self._entry_strides[item] = (self._next_entry - first) // item.count

    def _batch(self, batch: PlacedBatch, commands: list[Command]) -> None:
        self._current, self._guard, self._batch_bytes = batch, NO_GUARD, 0
        self._feed: list[Segment | FeedLoop] = []
        self._sent: list[range] = []
        self._steps.append(self._feed)
        opening, semaphore = protocol.OPENING_BYTES, batch.batch.semaphore_offset
        places = {Word.OPENING: 0, Word.SEMAPHORE: opening + RELEASE_OFFSETS["address"]}
        self._write(bytes(opening) + release(semaphore, protocol.STARTED), places)
        self._commands(commands, -batch.least_shift)
        self._write(release(semaphore, protocol.FINISHED), {Word.SEMAPHORE: RELEASE_OFFSETS["address"]})
        self._cut()
        self._padding = -self._batch_bytes % protocol.BATCH_ALIGNMENT
        self.outline.leaves.append(bytes(self._padding))

    def _commands(self, commands: list[Command], shift: int) -> None:
        for command in commands:
            match command:
                case Serial(ordinals):
                    self._serial(range(ordinals.start + shift, ordinals.stop + shift))
                case Heads(ordinals, waits):
                    for at in range(0, len(ordinals), _HEADS_AT_ONCE):
                        self._heads(
                            ordinals[at : at + _HEADS_AT_ONCE] + shift, waits[at : at + _HEADS_AT_ONCE]
                        )
                case Pause():
                    self._write_within(self._pause(command))
                case GuardSwitch():
                    self._switch(command)
                case Again():
                    self._again(command, shift)

    def _pause(self, pause: Pause) -> bytes:
        return protocol.WAIT if pause is Pause.IDLE else protocol.after_patching(self._target)

    def _serial(self, ordinals: range) -> None:
        profile, first = self._current.profile, ordinals.start
        record, places = protocol.launch(first * self._slot), {Word.QMD: protocol.QMD_OFFSET}
        if len(ordinals) > (most := _ROOM // protocol.record_bytes(profile is not None)):
            self._again(Again(len(ordinals) // most, most, [Serial(ordinals[:most])]), 0)
            self._serial(ordinals[len(ordinals) // most * most :])
        elif ordinals:
            if profile is not None:
                record += release(profile + first * SEMAPHORE_BYTES, first)
                places |= {Word.SLOT: protocol.SLOT_OFFSET, Word.ORDINAL: protocol.ORDINAL_OFFSET}
            self._make_room(len(ordinals) * len(record))
            self._sent += [ordinals] if profile is not None else []
            with self._looping_words(len(ordinals), 1):
                self.waits[len(self.outline.leaves)] = first
                self._write(record, places)

    def _heads(self, ordinals: Offsets, waits: np.ndarray) -> None:
        words = np.tile(np.frombuffer(protocol.launch(0), np.uint32), (len(ordinals), 1))
        words[:, protocol.QMD_OFFSET // words.itemsize] = ordinals * self._slot >> protocol.QMD_SHIFT
        sizes = np.where(waits, protocol.LAUNCH_BYTES, protocol.WAIT_OFFSET)
        kept = np.arange(0, protocol.LAUNCH_BYTES, words.itemsize) < sizes[:, None]
        self._write_within(words[kept].tobytes(), {Word.QMD: np.cumsum(sizes) - sizes + protocol.QMD_OFFSET})

    def _switch(self, switch: GuardSwitch) -> None:
        if switch.guard != NO_GUARD or self._sent:
            self._cut()
        self._guard = switch.guard
        if switch.guard == NO_GUARD:
            self._write_within(protocol.LAUNCHES_ON)
        else:
            self._add_entry(RingEntry(None, GUARD_BYTES, self._guard_offset(switch.guard) or 0, switch.fresh))

    def _again(self, again: Again, shift: int) -> None:
        size = self._straight_bytes(again.body)
        if again.decided or size is None or 2 * size > _ROOM:
            self._again_by_entries(again, shift)
        elif again.passes * size > _ROOM:
            most = _ROOM // size
            whole, rest = divmod(again.passes, most)
            self._again_by_entries(Again(whole, most * again.stride, [again._replace(passes=most)]), shift)
            self._commands([again._replace(passes=rest)] if rest else [], shift + whole * most * again.stride)
        else:
            self._make_room(again.passes * size)
            with self._looping_words(again.passes, again.stride):
                self._commands(again.body, shift)

    def _again_by_entries(self, again: Again, shift: int) -> None:
        """Each pass has entries of its own, or with a stride of 0 the same ones are fed again."""
        self._cut()
        outer, first, copies = self._feed, self._next_entry, again.passes if again.stride else 1
        self._feed, around = [], self._guard
        self._copies *= copies
        with self._looping_entries(copies, Strides(again.stride)):
            self._commands(again.body, shift)
            self._cut()
        self._copies //= copies
        stride = (self._next_entry - first) // copies if again.stride else 0
        index, start, repeats, guard = again.decided or (Index(again.passes), -shift, (), NO_GUARD)
        outer.append(
            FeedLoop(
                index,
                stride,
                again.stride,
                start + shift,
                repeats,
                self._guard_offset(around if guard == NO_GUARD else guard),
                tuple(self._feed),
            )
        )
        self._feed = outer

    def _straight_bytes(self, commands: list[Command]) -> int | None:
        """The size of commands that can stand in one segment, or None."""
        total = 0
        for command in commands:
            match command:
                case Serial(ordinals) if self._current.profile is None:
                    total += len(ordinals) * protocol.LAUNCH_BYTES
                case Heads(ordinals, waits):
                    total += len(ordinals) * protocol.WAIT_OFFSET + int(waits.sum()) * len(protocol.WAIT)
                case Pause():
                    total += len(self._pause(command))
                case Again(passes, _, body, None) if (size := self._straight_bytes(body)) is not None:
                    total += passes * size
                case _:
                    return None
        return total

    @contextmanager
    def _looping_words(self, passes: int, stride: int) -> Iterator[None]:
        self._times *= passes
        with self._looping(passes, Strides(stride)):
            yield
        self._times //= passes

    @contextmanager
    def _looping_entries(self, passes: int, strides: Strides) -> Iterator[None]:
        first = self._next_entry
        with self._looping(passes, strides) as words, self._entries.repeat(passes, words):
            yield
        self._next_entry = first + passes * (self._next_entry - first)

    @contextmanager
    def _looping(self, passes: int, strides: Strides) -> Iterator[Loop]:
        with self.outline.repeat(passes, strides) as loop:
            checked_integer(
                len(loop.path()),
                "the depth of a batch's repeats with those of its launches",
                most=MAX_REPEAT_DEPTH,
            )
            yield loop

    def _make_room(self, size: int) -> None:
        """Inside a loop of words, the room for all of it has been made."""
        if self._times == 1 and self._open_bytes + size > _ROOM:
            self._cut()

    def _write_within(self, words: bytes, places: dict[Word, ArrayLike] | None = None) -> None:
        self._make_room(len(words))
        self._write(words, places or {})

    def _write(self, words: bytes, places: Mapping[Word, ArrayLike]) -> None:
        leaf = len(self.outline.leaves)
        if not self._open_bytes:
            self._open_leaf = leaf
        for word, offsets in places.items():
            self.places[word].append((leaf, offsets))
        self.outline.leaves.append(words)
        self._open_bytes += self._times * len(words)

    def _cut(self) -> None:
        if self._open_bytes:
            self._add_entry(RingEntry(self._open_leaf, self._open_bytes))
            self._batch_bytes += self._copies * self._open_bytes
            self._open_bytes = 0

    def _add_entry(self, entry: RingEntry) -> None:
        self._entries.leaves.append(entry)
        self._feed.append(Segment(self._next_entry, tuple(self._sent), self._guard_offset(self._guard)))
        self._next_entry, self._sent = self._next_entry + 1, []

    def _guard_offset(self, guard: int) -> int | None:
        return None if guard == NO_GUARD else self._guards_at + guard * GUARD_BYTES
