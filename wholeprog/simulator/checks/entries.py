"""How loads, stores and atomics reach the checks.

They call through a table, so that a process which checks nothing compiles none of the checks.
"""

from __future__ import annotations

import ctypes
from functools import cache

from wholeprog.simulator.checks import bulk, races
from wholeprog.simulator.checks.stretches import links_of
from wholeprog.simulator.engine.state import Record, Space, Touch, Warp, Worker
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import POINTER, U32, Value
from wholeprog.simulator.jit.native.functions import call_through
from wholeprog.simulator.jit.native.linker import linker
from wholeprog.simulator.opcodes.emitter import HANDLER_PARAMETERS

_SIZES = (1, 2, 4, 8, 16, 32)
TABLE = (ctypes.c_uint64 * (len(Space) * len(Touch) * len(_SIZES)))()
_called: dict[int, ir.Routine] = {}  # the entries that code written so far may call


def call_check(
    space: Space, touch: Touch, size: int, warp: Warp, worker: Worker, record: Record, *arguments: Value
) -> None:
    """`arguments` are the mask, and the addresses and data as `races.check` takes them."""
    index = (space * len(Touch) + touch) * len(_SIZES) + _SIZES.index(size)
    _called[index] = _entry(space, touch, size)
    entry = ir.Elements(worker.checker.entries, POINTER)[index]
    call_through(entry, [warp.pointer, worker.pointer, record.pointer, *arguments])


def link_entries() -> None:
    """Fill in the table for all the code that has been linked."""
    for index, routine in list(_called.items()):
        if not TABLE[index]:
            (TABLE[index],) = linker().link([routine])


@cache
def _entry(space: Space, touch: Touch, size: int) -> ir.Routine:
    @ir.routine(U32, *HANDLER_PARAMETERS, POINTER, POINTER, name=f"entry.{space.name}.{touch.name}.{size}")
    def write(warp: Warp, worker: Worker, record: Record, mask: Value, addresses: Value, data: Value) -> int:
        left = mask
        if touch != Touch.ATOMIC:
            left = bulk.check_in_bulk(space, touch, size)(
                warp, worker, record, mask, addresses, *links_of(addresses, size)
            )
        with ir.when(left != 0):
            # Lanes that store to one word are held against each other, so all of a store's are needed.
            lanes = mask if touch == Touch.STORE else left
            races.check(space, touch)(warp, worker, record, lanes, addresses, size, data)
        return 0

    return write
