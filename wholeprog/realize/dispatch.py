"""The commands of every batch, under each dispatch.

A QMD has one successor whichever batch sends it. So where batches overlap, they are cut into stretches at
each other's ends, and no chain crosses a cut.
"""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from wholeprog.errors import PlanError
from wholeprog.image.effects import Effects
from wholeprog.image.sites import Dims, Offsets, spread
from wholeprog.realize.batches import Batches, PlacedBatch
from wholeprog.realize.commands import Command, Links, Serial
from wholeprog.realize.effects import LeafEffects
from wholeprog.realize.launches import Launches
from wholeprog.realize.ordering import Commands, Orderer
from wholeprog.realize.structure import is_control, parts_within

_ANYTHING = Effects((), anything=True)  # so that each launch follows the one before


class Dispatched:
    """The batches with their commands.

    Attributes:
        batches: as given, or with their repeats written out where passes need commands of their own.
        commands: for each batch, on the pass of its repeats where its ordinals are least.
    """

    def __init__(self, launches: Launches, batches: Batches, dispatch: str, effects: LeafEffects) -> None:
        controls = [part for part in parts_within(launches.structure.body) if is_control(part)]
        if dispatch == "chained":
            _check_chainable(launches, batches, [part.leaves.start for part in controls])
        # A timestamp follows a wait, so a profiled launch is in no chain, whichever batch sends it.
        serial = dispatch == "v1" or any(each.profile is not None for each in batches.placed)
        self.batches, self.links = batches, list[Links]()
        if serial and not controls:
            self.commands: list[list[Command]] = [
                [Serial(_sweep(each, reference)[0]) for reference in each.batch.references]
                for each in batches.placed
            ]
            return
        by_leaf = [_ANYTHING] * len(launches.templates) if dispatch == "chained" else effects.by_leaf()
        self._orderer = Orderer(launches, None if serial else by_leaf, forks=dispatch == "graph")
        self._cuts = batches.cuts()
        if not self._passes_are_alike():
            self.batches = batches.unrolled()
        self._stretches: dict[tuple[range, Dims], Commands] = {}
        self.commands = [
            self._commands(each, closing_wait=dispatch == "chained") for each in self.batches.placed
        ]
        self.links = self._orderer.links

    def _passes_are_alike(self) -> bool:
        """Whether one set of commands serves every pass of each batch that moves along the launches."""
        moving = {
            _sweep(each, reference)
            for each in self.batches.placed
            if each.sweep
            for reference in each.batch.references
        }
        if not moving:
            return True
        still = {
            reference for each in self.batches.placed if not each.sweep for reference in each.batch.references
        }
        starts = [ordinals.start + _steps(dims) for ordinals, dims in moving]
        every = np.sort(np.concatenate(starts))
        return (
            all(self._orderer.sliding(*sweep) for sweep in moving)
            and bool(np.diff(every).all())
            and not any(
                np.searchsorted(every, each.start) != np.searchsorted(every, each.stop) for each in still
            )
            and all(
                np.array_equal(
                    np.searchsorted(self._cuts, firsts) + 1,
                    np.searchsorted(self._cuts, firsts + len(ordinals)),
                )
                for firsts, (ordinals, _) in zip(starts, moving, strict=True)
            )
        )

    def _commands(self, batch: PlacedBatch, *, closing_wait: bool) -> list[Command]:
        whole, sent = Commands((), []), set[tuple[range, Dims]]()
        for reference in batch.batch.references:
            for key in [_sweep(batch, reference)] if batch.sweep else self._cut(reference):
                if key not in self._stretches:
                    self._stretches[key] = self._orderer.stretch(*key)
                if key in sent:  # two runs of one QMD may not be in flight together
                    whole.wait()
                sent.add(key)
                stretch = self._stretches[key]
                whole.add(stretch.commands, stretch.reach, ends_idle=stretch.in_flight.empty)
        if closing_wait:
            whole.wait()
        return whole.commands

    def _cut(self, reference: range) -> list[tuple[range, Dims]]:
        first, last = np.searchsorted(self._cuts, [reference.start, reference.stop])
        return [(range(*ends), ()) for ends in pairwise(self._cuts[first : last + 1].tolist())]


def _sweep(batch: PlacedBatch, reference: range) -> tuple[range, Dims]:
    """A reference on the pass where its ordinals are least, and the steps from there to the other passes."""
    return range(reference.start + batch.least_shift, reference.stop + batch.least_shift), batch.sweep


def _steps(dims: Dims) -> Offsets:
    return spread(dims).reshape(-1)


def _check_chainable(launches: Launches, batches: Batches, controls: list[int]) -> None:
    if leaves := controls + launches.may_be_empty:
        what = "is part of a step that is decided at run time" if controls else "may have a grid of zero"
        raise PlanError(
            f'launch {launches.templates[leaves[0]].source!r} {what}, which dispatch="chained" cannot carry; '
            'use dispatch="graph" or "v1"'
        )
    for each in batches.placed:
        if each.profile is not None:
            raise PlanError(
                f'batch {each.batch.source!r} is profiled, and dispatch="chained" leaves no place for '
                'timestamps; use dispatch="graph" or "v1"'
            )
    batches.check_one_successor()
