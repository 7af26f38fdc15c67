"""A launch's footprint: the bytes of global memory that it read, wrote and accessed atomically.

Each page that a launch touches in one of these ways gets a bitmap from a pool, with a bit for each byte. When
the launch ends the bitmaps become ranges and the pool is empty again.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from wholeprog.encoding.targets import ADDRESS_LIMIT, INSTRUCTION_BYTES
from wholeprog.simulator.checks.stretches import Stretch
from wholeprog.simulator.engine.state import Mapping, Record, Touch, Worker
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import U32, U64, Value
from wholeprog.simulator.jit.native.structs import Array, Field, Struct, fetch_add, fill
from wholeprog.simulator.opcodes.addressing import PAGE_BYTES

Ranges: TypeAlias = NDArray[Any]

RANGE = np.dtype([("start", np.int64), ("stop", np.int64), ("kind", np.uint8), ("pc", np.int64)])
_WORD_BITS = U64.bits
_PAGE_WORDS = PAGE_BYTES // _WORD_BITS


class PageMarks(Struct):
    """The bytes of one page that have been touched in one way."""

    bits = Array(U64, _PAGE_WORDS)
    key = Field(U64)  # the `Touch` times ADDRESS_LIMIT, plus the page's address
    pc = Field(U64)  # the address of the first instruction that did so
    starts_mapping = Field(U64)


class MarkPool(Struct):
    """The `PageMarks` in use follow this header."""

    count = Field(U64)


def pool_bytes(pages: int) -> int:
    return MarkPool.size + len(Touch) * pages * PageMarks.size


def each_bitmap_word(stretch: Stretch) -> Iterator[tuple[Value, Value]]:
    """A loop over the stretch's aligned groups of 64 bytes. Gives an address in each, and its bytes' bits."""
    address, end = ir.Variable(stretch.address), stretch.address + stretch.length.to(U64)
    with ir.forever() as loop:
        start = address.get()
        stop = ir.minimum((start | (_WORD_BITS - 1)) + 1, end)
        yield start, (ir.constant(U64, -1) >> (_WORD_BITS - (stop - start))) << (start % _WORD_BITS)
        loop.leave_if(stop == end)
        address.set(stop)


def mark(worker: Worker, record: Record, touch: Touch, mapping: Mapping, stretch: Stretch) -> None:
    """Add a stretch that lies in the mapping to the footprint, if one is wanted."""
    pool = MarkPool(worker.checker.mark_pool)
    with ir.when(~pool.is_null):
        pages = PageMarks(pool.pointer + MarkPool.size)
        for address, bits in each_bitmap_word(stretch):
            page, key = (
                (address - mapping.start) // PAGE_BYTES,
                (address & -PAGE_BYTES) + touch * ADDRESS_LIMIT,
            )
            # The mapping's table is never cleared. An entry counts only if the pool agrees with it.
            places = ir.Elements(mapping.mark_places, U32)
            entry = page * len(Touch) + touch
            place = places[entry].to(U64)
            with ir.when((place >= pool.count) | (pages[place].key != key), rare=True):
                fresh = fetch_add(pool.address_of("count"), ir.constant(U64, 1))
                places[entry], marks = fresh.to(U32), pages[fresh]
                fill(marks.bits.pointer, 0, _PAGE_WORDS * U64.size)
                marks.key, marks.starts_mapping = key, (page == 0).to(U64)
                marks.pc = worker.launch.code_address + record.pc.to(U64) * INSTRUCTION_BYTES
            pages[places[entry]].bits[address % PAGE_BYTES // _WORD_BITS] |= bits


def each_unwritten_word(mapping: Mapping, stretch: Stretch) -> Iterator[tuple[ir.Elements, Value]]:
    """A loop over the words of `Mapping.unwritten` that cover a stretch, each with the stretch's bits."""
    for address, bits in each_bitmap_word(stretch):
        word = ir.Elements(mapping.unwritten, U64).at((address - mapping.start) // _WORD_BITS)
        yield ir.Elements(word, U64), bits


def take_marks(pool: memoryview) -> NDArray[np.uint64]:
    """Empty the pool. Gives a row of words for each of its `PageMarks`."""
    words = np.frombuffer(pool, np.uint64)
    rows = words[1 : 1 + int(words[0]) * PageMarks.size // U64.size].reshape(-1, PageMarks.size // U64.size)
    taken = rows.copy()
    words[0] = rows[:, _PAGE_WORDS] = 0  # no core may take an old key for that of a page being added
    return taken


def ranges_of(parts: Sequence[NDArray[np.uint64]]) -> Ranges:
    """The merged ranges of what `take_marks` gave, ordered by kind and then by address."""
    rows = parts[0] if len(parts) == 1 else np.concatenate(parts)
    rows = rows[np.argsort(rows[:, _PAGE_WORDS], kind="stable")]
    if len(parts) > 1 and len(rows):
        firsts = np.unique(rows[:, _PAGE_WORDS], return_index=True)[1]
        merged = np.bitwise_or.reduceat(rows[:, :_PAGE_WORDS], firsts)
        rows = rows[firsts]
        rows[:, :_PAGE_WORDS] = merged
    bits = rows[:, :_PAGE_WORDS]
    keys, pcs, starts_mapping = rows[:, _PAGE_WORDS:].view(np.int64).T

    # A range starts at a set bit whose predecessor is clear, and ends at one whose successor is.
    joined = (keys[1:] - keys[:-1] == PAGE_BYTES) & (starts_mapping[1:] == 0)
    before, after = bits << 1, bits >> 1
    before[:, 1:] |= bits[:, :-1] >> 63
    before[1:, 0] |= (bits[:-1, -1] >> 63) * joined
    after[:, :-1] |= bits[:, 1:] << 63
    after[:-1, -1] |= (bits[1:, 0] << 63) * joined
    (pages, firsts), (last_pages, lasts) = _set_bits(bits & ~before), _set_bits(bits & ~after)

    ranges = np.empty(len(pages), RANGE)
    ranges["kind"], ranges["start"] = np.divmod(keys[pages] + firsts, ADDRESS_LIMIT)
    ranges["stop"], ranges["pc"] = keys[last_pages] % ADDRESS_LIMIT + lasts + 1, pcs[pages]
    return ranges


def _set_bits(bitmaps: NDArray[Any]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The row of each, and its place in the row."""
    rows, words = np.nonzero(bitmaps)
    found = np.flatnonzero(np.unpackbits(bitmaps[rows, words].view(np.uint8), bitorder="little"))
    which, places = np.divmod(found, _WORD_BITS)
    return rows[which], words[which] * _WORD_BITS + places
