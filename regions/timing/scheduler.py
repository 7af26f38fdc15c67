"""Fills in the control fields that an author left out. The order of the instructions never changes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from wholeprog.encoding.sass import build, check
from wholeprog.encoding.sass.control import MAX_STALL_WITHOUT_YIELD
from wholeprog.encoding.sass.flow import JUMPS, TRANSFERS, ControlFlow
from wholeprog.encoding.sass.instruction import MAX_STALL, SCOREBOARDS, Control, Instruction
from wholeprog.encoding.sass.operands import Register, Scoreboard
from wholeprog.encoding.targets import Target
from wholeprog.regions.timing.latencies import SCOREBOARD_DELAY
from wholeprog.regions.timing.timeline import DRAIN, IssueTimeline

# Stalls that an instruction gets whatever follows it: the longer of what ptxas and NAK leave.
_LEAST_STALLS = {
    **dict.fromkeys((*TRANSFERS, "BREAK", "BSYNC", "ENDCOLLECTIVE", "NANOSLEEP", "WARPSYNC", "YIELD"), 5),
    **dict.fromkeys(("BAR", "CGAERRBAR", "MEMBAR"), 6),
    "CCTL": 11,
    "DEPBAR": 4,
    "UGETNEXTWORKID": 12,
    "ERRBAR": DRAIN,
}

# Memory order rests on scoreboards too. A fence waits for every earlier load, and every access of memory
# waits for an earlier load that may be an acquire.
_LOADS = frozenset({"ATOM", "ATOMG", "ATOMS", "LD", "LDG", "LDS", "LDSM", "FENCE"})
_ALWAYS_ORDERED = frozenset({"ATOM", "ATOMG", "ATOMS", "FENCE"})
_FENCES = frozenset({"CCTL", "MEMBAR"})
_ACCESSES = _LOADS | _FENCES | {"BAR", "LDGSTS", "RED", "REDG", "ST", "STG", "STS", "SYNCS"}
_ACCESSES |= {
    "REDAS",
    "STAS",
    "UBLKCP",
    "UBLKRED",
    "UCGABAR_ARV",
    "UMEMSETS",
    "UTMALDG",
    "UTMAREDG",
    "UTMASTG",
}
# Nothing is left in flight where control passes to other code, or where threads regroup.
_QUIET_POINTS = frozenset({"ENDCOLLECTIVE", "RET"})


def schedule(
    instructions: Sequence[Instruction], flow: ControlFlow, target: Target
) -> list[list[Instruction]]:
    """For each instruction, the NOPs that must come before it and then itself, all with control fields.

    Control fields that are there stay as they are. A hazard between two instructions that both have them is
    their author's, and is left for the checker to report.
    """
    scheduler = _Scheduler(instructions, flow, target)
    scheduler.assign_scoreboards()
    scheduler.assign_stalls()
    scheduler.space_tensors()
    return [scheduler.finished(index) for index in range(len(instructions))]


class _Scheduler:
    def __init__(self, instructions: Sequence[Instruction], flow: ControlFlow, target: Target) -> None:
        self.instructions = instructions
        self.target = target
        self.timeline = IssueTimeline(instructions, flow, target)
        self.open = [each.control is None for each in instructions]
        self.nop = build("NOP", target)
        self.fences, self.accesses, self.quiet_points, self.copies = (
            frozenset(index for index, each in enumerate(instructions) if each.opcode in opcodes)
            for opcodes in (_FENCES, _ACCESSES, _QUIET_POINTS, ("LDGSTS",))
        )
        collectives = {
            index for index, each in enumerate(instructions) if "COLLECTIVE" in each.modifiers.values()
        }
        self.quiet_points |= flow.unresolved | flow.calls.keys() | collectives
        # DEPBAR.LE counts a scoreboard's releases, so nothing else may use one that it names.
        named = (instructions[index].operands.get("a") for index in self.timeline.counted_waits)
        counted = {each.index for each in named if isinstance(each, Scoreboard)}
        self.copy_board = min(counted, default=0)
        spare = [board for board in range(SCOREBOARDS) if board not in counted]
        self.boards = spare or [board for board in range(SCOREBOARDS) if board != self.copy_board]
        self.next_wait = dict.fromkeys(self.boards, -1)

    def assign_scoreboards(self) -> None:
        timeline = self.timeline
        for origin, effects in enumerate(timeline.effects):
            if not effects.unit.late:
                continue
            if self.open[origin] and self.instructions[origin].opcode == "LDGDEPBAR":
                timeline.write_boards[origin] = self.copy_board
            if self.open[origin] and self.instructions[origin].opcode == "UTMACMDFLUSH":
                timeline.read_boards[origin] = self.copy_board
            if effects.late_writes or self.instructions[origin].opcode in _ALWAYS_ORDERED:
                self._protect(origin, True, self._waiting_for_load(origin) | self.quiet_points)
            if effects.late_reads:
                self._protect(origin, False, self.quiet_points)

    def _waiting_for_load(self, origin: int) -> frozenset[int]:
        load = self.instructions[origin]
        if load.opcode not in _LOADS:
            return frozenset()
        if load.opcode in ("LDS", "LDSM"):  # ptxas pads with dummy loads between these and a later LDGSTS
            return self.fences | self.copies
        ordered = any(word in value for value in load.modifiers.values() for word in ("STRONG", "MMIO"))
        return self.accesses if ordered or load.opcode in _ALWAYS_ORDERED else self.fences

    def _protect(self, origin: int, writing: bool, also: frozenset[int]) -> None:
        """Make whatever would disturb an instruction's results, or its sources, wait for it."""
        timeline = self.timeline
        can_signal_reads = "R" in check(self.instructions[origin], self.target).scoreboards
        boards = timeline.read_boards if can_signal_reads and not writing else timeline.write_boards
        if self.open[origin] and boards[origin] is None:
            waiters = [each.later for each in timeline.collisions(origin, writing, exact=False, also=also)]
            if not waiters:
                return
            boards[origin] = self._choose(origin, waiters)
        own = boards[origin]
        for collision in timeline.collisions(origin, writing, exact=not self.open[origin], also=also):
            if self.open[origin] or self.open[collision.later]:
                lowest = collision.boards & -collision.boards
                timeline.waits[collision.later] |= lowest if own is None else 1 << own

    def _choose(self, origin: int, waiters: list[int]) -> int:
        """A scoreboard that the same instruction waits on anyway, or an idle one, or the nearest in time."""
        first = min(index if index > origin else index + len(self.instructions) for index in waiters)

        def cost(board: int) -> tuple[int, int]:
            waited = self.next_wait[board]
            if waited == first:
                return 0, 0
            return (1, waited) if waited <= origin else (2, abs(waited - first))

        board = min(self.boards, key=cost)
        waited = self.next_wait[board]
        self.next_wait[board] = first if waited <= origin else min(waited, first)
        return board

    def assign_stalls(self) -> None:
        timeline, flow = self.timeline, self.timeline.flow
        for index, instruction in enumerate(self.instructions):
            goes_nowhere_known = index in flow.unresolved or (index in flow.returns and flow.unresolved)
            if self.open[index] and goes_nowhere_known:
                timeline.stalls[index] = DRAIN
            elif self.open[index]:
                timeline.stalls[index] = _LEAST_STALLS.get(instruction.opcode, 1)
            elif self._added_waits(index):
                timeline.padding[index] = 1
        for previous, successors in enumerate(flow.successors):
            for index in successors:
                self._delay(previous, index, self._shortfall(previous, index))

    def space_tensors(self) -> None:
        """The cycles that a tensor instruction is owed pass before the next one, or before any jump."""
        timeline, owed = self.timeline, 0
        spacing = timeline.latencies.tensor_spacing
        for index, instruction in enumerate(self.instructions):
            owed -= timeline.padding[index]
            if owed > 0 and (instruction.opcode in spacing or instruction.opcode in JUMPS | {"CALL", "RET"}):
                self._delay(index - 1, index, owed)
                owed = 0
            if self.open[index] and instruction.opcode in spacing:
                owed = spacing[instruction.opcode]
            owed -= timeline.stalls[index]

    def _shortfall(self, previous: int, index: int) -> int:
        timeline = self.timeline
        short = 0
        for distance in timeline.distances(previous, index, exact=False):
            if self.open[distance.earlier] or self.open[index]:
                short = max(short, timeline.latencies.planned(*distance.cell) - distance.cycles)
        boards = {timeline.read_boards[previous], timeline.write_boards[previous]}
        waits = timeline.waits[index] if self.open[previous] or self.open[index] else self._added_waits(index)
        if any(board is not None and waits >> board & 1 for board in boards):
            short = max(short, SCOREBOARD_DELAY - timeline.stalls[previous])
        return short

    def _delay(self, previous: int, index: int, cycles: int) -> None:
        timeline = self.timeline
        room = max(MAX_STALL - timeline.stalls[previous], 0) if self.open[previous] else 0
        timeline.stalls[previous] += min(cycles, room)
        timeline.padding[index] += max(cycles - room, 0)

    def _added_waits(self, index: int) -> int:
        """Waits that a hand-written instruction lacks. A NOP before it carries them."""
        control = self.instructions[index].control
        return 0 if control is None else self.timeline.waits[index] & ~control.wait

    def finished(self, index: int) -> list[Instruction]:
        timeline, instruction = self.timeline, self.instructions[index]
        added_waits = self._added_waits(index)
        whole, rest = divmod(timeline.padding[index] - bool(added_waits), MAX_STALL)
        controls = [_control(stall) for stall in [MAX_STALL] * whole + [rest] * bool(rest)]
        if added_waits:
            controls.append(Control(wait=added_waits))
        if self.open[index]:
            control = replace(
                _control(timeline.stalls[index]),
                wait=timeline.waits[index],
                read=timeline.read_boards[index],
                write=timeline.write_boards[index],
            )
            instruction = without_reuse(instruction).with_control(control)
        return [*map(self.nop.with_control, controls), instruction]


def _control(stall: int) -> Control:
    return Control(stall % DRAIN, yields=stall > MAX_STALL_WITHOUT_YIELD)


def without_reuse(instruction: Instruction) -> Instruction:
    """Reuse flags belong to a schedule, and so does the mark that a DEPBAR may have in the same bits."""
    if instruction.modifiers.get("mark"):
        return instruction.with_modifiers(mark="")
    cached = {
        role: replace(operand, reuse=False)
        for role, operand in instruction.operands.items()
        if isinstance(operand, Register) and operand.reuse
    }
    return instruction.with_operands(**cached) if cached else instruction
