"""Kernel images as a cubin, laid out as ptxas lays one out. nvdisasm and `wp.load` read it."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field

from wholeprog.encoding.targets import Target, round_up
from wholeprog.errors import PlanError
from wholeprog.regions.cubin.attributes import COMPAT_ACCELERATOR_TARGET, Attribute
from wholeprog.regions.kernel import KernelImage, Section
from wholeprog.regions.listing.syntax import SECTION_BANKS, module_sections
from wholeprog.regions.typed.addresses import TABLE_BANK

_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SECTION_HEADER = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_RELOCATION = struct.Struct("<QIIq")

_IDENTITY = b"\x7fELF\x02\x01\x01\x41\x08"  # 64-bit, little-endian, CUDA's ABI version 8
_EXECUTABLE, _EM_CUDA = 2, 190
_FLAGS = 0x0600_0004  # and the SM number in bits 15:8

_PROGBITS, _SYMTAB, _STRTAB, _RELA, _NOTE, _NOBITS = 1, 2, 3, 4, 7, 8
_CUDA_INFO, _CUDA_COMPAT = 0x7000_0000, 0x7000_0086
_WRITE, _ALLOC, _EXECUTE, _INFO_LINK = 1, 2, 4, 0x40
_TOOL_NOTE, _CUDA_NOTE = 0x200_0000, 0x100_0000
_LOCAL_OBJECT, _LOCAL_SECTION, _GLOBAL_FUNCTION, _KERNEL_ENTRY = 0x01, 0x03, 0x12, 0x10
_R_CUDA_64 = 2
_STRINGS, _SYMBOLS = 1, 2  # section numbers
_TOOLKIT = 130  # the CUDA version whose layout this is
_MOST_SECTIONS = 0xFF00
_LONG_PARAMETERS = 4096


@dataclass
class _ElfSection:
    name: str
    kind: int
    data: bytes = b""
    flags: int = 0
    size: int = 0  # of one that takes no room in the file
    link: int = 0
    info: int = 0
    alignment: int = 4
    entry_bytes: int = 0


@dataclass
class _Elf:
    sections: list[_ElfSection] = field(default_factory=list)
    strings: bytearray = field(default_factory=lambda: bytearray(1))
    symbols: list[bytes] = field(default_factory=lambda: [bytes(_SYMBOL.size)])

    def add(self, section: _ElfSection) -> int:
        self.sections.append(section)
        return len(self.sections) - 1

    def string(self, text: str) -> int:
        start = len(self.strings)
        self.strings += text.encode(errors="replace") + b"\0"
        return start

    def symbol(
        self, name: str, kind: int, section: int, value: int = 0, size: int = 0, other: int = 0
    ) -> int:
        self.symbols.append(_SYMBOL.pack(self.string(name), kind, other, section, value, size))
        return len(self.symbols) - 1

    def packed(self, target: Target) -> bytes:
        if len(self.sections) > _MOST_SECTIONS:
            raise PlanError(
                f"the cubin would have {len(self.sections):,} sections; the limit is {_MOST_SECTIONS:,}"
            )
        names = [self.string(each.name) for each in self.sections]
        self.sections[_STRINGS].data = bytes(self.strings)
        self.sections[_SYMBOLS].data = b"".join(self.symbols)
        body, headers = bytearray(_HEADER.size), [bytes(_SECTION_HEADER.size)]
        for name, each in zip(names[1:], self.sections[1:], strict=True):
            body += bytes(-len(body) % each.alignment)
            place = (
                len(body),
                each.size or len(each.data),
                each.link,
                each.info,
                each.alignment,
                each.entry_bytes,
            )
            headers.append(_SECTION_HEADER.pack(name, each.kind, each.flags, 0, *place))
            body += each.data
        body += bytes(-len(body) % 8)
        identity = (_IDENTITY, _EXECUTABLE, _EM_CUDA, 1, 0, 0, len(body), _FLAGS | target.sm << 8)
        _HEADER.pack_into(
            body, 0, *identity, _HEADER.size, 0, 0, _SECTION_HEADER.size, len(headers), _STRINGS
        )
        return bytes(body) + b"".join(headers)


def write_cubin(kernels: Sequence[KernelImage]) -> bytes:
    """A cubin has no place for parameters' names and types, and this one has no line table."""
    target, shared = module_sections(kernels)
    elf = _Elf()
    elf.add(_ElfSection("", 0))
    elf.add(_ElfSection(".strtab", _STRTAB, alignment=1))
    elf.add(_ElfSection(".symtab", _SYMTAB, link=_STRINGS, alignment=8, entry_bytes=_SYMBOL.size))
    _add_notes(elf, target)
    module_info = elf.sections[elf.add(_ElfSection(".nv.info", _CUDA_INFO, link=_SYMBOLS))]
    data_symbols: dict[str, int] = {}
    numbers = [_add_data(elf, section, section.name, data_symbols) for section in shared]
    for number, section in zip(numbers, shared, strict=True):
        _add_relocations(elf, number, section, data_symbols)

    texts = [_add_code(elf, kernel, data_symbols) for kernel in kernels]
    elf.sections[_SYMBOLS].info = len(elf.symbols)  # local symbols come first
    for kernel, (text, bank0) in zip(kernels, texts, strict=True):
        name = kernel.symbol or kernel.name
        function = elf.symbol(name, _GLOBAL_FUNCTION, text, size=len(kernel.code), other=_KERNEL_ENTRY)
        elf.sections[text].info = function | (0 if target.compat_section else kernel.registers << 24)
        module_info.data += _record(Attribute.REGCOUNT, function, kernel.registers)
        module_info.data += _record(Attribute.FRAME_SIZE, function, kernel.stack)
        module_info.data += _record(Attribute.MIN_STACK_SIZE, function, kernel.stack)
        info = _kernel_info(kernel, bank0)
        elf.add(_ElfSection(f".nv.info.{name}", _CUDA_INFO, info, _INFO_LINK, link=_SYMBOLS, info=text))
    return elf.packed(target)


