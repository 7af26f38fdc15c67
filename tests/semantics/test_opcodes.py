"""Each computing opcode against the scalar reference, on random and edge operands, in both tiers."""

import random
from contextlib import suppress
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from tests.semantics.scalar import MEANINGS, Machine, Thread, Unknown, Within
from tests.semantics.scalar.thread import draw_integer
from tests.support.warp import ALL_LANES, TIERS, Warp
from wholeprog.encoding import sass
from wholeprog.errors import PlanError
from wholeprog.simulator.jit.handlers import handler_for
from wholeprog.simulator.opcodes.emitter import Unsupported

ISAS = ("sm_86", "sm_89", "sm_90", "sm_121")
FILES = {sass.Register: "R", sass.UniformRegister: "UR", sass.Predicate: "P", sass.UniformPredicate: "UP"}
REGISTERS = 32  # few, so that operands often overlap


@cache
def variants_of(opcode):
    """Pairs of a target and a variant: a form with its modifiers chosen.

    Block-scaled products have tests of their own, in tests/sass/test_narrow_matrices.py.
    """
    forms = [(isa, form) for isa in ISAS for form in sass.forms(isa) if form.opcode == opcode]
    variants = [(isa, variant) for isa, form in forms for variant in form.every_variant()]
    return [(isa, variant) for isa, variant in variants if not variant.modifiers.get("scaled")]


def random_operand(rng, role, slot):
    """Unlike the assembler's tests, this wants few registers, and constants that are inside their banks."""
    if slot.default is not None and rng.random() < 0.4:
        return slot.default
    while True:
        with suppress(PlanError):
            low_bit = slot.mask & -slot.mask
            operand = slot.decode(
                rng.choice((rng.getrandbits(128), draw_integer(rng, 32) * low_bit)) & slot.mask
            )
            break
    match operand:
        case sass.Register() | sass.UniformRegister():
            return replace(
                operand,
                index=255 if rng.random() < 0.07 else rng.randrange(0, REGISTERS - 8, min(slot.count, 4)),
            )
        case sass.Predicate() | sass.UniformPredicate() if slot.written:
            return replace(operand, index=rng.choice((3, 4, 5) if role == "pd2" else (0, 1, 2, 6)))
        case sass.Constant():
            return replace(operand, bank=rng.randrange(4), offset=8 * rng.randrange(16))
    return operand


def random_instruction(rng, isa, variant):
    """One that the table can encode."""
    while True:
        operands = {role: random_operand(rng, role, codec.slot) for role, codec in variant.codecs.items()}
        if variant.form.opcode.endswith("MMA"):  # overlapping fragments would be read as two types
            roles = [role for role in ("a", "b", "c", "metadata") if role in operands]
            operands |= {role: replace(operands[role], index=8 * place) for place, role in enumerate(roles)}
        is_guarded = not variant.form.opcode.endswith("MMA") and rng.random() < 0.3
        guard = type(variant.form.guard.default)(6 if is_guarded else 7)
        instruction = sass.Instruction(
            variant.form.opcode, variant.modifiers, sass.FrozenDict(operands), guard
        )
        with suppress(PlanError):
            sass.check(instruction, isa)
            return instruction


def cell_of(warp, file, number, lane):
    if file in ("P", "UP"):
        return int((warp.p if file == "P" else warp.up)[number]) >> lane & 1
    return int(warp.r[number, lane] if file == "R" else warp.ur[number])


def put(warp, file, number, lane, value):
    if file == "P":
        warp.p[number] = int(warp.p[number]) & ~(1 << lane) | bool(value) << lane
    elif file == "UP":
        warp.up[number] = ALL_LANES * bool(value)
    elif file == "R":
        warp.r[number, lane] = value
    elif file == "UR":
        warp.ur[number] = value
    elif isinstance(file, int):
        warp.c[file, number] = value


def state_of(warp):
    return {"R": warp.r[:REGISTERS], "UR": warp.ur[:REGISTERS], "P": warp.p[:7], "UP": warp.up[:7]}


