"""Prepares a kernel's records for counting and checking."""

from __future__ import annotations

import ctypes
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from wholeprog.simulator.checks import entries, events, ordering
from wholeprog.simulator.checks.dataflow import Dataflow
from wholeprog.simulator.engine.state import Mark, SyncEvent, Touch, Watch
from wholeprog.simulator.jit import handlers
from wholeprog.simulator.jit.liveness import StepLiveness
from wholeprog.simulator.jit.native.linker import linker
from wholeprog.simulator.jit.steps import Step
from wholeprog.simulator.jit.tiering import Tiering

Flag = TypeVar("Flag", SyncEvent, Mark)

# Where a warp is known to be converged, ptxas leaves a NOP in place of `__syncwarp`.
_MEETINGS = ("NOP", "WARPSYNC", "ENDCOLLECTIVE")
_COLLECTIVES = ("SHFL", "VOTE", "MATCH", "REDUX", "ELECT")
_IDLE = ("BSYNC", "MEMBAR", "ERRBAR", "CGAERRBAR", *_MEETINGS)  # a debug build fences before it exits
_AGGREGATION_LENGTH = 32  # instructions from the vote to the atomic, at most
_SYNC_TO_BARRIER, _SHUFFLE_TO_RETURN = 4, 16


def prepare(isa: str, steps: Mapping[int, Step], records: ctypes.Array[Any], watch: int) -> Tiering | None:
    """Mark the records for the `Watch` flags. Gives what compiles the kernel's hot code, if anything may."""
    if watch & Watch.CHECK:
        _mark(steps, records)
        entries.link_entries()
    if watch:
        tallying, noticing = linker().link([handlers.tallying, events.noticing])
        for pc in steps:
            if records[pc].events or watch & Watch.COUNT:
                records[pc].handler = records[pc].interpret = noticing if records[pc].events else tallying
    return None if watch & Watch.COUNT else Tiering(isa, steps, records, checked=bool(watch))


def _mark(steps: Mapping[int, Step], records: ctypes.Array[Any]) -> None:
    liveness, flow = StepLiveness(steps), Dataflow(steps)
    marks, happenings = _by_pc(_marks(steps, flow)), _by_pc(_events(steps, flow))
    for pc, order in ordering.orders(steps).items():
        record, step = records[pc], steps[pc]
        record.order, record.marks, record.events = order, marks[pc], happenings[pc]
        if step.handler.moves and not step.instruction.operands.get("d2"):
            unused = (
                place for place in step.handler.writes if not liveness.is_live(step.locate(place), pc + 1)
            )
            record.unused_words = sum(1 << place.part for place in unused)
            record.computed_words = ordering.computed_words(steps, pc)


def _by_pc(groups: Iterable[tuple[Flag, Iterable[int]]]) -> Mapping[int, int]:
    flags: defaultdict[int, int] = defaultdict(int)
    for flag, pcs in groups:
        for pc in pcs:
            flags[pc] |= flag
    return flags


def _with_opcode(flow: Dataflow, *opcodes: str) -> set[int]:
    return flow.where(lambda step: step.instruction.opcode in opcodes)


def _marks(steps: Mapping[int, Step], flow: Dataflow) -> Iterator[tuple[Mark, Iterable[int]]]:
    loads, stores = (
        {pc for pc, step in steps.items() if step.handler.moves and step.handler.moves.touch == touch}
        for touch in (Touch.LOAD, Touch.STORE)
    )
    factors, products = flow.fragment_accesses()
    yield Mark.FRAGMENT, (loads & factors) | _with_opcode(flow, "LDSM", "STSM")
    yield Mark.PRODUCT, stores & products
    yield Mark.REPLICA, stores & flow.replicas()
    yield Mark.LOOKS_AHEAD, ordering.lookaheads(steps)
    yield Mark.NARROW, flow.where(ordering.is_narrow)
    yield Mark.LOCK, ordering.locks(steps)
    yield Mark.CACHED, _with_opcode(flow, "LDG", "LD")
    returns = _with_opcode(flow, "RET")
    # What becomes of a shuffle's result is out of sight where a library function makes it.
    yield (
        Mark.SELECTED,
        flow.selected_shuffles() | {pc - back for pc in returns for back in range(_SHUFFLE_TO_RETURN)},
    )
    if not returns:
        yield Mark.ONLY_STORED, _with_opcode(flow, "LDG") - flow.steering()


def _events(steps: Mapping[int, Step], flow: Dataflow) -> Iterator[tuple[SyncEvent, Iterable[int]]]:
    meetings, fences = _with_opcode(flow, *_MEETINGS), _with_opcode(flow, "MEMBAR")
    barriers = _with_opcode(flow, "BAR")
    # Lanes that reach a meeting at different times go on together, and know then of all that arrived.
    waits = {pc + 1 for pc in meetings if steps[pc].instruction.opcode != "NOP"}
    yield SyncEvent.MEET, meetings | waits
    yield SyncEvent.TOGETHER, _with_opcode(flow, *_COLLECTIVES) | set(_aggregated(steps))
    yield SyncEvent.FENCE, fences
    yield (
        SyncEvent.PUBLISH,
        (pc for pc in fences if steps[pc].instruction.modifiers["scope"] not in ("CTA", "SM")),
    )
    yield (
        SyncEvent.INVALIDATE,
        (pc for pc in _with_opcode(flow, "CCTL") if "IVALL" in steps[pc].instruction.modifiers.values()),
    )
    whole = {pc for pc in barriers if ordering.is_syncthreads(steps[pc])}
    syncs = _with_opcode(flow, "WARPSYNC")
    yield (
        SyncEvent.GATHER,
        whole | {pc for pc in syncs if not whole.isdisjoint(range(pc, pc + _SYNC_TO_BARRIER))},
    )
    yield SyncEvent.BARRIER, whole
    yield SyncEvent.EXIT, _with_opcode(flow, "EXIT") & flow.reachable(whole) - _idle_exits(steps)


def _idle_exits(steps: Mapping[int, Step]) -> set[int]:
    """What a jump reaches with no work on the way. An early `return` may use the last EXIT so."""
    reached = set()
    for pc in {
        target for step in steps.values() if step.instruction.opcode == "BRA" for target in step.targets
    }:
        while pc in steps and steps[pc].instruction.opcode in _IDLE:
            pc += 1
        reached.add(pc)
    return reached


def _aggregated(steps: Mapping[int, Step]) -> Iterator[int]:
    """ptxas turns a warp's atomics on one word into a vote and one lane's atomic, which stands for all."""
    for vote, step in steps.items():
        if step.instruction.opcode == "VOTEU":
            ahead = {
                pc: steps[pc].instruction.opcode
                for pc in range(vote, vote + _AGGREGATION_LENGTH)
                if pc in steps
            }
            atomics = [pc for pc, opcode in ahead.items() if opcode.startswith(("ATOM", "RED", "SYNCS"))]
            if atomics:
                yield from (vote, *atomics, *(pc for pc in ahead if ahead[pc] == "MEMBAR"))
