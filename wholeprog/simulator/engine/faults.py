"""The kinds of fault. docs/software-device.md says what each means."""

from __future__ import annotations

import struct
from enum import IntEnum, StrEnum, auto
from typing import Any

from wholeprog.device import RawFault


class Kind(StrEnum):
    BAD_PUSHBUFFER = "bad-pushbuffer"
    BAD_METHOD = "bad-method"
    BAD_CLASS = "bad-class"
    BAD_SEMAPHORE = "bad-semaphore"
    UNMAPPED_QMD = "unmapped-qmd"
    BAD_QMD = "bad-qmd"
    PROGRAM_ADDRESS = "program-address"
    STALE_CODE = "stale-code"
    STALE_QMD = "stale-qmd"
    STALE_PUSHBUFFER = "stale-pushbuffer"
    REGISTER_COUNT = "register-count"
    BARRIER_COUNT = "barrier-count"
    SHARED_SIZE = "shared-size"
    LOCAL_SIZE = "local-size"
    BANK_SIZE = "bank-size"
    BANK_ADDRESS = "bank-address"
    ILLEGAL_INSTRUCTION = "illegal-instruction"
    OUT_OF_BOUNDS = "out-of-bounds"
    SHARED_OUT_OF_BOUNDS = "shared-out-of-bounds"
    LOCAL_OUT_OF_BOUNDS = "local-out-of-bounds"
    CONSTANT_OUT_OF_BOUNDS = "constant-out-of-bounds"
    MISALIGNED = "misaligned"
    BAD_JUMP = "bad-jump"
    BAD_SYNC = "bad-sync"
    BAD_TENSOR_MAP = "bad-tensor-map"
    BYTE_COUNT = "byte-count"
    EXITED_BLOCK = "exited-block"
    TRAP = "trap"
    DEADLOCK = "deadlock"
    WATCHDOG = "watchdog"
    SHARED_RACE = "shared-race"
    GLOBAL_RACE = "global-race"
    LAUNCH_RACE = "launch-race"
    UNINITIALISED_READ = "uninitialised-read"
    INTERRUPTED = "interrupted"
    TIMEOUT = "timeout"


class Misuse(IntEnum):
    """A rule of clusters or of bulk copies that a kernel has broken. Native code reports its number."""

    NO_SUCH_BLOCK = 0
    EXITED_BLOCK = auto()
    MISALIGNED_SHARED = auto()
    MISALIGNED_GLOBAL = auto()
    BARRIER_ELSEWHERE = auto()
    UNEXPECTED_BYTES = auto()
    WRONG_BYTES = auto()
    MAP_MISALIGNED = auto()
    MAP_TYPE = auto()
    MAP_RANK = auto()
    MAP_ADDRESS = auto()
    MAP_LAYOUT = auto()
    MAP_ROW = auto()
    MAP_SWIZZLE = auto()
    MAP_FILL = auto()
    MAP_REDUCTION = auto()
    BOX_START = auto()


# A message may use the fault's 64-bit `value`: whole, as its `high` and `low` words, which are signed, or as
# an `address` above a byte of `alignment`.
_MISUSES = {
    Misuse.NO_SUCH_BLOCK: (
        Kind.SHARED_OUT_OF_BOUNDS,
        "an access to the shared memory of block {high} of a cluster that has {low}",
    ),
    Misuse.EXITED_BLOCK: (
        Kind.EXITED_BLOCK,
        "an access to the shared memory of block {value} of the cluster, which has exited; "
        "end the kernel with a cluster barrier",
    ),
    Misuse.MISALIGNED_SHARED: (
        Kind.MISALIGNED,
        "a bulk copy's shared address, {address:#x}, is not a multiple of {alignment}",
    ),
    Misuse.MISALIGNED_GLOBAL: (
        Kind.MISALIGNED,
        "a bulk copy's global address, {address:#x}, is not a multiple of {alignment}",
    ),
    Misuse.BARRIER_ELSEWHERE: (
        Kind.BAD_SYNC,
        "a copy to shared memory at {high:#x} has its mbarrier in another block, at {low:#x}",
    ),
    Misuse.UNEXPECTED_BYTES: (
        Kind.BYTE_COUNT,
        "the mbarrier's phase ended with this copy of {value:,} bytes in flight: expect_tx left them out",
    ),
    Misuse.WRONG_BYTES: (
        Kind.BYTE_COUNT,
        "an mbarrier at which every thread has arrived expects {high:,} bytes, and its copies bring {low:,}",
    ),
    Misuse.MAP_MISALIGNED: (
        Kind.BAD_TENSOR_MAP,
        "the tensor map at {value:#x} is misaligned: not at a multiple of 64",
    ),
    Misuse.MAP_TYPE: (Kind.BAD_TENSOR_MAP, "the tensor map has the element type {value}, which is none"),
    Misuse.MAP_RANK: (Kind.BAD_TENSOR_MAP, "the tensor map has a rank of {high}, and the copy of {low}"),
    Misuse.MAP_ADDRESS: (
        Kind.BAD_TENSOR_MAP,
        "the tensor map has the address {value:#x}, which is null or not a multiple of 16",
    ),
    Misuse.MAP_LAYOUT: (
        Kind.BAD_TENSOR_MAP,
        "the software device does not implement interleaved tensor maps, swizzle atoms above 16 bytes, "
        "or stores of padded elements",
    ),
    Misuse.MAP_ROW: (
        Kind.BAD_TENSOR_MAP,
        "the tensor map has a box whose rows have {value} bytes, which is not a multiple of 16",
    ),
    Misuse.MAP_SWIZZLE: (
        Kind.BAD_TENSOR_MAP,
        "the tensor map has a box whose rows have {high} bytes, more than its swizzle of {low}",
    ),
    Misuse.MAP_FILL: (Kind.BAD_TENSOR_MAP, "the tensor map fills with NaN, and its elements are not floats"),
    Misuse.MAP_REDUCTION: (
        Kind.BAD_TENSOR_MAP,
        "the tensor map has the element type {value}, which this reduction does not take",
    ),
    Misuse.BOX_START: (
        Kind.MISALIGNED,
        "a tensor copy starts at element {low} of its rows, which is not a multiple of 16 bytes",
    ),
}


def explain_misuse(misuse: int, value: int) -> tuple[Kind, str]:
    kind, message = _MISUSES[Misuse(misuse)]
    low, high = struct.unpack("<ii", value.to_bytes(8, "little"))
    return kind, message.format(value=value, high=high, low=low, address=value >> 8, alignment=value & 0xFF)


class Faulted(Exception):
    """Carries a fault out to `poll`."""

    def __init__(self, fault: RawFault) -> None:
        super().__init__(fault.detail)
        self.fault = fault


def faulted(kind: Kind, detail: str, **where: Any) -> Faulted:
    return Faulted(RawFault(kind.value, detail, **where))
