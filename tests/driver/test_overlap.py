"""The host beside the device: scalars, bindings and parameter words travel through the ring.

The software device works only while it is polled, so its count of launches shows whether the host waited.
"""

import gc
import mmap

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import wholeprog as wp
from wholeprog.image.sites import Sites
from wholeprog.runtime import patches
from wholeprog.runtime.memory import MemoryRequest
from wholeprog.runtime.selftest.ladder import increments, kernels

ROW, WIDE = wp.Scalar("row", np.int32), wp.Scalar("wide", np.int64)


@pytest.fixture
def device():
    with wp.open_device("software", "sm_86") as opened:
        yield opened


def rows_image(rows=4, launches=3, target="sm_86", layout=None):
    """out[row, i] = wide + 1000 * i."""
    out = wp.Buffer("out", np.int64, (rows, launches))
    schedule = wp.repeat(
        launches, lambda i: kernels()["scalars"].launch(out[ROW, i], 0, i, WIDE, grid=1, block=1)
    )
    return wp.Plan(schedule).realize(target, layout)


def test_setting_a_scalar_neither_waits_nor_disturbs(device):
    program = device.load(rows_image())
    for row in range(4):
        program.update({"row": row, "wide": row - 2})
        program.submit()
    program["wide"] = 99
    assert device.raw.launches_ended() == 0
    assert program["out"].get().tolist() == [[row - 2, row + 998, row + 1998] for row in range(4)]


def test_a_buffer_waits_only_for_the_work_that_may_use_it(device):
    first, second, idle = (device.load(wp.Plan(increments(2)).realize("sm_86")) for _ in range(3))
    first.submit()
    idle["counter"] = 7
    assert (idle["counter"].get()[0], first["counter"].get(wait=False)[0]) == (7, 0)
    assert device.raw.launches_ended() == 0
    spinning = second.submit()
    assert first["counter"].get()[0] == 2
    spinning.wait()


def test_a_buffer_whose_address_was_given_out_waits_for_everything(device):
    owner = device.load(wp.Plan(increments(1)).realize("sm_86"))
    launch = kernels()["increment"].launch(np.uint64(owner["counter"].address), grid=1, block=1)
    device.load(wp.Plan(launch).realize("sm_86")).submit()
    assert owner["counter"].get()[0] == 1


def test_scalars_that_a_fault_dropped_are_sent_again(device):
    program = device.load(rows_image())
    bad = device.load(wp.Plan(kernels()["store"].launch(None, grid=1, block=1)).realize("sm_86"))
    program.update({"row": 2, "wide": 5})
    bad.submit()
    with pytest.raises(wp.DeviceFault, match="out-of-bounds"):
        program.run()
    program.run()
    assert program["out"].get()[2].tolist() == [5, 1005, 2005]


def test_staging_is_reused_and_bounded_however_far_the_host_runs_ahead(device, monkeypatch):
    monkeypatch.setattr(patches, "_CHUNK_BYTES", 1 << 16)
    monkeypatch.setattr(patches, "_MOST_STAGED_BYTES", 1 << 17)
    out = wp.Buffer("out", np.int64, 100)
    launches = wp.repeat(1000, lambda i: kernels()["scalars"].launch(out[ROW], 0, 0, WIDE, grid=1, block=1))
    program = device.load(
        wp.Plan(launches, wp.batch("last", range(999, 1000)), allow_unsubmitted=True).realize("sm_86")
    )
    for row in range(100):
        program.update({"row": row, "wide": -row})
        program.submit()
    assert program["out"].get().tolist() == [-row for row in range(100)]
    assert len(device._connection.stage._chunks) <= 3


@pytest.mark.parametrize("target", ["sm_86", "sm_121"])
def test_a_buffer_is_rebound_without_waiting_and_scalar_indices_follow_it(target):
    with wp.open_device("software") as device:
        program, other = (device.load(rows_image(target=target)) for _ in range(2))
        own, theirs = program["out"], other["out"]
        program.update({"row": 1, "wide": 1})
        program.submit()
        program.bind({"out": theirs})
        program.submit()
        program.update({"row": 3, "wide": 2})
        program.submit()
        program.bind({"out": own})
        program["wide"] = 3
        program.submit()
        assert device.raw.launches_ended() == 0
        assert (own.get()[:, 0].tolist(), theirs.get()[:, 0].tolist()) == ([0, 1, 0, 3], [0, 1, 0, 2])


