"""How the lanes of one warp split, wait for each other and take turns."""

from __future__ import annotations

from wholeprog.encoding.targets import WARP_SIZE
from wholeprog.simulator.engine.state import CONVERGENCE_BARRIERS, Warp
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import BOOL, U32, Value

WARPSYNC = CONVERGENCE_BARRIERS  # its place in `Warp.members`
# ptxas puts a BSYNC between a lock's acquire and its release, so a BSYNC cannot wait for ever for lanes that
# yield. Waiting for a few yields keeps most warps converged.
PATIENCE = 8


def place(warp: Warp, lanes: Value, pc: Value) -> None:
    warp.lane_pc = ir.select(ir.lanes_in(lanes), pc, warp.lane_pc)


def park(warp: Warp, lanes: Value, pc: Value) -> None:
    """The lanes will go on at `pc` in their turn."""
    place(warp, lanes, pc)
    warp.ready |= lanes


def wait(warp: Warp, lanes: Value, pc: Value, barrier: Value | int) -> None:
    """The lanes will go on at `pc` once their `members` of the barrier have arrived or exited."""
    place(warp, lanes, pc)
    warp.lane_barrier = ir.select(ir.lanes_in(lanes), barrier, warp.lane_barrier)
    warp.waiting |= lanes


def all_here(warp: Warp, lanes: Value, members: Value) -> Value:
    return ir.mask_of(members & (warp.live & ~lanes) != 0) & lanes == 0


@ir.routine(None, Warp, BOOL)
def release(warp: Warp, stuck: Value) -> None:
    """Make ready the waiting lanes that need wait no longer. `stuck`: nothing else in the warp can run."""
    unvisited = ir.Variable(warp.waiting)
    with ir.forever() as sets:
        sets.leave_if(unvisited == 0)
        leader = ir.trailing_zeros(unvisited)
        barrier = warp.lane_barrier[leader]
        members = warp.members[barrier]
        expected = members[leader]
        arrived = ir.mask_of((warp.lane_barrier == barrier) & (members == expected)) & unvisited
        unvisited.set(unvisited & ~arrived)

        missing = expected & warp.live & ~arrived
        impatient = (warp.yields >= PATIENCE) & (missing & warp.yielded != 0)
        # Sets of lanes with different masks leave a WARPSYNC one after another.
        alone = ir.mask_of(warp.lane_pc == warp.lane_pc[leader]) & warp.ready == 0
        # Reconvergence at a BSYNC only saves time, so it gives way where it would hold up real waiting.
        with ir.when(
            ir.select(barrier == WARPSYNC, (missing == 0) & alone, (missing == 0) | impatient | stuck)
        ):
            with ir.when(arrived & warp.collecting != 0):
                place(warp, arrived, warp.lane_pc[leader])
            warp.members[barrier] = ir.select(members == expected, expected & ~arrived, members)
            warp.ready |= arrived
            warp.waiting &= ~arrived
            warp.collecting &= ~arrived
            warp.yielded &= ~arrived
            warp.yields = 0
            sets.leave_if(stuck)


def regroup(warp: Warp, passed_over: Value | int = 0) -> None:
    """Choose the next group, or none. Lanes take turns, and all that are ready at one PC go together."""
    with ir.when(warp.waiting != 0):
        release(warp, ir.FALSE)
        with ir.when(warp.ready == 0):
            release(warp, ir.TRUE)
    ready = warp.ready
    others = ready & ~passed_over
    candidates = ir.select(others != 0, others, ready)
    later = candidates & (-2 << warp.leader)
    leader = ir.trailing_zeros(ir.select(later != 0, later, candidates)) % WARP_SIZE
    pc = ir.Elements(warp.address_of("lane_pc"), U32)[leader]
    group = ir.mask_of(warp.lane_pc == pc) & ready
    warp.leader, warp.pc, warp.group, warp.ready = leader, pc, group, ready & ~group
