"""All that the runtime keeps for one process of the program, and for each of its threads."""

from __future__ import annotations

import os
import socket
import threading
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from wholeprog.cuda.abi import CudaError, Shape, Status, require
from wholeprog.cuda.arguments import ArgumentReader
from wholeprog.cuda.backlog import Backlog
from wholeprog.cuda.blocks import BlockKind, BlockTable, MemoryBlock, Origin
from wholeprog.cuda.host import HostProcess
from wholeprog.cuda.mailbox import Mailbox, fits_a_letter
from wholeprog.cuda.modules import DeviceCode, LoadedModule, Registry
from wholeprog.cuda.operations import Free
from wholeprog.cuda.recording.recorder import Recorder
from wholeprog.cuda.reports import Reporter
from wholeprog.cuda.streams import LEGACY_HANDLE, PER_THREAD_HANDLE, CudaStream, Streams
from wholeprog.encoding.targets import KIB, Target
from wholeprog.findings import Checks
from wholeprog.regions.kernel import KernelImage
from wholeprog.regions.services import PRINTF_RING, services_of
from wholeprog.runtime.device import Device, open_device

DEFAULT_SHARED_BYTES = 48 * KIB  # what a block may have until the program asks for more
STACK_LIMIT = 0  # cudaLimitStackSize
GLOBAL_CAPTURE, RELAXED_CAPTURE = 0, 2
_FIRST_HANDLE = 0x1000

_Object = TypeVar("_Object")


@dataclass(frozen=True)
class Settings:
    """The options of `wholeprog exec`."""

    target: Target
    device: str = "software"
    checks: Checks | None = None
    record: Path | None = None
    launch_blocking: bool = field(default_factory=lambda: os.environ.get("CUDA_LAUNCH_BLOCKING") == "1")

    @property
    def sees_every_launch(self) -> bool:
        """Whether each launch has to be a call, at which the program waits."""
        return bool(self.checks or self.record or self.launch_blocking)


@dataclass(eq=False)
class CudaFunction:
    """A kernel, with the attributes that the program has set on it."""

    kernel: KernelImage
    arguments: ArgumentReader
    most_dynamic_shared: int
    cluster: Shape | None
    carveout: int = -1
    accepted: dict[object, Any] = field(default_factory=dict)  # launch shapes that have been checked

    @cached_property
    def can_be_posted(self) -> bool:
        """Thousands of posted launches run as one batch, which what they print could overfill."""
        return fits_a_letter(self.kernel) and PRINTF_RING not in services_of(self.kernel)


class Context:
    """One process's runtime. `lock` is held during every call, except while the call waits."""

    def __init__(self, settings: Settings, host: HostProcess, reporter: Reporter, registry: Registry) -> None:
        self.settings, self.host, self.reporter, self.registry = settings, host, reporter, registry
        self.lock = threading.Lock()
        self.device: Device = open_device(settings.device, settings.target, check=settings.checks or False)
        self.backlog = Backlog(self.lock, self.device, host, reporter, settings.checks)
        self.streams = Streams(self.backlog, check=bool(settings.checks))
        self.mailbox = Mailbox(host, self.streams)
        self.backlog.when_quiet = self.mailbox.collect_unasked
        self.blocks: BlockTable = self.backlog.engine.blocks
        self.modules: dict[DeviceCode, LoadedModule] = {}
        self.functions: dict[int, CudaFunction] = {}
        self.options: dict[object, int] = {}  # limits, flags and preferences that the program has set
        self.recording = Recorder(self.backlog.engine, host) if settings.record else None
        self.backlog.recorder = self.recording
        self._profiled = False
        self.stream_numbers = count(1)
        self._objects: dict[int, object] = {}
        self._handles: dict[object, int] = {}
        self._next_handle = count(_FIRST_HANDLE, 16)

    def handle(self, thing: object) -> int:
        """The number by which the program knows a stream, event, graph or node. None is used twice."""
        if thing not in self._handles:
            self._handles[thing] = next(self._next_handle)
            self._objects[self._handles[thing]] = thing
        return self._handles[thing]

    def find(
        self, kind: type[_Object], handle: int, status: Status = Status.InvalidResourceHandle
    ) -> _Object:
        if not isinstance(found := self._objects.get(handle), kind):
            raise CudaError(status)
        return found

    def forget(self, thing: object) -> None:
        self._objects.pop(self._handles.pop(thing, 0), None)

    def new_stream(self, name: str, flags: int = 0, priority: int = 0) -> CudaStream:
        stream = CudaStream(name, 0, flags, priority)
        stream.handle = self.handle(stream)
        return stream

    def give_stack(self, function: CudaFunction, size: int) -> None:
        """A kernel with no stack at all neither recurses nor calls alloca, so it is left alone."""
        if 0 < function.kernel.stack < size:
            owners, before = self.backlog.engine.owners, function.kernel
            function.kernel = replace(before, stack=size)
            owners[function.kernel] = owners[before]
            function.accepted.clear()

    def unload(self, code: DeviceCode) -> None:
        """Its names are no longer known. Its memory stays until a reset: a graph may still launch it."""
        self.forget(code)
        for table in (self.registry.kernels, self.registry.variables):
            for address in [address for address, each in table.items() if each.code is code]:
                del table[address]
                self.functions.pop(address, None)

    def profile(self, started: bool) -> None:
        """cudaProfilerStart and Stop mark what to record, and otherwise mean nothing."""
        if self.recording is None:
            return
        self.backlog.finish(max(self.streams.everything))
        if not started:
            self.stop_recording()
        elif not self._profiled:
            self._profiled = True
            self.recording = self.backlog.recorder = Recorder(self.backlog.engine, self.host)
        elif self.backlog.recorder is None:
            self.reporter.note("warning: only the first cudaProfilerStart to cudaProfilerStop is recorded")

    def stop_recording(self) -> None:
        if self.backlog.recorder:
            self.backlog.recorder.finish()
            self.backlog.recorder = None

    def forget_everything(self) -> None:
        self._objects.clear()
        self._handles.clear()
        self.functions.clear()
        self.options.clear()
        self.streams.capturing.clear()
        self.backlog.engine.dispatcher.forget_kernels()

    def close(self) -> None:
        with self.lock:
            self.backlog.close()
            self.device.close()
            self.host.close()


