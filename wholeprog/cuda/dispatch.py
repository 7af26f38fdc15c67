"""Launches that nobody planned: their QMDs, banks and methods are written as they come, and sent in batches.

Running a one-launch image costs some fifteen planned launches, because each batch repeats the channel's
set-up. Here the set-up is sent once, and a launch is a copy of a template with two addresses changed.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import floordiv

import numpy as np
from numpy.typing import NDArray

from wholeprog.cuda.blocks import MemoryBlock
from wholeprog.cuda.operations import LaunchShape, PostedLaunches, QueuedLaunch
from wholeprog.cuda.ordering import Issued
from wholeprog.device import RawFault, Usage
from wholeprog.encoding.bank0 import header_bytes
from wholeprog.encoding.gpfifo import gpfifo_entry
from wholeprog.encoding.targets import (
    CODE_OVERREAD_BYTES,
    block_shared_bytes,
    local_bytes_per_thread,
    round_up,
)
from wholeprog.errors import DeviceFault
from wholeprog.image.description import local_backing_bytes
from wholeprog.plan.templates import BANK_GRANULE
from wholeprog.qmd.codec import encode_qmd
from wholeprog.qmd.descriptor import ConstantBank, Descriptor
from wholeprog.qmd.versions import qmd_version
from wholeprog.realize import protocol
from wholeprog.realize.launches import BLOCK_ALIGNMENT
from wholeprog.regions.kernel import KernelImage, Section
from wholeprog.regions.services import GRID_WORKSPACE, Service, services_of
from wholeprog.runtime.device import Device
from wholeprog.runtime.memory import Allocation, MemoryRequest

# The staging memory holds a batch's methods, and after them a QMD and a bank 0 for each of its launches.
# It has room for a full ring of posted launches, since a batch costs as much as a thousand of them.
_METHOD_BYTES = 256 << 10
_STAGING_BYTES = 8 << 20
_SET_UP_BYTES = 4 << 10
_MOST_SINGLE_LAUNCHES = 340  # what they print is collected between batches
_KEPT_TEMPLATES = 4096
_CONSTANT_DATA_BANK = 3
_WORD = struct.Struct("Q")


@dataclass(frozen=True, slots=True)
class _Template:
    """A QMD as one number and the header of bank 0, both without the bank's address."""

    qmd: int
    header: bytes
    bank_bytes: int


@dataclass(frozen=True)
class _Batch:
    entries: Sequence[int]
    named: Callable[[RawFault], DeviceFault]

    def name_fault(self, fault: RawFault, finished: int) -> DeviceFault:
        return self.named(fault)


