"""The torch.compile back end, forwards and backwards."""

import copy

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

from tests.support.architectures import architecture
from tests.support.pytorch_models import assert_same

pytestmark = pytest.mark.long


@pytest.fixture(autouse=True)
def nothing_compiled_yet():
    torch.compiler.reset()
    torch.manual_seed(0)


def compiled(function, dynamic=None, **options):
    return torch.compile(function, backend="wholeprog", fullgraph=True, dynamic=dynamic, options=options)


@pytest.mark.parametrize(
    ("name", "target"),
    [("llama", "sm_86"), ("resnet", "sm_121"), ("unet", "sm_86"), ("vit", "sm_121"), ("t5", "sm_86")],
)
def test_gradients_and_running_statistics_are_pytorch_s(name, target):
    module, inputs = architecture(name)
    module.train(name == "resnet")
    if name == "resnet":
        inputs = {"x": torch.randn(8, 3, 32, 32)}
    reference = copy.deepcopy(module)
    for each in (compiled(module, target=target), reference):
        result = pytree.tree_leaves(each(**inputs))[0]
        (result * torch.linspace(-1, 1, result.numel()).reshape(result.shape)).sum().backward()
    for ours, theirs in zip(module.parameters(), reference.parameters(), strict=True):
        if theirs.grad is not None:
            assert_same(ours.grad, theirs.grad, 1e-3 * max(1, float(theirs.grad.abs().max())))
    assert_same(module.state_dict(), reference.state_dict())


def test_other_shapes_strides_and_views():
    def function(x, n):
        x.mul_(2)
        return x.T[1:], (x + n).T, x.sum(0).expand(2, -1)

    ours = compiled(function, dynamic=True, check=True)
    for rows, n in [(3, 2), (5, 7), (3, 2)]:
        x = torch.randn(4, rows).T
        mine = x.clone()
        found, expected = ours(mine, n), function(x, n)
        assert_same([mine, *found], [x, *expected])
        assert [each.stride() for each in found] == [each.stride() for each in expected]


def test_dropout_follows_the_seed_and_its_gradient_the_mask():
    dropout, x = compiled(nn.Dropout(0.5)), torch.ones(500, requires_grad=True)
    first, second = dropout(x), dropout(x)
    torch.manual_seed(0)
    assert torch.equal(dropout(x), first)
    assert not torch.equal(first, second)
    assert torch.equal(torch.autograd.grad(second.sum(), x)[0], second)


def test_bfloat16_under_autocast():
    module, x = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 8)), torch.randn(5, 32)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(compiled(module)(x), module(x), 3e-2)


def test_refusals():
    with pytest.raises(Exception, match="no option 'tagret'; it has target, device, check"):
        compiled(torch.relu, tagret="sm_86")(torch.ones(1))
    with pytest.raises(Exception, match=r"special_airy_ai\.default, at .*test_compiling\.py"):
        compiled(lambda x: torch.special.airy_ai(x))(torch.ones(1))
