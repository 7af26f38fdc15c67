"""Binds a schedule to one target: kernels become regions, and arguments patches and adjustments."""

from __future__ import annotations

import struct
from collections import Counter
from copy import copy
from dataclasses import dataclass, field

from wholeprog.dsl.buffers import Buffer
from wholeprog.dsl.expressions import Requirement
from wholeprog.dsl.iterations import OpenRepeat, adjust, first_value
from wholeprog.dsl.schedule import Branches, Declaration, Form, Launch, Ordered, Repetition, Schedule
from wholeprog.encoding.targets import Target, round_up
from wholeprog.errors import PlanError
from wholeprog.plan import launches as typed
from wholeprog.plan.declarations import BufferDeclaration, ScalarDeclaration
from wholeprog.plan.iterations import CopiesOf
from wholeprog.plan.parameters import ParameterBlock, RuntimeWord
from wholeprog.plan.templates import BANK_GRANULE, checked_elsewhere
from wholeprog.plan.trees import flattened
from wholeprog.regions.kernel import KernelImage
from wholeprog.regions.region import REGION_ALIGNMENT, ImageRegion


@dataclass(frozen=True)
class _BoundForm:
    """What the launches of one form share on this target.

    Attributes:
        packer: joins the arguments' bytes into the span of bank 0 that begins at `start`.
        pointers: the bound form of each pattern of pointers seen so far.
    """

    region: int
    block_yz: tuple[int, int]
    extent: int
    start: int
    offsets: tuple[int, ...]
    packer: struct.Struct
    pointers: dict[object, tuple[tuple[int, str], ...]] = field(default_factory=dict)


