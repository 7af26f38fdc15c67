"""Building graphs node by node, and listing their nodes and edges."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence

from cuda.bindings import runtime

from wholeprog.cuda.abi import AllocationParameters, CudaError, Status, require, unsupported
from wholeprog.cuda.api.calls import call
from wholeprog.cuda.api.copies import box_copy, copy_from_symbol, copy_to_symbol, flat_copy, node_fill
from wholeprog.cuda.api.launches import node_launch
from wholeprog.cuda.api.memory import block_at, graph_block
from wholeprog.cuda.api.synchronization import host_call
from wholeprog.cuda.blocks import BlockKind
from wholeprog.cuda.context import Caller
from wholeprog.cuda.graphs import CudaEvent, CudaGraph, EventRecord, EventWait, GraphNode, Work
from wholeprog.cuda.operations import Allocate, Free, HostCall, QueuedCopy, QueuedFill, QueuedLaunch

# cudaGraphNodeType.
NODE_TYPES: dict[type, int] = {
    QueuedLaunch: 0,
    QueuedCopy: 1,
    QueuedFill: 2,
    HostCall: 3,
    CudaGraph: 4,
    type(None): 5,
    EventWait: 6,
    EventRecord: 7,
    Allocate: 10,
    Free: 11,
}
_UNION_OFFSET = 16  # in cudaGraphNodeParams, and again of the copy in cudaMemcpyNodeParams
_EDGE_DATA_BYTES = 8


def find_graph(caller: Caller, handle: int) -> CudaGraph:
    return caller.context.find(CudaGraph, handle, Status.InvalidValue)


def find_node(caller: Caller, handle: int) -> GraphNode:
    return caller.context.find(GraphNode, handle, Status.InvalidValue)


def find_nodes(caller: Caller, graph: CudaGraph, address: int, count: int) -> list[GraphNode]:
    nodes = [find_node(caller, handle) for handle in caller.host.numbers(address, count)]
    require(all(node.graph is graph for node in nodes))
    return nodes


def node_host_call(caller: Caller, parameters: int) -> HostCall:
    return host_call(caller, *caller.host.numbers(parameters, 2))


def _allocation(caller: Caller, parameters: int) -> Allocate:
    block = graph_block(caller, caller.host.get(AllocationParameters, parameters).size)
    caller.host.put(parameters + AllocationParameters.pointer.offset, block.address)
    return Allocate(caller.origin, block)


def _freeing(caller: Caller, address: int) -> Free:
    block = block_at(caller, address, BlockKind.DEVICE)
    require(block.in_graph)
    return Free(caller.origin, block)


def any_work(caller: Caller, parameters: int) -> Work:
    """From a cudaGraphNodeParams."""
    (kind,), union = caller.host.numbers(parameters, 1, "i"), parameters + _UNION_OFFSET
    (first,) = caller.host.numbers(union, 1)
    makers: dict[type, Callable[[], Work]] = {
        QueuedLaunch: lambda: node_launch(caller, union),
        QueuedCopy: lambda: box_copy(caller, union + _UNION_OFFSET),
        QueuedFill: lambda: node_fill(caller, union),
        HostCall: lambda: node_host_call(caller, union),
        CudaGraph: lambda: find_graph(caller, first).copy(),
        type(None): lambda: None,
        EventWait: lambda: EventWait(caller.context.find(CudaEvent, first)),
        EventRecord: lambda: EventRecord(caller.origin, caller.context.find(CudaEvent, first)),
        Allocate: lambda: _allocation(caller, union),
        Free: lambda: _freeing(caller, first),
    }
    for work_type, make in makers.items():
        if NODE_TYPES[work_type] == kind:
            return make()
    require(kind in iter(runtime.cudaGraphNodeType))
    raise unsupported(runtime.cudaGraphNodeType(kind).name)


def _add(caller: Caller, out: int, graph: int, parents: int, count: int, work: Work) -> None:
    found = find_graph(caller, graph)
    caller.host.put(out, caller.context.handle(found.add(work, find_nodes(caller, found, parents, count))))


@call
def cudaGraphCreate(caller: Caller, out: int, flags: int) -> None:
    require(not flags)
    caller.host.put(out, caller.context.handle(CudaGraph()))


@call
def cudaGraphDestroy(caller: Caller, graph: int) -> None:
    found = find_graph(caller, graph)
    for each in (found, *found.nodes):
        caller.context.forget(each)


@call
def cudaGraphClone(caller: Caller, out: int, graph: int) -> None:
    caller.host.put(out, caller.context.handle(find_graph(caller, graph).copy()))


@call
def cudaGraphNodeFindInClone(caller: Caller, out: int, node: int, clone: int) -> None:
    copy = find_graph(caller, clone).originals.get(find_node(caller, node))
    require(copy)
    caller.host.put(out, caller.context.handle(copy))


@call
def cudaGraphAddNode(
    caller: Caller, out: int, graph: int, parents: int, edge_data: int, count: int, parameters: int
) -> None:
    _add(caller, out, graph, parents, count, any_work(caller, parameters))


@call
def cudaGraphAddKernelNode(
    caller: Caller, out: int, graph: int, parents: int, count: int, parameters: int
) -> None:
    _add(caller, out, graph, parents, count, node_launch(caller, parameters))


@call
def cudaGraphAddMemcpyNode(
    caller: Caller, out: int, graph: int, parents: int, count: int, parameters: int
) -> None:
    _add(caller, out, graph, parents, count, box_copy(caller, parameters))


@call
def cudaGraphAddMemcpyNode1D(
    caller: Caller, out: int, graph: int, parents: int, count: int, to: int, source: int, size: int, kind: int
) -> None:
    _add(caller, out, graph, parents, count, flat_copy(caller, to, source, size, kind))


@call
def cudaGraphAddMemcpyNodeToSymbol(
    caller: Caller, out: int, graph: int, parents: int, count: int,
    symbol: int, source: int, size: int, offset: int, kind: int,
) -> None:  # fmt: skip
    _add(caller, out, graph, parents, count, copy_to_symbol(caller, symbol, source, size, offset, kind))


@call
def cudaGraphAddMemcpyNodeFromSymbol(
    caller: Caller, out: int, graph: int, parents: int, count: int,
    to: int, symbol: int, size: int, offset: int, kind: int,
) -> None:  # fmt: skip
    _add(caller, out, graph, parents, count, copy_from_symbol(caller, to, symbol, size, offset, kind))


@call
def cudaGraphAddMemsetNode(
    caller: Caller, out: int, graph: int, parents: int, count: int, parameters: int
) -> None:
    _add(caller, out, graph, parents, count, node_fill(caller, parameters))


@call
def cudaGraphAddHostNode(
    caller: Caller, out: int, graph: int, parents: int, count: int, parameters: int
) -> None:
    _add(caller, out, graph, parents, count, node_host_call(caller, parameters))


@call
def cudaGraphAddChildGraphNode(
    caller: Caller, out: int, graph: int, parents: int, count: int, child: int
) -> None:
    _add(caller, out, graph, parents, count, find_graph(caller, child).copy())


@call
def cudaGraphAddEmptyNode(caller: Caller, out: int, graph: int, parents: int, count: int) -> None:
    _add(caller, out, graph, parents, count, None)


@call
def cudaGraphAddEventRecordNode(
    caller: Caller, out: int, graph: int, parents: int, count: int, event: int
) -> None:
    _add(
        caller, out, graph, parents, count, EventRecord(caller.origin, caller.context.find(CudaEvent, event))
    )


@call
def cudaGraphAddEventWaitNode(
    caller: Caller, out: int, graph: int, parents: int, count: int, event: int
) -> None:
    _add(caller, out, graph, parents, count, EventWait(caller.context.find(CudaEvent, event)))


@call
def cudaGraphAddMemAllocNode(
    caller: Caller, out: int, graph: int, parents: int, count: int, parameters: int
) -> None:
    _add(caller, out, graph, parents, count, _allocation(caller, parameters))


@call
def cudaGraphAddMemFreeNode(
    caller: Caller, out: int, graph: int, parents: int, count: int, address: int
) -> None:
    _add(caller, out, graph, parents, count, _freeing(caller, address))


@call
def cudaGraphDestroyNode(caller: Caller, handle: int) -> None:
    node = find_node(caller, handle)
    node.graph.nodes.remove(node)
    for other in node.graph.nodes:
        other.parents = [parent for parent in other.parents if parent is not node]
    caller.context.forget(node)


def _edges(
    caller: Caller, graph: int, parents: int, children: int, count: int
) -> list[tuple[GraphNode, GraphNode]]:
    found = find_graph(caller, graph)
    ends = find_nodes(caller, found, parents, count), find_nodes(caller, found, children, count)
    return list(zip(*ends, strict=True))


@call
def cudaGraphAddDependencies(
    caller: Caller, graph: int, parents: int, children: int, edge_data: int, count: int
) -> None:
    for parent, child in _edges(caller, graph, parents, children, count):
        require(parent is not child and parent not in child.parents)
        child.parents.append(parent)


@call
def cudaGraphRemoveDependencies(
    caller: Caller, graph: int, parents: int, children: int, edge_data: int, count: int
) -> None:
    for parent, child in _edges(caller, graph, parents, children, count):
        require(parent in child.parents)
        child.parents.remove(parent)


def _list_nodes(caller: Caller, count: int, edge_data: int, *lists: tuple[int, Sequence[GraphNode]]) -> None:
    """With null arrays the program asks how many there are. Otherwise `count` has the room in them."""
    length = len(lists[0][1])
    if lists[0][0]:
        (room,) = caller.host.numbers(count, 1)
        length = min(length, room)
        for out, nodes in lists:
            caller.host.put(out, *map(caller.context.handle, nodes[:room]), *[0] * (room - length))
        if edge_data:
            caller.host.write(edge_data, bytes(_EDGE_DATA_BYTES * length))
    caller.host.put(count, length)


@call
def cudaGraphGetNodes(caller: Caller, graph: int, out: int, count: int) -> None:
    _list_nodes(caller, count, 0, (out, find_graph(caller, graph).nodes))


@call
def cudaGraphGetRootNodes(caller: Caller, graph: int, out: int, count: int) -> None:
    _list_nodes(
        caller, count, 0, (out, [node for node in find_graph(caller, graph).nodes if not node.parents])
    )


@call
def cudaGraphGetEdges(
    caller: Caller, graph: int, parents: int, children: int, edge_data: int, count: int
) -> None:
    edges = [(parent, node) for node in find_graph(caller, graph).nodes for parent in node.parents]
    _list_nodes(
        caller,
        count,
        edge_data,
        (parents, [edge[0] for edge in edges]),
        (children, [edge[1] for edge in edges]),
    )


@call
def cudaGraphNodeGetDependencies(caller: Caller, node: int, out: int, edge_data: int, count: int) -> None:
    _list_nodes(caller, count, edge_data, (out, find_node(caller, node).parents))


@call
def cudaGraphNodeGetDependentNodes(caller: Caller, handle: int, out: int, edge_data: int, count: int) -> None:
    node = find_node(caller, handle)
    _list_nodes(caller, count, edge_data, (out, [each for each in node.graph.nodes if node in each.parents]))


@call
def cudaGraphGetId(caller: Caller, graph: int, out: int) -> None:
    find_graph(caller, graph)
    caller.host.put(out, graph, code="I")


def _dot_lines(caller: Caller, graph: CudaGraph) -> Iterator[str]:
    """A child graph is drawn as a cluster beside its node."""
    number = caller.context.handle
    for node in graph.nodes:
        label = runtime.cudaGraphNodeType(NODE_TYPES[type(node.work)]).name.removeprefix("cudaGraphNodeType")
        if isinstance(node.work, QueuedLaunch):
            kernel, grid, block, *_ = node.work.shape
            label = f"{kernel.name}<<<{grid}, {block}>>>"
        yield f"{number(node)} [label={json.dumps(label, ensure_ascii=False)}]"
        yield from (f"{number(parent)} -> {number(node)}" for parent in node.parents)
        if isinstance(node.work, CudaGraph):
            yield from (f"subgraph cluster_{number(node)} {{", *_dot_lines(caller, node.work), "}")


@call
def cudaGraphDebugDotPrint(caller: Caller, graph: int, path: int, flags: int) -> None:
    """The flags ask for more detail, in a format that CUDA does not promise."""
    lines = ["digraph dot {", *_dot_lines(caller, find_graph(caller, graph)), "}", ""]
    try:
        caller.host.path(path).write_text("\n".join(lines), encoding="utf-8")
    except OSError:
        raise CudaError(Status.OperatingSystem) from None
