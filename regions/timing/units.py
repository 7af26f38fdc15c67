"""Which unit runs each opcode, and so when an instruction reads and writes each of its registers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from wholeprog.encoding.sass import accesses, operand_width
from wholeprog.encoding.sass.instruction import Access, Instruction, RegisterFile
from wholeprog.encoding.sass.operands import Predicate, UniformPredicate
from wholeprog.encoding.targets import SM86, SM121, Target
from wholeprog.errors import PlanError
from wholeprog.regions.timing.flow import always_true
from wholeprog.regions.timing.registers import FILE_MASKS, access_mask, register_mask


@dataclass(frozen=True)
class Unit:
    """Opcodes that are timed alike.

    Attributes:
        port: their row and column in the latency tables.
        late: they wait in a queue, so only a scoreboard tells when they have read and written.
        read_order: late units with the same name here read their sources in the order of issue.
        write_order: likewise for results.
        forwards: it can take its own results before their scoreboard clears.
    """

    port: str
    opcodes: str
    late: bool = False
    read_order: str | None = None
    write_order: str | None = None
    forwards: bool = False


_UNITS = (
    Unit(
        "alu",
        "BMSK F2FP F2IP FMNMX FSEL FSET FSETP I2FP I2I I2IP IABS IADD IADD3 IMNMX ISETP LEA LOP3 MOV P2R "
        "PLOP3 PRMT SEL SGXT SHF VABSDIFF VABSDIFF4 VIMNMX VIMNMX3 VIADDMNMX RPCMOV",
    ),
    Unit("fma", "FADD FFMA FHADD FHFMA FMUL IDP IMAD VIADD"),
    Unit("half", "HADD2 HFMA2 HMUL2"),
    Unit("half_alu", "HMNMX2 HSET2 HSETP2"),
    Unit("vote", "VOTE"),
    Unit("r2p", "R2P"),
    Unit("pair", "CS2R LEPC NOP PMTRIG"),
    Unit("tensor", "BMMA HMMA IMMA QMMA"),
    Unit(
        "uniform",
        "UBMSK UBREV UF2F UF2I UF2IP UFADD UFFMA UFLO UFMNMX UFMUL UFRND UFSEL UFSET UFSETP UI2F UI2FP "
        "UI2I UIABS UIADD3 UIMAD UIMNMX UISETP ULEA ULOP3 UP2UR UPLOP3 UPOPC UPRMT UR2UP USEL USGXT USHF "
        "CS2UR UF2FP UFHADD UFHFMA UI2IP UVIADD UVIMNMX",
    ),
    Unit("umov", "UMOV"),
    Unit("voteu", "ELECT VOTEU"),
    Unit("uldc", "ULDC"),
    Unit(
        "branch",
        "ACQBULK BPT BRA BREAK BRX BRXU BSSY BSYNC CALL CGAERRBAR DEPBAR ENDCOLLECTIVE ERRBAR EXIT "
        "NANOSLEEP PREEXIT RET WARPSYNC YIELD",
    ),
    Unit("queued", "BMOV", late=True),
    Unit("double", "DADD DFMA DMUL DSETP", late=True, read_order="double", write_order="double"),
    Unit("tensor", "DMMA", late=True, read_order="dmma", write_order="dmma"),
    Unit("queued", "BREV F2F F2I FCHK FLO FRND I2F MUFU POPC", late=True, read_order="xu", write_order="xu"),
    Unit("queued", "CLMAD FENCE LDC MATCH MEMBAR R2UR REDUX S2R", late=True),
    Unit("queued", "S2UR", late=True, write_order="special"),
    Unit("ldcu", "LDCU", late=True),
    Unit("memory", "ATOMS LDS LDSM MOVM SHFL STS STSM", late=True, read_order="memory", write_order="shared"),
    Unit(
        "memory",
        "ARRIVES ATOM ATOMG B2R BAR CCTL CCTLL LD LDG LDGDEPBAR LDGSTS LDL QSPC RED REDG ST STG STL SYNCS",
        late=True,
        read_order="memory",
    ),
)
UNITS = {opcode: unit for unit in _UNITS for opcode in unit.opcodes.split()}

# Where an ISA departs from the table above.
_R2UR = Unit("r2ur", "R2UR")
_DUAL = Unit("dual", "FMNMX FSEL FSET FSETP IADD IMNMX ISETP MOV SEL VIMNMX")
_HOPPER_DMMA = Unit("tensor", "DMMA", late=True, read_order="dmma", write_order="dmma", forwards=True)
_OWN_UNITS = {
    isa: {opcode: unit for unit in units for opcode in unit.opcodes.split()}
    for isa, units in {
        "sm_90": (_R2UR, Unit("double", "DADD DFMA DMUL DSETP"), _HOPPER_DMMA, Unit("clmad", "CLMAD")),
        "sm_121": (_R2UR, _DUAL),
    }.items()
}


class Port(NamedTuple):
    """Registers of one file that an instruction reads, or writes, at one time."""

    file: RegisterFile
    mask: int
    name: str


@dataclass(frozen=True, slots=True)
class Effects:
    """What one instruction does to registers. Masks are those of `registers.py`.

    Attributes:
        late_reads: what it may read at any time until its read scoreboard clears; likewise `late_writes`.
        early_writes: those of `late_writes` that its read scoreboard covers too.
        guard: None if it always runs.
        blocks: the warp stops until it has left its queue, and with it all that were ahead of it.
    """

    unit: Unit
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

    def excludes(self, other: Effects) -> bool:
        """Whether the guards are opposite, so that no thread runs both unless the predicate changes."""
        return self.guard is not None and other.guard is not None and self.guard == ~other.guard


def unit_of(opcode: str, target: Target) -> Unit:
    unit = _OWN_UNITS.get(target.isa, {}).get(opcode) or UNITS.get(opcode)
    if unit is None:
        raise PlanError(f"the timing of {opcode} on {target} is not known")
    return unit


def effects_of(instruction: Instruction, target: Target) -> Effects:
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
    # Predicates and uniform registers are read at issue, except a uniform load's index.
    late_reads = read & FILE_MASKS["UR" if port == "ldcu" else "R"] if unit.late else 0
    late_writes = written if unit.late else 0
    # A generic atomic says whether its address was global as it takes it; ptxas relies on that from SM90 on.
    early = written & FILE_MASKS["P"] if instruction.opcode == "ATOM" and target.isa != SM86.isa else 0
    # ptxas relies on this in cuFFT, whose barriers lack .DEFER_BLOCKING.
    blocks = instruction.opcode == "BAR" and instruction.modifiers["mode"] == "SYNC" and guard is None
    blocks = blocks and not instruction.modifiers["defer"]
    ports = tuple(reads), tuple(writes)
    return Effects(unit, *ports, read, written, late_reads, late_writes, early, guard, guard_mask, blocks)


def _port_of(instruction: Instruction, unit: Unit, target: Target) -> str:
    opcode, spelled = instruction.opcode, instruction.modifiers.values()
    if opcode == "IMAD" and ("WIDE" in spelled or "HI" in spelled):
        return "wide"
    if unit is _DUAL and not {"64", "S64", "U64"}.isdisjoint(spelled):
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
    if target.isa == SM121.isa:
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
