"""Gives each kernel all the code that it calls, with no relocation left in an instruction.

Whole-program compilation already makes such code. With -G, and out of nvJitLink or nvlink, each function has
a section of its own and instructions hold absolute addresses. Those are rewritten into the whole-program
form: callees follow the kernel, calls and returns are relative, and the addresses of data come from bank 4.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from wholeprog.encoding.sass import Immediate, Instruction
from wholeprog.encoding.sass.codec import decode_only
from wholeprog.encoding.targets import INSTRUCTION_BYTES, Target, round_up
from wholeprog.errors import PlanError
from wholeprog.regions.cubin.attributes import Attribute, Records
from wholeprog.regions.cubin.data import ADDRESS_BANK, MODULE_SECTIONS, ModuleData
from wholeprog.regions.cubin.elf import Elf, ElfRelocation, ElfSection, ElfSymbol, damaged
from wholeprog.regions.cubin.imports import (
    FUNCTION_ALIGNMENT,
    Appended,
    Import,
    ImportCall,
    import_named,
    supply_imports,
)
from wholeprog.regions.cubin.mangling import demangle
from wholeprog.regions.cubin.patching import PatchedCode, is_absolute

_TEXT = ".text."
_HINTS = {"malloc": " (malloc and new need the CUDA runtime's heap)"}

# Relocation types. The first two fill an immediate with the 32 bits at this byte of an address.
_HALVES = {0x38: 0, 0x39: 4}
_CALLS = (0x3A, 0x4B)


@dataclass(frozen=True)
class TextSection:
    """A text section: a kernel or a function that is compiled apart, with the subroutines private to it."""

    section: ElfSection
    info: Records
    relocations: list[ElfRelocation]

    @property
    def size(self) -> int:
        return round_up(len(self.section.data), FUNCTION_ALIGNMENT)


@dataclass(frozen=True)
class Linked:
    """A kernel's code, and the offset in it of each function. The kernel itself comes first.

    Attributes:
        appended: the code that follows the functions, if they call printf or the like.
    """

    code: bytes
    parts: list[tuple[int, TextSection]]
    appended: Appended | None


class CubinLinker:
    """Links the kernels of one cubin.

    Data that kernels share may hold function pointers, so a pointer has to mean the same to them all. It is
    an offset into `self._pointed_to`, a run of functions that every kernel which calls through a pointer has
    right after its own code. The offsets start at `FUNCTION_ALIGNMENT`, so that none is null.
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
        self._pointers = _offsets(self._pointed_to, start=FUNCTION_ALIGNMENT)
        addressed = [each for each in in_code if elf.section_of(each.symbol).name in MODULE_SECTIONS]
        self.data = ModuleData(elf, self._pointers, addressed)

    def _function(self, section: ElfSection) -> TextSection:
        if not section.data or len(section.data) % INSTRUCTION_BYTES:
            raise damaged(f"{section.name} has {len(section.data):,} bytes of code")
        info = Records(self._elf.contents(f".nv.info.{section.name.removeprefix(_TEXT)}"))
        return TextSection(section, info, list(self._elf.relocations(section)))

    def _is_function_pointer(self, relocation: ElfRelocation) -> bool:
        """An address in code with an addend is a return address."""
        symbol = relocation.symbol
        is_function = symbol.section in self._functions and not symbol.is_kernel
        return is_function and relocation.kind not in _CALLS and not relocation.addend

    def _with_callees(self, numbers: Iterable[int]) -> list[TextSection]:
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
        code = PatchedCode(b"".join([*pieces, functions[-1].section.data]), self._target)
        parts = [(offsets[function.section.number], function) for function in functions]
        calls: list[ImportCall] = []
        for start, function in parts:
            imported = list(self._import_calls(code, start, function))
            for relocation in (each for each in function.relocations if not _calls_import(each)):
                self._relocate(
                    code, start + _instruction_at(function, relocation.offset), relocation, offsets
                )
            if kernel.relocations or imported:
                self._make_relative(code, start, function, kernel, {call.at for call in imported})
            calls += imported
        appended = supply_imports(code, calls) if calls else None
        return Linked(bytes(code), parts, appended)

    def _calls_through_pointer(self, function: TextSection) -> bool:
        if not function.relocations:  # a call would have left one, for its return address
            return False
        calls = decode_only(function.section.data, self._target, "CALL")
        return any(is_absolute(call) and "a" in call.operands for _, call in calls)

    def _import_calls(self, code: PatchedCode, start: int, function: TextSection) -> Iterator[ImportCall]:
        """A call names its import by a relocation, or else goes through a register loaded from bank 4."""
        externs = (self._elf.symbol(number).name for number in function.info.words(Attribute.EXTERNS))
        candidates = tuple(sorted(set(filter(None, map(import_named, externs)))))
        sites = dict.fromkeys(function.info.words(Attribute.SYSCALL_OFFSETS), candidates)
        for relocation in function.relocations:
            if callee := _calls_import(relocation):
                sites[relocation.offset] = (callee,)
        for offset, callees in sorted(sites.items()):
            call = code[start + _instruction_at(function, offset)]
            through_register = "a" in call.operands
            if call.opcode != "CALL" or not callees or (len(callees) > 1 and not through_register):
                raise damaged(f"there is no call of an undefined function at {start + offset:#x}")
            yield ImportCall(start + offset, callees)

    def _make_relative(
        self, code: PatchedCode, start: int, function: TextSection, kernel: TextSection, imports: set[int]
    ) -> None:
        """Return addresses count from the kernel's start, and function pointers from its end.

        `imports` are the calls that become branches, for which no LEPC need make a return address.
        """
        found = list(decode_only(function.section.data, self._target, "CALL", "RET", "LEPC"))
        for number, (offset, instruction) in enumerate(found):
            at = start + offset
            if instruction.opcode == "LEPC":
                if number + 1 == len(found) or start + found[number + 1][0] not in imports:
                    raise PlanError(
                        f"its LEPC at {at:#x} makes an absolute return address: build it without -G or -rdc"
                    )
                code.remove(at)
            elif is_absolute(instruction) and "a" in instruction.operands and at not in imports:
                code.make_relative(at, 0 if instruction.opcode == "RET" else kernel.size - FUNCTION_ALIGNMENT)

    def _refuse_undefined(self, functions: list[TextSection]) -> None:
        needed: list[ElfSymbol] = []
        for function in functions:
            needed += map(self._elf.symbol, function.info.words(Attribute.EXTERNS))
            needed += (relocation.symbol for relocation in function.relocations)
        if names := sorted(
            {each.name for each in needed if not (each.is_defined or import_named(each.name))}
        ):
            listed = ", ".join(demangle(name) + _HINTS.get(name, "") for name in names)
            raise PlanError(f"it needs the unresolved symbol{'s' * (len(names) > 1)} {listed}")

    def _relocate(
        self, code: PatchedCode, at: int, relocation: ElfRelocation, offsets: dict[int, int]
    ) -> None:
        symbol, instruction = relocation.symbol, code[at]
        place = symbol.value + (relocation.addend or 0)
        half = _HALVES.get(relocation.kind) if _moves_immediate(instruction) else None
        if relocation.kind in _CALLS and _calls_address(instruction) and symbol.section in offsets:
            code.make_relative(at, offsets[symbol.section] + place)
        elif half is not None and self._is_function_pointer(relocation):
            code.set_immediate(at, (self._pointers[symbol.section] + place) >> (8 * half))
        elif half is not None and relocation.addend and symbol.section in offsets:
            code.set_immediate(at, (offsets[symbol.section] + place) >> (8 * half))
        elif half is not None and (slot := self.data.address_slot(relocation)) is not None:
            code.load_instead(at, ADDRESS_BANK, slot + half)
        else:
            raise PlanError(
                f"its instruction at {at:#x} needs relocation type {relocation.kind:#x} for "
                f"{demangle(symbol.name)!r}, which is not supported: build it without -G or -rdc"
            )


def _offsets(functions: list[TextSection], start: int) -> dict[int, int]:
    """By section number, where each function lies when they follow one another."""
    offsets = {}
    for function in functions:
        offsets[function.section.number] = start
        start += function.size
    return offsets


def _instruction_at(function: TextSection, offset: int) -> int:
    """A checked offset. Code never ends with a call or a move, so another instruction follows."""
    if offset % INSTRUCTION_BYTES or offset + INSTRUCTION_BYTES >= len(function.section.data):
        raise damaged(f"{function.section.name} has no instruction to patch at {offset:#x}")
    return offset


def _calls_import(relocation: ElfRelocation) -> Import | None:
    """A program may define a function of its own under such a name, but asserts always fail in our way."""
    callee = import_named(relocation.symbol.name) if relocation.kind in _CALLS else None
    return callee if callee is Import.ASSERT or not relocation.symbol.is_defined else None


def _calls_address(instruction: Instruction) -> bool:
    return instruction.opcode == "CALL" and is_absolute(instruction) and "a" not in instruction.operands


def _moves_immediate(instruction: Instruction) -> bool:
    return instruction.opcode in ("MOV", "UMOV") and isinstance(instruction.operands["a"], Immediate)
