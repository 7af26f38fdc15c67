"""The static hazard checker: where control fields let an instruction meet a register too early."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from wholeprog.encoding.sass import format_instruction
from wholeprog.encoding.sass.codec import cached_sources
from wholeprog.encoding.sass.flow import TRANSFERS, ControlFlow
from wholeprog.encoding.sass.instruction import SCOREBOARDS, Access, Instruction
from wholeprog.encoding.sass.liveness import access_mask, register_names
from wholeprog.encoding.sass.operands import Register
from wholeprog.encoding.targets import INSTRUCTION_BYTES, Target
from wholeprog.regions.timing.latencies import RAW, SCOREBOARD_DELAY, WAR
from wholeprog.regions.timing.timeline import DRAIN, Distance, IssueTimeline


@dataclass(frozen=True)
class Hazard:
    """A place where the hardware may compute with a stale or half-written value, and report nothing.

    Attributes:
        kind: "stall" for too few cycles, "scoreboard" for a missing wait or scoreboard, or "reuse".
        offset: of the instruction that comes too early, in bytes from the start of the code.
        cause: the offset of the instruction that it depends on.
    """

    kind: str
    offset: int
    cause: int
    message: str

    def __str__(self) -> str:
        return f"{self.offset:#06x}: {self.message}"


def check_hazards(instructions: Sequence[Instruction], flow: ControlFlow, target: Target) -> list[Hazard]:
    """Every hazard of scheduled code, in the order of the instructions."""
    checker = _Checker(instructions, flow, target)
    found = {
        *checker.uncounted_copies(),
        *checker.short_stalls(),
        *checker.missing_waits(),
        *checker.stale_reuses(),
    }
    return sorted(found, key=lambda hazard: (hazard.offset, hazard.cause, hazard.message))


class _Checker:
    def __init__(self, instructions: Sequence[Instruction], flow: ControlFlow, target: Target) -> None:
        self.instructions = instructions
        self.target = target
        self.timeline = IssueTimeline(instructions, flow, target)

    def uncounted_copies(self) -> Iterator[Hazard]:
        for index, instruction in enumerate(self.instructions):
            if instruction.opcode == "LDGDEPBAR" and not self._signals(index):
                yield self._hazard("scoreboard", index, index, "sets no write scoreboard for DEPBAR to count")
            read_board = self.timeline.read_boards[index]
            if instruction.opcode == "UTMACMDFLUSH" and read_board is None and not self._signals(index):
                yield self._hazard("scoreboard", index, index, "sets no scoreboard for DEPBAR to count")

    def _signals(self, index: int) -> bool:
        return self.timeline.write_boards[index] is not None or self.timeline.stalls[index] == DRAIN

    def short_stalls(self) -> Iterator[Hazard]:
        timeline = self.timeline
        for previous, successors in enumerate(timeline.flow.successors):
            for index in successors:
                for distance in timeline.distances(previous, index, exact=True):
                    if distance.cycles < (needed := timeline.latencies.required(*distance.cell)):
                        yield self._too_close(index, distance, needed)
                if timeline.stalls[previous] < SCOREBOARD_DELAY:
                    yield from self._early_waits(previous, index)

    def _too_close(self, index: int, distance: Distance, needed: int) -> Hazard:
        dependence, earlier, first, second, cycles = distance
        later_does = "reads" if dependence == RAW else "writes"
        earlier_does = "reads" if dependence == WAR else "writes"
        complaint = (
            f"{later_does} {register_names(first.mask & second.mask)} {cycles} cycle{'s' * (cycles > 1)} "
            f"after {self._name(earlier)} {earlier_does} it; it needs {needed}"
        )
        return self._hazard("stall", index, earlier, complaint)

    def _early_waits(self, previous: int, index: int) -> Iterator[Hazard]:
        timeline = self.timeline
        for board in (timeline.read_boards[previous], timeline.write_boards[previous]):
            if board is not None and timeline.waits[index] >> board & 1:
                complaint = f"waits on scoreboard {board} 1 cycle after {self._name(previous)} sets it"
                yield self._hazard("stall", index, previous, f"{complaint}; it needs {SCOREBOARD_DELAY}")

    def missing_waits(self) -> Iterator[Hazard]:
        for origin, effects in enumerate(self.timeline.effects):
            for writing in (True,) * bool(effects.late_writes) + (False,) * bool(effects.late_reads):
                for dependence, index, registers, boards in self.timeline.collisions(
                    origin, writing, exact=True
                ):
                    side = "write" if writing else "read"
                    numbers = " or ".join(str(board) for board in range(SCOREBOARDS) if boards >> board & 1)
                    remedy = f"wait on scoreboard {numbers}" if boards else f"give that a {side} scoreboard"
                    yield self._hazard(
                        "scoreboard",
                        index,
                        origin,
                        f"{'reads' if dependence == RAW else 'writes'} {register_names(registers)}, which "
                        f"{self._name(origin)} may have yet to {side}: {remedy}",
                    )

    def stale_reuses(self) -> Iterator[Hazard]:
        for origin, instruction in enumerate(self.instructions):
            if any(isinstance(each, Register) and each.reuse for each in instruction.operands.values()):
                for slot, source in cached_sources(instruction, self.target).items():
                    if getattr(instruction.operands[source.role], "reuse", False):
                        yield from self._stale_reuse(origin, slot, source)

    def _stale_reuse(self, origin: int, slot: int, kept: Access) -> Iterator[Hazard]:
        """The operand cache keeps a source for the next instruction that has a register in the same slot."""
        effects, writers = self.timeline.effects, []
        for index in range(origin + 1, len(self.instructions)):
            if effects[index - 1].written & access_mask(kept):
                writers.append(effects[index - 1])
            if self.instructions[index].opcode in TRANSFERS:
                return
            if source := cached_sources(self.instructions[index], self.target).get(slot):
                if source.index == kept.index and not all(each.excludes(effects[index]) for each in writers):
                    complaint = f"may read the old R{kept.index} that {self._name(origin)} keeps with .reuse"
                    yield self._hazard("reuse", index, origin, complaint)
                return

    def _name(self, index: int) -> str:
        return placed_text(self.instructions, index, self.target)

    def _hazard(self, kind: str, index: int, cause: int, complaint: str) -> Hazard:
        message = f"{_text(self.instructions, index, self.target)} {complaint}"
        return Hazard(kind, index * INSTRUCTION_BYTES, cause * INSTRUCTION_BYTES, message)


def placed_text(instructions: Sequence[Instruction], index: int, target: Target) -> str:
    """An instruction and its offset, as a message quotes them."""
    return f"{_text(instructions, index, target)} at {index * INSTRUCTION_BYTES:#x}"


def _text(instructions: Sequence[Instruction], index: int, target: Target) -> str:
    bare = instructions[index].with_control(None)
    return "'" + format_instruction(bare, target, offset=index * INSTRUCTION_BYTES).strip(" ;") + "'"
