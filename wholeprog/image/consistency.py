"""Checks that a description from a file is safe to expand and to load: every index and site lies in range.

A checksum only shows that a file is as its writer left it. What fails here raises ValueError. Whether the
tables themselves make sense is the verifier's question.
"""

from __future__ import annotations

from itertools import pairwise
from math import prod

import numpy as np

from wholeprog.dtypes import is_integer
from wholeprog.encoding.semaphores import SEMAPHORE_BYTES
from wholeprog.encoding.targets import MAX_STACK_BYTES, local_bytes_per_thread
from wholeprog.image.control import Feed, Segment
from wholeprog.image.description import GPFIFO_ENTRY_BYTES, LABEL_BYTES, Description
from wholeprog.image.effects import NOT_TEMPORARY, Repeats
from wholeprog.image.recipe import Delta, Edit, Excerpt, Frames, Literal, Recipe, Repeated, SomeFrames
from wholeprog.image.sites import Sites
from wholeprog.image.symbols import Anchor, BatchSymbol, TableName
from wholeprog.plan.algebra import Sum, with_limits
from wholeprog.plan.declarations import MAX_DIMENSIONS
from wholeprog.plan.effects import Use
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
    for recipe in (*description.recipes, description.label_recipe, description.effect_recipe):
        check_recipe(recipe)
    description.layout  # noqa: B018 (building it checks its fields)
    _check_labels(description)
    _check_storages(description)
    _check_patch_sites(description)
    _check_batches(description)
    _check_effects(description)
    _check_computed(description)
    _check_feeds(description)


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


def _check_numbers(recipe: Recipe, count: int, what: str) -> None:
    """A recipe of a u32 for each launch, which picks one of `count` things."""
    for block in recipe.blocks:
        if isinstance(block, Repeated) and not block.edits:
            _check_numbers(block.record, count, what)
        else:
            _require(
                isinstance(block, Literal) and block.size % LABEL_BYTES == 0, f"the {what} are malformed"
            )
            assert isinstance(block, Literal)
            _require((block.data.view(np.uint32) < count).all(), f"one of the {what} is missing")


def _check_labels(description: Description) -> None:
    _check_numbers(description.label_recipe, len(description.labels), "labels")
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
    inner_reach = 0  # A batch's number must tell the pass of each of its repeats.
    for loop in reversed(batch.loops):
        _require(loop.entry_stride > inner_reach, problem)
        inner_reach += (loop.passes - 1) * loop.entry_stride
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


def _check_repeats(repeats: Repeats, description: Description, *values: int | Sum | None) -> None:
    """Repeats round some launches, whose indices must be all that the values depend on."""
    indices = {repeat.pass_index for repeat in repeats}
    _require(len(indices) == len(repeats) <= _MAX_DIMS, "repeats are too deep, or share an index")
    for index, first, stride in repeats:
        inside = index.count and stride and first + index.count * stride <= description.launch_count
        _require(inside, "a repeat runs past the last launch")
    for value in values:
        _require(
            not isinstance(value, Sum) or value.indices <= indices, "an index is used outside its repeat"
        )


def _check_effects(description: Description) -> None:
    storages, temporaries = description.storages, description.temporaries
    wanted = description.label_recipe.size if description.effects else 0
    _require(description.effect_recipe.size == wanted, "its effects do not match its launches")
    _check_numbers(description.effect_recipe, len(description.effects), "effects")
    for effects in description.effects:
        _check_repeats(effects.repeats, description, *(access.start for access in effects.accesses))
        for access in effects.accesses:
            known = access.storage < len(storages) and NOT_TEMPORARY <= access.temporary < len(temporaries)
            _require(
                known and 0 < access.use <= Use.UPDATES and access.size < _ADDRESSES, "an effect is malformed"
            )
    for fork in description.forks:
        rising = len(fork.edges) > 1 and all(one <= other for one, other in pairwise(fork.edges))
        _require(
            rising and fork.edges[-1] <= description.launch_count, "concurrent branches are out of range"
        )
        _check_repeats(fork.repeats, description)
    for each in temporaries:
        inside = each.storage < len(storages) and each.offset + each.size <= storages[each.storage].size
        _require(inside, f"temporary {each.name!r} lies outside its storage")
        _check_repeats(each.repeats, description)


def _check_computed(description: Description) -> None:
    """Sites that straddle a spill are stated whole for both tables, so only those in the window need fit."""
    for each in description.computed_sites:
        sites, window, problem = each.sites, each.window, "a computed word lies outside its table"
        _require(each.table in (TableName.PROGRAM, TableName.QMD), problem)
        _require(sites.count and -_ADDRESSES < sites.first <= sites.last < _ADDRESSES, problem)
        _check_sites(sites.moved(-sites.first), each.size, description.table_bytes)
        inside = list(sites.within(window.start, window.stop))
        _require(
            inside and max(part.last for part in inside) + each.size <= description.recipes[each.table].size,
            problem,
        )
        counts = {axis: count for axis, (count, _) in zip(each.axes, sites.dims, strict=True)}
        fits = all(counts.get(index) == index.count for index in with_limits(each.value.indices))
        _require(fits and len(counts) == len(each.axes), "a computed word does not match its repeats")


def _check_feeds(description: Description) -> None:
    _require(len(description.feeds) in (0, len(description.batches)), "its feeds do not match its batches")
    entries = 0
    for feed, batch in zip(description.feeds, description.batches, strict=False):
        reach = sum(
            (loop.passes - 1) * stride for loop, stride in zip(batch.loops, feed.strides, strict=True)
        )
        shift = sum(max((loop.passes - 1) * loop.reference_stride, 0) for loop in batch.loops)
        entries += prod(loop.passes for loop in batch.loops) * _check_feed(
            feed.steps, description, reach, shift
        )
    _require(
        not description.feeds or entries == description.entry_count, "its feeds do not match its entries"
    )


def _check_feed(feed: Feed, description: Description, reach: int, shift: int, depth: int = 0) -> int:
    """Returns its count of entries. Loops add at most `reach` to their indices, and `shift` to ordinals."""
    _require(feed and depth <= _MAX_DIMS, "a batch's feed is empty or too deep")
    entries = 0
    for step in feed:
        if step.guard is not None:
            inside = 0 <= step.guard < description.semaphore_bytes and step.guard % SEMAPHORE_BYTES == 0
            _require(inside, "a guard lies outside the semaphores")
        if isinstance(step, Segment):
            _require(step.entry + reach < description.entry_count, "a batch names an entry that is missing")
            inside = all(each.start < each.stop <= description.launch_count - shift for each in step.ordinals)
            _require(inside, "an entry names launches that are missing")
            entries += 1
            continue
        more = step.pass_index.count - 1
        _require(more >= 0, "a loop has no passes")
        _check_repeats(step.repeats, description, step.pass_index.limit)
        body = _check_feed(
            step.body,
            description,
            reach + more * step.entry_stride,
            shift + more * step.ordinal_stride,
            depth + 1,
        )
        entries += body * (1 + more * bool(step.entry_stride))
    return entries
