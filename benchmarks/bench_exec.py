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

LAUNCHES = 20_000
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
    for (int i = 0; i < atoi(arguments[1]); ++i) step<<<1, 32>>>(x, 32, i);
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
        plan = wp.Plan(wp.repeat(LAUNCHES, lambda i: step.launch(x, 32, i, grid=1, block=32)))
        program = device.load(plan.realize(SM86))

        def served(launches):
            assert execute(source, [str(launches)], Settings(SM86)) == 0

        planned, many, one = best_of(
            program.run, lambda: served(LAUNCHES + 1), lambda: served(1), repeats=3, clock=both_processes
        )
        each = (many - one) / LAUNCHES
        detail = f"{seconds(each)} in both processes, against {seconds(planned / LAUNCHES)}"
        yield Row("exec: a small launch", each * LAUNCHES / planned, "x planned", detail, at_most=5)

        for options, few in (([], LAUNCHES // 2), (["--check"], LAUNCHES // 10)):
            peak_kib(*options, source, few)  # fills the caches
            small, large = (peak_kib(*options, source, launches) for launches in (few, 10 * few))
            name = " ".join(["exec", *options]) + ": peak memory with 10x the launches"
            detail = f"{large >> 10} MiB for {10 * few:,}, and {small >> 10} MiB for {few:,}"
            yield Row(name, large / small, "x", detail, at_most=1.05)
