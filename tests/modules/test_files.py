"""Source files as people save them, and the disk cache."""

import subprocess
import sys

import pytest

from tests.support.modules import KERNELS, described
from tests.support.toolkit import ROOT
from wholeprog import PlanError
from wholeprog.compiler import nvrtc as compiler
from wholeprog.compiler import results
from wholeprog.dsl.module import compile, load

MAIN = """// Größe der Kachel
#include "détail/size.cuh"
#define SPLICED \\
    SIZE
extern "C" __global__ void k(Real* x, int i) { __shared__ volatile Real s[SPLICED]; s[i] = 1; *x = s[0]; }
"""
SIZE = '#pragma once\n// 5 µs\n#include "../real.h"\n#include "size.cuh"\nconstexpr int SIZE = 6;\n'
REAL = "typedef double Real;  // réel\n"
PTX = """// Größe
.version 8.0
.target sm_80
.address_size 64
.visible .entry k(.param .u64 out, .param .f32 value) { ret; }
"""

SAVED = {
    "utf-8": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "latin-1": lambda text: text.encode("latin-1"),
    "notepad-unicode": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-16-unmarked": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "mark-then-latin-1": lambda text: b"\xef\xbb\xbf" + text.encode("latin-1"),
    "no-last-newline": lambda text: text.rstrip().encode(),
    "dos-end-mark": lambda text: text.encode() + b"\x1a",
}


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WHOLEPROG_CACHE", str(tmp_path / "cache"))


def write_project(folder, save=str.encode):
    (folder / "détail").mkdir(parents=True)
    for name, text in {"mon noyau.cu": MAIN, "détail/size.cuh": SIZE, "real.h": REAL}.items():
        (folder / name).write_bytes(save(text))
    return folder / "mon noyau.cu"


def shared_bytes(module):
    return module["k"].image("sm_86").static_shared


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_however_source_is_saved(tmp_path, save):
    module = load(write_project(tmp_path / "Mes données (2)", save))
    assert shared_bytes(module) == 48
    assert described(module["k"]) == [("float64", True), ("int32", False)]
    (tmp_path / "é k.PTX").write_bytes(save(PTX))
    assert [p.name for p in load(str(tmp_path / "é k.PTX"))["k"].parameters] == ["out", "value"]


@pytest.mark.parametrize(
    ("comment", "encoding"), [("向量加法", "gbk"), ("Привет", "cp1251"), ("ソート", "sjis")]
)
def test_comments_in_other_encodings(tmp_path, comment, encoding):
    (tmp_path / "k.cu").write_bytes(f"// {comment}\n__global__ void k() {{}}\n".encode(encoding))
    assert list(load(tmp_path / "k.cu")) == ["k"]


def test_a_path_that_is_not_utf_8_or_has_quotes(tmp_path):
    assert shared_bytes(load(write_project(tmp_path / 'caf\udce9 "x"'))) == 48


def test_errors_and_lines_name_the_users_files(tmp_path):
    main = write_project(tmp_path / "é", SAVED["notepad-unicode"])
    lines = (
        load(main, options=["-lineinfo", "-include", str(tmp_path / "é" / "real.h")])["k"]
        .image("sm_86")
        .lines
    )
    assert {(line.file, line.line) for line in lines} == {(str(main), 5)}
    (tmp_path / "é" / "real.h").write_text("\n\nnonsense")
    with pytest.raises(PlanError, match=r"é/real.h\(3\): error"):
        load(main)


def test_headers_of_one_name_in_two_folders(tmp_path):
    for folder, size in (("a", 2), ("b", 3)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "outer.h").write_text('#include "config.h"')
        (tmp_path / folder / "config.h").write_text(f"constexpr int {folder} = {size};")
    source = (
        '#include <outer.h>\n#include "b/outer.h"\nstatic_assert(a == 2 && b == 3); __global__ void k() {}'
    )
    assert list(compile(source, options=[f"-I{tmp_path / 'a'}", "-I", str(tmp_path)])) == ["k"]


INCLUDES = {
    "plain": '#include "real.h"',
    "macro": '#define NAME "real.h"\n#include NAME',
    "after-a-comment": '/*\n*/ #include "real.h"',
    "around-a-comment": '# /**/ include /**/ "real.h"',
    "spliced": '#inc\\\nlude "real.h"',
    "digraph": '%:include "real.h"',
}


@pytest.mark.parametrize("host", ["", pytest.param("\nint main() {}", marks=pytest.mark.long, id="nvcc")])
@pytest.mark.parametrize("include", INCLUDES.values(), ids=INCLUDES)
def test_a_changed_header_is_seen(tmp_path, include, host, monkeypatch):
    if not host:
        monkeypatch.setenv("PATH", "/nowhere")  # so that nvcc does not try the missing header too
    monkeypatch.setattr(results, "_CLOCK_TICK_NANOSECONDS", 0)  # or files this fresh would not be cached
    (tmp_path / "k.cu").write_text(include + "\n__global__ void k(Real x) {}" + host)
    with pytest.raises(PlanError, match=r"real\.h"):
        load(tmp_path / "k.cu")
    for real, dtype in (("float", "float32"), ("short", "int16")):
        (tmp_path / "real.h").write_text(f"typedef {real} Real;")
        assert described(load(tmp_path / "k.cu")["k"]) == [(dtype, False)]


