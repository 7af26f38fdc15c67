"""Gives each kernel all the code that it calls, with no relocation left in an instruction.

Whole-program compilation already makes such code. With -G, and out of nvJitLink or nvlink, each function has
a section of its own and instructions hold absolute addresses. Those are rewritten into the whole-program
form: callees follow the kernel, calls and returns are relative, and the addresses of data come from bank 4.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from wholeprog.encoding.targets import INSTRUCTION_BYTES, Target, round_up
from wholeprog.errors import PlanError
from wholeprog.regions.cubin import patching
from wholeprog.regions.cubin.attributes import Attribute, Records
from wholeprog.regions.cubin.data import ADDRESS_BANK, MODULE_SECTIONS, ModuleData
from wholeprog.regions.cubin.elf import Elf, ElfRelocation, ElfSection, ElfSymbol, damaged
from wholeprog.regions.cubin.mangling import demangle
from wholeprog.regions.cubin.patching import Code

_TEXT = ".text."
_FUNCTION_ALIGNMENT = 128
# The runtime's function, and the C library's wrapper of it, which -G does not inline.
_ASSERT_FAILURES = {"__assertfail", "__assert_fail"}
_HINTS = {
    "vprintf": " (printf needs the CUDA runtime)",
    "malloc": " (malloc and new need the CUDA runtime's heap)",
    "free": " (free and delete need the CUDA runtime's heap)",
}

# Relocation types. The first two fill an immediate with the 32 bits at this byte of an address.
_HALVES = {0x38: 0, 0x39: 4}
_CALLS = (0x3A, 0x4B)


@dataclass(frozen=True)
class Function:
    """A text section: a kernel or a function that is compiled apart, with the subroutines private to it."""

    section: ElfSection
    info: Records
    relocations: list[ElfRelocation]

    @property
    def size(self) -> int:
        return round_up(len(self.section.data), _FUNCTION_ALIGNMENT)


@dataclass(frozen=True)
class Linked:
    """A kernel's code, and the offset in it of each function. The kernel itself comes first."""

    code: bytes
    parts: list[tuple[int, Function]]


