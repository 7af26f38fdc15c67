"""What a batch does between its opening and its closing, before that is encoded as methods and entries."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from wholeprog.image.effects import Repeats
from wholeprog.image.sites import Dims, Offsets
from wholeprog.plan.algebra import Index


class Serial(NamedTuple):
    """Send each of these launches and wait for it, as the v1 protocol does."""

    ordinals: range


class Heads(NamedTuple):
    """Send the first launches of some chains. `waits` says which of them a wait follows."""

    ordinals: Offsets
    waits: NDArray[np.bool_]


class Pause(Enum):
    IDLE = auto()  # until every launch has ended
    PATCHED = auto()  # the same, and until what they wrote into the tables will be seen


class GuardSwitch(NamedTuple):
    """From here on, launches run only if a guard is open. A `fresh` one has just been written."""

    guard: int
    fresh: bool = False


class Decided(NamedTuple):
    """How a repeat's passes are decided at run time. `repeats` are those round its first launch, `first`."""

    pass_index: Index
    first: int
    repeats: Repeats
    guard: int


class Again(NamedTuple):
    """The body `passes` times at most, each pass adding `stride` to its ordinals."""

    passes: int
    stride: int
    body: list[Command]
    decided: Decided | None = None


Command: TypeAlias = Serial | Heads | Pause | GuardSwitch | Again


class Links(NamedTuple):
    """Some chains, by ordinal, again at each step along `dims`. Each parent's QMD starts its child's."""

    heads: Offsets
    parents: Offsets
    children: Offsets
    tails: Offsets
    dims: Dims
