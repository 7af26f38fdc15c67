"""The files that `wholeprog build` and `wholeprog run` read and write."""

import os

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import wholeprog as wp

NARROW = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]
VALUES = [0.5, 2, 4]


def save_plan(**dtypes):
    buffers = [wp.Buffer(name, dtype, 3, init=1) for name, dtype in dtypes.items()]
    wp.Plan(wp.declare(*buffers)).realize("sm_86").save("p.wplan")


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".safetensors"])
@pytest.mark.parametrize("dtype", NARROW)
def test_narrow_floats_read_back(cli, dtype, suffix):
    save_plan(w=dtype)
    np.save("given.npy", np.array(VALUES))
    assert cli("run", "p.wplan", "w=given.npy", "-o", f"w{suffix}").status == 0
    done = cli("run", "p.wplan", f"w{suffix}")
    assert ("0.5 2 4" in done.out, done.err) == (True, "")


@pytest.mark.parametrize("suffix", [".npy", ".safetensors"])
def test_one_8_bit_float_is_not_taken_for_another(cli, suffix):
    save_plan(w="float8_e4m3fnuz")
    assert cli("run", "p.wplan", "-o", f"w{suffix}").status == 0
    save_plan(w="float8_e4m3fn")
    assert "1 1 1" in cli("run", "p.wplan", f"w{suffix}").out


def test_8_bit_floats_as_numpy_saves_them(cli):
    save_plan(a="float8_e4m3fn", b="float8_e5m2")
    a, b = np.array(VALUES, ml_dtypes.float8_e4m3fn), np.array(VALUES, ml_dtypes.float8_e5m2)
    np.savez("both.npz", a=a, b=b)
    done = cli("run", "p.wplan", "both.npz")
    assert done.out.count("0.5 2 4") == 2 and "'a' does not say which 8-bit float" in done.err
    np.save("a.npy", a.view([("float8_e4m3fn", "V1")]))
    assert cli("run", "p.wplan", "a.npy").err == ""


def test_outputs_to_one_file_share_it(cli):
    save_plan(x="float32", y="int8", z="int8")
    os.symlink("out.npz", "link.npz")
    assert cli("run", "p.wplan", "-o", "x=out.npz", "-o", "y=./link.npz").status == 0
    assert sorted(np.load("out.npz")) == ["x", "y"]
    done = cli("run", "p.wplan", "-o", "x=out.npy", "-o", "y=out.npy")
    assert done.status == 1 and "holds one array" in done.err and not os.path.exists("out.npy")


@pytest.mark.parametrize("file", ["all.npz", "all.safetensors"])
def test_extra_arrays_get_a_warning(cli, file):
    save_plan(x="float32")
    np.savez("all.npz", x=VALUES, extra=np.array([None]))
    safetensors.numpy.save_file({"x": np.array(VALUES), "extra": np.ones(1)}, "all.safetensors", {"a": "b"})
    done = cli("run", "p.wplan", file)
    assert "0.5 2.0 4.0" in done.out and done.err.startswith(
        "wholeprog: warning: the plan has no use for 'extra'"
    )
    assert cli("run", "p.wplan", f"x={file}").err == ""
    save_plan(y="float32")
    assert cli("run", "p.wplan", file).status == 1, "nothing in it fits"


PLAN = "import wholeprog as wp\nplan = wp.declare(wp.Buffer('{}', 'int8', 1))\n"


@pytest.mark.parametrize(
    ("first_line", "name", "encoding"),
    [("# coding: cp1251\n", "данные", "cp1251"), ("", "données", "utf-16"), ("", "données", "latin-1")],
)
def test_a_plan_file_in_any_encoding(cli, tmp_path, first_line, name, encoding):
    (tmp_path / "p.py").write_bytes((first_line + PLAN.format(name)).encode(encoding))
    assert cli("build", "p.py").status == 0
    assert name in cli("run", "p.wplan").out


def test_a_plan_file_that_exits_is_a_failure(cli, tmp_path):
    (tmp_path / "p.py").write_text("import sys\nsys.exit(0)")
    done = cli("build", "p.py")
    assert done.status == 1 and "p.py:2: it exits" in done.err


def test_every_path_may_start_at_home(cli, tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    (home / "p.py").write_text(PLAN.format("x"))
    for command in (
        "build ~/p.py --output=~/p.wplan",
        "run ~/p.wplan -o x=~/a.npy -o ~/b.npz",
        "run ~/p.wplan x=~/a.npy",
        "run ~/p.wplan ~/b.npz",
        "verify ~/p.wplan",
        "inspect ~/p.wplan --diff=~/p.wplan",
    ):
        assert cli(*command.split()).status == 0
    assert os.listdir(tmp_path) == ["home"]
