"""The shim on its own, against the model: opening, memory, copies and teardown."""

import errno
import gc
import mmap
import os
import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from tests.driver.model.facts import A100, CHIPS, GA10X, GB10, GB202, GIB, H100, MIB, RELEASES, Violation
from wholeprog.device import GRANULE, USER_ADDRESSES, Usage
from wholeprog.driver import abi, copier, open_nvidia, system
from wholeprog.errors import DeviceError, PlanError

BASE = USER_ADDRESSES.start
by_name = pytest.mark.parametrize("chip", [GA10X, GB10], ids=lambda chip: chip.target)


def random_bytes(size):
    return np.random.default_rng(size).integers(0, 256, size, dtype=np.uint8)


def read(memory, offset=0, size=None):
    result = np.empty(memory.size - offset if size is None else size, np.uint8)
    memory.read(offset, result.data)
    return result


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("chip", CHIPS, ids=lambda chip: chip.target)
def test_every_chip_opens_on_every_release(install, chip, release):
    kernel = install(chip, release=release)
    device = open_nvidia()
    facts = device.facts
    assert (facts.name, facts.target.name, facts.sm_count) == (chip.name, chip.target, chip.sm_count)
    assert facts.tpc_count * 2 == facts.sm_count and len(device.ring) == facts.ring_entries
    assert device.free_bytes() > GIB
    for index, usage in enumerate(Usage):
        memory = device.map(BASE + index * GRANULE, 1001, usage)
        assert not read(memory).any()
        memory.write(1, random_bytes(1000).data)
        assert np.array_equal(read(memory, 1), random_bytes(1000))
    assert device.poll() is None  # the token in the notifier's second slot is no fault
    assert device.abandon() is None
    device.unmap(memory)
    device.close()
    kernel.assert_clean()


def test_a_buffer_larger_than_the_window_uploads_and_reads_back(install):
    install(replace(GA10X, window_bytes=MIB))
    device = open_nvidia()
    data = random_bytes(5 * copier.SLOT_BYTES + 12345)
    memory = device.map(BASE, data.size + 7, Usage.DATA)
    memory.write(7, data.data)
    assert np.array_equal(read(memory, 7), data)
    assert np.array_equal(read(memory, 0, 9), [0] * 7 + list(data[:2]))
    with pytest.raises(DeviceError, match="only be copied"):
        memory.view()
    table = device.map(BASE + GIB, 4 * MIB, Usage.TABLE)
    table.write(0, data[: 4 * MIB].data)
    assert np.array_equal(read(table), data[: 4 * MIB])
    device.close()


def test_a_buffer_of_gigabytes_is_cleared_to_its_end(install):
    install()
    device = open_nvidia()
    memory = device.map(BASE, 5 * GIB, Usage.DATA)
    assert not read(memory, 5 * GIB - 8192).any()
    memory.write(5 * GIB - 3, memoryview(b"end"))
    assert bytes(read(memory, 5 * GIB - 4)) == b"\0end"
    device.close()


def test_the_copy_ring_wraps_and_takes_any_contiguous_array(install):
    install()
    device = open_nvidia()
    memory = device.map(BASE, 16 * 200, Usage.DATA)
    for row in range(200):
        memory.write(16 * row, np.full((2, 2), row, np.float32).data)
    memory.write(0, np.empty((0, 3)).data)
    result = np.empty((200, 4), np.float32)
    memory.read(0, result.data)
    assert np.array_equal(result, np.arange(200).repeat(4).reshape(200, 4))
    device.close()


@by_name
def test_memory_is_placed_for_its_use(install, chip):
    kernel = install(chip)
    device = open_nvidia()
    for index, usage in enumerate(Usage):
        device.map(BASE + index * GIB, 5 * MIB, usage)
    data, table, staging, semaphore = (kernel.spaces[0].ranges[BASE + index * GIB] for index in range(4))
    for area in (data, table):
        assert area.pages.in_video_memory == bool(chip.video_bytes) and area.pages.gpu_cached
        assert area.pages.huge and area.pieces == [(0, 4 * MIB, 2 * MIB), (4 * MIB, MIB, 0x10000)]
    for area in (staging, semaphore):
        assert area.pages.cpu_cached and not area.pages.gpu_cached
    device.close()


