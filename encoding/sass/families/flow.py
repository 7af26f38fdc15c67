"""Branches, calls and reconvergence. Each acts only in threads where both its guard and ps are true."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from wholeprog.encoding.sass.bits import Bits, Choice, always, bits, flag
from wholeprog.encoding.sass.families.common import PS, B, D, register, result, uniform_register, unsigned
from wholeprog.encoding.sass.form import UNIFORM_BIT
from wholeprog.encoding.sass.immediates import IntegerSlot, TargetSlot
from wholeprog.encoding.sass.isa import AMPERE, BEFORE_BLACKWELL, BLACKWELL, HOPPER, SINCE_HOPPER
from wholeprog.encoding.sass.operands import ConvergenceBarrier, Immediate, SpecialRegister
from wholeprog.encoding.sass.rows import OpcodeRow, row
from wholeprog.encoding.sass.slots import NamedSlot, PredicateSlot

CONVERGENCE_BARRIERS = tuple((index, ConvergenceBarrier(index)) for index in range(16))
BARRIER = NamedSlot(bits(16, 4), CONVERGENCE_BARRIERS)
SAVED_BARRIER = NamedSlot(bits(24, 6), CONVERGENCE_BARRIERS)
RETURN_ADDRESS = NamedSlot(bits(31), ((0, SpecialRegister("Rpc.LO")), (1, SpecialRegister("Rpc.HI"))))

# With a lane mask in a, DIV branches if those lanes are not all here, and CONV if they are.
BRANCH_MODE = Choice("mode", bits(32, 2), "- U DIV CONV")
RETURN_MODE = Choice("mode", bits(85), "REL ABS")
NO_INCREMENT, NO_DECREMENT = flag("noinc", 86), flag("nodec", 86)  # of the depth of calls
CODE_ADDRESS = register(24, 2)
SIZE_32 = always("size", "32")


def _jumps(isas: tuple[str, ...], field: Bits, mask_inverted: int) -> Iterator[OpcodeRow]:
    """Where a register comes before the target, the jump is to their sum."""
    target = TargetSlot(field)
    added = target.but(added=True)
    distance = added.but(prints_distance=True, default=Immediate(0))  # nvdisasm leaves out a distance of 0
    displacement = IntegerSlot(field, is_signed=True, scale=4, width=2, added=True, default=Immediate(0))
    address = IntegerSlot(Bits((*field.runs[:-1], (34, 47))), scale=4, width=2)
    any_lane = [flag("any", 84)] if isas != AMPERE else []
    jump = partial(row, isas=isas, scoreboards="", ps=PS)
    call, absolute_call = ([always("mode", mode), NO_INCREMENT] for mode in ("REL", "ABS"))
    # fmt: off
    yield jump("BRA", 0x947, [BRANCH_MODE, *any_lane], target=target,
               legal=lambda modifiers: modifiers["mode"] == "U" or not modifiers["any"])
    yield jump("BRA", 0x947, [BRANCH_MODE.only("DIV CONV")], ones=UNIFORM_BIT,
               a=uniform_register(24, invert=mask_inverted), target=target)
    yield jump("BRA", 0x547, [BRANCH_MODE.only("U"), *any_lane], ones=UNIFORM_BIT,
               ps2=PredicateSlot(24, uniform=True), target=target)
    yield jump("BRX", 0x949, a=CODE_ADDRESS, target=distance)
    yield jump("BRXU", 0x958, [BRANCH_MODE], ones=UNIFORM_BIT, a=uniform_register(24, 2), target=distance)
    yield jump("CALL", 0x944, call, target=target)
    yield jump("CALL", 0x344, call, a=CODE_ADDRESS, target=added)
    yield jump("CALL", 0x943, absolute_call, b=address)
    yield jump("CALL", 0x343, absolute_call, a=CODE_ADDRESS, b=displacement)
    yield jump("RET", 0x950, [RETURN_MODE.only("REL"), NO_DECREMENT], a=CODE_ADDRESS, target=added)
    yield jump("RET", 0x950, [RETURN_MODE.only("ABS"), NO_DECREMENT],
               a=CODE_ADDRESS, b=displacement.but(printed_on=isas))
    # fmt: on


def _reconvergence(isas: tuple[str, ...], kinds: str) -> Iterator[OpcodeRow]:
    kind = Choice("kind", bits(72, 2), kinds)
    step = partial(row, isas=isas, scoreboards="", ps=PS)
    yield step("BSSY", 0x945, [kind], barrier=BARRIER.but(written=True), target=TargetSlot(bits(34, 30)))
    yield step("BSYNC", 0x941, [kind], barrier=BARRIER)
    yield step("BREAK", 0x942, [kind.only("- RELIABLE")], barrier=BARRIER.but(written=True, also_read=True))


FAR_FIELD = bits(16, 8) + bits(34, 48)
SYNC_MODE = Choice("mode", bits(85, 2), "- EXCLUSIVE COLLECTIVE")
ALL_LANES = always("all", "ALL")
SLEEP = (flag("random", 86, "RAND"), flag("warp", 85))

# fmt: off
ROWS = [
    *_jumps(AMPERE, bits(34, 48), mask_inverted=30),
    *_jumps(HOPPER, FAR_FIELD, mask_inverted=30),
    *_jumps(BLACKWELL, FAR_FIELD, mask_inverted=82),
    row("EXIT", 0x94D, [Choice("mode", bits(84, 2), "- KEEPREFCOUNT PREEMPTED"), flag("no_atexit", 86)],
        scoreboards="", ps=PS),
    row("LEPC", 0x34E, d=result(2)),
    row("LEPC", 0x94E, isas=SINCE_HOPPER, d=result(2), target=TargetSlot(bits(24, 58), scale=1)),
    row("RPCMOV", 0x352, [SIZE_32], d=RETURN_ADDRESS, a=register(32, reuse=123)),
    row("RPCMOV", 0x353, [SIZE_32], d=D, a=RETURN_ADDRESS),

    *_reconvergence(BEFORE_BLACKWELL, "-"),
    *_reconvergence(BLACKWELL, "- RELIABLE RECONVERGENT"),
    row("BMOV", 0x355, [SIZE_32, flag("clear", 84).only("-")], scoreboards="W", d=D, a=SAVED_BARRIER),
    row("BMOV", 0x355, [SIZE_32, flag("clear", 84).only("CLEAR")], scoreboards="W",
        d=D, a=SAVED_BARRIER.but(written=True, also_read=True)),
    row("BMOV", 0x356, [SIZE_32], scoreboards="R", d=SAVED_BARRIER.but(written=True), a=register(32)),
    row("BMOV", 0x156, [SIZE_32], scoreboards="", d=SAVED_BARRIER.but(written=True), a=B.but(takes="ICU")),

    row("WARPSYNC", 0x148, isas=AMPERE, scoreboards="", ps=PS, mask=B.but(reuse_on=())),
    row("WARPSYNC", 0x348, [Choice("mode", bits(86), "? EXCLUSIVE")], isas=AMPERE, scoreboards="",
        ps=PS, mask=register(32)),
    row("WARPSYNC", 0x348, [SYNC_MODE.only("- EXCLUSIVE")], isas=SINCE_HOPPER, scoreboards="",
        ps=PS, mask=register(24)),
    row("WARPSYNC", 0x948, [ALL_LANES], isas=SINCE_HOPPER, scoreboards="", ps=PS),
    # A collective runs up to ENDCOLLECTIVE with all the lanes of its mask; the target is just after that.
    row("WARPSYNC", 0x348, [SYNC_MODE.only("COLLECTIVE")], isas=SINCE_HOPPER, scoreboards="",
        ps=PS, mask=register(24), target=TargetSlot(FAR_FIELD)),
    row("WARPSYNC", 0x948, [SYNC_MODE.only("COLLECTIVE"), ALL_LANES], isas=SINCE_HOPPER, scoreboards="",
        ps=PS, target=TargetSlot(FAR_FIELD)),
    row("ENDCOLLECTIVE", 0x91B, isas=SINCE_HOPPER, ps=PS),

    row("NOP", 0x918),
    row("YIELD", 0x946, scoreboards="", ps=PS),
    row("NANOSLEEP", 0x15D, SLEEP, isas=AMPERE, scoreboards="", ps=PS, a=B.but(reuse_on=())),
    row("NANOSLEEP", 0x15D, [*SLEEP, flag("syncs", 84)], isas=SINCE_HOPPER, scoreboards="",
        ps=PS, a=B.but(reuse_on=())),
    row("BPT", 0x95C, [Choice("mode", bits(84, 3), "? ? ? TRAP INT")], scoreboards="",
        a=unsigned(34, 3, default=Immediate(0))),
    row("PMTRIG", 0x801, ps=PS, mask=unsigned(32, 16)),
    # Programmatic dependent launch: let the next grid start, and wait for the one before.
    row("PREEXIT", 0x82D, isas=SINCE_HOPPER),
    row("ACQBULK", 0x82E, isas=SINCE_HOPPER),
]
# fmt: on
