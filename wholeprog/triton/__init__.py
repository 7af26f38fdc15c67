"""Unchanged Triton kernels: run on CPU tensors with `enabled`, or as a part of a plan with `launch`."""

from wholeprog.triton.driver import VERSIONS
from wholeprog.triton.schedules import launch
from wholeprog.triton.tensors import enabled

__all__ = ["VERSIONS", "enabled", "launch"]
