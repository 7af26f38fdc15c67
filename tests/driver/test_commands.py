"""`wholeprog selftest` and `wholeprog doctor`."""

import errno
import json
import os
import platform
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import wholeprog as wp
from tests.driver.model.facts import A100, GA10X, GB10, H100
from wholeprog.encoding.targets import SM86, TARGETS
from wholeprog.runtime.selftest import ladder


def saved_report():
    return json.loads(Path("wholeprog-selftest.json").read_text())


@pytest.mark.parametrize(
    "target", [pytest.param(name, marks=[pytest.mark.long] * (name != "sm_86")) for name in TARGETS]
)
def test_every_target_runs_the_demo_and_selftest_on_the_software_device(cli, target):
    status, output, _ = cli("demo", "--target", target)
    assert status == 0 and "a match" in output
    status, output, _ = cli("selftest", "--device", "software", "--target", target)
    report = saved_report()
    assert status == 0 and "Every step passed" in output and "modelled kernel" in output
    facts = wp.open_device("software", target).facts
    expected = {step.name: "passed" if step.applies(facts) else "skipped" for step in ladder.KERNEL_STEPS}
    expected = dict.fromkeys(["open", "semaphore", "copies", "reopen"], "passed") | expected
    assert [(step["name"], step["result"]) for step in report["steps"]] == list(expected.items())
    assert report["device"]["target"] == target and report["device"]["modelled"]


@pytest.mark.parametrize("device", ["software", pytest.param("nvidia", marks=pytest.mark.long)])
def test_a_row_alone_makes_a_target(install, cli, monkeypatch, device):
    """No GPU has these limits, and nothing else in the project has heard of the name."""
    limits = {"sm_count": 6, "warps_per_sm": 32, "blocks_per_sm": 8, "carveouts_kib": (0, 8, 16, 32, 64)}
    row = replace(SM86, name="made_up", spa_version=0x80F, sass_version=0x8F, **limits)
    monkeypatch.setitem(TARGETS, row.name, row)
    install(replace(GA10X, target=row.name, sm_version=0x80F, tpc_masks=(7,)))
    status, _, errors = cli("selftest", "--device", device, "--target", row.name)
    assert status == 0, errors
    assert (saved_report()["device"]["target"], saved_report()["device"]["sm_count"]) == (row.name, 6)


def test_the_ladder_stops_at_the_first_failure_and_its_report_names_nobody(install, cli):
    kernel = install(H100)

    def fault_in_the_first_batch():
        if kernel.gpu.compute_entries == 4:  # the semaphore, the load's two entries, then a batch
            kernel.gpu.compute_channel.fault(69)

    kernel.on_pause = fault_in_the_first_batch
    status, output, errors = cli("selftest", "-d", "nvidia")
    assert status == 1 and "selftest failed at 'one store'" in errors and "Xid 69" in errors
    assert "parameters" not in output
    report = saved_report()
    not_run = ["not run"] * (len(ladder.KERNEL_STEPS) - 1)
    assert [step["result"] for step in report["steps"]] == ["passed"] * 4 + ["failed", *not_run]
    assert "try again with --switch no-spa-version, then also --switch no-null-local-memory" in errors
    assert not report["passed"] and report["device"]["classes"][1] == "HOPPER_COMPUTE_A"
    text = json.dumps(report).lower().replace("-", "")
    assert "uuid" not in text and "serial" not in text and kernel.gpu.uuid.hex()[:8] not in text
    assert os.getcwd() not in text and f'"{platform.node()}"' not in text
    kernel.assert_clean()


def test_a_missed_doorbell_fails_the_first_step(install, cli, monkeypatch):
    install(GB10).gpu.stalled = True
    monkeypatch.setattr(ladder, "SEMAPHORE_SECONDS", 0.02)
    status, _, errors = cli("selftest", "-d", "nvidia")
    assert status == 1 and "failed at 'semaphore'" in errors and "nothing was released" in errors


def test_memory_that_is_not_cleared_fails_the_copies(install, cli, monkeypatch):
    install()
    monkeypatch.setattr("wholeprog.driver.copier.Copier.clear", lambda *_: None)
    assert "values of new memory are wrong" in cli("selftest", "-d", "nvidia")[2]


@pytest.mark.parametrize("step", ladder.KERNEL_STEPS, ids=lambda step: step.name)
def test_each_step_notices_a_wrong_value(monkeypatch, step):
    get = wp.DeviceArray.get

    def spoilt(array, **options):
        found = get(array, **options)
        found.reshape(-1).view(np.uint8)[-found.itemsize :][:1] ^= 1
        return found

    monkeypatch.setattr(wp.DeviceArray, "get", spoilt)
    target = "sm_86" if step.applies(wp.open_device("software").facts) else "sm_90"
    with wp.open_device("software", target) as device, pytest.raises(wp.Error, match=r"1 of [\d,]+ values"):
        step.check(device)


