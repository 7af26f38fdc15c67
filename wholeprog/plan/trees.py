"""What every kind of schedule shares: `+` builds trees too deep for recursion, so they are walked flat."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from wholeprog.errors import PlanError
from wholeprog.validation import checked_integer

# Of repeats and the like. It keeps recursion shallow, and a repeat's passes within numpy's 64 dimensions.
MAX_NESTING = 48
MAX_REPEAT_DEPTH = MAX_NESTING + 6  # in a table, where batches and launches both repeat

Node = TypeVar("Node")
Result = TypeVar("Result")


def flattened(root: Node, joint: Any) -> list[Node]:
    """The nodes that are no `joint`, left to right. A joint has `parts`."""
    found: list[Node] = []
    pending: list[Any] = [root]
    while pending:
        node = pending.pop()
        if type(node) is not joint:
            found.append(node)
        elif joint in map(type, node.parts):
            pending += node.parts[::-1]
        else:
            found += node.parts
    return found


def walk(root: Any, joint: type, handlers: Mapping[type, Callable[[Any], Result]]) -> list[Result]:
    """What each step's handler gives, left to right."""
    return handled(flattened(root, joint), handlers)


def handled(nodes: list[Any], handlers: Mapping[type, Callable[[Any], Result]]) -> list[Result]:
    """A kind of step that has no handler is refused."""
    if strangers := set(map(type, nodes)) - handlers.keys():
        raise PlanError(f"the schedule holds a {strangers.pop().__name__}, which is no kind of step")
    return [handlers[type(node)](node) for node in nodes]


def checked_parts(parts: Iterable[Any], kind: type[Node], what: str) -> tuple[Node, ...]:
    if not isinstance(parts, Iterable):
        raise PlanError(f"{what} takes a list of schedules, not {parts!r}")
    members = tuple(parts)
    if not all(issubclass(each, kind) for each in set(map(type, members))):
        stranger = next(member for member in members if not isinstance(member, kind))
        raise PlanError(f"{what} takes a {kind.__name__}, not {stranger!r}")
    return members


@contextmanager
def collector_paused() -> Iterator[None]:
    """A large schedule is many small objects and no garbage. Scanning them would double the planning time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def checked_nesting(depth: int) -> int:
    return checked_integer(depth, "the depth to which schedules nest", most=MAX_NESTING)
