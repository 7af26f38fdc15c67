"""Prepares a kernel's records for counting and checking."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from typing import Any

from wholeprog.simulator.checks import ordering, races
from wholeprog.simulator.jit import handlers
from wholeprog.simulator.jit.liveness import StepLiveness
from wholeprog.simulator.jit.native.linker import linker
from wholeprog.simulator.jit.steps import Step
from wholeprog.simulator.jit.tiering import Tiering


def prepare(isa: str, steps: Mapping[int, Step], records: ctypes.Array[Any], watch: int) -> Tiering | None:
    """Mark the records for the `Watch` flags. Gives what compiles the kernel's hot code, if anything may."""
    if not watch:
        return Tiering(isa, steps, records)
    tallying, syncing = linker().link([handlers.tallying, races.syncing])
    liveness, syncs = StepLiveness(steps), ordering.lane_syncs(steps)
    for pc, order in ordering.orders(steps).items():
        record, step = records[pc], steps[pc]
        record.handler, record.order = syncing if pc in syncs else tallying, order
        if step.handler.moves and not step.instruction.operands.get("d2"):
            unused = (
                place for place in step.handler.writes if not liveness.is_live(step.locate(place), pc + 1)
            )
            record.unused_words = sum(1 << place.part for place in unused)
            record.computed_words = ordering.computed_words(steps, pc)
    for pc in ordering.lookaheads(steps):
        records[pc].looks_ahead = True
    return None
