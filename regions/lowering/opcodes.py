"""A rule for each SM86 opcode. Those that are not kept as they are follow what ptxas emits for SM121."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

from wholeprog.encoding.sass import (
    PT,
    RZ,
    URZ,
    Address,
    CodeOffset,
    Immediate,
    Instruction,
    Register,
    Scoreboard,
    SpecialRegister,
    UniformRegister,
)
from wholeprog.encoding.sass.flow import always_true
from wholeprog.encoding.sass.instruction import FrozenDict
from wholeprog.regions.lowering.addresses import AddressRules
from wholeprog.regions.lowering.calls import BareCalls
from wholeprog.regions.lowering.constants import Constants
from wholeprog.regions.lowering.mbarriers import arrive
from wholeprog.regions.lowering.refusals import Unsound
from wholeprog.regions.lowering.rewriter import Rewriter, nth
from wholeprog.regions.lowering.tracing import AnyRegister, arithmetic_behind

_ALL_LANES = 0xFFFF_FFFF
_EACH_BYTE = 0x0101_0101
_COPY_BOARD = Scoreboard(0)

# What high words must pass, and how that joins the verdict on equal high words.
_HIGH_WORD_TESTS = {
    "EQ": "EQ.{type}.AND",
    "NE": "NE.{type}.OR",
    "LT": "LT.{type}.OR",
    "LE": "LT.{type}.OR",
    "GT": "GT.{type}.OR",
    "GE": "GT.{type}.OR",
}
# PLOP3's truth tables for its first source, and for the opposite of that, combined with its second.
_COMBINATIONS = {"AND": (0xC0, 0x0C), "OR": (0xFC, 0xCF), "XOR": (0x3C, 0xC3)}

# Special registers that mean the same on both targets.
_SAME_SPECIALS = {"SRZ"} | {
    f"SR_{name}"
    for name in """LANEID TID TID.X TID.Y TID.Z NTID CTAID.X CTAID.Y CTAID.Z EQMASK LTMASK LEMASK GTMASK
    GEMASK VIRTID VIRTUALSMID CLOCKLO CLOCKHI GLOBALTIMERLO GLOBALTIMERHI LMEMHIOFF""".split()  # noqa: SIM905
}


class Rules:
    """Lowers the instructions of one kernel, which has its SM86 control fields."""

    def __init__(self, out: Rewriter, constants: Constants, calls: BareCalls) -> None:
        self.out = out
        self.calls = calls
        self.constants = constants
        self.addresses = AddressRules(out, constants)
        instructions = out.source.instructions
        commits = (each for each in instructions if each.opcode == "LDGDEPBAR")
        self.copy_board = next(map(_board_of_copies, commits), None)
        # If anything else counts there too, a count that the source waits for is not one of groups.
        self.counts_groups = not any(
            self.copy_board in (each.control.read, each.control.write)
            for each in instructions
            if each.control and each.opcode != "LDGDEPBAR"
        )

    def lower(self, instruction: Instruction) -> None:
        """`instruction` is the one at hand, without its control fields."""
        # Scheduling afresh finds every wait for a register. It cannot see a wait for a copy.
        control = self.out.source.instructions[self.out.index].control
        if control and self.copy_board is not None and control.wait >> self.copy_board & 1:
            self.out.emit("DEPBAR.LE", _COPY_BOARD, 0)
        if always_true(~instruction.guard) and instruction.opcode not in ("BRA", "LDS"):
            return  # it only spends cycles; but ptxas wants its idle LDS before a copy on both targets
        if instruction.opcode not in RULES:
            raise Unsound("no rule", f"there is no rule for {instruction.opcode}")
        if without_constants := self.constants.lower(instruction):
            RULES[instruction.opcode](self, without_constants)

    def keep(self, instruction: Instruction) -> None:
        self.out.add(self.addresses.lower(instruction))

    def drop(self, instruction: Instruction) -> None:
        pass

    def no_operation(self, instruction: Instruction) -> None:
        """Padding goes. A NOP that runs is how ptxas marks a `__syncwarp`, which the race checks look for."""
        if self.out.index in self.out.source.flow.reachable:
            self.keep(instruction)

    # Arithmetic

    def least_or_greatest(self, instruction: Instruction) -> None:
        modifiers = {"type": instruction.modifiers["type"]}
        self.out.emit("VIMNMX", modifiers=modifiers, guard=instruction.guard, **instruction.operands)

    def integer_comparison(self, instruction: Instruction) -> None:
        """ptxas has no use for .EX on SM121, so high words are compared in two steps."""
        out, operands, modifiers = self.out, dict(instruction.operands), instruction.modifiers
        if not modifiers["ex"]:
            return self.keep(instruction)
        low, test = operands.pop("ps2"), modifiers["compare"]
        if test in ("F", "T"):
            return self.keep(replace(instruction, operands=FrozenDict(operands)).with_modifiers(ex=""))
        a, b, holds = operands["a"], operands["b"], out.predicate()
        if test not in ("EQ", "NE"):
            out.emit("ISETP.EQ.U32.AND", holds, a, b, low)
            low = holds
        last = f"ISETP.{_HIGH_WORD_TESTS[test]}".format(type=modifiers["type"])
        if (modifiers["combine"], operands["ps"], operands["pd2"]) == ("AND", PT, PT):
            return out.emit(last, operands["pd"], a, b, low, guard=instruction.guard)
        out.emit(last, holds, a, b, low)
        results, tables = (operands["pd"], operands["pd2"]), _COMBINATIONS[modifiers["combine"]]
        return out.emit("PLOP3.LUT", *results, holds, operands["ps"], PT, *tables, guard=instruction.guard)

    def absolute_difference(self, instruction: Instruction) -> None:
        """The greater less the lesser, of words or of each byte."""
        out, guard, operands = self.out, instruction.guard, instruction.operands
        d, a, b, c = (operands[role] for role in "dabc")
        of_bytes, adds = instruction.opcode == "VABSDIFF4", instruction.modifiers.get("accumulate")
        if operands["pd"] != PT or (of_bytes and not adds and c != RZ):
            raise Unsound("unknown meaning", "what it does with that operand is not documented")
        greater, lesser = out.register(), out.register()
        extreme = f"VIMNMX.{instruction.modifiers['type']}" + "x4" * of_bytes
        out.emit(extreme, greater, a, b, ~PT)
        out.emit(extreme, lesser, a, b, PT)
        if not of_bytes:
            out.emit("IADD3", d=d, a=greater, b=c, c=-lesser, guard=guard)
        elif not adds:
            out.emit("VIADD.U8x4", d, greater, -lesser, guard=guard)
        else:
            out.emit("VIADD.U8x4", greater, greater, -lesser)
            out.emit("MOV", lesser, _EACH_BYTE)
            out.emit("IDP.4A.U8.U8", d, greater, lesser, out.in_register(c), guard=guard)

    def half_multiply_add(self, instruction: Instruction) -> None:
        """.MMA only chose the tensor core's pipe for it."""
        self.keep(instruction.with_modifiers(pipe=""))

    def double_matrices(self, instruction: Instruction) -> None:
        self.keep(instruction.with_modifiers(shape="8x8x4"))

    def integer_matrices(self, instruction: Instruction) -> None:
        """Eight rows become the first of sixteen."""
        if instruction.modifiers["atype"] in ("U4", "S4"):
            self.narrow_matrices(instruction)
        if instruction.modifiers["shape"] != "8816":
            return self.keep(instruction)
        out, operands = self.out, instruction.operands
        assert isinstance(operands["a"], Register)
        sums, rows = out.register(4), out.register(2)
        for to, source in (
            (rows, Register(operands["a"].index)),
            (nth(rows, 1), RZ),
            (sums, operands["c"]),
            (nth(sums, 1), nth(operands["c"], 1)),
        ):
            out.emit("MOV", to, source)
        out.emit("CS2R", nth(sums, 2), SpecialRegister("SRZ"))
        padded = instruction.with_operands(d=sums, a=replace(rows, swizzle="ROW"), c=sums)
        out.add(padded.with_modifiers(shape="16816"))
        for step in range(2):
            out.emit("MOV", nth(operands["d"], step), nth(sums, step), guard=instruction.guard)
        return None

    def narrow_matrices(self, instruction: Instruction) -> NoReturn:
        raise Unsound(
            "narrow matrices", f"the tensor cores of {self.out.target} take no 1-bit or 4-bit integers"
        )

    def special_register(self, instruction: Instruction) -> None:
        name, destination = str(instruction.operands["a"]), instruction.operands["d"]
        if name in _SAME_SPECIALS:
            self.keep(instruction)
        elif name == "SR_SMEMSZ" and instruction.modifiers.get("size") != "64":
            move = "MOV" if isinstance(destination, Register) else "UMOV"
            self.out.emit(move, destination, self.constants.shared_size(), guard=instruction.guard)
        else:
            raise Unsound("special register", f"{name} is not known to mean the same on {self.out.target}")

    # Memory

    def reduction(self, instruction: Instruction) -> None:
        self.keep(replace(instruction, opcode="REDG"))

    def generic_atomic(self, instruction: Instruction) -> None:
        """An mbarrier is in shared memory, whose window starts at a multiple of 4 GiB."""
        if instruction.modifiers["op"] == "POPC.INC":  # each thread adds 1
            one = self.out.in_register(Immediate(1))
            return self.keep(instruction.with_modifiers(op="ADD", type="U32").with_operands(data=one))
        if instruction.modifiers["op"] != "ARRIVE":
            return self.keep(instruction)
        address = instruction.operands["address"]
        assert isinstance(address, Address)
        if instruction.operands["pd"] != PT:
            raise Unsound("unknown meaning", "what it does with that operand is not documented")
        return arrive(
            self.out, self.addresses, instruction.with_operands(address=replace(address, wide=False))
        )

    def shared_atomic(self, instruction: Instruction) -> None:
        """A CAST tells whether it stored: as 0 or 1 on SM86, and in a predicate on SM121."""
        operation = instruction.modifiers["op"]
        if operation == "ARRIVE":
            return arrive(self.out, self.addresses, instruction)
        if not operation.startswith("CAST"):
            return self.keep(instruction)
        out, operands, guard = self.out, dict(instruction.operands), instruction.guard
        result, stored = operands.pop("d"), out.predicate()
        self.keep(replace(instruction, operands=FrozenDict({"pd": stored, **operands})))
        out.emit("SEL", result, RZ, 1, ~stored, guard=guard)
        if instruction.modifiers["type"] == "64":
            out.emit("MOV", nth(result, 1), RZ, guard=guard)
        return None

    def arrive_after_copies(self, instruction: Instruction) -> None:
        """The source's thread runs on while its copies land. This one waits for them."""
        self.out.emit("LDGDEPBAR")
        self.out.emit("DEPBAR.LE", _COPY_BOARD, 0)
        arrive(self.out, self.addresses, instruction)

    def copy(self, instruction: Instruction) -> None:
        """Copies are awaited in groups, all counted on one scoreboard."""
        scheduled = self.out.source.instructions[self.out.index]
        if instruction.opcode == "LDGDEPBAR":
            is_usual = _board_of_copies(scheduled) == self.copy_board
        else:
            is_usual = not scheduled.control or scheduled.control.write is None
        if not is_usual:
            raise Unsound("copy groups", "copies must be awaited through LDGDEPBARs that set one scoreboard")
        self.keep(instruction)

    def counted_wait(self, instruction: Instruction) -> None:
        """A DEPBAR for anything but copies belongs to the old schedule."""
        if self.copy_board is None:
            return
        operands, mask = instruction.operands, instruction.operands["mask"]
        if isinstance(mask, Immediate) and mask.bits >> self.copy_board & 1:
            self.out.emit("DEPBAR.LE", _COPY_BOARD, 0, guard=instruction.guard)
        elif operands.get("a") == Scoreboard(self.copy_board):
            pending = operands["b"] if self.counts_groups else 0
            self.out.emit("DEPBAR.LE", _COPY_BOARD, pending, guard=instruction.guard)

    def error_barrier(self, instruction: Instruction) -> None:
        self.keep(instruction)
        self.out.emit("CGAERRBAR", guard=instruction.guard)

    # Control flow

    def branch(self, instruction: Instruction) -> None:
        """On SM121 ptxas asks only whether lanes have diverged, and names them in a register."""
        out, mode = self.out, instruction.modifiers["mode"]
        if mode in ("DIV", "CONV") and instruction.operands.get("a", ~URZ) == ~URZ:
            everyone = out.prologue.holding("all lanes", lambda to: out.prologue.emit("UMOV", to, _ALL_LANES))
            operands = instruction.operands
            instruction = replace(
                instruction, operands=FrozenDict(ps=operands["ps"], a=everyone, target=operands["target"])
            )
        if mode != "CONV" or not always_true(instruction.guard):
            return self.keep(instruction)
        diverged = out.new_label("diverged")
        out.add(instruction.with_modifiers(mode="DIV").with_operands(target=diverged))
        out.emit("BRA", instruction.operands["target"])
        return out.place(diverged)

    def jump(self, instruction: Instruction) -> None:
        """A call, a return or a jump through a register. Labels and tables carry the addresses."""
        out, operands = self.out, instruction.operands
        if instruction.modifiers.get("mode") == "ABS":
            raise Unsound("code address", "it uses an absolute address in the code, which moves")
        register = operands.get("a")
        if not isinstance(register, AnyRegister):
            if out.index in out.source.flow.calls:
                return self.keep(instruction)
            return out.emit("BRA", guard=instruction.guard, **operands)  # a call that is only a jump
        if out.index in self.calls.bases:
            instruction = self.calls.look_up(out, instruction)
        elif instruction.opcode == "RET":
            if out.index in out.source.flow.reachable and not self._is_called():
                raise Unsound("code address", "no call leads to it, so where it goes is not known")
        elif (maker := arithmetic_behind(out.source, out.index, register)) is not None:
            raise Unsound("code address", f"its target is computed, by {out.source.where(maker)}")
        return self.keep(instruction.with_operands(target=CodeOffset(0)))

    def _is_called(self) -> bool:
        flow = self.out.source.flow
        return any(point - 1 in flow.calls for point in flow.successors[self.out.index])

    def synchronize_warp(self, instruction: Instruction) -> None:
        mask = instruction.operands["mask"]
        if mask == Immediate(_ALL_LANES):
            self.out.emit("WARPSYNC.ALL", ps=instruction.operands["ps"], guard=instruction.guard)
        else:
            self.keep(instruction.with_operands(mask=self.out.in_register(mask)))

    def move_barrier(self, instruction: Instruction) -> None:
        source = instruction.operands["a"]
        if isinstance(source, Immediate | UniformRegister):
            instruction = instruction.with_operands(a=self.out.in_register(source))
        self.keep(instruction)


