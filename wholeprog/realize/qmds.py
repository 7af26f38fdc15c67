"""The QMD records: their bytes, their recipe, and the sites in them that loading changes."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from wholeprog.encoding.bits import Field
from wholeprog.encoding.targets import block_shared_bytes, local_bytes_per_thread
from wholeprog.image.recipe import Edit, Frames, Recipe, Shift, delta
from wholeprog.image.sites import Bytes, Offsets, Sites, Words, folded
from wholeprog.image.symbols import Anchor, AnchoredSites, TableName
from wholeprog.qmd.codec import CHAIN_FLAGS, encode_qmd
from wholeprog.qmd.descriptor import ConstantBank, Descriptor
from wholeprog.realize.batches import NO_SUCCESSOR
from wholeprog.realize.code import banks_of, section_size
from wholeprog.realize.launches import Kind
from wholeprog.realize.outline import Loop, Stream, grouped
from wholeprog.realize.placed import Placed


def _place(field: Field) -> tuple[int, int]:
    """The byte offset and width of the word that starts with a field."""
    assert field.low % 8 == 0, f"{field.name} does not start a byte"
    return field.low // 8, next(size for size in (2, 4, 8) if field.width <= 8 * size)


class QmdRecords:
    """Attributes:
    records: one QMD for each leaf, as on the first pass. Its block has not spilled, it opens no batch, and
        if launches are chained it is followed by the next ordinal.
    """

    def __init__(self, placed: Placed) -> None:
        self._placed, self._geometry = placed, placed.geometry
        self._launches, self._version = placed.geometry.launches, placed.geometry.version
        self._slot, self._base = self._version.slot, placed.anchors[Anchor.QMD]
        self._stream = Stream(self._launches.outline, self._slot)
        batches = placed.geometry.batches
        self._openers = batches.first_ordinals()
        self._successors = batches.successors() if batches.chained else None
        self._bank0, self._next = self._version["bank0_address"], self._version["dependent0_address"]
        self._invalidate = self._flags({"invalidate_instructions": 1})
        self._chain = self._flags(CHAIN_FLAGS)
        self.records = self._first_pass()

    def _flags(self, values: dict[str, int]) -> tuple[int, int]:
        """The offset of the one byte that holds these quantities, and their bits in it."""
        byte = self._version[next(iter(values))].low // 8
        return byte, sum(self._version[name].encode(value) for name, value in values.items()) >> 8 * byte

    def _column(self, table: Bytes, field: Field) -> Words:
        offset, size = _place(field)
        return Sites.at(offset, (len(table) // self._slot, self._slot)).words(table, size)

    def _first_pass(self) -> Bytes:
        launches = self._launches
        encoded = b"".join(self._template(kind).ljust(self._slot, b"\0") for kind in launches.kinds)
        records = np.frombuffer(encoded, np.uint8).reshape(-1, self._slot)[launches.kind_numbers].reshape(-1)
        if len(records):
            for axis, name in enumerate(("grid_x", "grid_y", "grid_z")):
                self._column(records, self._version[name]).write(launches.cluster_grids[:, axis, None])
            addresses = launches.blocks.offsets + self._placed.block_base
            self._column(records, self._bank0).add(addresses[:, None] >> self._bank0.shift)
            if self._successors is not None:
                self._column(records, self._next).write(
                    self._pointers(launches.ordinals.offsets + 1)[:, None]
                )
        return records

    def _template(self, kind: Kind) -> bytes:
        kernel, code, anchors = kind.kernel, self._geometry.code, self._placed.anchors
        banks = {
            number: ConstantBank(anchors[code.anchors[section]], section_size(section))
            for number, section in banks_of(kernel).items()
        }
        descriptor = Descriptor(
            program_address=anchors[Anchor.PROGRAM] + code.offsets[kernel],
            grid=(0, 0, 0),
            block=kind.block,
            cluster=kind.cluster,
            registers=kernel.registers,
            barriers=max(kernel.barriers, 1),
            shared_bytes=block_shared_bytes(kernel.static_shared + kind.region.shared),
            local_bytes=local_bytes_per_thread(kernel.stack),
            prefetch_bytes=len(kernel.code),
            banks={0: ConstantBank(0, kind.extent), **banks},
            successor=None if self._successors is None else 0,
        )
        return encode_qmd(descriptor, self._placed.target)

    def _pointers(self, ordinals: Offsets) -> Offsets:
        return (self._base + ordinals * self._slot) >> self._next.shift

    def write(self, table: Bytes) -> None:
        """Write every QMD, with no use of the recipe."""
        if not len(table):
            return
        self._stream.replicate(self.records, table)
        launches, rows = self._launches, table.reshape(-1, self._slot)

        # The address shares its word with the bank's size, which differs from kind to kind.
        offset, _ = _place(self._bank0)
        words = rows[:, offset : offset + 8].view(np.int64)[:, 0]
        words[:] = (
            words & ~(self._bank0.mask >> self._bank0.low) | self._placed.block_addresses >> self._bank0.shift
        )

        byte, bits = self._invalidate
        rows[self._openers, byte] |= bits
        if self._successors is not None and launches.count:
            ends = self._successors == NO_SUCCESSOR
            self._column(table, self._next).write(
                np.where(ends, 0, self._pointers(self._successors))[:, None]
            )
            byte, bits = self._chain
            rows[ends, byte] &= 0xFF ^ bits

    def recipe(self) -> Recipe:
        def edits(loop: Loop) -> list[Edit]:
            steps = {self._bank0: self._launches.blocks.strides[loop]}
            if self._successors is not None:
                steps[self._next] = self._stream.strides[loop]
            count = self._launches.ordinals.strides[loop]
            return [
                delta(self._run(field, 0, count), _place(field)[1], step >> field.shift)
                for field, step in steps.items()
            ]

        return self._stream.recipe(self.records, edits).edited(list(self._exceptions()))

    def _run(self, field: Field, first: int, stop: int) -> Sites:
        return Sites.at(first * self._slot + _place(field)[0], (stop - first, self._slot))

    def _at(self, ordinals: Offsets, offset: int) -> Iterator[Sites]:
        return folded(ordinals * self._slot + offset)

    def _exceptions(self) -> Iterator[Edit]:
        """How the submissions and spilling make QMDs differ from `records`."""
        kept, count = self._geometry.kept_launches, self._launches.count
        if kept < count:
            yield Shift(
                self._run(self._bank0, kept, count), 8, self._placed.spill_distance >> self._bank0.shift
            )
        byte, bits = self._invalidate
        yield from (Shift(sites, 1, bits) for sites in self._at(self._openers, byte))
        if self._successors is None:
            return
        (offset, size), (byte, bits) = _place(self._next), self._chain
        ends = np.flatnonzero(self._successors == NO_SUCCESSOR)
        yield from (Frames(sites, size, np.zeros((1, 1), np.uint64)) for sites in self._at(ends, offset))
        yield from (Shift(sites, 1, -bits) for sites in self._at(ends, byte))
        skips = self._successors - np.arange(1, count + 1)
        jumps = np.flatnonzero((skips != 0) & (self._successors != NO_SUCCESSOR))
        for skip, members in grouped(skips[jumps]):
            amount = skip * self._slot >> self._next.shift
            yield from (Shift(sites, size, amount) for sites in self._at(jumps[members], offset))

    def anchored_sites(self) -> Iterator[AnchoredSites]:
        def anchored(sites: Sites, field: Field, anchor: int) -> AnchoredSites:
            return AnchoredSites(TableName.QMD, sites, _place(field)[1], anchor, field.shift)

        kept, count = self._geometry.kept_launches, self._launches.count
        for field, first, stop, anchor in (
            (self._version["program_address"], 0, count, Anchor.PROGRAM),
            (self._version["prefetch_address"], 0, count, Anchor.PROGRAM),
            (self._bank0, 0, kept, Anchor.PROGRAM),
            (self._bank0, kept, count, Anchor.QMD),
        ):
            if first < stop:
                yield anchored(self._run(field, first, stop), field, anchor)
        for kind in self._launches.kinds:
            for number, section in banks_of(kind.kernel).items():
                field = self._version[f"bank{number}_address"]
                for sites, _ in self._stream.sites(kind.leaves, _place(field)[0]):
                    yield anchored(sites, field, self._geometry.code.anchors[section])
        if self._successors is not None:
            for sites in self._at(np.flatnonzero(self._successors != NO_SUCCESSOR), _place(self._next)[0]):
                yield anchored(sites, self._next, Anchor.QMD)
