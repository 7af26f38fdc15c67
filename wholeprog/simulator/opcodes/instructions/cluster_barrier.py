"""A cluster's barrier. Warps arrive and wait separately, and it does not wait for those that have exited."""

from __future__ import annotations

from wholeprog.simulator.checks import clocks
from wholeprog.simulator.engine import clusters
from wholeprog.simulator.engine.state import Block, Stop, Watch, Worker
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import U32, Value
from wholeprog.simulator.opcodes.emitter import Op, Unit, emits
from wholeprog.simulator.opcodes.instructions.flow import pause


def _checking(worker: Worker) -> Value:
    return worker.standing_watch & Watch.CHECK != 0


@emits("UCGABAR_ARV", unit=Unit.BARRIER)
def arrive(op: Op) -> None:
    with ir.when(op.mask != 0):
        op.warp.block.cluster_arrivals |= 1 << op.warp.index
        with ir.when(_checking(op.worker), rare=True):
            clocks.arrive_in_cluster(op.worker, op.warp)
        open_if_full(op.worker, op.warp.block)


@emits("UCGABAR_WAIT", unit=Unit.BARRIER, branches=True)
def wait(op: Op) -> None:
    block, own = op.warp.block, 1 << op.warp.index
    with ir.when(block.cluster_arrivals & own != 0):
        block.at_cluster_barrier |= own
        block.runnable &= ~own
        pause(op, Stop.YIELD, op.pc + 1, op.group)
    with ir.when(_checking(op.worker), rare=True):
        clocks.leave_cluster_barrier(op.worker, op.warp)


@ir.routine(None, Worker, Block)
def open_if_full(worker: Worker, block: Block) -> None:
    arrived = ir.Variable(0)
    for each in clusters.each_block(worker, block):
        with ir.when(each.live & ~each.cluster_arrivals != 0):
            ir.give()
        arrived.set(arrived | each.cluster_arrivals)
    with ir.when(_checking(worker) & (arrived != 0), rare=True):
        clocks.open_cluster_barrier(worker, clusters.peer(worker, block, ir.constant(U32, 0)))
    for each in clusters.each_block(worker, block):
        with ir.when(_checking(worker), rare=True):
            for index in ir.each_lane(each.at_cluster_barrier):
                clocks.leave_cluster_barrier(worker, clusters.warp_of(worker, each, index))
        each.runnable |= each.at_cluster_barrier
        each.at_cluster_barrier = each.cluster_arrivals = 0
