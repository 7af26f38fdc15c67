"""The cost model: a roofline with a launch overhead, and whether work is worth sending to the GPU."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wholeprog.analysis.text import duration
from wholeprog.encoding.targets import WARP_SIZE, Target, find_target
from wholeprog.errors import PlanError
from wholeprog.figures import ARITHMETIC, SCHEDULERS_PER_SM, Figures, published_figures
from wholeprog.validation import checked_integer

OFFLOAD_FACTOR = 5  # offload pays when compute exceeds this many times the transfer
PARTS = ("launch overhead", "idle SMs", "memory", "arithmetic", "other instructions")
_MOST_WORK = 1e30
_CPU_SLOWDOWN = np.array([2 if kind == "f64" else 1 for kind in ARITHMETIC])  # a vector holds half as many

Floats = NDArray[np.float64]


def figures(target: str | Target, /, **overrides: Any) -> Figures:
    """A target's published figures, with any of them replaced.

    Another `sm_count` or `gigahertz` scales each arithmetic peak that is not itself given.
    """
    published = published_figures(find_target(target))
    names = [each.name for each in fields(Figures)]
    if unknown := [name for name in overrides if name not in names]:
        raise PlanError(f"there is no figure {unknown[0]!r}; the figures are {', '.join(names)}")
    given = replace(published, **overrides)
    changes = [name for name in overrides if getattr(given, name) != getattr(published, name)]
    if not changes:
        return published
    scale = given.sm_count * given.gigahertz / (published.sm_count * published.gigahertz)
    peaks = {f"{kind}_tflops": getattr(published, f"{kind}_tflops") for kind in ARITHMETIC}
    scaled = {name: peak and peak * scale for name, peak in peaks.items()}
    card = f"{published.card} with another {', '.join(changes)}"
    return replace(published, **{"card": card, **scaled, **overrides})


@dataclass(frozen=True)
class Work:
    """What one launch does.

    Attributes:
        flops: f32 operations, or a count for each kind, such as `{"tensor_f16": 2e9, "f32": 1e6}`.
        bytes: read from and written to the GPU's memory.
        instructions: warp instructions of every sort, if they are known.
        blocks: in the grid. None fills the card.
    """

    flops: float | Mapping[str, float]
    bytes: float
    _: KW_ONLY
    instructions: float = 0
    blocks: int | None = None


@dataclass(frozen=True)
class Estimate:
    """The best that a card could do, for one launch or for several in a row.

    Attributes:
        seconds: for each launch, the overhead plus the longer of its compute and memory times.
        compute_seconds: for the arithmetic, or to issue the instructions, on the SMs that the grid reaches.
        intensity: operations a byte; infinite for arithmetic that touches no memory.
        ridge_point: the intensity at which this mix of arithmetic and the memory take equally long.
        bound: "compute" from the ridge point up, and "memory" below it.
        parts: `seconds`, split into "launch overhead"; "idle SMs", which a full grid would save; and either
            "memory", or "arithmetic" and "other instructions", whichever is slower on the whole card.
    """

    seconds: float
    compute_seconds: float
    memory_seconds: float
    flops: float
    bytes: float
    intensity: float
    ridge_point: float
    bound: str
    parts: Mapping[str, float] = field(hash=False)


@dataclass(frozen=True)
class Advice:
    """`device` is "cpu" or "gpu", and `reason` says why. `gpu_seconds` leaves out the transfer."""

    device: str
    reason: str
    cpu_seconds: float
    gpu_seconds: float
    transfer_seconds: float


class Load(NamedTuple):
    """`Work` for many launches. `flops` has a column for each kind in `ARITHMETIC`."""

    flops: Floats
    bytes: Floats
    instructions: Floats
    blocks: Floats

    def kinds_used(self) -> list[str]:
        return [kind for kind, column in zip(ARITHMETIC, self.flops.T, strict=True) if column.any()]


class Costs(NamedTuple):
    """What adds up over launches: an array with an item for each, or their sums.

    `peak_seconds` is for the arithmetic alone on the whole card, and so gives the ridge point. `parts` has a
    column for each of `PARTS`.
    """

    flops: Any
    bytes: Any
    seconds: Any
    compute_seconds: Any
    memory_seconds: Any
    peak_seconds: Any
    cpu_seconds: Any
    parts: Any

    def summed(self) -> Costs:
        return Costs(*(column.sum(axis=0).tolist() for column in self))


def estimate(work: Work, card: str | Target | Figures) -> Estimate:
    """`card` is a target, or figures of your own."""
    card = _figures_of(card)
    return estimate_from(costs_of(_load_of(work), card).summed(), card)


def advise(work: Work, card: str | Target | Figures, *, transfer_bytes: float | None = None) -> Advice:
    """CPU or GPU? `transfer_bytes` cross between them, both ways together; by default, all the work's."""
    card = _figures_of(card)
    costs = costs_of(_load_of(work), card).summed()
    return advice_from(costs, card, costs.bytes if transfer_bytes is None else transfer_bytes)