class Caller:
    """A thread of the program, and the call that it is making.

    Attributes:
        per_thread: the call was compiled with `--default-stream per-thread`.
        epoch: the program's, when it made the call. None if the thread has a permit for this launch.
        permit: goes with the reply, and lets the thread post launches like this one.
    """

    def __init__(self, context: Context, thread: socket.socket) -> None:
        self.context, self.thread = context, thread
        self.host, self.streams, self.blocks = context.host, context.streams, context.blocks
        self.origin = Origin("", b"")
        self.per_thread = False
        self.epoch: int | None = None
        self.permit = b""
        self.last_error = Status.Success
        self.capture_mode = GLOBAL_CAPTURE

    def note_error(self, status: Status) -> None:
        self.last_error = status

    @cached_property
    def _own_stream(self) -> CudaStream:
        return self.context.new_stream(f"per-thread stream {next(self.context.stream_numbers)}")

    def stream(self, handle: int = 0) -> CudaStream:
        if handle == PER_THREAD_HANDLE or (not handle and self.per_thread):
            return self._own_stream
        return self.streams.legacy if handle <= LEGACY_HANDLE else self.context.find(CudaStream, handle)

    def refuse_during_capture(self) -> None:
        """For a call that a graph could not replay. The capture's mode says whose calls it forbids."""
        for stream in self.streams.capturing if self.capture_mode != RELAXED_CAPTURE else ():
            capture = stream.capture
            assert capture
            anyones = capture.mode == self.capture_mode == GLOBAL_CAPTURE
            if anyones or (capture.thread is self and capture.mode != RELAXED_CAPTURE):
                raise capture.invalidate(Status.StreamCaptureUnsupported)

    def allocate(self, kind: BlockKind, size: int, *, shared: bool = False) -> MemoryBlock:
        """If `shared`, the program can use the block too, at the same address."""
        try:
            block = self.blocks.reserve(kind, size, self.origin)
        except CudaError:  # work that is waiting may free enough
            self.context.backlog.finish(max(self.streams.everything))
            block = self.blocks.reserve(kind, size, self.origin)
        if not shared:
            return self.blocks.map(block)
        block.host_address = block.address
        return self.blocks.map(block, self.host.share(self.thread, block.address, size))

    def free(self, block: MemoryBlock) -> None:
        self.streams.run_now(Free(self.origin, block))
        if block.is_shared:
            self.host.unshare(self.thread, block.address, block.size)

    def module(self, code: DeviceCode) -> LoadedModule:
        modules = self.context.modules
        if code not in modules:
            module = modules[code] = LoadedModule(code, self.context.device.target, self._allocate_section)
            for symbol, pointer in code.managed.items():
                block, offset, _ = module.variables[symbol]
                self.host.put(pointer, block.address + offset)
        return modules[code]

    def _allocate_section(self, size: int, shared: bool) -> MemoryBlock:
        return self.allocate(BlockKind.MODULE, size, shared=shared)

    def function(self, address: int) -> CudaFunction:
        """By the address of its stand-in on the host, which is also its handle."""
        context = self.context
        if address not in context.functions:
            require(address in context.registry.kernels, Status.InvalidDeviceFunction)
            registered = context.registry.kernels[address]
            module = self.module(registered.code)
            kernel = module.kernel(registered.symbol)
            context.backlog.engine.owners[kernel] = module
            most_dynamic = max(DEFAULT_SHARED_BYTES - kernel.static_shared, 0)
            context.functions[address] = CudaFunction(
                kernel, ArgumentReader(kernel), most_dynamic, kernel.cluster
            )
            context.give_stack(context.functions[address], context.options.get(STACK_LIMIT, 0))
        return context.functions[address]

    def variable(self, address: int) -> tuple[MemoryBlock, int, int]:
        """Its block, offset and size. A __managed__ variable is named by its real address."""
        if registered := self.context.registry.variables.get(address):
            variables = self.module(registered.code).variables
            require(registered.symbol in variables, Status.InvalidSymbol)
            return variables[registered.symbol]
        for code, module in self.context.modules.items():
            for block, offset, size in map(module.variables.__getitem__, code.managed):
                if block.address + offset == address:
                    return block, offset, size
        raise CudaError(Status.InvalidSymbol)
