"""Every exception that wholeprog raises on purpose."""

from __future__ import annotations

from dataclasses import dataclass, field


class Error(Exception):
    """The base of wholeprog's exceptions."""


class PlanError(Error):
    """A bad plan, kernel, file or input."""


class CompileError(PlanError):
    """A compiler or linker refused a source. The message holds what it said."""


class FileError(PlanError):
    """A file cannot be read or written, or is not what it should be."""


class SassError(PlanError):
    """SASS text that does not assemble, or machine code that does not decode."""


class PlanWarning(UserWarning):
    """Something that works, and is probably a mistake. The message says how to show that it is meant."""


class DeviceError(Error):
    """There is no usable device, or it cannot do what was asked."""


@dataclass(eq=False)
class DeviceFault(Error):
    """A fault or time-out during a run. What the device could not tell is None.

    Attributes:
        kind: a fixed lower-case name such as "out-of-bounds" or "timeout".
        launch: the ordinal of the launch.
        pc: the instruction's byte offset in `kernel`.
        offset: of the faulting address, in bytes from the start of `buffer`.
        source: "file:line", for code built with -lineinfo.
        inlined_at: the same for each call that was inlined to reach that line, the innermost first.
        operands: the thread's values of the registers that the instruction reads, by name.
        other: the second access of a race.
        severity: "error"; or "warning" or "note", for what `check=True` finds that stops no run.
    """

    message: str
    kind: str = "fault"
    launch: int | None = None
    kernel: str | None = None
    buffer: str | None = None
    offset: int | None = None
    address: int | None = None
    pc: int | None = None
    instruction: str | None = None
    block: tuple[int, int, int] | None = None
    thread: tuple[int, int, int] | None = None
    source: str | None = None
    inlined_at: tuple[str, ...] = ()
    operands: dict[str, int] = field(default_factory=dict)
    other: DeviceFault | None = None
    severity: str = "error"

    def __post_init__(self) -> None:
        super().__init__(self.message)
