"""Drives the software device through tables written by hand, with no planner or launcher in between."""

import struct
from dataclasses import replace

import numpy as np

from wholeprog.device import GRANULE, USER_ADDRESSES
from wholeprog.encoding import methods, semaphores, targets
from wholeprog.encoding.bank0 import header_bytes
from wholeprog.encoding.gpfifo import gpfifo_entry
from wholeprog.encoding.targets import round_up
from wholeprog.qmd.codec import encode_qmd
from wholeprog.qmd.descriptor import ConstantBank, Descriptor
from wholeprog.qmd.versions import qmd_version
from wholeprog.regions.kernel import CODE
from wholeprog.simulator import SoftwareDevice

WAIT = methods.WAIT_FOR_IDLE.send(0)
STACK_BYTES = 1024


def send(qmd):
    return methods.SEND_PCAS_A.send(qmd >> 8) + methods.SEND_SIGNALING_PCAS2_B.send(3)


class Placed(np.ndarray):
    """An array in device memory."""

    address: int


class Rig:
    def __init__(self, target, **options):
        self.device = SoftwareDevice(target, **options)
        self.target = self.device.facts.target
        self._next, self._put, self._runs = USER_ADDRESSES.start, 0, 0
        self._addresses = {}
        self.semaphore = self.array(np.zeros(2, np.uint64))
        per_tpc = targets.local_bytes_per_tpc(self.target, targets.local_bytes_per_thread(STACK_BYTES))
        backing = self._map(per_tpc * self.device.facts.tpc_count).address
        self.setup = (
            methods.SET_OBJECT.send(self.target.compute_class)
            + methods.SET_SHADER_SHARED_MEMORY_WINDOW_A.send_address(targets.SHARED_WINDOW)
            + methods.SET_SHADER_LOCAL_MEMORY_WINDOW_A.send_address(targets.LOCAL_WINDOW)
            + methods.SET_SHADER_LOCAL_MEMORY_A.send_address(backing)
            + methods.SET_SHADER_LOCAL_MEMORY_NON_THROTTLED_A.send_address(per_tpc)
        )

    def _map(self, size):
        memory = self.device.map(self._next, size)
        self._next += round_up(size, GRANULE) + GRANULE
        return memory

    def array(self, values):
        values = np.frombuffer(values, np.uint8) if isinstance(values, bytes) else np.asarray(values)
        memory = self._map(values.nbytes)
        placed = np.frombuffer(memory.view(), values.dtype).reshape(values.shape).view(Placed)
        placed[...], placed.address = values, memory.address
        return placed

    def _place(self, image):
        if image not in self._addresses:
            self._addresses[image] = code = self.array(
                image.code + bytes(targets.CODE_OVERREAD_BYTES)
            ).address
            placed = {each.name: self.array(each.contents.ljust(each.size, b"\0")) for each in image.sections}
            addresses = {CODE: code} | {name: array.address for name, array in placed.items()}
            for section in image.sections:
                self._addresses[image, section.name] = addresses[section.name]
                for each in section.relocations:
                    struct.pack_into(
                        "<Q", placed[section.name], each.offset, addresses[each.target] + each.addend
                    )
        return self._addresses[image]

    def descriptor(self, kernel, *arguments, grid=1, block=32, shared=0):
        """Arguments are placed arrays, numpy numbers, or Python numbers for 32-bit parameters."""
        image = kernel.image(self.target.name) if hasattr(kernel, "image") else kernel
        grid, block = ((*np.atleast_1d(each).tolist(), 1, 1)[:3] for each in (grid, block))
        bank = bytearray(header_bytes(self.target, block=block, grid=grid, dynamic_shared=shared))
        bank = bank.ljust(round_up(image.bank_extent, 16), b"\0")
        for parameter, argument in zip(image.parameters, arguments, strict=True):
            bank[parameter.offset : parameter.offset + parameter.size] = _pack(argument)
        code = self._place(image)
        banks = {
            section.bank: ConstantBank(self._addresses[image, section.name], round_up(section.size, 16))
            for section in image.sections
            if section.bank is not None
        }
        placed, row = self.array(bytes(bank)), self.target.bank0
        struct.pack_into("<Q", placed, row.own_address, placed.address + row.own_address_bias)
        return Descriptor(
            program_address=code,
            grid=grid,
            block=block,
            registers=image.registers,
            barriers=image.barriers,
            shared_bytes=round_up(image.static_shared + shared + targets.RESERVED_SHARED_BYTES, 128),
            local_bytes=targets.local_bytes_per_thread(image.stack),
            banks={0: ConstantBank(placed.address, len(bank)), **banks},
        )

    def qmd(self, descriptor, **stored):
        """The address of its QMD. `stored` overwrites quantities, or fields under NVIDIA's names."""
        version = qmd_version(self.target)
        word = int.from_bytes(encode_qmd(descriptor, self.target), "little")
        for name, value in stored.items():
            field = version.layout[name] if name.isupper() else version[name]
            word = word & ~field.mask | field.encode(value)
        return self.array(word.to_bytes(version.size, "little")).address

    def segment(self, words):
        return gpfifo_entry(self.array(words).address, len(words))

    def push(self, entry):
        self.device.ring[self._put] = entry
        self._put = (self._put + 1) % len(self.device.ring)
        self.device.doorbell(self._put)

    def finish(self):
        """Wait for all that was pushed. Gives the fault, after which the channel is new, or None."""
        self._runs += 1
        self.push(self.segment(semaphores.release(self.semaphore.address, self._runs)))
        while self.semaphore[0] != self._runs:
            if fault := self.device.poll():
                self.abandon()
                return fault
        return None

    def abandon(self):
        self._put = 0
        return self.device.abandon()

    def submit(self, words):
        self.push(self.segment(self.setup + words))
        return self.finish()

    def launch(self, kernel, *arguments, change=None, **shape):
        """The fault or None. `change` replaces parts of the descriptor."""
        descriptor = self.descriptor(kernel, *arguments, **shape)
        return self.submit(send(self.qmd(replace(descriptor, **change or {}))))

    def run(self, kernel, *arguments, **shape):
        fault = self.launch(kernel, *arguments, **shape)
        assert fault is None, fault


def _pack(argument):
    if isinstance(argument, Placed):
        return struct.pack("<Q", argument.address)
    if isinstance(argument, np.generic):
        return argument.tobytes()
    return struct.pack("<f" if isinstance(argument, float) else "<i", argument)
