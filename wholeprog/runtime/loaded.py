"""An image in device memory: where its parts are, and the words of its tables that the host may change."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wholeprog.image.description import Description
from wholeprog.image.recipe import expand
from wholeprog.image.sites import Bytes, Sites
from wholeprog.image.symbols import Anchor, Role, TableName
from wholeprog.qmd.codec import decode_qmd
from wholeprog.qmd.versions import qmd_version
from wholeprog.regions.services import GRID_WORKSPACE
from wholeprog.runtime.memory import Allocation
from wholeprog.runtime.patches import Patches, WordPatch
from wholeprog.runtime.uses import MemoryUses

# The tables that live in device memory. The GPFIFO table stays on the host, which feeds the ring from it.
TABLE_ANCHORS = {
    TableName.PROGRAM: Anchor.PROGRAM,
    TableName.QMD: Anchor.QMD,
    TableName.PUSHBUFFER: Anchor.PUSHBUFFER,
}


def relocate(
    description: Description,
    tables: Sequence[Bytes],
    anchors: Sequence[int],
    held: Sequence[int] | None = None,
) -> None:
    """Make expanded tables hold these values of the anchors, in place of `held` or the image's own."""
    held = description.anchor_values if held is None else held
    for each in description.anchored_sites:
        if change := (anchors[each.anchor] >> each.shift) - (held[each.anchor] >> each.shift):
            each.sites.words(tables[each.table], each.size).add(change * each.scale)


@dataclass(eq=False)
class TableWords:
    """Words of a loaded table that the host may change between submissions.

    Attributes:
        base: what they hold with every scalar at 0 and the buffers where they now are. It is one number if
            they all hold the same.
    """

    table: TableName
    sites: Sites
    size: int
    patch: WordPatch
    base: int | NDArray[np.uint64] = 0

    def read_base(self, tables: Sequence[Bytes]) -> None:
        base = self.sites.words(tables[self.table], self.size).read().astype(np.uint64)
        self.base = int(base.flat[0]) if base.min() == base.max() else base

    def write(self, values: int | NDArray[Any]) -> None:
        """Set the words for every later submission. An array broadcasts against the sites' shape."""
        self.patch.write(values)


