"""What an image says of the memory that its launches touch, and of the structure that they stand in."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from wholeprog.image.sites import Dims
from wholeprog.plan.algebra import Index, Sum
from wholeprog.plan.effects import Use

NOT_TEMPORARY = -1


class StorageAccess(NamedTuple):
    """`size` bytes of a storage, from `start`. In the temporaries' storage, it says whose they are."""

    storage: int
    start: int | Sum
    size: int
    use: Use
    temporary: int = NOT_TEMPORARY


class RepeatSymbol(NamedTuple):
    """A repeat round some launches: its index, its first ordinal, and what each pass adds to the ordinals."""

    pass_index: Index
    first: int
    stride: int


Repeats = tuple[RepeatSymbol, ...]  # outermost first


def passes_at(repeats: Repeats, ordinal: int) -> dict[Index, int]:
    """Which pass of each repeat holds a launch."""
    passes = {}
    for index, first, stride in repeats:
        passes[index] = (ordinal - first) // stride
        ordinal -= passes[index] * stride
    return passes


def first_pass_of(repeats: Repeats, ordinal: int) -> int:
    """The ordinal of the same launch on the first pass of these repeats."""
    for _, first, stride in repeats:
        ordinal = first + (ordinal - first) % stride
    return ordinal


def dims_of(repeats: Repeats) -> Dims:
    return tuple((repeat.pass_index.count, repeat.stride) for repeat in repeats)


@dataclass(frozen=True, eq=False)
class Effects:
    """All that some launches may touch.

    Attributes:
        anything: they hold a raw address, or may never overlap another launch.
        promised: the plan's author stated some of this, so it is checked under every dispatch.
        repeats: those round the launches, if a start depends on any.
    """

    accesses: tuple[StorageAccess, ...]
    anything: bool = False
    promised: bool = False
    repeats: Repeats = ()

    @cached_property
    def indices(self) -> frozenset[Index]:
        starts = (access.start for access in self.accesses)
        return frozenset().union(*(start.indices for start in starts if isinstance(start, Sum)))


class ForkSymbol(NamedTuple):
    """Concurrent branches: the first ordinal of each, and the end of the last, on the first pass."""

    edges: tuple[int, ...]
    repeats: Repeats


class TemporarySymbol(NamedTuple):
    """A temporary's place in the temporaries' storage. Each pass of `repeats` starts it afresh."""

    name: str
    storage: int
    offset: int
    size: int
    repeats: Repeats
