"""Hand-written SASS for the rules that compilers seldom reach, and for each cause of refusal."""

import re
from dataclasses import replace

import numpy as np
import pytest

import wholeprog as wp
from tests.lowering import judges
from tests.support.programs import parsed
from tests.support.toolkit import ROOT
from wholeprog.encoding import sass
from wholeprog.regions import Program, Refusal, lower
from wholeprog.regions.lowering.opcodes import RULES

# R0 starts as the thread's index, and is stored at the end.
START = """
.shared 512
ULDC.64 UR4, c[0x0][0x118]
S2R R0, SR_TID.X
MOV R2, 0x4
IMAD.WIDE R2, R0, R2, c[0x0][0x160]
IMAD.SHL.U32 R8, R0, 0x4, RZ
"""
END = "\nSTG.E desc[UR4][R2.64], R0\nEXIT"
THREADS = np.arange(64)


def run(program, target, check=False):
    out = wp.Buffer("out", np.uint32, 64)
    launch = wp.load(program)[program.name].launch(out, None, grid=1, block=64)
    return wp.run(wp.Plan(launch).realize(target), check=check)["out"].tolist()


def lines(program):
    texts = (
        sass.format_instruction(each.with_control(None), program.target) for each in program.instructions
    )
    return [text.strip(" ;") for text in texts]


CASES = {
    "a parameter is read through an index that holds its offset": (
        "LOP3.LUT R4, R0, 0x4, RZ, 0xc0, !PT\nIADD3 R4, R4, 0x168, RZ\n"
        "LDC R4, c[0x0][R4]\nIADD3 R0, R0, R4, RZ",
        THREADS,
    ),
    "an index counts from one, so its base is below the parameters": (
        "LOP3.LUT R4, R0, 0x4, RZ, 0xfc, !PT\nLOP3.LUT R4, R4, 0x4, RZ, 0xc0, !PT\n"
        "LDC R4, c[0x0][R4+0x15c]\nMOV R5, c[0x0][0x160]\nIADD3 R0, R0, R4, -R5",
        THREADS,
    ),
    "the header is read through a known index": ("MOV R4, 0x8\nLDC R0, c[0x0][R4+0x4]", [1] * 64),
    "a generic pointer is made from a window read through an index": (
        "STS [R8], R8\nMOV R4, 0x18\nLDC.64 R4, c[0x0][R4]\nIADD3 R4, R4, R8, RZ\nLD.E R0, desc[UR4][R4.64]",
        4 * THREADS,
    ),
    "a negative base meets a long offset": (
        "IADD3 R4, R8, -0x7fff00, RZ\nSTS [R4+0x7fff00], R8\nLDS R0, [R8]",
        4 * THREADS,
    ),
    "a scaled base is overwritten by its own load": (
        "IADD3 R4, R0, 0x40, RZ\nSTS [R0.X4], R4\nSTS [R4.X4], R8\nLDS R0, [R0.X4]\nLDS R0, [R0.X4]",
        4 * THREADS,
    ),
    "a constant is loaded under one guard and used under the other": (
        "ISETP.LT.AND P0, PT, R0, 0x9, PT\n@P0 POPC R0, c[0x0][0x0]\n@!P0 FLO.U32 R0, c[0x0][0x0]",
        np.where(THREADS < 9, 1, 6),
    ),
    "a NOP still marks a __syncwarp": (
        "STS [R8], R8\nNOP\nLOP3.LUT R4, R8, 0x4, RZ, 0x3c, !PT\nLDS R0, [R4]",
        4 * (THREADS ^ 1),
    ),
    "a whole warp takes BRA.CONV": ("BRA.CONV ~URZ, done\nMOV R0, RZ\ndone:", THREADS),
    "a guard keeps a warp from taking BRA.CONV": (
        "ISETP.LT.AND P0, PT, R0, 0x20, PT\n@P0 BRA.CONV ~URZ, done\nMOV R0, RZ\ndone:",
        np.where(THREADS < 32, THREADS, 0),
    ),
    "a function directly follows its call and a branch": (
        "MOV R4, back\nCALL.REL.NOINC double\nback:\nBRA done\n"
        "double:\nIADD3 R0, R0, R0, RZ\nMOV R5, RZ\nRET.REL.NODEC R4 0x0\ndone:",
        2 * THREADS,
    ),
    "the program counter only feeds a trap": (
        "ISETP.LT.AND P0, PT, R0, 0x40, PT\n@P0 BRA done\n"
        "LEPC R4\nIADD3 R6, R4, 0x30, RZ\nBPT.TRAP 0x1\ndone:",
        THREADS,
    ),
    "the reserve is found from the size of shared memory": (
        "S2R R4, SR_SMEMSZ\nIADD3 R4, R4, -c[0x0][0x114], R8\nSTS [R4], R8\nSTS [R8], RZ\n"
        "IADD3 R4, R8, c[0x0][0x124], RZ\nLDS R0, [R4]",
        4 * THREADS,
    ),
    "a generic pointer into the reserve is in shared memory": (
        "MOV R4, c[0x0][0x124]\nIADD3 R4, R4, c[0x0][0x18], R8\nMOV R5, c[0x0][0x1c]\nQSPC.E.S P0, RZ, [R4]\n"
        "@P0 ST.E desc[UR4][R4.64], R8\nSTS [R8], RZ\nLD.E R0, desc[UR4][R4.64]",
        4 * THREADS,
    ),
}


