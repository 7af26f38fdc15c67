"""How an opcode is defined, once, for both tiers.

    @emits("FSEL", unit=Unit.FP32)
    def choose(op: Op) -> None:
        op.write("d", ir.select(op.predicate("ps"), op.read("a", ir.F32), op.read("b", ir.F32)))

The function runs while code is being generated. In the interpreter it makes one handler that serves every
instruction of the same shape, and in a compiled chunk it makes straight-line code for one instruction. So it
may depend on modifiers and on what `Op` tells, and never on an operand's number except through `literal`.

A value that it reads has 32 lanes, or is a scalar where all lanes agree; the two mix freely. Writes take
effect when the function returns, and only in active lanes. Read and write outside `ir.when` and loops.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import TypeAlias

from wholeprog.encoding.sass.instruction import Instruction, RegisterFile
from wholeprog.encoding.sass.operands import (
    TRUE_PREDICATE,
    ZERO_REGISTER,
    Address,
    CodeOffset,
    Constant,
    ConvergenceBarrier,
    Immediate,
    Operand,
    Predicate,
    Register,
    Scoreboard,
    Source,
    UniformPredicate,
    UniformRegister,
)
from wholeprog.encoding.targets import INSTRUCTION_BYTES
from wholeprog.simulator.engine.state import UNIFORM_PREDICATES, Record, Space, Stop, Touch, Warp, Worker
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import U32, U64, Value
from wholeprog.simulator.jit.native.functions import tail_call
from wholeprog.simulator.jit.native.ramps import Ramp
from wholeprog.simulator.jit.native.values import Deferred, as_value

HANDLER_PARAMETERS = (Warp, Worker, Record, U32)  # the last is the mask of the lanes that run
WORD = 0xFFFF_FFFF


class Unit(Enum):
    """A class of instructions: its name in counters, and the modelled cycles that one takes to issue."""

    FP32 = ("fp32", 1)
    INTEGER = ("integer", 2)
    FP16 = ("fp16", 2)
    FP64 = ("fp64", 32)
    CONVERSION = ("conversion", 8)
    TRANSCENDENTAL = ("transcendental", 8)
    TENSOR = ("tensor", 16)
    WARP = ("warp", 4)
    UNIFORM = ("uniform", 1)
    CONTROL = ("control", 2)
    BARRIER = ("barrier", 8)
    CONSTANT = ("constant", 2)
    SHARED = ("shared", 4)
    LOCAL = ("local", 8)
    GLOBAL = ("global", 8)
    ATOMIC = ("atomic", 32)
    SLEEP = ("sleep", 32)

    def __init__(self, label: str, cycles: int) -> None:
        self.label, self.cycles = label, cycles


class Unsupported(Exception):
    """Raised by a definition for a variant that it lacks. The instruction then faults, if it is executed."""


Writer: TypeAlias = "Callable[[Op], None]"


@dataclass(frozen=True)
class Definition:
    """What an opcode does, and what it costs.

    Attributes:
        flops: of one active thread, or a function of the modifiers that gives them.
        branches: it may leave the straight line. It writes no register, and runs only if a lane is active.
    """

    write: Writer
    unit: Unit
    flops: int | Callable[[Mapping[str, str]], int]
    branches: bool


DEFINITIONS: dict[str, Definition] = {}


def emits(
    *opcodes: str, unit: Unit, flops: int | Callable[[Mapping[str, str]], int] = 0, branches: bool = False
) -> Callable[[Writer], Writer]:
    """Define opcodes. The twins on the uniform datapath, whose names start with U, count as uniform."""

    def define(write: Writer) -> Writer:
        for opcode in opcodes:
            assert opcode not in DEFINITIONS, f"{opcode} is defined twice"
            DEFINITIONS[opcode] = Definition(
                write, Unit.UNIFORM if opcode[0] == "U" else unit, flops, branches
            )
        return write

    return define


# The places of an operand's numbers in `numbers_of`.
BASE, OFFSET, UNIFORM = range(3)  # an address
INDEX, BANK = BASE, 2  # a constant, with OFFSET


def numbers_of(operand: Operand) -> tuple[int, ...]:
    """The parts of an operand that a handler takes from its record, and that do not change its code."""
    match operand:
        case Register() | UniformRegister() | Predicate() | UniformPredicate():
            return (operand.index,)
        case Immediate():
            return operand.bits & WORD, operand.bits >> 32
        case Constant():
            return operand.index.index if operand.index else 0, operand.offset & WORD, operand.bank
        case Address():
            return operand.base.index, operand.offset & WORD, operand.uniform.index if operand.uniform else 0
        case CodeOffset():
            return (operand.offset & WORD,)
        case ConvergenceBarrier() | Scoreboard():
            return (operand.index,)
    return ()


def file_of(operand: Operand | None) -> RegisterFile | None:
    """The file that holds an operand. RZ, PT and their uniform twins are in none."""
    match operand:
        case Register() | UniformRegister() if operand.index != ZERO_REGISTER:
            return "R" if isinstance(operand, Register) else "UR"
        case Predicate() | UniformPredicate() if operand.index != TRUE_PREDICATE:
            return "P" if isinstance(operand, Predicate) else "UP"
    return None


@dataclass(frozen=True)
class Place:
    """The register `part` after the one at `field` in an operand. With no role, it is number `part`."""

    file: RegisterFile
    role: str
    field: int = 0
    part: int = 0


@dataclass(frozen=True)
class Move:
    """A plain load or store, of `size` bytes a lane."""

    space: Space
    touch: Touch
    size: int
    signed: bool = False


class _Canonical(Deferred):
    def __init__(self, computed: Value, nan: int) -> None:
        bits = U32.vector(computed.type.lanes)
        super().__init__(bits, lambda: ir.select(computed != computed, nan, computed.bitcast(U32)))
        self.computed = computed


class _Half(Deferred):
    """A word of a 64-bit result. Its usual reader wants both, and so takes the whole."""

    def __init__(self, whole: Value, position: int) -> None:
        super().__init__(U32.vector(whole.type.lanes), self._split)
        self.whole, self.position = whole, position

    def _split(self) -> Value:
        if lanes := self.whole.type.lanes:
            return ir.shuffle(self.whole.bitcast(U32.vector(2 * lanes)), range(self.position, 2 * lanes, 2))
        return (self.whole >> 32 * self.position).to(U32)


def whole_of(low: Value, high: Value) -> Value | None:
    """The U64 that these are the halves of, if it is at hand."""
    if isinstance(low, _Half) and isinstance(high, _Half) and low.whole is high.whole:
        return low.whole if (low.position, high.position) == (0, 1) else None
    return None


def pair(low: Value, high: Value) -> Value:
    if isinstance(low, Ramp) and not high.type.lanes:
        return low.to(U64) + (high.to(U64) << 32)
    whole = whole_of(low, high)
    return low.to(U64) | high.to(U64) << 32 if whole is None else whole


class Op(ABC):
    """One instruction, as its definition sees it.

    Attributes:
        group: the mask of the lanes that reached the instruction.
        mask: those of them whose guard holds. `active` is the same as a BOOL.
    """

    mask: Value
    active: Value

    def __init__(
        self, instruction: Instruction, isa: str, warp: Warp, worker: Worker, record: Record, group: Value
    ) -> None:
        self.opcode, self.modifiers, self.isa = instruction.opcode, instruction.modifiers, isa
        self.warp, self.worker, self.record, self.group = warp, worker, record, group
        self._operands = instruction.operands
        self._writes: list[tuple[Place, Value]] = []

    @property
    def runs(self) -> Value:
        """Whether there is anything to do. BRA.DIV branches on the lanes that its guard leaves out."""
        return ir.TRUE if self.modifiers.get("mode") == "DIV" else self.mask != 0

    # What an operand is.

    def has(self, role: str) -> bool:
        return role in self._operands

    def kind(self, role: str) -> type:
        """The operand's class: Register, Immediate, Constant..."""
        return type(self._operands[role])

    def source(self, role: str) -> Source:
        """The operand's `negate`, `absolute`, `invert` and `swizzle`."""
        operand = self._operands[role]
        if not isinstance(operand, Source):
            return Source()
        return Source(
            negate=operand.negate, absolute=operand.absolute, invert=operand.invert, swizzle=operand.swizzle
        )

    def is_zero(self, role: str) -> bool:
        """Whether it is RZ or URZ."""
        return self.kind(role) in (Register, UniformRegister) and self.discards(role)

    def discards(self, role: str) -> bool:
        """Whether a result goes nowhere: the role is absent, or RZ or PT."""
        return file_of(self._operands.get(role)) is None

    def special(self, role: str) -> str:
        """A special register's name."""
        return str(self._operands[role])

    def literal(self, role: str) -> int:
        """An immediate's bits, now. Each value costs a handler, so this is for tables and selectors."""
        operand = self._operands[role]
        assert isinstance(operand, Immediate)
        return operand.bits

    # Reading and writing.

    def raw(self, role: str, type_: ir.Type = U32, part: int = 0) -> Value:
        """An operand's 32 or 64 bits, with no negation or swizzle applied, `part` words after its start."""
        if type_.bits == 64:
            return pair(self.raw(role, U32, part), self.raw(role, U32, part + 1)).bitcast(type_)
        operand = self._operands[role]
        if isinstance(operand, Immediate):
            return self.number(role, part).bitcast(type_)
        if isinstance(operand, Constant):
            return self.load_constant(role, U32, 4 * part).bitcast(type_)
        return self.register(operand, role, part=part).bitcast(type_)

    def read(self, role: str, type_: ir.Type = U32) -> Value:
        """An operand with `|x|`, `-x` and `~x` applied as the type means them. A swizzle is left to you."""
        return self._modified(role, self.raw(role, type_))

    def predicate(self, role: str) -> Value:
        """A BOOL, with `!` applied."""
        operand = self._operands[role]
        assert isinstance(operand, Predicate | UniformPredicate)
        if (file := file_of(operand)) is None:
            return ir.FALSE if operand.negate else ir.TRUE
        value = self.get(Place(file, role))
        return ~value if operand.negate else value

    def write(self, role: str, value: Value, part: int = 0) -> None:
        """A BOOL, or 32 or 64 bits of any type. A uniform result takes the first active lane's."""
        if (file := file_of(self._operands.get(role))) is None:
            return
        if value.type.bits != 64:
            self._writes.append((Place(file, role, part=part), value))
            return
        whole = value.bitcast(U64)
        for position in range(2):
            half = (
                (whole >> 32 if position else whole).to(U32)
                if isinstance(whole, Ramp)
                else _Half(whole, position)
            )
            self.write(role, half, part + position)

    def predicate_at(self, index: int, *, uniform: bool = False) -> Value:
        return self.get(Place("UP" if uniform else "P", "", part=index))

    def write_predicate_at(self, index: int, value: Value, *, uniform: bool = False) -> None:
        self._writes.append((Place("UP" if uniform else "P", "", part=index), value))

    def write_float(self, role: str, value: Value, nan: int) -> None:
        """An F32 result, with these bits in place of any NaN."""
        self.write(role, _Canonical(value, nan))

    def read_float(self, role: str) -> Value:
        """As `read`, for arithmetic that treats every NaN alike. A chunk then skips `write_float`'s fix."""
        word = self.raw(role)
        return self._modified(role, word.computed if isinstance(word, _Canonical) else word.bitcast(ir.F32))

    def _modified(self, role: str, value: Value) -> Value:
        source = self.source(role)
        value = abs(value) if source.absolute else value
        value = -value if source.negate else value
        return ~value if source.invert else value

    # What control flow and memory need.

    def operand(self, role: str) -> Operand:
        """For the form of an address or a constant. Its numbers come from `number`."""
        return self._operands[role]

    def register(self, operand: Operand | None, role: str, field: int = 0, part: int = 0) -> Value:
        """A word of the register that stands at `field` in an operand."""
        file = file_of(operand)
        return ir.constant(U32, 0) if file is None else self.get(Place(file, role, field, part))

    def load_constant(self, role: str, type_: ir.Type, skip: int = 0) -> Value:
        """From `c[bank][offset]` or `c[bank][UR + offset]`. The first is checked before the launch."""
        operand = self._operands[role]
        assert isinstance(operand, Constant)
        launch, bank, offset = self.worker.launch, self.number(role, BANK), self.number(role, OFFSET)
        if file_of(operand.index) is None:
            self.note_constant(role, skip + type_.size)
        else:
            offset = offset + self.register(operand.index, role, INDEX)
            beyond = offset.to(U64) + (skip + type_.size) > launch.bank_sizes[bank].to(U64)
            for stop, wrong in ((Stop.OUT_OF_BOUNDS, beyond), (Stop.MISALIGNED, offset % type_.size != 0)):
                with ir.when(wrong & (self.mask != 0), rare=True):
                    describe_access(self.worker, Space.CONSTANT, Touch.LOAD, type_.size)
                    self.fail(stop, self.mask, pair(offset + skip, bank))
            return self._load_if_active(launch.banks[bank] + offset + skip, type_)
        return ir.load(launch.banks[bank] + offset + skip, type_)

    def _load_if_active(self, pointer: Value, type_: ir.Type) -> Value:
        return ir.load(ir.select(self.mask != 0, pointer, self.warp.pointer), type_)

    def target(self, role: str) -> Value:
        """A branch target's PC."""
        return self.number(role) // INSTRUCTION_BYTES

    def goto(self, record: Record, lanes: Value) -> None:
        """Go on at another record, with these lanes."""
        self.settle()
        tail_call(record.handler, [self.warp.pointer, self.worker.pointer, record.pointer, lanes])

    def stop(self, reason: Stop) -> None:
        """Return to the scheduler."""
        self.settle()
        ir.give(reason)

    def fail(self, reason: Stop, lanes: Value, value: Value | int = 0) -> None:
        """Fault, in the name of the first of the lanes."""
        blame(self.worker, self.pc, ir.trailing_zeros(lanes), value)
        ir.give(reason)

    def call(self, routine: ir.Routine, *arguments: Value | int) -> None:
        """Call a routine that starts with a handler's parameters, and pass on its fault."""
        status = routine(self.warp, self.worker, self.record, self.mask, *arguments)
        with ir.when(status != Stop.CONTINUE, rare=True):
            ir.give(status)

    def commit(self) -> None:
        """Make the writes so far take effect."""
        for place, value in self._writes:
            word = value if place.file in ("P", "UP") else value.bitcast(U32)
            if place.file in ("UR", "UP") and word.type.lanes:
                word = word[ir.trailing_zeros(self.mask) & 31]
            self.set(place, word)
        self._writes.clear()

    # What the tiers do differently.

    @property
    @abstractmethod
    def pc(self) -> Value: ...

    @property
    @abstractmethod
    def fuel(self) -> Value:
        """What is left of the warp's turn once this instruction is paid for."""

    @abstractmethod
    def number(self, role: str, field: int = 0) -> Value:
        """One of `numbers_of` the operand, as a U32."""

    @abstractmethod
    def get(self, place: Place) -> Value: ...

    @abstractmethod
    def set(self, place: Place, value: Value) -> None:
        """In the active lanes."""

    @abstractmethod
    def registers_in_memory(self, role: str, count: int, *, written: bool) -> Value:
        """A pointer to an operand's registers, for a routine that works on them in place."""

    @abstractmethod
    def settle(self) -> None:
        """Bring the worker's accounts up to date, on a path that leaves."""

    def note_constant(self, role: str, size: int) -> None:  # noqa: B027
        """The instruction reads so many bytes at a fixed offset."""

    def ends(self, *, resumes: bool) -> None:  # noqa: B027
        """Active lanes never fall through. Whether they may come back to the next instruction later."""

    def move_directly(self, move: Move) -> bool:
        """Write a load or store in line if the tier can guess its addresses, and say whether it did."""
        return False


def guarded(warp: Warp, record: Record, group: Value) -> Value:
    """The lanes of the group whose guard holds."""
    return group & (warp.predicates[record.guard] ^ record.guard_flip.to(ir.S32).bitcast(U32))


def load_register(warp: Warp, file: RegisterFile, index: Value | int) -> Value:
    if file in ("R", "UR"):
        return (warp.registers if file == "R" else warp.uniform)[index]
    if file == "P":
        return ir.lanes_in(warp.predicates[index])
    return warp.predicates[index + UNIFORM_PREDICATES] != 0


def store_register(warp: Warp, file: RegisterFile, index: Value | int, value: Value) -> None:
    if file in ("R", "UR"):
        (warp.registers if file == "R" else warp.uniform)[index] = value
    else:
        warp.predicates[index + (UNIFORM_PREDICATES if file == "UP" else 0)] = ir.mask_of(value)


def blame(worker: Worker, pc: Value, lane: Value, value: Value | int) -> None:
    fault = worker.fault
    fault.pc, fault.lane, fault.value = pc, lane, as_value(value, U64).to(U64)


def describe_access(worker: Worker, space: Space, touch: Touch, size: Value | int) -> None:
    fault = worker.fault
    fault.space, fault.touch, fault.bytes = space, touch, size
