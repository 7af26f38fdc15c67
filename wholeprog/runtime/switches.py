"""The switches that change an image's commands as it is loaded."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from wholeprog.device import Switch
from wholeprog.encoding import methods
from wholeprog.encoding.gpfifo import segment_of
from wholeprog.image.description import Description
from wholeprog.image.sites import Bytes
from wholeprog.image.symbols import TableName

_LOCAL_MEMORY_METHODS = (
    methods.SET_SHADER_LOCAL_MEMORY_A,
    methods.SET_SHADER_LOCAL_MEMORY_NON_THROTTLED_B,
    methods.SET_SHADER_LOCAL_MEMORY_NON_THROTTLED_C,
)


def blank_suspect_methods(
    description: Description, tables: Sequence[Bytes], pushbuffer_address: int, switches: frozenset[Switch]
) -> None:
    """Send the data of the methods that are switched off to NO_OPERATION, so that nothing changes size."""
    unwanted = [methods.SET_SPA_VERSION] if Switch.NO_SPA_VERSION in switches else []
    if Switch.NO_NULL_LOCAL_MEMORY in switches and not description.local_bytes:
        unwanted += _LOCAL_MEMORY_METHODS
    if not unwanted:
        return
    blanks = {
        method.header(count): methods.NO_OPERATION.header(count, methods.HeaderKind.NON_INC_METHOD)
        for method in unwanted
        for count in (1, 2)
    }
    for entry in np.unique(tables[TableName.GPFIFO].view(np.uint64)).tolist():
        address, size = segment_of(entry)
        words = tables[TableName.PUSHBUFFER][address - pushbuffer_address :][:size].view(np.uint32)
        sent = words.tolist()
        data = {write.position for write in methods.writes(sent)}
        for position, word in enumerate(sent):
            if word in blanks and position not in data:
                words[position] = blanks[word]
