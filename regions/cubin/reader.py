"""A cubin's kernels as kernel images. docs/kernels.md describes the format."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace

from wholeprog.encoding import targets
from wholeprog.encoding.sass.isa import can_lower
from wholeprog.encoding.targets import TARGETS, Target, find_target
from wholeprog.errors import PlanError
from wholeprog.regions.cubin.attributes import COMPAT_ACCELERATOR_TARGET, Attribute, Records
from wholeprog.regions.cubin.elf import DamagedCubin, Elf, ElfSymbol, damaged, read_elf
from wholeprog.regions.cubin.imports import Appended
from wholeprog.regions.cubin.lines import Line, read_lines
from wholeprog.regions.cubin.linking import CubinLinker, Linked, TextSection
from wholeprog.regions.cubin.mangling import signature_of, with_types
from wholeprog.regions.cubin.routines import ROUTINE_REGISTERS
from wholeprog.regions.cubin.stack import stack_bytes
from wholeprog.regions.kernel import KernelImage, Parameter, Resources, Section, SourceLine

# By ELF ABI version: where e_flags has the SM number, and its flag for sm_90a and the like.
_HEADER_FLAGS = {7: (0, 0x800), 8: (8, 0x8)}
_KERNEL_BANK = 2


@dataclass(frozen=True, order=True)
class Architecture:
    """What code was built for. Code that is `specific`, such as sm_120a, runs on that SM alone."""

    sm: int
    specific: bool = False

    def runs_on(self, target: Target) -> bool:
        return self.sm == target.sm if self.specific else self.sm in target.runs

    def compiles_for(self, target: Target) -> bool:
        """Whether PTX for this architecture does."""
        return self.sm == target.sm if self.specific else self.sm <= target.sm

    def nearest_target(self) -> Target | None:
        running = (target for target in TARGETS.values() if self.runs_on(target))
        return min(running, key=lambda target: target.sm, default=None)

    def __str__(self) -> str:
        return f"sm_{self.sm}{'a' * self.specific}"


@dataclass(frozen=True)
class RefusedKernel:
    """A kernel that cannot be launched, such as one that calls malloc. The others of its cubin can."""

    name: str
    symbol: str
    reason: str


@dataclass(frozen=True)
class Cubin:
    """The kernels of a cubin, in the order of their symbols' names.

    Attributes:
        target: that of the kernels.
        architecture: what the compiler built for, such as "sm_80" or "sm_121a".
    """

    target: Target
    architecture: str
    kernels: tuple[KernelImage, ...]
    refused: tuple[RefusedKernel, ...] = ()


def read_cubin(data: bytes, target: str | Target | None = None, *, stack: int | None = None) -> Cubin:
    """Read a cubin's kernels for `target`, by default the one that it was built for.

    `stack` is bytes for recursion and alloca, added to the stack that the compiler counted for each kernel.
    """
    elf = read_elf(bytes(data))
    architecture = _architecture(elf)
    reader = _Reader(elf, _choose_target(architecture, target), stack)
    symbols = sorted((symbol for symbol in elf.symbols if symbol.is_kernel), key=lambda symbol: symbol.name)
    kernels = [reader.kernel(symbol) for symbol in symbols]
    return Cubin(
        reader.target,
        str(architecture),
        tuple(kernel for kernel in kernels if isinstance(kernel, KernelImage)),
        tuple(kernel for kernel in kernels if isinstance(kernel, RefusedKernel)),
    )


def _architecture(elf: Elf) -> Architecture:
    if elf.abi_version not in _HEADER_FLAGS:
        raise PlanError(
            f"the cubin has ELF ABI version {elf.abi_version}; 7 and 8 (CUDA 12 and 13) are known"
        )
    shift, specific_flag = _HEADER_FLAGS[elf.abi_version]
    marked = Records(elf.contents(".nv.compat")).last(COMPAT_ACCELERATOR_TARGET, 1) == (1,)
    return Architecture(elf.flags >> shift & 0xFF, marked or bool(elf.flags & specific_flag))


def _choose_target(architecture: Architecture, wanted: str | Target | None) -> Target:
    target = architecture.nearest_target() if wanted is None else find_target(wanted)
    if target is None:
        raise PlanError(f"the cubin is for {architecture}; the targets are {', '.join(TARGETS)}")
    if not architecture.runs_on(target):
        raise other_target([architecture], target)
    return target


def other_target(built: list[Architecture], target: Target) -> PlanError:
    message = (
        f"the code is for {' and '.join(map(str, built))}, which {target} does not run: build it for {target}"
    )
    if can_lower(targets.SM86, target) and any(each.runs_on(targets.SM86) for each in built):
        message += f', or translate it with module.lower("{target}")'
    return PlanError(message)


class _Reader:
    def __init__(self, elf: Elf, target: Target, extra_stack: int | None) -> None:
        self.elf = elf
        self.target = target
        self.extra_stack = extra_stack
        self.linker = CubinLinker(elf, target)
        self.lines = read_lines(elf)
        info = Records(elf.contents(".nv.info"))
        self.registers = info.by_symbol(Attribute.REGCOUNT)
        self.stacks = info.by_symbol(Attribute.MIN_STACK_SIZE)

    def kernel(self, symbol: ElfSymbol) -> KernelImage | RefusedKernel:
        described = f".nv.info.{symbol.name}" in self.elf.by_name and symbol.number in self.registers
        if self.elf.section_of(symbol).name != f".text.{symbol.name}" or not described:
            raise damaged(f"the code or the attributes of kernel {symbol.name!r} are missing")
        try:
            return self._image(symbol)
        except DamagedCubin:
            raise
        except PlanError as error:
            return RefusedKernel(signature_of(symbol.name).name, symbol.name, str(error))

    def _image(self, symbol: ElfSymbol) -> KernelImage:
        signature = signature_of(symbol.name)
        linked = self.linker.link(self.elf.section_of(symbol))
        info = linked.parts[0][1].info
        resources = self._resources(symbol, linked)
        resources.check(self.target)
        return KernelImage(
            name=signature.name,
            symbol=symbol.name,
            target=self.target,
            code=linked.code,
            **vars(resources),
            parameters=with_types(_parameters(info, self.target), signature.types),
            sections=self._sections(symbol),
            lines=_with_appended(list(self._lines(linked)), linked.appended),
            branch_targets=tuple(_branch_targets(linked)),
        )

    def _resources(self, symbol: ElfSymbol, linked: Linked) -> Resources:
        info = linked.parts[0][1].info
        largest_block = info.last(Attribute.MAX_THREADS, 3)
        return Resources(
            registers=max(self.registers[symbol.number], ROUTINE_REGISTERS if linked.appended else 0),
            barriers=max(_barriers(function) for _, function in linked.parts),
            static_shared=self._shared(symbol),
            stack=stack_bytes(linked.code, self.target, self.stacks.get(symbol.number, 0), self.extra_stack),
            required_block=_shape(info, Attribute.REQNTID),
            max_threads=math.prod(largest_block) if largest_block else None,
            cluster=_shape(info, Attribute.CTA_PER_CLUSTER),
        )

    def _sections(self, symbol: ElfSymbol) -> tuple[Section, ...]:
        data = self.linker.data
        own_bank = self.elf.by_name.get(f".nv.constant{_KERNEL_BANK}.{symbol.name}")
        return (data.read(own_bank, _KERNEL_BANK), *data.sections) if own_bank else data.sections

    def _lines(self, linked: Linked) -> Iterator[SourceLine]:
        previous = None
        for start, function in linked.parts if self.lines else ():
            # A library function has no lines, and must not pass for the end of the function before it.
            unknown = {0: Line(f"<{function.section.name}>", 0)}
            for offset, line in sorted((unknown | self.lines.get(function.section.number, {})).items()):
                if line != previous and offset < function.size:
                    yield SourceLine(start + offset, *line)
                previous = line

    def _shared(self, symbol: ElfSymbol) -> int:
        """From SM90 on, the section includes the reserved KiB."""
        section = self.elf.by_name.get(f".nv.shared.{symbol.name}")
        return max(section.size - self.target.shared_base, 0) if section else 0


def _with_appended(lines: list[SourceLine], appended: Appended | None) -> tuple[SourceLine, ...]:
    """A stub belongs to the line of its call, so that a failed assert's trap names the assert."""
    if not (lines and appended):
        return tuple(lines)
    starts = [line.offset for line in lines]
    stubs = (replace(lines[bisect_right(starts, at) - 1], offset=stub) for at, stub in appended.stubs.items())
    return (*lines, *stubs, *(SourceLine(at, f"<{name}>", 0) for name, at in appended.routines.items()))


