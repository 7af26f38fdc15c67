import pytest

import wholeprog as wp
from tests.support.programs import MUTATIONS, catches, corpus_programs, mutants, parsed
from tests.support.toolkit import FIXTURES, MAIN_TARGETS, nvcc
from tests.typed.witness import observed_distances
from wholeprog.encoding import sass
from wholeprog.encoding.targets import TARGETS, find_target
from wholeprog.regions import find_hazards
from wholeprog.regions.cubin import read_cubin
from wholeprog.regions.timing.effects import unit_of
from wholeprog.regions.timing.latencies import latencies_of

LOAD = "LDG.E R0, desc[UR4][R2.64]"
STORE = "STG.E desc[UR4][R2.64], R0"
COMPARE = "ISETP.EQ.AND P0, PT, R1, RZ, PT"

# With N = the figure the code is right, and with one less it has one hazard.
DISTANCES = [
    ("sm_86", 4, "[SN] IADD3 R0, R1, R2, RZ\n[S01] IADD3 R3, R0, R0, RZ"),
    ("sm_86", 5, "[SN] IADD3 R0, R1, R2, RZ\n[S01] FADD R3, R0, R1"),
    ("sm_86", 5, f"[SN] FADD R0, R1, R1\n[S01] {STORE}"),
    ("sm_86", 6, "[SN] IMAD.WIDE R0, R2, R3, RZ\n[S01] IMAD.WIDE R4, R1, R3, RZ"),
    ("sm_86", 13, f"[SN] {COMPARE}\n[S05] @P0 EXIT"),
    ("sm_86", 4, f"[SN] {COMPARE}\n[S01] SEL R0, R1, R2, P0"),
    ("sm_121", 5, f"[SN] {COMPARE}\n[S01] SEL R0, R1, R2, P0"),
    ("sm_121", 5, "[SN] IADD R0, R1, R2\n[S01] IADD R3, R0, R2"),
    ("sm_86", 6, "[SN] UIADD3 UR6, UR7, 0x1, URZ\n[S01] MOV R0, UR6"),
    ("sm_86", 7, "[SN] UIADD3 UR6, UR7, 0x1, URZ\n[S01] UMOV UR6, 0x2"),
    ("sm_86", 9, "[S15] HMMA.16816.F32 R0, R4, R8, R0\n[SN] NOP\n[S01] FADD R9, R3, R9"),
    ("sm_121", 13, "[S15] HMMA.16816.F32 R0, R4, R8, R0\n[SN] NOP\n[S01] FADD R9, R3, R9"),
    ("sm_86", 7, "[SN] HMMA.16816.F32 R0, R4, R8, RZ\n[S01] MOV R5, RZ"),
    ("sm_86", 2, f"[W0:SN] {LOAD}\n[B0:S01] FADD R1, R0, R0"),
    # Round a loop, and along the shorter of two paths.
    ("sm_86", 8, f"top:\n[S01] @P0 MOV R0, RZ\n[SN] {COMPARE}\n[S05] @P1 BRA top"),
    ("sm_86", 8, f"[SN] {COMPARE}\n[S05] @P1 BRA end\n[S15] NOP\nend:\n[S05] @P0 EXIT"),
]


@pytest.mark.parametrize(("target", "cycles", "text"), DISTANCES)
def test_a_stall_one_cycle_short_is_the_only_hazard(target, cycles, text):
    assert parsed(text.replace("SN", f"S{cycles:02}"), target).hazards() == []
    (hazard,) = parsed(text.replace("SN", f"S{cycles - 1:02}"), target).hazards()
    assert hazard.kind == "stall"


