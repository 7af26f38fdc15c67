"""The parameter blocks: their bytes, their recipe, and the sites in them that loading changes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import ArrayLike

from wholeprog.dtypes import DType, is_integer
from wholeprog.encoding.bank0 import header_bytes, header_offsets
from wholeprog.errors import PlanError
from wholeprog.image.recipe import Edit, Excerpt, Recipe, Shift, delta
from wholeprog.image.sites import Bytes, Offsets, Sites
from wholeprog.image.symbols import Anchor, AnchoredSites, ScalarSites
from wholeprog.plan.launches import Repeat
from wholeprog.plan.parameters import WORD_BYTES, RuntimeWord
from wholeprog.plan.templates import LaunchTemplate
from wholeprog.realize.adjustments import LoopEdits
from wholeprog.realize.code import banks_of
from wholeprog.realize.launches import BLOCK_ALIGNMENT, TemplateKind
from wholeprog.realize.outline import Loop, grouped
from wholeprog.realize.placed import Placed

_CONSTANT_DATA_BANK = 3
_FIRST_GRID_ID = 1  # as the CUDA driver numbers launches


class ParameterBlocks:
    """The stream of parameter blocks.

    Attributes:
        records: one block for each leaf, as on the first pass and as if none spilled.
    """

    def __init__(self, placed: Placed) -> None:
        self._placed, self._geometry = placed, placed.geometry
        self._launches = launches = placed.geometry.launches
        self._stream, self._row = launches.blocks, placed.target.bank0
        self._shifts = launches.shifts
        self._edits = {
            loop: LoopEdits(launches, loop, placed.buffer_addresses).edits()
            if isinstance(loop.source, Repeat)
            else []
            for loop in launches.outline.loops[:-1]
        }
        self.records = self._first_pass()

    def _first_pass(self) -> Bytes:
        starts, kinds = self._stream.packed[:-1], self._launches.kinds
        records = self._blocks_of(kinds[0]).reshape(-1) if len(kinds) == 1 else self._interleaved()
        words = records.view(np.int64)
        words[(starts + self._row.grid_id) // 8] = self._launches.ordinals.offsets + _FIRST_GRID_ID
        own = self._placed.block_base + self._row.own_address_bias
        words[(starts + self._row.own_address) // 8] = self._stream.offsets + own
        leaves, offsets, buffers, names = self._launches.pointers
        addresses = np.array([self._placed.buffer_addresses[name] for name in names], np.int64)
        words[(starts[leaves] + offsets) // 8] += addresses[buffers]
        return records

    def _interleaved(self) -> Bytes:
        units = np.empty((self._stream.packed[-1] // BLOCK_ALIGNMENT, BLOCK_ALIGNMENT), np.uint8)
        for kind in self._launches.kinds:
            blocks = self._blocks_of(kind)
            firsts = self._stream.packed[kind.leaves, None] // BLOCK_ALIGNMENT
            units[(firsts + np.arange(blocks.shape[1] // BLOCK_ALIGNMENT)).reshape(-1)] = blocks.reshape(
                -1, BLOCK_ALIGNMENT
            )
        return units.reshape(-1)

    def _blocks_of(self, kind: TemplateKind) -> Bytes:
        target = self._placed.target
        first = kind.leaves[0]
        blocks = np.empty(
            (len(kind.leaves), self._stream.packed[first + 1] - self._stream.packed[first]), np.uint8
        )
        bank3 = self._bank3_anchor(kind)
        header = header_bytes(
            target,
            block=kind.block,
            grid=(0, 0, 0),
            dynamic_shared=kind.region.shared,
            static_shared=kind.kernel.static_shared,
            cluster=kind.cluster,
            bank3_address=0 if bank3 is None else self._placed.anchors[bank3],
        )
        blocks[:] = np.frombuffer(header.ljust(blocks.shape[1], b"\0"), np.uint8)
        for member, grids in (
            ("grid_dim", self._launches.grids),
            ("cluster_count", self._launches.cluster_grids),
        ):
            for offset in header_offsets(target, member):
                blocks[:, offset : offset + 12] = grids[kind.leaves].view(np.uint8)
        for offset, shift, anchor in self._service_words(kind):
            blocks.view("<u4")[:, offset // 4] = (self._placed.anchors[anchor] >> shift) & 0xFFFF_FFFF

        start, rows = self._launches.templates[first].parameters.start + kind.shift, kind.rows
        if rows.size and start < len(header):
            for leaf in kind.leaves:
                _check_header_patches(self._launches.templates[leaf], kind)
            start, rows = len(header), rows[:, len(header) - start :]
        blocks[:, start : start + rows.shape[1]] = rows
        return blocks

    def _service_words(self, kind: TemplateKind) -> Iterator[tuple[int, int, int]]:
        """The offset, shift and anchor of each 32-bit word of the header that locates a service."""
        for service in kind.services:
            for offset, shift in service.words(self._placed.target):
                yield offset, shift, self._geometry.code.anchors[service.section]

    def _bank3_anchor(self, kind: TemplateKind) -> int | None:
        section = banks_of(kind.kernel).get(_CONSTANT_DATA_BANK)
        return None if section is None else self._geometry.code.anchors[section]

    def recipes(self) -> tuple[Recipe, Recipe]:
        """Of the blocks that stay in the program table, and of those that spill."""

        def edits(loop: Loop) -> list[Edit]:
            steps = {self._row.grid_id: self._launches.ordinals, self._row.own_address: self._stream}
            return self._edits[loop] + [
                delta(sites, WORD_BYTES, stream.strides[loop])
                for offset, stream in steps.items()
                for sites in self._stream.every(offset, loop)
            ]

        whole, kept = self._stream.recipe(self.records, edits), self._geometry.kept_bytes
        if kept == whole.size:
            return whole, Recipe([])
        moves = [
            Shift(spilled.moved(-kept), WORD_BYTES, self._placed.spill_distance)
            for sites in self._stream.every(self._row.own_address)
            for spilled in sites.within(kept, whole.size)
        ]
        return Recipe([Excerpt(whole, 0, kept)]), Recipe([Excerpt(whole, kept, whole.size - kept)]).edited(
            moves
        )

    def anchored_sites(self) -> Iterator[AnchoredSites]:
        for sites in self._stream.every(self._row.own_address):
            for table, part in self._geometry.in_tables(sites):
                yield AnchoredSites(table, part, WORD_BYTES, Anchor[table.name])
        yield from self._anchored(np.arange(len(self._shifts)), self._row.sm_count, 4, Anchor.SM_COUNT)
        for kind in self._launches.kinds:
            if (bank3 := self._bank3_anchor(kind)) is not None:
                yield from self._anchored(kind.leaves, self._row.bank3_address, WORD_BYTES, bank3)
            for offset, shift, anchor in self._service_words(kind):
                yield from self._anchored(kind.leaves, offset, 4, anchor, shift)
        leaves, offsets, buffers, names = self._launches.pointers
        anchors = np.array([self._placed.buffer_anchors[name] for name in names], np.int64)
        for anchor, members in grouped(anchors[buffers]):
            yield from self._anchored(leaves[members], offsets[members], WORD_BYTES, anchor)

    def _anchored(
        self, leaves: Offsets, offsets: ArrayLike, size: int, anchor: int, shift: int = 0
    ) -> Iterator[AnchoredSites]:
        for sites in self._sites(leaves, offsets):
            yield from (
                AnchoredSites(table, part, size, anchor, shift)
                for table, part in self._geometry.in_tables(sites)
            )

    def _sites(self, leaves: Offsets, offsets: ArrayLike) -> Iterator[Sites]:
        return (sites for sites, _ in self._stream.sites(leaves, offsets))

    def scalar_sites(self) -> Iterator[ScalarSites]:
        users: dict[RuntimeWord, list[int]] = defaultdict(list)
        for leaf in self._launches.varying:
            for word in self._launches.templates[leaf].parameters.runtime:
                users[word].append(leaf)
        dtypes = {scalar.name: scalar.dtype for scalar in self._geometry.plan.scalars}
        for word, found in users.items():
            _check_terms(word, dtypes, self._launches.templates[found[0]].source)
            leaves = np.array(found)
            for sites in self._sites(leaves, word.offset + self._shifts[leaves]):
                for table, part in self._geometry.in_tables(sites):
                    yield ScalarSites(table, part, word.size, word.terms)


def _check_terms(word: RuntimeWord, dtypes: Mapping[str, DType], source: str) -> None:
    for name, _ in word.terms:
        if name not in dtypes:
            raise PlanError(f"launch {source!r} uses scalar {name!r}, which is not declared")
        if is_integer(dtypes[name]):
            continue
        if dtypes[name].itemsize != word.size:
            raise PlanError(f"launch {source!r} puts scalar {name!r}, a {dtypes[name]}, in {word.size} bytes")
        if word.terms != ((name, 1),):
            raise PlanError(f"launch {source!r} does arithmetic on scalar {name!r}, which is no integer")


def _check_header_patches(template: LaunchTemplate, kind: TemplateKind) -> None:
    """The planner writes the header. A patch there may only repeat it."""
    target, parameters = kind.region.authored.target, template.parameters
    header = header_bytes(
        target,
        block=kind.block,
        grid=template.grid,
        dynamic_shared=kind.region.shared,
        static_shared=kind.kernel.static_shared,
        cluster=kind.cluster,
    )
    changing = [offset for offset, _ in parameters.changed_at_load()]
    changing += header_offsets(target, "grid_id", "own_address", "bank3_address")
    changing += (offset for service in kind.services for offset, _ in service.words(target))
    for offset, size in parameters.spans:
        given = parameters.data[offset - parameters.start :][:size]
        unknowable = any(other // WORD_BYTES == offset // WORD_BYTES for other in changing)
        if offset < len(header) and (unknowable or given != header[offset : offset + size]):
            ours = (
                "a value of its own"
                if unknowable
                else f"{int.from_bytes(header[offset:][:size], 'little'):#x}"
            )
            raise PlanError(
                f"launch {template.source!r} patches {int.from_bytes(given, 'little'):#x} into "
                f"bank 0's header at {offset:#x}, where the planner writes {ours}"
            )
