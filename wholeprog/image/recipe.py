"""Recipes: the compact form of a table, and the one routine that expands any of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wholeprog.image.sites import Bytes, Dims, Offsets, Sites


@dataclass(frozen=True, eq=False)
class Delta:
    """Pass i adds (i // divisor % modulus) * delta to each word. A modulus of 0 means none.

    Attributes:
        deltas: one for each start of `sites`, or one for all.
    """

    sites: Sites
    size: int
    deltas: NDArray[np.uint64]
    divisor: int = 1
    modulus: int = 0

    def values(self, passes: range) -> NDArray[Any]:
        factors = np.arange(passes.start, passes.stop, dtype=np.uint64)
        if self.divisor != 1:
            factors //= np.uint64(self.divisor)
        if self.modulus:
            factors %= np.uint64(self.modulus)
        return factors[:, None] * self.deltas


@dataclass(frozen=True, eq=False)
class Shift:
    """Every pass adds the same amount to each word."""

    sites: Sites
    size: int
    amount: int

    def values(self, passes: range) -> NDArray[Any]:
        return np.full((1, 1), self.amount % (1 << 64), np.uint64)


@dataclass(frozen=True, eq=False)
class Frames:
    """Pass i sets each word from row i, which has one value for each start of `sites`, or one for all."""

    sites: Sites
    size: int
    rows: NDArray[np.uint64]

    def values(self, passes: range) -> NDArray[Any]:
        return self.rows[passes.start : passes.stop]


@dataclass(frozen=True, eq=False)
class SomeFrames:
    """As `Frames`, on some passes only: pass `passes[n]` sets each word from row n. The passes rise."""

    sites: Sites
    size: int
    rows: NDArray[np.uint64]
    passes: Offsets

    def chosen(self, passes: range) -> slice:
        """The rows that belong to these passes."""
        return slice(*np.searchsorted(self.passes, [passes.start, passes.stop]).tolist())

    def values(self, passes: range) -> NDArray[Any]:
        return self.rows[self.chosen(passes)]


Edit = Delta | Shift | Frames | SomeFrames


def frames(sites: Sites, size: int, rows: NDArray[np.uint64], passes: Offsets | None) -> Edit:
    return Frames(sites, size, rows) if passes is None else SomeFrames(sites, size, rows, passes)


def delta(sites: Sites, size: int, amount: int) -> Delta:
    """Pass i adds i * amount to each word."""
    return Delta(sites, size, np.array([amount % (1 << 64)], np.uint64))


@dataclass(frozen=True, eq=False)
class Literal:
    data: Bytes

    @property
    def size(self) -> int:
        return len(self.data)


@dataclass(frozen=True)
class Zeros:
    size: int


@dataclass(frozen=True, eq=False)
class Repeated:
    """`count` copies of a record, each changed by the edits in order. Their sites count from the record."""

    count: int
    record: Recipe
    edits: tuple[Edit, ...] = ()

    @property
    def size(self) -> int:
        return self.count * self.record.size


@dataclass(frozen=True, eq=False)
class Excerpt:
    """`size` bytes of another recipe's output, from `start`."""

    whole: Recipe
    start: int
    size: int


Block = Literal | Zeros | Repeated | Excerpt


@dataclass(frozen=True, eq=False)
class Recipe:
    blocks: Sequence[Block]

    @cached_property
    def ends(self) -> NDArray[np.int64]:
        return np.cumsum([0, *(block.size for block in self.blocks)], dtype=np.int64)

    @cached_property
    def size(self) -> int:
        return sum(block.size for block in self.blocks)

    def edited(self, edits: Sequence[Edit]) -> Recipe:
        """With changes that no repeat explains."""
        return Recipe([Repeated(1, self, tuple(edits))]) if edits else self

    def expanded(self) -> Bytes:
        table = np.empty(self.size, np.uint8)
        expand(self, table)
        return table


def literal(data: bytes | memoryview | NDArray[Any]) -> Literal:
    flat = data.reshape(-1).view(np.uint8) if isinstance(data, np.ndarray) else np.frombuffer(data, np.uint8)
    return Literal(flat)


def expand(recipe: Recipe, out: Bytes, start: int = 0) -> None:
    """Fill `out` with the recipe's bytes from `start` on. Neither end may fall inside an edited word."""
    stop = start + len(out)
    for number in range(int(np.searchsorted(recipe.ends, start, side="right")) - 1, len(recipe.blocks)):
        block, begins = recipe.blocks[number], int(recipe.ends[number])
        if begins >= stop:
            break
        low, high = max(start, begins), min(stop, begins + block.size)
        window, skipped = out[low - start : high - start], low - begins
        match block:
            case Literal():
                window[:] = block.data[skipped : skipped + len(window)]
            case Zeros():
                window[:] = 0
            case Excerpt():
                expand(block.whole, window, block.start + skipped)
            case Repeated() if len(window):
                _expand_repeated(block, window, skipped)


def _expand_repeated(block: Repeated, out: Bytes, start: int) -> None:
    stride, stop = block.record.size, start + len(out)
    whole = range(-(-start // stride), stop // stride)
    if whole:
        records = out[whole.start * stride - start : whole.stop * stride - start]
        expand(block.record, records[:stride])
        records[stride:].reshape(-1, stride)[:] = records[:stride]
        for edit in block.edits:
            apply_edit(edit, records, whole, stride)
    for number in {start // stride, (stop - 1) // stride}:
        if number not in whole:
            low, high = max(start, number * stride), min(stop, (number + 1) * stride)
            _expand_part_of_pass(block, number, out[low - start : high - start], low - number * stride)


def _expand_part_of_pass(block: Repeated, number: int, out: Bytes, start: int) -> None:
    expand(block.record, out, start)
    this_pass = range(number, number + 1)
    for edit, values in ((each, row) for each in block.edits for row in each.values(this_pass)):
        low, high = start, start + len(out) - edit.size + 1
        if len(values) == 1:
            for sites in edit.sites.within(low, high):
                _change(edit, sites.moved(-start), out, values)
        else:
            offsets = edit.sites.offsets()
            inside = (low <= offsets) & (offsets < high)
            if inside.any():
                _change(
                    edit, Sites(offsets[inside] - start), out, np.broadcast_to(values, inside.shape)[inside]
                )


def apply_edit(
    edit: Edit, table: Bytes, passes: range, stride: int, start: int = 0, outer: Dims = ()
) -> None:
    """Edit the records of `passes`, which stand `stride` apart from `start`, and again along `outer`."""
    values = edit.values(passes)
    if isinstance(edit, SomeFrames):
        if len(values):
            starts = (edit.passes[edit.chosen(passes), None] - passes.start) * stride + edit.sites.starts
            sites = Sites(starts.reshape(-1), edit.sites.dims).moved(start, outer)
            _change(edit, sites, table, np.broadcast_to(values, starts.shape).reshape(-1))
        return
    values = values.reshape(len(values), *(1 for _ in edit.sites.dims), -1)
    _change(edit, edit.sites.moved(start, (*outer, (len(passes), stride))), table, values)


def _change(edit: Edit, sites: Sites, table: Bytes, values: NDArray[Any]) -> None:
    words = sites.words(table, edit.size)
    if isinstance(edit, Frames | SomeFrames):
        words.write(values)
    else:
        words.add(values)
