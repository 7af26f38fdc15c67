"""The first tier: a threaded interpreter with one handler for each shape of instruction.

A handler takes its operands' numbers from its record, does the work for 32 lanes, and jumps to the next
record's handler. Making one also notes what it touches, which is all that the rest knows of an instruction.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib import import_module

from wholeprog.encoding.sass.instruction import Instruction
from wholeprog.encoding.sass.operands import (
    Address,
    Constant,
    Operand,
    Predicate,
    Register,
    SpecialRegister,
    UniformPredicate,
    UniformRegister,
)
from wholeprog.encoding.targets import find_target
from wholeprog.simulator.engine.state import Record, Stop, Warp, Watch, Worker
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import U32, U64, Value
from wholeprog.simulator.jit.native.functions import FunctionText, tail_call
from wholeprog.simulator.opcodes.emitter import (
    DEFINITIONS,
    HANDLER_PARAMETERS,
    Definition,
    Move,
    Op,
    Place,
    Unit,
    Unsupported,
    blame,
    file_of,
    guarded,
    load_register,
    numbers_of,
    store_register,
)

SAMPLES = 256  # the last entries before a chunk is compiled, which record address patterns


@dataclass(eq=False)
class Handler:
    """The native code for one shape of instruction, and what writing it showed that it touches.

    Attributes:
        literals: the roles whose values are baked in.
        constants: the bytes read at a fixed offset, by role.
        moves: what a plain load or store does.
        falls_through, resumes: see `Op.ends`.
        address: 0 until it is linked.
    """

    definition: Definition
    cycles: int
    source: FunctionText = field(init=False)
    literals: set[str] = field(default_factory=set)
    reads: set[Place] = field(default_factory=set)
    writes: set[Place] = field(default_factory=set)
    constants: dict[str, int] = field(default_factory=dict)
    moves: Move | None = None
    falls_through: bool = True
    resumes: bool = True
    address: int = 0

    @cached_property
    def highest_registers(self) -> list[Place]:
        """The last general register of each operand."""
        places = sorted(
            (each for each in self.reads | self.writes if each.file == "R"), key=lambda each: each.part
        )
        return list({place.role: place for place in places}.values())


class HandlerOp(Op):
    def __init__(
        self,
        handler: Handler,
        instruction: Instruction,
        isa: str,
        warp: Warp,
        worker: Worker,
        record: Record,
        group: Value,
    ) -> None:
        super().__init__(instruction, isa, warp, worker, record, group)
        self.mask = guarded(warp, record, group)
        self.active = ir.lanes_in(self.mask)
        self._handler = handler
        self._first_fields, position = {}, 0
        for role, operand in instruction.operands.items():
            self._first_fields[role] = position
            position += len(numbers_of(operand))

    @property
    def pc(self) -> Value:
        return self.record.pc

    @property
    def fuel(self) -> Value:
        return self.worker.fuel

    def number(self, role: str, field: int = 0) -> Value:
        return self.record.fields[self._first_fields[role] + field]

    def literal(self, role: str) -> int:
        self._handler.literals.add(role)
        return super().literal(role)

    def get(self, place: Place) -> Value:
        self._handler.reads.add(place)
        return load_register(self.warp, place.file, self._index(place))

    def set(self, place: Place, value: Value) -> None:
        self._handler.writes.add(place)
        index = self._index(place)
        if place.file == "R":
            value = ir.select(self.active, value, self.warp.registers[index])
        if place.file == "P":
            self.warp.predicates[index] = (
                self.warp.predicates[index] & ~self.mask | ir.mask_of(value) & self.mask
            )
        else:
            store_register(self.warp, place.file, index, value)

    def registers_in_memory(self, role: str, count: int, *, written: bool) -> Value:
        if self.discards(role):
            return stand_in_registers(count)
        places = self._handler.writes if written else self._handler.reads
        places.update(Place("R", role, part=part) for part in range(count))
        return self.warp.registers.at(self.number(role))

    def settle(self) -> None:
        pass

    def note_constant(self, role: str, size: int) -> None:
        self._handler.constants[role] = max(size, self._handler.constants.get(role, 0))

    def ends(self, *, resumes: bool) -> None:
        self._handler.falls_through, self._handler.resumes = False, resumes

    def move_directly(self, move: Move) -> bool:
        self._handler.moves = move
        return False

    def _index(self, place: Place) -> Value | int:
        return self.number(place.role, place.field) + place.part if place.role else place.part


def stand_in_registers(count: int) -> Value:
    """Zeros for a routine to read or overwrite in place of RZ."""
    registers = ir.Elements(ir.scratch(count * ir.WORDS.size), ir.WORDS)
    for part in range(count):
        registers[part] = 0
    return registers.pointer


def shape_of(operand: Operand | None) -> object:
    """All of an operand that is not in `numbers_of`."""
    match operand:
        case Register() | UniformRegister():
            kind = type(operand), file_of(operand)
            return kind, operand.negate, operand.absolute, operand.invert, operand.swizzle
        case Predicate() | UniformPredicate():
            return type(operand), file_of(operand), operand.negate
        case Constant():
            return (
                file_of(operand.index),
                operand.negate,
                operand.absolute,
                operand.invert,
                operand.swizzle,
                Constant,
            )
        case Address():
            return file_of(operand.base), operand.wide, operand.scale, file_of(operand.uniform)
        case SpecialRegister():
            return operand.name
    return type(operand)


@cache
def definitions() -> dict[str, Definition]:
    for package in ("instructions", "semantics"):
        import_module(f"wholeprog.simulator.opcodes.{package}")
    return DEFINITIONS


# For each shape, the sets of roles that its handlers bake in, and for each of those the handlers by value.
_handlers: dict[Hashable, dict[tuple[str, ...], dict[tuple[Operand, ...], Handler]]] = {}


def handler_for(instruction: Instruction, isa: str) -> Handler:
    """Written but not yet linked. Raises `Unsupported`."""
    operands = instruction.operands
    shape = (
        isa,
        instruction.opcode,
        *instruction.modifiers.items(),
        *operands,
        *map(shape_of, operands.values()),
    )
    variants = _handlers.setdefault(shape, {})
    for roles, by_value in tuple(variants.items()):
        if handler := by_value.get(tuple(operands[role] for role in roles)):
            return handler
    handler = _write_handler(instruction, isa)
    roles = tuple(sorted(handler.literals))
    variants.setdefault(roles, {})[tuple(operands[role] for role in roles)] = handler
    return handler


def _write_handler(instruction: Instruction, isa: str) -> Handler:
    if instruction.opcode not in definitions():
        raise Unsupported(instruction.opcode)
    definition = DEFINITIONS[instruction.opcode]
    cycles = find_target(isa).fp64_cycles if definition.unit == Unit.FP64 else definition.unit.cycles
    handler = Handler(definition, cycles)

    def write(warp: Warp, worker: Worker, record: Record, group: Value) -> None:
        worker.fuel -= handler.cycles
        op = HandlerOp(handler, instruction, isa, warp, worker, record, group)
        with ir.when(op.runs):
            handler.definition.write(op)
            op.commit()
        op.goto(record[1], group)

    handler.source = ir.Routine("", U32, HANDLER_PARAMETERS, write).source()
    return handler


def interpret(warp: Warp, worker: Worker, record: Record, group: Value) -> None:
    tail_call(record.interpret, [warp.pointer, worker.pointer, record.pointer, group])


@ir.routine(U32, *HANDLER_PARAMETERS)
def undecoded(warp: Warp, worker: Worker, record: Record, group: Value) -> int:
    """Stands where only an indirect jump can arrive."""
    warp.pc, warp.group = record.pc, group
    return Stop.UNDECODED


@ir.routine(U32, *HANDLER_PARAMETERS)
def illegal(warp: Warp, worker: Worker, record: Record, group: Value) -> int:
    blame(worker, record.pc, ir.trailing_zeros(group), 0)
    return Stop.ILLEGAL_INSTRUCTION


@ir.routine(U32, *HANDLER_PARAMETERS)
def warming(warp: Warp, worker: Worker, record: Record, group: Value) -> None:
    """Stands at the head of a chunk until it is hot."""
    with ir.when(group == ir.ALL_LANES):
        record.countdown = countdown = record.countdown - 1
        worker.watch = worker.standing_watch | ir.select(countdown < SAMPLES, Watch.SAMPLE, 0)
        with ir.when(countdown <= 0, rare=True):
            worker.hot, worker.pause_at = 1, 0
    interpret(warp, worker, record, group)


@ir.routine(U32, *HANDLER_PARAMETERS)
def tallying(warp: Warp, worker: Worker, record: Record, group: Value) -> None:
    """Stands at every instruction while counters are kept."""
    tally_and_execute(warp, worker, record, group)


def tally_and_execute(warp: Warp, worker: Worker, record: Record, group: Value) -> None:
    tally = worker.tally
    threads = ir.popcount(guarded(warp, record, group)).to(U64)
    tally.opcodes[record.opcode] += 1
    tally.thread_instructions += threads
    tally.flops[record.arithmetic] += threads * record.flops.to(U64)
    tail_call(record.execute, [warp.pointer, worker.pointer, record.pointer, group])
