"""The launcher, on the software device. That device works only while it is polled, so a host write that did
not wait for a submission would change the submission's result."""

import gc
import os
import signal
import threading

import ml_dtypes
import numpy as np
import pytest

import wholeprog as wp
from tests.support.toolkit import FIXTURES
from wholeprog.qmd.versions import qmd_version
from wholeprog.simulator import SoftwareDevice

LOG = wp.Buffer("log", np.int64, 4096)


@pytest.fixture
def device():
    with wp.open_device("software") as opened:
        yield opened


@pytest.fixture
def record(probes):
    return lambda value: probes["record"].launch(LOG, value, grid=1, block=1)


def logged(program):
    log = program["log"].get()
    return log[1 : 1 + log[0]].tolist()


def layers(basics, init=None):
    x, y = wp.Buffer("x", np.float32, (12, 1024), init), wp.Buffer("y", np.float32, 1024)
    rate = wp.Scalar("rate", np.float32)
    return wp.Plan(wp.repeat(12, lambda i: basics["saxpy"].launch(1024, rate, x[i], y, grid=4, block=256)))


DATA = np.random.default_rng(0).integers(-9, 9, (12, 1024)).astype(np.float32)


def test_the_readme_example(basics, target, tmp_path):
    image = layers(basics).realize(target)
    assert np.array_equal(wp.run(image, {"x": DATA, "rate": 0.5})["y"], DATA.sum(axis=0) / 2)
    image.save(tmp_path / "layers.wplan")
    with wp.open_device("software", target=target) as device:
        program = device.load(wp.Image.load(tmp_path / "layers.wplan"))
        program["x"], program["rate"] = DATA, 0.5
        program.run()
        program["rate"] = 2
        program.run()
        assert np.array_equal(program["y"].get(), DATA.sum(axis=0) * 2.5)


@pytest.mark.parametrize(
    "spelled",
    [
        np.asfortranarray(DATA),
        np.repeat(DATA, 2, axis=1)[:, ::2],
        DATA[::-1].copy()[::-1],
        DATA.astype(">f4"),
        DATA.astype(">i2"),
        DATA.astype(float),
        DATA.astype(ml_dtypes.bfloat16),
        DATA.tolist(),
    ],
    ids=["fortran", "strided", "reversed", "big-endian", "big-endian ints", "doubles", "bfloat16", "lists"],
)
def test_arrays_as_numpy_gives_them(basics, spelled):
    assert np.array_equal(
        wp.run(layers(basics).realize("sm_86"), {"x": spelled, "rate": 1})["y"], DATA.sum(axis=0)
    )
    assert np.array_equal(
        wp.run(layers(basics, spelled).realize("sm_86"), {"rate": 1})["y"], DATA.sum(axis=0)
    )


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": DATA}, "scalar 'rate' must be set"),
        ({"rate": 1}, "buffer 'x' must be set"),
        ({"X": DATA, "rate": 1}, r"named 'X'; it has \['x'"),
        ({"x": DATA.T, "rate": 1}, r"'x' has the shape \(12, 1024\), and was given the shape \(1024, 12\)"),
        ({"x": 1.0, "rate": 1}, r"was given the shape \(\)"),
        ({"x": DATA.astype(complex), "rate": 1}, "'x' is float32, and was given an array of complex128"),
        ({"x": DATA.astype(str), "rate": 1}, "'x' is float32"),
        ({"x": [[1], [1, 2]], "rate": 1}, "'x' is not an array"),
        ({"x": DATA, "rate": [1, 2]}, "'rate' is one number"),
        ({"x": DATA, "rate": "1"}, "'rate' is float32, and was given '1'"),
        ({"x": DATA, "rate": 1e39}, "cannot hold"),
    ],
)
def test_a_wrong_input_is_refused_by_name(basics, inputs, message):
    with pytest.raises(wp.PlanError, match=message):
        wp.run(layers(basics).realize("sm_86"), inputs)


def test_integers_are_checked_by_value_and_nothing_changes_on_a_refusal(device):
    small, other = wp.Buffer("small", np.uint8, 2), wp.Buffer("other", np.uint64, 2)
    program = device.load(wp.Plan(wp.declare(small, other)).realize("sm_86"))
    program.update({"small": np.array([0, 255], np.int64), "other": [1, 2**63]})
    for wrong, message in (
        ([0, 256], "holds 0 to 255, and was given 256"),
        ([-1, 0], "given -1"),
        ([1.0, 2.0], "float64"),
    ):
        with pytest.raises(wp.PlanError, match=message):
            program.update({"other": [0, 0], "small": wrong})
    assert (program["small"].get().tolist(), program["other"].get().tolist()) == ([0, 255], [1, 2**63])


