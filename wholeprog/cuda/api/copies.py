"""Copies and fills. Which of them make the host wait is in CUDA's "API synchronization behavior"."""

from __future__ import annotations

from dataclasses import replace

from wholeprog.cuda.abi import (
    CopyParameters,
    Extent,
    ExtentBytes,
    FillParameters,
    PeerCopyParameters,
    PitchedBytes,
    PitchedPointer,
    Position,
    Signed,
    Status,
    require,
    unsupported,
)
from wholeprog.cuda.api.calls import call
from wholeprog.cuda.api.devices import MOST_PITCH, require_device
from wholeprog.cuda.api.memory import invalid_pointer
from wholeprog.cuda.blocks import ADDRESSES, BlockKind
from wholeprog.cuda.context import Caller
from wholeprog.cuda.operations import QueuedCopy, QueuedFill, Rows
from wholeprog.cuda.streams import CudaStream

# cudaMemcpyKind. As under unified addressing, the pointers say where memory is, and the kind must allow it.
_HOST_TO_HOST, _HOST_TO_DEVICE, _DEVICE_TO_HOST, _DEVICE_TO_DEVICE, _INFERRED = range(5)


def _located(caller: Caller, rows: Rows, *, on_device: bool) -> Rows:
    """The rows with their address turned into a block and an offset, unless they are pageable memory."""
    found = caller.blocks.find(rows.start)
    if not found:
        if on_device or not rows.start or rows.start in ADDRESSES:
            raise invalid_pointer(caller, rows.start)
        return rows
    rows = replace(rows, block=found[0], start=found[1])
    require(rows.end <= found[0].size)
    return rows


def make_copy(caller: Caller, destination: Rows, source: Rows, kind: int) -> QueuedCopy | None:
    """From rows that start at addresses. None if there are no bytes to copy."""
    require(_HOST_TO_HOST <= kind <= _INFERRED, Status.InvalidMemcpyDirection)
    for rows in (destination, source):
        require(
            rows.height * rows.depth <= 1 or rows.width <= rows.pitch <= MOST_PITCH, Status.InvalidPitchValue
        )
    if not source.size:
        return None
    return QueuedCopy(
        caller.origin,
        _located(caller, source, on_device=kind in (_DEVICE_TO_HOST, _DEVICE_TO_DEVICE)),
        _located(caller, destination, on_device=kind in (_HOST_TO_DEVICE, _DEVICE_TO_DEVICE)),
        kind,
    )


def flat_copy(caller: Caller, destination: int, source: int, size: int, kind: int) -> QueuedCopy | None:
    return make_copy(caller, Rows(None, destination, size), Rows(None, source, size), kind)


def _box(pointer: PitchedPointer, position: Position, extent: Extent) -> Rows:
    layer_pitch = pointer.pitch * pointer.height
    start = pointer.pointer + position.z * layer_pitch + position.y * pointer.pitch + position.x
    require(extent.depth <= 1 or position.y + extent.height <= pointer.height)
    return Rows(None, start, extent.width, extent.height, extent.depth, pointer.pitch, layer_pitch)


def _box_copy(caller: Caller, given: CopyParameters) -> QueuedCopy | None:
    if given.source_array or given.destination_array:
        raise unsupported("a copy to or from a cudaArray")
    destination = _box(given.destination, given.destination_position, given.extent)
    copy = make_copy(caller, destination, _box(given.source, given.source_position, given.extent), given.kind)
    return copy and replace(copy, box=bytes(given))


def box_copy(caller: Caller, parameters: int) -> QueuedCopy | None:
    return _box_copy(caller, caller.host.get(CopyParameters, parameters))


def copy_parameters(copy: QueuedCopy) -> bytes:
    """The cudaMemcpy3DParms that would make this copy."""
    source, destination = (
        PitchedPointer(rows.address, rows.pitch or rows.width, rows.width, rows.height)
        for rows in (copy.source, copy.destination)
    )
    extent = Extent(copy.source.width, copy.source.height, copy.source.depth)
    return copy.box or bytes(
        CopyParameters(source=source, destination=destination, extent=extent, kind=copy.kind)
    )


def _symbol_address(caller: Caller, symbol: int, size: int, offset: int) -> int:
    block, start, most = caller.variable(symbol)
    require(offset + size <= most)
    return block.address + start + offset


def copy_to_symbol(
    caller: Caller, symbol: int, source: int, size: int, offset: int, kind: int
) -> QueuedCopy | None:
    require(kind in (_HOST_TO_DEVICE, _DEVICE_TO_DEVICE, _INFERRED), Status.InvalidMemcpyDirection)
    return flat_copy(caller, _symbol_address(caller, symbol, size, offset), source, size, kind)


