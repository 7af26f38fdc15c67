"""Sets of registers of every file, as the bits of one integer, and which of them are live."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from wholeprog.encoding.sass import accesses
from wholeprog.encoding.sass.flow import ControlFlow, always_true
from wholeprog.encoding.sass.instruction import Access, Instruction, RegisterFile
from wholeprog.encoding.sass.operands import Immediate
from wholeprog.encoding.targets import Target

# The bits that each file takes.
_BITS: dict[RegisterFile, range] = {
    "P": range(8),
    "UP": range(8, 16),
    "B": range(16, 32),
    "R": range(32, 288),
    "UR": range(288, 544),
}
FILE_MASKS = {file: (1 << bits.stop) - (1 << bits.start) for file, bits in _BITS.items()}


def register_mask(file: RegisterFile, index: int, count: int = 1) -> int:
    return (1 << count) - 1 << _BITS[file].start + index


def access_mask(access: Access) -> int:
    return register_mask(access.file, access.index, access.count)


def members(mask: int) -> Iterator[tuple[RegisterFile, int]]:
    for file, bits in _BITS.items():
        rest = (mask & FILE_MASKS[file]) >> bits.start
        yield from ((file, index) for index in range(rest.bit_length()) if rest >> index & 1)


def register_names(mask: int) -> str:
    return ", ".join(f"{file}{index}" for file, index in members(mask))


def registers_requested(instructions: Iterable[Instruction]) -> int:
    """The most that USETMAXREG gives a warp, which may be more than its kernel starts with; or 0."""
    requests = (each.operands["a"] for each in instructions if each.opcode == "USETMAXREG")
    return max((each.bits for each in requests if isinstance(each, Immediate)), default=0)


def flow_backwards(flow: ControlFlow, added: Sequence[int], removed: Sequence[int]) -> list[int]:
    """The least sets such that each instruction's is `added`, and its successors' without `removed`."""
    before = [0] * len(added)
    changed = True
    while changed:
        changed = False
        for index in reversed(range(len(added))):
            after = 0
            for successor in flow.successors[index]:
                after |= before[successor]
            found = added[index] | after & ~removed[index]
            if found != before[index]:
                before[index], changed = found, True
    return before


@dataclass(frozen=True, eq=False)
class Liveness:
    """For each instruction, masks of the registers whose values some path still reads.

    This is one thread's view. A warp shares its uniform registers, so where it has diverged, one that is
    dead on this path may be live on another.
    """

    before: Sequence[int]
    after: Sequence[int]
    read: Sequence[int]
    written: Sequence[int]

    def busy(self, index: int) -> int:
        """What an instruction touches or must preserve: every other register is free as a temporary."""
        return self.before[index] | self.after[index] | self.written[index]


def liveness(instructions: Sequence[Instruction], flow: ControlFlow, target: Target) -> Liveness:
    """A guarded write does not end a value's life, and a jump to an unknown place keeps everything alive."""
    read, written = [0] * len(instructions), [0] * len(instructions)
    for index, instruction in enumerate(instructions):
        for access in accesses(instruction, target):
            (written if access.written else read)[index] |= access_mask(access)
    return liveness_of_masks(flow, read, written, [always_true(each.guard) for each in instructions])


def liveness_of_masks(
    flow: ControlFlow, read: Sequence[int], written: Sequence[int], unguarded: Sequence[bool]
) -> Liveness:
    """As `liveness`, for a caller that already knows what each instruction reads and writes."""
    everything = sum(FILE_MASKS.values())
    escaping = [everything * (index in flow.unresolved) for index in range(len(read))]
    replaced = [mask * always for mask, always in zip(written, unguarded, strict=True)]
    before = flow_backwards(flow, [a | b for a, b in zip(read, escaping, strict=True)], replaced)
    after = escaping
    for index, successors in enumerate(flow.successors):
        for successor in successors:
            after[index] |= before[successor]
    return Liveness(before, after, read, written)