# The code is right, and wrong without the wait that is marked with a star.
WAITS = {
    "result": f"[W0:S02] {LOAD}\n[*B0:S01] FADD R1, R0, R0",
    "overwritten result": f"[W0:S02] {LOAD}\n[*B0:S01] MOV R0, RZ",
    "source": f"[R1:S02] {STORE}\n[*B1:S01] MOV R3, RZ",
    "source under the write scoreboard": f"[W0:S02] {LOAD}\n[*B0:S01] MOV R2, RZ",
    "shuffle": "[W2:S02] SHFL.BFLY PT, R0, R1, 0x1, 0x1f\n[*B2:S01] FADD R1, R0, R0",
    "upper half of a double": "[W0:S02] DADD R0, R2, R2\n[*B0:S01] MOV R4, R1",
    "predicate": "[W0:S02] DSETP.EQ.AND P0, PT, R2, R2, PT\n[*B0:S05] @P0 EXIT",
    "queue in order": "[S01] LDS R0, [R4]\n[W3:S02] LDS R1, [R4+0x4]\n[*B3:S01] MOV R5, R0",
    "DMMAs in order": "[S15] DMMA.884 R4, R0, R2, R4\n[W3:S02] DMMA.884 R8, R0, R2, R8\n[*B3:S01] MOV R0, R4",
    "one path": f"[W0:S01] {LOAD}\n[S05] @P0 BRA end\n[B0:S01] NOP\nend:\n[*B0:S01] MOV R1, R0",
    "next pass": f"top:\n[*B0:S01] MOV R1, R0\n[S01] NOP\n[W0:S01] {LOAD}\n[S05] @P0 BRA top",
    "in the callee": f"[W0:S01] {LOAD}\n[S05] CALL.REL.NOINC f\n[S05] EXIT\nf:\n[*B0:S01] MOV R1, R0",
    "after the return": (
        "[S05] CALL.REL.NOINC f\n[*B0:S01] MOV R1, R0\n[S05] EXIT\n"
        f"f:\n[W0:S01] {LOAD}\n[S05] RET.REL.NODEC R8 0x0"
    ),
    "through a jump table": (
        f".jump_table 0, a\n[W0:S01] {LOAD}\n[S05] BRX R8 -0x20\n[S05] EXIT\na:\n[*B0:S01] MOV R1, R0"
    ),
    "guard that changed": f"[W0:S01] @P0 {LOAD}\n[S13] {COMPARE}\n[*B0:S01] @!P0 MOV R1, R0",
}


@pytest.mark.parametrize("text", WAITS.values(), ids=WAITS)
def test_a_dropped_wait_is_reported_where_it_belonged(text):
    right = parsed(text.replace("*", ""))
    wrong = parsed(text.replace(text[text.index("*") :][:4], ""))
    (changed,) = [i for i, each in enumerate(wrong.instructions) if each != right.instructions[i]]
    assert right.hazards() == []
    assert {(hazard.kind, hazard.offset) for hazard in wrong.hazards()} == {("scoreboard", 16 * changed)}


@pytest.mark.parametrize(
    ("text", "hazards"),
    [
        (f"[W0:S01] @P0 {LOAD}\n[S01] @!P0 MOV R0, RZ", 0),
        (f"[S00] IADD3 R2, R1, R2, RZ\n[S00] {LOAD}\n[S01] FADD R3, R0, R0", 0),
        # Global loads may finish out of order, and shared ones may not.
        (f"[S01] {LOAD}\n[W0:S02] LDG.E R1, desc[UR4][R2.64]\n[B0:S01] MOV R4, R0", 1),
        ("[W0:S01] LDS R0, [R4]\n[W0:S01] LDS R1, [R4]\n[S04] DEPBAR.LE SB0, 0x1\n[S01] MOV R5, R0", 0),
        ("[W0:S01] LDS R0, [R4]\n[W0:S01] LDS R1, [R4]\n[S04] DEPBAR.LE SB0, 0x1\n[S01] MOV R5, R1", 1),
        (f"[W2:S02] {LOAD}\n[S04] DEPBAR.LE SB0, 0x0, {{2}}\n[S01] MOV R5, R0", 0),
        # Only a barrier that blocks at once shows that the stores before it have read their sources.
        ("[S04] STS [R4], R0\n[S06] BAR.SYNC 0x0\n[S01] MOV R0, RZ", 0),
        ("[S04] STS [R4], R0\n[S06] BAR.SYNC.DEFER_BLOCKING 0x0\n[S01] MOV R0, RZ", 1),
        ("[S04] STS [R4], R0\n[S06] @P0 BAR.SYNC 0x0\n[S01] MOV R0, RZ", 1),
        (f"[S04] {LOAD}\n[S06] BAR.SYNC 0x0\n[S01] MOV R1, R0", 1),
        ("[S01] LDGDEPBAR\n[S04] DEPBAR.LE SB0, 0x0", 1),
        # A load that is in flight across one call does not reach the other call's return point.
        (
            f"[S05] CALL.REL.NOINC f\n[S02] MOV R1, R0\n[W0:S01] {LOAD}\n[S05] CALL.REL.NOINC f\n"
            "[B0:S05] EXIT\nf:\n[S05] RET.REL.NODEC R8 0x0",
            0,
        ),
    ],
)
def test_what_needs_no_wait_and_what_only_seems_to_have_one(text, hazards):
    assert len(parsed(text).hazards()) == hazards


