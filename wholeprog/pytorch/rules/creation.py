"""Operators that make a tensor from numbers, or at random. `empty` gives zeros."""

from __future__ import annotations

from typing import Any

import wholeprog.tensor as wt
from wholeprog.dtypes import is_float
from wholeprog.errors import PlanError
from wholeprog.kernels.dtypes import F32, F64, I64, U64
from wholeprog.pytorch.rules.table import Site, converted, rule
from wholeprog.tensor.tape import Tensor


@rule("empty.memory_format empty_strided empty_permuted empty_like new_empty new_empty_strided")
def empty(at: Site, *_: Any) -> Tensor:
    return wt.zeros(at.shape, at.dtype)


@rule("full full_like fill.Scalar fill.Tensor scalar_tensor")
def full(at: Site, *arguments: Any) -> Tensor:
    return wt.broadcast_to(converted(arguments[-1], at.dtype), at.shape)


@rule("arange.start_step")
def arange(at: Site, start: Any, _: Any, step: Any) -> Tensor:
    dtype = F64 if is_float(at.dtype) else I64
    steps = wt.arange(at.shape[0], dtype=I64)
    if (start, step) != (0, 1):
        steps = steps.astype(dtype) * converted(step, dtype) + converted(start, dtype)
    return steps.astype(at.dtype)


@rule("prims.iota")
def iota(at: Site, length: int, start: int, step: int) -> Tensor:
    return arange(at, start, length, step)


def _uniform(at: Site, generator: Any = None) -> Tensor:
    if generator is not None:
        raise PlanError("it cannot draw from a torch.Generator")
    return wt.uniform(at.shape, *at.draws.next(), dtype=at.dtype if is_float(at.dtype) else F32)


@rule("rand rand_like")
def rand(at: Site, _: Any) -> Tensor:
    return _uniform(at)


@rule("uniform")
def uniform(at: Site, _: Tensor, low: float, high: float, generator: Any) -> Tensor:
    return wt.asarray(at.computed(_uniform(at, generator)) * (high - low) + low)


@rule("randn randn_like")
def randn(at: Site, _: Any) -> Tensor:
    return wt.normal(at.shape, *at.draws.next(), dtype=at.dtype)


@rule("prims.normal")
def normal(at: Site, shape: Any, mean: float, deviation: float, generator: Any) -> Tensor:
    if generator is not None:
        raise PlanError("it cannot draw from a torch.Generator")
    return wt.asarray(at.computed(randn(at, shape)) * deviation + mean)


@rule("randint.low")
def randint(at: Site, low: Any, high: Any, _: Any) -> Tensor:
    span = converted(high, U64) - converted(low, U64)
    return wt.asarray((wt.random_bits(at.shape, *at.draws.next()) % span + converted(low, U64)).astype(I64))


@rule("randint")
def randint_from_zero(at: Site, high: Any, shape: Any) -> Tensor:
    return randint(at, 0, high, shape)


@rule("randperm")
def randperm(at: Site, _: int) -> Tensor:
    return wt.argsort(wt.random_bits(at.shape, *at.draws.next()))


@rule("bernoulli.p")
def bernoulli(at: Site, _: Tensor, probability: Any, generator: Any) -> Tensor:
    return wt.asarray(_uniform(at, generator) < probability)


@rule("native_dropout")
def dropout(at: Site, x: Tensor, rate: float, training: bool | None) -> list[Tensor]:
    if training is False or not rate:
        return [x, wt.ones(x.shape, bool)]
    kept = wt.uniform(x.shape, *at.draws.next()) >= rate
    return [at.computed(x) * kept * (1 / (1 - rate) if rate < 1 else 0), kept]