@pytest.mark.parametrize(("text", "expected"), CASES.values(), ids=CASES)
def test_both_targets_give_the_answer(text, expected):
    program = parsed(START + text + END)
    assert run(program, "sm_86") == run(program, "sm_121", check=True) == list(expected)
    assert judges.misread([lower(program)]) == []


def test_a_jump_to_the_first_instruction_does_not_rerun_the_prologue():
    lowered = lower(parsed("top:\nFADD R0, R0, c[0x0][0x160]\n@P0 BRA top\nEXIT"))
    assert lines(lowered)[:2] == ["LDCU UR0, c[0x0][0x380]", "FADD R0, R0, UR0"]
    assert lowered.labels["top"] == 1


def test_accesses_share_a_scaled_base():
    lowered = lower(parsed(START + "LDS R4, [R0.X4]\nLDS R5, [R0.X4+0x4]\nIADD3 R0, R4, R5, R8" + END))
    assert [re.sub(r"\[R\d+", "[R", each) for each in lines(lowered)[-5:-3]] == [
        "LDS R4, [R+0x400]",
        "LDS R5, [R+0x404]",
    ]


def test_resources_are_recounted():
    program = parsed(
        ".registers 200\n.barriers 9\n.shared 48\nMOV R5, c[0x0][0x168]\nBAR.SYNC.DEFER_BLOCKING 0x2\nEXIT"
    )
    image = program.image("sm_121")
    assert (image.registers, image.barriers, image.static_shared) == (8, 3, 48)
    assert [each.offset for each in image.parameters] == [0x380, 0x388]


def test_every_sm86_opcode_has_a_rule():
    assert {form.opcode for form in sass.forms("sm_86")} == set(RULES)


REFUSED = [
    ("bank 0", "MOV R0, c[0x0][0x12c]", "no known place"),
    ("bank 0", "LDC R0, c[0x0][R8]", "R8 may point into the header"),
    ("bank 0", "LDC R0, c[0x0][R8+0x124]", "R8 may point into the header"),
    ("bank 0", "LDC.IL R0, c[0x0][R8]", "chooses the bank"),
    ("bank 0", "LDC.U8 R0, c[0x0][0x41]", "part of a word"),
    ("code address", "LEPC R2", "reads the program counter"),
    ("code address", "RET.REL.NODEC R2 0x0", "no call leads to it"),
    ("code address", "BRX R2 0x0", "in no jump table"),
    ("narrow matrices", "IMMA.8832.U4.U4 R4, R6.ROW, R7.COL, R4", "4-bit"),
    ("special register", "S2R R0, SR_SWINHI", "SR_SWINHI"),
    ("unknown meaning", "VABSDIFF4.U8 R0, R0, R8, R2", "not documented"),
]


@pytest.mark.parametrize(("cause", "line", "reason"), REFUSED)
def test_a_refusal_names_the_instruction_its_offset_and_the_reason(cause, line, reason):
    program = parsed(START + line + END)
    refusal = lower(program)
    assert isinstance(refusal, Refusal) and refusal.cause == cause and reason in refusal.reason
    assert refusal.instruction.split()[0] == line.split()[0]
    assert lines(program.scheduled())[refusal.offset // 16].split()[0] == line.split()[0]
    assert f"`{refusal.instruction}` at {refusal.offset:#x} (test.sass:10)" in str(refusal)


def test_a_computed_jump_is_refused():
    text = "MOV R4, there\nIADD3 R4, R4, R8, RZ\nMOV R5, RZ\nBRX R4 top\nthere:"
    refusal = lower(parsed("top:" + START + text + END))
    assert refusal.cause == "code address" and "computed" in refusal.reason and "IADD3" in refusal.reason


def test_copies_that_are_awaited_one_by_one_are_refused():
    text = "[W0:S04] LDGSTS.E [R8], desc[UR4][R2.64]\n[B0:S05] EXIT"
    assert lower(parsed(text)).cause == "copy groups"


def test_a_word_that_does_not_decode_is_refused():
    image = parsed("NOP\nNOP\nEXIT").image("sm_86")
    refusal = lower(replace(image, code=image.code[:16] + b"\xff" * 16 + image.code[32:]))
    assert (refusal.cause, refusal.offset, refusal.instruction) == (
        "unknown instruction",
        16,
        "0x" + "f" * 32,
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lower(parsed("EXIT"), "sm_90"), "lowered to sm_120 or sm_121, not to sm_90"),
        (lambda: lower(parsed("EXIT", "sm_121")), "only sm_86 code is lowered"),
        (lambda: lower(b"code"), "a Program or a KernelImage, not bytes"),
        (lambda: lower(Program("empty", [])), "has no instructions"),
        (lambda: lower(parsed("[S01] MOV R0, RZ\n[S01] IADD3 R0, R0, R0, RZ\nEXIT")), "1 hazard on sm_86"),
    ],
)
def test_mistakes_are_errors_and_not_refusals(call, message):
    with pytest.raises(wp.PlanError, match=message):
        call()


def test_the_manual_lists_every_cause_and_its_example_runs():
    manual = (ROOT / "docs/lowering.md").read_text()
    source = "".join(path.read_text() for path in (ROOT / "regions/lowering").glob("*.py"))
    causes = set(re.findall(r'(?:Unsound\(\s*|_refusal\(source, [^,]+, |offset, )"([a-z0 ]+)",', source))
    assert len(causes) > 8 and [cause for cause in causes if f"| `{cause}` |" not in manual] == []
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], {"np": np, "wp": wp})