def _parameters(info: Records, target: Target) -> tuple[Parameter, ...]:
    """On SM86, parameters of more than 4 KiB start far above the usual place in bank 0."""
    _, extent = info.last(Attribute.PARAM_CBANK, 2) or (0, target.bank0.parameters)
    base, total = extent & 0xFFFF, extent >> 16
    by_ordinal = {}
    for _, place, flags in info.every(Attribute.KPARAM_INFO, 3):
        pointer = True if flags >> 8 & 0xF else None
        by_ordinal[place & 0xFFFF] = Parameter(base + (place >> 16), flags >> 18, pointer=pointer)
    for _, place, flags in info.every(Attribute.KPARAM_INFO_V2, 3):
        by_ordinal[place & 0xFFFF] = Parameter(base + (place >> 16), flags & 0xFFFF)

    parameters, end = [], base
    for ordinal in range(len(by_ordinal)):
        parameter = by_ordinal.get(ordinal)
        if parameter is None or parameter.offset < end:
            raise damaged(f"parameter {ordinal} of a kernel is missing or overlaps another")
        parameters.append(parameter)
        end = parameter.offset + parameter.size
    if base < target.bank0.parameters or end != base + total or end > targets.MAX_BANK_BYTES:
        raise damaged(f"a kernel's parameters end at {end:#x}, not {total:,} bytes after {base:#x}")
    return tuple(parameters)


def _barriers(function: TextSection) -> int:
    """Older toolkits keep the count in the section's flags."""
    return max(1, function.section.flags >> 20 & 0x1F, *function.info.words(Attribute.NUM_BARRIERS))


def _branch_targets(linked: Linked) -> Iterator[tuple[int, tuple[int, ...]]]:
    for start, function in linked.parts:
        words = function.info.words(Attribute.INDIRECT_BRANCH_TARGETS)
        at = 0
        while at < len(words):
            if at + 3 > len(words) or (end := at + 3 + words[at + 2]) > len(words):
                raise damaged(f"the branch targets of {function.section.name} are cut short")
            yield start + words[at], tuple(start + offset for offset in words[at + 3 : end])
            at = end


def _shape(info: Records, attribute: Attribute) -> tuple[int, int, int] | None:
    sizes = info.last(attribute, 3)
    if sizes and not all(sizes):
        raise damaged(f"attribute {attribute:#x} gives the shape {sizes}")
    return (sizes[0], sizes[1], sizes[2]) if sizes else None