@pytest.mark.parametrize(
    ("text", "kinds"),
    [
        ("[S04] FADD R1, R1.reuse, R2\n[S01] FADD R4, R1, R3", ["reuse"]),
        ("[S01] FADD R0, R1.reuse, R2\n[S05] MOV R1, R3\n[S01] FADD R4, R1, R3", ["reuse"]),
        ("[S01] FADD R0, R1.reuse, R2\n[S01] FADD R4, R1, R3", []),
        ("[S04] FMUL R1, R1.reuse, R2\n[S01] FMUL R4, R3, R1", []),
    ],
)
def test_a_register_that_changes_while_the_operand_cache_keeps_it(text, kinds):
    assert [hazard.kind for hazard in parsed(text).hazards()] == kinds


def test_a_hazard_fails_realization_and_names_line_instructions_and_remedy():
    program = parsed(f"[W3:S02] {LOAD}\n[S05] FADD R1, R0, R0\n[S05] EXIT")
    with pytest.raises(wp.PlanError) as raised:
        wp.Plan(wp.load(program)["test"].launch(None, None, grid=1, block=1)).realize("sm_86")
    assert (
        f"test.sass:4: 0x0010: 'FADD R1, R0, R0' reads R0, which '{LOAD}' at 0x0 may have yet to write: "
        "wait on scoreboard 3"
    ) in str(raised.value)
    assert [hazard.cause for hazard in find_hazards(program.encoded().code, "sm_86")] == [0]


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_every_opcode_has_a_unit_that_agrees_with_the_scoreboards_it_may_set(target):
    for form in sass.forms(target):
        writes = any(slot.written for slot in form.slots.values())
        if unit_of(form.opcode, target).late and writes and form.opcode != "BMOV":
            assert "W" in form.scoreboards, form
    latencies_of(target)


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize(
    ("part", "fast_math"),
    [
        ("quick", False),
        pytest.param("full", False, marks=pytest.mark.long),
        pytest.param("full", True, marks=pytest.mark.long),
        pytest.param("triton", False, marks=pytest.mark.long),
    ],
)
def test_compiler_output_has_no_hazard(target, part, fast_math):
    programs = corpus_programs(target, part, fast_math)
    assert [f"{program.name}: {hazard}" for program in programs for hazard in program.hazards()] == []


@pytest.mark.long
@pytest.mark.parametrize("target", ["sm_89", "sm_90", "sm_120"])
def test_compiler_output_for_the_other_targets_has_no_hazard(target):
    assert [str(hazard) for program in corpus_programs(target) for hazard in program.hazards()] == []


def cubin_hazards(cubin):
    return [str(hazard) for kernel in read_cubin(cubin).kernels for hazard in find_hazards(kernel)]


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("kernels/*.cubin")), ids=lambda path: path.name)
def test_cuda_12_and_13_fixtures_have_no_hazard(path):
    assert cubin_hazards(path.read_bytes()) == []


@pytest.mark.long
@pytest.mark.parametrize("target", TARGETS)
def test_opcodes_that_the_corpus_lacks_have_no_hazard(target):
    assert cubin_hazards(nvcc((FIXTURES / "sass/rare.cu").read_text(), target)) == []


@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_debug_builds_have_no_hazard(target):
    assert cubin_hazards(nvcc((FIXTURES / "sass/flow.cu").read_text(), target, "-G")) == []


@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_the_tables_are_as_tight_as_ptxas_where_it_has_much_to_say(target):
    """Between the two halves of wide multiplies, ptxas leaves more than NVIDIA's table asks."""
    latencies = latencies_of(find_target(target))
    least = {
        cell: min(distances)
        for cell, distances in observed_distances(corpus_programs(target)).items()
        if distances.total() >= 150 and not {"low", "addend"} & set(cell)
    }
    assert len(least) >= 12
    assert least == {cell: latencies.required(*cell) for cell in least}


@pytest.mark.parametrize("mutation", MUTATIONS)
def test_more_mutants_are_caught_than_basalt_catches(mutation):
    short = [program for program in corpus_programs("sm_121") if len(program) <= 100]
    found = catches(mutants(short, mutation, 80))
    assert len(found.ours) > len(found.basalt) > 0
