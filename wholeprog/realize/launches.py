"""A plan's launches, outlined and held against their regions and the target's limits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from math import prod
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wholeprog.encoding.targets import MAX_BANK_BYTES, MAX_GRID, block_shared_bytes, resident_blocks, round_up
from wholeprog.errors import PlanError
from wholeprog.image.effects import Repeats, RepeatSymbol
from wholeprog.image.sites import Bytes, Offsets, Sites
from wholeprog.image.symbols import Residency
from wholeprog.plan.algebra import Index, Sum, combined
from wholeprog.plan.launches import Repeat
from wholeprog.plan.plan import TypedPlan
from wholeprog.plan.templates import LaunchTemplate
from wholeprog.realize.outline import Loop, Stream, grouped, numbered
from wholeprog.realize.structure import Resized, Structure, parts_within
from wholeprog.regions.kernel import KernelImage
from wholeprog.regions.limits import check_launch, cluster_of
from wholeprog.regions.region import Region
from wholeprog.regions.services import GRID_WORKSPACE, Service, services_of

BLOCK_ALIGNMENT = 256


@dataclass(frozen=True, eq=False)
class TemplateKind:
    """Templates that differ only in source, grid and parameter values. They are encoded together.

    Attributes:
        shift: what lowering adds to the offsets of parameters.
        extent: of bank 0, on the plan's target.
        cluster: the shape of its clusters, which the QMD's grid then counts.
        services: the memory that the planner supplies to it.
        rows: the bytes that each leaf's patches span.
    """

    leaves: Offsets
    region: Region
    kernel: KernelImage
    block: tuple[int, int, int]
    shift: int
    extent: int
    cluster: tuple[int, int, int] | None
    services: tuple[Service, ...]
    rows: Bytes

    @property
    def cooperative(self) -> bool:
        """All its blocks must be resident at once, so it may overlap no other launch."""
        return GRID_WORKSPACE in self.services


class Pointers(NamedTuple):
    """Every pointer that names a buffer: its leaf, its offset in bank 0, and its index in `names`."""

    leaves: Offsets
    offsets: Offsets
    buffers: Offsets
    names: list[str]


class Launches:
    """A plan's launches, with one leaf for each place in its schedule.

    Attributes:
        blocks: the stream of parameter blocks.
        ordinals: a stream of one byte a launch, whose offsets are therefore ordinals.
        shifts: each leaf's `TemplateKind.shift`.
        varying: the leaves whose grids or parameters depend on scalars, or are computed when they are loaded.
    """

    def __init__(self, plan: TypedPlan) -> None:
        self.plan = plan
        self.count = plan.launches.launch_count
        self.structure = Structure(plan)
        self.outline = self.structure.outline
        self.templates = self.outline.leaves
        self._distinct, self._numbers = numbered(self.templates)
        self.varying = self.leaves_where(
            lambda each: each.parameters.runtime or each.parameters.computed or each.varying_grid
        )
        self._data = list(map(attrgetter("parameters.data"), self.templates))
        for leaf, data in self.structure.data.items():
            self._data[leaf : leaf + len(data)] = data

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
            for each in self._distinct
        ]
        self.kind_numbers = numbered(keys)[1][self._numbers]
        self.kinds = [self._kind(leaves) for _, leaves in grouped(self.kind_numbers)]
        slots = np.array([round_up(kind.extent, BLOCK_ALIGNMENT) for kind in self.kinds], np.int64)
        self.blocks = Stream(self.outline, slots[self.kind_numbers])
        self.ordinals = Stream(self.outline, 1)
        self.shifts = np.array([kind.shift for kind in self.kinds], np.int64)[self.kind_numbers]

    def _kind(self, leaves: Offsets) -> TemplateKind:
        template, target = self.templates[int(leaves[0])], self.plan.target
        try:
            owner = self.structure.own if self.structure.is_own(int(leaves[0])) else self.plan.placement
            region = owner.region_at(template.region)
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
        data = b"".join(map(self._data.__getitem__, leaves.tolist()))
        rows = np.frombuffer(data, np.uint8).reshape(len(leaves), -1)
        return TemplateKind(leaves, region, kernel, block, shift, extent, cluster, services, rows)

    def leaves_where(self, test: Callable[[LaunchTemplate], object]) -> list[int]:
        passed = np.array([bool(test(template)) for template in self._distinct], np.bool_)
        leaves: list[int] = np.flatnonzero(passed[self._numbers]).tolist()
        return leaves

    def numbered_by(self, attribute: str) -> tuple[list[Any], Offsets]:
        """The distinct values of an attribute of the templates, and each leaf's index among them."""
        values, numbers = numbered(list(map(attrgetter(attribute), self._distinct)))
        return values, numbers[self._numbers]

    def kind_of(self, leaf: int) -> TemplateKind:
        return self.kinds[int(self.kind_numbers[leaf])]

    def repeats_of(self, loop: Loop | None) -> Repeats:
        """The repeats round a loop's body that give their passes launches of their own."""
        path = [] if loop is None else [each for each in loop.path() if isinstance(each.source, Repeat)]
        return tuple(
            RepeatSymbol(each.source.index, self.ordinals.starts[each], self.ordinals.strides[each])
            for each in path
        )

    def loop_of(self, leaf: int) -> Loop:
        return self.outline.loops[int(self.outline.loop_numbers[leaf])]

    def repeats_round(self, leaf: int, indices: frozenset[Index], what: str) -> Repeats:
        """Those of a leaf, which must include the repeats that these indices belong to."""
        repeats = self.repeats_of(self.loop_of(leaf))
        if not indices <= {repeat.pass_index for repeat in repeats}:
            raise PlanError(
                f"{what} of launch {self.templates[leaf].source!r} uses a repeat's index outside that repeat"
            )
        return repeats

    @cached_property
    def pointer_patterns(self) -> tuple[list[tuple[tuple[int, str], ...]], Offsets]:
        """The distinct sets of pointers, and each leaf's index among them."""
        return self.numbered_by("parameters.pointers")

    @cached_property
    def pointers(self) -> Pointers:
        patterns, numbers = self.pointer_patterns
        lengths = np.array(list(map(len, patterns)), np.int64)
        offsets = np.array([offset for pattern in patterns for offset, _ in pattern], np.int64)
        names, buffers = numbered([name for pattern in patterns for _, name in pattern])
        counts = lengths[numbers]
        leaves = np.repeat(np.arange(len(numbers)), counts)
        picks = np.arange(len(leaves)) + (np.cumsum(lengths)[numbers] - np.cumsum(counts))[leaves]
        return Pointers(leaves, offsets[picks] + self.shifts[leaves], buffers[picks], names)

    @cached_property
    def may_be_empty(self) -> list[int]:
        """The leaves whose grids may be zero."""
        resized = [
            part.launch.leaves.start
            for part in parts_within(self.structure.body)
            if isinstance(part, Resized)
        ]
        for leaf in resized:
            if self.kind_of(leaf).cluster:
                raise PlanError(
                    f"launch {self.templates[leaf].source!r} is in clusters, so its grid cannot be indirect"
                )
        sized = (
            leaf
            for leaf in self.varying
            if any(_may_be_zero(size) for _, size in self.templates[leaf].varying_grid)
        )
        return sorted([*resized, *sized])

    @cached_property
    def exclusive(self) -> list[int]:
        """The leaves that may overlap no other launch."""
        return sorted(leaf for kind in self.kinds if kind.cooperative for leaf in kind.leaves.tolist())

    @cached_property
    def grids(self) -> NDArray[np.uint32]:
        """Where a size varies, the tables hold one block or one cluster until the launcher sets it."""
        distinct, numbers = self.numbered_by("grid")
        grids = np.array(distinct, np.uint32).reshape(-1, 3)[numbers]
        for leaf in self.varying:
            for axis, _ in self.templates[leaf].varying_grid:
                grids[leaf, axis] = (self.kind_of(leaf).cluster or (1, 1, 1))[axis]
        return grids

    def blocks_of(self, leaf: int) -> Sum:
        """How many blocks a launch has."""
        template = self.templates[leaf]
        sizes = {axis: Sum(size) for axis, size in enumerate(template.grid)} | dict(template.varying_grid)
        return reduce(partial(combined, "*"), sizes.values())

    def resident_blocks(self, kind: TemplateKind) -> int:
        """On one SM."""
        kernel = kind.kernel
        shared = block_shared_bytes(kernel.static_shared + kind.region.shared)
        return resident_blocks(self.plan.target, prod(kind.block), kernel.registers, shared, kernel.barriers)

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
        found, sm_count = [], self.plan.target.sm_count
        for leaf in self.exclusive:
            blocks, per_sm = self.blocks_of(leaf), self.resident_blocks(self.kind_of(leaf))
            # Scalars that would give more blocks than the target holds are refused when they are set.
            most = min(blocks.loose_bounds[1], per_sm * sm_count) if blocks.terms else blocks.constant
            found.append(Residency(self.templates[leaf].source, most, per_sm))
            found[-1].check(sm_count)
        return max(found, key=lambda each: each.blocks / each.blocks_per_sm, default=None)

    @cached_property
    def may_overlap_next(self) -> NDArray[np.bool_] | None:
        """For each ordinal, whether the next is in another branch of a Concurrent, and neither is
        cooperative. None if there are no branches.
        """
        if not (forks := self.structure.forks):
            return None
        flags, ends = np.zeros(self.count, np.bool_), defaultdict[Loop, list[int]](list)
        for fork in forks:
            ends[fork.loop] += [branch[-1].ordinals.stop - 1 for branch in fork.branches[:-1]]
        for loop, ordinals in ends.items():
            flags[Sites(np.array(ordinals, np.int64), self.ordinals.dims(loop)).offsets()] = True
        for kind in (kind for kind in self.kinds if kind.cooperative):
            for sites, _ in self.ordinals.sites(kind.leaves):
                flags[sites.offsets()] = flags[sites.offsets() - 1] = False
        return flags


def _may_be_zero(size: Sum) -> bool:
    return (size.loose_bounds[0] if size.scalars else size.bounds_within(1, MAX_GRID[0])[0]) <= 0
