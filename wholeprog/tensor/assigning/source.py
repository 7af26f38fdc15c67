"""Writes the CUDA C++ of a fused kernel.

Sizes, strides and constants are all arguments, and no name of the user's is used. So the text depends only on
the operations and their dtypes, and one compiled kernel serves every shape and every value.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import count
from pathlib import Path
from typing import Any

from wholeprog.dsl.buffers import View, reads, writes
from wholeprog.dsl.module import Kernel, compile
from wholeprog.dsl.schedule import Schedule
from wholeprog.dtypes import cxx_name
from wholeprog.encoding.targets import WARP_SIZE, round_up
from wholeprog.kernels.dtypes import wide
from wholeprog.kernels.strided import strides_of
from wholeprog.kernels.variants import THREADS, blocks, prelude, source_text
from wholeprog.plan.expressions import as_sum
from wholeprog.tensor.graph import Apply, Gather, Iota, Node, Number, Read, Reduce, Restride, Window, is_zero

_OWN = "i"  # the position of a thread's own element
_LINE = "line"  # and of its line, in a kernel that reduces
_WORD = 1 << 32
_NAMED_OPERATIONS = 4
# With contraction, a product would be rounded or not according to what it was fused with.
_OPTIONS = ("-fmad=false",)


@dataclass
class _Scope:
    """The body of the kernel, or of one loop over a line: its statements, and the names that they define."""

    statements: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    values: dict[tuple[Node, str], str] = field(default_factory=dict)


class FusedKernel:
    """A kernel that computes `stored`. It loads an element before it stores that element.

    It has a thread for each element; or, with a `reduction`, a team of threads for each line. A team walks
    its line once for each reduction and once more to store, and computes the elements again each time.

    Attributes:
        loads: each node that it reads from memory, and whether every thread reads only its own element.
    """

    def __init__(self, stored: Sequence[Node], in_memory: Container[Node], reduction: Reduce | None) -> None:
        self.loads: dict[Node, bool] = {}
        self._lines = reduction.lines if reduction else None
        self._lanes = reduction.lanes if reduction else 1
        self._size = self._lines.size if self._lines else stored[0].size
        self._stored, self._in_memory = set(stored), in_memory
        self._parameters: dict[Hashable, str] = {}
        self._declarations: list[str] = []
        self._arguments: list[Any] = []  # a node stands for its address
        self._names = map("v{}".format, count())
        self._body = self._scope = _Scope()
        self._operations: dict[str, None] = {}
        if self._lines:
            self._store_by_lines(stored)
        else:
            self._statements(
                "const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;", "if (i >= size) return;"
            )
            self._statements(*self._stores(stored, _OWN))

    @property
    def name(self) -> str:
        operations = [each for each in self._operations if each != "copy"] or ["copy"]
        named = operations[-_NAMED_OPERATIONS:] if self.loads else ["fill"]
        return "_".join(["reduce" if self._lines else "fused", *named])

    @property
    def text(self) -> str:
        parameters = ", ".join(["unsigned size", *self._declarations])
        heading = f"__global__ void __launch_bounds__({THREADS}) {self.name}({parameters}) {{"
        return "\n    ".join([heading, *self._body.statements]) + "\n}\n"

    def launch(self, view_of: Callable[[Node], View]) -> Schedule:
        promises = dict.fromkeys(self.loads, reads) | dict.fromkeys(self._stored, writes)
        arguments = (
            promises[each](view_of(each)) if isinstance(each, Node) else each for each in self._arguments
        )
        teams = self._lines.count if self._lines else self._size
        threads = min(THREADS, round_up(teams * self._lanes, WARP_SIZE))
        kernel = _compiled(self.text, self.name)
        return kernel.launch(teams, *arguments, grid=blocks(teams * self._lanes, threads), block=threads)

    def _statements(self, *statements: str) -> None:
        self._scope.statements += statements

    def _stores(self, nodes: Sequence[Node], position: str) -> list[str]:
        """Computes the nodes, and gives the statements that store them."""
        results = [self._value(node, position) for node in nodes]
        pointers = [self._parameter(f"{cxx_name(node.dtype)}*", "out", node, node) for node in nodes]
        return [
            f"{pointer}[{position}] = {result};" for pointer, result in zip(pointers, results, strict=True)
        ]

    def _store_by_lines(self, stored: Sequence[Node]) -> None:
        self._statements(
            f"const unsigned line = blockIdx.x * (blockDim.x / {self._lanes}) + threadIdx.x / {self._lanes};",
            f"const unsigned lane = threadIdx.x % {self._lanes};",
            "if (line >= size) return;",
        )
        last = self._stores([node for node in stored if node.size != self._size], _LINE)
        if elements := [node for node in stored if node.size == self._size]:
            self._loop(lambda: self._stores(elements, _OWN))
        if last:
            # Another lane may not yet have read the value that this one replaces.
            self._statements(f"op::wait_for_team<{self._lanes}>();", "if (lane != 0) return;", *last)

    def _loop(self, statements: Callable[[], list[str]]) -> None:
        """A walk along the line. What its body needs once for the whole line comes to stand before it."""
        assert self._lines
        length = self._parameter("unsigned", "steps", self._lines.length, None)
        first, step = f"line * {length}", "step"
        if self._lines.inner > 1:
            inner = self._parameter("Divisor", "inner", _divisor(self._lines.inner), None)
            first, step = f"line + line / {inner} * ({length} - 1) * {inner}.value", f"step * {inner}.value"
        start = self._variable("unsigned", first)
        self._scope = loop = _Scope([f"const unsigned i = {start} + {step};"])
        self._statements(*statements())
        self._scope = self._body
        heading = f"for (unsigned step = lane; step < {length}; step += {self._lanes}) {{"
        self._statements(heading, *(f"    {each}" for each in loop.statements), "}")

    def _reduced(self, node: Node, operation: Reduce) -> str:
        c_type, total = cxx_name(node.dtype), next(self._names)
        self._statements(
            f"{c_type} {total} = {self._parameter(c_type, 'identity', operation.identity, node)};"
        )
        fold = f"fold::{operation.function}"
        self._loop(lambda: [f"{total} = {fold}::apply({total}, {self._value(node.operands[0], _OWN)});"])
        self._operations[operation.function] = None
        return self._variable(c_type, f"group_reduce<{fold}, {self._lanes}>({total})")

    def _parameter(self, c_type: str, role: str, argument: Any, key: Hashable) -> str:
        if (role, key) not in self._parameters:
            self._parameters[role, key] = f"{role}{len(self._declarations)}"
            self._declarations.append(f"{c_type} {self._parameters[role, key]}")
            self._arguments.append(argument)
        return self._parameters[role, key]

    def _variable(self, c_type: str, expression: str) -> str:
        declaration = f"{c_type} = {expression}"
        if declaration not in self._scope.variables:
            self._scope.variables[declaration] = name = next(self._names)
            self._statements(f"const {c_type} {name} = {expression};")
        return self._scope.variables[declaration]

    def _value(self, node: Node, position: str) -> str:
        """The name of the node's element at a position."""
        if node.size == 1 < self._size:
            position = _LINE if self._lines and self._lines.count == 1 else "0"
        outer = self._scope
        self._scope = scope = self._body if position in (_LINE, "0") else outer
        if (node, position) not in scope.values:
            fetched = node in self._in_memory and node not in self._stored
            scope.values[node, position] = (self._loaded if fetched else self._computed)(node, position)
        self._scope = outer
        return scope.values[node, position]

    def _loaded(self, node: Node, position: str) -> str:
        self.loads[node] = self.loads.get(node, True) and position in (_OWN, _LINE)
        key: Hashable = node
        if isinstance(node.operation, Read):
            view = node.operation.view
            key = (view.buffer, view.start, view.size, view.dtype, view.requirements)
        pointer = self._parameter(f"const {cxx_name(node.dtype)}*", "in", node, key)
        return self._variable(cxx_name(node.dtype), f"{pointer}[{position}]")

    def _computed(self, node: Node, position: str) -> str:
        c_type = cxx_name(node.dtype)
        match operation := node.operation:
            case Number():
                return self._parameter(c_type, "number", operation.value, operation)
            case Iota():
                return self._variable(c_type, position)
            case Apply(function="bit_cast"):
                return self._variable(
                    c_type, f"op::bit_cast<{c_type}>({self._value(node.operands[0], position)})"
                )
            case Apply():
                values = [self._value(operand, position) for operand in node.operands]
                widened = [
                    value if each.dtype == wide(each.dtype) else f"float({value})"
                    for value, each in zip(values, node.operands, strict=True)
                ]
                self._operations[operation.function] = None
                return self._variable(c_type, f"op::{operation.function}({', '.join(widened)})")
            case Reduce():
                return self._reduced(node, operation)
            case Restride() if position == _OWN and self._spreads_along_lines(node):
                return self._value(node.operands[0], _LINE)
            case Restride():
                return self._value(node.operands[0], self._strided(node, operation, position))
            case Window():
                inside, source = self._windowed(node, operation, position)
            case Gather():
                inside, source = self._gathered(node, operation, position)
            case _:
                raise AssertionError(f"{operation} is always in memory")
        # Outside the operand, its first element is read and dropped: that needs no branch.
        value = self._value(node.operands[0], self._variable("unsigned", f"{inside} ? {source} : 0"))
        self._operations["gather" if isinstance(operation, Gather) else "pad"] = None
        return self._variable(c_type, f"{inside} ? {value} : static_cast<{c_type}>(0)")

    def _spreads_along_lines(self, node: Node) -> bool:
        lines = self._lines
        return bool(lines and lines.spread_by(node.operation) and node.operands[0].size == lines.count)

    def _coordinates(self, position: str, lengths: Sequence[int]) -> list[str]:
        """A position's coordinates along axes of these lengths, from the innermost out."""
        coordinates = []
        for length in lengths[:-1]:
            divisor = self._parameter("Divisor", "length", _divisor(length), length)
            quotient = self._variable("unsigned", f"{position} / {divisor}")
            coordinates.append(f"({position} - {quotient} * {divisor}.value)")
            position = quotient
        return [*coordinates, position][: len(lengths)]

    def _scaled(self, coordinate: str, stride: int) -> str:
        if stride == 1:
            return coordinate
        return f"{coordinate} * {self._parameter('unsigned', 'stride', stride % _WORD, stride)}"

    def _strided(self, node: Node, operation: Restride, position: str) -> str:
        axes = operation.merged_axes
        coordinates = self._coordinates(position, [length for length, _ in axes])
        terms = [
            self._scaled(each, stride) for each, (_, stride) in zip(coordinates, axes, strict=True) if stride
        ]
        if not is_zero(operation.offset):
            terms.append(self._parameter("unsigned", "offset", operation.offset, as_sum(operation.offset)))
        return self._variable("unsigned", " + ".join(terms)) if terms else "0"

    def _windowed(self, node: Node, operation: Window, position: str) -> tuple[str, str]:
        """Whether the position lies inside the operand, and where."""
        axes = list(zip(operation.shape, operation.operand_shape, operation.starts, strict=True))[::-1]
        coordinates = self._coordinates(position, [length for length, _, _ in axes])
        strides = strides_of(operation.operand_shape)[::-1]
        conditions, terms = [], []
        for axis, (length, limit, start) in enumerate(axes):
            coordinate = coordinates[axis]
            if length > limit or not is_zero(start):
                shift = self._parameter("long long", "start", start, (node, axis))
                shifted = self._variable("u64", f"u64({shift}) + {coordinate}")
                conditions.append(f"{shifted} < {self._parameter('unsigned', 'limit', limit, (node, axis))}")
                coordinate = f"unsigned({shifted})"
            terms.append(self._scaled(coordinate, strides[axis]))
        return self._variable("bool", " && ".join(conditions) or "true"), " + ".join(terms)

    def _gathered(self, node: Node, operation: Gather, position: str) -> tuple[str, str]:
        table, indices = node.operands
        lengths = [operation.width, indices.size] if operation.width > 1 else [indices.size]
        *column, which = self._coordinates(position, lengths)
        row = self._value(indices, which)
        rows = self._parameter("int", "rows", table.size // operation.width, node)
        source = " + ".join([self._scaled(f"unsigned({row})", operation.width), *column])
        return self._variable("bool", f"within({row}, {rows})"), source


def _divisor(value: int) -> bytes:
    """The fields of `Divisor` in functions.cuh."""
    shift = (value - 1).bit_length()
    return struct.pack("<3I", value, _WORD * ((1 << shift) - value) // value + 1, shift)


@cache
def _headers() -> str:
    """The catalog's headers have no include guards once pasted, so what they share is taken only once."""
    functions = Path(__file__).with_name("functions.cuh").read_text(encoding="utf-8")
    generators = source_text("generators.cuh").replace(source_text("common.cuh"), "")
    return "\n".join([source_text("activation.cuh"), generators, functions, ""])


@lru_cache(maxsize=4096)
def _compiled(text: str, name: str) -> Kernel:
    return compile(prelude(text) + _headers() + text, options=_OPTIONS)[name]
