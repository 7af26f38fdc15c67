"""Device code that a program loads by itself: a fatbin, a cubin or PTX. Options for the JIT are ignored."""

from __future__ import annotations

import struct

from wholeprog.cuda.abi import CudaError, Status, require
from wholeprog.cuda.api.calls import call
from wholeprog.cuda.api.registration import read_fatbin_at
from wholeprog.cuda.context import Caller
from wholeprog.cuda.modules import DeviceCode, Registered
from wholeprog.regions.cubin.elf import ELF_MAGIC
from wholeprog.regions.cubin.fatbin import FATBIN_MAGIC

# Of an ELF header: where the tables of segments and of sections start, and each one's entry size and count.
_ELF_TABLES = struct.Struct("<32xQQ6xHHHH2x")


def _load(caller: Caller, out: int, data: bytes) -> None:
    code = DeviceCode(data)
    caller.module(code)
    caller.host.put(out, caller.context.handle(code))


@call
def cudaLibraryLoadData(
    caller: Caller, out: int, code: int, jit_options: int, jit_values: int, jit_count: int,
    options: int, values: int, count: int,
) -> None:  # fmt: skip
    """CUDA is not told the code's size, so that has to be read from it. A cubin ends with a table."""
    host, magic = caller.host, caller.host.read(code, len(ELF_MAGIC))
    if magic == ELF_MAGIC:
        segments, sections, *sizes = _ELF_TABLES.unpack(host.read(code, _ELF_TABLES.size))
        data = host.read(code, max(segments + sizes[0] * sizes[1], sections + sizes[2] * sizes[3]))
    else:
        data = read_fatbin_at(caller, code) if magic == FATBIN_MAGIC else host.text(code).encode()
    _load(caller, out, data)


@call
def cudaLibraryLoadFromFile(
    caller: Caller, out: int, name: int, jit_options: int, jit_values: int, jit_count: int,
    options: int, values: int, count: int,
) -> None:  # fmt: skip
    try:
        data = caller.host.path(name).read_bytes()
    except OSError:
        raise CudaError(Status.FileNotFound) from None
    _load(caller, out, data)


def _kernel_handle(caller: Caller, code: DeviceCode, symbol: str) -> int:
    handle = caller.context.handle(kernel := Registered(code, symbol))
    caller.context.registry.kernels[handle] = kernel
    return handle


@call
def cudaLibraryGetKernel(caller: Caller, out: int, library: int, name: int) -> None:
    code, symbol = caller.context.find(DeviceCode, library), caller.host.text(name)
    require(symbol in caller.module(code), Status.SymbolNotFound)
    caller.host.put(out, _kernel_handle(caller, code, symbol))


@call
def cudaLibraryGetKernelCount(caller: Caller, out: int, library: int) -> None:
    caller.host.put(out, len(caller.module(caller.context.find(DeviceCode, library)).symbols), code="I")


@call
def cudaLibraryEnumerateKernels(caller: Caller, out: int, room: int, library: int) -> None:
    code = caller.context.find(DeviceCode, library)
    caller.host.put(out, *(_kernel_handle(caller, code, each) for each in caller.module(code).symbols[:room]))


@call
def cudaLibraryGetGlobal(caller: Caller, address_out: int, size_out: int, library: int, name: int) -> None:
    variables = caller.module(caller.context.find(DeviceCode, library)).variables
    require(caller.host.text(name) in variables, Status.SymbolNotFound)
    block, offset, size = variables[caller.host.text(name)]
    for out, value in ((address_out, block.address + offset), (size_out, size)):
        if out:
            caller.host.put(out, value)


@call
def cudaLibraryUnload(caller: Caller, library: int) -> None:
    caller.context.unload(caller.context.find(DeviceCode, library))
