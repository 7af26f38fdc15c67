"""What kernels leave in memory for the host to print: the records of printf and of failures such as asserts.

regions/cubin/routines.py has the device's routines, which write them, and runtime/printf.py reads them.
Both buffers start as zeros, and the host makes them zeros again once it has read them.
"""

from __future__ import annotations

from enum import IntEnum

import numpy as np

# The printf ring is a header and then records. A call reserves its record by adding to `reserved`.
PRINTF_RING_BYTES = 8 << 20
RING_HEADER = np.dtype([("reserved", "<u8"), ("dropped", "<u8")])
RING_CAPACITY = PRINTF_RING_BYTES - RING_HEADER.itemsize

# A record is its size as a u64, and then that many bytes: a copy of the format with its NUL, and RECORD_END.
# Where the format takes an argument, the copy is padded to a multiple of 8 bytes, and 8 bytes of the argument
# follow. After those of a string that is not null come its characters and a NUL.
RECORD_ALIGNMENT = 8
RECORD_END = 0xFF

# What the letters of a conversion mean. The device does not tell the cases apart. Any letter that is no
# length modifier ends the conversion, as a second % does, and each * takes an int.
WIDE_LENGTHS = "jlqtz"
LENGTHS = WIDE_LENGTHS + "h"
INTEGERS = "dioux"  # 4 bytes, or 8 after a wide length
ALWAYS_WIDE = "aefgnps"
TAKE_ARGUMENTS = INTEGERS + ALWAYS_WIDE + "c"


class Failure(IntEnum):
    """Why a thread stopped the launch."""

    ASSERT = 1
    FREE = 2
    REMOTE_COPY = 3


# The failure log is a u32 count of failures, in a record's room, and then a record for each of the first few.
# The four fields of an assert are `__assertfail`'s arguments.
FAILURE_RECORD = np.dtype(
    [
        ("message", "<u8"),
        ("file", "<u8"),
        ("function", "<u8"),
        ("line", "<u4"),
        ("block", "<u4", 3),
        ("thread", "<u4", 3),
        ("failure", "<u4"),
    ]
)
MOST_FAILURES = 32
FAILURE_LOG_BYTES = (1 + MOST_FAILURES) * FAILURE_RECORD.itemsize
