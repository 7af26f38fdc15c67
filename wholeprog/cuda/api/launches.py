"""Launching kernels, their attributes, and occupancy."""

from __future__ import annotations

import ctypes
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import replace
from math import prod
from types import MappingProxyType

from cuda.bindings import runtime

from wholeprog.cuda.abi import (
    DIM3,
    CudaError,
    Dim3Bytes,
    FunctionAttributes,
    KernelParameters,
    LaunchAttribute,
    LaunchConfiguration,
    Shape,
    Signed,
    Status,
    require,
    unsupported,
)
from wholeprog.cuda.api.calls import call
from wholeprog.cuda.context import Caller, CudaFunction
from wholeprog.cuda.operations import LaunchShape, QueuedLaunch
from wholeprog.cuda.streams import CudaStream
from wholeprog.encoding import targets
from wholeprog.errors import PlanError
from wholeprog.regions.kernel import KernelImage
from wholeprog.regions.limits import check_launch

_KEPT_SHAPES = 1024
_CONSTANT_DATA_BANK = 3
# cudaLaunchAttributeID. Hints change no result. Programmatic launch allows an overlap, and promises none.
_COOPERATIVE, _CLUSTER = 2, 4
_HINTS = (0, 1, 3, 5, 6, 8, 9, 10, 11, 14, 16)
_NO_ATTRIBUTES: Mapping[int, bytes] = MappingProxyType({})
_AS_COOPERATIVE = MappingProxyType({_COOPERATIVE: bytes(LaunchAttribute(value=(1,)).value)})
# cudaFuncAttribute.
_MOST_DYNAMIC_SHARED, _CARVEOUT, _CLUSTER_WIDTH, _CLUSTER_HINTS = 8, 9, 11, (14, 15)


def _resident_blocks(kernel: KernelImage, threads: int, dynamic_shared: int) -> int:
    if threads > targets.MAX_BLOCK_THREADS:
        return 0
    shared_bytes = targets.block_shared_bytes(kernel.static_shared + dynamic_shared)
    return targets.resident_blocks(kernel.target, threads, kernel.registers, shared_bytes, kernel.barriers)


def _most_threads(kernel: KernelImage) -> int:
    by_registers = targets.WARP_SIZE * targets.warps_that_fit(kernel.registers)
    return min(targets.MAX_BLOCK_THREADS, kernel.max_threads or by_registers, by_registers)


def _objection(caller: Caller, function: CudaFunction, shape: LaunchShape) -> tuple[Status, str] | None:
    """The error that CUDA gives for this launch, and its cause."""
    kernel, grid, block, shared, cluster, cooperative = shape
    threads, facts = prod(block), caller.context.device.facts
    for what, sizes, limits in (("grid", grid, targets.MAX_GRID), ("block", block, targets.MAX_BLOCK)):
        if not all(0 < size <= limit for size, limit in zip(sizes, limits, strict=True)):
            return Status.InvalidConfiguration, f"the {what} is {sizes}, and must be from 1 to {limits}"
    if shared > function.most_dynamic_shared:
        limit = f"cudaFuncAttributeMaxDynamicSharedMemorySize is {function.most_dynamic_shared}"
        return Status.InvalidValue, f"it asks for {shared} bytes of dynamic shared memory, and {limit}"
    try:
        check_launch(kernel, facts.target, block, shared)
    except PlanError as error:
        if threads > targets.MAX_BLOCK_THREADS:
            return Status.InvalidConfiguration, str(error)
        bounded = kernel.required_block or threads > (kernel.max_threads or threads)
        return Status.InvalidValue if bounded else Status.LaunchOutOfResources, str(error)
    if cluster:
        divides = all(size and blocks % size == 0 for blocks, size in zip(grid, cluster, strict=True))
        if (
            not divides
            or prod(cluster) > facts.target.max_cluster_blocks
            or kernel.cluster not in (None, cluster)
        ):
            return Status.InvalidClusterSize, f"its grid of {grid} cannot run in clusters of {cluster}"
    if cooperative and prod(grid) > (most := facts.sm_count * _resident_blocks(kernel, threads, shared)):
        return Status.CooperativeLaunchTooLarge, f"it has {prod(grid)} blocks, and {most} can be resident"
    return None


def _cluster_and_cooperation(attributes: Mapping[int, bytes]) -> tuple[Shape | None, bool]:
    for number in attributes.keys() - {_CLUSTER, _COOPERATIVE, *_HINTS}:
        require(number in iter(runtime.cudaLaunchAttributeID))
        raise unsupported(runtime.cudaLaunchAttributeID(number).name)
    cluster = DIM3.unpack_from(attributes.get(_CLUSTER, bytes(DIM3.size)))
    return cluster if any(cluster) else None, any(attributes.get(_COOPERATIVE, b"")[:4])


