"""What users compute with while they build a schedule: repeat indices, run-time scalars and tables."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from wholeprog.dtypes import DType, checked_dtype, is_float, is_integer
from wholeprog.errors import PlanError, PlanWarning
from wholeprog.plan.algebra import Entries, Index, Sum, Values, combined, looked_up
from wholeprog.plan.declarations import ScalarBound, ScalarDeclaration
from wholeprog.plan.values import as_array
from wholeprog.validation import checked_integer


@dataclass(frozen=True)
class Requirement:
    """A range that a sum must keep to on every pass that runs. It is checked when its scalars are set.

    Attributes:
        reason: what would leave its range otherwise, such as "index 0 of buffer 'cache'".
    """

    value: Sum
    least: int
    most: int
    reason: str

    def simplest(self) -> Requirement | ScalarBound:
        """A bound says the same of plain multiples of scalars, and is quicker to check."""
        terms = self.value.scalar_terms
        if terms is None or self.value.static != Sum():
            return self
        return ScalarBound(terms, self.least, self.most, self.reason)


def required_range(value: Sum, least: int, most: int, what: str) -> tuple[Requirement, ...]:
    """Refuse a value that leaves its range on some pass. What depends on scalars becomes a requirement."""
    if value.never_runs:
        return ()
    if not value.scalars:
        low, high = value.bounds_within(least, most)
        if low < least or high > most:
            verb = "reaches" if value.terms else "is"
            allowed = f"the range is {least} to {most}" if least <= most else "the range is empty"
            raise PlanError(f"{what} {verb} {low if low < least else high}, and {allowed}")
        return ()
    if value.scalar_terms is None or any(index.limit for index in value.indices):
        return (Requirement(value, least, most, what),)
    low, high = value.static.bounds
    if least - low > most - high:
        raise PlanError(f"{what} leaves the range {least} to {most} whatever the scalars in {value} are")
    return (Requirement(value.minus(value.static), least - low, most - high, what),)


_NO_ONE_VALUE = (
    "has no one value: a repeat calls its function once, and scalars are set at run time. So it cannot be "
    "tested, compared, converted or used as a Python index; use wp.table(values)[...]"
)
_AS_A_KEY = (
    "has no one value, so in a set or dict it matches no number; to choose by its value, use "
    "wp.table(values)[...]. If the object itself is meant as the key, use its id(), or a scalar's name"
)
_NOT_SUPPORTED = (
    "supports only + - * // %, wp.minimum and wp.maximum; use wp.table(values)[...] for anything else"
)


def _takes_over(other: Any) -> bool:
    """A tensor, say. By numpy's convention, it asks for its reflected operators with `__array_ufunc__`."""
    return not isinstance(other, Expression) and getattr(type(other), "__array_ufunc__", True) is None


def _arithmetic(combine: Callable[[Sum, Sum], Sum]) -> Callable[[Expression, Any], Expression]:
    def method(self: Expression, other: Any) -> Any:
        return NotImplemented if _takes_over(other) else Expression(combine(as_sum(self), as_sum(other)))

    return method


def _refusal(reason: str) -> Callable[..., Any]:
    def method(self: Expression, other: Any = None) -> Any:
        if _takes_over(other):
            return NotImplemented
        raise PlanError(f"{self!r} {reason}")

    return method


class Expression:
    """An integer that differs from pass to pass or from run to run. It supports `+ - * // %`."""

    __slots__ = ("_sum",)
    __array_ufunc__ = None  # so that numpy's integers defer to the reflected operators

    def __init__(self, value: Sum) -> None:
        self._sum = value

    __add__ = __radd__ = _arithmetic(Sum.plus)
    __sub__ = _arithmetic(Sum.minus)
    __rsub__ = _arithmetic(lambda ours, theirs: theirs.minus(ours))
    __mul__ = __rmul__ = _arithmetic(partial(combined, "*"))
    __floordiv__ = _arithmetic(partial(combined, "//"))
    __rfloordiv__ = _arithmetic(lambda ours, theirs: combined("//", theirs, ours))
    __mod__ = _arithmetic(partial(combined, "%"))
    __rmod__ = _arithmetic(lambda ours, theirs: combined("%", theirs, ours))

    def __neg__(self) -> Expression:
        return Expression(as_sum(self).times(-1))

    def __pos__(self) -> Expression:
        return self

    def __divmod__(self, other: Any) -> tuple[Expression, Expression]:
        return self // other, self % other

    __bool__ = __int__ = __index__ = __float__ = _refusal(_NO_ONE_VALUE)
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refusal(_NO_ONE_VALUE)
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = __lshift__ = __rlshift__ = _refusal(_NOT_SUPPORTED)
    __rshift__ = __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __abs__ = _refusal(
        _NOT_SUPPORTED
    )

    def __hash__(self) -> int:
        # Refusing would break programs that key a cache by the object itself, which works.
        warnings.warn(f"{self!r} {_AS_A_KEY}", PlanWarning, stacklevel=2)
        return object.__hash__(self)

    def __repr__(self) -> str:
        return str(self._sum)


