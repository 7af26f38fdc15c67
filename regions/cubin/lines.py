"""Source lines from `.debug_line`, a DWARF 2 to 4 line program with NVIDIA's extension for inlined calls."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from typing import NamedTuple

from wholeprog.regions.cubin.elf import Elf, ElfRelocation, damaged

_VERSIONS = (2, 3, 4)
_EXTENDED, _COPY, _ADVANCE_PC, _ADVANCE_LINE, _SET_FILE, _CONST_ADD_PC, _FIXED_ADVANCE_PC = (
    0,
    1,
    2,
    3,
    4,
    8,
    9,
)
_END_SEQUENCE, _SET_ADDRESS, _INLINED_CALL = 1, 2, 0x90
_LONGEST_NUMBER_BITS = 70
_MOST_CALLERS = 32
_ESCAPED_BYTE = re.compile(rb"\\([23][0-7][0-7])")  # how the compiler spells what is not ASCII in a path

# A fault inside an inlined atomicAdd or cub::BlockLoad belongs to the line that called it.
_NVIDIAS_HEADER = re.compile(r"/(cuda(-[\d.]+)?|nvidia|targets)/(.*/)?include/|__nv_nvrtc_builtin_header")


class Line(NamedTuple):
    file: str
    number: int
    inlined_at: tuple[tuple[str, int], ...] = ()


def read_lines(elf: Elf) -> dict[int, dict[int, Line]]:
    """For each text section's number, the line that starts at each offset."""
    lines: dict[int, dict[int, Line]] = defaultdict(dict)
    if section := elf.by_name.get(".debug_line"):
        addresses = {relocation.offset: relocation for relocation in elf.relocations(section)}
        cursor = _Cursor(bytes(section.data))
        try:
            while cursor.at < len(section.data):
                length = cursor.fixed(4)
                end = cursor.at + length
                if (version := cursor.fixed(2)) in _VERSIONS:
                    _Program(cursor, version, addresses, lines).run(end)
                cursor.at = end
        except (IndexError, ValueError, ZeroDivisionError) as error:
            raise damaged(f"its line table is malformed near byte {cursor.at:,}") from error
    return lines


class _Cursor:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.at = 0

    def byte(self) -> int:
        self.at += 1
        return self.data[self.at - 1]

    def fixed(self, size: int, *, signed: bool = False) -> int:
        return int.from_bytes(bytes(self.byte() for _ in range(size)), "little", signed=signed)

    def number(self, *, signed: bool = False) -> int:
        """A LEB128 number."""
        value = 0
        for shift in range(0, _LONGEST_NUMBER_BITS, 7):
            byte = self.byte()
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value - (0x80 << shift) if signed and byte & 0x40 else value
        raise ValueError("the number does not end")

    def string(self) -> str:
        start, self.at = self.at, self.data.index(0, self.at) + 1
        text = _ESCAPED_BYTE.sub(lambda escape: bytes([int(escape[1], 8)]), self.data[start : self.at - 1])
        return text.decode(errors="replace")


class _Program:
    """One unit's header, and the state machine that its program drives."""

    def __init__(
        self,
        cursor: _Cursor,
        version: int,
        addresses: dict[int, ElfRelocation],
        lines: dict[int, dict[int, Line]],
    ) -> None:
        self.cursor, self.addresses, self.lines = cursor, addresses, lines
        header_length = cursor.fixed(4)
        start = cursor.at + header_length
        self.address_unit = cursor.byte()
        cursor.at += 2 if version >= 4 else 1  # operations in an instruction, and whether rows are statements
        self.line_base, self.line_range = cursor.fixed(1, signed=True), cursor.byte()
        self.first_special = cursor.byte()
        self.operand_counts = [0, *(cursor.byte() for _ in range(self.first_special - 1))]
        folders = ["", *iter(cursor.string, "")]
        self.files = [""]
        for name in iter(cursor.string, ""):
            folder, _time, _size = cursor.number(), cursor.number(), cursor.number()
            self.files.append(posixpath.join(folders[folder], name))
        self.is_nvidias = [bool(_NVIDIAS_HEADER.search(file)) for file in self.files]
        cursor.at = start
        self._start_sequence()

    def _start_sequence(self) -> None:
        self.section, self.address, self.file, self.line = 0, 0, 1, 1
        self.rows: list[Line] = []
        self.caller = 0  # the row, counted from 1, of the call that the present code is inlined into

    def run(self, end: int) -> None:
        cursor = self.cursor
        while cursor.at < end:
            opcode = cursor.byte()
            if opcode == _EXTENDED:
                self._extended()
            elif opcode >= self.first_special:
                self._advance_as(opcode)
                self.line += self.line_base + (opcode - self.first_special) % self.line_range
                self._add_row()
            elif opcode == _COPY:
                self._add_row()
            elif opcode == _ADVANCE_PC:
                self.address += cursor.number() * self.address_unit
            elif opcode == _ADVANCE_LINE:
                self.line += cursor.number(signed=True)
            elif opcode == _SET_FILE:
                self.file = cursor.number()
            elif opcode == _CONST_ADD_PC:
                self._advance_as(0xFF)
            elif opcode == _FIXED_ADVANCE_PC:
                self.address += cursor.fixed(2)
            else:
                for _ in range(self.operand_counts[opcode]):
                    cursor.number()

    def _advance_as(self, special_opcode: int) -> None:
        self.address += (special_opcode - self.first_special) // self.line_range * self.address_unit

    def _extended(self) -> None:
        cursor = self.cursor
        length = cursor.number()
        end = cursor.at + length
        opcode = cursor.byte()
        if opcode == _END_SEQUENCE:
            self._start_sequence()
        elif opcode == _SET_ADDRESS and (relocation := self.addresses.get(cursor.at)):
            addend = cursor.fixed(8) if relocation.addend is None else relocation.addend
            self.section, self.address = relocation.symbol.section, relocation.symbol.value + addend
        elif opcode == _INLINED_CALL:
            self.caller = cursor.number()
        cursor.at = end

    def _add_row(self) -> None:
        line = Line(self.files[self.file], self.line)
        if 0 < self.caller <= len(self.rows):
            call = self.rows[self.caller - 1]
            callers = ((call.file, call.number), *call.inlined_at[-_MOST_CALLERS:])
            line = call if self.is_nvidias[self.file] else line._replace(inlined_at=callers)
        self.rows.append(line)
        self.lines[self.section][self.address] = line
