"""What is computed, apart from how it is differentiated: flat arrays, and the operations that make them.

A node has no shape, so reshaping costs nothing and no pass has to look through it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import numpy as np

from wholeprog.dsl.buffers import View
from wholeprog.dsl.schedule import Schedule
from wholeprog.dtypes import DType
from wholeprog.plan.expressions import Expression
from wholeprog.tensor.names import current_name

Shape: TypeAlias = tuple[int, ...]
Offset: TypeAlias = int | Expression  # in elements

_Item = TypeVar("_Item")


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    operation: Operation
    operands: tuple[Node, ...]
    size: int
    dtype: DType
    name: str | None = field(default_factory=current_name)


@dataclass(frozen=True, eq=False)
class Read:
    """What a flat view holds when the assignment begins."""

    view: View


@dataclass(frozen=True, eq=False)
class Number:
    """One value everywhere. It reaches a kernel as an argument, never as source."""

    value: np.generic | Expression


@dataclass(frozen=True, eq=False)
class Iota:
    """Each element's own position."""


@dataclass(frozen=True, eq=False)
class Apply:
    """A function of functions.cuh, element by element. The operands have the node's size."""

    function: str


@dataclass(frozen=True, eq=False)
class Restride:
    """The operand seen through strides, as in numpy. Every position lies inside it."""

    shape: Shape
    strides: tuple[int, ...]
    offset: Offset

    @property
    def merged_axes(self) -> list[tuple[int, int]]:
        """The fewest lengths and strides that say the same, from the innermost out."""
        axes: list[tuple[int, int]] = []
        for length, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if axes and stride == axes[-1][0] * axes[-1][1]:
                axes[-1] = (axes[-1][0] * length, axes[-1][1])
            elif length != 1:
                axes.append((length, stride))
        return axes

    @property
    def contiguous(self) -> bool:
        return [stride for _, stride in self.merged_axes] in ([], [1])


@dataclass(frozen=True, eq=False)
class Window:
    """The box of `shape` whose corner is at `starts` in the operand. What lies outside that is zero."""

    shape: Shape
    operand_shape: Shape
    starts: tuple[Offset, ...]


@dataclass(frozen=True, eq=False)
class Gather:
    """The first operand's rows that the second names. A row that is not there is zero."""

    width: int


@dataclass(frozen=True)
class Lines:
    """An array seen as (outer, length, inner). Each line along the middle axis is reduced to one value."""

    outer: int
    length: int
    inner: int

    @property
    def count(self) -> int:
        return self.outer * self.inner

    @property
    def size(self) -> int:
        return self.count * self.length

    def spread_by(self, operation: Operation) -> bool:
        """Whether the operation repeats a value for each line along that line, as a broadcast does."""
        spread = Restride((self.outer, self.length, self.inner), (self.inner, 0, 1), 0)
        return (
            isinstance(operation, Restride)
            and is_zero(operation.offset)
            and operation.merged_axes == spread.merged_axes
        )


@dataclass(frozen=True, eq=False)
class Reduce:
    """Each line of the operand, folded by a function of functions.cuh that starts from `identity`.

    Attributes:
        lanes: the threads that share a line. They depend on `lines` alone, and so does the order of a sum.
    """

    function: str
    identity: np.generic
    lines: Lines
    lanes: int


@dataclass(frozen=True, eq=False)
class Delegate:
    """A schedule from the catalog or the user. `function` gets a view of each operand, then of each result.

    Attributes:
        held: so many leading operands lie end to end in the result's own memory. Nothing else reads them.
        further: the size and dtype of each result after the first. A `Further` node stands for each.
    """

    function: Callable[..., Schedule]
    shapes: tuple[Shape, ...]
    held: int = 0
    further: tuple[tuple[int, DType], ...] = ()

    def schedule(self, views: Sequence[View]) -> Schedule:
        return self.function(*(view.reshape(shape) for view, shape in zip(views, self.shapes, strict=True)))


@dataclass(frozen=True, eq=False)
class Further:
    """One of the later results of the call that is its operand."""

    position: int


@dataclass(frozen=True, eq=False)
class Product:
    """A matrix product or a convolution of the first two operands, and what its launch does afterwards.

    Attributes:
        function: the catalog's. It gets those two and the result, in `shapes`.
        channels: the result, with the axis that a bias runs along in the middle.
        epilogue: the keyword by which the function takes each of the other operands.
        normalizes: whether the function can apply a batch norm, with `epsilon`.
    """

    function: Callable[..., Schedule]
    shapes: tuple[Shape, Shape, Shape]
    channels: Lines
    epilogue: tuple[str, ...] = ()
    activation: str | None = None
    normalizes: bool = False
    epsilon: np.generic | Expression | None = None

    def schedule(self, views: Sequence[View]) -> Schedule:
        a, b, *others, out = views
        options: dict[str, Any] = {} if self.epsilon is None else {"epsilon": self.epsilon}
        for name, view in zip(self.epilogue, others, strict=True):
            options[name] = view.reshape(self.shapes[2]) if name == "residual" else view
        shaped = (view.reshape(shape) for view, shape in zip((a, b, out), self.shapes, strict=True))
        return self.function(*shaped, activation=self.activation, **options)


Operation: TypeAlias = (
    Read | Number | Iota | Apply | Restride | Window | Gather | Reduce | Delegate | Further | Product
)


IN_MEMORY = Read | Delegate | Further | Product  # No generated kernel can compute these.


def number(value: Any, size: int, dtype: DType) -> Node:
    return Node(Number(value if isinstance(value, Expression) else dtype.type(value)), (), size, dtype)


def copy_of(node: Node) -> Node:
    """The same values, in a node that can be given any memory."""
    return Node(Apply("copy"), (node,), node.size, node.dtype, current_name() or node.name)


def is_copy(node: Node) -> bool:
    """Whether it is its operand's values in the same dtype, as `copy_of` makes them."""
    converts = isinstance(node.operation, Apply) and node.operation.function == "copy"
    return converts and node.operands[0].dtype == node.dtype


def widens(node: Node) -> bool:
    """Whether it converts its operand to a dtype of more bytes."""
    converts = isinstance(node.operation, Apply) and node.operation.function == "copy"
    return converts and node.operands[0].dtype.itemsize < node.dtype.itemsize


def is_part(node: Node) -> bool:
    """Whether it is a run of its operand's elements, and so can share their memory."""
    return isinstance(node.operation, Restride) and node.operation.contiguous


def is_zero(offset: Offset) -> bool:
    return isinstance(offset, int) and offset == 0


def inputs_first(results: Iterable[_Item], inputs_of: Callable[[_Item], Iterable[_Item]]) -> list[_Item]:
    """All that the results need and nothing else, each after its inputs. A graph may be of any depth."""
    order: list[_Item] = []
    seen: set[_Item] = set()
    pending = [(result, False) for result in results][::-1]
    while pending:
        item, expanded = pending.pop()
        if expanded:
            order.append(item)
        elif item not in seen:
            seen.add(item)
            pending.append((item, True))
            pending += [(each, False) for each in inputs_of(item)][::-1]
    return order


def needed_nodes(results: Iterable[Node]) -> list[Node]:
    return inputs_first(results, lambda node: node.operands)
