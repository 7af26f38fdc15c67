"""A plan's launches, outlined and held against their regions and the target's limits."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from wholeprog.encoding.targets import MAX_BANK_BYTES, round_up
from wholeprog.errors import PlanError
from wholeprog.image.sites import Offsets, Sites
from wholeprog.plan.launches import Append, Concurrent, LaunchSchedule, One, Repeat
from wholeprog.plan.plan import TypedPlan
from wholeprog.plan.templates import LaunchTemplate
from wholeprog.plan.trees import flattened
from wholeprog.realize.outline import Loop, Outline, Stream, grouped, numbered
from wholeprog.regions.kernel import KernelImage
from wholeprog.regions.limits import check_launch
from wholeprog.regions.region import Region

BLOCK_ALIGNMENT = 256


@dataclass(frozen=True, eq=False)
class Kind:
    """Templates that differ only in source, grid and parameter values. They are encoded together.

    Attributes:
        shift: what lowering adds to the offsets of parameters.
        extent: of bank 0, on the plan's target.
    """

    leaves: Offsets
    region: Region
    kernel: KernelImage
    block: tuple[int, int, int]
    shift: int
    extent: int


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
            (each.region, each.block_yz, each.bank_extent, each.parameters.start, len(each.parameters.data))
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
        return Kind(leaves, region, kernel, block, shift, extent)

    def kind_of(self, leaf: int) -> Kind:
        return self.kinds[int(self.kind_numbers[leaf])]

    @cached_property
    def grids(self) -> NDArray[np.uint32]:
        sizes = chain.from_iterable([template.grid for template in self.templates])
        return np.fromiter(sizes, np.uint32, 3 * len(self.templates)).reshape(-1, 3)

    @cached_property
    def block_offsets(self) -> Offsets:
        """For each ordinal, where its block starts in the stream of blocks."""
        offsets = np.empty(self.count, np.int64)
        for ordinals, blocks in zip(self.ordinals.every(0), self.blocks.every(0), strict=True):
            scaled(ordinals, offsets.itemsize).words(offsets.view(np.uint8), 8).write(blocks.offsets())
        return offsets

    @cached_property
    def may_overlap_next(self) -> NDArray[np.bool_] | None:
        """For each ordinal, whether the next is in another branch of a Concurrent. None if none is."""
        if not self._branch_ends:
            return None
        flags = np.zeros(self.count, np.bool_)
        for loop, ends in self._branch_ends.items():
            Sites(np.array(ends), self.ordinals.dims(loop)).words(flags.view(np.uint8), 1).write(1)
        return flags


def scaled(sites: Sites, factor: int) -> Sites:
    return Sites(sites.starts * factor, tuple((count, stride * factor) for count, stride in sites.dims))
