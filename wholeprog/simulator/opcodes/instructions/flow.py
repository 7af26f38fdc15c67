"""Branches, calls, exits and reconvergence.

A call is a jump, since compiled code keeps its return address in registers. A definition either leaves, or
falls through with every lane that reached it.
"""

from __future__ import annotations

from wholeprog.encoding.targets import INSTRUCTION_BYTES
from wholeprog.simulator.engine import divergence
from wholeprog.simulator.engine.state import Stop
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import S32, U32, U64, Value
from wholeprog.simulator.opcodes.emitter import Op, Unit, Unsupported, emits


def _condition(op: Op) -> Value:
    condition = op.predicate("ps") if op.has("ps") else ir.TRUE
    return condition & op.predicate("ps2") if op.has("ps2") else condition


def _acting(op: Op, *, leaves: bool = False, resumes: bool = False) -> Value:
    """The lanes in which both the guard and the predicate operands hold."""
    condition = _condition(op)
    if condition.known != 1:
        return op.mask & ir.mask_of(condition)
    if leaves:
        op.ends(resumes=resumes)
    return op.mask


def set_aside(op: Op, lanes: Value) -> None:
    """Go on with the rest of the group, if there is any."""
    rest = op.group & ~lanes
    with ir.when(rest != 0):
        op.goto(op.record[1], rest)
    op.stop(Stop.REGROUP)


def pause(op: Op, reason: Stop, pc: Value, lanes: Value) -> None:
    op.warp.pc, op.warp.group = pc, lanes
    op.stop(reason)


def _jump(op: Op, lanes: Value) -> None:
    target, rest = op.target("target"), op.group & ~lanes
    with ir.when(lanes != 0):
        with ir.when(rest != 0, rare=True):
            divergence.park(op.warp, rest, op.pc + 1)
        if op.modifiers.get("spins"):  # see `ordering.spin_loops`
            pause(op, Stop.SPINNING, target, lanes)
        with ir.when(op.fuel <= 0, rare=True):
            pause(op, Stop.OUT_OF_FUEL, target, lanes)
        op.goto(op.record[(target - op.pc).bitcast(S32)], lanes)


