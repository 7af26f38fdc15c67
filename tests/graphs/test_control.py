"""Run-time sizes, loops and branches: what runs, what is refused, and what a missing invalidate does."""

import runpy
import struct
from functools import cache

import numpy as np
import pytest

import wholeprog as wp
from tests.graphs.kit import graph, mix, rows
from tests.support.toolkit import MAIN_TARGETS, ROOT
from wholeprog.encoding import gpfifo, methods
from wholeprog.realize import protocol

Y, ONES = rows("y", 8), rows("ones", 1)[0]
COUNT, DONE = wp.Buffer("count", np.int32, 1), wp.Buffer("done", np.int32, 1)
SIZES, SEEN = wp.Buffer("sizes", np.int32, 3), wp.Buffer("seen", np.int32, 4)
N, M = wp.Scalar("n", np.int32), wp.Scalar("m", np.int32)


@cache
def kernel(name):
    return wp.compile("""
        __global__ void tick(int* count, int* done, int stop) { *done = ++*count >= stop; }
        __global__ void census(int* seen) {
            if (atomicAdd(seen, 1) == 0) seen[1] = gridDim.x, seen[2] = gridDim.y, seen[3] = gridDim.z;
        }
    """)[name]


def tick(stop=10):
    return kernel("tick").launch(COUNT, DONE, stop, grid=1, block=1)


def census(grid):
    return kernel("census").launch(SEEN, grid=grid, block=1)


@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_conjugate_gradients_solve_one_system_after_another(target):
    image = runpy.run_path(ROOT / "examples/conjugate_gradients.py")["plan"](40).realize(
        target, dispatch="graph"
    )
    random, iterations = np.random.default_rng(1), []
    with wp.open_device("software", check=True) as device:
        program = device.load(image)
        for tolerance, scale in ((1e-3, 1), (1e-12, 1), (1e-12, 0)):
            root, b = random.standard_normal((40, 40)), scale * random.standard_normal(40)
            a = root @ root.T / 40 + np.eye(40)
            program.update({"a": a, "b": b, "tolerance": tolerance})
            program.run()
            np.testing.assert_allclose(program["x"].get(), np.linalg.solve(a, b), atol=10 * tolerance)
            iterations.append(int(program["iterations"].get()[0]))
    assert 0 == iterations[2] < iterations[0] < iterations[1] <= 40


