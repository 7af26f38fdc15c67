"""A cubin's constant banks and global variables, with their symbols and relocations."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from dataclasses import replace

from wholeprog.encoding.targets import ADDRESS_LIMIT, MAX_BANK_BYTES, round_up
from wholeprog.errors import PlanError
from wholeprog.regions.cubin.elf import Elf, ElfRelocation, ElfSection, damaged
from wholeprog.regions.cubin.imports import import_named
from wholeprog.regions.cubin.mangling import demangle
from wholeprog.regions.kernel import Relocation, Section, Symbol

ADDRESS_BYTES = 8
ADDRESS_BANK = 4
_ADDRESS_SECTION = ".nv.constant4"

# The sections that all of a module's kernels share, and the bank of each.
MODULE_SECTIONS = {
    ".nv.constant3": 3,
    _ADDRESS_SECTION: ADDRESS_BANK,
    ".nv.global.init": None,
    ".nv.global": None,
}
_ADDRESS_RELOCATIONS = (2, 4)  # R_CUDA_64 and R_CUDA_G64

# String literals, the maths library's tables, virtual tables and the empty objects of NVIDIA's C++ libraries.
_NOT_THE_USERS = re.compile(r"\$|__|_Z|\w[\w ]* for |(cuda|cub|thrust|cooperative_groups)::")


class ModuleData:
    """The sections that a module's kernels share.

    Args:
        function_pointers: by text section's number, the value of a pointer to its start.
        addressed: the places in data that instructions name directly. Each gets a word of bank 4.
    """

    def __init__(self, elf: Elf, function_pointers: dict[int, int], addressed: list[ElfRelocation]) -> None:
        self._elf = elf
        self._function_pointers = function_pointers
        self._symbols = _user_symbols(elf)
        self._slots: dict[tuple[str, int], int] = {}
        present = (elf.by_name[name] for name in MODULE_SECTIONS if name in elf.by_name)
        sections = {section.name: self.read(section, MODULE_SECTIONS[section.name]) for section in present}
        if addressed:
            empty = Section(_ADDRESS_SECTION, 0, bank=ADDRESS_BANK)
            sections[_ADDRESS_SECTION] = self._with_slots(sections.get(_ADDRESS_SECTION, empty), addressed)
        self.sections = tuple(sections.values())

    def read(self, section: ElfSection, bank: int | None) -> Section:
        _check_size(section.name, section.size, bank)
        contents = bytearray(section.data)
        relocations = []
        for relocation in self._elf.relocations(section):
            symbol, at = relocation.symbol, relocation.offset
            place = symbol.value + _take_addend(section.name, contents, relocation)
            target = self._elf.section_of(symbol).name
            if target in MODULE_SECTIONS:
                relocations.append(Relocation(at, target, place))
            elif symbol.section in self._function_pointers and place == 0:
                pointer = self._function_pointers[symbol.section]
                contents[at : at + ADDRESS_BYTES] = pointer.to_bytes(ADDRESS_BYTES, "little")
            elif section.name == _ADDRESS_SECTION and (imported := import_named(symbol.name)):
                contents[at : at + ADDRESS_BYTES] = imported.to_bytes(ADDRESS_BYTES, "little")
            elif symbol.is_defined or section.name != _ADDRESS_SECTION:
                # Any other undefined function's word stays null: the kernels that call it are refused.
                raise PlanError(f"{section.name} holds the address of the unresolved symbol {symbol.name}")
        relocations.sort(key=lambda relocation: relocation.offset)
        symbols = tuple(self._symbols[section.number])
        return Section(section.name, section.size, bytes(contents), bank, tuple(relocations), symbols)

    def address_slot(self, relocation: ElfRelocation) -> int | None:
        """Where bank 4 holds the address that an instruction names."""
        return self._slots.get(self._place(relocation))

    def _place(self, relocation: ElfRelocation) -> tuple[str, int]:
        symbol = relocation.symbol
        return self._elf.section_of(symbol).name, symbol.value + (relocation.addend or 0)

    def _with_slots(self, bank: Section, addressed: list[ElfRelocation]) -> Section:
        places = sorted({self._place(relocation) for relocation in addressed})
        start = round_up(bank.size, ADDRESS_BYTES)
        size = start + len(places) * ADDRESS_BYTES
        _check_size(bank.name, size, bank.bank)
        self._slots = dict(zip(places, range(start, size, ADDRESS_BYTES), strict=True))
        added = tuple(Relocation(slot, *place) for place, slot in self._slots.items())
        return replace(
            bank, size=size, contents=bank.contents.ljust(size, b"\0"), relocations=bank.relocations + added
        )


def _check_size(name: str, size: int, bank: int | None) -> None:
    limit = ADDRESS_LIMIT if bank is None else MAX_BANK_BYTES
    if size > limit:
        raise PlanError(f"section {name} has {size:,} bytes; the limit is {limit:,}")


def _take_addend(name: str, contents: bytearray, relocation: ElfRelocation) -> int:
    """The relocation's addend. The word that it fills is left zero."""
    if relocation.kind not in _ADDRESS_RELOCATIONS:
        raise PlanError(
            f"{name} needs relocation type {relocation.kind:#x} for {demangle(relocation.symbol.name)!r}; "
            "only whole 64-bit addresses are supported"
        )
    word = slice(relocation.offset, relocation.offset + ADDRESS_BYTES)
    if word.stop > len(contents):
        raise damaged(f"a relocation at byte {relocation.offset:,} lies outside {name}")
    in_place = int.from_bytes(contents[word], "little", signed=True)
    contents[word] = bytes(ADDRESS_BYTES)
    return in_place if relocation.addend is None else relocation.addend


def _user_symbols(elf: Elf) -> dict[int, list[Symbol]]:
    """For each section's number, its variables. Two that the source spells alike keep their mangled names."""
    named = [
        (demangle(symbol.name), symbol)
        for symbol in elf.symbols
        if symbol.is_variable and symbol.size and elf.section_of(symbol).name in MODULE_SECTIONS
    ]
    uses = Counter(name for name, _ in named)
    symbols = defaultdict(list)
    for name, symbol in sorted(named, key=lambda pair: pair[1].value):
        if symbol.value + symbol.size > elf.section_of(symbol).size:
            raise damaged(f"{name!r} lies outside its section")
        if not _NOT_THE_USERS.match(name):
            unique_name = name if uses[name] == 1 else symbol.name
            symbols[symbol.section].append(Symbol(unique_name, symbol.value, symbol.size))
    return symbols
