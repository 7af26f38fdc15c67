"""The device's address space: mappings exact to the byte, and the page table that native code reads."""

from __future__ import annotations

import ctypes
import mmap
from bisect import bisect_right, insort
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from wholeprog.encoding.targets import ADDRESS_LIMIT, round_up
from wholeprog.errors import DeviceError
from wholeprog.figures import SECTOR_BYTES
from wholeprog.simulator.checks.shadow import shadow_bytes
from wholeprog.simulator.engine.state import STAMP_BYTES, Mapping, Touch
from wholeprog.simulator.opcodes.addressing import LEAF_BITS, PAGE_BITS, PAGE_BYTES, ROOT_ENTRIES

_LEAF_PAGES = 1 << LEAF_BITS
_HUGE_PAGE_BYTES = 2 << 20
_MAP_NORESERVE = 0x4000  # Linux's, on x86-64 and aarch64; Python names it only from 3.13


def reserve(size: int) -> memoryview:
    """Zeros that cost host memory only where they are touched."""
    try:
        return memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE))
    except (OSError, OverflowError) as error:
        raise DeviceError(f"the software device cannot get {size:,} bytes of host memory: {error}") from None


def host_address(view: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))


class Region:
    """One mapping. It is a `device.Memory`."""

    def __init__(self, address: int, data: memoryview) -> None:
        self.address, self.size, self.end = address, len(data), address + len(data)
        self.data, self.pages = data, -(-len(data) // PAGE_BYTES)
        self.host = host_address(data)
        self.entry = Mapping.host(start=address, length=self.size, data=self.host)
        self._unwritten: NDArray[np.uint8] | None = None

    def renew_shadow(self) -> None:
        self._shadow = reserve(shadow_bytes(self.size))
        self._mark_places = reserve(self.pages * len(Touch) * 4)
        self.entry.shadow, self.entry.mark_places = map(host_address, (self._shadow, self._mark_places))

    def keep_stamps(self, kept: bool) -> None:
        self._stamps = (
            reserve(round_up(self.size, SECTOR_BYTES) // SECTOR_BYTES * STAMP_BYTES) if kept else None
        )
        self.entry.stamps = host_address(self._stamps) if self._stamps else 0

    def mark_unwritten(self, offset: int, size: int) -> None:
        if self._unwritten is None:
            self._unwritten = np.zeros(round_up(self.size, 64) // 8, np.uint8)
            self.entry.unwritten = self._unwritten.ctypes.data
        _set_bits(self._unwritten, offset, offset + size, True)

    def note_written(self, offset: int, size: int) -> None:
        """For a write that no kernel made."""
        if self._unwritten is not None:
            _set_bits(self._unwritten, offset, offset + size, False)

    def view(self) -> memoryview:
        return self.data[:]

    def write(self, offset: int, data: memoryview) -> None:
        self._part(offset, data.nbytes)[:] = _as_bytes(data)
        self.note_written(offset, data.nbytes)

    def read(self, offset: int, into: memoryview) -> None:
        _as_bytes(into)[:] = self._part(offset, into.nbytes)

    def _part(self, offset: int, size: int) -> memoryview:
        if not 0 <= offset <= self.size - size:
            raise DeviceError(f"{size} bytes at offset {offset} are outside a mapping of {self.size} bytes")
        return self.data[offset : offset + size]


def _set_bits(bitmap: NDArray[np.uint8], start: int, stop: int, value: bool) -> None:
    first, last = -(-start // 8), stop // 8
    bitmap[first:last] = 0xFF * value
    for bit in (*range(start, min(8 * first, stop)), *range(max(8 * last, start), stop)):
        bitmap[bit // 8] = int(bitmap[bit // 8]) & ~(1 << bit % 8) | value << bit % 8


def _as_bytes(view: memoryview) -> memoryview:
    return view.cast("B") if view.nbytes else memoryview(bytearray())


class PageTable:
    """Every mapping of a device. With `shadowed`, each has the side tables that the checks need."""

    def __init__(self, *, shadowed: bool) -> None:
        self._shadowed, self._stamped = shadowed, False
        self.mapped_pages = 0
        self._starts: list[int] = []
        self._regions: dict[int, Region] = {}
        self._nothing = Mapping.host()
        self._empty_leaf = self._new_leaf()
        self._leaves: dict[int, NDArray[np.uint64]] = {}
        self._root = np.full(ROOT_ENTRIES + 1, self._empty_leaf.ctypes.data, np.uint64)
        self.page_table: int = self._root.ctypes.data

    @property
    def regions(self) -> list[Region]:
        return list(self._regions.values())

    def map(self, address: int, size: int, backing: memoryview | None) -> Region:
        if size < 1 or address < PAGE_BYTES or address % PAGE_BYTES or address + size > ADDRESS_LIMIT:
            raise DeviceError(
                f"cannot map {size} bytes at {address:#x}: a mapping has at least one byte, starts at a "
                f"multiple of {PAGE_BYTES:#x} above zero, and ends by {ADDRESS_LIMIT:#x}"
            )
        below = bisect_right(self._starts, address + size - 1)
        if below and (other := self._regions[self._starts[below - 1]]).end > address:
            raise DeviceError(
                f"cannot map {size} bytes at {address:#x}: they overlap those at {other.address:#x}"
            )
        if backing is None:
            backing = reserve(size)
            if size >= 2 * _HUGE_PAGE_BYTES:
                _ask_for_huge_pages(backing)
        elif backing.readonly or not backing.c_contiguous or backing.nbytes < size:
            raise DeviceError(f"the memory to map at {address:#x} must be {size} contiguous, writable bytes")
        region = Region(address, backing.cast("B")[:size])
        if self._shadowed:
            region.renew_shadow()
        region.keep_stamps(self._stamped)
        self._point(region, ctypes.addressof(region.entry))
        insort(self._starts, address)
        self._regions[address] = region
        self.mapped_pages += region.pages
        return region

    def keep_stamps(self, kept: bool) -> None:
        self._stamped = kept
        for region in self._regions.values():
            region.keep_stamps(kept)

    def unmap(self, region: object) -> None:
        if not isinstance(region, Region) or self._regions.get(region.address) is not region:
            raise DeviceError("that memory is not mapped on this device")
        self._point(region, ctypes.addressof(self._nothing))
        self._starts.remove(region.address)
        del self._regions[region.address]
        self.mapped_pages -= region.pages

    def find(self, address: int, size: int = 1) -> Region | None:
        """The mapping that holds all of these bytes."""
        below = bisect_right(self._starts, address)
        if below and address + size <= (region := self._regions[self._starts[below - 1]]).end:
            return region
        return None

    def view(self, address: int, size: int) -> memoryview | None:
        region = self.find(address, size)
        if region is None:
            return None
        return region.data[address - region.address : address - region.address + size]

    def _new_leaf(self) -> NDArray[np.uint64]:
        return np.full(_LEAF_PAGES, ctypes.addressof(self._nothing), np.uint64)

    def _point(self, region: Region, entry: int) -> None:
        first, end = region.address >> PAGE_BITS, round_up(region.end, PAGE_BYTES) >> PAGE_BITS
        for index in range(first >> LEAF_BITS, (end - 1 >> LEAF_BITS) + 1):
            leaf = self._leaves[index] if index in self._leaves else self._new_leaf()
            leaf[max(first - index * _LEAF_PAGES, 0) : end - index * _LEAF_PAGES] = entry
            if entry == ctypes.addressof(self._nothing) and (leaf == entry).all():
                self._root[index] = self._empty_leaf.ctypes.data
                del self._leaves[index]
            else:
                self._root[index], self._leaves[index] = leaf.ctypes.data, leaf


def _ask_for_huge_pages(view: memoryview) -> None:
    assert isinstance(view.obj, mmap.mmap)
    with suppress(OSError):  # a kernel without them refuses the advice
        view.obj.madvise(mmap.MADV_HUGEPAGE)
