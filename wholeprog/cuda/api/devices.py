"""The one device: its properties, limits and flags."""

from __future__ import annotations

import ctypes
import os
import re
from contextlib import suppress

from cuda.bindings import runtime

from wholeprog.cuda.abi import RUNTIME_MAJOR, CudaError, Signed, Status, require
from wholeprog.cuda.api.calls import call, call_without_device
from wholeprog.cuda.context import DEFAULT_SHARED_BYTES, STACK_LIMIT, Caller
from wholeprog.device import DeviceFacts
from wholeprog.encoding import targets
from wholeprog.encoding.targets import KIB, round_up
from wholeprog.figures import published_figures

ALLOCATION_ALIGNMENT = 512  # and that of a pitch, as on the GPUs
LEAST_PRIORITY, GREATEST_PRIORITY = 0, -5
MOST_PITCH = 2**31 - 1
_VERSION = 1000 * RUNTIME_MAJOR + runtime.CUDART_VERSION % 1000
# By cudaLimit. Of these only the stack's size changes what a launch gets.
_DEFAULT_LIMITS = {STACK_LIMIT: KIB, 1: 1024 * KIB, 2: 8192 * KIB, 3: 2, 4: 2048, 5: 64, 6: 0}
_NAME_BYTES = 256
_BUS_ID = "0000:00:00.0"
_MEMORY_BUS_BITS = 256  # nominal: the memory's clock is derived from it, so that the two give the bandwidth
_L2_BYTES = 4096 * KIB  # nominal: no cache is modelled

# The members of cudaDeviceProp whose attributes have another name than the member's with a capital.
_MEMBERS = {
    "MaxSharedMemoryPerBlock": "sharedMemPerBlock",
    "MaxSharedMemoryPerBlockOptin": "sharedMemPerBlockOptin",
    "MaxSharedMemoryPerMultiprocessor": "sharedMemPerMultiprocessor",
    "ReservedSharedMemoryPerBlock": "reservedSharedMemPerBlock",
    "TotalConstantMemory": "totalConstMem",
    "MaxPitch": "memPitch",
    "MaxRegistersPerBlock": "regsPerBlock",
    "MaxRegistersPerMultiprocessor": "regsPerMultiprocessor",
    "MaxBlocksPerMultiprocessor": "maxBlocksPerMultiProcessor",
    "ComputeCapabilityMajor": "major",
    "ComputeCapabilityMinor": "minor",
    "GlobalMemoryBusWidth": "memoryBusWidth",
    "MaxPersistingL2CacheSize": "persistingL2CacheMaxSize",
    "MaxAccessPolicyWindowSize": "accessPolicyMaxWindowSize",
}


def _attributes(facts: DeviceFacts) -> dict[str, int]:
    """By cudaDeviceAttr, without its prefix. All others are 0: the device has no such feature."""
    target, card = facts.target, published_figures(facts.target)
    present = (
        "GpuOverlap", "ConcurrentKernels", "CanMapHostMemory", "UnifiedAddressing", "ManagedMemory",
        "ConcurrentManagedAccess", "StreamPrioritiesSupported", "GlobalL1CacheSupported",
        "LocalL1CacheSupported", "CooperativeLaunch", "HostRegisterSupported", "MemoryPoolsSupported",
        "MemSyncDomainCount",
    )  # fmt: skip
    return {
        **dict.fromkeys(present, 1),
        **{f"MaxBlockDim{axis}": most for axis, most in zip("XYZ", targets.MAX_BLOCK, strict=True)},
        **{f"MaxGridDim{axis}": most for axis, most in zip("XYZ", targets.MAX_GRID, strict=True)},
        "MaxThreadsPerBlock": targets.MAX_BLOCK_THREADS,
        "MaxThreadsPerMultiProcessor": target.warps_per_sm * targets.WARP_SIZE,
        "MaxBlocksPerMultiprocessor": target.blocks_per_sm,
        "MaxSharedMemoryPerBlock": DEFAULT_SHARED_BYTES,
        "MaxSharedMemoryPerBlockOptin": target.max_shared_bytes,
        "MaxSharedMemoryPerMultiprocessor": target.carveouts_kib[-1] * KIB,
        "ReservedSharedMemoryPerBlock": targets.RESERVED_SHARED_BYTES,
        "MaxRegistersPerBlock": targets.REGISTERS_PER_SM,
        "MaxRegistersPerMultiprocessor": targets.REGISTERS_PER_SM,
        "TotalConstantMemory": targets.MAX_BANK_BYTES,
        "WarpSize": targets.WARP_SIZE,
        "MaxPitch": MOST_PITCH,
        "TextureAlignment": ALLOCATION_ALIGNMENT,
        "TexturePitchAlignment": 32,
        "SurfaceAlignment": ALLOCATION_ALIGNMENT,
        "MultiProcessorCount": facts.sm_count,
        "ComputeCapabilityMajor": target.sm // 10,
        "ComputeCapabilityMinor": target.sm % 10,
        "ClusterLaunch": int(target.max_cluster_blocks > 0),
        "ClockRate": round(card.gigahertz * 1e6),
        "MemoryClockRate": round(card.memory_gbps * 1e6 * 8 / _MEMORY_BUS_BITS / 2),
        "GlobalMemoryBusWidth": _MEMORY_BUS_BITS,
        "SingleToDoublePrecisionPerfRatio": round(card.f32_tflops / card.f64_tflops),
        "L2CacheSize": _L2_BYTES,
        "MaxPersistingL2CacheSize": _L2_BYTES // 2,
        "MaxAccessPolicyWindowSize": _L2_BYTES * 32 - 4 * KIB,
        "AsyncEngineCount": 2,
    }


