"""A block's named barriers, and fences."""

from __future__ import annotations

from wholeprog.encoding.targets import MAX_BARRIERS, WARP_SIZE
from wholeprog.simulator.engine import divergence
from wholeprog.simulator.engine.state import Reduction, Stop
from wholeprog.simulator.jit import ir
from wholeprog.simulator.opcodes.emitter import Op, Unit, emits
from wholeprog.simulator.opcodes.instructions.flow import pause, set_aside


@emits("BAR", unit=Unit.BARRIER, branches=True)
def barrier(op: Op) -> None:
    """Lanes gather here, and the scheduler counts the warp in once all of them have."""
    warp, lanes, mode = op.warp, op.mask, op.modifiers["mode"]
    first = ir.trailing_zeros(lanes)
    if op.has("packed"):
        packed = op.raw("packed")[first]
        number, threads = packed % MAX_BARRIERS, packed >> 16 & 0xFFF
    else:
        number, threads = op.raw("a")[first] % MAX_BARRIERS, op.raw("b")[first] & 0xFFF
    with ir.when(number >= op.worker.launch.barrier_count, rare=True):
        op.fail(Stop.BAD_BARRIER, lanes, number)
    with ir.when(threads % WARP_SIZE != 0, rare=True):
        op.fail(Stop.BAD_BARRIER_THREADS, lanes, threads)

    warp.barrier_threads = threads
    warp.barrier_blocks = int(mode != "ARV")
    warp.barrier_reduction = Reduction[op.modifiers["op"]] if mode == "RED" else Reduction.NONE
    if mode == "RED":
        warp.barrier_votes = warp.barrier_votes & ~lanes | ir.mask_of(op.predicate("ps")) & lanes
    with ir.when(lanes == warp.live):
        warp.barrier = number
        pause(op, Stop.ARRIVED, op.pc + 1, lanes)
    disagree = (warp.at_barrier != 0) & (warp.barrier != number)
    warp.barrier = ir.select(disagree, MAX_BARRIERS, number)
    warp.at_barrier |= lanes
    divergence.place(warp, lanes, op.pc + 1)
    op.ends(resumes=True)
    set_aside(op, lanes)


@emits("B2R", unit=Unit.BARRIER)
def barrier_result(op: Op) -> None:
    op.write("d", op.warp.barrier_result)
    op.write("pd", op.warp.barrier_result != 0)


@emits("MEMBAR", unit=Unit.BARRIER)
def fence(op: Op) -> None:
    """Memory is sequentially consistent here. The race check finds fences from the marks on the code."""
