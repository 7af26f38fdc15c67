"""`launch`: a Triton call on buffers, as a schedule."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from wholeprog.compiler.builders import MAIN_TARGETS
from wholeprog.dsl.arguments import POINTER_BYTES
from wholeprog.dsl.buffers import Promise, View
from wholeprog.dsl.schedule import ForTarget, Schedule, sequence
from wholeprog.dsl.tensor_maps import TensorMapArgument
from wholeprog.dsl.transfers import fill
from wholeprog.dtypes import DType, is_float, number_type
from wholeprog.encoding.targets import Target
from wholeprog.encoding.tensor_map import TensorMap
from wholeprog.errors import CompileError, PlanError
from wholeprog.plan.expressions import Expression, TableEntry, as_sum
from wholeprog.triton.calls import TritonCall
from wholeprog.triton.driver import Driver, imported_triton


def launch(kernel: Any, grid: Any, /, *args: Any, **options: Any) -> Schedule:
    """`kernel[grid](*args, **options)` as a schedule, with buffers or views in the place of tensors.

    The kernel is compiled for whichever target the plan is realized for. Scalars and repeat indices may stand
    for numbers that are not `tl.constexpr`, and `wp.tensor_map` for a `TensorDescriptor`. An autotuned kernel
    takes the configuration that it has been tuned to for these arguments, or else the first that fits.
    """
    triton = imported_triton()
    if not isinstance(kernel, triton.runtime.KernelInterface):
        raise PlanError(f"wholeprog.triton.launch takes a @triton.jit function, not {kernel!r}")
    function = list(_wrappers(kernel))[-1]
    given = {**dict(zip(function.arg_names, args, strict=False)), **options}
    for parameter in function.params:
        if parameter.is_constexpr and isinstance(given.get(parameter.name), Expression):
            raise PlanError(f"{parameter.name} is a tl.constexpr, so it cannot be {given[parameter.name]!r}")

    @cache
    def build(target: Target) -> Schedule:
        driver = _Recording(target, target.sm_count)
        try:
            with driver.installed(), _untuned_afterwards(kernel) as is_tuned:
                for _ in range(
                    1 if is_tuned else 2
                ):  # Choosing a configuration runs hooks that later calls do not.
                    driver.steps.clear()
                    named = {name: _stand_in(value, driver) for name, value in options.items()}
                    positional = [_stand_in(value, driver) for value in args]
                    kernel[grid if isinstance(grid, tuple | list) or callable(grid) else (grid,)](
                        *positional, **named
                    )
        except triton.errors.TritonError as error:
            if isinstance(error.__cause__, PlanError):
                raise error.__cause__ from None
            raise CompileError(f"Triton cannot compile {function.__name__} for {target}: {error}") from error
        except (TypeError, KeyError, ValueError) as error:
            raise PlanError(f"Triton refuses this call of {function.__name__}: {error}") from error
        return sequence(driver.steps)

    # As with CUDA C++, a mistake shows at once, and a kernel may suit only the later target.
    try:
        first = build(MAIN_TARGETS[0])
    except PlanError as error:
        try:
            first = build(MAIN_TARGETS[1])
        except PlanError:
            raise error from error.__cause__
    return ForTarget(build, first)


def _wrappers(kernel: Any) -> Iterator[Any]:
    """The autotuners and heuristics around a kernel from the outside in, and then the kernel itself."""
    yield kernel
    if not hasattr(kernel, "params"):
        yield from _wrappers(kernel.fn)


@contextmanager
def _untuned_afterwards(kernel: Any) -> Iterator[bool]:
    """A configuration that merely fits must not pass for a tuned one. Gives whether none is chosen."""
    tuners = [
        (each, dict(each.cache), each.cache_results) for each in _wrappers(kernel) if hasattr(each, "configs")
    ]
    for tuner, _, _ in tuners:
        tuner.cache_results = False
    try:
        yield not tuners
    finally:
        for tuner, tuned, on_disk in tuners:
            tuner.cache, tuner.cache_results = tuned, on_disk


class _Recording(Driver):
    """Collects launches, and runs none."""

    def __init__(self, target: Target, sm_count: int) -> None:
        super().__init__(target, sm_count)
        self.steps: list[Schedule] = []
        self._has_choice = False

    def take(self, call: TritonCall) -> None:
        self.steps.append(call.schedule(operator.attrgetter("given")))

    def milliseconds(self, launching: Callable[[], object]) -> float:
        """The first configuration that compiles and fits wins, and the others are not compiled."""
        if self._has_choice:
            return 1
        launching()
        self._has_choice = True
        return 0


def _stand_in(value: Any, driver: _Recording) -> Any:
    """Something that Triton specialises on as it should for `value`."""
    if isinstance(value, View | Promise):
        return _Tensor(value, driver.steps)
    if isinstance(value, Expression):
        return _varying_number(value)
    if isinstance(value, TensorMapArgument):
        return _descriptor(value, _Tensor(value.view, driver.steps))
    if isinstance(value, tuple):
        parts = [_stand_in(part, driver) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    if isinstance(value, np.ndarray) or hasattr(value, "data_ptr"):
        raise PlanError("a tensor or array is host memory: declare wp.Buffer(name, dtype, shape, init=array)")
    return value.item() if isinstance(value, np.generic) else value


def _descriptor(given: TensorMapArgument, base: _Tensor) -> Any:
    """Triton chooses the swizzle, and the boxes in which it really copies."""
    described = TensorMap.decode(bytes(POINTER_BYTES) + given.fields["description"])
    strides = [stride // given.view.dtype.itemsize for stride in reversed(described.strides)]
    return import_module("triton.tools.tensor_descriptor").TensorDescriptor(
        base,
        list(reversed(described.sizes)),
        [*strides, 1],
        list(given.box),
        "nan" if described.nan_fill else "zero",
        described.tf32,
    )


class _Tensor:
    """A view, as Triton and a kernel's heuristics and hooks see a tensor. It has a shape but no values."""

    def __init__(self, given: View | Promise, steps: list[Schedule]) -> None:
        view = given.view if isinstance(given, Promise) else given
        row, torch = number_type(view.dtype), import_module("torch")
        if row is None or not row.triton:
            raise PlanError(f"Triton has no type for {view!r}")
        self.given, self.view = given, view
        self._steps = steps
        self._shaped = torch.empty(view.shape, dtype=getattr(torch, row.name), device="meta")

    def data_ptr(self) -> int:
        """An address that is as aligned as the view is on every pass, and no more."""
        return self.view.alignment

    def zero_(self) -> None:
        self._steps.append(fill(self.view, 0))

    def __getattr__(self, name: str) -> Any:
        if name.endswith("_") and name != "copy_" and not name.startswith("_"):
            raise PlanError(f"a hook calls {name} on {self.view!r}, and a schedule can only do zero_")
        return getattr(self._shaped, name)

    def clone(self) -> Any:
        """For `restore_value`, which has nothing to restore here."""
        return self._shaped


