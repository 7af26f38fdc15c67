"""Watches the operations that a program runs, and keeps what is needed to run them again."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from wholeprog.cuda.blocks import BlockKind, MemoryBlock, Origin
from wholeprog.cuda.engine import Engine
from wholeprog.cuda.host import HostProcess
from wholeprog.cuda.operations import Free, HostCall, QueuedCopy, QueuedFill, QueuedLaunch, Rows
from wholeprog.cuda.ordering import Issued
from wholeprog.cuda.recording.loops import RecordedStep
from wholeprog.cuda.recording.steps import (
    CopyForm,
    FillForm,
    Form,
    LaunchForm,
    Store,
    cells,
)
from wholeprog.cuda.reports import describe_call, describe_work
from wholeprog.dsl.arguments import POINTER_BYTES
from wholeprog.regions.kernel import KernelImage, Section

_HOSTS_OWN = (BlockKind.PINNED, BlockKind.REGISTERED)
# The host's writes to shared memory are seen only as changes. Changes this close are taken for one write.
_WRITE_GAP_BYTES = 64


class Recorder:
    """Stands between the backlog and the engine.

    A block joins the recording, with the contents that it then has, when a step first uses it. So uploads
    before that are no steps: they are how a buffer starts.

    Attributes:
        stores: a later block that takes the place of a freed one shares its store.
        blocks: all that were allocated at any time in it, whether it uses them or not.
        uploads: the bytes of every later upload, one after another.
        waits: how often the host has waited for the device. Whoever sees it wait adds 1.
    """

    def __init__(self, engine: Engine, host: HostProcess) -> None:
        self._engine, self._host = engine, host
        self.steps: list[RecordedStep[Form]] = []
        self.stores: dict[MemoryBlock, Store] = {}
        self.sections: dict[KernelImage, dict[Section, Store]] = {}
        self.blocks: set[MemoryBlock] = set()
        self.uploads = bytearray()
        self.warnings: dict[object, str] = {}
        self.waits = 0
        self._forms: dict[Form, Form] = {}
        self._uploaded: dict[bytes, int] = {}
        self._only_copied: dict[MemoryBlock, None] = {}  # blocks that the host has used, and no step has
        self._spare: dict[tuple[Origin, int], list[Store]] = {}
        self._shared: list[Store] = []  # those that the host can reach directly
        self._read_back: Origin | None = None
        self._settled_after: int | None = 0  # so many waits, or None while steps have run since

    def run(self, issued: Issued) -> None:
        match operation := issued.operation:
            case QueuedLaunch():
                self._launch(issued, operation)
            case QueuedCopy():
                self._copy(operation)
            case QueuedFill(destination=rows, element=element) if rows.block and not self._is_hosts(rows):
                for start, size in rows.runs():
                    self._add(FillForm(self._store(rows.block), size, element), [start])
            case HostCall():
                self.settle()
                self.waits += 1
            case Free(block=block) if block.allocation:
                self._retire(block)
                if store := self.stores.get(block):
                    unseen = not (store.seen_by_host or block.host_address)
                    store.temporary = unseen and operation.origin.call != "cudaDeviceReset"
        self._engine.run(issued)

    def settle(self) -> None:
        """The host is about to go on. What it changes in shared memory from now on is its own doing."""
        if self._settled_after is None:
            self._engine.dispatcher.flush()
            self._settled_after = self.waits
            for store in self._shared:
                store.last = self._contents(store.block)

    def finish(self) -> None:
        for block in self._engine.blocks.live():
            self._retire(block)

    def _contents(self, block: MemoryBlock) -> bytearray:
        return self._engine.read(Rows(block, 0, block.size))

    def _retire(self, block: MemoryBlock) -> None:
        self.settle()
        self.blocks.add(block)
        if block in self._only_copied:
            self._store(block)
        if store := self.stores.get(block):
            if store in self._shared:
                self._shared.remove(store)
            elif block.host_address is None:
                self._engine.dispatcher.flush()
                store.last = self._contents(block)
                if not store.seen_by_host and not block.in_graph:
                    self._spare.setdefault((block.origin, block.size), []).append(store)

    def _store(self, block: MemoryBlock) -> Store:
        """Temporary memory that a loop allocates in every pass is one buffer, so the passes are alike."""
        if block not in self.stores:
            copied = block in self._only_copied
            self._only_copied.pop(block, None)
            if not copied and block.kind is BlockKind.DEVICE and self._spare.get((block.origin, block.size)):
                self.stores[block] = self._spare[block.origin, block.size].pop(0)
                self.stores[block].temporary = False
            else:
                contents = self._contents(block) if block.allocation else bytearray(block.size)
                store = self.stores[block] = Store(block, contents, contents, copied)
                self._shared += [store] * (block.host_address is not None)
        return self.stores[block]

    def _is_hosts(self, rows: Rows) -> bool:
        """Pinned memory is the host's affair, like pageable memory, until a kernel uses it."""
        return rows.block is None or (rows.block.kind in _HOSTS_OWN and rows.block not in self.stores)

    def _add(self, form: Form, numbers: list[int]) -> None:
        if self._settled_after is not None:
            self._settled_after = None
            for store in self._shared:
                self._note_host_writes(store)
        self.steps.append(RecordedStep(self._forms.setdefault(form, form), np.array(numbers, np.int64)))

    def _note_host_writes(self, store: Store) -> None:
        assert store.last is not None
        now = self._contents(store.block)
        merged: list[tuple[int, int]] = []
        for start, stop in _changed_ranges(store.last, now):
            if merged and start - merged[-1][1] < _WRITE_GAP_BYTES:
                start = merged.pop()[0]
            merged.append((start - start % 4, min(stop + -stop % 4, len(now))))
        for start, stop in merged:
            self._upload(store, start, now[start:stop])
        if merged:
            self.warnings[store] = (
                f"the host wrote to {store.block.name} between launches. The plan writes the same bytes again"
            )

    def _upload(self, store: Store, start: int, data: bytes | bytearray) -> None:
        if (offset := self._uploaded.setdefault(bytes(data), len(self.uploads))) == len(self.uploads):
            self.uploads += data + bytes(-len(data) % 4)
        self._add(CopyForm(None, store, len(data)), [offset, start])

    def _copy(self, copy: QueuedCopy) -> None:
        source, destination = copy.source, copy.destination
        if source.block and destination.block and not (self._is_hosts(source) or self._is_hosts(destination)):
            stores = self._store(source.block), self._store(destination.block)
            for size, *offsets in _paired_runs(source, destination):
                self._add(CopyForm(*stores, size), offsets)
            return
        for rows in (source, destination):
            if rows.block in self.stores:
                # If several blocks have shared the store, this is the one by which the user knows it.
                self.stores[rows.block].block, self.stores[rows.block].seen_by_host = rows.block, True
            elif rows.block and rows.block.kind not in (*_HOSTS_OWN, BlockKind.MODULE):
                self._only_copied[rows.block] = None
        if source.block in self.stores:
            self._read_back = copy.origin
        if destination.block in self.stores:
            self._engine.dispatcher.flush()
            data, at = copy.staged or self._engine.read(source), 0
            for start, size in destination.runs():
                self._upload(self.stores[destination.block], start, data[at : at + size])
                at += size

    def _launch(self, issued: Issued, launch: QueuedLaunch) -> None:
        kernel, arguments = launch.shape.kernel, bytearray(launch.arguments)
        self._warn_of_reading(issued)
        if kernel not in self.sections:
            blocks = self._engine.sections(kernel, self._engine.dispatcher.code_address(kernel))
            self.sections[kernel] = {section: self._store(block) for section, block in blocks.items()}
        pointers = {}
        for place, block in self._engine.blocks.pointees(kernel, launch.arguments).items():
            pointers[place], word = self._store(block), slice(place, place + POINTER_BYTES)
            offset = int.from_bytes(arguments[word], "little") - block.address
            arguments[word] = offset.to_bytes(POINTER_BYTES, "little")
        numbers = cells(kernel, tuple(pointers))[1].unpack(arguments)
        shape = launch.shape
        if not (shape.cluster or shape.cooperative):
            shape = shape._replace(grid=(0, 0, 0))
        self._add(LaunchForm(shape, tuple(pointers.items())), [*launch.shape.grid, *numbers])

    def _warn_of_reading(self, issued: Issued) -> None:
        if self._read_back and self._read_back not in self.warnings:
            self.warnings[self._read_back] = (
                f"results were read back by {describe_call(self._host, self._read_back)}, and then came "
                f"{describe_work(self._host, issued)}. Whatever the host decided from them is frozen"
            )
        self._read_back = None
        if self._shared and self._settled_after not in (None, self.waits) and "shared" not in self.warnings:
            self.warnings["shared"] = (
                f"the host waited, and may have read results from {self._shared[0].block.name}, before "
                f"{describe_work(self._host, issued)}. Whatever it decided from them is frozen"
            )


def _paired_runs(source: Rows, destination: Rows) -> Iterator[tuple[int, int, int]]:
    """The size and the two starts of each piece that is contiguous on both sides."""
    if source.is_contiguous and destination.is_contiguous:
        yield source.size, source.start, destination.start
    else:
        yield from (
            (source.width, *starts) for starts in zip(source.starts(), destination.starts(), strict=True)
        )


def _changed_ranges(before: bytes | bytearray, after: bytes | bytearray) -> list[list[int]]:
    """The start and stop of each run of bytes that differ."""
    differs = np.frombuffer(before, np.uint8) != np.frombuffer(after, np.uint8)
    edges = np.flatnonzero(np.diff(differs, prepend=False, append=False))
    return list(edges.reshape(-1, 2).tolist())
