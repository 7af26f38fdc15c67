"""The words that the launcher computes from expressions, and the ranges that scalars must keep to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from wholeprog.encoding.bank0 import header_offsets
from wholeprog.errors import PlanError
from wholeprog.image.control import ComputedSites
from wholeprog.image.symbols import TableName
from wholeprog.plan.algebra import Sum, combined, with_limits
from wholeprog.plan.declarations import ScalarBound
from wholeprog.plan.expressions import Requirement, required_range
from wholeprog.plan.templates import grid_requirements
from wholeprog.realize.geometry import Geometry
from wholeprog.realize.outline import Stream

_SIZE_BYTES = 4  # of one size of a grid, in a QMD and in bank 0


class Computed:
    """What a plan leaves to its scalars, beyond plain multiples of them in parameters.

    Attributes:
        bounds: on plain multiples of scalars; `requirements` are on any other expression.
    """

    def __init__(self, geometry: Geometry) -> None:
        self._geometry, self._launches = geometry, geometry.launches
        self._qmds = Stream(self._launches.outline, geometry.version.slot)
        # The leaf and offset of each word, by its stream, size and value.
        self._places: dict[tuple[Stream, int, Sum], list[tuple[int, int]]] = defaultdict(list)
        # Counts come first, since they decide the passes on which the other ranges must hold.
        structure = self._launches.structure
        self._ranges = [*structure.counts, *geometry.plan.requirements, *structure.requirements]
        for leaf in self._launches.varying:
            self._add_parameters(leaf)
            self._add_grid(leaf)
        self.sites = tuple(self._all_sites())

        declared = {scalar.name: scalar for scalar in geometry.plan.scalars}
        for value in (*(each.value for each in self._ranges), *(value for *_, value in self._places)):
            for scalar in value.scalars:
                if scalar.name not in declared or declared[scalar.name].dtype != scalar.dtype:
                    raise PlanError(
                        f"{value} uses scalar {scalar.name!r}, which is not declared as {scalar.dtype}"
                    )
                declared[scalar.name] = scalar if scalar.narrowed else declared[scalar.name]
        own = [
            ScalarBound(((name, 1),), each.least, each.most, "the scalar itself")
            for name, each in declared.items()
            if each.narrowed
        ]
        ranges = [requirement.simplest() for requirement in dict.fromkeys(self._ranges)]
        self.bounds = (
            *own,
            *geometry.plan.bounds,
            *(each for each in ranges if isinstance(each, ScalarBound)),
        )
        self.requirements = tuple(each for each in ranges if isinstance(each, Requirement))

    def _add_parameters(self, leaf: int) -> None:
        for offset, size, value, requirements in self._launches.templates[leaf].parameters.computed:
            self._launches.repeats_round(leaf, value.indices, "an argument")
            self._places[self._launches.blocks, size, value].append(
                (leaf, offset + self._launches.kind_of(leaf).shift)
            )
            self._ranges += requirements

    def _add_grid(self, leaf: int) -> None:
        """The tables hold one block or cluster where a size varies, so the rest is added to that."""
        launches, target = self._launches, self._geometry.plan.target
        template, kind = launches.templates[leaf], launches.kind_of(leaf)
        what = f"the grid of launch {template.source!r}"
        self._ranges += grid_requirements(template.varying_grid, what)
        for axis, blocks in template.varying_grid:
            launches.repeats_round(leaf, blocks.indices, "the grid")
            cluster = Sum((kind.cluster or (1, 1, 1))[axis])
            leftover = f"the blocks that clusters of {cluster} leave over in {'xyz'[axis]} of {what}"
            self._ranges += required_range(combined("%", blocks, cluster), 0, 0, leftover)
            clusters = combined("//", blocks, cluster).minus(Sum(1))
            field = self._geometry.version[f"grid_{'xyz'[axis]}"]
            self._places[self._qmds, _SIZE_BYTES, clusters].append((leaf, field.low // 8))
            for member, value in (("grid_dim", blocks.minus(cluster)), ("cluster_count", clusters)):
                places = ((leaf, offset + _SIZE_BYTES * axis) for offset in header_offsets(target, member))
                self._places[launches.blocks, _SIZE_BYTES, value] += places
        if template.varying_grid and kind.cooperative:
            most = launches.resident_blocks(kind) * target.sm_count
            reason = f"the blocks of cooperative launch {template.source!r}, which must all be resident,"
            self._ranges += required_range(launches.blocks_of(leaf), 0, most, reason)

    def _all_sites(self) -> Iterator[ComputedSites]:
        geometry = self._geometry
        for (stream, size, value), places in self._places.items():
            leaves, inners = np.array(places, np.int64).reshape(-1, 2).T
            for sites, members in stream.sites(leaves, inners):
                path = self._launches.loop_of(int(leaves[members[0]])).path()
                axes = tuple(loop.source.index for loop in path)
                if not set(with_limits(value.indices)) <= set(axes):
                    raise PlanError(f"{value} uses a repeat's index outside that repeat")
                if stream is self._qmds:
                    yield ComputedSites(TableName.QMD, sites, size, value, axes, range(stream.size))
                    continue
                for table, low, high, shift in (
                    (TableName.PROGRAM, 0, geometry.kept_bytes, geometry.first_block),
                    (
                        TableName.QMD,
                        geometry.kept_bytes,
                        stream.size,
                        geometry.qmd_records - geometry.kept_bytes,
                    ),
                ):
                    if next(sites.within(low, high), None):
                        yield ComputedSites(
                            table, sites.moved(shift), size, value, axes, range(low + shift, high + shift)
                        )
