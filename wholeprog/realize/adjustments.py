"""A repeat's iterations, as edits to the parameter blocks of one pass."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from wholeprog.errors import PlanError
from wholeprog.image.recipe import Delta, Edit, frames
from wholeprog.image.sites import Offsets, Sites
from wholeprog.plan.iterations import (
    Adjustment,
    Affine,
    BlockAt,
    Column,
    CopiesOf,
    EveryBlock,
    QuotientRemainder,
    Table,
)
from wholeprog.plan.parameters import WORD_BYTES
from wholeprog.plan.templates import LaunchTemplate
from wholeprog.realize.launches import Launches
from wholeprog.realize.outline import Loop, grouped

# Some blocks of one pass: a leaf, and the offset of one copy of it, or None for all of them.
_Copies = tuple[int, int | None]
_WIDEST_FIRST = (EveryBlock, CopiesOf, BlockAt)


class LoopEdits:
    """Resolves the scopes of one repeat. `addresses` are the buffers', for pointers that a table sets."""

    def __init__(self, launches: Launches, loop: Loop, addresses: Mapping[str, int]) -> None:
        self._launches = launches
        self._loop = loop
        self._addresses = addresses
        self._claims: dict[tuple[int, int], list[tuple[int | None, Adjustment | Column]]] = defaultdict(list)

    def edits(self) -> list[Edit]:
        """Tables first, those of wider scopes before narrower ones, and then deltas."""
        columns: list[Column] = []
        deltas: list[Edit] = []
        for iteration in self._loop.source.iterations:
            match iteration:
                case Table():
                    columns += iteration.columns
                case Affine():
                    deltas += self._deltas(iteration.deltas)
                case QuotientRemainder():
                    divisor = min(iteration.divisor, self._loop.count)  # a larger one acts the same
                    deltas += self._deltas(iteration.remainder, modulus=divisor)
                    deltas += self._deltas(iteration.quotient, divisor=divisor)
        columns.sort(key=lambda column: _WIDEST_FIRST.index(type(column.scope)))
        return [edit for column in columns if len(column.values) for edit in self._frames(column)] + deltas

    def _deltas(
        self, adjustments: Sequence[Adjustment], divisor: int = 1, modulus: int = 0
    ) -> Iterator[Edit]:
        """Adjustments of one width become one edit for each inner loop, however many there are."""
        totals: dict[tuple[int, bool], dict[tuple[int, int], int]] = defaultdict(lambda: defaultdict(int))
        for adjustment in adjustments:
            for leaf, copy in self._claim(adjustment):
                inner = (copy or 0) + adjustment.offset + self._launches.kind_of(leaf).shift
                totals[adjustment.size, copy is None][leaf, inner] += adjustment.value
        for (size, every_copy), by_place in totals.items():
            leaves, inners = np.array(list(by_place), np.int64).T
            amounts = np.array([total % (1 << 64) for total in by_place.values()], np.uint64)
            if every_copy:
                for sites, members in self._launches.blocks.sites(leaves, inners, self._loop):
                    yield Delta(sites, size, amounts[members], divisor, modulus)
            else:
                yield Delta(Sites(inners), size, amounts, divisor, modulus)

    def _frames(self, column: Column) -> Iterator[Edit]:
        copies = self._claim(column)
        passes = None if column.passes is None else np.array(column.passes, np.int64)
        leaves = np.array([leaf for leaf, _ in copies], np.int64)
        inners = np.array(
            [column.offset + self._launches.kind_of(leaf).shift for leaf, _ in copies], np.int64
        )
        bases = np.array([self._pointer_base(leaf, column.offset) for leaf, _ in copies], np.uint64)
        if (copy := copies[0][1]) is not None:
            found = [(Sites(inners + copy), np.zeros(1, np.int64))]
        else:
            found = list(self._launches.blocks.sites(leaves, inners, self._loop))
        if column.values.ndim == 1:
            for sites, members in found:
                for base, chosen in grouped(bases[members].astype(np.int64)):
                    rows = column.values[:, None] + np.uint64(base)
                    yield frames(Sites(sites.starts[chosen], sites.dims), column.size, rows, passes)
            return
        offsets = np.concatenate([sites.offsets().reshape(-1) for sites, _ in found])
        added = np.concatenate([np.broadcast_to(bases[at], sites.shape).reshape(-1) for sites, at in found])
        if column.values.shape[1] != len(offsets):
            raise PlanError(
                f"the table at {column.offset:#x} has {column.values.shape[1]} values a pass, "
                f"and its scope has {len(offsets)} blocks"
            )
        order = np.argsort(offsets)
        yield frames(Sites(offsets[order]), column.size, column.values + added[order], passes)

    def _pointer_base(self, leaf: int, offset: int) -> int:
        buffer = dict(self._launches.templates[leaf].parameters.pointers).get(offset)
        return 0 if buffer is None else self._addresses[buffer]

    def _claim(self, place: Adjustment | Column) -> list[_Copies]:
        """The blocks in scope, once the place is known to lie in each and to agree with the other claims."""
        copies = self._in_scope(place)
        for leaf, copy in copies:
            self._check_place(leaf, place)
            claims = self._claims[leaf, place.offset // WORD_BYTES]
            for other_copy, other in claims:
                if (copy is None or other_copy is None or copy == other_copy) and _clash(place, other):
                    raise PlanError(
                        f"launch {self._launches.templates[leaf].source!r}: two adjustments of one repeat "
                        f"meet at {place.offset:#x}; they may share bits only at one width, and one at most "
                        "of each kind of scope may be a table"
                    )
            claims.append((copy, place))
        return copies

    def _check_place(self, leaf: int, place: Adjustment | Column) -> None:
        template, kind = self._launches.templates[leaf], self._launches.kind_of(leaf)
        base, end = kind.kernel.target.bank0.parameters - kind.shift, place.offset + place.size
        if place.offset < base or end > template.bank_extent:
            problem = f"lies outside its parameters, which run from {base:#x} to {template.bank_extent:#x}"
        elif any(
            offset < end and place.offset < offset + size and (offset, size) != (place.offset, place.size)
            for offset, size in template.parameters.changed_at_load()
        ):
            problem = "must cover exactly the pointer or run-time word that it touches"
        else:
            return
        raise PlanError(f"launch {template.source!r}: the adjustment at {place.offset:#x} {problem}")

    def _in_scope(self, place: Adjustment | Column) -> list[_Copies]:
        match place.scope:
            case BlockAt(ordinal):
                leaf, copy = self._copy_at(self._loop, ordinal + (self._loop.source.until is not None))
                if self._launches.structure.is_own(leaf):
                    raise PlanError(f"a scope names block {ordinal} of a repeat, which is the planner's own")
                return [(leaf, copy)]
            case CopiesOf(template):
                if template not in self._leaves_by_template:
                    raise PlanError(
                        f"a scope names a template that is not in its repeat's body: {template!r}"
                    )
                return [(leaf, None) for leaf in self._leaves_by_template[template]]
        return [(leaf, None) for leaf in self._loop.leaves if not self._launches.structure.is_own(leaf)]

    @cached_property
    def _leaves_by_template(self) -> dict[LaunchTemplate, list[int]]:
        leaves = defaultdict(list)
        for leaf in self._loop.leaves:
            leaves[self._launches.templates[leaf]].append(leaf)
        return dict(leaves)

    def _copy_at(self, loop: Loop, ordinal: int) -> _Copies:
        """The leaf of the launch that is `ordinal` places into one pass, and how far in its block is."""
        ordinals, blocks = self._launches.ordinals, self._launches.blocks
        firsts: Offsets = ordinals.offsets[loop.leaves.start : loop.leaves.stop] - ordinals.starts[loop]
        leaf = loop.leaves.start + int(np.searchsorted(firsts, ordinal, side="right")) - 1
        path = ordinals.outline.loops[ordinals.outline.loop_numbers[leaf]].path(loop)
        if not path:
            return leaf, int(blocks.offsets[leaf]) - blocks.starts[loop]
        inner = path[0]
        passes, rest = divmod(
            ordinal + ordinals.starts[loop] - ordinals.starts[inner], ordinals.strides[inner]
        )
        leaf, offset = self._copy_at(inner, rest)
        return leaf, blocks.starts[inner] - blocks.starts[loop] + passes * blocks.strides[inner] + (
            offset or 0
        )


def _clash(one: Adjustment | Column, other: Adjustment | Column) -> bool:
    """Whether the result would depend on which of the two came first."""
    if one.offset >= other.offset + other.size or other.offset >= one.offset + one.size:
        return False
    if isinstance(one, Column) and isinstance(other, Column):
        apart = (
            one.passes is not None and other.passes is not None and set(one.passes).isdisjoint(other.passes)
        )
        return type(one.scope) is type(other.scope) and not apart
    return one.size != other.size
