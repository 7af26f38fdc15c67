"""`cond` and `while_loop`, which one plan decides on the device."""

import numpy as np
import pytest
import torch
from torch import nn
from torch._higher_order_ops import while_loop

import wholeprog as wp
import wholeprog.tensor as wt
from tests.support.pytorch_models import Function, assert_same
from tests.support.tensors import buffer, evaluate
from wholeprog.pytorch import export

pytestmark = pytest.mark.long


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, x):
        def nested(x):
            return torch.cond(x[0] > -2, torch.sin, torch.cos, (x,)), x.max()

        return torch.cond(x.sum() > 0, lambda x: (self.layer(x).relu(), x.sum()), nested, (x * 2,))


def collatz(n, x):
    def step(n, count, x):
        return torch.where(n % 2 == 0, n // 2, 3 * n + 1), count + 1, x.flip(0) + n

    return while_loop(lambda n, count, x: n != 1, step, (n, torch.zeros((), dtype=torch.int64), x))


@pytest.mark.parametrize("dispatch", ["v1", "graph"])
@pytest.mark.parametrize(
    ("module", "cases"),
    [
        (Branching, [(torch.tensor([first, 0.5, -0.25]),) for first in (1.0, -0.5, -3.0)]),
        (lambda: Function(collatz), [(torch.tensor(n), torch.arange(3.0)) for n in (6, 1, 7)]),
    ],
    ids=["cond", "while_loop"],
)
def test_one_plan_takes_every_path(module, cases, dispatch):
    model = export(module := module(), cases[0])
    with wp.open_device("software", "sm_121", check=True) as device:
        program = device.load(wp.Plan(model.schedule).realize("sm_121", dispatch=dispatch))
        for arguments in cases:
            program.update(model.weights | model.feed(*arguments))
            program.run()
            assert_same(model.results(program), module(*arguments))


@pytest.mark.parametrize("first", [1.0, -3.0])
def test_the_gradient_of_cond(first):
    module, x = Branching(), torch.tensor([first, 0.5, -0.25], requires_grad=True)
    model, given = export(module, (x.detach(),)), buffer("x", x.detach().numpy())
    (vector, number), _ = model.record(given)
    (found,) = evaluate(wt.grad(vector.sum() * number, given), inputs=model.weights)
    vector, number = module(x)
    np.testing.assert_allclose(found, torch.autograd.grad(vector.sum() * number, x)[0], atol=1e-5)


def test_a_loop_that_never_ends_faults(monkeypatch):
    monkeypatch.setattr("wholeprog.pytorch.rules.control.MOST_PASSES", 50)
    model = export(Function(collatz), (torch.tensor(6), torch.ones(3)))
    with pytest.raises(wp.DeviceFault, match="while_loop_ends_within"):
        wp.run(
            wp.Plan(model.schedule).realize("sm_86"),
            model.weights | model.feed(torch.tensor(0), torch.ones(3)),
        )
