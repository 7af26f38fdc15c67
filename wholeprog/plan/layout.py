"""Where an image's tables and buffers stand in device memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from types import MappingProxyType

from wholeprog.device import USER_ADDRESSES
from wholeprog.encoding.semaphores import SEMAPHORE_BYTES
from wholeprog.errors import PlanError
from wholeprog.validation import checked_integer

DEFAULT_PROGRAM_BASE = USER_ADDRESSES.start
BUFFER_ALIGNMENT = 256  # what cudaMalloc gives, and so what kernels assume

# The least value, the greatest, and what it is a multiple of. Address limits are checked with the sizes.
_LIMITS: dict[str, tuple[int, int | None, int]] = {
    "program_base": (1, None, 256),
    "qmd_base": (1, None, 256),
    "pushbuffer_base": (1, None, 4),
    "semaphore_base": (1, None, SEMAPHORE_BYTES),
    "program_capacity": (0, None, 1),
    "region_alignment": (1, 1 << 30, 256),
    "compute_class": (1, 0xFFFF, 1),
    "spa_version": (0, 0xFFFF, 1),
}


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Realization chooses whatever is left as None, and `image.layout` then has it all.

    Attributes:
        program_capacity: the size to which the program table is padded. Parameter blocks that do not fit
            spill into the QMD table.
        buffers: addresses by name.
    """

    program_base: int | None = None
    qmd_base: int | None = None
    pushbuffer_base: int | None = None
    semaphore_base: int | None = None
    program_capacity: int | None = None
    region_alignment: int | None = None
    compute_class: int | None = None
    spa_version: int | None = None
    buffers: Mapping[str, int] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        for name, (least, most, multiple) in _LIMITS.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, checked_integer(value, name, least, most, multiple=multiple))
        if not isinstance(self.buffers, Mapping | None):
            raise PlanError(f"a layout's buffers map names to addresses, and were given as {self.buffers!r}")
        addresses = {
            name: checked_integer(address, f"the address of buffer {name!r}", 1, multiple=BUFFER_ALIGNMENT)
            for name, address in (self.buffers or {}).items()
        }
        object.__setattr__(self, "buffers", MappingProxyType(addresses))

    def __reduce__(self) -> tuple[Callable[[], Layout], tuple[()]]:
        return partial(Layout, **{**vars(self), "buffers": dict(self.buffers)}), ()
