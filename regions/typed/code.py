"""A kernel as typed instructions, and how it is scheduled, checked and encoded."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import groupby
from typing import Any, Self

from wholeprog.encoding import targets
from wholeprog.encoding.sass import decode_all, encode_all
from wholeprog.encoding.sass.flow import ControlFlow, control_flow
from wholeprog.encoding.sass.instruction import FrozenDict, Instruction
from wholeprog.encoding.sass.liveness import Liveness, liveness, registers_requested
from wholeprog.encoding.sass.operands import Label
from wholeprog.encoding.sass.syntax import LABEL_NAME
from wholeprog.encoding.targets import INSTRUCTION_BYTES, SM86, Target, find_target
from wholeprog.errors import PlanError
from wholeprog.regions.kernel import KernelImage, Parameter, Resources, Section, SourceLine
from wholeprog.regions.timing.hazards import Hazard, check_hazards, placed_text
from wholeprog.regions.timing.scheduler import schedule, without_reuse
from wholeprog.regions.typed import addresses
from wholeprog.regions.typed.addresses import TABLE_BANK, JumpTable, LabelMaker
from wholeprog.regions.typed.resources import barriers_needed, registers_needed

_HAZARDS_SHOWN = 10
_FIELD_OF_RESOURCE = {each.name: each.name for each in fields(Resources)} | {"static_shared": "shared"}


@dataclass(frozen=True, eq=False, repr=False)
class TypedCode:
    """A kernel's instructions and resources on one target: all of a `Program` that the lowering needs.

    Attributes:
        instructions: those whose `control` is None are scheduled when the program is realized.
        labels: the index of the instruction that each one names.
        parameters: at their offsets in `target`'s constant bank 0.
        shared: static bytes of shared memory for each block, and `stack` bytes for each thread.
        sections: constant banks and global data. `tables` are written over bank 2.
        registers: a count to use in place of the derived one, which it must cover; likewise `barriers`.
        origins: the file and line of each instruction, or None; or empty. Errors and faults quote them.
    """

    name: str
    instructions: tuple[Instruction, ...]
    labels: Mapping[str, int] = field(default_factory=FrozenDict)
    parameters: tuple[Parameter, ...] = ()
    shared: int = 0
    stack: int = 0
    target: Target = SM86
    sections: tuple[Section, ...] = ()
    tables: tuple[JumpTable, ...] = ()
    registers: int | None = None
    barriers: int | None = None
    required_block: tuple[int, int, int] | None = None
    max_threads: int | None = None
    symbol: str = ""
    origins: tuple[tuple[str, int] | None, ...] = ()
    cluster: tuple[int, int, int] | None = None

    def __post_init__(self) -> None:
        for name in ("instructions", "parameters", "sections", "tables", "origins"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        object.__setattr__(self, "labels", FrozenDict(self.labels))
        object.__setattr__(self, "target", find_target(self.target))
        self._check_fields()
        self._check_labels()

    @classmethod
    def from_image(cls, image: KernelImage) -> Self:
        """A compiled kernel, with labels for its code addresses. It encodes to the same bytes."""
        instructions = decode_all(image.code, image.target)
        bank = next((each.contents for each in image.sections if each.bank == TABLE_BANK), b"")
        names = LabelMaker({})
        listed = [
            (jump, places)
            for jump, places in image.branch_targets
            if all(addresses.is_place(each, instructions) for each in (jump, *places))
        ]
        tables = addresses.find_switch_tables(bank, listed, names)
        flow = control_flow(instructions, {}, addresses.indirect_targets(instructions, names.labels, tables))
        tables += addresses.find_function_tables(bank, instructions, flow, names)
        starts = {line.offset // INSTRUCTION_BYTES: (line.file, line.line) for line in image.lines}
        origins: list[tuple[str, int] | None] = []
        for index in range(len(instructions) if starts else 0):
            origins.append(starts.get(index, origins[-1] if origins else None))
        return cls(
            name=image.name,
            instructions=tuple(addresses.label_operands(instructions, flow, names)),
            labels=names.labels,
            parameters=image.parameters,
            target=image.target,
            sections=image.sections,
            tables=tuple(tables),
            **{_FIELD_OF_RESOURCE[name]: value for name, value in vars(image.resources).items()},
            symbol=image.symbol,
            origins=tuple(origins),
        )

    def __len__(self) -> int:
        return len(self.instructions)

    def __repr__(self) -> str:
        return f"<program {self.name}: {len(self):,} {self.target} instructions>"

    @cached_property
    def flow(self) -> ControlFlow:
        return control_flow(self.instructions, self.labels, self._indirect_targets)

    @cached_property
    def liveness(self) -> Liveness:
        return liveness(self.instructions, self.flow, self.target)

    def where(self, index: int) -> str:
        """An instruction, as an error names it."""
        return self._origin_text(index) + placed_text(self.instructions, index, self.target)

    def rewritten(self, replacements: Sequence[Sequence[Instruction | Label]], **changes: Any) -> Self:
        """A program with each instruction replaced by some others, and with `changes` to its fields.

        Labels, jump tables and origins follow; a `Label` among the replacements names a new place. Make the
        replacements from `labelled()`'s instructions, in which no code address is a bare number.
        """
        instructions: list[Instruction] = []
        origins: list[tuple[str, int] | None] = []
        starts, labels = [], {}
        for index, items in zip(range(len(self)), replacements, strict=True):
            starts.append(len(instructions))
            for item in items:
                if isinstance(item, Label):
                    if item.name in labels or item.name in self.labels:
                        raise PlanError(f"kernel {self.name!r} has the label {item.name!r} twice")
                    labels[item.name] = len(instructions)
                else:
                    instructions.append(item)
                    origins += self.origins[index : index + 1]
        starts.append(len(instructions))
        moved = starts != list(range(len(self) + 1))
        if moved and (pinned := addresses.first_pinned(self.instructions, self.labels, self.flow)):
            raise PlanError(
                f"instructions cannot be added to kernel {self.name!r} because of "
                f"{self.where(pinned[0])}: {pinned[1]}"
            )
        labels |= {name: starts[index] for name, index in self.labels.items()}
        rewrites = {"instructions": instructions, "labels": labels, "origins": origins}
        return replace(self, **{**rewrites, **changes})

    def labelled(self) -> Self:
        """The same program with labels for branch targets and return addresses that are numbers."""
        names = LabelMaker(self.labels)
        instructions = addresses.label_operands(self.instructions, self.flow, names)
        return replace(self, instructions=tuple(instructions), labels=names.labels)

    def unscheduled(self) -> Self:
        """The same program without control fields and reuse flags."""
        return replace(
            self, instructions=tuple(without_reuse(each).with_control(None) for each in self.instructions)
        )

    def scheduled(self) -> Self:
        """The same program with every control field filled in, and NOPs where a stall is not long enough."""
        if all(each.control is not None for each in self.instructions):
            return self
        program = self.labelled()
        return program.rewritten(schedule(program.instructions, program.flow, self.target))

    def hazards(self) -> list[Hazard]:
        """What is wrong with the control fields. Offsets are those of the scheduled program."""
        program = self.scheduled()
        return check_hazards(program.instructions, program.flow, self.target)

    def encoded(self) -> KernelImage:
        """The machine code for the program's own target, scheduled but not checked for hazards."""
        program = self.scheduled()
        offsets = {name: index * INSTRUCTION_BYTES for name, index in program.labels.items()}
        return KernelImage(
            name=self.name,
            symbol=self.symbol,
            target=self.target,
            code=encode_all(program.instructions, self.target, labels=offsets),
            **vars(self._resources()),
            parameters=self.parameters,
            sections=self._sections_with_tables(offsets),
            lines=tuple(program._lines()),
            branch_targets=tuple(program._branch_targets()),
        )

    def _resources(self) -> Resources:
        """As stated, with the counts that are not stated worked out from the instructions."""
        stated = Resources(**{name: getattr(self, ours) for name, ours in _FIELD_OF_RESOURCE.items()})
        registers = self._registers_needed()
        barriers = barriers_needed(self.instructions, self.barriers or targets.MAX_BARRIERS)
        return replace(
            stated,
            registers=self._count("registers", registers, targets.MAX_REGISTERS),
            barriers=self._count("barriers", barriers, targets.MAX_BARRIERS),
        )

    @cached_property
    def _indirect_targets(self) -> dict[int, list[int]]:
        return addresses.indirect_targets(self.instructions, self.labels, self.tables)

    def _branch_targets(self) -> Iterable[tuple[int, tuple[int, ...]]]:
        for index, places in sorted(self._indirect_targets.items()):
            if places and self.instructions[index].opcode != "CALL":
                yield index * INSTRUCTION_BYTES, tuple(place * INSTRUCTION_BYTES for place in places)

    def checked(self) -> Self:
        """The scheduled program, or an error if it has a hazard or can run astray."""
        program = self.scheduled()
        if not program.instructions:
            raise PlanError(f"kernel {self.name!r} has no instructions")
        for index in sorted(program.flow.runs_off & program.flow.reachable):
            raise PlanError(
                f"kernel {self.name!r} runs past its end after {program.where(index)}: add an EXIT"
            )
        if stale := addresses.first_stale(program.instructions, program.labels, program.flow):
            raise PlanError(f"in kernel {self.name!r}, {program.where(stale[0])} goes astray: {stale[1]}")
        if hazards := program.hazards():
            lines = [f"  {program._origin_text(each.offset // INSTRUCTION_BYTES)}{each}" for each in hazards]
            more = [f"  and {len(lines) - _HAZARDS_SHOWN:,} more"] * (len(lines) > _HAZARDS_SHOWN)
            heading = (
                f"kernel {self.name!r} has {len(lines):,} hazard{'s' * (len(lines) > 1)} on {self.target}:"
            )
            raise PlanError("\n".join([heading, *lines[:_HAZARDS_SHOWN], *more]))
        return program

    def _registers_needed(self) -> int:
        """A kernel that asks for more registers as it runs may start with fewer than it names."""
        named = registers_needed(self.instructions, self.target)
        if self.registers and named <= registers_requested(self.instructions):
            return min(named, self.registers)
        return named

    def _count(self, what: str, needed: int, limit: int) -> int:
        stated: int | None = getattr(self, what)
        if needed > (limit if stated is None else stated):
            allowed = f"the limit is {limit}" if stated is None else f"it states {stated}"
            raise PlanError(f"kernel {self.name!r} needs {needed} {what}, and {allowed}")
        return needed if stated is None else stated

    def _sections_with_tables(self, offsets: Mapping[str, int]) -> tuple[Section, ...]:
        if not self.tables:
            return self.sections
        others = tuple(each for each in self.sections if each.bank != TABLE_BANK)
        empty = Section(f".nv.constant{TABLE_BANK}.{self.symbol or self.name}", 0, bank=TABLE_BANK)
        bank = next((each for each in self.sections if each.bank == TABLE_BANK), empty)
        contents = bytearray(bank.contents.ljust(max(table.end for table in self.tables), b"\0"))
        for table in self.tables:
            entries = (offsets[name].to_bytes(table.entry_bytes, "little") for name in table.labels)
            contents[table.offset : table.end] = b"".join(entries)
        return (replace(bank, size=max(bank.size, len(contents)), contents=bytes(contents)), *others)

    def _lines(self) -> Iterable[SourceLine]:
        for origin, run in groupby(enumerate(self.origins), key=lambda pair: pair[1]):
            if origin is not None:
                yield SourceLine(next(run)[0] * INSTRUCTION_BYTES, *origin)

    def _origin_text(self, index: int) -> str:
        origin = self.origins[index] if self.origins else None
        return f"{origin[0]}:{origin[1]}: " if origin else ""

    def _check_fields(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise PlanError(f"a program's name is a string that is not empty, not {self.name!r}")
        for each in self.instructions:
            if not isinstance(each, Instruction):
                raise PlanError(f"kernel {self.name!r} holds {each!r}, which is not an Instruction")
        if self.origins and len(self.origins) != len(self):
            raise PlanError(
                f"kernel {self.name!r} has {len(self):,} instructions and {len(self.origins):,} origins"
            )
        limits = {
            "shared": (0, self.target.max_shared_bytes),
            "stack": (0, targets.MAX_STACK_BYTES),
            "registers": (1, targets.MAX_REGISTERS),
            "barriers": (1, targets.MAX_BARRIERS),
            "max_threads": (1, targets.MAX_BLOCK_THREADS),
        }
        for name, (least, most) in limits.items():
            value = getattr(self, name)
            if not (value is None and least) and not (isinstance(value, int) and least <= value <= most):
                raise PlanError(
                    f"kernel {self.name!r} has {name} = {value!r}; it must be from {least} to {most:,}"
                )
        block = self.required_block or (1, 1, 1)
        if math.prod(block) > targets.MAX_BLOCK_THREADS or any(map(operator.gt, block, targets.MAX_BLOCK)):
            raise PlanError(
                f"kernel {self.name!r} requires blocks of {block}; the limits are {targets.MAX_BLOCK}, "
                f"and {targets.MAX_BLOCK_THREADS:,} threads in all"
            )
        end = self.target.bank0.parameters
        for number, parameter in enumerate(self.parameters):
            if parameter.offset < end or parameter.offset + parameter.size > targets.MAX_BANK_BYTES:
                raise PlanError(
                    f"parameter {parameter.name or number} of kernel {self.name!r} takes "
                    f"{parameter.size:,} bytes at {parameter.offset:#x}; bank 0 is free "
                    f"from {end:#x} to {targets.MAX_BANK_BYTES:#x}"
                )
            end = parameter.offset + parameter.size

    def _check_labels(self) -> None:
        for name, index in self.labels.items():
            if not isinstance(name, str) or not re.fullmatch(LABEL_NAME, name):
                raise PlanError(f"{name!r} cannot be a label, which has letters, digits, _, . and $")
            if not 0 <= index <= len(self):
                raise PlanError(
                    f"label {name!r} of kernel {self.name!r} names instruction {index} of {len(self)}"
                )
        for index, instruction in enumerate(self.instructions):
            for operand in instruction.operands.values():
                if isinstance(operand, Label) and operand.name not in self.labels:
                    raise PlanError(
                        f"{self.where(index)}: kernel {self.name!r} has no label {operand.name!r}"
                    )
        for name in (
            name
            for table in self.tables
            for name in (*table.labels, table.jump)
            if name is not None and name not in self.labels
        ):
            raise PlanError(f"a jump table names {name!r}, and kernel {self.name!r} has no such label")
