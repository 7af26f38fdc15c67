"""The QMD records: their bytes, their recipe, and the sites in them that loading changes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from wholeprog.encoding.bits import PackedField
from wholeprog.encoding.targets import block_shared_bytes, local_bytes_per_thread
from wholeprog.image.recipe import Edit, Frames, Recipe, Shift, delta
from wholeprog.image.sites import Bytes, Dims, Offsets, Sites, Words, folded
from wholeprog.image.symbols import Anchor, AnchoredSites, TableName
from wholeprog.qmd.codec import CHAIN_FLAGS, encode_qmd
from wholeprog.qmd.descriptor import ConstantBank, Descriptor
from wholeprog.realize.code import banks_of, section_size
from wholeprog.realize.commands import Links
from wholeprog.realize.launches import TemplateKind
from wholeprog.realize.outline import Loop, Stream, grouped
from wholeprog.realize.placed import Placed


def _place(field: PackedField) -> tuple[int, int]:
    """The byte offset and width of the word that starts with a field."""
    assert field.low % 8 == 0, f"{field.name} does not start a byte"
    return field.low // 8, next(size for size in (2, 4, 8) if field.width <= 8 * size)


# A parent's writes need only reach the rest of the GPU, as sparkpipe has it. QMD 3.0 lacks the second field.
_NARROW_MEMBAR = {"CWD_MEMBAR_TYPE": 3, "CWD_MEMBAR_TASK_CHASING_ENABLE": 1}
# Nothing that a kernel writes is read through these caches, unless by a raw address into a constant bank.
_KEPT_CACHES = {"INVALIDATE_TEXTURE_HEADER_CACHE": 0, "INVALIDATE_TEXTURE_SAMPLER_CACHE": 0}
_KEPT_CONSTANTS = {"INVALIDATE_SHADER_CONSTANT_CACHE": 0}


class QmdRecords:
    """The QMD table, less the parameter blocks that spill into it.

    Attributes:
        records: one QMD for each leaf, as on the first pass, as if its block had not spilled and it opened no
            batch. If the plan has chains, it is as in the middle of one, followed by the next ordinal.
    """

    def __init__(self, placed: Placed) -> None:
        self._placed, self._geometry = placed, placed.geometry
        self._launches, self._version = placed.geometry.launches, placed.geometry.version
        self._slot, self._base = self._version.slot, placed.anchors[Anchor.QMD]
        self._stream = Stream(self._launches.outline, self._slot)
        self._bank0, self._next = self._version["bank0_address"], self._version["dependent0_address"]
        self._links = _merged(placed.geometry.links)
        self._chained = any(len(links.parents) for links in self._links)
        narrow = self._geometry.dispatch == "graph"
        raw = any(effects.anything for effects in self._geometry.effects.distinct)
        self._as_parent = self._changes(CHAIN_FLAGS | (_NARROW_MEMBAR if narrow else {}))
        self._as_child = self._changes((_KEPT_CACHES | ({} if raw else _KEPT_CONSTANTS)) if narrow else {})
        self.records = self._first_pass()

    def _changes(self, values: Mapping[str, int]) -> dict[int, int]:
        """What to add to which bytes of a plain QMD, for some quantities or fields to take these values."""
        fields = {**self._version.layout.fields, **self._version.quantities}
        changes: dict[int, int] = defaultdict(int)
        for name in values.keys() & fields.keys():
            byte, bit = divmod(fields[name].low, 8)
            changes[byte] += (values[name] - self._version.constants.get(name, 0)) << bit
        return dict(sorted(changes.items()))

    def _column(self, table: Bytes, field: PackedField) -> Words:
        offset, size = _place(field)
        return Sites.at(offset, (len(table) // self._slot, self._slot)).words(table, size)

    def _first_pass(self) -> Bytes:
        launches = self._launches
        encoded = bytearray().join(self._template(kind).ljust(self._slot, b"\0") for kind in launches.kinds)
        kinds = np.frombuffer(encoded, np.uint8).reshape(-1, self._slot)
        for byte, amount in (*self._as_parent.items(), *self._as_child.items()) if self._chained else ():
            kinds[:, byte] += amount % 256
        records = kinds.take(launches.kind_numbers, axis=0).reshape(-1)
        if len(records):
            for axis, name in enumerate(("grid_x", "grid_y", "grid_z")):
                self._column(records, self._version[name]).write(launches.cluster_grids[:, axis, None])
            addresses = launches.blocks.offsets + self._placed.block_base
            self._column(records, self._bank0).add(addresses[:, None] >> self._bank0.shift)
            if self._chained:
                self._column(records, self._next).write(
                    self._pointers(launches.ordinals.offsets + 1)[:, None]
                )
        return records

    def _template(self, kind: TemplateKind) -> bytes:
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
        )
        return encode_qmd(descriptor, self._placed.target)

    def _pointers(self, ordinals: Offsets) -> Offsets:
        return (self._base + ordinals * self._slot) >> self._next.shift

    def recipe(self) -> Recipe:
        def edits(loop: Loop) -> list[Edit]:
            steps = {self._bank0: self._launches.blocks.strides[loop]}
            if self._chained:
                steps[self._next] = self._stream.strides[loop]
            count = self._launches.ordinals.strides[loop]
            return [
                delta(self._run(field, 0, count), _place(field)[1], step >> field.shift)
                for field, step in steps.items()
            ]

        return self._stream.recipe(self.records, edits).edited(list(self._exceptions()))

    def _run(self, field: PackedField, first: int, stop: int) -> Sites:
        return Sites.at(first * self._slot + _place(field)[0], (stop - first, self._slot))

    def _at(self, ordinals: Offsets, offset: int, dims: Dims) -> Iterator[Sites]:
        """One byte of these launches' QMDs, again at each step along `dims`, which count ordinals."""
        outer = tuple((count, step * self._slot) for count, step in dims)
        return (sites.moved(offset, outer) for sites in folded(np.sort(ordinals) * self._slot))

    def _exceptions(self) -> Iterator[Edit]:
        """How the submissions and spilling make QMDs differ from `records`."""
        kept, count = self._geometry.kept_launches, self._launches.count
        if kept < count:
            yield Shift(
                self._run(self._bank0, kept, count), 8, self._placed.spill_distance >> self._bank0.shift
            )
        openers = self._geometry.batches.first_ordinals()
        yield from self._shifts(openers, (), self._changes({"invalidate_instructions": 1}))
        if not self._chained:
            return
        unsent, none = (
            self._geometry.batches.unsubmitted() if self._geometry.plan.allow_unsubmitted else openers[:0],
            openers[:0],
        )
        offset, size = _place(self._next)
        for heads, parents, children, tails, dims in (*self._links, Links(unsent, none, none, unsent, ())):
            yield from self._shifts(heads, dims, self._as_child, -1)
            yield from self._shifts(tails, dims, self._as_parent, -1)
            yield from (
                Frames(sites, size, np.zeros((1, 1), np.uint64)) for sites in self._at(tails, offset, dims)
            )
            skips = children - parents - 1
            for skip, members in grouped(skips) if dims else ():
                amount = skip * self._slot >> self._next.shift
                yield from (
                    Shift(sites, size, amount) for sites in self._at(parents[members], offset, dims) if skip
                )
            if not dims and skips.any():
                pointers = self._pointers(children[skips != 0]).astype(np.uint64)
                yield Frames(Sites(parents[skips != 0] * self._slot + offset), size, pointers[None])

    def _shifts(
        self, ordinals: Offsets, dims: Dims, changes: Mapping[int, int], sign: int = 1
    ) -> Iterator[Edit]:
        for sites in self._at(ordinals, 0, dims):
            yield from (Shift(sites.moved(byte), 1, sign * amount) for byte, amount in changes.items())

    def anchored_sites(self) -> Iterator[AnchoredSites]:
        def anchored(sites: Sites, field: PackedField, anchor: int) -> AnchoredSites:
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
        for links in self._links:
            for sites in self._at(links.parents, _place(self._next)[0], links.dims):
                yield anchored(sites, self._next, Anchor.QMD)


def _merged(links: list[Links]) -> list[Links]:
    """Chains that repeat alike, together."""
    by_dims: dict[Dims, list[Links]] = defaultdict(list)
    for each in links:
        by_dims[each.dims].append(each)
    return [
        Links._make([*(np.concatenate([each[member] for each in alike]) for member in range(4)), dims])
        for dims, alike in by_dims.items()
    ]
