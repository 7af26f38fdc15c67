"""A launch template: everything about one launch that its region does not already say."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from wholeprog.encoding.targets import MAX_BANK_BYTES, MAX_BLOCK, MAX_GRID, round_up
from wholeprog.errors import PlanError
from wholeprog.plan.algebra import Sum
from wholeprog.plan.effects import Effect
from wholeprog.plan.expressions import Expression, Requirement, as_sum, required_range
from wholeprog.plan.parameters import ParameterBlock, Patch, parameter_block
from wholeprog.plan.trees import checked_parts
from wholeprog.validation import checked_identity, checked_integer

BANK_GRANULE = 16

VaryingGrid = tuple[tuple[int, Sum], ...]


def checked_extents(extents: Any, limits: tuple[int, int, int], what: str) -> tuple[int, int, int]:
    """One to three sizes of a grid or block, completed with ones."""
    sizes = tuple(extents) if isinstance(extents, tuple | list) else (extents,)
    if not 1 <= len(sizes) <= 3:
        raise PlanError(f"{what} has {len(sizes)} dimensions, and must have one to three")
    x, y, z = (
        checked_integer(size, f"{axis} of {what}", 1, limit)
        for size, axis, limit in zip((*sizes, 1, 1), "xyz", limits, strict=False)
    )
    return x, y, z


def checked_grid(grid: Any, what: str) -> tuple[tuple[int, int, int], VaryingGrid]:
    """The constant sizes, with 1 for each that is an expression, and those expressions by their axes."""
    sizes = tuple(grid) if isinstance(grid, tuple | list) else (grid,)
    constant = checked_extents(
        [1 if isinstance(size, Expression) else size for size in sizes], MAX_GRID, what
    )
    varying = tuple((axis, as_sum(size)) for axis, size in enumerate(sizes) if isinstance(size, Expression))
    grid_requirements(varying, what)
    return constant, varying


def grid_requirements(varying: VaryingGrid, what: str) -> list[Requirement]:
    ranges = (required_range(size, 0, MAX_GRID[axis], f"{'xyz'[axis]} of {what}") for axis, size in varying)
    return [requirement for each in ranges for requirement in each]


def checked_grouping(cluster: Any, cooperative: Any, what: str) -> dict[str, Any]:
    """A template's `cluster` and `cooperative` fields, which say how its blocks work together."""
    if not isinstance(cooperative, bool | None):
        raise PlanError(f"cooperative= of {what} is True, False or None, not {cooperative!r}")
    shape = None if cluster is None else checked_extents(cluster, MAX_GRID, f"the cluster of {what}")
    return {"cluster": shape, "cooperative": cooperative}


@dataclass(frozen=True, eq=False, init=False)
class LaunchTemplate:
    """One launch, in terms of a region.

    Code address, prefetch size, block X, registers and shared memory come from the region after placement,
    so they cannot go stale. A scope finds a template by identity: pass it the same object.

    Attributes:
        source: the launch's name in manifests, profiles and faults.
        region: the region's canonical address.
        bank_extent: bytes of constant bank 0, rounded up to 16.
        cluster: the shape of its clusters, where its kernel does not fix one. `grid` still counts blocks.
        cooperative: whether all its blocks must be resident at once. None leaves that to its kernel's code.
        varying_grid: the axis and value of each size that was given as an expression. `grid` has 1 there.
        effects: promises of what it touches. A pointer with none touches its whole buffer.
    """

    source: str
    region: int
    grid: tuple[int, int, int]
    block_yz: tuple[int, int]
    bank_extent: int
    parameters: ParameterBlock
    cluster: tuple[int, int, int] | None = None
    cooperative: bool | None = None
    varying_grid: VaryingGrid = ()
    effects: tuple[Effect, ...] = ()

    def __init__(
        self,
        source: str,
        region: int,
        *,
        grid: int | Expression | tuple[int | Expression, ...],
        bank_extent: int,
        patches: Iterable[Patch] = (),
        block_y: int = 1,
        block_z: int = 1,
        cluster: int | tuple[int, ...] | None = None,
        cooperative: bool | None = None,
        effects: Iterable[Effect] = (),
    ) -> None:
        what = f"launch {checked_identity(source, 'a launch')!r}"
        extent = checked_integer(bank_extent, f"the bank extent of {what}", 1, MAX_BANK_BYTES)
        extent = round_up(extent, BANK_GRANULE)
        parameters = parameter_block(patches)
        if (end := parameters.start + len(parameters.data)) > extent:
            raise PlanError(f"a patch of {what} ends at {end:#x}, past the bank's extent of {extent:#x}")
        sizes, varying = checked_grid(grid, f"the grid of {what}")
        vars(self).update(
            source=source,
            region=checked_integer(region, f"the region address of {what}"),
            grid=sizes,
            varying_grid=varying,
            effects=checked_parts(effects, Effect, "effects="),
            block_yz=checked_extents((1, block_y, block_z), MAX_BLOCK, f"the block of {what}")[1:],
            bank_extent=extent,
            parameters=parameters,
            **checked_grouping(cluster, cooperative, what),
        )

    def with_patches(
        self, patches: Iterable[Patch], source: str | None = None, effects: Iterable[Effect] = ()
    ) -> LaunchTemplate:
        """The same launch with other parameters. Promises about the old ones do not carry over."""
        varying = {axis: Expression(size) for axis, size in self.varying_grid}
        block_y, block_z = self.block_yz
        return LaunchTemplate(
            source or self.source,
            self.region,
            grid=tuple(varying.get(axis, size) for axis, size in enumerate(self.grid)),
            effects=effects,
            bank_extent=self.bank_extent,
            patches=patches,
            block_y=block_y,
            block_z=block_z,
            cluster=self.cluster,
            cooperative=self.cooperative,
        )


def checked_elsewhere(fields: dict[str, Any]) -> LaunchTemplate:
    """A template of fields that the caller has checked. The DSL checks a launch where it is written."""
    template = object.__new__(LaunchTemplate)
    object.__setattr__(template, "__dict__", fields)
    return template
