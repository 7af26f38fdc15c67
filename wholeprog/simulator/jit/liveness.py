"""Which registers may still be read. A compiled chunk leaves the others unwritten."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from wholeprog.encoding.sass.flow import control_flow, is_indirect
from wholeprog.encoding.sass.instruction import Instruction
from wholeprog.encoding.sass.liveness import liveness_of_masks, register_mask
from wholeprog.simulator.jit.steps import Location, Step
from wholeprog.simulator.opcodes.emitter import file_of


class StepLiveness:
    """The liveness of decoded steps. Everything is live at a PC that has none."""

    def __init__(self, steps: Mapping[int, Step]) -> None:
        count = 2 + max(pc for own, step in steps.items() for pc in (own, *step.targets))
        instructions: list[Instruction | None] = [None] * count
        read, written, unguarded = [0] * count, [0] * count, [False] * count
        for pc, step in steps.items():
            if not _goes_anywhere(step.instruction):
                guard = step.instruction.guard
                guarded_by = [(file, guard.index)] if (file := file_of(guard)) else []
                instructions[pc], unguarded[pc] = step.instruction, step.always
                read[pc] = _mask({*step.locations(step.handler.reads), *guarded_by})
                written[pc] = _mask(step.locations(step.handler.writes))
        self._before = liveness_of_masks(control_flow(instructions), read, written, unguarded).before

    def is_live(self, location: Location, before: int) -> bool:
        return bool(self._before[before] & register_mask(*location))


def _goes_anywhere(instruction: Instruction) -> bool:
    """The device runs whatever code it is given, so it does not trust a return to go back to a call."""
    is_absolute = instruction.modifiers.get("mode") == "ABS"
    return is_absolute or is_indirect(instruction) or instruction.opcode in ("RET", "ENDCOLLECTIVE")


def _mask(locations: Iterable[Location]) -> int:
    return sum(register_mask(*location) for location in locations)
