"""An instruction with its handler, and the records that the interpreter walks."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from wholeprog.encoding.sass.instruction import Instruction, RegisterFile
from wholeprog.encoding.sass.operands import RZ, TRUE_PREDICATE, CodeOffset, UniformPredicate
from wholeprog.encoding.targets import INSTRUCTION_BYTES
from wholeprog.figures import ARITHMETIC
from wholeprog.simulator.engine.state import UNIFORM_PREDICATES, Record
from wholeprog.simulator.jit import handlers
from wholeprog.simulator.jit.handlers import Handler
from wholeprog.simulator.jit.native.linker import linker
from wholeprog.simulator.opcodes.emitter import Place, Unit, numbers_of

Location = tuple[RegisterFile, int]

_ARITHMETIC = {
    "DMMA": "f64",
    "HMMA": "tensor_f16",
    "QMMA": "tensor_f8",
    "OMMA": "tensor_f8",
    Unit.FP64: "f64",
    Unit.FP16: "f16",
}


@dataclass(frozen=True, slots=True)
class Step:
    instruction: Instruction
    handler: Handler

    @property
    def always(self) -> bool:
        guard = self.instruction.guard
        return guard.index == TRUE_PREDICATE and not guard.negate

    @property
    def targets(self) -> list[int]:
        operands = self.instruction.operands.values()
        return [
            operand.offset // INSTRUCTION_BYTES for operand in operands if isinstance(operand, CodeOffset)
        ]

    @property
    def flops(self) -> int:
        """Of one thread. ptxas loads constants with `HFMA2 d, -RZ, RZ, c`, which is no arithmetic."""
        flops, operands = self.handler.definition.flops, self.instruction.operands
        if not flops or (operands.get("a") == -RZ and operands.get("b") == RZ):
            return 0
        return flops if isinstance(flops, int) else flops(self.instruction.modifiers)

    @property
    def arithmetic(self) -> str:
        """The kind of its flops."""
        opcode = self.instruction.opcode
        if opcode == "HMMA" and self.instruction.modifiers["atype"] == "TF32":
            return "tensor_tf32"
        return _ARITHMETIC.get(opcode) or _ARITHMETIC.get(self.handler.definition.unit, "f32")

    def locate(self, place: Place) -> Location:
        first = numbers_of(self.instruction.operands[place.role])[place.field] if place.role else 0
        return place.file, first + place.part

    def locations(self, places: Iterable[Place]) -> set[Location]:
        return {self.locate(place) for place in places}


def opcode_numbers() -> dict[str, int]:
    return {opcode: number for number, opcode in enumerate(handlers.definitions())}


def build_records(steps: Mapping[int, Step], illegal: Iterable[int], count: int) -> ctypes.Array[Any]:
    """Records for the PCs below `count`, all interpreted. A PC with no step asks Python to decode it."""
    fresh = list({step.handler: None for step in steps.values() if not step.handler.address})
    *addresses, undecoded, refuse = linker().link(
        [*(handler.source for handler in fresh), handlers.undecoded, handlers.illegal]
    )
    for handler, address in zip(fresh, addresses, strict=True):
        handler.address = address

    records: ctypes.Array[Any] = (Record.host * count)()
    opcodes, illegal = opcode_numbers(), set(illegal)
    for pc, record in enumerate(records):
        record.pc = pc
        if (step := steps.get(pc)) is None:
            record.handler = record.interpret = refuse if pc in illegal else undecoded
            continue
        instruction = step.instruction
        record.handler = record.interpret = record.execute = step.handler.address
        record.guard = instruction.guard.index + UNIFORM_PREDICATES * isinstance(
            instruction.guard, UniformPredicate
        )
        record.guard_flip = -instruction.guard.negate
        record.opcode = opcodes[instruction.opcode]
        record.flops, record.arithmetic = step.flops, ARITHMETIC.index(step.arithmetic)
        fields = [number for operand in instruction.operands.values() for number in numbers_of(operand)]
        record.fields[: len(fields)] = fields
    return records
