"""Pruning and packing: the code that launches name, and the module data that it reaches."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from wholeprog.encoding.targets import local_bytes_per_thread, round_up
from wholeprog.image.symbols import Anchor, KernelSymbol, Role, Storage, VariableSymbol
from wholeprog.plan.templates import BANK_GRANULE
from wholeprog.realize.launches import Launches
from wholeprog.regions.kernel import CODE, KernelImage, Section
from wholeprog.regions.region import REGION_ALIGNMENT


class Code:
    """The kernels that a plan launches, packed, and the data that they reach.

    Attributes:
        offsets: of each kernel in the program table. Regions that share a kernel share its code.
        sections: each with the first kernel that reaches it. Those of services come last.
        anchors: of the sections, which follow the plan's buffers among the image's storages.
    """

    def __init__(self, launches: Launches, buffer_count: int) -> None:
        plan = launches.plan
        self.alignment = plan.layout.region_alignment or REGION_ALIGNMENT
        launched = {kind.region: kind.kernel for kind in launches.kinds}
        self.offsets: dict[KernelImage, int] = {}
        self.sections: dict[Section, KernelImage] = {}
        self.size = 0
        regions = (*plan.placement.regions, *launches.structure.own.regions)
        for kernel in dict.fromkeys(launched[each] for each in regions if each in launched):
            self.offsets[kernel] = round_up(self.size, self.alignment)
            self.size = self.offsets[kernel] + len(kernel.code)
            for section in kernel.sections:
                self.sections.setdefault(section, kernel)
        self._services = {each.section: each for kind in launches.kinds for each in kind.services}
        for kind in launches.kinds:
            for service in kind.services:
                self.sections.setdefault(service.section, kind.kernel)
        first = Anchor.FIRST_STORAGE + buffer_count
        self.anchors = {section: first + number for number, section in enumerate(self.sections)}
        self.local_bytes = max((local_bytes_per_thread(kernel.stack) for kernel in self.offsets), default=0)

    def packed(self) -> bytes:
        code = bytearray(self.size)
        for kernel, offset in self.offsets.items():
            code[offset : offset + len(kernel.code)] = kernel.code
        return bytes(code)

    def symbols(self) -> tuple[KernelSymbol, ...]:
        return tuple(
            KernelSymbol(
                kernel.name,
                offset,
                len(kernel.code),
                kernel.resources,
                kernel.parameters,
                kernel.lines,
                tuple(self.anchors[section] - Anchor.FIRST_STORAGE for section in kernel.sections),
                kernel.branch_targets,
            )
            for kernel, offset in self.offsets.items()
        )

    def variables(self) -> tuple[VariableSymbol, ...]:
        return tuple(
            VariableSymbol(
                symbol.name, anchor - Anchor.FIRST_STORAGE, symbol.offset, symbol.size, symbol.dtype
            )
            for section, anchor in self.anchors.items()
            for symbol in section.symbols
        )

    def section_name(self, section: Section) -> str:
        return section.name if section in self._services else f"{self.sections[section].name}:{section.name}"

    def storage(self, section: Section, anchors: Sequence[int]) -> Storage:
        """The section with its relocations applied. `anchors` has every anchor's value."""
        kernel = self.sections[section]
        places = {each.name: (self.anchors[each], 0) for each in kernel.sections}
        places[CODE] = (Anchor.PROGRAM, self.offsets[kernel])
        end = max((relocation.offset + 8 for relocation in section.relocations), default=0)
        contents, pointers = bytearray(section.contents.ljust(end, b"\0")), []
        for relocation in section.relocations:
            anchor, offset = places[relocation.target]
            address = (anchors[anchor] + offset + relocation.addend) % (1 << 64)
            contents[relocation.offset : relocation.offset + 8] = address.to_bytes(8, "little")
            pointers.append((relocation.offset, int(anchor)))
        return Storage(
            self.section_name(section),
            Role.MODULE,
            anchors[self.anchors[section]],
            np.dtype(np.uint8),
            (section_size(section),),
            bytes(contents),
            tuple(pointers),
            section.bank,
            host_reads=section in self._services and self._services[section].host_reads,
        )


def section_size(section: Section) -> int:
    """A QMD states a bank's size in units of 16 bytes."""
    return section.size if section.bank is None else round_up(section.size, BANK_GRANULE)


def banks_of(kernel: KernelImage) -> dict[int, Section]:
    return {section.bank: section for section in kernel.sections if section.bank is not None and section.size}
