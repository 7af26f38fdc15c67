"""Pushbuffer methods of the host class (0xc56f) and the compute classes, with NVIDIA's names.

The offsets and fields are the same on every target. Address fields are given at their widest.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from wholeprog.encoding.bits import BitLayout
from wholeprog.errors import PlanError

HEADER = BitLayout(
    4, METHOD_ADDRESS=(11, 0), METHOD_SUBCHANNEL=(15, 13), METHOD_COUNT=(28, 16), SEC_OP=(31, 29)
)

HOST_SUBCHANNEL = 0
COMPUTE_SUBCHANNEL = 1
FIRST_ENGINE_METHOD = 0x100  # the host executes the methods below this, on any subchannel


class HeaderKind(IntEnum):
    INC_METHOD = 1
    NON_INC_METHOD = 3
    IMMD_DATA_METHOD = 4  # METHOD_COUNT is the data
    ONE_INC = 5
    END_PB_SEGMENT = 7


class SemaphoreOperation(IntEnum):
    ACQUIRE = 0
    RELEASE = 1
    ACQ_STRICT_GEQ = 2
    ACQ_CIRC_GEQ = 3
    ACQ_AND = 4
    ACQ_NOR = 5
    REDUCTION = 6


class PcasAction(IntEnum):
    NOP = 0
    INVALIDATE = 1
    SCHEDULE = 2
    INVALIDATE_COPY_SCHEDULE = 3
    PREFETCH = 8
    PREFETCH_SCHEDULE = 9
    INVALIDATE_PREFETCH_COPY_SCHEDULE = 10


@dataclass(frozen=True, eq=False)
class Method:
    name: str
    offset: int
    layout: BitLayout

    @property
    def subchannel(self) -> int:
        # SET_OBJECT names the subchannel that it binds.
        return HOST_SUBCHANNEL if 0 < self.offset < FIRST_ENGINE_METHOD else COMPUTE_SUBCHANNEL

    def header(self, count: int = 1, kind: HeaderKind = HeaderKind.INC_METHOD) -> int:
        """The word that sends `count` data words: by default, to this method and those that follow it."""
        return HEADER.pack(
            SEC_OP=kind,
            METHOD_COUNT=count,
            METHOD_SUBCHANNEL=self.subchannel,
            METHOD_ADDRESS=self.offset >> 2,
        )

    def send(self, *data: int) -> bytes:
        return struct.pack(f"<{1 + len(data)}I", self.header(len(data)), *data)

    def send_fields(self, **fields: int) -> bytes:
        return self.send(self.layout.pack(**fields))

    def send_address(self, address: int) -> bytes:
        """Compute methods take the upper word first."""
        (upper,) = self.layout.fields.values()
        return self.send(upper.encode(address >> 32), address & 0xFFFF_FFFF)


METHODS: dict[int, Method] = {}
MOST_DATA_WORDS = HEADER["METHOD_COUNT"].decode(HEADER.mask)  # after one header


def _method(name: str, offset: int, **fields: tuple[int, int]) -> Method:
    METHODS[offset] = Method(name, offset, BitLayout(4, **fields))
    return METHODS[offset]


# fmt: off
SET_OBJECT = _method("SET_OBJECT", 0x0000, NVCLASS=(15, 0), ENGINE=(20, 16))
NOP = _method("NOP", 0x0008, HANDLE=(31, 0))
NON_STALL_INTERRUPT = _method("NON_STALL_INTERRUPT", 0x0020, HANDLE=(31, 0))
SET_REFERENCE = _method("SET_REFERENCE", 0x0050, COUNT=(31, 0))
SEM_ADDR_LO = _method("SEM_ADDR_LO", 0x005C, OFFSET=(31, 2))
SEM_ADDR_HI = _method("SEM_ADDR_HI", 0x0060, OFFSET=(24, 0))
SEM_PAYLOAD_LO = _method("SEM_PAYLOAD_LO", 0x0064, PAYLOAD=(31, 0))
SEM_PAYLOAD_HI = _method("SEM_PAYLOAD_HI", 0x0068, PAYLOAD=(31, 0))
SEM_EXECUTE = _method(
    "SEM_EXECUTE", 0x006C, OPERATION=(2, 0), ACQUIRE_SWITCH_TSG=(12, 12), RELEASE_WFI=(20, 20),
    PAYLOAD_SIZE=(24, 24), RELEASE_TIMESTAMP=(25, 25), REDUCTION=(30, 27), REDUCTION_FORMAT=(31, 31),
)
WFI = _method("WFI", 0x0078, SCOPE=(0, 0))

NO_OPERATION = _method("NO_OPERATION", 0x0100, V=(31, 0))
WAIT_FOR_IDLE = _method("WAIT_FOR_IDLE", 0x0110, V=(31, 0))
SET_GLOBAL_RENDER_ENABLE_A = _method("SET_GLOBAL_RENDER_ENABLE_A", 0x0130, OFFSET_UPPER=(7, 0))
SET_GLOBAL_RENDER_ENABLE_B = _method("SET_GLOBAL_RENDER_ENABLE_B", 0x0134, OFFSET_LOWER=(31, 0))
SET_GLOBAL_RENDER_ENABLE_C = _method("SET_GLOBAL_RENDER_ENABLE_C", 0x0138, MODE=(2, 0))
LINE_LENGTH_IN = _method("LINE_LENGTH_IN", 0x0180, VALUE=(31, 0))
LINE_COUNT = _method("LINE_COUNT", 0x0184, VALUE=(31, 0))
OFFSET_OUT_UPPER = _method("OFFSET_OUT_UPPER", 0x0188, VALUE=(24, 0))
OFFSET_OUT = _method("OFFSET_OUT", 0x018C, VALUE=(31, 0))
PITCH_OUT = _method("PITCH_OUT", 0x0190, VALUE=(31, 0))
LAUNCH_DMA = _method(
    "LAUNCH_DMA", 0x01B0, DST_MEMORY_LAYOUT=(0, 0), COMPLETION_TYPE=(5, 4), SYSMEMBAR_DISABLE=(6, 6),
)
LOAD_INLINE_DATA = _method("LOAD_INLINE_DATA", 0x01B4, V=(31, 0))
SET_VALID_SPAN_OVERFLOW_AREA_A = _method("SET_VALID_SPAN_OVERFLOW_AREA_A", 0x0200, ADDRESS_UPPER=(7, 0))
SET_VALID_SPAN_OVERFLOW_AREA_B = _method("SET_VALID_SPAN_OVERFLOW_AREA_B", 0x0204, ADDRESS_LOWER=(31, 0))
SET_VALID_SPAN_OVERFLOW_AREA_C = _method("SET_VALID_SPAN_OVERFLOW_AREA_C", 0x0208, SIZE=(31, 0))
INVALIDATE_SHADER_CACHES = _method(
    "INVALIDATE_SHADER_CACHES", 0x021C, INSTRUCTION=(0, 0), LOCKS=(1, 1), FLUSH_DATA=(2, 2), DATA=(4, 4),
    CONSTANT=(12, 12),
)
SET_CWD_REF_COUNTER = _method("SET_CWD_REF_COUNTER", 0x0248, SELECT=(5, 0), VALUE=(23, 8))
SET_QMD_VERSION = _method("SET_QMD_VERSION", 0x0288, CURRENT=(15, 0), OLDEST_SUPPORTED=(31, 16))
INVALIDATE_SKED_CACHES = _method("INVALIDATE_SKED_CACHES", 0x0298, V=(0, 0))
SET_SHADER_SHARED_MEMORY_WINDOW_A = _method(
    "SET_SHADER_SHARED_MEMORY_WINDOW_A", 0x02A0, BASE_ADDRESS_UPPER=(16, 0),
)
SET_SHADER_SHARED_MEMORY_WINDOW_B = _method("SET_SHADER_SHARED_MEMORY_WINDOW_B", 0x02A4, BASE_ADDRESS=(31, 0))
SEND_PCAS_A = _method("SEND_PCAS_A", 0x02B4, QMD_ADDRESS_SHIFTED8=(31, 0))
SEND_SIGNALING_PCAS2_B = _method(
    "SEND_SIGNALING_PCAS2_B", 0x02C0, PCAS_ACTION=(3, 0), SELECT=(13, 8), OFFSET_MINUS_ONE=(23, 14),
)
SET_SHADER_LOCAL_MEMORY_NON_THROTTLED_A = _method(
    "SET_SHADER_LOCAL_MEMORY_NON_THROTTLED_A", 0x02E4, SIZE_UPPER=(7, 0),
)
SET_SHADER_LOCAL_MEMORY_NON_THROTTLED_B = _method(
    "SET_SHADER_LOCAL_MEMORY_NON_THROTTLED_B", 0x02E8, SIZE_LOWER=(31, 0),
)
SET_SHADER_LOCAL_MEMORY_NON_THROTTLED_C = _method(
    "SET_SHADER_LOCAL_MEMORY_NON_THROTTLED_C", 0x02EC, MAX_SM_COUNT=(8, 0),
)
SET_SPA_VERSION = _method("SET_SPA_VERSION", 0x0310, MINOR=(7, 0), MAJOR=(15, 8))
SET_SHADER_LOCAL_MEMORY_A = _method("SET_SHADER_LOCAL_MEMORY_A", 0x0790, ADDRESS_UPPER=(24, 0))
SET_SHADER_LOCAL_MEMORY_B = _method("SET_SHADER_LOCAL_MEMORY_B", 0x0794, ADDRESS_LOWER=(31, 0))
SET_SHADER_LOCAL_MEMORY_WINDOW_A = _method(
    "SET_SHADER_LOCAL_MEMORY_WINDOW_A", 0x07B0, BASE_ADDRESS_UPPER=(16, 0),
)
SET_SHADER_LOCAL_MEMORY_WINDOW_B = _method("SET_SHADER_LOCAL_MEMORY_WINDOW_B", 0x07B4, BASE_ADDRESS=(31, 0))
INVALIDATE_SHADER_CACHES_NO_WFI = _method(
    "INVALIDATE_SHADER_CACHES_NO_WFI", 0x1698, INSTRUCTION=(0, 0), GLOBAL_DATA=(4, 4), CONSTANT=(12, 12),
)
SET_REPORT_SEMAPHORE_A = _method("SET_REPORT_SEMAPHORE_A", 0x1B00, OFFSET_UPPER=(24, 0))
SET_REPORT_SEMAPHORE_B = _method("SET_REPORT_SEMAPHORE_B", 0x1B04, OFFSET_LOWER=(31, 0))
SET_REPORT_SEMAPHORE_C = _method("SET_REPORT_SEMAPHORE_C", 0x1B08, PAYLOAD=(31, 0))
SET_REPORT_SEMAPHORE_D = _method(
    "SET_REPORT_SEMAPHORE_D", 0x1B0C, OPERATION=(1, 0), FLUSH_DISABLE=(2, 2), REDUCTION_ENABLE=(3, 3),
    REDUCTION_OP=(11, 9), REDUCTION_FORMAT=(18, 17), CONDITIONAL_TRAP=(19, 19), AWAKEN_ENABLE=(20, 20),
    STRUCTURE_SIZE=(28, 28),
)
# fmt: on


class Write(NamedTuple):
    """One data word on its way to a method. `position` is its index among the segment's words."""

    position: int
    subchannel: int
    offset: int
    data: int


