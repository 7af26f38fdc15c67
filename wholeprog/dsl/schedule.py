"""Schedules, and the ways of putting them together."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from wholeprog.dsl.buffers import Buffer, View
from wholeprog.dtypes import is_integer
from wholeprog.encoding.targets import Target
from wholeprog.errors import PlanError
from wholeprog.plan.algebra import Index, Sum
from wholeprog.plan.expressions import Expression, PassIndex, Requirement
from wholeprog.plan.trees import checked_nesting, checked_parts, flattened

# What a step may name: each gives a plan buffers, scalars or requirements.
Mention: TypeAlias = View | Sum | Requirement


class Schedule:
    """Launches in order, each seeing the last one's writes. `a + b` is one after the other."""

    __slots__ = ()
    launch_count: int
    nesting: int

    def __add__(self, other: Schedule) -> Schedule:
        return Ordered((self, other)) if isinstance(other, Schedule) else NotImplemented

    def __radd__(self, other: int) -> Schedule:
        return self if isinstance(other, int) and other == 0 else NotImplemented  # so that sum() works

    def __repr__(self) -> str:
        return f"<schedule of {self.launch_count} launches>"

    @property
    def children(self) -> tuple[Schedule, ...]:
        """The schedules directly inside it."""
        return ()

    def mentions(self) -> Iterable[Mention]:
        """What the step itself names, apart from its children."""
        raise PlanError(f"the schedule holds a {type(self).__name__}, which is no kind of step")

    def renamed(self, name: str) -> Schedule:
        """A copy in which every launch has this name."""
        raise PlanError(f"the schedule holds a {type(self).__name__}, which is no kind of step")


class _Joint(Schedule):
    __slots__ = ("launch_count", "nesting", "parts")
    parts: tuple[Schedule, ...]

    def __init__(self, parts: tuple[Schedule, ...]) -> None:
        self.parts = parts
        self.launch_count = sum([part.launch_count for part in parts])
        self.nesting = max([part.nesting for part in parts], default=0)

    @property
    def children(self) -> tuple[Schedule, ...]:
        return self.parts

    def mentions(self) -> Iterable[Mention]:
        return ()

    def renamed(self, name: str) -> Schedule:
        return type(self)(tuple(part.renamed(name) for part in flattened(self, type(self))))


class Ordered(_Joint):
    """Parts that run one after another."""

    __slots__ = ()


class Branches(_Joint):
    """Parts that may overlap."""

    __slots__ = ()

    def __init__(self, parts: tuple[Schedule, ...]) -> None:
        super().__init__(parts)
        deepest = max([part.nesting + (type(part) is not Branches) for part in parts], default=0)
        self.nesting = checked_nesting(deepest)


class Repetition(Schedule):
    """A repeat. One that is decided at run time, and ignores its index, is `replayed`: it is stored once."""

    __slots__ = ("body", "index", "launch_count", "nesting", "replayed", "until")

    def __init__(self, index: PassIndex, body: Schedule, until: View | None = None) -> None:
        self.index, self.body, self.until = index, body, until
        self.replayed = (until is not None or index.index.limit is not None) and not _uses(body, index.index)
        each_pass = body.launch_count and body.launch_count + (until is not None)
        self.launch_count = each_pass * (min(index.index.count, 1) if self.replayed else index.index.count)
        self.nesting = checked_nesting(body.nesting + 1)

    @property
    def children(self) -> tuple[Schedule, ...]:
        return (self.body,)

    def mentions(self) -> Iterable[Mention]:
        return [each for each in (self.until, self.index.index.limit) if each is not None]

    def renamed(self, name: str) -> Schedule:
        return Repetition(self.index, self.body.renamed(name), self.until)


class Condition(Schedule):
    """A choice between two schedules, after the launch that reads the flag."""

    __slots__ = ("body", "flag", "launch_count", "nesting", "otherwise")

    def __init__(self, flag: View, body: Schedule, otherwise: Schedule) -> None:
        self.flag, self.body, self.otherwise = flag, body, otherwise
        launches = body.launch_count + otherwise.launch_count
        self.launch_count = launches and 1 + launches
        self.nesting = checked_nesting(max(body.nesting, otherwise.nesting) + 1)

    @property
    def children(self) -> tuple[Schedule, ...]:
        return self.body, self.otherwise

    def mentions(self) -> Iterable[Mention]:
        return (self.flag,)

    def renamed(self, name: str) -> Schedule:
        return Condition(self.flag, self.body.renamed(name), self.otherwise.renamed(name))


