"""Every system call that the shim makes. A failure is an OSError, which the caller puts in context."""

from __future__ import annotations

import ctypes
import errno
import functools
import mmap
import os
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from wholeprog.driver.fence import native_fence as native_fence
from wholeprog.errors import DeviceError

MAP_FIXED = 0x10
MAP_FIXED_NOREPLACE = 0x10_0000
MAP_NORESERVE = 0x4000
READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
ATTEMPTS = 100  # of an ioctl that a signal interrupts
SPIN_SECONDS = 0.002  # a launch takes microseconds, and the shortest sleep about sixty
LONGEST_SLEEP_SECONDS = 0.001

Buffer = ctypes.Array[ctypes.c_char]


def load_libc() -> Any:
    library = ctypes.CDLL(None, use_errno=True)
    integer, pointer, size = ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t
    library.ioctl.argtypes = [integer, ctypes.c_ulong, pointer]
    library.mmap.argtypes = [pointer, size, integer, integer, integer, ctypes.c_long]
    library.mmap.restype = ctypes.c_ssize_t
    library.munmap.argtypes = [pointer, size]
    return library


libc = load_libc()


def checked(result: int) -> int:
    if result == -1:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def open_node(path: str) -> int:
    return checked(libc.open(path.encode(), os.O_RDWR | os.O_CLOEXEC))


def close(descriptor: int) -> None:
    libc.close(descriptor)  # Linux releases the descriptor whatever it returns


def access_error(path: str, mode: int = os.R_OK | os.W_OK) -> int:
    """The errno that opening `path` would give, or 0. Really opening a GPU's node can take seconds."""
    return ctypes.get_errno() if libc.access(path.encode(), mode) else 0


def read_text(path: str) -> str:
    descriptor = checked(libc.open(path.encode(), os.O_RDONLY | os.O_CLOEXEC))
    try:
        with open(descriptor, errors="replace", closefd=False) as file:
            return file.read()
    finally:
        close(descriptor)


def new_buffer(content: bytes, size: int = 0) -> Buffer:
    """Memory for the kernel to read and write: `content`, then zeros up to `size`."""
    return ctypes.create_string_buffer(content, max(size, len(content)))


def ioctl(descriptor: int, request: int, argument: Buffer) -> None:
    for _ in range(ATTEMPTS):
        result = libc.ioctl(descriptor, request, ctypes.addressof(argument))
        if result != -1 or ctypes.get_errno() not in (errno.EINTR, errno.EAGAIN):
            break
    checked(result)


@functools.cache
def reserve(addresses: range) -> None:
    """Keep everything else in the process out of these addresses, for as long as it lives."""
    flags = MAP_FIXED_NOREPLACE | MAP_NORESERVE | mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    if checked(libc.mmap(addresses.start, len(addresses), 0, flags, -1, 0)) != addresses.start:
        raise OSError(errno.EEXIST, os.strerror(errno.EEXIST))  # an old kernel took the address as a hint


def address_of(view: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))


class CpuMapping:
    """A shared mapping that holds no descriptor, unlike Python's own: a plan may have thousands."""

    def __init__(self, descriptor: int, size: int, address: int | None = None) -> None:
        """An `address` must lie in a range that `reserve` has taken."""
        flags = mmap.MAP_SHARED | (0 if address is None else MAP_FIXED)
        self._address = checked(libc.mmap(address, size, READ_WRITE, flags, descriptor, 0))
        pages = (ctypes.c_char * size).from_address(self._address)
        if address is None:
            weakref.finalize(pages, libc.munmap, self._address, size).atexit = False
        self.view = memoryview(pages).cast("B")

    def clear(self) -> None:
        ctypes.memset(self._address, 0, len(self.view))

    def close(self) -> None:
        """Put private pages in the device's place, so that a view that someone kept does no harm.

        The addresses go back to the system with the last view.
        """
        flags = MAP_FIXED | MAP_NORESERVE | mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        libc.mmap(self._address, len(self.view), READ_WRITE, flags, -1, 0)


def fence() -> None:
    native_fence()()


def pause(waiting_since: float) -> None:
    """Give the GPU time: spin at first, then sleep for a small share of the time already waited."""
    waited = time.monotonic() - waiting_since
    if waited < SPIN_SECONDS:
        libc.sched_yield()
    else:
        libc.usleep(int(min(waited / 32, LONGEST_SLEEP_SECONDS) * 1e6))


class Undo:
    """Steps that give things back, run newest first.

    A step that fails is a warning: raising would hide the error that began the teardown, and the kernel
    frees whatever is left when the descriptors close.
    """

    def __init__(self) -> None:
        self._steps: list[tuple[Callable[..., object], tuple[object, ...]]] = []

    def add(self, step: Callable[..., object], *arguments: object) -> None:
        self._steps.append((step, arguments))

    def run(self) -> None:
        failures, interruption = [], None
        while self._steps:
            step, arguments = self._steps.pop()
            try:
                step(*arguments)
            except DeviceError as error:
                failures.append(error)
            except BaseException as error:  # Ctrl-C waits for the remaining steps, which are short
                interruption = error
        if interruption is not None:
            raise interruption
        if failures:
            warnings.warn(f"while releasing GPU resources: {failures[0]}", RuntimeWarning, stacklevel=2)

    @contextmanager
    def on_failure(self) -> Iterator[Undo]:
        try:
            yield self
        except BaseException:
            self.run()
            raise
