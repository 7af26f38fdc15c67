"""Graphs of operations, as they are built or captured."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from graphlib import CycleError, TopologicalSorter
from typing import TypeAlias

from wholeprog.cuda.abi import CudaError, Status
from wholeprog.cuda.blocks import Origin
from wholeprog.cuda.operations import Operation, Timestamp
from wholeprog.cuda.ordering import START, Clock


@dataclass(eq=False)
class GraphNode:
    """A step of a graph. Its `work` is None if it only joins its parents."""

    graph: CudaGraph
    work: Work
    parents: list[GraphNode]
    enabled: bool = True


@dataclass(eq=False)
class CudaGraph:
    """Nodes in the order in which they were added. A copy knows each of its nodes by the `originals`."""

    nodes: list[GraphNode] = field(default_factory=list)
    originals: dict[GraphNode, GraphNode] = field(default_factory=dict)

    def add(self, work: Work, parents: list[GraphNode]) -> GraphNode:
        self.nodes.append(GraphNode(self, work, list(dict.fromkeys(parents))))
        return self.nodes[-1]

    def copy(self) -> CudaGraph:
        copy = CudaGraph()
        copy.originals = {node: replace(node, graph=copy) for node in self.nodes}
        copy.nodes = list(copy.originals.values())
        for node in copy.nodes:
            node.parents = [copy.originals[parent] for parent in node.parents]
            node.work = node.work.copy() if isinstance(node.work, CudaGraph) else node.work
        return copy

    def in_order(self) -> list[GraphNode]:
        """Parents first, and otherwise as they were added where that is possible."""
        positions = {node: position for position, node in enumerate(self.nodes)}
        if all(positions[parent] < positions[node] for node in self.nodes for parent in node.parents):
            return self.nodes
        try:
            return list(TopologicalSorter({node: node.parents for node in self.nodes}).static_order())
        except CycleError:
            raise CudaError(Status.InvalidValue) from None


@dataclass(eq=False)
class Executable:
    """An instantiated graph. Its launches follow one another, whichever streams they are in."""

    graph: CudaGraph
    flags: int
    clock: Clock = START


@dataclass(eq=False)
class Capture:
    """A graph that streams are adding to. `tails` has what each one's next node follows, by handle."""

    graph: CudaGraph
    first_stream: int
    thread: object
    mode: int
    tails: dict[int, list[GraphNode]]
    invalidated: bool = False
    ended: bool = False

    def invalidate(self, status: Status) -> CudaError:
        self.invalidated = True
        return CudaError(status)


@dataclass(eq=False)
class CudaEvent:
    """What its last record stands for: a point in a stream, or the nodes of a capture."""

    flags: int
    clock: Clock = START
    timestamp: Timestamp | None = None
    captured: tuple[Capture, list[GraphNode]] | None = None


@dataclass(frozen=True)
class EventRecord:
    origin: Origin
    event: CudaEvent


@dataclass(frozen=True)
class EventWait:
    event: CudaEvent


Work: TypeAlias = Operation | EventRecord | EventWait | CudaGraph | None
