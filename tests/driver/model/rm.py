"""The resource manager: a tree of objects, and the controls on them."""

import ctypes
import itertools
import mmap
import os
import weakref
from dataclasses import dataclass
from typing import Any

from tests.driver.model import nvproxy
from tests.driver.model.facts import GIB, MIB, bits, get, insist, put, require
from tests.driver.model.gpu import GRAPHICS, Channel, Group

CLIENT, DEVICE, SUBDEVICE, SYSTEM, VIDEO = 0x41, 0x80, 0x2080, 0x3E, 0x40
SPACE, GROUP, SHARE, DEBUGGER = 0x90F1, 0xA06C, 0x9067, 0x83DE
COPY_ENGINES = {9: 1, 10: 1, 12: 0, 13: 0}  # whether each belongs to the graphics engine; one is missing
PINNED, HOPPER_USERMODE = 0x71, 0xC661
ARGUMENT, BAD_CLIENT, BAD_HANDLE, BAD_PARENT, BAD_STATE = 0x1F, 0x23, 0x33, 0x36, 0x40
NO_MEMORY, UNSUPPORTED, NOT_FOUND = 0x51, 0x56, 0x57


def user_memory(address, size):
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


class Pages:
    """Memory that the process can map too. `bytes` is what the GPU sees of it.

    System memory that the GPU caches is not coherent with the CPU. The model's L2 is as unkind as can be: it
    never writes back and never reads again, so the CPU gets pages of its own.
    """

    def __init__(self, size, in_video_memory=False, gpu_cached=False):
        self.size, self.in_video_memory, self.gpu_cached = size, in_video_memory, gpu_cached
        descriptor = self._new_file()
        self.bytes = mmap.mmap(descriptor, size)
        self.cpu_descriptor = self._new_file() if gpu_cached and not in_video_memory else descriptor
        self.cpu_cached = self.kernel_mapped = self.huge = False
        self.window_bytes = self.gpu_mappings = self.cpu_address = 0

    def _new_file(self):
        descriptor = os.memfd_create("gpu")
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, self.size)
        return descriptor

    def soil(self):
        """Nothing promises that new memory is clean."""
        edge = min(self.size, 4096)
        self.bytes[:edge] = self.bytes[-edge:] = b"\xa5" * edge


@dataclass(eq=False)
class Object:
    handle: int
    kind: int
    parent: "Object | None"
    gpu: Any = None
    state: Any = None  # a client's file, memory's pages, a share's space, a group's or debugger's channels

    @property
    def client(self):
        return self if self.parent is None else self.parent.client


