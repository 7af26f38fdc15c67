import random
from dataclasses import replace

import numpy as np
import pytest

import wholeprog as wp
from tests import corpus
from tests.support.basalt import basalt_errors
from tests.support.programs import corpus_programs, parsed
from tests.support.toolkit import FIXTURES, MAIN_TARGETS, nvcc
from wholeprog.encoding import sass
from wholeprog.encoding.sass.liveness import members
from wholeprog.regions import Label, Program

LONG = pytest.mark.long
LOAD = "LDG.E R0, desc[UR4][R2.64]"
FLOW_SOURCE = (FIXTURES / "sass/flow.cu").read_text()


def controls(text, target="sm_86"):
    program = parsed(text, target).scheduled()
    assert program.hazards() == []
    return [each.control for each in program.instructions]


@pytest.mark.parametrize(
    ("part", "stride"),
    [("quick", 3), pytest.param("full", 1, marks=LONG), pytest.param("triton", 1, marks=LONG)],
)
@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_rescheduled_corpus_kernels_pass_both_checkers(target, part, stride):
    programs = [program.unscheduled().scheduled() for program in corpus_programs(target, part)[::stride]]
    assert [str(hazard) for program in programs for hazard in program.hazards()] == []
    if target == "sm_121":
        assert basalt_errors(program.encoded() for program in programs) == []


@pytest.mark.parametrize(("part", "stride"), [("quick", 20), pytest.param("full", 1, marks=LONG)])
@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_rescheduled_corpus_kernels_compute_the_same(target, part, stride):
    modules = {}
    for unit, case in corpus.cases(part)[::stride]:
        if unit.name not in modules:
            modules[unit.name] = wp.load(unit.cubin(target))
        job, compiled = case.make_job(target), modules[unit.name]
        names = dict.fromkeys(launch.kernel for launch in job.launches)
        module = wp.load([Program.from_image(compiled[name].image(target)).unscheduled() for name in names])
        outputs = corpus.run(job, module, target)
        assert job.complaints(outputs) == [], case.name
        if case.deterministic:
            for name, original in corpus.run(job, compiled, target).items():
                assert outputs[name].tobytes() == original.tobytes(), case.name


@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_random_instructions_of_the_corpus_in_random_loops_are_scheduled_safely(target):
    """Shuffled, they meet in pairs that no compiler puts together."""
    kinds = {
        (each.opcode, each.modifiers): each
        for program in corpus_programs(target)
        for each in program.unscheduled().instructions
        if "target" not in each.operands and not any(isinstance(o, Label) for o in each.operands.values())
    }
    rng, programs = random.Random(0), []
    for _ in range(40):
        instructions = rng.choices(list(kinds.values()), k=40)
        labels = {f"L{number}": rng.randrange(40) for number in range(4)}
        for name in labels:
            instructions[rng.randrange(40)] = sass.build("BRA", target, Label(name), guard=sass.Predicate(0))
        programs.append(Program("shuffled", instructions, labels, target=target).scheduled())
    assert [str(hazard) for program in programs for hazard in program.hazards()] == []
    if target == "sm_121":
        assert basalt_errors(program.encoded() for program in programs) == []


def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


FLOW = {
    "through_pointer": lambda t: t * t if t % 2 else 3 * t + 1,
    "recursive": lambda t: fibonacci(t % 10),
    "two_switches": lambda t: [(t + 5) ** 2, t * t, t][t % 3] * (1 if t % 2 == 0 else -1),
}


@pytest.mark.parametrize("name", FLOW)
@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_calls_and_jump_tables_survive_when_every_instruction_moves(target, name):
    program = Program.from_image(wp.load(nvcc(FLOW_SOURCE, target))[name].image(target))
    assert program.hazards() == [] and not program.flow.unresolved
    nop = sass.build("NOP", target)
    moved = program.rewritten([[nop, each] for each in program.unscheduled().instructions])
    data = wp.Buffer("data", np.int32, 32, init=np.arange(32, dtype=np.int32))
    result = wp.run(wp.Plan(wp.load(moved)[name].launch(data, grid=1, block=32)).realize(target))
    assert result["data"].tolist() == [FLOW[name](t) for t in range(32)]


def test_code_whose_addresses_are_not_understood_is_never_moved():
    image = wp.load(nvcc(FLOW_SOURCE, "sm_86"))["two_switches"].image("sm_86")
    program = Program.from_image(replace(image, branch_targets=()))
    with pytest.raises(wp.PlanError, match=r"BRX .* its targets are in no jump table"):
        program.rewritten([[each, each] for each in program.instructions])


