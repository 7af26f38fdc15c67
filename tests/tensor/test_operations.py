"""Each operation's value and gradient, against numpy with finite differences and against PyTorch."""

import numpy as np
import pytest

from tests.support.tensor_cases import CASES, NUMPY, finite_differences, pytorch
from tests.support.tensors import TARGETS

SLOW = {
    "angles",
    "attention_masked",
    "convolution",
    "hyperbolic",
    "rarities",
    "sort",
    "top_k",
    "transformer_block",
}
# The quick suite takes each case on one target in turn, and the long suite takes the other.
EVERYWHERE = [
    pytest.param(name, target, marks=[pytest.mark.long] if (number + side) % 2 or name in SLOW else [])
    for number, name in enumerate(CASES)
    for side, target in enumerate(TARGETS)
]
TOLERANCES = {np.float16: 3e-2, np.float32: 2e-5, np.float64: 1e-11}


def assert_close(found, expected, tolerance):
    assert found.shape == np.shape(expected)
    scale = max(1, np.abs(expected).max())
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale, equal_nan=False)


@pytest.mark.parametrize(("name", "target"), EVERYWHERE)
def test_against_numpy_and_finite_differences(name, target):
    case = CASES[name]
    value, seed, gradients = case.on_device(target=target)
    floats, indices = case.inputs()
    floats = [each.astype(np.float64) for each in floats]

    assert_close(value, case.function(NUMPY, *floats, *indices), TOLERANCES[np.float32])
    expected = finite_differences(lambda *xs: np.sum(seed * case.function(NUMPY, *xs, *indices)), floats)
    for found, wanted in zip(gradients, expected, strict=True):
        assert_close(found, wanted, TOLERANCES[np.float32])


@pytest.mark.long
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", CASES)
def test_against_pytorch_with_race_checks(name, dtype, target):
    torch = pytest.importorskip("torch")
    case = CASES[name]
    value, seed, gradients = case.on_device(dtype, target=target, check=True)
    floats, indices = case.inputs(dtype)
    leaves = [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in floats]
    result = case.function(pytorch(), *leaves, *(torch.tensor(each).long() for each in indices))

    assert_close(value, result.detach().numpy(), TOLERANCES[dtype])
    if name == "floor_divide":  # PyTorch refuses to differentiate it
        expected = [torch.zeros_like(each) for each in leaves]
    else:
        expected = torch.autograd.grad(result, leaves, torch.tensor(seed).double())
    for found, wanted in zip(gradients, expected, strict=True):
        assert found.dtype == dtype
        assert_close(found, wanted.numpy(), TOLERANCES[dtype])
