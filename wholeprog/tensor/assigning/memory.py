"""Gives each node its address: a destination if that is safe, or else a temporary that others use in turn."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import accumulate

import numpy as np

from wholeprog.dsl.buffers import View, scratch
from wholeprog.tensor.assigning.steps import Step, in_order
from wholeprog.tensor.graph import Call, Node, Offset, Read, Strided, inputs_first, is_part
from wholeprog.tensor.overlaps import Overlaps


class Memory:
    """The order of the steps, and where their nodes lie.

    Attributes:
        displaced: the results that lie in temporaries, because their destinations are still to be read.
    """

    def __init__(self, steps: list[Step], destinations: Mapping[Node, View]) -> None:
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

    def _hazards(self, steps: list[Step]) -> Iterator[tuple[Node, Step, Step]]:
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
        """A node takes a free temporary when it is first written, and frees it after it is last read."""
        last_use: dict[Node, int] = {}
        for turn, step in enumerate(self.steps):
            last_use |= dict.fromkeys(map(self._owner, [*step.writes, *step.reads]), turn)
        last_use |= dict.fromkeys(self.displaced, len(self.steps))

        sizes: list[int] = []
        free: list[int] = []
        taken: dict[Node, int] = {}
        freed_after: dict[int, list[int]] = defaultdict(list)
        for turn, step in enumerate(self.steps):
            for node in map(self._owner, step.writes):
                if node not in self._homes and node not in taken:
                    taken[node] = _take(free, sizes, node.size * node.dtype.itemsize)
                    freed_after[last_use[node]].append(taken[node])
            free += freed_after[turn]

        temporaries = [scratch(np.uint8, size, "temporary") for size in sizes]
        for node, slot in taken.items():
            self._homes[node] = temporaries[slot][: node.size * node.dtype.itemsize].view(node.dtype)


def _take(free: list[int], sizes: list[int], wanted: int) -> int:
    """The smallest free temporary that is large enough; else the largest, enlarged; else a new one."""
    if not free:
        sizes.append(wanted)
        return len(sizes) - 1
    slot = min(free, key=lambda each: (sizes[each] < wanted, abs(sizes[each] - wanted)))
    free.remove(slot)
    sizes[slot] = max(sizes[slot], wanted)
    return slot


def _outermost(parents: dict[Node, tuple[Node, Offset]]) -> dict[Node, tuple[Node, Offset]]:
    """The same, with each parent replaced by the outermost node that holds it."""
    for node in inputs_first(parents, lambda each: parents[each][:1] if each in parents else ()):
        if node in parents and parents[node][0] in parents:
            parent, offset = parents[node]
            parents[node] = parents[parent][0], parents[parent][1] + offset
    return parents


def _parents(steps: list[Step]) -> Iterator[tuple[Node, tuple[Node, Offset]]]:
    """The nodes that lie inside another's memory, with that node and their offset in it."""
    written = {node for step in steps for node in step.writes}
    for step in steps:
        for node in step.reads:
            if isinstance(node.operation, Strided) and is_part(node) and node not in written:
                yield node, (node.operands[0], node.operation.offset)
        for node in step.writes:
            if isinstance(node.operation, Call):
                held = node.operands[: node.operation.held]
                offsets = accumulate((operand.size for operand in held), initial=0)
                yield from ((operand, (node, offset)) for operand, offset in zip(held, offsets, strict=False))
