"""The typed layer's helpers and refusals, statement by statement."""

import struct

import numpy as np
import pytest

import wholeprog as wp
from wholeprog import plan as typed
from wholeprog.realize import expand_recipe, predict_sizes, profiled, realize
from wholeprog.regions import Program, ProgramRegion, sm86_image, sm121_image

BASE = typed.argument_offset("sm_86", 0)
EXIT = wp.assemble("[B------:R-:W-:-:S05] EXIT ;", "sm_86")
REGIONS = [
    sm86_image(name, EXIT * count, registers=8, block_x=32)
    for name, count in (("a", 17), ("b", 1), ("c", 40))
]
PLACEMENT = typed.place(REGIONS)
EVERY = typed.EveryBlock()


def template(*patches, region="b", extent=BASE + 32):
    return typed.LaunchTemplate("step", PLACEMENT[region], grid=(3, 2), bank_extent=extent, patches=patches)


def plan_of(launches, submissions=None, **options):
    launches = typed.One(launches) if isinstance(launches, typed.LaunchTemplate) else launches
    return typed.TypedPlan("sm_86", REGIONS, launches, submissions, **options)


def repeated(*iterations, body=None):
    return plan_of(typed.Repeat(3, iterations, body or typed.One(template())))


def one_batch(offset=0, references=range(1)):
    return typed.OneBatch(typed.Batch("batch", offset, [references]))


def test_regions_are_placed_canonically_then_pruned_and_packed():
    assert [PLACEMENT[name] - PLACEMENT.base for name in "abc"] == [0, 512, 768]
    plan = plan_of(typed.One(template(region="c")) + typed.One(template()))
    image = realize(plan)
    assert (image.qmd_column("program_address") - image.layout.program_base).tolist() == [256, 0]
    assert (image.parameter_addresses - image.layout.program_base).tolist() == [1024, 1536]
    assert predict_sizes(plan).capacity_bound == 1536 + 2 * 512
    assert image.manifest == "0\tstep\tc\n1\tstep\tb\n"


def test_an_sm86_image_has_its_barriers_decoded():
    code = wp.assemble("[B------:R-:W-:-:S06] BAR.SYNC.DEFER_BLOCKING 0x3 ;", "sm_86") + EXIT
    assert sm86_image("named", code, registers=8, block_x=32).kernel.barriers == 4
    assert REGIONS[0].kernel.barriers == 1


def test_an_image_region_is_never_reinterpreted():
    blackwell = sm121_image("b", EXIT, registers=8, barriers=1, block_x=32)
    launch = typed.One(typed.LaunchTemplate("step", PLACEMENT.base, grid=1, bank_extent=0x380))
    with pytest.raises(wp.PlanError, match="holds sm_121 code in an sm_86 plan"):
        realize(typed.TypedPlan("sm_86", [blackwell], launch))
    with pytest.raises(wp.PlanError, match=r"holds sm_86 code in an sm_121 plan.*module\.lower"):
        realize(typed.TypedPlan("sm_121", REGIONS, launch))


def test_patch_helpers_write_what_they_say():
    patches = (
        typed.pointer_patch(BASE, "data", 12),
        typed.u32_patch(BASE + 12, 7),
        typed.f32_patch(BASE + 8, 0.1),
        typed.u32_pair_patch(BASE + 16, 1, 2),
        typed.table_pair_patch(BASE + 24, [9, 8, 6], 2),
    )
    image = realize(plan_of(template(*patches), buffers=[typed.BufferDeclaration("data", np.uint8, 64)]))
    words = b"".join(image.parameter_words(BASE + 8 * slot).tobytes() for slot in range(5))
    assert words == struct.pack("<QfI4IQ", image.layout.buffers["data"] + 12, 0.1, 7, 1, 2, 6, 0, 0)


def test_a_template_is_reused_with_other_parameters():
    first = template(typed.u32_patch(BASE, 1))
    image = realize(plan_of(typed.One(first) + typed.One(first.with_patches([typed.u32_patch(BASE + 4, 1)]))))
    assert image.parameter_words(BASE).tolist() == [1, 1 << 32]


def test_a_patch_of_the_header_may_repeat_it():
    agreeing = template(typed.u32_pair_patch(0, 32, 1), typed.u32_patch(0xC, 3), typed.u32_patch(BASE, 5))
    assert realize(plan_of(agreeing)).program == realize(plan_of(template(typed.u32_patch(BASE, 5)))).program


