"""Every form, with random legal operands, against nvdisasm."""

import random
from dataclasses import replace

import pytest

from tests.support.nvdisasm import squeezed, vendor_texts
from tests.support.random_sass import covering_variants, random_instruction, random_variant
from tests.support.toolkit import MAIN_TARGETS
from wholeprog import PlanError, assemble, disassemble
from wholeprog.encoding.sass import (
    Control,
    build,
    decode,
    decode_all,
    encode,
    encode_all,
    format_instruction,
    forms,
)
from wholeprog.encoding.sass.codec import code_of
from wholeprog.encoding.sass.control import CONTROL_MASK
from wholeprog.encoding.sass.isa import EVERY_ISA
from wholeprog.encoding.sass.refused import REFUSED
from wholeprog.encoding.targets import TARGETS


def random_program(target, seed, rounds):
    """Instructions that have every value of every modifier of every form, `rounds` times over."""
    rng = random.Random(seed)
    variants = [variant for form in forms(target) for variant in covering_variants(form, rng)]
    return [random_instruction(variant, rng, 16 * at) for at, variant in enumerate(variants * rounds)]


def disagreements(instructions, code, target):
    ours = [
        format_instruction(each, target, vendor=True, offset=16 * at) for at, each in enumerate(instructions)
    ]
    pairs = zip(ours, vendor_texts(code, target), strict=True)
    return [(our, their) for our, their in pairs if squeezed(our) != squeezed(their)]


@pytest.mark.parametrize(
    ("target", "seed", "rounds"),
    [
        *((target, 0, 1) for target in MAIN_TARGETS),
        *(
            pytest.param(target, seed, 5, marks=pytest.mark.long)
            for target in EVERY_ISA
            for seed in (1, 2, 3)
        ),
    ],
)
def test_nvdisasm_reads_back_random_instructions(target, seed, rounds):
    instructions = random_program(target, seed, rounds)
    code = encode_all(instructions, target)
    assert disagreements(instructions, code, target) == []
    assert decode_all(code, target) == instructions
    assert assemble(disassemble(code, target), target) == code


@pytest.mark.parametrize(
    ("target", "share"),
    [
        ("sm_86", 24),
        ("sm_121", 24),
        *(pytest.param(target, 1, marks=pytest.mark.long) for target in EVERY_ISA),
    ],
)
def test_a_changed_bit_is_refused_or_is_another_instruction(target, share):
    """No bit is ignored or carried along: whatever still decodes differs, and nvdisasm agrees with it."""
    rng = random.Random(0)
    instructions, words, refused = [], [], 0
    for form in forms(target)[::share]:
        original = random_instruction(random_variant(form, rng), rng)
        word = encode(original, target)
        for changed in (word ^ 1 << bit for bit in range(128)):
            try:
                assert decode(changed, target) != original
            except PlanError:
                refused += 1
                continue
            instructions.append(decode(changed, target, 16 * len(words)))
            words.append(changed)
    assert refused > 500 and len(words) > 500
    assert encode_all(instructions, target) == code_of(words)
    assert disagreements(instructions, code_of(words), target) == []


@pytest.mark.parametrize("target", EVERY_ISA)
def test_no_two_fields_of_a_form_share_a_bit(target):
    for form in forms(target):
        fields = [form.guard, *(choice.field for choice in form.modifiers)]
        masks = [CONTROL_MASK, form.constant_mask, *(field.mask for field in fields)]
        masks += [slot.mask ^ slot.borrowed for slot in form.slots.values()]
        assert sum(mask.bit_count() for mask in masks) == 128, form
        assert form.constant & ~form.constant_mask == 0, form


@pytest.mark.parametrize("target", EVERY_ISA)
@pytest.mark.long
def test_forms_set_the_scoreboards_that_nvdisasm_allows(target):
    rng = random.Random(0)
    words = []
    for form in forms(target):
        instruction = random_instruction(random_variant(form, rng), rng)
        word = encode(instruction.with_control(replace(instruction.control, read=None, write=None)), target)
        words += [word & ~(7 << 113), word & ~(7 << 110)]
    texts = vendor_texts(code_of(words), target)
    allowed = [
        "R" * bool(read) + "W" * bool(write) for read, write in zip(texts[::2], texts[1::2], strict=True)
    ]
    assert allowed == [form.scoreboards for form in forms(target)]


def test_control_fields_are_legal_where_nvdisasm_says_so():
    word = encode(build("NOP", "sm_86", control=Control()), "sm_86") & ~(31 << 105)
    words = [word | stall_and_yield << 105 for stall_and_yield in range(32)]
    for changed, text in zip(words, vendor_texts(code_of(words), "sm_86"), strict=True):
        if text:
            decode(changed, "sm_86")
        else:
            with pytest.raises(PlanError, match="must yield"):
                decode(changed, "sm_86")


@pytest.mark.long
def test_refused_opcodes_have_the_names_that_nvdisasm_gives_them():
    expected = {
        code: name for opcodes in REFUSED.values() for name, codes in opcodes.items() for code in codes
    }
    words = [
        0x000FE200_00000000_00000000_00007000 | code | layout << 9 | uniform << 91
        for code in expected
        for layout in range(8)
        for uniform in (0, 1)
    ]
    named = set()
    for target in ("sm_90", "sm_121"):
        for word, text in zip(words, vendor_texts(code_of(words), target), strict=True):
            if text and text.startswith(name := expected[word & 0x1FF]):
                named.add(name)
                with pytest.raises(PlanError, match=f"{name} is not supported"):
                    decode(word, target)
    assert set(expected.values()) == named


def test_a_target_has_the_forms_that_its_row_names(monkeypatch):
    monkeypatch.setitem(TARGETS, "made_up", replace(TARGETS["sm_89"], name="made_up"))
    assert forms("made_up") == forms("sm_89") != forms("sm_86")