class Loaded:
    """An image in device memory.

    Attributes:
        anchors: the present value of each anchor.
        allocations: by anchor. A bound buffer's may start before the buffer does.
        uses: which of the allocations the launches touch.
        entries: the GPFIFO table.
        grid_barrier: the workspace of cooperative launches, if there are any.
        moved: the anchors that have been bound anew, and that the patches do not hold yet.
    """

    def __init__(
        self,
        description: Description,
        anchors: list[int],
        allocations: dict[int, Allocation],
        tables: list[Bytes],
        patches: Patches,
    ) -> None:
        self.anchors, self.allocations, self.patches = anchors, allocations, patches
        self.entries = tables[TableName.GPFIFO].view(np.uint64)
        self.uses = MemoryUses(description, anchors, allocations)
        self.moved: set[int] = set()
        self.description = description
        self._host_tables: tuple[list[Bytes], Sequence[int]] | None = (tables, tuple(anchors))
        self.grid_barrier = next(
            (
                WordPatch(patches, anchors[anchor], Sites.at(0), GRID_WORKSPACE.section.size, fetched=False)
                for anchor, storage in enumerate(description.storages, Anchor.FIRST_STORAGE)
                if (storage.role, storage.name) == (Role.MODULE, GRID_WORKSPACE.section.name)
            ),
            None,
        )
        self._patchables: list[TableWords] = []
        self._single_words: dict[tuple[int, int], WordPatch] = {}

    def patchable(self, table: TableName, sites: Sites, size: int) -> TableWords:
        """Words to change later. Asking is cheapest before `forget_tables`."""
        words = self._words(table, sites, size)
        words.read_base(self._tables())
        self._patchables.append(words)
        return words

    def _words(self, table: TableName, sites: Sites, size: int) -> TableWords:
        address, fetched = self.anchors[TABLE_ANCHORS[table]], table is TableName.PUSHBUFFER
        return TableWords(table, sites, size, WordPatch(self.patches, address, sites, size, fetched=fetched))

    def forget_tables(self) -> None:
        """The tables that were loaded may be the device's own memory, which patches are about to change."""
        self._host_tables = None

    def _tables(self) -> list[Bytes]:
        """A host copy of the tables, with the present anchors and no patch. Only rebinding keeps one."""
        kept, self._host_tables = self._host_tables, None  # Ctrl-C must not leave a half-moved copy behind
        description = self.description
        tables, held = kept or ([np.empty(each.size, np.uint8) for each in description.recipes], None)
        if kept is None:
            for recipe, table in zip(description.recipes, tables, strict=True):
                expand(recipe, table)
        anchors = tuple(self.anchors) if self.moved or held is None else held
        if anchors is not held:
            relocate(description, tables, anchors, held)
        self._host_tables = (tables, anchors)
        return tables

    def move(self, anchor: int, allocation: Allocation, offset: int) -> None:
        """Put a buffer elsewhere. `follow_moves` must come before the next submission."""
        self.moved.add(anchor)
        self.allocations[anchor], self.anchors[anchor] = allocation, allocation.address + offset

    def follow_moves(self) -> None:
        """Write every address of the buffers that have moved, and renew the bases of the patchable words."""
        tables, stored = self._tables(), self.description.anchor_values
        for anchor in self.moved:
            for words in self._address_words[anchor]:
                words.read_base(tables)
                words.write(words.base)
        for holder, storage in enumerate(self.description.storages, Anchor.FIRST_STORAGE):
            for offset, anchor in storage.pointers:
                if anchor in self.moved:
                    address = int.from_bytes(storage.contents[offset : offset + 8], "little")
                    address += self.anchors[anchor] - stored[anchor]
                    self.write_bytes(self.anchors[holder] + offset, (address % 2**64).to_bytes(8, "little"))
        for words in self._patchables:
            words.read_base(tables)
        self.moved.clear()

    @cached_property
    def _address_words(self) -> defaultdict[int, list[TableWords]]:
        found = defaultdict(list)
        for each in self.description.anchored_sites:
            if each.anchor >= Anchor.FIRST_STORAGE:
                found[each.anchor].append(self._words(each.table, each.sites, each.size))
        return found

    def write_bytes(self, address: int, data: bytes) -> None:
        """Change a few bytes for every later submission."""
        size = 4 if len(data) % 4 == 0 else 1
        if data and (key := (address, len(data))) not in self._single_words:
            sites = Sites.at(0, (len(data) // size, size))
            self._single_words[key] = WordPatch(self.patches, address, sites, size, fetched=False)
        if data:
            self._single_words[key].write(np.frombuffer(data, f"<u{size}")[:, None])

    def parameter_block(self, ordinal: int) -> tuple[int, int]:
        """The address and size of a launch's bank 0."""
        target = self.description.target
        qmd = np.empty(qmd_version(target).slot, np.uint8)
        expand(self.description.recipes[TableName.QMD], qmd, ordinal * len(qmd))
        bank = decode_qmd(qmd.data, target).banks[0]
        return int(self.parameter_addresses(np.array([bank.address], np.uint64))[0]), bank.size

    def parameter_addresses(self, stored: NDArray[np.uint64]) -> NDArray[np.uint64]:
        """Where parameter blocks are, given the image's addresses. Those that spilled follow the QMDs."""
        description = self.description
        program, qmd = (description.anchors[anchor] for anchor in (Anchor.PROGRAM, Anchor.QMD))
        spilled = (stored >= qmd) & (stored < qmd + description.recipes[TableName.QMD].size)
        moves = np.where(spilled, self.anchors[Anchor.QMD] - qmd, self.anchors[Anchor.PROGRAM] - program)
        return stored + moves.astype(np.uint64)