class Trial:
    """An instruction, one warp's worth of operands, and the results that the reference gives for them."""

    def __init__(self, rng, isa, instruction):
        self.isa, self.instruction, self.seed = isa, instruction, rng.getrandbits(32)
        self.machine = machine = Machine(rng, instruction, [0])
        file, guard = FILES[type(instruction.guard)], instruction.guard.index
        if file == "P":
            machine.active = [lane for lane in range(32) if Thread(machine, lane).predicate_at(file, guard)]
        elif guard != 7:
            machine.cell(file, guard, 0, True)
        self.results = {lane: MEANINGS[instruction.opcode](Thread(machine, lane)) for lane in machine.active}

    def load(self, warp, *others):
        noise = np.random.default_rng(self.seed)
        for file, words in state_of(warp).items():
            words[:] = (
                noise.integers(0, 2, 7) * ALL_LANES if file == "UP" else noise.integers(0, 2**32, words.shape)
            )
        for machine in (*reversed(others), self.machine):
            for key, value in machine.cells.items():
                if isinstance(key, tuple):
                    put(warp, *key, value)

    def writes(self):
        for lane, results in self.results.items():
            for role, value in results.items():
                operand = self.instruction.operands.get(role)
                if isinstance(role, tuple):
                    yield *role, lane, value
                elif FILES.get(type(operand)) in ("P", "UP") and operand.index != 7:
                    yield FILES[type(operand)], operand.index, lane, bool(value)
                elif FILES.get(type(operand)) in ("R", "UR") and operand.index != 255:
                    for part in range(sass.operand_width(self.instruction, role, self.isa)):
                        word = value if isinstance(value, Within) else value >> 32 * part & 0xFFFF_FFFF
                        yield FILES[type(operand)], operand.index + part, lane, word

    def check(self, warp, tier):
        self.load(warp)
        warp.run([self.instruction], self.isa, tier)
        found = {file: words.copy() for file, words in state_of(warp).items()}
        writes = [(*place, wanted, cell_of(warp, *place)) for *place, wanted in self.writes()]
        self.load(warp)
        for file, number, lane, wanted, value in writes:
            near = wanted if isinstance(wanted, Within) else Within(wanted, 0)
            assert abs(value - near.bits) <= near.steps, self.describe(
                tier, lane, f"{file}{number} is {value:#x}, not {near.bits:#x}"
            )
            put(warp, file, number, lane, value)
        for file, words in state_of(warp).items():
            assert (found[file] == words).all(), self.describe(tier, 0, f"it changed another {file} register")

    def describe(self, tier, lane, problem):
        cells = [(key, value) for key, value in self.machine.cells.items() if isinstance(key, tuple)]
        read = [
            f"{file}{n}={value:#x}" for (file, n, at), value in cells if at == lane or file not in ("R", "P")
        ]
        text = sass.format_instruction(self.instruction, self.isa)
        return f"{text} ({self.isa}, {tier}), lane {lane}: {problem}; it read {read}"


def check_variant(rng, warp, isa, variant, warps):
    """Whether the device implements it. Each instruction that the reference does not know must be refused."""
    for _ in range(100):
        instruction = random_instruction(rng, isa, variant)
        try:
            trials = [Trial(rng, isa, instruction) for _ in range(warps * (8 if variant.form.uniform else 1))]
        except Unknown:
            with pytest.raises(Unsupported):
                handler_for(instruction, isa)
            continue
        for trial in trials:
            for tier in TIERS:
                trial.check(warp, tier)
        return True
    return False


def covering(rng, variants, features):
    """A few variants which between them have every feature that any has."""
    seen = set()
    for isa, variant in rng.sample(variants, len(variants)):
        if not seen.issuperset(features(isa, variant)):
            seen.update(features(isa, variant))
            yield isa, variant


@pytest.mark.parametrize("opcode", MEANINGS)
def test_every_modifier_agrees_with_the_reference(opcode):
    rng, warp = random.Random(opcode), Warp()
    chosen = covering(rng, variants_of(opcode), lambda isa, variant: [opcode, *variant.modifiers.items()])
    assert any([check_variant(rng, warp, isa, variant, warps=2) for isa, variant in chosen])  # noqa: C419


@pytest.mark.long
@pytest.mark.parametrize("opcode", MEANINGS)
def test_every_form_and_combination_of_modifiers_agrees_with_the_reference(opcode):
    rng, warp = random.Random(f"all of {opcode}"), Warp()
    for isa, variant in covering(
        rng, variants_of(opcode), lambda isa, variant: [variant.form, variant.modifiers]
    ):
        check_variant(rng, warp, isa, variant, warps=1 if opcode.endswith("MMA") else 6)


@pytest.mark.parametrize("target", ["sm_86", "sm_121"])
@pytest.mark.parametrize("count", [4, pytest.param(300, marks=pytest.mark.long)])
def test_the_tiers_agree_on_runs_of_instructions(target, count):
    """A chunk passes values from one instruction to the next, and the interpreter stores them."""
    rng, warp = random.Random(count), Warp()
    everyday = ["FFMA", "FMUL", "FADD", "FSEL", "FMNMX", "IMAD", "IADD3", "DFMA", "ISETP", "MOV"]
    for _ in range(count):
        trials = []
        while len(trials) < 24:
            opcode = rng.choice(
                everyday if rng.random() < 0.7 else [name for name in MEANINGS if "MMA" not in name]
            )
            isa, variant = rng.choice(variants_of(opcode))
            with suppress(Unknown):
                trials += [Trial(rng, isa, random_instruction(rng, isa, variant))] if isa == target else []
        states = []
        for tier in TIERS:
            trials[0].load(warp, *(trial.machine for trial in trials[1:]))
            warp.run([trial.instruction for trial in trials], target, tier)
            states.append({file: words.tolist() for file, words in state_of(warp).items()})
        assert states[0] == states[1], [
            sass.format_instruction(trial.instruction, target) for trial in trials
        ]