def test_a_header_that_only_the_compiler_finds_is_cached_too(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "_CLOCK_TICK_NANOSECONDS", 0)
    (project := tmp_path / "project").mkdir()
    (project / "real.h").write_text(REAL)
    (project / "k.cu").write_text(INCLUDES["macro"] + "\n__global__ void k(Real x) {}")
    load(project / "k.cu")
    monkeypatch.setattr(compiler, "_run_nvrtc", None)
    assert described(load(project / "k.cu")["k"]) == [("float64", False)]


@pytest.mark.parametrize(
    ("log", "is_kept"),
    [
        ('k.cu(1): error: identifier "signal" is undefined\n  out of memory;', True),
        ("ptxas application ptx input, line 20; error   : Feature not supported", True),
        ("k.cu(7): catastrophic error: out of memory", False),
        ("k.cu(1): error: expected a type\nk.cu(7): catastrophic error: out of memory", False),
        ("nvcc error   : 'cicc' died due to signal 9", False),
        ("", False),
    ],
)
def test_only_a_failure_that_would_repeat_is_cached(log, is_kept):
    results.through_cache(lambda: results.Compiled(False, log, read=[]), ["inputs"])
    again = results.through_cache(lambda: results.Compiled(True, "", read=[]), ["inputs"])
    assert again.succeeded != is_kept


def test_the_hosts_machine_is_in_the_key(monkeypatch):
    for machine in ("x86_64", "aarch64"):
        monkeypatch.setattr(results.platform, "machine", lambda machine=machine: machine)
        answer = results.through_cache(lambda machine=machine: results.Compiled(True, machine, read=[]), [])
        assert answer.log == machine


def test_a_path_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_project(tmp_path)
    assert shared_bytes(load("~/mon noyau.cu")) == 48
    assert compile("#include <real.h>\n__global__ void k(Real) {}", options=["-I~"])["k"]


def test_the_cache_key_covers_options_and_the_compiler(monkeypatch):
    runs = []
    run = compiler._run_nvrtc
    monkeypatch.setattr(compiler, "_run_nvrtc", lambda *arguments: runs.append(1) or run(*arguments))
    assert any(name.startswith("nvidia_cuda_nvrtc-13.") for name in compiler.compiler_versions())
    for options, expected in ([], 1), ([], 1), (["-DX"], 2):
        compile("__global__ void k() {}", options=options)
        assert len(runs) == expected
    monkeypatch.setattr(compiler, "compiler_versions", lambda: ("newer",))
    compile("__global__ void k() {}")
    assert len(runs) == 3


SENSITIVE = """
struct Row { int values[8]; };
__device__ __noinline__ int element(const int* values, int index) { return values[index]; }
__global__ void pick(const __grid_constant__ Row row, int* out) { *out = element(row.values, *out); }
__global__ void alias(float* a, float* b) { *a = 1; *b = *a * b[1] + b[2] / b[3]; b[4] = *a; }
"""
IN_TURN = """
import sys
from wholeprog.dsl.module import compile
for number, option in enumerate(sys.argv[2:]):
    compile(sys.argv[1], options=option).cubin("sm_121")
    module = compile(sys.argv[1], options=f"-DAGAIN={number}")
    print(hash(tuple(module[name].image("sm_121").code for name in module)), option)
"""


@pytest.mark.long
def test_an_option_has_no_effect_on_later_compilations(tmp_path, monkeypatch):
    """Left to itself, NVRTC remembers -G, --restrict and -Ofc."""
    monkeypatch.setenv("WHOLEPROG_CACHE", str(tmp_path))
    options = [
        "-w",
        "-G",
        "--restrict",
        "-Ofc=max",
        "-lineinfo",
        "--use_fast_math",
        "-fmad=false",
        "-ftz=true",
    ]
    options += ["-maxrregcount=32", "-std=c++20", "--device-int128", "-default-device", "-UX"]
    done = subprocess.run(
        [sys.executable, "-c", IN_TURN, SENSITIVE, *options], capture_output=True, text=True
    )
    codes = [line.split()[0] for line in done.stdout.splitlines()]
    assert codes == codes[:1] * len(options) != [], done.stdout + done.stderr


def test_a_mistake_is_reported_from_a_compilation_apart():
    with pytest.raises(PlanError, match='"missing" is undefined'):
        compile("__global__ void k(int* x) { *x = missing; }", options="-G")


def test_cubins_and_warm_source_need_no_compiler(tmp_path):
    paths = [str(write_project(tmp_path)), str(KERNELS / "basics.sm_86.cubin")]
    load(paths[0])
    script = (
        "import sys; from wholeprog.dsl.module import load; print([len(load(path)) for path in sys.argv[1:]],"
        "[name for name in sys.modules if name.startswith(('cuda', 'llvmlite'))])"
    )
    done = subprocess.run([sys.executable, "-c", script, *paths], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "[1, 10] []\n", done.stderr