@by_name
def test_a_buffer_takes_small_pages_where_no_huge_ones_are_left(install, chip):
    kernel = install(chip)
    kernel.rm.fragmented = True
    device = open_nvidia()
    assert not read(device.map(BASE, 5 * MIB, Usage.DATA)).any()
    assert kernel.spaces[0].ranges[BASE].pages.gpu_cached
    device.close()
    kernel.assert_clean()


@by_name
def test_the_gpu_uses_the_callers_pages_in_place(install, chip):
    kernel = install(chip, sandboxed=True)
    device, pages = open_nvidia(), memoryview(mmap.mmap(-1, 3 * mmap.PAGESIZE))
    memory = device.map(BASE, 5000, Usage.DATA, pages)
    kernel.spaces[0].resolve(BASE + 4998, 2)[:] = b"in"
    assert bytes(pages[4998:5000]) == bytes(read(memory, 4998)) == b"in"
    for wrong in (pages[1:], pages[:100], pages.toreadonly()):
        with pytest.raises(DeviceError, match="5,000 contiguous, writable bytes that start a page"):
            device.map(BASE + GIB, 5000, Usage.DATA, wrong)
    device.close()
    kernel.assert_clean()


@by_name
def test_mappings_hold_no_descriptors_and_are_all_given_back(install, chip):
    kernel = install(chip)
    device = open_nvidia()
    before = kernel.holdings()
    mappings = [device.map(BASE + i * GRANULE, 8, usage) for i, usage in enumerate(list(Usage) * 5)]
    assert kernel.holdings()["descriptors"] == before["descriptors"]
    for memory in mappings:
        device.unmap(memory)
    assert kernel.holdings() == before
    device.close()


@by_name
def test_use_after_unmap_or_close_is_an_error_and_no_crash(install, chip):
    kernel = install(chip)
    device = open_nvidia()
    data, table = device.map(BASE, 8, Usage.DATA), device.map(BASE + GRANULE, 8, Usage.STAGING)
    view, ring = table.view(), device.ring
    device.unmap(data)
    device.unmap(data)
    with pytest.raises(DeviceError, match="no longer mapped"):
        read(data)
    device.close()
    device.close()
    device.unmap(table)
    for use in (device.free_bytes, device.poll, device.abandon, partial(device.doorbell, 1), table.view):
        with pytest.raises(DeviceError, match=r"closed|no longer mapped"):
            use()
    device = table = None
    gc.collect()
    view[0] = ring[0] = 1
    kernel.assert_clean()


@by_name
def test_bad_mappings_are_refused(install, chip):
    kernel = install(chip)
    device = open_nvidia()
    memory = device.map(BASE, GRANULE + 1, Usage.DATA)
    before = kernel.holdings()
    for address, size in [
        (BASE + GIB, 0),
        (BASE + 4096, 8),
        (0, 8),
        (USER_ADDRESSES.stop - GRANULE, GRANULE + 1),
    ]:
        with pytest.raises(DeviceError, match="a mapping starts at a multiple"):
            device.map(address, size, Usage.DATA)
    for address in (BASE, BASE + GRANULE):
        with pytest.raises(DeviceError, match="NV_ERR_UVM_ADDRESS_IN_USE"):
            device.map(address, 8, Usage.DATA)
    with pytest.raises(DeviceError, match=r"not enough free memory|can be spared"):
        device.map(BASE + GIB, 99 * GIB, Usage.DATA)
    for offset in (-1, GRANULE):
        with pytest.raises(DeviceError, match="do not fit"):
            memory.write(offset, memoryview(b"ab"))
    assert kernel.holdings() == before
    device.close()
    kernel.assert_clean()


def test_a_forgotten_device_is_torn_down_but_not_by_a_forked_child(install, monkeypatch):
    kernel = install()
    open_nvidia().map(BASE, 8, Usage.DATA)
    gc.collect()
    kernel.assert_clean()
    device = open_nvidia()
    handles = kernel.holdings()["handles"]
    monkeypatch.setattr(os, "getpid", lambda: -1)
    device.close()
    assert kernel.holdings()["handles"] == handles


def test_free_memory_follows_video_memory_or_on_gb10_the_hosts(install):
    for chip, expected in ((GA10X, 8 * GIB - 64 * MIB), (GB10, (100 - 8) * GIB)):
        install(chip)
        device = open_nvidia()
        free = device.free_bytes()
        assert expected - 6 * MIB < free <= expected
        device.map(BASE, 16 * MIB, Usage.DATA)
        assert device.free_bytes() == free - 16 * MIB
        device.close()


