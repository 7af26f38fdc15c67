"""`cond` and `while_loop`, which the device decides, and numbers taken from tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch

import wholeprog.tensor as wt
from wholeprog.dsl.buffers import View, scratch
from wholeprog.dsl.module import Kernel, compile
from wholeprog.dsl.schedule import Schedule, repeat, when
from wholeprog.dtypes import DType
from wholeprog.errors import PlanError
from wholeprog.kernels.dtypes import BOOL, I64
from wholeprog.pytorch.arrays import numpy_dtype
from wholeprog.pytorch.rules.table import RULES, Rule, Site, converted, rule
from wholeprog.pytorch.sizes import actual
from wholeprog.tensor.calls import with_results
from wholeprog.tensor.gradients import pulled_back
from wholeprog.tensor.graph import Shape
from wholeprog.tensor.tape import Tensor

MOST_PASSES = 100_000  # of a while_loop. A plan's loop needs a bound, and one that reaches it faults.


@rule("_local_scalar_dense", rounded=True)
def item(_: Site, x: Tensor) -> Tensor:
    return x


class _Subgraphs:
    """Records a site's subgraphs on views of their arguments, each in an assignment of its own.

    Attributes:
        tensors: what must be in memory for that: the arguments that are tensors, and the varying sizes.
    """

    def __init__(self, at: Site, arguments: Sequence[Any]) -> None:
        self._at, self._symbols = at, list(at.sizes.varying)
        self._arguments = list(map(actual, arguments))
        self.tensors = [
            *(each for each in self._arguments if isinstance(each, Tensor)),
            *at.sizes.varying.values(),
        ]

    def results(self, graph: Any, stored: Sequence[Any]) -> list[Any]:
        """What the graph returns, given views or tensors in the place of `tensors`."""
        given = map(wt.asarray, stored)
        arguments = [next(given) if isinstance(each, Tensor) else each for each in self._arguments]
        sizes = replace(self._at.sizes, varying=dict(zip(self._symbols, given, strict=True)))
        return self._at.record_graph(graph, arguments, sizes)

    def assigned(self, graph: Any, stored: Sequence[View], outs: Sequence[View]) -> Schedule:
        results = self.results(graph, stored)
        return wt.assign({out: converted(each, out.dtype) for out, each in zip(outs, results, strict=True)})


def _described(at: Site) -> list[tuple[Shape, DType]]:
    return [
        (at.sizes.shape(each), numpy_dtype(each.dtype)) if isinstance(each, torch.Tensor) else ((), I64)
        for each in at.results
    ]


def cond(at: Site, flag: Any, then: Any, otherwise: Any, operands: Sequence[Any]) -> Sequence[Any]:
    subgraphs = _Subgraphs(at, operands)
    if not isinstance(flag := actual(flag), Tensor):
        return subgraphs.results(then if flag else otherwise, subgraphs.tensors)
    count, chosen = len(subgraphs.tensors), flag.reshape(()).astype(BOOL)

    def schedule(flag: View, *views: View) -> Schedule:
        return when(
            flag, *(subgraphs.assigned(each, views[:count], views[count:]) for each in (then, otherwise))
        )

    def gradients(graph: Any, views: Sequence[View]) -> Schedule:
        stored, seeds, outs = views[:count], views[count:-count], views[-count:]

        def weighted(*inputs: Tensor) -> Tensor:
            results = zip(subgraphs.results(graph, inputs), seeds, strict=True)
            return wt.asarray(sum(wt.sum(converted(each, seed.dtype) * seed) for each, seed in results))

        found = pulled_back(weighted, list(map(wt.asarray, stored)), wt.ones(()))
        return wt.assign(dict(zip(outs, found, strict=True)))

    def pullback(seeds: list[Tensor]) -> list[Tensor | None]:
        found = with_results(
            lambda flag, *views: when(flag, gradients(then, views), gradients(otherwise, views)),
            [chosen, *subgraphs.tensors, *seeds],
            [(each.shape, each.dtype) for each in subgraphs.tensors],
            _not_differentiable,
        )
        return [None, *found]

    for graph in (then, otherwise):
        subgraphs.results(graph, subgraphs.tensors)  # A refusal comes now, and not when the schedule is made.
    return with_results(schedule, [chosen, *subgraphs.tensors], _described(at), pullback)


def while_loop(
    at: Site, goes_on: Any, body: Any, carried: Sequence[Any], others: Sequence[Any]
) -> Sequence[Any]:
    """The results' memory carries the values from pass to pass."""
    described = _described(at)
    starts = [converted(each, dtype) for each, (_, dtype) in zip(carried, described, strict=True)]
    subgraphs = _Subgraphs(at, [*starts, *others])
    count = len(subgraphs.tensors)

    def schedule(*views: View) -> Schedule:
        state, ended = views[count:], scratch(BOOL, (), "ended")
        stored = [*state, *views[len(state) : count]]
        (answer,) = subgraphs.results(goes_on, stored)
        test = wt.assign({ended: ~converted(answer, BOOL).reshape(())})
        one_pass = subgraphs.assigned(body, stored, state) + test
        loop = repeat(MOST_PASSES, lambda _: one_pass, until=ended)
        check = _loop_check().launch(ended, grid=1, block=1)
        return wt.assign(dict(zip(state, views, strict=False))) + test + loop + check

    for graph in (goes_on, body):
        subgraphs.results(graph, subgraphs.tensors)
    return with_results(schedule, subgraphs.tensors, described, _not_differentiable)


def _not_differentiable(_: list[Tensor]) -> list[Tensor]:
    raise PlanError("the tape has no gradient for while_loop, and no second gradient for cond")


@cache
def _loop_check() -> Kernel:
    name = f"while_loop_ends_within_{MOST_PASSES}_passes"
    return compile(f"__global__ void {name}(const bool* ended) {{ if (!*ended) __trap(); }}")[name]


RULES[torch.ops.higher_order.cond] = Rule(cond, rounded=True)
RULES[torch.ops.higher_order.while_loop] = Rule(while_loop, rounded=True)
