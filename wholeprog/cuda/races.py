"""Races between streams: two operations that touch the same bytes, with nothing to put them in order."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from wholeprog.cuda.blocks import MemoryBlock
from wholeprog.cuda.operations import Rows
from wholeprog.cuda.ordering import Issued

# Bytes `start` to `stop` of a block, the operation that touched them with its number, and the instruction.
TOUCH = np.dtype([("start", "i8"), ("stop", "i8"), ("number", "i8"), ("pc", "i8"), ("issued", "O")])
NO_PC = -1
_LOGGED = 256  # operations whose touches wait before they are merged


class MemoryUse(IntEnum):
    READ = 0
    WRITE = 1
    ATOMIC = 2

    def conflicts(self, other: MemoryUse) -> bool:
        return self is not other or self is MemoryUse.WRITE


@dataclass(frozen=True)
class Party:
    """One side of a race."""

    issued: Issued
    use: MemoryUse
    pc: int | None


def touches(issued: Issued, starts: Any, stops: Any, pcs: Any = NO_PC) -> NDArray[Any]:
    found = np.empty(len(starts), TOUCH)
    found["start"], found["stop"], found["pc"] = starts, stops, pcs
    found["number"], found["issued"] = issued.number, issued
    return found


def touches_of_rows(issued: Issued, rows: Rows) -> NDArray[Any]:
    starts, sizes = np.array(list(rows.runs())).T
    return touches(issued, starts, starts + sizes)


class _LastTouches:
    """For each byte of a block, the last operation of one lane that used it in one way.

    A lane is in order, so whatever follows that operation follows the earlier ones too.
    """

    def __init__(self) -> None:
        self.latest = 0
        self._log: list[NDArray[Any]] = []

    def add(self, new: NDArray[Any], number: int) -> None:
        self.latest = number
        self._log.append(new)
        if len(self._log) > _LOGGED:
            self.merged()

    def merged(self) -> NDArray[Any]:
        """Disjoint ranges, in order of address."""
        logged = np.concatenate(self._log, dtype=TOUCH)
        edges = np.unique([logged["start"], logged["stop"]])
        firsts = edges.searchsorted(logged["start"])
        counts = edges.searchsorted(logged["stop"]) - firsts
        owners = np.repeat(np.arange(len(logged)), counts)
        pieces = np.arange(len(owners)) + (firsts - (counts.cumsum() - counts))[owners]
        last = np.full(len(edges), -1)  # the piece that starts at the last edge belongs to nobody
        np.maximum.at(last, pieces, owners)
        changes = np.flatnonzero(np.diff(last, prepend=-1))
        kept = last[changes[:-1]] >= 0
        merged: NDArray[Any] = logged[last[changes[:-1][kept]]]
        merged["start"], merged["stop"] = edges[changes[:-1][kept]], edges[changes[1:][kept]]
        self._log = [merged]
        return merged


class StreamRaces:
    """Is told what each operation touched, in the order in which they were issued."""

    def __init__(self) -> None:
        self._history: WeakKeyDictionary[MemoryBlock, dict[tuple[int, MemoryUse], _LastTouches]] = (
            WeakKeyDictionary()
        )

    def forget(self, block: MemoryBlock) -> None:
        self._history.pop(block, None)

    def add(
        self, issued: Issued, block: MemoryBlock, use: MemoryUse, new: NDArray[Any]
    ) -> Iterator[tuple[int, Party, Party]]:
        """Yields the offset and the two parties of each race that these touches are part of."""
        history = self._history.setdefault(block, {})
        for (lane, earlier_use), earlier in history.items():
            known = issued.clock[lane] if lane < len(issued.clock) else 0
            if earlier.latest <= known or not use.conflicts(earlier_use):
                continue
            unordered = earlier.merged()
            unordered = unordered[unordered["number"] > known]
            nearest = unordered["stop"].searchsorted(new["start"], "right")
            within = np.flatnonzero(nearest < len(unordered))
            for hit in within[unordered["start"][nearest[within]] < new["stop"][within]][:1]:
                ours, theirs = new[hit], unordered[nearest[hit]]
                yield (
                    int(max(ours["start"], theirs["start"])),
                    party_of(theirs, earlier_use),
                    party_of(ours, use),
                )
        history.setdefault((issued.lane, use), _LastTouches()).add(new, issued.number)


def party_of(touch: Any, use: MemoryUse) -> Party:
    return Party(touch["issued"], use, None if touch["pc"] == NO_PC else int(touch["pc"]))
