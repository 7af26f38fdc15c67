"""Liger-Kernel's norms and losses, unchanged, against PyTorch. They need `pip install liger-kernel`."""

from importlib import import_module

import pytest

from tests.support.toolkit import MAIN_TARGETS
from wholeprog.triton import enabled

pytestmark = pytest.mark.long

ROWS, COLUMNS, HIDDEN, EPSILON = 6, 200, 32, 1e-5
X, VECTOR, PROJECTION = (ROWS, COLUMNS), (COLUMNS,), (COLUMNS, HIDDEN)


def cases(torch):
    """By Liger's module: its function, the shapes that get gradients, its arguments, and PyTorch's answer."""
    functional = torch.nn.functional
    labels = torch.tensor([3, 199, -100, 0, 77, 77])
    shares = torch.softmax(torch.randn(X), 1)

    def rms(x):
        return functional.rms_norm(x, VECTOR, eps=EPSILON)

    def jensen_shannon(log_q):
        mean = ((shares + log_q.exp()) / 2).log()
        return (shares * (shares.log() - mean) + log_q.exp() * (log_q - mean)).sum() / (2 * ROWS)

    return {
        "rms_norm": ("RMSNorm", [X, VECTOR], lambda x, w: (x, w, EPSILON), lambda x, w: rms(x) * w),
        "fused_add_rms_norm": (
            "FusedAddRMSNorm",
            [X, X, VECTOR],
            lambda x, residual, w: (x, residual, w, EPSILON),
            lambda x, residual, w: (rms(x + residual) * w, x + residual),
        ),
        "layer_norm": (
            "LayerNorm",
            [X, VECTOR, VECTOR],
            lambda x, w, b: (x, w, b, EPSILON),
            lambda x, w, b: functional.layer_norm(x, VECTOR, w, b, EPSILON),
        ),
        "group_norm": (
            "GroupNorm",
            [(2, 6, 50), (6,), (6,)],
            lambda x, w, b: (x, w, b, 6, 3, EPSILON),
            lambda x, w, b: functional.group_norm(x, 3, w, b, EPSILON),
        ),
        "poly_norm": (
            "PolyNorm",
            [X, (3,), ()],
            lambda x, w, b: (x, w, b, EPSILON),
            lambda x, w, b: w[0] * rms(x**3) + w[1] * rms(x**2) + w[2] * rms(x) + b,
        ),
        "cross_entropy": (
            "CrossEntropy",
            [X],
            lambda x: (x, labels, None, -100, 0.0, 0.1),
            lambda x: functional.cross_entropy(x, labels, label_smoothing=0.1),
        ),
        "fused_linear_cross_entropy": (
            "FusedLinearCrossEntropy",
            [(ROWS, HIDDEN), PROJECTION],
            lambda x, w: (x, w, labels),
            lambda x, w: functional.cross_entropy(x @ w.T, labels),
        ),
        "kl_div": (
            "KLDivLoss",
            [X],
            lambda x: (x.log_softmax(1), shares.to(x.dtype)),
            lambda x: functional.kl_div(x.log_softmax(1), shares.to(x.dtype), reduction="batchmean"),
        ),
        "jsd": (
            "JSD",
            [X],
            lambda x: (x.log_softmax(1), shares.log().to(x.dtype)),
            lambda x: jensen_shannon(x.log_softmax(1)),
        ),
        "fused_linear_jsd": (
            "FusedLinearJSD",
            [(ROWS, HIDDEN), PROJECTION],
            lambda x, w: (x, w, torch.eye(ROWS).to(x.dtype), shares.log().T.contiguous().to(x.dtype)),
            lambda x, w: jensen_shannon((x @ w.T).log_softmax(1)),
        ),
        "tvd": (
            "TVDLoss",
            [X],
            lambda x: (x, shares.to(x.dtype)),  # No softmax: its rounding would flip the gradient's sign.
            lambda x: (x - shares).abs().sum() / (2 * ROWS),
        ),
    }


NAMES = (
    "rms_norm fused_add_rms_norm layer_norm group_norm poly_norm cross_entropy fused_linear_cross_entropy "
)
NAMES += "kl_div jsd fused_linear_jsd tvd"


def values_and_gradients(torch, function, inputs):
    """Liger overwrites its inputs and incoming gradients, so it gets copies."""
    leaves = [each.clone().requires_grad_() for each in inputs]
    outputs = function(*(leaf.clone() for leaf in leaves))
    outputs = [each for each in (outputs if isinstance(outputs, tuple) else [outputs]) if each is not None]
    values = [each.detach().clone() for each in outputs]
    incoming = [(torch.arange(each.numel()) % 7 - 2.5).reshape(each.shape).to(each.dtype) for each in outputs]
    return [*values, *torch.autograd.grad(outputs, leaves, incoming)]


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 4e-2)])
@pytest.mark.parametrize("name", NAMES.split())
def test_forward_and_backward_match_pytorch(torch, triton, name, dtype, tolerance, target):
    pytest.importorskip("liger_kernel")
    torch.manual_seed(0)
    function, shapes, arguments, reference = cases(torch)[name]
    apply = getattr(import_module(f"liger_kernel.ops.{name}"), f"Liger{function}Function").apply
    inputs = [(torch.randn(shape) / 2).to(getattr(torch, dtype)) for shape in shapes]
    # In this one, spare threads load copies of elements that their owners overwrite, which counts as a race.
    with enabled(target, check=(name, target) != ("fused_linear_jsd", "sm_86")):
        ours = values_and_gradients(torch, lambda *given: apply(*arguments(*given)), inputs)
    theirs = values_and_gradients(torch, reference, [each.double() for each in inputs])
    for got, expected in zip(ours, theirs, strict=True):
        # The tolerance is a share of the largest value, since sums of both signs cancel.
        torch.testing.assert_close(
            got.double(), expected, rtol=0, atol=tolerance * expected.abs().max().item()
        )
