"""Device regions, and their canonical placement."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from wholeprog.encoding.sass.isa import can_lower
from wholeprog.encoding.targets import (
    INSTRUCTION_BYTES,
    MAX_BARRIERS,
    MAX_BLOCK,
    MAX_REGISTERS,
    SM86,
    SM121,
    Target,
    round_up,
)
from wholeprog.errors import PlanError
from wholeprog.regions.kernel import KernelImage
from wholeprog.regions.lowering.refusals import Refusal
from wholeprog.regions.typed.resources import barrier_count
from wholeprog.validation import checked_identity, checked_integer

REGION_ALIGNMENT = 256


@runtime_checkable
class Realizable(Protocol):
    """A typed program: SM86 instructions that can be realized for a target."""

    def image(self, target: Target) -> KernelImage: ...


@dataclass(frozen=True, eq=False)
class ImageRegion:
    """Machine code for one target. It is placed as it is, and never reinterpreted.

    Attributes:
        shared: dynamic shared bytes, on top of the kernel's static ones.
    """

    identity: str
    kernel: KernelImage
    block_x: int
    shared: int = 0

    def __post_init__(self) -> None:
        _check_shape(self)
        kernel, what = self.kernel, f"region {self.identity!r}"
        if not kernel.code:
            raise PlanError(f"{what} is empty")
        if len(kernel.code) % INSTRUCTION_BYTES:
            raise PlanError(f"{what} has {len(kernel.code)} bytes, and an instruction is {INSTRUCTION_BYTES}")
        checked_integer(kernel.registers, f"the register count of {what}", 1, MAX_REGISTERS)
        checked_integer(kernel.barriers, f"the barrier count of {what}", 0, MAX_BARRIERS)

    @property
    def authored(self) -> KernelImage:
        """The code as written: it gives the canonical extent, and the offsets that patches use."""
        return self.kernel

    def realized(self, target: Target) -> KernelImage:
        built_for = self.kernel.target
        if built_for.sm not in target.runs:
            way_out = f"build it for {target}"
            if can_lower(built_for, target):
                way_out += f', or lower it with module.lower("{target}") or `wholeprog lower`'
            raise PlanError(f"region {self.identity!r} holds {built_for} code in an {target} plan; {way_out}")
        return self.kernel


@dataclass(frozen=True, eq=False)
class ProgramRegion:
    """A typed SM86 program. In an sm_121 plan its lowered form is placed, or the refusal is the error.

    Attributes:
        sm121: takes the place of that lowering. It is SM121 code with its own resource counts, or else the
            reason that there is none. An sm_86 plan never reads it.
    """

    identity: str
    program: Realizable
    block_x: int
    shared: int = 0
    sm121: KernelImage | Realizable | Refusal | str | None = None

    def __post_init__(self) -> None:
        _check_shape(self)
        if not isinstance(self.sm121, KernelImage | Realizable | Refusal | str | None):
            raise PlanError(
                f"the SM121 code of region {self.identity!r} is a KernelImage, a Program or the reason that "
                f"there is none, not {type(self.sm121).__name__}"
            )

    @property
    def authored(self) -> KernelImage:
        return self.program.image(SM86)

    def realized(self, target: Target) -> KernelImage:
        if self.sm121 is None or not can_lower(SM86, target):
            return self.program.image(target)
        if isinstance(self.sm121, Refusal | str):
            raise PlanError(f"region {self.identity!r} has no {target} code: {self.sm121}")
        kernel = self.sm121 if isinstance(self.sm121, KernelImage) else self.sm121.image(target)
        # Patches are written for the SM86 program, and all move by the same distance.
        shift = target.bank0.parameters - SM86.bank0.parameters
        for ours, theirs in zip(self.authored.parameters, kernel.parameters, strict=False):
            if (ours.offset + shift, ours.size) != (theirs.offset, theirs.size):
                raise PlanError(
                    f"region {self.identity!r} moves a parameter of {ours.size} bytes to "
                    f"{ours.offset + shift:#x}, and its {target} code has {theirs.size} at {theirs.offset:#x}"
                )
        return ImageRegion(self.identity, kernel, self.block_x, self.shared).realized(target)


Region = ImageRegion | ProgramRegion


def _check_shape(region: Region) -> None:
    what = f"region {checked_identity(region.identity, 'a region')!r}"
    object.__setattr__(
        region, "block_x", checked_integer(region.block_x, f"block x of {what}", 1, MAX_BLOCK[0])
    )
    object.__setattr__(region, "shared", checked_integer(region.shared, f"the shared size of {what}", 0))


def sm86_image(identity: str, code: bytes, *, registers: int, block_x: int, shared: int = 0) -> ImageRegion:
    """A region of raw SM86 machine code. Its barrier count is read from the code."""
    kernel = KernelImage(identity, SM86, bytes(code), registers, barrier_count(bytes(code), SM86))
    return ImageRegion(identity, kernel, block_x, shared)


def sm121_image(
    identity: str, code: bytes, *, registers: int, barriers: int, block_x: int, shared: int = 0
) -> ImageRegion:
    """A region of raw SM121 machine code."""
    return ImageRegion(
        identity, KernelImage(identity, SM121, bytes(code), registers, barriers), block_x, shared
    )


class Placement:
    """Regions in order, each at the next multiple of 256 from a base.

    A launch names its region by the address `placement[identity]`. Realization then drops unused regions
    and packs the rest.
    """

    def __init__(self, regions: Iterable[Region], base: int) -> None:
        self.base = checked_integer(base, "the program base", 1, multiple=REGION_ALIGNMENT)
        self.regions = tuple(regions)
        self._addresses: dict[str, int] = {}
        self._by_address: dict[int, Region] = {}
        address = self.base
        for region in self.regions:
            if not isinstance(region, Region):
                raise PlanError(f"a plan's regions are ImageRegions and ProgramRegions, not {region!r}")
            if region.identity in self._addresses:
                raise PlanError(f"two regions have the identity {region.identity!r}")
            self._addresses[region.identity] = address
            self._by_address[address] = region
            address += round_up(len(region.authored.code), REGION_ALIGNMENT)

    def __getitem__(self, identity: str) -> int:
        if identity not in self._addresses:
            raise PlanError(f"no region has the identity {identity!r}")
        return self._addresses[identity]

    def region_at(self, address: int) -> Region:
        if address not in self._by_address:
            raise PlanError(f"{address:#x} is the start of no region")
        return self._by_address[address]
