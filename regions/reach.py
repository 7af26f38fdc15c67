"""Which of its module's data a kernel's code can reach."""

from __future__ import annotations

from weakref import WeakKeyDictionary

from wholeprog.regions.cubin.data import ADDRESS_BANK
from wholeprog.regions.kernel import KernelImage, Section
from wholeprog.regions.scanning import constants_read

_REACHED: WeakKeyDictionary[KernelImage, tuple[Section, ...]] = WeakKeyDictionary()


def sections_reached(kernel: KernelImage) -> tuple[Section, ...]:
    """Its constant banks, and the global data that an address within its reach points into.

    A compiler emits even a `constexpr` as a variable, so many kernels have global data that they never use.
    """
    if kernel not in _REACHED:
        by_name = {section.name: section for section in kernel.sections}
        pending = [section for section in kernel.sections if section.bank is not None]
        found = set(pending)
        while pending:
            targets = {by_name[name] for name in _targets(kernel, pending.pop()) if name in by_name}
            pending += targets - found
            found |= targets
        _REACHED[kernel] = tuple(section for section in kernel.sections if section in found)
    return _REACHED[kernel]


def _targets(kernel: KernelImage, section: Section) -> set[str]:
    relocations = section.relocations
    if section.bank != ADDRESS_BANK or not relocations:
        return {relocation.target for relocation in relocations}
    offsets = tuple(relocation.offset for relocation in relocations)
    read = constants_read(kernel.code, kernel.target, ADDRESS_BANK, offsets)
    return {relocation.target for relocation in relocations if relocation.offset in read}
