"""A typed plan to an image: the steps in order, and the tables put together."""

from __future__ import annotations

import numpy as np

from wholeprog.errors import Error, PlanError
from wholeprog.image.description import LABEL_BYTES, SIZE_LIMIT, Description
from wholeprog.image.image import Image
from wholeprog.image.recipe import Recipe, Zeros, literal
from wholeprog.image.sites import Bytes
from wholeprog.image.symbols import Anchor, Label, TableName
from wholeprog.plan.plan import TypedPlan
from wholeprog.plan.trees import collector_paused
from wholeprog.realize.blocks import ParameterBlocks
from wholeprog.realize.geometry import Geometry, Sizes
from wholeprog.realize.outline import Stream, numbered
from wholeprog.realize.placed import Placed
from wholeprog.realize.pushbuffer import Pushbuffer
from wholeprog.realize.qmds import QmdRecords


def predict_sizes(plan: TypedPlan, dispatch: str | None = None, *, size_limit: int = SIZE_LIMIT) -> Sizes:
    """The sizes that `realize` would give, from the plan's structure alone."""
    return _geometry(plan, dispatch, size_limit).sizes


@collector_paused()
def realize(plan: TypedPlan, dispatch: str | None = None, *, size_limit: int = SIZE_LIMIT) -> Image:
    """The plan's image. `dispatch` is "v1" (the default) or "chained"; `size_limit` bounds the tables."""
    geometry = _geometry(plan, dispatch, size_limit)
    if plan.submissions is not None:
        geometry.batches.check_profile_slots()
        if not plan.allow_unsubmitted:
            geometry.batches.check_all_submitted()
    placed = Placed(geometry)
    blocks, qmds, pushbuffer = ParameterBlocks(placed), QmdRecords(placed), Pushbuffer(placed)
    description = _description(placed, blocks, qmds, pushbuffer)
    tables = (*_program_and_qmd(geometry, blocks, qmds), *pushbuffer.tables())
    for name, predicted, table, recipe in zip(
        TableName, geometry.table_sizes, tables, description.recipes, strict=True
    ):
        if not predicted == len(table) == recipe.size:
            raise Error(
                f"internal error: the {name.name.lower()} table was predicted at {predicted} bytes, "
                f"has {len(table)}, and its recipe gives {recipe.size}"
            )
    return Image(description, dict(zip(TableName, tables, strict=True)))


def _geometry(plan: TypedPlan, dispatch: str | None, size_limit: int) -> Geometry:
    if not isinstance(plan, TypedPlan):
        raise PlanError(f"expected a wholeprog.plan.TypedPlan, not {plan!r}; a wp.Plan has .realize(target)")
    return Geometry(plan, dispatch, size_limit)


def _program_and_qmd(geometry: Geometry, blocks: ParameterBlocks, qmds: QmdRecords) -> tuple[Bytes, Bytes]:
    program, qmd = np.zeros(geometry.table_sizes[0], np.uint8), np.empty(geometry.table_sizes[1], np.uint8)
    program[: geometry.code.size] = np.frombuffer(geometry.code.packed(), np.uint8)
    kept = program[geometry.first_block : geometry.first_block + geometry.kept_bytes]
    spilled = qmd[geometry.qmd_records :]
    if len(spilled):
        stream = np.empty(len(kept) + len(spilled), np.uint8)
        blocks.write(stream)
        kept[:], spilled[:] = stream[: len(kept)], stream[len(kept) :]
    else:
        blocks.write(kept)
    qmds.write(qmd[: geometry.qmd_records])
    return program, qmd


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
    return Description(
        target=plan.target,
        dispatch=geometry.dispatch,
        recipes=(program, Recipe([*qmds.recipe().blocks, *spilled.blocks]), *pushbuffer.recipes()),
        anchors=tuple(placed.anchors[: Anchor.FIRST_STORAGE]),
        region_alignment=code.alignment,
        compute_class=placed.compute_class,
        spa_version=placed.spa_version,
        semaphore_bytes=geometry.batches.semaphore_bytes,
        local_bytes=code.local_bytes,
        storages=placed.storages(),
        variables=code.variables(),
        scalars=plan.scalars,
        bounds=plan.bounds,
        anchored_sites=(*blocks.anchored_sites(), *qmds.anchored_sites(), *pushbuffer.anchored_sites()),
        scalar_sites=tuple(blocks.scalar_sites()),
        kernels=code.symbols(),
        labels=labels,
        label_recipe=label_recipe,
        batches=geometry.batches.symbols(),
        passes=geometry.batches.passes,
        residency=geometry.launches.residency(),
    )


def _labels(geometry: Geometry) -> tuple[tuple[Label, ...], Recipe]:
    launches = geometry.launches
    kernel_numbers = {kernel: number for number, kernel in enumerate(geometry.code.offsets)}
    regions = {launches.templates[kind.leaves[0]].region: kind for kind in launches.kinds}
    distinct, numbers = numbered([(template.source, template.region) for template in launches.templates])
    labels = tuple(
        Label(source, regions[address].region.identity, kernel_numbers[regions[address].kernel])
        for source, address in distinct
    )
    records = numbers.astype(np.uint32).view(np.uint8)
    return labels, Stream(launches.outline, LABEL_BYTES).recipe(records, lambda _: ())
