"""Gives each node its address: a destination if that is safe, or else a temporary."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import accumulate

import numpy as np

from wholeprog.dsl.buffers import View, temporary
from wholeprog.tensor.assigning.steps import Stage, in_order
from wholeprog.tensor.graph import Delegate, Node, Offset, Read, Restride, inputs_first, is_part
from wholeprog.tensor.overlaps import Overlaps


class Homes:
    """The order of the steps, and where their nodes lie.

    Attributes:
        displaced: the results that lie in temporaries, because their destinations are still to be read.
    """

    def __init__(self, steps: list[Stage], destinations: Mapping[Node, View]) -> None:
        self._parents = _outermost(dict(_parents(steps)))
        self._homes = {node: view.reshape(view.size) for node, view in destinations.items()}
        hazards = list(self._hazards(steps))
        self.steps = in_order(steps, postponed={writer for _, writer, _ in hazards})
        turn = {step: position for position, step in enumerate(self.steps)}
        early = {result for result, writer, reader in hazards if turn[writer] <= turn[reader]}
        self.displaced = [result for result in destinations if result in early]
        for result in self.displaced:
            del self._homes[result]
        self._give_temporaries()

    def view_of(self, node: Node) -> View:
        if isinstance(node.operation, Read):
            return node.operation.view
        if node in self._parents:
            parent, offset = self._parents[node]
            return self.view_of(parent)[offset : offset + node.size]
        return self._homes[node]

    def _owner(self, node: Node) -> Node:
        return self._parents[node][0] if node in self._parents else node

    def _hazards(self, steps: list[Stage]) -> Iterator[tuple[Node, Stage, Stage]]:
        """Each result, step that writes some of it, and step that reads what the destination held there."""
        reads = Overlaps(
            (node.operation.view, (step, node.operation.view, own_element))
            for step in steps
            for node, own_element in step.reads.items()
            if isinstance(node.operation, Read)
        )
        for writer in steps:
            for node in writer.writes:
                if (result := self._owner(node)) not in self._homes:
                    continue
                written = self.view_of(node)
                for reader, read, own_element in reads.near(written):
                    same_elements = read.same_as(written) and read.size == written.size
                    if not (reader is writer and own_element and same_elements):
                        yield result, writer, reader

    def _give_temporaries(self) -> None:
        """The planner shares memory among all of a plan's temporaries, each from its first use to its last.

        That would keep every one alive in a schedule that stands in a plan twice. So a temporary is also
        handed on here, but only to steps that wait for its last reader anyway.
        """
        last_use = {self._owner(node): step for step in self.steps for node in (*step.writes, *step.reads)}
        for node in self.displaced:
            del last_use[node]
        taken: dict[Node, View] = {}
        spare_after: dict[Node, dict[int, list[View]]] = {}  # by what the step that left them wrote, and size
        for step in self.steps:
            inherited = [spare_after.pop(self._owner(node), {}) for node in step.reads]
            spare = max(inherited, key=len, default={})
            for size, views in (each for other in inherited if other is not spare for each in other.items()):
                spare.setdefault(size, []).extend(views)
            for node in map(self._owner, step.writes):
                if node not in self._homes:
                    size = node.size * node.dtype.itemsize
                    taken[node] = (
                        spare[size].pop() if spare.get(size) else temporary(np.uint8, size, "temporary")
                    )
                    self._homes[node] = taken[node].view(node.dtype)
            for node in map(self._owner, step.reads):
                if node in taken and last_use.get(node) is step:
                    spare.setdefault(taken[node].nbytes, []).append(taken.pop(node))
            spare_after[self._owner(step.writes[-1])] = spare


def _outermost(parents: dict[Node, tuple[Node, Offset]]) -> dict[Node, tuple[Node, Offset]]:
    """The same, with each parent replaced by the outermost node that holds it."""
    for node in inputs_first(parents, lambda each: parents[each][:1] if each in parents else ()):
        if node in parents and parents[node][0] in parents:
            parent, offset = parents[node]
            parents[node] = parents[parent][0], parents[parent][1] + offset
    return parents


def _parents(steps: list[Stage]) -> Iterator[tuple[Node, tuple[Node, Offset]]]:
    """The nodes that lie inside another's memory, with that node and their offset in it."""
    written = {node for step in steps for node in step.writes}
    for step in steps:
        for node in step.reads:
            if isinstance(node.operation, Restride) and is_part(node) and node not in written:
                yield node, (node.operands[0], node.operation.offset)
        for node in step.writes:
            if isinstance(node.operation, Delegate):
                held = node.operands[: node.operation.held]
                offsets = accumulate((operand.size for operand in held), initial=0)
                yield from ((operand, (node, offset)) for operand, offset in zip(held, offsets, strict=False))
