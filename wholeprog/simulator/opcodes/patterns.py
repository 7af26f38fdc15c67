"""Loads and stores for lanes whose addresses keep fixed distances from the first lane's.

A contiguous warp, a broadcast and a tile's rows are all such patterns. Once one is checked, the access is a
few vector moves and shuffles.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from wholeprog.encoding.sass.operands import Address
from wholeprog.encoding.targets import WARP_SIZE
from wholeprog.simulator.engine.state import Space, Warp, Worker
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import U32, U64, Value
from wholeprog.simulator.jit.native.ramps import Ramp
from wholeprog.simulator.jit.native.structs import prefetch
from wholeprog.simulator.jit.native.values import Deferred
from wholeprog.simulator.opcodes.addressing import Addresses, addresses_of, is_wide, resolve
from wholeprog.simulator.opcodes.emitter import WORD, Move, Op, whole_of

Distances: TypeAlias = tuple[int, ...]

_WIDEST_LOAD = 512  # bytes
_LINE_BYTES, _PREFETCH_DISTANCE = 64, 4096
_MOST_ROWS = 4  # of one access, for which the next lines are prefetched


def words_in(size: int) -> int:
    return max(size // U32.size, 1)


def element_of(size: int) -> ir.Type:
    return ir.unsigned(8 * min(size, U32.size))


def widen(element: Value, signed: bool) -> Value:
    return (element.bitcast(ir.signed(element.type.bits)) if signed else element).to(U32)


def can_move(move: Move, distances: Distances) -> bool:
    if move.space == Space.LOCAL:
        return move.size >= U32.size and not any(distances)
    return not any(distance % move.size for distance in distances)


def follows(addresses: Addresses, space: Space, distances: Distances) -> Value:
    """Whether the lanes' addresses have these distances."""
    low, high = addresses.low, addresses.high
    if (whole := whole_of(low, high)) is not None:
        return _everywhere(whole == whole[0] + ir.constant_vector(U64, distances))
    is_known = isinstance(low, Ramp) and low.offsets == distances
    agree = ir.TRUE if is_known else low == low[0] + ir.constant_vector(U32, distances)
    if not is_wide(space):
        return _everywhere(agree)
    nearest, span = low[0] + min(distances), max(distances) - min(distances)
    return _everywhere(agree & (high == high[0])) & (nearest <= WORD - span)


def _everywhere(condition: Value) -> Value:
    lanes = condition.type.lanes
    return condition.bitcast(ir.unsigned(lanes)) == -1 if lanes else condition


def locate(
    worker: Worker,
    warp: Warp,
    space: Space,
    address: Value,
    distances: Distances,
    size: int,
    reach: range,
    pc: Value | None = None,
) -> tuple[Value, Value]:
    """Whether lane 0's address is aligned and each lane may touch `reach` around its own; its pointer."""
    first = min(distances) + reach.start
    exists, pointer = resolve(worker, warp, space, address + first, max(distances) + reach.stop - first, pc)
    return exists & (address % size == 0), pointer + -first * _spacing(space)


def _spacing(space: Space) -> int:
    """Host bytes for each byte of a whole word."""
    return WARP_SIZE if space == Space.LOCAL else 1


def load_word(pointer: Value, move: Move, distances: Distances, part: int) -> Deferred:
    """One of the registers that a load fills."""
    if move.space == Space.LOCAL:
        return Deferred(ir.WORDS, lambda: ir.Elements(pointer, ir.WORDS)[part])
    if not any(distances):
        return Deferred(U32, lambda: widen(ir.Elements(pointer, element_of(move.size))[part], move.signed))
    words = U32.vector(len(distances))
    return Deferred(words, lambda: widen(_load_lanes(pointer, distances, move.size, part), move.signed))


def _load_lanes(pointer: Value, distances: Sequence[int], size: int, part: int) -> Value:
    """Lanes that lie close together share one load, and are shuffled out of it."""
    element, first = element_of(size), min(distances)
    span = max(distances) + size - first
    if span == size:
        return ir.Elements(pointer + first, element)[part].spread(len(distances))
    halves = distances[: len(distances) // 2], distances[len(distances) // 2 :]
    broadcasts = all(min(half) == max(half) for half in halves)
    if broadcasts or span > min(2 * len(distances) * size, _WIDEST_LOAD):
        return ir.concatenate(*(_load_lanes(pointer, half, size, part) for half in halves))
    loaded = ir.load(pointer + first, element.vector(span // element.size))
    return ir.shuffle(loaded, [(distance - first) // element.size + part for distance in distances])


def store_words(pointer: Value, move: Move, distances: Distances, words: Sequence[Value]) -> None:
    if move.space == Space.LOCAL:
        for part, word in enumerate(words):
            ir.Elements(pointer, ir.WORDS)[part] = word
        return
    planes = [word.spread(len(distances)).to(element_of(move.size)) for word in words]
    while len(planes) > 1:
        planes = [ir.concatenate(*planes[start : start + 2]) for start in range(0, len(planes), 2)]
    writers = {distance: lane for lane, distance in enumerate(distances)}  # the highest lane wins
    stretches: list[list[int]] = []
    for distance in sorted(writers):
        if distance - move.size not in writers:
            stretches.append([])
        stretches[-1].append(distance)
    for stretch in stretches:
        picks = [writers[each] + part * len(distances) for each in stretch for part in range(len(words))]
        ir.store(pointer + stretch[0], ir.shuffle(planes[0], picks))


@dataclass
class AccessRun:
    """Accesses in one chunk, as offsets and sizes, whose addresses come from the same registers."""

    space: Space
    distances: Distances
    accesses: list[tuple[int, int]] = field(default_factory=list)
    _first_pointer: Value | None = None

    def admits(self, offset: int, size: int) -> bool:
        """Whether this access is aligned whenever the first is."""
        first_offset, first_size = self.accesses[0]
        return size <= first_size and (offset - first_offset) % size == 0

    def pointer_for(self, op: Op, assume: Callable[[Value], None]) -> Value:
        """Where lane 0's part of an access lies. The first access checks for all."""
        origin, alignment = self.accesses[0]
        if self._first_pointer is None:
            addresses = addresses_of(op, self.space)
            reach = range(
                min(offset for offset, _ in self.accesses) - origin,
                max(offset + size for offset, size in self.accesses) - origin,
            )
            valid, self._first_pointer = locate(
                op.worker, op.warp, self.space, addresses.of_lane(0), self.distances, alignment, reach, op.pc
            )
            assume(follows(addresses, self.space, self.distances) & valid)
            if self.space == Space.GLOBAL:
                self._prefetch(self._first_pointer)
        operand = op.operand("address")
        assert isinstance(operand, Address)
        return self._first_pointer + (operand.offset - origin) * _spacing(self.space)

    def _prefetch(self, pointer: Value) -> None:
        """The next warp or pass usually wants what follows. So much work lies between two loads that the CPU
        would not ask for it in time by itself."""
        origin = self.accesses[0][0]
        lines = {
            (offset - origin + each) // _LINE_BYTES for offset, _ in self.accesses for each in self.distances
        }
        if max(lines) - min(lines) < 2 * len(lines):
            for line in sorted(lines):
                prefetch(pointer + (line * _LINE_BYTES + _PREFETCH_DISTANCE))
        # In two dimensions, the next block or tile goes on along each row.
        ends = sorted(line for line in lines if line + 1 not in lines)
        for line in ends if len(ends) <= _MOST_ROWS else ():
            for ahead in range(1, 1 + min(len(lines) // len(ends), 2)):
                prefetch(pointer + (line + ahead) * _LINE_BYTES)
