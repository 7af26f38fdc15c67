"""Runs a few instructions that only compute, on one warp whose registers the test sets and reads.

warp = Warp()
warp.r[2], warp.r[3] = first, second
warp.run([instruction], "sm_86", tier="compiled")
assert (warp.r[4] == expected).all()
"""

import ctypes
from functools import cache

import numpy as np

from wholeprog.encoding.targets import find_target
from wholeprog.simulator.engine import state
from wholeprog.simulator.jit.chunks import Expectations, write_chunk
from wholeprog.simulator.jit.handlers import handler_for
from wholeprog.simulator.jit.liveness import StepLiveness
from wholeprog.simulator.jit.native.linker import linker
from wholeprog.simulator.jit.steps import Step, build_records

TIERS = ("interpreted", "compiled")
ALL_LANES = 0xFFFF_FFFF
_HANDLER = ctypes.CFUNCTYPE(ctypes.c_uint32, *[ctypes.c_void_p] * 3, ctypes.c_uint32)


@cache
def _prepare(instructions, isa, tier):
    steps = {pc: Step(each, handler_for(each, isa)) for pc, each in enumerate(instructions)}
    records = build_records(steps, (), len(steps) + 1)
    if tier == "compiled":
        (records[0].handler,) = linker().link(
            [write_chunk(isa, steps, range(len(steps)), StepLiveness(steps), Expectations())]
        )
    return records, _HANDLER(records[0].handler)


class Warp:
    """`r[n]` is 32 uint32 lanes, `ur[n]` one, `p[n]` a lane mask, `up[n]` 0 or ALL_LANES, `c[bank]` words."""

    def __init__(self):
        self._memory = np.zeros(state.Warp.size + 256 * 128, np.uint8)
        header = state.Warp.host.from_buffer(self._memory)
        self.r = self._memory[state.Warp.host.registers.offset :].view(np.uint32).reshape(-1, 32)
        self.ur = np.ctypeslib.as_array(header.uniform)
        self.p, self.up = np.ctypeslib.as_array(header.predicates).reshape(2, -1)
        self.p[7] = self.up[7] = ALL_LANES
        self.c = np.zeros((8, 16384), np.uint32)
        self._header, self._worker = header, state.Worker.host()
        for bank, words in enumerate(self.c):
            self._worker.launch.banks[bank] = words.ctypes.data
            self._worker.launch.bank_sizes[bank] = words.nbytes

    def run(self, instructions, target, tier="interpreted", lanes=ALL_LANES):
        """With fewer `lanes` than all, even the compiled tier interprets: guard the instruction instead."""
        records, entry = _prepare(tuple(instructions), find_target(target).isa, tier)
        self._header.live = lanes
        stop = entry(ctypes.byref(self._header), ctypes.byref(self._worker), records, lanes)
        assert stop == state.Stop.UNDECODED, state.Stop(stop)