def test_a_copy_that_stalls_or_faults_is_an_error_and_the_device_recovers(install):
    kernel = install()
    device = open_nvidia(patience=0.02)
    memory = device.map(BASE, 4, Usage.DATA)
    memory.write(0, memoryview(b"kept"))
    kernel.gpu.stalled = True
    with pytest.raises(DeviceError, match=r"did not end in 0\.02 seconds"):
        read(memory)
    kernel.gpu.compute_channel.fault(79)
    with pytest.raises(DeviceError, match="Xid 79: the GPU has fallen off the bus"):
        read(memory)
    kernel.gpu.stalled = False
    assert device.poll().kind == device.abandon().kind == "hardware"
    assert device.poll() is None and bytes(read(memory)) == b"kept"
    device.close()
    kernel.assert_clean()


def test_ctrl_c_during_a_copy_does_not_spoil_the_next(install):
    kernel = install()
    device = open_nvidia()
    memory = device.map(BASE, 3 * copier.SLOT_BYTES, Usage.DATA)

    def interrupt():
        kernel.on_pause = None
        raise KeyboardInterrupt

    kernel.on_pause = interrupt
    with pytest.raises(KeyboardInterrupt):
        memory.write(0, np.full(memory.size, 1, np.uint8).data)
    memory.write(0, np.full(4, 2, np.uint8).data)
    assert list(read(memory, 0, 6)) == [2, 2, 2, 2, 1, 1]
    device.close()


def test_an_sm_error_is_reported_even_with_a_clean_notifier(install):
    kernel = install(H100)  # more SMs than one request reads
    device = open_nvidia()
    kernel.gpu.compute_channel.warp_error = (0x0F, BASE + 0x40)
    assert device.poll() is None
    standing = device.abandon()
    assert (standing.kind, standing.pc) == ("misaligned", BASE + 0x40)
    device.close()


def test_a_fault_without_the_debugger_still_has_its_xid(install):
    kernel = install()
    kernel.rm.refuses_debugger = True
    device = open_nvidia()
    kernel.gpu.compute_channel.fault(123)
    assert "Xid 123" in device.poll().detail
    device.close()
    kernel.assert_clean()


# Choosing a GPU and a branch


def test_gpus_count_in_pci_order_among_those_that_a_container_has(install):
    kernel = install(GA10X, H100, GB202, GB10)
    kernel.node_errors = {kernel.gpus[0].node: errno.ENOENT, kernel.gpus[2].node: errno.EPERM}
    devices = [open_nvidia("sm_90"), open_nvidia(index=1), open_nvidia()]
    assert [device.facts.target.name for device in devices] == ["sm_90", "sm_121", "sm_90"]
    for device in devices:
        device.close()
    for index in (2, -1):
        with pytest.raises(DeviceError, match=f"no GPU {index}: the highest index here is 1"):
            open_nvidia(index=index)
    with pytest.raises(DeviceError, match=r"GPU 0 \(NVIDIA H100 PCIe\) is sm_90, and sm_86 was asked for"):
        open_nvidia("sm_86")
    kernel.assert_clean()


@pytest.mark.parametrize(
    ("chip", "message"),
    [
        (
            A100,
            r"A100.* is not supported: it has SM version 0x802 and compute class 0xc6c0.*sm_86 \(0xc7c0\)",
        ),
        (replace(GA10X, sm_version=0x807), "SM version 0x807"),
        (replace(GA10X, channels=(0xD06F,)), "none of the known channel classes"),
        (replace(GA10X, tpc_masks=(0, 0)), "reports no SMs"),
    ],
)
def test_an_unknown_gpu_is_refused_by_name(install, chip, message):
    kernel = install(chip)
    with pytest.raises(DeviceError, match=message):
        open_nvidia()
    kernel.assert_clean()


def test_mig_is_named_when_the_channel_is_refused(install):
    kernel = install(H100)
    kernel.rm.mig = True
    with pytest.raises(DeviceError, match=r"HOPPER_CHANNEL_GPFIFO_A failed with NV_ERR_INVALID_STATE.*MIG"):
        open_nvidia()
    kernel.assert_clean()


