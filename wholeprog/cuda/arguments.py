"""Fetches a launch's arguments from the program, which passes a table of pointers to them."""

from __future__ import annotations

import struct
from collections.abc import Callable
from operator import itemgetter
from typing import Any

from wholeprog.cuda.host import HostProcess
from wholeprog.regions.kernel import KernelImage

_NEAR_BYTES = 4096  # values this close together lie on at most two pages, so all between them is mapped


class ArgumentReader:
    """Reads the arguments of one kernel.

    nvcc's stub keeps the table and the values in its frame, at the same addresses in each pass of a loop. So
    one read fetches them all, and is right if the table is as it was.

    Attributes:
        spans: where each parameter lies among a launch's arguments.
    """

    def __init__(self, kernel: KernelImage) -> None:
        first = kernel.target.bank0.parameters
        self.spans = [
            range(each.offset - first, each.offset - first + each.size) for each in kernel.parameters
        ]
        ends = [0, *(span.stop for span in self.spans)]
        layout = (f"{span.start - end}x{len(span)}s" for span, end in zip(self.spans, ends, strict=False))
        self._pack = struct.Struct("".join(layout)).pack
        self._table, self._pointers = 0, b""
        self._start = self._size = 0
        self._cut: Callable[[bytes], Any] = itemgetter(0)

    def read(self, host: HostProcess, table: int) -> bytes:
        if not self.spans:
            return b""
        if table == self._table and self._size:
            pointers, *values = self._cut(host.read(self._start, self._size))
            if pointers == self._pointers:
                return self._pack(*values)
        addresses = host.numbers(table, len(self.spans))
        places = [(address, len(span)) for address, span in zip(addresses, self.spans, strict=True)]
        values = [host.read(*place) for place in places]
        self._table, self._pointers = table, struct.pack(f"{len(addresses)}Q", *addresses)
        places.insert(0, (table, len(self._pointers)))
        start, stop = min(places)[0], max(map(sum, places))
        self._start, self._size = start, stop - start if stop - start <= _NEAR_BYTES else 0
        self._cut = itemgetter(*(slice(at - start, at - start + size) for at, size in places))
        return self._pack(*values)
