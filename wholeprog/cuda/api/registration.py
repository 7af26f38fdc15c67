"""What nvcc's generated code calls before main and after it, and the errors of the calling thread."""

from __future__ import annotations

from cuda.bindings import runtime

from wholeprog.cuda.abi import Signed, Status, require
from wholeprog.cuda.api.calls import call_without_device
from wholeprog.cuda.context import Caller
from wholeprog.cuda.modules import DeviceCode, Registered

_FATBIN_POINTER = 8  # its offset in __fatBinC_Wrapper_t, of fatbinary_section.h
_FATBIN_HEADER_BYTES = 16  # the second word is the size of what follows


def read_fatbin_at(caller: Caller, address: int) -> bytes:
    _, size = caller.host.numbers(address, 2)
    return caller.host.read(address, _FATBIN_HEADER_BYTES + size)


@call_without_device
def __cudaRegisterFatBinary(caller: Caller, wrapper: int) -> int:
    (address,) = caller.host.numbers(wrapper + _FATBIN_POINTER, 1)
    caller.context.registry.modules[wrapper] = DeviceCode(read_fatbin_at(caller, address))
    return wrapper


@call_without_device
def __cudaRegisterFatBinaryEnd(caller: Caller, handle: int) -> None:
    require(handle in caller.context.registry.modules)


@call_without_device
def __cudaUnregisterFatBinary(caller: Caller, handle: int) -> None:
    """The program is ending, or a library is being unloaded and another may take its addresses."""
    context = caller.context
    context.backlog.finish_before_exit()
    if code := context.registry.modules.pop(handle, None):
        context.unload(code)


def _registered(caller: Caller, handle: int, name: int) -> Registered:
    return Registered(caller.context.registry.modules[handle], caller.host.text(name))


@call_without_device
def __cudaRegisterFunction(caller: Caller, handle: int, stand_in: int, _: int, name: int) -> None:
    caller.context.registry.kernels[stand_in] = _registered(caller, handle, name)


@call_without_device
def __cudaRegisterVar(caller: Caller, handle: int, stand_in: int, _: int, name: int) -> None:
    caller.context.registry.variables[stand_in] = _registered(caller, handle, name)


@call_without_device
def __cudaRegisterManagedVar(caller: Caller, handle: int, pointer: int, _: int, name: int) -> None:
    caller.context.registry.modules[handle].managed[caller.host.text(name)] = pointer


@call_without_device
def __cudaInitModule(caller: Caller, handle: int) -> int:
    """The host is about to use a __managed__ variable, so the module has to be in memory."""
    caller.module(caller.context.registry.modules[handle])
    return True


@call_without_device
def cudaGetKernel(caller: Caller, out: int, function: int) -> None:
    require(function in caller.context.registry.kernels, Status.InvalidDeviceFunction)
    caller.host.put(out, function)


@call_without_device
def __cudaGetKernel(caller: Caller, out: int, function: int) -> None:
    cudaGetKernel(caller, out, function)


@call_without_device
def cudaGetFuncBySymbol(caller: Caller, out: int, function: int) -> None:
    cudaGetKernel(caller, out, function)


@call_without_device
def cudaPeekAtLastError(caller: Caller) -> int:
    return caller.context.backlog.sticky or caller.last_error


@call_without_device
def cudaGetLastError(caller: Caller) -> int:
    error, caller.last_error = cudaPeekAtLastError(caller), Status.Success
    return error


def error_text(caller: Caller, code: int, *, name: bool) -> int:
    """NVIDIA's bindings know the wording, and need no driver to tell it."""
    try:
        _, text = (runtime.cudaGetErrorName if name else runtime.cudaGetErrorString)(
            runtime.cudaError_t(code)
        )
    except ValueError:
        text = b"unrecognized error code"
    return caller.host.keep(caller.thread, text + b"\0")


@call_without_device
def cudaGetErrorName(caller: Caller, code: Signed) -> int:
    return error_text(caller, code, name=True)


@call_without_device
def cudaGetErrorString(caller: Caller, code: Signed) -> int:
    return error_text(caller, code, name=False)
