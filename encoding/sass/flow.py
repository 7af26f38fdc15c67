"""Which instruction can follow which. Instructions are named by their index."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from wholeprog.encoding.sass.instruction import Instruction
from wholeprog.encoding.sass.operands import (
    TRUE_PREDICATE,
    CodeOffset,
    Label,
    Operand,
    Predicate,
    Register,
    UniformPredicate,
    UniformRegister,
)
from wholeprog.encoding.targets import INSTRUCTION_BYTES
from wholeprog.errors import SassError

INDIRECT_JUMPS = frozenset({"BRX", "BRXU"})
JUMPS = INDIRECT_JUMPS | {"BRA"}
TRANSFERS = JUMPS | {"CALL", "RET", "EXIT", "BPT"}
_ASKS_ABOUT_DIVERGENCE = frozenset({"DIV", "CONV"})


@dataclass(frozen=True, eq=False)
class ControlFlow:
    """A graph over instructions. A call leads into its callee, and a return to wherever that was called.

    Attributes:
        calls: the functions that each call may enter. The call returns to the index after its own.
        returns: the RET instructions.
        unresolved: the indirect jumps and calls whose targets are unknown. They lead nowhere.
        runs_off: the instructions after which the end of the code is reached.
    """

    successors: tuple[tuple[int, ...], ...]
    calls: Mapping[int, tuple[int, ...]]
    returns: frozenset[int]
    unresolved: frozenset[int]
    runs_off: frozenset[int]

    @cached_property
    def predecessors(self) -> tuple[tuple[int, ...], ...]:
        found: list[list[int]] = [[] for _ in self.successors]
        for index, successors in enumerate(self.successors):
            for successor in successors:
                found[successor].append(index)
        return tuple(map(tuple, found))

    @cached_property
    def blocks(self) -> tuple[range, ...]:
        """The basic blocks, in order."""
        starts = [
            index
            for index, predecessors in enumerate(self.predecessors)
            if predecessors != (index - 1,) or self.successors[index - 1] != (index,)
        ]
        return tuple(range(start, stop) for start, stop in pairwise([*starts, len(self.successors)]))

    @cached_property
    def reachable(self) -> frozenset[int]:
        return frozenset(_closure([0] if self.successors else [], self.successors.__getitem__))


def always_true(operand: Operand) -> bool:
    is_predicate = isinstance(operand, Predicate | UniformPredicate)
    return is_predicate and operand.index == TRUE_PREDICATE and not operand.negate  # type: ignore[union-attr]


def is_indirect(instruction: Instruction) -> bool:
    """Whether a jump or call takes its destination from a register."""
    if instruction.opcode == "CALL":
        return any(isinstance(each, Register | UniformRegister) for each in instruction.operands.values())
    return instruction.opcode in INDIRECT_JUMPS


def is_disguised_jump(instructions: Sequence[Instruction | None], index: int, target: int) -> bool:
    """ptxas leaves long loops on SM86 with `@P CALL next; BRA head; next:`, a call that never returns."""
    call, skipped = instructions[index], instructions[index + 1] if target == index + 2 else None
    return bool(call and skipped and skipped.opcode == "BRA" and may_fall_through(call))


def control_flow(
    instructions: Sequence[Instruction | None],
    labels: Mapping[str, int] | None = None,
    indirect: Mapping[int, Iterable[int]] | None = None,
) -> ControlFlow:
    """`labels` gives each label's index, and `indirect` the targets of jumps and calls through a register.

    None stands for an instruction that is not known. It is unresolved, as a jump to an unknown place is.
    """
    count = len(instructions)
    successors: list[tuple[int, ...]] = [(index + 1,) for index in range(count)]
    calls, returns, unresolved = {}, set(), set()
    for index, instruction in enumerate(instructions):
        if instruction is None:
            successors[index] = ()
            unresolved.add(index)
            continue
        if instruction.opcode not in TRANSFERS:
            continue
        targets: tuple[int, ...] = ()
        if is_indirect(instruction):
            targets = tuple((indirect or {}).get(index, ()))
            if not targets:
                unresolved.add(index)
        elif instruction.opcode in ("BRA", "CALL"):
            targets = (_target_index(instruction, index, labels or {}, count),)
        if instruction.opcode == "RET":
            returns.add(index)
        if instruction.opcode == "CALL" and not (
            len(targets) == 1 and is_disguised_jump(instructions, index, targets[0])
        ):
            calls[index] = targets
        successors[index] = tuple(dict.fromkeys(targets + (index + 1,) * may_fall_through(instruction)))

    runs_off = {index for index, following in enumerate(successors) if count in following}
    for index in runs_off:
        successors[index] = tuple(each for each in successors[index] if each != count)
    for index, points in _return_points(successors, calls, returns).items():
        successors[index] = tuple(dict.fromkeys((*successors[index], *points)))
    return ControlFlow(
        tuple(successors), calls, frozenset(returns), frozenset(unresolved), frozenset(runs_off)
    )


def may_fall_through(instruction: Instruction) -> bool:
    """Whether some thread may go straight on to the next instruction."""
    if instruction.opcode not in TRANSFERS:
        return True
    conditions = [
        each for each in instruction.operands.values() if isinstance(each, Predicate | UniformPredicate)
    ]
    if not all(map(always_true, (instruction.guard, *conditions))):
        return True
    if instruction.opcode == "BPT":
        return "TRAP" not in instruction.modifiers.values()
    return not _ASKS_ABOUT_DIVERGENCE.isdisjoint(instruction.modifiers.values())


def _target_index(instruction: Instruction, index: int, labels: Mapping[str, int], count: int) -> int:
    target = instruction.operands.get("target")
    where = f"{instruction.opcode} at {index * INSTRUCTION_BYTES:#x}"
    if isinstance(target, Label) and target.name in labels:
        return labels[target.name]
    if not isinstance(target, CodeOffset):
        raise SassError(f"{where} goes to {target}, which is not a place in this code")
    if target.offset % INSTRUCTION_BYTES or not 0 <= target.offset <= count * INSTRUCTION_BYTES:
        raise SassError(
            f"{where} goes to {target}, which is not the start of an instruction in "
            f"{count * INSTRUCTION_BYTES:#x} bytes of code"
        )
    return target.offset // INSTRUCTION_BYTES


def _return_points(
    successors: Sequence[tuple[int, ...]], calls: Mapping[int, tuple[int, ...]], returns: set[int]
) -> dict[int, list[int]]:
    """For each RET, the instructions that follow the calls of its function."""
    count = len(successors)

    def within_function(index: int) -> Iterable[int]:
        return range(index + 1, min(index + 2, count)) if index in calls else successors[index]

    entries = {entry for targets in calls.values() for entry in targets if entry < count}
    exits = {entry: _closure([entry], within_function) & returns for entry in entries}
    points: dict[int, list[int]] = {}
    for call, targets in calls.items():
        for index in {index for entry in targets for index in exits.get(entry, ())}:
            points.setdefault(index, []).extend(within_function(call))
    return points


def _closure(starts: Iterable[int], following: Callable[[int], Iterable[int]]) -> set[int]:
    seen = set(starts)
    waiting = list(seen)
    while waiting:
        for index in following(waiting.pop()):
            if index not in seen:
                seen.add(index)
                waiting.append(index)
    return seen
