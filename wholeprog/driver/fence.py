"""A full memory fence that also orders accesses to devices. Neither Python nor libc has one."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import platform
from collections.abc import Callable

from wholeprog.errors import DeviceError

# C's atomic_thread_fence would not do: on aarch64 it is `dmb ish`, which leaves devices out.
FENCE_CODE = {
    "x86_64": bytes.fromhex("0faef0 c3"),  # mfence; ret
    "aarch64": bytes.fromhex("9f3f03d5 c0035fd6"),  # dsb sy; ret
}


@functools.cache
def native_fence() -> Callable[[], None]:
    machine = platform.machine()
    if machine not in FENCE_CODE:
        raise DeviceError(f"the nvidia device needs one of {', '.join(FENCE_CODE)}, and this is {machine}")
    page = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    page.write(FENCE_CODE[machine])
    address = ctypes.addressof(ctypes.c_char.from_buffer(page))
    mprotect = ctypes.CDLL(None, use_errno=True).mprotect
    if mprotect(ctypes.c_void_p(address), ctypes.c_size_t(len(page)), mmap.PROT_READ | mmap.PROT_EXEC):
        reason = os.strerror(ctypes.get_errno())
        raise DeviceError(f"cannot make the memory fence executable: {reason}; SELinux must allow execmem")
    fence = ctypes.PYFUNCTYPE(None)(address)
    vars(fence)["page"] = page  # the code must outlive the function
    return fence
