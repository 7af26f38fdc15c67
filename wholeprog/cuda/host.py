"""The program's process, as the runtime reaches it: its memory, its threads and its source lines."""

from __future__ import annotations

import ctypes
import mmap
import os
import re
import socket
import struct
import subprocess
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from wholeprog.cuda.abi import CudaError, Status
from wholeprog.device import USER_ADDRESSES

FRAMES = 24  # enough to get from inside Thrust to its caller
REPLY = struct.Struct("7Q")
_MAP_FIXED_NOREPLACE = 0x100000
_LARGEST_TRANSFER = 1 << 30  # Linux moves less than 2 GiB in one call
_POSITION_INDEPENDENT = 3  # ET_DYN, at byte 16 of an ELF file
_NOT_THE_USERS = re.compile(r"/include/(cccl|crt|cuda|thrust|cub|c\+\+)|/tmpxft_|\.stub\.c|libcudart")
_LIBRARY_FUNCTION = re.compile(r"(\w+ )?(cuda[A-Z:]|__cuda|thrust::|cub::)")

_Struct = TypeVar("_Struct", bound=ctypes.Structure)


class ProgramGone(Exception):
    """The program ended while the runtime was working for it."""


class Greeting(NamedTuple):
    """What a thread first sends. From `mmap` on, these are addresses of functions in its process."""

    first_process: int
    shared_file: int
    properties_bytes: int
    mailbox: int
    mmap: int
    munmap: int
    madvise: int
    malloc: int
    lookup: int
    print: int
    start_attendant: int


def run_on(thread: socket.socket, function: int, *arguments: int) -> int:
    """Have a thread that is waiting for a reply call one of its process's functions."""
    thread.send(REPLY.pack(function, *arguments, *[0] * (6 - len(arguments))))
    if not (result := thread.recv(8)):
        raise ProgramGone
    return int.from_bytes(result, "little")


