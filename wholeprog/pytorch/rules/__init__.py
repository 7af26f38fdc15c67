"""A rule for each of PyTorch's core operators. PyTorch's own decompositions express the others in these."""

from wholeprog.pytorch.rules import control, creation, indexing, layers, pointwise, reductions, views

__all__ = ["control", "creation", "indexing", "layers", "pointwise", "reductions", "views"]
