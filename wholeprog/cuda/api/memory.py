"""Allocating and freeing: device, pitched, pinned, managed, registered and stream-ordered memory."""

from __future__ import annotations

from cuda.bindings import runtime

from wholeprog.cuda.abi import (
    CudaError,
    Extent,
    ExtentBytes,
    LocationBytes,
    PointerAttributes,
    Signed,
    Status,
    require,
    unsupported,
)
from wholeprog.cuda.api.calls import call
from wholeprog.cuda.api.devices import ALLOCATION_ALIGNMENT, require_device
from wholeprog.cuda.blocks import BlockKind, MemoryBlock, MemoryPool
from wholeprog.cuda.context import Caller
from wholeprog.cuda.engine import USE_AFTER_FREE
from wholeprog.cuda.operations import Allocate, Free
from wholeprog.cuda.reports import describe_call, describe_place
from wholeprog.encoding.targets import round_up

_HOST, _DEVICE, _MANAGED = 1, 2, 3  # cudaMemoryType
_MEMORY_TYPES = {BlockKind.PINNED: _HOST, BlockKind.REGISTERED: _HOST, BlockKind.MANAGED: _MANAGED}
_NO_DEVICE = -2  # cudaInvalidDeviceId
_POOL_SWITCHES = (1, 2, 3)  # the members of cudaMemPoolAttr that are an int, and start as 1
_RELEASE_THRESHOLD = 4
_ACCESS_BYTES = 12  # of a cudaMemAccessDesc
_FULL_ACCESS = runtime.cudaMemAccessFlags.cudaMemAccessFlagsProtReadWrite
_POOL_USAGE, _POOL_PEAKS = (5, 7), (6, 8)


def invalid_pointer(caller: Caller, address: int) -> CudaError:
    """For a pointer that CUDA refuses. Under --check, one into freed memory is a finding too."""
    block = caller.blocks.nearest(address) if caller.context.settings.checks else None
    if block and block.freed:
        place = describe_place(caller.host, block, address - block.address)
        message = f"{USE_AFTER_FREE}: {describe_call(caller.host, caller.origin)}\n  {place}"
        caller.context.reporter.finding(message, caller.origin)
    return CudaError(Status.InvalidValue)


def block_at(caller: Caller, address: int, *kinds: BlockKind) -> MemoryBlock:
    """The block of one of these kinds that starts there."""
    found = caller.blocks.find(address)
    if not found or found[1] or found[0].kind not in kinds:
        raise invalid_pointer(caller, address)
    return found[0]


def _allocate(caller: Caller, out: int, kind: BlockKind, size: int, flags: int = 0) -> None:
    caller.refuse_during_capture()
    caller.host.put(out, 0)
    if size:
        block = caller.allocate(kind, size, shared=kind is not BlockKind.DEVICE)
        block.flags = flags
        caller.host.put(out, block.address)


def _free(caller: Caller, address: int, *kinds: BlockKind) -> None:
    if address:
        caller.refuse_during_capture()
        block = block_at(caller, address, *kinds)
        caller.streams.wait(caller.streams.everything)
        if block.allocation is None:
            raise invalid_pointer(caller, address)
        _leave_pool(block)
        caller.free(block)


@call
def cudaMalloc(caller: Caller, out: int, size: int) -> None:
    _allocate(caller, out, BlockKind.DEVICE, size)


@call
def cudaMallocManaged(caller: Caller, out: int, size: int, flags: int) -> None:
    require(flags in (runtime.cudaMemAttachGlobal, runtime.cudaMemAttachHost))
    _allocate(caller, out, BlockKind.MANAGED, size)


@call
def cudaMallocHost(caller: Caller, out: int, size: int) -> None:
    _allocate(caller, out, BlockKind.PINNED, size)


@call
def cudaHostAlloc(caller: Caller, out: int, size: int, flags: int) -> None:
    require(flags < 2 * runtime.cudaHostAllocWriteCombined)
    _allocate(caller, out, BlockKind.PINNED, size, flags)


@call
def cudaMallocPitch(caller: Caller, out: int, pitch_out: int, width: int, height: int) -> None:
    pitch = round_up(width, ALLOCATION_ALIGNMENT)
    cudaMalloc(caller, out, pitch * height)
    caller.host.put(pitch_out, pitch)


@call
def cudaMalloc3D(caller: Caller, out: int, extent: ExtentBytes) -> None:
    shape = Extent.from_buffer_copy(extent)
    cudaMallocPitch(caller, out, out + 8, shape.width, shape.height * shape.depth)
    caller.host.put(out + 16, shape.width, shape.height)


