"""When an instruction reads and writes each of its registers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from wholeprog.encoding.sass import accesses, operand_width
from wholeprog.encoding.sass.flow import always_true
from wholeprog.encoding.sass.instruction import Access, Instruction, RegisterFile
from wholeprog.encoding.sass.liveness import FILE_MASKS, access_mask, register_mask
from wholeprog.encoding.sass.operands import Predicate, UniformPredicate
from wholeprog.encoding.targets import Target
from wholeprog.errors import PlanError
from wholeprog.regions.timing.latencies import latencies_of
from wholeprog.regions.timing.units import DUAL, Pipe


class Port(NamedTuple):
    """Registers of one file that an instruction reads, or writes, at one time."""

    file: RegisterFile
    mask: int
    name: str


@dataclass(frozen=True, slots=True)
class RegisterEffects:
    """What one instruction does to registers. Masks are those of `sass.liveness`.

    Attributes:
        late_reads: what it may read at any time until its read scoreboard clears; likewise `late_writes`.
        early_writes: those of `late_writes` that its read scoreboard covers too.
        guard: None if it always runs.
        blocks: the warp stops until it has left its queue, and with it all that were ahead of it.
    """

    unit: Pipe
    reads: tuple[Port, ...]
    writes: tuple[Port, ...]
    read: int
    written: int
    late_reads: int
    late_writes: int
    early_writes: int
    guard: Predicate | UniformPredicate | None
    guard_mask: int
    blocks: bool

    def excludes(self, other: RegisterEffects) -> bool:
        """Whether the guards are opposite, so that no thread runs both unless the predicate changes."""
        return self.guard is not None and other.guard is not None and self.guard == ~other.guard


def unit_of(opcode: str, target: Target) -> Pipe:
    unit = latencies_of(target).units.get(opcode)
    if unit is None:
        raise PlanError(f"the timing of {opcode} on {target} is not known")
    return unit


def effects_of(instruction: Instruction, target: Target) -> RegisterEffects:
    unit = unit_of(instruction.opcode, target)
    port = _port_of(instruction, unit, target)
    guard = None if always_true(instruction.guard) else instruction.guard
    reads: list[Port] = []
    writes: list[Port] = []
    read = written = guard_mask = 0
    never_runs = guard is not None and always_true(~guard)
    for access in () if never_runs else accesses(instruction, target):
        if access.file == "B":  # the hardware interlocks convergence barriers
            continue
        if (instruction.opcode, access.role, access.written) == ("R2UR", "pd", False):
            continue  # .OR keeps the old value by not writing, so it is timed as a write
        mask = access_mask(access)
        if access.written:
            written |= mask
        else:
            read |= mask
        if access.role == "guard":
            guard_mask = mask
            reads.append(Port(access.file, mask, "guard"))
        elif port == "wide":
            (writes if access.written else reads).extend(_wide_ports(access))
        else:
            (writes if access.written else reads).append(Port(access.file, mask, port))
    # Predicates and uniform registers are read at issue, except by a uniform load and a bulk copy.
    is_uniform = port in ("ldcu", "bulk") or "map" in instruction.operands
    late_reads = read & FILE_MASKS["UR" if is_uniform else "R"] if unit.late else 0
    late_writes = written if unit.late else 0
    early = written & FILE_MASKS["P"] if instruction.opcode in latencies_of(target).early_predicates else 0
    # ptxas relies on this in cuFFT, whose barriers lack .DEFER_BLOCKING.
    blocks = instruction.opcode == "BAR" and instruction.modifiers["mode"] == "SYNC" and guard is None
    blocks = blocks and not instruction.modifiers["defer"]
    ports = tuple(reads), tuple(writes)
    return RegisterEffects(
        unit, *ports, read, written, late_reads, late_writes, early, guard, guard_mask, blocks
    )


def _port_of(instruction: Instruction, unit: Pipe, target: Target) -> str:
    opcode, spelled = instruction.opcode, instruction.modifiers.values()
    if opcode == "IMAD" and ("WIDE" in spelled or "HI" in spelled):
        return "wide"
    if unit is DUAL and not {"64", "S64", "U64"}.isdisjoint(spelled):
        return "compare64" if opcode in ("IMNMX", "ISETP") else "add64"
    if opcode == "HADD2" and "F32" in spelled:
        return "half_f32"
    if opcode == "CS2R" and "32" in spelled:
        return "alu"
    if unit.port == "tensor" and not unit.late:
        return _tensor_port(instruction, target)
    return unit.port


def _tensor_port(instruction: Instruction, target: Target) -> str:
    """Each register of the first source holds 1,024 bits of it, and Ampere takes two such in a pass."""
    if latencies_of(target).tensors_by_opcode:
        return "tensor" if instruction.opcode == "IMMA" else "tensor2"
    return {1: "tensor0", 2: "tensor"}.get(operand_width(instruction, "a", target), "tensor2")


def _wide_ports(access: Access) -> list[Port]:
    """A 64-bit multiply makes two passes: its low word is written early, its addend's high one read late."""
    first, last = (register_mask(access.file, index) for index in (access.indices[0], access.indices[-1]))
    if access.file != "R":
        return [Port(access.file, first | last, "fma")]
    if access.count == 1:
        return [Port("R", first, "high" if access.written else "factor")]
    low, high = ("low", "high") if access.written else ("fma", "addend")
    return [Port("R", first, low), Port("R", last, high)]
