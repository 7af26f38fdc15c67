"""For each kind of input, how it gives a cubin and kernel images for a target."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from wholeprog.compiler import host_code, signatures
from wholeprog.compiler.nvrtc import assemble_ptx, compile_cuda
from wholeprog.compiler.options import Options
from wholeprog.compiler.results import Compiled
from wholeprog.compiler.sources import Sources, decode, gather, without_comments
from wholeprog.compiler.standard_headers import IMPLICIT_NAMES
from wholeprog.encoding.targets import SM86, SM121, TARGETS, Target
from wholeprog.errors import PlanError
from wholeprog.regions.cubin.fatbin import read_fatbin
from wholeprog.regions.cubin.mangling import element_dtype, plain_name, with_types
from wholeprog.regions.cubin.reader import Architecture, RefusedKernel, other_target, read_cubin
from wholeprog.regions.kernel import KernelImage, Section

MAIN_TARGETS = (SM86, SM121)
_ALL_TARGETS = tuple(dict.fromkeys([*MAIN_TARGETS, *TARGETS.values()]))

_UNDECLARED = re.compile(r'(?:identifier|"std" has no member) "(\w+)"')
_PTX_TARGET = re.compile(r"\.target\s+[^\n]*?\bsm_(\d{1,4})([af]?)\b")
_SUGGESTED = ("-default-device", "--device-int128")  # options that NVRTC's own log asks for
_LONGEST_LOG = 8000
_HOST_CODE_HINT = (
    "\nIf an error is in host code, put that between #ifndef __CUDACC_RTC__ and #endif, "
    "or load what nvcc -cubin makes of the file."
)


class Builder(ABC):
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


def _built(compiled: Compiled, target: Target) -> bytes:
    if not compiled.succeeded:
        log = compiled.log[:_LONGEST_LOG] + "\n..." * (len(compiled.log) > _LONGEST_LOG)
        raise PlanError(f"compiling for {target} failed:\n{log}")
    return compiled.output


class CubinBuilder(Builder):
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


class PtxBuilder(Builder):
    def __init__(self, name: str, text: str, options: Options, stack: int | None) -> None:
        code = without_comments(text).lstrip()
        if not (declared := _PTX_TARGET.search(code)):
            raise PlanError("it is not PTX: it has no .target directive that names an SM")
        if not code.startswith(".version"):
            raise PlanError(f"PTX starts with a .version directive, and this starts with {code[:20]!r}")
        self._text = text
        self._architecture = Architecture(int(declared[1]), specific=declared[2] == "a")
        self._options = replace(options, suffixes={int(declared[1]): declared[2], **options.suffixes})
        targets = [target for target in _ALL_TARGETS if self._architecture.compiles_for(target)]
        if not targets:
            raise PlanError(f"the PTX is for {self._architecture}; the targets are {', '.join(TARGETS)}")
        super().__init__(name, targets, stack)

    def cubin(self, target: Target) -> bytes:
        if target not in self.targets:
            raise PlanError(f"the PTX is for {self._architecture}, which does not compile for {target}")
        line_table = ["-lineinfo"] if re.search(r"\.loc\s", self._text) else []
        options = [self._options.architecture(target), *line_table, *self._options.passed]
        return _built(assemble_ptx(self.name, self._text, options), target)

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


class FatbinBuilder(Builder):
    """Takes the newest cubin that the target runs, and failing that compiles the newest PTX that it can."""

    def __init__(self, name: str, data: bytes, options: Options, stack: int | None) -> None:
        entries = sorted(read_fatbin(data), key=lambda entry: entry.architecture, reverse=True)
        self._cubins = [entry for entry in entries if not entry.is_ptx]
        self._ptx = [entry for entry in entries if entry.is_ptx]
        self._options = options
        ready = [t for t in _ALL_TARGETS if any(entry.architecture.runs_on(t) for entry in self._cubins)]
        compiled = [t for t in _ALL_TARGETS if any(entry.architecture.compiles_for(t) for entry in self._ptx)]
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

    def _ptx_for(self, target: Target) -> str | None:
        usable = (entry for entry in self._ptx if entry.architecture.compiles_for(target))
        return next((decode(entry.unpack(), "the fatbin's PTX") for entry in usable), None)


class CudaBuilder(Builder):
    def __init__(
        self, name: str, text: str, folder: Path, options: Options, expressions: list[str], stack: int | None
    ) -> None:
        self._sources = gather(name, text, folder, options.include_folders, options.preincludes)
        self._options = options
        self._expressions = expressions
        self._compiled: dict[str, tuple[Compiled, Sources, list[str]]] = {}
        self._types: dict[str, tuple[str, ...] | None] = {}
        # A mistake fails on every target, and should not be compiled for them all.
        is_particular = any(re.search(r"__CUDA_ARCH|\basm\b", each) for each in self._sources.texts)
        targets = [*options.named_targets(), *(_ALL_TARGETS if is_particular else MAIN_TARGETS)]
        super().__init__(name, targets, stack)

    def cubin(self, target: Target) -> bytes:
        compiled, _, _ = self._compile(target)
        self.aliases.update(compiled.symbols)
        return _built(compiled, target)

    def _compile(self, target: Target) -> tuple[Compiled, Sources, list[str]]:
        """The last attempt, and the sources and options that it took."""
        if target.name not in self._compiled:
            self._compiled[target.name] = self._attempts(target)
        return self._compiled[target.name]

    def _attempts(self, target: Target) -> tuple[Compiled, Sources, list[str]]:
        options = [self._options.architecture(target), *self._options.passed]
        sources, has_host_code = self._sources, False
        gone: list[host_code.SetAside] = []
        while not (compiled := compile_cuda(sources, options, self._expressions)).succeeded:
            has_host_code = has_host_code or host_code.has_host_code(sources, compiled.log)
            if more := [option for option in _remedies(compiled, target) if option not in options]:
                options += more
                continue
            if not has_host_code:
                break
            sources, more_gone = host_code.without_host_code(sources, options, compiled.log)
            if not more_gone:
                log = host_code.first_causes(compiled.log, gone) + compiled.log + _HOST_CODE_HINT
                return replace(compiled, log=log), sources, options
            gone += more_gone
        return compiled, sources, options

    def describe(self, kernels: Sequence[KernelImage], target: Target) -> Sequence[KernelImage]:
        sections = dict.fromkeys(section for kernel in kernels for section in kernel.sections)
        variables = [symbol.name for section in sections for symbol in section.symbols]
        self._learn_types(
            [*(kernel.symbol for kernel in kernels if _lacks_types(kernel)), *variables], target
        )
        typed_sections = {section: self._typed(section) for section in sections}
        names = signatures.parameter_names(self._sources.texts)
        described = []
        for kernel in kernels:
            parameters = with_types(kernel.parameters, self._types.get(kernel.symbol))
            if called := names.get((plain_name(kernel.name), len(parameters))):
                parameters = tuple(replace(p, name=name) for p, name in zip(parameters, called, strict=True))
            own_sections = tuple(typed_sections[section] for section in kernel.sections)
            described.append(replace(kernel, parameters=parameters, sections=own_sections))
        return described

    def _learn_types(self, symbols: list[str], target: Target) -> None:
        """CUDA requires these types to be the same on all targets, so each is asked for once."""
        _, compiled_sources, options = self._compile(target)

        def check(appended: str, expressions: list[str]) -> Compiled:
            sources = replace(compiled_sources, text=f"{compiled_sources.text}\n{appended}")
            return compile_cuda(sources, [*options, "-fdevice-syntax-only", "-w"], expressions)

        new = [symbol for symbol in symbols if symbol not in self._types]
        self._types |= dict.fromkeys(new) | signatures.ask_for_types(new, self._sources.texts, check)

    def _typed(self, section: Section) -> Section:
        symbols = []
        for symbol in section.symbols:
            types = self._types[symbol.name]
            symbols.append(replace(symbol, dtype=element_dtype(types[0]) if types else None))
        return replace(section, symbols=tuple(symbols))


def _lacks_types(kernel: KernelImage) -> bool:
    """Whether the symbol may hide a number or a pointer: extern "C", an enum, `T::type`."""
    if kernel.symbol == kernel.name:
        return bool(kernel.parameters)
    return any(p.dtype is None and not p.pointer and p.size <= 8 for p in kernel.parameters)


def _remedies(failed: Compiled, target: Target) -> list[str]:
    """Options for what nvcc has unasked. Given always, they would break source written for NVRTC."""
    headers = {IMPLICIT_NAMES[name] for name in _UNDECLARED.findall(failed.log) if name in IMPLICIT_NAMES}
    remedies = [f"--pre-include={header}" for header in sorted(headers)]
    remedies += [option for option in _SUGGESTED if option in failed.log]
    if target.sm >= 90 and f"not supported on .target '{target}'" in failed.log:
        remedies.append(f"-arch={target}a")
    return remedies
