"""`wholeprog selftest --full`: comparisons with the software device, timings, peers and the report."""

import itertools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import wholeprog as wp
from tests.driver.model.facts import GA10X, GB10, H100
from tests.support.toolkit import ROOT, tool
from wholeprog.encoding.targets import TARGETS
from wholeprog.runtime.selftest import ladder
from wholeprog.runtime.selftest.step import LadderStep, expect
from wholeprog.selftest import comparisons, full, kernel_times, launch_times, peers, probes, report
from wholeprog.selftest.operands import operand_words


def saved_report():
    return json.loads(Path("wholeprog-selftest.json").read_text())


@pytest.fixture
def short(monkeypatch):
    """Gives --full a ladder of one kernel, and these further steps."""
    monkeypatch.setattr(ladder, "KERNEL_STEPS", ladder.KERNEL_STEPS[:1])
    return lambda *steps: monkeypatch.setattr(full, "further_steps", lambda *_: steps)


def test_a_wrong_answer_goes_on_a_fault_stops_and_the_report_is_always_current(cli, short):
    def reads_the_report(_):
        assert [step["result"] for step in saved_report()["steps"][-5:]] == ["failed", *["not run"] * 4]

    def faults(device):
        wp.run(
            wp.Plan(ladder.kernels()["store"].launch(None, grid=1, block=1)).realize("sm_86"), None, device
        )

    short(
        LadderStep("wrong", lambda _: expect("the answer", 41, 42)),
        LadderStep("reads", reads_the_report),
        LadderStep("absent", faults, applies=lambda facts: not facts.modelled),
        LadderStep("faults", faults),
        LadderStep("after", lambda _: None),
    )
    status, _, errors = cli("selftest", "--full")
    results = [step["result"] for step in saved_report()["steps"][-5:]]
    assert status == 1 and results == ["failed", "passed", "skipped", "failed", "not run"]
    assert "failed at 'wrong'" in errors and "failed at 'faults'" in errors and "--switch" not in errors
    assert "add --skip faults" in errors
    assert cli("selftest", "--full", "--skip", "faults", "--skip", "wrong", "--skip", "reads").status == 0
    assert "no step 'open' to skip" in cli("selftest", "--skip", "open").err


def test_no_step_starts_once_the_time_is_up(cli, short, monkeypatch):
    short(
        LadderStep("slow", lambda _: monkeypatch.setattr(report, "LAST_START_SECONDS", 0)),
        LadderStep("late", print),
    )
    assert "skipped late: the selftest's time is up" in cli("selftest", "--full").out


@pytest.mark.parametrize("target", TARGETS.values(), ids=str)
def test_there_are_hundreds_of_probes_with_names_of_their_own(target):
    names = [probe.name for family in probes.FAMILIES.values() for probe in family(target)]
    assert len(set(names)) == len(names) > 300


def test_operands_pair_every_edge_with_every_other():
    pairs = {tuple(row) for row in operand_words(probes.ptx("add.rn.f32", "f32", "f32", "f32")).tolist()}
    edges = np.array([0, -0.0, 1, np.inf, -np.inf, np.nan, 1e-45, 2**-126, 3.4028235e38], np.float32)
    assert set(itertools.product(edges.view(np.uint32).tolist(), repeat=2)) <= pairs


def test_the_first_kernel_that_differs_is_named_with_its_operands(monkeypatch):
    """The device under test rounds two kernels otherwise, and is a little off in one approximation."""

    def family(rounding, scale):
        return lambda _: [
            probes.ptx("add.rn.f32", "f32", "f32", "f32"),
            probes.Probe("cvt", probes.ptx(f"cvt.{rounding}.f16.f32", "f16", "f32").body, ("f16",), ("f32",)),
            probes.Probe("near", f"r0 = a0 * {scale}f;", ("f32",), ("f32",), approximate=True),
            probes.Probe("far", f"r0 = a0 * ({scale}f - 0.999f);", ("f32",), ("f32",), approximate=True),
        ]

    monkeypatch.setitem(probes.FAMILIES, "right", family("rn", "1.0"))
    monkeypatch.setitem(probes.FAMILIES, "wrong", family("rz", "1.005"))
    session, results = report.Session(), comparisons.results
    with wp.open_device("software", "sm_86") as device:
        planted = comparisons.probe_cases("wrong", device.target)
        monkeypatch.setattr(
            comparisons,
            "results",
            lambda on, plan: results(on, wp.Plan(next(planted).schedule) if on is device else plan),
        )
        with pytest.raises(
            wp.Error, match=r"2 of 4 kernels differ .* the first is `cvt`: row \d+, operands 0x"
        ):
            comparisons.compare_family(session, "right", device)
    found = {each["kernel"]: each for each in session.evidence["differences"]}
    assert {name: each["wrong"] for name, each in found.items()} == {"cvt": True, "near": False, "far": True}
    for example in found["cvt"]["examples"]:
        with np.errstate(over="ignore"):
            nearest = np.uint32(int(example["operands"], 16)).view(np.float32).astype(np.float16)
        assert int(example["software"], 16) == nearest.view(np.uint16) != int(example["device"], 16)