def require_device(device: int) -> None:
    require(device == 0, Status.InvalidDevice)


def _total_bytes(caller: Caller) -> int:
    if caller.context.device.facts.modelled:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return caller.context.device.raw.free_bytes() + sum(block.size for block in caller.blocks.live())


@call_without_device
def cudaGetDeviceCount(caller: Caller, out: int) -> None:
    caller.host.put(out, 1, code="i")


@call_without_device
def cudaGetDevice(caller: Caller, out: int) -> None:
    caller.host.put(out, 0, code="i")


@call_without_device
def cudaSetDevice(caller: Caller, device: Signed) -> None:
    require_device(device)


@call_without_device
def cudaInitDevice(caller: Caller, device: Signed, device_flags: int, flags: int) -> None:
    require_device(device)


@call_without_device
def cudaChooseDevice(caller: Caller, out: int, wanted: int) -> None:
    cudaGetDevice(caller, out)


@call_without_device
def cudaDriverGetVersion(caller: Caller, out: int) -> None:
    caller.host.put(out, _VERSION, code="i")


@call_without_device
def cudaRuntimeGetVersion(caller: Caller, out: int) -> None:
    caller.host.put(out, _VERSION, code="i")


@call_without_device
def cudaDeviceGetAttribute(caller: Caller, out: int, attribute: Signed, device: Signed) -> None:
    require_device(device)
    require(attribute in iter(runtime.cudaDeviceAttr))
    name = runtime.cudaDeviceAttr(attribute).name.removeprefix("cudaDevAttr")
    caller.host.put(out, _attributes(caller.context.device.facts).get(name, 0), code="i")


@call_without_device
def cudaGetDeviceProperties(caller: Caller, out: int, device: Signed) -> None:
    require_device(device)
    facts = caller.context.device.facts
    data = ctypes.create_string_buffer(caller.host.greeting.properties_bytes)
    properties = runtime.cudaDeviceProp(ctypes.addressof(data))
    for name, value in _attributes(facts).items():
        if hasattr(properties, member := _MEMBERS.get(name, name[0].lower() + name[1:])):
            setattr(properties, member, value)
    properties.name, properties.totalGlobalMem = (
        facts.name.encode().ljust(_NAME_BYTES, b"\0"),
        _total_bytes(caller),
    )
    properties.maxThreadsDim, properties.maxGridSize = list(targets.MAX_BLOCK), list(targets.MAX_GRID)
    caller.host.write(out, data.raw)


@call_without_device
def cudaDeviceGetPCIBusId(caller: Caller, out: int, size: Signed, device: Signed) -> None:
    require_device(device)
    require(size > 0)
    caller.host.write(out, _BUS_ID.encode()[: size - 1] + b"\0")


@call_without_device
def cudaDeviceCanAccessPeer(caller: Caller, out: int, device: Signed, peer: Signed) -> None:
    require_device(device or peer)
    caller.host.put(out, 0, code="i")


