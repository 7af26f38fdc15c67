"""A kernel's code, decoded from device memory by following its control flow.

A program does not depend on where its code lies, so one serves every device in the process.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable

from wholeprog.encoding import sass
from wholeprog.encoding.sass.flow import may_fall_through
from wholeprog.encoding.sass.liveness import registers_requested
from wholeprog.encoding.sass.operands import CodeOffset, Constant, Immediate, Operand, SpecialRegister
from wholeprog.encoding.targets import INSTRUCTION_BYTES, RESERVED_REGISTERS, Target
from wholeprog.errors import PlanError
from wholeprog.simulator.checks import marking, ordering
from wholeprog.simulator.jit import handlers
from wholeprog.simulator.jit.steps import Step, build_records
from wholeprog.simulator.opcodes.emitter import Unsupported

MAX_CODE_BYTES = 16 << 20  # of one kernel
_REACH_OTHER_BLOCKS = ("UBLKRED", "UTMAREDG", "UGETNEXTWORKID")  # besides atomics and volatile accesses
_KEPT_INSTRUCTIONS = 200_000  # in the programs that no device is using


class DecodedKernel:
    """The instructions of one kernel that can be reached, with their handlers.

    Attributes:
        code: the bytes up to the last instruction that can be reached.
        illegal: why an instruction faults if it is executed, by PC.
        registers: the least register count that a QMD may state, and the PC that needs it.
        most_requested: the most registers that a warp asks for as it runs, or 0.
        banks: for each constant bank, the bytes read at fixed offsets, and the PC that reads furthest.
        independent: blocks cannot communicate, so they may run on several cores.
        polls: it has volatile global accesses, so a block that runs for long may be waiting for another.
    """

    def __init__(
        self,
        memory: memoryview,
        target: Target,
        *,
        instrumented: int,
        known: DecodedKernel | None = None,
        entry: int = 0,
    ) -> None:
        """`memory` runs from the first instruction to the mapping's end. `known` is extended from `entry`."""
        self.target, self.instrumented = target, instrumented
        self.steps: dict[int, Step] = dict(known.steps) if known else {}
        self.illegal: dict[int, str] = dict(known.illegal) if known else {}
        self._follow(memory[:MAX_CODE_BYTES], entry)
        for pc in ordering.spin_loops(self.steps):
            branch = self.steps[pc].instruction.with_modifiers(spins="SPINS")
            self.steps[pc] = Step(branch, handlers.handler_for(branch, target.isa))
        self.count = max([*self.steps, *self.illegal]) + 1
        self.code = memory[: self.count * INSTRUCTION_BYTES].tobytes()
        self.registers = max(self._register_needs(), default=(1, 0))
        self.banks = {bank: (end, pc) for bank, end, pc in sorted(self._constant_reads())}
        instructions = [step.instruction for step in self.steps.values()]
        self.most_requested = registers_requested(instructions)
        self.independent = ordering.blocks_are_independent(self.steps.values()) and not any(
            each.opcode in _REACH_OTHER_BLOCKS for each in instructions
        )
        self.polls = any(step.handler.moves and ordering.is_strong(step) for step in self.steps.values())
        self.records = build_records(self.steps, self.illegal, self.count + 1)
        self.tiering = marking.prepare(target.isa, self.steps, self.records, instrumented)

    def matches(self, memory: memoryview) -> bool:
        return len(memory) >= len(self.code) and self.code.startswith(memory[: len(self.code)])

    def finds_reserve(self) -> bool:
        """Whether the code asks where the reserved shared memory is."""
        operands, row = self._operands(), self.target.bank0
        locators = {
            SpecialRegister("SR_SMEMSZ"),
            Constant(0, row.scratch_start),
            Constant(0, row.scratch_end),
        }
        # Debug builds put the offset in a register first.
        indexed = any(
            isinstance(operand, Constant) and operand.bank == 0 and operand.index for operand in operands
        )
        return bool(operands & locators) or (indexed and Immediate(row.scratch_start) in operands)

    def skips_reserve(self) -> bool:
        """Whether it forms shared addresses as ptxas does from sm_90, whose data lies above the reserve."""
        return SpecialRegister("SR_CgaCtaId") in self._operands()

    def text(self, pc: int) -> str | None:
        word = self.code[pc * INSTRUCTION_BYTES :][:INSTRUCTION_BYTES]
        try:
            instruction = sass.decode(int.from_bytes(word, "little"), self.target, pc * INSTRUCTION_BYTES)
        except PlanError:
            return None
        return sass.format_instruction(instruction.with_control(None), self.target).strip(" ;")

    def _operands(self) -> set[Operand]:
        return {operand for step in self.steps.values() for operand in step.instruction.operands.values()}

    def _follow(self, memory: memoryview, entry: int) -> None:
        unvisited = [entry]
        while unvisited:
            pc = unvisited.pop()
            if pc in self.steps or pc in self.illegal:
                continue
            try:
                self.steps[pc] = step = self._decode(memory, pc * INSTRUCTION_BYTES)
            except PlanError as error:
                self.illegal[pc] = str(error)
                continue
            unvisited += step.targets
            if may_fall_through(step.instruction) or step.instruction.opcode == "CALL":
                unvisited.append(pc + 1)

    def _decode(self, memory: memoryview, offset: int) -> Step:
        word = memory[offset : offset + INSTRUCTION_BYTES]
        if len(word) < INSTRUCTION_BYTES:
            raise PlanError("execution ran off the end of the code's mapping")
        instruction = sass.decode(int.from_bytes(word, "little"), self.target, offset)
        for operand in instruction.operands.values():
            if isinstance(operand, CodeOffset) and operand.offset not in range(
                0, len(memory), INSTRUCTION_BYTES
            ):
                raise PlanError(f"its target, {operand.offset:#x}, is no instruction of this kernel")
        try:
            return Step(instruction, handlers.handler_for(instruction, self.target.isa))
        except Unsupported as lack:
            raise PlanError(f"the software device does not implement {lack}") from None

    def _register_needs(self) -> Iterable[tuple[int, int]]:
        for pc, step in self.steps.items():
            for place in step.handler.highest_registers:
                yield step.locate(place)[1] + 1 + RESERVED_REGISTERS, pc

    def _constant_reads(self) -> Iterable[tuple[int, int, int]]:
        for pc, step in self.steps.items():
            for role, size in step.handler.constants.items():
                constant = step.instruction.operands[role]
                assert isinstance(constant, Constant)
                yield constant.bank, constant.offset % (1 << 32) + size, pc


_programs: list[DecodedKernel] = []  # the most recently found is last
_lock = threading.Lock()


def program_at(memory: memoryview, target: Target, *, instrumented: int) -> DecodedKernel:
    with _lock:
        for program in reversed(_programs):
            if program.target is target and program.instrumented == instrumented and program.matches(memory):
                _programs.remove(program)
                return _keep(program)
        return _keep(DecodedKernel(memory, target, instrumented=instrumented))


def extended(program: DecodedKernel, memory: memoryview, entry: int) -> DecodedKernel:
    """The program with the code that an indirect jump to this PC has revealed."""
    with _lock:
        if program in _programs:
            _programs.remove(program)
        return _keep(
            DecodedKernel(
                memory, program.target, instrumented=program.instrumented, known=program, entry=entry
            )
        )


def _keep(program: DecodedKernel) -> DecodedKernel:
    while _programs and sum(each.count for each in _programs) > _KEPT_INSTRUCTIONS:
        del _programs[0]
    _programs.append(program)
    return program
