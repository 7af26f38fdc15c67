"""Programs that take nvcc long: Thrust and CUB, tensor maps and clusters."""

import numpy as np
import pytest

import wholeprog as wp

pytestmark = pytest.mark.long


@pytest.mark.parametrize("target", ["sm_86", "sm_121"])
@pytest.mark.parametrize("scene", ["with_thrust", "with_cub"])
def test_device_wide_algorithms_are_right_and_silent(run, target, scene):
    assert run("--target", target, "--check", "libraries.cu", scene) == (0, f"played {scene}\n", "")


@pytest.mark.parametrize("target", ["sm_86", "sm_121"])
def test_cubs_launch_logic_is_recorded(run, target):
    assert run("--target", target, "--record", "cub.wplan", "libraries.cu", "with_cub").status == 0
    values = np.random.default_rng(0).integers(-(10**4), 10**4, 30_011, np.int32)
    results = wp.run(wp.Image.load("cub.wplan"), {"alloc0": values.view(np.uint8)})
    in_order, sums, odd = (results[f"alloc{number}"].view(np.int32) for number in (2, 3, 4))
    np.testing.assert_array_equal(in_order, np.sort(values))
    np.testing.assert_array_equal(sums, values.cumsum())
    np.testing.assert_array_equal(odd[: (values & 1).sum()], values[values & 1 == 1])


def test_tensor_maps_and_clusters(run):
    done = run("--target", "sm_121", "--check", "hopper.cu", "tensor_map+clusters", "and a bad map")
    assert (done.status, done.out) == (0, "played tensor_map\nplayed clusters\n")
    bad_map, bad_grid = done.err.splitlines()
    assert "which is not a multiple of 16" in bad_map and "cannot run in clusters of (2, 1, 1)" in bad_grid


def test_a_recorded_tensor_map_moves_with_its_buffer(run):
    assert run("--target", "sm_121", "--record", "tile.wplan", "hopper.cu", "tensor_map+clusters").status == 0
    matrix = np.random.default_rng(0).integers(0, 99, (16, 16), np.int32)
    results = wp.run(wp.Image.load("tile.wplan"), {"alloc0": matrix.reshape(-1).view(np.uint8)})
    np.testing.assert_array_equal(results["alloc1"].view(np.int32).reshape(4, 8)[:2], matrix[14:, 4:12])
    np.testing.assert_array_equal(results["alloc2"].view(np.int32), [10, 0, 30, 20])
