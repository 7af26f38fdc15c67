"""From what the user named to an executable that our libcudart can serve, or to the reason why not."""

from __future__ import annotations

import io
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from wholeprog.compiler import nvcc
from wholeprog.compiler.options import parse_options
from wholeprog.compiler.sources import decode, gather, printable, read_file
from wholeprog.cuda import cublas
from wholeprog.cuda.abi import RUNTIME_MAJOR
from wholeprog.cuda.library import RUNTIME_NAME, run_host_compiler
from wholeprog.encoding.targets import Target
from wholeprog.errors import CompileError, FileError
from wholeprog.regions.cubin.elf import ELF_MAGIC

# NVIDIA's libraries that talk to its driver themselves, each with what to use in its place.
_CLOSED_LIBRARIES = {
    "cublas": ("cuBLAS", "a kernel of your own, CUTLASS, or wholeprog.kernels.matmul"),
    "cudnn": ("cuDNN", "kernels of your own, or those of wholeprog.kernels"),
    "cufft": ("cuFFT", "a kernel of your own"),
    "cusparse": ("cuSPARSE", "a kernel of your own, or CUB"),
    "cusolver": ("cuSOLVER", "a kernel of your own"),
    "curand": ("cuRAND's host API", "its device API, from curand_kernel.h"),
    "nccl": ("NCCL", "a build for one GPU"),
}
_CLOSED = "|".join(_CLOSED_LIBRARIES)
_NEEDS_CLOSED = re.compile(
    rf"\b({_CLOSED})(?!_kernel)\w*\.h: No such file"
    rf"|undefined reference to .({_CLOSED})|cannot find -l({_CLOSED})"
)
_BEYOND_HANDLES = re.compile(r"""(?:identifier|undefined reference to) ["'`](cublas[A-Z]\w*|CUBLAS\w+)""")
# The wheels lack this header, which a recorded program needs.
_STAND_INS = {
    "cuda_profiler_api.h": "#pragma once\n#include <driver_types.h>\n"
    'extern "C" cudaError_t cudaProfilerStart(void);\n'
    'extern "C" cudaError_t cudaProfilerStop(void);\n'
}
_LINKED_ALREADY = ("-lcudart", "-lcuda", "-lcublas", "-lcublasLt")


@dataclass(frozen=True)
class ServedProgram:
    """A program that exec can serve, and the libraries of ours that it needs besides the runtime."""

    path: Path
    libraries: tuple[Path, ...] = ()


def _needs_closed_library(name: str, library: str, used: str = "") -> FileError:
    title, instead = _CLOSED_LIBRARIES[library]
    return FileError(
        f"{name} needs {title}{used and ' for ' + used.removesuffix('_v2')}, which runs only on NVIDIA's "
        f"driver. Build it without that, and use {instead}"
    )


def build(path: Path, target: Target, options: str | None, folder: Path) -> ServedProgram:
    """Compile a .cu file, with line tables for reports, and link it to the library in `folder`."""
    name, given = printable(path), parse_options(options)
    text = decode(read_file(path), name)
    sources = gather(name, text, path.absolute().parent, given.include_folders, given.preincludes)
    linking = [word for word in given.passed if word.startswith(("-l", "-L"))]
    defaults = [
        "-c",
        given.architecture(target),
        "-lineinfo",
        "-O2",
        "-Xcompiler=-g1,-fno-optimize-sibling-calls",
    ]
    relaxed = ["--extended-lambda", "--expt-relaxed-constexpr", "-allow-unsupported-compiler"]
    passed = [word for word in given.passed if word not in linking]
    compiled = nvcc.build(sources, [*defaults, *relaxed, *passed], _STAND_INS | cublas.HEADERS)
    program = folder / "program"
    try:
        if not compiled.succeeded:
            raise CompileError(compiled.log)
        program.with_suffix(".o").write_bytes(compiled.output)
        ours = cublas.install(folder) if cublas.functions_called(ELFFile(io.BytesIO(compiled.output))) else ()
        theirs = [word for word in linking if word not in _LINKED_ALREADY]
        libraries = [str(folder / RUNTIME_NAME), *theirs, *map(str, ours)]
        run_host_compiler([f"{program}.o", *libraries, "-pthread", "-o", str(program)], Path.cwd())
    except CompileError as error:
        if used := _BEYOND_HANDLES.findall(str(error)):  # a function says more than a type or a constant
            named = min(used, key=lambda each: each.isupper() or each.endswith("_t"))
            raise _needs_closed_library(name, "cublas", named) from None
        if needed := _NEEDS_CLOSED.search(str(error)):
            raise _needs_closed_library(name, next(filter(None, needed.groups()))) from None
        raise CompileError(f"building {name} for {target} failed:\n{error}") from None
    return ServedProgram(program, ours)


def locate(path: Path, folder: Path) -> ServedProgram:
    """A program in the current folder or on PATH. A script is fine: whatever it starts is served."""
    name = printable(path)
    found = path if path.exists() else Path(shutil.which(path) or path)
    try:
        with found.open("rb") as file:
            is_elf = file.read(len(ELF_MAGIC)) == ELF_MAGIC
            if not os.access(found, os.X_OK):
                raise FileError(f"{name} is neither a .cu file nor executable")
            libraries = _libraries_for(name, ELFFile(file), folder) if is_elf else ()
    except OSError as error:
        raise FileError(f"cannot run {name!r}: {error.strerror}") from None
    except ELFError as error:
        raise FileError(f"{name} is truncated or damaged: {error}") from None
    return ServedProgram(found.absolute(), libraries)


def _libraries_for(name: str, elf: ELFFile, folder: Path) -> tuple[Path, ...]:
    """What a linked program needs of ours besides the runtime. One that cannot be served is refused."""
    dynamic: list[Any] = list(elf.iter_segments("PT_DYNAMIC"))
    needed = [tag.needed for segment in dynamic for tag in segment.iter_tags("DT_NEEDED")]
    called = cublas.functions_called(elf) if {*needed} & {*cublas.LIBRARIES} else set()
    if computing := called - cublas.SERVED:
        raise _needs_closed_library(name, "cublas", min(computing))
    ours = cublas.install(folder) if called else ()
    for library in sorted({*needed} - {each.name for each in ours}):
        if closed := re.match(rf"lib({_CLOSED})", library):
            raise _needs_closed_library(name, closed[1])
        if library.startswith("libcudart.so") and library != RUNTIME_NAME:
            raise FileError(
                f"{name} is linked to {library}, and exec serves CUDA {RUNTIME_MAJOR}: build it again"
            )
    # The static runtime is given away by the driver that it would open, if not by the program's kernels.
    constants = elf.get_section_by_name(".rodata")
    opens_driver = constants is not None and b"cudaErrorInsufficientDriver" in constants.data()
    if RUNTIME_NAME not in needed and (opens_driver or elf.get_section_by_name(".nv_fatbin")):
        raise FileError(
            f"{name} has the static CUDA runtime inside it, which cannot be replaced. "
            "Link it with `nvcc -cudart shared`, or give exec its .cu file"
        )
    return ours
