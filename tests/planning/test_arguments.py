"""Kernel arguments, and the refusals of a launch or plan that cannot be right."""

import re

import numpy as np
import pytest

import wholeprog as wp
from tests.support.images import tables_of
from tests.support.toolkit import FIXTURES, nvcc
from wholeprog.regions import read_sass, write_sass

X, Y = wp.Buffer("x", np.float32, 64), wp.Buffer("y", np.float32, 64)
SPAN = np.dtype([("count", np.int32), ("values", np.uint64)], align=True)
JOB = np.dtype([("scale", np.float32), ("spans", SPAN, 2), ("total", np.uint64)], align=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((64, 1.0, X), r"saxpy takes 4 arguments \(n: int32, a: float32, .*was given 3"),
        ((64.0, 1.0, X, Y), r"argument 0 \(n\) of saxpy: it is int32, and was given 64.0"),
        ((2**31, 1.0, X, Y), "holds -2147483648 to 2147483647, and was given 2147483648"),
        ((np.int64(64), 1.0, X, Y), r"int32 \(4 bytes\), and .* has 8 bytes"),
        ((64, np.float64(1), X, Y), "has 8 bytes"),
        ((64, np.int32(1), X, Y), "takes float32, and .* is int32"),
        ((64, 1e39, X, Y), "cannot hold 1e"),
        ((64, wp.Scalar("a", np.int32), X, Y), "takes float32, and a is int32"),
        ((64, wp.Scalar("a", np.float16), X, Y), "has 2 bytes"),
        ((X, 1.0, X, Y), "takes int32, and was given <buffer 'x'.*pointer"),
        ((64, 1.0, 0, Y), "pass a buffer, or None"),
        ((64, 1.0, np.zeros(64, np.float32), Y), "host memory"),
        (
            (64, 1.0, wp.Buffer("d", np.float64, 64), Y),
            "pointer to float32, and was given <buffer 'd': float64",
        ),
        ((b"\0\0", 1.0, X, Y), "has 2 bytes"),
        (("64", 1.0, X, Y), "no kernel argument"),
    ],
)
def test_a_wrong_argument_is_refused_by_name(basics, arguments, message):
    with pytest.raises(wp.PlanError, match=message):
        basics["saxpy"].launch(*arguments, grid=1, block=64)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"block": 1025}, "x of the block of saxpy is 1025, and the limit is 1024"),
        ({"block": (1, 1, 65)}, "is 65, and the limit is 64"),
        ({"block": (32, 33)}, "1056 threads, and the limit on sm_.* is 1024"),
        ({"block": 64.0}, "constant integer"),
        ({"grid": 0}, "is 0, and the least allowed is 1"),
        ({"grid": 2**31}, "the limit is 2147483647"),
        ({"grid": (1, 65536)}, "y of the grid of saxpy is 65536, and the limit is 65535"),
        ({"grid": (1, 1, 1, 1)}, "4 dimensions"),
        ({"block": wp.Scalar("g", np.int32)}, "constant integer"),
        ({"shared": 101_377}, "needs 101377 bytes of shared memory .* is 101376"),
        ({"shared": -1}, "the least allowed is 0"),
        ({"name": "two\tfields"}, "tab or a line break"),
        ({"name": "two\u2028lines"}, "tab or a line break"),
    ],
)
def test_a_launch_past_a_limit_is_refused_with_both_numbers(basics, target, shape, message):
    basics["saxpy"].launch(64, 1.0, X, Y, grid=1, block=64)
    with pytest.raises(wp.PlanError, match=message):
        wp.Plan(basics["saxpy"].launch(64, 1.0, X, Y, **{"grid": 1, "block": 64, **shape})).realize(target)


TYPED = """
#include <cuComplex.h>
#include <cuda_fp16.h>
__global__ void pointers(const __half*, int*, bool*, cuFloatComplex*, float4*, unsigned char*, void*) {}
__global__ void values(cuFloatComplex z, int3 n, __half2 h, float* out) {
    float all[] = {z.x, z.y, float(n.x), float(n.y), float(n.z), h.x, h.y};
    out[threadIdx.x] = all[threadIdx.x];
}
"""
RIGHT = ["float16", "uint32", "bool", "complex64", "float32", "float64", "bfloat16"]