def _accepted_shape(
    caller: Caller,
    function: CudaFunction,
    grid: bytes,
    block: bytes,
    shared: int,
    attributes: Mapping[int, bytes],
) -> LaunchShape:
    cluster, cooperative = _cluster_and_cooperation(attributes) if attributes else (None, False)
    key = grid, block, shared, cluster, cooperative
    shape: LaunchShape | None = function.accepted.get(key)
    if shape is None:
        sizes = DIM3.unpack(grid), DIM3.unpack(block)
        shape = LaunchShape(function.kernel, *sizes, shared, cluster or function.cluster, cooperative)
        if objection := _objection(caller, function, shape):
            if caller.context.settings.checks:  # programs seldom look at a launch's error
                where = caller.host.site(caller.origin.frames)
                message = f"kernel {function.kernel.name}{where} was not launched: {objection[1]}"
                caller.context.reporter.note(message, caller.origin)
            raise CudaError(objection[0])
        if len(function.accepted) >= _KEPT_SHAPES:
            function.accepted.clear()
        function.accepted[key] = shape
    return shape


def make_launch(
    caller: Caller,
    address: int,
    grid: bytes,
    block: bytes,
    shared: int,
    arguments: int,
    attributes: Mapping[int, bytes] = _NO_ATTRIBUTES,
) -> QueuedLaunch:
    function = caller.function(address)
    shape = _accepted_shape(caller, function, grid, block, shared, attributes)
    values = function.arguments.read(caller.host, arguments)
    return QueuedLaunch(caller.origin, address, shape, values, attributes)


def with_attributes(caller: Caller, launch: QueuedLaunch, attributes: Mapping[int, bytes]) -> QueuedLaunch:
    _, grid, block, shared, *_ = launch.shape
    sizes = DIM3.pack(*grid), DIM3.pack(*block), shared
    shape = _accepted_shape(caller, caller.function(launch.function), *sizes, attributes)
    return replace(launch, shape=shape, attributes=attributes)


def node_launch(caller: Caller, parameters: int) -> QueuedLaunch:
    given = caller.host.get(KernelParameters, parameters)
    if given.extra and not given.arguments:
        raise unsupported("passing a kernel's arguments through `extra`")
    return make_launch(
        caller, given.function, bytes(given.grid), bytes(given.block), given.shared, given.arguments
    )


def _send(caller: Caller, launch: QueuedLaunch, handle: int) -> None:
    stream = caller.stream(handle)
    caller.streams.enqueue(stream, launch)
    if (races := caller.context.backlog.engine.host_races) and not stream.capture:
        races.watch(
            caller.thread, launch, caller.blocks.pointees(launch.shape.kernel, launch.arguments).values()
        )
    if caller.context.settings.launch_blocking and not stream.capture:
        caller.streams.wait(stream.clock)


def _permit_more(caller: Caller, launch: QueuedLaunch, stream: CudaStream) -> None:
    """A thread that holds a permit answers cudaGetLastError by itself, so it must have no error to tell."""
    context, function = caller.context, caller.function(launch.function)
    if caller.epoch is None or caller.last_error or stream.capture or context.settings.sees_every_launch:
        return
    if function.can_be_posted:
        spans = function.arguments.spans
        caller.permit = context.mailbox.permit(launch, spans, stream, caller.epoch, caller.note_error)


@call
def cudaLaunchKernel(
    caller: Caller, function: int, grid: Dim3Bytes, block: Dim3Bytes, arguments: int, shared: int, stream: int
) -> None:
    launch = make_launch(caller, function, grid, block, shared, arguments)
    _send(caller, launch, stream)
    _permit_more(caller, launch, caller.stream(stream))


@call
def __cudaLaunchKernel(
    caller: Caller, function: int, grid: Dim3Bytes, block: Dim3Bytes, arguments: int, shared: int, stream: int
) -> None:
    cudaLaunchKernel(caller, function, grid, block, arguments, shared, stream)


@call
def cudaLaunchCooperativeKernel(
    caller: Caller, function: int, grid: Dim3Bytes, block: Dim3Bytes, arguments: int, shared: int, stream: int
) -> None:
    launch = make_launch(caller, function, grid, block, shared, arguments, _AS_COOPERATIVE)
    _send(caller, launch, stream)


def _launch_attributes(caller: Caller, given: LaunchConfiguration) -> dict[int, bytes]:
    size = ctypes.sizeof(LaunchAttribute)
    listed = (
        caller.host.get(LaunchAttribute, given.attributes + at * size) for at in range(given.attribute_count)
    )
    return {each.id: bytes(each.value) for each in listed}


@call
def cudaLaunchKernelExC(caller: Caller, configuration: int, function: int, arguments: int) -> None:
    given = caller.host.get(LaunchConfiguration, configuration)
    sizes = bytes(given.grid), bytes(given.block), given.shared
    launch = make_launch(caller, function, *sizes, arguments, _launch_attributes(caller, given))
    _send(caller, launch, given.stream)


