"""Modules and their kernels: `load` and `compile`."""

from __future__ import annotations

import difflib
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, partial
from pathlib import Path

from wholeprog.compiler.builders import (
    MAIN_TARGETS,
    CubinBuilder,
    FatbinBuilder,
    HostFileBuilder,
    ModuleBuilder,
    PtxBuilder,
)
from wholeprog.compiler.cuda_source import CudaBuilder
from wholeprog.compiler.lowered import LoweredKernel, Source, lowered_cubin
from wholeprog.compiler.names import KernelNames, with_parameters
from wholeprog.compiler.options import Options, parse_options, strings
from wholeprog.compiler.programs import program_images
from wholeprog.compiler.sources import clean, decode, printable, read_file
from wholeprog.dsl.launches import Launchable
from wholeprog.encoding.targets import MAX_STACK_BYTES, SM86, Target, find_target, round_up
from wholeprog.errors import CompileError, FileError, PlanError, SassError
from wholeprog.files import user_path
from wholeprog.regions.cubin.elf import ELF_MAGIC
from wholeprog.regions.cubin.fatbin import FATBIN_MAGIC, is_host_file
from wholeprog.regions.cubin.mangling import demangle
from wholeprog.regions.cubin.reader import RefusedKernel
from wholeprog.regions.kernel import KernelImage, Parameter
from wholeprog.regions.listing.reader import read_sass
from wholeprog.regions.lowering.kernels import lowering_target
from wholeprog.regions.typed.program import Program

__all__ = ["Kernel", "Module", "compile", "load"]

_Built = KernelImage | RefusedKernel | LoweredKernel

_CUDA_SUFFIXES = (".cu", ".cuh")
_PTX_START = re.compile(r"(?:\s|//[^\n]*+|/\*.*?\*/)*+\.version\s", re.DOTALL)
_STACK_ALIGNMENT = 16
_LISTED_NAMES = 20


class Kernel(Launchable):
    """A kernel of a module, whatever the target.

    Attributes:
        name: as the source spells it, with its namespace and template arguments.
        symbol: its name in the first target's cubin.
    """

    def __init__(self, module: Module, key: str, first: _Built, first_target: Target) -> None:
        self.module = module
        self.name = first.name
        self.symbol = first.symbol or first.name
        self._key = key
        self._first_target = first_target
        super().__init__()

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        """Sizes and types hold on every target. For a target's offsets, see `image(target).parameters`."""
        return self.image(self._first_target).parameters

    def image(self, target: str | Target) -> KernelImage:
        """The machine code for a target, compiled if need be: the same object each time."""
        kernels = self.module._built_for(find_target(target))
        built = kernels.get(self._key) or self._namesake(kernels)
        if built is None:
            raise PlanError(f"{self.module.name} has no kernel {self.name!r} when it is built for {target}")
        if isinstance(built, LoweredKernel):
            built = built.built
        if isinstance(built, RefusedKernel):
            raise PlanError(f"kernel {self.name!r} of {self.module.name} cannot be launched: {built.reason}")
        return built

    def _namesake(self, kernels: Mapping[str, _Built]) -> _Built | None:
        """One target may take NVRTC and another nvcc, whose symbols differ in how they spell `uint64_t`."""
        first = self.module._built_for(self._first_target)
        before, now = (
            [each for each in built.values() if each.name == self.name] for built in (first, kernels)
        )
        spellings = {demangle(each.symbol).replace("long long", "long") for each in (*before, *now)}
        return now[0] if len(before) == len(now) == len(spellings) == 1 else None

    def __repr__(self) -> str:
        return f"<kernel {self.name} of {self.module.name}>"