def launch_with(position, view):
    views = [wp.Buffer(f"b{at}", dtype, 16) for at, dtype in enumerate(RIGHT)]
    views[position] = view
    return wp.load(nvcc(TYPED, "sm_86"))["pointers"].launch(*views, grid=1, block=1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("position", "dtype"),
    [
        (0, "bfloat16"),
        (0, "int16"),
        (0, "float8_e4m3fn"),
        (1, "float32"),
        (1, "bool"),
        (2, "int32"),
        (3, "complex128"),
        (3, "int64"),
        (4, "float64"),
        (4, "float16"),
        (4, SPAN),
    ],
)
def test_a_buffer_whose_bits_would_be_read_as_another_type_gets_advice_that_works(position, dtype):
    buffer = wp.Buffer("wrong", dtype, 16)
    with pytest.warns(wp.PlanWarning, match=f"argument {position} of pointers") as caught:
        launch_with(position, buffer)
    assert [each.filename for each in caught] == [__file__]
    launch_with(position, buffer.view(re.search(r"pass \.view\('(\w+)'\)", str(caught[0].message))[1]))
    launch_with(position, buffer.view(np.uint8))


@pytest.mark.filterwarnings("error")
def test_vectors_take_tuples_and_complex_numbers():
    kernel, out = wp.load(nvcc(TYPED, "sm_86"))["values"], wp.Buffer("out", np.float32, (2, 7))
    lanes = wp.repeat(
        2,
        lambda i: kernel.launch(
            1 + 2j, (3, i, wp.Scalar("n", "int32")), np.array([6, 7]), out[i], grid=1, block=7
        ),
    )
    found = wp.run(wp.Plan(lanes).realize("sm_86"), {"n": 5})["out"]
    assert found.tolist() == [[1, 2, 3, 0, 5, 6, 7], [1, 2, 3, 1, 5, 6, 7]]

    def launch(z=np.complex64(1), n=(1, 2, 3), h=bytes(4)):  # noqa: B008
        return kernel.launch(z, n, h, out, grid=1, block=1)

    launch(h=wp.Scalar("bits", np.uint32))
    for wrong in ({"z": np.float64(1)}, {"h": np.float32(1)}, {"z": wp.Scalar("z", np.float64)}):
        with pytest.warns(wp.PlanWarning, match=r"a vector of 2 float.* a value for each lane"):
            launch(**wrong)
    for wrong, message in (
        ({"z": 1.0}, "pass a tuple of 2 numbers, or a complex number"),
        ({"n": (1, 2)}, r"shape \(3,\)"),
        ({"n": (1, 2, 0.5)}, "is int32, and was given 0.5"),
    ):
        with pytest.raises(wp.PlanError, match=message):
            launch(**wrong)


def test_a_listing_keeps_what_is_known_of_each_parameter():
    module = wp.load(nvcc(TYPED, "sm_86"))
    kernels = [module[name].image("sm_86") for name in module]
    text = write_sass(kernels)
    assert all(f".param _ {each}" in text for each in ("const float16*", "float32x4*", "int32x3"))
    assert [each.parameters for each in read_sass(text)] == [each.parameters for each in kernels]


def test_a_python_number_needs_a_known_type(target):
    fill = wp.load(FIXTURES / "kernels" / f"basics.{target}.cubin")["fill"]
    with pytest.raises(wp.PlanError, match=r"argument 1 of fill: nothing tells the type.*np\.int32\(1\)"):
        fill.launch(np.int32(64), 1, Y, grid=1, block=64)
    assert (
        wp.run(wp.Plan(fill.launch(np.int32(64), np.float32(1), Y, grid=1, block=64)).realize(target))[
            "y"
        ].sum()
        == 64
    )


def test_every_spelling_of_a_number_gives_the_same_bytes(basics):
    spellings = [
        (64, 1),
        (64, 1.0),
        (np.uint32(64), np.float32(1)),
        (np.array(64, ">i4"), b"\0\0\x80\x3f"),
        (64, True),
    ]
    plans = [
        wp.Plan(basics["saxpy"].launch(n, a, X, Y, grid=(1,), block=[np.int8(64)])) for n, a in spellings
    ]
    assert len({tables_of(plan.realize("sm_86")) for plan in plans}) == 1


