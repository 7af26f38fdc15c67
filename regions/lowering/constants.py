"""Constant banks: where bank 0's words go, and loads for the operands that Blackwell lacks."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import replace
from functools import cache
from itertools import accumulate

from wholeprog.encoding.bank0 import header_layout
from wholeprog.encoding.offsets import byte_offsets
from wholeprog.encoding.sass import (
    URZ,
    Constant,
    Instruction,
    Predicate,
    Register,
    SpecialRegister,
    UniformPredicate,
    UniformRegister,
    operand_width,
)
from wholeprog.encoding.sass.flow import always_true
from wholeprog.encoding.targets import MAX_BANK_BYTES, RESERVED_SHARED_BYTES, Target, round_up
from wholeprog.regions.lowering.refusals import Unsound
from wholeprog.regions.lowering.rewriter import Rewriter, nth
from wholeprog.regions.lowering.tracing import AnyRegister, constant_term, known_place, moved
from wholeprog.regions.typed.addresses import TABLE_BANK
from wholeprog.regions.typed.code import TypedCode

WORD, PAIR = 4, 8

# Where ptxas gives these a uniform register for a constant, so does the lowering. The others get a load.
_TAKE_UNIFORMS = frozenset(
    "DADD DFMA DMUL DSETP FADD FFMA FMUL FSEL FSETP IADD3 IMAD IMNMX ISETP LEA LOP3 SEL".split()  # noqa: SIM905
)
_ROOM_FOR_OTHERS = 12  # uniform registers that hoisting leaves for the prologue's other values
_SHARED_SIZE = SpecialRegister("SR_SMEMSZ")
_PASSES = 8  # a guess at how often a loop runs, to rank constants

Word = Constant | UniformRegister


class Constants:
    """The constant reads of one kernel. The most used are loaded once, in the prologue.

    Attributes:
        shift: what is added to the offset of a parameter.
        needs_reserve: the kernel works out where SM86's reserved shared memory is, from its size.
    """

    def __init__(self, out: Rewriter) -> None:
        self._out = out
        self._old, self._new = out.source.target.bank0, out.target.bank0
        self._header = _header_words(out.source.target, out.target)
        self._hoisted: dict[Constant, UniformRegister] = {}
        self.shift = self._new.parameters - self._old.parameters
        self.needs_reserve = False

    def hoist(self) -> None:
        """Choose uniform registers for constants, a pair of neighbouring words at a time."""
        source, prologue = self._out.source, self._out.prologue
        sizes = _bank_sizes(source)
        weights: Counter[Constant] = Counter()
        words: dict[Constant, set[int]] = defaultdict(set)
        for instruction, depth in zip(source.instructions, _loop_depths(source), strict=True):
            if instruction.opcode not in _TAKE_UNIFORMS or moved(instruction):
                continue
            for role, operand in instruction.operands.items():
                if isinstance(operand, Constant):
                    pair = Constant(operand.bank, operand.offset // PAIR * PAIR)
                    end = operand.offset + WORD * operand_width(instruction, role, source.target)
                    offsets = range(operand.offset, end, WORD)
                    # A read that may be out of range stays where it is: it may never run.
                    if end <= min(pair.offset + PAIR, sizes[operand.bank]) and all(
                        self._only_moves(Constant(operand.bank, each)) for each in offsets
                    ):
                        weights[pair] += _PASSES**depth
                        words[pair].update(offsets)
        for pair, _ in weights.most_common():
            wanted = [Constant(pair.bank, offset) for offset in sorted(words[pair])]
            if register := prologue.take(len(wanted), below=prologue.limit - _ROOM_FOR_OTHERS):
                for load in _loads(register, [self._word(each) for each in wanted]):
                    prologue.emit(*load)
                self._hoisted |= {each: nth(register, step) for step, each in enumerate(wanted)}

    def uniform(self, offset: int, width: int = 1) -> UniformRegister:
        """A register that holds what the source's bank 0 has at `offset` of its header."""

        def fill(register: UniformRegister) -> None:
            for load in _loads(register, self._words(Constant(0, offset), width)):
                self._out.prologue.emit(*load)

        return self._out.prologue.holding(offset, fill, width)

    def shared_size(self) -> UniformRegister:
        """What SR_SMEMSZ says on SM86, where the reserved KiB is last. The kernel gets its own KiB there."""
        self.needs_reserve, prologue = True, self._out.prologue

        def fill(register: UniformRegister) -> None:
            prologue.emit("S2UR", register, _SHARED_SIZE)
            prologue.emit("UIADD3", register, register, -self._out.target.shared_base, URZ)

        return prologue.holding("shared size", fill)

    def lower(self, instruction: Instruction) -> Instruction | None:
        """The instruction with registers for its constants, or None if it only loads one and is done."""
        role = next((role for role, each in instruction.operands.items() if isinstance(each, Constant)), None)
        if role is None:
            return instruction
        constant, destination = instruction.operands[role], instruction.operands.get("d")
        assert isinstance(constant, Constant)
        width = operand_width(instruction, role, self._out.source.target)
        plain = Constant(constant.bank, constant.offset)
        if instruction.opcode in ("LDC", "ULDC"):
            self._lower_load(instruction, constant, width)
            return None
        if moved(instruction) and isinstance(destination, Register):
            self._load(destination, plain, 1, instruction.guard)
            return None
        register = self._register_for(instruction, plain, width)
        signs = {name: getattr(constant, name) for name in ("negate", "absolute", "invert", "swizzle")}
        return instruction.with_operands(**{role: replace(register, **signs)})

    def _register_for(self, instruction: Instruction, constant: Constant, width: int) -> AnyRegister:
        first, *others = self._words(constant, width)
        is_whole = isinstance(first, UniformRegister) and first.index % width == 0
        if instruction.opcode in _TAKE_UNIFORMS and is_whole and others in ([], [nth(first, 1)]):
            assert isinstance(first, UniformRegister)
            return first
        if always_true(instruction.guard):
            return self._out.kept((constant, width), lambda to: self._load(to, constant, width), width)
        register = self._out.register(width)
        self._load(register, constant, width, instruction.guard)
        return register

    def _load(
        self,
        to: AnyRegister,
        constant: Constant,
        width: int,
        guard: Predicate | UniformPredicate | None = None,
    ) -> None:
        for load in _loads(to, self._words(constant, width)):
            self._out.emit(*load, guard=guard)

    def _lower_load(self, load: Instruction, constant: Constant, width: int) -> None:
        destination, size = load.operands["d"], load.modifiers["size"]
        assert isinstance(destination, AnyRegister)
        if load.modifiers.get("mode", "IA") != "IA":
            raise Unsound("bank 0", "its index also chooses the bank, which may be bank 0")
        constant = known_place(self._out.source, self._out.index, constant)
        if constant.index is not None:
            place: Word = self._indexed(constant, constant.index)
        elif size in ("32", "64") and constant.offset % WORD == 0:
            self._load(destination, constant, width, load.guard)
            return
        else:
            within = constant.offset % WORD
            place = self._word(replace(constant, offset=constant.offset - within))
            if not isinstance(place, Constant):
                raise Unsound("bank 0", f"it reads part of a word that {self._out.target} has to compute")
            place = replace(place, offset=place.offset + within)
        opcode = "LDC" if load.opcode == "LDC" else "LDCU"
        self._out.emit(opcode, destination, place, guard=load.guard, modifiers={"size": size})

    def _indexed(self, constant: Constant, index: AnyRegister) -> Constant:
        """The parameters move as one, and the header's words apart: an index must be into the parameters."""
        if constant.bank != 0:
            return constant
        # `array[n - 1]` seems to start just below its array, among words that compiled code never reads.
        start = constant.offset + constant_term(self._out.source, self._out.index, index)
        if start < _compiled_header_end(self._out.source.target):
            raise Unsound(
                "bank 0",
                f"{index} may point into the header of bank 0, whose words lie in another order on "
                f"{self._out.target}; index from a parameter's offset ({self._old.parameters:#x} and up)",
            )
        return replace(constant, offset=constant.offset + self.shift)

    def _words(self, constant: Constant, width: int) -> list[Word]:
        each_word = (replace(constant, offset=constant.offset + WORD * step) for step in range(width))
        return [self._hoisted.get(each) or self._word(each) for each in each_word]

    def _only_moves(self, word: Constant) -> bool:
        if word.bank != 0 or word.offset >= self._old.parameters:
            return True
        old = self._old
        computed = (old.own_address, old.own_address + WORD, old.scratch_start, old.scratch_end)
        return word.offset in self._header and word.offset not in computed

    def _word(self, word: Constant) -> Word:
        """Where the lowered kernel finds the value that the source finds in one word."""
        if word.bank != 0:
            return word
        if word.offset >= self._old.parameters:
            if word.offset + self.shift >= MAX_BANK_BYTES:
                raise Unsound("bank 0", f"{word} would move past the end of the bank")
            return Constant(0, word.offset + self.shift)
        if word.offset not in self._header:
            raise Unsound(
                "bank 0", f"{word} is a word of the header that has no known place on {self._out.target}"
            )
        place = Constant(0, self._header[word.offset])
        if self._only_moves(word):
            return place
        if word.offset in (self._old.scratch_start, self._old.scratch_end):
            return self._scratch(place)
        part: UniformRegister = nth(self._own_address(), (word.offset - self._old.own_address) // WORD)
        return part

    def _own_address(self) -> UniformRegister:
        """The address to which the source adds a parameter's old offset, to point at it."""
        prologue = self._out.prologue
        correction = self.shift + self._old.own_address_bias - self._new.own_address_bias

        def fill(pair: UniformRegister) -> None:
            prologue.emit("LDCU.64", pair, Constant(0, self._new.own_address))
            prologue.emit("UIADD3.64", pair, pair, correction, URZ)

        return prologue.holding("own address", fill, 2)

    def _scratch(self, place: Constant) -> UniformRegister:
        """An offset into the target's reserved KiB, less the KiB that each access adds.

        A kernel that also finds the reserve from SR_SMEMSZ uses that offset in a KiB of its own.
        """
        prologue, instructions = self._out.prologue, self._out.source.instructions
        is_own = any(_SHARED_SIZE in each.operands.values() for each in instructions)
        size = self.shared_size() if is_own else URZ

        def fill(register: UniformRegister) -> None:
            prologue.emit("LDCU", register, place)
            prologue.emit("UIADD3", register, register, -RESERVED_SHARED_BYTES, size)

        return prologue.holding(place, fill)


def _loads(to: AnyRegister, words: list[Word]) -> list[tuple[str, AnyRegister, Word]]:
    """The mnemonics and operands that bring one or two words into registers."""
    load, move = ("LDC", "MOV") if isinstance(to, Register) else ("LDCU", "UMOV")
    first = words[0]
    is_aligned = isinstance(first, Constant) and first.offset % PAIR == 0
    if (
        isinstance(first, Constant)
        and is_aligned
        and words[1:] == [Constant(first.bank, first.offset + WORD)]
    ):
        return [(f"{load}.64", to, first)]
    return [
        (load if isinstance(word, Constant) else move, nth(to, at), word) for at, word in enumerate(words)
    ]


@cache
def _header_words(old: Target, new: Target) -> dict[int, int]:
    """For each word of one target's header, its offset in another's."""
    layout = header_layout(old)
    sizes = {member.name: member.sizeof() for member in layout.subcons}
    places = byte_offsets(header_layout(new))
    return {
        offset + step: places[name] + step
        for name, offset in byte_offsets(layout).items()
        for step in range(0, sizes[name], WORD)
    }


@cache
def _compiled_header_end(target: Target) -> int:
    """Where the last word of the header that compiled code reads ends. wholeprog's own words follow it."""
    return max(offset for offset in _header_words(target, target) if offset < target.bank0.printf_ring) + WORD


def _bank_sizes(program: TypedCode) -> Counter[int]:
    """How much of each bank is sure to be there."""
    sizes = Counter({each.bank: each.size for each in program.sections if each.bank is not None})
    sizes[TABLE_BANK] = max([sizes[TABLE_BANK], *(table.end for table in program.tables)])
    ends = (each.offset + each.size for each in program.parameters)
    sizes[0] = round_up(max(ends, default=program.target.bank0.parameters), WORD)
    return sizes


def _loop_depths(program: TypedCode) -> list[int]:
    """How many backward jumps span each instruction."""
    steps = [0] * (len(program) + 1)
    for index, successors in enumerate(program.flow.successors):
        for head in successors:
            if head <= index and program.instructions[index].opcode == "BRA":
                steps[head] += 1
                steps[index + 1] -= 1
    return list(accumulate(steps[:-1]))
