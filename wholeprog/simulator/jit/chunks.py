"""The second tier: a run of instructions compiled as one function, for a warp whose lanes all run together.

Operands are baked in and registers stay in SSA values. A chunk has a handler's signature and takes the place
of its first record's handler. Whatever it did not expect, it hands back to the interpreter.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from operator import and_

from wholeprog.encoding.sass.operands import Address, Constant
from wholeprog.encoding.targets import WARP_SIZE
from wholeprog.simulator.checks import bulk, events
from wholeprog.simulator.checks.stretches import known_links
from wholeprog.simulator.engine.state import Record, Space, Touch, Warp, Worker
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.handlers import interpret, stand_in_registers
from wholeprog.simulator.jit.ir import U32, U64, Value
from wholeprog.simulator.jit.liveness import StepLiveness
from wholeprog.simulator.jit.native.functions import FunctionText
from wholeprog.simulator.jit.native.lanes import MaskedLanes
from wholeprog.simulator.jit.native.ramps import RampArithmetic, ramp, simplifying
from wholeprog.simulator.jit.native.values import Deferred
from wholeprog.simulator.jit.steps import Location, Step
from wholeprog.simulator.opcodes import banks, patterns
from wholeprog.simulator.opcodes.addressing import addresses_of
from wholeprog.simulator.opcodes.emitter import (
    HANDLER_PARAMETERS,
    Move,
    Op,
    Place,
    Unit,
    file_of,
    load_register,
    numbers_of,
    store_register,
)
from wholeprog.simulator.opcodes.patterns import AccessRun, Distances

# So many registers are written back on a side exit itself. More would bloat the code, and go back before it.
_WRITTEN_ON_EXIT = 12
_INDEX_ARITHMETIC = ("MOV", "IADD", "IADD3", "IMAD", "LEA", "SHF", "ISETP", "LOP3", "UMOV")
_ARITHMETIC_UNITS = (Unit.FP32, Unit.FP16, Unit.FP64, Unit.INTEGER, Unit.CONVERSION, Unit.TRANSCENDENTAL)
_PLAIN_READS = ("S2R", "S2UR", "LDC", "LDCU", "ULDC")


@dataclass(frozen=True)
class Expectations:
    """What a chunk is compiled to expect. It tests each, and leaves the rest to the interpreter if one fails.

    Attributes:
        addresses: the distances between the lanes' addresses, by PC.
        thread_ids: the same for the special registers that hold a thread's index, by name.
        block_shape: that of the blocks for which those hold.
        eventful: for a chunk that makes the checks, the PCs that have a `SyncEvent`.
    """

    addresses: Mapping[int, Distances] = field(default_factory=dict)
    thread_ids: Mapping[str, Distances] = field(default_factory=dict)
    block_shape: int = 0
    eventful: Container[int] | None = None


def write_chunk(
    isa: str, steps: Mapping[int, Step], extent: range, liveness: StepLiveness, expected: Expectations
) -> FunctionText:
    def write(warp: Warp, worker: Worker, record: Record, group: Value) -> None:
        with ir.when(group != ir.ALL_LANES, rare=True):
            interpret(warp, worker, record, group)
        chunk = _Chunk(isa, warp, worker, liveness, expected, checkpoint=_Checkpoint(record, {}, 0, 0))
        runs = _plan_runs(steps, extent, expected.addresses)
        guards = _plan_guards(steps, extent, expected.addresses)
        for pc in extent:
            op = _ChunkOp(chunk, steps[pc], pc, record[pc - extent.start], runs.get(pc))
            op.write_step(record[guards[pc] - extent.start] if pc in guards else None)
        chunk.test_assumptions()
        chunk.write_back(chunk.pending(extent.stop))
        op.goto(op.record[1], op.group)

    return ir.Routine("", U32, HANDLER_PARAMETERS, write).source()


def _only_computes(step: Step) -> bool:
    """Whether it has no effect but on registers, and cannot fault."""
    operands = step.instruction.operands.values()
    if any(isinstance(operand, Constant) and file_of(operand.index) for operand in operands):
        return False
    return step.instruction.opcode in _PLAIN_READS or step.instruction.opcode in _INDEX_ARITHMETIC


def _can_repeat(step: Step) -> bool:
    """Whether, once the warp has gone on past it, the interpreter could run it again to no further effect."""
    leaves_or_does_nothing = step.instruction.opcode in ("BRA", "EXIT") and not step.handler.falls_through
    return leaves_or_does_nothing or step.handler.definition.unit in _ARITHMETIC_UNITS


def _plan_guards(steps: Mapping[int, Step], extent: range, guesses: Container[int]) -> dict[int, int]:
    """The guarded instructions that may count on running in every lane, each with the access that vouches.

    An access has a guess only if its guard has held in every lane, and then so has that of the instructions
    which work out its address.
    """
    vouchers: dict[tuple[Location, bool], int] = {}
    planned = {}
    for pc in reversed(extent):
        step, guard = steps[pc], steps[pc].instruction.guard
        written = step.locations(step.handler.writes)
        vouchers = {
            key: access
            for key, access in vouchers.items()
            if key[0] not in written and not step.handler.definition.branches
        }
        if file := file_of(guard):
            key = (file, guard.index), guard.negate
            if pc in guesses and step.handler.moves:
                vouchers[key] = pc
            if key in vouchers:
                planned[pc] = vouchers[key]
    return planned


def _plan_runs(
    steps: Mapping[int, Step], extent: range, guesses: Mapping[int, Distances]
) -> dict[int, AccessRun]:
    """Gather the accesses that differ only in their offsets, so that one check serves them all."""
    versions: defaultdict[Location, int] = defaultdict(int)
    open_runs: dict[Hashable, AccessRun] = {}
    runs = {}
    for pc in extent:
        step, move = steps[pc], steps[pc].handler.moves
        if step.handler.definition.branches:
            open_runs.clear()
        if move and pc in guesses:
            address = step.instruction.operands["address"]
            assert isinstance(address, Address)
            inputs = step.locations(place for place in step.handler.reads if place.role == "address")
            key = move.space, address.scale, guesses[pc], *((each, versions[each]) for each in sorted(inputs))
            if key not in open_runs or not open_runs[key].admits(address.offset, move.size):
                open_runs[key] = AccessRun(move.space, guesses[pc])
            open_runs[key].accesses.append((address.offset, move.size))
            runs[pc] = open_runs[key]
        for location in step.locations(step.handler.writes):
            versions[location] += 1
    return runs


@dataclass(frozen=True)
class _Checkpoint:
    """The state before an instruction, from which the interpreter can take over."""

    record: Record
    registers: Mapping[Location, Value]  # those that are not yet in the warp's memory
    cycles: int
    global_bytes: int


@dataclass
class _Chunk:
    """What is known while a chunk is being written.

    Attributes:
        values: the registers whose values are at hand. `dirty` ones are not yet in the warp's memory.
        loads: put off until their values are used, which spares the CPU's few registers, or until a store.
        cycles, global_bytes: what the worker is owed so far.
        checkpoint: a state since which nothing has had an effect in memory, if one is known.
        untested: what ramps have assumed since then, each with its instruction.
    """

    isa: str
    warp: Warp
    worker: Worker
    liveness: StepLiveness
    expected: Expectations
    values: dict[Location, Value] = field(default_factory=dict)
    dirty: dict[Location, None] = field(default_factory=dict)
    loads: dict[Space, list[Deferred]] = field(default_factory=lambda: defaultdict(list))
    cycles: int = 0
    global_bytes: int = 0
    untested: list[tuple[Record, Value]] = field(default_factory=list)
    checkpoint: _Checkpoint | None = None

    def get(self, location: Location) -> Value:
        if location in self.values:
            return self.values[location]
        file, index = location
        value = (
            MaskedLanes(self.warp.predicates[index]) if file == "P" else load_register(self.warp, file, index)
        )
        if ir.unconditional():
            self.values[location] = value
        return value

    def pending(self, before: int) -> list[Location]:
        return [location for location in self.dirty if self.liveness.is_live(location, before)]

    def write_back(self, locations: list[Location]) -> None:
        for location in locations:
            store_register(self.warp, *location, self.values[location])
            if ir.unconditional():
                del self.dirty[location]
                self.checkpoint = None

    def give_up_unless(self, condition: Value, culprit: Record) -> None:
        """Have the interpreter start again at the checkpoint. `culprit` is where the wrong guess was made."""
        state, worker = self.checkpoint, self.worker
        assert state
        with ir.when(~condition, rare=True):
            for location, value in state.registers.items():
                store_register(self.warp, *location, value)
            worker.fuel -= state.cycles
            worker.global_bytes += state.global_bytes
            worker.missed = culprit
            worker.misses += 1
            interpret(self.warp, worker, state.record, ir.constant(U32, ir.ALL_LANES))

    def test_assumptions(self) -> None:
        """One test serves a run of instructions that only compute. It must come before any other."""
        if self.untested:
            records, conditions = zip(*self.untested, strict=True)
            self.give_up_unless(reduce(and_, conditions), records[0])
            self.untested = []

    def before_exit(self, pc: int) -> list[Location]:
        """Prepare for a side exit at this PC. Gives the registers that the exit must write back."""
        if len(self.pending(pc)) > _WRITTEN_ON_EXIT:
            self.write_back(self.pending(pc))
        return self.pending(pc)


class _ChunkOp(Op):
    def __init__(self, chunk: _Chunk, step: Step, pc: int, record: Record, run: AccessRun | None) -> None:
        everyone = ir.constant(U32, ir.ALL_LANES)
        super().__init__(step.instruction, chunk.isa, chunk.warp, chunk.worker, record, everyone)
        self._chunk, self._step, self._pc, self._run = chunk, step, pc, run
        guard = step.instruction.guard
        if (file := file_of(guard)) is None:
            self.active = ir.FALSE if guard.negate else ir.TRUE
        else:
            self.active = chunk.get((file, guard.index))
            if guard.negate:
                self.active = (
                    ~self.active if self.active.known is None else ir.constant(ir.BOOL, 1 - self.active.known)
                )
        self.mask = ir.mask_of(self.active)

    def write_step(self, voucher: Record | None) -> None:
        """With a `voucher`, the guard is expected to hold in every lane."""
        chunk, definition = self._chunk, self._step.handler.definition
        computes, eventful = _only_computes(self._step), self._pc in (chunk.expected.eventful or ())
        if eventful or not computes:
            chunk.test_assumptions()
        if eventful:
            events.notice(self.warp, self.worker, self.record, self.group, self.mask)
            chunk.checkpoint = None
        chunk.cycles += self._step.handler.cycles
        if voucher and self.active.known is None:
            self._assume_guard(voucher)
        if definition.branches:
            self._branch()
        elif self.active.known == 0:
            return
        elif computes and chunk.expected.thread_ids:
            self._compute_with_ramps()
        else:
            definition.write(self)
            self.commit()
        if not (computes or self._step.handler.moves or _can_repeat(self._step)):
            chunk.checkpoint = None

    def _assume_guard(self, voucher: Record) -> None:
        chunk, guard = self._chunk, self._step.instruction.guard
        chunk.test_assumptions()
        self._ensure_checkpoint()
        chunk.give_up_unless(self.mask == ir.ALL_LANES, voucher)
        self.active, self.mask = ir.TRUE, self.group
        if file := file_of(guard):
            chunk.values[file, guard.index] = ir.FALSE if guard.negate else ir.TRUE

    def _branch(self) -> None:
        chunk = self._chunk
        if self._step.always:
            chunk.write_back(chunk.pending(self._pc))
        unwritten = chunk.before_exit(self._pc)
        with ir.when(self.runs):
            chunk.write_back(unwritten)
            self._step.handler.definition.write(self)

    def _compute_with_ramps(self) -> None:
        chunk, arithmetic = self._chunk, RampArithmetic()
        with simplifying(arithmetic):
            self._step.handler.definition.write(self)
        if (
            self.opcode == "S2R"
            and self._writes
            and (offsets := chunk.expected.thread_ids.get(self.special("a")))
        ):
            ((place, ids),) = self._writes
            self._writes = [(place, ramp(ids[0], offsets))]
            arithmetic.assumptions.append(self.worker.launch.block_shape == chunk.expected.block_shape)
        if arithmetic.assumptions:
            self._ensure_checkpoint()
            chunk.untested += [(self.record, each) for each in arithmetic.assumptions]
        self.commit()

    def _ensure_checkpoint(self) -> None:
        if (chunk := self._chunk).checkpoint is None:
            registers = {each: chunk.values[each] for each in chunk.before_exit(self._pc)}
            cycles = chunk.cycles - self._step.handler.cycles
            chunk.checkpoint = _Checkpoint(self.record, registers, cycles, chunk.global_bytes)

    @property
    def pc(self) -> Value:
        return ir.constant(U32, self._pc)

    @property
    def fuel(self) -> Value:
        return self.worker.fuel - self._chunk.cycles

    def number(self, role: str, field: int = 0) -> Value:
        return ir.constant(U32, numbers_of(self.operand(role))[field])

    def get(self, place: Place) -> Value:
        return self._chunk.get(self._step.locate(place))

    def set(self, place: Place, value: Value) -> None:
        location = self._step.locate(place)
        if self.active.known is None:
            condition = self.active if place.file in ("R", "P") else self.mask != 0
            value = ir.select(condition, value, self._chunk.get(location))
        self._chunk.values[location] = value
        self._chunk.dirty[location] = None

    def registers_in_memory(self, role: str, count: int, *, written: bool) -> Value:
        return stand_in_registers(count) if self.discards(role) else self.warp.registers.at(self.number(role))

    def call(self, routine: ir.Routine, *arguments: Value | int) -> None:
        # A call overwrites the CPU's vector registers, so values are cheaper to load again than to keep.
        chunk, written = self._chunk, self._step.locations(self._step.handler.writes)
        partly_kept = [each for each in chunk.dirty if each in written] if self.mask.known is None else []
        chunk.write_back(list(dict.fromkeys(chunk.pending(self._pc) + partly_kept)))
        with ir.when(self.mask != 0):
            super().call(routine, *arguments)
        chunk.values.clear()
        chunk.dirty.clear()
        chunk.loads.clear()
        chunk.checkpoint = None

    def settle(self) -> None:
        self.worker.fuel = self.fuel
        if self._chunk.global_bytes:
            self.worker.global_bytes += self._chunk.global_bytes

    def move_directly(self, move: Move) -> bool:
        if self._run is None:
            return False
        pointer, distances = self._run.pointer_for(self, self._assume), self._run.distances
        if self._chunk.expected.eventful is not None:
            self._assume(self._check_in_bulk(move, distances) == 0)
        loads = self._chunk.loads[move.space]
        if move.touch == Touch.LOAD:
            for part in range(patterns.words_in(move.size)):
                loads.append(patterns.load_word(pointer, move, distances, part))
                self.write("d", loads[-1], part)
        else:
            while loads:
                loads.pop(0).evaluate()
            words = [self.raw("data", part=part) for part in range(patterns.words_in(move.size))]
            patterns.store_words(pointer, move, distances, words)
            self._chunk.checkpoint = None
        self._chunk.global_bytes += move.size * WARP_SIZE * (move.space == Space.GLOBAL)
        if move.space == Space.SHARED:
            self._charge_conflicts(distances, move.size)
        return True

    def _check_in_bulk(self, move: Move, distances: Distances) -> Value:
        """Gives the lanes that need a closer look, which is the interpreter's to take."""
        first, listed = addresses_of(self, move.space).of_lane(0), ir.scratch(WARP_SIZE * U64.size)
        if move.space != Space.GLOBAL:
            first = (first.to(U32) & ~self.worker.launch.rank_bits).to(U64)
        ir.store(listed, first + ir.constant_vector(U64, distances))
        check = bulk.check_in_bulk(move.space, move.touch, move.size)
        return check(
            self.warp, self.worker, self.record, self.mask, listed, *known_links(distances, move.size)
        )

    def _charge_conflicts(self, distances: Distances, size: int) -> None:
        """Which lanes of a narrow access share a word depends on where in its word the first lane's lies."""
        starts = range(0, U32.size, size)
        counts = [banks.conflicts_of([start + each for each in distances], size) for start in starts]
        if any(counts):
            self._chunk.checkpoint = None
        if len(set(counts)) > 1:
            start = addresses_of(self, Space.SHARED).of_lane(0).to(U32) % U32.size
            banks.charge(self.worker, ir.constant_vector(U32, counts)[start // size])
        elif counts[0]:
            banks.charge(self.worker, ir.constant(U32, counts[0]))

    def _assume(self, condition: Value) -> None:
        """Unless the condition holds, let the interpreter take over."""
        self._ensure_checkpoint()
        self._chunk.give_up_unless(condition, self.record)
