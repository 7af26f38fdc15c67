"""A profile follows what really ran: passes that a flag ended, branches, and grids worked out on the way."""

import numpy as np
import pytest

import wholeprog as wp
from wholeprog import analysis

SOURCE = """
__global__ void add(float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += 1;
}
__global__ void tick(int* count, int* flag) { *flag = ++*count >= 3; }
__global__ void never(int* count) { *count = -1; }
__global__ void spread(float* y) { y[blockIdx.x] *= 3; }
"""


@pytest.mark.parametrize("dispatch", ["v1", "graph"])
@pytest.mark.parametrize("n", [0, 500])
def test_steps_that_are_decided_during_the_run(dispatch, n):
    module, size = wp.compile(SOURCE), wp.Scalar("n", np.int32)
    y, grid = wp.Buffer("y", np.float32, 1000), wp.Buffer("grid", np.int32, 1, [5])
    count, flag = wp.Buffer("count", np.int32, 1), wp.Buffer("flag", np.int32, 1)
    add = module["add"].launch(y, size, grid=(size + 255) // 256, block=256)
    loop = wp.repeat(100, lambda _: add + module["tick"].launch(count, flag, grid=1, block=1), until=flag)
    spread = module["spread"].launch(y, grid=wp.indirect(grid, most=9), block=1)
    plan = wp.Plan(loop + wp.when(flag, spread, module["never"].launch(count, grid=1, block=1)))
    with wp.open_device("software", "sm_86") as device:
        program = device.load(plan.profiled().realize("sm_86", dispatch=dispatch))
        program.update({"n": n})
        rows = {row.name: row for row in analysis.profile(program).by("kernel")}
    assert "never" not in rows
    assert [rows[name].runs for name in ("add", "tick", "spread")] == [3, 3, 1]
    assert (rows["add"].estimate.flops, rows["add"].grid[0]) == (3 * n, -(-n // 256))
    assert (rows["spread"].estimate.flops, rows["spread"].grid) == (5, (5, 1, 1))
