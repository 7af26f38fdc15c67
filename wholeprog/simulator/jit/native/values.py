"""Values whose operators append LLVM instructions to the function being written.

A scalar mixes freely with a vector, and a Python number with either. Otherwise types must agree exactly.
LLVM's rules hold: a shift by the width or more, and a division by zero, are undefined.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypeAlias

from wholeprog.simulator.jit.native.types import BOOL, POINTER, S64, U32, U64, Type

Operand: TypeAlias = "Value | int | float"


class Body:
    """The text of one function so far, and what it refers to."""

    def __init__(self) -> None:
        self.allocas: list[str] = []
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}  # an ordered set: the text is a cache key
        self.callees: dict[str, Any] = {}  # the routines of `functions.py` that it calls, by name
        self.depth = 0  # of nested branches and loops
        # If set, it may supply an operation's result in place of an instruction. `ramps.py` has one.
        self.simplifier: Callable[..., Value | None] | None = None
        self._names = 0

    def fresh(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}{self._names}"


class _Writing(threading.local):
    body: Body


writing = _Writing()


def emit(line: str) -> None:
    writing.body.lines.append(line)


def compute(type_: Type, expression: str) -> Value:
    name = writing.body.fresh("%v")
    emit(f"{name} = {expression}")
    return Value(type_, name)


class Value:
    """An SSA value or a constant. `known` is a scalar integer constant's number."""

    def __init__(self, type_: Type, name: str, known: int | None = None) -> None:
        self.type = type_
        self._name = name
        self.known = known

    @property
    def name(self) -> str:
        return self._name

    def __str__(self) -> str:
        return f"{self.type.text} {self.name}"

    def __bool__(self) -> NoReturn:
        raise TypeError("a native value has no truth while code is being written; use `when` or `select`")

    def to(self, type_: Type) -> Value:
        """Convert each element by value. A float out of an integer's range saturates, and NaN gives 0."""
        source, result = self.type, type_.vector(self.type.lanes)
        if source.text == result.text:
            return self.bitcast(result)
        if self.known is not None and not result.is_float:
            return constant(result, self.known)
        if source.is_float and not result.is_float:
            conversion = "fptosi" if result.is_signed else "fptoui"
            return call_intrinsic(f"{conversion}.sat.{result.mangled}.{source.mangled}", result, self)
        if source.is_float:
            conversion = "fpext" if result.bits > source.bits else "fptrunc"
        elif result.is_float:
            conversion = "sitofp" if source.is_signed else "uitofp"
        elif result.bits < source.bits:
            conversion = "trunc"
        else:
            conversion = "sext" if source.is_signed else "zext"
        return compute(result, f"{conversion} {self} to {result.text}")

    def bitcast(self, type_: Type) -> Value:
        """The same bits as another type. A scalar type as wide as the elements keeps the lanes."""
        if not type_.lanes and type_.bits == self.type.bits:
            type_ = type_.vector(self.type.lanes)
        if type_ == self.type:
            return self
        if type_.text != self.type.text:
            return compute(type_, f"bitcast {self} to {type_.text}")
        return Value(type_, self.name) if self.known is None else constant(type_, self.known)

    def spread(self, lanes: int) -> Value:
        """A scalar in every lane. A vector stays as it is."""
        if self.type.lanes == lanes:
            return self
        if self.type.lanes:
            raise TypeError(f"{self.type.text} does not have {lanes} lanes")
        if self.known is not None:
            return constant(self.type.vector(lanes), self.known)
        single = self.type.vector(1)
        return shuffle(compute(single, f"insertelement {single.text} poison, {self}, i32 0"), [0] * lanes)

    def __getitem__(self, lane: Value | int) -> Value:
        """One lane. A scalar stands for all of them."""
        if not self.type.lanes:
            return self
        return compute(self.type.scalar, f"extractelement {self}, {as_value(lane, U32)}")

    def with_lane(self, lane: Value | int, element: Operand) -> Value:
        element = as_value(element, self.type)
        return compute(self.type, f"insertelement {self}, {element}, {as_value(lane, U32)}")

    def __add__(self, other: Operand) -> Value:
        """A pointer advances by bytes."""
        if self.type != POINTER:
            return _arithmetic(self, other, "add", "add", "fadd")
        if isinstance(other, int):  # a member's offset, which is most of all that is written
            return compute(POINTER, f"getelementptr i8, {self}, i64 {S64.spell(other)}") if other else self
        offset = as_value(other, S64)
        if offset.known == 0:
            return self
        return compute(POINTER, f"getelementptr i8, {self}, {offset.to(U64)}")

    def __radd__(self, other: float) -> Value:
        return self + other

    def __sub__(self, other: Operand) -> Value:
        return _arithmetic(self, other, "sub", "sub", "fsub")

    def __rsub__(self, other: float) -> Value:
        return as_value(other, self.type) - self

    def __mul__(self, other: Operand) -> Value:
        return _arithmetic(self, other, "mul", "mul", "fmul")

    def __rmul__(self, other: float) -> Value:
        return self * other

    def __truediv__(self, other: Operand) -> Value:
        return _arithmetic(self, other, floating="fdiv")

    def __rtruediv__(self, other: float) -> Value:
        return as_value(other, self.type) / self

    def __floordiv__(self, other: Operand) -> Value:
        """Signed division truncates, as in C."""
        return _arithmetic(self, other, "udiv", "sdiv")

    def __mod__(self, other: Operand) -> Value:
        return _arithmetic(self, other, "urem", "srem")

    def __and__(self, other: Operand) -> Value:
        return _arithmetic(self, other, "and", "and")

    def __or__(self, other: Operand) -> Value:
        return _arithmetic(self, other, "or", "or")

    def __xor__(self, other: Operand) -> Value:
        return _arithmetic(self, other, "xor", "xor")

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __lshift__(self, amount: Value | int) -> Value:
        return _arithmetic(self, as_value(amount, self.type).to(self.type), "shl", "shl")

    def __rlshift__(self, number: int) -> Value:
        return as_value(number, self.type) << self

    def __rshift__(self, amount: Value | int) -> Value:
        return _arithmetic(self, as_value(amount, self.type).to(self.type), "lshr", "ashr")

    def __rrshift__(self, number: int) -> Value:
        return as_value(number, self.type) >> self

    def __invert__(self) -> Value:
        return self ^ -1

    def __neg__(self) -> Value:
        return compute(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __abs__(self) -> Value:
        if self.type.is_float:
            return intrinsic("fabs", self)
        return select(self < 0, -self, self)

    # As in C, a comparison with NaN is false, except for `!=`.
    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return _compare(self, other, "eq", "eq", "oeq")

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return _compare(self, other, "ne", "ne", "une")

    def __lt__(self, other: Operand) -> Value:
        return _compare(self, other, "ult", "slt", "olt")

    def __le__(self, other: Operand) -> Value:
        return _compare(self, other, "ule", "sle", "ole")

    def __gt__(self, other: Operand) -> Value:
        return _compare(self, other, "ugt", "sgt", "ogt")

    def __ge__(self, other: Operand) -> Value:
        return _compare(self, other, "uge", "sge", "oge")


class Deferred(Value):
    """A value that is computed where it is first used, and so not at all on a path that does not use it."""

    def __init__(self, type_: Type, write: Callable[[], Value]) -> None:
        super().__init__(type_, "")
        self._write = write

    @property
    def name(self) -> str:
        return self.evaluate()

    def evaluate(self) -> str:
        name = self._name or self._write().name
        if unconditional():
            self._name = name
        return name


def unconditional() -> bool:
    """Whether the code being written now comes before all that follows, being in no branch or loop."""
    return writing.body.depth == 0


def constant(type_: Type, number: float) -> Value:
    literal = type_.spell(number)
    if type_.lanes:
        return Value(type_, f"splat ({type_.scalar.text} {literal})")
    if type_.kind in ("float", "pointer"):
        return Value(type_, literal)
    return Value(type_, literal, int(literal) if type_.is_signed else int(literal) % (1 << type_.bits))


def constant_vector(type_: Type, numbers: Iterable[float]) -> Value:
    elements = [f"{type_.scalar.text} {type_.spell(number)}" for number in numbers]
    return Value(type_.vector(len(elements)), f"<{', '.join(elements)}>")


def as_value(operand: Operand, type_: Type) -> Value:
    """A Python number becomes a scalar of the type."""
    return operand if isinstance(operand, Value) else constant(type_.scalar, operand)


def alike(*operands: Operand) -> list[Value]:
    """The operands with one type and one number of lanes. Numbers alone are taken as U32."""
    types = [operand.type for operand in operands if isinstance(operand, Value)] or [U32]
    if any((other.kind, other.bits) != (types[0].kind, types[0].bits) for other in types):
        raise TypeError(f"operands differ in type: {types}")
    common = max(types, key=lambda type_: type_.lanes)
    return [
        operand.spread(common.lanes) if isinstance(operand, Value) else constant(common, operand)
        for operand in operands
    ]


def select(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    first, second = alike(chosen, otherwise)
    if condition.known is not None:
        return first if condition.known else second
    lanes = max(condition.type.lanes, first.type.lanes)
    first, second = first.spread(lanes), second.spread(lanes)
    return compute(first.type, f"select {condition}, {first}, {second}")


def shuffle(source: Value, lanes: Sequence[int], second: Value | None = None) -> Value:
    """Lanes picked by constant numbers. Those of `second` are numbered after those of `source`."""
    other = f"{source.type.text} poison" if second is None else second
    picks = constant_vector(U32, lanes)
    return compute(source.type.vector(len(lanes)), f"shufflevector {source}, {other}, {picks}")


def call_intrinsic(name: str, result: Type, *arguments: Value) -> Value:
    """`llvm.<name>`, with its type suffixes written out."""
    parameters = ", ".join(argument.type.text for argument in arguments)
    writing.body.declarations[f"declare {result.text} @llvm.{name}({parameters})"] = None
    return compute(result, f"call {result.text} @llvm.{name}({', '.join(map(str, arguments))})")


def intrinsic(name: str, *operands: Operand) -> Value:
    """An intrinsic whose operands and result share a type: "fma", "sqrt", "ctpop", "fshl", "floor"..."""
    if (simple := _simplified(name, operands)) is not None:
        return simple
    values = alike(*operands)
    return call_intrinsic(f"{name}.{values[0].type.mangled}", values[0].type, *values)


def _simplified(operation: str, operands: Sequence[Operand]) -> Value | None:
    if writing.body.simplifier is None:
        return None
    type_ = next(operand.type for operand in operands if isinstance(operand, Value))
    return writing.body.simplifier(operation, *(as_value(operand, type_) for operand in operands))


def _opcode(type_: Type, unsigned: str, signed: str, floating: str) -> str:
    opcode = floating if type_.is_float else signed if type_.is_signed else unsigned
    if not opcode:
        raise TypeError(f"no such operator for {type_}")
    return opcode


def _arithmetic(
    left: Value, right: Operand, unsigned: str = "", signed: str = "", floating: str = ""
) -> Value:
    if (simple := _simplified(unsigned, (left, right))) is not None:
        return simple
    left, right = alike(left, right)
    return compute(left.type, f"{_opcode(left.type, unsigned, signed, floating)} {left}, {right.name}")


def _compare(left: Value, right: Operand, unsigned: str, signed: str, floating: str) -> Value:
    if (simple := _simplified(unsigned, (left, right))) is not None:
        return simple
    left, right = alike(left, right)
    opcode = f"{'fcmp' if left.type.is_float else 'icmp'} {_opcode(left.type, unsigned, signed, floating)}"
    return compute(BOOL.vector(left.type.lanes), f"{opcode} {left}, {right.name}")
