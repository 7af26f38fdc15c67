"""One small plan for each kind of schedule. After a deliberate change: python -m tests.planning.goldens"""

import numpy as np

import wholeprog as wp
from tests.support.golden_text import write_golden
from tests.support.toolkit import FIXTURES, MAIN_TARGETS


def cases(target):
    """Each name's plan, and its options for `realize`."""
    basics, harmonics = (
        wp.load(FIXTURES / "kernels" / f"{name}.{target}.cubin") for name in ("basics", "harmonics")
    )
    x, y = wp.Buffer("x", np.float32, (6, 256)), wp.Buffer("y", np.float32, 256)
    rate, row = wp.Scalar("rate", np.float32), wp.Scalar("row", np.int32)

    def saxpy(source, a=2.0, n=256):
        return basics["saxpy"].launch(n, a, source, y, grid=2, block=128)

    product = basics["sgemm"].launch(
        16, 16, 16, x[0], x[1], y, grid=(1, 1, 1), block=(16, 16), name="product"
    )
    layers, rates = wp.repeat(4, lambda i: saxpy(x[i])), wp.table([0.5, 0.25, -1.0])
    z, flag, sizes = (
        wp.Buffer("z", np.float32, 256),
        wp.Buffer("flag", np.int32, 1),
        wp.Buffer("sizes", np.int32, 1),
    )
    partial, n = wp.temporary(np.float32, 256, "partial"), wp.Scalar("n", np.int32, least=0, most=256)
    diamond = wp.fill(partial, 1.5) + saxpy(x[0]) + wp.copy(partial, z) + saxpy(z)
    decided = (
        wp.repeat(
            100,
            lambda i: basics["saxpy"].launch(n, 2.0, x[0], y, grid=(n + 127) // 128, block=128),
            until=flag,
        )
        + wp.when(flag, wp.repeat(n % 4, lambda i: saxpy(x[i]), most=3), saxpy(z))
        + basics["saxpy"].launch(256, 2.0, z, y, grid=wp.indirect(sizes, most=2), block=128)
    )
    return {
        "empty": (wp.Plan(wp.sequence([])), {}),
        "one": (wp.Plan(saxpy(x[0])), {}),
        "append": (wp.Plan(saxpy(x[1]) + product + saxpy(x[2])), {}),
        "module-data": (
            wp.Plan(harmonics["harmonics"].launch(256, x[0], y, grid=8, block=32, shared=64)),
            {},
        ),
        "scalars": (wp.Plan(saxpy(x[row], rate)), {}),
        "unchanged": (wp.Plan(wp.repeat(3, lambda i: saxpy(x[0]))), {}),
        "affine": (wp.Plan(layers), {}),
        "quotient-remainder": (wp.Plan(wp.repeat(5, lambda i: saxpy(x[i % 2], n=256 - i // 2))), {}),
        "table": (wp.Plan(wp.repeat(3, lambda i: saxpy(x[0], rates[i]))), {}),
        "nested": (
            wp.Plan(wp.repeat(2, lambda i: product + wp.repeat(3, lambda j: saxpy(x[3 * i + j])))),
            {},
        ),
        "concurrent": (wp.Plan(wp.concurrent([saxpy(x[0]) + saxpy(x[1]), product]) + product), {}),
        "spilled": (wp.Plan(layers), {"layout": wp.Layout(program_capacity=2048)}),
        "chained": (wp.Plan(layers, wp.batch("half", range(2)).repeat(2, 2)), {"dispatch": "chained"}),
        "batches": (
            wp.Plan(layers, wp.batch("ends", range(3, 4), range(1)) + wp.batch("middle", range(1, 3))),
            {},
        ),
        "replayed": (wp.Plan(layers, wp.batch("all", range(4)).repeat(2)), {}),
        "strided": (wp.Plan(layers, wp.batch("step", range(1)).repeat(4, reference_stride=1)), {}),
        "profiled": (wp.Plan(layers).profiled(), {}),
        "graph": (wp.Plan(diamond), {"dispatch": "graph"}),
        "decided": (wp.Plan(decided), {"dispatch": "graph"}),
    }


def golden_path(target, name):
    return FIXTURES / "golden" / target / f"{name}.txt"


if __name__ == "__main__":
    for each in MAIN_TARGETS:
        for name, (plan, options) in cases(each).items():
            write_golden(golden_path(each, name), plan.realize(each, **options))
