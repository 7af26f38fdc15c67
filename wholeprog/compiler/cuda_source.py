"""CUDA C++ to a cubin, by whichever of NVRTC and nvcc can compile it.

NVRTC is quick and needs nothing of the host, but it knows device code alone. nvcc takes whole programs. Host
code is cut only where neither compiles the file as it is, and then with a warning.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from wholeprog.compiler import host_code, host_libraries, nvcc, signatures
from wholeprog.compiler.builders import ALL_TARGETS, MAIN_TARGETS, ModuleBuilder, checked_output
from wholeprog.compiler.host_code import SetAside
from wholeprog.compiler.nvrtc import compile_cuda
from wholeprog.compiler.options import Options
from wholeprog.compiler.results import Compiled
from wholeprog.compiler.sources import Sources, gather
from wholeprog.compiler.standard_headers import implicit_header
from wholeprog.encoding.targets import Target
from wholeprog.errors import CompileError, PlanWarning
from wholeprog.regions.cubin.mangling import element_dtype, plain_name, signature_of, with_types
from wholeprog.regions.kernel import KernelImage, Section

_UNDECLARED = re.compile(r'(?:identifier|"std" has no member) "(\w+)"')
_SUGGESTED = ("-default-device", "--device-int128")  # options that NVRTC's own log asks for
_FAILED_ASSERTION = "static assertion failed"
_QUESTIONS = "questions about types"  # what the compiler calls the text that is added to a source
_LISTED_CUTS = 6


@dataclass(frozen=True)
class _Attempt:
    """One way to compile a source, and how it ended.

    Attributes:
        parse: runs the same compiler on other sources and name expressions, only for the symbols.
        why_cut: what the machine lacks, if that is why host code was set aside.
        met_host_code: whether NVRTC found a function or variable with no device mark.
    """

    compiled: Compiled
    sources: Sources
    parse: Callable[[Sources, list[str]], Compiled]
    set_aside: Sequence[SetAside] = ()
    why_cut: str = ""
    met_host_code: bool = False


class CudaBuilder(ModuleBuilder):
    """A .cu file, or its text."""

    def __init__(
        self, name: str, text: str, folder: Path, options: Options, expressions: list[str], stack: int | None
    ) -> None:
        self._sources = gather(name, text, folder, options.include_folders, options.preincludes)
        self._options = options
        self._expressions = expressions
        self._library_headers = list(host_libraries.libraries_of(self._sources.outside_headers()))
        self._attempts: dict[str, _Attempt] = {}
        self._mistakes: dict[str, _Attempt] = {}  # by NVRTC's log, so that nvcc does not meet each twice
        self._reported: set[tuple[str, int]] = set()
        self._types: dict[str, tuple[str, ...] | None] = {}
        # A mistake fails on every target, and should not be compiled for them all.
        is_particular = any(re.search(r"__CUDA_ARCH|\basm\b", each) for each in self._sources.texts)
        targets = [*options.named_targets(), *(ALL_TARGETS if is_particular else MAIN_TARGETS)]
        super().__init__(name, targets, stack)

    def cubin(self, target: Target) -> bytes:
        if target.name not in self._attempts:
            self._attempts[target.name] = self._compile(target)
        attempt = self._attempts[target.name]
        cubin = checked_output(attempt.compiled, target)
        self.aliases.update((each, attempt.compiled.symbols[each]) for each in self._expressions)
        self._report_cuts(attempt)
        return cubin

    def _compile(self, target: Target) -> _Attempt:
        sources, plain = self._sources, None
        has_host_code = host_code.has_host_code(sources)
        if not has_host_code or any("__CUDACC_RTC__" in text for text in sources.texts):
            plain = self._with_nvrtc(target, may_cut=False)
            has_host_code = has_host_code or plain.met_host_code
            # Both compilers end in the same assembler, so its verdict stands.
            if plain.compiled.succeeded or "ptxas " in plain.compiled.log:
                return plain
            if plain.compiled.log in self._mistakes:
                return self._mistakes[plain.compiled.log]
        attempt = self._with_host_code(target, plain, has_host_code)
        if plain and not attempt.compiled.succeeded and "ptxas " not in attempt.compiled.log:
            self._mistakes[plain.compiled.log] = attempt
        return attempt

    def _with_host_code(self, target: Target, plain: _Attempt | None, has_host_code: bool) -> _Attempt:
        """For a source that NVRTC cannot take as it is. `plain` is how it failed, if it was tried."""
        may_cut = has_host_code or bool(self._library_headers)
        try:
            whole = self._with_nvcc(target, may_cut)
        except CompileError as unavailable:
            last = plain if plain and not may_cut else self._with_nvrtc(target, may_cut)
            hint = f"\nIf host code or a host library is at fault, nvcc would compile it, but {unavailable}."
            compiled = replace(last.compiled, log=last.compiled.log + hint)
            return replace(last, compiled=compiled, why_cut=str(unavailable))
        if whole.compiled.succeeded or _FAILED_ASSERTION in whole.compiled.log:
            return whole
        if may_cut:
            # NVRTC allows some things that nvcc does not, such as a kernel's call of an unmarked function.
            lenient = self._with_nvrtc(target, may_cut)
            lines = whole.compiled.log.splitlines() or [""]
            why = f"nvcc refuses it ({next((line for line in lines if 'error' in line), lines[0])})"
            return replace(lenient, why_cut=why) if lenient.compiled.succeeded else whole
        # NVRTC's errors inside a library's headers would only hide the user's own.
        return plain if plain and plain.compiled.log.startswith((*self._sources.files, "nvrtc")) else whole

    def _with_nvrtc(self, target: Target, may_cut: bool) -> _Attempt:
        options = [self._options.architecture(target), *self._options.passed]

        def parse(sources: Sources, expressions: list[str]) -> Compiled:
            return compile_cuda(sources, [*options, "-fdevice-syntax-only", "-w"], expressions)

        def build(sources: Sources) -> Compiled:
            while not (compiled := compile_cuda(sources, options, self._expressions)).succeeded:
                remedies = _nvrtc_remedies(compiled) + _specific_architecture(compiled, target)
                if set(remedies) <= set(options):
                    break
                options.extend(option for option in remedies if option not in options)
            return compiled

        attempt = self._cutting(build, parse, self._library_headers, may_cut, is_nvcc=False)
        return replace(attempt, met_host_code="-default-device" in options)

    def _with_nvcc(self, target: Target, may_cut: bool) -> _Attempt:
        options = [self._options.architecture(target), *self._options.passed]
        stand_ins = host_libraries.stand_ins(self._library_headers)
        (appended, questions), answers = signatures.likely_questions(self._sources.texts), dict[str, str]()

        def parse(sources: Sources, expressions: list[str]) -> Compiled:
            if answers.keys() >= set(expressions):
                return Compiled(True, "", symbols=answers)
            return nvcc.compile_to_ptx(sources, [*options, "-w", "-Ofc=max"], expressions, stand_ins)

        def build(sources: Sources) -> Compiled:
            asking = replace(sources, text=f'{sources.text}\n#line 1 "{_QUESTIONS}"\n{appended}')
            ptx = nvcc.compile_to_ptx(asking, options, [*self._expressions, *questions], stand_ins)
            if not ptx.succeeded and _QUESTIONS in ptx.log:
                ptx = nvcc.compile_to_ptx(sources, options, self._expressions, stand_ins)
            answers.update(ptx.symbols)
            compiled = nvcc.assemble(ptx, options) if ptx.succeeded else ptx
            specific = _specific_architecture(compiled, target)
            if compiled.succeeded or specific in ([], options[:1]):
                return compiled
            options[:1] = specific
            return build(sources)

        absent = nvcc.stand_ins_taken(self._sources, options, stand_ins) if stand_ins else []
        attempt = self._cutting(build, parse, absent, may_cut, is_nvcc=True)
        return replace(attempt, why_cut=f"{', '.join(absent)} cannot be found" if absent else "")

    def _cutting(
        self,
        build: Callable[[Sources], Compiled],
        parse: Callable[[Sources, list[str]], Compiled],
        absent_headers: Sequence[str],
        may_cut: bool,
        is_nvcc: bool,
    ) -> _Attempt:
        """Compile. If allowed, cut the host code that has errors and try again, while that helps."""
        sources, options, gone = self._sources, self._options.passed, list[SetAside]()
        if absent_headers:
            absent = host_libraries.names_of(absent_headers)
            if complaint := host_code.undecided_macro(sources, options, absent):
                return _Attempt(Compiled(False, complaint), sources, parse)
            if is_nvcc:
                faults = host_code.faults_of_absence(sources, absent)
                sources, gone = host_code.without_faults(sources, options, faults)
        while (
            not (compiled := build(sources)).succeeded and may_cut and _FAILED_ASSERTION not in compiled.log
        ):
            faults = host_code.faults_in_log(sources, compiled.log)
            sources, more = host_code.without_faults(sources, options, faults, whole_bodies=not is_nvcc)
            if not more:
                compiled = replace(
                    compiled, log=host_code.first_causes(sources, compiled.log, gone) + compiled.log
                )
                break
            gone += more
        return _Attempt(compiled, sources, parse, gone)

    def _report_cuts(self, attempt: _Attempt) -> None:
        new = [each for each in attempt.set_aside if (each.file, each.line) not in self._reported]
        self._reported.update((each.file, each.line) for each in new)
        if not new or self._options.sets_aside_quietly:
            return
        first: dict[tuple[str, str], SetAside] = {}
        for each in new:
            first.setdefault((each.file, each.owner), each)
        cuts = list(first.values())
        lines = [
            f"\n  {Path(c.file).name}({c.line}), {c.owner}: {c.cause.rpartition(': error: ')[2]}"
            for c in cuts
        ]
        others = ", ".join(each.owner for each in cuts[_LISTED_CUTS:])
        reason = attempt.why_cut or "not all of it compiles"
        warnings.warn(
            f"{self.name}: {reason}, so host code was set aside in:"
            + "".join(lines[:_LISTED_CUTS])
            + f"\n  and in {others}" * bool(others)
            + "\nNo kernel is changed, but a template that only that code launches needs name_expressions=. "
            "To accept this, add --set-aside-host-code to the options.",
            PlanWarning,
            stacklevel=2,
        )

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
        attempt = self._attempts[target.name]

        def check(appended: str, expressions: list[str]) -> Compiled:
            sources = replace(attempt.sources, text=f"{attempt.sources.text}\n{appended}")
            return attempt.parse(sources, expressions)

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
    types = signature_of(kernel.symbol).types or ()
    if len(types) != len(kernel.parameters):
        return True
    # What ends in template arguments is a class.
    unknown = (p for p, text in zip(kernel.parameters, types, strict=True) if not text.endswith(">"))
    return any(p.dtype is None and p.vector is None and not p.pointer and p.size <= 8 for p in unknown)


def _nvrtc_remedies(failed: Compiled) -> list[str]:
    """Options for what nvcc has unasked. Given always, they would break source written for NVRTC."""
    headers = sorted(set(filter(None, map(implicit_header, _UNDECLARED.findall(failed.log)))))
    suggested = [option for option in _SUGGESTED if option in failed.log]
    return [*(f"--pre-include={header}" for header in headers), *suggested]


def _specific_architecture(failed: Compiled, target: Target) -> list[str]:
    """The option for sm_121a or the like, where the assembler missed a feature that only that has."""
    is_missed = target.sm >= 90 and f"not supported on .target '{target}'" in failed.log
    return [f"-arch={target}a"] if is_missed else []
