"""Opening a device, loading images on it, and the one-call `run`."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, cast

from numpy.typing import NDArray

from wholeprog.device import USER_ADDRESSES, CheckedDevice, DeviceFacts, RawDevice, RawFault, Switch, Usage
from wholeprog.encoding.targets import SM86, Target, find_target
from wholeprog.errors import DeviceError, DeviceFault, PlanError
from wholeprog.findings import Checks
from wholeprog.image.image import Image
from wholeprog.realize.addresses import HUGE_PAGE
from wholeprog.runtime.arrays import DeviceArray
from wholeprog.runtime.channel import Channel, control_bytes
from wholeprog.runtime.footprints import ProgramWatch, Watcher, needs_watching
from wholeprog.runtime.loading import load
from wholeprog.runtime.memory import Allocation, DeviceHeap, MemoryRequest
from wholeprog.runtime.patches import CommandStage
from wholeprog.runtime.printf import Printer
from wholeprog.runtime.program import Program
from wholeprog.validation import checked_integer

DEVICE_KINDS = ("software", "nvidia")
_CONTROL_ADDRESS = USER_ADDRESSES.stop - HUGE_PAGE  # far from where layouts start, so images need not move


@dataclass(frozen=True)
class _SetUp:
    entries: Sequence[int]

    def name_fault(self, fault: RawFault, finished: int) -> DeviceFault:
        return DeviceFault(f"{fault.kind}: {fault.detail}\n  while an image was being loaded", fault.kind)


class _Connection:
    """A raw device with its address space and channel."""

    def __init__(self, raw: RawDevice) -> None:
        self.raw, self.heap = raw, DeviceHeap(raw)
        try:
            request = MemoryRequest(control_bytes(raw.facts.ring_entries), Usage.SEMAPHORE, _CONTROL_ADDRESS)
            (self._control,) = self.heap.allocate([request])
            assert self._control.memory
            self.channel = Channel(raw, self._control.memory)
            raw.name_findings(self.channel.name_finding)
            self.stage = CommandStage(self.heap, self.channel, raw.facts)
            self.printer = Printer(self.channel)
        except BaseException:
            raw.close()
            raise

    @cached_property
    def watcher(self) -> Watcher:
        """Made for the first image that needs it, since footprints slow every later launch."""
        return Watcher(cast(CheckedDevice, self.raw), self.channel)

    def close(self) -> None:
        """If Ctrl-C cuts this short, calling it again finishes it."""
        try:
            self.printer.close()
            self.channel.close()
        finally:
            self.raw.close()


class Device:
    """An open device: use it with `with`, from one thread at a time. `open_device` makes one.

    A software device that was opened with no target takes that of the first image loaded on it. Until
    then it describes itself as an sm_86.
    """

    def __init__(self, raw: RawDevice | None, *, check: bool | Checks = False) -> None:
        self._checks = (
            raw.checks if raw else check if isinstance(check, Checks) else Checks() if check else None
        )
        self._connection = None if raw is None else _Connection(raw)
        self._target_is_fixed = raw is not None
        self._programs: weakref.WeakSet[Program] = weakref.WeakSet()
        self._closed = False

    def _open(self, target: Target | None = None) -> _Connection:
        """The connection. If the target is still open, a `target` that is given decides it."""
        if self._closed:
            raise DeviceError("the device has been closed")
        current = self._connection
        if current is None or (not self._target_is_fixed and target and target != current.raw.facts.target):
            self._connection = _Connection(_software(target or SM86, self._checks or False))
            if current:
                current.close()
        assert self._connection
        self._target_is_fixed |= target is not None
        return self._connection

    @property
    def raw(self) -> RawDevice:
        return self._open(self.target).raw

    @property
    def channel(self) -> Channel:
        """The ring, for a caller that writes commands of its own."""
        return self._open(self.target).channel

    @property
    def facts(self) -> DeviceFacts:
        """The device's kind, name, target and counts."""
        return self._open().raw.facts

    @property
    def target(self) -> Target:
        """What images must be realized for."""
        return self.facts.target

    @property
    def checks(self) -> Checks | None:
        """What the checks have found, on a device that was opened with `check=`."""
        return self._checks

    def __repr__(self) -> str:
        return f"<{self.facts.name}>" if self._connection and not self._closed else "<device>"

    def load(self, image: Image, bind: Mapping[str, DeviceArray] | None = None) -> Program:
        """Map an image, elsewhere if its own addresses are taken. Buffers in `bind` are shared."""
        if not isinstance(image, Image):
            raise PlanError(f"a device loads an image, from Plan.realize or Image.load, not {image!r}")
        connection = self._open(image.target)
        if image.target != self.target:
            raise PlanError(
                f"the image is for {image.target}, and the device is {self.target}; realize it again"
            )
        self.synchronize()
        connection.heap.collect()
        loaded = load(image.description, connection.heap, connection.stage, bind or {})
        channel = connection.channel
        bare = Switch.NO_NULL_LOCAL_MEMORY in self.facts.switches and not image.description.local_bytes
        channel.submit(_SetUp([channel.bare_reset_entry if bare else channel.reset_entry])).wait()
        watched = connection.raw.checks is not None and needs_watching(image.description)
        watch = ProgramWatch(connection.watcher, loaded) if watched else None
        program = Program(self, image, loaded, set(bind or ()), watch)
        self._programs.add(program)
        connection.printer.watch(loaded)
        return program

    def allocate(self, requests: Sequence[MemoryRequest]) -> list[Allocation]:
        """Memory for a caller that writes commands of its own. `collect` unmaps it once it is dropped."""
        return self._open(self.target).heap.allocate(requests)

    def synchronize(self) -> None:
        """Wait for everything that has been submitted."""
        connection = self._open()
        connection.channel.drain()
        connection.printer.flush()

    def collect(self) -> None:
        """Unmap memory that nothing refers to any more. Loading an image does this too."""
        if self._connection and not self._closed and self._connection.channel.idle:
            self._connection.printer.flush()
            self._connection.heap.collect()

    def close(self) -> None:
        """Drop whatever is still in flight, and release everything."""
        self._closed = True
        try:
            for program in list(self._programs):
                program.close()
        finally:
            if self._connection:
                self._connection.close()
            self._connection = None

    def __enter__(self) -> Device:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _software(target: Target, check: bool | Checks) -> RawDevice:
    from wholeprog.simulator import SoftwareDevice

    return SoftwareDevice(target, check=check)


