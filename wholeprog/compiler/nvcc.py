"""NVIDIA's nvcc behind the disk cache. Unlike NVRTC it understands host code, and it needs the host's g++.

nvcc hands its arguments to a shell and splits them at commas. So it works in a folder of its own, on decoded
copies of the sources under plain names, and users' macros and folders reach the preprocessor in a file.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from wholeprog.compiler.results import Compiled, compiler_versions, through_cache
from wholeprog.compiler.sources import Sources
from wholeprog.errors import CompileError

_SOURCE, _OUTPUT, _PREPROCESSOR_OPTIONS = "source.cu", "output", "preprocessor-options"
_PTX, _STAND_INS = "source.ptx", "stand-ins"
# These change what nvcc or gcc does, so they are part of the cache key.
_ENVIRONMENT = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN", "CPATH", "CPLUS_INCLUDE_PATH")
_ENTERED_FILE = re.compile(rb'\n# 1 "(/(?:[^"\\\n]|\\.)*)" 1')  # how gcc marks the start of a header

# NVRTC takes constexpr functions and lambdas in device code unasked, so nvcc is told to as well.
_AS_NVRTC = ("--expt-relaxed-constexpr", "--extended-lambda", "-allow-unsupported-compiler")
# A variable that holds an address makes nvcc instantiate a template, and spell its symbol in the PTX.
_NAMING = "\n__device__ const void* __wholeprog_name_{} = (const void*)({});"
_OUR_VARIABLE = re.compile(r"(?m)^((?:\.\w+ )*\.global .*?__wholeprog\w+).*;$")
_NAMED = re.compile(r"(?m)^.*\b__wholeprog_name_(\d+) = (?:generic\()?([\w$]+).*;$")


def why_unavailable() -> str | None:
    """What this machine lacks to run nvcc, in words, or None."""
    if _host_compiler() is None:
        return "nvcc needs g++, which is not on PATH"
    return None if _executable() else "nvcc is not installed (pip install nvidia-cuda-nvcc)"


def _executable() -> str | None:
    """The wheel's, or else that of conda or $CUDA_HOME. One that is only on PATH may not suit the headers."""
    from cuda.pathfinder import find_nvidia_binary_utility

    found: str | None = find_nvidia_binary_utility("nvcc")
    return found


def _host_compiler() -> str | None:
    return shutil.which(os.environ.get("NVCC_CCBIN") or "g++") or os.environ.get("NVCC_CCBIN")


def run(arguments: Sequence[str], files: Mapping[str, str], watched: Sequence[str] = ()) -> Compiled:
    """What nvcc makes, in a fresh folder that holds `files`. It supplies `-o` itself.

    The answer is cached until a header that nvcc read changes, or a file that is one of the arguments, or one
    of the files and folders in `watched`.
    """
    environment = [os.environ.get(name) for name in _ENVIRONMENT]
    inputs = ["nvcc", compiler_versions(), _host_compiler(), environment, arguments, dict(files), watched]
    return through_cache(lambda: _run(arguments, files, watched), inputs)


