"""What the checks do at instructions that access no memory: syncs, fences, barriers and shuffles."""

from __future__ import annotations

from wholeprog.simulator.checks import clocks, findings
from wholeprog.simulator.checks.clocks import Ordering
from wholeprog.simulator.checks.findings import Suspicion
from wholeprog.simulator.checks.shadow import Guard
from wholeprog.simulator.engine.state import Mark, Record, SyncEvent, Warp, Worker
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.handlers import tally_and_execute
from wholeprog.simulator.jit.ir import U32, WORDS, Value
from wholeprog.simulator.opcodes.emitter import HANDLER_PARAMETERS, guarded


@ir.routine(U32, *HANDLER_PARAMETERS)
def noticing(warp: Warp, worker: Worker, record: Record, group: Value) -> None:
    """Stands before the handler of an instruction that has a `SyncEvent`."""
    notice(warp, worker, record, group, guarded(warp, record, group))
    tally_and_execute(warp, worker, record, group)


@ir.routine(None, *HANDLER_PARAMETERS, U32)
def notice(warp: Warp, worker: Worker, record: Record, group: Value, mask: Value) -> None:
    """The lanes of `group` have reached the instruction, and those of `mask` are about to execute it."""
    own, events = clocks.own_checks(worker, warp), record.events.to(U32)
    with ir.when(events & (SyncEvent.MEET | SyncEvent.TOGETHER) != 0):
        # A lane that has exited need not be waited for. One that is alone has met nobody.
        lanes = ir.select(events & SyncEvent.MEET != 0, group | ~warp.live, group)
        with ir.when((events & SyncEvent.MEET != 0) | (ir.popcount(lanes) > 1)):
            clocks.synchronise(worker, warp, lanes)
    with ir.when(mask == 0):
        ir.give()
    with ir.when(events & SyncEvent.FENCE != 0):
        _fence(warp, worker, mask, events & SyncEvent.PUBLISH != 0)
    with ir.when(events & SyncEvent.INVALIDATE != 0):
        clocks.checks_of(worker, warp.block).invalidated = worker.checker.now
        clocks.tick(worker)
        clocks.guard_lanes(own, mask, Guard.DEVICE)
        for clock in (own.known, own.acquired):
            clock.hear(clock.horizons[Ordering.POLLED], Ordering.YES)
    with ir.when(events & (SyncEvent.GATHER | SyncEvent.EXIT) != 0):
        _watch_barriers(warp, worker, record, mask, events)


def _fence(warp: Warp, worker: Worker, mask: Value, reaches_blocks: Value) -> None:
    own = clocks.own_checks(worker, warp)
    own.fenced = ir.select(ir.lanes_in(mask), worker.checker.now, own.fenced)
    clocks.guard_lanes(own, mask, ir.select(reaches_blocks, Guard.DEVICE, Guard.BLOCK))
    with ir.when(reaches_blocks):
        clocks.publish(worker, warp, mask, ir.TRUE)
    with ir.when(ir.popcount(mask) > 1):
        clocks.synchronise(worker, warp, mask)
    clocks.tick(worker)


def _watch_barriers(warp: Warp, worker: Worker, record: Record, mask: Value, events: Value) -> None:
    """All threads that go on past a `__syncthreads` must come to it, and to the same one."""
    own, checks = clocks.own_checks(worker, warp), clocks.checks_of(worker, warp.block)
    lane = ir.trailing_zeros(mask)
    with ir.when(events & SyncEvent.EXIT != 0):
        with ir.when(own.gathered & ~mask != 0, rare=True):
            barrier = worker.launch.records[own.barrier_pc]
            findings.report(worker, warp, barrier, lane, Suspicion.SKIPPED_BARRIER, lane)
        ir.give()
    own.barrier_pc = record.pc
    own.gathered |= mask
    with ir.when(events & SyncEvent.BARRIER != 0):
        with ir.when((checks.barrier_pc != 0) & (checks.barrier_pc != record.pc + 1), rare=True):
            findings.report(worker, warp, record, lane, Suspicion.DIFFERENT_BARRIERS, checks.barrier_pc - 1)
        checks.barrier_pc = record.pc + 1


@ir.routine(None, *HANDLER_PARAMETERS, WORDS)
def shuffled(warp: Warp, worker: Worker, record: Record, mask: Value, sources: Value) -> None:
    """Some lanes take no part in a shuffle, in which each of the others reads the lane that it names."""
    readers = mask & ir.mask_of((mask >> sources) & 1 == 0)
    with ir.when((readers != 0) & (record.marks & Mark.SELECTED == 0)):
        lane = ir.trailing_zeros(readers)
        findings.report(worker, warp, record, lane, Suspicion.ABSENT_LANE, sources[lane])
