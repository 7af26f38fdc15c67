"""Static checks of an image's bytes: limits, alignment, overlap and dangling addresses. Nothing is run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from wholeprog.encoding import targets
from wholeprog.encoding.bank0 import header_offsets
from wholeprog.errors import PlanError
from wholeprog.image.control import ComputedSites
from wholeprog.image.dump import Dump
from wholeprog.image.image import Image
from wholeprog.image.sites import Offsets
from wholeprog.image.symbols import Anchor, Role, ScalarSites, TableName
from wholeprog.image.verify_batches import batch_problems
from wholeprog.qmd.codec import CLUSTER_FIELDS
from wholeprog.qmd.versions import BANK_COUNT, QMD_ALIGNMENT, qmd_version
from wholeprog.regions import KernelImage, find_hazards
from wholeprog.regions.cubin import Cubin

_WINDOWS = {
    "local": (targets.LOCAL_WINDOW, targets.LOCAL_WINDOW_BYTES),
    "shared": (targets.SHARED_WINDOW, targets.SHARED_WINDOW_BYTES),
}


@dataclass(frozen=True)
class Problem:
    """Something that is wrong with an image or a cubin.

    `check` is "limit", "alignment", "overlap", "address", "method", "order", "code" or "hazard".

    Attributes:
        count: how many launches or batches have it. `where` names the first.
    """

    check: str
    where: str
    message: str
    count: int = 1

    def __str__(self) -> str:
        more = f" (and {self.count - 1:,} more like it)" if self.count > 1 else ""
        return f"{self.where}: {self.message}{more} [{self.check}]"


def verify_image(image: Image) -> list[Problem]:
    dump = Dump(image)
    problems = [*_memory_problems(dump), *_Launches(dump).problems()]
    problems += [Problem(*found) for found in batch_problems(dump)]
    for kernel in image.description.kernels:
        problems += _code_problems(dump.kernel_image(kernel))
    return problems


def verify_cubin(cubin: Cubin) -> list[Problem]:
    problems = [Problem("code", f"kernel {each.name}", each.reason) for each in cubin.refused]
    for kernel in cubin.kernels:
        problems += _code_problems(kernel)
    return problems


def _code_problems(kernel: KernelImage) -> list[Problem]:
    try:
        return [Problem("hazard", f"kernel {kernel.name}", str(hazard)) for hazard in find_hazards(kernel)]
    except PlanError as error:
        return [Problem("code", f"kernel {kernel.name}", str(error))]


def _memory_problems(dump: Dump) -> Iterator[Problem]:
    spans = [span for span in dump.spans if span.size]
    for span, following in pairwise(spans):
        guard = span.kind not in ("table", "device")
        if span.address + span.size + guard > following.address:
            what = "overlaps" if span.address + span.size > following.address else "leaves no guard after"
            yield Problem("overlap", following.name, f"at {following.address:#x} it {what} {span.name}")
    for span in spans:
        end = span.address + span.size
        if span.kind == "table" and end > targets.ADDRESS_LIMIT:
            yield Problem("limit", span.name, f"it ends at {end:#x}, past {targets.ADDRESS_LIMIT:#x}")
        for name, (start, size) in _WINDOWS.items():
            if span.address < start + size and start < end:
                yield Problem("overlap", span.name, f"it lies in the {name} window")


class _Launches:
    """Each check is one array operation over all the launches."""

    def __init__(self, dump: Dump) -> None:
        self._dump, self._image, self._description = dump, dump.image, dump.image.description
        self._target, self._version = dump.image.target, qmd_version(dump.image.target)
        self._column: Callable[[str], Offsets] = cache(
            lambda name: dump.image.qmd_column(name).astype(np.int64)
        )
        by_label = np.array([label.kernel for label in self._description.labels], np.int64)
        self._kernels = by_label[self._description.label_numbers()]

    def _of_kernel(self, attribute: str) -> Offsets:
        """For each launch, an attribute of its kernel, such as "resources.stack"."""
        return np.array(list(map(attrgetter(attribute), self._description.kernels)), np.int64)[self._kernels]

    def _flag(
        self, check: str, bad: NDArray[np.bool_], message: str, *values: Offsets | int
    ) -> Iterator[Problem]:
        """`message` is formatted with the first bad launch's values."""
        if bad.any():
            first = int(bad.argmax())
            where = f"launch {first} ({self._description.label_of(first).source})"
            numbers = (each if isinstance(each, int) else int(each[first]) for each in values)
            yield Problem(check, where, message.format(*numbers), int(bad.sum()))

    def _within(
        self, quantity: str, values: Offsets, least: Offsets | int, most: Offsets | int
    ) -> Iterator[Problem]:
        bad = (values < least) | (values > most)
        return self._flag("limit", bad, quantity + " is {}, and must be {} to {}", values, least, most)

    def problems(self) -> Iterator[Problem]:
        if self._image.launch_count:
            yield from (*self._limits(), *self._addresses(), *self._headers(), *self._pointers())

    def _limits(self) -> Iterator[Problem]:
        column, target = self._column, self._target
        for name, wanted in (
            ("QMD_MAJOR_VERSION", target.qmd_version),
            ("SASS_VERSION", target.sass_version),
        ):
            yield from self._flag(
                "limit", column(name) != wanted, name + " is {:#x}, not {:#x}", column(name), wanted
            )
        for axis, grid, block in zip("xyz", targets.MAX_GRID, targets.MAX_BLOCK, strict=True):
            yield from self._within(f"grid {axis}", column(f"grid_{axis}"), 1, grid)
            yield from self._within(f"block {axis}", column(f"block_{axis}"), 1, block)
        registers = column("registers")
        fitting = np.array([targets.WARP_SIZE * targets.warps_that_fit(count) for count in range(512)])
        threads = column("block_x") * column("block_y") * column("block_z")
        yield from self._within(
            "the thread count", threads, 1, np.minimum(fitting[registers], targets.MAX_BLOCK_THREADS)
        )
        yield from self._within(
            "the register count", registers, self._of_kernel("resources.registers"), targets.MAX_REGISTERS
        )
        yield from self._within(
            "the barrier count",
            column("barriers"),
            self._of_kernel("resources.barriers"),
            targets.MAX_BARRIERS,
        )
        least = self._of_kernel("resources.static_shared") + targets.RESERVED_SHARED_BYTES
        carveout = np.minimum((column("MIN_SM_CONFIG_SHARED_MEM_SIZE") - 1) * 4, target.carveouts_kib[-1])
        yield from self._within("the shared size", column("shared_bytes"), least, carveout * targets.KIB)
        stacks = np.array(
            [targets.local_bytes_per_thread(each.resources.stack) for each in self._description.kernels]
        )
        yield from self._within(
            "the local size", column("local_bytes"), stacks[self._kernels], self._description.local_bytes
        )
        ends = [
            max((p.offset + p.size for p in each.parameters), default=target.bank0.parameters)
            for each in self._description.kernels
        ]
        yield from self._within(
            "bank 0's size",
            column("bank0_size") * column("bank0_valid"),
            np.array(ends)[self._kernels],
            targets.MAX_BANK_BYTES,
        )

    def _addresses(self) -> Iterator[Problem]:
        column, anchors = self._column, self._description.anchors
        code, wanted = column("program_address"), anchors[Anchor.PROGRAM] + self._of_kernel("offset")
        yield from self._flag(
            "address", code != wanted, "its code is at {:#x}, and its kernel at {:#x}", code, wanted
        )
        prefetch = column("prefetch_address")
        yield from self._flag(
            "address", prefetch != wanted & ~0xFF, "it prefetches {:#x}, not its kernel", prefetch
        )
        for bank in range(BANK_COUNT):
            if not (valid := column(f"bank{bank}_valid") != 0).any():
                continue
            address, size = column(f"bank{bank}_address"), column(f"bank{bank}_size")
            yield from self._flag(
                "alignment",
                valid & (address % QMD_ALIGNMENT != 0),
                f"bank {bank}, at {{:#x}}, is not 256-byte aligned",
                address,
            )
            dangling = valid & ~self._inside(
                address, size, {"table"} if bank == 0 else {Role.MODULE.name.lower()}
            )
            yield from self._flag(
                "address",
                dangling,
                f"bank {bank}, {{}} bytes at {{:#x}}, lies outside the image",
                size,
                address,
            )
        address, size = column("bank0_address"), column("bank0_size")
        order = np.argsort(address, kind="stable")
        clashes = np.zeros(len(order), np.bool_)
        clashes[order[1:]] = (address + size)[order[:-1]] > address[order[1:]]
        code_end = max(each.offset + each.size for each in self._description.kernels)
        for start, length in (
            (anchors[Anchor.PROGRAM], code_end),
            (anchors[Anchor.QMD], len(order) * self._version.slot),
        ):
            clashes |= (address < start + length) & (start < address + size)
        yield from self._flag(
            "overlap", clashes, "its bank 0, at {:#x}, overlaps code, a QMD or another bank 0", address
        )
        successor = column("dependent0_address")
        ordinals, rest = np.divmod(successor - anchors[Anchor.QMD], self._version.slot)
        dangling = (column("dependent0_enable") != 0) & (
            (rest != 0) | (ordinals < 0) | (ordinals >= len(order))
        )
        yield from self._flag(
            "address", dangling, "its successor, at {:#x}, is no QMD of the table", successor
        )

    def _inside(self, addresses: Offsets, sizes: Offsets | int, kinds: set[str]) -> NDArray[np.bool_]:
        spans = [span for span in self._dump.spans if span.kind in kinds]
        starts = np.array([0, *(span.address for span in spans)], np.int64)
        ends = np.array([-1, *(span.address + span.size for span in spans)], np.int64)
        return (addresses >= 0) & (
            addresses + sizes <= ends[np.searchsorted(starts, addresses, side="right") - 1]
        )

    def _word(self, offset: int) -> Offsets:
        return self._image.parameter_words(offset).view(np.int64)

    def _headers(self) -> Iterator[Problem]:
        """Compiled code reads blockDim and gridDim from bank 0, and the hardware takes them from the QMD."""
        for member, quantity in (("block_dim", "block"), ("grid_dim", "grid")):
            (offset,) = header_offsets(self._target, member)
            for at, axis in enumerate("xyz"):
                read, launched = self._word(offset + 4 * at) & 0xFFFF_FFFF, self._column(f"{quantity}_{axis}")
                if quantity == "grid" and self._target.max_cluster_blocks:  # The QMD's grid counts clusters.
                    launched = launched * np.maximum(self._column(CLUSTER_FIELDS[at]), 1)
                message = f"{quantity} {axis} is {{}} in bank 0 and {{}} in the QMD"
                yield from self._flag("limit", read != launched, message, read, launched)

    def _pointers(self) -> Iterator[Problem]:
        """Words that are pointers by type, or that relocate. Bounds cover those that scalars move."""
        description, kinds = self._description, {role.name.lower() for role in Role}
        added: list[ScalarSites | ComputedSites] = [*description.scalar_sites, *description.computed_sites]
        moving = self._site_addresses([(each.table, each.sites.offsets()) for each in added])
        relocating = self._site_addresses(
            [
                (each.table, each.sites.offsets())
                for each in description.anchored_sites
                if each.anchor >= Anchor.FIRST_STORAGE
            ]
        )
        blocks = self._column("bank0_address")
        order = np.argsort(blocks, kind="stable")
        owners = order[np.searchsorted(blocks[order], relocating, side="right") - 1]
        offsets = relocating - blocks[owners]
        in_parameters = (offsets >= self._target.bank0.parameters) & (
            offsets < self._column("bank0_size")[owners]
        )
        typed = {
            (p.offset, number)
            for number, each in enumerate(description.kernels)
            for p in each.parameters
            if p.pointer
        }
        for offset in sorted(
            {offset for offset, _ in typed} | set(np.unique(offsets[in_parameters]).tolist())
        ):
            pointer = np.isin(self._kernels, [number for at, number in typed if at == offset])
            pointer[owners[in_parameters & (offsets == offset)]] = True
            words = self._word(offset)
            dangling = (
                pointer & (words != 0) & ~self._inside(words, 0, kinds) & ~np.isin(blocks + offset, moving)
            )
            yield from self._flag(
                "address", dangling, "the pointer at {:#x} of bank 0, {:#x}, is in no buffer", offset, words
            )

    def _site_addresses(self, places: list[tuple[TableName, Offsets]]) -> Offsets:
        anchors = self._description.anchors
        found = [
            offsets.reshape(-1) + anchors[Anchor[table.name]]
            for table, offsets in places
            if table <= TableName.QMD
        ]
        return np.concatenate([np.zeros(0, np.int64), *found])
