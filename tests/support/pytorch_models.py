"""Runs PyTorch modules through the importer, beside PyTorch itself. Importing it needs torch."""

import torch
from torch.utils import _pytree as pytree

import wholeprog as wp
from wholeprog.pytorch import export


class Function(torch.nn.Module):
    """A function as a module, which is all that torch.export takes."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def run_exported(model, *args, target="sm_86", check=False, **kwargs):
    image = wp.Plan(model.schedule).realize(target)
    return model.results(wp.run(image, model.weights | model.feed(*args, **kwargs), check=check))


def assert_same(found, expected, tolerance=1e-4):
    found, expected = pytree.tree_leaves(found), pytree.tree_leaves(expected)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def assert_matches_pytorch(module, *args, tolerance=1e-4, target="sm_86", check=False, **kwargs):
    module = module if isinstance(module, torch.nn.Module) else Function(module)
    model = export(module, args, kwargs)
    found = run_exported(model, *args, target=target, check=check, **kwargs)
    with torch.no_grad():
        assert_same(found, module(*args, **kwargs), tolerance)
    return model
