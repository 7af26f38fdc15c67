"""Hands out a kernel's registers, and takes them back when a scope ends."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from wholeprog.encoding.sass.operands import TRUE_PREDICATE, Register, UniformRegister
from wholeprog.encoding.targets import MAX_REGISTERS, RESERVED_REGISTERS
from wholeprog.errors import PlanError

# As in compiled code, R1 is the stack pointer, and UR4 and UR5 hold the descriptor of global accesses.
STACK_POINTER = Register(1)
DESCRIPTOR = UniformRegister(4)

_ALL: dict[str, set[int]] = {
    "register": {*range(MAX_REGISTERS - RESERVED_REGISTERS)} - {STACK_POINTER.index},
    "uniform register": {*range(63)} - {DESCRIPTOR.index, DESCRIPTOR.index + 1},
    "predicate": {*range(TRUE_PREDICATE)},
    "uniform predicate": {*range(TRUE_PREDICATE)},
    "convergence barrier": {*range(16)},
}


@dataclass(eq=False)
class Lease:
    """What one scope has taken."""

    pool: RegisterPool
    taken: list[tuple[str, range]] = field(default_factory=list)
    active: bool = True


class RegisterPool:
    """The registers, predicates and convergence barriers that a builder has yet to hand out."""

    def __init__(self) -> None:
        self._free = {kind: set(numbers) for kind, numbers in _ALL.items()}
        self.outermost = self.current = Lease(self)

    def take(self, kind: str, count: int = 1) -> int:
        """The first of `count` free numbers in a row. It is a multiple of 2 for a pair, and of 4 for more."""
        free, alignment = self._free[kind], count if count <= 2 else 4
        for first in sorted(free):
            numbers = range(first, first + count)
            if first % alignment == 0 and free.issuperset(numbers):
                free.difference_update(numbers)
                self.current.taken.append((kind, numbers))
                return first
        wanted = f"a free {kind}" if count == 1 else f"{count} free {kind}s in a row"
        raise PlanError(
            f"the kernel does not have {wanted}, of {len(_ALL[kind])} in all: "
            "take short-lived ones inside scope()"
        )

    @contextmanager
    def scope(self) -> Iterator[None]:
        outer, self.current = self.current, Lease(self)
        try:
            yield
        finally:
            self.current.active = False
            for kind, numbers in self.current.taken:
                self._free[kind].update(numbers)
            self.current = outer

    def check(self, lease: Lease, what: object) -> None:
        if lease.pool is not self:
            raise PlanError(f"{what} belongs to another kernel's builder")
        if not lease.active:
            raise PlanError(f"{what} is used after the end of the scope that took it")
