"""Generated reductions: every way of sharing a line among threads, and what fuses with them."""

import numpy as np
import pytest
from scipy import special

import wholeprog.tensor as wt
from tests.support.tensors import buffer, evaluate, launches, normal, run


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((300, 5), 1),
        ((9, 70), 1),
        ((2, 3000), 1),
        ((70001,), None),
        ((3, 40, 17), 1),
        pytest.param((300, 3), 0, marks=pytest.mark.long),
        pytest.param((1100, 64), 0, marks=pytest.mark.long),
        ((4, 3, 5, 7), (0, 2, 3)),
    ],
)
def test_integer_reductions_are_exact(shape, axis):
    values = np.random.default_rng(0).integers(-(2**40), 2**40, shape) | 1
    x = wt.asarray(buffer("x", values))
    found = evaluate(x.sum(axis), x.max(axis), (x - 2**41).min(axis), wt.prod(x, axis), check=True)
    expected = [values.sum(axis), values.max(axis), values.min(axis) - 2**41, values.prod(axis)]
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize(("shape", "axis"), [((9, 70), 1), ((2, 3000), 1), ((50,), 0), ((3, 40, 17), 1)])
def test_a_hand_written_softmax_is_one_launch_and_works_in_place(shape, axis):
    values = normal(*shape)
    x = wt.asarray(buffer("x", values))
    powers = wt.exp(x * 3 - (x * 3).max(axis, keepdims=True))
    schedule = wt.assign({x: powers / powers.sum(axis, keepdims=True)})
    assert schedule.launch_count == 1
    np.testing.assert_allclose(run(schedule, check=True)["x"], special.softmax(3 * values, axis), rtol=2e-5)


@pytest.mark.parametrize("length", [70, 3000])
def test_a_line_s_result_may_replace_what_all_its_lanes_read(length):
    values, peaks = normal(3, length), np.float32([[0], [9], [1]])
    x, peak = wt.asarray(buffer("x", values)), wt.asarray(buffer("peak", peaks))
    schedule = wt.assign(
        {peak: wt.maximum(peak, x.max(1, keepdims=True)), x: x - peak + x.max(1, keepdims=True)}
    )
    assert schedule.launch_count == 1
    result, largest = run(schedule, check=True), values.max(1, keepdims=True)
    np.testing.assert_array_equal(result["peak"], np.maximum(peaks, largest))
    np.testing.assert_array_equal(result["x"], values - peaks + largest)


def test_reductions_along_different_axes_get_kernels_of_their_own():
    values = normal(20, 20)
    x = wt.asarray(buffer("x", values))
    centred = x - x.mean(0) - x.mean(1, keepdims=True) + x.mean(1)
    expected = values - values.mean(0) - values.mean(1, keepdims=True) + values.mean(1)
    np.testing.assert_allclose(evaluate(centred, check=True)[0], expected, atol=1e-6)
    assert launches(x.argmax(1), x.var(1)) == 1


def test_fusion_changes_no_bit_of_a_sum():
    values = normal(5, 700)
    fused = (wt.asarray(buffer("x", values)) * 3).sum(1)
    alone = wt.sum(buffer("tripled", values * np.float32(3)), 1)
    np.testing.assert_array_equal(*evaluate(fused, alone))
