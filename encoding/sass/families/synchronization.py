"""Barriers, fences, and operations across a warp."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from wholeprog.encoding.sass.addresses import AddressSlot
from wholeprog.encoding.sass.bits import Choice, always, bits, flag
from wholeprog.encoding.sass.families.addressing import OFFSET, uniform_field
from wholeprog.encoding.sass.families.common import (
    NEEDED_PS,
    PD,
    PS,
    UD,
    D,
    printed,
    register,
    result,
    type_width,
    uniform_register,
    unsigned,
)
from wholeprog.encoding.sass.form import UNIFORM_BIT
from wholeprog.encoding.sass.immediates import ScoreboardSetSlot
from wholeprog.encoding.sass.instruction import SCOREBOARDS
from wholeprog.encoding.sass.isa import AMPERE, BLACKWELL, HOPPER, SINCE_HOPPER
from wholeprog.encoding.sass.operands import RZ, URZ, Immediate, Scoreboard
from wholeprog.encoding.sass.rows import OpcodeRow, row
from wholeprog.encoding.sass.slots import NamedSlot, RegisterField, RegisterSlot, RepeatedRegisterSlot

BARRIER_MODE = Choice("mode", bits(77, 2), "SYNC ARV RED")
BARRIER_REDUCTION = Choice("op", bits(74, 2), "POPC AND OR")
DEFER = flag("defer", 80, "DEFER_BLOCKING")


def _block_barriers() -> Iterator[OpcodeRow]:
    """a is the barrier and b the number of threads, where 0 is the whole block.

    When both are in registers they share one, `packed`: the barrier in bits 0-3, and the number
    in bits 16-27.
    """
    count = unsigned(42, 12, default=Immediate(0))
    layouts: dict[int, dict[str, Any]] = {
        0xB1D: {"a": unsigned(54, 4), "b": count},
        0x51D: {"a": register(32), "b": count},
        0x91D: {"a": unsigned(54, 4), "b": RegisterSlot(RegisterField(32, nonzero=True))},
        0x31D: {"packed": RepeatedRegisterSlot(RegisterField(32))},
    }
    for code, operands in layouts.items():
        counted = {**operands, "b": count.but(default=None)} if operands.get("b") is count else operands
        reduction = [BARRIER_MODE.only("RED"), BARRIER_REDUCTION, DEFER]
        yield row("BAR", code, [BARRIER_MODE.only("SYNC"), DEFER], scoreboards="R", **operands)
        yield row("BAR", code, [BARRIER_MODE.only("ARV")], scoreboards="R", **counted)
        yield row("BAR", code, reduction, scoreboards="R", **operands, ps=NEEDED_PS)


SCOREBOARD = NamedSlot(bits(44, 3), tuple((index, Scoreboard(index)) for index in range(SCOREBOARDS)))
SCOREBOARD_SET = ScoreboardSetSlot(bits(32, SCOREBOARDS), default=Immediate(0))
AT_MOST = flag("le", 47)
MARK = Choice("mark", bits(122, 3), "- ? ? ? ? MARK5", hidden=True)  # cuBLAS has it; its effect is unknown

VOTE_MODE = Choice("mode", bits(72, 2), "ALL ANY EQ")
SHUFFLE_MODE = Choice("mode", bits(58, 2), "IDX UP DOWN BFLY")
LANE, CLAMP = unsigned(53, 5), unsigned(40, 13)
MATCH_MODE = Choice("mode", bits(79), "ALL ANY")
MATCH_TYPE = Choice("type", bits(73), "U32 U64", default="U32")
MATCHED = register(24, type_width("type"))

MBARRIER = AddressSlot(OFFSET, uniform=uniform_field(64))
TRANS64 = always("type", "TRANS64")
ARRIVAL = (always("op", "LDGSTSBAR"), Choice("size", bits(73, 3), "? ? ? ? ? 64"))
# How many Arrivals and Transaction bytes to count: 0, 1, or what the Register holds.
ARRIVAL_COUNT = Choice("count", bits(84, 3), "A1TR A1T0 A0T1 A0TR A0TX ART0", default="A1TR")

# fmt: off
ROWS = [
    *_block_barriers(),
    row("B2R", 0x31C, [Choice("mode", bits(78, 2), "? RESULT")], d=D, pd=PD),

    # Wait until scoreboard a counts at most b, and those in `mask` are clear.
    row("DEPBAR", 0x91A, [AT_MOST.only("LE"), MARK], scoreboards="",
        a=SCOREBOARD, b=unsigned(38, 6), mask=SCOREBOARD_SET),
    row("DEPBAR", 0x91A, [AT_MOST.only("-")], scoreboards="", mask=SCOREBOARD_SET),

    row("MEMBAR", 0x992, [Choice("kind", bits(79, 2), "SC ALL - MMIO"),
                          Choice("scope", bits(76, 3), "CTA SM GPU SYS ? VC")], scoreboards="R"),
    row("FENCE", 0x3C6, [always("kind", "VIEW.ASYNC"), Choice("space", bits(72), "S G")],
        isas=SINCE_HOPPER, scoreboards="W"),
    row("ERRBAR", 0x9AB),
    row("CGAERRBAR", 0x5AB, isas=SINCE_HOPPER),

    row("VOTE", 0x806, [VOTE_MODE], d=D.but(default=RZ), pd=printed(PD), ps=NEEDED_PS),
    row("VOTEU", 0x886, [VOTE_MODE], d=UD.but(default=URZ), pd=printed(PD).but(uniform=True), ps=NEEDED_PS),
    *(row("SHFL", code, [SHUFFLE_MODE], pd=printed(PD), d=D, a=register(24), b=lane, c=clamp)
      for code, lane, clamp in ((0x389, register(32), register(64)), (0x589, register(32), CLAMP),
                                (0x989, LANE, register(64)), (0xF89, LANE, CLAMP))),
    row("MATCH", 0x3A1, [MATCH_MODE.only("ANY"), MATCH_TYPE], unused=[PD], d=D, a=MATCHED),
    row("MATCH", 0x3A1, [MATCH_MODE.only("ALL"), MATCH_TYPE], pd=printed(PD), d=D, a=MATCHED),
    row("REDUX", 0x3C4, [Choice("op", bits(78, 3), "AND OR XOR SUM MIN MAX", default="AND"),
                         Choice("type", bits(73), "U32 S32", default="U32")], d=UD, a=register(24)),
    row("ELECT", 0x82F, isas=SINCE_HOPPER, pd=printed(PD), d=UD, ps=printed(PS)),

    # Barriers in shared memory (mbarrier). ARRIVES arrives once the thread's asynchronous copies are done.
    row("ARRIVES", 0x9B0, ARRIVAL, isas=AMPERE, ones=UNIFORM_BIT, scoreboards="R", address=MBARRIER),
    *(row("ARRIVES", 0x9B0, [*ARRIVAL, Choice("count", bits(start, 2), "- ARVCNT TRANSCNT")], isas=isas,
          ones=UNIFORM_BIT, scoreboards="R", address=MBARRIER)
      for isas, start in ((HOPPER, 70), (BLACKWELL, 76))),
    row("SYNCS", 0x9A7, [always("op", "ARRIVE"), TRANS64, Choice("result", bits(73, 2), "- TMASK RED"),
                         flag("optout", 75), ARRIVAL_COUNT],
        isas=SINCE_HOPPER, ones=UNIFORM_BIT, d=result(2), address=MBARRIER, data=register(32)),
    *(row("SYNCS", 0x5A7, [always("op", "PHASECHK"), TRANS64, flag("trywait", 72)], isas=isas,
          ones=UNIFORM_BIT | 1 << bit, pd=printed(PD), address=MBARRIER, data=register(32))
      for isas, bit in ((HOPPER, 70), (BLACKWELL, 76))),
    row("SYNCS", 0x5B2, [always("op", "EXCH"), always("type", "64")], isas=SINCE_HOPPER, uniform=True,
        ones=UNIFORM_BIT | 1 << 72, d=UD.but(width=2),
        address=AddressSlot(OFFSET, base=None, uniform=uniform_field(24)), data=uniform_register(32, 2)),
    row("SYNCS", 0x9B1, [always("op", "CCTL"), Choice("action", bits(72), "IV WB")], isas=SINCE_HOPPER,
        ones=UNIFORM_BIT, address=MBARRIER),
    row("SYNCS", 0x9B1, [always("op", "CCTL"), Choice("action", bits(72), "IVALL WBALL")], isas=SINCE_HOPPER),
]
# fmt: on