class Module:
    """Kernels that share their `__device__` and `__constant__` data. Iterating gives their names.

    `load` and `compile` make modules. To make one from other code, pass a function that gives a target's
    kernel images or raises `PlanError`. It is called at most once for each target that it builds.

    Args:
        targets: are tried in order, at once, until one builds. That one tells the kernels' names.
        aliases: further names for the kernels' symbols.
        cubin: gives a target's cubin, for a module that has them.
    """

    def __init__(
        self,
        build: Callable[[Target], Iterable[_Built]],
        targets: Sequence[str | Target] = MAIN_TARGETS,
        *,
        name: str = "the module",
        aliases: Mapping[str, str] | None = None,
        cubin: Callable[[Target], bytes] | None = None,
    ) -> None:
        self.name = name
        self._build = build
        self._aliases = {} if aliases is None else aliases
        self._cubin = cubin
        self._programs: Sequence[Program] = ()  # of a module that is written in SASS
        self._built: dict[str, dict[str, _Built]] = {}
        self._kernels: dict[str, Kernel] = {}
        self._names: KernelNames | None = None
        self._found: dict[str, Kernel] = {}
        self._untried = [find_target(target) for target in targets]
        errors = self._try_next_target()
        if not self._built:
            raise _first_and_different(errors)

    def __getitem__(self, name: str) -> Kernel:
        """The kernel with this symbol, name expression, source name, or name and parameter types."""
        if not isinstance(name, str):
            raise PlanError(f"a kernel's name is a string, not {name!r}")
        if name not in self._found:
            # The source may define the kernel for another target only.
            while not (matches := self._matches(name)) and self._untried:
                self._try_next_target()
            if len(matches) != 1:
                raise self._ambiguous(name, matches) if matches else self._missing(name)
            self._found[name] = matches[0]
        return self._found[name]

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._unique_names().values()))

    def __len__(self) -> int:
        return len(self._kernels)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and bool(self._matches(name))

    def __repr__(self) -> str:
        return f"<module {self.name}: {_listing(list(self))}>"

    def cubin(self, target: str | Target) -> bytes:
        """The cubin for a target, which `load` takes back with no compiler."""
        if self._cubin is None:
            raise PlanError(f"{self.name} was not built from a cubin")
        self._built_for(find_target(target))
        return self._cubin(find_target(target))

    def lower(self, target: str | Target = "sm_121") -> Module:
        """A module that holds the SM121 realization of this one's SM86 code, for sm_121 or sm_120 plans.

        A kernel that cannot be lowered fails only where it is launched, and `cubin` leaves it out.
        """
        first, sources = lowering_target(target), self._sources_to_lower()

        @cache
        def kernels(target: Target) -> list[LoweredKernel]:
            if target.isa != first.isa:
                raise PlanError(f"it holds {first} code; an {target} plan takes the module that it came from")
            return [LoweredKernel(source, target) for source in sources.values()]

        return Module(
            kernels,
            [first],
            name=f"{self.name} (lowered)",
            aliases=self._aliases,
            cubin=lambda target: lowered_cubin(kernels(target)),
        )

    def _sources_to_lower(self) -> dict[str, Source]:
        """A typed program is lowered as it is written: its labels say more than its code can."""
        first = find_target(next(iter(self._built)))
        programs = {program.symbol or program.name: program for program in self._programs}
        if any(program.target.isa != SM86.isa for program in programs.values()):
            raise PlanError(f"{self.name} is written for {first}, and only {SM86} code is lowered")
        built = self._built_for(first if first.isa == SM86.isa else SM86)
        return {
            key: programs.get(each.symbol or each.name, each)
            for key, each in built.items()
            if not isinstance(each, LoweredKernel)
        }

    def _built_for(self, target: Target) -> dict[str, _Built]:
        if target.name not in self._built:
            with _naming(self.name):
                built = _by_key(self._build(target))
            self._built.setdefault(target.name, built)  # of two threads, the first wins
        return self._built[target.name]

    def _try_next_target(self) -> list[PlanError]:
        """Add the kernels of the next target that builds. Returns the errors of those before it."""
        errors = []
        while self._untried:
            target = self._untried.pop(0)
            try:
                built = self._built_for(target)
            except PlanError as error:
                errors.append(error)
                continue
            for key, each in built.items():
                self._kernels.setdefault(key, Kernel(self, key, each, target))
            self._names = None
            break
        return errors

    def _matches(self, name: str) -> list[Kernel]:
        """The kernels that the most exact reading of `name` fits."""
        if exact := self._kernels.get(name) or self._kernels.get(demangle(name)):
            return [exact]
        if self._names is None:
            spellings = {key: (kernel.name, kernel.symbol) for key, kernel in self._kernels.items()}
            self._names = KernelNames(spellings, self._aliases)
        return [self._kernels[key] for key in self._names.find(name)]

    def _unique_names(self) -> dict[Kernel, str]:
        """For each kernel, a name that finds it: overloads carry their parameter types."""
        uses = Counter(kernel.name for kernel in self._kernels.values())
        return {
            k: k.name if uses[k.name] == 1 else with_parameters(k.name, k.symbol)
            for k in self._kernels.values()
        }

    def _ambiguous(self, name: str, matches: list[Kernel]) -> PlanError:
        names = self._unique_names()
        listing = _listing(sorted(names[kernel] for kernel in matches))
        return PlanError(f"{name!r} fits {len(matches)} kernels of {self.name}; name one of {listing}")

    def _missing(self, name: str) -> PlanError:
        names = list(self)
        nearest_first = list(dict.fromkeys([*difflib.get_close_matches(name, names), *names]))
        message = f"{self.name} has no kernel {name!r}; it has {_listing(nearest_first)}"
        if "<" in name or not names:
            message += ". A template is compiled only where name_expressions= lists it with its arguments"
        return PlanError(message)


