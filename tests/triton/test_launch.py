"""Triton calls as parts of plans."""

import numpy as np
import pytest

import wholeprog as wp
from tests.support.toolkit import MAIN_TARGETS
from wholeprog.triton import enabled, launch

pytestmark = pytest.mark.long


def results(schedule, inputs=None):
    """One schedule serves both targets, and they agree."""
    first, second = (wp.run(wp.Plan(schedule).realize(target), inputs, check=True) for target in MAIN_TARGETS)
    np.testing.assert_equal(first, second)
    return first


@pytest.mark.parametrize("columns", [256, 101])
def test_a_repeat_over_rows_with_run_time_numbers(programs, columns):
    data, rates = np.arange(3.0 * columns).reshape(3, columns), [0.5, 2, 4]
    x, y, n = (
        wp.Buffer("x", "float32", data.shape, data),
        wp.Buffer("y", "float32", columns),
        wp.Scalar("n", "int32"),
    )
    schedule = wp.repeat(
        3, lambda i: launch(programs.axpy, 1, x[i], y, wp.table(rates)[i], n - i, 1, BLOCK=256)
    )
    expected = sum(
        rate * row * (np.arange(columns) < 16 - i)
        for i, (rate, row) in enumerate(zip(rates, data, strict=True))
    )
    np.testing.assert_array_equal(results(schedule, {"n": 16})["y"], expected)


def test_a_grid_and_a_factor_that_are_set_at_run_time(programs):
    x, y = wp.Buffer("x", "float32", 1000, init=1), wp.Buffer("y", "float32", 1000)
    n, a = wp.Scalar("n", "int32", least=1, most=1000), wp.Scalar("a", "float32")
    schedule = launch(programs.axpy, programs.blocks, wp.reads(x), y, a, n, 1, BLOCK=128)
    for count in (1, 129, 1000):
        assert results(schedule, {"n": count, "a": 0.5})["y"].sum() == count / 2


def test_shared_memory_and_a_saved_image(programs, tmp_path):
    a, b = (np.random.default_rng(0).integers(-4, 4, shape) for shape in ((32, 128), (128, 32)))
    buffers = [wp.Buffer("a", "float16", a.shape, a), wp.Buffer("b", "float16", b.shape, b)]
    schedule = launch(programs.matmul, (1,), *buffers, wp.Buffer("out", "float32", (32, 32)), 128, TILE=32)
    wp.Plan(schedule).realize("sm_121").save(tmp_path / "matmul.wplan")
    np.testing.assert_array_equal(wp.run(wp.Image.load(tmp_path / "matmul.wplan"))["out"], a @ b)


def test_an_autotuned_kernel_takes_what_fits_until_it_is_tuned(torch, programs):
    kernel, size = programs.tuned_sum(reset_to_zero=["out"], restore_value=["x"]), 20_000
    x, out = wp.Buffer("x", "float32", size, init=1), wp.Buffer("out", "float32", 1, init=3)
    assert results(launch(kernel, programs.blocks, x, out, size))["out"] == size + 3
    assert kernel.best_config.kwargs == {"BLOCK": 2} and not kernel.cache
    with enabled():
        kernel[programs.blocks](torch.ones(size), torch.zeros(1), size)
    kernel.best_config = None
    assert results(launch(kernel, programs.blocks, x, out, size))["out"] == size + 3
    assert kernel.best_config.kwargs == {"BLOCK": 256}


def test_a_configurations_hook_that_zeroes_becomes_a_step(triton, programs):
    config = triton.Config({"BLOCK": 128}, pre_hook=lambda arguments: arguments["y"].zero_())
    kernel = triton.autotune([config], key=[])(programs.axpy)
    x, y = wp.Buffer("x", "float32", 64, init=1), wp.Buffer("y", "float32", 64, init=9)
    assert set(results(launch(kernel, programs.blocks, x, y, 2.0, 64, 1))["y"]) == {2}


def test_descriptors(programs):
    data = np.arange(20.0 * 40).reshape(20, 40)
    x, y = wp.Buffer("x", "float32", data.shape, data), wp.Buffer("y", "float32", data.shape)
    schedule = launch(
        programs.doubled_tiles, (2, 2), wp.tensor_map(x, (16, 32)), wp.tensor_map(y, (16, 32)), 16, 32
    )
    np.testing.assert_array_equal(results(schedule)["y"], 2 * data)


def test_mistakes(torch, programs):
    x, n = wp.Buffer("x", "float32", 4), wp.Scalar("n", "int32")
    for message, grid, arguments in [
        ("BLOCK is a tl.constexpr", 1, (x, x, 1.0, 4, 1, n)),
        ("host memory", 1, (torch.ones(4), x, 1.0, 4, 1, 4)),
        ("missing 1 required", 1, (x, x, 1.0, 4, 1)),
        ("power of 2", 1, (x, x, 1.0, 4, 1, 3)),
        ("no one value", lambda given: (1 if given["n"] < 4 else 2,), (x, x, 1.0, n, 1, 4)),
    ]:
        with pytest.raises(wp.PlanError, match=message):
            launch(programs.axpy, grid, *arguments)
    with pytest.raises(wp.PlanError, match=r"triton\.jit"):
        launch(print, 1)
