"""/dev/nvidia-uvm: the GPU's page tables."""

from dataclasses import dataclass, field

from tests.driver.model.facts import MIB, get, insist, require
from tests.driver.model.rm import PINNED, SPACE, SYSTEM, VIDEO

ILLEGAL, BAD_ADDRESS, ARGUMENT, BAD_CHANNEL, BAD_DEVICE = 0x16, 0x1E, 0x1F, 0x21, 0x26
OUT_OF_RANGE, IN_USE = 0x5B, 0x68


@dataclass(eq=False)
class Range:
    """Addresses for one allocation.

    Attributes:
        pieces: the offset, length and page size of each mapping in it.
    """

    base: int
    length: int
    pages: object = None
    pieces: list = field(default_factory=list)

    @property
    def complete(self):
        return sum(length for _, length, _ in self.pieces) == self.length

    def bytes(self):
        return memoryview(self.pages.bytes)[: self.length]


class UvmSpace:
    def __init__(self, kernel):
        self.kernel, self.ranges, self.channels = kernel, {}, {}
        self.gpu = self.rm_space = None
        self.pinned = self.process_is_gone = False

    def resolve(self, address, size):
        """The bytes at a GPU address, or None where the MMU would fault."""
        for area in self.ranges.values():
            if area.complete and area.base <= address and address + size <= area.base + area.length:
                return area.bytes()[address - area.base :][:size]
        return None

    def require_gpu(self, uuid):
        require(self.gpu is not None and bytes(uuid[:16]) == self.gpu.uuid, BAD_DEVICE)

    def require_free(self, base, length):
        require(base and length and base % 4096 == length % 4096 == 0, BAD_ADDRESS)
        taken = [(area.base, area.length) for area in self.ranges.values()] + list(self.channels.values())
        require(all(base + length <= start or start + size <= base for start, size in taken), IN_USE)

    def rm_object(self, data, offset, kinds):
        """From the control descriptor, client and handle that stand at `offset`."""
        file = self.kernel.files.get(get(data, offset, "i"))
        return self.kernel.rm.find(file, get(data, offset + 4), get(data, offset + 8), kinds)

    def release(self, area):
        del self.ranges[area.base]
        if area.pages is not None:
            area.pages.gpu_mappings -= 1
        for channel in self.channels:
            channel.forget(area)

    def detach(self, channel):
        del self.channels[channel]
        channel.stop()

    def destroy(self):
        if self.ranges or self.channels or self.gpu:
            self.kernel.untidy.append("UVM state was left to its descriptor")
        for channel in list(self.channels):
            self.detach(channel)
        for area in list(self.ranges.values()):
            self.release(area)


def initialize(kernel, file, data):
    require(file.space is None and file.pins is None and get(data, 0, "Q") <= 3, ARGUMENT)
    insist(get(data, 0, "Q") & 1, "with HMM on, a stray GPU pointer may reach the process's memory")
    file.space = UvmSpace(kernel)
    kernel.spaces.append(file.space)


def pin_process(kernel, file, data):
    first = kernel.files.get(get(data, 0, "i"))
    require(first is not None and first.space is not None and file.space is None, ARGUMENT)
    first.space.pinned = True
    if kernel.pin_status == 0:
        file.pins = first.space
    return kernel.pin_status


def register_gpu(space, data):
    gpu = next((gpu for gpu in space.kernel.gpus if gpu.uuid == bytes(data[:16])), None)
    require(gpu is not None and space.gpu is None, BAD_DEVICE)
    require(get(data, 24, "i") == -1, ARGUMENT)  # anything else names a MIG partition
    space.gpu = gpu


def register_space(space, data):
    space.require_gpu(data)
    require(space.pinned, 0x5D)
    require(space.rm_space is None, BAD_DEVICE)
    rm_space = space.rm_object(data, 16, [SPACE])
    require(rm_space.state is not None, 0x29)
    space.rm_space = rm_space