def test_a_cubin_for_another_target_names_the_way_out():
    saxpy = wp.load(FIXTURES / "kernels" / "basics.sm_86.cubin")["saxpy"]
    with pytest.raises(wp.PlanError, match=r"sm_86.*lower"):
        wp.Plan(saxpy.launch(64, 1.0, X, Y, grid=1, block=64)).realize("sm_121")


def test_narrow_arguments_vary_without_touching_their_neighbours(probes, target):
    out, low = wp.Buffer("out", np.int32, (3, 3)), wp.Scalar("low", np.int16)
    plan = wp.Plan(
        wp.repeat(3, lambda i: probes["store_small"].launch(253 + i, low + i, i % 2, out[i], grid=1, block=1))
    )
    assert wp.run(plan.realize(target), {"low": -1})["out"].tolist() == [
        [253, -1, 0],
        [254, 0, 1],
        [255, 1, 0],
    ]


def test_a_struct_holds_pointers_scalars_and_indices(probes, target):
    rows, totals = (
        wp.Buffer("rows", np.float32, (3, 4), np.arange(12).reshape(3, 4)),
        wp.Buffer("totals", "f4", 3),
    )

    def job(i):
        spans = [wp.struct(SPAN, count=i + 1, values=rows[i]), wp.struct(SPAN, count=0, values=None)]
        argument = wp.struct(JOB, scale=wp.Scalar("scale", np.float32), spans=spans, total=totals[i])
        return probes["total_of"].launch(argument, grid=1, block=1)

    image = wp.Plan(wp.repeat(3, job)).realize(target)
    with wp.open_device("software") as device:
        _at_its_own_addresses = device.load(image)
        assert wp.run(image, {"scale": 2}, device)["totals"].tolist() == [0, 18, 54]


def test_a_wrong_struct_is_refused_by_field(probes):
    packed = np.dtype([("scale", "f4"), ("values", "u8"), ("rest", "u1", 36)])
    with pytest.raises(
        wp.PlanError, match=r"has the fields \['count', 'values'\], and was given \['count'\]"
    ):
        wp.struct(SPAN, count=1)
    with pytest.raises(wp.PlanError, match=r"\(48 bytes\), and .* has 16 bytes"):
        probes["total_of"].launch(wp.struct(SPAN, count=1, values=None), grid=1, block=1)
    with pytest.raises(wp.PlanError, match=r"field 'values': .*align=True"):
        probes["total_of"].launch(wp.struct(packed, scale=1, values=X, rest=bytes(36)), grid=1, block=1)


@pytest.mark.parametrize(
    "other",
    [wp.Buffer("x", np.float32, 65), wp.Buffer("x", np.float32, 64, 1), wp.Buffer("x", np.float32, 64, None)],
)
def test_one_name_cannot_mean_two_buffers(basics, other):
    with pytest.raises(wp.PlanError, match="'x' means two buffers"):
        wp.Plan(basics["saxpy"].launch(64, 1.0, X, other, grid=1, block=64)).realize("sm_86")


def test_one_name_cannot_mean_a_buffer_and_a_scalar(basics):
    with pytest.raises(wp.PlanError, match="'x' is declared twice"):
        wp.Plan(basics["saxpy"].launch(64, wp.Scalar("x", "f4"), X, Y, grid=1, block=64)).realize("sm_86")


def test_scratch_buffers_are_distinct_and_are_not_read_back(basics):
    first, second = wp.scratch(np.float32, 64, "partial", init=1), wp.scratch(np.float32, 64, "partial")
    steps = [
        basics["saxpy"].launch(64, 3.0, a, b, grid=1, block=64) for a, b in ((first, second), (second, Y))
    ]
    image = wp.Plan(sum(steps)).realize("sm_86")
    assert list(image.layout.buffers) == ["partial#1", "partial#2", "y"]
    assert {name: array.tolist() for name, array in wp.run(image).items()} == {"y": [9] * 64}


