"""Asynchronous copies from global to shared memory.

A copy reads at once and writes only when something waits for it, so that a missing wait shows.
"""

from __future__ import annotations

from functools import cache

from wholeprog.encoding.sass.isa import find_isa
from wholeprog.encoding.targets import WARP_SIZE
from wholeprog.simulator.checks import races
from wholeprog.simulator.engine.state import (
    PENDING_COPIES,
    PendingCopy,
    Record,
    Space,
    Stop,
    Touch,
    Warp,
    Watch,
    Worker,
)
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import S32, U8, U32, U64, WORDS, Value
from wholeprog.simulator.opcodes import access
from wholeprog.simulator.opcodes.addressing import Addresses, addresses_of
from wholeprog.simulator.opcodes.emitter import HANDLER_PARAMETERS, Move, Op, Unit, emits
from wholeprog.simulator.opcodes.instructions.memory import size_of
from wholeprog.simulator.opcodes.instructions.transfers import land_groups

_SIZES = (4, 8, 16)


def _copy_at(worker: Worker, warp: Warp, number: Value) -> PendingCopy:
    return PendingCopy(warp.block.pointer + worker.launch.copies_at)[
        warp.index * PENDING_COPIES + number % PENDING_COPIES
    ]


@emits("LDGSTS", unit=Unit.GLOBAL)
def start_copy(op: Op) -> None:
    source, destination = addresses_of(op, Space.GLOBAL), addresses_of(op, Space.SHARED, "shared")
    starter = _starter(size_of(op)[0], partial=bool(op.modifiers["zfill"]))
    shared = destination.low + destination.addend.to(U32)
    op.call(starter, source.low, source.high, source.addend, shared, ir.mask_of(op.predicate("ps")))


@emits("LDGDEPBAR", "UTMACMDFLUSH", unit=Unit.CONTROL)
def commit_copies(op: Op) -> None:
    """ptxas counts the groups of both kinds of copy on one scoreboard."""
    op.warp.commits += (op.mask != 0).to(U32)


@emits("DEPBAR", unit=Unit.CONTROL)
def wait_for_copies(op: Op) -> None:
    commits = op.warp.commits - op.raw("b") if op.has("b") else op.warp.commits
    op.call(finish_copies, commits)
    if find_isa(op.isa).counts_bytes:
        op.call(land_groups, commits)


@cache
def _starter(size: int, *, partial: bool) -> ir.Routine:
    """With `partial`, the low bits of a global address say how many of the last bytes are zeros."""

    @ir.routine(
        U32, *HANDLER_PARAMETERS, *access.ADDRESS_PARAMETERS, WORDS, U32, name=f"copy.{size}.{partial}"
    )
    def write(
        warp: Warp,
        worker: Worker,
        record: Record,
        mask: Value,
        low: Value,
        high: Value,
        addend: Value,
        shared: Value,
        reading: Value,
    ) -> Value:
        with ir.when(warp.copies_started - warp.copies_done == PENDING_COPIES, rare=True):
            access.pass_on(finish_oldest(warp, worker))
        _check_destinations(warp, worker, record, mask, shared, size)
        with ir.when(worker.watch & Watch.CHECK != 0, rare=True):
            access.pass_on(races.start_copy(warp, worker, record, mask, shared, size))
        copy = _copy_at(worker, warp, warp.copies_started)
        warp.copies_started += 1
        copy.addresses, copy.record, copy.mask, copy.bytes, copy.commit = (
            shared,
            record,
            mask,
            size,
            warp.commits,
        )
        for part in range(size // U32.size):
            copy.words[part] = 0
        reading = reading & mask
        if partial:
            addresses = Addresses(low, high, addend).of_all()
            missing = (addresses % size).to(U32)
            shortened = reading & ir.mask_of(missing != 0)
            reading = reading & ~shortened
            with ir.when(shortened != 0, rare=True):
                _read_bytes(warp, worker, record, copy, shortened, addresses & -size, size - missing)
        load = access.mover(Move(Space.GLOBAL, Touch.LOAD, size))
        return load(warp, worker, record, reading, low, high, addend, copy.words.pointer)

    return write


def _check_destinations(
    warp: Warp, worker: Worker, record: Record, mask: Value, shared: Value, size: int
) -> None:
    """Now, since nothing may ever wait for the copy."""
    launch = worker.launch
    outside = (shared < launch.shared_floor) | (shared >= launch.shared_limit) | (shared % size != 0)
    with ir.when(mask & ir.mask_of(outside) != 0, rare=True):
        addresses = Addresses(shared, ir.constant(U32, 0), ir.constant(U64, 0))
        request = access.Request(warp, worker, record, Space.SHARED, Touch.STORE, size, addresses)
        for _ in request.each_pointer(mask):
            pass


def _read_bytes(
    warp: Warp, worker: Worker, record: Record, copy: PendingCopy, lanes: Value, starts: Value, lengths: Value
) -> None:
    load, loaded = access.mover(Move(Space.GLOBAL, Touch.LOAD, 1)), ir.scratch(WORDS.size)
    for byte in ir.counting(max(_SIZES) - 1):
        wanting = lanes & ir.mask_of(byte < lengths)
        access.pass_on(
            load(warp, worker, record, wanting, starts.to(U32), (starts >> 32).to(U32), byte.to(U64), loaded)
        )
        for lane in ir.each_lane(wanting):
            word = ir.Elements(copy.words.pointer, U32).at(byte // U32.size * WARP_SIZE + lane)
            ir.Elements(word, U8)[byte % U32.size] = ir.Elements(loaded, U32)[lane].to(U8)


@ir.routine(U32, Warp, Worker)
def finish_oldest(warp: Warp, worker: Worker) -> None:
    copy = _copy_at(worker, warp, warp.copies_done)
    warp.copies_done += 1
    for size in _SIZES:
        with ir.when(copy.bytes == size):
            store = access.mover(Move(Space.SHARED, Touch.STORE, size))
            ir.give(store(warp, worker, copy.record, copy.mask, copy.addresses, 0, 0, copy.words.pointer))


@ir.routine(U32, *HANDLER_PARAMETERS, U32)
def finish_copies(warp: Warp, worker: Worker, record: Record, mask: Value, commits: Value) -> int:
    """Write the copies of the first so many commits."""
    with ir.forever() as loop:
        loop.leave_if(warp.copies_done == warp.copies_started)
        loop.leave_if((_copy_at(worker, warp, warp.copies_done).commit - commits).bitcast(S32) >= 0)
        access.pass_on(finish_oldest(warp, worker))
    return Stop.CONTINUE
