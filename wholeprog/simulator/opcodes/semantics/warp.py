"""Instructions that carry values between the lanes of a warp."""

from __future__ import annotations

from typing import Any

from wholeprog.encoding.targets import WARP_SIZE
from wholeprog.simulator.checks import events
from wholeprog.simulator.engine.state import Watch
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import LANE_IDS, S32, U32, U64, Value
from wholeprog.simulator.opcodes.emitter import Op, Unit
from wholeprog.simulator.opcodes.semantics.definition import computes, flag, joined, pick

# LLVM's name for each reduction of unsigned and of signed words, with the value that changes nothing.
REDUCTIONS = {
    "AND": (("and", -1),) * 2,
    "OR": (("or", 0),) * 2,
    "XOR": (("xor", 0),) * 2,
    "SUM": (("add", 0),) * 2,
    "MIN": (("umin", -1), ("smin", 2**31 - 1)),
    "MAX": (("umax", 0), ("smax", -(2**31))),
}


def first_active(op: Op, value: Value) -> Value:
    return value[ir.trailing_zeros(op.mask) & WARP_SIZE - 1]


def all_equal(op: Op, value: Value) -> Value:
    return ir.mask_of(value != first_active(op, value)) & op.mask == 0


@computes("SHFL", Unit.WARP, "mode")
def shuffle(op: Op) -> None:
    """`c` holds the last lane of a segment, and from bit 8 the mask of the lane bits that number segments.

    A lane whose source is out of range keeps its own value. An inactive source gives 0: CUDA leaves that
    undefined, but NVIDIA's own reduction sample counts on it.
    """
    mode = pick(op, "mode", {mode: mode for mode in ("IDX", "UP", "DOWN", "BFLY")})
    words, b, c = ir.select(op.active, op.raw("a"), 0), op.raw("b"), op.raw("c")
    if op.mask.known is None:
        with ir.when((op.mask != ir.ALL_LANES) & (op.worker.standing_watch & Watch.CHECK != 0), rare=True):
            events.shuffled(op.warp, op.worker, op.record, op.mask, _source_lanes(mode, b, c)[0])
    if b.known is not None and c.known is not None:
        sources = [_source_lane(mode, lane, b.known, c.known) for lane in range(WARP_SIZE)]
        op.write("pd", ir.constant_vector(ir.BOOL, [int(valid) for _, valid in sources]))
        lanes = [source if valid else lane for lane, (source, valid) in enumerate(sources)]
        op.write("d", ir.shuffle(ir.per_lane(words), lanes))
        return
    read_lanes, in_range = _source_lanes(mode, b, c)
    op.write("pd", in_range)
    op.write("d", ir.permute(words, read_lanes))


def _source_lanes(mode: str, b: Value, c: Value) -> tuple[Value, Value]:
    """The lane that each reads, and whether the one that it asked for is in range."""
    source, valid = _source_lane(mode, LANE_IDS.bitcast(S32), b.bitcast(S32), c.bitcast(S32))
    return ir.select(valid, source.bitcast(U32), LANE_IDS), valid


def _source_lane(mode: str, lane: Any, b: Any, c: Any) -> tuple[Any, Any]:
    """The lane to read and whether it is in range, from Python's integers or from native ones."""
    b, segment = b & 31, c >> 8 & 31
    first = lane & segment
    limit = first | c & 31 & ~segment
    if mode == "UP":
        return lane - b, lane - b >= limit
    source = first | b & ~segment if mode == "IDX" else lane + b if mode == "DOWN" else lane ^ b
    return source, source <= limit


@computes("VOTE VOTEU", Unit.WARP, "mode")
def vote(op: Op) -> None:
    ballot = ir.mask_of(op.predicate("ps")) & op.mask
    everyone, anyone = ballot == op.mask, ballot != 0
    op.write("d", ballot)
    op.write("pd", pick(op, "mode", {"ALL": everyone, "ANY": anyone, "EQ": everyone | ~anyone}))


@computes("MATCH", Unit.WARP, "mode type")
def match(op: Op) -> None:
    """ANY gives each lane the mask of its equals. ALL gives the active mask if all are equal, or else 0."""
    value = op.raw("a", pick(op, "type", {"U32": U32, "U64": U64}))
    if pick(op, "mode", {"ALL": True, "ANY": False}):
        same = all_equal(op, value)
        op.write("pd", same)
        op.write("d", ir.select(same, op.mask, 0))
        return
    equals = ir.Variable(ir.constant(ir.WORDS, 0))
    for lane in ir.each_lane(op.mask):
        equals.set(equals | ir.select(value == value[lane], 1 << lane, 0))
    op.write("d", equals.get())


@computes("REDUX", Unit.WARP, "op type")
def reduce(op: Op) -> None:
    name, neutral = pick(op, "op", REDUCTIONS)[pick(op, "type", {"U32": 0, "S32": 1})]
    op.write("d", ir.reduce(name, ir.select(op.active, ir.per_lane(op.raw("a")), neutral)))


@computes("R2UR", Unit.WARP, "mode accumulate")
def make_uniform(op: Op) -> None:
    """The first active lane's value. `pd` tells whether any other differs; .OR accumulates that.

    Published probes of an RTX 5090 found no difference in .FILL or .BROADCAST.
    """
    pick(op, "mode", dict.fromkeys(("", "FILL", "BROADCAST")))
    op.write("d", op.raw("a"))
    if not op.discards("pd"):
        differs = ~all_equal(op, op.raw("a"))
        op.write("pd", differs | op.predicate("pd") if flag(op, "accumulate") else differs)


@computes("ELECT", Unit.WARP)
def elect(op: Op) -> None:
    """The first active lane in which `ps` holds."""
    leader = ir.trailing_zeros(ir.mask_of(op.predicate("ps")) & op.mask)
    op.write("d", leader)
    op.write("pd", leader == LANE_IDS)


@computes("MOVM", Unit.WARP, "size layout")
def move_matrix(op: Op) -> None:
    """Transposes 8 x 8 halves, or with .U4TO8 widens 8 x 32 nibbles. Rows are laid out as for a multiply."""
    words = ir.per_lane(op.raw("a"))
    if pick(op, "layout", {"MT88": True, "M832": False}):
        halves = words.bitcast(ir.U16.vector(64))
        op.write(
            "d", ir.shuffle(halves, [place % 8 * 8 + place // 8 for place in range(64)]).bitcast(ir.WORDS)
        )
        return
    for part in (0, 1):
        source = ir.shuffle(words, [lane // 4 * 4 + 2 * part + lane % 4 // 2 for lane in range(WARP_SIZE)])
        nibbles = source >> (LANE_IDS & 1) * 16
        op.write("d", joined(*((nibbles >> 4 * place & 15).to(ir.U8) for place in range(4))), part)
