"""The text of a .sass module as programs."""

from __future__ import annotations

import difflib
import re
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from wholeprog.encoding import sass
from wholeprog.encoding.sass.instruction import Instruction
from wholeprog.encoding.sass.operands import Constant, Label
from wholeprog.encoding.targets import MAX_BANK_BYTES, TARGETS, Target, find_target, round_up
from wholeprog.errors import PlanError, SassError
from wholeprog.regions.kernel import CODE, Parameter, Section
from wholeprog.regions.listing.data import DATA_DIRECTIVES, SectionReader
from wholeprog.regions.listing.syntax import (
    CONST,
    COUNT_DIRECTIVES,
    FORMAT_VERSION,
    KERNEL_SECTION,
    SECTION_BANKS,
    SHAPE_DIRECTIVES,
    DirectiveArguments,
    number,
    read_parameter,
)
from wholeprog.regions.typed.addresses import FUNCTION_ENTRY_BYTES, SWITCH_ENTRY_BYTES, TABLE_BANK, JumpTable
from wholeprog.regions.typed.program import SLOT_BYTES, Program

_TABLE_ENTRY_BYTES = {"jump_table": SWITCH_ENTRY_BYTES, "call_table": FUNCTION_ENTRY_BYTES}
_KERNEL_DIRECTIVES = ("param", "loc", *COUNT_DIRECTIVES, *SHAPE_DIRECTIVES, *_TABLE_ENTRY_BYTES)
_DIRECTIVES = ("format", "target", "kernel", "section", *_KERNEL_DIRECTIVES, *DATA_DIRECTIVES)
# What nvdisasm and cuobjdump print about the ELF file round the code. None of it changes a kernel.
_VENDOR_DIRECTIVES = frozenset(
    {
        "align",
        "elftype",
        "global",
        "headerflags",
        "other",
        "sectionflags",
        "sectioninfo",
        "sectionentsize",
        "size",
        "type",
        "weak",
    }
)
_STATED_TARGET = re.compile(r"^(?:[^\S\n]|\ufeff)*(?:\.target|code for|arch =)[^\S\n]+(\w+)", re.MULTILINE)


def read_sass(
    text: str, file: str = "listing.sass", target: str | Target | None = None
) -> tuple[Program, ...]:
    """The kernels of a .sass module. Errors name `file`, and a kernel with no `.kernel` takes its stem.

    `target` is for text with no `.target` directive.
    """
    if not isinstance(text, str):
        raise PlanError(f"read_sass takes text, not {type(text).__name__}; wp.load takes files")
    try:
        if not (target := target or stated_target(text)):
            raise PlanError("it does not say what its instructions are for: start it with `.target sm_86`")
        reader = _Reader(PurePath(file), find_target(target))
        for statement in sass.parse_listing(text, reader.target):
            reader.read(statement)
        return reader.finished()
    except PlanError as error:
        raise SassError(f"{file}: {error}") from error


def _target_named(name: str) -> Target:
    """nvdisasm names what the code was built for, which may be sm_80 or sm_121a."""
    built_for = re.fullmatch(r"sm_(\d{1,3})[af]?", name)
    running = [each for each in TARGETS.values() if built_for and int(built_for[1]) in each.runs]
    return min(running, key=lambda each: each.sm) if running else find_target(name)


def stated_target(text: str) -> Target | None:
    stated = _STATED_TARGET.search(text.replace("\r", "\n"))
    return _target_named(stated[1]) if stated else None


@dataclass
class _Kernel:
    name: str
    symbol: str = ""
    instructions: list[Instruction] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    stated_origins: list[tuple[str, int] | None] = field(default_factory=list)
    origin: tuple[str, int] | None = None
    labels: dict[str, int] = field(default_factory=dict)
    parameters: list[Parameter] = field(default_factory=list)
    tables: list[JumpTable] = field(default_factory=list)
    resources: dict[str, Any] = field(default_factory=dict)
    bank: SectionReader | None = None