def unregister_space(space, data):
    space.require_gpu(data)
    require(space.rm_space is not None, BAD_DEVICE)
    if space.channels or space.ranges:
        space.kernel.untidy.append("an address space was unregistered while in use")
    space.rm_space = None


def unregister_gpu(space, data):
    space.require_gpu(data)
    if space.rm_space is not None:
        space.kernel.untidy.append("a GPU was unregistered before its address space")
    space.gpu = space.rm_space = None


def register_channel(space, data):
    space.require_gpu(data)
    channel = space.rm_object(data, 16, space.gpu.chip.channels).state
    base, length = get(data, 32, "Q"), get(data, 40, "Q")
    require(channel.rm_space is space.rm_space, BAD_DEVICE)
    require(channel not in space.channels, BAD_CHANNEL)
    insist(channel.engine is not None, "a channel has no context buffers before it has its engine object")
    require(length >= 64 * MIB, BAD_ADDRESS)
    require(base + length <= 1 << 40, OUT_OF_RANGE)
    space.require_free(base, length)
    space.channels[channel] = (base, length)
    channel.space = space


def unregister_channel(space, data):
    if len(data) == 28:
        space.require_gpu(data)
    client, item = get(data, len(data) - 12), space.kernel.rm.objects.get(get(data, len(data) - 8))
    require(item is not None and item.client.handle == client and item.state in space.channels, BAD_CHANNEL)
    space.detach(item.state)


def create_range(space, data):
    base, length = get(data, 0, "Q"), get(data, 8, "Q")
    space.require_free(base, length)
    space.ranges[base] = Range(base, length)


def map_allocation(space, data):
    base, length, offset = (get(data, at, "Q") for at in (0, 8, 16))
    require(length and (base | length | offset) % 4096 == 0, BAD_ADDRESS)
    holders = (r for r in space.ranges.values() if r.base <= base and base + length <= r.base + r.length)
    area = next(holders, None)
    require(area is not None, BAD_ADDRESS)
    require(get(data, len(data) - 24, "Q") == 1 and get(data, 40) == 1, ARGUMENT)
    space.require_gpu(data[24:])
    require(space.rm_space is not None, BAD_DEVICE)
    require(base in space.rm_space.state and base + length - 1 in space.rm_space.state, OUT_OF_RANGE)
    pages = space.rm_object(data, len(data) - 16, [SYSTEM, VIDEO, PINNED]).state
    require(offset + length <= pages.size, 0x37)
    insist(offset == base - area.base and area.pages in (None, pages), "a range is one allocation, in order")
    if area.pages is None:
        area.pages = pages
        pages.gpu_mappings += 1
    page = next(size for size in (2 * MIB, 0x10000, 0x1000) if (base | length | offset) % size == 0)
    area.pieces.append((offset, length, page))


def free_range(space, data):
    area = space.ranges.get(get(data, 0, "Q"))
    require(area is not None and (len(data) == 16 or get(data, 8, "Q") == area.length), BAD_ADDRESS)
    space.release(area)


def uvm_requests(sizes):
    """For each request number: its size, where its status is, and what handles it."""

    def on_space(handler):
        def handle(kernel, file, data):
            require(file.space is not None, ILLEGAL)
            handler(file.space, data)

        return handle

    return {
        0x30000001: (16, 8, initialize),
        0x4B: (8, 4, pin_process),
        0x19: (32, 28, on_space(register_space)),
        0x1A: (20, 16, on_space(unregister_space)),
        0x1B: (56, 48, on_space(register_channel)),
        0x1C: (sizes.uvm_unregister_channel, sizes.uvm_unregister_channel - 4, on_space(unregister_channel)),
        0x21: (sizes.uvm_map, sizes.uvm_map - 4, on_space(map_allocation)),
        0x22: (sizes.uvm_free, sizes.uvm_free - 8, on_space(free_range)),
        0x25: (40, 36, on_space(register_gpu)),
        0x26: (20, 16, on_space(unregister_gpu)),
        0x49: (24, 16, on_space(create_range)),
    }
