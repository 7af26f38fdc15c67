"""The selftest's steps for graph dispatch, run-time sizes, and loops and branches that the device decides."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from wholeprog.device import Switch
from wholeprog.dsl.buffers import Buffer, View, reads, writes
from wholeprog.dsl.launches import indirect
from wholeprog.dsl.module import Module, compile
from wholeprog.dsl.plan import Plan
from wholeprog.dsl.schedule import Schedule, repeat, sequence, when
from wholeprog.dsl.transfers import copy, fill
from wholeprog.plan.expressions import Scalar
from wholeprog.runtime.device import Device
from wholeprog.runtime.selftest.step import KERNEL_SECONDS, LadderStep, expect, results

WIDTH = 64


@cache
def kernels() -> Module:
    return compile(Path(__file__).with_suffix(".cu").read_text())


def late_sum(a: View, b: View, out: View, rounds: int) -> Schedule:
    return kernels()["late_sum"].launch(reads(a), reads(b), writes(out), rounds, grid=1, block=WIDTH)


def run_sums(device: Device, sums: list[tuple[int, int, int]]) -> None:
    """Launch n makes row n + 1 from two earlier rows, after so many rounds of delay."""
    wanted = np.zeros((len(sums) + 1, WIDTH), np.uint32)
    wanted[0] = np.arange(WIDTH)
    rows = Buffer("rows", np.uint32, wanted.shape, init=wanted.copy())
    for row, (a, b, _) in enumerate(sums, 1):
        wanted[row] = wanted[a] + 3 * wanted[b] + 1
    schedule = sequence(
        late_sum(rows[a], rows[b], rows[n], rounds) for n, (a, b, rounds) in enumerate(sums, 1)
    )
    expect("the rows", results(device, Plan(schedule), "graph")["rows"], wanted)


def chains_and_joins(device: Device) -> None:
    """Three chains of two that end at different times, then two joins."""
    chains = [(0, 0, 3000), (1, 1, 3000), (0, 0, 10), (3, 3, 10), (0, 0, 800), (5, 5, 800)]
    run_sums(device, [*chains, (2, 4, 500), (7, 6, 0)])


def long_chain(device: Device) -> None:
    run_sums(device, [(row, row, 300) for row in range(70)])


def copy_and_fill(device: Device) -> None:
    data = np.random.default_rng(0).integers(0, 256, 5000, np.uint8)
    source, out, wanted = (
        Buffer("source", np.uint8, len(data), data),
        Buffer("out", np.uint8, 4200),
        np.zeros(4200),
    )
    schedule = (
        fill(out[1:4199], 7) + copy(source[16:2064], out[32:2080]) + copy(source[3:1004], out[3001:4002])
    )
    wanted[1:4199], wanted[32:2080], wanted[3001:4002] = 7, data[16:2064], data[3:1004]
    expect("the bytes", results(device, Plan(schedule), "graph")["out"], wanted.astype(np.uint8))


def replay(device: Device, schedule: Schedule, runs: dict[int, list[int]], what: str) -> None:
    """For each value of `n`, a scalar or a buffer, `out` must go from zeros to the list that it is given."""
    for dispatch in ("v1", "graph"):
        with device.load(Plan(schedule).realize(device.target, dispatch=dispatch)) as program:
            for value, wanted in runs.items():
                program.update({"n": value, "out": np.zeros(len(wanted), np.uint32)})
                program.run(timeout=KERNEL_SECONDS)
                expect(f"{what} with n = {value} under {dispatch}", program["out"].get(), wanted)


def count_blocks(out: View, grid: Any = 1) -> Schedule:
    return kernels()["count_blocks"].launch(out, grid=grid, block=1)


def run_time_grid(device: Device) -> None:
    n, out = Scalar("n", np.int32, least=1, most=90), Buffer("out", np.uint32, 2)
    runs = {size: [2 * size, 10000 * size + 201] for size in (3, 90, 1)}
    replay(device, count_blocks(out, (n, 2)), runs, "the blocks")


def empty_grid(device: Device) -> None:
    n, out = Scalar("n", np.int32, least=0, most=9), Buffer("out", np.uint32, 2)
    schedule = count_blocks(out) + count_blocks(out, n) + count_blocks(out, 2)
    replay(device, schedule, {size: [3 + size, 20101] for size in (0, 4)}, "the blocks")


def run_time_count(device: Device) -> None:
    out = Buffer("out", np.uint32, 8)
    schedule = repeat(Scalar("n", np.int32), lambda i: count_blocks(out[2 * i : 2 * i + 2]), most=4)
    runs = {count: [1, 10101] * count + [0, 0] * (4 - count) for count in (2, 0, 4)}
    replay(device, schedule, runs, "the passes")


def condition(device: Device) -> None:
    flag, out = Buffer("n", np.int32, 1), Buffer("out", np.uint32, 2)
    schedule = when(flag, count_blocks(out, 10), count_blocks(out, 20)) + count_blocks(out, 3)
    replay(device, schedule, {1: [13, 30101], 0: [23, 30101], -5: [13, 30101]}, "the blocks")


def early_end(device: Device) -> None:
    out = Buffer("out", np.uint32, 2)
    tick = kernels()["tick"].launch(out[:1], out[1:], Scalar("n", np.uint32), grid=1, block=1)
    schedule = repeat(20, lambda _: tick, until=out[1:])
    replay(device, schedule, {3: [3, 1], 99: [20, 0], 1: [1, 1]}, "the count and the flag")


def grid_from_memory(device: Device) -> None:
    size, out = Buffer("n", np.int32, 1), Buffer("out", np.uint32, 2)
    runs = {5: [5, 50101], 0: [0, 0], 70: [8, 80101]}
    replay(device, count_blocks(out, indirect(size, most=8)), runs, "the blocks")


_UPLOADS = (Switch.SINGLE_LINE_UPLOADS, Switch.HOST_TABLES)
_GUARDS = (
    "a kernel writes SET_GLOBAL_RENDER_ENABLE into a segment that the GPU fetches next: either it was "
    "fetched too early, or the method does not drop compute launches. Decide on the host instead"
)
STEPS = (
    LadderStep(
        "graph chains and joins",
        chains_and_joins,
        advice='the barriers inside a chain may be too narrow; dispatch="v1" waits after every launch',
    ),
    LadderStep(
        "a chain that is cut", long_chain, advice="the wait between two chains of 32 may not cover the first"
    ),
    LadderStep("copy and fill", copy_and_fill),
    LadderStep(
        "a run-time grid", run_time_grid, switches=_UPLOADS, advice="the scheduler may have kept the old QMD"
    ),
    LadderStep("a grid of zero", empty_grid, advice="keep grids above zero, with wp.maximum(grid, 1)"),
    LadderStep("a run-time count", run_time_count, switches=_UPLOADS),
    LadderStep("a condition", condition, advice=_GUARDS),
    LadderStep("a loop that ends early", early_end, advice=_GUARDS),
    LadderStep(
        "a grid from memory",
        grid_from_memory,
        switches=(Switch.HOST_TABLES,),
        advice="a kernel writes the QMD, and the scheduler or the constant cache may have kept the old one",
    ),
)
