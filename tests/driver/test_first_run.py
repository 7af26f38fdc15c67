"""What NVIDIA's sources say that a first run would meet, and the switches that undo our own choices."""

import json

import numpy as np
import pytest

import wholeprog as wp
from tests.driver.model.facts import GA10X, GB10, GB202, H100
from wholeprog.device import USER_ADDRESSES, Switch, Usage
from wholeprog.driver import faults, memory, open_nvidia
from wholeprog.encoding import methods
from wholeprog.runtime.selftest import ladder
from wholeprog.simulator.commands.channel import ChannelReader

EXCEPTION_MASK, PERF_BOOST, PREEMPTION = 0x83DE0309, 0x2080200A, 0x20801210


def chips(*chosen):
    return pytest.mark.parametrize("chip", chosen, ids=lambda chip: chip.target)


def counter(device, launches=1):
    return device.load(wp.Plan(ladder.increments(launches)).realize(device.target))


@chips(H100, GB202, GB10)
def test_the_doorbell_never_overtakes_gpput(install, chip):
    kernel = install(chip)
    with wp.open_device("nvidia") as device:
        ladder.one_store(device)
    assert kernel.gpu.doorbell_in_bar1 and kernel.gpu.overtaken == 0


def test_through_bar0_it_does_and_ringing_again_recovers(install):
    kernel = install(H100)
    with wp.Device(open_nvidia(switches=["bar0-doorbell"], patience=5)) as device:
        ladder.one_store(device)
    assert kernel.gpu.overtaken > 2


def test_a_lost_doorbell_is_rung_again_for_launches_and_for_copies(install):
    kernel = install()
    with wp.Device(open_nvidia(patience=5)) as device:
        program = counter(device)
        kernel.gpu.doorbells_to_lose = 2
        program.run()
        kernel.gpu.doorbells_to_lose = 2
        assert program["counter"].get()[0] == 1 and kernel.gpu.doorbells_to_lose == 0


@pytest.mark.parametrize("refused", [set(), {EXCEPTION_MASK}], ids=["masked", "mask refused"])
@pytest.mark.parametrize("sandboxed", [False, True], ids=["native", "gvisor"])
def test_an_sm_fault_is_named_within_a_second(install, refused, sandboxed):
    install(H100, sandboxed=sandboxed).rm.refused_controls = refused
    with wp.open_device("nvidia") as device:
        program = counter(device)
        program.run()
        program.write_parameter(0, device.target.bank0.parameters, np.uint64(program["counter"].address + 1))
        with pytest.raises(wp.DeviceFault, match="an SM reports a misaligned address") as caught:
            program.run(timeout=1)
        assert (caught.value.kind, caught.value.kernel) == ("misaligned", "increment")
        assert ("Xid 13" in str(caught.value)) == (not refused)
        ladder.one_store(device)


def test_inside_gvisor_an_unmapped_address_is_named_without_its_details(install):
    install(sandboxed=True)
    launch = ladder.kernels()["store"].launch(np.uint64(0x77_0000_0000), grid=1, block=1)
    with pytest.raises(wp.DeviceFault, match="Xid 31") as caught:
        wp.run(wp.Plan(launch).realize("sm_86"), device="nvidia")
    assert (caught.value.kind, caught.value.address) == ("out-of-bounds", None)


def test_the_clocks_are_raised_and_a_refusal_is_only_reported(install):
    kernel = install(H100)
    with wp.open_device("nvidia") as device:
        assert kernel.gpu.at_full_clocks and device.raw.driver_facts()["clocks_raised"]
    kernel.rm.refused_controls = {PERF_BOOST, PREEMPTION}
    with wp.open_device("nvidia") as device:
        facts = device.raw.driver_facts()
        assert not facts["clocks_raised"] and not facts["preemptible"]


def test_preemption_is_asked_for_as_cuda_asks(install):
    kernel = install()
    for switches in ("", "default-preemption"):
        with wp.Device(open_nvidia(switches=switches)):
            assert kernel.gpu.compute_channel.group.preemptible == (not switches)


def test_the_xids_of_copy_engines_and_of_failed_preemption_have_names():
    assert {faults.explain_xid(xid).kind for xid in (39, 40, 41, 70, 71, 72, 75, 76, 77)} == {"copy-engine"}
    assert "could not be preempted" in faults.explain_xid(109).detail


def test_without_the_debugger_the_channel_tells_the_address(install):
    install().rm.refuses_debugger = True
    launch = ladder.kernels()["store"].launch(np.uint64(0x77_0000_0040), grid=1, block=1)
    with pytest.raises(wp.DeviceFault, match="Xid 31") as caught:
        wp.run(wp.Plan(launch).realize("sm_86"), device="nvidia")
    assert caught.value.address == 0x77_0000_0040


