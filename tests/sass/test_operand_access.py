"""The registers that the table says an instruction touches are those that the software device touches.

The hazard checker, the scheduler and the lowering trust the table, and nvdisasm cannot confirm it. The
device's handlers are written apart from it, and compiled code gives right answers only if they are right.
"""

import random
from dataclasses import replace

import pytest

from tests.support.random_sass import covering_variants, random_instruction
from wholeprog.encoding import sass
from wholeprog.encoding.sass.isa import EVERY_ISA
from wholeprog.encoding.targets import find_target
from wholeprog.simulator.jit.handlers import handler_for
from wholeprog.simulator.jit.steps import Step
from wholeprog.simulator.opcodes.emitter import Unsupported


def in_table(instruction, target, written):
    """The registers of each operand."""
    return [
        {(access.file, index) for index in access.indices}
        for access in sass.accesses(instruction, target)
        if access.written == written and access.file != "B" and access.role != "guard"
    ]


def without_policies(instruction):
    """A random cache policy may overlap an operand that the device does read."""
    operands = instruction.operands
    kept = {role: sass.CachePolicy(sass.URZ) for role in operands if role == "policy"}
    if getattr(operands.get("address"), "descriptor", None):
        kept["address"] = replace(operands["address"], descriptor=sass.URZ)
    return instruction.with_operands(**kept)


def disagreement(instruction, target):
    instruction = without_policies(instruction)
    try:
        step = Step(instruction, handler_for(instruction, find_target(target).isa))
    except Unsupported:
        return None
    read, written = step.locations(step.handler.reads), step.locations(step.handler.writes)
    sources, results = (in_table(instruction, target, side) for side in (False, True))
    # The device may pass over a whole source that cannot matter to it, such as a cache policy.
    unread = [each - read for each in sources if each & read]
    differences = {
        "only one writes": written ^ set().union(*results),
        "only the device reads": read.difference(*sources),
        "the device reads only part": set().union(*unread),
    }
    found = {what: sorted(registers) for what, registers in differences.items() if registers}
    return found and f"{sass.format_instruction(instruction.with_control(None), target)} {found}"


@pytest.mark.parametrize(
    ("target", "share"),
    [("sm_86", 7), ("sm_121", 7), *(pytest.param(isa, 1, marks=pytest.mark.long) for isa in EVERY_ISA)],
)
def test_the_table_and_the_handlers_agree(target, share):
    rng = random.Random(0)
    variants = [each for form in sass.forms(target) for each in covering_variants(form, rng)][::share]
    assert (
        list(filter(None, (disagreement(random_instruction(each, rng), target) for each in variants))) == []
    )


def test_a_wrong_width_would_be_noticed(monkeypatch):
    load, accesses = sass.parse_instruction("LDS.64 R2, [R0]", "sm_86"), sass.accesses
    assert not disagreement(load, "sm_86")
    monkeypatch.setattr(
        sass, "accesses", lambda *given: [replace(each, count=1) for each in accesses(*given)]
    )
    assert "only one writes" in disagreement(load, "sm_86")