class HostProcess:
    """One process of the program. We are its ancestor, so Linux lets us open its memory."""

    def __init__(self, pid: int, greeting: Greeting) -> None:
        self.pid, self.greeting = pid, greeting
        self._memory = os.open(f"/proc/{pid}/mem", os.O_RDWR)
        self._kept: dict[bytes, int] = {}
        self._sites: dict[bytes, str] = {}
        self.attendant: Future[socket.socket] | None = None

    def hang_up(self) -> None:
        """Wake whoever is waiting for the attendant, which a forked child may keep connected."""
        if self.attendant and not self.attendant.cancel():
            with suppress(OSError):
                self.attendant.result().shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        os.close(self._memory)
        if self.attendant and not self.attendant.cancelled():
            self.attendant.result().close()

    def read(self, address: int, size: int) -> bytes:
        try:
            data = os.pread(self._memory, size, address)
        except (OSError, OverflowError):
            data = b""
        if len(data) != size:
            raise CudaError(Status.InvalidValue)
        return data

    def read_into(self, address: int, into: memoryview) -> None:
        self._transfer(os.preadv, address, into)

    def write(self, address: int, data: bytes | memoryview) -> None:
        self._transfer(os.pwritev, address, memoryview(data))

    def _transfer(self, move: Any, address: int, view: memoryview) -> None:
        try:
            for start in range(0, len(view), _LARGEST_TRANSFER):
                part = view[start : start + _LARGEST_TRANSFER]
                if move(self._memory, [part], address + start) != len(part):
                    raise CudaError(Status.InvalidValue)
        except (OSError, OverflowError):
            raise CudaError(Status.InvalidValue) from None

    def get(self, kind: type[_Struct], address: int) -> _Struct:
        return kind.from_buffer_copy(self.read(address, ctypes.sizeof(kind)))

    def numbers(self, address: int, count: int, code: str = "Q") -> tuple[int, ...]:
        return struct.unpack(f"{count}{code}", self.read(address, count * struct.calcsize(code)))

    def put(self, address: int, *values: float, code: str = "Q") -> None:
        self.write(address, struct.pack(f"{len(values)}{code}", *values))

    def text(self, address: int) -> str:
        """A C string, read a page at a time: the next page may not be mapped."""
        data = bytearray()
        while b"\0" not in data[-mmap.PAGESIZE :]:
            data += self.read(address + len(data), mmap.PAGESIZE - (address + len(data)) % mmap.PAGESIZE)
        return data.partition(b"\0")[0].decode(errors="replace")

    def path(self, address: int) -> Path:
        """A file's name, which may be relative to the program's own folder."""
        return Path(f"/proc/{self.pid}/cwd", self.text(address))

    def place(self, thread: socket.socket, data: bytes) -> int:
        """Copy bytes onto the program's heap."""
        address = run_on(thread, self.greeting.malloc, len(data) or 1)
        self.write(address, data)
        return address

    def keep(self, thread: socket.socket, data: bytes) -> int:
        """The address of a copy that lasts as long as the program."""
        if data not in self._kept:
            self._kept[data] = self.place(thread, data)
        return self._kept[data]

    @cached_property
    def _shared(self) -> mmap.mmap:
        """A sparse file that both processes map, in which a byte's offset is its device address."""
        with open(f"/proc/{self.pid}/fd/{self.greeting.shared_file}", "r+b") as file:
            file.truncate(USER_ADDRESSES.stop)
            return mmap.mmap(file.fileno(), USER_ADDRESSES.stop)

    def share(self, thread: socket.socket, address: int, size: int) -> memoryview:
        """Give the program memory at a device address, and return the same pages as we see them."""
        try:
            ours = memoryview(self._shared)[address : address + size]
        except OSError as error:
            raise CudaError(Status.MemoryAllocation, f"no memory can be shared: {error.strerror}") from None
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED_NOREPLACE
        arguments = (address, size, access, flags, self.greeting.shared_file, address)
        if run_on(thread, self.greeting.mmap, *arguments) != address:
            raise CudaError(Status.MemoryAllocation, f"the program cannot map memory at {address:#x}")
        return ours

    def unshare(self, thread: socket.socket, address: int, size: int) -> None:
        run_on(thread, self.greeting.munmap, address, size)
        self._shared.madvise(mmap.MADV_REMOVE, address, size)

    def evict(self, thread: socket.socket, address: int, size: int) -> None:
        """Take shared pages out of the program's page table. They keep their contents."""
        run_on(thread, self.greeting.madvise, address, size, mmap.MADV_DONTNEED)

    def resident(self, address: int, size: int) -> range:
        """The offsets from the first to the last page of this memory that is in the program's page table."""
        try:
            with open(f"/proc/{self.pid}/pagemap", "rb", buffering=0) as table:
                table.seek(8 * (address // mmap.PAGESIZE))
                entries = np.frombuffer(table.read(8 * -(-size // mmap.PAGESIZE)), np.int64)
        except OSError:  # some sandboxes have no such file
            return range(0)
        present = mmap.PAGESIZE * np.flatnonzero(entries < 0)  # the top bit
        return range(present[0], present[-1] + mmap.PAGESIZE) if len(present) else range(0)

    def is_mapped(self, address: int) -> bool:
        try:
            return bool(self.read(address, 1))
        except CudaError:
            return False

    def start_attendant(self, thread: socket.socket) -> None:
        if self.attendant is None:
            self.attendant = Future()
            if run_on(thread, self.greeting.start_attendant) & 0xFFFF_FFFF:
                self.attendant = None
                raise CudaError(Status.MemoryAllocation, "the program cannot start another thread")

    def attend_to(self, function: int, *arguments: int) -> None:
        """Run one of the program's host functions, on the thread that is kept for them."""
        assert self.attendant
        try:
            run_on(self.attendant.result(), function, *arguments)
        except (CancelledError, OSError):
            raise ProgramGone from None

    def site(self, frames: bytes) -> str:
        """Where the user's own code made a call: " at main.cu:12", " in main", or "" if nothing tells."""
        if frames not in self._sites:
            self._sites[frames] = self._users_frame(frames)
        return self._sites[frames]

    def _users_frame(self, frames: bytes) -> str:
        try:
            places = list(self._places([each for each in memoryview(frames).cast("Q") if each]))
        except (OSError, subprocess.SubprocessError):  # the process has ended, or there is no addr2line
            return ""
        # nvcc turns a kernel into a host function of the same name and line, which calls a stub.
        stubs = [number for number, (function, _) in enumerate(places) if "__device_stub_" in function]
        for function, line in places[stubs[-1] + 2 if stubs else 0 :]:
            if known := re.match(r"([^?]+):([1-9]\d*)", line):
                if not _NOT_THE_USERS.search(line):
                    return f" at {Path(known[1]).name}:{known[2]}"
            elif function not in ("??", "_start") and not _LIBRARY_FUNCTION.match(function):
                return f" in {function.partition('(')[0]}"
        return ""

    def _places(self, addresses: list[int]) -> Iterator[tuple[str, str]]:
        """The function and line of each return address, and of the calls that were inlined there."""
        starts: dict[str, int] = {}
        files: dict[int, str] = {}
        for mapping in Path(f"/proc/{self.pid}/maps").read_text(errors="surrogateescape").splitlines():
            span, *_, path = mapping.split(maxsplit=5)
            low, high = (int(each, 16) for each in span.split("-"))
            starts.setdefault(path, low)
            files.update({each: path for each in addresses if low <= each < high})
        path = next((each for each in map(files.get, addresses) if each and "libcudart" not in each), "")
        if not path:
            return
        with open(path, "rb") as file:
            base = starts[path] if file.read(17)[16] == _POSITION_INDEPENDENT else 0
        calls = [hex(each - 1 - base) for each in addresses if files.get(each) == path]
        command = ["addr2line", "--functions", "--inlines", "--demangle", "--exe", path, *calls]
        lines = subprocess.run(command, capture_output=True, errors="replace", check=True).stdout.splitlines()
        yield from zip(lines[::2], lines[1::2], strict=True)
