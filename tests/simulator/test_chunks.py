"""A chunk gives LLVM many instructions to combine. Whatever it makes of them must equal the interpreter's."""

import random
from contextlib import suppress
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from tests.support.random_sass import random_instruction, random_variant
from tests.support.toolkit import MAIN_TARGETS
from tests.support.warp import ALL_LANES, TIERS, Warp
from wholeprog.encoding import sass
from wholeprog.simulator.jit.handlers import handler_for
from wholeprog.simulator.opcodes.emitter import Unsupported

EVERYDAY = """
    MOV SEL FSEL IADD3 IADD IMAD LEA LOP3 LOP3 SHF PRMT ISETP IMNMX VIMNMX IABS SGXT POPC FLO PLOP3 P2R R2P
    FADD FMUL FFMA FMNMX FSETP I2F F2I F2F F2FP FRND HFMA2 HADD2 DADD DFMA DSETP SHFL VOTE UIADD3 ULOP3 UISETP
""".split()  # noqa: SIM905
REGISTERS = 12  # few, so that results feed later instructions
LENGTH = 24
EDGES = np.array(
    [0, 1, 2, 31, 32, 0x3F80_0000, 0x7F80_0000, 0x7FC0_0001, 0x7FFF_FFFF, 1 << 31, ALL_LANES], np.uint32
)


@cache
def forms_of(target):
    grouped = [[form for form in sass.forms(target) if form.opcode == opcode] for opcode in EVERYDAY]
    return [forms for forms in grouped if forms]


def confined(operand, rng, width):
    match operand:
        case sass.Register() | sass.UniformRegister() if operand.index != sass.RZ.index:
            return replace(operand, index=rng.randrange(0, REGISTERS, width))
        case sass.Constant():
            return replace(operand, bank=0, offset=8 * rng.randrange(8), index=None)
    return operand


def random_step(target, rng):
    while True:
        variant = random_variant(rng.choice(rng.choice(forms_of(target))), rng)
        if variant is None:
            continue
        drawn = random_instruction(variant, rng)
        widths = {access.role: access.count for access in sass.accesses(drawn, target)}
        operands = {role: confined(each, rng, widths.get(role, 1)) for role, each in drawn.operands.items()}
        guard = drawn.guard if rng.random() < 0.3 else type(drawn.guard)(sass.PT.index)
        instruction = replace(drawn.with_operands(**operands), guard=guard)
        with suppress(Unsupported):
            handler_for(instruction, target)
            return instruction


def state_after(instructions, target, tier, seed):
    warp, rng = Warp(), np.random.default_rng(seed)
    for words in (warp.r[:REGISTERS], warp.ur[:REGISTERS], warp.c[0, :16], warp.p[:7]):
        noise = rng.integers(0, 1 << 32, words.shape, np.uint32)
        words[:] = np.where(rng.random(words.shape) < 0.3, rng.choice(EDGES, words.shape), noise)
    warp.up[:7] = rng.integers(0, 2, 7) * ALL_LANES
    warp.run(instructions, target, tier)
    return np.concatenate([warp.r[:REGISTERS].ravel(), warp.ur[:REGISTERS], warp.p, warp.up])


def check_tiers_agree(instructions, target):
    listing = "\n".join(sass.format_instruction(each, target) for each in instructions)
    for seed in range(8):
        np.testing.assert_array_equal(
            *(state_after(instructions, target, tier, seed) for tier in TIERS), listing
        )


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 100))]
)
def test_random_runs_of_instructions(target, seed):
    rng = random.Random(seed)
    check_tiers_agree([random_step(target, rng) for _ in range(LENGTH)], target)


def test_logic_under_a_mask_is_not_miscompiled():
    """The end of fmodf, for which LLVM 22.1 chose a wrong vpternlog."""
    lines = (
        "FSETP.NAN.AND P0, PT, |R6|, |R6|, PT",
        "LOP3.LUT R3, R6, 0x80000000, R2, 0xb8, !PT",
        "FSEL R7, R6, R3, P0",
        "IMAD.WIDE.U32 R2, R0, 0x4, R4",
        "ISETP.EQ.AND P0, PT, RZ, RZ, PT",
    )
    check_tiers_agree([sass.parse_instruction(line, "sm_121") for line in lines], "sm_121")
