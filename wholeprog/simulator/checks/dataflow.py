"""Where a kernel's values come from and where they go, as far as the checks need to know."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping

from wholeprog.encoding.sass.flow import may_fall_through
from wholeprog.encoding.sass.liveness import register_mask
from wholeprog.simulator.jit.steps import Step
from wholeprog.simulator.opcodes.emitter import Place, Unit, file_of

_COPIES = (
    "MOV",
    "IMAD",
    "PRMT",
    "LOP3",
    "SHF",
    "F2F",
    "F2FP",
    "FADD",
    "SEL",
    "FSEL",
)  # between a load and an MMA
_LOPSIDED = ("FFMA", "HFMA2", "DFMA", "FSEL")  # two lanes that swap operands get different bits from these
_COMPUTING = (Unit.FP32, Unit.FP16, Unit.FP64, Unit.INTEGER)


class Dataflow:
    """Follows values through registers. A call or an indirect jump loses them."""

    def __init__(self, steps: Mapping[int, Step]) -> None:
        self._steps = dict(sorted(steps.items()))
        self._read = {pc: _mask(step, step.handler.reads) for pc, step in steps.items()}
        self._written = {pc: _mask(step, step.handler.writes) for pc, step in steps.items()}
        self._successors = {
            pc: [each for each in _successors(pc, step) if each in steps] for pc, step in steps.items()
        }

    def where(self, test: Callable[[Step], object]) -> set[int]:
        return {pc for pc, step in self._steps.items() if test(step)}

    def guard(self, pc: int) -> int:
        guard = self._steps[pc].instruction.guard
        return register_mask(file, guard.index) if (file := file_of(guard)) else 0

    def downstream(self, sources: Container[int]) -> set[int]:
        """The instructions with an operand, other than an address, that comes from a source's result."""
        operands = {
            pc: _mask(step, (place for place in step.handler.reads if place.role != "address"))
            for pc, step in self._steps.items()
        }
        before, changed = dict.fromkeys(self._steps, 0), bool(sources)
        while changed:
            changed = False
            for pc, step in self._steps.items():
                after = before[pc] & ~(self._written[pc] * step.always)
                after |= self._written[pc] * bool(pc in sources or before[pc] & operands[pc])
                for successor in self._successors[pc]:
                    changed |= successor <= pc and bool(after & ~before[successor])
                    before[successor] |= after
        return {pc for pc in self._steps if before[pc] & operands[pc]}

    def upstream(self, sinks: Mapping[int, int], through: Container[int]) -> set[int]:
        """The instructions whose results reach a sink's registers, by way of those in `through`."""
        before, found, changed = dict.fromkeys(self._steps, 0), set[int](), bool(sinks)
        while changed:
            changed = False
            for pc, step in reversed(self._steps.items()):
                after = 0
                for successor in self._successors[pc]:
                    after |= before[successor]
                wanted = after & ~(self._written[pc] * step.always) | sinks.get(pc, 0)
                if after & self._written[pc]:
                    found.add(pc)
                    wanted |= (self._read[pc] | self.guard(pc)) * (pc in through)
                changed |= wanted != before[pc]
                before[pc] = wanted
        return found

    def reachable(self, starts: Iterable[int]) -> set[int]:
        found, unvisited = set[int](), list(starts)
        while unvisited:
            if (pc := unvisited.pop()) not in found:
                found.add(pc)
                unvisited += self._successors[pc]
        return found

    def fragment_accesses(self) -> tuple[set[int], set[int]]:
        """What may be the loads of `load_matrix_sync`, and the stores of `store_matrix_sync`.

        Both wait for the whole warp, and both become plain accesses with no mark.
        """
        if not (products := self.where(lambda step: step.handler.definition.unit == Unit.TENSOR)):
            return set(), set()
        copies = self.where(lambda step: step.instruction.opcode in _COPIES)
        return self.upstream({pc: self._read[pc] for pc in products}, copies), self.downstream(products)

    def replicas(self) -> set[int]:
        """What may use the result of a butterfly reduction that lanes round differently.

        A compiler that fuses the first addition with a product gives each lane its own rounding error. Triton
        then has all lanes store their copies to one word, and any of them will do.
        """
        if not (swaps := self.where(lambda step: step.instruction.modifiers.get("mode") == "BFLY")):
            return set()
        return self.downstream(
            {pc for pc in self.downstream(swaps) if self._steps[pc].instruction.opcode in _LOPSIDED}
        )

    def steering(self) -> set[int]:
        """The instructions whose results decide what a thread does, or pass to other lanes."""
        sinks = {}
        for pc, step in self._steps.items():
            definition = step.handler.definition
            if step.instruction.opcode == "CALL":
                sinks[pc] = -1
            elif definition.branches or definition.unit in (Unit.WARP, Unit.TENSOR):
                sinks[pc] = self._read[pc] | self.guard(pc)
            elif step.handler.moves or definition.unit == Unit.ATOMIC:
                sinks[pc] = self.guard(pc)
        return self.upstream(sinks, self._steps)

    def selected_shuffles(self) -> set[int]:
        """The shuffles whose results a lane may drop, as `if (lane + distance < n) sum += other` does."""
        if not (shuffles := self.where(lambda step: step.instruction.opcode == "SHFL")):
            return set()
        choices = {
            pc: self._read[pc]
            for pc, step in self._steps.items()
            if step.instruction.opcode.endswith("SEL")
            or (not step.always and step.handler.definition.unit in _COMPUTING)
        }
        chosen = self.upstream(choices, ()) - shuffles
        direct = {
            pc: self._read[pc] for pc in chosen if self._steps[pc].handler.definition.unit in _COMPUTING
        }
        return shuffles & self.upstream(choices | direct, ())


def _mask(step: Step, places: Iterable[Place]) -> int:
    return sum(register_mask(*location) for location in step.locations(places))


def _successors(pc: int, step: Step) -> list[int]:
    goes_on = may_fall_through(step.instruction) or step.instruction.opcode == "CALL"
    return [pc + 1] * goes_on + (
        step.targets if step.instruction.opcode in ("BRA", "CALL", "WARPSYNC") else []
    )
