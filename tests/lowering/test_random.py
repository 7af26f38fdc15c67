"""Random typed programs give the same bits lowered as they do on sm_86."""

import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import wholeprog as wp
from tests.lowering import judges
from tests.lowering.random_programs import (
    computation,
    output,
    refusal_of,
    text_of,
    text_of_tree,
    trees,
    variants,
)
from tests.semantics.test_opcodes import covering
from wholeprog.regions import lower, read_sass


def assert_agrees(text):
    (program,) = read_sass(text)
    module = wp.load(program)
    expected, found = output(module, "sm_86"), output(module, "sm_121")
    assert expected.any() and (found == expected).all(), text
    return program


@pytest.mark.parametrize("count", [20, pytest.param(150, marks=pytest.mark.long)])
def test_random_programs_agree(count):
    programs = []

    @settings(max_examples=count)
    @given(trees(), st.booleans())
    def agrees(tree, crowded):
        programs.append(assert_agrees(text_of_tree(tree, crowded)))

    agrees()
    assert judges.complaints([lower(each) for each in programs[::4]]) == []


@pytest.mark.parametrize("every", [8, pytest.param(1, marks=pytest.mark.long)])
def test_every_computing_form_and_modifier_agrees_or_is_refused(every):
    rng = random.Random(0)
    pairs = [("sm_86", each) for found in variants().values() for each in found]
    chosen = covering(
        rng, pairs, lambda _, v: [v.form, *((v.form.opcode, each) for each in v.modifiers.items())]
    )
    lines = list(filter(None, (computation(rng, variant) for _, variant in list(chosen)[::every])))
    refusals = {line: refusal_of(line) for line in lines}
    causes = Counter(each.cause for each in refusals.values() if each)
    assert set(causes) <= {"narrow matrices", "unknown meaning"}, [
        str(each) for each in refusals.values() if each
    ]
    assert causes.total() < len(lines) / 15
    lowered = [line for line in lines if not refusals[line]]
    # The two chips round their tensor sums differently, so an HMMA is only held to stay what it is.
    for line in [line for line in lowered if "HMMA" in line]:
        lowered.remove(line)
        (source,) = read_sass(text_of([line]))
        before, after = (
            [each for each in program.unscheduled().instructions if each.opcode == "HMMA"]
            for program in (source, lower(source))
        )
        assert before and after == before
    programs = [assert_agrees(text_of(lowered[at : at + 8])) for at in range(0, len(lowered), 8)]
    assert judges.misread([lower(each) for each in programs]) == []


def test_a_crowded_kernel_spills_and_keeps_its_register_count():
    body = ["LDS R38, [R33]", "FMNMX R2, R3, c[0x0][0x170], P0"]
    busy = [f"MOV R{at}, R{at - 32}" for at in (36, 37, 39, 40, 41, 42, 43, 44, 45, 47)] + ["MOV R252, R0"]
    used = [f"IMAD R2, R2, 0x3, R{at}" for at in (*range(32, 34), *range(36, 48), 252) if at != 46]
    program = assert_agrees(text_of([*busy, *body, *used], crowded=True))
    lowered = lower(program)
    assert lowered.stack > program.stack and lowered.image("sm_121").registers == 255
