"""Checks that a description from a file is safe to expand and to load: every index and site lies in range.

A checksum only shows that a file is as its writer left it. What fails here raises ValueError. Whether the
tables themselves make sense is the verifier's question.
"""

from __future__ import annotations

from math import prod

import numpy as np

from wholeprog.dtypes import is_integer
from wholeprog.encoding.semaphores import SEMAPHORE_BYTES
from wholeprog.encoding.targets import MAX_STACK_BYTES, local_bytes_per_thread
from wholeprog.image.description import GPFIFO_ENTRY_BYTES, LABEL_BYTES, Description
from wholeprog.image.recipe import Delta, Edit, Excerpt, Frames, Literal, Recipe, Repeated, SomeFrames
from wholeprog.image.sites import Sites
from wholeprog.image.symbols import Anchor, BatchSymbol, TableName
from wholeprog.plan.declarations import MAX_DIMENSIONS
from wholeprog.plan.parameters import PART_SIZES
from wholeprog.plan.trees import MAX_NESTING
from wholeprog.qmd.versions import qmd_version

_ADDRESSES = 1 << 57
_MAX_DIMS = MAX_NESTING + 8


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def check_consistent(description: Description) -> None:
    _require(len(description.recipes) == len(TableName), "it does not have four recipes")
    _require(len(description.anchors) == Anchor.FIRST_STORAGE, "it has the wrong number of anchors")
    _require(max(description.anchor_values) < _ADDRESSES, "an address is out of range")
    _require(description.semaphore_bytes < _ADDRESSES, "the semaphores are too large")
    _require(description.semaphore_bytes % SEMAPHORE_BYTES == 0, "the last semaphore is cut short")
    _require(description.local_bytes <= local_bytes_per_thread(MAX_STACK_BYTES), "the stack is too large")
    _require(
        description.recipes[TableName.GPFIFO].size % GPFIFO_ENTRY_BYTES == 0, "a GPFIFO entry is cut short"
    )
    records = description.launch_count * qmd_version(description.target).slot
    _require(records <= description.recipes[TableName.QMD].size, "it has more launches than QMDs")
    for recipe in (*description.recipes, description.label_recipe):
        check_recipe(recipe)
    description.layout  # noqa: B018 (building it checks its fields)
    _check_labels(description)
    _check_storages(description)
    _check_patch_sites(description)
    _check_batches(description)


def check_recipe(recipe: Recipe, depth: int = 0) -> None:
    _require(depth <= _MAX_DIMS and recipe.size < _ADDRESSES, "a recipe is too deep or too large")
    for block in recipe.blocks:
        if isinstance(block, Excerpt):
            _require(block.start + block.size <= block.whole.size, "an excerpt runs past its recipe")
            check_recipe(block.whole, depth + 1)
        elif isinstance(block, Repeated):
            _require(block.count and block.record.size, "a repeated record is empty")
            check_recipe(block.record, depth + 1)
            for edit in block.edits:
                _check_edit(edit, block)


def _check_edit(edit: Edit, block: Repeated) -> None:
    _check_sites(edit.sites, edit.size, block.record.size)
    starts = len(edit.sites.starts)
    if isinstance(edit, Delta):
        _require(len(edit.deltas) in (1, starts), "an edit has the wrong number of deltas")
        _require(1 <= edit.divisor < _ADDRESSES and edit.modulus < _ADDRESSES, "an edit has a bad divisor")
    elif isinstance(edit, Frames):
        _require(edit.rows.shape in ((block.count, 1), (block.count, starts)), "a table has the wrong shape")
    elif isinstance(edit, SomeFrames):
        rows = len(edit.passes)
        _require(edit.rows.shape in ((rows, 1), (rows, starts)), "a table has the wrong shape")
        inside = ((edit.passes >= 0) & (edit.passes < block.count)).all()
        _require(inside and (np.diff(edit.passes) > 0).all(), "a table's passes are out of order")


def _check_sites(sites: Sites, size: int, extent: int) -> None:
    _require(
        size in PART_SIZES and sites.count and len(sites.dims) <= _MAX_DIMS, "a set of sites is malformed"
    )
    # A stride that is taken no times may pass the table's end: spilling can cut a repeat's first pass.
    _require(all(0 < stride < _ADDRESSES for _, stride in sites.dims), "a set of sites has a bad stride")
    inside = sites.first >= 0 and sites.last + size <= extent and sites.count * size <= extent
    _require(inside, "a set of sites runs outside its table")