class _Reader:
    def __init__(self, file: PurePath, target: Target) -> None:
        self.file, self.target = file, target
        self.kernels: list[_Kernel] = []
        self.sections: dict[str, SectionReader] = {}
        self.section: SectionReader | None = None

    @property
    def kernel(self) -> _Kernel:
        if not self.kernels:
            self.kernels.append(_Kernel(self.file.stem))
        return self.kernels[-1]

    def read(self, statement: sass.Statement) -> None:
        item = statement.item
        try:
            if isinstance(item, Instruction):
                self.kernel.instructions.append(item)
                self.kernel.lines.append(statement.line)
                self.kernel.stated_origins.append(self.kernel.origin)
            elif isinstance(item, Label):
                if item.name in self.kernel.labels:
                    raise PlanError(f"kernel {self.kernel.name!r} has the label {item.name!r} twice")
                self.kernel.labels[item.name] = len(self.kernel.instructions)
            elif (name := item.name.lstrip(".").lower()) not in _VENDOR_DIRECTIVES:
                self._directive(name, DirectiveArguments.parse(item.text))
        except PlanError as error:
            raise PlanError(f"line {statement.line}, column {statement.column}: {error}") from error

    def _directive(self, name: str, arguments: DirectiveArguments) -> None:
        if name == "format":
            version = number(arguments.single(".format VERSION"))
            if version != FORMAT_VERSION:
                raise PlanError(
                    f"this is format {version}, and this version of wholeprog reads {FORMAT_VERSION}"
                )
        elif name == "target":
            if _target_named(arguments.single(".target sm_86")) is not self.target:
                raise PlanError(
                    f"this says {arguments.words[0]}, and the file is being read for {self.target}"
                )
        elif name == "kernel":
            (kernel,) = arguments.expect(".kernel NAME [symbol=SYMBOL]", 1, options=("symbol",))
            self._start_kernel(kernel, arguments.options.get("symbol", ""))
        elif name == "function":  # from cuobjdump
            self._start_kernel(arguments.single("Function : NAME"))
        elif name == "section":
            self._start_section(arguments.expect(".section NAME", 1, 3)[0])
        elif name in _KERNEL_DIRECTIVES:
            self._describe_kernel(name, arguments)
        elif name in DATA_DIRECTIVES:
            if self.section is None:
                raise PlanError(f".{name} is data, so it needs a .section before it")
            self.section.read(name, arguments)
        else:
            nearest = difflib.get_close_matches(name, _DIRECTIVES, n=1) or _DIRECTIVES
            raise PlanError(f"there is no directive .{name}; try {', '.join(f'.{each}' for each in nearest)}")

    def _start_kernel(self, name: str, symbol: str = "") -> None:
        if any((each.symbol or each.name) == (symbol or name) for each in self.kernels):
            raise PlanError(f"there is already a kernel {symbol or name!r}")
        self.kernels.append(_Kernel(name, symbol))
        self.section = None

    def _start_section(self, name: str) -> None:
        if name.startswith(f"{CODE}."):
            self._start_kernel(name.removeprefix(f"{CODE}."))
        elif name == KERNEL_SECTION:
            kernel = self.kernel
            self.section = kernel.bank = kernel.bank or SectionReader(
                f"{name}.{kernel.symbol or kernel.name}", TABLE_BANK
            )
        elif name in SECTION_BANKS:
            self.section = self.sections.setdefault(name, SectionReader(name, SECTION_BANKS[name]))
        else:
            raise PlanError(
                f"there is no section {name}; the sections are {', '.join(SECTION_BANKS)}. "
                "For a whole cubin, use `wholeprog disasm` in place of nvdisasm"
            )

    def _describe_kernel(self, name: str, arguments: DirectiveArguments) -> None:
        kernel = self.kernel
        if name == "param":
            if len(arguments.words) > 2 and arguments.words[1] == CONST.strip():
                arguments.words[1:3] = [CONST + arguments.words[2]]
            if arguments.words[2:] == ["*"]:
                arguments.words[1:] = [f"{arguments.words[1]}*"]
            parameter, type_ = arguments.expect(".param NAME TYPE [offset=BYTES]", 2, options=("offset",))
            slot = self.target.bank0.parameters + SLOT_BYTES * len(kernel.parameters)
            offset = number(arguments.options.get("offset", str(slot)))
            kernel.parameters.append(read_parameter(parameter, type_, offset))
        elif name == "loc":
            file, line = arguments.expect(".loc FILE, LINE", 2)
            kernel.origin = (file, number(line))
        elif name in _TABLE_ENTRY_BYTES:
            place, *labels = arguments.expect(
                f".{name} OFFSET, LABEL, ...", 2, len(arguments.words), options=("jump",)
            )
            table = JumpTable(
                number(place), tuple(labels), _TABLE_ENTRY_BYTES[name], arguments.options.get("jump")
            )
            if table.offset % table.entry_bytes or table.end > MAX_BANK_BYTES:
                raise PlanError(
                    f"a table starts at a multiple of {table.entry_bytes} and ends by {MAX_BANK_BYTES:#x}"
                )
            kernel.tables.append(table)
        elif name in SHAPE_DIRECTIVES:
            sizes = [number(word, 1) for word in arguments.expect(f".{name} X [, Y [, Z]]", 1, 3)]
            self._state(SHAPE_DIRECTIVES[name], (*sizes, 1, 1)[:3])
        else:
            self._state(name, number(arguments.single(f".{name} COUNT")))

    def _state(self, resource: str, value: object) -> None:
        if self.kernel.resources.setdefault(resource, value) != value:
            raise PlanError(f"kernel {self.kernel.name!r} has already said {self.kernel.resources[resource]}")

    def finished(self) -> tuple[Program, ...]:
        if not self.kernels:
            raise PlanError("it has no instructions")
        shared = tuple(section.finished() for section in self.sections.values())
        return tuple(self._program(kernel, shared) for kernel in self.kernels)

    def _program(self, kernel: _Kernel, shared: tuple[Section, ...]) -> Program:
        if not kernel.instructions:
            raise PlanError(f"kernel {kernel.name!r} has no instructions")
        in_this_file = [(self.file.name, line) for line in kernel.lines]
        program = Program(
            name=kernel.name,
            symbol=kernel.symbol,
            target=self.target,
            instructions=tuple(kernel.instructions),
            labels=kernel.labels,
            parameters=tuple(kernel.parameters),
            sections=((kernel.bank.finished(),) if kernel.bank else ()) + shared,
            tables=tuple(kernel.tables),
            origins=tuple(kernel.stated_origins if kernel.origin else in_this_file),
            **kernel.resources,
        )
        _check_references(program, kernel.lines)
        return program.labelled()


def _check_references(program: Program, lines: list[int]) -> None:
    """A listing pasted from another tool lacks its parameters and data, and would read zeros for them."""
    names = {CODE, *(section.name for section in program.sections)}
    for section in program.sections:
        for relocation in (each for each in section.relocations if each.target not in names):
            raise PlanError(
                f"{section.name} holds an address in {relocation.target}, which the file does not define"
            )
    ends = {section.bank: section.size for section in program.sections}
    ends[TABLE_BANK] = max([ends.get(TABLE_BANK, 0), *(table.end for table in program.tables)])
    last = max(
        (each.offset + each.size for each in program.parameters), default=program.target.bank0.parameters
    )
    ends[0] = round_up(last, SLOT_BYTES)
    for line, instruction in zip(lines, program.instructions, strict=True):
        for operand in instruction.operands.values():
            if isinstance(operand, Constant) and (0 if operand.index else operand.offset) >= ends.get(
                operand.bank, 0
            ):
                remedy = (
                    f"a .section .nv.constant{operand.bank} that holds it"
                    if operand.bank
                    else "a .param for it"
                )
                raise PlanError(f"line {line}: kernel {program.name!r} reads {operand}, and needs {remedy}")