class ForTarget(Schedule):
    """A schedule that is made anew for each target. `sample` is one of them, and stands for all till then."""

    __slots__ = ("build", "launch_count", "nesting", "sample")

    def __init__(self, build: Callable[[Target], Schedule], sample: Schedule) -> None:
        self.build, self.sample = build, sample
        self.launch_count, self.nesting = sample.launch_count, sample.nesting

    @property
    def children(self) -> tuple[Schedule, ...]:
        return (self.sample,)

    def mentions(self) -> Iterable[Mention]:
        return ()

    def renamed(self, name: str) -> Schedule:
        return ForTarget(lambda target: self.build(target).renamed(name), self.sample)


class Declaration(Schedule):
    """Buffers that a plan has although no launch need name them."""

    __slots__ = ("buffers",)
    launch_count = 0
    nesting = 0

    def __init__(self, buffers: tuple[Buffer, ...]) -> None:
        self.buffers = buffers

    def mentions(self) -> Iterable[Mention]:
        return self.buffers

    def renamed(self, name: str) -> Schedule:
        return self


def steps_within(schedule: Schedule) -> Iterator[Schedule]:
    """Every distinct step at any depth, in order of first use."""
    pending, seen = [schedule], set()
    while pending:
        if (step := pending.pop()) not in seen:
            seen.add(step)
            yield step
            pending += step.children[::-1]


def sums_in(mention: Mention) -> list[Sum]:
    if isinstance(mention, View):
        starts = [mention.start] if isinstance(mention.start, Sum) else []
        return starts + [requirement.value for requirement in mention.requirements]
    return [mention if isinstance(mention, Sum) else mention.value]


def _uses(schedule: Schedule, index: Index) -> bool:
    mentions = (mention for step in steps_within(schedule) for mention in step.mentions())
    return any(index in value.indices for mention in mentions for value in sums_in(mention))


def _checked_flag(flag: View, what: str) -> View:
    if not (isinstance(flag, View) and flag.size == 1 and is_integer(flag.dtype)):
        raise PlanError(f"the flag of {what} must be a view of one integer or bool, not {flag!r}")
    return flag


def sequence(schedules: Iterable[Schedule]) -> Schedule:
    """One after another."""
    return Ordered(checked_parts(schedules, Schedule, "wp.sequence"))


def concurrent(schedules: Iterable[Schedule]) -> Schedule:
    """Branches that may overlap. Overlap is allowed, never promised."""
    return Branches(checked_parts(schedules, Schedule, "wp.concurrent"))


def repeat(
    count: int | Expression,
    body: Callable[[Expression], Schedule],
    most: int | None = None,
    until: View | None = None,
) -> Schedule:
    """`body(i)` for i from 0 to `count` - 1. The function is called once, with a symbolic index.

    Args:
        count: an integer, or an expression of scalars and outer indices, which `most` must then bound.
        until: a view of one integer or bool. The device reads it before each pass, and ends the repeat if
            it is not zero.
    """
    index = PassIndex(count, most)
    flag = None if until is None else _checked_flag(until, "until=")
    if not callable(body):
        raise PlanError(
            f"wp.repeat takes a function of the index, such as `lambda i: schedule`, not {body!r}"
        )
    schedule = body(index)
    if not isinstance(schedule, Schedule):
        raise PlanError(f"the function given to wp.repeat returned {schedule!r}, and must return a schedule")
    return Repetition(index, schedule, flag)


def when(flag: View, schedule: Schedule, otherwise: Schedule | None = None) -> Schedule:
    """`schedule` if a flag is not zero, and `otherwise` if it is.

    `flag` is a view of one integer or bool. The device reads it once, when the step is reached.
    """
    branches = checked_parts([schedule, Ordered(()) if otherwise is None else otherwise], Schedule, "wp.when")
    return Condition(_checked_flag(flag, "wp.when"), *branches)


def declare(*views: View) -> Schedule:
    """No launch, but the plan has these buffers even if no launch names them."""
    return Declaration(tuple(view.buffer for view in checked_parts(views, View, "wp.declare")))
