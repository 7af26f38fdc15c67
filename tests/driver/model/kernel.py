"""The model's front: the libc functions that the shim calls, device files, and injected failures."""

import ctypes
import errno
import itertools
import mmap
import os
from dataclasses import dataclass

from tests.driver.model import nvproxy
from tests.driver.model.facts import GIB, Refusal, bits, get, insist, put, sizes_of
from tests.driver.model.gpu import Gpu
from tests.driver.model.rm import ResourceManager, user_memory
from tests.driver.model.uvm import UvmSpace, uvm_requests

CONTROL, UVM = "/dev/nvidiactl", "/dev/nvidia-uvm"
MAP_FIXED, MAP_FIXED_NOREPLACE = 0x10, 0x10_0000
GPU_ADDRESSES = range(0x10_0000_0000, 1 << 40)
RELEASES_SOMETHING = {0xC0104629, 0x1A, 0x1C, 0x22, 0x26}


@dataclass
class File:
    path: str
    control: "File | None" = None  # as registered
    mapping: tuple | None = None  # the object and length that the next mmap takes
    space: UvmSpace | None = None
    pins: UvmSpace | None = None


@dataclass(frozen=True)
class Call:
    function: str
    request: int = 0

    @property
    def releases(self):
        return self.request in RELEASES_SOMETHING


