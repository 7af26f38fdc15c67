"""The runtime API's error codes and structs, as driver_types.h lays them out in CUDA 13."""

from __future__ import annotations

import struct
from ctypes import Structure, c_int, c_uint, c_uint64
from enum import IntEnum
from typing import Annotated, TypeAlias

Shape: TypeAlias = tuple[int, int, int]

# An argument annotated `int` is one unsigned word. The others carry their format for `struct`.
Signed: TypeAlias = Annotated[int, "q"]
Dim3Bytes: TypeAlias = Annotated[bytes, "12s4x"]
ExtentBytes: TypeAlias = Annotated[bytes, "24s"]
PitchedBytes: TypeAlias = Annotated[bytes, "32s"]
LocationBytes: TypeAlias = Annotated[bytes, "8s"]

DIM3 = struct.Struct("3I")
RUNTIME_MAJOR = 13


class Status(IntEnum):
    """The members of cudaError_t that we return, without their prefix."""

    Success = 0
    InvalidValue = 1
    MemoryAllocation = 2
    InvalidConfiguration = 9
    InvalidPitchValue = 12
    InvalidSymbol = 13
    InvalidMemcpyDirection = 21
    InvalidDeviceFunction = 98
    InvalidDevice = 101
    NoKernelImageForDevice = 209
    UnsupportedLimit = 215
    FileNotFound = 301
    OperatingSystem = 304
    InvalidResourceHandle = 400
    IllegalState = 401
    SymbolNotFound = 500
    NotReady = 600
    IllegalAddress = 700
    LaunchOutOfResources = 701
    LaunchTimeout = 702
    Assert = 710
    HostMemoryAlreadyRegistered = 712
    HostMemoryNotRegistered = 713
    IllegalInstruction = 715
    MisalignedAddress = 716
    InvalidPc = 718
    LaunchFailure = 719
    CooperativeLaunchTooLarge = 720
    NotPermitted = 800
    NotSupported = 801
    StreamCaptureUnsupported = 900
    StreamCaptureInvalidated = 901
    StreamCaptureMerge = 902
    StreamCaptureUnmatched = 903
    StreamCaptureUnjoined = 904
    StreamCaptureIsolation = 905
    StreamCaptureImplicit = 906
    CapturedEvent = 907
    StreamCaptureWrongThread = 908
    GraphExecUpdateFailure = 910
    InvalidClusterSize = 912
    Unknown = 999


class CudaError(Exception):
    """Ends a call with an error code. A `reason` is also printed, where the code alone would puzzle.

    A `fatal` error also fails the run: a kernel cannot run here, and programs seldom check a launch.
    """

    def __init__(self, status: Status, reason: str = "", *, fatal: bool = False) -> None:
        self.status, self.reason, self.fatal = status, reason, fatal


def require(condition: object, status: Status = Status.InvalidValue) -> None:
    if not condition:
        raise CudaError(status)


def unsupported(what: str) -> CudaError:
    return CudaError(Status.NotSupported, f"{what} is not implemented")


def _words(*names: str) -> list[tuple[str, type[c_uint64]]]:
    return [(name, c_uint64) for name in names]


def _integers(*names: str) -> list[tuple[str, type[c_int]]]:
    return [(name, c_int) for name in names]


class Extent(Structure):
    _fields_ = _words("width", "height", "depth")


class Position(Structure):
    _fields_ = _words("x", "y", "z")


class PitchedPointer(Structure):
    _fields_ = _words("pointer", "pitch", "width", "height")


class CopyParameters(Structure):
    _fields_ = (
        ("source_array", c_uint64),
        ("source_position", Position),
        ("source", PitchedPointer),
        ("destination_array", c_uint64),
        ("destination_position", Position),
        ("destination", PitchedPointer),
        ("extent", Extent),
        ("kind", c_int),
    )


class PeerCopyParameters(Structure):
    _fields_ = (
        *CopyParameters._fields_[:3],
        ("source_device", c_int),
        *CopyParameters._fields_[3:6],
        ("destination_device", c_int),
        ("extent", Extent),
    )


class FillParameters(Structure):
    _fields_ = (
        *_words("destination", "pitch"),
        ("value", c_uint),
        ("element_bytes", c_uint),
        *_words("width", "height"),
    )


class HostParameters(Structure):
    _fields_ = _words("function", "data")


class KernelParameters(Structure):
    _fields_ = (
        ("function", c_uint64),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared", c_uint),
        *_words("arguments", "extra"),
    )


class AllocationParameters(Structure):
    _fields_ = (
        *_integers("allocation_type", "handle_types", "location_type", "device"),
        ("rest_of_pool", c_uint64 * 9),
        *_words("accesses", "access_count", "size", "pointer"),
    )


class LaunchConfiguration(Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        *_words("shared", "stream", "attributes"),
        ("attribute_count", c_uint),
    )


class LaunchAttribute(Structure):
    _fields_ = (*_integers("id", "padding"), ("value", c_uint * 16))


class FunctionAttributes(Structure):
    _fields_ = (
        *_words("static_shared", "constant_bytes", "local_bytes"),
        *_integers("most_threads", "registers", "ptx_version", "binary_version", "cache_mode"),
        *_integers("most_dynamic_shared", "carveout", "needs_cluster"),
        ("cluster", c_int * 3),
        ("reserved", c_int * 18),
    )


class PointerAttributes(Structure):
    _fields_ = (*_integers("type", "device"), *_words("on_device", "on_host"), ("reserved", c_uint64 * 8))
