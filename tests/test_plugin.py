"""The pytest plug-in, as a user's test run meets it."""

import re
import subprocess
import sys

import pytest

from tests.support.toolkit import ROOT

TESTS = """
import numpy as np, pytest, wholeprog as wp
kernels = wp.load({source!r})

def launch(name):
    return kernels[name].launch(wp.Buffer("x", "int32", 1, init=None), grid=2, block=1)

def test_right(wp_run):
    assert wp_run(launch("counts"), {{"x": [5]}})["x"] == 7

def test_racing(wp_run):
    wp_run(launch("races"), {{"x": [0]}})

@pytest.mark.wholeprog(targets=["sm_89"], check=False)
def test_marked(wp_run, wp_device, wp_target):
    assert wp_device.target.name == wp_target == "sm_89"
    wp_run(wp.Plan(launch("races")), {{"x": [0]}}, dispatch="chained")

def test_unrelated():
    pass
"""
SOURCE = """__global__ void counts(int* x) { atomicAdd(x, 1); }
__global__ void races(int* x) { *x += blockIdx.x + 1; }"""


def outcomes(folder, *options):
    (folder / "k.cu").write_text(SOURCE)
    (folder / "test_k.py").write_text(TESTS.format(source=str(folder / "k.cu")))
    command = [sys.executable, "-m", "pytest", "-p", "wholeprog.testing", "--strict-markers", "-v", *options]
    done = subprocess.run([*command, "--rootdir", folder, folder], cwd=ROOT, capture_output=True, text=True)
    return dict(re.findall(r"::test_(\S+) ([A-Z]+)", done.stdout)), done.stdout


def test_each_test_runs_on_both_targets_with_the_checks_on(tmp_path):
    found, report = outcomes(tmp_path)
    assert found == {
        **{f"right[{target}]": "PASSED" for target in ("sm_86", "sm_121")},
        **{f"racing[{target}]": "FAILED" for target in ("sm_86", "sm_121")},
        "marked[sm_89]": "PASSED",
        "unrelated": "PASSED",
    }
    assert "race" in report and "runtime/" not in report


@pytest.mark.long
def test_its_options(tmp_path):
    found, _ = outcomes(tmp_path, "--wp-target=sm_86", "--wp-no-check")
    assert found == {
        "right[sm_86]": "PASSED",
        "racing[sm_86]": "PASSED",
        "marked[sm_86]": "SKIPPED",
        "unrelated": "PASSED",
    }
