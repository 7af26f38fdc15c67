"""Decides what the second tier compiles. Neither results nor the order of warps depend on it."""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wholeprog.simulator.engine.state import Order, Pattern, Record, Space
from wholeprog.simulator.jit import handlers
from wholeprog.simulator.jit.chunks import Expectations, write_chunk
from wholeprog.simulator.jit.handlers import SAMPLES
from wholeprog.simulator.jit.liveness import StepLiveness
from wholeprog.simulator.jit.native.linker import linker
from wholeprog.simulator.jit.steps import Step
from wholeprog.simulator.opcodes import patterns

HOT = 20_000  # entries, after which a chunk is worth compiling
CHUNK_LENGTH = 160  # instructions, at most: compile time grows faster than length
_AGREEMENT = 0.9  # of the samples, for an address pattern to be compiled in


class _Allowance:
    """Lets compiling take a burst of seconds, and beyond that half of the time."""

    BURST = 3.0
    MOST_CHUNKS = 10_000  # each stays mapped, and Linux allows a process 65,530 mappings

    def __init__(self) -> None:
        self._left, self._since, self._chunks = self.BURST, time.monotonic(), 0

    def available(self) -> bool:
        now = time.monotonic()
        self._left, self._since = min(self._left + now - self._since, self.BURST), now
        return self._left > 0 and self._chunks < self.MOST_CHUNKS

    def charge(self) -> None:
        """For the time since `available`."""
        now = time.monotonic()
        self._left, self._since = self._left - (now - self._since), now
        self._chunks += 1


_allowance = _Allowance()
_lock = threading.Lock()


class Tiering:
    """Counts entries at the instructions where a straight run can begin, and compiles the hot runs."""

    def __init__(
        self, isa: str, steps: Mapping[int, Step], records: ctypes.Array[Any], *, checked: bool
    ) -> None:
        self._checked = checked
        self._thread_ids: dict[str, patterns.Distances] = {}
        self._block_shape = 0
        self._irregular: set[int] = set()  # the heads of chunks whose ramps have often failed
        self._isa, self._steps, self._records = isa, steps, records
        (self._warming,) = linker().link([handlers.warming])
        self._loop_heads = {target for pc, step in steps.items() for target in step.targets if target <= pc}
        self._counted: set[int] = set()
        self._warm: set[int] = set()
        self._chunks: dict[int, range] = {}
        self._patterns = {
            pc: Pattern.host()
            for pc, step in steps.items()
            if step.handler.moves
            and step.handler.moves.space != Space.GENERIC
            and records[pc].order == Order.PLAIN
        }
        for pc, pattern in self._patterns.items():
            records[pc].pattern = ctypes.addressof(pattern)
        self._count_at(0, HOT)
        for pc, step in steps.items():
            if step.handler.definition.branches:
                for head in (pc + 1, *step.targets):
                    self._count_at(head, HOT)

    def compile_hot(self, thread_ids: NDArray[np.uint32], block_shape: int) -> None:
        """`thread_ids` are by warp, axis and lane. Both arguments are the running launch's."""
        with _lock:
            self._thread_ids, self._block_shape = _thread_id_distances(thread_ids), block_shape
            self._warm |= {pc for pc in self._counted if self._records[pc].countdown < HOT * 3 // 4}
            for head in sorted(self._counted):
                if self._records[head].countdown <= 0:
                    self._records[head].countdown = HOT
                    if _allowance.available():
                        self._compile(self._extent(head))
                        _allowance.charge()

    def distrust(self, record_address: int) -> None:
        """Compile again without the guess that was made at one instruction, which is often wrong."""
        with _lock:
            pc = (record_address - ctypes.addressof(self._records)) // Record.size
            if pc in self._patterns:
                self._patterns[pc].matches = 0
                self._records[pc].pattern = 0
            for extent in [extent for extent in self._chunks.values() if pc in extent]:
                if pc not in self._patterns:
                    self._irregular.add(extent.start)
                self._compile(extent)

    @cached_property
    def _liveness(self) -> StepLiveness:
        return StepLiveness(self._steps)

    def _count_at(self, pc: int, countdown: int) -> None:
        if pc in self._steps and pc not in self._counted and pc not in self._chunks:
            self._counted.add(pc)
            self._records[pc].handler, self._records[pc].countdown = self._warming, countdown

    def _extent(self, head: int) -> range:
        """Run on past branches that are seldom taken, as far as a loop or cold code."""
        end = head + 1
        while end in self._steps and end - head < CHUNK_LENGTH:
            last = self._steps[end - 1]
            cold = end in self._counted and end not in self._warm
            if (
                cold
                or end in self._loop_heads
                or end in self._chunks
                or (last.always and not last.handler.falls_through)
            ):
                break
            end += 1
        return range(head, end)

    def _compile(self, extent: range) -> None:
        guesses = {pc: guess for pc in extent if (guess := self._guess(pc))}
        eventful = {pc for pc in extent if self._records[pc].events} if self._checked else None
        thread_ids = {} if extent.start in self._irregular else self._thread_ids
        source = write_chunk(
            self._isa,
            self._steps,
            extent,
            self._liveness,
            Expectations(guesses, thread_ids, self._block_shape, eventful),
        )
        (self._records[extent.start].handler,) = linker().link([source])
        self._chunks[extent.start] = extent
        self._counted.discard(extent.start)
        for pc in extent:
            self._records[pc].countdown = HOT
        self._count_at(extent.stop, min(SAMPLES, HOT))

    def _guess(self, pc: int) -> patterns.Distances | None:
        pattern, move = self._patterns.get(pc), self._steps[pc].handler.moves
        if pattern is None or move is None or pattern.matches <= _AGREEMENT * pattern.samples:
            return None
        distances = tuple(pattern.distances)
        return distances if patterns.can_move(move, distances) else None


def _thread_id_distances(thread_ids: NDArray[np.uint32]) -> dict[str, patterns.Distances]:
    """For each axis along which every warp's lanes lie alike, how far each lies from the first."""
    distances = thread_ids.astype(np.int64) - thread_ids[..., :1]
    return {
        f"SR_TID.{name}": tuple(distances[0, axis].tolist())
        for axis, name in enumerate("XYZ")
        if (distances[:, axis] == distances[0, axis]).all()
    }
