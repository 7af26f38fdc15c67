"""The cubins and PTX in a fatbin. The layout was read from what fatbinary writes."""

from __future__ import annotations

import io
import struct
from dataclasses import dataclass

from wholeprog.errors import PlanError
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


def _damaged(reason: str) -> PlanError:
    return PlanError(f"the fatbin is truncated or damaged: {reason}")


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
        raise PlanError(f"the fatbin ends at byte {end:,} and more follows; load one fatbin at a time")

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
        raise PlanError("the fatbin holds neither a cubin nor PTX")
    return entries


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
