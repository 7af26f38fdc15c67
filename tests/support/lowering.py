"""Running a corpus case as SM86 code, as lowered code and as ptxas's own SM121 code."""

import math
from dataclasses import dataclass

import wholeprog as wp
from wholeprog.encoding.sass import decode_only
from wholeprog.regions import Refusal, lower


@dataclass(frozen=True)
class Comparison:
    """What became of one case.

    Attributes:
        refusals: those of its kernels. If there are any, nothing was run.
        problems: how the lowered outputs are wrong.
        ratio: warp instructions executed, lowered over ptxas's own.
    """

    name: str
    kernels: int
    refusals: tuple[Refusal, ...] = ()
    problems: tuple[str, ...] = ()
    ratio: float | None = None


def counted_run(job, module, target, check=False):
    """A corpus job's buffers after it has run, and the warp instructions that it took."""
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
    image = wp.Plan(wp.sequence(launches)).realize(target)
    with wp.open_device("software", target=target, check=check) as device:
        program = device.load(image)
        names = [name for name in inputs if name in program]
        for name in names:
            program[name] = inputs[name]
        executed = sum(sum(each.opcodes.values()) for each in program.counters().values())
        return inputs | {name: program[name].get() for name in names}, executed


def comparisons(unit, cases=None, options=(), against_ptxas=True, check=False):
    """A `Comparison` for each of a unit's cases."""
    original = wp.load(unit.cubin("sm_86", options=options))
    lowered = original.lower("sm_121")
    native = wp.load(unit.cubin("sm_121", options=options)) if against_ptxas else None
    for case in unit.cases if cases is None else cases:
        job = case.make_job("sm_86")
        names = [each.kernel for each in job.launches]
        if refusals := tuple(filter(None, (_refusal(original[name], lowered[name]) for name in names))):
            yield Comparison(case.name, len(names), refusals)
            continue
        expected, _ = counted_run(job, original, "sm_86")
        try:
            found, executed = counted_run(job, lowered, "sm_121", check)
        except wp.DeviceFault as fault:
            yield Comparison(case.name, len(names), problems=(str(fault),))
            continue
        # The two chips round their tensor sums differently.
        images = (original[name].image("sm_86") for name in names)
        if case.deterministic and not any(list(decode_only(each.code, "sm_86", "HMMA")) for each in images):
            problems = [
                f"{name} differs" for name in found if found[name].tobytes() != expected[name].tobytes()
            ]
        else:
            problems = job.complaints(found)
        ratio = executed / counted_run(case.make_job("sm_121"), native, "sm_121")[1] if native else None
        yield Comparison(case.name, len(names), problems=tuple(problems), ratio=ratio)


def geometric_mean(ratios):
    return math.exp(sum(map(math.log, ratios)) / len(ratios))


def _refusal(original, lowered):
    try:
        lowered.image("sm_121")
    except wp.PlanError:
        refusal = lower(original.image("sm_86"))
        if not isinstance(refusal, Refusal):
            raise
        return refusal
    return None
