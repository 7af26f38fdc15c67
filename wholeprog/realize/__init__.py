"""A typed plan to an image: prune, place, expand, encode."""

from wholeprog.image.wplan import expand_recipe
from wholeprog.realize.assembly import predict_sizes, realize
from wholeprog.realize.geometry import Sizes
from wholeprog.realize.profiling import profiled

__all__ = ["Sizes", "expand_recipe", "predict_sizes", "profiled", "realize"]
