"""Running a program for its timestamps and, on the software device, its counters."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wholeprog.analysis import cost
from wholeprog.analysis.profiles import Profile
from wholeprog.analysis.timings import COUNTS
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

    counted = None
    if counting is not None:
        timings, counted = _run_counted(counting, run)
    if counting is not program:
        timings = run(program)
    if counted is not None and len(counted) != len(timings):
        raise PlanError(
            f"{len(timings):,} launches ran, and {len(counted):,} in the program given as counters=; "
            "give both the same inputs"
        )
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
        _counts=counted,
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


def _run_counted(
    program: Program, run: Callable[[Program], NDArray[Any]]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The timings, and a `COUNTS` record for each."""
    ordinals, numbers = array("q"), array("d")

    def record(qmd: int, counters: Counters) -> None:
        if (ordinal := program._namer.ordinal_of(qmd)) is not None:
            ordinals.append(ordinal)
            numbers.extend([counters.flops_by_kind.get(kind, 0) for kind in ARITHMETIC])
            numbers.extend((SECTOR_BYTES * counters.distinct_sectors, sum(counters.instructions.values())))
            numbers.extend((counters.bank_conflicts, *counters.grid))

    program.device.synchronize()
    program.device.raw.observe(record)
    try:
        timings = run(program)
    finally:
        program.device.raw.observe(None)
    # Launches ran one at a time, in order. Those of batches that are not profiled have counts and no timing,
    # and those whose grid was zero have a timing of no length and no counts.
    counted = np.zeros(len(timings), COUNTS)
    timed = np.isin(np.array(ordinals), timings["launch"])
    counted[timings["end"] > timings["start"]] = np.frombuffer(numbers, COUNTS)[timed]
    return timings, counted
