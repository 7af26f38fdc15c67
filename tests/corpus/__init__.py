"""Kernels whose bodies nobody here wrote, compiled at test time from installed packages.

The corpus comes in parts:

    quick       compiles from cold in about half a CPU-minute for one target and one set of options
    full        the quick part and the rest, for the long suite
    triton      Triton's kernels, which need the `long` extra
    set-aside   other algorithms, types and functions, kept out of development to measure first-try rates

`cubins` gives the code. `cases` gives jobs with known answers, and `run` runs one.
"""

import wholeprog as wp
from tests.corpus import (
    cooperative,
    cub,
    idioms,
    intrinsics,
    maths,
    ptx,
    ptx_warps,
    small_floats,
    standard_library,
    tinygrad_kernels,
    triton_kernels,
)
from wholeprog.simulator.jit.tiering import HOT

SOURCES = (
    maths,
    intrinsics,
    small_floats,
    standard_library,
    ptx,
    ptx_warps,
    cub,
    cooperative,
    tinygrad_kernels,
    triton_kernels,
    idioms,
)
UNITS = tuple(unit for source in SOURCES for unit in source.UNITS)
PARTS = {"quick": ("quick",), "full": ("quick", "full"), "triton": ("triton",), "set-aside": ("set-aside",)}


def units(part="quick", family=None):
    return [unit for unit in UNITS if unit.part in PARTS[part] and family in (None, unit.family)]


def cubins(target, part="quick", family=None, fast_math=False):
    """Each unit's cubin, by the unit's name."""
    return {unit.name: unit.cubin(target, fast_math) for unit in units(part, family)}


def cases(part="quick", family=None):
    """Pairs of a unit and one of its cases. Expected values hold for builds without fast maths."""
    return [(unit, case) for unit in units(part, family) for case in unit.cases]


def run(job, module, target, check=False, repeats=1):
    """Run a job's launches from a loaded module on the software device, and return every buffer by name."""
    inputs = job.inputs()
    buffers = {name: wp.Buffer(name, data.dtype, data.shape, init=None) for name, data in inputs.items()}
    launches = [
        module[each.kernel].launch(
            *(buffers[argument] if isinstance(argument, str) else argument for argument in each.arguments),
            grid=each.grid,
            block=each.block,
            shared=each.shared,
        )
        for each in job.launches
    ]
    return wp.run(
        wp.Plan(wp.repeat(repeats, lambda _: wp.sequence(launches))).realize(target), inputs, check=check
    )


def outcomes(cases, cubin, target, check=False, hot=False):
    """For each case, its name, how many kernels it launches, and what went wrong or else "".

    With `hot`, each job first runs so often that the second tier compiles its kernels.
    """
    module = wp.load(cubin) if cases else None
    target = target.removesuffix("a")
    for case in cases:
        job = case.make_job(target)
        try:
            if hot:
                run(job, module, target, repeats=2 * HOT // min(launch.warps for launch in job.launches))
            problems = job.complaints(run(job, module, target, check))
        except wp.Error as error:
            problems = [str(error)]
        yield case.name, len(job.launches), "; ".join(problems)
