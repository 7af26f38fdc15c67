"""The recipes of the pushbuffer and of its GPFIFO entries, and the sites in them that loading changes."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from wholeprog.encoding.gpfifo import ENTRY, gpfifo_entry
from wholeprog.encoding.methods import SET_CWD_REF_COUNTER
from wholeprog.encoding.semaphores import SEMAPHORE_BYTES
from wholeprog.image.description import GPFIFO_ENTRY_BYTES
from wholeprog.image.recipe import Edit, Excerpt, Recipe, Shift, delta
from wholeprog.image.sites import Bytes, Offsets, Sites, folded, spread
from wholeprog.image.symbols import Anchor, AnchoredSites, TableName
from wholeprog.realize import protocol
from wholeprog.realize.outline import Loop, Stream
from wholeprog.realize.placed import Placed
from wholeprog.realize.segments import Word

_METHOD_BYTES = 8  # a header and one data word
_SIZES = {Word.QMD: 4, Word.SLOT: 8, Word.ORDINAL: 8, Word.SEMAPHORE: 8}
# The anchor that a word holds, and how far it is shifted.
_ANCHORS = {
    Word.QMD: (Anchor.QMD, protocol.QMD_SHIFT),
    Word.SLOT: (Anchor.SEMAPHORES, 0),
    Word.SEMAPHORE: (Anchor.SEMAPHORES, 0),
}


class Pushbuffer:
    def __init__(self, placed: Placed) -> None:
        self._placed, self._segments = placed, placed.geometry.segments
        self._words = self._segments.words
        self._opening = protocol.initialisation(
            placed.target,
            placed.compute_class,
            placed.spa_version,
            placed.anchors[Anchor.LOCAL_MEMORY],
            placed.geometry.code.local_bytes,
        )
        self._places = {word: _flat(found) for word, found in self._segments.places.items()}
        self._ring = Stream(self._segments.entries.outline, GPFIFO_ENTRY_BYTES)
        self._entries = self._ring.outline.leaves

    def recipes(self) -> tuple[Recipe, Recipe]:
        padded = self._words.recipe(self._records(), self._pass_edits)
        change = int.from_bytes(protocol.NO_WAIT, "little") - int.from_bytes(protocol.WAIT, "little")
        padded = padded.edited(
            [Shift(sites, _METHOD_BYTES, change) for sites in folded(self._dropped_waits())]
        )

        anchors, offsets = self._placed.anchors, self._words.offsets.tolist()
        entries = [
            gpfifo_entry(
                anchors[Anchor.SEMAPHORES] + guard
                if leaf is None
                else anchors[Anchor.PUSHBUFFER] + offsets[leaf],
                size,
            )
            | ENTRY["SYNC"].encode(sync)
            for leaf, size, guard, sync in self._entries
        ]

        def next_segments(loop: Loop) -> list[Edit]:
            step = self._words.strides[loop.source]
            return [delta(sites, GPFIFO_ENTRY_BYTES, step) for sites in self._entry_sites(loop, guards=False)]

        gpfifo = self._ring.recipe(np.array(entries, np.uint64).view(np.uint8), next_segments)
        return Recipe([Excerpt(padded, 0, self._segments.size)]), gpfifo

    def _records(self) -> Bytes:
        """Each leaf once, with its addresses."""
        records = np.frombuffer(bytearray().join(self._segments.outline.leaves), np.uint8)
        opening = np.frombuffer(self._opening.words, np.uint8)
        records[self._words.packed[self._places[Word.OPENING][0], None] + np.arange(len(opening))] = opening
        for word, (anchor, shift) in _ANCHORS.items():
            leaves, inners = self._places[word]
            if len(leaves):
                Sites(self._words.packed[leaves] + inners).words(records, _SIZES[word]).add(
                    self._placed.anchors[anchor] >> shift
                )
        return records

    def _sites(self, word: Word, within: Loop) -> Iterator[Sites]:
        leaves, inners = self._places[word]
        chosen = slice(*np.searchsorted(leaves, [within.leaves.start, within.leaves.stop]))
        return (sites for sites, _ in self._words.sites(leaves[chosen], inners[chosen], within))

    def _pass_edits(self, loop: Loop) -> list[Edit]:
        ordinals, semaphores = loop.source
        steps = {
            Word.QMD: ordinals * self._placed.geometry.version.slot >> protocol.QMD_SHIFT,
            Word.SLOT: ordinals * SEMAPHORE_BYTES,
            Word.ORDINAL: ordinals,
            Word.SEMAPHORE: semaphores,
        }
        return [
            delta(sites, _SIZES[word], step)
            for word, step in steps.items()
            if step
            for sites in self._sites(word, loop)
        ]

    def _dropped_waits(self) -> Offsets:
        """A launch need not wait for the one before it if that ends another branch of a Concurrent."""
        found, outline = [np.zeros(0, np.int64)], self._segments.outline
        overlaps = self._placed.geometry.launches.may_overlap_next if self._segments.waits else None
        for leaf, first in self._segments.waits.items() if overlaps is not None else ():
            assert overlaps is not None
            loop = outline.loops[outline.loop_numbers[leaf]]
            ordinals = first + spread(tuple((each.count, each.source.ordinals) for each in loop.path()))
            waits = self._words.offsets[leaf] + protocol.WAIT_OFFSET + spread(self._words.dims(loop))
            found.append(waits[..., :-1][overlaps[ordinals[..., :-1]]])  # the last of a run always waits
        return np.sort(np.concatenate(found))

    def _entry_sites(self, within: Loop, *, guards: bool) -> Iterator[Sites]:
        leaves = [leaf for leaf in within.leaves if (self._entries[leaf].leaf is None) == guards]
        return (sites for sites, _ in self._ring.sites(np.array(leaves, np.int64), 0, within))

    def anchored_sites(self) -> Iterator[AnchoredSites]:
        table, root = TableName.PUSHBUFFER, self._segments.outline.root
        for word, (anchor, shift) in _ANCHORS.items():
            yield from (
                AnchoredSites(table, sites, _SIZES[word], anchor, shift) for sites in self._sites(word, root)
            )
        per_sm = SET_CWD_REF_COUNTER.layout.pack(VALUE=self._placed.target.warps_per_sm)
        for opening in self._sites(Word.OPENING, root):
            counters = Sites(
                opening.starts + self._opening.counters,
                (*opening.dims, (protocol.REFERENCE_COUNTERS, _METHOD_BYTES)),
            )
            yield AnchoredSites(table, counters, 4, Anchor.SM_COUNT, scale=per_sm)
            if self._placed.geometry.code.local_bytes:
                upper = opening.moved(self._opening.local_memory)
                yield AnchoredSites(table, upper, 4, Anchor.LOCAL_MEMORY, shift=32)
                yield AnchoredSites(table, upper.moved(4), 4, Anchor.LOCAL_MEMORY)
        for anchor in (Anchor.PUSHBUFFER, Anchor.SEMAPHORES):
            for sites in self._entry_sites(self._ring.outline.root, guards=anchor is Anchor.SEMAPHORES):
                yield AnchoredSites(TableName.GPFIFO, sites, GPFIFO_ENTRY_BYTES, anchor)


def _flat(places: list[tuple[int, np.typing.ArrayLike]]) -> tuple[Offsets, Offsets]:
    """A leaf and an offset for each word."""
    inners = [np.atleast_1d(offsets) for _, offsets in places]
    leaves = np.repeat(np.array([leaf for leaf, _ in places], np.int64), list(map(len, inners)))
    return leaves, np.concatenate([np.zeros(0, np.int64), *inners])
