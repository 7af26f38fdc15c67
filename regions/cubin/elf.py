"""The ELF container of a cubin. pyelftools reads the headers; the long tables are unpacked in bulk."""

from __future__ import annotations

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from wholeprog.errors import FileError, PlanError

ELF_MAGIC = b"\x7fELF"

_HEADER_BYTES = 64
_SECTION_HEADER_BYTES = 64
_LITTLE_ENDIAN_64 = b"\x02\x01"
_SYMBOL = struct.Struct("<IBBHQQ")
_RELOCATIONS = {".rel": struct.Struct("<QII"), ".rela": struct.Struct("<QIIq")}

_STT_FUNC = 2
_DATA_TYPES = (1, 13)  # STT_OBJECT, and STT_CUDA_OBJECT
_STO_CUDA_ENTRY = 0x10


class DamagedCubin(FileError):
    """No kernel of the file can be trusted."""


def damaged(reason: str) -> PlanError:
    return DamagedCubin(f"the cubin is truncated or damaged: {reason}")


class ElfSection(NamedTuple):
    number: int
    name: str
    flags: int
    size: int
    link: int
    data: memoryview


class ElfSymbol(NamedTuple):
    number: int
    name: str
    kind: int
    other: int
    section: int
    value: int
    size: int

    @property
    def is_defined(self) -> bool:
        return self.section != 0

    @property
    def is_kernel(self) -> bool:
        return self.kind == _STT_FUNC and self.is_defined and bool(self.other & _STO_CUDA_ENTRY)

    @property
    def is_variable(self) -> bool:
        return self.kind in _DATA_TYPES


class ElfRelocation(NamedTuple):
    """`addend` is None where the relocated bytes themselves hold it."""

    offset: int
    kind: int
    symbol: ElfSymbol
    addend: int | None = None


@dataclass(frozen=True)
class Elf:
    abi_version: int
    flags: int
    sections: list[ElfSection]
    by_name: dict[str, ElfSection]
    symbols: list[ElfSymbol]

    def contents(self, name: str) -> memoryview:
        """A section's bytes; none if there is no such section."""
        return self.by_name[name].data if name in self.by_name else memoryview(b"")

    def symbol(self, number: int) -> ElfSymbol:
        if number >= len(self.symbols):
            raise damaged(f"it refers to symbol {number} of {len(self.symbols)}")
        return self.symbols[number]

    def section_of(self, symbol: ElfSymbol) -> ElfSection:
        if symbol.section >= len(self.sections):
            raise damaged(f"{symbol.name!r} lies in section {symbol.section} of {len(self.sections)}")
        return self.sections[symbol.section]

    def relocations(self, section: ElfSection) -> Iterator[ElfRelocation]:
        for prefix, row in _RELOCATIONS.items():
            for offset, kind, number, *addend in _rows(self.contents(prefix + section.name), row):
                yield ElfRelocation(offset, kind, self.symbol(number), *addend)


@cache
def _layouts() -> Any:
    """pyelftools' structs alone. Its ELFFile brings a DWARF reader along, which takes 40 ms to import."""
    from elftools.elf.structs import ELFStructs

    structs = ELFStructs(little_endian=True, elfclass=64)
    structs.create_basic_structs()
    structs.create_advanced_structs(e_machine="EM_CUDA")
    return structs


def read_elf(data: bytes) -> Elf:
    if not ELF_MAGIC.startswith(data[:4]):
        raise FileError(f"not a cubin: it starts with {data[:8]!r}, and a cubin is an ELF file")
    if len(data) < _HEADER_BYTES:
        raise damaged(f"it has {len(data)} bytes, and an ELF header alone takes {_HEADER_BYTES}")
    if data[4:6] != _LITTLE_ENDIAN_64:
        raise FileError("not a cubin: the ELF file is not 64-bit and little-endian")
    try:
        header = _layouts().Elf_Ehdr.parse(data[:_HEADER_BYTES])
        _check_header(header, len(data))
        sections = _read_sections(header, memoryview(data))
    except PlanError:
        raise
    except Exception as error:  # on a damaged file pyelftools raises many kinds besides its own
        raise damaged(f"its {len(data):,} bytes do not hold the ELF headers ({error})") from error
    by_name = {section.name: section for section in sections}
    abi_version = header["e_ident"]["EI_ABIVERSION"]
    return Elf(abi_version, header["e_flags"], sections, by_name, _read_symbols(sections, by_name))


def _check_header(header: Any, size: int) -> None:
    if header["e_machine"] != "EM_CUDA":
        raise PlanError(
            f"not a cubin: the ELF file is for {header['e_machine']}, not EM_CUDA. "
            "Build device code alone, with nvcc -cubin or nvcc -fatbin"
        )
    if header["e_type"] == "ET_REL":
        raise PlanError(
            "the cubin is relocatable device code (-rdc or -dc), which has to be linked first: "
            "build it without that option, or link it with nvcc -dlink -cubin"
        )
    if header["e_type"] != "ET_EXEC" or header["e_shentsize"] != _SECTION_HEADER_BYTES:
        raise damaged("its ELF header is not that of an executable")
    end = max(
        header["e_shoff"] + header["e_shnum"] * header["e_shentsize"],
        header["e_phoff"] + header["e_phnum"] * header["e_phentsize"],
    )
    if end > size:
        raise damaged(f"its headers end at byte {end:,}, and it has {size:,}")


def _read_sections(file_header: Any, data: memoryview) -> list[ElfSection]:
    """Only the headers are parsed: pyelftools' section objects would follow links that may be damaged."""
    table = io.BytesIO(data[file_header["e_shoff"] :])
    headers = [_layouts().Elf_Shdr.parse_stream(table) for _ in range(file_header["e_shnum"])]
    names = bytes(_section_bytes(headers[file_header["e_shstrndx"]], data))
    return [
        ElfSection(
            number=number,
            name=_string(names, header["sh_name"]),
            flags=header["sh_flags"],
            size=header["sh_size"],
            link=header["sh_link"],
            data=_section_bytes(header, data),
        )
        for number, header in enumerate(headers)
    ]


def _section_bytes(header: Any, data: memoryview) -> memoryview:
    if header["sh_type"] == "SHT_NOBITS":
        return data[:0]
    start, end = header["sh_offset"], header["sh_offset"] + header["sh_size"]
    # Some of NVIDIA's own section types, which pyelftools gives as numbers, take no room in the file either.
    if end > len(data) and isinstance(header["sh_type"], str):
        raise damaged(f"a section ends at byte {end:,}, and it has {len(data):,}")
    return data[start:end]


def _read_symbols(sections: list[ElfSection], by_name: dict[str, ElfSection]) -> list[ElfSymbol]:
    table = by_name.get(".symtab")
    if table is None or table.link >= len(sections):
        raise damaged("it has no symbol table")
    names = bytes(sections[table.link].data)
    return [
        ElfSymbol(number, _string(names, name), info & 0xF, other, section, value, size)
        for number, (name, info, other, section, value, size) in enumerate(_rows(table.data, _SYMBOL))
    ]


def _rows(table: memoryview, row: struct.Struct) -> Iterator[tuple[int, ...]]:
    if len(table) % row.size:
        raise damaged(f"a table of {row.size}-byte entries has {len(table):,} bytes")
    return row.iter_unpack(table)


def _string(table: bytes, offset: int) -> str:
    end = table.find(0, offset)
    if end < 0:
        raise damaged("a name lies outside its string table")
    return table[offset:end].decode(errors="replace")
