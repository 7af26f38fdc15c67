"""The device's address space: choosing addresses, and unmapping memory once nothing refers to it."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from wholeprog.device import GRANULE, USER_ADDRESSES, Memory, RawDevice, Usage
from wholeprog.encoding.targets import round_up
from wholeprog.errors import DeviceError
from wholeprog.realize.addresses import GUARD_BYTES, HUGE_PAGE


@dataclass(frozen=True)
class Request:
    """`size` bytes, at `preferred` if the device can have them there."""

    size: int
    usage: Usage
    preferred: int = 0


class Allocation:
    """An address range, and its memory unless it is empty. Programs that bind a buffer share this object."""

    def __init__(self, space: AddressSpace, address: int, size: int, memory: Memory | None) -> None:
        self.space = space
        self.address = address
        self.size = size
        self.memory = memory

    def __del__(self) -> None:
        # A finalizer may run at any moment, so the device is left alone until it is next idle.
        self.space.released.append((self.address, self.memory))


class AddressSpace:
    def __init__(self, raw: RawDevice) -> None:
        self.released: deque[tuple[int, Memory | None]] = deque()
        self._raw = raw
        self._starts: list[int] = []
        self._ends: dict[int, int] = {}

    def collect(self) -> None:
        """Unmap what has been released. The device must be idle."""
        while self.released:
            address, memory = self.released.popleft()
            self._forget(address)
            if memory:
                self._raw.unmap(memory)

    def allocate(self, requests: Sequence[Request]) -> list[Allocation]:
        """All or none. Too much is refused first: exhausting a GB10's memory can freeze the machine."""
        needed, free = sum(round_up(request.size, GRANULE) for request in requests), self._raw.free_bytes()
        if needed > free:
            raise DeviceError(
                f"the image needs {needed:,} bytes, and {self._raw.facts.name} has {free:,} free"
            )
        addresses: dict[int, int] = {}
        made: list[Allocation] = []
        try:
            # Whatever can have its own address goes first, so that nothing that has to move takes it.
            for number, request in enumerate(requests):
                if self._is_free(request.preferred, request.size):
                    addresses[number] = self._reserve(request.preferred, request.size)
            search = USER_ADDRESSES.start
            for number, request in enumerate(requests):
                if number not in addresses:
                    search = addresses[number] = self._reserve(
                        self._first_fit(search, request.size), request.size
                    )
            for number, request in enumerate(requests):
                memory = (
                    self._raw.map(addresses[number], request.size, request.usage) if request.size else None
                )
                made.append(Allocation(self, addresses.pop(number), request.size, memory))
        except BaseException:
            for address in addresses.values():
                self._forget(address)
            made.clear()
            self.collect()
            raise
        return made

    def _is_free(self, address: int, size: int) -> bool:
        end, following = _guarded_end(address, size), bisect_left(self._starts, address)
        return (
            address % GRANULE == 0
            and address >= USER_ADDRESSES.start
            and end <= (self._starts[following] if following < len(self._starts) else USER_ADDRESSES.stop)
            and (following == 0 or self._ends[self._starts[following - 1]] <= address)
        )

    def _first_fit(self, address: int, size: int) -> int:
        """With the wide guard that realization leaves."""
        for start in self._starts[max(bisect_left(self._starts, address) - 1, 0) :]:
            if address + size + GUARD_BYTES <= start:
                break
            address = max(address, round_up(self._ends[start] + GUARD_BYTES - GRANULE, HUGE_PAGE))
        if not self._is_free(address, size):
            raise DeviceError(f"the device's address space has no room for {size:,} more bytes")
        return address

    def _reserve(self, address: int, size: int) -> int:
        insort(self._starts, address)
        self._ends[address] = _guarded_end(address, size)
        return address

    def _forget(self, address: int) -> None:
        del self._starts[bisect_left(self._starts, address)], self._ends[address]


def _guarded_end(address: int, size: int) -> int:
    """At least one unmapped byte follows."""
    return round_up(address + size + 1, GRANULE)
