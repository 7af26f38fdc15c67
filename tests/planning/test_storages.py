"""How buffers start, where they stand, and what saving and loading them costs."""

import tracemalloc

import numpy as np
import pytest

import wholeprog as wp

AT = 0x10_8000_0000
PINNED = wp.Layout(buffers={"y": AT})
Y = wp.Buffer("y", np.float32, 32)
PAIR = np.dtype([("tag", np.int16), ("weight", np.float32), ("rest", np.uint8, 5)])


def saved_and_loaded(schedule, path, layout=None):
    wp.Plan(schedule).realize("sm_86", layout).save(path)
    return wp.Image.load(path)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("float32", 1.5), ("bfloat16", -0.0), ("int8", -1), (PAIR, np.array((7, 2.5, range(5)), PAIR))],
)
def test_a_fill_value_is_stored_as_one_number(tmp_path, dtype, value):
    buffer = wp.Buffer("w", dtype, (1001, 1500), init=value)
    image = saved_and_loaded(wp.declare(buffer, wp.Buffer("none", dtype, 0, init=value)), tmp_path / "plan")
    assert (tmp_path / "plan").stat().st_size < 1000
    assert wp.run(image)["w"].tobytes() == np.full(buffer.shape, value, buffer.dtype).tobytes()


def test_a_fill_takes_no_host_memory_and_is_the_same_buffer_as_its_array():
    wp.Plan(wp.declare(*(wp.Buffer("huge", np.uint8, 1 << 36, init=1) for _ in range(2)))).realize("sm_86")
    ones = wp.Buffer("w", np.float32, 4, init=1)
    wp.Plan(wp.declare(ones, wp.Buffer("w", np.float32, 4, init=np.ones(4)))).realize("sm_86")
    with pytest.raises(wp.PlanError, match="different contents"):
        wp.Plan(wp.declare(ones, wp.Buffer("w", np.float32, 4, init=2))).realize("sm_86")


def test_loading_holds_one_copy_of_the_file(tmp_path):
    saved_and_loaded(
        wp.declare(wp.Buffer("w", np.int32, 2 << 20, init=np.arange(2 << 20))), tmp_path / "plan"
    )
    tracemalloc.start()
    try:
        wp.Image.load(tmp_path / "plan")
        assert tracemalloc.get_traced_memory()[1] < 1.2 * (tmp_path / "plan").stat().st_size
    finally:
        tracemalloc.stop()


def test_a_spill_inside_a_repeats_first_pass_saves_and_loads(basics, tmp_path):
    x, rate = wp.Buffer("x", np.float32, 32, init=1), wp.Scalar("rate", np.float32)
    one = basics["saxpy"].launch(32, rate, x, Y, grid=1, block=32)
    schedule = wp.repeat(2, lambda _: wp.repeat(12, lambda _: one) + one)
    image = saved_and_loaded(schedule, tmp_path / "plan", wp.Layout(program_capacity=4096))
    assert wp.run(image, {"rate": 1})["y"].tolist() == [26] * 32


@pytest.mark.parametrize("holder", ["argument", "last pass", "init"])
def test_a_pinned_buffer_with_a_raw_address_into_it_never_moves(basics, probes, tmp_path, holder):
    other = wp.Buffer("other", np.uint64, 2, init=[0, AT + 8] if holder == "init" else 0)
    schedule = {
        "argument": basics["saxpy"].launch(1, 1.0, np.uint64(AT + 4), Y, grid=1, block=1),
        "last pass": wp.repeat(3, lambda i: probes["record"].launch(other, i // 2 * AT, grid=1, block=1)),
        "init": wp.declare(other),
    }[holder]
    image = saved_and_loaded(schedule + wp.declare(Y), tmp_path / "plan", PINNED)
    with wp.open_device("software") as device:
        first = device.load(image)
        with pytest.raises(
            wp.PlanError, match=r"pins buffer 'y' at 0x1080000000, and .* holds a raw address"
        ):
            device.load(image)
        first.close()
        assert device.load(image)["y"].address == AT


def test_a_pinned_buffer_with_no_raw_address_moves_with_a_warning(probes):
    """The two int32 arguments look like its address, and are none."""
    out = wp.Buffer("y", np.int32, 2)
    image = wp.Plan(probes["store_pair"].launch(-(2**31), 0x10, out, grid=1, block=1)).realize(
        "sm_86", PINNED
    )
    with wp.open_device("software") as device:
        first = device.load(image)
        with pytest.warns(wp.PlanWarning, match=r"pins buffer 'y'.*leave it out of Layout"):
            second = device.load(image)
        second.run()
        assert (first["y"].get().tolist(), second["y"].get().tolist()) == ([0, 0], [-(2**31), 0x10])
