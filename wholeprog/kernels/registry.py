"""Questions to the catalog: what it has, what it would choose and why, and what else it could do."""

from __future__ import annotations

import difflib
import operator
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from wholeprog.dsl.schedule import Schedule
from wholeprog.dtypes import BY_SHORT_NAME
from wholeprog.errors import PlanError
from wholeprog.kernels.dtypes import DType
from wholeprog.kernels.selection import (
    OPERATIONS,
    CatalogOperation,
    Entry,
    KernelRequest,
    recorded_requests,
    setting,
)

_TRAITS = ("transpose_a", "transpose_b", "causal", "mixed")


def entries(operation: str | None = None, dtype: DTypeLike | None = None) -> list[Entry]:
    """All entries, or those of an operation or dtype. Each operation's are in order of preference."""
    operations = [OPERATIONS[name] for name in sorted(OPERATIONS)] if operation is None else [find(operation)]
    wanted = None if dtype is None else as_dtype(dtype)
    listed = (entry for each in operations for entry in each.entries.values())
    return [entry for entry in listed if wanted is None or wanted in entry.dtypes]


def select(
    operation: str, dtype: DTypeLike, shape: int | Iterable[int], *, traits: Iterable[str] = ()
) -> Entry:
    """The entry that a call would use. Where there is none, the `PlanError` says why.

    Args:
        shape: the operation's sizes, such as (m, n, k). `wholeprog kernels` lists them.
        traits: the options under which a tuned winner is filed: "transpose_a", "transpose_b", "causal", or
            "mixed" for a product of float32 and a 16-bit dtype.
    """
    return find(operation).select(request_for(operation, dtype, shape, traits))[0]


def explain(
    operation: str, dtype: DTypeLike, shape: int | Iterable[int], *, traits: Iterable[str] = ()
) -> dict[str, str]:
    """For each entry of an operation: "selected: " and how, "candidate", or "refused: " and why."""
    found, request = find(operation), request_for(operation, dtype, shape, traits)
    refusals = {name: entry.refusal(request) for name, entry in found.entries.items()}
    verdicts = {name: f"refused: {refusal}" if refusal else "candidate" for name, refusal in refusals.items()}
    with suppress(PlanError):
        entry, how = found.select(request)
        verdicts[entry.name] = f"selected: {how}"
    return verdicts


def candidates(function: Callable[..., Schedule], /, *operands: Any, **options: Any) -> dict[str, Schedule]:
    """The schedule of a call with each entry that can take it: `candidates(kernels.matmul, a, b, out)`."""
    return request_and_candidates(function, operands, options)[1]


def request_and_candidates(
    function: Callable[..., Schedule], operands: tuple[Any, ...], options: dict[str, Any]
) -> tuple[KernelRequest, dict[str, Schedule]]:
    name = getattr(function, "__name__", repr(function))
    if name not in OPERATIONS or not callable(function):
        raise PlanError(
            f"candidates come from a catalog function with entries, such as kernels.matmul, not {name}"
        )
    if "using" in options:
        raise PlanError("every entry is a candidate, so using= cannot be given")
    requests: list[KernelRequest] = []
    with setting(recorded_requests, requests):
        function(*operands, **options)
    request = requests[0]  # the later ones are a pipeline's own
    able = [entry for entry in OPERATIONS[request.operation].entries.values() if not entry.refusal(request)]
    return request, {entry.name: function(*operands, **options, using=entry.name) for entry in able}


def find(operation: str) -> CatalogOperation:
    if isinstance(operation, str) and operation in OPERATIONS:
        return OPERATIONS[operation]
    if operation == "einsum":
        raise PlanError(
            "einsum has no entries of its own: it uses matmul, batched_matmul, matvec, dot and others"
        )
    near = difflib.get_close_matches(str(operation), OPERATIONS)
    choices = f"did you mean {' or '.join(near)}?" if near else f"it has {', '.join(sorted(OPERATIONS))}"
    raise PlanError(f"the catalog has no operation {operation!r}; {choices}")


def request_for(
    operation: str, dtype: DTypeLike, shape: int | Iterable[int], traits: Iterable[str] = ()
) -> KernelRequest:
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    except TypeError:
        raise PlanError(f"the shape {shape!r} is not a list of integers") from None
    if any(size < 0 for size in sizes):
        raise PlanError(f"the shape {sizes} has a negative size")
    named = list(traits) if isinstance(traits, Iterable) and not isinstance(traits, str) else [traits]
    if not all(trait in _TRAITS for trait in named):
        raise PlanError(f"the traits are {traits!r}; each must be one of {', '.join(_TRAITS)}")
    return find(operation).request(as_dtype(dtype), sizes, named)


def as_dtype(dtype: DTypeLike | None) -> DType:
    if dtype is not None:  # which numpy would read as float64
        with suppress(TypeError, ValueError, SyntaxError):
            # numpy would read the short name "f16" as sixteen bytes.
            row = BY_SHORT_NAME.get(dtype) if isinstance(dtype, str) else None
            return row.dtype if row else np.dtype(dtype)
    raise PlanError(f"{dtype!r} is not a dtype")
