"""The checks find nothing in the reductions that Inductor writes, however Triton lays them out."""

import pytest

import wholeprog as wp
from tests.support.toolkit import MAIN_TARGETS

pytestmark = pytest.mark.long

ANSWERS = {
    "squares_in_place": lambda x: (x * x).sum(1),
    "variance": lambda x: x.var(1, correction=0),
    "argmax": lambda x: x.argmax(1).float(),
    "logsumexp": lambda x: x.logsumexp(1),
    "scanned_squares": lambda x: (x * x).sum(1),
    "split_squares": lambda x: (x * x).sum(1),
    "first_plus_one": lambda x: x[:, 0] + 1,
}


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize(("rows", "width", "warps"), [(1, 512, 8), (8, 128, 4), (2, 32, 4)])
@pytest.mark.parametrize("name", ANSWERS)
def test_no_false_alarm(target, name, rows, width, warps):
    torch = pytest.importorskip("torch")
    pytest.importorskip("triton")
    import wholeprog.triton
    from tests.simulator import inductor_kernels

    x = torch.randn(16, width - 3, generator=torch.Generator().manual_seed(0))
    out, checks = torch.zeros(16), wp.Checks(keep_going=True)
    with wholeprog.triton.enabled(target=target, check=checks):
        getattr(inductor_kernels, name)[(16 // rows,)](x, out, width - 3, rows, width, num_warps=warps)
    assert not checks.findings, checks.text()
    torch.testing.assert_close(out, ANSWERS[name](x), rtol=1e-4, atol=1e-4)