class Scalar(Expression):
    """A number that is supplied at run time. An integer one may stand in expressions.

    `least` and `most` narrow an integer's range. A value outside it is refused when it is set.
    """

    __slots__ = ("declaration",)

    def __init__(self, name: str, dtype: Any, *, least: int | None = None, most: int | None = None) -> None:
        self.declaration = ScalarDeclaration(name, dtype, least=least, most=most)
        super().__init__(Sum(0, {self.declaration: 1}))

    @property
    def name(self) -> str:
        return self.declaration.name

    @property
    def dtype(self) -> DType:
        return self.declaration.dtype


class PassIndex(Expression):
    """The pass number of a repeat of `count` passes. A count that is an expression needs `most`."""

    __slots__ = ("index",)

    def __init__(self, count: int | Expression, most: int | None = None) -> None:
        limit = (
            as_sum(count)
            if isinstance(count, Expression)
            else Sum(checked_integer(count, "a repeat's count", 0))
        )
        if most is not None:
            most = checked_integer(most, "the `most` of a repeat", 0)
            required_range(limit, 0, most, count_reason(most))
        elif limit.terms:
            raise PlanError(f"the count of a repeat is {limit}, which varies, so the repeat needs most=")
        self.index = (
            Index(most or 0, limit)
            if limit.terms
            else Index(checked_integer(limit.constant, "a repeat's count", 0))
        )
        super().__init__(Sum(0, {self.index: 1}))


def count_reason(most: int) -> str:
    return f"the count of a repeat with most={most}"


def minimum(first: int | Expression, *others: int | Expression) -> int | Expression:
    """The least of integers and expressions."""
    return simplest(reduce(partial(combined, "min"), map(as_sum, others), as_sum(first)))


def maximum(first: int | Expression, *others: int | Expression) -> int | Expression:
    """The greatest of integers and expressions."""
    return simplest(reduce(partial(combined, "max"), map(as_sum, others), as_sum(first)))


def as_sum(value: Any) -> Sum:
    """An expression or an integer, in normal form."""
    if isinstance(value, Scalar) and not is_integer(value.dtype):
        raise PlanError(
            f"scalar {value.name!r} is {value.dtype}; only integer scalars take part in arithmetic"
        )
    if isinstance(value, TableEntry) and not is_integer(value.table.dtype):
        raise PlanError(f"a table of {value.table.dtype} gives arguments as they are: compute in numpy first")
    if isinstance(value, Expression):
        return value._sum
    try:
        return Sum(operator.index(value))
    except TypeError:
        raise PlanError(
            f"index expressions are made of integers, not of {value!r}; use wp.table(values)[...]"
        ) from None


def bits_of(value: Expression) -> Sum:
    """An expression in normal form, where a float stands for its bits."""
    return value._sum


def simplest(value: Sum) -> int | Expression:
    return Expression(value) if value.terms else value.constant


class TableEntry(Expression):
    """What a table holds at a position that differs from pass to pass."""

    __slots__ = ("position", "table")

    def __init__(self, table: ValueTable, position: Sum) -> None:
        self.table, self.position = table, position
        super().__init__(looked_up(table.entries, position))


class ValueTable:
    """Numbers to be picked by index expressions. `table` makes one."""

    def __init__(self, values: Any) -> None:
        array = as_array(values, "a table")
        if array.ndim == 0 or not (is_integer(array.dtype) or is_float(array.dtype)):
            raise PlanError(f"a table is an array of integers or floats of at most 64 bits, not {values!r}")
        self.dtype = checked_dtype(array.dtype, "a table")
        self.shape = array.shape
        flat: Values = array.astype(self.dtype, order="C").reshape(-1)
        self.values = flat
        self.entries = Entries(flat if is_integer(self.dtype) else flat.view(f"i{flat.itemsize}"))

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, key: Any) -> TableEntry:
        keys = key if isinstance(key, tuple) else (key,)
        if len(keys) != len(self.shape):
            raise PlanError(f"a table of shape {self.shape} takes {len(self.shape)} indices, not {len(keys)}")
        position = Sum()
        for axis, (each, length) in enumerate(zip(keys, self.shape, strict=True)):
            index = as_sum(each)
            if index.scalars:
                raise PlanError(
                    f"a table is read when the plan is made, so {index} cannot index it; use a buffer"
                )
            if not index.terms and index.constant < 0:
                index = Sum(index.constant + length)
            required_range(index, 0, length - 1, f"index {axis} of a table")
            position = position.times(length).plus(index)
        return TableEntry(self, position)


def table(values: Any) -> ValueTable:
    """`table(values)[expression]` is a value for each pass: a learning rate, say, or a row of a buffer."""
    return ValueTable(values)
