"""`assign`, which turns recorded tensors into a schedule."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from wholeprog.dsl.buffers import View
from wholeprog.dsl.schedule import Schedule, declare, sequence
from wholeprog.errors import PlanError
from wholeprog.tensor.assigning.epilogues import with_epilogues
from wholeprog.tensor.assigning.memory import Homes
from wholeprog.tensor.assigning.steps import steps_of
from wholeprog.tensor.conversion import of_one_dtype, operand, weak_kind, zeros
from wholeprog.tensor.graph import Node, Read, copy_of, inputs_first, is_part, needed_nodes
from wholeprog.tensor.overlaps import Overlaps
from wholeprog.tensor.shapes import broadcast
from wholeprog.tensor.tape import Tensor, TensorLike


def assign(values: Mapping[Any, TensorLike]) -> Schedule:
    """The schedule that gives each buffer or view its tensor, and computes nothing else.

    All happen at once: every tensor reads the buffers as they were, so `assign({a: b, b: a})` swaps them.
    """
    if not isinstance(values, Mapping):
        raise PlanError(f"assign: it takes a dict from buffers or views to tensors, not {values!r:.60}")
    views = _destinations(list(values))
    tensors = [_fitted(value, view) for view, value in zip(views, values.values(), strict=True)]
    tape = inputs_first(tensors, lambda tensor: tensor._inputs)
    recorded = [tensor._view for tensor in tape if tensor._view is not None]
    return declare(*recorded, *views) + _scheduled([tensor._node for tensor in tensors], views)


def _scheduled(results: list[Node], views: list[View]) -> Schedule:
    destinations: dict[Node, View] = {}
    for node, view in zip(with_epilogues(results), views, strict=True):
        has_an_address = isinstance(node.operation, Read) or is_part(node) or node in destinations
        destinations[copy_of(node) if has_an_address else node] = view
    memory = Homes(steps_of(needed_nodes(destinations), list(destinations)), destinations)
    schedules = [step.schedule(memory.view_of) for step in memory.steps]
    for node in memory.displaced:
        held = Node(Read(memory.view_of(node)), (), node.size, node.dtype, node.name)
        schedules.append(_scheduled([held], [destinations[node]]))
    return sequence(schedules)


def _destinations(keys: list[Any]) -> list[View]:
    views = []
    for key in keys:
        view = key._view if isinstance(key, Tensor) else key
        if not isinstance(view, View):
            raise PlanError(f"assign: a destination is a buffer or a view of one, not {key!r:.60}")
        views.append(view)
    filed = Overlaps((view, position) for position, view in enumerate(views))
    for position, view in enumerate(views):
        for other in filed.near(view):
            if other < position:
                raise PlanError(f"assign: the destinations {views[other]!r} and {view!r} may overlap")
    return views


def _fitted(value: TensorLike, view: View) -> Tensor:
    """Broadcast to its destination. Only Python's numbers are converted: a tensor's dtype must match."""
    what = f"assign to {view.buffer.name!r}"
    if weak_kind(what, value):
        tensor, _ = of_one_dtype(what, value, zeros((), view.dtype))
    else:
        tensor = operand(what, value)
    if tensor.dtype != view.dtype:
        raise PlanError(
            f"{what}: it is {view.dtype}, and the tensor is {tensor.dtype}; convert it with astype"
        )
    return broadcast(what, tensor, view.shape)
