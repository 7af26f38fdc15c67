"""Binds a schedule to one target: kernels become regions, and arguments patches and adjustments."""

from __future__ import annotations

import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from itertools import count, groupby
from operator import attrgetter
from typing import Any

from wholeprog.dsl.arguments import Extras
from wholeprog.dsl.buffers import Buffer, View
from wholeprog.dsl.iterations import OpenRepeat, adjust, first_value
from wholeprog.dsl.launches import IndirectLaunch, KernelSetting, Launch, packer_of
from wholeprog.dsl.schedule import (
    Branches,
    Condition,
    Declaration,
    ForTarget,
    Mention,
    Ordered,
    Repetition,
    Schedule,
    steps_within,
    sums_in,
)
from wholeprog.dsl.transfers import CopyStep, FillStep
from wholeprog.encoding.targets import Target, round_up
from wholeprog.errors import PlanError
from wholeprog.plan import launches as typed
from wholeprog.plan import steps
from wholeprog.plan.algebra import Sum
from wholeprog.plan.declarations import BufferDeclaration, ScalarDeclaration
from wholeprog.plan.effects import Effect, Span
from wholeprog.plan.expressions import Expression, Requirement
from wholeprog.plan.iterations import CopiesOf
from wholeprog.plan.parameters import ComputedWord, ParameterBlock, RuntimeWord
from wholeprog.plan.templates import BANK_GRANULE, checked_elsewhere
from wholeprog.plan.trees import flattened, handled
from wholeprog.regions.kernel import KernelImage
from wholeprog.regions.region import REGION_ALIGNMENT, ImageRegion


@dataclass(frozen=True)
class _BoundForm:
    """What the launches of one form share on this target.

    Attributes:
        fields: those of a template that the form decides.
        packer: lays the arguments out from `start`, if they lie otherwise here than where they were packed.
        pointers: the bound form of each pattern of pointers seen so far.
    """

    fields: dict[str, Any]
    start: int
    offsets: tuple[int, ...]
    packer: struct.Struct | None
    pointers: dict[object, tuple[tuple[int, str], ...]] = field(default_factory=dict)


