"""Special registers."""

from __future__ import annotations

from collections.abc import Callable

from wholeprog.encoding.targets import LOCAL_WINDOW_BYTES, find_target
from wholeprog.simulator.engine.state import WARP_TURN
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import LANE_IDS, U32, U64, WORDS, Value
from wholeprog.simulator.opcodes.emitter import Op, Unit, Unsupported, emits

_CYCLES_A_NANOSECOND = 2


def _thread_id(op: Op, axis: int) -> Value:
    return ir.Elements(op.worker.launch.thread_ids, WORDS)[3 * op.warp.index + axis]


def _clock(op: Op) -> Value:
    return op.worker.start_cycle + op.worker.spent + (WARP_TURN - op.fuel).bitcast(U64)


def _sm(op: Op) -> Value:
    return op.warp.block.number.to(U32) % op.worker.launch.sm_count


# A 64-bit value has its upper half in the next special register.
_SPECIAL: dict[str, Callable[[Op], Value]] = {
    "SRZ": lambda op: ir.constant(U64, 0),
    "SR_LANEID": lambda op: LANE_IDS,
    "SR_TID": lambda op: _thread_id(op, 0) | _thread_id(op, 1) << 16 | _thread_id(op, 2) << 26,
    "SR_TID.X": lambda op: _thread_id(op, 0),
    "SR_TID.Y": lambda op: _thread_id(op, 1),
    "SR_TID.Z": lambda op: _thread_id(op, 2),
    "SR_NTID": lambda op: op.worker.launch.threads,
    "SR_CTAID.X": lambda op: op.warp.block.position[0],
    "SR_CTAID.Y": lambda op: op.warp.block.position[1],
    "SR_CTAID.Z": lambda op: op.warp.block.position[2],
    "SR_EQMASK": lambda op: 1 << LANE_IDS,
    "SR_LTMASK": lambda op: ~(-1 << LANE_IDS),
    "SR_LEMASK": lambda op: ~(-2 << LANE_IDS),
    "SR_GTMASK": lambda op: -2 << LANE_IDS,
    "SR_GEMASK": lambda op: -1 << LANE_IDS,
    "SR_VIRTID": lambda op: LANE_IDS | op.warp.index << 8 | _sm(op) << 20,
    "SR_VIRTUALSMID": _sm,
    "SR_SMEMSZ": lambda op: op.worker.launch.shared_size,
    "SR_SWINLO": lambda op: op.worker.launch.shared_window,
    "SR_SWINHI": lambda op: op.worker.launch.shared_window >> 32,
    "SR_LWINLO": lambda op: op.worker.launch.local_window,
    "SR_LWINHI": lambda op: op.worker.launch.local_window >> 32,
    "SR_LWINSZ": lambda op: ir.constant(U32, LOCAL_WINDOW_BYTES),
    "SR_LMEMLOSZ": lambda op: op.worker.launch.local_low,
    "SR_LMEMHIOFF": lambda op: op.worker.launch.local_high,
    "SR_BARRIERALLOC": lambda op: op.worker.launch.barrier_count,
    "SR_CLOCK": _clock,
    "SR_CLOCKLO": _clock,
    "SR_CLOCKHI": lambda op: _clock(op) >> 32,
    "SR_GLOBALTIMERLO": lambda op: _clock(op) // _CYCLES_A_NANOSECOND,
    "SR_GLOBALTIMERHI": lambda op: _clock(op) // _CYCLES_A_NANOSECOND >> 32,
    "SR_VIRTCFG": lambda op: ir.constant(U32, find_target(op.isa).warps_per_sm << 8),
    "SR_CgaCtaId": lambda op: op.warp.block.rank,
    # It only chooses between two copies of some words of bank 0, and the planner writes both.
    "SR_CgaSize": lambda op: ir.constant(U32, 0),
    "SR_GpcLocalCgaId": lambda op: ir.constant(U32, 0),
}


@emits("S2R", "S2UR", "CS2R", "CS2UR", unit=Unit.CONTROL)
def read_special(op: Op) -> None:
    name = op.special("a")
    if name not in _SPECIAL:
        raise Unsupported(name)
    op.write("d", _SPECIAL[name](op).to(U64 if op.modifiers.get("size") == "64" else U32))
