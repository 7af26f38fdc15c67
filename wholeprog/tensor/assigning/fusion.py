"""Decides which nodes share a generated kernel, and which are kept in memory.

The graph is walked back from its results. Each node learns where it is wanted: in memory, or at some place in
a kernel. It is then computed inside its readers if it can be, or else as late as they allow.

Every kernel and call has a depth, its distance from the end. Memory is read only at a lesser depth than it is
written, so kernels of one depth do not depend on each other, and merging them can make no cycle.

A kernel may reduce, if all its reductions take the same lines. A team of threads then owns a line and its
results, so work before a reduction joins the kernel, and so does work on the results broadcast back.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from wholeprog.plan.expressions import as_sum
from wholeprog.tensor.graph import (
    IN_MEMORY,
    Apply,
    Further,
    Gather,
    Iota,
    Node,
    Number,
    Reduce,
    Restride,
    Window,
    is_part,
    widens,
)

# Half of the 4 KiB that a kernel's arguments may fill. It also bounds how long a kernel takes to compile.
_ARGUMENT_BYTES = 2048
_POINTER_BYTES = 8
_AXIS_BYTES = 32  # a divisor, a stride, a start and a length, with their padding
_REDUCTION_BYTES = 128  # far more than its arguments, since each loop repeats the code before it
_MOST_RECOMPUTATIONS = 4


@dataclass(eq=False)
class Group:
    """One generated kernel, with a thread for each element or a team of threads for each line.

    Attributes:
        stored: the nodes that it writes to memory.
        cost: an upper bound on the bytes of its arguments.
        reduction: one of its reductions, which says what the lines are.
    """

    size: int
    depth: int
    stored: list[Node] = field(default_factory=list)
    cost: int = 0
    reduction: Reduce | None = None
    merged_into: Group | None = None

    @property
    def current(self) -> Group:
        group = self
        while group.merged_into:
            group.merged_into = group.merged_into.merged_into or group.merged_into  # Shorten the way.
            group = group.merged_into
        return group

    def absorb(self, other: Group) -> None:
        other.merged_into = self
        self.stored += other.stored
        self.cost += other.cost
        self.reduction = self.reduction or other.reduction


class _Place(NamedTuple):
    """Where a node is evaluated: `path` rearranges it into the thread's own element, or its own line."""

    group: Group
    path: tuple[Hashable, ...] = ()