def test_a_buffer_that_was_replaced_lives_until_its_work_ends_and_faults_name_the_new_one(device):
    source, result = wp.Buffer("source", np.uint32, 64, 5), wp.Buffer("result", np.uint32, 64)
    launch = kernels()["dependent"].launch(source, result, 0, grid=1, block=64)
    program = device.load(wp.Plan(launch).realize("sm_86"))
    spare = device.load(wp.Plan(wp.declare(wp.Buffer("wide", np.uint32, (2, 64), 6))).realize("sm_86"))[
        "wide"
    ]
    program.submit()
    program.bind({"source": spare[1]})
    gc.collect()
    device.collect()
    assert set(program["result"].get()) == {5}
    program.run()
    assert set(program["result"].get()) == {6}
    for wrong, message in (({"source": spare}, "was bound to"), ({"sauce": spare[0]}, "names 'sauce'")):
        with pytest.raises(wp.PlanError, match=message):
            program.bind({"result": spare[0]} | wrong)
    assert program["result"].allocation is not spare.allocation
    program.write_parameter(0, device.target.bank0.parameters, np.uint64(spare[1].address + 4))
    with pytest.raises(wp.DeviceFault, match="offset 256 of buffer 'source'"):
        program.run()


@pytest.mark.parametrize("capacity", [None, 1024], ids=["in the program table", "spilled"])
def test_a_host_finds_the_parameter_blocks_and_writes_a_word(device, capacity):
    image = rows_image(layout=wp.Layout(program_capacity=capacity) if capacity else None)
    first, program = device.load(image), device.load(image)
    assert np.array_equal(first.parameter_addresses, image.parameter_addresses)
    program.update({"row": 0, "wide": 0})
    program.submit()
    narrow, word = device.target.bank0.parameters + 8, device.target.bank0.parameters + 12
    program["row"] = 1
    program.write_parameter(0, narrow, np.int8(-3))
    program.write_parameter(2, word, (7).to_bytes(4, "little"))
    program.run()
    assert program["out"].get()[:2].tolist() == [[0, 1000, 2000], [-3, 1000, 7000]]
    held = [
        device.raw._memory.view(int(address) + word, 4).cast("I")[0]
        for address in program.parameter_addresses
    ]
    assert held == [0, 1, 7]
    for arguments, message in (
        ((3, word, b"1"), "ordinal is 3, and the limit is 2"),
        ((0, 0x10000, np.int32(1)), "offset of 4 bytes in launch 0's parameter block"),
        ((0, word, 1), "needs a width"),
    ):
        with pytest.raises(wp.PlanError, match=message):
            program.write_parameter(*arguments)


def test_an_unset_input_that_is_bound_warns_until_anyone_sets_it(device):
    source = wp.Buffer("source", np.uint32, 64, init=None)
    launch = kernels()["dependent"].launch(source, wp.Buffer("result", np.uint32, 64), 0, grid=1, block=64)
    image = wp.Plan(launch).realize("sm_86")
    first, third = device.load(image), device.load(image)
    second = device.load(image, bind={"source": first["source"]})
    third.bind({"source": first["source"]})
    for program in (second, third):
        with pytest.warns(wp.PlanWarning, match="'source' is bound to an input that the host has not set"):
            program.run()
    with pytest.raises(wp.PlanError, match="buffer 'source' must be set"):
        first.run()
    second["source"][...] = 4
    first.run()
    assert set(first["result"].get()) == {4}


class Nothing:
    entries = ()


@settings(max_examples=40)
@given(
    size=st.sampled_from([1, 2, 4, 8]),
    starts=st.sets(st.integers(0, 7), min_size=1),
    counts=st.lists(st.sampled_from([1, 2, 5]), max_size=2) | st.sampled_from([[4096], [8193]]),
    uniform=st.booleans(),
)
def test_a_patch_writes_what_numpy_would(size, starts, counts, uniform):
    counts = counts if size >= 4 else [min(count, 9) for count in counts]  # each small word is an upload
    dims = [(count, 8 * size * int(np.prod(counts[n + 1 :]))) for n, count in enumerate(counts)]
    sites = Sites(np.array(sorted(starts)) * size, tuple(dims))
    values = -2 if uniform else np.random.default_rng(0).integers(1, 1 << 63, sites.shape, np.uint64)
    expected = np.zeros(sites.last + size + 8, np.uint8)
    sites.words(expected, size).write(values)
    with wp.open_device("software", "sm_86") as device:
        backing = memoryview(mmap.mmap(-1, len(expected)))
        (memory,) = device.allocate([MemoryRequest(len(expected), wp.device.Usage.TABLE, backing=backing)])
        owner = patches.Patches(device._connection.stage)
        patches.WordPatch(owner, memory.address, sites, size, fetched=uniform).write(values)
        owner.submit(Nothing(), None).wait()
        assert bytes(backing) == expected.tobytes()
