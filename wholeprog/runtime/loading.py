"""Puts an image into device memory: map, expand the recipes in place, and move what must be moved."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from wholeprog.device import Usage
from wholeprog.encoding.sass.unsupported import check_supported
from wholeprog.encoding.targets import CODE_OVERREAD_BYTES
from wholeprog.errors import PlanError
from wholeprog.image.description import Description, local_backing_bytes
from wholeprog.image.loadable import check_loadable
from wholeprog.image.recipe import expand
from wholeprog.image.symbols import Anchor, Role, Storage, TableName
from wholeprog.plan.layout import BUFFER_ALIGNMENT
from wholeprog.runtime.arrays import DeviceArray
from wholeprog.runtime.loaded import TABLE_ANCHORS, Loaded, relocate
from wholeprog.runtime.memory import DeviceHeap, MemoryRequest
from wholeprog.runtime.patches import CommandStage, Patches
from wholeprog.runtime.switches import blank_suspect_methods


def load(
    description: Description, heap: DeviceHeap, stage: CommandStage, bind: Mapping[str, DeviceArray]
) -> Loaded:
    facts, shared = stage.facts, bound_arrays(description, heap, bind)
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
            wanted[anchor] = (storage.size, Usage.SEMAPHORE if storage.host_reads else Usage.DATA)
    if not description.local_bytes:
        del wanted[Anchor.LOCAL_MEMORY]
    made = heap.allocate(
        [MemoryRequest(size, usage, stored[anchor]) for anchor, (size, usage) in wanted.items()]
    )
    allocations = dict(zip(wanted, made, strict=True))

    anchors = list(stored)
    anchors[Anchor.SM_COUNT] = facts.sm_count
    for anchor, allocation in allocations.items():
        anchors[anchor] = allocation.address
    for anchor, array in shared.items():
        anchors[anchor] = array.allocation.address + array.offset
    check_loadable(description, anchors)

    # A table is expanded where it will live if the host can reach that, and is copied there otherwise.
    views = {name: allocations[anchor].view() for name, anchor in TABLE_ANCHORS.items()}
    tables = []
    for name, recipe in zip(TableName, description.recipes, strict=True):
        view = views.get(name)
        tables.append(
            np.frombuffer(view, np.uint8)[: recipe.size] if view else np.empty(recipe.size, np.uint8)
        )
        expand(recipe, tables[name])
    relocate(description, tables, anchors)
    for kernel in description.kernels if facts.kind == "software" else ():
        check_supported(
            kernel.name, tables[TableName.PROGRAM][kernel.offset :][: kernel.size].data, facts.target
        )
    blank_suspect_methods(description, tables, anchors[Anchor.PUSHBUFFER], facts.switches)
    for name, anchor in TABLE_ANCHORS.items():
        if views[name] is None and (memory := allocations[anchor].memory):
            memory.write(0, tables[name].data)

    for anchor, storage in enumerate(description.storages, Anchor.FIRST_STORAGE):
        if anchor not in shared:
            allocations[anchor].unset = storage.role == Role.INPUT
            allocations[anchor].exposed = storage.pinned
            if memory := allocations[anchor].memory:
                for offset, piece in storage.filled_pieces():
                    memory.write(offset, piece)
                if len(storage.contents):
                    memory.write(0, _relocated_contents(storage, stored, anchors))
    allocations |= {anchor: array.allocation for anchor, array in shared.items()}
    return Loaded(description, anchors, allocations, tables, Patches(stage))


def _relocated_contents(storage: Storage, stored: Sequence[int], anchors: Sequence[int]) -> memoryview:
    if not storage.pointers:
        return memoryview(storage.contents)
    contents = bytearray(storage.contents)
    for offset, anchor in storage.pointers:
        address = int.from_bytes(contents[offset : offset + 8], "little") + anchors[anchor] - stored[anchor]
        contents[offset : offset + 8] = (address % (1 << 64)).to_bytes(8, "little")
    return memoryview(contents)


def bound_arrays(
    description: Description, heap: DeviceHeap, bind: Mapping[str, DeviceArray]
) -> dict[int, DeviceArray]:
    """The arrays by the anchors of the buffers that they stand for, if they may."""
    if not isinstance(bind, Mapping):
        raise PlanError(f"bind maps buffers' names to device arrays, and was given {type(bind).__name__}")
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
        if array.allocation.heap is not heap:
            raise PlanError(f"buffer {name!r} cannot be bound to {array!r}, which is on another device")
        if (array.dtype, array.shape) != (storage.dtype, storage.shape):
            raise PlanError(
                f"buffer {name!r} is {storage.dtype}{list(storage.shape)}, and was bound to {array!r}"
            )
        if (array.allocation.address + array.offset) % BUFFER_ALIGNMENT:
            raise PlanError(
                f"buffer {name!r} was bound to {array!r}, which is not {BUFFER_ALIGNMENT}-byte aligned"
            )
        found[anchor] = array
    return found
