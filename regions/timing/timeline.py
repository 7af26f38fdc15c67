"""The searches that the checker and the scheduler share: back over stalls, and on to a scoreboard wait."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from wholeprog.encoding.sass.flow import ControlFlow
from wholeprog.encoding.sass.instruction import SCOREBOARDS, Control, Instruction, RegisterFile
from wholeprog.encoding.sass.liveness import flow_backwards
from wholeprog.encoding.sass.operands import Immediate, Scoreboard
from wholeprog.encoding.targets import Target
from wholeprog.regions.timing.effects import Port, RegisterEffects, effects_of
from wholeprog.regions.timing.latencies import RAW, WAR, WAW, Dependence, latencies_of

DRAIN = 1000  # what a stall of 0 counts as: the warp goes on only when the instruction has finished
_CALLS_REMEMBERED = 4


class Distance(NamedTuple):
    """`cycles` pass between the issue of instruction `earlier` and of one that depends on it."""

    dependence: Dependence
    earlier: int
    earlier_port: Port
    later_port: Port
    cycles: int

    @property
    def cell(self) -> tuple[Dependence, RegisterFile, str, str]:
        """Where the latency tables have its figure."""
        return self.dependence, self.earlier_port.file, self.earlier_port.name, self.later_port.name


class Collision(NamedTuple):
    """Instruction `later` touches a late instruction's `registers`. A wait on one of `boards` cures it."""

    dependence: Dependence
    later: int
    registers: int
    boards: int


class _Walker(NamedTuple):
    """`behind` counts, for each scoreboard, the releases that cannot come before the one being followed."""

    at: int
    registers: int
    behind: tuple[int, ...]
    return_points: tuple[int, ...]
    guard_holds: bool


def _counted_waits(depbar: Instruction) -> dict[int, int]:
    """For each scoreboard that a DEPBAR names, how many of its releases may still be outstanding after it."""
    board, count, mask = (depbar.operands.get(role) for role in ("a", "b", "mask"))
    waits = (
        {board.index: count.bits} if isinstance(board, Scoreboard) and isinstance(count, Immediate) else {}
    )
    return waits | {
        each: 0 for each in range(SCOREBOARDS) if isinstance(mask, Immediate) and mask.bits >> each & 1
    }


