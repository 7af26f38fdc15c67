"""What every kind of schedule shares: `+` builds trees too deep for recursion, so they are walked flat."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from wholeprog.errors import PlanError
from wholeprog.validation import checked_integer

# Of repeats and the like. It keeps recursion shallow, and a repeat's passes within numpy's 64 dimensions.
MAX_NESTING = 48

Node = TypeVar("Node")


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


def checked_parts(parts: Iterable[Any], kind: type[Node], what: str) -> tuple[Node, ...]:
    if not isinstance(parts, Iterable):
        raise PlanError(f"{what} takes a list of schedules, not {parts!r}")
    members = tuple(parts)
    for member in members:
        if not isinstance(member, kind):
            raise PlanError(f"{what} takes a {kind.__name__}, not {member!r}")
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
