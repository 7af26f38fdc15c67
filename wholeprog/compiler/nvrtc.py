"""NVRTC and nvJitLink behind the disk cache. Neither is imported until the cache misses."""

from __future__ import annotations

import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from wholeprog.compiler.host_libraries import stand_ins
from wholeprog.compiler.results import Compiled, compiler_versions, through_cache
from wholeprog.compiler.sources import Sources
from wholeprog.compiler.standard_headers import STANDARD_HEADERS
from wholeprog.errors import CompileError

_TRACE_OPTION = "-fdevice-time-trace"
# NVRTC 13.5 keeps some options for the rest of the process. After -G it miscompiles `__grid_constant__`, and
# after --restrict it takes every pointer as restricted. These leave no trace; others get a process apart.
_TRACELESS = re.compile(
    r"-[DUI].*|-w|-fdevice-syntax-only|--?(lineinfo|use_fast_math|device-int128|default-device)"
    r"|--?(arch|std|fmad|ftz|maxrregcount|pre-include)=.*"
)


def compile_cuda(sources: Sources, options: Sequence[str], expressions: Sequence[str]) -> Compiled:
    headers = STANDARD_HEADERS | stand_ins(sources.outside_headers()) | sources.headers
    searched = list(map(str, sources.folders))
    inputs = (
        sources.name,
        sources.text,
        headers,
        [*options, *(f"-I{each}" for each in searched)],
        expressions,
    )

    def run() -> Compiled:
        nvrtc = _run_nvrtc if all(map(_TRACELESS.fullmatch, options)) else _run_nvrtc_apart
        compiled = nvrtc(*inputs)
        if compiled.read is None:
            # NVRTC does not say what it read when it stops at an error, but literal includes are in the key.
            return compiled if searched else replace(compiled, read=[])
        return replace(compiled, read=[*compiled.read, *searched])

    return through_cache(run, ["nvrtc", compiler_versions(), *inputs])


def assemble_ptx(name: str, text: str, options: Sequence[str]) -> Compiled:
    inputs = ["nvjitlink", compiler_versions(), name, text, options]
    return through_cache(lambda: replace(_run_nvjitlink(name, text, options), read=[]), inputs)


def _bindings(name: str, version_function: str) -> Any:
    try:
        bindings = importlib.import_module(f"cuda.bindings.{name}")
        getattr(bindings, version_function)()  # loads the library
    except (ImportError, OSError, RuntimeError) as error:
        raise CompileError(f"compiling needs NVIDIA's {name}, which does not load: {error}") from error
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
            raise CompileError(f"NVRTC failed on {name} with {returned[0].name}")
        return returned[-1]

    def fetch(size_of: Callable[..., Any], copy: Callable[..., Any]) -> bytes:
        buffer = bytearray(checked(size_of(program)))
        if buffer:
            checked(copy(program, buffer))
        return bytes(buffer)

    bodies, names = _encoded(list(headers.values())), _encoded(list(headers))
    program = checked(nvrtc.nvrtcCreateProgram(*_encoded([text, name]), len(headers), bodies, names))
    try:
        encoded = dict(zip(expressions, _encoded(expressions), strict=True))
        for expression in encoded.values():
            checked(nvrtc.nvrtcAddNameExpression(program, expression))
        with tempfile.TemporaryDirectory() as folder:
            trace = Path(folder, "trace.json")
            traced = (
                [] if any(_TRACE_OPTION in each for each in options) else [f"-{_TRACE_OPTION}={folder}/trace"]
            )
            arguments = _encoded([*options, *_include_options(), *traced])
            returned = nvrtc.nvrtcCompileProgram(program, len(arguments), arguments)
            read = [each for each in _headers_in(trace) if each not in headers] if trace.exists() else None
        log = _log_text(fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog))
        if returned[0] in (results.NVRTC_ERROR_COMPILATION, results.NVRTC_ERROR_INVALID_OPTION):
            return Compiled(False, log, read=read)
        checked(returned)
        symbols = {
            expression: checked(nvrtc.nvrtcGetLoweredName(program, spelled)).decode()
            for expression, spelled in encoded.items()
        }
        return Compiled(True, log, fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), symbols, read)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _include_options() -> list[str]:
    from cuda.pathfinder import find_nvidia_header_directory

    return [f"-I{folder}" for folder in map(find_nvidia_header_directory, ("cudart", "cccl")) if folder]


def _headers_in(trace: Path) -> list[str]:
    """NVRTC has no option that lists the headers that it read, but its time trace names each."""
    events = json.loads(trace.read_text(errors="surrogateescape"), strict=False)["traceEvents"]
    headers = (event["args"]["detail"] for event in events if event.get("name") == "Processing Header File")
    return [each for each in dict.fromkeys(headers) if not each.startswith("__nv_")]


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
        raise CompileError(f"NVRTC failed on {name}: {cause}")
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
