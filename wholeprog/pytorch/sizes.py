"""The values of a graph's symbolic sizes.

A size is either known when the graph is recorded, or varies from run to run below a bound. An axis of varying
length is stored at its bound, and what lies past its length is padding, which may hold anything.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, TypeAlias

import sympy
import torch
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

import wholeprog.tensor as wt
from wholeprog.errors import PlanError
from wholeprog.kernels.dtypes import F64, I64
from wholeprog.tensor.graph import Shape
from wholeprog.tensor.tape import Tensor

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

# sympy's and PyTorch's classes of expression. One that takes more than two operands is folded from the left.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "PowByNatural": operator.pow,
    "FloatPow": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "IntTrueDiv": lambda a, b: wt.asarray(a, F64) / b,
    "FloatTrueDiv": operator.truediv,
    "Min": wt.minimum,
    "Max": wt.maximum,
    "Abs": wt.abs,
    "Identity": operator.pos,
    "ToFloat": lambda x: x.astype(F64),
    "TruncToInt": lambda x: x.astype(I64),
    "FloorToInt": lambda x: wt.floor(x).astype(I64),
    "CeilToInt": lambda x: wt.ceil(x).astype(I64),
    "RoundToInt": lambda x: wt.rint(x).astype(I64),
    "OpaqueUnaryFn_sqrt": lambda x: wt.sqrt(x.astype(F64)),
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "And": operator.and_,
    "Or": operator.or_,
    "Not": operator.invert,
}


@dataclass(frozen=True, eq=False)
class Dynamic:
    """A number that is known only when the plan runs: its one-element tensor, and its sympy expression."""

    value: Tensor
    expression: Any


Length: TypeAlias = "int | Dynamic"


def actual(value: Any) -> Any:
    """A varying number as a tensor. Anything else is returned as it is."""
    return value.value if isinstance(value, Dynamic) else value


def _least(allowed: Any) -> Any:
    """PyTorch traces as if no size were below 2, and then lets the graph take smaller ones."""
    return min(allowed.lower, 0) if allowed.lower <= 2 else allowed.lower


@dataclass
class Symbols:
    """What each symbol stands for.

    Attributes:
        ranges: the range that PyTorch promises for each symbol.
        fixed: the symbols and expressions whose values are known now.
        varying: a tensor for each of the others.
    """

    ranges: dict[Any, Any] = field(default_factory=dict)
    fixed: dict[Any, Any] = field(default_factory=dict)
    varying: dict[Any, Tensor] = field(default_factory=dict)

    def bind(self, size: Any, value: Any) -> None:
        """Learns from a size's value what its one unknown symbol is, or else the expression as a whole."""
        if not (unknown := self.unknown(size)):
            return
        symbol, expression = unknown[0], self._reduced(size)
        if isinstance(value, Tensor):
            self.varying[symbol] = value.reshape(()).astype(F64 if isinstance(size, torch.SymFloat) else I64)
        elif (
            isinstance(size, torch.SymInt)
            and (slope := expression.coeff(symbol)).is_Integer
            and (rest := expression - slope * symbol).is_Integer
        ):
            self.fixed[symbol] = (value - int(rest)) // int(slope)  # a derived Dim
        else:
            self.fixed[size.node.expr] = value

    def limit(self, size: Any, most: int) -> None:
        """Notes a bound for a size that is a symbol of its own."""
        if isinstance(size, SYMBOLIC) and (symbol := size.node.expr).is_Symbol:
            known = self._ranges(size, symbol)[symbol]
            self.ranges[symbol] = ValueRanges(0, sympy.Integer(most) if known.upper > most else known.upper)

    def value(self, size: Any) -> Any:
        """A Python number, or a `Dynamic`."""
        if not isinstance(size, SYMBOLIC):
            return size
        expression = self._reduced(size)
        if expression.free_symbols:
            return Dynamic(self._evaluated(expression), expression)
        return size.node.pytype(expression)

    def bound(self, size: Any) -> int:
        """The most that a size may be."""
        if not isinstance(size, SYMBOLIC):
            return int(size)
        expression = self._reduced(size)
        if expression.is_Integer:
            return int(expression)
        most = bound_sympy(expression, self._ranges(size, expression)).upper
        if not math.isfinite(float(most)):
            raise PlanError(
                f"the size {expression} has no upper bound; give its Dim a max=, or a size that depends on "
                "values a torch._check(size <= most)"
            )
        return int(most)

    def shape(self, example: Any) -> Shape:
        """The shape in which a tensor like this one is stored."""
        return tuple(map(self.bound, example.shape))

    def varies(self, example: Any) -> bool:
        """Whether a number, or some axis of a tensor, is known only at run time."""
        sizes = example.shape if isinstance(example, torch.Tensor) else [example]
        return any(isinstance(size, SYMBOLIC) and self._reduced(size).free_symbols for size in sizes)

    def match(self, sizes: Sequence[Any], values: Sequence[Any]) -> bool:
        """Binds the sizes' symbols to these values, and tells whether all of them fit."""
        for size, value in zip(sizes, values, strict=False):
            self.bind(size, value)
        inside = all(
            _least(self.ranges[each]) <= value <= self.ranges[each].upper
            for each, value in self.fixed.items()
            if each in self.ranges
        )
        return inside and [self.value(size) for size in sizes] == list(values)

    def limits(self, symbol: Any) -> dict[str, int]:
        """The least and the most that an input's symbol may be."""
        ends = {"least": _least(self.ranges[symbol]), "most": self.ranges[symbol].upper}
        return {name: int(end) for name, end in ends.items() if math.isfinite(float(end))}

    def described(self, sizes: Sequence[Any]) -> str:
        symbols = {
            each for size in sizes if isinstance(size, SYMBOLIC) for each in size.node.expr.free_symbols
        }
        ranges = (
            f", with {each} from {_least(self.ranges[each])} to {self.ranges[each].upper}" for each in symbols
        )
        return f"({', '.join(map(str, sizes))}){''.join(ranges)}"

    def unknown(self, size: Any) -> list[Any]:
        """The symbols of a size that stand for nothing yet."""
        return (
            list(self._reduced(size).free_symbols - set(self.varying)) if isinstance(size, SYMBOLIC) else []
        )

    def _reduced(self, size: Any) -> Any:
        return sympy.sympify(size.node.expr.xreplace(self.fixed))

    def _ranges(self, size: Any, expression: Any) -> dict[Any, Any]:
        traced = size.node.shape_env.var_to_range
        return {
            each: self.ranges.get(each) or traced.get(each) or ValueRanges.unknown_int()
            for each in expression.free_symbols
        }

    def _evaluated(self, expression: Any) -> Any:
        if expression in self.varying:
            return self.varying[expression]
        if expression.is_number:
            return int(expression) if expression.is_integer else float(expression)
        if (function := _FUNCTIONS.get(type(expression).__name__)) is None:
            raise PlanError(f"the size {expression} cannot be computed on the device")
        operands = [self._evaluated(each) for each in expression.args]
        return reduce(function, operands) if len(operands) > 1 else function(*operands)
