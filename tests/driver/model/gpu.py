"""The GPU behind the driver: a doorbell, channels, a copy engine, and the software device for kernels."""

import itertools
import mmap
from collections import deque

from tests.driver.model.facts import bits, get, insist, put
from wholeprog.device import USER_ADDRESSES, Usage
from wholeprog.simulator import SoftwareDevice

GRAPHICS, OFF_THE_BUS = 1, 79
DOORBELL, GP_PUT = 0x90, 0x8C
WARP_ERRORS = {"misaligned": 0x0F, "illegal-instruction": 0x09, "shared-out-of-bounds": 0x0E}


class MmuFault(Exception):
    pass


class Group(list):
    """Channels that share a context."""

    preemptible = False
    engine_type, rm_space = GRAPHICS, None


class Gpu:
    """One card.

    Attributes:
        stalled: it takes work and does none, and reports nothing.
        doorbells_to_lose: so many of the next doorbells go unheard.
        overtaken: the doorbells that arrived before their GPPut, and so announced nothing.
        compute_entries: the ring entries that compute channels have been given.
    """

    def __init__(self, chip, index, minor):
        self.chip, self.index, self.minor, self.node = chip, index, minor, f"/dev/nvidia{minor}"
        self.gpu_id, self.instance = 0x1000 + 0x100 * index, 7 - index
        self.uuid = bytes(range(0xA0 + index, 0xB0 + index))
        self.channels, self.tokens = [], itertools.count(0x4000_0002)
        self.usermode, self.stalled, self.compute_entries = None, False, 0
        self.doorbell_in_bar1 = self.at_full_clocks = False
        self.doorbells_to_lose = self.overtaken = 0

    @property
    def doorbell_can_overtake(self):
        """On a discrete Hopper or later, writes through BAR0 are not ordered behind those through BAR1."""
        return self.chip.video_bytes and 0xC661 in self.chip.usermodes and not self.doorbell_in_bar1

    @property
    def compute_channel(self):
        return next(channel for channel in self.channels if channel.engine == self.chip.compute)

    def hear_doorbell(self):
        if self.usermode is not None and (token := get(self.usermode.bytes, DOORBELL)):
            put(self.usermode.bytes, DOORBELL, 0)
            channel = next((channel for channel in self.channels if channel.token == token), None)
            insist(channel is not None, f"the doorbell got {token:#x}, which is no channel's token")
            arrived, channel.rung_for = channel.rung_for == channel.fenced_put, channel.fenced_put
            if self.doorbells_to_lose:
                self.doorbells_to_lose -= 1
            elif self.doorbell_can_overtake and not arrived:
                self.overtaken += 1
            else:
                channel.fetch()

    def see_fence(self):
        self.hear_doorbell()
        for channel in self.channels:
            channel.see_fence()

    def work(self):
        self.hear_doorbell()
        for channel in self.channels:
            if not self.stalled and not channel.faulted and channel.scheduled:
                channel.work()


class Channel:
    """A store counts as visible only once a fence has followed it. GPGet is never written."""

    def __init__(self, gpu, group, rm_space, ring_address, entries, userd, userd_offset, notifier):
        self.gpu, self.group, self.rm_space = gpu, group, rm_space
        self.ring_address, self.entries, self.notifier = ring_address, entries, notifier.bytes
        self.userd = memoryview(userd.bytes)[userd_offset:][:512]
        insist(not any(self.userd), "USERD is not zero, so the channel would start in the middle of its ring")
        insist(get(self.notifier, 14, "H") == 0, "the notifier was not cleared")
        self.token = self.space = self.engine = self.runner = self.mmu_fault = self.warp_error = None
        self.scheduled = self.faulted = False
        self.debugger_mask = self.rung_for = 0
        self.get, self.fenced_put, self.fenced_ring, self.pending = 0, 0, b"", deque()
        group.append(self)
        gpu.channels.append(self)

    def hand_out_token(self):
        self.token = next(self.gpu.tokens)
        put(self.notifier, 24, self.token)  # the second slot of a healthy channel
        put(self.notifier, 30, 0xFFFF, "H")

    def _ring(self):
        ring = self.space.resolve(self.ring_address, 8 * self.entries)
        insist(ring is not None, "the ring is not mapped")
        return ring

    def _indices(self, start, stop):
        return [(start + step) % self.entries for step in range((stop - start) % self.entries)]

    def see_fence(self):
        if self.space is None:
            return
        now, ring = get(self.userd, GP_PUT), bytes(self._ring())
        insist(now < self.entries, f"GPPut is {now} in a ring of {self.entries}")
        for index in self._indices(self.fenced_put, now):
            entry = slice(8 * index, 8 * index + 8)
            insist(ring[entry] == self.fenced_ring[entry], "no fence stands between an entry and GPPut")
        self.fenced_put, self.fenced_ring = now, ring

    def fetch(self):
        insist(self.scheduled, "the doorbell rang for a channel that is not scheduled")
        insist(get(self.userd, GP_PUT) == self.fenced_put, "no fence stands between GPPut and the doorbell")
        for index in self._indices(self.get, self.fenced_put):
            self.pending.append((index, get(self.fenced_ring, 8 * index, "Q")))
        insist(len(self.pending) < self.entries, "the ring has overflowed")
        self.get = self.fenced_put

    def take(self):
        """The next entry. The hardware may read it as late as this."""
        index, entry = self.pending.popleft()
        insist(get(self._ring(), 8 * index, "Q") == entry, "an entry was overwritten before it was read")
        return entry

    def work(self):
        insist(not self.space.process_is_gone, "UVM's second descriptor was closed")
        if self.runner is None and self.pending:
            self.runner = (ComputeEngine if self.engine == self.gpu.chip.compute else CopyEngine)(self)
        if self.runner is not None:
            self.runner.work()

    @property
    def busy(self):
        return isinstance(self.runner, ComputeEngine) and self.runner.device._engine.busy

    def fault(self, xid):
        """The channels of a group stop together."""
        for channel in self.gpu.channels if xid == OFF_THE_BUS else self.group:
            channel.faulted = True
            put(channel.notifier, 8, xid)
            put(channel.notifier, 14, 0xFFFF, "H")

    def forget(self, area):
        if isinstance(self.runner, ComputeEngine):
            self.runner.forget(area)

    def stop(self):
        if isinstance(self.runner, ComputeEngine):
            self.runner.device.close()
        self.space, self.runner, self.scheduled = None, None, False

    def destroy(self):
        self.stop()
        self.gpu.channels.remove(self)


