"""NVRTC and nvJitLink behind the disk cache. Neither is imported until the cache misses."""

from __future__ import annotations

import importlib.util
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from wholeprog.cache import cache_key, cached
from wholeprog.compiler.sources import Sources
from wholeprog.compiler.standard_headers import STANDARD_HEADERS
from wholeprog.errors import PlanError

_CACHE_KIND = "cubins-2"
_WHEELS = (
    "nvidia_cuda_nvrtc",
    "nvidia_nvjitlink",
    "nvidia_cuda_runtime",
    "nvidia_cuda_crt",
    "nvidia_cuda_cccl",
)
# NVRTC 13.5 keeps some options for the rest of the process. After -G it miscompiles `__grid_constant__`, and
# after --restrict it takes every pointer as restricted. These leave no trace; others get a process apart.
_TRACELESS = re.compile(
    r"-[DUI].*|-w|-fdevice-syntax-only|--?(lineinfo|use_fast_math|device-int128|default-device)"
    r"|--?(arch|std|fmad|ftz|maxrregcount|pre-include)=.*"
)


@dataclass(frozen=True)
class Compiled:
    """A compiler's answer. Failures are cached too: source for one target fails on the others at each load.

    Attributes:
        symbols: for each name expression, the symbol that it stands for.
    """

    succeeded: bool
    log: str
    cubin: bytes = b""
    symbols: dict[str, str] = field(default_factory=dict)

    def packed(self) -> bytes:
        return json.dumps([self.succeeded, self.log, self.symbols]).encode() + b"\n" + self.cubin

    @staticmethod
    def unpacked(data: bytes) -> Compiled:
        heading, _, cubin = data.partition(b"\n")
        succeeded, log, symbols = json.loads(heading)
        return Compiled(succeeded, log, cubin, symbols)


def compile_cuda(sources: Sources, options: Sequence[str], expressions: Sequence[str]) -> Compiled:
    headers = STANDARD_HEADERS | sources.headers

    def run() -> Compiled:
        nvrtc = _run_nvrtc if all(map(_TRACELESS.fullmatch, options)) else _run_nvrtc_apart
        return nvrtc(sources.name, sources.text, headers, options, expressions)

    if not sources.complete:
        return run()
    return _through_cache(run, ["nvrtc", sources.name, sources.text, headers, options, expressions])


def assemble_ptx(name: str, text: str, options: Sequence[str]) -> Compiled:
    return _through_cache(lambda: _run_nvjitlink(name, text, options), ["nvjitlink", name, text, options])


def _through_cache(run: Callable[[], Compiled], inputs: list[object]) -> Compiled:
    key = cache_key(json.dumps(inputs), *compiler_versions())
    return Compiled.unpacked(cached(_CACHE_KIND, key, lambda: run().packed()))


def _wheel_folders() -> list[Path]:
    spec = importlib.util.find_spec("nvidia")
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]


@cache
def compiler_versions() -> tuple[str, ...]:
    """The wheels of the compilers and their headers. Listing them is far quicker than importlib.metadata."""
    installed = (
        path.stem for folder in _wheel_folders() for path in folder.parent.glob("nvidia_*.dist-info")
    )
    return tuple(sorted(name for name in installed if name.partition("-")[0] in _WHEELS))


def _bindings(name: str, version_function: str) -> Any:
    try:
        bindings = importlib.import_module(f"cuda.bindings.{name}")
        getattr(bindings, version_function)()  # loads the library
    except (ImportError, OSError, RuntimeError) as error:
        raise PlanError(f"compiling needs NVIDIA's {name}, which does not load: {error}") from error
    return bindings


def _encoded(texts: Sequence[str]) -> list[bytes]:
    return [text.encode(errors="replace") for text in texts]


def _log_text(log: bytes | bytearray) -> str:
    return log.decode(errors="replace").rstrip("\0\n ")


def _run_nvrtc(
    name: str, text: str, headers: dict[str, str], options: Sequence[str], expressions: Sequence[str]
) -> Compiled:
    nvrtc = _bindings("nvrtc", "nvrtcVersion")
    results = nvrtc.nvrtcResult

    def checked(returned: tuple[Any, ...]) -> Any:
        if returned[0] != results.NVRTC_SUCCESS:
            raise PlanError(f"NVRTC failed on {name} with {returned[0].name}")
        return returned[-1]

    def fetch(size_of: Callable[..., Any], copy: Callable[..., Any]) -> bytes:
        buffer = bytearray(checked(size_of(program)))
        if buffer:
            checked(copy(program, buffer))
        return bytes(buffer)

    includes = [f"-I{folder}/cu13/include{below}" for folder in _wheel_folders() for below in ("", "/cccl")]
    arguments = _encoded([*options, *includes])
    bodies, names = _encoded(list(headers.values())), _encoded(list(headers))
    program = checked(nvrtc.nvrtcCreateProgram(*_encoded([text, name]), len(headers), bodies, names))
    try:
        encoded = dict(zip(expressions, _encoded(expressions), strict=True))
        for expression in encoded.values():
            checked(nvrtc.nvrtcAddNameExpression(program, expression))
        returned = nvrtc.nvrtcCompileProgram(program, len(arguments), arguments)
        log = _log_text(fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog))
        if returned[0] in (results.NVRTC_ERROR_COMPILATION, results.NVRTC_ERROR_INVALID_OPTION):
            return Compiled(False, log)
        checked(returned)
        symbols = {
            expression: checked(nvrtc.nvrtcGetLoweredName(program, spelled)).decode()
            for expression, spelled in encoded.items()
        }
        return Compiled(True, log, fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), symbols)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _run_nvrtc_apart(name: str, *others: object) -> Compiled:
    """`_run_nvrtc`, in a process of its own."""
    done = subprocess.run(
        [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve()"],
        input=json.dumps([name, *others]).encode(),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    if done.returncode:
        cause = _log_text(done.stderr).rpartition("\n")[2] or f"status {done.returncode}"
        raise PlanError(f"NVRTC failed on {name}: {cause}")
    return Compiled.unpacked(done.stdout)


def _serve() -> None:
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # some options make the compiler print
        answer.write(_run_nvrtc(*json.load(sys.stdin)).packed())


def _run_nvjitlink(name: str, text: str, options: Sequence[str]) -> Compiled:
    nvjitlink = _bindings("nvjitlink", "version")
    try:
        handle = nvjitlink.create(len(options), list(options))
    except nvjitlink.nvJitLinkError as error:
        return Compiled(False, f"nvJitLink refuses the options {' '.join(options)}: {error}")
    try:
        ptx = text.encode(errors="replace") + b"\0"
        nvjitlink.add_data(handle, nvjitlink.InputType.PTX, ptx, len(ptx), name)
        nvjitlink.complete(handle)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(handle))
        nvjitlink.get_linked_cubin(handle, cubin)
        return Compiled(True, "", bytes(cubin))
    except nvjitlink.nvJitLinkError as error:
        log = bytearray(nvjitlink.get_error_log_size(handle) + 1)
        nvjitlink.get_error_log(handle, log)
        return Compiled(False, _log_text(log) or str(error))
    finally:
        nvjitlink.destroy(handle)
