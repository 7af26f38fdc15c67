"""Long tables in a .wplan file, which are kept as differences where that is smaller."""

import numpy as np
import pytest

import wholeprog as wp
from tests.support.images import tables_of
from wholeprog.image.wplan_differences import best_order, packed_differences, unpacked_differences
from wholeprog.realize import expand_recipe

STEPS = 10_000
STAGE = "__global__ void stage(double *x, double time, float rate) { *x += time * rate; }"


def test_the_stored_form_is_as_the_manual_says():
    rows = np.array([[1, 0xFFFF], [4, 0], [9, 0x0101]], "<u2")
    # The second differences are 1, 2, 2 and -1, 2, 256.
    stored = bytes([2, 4, 4, 0, 0, 0, 1, 4, 0, 0, 0, 2])
    assert packed_differences(rows, 2) == stored
    assert unpacked_differences(stored, 2, 2, 2).tolist() == rows.tolist()


@pytest.mark.parametrize("size", [1, 2, 4, 8])
@pytest.mark.parametrize("order", range(4))
def test_any_values_come_back(size, order):
    rows = np.random.default_rng(size).integers(0, 256, (300, 3 * size), np.uint8).view(f"<u{size}")
    np.testing.assert_array_equal(unpacked_differences(packed_differences(rows, order), size, 3, order), rows)


@pytest.mark.parametrize(("data", "columns", "order"), [(bytes(8), 0, 1), (bytes(7), 1, 1), (bytes(8), 1, 4)])
def test_a_malformed_table_is_refused(data, columns, order):
    with pytest.raises(ValueError, match=r"reshape|order 4"):
        unpacked_differences(data, 4, columns, order)


def test_a_table_of_few_values_stays_as_it_is():
    noise = np.random.default_rng(0).integers(0, 1 << 20, (1000, 1), np.uint32)
    assert best_order(noise % 7) == 0 and best_order(np.sort(noise, axis=0)) == 1


def test_a_solver_whose_arguments_follow_the_time_is_small(tmp_path):
    """As they are, its tables have 480,000 bytes."""
    stage, x = wp.compile(STAGE)["stage"], wp.Buffer("x", np.float64, 1)
    times = [wp.table(np.arange(STEPS) * 1e-3 + part) for part in (0, 3e-4, 7e-4, 1e-3)]
    rates = wp.table(np.cos(np.arange(STEPS) * 1e-4).astype(np.float32))
    steps = wp.repeat(
        STEPS, lambda i: wp.sequence([stage.launch(x, time[i], rates[i], grid=1, block=1) for time in times])
    )
    image = wp.Plan(steps).realize("sm_86")
    image.save(tmp_path / "solver.wplan")
    assert (tmp_path / "solver.wplan").stat().st_size < 32 << 10
    loaded = wp.Image.load(tmp_path / "solver.wplan")
    assert tables_of(loaded) == tables_of(image)
    assert (
        len(loaded.recipe("program")) > 8 * 4 * STEPS
        and expand_recipe(loaded.recipe("program")) == image.program
    )
