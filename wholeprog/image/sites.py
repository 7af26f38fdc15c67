"""Sets of places in a table, as strided runs, and the bulk reads and writes of the words there."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Bytes = NDArray[np.uint8]
Offsets = NDArray[np.int64]
Dims = tuple[tuple[int, int], ...]  # (count, stride in bytes), outermost first

# numpy is slow where the innermost loop is this short, so then each start gets a strided pass of its own.
_FEW_STARTS = 8


@dataclass(frozen=True, eq=False)
class Sites:
    """The byte offsets start + sum(i * stride), for each start and each i below its dimension's count.

    Values for the sites broadcast against `shape`. No offset occurs twice.
    """

    starts: Offsets
    dims: Dims = ()

    @classmethod
    def at(cls, start: int, *dims: tuple[int, int]) -> Sites:
        return cls(np.array([start], np.int64), dims)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*(count for count, _ in self.dims), len(self.starts))

    @property
    def count(self) -> int:
        return prod(self.shape)

    @property
    def first(self) -> int:
        return int(self.starts.min())

    @property
    def last(self) -> int:
        return int(self.starts.max()) + sum((count - 1) * stride for count, stride in self.dims)

    def moved(self, distance: int, outer: Dims = ()) -> Sites:
        """The same pattern `distance` bytes on, repeated over further `outer` dimensions."""
        return Sites(self.starts + distance, outer + self.dims)

    def offsets(self) -> Offsets:
        return spread(self.dims)[..., None] + self.starts

    def within(self, low: int, high: int) -> Iterator[Sites]:
        """Runs that cover exactly those sites that lie from `low` up to `high`."""
        if self.count == 0 or self.last < low or self.first >= high:
            return
        if low <= self.first and self.last < high:
            yield self
        elif not self.dims:
            if (inside := (low <= self.starts) & (self.starts < high)).any():
                yield Sites(self.starts[inside])
        else:
            (count, stride), one = self.dims[0], Sites(self.starts, self.dims[1:])
            touched = range(
                max(0, -((one.last - low) // stride)), min(count, -((one.first - high) // stride))
            )
            whole = range(max(0, -((one.first - low) // stride)), min(count, -((one.last - high) // stride)))
            if whole:
                yield one.moved(whole.start * stride, ((len(whole), stride),))
            edges = (
                (*range(touched.start, whole.start), *range(whole.stop, touched.stop)) if whole else touched
            )
            for i in edges:
                yield from one.moved(i * stride).within(low, high)

    def words(self, table: Bytes, size: int) -> Words:
        return Words(self, table, size)

    @cached_property
    def _lattice(self) -> tuple[int, int, Offsets | None]:
        """The first start, a step that reaches the others, and their steps unless those are 0, 1, 2, ..."""
        if len(self.starts) == 1:
            return int(self.starts[0]), 1, None
        first = self.first
        step = int(np.gcd.reduce(self.starts - first)) or 1
        steps = (self.starts - first) // step
        return first, step, None if np.array_equal(steps, np.arange(len(steps))) else steps


class Words:
    """The unsigned words of `size` bytes at some sites of a table. Arithmetic wraps within a word."""

    def __init__(self, sites: Sites, table: Bytes, size: int) -> None:
        first, step, steps = sites._lattice
        reach = len(sites.starts) if steps is None else int(steps.max()) + 1
        strides = (*(stride for _, stride in sites.dims), step)
        self._view: NDArray[Any] = np.ndarray((*sites.shape[:-1], reach), f"<u{size}", table, first, strides)
        self._picks = slice(None) if steps is None else steps
        one_by_one = bool(sites.dims) and 1 < len(sites.starts) <= _FEW_STARTS
        self._columns = np.arange(reach)[self._picks].tolist() if one_by_one else None

    def read(self) -> NDArray[Any]:
        return np.array(self._view[..., self._picks])

    def write(self, values: ArrayLike) -> None:
        for where, part in self._parts(values):
            self._view[..., where] = part

    def add(self, values: ArrayLike) -> None:
        for where, part in self._parts(values):
            self._view[..., where] += part

    def _parts(self, values: ArrayLike) -> list[tuple[Any, NDArray[Any]]]:
        if isinstance(values, int):
            values = np.uint64(values % (1 << 64))
        words = np.asarray(values).astype(self._view.dtype, copy=False)
        if self._columns is None:
            return [(self._picks, words)]
        shared = words.ndim == 0 or words.shape[-1] == 1
        return [
            (slice(column, column + 1), words if shared else words[..., i : i + 1])
            for i, column in enumerate(self._columns)
        ]


def distinct(numbers: NDArray[Any]) -> NDArray[Any]:
    """As np.unique, which hashes where a sort is quicker, and takes 20 ms to import masked arrays first."""
    rising = np.sort(numbers, axis=None, kind="stable")
    return rising[np.append(True, rising[1:] != rising[:-1])] if len(rising) else rising


def spread(dims: Dims) -> Offsets:
    """sum(i * stride) for every i of every dimension: an array with one axis each."""
    total = np.zeros((), np.int64)
    for count, stride in dims:
        total = total[..., None] + np.arange(count, dtype=np.int64) * stride
    return total


def folded(offsets: Offsets, inner: Dims = ()) -> Iterator[Sites]:
    """Rising offsets as strided runs. A pattern that repeats gives as many runs however often it does."""
    if len(offsets) > _FEW_STARTS:
        gaps = np.diff(offsets)
        heads = np.flatnonzero(np.diff(gaps, prepend=0))
        lengths = np.diff(heads, append=len(offsets))
        shapes, shape_of = np.unique(np.stack([lengths, gaps[heads]], axis=1), axis=0, return_inverse=True)
        if len(shapes) <= 2 * _FEW_STARTS:  # with more, the offsets have no pattern worth finding
            for number, (length, gap) in enumerate(shapes.tolist()):
                run = ((length, gap),) if length > 1 else ()
                yield from folded(offsets[heads[shape_of.reshape(-1) == number]], run + inner)
            return
    if len(offsets):
        yield Sites(offsets, inner)
