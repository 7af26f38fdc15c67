"""The steps of `wholeprog selftest`. Each adds one thing, so the first to fail says what is wrong."""

from __future__ import annotations

import time
from functools import cache, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from wholeprog.device import USER_ADDRESSES, RawDevice, Switch, Usage
from wholeprog.dsl.batches import batch
from wholeprog.dsl.buffers import Buffer
from wholeprog.dsl.module import Module, compile
from wholeprog.dsl.plan import Plan
from wholeprog.dsl.schedule import Schedule, concurrent, repeat
from wholeprog.encoding.gpfifo import gpfifo_entry
from wholeprog.encoding.semaphores import SEMAPHORE_BYTES, release
from wholeprog.encoding.targets import KIB, WARP_SIZE
from wholeprog.errors import DeviceFault, Error
from wholeprog.plan.expressions import Scalar
from wholeprog.runtime.device import Device
from wholeprog.runtime.selftest import control, launch_features
from wholeprog.runtime.selftest.step import KERNEL_SECONDS, LadderStep, Measurements, expect, results

SEMAPHORE_SECONDS = 5.0
COPY_BYTES = (5 << 20) + 3  # more than both staging slots, and ragged
BLOCK = 256
QUEUED_LAUNCHES = 1000


@cache
def kernels() -> Module:
    return compile(Path(__file__).with_suffix(".cu").read_text())


def semaphore(raw: RawDevice) -> None:
    payload, memory = 0x1234_5678_9ABC, raw.map(USER_ADDRESSES.start, KIB, Usage.SEMAPHORE)
    segment = release(memory.address, payload, wide=True)
    memory.write(SEMAPHORE_BYTES, memoryview(segment))
    raw.ring[0] = gpfifo_entry(memory.address + SEMAPHORE_BYTES, len(segment))
    raw.doorbell(1)
    words, deadline = memory.view().cast("Q"), time.monotonic() + SEMAPHORE_SECONDS
    while words[0] == 0:
        if fault := raw.poll():
            raise DeviceFault(f"{fault.kind}: {fault.detail}", fault.kind)
        if words[0] == 0 and time.monotonic() > deadline:
            raise DeviceFault(f"nothing was released in {SEMAPHORE_SECONDS:g} s, with no fault", "timeout")
    raw.acquire()
    expect("the semaphore", words[0], payload)


def copies(raw: RawDevice) -> None:
    sent, back = (
        np.random.default_rng(0).integers(1, 256, COPY_BYTES, np.uint8),
        np.ones(COPY_BYTES, np.uint8),
    )
    for _ in range(2):  # the second mapping is likely to get the pages that the first has filled
        memory = raw.map(USER_ADDRESSES.start + (1 << 30), COPY_BYTES, Usage.DATA)
        memory.read(0, back.data)
        expect("new memory", back, 0)
        memory.write(0, sent.data)
        memory.read(0, back.data)
        expect("what was read back", back, sent)
        raw.unmap(memory)


def one_store(device: Device) -> None:
    launch = kernels()["store"].launch(Buffer("out", np.uint32, 1), grid=1, block=1)
    expect("the stored word", results(device, Plan(launch))["out"], 0xC0FFEE)


def parameters(device: Device) -> None:
    arguments = (np.uint8(200), np.int64(-(3 << 40)), np.int16(-7), np.float32(1.5), np.int32(123_456))
    echoed = Buffer("echoed", np.int64, 6)
    for grid, block in (((3, 1, 1), (1024, 1, 1)), ((2, 3, 5), (7, 5, 3))):
        threads = int(np.prod(grid + block))
        ranks = Buffer("ranks", np.uint32, threads)
        launch = kernels()["parameters"].launch(*arguments, echoed, ranks, grid=grid, block=block)
        found = results(device, Plan(launch))
        expect("the echoed arguments", found["echoed"], [200, -(3 << 40), -7, 0x3FC0_0000, 123_456, grid[2]])
        expect(f"the ranks in grid {grid} of blocks {block}", found["ranks"], np.arange(threads) + 1)


def shared_memory(device: Device) -> None:
    blocks, static_bytes = 8, 4 * BLOCK
    out = Buffer("out", np.uint32, (blocks, BLOCK))
    wanted = 4 * (1000 * np.arange(blocks)[:, None] + np.arange(BLOCK))
    for dynamic in (4 * BLOCK, device.target.max_shared_bytes - static_bytes):
        launch = kernels()["shared_memory"].launch(
            out, dynamic // 4, grid=blocks, block=BLOCK, shared=dynamic
        )
        expect(f"the sums with {dynamic:,} dynamic bytes", results(device, Plan(launch))["out"], wanted)


