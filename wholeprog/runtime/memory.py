"""The device's address space: choosing addresses, and unmapping memory once nothing refers to it.

Ctrl-C may land between any two lines here. Each step is ordered so that the worst it can do is to keep some
addresses taken until the device closes, never to hand out addresses that are still mapped.
"""

from __future__ import annotations

import weakref
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from wholeprog.device import GRANULE, USER_ADDRESSES, Memory, RawDevice, Usage
from wholeprog.encoding.targets import round_up
from wholeprog.errors import DeviceError
from wholeprog.realize.addresses import GUARD_BYTES, HUGE_PAGE


@dataclass(frozen=True)
class MemoryRequest:
    """A wish for `size` bytes, at `preferred` if the device can have them there.

    Attributes:
        backing: the caller's own memory, aligned to a page, for the device to use in place.
    """

    size: int
    usage: Usage
    preferred: int = 0
    backing: memoryview | None = None


@dataclass(eq=False)
class Allocation:
    """An address range, and its memory unless it is empty. Programs that bind a buffer share this object.

    Attributes:
        unset: it is an input that the host has not yet written.
        exposed: its address has been given out, so any launch may hold a raw pointer to it.
    """

    heap: DeviceHeap
    address: int
    size: int
    memory: Memory | None = None
    unset: bool = False
    exposed: bool = False

    def view(self) -> memoryview | None:
        """The bytes themselves, where the host can reach them."""
        try:
            return self.memory.view() if self.memory else memoryview(bytearray())
        except DeviceError:
            return None


@dataclass
class _Lease:
    """What must be given back when an allocation has gone."""

    span: tuple[int, int]
    memory: Memory | None = None
    maybe_mapped: bool = False  # the device was interrupted while it was mapping this


class DeviceHeap:
    """Hands out a device's addresses, with an unmapped gap after each allocation."""

    def __init__(self, raw: RawDevice) -> None:
        self._raw = raw
        self._spans: list[tuple[int, int]] = []  # the start and guarded end of what is taken, in order
        self._leases: dict[weakref.ref[Allocation], _Lease] = {}
        # An allocation may die at any moment, so the device is left alone until it is next idle.
        self._released: deque[weakref.ref[Allocation]] = deque()

    def collect(self) -> None:
        """Unmap what has been released. The device must be idle."""
        while self._released:
            self._give_back(self._released.popleft())

    def _give_back(self, key: weakref.ref[Allocation]) -> None:
        lease = self._leases.pop(key, None)
        if lease is None or lease.maybe_mapped:
            return
        if lease.memory:
            self._raw.unmap(lease.memory)
        position = bisect_left(self._spans, lease.span)
        if self._spans[position : position + 1] == [lease.span]:
            del self._spans[position]

    def allocate(self, requests: Sequence[MemoryRequest]) -> list[Allocation]:
        """All or none. Too much is refused first: exhausting a GB10's memory can freeze the machine."""
        needed, free = sum(round_up(request.size, GRANULE) for request in requests), self._raw.free_bytes()
        if needed > free:
            raise DeviceError(
                f"the image needs {needed:,} bytes, and {self._raw.facts.name} has {free:,} free"
            )
        made: dict[int, Allocation] = {}
        try:
            # Whatever can have its own address goes first, so that nothing that has to move takes it.
            for number, request in enumerate(requests):
                if self._is_free(request.preferred, request.size):
                    made[number] = self._reserve(request.preferred, request.size)
            search = USER_ADDRESSES.start
            for number, request in enumerate(requests):
                if number not in made:
                    search = self._first_fit(search, request.size)
                    made[number] = self._reserve(search, request.size)
            for number, request in enumerate(requests):
                if request.size:
                    self._map(made[number], request)
        except BaseException:
            for allocation in made.values():
                self._give_back(weakref.ref(allocation))
            raise
        return [made[number] for number in range(len(requests))]

    def _map(self, allocation: Allocation, request: MemoryRequest) -> None:
        lease = self._leases[weakref.ref(allocation)]
        lease.maybe_mapped = True
        try:
            lease.memory = self._raw.map(allocation.address, request.size, request.usage, request.backing)
        except DeviceError:
            lease.maybe_mapped = False
            raise
        lease.maybe_mapped, allocation.memory = False, lease.memory

    def _is_free(self, address: int, size: int) -> bool:
        spans, following = self._spans, bisect_left(self._spans, (address,))
        limit = spans[following][0] if following < len(spans) else USER_ADDRESSES.stop
        return (
            address % GRANULE == 0
            and address >= USER_ADDRESSES.start
            and _guarded_end(address, size) <= limit
            and (following == 0 or spans[following - 1][1] <= address)
        )

    def _first_fit(self, address: int, size: int) -> int:
        """With the wide guard that realization leaves."""
        for position in range(max(bisect_left(self._spans, (address,)) - 1, 0), len(self._spans)):
            start, end = self._spans[position]
            if address + size + GUARD_BYTES <= start:
                break
            address = max(address, round_up(end + GUARD_BYTES - GRANULE, HUGE_PAGE))
        if not self._is_free(address, size):
            raise DeviceError(f"the device's address space has no room for {size:,} more bytes")
        return address

    def _reserve(self, address: int, size: int) -> Allocation:
        allocation, lease = Allocation(self, address, size), _Lease((address, _guarded_end(address, size)))
        self._leases[weakref.ref(allocation, self._released.append)] = lease
        insort(self._spans, lease.span)
        return allocation


def _guarded_end(address: int, size: int) -> int:
    """At least one unmapped byte follows."""
    return round_up(address + size + 1, GRANULE)