@pytest.mark.parametrize(
    "key", [2, -1, (1, slice(2, 4)), slice(1, 3), (slice(None), 0), slice(None, None, 2), [0, 3], (2, 2), ...]
)
def test_slice_assignment_is_numpys(device, key):
    expected = np.arange(20, dtype=np.int16).reshape(4, 5)
    array = device.load(wp.Plan(wp.declare(wp.Buffer("x", np.int16, (4, 5), expected))).realize("sm_86"))["x"]
    array[key] = expected[key] = -expected[key] - 1
    array[3, 4:] = expected[3, 4:] = 77
    assert np.array_equal(array.get(), expected)
    assert np.array_equal(array[1:3].get(), expected[1:3])


def test_assignment_copies_and_a_declaration_does_too(basics, device):
    data = DATA.copy()
    stored, program = layers(basics, data).realize("sm_86"), device.load(layers(basics).realize("sm_86"))
    program["x"] = data
    data[:] = 0
    assert np.array_equal(program["x"].get(), DATA) and np.array_equal(device.load(stored)["x"].get(), DATA)


def test_named_batches_and_single_passes(record, device):
    submissions = wp.batch("set up", range(1)) + (
        wp.batch("a", range(1, 2)) + wp.batch("b", range(2, 3))
    ).repeat(3, 2)
    program = device.load(wp.Plan(wp.repeat(7, record), submissions).realize("sm_86"))
    program.run()
    program.run("b")
    program.run("a", 2)
    program.run("set up")
    assert logged(program) == [*range(7), 2, 4, 6, 5, 0]
    with pytest.raises(wp.PlanError, match=r"no batch named 'c'; it has \['set up', 'a', 'b'\]"):
        program.run("c")
    with pytest.raises(wp.PlanError, match="index of batch 'a' is 3, and the limit is 2"):
        program.run("a", 3)

    passes = (wp.batch("a", range(1)) + wp.batch("b", range(1, 2))).repeat(3, 2)
    program = device.load(wp.Plan(wp.repeat(6, record), passes).realize("sm_86"))
    program.run(index=1)
    assert logged(program) == [2, 3]


@pytest.mark.parametrize("ring_entries", [4, 16])
def test_more_batches_than_the_ring_holds(record, ring_entries):
    image = wp.Plan(wp.repeat(100, record), wp.batch("step", range(1)).repeat(100, 1)).realize("sm_86")
    with wp.Device(SoftwareDevice("sm_86", ring_entries=ring_entries)) as device:
        program = device.load(image)
        submissions = [program.submit(), *(program.submit("step", index) for index in range(40))]
        submissions[20].wait()
        assert submissions[0].done
        assert logged(program) == [*range(100), *range(40)]


def test_a_change_never_disturbs_a_submission_in_flight(record, device):
    value = wp.Scalar("value", np.int64)
    image = wp.Plan(wp.repeat(2, lambda i: record(value * 10 + i))).realize("sm_86")
    program = device.load(image)
    sharing = device.load(image, bind={"log": program["log"]})
    for number in (1, 2):
        program["value"] = number
        last = program.submit()
    sharing["log"][1] = -1
    assert last.done and logged(program) == [-1, 11, 20, 21]


def test_a_scalar_index_is_checked_when_it_is_set(probes, device):
    cache, pos, lane = (
        wp.Buffer("cache", np.float32, (8, 2)),
        wp.Scalar("pos", np.int32),
        wp.Scalar("lane", np.int8),
    )
    store = probes["store_float"].launch
    schedule = wp.repeat(2, lambda i: store(i + 1, cache[pos + i - 1, 0], grid=1, block=1))
    program = device.load(
        wp.Plan(schedule + store(9.0, cache.reshape(-1)[2 * pos + lane], grid=1, block=1)).realize("sm_86")
    )
    for wrong in (0, 8):
        with pytest.raises(
            wp.PlanError, match=f"'pos' is {wrong}, which takes index 0 of buffer 'cache' .* 1 to 7"
        ):
            program["pos"] = wrong
    program["pos"], program["lane"] = 7, 2
    with pytest.raises(wp.PlanError, match="'pos' is 7 and scalar 'lane' is 2"):
        program.run()
    program["lane"] = -13
    program.run()
    assert program["cache"].get().tolist() == [[0, 9], *[[0, 0]] * 5, [1, 0], [2, 0]] and program["pos"] == 7