def _add_notes(elf: _Elf, target: Target) -> None:
    def note(kind: int, description: bytes) -> bytes:
        return struct.pack("<III12s", 12, len(description), kind, b"NVIDIA Corp") + description

    tool = note(2000, struct.pack("<6I12s", 2, 0, 1, 0, 0, 0, b"\0wholeprog"))
    tool_section = elf.add(_ElfSection(".note.nv.tkinfo", _NOTE, tool, _TOOL_NOTE))
    versions = note(1000, struct.pack("<HHI", 2, target.sm, _TOOLKIT))
    cuda_note = _ElfSection(".note.nv.cuinfo", _NOTE, versions, _CUDA_NOTE, link=tool_section)
    elf.add(cuda_note)
    if target.compat_section:
        cuda_note.flags |= _INFO_LINK
        cuda_note.info = elf.add(
            _ElfSection(".nv.compat", _CUDA_COMPAT, _byte_record(COMPAT_ACCELERATOR_TARGET, 0))
        )


def _add_data(elf: _Elf, section: Section, name: str, symbols: dict[str, int], text: int = 0) -> int:
    if section.bank != TABLE_BANK and name not in SECTION_BANKS:
        raise PlanError(f"a cubin has no section {name}; its sections are {', '.join(SECTION_BANKS)}")
    flags = _ALLOC | (_WRITE if section.bank is None else 0) | (_INFO_LINK if text else 0)
    if name == ".nv.global":
        made = _ElfSection(name, _NOBITS, flags=flags, size=section.size, alignment=16)
    else:
        made = _ElfSection(
            name, _PROGBITS, section.contents.ljust(section.size, b"\0"), flags, info=text, alignment=16
        )
    number = elf.add(made)
    symbols[name] = elf.symbol(name, _LOCAL_SECTION, number)
    for variable in section.symbols:
        elf.symbol(variable.name, _LOCAL_OBJECT, number, variable.offset, variable.size)
    return number