def _run(arguments: Sequence[str], files: Mapping[str, str], watched: Sequence[str]) -> Compiled:
    if reason := why_unavailable():
        raise CompileError(reason)
    tools = [str(_executable()), str(_host_compiler())]
    try:
        with tempfile.TemporaryDirectory(prefix="wholeprog-") as name:
            folder = Path(name).resolve()
            for file, text in files.items():
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                (folder / file).write_text(text, encoding="utf-8", errors="surrogateescape")
            done = subprocess.run(
                [tools[0], *arguments, "--keep", "-o", _OUTPUT],
                cwd=folder,
                env=os.environ | {"LC_ALL": "C"},  # The log is parsed, so it has to be in English.
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
            log = done.stdout.decode(errors="replace").strip()
            succeeded = done.returncode == 0 and (folder / _OUTPUT).is_file()
            output = (folder / _OUTPUT).read_bytes() if succeeded else b""
            if "-ptx" in arguments:
                output = output.replace(b'"' + bytes(folder) + b"/", b'"')  # from the line table
            given = [each for each in arguments if os.path.isabs(each) and os.path.isfile(each)]
            preprocessed = [output] if "-E" in arguments else list(map(Path.read_bytes, folder.glob("*.ii")))
            read = [*tools, *given, *watched, *_headers_in(preprocessed)]
    except OSError as error:
        raise CompileError(f"cannot run nvcc: {error}") from error
    if not succeeded and not any(preprocessed) and _PTX not in files:
        # It stopped before it could say what it had read.
        return Compiled(False, log or f"nvcc ended with status {done.returncode}")
    return Compiled(succeeded, log, output, read=read)


def _headers_in(preprocessed: Sequence[bytes]) -> list[str]:
    entered = {name for text in preprocessed for name in _ENTERED_FILE.findall(text)}
    return sorted(os.fsdecode(re.sub(rb"\\(.)", rb"\1", name)) for name in entered)


def build(sources: Sources, options: Sequence[str], stand_ins: Mapping[str, str] | None = None) -> Compiled:
    """Run nvcc on a source, with options that say what to make, such as `-cubin -arch=sm_86`.

    `stand_ins` are headers by name, each of which serves only if no real one is found.
    """
    copies = {name: f"header{number}.h" for number, name in enumerate(sources.headers)}
    copies[sources.name] = _SOURCE
    files = {copies[name]: f'#line 1 "{name}"\n{text}\n' for name, text in sources.renamed(copies).items()}
    files |= {f"{_STAND_INS}/{name}": text for name, text in (stand_ins or {}).items()}

    macros = [word for word in options if word.startswith(("-D", "-U"))]
    for_gcc = [*macros, f"-idirafter{_STAND_INS}", *(f"-I{folder}" for folder in sources.folders)]
    if sources.folders:  # The copies no longer lie beside the headers that only the compiler can find.
        for_gcc += dict.fromkeys(f"-iquote{os.path.dirname(name)}" for name in sources.headers)
    files[_PREPROCESSOR_OPTIONS] = "\n".join(re.sub(r"""([\s'"\\])""", r"\\\1", word) for word in for_gcc)
    arguments = [
        *(word for word in options if word not in macros),
        f"-Xcompiler=@{_PREPROCESSOR_OPTIONS}",
        _SOURCE,
    ]
    # A header that is installed later ends a stand-in's service.
    return run(arguments, files, [*map(str, sources.folders), *(["/usr/include"] if stand_ins else [])])


def stand_ins_taken(sources: Sources, options: Sequence[str], stand_ins: Mapping[str, str]) -> list[str]:
    """The headers that the source really includes and that are not installed. This only preprocesses."""
    marks = {name: f'"{_STAND_INS}: {name}"' for name in stand_ins}
    text = build(sources, ["-E", "-allow-unsupported-compiler", *options], marks).output
    return [name for name, mark in marks.items() if mark.encode() in text]


def compile_to_ptx(
    sources: Sources, options: Sequence[str], expressions: Sequence[str], stand_ins: Mapping[str, str]
) -> Compiled:
    """The device's half of a source, with name expressions as NVRTC takes them."""
    naming = "".join(_NAMING.format(number, each) for number, each in enumerate(expressions))
    sources = replace(sources, text=f"{sources.text}\n{naming}")
    compiled = build(sources, ["-ptx", *_AS_NVRTC, *options], stand_ins)
    ptx = compiled.output.decode(errors="surrogateescape")
    symbols = {expressions[int(number)]: symbol for number, symbol in _NAMED.findall(ptx)}
    # Debugging information mentions every variable, so with -G these stay, but hold no address.
    is_debug = not {"-G", "--device-debug"}.isdisjoint(options)
    ptx = _OUR_VARIABLE.sub(r"\1;" if is_debug else "", ptx)
    return replace(compiled, output=ptx.encode(errors="surrogateescape"), symbols=symbols)


def assemble(ptx: Compiled, options: Sequence[str]) -> Compiled:
    """The cubin of what `compile_to_ptx` made."""
    options = [word for word in options if not word.startswith(("-D", "-U"))]
    files = {_PTX: ptx.output.decode(errors="surrogateescape")}
    compiled = run(["-cubin", "-allow-unsupported-compiler", *options, *files], files)
    return replace(compiled, symbols=ptx.symbols)
