"""Constant banks and global data as directives, in both directions."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby, pairwise

import numpy as np

from wholeprog.encoding.targets import ADDRESS_LIMIT, MAX_BANK_BYTES
from wholeprog.errors import PlanError
from wholeprog.regions.kernel import Relocation, Section, Symbol
from wholeprog.regions.listing.syntax import (
    KERNEL_SECTION,
    POINTER_BYTES,
    DirectiveArguments,
    dtype_text,
    number,
    quoted,
    read_dtype,
)

_INTEGER_BYTES = {"byte": 1, "short": 2, "word": 4, "dword": 8}
_FLOAT_TYPES = {"float": "<f4", "double": "<f8"}
DATA_DIRECTIVES = (*_INTEGER_BYTES, *_FLOAT_TYPES, "zero", "address", "variable")

_ROW_BYTES = 32
_MOST_SPELLED_BYTES = 1 << 30  # zeros before the last initialised byte take memory here


class SectionReader:
    """Collects a section. Zeros at its end take no memory, however many there are."""

    def __init__(self, name: str, bank: int | None) -> None:
        self.name, self.bank = name, bank
        self.size = 0
        self.contents = bytearray()
        self.relocations: list[Relocation] = []
        self.variables: list[tuple[str, int, DirectiveArguments]] = []

    def read(self, directive: str, arguments: DirectiveArguments) -> None:
        if directive == "zero":
            self._grow(number(arguments.single(".zero BYTES")))
        elif directive == "variable":
            (name,) = arguments.expect(".variable NAME [size=BYTES] [type=TYPE]", 1, options=("size", "type"))
            self.variables.append((name, self.size, arguments))
        elif directive == "address":
            section, *addend = arguments.expect(".address SECTION [BYTES]", 1, 2)
            self.relocations.append(
                Relocation(self.size, section, number(addend[0], -(2**40)) if addend else 0)
            )
            self._append(bytes(POINTER_BYTES))
        else:
            words = arguments.expect(f".{directive} VALUE, ...", 1, len(arguments.words))
            self._append(b"".join(_packed(directive, word) for word in words))

    def finished(self) -> Section:
        """A variable with no size reaches to the next one."""
        symbols = []
        starts = [offset for _, offset, _ in self.variables]
        for (name, offset, arguments), end in zip(self.variables, [*starts[1:], self.size], strict=False):
            size = number(arguments.options.get("size", str(end - offset)))
            if not size or offset + size > self.size:
                raise PlanError(
                    f"variable {name!r} has {size:,} bytes from {offset:,}, and {self.name} has {self.size:,}"
                )
            type_ = arguments.options.get("type")
            symbols.append(Symbol(name, offset, size, read_dtype(type_) if type_ else None))
        return Section(
            self.name, self.size, bytes(self.contents), self.bank, tuple(self.relocations), tuple(symbols)
        )

    def _append(self, data: bytes) -> None:
        if self.name == ".nv.global" or self.size > _MOST_SPELLED_BYTES:
            raise PlanError("initialised data goes in .nv.global.init, and large runs of zeros in .nv.global")
        self.contents += bytes(self.size - len(self.contents)) + data
        self._grow(len(data))

    def _grow(self, count: int) -> None:
        self.size += count
        limit = ADDRESS_LIMIT if self.bank is None else MAX_BANK_BYTES
        if self.size > limit:
            raise PlanError(f"{self.name} would have {self.size:,} bytes; the limit is {limit:,}")


def _packed(directive: str, word: str) -> bytes:
    if directive in _INTEGER_BYTES:
        span = 1 << 8 * _INTEGER_BYTES[directive]
        return (number(word, -span // 2, span - 1) % span).to_bytes(_INTEGER_BYTES[directive], "little")
    try:
        with np.errstate(over="raise"):
            return np.array(float(word)).astype(_FLOAT_TYPES[directive]).tobytes()
    except (ValueError, FloatingPointError):
        raise PlanError(f"{word!r} is not a number that fits a {directive}") from None


def section_lines(section: Section) -> Iterator[str]:
    yield f".section {KERNEL_SECTION if section.bank == 2 else section.name}"
    relocations = {each.offset: each for each in section.relocations}
    marks = {0, section.size, len(section.contents), *(symbol.offset for symbol in section.symbols)}
    marks |= {offset + step for offset in relocations for step in (0, POINTER_BYTES)}
    for start, stop in pairwise(sorted(marks)):
        for symbol in (each for each in section.symbols if each.offset == start):
            type_ = dtype_text(symbol.dtype)
            yield f".variable {quoted(symbol.name)} size={symbol.size}" + (f" type={type_}" if type_ else "")
        if start in relocations:
            yield f"    .address {relocations[start].target}, {relocations[start].addend:#x}"
        elif start >= len(section.contents):
            yield f"    .zero {stop - start}"
        else:
            yield from _byte_lines(section.contents[start:stop])


def _byte_lines(data: bytes) -> Iterator[str]:
    rows = (data[start : start + _ROW_BYTES] for start in range(0, len(data), _ROW_BYTES))
    for has_values, run in groupby(rows, key=any):
        if not has_values:
            yield f"    .zero {sum(map(len, run))}"
            continue
        for row in run:
            if len(row) % _INTEGER_BYTES["word"]:
                yield "    .byte " + ", ".join(f"{byte:#04x}" for byte in row)
            else:
                yield "    .word " + ", ".join(f"{word:#010x}" for word in np.frombuffer(row, "<u4").tolist())