def test_bound_buffers_are_shared_and_outlive_their_program(basics, device):
    first = device.load(layers(basics, DATA).realize("sm_86"))
    second = device.load(layers(basics).realize("sm_86"), bind={"x": first["x"], "y": first["x"][11]})
    first.close()
    del first
    gc.collect()
    device.load(layers(basics).realize("sm_86"))
    second["rate"] = 1
    second.run()
    assert np.array_equal(second["x"].get()[11], 2 * DATA.sum(axis=0))
    with pytest.raises(wp.PlanError, match=r"'y' is float32\[1024\], and was bound to"):
        device.load(second.image, bind={"y": second["x"]})
    with wp.open_device("software") as other, pytest.raises(wp.PlanError, match="on another device"):
        other.load(second.image, bind={"x": second["x"]})


def test_memory_comes_back_when_a_program_is_dropped(basics, device):
    image = layers(basics).realize("sm_86")
    assert {device.load(image)["x"].address for _ in range(4)} == {image.layout.buffers["x"]}


@pytest.mark.parametrize(
    "layout",
    [wp.Layout(), wp.Layout(program_base=0x100, qmd_base=0x10_0000, buffers={"out": 0x7000_0000_0100})],
)
@pytest.mark.filterwarnings("ignore:the layout pins")
def test_everything_that_holds_an_address_moves_to_another_card(probes, target, layout):
    out, x, y = (
        wp.Buffer("out", np.int32, 2),
        wp.Buffer("x", np.float32, 32, 1e6),
        wp.Buffer("y", np.float32, 32),
    )
    harmonics = wp.load(FIXTURES / "kernels" / f"harmonics.{target}.cubin")["harmonics"]
    schedule = (
        probes["pick"].launch(np.arange(10, 18, dtype=np.int32).tobytes(), 5, out[0], grid=1, block=1)
        + probes["through_stack"].launch(9, out[1], grid=1, block=1)
        + harmonics.launch(32, x, y, grid=1, block=32)
    )
    image = wp.Plan(schedule).realize(target, layout)
    expected = sum(np.sin((h + 1) * 1e6 + 0.75) / 2**h for h in range(4))
    with wp.Device(SoftwareDevice(target, sm_count=200)) as device:
        for program in [device.load(image), device.load(image)]:
            program.run()
            assert program["out"].get().tolist() == [15, 81]
            assert np.allclose(program["y"].get(), expected, atol=1e-5)


def test_an_image_too_large_for_the_device_is_refused_before_it_is_mapped(device):
    with pytest.raises(wp.DeviceError, match=r"needs 800,000,.* free"):
        device.load(wp.Plan(wp.declare(wp.Buffer("huge", np.uint8, 8 * 10**11))).realize("sm_86"))


def test_an_image_for_another_target_and_a_closed_device_are_refused(basics):
    with wp.open_device("software", "sm_121") as device:
        with pytest.raises(wp.PlanError, match="image is for sm_86, and the device is sm_121"):
            device.load(layers(basics).realize("sm_86"))
        program = device.load(layers(basics, DATA).realize("sm_121"))
        program["rate"], array = 1, program["y"]
        submission = program.submit()
    for use in (program.run, array.get, submission.wait, lambda: program.update({"rate": 2})):
        with pytest.raises(wp.DeviceError, match="closed"):
            use()


def test_a_fault_is_named_and_ends_what_was_submitted_after_it(basics, target):
    x, y = wp.Buffer("x", np.float32, (3, 100)), wp.Buffer("y", np.float32, 100)
    steps = wp.repeat(
        3, lambda i: basics["saxpy"].launch(99 + i, 1.0, x[0], y, grid=2, block=64, name="axpy")
    )
    with wp.open_device("software", target) as device:
        program = device.load(wp.Plan(steps, wp.batch("step", range(1)).repeat(3, 1)).realize(target))
        before, failing, after = program.submit("step", 0), program.submit(), program.submit("step", 1)
        before.wait()
        with pytest.raises(wp.DeviceFault) as raised:
            after.wait()
        fault = raised.value
        assert (fault.kind, fault.launch, fault.kernel) == ("out-of-bounds", 2, "saxpy")
        assert (fault.buffer, fault.offset, fault.block, fault.thread) == ("y", 400, (1, 0, 0), (36, 0, 0))
        word = basics["saxpy"].image(target).code[fault.pc : fault.pc + 16]
        assert "LDG" in fault.instruction and "LDG" in wp.disassemble(word, target)
        assert "launch 2 ('axpy')" in str(fault) and "last batch that finished: 'step' [1]" in str(fault)
        with pytest.raises(wp.DeviceFault):
            failing.wait()
        program.run("step", 1)


def test_a_fault_that_nobody_waited_for_is_not_lost(basics, device):
    y = wp.Buffer("y", np.float32, 8)
    program = device.load(wp.Plan(basics["saxpy"].launch(8, 1.0, None, y, grid=1, block=8)).realize("sm_86"))
    program.submit()
    with pytest.raises(wp.DeviceFault, match="out-of-bounds"):
        program["y"].get()
    assert program["y"].get().sum() == 0


