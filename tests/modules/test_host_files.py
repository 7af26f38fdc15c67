"""The device code of host objects, libraries and executables."""

import subprocess
import sys

import numpy as np
import pytest

import wholeprog as wp
from tests.support.toolkit import nvcc

UNIT = """
template <int N> __global__ void shared(int* x) { *x = N; }
static __global__ void own(int* x) { *x = VALUE; }
__constant__ int TABLE = VALUE;
__global__ void NAME(int* x) { *x = TABLE; }
void LAUNCH() { shared<5><<<1, 1>>>(0); own<<<1, 1>>>(0); }
"""


def host_object(value, *options):
    macros = [f"-D{macro}={macro.lower()}{value}" for macro in ("TABLE", "NAME", "LAUNCH")]
    return nvcc(UNIT, "sm_86", f"-DVALUE={value}", *macros, "-Xcompiler=-fPIC", *options, output="-c")


def result(kernel, target="sm_86"):
    return wp.run(wp.Plan(kernel.launch(wp.Buffer("x", np.int32, 1), grid=1, block=1)).realize(target))["x"][
        0
    ]


def test_an_object_and_its_damage():
    data = host_object(1)
    module = wp.load(data)
    assert list(module) == ["name1", "own", "shared<5>"]
    assert (result(module["name1"]), result(module["shared"], "sm_121")) == (1, 5), "sm_121 is from the PTX"
    assert list(wp.load(module.cubin("sm_86"))) == list(module)
    for size in range(20, len(data), 499):
        with pytest.raises(wp.PlanError, match="truncated or damaged"):
            wp.load(data[:size])


def test_a_program_with_no_device_code():
    with pytest.raises(wp.FileError, match="no device code"):
        wp.load(sys.executable)


@pytest.mark.long
@pytest.mark.parametrize(
    "link",
    [
        "ar rcs out 1.o 2.o",
        "g++ -shared -o out 1.o 2.o",
        "g++ -s -Wl,--unresolved-symbols=ignore-all -o out 1.o 2.o main.cpp",
    ],
)
def test_each_file_of_a_program_keeps_its_kernels_and_data(tmp_path, link):
    for value in (1, 2):
        (tmp_path / f"{value}.o").write_bytes(host_object(value))
    (tmp_path / "main.cpp").write_text("int main() {}")
    subprocess.run(link.split(), cwd=tmp_path, check=True)
    module, out = wp.load(tmp_path / "out"), wp.Buffer("out", np.int32, 5)
    names = ["name1", "name2", "own#1", "own#2", "shared<5>"]
    launches = [module[name].launch(out[at:], grid=1, block=1) for at, name in enumerate(names)]
    assert wp.run(wp.Plan(wp.sequence(launches)).realize("sm_86"))["out"].tolist() == [1, 2, 1, 2, 5]
    with pytest.raises(wp.PlanError, match="'own#1', 'own#2'"):
        module["own"]
    with pytest.raises(wp.PlanError, match="2 cubins"):
        module.cubin("sm_86")


@pytest.mark.long
def test_relocatable_code_has_to_be_linked():
    with pytest.raises(wp.FileError, match="nvcc -dlink"):
        wp.load(host_object(1, "-rdc=true"))