class Kernel:
    """The kernel driver as a process sees it, directly or from inside gVisor.

    Attributes:
        sandboxed: requests pass through gVisor's nvproxy, which forwards only those that it knows.
        node_errors: what opening a path gives instead of a descriptor.
        fail_at, failure: the index in `calls` of one that fails, and how: "errno", "status" or "ctrl-c".
        silent_request: a UVM request that returns without doing or writing anything.
        untidy: what the kernel had to clean up, or was given back out of order.
    """

    def __init__(self, libc, chips, release, sandboxed=False):
        self.sandboxed = sandboxed
        self.libc, self.release, self.sizes = libc, release, sizes_of(release)
        # Minor numbers need not follow PCI order, and instances need not follow either.
        self.gpus = [Gpu(chip, index, minor=len(chips) + 1 - index) for index, chip in enumerate(chips)]
        self.rm = ResourceManager(self)
        self.files, self.mappings, self.spaces = {}, {}, []
        self.node_errors, self.other_paths = {}, {"/proc/driver/nvidia"}
        self.host_total, self.host_available = 128 * GIB, 100 * GIB
        self.calls, self.untidy = [], []
        self.fail_at = self.failure = self.silent_request = self.on_pause = None
        self.pin_status = 0
        self._descriptors = itertools.count(100_000)

    @property
    def gpu(self):
        return self.gpus[0]

    def holdings(self):
        """Everything that the process has of the kernel's."""
        return {
            "descriptors": sorted(self.files),
            "mappings": sorted(self.mappings),
            "handles": sorted(self.rm.objects),
            "ranges": sorted(base for space in self.spaces for base in space.ranges),
        }

    def assert_clean(self):
        assert not any(self.holdings().values()), self.holdings()
        assert not self.untidy, self.untidy

    def _fails(self, function, request=0):
        for gpu in self.gpus:
            gpu.hear_doorbell()  # before this call can free the channel that it was for
        self.calls.append(Call(function, request))
        if len(self.calls) - 1 != self.fail_at:
            return False
        if self.failure == "ctrl-c":
            raise KeyboardInterrupt
        return True

    def _proc_files(self):
        available = self.host_available - self.rm.system_bytes()
        files = {
            "/proc/meminfo": f"MemTotal: {self.host_total >> 10} kB\nMemFree: 1024 kB\n"
            f"MemAvailable:   {available >> 10} kB\n",
        }
        if not self.sandboxed:
            files["/proc/driver/nvidia/version"] = (
                f"NVRM version: NVIDIA UNIX x86_64 Module  {self.release}\n"
            )
        return files

    def _node_error(self, path):
        nodes = {CONTROL, UVM, *(gpu.node for gpu in self.gpus), *self.other_paths}
        return self.node_errors.get(path, 0 if path in nodes else errno.ENOENT)

    # libc

    def access(self, path, mode):
        error = self._node_error(path.decode())
        return failed(error) if error == errno.ENOENT or (error and mode != os.F_OK) else 0

    def open(self, path, flags):
        path = path.decode()
        insist(flags & os.O_CLOEXEC, f"{path} would be inherited by other programs")
        if self._fails("open"):
            return failed(errno.EMFILE)
        if path in self._proc_files():
            descriptor = os.memfd_create("proc")
            os.pwrite(descriptor, self._proc_files()[path].encode(), 0)
        elif error := self._node_error(path):
            return failed(error)
        else:
            insist(flags & os.O_ACCMODE == os.O_RDWR, f"{path} must be opened for writing")
            descriptor = next(self._descriptors)
        self.files[descriptor] = File(path)
        return descriptor

    def close(self, descriptor):
        insist(descriptor in self.files, f"descriptor {descriptor} was closed twice")
        file = self.files.pop(descriptor)
        if file.path.startswith("/proc"):
            os.close(descriptor)
        if file.pins is not None:
            file.pins.process_is_gone = True
        if file.space is not None:
            self.spaces.remove(file.space)
            file.space.destroy()
        self.rm.close(file)
        return 0

    def ioctl(self, descriptor, request, address):
        insist(descriptor in self.files, f"an ioctl went to the closed descriptor {descriptor}")
        file, fails = self.files[descriptor], self._fails("ioctl", request)
        if fails and self.failure != "status":
            return failed(errno.EIO)
        if file.path == UVM:
            return self._uvm_ioctl(file, request, address, fails)
        escape, size = bits(request, 7, 0), bits(request, 29, 16)
        if bits(request, 31, 30) != 3 or bits(request, 15, 8) != 0x46:
            return failed(errno.EINVAL)
        data = user_memory(address, size)
        if self.sandboxed and escape not in nvproxy.ESCAPES:
            return failed(errno.EINVAL)
        if handler := {0xC8: self._card_info, 0xC9: self._register, 0xD2: self._version}.get(escape):
            return 0 if not fails and handler(file, data) else failed(errno.EINVAL)
        expected_size, status_at, handler = self.rm.escapes.get(escape, (None, None, None))
        if size != expected_size or (file.path == CONTROL) == (escape == 0x27):  # that one goes to a GPU
            return failed(errno.EINVAL)
        put(data, status_at, 0xFFFF if fails else status_of(handler, file, data))
        return 0

    def _uvm_ioctl(self, file, request, address, fails):
        requests = uvm_requests(self.sizes)
        if request not in requests or (self.sandboxed and request not in nvproxy.UVM_REQUESTS):
            return failed(errno.EINVAL)
        size, status_at, handler = requests[request]
        data = user_memory(address, size)  # whatever the caller's size is
        if request != self.silent_request:
            put(data, status_at, 0xFFFF if fails else status_of(handler, self, file, data))
        return 0

    def _card_info(self, file, data):
        if file.path != CONTROL or len(data) % 72 or len(data) // 72 < len(self.gpus):
            return False
        data[:] = bytes(len(data))
        for slot, gpu in enumerate(reversed(self.gpus)):
            entry = data[72 * slot :]
            entry[0], entry[8] = 1, 0x10 + gpu.index
            put(entry, 12, 0x10DE, "H")
            put(entry, 14, gpu.chip.pci_device, "H")
            put(entry, 16, gpu.gpu_id)
            put(entry, 56, gpu.minor)
        return True

    def _version(self, file, data):
        """Any command but the query would compare versions, and log a mismatch."""
        if file.path != CONTROL or len(data) != 72 or get(data, 0) != 0x32:
            return False
        put(data, 4, 1)
        data[8:] = self.release.encode().ljust(64, b"\0")
        return True

    def _register(self, file, data):
        control = self.files.get(get(data, 0, "i")) if len(data) == 4 else None
        if control is None or control.path != CONTROL or file.control is not None:
            return False
        file.control = control
        return True

    def mmap(self, address, size, protection, flags, descriptor, offset):
        if flags & MAP_FIXED_NOREPLACE:
            return self.libc.mmap(address, size, protection, flags, descriptor, offset)
        if flags & mmap.MAP_ANONYMOUS:
            insist(
                flags & MAP_FIXED and self.mappings.pop(address, None) == size, "a stray anonymous mapping"
            )
            return self.libc.mmap(address, size, protection, flags, descriptor, offset)
        file = self.files[descriptor]
        if self._fails("mmap"):
            return failed(errno.ENOMEM)
        if file.mapping is None or offset != 0:
            return failed(errno.EINVAL)
        memory, length = file.mapping
        if size != length:
            return failed(errno.ERANGE if file.path == CONTROL else errno.ENXIO)
        fixed = MAP_FIXED if (address or 0) in GPU_ADDRESSES and address not in self.mappings else 0
        insist(flags == mmap.MAP_SHARED | fixed, "device memory must be mapped shared, and over nothing else")
        mapped = self.libc.mmap(address, size, protection, flags, memory.cpu_descriptor, 0)
        memory.cpu_address = mapped
        self.mappings[mapped] = size
        return mapped

    def munmap(self, address, size):
        # Only the garbage collector calls this, so a device mapping that it finds was leaked.
        if self.mappings.pop(address, None):
            self.untidy.append("a mapping was left to the garbage collector")
        return self.libc.munmap(address, size)

    # The GPU works only while the host waits, which makes every run the same.

    def sched_yield(self):
        if self.on_pause is not None:
            self.on_pause()
        for gpu in self.gpus:
            gpu.work()
        return 0

    def usleep(self, microseconds):
        insist(0 <= microseconds <= 10_000, "so long a sleep would delay a result or Ctrl-C")
        return self.sched_yield()

    def fence(self):
        for gpu in self.gpus:
            gpu.see_fence()


def failed(number):
    ctypes.set_errno(number)
    return -1


def status_of(handler, *arguments):
    try:
        return handler(*arguments) or 0
    except Refusal as refusal:
        return refusal.status
