"""What exec says on standard error: faults and findings, in the terms of the program's own source."""

from __future__ import annotations

import sys
from typing import Any

from wholeprog.cuda.blocks import BlockKind, MemoryBlock, Origin
from wholeprog.cuda.host import HostProcess
from wholeprog.cuda.operations import QueuedLaunch
from wholeprog.cuda.ordering import Issued
from wholeprog.regions.kernel import KernelImage


class Reporter:
    """Prints each message once, however often a loop repeats its cause.

    Attributes:
        failed: there has been a fault or a finding, so the exit status may not be 0.
    """

    def __init__(self) -> None:
        self.failed = False
        self._said: set[object] = set()

    def is_new(self, cause: object) -> bool:
        return cause not in self._said

    def note(self, message: str, cause: object = None) -> None:
        if self.is_new(cause or message):
            self._said.add(cause or message)
            print(f"wholeprog: {message}", file=sys.stderr, flush=True)

    def finding(self, message: str, cause: object = None) -> None:
        self.failed = True
        self.note(message, cause)


def describe_call(host: HostProcess, origin: Origin) -> str:
    return origin.call + host.site(origin.frames)


def source_lines(kernel: KernelImage, pc: int | None) -> list[str]:
    """The line of an instruction, and then those of the calls that were inlined to reach it."""
    line = None if pc is None else next((each for each in reversed(kernel.lines) if each.offset <= pc), None)
    return [f"{file}:{number}" for file, number in ((line.file, line.line), *line.inlined_at)] if line else []


def describe_work(host: HostProcess, issued: Issued, pc: int | None = None) -> str:
    """`pc` is the offset of an instruction in a launch's kernel."""
    operation = issued.operation
    if not isinstance(operation, QueuedLaunch):
        return f"{describe_call(host, operation.origin)}, in {issued.place}"
    kernel = operation.shape.kernel
    lines = ", inlined at ".join(source_lines(kernel, pc)) or ("" if pc is None else f"PC {pc:#06x}")
    launched = f"launched{host.site(operation.origin.frames)} in {issued.place}"
    return ", ".join(filter(None, [f"kernel {kernel.name}", lines, launched]))


def work_facts(host: HostProcess, issued: Issued, pc: int | None) -> dict[str, Any]:
    """The attributes of a `DeviceFault` that say what ran. Rules that suppress findings match these."""
    operation = issued.operation
    if not isinstance(operation, QueuedLaunch):
        return {"source": host.site(operation.origin.frames).removeprefix(" at ").strip() or None}
    lines = source_lines(operation.shape.kernel, pc)
    return {
        "kernel": operation.shape.kernel.name,
        "pc": pc,
        "source": lines[0] if lines else None,
        "inlined_at": tuple(lines[1:]),
    }


def describe_place(host: HostProcess, block: MemoryBlock, offset: int) -> str:
    if block.kind is BlockKind.MODULE:
        name, start, size = max(
            (each for each in block.variables if each[1] <= max(offset, 0)),
            key=lambda each: each[1],
            default=("a module's data", 0, block.size),
        )
        return f"at offset {offset - start} of {name}, which has {size} bytes"
    freed = f", freed by {describe_call(host, block.freed)}" if block.freed else ""
    return (
        f"at offset {offset} of {block.name}, which has {block.size} bytes "
        f"(from {describe_call(host, block.origin)}{freed})"
    )