@pytest.mark.parametrize("dispatch", ["graph", "v1"])
@pytest.mark.parametrize("indexed", [False, True])
def test_a_loop_that_has_ended_runs_nothing_more_and_is_not_fed(dispatch, indexed):
    loop = wp.repeat(100_000, lambda i: tick(10 + i // 50_000 * indexed), until=DONE)
    assert loop.launch_count == (200_000 if indexed else 2)
    with wp.open_device("software") as device:
        program = device.load(wp.Plan(loop).realize("sm_86", dispatch=dispatch))
        rings, doorbell = [], device.raw.doorbell
        device.channel._doorbell = lambda put: (rings.append(put), doorbell(put))
        program.run()
        assert program["count"].get() == 10
        assert device.raw.launches_ended() == 10 + 11  # the body, and the gate once more
        fed = np.diff([0, *rings]) % device.facts.ring_entries
        assert fed.sum() < 3 * device.facts.ring_entries
        program.run()  # the flag is still set
        assert program["count"].get() == 10
        program.update({"done": [0], "count": [7]})
        program.run()
        assert program["count"].get() == 10


def test_the_device_decides_every_pass_without_the_launcher(monkeypatch):
    monkeypatch.setattr("wholeprog.runtime.feeding.Feeder.is_open", lambda self, guard: True)
    assert wp.run(graph(wp.repeat(2000, lambda _: tick(), until=DONE)))["count"] == 10


def test_a_flag_is_read_once_when_its_step_is_reached():
    flip = wp.when(DONE, wp.fill(DONE, 0) + wp.fill(COUNT, 1), otherwise=wp.fill(DONE, 1) + wp.fill(COUNT, 2))
    for flag, expected in ((256, 1), (0, 2)):
        assert wp.run(graph(flip), {"done": [flag]})["count"] == expected


def test_submissions_in_flight_keep_their_own_counts():
    with wp.open_device("software") as device:
        program = device.load(graph(wp.repeat(N, lambda _: tick(), most=1000)))
        for count in (700, 0, 5):
            program["n"] = count
            last = program.submit()
        last.wait()
        assert program["count"].get() == 705


@pytest.mark.parametrize("target", [*MAIN_TARGETS, "sm_90"])
@pytest.mark.parametrize(
    ("dtype", "sizes", "grid"),
    [
        (np.int32, [2, 3, 4], [2, 3, 4]),
        (np.int32, [9, 70_000, 1], [5, 6, 1]),
        (np.int32, [3], [3, 1, 1]),
        (np.int32, [3, -1], None),
        (np.int32, [0], None),
        (np.uint32, [-1, 2], [5, 2, 1]),
    ],
)
def test_an_indirect_grid_is_clamped(target, dtype, sizes, grid):
    image = graph(census(wp.indirect(SIZES[: len(sizes)].view(dtype), most=(5, 6, 7))), target=target)
    seen = wp.run(image, {"sizes": [*sizes, 9, 9][:3]}, check=True)["seen"]
    assert seen.tolist() == ([np.prod(grid), *grid] if grid else [0] * 4)


@pytest.mark.parametrize("dispatch", ["graph", "v1"])
def test_a_grid_follows_scalars(dispatch):
    image = wp.Plan(census(((N + 255) // 256, 2, M))).realize("sm_121", dispatch=dispatch)
    for n, m, seen in ((257, 3, [12, 2, 2, 3]), (0, 3, [0] * 4), (1, 0, [0] * 4)):
        assert wp.run(image, {"n": n, "m": m})["seen"].tolist() == seen


def test_a_range_need_hold_only_on_the_passes_that_run():
    image = graph(wp.repeat(N, lambda i: wp.fill(Y[N - 1 - i], i), most=100))
    assert wp.run(image, {"n": 3})["y"][:, 0].tolist() == [2, 1, 0, 0, 0, 0, 0, 0]
    with pytest.raises(wp.PlanError, match="'n' is 9, which takes index 0 of buffer 'y' out of its range"):
        wp.run(image, {"n": 9})


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda: wp.when(wp.Buffer("f", np.float32, 1), tick()), "one integer or bool.*float32"),
        (lambda: wp.when(SIZES, tick()), r"one integer or bool.*int32\[3\]"),
        (lambda: wp.when(True, tick()), "one integer or bool, not True"),
        (lambda: wp.repeat(5, lambda _: tick(), until=N), "flag of until= must be a view"),
        (lambda: wp.indirect(wp.Buffer("g", np.int64, 1), most=4), "int32 or uint32.*int64"),
        (lambda: wp.indirect(SEEN, most=(4, 4, 4)), r"one to three.*\[4\]"),
        (lambda: wp.indirect(SIZES), "needs most="),
        (lambda: wp.indirect(SIZES, most=4), "3 sizes, and most= has only 1"),
        (lambda: wp.repeat(N, lambda _: tick()), "n, which varies, so the repeat needs most="),
        (lambda: wp.repeat(6, lambda _: tick(), most=5), "most=5 is 6"),
        (lambda: wp.repeat(6, lambda i: wp.repeat(i, lambda _: tick(), most=4)), "most=4 reaches 5"),
        (lambda: N // 0, "divides by zero"),
        (lambda: wp.repeat(3, lambda i: census(i - 1)), "x of the grid of census reaches -1"),
        (lambda: census(wp.Scalar("f", np.float32)), "only integer scalars"),
        (lambda: wp.Scalar("s", np.int8, least=3, most=2), "most= of scalar 's' is 2"),
        (lambda: wp.reads(np.zeros(3)), "wp.reads takes a View"),
        (lambda: mix(Y[0], ONES, touches=[3]), "touches= of mix takes views"),
        (
            lambda: graph(
                wp.when(DONE, tick() + tick()), wp.batch("a", range(2)) + wp.batch("b", range(2, 3))
            ),
            "submitted whole",
        ),
        (lambda: wp.Plan(wp.when(DONE, tick())).realize("sm_86", dispatch="chained"), 'use dispatch="graph"'),
        (
            lambda: wp.Plan(census(N)).realize("sm_86", dispatch="chained"),
            'grid of zero.*use dispatch="graph"',
        ),
    ],
)
def test_refusals_where_the_plan_is_written(write, message):
    with pytest.raises(wp.PlanError, match=message):
        write()


@pytest.mark.parametrize(
    ("write", "n", "m", "message"),
    [
        (lambda: wp.repeat(N, lambda _: tick(), most=5), 6, 0, "'n' is 6.*count of a repeat with most=5"),
        (lambda: wp.repeat(N, lambda _: tick(), most=5), -1, 0, "'n' is -1.*it may be 0 to 5"),
        (lambda: wp.repeat(N * M, lambda _: tick(), most=5), 2, 3, "most=5.*reaches 6"),
        (lambda: tick(100 // N), 0, 0, "'n' is 0.*divides by zero"),
        (lambda: tick(N % (M - 1)), 5, 1, "'m' is 1 and scalar 'n' is 5.*divides by zero"),
        (lambda: wp.repeat(4, lambda i: tick(8 // (N - i))), 3, 0, "divides by zero"),
        (lambda: tick(N * M), 1 << 16, 1 << 15, "argument 'stop'.*2147483648, which overflows"),
        (lambda: tick(N * N * N * N // 3), 1 << 30, 0, "overflows"),
        (lambda: census((1, N * N)), 256, 0, "y of the grid.*65536"),
        (lambda: census(N - 3), 2, 0, "x of the grid"),
        (lambda: wp.copy(Y[N : N + 2], Y[M : M + 2]), 1, 2, "overlaps itself"),
        (lambda: tick(wp.Scalar("n", np.int32, least=1, most=8)), 9, 0, "it may be 1 to 8"),
    ],
)
def test_refusals_before_anything_is_submitted(write, n, m, message):
    with wp.open_device("software") as device:
        program = device.load(graph(wp.fill(SEEN, 1) + write()))
        with pytest.raises(wp.PlanError, match=message):
            program.update({name: value for name, value in (("n", n), ("m", m)) if name in program})
            program.submit()
        device.synchronize()
        assert device.raw.launches_ended() == 0


def without(image, words):
    """The image with some methods of its pushbuffer turned into words that do nothing."""
    pushbuffer = bytes(image.pushbuffer)
    patched = protocol.after_patching(image.target)
    assert patched in pushbuffer and words in patched
    return image.with_tables(
        pushbuffer=pushbuffer.replace(patched, patched.replace(words, bytes(len(words))))
    )


@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_a_patched_qmd_needs_its_wait_and_its_invalidate(target):
    image = graph(census(wp.indirect(SIZES[:1], most=4)), target=target)
    assert wp.run(image, {"sizes": [2, 0, 0]})["seen"][0] == 2
    for missing, message in (
        (methods.INVALIDATE_SKED_CACHES.send(0), "INVALIDATE_SKED_CACHES did not follow"),
        (protocol.after_patching(image.target), "a wait is missing"),
    ):
        with pytest.raises(wp.DeviceFault, match=message) as caught:
            wp.run(without(image, missing), {"sizes": [2, 0, 0]})
        assert (caught.value.kind, caught.value.launch) == ("stale-qmd", 1)


def test_a_patched_segment_needs_sync():
    image = graph(wp.when(DONE, tick()))
    entries = [entry & ~gpfifo.ENTRY["SYNC"].mask for entry in image.gpfifo.cast("Q")]
    with pytest.raises(wp.DeviceFault, match="lacks SYNC") as caught:
        wp.run(image.with_tables(gpfifo=struct.pack(f"<{len(entries)}Q", *entries)))
    assert caught.value.kind == "stale-pushbuffer"


def test_a_fault_in_a_skipped_branch_leaves_launches_on():
    with wp.open_device("software") as device:
        endless = device.load(graph(wp.repeat(1 << 40, lambda _: wp.when(DONE, tick()), until=COUNT)))
        with pytest.raises(wp.DeviceFault, match="timeout"):
            endless.run(timeout=0.05)
        assert wp.run(wp.Plan(tick()).realize("sm_86"), device=device)["count"] == 1


def test_a_profile_has_the_launches_that_ran():
    schedule = wp.repeat(50, lambda _: tick(2), until=DONE) + wp.when(DONE, wp.fill(Y, 1), wp.fill(Y, 2))
    with wp.open_device("software") as device:
        timings = device.load(wp.Plan(schedule).profiled().realize("sm_86", dispatch="graph")).profile()
    assert timings["launch"].tolist() == [0, 1, 0, 1, 0, 2, 3]