def _board_of_copies(commit: Instruction) -> int:
    """Without optimisation ptxas names no scoreboard in an LDGDEPBAR, and waits on SB0."""
    return (commit.control and commit.control.write) or _COPY_BOARD.index


_KEPT = """
    ATOMG B2R BAR BMSK BPT BREAK BREV BSSY BSYNC CCTL CCTLL CLMAD DADD DFMA DMUL DSETP EXIT F2F F2FP F2I
    F2IP FADD FCHK FFMA FLO FMNMX FMUL FRND FSEL FSET FSETP HADD2 HMMA HMNMX2 HMUL2 HSET2 HSETP2 I2F I2FP I2I
    I2IP IABS IADD3 IDP IMAD LD LDG LDL LDS LDSM LEA LOP3 MATCH MEMBAR MOV MOVM MUFU NANOSLEEP P2R PLOP3
    PMTRIG POPC PRMT QSPC R2P R2UR REDUX RPCMOV SEL SGXT SHF SHFL ST STG STL STS UBMSK UBREV UFLO UIADD3 UIMAD
    UISETP ULEA ULOP3 UMOV UP2UR UPLOP3 UPOPC UPRMT UR2UP USEL USGXT USHF VOTE VOTEU YIELD
"""
_RULES: dict[str, Callable[[Rules, Instruction], None]] = {
    _KEPT: Rules.keep,
    "NOP": Rules.no_operation,
    "LDC ULDC": Rules.drop,  # `Constants` has lowered them by then
    "LEPC": Rules.drop,  # one that matters has been refused by then
    "ISETP": Rules.integer_comparison,
    "IMNMX": Rules.least_or_greatest,
    "VABSDIFF VABSDIFF4": Rules.absolute_difference,
    "HFMA2": Rules.half_multiply_add,
    "DMMA": Rules.double_matrices,
    "IMMA": Rules.integer_matrices,
    "BMMA": Rules.narrow_matrices,
    "CS2R S2R S2UR": Rules.special_register,
    "RED": Rules.reduction,
    "ATOM": Rules.generic_atomic,
    "ATOMS": Rules.shared_atomic,
    "ARRIVES": Rules.arrive_after_copies,
    "LDGDEPBAR LDGSTS": Rules.copy,
    "DEPBAR": Rules.counted_wait,
    "ERRBAR": Rules.error_barrier,
    "BRA": Rules.branch,
    "BRX BRXU CALL RET": Rules.jump,
    "WARPSYNC": Rules.synchronize_warp,
    "BMOV": Rules.move_barrier,
}
RULES = {opcode: rule for opcodes, rule in _RULES.items() for opcode in opcodes.split()}
