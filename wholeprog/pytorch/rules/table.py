"""The table from PyTorch's operators to the functions that record them on the tape.

A rule gets a `Site`, and then the operator's arguments in the order of its schema, with defaults filled in.
Arguments that only describe the result are left out: the site has its shape and dtype, and whatever the rule
returns is reshaped and converted to those.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils import _pytree as pytree

import wholeprog.tensor as wt
from wholeprog.dtypes import DType, is_float
from wholeprog.errors import PlanError
from wholeprog.kernels.dtypes import wide
from wholeprog.pytorch.arrays import numpy_dtype
from wholeprog.pytorch.sizes import Length, Symbols, actual
from wholeprog.tensor.graph import Shape
from wholeprog.tensor.tape import Tensor

Function = Callable[..., Any]
_Function = TypeVar("_Function", bound=Function)


@dataclass(frozen=True)
class Rule:
    """How one operator is recorded.

    Attributes:
        rounded: whether it needs 16-bit operands in their own dtype. Other rules may get them in float32, as
            they were computed: like Inductor, the importer rounds only where a value is multiplied on tensor
            cores, compared, converted or returned.
        every_argument: whether it also gets those that describe the result.
    """

    function: Function
    rounded: bool = False
    every_argument: bool = False


RULES: dict[Any, Rule] = {}


def operators(names: str) -> list[Any]:
    """The operators of names such as "add.Tensor relu prims.var"."""
    found = []
    for name in names.split():
        namespace = torch.ops.prims if name.startswith("prims.") else torch.ops.aten
        packet, _, overload = name.removeprefix("prims.").partition(".")
        found.append(getattr(getattr(namespace, packet), overload or "default"))
    return found


def rule(names: str, *, rounded: bool = False) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        RULES.update(dict.fromkeys(operators(names), Rule(function, rounded)))
        return function

    return register


@dataclass
class Draws:
    """Hands each random operation of a graph a step of its own.

    Attributes:
        state: gives a tensor of the seed and the first step that has not been used.
    """

    state: Callable[[], Tensor]
    count: int = 0

    def next(self) -> tuple[Tensor, Tensor]:
        seed, step = self.state()
        self.count += 1
        return seed, step + (self.count - 1)


@dataclass
class Site:
    """One use of an operator.

    Attributes:
        examples: for each tensor among its arguments, PyTorch's description of it.
        record_graph: records a subgraph, given the graph, its arguments and its sizes.
    """

    node: Any
    sizes: Symbols
    draws: Draws
    examples: dict[Tensor, Any]
    record_graph: Callable[[Any, Sequence[Any], Symbols], list[Any]]

    @cached_property
    def results(self) -> list[Any]:
        """PyTorch's description of each result."""
        return list(pytree.tree_leaves(self.node.meta["val"]))

    @property
    def shape(self) -> Shape:
        """The first result's, as is `dtype`."""
        return self.sizes.shape(self.results[0])

    @property
    def dtype(self) -> DType:
        return numpy_dtype(self.results[0].dtype)

    def computed(self, value: Any) -> Tensor:
        """An operand in the dtype in which the result is computed."""
        return converted(value, wide(self.dtype))

    def lengths(self, x: Tensor | None = None) -> list[Length]:
        """The true length of each axis of an operand, or of the first result."""
        return [self.sizes.value(size) for size in (self.results[0] if x is None else self.examples[x]).shape]


def converted(value: Any, dtype: DType) -> Tensor:
    """As PyTorch converts a tensor or a number: an integer wraps, and a float overflows to infinity."""
    if isinstance(value := actual(value), Tensor):
        return value.astype(dtype)
    if isinstance(value, complex):
        raise PlanError(f"the number {value} is complex")
    with np.errstate(all="ignore"):
        return wt.asarray(np.array(float(value) if is_float(dtype) else value).astype(dtype))


def with_axis(x: Tensor) -> Tensor:
    """PyTorch lets a tensor with no axes have the axis 0 or -1."""
    return x if x.ndim else x.reshape(1)
