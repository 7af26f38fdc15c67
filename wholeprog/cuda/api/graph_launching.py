"""Instantiating, updating and launching graphs."""

from __future__ import annotations

from wholeprog.cuda.abi import CudaError, Status, unsupported
from wholeprog.cuda.api.calls import call
from wholeprog.cuda.api.graph_building import find_graph
from wholeprog.cuda.context import Caller
from wholeprog.cuda.graphs import CudaGraph, Executable

_DEVICE_LAUNCH = 4  # cudaGraphInstantiateFlagDeviceLaunch
_UPDATED, _TOPOLOGY_CHANGED, _NODE_TYPE_CHANGED = 0, 2, 3  # cudaGraphExecUpdateResult


def find_executable(caller: Caller, handle: int) -> Executable:
    return caller.context.find(Executable, handle, Status.InvalidValue)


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
    caller.host.put(out, find_executable(caller, executable).flags)


@call
def cudaGraphExecDestroy(caller: Caller, executable: int) -> None:
    caller.context.forget(find_executable(caller, executable))


@call
def cudaGraphUpload(caller: Caller, executable: int, stream: int) -> None:
    """A graph is never kept on the device, so there is nothing to send ahead."""
    find_executable(caller, executable)
    caller.stream(stream)


@call
def cudaGraphLaunch(caller: Caller, handle: int, stream_handle: int) -> None:
    executable, stream = find_executable(caller, handle), caller.stream(stream_handle)
    if stream.capture:
        caller.streams.enqueue(stream, executable.graph.copy())
    else:
        caller.streams.enqueue(stream, executable.graph, executable.clock)
        executable.clock = stream.clock


def topology(graph: CudaGraph) -> list[list[int]]:
    positions = {node: position for position, node in enumerate(graph.nodes)}
    return [[positions[parent] for parent in node.parents] for node in graph.nodes]


@call
def cudaGraphExecUpdate(caller: Caller, executable: int, graph: int, out: int) -> None:
    old, new = find_executable(caller, executable).graph, find_graph(caller, graph)
    result, culprit = _UPDATED, 0
    if topology(old) != topology(new):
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
def cudaGraphExecGetId(caller: Caller, executable: int, out: int) -> None:
    find_executable(caller, executable)
    caller.host.put(out, executable, code="I")
