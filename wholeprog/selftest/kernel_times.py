"""How near the catalog's kernels come to the card's peaks, and to PyTorch. Times are the device's own."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wholeprog import kernels
from wholeprog.dsl.buffers import Buffer
from wholeprog.dsl.plan import Plan
from wholeprog.dsl.schedule import repeat
from wholeprog.errors import Error
from wholeprog.figures import published_figures
from wholeprog.runtime.device import Device
from wholeprog.runtime.selftest.step import KERNEL_SECONDS, Measurements
from wholeprog.selftest.children import ask_peer
from wholeprog.selftest.report import Session

Shape = tuple[int, ...]
Array = NDArray[Any]

PASSES = 7
# A workload grows through its sizes for as long as the next is expected to take less than this. A GPU reaches
# the last, and the software device stays at the first.
AFFORDABLE_SECONDS = 0.25
TOLERANCE = 0.01  # of the largest value, in the part of the result that is checked


@dataclass(frozen=True)
class Workload:
    """One of the catalog's functions, at sizes that grow.

    Attributes:
        sizes: for each, the shapes of the operands and then of the result.
        last_row: works out the result's last row with numpy, since a time means nothing if that is wrong.
        arithmetic: the kind whose peak bounds it, with `flops` of the shapes. If None, memory bounds it.
    """

    operation: str
    dtype: str
    sizes: tuple[tuple[Shape, ...], ...]
    last_row: Callable[..., Array]
    arithmetic: str | None = None
    flops: Callable[..., int] = lambda *_: 0

    def amount(self, shapes: tuple[Shape, ...]) -> int:
        """Operations, or bytes read and written."""
        return self.flops(*shapes) or sum(map(prod, shapes)) * np.dtype(self.dtype).itemsize


def _softmax(x: Array) -> Array:
    powers: Array = np.exp(x - x.max())
    powers /= powers.sum()
    return powers


def _product(dtype: str, arithmetic: str) -> Workload:
    sizes = tuple(((n, n),) * 3 for n in (256, 1024, 4096))
    return Workload(
        "matmul", dtype, sizes, lambda a, b: a[-1] @ b, arithmetic, lambda a, b, _: 2 * prod(a) * b[1]
    )


_ROWS = [(rows, 4096) for rows in (128, 2048, 16384)]  # the last is 256 MiB, well beyond any L2
WORKLOADS = {
    "matmul (float16)": _product("float16", "tensor_f16"),
    "matmul (float32)": _product("float32", "f32"),
    "attention (float16)": Workload(
        "attention",
        "float16",
        tuple(
            ((batch, heads, tokens, 64),) * 4
            for batch, heads, tokens in ((1, 2, 256), (1, 8, 1024), (4, 16, 2048))
        ),
        lambda q, k, v: _softmax(k[-1, -1] @ q[-1, -1, -1] / 8) @ v[-1, -1],
        "tensor_f16",
        lambda q, k, *_: 4 * prod(q) * k[-2],
    ),
    "add": Workload("add", "float32", tuple((shape,) * 3 for shape in _ROWS), lambda a, b: a[-1] + b[-1]),
    "sum": Workload(
        "sum", "float32", tuple((shape, (1,)) for shape in _ROWS), lambda x: x.sum(dtype=np.float64)
    ),
    "softmax": Workload(
        "softmax", "float32", tuple((shape,) * 2 for shape in _ROWS), lambda x: _softmax(x[-1])
    ),
}


def measure(workload: Workload, shapes: tuple[Shape, ...], device: Device) -> tuple[float, float]:
    """The median seconds of one call by the device's clock, and the seconds of one by the host's."""
    random = np.random.default_rng(0)
    inputs = {
        f"x{n}": random.standard_normal(shape, np.float32).astype(workload.dtype)
        for n, shape in enumerate(shapes[:-1])
    }
    operands = [Buffer(name, workload.dtype, array.shape, init=None) for name, array in inputs.items()]
    call = getattr(kernels, workload.operation)(*operands, Buffer("out", workload.dtype, shapes[-1]))
    with device.load(Plan(repeat(PASSES, lambda _: call)).profiled().realize(device.target)) as program:
        program.update(inputs)
        program.run(timeout=KERNEL_SECONDS)  # raises a GPU's clocks, and has the software device compile
        started = time.perf_counter()
        timings = program.profile(timeout=KERNEL_SECONDS)
        host_seconds = (time.perf_counter() - started) / PASSES
        found = program["out"].view(workload.dtype, (-1, shapes[-1][-1]))[-1].get()
    wanted = workload.last_row(*(array.astype(np.float32, copy=False) for array in inputs.values()))
    if not (error := float(np.abs(found - wanted).max() / np.abs(wanted).max())) <= TOLERANCE:
        raise Error(f"the last row of the result, of shape {shapes[-1]}, misses numpy's by {error:.1%}")
    nanoseconds = (timings["end"] - timings["start"]).reshape(PASSES, -1).sum(axis=1)
    return float(np.median(nanoseconds)) / 1e9, host_seconds


class KernelTimes:
    """The steps that time kernels. The peer's step runs the sizes that ours reached."""

    def __init__(self, session: Session, index: int) -> None:
        self._session, self._index = session, index
        self._ours: dict[str, tuple[tuple[Shape, ...], float]] = {}

    def ours(self, name: str, device: Device) -> Measurements:
        workload, shapes = WORKLOADS[name], WORKLOADS[name].sizes[0]
        seconds, host_seconds = measure(workload, shapes, device)
        for smaller, larger in pairwise(workload.sizes):
            if host_seconds * workload.amount(larger) / workload.amount(smaller) > AFFORDABLE_SECONDS:
                break
            shapes = larger
            seconds, host_seconds = measure(workload, shapes, device)
        self._ours[name] = shapes, seconds
        self._session.evidence["shapes"] = shapes

        card, rate = published_figures(device.target), workload.amount(shapes) / seconds
        clock = "modelled" if device.facts.modelled else "measured"
        figures = {f"{clock} microseconds, at {'x'.join(map(str, shapes[0]))}": seconds * 1e6}
        if workload.arithmetic is None:
            share = rate / (card.memory_gbps * 1e9)
            return figures | {
                f"{clock} GB/s": rate / 1e9,
                f"% of the memory peak of {card.card}": 100 * share,
            }
        share = rate / (card.peak(workload.arithmetic) * device.facts.sm_count / card.sm_count)
        peak = f"% of the {workload.arithmetic} peak of {card.card}, scaled to {device.facts.sm_count} SMs"
        return figures | {f"{clock} TFLOPS": rate / 1e12, peak: 100 * share}

    def beside_pytorch(self, device: Device) -> Measurements:
        workloads = {
            name: {
                "operation": WORKLOADS[name].operation,
                "dtype": WORKLOADS[name].dtype,
                "shapes": shapes[:-1],
            }
            for name, (shapes, _) in self._ours.items()
        }
        theirs = ask_peer("PyTorch", {"workloads": workloads, "passes": PASSES}, device, self._index)
        figures = {}
        for name, (_, seconds) in self._ours.items():
            figures[f"microseconds for PyTorch's {name}"] = theirs[name] * 1e6
            figures[f"times PyTorch's time for {name}"] = seconds / theirs[name]
        return figures