class Linker:
    """Links the kernels of one cubin.

    Data that kernels share may hold function pointers, so a pointer has to mean the same to them all. It is
    an offset into `self._pointed_to`, a run of functions that every kernel which calls through a pointer has
    right after its own code. The offsets start at `_FUNCTION_ALIGNMENT`, so that none is null.
    """

    def __init__(self, elf: Elf, target: Target) -> None:
        self._elf = elf
        self._target = target
        self._functions = {s.number: self._function(s) for s in elf.sections if s.name.startswith(_TEXT)}
        in_code = [each for function in self._functions.values() for each in function.relocations]
        data_sections = (elf.by_name[name] for name in MODULE_SECTIONS if name in elf.by_name)
        in_data = [each for section in data_sections for each in elf.relocations(section)]
        self._pointed_to = self._with_callees(
            each.symbol.section for each in in_code + in_data if self._is_function_pointer(each)
        )
        self._pointers = _offsets(self._pointed_to, start=_FUNCTION_ALIGNMENT)
        addressed = [each for each in in_code if elf.section_of(each.symbol).name in MODULE_SECTIONS]
        self.data = ModuleData(elf, self._pointers, addressed)

    def _function(self, section: ElfSection) -> Function:
        if not section.data or len(section.data) % INSTRUCTION_BYTES:
            raise damaged(f"{section.name} has {len(section.data):,} bytes of code")
        info = Records(self._elf.contents(f".nv.info.{section.name.removeprefix(_TEXT)}"))
        return Function(section, info, list(self._elf.relocations(section)))

    def _is_function_pointer(self, relocation: ElfRelocation) -> bool:
        """An address in code with an addend is a return address."""
        symbol = relocation.symbol
        is_function = symbol.section in self._functions and not symbol.is_kernel
        return is_function and relocation.kind not in _CALLS and not relocation.addend

    def _with_callees(self, numbers: Iterable[int]) -> list[Function]:
        found = list(dict.fromkeys(numbers))
        seen = set(found)
        for number in found:
            for relocation in self._functions[number].relocations:
                callee = relocation.symbol.section
                if relocation.kind in _CALLS and callee in self._functions and callee not in seen:
                    seen.add(callee)
                    found.append(callee)
        return [self._functions[number] for number in found]

    def link(self, text: ElfSection) -> Linked:
        kernel, *callees = self._with_callees([text.number])
        if any(self._calls_through_pointer(function) for function in (kernel, *callees)):
            callees = self._pointed_to + [f for f in callees if f.section.number not in self._pointers]
        functions = [kernel, *callees]
        self._refuse_undefined(functions)
        offsets = _offsets(functions, start=0)
        pieces = [bytes(function.section.data).ljust(function.size, b"\0") for function in functions[:-1]]
        code = Code(b"".join([*pieces, functions[-1].section.data]), self._target)
        parts = [(offsets[function.section.number], function) for function in functions]
        for start, function in parts:
            for offset in function.info.words(Attribute.SYSCALL_OFFSETS):
                _trap_instead_of_call(code, start + _instruction_at(function, offset))
            for relocation in function.relocations:
                self._relocate(
                    code, start + _instruction_at(function, relocation.offset), relocation, offsets
                )
            if kernel.relocations:
                _make_relative(code, start, function, pointer_base=kernel.size - _FUNCTION_ALIGNMENT)
        return Linked(bytes(code), parts)

    def _calls_through_pointer(self, function: Function) -> bool:
        if not function.relocations:  # a call would have left one, for its return address
            return False
        code = Code(bytes(function.section.data), self._target)
        places = range(0, len(function.section.data), INSTRUCTION_BYTES)
        return any(code.opcode(at) == patching.CALL_ABS_REGISTER for at in places)

    def _refuse_undefined(self, functions: list[Function]) -> None:
        needed: list[ElfSymbol] = []
        for function in functions:
            needed += map(self._elf.symbol, function.info.words(Attribute.EXTERNS))
            needed += (relocation.symbol for relocation in function.relocations)
        if names := sorted({symbol.name for symbol in needed if not symbol.is_defined} - _ASSERT_FAILURES):
            listed = ", ".join(demangle(name) + _HINTS.get(name, "") for name in names)
            raise PlanError(f"it needs the unresolved symbol{'s' * (len(names) > 1)} {listed}")

    def _relocate(self, code: Code, at: int, relocation: ElfRelocation, offsets: dict[int, int]) -> None:
        symbol, opcode = relocation.symbol, code.opcode(at)
        place = symbol.value + (relocation.addend or 0)
        half = _HALVES.get(relocation.kind)
        is_move = opcode in (patching.MOV_IMMEDIATE, patching.UMOV_IMMEDIATE)
        if relocation.kind in _CALLS and symbol.name in _ASSERT_FAILURES:
            _trap_instead_of_call(code, at)
        elif relocation.kind in _CALLS and opcode == patching.CALL_ABS and symbol.section in offsets:
            code.make_relative(at, offsets[symbol.section] + place)
        elif half is not None and self._is_function_pointer(relocation):
            code.set_immediate(at, (self._pointers[symbol.section] + place) >> 8 * half)
        elif half is not None and relocation.addend and symbol.section in offsets:
            code.set_immediate(at, (offsets[symbol.section] + place) >> 8 * half)
        elif half is not None and is_move and (slot := self.data.address_slot(relocation)) is not None:
            code.load_instead(at, ADDRESS_BANK, slot + half)
        else:
            raise PlanError(
                f"its instruction at {at:#x} needs relocation type {relocation.kind:#x} for "
                f"{demangle(symbol.name)!r}, which is not supported: build it without -G or -rdc"
            )


def _offsets(functions: list[Function], start: int) -> dict[int, int]:
    """By section number, where each function lies when they follow one another."""
    offsets = {}
    for function in functions:
        offsets[function.section.number] = start
        start += function.size
    return offsets


def _instruction_at(function: Function, offset: int) -> int:
    """A checked offset. Code never ends with a call or a move, so another instruction follows."""
    if offset % INSTRUCTION_BYTES or offset + INSTRUCTION_BYTES >= len(function.section.data):
        raise damaged(f"{function.section.name} has no instruction to patch at {offset:#x}")
    return offset


def _trap_instead_of_call(code: Code, at: int) -> None:
    """`__assertfail` never returns. With the trap in place of its call, a fault has the assert's own line."""
    if code.opcode(at) not in (patching.CALL_ABS, patching.CALL_ABS_REGISTER):
        raise damaged(f"there is no call of __assertfail at {at:#x}")
    code.trap_instead(at)


def _make_relative(code: Code, start: int, function: Function, pointer_base: int) -> None:
    """Return addresses count from the kernel's start, and function pointers from `pointer_base`."""
    for at in range(start, start + len(function.section.data), INSTRUCTION_BYTES):
        if code.is_absolute_return(at):
            code.make_relative(at, 0)
        elif code.opcode(at) == patching.CALL_ABS_REGISTER:
            code.make_relative(at, pointer_base)
        elif code.opcode(at) in patching.LEPC and not function.info.words(Attribute.SYSCALL_OFFSETS):
            raise PlanError(
                f"its LEPC at {at:#x} makes an absolute return address: build it without -G or -rdc"
            )
