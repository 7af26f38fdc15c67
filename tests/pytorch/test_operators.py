"""The rules against PyTorch's own samples. docs/pytorch-operators.md says what each must give."""

import re

import pytest
import torch

from tests.support.toolkit import ROOT

pytestmark = pytest.mark.long
RIGHT = re.findall(
    r"`(.+?)`", (ROOT / "docs" / "pytorch-operators.md").read_text().partition("\n## Right")[2]
)
# These have rules or kernels that depend on the dtype.
TYPED = """
    add argmax cat clamp cumsum div.floor_rounding div.trunc_rounding eq fmod index_put matmul
    max.reduction_with_dim
    mean nn.functional.conv2d nn.functional.layer_norm nn.functional.linear pow prod remainder scatter_add
    scatter_reduce.amin sign softmax sum to var where
""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def opinfo():
    from tests.support import opinfo  # PyTorch's table takes seconds to import.

    return opinfo


def test_nine_in_ten_core_operators_are_covered(opinfo):
    covered = dict(opinfo.core_operators())
    assert sum(covered.values()) >= 0.9 * len(covered) > 150


@pytest.mark.parametrize("name", RIGHT)
def test_what_the_page_calls_right(opinfo, name):
    verdict = opinfo.verdict_on(name)
    assert verdict.outcome == "right", verdict.detail


@pytest.mark.parametrize("name", ["take", "bucketize"])
def test_a_decomposition_that_fails_is_a_refusal_by_name(opinfo, name):
    verdict = opinfo.verdict_on(name)
    assert verdict.outcome == "refused" and f"cannot decompose aten.{name}" in verdict.detail


@pytest.mark.parametrize("name", TYPED)
def test_other_dtypes(opinfo, name):
    dtypes = (torch.bfloat16, torch.int64, torch.uint8, torch.bool)
    verdicts = {dtype: opinfo.verdict_on(name, dtype, count=3, target="sm_121") for dtype in dtypes}
    assert {dtype: each.detail for dtype, each in verdicts.items() if each and each.outcome == "wrong"} == {}
    assert verdicts[torch.bfloat16].outcome == "right", verdicts[torch.bfloat16].detail


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64, torch.uint8], ids=str)
def test_ties_in_sort_and_topk(opinfo, dtype):
    """PyTorch promises no order among equal values, except in a stable sort."""
    x = torch.randint(0, 20, (3, 900), generator=torch.Generator().manual_seed(0)).to(dtype)

    def results(x):
        return [*x.sort(), *x.topk(70), *x.sort(stable=True, descending=True)]

    found = opinfo.run_exported(opinfo.export(opinfo.Function(results), (x,)), x, target="sm_121")
    expected = results(x)
    for values, indices, wanted in zip(found[::2], found[1::2], expected[::2], strict=True):
        assert torch.equal(values, wanted) and torch.equal(x.gather(1, indices), wanted)
        assert all(len(row.unique()) == len(row) for row in indices)
    assert torch.equal(found[-1], expected[-1])
