"""A plan's launches, outlined and held against their regions and the target's limits."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from math import prod

import numpy as np
from numpy.typing import NDArray

from wholeprog.encoding.targets import MAX_BANK_BYTES, block_shared_bytes, resident_blocks, round_up
from wholeprog.errors import PlanError
from wholeprog.image.sites import Offsets, Sites
from wholeprog.image.symbols import Residency
from wholeprog.plan.launches import Append, Concurrent, LaunchSchedule, One, Repeat
from wholeprog.plan.plan import TypedPlan
from wholeprog.plan.templates import LaunchTemplate
from wholeprog.plan.trees import flattened
from wholeprog.realize.outline import Loop, Outline, Stream, grouped, numbered
from wholeprog.regions.kernel import KernelImage
from wholeprog.regions.limits import check_launch, cluster_of
from wholeprog.regions.region import Region
from wholeprog.regions.services import GRID_WORKSPACE, Service, services_of

BLOCK_ALIGNMENT = 256


@dataclass(frozen=True, eq=False)
class Kind:
    """Templates that differ only in source, grid and parameter values. They are encoded together.

    Attributes:
        shift: what lowering adds to the offsets of parameters.
        extent: of bank 0, on the plan's target.
        cluster: the shape of its clusters, which the QMD's grid then counts.
        services: the memory that the planner supplies to it.
    """

    leaves: Offsets
    region: Region
    kernel: KernelImage
    block: tuple[int, int, int]
    shift: int
    extent: int
    cluster: tuple[int, int, int] | None
    services: tuple[Service, ...]

    @property
    def cooperative(self) -> bool:
        """All its blocks must be resident at once, so it may overlap no other launch."""
        return GRID_WORKSPACE in self.services


class Launches:
    """Attributes:
    blocks: the stream of parameter blocks.
    ordinals: a stream of one byte a launch, whose offsets are therefore ordinals.
    """

    def __init__(self, plan: TypedPlan) -> None:
        self.plan = plan
        self.count = plan.launches.launch_count
        self.outline: Outline[LaunchTemplate] = Outline()
        self.templates = self.outline.leaves
        self._branch_ends: dict[Loop, list[int]] = defaultdict(list)
        with self.outline.repeat(1) as root:
            self._outline(plan.launches, root, 0)

        keys = [
            (
                each.region,
                each.block_yz,
                each.bank_extent,
                each.parameters.start,
                len(each.parameters.data),
                each.cluster,
                each.cooperative,
            )
            for each in self.templates
        ]
        self.kind_numbers = numbered(keys)[1]
        self.kinds = [self._kind(leaves) for _, leaves in grouped(self.kind_numbers)]
        slots = np.array([round_up(kind.extent, BLOCK_ALIGNMENT) for kind in self.kinds], np.int64)
        self.blocks = Stream(self.outline, slots[self.kind_numbers])
        self.ordinals = Stream(self.outline, 1)

    def _outline(self, schedule: LaunchSchedule, loop: Loop, ordinal: int) -> None:
        """`ordinal` is that of the schedule's first launch, on the first pass of every repeat."""
        for node in flattened(schedule, Append):
            if type(node) is One:
                self.templates.append(node.template)
            elif isinstance(node, Repeat) and node.launch_count:
                with self.outline.repeat(node.count, node) as inner:
                    self._outline(node.body, inner, ordinal)
            elif isinstance(node, Concurrent):
                end = ordinal
                for branch in flattened(node, Concurrent):
                    if branch.launch_count and end > ordinal:
                        self._branch_ends[loop].append(end - 1)
                    self._outline(branch, loop, end)
                    end += branch.launch_count
            ordinal += node.launch_count

    def _kind(self, leaves: Offsets) -> Kind:
        template, target = self.templates[int(leaves[0])], self.plan.target
        try:
            region = self.plan.placement.region_at(template.region)
            kernel, authored = region.realized(target), region.authored
            block = (region.block_x, *template.block_yz)
            check_launch(kernel, target, block, region.shared)
            cluster = cluster_of(kernel, target, template.cluster)
            shift = kernel.target.bank0.parameters - authored.target.bank0.parameters
            if template.bank_extent < (end := max(authored.bank_extent, kernel.bank_extent - shift)):
                raise PlanError(
                    f"bank 0's extent is {template.bank_extent:#x}, and the header and parameters of "
                    f"{kernel.name} end at {end:#x}"
                )
            if (extent := template.bank_extent + shift) > MAX_BANK_BYTES:
                raise PlanError(f"bank 0 has {extent} bytes on {target}, and the limit is {MAX_BANK_BYTES}")
        except PlanError as error:
            raise PlanError(f"launch {template.source!r}: {error}") from error
        services = services_of(kernel)
        if template.cooperative is not None:
            others = tuple(each for each in services if each is not GRID_WORKSPACE)
            services = (GRID_WORKSPACE, *others) if template.cooperative else others
        return Kind(leaves, region, kernel, block, shift, extent, cluster, services)

    def kind_of(self, leaf: int) -> Kind:
        return self.kinds[int(self.kind_numbers[leaf])]

    @cached_property
    def grids(self) -> NDArray[np.uint32]:
        sizes = chain.from_iterable([template.grid for template in self.templates])
        return np.fromiter(sizes, np.uint32, 3 * len(self.templates)).reshape(-1, 3)

    @cached_property
    def cluster_grids(self) -> NDArray[np.uint32]:
        """For each leaf, its grid in clusters. With no clusters, each block is one."""
        grids = self.grids.copy()
        for kind in (kind for kind in self.kinds if kind.cluster):
            grids[kind.leaves], leftover = np.divmod(
                self.grids[kind.leaves], np.array(kind.cluster, np.uint32)
            )
            for leaf in kind.leaves[leftover.any(axis=1)]:
                raise PlanError(
                    f"launch {self.templates[leaf].source!r}: the grid {self.templates[leaf].grid} counts "
                    f"blocks, and is not a whole number of clusters of {kind.cluster}"
                )
        return grids

    def residency(self) -> Residency | None:
        """The cooperative launch that needs the most SMs, once the target is known to have as many."""
        found = []
        for kind in (kind for kind in self.kinds if kind.cooperative):
            kernel = kind.kernel
            shared = block_shared_bytes(kernel.static_shared + kind.region.shared)
            per_sm = resident_blocks(
                self.plan.target, prod(kind.block), kernel.registers, shared, kernel.barriers
            )
            leaf = int(kind.leaves[self.grids[kind.leaves].prod(axis=1, dtype=np.uint64).argmax()])
            found.append(Residency(self.templates[leaf].source, prod(self.grids[leaf].tolist()), per_sm))
            found[-1].check(self.plan.target.sm_count)
        return max(found, key=lambda each: each.blocks / each.blocks_per_sm, default=None)

    @cached_property
    def block_offsets(self) -> Offsets:
        """For each ordinal, where its block starts in the stream of blocks."""
        offsets = np.empty(self.count, np.int64)
        for ordinals, blocks in zip(self.ordinals.every(0), self.blocks.every(0), strict=True):
            scaled(ordinals, offsets.itemsize).words(offsets.view(np.uint8), 8).write(blocks.offsets())
        return offsets

    @cached_property
    def may_overlap_next(self) -> NDArray[np.bool_] | None:
        """For each ordinal, whether the next is in another branch of a Concurrent, and neither is
        cooperative. None if there are no branches.
        """
        if not self._branch_ends:
            return None
        flags = np.zeros(self.count, np.bool_)
        for loop, ends in self._branch_ends.items():
            Sites(np.array(ends), self.ordinals.dims(loop)).words(flags.view(np.uint8), 1).write(1)
        for kind in (kind for kind in self.kinds if kind.cooperative):
            for sites, _ in self.ordinals.sites(kind.leaves):
                flags[sites.offsets()] = flags[sites.offsets() - 1] = False
        return flags


def scaled(sites: Sites, factor: int) -> Sites:
    return Sites(sites.starts * factor, tuple((count, stride * factor) for count, stride in sites.dims))
