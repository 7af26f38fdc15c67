"""The catalog's CUDA templates. Each instance is compiled alone, when a schedule first needs it.

An instance's name is a contract. Users keep compiled instances in files and load them into later releases, so
once a name has been released, its parameters and its grid, block and shared size never change, and the calls
that launched it go on launching it. Its code may be corrected or tuned. A new parameter needs a new name.
"""

from __future__ import annotations

import itertools
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, overload

import numpy as np

from wholeprog.cache import cache_key
from wholeprog.dsl.buffers import View, reads, writes
from wholeprog.dsl.launches import Grid, Launchable
from wholeprog.dsl.module import Kernel, Module, compile, load
from wholeprog.dsl.schedule import Schedule
from wholeprog.dtypes import NUMBER_TYPES, cxx_name
from wholeprog.encoding.targets import Target
from wholeprog.errors import CompileError, PlanError, PlanWarning
from wholeprog.kernels.dtypes import U64
from wholeprog.plan.expressions import Expression
from wholeprog.regions.kernel import KernelImage, Parameter

THREADS = 256  # the block size of most kernels

_SOURCES = Path(__file__).parent / "families"
_LOCAL_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


@dataclass(frozen=True)
class KernelVariant:
    """One instance of a template. `name` is its C++ name expression."""

    file: str
    name: str

    @property
    def exists(self) -> bool:
        return self.file in (path.name for path in _SOURCES.glob("*.cu"))

    @property
    def digest(self) -> str:
        """Changes whenever the source does, which tells code that is up to date from an earlier release's."""
        return cache_key(source_text(self.file), self.name)

    @property
    def kernel(self) -> Kernel:
        if self not in _kernels:
            targets = [*_saved_cubins.get(self, ()), *_earlier_cubins.get(self, ())]
            module = Module(self._images, targets, name=self.file) if targets else _compiled(self)
            _kernels[self] = _only_kernel(module)
            _variants[_kernels[self]] = self
        return _kernels[self]

    def launch(
        self, *args: Any, grid: Grid, block: int | Sequence[int] = THREADS, shared: int = 0
    ) -> Schedule:
        """Every launch of the catalog passes here, and promises to stay within the views that it is given.

        A view is read through a pointer to const, and written through any other. A caller whose kernel also
        reads an output passes `updates(view)`.
        """
        promised = itertools.starmap(_promised, zip(args, self.kernel.parameters, strict=True))
        return self.kernel.launch(*promised, grid=grid, block=block, shared=shared)

    def cubin(self, target: Target) -> bytes:
        """The code of today's source, from a loaded file or from the compiler."""
        return _saved_cubins.get(self, {}).get(target) or _compiled(self).cubin(target)

    def _images(self, target: Target) -> list[KernelImage]:
        try:
            cubin = self.cubin(target)
        except PlanError:
            earlier = _earlier_cubins.get(self, {}).get(target)
            if earlier is None:
                raise
            cubin = earlier.cubin
            for flaw in earlier.flaws:
                warnings.warn(
                    f"{self.name} cannot be compiled here, so it comes from a file that an earlier release "
                    f"saved, in which {flaw}. To correct that, save the kernels again with this release",
                    PlanWarning,
                    stacklevel=2,
                )
        return [_only_kernel(load(cubin)).image(target)]


@dataclass(frozen=True)
class EarlierCubin:
    """A variant as an earlier release compiled it, and what has been corrected in it since."""

    cubin: bytes
    flaws: tuple[str, ...]


@dataclass(frozen=True)
class KernelTemplate:
    """A kernel template in one of the .cu files. Arguments are dtypes, numbers, booleans or C++ text."""

    file: str
    name: str

    def __call__(self, *arguments: object) -> KernelVariant:
        listed = f"<{', '.join(map(_spelled, arguments))}>" if arguments else ""
        return KernelVariant(self.file, self.name + listed)

    @property
    def general(self) -> KernelTemplate:
        """Its sibling with more parameters. This one's cannot change, as it has been released."""
        return KernelTemplate(self.file, f"{self.name}_general")

    def each(self, *choices: object) -> list[KernelVariant]:
        """The variants for every combination. A list or tuple gives the choices for one argument."""
        options = [choice if isinstance(choice, list | tuple) else [choice] for choice in choices]
        return [self(*arguments) for arguments in itertools.product(*options)]


_kernels: dict[KernelVariant, Kernel] = {}
_variants: dict[Launchable, KernelVariant] = {}
_saved_cubins: dict[KernelVariant, dict[Target, bytes]] = {}
_earlier_cubins: dict[KernelVariant, dict[Target, EarlierCubin]] = {}


def use_cubin(variant: KernelVariant, target: Target, cubin: bytes) -> None:
    """Have later schedules take this code instead of compiling."""
    _saved_cubins.setdefault(variant, {})[target] = cubin
    _kernels.pop(variant, None)


def fall_back_on(variant: KernelVariant, target: Target, earlier: EarlierCubin) -> None:
    """Have later schedules take this code where they cannot compile."""
    _earlier_cubins.setdefault(variant, {})[target] = earlier
    _kernels.pop(variant, None)


def variant_of(kernel: Launchable) -> KernelVariant | None:
    """None for a kernel that is not the catalog's."""
    return _variants.get(kernel)


@cache
def source_text(file: str) -> str:
    """A file with the catalog's headers pasted in, so that no cache key depends on where it is installed."""
    pasted: set[str] = set()

    def paste(name: str) -> str:
        if name in pasted:
            return ""
        pasted.add(name)
        text = (_SOURCES / name).read_text(encoding="utf-8").replace("#pragma once", "")
        return _LOCAL_INCLUDE.sub(lambda include: paste(include[1]), text)

    return paste(file)


def prelude(text: str) -> str:
    """Includes the headers of just the number types that `text` names, as each is slow to compile."""
    return "".join(f"#include <{row.header}>\n" for row in NUMBER_TYPES if row.header and row.cxx[0] in text)


@cache
def _compiled(variant: KernelVariant) -> Module:
    try:
        return compile(prelude(variant.name) + source_text(variant.file), name_expressions=[variant.name])
    except PlanError as error:
        raise CompileError(
            f"the catalog's {variant.name} is not among the loaded kernels, and {error}"
        ) from error


def _promised(argument: Any, parameter: Parameter) -> Any:
    if isinstance(argument, View):
        return reads(argument) if parameter.const else writes(argument)
    # numpy's numbers pass by value, like Python's: the user does not choose the parameters' types.
    return argument.item() if isinstance(argument, np.generic) else argument


def _only_kernel(module: Module) -> Kernel:
    (name,) = module
    return module[name]


def _spelled(argument: object) -> str:
    if isinstance(argument, np.dtype):
        return "u64" if argument == U64 else cxx_name(argument)  # as released names spell it
    return str(argument).lower() if isinstance(argument, bool) else str(argument)


@overload
def blocks(count: int, size: int = THREADS) -> int: ...
@overload
def blocks(count: int | Expression, size: int = THREADS) -> int | Expression: ...
def blocks(count: int | Expression, size: int = THREADS) -> int | Expression:
    """How many groups of `size` hold `count`."""
    return (count + (size - 1)) // size