@pytest.mark.parametrize(("release", "nearest"), [("615.78.08", 610), ("525.147.05", 535), ("585.1", 580)])
def test_an_unknown_branch_is_refused_unless_overridden(install, monkeypatch, release, nearest):
    kernel = install(release=release)
    with pytest.raises(DeviceError, match=f"driver {release} is not of a known.*NVIDIA_BRANCH={nearest}"):
        open_nvidia()
    open_nvidia(assume_branch=nearest).close()
    monkeypatch.setenv("WHOLEPROG_NVIDIA_BRANCH", str(nearest))
    open_nvidia().close()
    monkeypatch.setenv("WHOLEPROG_NVIDIA_BRANCH", "yes")
    with pytest.raises(DeviceError, match="WHOLEPROG_NVIDIA_BRANCH is 'yes', which is not one of"):
        open_nvidia()
    kernel.assert_clean()


def test_the_override_does_not_touch_a_known_branch(install):
    install(release="535.288.01")
    open_nvidia(assume_branch=610).close()


def test_an_unknown_branch_is_named_and_can_be_overridden_inside_gvisor(install):
    install(release="700.12.01", sandboxed=True)
    with pytest.raises(DeviceError, match=r"driver 700\.12\.01 is not of a known branch"):
        open_nvidia()
    open_nvidia(assume_branch=610).close()


@pytest.mark.parametrize(
    ("node", "error", "present", "message"),
    [
        ("/dev/nvidiactl", errno.ENOENT, (), "no NVIDIA GPU: /dev/nvidiactl is missing.*not loaded"),
        ("/dev/nvidiactl", errno.ENOENT, ("/proc/driver/nvidia",), "though NVIDIA's kernel driver is loaded"),
        ("/dev/nvidiactl", errno.ENOENT, ("/dev/dxg",), "WSL"),
        ("/dev/nvidiactl", errno.EACCES, (), "Permission denied.*group"),
        ("/dev/nvidia2", errno.EACCES, (), "cannot open /dev/nvidia2: Permission denied"),
        ("/dev/nvidia2", errno.EPERM, (), "device cgroup"),
        ("/dev/nvidia2", errno.ENOENT, ("/proc/driver/nvidia",), "/dev/nvidia2 is missing"),
        ("/dev/nvidia-uvm", errno.ENOENT, (), "/dev/nvidia-uvm is missing; run `nvidia-modprobe -u"),
    ],
)
def test_what_is_missing_is_named(install, node, error, present, message):
    kernel = install()
    kernel.node_errors, kernel.other_paths = {node: error}, set(present)
    with pytest.raises(DeviceError, match=message):
        open_nvidia()
    kernel.assert_clean()


def test_bad_options_are_refused_before_anything_is_opened(install):
    kernel = install()
    for options in ({"ring_entries": 100}, {"ring_entries": 16.0}, {"ring_entries": 2}, {"patience": 0}):
        with pytest.raises(DeviceError, match="must be"):
            open_nvidia(**options)
    with pytest.raises(PlanError, match="unknown target"):
        open_nvidia("sm_75")
    assert kernel.calls == []


# Failures


def life_of_a_device(kernel):
    """Each step of it either works, or fails and leaves what was there before."""
    device = open_nvidia()
    try:
        device.free_bytes()
        for index, usage in enumerate((Usage.DATA, Usage.STAGING)):
            before = kernel.holdings()
            try:
                memory = device.map(BASE + index * GIB, 2 * MIB + 1, usage)
            except BaseException:
                assert kernel.holdings() == before
                raise
        device.unmap(memory)
        kernel.gpu.compute_channel.mmu_fault = (BASE, 0)
        kernel.gpu.compute_channel.fault(31)
        assert "Xid 31" in device.poll().detail
        device.abandon()
        device.free_bytes()  # which reports a channel that could not be made again
    finally:
        device.close()


