"""What a bulk copy does with each piece at its destination: store it, or combine it with what is there."""

from __future__ import annotations

from dataclasses import dataclass

from wholeprog.simulator.engine.state import Space, Touch, Worker
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import Value
from wholeprog.simulator.opcodes.instructions.atomics import Atomic, perform_alone, update_for
from wholeprog.simulator.opcodes.instructions.transfers import PIECE, Transfer, move


@dataclass(frozen=True)
class Delivery:
    """`operation` and `type_name` are those of an atomic, or are empty for a plain store."""

    space: Space
    operation: str = ""
    type_name: str = ""

    def __str__(self) -> str:
        return f"{self.space.name}.{self.operation}.{self.type_name}"

    def deliver(self, worker: Worker, transfer: Transfer, address: Value, data: Value, size: Value) -> None:
        """`size` bytes, at most a piece, from the pointer `data`."""
        if not self.operation:
            move_some(worker, transfer, self.space, Touch.STORE, size, address, data)
            return
        bits, update = update_for(self.operation, self.type_name)
        atomic = Atomic(f"{self.operation}.{self.type_name}", self.space, bits, observed=False)
        for index in ir.counting(size // (bits // 8)):
            place = address + (index * (bits // 8)).to(address.type)
            operand = ir.Elements(data, ir.unsigned(bits))[index]
            perform_alone(worker, *transfer.names, atomic, update, place, operand)


def move_some(
    worker: Worker, transfer: Transfer, space: Space, touch: Touch, size: Value, address: Value, data: Value
) -> None:
    """A whole piece, or the start of one a byte at a time."""
    with ir.when(size == PIECE):
        move(worker, transfer, space, touch, PIECE, address, data)
    with ir.when(size != PIECE, rare=True):
        for byte in ir.counting(size):
            move(worker, transfer, space, touch, 1, address + byte.to(address.type), data + byte)
