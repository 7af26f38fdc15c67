"""A batch's stages beside its dependencies: when each launch runs, and why each wait is there."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from math import inf
from typing import NamedTuple

import numpy as np

from wholeprog.encoding.targets import MAX_CHAIN
from wholeprog.image.dependencies import Dependencies, Dependency
from wholeprog.image.stages import StageReader, Turn
from wholeprog.image.symbols import TableName
from wholeprog.qmd.versions import qmd_version

# The planner's own kernels that write into the tables.
GATE_KERNELS, RESIZE_KERNEL = "wholeprog_gate", "wholeprog_resize"
_NAMED_LAUNCHES = 3


class RunPlace(NamedTuple):
    """When a launch runs: its stage, its chain of that stage, and its place in the chain."""

    stage: int
    chain: int
    place: int

    def follows(self, other: RunPlace) -> bool:
        return self.stage > other.stage or (self[:2] == other[:2] and self.place > other.place)


class BatchOrder:
    """One batch, as it was written and as its bytes run it.

    Attributes:
        written: its ordinals, in the order of its references. A position is an index into this list.
        whole: false if it has over `most` launches, and only those that are sent first have been read.
    """

    def __init__(self, reader: StageReader, finder: Dependencies, number: int, most: float = inf) -> None:
        self.description, self._finder = reader.description, finder
        self.stages = list(reader.stages(number, most))
        self._symbol, shift = self.description.batch_at(number)
        self.written = [ordinal + shift for reference in self._symbol.references for ordinal in reference]
        self.whole = len(self.written) <= most
        if not self.whole:
            sent = Counter(ordinal for stage in self.stages for ordinal in stage.ordinals())
            self.written = [each for each in self.written if each in sent and _take(sent, each)]

    def launches_what_is_listed(self) -> bool:
        """Only graph dispatch may send them in another order."""
        launched = [ordinal for stage in self.stages for chain in stage.chains for ordinal in chain]
        if self.description.dispatch == "graph":
            return sorted(launched) == sorted(self.written)
        return launched == self.written

    @cached_property
    def slots(self) -> list[RunPlace]:
        """By position. It needs a batch that launches what is listed."""
        found: dict[int, list[RunPlace]] = defaultdict(list)
        for number, stage in reversed(list(enumerate(self.stages))):
            for chain, ordinals in enumerate(stage.chains):
                for place, ordinal in enumerate(ordinals):
                    found[ordinal].append(RunPlace(number, chain, place))
        return [found[ordinal].pop() for ordinal in self.written]

    def dependencies(self) -> Iterator[Dependency]:
        return self._finder.among(self.written)

    def is_concurrent(self, dependency: Dependency) -> bool:
        return self._finder.in_different_branches(
            self.written[dependency.earlier], self.written[dependency.later]
        )

    def subject(self, dependency: Dependency) -> str:
        return self._finder.subject(dependency)

    def name(self, ordinal: int) -> str:
        return f"launch {ordinal} ({self.description.label_of(ordinal).source})"

    def kernel_name(self, ordinal: int) -> str:
        description = self.description
        return description.kernels[description.labels[int(description.label_numbers()[ordinal])].kernel].name

    def reason_for_wait(self, number: int) -> str:
        """Why the launches of the next stage do not start until those of this one have ended."""
        stage = self.stages[number]
        if Turn.QMDS_DROPPED in stage.after:
            gates = [each for each in stage.ordinals() if self.kernel_name(each).startswith(GATE_KERNELS)]
            what = (
                "which launches run" if gates or Turn.FRESH_GUARD in stage.after else "the next launch's grid"
            )
            return f"a kernel has just decided {what}, and the GPU must see what it wrote into the tables"
        if self._symbol.profile is not None:
            return "a profiled batch takes a timestamp after every launch"
        if self.description.dispatch == "v1":
            return "the v1 protocol waits after every launch, unless the next is in a concurrent branch"
        if self.whole and number + 1 == len(self.stages):
            return "the batch ends"
        for turns, reason in _TURN_REASONS:
            if turns.intersection(stage.after):
                return reason
        reasons = (self._reason_for(head, before) for head, before in self._heads.get(number + 1, {}).items())
        return next(filter(None, reasons), _AS_A_WHOLE)

    @cached_property
    def _heads(self) -> dict[int, dict[int, list[Dependency]]]:
        """By stage: the first launch of each chain, with its dependencies on the stage before."""
        found: dict[int, dict[int, list[Dependency]]] = defaultdict(lambda: defaultdict(list))
        for each in self.dependencies():
            slot = self.slots[each.later]
            if (
                not slot.place
                and self.slots[each.earlier].stage == slot.stage - 1
                and not self.is_concurrent(each)
            ):
                found[slot.stage][each.later].append(each)
        return found

    def _reason_for(self, head: int, dependencies: list[Dependency]) -> str | None:
        by_chain = {self.slots[each.earlier].chain: each for each in dependencies}
        needs = [
            f"{self.name(self.written[each.earlier])} on {self.subject(each)}"
            for each in list(by_chain.values())[:_NAMED_LAUNCHES]
        ]
        more = [f"{len(by_chain) - _NAMED_LAUNCHES:,} more"] * (len(by_chain) > _NAMED_LAUNCHES)
        follows = f"{self.name(self.written[head])} follows {' and '.join(needs + more)}"
        if len(by_chain) > 1:
            return f"a join: {follows}"
        stage = self.slots[head].stage
        chain = self.stages[stage - 1].chains[next(iter(by_chain))]
        if len(chain) >= MAX_CHAIN:
            return f"a chain is full at {MAX_CHAIN} launches: {follows}"
        if empty := self._may_be_empty & {self.written[head], chain[-1]}:
            return f"the grid of launch {min(empty)} may be zero, so it is in no chain: {follows}"
        heads = (self.written[other] for other in self._heads[stage])
        if any(self._finder.in_different_branches(self.written[head], other) for other in heads):
            return f"concurrent branches fork: {follows}"
        if self.description.dispatch == "graph" and any(
            each.profile is not None for each in self.description.batches
        ):
            return f"another batch is profiled, so no launch is in a chain: {follows}"
        return f"no chain crosses the end of a block of a repeat's passes, or of a batch's range: {follows}"

    @cached_property
    def _may_be_empty(self) -> set[int]:
        description, slot = self.description, qmd_version(self.description.target).slot
        # What is computed for a grid is its size less one.
        computed = (each for each in description.computed_sites if each.table == TableName.QMD)
        offsets = [each.sites.offsets().reshape(-1) for each in computed if each.value.loose_bounds[0] < 0]
        resizers = [
            number
            for number, each in enumerate(description.labels)
            if description.kernels[each.kernel].name == RESIZE_KERNEL
        ]
        resized = np.flatnonzero(np.isin(description.label_numbers(), resizers)) + 1
        return set(np.concatenate([resized, *(each // slot for each in offsets)]).tolist())


def _take(counts: Counter[int], key: int) -> bool:
    counts[key] -= 1
    return counts[key] >= 0


_TURN_REASONS = (
    ({Turn.PASS_END, Turn.REPLAY}, "a pass of a repeat ends, and the next is fed by itself"),
    ({Turn.LOOP}, "a repeat begins, whose passes are fed one by one"),
    ({Turn.GUARD, Turn.FRESH_GUARD, Turn.SWITCH_ON}, "launches that a condition turns on or off end here"),
)
_AS_A_WHOLE = "the two sides may share memory, as judged for whole repeats and for every value of the scalars"
