"""Streams, events, host functions, and the host's waits."""

from __future__ import annotations

from wholeprog.cuda.abi import CudaError, LaunchAttribute, Signed, Status, require
from wholeprog.cuda.api.calls import call
from wholeprog.cuda.api.devices import GREATEST_PRIORITY, LEAST_PRIORITY
from wholeprog.cuda.context import Caller
from wholeprog.cuda.graphs import CudaEvent, EventRecord, EventWait
from wholeprog.cuda.operations import HostCall
from wholeprog.cuda.ordering import Clock
from wholeprog.cuda.streams import NON_BLOCKING, CudaStream

_EXTERNAL = 1  # cudaEventRecordExternal and cudaEventWaitExternal: a captured graph gets a node for the event
_EVENT_FLAGS = 7
_ATTRIBUTE_BYTES = LaunchAttribute.value.size


@call
def cudaStreamCreateWithPriority(caller: Caller, out: int, flags: int, priority: Signed) -> None:
    require(flags <= NON_BLOCKING)
    context, clamped = caller.context, max(GREATEST_PRIORITY, min(priority, LEAST_PRIORITY))
    caller.host.put(out, context.new_stream(f"stream {next(context.stream_numbers)}", flags, clamped).handle)


@call
def cudaStreamCreateWithFlags(caller: Caller, out: int, flags: int) -> None:
    cudaStreamCreateWithPriority(caller, out, flags, LEAST_PRIORITY)


@call
def cudaStreamCreate(caller: Caller, out: int) -> None:
    cudaStreamCreateWithFlags(caller, out, 0)


@call
def cudaStreamDestroy(caller: Caller, stream: int) -> None:
    caller.context.forget(caller.context.find(CudaStream, stream))


@call
def cudaStreamGetFlags(caller: Caller, stream: int, out: int) -> None:
    caller.host.put(out, caller.stream(stream).flags, code="I")


@call
def cudaStreamGetPriority(caller: Caller, stream: int, out: int) -> None:
    caller.host.put(out, caller.stream(stream).priority, code="i")


@call
def cudaStreamGetId(caller: Caller, stream: int, out: int) -> None:
    caller.host.put(out, caller.stream(stream).handle)


@call
def cudaStreamGetDevice(caller: Caller, stream: int, out: int) -> None:
    caller.stream(stream)
    caller.host.put(out, 0, code="i")


@call
def cudaStreamSetAttribute(caller: Caller, stream: int, attribute: int, value: int) -> None:
    caller.stream(stream).attributes[attribute] = caller.host.read(value, _ATTRIBUTE_BYTES)


@call
def cudaStreamGetAttribute(caller: Caller, stream: int, attribute: int, out: int) -> None:
    caller.host.write(out, caller.stream(stream).attributes.get(attribute, bytes(_ATTRIBUTE_BYTES)))


@call
def cudaStreamCopyAttributes(caller: Caller, to: int, source: int) -> None:
    caller.stream(to).attributes = dict(caller.stream(source).attributes)


@call
def cudaDeviceSynchronize(caller: Caller) -> None:
    for stream in caller.streams.capturing:
        assert stream.capture
        raise stream.capture.invalidate(Status.StreamCaptureUnsupported)
    caller.streams.wait(caller.streams.everything)


def _stream_clock(caller: Caller, handle: int) -> Clock:
    stream = caller.stream(handle)
    if stream.capture:
        raise stream.capture.invalidate(Status.StreamCaptureUnsupported)
    return caller.streams.clock_of(stream) if stream is caller.streams.legacy else stream.clock


@call
def cudaStreamSynchronize(caller: Caller, stream: int) -> None:
    caller.streams.wait(_stream_clock(caller, stream))


@call
def cudaStreamQuery(caller: Caller, stream: int) -> None:
    caller.streams.query(_stream_clock(caller, stream))


@call
def cudaEventCreateWithFlags(caller: Caller, out: int, flags: int) -> None:
    require(flags <= _EVENT_FLAGS)
    caller.host.put(out, caller.context.handle(CudaEvent(flags)))


@call
def cudaEventCreate(caller: Caller, out: int) -> None:
    cudaEventCreateWithFlags(caller, out, 0)


@call
def cudaEventDestroy(caller: Caller, event: int) -> None:
    caller.context.forget(caller.context.find(CudaEvent, event))


@call
def cudaEventRecordWithFlags(caller: Caller, handle: int, stream_handle: int, flags: int) -> None:
    event, stream = caller.context.find(CudaEvent, handle), caller.stream(stream_handle)
    if stream.capture and not flags & _EXTERNAL:
        event.captured = stream.capture, list(stream.capture.tails[stream.handle])
    else:
        caller.streams.enqueue(stream, EventRecord(caller.origin, event))


@call
def cudaEventRecord(caller: Caller, event: int, stream: int) -> None:
    cudaEventRecordWithFlags(caller, event, stream, 0)


@call
def cudaStreamWaitEvent(caller: Caller, stream_handle: int, handle: int, flags: int) -> None:
    """Waiting for a captured event brings a stream into that capture."""
    event, stream = caller.context.find(CudaEvent, handle), caller.stream(stream_handle)
    if not event.captured or flags & _EXTERNAL:
        if stream.capture and not flags & _EXTERNAL:
            if max(event.clock) > caller.context.backlog.finished:
                raise stream.capture.invalidate(Status.StreamCaptureIsolation)
        else:
            caller.streams.enqueue(stream, EventWait(event))
        return
    capture, nodes = event.captured
    require(not capture.ended)
    if stream is caller.streams.legacy:
        raise capture.invalidate(Status.StreamCaptureImplicit)
    if stream.capture is None:
        stream.capture, capture.tails[stream.handle] = capture, []
        caller.streams.capturing.append(stream)
    elif stream.capture is not capture:
        raise stream.capture.invalidate(Status.StreamCaptureMerge)
    capture.tails[stream.handle] = list(dict.fromkeys([*capture.tails[stream.handle], *nodes]))


def _recorded(caller: Caller, handle: int) -> CudaEvent:
    event = caller.context.find(CudaEvent, handle)
    if event.captured:
        raise event.captured[0].invalidate(Status.CapturedEvent)
    return event


@call
def cudaEventSynchronize(caller: Caller, event: int) -> None:
    caller.streams.wait(_recorded(caller, event).clock)


@call
def cudaEventQuery(caller: Caller, event: int) -> None:
    caller.streams.query(_recorded(caller, event).clock)


@call
def cudaEventElapsedTime(caller: Caller, out: int, start: int, end: int) -> None:
    times = []
    for event in (_recorded(caller, start), _recorded(caller, end)):
        if event.timestamp is None:
            raise CudaError(Status.InvalidResourceHandle)
        caller.streams.query(event.clock)
        times.append(event.timestamp.nanoseconds)
    caller.host.put(out, (times[1] - times[0]) / 1e6, code="f")


def host_call(caller: Caller, function: int, *arguments: int) -> HostCall:
    require(function)
    caller.host.start_attendant(caller.thread)
    return HostCall(caller.origin, function, arguments)


@call
def cudaLaunchHostFunc(caller: Caller, stream: int, function: int, data: int) -> None:
    caller.streams.enqueue(caller.stream(stream), host_call(caller, function, data))


@call
def cudaStreamAddCallback(caller: Caller, handle: int, function: int, data: int, flags: int) -> None:
    require(not flags)
    stream = caller.stream(handle)
    if stream.capture:
        raise stream.capture.invalidate(Status.StreamCaptureUnsupported)
    caller.streams.enqueue(stream, host_call(caller, function, handle, Status.Success, data))