def test_a_plan_of_no_launches_still_has_its_buffers(basics):
    empty = wp.Buffer("empty", np.int32, (0, 3))
    schedule = wp.repeat(0, lambda i: basics["saxpy"].launch(64, 1.0, X[i], Y, grid=1, block=1))
    result = wp.run(wp.Plan(schedule + wp.declare(empty)).realize("sm_86"), {"x": np.ones(64)})
    assert (result["x"].sum(), result["y"].sum(), result["empty"].shape) == (64, 0, (0, 3))


def test_a_hundred_thousand_additions_make_one_schedule(basics):
    launch = schedule = basics["saxpy"].launch(64, 1.0, X, Y, grid=1, block=64)
    for number in range(100_000):
        schedule = schedule + launch if number % 2 else launch + schedule
    assert wp.Plan(schedule).realize("sm_86").launch_count == schedule.launch_count == 100_001


def test_an_enormous_plan_is_refused_before_anything_is_allocated(basics):
    launch = doubled = basics["saxpy"].launch(64, 1.0, X, Y, grid=1, block=64)
    for _ in range(60):
        doubled += doubled
    rows = wp.Buffer("rows", np.float32, (7, 64))
    nested = wp.repeat(
        10**6,
        lambda i: wp.repeat(
            10**6, lambda j: basics["saxpy"].launch(64, 1.0, rows[(i + j) % 7], Y, grid=1, block=64)
        ),
    )
    for plan in (
        wp.Plan(nested),
        wp.Plan(doubled),
        wp.Plan(launch, wp.batch("again", range(1)).repeat(10**12)),
    ):
        with pytest.raises(wp.PlanError, match="the limit is 8,589,934,592"):
            plan.realize("sm_86")
    with pytest.raises(wp.PlanError, match="the limit is 1,000"):
        wp.Plan(launch).realize("sm_86", size_limit=1000)


@pytest.mark.parametrize(
    ("submissions", "options", "message"),
    [
        (wp.batch("b", range(3)), {}, r"no batch submits launch 3 \(1 of 4"),
        (wp.batch("b", range(5)), {}, "refers to launch 4, and the plan has 4"),
        (wp.batch("b", range(2)).repeat(3, 2), {}, "refers to launch 5"),
        (wp.batch("b", range(4)).profiled(), {"dispatch": "chained"}, "no place for timestamps"),
        (
            wp.batch("a", range(4)) + wp.batch("b", range(2)),
            {"dispatch": "chained"},
            "launch 1 both with nothing and with launch 2",
        ),
        (None, {"dispatch": "v2"}, "unknown dispatch 'v2'"),
        (None, {"layout": wp.Layout(program_capacity=16)}, "capacity is 16 bytes, and the code alone has"),
        (None, {"layout": wp.Layout(qmd_base=2**40)}, "the QMD table ends at"),
        (None, {"layout": wp.Layout(semaphore_base=2**40)}, "the semaphore table ends at"),
        (
            None,
            {"layout": wp.Layout(program_base=0x1000, qmd_base=0x1100)},
            "QMD table at 0x1100 overlaps the program",
        ),
        (None, {"layout": wp.Layout(buffers={"x": 0x1000, "y": 0x1100})}, "guard"),
        (None, {"layout": wp.Layout(buffers={"x": 0x7294_0000_1000})}, "overlaps the shared window"),
        (None, {"layout": wp.Layout(buffers={"z": 0x1000})}, "places buffer 'z'"),
    ],
)
def test_a_wrong_submission_or_layout_is_refused(basics, submissions, options, message):
    launches = wp.repeat(4, lambda _: basics["saxpy"].launch(64, 1.0, X, Y, grid=1, block=64))
    with pytest.raises(wp.PlanError, match=message):
        wp.Plan(launches, submissions).realize("sm_86", **options)


def test_the_default_submission_is_split_and_an_explicit_one_is_refused(basics):
    launches = wp.repeat(349_500, lambda _: basics["saxpy"].launch(64, 1.0, X, Y, grid=1, block=64))
    entries = np.frombuffer(wp.Plan(launches).realize("sm_86").gpfifo, np.uint64)
    assert (4 * (entries >> 42)).tolist() == [628 + 24 * 349_499, 628 + 24]
    with pytest.raises(wp.PlanError, match="has 349500 launches, and one GPFIFO entry holds 349499"):
        wp.Plan(launches, wp.batch("all", range(349_500))).realize("sm_86")