class _Varying:
    """A number whose value tells Triton only a type and an alignment. Arithmetic goes to the expression."""

    expression: Expression

    def __hash__(self) -> int:
        return id(self.expression)

    def __eq__(self, other: object) -> bool:
        """Only an autotuner's key may hold the same one twice."""
        return getattr(other, "expression", None) is self.expression or self.expression == other


def _forwarding(method: str) -> Callable[..., Any]:
    def forward(self: _Varying, *others: Any) -> Any:
        return getattr(self.expression, method)(*(getattr(each, "expression", each) for each in others))

    return forward


for _name in ["add", "sub", "mul", "floordiv", "mod", "truediv", "pow", "lshift", "and", "or", "xor"]:
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(_Varying, _method, _forwarding(_method))
for _name in ["neg", "pos", "abs", "divmod", "rshift", "bool", "int", "float", "ne", "lt", "le", "gt", "ge"]:
    setattr(_Varying, f"__{_name}__", _forwarding(f"__{_name}__"))


class _VaryingInteger(_Varying, int):
    pass


class _VaryingFloat(_Varying, float):
    pass


def _varying_number(value: Expression) -> _Varying:
    dtype: DType | None = (
        value.table.dtype if isinstance(value, TableEntry) else getattr(value, "dtype", None)
    )
    number: _Varying
    if dtype is not None and is_float(dtype):
        number = _VaryingFloat()
    else:
        word = as_sum(value)
        if word.scalars:
            is_wide = any(scalar.dtype.itemsize == 8 for scalar in word.scalars)
        else:
            is_wide = not -(2**31) <= word.bounds[0] <= word.bounds[1] < 2**31
        # Triton takes 1 for a constant, and notes whether 16 divides a number and whether 32 bits hold it.
        number = _VaryingInteger((is_wide << 32) + (16 if word.granule % 16 == 0 else 3))
    number.expression = value
    return number
