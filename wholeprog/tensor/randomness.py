"""Random numbers that fuse with their readers.

An element is a function of the seed, the step and its own position: Philox4x32-10 with the seed as its key,
and the position and the step as the halves of its counter. Nothing is stored, and every target agrees.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from wholeprog.dtypes import is_float
from wholeprog.errors import PlanError
from wholeprog.kernels.dtypes import U64, wide
from wholeprog.plan.declarations import checked_shape
from wholeprog.tensor.conversion import arange, asarray, of_one_dtype, operand, weak_kind
from wholeprog.tensor.dtypes import kind_of, tensor_dtype
from wholeprog.tensor.elementwise import applied, cos, log, sqrt, where
from wholeprog.tensor.tape import Tensor, TensorLike, checked_size


def random_bits(shape: Any, seed: TensorLike, step: TensorLike = 0) -> Tensor:
    """64 random bits for each element, as uint64.

    Args:
        seed: one integer: a number, a `wp.Scalar`, a repeat's index, a buffer or a tensor.
        step: another such integer. Each pair of seed and step gives independent numbers.
    """
    return _bits("random_bits", shape, seed, step)


def uniform(shape: Any, seed: TensorLike, step: TensorLike = 0, dtype: Any = np.float32) -> Tensor:
    """Floats from 0 up to 1, but never 1. `seed` and `step` are as in `random_bits`."""
    return _fraction(_bits("uniform", shape, seed, step), _float_dtype("uniform", dtype))


def normal(shape: Any, seed: TensorLike, step: TensorLike = 0, dtype: Any = np.float32) -> Tensor:
    """Floats of mean 0 and variance 1, by Box and Muller's transform."""
    dtype, shape = _float_dtype("normal", dtype), checked_shape(shape, "normal")
    pairs = _fraction(_bits("normal", (*shape, 2), seed, step), wide(dtype))
    return (sqrt(-2 * log(1 - pairs[..., 0])) * cos(2 * math.pi * pairs[..., 1])).astype(dtype)


def dropout(x: TensorLike, rate: float, seed: TensorLike, step: TensorLike = 0) -> Tensor:
    """Each element is zero with the probability `rate`, and the others grow to keep the mean.

    Give each dropout of a model a seed of its own, and the training step as `step`.
    """
    (values,) = of_one_dtype("dropout", x, least="f")
    if isinstance(rate, bool) or not isinstance(rate, int | float | np.floating) or not 0 <= rate <= 1:
        raise PlanError(f"dropout: the rate is {rate!r:.60}; it must be a number from 0 to 1")
    kept = _fraction(_bits("dropout", values.shape, seed, step), np.dtype(np.float32)) >= float(rate)
    return where(kept, values * (1 / (1 - float(rate)) if rate < 1 else 0), 0) if rate else values


def _bits(operation: str, shape: Any, seed: TensorLike, step: TensorLike) -> Tensor:
    shape = checked_shape(shape, operation)
    key, counter = (_one_integer(operation, *each) for each in (("seed", seed), ("step", step)))
    return applied("philox", [key, arange(checked_size(shape), dtype=U64), counter], None).reshape(shape)


def _one_integer(operation: str, name: str, value: TensorLike) -> Tensor:
    kind = weak_kind(operation, value)
    tensor = asarray(value, U64) if kind == "i" else operand(operation, value)
    if tensor.size != 1 or kind_of(tensor.dtype) not in "iu":
        raise PlanError(f"{operation}: the {name} is {value!r:.60}; it must be one integer")
    return tensor.reshape(()).astype(U64)


def _float_dtype(operation: str, dtype: Any) -> np.dtype[Any]:
    if not is_float(found := tensor_dtype(operation, dtype)):
        raise PlanError(f"{operation}: it makes floats, not {found}; use random_bits for integers")
    return found


def _fraction(bits: Tensor, dtype: np.dtype[Any]) -> Tensor:
    """As many of the top bits as the dtype holds exactly, so that nothing rounds up to 1."""
    digits = 1 - round(math.log2(np.spacing(dtype.type(1))))
    return ((bits >> (64 - digits)).astype(wide(dtype)) * 2.0**-digits).astype(dtype)
