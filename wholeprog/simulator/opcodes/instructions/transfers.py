"""Bulk copies in flight. One lands only when something waits for it, so that a missing wait shows.

A copy into shared memory is kept by the block whose mbarrier counts its bytes, and lands when a thread tests
that barrier and finds that nothing else is missing. A copy into global memory is kept by its own block, and
lands when its warp waits for its group. Whatever is left lands when the block ends. A copy both reads and
writes as it lands, in the name of the thread that started it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache

from wholeprog.simulator.checks import races
from wholeprog.simulator.engine import clusters
from wholeprog.simulator.engine.clusters import refuse
from wholeprog.simulator.engine.faults import Misuse
from wholeprog.simulator.engine.state import Block, Record, Space, Stop, Touch, Warp, Watch, Worker
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import POINTER, S32, U32, U64, WORDS, Value
from wholeprog.simulator.jit.native.functions import call_through
from wholeprog.simulator.jit.native.structs import Array, Embedded, Field, Link, Struct, copy
from wholeprog.simulator.jit.native.values import writing
from wholeprog.simulator.opcodes import access
from wholeprog.simulator.opcodes.addressing import resolve
from wholeprog.simulator.opcodes.emitter import HANDLER_PARAMETERS, Move, blame, describe_access, pair
from wholeprog.simulator.opcodes.patterns import element_of, words_in

PIECE = 16  # the bytes in which bulk copies are aligned, sized and moved
IN_GROUP = 0xFFFF_FFFF  # in place of a barrier
MOST_IN_FLIGHT = 128  # for one block. With one more, the oldest lands early.


class Transfer(Struct):
    """One bulk copy.

    Attributes:
        land: the routine that does the work. It takes the worker and this.
        shared, barrier: addresses, with their block's rank. `other` is the address at the other end.
        bytes: those that the barrier counts, and `span` those that it covers in shared memory.
        phase: of the barrier when the copy started, or else the number of its warp's group.
        words: a tensor map, the data of a small store, or a mask of the bytes in each piece.
    """

    land = Field(POINTER)
    warp = Link(lambda: Warp)
    record = Link(lambda: Record)
    other = Field(U64)
    lane = Field(U32)
    shared = Field(U32)
    barrier = Field(U32)
    bytes = Field(U32)
    span = Field(U32)
    phase = Field(U32)
    coordinates = Array(U32, 5)
    words = Array(U32, 16)

    @property
    def names(self) -> tuple[Warp, Record, Value]:
        return self.warp, self.record, self.lane


class TransferQueue(Struct):
    """A block's copies, oldest first. `vain_tests` counts tests of a barrier whose bytes are not coming."""

    vain_tests = Field(U32)
    transfers = Embedded(Transfer, MOST_IN_FLIGHT)


def queue_of(worker: Worker, block: Block) -> TransferQueue:
    return TransferQueue(block.pointer + worker.launch.bulk_copies_at)


def new_transfer(warp: Warp, record: Record, lane: Value, land: ir.Routine) -> Transfer:
    """On the stack, for the caller to fill in and then to start."""
    transfer = Transfer(ir.scratch(Transfer.size))
    transfer.land, transfer.warp, transfer.record, transfer.lane = _address_of(land), warp, record, lane
    transfer.barrier, transfer.phase = IN_GROUP, warp.commits
    return transfer


def _address_of(routine: ir.Routine) -> Value:
    """Landing is called through a pointer, so that a kernel with no copies compiles none of it."""
    writing.body.callees[routine.name] = routine
    writing.body.declarations[f'declare i32 @"{routine.name}"(ptr, ptr)'] = None
    return Value(POINTER, f'@"{routine.name}"')


def in_block_of(worker: Worker, transfer: Transfer, address: Value) -> Iterator[Value]:
    """Inside this loop of one pass, the starting thread's shared accesses go to the address's block."""
    return clusters.by_block(transfer.warp, worker, transfer.record, 1 << transfer.lane, address)


def require_aligned(worker: Worker, transfer: Transfer, space: Space, address: Value, size: int) -> None:
    with ir.when(address % size != 0, rare=True):
        misuse = Misuse.MISALIGNED_SHARED if space == Space.SHARED else Misuse.MISALIGNED_GLOBAL
        refuse(worker, transfer.record, transfer.lane, misuse, address.to(U64) << 8 | size)


def require_shared(
    worker: Worker, transfer: Transfer, touch: Touch, address: Value, size: Value | int
) -> Value:
    """The host's pointer to these bytes of shared memory, or else a fault."""
    span = size if isinstance(size, int) else size.to(U64)
    exists, pointer = resolve(worker, transfer.warp, Space.SHARED, address.to(U64), span)
    with ir.when(~exists, rare=True):
        describe_access(worker, Space.SHARED, touch, size)
        blame(worker, transfer.record.pc, transfer.lane, address & ~worker.launch.rank_bits)
        ir.give(Stop.OUT_OF_BOUNDS)
    return pointer


@ir.routine(U32, Worker, Transfer)
def start_to_global(worker: Worker, transfer: Transfer) -> Value:
    require_shared(worker, transfer, Touch.LOAD, transfer.shared, transfer.span)
    return _keep(worker, transfer.warp.block, transfer)


