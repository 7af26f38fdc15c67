"""Writes a typed program in Python, one instruction a call. docs/typed-programs.md is the guide."""

from __future__ import annotations

import inspect
import itertools
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from wholeprog.encoding import sass, targets
from wholeprog.encoding.sass.instruction import Control, Instruction
from wholeprog.encoding.sass.operands import (
    PT,
    RZ,
    Address,
    Constant,
    ConvergenceBarrier,
    Label,
    Operand,
    Predicate,
    Register,
    SpecialRegister,
    UniformPredicate,
    UniformRegister,
)
from wholeprog.encoding.sass.syntax import LABEL_NAME
from wholeprog.encoding.targets import SM86, round_up
from wholeprog.errors import PlanError
from wholeprog.regions.kernel import Parameter
from wholeprog.regions.typed.allocation import DESCRIPTOR, STACK_POINTER, RegisterPool
from wholeprog.regions.typed.program import SLOT_BYTES, Program
from wholeprog.regions.typed.values import WORD_BYTES, AddressSum, Flag, Value, double_words, single_bits

_ALIGNMENT = 16  # of shared and local arrays: the widest load
_COUNTER_VALUES = range(-(2**31), 2**31)

_NEEDS_DESCRIPTOR = frozenset({"ATOM", "ATOMG", "LD", "LDG", "LDGSTS", "RED", "ST", "STG"})
_MOVES = frozenset({"MOV", "SEL", "UMOV", "USEL"})  # they take bits, so a float stands for its own
# Python has no attribute `.64`, so these take their size from their data.
_SIZED_BY_DATA = frozenset({"LD", "LDC", "LDG", "LDL", "LDS", "ST", "STG", "STL", "STS", "ULDC"})

Guard = Flag | Predicate | UniformPredicate


class Dimensions(NamedTuple):
    """The three extents of a block or a grid."""

    x: Value
    y: Value
    z: Value


@dataclass(frozen=True)
class Mnemonic:
    """An opcode with the modifiers so far: `k.IMAD.WIDE.U32`, or `k.HMMA["16816.F32"]`. Calling it emits."""

    builder: Builder
    text: str

    def __getattr__(self, modifier: str) -> Mnemonic:
        if not modifier.isupper():
            raise AttributeError(modifier)
        return self[modifier]

    def __getitem__(self, modifier: str | int) -> Mnemonic:
        return Mnemonic(self.builder, f"{self.text}.{modifier}")

    def __call__(self, *operands: Any, **keywords: Any) -> None:
        self.builder.emit(self.text, *operands, **keywords)