class ResourceManager:
    def __init__(self, kernel):
        self.kernel, self.objects = kernel, {}
        self.mig = self.refuses_debugger = self.fragmented = False
        self.refused_controls = set()
        self._handles = itertools.count(0xCAF00001)
        # The size of the argument, where its status is, and what handles it.
        self.escapes = {
            0x27: (56, 40, self.pin),
            0x29: (16, 12, self.free),
            0x2A: (32, 28, self.control),
            0x2B: (32, 28, self.allocate),
            0x4E: (56, 40, self.map),
        }

    def of_kind(self, kind):
        return [item for item in self.objects.values() if item.kind == kind]

    def system_bytes(self):
        return sum(item.state.size for item in self.of_kind(SYSTEM))

    def video_free(self, gpu):
        return gpu.chip.video_bytes - sum(item.state.size for item in self.of_kind(VIDEO) if item.gpu is gpu)

    def find(self, file, client_handle, handle, kinds=None, status=BAD_HANDLE):
        client = self.objects.get(client_handle)
        require(client is not None and client.kind == CLIENT and client.state is file, BAD_CLIENT)
        item = self.objects.get(handle)
        require(item is not None and item.client is client and (kinds is None or item.kind in kinds), status)
        return item

    def sibling(self, item, handle, kinds, status=BAD_HANDLE):
        return self.find(item.client.state, item.client.handle, handle, kinds, status)

    # Allocation

    def allocate(self, file, data):
        client, parent_handle, wanted, kind = (get(data, offset) for offset in (0, 4, 8, 12))
        require(wanted not in self.objects, 0x19)
        require(not self.kernel.sandboxed or kind in nvproxy.CLASSES, 0x22)
        item = Object(wanted or next(self._handles), kind, None)
        if kind == CLIENT:
            require(client == parent_handle == 0, ARGUMENT)
            item.state = file
        else:
            item.parent = self.find(file, client, parent_handle)
            item.gpu = item.parent.gpu
            require(kind == DEVICE or (item.gpu is not None and kind in item.gpu.chip.classes), UNSUPPORTED)
            parents, size, construct = self._class(kind, item.gpu)
            require(item.parent.kind in parents, BAD_PARENT)
            pointer = get(data, 16, "Q")
            require(bool(pointer) == bool(size) or kind == HOPPER_USERMODE, ARGUMENT)
            construct(item, user_memory(pointer, size) if pointer else None)  # paramsSize is not consulted
        self.objects[item.handle] = item
        put(data, 8, item.handle)

    def pin(self, file, data):
        device = self.find(file.control, get(data, 0), get(data, 4), [DEVICE])
        handle, address, size = get(data, 8), get(data, 24, "Q"), get(data, 32, "Q") + 1
        require(handle and handle not in self.objects, 0x19)
        require(get(data, 12) == PINNED and get(data, 16) == 0x4000_1010, 0x29)
        require(file.path == device.gpu.node and address % mmap.PAGESIZE == 0, ARGUMENT)
        pages = Pages(size)
        pages.bytes = user_memory(address, size)
        self.objects[handle] = Object(handle, PINNED, device, device.gpu, pages)

    def _class(self, kind, gpu):
        """The possible parents, the parameters' size and the constructor."""
        sizes = self.kernel.sizes
        classes = {
            DEVICE: ([CLIENT], 56, self._new_device),
            SUBDEVICE: ([DEVICE], 4, lambda item, data: require(get(data, 0) == 0, ARGUMENT)),
            SPACE: ([DEVICE], sizes.address_space, self._new_space),
            SYSTEM: ([DEVICE], sizes.memory, self._new_memory),
            VIDEO: ([DEVICE], sizes.memory, self._new_memory),
            GROUP: ([DEVICE], 20, self._new_group),
            SHARE: ([GROUP], 12, self._new_share),
            DEBUGGER: ([DEVICE], 12, self._new_debugger),
        }
        if gpu is not None:
            chip = gpu.chip
            classes |= dict.fromkeys(chip.channels, ([GROUP], sizes.channel, self._new_channel))
            classes |= dict.fromkeys((chip.compute, *chip.copies), (chip.channels, 0, self._new_engine))
            classes |= dict.fromkeys(chip.usermodes, ([SUBDEVICE], 0, self._new_usermode))
            classes[HOPPER_USERMODE] = ([SUBDEVICE], 2, self._new_usermode)
        return classes[kind]

    def _new_device(self, item, data):
        item.gpu = next((gpu for gpu in self.kernel.gpus if gpu.instance == get(data, 0)), None)
        require(item.gpu is not None and get(data, 4) == item.client.handle, ARGUMENT)
        require(any(file.path == item.gpu.node for file in self.kernel.files.values()), 0x1B)

    def _new_space(self, item, data):
        flags, size, base = get(data, 4), get(data, 8, "Q"), get(data, 40, "Q")
        require(flags & 0x8 or not flags & 0x50, ARGUMENT)
        item.state = range(base, base + size) if flags & 0x8 else None  # None: RM owns it, and UVM cannot

    def _new_memory(self, item, data):
        owner, kind, attr, attr2 = (get(data, offset) for offset in (0, 4, 24, 28))
        size, alignment, limit = (get(data, offset, "Q") for offset in (64, 72, 88))
        require(owner != 0, 0x39)
        require(size and limit == size - 1 and alignment.bit_count() == 1 and get(data, 32) == 6, ARGUMENT)
        require(get(data, 48, "Q") == get(data, 56, "Q") == get(data, 112) == 0, ARGUMENT)
        require(bits(attr, 26, 25) == (1 if item.kind == SYSTEM else 0), ARGUMENT)
        huge, gpu_cached = bits(attr, 24, 23) == 3, bits(attr2, 3, 2) != 2
        if huge:
            require(bits(attr2, 21, 20) == 1 and size % (2 * MIB) == 0, ARGUMENT)
            require(not self.fragmented, NO_MEMORY)
        if item.kind == VIDEO:
            require(size <= self.video_free(item.gpu), NO_MEMORY)
        else:
            may_be_huge = bits(attr, 24, 23) in (0, 3)
            insist(size < 4 * GIB or not may_be_huge, "64 KiB just under 4 GiB would be left unmapped")
            insist(self.system_bytes() + size < self.kernel.host_available, "the machine has frozen")
        pages = item.state = Pages(size, item.kind == VIDEO, gpu_cached)
        pages.huge = huge
        pages.cpu_cached, pages.kernel_mapped = bits(attr, 31, 29) in (1, 5), kind == 13
        pages.soil()

    def _new_group(self, item, data):
        require(get(data, 12) == GRAPHICS or COPY_ENGINES.get(get(data, 12)) == 0, ARGUMENT)
        item.state = Group()
        item.state.engine_type = get(data, 12)
        if item.state.engine_type != GRAPHICS:
            item.state.rm_space = self.sibling(item, get(data, 8), [SPACE])

    def _new_share(self, item, data):
        require(get(data, 4) == 1, ARGUMENT)
        item.state = self.sibling(item, get(data, 0), [SPACE])

    def _new_channel(self, item, data):
        sizes, memory = self.kernel.sizes, (SYSTEM, VIDEO)
        require(not self.mig, BAD_STATE)
        require(not any(data[28 : sizes.userd_handle_at]) and get(data, sizes.engine_type_at) < 2, ARGUMENT)
        if (rm_space := item.parent.state.rm_space) is None:
            share = self.sibling(item, get(data, 24), [SHARE])
            require(share.parent is item.parent, BAD_PARENT)
            rm_space = share.state
        else:
            require(get(data, 24) == 0, ARGUMENT)
        notifier = self.sibling(item, get(data, 0), memory).state
        self.sibling(item, get(data, 4), memory)
        userd = self.sibling(item, get(data, sizes.userd_handle_at), memory, NOT_FOUND).state
        userd_offset, ring, entries = get(data, sizes.userd_offset_at, "Q"), get(data, 8, "Q"), get(data, 16)
        insist(entries.bit_count() == 1, f"a ring of {entries} entries")
        insist(ring % 8 == 0 and ring + 8 * entries <= 1 << 40, f"a ring at {ring:#x}")
        insist(userd_offset % 512 == 0 and userd_offset + 512 <= userd.size, f"USERD at {userd_offset:#x}")
        insist(notifier.kernel_mapped, "the notifier is not of the notifier type")
        item.state = Channel(
            item.gpu, item.parent.state, rm_space, ring, entries, userd, userd_offset, notifier
        )

    def _new_engine(self, item, data):
        require(
            item.kind in item.gpu.chip.copies or item.parent.state.group.engine_type == GRAPHICS, ARGUMENT
        )
        item.parent.state.engine = item.kind

    def _new_usermode(self, item, data):
        item.state = item.gpu.usermode = item.gpu.usermode or Pages(0x10000)
        require(data is None or not data[1], 0x1B)  # bPriv is the kernel's
        item.gpu.doorbell_in_bar1 = data is not None and bool(data[0])

    def _new_debugger(self, item, data):
        require(not self.refuses_debugger, 0x1B)
        require(get(data, 4) == item.client.handle, BAD_CLIENT)
        item.state = self.sibling(item, get(data, 8), [item.gpu.chip.compute]).parent
        item.state.state.debugger_mask = 0xFFFF

    # Mapping and freeing

    def map(self, file, data):
        self.find(file, get(data, 0), get(data, 4), [DEVICE, SUBDEVICE])
        item = self.find(file, get(data, 0), get(data, 8))
        require(isinstance(item.state, Pages), BAD_HANDLE)
        offset, length = get(data, 16, "Q"), get(data, 24, "Q")
        require(offset == 0 and 0 < length <= item.state.size, 0x2E)
        insist(length % 0x10000 == 0, "this length is not a whole number of pages on every host")
        carrier = self.kernel.files.get(get(data, 48, "i"))
        require(carrier is not None, ARGUMENT)
        require(carrier.mapping is None, 0x63)
        if item.kind == SYSTEM:
            require(carrier.path == file.path, ARGUMENT)
        else:
            require(carrier.path == item.gpu.node and carrier.control is file, ARGUMENT)
        if item.kind == VIDEO:
            used = sum(other.state.window_bytes for other in self.of_kind(VIDEO) if other.gpu is item.gpu)
            require(used + length <= item.gpu.chip.window_bytes, NO_MEMORY)
            item.state.window_bytes += length
        carrier.mapping = (item.state, length)

    def free(self, file, data):
        item = self.find(file, get(data, 0), get(data, 8), status=NOT_FOUND)
        require(get(data, 4) == (item.parent or item).handle, BAD_PARENT)
        self._destroy(item, asked=True)

    def _destroy(self, item, asked):
        untidy = self.kernel.untidy
        for child in [child for child in self.objects.values() if child.parent is item]:
            self._destroy(child, asked=False)
        del self.objects[item.handle]
        if item.kind in (SYSTEM, VIDEO, PINNED, GROUP, DEBUGGER) and not asked:
            untidy.append(f"an object of class {item.kind:#x} was left to its parent")
        if item.kind in (SYSTEM, VIDEO, PINNED) and item.state.gpu_mappings:
            untidy.append("memory was freed while UVM held it, which releases nothing")
        if isinstance(item.state, Channel):
            if item.state.space is not None:
                untidy.append("a channel was freed while UVM held it")
            item.state.destroy()

    def close(self, file):
        for client in self.of_kind(CLIENT):
            if client.state is file:
                self.kernel.untidy.append("a client was left to its descriptor")
                self._destroy(client, asked=True)

    # Controls

    def control(self, file, data):
        item, sizes = self.find(file, get(data, 0), get(data, 4)), self.kernel.sizes
        channels = item.gpu.chip.channels if item.gpu else ()
        controls = {
            0x205: ([CLIENT], 32, self._id_info),
            0x800201: ([DEVICE], 16, self._class_list),
            0x20800110: ([SUBDEVICE], sizes.name, self._name),
            0x2080014A: ([SUBDEVICE], 268, self._uuid),
            0x20801201: ([SUBDEVICE], 32, self._graphics_info),
            0x20801210: ([SUBDEVICE], 32, self._preemption),
            0x2080122B: ([SUBDEVICE], 24, self._tpc_mask),
            0x20801303: ([SUBDEVICE], sizes.memory_info, self._memory_info),
            0x20801701: ([SUBDEVICE], 16, self._architecture),
            0x2080200A: ([SUBDEVICE], 8, self._boost),
            0x20802A03: ([SUBDEVICE], 8, self._copy_engine),
            0x83DE0309: ([DEBUGGER], 4, self._exception_mask),
            0x83DE030C: ([DEBUGGER], 4824, self._sm_errors),
            0x83DE0328: ([DEBUGGER], 72, self._mmu_faults),
            0x906F0106: (channels, 104, self._channel_fault),
            0xA06C0101: ([GROUP], sizes.schedule, self._schedule),
            0xC36F0108: (channels, 4, self._token),
        }
        kinds, size, handler = controls.get(get(data, 8), ((), 0, None))
        require(not self.kernel.sandboxed or get(data, 8) in nvproxy.CONTROLS, UNSUPPORTED)
        require(item.kind in kinds and get(data, 8) not in self.refused_controls, UNSUPPORTED)
        require(get(data, 24) == size and get(data, 16, "Q"), ARGUMENT)
        handler(item, user_memory(get(data, 16, "Q"), size))

    def _boost(self, item, data):
        require(get(data, 4) <= 3600 or get(data, 4) == 0xFFFF_FFFF, ARGUMENT)
        item.gpu.at_full_clocks = bits(get(data, 0), 1, 0) == 2 and get(data, 4) == 0xFFFF_FFFF

    def _copy_engine(self, item, data):
        require(get(data, 0) in COPY_ENGINES, UNSUPPORTED)
        data[4] = 0x20 | COPY_ENGINES[get(data, 0)]

    def _channel_fault(self, item, data):
        address, _ = item.state.mmu_fault or (0, 0)
        put(data, 0, address >> 32)
        put(data, 4, address % (1 << 32))

    def _preemption(self, item, data):
        group = self.sibling(item, get(data, 4), [GROUP]).state
        require(get(data, 0) == 1 and get(data, 12) <= 2, ARGUMENT)
        group.preemptible = get(data, 12) == 2

    def _exception_mask(self, item, data):
        item.state.state.debugger_mask = get(data, 0)

    def _id_info(self, item, data):
        gpu = next((gpu for gpu in self.kernel.gpus if gpu.gpu_id == get(data, 0)), None)
        # A GPU is attached when its node is first opened.
        require(
            gpu is not None and any(file.path == gpu.node for file in self.kernel.files.values()), ARGUMENT
        )
        put(data, 8, gpu.instance)

    def _class_list(self, item, data):
        classes = item.gpu.chip.classes
        if pointer := get(data, 8, "Q"):
            require(get(data, 0) >= len(classes), 0x3A)
            for index, kind in enumerate(classes):
                put(user_memory(pointer + 4 * index, 4), 0, kind)
        put(data, 0, len(classes))

    def _name(self, item, data):
        require(get(data, 0) == 0, ARGUMENT)
        data[4:68] = item.gpu.chip.name.encode().ljust(64, b"\0")

    def _uuid(self, item, data):
        require(get(data, 4) == 2, ARGUMENT)
        data[12:28] = item.gpu.uuid

    def _graphics_info(self, item, data):
        chip = item.gpu.chip
        answers = {0xC: chip.sm_version, 0xD: chip.warps_per_sm, 0x14: len(chip.tpc_masks), 0x20: 2}
        answer(user_memory(get(data, 8, "Q"), 8 * get(data, 0)), answers)

    def _tpc_mask(self, item, data):
        require(get(data, 16) < len(item.gpu.chip.tpc_masks), ARGUMENT)
        put(data, 20, item.gpu.chip.tpc_masks[get(data, 16)])

    def _memory_info(self, item, data):
        answer(data[4:][: 8 * get(data, 0)], {0x16: self.video_free(item.gpu) >> 10})

    def _architecture(self, item, data):
        put(data, 0, item.gpu.chip.architecture[0])
        put(data, 4, item.gpu.chip.architecture[1])

    def _token(self, item, data):
        item.state.hand_out_token()
        put(data, 0, item.state.token)

    def _schedule(self, item, data):
        require(item.state and all(channel.space is not None for channel in item.state), BAD_STATE)
        for channel in item.state:
            channel.scheduled = bool(data[0])

    def _sm_errors(self, item, data):
        count, first, last_sm = get(data, 4), get(data, 4820), item.gpu.chip.sm_count - 1
        require(get(data, 0) == item.state.handle and count <= 100 and first + count <= last_sm + 1, ARGUMENT)
        channel = item.state.state
        data[4812] = channel.mmu_fault is not None
        if channel.warp_error is not None and first <= last_sm < first + count:
            code, pc = channel.warp_error
            put(data, 8 + 48 * (last_sm - first) + 4, 0x3_0000 | code)
            put(data, 8 + 48 * (last_sm - first) + 32, pc, "Q")

    def _mmu_faults(self, item, data):
        if (fault := item.state.state.mmu_fault) is not None:
            put(data, 0, fault[0], "Q")
            put(data, 12, fault[1])
            put(data, 64, 1)


def answer(entries, answers):
    require(len(entries), ARGUMENT)
    for offset in range(0, len(entries), 8):
        require(get(entries, offset) in answers, ARGUMENT)
        put(entries, offset + 4, answers[get(entries, offset)])
