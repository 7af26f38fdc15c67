"""The software device beside the same algorithms in C, and what a launch and a first result cost."""

from __future__ import annotations

import ctypes
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

import wholeprog as wp
from benchmarks.harness import Row, best_of, seconds
from wholeprog.simulator import SoftwareDevice

HERE = Path(__file__).parent
KERNELS = HERE.parent / "fixtures" / "kernels"
TARGETS = ("sm_86", "sm_121")
ELEMENTS, SIZE, ROWS, COLUMNS, SIDE = 1 << 20, 256, 3072, 768, 1024
WIDE_ROWS = 50_000  # of COLUMNS floats: 154 MB, which no cache holds
LAUNCHES = 100_000
WARM_UP_SECONDS = 1.0  # for the second tier to compile what is hot
REPEATS = 15

SOURCE = """
__global__ void wide_matvec(int rows, int columns, const float4* matrix, const float4* x, float* y) {
    int row = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32;
    if (row >= rows) return;
    float sum = 0;
    for (int i = lane; i < columns / 4; i += 32) {
        float4 w = matrix[(long)row * (columns / 4) + i], v = x[i];
        sum += w.x * v.x + w.y * v.y + w.z * v.z + w.w * v.w;
    }
    for (int distance = 16; distance; distance /= 2) sum += __shfl_down_sync(~0u, sum, distance);
    if (lane == 0) y[row] = sum;
}

// `in` has a border of one element.
__global__ void stencil(int side, const float* in, float* out) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    int pitch = side + 2;
    if (x >= side || y >= side) return;
    const float* centre = in + (y + 1) * pitch + x + 1;
    out[y * side + x] = centre[-pitch] + centre[-1] + centre[1] + centre[pitch] - 4 * centre[0];
}
"""

FIRST_RESULT = """
import sys, time, numpy as np, wholeprog as wp
x, y = wp.Buffer("x", np.float32, 1024, init=None), wp.Buffer("y", np.float32, 1024)
launch = wp.load(sys.argv[1])["saxpy"].launch(1024, 2.0, x, y, grid=4, block=256)
assert (wp.run(wp.Plan(launch).realize("sm_86"), {"x": np.ones(1024, np.float32)})["y"] == 2).all()
print(time.time())
"""


def basics(target: str) -> wp.Module:
    return wp.load(KERNELS / f"basics.{target}.cubin")


@contextmanager
def c_baselines() -> Iterator[ctypes.CDLL]:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "executor.so")
        flags = ["-O3", "-march=native", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, HERE / "executor.c", "-o", library], check=True)
        yield ctypes.CDLL(str(library))


class Workload(NamedTuple):
    """A kernel and the same work in C, over f32 arrays of these shapes. The last is the result."""

    launch: Callable[..., wp.Schedule]
    baseline: Callable[..., object]
    shapes: list[tuple[int, ...]]


def compare(
    name: str,
    target: str,
    workload: Workload,
    *,
    at_most: float | None = None,
    cores: int = 1,
    check: bool = False,
) -> Row:
    """Small whole numbers make every order of summation exact."""
    launch, baseline, shapes = workload
    arrays = [np.random.default_rng(0).integers(-3, 4, shape).astype(np.float32) for shape in shapes]
    buffers = [wp.Buffer(f"array{index}", np.float32, shape, init=None) for index, shape in enumerate(shapes)]
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in arrays]
    with wp.Device(SoftwareDevice(target, cores=cores, check=check)) as device:
        program = device.load(wp.Plan(launch(*buffers)).realize(target))
        inputs = {buffer.name: array for buffer, array in zip(buffers, arrays, strict=True)}
        program.update(inputs)
        started = time.process_time()
        while time.process_time() < started + WARM_UP_SECONDS:
            program.run()
        program.update(inputs)
        program.run()
        baseline(*pointers)
        np.testing.assert_array_equal(program[buffers[-1].name].get(), arrays[-1])
        clock = time.process_time if cores == 1 else time.perf_counter
        # Each runs twice in a row, so that it also gets to find its own data in the cache.
        contenders = [program.run] * 2 + [lambda: baseline(*pointers)] * 2
        times = best_of(*contenders, repeats=REPEATS, clock=clock)
    ours, theirs = min(times[:2]), min(times[2:])
    return Row(
        f"{name}, {target}", ours / theirs, "x C", f"{seconds(ours)} against {seconds(theirs)}", at_most
    )


