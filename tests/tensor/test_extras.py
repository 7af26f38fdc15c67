"""Random numbers, bit casts, scatters, calls with several results, and bfloat16."""

import ml_dtypes
import numpy as np
import pytest
from scipy import stats

import wholeprog as wp
import wholeprog.tensor as wt
from tests.support.tensors import buffer, evaluate, launches, normal, run
from wholeprog import kernels

BF16 = np.dtype(ml_dtypes.bfloat16)


def test_random_bits_are_philox():
    # The first of Random123's known answers for Philox4x32-10: a counter and a key of zeros.
    assert evaluate(wt.random_bits(2, 0))[0][0] == 0x6627E8D5_E169C58D
    words = wp.Buffer("words", np.uint32, (500, 4))
    high, low, *_ = run(kernels.philox(words, 7, counter=3 << 64))["words"].T.astype(np.uint64)
    np.testing.assert_array_equal(evaluate(wt.random_bits(500, 7, 3))[0], high << 32 | low)


def test_distributions():
    step = buffer("step", np.int64(1))
    first, second, bell, short = evaluate(
        wt.uniform(4000, 7), wt.uniform(4000, 7, step), wt.normal(4000, 8), wt.uniform(4000, 9, dtype=BF16)
    )
    assert stats.kstest(first, "uniform").pvalue > 0.001 < stats.kstest(bell, "norm").pvalue
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.05
    assert short.max() == 255 / 256


def test_dropout_is_fused_and_its_gradient_keeps_the_same_elements():
    x = wt.asarray(buffer("x", np.full(4000, 3, np.float32)))
    dropped = wt.dropout(x, 0.25, seed=1)
    assert launches(dropped) == 1
    values, gradient = evaluate(dropped, wt.grad(dropped.sum(), x))
    assert set(values.tolist()) == {0, 4}
    assert abs((values == 0).mean() - 0.25) < 0.02
    np.testing.assert_allclose(gradient, values / 3)


@pytest.mark.parametrize(("source", "wanted"), [("f4", "i4"), ("f4", "u1"), ("f2", "i8"), (BF16, "i2")])
def test_bit_cast(source, wanted):
    values = normal(3, 8).astype(source)
    np.testing.assert_array_equal(evaluate(wt.bit_cast(buffer("x", values), wanted))[0], values.view(wanted))


def test_the_last_of_repeated_indices_wins_a_scatter_and_its_gradient():
    x, new = (
        wt.asarray(buffer(name, each)) for name, each in [("x", normal(2, 4)), ("new", normal(2, 4, seed=1))]
    )
    result = wt.scatter(x, buffer("at", np.int32([3, 9, 3, 0])), new, axis=1)
    value, by_x, by_new = evaluate(result, *wt.grad(result.sum(), [x, new]))
    expected = normal(2, 4)
    expected[:, [3, 0]] = normal(2, 4, seed=1)[:, 2:]
    np.testing.assert_array_equal(value, expected)
    assert (by_x[0].tolist(), by_new[0].tolist()) == ([0, 1, 1, 0], [0, 0, 1, 1])


def test_interior_padding():
    x = wt.asarray(buffer("x", np.float32([[1, 2, 3]])))
    padded = wt.pad(x, [(0, 0), (1, -1)], interior=(5, 1), constant_values=9)
    value, gradient = evaluate(padded, wt.grad(padded, x, wt.arange(5, dtype=np.float32)[None]))
    assert (value.tolist(), gradient.tolist()) == ([[9, 1, 9, 2, 9]], [[1, 3, 0]])


def test_the_gradient_of_a_product_with_zeros():
    x = wt.asarray(buffer("x", np.float32([[2, 0, 3], [0, 0, 3], [1, 2, 3]])))
    assert evaluate(wt.grad(wt.prod(x, 1).sum(), x))[0].tolist() == [[0, 6, 0], [0, 0, 0], [6, 3, 2]]


def test_a_call_with_several_results():
    kernel = wp.compile("""
    __global__ void several(const float* x, float* square, float* cube, int* sign) {
        const int i = threadIdx.x;
        square[i] = x[i] * x[i], cube[i] = square[i] * x[i], sign[i] = x[i] > 0;
    }""")["several"]
    x, asked = wt.asarray(buffer("x", np.float32([-1, 2]))), []

    def gradient(gradients, results, x):
        asked.append(gradients)
        return gradients[0] * 2 * x + gradients[1] * 3 * results[0]

    square, cube, sign = wt.call(
        lambda *views: kernel.launch(*views, grid=1, block=2),
        x,
        results=[(2, np.float32), (2, np.float32), (2, np.int32)],
        gradient=gradient,
    )
    assert launches(square, cube, sign) == 1
    assert evaluate(cube[1:] + 1, check=True)[0].tolist() == [9]
    found = evaluate(sign, wt.grad((square + 10 * cube).sum(), x), check=True)
    assert ([each.tolist() for each in found], len(asked)) == ([[0, 1], [28, 124]], 1)


def test_bfloat16_rounds_each_operation_and_sums_in_float32():
    a, b = normal(600).astype(BF16), normal(600, seed=1).astype(BF16)
    x, y = wt.asarray(buffer("a", a)), wt.asarray(buffer("b", b))
    fused, total, gradient = evaluate(x * y + 0.1, wt.ones(600, BF16).sum(), wt.grad((x * y).sum(), x))
    np.testing.assert_array_equal(fused, a * b + BF16.type(0.1), strict=True)
    np.testing.assert_array_equal(gradient, b, strict=True)
    assert total == 600
    assert (x + wt.ones(1, np.float16)).dtype == np.float32


def test_a_training_step_may_assign_more():
    w, count = wp.Buffer("w", np.float32, (), init=1), wp.Buffer("count", np.int32, ())
    losses = wp.Buffer("losses", np.float32, 3)
    training = wt.train(
        lambda _: (wt.asarray(w) ** 2, {count: wt.asarray(count) + 1}), [w], wt.SGD(0.25), losses
    )
    result = run(training)
    assert (result["losses"].tolist(), result["count"]) == ([1, 1 / 4, 1 / 16], 3)
