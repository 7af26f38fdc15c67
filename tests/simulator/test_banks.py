"""Bank conflicts are counted as NVIDIA's programming guide describes them, and cost modelled time."""

from functools import cache

import numpy as np
import pytest

import wholeprog as wp
from tests.support.rig import Rig
from wholeprog import analysis

SOURCE = """
template <typename T>
__device__ void gather(const int* places, T* out) {
    __shared__ T tile[1100];
    out[threadIdx.x] = tile[places[threadIdx.x] + blockIdx.x % 4];
    __syncwarp();
    tile[threadIdx.x] = out[32];
}
#define GATHER(bytes, T) __global__ void gather##bytes(const int* places, T* out) { gather(places, out); }
GATHER(1, char) GATHER(4, int) GATHER(8, int2) GATHER(16, int4)

template <int padding>
__device__ void transpose(const float* in, float* out) {
    __shared__ float tile[32][32 + padding];
    int x = threadIdx.x, y = threadIdx.y;
    tile[y][x] = in[1024 * blockIdx.x + 32 * y + x];
    __syncthreads();
    out[1024 * blockIdx.x + 32 * y + x] = tile[x][y];
}
__global__ void conflicting(const float* in, float* out) { transpose<0>(in, out); }
__global__ void padded(const float* in, float* out) { transpose<1>(in, out); }
"""
LANES = np.arange(32, dtype=np.int32)
CASES = {
    "neighbours": (4, LANES, 0),
    "a broadcast": (4, 0 * LANES, 0),
    "any permutation": (4, LANES * 7 % 32, 0),
    "every other word": (4, 2 * LANES, 1),
    "an odd stride": (4, 33 * LANES, 0),
    "a column": (4, 32 * LANES, 31),
    "two words of a bank": (4, LANES // 16 * 32, 1),
    "bytes of one word": (1, LANES, 0),
    "bytes, a column": (1, LANES % 8 * 128, 7),
    "bytes that may share a bank": (1, LANES // 16 * 129, 1),
    "8 bytes, neighbours": (8, LANES, 0),
    "8 bytes, every other": (8, 2 * LANES, 2),
    "16 bytes, neighbours": (16, LANES, 0),
    "16 bytes, a column": (16, 8 * LANES, 28),
}


@cache
def kernels():
    return wp.compile(SOURCE)


def gather(rig, size, places, grid):
    out = rig.array(np.zeros((33, size), np.uint8))
    rig.run(kernels()[f"gather{size}"], rig.array(places), out, grid=grid)


@pytest.mark.parametrize("case", CASES)
def test_conflicts_are_counted(case):
    (size, places, conflicts), rig, seen = CASES[case], Rig("sm_86"), []
    rig.device.observe(lambda qmd, counters: seen.append(counters.bank_conflicts))
    gather(rig, size, places, grid=1)
    assert seen == [conflicts]


@pytest.mark.parametrize(
    "case",
    [
        pytest.param("a column", marks=pytest.mark.long),
        "bytes that may share a bank",
        pytest.param("16 bytes, a column", marks=pytest.mark.long),
    ],
)
def test_compiled_code_is_charged_for_the_same_conflicts(compile_after, case):
    times = set()
    for entries in (1 << 30, 20):
        compile_after(entries)
        rig = Rig("sm_86", sm_count=1, cores=1)
        gather(rig, *CASES[case][:2], grid=200)
        times.add(int(rig.semaphore[1]))
    assert len(times) == 1


@pytest.mark.parametrize("target", ["sm_86", pytest.param("sm_121", marks=pytest.mark.long)])
def test_a_profile_ranks_a_conflict_behind_its_cure(target):
    source, out = (wp.Buffer(name, np.float32, (64, 32, 32)) for name in ("in", "out"))
    slow, quick = (
        kernels()[name].launch(source, out, grid=64, block=(32, 32)) for name in ("conflicting", "padded")
    )
    with wp.open_device("software", target) as device:
        rows = analysis.profile(device.load(wp.Plan(quick + slow).profiled().realize(target))).by("kernel")
    assert [(row.name, row.bank_conflicts) for row in rows] == [("conflicting", 64 * 32 * 31), ("padded", 0)]
    assert rows[0].seconds > 1.1 * rows[1].seconds
