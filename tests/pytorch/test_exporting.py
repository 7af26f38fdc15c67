"""What `export` makes of a module: names, weights, updates in place, and refusals."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn

import wholeprog as wp
import wholeprog.tensor as wt
from tests.support.pytorch_models import Function, assert_matches_pytorch, assert_same
from tests.support.tensors import evaluate, run
from wholeprog.pytorch import export, implements

pytestmark = pytest.mark.long


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head, self.unused = nn.Embedding(11, 4), nn.Linear(4, 11), nn.Linear(2, 2)
        self.head.weight = self.embed.weight
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, Input, *, scale, extra=None):
        self.calls += 1
        return {"logits": self.head(self.embed(Input)) * scale, "nothing": None, "calls": self.calls * 2}


def test_names_tied_weights_and_a_mutated_buffer():
    module, tokens, scale = Tied(), torch.tensor([3, 10, 0]), torch.tensor(2.0)
    model = export(module, (tokens,), {"scale": scale})
    assert [each.name for each in model.inputs + model.outputs] == ["Input", "scale", "output0", "output1"]
    assert sorted(model.weights) == ["calls", "embed.weight", "head.bias"]
    assert list(model.parameters) == ["embed.weight", "head.bias"]

    twice = wp.repeat(2, lambda _: model.schedule)
    result = run(twice, model.weights | {"Input": tokens.numpy(), "scale": 2}, check=True)
    module(tokens, scale=scale)
    assert_same(model.results(result), module(tokens, scale=scale))
    assert result["calls"] == 2


def test_two_models_share_a_plan():
    first, second, x = nn.Linear(3, 4), nn.Linear(4, 2), torch.randn(5, 3)
    one, two = (
        export(first, x, prefix="one."),
        export(torch.export.export(second, (first(x),)), prefix="two."),
    )
    schedule = one.schedule + wt.assign({two.inputs[0]: one.outputs[0]}) + two.schedule
    assert_same(two.results(run(schedule, one.weights | two.weights | one.feed(x))), second(first(x)))


def test_views_and_inputs_that_change_in_place():
    def function(x, y):
        x[1:, ::2] += y[-1, -1]
        x.T[0].zero_()
        y[y > 0] = 7
        return x[torch.tensor([-1, 0])], y

    x, y = torch.randn(3, 4), torch.randn(2, 2)
    model = export(Function(function), (x, y))
    result = run(model.schedule, model.weights | model.feed(x, y), check=True)
    assert_same(model.results(result), function(x, y))
    np.testing.assert_array_equal(result[model.inputs[0].name], x)


def test_promotion_is_pytorch_s():
    def function(small, flags, half, count):
        mixed = [small + 200, small * 1.5, small / 2, flags + flags, flags.sum(), small - count, small**count]
        return *mixed, half * count, half + torch.tensor(1e-3, dtype=torch.float64), half == 0.1, count // -2

    half = torch.tensor([0.1, 3], dtype=torch.bfloat16)
    assert_matches_pytorch(
        function, torch.tensor([100, 7], dtype=torch.uint8), half > 1, half, torch.tensor([3, 5])
    )


def test_every_missing_operator_is_named_with_its_line():
    def function(x):
        roots = torch.linalg.eigvalsh(x)
        return torch.special.airy_ai(roots), torch.special.airy_ai(x)

    with pytest.raises(wp.PlanError) as refusal:
        export(Function(function), torch.eye(3))
    _, *lines = str(refusal.value).splitlines()
    assert len(lines) == 2
    assert "eigh" in lines[0]
    assert f"{__file__}:{function.__code__.co_firstlineno + 1}" in lines[0] or "pytorch_models.py" in lines[0]
    assert "special_airy_ai" in lines[1]


def test_refusals():
    with pytest.raises(wp.PlanError, match=r"takes a torch\.nn\.Module"):
        export(torch.relu, torch.ones(2))
    with pytest.raises(wp.PlanError, match="cannot trace"):
        export(nn.Linear(3, 3), torch.ones(2))
    with pytest.raises(wp.PlanError, match="complex64"):
        export(nn.Identity(), torch.ones(2, dtype=torch.complex64))
    with pytest.raises(wp.PlanError, match="meta device"):
        export(nn.Linear(2, 2, device="meta"), torch.ones(2, device="meta"))
    model = export(nn.Linear(2, 2), torch.ones(2))
    with pytest.raises(wp.PlanError, match=r"input is \(3,\); the model takes \(2\)"):
        model.feed(torch.ones(3))
    with pytest.raises(wp.PlanError, match="same ones"):
        model.record()


def test_dropout_draws_new_numbers_on_every_pass():
    model = export(nn.Sequential(nn.Dropout(0.5), nn.Dropout(0.5)), torch.ones(2000))
    kept = wp.Buffer("kept", np.float32, (2, 2000))
    passes = wp.repeat(2, lambda i: model.schedule + wt.assign({kept[i]: model.outputs[0]}))
    first, second = run(passes, model.weights | model.feed(torch.ones(2000)))["kept"]
    assert set(first) == {0, 4}
    assert abs((first > 0).mean() - 1 / 4) < 0.03 > abs((first * second > 0).mean() - 1 / 16)


def test_no_gradient_passes_detach_or_no_grad():
    class Stopping(nn.Module):
        def forward(self, x):
            with torch.no_grad():
                constant = x * 3
            return (x * constant + x * x.detach()).sum()

    x = wt.asarray(np.float32([1, 2]))
    total, _ = export(Stopping(), torch.ones(2, requires_grad=True)).record(x)
    assert evaluate(wt.grad(total, x))[0].tolist() == [4, 8]


def test_an_operator_of_the_user_s():
    @torch.library.custom_op("tests::cube", mutates_args=())
    def cube(x: torch.Tensor, shift: float = 1.0) -> torch.Tensor:
        return x**3 + shift

    cube.register_fake(lambda x, shift=1.0: torch.empty_like(x))
    with pytest.raises(wp.PlanError, match=r"tests\.cube"):
        export(Function(cube), torch.ones(3))
    implements(torch.ops.tests.cube)(lambda x, shift: x * x * x + shift)
    assert_matches_pytorch(cube, torch.randn(3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_command(cli, tmp_path, dtype):
    module, x = nn.Sequential(nn.Linear(40, 30), nn.GELU()).to(dtype), torch.randn(2, 40, dtype=dtype)
    torch.export.save(torch.export.export(module, (x,)), tmp_path / "model.pt2")
    report = json.loads(cli("export", "model.pt2", "-o", "out.wplan", "--target", "sm_121", "--json").out)
    assert (report["launches"], list(report["inputs"]), list(report["outputs"])) == (
        1,
        ["input"],
        ["output0"],
    )

    weights = load_file(tmp_path / "out.safetensors")
    result = wp.run(wp.Image.load(tmp_path / "out.wplan"), weights | {"input": x})
    np.testing.assert_allclose(result["output0"].astype("f4"), module(x).float().detach(), atol=2e-2)
    assert weights["0.weight"].tobytes() not in (tmp_path / "out.wplan").read_bytes()


def test_the_command_refuses_other_files_and_loses_none(cli, tmp_path):
    (tmp_path / "notes.pt2").write_text("not a model")
    torch.save({"weight": torch.ones(2)}, tmp_path / "state.pt")
    for arguments, words in [
        (["notes.pt2"], "not a .pt2 archive"),
        (["state.pt"], "torch.export.load"),
        (["absent.pt2"], "absent.pt2"),
        (["notes.pt2", "-o", "notes.pt2"], "three files"),
        (["notes.pt2", "-o", "plan.safetensors"], "three files"),
    ]:
        finished = cli("export", *arguments)
        assert (finished.status, words in finished.err) == (1, True), finished.err
    assert sorted(each.name for each in tmp_path.iterdir()) == ["notes.pt2", "state.pt"]
