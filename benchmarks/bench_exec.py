"""What a launch costs under `wholeprog exec`, beside the same launch in a plan, and what memory it keeps."""

import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import wholeprog as wp
from benchmarks.harness import Row, best_of, seconds
from wholeprog.cuda.context import Settings
from wholeprog.cuda.running import execute
from wholeprog.encoding.targets import SM86

LAUNCHES = 200_000
WAITS = 2_000
KERNEL = """
__global__ void step(float *x, int n, int i) {
    if (threadIdx.x < n) x[threadIdx.x] += i;
}
"""
MAIN = """
#include <cstdlib>
int main(int, char **arguments) {
    float *x;
    cudaMalloc(&x, 128);
    for (int i = 0, count = atoi(arguments[1]); i < count; ++i) {
        step<<<1, 32>>>(x, 32, i);
        if (cudaGetLastError() || (arguments[2] && cudaDeviceSynchronize())) return 1;
    }
    return cudaDeviceSynchronize();
}
"""
SERVE_AND_REPORT = """
import atexit, wholeprog.cli
atexit.register(lambda: print(open("/proc/self/status").read()))
wholeprog.cli.main()
"""


def both_processes():
    """CPU seconds of this process, which serves, and of the programs that have ended."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def peak_kib(*words):
    """Of the serving process. It reports its own, since getrusage would count this one's before the exec."""
    command = [sys.executable, "-c", SERVE_AND_REPORT, "exec", *map(str, words)]
    return int(re.search(r"VmHWM:\s*(\d+)", subprocess.check_output(command, text=True))[1])


def rows():
    with tempfile.TemporaryDirectory() as folder, wp.open_device("software", SM86) as device:
        source = Path(folder, "steps.cu")
        source.write_text(KERNEL + MAIN)
        step, x = wp.compile(KERNEL)["step"], wp.Buffer("x", np.float32, 32)

        def served(launches, *arguments):
            assert execute(source, [str(launches), *arguments], Settings(SM86)) == 0

        def row(name, launches, planned, *arguments):
            planned, many, one = best_of(
                planned, lambda: served(launches + 1, *arguments), lambda: served(1), clock=both_processes
            )
            each = (many - one) / launches
            detail = f"{seconds(each)} in both processes, against {seconds(planned / launches)}"
            return Row(name, each * launches / planned, "x planned", detail, at_most=5)

        plan = wp.Plan(wp.repeat(LAUNCHES, lambda i: step.launch(x, 32, i, grid=1, block=32)))
        yield row("exec: a small launch", LAUNCHES, device.load(plan.realize(SM86)).run)
        alone = device.load(wp.Plan(step.launch(x, 32, 1, grid=1, block=32)).realize(SM86))
        yield row(
            "exec: a small launch, and a wait for it",
            WAITS,
            lambda: [alone.run() for _ in range(WAITS)],
            "wait",
        )

        for options, few in (([], LAUNCHES // 2), (["--check"], LAUNCHES // 100)):
            peak_kib(*options, source, 10 * few)  # fills the caches
            small, large = (peak_kib(*options, source, launches) for launches in (few, 10 * few))
            name = " ".join(["exec", *options]) + ": peak memory with 10x the launches"
            detail = f"{large >> 10} MiB for {10 * few:,}, and {small >> 10} MiB for {few:,}"
            yield Row(name, large / small, "x", detail, at_most=1.05)