def test_independent_loads_overlap_and_each_use_waits_for_its_own():
    first, second, use_first, use_second = controls(
        f"{LOAD}\nLDG.E R1, desc[UR4][R2.64+0x4]\nFADD R4, R0, R0\nFADD R5, R1, R1"
    )
    assert (first.wait, second.wait) == (0, 0)
    assert (use_first.wait, use_second.wait) == (1 << first.write, 1 << second.write)
    assert first.write != second.write


def test_more_loads_than_scoreboards():
    loads = [f"LDG.E R{10 + n}, desc[UR4][R2.64+{4 * n}]" for n in range(20)]
    uses = [f"FADD R0, R0, R{10 + n}" for n in range(20)]
    assert not any(control.wait for control in controls("\n".join(loads + uses))[:20])


def test_a_latency_longer_than_any_stall_takes_nops_and_targets_follow():
    program = parsed("HMMA.16816.F32 R0, R4, R8, R0\nFADD R9, R3, R9\n@P0 BRA 0x30\nEXIT").scheduled()
    assert [each.opcode for each in program.instructions] == ["HMMA", "NOP", "FADD", "BRA", "EXIT"]
    assert program.instructions[0].control.stall + program.instructions[1].control.stall == 24
    assert program.flow.successors[3] == (4,)


def test_tensor_instructions_are_as_far_apart_as_ptxas_puts_them():
    text = "HMMA.16816.F32 R0, R4, R8, R0\nHMMA.16816.F32 R12, R4, R8, R12"
    assert (controls(text)[0].stall, controls(text, "sm_121")[0].stall) == (8, 11)


def test_hand_written_fields_stay_and_their_neighbours_make_up_for_them():
    written = parsed(f"{LOAD}\n[S01] FADD R1, R0, R0\nFADD R4, R1, R1\n[W5:S01] S2R R6, SR_TID.X\nMOV R7, R6")
    scheduled = written.scheduled().instructions
    assert " ".join(each.opcode for each in scheduled) == "LDG NOP FADD NOP FADD S2R NOP MOV"
    assert (scheduled[2], scheduled[5]) == (written.instructions[1], written.instructions[3])
    assert scheduled[-1].control.wait == 1 << 5
    assert written.hazards() == []


def test_a_hazard_between_hand_written_fields_is_not_mended():
    assert len(parsed("MOV R2, RZ\n[S01] FADD R1, R0, R0\n[S01] FADD R4, R1, R1\nEXIT").hazards()) == 1


def test_copies_get_the_scoreboard_that_depbar_counts_and_nothing_else_does():
    *others, commit, _ = controls(
        "\n".join(f"LDS R{10 + n}, [R0]\nMOV R9, R{10 + n}" for n in range(8))
        + "\nLDGSTS.E [R0], desc[UR4][R2.64]\nLDGDEPBAR\nDEPBAR.LE SB2, 0x1"
    )
    assert commit.write == 2
    assert not any(2 in (each.read, each.write) for each in others)


@pytest.mark.parametrize(
    ("load", "later", "waits"),
    [
        ("LDG.E.STRONG.GPU R0, desc[UR4][R2.64]", "LDG.E R1, desc[UR4][R4.64]", True),
        ("ATOMG.E.ADD.STRONG.GPU PT, RZ, desc[UR4][R2.64], R0", "CCTL.IVALL", True),
        ("LDS R0, [R4]", "LDGSTS.E [R5], desc[UR4][R2.64]", True),
        (LOAD, "MEMBAR.SC.GPU", True),
        (LOAD, "LDG.E R1, desc[UR4][R4.64]", False),
        (LOAD, "BAR.SYNC 0x0", False),
    ],
)
def test_memory_order_is_kept_though_no_register_shows_it(load, later, waits):
    first, second = controls(f"{load}\n{later}")
    assert second.wait == (1 << first.write if waits else 0)


def test_a_reuse_flag_does_not_outlive_its_schedule():
    program = parsed("FADD R0, R1.reuse, R2\nEXIT").scheduled()
    assert not program.instructions[0].operands["a"].reuse


def test_liveness_follows_guards_loops_and_calls():
    program = parsed(
        """
        MOV R0, R10
        top:
        @P0 MOV R0, R11
        MOV R8, `(back)
        CALL.REL.NOINC f
        back:
        @P1 BRA top
        STS [RZ], R2
        EXIT
        f:
        MOV R2, R0
        RET.REL.NODEC R8 0x0
        """
    )

    def live(masks, index):
        return {f"{file}{number}" for file, number in members(masks[index])}

    always = {"P0", "P1", "R9", "R11"}
    assert live(program.liveness.before, 0) == always | {"R10"}
    assert live(program.liveness.before, 1) == always | {"R0"}
    assert live(program.liveness.after, 7) == always | {"R0", "R2", "R8"}
    assert live(program.liveness.after, 5) == set()
    assert program.flow.blocks == (range(1), range(1, 4), range(4, 5), range(5, 7), range(7, 9))
