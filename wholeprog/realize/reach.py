"""A summary of the memory that many launches touch, for ordering a whole repeat against its neighbours."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from wholeprog.image.effects import Effects, StorageAccess
from wholeprog.plan.algebra import Index, Sum, indices_of
from wholeprog.plan.effects import Use
from wholeprog.realize.chains import extent, hull

Bindings = Mapping[Index, Sum]
_Extent = tuple[Sum | None, int, int]


def bound(effects: Effects, bindings: Bindings) -> Effects:
    """The effects on the passes that `bindings` name. An index that it leaves out takes every value."""
    if not effects.indices:
        return effects
    return replace(effects, accesses=tuple(_bound(access, bindings) for access in effects.accesses))


def _bound(access: StorageAccess, bindings: Bindings) -> StorageAccess:
    if isinstance(access.start, int):
        return access
    start, size = access.start, access.size
    if not start.indices <= bindings.keys():
        swept = start.only(lambda atom: not indices_of(atom) <= bindings.keys())
        least, most = swept.loose_bounds
        start, size = start.minus(swept).plus(Sum(least)), size + most - least
    start = start.substituted(bindings)
    return access._replace(start=start if start.terms else start.constant, size=size)


class Reach:
    """For each storage, one extent round all that is read and one round all that is written."""

    def __init__(self, launches: Iterable[Effects] = ()) -> None:
        self._pending = list(launches)  # most summaries are never asked for
        self._extents: dict[tuple[int, bool], _Extent] = {}
        self._anything = False
        self.empty = not self._pending

    def add(self, other: Reach) -> None:
        self._pending += other._pending
        self._anything |= other._anything
        self.empty &= other.empty
        for key, found in other._extents.items():
            self._cover(key, found)

    def meets(self, other: Reach) -> bool:
        """Whether a launch of one may conflict with a launch of the other."""
        if self.empty or other.empty:
            return False
        ours, theirs = self._settled(), other._settled()
        return (
            self._anything
            or other._anything
            or any(
                (writes or also_writes)
                and (storage, also_writes) in ours
                and _overlap(found, ours[storage, also_writes])
                for (storage, writes), found in theirs.items()
                for also_writes in (False, True)
            )
        )

    def differs_by_pass(self, index: Index) -> bool:
        """Whether no pass conflicts with another: all that it shares with a write moves on past itself."""
        extents = self._settled()
        for (storage, writes), found in extents.items():
            if writes:
                varying, low, high = _union(found, extents.get((storage, False), found))
                moving = {} if varying is None else varying.only(lambda atom: index in indices_of(atom)).terms
                if moving.keys() != {index} or abs(moving[index]) < high - low:
                    return False
        return not self._anything

    def _settled(self) -> dict[tuple[int, bool], _Extent]:
        for effects in dict.fromkeys(self._pending):
            self._anything |= effects.anything
            for access in effects.accesses:
                if access.size:
                    self._cover((access.storage, bool(access.use & Use.WRITES)), extent(access))
        self._pending = []
        return self._extents

    def _cover(self, key: tuple[int, bool], found: _Extent) -> None:
        self._extents[key] = _union(found, self._extents.get(key, found))


def _comparable(one: _Extent, other: _Extent) -> tuple[_Extent, _Extent]:
    return (one, other) if one[0] == other[0] else ((None, *hull(*one)), (None, *hull(*other)))


def _union(one: _Extent, other: _Extent) -> _Extent:
    (varying, low, high), (_, other_low, other_high) = _comparable(one, other)
    return varying, min(low, other_low), max(high, other_high)


def _overlap(one: _Extent, other: _Extent) -> bool:
    (_, low, high), (_, other_low, other_high) = _comparable(one, other)
    return low < other_high and other_low < high
