"""A typed plan to an image: the steps in order, and the tables put together."""

from __future__ import annotations

import numpy as np

from wholeprog.errors import Error, PlanError
from wholeprog.image.description import LABEL_BYTES, SIZE_LIMIT, Description
from wholeprog.image.effects import ForkSymbol
from wholeprog.image.image import Image
from wholeprog.image.recipe import Recipe, Zeros, literal
from wholeprog.image.sites import Offsets
from wholeprog.image.symbols import Anchor, LaunchLabel, TableName
from wholeprog.plan.plan import TypedPlan
from wholeprog.plan.trees import collector_paused
from wholeprog.realize.blocks import ParameterBlocks
from wholeprog.realize.computed import Computed
from wholeprog.realize.geometry import Geometry, Sizes
from wholeprog.realize.launches import Launches
from wholeprog.realize.outline import Stream, numbered
from wholeprog.realize.placed import Placed
from wholeprog.realize.pushbuffer import Pushbuffer
from wholeprog.realize.qmds import QmdRecords


def predict_sizes(plan: TypedPlan, dispatch: str | None = None, *, size_limit: int = SIZE_LIMIT) -> Sizes:
    """The sizes that `realize` would give, from the plan's structure alone."""
    return _geometry(plan, dispatch, size_limit).sizes


@collector_paused()
def realize(plan: TypedPlan, dispatch: str | None = None, *, size_limit: int = SIZE_LIMIT) -> Image:
    """The plan's image.

    `dispatch` is "v1" (the default), "chained" or "graph"; `size_limit` bounds the tables.
    """
    geometry = _geometry(plan, dispatch, size_limit)
    if plan.submissions is not None:
        geometry.batches.check_profile_slots()
        if not plan.allow_unsubmitted:
            geometry.batches.check_all_submitted()
    placed = Placed(geometry)
    blocks, qmds, pushbuffer = ParameterBlocks(placed), QmdRecords(placed), Pushbuffer(placed)
    description = _description(placed, blocks, qmds, pushbuffer)
    for name, predicted, recipe in zip(TableName, geometry.table_sizes, description.recipes, strict=True):
        if predicted != recipe.size:
            raise Error(
                f"internal error: the {name.name.lower()} table has {recipe.size} bytes, not {predicted}"
            )
    return Image(description)


def _geometry(plan: TypedPlan, dispatch: str | None, size_limit: int) -> Geometry:
    if not isinstance(plan, TypedPlan):
        raise PlanError(f"expected a wholeprog.plan.TypedPlan, not {plan!r}; a wp.Plan has .realize(target)")
    return Geometry(plan, dispatch, size_limit)


def _description(
    placed: Placed, blocks: ParameterBlocks, qmds: QmdRecords, pushbuffer: Pushbuffer
) -> Description:
    geometry = placed.geometry
    plan, code, capacity = geometry.plan, geometry.code, geometry.table_sizes[0]
    kept, spilled = blocks.recipes()
    gap = min(geometry.first_block, capacity) - code.size
    padding = capacity - code.size - gap - geometry.kept_bytes
    program = Recipe([literal(code.packed()), Zeros(gap), *kept.blocks, Zeros(padding)])
    labels, label_recipe = _labels(geometry)
    computed, launches = Computed(geometry), geometry.launches
    feeds = geometry.segments.feeds
    return Description(
        target=plan.target,
        dispatch=geometry.dispatch,
        recipes=(program, Recipe([*qmds.recipe().blocks, *spilled.blocks]), *pushbuffer.recipes()),
        anchors=tuple(placed.anchors[: Anchor.FIRST_STORAGE]),
        region_alignment=code.alignment,
        compute_class=placed.compute_class,
        spa_version=placed.spa_version,
        semaphore_bytes=geometry.semaphore_bytes,
        local_bytes=code.local_bytes,
        storages=placed.storages(),
        variables=code.variables(),
        scalars=plan.scalars,
        bounds=computed.bounds,
        anchored_sites=(*blocks.anchored_sites(), *qmds.anchored_sites(), *pushbuffer.anchored_sites()),
        scalar_sites=tuple(blocks.scalar_sites()),
        kernels=code.symbols(),
        labels=labels,
        label_recipe=label_recipe,
        batches=geometry.batches.symbols(),
        passes=geometry.batches.passes,
        residency=launches.residency(),
        computed_sites=computed.sites,
        requirements=computed.requirements,
        feeds=feeds if plan.launches.controlled or any(len(feed.steps) > 1 for feed in feeds) else (),
        effects=tuple(geometry.effects.distinct),
        effect_recipe=_numbers_recipe(launches, geometry.effects.numbers),
        forks=tuple(
            ForkSymbol(
                (*(branch[0].ordinals.start for branch in fork.branches), fork.ordinals.stop),
                launches.repeats_of(fork.loop),
            )
            for fork in launches.structure.forks
            if len(fork.branches) > 1
        ),
        temporaries=geometry.buffers.temporaries,
    )


def _labels(geometry: Geometry) -> tuple[tuple[LaunchLabel, ...], Recipe]:
    launches = geometry.launches
    kernel_numbers = {kernel: number for number, kernel in enumerate(geometry.code.offsets)}
    sources, source_numbers = launches.numbered_by("source")
    regions, region_numbers = numbered([kind.region for kind in launches.kinds])
    kernels = {kind.region: kernel_numbers[kind.kernel] for kind in launches.kinds}
    pairs, numbers = numbered(
        (source_numbers * len(regions) + region_numbers[launches.kind_numbers]).tolist()
    )
    found = ((sources[pair // len(regions)], regions[pair % len(regions)]) for pair in pairs)
    labels = tuple(LaunchLabel(source, region.identity, kernels[region]) for source, region in found)
    return labels, _numbers_recipe(launches, numbers)


def _numbers_recipe(launches: Launches, numbers: Offsets) -> Recipe:
    """Expands to a u32 for each launch: its leaf's number."""
    return Stream(launches.outline, LABEL_BYTES).recipe(
        numbers.astype(np.uint32).view(np.uint8), lambda _: ()
    )
