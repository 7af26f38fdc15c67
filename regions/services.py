"""Memory that the planner supplies to a kernel whose code reads its address from bank 0's header."""

from __future__ import annotations

from dataclasses import dataclass
from weakref import WeakKeyDictionary

from wholeprog.encoding.bank0 import header_offsets
from wholeprog.encoding.targets import Target
from wholeprog.regions.kernel import KernelImage, Section
from wholeprog.regions.output import FAILURE_LOG_BYTES, PRINTF_RING_BYTES
from wholeprog.regions.scanning import constants_read, find_instructions


@dataclass(frozen=True, eq=False)
class Service:
    """Zeroed memory that all the launches of an image share.

    Attributes:
        member: of bank 0's header, which holds its address.
        upper_first: the address's upper word stands before its lower one.
        host_reads: the launcher reads what kernels leave there.
    """

    member: str
    section: Section
    upper_first: bool = False
    host_reads: bool = False

    def words(self, target: Target) -> list[tuple[int, int]]:
        """The offset in bank 0 of each 32-bit word of the address, and the shift that gives it."""
        shifts = (32, 0) if self.upper_first else (0, 32)
        return [
            (offset + 4 * word, shift)
            for offset in header_offsets(target, self.member)
            for word, shift in enumerate(shifts)
        ]


# At `grid.sync()`, blocks add to the second u32 and wait for its top bit to flip.
GRID_WORKSPACE = Service("grid_workspace", Section("grid workspace", 8), upper_first=True)
PRINTF_RING = Service("printf_ring", Section("printf ring", PRINTF_RING_BYTES), host_reads=True)
FAILURE_LOG = Service("failure_log", Section("failure log", FAILURE_LOG_BYTES), host_reads=True)
SERVICES = (GRID_WORKSPACE, PRINTF_RING, FAILURE_LOG)

_PARTS_OF_A_BARRIER = (("ATOM", "ATOMG", "RED", "REDG"), ("MEMBAR",), ("BAR",))
_ASKED: WeakKeyDictionary[KernelImage, tuple[Service, ...]] = WeakKeyDictionary()


def services_of(kernel: KernelImage) -> tuple[Service, ...]:
    """What a kernel's code asks for. No attribute of a cubin tells, so the code itself is searched."""
    if kernel not in _ASKED:
        by_offset = {offset: each for each in SERVICES for offset, _ in each.words(kernel.target)}
        read = {by_offset[at] for at in constants_read(kernel.code, kernel.target, 0, tuple(by_offset))}
        if GRID_WORKSPACE in read and not _may_wait_for_grid(kernel):
            read.remove(GRID_WORKSPACE)
        _ASKED[kernel] = tuple(each for each in SERVICES if each in read)
    return _ASKED[kernel]


def _may_wait_for_grid(kernel: KernelImage) -> bool:
    """With -G, `this_grid()` reads the workspace's address even if it is only asked for a rank."""
    return all(find_instructions(kernel.code, kernel.target, *opcodes) for opcodes in _PARTS_OF_A_BARRIER)
