"""Arrivals at barriers in shared memory.

SM121's instructions for them use another layout, and SM86 code sets up and tests its own with plain stores
and loads. So the barrier keeps SM86's layout, and an arrival becomes a compare-and-swap loop. The low word is
2**30 less the arrivals expected. The high one is the phase bit, over 2**31 less the arrivals still to come.
"""

from __future__ import annotations

from wholeprog.encoding.sass import PT, RZ, Address, Instruction, Register
from wholeprog.regions.lowering.addresses import AddressRules
from wholeprog.regions.lowering.rewriter import Rewriter, nth

_COUNT_BITS = 0x7FFF_FFFF
_A_AND_B, _A_OR_B_AND_C = 0xC0, 0xF8  # LOP3's truth tables


def arrive(out: Rewriter, addresses: AddressRules, arrival: Instruction) -> None:
    """The result, if there is one, is the barrier as it was before."""
    given = arrival.operands["address"]
    assert isinstance(given, Address)
    address = addresses.in_shared_memory(given, takes_uniform=False)
    old, new, lanes, flag = out.register(2), out.register(2), out.register(), out.predicate()
    again, done = out.new_label("again"), out.new_label("done")

    out.emit("VOTE.ANY", lanes, PT, PT)
    if arrival.guard != PT:
        out.emit("BRA", done, guard=~arrival.guard)
    out.place(again)
    out.emit("LDS.64", old, address)
    out.emit("IADD", nth(new, 1), nth(old, 1), 1)
    out.emit("LOP3.LUT", flag, RZ, nth(new, 1), _COUNT_BITS, RZ, _A_AND_B, ~PT)
    out.emit("IADD", new, old, 1 << 30)  # the last arrival has carried into the phase, and counts afresh
    out.emit("LOP3.LUT", nth(new, 1), nth(new, 1), _COUNT_BITS, new, _A_OR_B_AND_C, ~PT, guard=~flag)
    out.emit("MOV", new, old)
    out.emit("ATOMS.CAST.SPIN.64", flag, address, old, new)
    out.emit("BRA", again, guard=~flag)
    result = arrival.operands.get("d", RZ)
    assert isinstance(result, Register)
    if result != RZ:
        out.emit("MOV.64", result, old)
    out.place(done)
    out.emit("WARPSYNC", lanes)  # what follows may count on the threads being together