@ir.routine(U32, Worker, Transfer, U32)
def start_to_shared(worker: Worker, transfer: Transfer, overwritten: Value) -> Value:
    """From now on, `check=True` lets nothing read the first `overwritten` bytes of the destination."""
    warp, record, lane = transfer.names
    require_aligned(worker, transfer, Space.SHARED, transfer.barrier, U64.size)
    rank_bits = worker.launch.rank_bits
    with ir.when((transfer.barrier ^ transfer.shared) & rank_bits != 0, rare=True):
        refuse(worker, record, lane, Misuse.BARRIER_ELSEWHERE, pair(transfer.barrier, transfer.shared))
    for lanes in in_block_of(worker, transfer, transfer.shared):
        require_shared(worker, transfer, Touch.STORE, transfer.shared, transfer.span)
        barrier = require_shared(worker, transfer, Touch.ATOMIC, transfer.barrier, U64.size)
        transfer.phase = (ir.load(barrier, U64) >> 63).to(U32)
        with ir.when(worker.watch & Watch.CHECK != 0, rare=True):
            for piece in ir.counting(overwritten // PIECE):
                address = ir.per_lane((transfer.shared & ~rank_bits) + piece * PIECE)
                access.pass_on(races.start_copy(warp, worker, record, lanes, address, PIECE))
    return _keep(worker, clusters.owner(worker, warp.block, transfer.shared), transfer)


@ir.routine(U32, Worker, Block, Transfer)
def _keep(worker: Worker, block: Block, transfer: Transfer) -> int:
    queue = queue_of(worker, block)
    with ir.when(block.bulk_copies == MOST_IN_FLIGHT, rare=True):
        land_those(worker, block, lambda index, _: index == 0)
    copy(queue.transfers[block.bulk_copies].pointer, transfer.pointer, Transfer.size)
    block.bulk_copies += 1
    queue.vain_tests = 0
    return Stop.CONTINUE


def land_those(worker: Worker, block: Block, chosen: Callable[[Value, Transfer], Value]) -> None:
    """Land the block's copies that are chosen, by index and contents. A fault returns from the routine."""
    transfers, kept, running = queue_of(worker, block).transfers, ir.Variable(0), worker.fault.warp
    for index in ir.counting(block.bulk_copies):
        transfer = transfers[index]
        lands = chosen(index, transfer)
        with ir.when(lands):
            worker.fault.warp = transfer.warp
            access.pass_on(call_through(transfer.land, [worker.pointer, transfer.pointer]))
        with ir.when(~lands):
            with ir.when(kept != index):
                copy(transfers[kept].pointer, transfer.pointer, Transfer.size)
            kept.set(kept + 1)
    block.bulk_copies, worker.fault.warp = kept.get(), running


@ir.routine(U32, Worker, Block)
def land_all(worker: Worker, block: Block) -> int:
    land_those(worker, block, lambda *_: ir.TRUE)
    return Stop.CONTINUE


@ir.routine(U32, *HANDLER_PARAMETERS, U32)
def land_groups(warp: Warp, worker: Worker, record: Record, mask: Value, commits: Value) -> int:
    """Land the warp's copies to global memory that are in its first so many groups."""

    def is_awaited(_: Value, transfer: Transfer) -> Value:
        is_own = (transfer.barrier == IN_GROUP) & (transfer.warp.index == warp.index)
        return is_own & ((transfer.phase - commits).bitcast(S32) < 0)

    land_those(worker, warp.block, is_awaited)
    return Stop.CONTINUE


def move(
    worker: Worker, transfer: Transfer, space: Space, touch: Touch, size: int, address: Value, data: Value
) -> None:
    """Load or store a few bytes in the starting thread's name. `data` points to them."""
    access.pass_on(_piece_mover(Move(space, touch, size))(worker, transfer, address.to(U64), data))


@cache
def _piece_mover(kind: Move) -> ir.Routine:
    loads, element = kind.touch == Touch.LOAD, element_of(kind.size)

    @ir.routine(U32, Worker, Transfer, U64, POINTER, name=f"piece.{kind.space.name}.{loads}.{kind.size}")
    def write(worker: Worker, transfer: Transfer, address: Value, data: Value) -> int:
        warp, record, lane = transfer.names
        exists, pointer = resolve(worker, warp, kind.space, address, kind.size)
        with ir.when(exists & (worker.standing_watch == 0) & (address % kind.size == 0)):
            copy(*((data, pointer) if loads else (pointer, data)), kind.size)
            if kind.space == Space.GLOBAL:
                worker.global_bytes += kind.size
            ir.give(Stop.CONTINUE)
        # The way that instructions take, which counts, checks and words the faults.
        words, parts = ir.Elements(data, element), range(words_in(kind.size))
        registers = ir.Elements(ir.scratch(len(parts) * WORDS.size), WORDS)
        for part in () if loads else parts:
            registers[part] = words[part].to(U32)
        access.pass_on(access.mover(kind)(warp, worker, record, 1 << lane, 0, 0, address, registers.pointer))
        for part in parts if loads else ():
            words[part] = ir.Elements(registers.at(part), U32)[lane].to(element)
        return Stop.CONTINUE

    return write
