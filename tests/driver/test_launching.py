"""Whole programs through the launcher, the shim and the model."""

import errno
import itertools
import json
import re
from dataclasses import replace

import numpy as np
import pytest

import wholeprog as wp
from examples import gpt2
from tests.driver.model.facts import AD102, GA10X, GB10, GB202, GIB, H100, MIB, RELEASES
from tests.tensor.test_gpt2 import folder  # noqa: F401
from wholeprog.driver import open_nvidia
from wholeprog.runtime.selftest.ladder import increments, kernels

MAIN_CHIPS = (GA10X, H100, GB10)
by_chip = pytest.mark.parametrize("chip", MAIN_CHIPS, ids=lambda chip: chip.target)


def chips_and_releases():
    """Every pair, inside gVisor and outside. The quick suite has each chip both ways once."""
    for (row, release), (column, chip) in itertools.product(enumerate(RELEASES), enumerate(MAIN_CHIPS)):
        for sandboxed in (False, True):
            quick = row >= len(RELEASES) - 3 and (row % len(MAIN_CHIPS), row % 2) == (column, sandboxed)
            marks = () if quick else pytest.mark.long
            name = f"{chip.target}-{release}" + "-gvisor" * sandboxed
            yield pytest.param(chip, release, sandboxed, marks=marks, id=name)
    for chip in (AD102, GB202):
        yield pytest.param(chip, RELEASES[-1], False, marks=pytest.mark.long, id=chip.target)


@pytest.mark.parametrize(("chip", "release", "sandboxed"), list(chips_and_releases()))
def test_the_demo_and_selftest_pass(install, cli, chip, release, sandboxed):
    kernel = install(chip, release=release, sandboxed=sandboxed)
    status, output, _ = cli("demo", "--device", "nvidia", "--json")
    assert status == 0 and json.loads(output)["matches"] and json.loads(output)["device"] == chip.name
    status, output, errors = cli("selftest", "--device", "nvidia", "--json")
    report = json.loads(output)
    assert (status, errors, report["passed"], report["warnings"]) == (0, "", True, [])
    assert (report["device"]["target"], report["device"]["driver"]) == (chip.target, release)
    assert kernel.gpu.compute_entries > 2 * report["device"]["ring_entries"]
    assert kernel.gpu.overtaken == 0
    kernel.assert_clean()


@pytest.mark.long
@by_chip
@pytest.mark.parametrize("sandboxed", [False, True], ids=["native", "gvisor"])
def test_gpt2_prints_what_it_does_on_the_software_device(install, capsys, folder, chip, sandboxed):  # noqa: F811
    kernel, printed = install(chip, sandboxed=sandboxed), []
    for device in (["--device", "nvidia"], ["--target", chip.target]):
        gpt2.main(["--model", str(folder), "--prompt", "Hello", "--tokens", "8", *device])
        printed.append(capsys.readouterr().out)
    assert (
        printed[0] == printed[1]
        and len(printed[0].strip()) > len("Hello")
        and kernel.gpu.compute_entries > 20
    )
    kernel.assert_clean()


def counting(batches, target):
    return wp.Plan(increments(1), wp.batch("count", range(1)).repeat(batches, reference_stride=0)).realize(
        target
    )


@by_chip
def test_a_ring_of_16_takes_100_batches(install, chip):
    kernel = install(chip)
    with wp.Device(open_nvidia(ring_entries=16)) as device:
        program = device.load(counting(100, chip.target))
        program.run()
        submissions = [program.submit(index=index) for index in range(100)]
        submissions[-1].wait()
        assert program["counter"].get()[0] == 200
    kernel.assert_clean()


@by_chip
def test_semaphores_may_lie_above_36_bits(install, chip):
    """tinygrad's QMD releases keep only 36 bits of an address."""
    kernel, base = install(chip), 0xE7_0000_0000
    image = wp.Plan(increments(3)).profiled().realize(chip.target, wp.Layout(semaphore_base=base))
    with wp.open_device("nvidia") as device:
        program = device.load(image)
        assert len(program.profile()) == 3
        assert (
            2 in kernel.spaces[0].ranges[base].bytes().cast("I")[:1024:4].tolist()
        )  # a batch's last release


@by_chip
def test_a_stall_with_a_clean_notifier_times_out_and_the_device_goes_on(install, chip):
    kernel = install(chip)
    with wp.open_device("nvidia") as device:
        program = device.load(counting(10, chip.target))
        stall_at = kernel.gpu.compute_entries + 2 * 4  # a batch is followed by the launcher's own entry
        kernel.on_pause = lambda: setattr(kernel.gpu, "stalled", kernel.gpu.compute_entries >= stall_at)
        program.run(index=0)  # so that nothing is compiled against the deadline
        with pytest.raises(wp.DeviceFault, match=r"within 0\.3 s(?s:.*)finished: 'count' \[2\]") as caught:
            program.run(timeout=0.3)
        assert caught.value.kind == "timeout"
        kernel.on_pause, kernel.gpu.stalled = None, False
        program.run()
        assert program["counter"].get()[0] == 14
    kernel.assert_clean()


