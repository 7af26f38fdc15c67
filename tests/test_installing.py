"""The package as users get it, away from the checkout."""

import os
import subprocess
import sys
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest

from tests import layering
from tests.support.toolkit import ROOT

CLEAN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def call(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=CLEAN, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.long
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_the_demo_runs_from_an_installed_copy(route, tmp_path):
    """It installs what is committed, with only the dependencies that the package declares."""
    requirement = f"git+{ROOT.as_uri()}"
    if route == "wheel":
        call("git", "clone", ROOT, "clone", cwd=tmp_path)
        call(sys.executable, "-m", "build", "--outdir", "dist", "clone", cwd=tmp_path)  # through the sdist
        (requirement,) = (tmp_path / "dist").glob("*.whl")
        sources = call(
            "git", "ls-files", "wholeprog", "encoding", "qmd", "regions", cwd=tmp_path / "clone"
        ).split()
        expected = {f"wholeprog/{name.removeprefix('wholeprog/')}" for name in sources if Path(name).suffix}
        assert {
            name for name in zipfile.ZipFile(requirement).namelist() if "dist-info" not in name
        } == expected
    venv.create(tmp_path / "venv", with_pip=True)
    call(tmp_path / "venv/bin/pip", "install", "--no-compile", requirement, cwd=tmp_path)
    for target in ("sm_86", "sm_121"):
        command = (
            "env",
            f"WHOLEPROG_CACHE={tmp_path}/cache",
            tmp_path / "venv/bin/wholeprog",
            "demo",
            "--target",
            target,
        )
        assert "a match" in call(*command, cwd="/")


FLOOR_CHECKS = """
import ml_dtypes, numpy as np, wholeprog as wp
source = "template <int N> __global__ void k(int* x) { *x = N; } int main() { k<7><<<1, 1>>>(0); }"
module = wp.compile(source)
launch = module["k"].launch(wp.Buffer("x", "int32", 1), grid=1, block=1)
narrow = [wp.Buffer(name, name, 2, init=1) for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2")]
wp.Plan(launch + wp.declare(*narrow)).realize("sm_121").save("p.wplan")
assert wp.run(wp.Image.load("p.wplan"), check=True)["x"] == 7
"""


@pytest.mark.long
def test_the_oldest_allowed_dependencies_work(tmp_path):
    """uv takes the lowest version of each that pyproject.toml allows, and the newest of what those need."""
    uv = pytest.importorskip("uv").find_uv_bin()
    call("git", "clone", ROOT, "clone", cwd=tmp_path)
    venv.create(tmp_path / "venv", symlinks=True)
    wanted = tomllib.loads((tmp_path / "clone/pyproject.toml").read_text())["project"]["dependencies"]
    assert all(">=" in each for each in wanted), "each has a floor"
    install = [
        "pip",
        "install",
        "--python",
        "venv/bin/python",
        "--resolution=lowest-direct",
        "--only-binary=:all:",
    ]
    call(uv, *install, *wanted, cwd=tmp_path)
    call(uv, *install[:4], "--no-deps", "./clone", cwd=tmp_path)

    def run(*words):
        return call("env", f"WHOLEPROG_CACHE={tmp_path}/cache", "venv/bin/python", *words, cwd=tmp_path)

    every_help = "from wholeprog.cli import COMMANDS, main\nfor name in ['--help', *COMMANDS]:\n"
    every_help += "    try: main([name, '--help'])\n    except SystemExit as end: assert not end.code"
    assert run("-c", every_help).count("Usage:") > 10
    assert "a match" in run("-m", "wholeprog", "demo")
    run("-c", FLOOR_CHECKS)
    for arguments in ("p.wplan -o o.safetensors -o o.npz", "p.wplan o.safetensors", "p.wplan o.npz"):
        assert "Ran 1 launches" in run("-m", "wholeprog", "run", *arguments.split())
    run("-m", "wholeprog", "inspect", "p.wplan")
    (tmp_path / "k.cu").write_text("// é\n__global__ void k() {}", encoding="utf-16-le")
    assert run("-c", "import wholeprog; print(*wholeprog.load('k.cu'))") == "k\n"


def test_the_layering_check_sees_a_wrong_import():
    assert list(layering.import_problems("plan", "from wholeprog.qmd import codec\nimport numpy")) == []
    for layer, text in (
        ("plan", "import wholeprog.dsl"),
        ("simulator", "from wholeprog import regions"),
        ("qmd", "from . import x"),
    ):
        assert len(list(layering.import_problems(layer, text))) == 1


def test_the_layering_check_sees_a_circle():
    texts = {"p": "from p import a", "p.a": "from p.b import thing", "p.b": "from p import c", "p.c": ""}
    assert list(layering.circles(texts)) == []
    (circle,) = layering.circles(texts | {"p.c": "def later():\n    import p.a"})
    assert set(circle.split(" imports ")) == {"p.a", "p.b", "p.c"}
    assert len(list(layering.circles(texts | {"p.c": "from p import something"}))) == 1
