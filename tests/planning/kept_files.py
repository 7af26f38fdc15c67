"""The plan in fixtures/wplan/v2.*.wplan, which between them use every extension and every kind of step.

`python -m tests.planning.kept_files` wrote them. Once version 2 is released, they stay as they are.
"""

import dataclasses

import numpy as np

import wholeprog as wp
from tests.support.toolkit import FIXTURES
from wholeprog import plan as typed
from wholeprog.realize import realize

SOURCE = r"""
#line 1 "/kept.cu"
__device__ float twice(float x) { return 2 * x; }
__global__ void add(float* y, const float* x, int n, float rate) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += rate * twice(x[i]);
}
__global__ void tick(int* count, int* done) { *done = ++*count >= 3; printf("tick %d\n", *count); }
__global__ void mark(int* marks, int value) { marks[blockIdx.x] += value; }
"""


def image(target, dispatch, capacity):
    kernels = wp.compile(SOURCE, options="-lineinfo")
    x, y = wp.Buffer("x", np.float32, (3, 64), init=1.5), wp.Buffer("y", np.float32, (3, 64))
    count, done = wp.Buffer("count", np.int32, 1), wp.Buffer("done", np.int32, 1)
    marks, n = wp.Buffer("marks", np.int32, (3, 4)), wp.Scalar("n", np.int32, least=1, most=64)
    row, shifts = wp.temporary(np.float32, 64, "row"), wp.table([2, 0, 1])

    def add(i):
        source = wp.reads(x[shifts[i]])
        return kernels["add"].launch(wp.updates(y[i]), source, n, i + 1, grid=(n + 31) // 32, block=32)

    def mark(where, value, **options):
        return kernels["mark"].launch(marks[where], value, block=1, **options)

    schedule = (
        wp.repeat(n % 4, add, most=3)
        + wp.repeat(100, lambda _: kernels["tick"].launch(count, done, grid=1, block=1), until=done)
        + wp.when(done, wp.fill(row, 7) + wp.copy(row, y[2]), wp.fill(y, -1))
        + wp.concurrent([mark(0, wp.minimum(n, 9), grid=wp.indirect(count, most=4)), mark(1, 5, grid=2)])
        + mark(2, 1, grid=4, cooperative=True)
    )
    plan = wp.Plan(schedule).bind(
        target, wp.Layout(program_capacity=capacity, buffers={"marks": 0x20_0000_0000})
    )

    # Only the typed layer makes a table that sets a word on some passes.
    last = plan.launches.parts[-1]
    frame = [typed.Adjustment(typed.EveryBlock(), typed.argument_offset(target, 1), 100, 4)]
    again = typed.Repeat(3, typed.Table.of_frames([[], frame, []]), last)
    fields = {each.name: getattr(plan, each.name) for each in dataclasses.fields(plan)}
    regions = fields.pop("placement").regions
    return realize(
        typed.TypedPlan(**{**fields, "regions": regions, "launches": plan.launches + again}), dispatch
    )


if __name__ == "__main__":
    for options in (("sm_86", "v1", 12288), ("sm_121", "graph", None)):
        image(*options).save(FIXTURES / "wplan" / f"v2.{options[0]}.wplan")
