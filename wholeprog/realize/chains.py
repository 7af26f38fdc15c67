"""Puts a straight run of launches into chains and stages, from what each touches.

The launches of a chain run one after another, through their QMDs. The chains of a stage are sent together,
and a wait separates two stages. A launch joins the chain of what it depends on, and goes to the next stage
only if that is in several chains, or in a full one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import count
from typing import TypeAlias

from wholeprog.encoding.targets import MAX_CHAIN
from wholeprog.image.effects import Effects, StorageAccess
from wholeprog.plan.algebra import Sum
from wholeprog.plan.effects import Use

# A mark is a stage, counted from 1, and a chain of it. Where several of its chains are meant, MANY stands in.
STAGE_SHIFT = 32
MANY = (1 << STAGE_SHIFT) - 1

# Runs of positions, and forks. A fork is a list of branches.
Shape: TypeAlias = list["range | list[Shape]"]
_Slots = tuple[tuple[int, ...], tuple[int, ...]]  # those that a launch looks at, and those that it marks


def joined(one: int, other: int) -> int:
    """The mark of what has to follow both."""
    return one | MANY if 0 < one ^ other <= MANY else max(one, other)


def extent(access: StorageAccess) -> tuple[Sum | None, int, int]:
    """The part of its start that varies, if any does, and its bytes counted from that."""
    if isinstance(access.start, int):
        return None, access.start, access.start + access.size
    return Sum(0, access.start.terms), access.start.constant, access.start.constant + access.size


def hull(varying: Sum | None, low: int, high: int) -> tuple[int, int]:
    """All the bytes that an extent may cover."""
    least, most = (0, 0) if varying is None else varying.loose_bounds
    return least + low, most + high


class Chains:
    """The launches at the positions in `shape`, chained.

    Attributes:
        marks: each position's stage and chain.
        heads: each chain's first position; `tails` has its last, and `stages` its stage.
        parents: the positions that are followed in their chain, each by the one in `children`.
    """

    def __init__(
        self, effects: Sequence[Effects], shape: Shape, alone: Container[int] = (), longest: int = MAX_CHAIN
    ) -> None:
        """The positions in `alone` have a chain to themselves."""
        self.marks = [0] * len(effects)
        self.heads: list[int] = []
        self.tails: list[int] = []
        self.stages: list[int] = []
        self.parents: list[int] = []
        self.children: list[int] = []
        self._alone, self._longest = alone, longest
        self._room: list[int] = []
        slots, slot_count = _slots_of(list(dict.fromkeys(effects)))
        self._slots = list(map(slots.__getitem__, effects))
        self._latest = [0] * slot_count  # the mark of all that has touched a slot's memory in its way
        self._follow(shape)

    def _follow(self, shape: Shape) -> None:
        for part in shape:
            if isinstance(part, range):
                self._run(part)
            else:
                self._fork(part)

    def _run(self, positions: range) -> None:
        """Plans hold many thousands of launches, so `joined` is written out here."""
        latest, room, tails, alone = self._latest, self._room, self.tails, self._alone
        for position in positions:
            looked_at, marked = self._slots[position]
            mark = 0
            for slot in looked_at:
                if (other := latest[slot]) != mark:
                    mark = mark | MANY if mark ^ other <= MANY else other if other > mark else mark
            chain = mark & MANY
            if mark and chain != MANY and room[chain] and position not in alone:
                self.parents.append(tails[chain])
                self.children.append(position)
                tails[chain] = position
                room[chain] -= 1
            else:
                stage = (mark >> STAGE_SHIFT) + 1
                mark = stage << STAGE_SHIFT | len(tails)
                self.heads.append(position)
                self.stages.append(stage)
                tails.append(position)
                room.append(0 if position in alone else self._longest - 1)
            self.marks[position] = mark
            for slot in marked:
                if (other := latest[slot]) != mark:
                    latest[slot] = mark | MANY if mark ^ other <= MANY else other if other > mark else mark

    def _fork(self, branches: list[Shape]) -> None:
        """No branch follows another. A chain that several would extend is closed, to let them overlap."""
        latest, wanted = self._latest, set[int]()
        slots = [[self._slots[position] for position in _positions(branch)] for branch in branches]
        for branch_slots in slots:
            chains = {
                latest[slot] & MANY for looked_at, _ in branch_slots for slot in looked_at if latest[slot]
            }
            for chain in chains & wanted - {MANY}:
                self._room[chain] = 0
            wanted |= chains
        ends: list[tuple[int, int]] = []
        for branch, branch_slots in zip(branches, slots, strict=True):
            before = {slot: latest[slot] for _, marked in branch_slots for slot in marked}
            self._follow(branch)
            for slot, mark in before.items():
                ends.append((slot, latest[slot]))
                latest[slot] = mark
        for slot, mark in ends:
            latest[slot] = joined(latest[slot], mark)


def _positions(shape: Shape) -> Iterator[int]:
    for part in shape:
        yield from (
            part if isinstance(part, range) else (each for branch in part for each in _positions(branch))
        )


def _slots_of(distinct: list[Effects]) -> tuple[dict[Effects, _Slots], int]:
    """Slots such that two launches conflict exactly when one looks at a slot that the other marks.

    A storage is cut where accesses start and end, and a binary tree stands over the pieces. A node has slots
    for accesses that cover it whole and for those that cover a part, so an access needs few slots whatever
    its size.
    """
    by_storage: dict[int, list[tuple[Effects, StorageAccess]]] = defaultdict(list)
    for effects in distinct:
        for access in effects.accesses:
            if access.size:
                by_storage[access.storage].append((effects, access))
    numbers: defaultdict[object, int] = defaultdict(count().__next__)
    looks: dict[Effects, set[int]] = {effects: set() for effects in distinct}
    marks: dict[Effects, set[int]] = {effects: set() for effects in distinct}
    for storage, users in by_storage.items():
        writers = [bool(access.use & Use.WRITES) for _, access in users]
        if not any(writers):
            continue
        for (effects, _), writes, (covered, above) in zip(
            users, writers, _nodes([each for _, each in users]), strict=True
        ):
            marks[effects].update(numbers[storage, node, "whole", writes] for node in covered)
            marks[effects].update(numbers[storage, node, "part", writes] for node in above)
            for by_writers in (True, False) if writes else (True,):
                looks[effects].update(
                    numbers[storage, node, "whole", by_writers] for node in (*covered, *above)
                )
                looks[effects].update(numbers[storage, node, "part", by_writers] for node in covered)
    for effects in distinct:
        marks[effects].update({numbers["every launch"], numbers["anything" if effects.anything else None]})
        looks[effects].add(numbers["every launch" if effects.anything else "anything"])
    looked_at, marked = set[int]().union(*looks.values()), set[int]().union(*marks.values())
    return {each: (tuple(looks[each] & marked), tuple(marks[each] & looked_at)) for each in distinct}, len(
        numbers
    )


def _nodes(accesses: list[StorageAccess]) -> Iterable[tuple[list[int], set[int]]]:
    """For each access of one storage: the tree's nodes that cover it, and those above them that cover one."""
    extents = list(map(extent, accesses))
    if len({varying for varying, _, _ in extents}) == 1:
        spans = [(low, high) for _, low, high in extents]
    else:
        spans = [hull(*each) for each in extents]
    edges = {edge: number for number, edge in enumerate(sorted({edge for span in spans for edge in span}))}
    width = 1 << (len(edges) - 2).bit_length()
    covers = {span: _cover(width + edges[span[0]], width + edges[span[1]]) for span in spans}
    used = {node for cover in covers.values() for node in cover}
    levels = {node.bit_length() for node in used}
    nodes = {
        span: (
            cover,
            used
            & {
                node >> node.bit_length() - level
                for node in cover
                for level in levels
                if level < node.bit_length()
            },
        )
        for span, cover in covers.items()
    }
    return map(nodes.__getitem__, spans)


def _cover(low: int, high: int) -> list[int]:
    """The fewest nodes that cover the leaves from `low` up to `high`. Node n has children 2n and 2n + 1."""
    nodes = []
    while low < high:
        nodes += [low] * (low % 2) + [high - 1] * (high % 2)
        low, high = (low + 1) // 2, high // 2
    return nodes
