"""Opening a device, loading images on it, and the one-call `run`."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from wholeprog.device import USER_ADDRESSES, DeviceFacts, RawDevice, RawFault, Usage
from wholeprog.encoding.targets import SM86, Target, find_target
from wholeprog.errors import DeviceError, DeviceFault, PlanError
from wholeprog.image.image import Image
from wholeprog.realize.addresses import HUGE_PAGE
from wholeprog.runtime.arrays import DeviceArray
from wholeprog.runtime.channel import Channel, control_bytes
from wholeprog.runtime.loading import load
from wholeprog.runtime.memory import AddressSpace, Request
from wholeprog.runtime.program import Program
from wholeprog.validation import checked_integer

DEVICE_KINDS = ("software", "nvidia")
_CONTROL_ADDRESS = (
    USER_ADDRESSES.stop - HUGE_PAGE
)  # far from where layouts start, so that images need not move


@dataclass(frozen=True)
class _SetUp:
    entries: Sequence[int]

    def name_fault(self, fault: RawFault, finished: int) -> DeviceFault:
        return DeviceFault(f"{fault.kind}: {fault.detail}\n  while an image was being loaded", fault.kind)


class _Connection:
    """A raw device with its address space and channel."""

    def __init__(self, raw: RawDevice) -> None:
        self.raw, self.space = raw, AddressSpace(raw)
        try:
            request = Request(control_bytes(raw.facts.ring_entries), Usage.SEMAPHORE, _CONTROL_ADDRESS)
            (self._control,) = self.space.allocate([request])
            assert self._control.memory
            self.channel = Channel(raw, self._control.memory)
        except BaseException:
            raw.close()
            raise

    def close(self) -> None:
        self.channel.close()
        self.raw.close()


class Device:
    """An open device: use it with `with`, from one thread at a time. `open_device` makes one.

    A software device that was opened with no target takes that of the first image loaded on it.
    """

    def __init__(self, raw: RawDevice | None, *, check: bool = False) -> None:
        self._check = check
        self._connection = None if raw is None else _Connection(raw)
        self._programs: weakref.WeakSet[Program] = weakref.WeakSet()
        self._closed = False

    def _open(self, target: Target = SM86) -> _Connection:
        if self._closed:
            raise DeviceError("the device has been closed")
        if self._connection is None:
            self._connection = _Connection(_software(target, self._check))
        return self._connection

    @property
    def raw(self) -> RawDevice:
        return self._open().raw

    @property
    def facts(self) -> DeviceFacts:
        return self.raw.facts

    @property
    def target(self) -> Target:
        return self.facts.target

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
        connection.space.collect()
        loaded = load(image.description, connection.space, self.facts, bind or {})
        connection.channel.submit(_SetUp([connection.channel.reset_entry])).wait()
        program = Program(self, connection.channel, image, loaded, set(bind or ()))
        self._programs.add(program)
        return program

    def synchronize(self) -> None:
        """Wait for everything that has been submitted."""
        self._open().channel.drain()

    def collect(self) -> None:
        """Unmap memory that nothing refers to any more. Loading an image does this too."""
        if self._connection and not self._closed and self._connection.channel.idle:
            self._connection.space.collect()

    def close(self) -> None:
        """Drop whatever is still in flight, and release everything."""
        closed, self._closed = self._closed, True
        for program in list(self._programs):
            program.close()
        if self._connection and not closed:
            self._connection.close()

    def __enter__(self) -> Device:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _software(target: Target, check: bool) -> RawDevice:
    from wholeprog.simulator import SoftwareDevice

    return SoftwareDevice(target, check=check)


def open_device(kind: str, target: str | Target | None = None, index: int = 0, check: bool = False) -> Device:
    """Open "software" or "nvidia". A missing GPU is an error, never a fall-back.

    Args:
        target: what the software device executes, or what the GPU must be.
        index: which GPU.
        check: the software device also looks for races and for reads of memory that was never written.
    """
    found = None if target is None else find_target(target)
    index = checked_integer(index, "a device's index", 0)
    if kind not in DEVICE_KINDS:
        raise DeviceError(f"unknown device {kind!r}; it is {' or '.join(map(repr, DEVICE_KINDS))}")
    if kind == "software":
        if index:
            raise DeviceError(f"there is one software device, and its index is 0, not {index}")
        return Device(_software(found, check) if found else None, check=check)
    if check:
        raise DeviceError("check=True needs the software device: a GPU cannot look for races")
    from wholeprog.driver import open_nvidia

    return Device(open_nvidia(found, index))


def run(
    image: Image,
    inputs: Mapping[str, Any] | None = None,
    device: str | Device = "software",
    check: bool = False,
    timeout: float | None = None,
) -> dict[str, NDArray[Any]]:
    """Load an image, set its inputs, run every batch, and return every buffer by name."""
    if not isinstance(image, Image):
        raise PlanError(f"wp.run takes an image, from Plan.realize or Image.load, not {image!r}")
    if not isinstance(device, Device):
        with open_device(device, image.target, check=check) as opened:
            return run(image, inputs, opened, timeout=timeout)
    if check and not device._check:
        raise DeviceError("check=True is chosen when a device is opened, and this one was opened without it")
    with device.load(image) as program:
        program.update({} if inputs is None else inputs)
        program.run(timeout=timeout)
        return {name: program[name].get() for name in program}
