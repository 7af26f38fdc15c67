"""The few ways in which loading rewrites an instruction. Tests hold each against nvdisasm."""

from __future__ import annotations

from dataclasses import replace

from wholeprog.encoding.sass import (
    CodeOffset,
    Constant,
    FrozenDict,
    Immediate,
    Instruction,
    build,
    decode,
    encode,
)
from wholeprog.encoding.sass.control import CONTROL_MASK, DECODED_CONTROLS, ENCODED_CONTROLS
from wholeprog.encoding.sass.instruction import SCOREBOARDS
from wholeprog.encoding.sass.table import table_of
from wholeprog.encoding.targets import INSTRUCTION_BYTES, Target

_SCOREBOARD = SCOREBOARDS - 1
_SCOREBOARD_DELAY = 2  # cycles before the next instruction can see it set


def is_absolute(instruction: Instruction) -> bool:
    """Whether it is a call or a return whose destination is a device address."""
    return instruction.opcode in ("CALL", "RET") and instruction.modifiers["mode"] == "ABS"


class PatchedCode:
    """Machine code that is being rewritten. Every place in it is a byte offset."""

    def __init__(self, code: bytes, target: Target) -> None:
        self._bytes = bytearray(code)
        self.target = target

    def __bytes__(self) -> bytes:
        return bytes(self._bytes)

    def __len__(self) -> int:
        return len(self._bytes)

    def __getitem__(self, at: int) -> Instruction:
        return decode(self._word(at), self.target, at)

    def __setitem__(self, at: int, instruction: Instruction) -> None:
        self._set_word(at, encode(instruction, self.target, at))

    def _word(self, at: int) -> int:
        return int.from_bytes(self._bytes[at : at + INSTRUCTION_BYTES], "little")

    def _set_word(self, at: int, word: int) -> None:
        self._bytes[at : at + INSTRUCTION_BYTES] = word.to_bytes(INSTRUCTION_BYTES, "little")

    def extend(self, code: bytes) -> None:
        self._bytes += code

    def remove(self, at: int) -> None:
        self[at] = build("NOP", self.target, control=self[at].control)

    def jump_instead(self, at: int, destination: int) -> None:
        """Turn a call into a branch that is taken by the same threads."""
        call = self[at]
        self[at] = build(
            "BRA",
            self.target,
            guard=call.guard,
            control=call.control,
            ps=call.operands["ps"],
            target=CodeOffset(destination),
        )

    def set_immediate(self, at: int, value: int) -> None:
        """Give a MOV or UMOV of an immediate the low 32 bits of a value."""
        self[at] = self[at].with_operands(a=Immediate(value & 0xFFFF_FFFF))

    def make_relative(self, at: int, destination: int) -> None:
        """Turn CALL.ABS or RET.ABS into the .REL form, which adds its register, if any, to `destination`."""
        old = self[at]
        kept = {role: operand for role, operand in old.operands.items() if role != "b"}
        operands = FrozenDict({**kept, "target": CodeOffset(destination)})
        self[at] = replace(old.with_modifiers(mode="REL"), operands=operands)

    def load_instead(self, at: int, bank: int, offset: int) -> None:
        """Turn a MOV or UMOV of an immediate into a load of the same register, which the next one awaits."""
        move = self[at]
        uniform_load = "LDCU" if "LDCU" in table_of(self.target).opcodes else "ULDC"
        opcode, control = "LDC" if move.opcode == "MOV" else uniform_load, move.control
        assert control is not None
        if opcode != "ULDC":  # Its latency is fixed, and that of the others is not.
            control = replace(control, write=_SCOREBOARD, stall=max(control.stall, _SCOREBOARD_DELAY))
            self._wait_at(at + INSTRUCTION_BYTES)
        operands = move.operands["d"], Constant(bank, offset)
        self[at] = build(opcode, self.target, *operands, guard=move.guard, control=control)

    def _wait_at(self, at: int) -> None:
        """The instruction there may be any, even one that the table lacks."""
        word = self._word(at)
        control = DECODED_CONTROLS[word & CONTROL_MASK]
        waiting = replace(control, wait=control.wait | (1 << _SCOREBOARD))
        self._set_word(at, (word & ~CONTROL_MASK) | ENCODED_CONTROLS[waiting])