class Fusion:
    """The kernels that compute a graph's results.

    Attributes:
        in_memory: the nodes that have an address. A kernel computes the others where it needs them.
    """

    def __init__(self, nodes: list[Node], results: list[Node]) -> None:
        self.in_memory: set[Node] = set()
        self._groups: list[Group] = []
        self._places: dict[Node, list[_Place]] = defaultdict(list)
        self._due = dict.fromkeys(results, 0)  # the least depth at which a node may be written to memory
        self._reads_memory: set[Node] = set()
        self._reduced_by: dict[Node, Reduce] = {}  # for the nodes that hold a value for each line
        for node in nodes:
            if isinstance(node.operation, IN_MEMORY) or self._reads_memory.intersection(node.operands):
                self._reads_memory.add(node)
            if isinstance(node.operation, Reduce):
                self._reduced_by[node] = node.operation
            for operand in node.operands if isinstance(node.operation, Apply) else ():
                if operand in self._reduced_by:
                    self._reduced_by[node] = self._reduced_by[operand]
        for node in reversed(nodes):
            self._decide(node)

    @property
    def groups(self) -> list[Group]:
        return [group for group in self._groups if not group.merged_into]

    def _decide(self, node: Node) -> None:
        places = list(
            dict.fromkeys(_Place(group.current, path) for group, path in self._places.pop(node, []))
        )
        due = self._due.get(node)
        before_all = max([due or 0, *(place.group.depth + 1 for place in places)])
        if isinstance(node.operation, IN_MEMORY):
            self._keep(node, operands_due=before_all + (not isinstance(node.operation, Further)))
            _merge_alike([place.group for place in places])
        elif is_part(node) and (due is not None or isinstance(node.operands[0].operation, IN_MEMORY)):
            self._keep(node, operands_due=before_all)
            self._places[node.operands[0]] += [
                _Place(group, (*path, _step(node, 0))) for group, path in places
            ]
        elif due is None and self._inlines(node, places):
            self._evaluate(node, places)
        else:
            self._give_a_group(node, places, due)

    def _keep(self, node: Node, operands_due: int) -> None:
        self.in_memory.add(node)
        for operand in node.operands:
            self._due[operand] = max(self._due.get(operand, 0), operands_due)

    def _inlines(self, node: Node, places: list[_Place]) -> bool:
        if isinstance(node.operation, Number | Iota):
            return True
        if isinstance(node.operation, Reduce):
            return False
        groups = {place.group for place in places}
        if any(group.cost + len(places) * _cost(node) > _ARGUMENT_BYTES for group in groups):
            return False
        if len(places) > _MOST_RECOMPUTATIONS:
            return False
        # Arithmetic that several kernels want at their own elements is done once, by the first of them.
        shared = len(groups) > 1 and isinstance(node.operation, Apply) and node in self._reads_memory
        return not shared or _widens_memory(node) or all(place.path for place in places)

    def _give_a_group(self, node: Node, places: list[_Place], due: int | None) -> None:
        """Compute it once: in its first readers if they want it at their own elements, else before them."""
        depth = max([due or 0, *(place.group.depth + bool(place.path) for place in places)])
        readers = [place.group for place in places if place.group.depth == depth]
        own = node.operation if isinstance(node.operation, Reduce) else None
        kinds_of_line = {each.lines for each in [own, *(reader.reduction for reader in readers)] if each}
        if len(kinds_of_line) > 1 or sum(reader.cost for reader in readers) + _cost(node) > _ARGUMENT_BYTES:
            depth, readers = depth + 1, []
        if not readers:
            readers = [Group(node.size, depth)]
            self._groups += readers
        group, *others = readers
        for other in others:
            group.absorb(other)
        group.reduction = group.reduction or own
        if due is not None or any(place.group.current is not group for place in places):
            self.in_memory.add(node)
            group.stored.append(node)
        self._evaluate(node, [_Place(group)])

    def _evaluate(self, node: Node, places: list[_Place]) -> None:
        for group, path in places:
            group.cost += _cost(node) if node.operands else 0  # its reader has paid for its argument
            spreads = not path and self._spreads_along_lines(node, group)
            for position, operand in enumerate(node.operands):
                step = () if spreads or _keeps_position(node, position) else (_step(node, position),)
                self._places[operand].append(_Place(group, path + step))

    def _spreads_along_lines(self, node: Node, group: Group) -> bool:
        """Whether the node broadcasts a reduction that the group can make. If so, it takes those lines."""
        reduction = self._reduced_by.get(node.operands[0]) if node.operands else None
        if not reduction or not reduction.lines.spread_by(node.operation):
            return False
        group.reduction = group.reduction or reduction
        return group.reduction.lines == reduction.lines


def _widens_memory(node: Node) -> bool:
    """Whether it converts what is in memory to a wider dtype, which is cheaper to do again than to store."""
    return widens(node) and isinstance(node.operands[0].operation, IN_MEMORY)


def _merge_alike(readers: list[Group]) -> None:
    """Kernels of one size and depth that read the same memory become one, which saves launches and loads."""
    kept: dict[object, Group] = {}
    for reader in dict.fromkeys(readers):
        first = kept.setdefault(
            (reader.reduction.lines if reader.reduction else reader.size, reader.depth), reader
        )
        if first is not reader and first.cost + reader.cost <= _ARGUMENT_BYTES:
            first.absorb(reader)


def _step(node: Node, operand: int) -> Hashable:
    """How the node rearranges this operand. Equal strides are one way, whichever nodes take it."""
    if isinstance(node.operation, Restride):
        return *node.operation.merged_axes, as_sum(node.operation.offset)
    return node, operand


def _keeps_position(node: Node, operand: int) -> bool:
    """Whether each element of `node` needs just the same element of this operand."""
    if isinstance(node.operation, Gather):
        return operand == 1 and node.operation.width == 1
    return isinstance(node.operation, Apply | Reduce)


def _cost(node: Node) -> int:
    """For a pointer or number for each operand, for a pointer to store it through, and for its axes."""
    match node.operation:
        case Reduce():
            return _REDUCTION_BYTES
        case Restride():
            axes = len(node.operation.merged_axes)
        case Window():
            axes = len(node.operation.shape)
        case _:
            axes = isinstance(node.operation, Gather)
    return _POINTER_BYTES * (len(node.operands) + 1) + _AXIS_BYTES * axes
