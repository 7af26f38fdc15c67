"""An image's bytes, decoded and named: the memory map, QMD fields, parameter words and methods."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from wholeprog.dtypes import is_float
from wholeprog.encoding import methods
from wholeprog.encoding.bank0 import header_layout
from wholeprog.encoding.gpfifo import segment_of
from wholeprog.encoding.offsets import byte_offsets
from wholeprog.encoding.sass import decode, format_instruction
from wholeprog.encoding.targets import INSTRUCTION_BYTES
from wholeprog.errors import PlanError
from wholeprog.image.control import ComputedSites, Feed, FeedLoop, Segment, segments_of
from wholeprog.image.description import local_backing_bytes
from wholeprog.image.effects import NOT_TEMPORARY, passes_at
from wholeprog.image.image import Image
from wholeprog.image.symbols import Anchor, KernelSymbol, ScalarSites, TableName
from wholeprog.plan.algebra import Sum
from wholeprog.qmd.codec import carveout_bytes, qmd_fields
from wholeprog.qmd.versions import qmd_version
from wholeprog.regions.kernel import KernelImage, Parameter, Section

_WORD = 4
_NAMED_VALUES = {"PCAS_ACTION": methods.PcasAction, "OPERATION": methods.SemaphoreOperation}


@dataclass(frozen=True)
class MemorySpan:
    """A range of device addresses. `kind` is "table", "device", or a storage's role in lower case."""

    name: str
    kind: str
    address: int
    size: int
    detail: str = ""


@dataclass(frozen=True)
class DecodedValue:
    """One decoded value. `offset` is in bytes, within its QMD, bank 0, segment or kernel."""

    offset: int
    name: str
    value: int
    meaning: str = ""


