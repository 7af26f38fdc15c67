"""How a computing opcode is declared, so that a modifier which it does not implement is never ignored."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import wraps
from typing import TypeVar

from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import Value
from wholeprog.simulator.opcodes.emitter import Op, Unit, Unsupported, Writer, emits

Choice = TypeVar("Choice")

INTEGER_TYPES = {
    f"{letter}{bits}": kind(bits)
    for letter, kind in (("U", ir.unsigned), ("S", ir.signed))
    for bits in (2, 4, 8, 16, 32, 64)
}


def computes(
    opcodes: str,
    unit: Unit,
    knows: str = "",
    *,
    swizzles: str = "",
    flops: int | Callable[[Mapping[str, str]], int] = 0,
) -> Callable[[Writer], Writer]:
    """Define opcodes that implement the modifier fields in `knows` and the swizzles of the roles named."""

    def define(write: Writer) -> Writer:
        @wraps(write)
        def checked(op: Op) -> None:
            for name, value in op.modifiers.items():
                if value and name not in knows.split():
                    raise Unsupported(f"{op.opcode}.{value}")
            for role in "abc":
                if op.has(role) and op.source(role).swizzle and role not in swizzles:
                    raise Unsupported(f"{op.opcode} with the operand selector .{op.source(role).swizzle}")
            write(op)

        emits(*opcodes.split(), unit=unit, flops=flops)(checked)
        return write

    return define


def flag(op: Op, name: str) -> bool:
    return bool(op.modifiers.get(name))


def pick(op: Op, name: str, choices: Mapping[str, Choice]) -> Choice:
    """What a modifier field's value stands for. A field that the form lacks has the value ""."""
    return _look_up(op, op.modifiers.get(name, ""), choices)


def pick_swizzle(op: Op, role: str, choices: Mapping[str, Choice]) -> Choice:
    return _look_up(op, op.source(role).swizzle, choices)


def _look_up(op: Op, value: str, choices: Mapping[str, Choice]) -> Choice:
    if value not in choices:
        raise Unsupported(f"{op.opcode}.{value}")
    return choices[value]


def refuse_results(op: Op, *roles: str) -> None:
    """For results that compilers always discard, and whose meaning is therefore unknown."""
    if not all(map(op.discards, roles)):
        raise Unsupported(f"{op.opcode} with a predicate result")


def refuse_predicate(op: Op, role: str, *, unless: bool) -> None:
    """For sources that compilers always set to one constant."""
    if op.has(role) and op.predicate(role).known != unless:
        raise Unsupported(f"{op.opcode} with a last predicate other than {'PT' if unless else '!PT'}")


def with_signs(op: Op, role: str, value: Value) -> Value:
    """A value with the operand's `|x|` and `-x` applied."""
    value = abs(value) if op.source(role).absolute else value
    return -value if op.source(role).negate else value


def part_of(word: Value, type_: ir.Type, place: int) -> Value:
    """A byte or half of a word, counted from the low end."""
    return (word >> type_.bits * place if place else word).to(type_)


def joined(*parts: Value) -> Value:
    """Bytes or halves in one word, the first at the low end."""
    word = ir.constant(ir.U32, 0)
    for place, part in enumerate(parts):
        word = word | part.bitcast(ir.unsigned(part.type.bits)).to(ir.U32) << part.type.bits * place
    return word


def limits_of(type_: ir.Type) -> tuple[int, int]:
    low = -(1 << type_.bits - 1) if type_.is_signed else 0
    return low, low + (1 << type_.bits) - 1


def saturated_to(value: Value, type_: ir.Type) -> Value:
    """The nearest integer that a narrower type holds."""
    low, high = limits_of(type_)
    return ir.minimum(ir.maximum(value, low) if value.type.is_signed else value, high).to(type_)
