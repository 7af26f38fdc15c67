"""Puts an image into device memory: map, expand the recipes in place, and move what must be moved."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from wholeprog.device import DeviceFacts, Usage
from wholeprog.encoding.targets import CODE_OVERREAD_BYTES
from wholeprog.errors import PlanError
from wholeprog.image.description import Description, local_backing_bytes
from wholeprog.image.recipe import expand
from wholeprog.image.sites import Bytes
from wholeprog.image.symbols import Anchor, Role, Storage, TableName
from wholeprog.plan.layout import BUFFER_ALIGNMENT
from wholeprog.runtime.arrays import DeviceArray
from wholeprog.runtime.memory import AddressSpace, Allocation, Request


@dataclass(frozen=True)
class Loaded:
    """Attributes:
    anchors: the value that the tables now hold for each anchor.
    allocations: by anchor. A bound buffer's may start before the buffer does.
    tables: one for each `TableName`. All but the GPFIFO table are device memory.
    """

    anchors: list[int]
    allocations: dict[int, Allocation]
    tables: list[Bytes]

    def bytes_of(self, anchor: int) -> Bytes:
        memory = self.allocations[anchor].memory
        return np.frombuffer(memory.view() if memory else bytearray(), np.uint8)


def load(
    description: Description, space: AddressSpace, facts: DeviceFacts, bind: Mapping[str, DeviceArray]
) -> Loaded:
    shared = _bound_arrays(description, space, bind)
    stored = description.anchor_values
    program, qmd, pushbuffer, _ = (recipe.size for recipe in description.recipes)
    wanted: dict[int, tuple[int, Usage]] = {
        Anchor.PROGRAM: (program + CODE_OVERREAD_BYTES, Usage.TABLE),
        Anchor.QMD: (qmd, Usage.TABLE),
        Anchor.PUSHBUFFER: (pushbuffer, Usage.TABLE),
        Anchor.SEMAPHORES: (description.semaphore_bytes, Usage.SEMAPHORE),
        Anchor.LOCAL_MEMORY: (
            local_backing_bytes(facts.target, description.local_bytes, facts.tpc_count),
            Usage.DATA,
        ),
    }
    for anchor, storage in enumerate(description.storages, Anchor.FIRST_STORAGE):
        if anchor not in shared:
            wanted[anchor] = (storage.size, Usage.DATA)
    if not description.local_bytes:
        del wanted[Anchor.LOCAL_MEMORY]
    made = space.allocate([Request(size, usage, stored[anchor]) for anchor, (size, usage) in wanted.items()])
    allocations = dict(zip(wanted, made, strict=True))

    anchors = list(stored)
    anchors[Anchor.SM_COUNT] = facts.sm_count
    for anchor in allocations.keys() | shared.keys():
        anchors[anchor] = shared[anchor].address if anchor in shared else allocations[anchor].address
    loaded = Loaded(anchors, allocations | {anchor: array.allocation for anchor, array in shared.items()}, [])

    for name, recipe in zip(TableName, description.recipes, strict=True):
        on_device = name is not TableName.GPFIFO
        table = (
            loaded.bytes_of(Anchor[name.name])[: recipe.size]
            if on_device
            else np.empty(recipe.size, np.uint8)
        )
        expand(recipe, table)
        loaded.tables.append(table)
    relocate(description, loaded.tables, anchors)
    for anchor, storage in enumerate(description.storages, Anchor.FIRST_STORAGE):
        if anchor in allocations and (memory := allocations[anchor].memory) and len(storage.contents):
            memory.write(0, _relocated_contents(storage, stored, anchors))
    return loaded


def relocate(description: Description, tables: Sequence[Bytes], anchors: Sequence[int]) -> None:
    """Make expanded tables hold these values of the anchors."""
    stored = description.anchor_values
    for each in description.anchored_sites:
        if change := (anchors[each.anchor] >> each.shift) - (stored[each.anchor] >> each.shift):
            each.sites.words(tables[each.table], each.size).add(change * each.scale)


def _relocated_contents(storage: Storage, stored: Sequence[int], anchors: Sequence[int]) -> memoryview:
    if not storage.pointers:
        return memoryview(storage.contents)
    contents = bytearray(storage.contents)
    for offset, anchor in storage.pointers:
        address = int.from_bytes(contents[offset : offset + 8], "little") + anchors[anchor] - stored[anchor]
        contents[offset : offset + 8] = (address % (1 << 64)).to_bytes(8, "little")
    return memoryview(contents)


def _bound_arrays(
    description: Description, space: AddressSpace, bind: Mapping[str, DeviceArray]
) -> dict[int, DeviceArray]:
    buffers = {
        storage.name: (anchor, storage)
        for anchor, storage in enumerate(description.storages, Anchor.FIRST_STORAGE)
        if storage.role != Role.MODULE
    }
    found = {}
    for name, array in bind.items():
        if name not in buffers:
            raise PlanError(f"bind names {name!r}, and the image's buffers are {sorted(buffers)}")
        anchor, storage = buffers[name]
        if not isinstance(array, DeviceArray):
            raise PlanError(
                f"bind shares another program's buffer, such as other[{name!r}]; assign host arrays"
            )
        if array.allocation.space is not space:
            raise PlanError(f"buffer {name!r} cannot be bound to {array!r}, which is on another device")
        if (array.dtype, array.shape) != (storage.dtype, storage.shape):
            raise PlanError(
                f"buffer {name!r} is {storage.dtype}{list(storage.shape)}, and was bound to {array!r}"
            )
        if array.address % BUFFER_ALIGNMENT:
            raise PlanError(
                f"buffer {name!r} was bound to {array!r}, which is not {BUFFER_ALIGNMENT}-byte aligned"
            )
        found[anchor] = array
    return found