class Dump:
    """Decodes whatever the bytes are: a damaged table gives odd entries, not an exception."""

    def __init__(self, image: Image) -> None:
        self.image, self._description = image, image.description
        self._anchors, self._version = image.description.anchors, qmd_version(image.target)

    @cached_property
    def spans(self) -> list[MemorySpan]:
        """The memory map, by address."""
        description, target = self._description, self.image.target
        local = local_backing_bytes(target, description.local_bytes, self._anchors[Anchor.SM_COUNT] // 2)
        spans = [
            MemorySpan(
                name.name.lower(), "table", self._anchors[Anchor[name.name]], description.recipes[name].size
            )
            for name in (TableName.PROGRAM, TableName.QMD, TableName.PUSHBUFFER)
        ]
        spans.append(
            MemorySpan("semaphores", "device", self._anchors[Anchor.SEMAPHORES], description.semaphore_bytes)
        )
        if local:
            spans.append(MemorySpan("local memory", "device", self._anchors[Anchor.LOCAL_MEMORY], local))
        spans += [
            MemorySpan(
                each.name, each.role.name.lower(), each.address, each.size, f"{each.dtype}{list(each.shape)}"
            )
            for each in description.storages
        ]
        return sorted(spans, key=lambda span: (span.address, span.size))

    def span_at(self, address: int) -> MemorySpan | None:
        """The span that holds an address, or that ends at it."""
        position = bisect_right(self.spans, address, key=lambda span: span.address)
        span = self.spans[position - 1] if position else None
        return span if span and address <= span.address + span.size else None

    def place(self, address: int) -> str:
        span = self.span_at(address)
        if span is None:
            return "null" if address == 0 else "outside the image"
        offset = address - span.address
        if (
            span.kind == "table"
            and span.name == "program"
            and (kernel := self._description.kernel_at(offset))
        ):
            return f"kernel {kernel.name}" + (
                f" + {offset - kernel.offset:#x}" if offset > kernel.offset else ""
            )
        ordinal, rest = divmod(offset, self._version.slot)
        if span.kind == "table" and span.name == "qmd" and not rest and ordinal < self.image.launch_count:
            return f"launch {ordinal} ({self._description.label_of(ordinal).source})"
        return f"{span.name} + {offset:#x}" if offset else span.name

    def qmd_bytes(self, ordinal: int) -> memoryview:
        return self.image.qmd[ordinal * self._version.slot : (ordinal + 1) * self._version.slot]

    def qmd(self, ordinal: int) -> list[DecodedValue]:
        """Every field, zeros too, under NVIDIA's names."""
        record = self.qmd_bytes(ordinal)
        word = int.from_bytes(record, "little")
        meanings = {}
        for quantity, field in self._version.quantities.items():
            if value := field.decode(word):
                if quantity.endswith("address"):
                    meanings[field.name] = f"{value:#x}: {self.place(value)}"
                elif quantity.endswith("bytes") or (
                    quantity.startswith("bank") and quantity.endswith("size")
                ):
                    meanings[field.name] = f"{value} bytes"
        runtime = self._runtime_words(TableName.QMD, ordinal * self._version.slot, self._version.size)
        for field in (self._version[f"grid_{axis}"] for axis in "xyz"):
            if added := runtime.get(field.low // 8):
                meanings[field.name] = f"{field.decode(word)} + {added}, at run time"
        entries = [
            DecodedValue(
                self._version.layout[name].low // 8,
                name,
                value,
                f"{carveout_bytes(value)} bytes"
                if "SM_CONFIG_SHARED" in name and value
                else meanings.get(name, ""),
            )
            for name, value in qmd_fields(record, self.image.target).items()
        ]
        if stray := word & ~self._version.layout.mask:
            entries.append(DecodedValue(0, "bits of no field", stray))
        return entries

    def block_place(self, ordinal: int) -> tuple[TableName, int, int] | None:
        """The table, offset and size of the bank 0 that a launch's QMD points at, if it lies in a table."""
        word = int.from_bytes(self.qmd_bytes(ordinal), "little")
        address, size = (self._version[name].decode(word) for name in ("bank0_address", "bank0_size"))
        for name in (TableName.PROGRAM, TableName.QMD):
            if (
                0
                <= (offset := address - self._anchors[Anchor[name.name]])
                <= self._description.recipes[name].size - size
            ):
                return name, offset, size
        return None

    def block_bytes(self, ordinal: int) -> bytes:
        if (place := self.block_place(ordinal)) is None:
            return b""
        name, offset, size = place
        return self.image.table(name)[offset : offset + size].tobytes()

    def block(self, ordinal: int) -> list[DecodedValue]:
        """The header's members, the kernel's parameters, and any other word that is not zero."""
        data, place = self.block_bytes(ordinal), self.block_place(ordinal)
        runtime = self._runtime_words(*place) if place else {}
        unnamed, entries = bytearray(data), []
        for parameter in self._block_members(ordinal):
            raw = data[parameter.offset : parameter.offset + parameter.size]
            unnamed[parameter.offset : parameter.offset + len(raw)] = bytes(len(raw))
            value, meaning = int.from_bytes(raw, "little"), self._value_text(raw, parameter)
            for offset, added in runtime.items():
                if 0 <= offset - parameter.offset < parameter.size:
                    meaning = (
                        f"{meaning or value} + {added}, at run time" if value else f"{added}, at run time"
                    )
            entries.append(DecodedValue(parameter.offset, parameter.name or "", value, meaning))
        for offset in range(0, len(data), 8):
            if (value := int.from_bytes(unnamed[offset : offset + 8], "little")) or (
                offset in runtime and not any(0 <= offset - each.offset < 8 for each in entries)
            ):
                entries.append(
                    DecodedValue(
                        offset, f"word {offset:#x}", value, self.place(value) if self.span_at(value) else ""
                    )
                )
        return sorted(entries, key=lambda entry: entry.offset)

    def _block_members(self, ordinal: int) -> Iterator[Parameter]:
        layout = header_layout(self.image.target)
        sizes = {member.name: member.sizeof() for member in layout.subcons}
        for name, offset in byte_offsets(layout).items():
            if sizes[name] == 3 * _WORD:
                dtype = np.dtype(np.float32) if name.startswith("cluster_inverse") else None
                yield from (
                    Parameter(offset + _WORD * at, _WORD, f"{name}.{axis}", dtype)
                    for at, axis in enumerate("xyz")
                )
            else:
                yield Parameter(
                    offset, sizes[name], name, pointer=name.endswith(("address", "_ring", "_log"))
                )
        for position, each in enumerate(self.kernel_of(ordinal).parameters):
            name = f"argument {position}" + (f" ({each.name})" if each.name else "")
            yield Parameter(each.offset, each.size, name, each.dtype, each.pointer)

    def kernel_of(self, ordinal: int) -> KernelSymbol:
        return self._description.kernels[self._description.label_of(ordinal).kernel]

    def _value_text(self, raw: bytes, parameter: Parameter) -> str:
        value, dtype = int.from_bytes(raw, "little"), parameter.dtype
        if parameter.pointer or (parameter.pointer is None and len(raw) == 8 and self.span_at(value)):
            return self.place(value)
        if dtype is not None and dtype.itemsize == len(raw) and (is_float(dtype) or dtype.kind == "i"):
            return str(np.frombuffer(raw, dtype)[0])
        return ""

    def _runtime_words(self, table: TableName, start: int, size: int) -> dict[int, str]:
        """What the launcher adds to the words of part of a table, by their offsets in that part."""
        found: dict[int, list[str]] = defaultdict(list)
        for words in self._description.scalar_sites:
            for offset in _offsets_within(words, table, start, start + size):
                found[offset - start] += (
                    name if factor == 1 else f"{factor} * {name}" for name, factor in words.terms
                )
        for each in self._description.computed_sites:
            for offset in _offsets_within(
                each, table, max(start, each.window.start), min(start + size, each.window.stop)
            ):
                found[offset - start].append(str(each.value))
        return {offset: " + ".join(texts) for offset, texts in found.items()}

    def segment_place(self, index: int) -> tuple[int, int]:
        """The address and size that a GPFIFO entry holds."""
        return segment_of(int(self.image.table(TableName.GPFIFO).view(np.uint64)[index]))

    def segment_bytes(self, index: int) -> memoryview:
        address, size = self.segment_place(index)
        offset = address - self._anchors[Anchor.PUSHBUFFER]
        return self.image.pushbuffer[offset : offset + size] if offset >= 0 else memoryview(b"")

    def segment_words(self, index: int) -> Sequence[int]:
        data = self.segment_bytes(index)
        return data[: len(data) // _WORD * _WORD].cast("I") if len(data) >= _WORD else ()

    def segments_of(self, number: int) -> Iterator[Segment]:
        """A batch's GPFIFO entries. Under the v1 protocol it has one."""
        return segments_of(*self._description.feed_of(number))

    def guard_of(self, index: int) -> int | None:
        """The offset among the semaphores of the guard that a GPFIFO entry points at, if it points at one."""
        offset = self.segment_place(index)[0] - self._anchors[Anchor.SEMAPHORES]
        return offset if 0 <= offset < self._description.semaphore_bytes else None

    def feed_lines(self, number: int) -> list[str]:
        """How the launcher feeds a batch's entries to the ring, with loops indented."""
        return list(self._feed_lines(*self._description.feed_of(number)))

    def _feed_lines(self, feed: Feed, shift: int) -> Iterator[str]:
        for step in feed:
            if isinstance(step, FeedLoop):
                count, limit = step.pass_index.count, step.pass_index.limit
                passes = f"{count:,} times" if limit is None else f"{limit} times, at most {count:,}"
                moving = f", {step.entry_stride} entries further on each time" * bool(step.entry_stride)
                until = "" if step.guard is None else f", while the guard at {step.guard:#x} is open"
                yield f"repeat {passes}{moving}{until}:"
                yield from (f"  {line}" for line in self._feed_lines(step.body, shift))
            elif (guard := self.guard_of(step.entry + shift)) is not None:
                yield f"entry {step.entry + shift}: the guard at {guard:#x}, which turns launches on or off"
            else:
                address, size = self.segment_place(step.entry + shift)
                yield f"entry {step.entry + shift}: {size:,} bytes at {self.place(address)}"

    def touches(self, ordinal: int) -> list[str]:
        """What a launch may read and write. A file of version 1 does not say."""
        if (effects := self._description.effects_of(ordinal)) is None:
            return []
        passes = {index: Sum(number) for index, number in passes_at(effects.repeats, ordinal).items()}
        found = ["may touch anything"] * effects.anything
        for access in effects.accesses:
            start = access.start
            with suppress(PlanError):  # A damaged one may divide by zero.
                start = start if isinstance(start, int) else start.substituted(passes)
            storage = self._description.storages[access.storage]
            part = "all" if access.size == storage.size else f"{access.size:,} bytes from {start}"
            whose = (
                ""
                if access.temporary == NOT_TEMPORARY
                else f" ({self._description.temporaries[access.temporary].name})"
            )
            found.append(f"{str(access.use.name).lower()} {part} of {storage.name}{whose}")
        return found

    def segment(self, index: int) -> Iterator[DecodedValue]:
        """Each data word of a GPFIFO entry's segment, under its method's name."""
        data, previous = self.segment_bytes(index), 0
        try:
            for write in methods.writes(self.segment_words(index)):
                method = methods.METHODS.get(write.offset)
                name = method.name if method else f"unknown method {write.offset:#06x}"
                if method and write.subchannel != method.subchannel:
                    name += f" on subchannel {write.subchannel}"
                meaning = self._method_text(method, write.data, previous) if method else ""
                yield DecodedValue(_WORD * write.position, name, write.data, meaning)
                previous = write.data
        except PlanError as error:
            yield DecodedValue(len(data), "undecodable", 0, str(error))

    def _method_text(self, method: methods.Method, data: int, previous: int) -> str:
        if method is methods.SEND_PCAS_A:
            return self.place(data << 8)
        if method is methods.SEM_ADDR_HI:
            return self.place(data << 32 | previous)
        if method is methods.SET_SHADER_LOCAL_MEMORY_B:
            return self.place(previous << 32 | data)
        parts = []
        for name, value in method.layout.unpack(data).items() if len(method.layout.fields) > 1 else ():
            names = _NAMED_VALUES.get(name) if method is not methods.SET_REPORT_SEMAPHORE_D else None
            if names and value in tuple(names):
                parts.append(f"{name}={names(value).name}")
            elif value:
                parts.append(f"{name}={value:#x}" if value > 9 else f"{name}={value}")
        return " ".join(parts)

    def code_bytes(self, kernel: KernelSymbol) -> memoryview:
        return self.image.program[kernel.offset : kernel.offset + kernel.size]

    def kernel_image(self, kernel: KernelSymbol) -> KernelImage:
        """The kernel as the image holds it."""
        storages = (self._description.storages[number] for number in kernel.storages)
        return KernelImage(
            kernel.name,
            self.image.target,
            bytes(self.code_bytes(kernel)),
            **vars(kernel.resources),
            parameters=kernel.parameters,
            sections=tuple(
                Section(each.name, each.size, bytes(each.contents), each.bank) for each in storages
            ),
            lines=kernel.lines,
            branch_targets=kernel.branch_targets,
        )

    def instruction(self, kernel: KernelSymbol, offset: int) -> DecodedValue:
        word = bytes(self.code_bytes(kernel)[offset : offset + INSTRUCTION_BYTES])
        try:
            instruction = decode(int.from_bytes(word, "little"), self.image.target, offset)
            text = format_instruction(instruction, self.image.target, offset=offset)
        except PlanError:
            text = ""
        return DecodedValue(offset, f"instruction {offset:#06x}", int.from_bytes(word, "little"), text)


def _offsets_within(words: ScalarSites | ComputedSites, table: TableName, low: int, high: int) -> list[int]:
    found = words.sites.within(low, high) if words.table == table and low < high else ()
    return [offset for sites in found for offset in sites.offsets().reshape(-1).tolist()]
