"""The launches and calls of an assignment, and the order in which they run."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass

from wholeprog.dsl.buffers import View
from wholeprog.dsl.schedule import Schedule, sequence
from wholeprog.tensor.assigning.fusion import Fusion
from wholeprog.tensor.assigning.source import FusedKernel
from wholeprog.tensor.graph import Delegate, Further, Node, Product, Read, is_copy, is_part


@dataclass(frozen=True, eq=False)
class Stage:
    """A fused kernel, or a call.

    Attributes:
        reads: each node that it reads from memory, and whether it may write that same memory as it goes.
    """

    writes: Sequence[Node]
    reads: Mapping[Node, bool]
    kernel: FusedKernel | None = None

    def schedule(self, view_of: Callable[[Node], View]) -> Schedule:
        if all(not node.size or _is_in_place_already(node, view_of) for node in self.writes):
            return sequence([])
        launches, name = self._launches(view_of), self.writes[-1].name
        return launches if name is None else launches.renamed(name)

    def _launches(self, view_of: Callable[[Node], View]) -> Schedule:
        if self.kernel:
            return self.kernel.launch(view_of)
        node = self.writes[0]
        assert isinstance(node.operation, Delegate | Product)
        return node.operation.schedule([view_of(each) for each in (*node.operands, *self.writes)])


def _is_in_place_already(node: Node, view_of: Callable[[Node], View]) -> bool:
    """Whether it copies a buffer onto itself, as a scatter-add into that buffer begins by doing."""
    source = node.operands[0].operation if is_copy(node) else None
    return isinstance(source, Read) and source.view.same_as(view_of(node))


def steps_of(nodes: list[Node], results: list[Node]) -> list[Stage]:
    """The steps, by where their last node stands in `nodes`."""
    fusion, rank = Fusion(nodes, results), {node: position for position, node in enumerate(nodes)}
    further = {
        (node.operands[0], node.operation.position): node
        for node in nodes
        if isinstance(node.operation, Further)
    }
    steps = []
    for node in nodes:
        if isinstance(node.operation, Delegate | Product):
            # A result that nothing reads needs memory all the same.
            others = [
                further.get((node, position)) or Node(Further(position), (node,), size, dtype, node.name)
                for position, (size, dtype) in enumerate(getattr(node.operation, "further", ()))
            ]
            steps.append((rank[node], Stage([node, *others], dict.fromkeys(node.operands, False))))
    for group in fusion.groups:
        stored = sorted(group.stored, key=rank.__getitem__)
        kernel = FusedKernel(stored, fusion.in_memory, group.reduction)
        steps.append((rank[stored[-1]], Stage(stored, kernel.loads, kernel)))
    return [step for _, step in sorted(steps, key=lambda entry: entry[0])]


def in_order(steps: list[Stage], postponed: Container[Stage]) -> list[Stage]:
    """Each step after those whose results it reads. The postponed run only when nothing else can."""
    writer = {node: position for position, step in enumerate(steps) for node in step.writes}
    readers: dict[int, list[int]] = defaultdict(list)
    waiting = [0] * len(steps)
    for position, step in enumerate(steps):
        for node in step.reads:
            source = node.operands[0] if is_part(node) and node not in writer else node
            if source in writer:
                readers[writer[source]].append(position)
                waiting[position] += 1

    ready = sorted(
        (step in postponed, position) for position, step in enumerate(steps) if not waiting[position]
    )
    order = []
    while ready:
        _, position = heapq.heappop(ready)
        order.append(steps[position])
        for reader in readers[position]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, (steps[reader] in postponed, reader))
    assert len(order) == len(steps), "fusion made a cycle"
    return order
