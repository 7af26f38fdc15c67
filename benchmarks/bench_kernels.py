"""The catalog's traffic, coalescing, FFMA share, bank conflicts and spills, and the speed of decoding.

Traffic is every 32-byte sector that a warp asks for, in all launches of a call, as if there were no cache.
The least possible is each operand's bytes, once. Each call's answer is checked first.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from threadpoolctl import threadpool_limits

import wholeprog as wp
from benchmarks.harness import Row, best_of, seconds
from tests.support.catalog import Case, Out
from tests.support.catalog.cases import case_for
from wholeprog import kernels
from wholeprog.kernels.saved import launched_variants

TARGETS = ("sm_86", "sm_121")
SECTOR_BYTES = 32
MOST_TRAFFIC = 1.1
MILLION = 1 << 20

# Operation, dtype, shape and the case's flavour.
STREAMING = [
    *((name, "float32", (MILLION,), 0) for name in ("add", "gelu", "swiglu", "copy", "philox")),
    ("multiply", "float16", (MILLION,), 0),
    ("relu", "float64", (MILLION,), 0),
    ("bias_activation", "float32", (1024, 1024), 0),
    ("outer", "float32", (1024, 1024), 0),
    ("sum", "float32", (MILLION, 1, 1), 0),
    ("sum", "float32", (1024, 1, 1024), 0),
    ("sum", "float32", (MILLION // 4, 1, 3), 0),
    ("dot", "float32", (MILLION, 1), 0),
    ("transpose", "float32", (1024, 1024, 1), 0),
    ("matvec", "float32", (3072, 768), 0),
    ("vecmat", "float32", (768, 3072), 0),
    ("attention", "float32", (12, 1, 1024, 64), 8),
    ("softmax", "float32", (1024, 1024), 0),
    ("log_softmax", "float16", (128, 8192), 0),
    ("layer_norm", "float32", (1024, 1024), 0),
    ("layer_norm", "float32", (256, 4096), 1),
    ("residual_rms_norm", "float32", (1024, 1024), 0),
    ("prefix_sum", "float32", (MILLION, 1, 1), 0),
    ("filter_nonzero", "float32", (MILLION,), 2),
    ("histogram", "int32", (MILLION, 256), 0),
    ("gather", "float32", (4096, 4096, 256), 0),
    ("stencil", "float32", (1024, 1024, 3, 3, 1), 0),
]
# These read something again and leave it to the cache, which the counters do not model. They have no bound.
REREADING = [
    ("layer_norm", "float32", (256, 4096), 0),  # the weight and bias, for each row of more than 4 KiB
    ("softmax", "float32", (16, 50_256), 0),  # a row that shared memory cannot hold
    ("blur", "uint8", (1024, 1024, 3, 3, 1), 0),  # the borders of its tiles
]
DECODER_LAYER = [
    (576, 576),
    (192, 576),
    (192, 576),
    (576, 576),
    (1536, 576),
    (1536, 576),
    (576, 1536),
]  # SmolLM2-135M's
DECODER_LAYERS = 10
WARMING_RUNS = 15  # until the software device has compiled every hot path


@dataclass(frozen=True)
class Measured:
    counters: list
    spilled_bytes: int

    def total(self, *fields: str) -> int:
        return sum(getattr(launch, field) for launch in self.counters for field in fields)

    @property
    def moved(self) -> int:
        return SECTOR_BYTES * self.total("sectors_read", "sectors_written")

    @property
    def asked(self) -> int:
        return self.total("global_bytes_read", "global_bytes_written")

    def share(self, opcode: str) -> float:
        executed = sum(sum(launch.opcodes.values()) for launch in self.counters)
        return sum(launch.opcodes.get(opcode, 0) for launch in self.counters) / executed


def measure(operation: str, case: Case, target: str) -> Measured:
    function = getattr(kernels, operation)
    with wp.open_device("software", target) as device:
        schedule = case.verify(function, device)
        counters = case.counters(function, device)
    stacks = sum(variant.kernel.image(target).stack for variant in launched_variants(schedule))
    return Measured(counters, stacks + sum(launch.local_bytes for launch in counters))


def plain_matmul(size: int) -> Case:
    a, b = np.random.default_rng(8).standard_normal((2, size, size), np.float32)
    return Case(a, b, Out(a.dtype, a.astype(float) @ b), ulps=16)


def decoding(dtype: str) -> Row:
    """The host's time for some layers' matrix-vector products, with more weights than its caches hold."""
    rng = np.random.default_rng(8)
    matrices = [rng.standard_normal(shape, np.float32) for shape in DECODER_LAYER * DECODER_LAYERS]
    vector = rng.standard_normal(max(map(max, DECODER_LAYER)), np.float32)
    x, out = (wp.Buffer(name, dtype, vector.shape, init=vector) for name in ("x", "out"))
    steps = [
        kernels.matvec(
            wp.Buffer(f"w{at}", dtype, each.shape, init=each), x[: each.shape[1]], out[: len(each)]
        )
        for at, each in enumerate(matrices)
    ]
    # Idle BLAS threads spin, which would count as numpy's CPU time.
    with wp.open_device("software", TARGETS[0]) as device, threadpool_limits(1):
        program = device.load(wp.Plan(wp.sequence(steps)).realize(TARGETS[0]))
        for _ in range(WARMING_RUNS):
            program.run()
        ours, theirs = best_of(
            program.run, lambda: [each @ vector[: each.shape[1]] for each in matrices], repeats=15
        )
    detail = f"{seconds(ours)} of CPU against {seconds(theirs)} for numpy in float32"
    return Row(
        f"matvec {dtype} of a decoder, on the software device", ours / theirs, "x numpy", detail, at_most=3
    )


def rows() -> Iterator[Row]:
    everything, conflicts = [], []

    def traffic(operation: str, dtype: str, shape: tuple[int, ...], flavour: int, bound: float | None) -> Row:
        case = case_for(operation, dtype, shape, flavour)
        least = sum(array.nbytes for array in case.bound()[2].values())
        runs = [measure(operation, case, target) for target in TARGETS]
        everything.extend(runs)
        conflicts.extend(run.total("bank_conflicts") for run in runs if operation != "histogram")
        moved = max(run.moved for run in runs)
        name = f"{operation} {dtype} {'x'.join(map(str, shape))}: {'traffic' if bound else 'with re-reads'}"
        return Row(
            name, moved / least, "x least", f"{moved:,} bytes against {least:,}; the worse target", bound
        )

    yield from (traffic(*call, MOST_TRAFFIC) for call in STREAMING)
    waste = max(run.moved / run.asked for run in everything)
    yield Row(
        "coalescing: sector bytes over bytes asked for",
        waste,
        "x",
        "the worst call above",
        at_most=MOST_TRAFFIC,
    )
    yield from (traffic(*call, None) for call in REREADING)

    for target in TARGETS:
        run = measure("matmul", plain_matmul(512), target)
        everything.append(run)
        conflicts.append(run.total("bank_conflicts"))
        detail = kernels.select("matmul", np.float32, (512, 512, 512)).name
        yield Row(
            f"matmul float32 512^3 on {target}: FFMA", 100 * run.share("FFMA"), "%", detail, at_least=70
        )
    detail = f"stack and local traffic of {len(everything)} calls"
    yield Row("spills", sum(run.spilled_bytes for run in everything), "bytes", detail, at_most=0)
    yield Row(
        "bank conflicts",
        sum(conflicts),
        "replays",
        "the calls above, but for the histogram's bins",
        at_most=0,
    )
    yield from map(decoding, ("float32", "bfloat16"))
