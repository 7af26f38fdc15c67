"""The instructions that loading rewrites, as nvdisasm reads them."""

import re
import struct

import pytest

from tests.support.modules import features, run_tool
from tests.support.toolkit import nvcc
from wholeprog.dsl.module import load
from wholeprog.encoding.targets import TARGETS
from wholeprog.regions.cubin import read_cubin

ISAS = ("sm_86", "sm_90", "sm_121")


def listing(image):
    text, _ = run_tool("nvdisasm", "-b", f"SM{image.target.sm}", "in.bin", in_bin=image.code)
    return {int(at, 16): line.strip() for at, line in re.findall(r"/\*([0-9a-f]{4,})\*/([^;]*);", text)}


def word(image, at):
    return int.from_bytes(image.code[at : at + 16], "little")


@pytest.fixture(scope="module", params=ISAS)
def target(request):
    return TARGETS[request.param]


@pytest.fixture(scope="module", params=["-G", "PTX"])
def separately_compiled(request, target):
    return load(features(target.name, "-G") if request.param == "-G" else features("sm_86", output="-ptx"))


def test_an_assert_becomes_a_trap_on_its_own_line(target):
    data = features(target.name, "-lineinfo")
    (image,) = (kernel for kernel in read_cubin(data).kernels if kernel.name == "asserts")
    instructions = listing(image)
    (trap,) = (at for at, text in instructions.items() if text == "BPT.TRAP 0x1")
    assert not any(".ABS" in text for text in instructions.values())
    assert [line.line for line in image.lines if line.offset <= trap][-1] == 36


def test_calls_and_returns_become_relative(separately_compiled, target):
    image = separately_compiled["recursive"].image(target)
    instructions = listing(image)
    assert not any(".ABS" in text for text in instructions.values())
    calls = {at: text for at, text in instructions.items() if "CALL" in text}
    (callee,) = {int(text.split()[-1], 16) for text in calls.values()}
    assert len(calls) >= 2 and "R1, R1, -0x" in instructions[callee], "the callee starts by making its frame"
    for at in calls:
        assert f"MOV R20, {at + 16:#x}" in instructions.values()
    assert {text for text in instructions.values() if "RET" in text} == {"RET.REL.NODEC R20 0x0"}


def test_function_pointers_lead_to_their_functions(separately_compiled, target):
    image = separately_compiled["call_through_table"].image(target)
    instructions = listing(image)
    (base,) = (int(text.split()[-1], 16) for text in instructions.values() if "CALL.REL.NOINC R" in text)
    (table,) = (s.contents[v.offset :] for s in image.sections for v in s.symbols if v.name == "functions")

    def body(slot):
        start = base + int.from_bytes(table[8 * slot : 8 * slot + 8], "little")
        return "\n".join(text for at, text in instructions.items() if at >= start).partition("RET")[0]

    assert re.search(r"FADD R\d+, (R\d+), \1|FMUL R\d+, R\d+, 2", body(0))
    assert re.search(r"FMUL R\d+, (R\d+), \1", body(1))


def test_addresses_come_from_bank_4_and_are_awaited(separately_compiled, target):
    image = separately_compiled["variables"].image(target)
    (bank,) = (section for section in image.sections if section.bank == 4)
    places = {(s.name, v.offset): v.name for s in image.sections for v in s.symbols}
    slots = {each.offset: places.get((each.target, each.addend)) for each in bank.relocations}
    loaded = set()
    for at, text in listing(image).items():
        if found := re.fullmatch(r"(LDC R|ULDC UR|LDCU UR)\d+, c\[0x4\]\[(\w+)\]", text):
            offset = 0 if found[2] in ("RZ", "URZ") else int(found[2], 16)
            loaded.add((slots[offset & ~7], offset & 7))
            if found[1] != "ULDC UR":
                stall, scoreboard = word(image, at) >> 105 & 15, word(image, at) >> 110 & 7
                assert stall >= 2 and word(image, at + 16) >> 116 & 63 & 1 << scoreboard
    assert loaded == {(name, half) for name in ("tables::offsets", "last_offset") for half in (0, 4)}


@pytest.mark.parametrize("output", [pytest.param("-cubin", marks=pytest.mark.long), "-ptx"])
def test_branch_targets_are_those_of_the_jump_table(target, output):
    cases = "".join(f"case {n}: x[{n + 1}] = x[{n + 9}] / {n + 3}; __threadfence(); break;" for n in range(8))
    source = f"__device__ __noinline__ void pick(int* x) {{ switch (*x) {{ {cases} }} }}"
    source += "__global__ void k(int* x) { pick(x); }"
    image = load(nvcc(source, target.name if output == "-cubin" else "sm_86", "-jtd=0", output=output))[
        "k"
    ].image(target)
    ((at, targets),) = image.branch_targets
    base = at + 16 + int(re.fullmatch(r"BRXU? U?R\d+,? (-0x\w+)", listing(image)[at])[1], 16)
    (table,) = (section.contents for section in image.sections if section.bank in (2, 4))
    assert targets == tuple(base + entry for entry in struct.unpack("<8I", table))
