"""Convolution, pooling and resampling against PyTorch, on random geometries, and what they refuse."""

from functools import partial

import numpy as np
import pytest

import wholeprog as wp
from tests.support.catalog import Case, Out
from wholeprog import kernels

F32, F64, I64 = map(np.dtype, ("float32", "float64", "int64"))
TRIALS = 12


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def geometries(axes):
    """A function that draws an integer for each axis, and the generator behind it, for each trial."""
    rng = np.random.default_rng(axes)
    for _ in range(TRIALS):
        yield lambda least, most: tuple(rng.integers(least, np.add(most, 1), axes).tolist()), rng


def differentiated(torch, function, rng, *arrays):
    """The result, an upstream gradient, and the gradient of each array."""
    tensors = [torch.tensor(each, requires_grad=True) for each in arrays]
    result = function(*tensors)
    upstream = rng.standard_normal(result.shape)
    gradients = torch.autograd.grad(result, tensors, torch.tensor(upstream))
    return Out(F64, result.detach().numpy()), upstream, *(Out(F64, each.numpy()) for each in gradients)


@pytest.mark.long
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_convolution(axes, transposed, torch, one_device):
    for each, rng in geometries(axes):
        ins, outs, groups = rng.integers(1, [7, 7, 4]).tolist()
        window, stride, dilation = each(1, 3), each(1, 4), each(1, 3)
        options = {"stride": stride, "padding": each(0, 2), "dilation": dilation, "groups": groups}
        x = rng.standard_normal((2, groups * ins, *(each(5, 6) if transposed else each(7, 10))))
        weight = rng.standard_normal(((groups * ins, outs) if transposed else (groups * outs, ins)) + window)
        more = {"output_padding": each(0, np.subtract(stride, 1))} if transposed else {}
        function = getattr(torch.nn.functional, f"conv{'_transpose' * transposed}{axes}d")
        out, upstream, by_x, by_weight = differentiated(
            torch, partial(function, **options, **more), rng, x, weight
        )
        options |= {"transposed": transposed, "ulps": 32}
        Case(x, weight, out, **options).verify(kernels.convolution, one_device)
        Case(upstream, weight, by_x, **options).verify(kernels.convolution_input_gradient, one_device)
        Case(x, upstream, by_weight, **options).verify(kernels.convolution_weight_gradient, one_device)