def test_a_wait_with_no_time_out_still_has_a_deadline(install):
    kernel = install(GB10)
    with wp.Device(open_nvidia(patience=0.25)) as device:
        program = device.load(counting(1, "sm_121"))
        kernel.gpu.stalled = True
        with pytest.raises(wp.DeviceFault, match=r"within 0\.25 s"):
            program.run()
    kernel.assert_clean()


@by_chip
def test_ctrl_c_during_a_wait_drops_the_work_and_keeps_the_device(install, chip):
    kernel = install(chip)

    def interrupt():
        kernel.on_pause = None
        raise KeyboardInterrupt

    with wp.open_device("nvidia") as device:
        program = device.load(counting(5, chip.target))
        program["counter"] = np.array([7], np.uint32)
        kernel.on_pause = interrupt
        with pytest.raises(KeyboardInterrupt):
            program.run()
        program.run()
        assert program["counter"].get()[0] == 12
        program.submit()  # and closing with work in flight is tidy too
    kernel.assert_clean()


@by_chip
def test_a_fault_has_its_xid_kernel_buffer_and_last_batch(install, chip):
    kernel = install(chip)
    rows, small = wp.Buffer("rows", np.uint32, (2, 1 << 15)), wp.Buffer("small", np.uint32, 4)
    launches = increments(1) + kernels()["dependent"].launch(rows[0], small, 1, grid=128, block=256)
    image = wp.Plan(launches, wp.batch("good", range(1)) + wp.batch("bad", range(1, 2))).realize(chip.target)
    with wp.open_device("nvidia") as device:
        program = device.load(image)
        with pytest.raises(wp.DeviceFault) as caught:
            program.run()
        fault = caught.value
        assert re.search(r"Xid 31: .* not mapped(?s:.*)in batch 'bad'; .* finished: 'good'", str(fault))
        assert (fault.kind, fault.buffer) == ("out-of-bounds", "small") and fault.offset >= 1 << 16
        program.run("good")
        assert program["counter"].get()[0] == 2

        odd = kernels()["store"].launch(np.uint64(program["small"].address + 1), grid=1, block=1)
        with pytest.raises(wp.DeviceFault, match=r"Xid 13: .* a misaligned address") as caught:
            wp.run(wp.Plan(odd).realize(chip.target), device=device)
        assert (caught.value.kind, caught.value.kernel) == ("misaligned", "store")
    kernel.assert_clean()


def test_a_lost_gpu_reports_its_fault_and_then_that_it_is_gone(install):
    kernel = install()
    with wp.open_device("nvidia") as device:
        program = device.load(counting(1, "sm_86"))
        kernel.gpu.compute_channel.fault(79)
        kernel.rm.mig = True  # no new channel can be had
        with pytest.raises(wp.DeviceFault, match="fallen off the bus"):
            program.run()
        for use in (program.run, program["counter"].get):
            with pytest.raises(wp.DeviceError, match=r"no channel|channel is gone"):
                use()
    kernel.assert_clean()


@pytest.mark.parametrize(("chip", "size"), [(GA10X, 8 * GIB), (GB10, 93 * GIB)], ids=["sm_86", "sm_121"])
def test_a_plan_larger_than_free_memory_is_refused_before_any_allocation(install, chip, size):
    kernel = install(chip)
    halves = [wp.Buffer(name, np.uint32, size // 8) for name in "ab"]
    image = wp.Plan(wp.sequence(kernels()["store"].launch(half, grid=1, block=1) for half in halves))
    with wp.open_device("nvidia") as device:
        first = len(kernel.calls)
        with pytest.raises(wp.DeviceError, match=rf"needs [\d,]+ bytes, and {chip.name} has [\d,]+ free"):
            device.load(image.realize(chip.target))
        assert 0xC020462B not in [call.request for call in kernel.calls[first:]]


def test_a_program_reads_and_writes_buffers_larger_than_the_window(install):
    install(replace(GA10X, window_bytes=MIB))
    data = np.random.default_rng(0).integers(0, 1 << 32, MIB, np.uint32)
    source, result = wp.Buffer("source", np.uint32, MIB, init=None), wp.Buffer("result", np.uint32, MIB)
    image = wp.Plan(kernels()["dependent"].launch(source, result, 0, grid=1024, block=1024)).realize("sm_86")
    assert np.array_equal(wp.run(image, {"source": data}, "nvidia")["result"], data[::-1])


def test_with_no_gpu_opening_one_says_what_is_missing(install):
    kernel = install()
    kernel.node_errors, kernel.other_paths = {"/dev/nvidiactl": errno.ENOENT}, set()
    with pytest.raises(wp.DeviceError, match="no NVIDIA GPU: /dev/nvidiactl is missing"):
        wp.open_device("nvidia")
