"""`enabled`: Triton kernels on CPU tensors. Each launch is a plan of its own."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wholeprog.dsl.buffers import Buffer, View
from wholeprog.dsl.plan import Plan
from wholeprog.encoding.targets import Target
from wholeprog.errors import PlanError
from wholeprog.runtime.device import Device, open_device
from wholeprog.triton.calls import TritonCall
from wholeprog.triton.driver import Driver, imported_triton

_SPECIALISED_ALIGNMENT = 16  # Triton compiles a kernel apart for pointers that this divides.


@contextmanager
def enabled(
    target: str | Target = "sm_86", device: str | Device = "software", check: Any = False
) -> Iterator[Device]:
    """Inside this, `kernel[grid](...)` runs on CPU tensors, as the SASS that Triton compiles for `target`.

    A launch copies its tensors' storage to the device, runs, and copies back what changed. A fault raises
    `wp.DeviceFault`, which calls each tensor by its argument's name, and leaves the tensors as they were.

    Args:
        device: "software", "nvidia", or an open device, whose own target and checks then hold.
        check: also look for races and for reads of shared memory that was never written.
    """
    imported_triton()
    if isinstance(device, Device):
        with _Running(device).installed():
            yield device
    else:
        with open_device(device, target, check=check) as opened, _Running(opened).installed():
            yield opened


@dataclass
class _Span:
    """The host's memory behind one buffer: a tensor's storage, or several that overlap."""

    name: str
    start: int
    stop: int

    @property
    def padding(self) -> int:
        """Bytes before it in its buffer, so that its addresses are aligned as Triton saw them."""
        return self.start % _SPECIALISED_ALIGNMENT

    @property
    def memory(self) -> NDArray[np.uint8]:
        return np.ctypeslib.as_array((ctypes.c_uint8 * (self.stop - self.start)).from_address(self.start))


def _spans(call: TritonCall) -> list[_Span]:
    """A kernel may index anywhere in a tensor's storage, so all of that goes, and aliases stay aliases."""
    found = []
    for name, tensor in call.tensors():
        tensor = getattr(tensor, "base", tensor)  # what triton.reinterpret wraps
        if not getattr(tensor, "is_cpu", False):
            where = getattr(tensor, "device", type(tensor).__name__)
            raise PlanError(f"argument {name} of {call.kernel.name} must be a CPU tensor, not one of {where}")
        storage = tensor.untyped_storage()
        if storage.nbytes():
            found.append(_Span(name, storage.data_ptr(), storage.data_ptr() + storage.nbytes()))
    spans: list[_Span] = []
    for span in sorted(found, key=lambda span: span.start):
        if spans and span.start < spans[-1].stop:
            spans[-1].stop = max(spans[-1].stop, span.stop)
        else:
            spans.append(span)
    return spans


class _Running(Driver):
    """Runs each launch at once."""

    def __init__(self, device: Device) -> None:
        super().__init__(device.target, device.facts.sm_count)
        self._device = device
        self._one_at_a_time = threading.Lock()
        self._nanoseconds: int | None = None  # of the launches so far, while they are being timed

    def take(self, call: TritonCall) -> None:
        with self._one_at_a_time:
            self._run(call)

    def _run(self, call: TritonCall) -> None:
        spans = _spans(call)
        buffers = [Buffer(span.name, np.uint8, span.padding + span.stop - span.start) for span in spans]

        def view_of(tensor: Any) -> View | None:
            address = tensor.data_ptr()
            for span, buffer in zip(spans, buffers, strict=True):
                if span.start <= address < span.stop:
                    return buffer[span.padding + address - span.start :]
            return None

        schedule = call.schedule(view_of)
        if not schedule.launch_count:
            return
        image = Plan(schedule, profile=self._nanoseconds is not None).realize(self.target)
        with self._device.load(image) as program:
            used = [(span, program[span.name][span.padding :]) for span in spans if span.name in program]
            for span, array in used:
                array[...] = span.memory
            if self._nanoseconds is None:
                program.run()
            else:
                (timing,) = program.profile()
                self._nanoseconds += int(timing["end"] - timing["start"])
            for span, array in used:
                # Memory that the kernel only read is not written: it may be a read-only mapping of a file.
                if not np.array_equal(result := array.get(), span.memory):
                    span.memory[:] = result

    def milliseconds(self, launching: Callable[[], object]) -> float:
        outer, self._nanoseconds = self._nanoseconds, 0
        try:
            launching()
            return self._nanoseconds / 1e6
        finally:
            self._nanoseconds = outer
