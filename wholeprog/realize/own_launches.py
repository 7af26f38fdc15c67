"""Launch templates for the planner's own kernels."""

from __future__ import annotations

from collections.abc import Iterable
from math import gcd

from wholeprog.encoding.semaphores import SEMAPHORE_BYTES
from wholeprog.encoding.targets import Target
from wholeprog.plan.effects import Effect, Span, Use
from wholeprog.plan.expressions import Expression
from wholeprog.plan.parameters import Patch, argument_offset, computed_patch, pointer_patch
from wholeprog.plan.steps import GRID_WORD_BYTES, Copy, Fill, Indirect
from wholeprog.plan.templates import LaunchTemplate
from wholeprog.realize import own_kernels
from wholeprog.realize.own_kernels import THREADS, UNITS
from wholeprog.regions.kernel import KernelImage
from wholeprog.regions.region import ImageRegion

# Pointers into the tables take these names, which no buffer can have.
GUARDS, QMDS = "\tguards", "\tqmds"
GUARD_BYTES = SEMAPHORE_BYTES
NO_GUARD = -1

_Argument = int | Patch | tuple[Span, Use]


class OwnLaunches:
    """Makes the templates, and keeps their regions. Those have addresses below zero, unlike any plan's."""

    def __init__(self, target: Target) -> None:
        self.regions: list[ImageRegion] = []
        self.templates: set[LaunchTemplate] = set()
        self._target = target
        self._addresses: dict[tuple[KernelImage, int], int] = {}

    def region_at(self, address: int) -> ImageRegion:
        return self.regions[~address]

    def copy(self, step: Copy) -> LaunchTemplate:
        unit = gcd(
            UNITS[0], step.source.size, step.source.position.granule, step.destination.position.granule
        )
        last, tail = _last_and_tail(step.source.size // unit, THREADS)
        arguments: list[_Argument] = [(step.source, Use.READS), (step.destination, Use.WRITES), last, tail]
        return self._template(step.name, own_kernels.copy_kernel(self._target, unit), arguments, last + 1)

    def fill(self, step: Fill) -> LaunchTemplate:
        element, span = step.element, step.destination
        widest = gcd(UNITS[0], span.size, span.position.granule)
        if step.added is None and widest % len(element) == 0:
            element *= widest // len(element)
        unit = gcd(widest, len(element))
        row = len(element) // unit
        rows = max(THREADS // row, 1)
        last, tail = _last_and_tail(span.size // unit, row * rows)
        start = self._slot(4)
        if step.added is None:
            value = [Patch(start + at, byte, 1) for at, byte in enumerate(element)]
        else:
            value = [computed_patch(start, step.added, len(element), int.from_bytes(element, "little"))]
        arguments: list[_Argument] = [(span, Use.WRITES), rows * len(element), last, tail, *value]
        kernel = own_kernels.fill_kernel(self._target, unit)
        return self._template(step.name, kernel, arguments, last + 1, (row, rows))

    def gate(self, name: str, flag: Span, guards: range, if_set: int, if_clear: int) -> LaunchTemplate:
        """Opens the one of `guards` that the flag chooses, counted from the first, and shuts the others."""
        last, tail = _last_and_tail(len(guards), THREADS)
        first = pointer_patch(self._slot(1), GUARDS, guards.start * GUARD_BYTES)
        arguments: list[_Argument] = [(flag, Use.READS), first, last, tail, if_set, if_clear]
        kernel = own_kernels.gate_kernel(self._target, flag.size)
        return self._template(f"{name} {flag.buffer}", kernel, arguments, last + 1)

    def resize(self, step: Indirect) -> LaunchTemplate:
        sizes, least = step.grid.size // GRID_WORD_BYTES, 0 if step.signed else -(1 << 31)
        arguments: list[_Argument] = [
            (step.grid, Use.READS),
            pointer_patch(self._slot(1), QMDS),
            sizes,
            least,
            *step.template.grid,
        ]
        kernel = own_kernels.resize_kernel(self._target)
        return self._template(f"grid of {step.template.source}", kernel, arguments, 1, (3, 1))

    def _slot(self, number: int) -> int:
        return argument_offset(self._target, number)

    def _template(
        self,
        name: str,
        kernel: KernelImage,
        arguments: Iterable[_Argument],
        grid: int,
        block: tuple[int, int] = (THREADS, 1),
    ) -> LaunchTemplate:
        patches, effects = [], []
        for number, argument in enumerate(arguments):
            if isinstance(argument, tuple):
                span, use = argument
                patches.append(_pointer_to(span, self._slot(number)))
                effects.append(Effect(span, use, self._slot(number)))
            else:
                patches.append(
                    argument if isinstance(argument, Patch) else Patch(self._slot(number), argument, 4)
                )
        if (kernel, block[0]) not in self._addresses:
            self._addresses[kernel, block[0]] = ~len(self.regions)
            self.regions.append(ImageRegion(f"{kernel.name}#{len(self.regions)}", kernel, block[0]))
        template = LaunchTemplate(
            name,
            self._addresses[kernel, block[0]],
            grid=grid,
            bank_extent=max(kernel.bank_extent, *(patch.offset + patch.size for patch in patches)),
            patches=patches,
            block_y=block[1],
            effects=effects,
        )
        self.templates.add(template)
        return template


def _last_and_tail(units: int, threads: int) -> tuple[int, int]:
    """The last block's number, and how many of its threads have a unit."""
    last, rest = divmod(units - 1, threads)
    return last, rest + 1


def _pointer_to(span: Span, offset: int) -> Patch:
    if isinstance(span.start, Expression):
        return computed_patch(offset, span.start, buffer=span.buffer)
    return pointer_patch(offset, span.buffer, span.start)
