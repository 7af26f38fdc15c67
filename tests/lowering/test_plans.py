"""Lowered code in plans: typed programs lower by themselves, and compiled modules when asked."""

import numpy as np
import pytest

import wholeprog as wp
from examples import sass_matmul, sass_reduction
from tests.lowering import goldens, judges
from tests.support.golden_text import read_golden
from tests.support.images import assert_same_tables
from tests.support.toolkit import FIXTURES, MAIN_TARGETS
from wholeprog import plan as typed
from wholeprog.image.verify import verify_image
from wholeprog.realize import realize
from wholeprog.regions import RZ, Builder, Program, ProgramRegion, lower

BASICS = FIXTURES / "kernels" / "basics.sm_86.cubin"
OUT, A, B = (typed.argument_offset("sm_86", slot) for slot in range(3))
EVERY = typed.EveryBlock()


def storing():
    """`*out = 1000 * a + b + blockDim.x`."""
    k = Builder("store")
    out, a, b = k.pointer("out", np.int32), k.scalar("a", np.int32), k.scalar("b", np.int32)
    value, address = k.register(1000), k.pair(out)
    k.IMAD(value, value, a, RZ)
    k.IADD3(value, value, b, RZ)
    k.IADD3(value, value, k.block_dim.x, RZ)
    k.STG.E([address], value)
    k.EXIT()
    return k.build()


def unlowerable():
    k = Builder("window")
    k.register("SR_SWINHI")
    k.EXIT()
    return k.build()


REGIONS = [ProgramRegion("window", unlowerable(), 1), ProgramRegion("store", storing(), 1)]


def template(region, *patches):
    return typed.LaunchTemplate(
        region, typed.place(REGIONS)[region], grid=1, bank_extent=B + 8, patches=patches
    )


STORE = template("store", typed.pointer_patch(OUT, "out"), typed.u32_patch(A, 1), typed.u32_patch(0, 1))
NEXT = typed.Affine([typed.Adjustment(EVERY, OUT, 4)])


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize(
    ("iteration", "expected"),
    [
        (typed.Unchanged(), [1001] * 4),
        (typed.Affine([typed.Adjustment(typed.CopiesOf(STORE), B, -2, 4)]), [1001, 999, 997, 995]),
        (typed.Table([typed.Column(typed.BlockAt(0), A, [5, 0, 7, 2], 4)]), [5001, 1, 7001, 2001]),
        (
            typed.QuotientRemainder(
                2, remainder=[typed.Adjustment(EVERY, B, 10, 4)], quotient=[typed.Adjustment(EVERY, A, 1, 4)]
            ),
            [1001, 1011, 2001, 2011],
        ),
    ],
)
def test_patches_and_adjustments_follow_the_parameters(target, iteration, expected):
    launches = typed.Repeat(4, (NEXT, iteration), typed.One(STORE))
    image = realize(
        typed.TypedPlan(target, REGIONS, launches, buffers=[typed.BufferDeclaration("out", np.int32, 4)])
    )
    pointers = image.parameter_words(typed.argument_offset(target, 0)) - image.layout.buffers["out"]
    assert pointers.tolist() == [0, 4, 8, 12] and verify_image(image) == []
    assert wp.run(image)["out"].tolist() == expected


def test_run_time_scalars_follow_the_parameters_into_a_saved_file(tmp_path):
    out, a = wp.Buffer("out", np.int32, 3), wp.Scalar("a", np.int32)
    kernel = wp.load(storing())["store"]
    wp.Plan(wp.repeat(3, lambda i: kernel.launch(out[i : i + 1], a, 2 * i, grid=1, block=1))).realize(
        "sm_121"
    ).save(tmp_path / "p")
    assert wp.run(wp.Image.load(tmp_path / "p"), {"a": 7})["out"].tolist() == [7001, 7003, 7005]


def test_a_refusal_fails_only_an_sm121_plan_that_launches_the_region():
    launch = typed.One(template("window"))
    assert realize(typed.TypedPlan("sm_86", REGIONS, launch)).launch_count == 1
    with pytest.raises(
        wp.PlanError, match=r"`S2R R0, SR_SWINHI` at 0x0 \(test_plans.py:\d+\): SR_SWINHI is not"
    ):
        realize(typed.TypedPlan("sm_121", REGIONS, launch))

    module = wp.load([unlowerable(), storing()])
    store = module["store"].launch(wp.Buffer("out", np.int32, 1), 1, 2, grid=1, block=1)
    assert wp.run(wp.Plan(store).realize("sm_121"))["out"].tolist() == [1003]
    with pytest.raises(wp.PlanError, match="'window' cannot be lowered"):
        wp.Plan(store + module["window"].launch(grid=1, block=1)).realize("sm_121")