class Binder:
    """Its tables fill in order of first use, so the same schedule always gives the same plan."""

    def __init__(self, target: Target, program_base: int, *, compact: bool = False) -> None:
        """A `compact` plan is quicker to make, and holds a node that is not public."""
        self._compact = compact
        self.regions: list[ImageRegion] = []
        self.buffers: dict[str, BufferDeclaration] = {}
        self.scalars: dict[str, ScalarDeclaration] = {}
        self.requirements: dict[Requirement, None] = {}
        self._target = target
        self._next_region = program_base
        self._addresses: dict[tuple[KernelImage, int, int], int] = {}
        self._forms: dict[KernelSetting, _BoundForm] = {}
        self._names: dict[Buffer, str] = {}
        self._uses: Counter[str] = Counter()
        self._repeats: list[OpenRepeat] = []
        others: dict[type, Callable[[Any], typed.LaunchSchedule]] = {
            Branches: self._branches,
            Repetition: self._repetition,
            Condition: self._condition,
            IndirectLaunch: self._indirect,
            ForTarget: self._for_target,
            CopyStep: self._copy,
            FillStep: self._fill,
            Declaration: lambda step: typed.Empty(),
        }
        self._handlers: dict[type, Callable[[Any], typed.LaunchSchedule]] = {
            Launch: self._launch,
            **{kind: partial(self._step, bind) for kind, bind in others.items()},
        }

    def bind(self, schedule: Schedule) -> typed.LaunchSchedule:
        parts: list[typed.LaunchSchedule] = []
        for is_plain, group in groupby(flattened(schedule, Ordered), _is_plain):
            nodes: list[Any] = list(group)
            parts += [self._many(nodes)] if is_plain and self._compact else handled(nodes, self._handlers)
        return typed.Append(*parts)

    def _many(self, launches: list[Launch]) -> typed.Many:
        """Launches that differ only in their constant bytes share a template."""
        keys = list(map(attrgetter("form", "name", "grid", "pointers"), launches))
        numbers = defaultdict[object, int](count().__next__)
        picks = list(map(numbers.__getitem__, keys))
        samples = dict(zip(picks, launches, strict=True))
        templates = [self._launch(launch).template for launch in samples.values()]
        if any(self._forms[launch.form].packer for launch in samples.values()):
            data = [self._data(launch) for launch in launches]
        else:
            data = list(map(attrgetter("data"), launches))
        return typed.Many(list(map(templates.__getitem__, picks)), data)

    def _data(self, launch: Launch) -> bytes:
        packer = self._forms[launch.form].packer
        return packer.pack(*launch.form.packer.unpack(launch.data)) if packer else launch.data

    def _step(self, bind: Callable[[Any], typed.LaunchSchedule], step: Schedule) -> typed.LaunchSchedule:
        """A step that launches nothing still gives the plan its buffers and scalars."""
        if step.launch_count:
            self._note(step.mentions())
            return bind(step)
        for inner in steps_within(step):
            self._note(inner.mentions(), runs=False)
        return typed.Empty()

    def _note(self, mentions: Iterable[Mention], *, runs: bool = True) -> None:
        for mention in mentions:
            if isinstance(mention, View):
                self._name(mention.buffer)
            for scalar in (scalar for value in sums_in(mention) for scalar in value.scalars):
                self._scalar(scalar)
            if runs and not isinstance(mention, Sum):
                self.requirements.update(
                    dict.fromkeys(mention.requirements if isinstance(mention, View) else [mention])
                )

    def _span(self, view: View) -> Span:
        return Span(self._name(view.buffer), view.offset, view.nbytes)

    def _branches(self, step: Branches) -> typed.LaunchSchedule:
        return typed.Concurrent([self.bind(branch) for branch in flattened(step, Branches)])

    def _repetition(self, step: Repetition) -> typed.LaunchSchedule:
        until, index = None if step.until is None else self._span(step.until), step.index.index
        if step.replayed:
            passes = index.count if index.limit is None else Expression(index.limit)
            return steps.Replay(passes, self.bind(step.body), index.count, until)
        self._repeats.append(OpenRepeat(index))
        body = self.bind(step.body)
        return typed.Repeat(step.index, self._repeats.pop().iterations(), body, until=until)

    def _condition(self, step: Condition) -> typed.LaunchSchedule:
        return steps.When(self._span(step.flag), self.bind(step.body), self.bind(step.otherwise))

    def _indirect(self, step: IndirectLaunch) -> typed.LaunchSchedule:
        return steps.Indirect(
            self._span(step.grid), self._launch(step.launch).template, step.grid.dtype.kind == "i"
        )

    def _for_target(self, step: ForTarget) -> typed.LaunchSchedule:
        if (built := step.build(self._target)).launch_count != step.launch_count:
            raise PlanError(
                f"a step of {step.launch_count} launches has {built.launch_count} on {self._target}"
            )
        return self.bind(built)

    def _copy(self, step: CopyStep) -> typed.LaunchSchedule:
        return steps.Copy(self._span(step.source), self._span(step.destination), step.name)

    def _fill(self, step: FillStep) -> typed.LaunchSchedule:
        added = None if step.varying is None else Expression(step.varying)
        return steps.Fill(self._span(step.destination), step.element, added, step.name)

    def _launch(self, launch: Launch) -> typed.One:
        form = self._forms.get(launch.form) or self._bind_form(launch.form)
        pointers = form.pointers.get(launch.pointers)
        if pointers is None:
            pointers = form.pointers[launch.pointers] = tuple(
                (form.offsets[position] + inner, self._name(buffer))
                for position, inner, buffer in launch.each_pointer()
            )
        block = ParameterBlock(form.start, self._data(launch), pointers)
        fields = {**form.fields, "source": launch.name, "grid": launch.grid, "parameters": block}
        if (extras := launch.extras) is None:
            return typed.One(checked_elsewhere(fields))
        self._note(launch.mentions())
        fields["parameters"], fields["varying_grid"] = (
            self._first_pass(launch.name, extras, form, block),
            extras.grid,
        )
        fields["effects"] = tuple(
            Effect(self._span(promise.view), promise.use, place and form.offsets[place[0]] + place[1])
            for promise, place in extras.promises
        )
        template = checked_elsewhere(fields)
        for word in extras.varying:
            if word.value.static.indices:
                offset = form.offsets[word.position] + word.inner
                adjust(word.value.static, CopiesOf(template), offset, word.size, self._repeats)
        return typed.One(template)

    def _first_pass(
        self, name: str, extras: Extras, form: _BoundForm, block: ParameterBlock
    ) -> ParameterBlock:
        data, runtime, computed = bytearray(block.data), [], []
        for position, inner, size, value in extras.varying:
            offset = form.offsets[position] + inner
            if value.indices and not value.indices <= {repeat.index for repeat in self._repeats}:
                raise PlanError(f"argument {position} of {name} uses a repeat's index outside that repeat")
            if offset % size:
                raise PlanError(f"argument {position} of {name} has a varying field that is not aligned")
            first = first_value(value.static) % (1 << 8 * size)
            data[offset - form.start : offset - form.start + size] = first.to_bytes(size, "little")
            if value.scalar_terms is None:
                computed.append(ComputedWord(offset, size, value.minus(value.static)))
            elif value.scalar_terms:
                runtime.append(RuntimeWord(offset, size, value.scalar_terms))
        return block._replace(data=bytes(data), runtime=tuple(runtime), computed=tuple(computed))

    def _bind_form(self, form: KernelSetting) -> _BoundForm:
        kernel = form.kernel.image(self._target)
        if [each.size for each in kernel.parameters] != [each.size for each in form.parameters]:
            raise PlanError(
                f"the parameters of {kernel.name} have other sizes when it is built for {self._target}"
            )
        start, packer = kernel.parameters[0].offset if kernel.parameters else 0, packer_of(kernel.parameters)
        bound = self._forms[form] = _BoundForm(
            fields={
                "region": self._region(kernel, form.block[0], form.shared),
                "block_yz": form.block[1:],
                "bank_extent": round_up(kernel.bank_extent, BANK_GRANULE),
                **form.grouping,
            },
            start=start,
            offsets=tuple(parameter.offset for parameter in kernel.parameters),
            packer=None if packer.format == form.packer.format else packer,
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
            raise PlanError(f"the name {scalar.name!r} means two scalars: a {known} and a {scalar}")
        return scalar.name


def _is_plain(step: Schedule) -> bool:
    return type(step) is Launch and step.extras is None


def _check_same(one: BufferDeclaration, other: BufferDeclaration) -> None:
    """Declarations that agree in everything are one buffer."""
    same_start = one.starts_as(other)
    if (one.dtype, one.shape, one.scratch) != (other.dtype, other.shape, other.scratch) or not same_start:
        detail = "" if same_start else ", which start with different contents"
        raise PlanError(
            f"the name {one.name!r} means two buffers: {one.dtype}{list(one.shape)} and "
            f"{other.dtype}{list(other.shape)}{detail}"
        )