def test_a_table_may_be_given_frame_by_frame():
    frames = [
        [typed.Adjustment(EVERY, BASE, value, 4), typed.Adjustment(EVERY, BASE + 4, -1, 4)]
        for value in (5, 0, 9)
    ]
    image = realize(
        repeated(typed.Affine([typed.Adjustment(EVERY, BASE, 10, 4)]), typed.Table.of_frames(frames))
    )
    assert image.parameter_words(BASE).view(np.int32).tolist() == [5, -1, 10, -1, 29, -1]


def test_frames_may_set_different_words_and_one_block_overrides_every_block():
    frames = [
        [typed.Adjustment(typed.BlockAt(1), BASE, 11), typed.Adjustment(EVERY, BASE, 10)],
        [],
        [typed.Adjustment(EVERY, BASE + 8, 30), typed.Adjustment(typed.BlockAt(0), BASE, 31, 1)],
    ]
    one = typed.One(template(typed.Patch(BASE, 0x700), typed.Patch(BASE + 8, 8)))
    image = realize(repeated(typed.Table.of_frames(frames), body=one + one))
    assert image.parameter_words(BASE).tolist() == [10, 11, 0x700, 0x700, 0x700 + 31, 0x700]
    assert image.parameter_words(BASE + 8).tolist() == [8, 8, 8, 8, 30, 30]
    with pytest.raises(wp.PlanError, match="2 frames, and its repeat has 3"):
        repeated(typed.Table.of_frames(frames[:2]), body=one + one)


def test_a_recipe_is_small_and_one_that_is_malformed_is_refused():
    image = realize(plan_of(typed.Repeat(10_000, typed.Unchanged(), typed.One(template()))))
    recipe = image.recipe("qmd")
    assert len(recipe) < 400 and expand_recipe(recipe) == image.qmd
    for bad in (recipe[:-1], recipe + b"\0", b""):
        with pytest.raises(wp.FileError, match="the recipe is malformed"):
            expand_recipe(bad)
    with pytest.raises(wp.PlanError, match="the limit is 1,000"):
        expand_recipe(recipe, size_limit=1000)


def test_a_program_region_may_bring_its_own_sm121_code():
    program = Program.from_image(REGIONS[1].kernel)
    code = wp.assemble("[B------:R-:W-:-:S05] NOP ;\n[B------:R-:W-:-:S05] EXIT ;", "sm_121")

    def image(target, sm121):
        regions = [ProgramRegion("p", program, 32, sm121=sm121)]
        launch = typed.LaunchTemplate(
            "step", typed.place(regions)["p"], grid=1, bank_extent=BASE + 8, patches=[typed.Patch(BASE, 5)]
        )
        return realize(typed.TypedPlan(target, regions, typed.One(launch)))

    own = sm121_image("own", code, registers=40, barriers=3, block_x=32).kernel
    found = image("sm_121", own)
    assert bytes(found.program[: len(code)]) == code
    assert [found.qmd_column(name)[0] for name in ("registers", "barriers")] == [40, 3]
    assert found.parameter_words(typed.argument_offset("sm_121", 0)).tolist() == [5]
    assert image("sm_86", own).program == image("sm_86", "not ported").program == image("sm_86", None).program
    for wrong, message in (("not ported", "no sm_121 code: not ported"), (REGIONS[1].kernel, "sm_86 code")):
        with pytest.raises(wp.PlanError, match=message):
            image("sm_121", wrong)


def test_an_unlaunched_sm121_region_takes_no_room_in_an_sm_86_plan():
    other = sm121_image("other", bytes(4096), registers=8, barriers=1, block_x=32)
    plan = typed.TypedPlan("sm_86", [*REGIONS, other], typed.One(template()))
    assert predict_sizes(plan) == predict_sizes(plan_of(template()))


def test_expected_counts_are_met():
    expected = typed.Expected(launches=1, submissions=3, references=3, qmd_bytes=256)
    plan = plan_of(
        template(),
        typed.RepeatBatches(3, 0, 16, one_batch()),
        expected=expected,
        layout=wp.Layout(program_capacity=256),
    )
    assert len(realize(plan).qmd) == 256 + 512


