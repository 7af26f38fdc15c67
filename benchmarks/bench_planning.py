"""Planning and the launcher's host cost, beside numpy's fill and tinygrad's command builder."""

from __future__ import annotations

import tempfile
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
from tinygrad import Variable, dtypes

import wholeprog as wp
from benchmarks.harness import REPEATS, Row, best_of, seconds
from tests.driver.model.facts import GA10X
from tests.driver.model.gpu import Gpu
from tests.driver.model.kernel import Kernel
from tests.support.tinygrad_queue import STEP_SOURCE, Tinygrad
from wholeprog.driver import open_nvidia, system

MILLION, DISTINCT = 1_000_000, 10_000
ROWS, WIDTH = 1000, 128
SUBMITS, SCALARS = 1000, 20

X, Y = wp.Buffer("x", np.float32, (ROWS, WIDTH)), wp.Buffer("y", np.float32, (ROWS, WIDTH))


def tables(image: wp.Image) -> tuple[memoryview, ...]:
    return image.program, image.qmd, image.pushbuffer, image.gpfifo


def repeated(step: wp.Kernel, count: int, target: str, dispatch: str = "v1") -> wp.Image:
    """Each argument changes from launch to launch."""

    def row(i: wp.Expression, j: wp.Expression) -> wp.Schedule:
        return step.launch(Y[j], X[i], ROWS * i + j, grid=4, block=32)

    image = wp.Plan(wp.repeat(count // ROWS, lambda i: wp.repeat(ROWS, partial(row, i)))).realize(
        target, dispatch=dispatch
    )
    tables(image)
    return image


def distinct(step: wp.Kernel, count: int = DISTINCT, dispatch: str = "v1") -> tuple[memoryview, ...]:
    launches = [step.launch(Y[k % ROWS], X[k * 7 % ROWS], k, grid=4, block=32) for k in range(count)]
    return tables(wp.Plan(wp.sequence(launches)).realize("sm_86", dispatch=dispatch))


def tinygrads(peer: Tinygrad, count: int, value: object = None) -> Callable[[], object]:
    """Builds and binds the same launches. Its memory is mapped beforehand, and ours is not."""
    x, y, space = peer.allocator.alloc(X.nbytes), peer.allocator.alloc(Y.nbytes), peer.argument_space(count)
    size = 4 * WIDTH
    return lambda: peer.queue(
        space,
        (
            (
                y.offset(k % ROWS * size, size),
                x.offset(k * 7 % ROWS * size, size),
                k if value is None else value,
            )
            for k in range(count)
        ),
    )


def peak_bytes(work: Callable[[], object]) -> int:
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def repeated_rows(step: wp.Kernel, target: str, peer: Tinygrad) -> Iterator[Row]:
    ours, tenth = partial(repeated, step, MILLION, target), partial(repeated, step, MILLION // 10, target)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "million.wplan")
        peak = peak_bytes(lambda: ours().save(path))
        file_bytes, size = path.stat().st_size, wp.Image.load(path).description.table_bytes
    time, fill, small, theirs = best_of(
        ours, lambda: np.full(size, 1, np.uint8), tenth, tinygrads(peer, DISTINCT)
    )
    name = f"{target}: 1,000,000 repeated launches"
    yield Row(
        name, time / fill, "x numpy", f"{seconds(time)} for {size:,} bytes; fill {seconds(fill)}", at_most=3
    )
    if target == "sm_86":
        ratio = theirs / DISTINCT / (time / MILLION)
        detail = f"{seconds(time / MILLION)} a launch; tinygrad {seconds(theirs / DISTINCT)}"
        yield Row("  a launch, faster than tinygrad by", ratio, "x", detail, at_least=100)
    yield Row("  peak memory, saving included", peak / size, "x tables", f"{peak:,} bytes", at_most=1.5)
    yield Row("  .wplan, code included", file_bytes / 1024, "KiB", f"{file_bytes:,} bytes", at_most=64)
    yield Row(
        "  time, against 100,000 launches", time / small, "x", f"100,000 take {seconds(small)}", at_most=15
    )
    yield Row(
        "  memory, against 100,000 launches",
        peak_bytes(ours) / peak_bytes(tenth),
        "x",
        "linear is 10",
        at_most=11,
    )


def file_bytes_of(image: wp.Image) -> int:
    with tempfile.TemporaryDirectory() as folder:
        image.save(path := Path(folder, "plan.wplan"))
        return path.stat().st_size


def repeated_graph_rows(step: wp.Kernel, target: str) -> Iterator[Row]:
    ours, tenth = (partial(repeated, step, count, target, "graph") for count in (MILLION, MILLION // 10))
    size = ours().description.table_bytes
    time, fill, small = best_of(ours, lambda: np.full(size, 1, np.uint8), tenth)
    yield Row(
        "  under graph dispatch", time / fill, "x numpy", f"{seconds(time)}; fill {seconds(fill)}", at_most=3
    )
    yield Row(
        "    time, against 100,000 launches", time / small, "x", f"100,000 take {seconds(small)}", at_most=15
    )
    large, small = file_bytes_of(ours()), file_bytes_of(tenth())
    yield Row("    .wplan, against 100,000 launches", large / small, "x", f"{large:,} bytes", at_most=1.05)


def distinct_rows(step: wp.Kernel, peer: Tinygrad) -> Iterator[Row]:
    plain, graph, theirs, *larger = best_of(
        partial(distinct, step),
        partial(distinct, step, DISTINCT, "graph"),
        tinygrads(peer, DISTINCT),
        *(partial(distinct, step, 10 * DISTINCT, dispatch) for dispatch in ("v1", "graph")),
    )
    detail = f"{seconds(plain / DISTINCT)} a launch; tinygrad {seconds(theirs / DISTINCT)}"
    yield Row("10,000 distinct launches, faster than tinygrad by", theirs / plain, "x", detail, at_least=12)
    yield Row("  100,000 of them", larger[0] / plain, "x as long", "linear is 10", at_most=15)
    yield Row(
        "  under graph dispatch",
        graph / plain,
        "x as long",
        f"{seconds(graph / DISTINCT)} a launch",
        at_most=2,
    )
    yield Row("    100,000 of them", larger[1] / graph, "x as long", "linear is 10", at_most=15)


def launcher_rows(step: wp.Kernel, peer: Tinygrad) -> Iterator[Row]:
    """Through the driver shim and its real fences. The driver is the tests' model, and no kernel runs."""
    kernel, fence, k = (
        Kernel(system.libc, [GA10X], "580.142"),
        system.native_fence(),
        wp.Scalar("k", np.int32),
    )
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(system, "libc", kernel))
        stack.enter_context(mock.patch.object(system, "native_fence", lambda: kernel.fence))
        device, programs = stack.enter_context(wp.Device(open_nvidia(ring_entries=1 << 15))), {}
        for count in (1, DISTINCT):
            schedule = wp.repeat(count, lambda i: step.launch(Y[i % ROWS], X[0], k, grid=4, block=32))
            programs[count] = device.load(wp.Plan(schedule).realize("sm_86"))
            programs[count]["k"] = 0
        stack.enter_context(mock.patch.object(system, "native_fence", lambda: fence))
        stack.enter_context(mock.patch.object(Gpu, "hear_doorbell", lambda _: None))
        stack.enter_context(mock.patch.object(Gpu, "work", lambda _: None))
        yield from (scalar_row(program, peer, count) for count, program in programs.items())
        yield from (submit_row(program, peer, count) for count, program in programs.items())
        device.close()


def scalar_row(program: wp.Program, peer: Tinygrad, count: int) -> Row:
    """With the submission, since that is when we write a scalar's words."""
    queue, values = tinygrads(peer, count, Variable("k", 0, 1 << 30, dtypes.int32))(), iter(range(1, 1 << 30))

    def ours() -> None:
        for _ in range(SCALARS):
            program["k"] = next(values)
            program.submit()

    def theirs() -> None:
        for _ in range(SCALARS):
            queue.submit(peer, {"k": next(values)})

    time, replay = best_of(ours, theirs)
    detail = f"{seconds(time / SCALARS)}; tinygrad {seconds(replay / SCALARS)}"
    name = f"setting a scalar of {count:,} and submitting"
    return Row(name, time / replay, "x tinygrad", detail, at_most=0.1 if count == DISTINCT else None)


def submit_row(program: wp.Program, peer: Tinygrad, count: int) -> Row:
    assert program.device.facts.ring_entries // 2 > 2 * (REPEATS + 1) * (SUBMITS + 2 * SCALARS), (
        "the ring must hold every submission"
    )
    queue = tinygrads(peer, count)()

    def ours() -> None:
        for _ in range(SUBMITS):
            program.submit()

    def theirs() -> None:
        for _ in range(SUBMITS):
            queue.submit(peer)

    time, replay = best_of(ours, theirs)
    detail = f"{seconds(time / SUBMITS)}; tinygrad {seconds(replay / SUBMITS)}"
    return Row(f"submitting a batch of {count:,}", time / replay, "x tinygrad", detail, at_most=1.5)


def rows() -> Iterator[Row]:
    step, peer = wp.compile(STEP_SOURCE)["step"], Tinygrad("sm_86")
    for target in ("sm_86", "sm_121"):
        yield from repeated_rows(step, target, peer)
        yield from repeated_graph_rows(step, target)
    yield from distinct_rows(step, peer)
    yield from launcher_rows(step, peer)
