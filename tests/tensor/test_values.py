"""Dtypes, edge values and empty tensors, against numpy."""

import operator

import numpy as np
import pytest

import wholeprog as wp
import wholeprog.tensor as wt
from tests.support.tensors import TARGETS, buffer, evaluate
from wholeprog.dtypes import is_float
from wholeprog.tensor.dtypes import TENSOR_DTYPES

ARITHMETIC = ["add", "sub", "mul", "floordiv", "mod", "lt", "le", "eq", "ne", "gt", "ge"]
BITWISE = ["and_", "or_", "xor", "lshift", "rshift"]
QUICK = ("float16", "float32", "int32", "uint8")


def edges(dtype):
    if is_float(dtype):
        return np.array([0, -0.0, 1, -1, 0.1, 7.5, -3, 1000, np.inf, -np.inf, np.nan], dtype)
    limits = np.iinfo(dtype)
    return [*np.array([0, 1, -1, 2, 7, -7, 100]).astype(dtype).tolist(), limits.min, limits.max]


@pytest.mark.parametrize(
    ("dtype", "target"),
    [
        pytest.param(
            dtype, target, marks=[] if dtype.name in QUICK and target == "sm_86" else [pytest.mark.long]
        )
        for dtype in TENSOR_DTYPES
        for target in TARGETS
        if dtype.kind != "b"
    ],
    ids=str,
)
def test_exact_operations_match_numpy_on_edge_values(dtype, target):
    names = ARITHMETIC + ["truediv"] * (is_float(dtype)) + BITWISE * (not is_float(dtype))

    def results(m, a, b):
        unary = [-a, abs(a), m.floor(a), m.ceil(a), a**2, a.astype(bool), a.astype(np.float32)]
        both = [getattr(operator, name)(a, b) for name in names] + [m.maximum(a, b), m.minimum(a, b)]
        return unary + both + ([] if is_float(dtype) else [~a, a**7])

    a, b = np.meshgrid(*[np.array(edges(dtype), dtype)] * 2)
    found = evaluate(*results(wt, wt.asarray(buffer("a", a)), wt.asarray(buffer("b", b))), target=target)
    with np.errstate(all="ignore"):
        for number, (ours, theirs) in enumerate(zip(found, results(np, a, b), strict=True)):
            np.testing.assert_array_equal(ours, theirs.astype(ours.dtype), err_msg=f"result {number}")


def test_fusion_changes_no_bit():
    random = np.random.default_rng(0)
    for dtype in (np.float16, np.float32):
        arrays = [random.standard_normal(500).astype(dtype) for _ in range(3)]
        a, b, c = (wt.asarray(buffer(name, each)) for name, each in zip("abc", arrays, strict=True))
        np.testing.assert_array_equal(evaluate(a * b + c)[0], arrays[0] * arrays[1] + arrays[2])


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        ("float16", 2.5, "float16"),
        ("float32", np.sqrt(2), "float32"),
        ("float32", np.ones(1), "float64"),
        ("float32", np.ones(1, np.int64), "float32"),
        ("float16", np.float32(1), "float32"),
        ("float16", wp.table([0.5])[0], "float16"),
        ("float16", wp.Scalar("s", np.float32), "float32"),
        ("uint8", 3, "uint8"),
        ("uint8", np.int8(3), "int16"),
        ("int64", 0.5, "float32"),
        ("bool", True, "int32"),
        ("int32", [1.5], "float32"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_promotion(left, right, expected):
    x = wt.zeros(1, left)
    assert (x + right).dtype == (right + x).dtype == expected


def test_constants_keep_the_precision_of_what_they_meet():
    half = wp.Scalar("half", np.float16)
    results = [
        wt.ones(2, np.float64) * 0.1,
        wt.ones(2, np.int64) * 2**40,
        wt.asarray(half) * 3,
        wt.arange(2**32, 2**32 + 2, dtype=np.int64),
    ]
    found = evaluate(*results, inputs={"half": 0.5})
    assert [each.tolist() for each in found] == [[0.1] * 2, [2**40] * 2, 1.5, [2**32, 2**32 + 1]]


def test_argmax_takes_the_first_and_a_nan_wins():
    rows = np.array([[1, 3, 3, 0], [-np.inf] * 4, [0, 9, np.nan, np.nan]], np.float32)
    x = wt.asarray(buffer("x", rows))
    assert [each.tolist() for each in evaluate(x.argmax(1), x[:2].argmax(), x.argmin(1))] == [
        [1, 0, 2],
        1,
        [3, 0, 2],
    ]


def test_empty_tensors():
    x, row = wt.asarray(wp.Buffer("x", np.float32, (0, 3))), wt.ones((1, 3))
    index = buffer("index", np.array([0], np.int32))
    results = [
        wt.exp(x),
        x.sum(0),
        x.T @ x,
        wt.pad(x, 1),
        wt.concatenate([x, row, x]),
        x[index],
        wt.softmax(x),
    ]
    results += [wt.grad((x + row).sum(), row), wt.concatenate([x, x]), wt.scatter_add(x, index, 1), x @ row.T]
    zeros = np.zeros
    expected = [
        zeros((0, 3)),
        zeros(3),
        zeros((3, 3)),
        zeros((2, 5)),
        np.ones((1, 3)),
        zeros((1, 3)),
        zeros((0, 3)),
    ]
    expected += [zeros((1, 3)), zeros((0, 3)), zeros((0, 3)), zeros((0, 1))]
    for found, wanted in zip(evaluate(*results, check=True), expected, strict=True):
        np.testing.assert_array_equal(found, wanted.astype(np.float32), strict=True)


def test_a_limit_of_nan_gives_nan():
    x = wt.asarray(buffer("x", np.array([-3, 1, 5], np.float32)))
    low, high, neither = evaluate(wt.clip(x, np.nan, 2), wt.clip(x, 0, np.nan), wt.clip(x, 0, 2))
    assert np.isnan([low, high]).all()
    assert neither.tolist() == [0, 1, 2]


@pytest.mark.parametrize(("dtype", "large"), [(np.float16, 60000), (np.float32, 1e30)])
def test_saturated_activations_have_the_slopes_0_and_1(dtype, large):
    x = wt.asarray(buffer("x", np.array([-large, -200, 699, large], dtype)))
    results = [wt.gelu(x, approximate=True), wt.gelu(x), wt.silu(x)]
    for found in evaluate(*(wt.grad(each, x, wt.ones(4, dtype)) for each in results)):
        assert found.tolist() == [0, 0, 1, 1]


def test_the_steps_of_a_float16_derivative_do_not_overflow():
    a, b = (wt.asarray(buffer(name, np.float16([value]))) for name, value in [("a", 2**-14), ("b", 2**-8)])
    assert evaluate(wt.grad(a / b, b, np.float16([1024])))[0] == -4096
