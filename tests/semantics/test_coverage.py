"""Every form in the instruction table has semantics, and a variant that has none faults."""

import random
import re

import pytest

import wholeprog as wp
from tests.semantics.scalar import MEANINGS
from tests.support.random_sass import covering_variants, random_instruction
from wholeprog.encoding import sass
from wholeprog.simulator.jit.handlers import definitions, handler_for
from wholeprog.simulator.opcodes.emitter import Unsupported

ISAS = ("sm_86", "sm_89", "sm_90", "sm_121")

# The computing variants that nvdisasm names, but that no source explains. docs/conformance.md lists them.
UNEXPLAINED = re.compile(r"HFMA2.*\.OOB|U?I2IP\.\w+\.S32$|U?F2FP(\.RELU)?\.E\dM\d")


def refusal(variant, rng):
    """Why an instruction of this variant cannot run, with its optional predicates left out; or None."""
    slots = variant.form.slots.items()
    defaults = {role: slot.default for role, slot in slots if role[0] == "p" and slot.default is not None}
    try:
        handler_for(random_instruction(variant, rng).with_operands(**defaults), variant.form.isa.name)
    except Unsupported as reason:
        return str(reason)
    return None


def test_every_opcode_is_defined_and_each_that_computes_has_a_reference():
    assert {form.opcode for isa in ISAS for form in sass.forms(isa)} == set(definitions())
    computing = {name for name, each in definitions().items() if ".semantics." in each.write.__module__}
    assert computing | {"QMMA"} == set(MEANINGS)  # it is defined beside its block-scaled forms


@pytest.mark.parametrize(
    "isa", ["sm_86", "sm_121", *(pytest.param(isa, marks=pytest.mark.long) for isa in ("sm_89", "sm_90"))]
)
def test_every_computing_form_has_semantics(isa):
    rng = random.Random(isa)
    for form in sass.forms(isa):
        if form.opcode in MEANINGS:
            variants = [each for each in covering_variants(form, rng) if not UNEXPLAINED.match(each.mnemonic)]
            assert variants or UNEXPLAINED.match(next(form.every_variant()).mnemonic), form
            assert not variants or refusal(rng.choice(variants), rng) is None, form


@pytest.mark.long
@pytest.mark.parametrize("isa", ISAS)
def test_exactly_the_unexplained_modifiers_are_refused(isa):
    rng = random.Random(isa)
    for form in sass.forms(isa):
        for variant in covering_variants(form, rng) if form.opcode in MEANINGS else ():
            assert bool(refusal(variant, rng)) == bool(UNEXPLAINED.match(variant.mnemonic)), variant.mnemonic


@pytest.mark.parametrize(
    "change", [{"modifiers": {"dither": "ON"}}, {"modifiers": {"round": "RS"}}, {"swizzle": "H1"}], ids=str
)
def test_a_modifier_added_to_the_table_is_not_ignored(change):
    instruction = sass.parse_instruction("FADD R0, R1, R2", "sm_86").with_modifiers(
        **change.get("modifiers", {})
    )
    with pytest.raises(Unsupported, match="FADD"):
        handler_for(instruction.with_operands(a=sass.Register(1, swizzle=change.get("swizzle", ""))), "sm_86")


def run_text(tmp_path, text, threads):
    (tmp_path / "k.sass").write_text(f".kernel k\n.target sm_86\n{text} ;\nEXIT ;\n")
    wp.run(wp.Plan(wp.load(tmp_path / "k.sass")["k"].launch(grid=1, block=threads)).realize("sm_86"))


def test_an_unexplained_variant_faults_by_name(tmp_path):
    with pytest.raises(wp.DeviceFault, match="FLO with a predicate result"):
        run_text(tmp_path, "FLO.U32 R0, P0, RZ", 32)


def test_a_matrix_multiply_needs_the_whole_warp(tmp_path):
    run_text(tmp_path, "HMMA.1688.F32 R0, RZ, RZ, RZ", 32)
    with pytest.raises(wp.DeviceFault, match="HMMA") as caught:
        run_text(tmp_path, "HMMA.1688.F32 R0, RZ, RZ, RZ", 31)
    assert caught.value.kind == "bad-sync"
