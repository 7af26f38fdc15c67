"""The host's side of `check=True`: what it remembers from one launch to the next, and whom it tells."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wholeprog.simulator.checks import footprints, races
from wholeprog.simulator.engine.launches import Loader, Scheduled
from wholeprog.simulator.engine.memory import host_address, reserve
from wholeprog.simulator.engine.state import Checker

_RECENT_LAUNCHES = 4096


class Checking:
    """The checks' state for one device.

    Attributes:
        recent: the launches that nothing has waited for yet, by serial number.
        on_footprint: told each launch's QMD address, grid id and ranges when it ends.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self.on_footprint: Callable[[int, int, footprints.Ranges], object] | None = None
        self.recent: dict[int, Scheduled] = {}
        self._pool = reserve(footprints.pool_bytes(0))
        self._marking = 0  # the launch whose marks are in the pool
        self._marks: dict[int, list[NDArray[np.uint64]]] = {}  # taken out of it, for launches that go on
        self._start_clock()

    def admit(self, launch: Scheduled, worker: Any, chain_start: int | None) -> None:
        """Give a launch that is about to start its serial number."""
        serial, self._next_serial = self._next_serial, self._next_serial + 1
        self.recent[serial] = launch
        self.recent.pop(serial - _RECENT_LAUNCHES, None)
        worker.serial, worker.chain_start = serial, chain_start or serial
        worker.ordered_before, worker.checker = self._ordered_before, ctypes.addressof(self._checker)
        self.resume(serial)

    def resume(self, serial: int) -> None:
        """This launch runs next. Launches that wait for each other take turns with the pool of marks."""
        if self._marking not in (0, serial):
            self._put_marks_aside()
        if self.on_footprint is None:
            self._checker.mark_pool = 0
            return
        if len(self._pool) < (needed := footprints.pool_bytes(self._loader.memory.mapped_pages)):
            self._put_marks_aside()
            self._pool = reserve(2 * needed)
        self._marking, self._checker.mark_pool = serial, host_address(self._pool)

    def finish(self, serial: int, launch: Scheduled) -> None:
        self._put_marks_aside()
        marks = self._marks.pop(serial, None)
        if marks and self.on_footprint:
            self.on_footprint(launch.qmd, self._grid_id(launch), footprints.ranges_of(marks))

    def order_all(self) -> None:
        """Every launch so far has ended or been dropped, and is ordered before those to come."""
        self._ordered_before = self._next_serial
        self.recent.clear()
        self._put_marks_aside()
        self._marks.clear()
        if self._next_serial > races.SERIALS // 2 or self._checker.now > 1 << 31:
            self._start_clock()
            for region in self._loader.memory.regions:
                region.renew_shadow()

    def _start_clock(self) -> None:
        self._published = reserve(races.PUBLISHED_BYTES)
        self._checker = Checker.host(now=1, published=host_address(self._published))
        self._next_serial = self._ordered_before = 1

    def _put_marks_aside(self) -> None:
        if self._marking:
            self._marks.setdefault(self._marking, []).append(footprints.take_marks(self._pool))
            self._marking = 0

    def _grid_id(self, launch: Scheduled) -> int:
        _, bank0, size = launch.bank0
        offset = self._loader.target.bank0.grid_id
        return ctypes.c_uint64.from_address(bank0 + offset).value if offset + 8 <= size else 0