class IssueTimeline:
    """Code with its control fields as plain lists, which the scheduler changes as it goes.

    An exact timeline takes every liberty that ptxas does: it knows that some queues finish in order, and
    that no thread runs under both P and !P. A cautious one takes none.

    Attributes:
        padding: cycles of NOPs before each instruction.
    """

    def __init__(self, instructions: Sequence[Instruction], flow: ControlFlow, target: Target) -> None:
        controls = [each.control or Control() for each in instructions]
        self.flow = flow
        self.latencies = latencies_of(target)
        self.effects = [effects_of(each, target) for each in instructions]
        self.stalls = [control.stall or DRAIN for control in controls]
        self.padding = [0] * len(controls)
        self.waits = [control.wait for control in controls]
        self.read_boards = [control.read for control in controls]
        self.write_boards = [control.write for control in controls]
        self.counted_waits = {
            index: _counted_waits(each) for index, each in enumerate(instructions) if each.opcode == "DEPBAR"
        }

        has_tensors = any(effects.unit.port == "tensor" for effects in self.effects)
        self._horizon = self.latencies.longest if has_tensors else 16
        self._most_behind = 1 + max(
            (count for each in self.counted_waits.values() for count in each.values()), default=0
        )
        nothing = [0] * len(controls)
        self._written_ahead = flow_backwards(flow, [each.written for each in self.effects], nothing)
        self._touched_ahead = flow_backwards(
            flow, [each.read | each.written for each in self.effects], nothing
        )

    def distances(self, previous: int, index: int, exact: bool) -> Iterator[Distance]:
        """What instruction `index` depends on by a fixed latency, on paths that come from `previous`."""
        later = self.effects[index]
        if not later.read | later.written:
            return
        effects, predecessors, stalls, padding = (
            self.effects,
            self.flow.predecessors,
            self.stalls,
            self.padding,
        )
        nearest: dict[tuple[int, int, bool], int] = {}
        paths = [(previous, padding[index], later.read, exact)]
        while paths:
            at, cycles, read, guard_holds = paths.pop()
            while (cycles := cycles + stalls[at]) < self._horizon:
                earlier = effects[at]
                if earlier.written & later.guard_mask:
                    guard_holds = False
                if earlier.written & (read | later.written) or earlier.read & later.written:
                    if not (guard_holds and earlier.excludes(later)):
                        yield from _dependences(at, earlier, later, read, cycles)
                    if earlier.guard is None or (guard_holds and earlier.guard == later.guard):
                        read &= ~earlier.written
                cycles += padding[at]
                if len(predecessors[at]) != 1:
                    if cycles < nearest.get((at, read, guard_holds), DRAIN):
                        nearest[at, read, guard_holds] = cycles
                        paths.extend((each, cycles, read, guard_holds) for each in predecessors[at])
                    break
                at = predecessors[at][0]

    def collisions(
        self, origin: int, writing: bool, exact: bool, also: frozenset[int] = frozenset()
    ) -> Iterator[Collision]:
        """Where paths first disturb a late instruction's results (or else sources) with no wait for it.

        The instructions in `also` must wait whatever their registers are.
        """
        if self.stalls[origin] == DRAIN:
            return
        first = self.effects[origin]
        order = first.unit.write_order if writing else first.unit.read_order
        ahead = self._touched_ahead if writing else self._written_ahead
        walkers = [step for start in self._starts(origin, writing, exact) for step in self._steps(start)]
        seen = set(walkers)
        while walkers:
            index, registers, behind, return_points, guard_holds = walkers.pop()
            boards = _boards(behind)
            while (also or ahead[index] & registers) and not self._has_waited(index, boards, behind):
                later = self.effects[index]
                in_order = exact and order is not None
                in_order &= order == (later.unit.write_order if writing else later.unit.read_order)
                read = later.read & registers if writing and not (in_order and first.unit.forwards) else 0
                overwritten = 0 if in_order else later.written & registers
                if (read or overwritten or index in also) and not (guard_holds and first.excludes(later)):
                    dependence = RAW if read else WAW if writing else WAR
                    yield Collision(dependence, index, read or overwritten, boards)
                    break
                if in_order and later.blocks:
                    break
                if in_order:
                    behind = self._released(behind, index, writing)
                    boards = _boards(behind)
                    if writing and later.guard is None:
                        registers &= ~later.written
                if later.written & first.guard_mask:
                    guard_holds = False
                if self.flow.successors[index] == (index + 1,) and index not in self.flow.returns:
                    index += 1
                    continue
                fresh = set(self._steps(_Walker(index, registers, behind, return_points, guard_holds))) - seen
                seen |= fresh
                walkers.extend(sorted(fresh))
                break

    def _starts(self, origin: int, writing: bool, exact: bool) -> Iterator[_Walker]:
        first, nothing = self.effects[origin], (0,) * SCOREBOARDS
        guard_holds = exact and not first.written & first.guard_mask
        early = first.early_writes if writing and exact else 0
        registers = first.late_writes & ~early if writing else first.late_reads
        yield _Walker(origin, registers, self._released(nothing, origin, writing), (), guard_holds)
        if early:
            yield _Walker(origin, early, self._released(nothing, origin, writing=False), (), guard_holds)

    def _has_waited(self, index: int, boards: int, behind: tuple[int, ...]) -> bool:
        if self.waits[index] & boards:
            return True
        counted = self.counted_waits.get(index)
        return counted is not None and any(behind[board] > count for board, count in counted.items())

    def _released(self, behind: tuple[int, ...], index: int, writing: bool) -> tuple[int, ...]:
        """`behind` with an instruction's scoreboards counted. Results are written after sources are read."""
        boards = (self.write_boards[index], None if writing else self.read_boards[index])
        return tuple(min(count + (board in boards), self._most_behind) for board, count in enumerate(behind))

    def _steps(self, walker: _Walker) -> Iterator[_Walker]:
        """A walker that has entered a function leaves it only towards the call that it came from."""
        index, points = walker.at, walker.return_points
        for successor in self.flow.successors[index]:
            if successor in self.flow.calls.get(index, ()):
                yield walker._replace(at=successor, return_points=(*points, index + 1)[-_CALLS_REMEMBERED:])
            elif index in self.flow.returns and points and successor == points[-1]:
                yield walker._replace(at=successor, return_points=points[:-1])
            elif index not in self.flow.returns or not points or successor == index + 1:
                yield walker._replace(at=successor)


def _boards(behind: tuple[int, ...]) -> int:
    return sum(1 << board for board, count in enumerate(behind) if count)


def _dependences(
    at: int, earlier: RegisterEffects, later: RegisterEffects, read: int, cycles: int
) -> Iterator[Distance]:
    if not earlier.late_writes:
        for first in earlier.writes:
            yield from (
                Distance(RAW, at, first, port, cycles)
                for port in later.reads
                if first.mask & port.mask & read
            )
            yield from (
                Distance(WAW, at, first, port, cycles) for port in later.writes if first.mask & port.mask
            )
    for first in earlier.reads:
        yield from (Distance(WAR, at, first, port, cycles) for port in later.writes if first.mask & port.mask)
