"""Operations, their entries, and how one entry is chosen for a request."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import TypeVar

from wholeprog.errors import PlanError
from wholeprog.kernels.dtypes import DType, listing
from wholeprog.kernels.variants import KernelVariant

_Value = TypeVar("_Value")

# Blocks that give every SM of the largest target work. Schedules are built before a target is known.
ENOUGH_BLOCKS = 256


@dataclass(frozen=True)
class KernelRequest:
    """All that a choice depends on.

    Attributes:
        sizes: by the names of the operation's axes.
        traits: the options that change which entry is fastest, such as "transpose_b".
    """

    operation: str
    dtype: DType
    sizes: dict[str, int]
    traits: tuple[str, ...] = ()

    def __getitem__(self, axis: str) -> int:
        return self.sizes[axis]

    def __str__(self) -> str:
        details = [self.dtype.name, *(f"{axis}={size}" for axis, size in self.sizes.items()), *self.traits]
        return f"{self.operation}({', '.join(details)})"


# Set while a tuning table is in force: gives the name of a request's winner, if it has one.
tuned_winner: ContextVar[Callable[[KernelRequest], str | None] | None] = ContextVar(
    "tuned_winner", default=None
)
# Set by those who want to know what a call asks for.
recorded_requests: ContextVar[list[KernelRequest] | None] = ContextVar("recorded_requests", default=None)


@contextmanager
def setting(variable: ContextVar[_Value], value: _Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@dataclass(frozen=True)
class Entry:
    """One way to carry out an operation: a kernel, or a pipeline of them.

    `operation`, `axes`, `name`, `dtypes` and `summary` are public. The rest is the catalog's own.

    Attributes:
        axes: the names of the sizes that `select` takes. Those in brackets are 1 unless stated.
        variants: every compiled kernel that it may launch for a dtype.
        limit: why it cannot take a request's shape, or None.
        suits: whether it is a good choice where nothing has been tuned.
    """

    name: str
    dtypes: tuple[DType, ...]
    summary: str
    variants: Callable[[DType], Iterable[KernelVariant]] = field(repr=False, compare=False)
    limit: Callable[[KernelRequest], str | None] = field(default=lambda _: None, repr=False, compare=False)
    suits: Callable[[KernelRequest], bool] = field(default=lambda _: True, repr=False, compare=False)
    operation: str = ""
    axes: str = ""

    def refusal(self, request: KernelRequest) -> str | None:
        """Why this entry cannot take the request, or None."""
        return self.limit(request) if request.dtype in self.dtypes else f"it takes {listing(self.dtypes)}"


def at_most(axis: str, most: int | Callable[[DType], int]) -> Callable[[KernelRequest], str | None]:
    """The limit of an entry that takes one axis only up to a size."""

    def limit(request: KernelRequest) -> str | None:
        bound = most(request.dtype) if callable(most) else most
        return f"{axis} is {request[axis]:,} and its limit is {bound:,}" if request[axis] > bound else None

    return limit


OPERATIONS: dict[str, CatalogOperation] = {}


class CatalogOperation:
    """The entries that compute one thing, in order of preference. Making one registers it."""

    def __init__(self, name: str, axes: str, *entries: Entry) -> None:
        self.name = name
        self.axes = axes
        self.entries = {entry.name: replace(entry, operation=name, axes=axes) for entry in entries}
        OPERATIONS[name] = self

    def request(self, dtype: DType, shape: tuple[int, ...], traits: Iterable[str] = ()) -> KernelRequest:
        axes = self.axes.split()
        if not sum(not axis.startswith("[") for axis in axes) <= len(shape) <= len(axes):
            raise PlanError(f"{self.name}: the shape {shape} does not give its sizes, which are {self.axes}")
        padded = shape + (1,) * (len(axes) - len(shape))
        sizes = {axis.strip("[]"): size for axis, size in zip(axes, padded, strict=True)}
        return KernelRequest(self.name, dtype, sizes, tuple(sorted(traits)))

    def choose(
        self, dtype: DType, shape: tuple[int, ...], using: str | None, traits: Iterable[str] = ()
    ) -> str:
        """The name of the entry that a call uses."""
        request = self.request(dtype, shape, traits)
        if (recorded := recorded_requests.get()) is not None:
            recorded.append(request)
        return self.select(request, using)[0].name

    def select(self, request: KernelRequest, using: str | None = None) -> tuple[Entry, str]:
        """The entry that was asked for, else the tuned one, else the first that suits; and which it was."""
        if using is not None:
            if not isinstance(using, str) or using not in self.entries:
                raise PlanError(f"{self.name} has no entry {using!r}; it has {', '.join(self.entries)}")
            if refusal := self.entries[using].refusal(request):
                raise PlanError(f"the entry {using!r} cannot take {request}: {refusal}")
            return self.entries[using], "asked for"
        able = {name: entry for name, entry in self.entries.items() if not entry.refusal(request)}
        if not able:
            raise PlanError(f"there is no kernel for {request}: {self._refusals(request)}")
        winner_of = tuned_winner.get()
        if winner_of and (winner := winner_of(request)) in able:
            return able[winner], "tuned"
        *_, last = able.values()
        return next((entry for entry in able.values() if entry.suits(request)), last), "by shape"

    def variants(self, dtype: DType) -> list[KernelVariant]:
        """What a pipeline may launch by calling this operation."""
        usable = (entry for entry in self.entries.values() if dtype in entry.dtypes)
        return [variant for entry in usable for variant in entry.variants(dtype)]

    def _refusals(self, request: KernelRequest) -> str:
        dtypes = tuple(dict.fromkeys(dtype for entry in self.entries.values() for dtype in entry.dtypes))
        if request.dtype not in dtypes:
            return f"{self.name} takes {listing(dtypes)}"
        return "; ".join(f"{name}: {entry.refusal(request)}" for name, entry in self.entries.items())