def test_profile_slots_follow_a_plans_own_semaphores():
    image = realize(profiled(plan_of(template(), typed.RepeatBatches(3, 0, 32, one_batch(16)))))
    assert image.description.batches[0].profile == 96


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sm86_image("none", b"", registers=8, block_x=1), "'none' is empty"),
        (lambda: sm121_image("odd", bytes(17), registers=8, barriers=1, block_x=1), "17 bytes"),
        (lambda: sm121_image("r", EXIT, registers=256, barriers=1, block_x=1), "register count .* is 256"),
        (lambda: sm121_image("a\nb", EXIT, registers=8, barriers=1, block_x=1), "line break"),
        (lambda: typed.place(REGIONS + REGIONS), "two regions have the identity 'a'"),
        (lambda: PLACEMENT["d"], "no region has the identity 'd'"),
        (lambda: wp.Layout(program_base=0), "least allowed is 1"),
        (lambda: wp.Layout(program_base=0x180), "multiple of 256"),
        (
            lambda: plan_of(typed.LaunchTemplate("s", PLACEMENT["a"] + 256, grid=1, bank_extent=BASE)),
            "start of no region",
        ),
        (lambda: plan_of(template(extent=0x100)), "extent is 0x100, and the header"),
        (lambda: template(typed.u32_patch(BASE + 32, 1)), "past the bank's extent of 0x180"),
        (lambda: template(typed.Patch(BASE, 1), typed.u32_patch(BASE + 4, 1)), "set the same bits"),
        (lambda: typed.Patch(BASE + 4, 1), "multiple of 8"),
        (lambda: typed.Patch(BASE, 2**64), "the limit is"),
        (lambda: typed.u32_patch(BASE, -1), "least allowed is 0"),
        (lambda: typed.f32_patch(BASE, 1e39), "cannot hold"),
        (lambda: typed.table_pair_patch(BASE, [1, 2, 2**32], 0), "is 4294967296"),
        (
            lambda: plan_of(template(typed.u32_patch(0, 64))),
            "patches 0x40 into bank 0's header at 0x0, where the planner writes 0x20",
        ),
        (lambda: plan_of(template(typed.Patch(0x40, 0))), "a value of its own"),
        (lambda: plan_of(template(typed.pointer_patch(BASE, "lost"))), "'lost', which is not declared"),
        (lambda: plan_of(template(typed.scalar_patch(BASE, "lost", 4))), "'lost', which is not declared"),
        (lambda: typed.QuotientRemainder(0), "divisor is 0"),
        (
            lambda: repeated(typed.Table([typed.Column(EVERY, BASE, [1, 2])])),
            "2 frames, and its repeat has 3",
        ),
        (
            lambda: repeated(typed.Table([typed.Column(EVERY, BASE, [[1, 2]] * 3)])),
            "2 values a pass, and its scope has 1",
        ),
        (lambda: repeated(typed.Table([typed.Column(EVERY, BASE, [1, 2, 3])] * 2)), "one at most"),
        (lambda: typed.Column(EVERY, BASE, [256], 1), "is 256, and the limit is 255"),
        (
            lambda: repeated(typed.Affine([typed.Adjustment(typed.BlockAt(1), BASE, 1)])),
            "block 1 of a body of 1",
        ),
        (
            lambda: repeated(typed.Affine([typed.Adjustment(typed.CopiesOf(template()), BASE, 1)])),
            "not in its repeat",
        ),
        (lambda: repeated(typed.Affine([typed.Adjustment(EVERY, BASE + 32, 1)])), "outside its parameters"),
        (lambda: repeated(typed.Affine([typed.Adjustment(EVERY, 8, 1)])), "outside its parameters"),
        (
            lambda: repeated(typed.Affine([typed.Adjustment(EVERY, BASE, 1, size) for size in (4, 8)])),
            "one width",
        ),
        (lambda: one_batch(offset=8), "multiple of 16"),
        (lambda: one_batch(references=range(0, 4, 2)), "step is 1"),
        (lambda: plan_of(template(), one_batch(references=range(2))), "refers to launch 1"),
        (lambda: plan_of(template(), typed.RepeatBatches(2, -1, 0, one_batch())), "refers to launch -1"),
        (
            lambda: plan_of(template(), typed.Profiled(32, typed.RepeatBatches(3, 0, 16, one_batch()))),
            "offset 0x20, overlaps",
        ),
        (lambda: plan_of(template(), typed.NoBatches()), "no batch submits launch 0"),
        (lambda: plan_of(template(), expected=typed.Expected(launches=2)), "expects 2 launches, and has 1"),
        (lambda: plan_of(template(), expected=typed.Expected(submissions=0)), "expects 0 submissions"),
        (lambda: plan_of(template(), expected=typed.Expected(references=2)), "expects 2 references"),
        (
            lambda: plan_of(template(), expected=typed.Expected(qmd_bytes=512)),
            "expects 512 bytes of QMDs, and has 256",
        ),
    ],
)
def test_refusals(build, message):
    with pytest.raises(wp.PlanError, match=message):
        realize(build())