def kernel_rows(target: str, c: ctypes.CDLL) -> Iterator[Row]:
    module, compiled = basics(target), wp.compile(SOURCE)

    def matvec(kernel: wp.Kernel, rows: int) -> Workload:
        return Workload(
            lambda *arrays: kernel.launch(rows, COLUMNS, *arrays, grid=rows // 8, block=256),
            lambda *arrays: c.matvec(rows, COLUMNS, *arrays),
            [(rows, COLUMNS), (COLUMNS,), (rows,)],
        )

    sgemm = Workload(
        lambda *arrays: module["sgemm"].launch(SIZE, SIZE, SIZE, *arrays, grid=(16, 16), block=(16, 16)),
        lambda *arrays: c.sgemm(SIZE, *arrays),
        [(SIZE, SIZE)] * 3,
    )
    workloads = {
        "saxpy of 2^20": Workload(
            lambda x, y: module["saxpy"].launch(ELEMENTS, 2.0, x, y, grid=ELEMENTS // 256, block=256),
            lambda x, y: c.saxpy(ELEMENTS, ctypes.c_float(2), x, y),
            [(ELEMENTS,)] * 2,
        ),
        "tiled sgemm of 256^3": sgemm,
        "matvec of 3072 x 768": matvec(module["matvec"], ROWS),
        "five-point stencil on 1024 x 1024": Workload(
            lambda *arrays: compiled["stencil"].launch(
                SIDE, *arrays, grid=(SIDE // 32, SIDE // 8), block=(32, 8)
            ),
            lambda *arrays: c.stencil(SIDE, *arrays),
            [(SIDE + 2, SIDE + 2), (SIDE, SIDE)],
        ),
    }
    for name, workload in workloads.items():
        yield compare(name, target, workload, at_most=4)
        yield compare(f"{name} with check=True", target, workload, at_most=100, check=True)
    cores, wide = len(os.sched_getaffinity(0)), matvec(compiled["wide_matvec"], WIDE_ROWS)
    yield compare("matvec of 154 MB with 128-bit loads", target, wide, at_most=4)
    yield compare(f"the same on {cores} cores, by the wall clock", target, wide, cores=cores)
    yield compare(
        f"sgemm with check=True on {cores} cores, by the wall clock", target, sgemm, cores=cores, check=True
    )


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def launch_rows(target: str) -> Iterator[Row]:
    x, y = wp.Buffer("x", np.float32, 256, init=np.ones(256, np.float32)), wp.Buffer("y", np.float32, 256)
    saxpy = basics(target)["saxpy"]
    image = wp.Plan(wp.repeat(LAUNCHES, lambda _: saxpy.launch(256, 1.0, x, y, grid=1, block=256))).realize(
        target
    )
    with wp.open_device("software", target) as device:
        program = device.load(image)
        program.run()
        before = resident_bytes()
        (taken,) = best_of(program.run, repeats=3)
        growth = resident_bytes() - before
        assert (program["y"].get() == 5 * LAUNCHES).all()
    detail = f"{LAUNCHES:,} QMDs of 256 threads in {seconds(taken)}"
    yield Row(f"a small launch, ring and QMD included, {target}", taken / LAUNCHES * 1e6, "us", detail, 10)
    detail = f"over {4 * LAUNCHES:,} launches"
    yield Row(f"growth of resident memory, {target}", growth / (4 * LAUNCHES), "B/launch", detail, 1)


def first_result_rows() -> Iterator[Row]:
    def wait_and_cpu(cache: Path) -> tuple[float, float]:
        """Seconds from a process's start to its result; and its CPU time, which counts idle threads too."""
        # Python's own cache of bytecode is warm throughout, as after an installation.
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        environment |= {"WHOLEPROG_CACHE": str(cache), "PYTHONPYCACHEPREFIX": str(cache.parent)}
        command = [sys.executable, "-c", FIRST_RESULT, KERNELS / "basics.sm_86.cubin"]
        before, started = os.times(), time.time()
        finished = float(subprocess.check_output(command, env=environment))
        return finished - started, sum(os.times()[2:4]) - sum(before[2:4])

    with tempfile.TemporaryDirectory() as folder:
        warm = min(wait_and_cpu(Path(folder, "warm")) for _ in range(6))
        cold = wait_and_cpu(Path(folder, "empty"))
    for name, (wait, cpu), goal in (("warm", warm, 1), ("empty", cold, None)):
        detail = f"a new process: import, load a cubin, plan, run; {seconds(cpu)} of CPU to its exit"
        yield Row(f"first result, {name} cache", wait, "s", detail, goal)


def watchdog_rows() -> Iterator[Row]:
    loops = {
        "counts": "unsigned n = 0; for (unsigned i = *x; i != 1; i = 3 * i + 2) n ^= i; *x = n;",
        "spins on a flag": "while (!*(volatile unsigned*)x) {}",
    }
    for name, loop in loops.items():
        kernel = wp.compile(f"__global__ void endless(unsigned* x) {{ {loop} }}")["endless"]
        image = wp.Plan(kernel.launch(wp.Buffer("x", np.uint32, 2), grid=64, block=128)).realize("sm_86")
        started, kind = time.process_time(), None
        try:
            wp.run(image)
        except wp.DeviceFault as fault:
            kind = fault.kind
        assert kind == "watchdog"
        yield Row(f"the watchdog stops a loop that {name}", time.process_time() - started, "s", "", 60)


def rows() -> Iterator[Row]:
    with c_baselines() as c:
        for target in TARGETS:
            yield from kernel_rows(target, c)
    for target in TARGETS:
        yield from launch_rows(target)
    yield from first_result_rows()
    yield from watchdog_rows()