@call
def cudaFree(caller: Caller, address: int) -> None:
    _free(caller, address, BlockKind.DEVICE, BlockKind.MANAGED)


@call
def cudaFreeHost(caller: Caller, address: int) -> None:
    _free(caller, address, BlockKind.PINNED)


@call
def cudaHostRegister(caller: Caller, address: int, size: int, flags: int) -> None:
    require(address and size)
    taken = (each for each in caller.blocks.live() if each.host_address)
    overlap = any(address - each.size < (each.host_address or 0) < address + size for each in taken)
    require(not overlap, Status.HostMemoryAlreadyRegistered)
    caller.host.read(address, 1)
    caller.host.read(address + size - 1, 1)
    block = caller.blocks.reserve(BlockKind.REGISTERED, size, caller.origin)
    block.host_address, block.flags = address, flags
    caller.blocks.map(block)


@call
def cudaHostUnregister(caller: Caller, address: int) -> None:
    require(caller.blocks.find(address), Status.HostMemoryNotRegistered)
    _free(caller, address, BlockKind.REGISTERED)


def _host_block(caller: Caller, address: int) -> tuple[MemoryBlock, int]:
    found = caller.blocks.find(address)
    if not found or not found[0].host_address:
        raise invalid_pointer(caller, address)
    return found


def _device_pointer(caller: Caller, block: MemoryBlock, offset: int) -> int:
    if block.kind is BlockKind.REGISTERED:
        caller.context.backlog.engine.mirrored.add(block)
    return block.address + offset


@call
def cudaHostGetDevicePointer(caller: Caller, out: int, address: int, flags: int) -> None:
    require(not flags)
    caller.host.put(out, _device_pointer(caller, *_host_block(caller, address)))


@call
def cudaHostGetFlags(caller: Caller, out: int, address: int) -> None:
    caller.host.put(out, _host_block(caller, address)[0].flags, code="I")


@call
def cudaPointerGetAttributes(caller: Caller, out: int, address: int) -> None:
    attributes = PointerAttributes(device=_NO_DEVICE, on_host=address)
    if found := caller.blocks.find(address):
        block, offset = found
        on_host = block.host_address + offset if block.host_address else 0
        kind = _MEMORY_TYPES.get(block.kind, _MANAGED if on_host else _DEVICE)
        attributes = PointerAttributes(kind, 0, _device_pointer(caller, block, offset), on_host)
    caller.host.write(out, bytes(attributes))


def _require_managed(caller: Caller, address: int, size: int) -> None:
    """Managed memory never migrates here, so a hint about it only has to be valid."""
    block, offset = _host_block(caller, address)
    require(block.kind in (BlockKind.MANAGED, BlockKind.MODULE) and offset + size <= block.size)


@call
def cudaMemPrefetchAsync(
    caller: Caller, address: int, size: int, location: LocationBytes, flags: int, stream: int
) -> None:
    caller.stream(stream)
    _require_managed(caller, address, size)


@call
def cudaMemAdvise(caller: Caller, address: int, size: int, advice: int, location: LocationBytes) -> None:
    require(advice in iter(runtime.cudaMemoryAdvise))
    _require_managed(caller, address, size)


@call
def cudaStreamAttachMemAsync(caller: Caller, stream: int, address: int, size: int, flags: int) -> None:
    caller.stream(stream)
    _require_managed(caller, address, size)


def _pool(caller: Caller, which: str) -> int:
    """The handle of the device's "default" or "current" pool."""
    options = caller.context.options
    if "default" not in options:
        options["default"] = options["current"] = caller.context.handle(MemoryPool())
    return options[which]


def _leave_pool(block: MemoryBlock) -> None:
    if block.pool:
        block.pool.used -= block.size
        block.pool = None


def graph_block(caller: Caller, size: int) -> MemoryBlock:
    """Memory that a node allocates. Its address is fixed now, and it is mapped while the graph runs."""
    require(size)
    block = caller.allocate(BlockKind.DEVICE, size)
    block.in_graph = True
    return block


@call
def cudaMallocFromPoolAsync(caller: Caller, out: int, size: int, pool: int, stream: int) -> None:
    found, queue = caller.context.find(MemoryPool, pool, Status.InvalidValue), caller.stream(stream)
    caller.host.put(out, 0)
    if not size:
        return
    if queue.capture:
        block = graph_block(caller, size)
    else:
        block = caller.allocate(BlockKind.DEVICE, size)
        block.pool, found.used = found, found.used + size
        found.peak = max(found.peak, found.used)
    caller.streams.enqueue(queue, Allocate(caller.origin, block))
    caller.host.put(out, block.address)


