"""What the rules write with: the new instructions, a prologue, and registers to work in."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import prod
from typing import Any

from wholeprog.encoding import targets
from wholeprog.encoding.sass import (
    RZ,
    Address,
    Constant,
    Instruction,
    Label,
    Operand,
    Predicate,
    Register,
    SpecialRegister,
    UniformRegister,
    build,
    check,
)
from wholeprog.encoding.sass.flow import TRANSFERS
from wholeprog.encoding.sass.isa import find_isa
from wholeprog.encoding.sass.liveness import FILE_MASKS, members, register_mask
from wholeprog.encoding.sass.operands import TRUE_PREDICATE
from wholeprog.encoding.targets import RESERVED_REGISTERS, WARP_SIZE, Target, round_up
from wholeprog.regions.lowering.refusals import Unsound
from wholeprog.regions.lowering.tracing import mask_of
from wholeprog.regions.typed.code import TypedCode

_STACK_POINTER = mask_of(Register(1))  # a trap handler relies on it, even where the kernel does not
_REGISTER_GRAIN = 8  # a thread's registers are allotted in these
_SPILL_BYTES = 16  # a slot holds up to four registers
_PREDICATES = SpecialRegister("PR")


class Prologue:
    """Code that runs once, while the warp is whole, and fills uniform registers that nothing else writes.

    A diverged warp's paths share their uniform registers, so one thread's liveness says nothing about which
    are free. The lowering takes only those that the kernel never names, and writes them only here.
    """

    def __init__(self, named: int, target: Target) -> None:
        self.instructions: list[Instruction] = []
        self.limit = find_isa(target).uniform_registers
        self._target = target
        self._taken = named
        self._held: dict[Hashable, UniformRegister] = {}

    def emit(self, mnemonic: str, *operands: Any) -> None:
        self.instructions.append(build(mnemonic, self._target, *operands))

    def take(self, width: int, below: int) -> UniformRegister | None:
        for register in map(UniformRegister, range(0, below - width + 1, width)):
            if not self._taken & mask_of(register, width):
                self._taken |= mask_of(register, width)
                return register
        return None

    def holding(
        self, what: Hashable, fill: Callable[[UniformRegister], None], width: int = 1
    ) -> UniformRegister:
        """The register that holds a value. `fill` is called the first time that it is asked for."""
        if what not in self._held:
            register = self.take(width, self.limit)
            assert register is not None, "hoisted constants leave room for these"
            fill(register)
            self._held[what] = register
        return self._held[what]


class Rewriter:
    """Collects what each instruction of a program becomes, in order.

    Attributes:
        index: of the instruction at hand.
        touched: the mask of every register that the source names.
        stack: the source's bytes for each thread, and below them the room that spills need.
    """

    def __init__(self, source: TypedCode, target: Target) -> None:
        self.source = source
        self.target = target
        self.index = 0
        self.replacements: list[list[Instruction | Label]] = []
        self.touched = 0
        for read, written in zip(source.liveness.read, source.liveness.written, strict=True):
            self.touched |= read | written
        self.prologue = Prologue(self.touched, target)

        used = max((index + 1 for _, index in members(self.touched & FILE_MASKS["R"])), default=0)
        self._most_registers = _register_limit(source, max(source.registers or 0, used + RESERVED_REGISTERS))
        self._free_of_charge = round_up(used + RESERVED_REGISTERS, _REGISTER_GRAIN) - RESERVED_REGISTERS
        self._block_starts = {block.start for block in source.flow.blocks}
        self.stack = source.stack
        self._busy = self._in_use = self._spills = 0
        self._epilogue: list[Instruction] = []
        self._kept: dict[Hashable, tuple[Register, int, int]] = {}  # a register, its mask, its sources' mask

    @contextmanager
    def at(self, index: int) -> Iterator[None]:
        """What is emitted inside takes the place of instruction `index`."""
        self.index = index
        self.replacements.append([])
        liveness = self.source.liveness
        self._in_use = liveness.read[index] | liveness.written[index] | _STACK_POINTER
        self._busy, self._spills = liveness.busy(index) | _STACK_POINTER, 0
        if index in self._block_starts:
            self._kept.clear()
        yield
        if self._epilogue and self.source.instructions[index].opcode in TRANSFERS:
            raise Unsound("registers", "it needs a spare register or predicate, and all are live")
        self.replacements[-1] += self._epilogue
        self._epilogue = []
        self._forget(liveness.busy(index), liveness.written[index])  # a live register has been put back

    def add(self, instruction: Instruction) -> None:
        check(instruction, self.target)
        self.replacements[-1].append(instruction)

    def emit(self, mnemonic: str, *operands: Any, **keywords: Any) -> None:
        self.replacements[-1].append(build(mnemonic, self.target, *operands, **keywords))

    def new_label(self, purpose: str) -> Label:
        name = f".L_{purpose}_{self.index}"
        while name in self.source.labels:
            name += "_"
        return Label(name)

    def place(self, label: Label) -> None:
        self.replacements[-1].append(label)

    def register(self, width: int = 1) -> Register:
        """Aligned registers: dead ones, else more for the kernel, else live ones that are put aside."""
        kept = sum(mask for _, mask, _ in self._kept.values())
        # A store may be slow to read a register that has just died, so those are left for last.
        recent = 0
        for read in self.source.liveness.read[max(self.index - 8, 0) : self.index]:
            recent |= read
        usable = self._most_registers - RESERVED_REGISTERS
        cheap = min(self._free_of_charge, usable)
        busy = self._busy
        choices = (
            (busy | kept | recent, cheap),
            (busy | kept, cheap),
            (busy, usable),
            (self._in_use, usable),
        )
        register = next(
            register
            for avoided, end in choices
            for register in map(Register, range(0, end - width + 1, width))
            if not mask_of(register, width) & avoided
        )
        if mask_of(register, width) & busy:
            self._spill(register, width)
        self._hold(mask_of(register, width))
        self._forget(mask_of(register, width))
        return register

    def kept(
        self, what: Hashable, fill: Callable[[Register], None], width: int = 1, sources: int = 0
    ) -> Register:
        """A register with a value that later instructions of the block share, until `sources` change."""
        if what not in self._kept:
            register = self.register(width)
            fill(register)
            self._kept[what] = register, mask_of(register, width), sources
        register, mask, _ = self._kept[what]
        self._hold(mask)
        return register

    def in_register(self, operand: Operand) -> Register:
        """An immediate or a uniform register, where an instruction takes only a thread's own."""
        if isinstance(operand, Register):
            return operand
        register = self.register()
        self.emit("MOV", register, operand)
        return register

    def predicate(self) -> Predicate:
        """A dead predicate, or else a live one that is saved here and restored after the instruction."""
        index = next(
            index
            for avoided in (self._busy, self._in_use)
            for index in range(TRUE_PREDICATE)
            if not register_mask("P", index) & avoided
        )
        if register_mask("P", index) & self._busy:
            saved = self.register()
            self.emit("P2R", saved, _PREDICATES, RZ, 1 << index)
            self._epilogue.insert(0, build("R2P", self.target, _PREDICATES, saved, 1 << index))
        self._hold(register_mask("P", index))
        return Predicate(index)

    def _spill(self, register: Register, width: int) -> None:
        """Below the deepest frame, which does not depend on what the kernel does with R1."""
        prologue, frames = self.prologue, round_up(self.source.stack, _SPILL_BYTES)

        def fill(top: UniformRegister) -> None:
            prologue.emit("LDCU", top, Constant(0, self.target.bank0.stack_pointer))

        self._spills += 1
        depth = frames + _SPILL_BYTES * self._spills
        if depth > targets.MAX_STACK_BYTES:
            raise Unsound("registers", "it needs a spare register, all are live, and the stack is full")
        self.stack = max(self.stack, depth)
        slot, size = Address(RZ, -depth, uniform=prologue.holding("stack", fill)), {"size": str(32 * width)}
        self.emit("STL", slot, register, modifiers=size)
        self._epilogue.insert(0, build("LDL", self.target, register, slot, modifiers=size))

    def _hold(self, mask: int) -> None:
        self._busy |= mask
        self._in_use |= mask

    def _forget(self, taken: int, changed: int = 0) -> None:
        """Kept values end when their registers are taken, or their sources change."""
        self._kept = {
            what: (register, mask, sources)
            for what, (register, mask, sources) in self._kept.items()
            if not mask & taken and not sources & changed
        }


def nth(register: Any, step: int) -> Any:
    """A later word of a wide operand. Every word of RZ is RZ."""
    return replace(register, index=register.index + step) if mask_of(register) else register


def _register_limit(program: TypedCode, registers: int) -> int:
    """The most registers a thread with which every block that can start on SM86 still can."""
    declared = prod(program.required_block) if program.required_block else program.max_threads
    threads = min(declared or targets.MAX_BLOCK_THREADS, targets.warps_that_fit(registers) * WARP_SIZE)
    counts = range(targets.MAX_REGISTERS, 0, -1)
    return next(count for count in counts if targets.warps_that_fit(count) * WARP_SIZE >= threads)