def costs_of(load: Load, card: Figures) -> Costs:
    used = load.kinds_used()
    slowness = np.array([1 / card.peak(kind) if kind in used else 0 for kind in ARITHMETIC])
    peak_seconds = load.flops @ slowness
    issue_seconds = load.instructions / (card.sm_count * SCHEDULERS_PER_SM * card.gigahertz * 1e9)
    on_every_sm = np.maximum(peak_seconds, issue_seconds)
    compute_seconds = on_every_sm / np.minimum(load.blocks / card.sm_count, 1)
    memory_seconds = load.bytes / (card.memory_gbps * 1e9)
    launch_seconds = np.broadcast_to(card.launch_microseconds * 1e-6, load.bytes.shape)
    busy_seconds, computing = np.maximum(compute_seconds, memory_seconds), on_every_sm > memory_seconds
    parts = (
        launch_seconds,
        busy_seconds - np.maximum(on_every_sm, memory_seconds),
        memory_seconds * ~computing,
        peak_seconds * computing,
        (on_every_sm - peak_seconds) * computing,
    )
    # On the CPU, too, each lane of any instruction takes the place of one multiply-add.
    cpu_operations = np.maximum(load.flops @ _CPU_SLOWDOWN, 2 * WARP_SIZE * load.instructions)
    return Costs(
        flops=load.flops.sum(axis=1),
        bytes=load.bytes,
        seconds=launch_seconds + busy_seconds,
        compute_seconds=compute_seconds,
        memory_seconds=memory_seconds,
        peak_seconds=peak_seconds,
        cpu_seconds=np.maximum(cpu_operations / (card.cpu_tflops * 1e12), load.bytes / (card.cpu_gbps * 1e9)),
        parts=np.column_stack(parts),
    )


def estimate_from(sums: Costs, card: Figures) -> Estimate:
    if sums.flops:
        intensity = sums.flops / sums.bytes if sums.bytes else math.inf
        ridge_point = sums.flops / sums.peak_seconds / (card.memory_gbps * 1e9)
    else:
        intensity, ridge_point = 0.0, card.ridge_point()
    return Estimate(
        seconds=sums.seconds,
        compute_seconds=sums.compute_seconds,
        memory_seconds=sums.memory_seconds,
        flops=sums.flops,
        bytes=sums.bytes,
        intensity=intensity,
        ridge_point=ridge_point,
        bound="compute" if intensity >= ridge_point else "memory",
        parts=dict(zip(PARTS, sums.parts, strict=True)),
    )


def advice_from(sums: Costs, card: Figures, transfer_bytes: float) -> Advice:
    transfer_bytes = _checked_amount(transfer_bytes, "the number of bytes to transfer")
    transfer = transfer_bytes / (card.link_gbps * 1e9) if card.link_gbps else 0.0
    cpu, gpu = sums.cpu_seconds, sums.seconds
    on_cpu = f"the work takes {duration(cpu)} on the CPU"
    if transfer and cpu <= OFFLOAD_FACTOR * transfer:
        too_little = f"not over {OFFLOAD_FACTOR} times the transfer's {duration(transfer)}"
        reason = f"{on_cpu}, which is {too_little}; the GPU alone would take {duration(gpu)}"
        return Advice("cpu", reason, cpu, gpu, transfer)
    moving = f"plus {duration(transfer)} of transfer" if transfer else "with no transfer"
    reason = f"{on_cpu}, against {duration(gpu)} on the GPU {moving}"
    return Advice("gpu" if gpu + transfer < cpu else "cpu", reason, cpu, gpu, transfer)


def _figures_of(card: str | Target | Figures) -> Figures:
    return card if isinstance(card, Figures) else figures(card)


def _load_of(work: Work) -> Load:
    if not isinstance(work, Work):
        raise PlanError(f"the cost model takes an analysis.Work, not {work!r}")
    by_kind = work.flops if isinstance(work.flops, Mapping) else {"f32": work.flops}
    if unknown := [kind for kind in by_kind if kind not in ARITHMETIC]:
        raise PlanError(f"unknown arithmetic {unknown[0]!r}; the kinds are {', '.join(ARITHMETIC)}")
    flops = [_checked_amount(by_kind.get(kind, 0), f"the work's {kind} flops") for kind in ARITHMETIC]
    blocks = math.inf if work.blocks is None else checked_integer(work.blocks, "the work's block count", 1)
    return Load(
        np.array([flops]),
        np.array([_checked_amount(work.bytes, "the work's byte count")]),
        np.array([_checked_amount(work.instructions, "the work's instruction count")]),
        np.array([min(blocks, _MOST_WORK)], np.float64),
    )


def _checked_amount(value: Any, what: str) -> float:
    amount: Any = value if isinstance(value, Real) else math.nan
    if not 0 <= amount <= _MOST_WORK:
        raise PlanError(f"{what} is {value!r}, and must be a number from 0 to {_MOST_WORK:g}")
    return float(amount)
