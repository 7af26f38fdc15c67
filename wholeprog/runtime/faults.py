"""Gives a device's raw fault its names: launch, kernel, source line, buffer and batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from wholeprog.device import RawFault
from wholeprog.errors import DeviceFault
from wholeprog.image.description import Description, source_line
from wholeprog.image.effects import NOT_TEMPORARY
from wholeprog.image.symbols import Anchor
from wholeprog.qmd.versions import qmd_version
from wholeprog.realize.addresses import GUARD_BYTES
from wholeprog.runtime.printf import FailureLog

_LEAD_BYTES = GUARD_BYTES // 2  # an address this near before a buffer is taken for an underrun of it


@dataclass(frozen=True)
class Namer:
    """Names the faults of one loaded image. `anchors` are the loaded values of the image's."""

    description: Description
    anchors: Sequence[int]
    failures: FailureLog | None = None

    def ordinal_of(self, qmd: int | None) -> int | None:
        if qmd is None:
            return None
        ordinal, rest = divmod(qmd - self.anchors[Anchor.QMD], qmd_version(self.description.target).slot)
        return ordinal if not rest and 0 <= ordinal < self.description.launch_count else None

    def fault(self, raw: RawFault, indices: Sequence[int], finished: int) -> DeviceFault:
        """`indices` are the GPFIFO indices of the submitted batches, of which `finished` had ended."""
        facts, lines = self._party(raw)
        lines.insert(0, f"{raw.kind}: {raw.detail}")
        if self.failures:
            lines[1:1] = [f"  {text}" for text in self.failures.lines()[:1]]
        if raw.other:
            other_facts, other_lines = self._party(raw.other)
            facts["other"] = DeviceFault("\n".join([raw.other.detail, *other_lines]), raw.kind, **other_facts)
            lines += [f"  the other access: {raw.other.detail}", *("  " + line for line in other_lines)]
        if 0 <= finished < len(indices):
            last = self._batch(indices[finished - 1]) if finished else "none"
            lines.append(f"  in batch {self._batch(indices[finished])}; the last batch that finished: {last}")
        return DeviceFault(
            "\n".join(lines), raw.kind, operands=dict(raw.operands), severity=raw.severity, **facts
        )

    def _batch(self, index: int) -> str:
        name = self.description.batch_at(index)[0].name
        entries = self.description.entries_by_name[name]
        return repr(name) + (f" [{int(entries.searchsorted(index))}]" if len(entries) > 1 else "")

    def _party(self, raw: RawFault) -> tuple[dict[str, Any], list[str]]:
        facts: dict[str, Any] = {"instruction": raw.instruction, "block": raw.block, "thread": raw.thread}
        lines = []
        if raw.address is not None:
            facts["address"] = raw.address
            if near := self._temporary_near(raw.address, raw.qmd) or self._storage_near(raw.address):
                facts["buffer"], facts["offset"], size = near
                lines.append(
                    f"  at offset {facts['offset']} of buffer {facts['buffer']!r}, which has {size} bytes"
                )

        where, calls, kernel = [], [], None
        if (ordinal := self.ordinal_of(raw.qmd)) is not None:
            label = self.description.label_of(ordinal)
            facts["launch"], kernel = ordinal, self.description.kernels[label.kernel]
            where.append(f"launch {ordinal} ({label.source!r})")
        if raw.pc is not None:
            offset = raw.pc - self.anchors[Anchor.PROGRAM]
            kernel = kernel or self.description.kernel_at(offset)
        if kernel:
            facts["kernel"] = kernel.name
            where.append(f"kernel {kernel.name}")
        if kernel and raw.pc is not None and 0 <= offset - kernel.offset <= kernel.size:
            facts["pc"] = offset - kernel.offset
            where.append(f"PC {facts['pc']:#06x}")
            if line := source_line(kernel, facts["pc"]):
                facts["source"] = f"{line.file}:{line.line}"
                where.append(facts["source"])
                facts["inlined_at"] = tuple(f"{file}:{number}" for file, number in line.inlined_at)
                calls = [f"  inlined at {call}" for call in facts["inlined_at"]]
        elif raw.pc is not None:
            where.append(f"PC at address {raw.pc:#x}")
        where += [f"{name} {facts[name]}" for name in ("block", "thread") if facts[name] is not None]
        if where:
            lines.append("  in " + ", ".join(where))
        lines += calls
        if raw.instruction:
            lines.append(f"  {raw.instruction}")
        if raw.operands:
            shown = (f"{name} = {value if 'P' in name else hex(value)}" for name, value in raw.operands)
            lines.append("  with " + ", ".join(shown))
        return facts, lines

    def _temporary_near(self, address: int, qmd: int | None) -> tuple[str, int, int] | None:
        """Temporaries share one storage, so the launch's effects must tell whose an address in it is."""
        description, ordinal = self.description, self.ordinal_of(qmd)
        if not description.temporaries or ordinal is None or not (effects := description.effects_of(ordinal)):
            return None
        storage = description.temporaries[0].storage
        offset = address - self.anchors[Anchor.FIRST_STORAGE + storage]
        if not -_LEAD_BYTES <= offset < description.storages[storage].size + _LEAD_BYTES:
            return None
        nearest = min(
            (
                description.temporaries[each.temporary]
                for each in effects.accesses
                if each.temporary != NOT_TEMPORARY
            ),
            key=lambda each: max(each.offset - offset, offset - each.offset - each.size + 1, 0),
            default=None,
        )
        return nearest and (nearest.name, offset - nearest.offset, nearest.size)

    def _storage_near(self, address: int) -> tuple[str, int, int] | None:
        """The name, offset and size of the buffer that holds an address, or that it has only just missed."""
        best: tuple[int, str, int, int] | None = None
        for anchor, storage in enumerate(self.description.storages, Anchor.FIRST_STORAGE):
            offset = address - self.anchors[anchor]
            distance = max(-offset, offset - storage.size + 1, 0)
            if -_LEAD_BYTES <= offset < storage.size + GUARD_BYTES and (best is None or distance < best[0]):
                best = (distance, storage.name, offset, storage.size)
                for variable in self.description.variables:
                    inside = variable.offset <= offset < variable.offset + variable.size
                    at_the_end = variable.offset + variable.size == storage.size <= offset
                    if variable.storage == anchor - Anchor.FIRST_STORAGE and (inside or at_the_end):
                        best = (distance, variable.name, offset - variable.offset, variable.size)
        return None if best is None else best[1:]
