"""For each kind of input, how it gives a cubin and kernel images for a target."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from wholeprog.compiler import signatures
from wholeprog.compiler.nvrtc import assemble_ptx
from wholeprog.compiler.options import Options
from wholeprog.compiler.results import Compiled
from wholeprog.compiler.sources import clean, without_comments
from wholeprog.encoding.sass.codec import decode_all
from wholeprog.encoding.sass.operands import Constant
from wholeprog.encoding.targets import SM86, SM121, TARGETS, Target
from wholeprog.errors import CompileError, PlanError, SassError
from wholeprog.regions.cubin.fatbin import embedded_fatbins, read_fatbin
from wholeprog.regions.cubin.reader import Architecture, RefusedKernel, other_target, read_cubin
from wholeprog.regions.kernel import KernelImage

MAIN_TARGETS = (SM86, SM121)
ALL_TARGETS = tuple(dict.fromkeys([*MAIN_TARGETS, *TARGETS.values()]))

_PTX_TARGET = re.compile(r"\.target\s+[^\n]*?\bsm_(\d{1,4})([af]?)\b")
_WARNING = re.compile(r"(?m)^(\S.*\(\d+\): warning|Remark:).*\n( .*\n|\n)*")
_LONGEST_LOG = 8000


class ModuleBuilder(ABC):
    """One input file or text.

    Attributes:
        targets: those that it may build for, the cheapest and likeliest first.
        aliases: for each name expression, its symbol.
    """

    def __init__(self, name: str, targets: Sequence[Target], stack: int | None) -> None:
        self.name = name
        self.targets = list(dict.fromkeys(targets))
        self.stack = stack
        self.aliases: dict[str, str] = {}

    @abstractmethod
    def cubin(self, target: Target) -> bytes: ...

    def describe(self, kernels: Sequence[KernelImage], target: Target) -> Sequence[KernelImage]:
        """The kernels with the types and names that only the source has."""
        return kernels

    def kernels(self, target: Target) -> list[KernelImage | RefusedKernel]:
        cubin = read_cubin(self.cubin(target), target, stack=self.stack)
        return [*self.describe(cubin.kernels, target), *cubin.refused]


def checked_output(compiled: Compiled, target: Target) -> bytes:
    if not compiled.succeeded:
        errors = _WARNING.sub("", compiled.log)
        log = errors[:_LONGEST_LOG] + "\n..." * (len(errors) > _LONGEST_LOG)
        raise CompileError(f"compiling for {target} failed:\n{log}")
    return compiled.output


class CubinBuilder(ModuleBuilder):
    def __init__(self, name: str, data: bytes, stack: int | None) -> None:
        self._data = data
        self._native = read_cubin(data, stack=stack)
        super().__init__(name, [self._native.target], stack)

    def cubin(self, target: Target) -> bytes:
        return self._data

    def kernels(self, target: Target) -> list[KernelImage | RefusedKernel]:
        if target is self._native.target:
            return [*self._native.kernels, *self._native.refused]
        return super().kernels(target)


class PtxBuilder(ModuleBuilder):
    def __init__(self, name: str, text: str, options: Options, stack: int | None) -> None:
        code = without_comments(text).lstrip()
        if not (declared := _PTX_TARGET.search(code)):
            raise PlanError("it is not PTX: it has no .target directive that names an SM")
        if not code.startswith(".version"):
            raise PlanError(f"PTX starts with a .version directive, and this starts with {code[:20]!r}")
        self._text = text
        self._architecture = Architecture(int(declared[1]), specific=declared[2] == "a")
        self._options = replace(options, suffixes={int(declared[1]): declared[2], **options.suffixes})
        targets = [target for target in ALL_TARGETS if self._architecture.compiles_for(target)]
        if not targets:
            raise PlanError(f"the PTX is for {self._architecture}; the targets are {', '.join(TARGETS)}")
        super().__init__(name, targets, stack)

    def cubin(self, target: Target) -> bytes:
        if target not in self.targets:
            raise PlanError(f"the PTX is for {self._architecture}, which does not compile for {target}")
        line_table = ["-lineinfo"] if re.search(r"\.loc\s", self._text) else []
        options = [self._options.architecture(target), *line_table, *self._options.passed]
        return checked_output(assemble_ptx(self.name, self._text, options), target)

    def describe(self, kernels: Sequence[KernelImage], target: Target) -> Sequence[KernelImage]:
        return _described_by_ptx(kernels, self._text)


def _described_by_ptx(kernels: Sequence[KernelImage], text: str) -> list[KernelImage]:
    declarations = signatures.ptx_declarations(text)
    described = []
    for kernel in kernels:
        declared = declarations.get(kernel.symbol, [])
        if len(declared) == len(kernel.parameters):
            parameters = tuple(map(signatures.with_ptx_declaration, kernel.parameters, declared))
            kernel = replace(kernel, parameters=parameters)
        described.append(kernel)
    return described


class FatbinBuilder(ModuleBuilder):
    """Takes the newest cubin that the target runs, and failing that compiles the newest PTX that it can."""

    def __init__(self, name: str, data: bytes, options: Options, stack: int | None) -> None:
        entries = sorted(read_fatbin(data), key=lambda entry: entry.architecture, reverse=True)
        self._cubins = [entry for entry in entries if not entry.is_ptx]
        self._ptx = [entry for entry in entries if entry.is_ptx]
        self._options = options
        ready = [t for t in ALL_TARGETS if any(entry.architecture.runs_on(t) for entry in self._cubins)]
        compiled = [t for t in ALL_TARGETS if any(entry.architecture.compiles_for(t) for entry in self._ptx)]
        super().__init__(name, [*ready, *compiled] or MAIN_TARGETS, stack)

    def cubin(self, target: Target) -> bytes:
        for entry in self._cubins:
            if entry.architecture.runs_on(target):
                return entry.unpack()
        if (text := self._ptx_for(target)) is not None:
            return PtxBuilder(self.name, text, self._options, self.stack).cubin(target)
        raise other_target(sorted({entry.architecture for entry in self._cubins + self._ptx}), target)

    def describe(self, kernels: Sequence[KernelImage], target: Target) -> Sequence[KernelImage]:
        return _described_by_ptx(kernels, self._ptx_for(target) or "")

    def has_code_for(self, target: Target) -> bool:
        return any(entry.architecture.runs_on(target) for entry in self._cubins) or any(
            entry.architecture.compiles_for(target) for entry in self._ptx
        )

    def _ptx_for(self, target: Target) -> str | None:
        usable = (entry for entry in self._ptx if entry.architecture.compiles_for(target))
        return next(
            (clean(entry.unpack().decode(errors="replace"), "the fatbin's PTX") for entry in usable), None
        )


class HostFileBuilder(ModuleBuilder):
    """A host object, library or executable. It has a fatbin for each .cu file that went into it."""

    def __init__(self, name: str, data: bytes, options: Options, stack: int | None) -> None:
        self._units = [FatbinBuilder(name, fatbin, options, stack) for fatbin in embedded_fatbins(data)]
        super().__init__(name, [target for unit in self._units for target in unit.targets], stack)

    def cubin(self, target: Target) -> bytes:
        cubins = [unit.cubin(target) for unit, kernels in self._built_units(target) if kernels]
        if len(cubins) != 1:
            raise PlanError(f"the kernels of {self.name} lie in {len(cubins)} cubins, not in one")
        return cubins[0]

    def kernels(self, target: Target) -> list[KernelImage | RefusedKernel]:
        """Files may each have a static kernel of one name. Those become `name#1`, `name#2` and so on."""
        versions: dict[str, list[KernelImage | RefusedKernel]] = {}
        for _, kernels in self._built_units(target):
            for kernel in kernels:
                known = versions.setdefault(kernel.symbol, [])
                if not any(_is_same_code(kernel, each) for each in known):
                    known.append(kernel)
        return [
            replace(kernel, name=f"{kernel.name}#{number}", symbol=f"{kernel.symbol}#{number}")
            if len(known) > 1
            else kernel
            for known in versions.values()
            for number, kernel in enumerate(known, 1)
        ]

    def _built_units(self, target: Target) -> list[tuple[ModuleBuilder, list[KernelImage | RefusedKernel]]]:
        """A library may hold files that were built for other GPUs alone."""
        units: list[ModuleBuilder] = [unit for unit in self._units if unit.has_code_for(target)]
        return [(unit, unit.kernels(target)) for unit in units or self._units]


def _is_same_code(one: KernelImage | RefusedKernel, other: KernelImage | RefusedKernel) -> bool:
    """As a template's is in each file that uses it. Kernels with variables each have their own file's."""
    if isinstance(one, RefusedKernel) or isinstance(other, RefusedKernel):
        return one == other
    return one.code == other.code and not _reads_module_data(one)


def _reads_module_data(kernel: KernelImage) -> bool:
    """Code reaches its module's variables, and their addresses, only through constant banks other than 0."""
    try:
        return bool(kernel.sections) and any(
            isinstance(operand, Constant) and operand.bank != 0
            for instruction in decode_all(kernel.code, kernel.target)
            for operand in instruction.operands.values()
        )
    except SassError:
        return True
