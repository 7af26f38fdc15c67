"""The storages that a plan's buffers get: one each, and one that all its temporaries share."""

from __future__ import annotations

import numpy as np

from wholeprog.image.effects import TemporarySymbol
from wholeprog.plan.declarations import TEMPORARIES, BufferDeclaration
from wholeprog.plan.plan import TypedPlan
from wholeprog.realize.batches import Batches
from wholeprog.realize.effects import LeafEffects
from wholeprog.realize.launches import Launches
from wholeprog.realize.temporaries import Temporaries


class Buffers:
    """A plan's buffers as storages.

    Attributes:
        stored: a declaration for each storage. That of the temporaries comes once they are placed.
        numbers: each buffer's storage, or ~n for temporary n.
        places: each buffer's storage and its offset there.
    """

    def __init__(self, plan: TypedPlan) -> None:
        self._temporaries = [buffer for buffer in plan.buffers if buffer.temporary]
        self.stored = [buffer for buffer in plan.buffers if not buffer.temporary]
        self.count = len(self.stored) + bool(self._temporaries)
        self.places = {buffer.name: (number, 0) for number, buffer in enumerate(self.stored)}
        self.numbers = {buffer.name: number for number, buffer in enumerate(self.stored)}
        self.numbers |= {buffer.name: ~number for number, buffer in enumerate(self._temporaries)}
        self.temporaries: tuple[TemporarySymbol, ...] = ()

    def place_temporaries(self, launches: Launches, effects: LeafEffects, batches: Batches | None) -> None:
        """`batches` are the plan's own, which may be submitted in any order."""
        if not self._temporaries:
            return
        cuts = np.zeros(0, np.int64) if batches is None else batches.cuts()
        placed = Temporaries(launches, effects.by_leaf(), [each.nbytes for each in self._temporaries], cuts)
        storage = len(self.stored)
        self.stored.append(BufferDeclaration(TEMPORARIES, np.uint8, placed.size, scratch=True))
        effects.place_temporaries(storage, placed.offsets)
        self.temporaries = tuple(
            TemporarySymbol(
                each.name, storage, placed.offsets[number], each.nbytes, placed.lives[number].repeats
            )
            if number in placed.lives
            else TemporarySymbol(each.name, storage, 0, 0, ())
            for number, each in enumerate(self._temporaries)
        )
        self.places[TEMPORARIES] = storage, 0
        self.places |= {each.name: (storage, each.offset) for each in self.temporaries}