@pytest.mark.long
@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_pooling(axes, adaptive, torch, one_device):
    functional = torch.nn.functional
    for each, rng in geometries(axes):
        x, window = rng.integers(0, 9, (2, 2, *each(7, 11))).astype(float), each(1, 4)
        shared = {
            "stride": each(1, 3),
            "padding": each(0, np.array(window) // 2),
            "ceil_mode": rng.random() < 0.5,
        }
        dilation, counted, divisor = (
            each(1, 2),
            rng.random() < 0.5,
            5 if axes > 1 and rng.random() < 0.3 else None,
        )
        if adaptive:
            sizes, for_maxima, for_means = each(1, 13), {}, {}
            maxima = partial(getattr(functional, f"adaptive_max_pool{axes}d"), output_size=sizes)
            means = partial(getattr(functional, f"adaptive_avg_pool{axes}d"), output_size=sizes)
        else:
            for_maxima = shared | {"window": window, "dilation": dilation}
            for_means = shared | {"window": window, "count_padding": counted, "divisor": divisor}
            maxima = partial(
                getattr(functional, f"max_pool{axes}d"), kernel_size=window, dilation=dilation, **shared
            )
            shared |= {"count_include_pad": counted} | ({"divisor_override": divisor} if divisor else {})
            means = partial(getattr(functional, f"avg_pool{axes}d"), kernel_size=window, **shared)

        out, upstream, by_x = differentiated(torch, means, rng, x)
        Case(x, out, ulps=32, **for_means).verify(kernels.average_pool, one_device)
        Case(upstream, by_x, ulps=32, **for_means).verify(kernels.average_pool_gradient, one_device)
        x[rng.random(x.shape) < 0.02] = np.nan
        indices = maxima(torch.tensor(x), return_indices=True)[1].numpy()
        out, upstream, by_x = differentiated(torch, maxima, rng, x)
        Case(x, out, indices=Out(I64, indices), ulps=0, **for_maxima).verify(kernels.max_pool, one_device)
        Case(upstream, indices, by_x, ulps=8, **for_maxima).verify(kernels.max_pool_gradient, one_device)


@pytest.mark.long
@pytest.mark.parametrize(
    ("mode", "theirs", "axes"),
    [
        ("nearest", "nearest", 2),
        ("nearest_exact", "nearest-exact", 1),
        ("linear", "linear", 1),
        ("linear", "bilinear", 2),
        ("linear", "trilinear", 3),
        ("cubic", "bicubic", 2),
    ],
)
def test_resampling(mode, theirs, axes, torch, one_device):
    for each, rng in geometries(axes):
        # PyTorch's kernels for "nearest" disagree with each other where a factor leaves the size unchanged.
        x = rng.standard_normal((1, 2, *each(4 if mode == "nearest" else 2, 9)))
        options = {"align_corners": rng.random() < 0.5} if "nearest" not in mode else {}
        options["scale_factor"] = (
            rng.choice([0.6, 1.3, 1.7, 2.5], axes).tolist() if rng.random() < 0.5 else None
        )
        size = None if options["scale_factor"] else each(1, 14)
        function = partial(torch.nn.functional.interpolate, size=size, mode=theirs, **options)
        out, upstream, by_x = differentiated(torch, function, rng, x)
        Case(x, out, ulps=64, mode=mode, **options).verify(kernels.resample, one_device)
        Case(upstream, by_x, ulps=64, mode=mode, **options).verify(kernels.resample_gradient, one_device)


def buffer(*shape, dtype=F32):
    return wp.scratch(dtype, shape)


def test_a_normalised_residual_convolution_is_one_launch_with_no_scratch():
    x, weight, out = buffer(1, 64, 56, 56), buffer(64, 64, 3, 3), buffer(1, 64, 56, 56)
    vectors = dict(zip(("mean", "variance", "scale", "bias"), buffer(4, 64), strict=True))
    step = kernels.convolution(
        x, weight, out, padding=1, residual=out, in_place=True, activation="relu", **vectors
    )
    assert (step.launch_count, len(wp.Plan(step).bind("sm_86").buffers)) == (1, 4)


def convolve(x=(1, 4, 8), weight=(6, 4, 3), out=(1, 6, 6), **options):
    return kernels.convolution(buffer(*x), buffer(*weight), buffer(*out), **options)


def pool(function=kernels.max_pool, x=(1, 1, 8), out=(1, 1, 4), **options):
    return function(buffer(*x), buffer(*out), **options)


MISTAKES = {
    r"out has shape \(1, 6, 6\); .* it must have \(1, 6, 3\)": lambda: convolve(stride=2),
    r"x has shape \(1, 4, 8\); .* it must have \(1, 8, 8\)": lambda: convolve(groups=2),
    "does not make 4 groups": lambda: convolve(groups=4),
    "3, 4 or 5 axes": lambda: convolve(x=(4, 8)),
    r"the window spans \(9,\), which does not fit": lambda: convolve(dilation=4),
    "one for each of the 1 spatial axes": lambda: convolve(stride=(1, 1)),
    "stride is 0": lambda: convolve(stride=0),
    "padding is -1": lambda: convolve(padding=[(0, -1)]),
    r"it must have \(1, 4, 10\)": lambda: convolve(x=(1, 6, 8), out=(1, 4, 11), transposed=True),
    r"bias has shape \(4,\)": lambda: convolve(bias=buffer(4)),
    "could hold nothing else": lambda: pool(window=2, padding=2),
    "window is 9, which does not fit": lambda: pool(window=9),
    "the windows are adaptive": lambda: pool(stride=2),
    "divisor is 0": lambda: pool(kernels.average_pool, window=2, divisor=0),
    "nothing can fill": lambda: pool(kernels.resample, x=(1, 1, 0)),
    "align_corners goes with": lambda: pool(kernels.resample, align_corners=True),
    "scale_factor is 0": lambda: pool(kernels.resample, scale_factor=0),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_the_message_names_the_cause(message):
    with pytest.raises(wp.PlanError, match=message):
        MISTAKES[message]()
