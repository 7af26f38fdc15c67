"""Capturing streams into a graph."""

from __future__ import annotations

import struct

from wholeprog.cuda.abi import CudaError, Status, require
from wholeprog.cuda.api.calls import call
from wholeprog.cuda.api.graph_building import find_graph, find_nodes
from wholeprog.cuda.context import RELAXED_CAPTURE, Caller
from wholeprog.cuda.graphs import Capture, CudaGraph, GraphNode
from wholeprog.cuda.streams import CudaStream

_NONE, _ACTIVE, _INVALIDATED = range(3)  # cudaStreamCaptureStatus
_REPLACE_DEPENDENCIES = 1
_EDGE_DATA_BYTES = 8


def _begin(caller: Caller, stream: CudaStream, graph: CudaGraph, tail: list[GraphNode], mode: int) -> None:
    require(mode <= RELAXED_CAPTURE)
    require(stream is not caller.streams.legacy, Status.StreamCaptureUnsupported)
    require(stream.capture is None, Status.IllegalState)
    stream.capture = Capture(graph, stream.handle, caller, mode, {stream.handle: tail})
    caller.streams.capturing.append(stream)


@call
def cudaStreamBeginCapture(caller: Caller, stream: int, mode: int) -> None:
    _begin(caller, caller.stream(stream), CudaGraph(), [], mode)


@call
def cudaStreamBeginCaptureToGraph(
    caller: Caller, stream: int, graph: int, parents: int, edge_data: int, count: int, mode: int
) -> None:
    found = find_graph(caller, graph)
    _begin(caller, caller.stream(stream), found, find_nodes(caller, found, parents, count), mode)


def _capture_of(stream: CudaStream) -> Capture:
    if stream.capture is None:
        raise CudaError(Status.IllegalState)
    return stream.capture


@call
def cudaStreamEndCapture(caller: Caller, handle: int, out: int) -> None:
    stream = caller.stream(handle)
    capture = _capture_of(stream)
    if stream.handle != capture.first_stream:
        raise capture.invalidate(Status.StreamCaptureUnmatched)
    require(capture.thread is caller or capture.mode == RELAXED_CAPTURE, Status.StreamCaptureWrongThread)
    capture.ended = True
    for each in [each for each in caller.streams.capturing if each.capture is capture]:
        each.capture = None
        caller.streams.capturing.remove(each)
    if out:
        caller.host.put(out, 0)
    require(not capture.invalidated, Status.StreamCaptureInvalidated)
    joined = set(capture.tails[stream.handle])
    for node in reversed(capture.graph.in_order()):
        joined.update(node.parents if node in joined else ())
    require(all(joined.issuperset(tail) for tail in capture.tails.values()), Status.StreamCaptureUnjoined)
    if out:
        caller.host.put(out, caller.context.handle(capture.graph))


@call
def cudaStreamIsCapturing(caller: Caller, stream: int, out: int) -> None:
    capture = caller.stream(stream).capture
    caller.host.put(out, _NONE if not capture else _INVALIDATED if capture.invalidated else _ACTIVE, code="i")


@call
def cudaStreamGetCaptureInfo(
    caller: Caller,
    handle: int,
    status: int,
    number: int,
    graph: int,
    parents: int,
    edge_data: int,
    count: int,
) -> None:
    cudaStreamIsCapturing(caller, handle, status)
    stream, host = caller.stream(handle), caller.host
    if stream.capture is None:
        return
    tail = [caller.context.handle(node) for node in stream.capture.tails[stream.handle]]
    answers = {
        number: caller.context.handle(stream.capture.graph),
        graph: caller.context.handle(stream.capture.graph),
        parents: parents and host.keep(caller.thread, struct.pack(f"{len(tail)}Q", *tail)),
        edge_data: edge_data and host.keep(caller.thread, bytes(_EDGE_DATA_BYTES * len(tail))),
        count: len(tail),
    }
    for out in filter(None, answers):
        host.put(out, answers[out])


@call
def cudaStreamUpdateCaptureDependencies(
    caller: Caller, handle: int, parents: int, edge_data: int, count: int, flags: int
) -> None:
    stream = caller.stream(handle)
    capture = _capture_of(stream)
    kept = [] if flags & _REPLACE_DEPENDENCIES else capture.tails[stream.handle]
    capture.tails[stream.handle] = [*kept, *find_nodes(caller, capture.graph, parents, count)]


@call
def cudaThreadExchangeStreamCaptureMode(caller: Caller, mode: int) -> None:
    (wanted,) = caller.host.numbers(mode, 1, "I")
    require(wanted <= RELAXED_CAPTURE)
    caller.host.put(mode, caller.capture_mode, code="I")
    caller.capture_mode = wanted