def local_memory(device: Device) -> None:
    threads, shift = device.facts.sm_count * device.target.warps_per_sm * WARP_SIZE, 5  # every warp slot
    out, ranks = Buffer("out", np.uint32, threads), np.arange(threads)
    launch = kernels()["local_memory"].launch(out, shift, grid=threads // BLOCK, block=BLOCK)
    expect("the stacks", results(device, Plan(launch))["out"], 16 * ranks + (ranks - shift) % 16)


def callee_frame(device: Device) -> None:
    ranks, shift = np.arange(4 * BLOCK), 5
    launch = kernels()["callee_frame"].launch(
        Buffer("out", np.uint32, len(ranks)), shift, grid=4, block=BLOCK
    )
    wanted = 32 * (2 * ranks + 1) + 2 * ((ranks - shift) % 32)
    expect("the callees' frames", results(device, Plan(launch))["out"], wanted)


def constant_banks(device: Device) -> None:
    launch = kernels()["constant_banks"].launch(Buffer("out", np.uint32, 8), grid=1, block=8)
    expect("the tables' sums", results(device, Plan(launch))["out"], [802, 703, 605, 507, 411, 313, 217, 119])


def dependent_chain(
    launches: int, rounds: int, name: str = "rows"
) -> tuple[Schedule, Buffer, NDArray[np.uint32]]:
    """Launches that each read the row before their own, their rows, and what those should then hold."""
    wanted = np.zeros((launches + 1, 2 * BLOCK), np.uint32)
    wanted[0] = np.arange(2 * BLOCK)
    rows = Buffer(name, np.uint32, wanted.shape, init=wanted.copy())
    multiplier, increment = 1, 0  # of all the rounds together
    for _ in range(rounds):
        multiplier, increment = multiplier * 1664525 % 2**32, (increment * 1664525 + 1013904223) % 2**32
    for row in range(launches):
        wanted[row + 1] = wanted[row, ::-1] * np.uint32(multiplier) + np.uint32(increment)
    kernel = kernels()["dependent"]
    schedule = repeat(launches, lambda i: kernel.launch(rows[i], rows[i + 1], rounds, grid=2, block=BLOCK))
    return schedule, rows, wanted


def dependent_launches(device: Device, dispatch: str) -> None:
    schedule, _, wanted = dependent_chain(launches=8, rounds=2000)
    expect("the rows", results(device, Plan(schedule), dispatch)["rows"], wanted)


def concurrent_branches(device: Device) -> None:
    """The branches may overlap and end at different times. What follows them must wait for them all."""
    chains = {f"rows{n}": dependent_chain(3, 3000 // 4**n, f"rows{n}") for n in range(3)}
    ends = Buffer("ends", np.uint32, (len(chains), 2 * BLOCK))
    schedule = concurrent([branch for branch, _, _ in chains.values()])
    for number, (_, rows, _) in enumerate(chains.values()):
        schedule += kernels()["dependent"].launch(rows[-1], ends[number], 0, grid=2, block=BLOCK)
    wanted = [values[-1, ::-1] for _, _, values in chains.values()]
    expect("the branches' last rows", results(device, Plan(schedule))["ends"], wanted)


def scalars(device: Device) -> None:
    """Each submission gets other values while the earlier ones are in flight, and writes a row of its own."""
    rows, launches = np.arange(6), 40
    out = Buffer("out", np.int64, (len(rows), launches))
    row, narrow, wide = Scalar("row", np.int32), Scalar("narrow", np.int8), Scalar("wide", np.int64)
    schedule = repeat(
        launches, lambda i: kernels()["scalars"].launch(out[row, i], narrow, row + i, wide, grid=1, block=1)
    )
    with device.load(Plan(schedule).realize(device.target)) as program:
        for number in rows:
            program.update({"row": number, "narrow": -number, "wide": number << 40})
            submission = program.submit()
        submission.wait(KERNEL_SECONDS)
        wanted = (-rows + (rows << 40))[:, None] + 1000 * (rows[:, None] + np.arange(launches))
        expect("the scalars' sums", program["out"].get(), wanted)


def copies_beside_a_kernel(device: Device) -> None:
    """The kernel echoes an answer only if the host's read and its write both end while it runs."""
    launch = kernels()["handshake"].launch(Buffer("words", np.uint32, 3), grid=1, block=1)
    with device.load(Plan(launch).realize(device.target)) as program:
        words, submission = program["words"], program.submit()
        deadline = time.monotonic() + KERNEL_SECONDS
        while not (submission.done or words.get(wait=False)[0] or time.monotonic() > deadline):
            pass
        assert words.allocation.memory
        words.allocation.memory.write(words.dtype.itemsize, np.array([7], words.dtype).data)
        submission.wait(KERNEL_SECONDS)
        expect("the handshake", words.get(), [1, 7, 7])


def increments(count: int) -> Schedule:
    counter = Buffer("counter", np.uint32, 1)
    return repeat(count, lambda _: kernels()["increment"].launch(counter, grid=1, block=1))


def ring_wrap(device: Device) -> None:
    batches = device.facts.ring_entries + 3
    plan = Plan(increments(1), batch("increment", range(1)).repeat(batches, reference_stride=0))
    expect("the count of batches", results(device, plan)["counter"], batches)


def profile(device: Device) -> Measurements:
    schedule, _, wanted = dependent_chain(launches=4, rounds=20_000)  # longer than the coarsest clock's tick
    with device.load(Plan(schedule).profiled().realize(device.target)) as program:
        timings = program.profile(timeout=KERNEL_SECONDS)
        expect("the rows", program["rows"].get(), wanted)
    nanoseconds = timings["end"] - timings["start"]
    if len(timings) != schedule.launch_count or not np.all((nanoseconds > 0) & (nanoseconds < 10**9)):
        raise Error(f"the timestamps give these durations, in nanoseconds: {nanoseconds.tolist()}")
    clock = "modelled" if device.facts.modelled else "measured"
    return {f"{clock} kernel microseconds": float(np.median(nanoseconds)) / 1000}


def launch_time(device: Device) -> Measurements:
    """By the host's clock, which on the software device says nothing about a GPU."""

    def microseconds(launches: int, dispatch: str, runs: int) -> float:
        seconds = []
        with device.load(Plan(increments(launches)).realize(device.target, dispatch=dispatch)) as program:
            for _ in range(runs):
                started = time.perf_counter()
                program.run(timeout=KERNEL_SECONDS)
                seconds.append(time.perf_counter() - started)
            expect("the count of launches", program["counter"].get(), launches * runs)
        return float(np.median(seconds)) / launches * 1e6

    return {
        "host microseconds for a launch and its wait": microseconds(1, "v1", runs=101),
        "host microseconds for a queued launch (v1)": microseconds(QUEUED_LAUNCHES, "v1", runs=3),
        "host microseconds for a queued launch (chained)": microseconds(QUEUED_LAUNCHES, "chained", runs=3),
    }


# No launcher that we have read does these three things, and a batch's set-up meets them all.
SET_UP_SWITCHES = (Switch.NO_SPA_VERSION, Switch.NO_NULL_LOCAL_MEMORY, Switch.SAME_ADDRESSES)
CALLEE_ADVICE = "another launcher saw callees with frames fault on GB10; inline them with __forceinline__"

# These take a raw device: they need no launcher, and no compute class.
RAW_STEPS = (
    LadderStep(
        "semaphore",
        semaphore,
        switches=(Switch.BAR0_DOORBELL, Switch.SAME_ADDRESSES, Switch.DEFAULT_PREEMPTION),
    ),
    LadderStep(
        "copies", copies, switches=(Switch.SHARED_COPY_GROUP, Switch.HOST_BUFFERS, Switch.HOST_TABLES)
    ),
)
# The steps of later features, each from a file of its own, follow those that they build on.
FEATURE_STEPS: tuple[LadderStep, ...] = (*control.STEPS, *launch_features.STEPS)
KERNEL_STEPS = (
    LadderStep(
        "one store", one_store, switches=(*SET_UP_SWITCHES, Switch.HOST_TABLES, Switch.DEFAULT_PREEMPTION)
    ),
    LadderStep("parameters", parameters, switches=(Switch.HOST_TABLES,)),
    LadderStep("shared memory", shared_memory),
    LadderStep("local memory", local_memory, switches=(Switch.NO_NULL_LOCAL_MEMORY,)),
    LadderStep("constant banks", constant_banks, switches=(Switch.HOST_BUFFERS,)),
    LadderStep("dependent launches (v1)", partial(dependent_launches, dispatch="v1")),
    LadderStep("dependent launches (chained)", partial(dependent_launches, dispatch="chained")),
    LadderStep("concurrent branches", concurrent_branches),
    LadderStep("scalars", scalars, switches=(Switch.SINGLE_LINE_UPLOADS, Switch.HOST_TABLES)),
    LadderStep("ring wrap", ring_wrap, switches=(Switch.BAR0_DOORBELL,)),
    LadderStep("profile", profile),
    LadderStep("launch time", launch_time),
    *FEATURE_STEPS,
    LadderStep(
        "copies beside a kernel",
        copies_beside_a_kernel,
        applies=lambda facts: Switch.SHARED_COPY_GROUP not in facts.switches,
        advice="copies wait for running kernels on this GPU, which costs time and gives no wrong result",
    ),
    LadderStep(
        "callee frame", callee_frame, advice=CALLEE_ADVICE
    ),  # last, since it is the likeliest to fault
)
