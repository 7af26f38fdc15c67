"""`wholeprog exec` as a process: what passes through it, and which programs it refuses."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from cuda.pathfinder import find_nvidia_header_directory

from tests.cuda.conftest import PROGRAMS
from wholeprog.compiler import nvcc
from wholeprog.cuda.library import RUNTIME_NAME

EXEC = [sys.executable, "-m", "wholeprog", "exec"]
NVIDIAS = Path(find_nvidia_header_directory("cudart")).with_name("lib")
SMALL = """#include <cstdio>
__global__ void square(int *x) { *x *= *x; }
int main() {
    int *x, value = 7;
    cudaMalloc(&x, 4);
    cudaMemcpy(x, &value, 4, cudaMemcpyDefault);
    square<<<1, 1>>>(x);
    cudaMemcpy(&value, x, 4, cudaMemcpyDefault);
    printf("%d\\n", value);
}"""


def linked(name, *options):
    """SMALL as nvcc alone builds it, against NVIDIA's own runtime."""
    compiled = nvcc.run(["small.cu", f"-L{NVIDIAS}", *options], {"small.cu": SMALL})
    assert compiled.succeeded, compiled.log
    Path(name).write_bytes(compiled.output)
    Path(name).chmod(0o755)
    return name


def test_arguments_streams_and_status_pass_through():
    words = [PROGRAMS / "runtime.cu", "echo", "--check", "two words", "", "--help"]
    done = subprocess.run([*EXEC, *words], input=b"\xff\0in", capture_output=True, timeout=300)
    assert (done.returncode, done.stdout, done.stderr) == (17, b"[--check][two words][][--help]", b"\xff\0in")


@pytest.mark.long
@pytest.mark.parametrize(("sent", "status"), [(signal.SIGTERM, -signal.SIGTERM), (signal.SIGUSR1, 23)])
def test_signals_pass_through_while_a_kernel_runs(sent, status):
    with subprocess.Popen([*EXEC, PROGRAMS / "runtime.cu", "endless"], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(sent)
        assert process.wait(60) == status


@pytest.mark.long
def test_a_linked_program_is_served_even_from_a_script(run):
    shared = ["-cudart=none", f"-l:{RUNTIME_NAME}", f"-Xlinker=--disable-new-dtags,-rpath,{NVIDIAS}"]
    program = linked("a program", "-gencode=arch=compute_86,code=sm_86", *shared)
    assert run(program) == (0, "49\n", "")
    assert run("sh", "-c", '"./$0" && "./$0"', program) == (0, "49\n49\n", "")
    done = run("--target", "sm_121", program)
    assert done.status == 1 and "the code is for sm_86" in done.err and "--target" in done.err


@pytest.mark.long
def test_ptx_is_compiled_and_the_static_runtime_is_refused(run):
    assert run("-t", "sm_121", linked("old", "-cudart=none", f"-l:{RUNTIME_NAME}")) == (0, "49\n", "")
    done = run(linked("static"))
    assert done.status == 1 and "static CUDA runtime" in done.err and "-cudart shared" in done.err
    assert "-cudart shared" in run("sh", "-c", "./static").err


@pytest.mark.parametrize(
    ("library", "message"),
    [("libcublasLt.so.13", "needs cuBLAS"), ("libcudnn.so.9", "needs cuDNN"), ("libcudart.so.12", "CUDA 13")],
)
def test_libraries_that_cannot_be_served_are_named(run, library, message):
    Path("empty.c").write_text("int main() {}")
    subprocess.run(["gcc", "-shared", "empty.c", f"-Wl,-soname,{library}", "-o", library], check=True)
    subprocess.run(["gcc", "empty.c", "-Wl,--no-as-needed", library, "-o", "program"], check=True)
    done = run("program")
    assert done.status == 1 and message in done.err and done.err.count("\n") == 1


@pytest.mark.long
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#include <cudnn.h>\nint main() {}", "needs cuDNN"),
        ("int main() { return missing; }", 'identifier "missing"'),
        ("__global__ void lonely() {}", "main"),
    ],
)
def test_sources_that_do_not_build(run, text, message):
    Path("bad.cu").write_text(text)
    done = run("bad.cu")
    assert done.status == 1 and message in done.err


@pytest.mark.long
def test_options_reach_nvcc_and_odd_names_and_encodings_build(run):
    Path("my headers").mkdir()
    Path("my headers/two.h").write_text("#define TWO 2")
    Path("a, $(b) é.cu").write_text("#include <two.h>\r\nint main() { return TWO * N; }", encoding="utf-16")
    assert run("--nvcc", '-DN=21 -I"my headers"', "a, $(b) é.cu") == (42, "", "")


def test_bad_command_lines(run):
    Path("notes.txt").write_text("text")
    Path("cut").write_bytes(Path(shutil.which("sh")).read_bytes()[:40])
    Path("cut").chmod(0o755)
    for words, message in [
        (["absent.cu"], "No such file"),
        (["absent"], "No such file"),
        (["."], "Is a directory"),
        (["notes.txt"], "neither a .cu file nor executable"),
        (["cut"], "truncated or damaged"),
        (["--target", "sm_1", "sh"], "unknown target"),
        (["--nvcc=-DN", "sh"], "already built"),
        (["--record", "nowhere/out.wplan", "sh"], "writable folder"),
    ]:
        done = run(*words)
        assert done.status == 1 and message in done.err, words
