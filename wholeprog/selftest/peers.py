"""The peers that the selftest times itself against. Each runs in a child process, since it loads libcuda.

The child is this file, run as a script with the peer's name. It imports nothing of wholeprog. It reads a
request as JSON, and prints {"seconds": {...}}, or {"missing": why} if the peer is not on this machine.
"""

from __future__ import annotations

import ctypes
import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

# PTX this old is compiled by any driver that the shim supports, which a cubin from CUDA 13 would not be.
EMPTY_KERNEL = b"""
.version 7.0
.target sm_80
.address_size 64
.visible .entry empty() { ret; }
"""
GLOBAL_CAPTURE, NON_BLOCKING_STREAM = 0, 1


class PeerMissing(Exception):
    """The peer is not installed, or cannot reach the GPU."""


def cuda_graphs(request: dict[str, Any]) -> dict[str, float]:
    """For each length of line: the median seconds to launch the graph, and to launch it and wait."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise PeerMissing(str(error)) from None
    if status := cuda.cuInit(0):
        raise PeerMissing(f"cuInit gave error {status}")

    def call(name: str, *arguments: object) -> None:
        if status := getattr(cuda, name)(*arguments):
            raise RuntimeError(f"{name} gave error {status}")

    def made(name: str, *arguments: object) -> ctypes.c_void_p:
        handle = ctypes.c_void_p()
        call(name, ctypes.byref(handle), *arguments)
        return handle

    call("cuCtxSetCurrent", made("cuDevicePrimaryCtxRetain", 0))
    kernel = made("cuModuleGetFunction", made("cuModuleLoadData", EMPTY_KERNEL), b"empty")
    stream = made("cuStreamCreate", NON_BLOCKING_STREAM)
    seconds: dict[str, float] = {}
    for launches in request["lines"]:
        graph = ctypes.c_void_p()
        call("cuStreamBeginCapture_v2", stream, GLOBAL_CAPTURE)
        for _ in range(launches):
            call("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, stream, None, None)
        call("cuStreamEndCapture", stream, ctypes.byref(graph))
        ready = made("cuGraphInstantiateWithFlags", graph, ctypes.c_ulonglong(0))
        sent, ended = time_replays(
            partial(call, "cuGraphLaunch", ready, stream),
            lambda _: call("cuStreamSynchronize", stream),
        )
        seconds |= {f"submit {launches}": sent, f"run {launches}": ended}
    return seconds


def time_replays(submit: Callable[[], Any], wait: Callable[[Any], object]) -> tuple[float, float]:
    """The median seconds until `submit` returns, and until `wait` does. Both sides are timed by this.

    The first third of a second, in which a GPU's clocks rise, is not counted.
    """
    phases: list[list[tuple[float, float]]] = [[], []]
    for samples in phases:
        began = time.perf_counter()
        while not samples or time.perf_counter() - began < 0.3:
            started = time.perf_counter()
            submitted = submit()
            sent = time.perf_counter()
            wait(submitted)
            samples.append((sent - started, time.perf_counter() - started))
    sent, ended = (statistics.median(column) for column in zip(*phases[1], strict=True))
    return sent, ended


def pytorch(request: dict[str, Any]) -> dict[str, float]:
    """For each workload, the median seconds between CUDA events round one call."""
    try:
        torch = import_module("torch")
    except ImportError as error:
        raise PeerMissing(str(error)) from None
    if not torch.cuda.is_available():
        raise PeerMissing(f"torch {torch.__version__} sees no GPU")
    seconds = {}
    for name, work in request["workloads"].items():
        function = pytorch_function(torch, work["operation"])
        operands = [
            torch.randn(shape, dtype=getattr(torch, work["dtype"]), device="cuda") for shape in work["shapes"]
        ]
        events = [torch.cuda.Event(enable_timing=True) for _ in range(request["passes"] + 1)]
        for _ in range(2):  # the first round tunes, and raises the clocks
            for event in events:
                function(*operands)
                event.record()
            torch.cuda.synchronize()
        seconds[name] = statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) / 1e3
    return seconds


def pytorch_function(torch: Any, operation: str) -> Any:
    """What does the work of the catalog's function of this name."""
    return {
        "matmul": torch.matmul,
        "attention": torch.nn.functional.scaled_dot_product_attention,
        "add": torch.add,
        "sum": torch.sum,
        "softmax": lambda x: torch.softmax(x, -1),
    }[operation]


PEERS = {"CUDA Graphs": cuda_graphs, "PyTorch": pytorch}

if __name__ == "__main__":
    try:
        print(json.dumps({"seconds": PEERS[sys.argv[1]](json.load(sys.stdin))}))
    except PeerMissing as missing:
        print(json.dumps({"missing": str(missing)}))
