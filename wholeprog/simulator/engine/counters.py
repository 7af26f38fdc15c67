"""A launch's counters, and the time that is modelled from them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from wholeprog.device import Counters
from wholeprog.encoding.targets import Target
from wholeprog.figures import ARITHMETIC, SCHEDULERS_PER_SM, published_figures
from wholeprog.simulator.engine.state import Space
from wholeprog.simulator.jit.handlers import definitions
from wholeprog.simulator.opcodes.banks import CONFLICT_CYCLES


class ModelledClock:
    """The modelled time.

    A launch takes the longer of issuing its instructions and moving its bytes, and then the time that its
    warps are held up by bank conflicts.
    """

    def __init__(self, target: Target, sm_count: int) -> None:
        self.nanoseconds = 1
        self._figures, self._schedulers = published_figures(target), sm_count * SCHEDULERS_PER_SM

    @property
    def cycles(self) -> int:
        return int(self.nanoseconds * self._figures.gigahertz)

    def charge(self, cycles: int, global_bytes: int, blocks: int, warps: int, conflicts: int) -> int:
        """For one launch, whose `cycles` include those of its conflicts. Gives its nanoseconds."""
        figures, schedulers = self._figures, min(blocks * min(warps, SCHEDULERS_PER_SM), self._schedulers)
        rate, held = schedulers * figures.gigahertz, conflicts * CONFLICT_CYCLES
        busy = max((cycles - held) / rate, global_bytes / figures.memory_gbps) + held / rate
        elapsed = int(1000 * figures.launch_microseconds + busy)
        self.nanoseconds += elapsed
        return elapsed


def counters_of(
    tallies: Sequence[Any], nanoseconds: int, conflicts: int, grid: tuple[int, int, int]
) -> Counters:
    opcodes, classes = Counter[str](), Counter[str]()
    for tally in tallies:
        for (opcode, definition), count in zip(definitions().items(), tally.opcodes, strict=False):
            if count:
                opcodes[opcode] += count
                classes[definition.unit.label] += count

    def moved(space: Space, *directions: int) -> int:
        return sum(tally.bytes[2 * space + written] for tally in tallies for written in directions)

    flops = {kind: sum(tally.flops[index] for tally in tallies) for index, kind in enumerate(ARITHMETIC)}
    return Counters(
        instructions=dict(classes),
        opcodes=dict(opcodes),
        thread_instructions=sum(tally.thread_instructions for tally in tallies),
        global_bytes_read=moved(Space.GLOBAL, 0),
        global_bytes_written=moved(Space.GLOBAL, 1),
        sectors_read=sum(tally.sectors[0] for tally in tallies),
        sectors_written=sum(tally.sectors[1] for tally in tallies),
        shared_bytes=moved(Space.SHARED, 0, 1),
        local_bytes=moved(Space.LOCAL, 0, 1),
        distinct_sectors=sum(tally.distinct_sectors for tally in tallies),
        flops=sum(flops.values()),
        flops_by_kind={kind: count for kind, count in flops.items() if count},
        modelled_nanoseconds=nanoseconds,
        bank_conflicts=conflicts,
        grid=grid,
    )