@call
def cudaFuncGetAttributes(caller: Caller, out: int, address: int) -> None:
    function = caller.function(address)
    kernel, built_for = function.kernel, caller.context.backlog.engine.owners[function.kernel].built_for
    attributes = FunctionAttributes(
        static_shared=kernel.static_shared,
        constant_bytes=sum(each.size for each in kernel.sections if each.bank == _CONSTANT_DATA_BANK),
        local_bytes=kernel.stack,
        most_threads=_most_threads(kernel),
        registers=kernel.registers,
        ptx_version=built_for[0],
        binary_version=built_for[1],
        most_dynamic_shared=function.most_dynamic_shared,
        carveout=function.carveout,
        cluster=function.cluster or (0, 0, 0),
    )
    caller.host.write(out, bytes(attributes))


@call
def cudaFuncSetAttribute(caller: Caller, address: int, attribute: int, value: Signed) -> None:
    function = caller.function(address)
    kernel = function.kernel
    if attribute == _MOST_DYNAMIC_SHARED:
        require(0 <= value <= kernel.target.max_shared_bytes - kernel.static_shared)
        function.most_dynamic_shared = value
    elif attribute == _CARVEOUT:
        require(-1 <= value <= 100)
        function.carveout = value
    elif 0 <= (axis := attribute - _CLUSTER_WIDTH) < 3:
        require(value > 0 and not kernel.cluster)
        x, y, z = (value if each == axis else (function.cluster or (1, 1, 1))[each] for each in range(3))
        function.cluster = (x, y, z)
    else:
        require(attribute in _CLUSTER_HINTS)
    function.accepted.clear()


@call
def cudaKernelSetAttributeForDevice(
    caller: Caller, kernel: int, attribute: int, value: Signed, device: Signed
) -> None:
    require(device == 0, Status.InvalidDevice)
    cudaFuncSetAttribute(caller, kernel, attribute, value)


@call
def cudaFuncSetCacheConfig(caller: Caller, address: int, preference: int) -> None:
    caller.function(address)
    require(preference in iter(runtime.cudaFuncCache))


@call
def cudaFuncSetSharedMemConfig(caller: Caller, address: int, bank_size: int) -> None:
    caller.function(address)
    require(bank_size in iter(runtime.cudaSharedMemConfig))


@call
def cudaFuncGetName(caller: Caller, out: int, address: int) -> None:
    caller.host.put(
        out, caller.host.keep(caller.thread, caller.function(address).kernel.symbol.encode() + b"\0")
    )


@call
def cudaFuncGetParamCount(caller: Caller, address: int, out: int) -> None:
    caller.host.put(out, len(caller.function(address).arguments.spans))


@call
def cudaFuncGetParamInfo(caller: Caller, address: int, index: int, offset: int, size: int) -> None:
    spans = caller.function(address).arguments.spans
    require(index < len(spans))
    caller.host.put(offset, spans[index].start)
    if size:
        caller.host.put(size, len(spans[index]))


@call
def cudaOccupancyMaxActiveBlocksPerMultiprocessor(
    caller: Caller, out: int, address: int, threads: Signed, shared: int
) -> None:
    function = caller.function(address)
    require(threads > 0)
    fits = shared <= function.most_dynamic_shared
    caller.host.put(out, _resident_blocks(function.kernel, threads, shared) if fits else 0, code="i")


@call
def cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    caller: Caller, out: int, address: int, threads: Signed, shared: int, flags: int
) -> None:
    cudaOccupancyMaxActiveBlocksPerMultiprocessor(caller, out, address, threads, shared)


@call
def cudaOccupancyAvailableDynamicSMemPerBlock(
    caller: Caller, out: int, address: int, blocks: Signed, threads: Signed
) -> None:
    function = caller.function(address)
    require(blocks > 0 and threads > 0)
    sizes = range(function.most_dynamic_shared + 1)
    too_much = bisect_left(
        sizes, True, key=lambda size: _resident_blocks(function.kernel, threads, size) < blocks
    )
    caller.host.put(out, max(too_much - 1, 0))


@call
def cudaOccupancyMaxPotentialClusterSize(caller: Caller, out: int, address: int, configuration: int) -> None:
    function = caller.function(address)
    most = function.kernel.target.max_cluster_blocks
    require(most, Status.NotSupported)
    caller.host.put(out, prod(function.cluster) if function.cluster else most, code="i")


@call
def cudaOccupancyMaxActiveClusters(caller: Caller, out: int, address: int, configuration: int) -> None:
    function, given = caller.function(address), caller.host.get(LaunchConfiguration, configuration)
    cluster = _cluster_and_cooperation(_launch_attributes(caller, given))[0] or function.cluster or (0, 0, 0)
    require(0 < prod(cluster) <= function.kernel.target.max_cluster_blocks, Status.InvalidClusterSize)
    require(prod(given.block))
    blocks = _resident_blocks(function.kernel, prod(given.block), given.shared)
    caller.host.put(out, blocks * caller.context.device.facts.sm_count // prod(cluster), code="i")