def copy_from_symbol(
    caller: Caller, to: int, symbol: int, size: int, offset: int, kind: int
) -> QueuedCopy | None:
    require(kind in (_DEVICE_TO_HOST, _DEVICE_TO_DEVICE, _INFERRED), Status.InvalidMemcpyDirection)
    return flat_copy(caller, to, _symbol_address(caller, symbol, size, offset), size, kind)


def _make_fill(caller: Caller, rows: Rows, value: int, element_bytes: int = 1) -> QueuedFill | None:
    require(rows.height * rows.depth <= 1 or rows.width <= rows.pitch)
    element = value.to_bytes(8, "little")[:element_bytes]
    return QueuedFill(caller.origin, _located(caller, rows, on_device=True), element) if rows.size else None


def node_fill(caller: Caller, parameters: int) -> QueuedFill | None:
    given = caller.host.get(FillParameters, parameters)
    require(given.element_bytes in (1, 2, 4))
    rows = Rows(None, given.destination, given.width * given.element_bytes, given.height, 1, given.pitch)
    return _make_fill(caller, rows, given.value, given.element_bytes)


def _send_copy(
    caller: Caller, copy: QueuedCopy | None, stream: CudaStream, *, asynchronous: bool = False
) -> None:
    if copy is None:
        return
    source, destination = copy.source.block, copy.destination.block
    engine = caller.context.backlog.engine
    if asynchronous:
        waits = destination is None and not stream.capture
        if source is None and not stream.capture:
            copy.staged = engine.read(copy.source)
    else:
        if stream.capture:
            raise stream.capture.invalidate(Status.StreamCaptureUnsupported)
        waits = any(not each or each.host_address for each in (source, destination))
    for rows in (copy.source, copy.destination):
        if rows.block is None:  # a bad pointer fails this call, and not whichever finds the copy waiting
            caller.host.read(rows.start, 1)
            caller.host.read(rows.end - 1, 1)
    caller.streams.enqueue(stream, copy)
    if waits:
        caller.streams.wait(stream.clock)
    elif engine.host_races and not stream.capture:
        engine.host_races.watch(caller.thread, copy, filter(None, [destination]))
        if source and source.host_address and source.allocation:
            engine.host_races.watch_source(copy, engine.read(copy.source))


def _send_fill(
    caller: Caller, fill: QueuedFill | None, stream: CudaStream, *, asynchronous: bool = False
) -> None:
    if fill:
        caller.streams.enqueue(stream, fill)
        assert fill.destination.block
        on_host = fill.destination.block.kind in (BlockKind.PINNED, BlockKind.REGISTERED, BlockKind.MANAGED)
        if on_host and not asynchronous and not stream.capture:
            caller.streams.wait(stream.clock)


@call
def cudaMemcpy(caller: Caller, to: int, source: int, size: int, kind: int) -> None:
    _send_copy(caller, flat_copy(caller, to, source, size, kind), caller.stream())


@call
def cudaMemcpyAsync(caller: Caller, to: int, source: int, size: int, kind: int, stream: int) -> None:
    _send_copy(caller, flat_copy(caller, to, source, size, kind), caller.stream(stream), asynchronous=True)


@call
def cudaMemcpyBatchAsync(
    caller: Caller, destinations: int, sources: int, sizes: int, count: int,
    attributes: int, attribute_starts: int, attribute_count: int, stream: int,
) -> None:  # fmt: skip
    """The attributes allow the copies to be reordered or overlapped, and one after another satisfies all."""
    columns = (caller.host.numbers(each, count) for each in (destinations, sources, sizes))
    for to, source, size in zip(*columns, strict=True):
        cudaMemcpyAsync(caller, to, source, size, _INFERRED, stream)


@call
def cudaMemcpyPeer(
    caller: Caller, to: int, to_device: Signed, source: int, device: Signed, size: int
) -> None:
    require_device(to_device or device)
    cudaMemcpy(caller, to, source, size, _DEVICE_TO_DEVICE)


@call
def cudaMemcpyPeerAsync(
    caller: Caller, to: int, to_device: Signed, source: int, device: Signed, size: int, stream: int
) -> None:
    require_device(to_device or device)
    cudaMemcpyAsync(caller, to, source, size, _DEVICE_TO_DEVICE, stream)


def _plane_copy(
    caller: Caller, to: int, to_pitch: int, source: int, pitch: int, width: int, height: int, kind: int
) -> QueuedCopy | None:
    require(width <= min(pitch, to_pitch), Status.InvalidPitchValue)
    plane = Rows(None, source, width, height, 1, pitch)
    return make_copy(caller, replace(plane, start=to, pitch=to_pitch), plane, kind)