class Dispatcher:
    """Runs launches one after another on a device's channel.

    Args:
        sections: gives the memory that a kernel reaches, once its code has an address.
        pause: is called between polls of the device.

    Attributes:
        services: the memory that kernels have asked for, such as printf's.
    """

    def __init__(
        self,
        device: Device,
        sections: Callable[[KernelImage, int], dict[Section, MemoryBlock]],
        name_fault: Callable[[RawFault], DeviceFault],
        pause: Callable[[int], None],
    ) -> None:
        self._device, self._target, self._channel = device, device.target, device.channel
        self._sections, self._name_fault, self._pause = sections, name_fault, pause
        self._version = qmd_version(self._target)
        self._bank0 = self._version["bank0_address"]
        (self._staging,) = device.allocate([MemoryRequest(_STAGING_BYTES, Usage.STAGING)])
        assert self._staging.memory
        self._view = self._staging.memory.view()
        self.services: dict[Service, Allocation] = {}
        self._code: dict[KernelImage, Allocation] = {}
        self._template = lru_cache(_KEPT_TEMPLATES)(self._encode)
        self._local: Allocation | None = None
        self._local_bytes = 0
        self._needs_set_up = True
        self._methods, self._end = bytearray(), _METHOD_BYTES
        # What has been written and has not been seen to end, by the addresses of its QMDs.
        self._singles: dict[int, Issued] = {}
        self._posted: list[tuple[range, Issued]] = []

    def code_address(self, kernel: KernelImage) -> int:
        if kernel not in self._code:
            (code,) = self._device.allocate(
                [MemoryRequest(len(kernel.code) + CODE_OVERREAD_BYTES, Usage.TABLE)]
            )
            assert code.memory
            code.memory.write(0, memoryview(kernel.code))
            self._code[kernel], self._needs_set_up = code, True
        return self._code[kernel].address

    def add(self, issued: Issued, launch: QueuedLaunch) -> None:
        template = self._template(launch.shape)
        size = self._version.slot + template.bank_bytes
        if not self._has_room(1, size) or len(self._singles) >= _MOST_SINGLE_LAUNCHES:
            self.flush()
        view, row = self._view, self._target.bank0
        qmd, bank = self._end, self._end + self._version.slot
        base = self._staging.address
        word = template.qmd | self._bank0.encode(base + bank)
        view[qmd : qmd + self._version.size] = word.to_bytes(self._version.size, "little")
        view[bank : bank + row.parameters + len(launch.arguments)] = template.header + launch.arguments
        _WORD.pack_into(view, bank + row.own_address, base + bank + row.own_address_bias)
        _WORD.pack_into(view, bank + row.grid_id, issued.number)
        self._methods += _launch_methods(base + qmd)
        self._singles[base + qmd] = issued
        self._end += size

    def add_posted(self, issued: Issued, posted: PostedLaunches) -> None:
        """What `add` writes for one launch, for many at once."""
        used, kinds = np.unique(posted.kinds, return_inverse=True)
        models = [posted.models[each] for each in used.tolist()]
        templates = [self._template(each.shape) for each in models]
        count, slot, row = len(posted), self._version.slot, self._target.bank0
        stride = slot + max(each.bank_bytes for each in templates)
        if not self._has_room(count, stride):
            self.flush()
        images = (each.qmd.to_bytes(slot, "little") + each.header for each in templates)
        blank = np.frombuffer(b"".join(each.ljust(stride, b"\0") for each in images), np.uint8).reshape(
            -1, stride
        )
        records = np.frombuffer(self._view, np.uint8, count * stride, self._end).reshape(count, stride)
        blank.take(kinds, axis=0, out=records, mode="clip")  # with any other mode, numpy writes it twice

        first = self._staging.address + self._end
        qmds = np.arange(first, first + count * stride, stride, dtype=np.uint64)
        byte, bit = divmod(self._bank0.low, 8)
        _words_at(records, byte)[:] = _words_at(blank, byte)[kinds] | (
            (qmds + slot) >> self._bank0.shift << bit
        )
        _words_at(records, slot + row.own_address)[:] = qmds + (slot + row.own_address_bias)
        _words_at(records, slot + row.grid_id)[:] = np.arange(issued.number - count, issued.number) + 1
        start, width = slot + row.parameters, max(len(each.arguments) for each in models)
        records[:, start : start + width] = posted.arguments[:, :width]

        methods = np.tile(np.frombuffer(protocol.launch(0), np.uint32), (count, 1))
        methods[:, protocol.QMD_OFFSET // methods.itemsize] = qmds >> protocol.QMD_SHIFT
        self._methods += methods.tobytes()
        self._posted.append((range(first, first + count * stride, stride), issued))
        self._end += count * stride

    def _has_room(self, launches: int, each_bytes: int) -> bool:
        method_bytes = _SET_UP_BYTES + len(self._methods) + launches * protocol.LAUNCH_BYTES
        return self._end + launches * each_bytes <= _STAGING_BYTES and method_bytes <= _METHOD_BYTES

    def launch_at(self, qmd: int) -> Issued | None:
        """The launch of the current batch whose QMD has this address."""
        for qmds, issued in self._posted:
            if qmd in qmds:
                return issued.single(qmds.index(qmd))
        return self._singles.get(qmd)

    def flush(self, *, marked: bool = False) -> None:
        """Run what has been added, and wait. If `marked`, the channel then notes the time."""
        entries = []
        if self._methods:
            methods = (self._set_up() if self._needs_set_up else b"") + protocol.WAIT + self._methods
            self._view[: len(methods)] = methods
            entries += [self._channel.reset_entry, gpfifo_entry(self._staging.address, len(methods))]
        entries += [self._channel.mark_entry] * marked
        if not entries:
            return
        try:
            self._needs_set_up &= not self._methods
            self._channel.wait(self._channel.submit(_Batch(entries, self._name_fault)), None, self._pause)
        except DeviceFault:
            self._needs_set_up = True  # the channel has been started anew
            raise
        finally:
            self.discard()

    def discard(self) -> None:
        self._methods, self._end = bytearray(), _METHOD_BYTES
        self._singles, self._posted = {}, []

    def forget_kernels(self) -> None:
        self._template.cache_clear()
        self._code.clear()
        self.services.pop(GRID_WORKSPACE, None)  # a fault may have left its barrier half full

    def _address_of(self, service: Service) -> int:
        if service not in self.services:
            usage = Usage.STAGING if service.host_reads else Usage.DATA
            (self.services[service],) = self._device.allocate([MemoryRequest(service.section.size, usage)])
        return self.services[service].address

    def _set_up(self) -> bytes:
        target, local = self._target, self._local.address if self._local else 0
        return protocol.initialisation(
            target, target.compute_class, target.spa_version, local, self._local_bytes
        ).words

    def _encode(self, shape: LaunchShape) -> _Template:
        kernel, facts = shape.kernel, self._device.facts
        address = self.code_address(kernel)
        local_bytes = local_bytes_per_thread(kernel.stack)
        if local_bytes > self._local_bytes:
            size = local_backing_bytes(self._target, local_bytes, facts.tpc_count)
            (self._local,) = self._device.allocate([MemoryRequest(size, Usage.DATA)])
            self._local_bytes, self._needs_set_up = local_bytes, True
        banks = {
            section.bank: ConstantBank(block.address, block.size)
            for section, block in self._sections(kernel, address).items()
            if section.bank is not None
        }
        extent = round_up(kernel.bank_extent, BANK_GRANULE)
        x, y, z = map(floordiv, shape.grid, shape.cluster or (1, 1, 1))
        descriptor = Descriptor(
            program_address=address,
            grid=(x, y, z),
            cluster=shape.cluster,
            block=shape.block,
            registers=kernel.registers,
            barriers=max(kernel.barriers, 1),
            shared_bytes=block_shared_bytes(kernel.static_shared + shape.shared),
            local_bytes=local_bytes,
            prefetch_bytes=len(kernel.code),
            banks={0: ConstantBank(0, extent), **banks},
        )
        fields = header_bytes(
            self._target,
            block=shape.block,
            grid=shape.grid,
            dynamic_shared=shape.shared,
            static_shared=kernel.static_shared,
            cluster=shape.cluster,
            sm_count=facts.sm_count,
            bank3_address=banks[_CONSTANT_DATA_BANK].address if _CONSTANT_DATA_BANK in banks else 0,
        )
        header = bytearray(fields)
        for service in services_of(kernel):
            # As under CUDA, a grid-wide barrier traps unless the launch was cooperative.
            if shape.cooperative or service is not GRID_WORKSPACE:
                for offset, shift in service.words(self._target):
                    struct.pack_into("I", header, offset, self._address_of(service) >> shift & 0xFFFF_FFFF)
        qmd = int.from_bytes(encode_qmd(descriptor, self._target), "little")
        return _Template(qmd, bytes(header), round_up(extent, BLOCK_ALIGNMENT))


def _words_at(records: NDArray[np.uint8], offset: int) -> NDArray[np.uint64]:
    """The 64-bit word at one offset of every record."""
    return records[:, offset : offset + _WORD.size].view(np.uint64)[:, 0]


_launch_methods = lru_cache(_KEPT_TEMPLATES)(protocol.launch)
