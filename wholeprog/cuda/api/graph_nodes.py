"""Reading and changing the nodes of a graph, or of an executable graph."""

from __future__ import annotations

import struct
from typing import TypeVar

from cuda.bindings import runtime

from wholeprog.cuda.abi import (
    AllocationParameters,
    CudaError,
    FillParameters,
    KernelParameters,
    LaunchAttribute,
    Status,
    require,
)
from wholeprog.cuda.api.calls import call
from wholeprog.cuda.api.copies import (
    box_copy,
    copy_from_symbol,
    copy_parameters,
    copy_to_symbol,
    flat_copy,
    node_fill,
)
from wholeprog.cuda.api.graph_building import NODE_TYPES, any_work, find_graph, find_node, node_host_call
from wholeprog.cuda.api.graph_launching import find_executable, topology
from wholeprog.cuda.api.launches import (
    node_launch,
    with_attributes,
)
from wholeprog.cuda.context import Caller
from wholeprog.cuda.graphs import CudaEvent, CudaGraph, EventRecord, EventWait, GraphNode, Work
from wholeprog.cuda.operations import Allocate, Free, HostCall, QueuedCopy, QueuedFill, QueuedLaunch

_Work = TypeVar("_Work")


def _node(caller: Caller, handle: int, executable: int | None = None) -> GraphNode:
    """A graph's node, or what became of it in an executable graph."""
    node = find_node(caller, handle)
    if executable is None:
        return node
    copies = find_executable(caller, executable).graph.originals
    require(node in copies)
    return copies[node]


def _work(caller: Caller, handle: int, kind: type[_Work]) -> _Work:
    if not isinstance(work := find_node(caller, handle).work, kind):
        raise CudaError(Status.InvalidValue)
    return work


def _change(caller: Caller, node: GraphNode, work: Work) -> None:
    """Attributes are the node's and not its parameters', so a launch in clusters stays one."""
    require(type(work) is type(node.work))
    if isinstance(work, QueuedLaunch) and isinstance(node.work, QueuedLaunch):
        work = with_attributes(caller, work, node.work.attributes)
    node.work = work


@call
def cudaGraphNodeGetType(caller: Caller, node: int, out: int) -> None:
    caller.host.put(out, NODE_TYPES[type(find_node(caller, node).work)], code="i")


@call
def cudaGraphNodeGetContainingGraph(caller: Caller, node: int, out: int) -> None:
    caller.host.put(out, caller.context.handle(find_node(caller, node).graph))


@call
def cudaGraphChildGraphNodeGetGraph(caller: Caller, node: int, out: int) -> None:
    caller.host.put(out, caller.context.handle(_work(caller, node, CudaGraph)))


@call
def cudaGraphKernelNodeGetParams(caller: Caller, node: int, out: int) -> None:
    launch = _work(caller, node, QueuedLaunch)
    shape, host = launch.shape, caller.host
    values = host.place(caller.thread, launch.arguments)
    pointers = [values + span.start for span in caller.function(launch.function).arguments.spans]
    table = host.place(caller.thread, struct.pack(f"{len(pointers)}Q", *pointers))
    host.write(out, bytes(KernelParameters(launch.function, shape.grid, shape.block, shape.shared, table)))


@call
def cudaGraphMemcpyNodeGetParams(caller: Caller, node: int, out: int) -> None:
    caller.host.write(out, copy_parameters(_work(caller, node, QueuedCopy)))


