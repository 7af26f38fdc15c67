"""A rule for each of PyTorch's core operators. PyTorch's own decompositions express the others in these."""

from wholeprog.pytorch.rules import (
    attending,
    control,
    creation,
    indexing,
    layers,
    pointwise,
    reductions,
    spatial,
    views,
)

__all__ = [
    "attending",
    "control",
    "creation",
    "indexing",
    "layers",
    "pointwise",
    "reductions",
    "spatial",
    "views",
]