@call_without_device
def cudaDeviceGetByPCIBusId(caller: Caller, out: int, bus_id: int) -> None:
    """The domain and the function may be left out."""
    require(re.fullmatch(r"(0+:)?0+:0+(\.0)?", caller.host.text(bus_id)), Status.InvalidDevice)
    cudaGetDevice(caller, out)


@call_without_device
def cudaSetValidDevices(caller: Caller, devices: int, count: Signed) -> None:
    require(count >= 0 and (devices or not count))
    for device in caller.host.numbers(devices, count, "i"):
        require_device(device)


# A device is not its own peer, and there is no other.
@call
def cudaDeviceEnablePeerAccess(caller: Caller, peer: Signed, flags: int) -> None:
    raise CudaError(Status.InvalidDevice)


@call
def cudaDeviceDisablePeerAccess(caller: Caller, peer: Signed) -> None:
    raise CudaError(Status.InvalidDevice)


@call_without_device
def cudaDeviceGetP2PAttribute(caller: Caller, out: int, attribute: int, source: Signed, to: Signed) -> None:
    raise CudaError(Status.InvalidDevice)


@call
def cudaMemGetInfo(caller: Caller, free: int, total: int) -> None:
    total_bytes = _total_bytes(caller)
    unclaimed = total_bytes - sum(block.size for block in caller.blocks.live())
    caller.host.put(free, max(min(caller.context.device.raw.free_bytes(), unclaimed), 0))
    caller.host.put(total, total_bytes)


@call
def cudaDeviceSetLimit(caller: Caller, limit: int, value: int) -> None:
    context = caller.context
    require(limit in _DEFAULT_LIMITS, Status.UnsupportedLimit)
    if limit == STACK_LIMIT:
        require(value <= targets.MAX_STACK_BYTES)
        value = round_up(value, 16)
        for function in context.functions.values():
            context.give_stack(function, value)
    context.options[limit] = value


@call
def cudaDeviceGetLimit(caller: Caller, out: int, limit: int) -> None:
    require(limit in _DEFAULT_LIMITS, Status.UnsupportedLimit)
    caller.host.put(out, caller.context.options.get(limit, _DEFAULT_LIMITS[limit]))


@call
def cudaSetDeviceFlags(caller: Caller, flags: int) -> None:
    require(flags <= runtime.cudaDeviceMask)
    caller.context.options["flags"] = flags


@call
def cudaGetDeviceFlags(caller: Caller, out: int) -> None:
    caller.host.put(out, caller.context.options.get("flags", 0) | runtime.cudaDeviceMapHost, code="I")


@call
def cudaDeviceSetCacheConfig(caller: Caller, preference: int) -> None:
    require(preference in iter(runtime.cudaFuncCache))
    caller.context.options["cache"] = preference


@call
def cudaDeviceGetCacheConfig(caller: Caller, out: int) -> None:
    caller.host.put(out, caller.context.options.get("cache", 0), code="i")


@call
def cudaDeviceSetSharedMemConfig(caller: Caller, bank_size: int) -> None:
    """CUDA ignores this too, on every GPU whose banks have a fixed width."""
    require(bank_size in iter(runtime.cudaSharedMemConfig))


@call
def cudaDeviceGetSharedMemConfig(caller: Caller, out: int) -> None:
    caller.host.put(out, runtime.cudaSharedMemConfig.cudaSharedMemBankSizeFourByte, code="i")


@call
def cudaCtxResetPersistingL2Cache(caller: Caller) -> None:
    """No line ever persists, since access policies are hints that we do not pass on."""


@call
def cudaDeviceGetStreamPriorityRange(caller: Caller, least: int, greatest: int) -> None:
    for out, priority in ((least, LEAST_PRIORITY), (greatest, GREATEST_PRIORITY)):
        if out:
            caller.host.put(out, priority, code="i")


@call_without_device
def cudaDeviceReset(caller: Caller) -> None:
    """A module with __managed__ variables stays, because the host still holds their addresses."""
    context = caller.context
    with suppress(CudaError):
        caller.streams.wait(caller.streams.everything)
    context.backlog.recover()
    context.modules = {code: module for code, module in context.modules.items() if code.managed}
    kept = {block for module in context.modules.values() for block in module.blocks.values()}
    for block in caller.blocks.live():
        if block not in kept:
            caller.free(block)
    context.forget_everything()


@call
def cudaProfilerStart(caller: Caller) -> None:
    caller.context.profile(True)


@call
def cudaProfilerStop(caller: Caller) -> None:
    caller.context.profile(False)