def test_a_buffer_is_read_and_written_while_a_kernel_runs(install):
    install(GB10)
    source = 'extern "C" __global__ void spin(volatile int* p) { p[1] = 7; while (!p[0]) {} }'
    spin = wp.compile(source)["spin"].launch(wp.Buffer("flags", np.int32, 2), grid=1, block=1)
    with wp.Device(open_nvidia(patience=10)) as device:
        spinning, other = device.load(wp.Plan(spin).realize("sm_121")), counter(device)
        submission = spinning.submit()
        while not spinning["flags"].get(wait=False)[1]:
            assert not submission.done
        other["counter"] = 5
        assert other["counter"].get()[0] == 5 and not submission.done


@pytest.mark.parametrize("size", [(4 << 30) - 1, 5 << 30])
def test_gb10s_largest_buffers_avoid_huge_pages(install, size):
    kernel = install(GB10)
    with wp.open_device("nvidia") as device:
        pages = kernel.spaces[0].ranges[device.raw.map(USER_ADDRESSES.start, size, Usage.DATA).address].pages
        assert pages.gpu_cached and not pages.huge


def test_the_cpu_would_read_gb10s_cached_memory_stale(install, monkeypatch):
    """So the shim's copies through the GPU are what make the other tests pass there."""
    kernel = install(GB10)
    with wp.Device(open_nvidia(switches=["host-buffers"])) as device:
        program = counter(device)
        with monkeypatch.context() as patched:
            patched.setattr(memory, "SYSTEM", memory.SYSTEM_CACHED)
            cached = device.raw.map(USER_ADDRESSES.start + (8 << 30), 4, Usage.DATA)
        before = bytes(kernel.spaces[0].resolve(cached.address, 4))
        program.write_parameter(0, device.target.bank0.parameters, np.uint64(cached.address))
        program.run()
        assert bytes(kernel.spaces[0].resolve(cached.address, 4)) != before and not any(cached.view())


@chips(GA10X, GB10)
@pytest.mark.parametrize(
    "switches", [(), ("host-tables",), ("host-buffers",), ("host-tables", "host-buffers")]
)
def test_tables_and_buffers_live_in_the_gpus_own_memory_unless_switched(install, chip, switches):
    kernel = install(chip)
    with wp.Device(open_nvidia(switches=switches)) as device:
        program = counter(device)
        layout, ranges = program.image.layout, kernel.spaces[0].ranges
        for address in (layout.program_base, layout.qmd_base, layout.pushbuffer_base):
            assert ranges[address].pages.gpu_cached == ("host-tables" not in switches)
            assert ranges[address].pages.in_video_memory == (chip is GA10X and "host-tables" not in switches)
        assert ranges[program["counter"].address].pages.gpu_cached == ("host-buffers" not in switches)
        ladder.scalars(device)
    kernel.assert_clean()


@pytest.fixture
def sent(monkeypatch):
    """The names of the methods that reach the compute channel."""
    names, action_for = set(), ChannelReader._action_for

    def recording(channel, offset, subchannel):
        names.add(methods.METHODS[offset].name)
        return action_for(channel, offset, subchannel)

    monkeypatch.setattr(ChannelReader, "_action_for", recording)
    return names


def test_loading_invalidates_the_schedulers_caches(install, sent):
    install()
    with wp.open_device("nvidia") as device:
        counter(device)
    assert {"INVALIDATE_SKED_CACHES", "INVALIDATE_SHADER_CACHES"} <= sent


@pytest.mark.parametrize(
    ("switch", "word"), [("no-spa-version", "SPA"), ("no-null-local-memory", "LOCAL_MEMORY_")]
)
def test_a_switch_leaves_out_its_methods(install, sent, switch, word):
    install(GB10)
    for switches in ([], [switch]):
        sent.clear()
        with wp.Device(open_nvidia(switches=switches)) as device:
            ladder.one_store(device)
            assert any(word in name and "WINDOW" not in name for name in sent) == (not switches)
            ladder.callee_frame(device)  # which still gets its local memory


def test_the_cpu_can_be_given_the_gpus_addresses(install, monkeypatch):
    kernel = install(GB10)
    monkeypatch.setenv("WHOLEPROG_NVIDIA_SWITCHES", "same-addresses, host-buffers")
    for _ in range(2):
        with wp.open_device("nvidia") as device:
            program = counter(device, 3)
            program.run()
            array = np.asarray(program["counter"], copy=False)
            assert (array.ctypes.data, array[0]) == (program["counter"].address, 3)
            assert all(area.pages.cpu_address in (0, base) for base, area in kernel.spaces[0].ranges.items())
            with pytest.raises(wp.DeviceError, match="one device at a time"):
                open_nvidia()
    kernel.assert_clean()


@pytest.mark.long
@pytest.mark.parametrize(
    "switches",
    [
        pytest.param([each for each in Switch if each is not Switch.BAR0_DOORBELL], id="together"),
        *(pytest.param([each], id=each.value) for each in Switch),
    ],
)
def test_the_selftest_passes_with_switches_and_reports_them(install, cli, switches):
    kernel = install(GB10)
    status, output, errors = cli(
        "selftest", "-d", "nvidia", "--json", *(f"--switch={s.value}" for s in switches)
    )
    assert status == 0, errors
    assert json.loads(output)["device"]["switches"] == sorted(each.value for each in switches)
    kernel.assert_clean()
