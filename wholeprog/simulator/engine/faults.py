"""The kinds of fault. docs/software-device.md says what each means."""

from __future__ import annotations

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


# Each message may use the fault's 64-bit `value`, or its `high` and `low` words.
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
}


def explain_misuse(misuse: int, value: int) -> tuple[Kind, str]:
    kind, message = _MISUSES[Misuse(misuse)]
    return kind, message.format(value=value, high=value >> 32, low=value & 0xFFFF_FFFF)


class Faulted(Exception):
    """Carries a fault out to `poll`."""

    def __init__(self, fault: RawFault) -> None:
        super().__init__(fault.detail)
        self.fault = fault


def faulted(kind: Kind, detail: str, **where: Any) -> Faulted:
    return Faulted(RawFault(kind.value, detail, **where))
