"""A launch's counters, and the time that is modelled from them."""

from __future__ import annotations

import ctypes
from collections import Counter
from collections.abc import Sequence
from typing import Any

from wholeprog.device import Counters
from wholeprog.encoding.targets import Target
from wholeprog.figures import ARITHMETIC, SCHEDULERS_PER_SM, published_figures
from wholeprog.simulator.engine.state import Space, Worker
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.handlers import definitions
from wholeprog.simulator.jit.ir import F64, U64, Value
from wholeprog.simulator.jit.native.linker import entry_point
from wholeprog.simulator.jit.native.structs import Field, Struct
from wholeprog.simulator.opcodes.banks import CONFLICT_CYCLES


class ClockState(Struct):
    """The modelled time, and the figures of the card that set its pace."""

    nanoseconds = Field(U64)
    schedulers = Field(U64)
    gigahertz = Field(F64)
    memory_gbps = Field(F64)
    launch_nanoseconds = Field(F64)


def cycles_of(clock: ClockState) -> Value:
    return (clock.nanoseconds.to(F64) * clock.gigahertz).to(U64)


@ir.routine(None, ClockState, Worker, U64, U64, U64)
def charge(clock: ClockState, worker: Worker, cycles: Value, global_bytes: Value, conflicts: Value) -> None:
    """Add the worker's launch, given the totals of all its cores. The cycles include those of the conflicts.

    A launch takes the longer of issuing its instructions and moving its bytes, and then the time for which
    bank conflicts hold up its warps.
    """
    launch, held = worker.launch, conflicts * CONFLICT_CYCLES
    reached = ir.minimum(launch.blocks, clock.schedulers) * ir.minimum(launch.warps, SCHEDULERS_PER_SM).to(
        U64
    )
    rate = ir.minimum(reached, clock.schedulers).to(F64) * clock.gigahertz
    issuing, moving = (cycles - held).to(F64) / rate, global_bytes.to(F64) / clock.memory_gbps
    busy = ir.select(issuing > moving, issuing, moving) + held.to(F64) / rate
    clock.nanoseconds += (clock.launch_nanoseconds + busy).to(U64)


class ModelledClock:
    """The modelled time of one device."""

    def __init__(self, target: Target, sm_count: int) -> None:
        figures = published_figures(target)
        self._state = ClockState.host(
            nanoseconds=1,
            schedulers=sm_count * SCHEDULERS_PER_SM,
            gigahertz=figures.gigahertz,
            memory_gbps=figures.memory_gbps,
            launch_nanoseconds=1000 * figures.launch_microseconds,
        )
        self.address = ctypes.addressof(self._state)

    @property
    def nanoseconds(self) -> int:
        return int(self._state.nanoseconds)

    @property
    def cycles(self) -> int:
        return int(self._state.nanoseconds * self._state.gigahertz)

    def charge(self, worker: int, cycles: int, global_bytes: int, conflicts: int) -> int:
        """For the launch of the worker at this address. Gives its nanoseconds."""
        before = self.nanoseconds
        entry_point(charge)(self.address, worker, cycles, global_bytes, conflicts)
        return self.nanoseconds - before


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
