"""Cuts a warp's access into stretches: neighbouring lanes whose addresses follow each other, or are equal.

Most accesses are one or two stretches, so the checks can deal with many words at once.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from wholeprog.encoding.targets import WARP_SIZE
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import U32, U64, Value


@dataclass(frozen=True)
class Stretch:
    """`count` lanes from `lane` on, which touch `length` bytes from a U64 address."""

    address: Value
    length: Value
    lane: Value
    count: Value

    @property
    def lanes(self) -> Value:
        return (ir.ALL_LANES >> (WARP_SIZE - self.count)) << self.lane


def links_of(addresses: Value, size: int) -> list[Value]:
    """Masks of the lanes whose next lane has the following address, and of those whose next has the same.

    `addresses` points to a U64 for each lane.
    """
    listed = ir.load(addresses, U64.vector(WARP_SIZE))
    steps = ir.shuffle(listed, [*range(1, WARP_SIZE), 0]) - listed
    return [ir.mask_of(steps == step) for step in (size, 0)]


def known_links(distances: Sequence[int], size: int) -> list[int]:
    """`links_of`, for addresses whose distances are known while code is written."""
    steps = [second - first for first, second in pairwise(distances)]
    return [sum(1 << lane for lane, each in enumerate(steps) if each == step) for step in (size, 0)]


def each_stretch(mask: Value, addresses: Value, size: Value, links: Sequence[Value]) -> Iterator[Stretch]:
    """A loop at run time."""
    following, equal = (each & (mask >> 1) for each in links)
    left = ir.Variable(mask)
    with ir.forever() as loop:
        loop.leave_if(left == 0)
        lane = ir.trailing_zeros(left)
        different, same = (ir.trailing_zeros(~(bits >> lane)) for bits in (following, equal))
        address = ir.Elements(addresses, U64)[lane]
        stretch = Stretch(address, (different + 1) * size.to(U32), lane, different + same + 1)
        left.set(left & ~stretch.lanes)
        yield stretch