def _check_labels(description: Description) -> None:
    def check(recipe: Recipe) -> None:
        for block in recipe.blocks:
            if isinstance(block, Repeated) and not block.edits:
                check(block.record)
            else:
                _require(
                    isinstance(block, Literal) and block.size % LABEL_BYTES == 0, "the labels are malformed"
                )
                assert isinstance(block, Literal)
                _require((block.data.view(np.uint32) < len(description.labels)).all(), "a label is missing")

    check(description.label_recipe)
    _require(
        all(label.kernel < len(description.kernels) for label in description.labels), "a kernel is missing"
    )
    for kernel in description.kernels:
        inside = kernel.offset + kernel.size <= description.recipes[TableName.PROGRAM].size
        _require(inside, f"kernel {kernel.name!r} runs past the program table")
        _require(all(each < len(description.storages) for each in kernel.storages), "module data is missing")


def _check_storages(description: Description) -> None:
    storages, anchors = description.storages, len(description.anchor_values)
    for storage in storages:
        lengths = prod(max(length, 1) for length in storage.shape) * storage.dtype.itemsize
        _require(
            len(storage.shape) <= MAX_DIMENSIONS and lengths < _ADDRESSES, f"{storage.name!r} is too large"
        )
        _require(len(storage.contents) <= storage.size, f"the contents of {storage.name!r} do not fit it")
        _require(len(storage.fill) in (0, storage.dtype.itemsize), f"{storage.name!r} has a bad fill value")
        for offset, anchor in storage.pointers:
            _require(
                offset + 8 <= len(storage.contents) and anchor < anchors,
                f"{storage.name!r} has a bad pointer",
            )
    for each in description.variables:
        inside = each.storage < len(storages) and each.offset + each.size <= storages[each.storage].size
        _require(inside, f"variable {each.name!r} lies outside its storage")


def _check_patch_sites(description: Description) -> None:
    anchors = len(description.anchor_values)
    for anchored in description.anchored_sites:
        _check_sites(anchored.sites, anchored.size, description.recipes[anchored.table].size)
        _require(anchored.anchor < anchors, "a site names an anchor that is missing")
    dtypes = {scalar.name: scalar.dtype for scalar in description.scalars}
    for words in description.scalar_sites:
        _check_sites(words.sites, words.size, description.recipes[words.table].size)
        _require(all(name in dtypes for name, _ in words.terms), "a site names a scalar that is missing")
    for name, _ in (term for bound in description.bounds for term in bound.terms):
        _require(name in dtypes and is_integer(dtypes[name]), "a bound names no integer scalar")


def _check_batches(description: Description) -> None:
    count = description.batch_count
    _require(count <= description.entry_count, "it has more batches than GPFIFO entries")
    _require(
        description.feeds or count == description.entry_count, "its batches do not match its GPFIFO entries"
    )
    _require(description.passes and count % description.passes == 0, "its passes do not divide its batches")
    named = np.zeros(count, np.bool_)
    for batch in description.batches:
        _check_batch(batch, description)
        named[batch.entries()] = True
    _require(named.all(), "a GPFIFO entry belongs to no batch")


def _check_batch(batch: BatchSymbol, description: Description) -> None:
    problem = f"batch {batch.name!r} is out of range"
    _require(len(batch.loops) <= MAX_NESTING and all(loop.passes > 1 for loop in batch.loops), problem)
    last = batch.entry + sum((loop.passes - 1) * loop.entry_stride for loop in batch.loops)
    _require(last < description.batch_count, problem)
    reaches = [(loop.passes - 1) * loop.reference_stride for loop in batch.loops]
    _require(sum(map(abs, reaches)) < _ADDRESSES, problem)
    for reference in batch.references:
        stop = reference.stop + sum(reach for reach in reaches if reach > 0)
        first = reference.start + sum(reach for reach in reaches if reach < 0)
        _require(
            reference.start < reference.stop and first >= 0 and stop <= description.launch_count, problem
        )
        if batch.profile is not None:
            _require(batch.profile + stop * SEMAPHORE_BYTES <= description.semaphore_bytes, problem)