def test_a_wait_has_a_deadline_and_ctrl_c_ends_it(probes, device):
    program = device.load(
        wp.Plan(probes["spin"].launch(wp.Buffer("flag", np.int32, 1), grid=1, block=1)).realize("sm_86")
    )
    with pytest.raises(wp.DeviceFault, match=r"within 0\.2 s") as raised:
        program.run(timeout=0.2)
    assert (raised.value.kind, raised.value.launch, raised.value.kernel) == ("timeout", 0, "spin")
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        program.run()
    program["flag"] = 1
    program.run()


@pytest.mark.parametrize(
    ("quantity", "value", "kind"),
    [
        ("registers", 8, "register-count"),
        ("barriers", 0, "barrier-count"),
        ("shared_bytes", 2048, "shared-out-of-bounds"),
        ("bank0_size", 0x160, "bank-size"),
        ("program_address", 0x50_0000_0000, "program-address"),
    ],
)
def test_a_corrupted_qmd_faults_by_name(basics, target, quantity, value, kind):
    a = wp.Buffer("a", np.float32, (16, 16))
    image = wp.Plan(
        basics["sgemm"].launch(16, 16, 16, a, a, wp.scratch("f4", 256), grid=1, block=(16, 16))
    ).realize(target)
    field = qmd_version(image.target)[quantity]
    word = int.from_bytes(image.qmd, "little") & ~field.mask | field.encode(value)
    with pytest.raises(wp.DeviceFault) as raised:
        wp.run(image.with_tables(qmd=word.to_bytes(len(image.qmd), "little")))
    assert (raised.value.kind, raised.value.launch) == (kind, 0)


def test_a_corrupted_pushbuffer_or_instruction_faults_by_name(record, target):
    image = wp.Plan(record(1)).realize(target)
    pushbuffer, program = bytearray(image.pushbuffer), bytearray(image.program)
    pushbuffer[608:612] = (0x5000_0000).to_bytes(4, "little")
    with pytest.raises(wp.DeviceFault) as raised:
        wp.run(image.with_tables(pushbuffer=pushbuffer))
    assert raised.value.kind == "unmapped-qmd"
    program[32:48] = b"\xff" * 16
    with pytest.raises(wp.DeviceFault) as raised:
        wp.run(image.with_tables(program=program))
    fault = raised.value
    assert (fault.kind, fault.launch, fault.kernel, fault.pc) == ("illegal-instruction", 0, "record", 32)
    assert fault.block == fault.thread == (0, 0, 0)


def test_only_branches_of_a_concurrent_may_overlap(probes, record):
    other = wp.Buffer("other", np.int64, 8)
    aside = probes["record"].launch(other, 5, grid=1, block=1)
    safe = record(1) + wp.concurrent([record(2) + record(3), aside]) + record(4)
    assert wp.run(wp.Plan(safe).realize("sm_86"), check=True)["log"][:5].tolist() == [4, 1, 2, 3, 4]
    racing = wp.Plan(wp.concurrent([record(1), record(2)]))
    with pytest.raises(wp.DeviceFault) as raised:
        wp.run(racing.realize("sm_86"), check=True)
    assert (raised.value.kind, raised.value.buffer) == ("launch-race", "log")
    chained = racing.realize("sm_86", dispatch="chained")
    assert wp.run(chained)["log"][:3].tolist() == [2, 1, 2]
    with pytest.raises(wp.DeviceFault, match="The waits of this dispatch kept them apart"):
        wp.run(chained, check=True)


def test_a_profile_times_every_launch_of_every_replay(basics, device):
    y = wp.Buffer("y", np.float32, 1 << 18)
    small, large = (basics["saxpy"].launch(n, 1.0, y, y, grid=n // 256, block=256) for n in (256, 1 << 18))
    plan = wp.Plan(small + large, wp.batch("both", range(2)).repeat(2))
    timings = device.load(plan.profiled().realize("sm_86")).profile()
    assert timings[["launch", "batch"]].tolist() == [(0, 0), (1, 0), (0, 1), (1, 1)]
    durations = timings["end"] - timings["start"]
    assert (
        0 < durations[0] == durations[2] < durations[1]
        and (timings["start"][1:] >= timings["end"][:-1]).all()
    )
    with pytest.raises(wp.PlanError, match="no timestamps"):
        device.load(plan.realize("sm_86")).profile()


def test_progress_counts_launches(record, device):
    program, seen = device.load(wp.Plan(wp.repeat(3000, record)).realize("sm_86")), []
    program.run(progress=seen.append)
    assert seen == sorted(seen) and seen[-1] == program.launches_in() == 3000