def test_cuda_graphs_are_timed_in_a_child_through_the_real_interface(install, tmp_path, monkeypatch):
    install()
    headers, stub = tool("nvcc").parents[1] / "include", Path(__file__).with_name("libcuda_stub.cpp")
    library = ["-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(["g++", f"-I{headers}", "-Werror=missing-declarations", stub, *library], check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    times = launch_times.LaunchTimes(0)
    with wp.open_device("nvidia") as device:
        ours = times.ours("v1", device)["host microseconds for a dependent empty launch"]
        figures = times.beside_cuda_graphs(device)
        theirs = figures["host microseconds for a dependent empty launch"]
        assert (
            theirs > 10
            and figures["times CUDA Graphs' time for a dependent empty launch (v1)"] == ours / theirs
        )
        (tmp_path / "libcuda.so.1").write_text("no library")
        with pytest.raises(report.Skipped, match="CUDA Graphs is missing"):
            times.beside_cuda_graphs(device)


def test_a_timed_kernel_with_a_wrong_result_fails(monkeypatch):
    workload, shapes = kernel_times.WORKLOADS["add"], ((4, 64),) * 3
    with wp.open_device("software", "sm_86") as device:
        assert min(kernel_times.measure(workload, shapes, device)) > 0
        monkeypatch.setattr(kernel_times.kernels, "add", kernel_times.kernels.multiply)
        with pytest.raises(wp.Error, match="misses numpy's"):
            kernel_times.measure(workload, shapes, device)


@pytest.mark.long
@pytest.mark.parametrize("name", kernel_times.WORKLOADS)
def test_pytorch_is_given_the_same_work(name):
    torch, workload = pytest.importorskip("torch"), kernel_times.WORKLOADS[name]
    operands = [
        torch.randn(shape, generator=torch.Generator().manual_seed(n))
        for n, shape in enumerate(workload.sizes[0][:-1])
    ]
    found = peers.pytorch_function(torch, workload.operation)(*operands).reshape(
        -1, workload.sizes[0][-1][-1]
    )
    expected = workload.last_row(*(each.numpy() for each in operands))
    np.testing.assert_allclose(found[-1], expected, rtol=1e-3, atol=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("chip", [GA10X, H100, GB10], ids=lambda chip: chip.target)
def test_the_full_selftest_passes_on_the_model_inside_gvisor(install, cli, chip, monkeypatch):
    kernel = install(chip, sandboxed=True)
    monkeypatch.setattr(report, "LAST_START_SECONDS", 3600)  # the model is no measure of a GPU's time
    status, _, errors = cli("selftest", "-d", "nvidia", "--full")
    steps = saved_report()["steps"]
    assert status == 0, errors
    assert sum(step.get("kernels", 0) for step in steps) > 300 and steps[-1]["result"] == "passed"
    kernel.assert_clean()


@pytest.mark.long
def test_the_full_selftest_runs_from_a_checkout_on_the_software_device(tmp_path):
    command = [
        sys.executable,
        "-m",
        "wholeprog",
        "selftest",
        "--full",
        "--json",
        "--report",
        tmp_path / "r.json",
    ]
    found = json.loads(subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout)
    reasons = {step.get("reason") for step in found["steps"]}
    assert found["passed"] and {"CUDA Graphs needs a GPU", "PyTorch needs a GPU"} <= reasons