_KINDS = frozenset(HeaderKind)
_UNUSED_HEADER_BITS = ~HEADER.mask
# How often the method moves on between data words. Other kinds move on after each.
_ADVANCES: dict[int, int] = {HeaderKind.NON_INC_METHOD: 0, HeaderKind.ONE_INC: 1}


class Sending(NamedTuple):
    """A decoded header: the method offset for each data word, and the one word that it may hold itself."""

    subchannel: int
    offsets: tuple[int, ...]
    immediate: int | None


@lru_cache(maxsize=256)
def decode_header(word: int) -> Sending | None:
    """None for the header that ends a segment. A zero word sends nothing."""
    address, subchannel, count, kind = HEADER.unpack(word).values()
    if word and (kind not in _KINDS or word & _UNUSED_HEADER_BITS):
        raise PlanError(f"{word:#010x}, is no method header")
    if kind == HeaderKind.END_PB_SEGMENT:
        return None
    if kind == HeaderKind.IMMD_DATA_METHOD:
        return Sending(subchannel, (4 * address,), count)
    advances = _ADVANCES.get(kind, count)
    return Sending(subchannel, tuple(4 * (address + min(i, advances)) for i in range(count)), None)


def writes(words: Sequence[int]) -> Iterator[Write]:
    """What a pushbuffer segment sends, in order."""
    position = 0
    while position < len(words):
        try:
            sending = decode_header(words[position])
        except PlanError as error:
            raise PlanError(f"word {position} of the segment, {error}") from None
        if sending is None:
            return
        subchannel, offsets, immediate = sending
        if immediate is not None:
            yield Write(position, subchannel, offsets[0], immediate)
        elif position + len(offsets) >= len(words):
            raise PlanError(
                f"the header at word {position} sends {len(offsets)} words, past the segment's end"
            )
        else:
            for offset in offsets:
                position += 1
                yield Write(position, subchannel, offset, words[position])
        position += 1
