"""Functions, their variables and their control flow."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

from wholeprog.cache import cache_key
from wholeprog.simulator.jit.native.structs import Struct, load, store
from wholeprog.simulator.jit.native.types import POINTER, U32, Type
from wholeprog.simulator.jit.native.values import Body, Operand, Value, as_value, compute, emit, writing

Parameter: TypeAlias = Type | type[Struct]
Argument: TypeAlias = Value | Struct | int | float

# Without these LLVM splits 512-bit vectors on CPUs that have them.
_ATTRIBUTES = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'


@dataclass(frozen=True)
class FunctionText:
    """The IR of a module that defines one function, and the routines that it calls."""

    name: str
    text: str
    callees: tuple[Routine, ...]


@dataclass(frozen=True, eq=False)
class Routine:
    """A native function that is compiled once, when first needed. Calling it writes a call.

    One with an empty name is named after its text, and cannot be called.
    """

    name: str
    result: Type | None
    parameters: tuple[Parameter, ...]
    write: Callable[..., Operand | None]

    def __call__(self, *arguments: Argument) -> Value:
        types = [_type_of(parameter) for parameter in self.parameters]
        values = ", ".join(str(_pass(*pair)) for pair in zip(arguments, types, strict=True))
        signature = f'{_spell(self.result)} @"{self.name}"'
        writing.body.callees[self.name] = self
        writing.body.declarations[f"declare {signature}({', '.join(each.text for each in types)})"] = None
        if self.result is None:
            emit(f"call {signature}({values})")
            return as_value(0, U32)
        return compute(self.result, f"call {signature}({values})")

    def source(self) -> FunctionText:
        writing.body = body = Body()
        types = [_type_of(parameter) for parameter in self.parameters]
        values = [Value(type_, f"%argument{position}") for position, type_ in enumerate(types)]
        arguments = [
            value if isinstance(parameter, Type) else parameter(value)
            for value, parameter in zip(values, self.parameters, strict=True)
        ]
        result = self.write(*arguments)
        if self.result is None:
            give()
        elif result is not None:
            give(_pass(result, self.result))
        lines = "\n".join([*body.allocas, *body.lines, "unreachable"])
        name = self.name or cache_key(lines)[:32]
        header = f'define {_spell(self.result)} @"{name}"({", ".join(map(str, values))}) {_ATTRIBUTES} {{'
        return FunctionText(
            name, "\n".join([*body.declarations, header, lines, "}"]), tuple(body.callees.values())
        )


def routine(result: Type | None, *parameters: Parameter, name: str = "") -> Callable[[Any], Routine]:
    """Makes a `Routine` of a function that writes its body. One made by a factory needs a distinct `name`."""

    def define(write: Callable[..., Operand | None]) -> Routine:
        default = f"{write.__module__.rpartition('.')[2]}.{write.__name__}"
        return Routine(name or default, result, parameters, write)

    return define


def give(result: Operand | None = None) -> None:
    """Return from the function. A Python number is a U32."""
    _end_block("ret void" if result is None else f"ret {as_value(result, U32)}")


def call_through(function: Value, arguments: Sequence[Value]) -> Value:
    """Call through a pointer to a function whose result is a U32."""
    return compute(U32, f"call i32 {function.name}({', '.join(map(str, arguments))})")


def tail_call(function: Value, arguments: Sequence[Value]) -> None:
    """Jump to a function with this one's signature, whose result is a U32."""
    give(compute(U32, f"musttail call i32 {function.name}({', '.join(map(str, arguments))})"))


def scratch(size: int) -> Value:
    """A pointer to bytes on the stack."""
    name = writing.body.fresh("%s")
    writing.body.allocas.append(f"{name} = alloca [{size} x i8], align {min(size & -size, 64)}")
    return Value(POINTER, name)


class Variable(Value):
    """A value that can be `set`, in branches and loops too. Each use reads what it holds at that point."""

    def __init__(self, initial: Operand, type_: Type = U32) -> None:
        first = as_value(initial, type_)
        super().__init__(first.type, writing.body.fresh("%s"))
        writing.body.allocas.append(f"{self._name} = alloca {self.type.text}")
        self.set(first)

    @property
    def name(self) -> str:
        return self.get().name

    def get(self) -> Value:
        return load(Value(POINTER, self._name), self.type)

    def set(self, value: Operand) -> None:
        store(Value(POINTER, self._name), _pass(value, self.type))


@contextmanager
def when(condition: Value, *, rare: bool = False) -> Iterator[None]:
    """`with when(x > 0):` is `if`. A `rare` branch is laid out away from the hot path."""
    inside, after = writing.body.fresh("then"), writing.body.fresh("after")
    weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' if rare else ""
    emit(f"br {condition}, label %{inside}, label %{after}{weights}")
    emit(f"{inside}:")
    writing.body.depth += 1
    yield
    writing.body.depth -= 1
    emit(f"br label %{after}")
    emit(f"{after}:")


@dataclass(frozen=True)
class NativeLoop:
    top: str
    after: str

    def leave(self) -> None:
        _end_block(f"br label %{self.after}")

    def leave_if(self, condition: Value) -> None:
        with when(condition):
            self.leave()

    def again(self) -> None:
        _end_block(f"br label %{self.top}")


@contextmanager
def forever() -> Iterator[NativeLoop]:
    loop = NativeLoop(writing.body.fresh("loop"), writing.body.fresh("after"))
    emit(f"br label %{loop.top}")
    emit(f"{loop.top}:")
    writing.body.depth += 1
    yield loop
    writing.body.depth -= 1
    emit(f"br label %{loop.top}")
    emit(f"{loop.after}:")


def counting(count: Value | int) -> Iterator[Value]:
    """`for index in counting(n):` is a loop at run time: its body is written once."""
    limit = as_value(count, U32)
    index = Variable(0, limit.type)
    with forever() as loop:
        loop.leave_if(index >= limit)
        yield index.get()
        index.set(index + 1)


def _end_block(terminator: str) -> None:
    emit(terminator)
    emit(f"{writing.body.fresh('unreached')}:")


def _type_of(parameter: Parameter) -> Type:
    return parameter if isinstance(parameter, Type) else POINTER


def _spell(result: Type | None) -> str:
    return "void" if result is None else result.text


def _pass(argument: Argument, type_: Type) -> Value:
    value = (
        argument.pointer if isinstance(argument, Struct) else as_value(argument, type_).spread(type_.lanes)
    )
    if value.type != type_:
        raise TypeError(f"{value.type} given for {type_}")
    return value
