"""Products beyond their plain answer: mixed precision, a residual in place, and rows chosen at run time."""

import numpy as np
import pytest

import wholeprog as wp
from tests.support.catalog import Case, Out, holding, normal, run, verify_entry
from tests.support.catalog.cases import MIXED_FLAVOURS, SHAPES, case_for
from wholeprog import kernels
from wholeprog.kernels.dtypes import BF16, F16, F32, HALVES


@pytest.mark.long
@pytest.mark.parametrize("flavour", MIXED_FLAVOURS)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("operation", ["matmul", "batched_matmul", "matvec", "vecmat"])
def test_one_factor_in_float32(operation, dtype, flavour, device):
    for shape in SHAPES[operation][:2]:
        entry = kernels.select(operation, dtype, shape, traits=["mixed"])
        verify_entry(entry, dtype, case_for(operation, dtype, shape, flavour), device)


@pytest.mark.parametrize("rows", [1, 40])
def test_bfloat16_factors_keep_their_sums_in_float32(rows, one_device):
    a, b = np.ones((rows, 1032), BF16), np.ones((8, 1032), BF16)
    b[:, 0] = 2**-10
    sums = Out(F32, np.full((rows, 8), 1031 + 2**-10))
    Case(a, b, sums, transpose_b=True).verify(kernels.matmul, one_device)


def test_a_residual_in_place_on_as_many_rows_as_a_scalar_says(one_device):
    a, b, start = normal(70, 24), normal(24, 40), normal(70, 40)
    out, rows = wp.Buffer("out", F32, start.shape), wp.Scalar("rows", np.int32)
    step = kernels.matmul(holding("a", a), holding("b", b), out, residual=out, in_place=True, rows=rows)
    for count in (33, 0, 70):
        expected = start + np.where(np.arange(70)[:, None] < count, a @ b, 0)
        np.testing.assert_allclose(run(step, one_device, out=start, rows=count)["out"], expected, atol=1e-5)


def square(dtype=F32):
    return wp.scratch(dtype, (8, 8))


def test_mistakes_are_named():
    out = square()
    for message, mistake in {
        "the output out overlaps a, in buffer '[^']*'$": lambda: kernels.matmul(
            out, square(), out, in_place=True
        ),
        "pass in_place=True": lambda: kernels.matmul(square(), square(), out, residual=out),
        "b is bfloat16; it must be one of float16, float32": lambda: kernels.matmul(
            square(F16), square(BF16), out
        ),
        "out is float16 but a is float32": lambda: kernels.matmul(square(), square(), square(F16)),
        "a scale needs floating-point": lambda: kernels.matmul(*(square(np.int32) for _ in "abc"), scale=2),
        "rows is 9": lambda: kernels.matmul(square(), square(), out, rows=9),
    }.items():
        with pytest.raises(wp.PlanError, match=message):
            mistake()
