"""The package as users get it, away from the checkout."""

import os
import subprocess
import sys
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
