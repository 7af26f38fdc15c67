"""A launch's footprint is exact to the byte, whatever the pattern of its addresses."""

from functools import cache

import numpy as np
import pytest

import wholeprog as wp
from tests.support.rig import Rig, send
from wholeprog.simulator import SoftwareDevice

SOURCE = """
template <typename T>
__device__ void scatter(const int* places, const T* in, T* out, int* counts) {
    int place = places[blockIdx.x * blockDim.x + threadIdx.x];
    if (place < 0) return;
    out[place] = in[place];
    atomicAdd(counts + place % 7 * 2, place);
}
#define SCATTER(bytes, T) \\
    __global__ void scatter##bytes(const int* p, const T* in, T* out, int* c) { scatter(p, in, out, c); }
SCATTER(1, char) SCATTER(4, int) SCATTER(16, int4)

__global__ void meet(volatile int* mine, volatile int* theirs, int* before, int* after) {
    *before = 1;
    *mine = 1;
    while (!*theirs) {}
    *after = 1;
}
"""
READ, WRITE, ATOMIC = range(3)


@cache
def kernels():
    return wp.compile(SOURCE)


def recording(rig):
    seen = {}
    rig.device.on_footprint(lambda qmd, grid_id, ranges: seen.update({qmd: ranges}))
    return seen


def spans(ranges, kind):
    return ranges[ranges["kind"] == kind][["start", "stop"]].tolist()


def merged(*accesses):
    """The ranges of (addresses, size) pairs, worked out a byte at a time."""
    touched = {int(start) + byte for starts, size in accesses for start in starts for byte in range(size)}
    starts = sorted(each for each in touched if each - 1 not in touched)
    return list(zip(starts, sorted(each + 1 for each in touched if each + 1 not in touched), strict=True))


@pytest.mark.parametrize("size", [1, 4, pytest.param(16, marks=pytest.mark.long)])
@pytest.mark.parametrize("pattern", ["all", "most", "shuffled", "repeated"])
def test_a_footprint_has_exactly_the_bytes_that_were_touched(size, pattern):
    rig, rng, count = Rig("sm_121", check=True), np.random.default_rng(size), 4352
    places = {
        "all": np.arange(count) + 3,
        "most": np.where(rng.random(count) < 0.9, np.arange(count), -1),
        "shuffled": rng.permutation(2 * count)[:count],
        "repeated": np.arange(count) // 5 * 2,
    }[pattern]
    places, counts = rig.array(places.astype(np.int32)), rig.array(np.zeros(16, np.int32))
    source, out = (rig.array(np.zeros((2 * count, size), np.uint8)) for _ in range(2))
    seen, used = recording(rig), np.asarray(places[places >= 0], np.int64)
    for _ in range(2):
        rig.run(kernels()[f"scatter{size}"], places, source, out, counts, grid=count // 128, block=128)
    assert len(seen) == 2
    for ranges in seen.values():
        assert spans(ranges, READ) == merged(
            ([places.address], 4 * count), (source.address + size * used, size)
        )
        assert spans(ranges, WRITE) == merged((out.address + size * used, size))
        assert spans(ranges, ATOMIC) == merged((counts.address + used % 7 * 8, 4))


def test_launches_that_take_turns_keep_their_own_footprints():
    rig = Rig("sm_121", check=True)
    words, seen = [rig.array(np.zeros(1, np.int32)) for _ in range(6)], recording(rig)
    parts = [(words[0], words[1], words[2], words[3]), (words[1], words[0], words[4], words[5])]
    qmds = [rig.qmd(rig.descriptor(kernels()["meet"], *part, block=1)) for part in parts]
    assert rig.submit(b"".join(map(send, qmds))) is None
    for qmd, (mine, theirs, before, after) in zip(qmds, parts, strict=True):
        assert spans(seen[qmd], READ) == merged(([theirs.address], 4))
        assert spans(seen[qmd], WRITE) == merged(([mine.address, before.address, after.address], 4))


def test_footprints_need_the_checks():
    with pytest.raises(wp.DeviceError, match="check=True"):
        SoftwareDevice("sm_86").on_footprint(print)