def open_device(
    kind: str, target: str | Target | None = None, index: int = 0, check: bool | Checks = False
) -> Device:
    """Open "software" or "nvidia". A missing GPU is an error, never a fall-back.

    Args:
        target: what the software device executes, or what the GPU must be.
        index: which GPU.
        check: the software device also looks for races and for reads of memory that was never written.
            A `Checks` in place of True has it go on after a finding, or suppress some.
    """
    open_raw = raw_opener(kind, target, index, check)
    return Device(None if kind == "software" and target is None else open_raw(), check=check)


def raw_opener(
    kind: str,
    target: str | Target | None = None,
    index: int = 0,
    check: bool | Checks = False,
    switches: Sequence[str] | None = None,
) -> Callable[[], RawDevice]:
    """Check a choice of device now, and return what opens it. `switches` are those of `open_nvidia`."""
    found = None if target is None else find_target(target)
    index = checked_integer(index, "a device's index", 0)
    if kind not in DEVICE_KINDS:
        raise DeviceError(f"unknown device {kind!r}; it is {' or '.join(map(repr, DEVICE_KINDS))}")
    if kind == "software":
        if index:
            raise DeviceError(f"there is one software device, and its index is 0, not {index}")
        if switches:
            raise DeviceError("switches change how a GPU is driven, and the software device has none")
        return partial(_software, found or SM86, check)
    if check:
        raise DeviceError("check=True needs the software device: a GPU cannot look for races")
    from wholeprog.driver.nvidia import open_nvidia, read_switches

    return partial(open_nvidia, found, index, switches=read_switches(switches))


def run(
    image: Image,
    inputs: Mapping[str, Any] | None = None,
    device: str | Device = "software",
    check: bool | Checks = False,
    timeout: float | None = None,
) -> dict[str, NDArray[Any]]:
    """Load an image, set its inputs, run every batch, and return every buffer by name."""
    if not isinstance(image, Image):
        raise PlanError(f"wp.run takes an image, from Plan.realize or Image.load, not {image!r}")
    if not isinstance(device, Device):
        with open_device(device, image.target, check=check) as opened:
            return run(image, inputs, opened, timeout=timeout)
    if isinstance(check, Checks) and check is not device.checks:
        raise DeviceError(
            "the checks' options are chosen when a device is opened; give this Checks to open_device"
        )
    if check and not device.checks:
        raise DeviceError("check=True is chosen when a device is opened, and this one was opened without it")
    with device.load(image) as program:
        program.update({} if inputs is None else inputs)
        program.run(timeout=timeout)
        return {name: program[name].get() for name in program}