@call
def cudaMallocAsync(caller: Caller, out: int, size: int, stream: int) -> None:
    cudaMallocFromPoolAsync(caller, out, size, _pool(caller, "current"), stream)


@call
def cudaFreeAsync(caller: Caller, address: int, stream: int) -> None:
    if address:
        block, queue = block_at(caller, address, BlockKind.DEVICE), caller.stream(stream)
        require(block.in_graph or not queue.capture)
        _leave_pool(block)
        caller.streams.enqueue(queue, Free(caller.origin, block))


@call
def cudaDeviceGetDefaultMemPool(caller: Caller, out: int, device: Signed) -> None:
    require_device(device)
    caller.host.put(out, _pool(caller, "default"))


@call
def cudaDeviceGetMemPool(caller: Caller, out: int, device: Signed) -> None:
    require_device(device)
    caller.host.put(out, _pool(caller, "current"))


@call
def cudaDeviceSetMemPool(caller: Caller, device: Signed, pool: int) -> None:
    require_device(device)
    caller.context.find(MemoryPool, pool, Status.InvalidValue)
    _pool(caller, "default")
    caller.context.options["current"] = pool


@call
def cudaMemPoolCreate(caller: Caller, out: int, properties: int) -> None:
    _, shareable, location, device = caller.host.numbers(properties, 4, "i")
    if shareable or location != runtime.cudaMemLocationType.cudaMemLocationTypeDevice:
        raise unsupported("a pool that is shared with other processes, or lies in the host's memory,")
    require_device(device)
    caller.host.put(out, caller.context.handle(MemoryPool()))


@call
def cudaMemPoolDestroy(caller: Caller, pool: int) -> None:
    require(pool != _pool(caller, "default"))
    caller.context.forget(caller.context.find(MemoryPool, pool, Status.InvalidValue))
    if pool == _pool(caller, "current"):
        caller.context.options["current"] = _pool(caller, "default")


@call
def cudaMemPoolTrimTo(caller: Caller, pool: int, kept_bytes: int) -> None:
    caller.context.find(MemoryPool, pool, Status.InvalidValue)


def _require_the_device(caller: Caller, location: int) -> None:
    kind, device = caller.host.numbers(location, 2, "i")
    if kind != runtime.cudaMemLocationType.cudaMemLocationTypeDevice:
        raise unsupported("the host's access to a pool")
    require_device(device)


@call
def cudaMemPoolSetAccess(caller: Caller, pool: int, accesses: int, count: int) -> None:
    """A device always has full access to its own pool. Each entry is a location, and then flags."""
    caller.context.find(MemoryPool, pool, Status.InvalidValue)
    for entry in range(accesses, accesses + count * _ACCESS_BYTES, _ACCESS_BYTES):
        _require_the_device(caller, entry)
        require(caller.host.numbers(entry, 3, "i")[2] == _FULL_ACCESS)


@call
def cudaMemPoolGetAccess(caller: Caller, out: int, pool: int, location: int) -> None:
    caller.context.find(MemoryPool, pool, Status.InvalidValue)
    _require_the_device(caller, location)
    caller.host.put(out, _FULL_ACCESS, code="i")


@call
def cudaDeviceGraphMemTrim(caller: Caller, device: Signed) -> None:
    require_device(device)


@call
def cudaMemPoolSetAttribute(caller: Caller, pool: int, attribute: int, value: int) -> None:
    found = caller.context.find(MemoryPool, pool, Status.InvalidValue)
    if attribute in _POOL_PEAKS:
        found.peak = found.used
        return
    require(attribute in (*_POOL_SWITCHES, _RELEASE_THRESHOLD))
    (found.options[attribute],) = caller.host.numbers(value, 1, "i" if attribute in _POOL_SWITCHES else "Q")


@call
def cudaMemPoolGetAttribute(caller: Caller, pool: int, attribute: int, out: int) -> None:
    found = caller.context.find(MemoryPool, pool, Status.InvalidValue)
    values = {
        **dict.fromkeys(_POOL_SWITCHES, 1),
        _RELEASE_THRESHOLD: 0,
        **found.options,
        **dict.fromkeys(_POOL_USAGE, found.used),
        **dict.fromkeys(_POOL_PEAKS, found.peak),
    }
    require(attribute in values)
    caller.host.put(out, values[attribute], code="i" if attribute in _POOL_SWITCHES else "Q")


@call
def cudaGetSymbolAddress(caller: Caller, out: int, symbol: int) -> None:
    block, offset, _ = caller.variable(symbol)
    caller.host.put(out, block.address + offset)


@call
def cudaGetSymbolSize(caller: Caller, out: int, symbol: int) -> None:
    caller.host.put(out, caller.variable(symbol)[2])