def _jump_each(op: Op, lanes: Value) -> None:
    """To a register's value plus the target, which is a byte offset or an address."""
    if op.modifiers.get("mode") == "ABS":
        offsets = op.raw("b", U64) - op.worker.launch.code_address
    else:
        offsets = op.number("target").bitcast(S32).to(U64)
    offsets = offsets + op.raw("a", U64) if op.has("a") else offsets
    wrong = lanes & ir.mask_of((offsets >= op.worker.launch.code_limit) | (offsets % INSTRUCTION_BYTES != 0))
    with ir.when(wrong != 0, rare=True):
        op.fail(Stop.BAD_JUMP, wrong, offsets[ir.trailing_zeros(wrong)])
    with ir.when(lanes != 0):
        divergence.park(op.warp, lanes, offsets.to(U32) // INSTRUCTION_BYTES)
        set_aside(op, lanes)


@emits("BRA", unit=Unit.CONTROL, branches=True)
def branch(op: Op) -> None:
    mode = op.modifiers["mode"]
    if mode not in ("DIV", "CONV"):
        _jump(op, _acting(op, leaves=True))
        return
    lanes = _acting(op)  # only what counts as present: the whole group branches, or none of it
    expected = op.warp.live & op.read("a") if op.has("a") else op.warp.live
    converged = expected & ~lanes == 0
    _jump(op, ir.select(converged if mode == "CONV" else ~converged, op.group, 0))


@emits("CALL", unit=Unit.CONTROL, branches=True)
def call(op: Op) -> None:
    jump = _jump if op.has("target") and not op.has("a") else _jump_each
    jump(op, _acting(op, leaves=True, resumes=True))


@emits("RET", "BRX", "BRXU", unit=Unit.CONTROL, branches=True)
def jump_indirectly(op: Op) -> None:
    if op.modifiers.get("mode") in ("DIV", "CONV"):
        raise Unsupported(f"{op.opcode}.{op.modifiers['mode']}")
    _jump_each(op, _acting(op, leaves=True))


@emits("EXIT", unit=Unit.CONTROL, branches=True)
def exit_threads(op: Op) -> None:
    lanes = _acting(op, leaves=True)
    with ir.when(lanes != 0):
        op.warp.live &= ~lanes
        set_aside(op, lanes)


@emits("BPT", unit=Unit.CONTROL, branches=True)
def trap(op: Op) -> None:
    op.ends(resumes=False)
    op.fail(Stop.TRAP, op.mask)


@emits("YIELD", "NANOSLEEP", unit=Unit.SLEEP, branches=True)
def let_others_run(op: Op) -> None:
    with ir.when(_acting(op, leaves=True, resumes=True) != 0):
        pause(op, Stop.YIELD, op.pc + 1, op.group)


@emits(
    "NOP", "PMTRIG", "PREEXIT", "ACQBULK", "ERRBAR", "CGAERRBAR", "FENCE", "CCTL", "CCTLL", unit=Unit.CONTROL
)
def do_nothing(op: Op) -> None:
    """There are no caches to control, and a launch starts only when its predecessor has ended."""


@emits("USETMAXREG", unit=Unit.CONTROL)
def resize_registers(op: Op) -> None:
    """Every warp has room for the most that any asks for, so a request is always granted."""
    op.write("pd", ir.TRUE)


@emits("USETSHMSZ", unit=Unit.CONTROL)
def shrink_shared(op: Op) -> None:
    """The block keeps its shared memory here, so an access to the part that it gave up is not noticed."""


@emits("LEPC", unit=Unit.CONTROL)
def load_pc(op: Op) -> None:
    offset = op.number("target") if op.has("target") else op.pc * INSTRUCTION_BYTES
    op.write("d", op.worker.launch.code_address + offset.bitcast(S32).to(U64))


@emits("RPCMOV", unit=Unit.CONTROL)
def move_return_address(op: Op) -> None:
    """ptxas uses the pair as two more registers."""
    words = op.warp.return_address
    if op.special("d").startswith("Rpc"):
        half = op.special("d") == "Rpc.HI"
        words[half] = ir.select(op.active, op.raw("a"), words[half])
    else:
        op.write("d", words[op.special("a") == "Rpc.HI"])


def _set_members(op: Op, barrier: Value | int, lanes: Value, members: Value | int) -> None:
    op.warp.members[barrier] = ir.select(ir.lanes_in(lanes), members, op.warp.members[barrier])


@emits("BSSY", unit=Unit.CONTROL)
def expect_reconvergence(op: Op) -> None:
    lanes = _acting(op)
    _set_members(op, op.number("barrier"), lanes, lanes)


@emits("BREAK", unit=Unit.CONTROL)
def leave_reconvergence(op: Op) -> None:
    op.warp.members[op.number("barrier")] &= ~_acting(op)


@emits("BMOV", unit=Unit.CONTROL)
def move_barrier(op: Op) -> None:
    if op.special("d").startswith("B"):
        _set_members(op, op.number("d"), op.mask, op.raw("a"))
        return
    op.write("d", op.warp.members[op.number("a")])
    if op.modifiers["clear"]:
        _set_members(op, op.number("a"), op.mask, 0)


@emits("BSYNC", unit=Unit.CONTROL, branches=True)
def reconverge(op: Op) -> None:
    lanes, barrier = _acting(op), op.number("barrier")
    with ir.when(~divergence.all_here(op.warp, lanes, op.warp.members[barrier])):
        divergence.wait(op.warp, lanes, op.pc + 1, barrier)
        set_aside(op, lanes)


@emits("WARPSYNC", unit=Unit.CONTROL, branches=True)
def synchronize_warp(op: Op) -> None:
    warp, lanes = op.warp, _acting(op)
    members = op.raw("mask") if op.has("mask") else ir.constant(U32, ir.ALL_LANES)
    strangers = lanes & ir.mask_of(members & 1 << ir.LANE_IDS == 0)
    with ir.when(strangers != 0, rare=True):
        op.fail(Stop.BAD_MASK, strangers, members[ir.trailing_zeros(strangers)])
    collective = op.modifiers["mode"] == "COLLECTIVE"
    if collective:
        warp.lane_resume = ir.select(ir.lanes_in(lanes), op.target("target"), warp.lane_resume)
    complete = divergence.all_here(warp, lanes, members)
    if op.modifiers["mode"]:  # what follows must see no lanes but the members
        complete = complete & (ir.mask_of(members & op.group != op.group) & lanes == 0)
    with ir.when(~complete):
        _set_members(op, divergence.WARPSYNC, lanes, members)
        if collective:
            warp.collecting |= lanes
        divergence.wait(warp, lanes, op.pc + 1, divergence.WARPSYNC)
        set_aside(op, lanes)


@emits("ENDCOLLECTIVE", unit=Unit.CONTROL, branches=True)
def end_collective(op: Op) -> None:
    lanes = _acting(op, leaves=True, resumes=True)
    divergence.park(op.warp, lanes, op.warp.lane_resume)
    set_aside(op, lanes)
