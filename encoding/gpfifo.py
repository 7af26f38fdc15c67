"""A GPFIFO entry: the 64-bit ring word that points at one pushbuffer segment."""

from __future__ import annotations

from wholeprog.encoding.bits import BitLayout, PackedField
from wholeprog.errors import PlanError

ENTRY = BitLayout(
    8, FETCH=(0, 0), GET=(31, 2), GET_HI=(39, 32), LEVEL=(41, 41), LENGTH=(62, 42), SYNC=(63, 63)
)

ADDRESS = PackedField(
    "a segment's address", ENTRY["GET"].low, ENTRY["GET"].width + ENTRY["GET_HI"].width, shift=2
)
SIZE = PackedField("a segment's size in bytes", ENTRY["LENGTH"].low, ENTRY["LENGTH"].width, shift=2)
MAX_SEGMENT_BYTES = SIZE.decode(SIZE.mask)


def gpfifo_entry(address: int, size: int) -> int:
    if size == 0:
        raise PlanError("a segment cannot be empty: length 0 makes a control entry")
    return ADDRESS.encode(address) | SIZE.encode(size)


def segment_of(entry: int) -> tuple[int, int]:
    """The address and the size in bytes."""
    return ADDRESS.decode(entry), SIZE.decode(entry)
