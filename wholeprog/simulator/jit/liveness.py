"""Which registers may still be read. A compiled chunk leaves the others unwritten."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from wholeprog.simulator.jit.steps import Location, Step
from wholeprog.simulator.opcodes.emitter import file_of

_FIRST_BITS = {"P": 0, "UP": 8, "R": 16, "UR": 288}
_EVERYTHING = -1
_INDIRECT = ("RET", "BRX", "BRXU", "CALL", "ENDCOLLECTIVE")


class Liveness:
    def __init__(self, steps: Mapping[int, Step]) -> None:
        self._before = dict.fromkeys(steps, 0)
        flows = [(pc, *_flow(pc, steps[pc])) for pc in sorted(steps, reverse=True)]
        changed = True
        while changed:
            changed = False
            for pc, read, overwritten, successors in flows:
                live = read
                for successor in successors:
                    live |= self._before.get(successor, _EVERYTHING) & ~overwritten
                changed |= live != self._before[pc]
                self._before[pc] = live

    def is_live(self, location: Location, before: int) -> bool:
        return bool(self._before.get(before, _EVERYTHING) & _bits([location]))


def _flow(pc: int, step: Step) -> tuple[int, int, list[int]]:
    """What a step reads, what it surely overwrites, and where it may go."""
    handler, guard = step.handler, step.instruction.guard
    if step.instruction.opcode in _INDIRECT and (
        step.instruction.opcode != "CALL" or "a" in step.instruction.operands
    ):
        return _EVERYTHING, 0, []
    read = _bits(step.locations(handler.reads))
    if file := file_of(guard):
        read |= _bits([(file, guard.index)])
    successors = step.targets if handler.definition.branches else []
    if handler.resumes or not step.always:
        successors.append(pc + 1)
    return read, _bits(step.locations(handler.writes)) * step.always, successors


def _bits(locations: Iterable[Location]) -> int:
    return sum(1 << _FIRST_BITS[file] + index for file, index in locations)
