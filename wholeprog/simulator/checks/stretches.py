"""Cuts a warp's access into stretches: neighbouring lanes whose addresses follow each other, or are equal.

Most accesses are one or two stretches, so the checks can deal with many words at once.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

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


def each_stretch(mask: Value, addresses: Value, size: Value) -> Iterator[Stretch]:
    """A loop at run time. `addresses` points to a U64 for each lane."""
    listed = ir.load(addresses, U64.vector(WARP_SIZE))
    steps = ir.shuffle(listed, [*range(1, WARP_SIZE), 0]) - listed
    # Bit i of each says how lane i + 1 goes on from lane i.
    following, equal = (ir.mask_of(steps == step) & (mask >> 1) for step in (size.to(U64), 0))
    left = ir.Variable(mask)
    with ir.forever() as loop:
        loop.leave_if(left == 0)
        lane = ir.trailing_zeros(left)
        different, same = (ir.trailing_zeros(~(bits >> lane)) for bits in (following, equal))
        address = ir.Elements(addresses, U64)[lane]
        stretch = Stretch(address, (different + 1) * size.to(U32), lane, different + same + 1)
        left.set(left & ~stretch.lanes)
        yield stretch