@call
def cudaMemcpy2D(
    caller: Caller, to: int, to_pitch: int, source: int, pitch: int, width: int, height: int, kind: int
) -> None:
    _send_copy(caller, _plane_copy(caller, to, to_pitch, source, pitch, width, height, kind), caller.stream())


@call
def cudaMemcpy2DAsync(
    caller: Caller,
    to: int,
    to_pitch: int,
    source: int,
    pitch: int,
    width: int,
    height: int,
    kind: int,
    stream: int,
) -> None:
    copy = _plane_copy(caller, to, to_pitch, source, pitch, width, height, kind)
    _send_copy(caller, copy, caller.stream(stream), asynchronous=True)


@call
def cudaMemcpy3D(caller: Caller, parameters: int) -> None:
    _send_copy(caller, box_copy(caller, parameters), caller.stream())


@call
def cudaMemcpy3DAsync(caller: Caller, parameters: int, stream: int) -> None:
    _send_copy(caller, box_copy(caller, parameters), caller.stream(stream), asynchronous=True)


def _peer_copy(caller: Caller, parameters: int) -> QueuedCopy | None:
    given = caller.host.get(PeerCopyParameters, parameters)
    require_device(given.source_device or given.destination_device)
    same = {name: getattr(given, name) for name, *_ in CopyParameters._fields_ if name != "kind"}
    return _box_copy(caller, CopyParameters(**same, kind=_DEVICE_TO_DEVICE))


@call
def cudaMemcpy3DPeer(caller: Caller, parameters: int) -> None:
    _send_copy(caller, _peer_copy(caller, parameters), caller.stream())


@call
def cudaMemcpy3DPeerAsync(caller: Caller, parameters: int, stream: int) -> None:
    _send_copy(caller, _peer_copy(caller, parameters), caller.stream(stream), asynchronous=True)


@call
def cudaMemcpyToSymbol(caller: Caller, symbol: int, source: int, size: int, offset: int, kind: int) -> None:
    _send_copy(caller, copy_to_symbol(caller, symbol, source, size, offset, kind), caller.stream())


@call
def cudaMemcpyToSymbolAsync(
    caller: Caller, symbol: int, source: int, size: int, offset: int, kind: int, stream: int
) -> None:
    copy = copy_to_symbol(caller, symbol, source, size, offset, kind)
    _send_copy(caller, copy, caller.stream(stream), asynchronous=True)


@call
def cudaMemcpyFromSymbol(caller: Caller, to: int, symbol: int, size: int, offset: int, kind: int) -> None:
    _send_copy(caller, copy_from_symbol(caller, to, symbol, size, offset, kind), caller.stream())


@call
def cudaMemcpyFromSymbolAsync(
    caller: Caller, to: int, symbol: int, size: int, offset: int, kind: int, stream: int
) -> None:
    copy = copy_from_symbol(caller, to, symbol, size, offset, kind)
    _send_copy(caller, copy, caller.stream(stream), asynchronous=True)


@call
def cudaMemset(caller: Caller, to: int, value: int, size: int) -> None:
    _send_fill(caller, _make_fill(caller, Rows(None, to, size), value), caller.stream())


@call
def cudaMemsetAsync(caller: Caller, to: int, value: int, size: int, stream: int) -> None:
    _send_fill(
        caller, _make_fill(caller, Rows(None, to, size), value), caller.stream(stream), asynchronous=True
    )


@call
def cudaMemset2D(caller: Caller, to: int, pitch: int, value: int, width: int, height: int) -> None:
    _send_fill(caller, _make_fill(caller, Rows(None, to, width, height, 1, pitch), value), caller.stream())


@call
def cudaMemset2DAsync(
    caller: Caller, to: int, pitch: int, value: int, width: int, height: int, stream: int
) -> None:
    fill = _make_fill(caller, Rows(None, to, width, height, 1, pitch), value)
    _send_fill(caller, fill, caller.stream(stream), asynchronous=True)


def _box_fill(caller: Caller, pointer: bytes, value: int, extent: bytes) -> QueuedFill | None:
    rows = _box(PitchedPointer.from_buffer_copy(pointer), Position(), Extent.from_buffer_copy(extent))
    return _make_fill(caller, rows, value)


@call
def cudaMemset3D(caller: Caller, pointer: PitchedBytes, value: int, extent: ExtentBytes) -> None:
    _send_fill(caller, _box_fill(caller, pointer, value, extent), caller.stream())


@call
def cudaMemset3DAsync(
    caller: Caller, pointer: PitchedBytes, value: int, extent: ExtentBytes, stream: int
) -> None:
    _send_fill(caller, _box_fill(caller, pointer, value, extent), caller.stream(stream), asynchronous=True)
