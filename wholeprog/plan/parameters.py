"""Parameter blocks: zeros with sparse patches. Offsets are bytes from the start of constant bank 0."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from wholeprog.encoding.targets import MAX_BANK_BYTES, Target, find_target
from wholeprog.errors import PlanError
from wholeprog.plan.algebra import Sum
from wholeprog.plan.declarations import Terms
from wholeprog.plan.expressions import Expression, Requirement, bits_of, required_range
from wholeprog.plan.values import converted
from wholeprog.validation import checked_integer

WORD_BYTES = 8
PART_SIZES = (1, 2, 4, WORD_BYTES)


def checked_part(offset: int, size: int, what: str) -> tuple[int, int]:
    """The offset and size of a 64-bit word of bank 0, or of an aligned part of one."""
    size = checked_integer(size, f"the size of {what}")
    if size not in PART_SIZES:
        raise PlanError(f"{what} is {size} bytes wide, and must be 1, 2, 4 or 8")
    return checked_integer(offset, f"the offset of {what}", 0, MAX_BANK_BYTES - size, multiple=size), size


def checked_bits(value: int, size: int, what: str) -> int:
    """The bit pattern of an integer that fits `size` bytes, signed or unsigned."""
    limit = 1 << 8 * size
    return checked_integer(value, what, -limit // 2, limit - 1) % limit


class ComputedWord(NamedTuple):
    """A word to which the launcher adds an expression, once the scalars meet the requirements."""

    offset: int
    size: int
    value: Sum
    requirements: tuple[Requirement, ...] = ()


@dataclass(frozen=True)
class Patch:
    """A value for one word, or for an aligned part of one.

    Attributes:
        buffer: makes the word a pointer, `value` bytes into that buffer. Only such pointers relocate.
        scalars: run-time scalars whose values, each times its factor, are added to `value`.
        computed: an expression that the launcher works out and adds. `computed_patch` gives one.
    """

    offset: int
    value: int
    size: int = WORD_BYTES
    buffer: str | None = None
    scalars: Terms = ()
    computed: ComputedWord | None = None

    def __post_init__(self) -> None:
        offset, size = checked_part(self.offset, self.size, "a patch")
        what = f"the patch at {offset:#x}"
        if self.buffer is not None and size != WORD_BYTES:
            raise PlanError(f"{what} points into {self.buffer!r}, so it must be {WORD_BYTES} bytes wide")
        scalars = tuple(
            (name, checked_integer(factor, f"a factor in {what}")) for name, factor in self.scalars
        )
        value = checked_bits(self.value, size, f"the value of {what}")
        vars(self).update(offset=offset, size=size, value=value, scalars=scalars)


def argument_offset(target: str | Target, slot: int) -> int:
    """Where argument `slot` of a hand-written kernel stands. A typed program's offsets are those of sm_86."""
    return find_target(target).bank0.parameters + WORD_BYTES * checked_integer(slot, "an argument's slot", 0)


def pointer_patch(offset: int, buffer: str, start: int = 0) -> Patch:
    """A pointer to byte `start` of a buffer."""
    return Patch(offset, start, buffer=buffer)


def u32_patch(offset: int, value: int) -> Patch:
    return Patch(offset, _u32(value), 4)


def f32_patch(offset: int, value: float) -> Patch:
    """A number, rounded to float32. An integer is a number too: bits such as 0x3F800000 go in `u32_patch`."""
    return Patch(offset, converted(value, np.dtype(np.float32), "an f32 patch").view(np.uint32).item(), 4)


def u32_pair_patch(offset: int, low: int, high: int) -> Patch:
    """Two neighbouring u32s, in one word."""
    return Patch(offset, _u32(low) | _u32(high) << 32)


def table_pair_patch(offset: int, table: Sequence[int], index: int) -> Patch:
    """Entries `index` and `index + 1` of a table of u32s. It is checked whole; past its end is zero."""
    entries = [_u32(entry) for entry in table]
    index = checked_integer(index, "a table's index", 0)
    low, high = [*entries[index : index + 2], 0, 0][:2]
    return u32_pair_patch(offset, low, high)


def scalar_patch(offset: int, scalars: str | Mapping[str, int], size: int, constant: int = 0) -> Patch:
    """A run-time scalar, or `constant` plus integer scalars times their factors."""
    terms = ((scalars, 1),) if isinstance(scalars, str) else tuple(scalars.items())
    return Patch(offset, constant, size, scalars=terms)


def computed_patch(
    offset: int, value: Expression, size: int = WORD_BYTES, constant: int = 0, buffer: str | None = None
) -> Patch:
    """`constant` plus any expression of scalars and pass indices. With `buffer`, it is a pointer into that.

    An expression that does not fit `size` bytes, signed or unsigned, is refused.
    """
    offset, size = checked_part(offset, size, "a patch")
    if not isinstance(value, Expression):
        raise PlanError(f"the computed patch at {offset:#x} takes an expression, not {value!r}")
    word, least, most = bits_of(value), -(1 << 8 * size - 1), (1 << 8 * size) - 1
    fits = least <= word.loose_bounds[0] and word.loose_bounds[1] <= most
    requirements = () if fits else required_range(word, least, most, f"the {size}-byte word at {offset:#x}")
    return Patch(offset, constant, size, buffer, computed=ComputedWord(offset, size, word, requirements))


def _u32(value: int) -> int:
    return checked_integer(value, "a u32", 0, 0xFFFF_FFFF)


class RuntimeWord(NamedTuple):
    offset: int
    size: int
    terms: Terms


class ParameterBlock(NamedTuple):
    """Patches, merged. `data` stands at `start`; `parameter_block` makes one.

    Attributes:
        pointers: the offset and buffer of each word to which an address is added.
        spans: the offset and size of each patch, so that those in the header can be held against it.
    """

    start: int = 0
    data: bytes = b""
    pointers: tuple[tuple[int, str], ...] = ()
    runtime: tuple[RuntimeWord, ...] = ()
    spans: tuple[tuple[int, int], ...] = ()
    computed: tuple[ComputedWord, ...] = ()

    def changed_at_load(self) -> list[tuple[int, int]]:
        """The offset and size of each word that the launcher adds an address or a scalar to."""
        words = [(word.offset, word.size) for word in self.runtime] + [word[:2] for word in self.computed]
        return [(offset, WORD_BYTES) for offset, _ in self.pointers] + words


def parameter_block(patches: Iterable[Patch]) -> ParameterBlock:
    """Merge patches. Two of the same bits are refused, so that none is lost silently."""
    patches = list(patches)
    if strangers := [patch for patch in patches if not isinstance(patch, Patch)]:
        raise PlanError(f"a parameter block is made of patches, not of {strangers[0]!r}")
    if not patches:
        return ParameterBlock()
    patches.sort(key=lambda patch: patch.offset)
    for patch, following in pairwise(patches):
        if patch.offset + patch.size > following.offset:
            raise PlanError(f"the patches at {patch.offset:#x} and {following.offset:#x} set the same bits")
    start, end = patches[0].offset, patches[-1].offset + patches[-1].size
    merged = sum(patch.value << 8 * (patch.offset - start) for patch in patches)
    return ParameterBlock(
        start,
        merged.to_bytes(end - start, "little"),
        pointers=tuple((patch.offset, patch.buffer) for patch in patches if patch.buffer is not None),
        runtime=tuple(
            RuntimeWord(patch.offset, patch.size, patch.scalars) for patch in patches if patch.scalars
        ),
        spans=tuple((patch.offset, patch.size) for patch in patches),
        computed=tuple(patch.computed for patch in patches if patch.computed),
    )