def test_the_dependent_step_notices_launches_that_overlap():
    schedule, _, wanted = ladder.dependent_chain(launches=3, rounds=5)
    image = wp.Plan(schedule).realize("sm_86")
    words = np.frombuffer(image.pushbuffer, np.uint32).copy()
    (waits,) = np.nonzero(words == 0x20012087)
    words[waits], words[waits + 1] = 0x200125A6, 0x1010
    assert np.array_equal(wp.run(image)["rows"], wanted)
    assert not np.array_equal(wp.run(image.with_tables(pushbuffer=words.tobytes()))["rows"], wanted)


def test_the_steps_use_what_they_are_named_for():
    for target in TARGETS:
        local, shared, banks, callee = (
            ladder.kernels()[name].image(target)
            for name in ("local_memory", "shared_memory", "constant_banks", "callee_frame")
        )
        assert local.stack >= 64 and shared.barriers == 4
        assert callee.stack >= 128 and "CALL" in wp.disassemble(callee.code, target)
        assert {3, 4} <= {section.bank for section in banks.sections}


def test_selftest_with_no_gpu_says_so_and_still_reports(install, cli):
    install().node_errors = {"/dev/nvidiactl": errno.EACCES}
    status, _, errors = cli("selftest", "--device", "nvidia")
    assert status == 1 and "Permission denied" in errors and saved_report()["device"] is None
    status, _, errors = cli("selftest", "--device", "nvidia", "--report", "no/such/folder.json")
    assert status == 1 and "Permission denied" in errors and "cannot be written" in errors


@pytest.mark.parametrize(
    "arguments",
    [
        ("-d", "cuda"),
        ("-t", "sm_75"),
        ("--index", "1"),
        ("--index", "-1"),
        ("--switch", "host-tables"),
        ("-d", "nvidia", "--switch", "faster"),
    ],
)
def test_a_mistake_in_selftests_options_writes_no_report(cli, arguments):
    status, _, errors = cli("selftest", *arguments)
    assert status in (1, 2) and errors and "Traceback" not in errors and not os.listdir()


def findings(cli):
    status, output, _ = cli("doctor", "--json")
    return status, {
        each["subject"]: (each["status"], each["detail"]) for each in json.loads(output)["findings"]
    }


def test_doctor_describes_a_healthy_machine(install, cli):
    kernel = install(GA10X, H100)
    status, found = findings(cli)
    subjects = ["host", "cache", "compiler", "software device", "driver", "permissions", "GPU 0", "GPU 1"]
    assert status == 0 and list(found) == subjects and {each[0] for each in found.values()} == {"ok"}
    assert found["driver"][1] == "580.142" and "H100 PCIe, sm_90, 114 SMs, 79.9 GiB free" in found["GPU 1"][1]
    assert "RTX 3070" in cli("doctor")[1]
    kernel.assert_clean()


def test_having_no_gpu_is_no_problem_to_doctor(install, cli):
    kernel = install()
    kernel.node_errors, kernel.other_paths = {"/dev/nvidiactl": errno.ENOENT}, set()
    status, found = findings(cli)
    assert status == 0 and found["driver"][0] == "absent" and "install the driver" in found["driver"][1]


@pytest.mark.parametrize(
    ("chip", "release", "errors", "subject", "advice"),
    [
        (GA10X, "615.78.08", {}, "driver", "WHOLEPROG_NVIDIA_BRANCH=610"),
        (GA10X, "580.142", {"/dev/nvidiactl": errno.ENOENT}, "driver", "nvidia-modprobe"),
        (GA10X, "580.142", {"/dev/nvidia-uvm": errno.ENOENT}, "permissions", "nvidia-modprobe -u"),
        (GA10X, "580.142", {"/dev/nvidia2": errno.EACCES}, "permissions", "group to join"),
        (GA10X, "580.142", {"/dev/nvidia2": errno.EPERM}, "GPUs", "--gpus all"),
        (A100, "580.142", {}, "GPU 0", "the targets are sm_86"),
    ],
)
def test_doctor_says_what_to_do_about_each_gap(install, cli, chip, release, errors, subject, advice):
    kernel = install(chip, release=release)
    kernel.node_errors = errors
    status, found = findings(cli)
    assert status == 1 and found[subject][0] == "problem" and advice in found[subject][1]
    kernel.assert_clean()


def test_doctor_notices_a_missing_compiler_and_an_unwritable_cache(install, cli, monkeypatch):
    def missing():
        raise RuntimeError("libnvrtc.so.13 was not found")

    install()
    Path("file").touch()
    monkeypatch.setenv("WHOLEPROG_CACHE", "file/cache")
    monkeypatch.setattr("cuda.bindings.nvrtc.nvrtcVersion", missing)
    status, found = findings(cli)
    assert status == 1 and found["compiler"][0] == "problem" and "pip install" in found["compiler"][1]
    assert "WHOLEPROG_CACHE" in found["cache"][1] and found["GPU 0"][0] == "ok"
