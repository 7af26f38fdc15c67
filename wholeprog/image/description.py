"""Everything that a .wplan file holds: an image without its expanded tables."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from math import prod

import numpy as np
from numpy.typing import NDArray

from wholeprog.encoding.targets import Target, local_bytes_per_tpc, round_up
from wholeprog.errors import PlanError
from wholeprog.image.control import BatchFeed, ComputedSites, Feed, Segment, most_entries
from wholeprog.image.effects import Effects, ForkSymbol, TemporarySymbol
from wholeprog.image.recipe import Recipe, expand
from wholeprog.image.sites import Offsets
from wholeprog.image.symbols import (
    Anchor,
    AnchoredSites,
    BatchSymbol,
    KernelSymbol,
    LaunchLabel,
    Residency,
    Role,
    ScalarSites,
    Storage,
    TableName,
    VariableSymbol,
)
from wholeprog.plan.declarations import ScalarBound, ScalarDeclaration
from wholeprog.plan.expressions import Requirement
from wholeprog.plan.layout import Layout
from wholeprog.regions.kernel import SourceLine

SIZE_LIMIT = 8 << 30
LABEL_BYTES = 4
GPFIFO_ENTRY_BYTES = 8


def check_size(table_bytes: int, size_limit: int) -> None:
    if table_bytes > size_limit:
        raise PlanError(
            f"the tables would take at least {table_bytes:,} bytes, and the limit is {size_limit:,}; "
            "submit a repeated batch instead, or raise size_limit"
        )


def local_backing_bytes(target: Target, bytes_per_thread: int, tpc_count: int) -> int:
    return round_up(local_bytes_per_tpc(target, bytes_per_thread) * tpc_count, 0x20000)


@dataclass(frozen=True, eq=False)
class Description:
    """An image as recipes and symbols.

    Attributes:
        recipes: one for each `TableName`.
        anchors: the value that the tables hold for each `Anchor` before the storages.
        label_recipe: expands to a u32 for each launch, its index in `labels`.
        local_bytes: the most local memory that a thread of any launch needs.
        passes: the count of the submission schedule's outermost repeat, or 1.
        residency: the cooperative launch that needs the most SMs, if there is one.
        feeds: one for each of `batches`, unless every batch is the one GPFIFO entry with its own number.
        effect_recipe: expands to a u32 for each launch, its index in `effects`. Version 1 files have none.
    """

    target: Target
    dispatch: str
    recipes: tuple[Recipe, ...]
    anchors: tuple[int, ...]
    region_alignment: int
    compute_class: int
    spa_version: int
    semaphore_bytes: int
    local_bytes: int
    storages: tuple[Storage, ...]
    variables: tuple[VariableSymbol, ...]
    scalars: tuple[ScalarDeclaration, ...]
    bounds: tuple[ScalarBound, ...]
    anchored_sites: tuple[AnchoredSites, ...]
    scalar_sites: tuple[ScalarSites, ...]
    kernels: tuple[KernelSymbol, ...]
    labels: tuple[LaunchLabel, ...]
    label_recipe: Recipe
    batches: tuple[BatchSymbol, ...]
    passes: int
    residency: Residency | None = None
    computed_sites: tuple[ComputedSites, ...] = ()
    requirements: tuple[Requirement, ...] = ()
    feeds: tuple[BatchFeed, ...] = ()
    effects: tuple[Effects, ...] = ()
    effect_recipe: Recipe = field(default_factory=lambda: Recipe([]))
    forks: tuple[ForkSymbol, ...] = ()
    temporaries: tuple[TemporarySymbol, ...] = ()

    @property
    def launch_count(self) -> int:
        return self.label_recipe.size // LABEL_BYTES

    @cached_property
    def batch_count(self) -> int:
        return sum(prod(loop.passes for loop in batch.loops) for batch in self.batches)

    @property
    def entry_count(self) -> int:
        return self.recipes[TableName.GPFIFO].size // GPFIFO_ENTRY_BYTES

    @property
    def table_bytes(self) -> int:
        return sum(recipe.size for recipe in self.recipes)

    @cached_property
    def layout(self) -> Layout:
        return Layout(
            program_base=self.anchors[Anchor.PROGRAM],
            qmd_base=self.anchors[Anchor.QMD],
            pushbuffer_base=self.anchors[Anchor.PUSHBUFFER],
            semaphore_base=self.anchors[Anchor.SEMAPHORES],
            program_capacity=self.recipes[TableName.PROGRAM].size,
            region_alignment=self.region_alignment,
            compute_class=self.compute_class,
            spa_version=self.spa_version,
            buffers={each.name: each.address for each in self.storages if each.role != Role.MODULE},
        )

    @property
    def anchor_values(self) -> tuple[int, ...]:
        """What the tables hold for every anchor, the storages included."""
        return (*self.anchors, *(storage.address for storage in self.storages))

    def label_numbers(self) -> NDArray[np.uint32]:
        return self._label_numbers

    @cached_property
    def _label_numbers(self) -> NDArray[np.uint32]:
        numbers = self.label_recipe.expanded().view(np.uint32)
        numbers.flags.writeable = False
        return numbers

    def label_of(self, ordinal: int) -> LaunchLabel:
        return self.labels[_number_at(self.label_recipe, ordinal)]

    def effects_of(self, ordinal: int) -> Effects | None:
        return self.effects[_number_at(self.effect_recipe, ordinal)] if self.effects else None

    def kernel_at(self, offset: int) -> KernelSymbol | None:
        """The kernel whose code holds this offset of the program table."""
        return next((each for each in self.kernels if 0 <= offset - each.offset < each.size), None)

    @cached_property
    def entries_by_name(self) -> dict[str, Offsets]:
        """The numbers of each name's batches, in order."""
        parts = defaultdict(list)
        for batch in self.batches:
            parts[batch.name].append(batch.entries())
        return {name: np.sort(np.concatenate(entries)) for name, entries in parts.items()}

    def batch_at(self, entry: int) -> tuple[BatchSymbol, int]:
        """The batch with a number, and what its repeats add to its references there."""
        numbers, shifts = self._batches_by_entry
        return self.batches[numbers[entry]], int(shifts[entry])

    @cached_property
    def most_entries(self) -> int:
        """That one batch can put in the ring."""
        return max((most_entries(feed.steps) for feed in self.feeds), default=1)

    def feed_of(self, number: int) -> tuple[Feed, int]:
        """The entries of a batch, and what its repeats add to their GPFIFO indices."""
        leaf = self._batches_by_entry[0][number]
        batch = self.batches[leaf]
        if not self.feeds:
            return (Segment(number, batch.references),), 0
        rest, shift = number - batch.entry, 0
        for loop, stride in zip(batch.loops, self.feeds[leaf].strides, strict=True):
            passes, rest = divmod(rest, loop.entry_stride)
            shift += passes * stride
        return self.feeds[leaf].steps, shift

    @cached_property
    def launch_counts(self) -> Offsets:
        """Of each batch, counting once those that run several times, or not at all."""
        counts = np.array([sum(map(len, batch.references)) for batch in self.batches], np.int64)
        return counts[self._batches_by_entry[0]]

    @cached_property
    def _batches_by_entry(self) -> tuple[Offsets, Offsets]:
        numbers, shifts = np.zeros((2, self.batch_count), np.int64)
        for number, batch in enumerate(self.batches):
            entries = batch.entries()
            numbers[entries], shifts[entries] = number, batch.ordinal_shifts()
        return numbers, shifts


def _number_at(recipe: Recipe, ordinal: int) -> int:
    number = np.empty(LABEL_BYTES, np.uint8)
    expand(recipe, number, ordinal * LABEL_BYTES)
    return int(number.view(np.uint32)[0])


def source_line(kernel: KernelSymbol, pc: int) -> SourceLine | None:
    position = bisect_right(kernel.lines, pc, key=lambda line: line.offset)
    return kernel.lines[position - 1] if position else None