@call
def cudaGraphMemsetNodeGetParams(caller: Caller, node: int, out: int) -> None:
    fill = _work(caller, node, QueuedFill)
    rows, size = fill.destination, len(fill.element)
    require(rows.depth == 1, Status.NotSupported)  # the struct has no depth
    value = int.from_bytes(fill.element, "little")
    given = FillParameters(rows.address, rows.pitch, value, size, rows.width // size, rows.height)
    caller.host.write(out, bytes(given))


@call
def cudaGraphHostNodeGetParams(caller: Caller, node: int, out: int) -> None:
    host_call = _work(caller, node, HostCall)
    caller.host.put(out, host_call.function, *host_call.arguments)


@call
def cudaGraphEventRecordNodeGetEvent(caller: Caller, node: int, out: int) -> None:
    caller.host.put(out, caller.context.handle(_work(caller, node, EventRecord).event))


@call
def cudaGraphEventWaitNodeGetEvent(caller: Caller, node: int, out: int) -> None:
    caller.host.put(out, caller.context.handle(_work(caller, node, EventWait).event))


@call
def cudaGraphMemAllocNodeGetParams(caller: Caller, node: int, out: int) -> None:
    block = _work(caller, node, Allocate).block
    given = AllocationParameters(size=block.size, pointer=block.address)
    given.allocation_type = runtime.cudaMemAllocationType.cudaMemAllocationTypePinned
    given.location_type = runtime.cudaMemLocationType.cudaMemLocationTypeDevice
    caller.host.write(out, bytes(given))


@call
def cudaGraphMemFreeNodeGetParams(caller: Caller, node: int, out: int) -> None:
    caller.host.put(out, _work(caller, node, Free).block.address)


@call
def cudaGraphKernelNodeGetAttribute(caller: Caller, node: int, attribute: int, out: int) -> None:
    require(attribute in iter(runtime.cudaLaunchAttributeID))
    attributes = _work(caller, node, QueuedLaunch).attributes
    caller.host.write(out, attributes.get(attribute, bytes(LaunchAttribute.value.size)))


@call
def cudaGraphKernelNodeSetAttribute(caller: Caller, node: int, attribute: int, value: int) -> None:
    launch = _work(caller, node, QueuedLaunch)
    attributes = {**launch.attributes, attribute: caller.host.read(value, LaunchAttribute.value.size)}
    find_node(caller, node).work = with_attributes(caller, launch, attributes)


@call
def cudaGraphKernelNodeCopyAttributes(caller: Caller, to: int, source: int) -> None:
    attributes = _work(caller, source, QueuedLaunch).attributes
    find_node(caller, to).work = with_attributes(caller, _work(caller, to, QueuedLaunch), attributes)


@call
def cudaGraphNodeSetEnabled(caller: Caller, executable: int, node: int, enabled: int) -> None:
    _node(caller, node, executable).enabled = bool(enabled)


@call
def cudaGraphNodeGetEnabled(caller: Caller, executable: int, node: int, out: int) -> None:
    caller.host.put(out, _node(caller, node, executable).enabled, code="I")


@call
def cudaGraphNodeSetParams(caller: Caller, node: int, parameters: int) -> None:
    _change(caller, _node(caller, node), any_work(caller, parameters))


@call
def cudaGraphExecNodeSetParams(caller: Caller, executable: int, node: int, parameters: int) -> None:
    _change(caller, _node(caller, node, executable), any_work(caller, parameters))


@call
def cudaGraphKernelNodeSetParams(caller: Caller, node: int, parameters: int) -> None:
    _change(caller, _node(caller, node), node_launch(caller, parameters))


@call
def cudaGraphExecKernelNodeSetParams(caller: Caller, executable: int, node: int, parameters: int) -> None:
    _change(caller, _node(caller, node, executable), node_launch(caller, parameters))


@call
def cudaGraphMemcpyNodeSetParams(caller: Caller, node: int, parameters: int) -> None:
    _change(caller, _node(caller, node), box_copy(caller, parameters))


@call
def cudaGraphExecMemcpyNodeSetParams(caller: Caller, executable: int, node: int, parameters: int) -> None:
    _change(caller, _node(caller, node, executable), box_copy(caller, parameters))


@call
def cudaGraphMemsetNodeSetParams(caller: Caller, node: int, parameters: int) -> None:
    _change(caller, _node(caller, node), node_fill(caller, parameters))


@call
def cudaGraphExecMemsetNodeSetParams(caller: Caller, executable: int, node: int, parameters: int) -> None:
    _change(caller, _node(caller, node, executable), node_fill(caller, parameters))


@call
def cudaGraphHostNodeSetParams(caller: Caller, node: int, parameters: int) -> None:
    _change(caller, _node(caller, node), node_host_call(caller, parameters))


@call
def cudaGraphExecHostNodeSetParams(caller: Caller, executable: int, node: int, parameters: int) -> None:
    _change(caller, _node(caller, node, executable), node_host_call(caller, parameters))


@call
def cudaGraphMemcpyNodeSetParams1D(
    caller: Caller, node: int, to: int, source: int, size: int, kind: int
) -> None:
    _change(caller, _node(caller, node), flat_copy(caller, to, source, size, kind))


@call
def cudaGraphExecMemcpyNodeSetParams1D(
    caller: Caller, executable: int, node: int, to: int, source: int, size: int, kind: int
) -> None:
    _change(caller, _node(caller, node, executable), flat_copy(caller, to, source, size, kind))


@call
def cudaGraphMemcpyNodeSetParamsToSymbol(
    caller: Caller, node: int, symbol: int, source: int, size: int, offset: int, kind: int
) -> None:
    _change(caller, _node(caller, node), copy_to_symbol(caller, symbol, source, size, offset, kind))


@call
def cudaGraphExecMemcpyNodeSetParamsToSymbol(
    caller: Caller, executable: int, node: int, symbol: int, source: int, size: int, offset: int, kind: int
) -> None:
    copy = copy_to_symbol(caller, symbol, source, size, offset, kind)
    _change(caller, _node(caller, node, executable), copy)


@call
def cudaGraphMemcpyNodeSetParamsFromSymbol(
    caller: Caller, node: int, to: int, symbol: int, size: int, offset: int, kind: int
) -> None:
    _change(caller, _node(caller, node), copy_from_symbol(caller, to, symbol, size, offset, kind))


@call
def cudaGraphExecMemcpyNodeSetParamsFromSymbol(
    caller: Caller, executable: int, node: int, to: int, symbol: int, size: int, offset: int, kind: int
) -> None:
    _change(caller, _node(caller, node, executable), copy_from_symbol(caller, to, symbol, size, offset, kind))


@call
def cudaGraphEventRecordNodeSetEvent(caller: Caller, node: int, event: int) -> None:
    _change(caller, _node(caller, node), EventRecord(caller.origin, caller.context.find(CudaEvent, event)))


@call
def cudaGraphExecEventRecordNodeSetEvent(caller: Caller, executable: int, node: int, event: int) -> None:
    record = EventRecord(caller.origin, caller.context.find(CudaEvent, event))
    _change(caller, _node(caller, node, executable), record)


@call
def cudaGraphEventWaitNodeSetEvent(caller: Caller, node: int, event: int) -> None:
    _change(caller, _node(caller, node), EventWait(caller.context.find(CudaEvent, event)))


@call
def cudaGraphExecEventWaitNodeSetEvent(caller: Caller, executable: int, node: int, event: int) -> None:
    _change(caller, _node(caller, node, executable), EventWait(caller.context.find(CudaEvent, event)))


@call
def cudaGraphExecChildGraphNodeSetParams(caller: Caller, executable: int, handle: int, child: int) -> None:
    node, new = _node(caller, handle, executable), find_graph(caller, child)
    require(isinstance(node.work, CudaGraph) and topology(node.work) == topology(new))
    node.work = new.copy()
