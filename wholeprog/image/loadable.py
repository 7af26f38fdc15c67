"""Whether an image still means the same at the addresses, and on the card, where it is being loaded."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import numpy as np

from wholeprog.dtypes import DType, is_float
from wholeprog.errors import PlanError, PlanWarning
from wholeprog.image.description import Description
from wholeprog.image.image import Image
from wholeprog.image.sites import Bytes, Offsets
from wholeprog.image.symbols import Anchor, KernelSymbol, Role, Storage, TableName
from wholeprog.plan.parameters import WORD_BYTES


def check_loadable(description: Description, anchors: Sequence[int]) -> None:
    """Refuse `anchors` if the image cannot work with them."""
    if description.residency:
        description.residency.check(anchors[Anchor.SM_COUNT])
    moved = [
        (storage, address)
        for storage, address in zip(description.storages, anchors[Anchor.FIRST_STORAGE :], strict=True)
        if storage.pinned and storage.size and address != storage.address
    ]
    if not moved:
        return
    unnamed = _without_named_pointers(description)
    for storage, address in moved:
        if holder := _launch_with_address(unnamed, storage) or _buffer_with_address(description, storage):
            raise PlanError(
                f"the layout pins buffer {storage.name!r} at {storage.address:#x}, and {holder} holds a raw "
                f"address in it, so it cannot be loaded at {address:#x}. Close the program that has that "
                "address, or pass the buffer itself, whose pointers move with it"
            )
    storage, address = moved[0]
    warnings.warn(
        f"the layout pins buffer {storage.name!r} at {storage.address:#x}, and it is loaded at {address:#x}; "
        "a raw address into it does not follow. If it may move, leave it out of Layout(buffers=...)",
        PlanWarning,
        stacklevel=4,
    )


def _without_named_pointers(description: Description) -> Image:
    """The image with zeros for the pointers that follow their buffers."""
    image = Image(description)
    for each in description.anchored_sites:
        if each.anchor >= Anchor.FIRST_STORAGE:
            each.sites.words(image.table(each.table), each.size).write(0)
    return image


def _addresses_into(storage: Storage, data: Bytes) -> Offsets:
    """The offsets of the aligned words of `data` that point into a storage, or just past its end."""
    words = data[: len(data) // WORD_BYTES * WORD_BYTES].view("<u8")
    return np.flatnonzero((words >= storage.address) & (words <= storage.address + storage.size)) * WORD_BYTES


def _launch_with_address(image: Image, storage: Storage) -> str | None:
    description, labels = image.description, image.description.label_numbers()
    blocks = image.parameter_addresses.astype(np.int64)
    order = np.argsort(blocks)
    for name in (TableName.PROGRAM, TableName.QMD) if image.launch_count else ():
        found = _addresses_into(storage, image.table(name)) + description.anchors[Anchor[name.name]]
        ordinals = order[np.searchsorted(blocks[order], found, side="right") - 1]
        offsets = found - blocks[ordinals]
        inside = (offsets >= image.target.bank0.parameters) & (
            offsets < image.qmd_column("bank0_size").astype(np.int64)[ordinals]
        )
        places = np.unique(np.stack([labels[ordinals], offsets], axis=1)[inside], axis=0)
        for number, offset in places.tolist():
            label = description.labels[number]
            if _may_be_pointer(description.kernels[label.kernel], offset):
                return f"launch {label.source!r}"
    return None


def _may_be_pointer(kernel: KernelSymbol, offset: int) -> bool:
    """Two 32-bit arguments side by side may look like an address, and are none."""
    return all(
        each.pointer or (each.size >= WORD_BYTES and (each.dtype is None or _may_hold_address(each.dtype)))
        for each in kernel.parameters
        if each.offset < offset + WORD_BYTES and offset < each.offset + each.size
    )


def _may_hold_address(dtype: DType) -> bool:
    return dtype.itemsize >= WORD_BYTES and not is_float(dtype) and dtype.kind != "c"


def _buffer_with_address(description: Description, storage: Storage) -> str | None:
    for other in description.storages:
        start = np.frombuffer(other.fill or other.contents, np.uint8)
        if (
            other.role != Role.MODULE
            and _may_hold_address(other.dtype)
            and len(_addresses_into(storage, start))
        ):
            return f"the init of buffer {other.name!r}"
    return None
