"""Long tables as differences, in a form that zlib can shrink.

A time or a learning rate changes smoothly from pass to pass, and so do its bits. Their second or third
differences are a few units, while the low bytes of the values themselves look random.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

MOST_ORDER = 3
_FEWEST_ROWS = 256  # a shorter table has little to save
_SAMPLED_VALUES = 1 << 14


def best_order(rows: NDArray[Any]) -> int:
    """How often to take differences so that the fewest bits remain, which may be never."""
    sample = rows[: _SAMPLED_VALUES // rows.shape[1]]
    # zlib does better with a table that repeats a few values than with their differences.
    if len(sample) < _FEWEST_ROWS or len(np.unique(sample)) < len(sample) // 4:
        return 0
    bits = [np.log2(_folded(sample, order) + 1.0).sum() for order in range(MOST_ORDER + 1)]
    return int(np.argmin(bits))


def packed_differences(rows: NDArray[Any], order: int) -> bytes:
    """`rows` are unsigned and little-endian. A column gives all its lowest bytes, and then the next."""
    values = _folded(rows, order)
    return values.view(np.uint8).reshape(len(values), -1).T.tobytes()


def unpacked_differences(data: bytes, size: int, columns: int, order: int) -> NDArray[Any]:
    if order > MOST_ORDER:
        raise ValueError(f"a table holds differences of order {order}")
    planes = np.frombuffer(data, np.uint8).reshape(columns * size, -1)
    folded = np.ascontiguousarray(planes.T).view(f"<u{size}")
    rows: NDArray[Any] = (folded >> 1) ^ -(folded & 1)
    for _ in range(order):
        rows = rows.cumsum(axis=0, dtype=rows.dtype)
    return rows


def _folded(rows: NDArray[Any], order: int) -> NDArray[Any]:
    """The differences, which wrap within the word, zigzag-coded so that a small negative one is small."""
    for _ in range(order):
        rows = np.diff(rows, axis=0, prepend=np.zeros_like(rows[:1]))
    return np.ascontiguousarray((rows << 1) ^ -(rows >> (8 * rows.itemsize - 1)))
