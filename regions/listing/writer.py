"""Programs as the text of a .sass module."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from wholeprog.encoding.sass import CodeOffset, Label, format_instruction
from wholeprog.encoding.targets import INSTRUCTION_BYTES
from wholeprog.regions.kernel import KernelImage
from wholeprog.regions.listing.data import section_lines
from wholeprog.regions.listing.syntax import (
    COUNT_DIRECTIVES,
    FORMAT_VERSION,
    NO_NAME,
    SHAPE_DIRECTIVES,
    module_sections,
    parameter_type,
    quoted,
)
from wholeprog.regions.typed.addresses import SWITCH_ENTRY_BYTES, TABLE_BANK, LabelMaker
from wholeprog.regions.typed.program import SLOT_BYTES, Program


def write_sass(kernels: Program | KernelImage | Iterable[Program | KernelImage]) -> str:
    """The .sass text of one module's kernels, which `read_sass` and `wp.load` take back."""
    listed = [kernels] if isinstance(kernels, Program | KernelImage) else list(kernels)
    programs = [each if isinstance(each, Program) else Program.from_image(each) for each in listed]
    target, shared = module_sections(programs)
    paragraphs = [[f".format {FORMAT_VERSION}", f".target {target}"]]
    paragraphs += [list(section_lines(section)) for section in shared]
    paragraphs += [[*_heading(program), *_code(program)] for program in programs]
    return "\n\n".join("\n".join(lines) for lines in paragraphs) + "\n"


def _heading(program: Program) -> Iterator[str]:
    mangled = program.symbol not in ("", program.name)
    yield f".kernel {quoted(program.name)}" + f" symbol={quoted(program.symbol)}" * mangled
    for slot, parameter in enumerate(program.parameters):
        in_its_slot = parameter.offset == program.target.bank0.parameters + slot * SLOT_BYTES
        place = "" if in_its_slot else f" offset={parameter.offset:#x}"
        yield f".param {quoted(parameter.name or NO_NAME)} {parameter_type(parameter)}{place}"
    for name in COUNT_DIRECTIVES:
        if getattr(program, name):
            yield f".{name} {getattr(program, name)}"
    for directive, name in SHAPE_DIRECTIVES.items():
        if shape := getattr(program, name):
            yield f".{directive} {', '.join(map(str, shape))}"
    for bank in (each for each in program.sections if each.bank == TABLE_BANK):
        contents = bytearray(bank.contents)
        for table in program.tables:  # their offsets would only go stale
            contents[table.offset : table.end] = bytes(len(contents[table.offset : table.end]))
        yield from section_lines(replace(bank, contents=bytes(contents)))
    for table in program.tables:
        directive = ".jump_table" if table.entry_bytes == SWITCH_ENTRY_BYTES else ".call_table"
        jump = f" jump={quoted(table.jump)}" if table.jump else ""
        yield f"{directive} {table.offset:#x}, {', '.join(map(quoted, table.labels))}{jump}"


def _code(program: Program) -> Iterator[str]:
    """A register's base gets a label, so that it stays right when lines are added."""
    names = LabelMaker(program.labels)
    instructions = [
        each.with_operands(target=Label(names.at(0)))
        if each.operands.get("target") == CodeOffset(0)
        else each
        for each in program.instructions
    ]
    labels = defaultdict(list)
    for name, index in names.labels.items():
        labels[index].append(f"{name}:")
    quoted_origin = None
    for index, instruction in enumerate(instructions):
        yield from labels[index]
        origin = program.origins[index] if program.origins else None
        if origin is not None and origin != quoted_origin:
            yield f"    .loc {quoted(origin[0])}, {origin[1]}"
            quoted_origin = origin
        offset = index * INSTRUCTION_BYTES
        yield f"    /*{offset:04x}*/ {format_instruction(instruction, program.target, offset=offset)}"
    yield from labels[len(program)]
