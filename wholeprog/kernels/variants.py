"""The catalog's CUDA templates. Each instance is compiled alone, when a schedule first needs it."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from wholeprog.cache import cache_key
from wholeprog.dsl.module import Kernel, Module, compile, load
from wholeprog.dsl.schedule import Schedule
from wholeprog.encoding.targets import Target
from wholeprog.errors import PlanError
from wholeprog.kernels.dtypes import C_TYPES
from wholeprog.regions.kernel import KernelImage

THREADS = 256  # the block size of most kernels

_SOURCES = Path(__file__).parent / "families"
_LOCAL_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


@dataclass(frozen=True)
class Variant:
    """One instance of a template. `name` is its C++ name expression."""

    file: str
    name: str

    @property
    def exists(self) -> bool:
        return self.file in (path.name for path in _SOURCES.glob("*.cu"))

    @property
    def digest(self) -> str:
        """Changes whenever the source does, so that saved code never meets a launch made for other code."""
        return cache_key(source_text(self.file), self.name)

    @property
    def kernel(self) -> Kernel:
        if self not in _kernels:
            saved = _saved_cubins.get(self)
            module = Module(self._images, list(saved), name=self.file) if saved else _compiled(self)
            _kernels[self] = _only_kernel(module)
            _variants[_kernels[self]] = self
        return _kernels[self]

    def launch(
        self, *args: Any, grid: int | Sequence[int], block: int | Sequence[int] = THREADS, shared: int = 0
    ) -> Schedule:
        """numpy's numbers pass by value, like Python's: the user does not choose the parameters' types."""
        plain = (each.item() if isinstance(each, np.generic) else each for each in args)
        return self.kernel.launch(*plain, grid=grid, block=block, shared=shared)

    def cubin(self, target: Target) -> bytes:
        return _saved_cubins.get(self, {}).get(target) or _compiled(self).cubin(target)

    def _images(self, target: Target) -> list[KernelImage]:
        return [_only_kernel(load(self.cubin(target))).image(target)]


@dataclass(frozen=True)
class Template:
    """A kernel template in one of the .cu files. Arguments are dtypes, numbers, booleans or C++ text."""

    file: str
    name: str

    def __call__(self, *arguments: object) -> Variant:
        listed = f"<{', '.join(map(_spelled, arguments))}>" if arguments else ""
        return Variant(self.file, self.name + listed)

    def each(self, *choices: object) -> list[Variant]:
        """The variants for every combination. A list or tuple gives the choices for one argument."""
        options = [choice if isinstance(choice, list | tuple) else [choice] for choice in choices]
        return [self(*arguments) for arguments in itertools.product(*options)]


_kernels: dict[Variant, Kernel] = {}
_variants: dict[Kernel, Variant] = {}
_saved_cubins: dict[Variant, dict[Target, bytes]] = {}


def use_cubin(variant: Variant, target: Target, cubin: bytes) -> None:
    """Have later schedules take this code instead of compiling."""
    _saved_cubins.setdefault(variant, {})[target] = cubin
    _kernels.pop(variant, None)


def variant_of(kernel: Kernel) -> Variant | None:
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


@cache
def _compiled(variant: Variant) -> Module:
    prelude = "#define WITH_HALF\n" if "__half" in variant.name else ""
    try:
        return compile(prelude + source_text(variant.file), name_expressions=[variant.name])
    except PlanError as error:
        raise PlanError(
            f"the catalog's {variant.name} is not among the loaded kernels, and {error}"
        ) from error


def _only_kernel(module: Module) -> Kernel:
    (name,) = module
    return module[name]


def _spelled(argument: object) -> str:
    if isinstance(argument, np.dtype):
        return C_TYPES[argument]
    return str(argument).lower() if isinstance(argument, bool) else str(argument)


def blocks(count: int, size: int = THREADS) -> int:
    """How many groups of `size` hold `count`."""
    return -(-count // size)
