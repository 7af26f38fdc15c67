"""Reductions, scans and sorts."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import wholeprog.tensor as wt
from wholeprog.pytorch.rules.table import Function, Site, rule, with_axis
from wholeprog.tensor.shapes import along
from wholeprog.tensor.tape import Tensor, with_pullback


def reduced_axes(x: Tensor, axes: Any = None, *_: Any) -> list[int]:
    """No axis at all means every one."""
    listed = [axes] if isinstance(axes, int) else axes or range(x.ndim)
    return sorted({axis % x.ndim for axis in listed}) if x.ndim else []


def _reducing(function: Function) -> Function:
    return lambda at, x, *options: function(
        at.computed(x.astype(at.dtype) if x.dtype.kind in "iub" else x), reduced_axes(x, *options)
    )


for _names, _function in {
    "sum sum.dim_IntList prims.sum": wt.sum,
    "mean mean.dim": wt.mean,
    "prod prod.dim_int prims.prod": wt.prod,
    "amax max": wt.max,
    "amin min": wt.min,
    "any any.dim": wt.any,
}.items():
    rule(_names)(_reducing(_function))


@rule("any.dims")
def any_of(_: Site, x: Tensor, axes: list[int] | None, *__: Any) -> Tensor:
    return wt.any(x, [] if axes == [] else reduced_axes(x, axes))


@rule("var_mean.correction")
def variance_and_mean(at: Site, x: Tensor, axes: Any, correction: Any, *_: Any) -> list[Tensor]:
    values, axes = at.computed(x), reduced_axes(x, axes)
    mean = wt.mean(values, axes, keepdims=True)
    count = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    return [wt.sum((values - mean) ** 2, axes) / max(count, 0), mean]


@rule("var.correction prims.var")
def variance(at: Site, *arguments: Any) -> Tensor:
    return variance_and_mean(at, *arguments)[0]


@rule("argmax", rounded=True)
def argmax(_: Site, x: Tensor, axis: int | None, *__: Any) -> Tensor:
    return wt.argmax(with_axis(x), axis)


@rule("argmin", rounded=True)
def argmin(_: Site, x: Tensor, axis: int | None, *__: Any) -> Tensor:
    return wt.argmin(with_axis(x), axis)


@rule("max.dim", rounded=True)
def greatest(at: Site, x: Tensor, axis: int, *_: Any) -> list[Tensor]:
    return _found(with_axis(x), axis, wt.max, wt.argmax)


@rule("min.dim", rounded=True)
def least(at: Site, x: Tensor, axis: int, *_: Any) -> list[Tensor]:
    return _found(with_axis(x), axis, wt.min, wt.argmin)


def _found(x: Tensor, axis: int, extreme: Function, position: Function) -> list[Tensor]:
    """Unlike amax, these give the whole gradient to the one element that they name."""
    positions = position(x, axis, keepdims=True)
    chosen = wt.take_along_axis(x, positions, axis)
    return [with_pullback(extreme(x, axis, keepdims=True), [chosen], lambda gradient: [gradient]), positions]


@rule("cumsum")
def cumsum(at: Site, x: Tensor, axis: int) -> Tensor:
    return wt.cumsum(at.computed(with_axis(x)), axis)


@rule("cumprod")
def cumprod(at: Site, x: Tensor, axis: int) -> Tensor:
    values, reach = at.computed(with_axis(x)), 1
    axis %= values.ndim
    while reach < (length := values.shape[axis]):
        steps = wt.arange(length).reshape((-1,) + (1,) * (values.ndim - axis - 1))
        values, reach = values * wt.where(steps < reach, 1, along(values, axis, -reach, length)), 2 * reach
    return values


@rule("sort", rounded=True)
def sort(_: Site, x: Tensor, axis: int, descending: bool) -> list[Tensor]:
    order = wt.argsort(with_axis(x), axis, descending=descending)
    return [wt.take_along_axis(with_axis(x), order, axis), order]


@rule("sort.stable", rounded=True)
def stable_sort(at: Site, x: Tensor, _: Any, axis: int, descending: bool) -> list[Tensor]:
    return sort(at, x, axis, descending)


@rule("topk", rounded=True)
def top_k(_: Site, x: Tensor, k: int, axis: int, largest: bool, *__: Any) -> list[Tensor]:
    return list(wt.top_k(with_axis(x), k if x.ndim else 1, axis, largest=largest))


@rule("searchsorted.Tensor", rounded=True)
def searchsorted(
    _: Site, edges: Tensor, x: Tensor, __: bool, right: bool, side: str | None, order: Tensor | None
) -> Tensor:
    """Counts the edges below each value, which fuses with what makes them."""
    edges = edges if order is None else wt.take_along_axis(edges, order)
    edges, values = edges[..., None, :], with_axis(x)[..., None]
    return wt.sum(~(edges > values) if right or side == "right" else ~(edges >= values), -1)


@rule("_cdist_forward")
def distances(at: Site, a: Tensor, b: Tensor, power: float, *_: Any) -> Tensor:
    return _norm(at.computed(a)[..., None, :] - at.computed(b)[..., None, :, :], power)


@rule("_pdist_forward")
def pairwise_distances(at: Site, x: Tensor, power: float) -> Tensor:
    rows, columns = np.triu_indices(len(x), 1)
    return _norm(at.computed(x)[rows] - at.computed(x)[columns], power)


def _norm(x: Tensor, power: float) -> Tensor:
    if power == 0 or not x.shape[-1]:
        return wt.sum(x != 0, -1)
    if power == 2:
        return wt.sqrt(wt.sum(x * x, -1))
    return wt.max(abs(x), -1) if power == math.inf else wt.asarray(wt.sum(abs(x) ** power, -1) ** (1 / power))
