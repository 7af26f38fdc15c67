"""What a launch costs under each dispatch, and under CUDA Graphs. All times are by the host's clock."""

from __future__ import annotations

import numpy as np

from wholeprog.dsl.buffers import Buffer
from wholeprog.dsl.module import compile
from wholeprog.dsl.plan import Plan
from wholeprog.dsl.schedule import repeat
from wholeprog.runtime.device import Device
from wholeprog.runtime.selftest.step import KERNEL_SECONDS, Measurements
from wholeprog.selftest.children import ask_peer
from wholeprog.selftest.peers import time_replays

LINE = 2000
# It does nothing, but its pointer makes each launch depend on the one before under every dispatch.
EMPTY_KERNEL = 'extern "C" __global__ void empty(unsigned* shared_by_all) {}'


def _microseconds(seconds: dict[str, float]) -> Measurements:
    replay, line = seconds["run 1"], seconds[f"run {LINE}"]
    return {
        "a dependent empty launch": (line - replay) / (LINE - 1) * 1e6,
        "a replay of one launch, with its wait": replay * 1e6,
        f"a line of {LINE:,} launches, with its wait": line * 1e6,
        "submitting that line": seconds[f"submit {LINE}"] * 1e6,
    }


class LaunchTimes:
    """The steps that time launches. The peer's step compares itself with those that came before."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._ours: dict[str, Measurements] = {}

    def ours(self, dispatch: str, device: Device) -> Measurements:
        launch = compile(EMPTY_KERNEL)["empty"].launch(Buffer("word", np.uint32, 1), grid=1, block=1)
        seconds: dict[str, float] = {}
        for count in (1, LINE):
            image = Plan(repeat(count, lambda _: launch)).realize(device.target, dispatch=dispatch)
            with device.load(image) as program:
                sent, ended = time_replays(program.submit, lambda submitted: submitted.wait(KERNEL_SECONDS))
            seconds |= {f"submit {count}": sent, f"run {count}": ended}
        self._ours[dispatch] = _microseconds(seconds)
        return {f"host microseconds for {what}": value for what, value in self._ours[dispatch].items()}

    def beside_cuda_graphs(self, device: Device) -> Measurements:
        theirs = _microseconds(ask_peer("CUDA Graphs", {"lines": [1, LINE]}, device, self._index))
        figures = {f"host microseconds for {what}": value for what, value in theirs.items()}
        for dispatch, ours in self._ours.items():
            figures |= {
                f"times CUDA Graphs' time for {what} ({dispatch})": ours[what] / theirs[what]
                for what in theirs
            }
        return figures
