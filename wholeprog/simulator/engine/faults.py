"""The kinds of fault. docs/software-device.md says what each means."""

from __future__ import annotations

from enum import StrEnum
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
    TRAP = "trap"
    DEADLOCK = "deadlock"
    WATCHDOG = "watchdog"
    SHARED_RACE = "shared-race"
    GLOBAL_RACE = "global-race"
    LAUNCH_RACE = "launch-race"
    UNINITIALISED_READ = "uninitialised-read"
    INTERRUPTED = "interrupted"
    TIMEOUT = "timeout"


class Faulted(Exception):
    """Carries a fault out to `poll`."""

    def __init__(self, fault: RawFault) -> None:
        super().__init__(fault.detail)
        self.fault = fault


def faulted(kind: Kind, detail: str, **where: Any) -> Faulted:
    return Faulted(RawFault(kind.value, detail, **where))
