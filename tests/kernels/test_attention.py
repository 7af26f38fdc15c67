"""Attention beyond its plain answer: hidden keys, windows, numbers in memory, and what it stores."""

import numpy as np
import pytest

import wholeprog as wp
from tests.support.catalog import holding, normal, run
from tests.support.catalog.cases import attended, attention_gradients
from wholeprog import kernels
from wholeprog.kernels import Strided

F32 = np.dtype(np.float32)
SEEN = 30
HIDINGS = {
    "causal": lambda dtype: {"causal": True},
    "mask": lambda dtype: {"mask": holding("mask", np.tri(70, dtype=bool))},
    "bias": lambda dtype: {"bias": holding("bias", np.where(np.tri(70), 0, -np.inf).astype(dtype))},
}


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize("hiding", ["causal", long("mask"), long("bias")])
@pytest.mark.parametrize(
    ("using", "dtype"),
    [("tiled", "f4"), ("tensor", "f2"), ("rows", "f4"), long("tensor", "bfloat16"), long("tiled", "f8")],
)
def test_a_hidden_token_changes_no_bit_and_a_seen_one_shows(using, dtype, hiding, one_device):
    clean = normal(3, 1, 70, 64).astype(dtype)
    spoilt = clean.copy()
    spoilt[2, 0, SEEN, :3] = np.inf, -np.inf, np.nan
    spoilt[1:, 0, 50:] = np.nan
    operands, out = wp.Buffer("qkv", dtype, clean.shape), wp.Buffer("out", dtype, clean.shape[1:])
    schedule = kernels.attention(*operands, out, using=using, **HIDINGS[hiding](dtype))
    expected, found = (
        run(schedule, one_device, qkv=each)["out"][0].astype(float) for each in (clean, spoilt)
    )
    expected[SEEN:, :3] = np.inf, -np.inf, np.nan
    expected[50:] = np.nan
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("using", ["tiled", long("rows")])
def test_windows_on_a_fused_projection_with_a_length_for_each_sequence(using, one_device):
    fused, lengths = normal(2, 3, 37, 4, 64), np.array([[37, 5, 0], [-1, 2**40, 20]])
    mask = np.random.default_rng(8).random((2, 1, 1, 37, 37)) < 0.7
    flat, out = holding("fused", fused).reshape(-1), wp.Buffer("out", F32, (2, 3, 37, 2, 64))

    def heads(view, count, pitch):
        return Strided(view, (2, 3, count, 37, 64), (3 * 37 * pitch, 37 * pitch, 64, pitch, 1))

    windows = heads(flat, 2, 256), heads(flat[128:], 1, 256), heads(flat[192:], 1, 256), heads(out, 2, 128)
    schedule = kernels.attention(
        *windows, length=holding("lengths", lengths), mask=holding("mask", mask), using=using
    )
    found = run(schedule, one_device)["out"]
    for index in np.ndindex(2, 3):
        q, k, v = np.split(fused[index].swapaxes(0, 1), [2, 3])
        expected = attended(q, k, v, length=lengths[index], mask=mask[index[0], 0])
        np.testing.assert_allclose(found[index].swapaxes(0, 1), expected, atol=1e-5)


def gradient_schedule(shape, dtype=F32, **options):
    inputs, gradients = wp.Buffer("inputs", dtype, (4, *shape)), wp.Buffer("gradients", dtype, (3, *shape))
    q, k, v, upstream = inputs
    out = wp.Buffer("out", dtype, shape)
    return kernels.attention(q, k, v, out, **options) + kernels.attention_gradient(
        q, k, v, out, upstream, *gradients, **options
    )


def test_a_hidden_token_spoils_no_gradient(one_device):
    inputs, mask = normal(4, 2, 40, 64), np.arange(40) % 7 != 3
    expected = attention_gradients(*inputs, mask=mask, causal=True)[:3]
    inputs[1:3, :, ~mask] = np.nan
    schedule = gradient_schedule(inputs.shape[1:], mask=holding("mask", mask), causal=True)
    np.testing.assert_allclose(run(schedule, one_device, inputs=inputs)["gradients"], expected, atol=1e-5)


def test_neither_attention_nor_its_gradient_stores_scores():
    tokens = 4096
    buffers = wp.Plan(gradient_schedule((2, tokens, 64))).bind("sm_86").buffers
    assert sum(buffer.nbytes for buffer in buffers) < 9 * 2 * tokens * 64 * F32.itemsize


@pytest.mark.long
def test_the_reference_gradients_are_pytorchs(device):
    torch = pytest.importorskip("torch")
    inputs = normal(4, 3, 50, 24).astype(float)
    # Models hide keys with the lowest finite number, and a row of those weighs its keys evenly.
    bias = np.where(np.tri(50, k=-1), normal(50, 50), np.finfo(float).min)
    q, k, v = (torch.tensor(each, requires_grad=True) for each in inputs[:3])
    result = torch.softmax(q @ k.mT / 24**0.5 + torch.tensor(bias), -1) @ v
    expected = torch.stack(torch.autograd.grad(result, (q, k, v), torch.tensor(inputs[3])))
    np.testing.assert_allclose(attention_gradients(*inputs, bias=bias)[:3], expected, atol=1e-12)
    schedule = gradient_schedule(inputs.shape[1:], float, bias=holding("bias", bias))
    np.testing.assert_allclose(run(schedule, device, inputs=inputs)["gradients"], expected, atol=1e-12)


def buffer(*shape, dtype=F32):
    return wp.scratch(dtype, shape)


def attend(**changes):
    return kernels.attention(**{name: buffer(2, 3, 4, 8) for name in ("q", "k", "v", "out")} | changes)


MISTAKES = {
    "spans 13 elements": lambda: Strided(buffer(12), (2, 5), (8, 1)),
    "needs one for each axis": lambda: Strided(buffer(12), (2, 5), (1,)),
    "a stride of a window": lambda: Strided(buffer(12), (2, 5), (-5, 1)),
    "x must be a wp.Buffer or a view of one, not Strided": lambda: kernels.relu(
        Strided(buffer(4), (4,), (1,)), buffer(4)
    ),
    "q has a stride of 4 along its last axis": lambda: attend(
        q=Strided(buffer(192), (2, 3, 4, 8), (96, 32, 1, 4))
    ),
    "its elements may overlap": lambda: attend(out=Strided(buffer(192), (2, 3, 4, 8), (96, 0, 8, 1))),
    "does not broadcast to the scores": lambda: attend(mask=buffer(2, 4, 4, dtype=bool)),
    "mask is float32; it must be one of bool": lambda: attend(mask=buffer(4, 4)),
    r"length has shape \(3,\)": lambda: attend(length=buffer(3, dtype=np.int32)),
    "length is float32": lambda: attend(length=buffer(2)),
    "pass causal=True": lambda: attend(offset=buffer(dtype=np.int32)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_the_message_names_the_cause(message):
    with pytest.raises(wp.PlanError, match=message):
        MISTAKES[message]()
