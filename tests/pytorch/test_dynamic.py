"""Sizes that are set at run time or decided by values. One plan serves all, whatever the padding holds."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import wholeprog as wp
from tests.support.architectures import architecture
from tests.support.pytorch_models import Function, assert_matches_pytorch, assert_same
from wholeprog.pytorch import export

pytestmark = pytest.mark.long
BATCH, LENGTH = Dim("batch", max=4), Dim("length", min=4, max=9)
WEIGHT = torch.randn(2, 6, 3, generator=torch.Generator().manual_seed(0))

# Each takes a tensor of shape (batch, length, 6).
FUNCTIONS = {
    "reductions": lambda x: (x.sum(), x.mean(1), x.amax((0, 1)), x.var(1), x.argmin(1), (x > 2).any(0)),
    "softmax": lambda x: (x.softmax(1), x.log_softmax(-1), x.cumsum(1), functional.layer_norm(x, [6])),
    "reshapes": lambda x: (
        x.flatten(0, 1),
        x.flatten(),
        x.transpose(1, 2).flatten(1),
        x.unflatten(2, (2, 3)),
    ),
    "slices": lambda x: (x[:, -1], x[:, 1:], x[:, -2:], x[:, :-1], x[..., ::2], x.flip(1)),
    "joins": lambda x: (
        torch.cat([x, x[:, :2], x], 1),
        torch.cat([x, x], 2),
        x.repeat(2, 1, 1),
        functional.pad(x, (0, 0, 1, 2), value=3),
    ),
    "products": lambda x: (x.mT @ x, x @ x.mT, functional.linear(x, WEIGHT[0].T)),
    "sizes": lambda x: (
        x / x.shape[1],
        torch.arange(x.shape[1]) * x.shape[0],
        (x @ x.mT).tril(),
        x.shape[1] + 1,
    ),
    "attention": lambda x: functional.scaled_dot_product_attention(x, x * 2, x),
    "convolution": lambda x: functional.conv1d(x.mT, WEIGHT, padding=2, stride=2),
    "indices": lambda x: (x[:, torch.tensor([-1, 0])], x.gather(1, x.argmax(1, keepdim=True))),
    "masks": lambda x: (x[x > 0], (x > 0).nonzero(), x[x[..., 0] > 0].sum(0)),
}


def poisoned(values, buffer, shape):
    """With NaN in the padding."""
    padded = np.full(buffer.shape, np.nan, buffer.dtype)
    inside = tuple(map(slice, shape))
    padded[inside] = values[buffer.name][inside]
    return values | {buffer.name: padded}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_plan_serves_every_size(name):
    model = export(
        Function(FUNCTIONS[name]), (torch.randn(3, 7, 6),), dynamic_shapes={"args": ({0: BATCH, 1: LENGTH},)}
    )
    assert list(model.scalars) == ["batch", "length"]
    image = wp.Plan(model.schedule).realize("sm_86")
    for shape in [(4, 9, 6), (1, 4, 6), (3, 5, 6)]:
        x = torch.randn(shape)
        result = wp.run(image, model.weights | poisoned(model.feed(x), model.inputs[0], shape))
        assert_same(model.results(result), FUNCTIONS[name](x))


@pytest.mark.parametrize("name", ["bert", "llama", "t5"])
def test_a_language_model_takes_any_batch_and_length(name):
    module, inputs = architecture(name)
    shapes = {
        each: {0: BATCH} if "decoder" in each else {0: BATCH, 1: Dim("length", max=12)} for each in inputs
    }
    model = export(module, (), inputs, shapes)
    image = wp.Plan(model.schedule).realize("sm_121")
    for rows, length in [(2, 9), (1, 5)]:
        given = {each: value[:rows, :length] for each, value in inputs.items()}
        assert_same(model.results(wp.run(image, model.weights | model.feed(**given))), module(**given))


def test_a_size_past_its_bound_is_refused():
    model = export(nn.Softmax(0), (torch.ones(3),), dynamic_shapes=[{0: BATCH}])
    with pytest.raises(wp.PlanError, match="to 4"):
        model.feed(torch.ones(5))
    with pytest.raises(wp.PlanError, match="batch"):
        wp.run(wp.Plan(model.schedule).realize("sm_86"), {"input": np.ones(4), "batch": 5})
    with pytest.raises(wp.PlanError, match="max="):
        export(nn.Softmax(0), (torch.ones(3),), dynamic_shapes=[{0: Dim("free")}])
    with pytest.raises(wp.PlanError, match=r"sort(.|\n)*dynamic size"):
        export(Function(torch.sort), (torch.ones(3),), dynamic_shapes={"args": ({0: BATCH},)})


def test_a_number_taken_from_a_tensor():
    def function(x, count):
        kept = count.item()
        torch._check(kept >= 0)
        torch._check(kept <= len(x))
        return x[:kept].sum(), x * x.max().item()

    assert_matches_pytorch(function, torch.randn(6), torch.tensor(4))
