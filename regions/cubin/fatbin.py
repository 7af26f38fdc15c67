"""The cubins and PTX in a fatbin, and the fatbins in a host file. The layout is read from nvcc's output."""

from __future__ import annotations

import io
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from wholeprog.errors import FileError
from wholeprog.regions.cubin.elf import ELF_MAGIC
from wholeprog.regions.cubin.reader import Architecture

FATBIN_MAGIC = struct.pack("<I", 0xBA55ED50)

_HEADER = struct.Struct("<4x2xHQ")  # its own size, and that of the entries
# kind, its own size, the padded and the compressed size of the payload, SM number, flags, unpacked size
_ENTRY = struct.Struct("<H2xIQI8xI8xQ8xQ")
_PTX, _CUBIN = 1, 2
_LZ4, _ZSTD, _SPECIFIC = 0x2000, 0x8000, 0x10_0000
_LZ4_LARGEST_RATIO = 255
_LARGEST_ENTRY_BYTES = 1 << 30
_READ_BYTES = 1 << 20

_FATBINS, _RELOCATABLE_FATBINS = ".nv_fatbin", "__nv_relfatbin"
_HOST_MACHINES = [struct.pack("<H", machine) for machine in (21, 62, 183)]  # POWER, x86-64 and AArch64
_ARCHIVE_MAGIC = b"!<arch>\n"
_ARCHIVE_HEADER_BYTES = 60  # A member's size stands in decimal in bytes 48 to 57 of its header.
_NOT_ZERO = re.compile(rb"[^\0]")


def _damaged(reason: str) -> FileError:
    return FileError(f"the fatbin is truncated or damaged: {reason}")


@dataclass(frozen=True)
class FatbinEntry:
    is_ptx: bool
    architecture: Architecture
    flags: int
    payload: bytes
    unpacked_size: int

    def unpack(self) -> bytes:
        if not self.flags & (_LZ4 | _ZSTD):
            return self.payload
        if self.unpacked_size > _LARGEST_ENTRY_BYTES:
            raise _damaged(
                f"an entry claims {self.unpacked_size:,} bytes; the limit is {_LARGEST_ENTRY_BYTES:,}"
            )
        data = (_unpack_lz4 if self.flags & _LZ4 else _unpack_zstd)(self.payload, self.unpacked_size)
        if len(data) != self.unpacked_size:
            raise _damaged(f"its {self.architecture} entry does not unpack to {self.unpacked_size:,} bytes")
        return data


def read_fatbin(data: bytes) -> list[FatbinEntry]:
    """The entries that hold a cubin or PTX, still packed."""
    if len(data) < _HEADER.size:
        raise _damaged(f"it has {len(data)} bytes, and its header alone takes {_HEADER.size}")
    at, size = _HEADER.unpack_from(data)
    end = at + size
    if end > len(data):
        raise _damaged(f"its entries end at byte {end:,}, and it has {len(data):,}")
    if data[end:].strip(b"\0"):
        raise FileError(f"the fatbin ends at byte {end:,} and more follows; load one fatbin at a time")

    entries = []
    while at < end:
        if at + _ENTRY.size > end:
            raise _damaged(f"the entry at byte {at:,} is cut short")
        kind, header, padded, packed, sm, flags, unpacked = _ENTRY.unpack_from(data, at)
        if header < _ENTRY.size or packed > padded or at + header + padded > end:
            raise _damaged(f"the sizes of the entry at byte {at:,} do not fit")
        if kind in (_PTX, _CUBIN):
            payload = data[at + header : at + header + (packed or padded)]
            architecture = Architecture(sm, bool(flags & _SPECIFIC))
            entries.append(FatbinEntry(kind == _PTX, architecture, flags, payload, unpacked))
        at += header + padded
    if not entries:
        raise FileError("the fatbin holds neither a cubin nor PTX")
    return entries


def is_host_file(data: bytes) -> bool:
    """Whether it is a static library, or an ELF file for a CPU that CUDA runs on."""
    return data.startswith(_ARCHIVE_MAGIC) or (data.startswith(ELF_MAGIC) and data[18:20] in _HOST_MACHINES)


def embedded_fatbins(data: bytes) -> list[bytes]:
    """The fatbins of a host object, library or executable, in the order in which they were linked."""
    files = _archive_members(data) if data.startswith(_ARCHIVE_MAGIC) else [data]
    sections = [_device_sections(file) for file in files if is_host_file(file)]
    fatbins = [fatbin for found in sections for fatbin in _split(found.get(_FATBINS, b""))]
    if not fatbins and any(_RELOCATABLE_FATBINS in found for found in sections):
        raise FileError("its device code is relocatable (-rdc or -dc): link it first, with nvcc -dlink")
    if not fatbins:
        raise FileError(f"it is a host object, library or executable with no device code (no {_FATBINS})")
    return fatbins


def _device_sections(data: bytes) -> dict[str, bytes]:
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile

    found = {}
    try:
        for section in ELFFile(io.BytesIO(data)).iter_sections("SHT_PROGBITS"):
            if section.name in (_FATBINS, _RELOCATABLE_FATBINS):
                start, size = section["sh_offset"], section["sh_size"]
                found[section.name] = data[start : start + size]
    except (ELFError, OverflowError, ValueError, AssertionError) as error:
        raise FileError(f"the host file is truncated or damaged: {error}") from error
    return found


def _split(section: bytes) -> Iterator[bytes]:
    """The linker lays fatbins end to end, with zeros between them for alignment."""
    at = 0
    while start := _NOT_ZERO.search(section, at):
        if not section.startswith(FATBIN_MAGIC, start.start()) or start.start() + _HEADER.size > len(section):
            raise _damaged(f"none starts at byte {start.start():,} of {_FATBINS}")
        at = start.start() + max(sum(_HEADER.unpack_from(section, start.start())), _HEADER.size)
        yield section[start.start() : at]


def _archive_members(data: bytes) -> Iterator[bytes]:
    at = len(_ARCHIVE_MAGIC)
    while at < len(data):
        size, start = data[at + 48 : at + 58].strip(), at + _ARCHIVE_HEADER_BYTES
        if not size.isdigit() or start + int(size) > len(data):
            raise FileError(f"the static library is truncated or damaged at byte {at:,}")
        yield data[start : start + int(size)]
        at = start + int(size) + int(size) % 2


def _unpack_lz4(payload: bytes, size: int) -> bytes:
    import lz4.block

    try:
        room = min(size, len(payload) * _LZ4_LARGEST_RATIO)
        return bytes(lz4.block.decompress(payload, uncompressed_size=room))
    except (lz4.block.LZ4BlockError, ValueError) as error:
        raise _damaged(f"an LZ4 entry does not unpack ({error})") from error


def _unpack_zstd(payload: bytes, size: int) -> bytes:
    """Piece by piece, so that memory follows what is really there and not what a header claims."""
    import zstandard

    unpacked = io.BytesIO()
    try:
        reader = zstandard.ZstdDecompressor().stream_reader(payload)
        while unpacked.tell() <= size and (piece := reader.read(_READ_BYTES)):
            unpacked.write(piece)
    except zstandard.ZstdError as error:
        raise _damaged(f"a Zstandard entry does not unpack ({error})") from error
    return unpacked.getvalue()