class Builder:
    """Collects the SM86 instructions of one kernel. Every upper-case attribute is an opcode.

    Attributes:
        block_dim: the launch's sizes, as constant operands; likewise `grid_dim`.
    """

    def __init__(self, name: str, *, block: int | Sequence[int] | None = None) -> None:
        """`block` is the block size that the kernel is written for. Any other launch of it is refused."""
        if not isinstance(name, str) or not name:
            raise PlanError(f"a kernel's name is a string that is not empty, not {name!r}")
        self.name = name
        self._block = None if block is None else _block_size(block)
        self._pool = RegisterPool()
        self._instructions: list[Instruction] = []
        self._origins: list[tuple[str, int]] = []
        self._labels: dict[str, int | None] = {}
        self._unnamed: dict[str, Label] = {}
        self._parameters: list[Parameter] = []
        self._guard: Guard | None = None
        self._shared = self._stack = 0
        self._shared_is_closed = False
        self.block_dim = Dimensions(*self._constant(SM86.bank0.block_dim, 3))
        self.grid_dim = Dimensions(*self._constant(SM86.bank0.grid_dim, 3))

    def __getattr__(self, opcode: str) -> Mnemonic:
        if not opcode.isupper():
            raise AttributeError(f"a Builder has no attribute {opcode!r}; opcodes are in upper case")
        return Mnemonic(self, opcode)

    # Parameters and memory

    def pointer(self, name: str, dtype: DTypeLike | None = None) -> Value:
        """The next argument, a buffer of `dtype`: two words of constant bank 0."""
        return self._parameter(name, None if dtype is None else _dtype(dtype), pointer=True)

    def scalar(self, name: str, dtype: DTypeLike) -> Value:
        """The next argument, a number of up to 8 bytes."""
        return self._parameter(name, _dtype(dtype), pointer=False)

    def shared(self, dtype: DTypeLike, shape: int | Sequence[int]) -> int:
        """The byte offset of a new array in shared memory."""
        if self._shared_is_closed:
            raise PlanError("static shared arrays come before dynamic_shared(), which starts where they end")
        offset = self._shared
        self._shared = _at_most(offset + _array_bytes(dtype, shape), SM86.max_shared_bytes, "shared memory")
        return offset

    def dynamic_shared(self) -> int:
        """The byte offset of the memory that a launch asks for with `shared=`."""
        self._shared_is_closed = True
        return self._shared

    def local(self, dtype: DTypeLike, shape: int | Sequence[int]) -> AddressSum:
        """The address of a new array on each thread's stack, for LDL and STL."""
        offset = self._stack
        self._stack = _at_most(offset + _array_bytes(dtype, shape), targets.MAX_STACK_BYTES, "stack")
        return Value(STACK_POINTER, 1, self._pool.outermost) + offset

    # Registers

    def register(self, initial: Any = None, *, width: int | None = None) -> Value:
        """`width` consecutive registers, aligned for wide operands. MOVs copy `initial` into them.

        A `Value` gives its own width and is copied word by word. A number goes into every register, and a
        special register such as "SR_TID.X" is read with S2R.
        """
        own = len(initial) if isinstance(initial, Value) else None
        width = (own or 1) if width is None else _count(width, "a width", 1)
        if own not in (None, width):
            raise PlanError(f"{width} registers cannot start as {initial}")
        value = Value(Register(self._pool.take("register", width)), width, self._pool.current)
        if initial is not None:
            sources = initial if isinstance(initial, Value) else [initial] * width
            for word, source in zip(value, sources, strict=True):
                self.emit("S2R" if isinstance(source, str) else "MOV", word, source)
        return value

    def registers(self, count: int, initial: Any = None, *, width: int | None = None) -> list[Value]:
        return [self.register(initial, width=width) for _ in range(_count(count, "a count", 0))]

    def pair(self, initial: Any = None) -> Value:
        """Two registers, for an address, a 64-bit integer or a double."""
        if isinstance(initial, Value) and len(initial) != 2:
            raise PlanError(f"a pair cannot start as {initial}")
        if initial is None or isinstance(initial, Value):
            return self.register(initial, width=2)
        value = self.register(width=2)
        for word, bits in zip(value, double_words(initial), strict=True):
            self.emit("MOV", word, bits)
        return value

    def uniform(self, *, width: int = 1) -> Value:
        width = _count(width, "a width", 1)
        return Value(UniformRegister(self._pool.take("uniform register", width)), width, self._pool.current)

    def predicate(self) -> Flag:
        return Flag(Predicate(self._pool.take("predicate")), self._pool.current)

    def uniform_predicate(self) -> Flag:
        return Flag(UniformPredicate(self._pool.take("uniform predicate")), self._pool.current)

    def convergence_barrier(self) -> ConvergenceBarrier:
        return ConvergenceBarrier(self._pool.take("convergence barrier"))

    def scope(self) -> AbstractContextManager[None]:
        """Registers taken inside are free again after it. Using one later is refused."""
        return self._pool.scope()

    # Control flow

    def label(self, name: str | None = None) -> Label:
        """A label that `place` will put somewhere."""
        if name is None:
            numbered = (f".L{number}" for number in itertools.count(len(self._labels)))
            name = next(each for each in numbered if each not in self._labels)
            self._unnamed[name] = self.label(name)
            return self._unnamed[name]
        if not isinstance(name, str) or not re.fullmatch(LABEL_NAME, name):
            raise PlanError(f"{name!r} cannot be a label, which has letters, digits, _, . and $")
        if name in self._labels:
            raise PlanError(f"kernel {self.name!r} already has a label {name!r}")
        self._labels[name] = None
        return Label(name)

    def place(self, label: Label | None = None) -> Label:
        """Put a label, by default a new one, at the next instruction."""
        label = self.label() if label is None else label
        if not isinstance(label, Label):
            raise PlanError(f"place() takes a label from label(), not {label!r}")
        self._check_label(label)
        if self._labels.get(label.name) is not None:
            raise PlanError(f"label {label.name!r} has been placed already")
        self._labels[label.name] = len(self._instructions)
        return label

    @contextmanager
    def when(self, guard: Guard) -> Iterator[None]:
        """Guards each instruction inside with `@guard`. No branch is made."""
        self._refuse_guard("when")
        _check_condition(guard, "when")
        self._guard = guard
        try:
            yield
        finally:
            self._guard = None

    @contextmanager
    def if_(self, condition: Flag) -> Iterator[None]:
        """A branch round the body, which is a scope. The warp's threads meet again after it."""
        self._refuse_guard("if_")
        _check_condition(condition, "if_")
        with self._converging() as done:
            self.emit("BRA", done, guard=~condition)
            yield

    @contextmanager
    def for_(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        """A loop over `range(start, stop, step)` in signed 32 bits. The body is a scope.

        `stop` and `step` are read on every pass, and a `step` that is not a number must be positive.
        """
        self._refuse_guard("for_")
        _check_range(start, stop, step)
        goes_on, ends = ("GT", "LE") if not isinstance(step, Value) and step < 0 else ("LT", "GE")
        diverges = any(
            isinstance(each, Value) and isinstance(each.first, Register) for each in (start, stop, step)
        )
        with self._converging(diverges) as done:
            counter = self.register(start)
            self._branch_if(ends, counter, stop, done)
            head = self.place()
            with self.scope():
                yield counter
            self.emit("IADD3", counter, counter, step, RZ)
            self._branch_if(goes_on, counter, stop, head)

    # Instructions

    def emit(
        self,
        mnemonic: str,
        *operands: Any,
        guard: Guard | None = None,
        control: Control | None = None,
        **roles: Any,
    ) -> None:
        """Append an instruction, with its operands in nvdisasm's order. It is checked here and now."""
        if not isinstance(mnemonic, str):
            raise PlanError(f"a mnemonic is text, such as 'IMAD.WIDE', not {mnemonic!r}")
        if guard is not None:
            self._refuse_guard("guard=")
        opcode, values = mnemonic.partition(".")[0], list[Value]()
        ordered = [self._operand(each, opcode, values) for each in operands]
        named = {role: self._operand(each, opcode, values) for role, each in roles.items()}
        data = [each for each in operands if isinstance(each, Value) and not isinstance(each.first, Constant)]
        if opcode in _SIZED_BY_DATA and data and len(data[0]) > 1 and not _states_size(mnemonic):
            named["modifiers"] = {"size": str(32 * len(data[0])), **named.get("modifiers", {})}
        predicate = self._operand(self._guard if guard is None else guard, opcode, [])
        instruction = sass.build(mnemonic, SM86, *ordered, control=control, guard=predicate, **named)
        _check_widths(mnemonic, instruction, values)
        self._instructions.append(instruction)
        self._origins.append(_caller())

    def build(self) -> Program:
        """The program so far. It starts by loading the descriptor and the stack pointer if it uses them."""
        prologue = []
        operands = [operand for each in self._instructions for operand in each.operands.values()]
        if any(isinstance(each, Address) and each.descriptor == DESCRIPTOR for each in operands):
            prologue.append(
                sass.build("ULDC.64", SM86, DESCRIPTOR, Constant(0, SM86.bank0.memory_descriptor))
            )
        if self._stack:
            prologue.append(sass.build("MOV", SM86, STACK_POINTER, Constant(0, SM86.bank0.stack_pointer)))
            prologue.append(sass.build("IADD3", SM86, STACK_POINTER, STACK_POINTER, -self._stack, RZ))
        return Program(
            name=self.name,
            instructions=(*prologue, *self._instructions),
            labels={name: len(prologue) + index for name, index in self._labels.items() if index is not None},
            parameters=tuple(self._parameters),
            shared=self._shared,
            stack=self._stack,
            required_block=self._block,
            origins=(*[None] * len(prologue), *self._origins),
        )

    def _constant(self, offset: int, width: int) -> Value:
        return Value(Constant(0, offset), width, self._pool.outermost)

    def _parameter(self, name: str, dtype: np.dtype[Any] | None, pointer: bool) -> Value:
        if not isinstance(name, str) or not name:
            raise PlanError(f"a parameter's name is a string that is not empty, not {name!r}")
        size = SLOT_BYTES if pointer or dtype is None else dtype.itemsize
        if size > SLOT_BYTES:
            raise PlanError(f"parameter {name!r} has {size} bytes, and an argument's slot has {SLOT_BYTES}")
        if any(each.name == name for each in self._parameters):
            raise PlanError(f"kernel {self.name!r} already has a parameter {name!r}")
        offset = SM86.bank0.parameters + SLOT_BYTES * len(self._parameters)
        self._parameters.append(Parameter(offset, size, name, dtype, pointer))
        return self._constant(offset, round_up(size, WORD_BYTES) // WORD_BYTES)

    def _operand(self, given: Any, opcode: str, values: list[Value]) -> Any:
        """The operand that sass.build takes. `values` collects those whose widths are known."""
        if isinstance(given, list) and len(given) == 1:
            terms = AddressSum.of(given[0])
            for value, _ in terms.terms:
                self._pool.check(value.lease, value)
            address = terms.address()
            values += [value for value, _ in terms.terms if value.first == address.uniform]
            # The descriptor and a uniform term share one field of the word.
            if opcode in _NEEDS_DESCRIPTOR and address.wide and not address.uniform:
                return replace(address, descriptor=DESCRIPTOR)
            return address
        if isinstance(given, list):
            raise PlanError(f"an address is one sum in brackets, as in [base + 4], not {given}")
        if isinstance(given, Label):
            self._check_label(given)
        if isinstance(given, AddressSum):
            raise PlanError("a sum is an address, which goes in brackets; arithmetic takes an instruction")
        if isinstance(given, Value):
            self._pool.check(given.lease, given)
            values.append(given)
            return given.first
        if isinstance(given, Flag):
            self._pool.check(given.lease, given)
            return given.predicate
        if opcode in _MOVES and isinstance(given, float | np.floating):
            return single_bits(given)
        if isinstance(given, str):
            if not given.startswith("SR"):
                raise PlanError(
                    f"{given!r} is not a special register, such as 'SR_TID.X'; "
                    "registers and labels come from the builder"
                )
            return SpecialRegister(given)
        return given.item() if isinstance(given, np.generic) else given

    def _check_label(self, label: Label) -> None:
        """Every builder numbers its labels alike, so another's would pass for one of these."""
        if self._unnamed.get(label.name, label) is not label or label.name not in self._labels:
            raise PlanError(f"label {label.name!r} did not come from the label() of kernel {self.name!r}")

    def _refuse_guard(self, what: str) -> None:
        if self._guard is not None:
            raise PlanError(f"{what} cannot be used inside when({self._guard}): an instruction has one guard")

    @contextmanager
    def _converging(self, diverges: bool = True) -> Iterator[Label]:
        """A scope with a label at its end, where threads that have parted inside it wait for each other."""
        done, after = self.label(), self.label()
        with self.scope():
            if diverges:
                barrier = self.convergence_barrier()
                self.emit("BSSY", barrier, after)
            yield done
            self.place(done)
            if diverges:
                self.emit("BSYNC", barrier)
                self.place(after)

    def _branch_if(self, comparison: str, left: Value, right: Value | int, target: Label) -> None:
        with self.scope():
            holds = self.predicate()
            self.emit(f"ISETP.{comparison}.AND", holds, PT, left, right, PT)
            self.emit("BRA", target, guard=holds)


def _check_widths(mnemonic: str, instruction: Instruction, values: list[Value]) -> None:
    """A lone register where a pair belongs would take in its neighbour, which holds something else."""
    unmatched: list[tuple[Operand, int]] = [(value.first, len(value)) for value in values]
    for role, operand in instruction.operands.items():
        part = operand.uniform if isinstance(operand, Address) else operand
        if given := [(first, width) for first, width in unmatched if first == part]:
            width, wanted = given[0][1], _width_read(instruction, role)
            if width != wanted:
                raise PlanError(
                    f"operand {role} of {mnemonic} is {32 * wanted} bits wide, and {part} holds {32 * width}"
                )
            unmatched.remove(given[0])


def _width_read(instruction: Instruction, role: str) -> int:
    """For an address this is its uniform term's, as its base's width is part of the operand."""
    if not isinstance(instruction.operands[role], Address):
        return sass.operand_width(instruction, role, SM86)
    accesses = sass.accesses(instruction, SM86)
    return next(each.count for each in accesses if each.role == role and each.file == "UR")


def _check_condition(condition: object, what: str) -> None:
    if not isinstance(condition, Guard):
        raise PlanError(f"{what}() takes a predicate, such as one that ISETP sets, not {condition!r}")


def _check_range(start: object, stop: object, step: object) -> None:
    """A counter that wrapped round would never end the loop, or end it at once."""
    numbers = {}
    for name, bound in {"start": start, "stop": stop, "step": step}.items():
        if isinstance(bound, int | np.integer) and int(bound) in _COUNTER_VALUES:
            numbers[name] = int(bound)
        elif not isinstance(bound, Value) and not (name == "start" and isinstance(bound, str)):
            raise PlanError(f"a loop's {name} is a value or a signed 32-bit integer, not {bound!r}")
    if numbers.get("step") == 0:
        raise PlanError("a loop's step cannot be 0")
    if len(numbers) == 3:
        passes = range(*numbers.values())
        if passes and (end := passes[-1] + passes.step) not in _COUNTER_VALUES:
            raise PlanError(f"the counter of {passes} would reach {end:,}, which does not fit signed 32 bits")


def _count(number: object, what: str, least: int) -> int:
    if not isinstance(number, int | np.integer) or number < least:
        raise PlanError(f"{what} is a number of registers, at least {least}, not {number!r}")
    return int(number)


def _states_size(mnemonic: str) -> bool:
    return any(part.lstrip("US").isdigit() for part in mnemonic.split(".")[1:])


def _dtype(dtype: DTypeLike) -> np.dtype[Any]:
    try:
        found = None if dtype is None else np.dtype(dtype)
    except (TypeError, ValueError):
        found = None
    if found is None:
        raise PlanError(f"{dtype!r} is not a numpy dtype")
    if found.kind in "SUMm" or found.hasobject or not found.itemsize or not found.isnative:
        raise PlanError(f"{found} is not a little-endian number, or a record of them")
    return found


def _sizes(sizes: int | Sequence[int], what: str) -> tuple[int, ...]:
    listed = tuple(sizes) if isinstance(sizes, Sequence) else (sizes,)
    if not all(isinstance(size, int | np.integer) and size > 0 for size in listed):
        raise PlanError(f"{what} is made of positive whole numbers, not {sizes!r}")
    return tuple(map(int, listed))


def _array_bytes(dtype: DTypeLike, shape: int | Sequence[int]) -> int:
    return round_up(_dtype(dtype).itemsize * math.prod(_sizes(shape, "a shape")), _ALIGNMENT)


def _block_size(block: int | Sequence[int]) -> tuple[int, int, int]:
    sizes = _sizes(block, "a block size")
    if not 1 <= len(sizes) <= 3:
        raise PlanError(f"a block has one to three sizes, not {block!r}")
    x, y, z = (*sizes, 1, 1)[:3]
    return x, y, z


def _at_most(size: int, limit: int, what: str) -> int:
    if size > limit:
        raise PlanError(f"that makes {size:,} bytes of {what}; the limit is {limit:,}")
    return size


def _caller() -> tuple[str, int]:
    """The author's file and line. The folder is left out, so that images do not depend on it."""
    frame = inspect.currentframe()
    while frame and frame.f_back and frame.f_globals.get("__name__") in (__name__, "contextlib"):
        frame = frame.f_back
    return (os.path.basename(frame.f_code.co_filename), frame.f_lineno) if frame else ("", 0)
