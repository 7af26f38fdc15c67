"""Finds races between concurrent branches that the waits of this run happened to keep apart.

Launches that really could overlap are left to the software device, which also sees how they synchronise.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from wholeprog.device import RawFault, Touch
from wholeprog.image.effects import ForkSymbol, passes_at

_PAGE_BYTES = 1 << 14  # footprints are kept as a bitmap, one Python integer, for each page
_KEPT_PASSES = 64  # of forks in repeats, since a few passes may be in flight together
_CONFLICTS = {
    Touch.LOAD: (Touch.STORE, Touch.ATOMIC),
    Touch.STORE: (Touch.STORE, Touch.LOAD, Touch.ATOMIC),
    Touch.ATOMIC: (Touch.STORE, Touch.LOAD),
}
_NOUNS = {Touch.LOAD: "a read", Touch.STORE: "a write", Touch.ATOMIC: "an atomic update"}

_Page = tuple[int, int]  # a space, and a page's number


class Piece(NamedTuple):
    """Bytes that a launch touched in one way. Equal addresses in different spaces are different memory."""

    space: int
    start: int
    stop: int
    touch: Touch
    pc: int


@dataclass(eq=False)
class EndedLaunch:
    """A launch that has ended. Its pieces are worked out only if it is in a branch."""

    ordinal: int
    qmd: int
    find_pieces: Callable[[], list[Piece]]

    @cached_property
    def pieces(self) -> list[Piece]:
        return self.find_pieces()

    @cached_property
    def bitmaps(self) -> dict[tuple[int, _Page], int]:
        """By the way of touching and the page."""
        bitmaps: dict[tuple[int, _Page], int] = defaultdict(int)
        for space, start, stop, touch, _ in self.pieces:
            for page in range(start // _PAGE_BYTES, (stop - 1) // _PAGE_BYTES + 1):
                low, high = max(start - page * _PAGE_BYTES, 0), min(stop - page * _PAGE_BYTES, _PAGE_BYTES)
                bitmaps[touch, (space, page)] |= ((1 << (high - low)) - 1) << low
        return dict(bitmaps)

    def pc_at(self, touch: int, space: int, address: int) -> int:
        return next(
            each.pc
            for each in self.pieces
            if (each.touch, each.space) == (touch, space) and each.start <= address < each.stop
        )


@dataclass
class _Marks:
    """The bytes of one page that the branches have touched in one way."""

    by_any: int = 0
    by_several: int = 0
    by_branch: dict[int, int] = field(default_factory=dict)
    parties: dict[int, tuple[int, EndedLaunch]] = field(default_factory=dict)  # by ordinal, with branches

    def by_others(self, branch: int) -> int:
        return (self.by_any & ~self.by_branch.get(branch, 0)) | self.by_several

    def add(self, branch: int, party: EndedLaunch, bits: int) -> None:
        self.by_several |= bits & self.by_others(branch)
        self.by_any |= bits
        self.by_branch[branch] = self.by_branch.get(branch, 0) | bits
        self.parties[party.ordinal] = branch, party


class _ForkRun:
    """One run of one set of concurrent branches."""

    def __init__(self) -> None:
        self._marks: dict[tuple[int, _Page], _Marks] = defaultdict(_Marks)
        self._branch, self._turn = -1, 0  # a turn is a run of launches from one branch
        self._turn_of: dict[int, int] = {}

    def add(
        self, branch: int, party: EndedLaunch, unordered: Callable[[], Container[int]]
    ) -> Iterator[RawFault]:
        self._turn += branch != self._branch
        self._branch = branch
        # A launch that runs again within its turn is in a loop of its branch. If other branches have run
        # since, the loop is round them all, and this is their next pass.
        if self._turn_of.get(party.ordinal, self._turn) != self._turn:
            self._marks.clear()
            self._turn_of.clear()
        self._turn_of[party.ordinal] = self._turn
        race = next(self._races(branch, party, unordered), None)
        for key, bits in party.bitmaps.items():
            self._marks[key].add(branch, party, bits)
        if race:
            yield race

    def _races(
        self, branch: int, party: EndedLaunch, unordered: Callable[[], Container[int]]
    ) -> Iterator[RawFault]:
        for (touch, page), bits in party.bitmaps.items():
            for other_touch in _CONFLICTS[Touch(touch)]:
                marks = self._marks.get((other_touch, page))
                if marks is None or not bits & marks.by_others(branch):
                    continue
                judged = unordered()
                for other_branch, other in marks.parties.values():
                    both = bits & other.bitmaps[other_touch, page]
                    if both and other_branch != branch and other.qmd not in judged:
                        address = page[1] * _PAGE_BYTES + (both & -both).bit_length() - 1
                        yield _race(party, Touch(touch), other, other_touch, page[0], address)


def _race(
    party: EndedLaunch, touch: Touch, other: EndedLaunch, other_touch: Touch, space: int, address: int
) -> RawFault:
    detail = (
        f"{_NOUNS[touch]} at {address:#x} races with {_NOUNS[other_touch]} in another concurrent branch. "
        "The waits of this dispatch kept them apart, and the plan does not promise that"
    )
    # A footprint cannot show whether atomics on one word make a lock that covers the rest.
    may_be_locked = any(
        bits & other.bitmaps.get(key, 0) for key, bits in party.bitmaps.items() if key[0] == Touch.ATOMIC
    )
    earlier = RawFault(
        "launch-race",
        _NOUNS[other_touch],
        other.qmd,
        other.pc_at(other_touch, space, address),
        address=address,
    )
    return RawFault(
        "launch-race",
        detail + (", unless their atomics order them" if may_be_locked else ""),
        party.qmd,
        party.pc_at(touch, space, address),
        address=address,
        other=earlier,
        severity="warning" if may_be_locked else "error",
    )


class ForkRaces:
    """The concurrent branches of one image."""

    def __init__(self, forks: Sequence[ForkSymbol]) -> None:
        self._forks = forks
        self._firsts = np.array([fork.edges[0] for fork in forks], np.int64)
        self._ends = np.array(
            [
                fork.edges[-1] + sum((index.count - 1) * stride for index, _, stride in fork.repeats)
                for fork in forks
            ],
            np.int64,
        )
        self._submission: object = None
        self._runs: dict[int, dict[tuple[int, ...], _ForkRun]] = defaultdict(dict)

    def add(
        self, submission: object, party: EndedLaunch, unordered: Callable[[], Container[int]]
    ) -> Iterator[RawFault]:
        """Note a launch that has ended, and give its races.

        `unordered` gives the QMDs of the launches that nothing has ordered before this one.
        """
        if submission is not self._submission:
            self._submission = submission
            self._runs.clear()
        ordinal = party.ordinal
        for number in np.flatnonzero((self._firsts <= ordinal) & (ordinal < self._ends)).tolist():
            edges, repeats = self._forks[number]
            passes = passes_at(repeats, ordinal)
            first = ordinal - sum(passes[index] * stride for index, _, stride in repeats)
            if edges[0] <= first < edges[-1] and all(
                0 <= done < index.count for index, done in passes.items()
            ):
                runs, key = self._runs[number], tuple(passes.values())
                if key not in runs:
                    runs[key] = _ForkRun()
                if len(runs) > _KEPT_PASSES:
                    del runs[next(iter(runs))]
                yield from runs[key].add(bisect_right(edges, first), party, unordered)
