"""Gives temporaries their places in one storage, so that those that are never live together share memory.

A temporary lives from its first use to its last in written order. A repeat or a Concurrent that holds some
of its uses, and not all, counts as a use from end to end.

Sharing orders the new tenant's launches after the old one's. That is free where they follow those anyway,
so such memory is taken first, then new memory while the allowance lasts, and only then any other.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from wholeprog.encoding.targets import round_up
from wholeprog.image.effects import Effects, Repeats, dims_of
from wholeprog.image.sites import Offsets, spread
from wholeprog.plan.layout import BUFFER_ALIGNMENT
from wholeprog.realize.chains import MANY, STAGE_SHIFT, Chains, joined
from wholeprog.realize.launches import Launches
from wholeprog.realize.reach import bound
from wholeprog.realize.structure import Body, Decision, Fork, Part, Passes, Run

# Beyond the most that is ever live at once, to keep independent work apart: an eighth more, or this much.
LEAST_ALLOWANCE = 4 << 20
# Every placing looks through the gaps, so the allowance ends at this many, and only so many are searched.
_MOST_GAPS, _SEARCHED_GAPS = 128, 512


@dataclass(frozen=True)
class Life:
    """When a temporary holds a value.

    Attributes:
        leaves: from its first use to its last; it starts afresh on each pass of `repeats`.
        branches: for each Concurrent that holds it, which branch does.
    """

    leaves: range
    repeats: Repeats
    branches: Mapping[Fork, int]


@dataclass(frozen=True)
class _Gap:
    """Free bytes. `mark` is what a launch has to follow to reuse them, and `branches` their last tenant's."""

    start: int
    stop: int
    mark: int
    branches: Mapping[Fork, int]


class Temporaries:
    """The temporaries that launches use, by their numbers.

    Args:
        effects: each leaf's, in which temporary n is storage ~n.
        cuts: the ordinals at which batches start or end.
    """

    def __init__(self, launches: Launches, effects: list[Effects], sizes: list[int], cuts: Offsets) -> None:
        self._launches, self._cuts = launches, cuts
        self._sizes = [round_up(size, BUFFER_ALIGNMENT) for size in sizes]
        users: dict[int, list[int]] = defaultdict(list)
        for leaf, each in enumerate(effects):
            for access in each.accesses:
                if access.storage < 0:
                    users[~access.storage].append(leaf)
        self.lives = {number: self._life(leaves[0], leaves[-1]) for number, leaves in users.items()}
        self.offsets: dict[int, int] = {}
        self.size = 0
        swept = {each: bound(each, {}) for each in dict.fromkeys(effects)}
        marks = Chains([swept[each] for each in effects], [range(len(effects))], longest=len(effects)).marks
        self._place({number: [marks[leaf] for leaf in leaves] for number, leaves in users.items()})

    def _life(self, first: int, last: int) -> Life:
        launches, branches = self._launches, dict[Fork, int]()
        body, loop = launches.structure.body, launches.outline.root
        while (part := _holding(body, first)) is _holding(body, last):
            if isinstance(part, Passes) and first >= part.body[0].leaves.start:
                body, loop = part.body, part.loop
            elif isinstance(part, Fork | Decision) and (number := _branch_of(part, first, last)) is not None:
                body = part.branches[number]
                branches |= {part: number} if isinstance(part, Fork) else {}
            else:
                break
        ends = _holding(body, first), _holding(body, last)
        start = first if isinstance(ends[0], Run) else ends[0].leaves.start
        stop = last + 1 if isinstance(ends[1], Run) else ends[1].leaves.stop
        repeats = launches.repeats_of(loop)
        ordinals = (
            ends[0].ordinals.start + start - ends[0].leaves.start,
            ends[1].ordinals.stop - (ends[1].leaves.stop - stop),
        )
        if len(self._cuts) > 2 and self._is_cut(*ordinals, repeats):  # batches may run in any order
            return Life(range(len(launches.templates)), (), {})
        return Life(range(start, stop), repeats, branches)

    def _is_cut(self, start: int, stop: int, repeats: Repeats) -> bool:
        shifts = spread(dims_of(repeats))
        after_start = np.searchsorted(self._cuts, start + shifts, side="right")
        return bool((after_start != np.searchsorted(self._cuts, stop + shifts)).any())

    def _place(self, marks: Mapping[int, list[int]]) -> None:
        """`marks` are those of each temporary's users, were no memory shared."""
        events = sorted(
            (leaf, starts, -self._sizes[number], number)
            for number, life in self.lives.items()
            for leaf, starts in ((life.leaves.start, True), (life.leaves.stop, False))
        )
        peak = int(np.cumsum([0, *(-size if starts else size for _, starts, size, _ in events)]).max())
        budget = peak + max(peak // 8, LEAST_ALLOWANCE)
        gaps: list[_Gap] = []
        for _, starts, _, number in events:
            size, branches = self._sizes[number], self.lives[number].branches
            if not size:
                self.offsets[number] = 0
            elif starts:
                self.offsets[number] = self._take(gaps, size, marks[number][0], branches, budget)
            else:
                start = self.offsets[number]
                insort(
                    gaps,
                    _Gap(start, start + size, reduce(joined, marks[number]), branches),
                    key=lambda gap: gap.start,
                )

    def _take(self, gaps: list[_Gap], size: int, mark: int, branches: Mapping[Fork, int], budget: int) -> int:
        def is_safe(gap: _Gap) -> bool:
            return all(gap.branches.get(fork, number) == number for fork, number in branches.items())

        def is_free(gap: _Gap) -> bool:
            earlier = gap.mark >> STAGE_SHIFT < mark >> STAGE_SHIFT
            return is_safe(gap) and (earlier or (gap.mark == mark and mark & MANY != MANY))

        start = self._best_fit(gaps, size, is_free)
        if start + size > max(budget, self.size) or (start + size > self.size and len(gaps) > _MOST_GAPS):
            start = self._best_fit(gaps, size, is_safe)
        self.size = max(self.size, start + size)
        taken = slice(*(bisect_left(gaps, end, key=lambda gap: gap.start) for end in (start, start + size)))
        gaps[taken] = [replace(gap, start=start + size) for gap in gaps[taken] if gap.stop > start + size]
        return start

    def _best_fit(self, gaps: list[_Gap], size: int, usable: Callable[[_Gap], bool]) -> int:
        """The start of the least run of usable gaps that is large enough, or else of the one at the end."""
        runs: list[list[int]] = []
        for gap in filter(usable, gaps[-_SEARCHED_GAPS:]):
            if runs and runs[-1][1] == gap.start:
                runs[-1][1] = gap.stop
            else:
                runs.append([gap.start, gap.stop])
        fitting = [(stop - start, start) for start, stop in runs if stop - start >= size]
        return min(fitting)[1] if fitting else runs[-1][0] if runs and runs[-1][1] == self.size else self.size


def _holding(body: Body, leaf: int) -> Part:
    return body[bisect_right(body, leaf, key=lambda part: part.leaves.stop)]


def _branch_of(part: Fork | Decision, first: int, last: int) -> int | None:
    """The one branch that holds both leaves, if there is one."""
    if isinstance(part, Fork):
        numbers = [bisect_right(part.branches, first, key=lambda branch: branch[-1].leaves.stop)]
    else:
        numbers = [number for number, branch in enumerate(part.branches) if branch]
    ends = ((number, part.branches[number][0].leaves, part.branches[number][-1].leaves) for number in numbers)
    return next((number for number, low, high in ends if low.start <= first and last < high.stop), None)
