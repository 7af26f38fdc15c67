"""Moves, selections, and the traffic between predicates and registers."""

from __future__ import annotations

from wholeprog.encoding.sass.operands import TRUE_PREDICATE, Immediate
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import U32, Value
from wholeprog.simulator.opcodes.emitter import Op, Unit
from wholeprog.simulator.opcodes.semantics.definition import computes, pick, pick_swizzle
from wholeprog.simulator.opcodes.semantics.integers import WIDTHS

BYTE_SHIFTS = {"": 0, "B0": 0, "B1": 8, "B2": 16, "B3": 24}


@computes("MOV UMOV", Unit.INTEGER, "size spill")
def move(op: Op) -> None:
    """.SPILL parks a uniform register in a thread's own, for R2UR.FILL to take back."""
    for part in range(pick(op, "size", WIDTHS).bits // 32):
        op.write("d", op.raw("a", part=part), part)


@computes("SEL USEL", Unit.INTEGER, "size")
def choose(op: Op) -> None:
    for part in range(pick(op, "size", WIDTHS).bits // 32):
        op.write("d", ir.select(op.predicate("ps"), op.raw("a", part=part), op.raw("b", part=part)), part)


def masked_predicates(op: Op) -> tuple[list[int], Value]:
    """The predicates that the mask may name, and the mask."""
    if op.kind("mask") is not Immediate:
        return list(range(TRUE_PREDICATE)), op.raw("mask") & 255
    mask = op.literal("mask") & 255
    return [index for index in range(TRUE_PREDICATE) if mask >> index & 1], ir.constant(U32, mask)


@computes("P2R UP2UR", Unit.INTEGER, "byte")
def save_predicates(op: Op) -> None:
    """`a`, with the masked bits of one byte taken from the predicates."""
    (indices, mask), shift = masked_predicates(op), pick(op, "byte", BYTE_SHIFTS)
    packed = ir.constant(U32, 0)
    for index in indices:
        packed = packed | op.predicate_at(index, uniform=op.opcode == "UP2UR").to(U32) << index
    op.write("d", op.raw("a") & ~(mask << shift) | (packed & mask) << shift)


@computes("R2P UR2UP", Unit.INTEGER, swizzles="a")
def restore_predicates(op: Op) -> None:
    (indices, mask), uniform = masked_predicates(op), op.opcode == "UR2UP"
    byte = op.raw("a") >> pick_swizzle(op, "a", BYTE_SHIFTS)
    for index in indices:
        value = byte & 1 << index != 0
        if mask.known is None:
            value = ir.select(mask & 1 << index != 0, value, op.predicate_at(index, uniform=uniform))
        op.write_predicate_at(index, value, uniform=uniform)
