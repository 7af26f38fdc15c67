import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest

import wholeprog as wp
from tests.support.toolkit import ROOT
from wholeprog import kernels
from wholeprog.cli import main


def square(size=64):
    return [wp.Buffer(name, np.float32, (size, size)) for name in ("a", "b", "out")]


def test_entries_are_listed_by_operation_and_dtype():
    assert [entry.name for entry in kernels.entries("spmv_csr")] == ["thread", "warp"]
    assert all(entry.name.startswith(("tiled", "vector")) for entry in kernels.entries("matmul", "f32"))
    assert {"blur", "gather"} <= {entry.operation for entry in kernels.entries(dtype=np.uint8)}
    assert "matmul" not in {entry.operation for entry in kernels.entries(dtype=np.uint8)}


@pytest.mark.parametrize(
    ("operation", "dtype", "shape", "name"),
    [
        ("matmul", np.float32, (512, 512, 512), "tiled_64x64"),
        ("matmul", np.float32, (4096, 4096, 64), "tiled_128x128"),
        ("matmul", np.float64, (4096, 4096, 64), "tiled_64x64"),
        ("matmul", "f16", (4096, 4096, 64), "tensor_128x128"),
        ("matmul", "f16", (1, 4096, 64), "vector"),
        ("spmv_csr", np.float32, (1000, 3000), "thread"),
        ("spmv_csr", np.float32, (1000, 90_000), "warp"),
        ("scatter_add", np.float32, (100_000, 10), "shared_bins"),
        ("scatter_add", np.float32, (100_000, 100_000), "atomic"),
        ("softmax", np.float32, (1, 50_257), "streaming"),
        ("prefix_sum", np.int32, 2**20, "lookback"),
        ("attention", np.float32, (12, 1, 8192, 64), "split"),
    ],
)
def test_selection_follows_dtype_and_shape(operation, dtype, shape, name):
    assert kernels.select(operation, dtype, shape).name == name


def test_explain_gives_every_entry_a_verdict():
    assert kernels.explain("softmax", np.float32, (4, 2000)) == {
        "warp": "refused: columns is 2,000 and its limit is 1,024",
        "block": "selected: by shape",
        "streaming": "candidate",
    }
    assert kernels.explain("blur", np.float32, (4, 4, 3, 3)) == {"short": "refused: it takes uint8"}


def test_an_explicit_entry_is_honoured_and_candidates_are_those_that_can_run():
    found = kernels.candidates(kernels.matmul, *square())
    assert list(found) == ["tiled_128x128", "tiled_64x64", "tiled_32x64"]
    for name, schedule in found.items():
        rows, columns = name.removeprefix("tiled_").split("x")
        assert f"matmul_tiled<float, {rows}, {columns}," in wp.Plan(schedule).realize("sm_86").manifest


MISTAKES = {
    "no operation 'matmull'; did you mean matmul": lambda: kernels.entries("matmull"),
    "einsum has no entries of its own": lambda: kernels.select("einsum", "f32", 4),
    "which are m n k": lambda: kernels.select("matmul", "f32", (4, 4)),
    "negative size": lambda: kernels.select("add", "f32", -1),
    "not a list of integers": lambda: kernels.select("add", "f32", [1.5]),
    "'real' is not a dtype": lambda: kernels.select("add", "real", 1),
    r"no kernel for relu\(int32, size=4\): relu takes float16": lambda: kernels.select("relu", "i32", 4),
    "no entry 'fast'; it has vector, tensor": lambda: kernels.matmul(*square(), using="fast"),
    "'tensor_64x64' cannot take .*: it takes float16": lambda: kernels.matmul(
        *square(), using="tensor_64x64"
    ),
    "a catalog function with entries": lambda: kernels.candidates("matmul", *square()),
    "using= cannot be given": lambda: kernels.candidates(kernels.matmul, *square(), using="vector"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_request_with_no_kernel_says_why(message):
    with pytest.raises(wp.PlanError, match=message):
        MISTAKES[message]()


def test_the_planner_does_not_import_the_catalog():
    script = "import sys, wholeprog; sys.exit('wholeprog.kernels' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_the_manual_names_everything_that_is_exported():
    manual = (ROOT / "docs" / "catalog.md").read_text()
    assert [
        name for name in kernels.__all__ if f"`{name}" not in manual and f"kernels.{name}" not in manual
    ] == []


@pytest.fixture
def command(capsys):
    def call(*words):
        with pytest.raises(SystemExit) as stop:
            main(["kernels", *map(str, words)])
        return stop.value.code, *capsys.readouterr()

    return call


def test_the_command_lists_and_explains(command):
    status, listing, _ = command()
    assert status == 0
    assert all(entry.summary in listing for entry in kernels.entries())
    assert len(json.loads(command("--json")[1])) == len(kernels.entries())
    report = json.loads(command("matmul", "--dtype", "f16", "--shape", "64x64x64", "--json")[1])
    assert [row["name"] for row in report if row["verdict"].startswith("selected")] == ["tensor_64x64"]
    assert "selected: by shape" in command("blur", "--shape", "64,64,3,3")[1]


def test_the_command_saves(command, tmp_path):
    status, report, _ = command("philox", "--dtype", "u32", "--save", tmp_path / "philox.zip", "-t", "sm_86")
    assert (status, report.split()[:3]) == (0, ["saved", "4", "kernels"])


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("matmull", 1, "did you mean matmul"),
        ("cholesky --shape 64", 1, "n is 64 and its limit is 32"),
        ("softmax --dtype i32", 1, "no entry that takes i32"),
        ("matmul --shape big", 2, "sizes such as"),
        ("--shape 4", 2, "needs an operation"),
        ("--target sm_86", 2, "goes with --save"),
    ],
)
def test_the_command_refuses_briefly(command, words, status, message):
    found, _, error = command(*words.split())
    assert found == status
    assert message in error


@pytest.mark.long
def test_the_manuals_examples_run(tmp_path):
    manual = (ROOT / "docs" / "catalog.md").read_text()
    script = "\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL))
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    assert {path.name for path in tmp_path.iterdir()} == {"tuning.json", "kernels.zip"}
