"""Carries out operations on the device, one at a time, and names what goes wrong."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from wholeprog.cuda.blocks import BlockKind, BlockTable, MemoryBlock
from wholeprog.cuda.dispatch import Dispatcher
from wholeprog.cuda.host import HostProcess
from wholeprog.cuda.host_races import HostRaces
from wholeprog.cuda.modules import LoadedModule
from wholeprog.cuda.operations import (
    Allocate,
    Free,
    PostedLaunches,
    QueuedCopy,
    QueuedFill,
    QueuedLaunch,
    Rows,
    Timestamp,
)
from wholeprog.cuda.ordering import Issued
from wholeprog.cuda.races import MemoryUse, Party, StreamRaces, party_of, touches, touches_of_rows
from wholeprog.cuda.reports import Reporter, describe_place, describe_work, work_facts
from wholeprog.device import RawFault
from wholeprog.errors import DeviceFault
from wholeprog.figures import published_figures
from wholeprog.findings import Checks
from wholeprog.regions.kernel import KernelImage, Section
from wholeprog.regions.services import FAILURE_LOG, PRINTF_RING
from wholeprog.runtime.device import Device
from wholeprog.runtime.printf import FailureLog, PrintfRing

if TYPE_CHECKING:
    from wholeprog.simulator import SoftwareDevice

USE_AFTER_FREE, ASSERT = "use-after-free", "assert"
_LAUNCH_RACE = "launch-race"
_PIECE_BYTES = 1 << 24  # a multiple of every element's size
_VERBS = {MemoryUse.READ: "read", MemoryUse.WRITE: "written", MemoryUse.ATOMIC: "updated atomically"}


class Engine:
    """The device, with the program's memory on it. Launches are batched; all else waits for them first.

    Attributes:
        owners: the module of each kernel that may be launched.
        printed: what kernels have printed, and the program has not yet been given.
        mirrored: the registered blocks whose device addresses the program has asked for.
    """

    def __init__(
        self,
        device: Device,
        host: HostProcess,
        reporter: Reporter,
        pause: Callable[[int], None],
        checks: Checks | None,
    ) -> None:
        self.device, self._host, self._reporter = device, host, reporter
        self.blocks = BlockTable(device)
        self.owners: dict[KernelImage, LoadedModule] = {}
        self.mirrored: set[MemoryBlock] = set()
        self.dispatcher = Dispatcher(device, self.sections, self._name_fault, pause)
        self._races = StreamRaces() if checks else None
        self.host_races = HostRaces(host) if checks else None
        self._checks = checks
        self._raced: set[object] = set()
        self._copying_nanoseconds = 0.0
        self.printed = bytearray()
        self._ring: PrintfRing | None = None
        device.channel.after_wait.append(self._collect_output)
        if checks:
            cast("SoftwareDevice", device.raw).on_footprint(self._check_launch)

    def run(self, issued: Issued) -> None:
        operation = issued.operation
        if isinstance(operation, QueuedLaunch):
            if self.mirrored:
                self._launch_with_mirrors(issued, operation)
            else:
                self.dispatcher.add(issued, operation)
            return
        if isinstance(operation, PostedLaunches):
            if self.mirrored:
                for position in range(len(operation)):
                    self.run(issued.single(position))
            else:
                self.dispatcher.add_posted(issued, operation)
            return
        self.dispatcher.flush(marked=isinstance(operation, Timestamp))
        match operation:
            case QueuedCopy(source=source, destination=destination):
                self._use(issued, source, MemoryUse.READ)
                data, operation.staged = operation.staged or self.read(source), None
                if source.block and self.host_races and self.host_races.has_changed(operation, data):
                    self._race_with_host(
                        Party(issued, MemoryUse.READ, None), source.block, source.start, "changed"
                    )
                self._use(issued, destination, MemoryUse.WRITE)
                self.write(destination, data)
                self._charge(destination.size, all(map(_is_on_device, (source, destination))))
            case QueuedFill(destination=destination, element=element):
                self._use(issued, destination, MemoryUse.WRITE)
                self._fill(destination, element)
                self._charge(destination.size, True)
            case Allocate(block=block):
                if block.allocation is None:
                    self.blocks.map(block)
                self._use(issued, Rows(block, 0, block.size), MemoryUse.WRITE)
            case Free(block=block):
                self._use(issued, Rows(block, 0, block.size), MemoryUse.WRITE)
                self.mirrored.discard(block)
                self.blocks.free(block, operation.origin)
                if self._races and not block.in_graph:
                    self._races.forget(block)
            case Timestamp():
                operation.nanoseconds = self.device.channel.mark_nanoseconds + int(self._copying_nanoseconds)

    def read(self, rows: Rows) -> bytearray:
        data = bytearray(rows.size)
        view, at = memoryview(data), 0
        for start, size in rows.runs():
            if rows.block and rows.block.kind is not BlockKind.REGISTERED:
                rows.block.memory.read(start, view[at : at + size])
            else:
                self._host.read_into(_host_address(rows, start), view[at : at + size])
            at += size
        return data

    def write(self, rows: Rows, data: bytes | bytearray) -> None:
        view, at = memoryview(data), 0
        for start, size in rows.runs():
            if rows.block and rows.block.kind is not BlockKind.REGISTERED:
                rows.block.memory.write(start, view[at : at + size])
            else:
                self._host.write(_host_address(rows, start), view[at : at + size])
            at += size

    def _fill(self, rows: Rows, element: bytes) -> None:
        piece = element * (min(rows.size, _PIECE_BYTES) // len(element))
        for start, size in rows.runs():
            for at in range(0, size, len(piece)):
                part = piece[: size - at]
                self.write(Rows(rows.block, start + at, len(part)), part)

    def _charge(self, size: int, on_device: bool) -> None:
        """The host does the copying, so a modelled clock has to be told how long a GPU would take."""
        if self.device.facts.modelled:
            card = published_figures(self.device.target)
            gbps = card.memory_gbps if on_device else card.link_gbps or card.memory_gbps
            self._copying_nanoseconds += 1000 * card.launch_microseconds + size / gbps

    def _launch_with_mirrors(self, issued: Issued, launch: QueuedLaunch) -> None:
        """Only the bytes that the kernel changed go back: the host may have written others meanwhile."""
        before = {block: self.read(Rows(block, 0, block.size)) for block in self.mirrored}
        self.dispatcher.flush()
        for block, data in before.items():
            block.memory.write(0, memoryview(data))
        self.dispatcher.add(issued, launch)
        self.dispatcher.flush()
        for block, data in before.items():
            after = np.frombuffer(block.contents(), np.uint8)
            if len(changed := np.flatnonzero(after != np.frombuffer(data, np.uint8))):
                span = Rows(block, int(changed[0]), int(changed[-1] - changed[0]) + 1)
                merged = self.read(span)
                np.frombuffer(merged, np.uint8)[changed - span.start] = after[changed]
                self.write(span, merged)

    def sections(self, kernel: KernelImage, code_address: int) -> dict[Section, MemoryBlock]:
        return self.owners[kernel].sections_of(kernel, code_address)

    def _collect_output(self) -> None:
        if ring := self.dispatcher.services.get(PRINTF_RING):
            self._ring = self._ring or PrintfRing(ring)
            self.printed += self._ring.take(idle=True)

    def _take_failures(self) -> list[str]:
        """Why threads stopped their launch: a line for each failed assert, in CUDA's words."""
        log = self.dispatcher.services.get(FAILURE_LOG)
        if not (log and log.memory):
            return []
        modules = (block for block in self.blocks.live() if block.kind is BlockKind.MODULE)
        lines = FailureLog(log, [(block.address, bytes(block.contents())) for block in modules]).lines()
        log.memory.write(0, memoryview(bytes(log.size)))
        return lines

    def _use(self, issued: Issued, rows: Rows, use: MemoryUse) -> None:
        if rows.block and rows.block.allocation is None:
            place = describe_place(self._host, rows.block, rows.start)
            message = f"{USE_AFTER_FREE}: {describe_work(self._host, issued)}\n  {place}"
            raise DeviceFault(message, USE_AFTER_FREE)
        if rows.block and self._races:
            self._check(issued, rows.block, use, touches_of_rows(issued, rows))

    def _check_launch(self, qmd: int, _: int, ranges: NDArray[Any]) -> None:
        """`ranges` are the bytes that a launch has touched, none of which crosses the end of a block."""
        issued = self.dispatcher.launch_at(qmd)
        assert issued and isinstance(issued.operation, QueuedLaunch)
        code = self.dispatcher.code_address(issued.operation.shape.kernel)
        ranges = ranges[np.argsort(ranges["start"], kind="stable")]
        starts, stops, pcs = (ranges[name].astype(np.int64) for name in ("start", "stop", "pc"))
        first = 0
        while first < len(ranges):
            found = self.blocks.find(int(starts[first]))
            if found is None:  # the launcher's own memory
                first += 1
                continue
            block = found[0]
            end = int(starts.searchsorted(block.address + block.size))
            for use in MemoryUse:
                if len(chosen := first + np.flatnonzero(ranges["kind"][first:end] == use)):
                    offsets = starts[chosen] - block.address, stops[chosen] - block.address
                    self._check(issued, block, use, touches(issued, *offsets, pcs[chosen] - code))
            first = end

    def _check(self, issued: Issued, block: MemoryBlock, use: MemoryUse, touched: NDArray[Any]) -> None:
        assert self._races and self.host_races
        for offset, *parties in self._races.add(issued, block, use, touched):
            headline = "no stream, event or synchronisation orders two uses of the same memory"
            self._report_race(headline, block, offset, parties)
        if use is not MemoryUse.READ:
            self.host_races.note_change(block)
        if (
            use is MemoryUse.WRITE
            and (early := self.host_races.early_use(issued.operation, block, touched)) is not None
        ):
            self._race_with_host(party_of(touched[0], use), block, early, "used")

    def _race_with_host(self, party: Party, block: MemoryBlock, offset: int, verb: str) -> None:
        self._report_race(
            f"the host {verb} memory without waiting for the work on it", block, offset, [party]
        )

    def _report_race(self, headline: str, block: MemoryBlock, offset: int, parties: list[Party]) -> None:
        """Such a race stops nothing: the work has run in one of the orders that were possible."""
        cause = (block.origin, frozenset(each.issued.operation.origin for each in parties))
        if cause in self._raced:
            return
        self._raced.add(cause)
        *earlier, last = map(self._party, parties)
        place = describe_place(self._host, block, offset)
        message = "\n  ".join([f"{_LAUNCH_RACE}: {headline}", place, *map(str, earlier), str(last)])
        race = replace(
            last, message=message, other=next(iter(earlier), None), buffer=block.name, offset=offset
        )
        assert self._checks
        if not self._checks._consider(race):
            self._reporter.finding(message)

    def _party(self, party: Party) -> DeviceFault:
        verb = {Allocate: "allocated", Free: "freed"}.get(type(party.issued.operation), _VERBS[party.use])
        message = f"{verb} by {describe_work(self._host, party.issued, party.pc)}"
        return DeviceFault(message, _LAUNCH_RACE, **work_facts(self._host, party.issued, party.pc))

    def _name_fault(self, fault: RawFault) -> DeviceFault:
        block = None if fault.address is None else self.blocks.nearest(fault.address)
        kind = USE_AFTER_FREE if block and block.freed else fault.kind
        for line in self._take_failures():
            print(line, file=sys.stderr)
            kind = ASSERT if "Assertion" in line else kind
        lines = [f"{kind}: {fault.detail}"]
        facts: dict[str, Any] = {}
        if block and fault.address is not None:
            facts = {"buffer": block.name, "offset": fault.address - block.address, "address": fault.address}
            lines.append(describe_place(self._host, block, fault.address - block.address))
        elif fault.address and self._host.is_mapped(fault.address):
            lines.append("that is the address of the host's own memory, which the device cannot reach")
        if fault.qmd is not None and (issued := self.dispatcher.launch_at(fault.qmd)):
            assert isinstance(issued.operation, QueuedLaunch)
            pc = fault.pc and fault.pc - self.dispatcher.code_address(issued.operation.shape.kernel)
            lines.append(f"in {describe_work(self._host, issued, pc)}")
            facts |= work_facts(self._host, issued, pc)
        if fault.block:
            lines.append(f"in block {fault.block}" + (f", thread {fault.thread}" if fault.thread else ""))
        lines += filter(None, [fault.instruction])
        other = self._name_fault(fault.other) if fault.other else None
        if other:
            lines.append("the other access: " + other.message.partition(": ")[2].replace("\n", "\n  "))
        facts |= {"instruction": fault.instruction, "block": fault.block, "thread": fault.thread}
        return DeviceFault("\n  ".join(lines), kind, other=other, severity=fault.severity, **facts)


def _is_on_device(rows: Rows) -> bool:
    return rows.block is not None and rows.block.kind not in (BlockKind.PINNED, BlockKind.REGISTERED)


def _host_address(rows: Rows, start: int) -> int:
    return start + (rows.block.host_address or 0 if rows.block else 0)
