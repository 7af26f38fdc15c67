"""Builds our libcudart from libcudart.cpp, the table of calls, and NVIDIA's headers."""

from __future__ import annotations

import platform
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from cuda.pathfinder import find_nvidia_header_directory

from wholeprog.cache import cache_key, cached
from wholeprog.compiler.results import compiler_versions
from wholeprog.cuda import mailbox, server
from wholeprog.cuda.abi import RUNTIME_MAJOR
from wholeprog.cuda.api import CALLS
from wholeprog.cuda.host import FRAMES
from wholeprog.errors import CompileError

RUNTIME_NAME, DRIVER_NAME = f"libcudart.so.{RUNTIME_MAJOR}", "libcuda.so.1"
SOCKET_VARIABLE = "WHOLEPROG_EXEC_SOCKET"

_HEADERS = ("cuda_runtime_api.h", "cuda.h", "cuda_gl_interop.h", "cuda_egl_interop.h", "cuda_vdpau_interop.h")
_DECLARED = re.compile(r"CUDA(?:RT)?API +(cu\w+) *\(")
_RENAMED = re.compile(r"(?m)^ *#define +cu\w+ +(?:__CUDA(?:RT)?_API_(PT[DS][SZ])\()?(cu\w+)")
_NATIVE = {"cudaCreateChannelDesc"}
_SHARED_CONSTANTS = (
    (server, ("ATTEND", "FINISH", "REFUSAL", "IN_HOST_FUNCTION", "HAS_PERMIT")),
    (mailbox, ("LETTERS", "LETTER_ARGUMENT_BYTES", "LETTER_PARAMETERS")),
)
# These are forwarded only when the thread holds no permit that serves.
_SHORTCUTS = {
    "cudaLaunchKernel": "launch_named",
    "__cudaLaunchKernel": "launch_configured",
    "cudaGetLastError": "last_error",
    "cudaPeekAtLastError": "last_error",
}


def install(folder: Path) -> None:
    """Put the library in a folder, under the names of both the runtime and the driver."""
    constants = {
        "FRAMES": FRAMES,
        "SOCKET_VARIABLE": f'"{SOCKET_VARIABLE}"',
        **{name: getattr(module, name) for module, names in _SHARED_CONSTANTS for name in names},
    }
    source = "".join(f"#define {name} {value}\n" for name, value in constants.items())
    source += Path(__file__).with_name("libcudart.cpp").read_text()
    headers = "".join((_include_folder() / name).read_text() for name in _HEADERS)
    source = "\n".join([source, *dict.fromkeys(_exports(headers)), ""])
    (folder / RUNTIME_NAME).write_bytes(shared_library(RUNTIME_NAME, source))
    (folder / DRIVER_NAME).symlink_to(RUNTIME_NAME)


def _exports(headers: str) -> Iterator[str]:
    """A line for every function that the headers declare, so that any program can at least be loaded."""
    renamed = _RENAMED.findall(headers)
    suffixes = {name: f"_{suffix.lower()}" for suffix, name in renamed if suffix} | {
        "__cudaLaunchKernel": "_ptsz"
    }
    answered = {each.name: (number, each.arguments.size // 8) for number, each in enumerate(CALLS)}
    for name in sorted({*_DECLARED.findall(headers), *(name for _, name in renamed), *answered} - _NATIVE):
        for symbol in sorted({name, name + suffixes.get(name, "")}):
            if name in answered:
                number, words = answered[name]
                function = _SHORTCUTS.get(name, f"Forward<{words}, decltype({name})>::function")
                yield f"EXPORT({symbol}, {function}<{number}, {server.PER_THREAD * (symbol != name)}>)"
            else:
                yield f"#undef {symbol}\nREFUSE({symbol})"


def _include_folder() -> Path:
    return Path(find_nvidia_header_directory("cudart"))


def shared_library(name: str, source: str) -> bytes:
    """Built once and cached. As in NVIDIA's libraries, each symbol's version is the library's name."""
    key = cache_key(name, source, *compiler_versions(), platform.machine(), *platform.libc_ver())
    return cached("cudart-1", key, lambda: _build(name, source))


def _build(name: str, source: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="wholeprog-") as folder:
        Path(folder, "library.cpp").write_text(source)
        options = ["-std=c++17", "-w", "-O1", "-shared", "-fPIC", "-pthread", f"-I{_include_folder()}"]
        linking = [f"-Wl,-soname,{name},--default-symver", "-ldl"]
        run_host_compiler([*options, "library.cpp", *linking, "-o", "library"], Path(folder))
        return Path(folder, "library").read_bytes()


def run_host_compiler(arguments: list[str], folder: Path) -> None:
    try:
        done = subprocess.run(
            ["g++", *arguments], cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
        )
    except FileNotFoundError:
        raise CompileError("exec needs g++, which is not on PATH") from None
    if done.returncode:
        raise CompileError(done.stderr.strip() or f"g++ ended with status {done.returncode}")
