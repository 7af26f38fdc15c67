"""The locks with which several cores share global memory's shadow.

A load gives its locks back at once. A store keeps them until the core's next access, barrier or pause,
because its value must be in memory before another core compares its own store with it.
"""

from __future__ import annotations

from wholeprog.encoding.targets import WARP_SIZE
from wholeprog.simulator.engine.state import Worker
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import POINTER, U32, U64, Value
from wholeprog.simulator.jit.native.structs import advance
from wholeprog.simulator.jit.native.values import emit
from wholeprog.simulator.opcodes.addressing import PAGE_BITS

LOCKS, LOCK_BYTES = 64, 64  # pages share them by a hash; each has a cache line of its own
_OVERHANG = 32  # the bytes past an access whose shadow a vector may load and store again


def lock(worker: Worker, lanes: Value, addresses: Value, size: Value) -> None:
    """Keep other cores from the shadow of the lanes' global addresses, and of what a vector overhangs."""
    with ir.when(worker.checker.locks != 0):
        _lock(worker, lanes, addresses, size)


@ir.routine(None, Worker, U32, POINTER, U32)
def _lock(worker: Worker, lanes: Value, addresses: Value, size: Value) -> None:
    firsts, wanted = ir.load(addresses, U64.vector(WARP_SIZE)), ir.constant(U64, 0)
    for ends in (firsts, firsts + size.to(U64) + _OVERHANG):
        numbers = (ends >> PAGE_BITS).to(U32) * 0x9E37_79B1 // ((1 << 32) // LOCKS)
        wanted |= ir.reduce("or", ir.select(ir.lanes_in(lanes), 1 << numbers.to(U64), 0))
    with ir.when(wanted & ~worker.checker.locks_held != 0):
        release_locks(worker)
        for number in ir.each_lane(wanted):  # in one order, so that no two cores wait for each other
            word = advance(worker.checker.locks, number, LOCK_BYTES)
            with ir.forever() as spinning:
                spinning.leave_if(ir.compute(U32, f"atomicrmw xchg {word}, i32 1 acquire") == 0)
        worker.checker.locks_held = wanted


def unlock(worker: Worker) -> None:
    with ir.when(worker.checker.locks_held != 0):
        release_locks(worker)


@ir.routine(None, Worker)
def release_locks(worker: Worker) -> None:
    for number in ir.each_lane(worker.checker.locks_held):
        emit(f"store atomic i32 0, {advance(worker.checker.locks, number, LOCK_BYTES)} release, align 4")
    worker.checker.locks_held = 0
