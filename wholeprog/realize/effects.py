"""What each launch touches: from its pointers, its module's variables and its promises."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from wholeprog.device import USER_ADDRESSES
from wholeprog.dtypes import is_float
from wholeprog.encoding.targets import MAX_BANK_BYTES, round_up
from wholeprog.errors import PlanError
from wholeprog.image.effects import Effects, StorageAccess
from wholeprog.image.symbols import Anchor
from wholeprog.plan.effects import Use
from wholeprog.plan.parameters import WORD_BYTES
from wholeprog.realize.code import Code, section_size
from wholeprog.realize.launches import Launches, TemplateKind
from wholeprog.realize.own_launches import GUARDS, QMDS
from wholeprog.regions.reach import sections_reached


class LeafEffects:
    """The effects of a plan's leaves. Leaves that touch the same share one `Effects`.

    Attributes:
        numbers: each leaf's index in `distinct`.
    """

    def __init__(self, launches: Launches, code: Code, storages: Mapping[str, int]) -> None:
        """`storages` numbers the buffers. Temporary n, which has no place yet, has the number ~n."""
        self._launches, self._code, self._storages = launches, code, storages
        self._sizes = {buffer.name: buffer.nbytes for buffer in launches.plan.buffers}
        self._raw = self._holding_addresses()
        self._raw[launches.exclusive] = True
        # Promises are rarely alike, so each leaf that makes any has effects of its own.
        patterns, groups = launches.pointer_patterns[0], launches.pointer_patterns[1].copy()
        promising = launches.leaves_where(lambda template: template.effects)
        groups[promising] = len(patterns) + np.arange(len(promising))
        groups = (groups * len(launches.kinds) + launches.kind_numbers) * 2 + self._raw
        _, leaves, self.numbers = np.unique(groups, return_index=True, return_inverse=True)
        self.distinct = [self._effects_of(leaf) for leaf in leaves.tolist()]

    def by_leaf(self) -> list[Effects]:
        return list(map(self.distinct.__getitem__, self.numbers.tolist()))

    def place_temporaries(self, storage: int, offsets: Mapping[int, int]) -> None:
        """Move the accesses of each temporary to its offset in the storage that they share."""

        def placed(access: StorageAccess) -> StorageAccess:
            if access.storage >= 0:
                return access
            start, offset = access.start, offsets[~access.storage]
            start = (
                start + offset if isinstance(start, int) else replace(start, constant=start.constant + offset)
            )
            return StorageAccess(storage, start, access.size, access.use, ~access.storage)

        self.distinct = [replace(each, accesses=tuple(map(placed, each.accesses))) for each in self.distinct]

    def _effects_of(self, leaf: int) -> Effects:
        template, kind = self._launches.templates[leaf], self._launches.kind_of(leaf)
        try:
            accesses = (*self._through_arguments(leaf), *self._of_module(kind))
        except KeyError as error:
            raise PlanError(
                f"launch {template.source!r} points into buffer {error}, which is not declared"
            ) from None
        effects = Effects(
            accesses,
            bool(self._raw[leaf]),
            bool(template.effects) and not self._launches.structure.is_own(leaf),
        )
        if not effects.indices:
            return effects
        return replace(effects, repeats=self._launches.repeats_round(leaf, effects.indices, "an effect"))

    def _through_arguments(self, leaf: int) -> Iterator[StorageAccess]:
        template, kind = self._launches.templates[leaf], self._launches.kind_of(leaf)
        const = {each.offset for each in kind.kernel.parameters if each.const}
        promised = {effect.pointer for effect in template.effects}
        for offset, buffer in template.parameters.pointers:
            if offset not in promised and buffer not in (GUARDS, QMDS):
                use = Use.READS if offset + kind.shift in const else Use.UPDATES
                yield StorageAccess(self._storages[buffer], 0, self._sizes[buffer], use)
        for effect in template.effects:
            span, start = effect.span, effect.span.position
            yield StorageAccess(
                self._storages[span.buffer], start if start.terms else start.constant, span.size, effect.use
            )

    def _of_module(self, kind: TemplateKind) -> Iterator[StorageAccess]:
        for section in (*sections_reached(kind.kernel), *(service.section for service in kind.services)):
            storage = self._code.anchors[section] - Anchor.FIRST_STORAGE
            yield StorageAccess(
                storage, 0, section_size(section), Use.UPDATES if section.bank is None else Use.READS
            )

    def _holding_addresses(self) -> NDArray[np.bool_]:
        """For each leaf: whether a word that names no buffer is an address, or may be one.

        A pointer that is not null is one. Elsewhere the value decides, and a uint64 scalar could have any.
        """
        launches = self._launches
        found = np.zeros(len(launches.templates), np.bool_)
        named = np.sort(
            np.append(launches.pointers.leaves * MAX_BANK_BYTES + launches.pointers.offsets, 1 << 62)
        )
        pinned = [(at, at + self._sizes.get(name, 0)) for name, at in launches.plan.layout.buffers.items()]
        edges = np.sort(np.array([(USER_ADDRESSES.start, USER_ADDRESSES.stop), *pinned], np.uint64), axis=0)
        for kind in launches.kinds:
            for offset, words, is_pointer in self._possible_addresses(kind):
                within = np.searchsorted(edges[:, 0], words, side="right") > np.searchsorted(
                    edges[:, 1], words
                )
                keys = kind.leaves * MAX_BANK_BYTES + offset
                found[kind.leaves] |= (words != 0 if is_pointer else within) & (
                    named[np.searchsorted(named, keys)] != keys
                )
        wide = {scalar.name for scalar in launches.plan.scalars if scalar.dtype == np.uint64}
        for leaf in launches.varying:
            block, kind = launches.templates[leaf].parameters, launches.kind_of(leaf)
            kinds = {each.offset - kind.shift: each.pointer for each in kind.kernel.parameters}
            for offset, size, terms in block.runtime:
                suspect = kinds.get(offset) or (
                    kinds.get(offset) is None and any(name in wide for name, _ in terms)
                )
                found[leaf] |= suspect and size == WORD_BYTES and offset not in dict(block.pointers)
        return found

    def _possible_addresses(self, kind: TemplateKind) -> Iterator[tuple[int, NDArray[np.uint64], bool]]:
        """Each word of a kind's parameters that is no narrow number, and whether its type is a pointer."""
        first = int(kind.leaves[0])
        start, types = self._launches.templates[first].parameters.start + kind.shift, kind.kernel.parameters
        numbers = {
            each.offset // WORD_BYTES
            for each in types
            if each.pointer is False
            and (each.size < WORD_BYTES or (each.dtype is not None and is_float(each.dtype)))
        }
        for offset in range(
            round_up(start, WORD_BYTES), start + kind.rows.shape[1] - WORD_BYTES + 1, WORD_BYTES
        ):
            if offset // WORD_BYTES not in numbers and not self._launches.structure.is_own(first):
                words = kind.rows[:, offset - start :][:, :WORD_BYTES].copy().view(np.uint64)[:, 0]
                yield offset, words, any(each.pointer and each.offset == offset for each in types)
