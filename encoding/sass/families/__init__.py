"""The instruction table, a file for each family. `rows.row` says how to read a row.

Bit positions come from compiler output and from what nvdisasm prints as single bits are changed.
"""

from wholeprog.encoding.sass.families import (
    atomics,
    bulk,
    conversions,
    floats,
    flow,
    halves,
    integers,
    memory,
    moves,
    synchronization,
    tensor,
)

_FAMILIES = (
    integers,
    floats,
    halves,
    conversions,
    moves,
    memory,
    bulk,
    atomics,
    synchronization,
    flow,
    tensor,
)

ROWS = [row for family in _FAMILIES for row in family.ROWS]