def _by_key(kernels: Iterable[_Built]) -> dict[str, _Built]:
    """By demangled symbol where that is unique: an anonymous namespace mangles anew in each compilation."""
    by_symbol = {each.symbol or each.name: each for each in kernels}
    uses = Counter(map(demangle, by_symbol))
    return {demangle(s) if uses[demangle(s)] == 1 else s: each for s, each in by_symbol.items()}


def _listing(names: list[str]) -> str:
    more = f" and {len(names) - _LISTED_NAMES:,} more" if len(names) > _LISTED_NAMES else ""
    return ", ".join(map(repr, names[:_LISTED_NAMES])) + more if names else "no kernels"


def _first_and_different(errors: list[PlanError]) -> PlanError:
    """The first target's error, and the second's if that says something else."""
    distinct: dict[str, str] = {}
    for error in errors[:2]:
        distinct.setdefault(re.sub(r"sm_\d+", "", str(error)), str(error))
    return (type(errors[0]) if errors else PlanError)(
        "\n\n".join(distinct.values()) or "a module needs at least one target"
    )


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except PlanError as error:
        if str(error).startswith(name):
            raise
        kind = next(
            (kind for kind in (CompileError, FileError, SassError) if isinstance(error, kind)), PlanError
        )
        raise kind(f"{name}: {error}") from error


def load(
    source: str | os.PathLike[str] | bytes | bytearray | memoryview | Program | Sequence[Program],
    *,
    options: str | Iterable[str] | None = None,
    name_expressions: str | Iterable[str] | None = None,
    stack: int | None = None,
) -> Module:
    """A module from a .cu, .ptx, .cubin, .fatbin or .sass file, from a file's bytes, or from typed programs.

    A host object, library or executable gives the kernels that were compiled into it.

    Args:
        options: for the compiler, such as `["-DTILE=16", "-lineinfo"]`.
        name_expressions: the template instances to compile, such as `["scale<float, 4>"]`.
        stack: bytes a thread for recursion and alloca, added to what the compiler counted for each kernel.
            By default, kernels that are seen to use those get 4,096.
    """
    programs = [source] if isinstance(source, Program) else source
    if isinstance(programs, list | tuple) and programs and all(isinstance(p, Program) for p in programs):
        return _program_module(tuple(programs), "the module", options or name_expressions or stack)
    if isinstance(source, bytes | bytearray | memoryview):
        path, name, data = None, "the module", bytes(source)
    elif isinstance(source, str) and re.search(r"\n|__global__ ", source):
        raise PlanError("wp.load takes a path, and this looks like source text: use wp.compile")
    elif isinstance(source, str | os.PathLike):
        path = user_path(source)
        name, data = printable(path), read_file(path)
    else:
        raise PlanError(f"wp.load takes a path, a cubin's bytes or programs, not {type(source).__name__}")
    if path and path.suffix.lower() == ".sass":
        return _program_module(
            read_sass(decode(data, name), name), name, options or name_expressions or stack
        )
    expressions = strings(name_expressions, "name_expressions")
    with _naming(name):
        builder = _builder(name, data, path, parse_options(options), expressions, _checked_stack(stack))
    return _module(builder, expressions)