class ComputeEngine:
    """The software device, given the same pages as the process has."""

    def __init__(self, channel):
        chip = channel.gpu.chip
        self.channel, self.mapped, self.sent = channel, {}, 0
        self.device = SoftwareDevice(chip.target, sm_count=chip.sm_count, ring_entries=channel.entries)

    def forget(self, area):
        if area in self.mapped:
            self.device.unmap(self.mapped.pop(area))

    def work(self):
        channel, device = self.channel, self.device
        for area in channel.space.ranges.values():
            if area not in self.mapped and area.complete and area.base in USER_ADDRESSES:
                self.mapped[area] = device.map(area.base, area.length, Usage.DATA, backing=area.bytes())
        if channel.pending:  # one at a time, so that a host that does not wait for ring space is caught
            device.ring[self.sent % channel.entries] = channel.take()
            self.sent += 1
            channel.gpu.compute_entries += 1
            device.doorbell(self.sent % channel.entries)
        if (fault := device.poll()) is not None:
            self._report(fault)

    def _report(self, fault):
        channel = self.channel
        if fault.kind == "out-of-bounds" and fault.address is not None:
            channel.mmu_fault = (fault.address, int("store" in fault.detail))
            channel.fault(31)
        elif fault.pc is not None:
            channel.warp_error = (WARP_ERRORS.get(fault.kind, 0x01), fault.pc)
            if not channel.debugger_mask & 1:  # a debugger that takes fatal exceptions defers the recovery
                channel.fault(13)
        else:
            channel.fault(32)


class CopyEngine:
    """Linear copies, constant fills and semaphore releases, from clc7b5.h."""

    REGISTERS = (0x240, 0x244, 0x248, 0x400, 0x404, 0x408, 0x40C, 0x418, 0x704, 0x708)

    def __init__(self, channel):
        self.channel, self.registers, self.subchannel = channel, {}, None

    def _bytes(self, address, size):
        found = self.channel.space.resolve(address, size)
        if found is None:
            raise MmuFault
        return found

    def _address(self, upper):
        return self.registers[upper] << 32 | self.registers[upper + 4]

    def work(self):
        # On the graphics engine's runlist, a copy may have to wait for the kernels that were sent before it.
        if not self.channel.pending or any(other.busy for other in self.channel.group):
            return
        entry = self.channel.take()
        insist(bits(entry, 62, 42) and bits(entry, 1, 0) == 0, "a control entry")
        try:
            words = list(self._bytes(bits(entry, 39, 0), 4 * bits(entry, 62, 42)).cast("I"))
            while words:
                header, count = words[0], bits(words[0], 28, 16)
                insist(bits(header, 31, 29) == 1 and count < len(words), f"a bad header, {header:#x}")
                for step, value in enumerate(words[1 : 1 + count]):
                    self._write(bits(header, 15, 13), 4 * (bits(header, 11, 0) + step), value)
                words = words[1 + count :]
        except MmuFault:
            self.channel.fault(31)

    def _write(self, subchannel, method, value):
        if method == 0:
            insist(value == self.channel.engine and subchannel == 4, "the copy class belongs on subchannel 4")
            self.subchannel = subchannel
            return
        insist(subchannel == self.subchannel, "a method went to a subchannel with no object")
        if method == 0x300:
            self._launch(value)
        else:
            insist(method in self.REGISTERS, f"the copy engine has no method {method:#x}")
            self.registers[method] = value

    def _launch(self, flags):
        insist(flags & ~0x59F == 0, f"LAUNCH_DMA {flags:#x} asks for something unexpected")
        if bits(flags, 1, 0):
            insist(bits(flags, 1, 0) == 2 and bits(flags, 8, 7) == 3, "a pipelined or block-linear transfer")
            length = self.registers[0x418]
            if bits(flags, 10, 10):
                insist(
                    self.registers[0x708] == 0x3_0005 and self.registers[0x704] == 0, "not a fill with zeros"
                )
                self._zero(self._address(0x408), 4 * length)
            else:
                self._bytes(self._address(0x408), length)[:] = self._bytes(self._address(0x400), length)
        if bits(flags, 4, 3):
            insist(bits(flags, 2, 2), "a release with no flush may be seen before the data")
            insist(bits(flags, 4, 3) == 2 and self._address(0x240) % 16 == 0, "a misaligned semaphore")
            put(self._bytes(self._address(0x240), 16), 0, self.registers[0x248])

    def _zero(self, address, size):
        """Drops the pages, since local-memory backing is hundreds of megabytes that are never touched."""
        self._bytes(address, size)
        area = next(r for r in self.channel.space.ranges.values() if r.base <= address < r.base + r.length)
        insist((address | size) % mmap.PAGESIZE == 0, "the model fills only whole pages")
        area.pages.bytes.madvise(mmap.MADV_REMOVE, address - area.base, size)