@pytest.mark.parametrize(
    ("chip", "failure"),
    [
        (GA10X, "status"),
        *(pytest.param(GA10X, failure, marks=pytest.mark.long) for failure in ("errno", "ctrl-c")),
        *(pytest.param(GB10, failure, marks=pytest.mark.long) for failure in ("status", "errno", "ctrl-c")),
    ],
    ids=lambda value: getattr(value, "target", value),
)
def test_a_failure_at_each_call_is_clear_and_leaks_nothing(install, chip, failure):
    kernel = install(chip)
    life_of_a_device(kernel)
    calls, survived = kernel.calls, 0
    assert len(calls) > 80
    for index, call in enumerate(calls):
        kernel = install(chip)
        kernel.fail_at, kernel.failure = index, failure
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                life_of_a_device(kernel)
                messages = [str(warning.message) for warning in caught]
            except DeviceError as error:
                messages = [str(error)]
            except KeyboardInterrupt:
                messages = ["Ctrl-C"]
        assert not any(kernel.holdings().values()), (index, call)
        assert call.releases or kernel.untidy == [], (index, call)
        survived += not messages
        if failure != "ctrl-c":
            assert all(any(word in text for word in ("NV", "UVM_", "/dev/", "/proc/")) for text in messages)
    # Optional are the clocks, the two reads of a fault's details, and for each of two groups the debugger,
    # its mask and preemption. The four calls that get a buffer in huge pages have a fall-back, and
    # on GB10 so has the reading of free memory before them. So have four questions about copy engines.
    assert survived == (0 if failure == "ctrl-c" else 1 + 2 + 2 * 3 + 4 + 4 + (chip is GB10))


@pytest.mark.parametrize("request_number", [0x30000001, 0x4B, 0x25, 0x19, 0x49, 0x21, 0x1B])
def test_a_uvm_call_that_leaves_its_status_unwritten_is_no_success(install, request_number):
    kernel = install()
    kernel.silent_request = request_number
    with pytest.raises(DeviceError, match=r"UVM_\w+ left its status unwritten"):
        open_nvidia()
    kernel.assert_clean()


def test_a_kernel_that_needs_no_pinning_is_fine(install):
    install().pin_status = 0x10006
    open_nvidia().close()


def test_an_interrupted_ioctl_is_repeated(install, monkeypatch):
    kernel = install()
    ioctl, interruptions = kernel.ioctl, iter([errno.EINTR, errno.EAGAIN])

    def interrupted(*arguments):
        if (number := next(interruptions, None)) is None:
            return ioctl(*arguments)
        system.ctypes.set_errno(number)
        return -1

    monkeypatch.setattr(kernel, "ioctl", interrupted)
    open_nvidia().close()


# The model has teeth


@pytest.mark.filterwarnings("ignore:while releasing")
@pytest.mark.parametrize(("real", "assumed"), [(535, 550), (550, 535), (570, 575), (595, 610), (610, 595)])
def test_the_model_refuses_another_branchs_layouts(install, monkeypatch, real, assumed):
    install(release=f"{real}.99")
    monkeypatch.setattr("wholeprog.driver.rm.choose_layouts", lambda *_: abi.branch_layouts(assumed))
    with pytest.raises(DeviceError):
        open_nvidia()


@pytest.mark.parametrize(("skipped", "message"), [(0, "an entry and GPPut"), (1, "GPPut and the doorbell")])
def test_the_model_notices_a_missing_fence(install, monkeypatch, skipped, message):
    kernel = install()
    device = open_nvidia()
    fences = iter(range(9))
    monkeypatch.setattr(system, "native_fence", lambda: lambda: next(fences) == skipped or kernel.fence())
    device.ring[0] = BASE | 1 << 42
    with pytest.raises(Violation, match=message):
        device.doorbell(1)
        device.poll()
    device.close()


# The real libc, on ordinary files


def test_the_system_calls_work_on_a_real_file(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"x" * GRANULE)
    assert system.access_error(str(path)) == 0 and system.access_error(f"{path}.no") == errno.ENOENT
    descriptor = system.open_node(str(path))
    assert not os.get_inheritable(descriptor)
    unread = system.new_buffer(b"", 4)
    system.ioctl(descriptor, 0x541B, unread)  # FIONREAD
    assert int.from_bytes(unread.raw, "little") == GRANULE
    with pytest.raises(OSError, match="Inappropriate ioctl"):
        system.ioctl(descriptor, 0xC020462B, system.new_buffer(b"", 32))
    mapping = system.CpuMapping(descriptor, GRANULE)
    system.close(descriptor)
    mapping.view[0] = ord("y")
    mapping.close()
    mapping.view[1] = ord("z")
    assert system.read_text(str(path)).startswith("yxx")
    assert str(path) not in system.read_text("/proc/self/maps")
    system.pause(0)
