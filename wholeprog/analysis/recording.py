"""Running a program for its timestamps and, on the software device, its counters."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wholeprog.analysis import cost
from wholeprog.analysis.cost import Floats, Load
from wholeprog.analysis.profiles import Profile
from wholeprog.analysis.timings import Integers
from wholeprog.device import Counters
from wholeprog.errors import DeviceError, PlanError
from wholeprog.figures import ARITHMETIC, SECTOR_BYTES, Figures
from wholeprog.runtime.program import Program


def profile(
    program: Program,
    batch: str | None = None,
    index: int | None = None,
    timeout: float | None = None,
    *,
    counters: bool | Program | None = None,
    figures: Figures | None = None,
    progress: Callable[[int], Any] | None = None,
) -> Profile:
    """Run a profiled image once, as `program.run` does, and say where the time went.

    Args:
        counters: whether to count each launch's work, which the cost model needs. Only the software device
            can, and by default it does. To have them for a GPU, pass the same image loaded on the software
            device with the same inputs; that is run too.
        figures: for the cost model; by default the target's, scaled to the device's SM count.
    """
    if not isinstance(program, Program):
        raise PlanError(f"analysis.profile takes a program, from device.load(image), not {program!r}")
    if not isinstance(figures, Figures | None):
        raise PlanError(f"figures come from analysis.figures, and were given as {figures!r}")
    facts, counting = program.device.facts, _counting_program(program, counters)
    run = partial(Program.profile, batch=batch, index=index, timeout=timeout, progress=progress)

    load = conflicts = None
    if counting is not None:
        timings, counts = _run_counted(counting, run)
        load, conflicts = _work_of(counting, counting._select(batch, index).indices, timings, counts)
    if counting is not program:
        timings = run(program)
    if not len(timings):
        raise PlanError("the profiled batches hold no launch, so there is nothing to report")

    # Between batches the device waits for the profiler, so those gaps are closed.
    lengths = timings["end"] - timings["start"]
    timings["end"] = np.cumsum(lengths)
    timings["start"] = timings["end"] - lengths
    timings.flags.writeable = False
    return Profile(
        image=program.image,
        device=facts.name,
        modelled=facts.modelled,
        figures=figures or cost.figures(facts.target, sm_count=facts.sm_count),
        launches=timings,
        untimed=program.launches_in(batch, index) - len(timings),
        _load=load,
        _bank_conflicts=conflicts,
    )


def _counting_program(program: Program, counters: bool | Program | None) -> Program | None:
    if counters is None:
        counters = program.device.facts.modelled
    if not isinstance(counters, bool | Program):
        raise PlanError(f"counters is True, False, None or a program, not {counters!r}")
    if counters is False:
        return None
    counting = program if counters is True else counters
    if not counting.device.facts.modelled:
        raise DeviceError(
            "only the software device has counters: load the same image there, set its inputs, "
            "and pass that program as counters="
        )
    if counting.image is not program.image:
        raise PlanError("the program given as counters= must be loaded from the same Image object")
    return counting


def _run_counted(program: Program, run: Callable[[Program], NDArray[Any]]) -> tuple[NDArray[Any], Floats]:
    """The timings, and a row for every launch that ran: flops by kind, bytes, instructions, conflicts."""
    counts = array("d")

    def record(qmd: int, counters: Counters) -> None:
        counts.extend([counters.flops_by_kind.get(kind, 0) for kind in ARITHMETIC])
        counts.extend((SECTOR_BYTES * counters.distinct_sectors, sum(counters.instructions.values())))
        counts.append(counters.bank_conflicts)

    program.device.synchronize()
    program.device.raw.observe(record)
    try:
        timings = run(program)
    finally:
        program.device.raw.observe(None)
    return timings, np.frombuffer(counts).reshape(-1, len(ARITHMETIC) + 3)


def _work_of(
    program: Program, batches: list[int], timings: NDArray[Any], counts: Floats
) -> tuple[Load, Integers]:
    """Batches ran one at a time and the profiled ones in order, so the others' rows only need leaving out."""
    image = program.image
    if len(counts) != len(timings):
        timed = np.isin(batches, timings["batch"])
        counts = counts[np.repeat(timed, image.description.launch_counts[batches])]
    blocks = image.qmd_column("grid_x") * image.qmd_column("grid_y") * image.qmd_column("grid_z")
    flops, (bytes_, instructions, conflicts) = counts[:, : len(ARITHMETIC)], counts[:, len(ARITHMETIC) :].T
    return Load(flops, bytes_, instructions, blocks[timings["launch"]].astype(np.float64)), conflicts.astype(
        np.int64
    )
