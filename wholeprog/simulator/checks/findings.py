"""What the checks can find, and how native code keeps a finding until Python collects it.

Native code never stops for a finding. It notes the first of each sort at each pair of instructions, and asks
for a pause at the end of the warp's turn. Python then decides whether the launch goes on.
"""

from __future__ import annotations

from enum import IntEnum, auto

from wholeprog.encoding.targets import MAX_REGISTERS, WARP_SIZE
from wholeprog.simulator.engine.state import UNIFORM_PREDICATES, UNIFORM_REGISTERS, Record, Warp, Worker
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import U32, U64, WORDS, Value
from wholeprog.simulator.jit.native.structs import Array, Field, Struct, copy

MOST_FINDINGS = 4096  # between two pauses
_KEY_BITS = 13


class Suspicion(IntEnum):
    """Why an instruction is reported. `engine/reports.py` has the words for each."""

    NONE = 0
    # Races:
    UNORDERED = auto()
    NARROW_SCOPE = auto()
    UNFENCED_LOCK = auto()
    STALE_CACHE = auto()
    # Reads of shared or local memory. A missing barrier shows first as one of these, so they wait for the end
    # of the block, in case the race, which is the better report, turns up.
    NEVER_WRITTEN = auto()
    IN_FLIGHT = auto()
    # Warnings:
    UNFENCED_READ = auto()
    UNWRITTEN_TEMPORARY = auto()
    ABSENT_LANE = auto()
    SKIPPED_BARRIER = auto()
    DIFFERENT_BARRIERS = auto()
    # Notes of where a check has given way:
    SHARED_FLAGS = auto()
    UNCHECKED_LOAD = auto()
    FRAGMENT = auto()


class RawFinding(Struct):
    """One finding, with the thread's registers as they were. `other_` marks a race's earlier access."""

    problem = Field(U32)
    pc = Field(U32)
    thread = Field(U32)
    block = Field(U64)
    value = Field(U64)  # the address, or the number of the lane or the barrier
    space = Field(U32)
    touch = Field(U32)
    bytes = Field(U32)
    other_serial = Field(U32)
    other_block = Field(U32)
    other_thread = Field(U32)
    other_pc = Field(U32)
    other_touch = Field(U32)
    predicates = Array(U32, 2 * UNIFORM_PREDICATES)
    uniform = Array(U32, UNIFORM_REGISTERS)
    registers = Array(U32, MAX_REGISTERS)


class FindingLog(Struct):
    """One core's findings, which follow this header. `keys` is a hash table of those that it has."""

    count = Field(U32)
    urgent = Field(U32)  # Python should collect them at the next pause
    keys = Array(U64, 1 << _KEY_BITS)


LOG_BYTES = FindingLog.size + MOST_FINDINGS * RawFinding.size


def log_of(worker: Worker) -> FindingLog:
    return FindingLog(worker.checker.log)


def describe(
    finding: RawFinding, warp: Warp, pc: Value, lane: Value, problem: Value | int, value: Value
) -> None:
    """Fill in what every finding has. One that is about an access then gets more."""
    finding.problem, finding.pc, finding.value = problem, pc, value.to(U64)
    finding.block, finding.thread = warp.block.number, warp.index * WARP_SIZE + lane
    finding.other_serial = finding.other_pc = finding.bytes = 0


def new_finding() -> RawFinding:
    return RawFinding(ir.scratch(RawFinding.size))


def report(worker: Worker, warp: Warp, record: Record, lane: Value, problem: Suspicion, value: Value) -> None:
    """For a finding that is not about an access to memory."""
    finding = new_finding()
    describe(finding, warp, record.pc, lane, problem, value)
    keep(worker, finding, warp)


@ir.routine(None, Worker, Warp, RawFinding)
def copy_registers(worker: Worker, warp: Warp, finding: RawFinding) -> None:
    copy(finding.predicates.pointer, warp.predicates.pointer, 2 * UNIFORM_PREDICATES * U32.size)
    copy(finding.uniform.pointer, warp.uniform.pointer, UNIFORM_REGISTERS * U32.size)
    for index in ir.counting(((worker.launch.warp_bytes - Warp.size) // WORDS.size).to(U32)):
        finding.registers[index] = ir.Elements(warp.registers.at(index), U32)[finding.thread % WARP_SIZE]


@ir.routine(None, Worker, RawFinding, Warp)
def keep(worker: Worker, finding: RawFinding, warp: Warp) -> None:
    """Log it, unless the like is there. If `warp` is null, the finding already has its registers."""
    log, problem = log_of(worker), finding.problem
    # A PC has 20 bits. One note of a sort is enough for a launch.
    places = finding.pc.to(U64) << 8 | finding.other_pc.to(U64) << 28
    places |= (finding.other_serial != worker.serial).to(U64) << 48
    key = problem.to(U64) | ir.select(problem >= Suspicion.SHARED_FLAGS, 0, places)
    slot = ir.Variable((key * 0x9E37_79B9_7F4A_7C15) >> (U64.bits - _KEY_BITS))
    with ir.forever() as probing:
        with ir.when((log.keys[slot] == key) | (log.count == MOST_FINDINGS)):
            ir.give()
        probing.leave_if(log.keys[slot] == 0)
        slot.set((slot + 1) % (1 << _KEY_BITS))
    log.keys[slot], kept = key, RawFinding(log.pointer + FindingLog.size)[log.count]
    log.count += 1
    copy(kept.pointer, finding.pointer, RawFinding.size)
    with ir.when(~warp.is_null):
        copy_registers(worker, warp, kept)
    with ir.when((problem < Suspicion.NEVER_WRITTEN) | (log.count >= MOST_FINDINGS // 2)):
        ask_for_pause(worker)


def ask_for_pause(worker: Worker) -> None:
    log_of(worker).urgent, worker.pause_at = 1, 0
