"""Changing nodes, and instantiating, updating and launching graphs."""

from __future__ import annotations

from wholeprog.cuda.abi import CudaError, Status, require, unsupported
from wholeprog.cuda.api.calls import call
from wholeprog.cuda.api.copies import box_copy, flat_copy, node_fill
from wholeprog.cuda.api.graph_building import any_work, find_graph, find_node, node_host_call
from wholeprog.cuda.api.launches import node_launch
from wholeprog.cuda.context import Caller
from wholeprog.cuda.graphs import CudaGraph, Executable, GraphNode, Work

_DEVICE_LAUNCH = 4  # cudaGraphInstantiateFlagDeviceLaunch
_UPDATED, _TOPOLOGY_CHANGED, _NODE_TYPE_CHANGED = 0, 2, 3  # cudaGraphExecUpdateResult


def _executable(caller: Caller, handle: int) -> Executable:
    return caller.context.find(Executable, handle, Status.InvalidValue)


def _node(caller: Caller, handle: int, executable: int | None = None) -> GraphNode:
    """A graph's node, or what became of it in an executable graph."""
    node = find_node(caller, handle)
    if executable is None:
        return node
    copies = _executable(caller, executable).graph.originals
    require(node in copies)
    return copies[node]


def _change(node: GraphNode, work: Work) -> None:
    require(type(work) is type(node.work))
    node.work = work


@call
def cudaGraphInstantiate(caller: Caller, out: int, graph: int, flags: int) -> None:
    if flags & _DEVICE_LAUNCH:
        raise unsupported("launching a graph from the device")
    copy = find_graph(caller, graph).copy()
    copy.in_order()  # a cycle is refused now, and not at the first launch
    caller.host.put(out, caller.context.handle(Executable(copy, flags)))


@call
def cudaGraphInstantiateWithFlags(caller: Caller, out: int, graph: int, flags: int) -> None:
    cudaGraphInstantiate(caller, out, graph, flags)


@call
def cudaGraphInstantiateWithParams(caller: Caller, out: int, graph: int, parameters: int) -> None:
    """The struct's words are flags and a stream, and then two that report a failure."""
    cudaGraphInstantiate(caller, out, graph, caller.host.numbers(parameters, 1)[0])
    caller.host.put(parameters + 16, 0, 0)


@call
def cudaGraphExecGetFlags(caller: Caller, executable: int, out: int) -> None:
    caller.host.put(out, _executable(caller, executable).flags)


@call
def cudaGraphExecDestroy(caller: Caller, executable: int) -> None:
    caller.context.forget(_executable(caller, executable))


@call
def cudaGraphUpload(caller: Caller, executable: int, stream: int) -> None:
    """A graph is never kept on the device, so there is nothing to send ahead."""
    _executable(caller, executable)
    caller.stream(stream)


@call
def cudaGraphLaunch(caller: Caller, handle: int, stream_handle: int) -> None:
    executable, stream = _executable(caller, handle), caller.stream(stream_handle)
    if stream.capture:
        caller.streams.enqueue(stream, executable.graph.copy())
    else:
        caller.streams.enqueue(stream, executable.graph, executable.clock)
        executable.clock = stream.clock


def _topology(graph: CudaGraph) -> list[list[int]]:
    positions = {node: position for position, node in enumerate(graph.nodes)}
    return [[positions[parent] for parent in node.parents] for node in graph.nodes]


@call
def cudaGraphExecUpdate(caller: Caller, executable: int, graph: int, out: int) -> None:
    old, new = _executable(caller, executable).graph, find_graph(caller, graph)
    result, culprit = _UPDATED, 0
    if _topology(old) != _topology(new):
        result = _TOPOLOGY_CHANGED
    elif changed := [
        b for a, b in zip(old.nodes, new.nodes, strict=True) if type(a.work) is not type(b.work)
    ]:
        result, culprit = _NODE_TYPE_CHANGED, caller.context.handle(changed[0])
    if out:
        caller.host.put(out, result, culprit, 0)
    if result != _UPDATED:
        raise CudaError(Status.GraphExecUpdateFailure)
    for node, copy in zip(old.nodes, new.copy().nodes, strict=True):
        node.work = copy.work


@call
def cudaGraphNodeSetEnabled(caller: Caller, executable: int, node: int, enabled: int) -> None:
    _node(caller, node, executable).enabled = bool(enabled)


@call
def cudaGraphNodeGetEnabled(caller: Caller, executable: int, node: int, out: int) -> None:
    caller.host.put(out, _node(caller, node, executable).enabled, code="I")


@call
def cudaGraphNodeSetParams(caller: Caller, node: int, parameters: int) -> None:
    _change(_node(caller, node), any_work(caller, parameters))


@call
def cudaGraphExecNodeSetParams(caller: Caller, executable: int, node: int, parameters: int) -> None:
    _change(_node(caller, node, executable), any_work(caller, parameters))


@call
def cudaGraphKernelNodeSetParams(caller: Caller, node: int, parameters: int) -> None:
    _change(_node(caller, node), node_launch(caller, parameters))


@call
def cudaGraphExecKernelNodeSetParams(caller: Caller, executable: int, node: int, parameters: int) -> None:
    _change(_node(caller, node, executable), node_launch(caller, parameters))


@call
def cudaGraphMemcpyNodeSetParams(caller: Caller, node: int, parameters: int) -> None:
    _change(_node(caller, node), box_copy(caller, parameters))


@call
def cudaGraphExecMemcpyNodeSetParams(caller: Caller, executable: int, node: int, parameters: int) -> None:
    _change(_node(caller, node, executable), box_copy(caller, parameters))


@call
def cudaGraphMemsetNodeSetParams(caller: Caller, node: int, parameters: int) -> None:
    _change(_node(caller, node), node_fill(caller, parameters))


@call
def cudaGraphExecMemsetNodeSetParams(caller: Caller, executable: int, node: int, parameters: int) -> None:
    _change(_node(caller, node, executable), node_fill(caller, parameters))


@call
def cudaGraphHostNodeSetParams(caller: Caller, node: int, parameters: int) -> None:
    _change(_node(caller, node), node_host_call(caller, parameters))


@call
def cudaGraphExecHostNodeSetParams(caller: Caller, executable: int, node: int, parameters: int) -> None:
    _change(_node(caller, node, executable), node_host_call(caller, parameters))


@call
def cudaGraphMemcpyNodeSetParams1D(
    caller: Caller, node: int, to: int, source: int, size: int, kind: int
) -> None:
    _change(_node(caller, node), flat_copy(caller, to, source, size, kind))


@call
def cudaGraphExecMemcpyNodeSetParams1D(
    caller: Caller, executable: int, node: int, to: int, source: int, size: int, kind: int
) -> None:
    _change(_node(caller, node, executable), flat_copy(caller, to, source, size, kind))