def _add_relocations(elf: _Elf, number: int, section: Section, symbols: dict[str, int]) -> None:
    for relocation in (each for each in section.relocations if each.target not in symbols):
        raise PlanError(
            f"{section.name} holds an address in {relocation.target}, which a cubin cannot express"
        )
    rows = [
        _RELOCATION.pack(each.offset, _R_CUDA_64, symbols[each.target], each.addend)
        for each in section.relocations
    ]
    if rows:
        name = f".rela{elf.sections[number].name}"
        elf.add(
            _ElfSection(
                name,
                _RELA,
                b"".join(rows),
                _INFO_LINK,
                link=_SYMBOLS,
                info=number,
                alignment=8,
                entry_bytes=_RELOCATION.size,
            )
        )


def _add_code(elf: _Elf, kernel: KernelImage, data_symbols: dict[str, int]) -> tuple[int, int]:
    """Adds a kernel's own sections. Returns the number of its code, and the symbol of its bank 0."""
    name = kernel.symbol or kernel.name
    text = elf.add(
        _ElfSection(f".text.{name}", _PROGBITS, kernel.code, _ALLOC | _EXECUTE, link=_SYMBOLS, alignment=128)
    )
    elf.symbol(f".text.{name}", _LOCAL_SECTION, text)
    for section in (each for each in kernel.sections if each.bank == TABLE_BANK):
        number = _add_data(elf, section, f".nv.constant{TABLE_BANK}.{name}", data_symbols, text)
        _add_relocations(elf, number, section, data_symbols)
    if kernel.static_shared:
        size = kernel.target.shared_base + kernel.static_shared
        elf.add(
            _ElfSection(
                f".nv.shared.{name}",
                _NOBITS,
                b"",
                _ALLOC | _WRITE | _INFO_LINK,
                size,
                info=text,
                alignment=16,
            )
        )
    bank0 = _ElfSection(
        f".nv.constant0.{name}",
        _PROGBITS,
        bytes(round_up(kernel.bank_extent, 4)),
        _ALLOC | _INFO_LINK,
        info=text,
    )
    return text, elf.symbol(bank0.name, _LOCAL_SECTION, elf.add(bank0))


def _kernel_info(kernel: KernelImage, bank0_symbol: int) -> bytes:
    base = min((each.offset for each in kernel.parameters), default=kernel.target.bank0.parameters)
    total = kernel.bank_extent - base
    records = [_record(Attribute.PARAM_CBANK, bank0_symbol, total << 16 | base)] * bool(kernel.parameters)
    for ordinal, parameter in enumerate(kernel.parameters):
        place = ((parameter.offset - base) << 16) | ordinal
        if total > _LONG_PARAMETERS:
            records.append(_record(Attribute.KPARAM_INFO_V2, 0, place, parameter.size))
        else:
            in_bank0, global_pointer = 0x1F << 12, 4 << 8 if parameter.pointer else 0
            records.append(
                _record(Attribute.KPARAM_INFO, 0, place, parameter.size << 18 | in_bank0 | global_pointer)
            )
    records.append(_byte_record(Attribute.NUM_BARRIERS, kernel.barriers))
    if kernel.required_block:
        records.append(_record(Attribute.REQNTID, *kernel.required_block))
    if kernel.cluster:
        records.append(_record(Attribute.CTA_PER_CLUSTER, *kernel.cluster))
    if kernel.max_threads:
        records.append(_record(Attribute.MAX_THREADS, kernel.max_threads, 1, 1))
    if kernel.branch_targets:
        words = [word for at, targets in kernel.branch_targets for word in (at, 0, len(targets), *targets)]
        records.append(_record(Attribute.INDIRECT_BRANCH_TARGETS, *words))
    return b"".join(records)


def _byte_record(attribute: int, value: int) -> bytes:
    return struct.pack("<BBH", 2, attribute, value)


def _record(attribute: Attribute, *words: int) -> bytes:
    return struct.pack(f"<BBH{len(words)}I", 4, attribute, 4 * len(words), *words)
