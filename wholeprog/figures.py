"""How fast each target's card is, for the cost model and for the software device's modelled clock.

docs/profiling.md gives the sources, and says which figures are derived or assumed.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from functools import cache
from numbers import Real
from typing import Any

from wholeprog.encoding.targets import Target
from wholeprog.errors import PlanError
from wholeprog.validation import checked_integer

SCHEDULERS_PER_SM = 4  # each issues one warp instruction a cycle
SECTOR_BYTES = 32

# The kinds of floating-point work that have peaks of their own. Tensor-core work is dense, with f32 sums,
# and is named for its inputs; bfloat16 counts as f16.
ARITHMETIC = ("f32", "f64", "f16", "tensor_f16", "tensor_tf32", "tensor_f8")

_MAY_BE_ABSENT = ("tensor_f8_tflops", "link_gbps")
_MAY_BE_ZERO = ("launch_microseconds",)
_RANGE = (1e-9, 1e9)  # far beyond any machine, and near enough that no estimate overflows


@dataclass(frozen=True, kw_only=True)
class Figures:
    """Peak rates at the boost clock. A GB is 10^9 bytes, and a fused multiply-add is two operations.

    Attributes:
        memory_gbps: GB a second between the GPU and its memory.
        link_gbps: GB a second between host and GPU, one way. None where the two share their memory.
        tensor_f8_tflops: None where the tensor cores have no 8-bit floats.
        launch_microseconds: what a launch that does nothing takes. Assumed.
        cpu_tflops, cpu_gbps: the host's f32 peak and memory bandwidth. Assumed: a desktop with eight cores.
    """

    card: str
    sm_count: int
    gigahertz: float
    memory_gbps: float
    link_gbps: float | None
    f32_tflops: float
    f64_tflops: float
    f16_tflops: float
    tensor_f16_tflops: float
    tensor_tf32_tflops: float
    tensor_f8_tflops: float | None
    launch_microseconds: float = 2.0
    cpu_tflops: float = 1.0
    cpu_gbps: float = 50.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "card", str(self.card))
        object.__setattr__(
            self, "sm_count", checked_integer(self.sm_count, "the figure sm_count", 1, 1 << 20)
        )
        for field in fields(self):
            if field.name not in ("card", "sm_count"):
                object.__setattr__(self, field.name, _checked_figure(field.name, getattr(self, field.name)))

    def peak(self, kind: str = "f32") -> float:
        """Operations a second, for a kind of arithmetic such as "f64" or "tensor_f16"."""
        if kind not in ARITHMETIC:
            raise PlanError(f"unknown arithmetic {kind!r}; the kinds are {', '.join(ARITHMETIC)}")
        tflops: float | None = getattr(self, f"{kind}_tflops")
        if tflops is None:
            raise PlanError(f"{self.card} has no {kind} arithmetic")
        return tflops * 1e12

    def ridge_point(self, kind: str = "f32") -> float:
        """The operations a byte above which that arithmetic, not memory, sets the pace."""
        return self.peak(kind) / (self.memory_gbps * 1e9)


def _checked_figure(name: str, value: Any) -> float | None:
    if value is None and name in _MAY_BE_ABSENT:
        return None
    least, most = 0 if name in _MAY_BE_ZERO else _RANGE[0], _RANGE[1]
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not least <= number <= most:
        raise PlanError(f"the figure {name} is {value!r}, and must be a number from {least:g} to {most:g}")
    return number


_PCIE_4, _PCIE_5 = 31.5, 63.0  # sixteen lanes, after line coding
_CARDS = ("GA102 (RTX 3090)", "AD102 (RTX 4090)", "GH100 (H100 SXM)", "GB202 (RTX 5090)", "GB10")
# fmt: off
_ROWS: dict[str, tuple[Any, ...]] = {
    #                      RTX 3090  RTX 4090  H100 SXM  RTX 5090  GB10
    "gigahertz":          (1.695,    2.52,     1.98,     2.407,    2.52),
    "memory_gbps":        (936,      1008,     3350,     1792,     273),
    "link_gbps":          (_PCIE_4,  _PCIE_4,  _PCIE_5,  _PCIE_5,  None),
    "f32_tflops":         (35.6,     82.6,     66.9,     104.8,    31),
    "f64_tflops":         (0.556,    1.29,     33.5,     1.64,     0.484),
    "f16_tflops":         (35.6,     82.6,     133.8,    104.8,    31),
    "tensor_f16_tflops":  (71.2,     165.2,    989.4,    209.5,    125),
    "tensor_tf32_tflops": (35.6,     82.6,     494.7,    104.8,    62.5),
    "tensor_f8_tflops":   (None,     330.3,    1978.9,   419,      250),
}
# fmt: on


@cache
def published_figures(target: Target) -> Figures:
    """Of the card that the target's row names."""
    column = _CARDS.index(target.chip)
    rates = {name: row[column] for name, row in _ROWS.items()}
    return Figures(card=target.chip, sm_count=target.sm_count, **rates)
