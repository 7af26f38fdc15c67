"""Every size and count of an image, predicted from the plan's structure before any table is written."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from wholeprog.encoding.targets import round_up
from wholeprog.errors import PlanError
from wholeprog.image.description import GPFIFO_ENTRY_BYTES, SIZE_LIMIT, check_size
from wholeprog.image.sites import Sites
from wholeprog.image.symbols import TableName
from wholeprog.plan.plan import TypedPlan
from wholeprog.qmd.versions import qmd_version
from wholeprog.realize import protocol
from wholeprog.realize.batches import Batches
from wholeprog.realize.buffers import Buffers
from wholeprog.realize.code import Code
from wholeprog.realize.dispatch import Dispatched
from wholeprog.realize.effects import LeafEffects
from wholeprog.realize.launches import BLOCK_ALIGNMENT, Launches
from wholeprog.realize.outline import Loop
from wholeprog.realize.own_launches import GUARD_BYTES
from wholeprog.realize.segments import Segments


@dataclass(frozen=True)
class Sizes:
    """The four tables, in bytes.

    Attributes:
        qmd: with the parameter blocks that spill; `qmd_records` is without them.
        capacity_bound: a program capacity at which nothing spills, whichever regions are launched.
    """

    program: int
    qmd: int
    pushbuffer: int
    gpfifo: int
    qmd_records: int
    capacity_bound: int

    @property
    def tables(self) -> tuple[int, int, int, int]:
        return self.program, self.qmd, self.pushbuffer, self.gpfifo


def check_least_size(launch_count: int, batch_count: int, size_limit: int) -> None:
    """Refuse a plan that is plainly too large, before anything walks it."""
    check_size(2 * BLOCK_ALIGNMENT * launch_count + protocol.BATCH_OVERHEAD * batch_count, size_limit)


class Geometry:
    """All that is decided about an image before anything has an address.

    Attributes:
        first_block: the offset in the program table of the stream of parameter blocks.
        kept_bytes: of that stream, and `kept_launches` of its blocks, stay in the program table. The other
            blocks spill into the QMD table.
    """

    def __init__(self, plan: TypedPlan, dispatch: str | None, size_limit: int = SIZE_LIMIT) -> None:
        self.dispatch = "v1" if dispatch is None else dispatch
        if self.dispatch not in protocol.DISPATCHES:
            raise PlanError(
                f"unknown dispatch {dispatch!r}; it is {' or '.join(map(repr, protocol.DISPATCHES))}"
            )
        self.plan, self.version = plan, qmd_version(plan.target)
        count = plan.launches.launch_count
        submissions = plan.submissions or protocol.in_order(plan.launches, self.dispatch)
        check_least_size(count, submissions.batch_count, size_limit)

        self.launches = Launches(plan)
        batches = Batches(count, submissions)
        if self.dispatch == "v1" and not plan.launches.controlled:
            batches.check_one_entry_each()
        self.buffers = Buffers(plan)
        self.code = Code(self.launches, self.buffers.count)
        self.effects = LeafEffects(self.launches, self.code, self.buffers.numbers)
        self.buffers.place_temporaries(self.launches, self.effects, batches if plan.submissions else None)
        dispatched = Dispatched(self.launches, batches, self.dispatch, self.effects)
        self.batches, self.links = dispatched.batches, dispatched.links
        self.segments = Segments(plan.target, dispatched, batches.semaphore_bytes)
        self.semaphore_bytes = batches.semaphore_bytes + self.launches.structure.guards * GUARD_BYTES
        self.first_block = round_up(self.code.size, BLOCK_ALIGNMENT)
        self.qmd_records = count * self.version.slot

        stream, capacity = self.launches.blocks.size, plan.layout.program_capacity
        if capacity is None:
            capacity = self.first_block + stream
        if capacity < self.code.size:
            raise PlanError(
                f"the program capacity is {capacity} bytes, and the code alone has {self.code.size}"
            )
        self.kept_launches, self.kept_bytes = self._fitting(
            self.launches.outline.root, capacity - self.first_block
        )
        qmd = self.qmd_records + stream - self.kept_bytes
        self.table_sizes = (
            capacity,
            qmd,
            self.segments.size,
            self.segments.entries.size * GPFIFO_ENTRY_BYTES,
        )
        check_size(sum(self.table_sizes), size_limit)

        for what, expected, found in (
            ("launches", plan.expected.launches, count),
            ("submissions", plan.expected.submissions, submissions.batch_count),
            ("references", plan.expected.references, submissions.reference_count),
            ("bytes of QMDs", plan.expected.qmd_bytes, self.qmd_records),
        ):
            if expected not in (None, found):
                raise PlanError(f"the plan expects {expected} {what}, and has {found}")

    def _fitting(self, loop: Loop, room: int) -> tuple[int, int]:
        """The launches and bytes of the longest prefix of a loop's blocks that fits."""
        blocks, ordinals = self.launches.blocks, self.launches.ordinals
        if room >= loop.count * blocks.strides[loop]:
            return loop.count * ordinals.strides[loop], loop.count * blocks.strides[loop]
        passes = max(room, 0) // max(blocks.strides[loop], 1)
        launches, size = passes * ordinals.strides[loop], passes * blocks.strides[loop]
        for item in loop.items:
            if isinstance(item, Loop):
                more, more_bytes = self._fitting(item, room - size)
                whole = more == item.count * ordinals.strides[item]
            else:
                ends = blocks.packed[item.start + 1 : item.stop + 1] - blocks.packed[item.start]
                more = int(ends.searchsorted(room - size, side="right"))
                more_bytes, whole = int(ends[more - 1]) if more else 0, more == len(item)
            launches, size = launches + more, size + more_bytes
            if not whole:
                break
        return launches, size

    @cached_property
    def sizes(self) -> Sizes:
        end = 0
        for region in (*self.plan.placement.regions, *self.launches.structure.own.regions):
            # A region with no code for this target takes no room. Had a launch named it, it would be refused.
            with suppress(PlanError):
                end = round_up(end, self.code.alignment) + len(region.realized(self.plan.target).code)
        bound = round_up(end, BLOCK_ALIGNMENT) + self.launches.blocks.size
        return Sizes(*self.table_sizes, qmd_records=self.qmd_records, capacity_bound=bound)

    def in_tables(self, sites: Sites) -> Iterator[tuple[TableName, Sites]]:
        """Where sites of the stream of parameter blocks end up."""
        if self.kept_bytes == self.launches.blocks.size:
            yield TableName.PROGRAM, sites.moved(self.first_block)
            return
        for kept in sites.within(0, self.kept_bytes):
            yield TableName.PROGRAM, kept.moved(self.first_block)
        for spilled in sites.within(self.kept_bytes, self.launches.blocks.size):
            yield TableName.QMD, spilled.moved(self.qmd_records - self.kept_bytes)