class Binder:
    """Its tables fill in order of first use, so the same schedule always gives the same plan."""

    def __init__(self, target: Target, program_base: int) -> None:
        self.regions: list[ImageRegion] = []
        self.buffers: dict[str, BufferDeclaration] = {}
        self.scalars: dict[str, ScalarDeclaration] = {}
        self.requirements: dict[Requirement, None] = {}
        self._target = target
        self._next_region = program_base
        self._addresses: dict[tuple[KernelImage, int, int], int] = {}
        self._forms: dict[Form, _BoundForm] = {}
        self._names: dict[Buffer, str] = {}
        self._uses: Counter[str] = Counter()
        self._repeats: list[OpenRepeat] = []

    def bind(self, schedule: Schedule) -> typed.LaunchSchedule:
        parts: list[typed.LaunchSchedule] = []
        for node in flattened(schedule, Ordered):
            if type(node) is Launch:
                parts.append(self._launch(node))
            elif not node.launch_count:
                self._declare_all(node, set())
            elif isinstance(node, Branches):
                parts.append(typed.Concurrent([self.bind(branch) for branch in flattened(node, Branches)]))
            elif isinstance(node, Repetition):
                self._repeats.append(OpenRepeat(node.index))
                body = self.bind(node.body)
                parts.append(typed.Repeat(node.index.count, self._repeats.pop().iterations(), body))
        return typed.Append(*parts)

    def _declare_all(self, schedule: Schedule, seen: set[Schedule]) -> None:
        """A schedule that launches nothing still gives the plan its buffers and scalars."""
        pending = [schedule]
        while pending:
            if (node := pending.pop()) in seen:
                continue
            seen.add(node)
            match node:
                case Ordered() | Branches():
                    pending += node.parts[::-1]
                case Repetition():
                    pending.append(node.body)
                case Declaration():
                    for buffer in node.buffers:
                        self._name(buffer)
                case Launch():
                    for *_, buffer in node.each_pointer():
                        self._name(buffer)
                    for scalar in (scalar for word in node.varying for scalar in word.value.scalars):
                        self._scalar(scalar)

    def _launch(self, launch: Launch) -> typed.One:
        form = self._forms.get(launch.form) or self._bind_form(launch.form)
        pointers = form.pointers.get(launch.pointers)
        if pointers is None:
            pointers = form.pointers[launch.pointers] = tuple(
                (form.offsets[position] + inner, self._name(buffer))
                for position, inner, buffer in launch.each_pointer()
            )
        data = form.packer.pack(*launch.values)
        runtime: tuple[RuntimeWord, ...] = ()
        if launch.varying:
            data, runtime = self._first_pass(launch, form, data)
        template = checked_elsewhere(
            source=launch.name,
            region=form.region,
            grid=launch.grid,
            block_yz=form.block_yz,
            bank_extent=form.extent,
            parameters=tuple.__new__(ParameterBlock, (form.start, data, pointers, runtime, ())),
            **launch.form.grouping,
        )
        for word in launch.varying:
            if word.value.indices:
                offset = form.offsets[word.position] + word.inner
                adjust(word.value.static, CopiesOf(template), offset, word.size, self._repeats)
        for requirement in launch.requirements:
            self.requirements[requirement] = None
            for scalar, _ in requirement.scalars:
                self._scalar(scalar)
        return typed.One(template)

    def _first_pass(
        self, launch: Launch, form: _BoundForm, data: bytes
    ) -> tuple[bytes, tuple[RuntimeWord, ...]]:
        block, runtime = bytearray(data), []
        for position, inner, size, value in launch.varying:
            offset = form.offsets[position] + inner
            if value.indices and not value.indices <= {repeat.index for repeat in self._repeats}:
                raise PlanError(
                    f"argument {position} of {launch.name} uses a repeat's index outside that repeat"
                )
            if offset % size:
                raise PlanError(
                    f"argument {position} of {launch.name} has a varying field that is not aligned"
                )
            first = first_value(value.static) % (1 << 8 * size)
            block[offset - form.start : offset - form.start + size] = first.to_bytes(size, "little")
            if value.scalars:
                terms = tuple((self._scalar(scalar), factor) for scalar, factor in value.scalars.items())
                runtime.append(RuntimeWord(offset, size, terms))
        return bytes(block), tuple(runtime)

    def _bind_form(self, form: Form) -> _BoundForm:
        kernel = form.kernel.image(self._target)
        if [each.size for each in kernel.parameters] != [each.size for each in form.parameters]:
            raise PlanError(
                f"the parameters of {kernel.name} have other sizes when it is built for {self._target}"
            )
        start = position = kernel.parameters[0].offset if kernel.parameters else 0
        layout = "<"
        for parameter in kernel.parameters:
            layout += f"{parameter.offset - position}x{parameter.size}s"
            position = parameter.offset + parameter.size
        bound = self._forms[form] = _BoundForm(
            region=self._region(kernel, form.block[0], form.shared),
            block_yz=form.block[1:],
            extent=round_up(kernel.bank_extent, BANK_GRANULE),
            start=start,
            offsets=tuple(parameter.offset for parameter in kernel.parameters),
            packer=struct.Struct(layout),
        )
        return bound

    def _region(self, kernel: KernelImage, block_x: int, shared: int) -> int:
        """The canonical address. A kernel's first region bears its name, the next `name#2`, and so on."""
        if (kernel, block_x, shared) not in self._addresses:
            self._uses["region " + kernel.name] += 1
            number = self._uses["region " + kernel.name]
            self.regions.append(
                ImageRegion(kernel.name + (f"#{number}" if number > 1 else ""), kernel, block_x, shared)
            )
            self._addresses[kernel, block_x, shared] = self._next_region
            self._next_region += round_up(len(kernel.code), REGION_ALIGNMENT)
        return self._addresses[kernel, block_x, shared]

    def _name(self, buffer: Buffer) -> str:
        if buffer not in self._names:
            declaration = buffer.declaration
            if declaration.scratch:
                self._uses["scratch " + buffer.name] += 1
                declaration = copy(declaration)
                vars(declaration)["name"] = f"{buffer.name}#{self._uses['scratch ' + buffer.name]}"
            if self.buffers.setdefault(declaration.name, declaration) is not declaration:
                _check_same(self.buffers[declaration.name], declaration)
            self._names[buffer] = declaration.name
        return self._names[buffer]

    def _scalar(self, scalar: ScalarDeclaration) -> str:
        if (known := self.scalars.setdefault(scalar.name, scalar)) is not scalar and known != scalar:
            raise PlanError(
                f"the name {scalar.name!r} means two scalars: a {known.dtype} and a {scalar.dtype}"
            )
        return scalar.name


def _check_same(one: BufferDeclaration, other: BufferDeclaration) -> None:
    """Declarations that agree in everything are one buffer."""
    same_start = one.starts_as(other)
    if (one.dtype, one.shape, one.scratch) != (other.dtype, other.shape, other.scratch) or not same_start:
        detail = "" if same_start else ", which start with different contents"
        raise PlanError(
            f"the name {one.name!r} means two buffers: {one.dtype}{list(one.shape)} and "
            f"{other.dtype}{list(other.shape)}{detail}"
        )
