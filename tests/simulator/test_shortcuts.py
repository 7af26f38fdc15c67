"""Ramps in compiled code, and launches that native code runs in series, change the speed and nothing else."""

from functools import cache

import numpy as np
import pytest

import wholeprog as wp
from tests.support.rig import WAIT, Rig, send
from wholeprog.simulator.engine import series

SOURCE = """
// Sums, products and shifts of a thread's index, some of which wrap in the middle of a warp.
__global__ void indices(long long* out, int start, int pitch, long long wide) {
    int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    unsigned x = threadIdx.x + (blockIdx.x % 7 == 6 ? start : 5), y = threadIdx.y * pitch;
    long long* row = out + 5 * (64 * blockIdx.x + thread);
    row[0] = (int)x * 12ll + wide;
    row[1] = x * 8ull + wide - (int)y;
    row[2] = (int)(x - 3 * threadIdx.y) >> 30;
    row[3] = (wide + x << 3) + (x >> 28);
    row[4] = wide - (int)(x << 2) + 2 * (x < start + 20u) + ((int)x >= (int)wide);
}

__global__ void step(unsigned* state, int* out, int place, int rounds) {
    for (int round = 0; round < rounds; round++) *state = *state * *state + place;
    out[place] = clock();
}
"""


@cache
def kernels():
    return wp.compile(SOURCE)


def expected_indices(block, start, pitch, wide, blocks):
    thread = np.tile(np.arange(64), blocks)
    tx, ty = thread % block[0], thread // block[0] % block[1]
    x = (tx + np.where(np.repeat(np.arange(blocks), 64) % 7 == 6, start, 5)) % 2**32

    def signed(values):
        return values.astype(np.int32).astype(np.int64)

    columns = [
        signed(x) * 12 + wide,
        x * 8 + wide - signed(ty * pitch),
        signed(x - 3 * ty) >> 30,
        (wide + x << 3) + (x >> 28),
        wide - signed(x << 2) + 2 * (x < (start + 20) % 2**32) + (signed(x) >= signed(np.array(wide))),
    ]
    return np.stack(columns, axis=1)


@pytest.mark.parametrize("target", ["sm_121", pytest.param("sm_86", marks=pytest.mark.long)])
@pytest.mark.parametrize("first", [(64, 1, 1), pytest.param((16, 4, 1), marks=pytest.mark.long)])
def test_ramps_are_right_where_lanes_wrap_and_in_blocks_of_another_shape(compile_after, target, first):
    programs, rig, blocks = compile_after(20), Rig(target, cores=1), 70
    cases = [(first, 0, 1 << 20)]
    cases += [(first, start, 77) for start in (-9, 2**31 - 9, 2**30 - 9, 2**29 - 9, 2**28 - 9)]
    cases += [(first, 0, wide) for wide in (2**32 - 100, 2**32 - 12, 2**29 - 12, 30, -70)]
    for block, start, wide in [*cases, ((8, 4, 2), -3, 2**32 - 100)]:
        out = rig.array(np.zeros((64 * blocks, 5), np.int64))
        rig.run(kernels()["indices"], out, start, 1000, np.int64(wide), grid=blocks, block=block)
        np.testing.assert_array_equal(out, expected_indices(block, start, 1000, wide, blocks))
    assert any(program.tiering._chunks for program in programs)


@pytest.fixture
def in_series(monkeypatch):
    """How many launches each native series has run."""
    counts, run = [], series.SeriesRunner.run

    def counting(self, *arguments):
        core = run(self, *arguments)
        counts.append(self.state.ended)
        return core

    monkeypatch.setattr(series, "_WORTH_COMPILING", 0)
    monkeypatch.setattr(series.SeriesRunner, "run", counting)
    return counts


def steps(count, size=None):
    """Every hundredth launch is too long for a series."""
    state, out = wp.Buffer("state", np.uint32, 1), wp.Buffer("out", np.int32, size or count)
    launch = kernels()["step"].launch
    return wp.repeat(count, lambda i: launch(state, out, i, 1 + i % 100 // 99 * 100_000, grid=1, block=1))


@pytest.mark.parametrize("dispatch", ["v1", "graph"])
def test_a_series_gives_the_same_results_and_modelled_times(in_series, dispatch):
    image = wp.Plan(steps(300)).realize("sm_121", dispatch=dispatch)
    quick, one_by_one = wp.run(image), wp.run(image, check=True)
    assert sum(in_series) > 250
    for name in ("state", "out"):
        np.testing.assert_array_equal(quick[name], one_by_one[name])


@pytest.mark.parametrize("dispatch", ["v1", "graph"])
def test_a_fault_in_a_series_names_its_launch(in_series, dispatch):
    with pytest.raises(wp.DeviceFault, match="out-of-bounds") as caught:
        wp.run(wp.Plan(steps(80, size=57)).realize("sm_86", dispatch=dispatch))
    assert (caught.value.launch, sum(in_series) > 40) == (57, True)


def test_a_launch_in_a_series_may_not_write_its_own_qmd(in_series):
    rig = Rig("sm_86")
    state, slots = rig.array(np.zeros(1, np.uint32)), rig.array(np.zeros((12, 64), np.int32))
    for index, slot in enumerate(slots):
        place = 64 * index + 63 if index == 8 else 64 * 11 + 63
        descriptor = rig.descriptor(kernels()["step"], state, slots, place, 1, block=1)
        slot[:] = np.frombuffer(rig.device._memory.view(rig.qmd(descriptor), 256), np.int32)
    fault = rig.submit(b"".join(send(slots.address + 256 * index) + WAIT for index in range(10)))
    assert (fault.kind, fault.qmd, sum(in_series)) == ("stale-qmd", slots.address + 256 * 8, 6)