def compile(
    text: str,
    *,
    options: str | Iterable[str] | None = None,
    name_expressions: str | Iterable[str] | None = None,
    stack: int | None = None,
) -> Module:
    """As `load`, from CUDA C++ or PTX text. Its #includes start from the current folder."""
    if not isinstance(text, str):
        raise PlanError(f"wp.compile takes source text, not {type(text).__name__}; wp.load takes files")
    if re.fullmatch(r"[^\n;{}]+\.(cu|ptx|cubin|fatbin|sass)", text):
        raise PlanError(f"wp.compile takes source text, and {text!r} looks like a path: use wp.load")
    text, stack = clean(text, "the source"), _checked_stack(stack)
    expressions = strings(name_expressions, "name_expressions")
    if _PTX_START.match(text):
        return _module(PtxBuilder("source.ptx", text, parse_options(options), stack), expressions)
    return _module(
        CudaBuilder("source.cu", text, Path.cwd(), parse_options(options), expressions, stack), expressions
    )


def _builder(
    name: str, data: bytes, path: Path | None, options: Options, expressions: list[str], stack: int | None
) -> ModuleBuilder:
    """A file's first bytes tell its kind, and failing that its suffix."""
    suffix = path.suffix.lower() if path else ""
    if not data:
        raise FileError("it is empty")
    if data.startswith(FATBIN_MAGIC):
        return FatbinBuilder(name, data, options, stack)
    if is_host_file(data):
        return HostFileBuilder(name, data, options, stack)
    if data.startswith(ELF_MAGIC) or suffix == ".cubin":
        if options.passed:
            raise PlanError(f"a cubin is already compiled, so the options {options.passed} cannot apply")
        return CubinBuilder(name, data, stack)
    text = decode(data, name)
    if suffix == ".ptx" or _PTX_START.match(text):
        return PtxBuilder(name, text, options, stack)
    if path and (suffix in _CUDA_SUFFIXES or "__global__" in text):
        return CudaBuilder(name, text, path.absolute().parent, options, expressions, stack)
    raise FileError(f"it is not a cubin, a fatbin, PTX or a CUDA C++ file: it starts with {data[:16]!r}")


def _module(builder: ModuleBuilder, expressions: list[str]) -> Module:
    module = Module(
        builder.kernels, builder.targets, name=builder.name, aliases=builder.aliases, cubin=builder.cubin
    )
    if not isinstance(builder, CudaBuilder):
        for expression in expressions:
            module[expression]  # nothing can be instantiated now, so it has to be there
    return module


def _program_module(programs: Sequence[Program], name: str, compiler_settings: object) -> Module:
    if compiler_settings:
        raise PlanError(
            f"{name} is SASS, which is not compiled, so options, name expressions and a stack cannot apply"
        )
    module = Module(partial(program_images, programs), [programs[0].target], name=name)
    module._programs = programs
    return module


def _checked_stack(stack: int | None) -> int | None:
    if stack is None:
        return None
    if isinstance(stack, bool) or not hasattr(stack, "__index__") or not 0 <= stack <= MAX_STACK_BYTES:
        raise PlanError(f"stack is {stack!r}; it must be a number of bytes from 0 to {MAX_STACK_BYTES:,}")
    return round_up(int(stack), _STACK_ALIGNMENT)