def saxpy_plan(module):
    x, y = wp.Buffer("x", np.float32, 9, init=np.arange(9, dtype=np.float32)), wp.Buffer("y", np.float32, 9)
    return wp.Plan(module["saxpy"].launch(9, 2.0, x, y, grid=1, block=32))


@pytest.mark.parametrize("target", ["sm_121", "sm_120"])
def test_a_compiled_module_lowers_only_when_asked(target):
    module = wp.load(BASICS)
    with pytest.raises(wp.PlanError, match=rf'module\.lower\("{target}"\)'):
        saxpy_plan(module).realize(target)
    lowered = module.lower(target)
    for each in (lowered, wp.load(lowered.cubin(target))):
        assert wp.run(saxpy_plan(each).realize(target))["y"].tolist() == list(range(0, 18, 2))
    with pytest.raises(wp.PlanError, match="takes the module that it came from"):
        saxpy_plan(lowered).realize("sm_86")


def test_a_module_without_sm86_code_is_not_lowered():
    with pytest.raises(wp.PlanError, match="sm_86"):
        wp.load(FIXTURES / "kernels" / "basics.sm_121.cubin").lower("sm_121")


def test_lowered_kernels_share_their_modules_variables():
    module = wp.compile(
        "__device__ int total = 5; __global__ void add(int n) { total += n; }"
        "__global__ void read(int *out) { *out = total; }"
    ).lower()
    out = wp.Buffer("out", np.int32, 1)
    launches = module["add"].launch(3, grid=1, block=1) + module["read"].launch(out, grid=1, block=1)
    assert wp.run(wp.Plan(launches).realize("sm_121"))["out"].tolist() == [8]


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize("name", goldens.EXAMPLES)
def test_the_builder_examples_match_their_goldens(name, target):
    image = goldens.EXAMPLES[name][1]().realize(target)
    if name == "reduction":
        assert goldens.listing(name, target) == (goldens.FOLDER / f"{name}.{target}.sass").read_text()
    assert_same_tables(image, *read_golden(goldens.FOLDER / f"{name}.{target}.txt"))


@pytest.mark.parametrize("name", goldens.EXAMPLES)
def test_the_builder_examples_give_the_same_bits_on_both_targets(name):
    program, plan = (make() for make in goldens.EXAMPLES[name])
    shapes = {"reduction": {"values": 1000}, "matmul": {"a": (70, 20), "b": (20, 9)}}[name]
    inputs = {
        key: np.random.default_rng(0).standard_normal(shape, np.float32) for key, shape in shapes.items()
    }
    old, new = (wp.run(plan.realize(target), inputs, check=True) for target in MAIN_TARGETS)
    assert all(old[key].any() and old[key].tobytes() == new[key].tobytes() for key in old)
    assert judges.complaints([lower(program)]) == []


@pytest.mark.parametrize("example", [sass_reduction, sass_matmul])
def test_the_builder_examples_match_numpy_on_sm121(example, capsys):
    example.main("sm_121")
    assert capsys.readouterr().out.startswith("sm_121: ")


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize("arrive", ["arrive", "arrive_drop"])
def test_an_arrival_through_a_generic_pointer(target, arrive):
    source = r"""
    __global__ void meet(int* out, int shift) {
        __shared__ unsigned long long barriers[2];
        __shared__ int values[64];
        unsigned long long* barrier = barriers + shift;
        if (threadIdx.x == 0) asm volatile("mbarrier.init.b64 [%0], 64;" :: "l"(barrier) : "memory");
        __syncthreads();
        values[threadIdx.x] = threadIdx.x;
        asm volatile("{ .reg .b64 s; .reg .pred p; mbarrier.ARRIVE.b64 s, [%0];"
                     "W: mbarrier.test_wait.b64 p, [%0], s; @!p bra W; }"
                     :: "l"(out[0] ? 0 : barrier) : "memory");
        out[1 + threadIdx.x] = values[63 - threadIdx.x];
    }"""
    program = Program.from_image(wp.compile(source.replace("ARRIVE", arrive))["meet"].image("sm_86"))
    assert any(each.opcode == "ATOM" for each in program.instructions)
    launch = wp.load(program)["meet"].launch(wp.Buffer("out", np.int32, 65), 1, grid=1, block=64)
    assert wp.run(wp.Plan(launch).realize(target))["out"][1:].tolist() == list(range(63, -1, -1))
