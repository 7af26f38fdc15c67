"""A program that only sets cuBLAS up runs without it, and one that computes with it is refused by name."""

import subprocess
from pathlib import Path

import pytest

from tests.cuda.conftest import PROGRAMS

ONLY_HANDLES = "wholeprog: {} only sets cuBLAS up, so it runs without cuBLAS\n"


def linked_to_cublas(*functions):
    """The library is gone before the program runs. Its symbols had the version that NVIDIA's have."""
    Path("library.c").write_text("".join(f"int {name}() {{ return 99; }}" for name in functions))
    naming = "-Wl,-soname,libcublas.so.13,--default-symver"
    subprocess.run(["gcc", "-shared", "library.c", naming, "-o", "library"], check=True)
    declared = "".join(f"int {name}(void *);" for name in functions)
    calls = " + ".join(f"{name}(&handle)" for name in functions)
    Path("main.c").write_text(f"{declared} int main() {{ void *handle = 0; return {calls} + !handle; }}")
    subprocess.run(["gcc", "main.c", "library", "-o", "program"], check=True)
    Path("library").unlink()
    return "program"


def test_a_linked_program_gets_its_handles(run):
    assert run(linked_to_cublas("cublasCreate_v2")) == (0, "", ONLY_HANDLES.format("program"))


def test_a_linked_program_that_computes_does_not_start(run):
    done = run(linked_to_cublas("cublasCreate_v2", "cublasSgemm_v2"))
    assert done.status == 1 and "needs cuBLAS for cublasSgemm," in done.err and done.err.count("\n") == 1


@pytest.mark.long
@pytest.mark.parametrize("options", [[], ["--nvcc", "-lcublas -lcublasLt"]])
def test_a_source_gets_its_handles(run, options):
    assert run(*options, "handles.cu") == (0, "21\n", ONLY_HANDLES.format(PROGRAMS / "handles.cu"))


@pytest.mark.long
def test_a_source_that_computes_is_refused(run):
    done = run("--nvcc=-DCOMPUTE", "handles.cu")
    assert (done.status, done.out) == (1, "") and "needs cuBLAS for cublasSasum," in done.err
