"""Barriers in shared memory (mbarrier), which are atomics on one 64-bit word.

The layouts are as ptxas initialises and tests them. Counts are negative, so that arrivals add.
"""

from __future__ import annotations

from collections.abc import Callable

from wholeprog.encoding.sass.isa import find_isa
from wholeprog.simulator.engine.clusters import refuse
from wholeprog.simulator.engine.faults import Misuse
from wholeprog.simulator.engine.state import Block, Record, Space, Stop, Touch, Warp, Worker
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import S32, U32, U64, WORDS, Value
from wholeprog.simulator.opcodes.addressing import addresses_of, resolve
from wholeprog.simulator.opcodes.emitter import HANDLER_PARAMETERS, Op, Unit, Unsupported, emits, pair
from wholeprog.simulator.opcodes.instructions.atomics import (
    Atomic,
    Update,
    arrive_before_hopper,
    perform,
    perform_alone,
)
from wholeprog.simulator.opcodes.instructions.copies import finish_copies
from wholeprog.simulator.opcodes.instructions.transfers import Transfer, land_those, queue_of

# From sm_90: the lowest bit and the width of each count. The phase is the top bit.
_EXPECTED, _TRANSACTIONS, _PENDING = (1, 20), (21, 21), (43, 20)
# What each kind of arrival adds to the pending count and to the transactions, given its register.
_ARRIVALS: dict[str, Callable[[Value], tuple[Value | int, Value | int]]] = {
    "A1TR": lambda data: (1, data),
    "A1T0": lambda data: (1, 0),
    "A0T1": lambda data: (0, 1),
    "A0TR": lambda data: (0, data),
    "A0TX": lambda data: (0, -data),
    "ART0": lambda data: (data, 0),
    "ARVCNT": lambda data: (1, 0),
    "TRANSCNT": lambda data: (0, -1),
}
# The tests of a barrier that lacks only bytes, with no copy started meanwhile, after which none is coming.
_PATIENCE = 1 << 18


def _count(word: Value, field: tuple[int, int], added: Value | int = 0) -> Value:
    return ((word >> field[0]) + added) & ((1 << field[1]) - 1)


def _arrival(kind: str, *, drops: bool = False, masked: bool = False) -> Update:
    def update(old: Value, data: Value, comparand: Value) -> tuple[Value, Value]:
        arrivals, bytes_ = _ARRIVALS[kind](data)
        expected = _count(old, _EXPECTED, arrivals if drops else 0)
        pending, transactions = _count(old, _PENDING, arrivals), _count(old, _TRANSACTIONS, bytes_)
        complete = (pending == 0) & (transactions == 0)
        phase = (old >> 63 ^ complete.to(U64)) << 63
        pending = ir.select(complete, expected, pending)
        new = phase | pending << _PENDING[0] | transactions << _TRANSACTIONS[0] | expected << _EXPECTED[0]
        # TMASK puts the lanes that shared one update in the low word. Here each lane has its own.
        return new, old >> 32 << 32 if masked else old

    return update


@emits("ARRIVES", unit=Unit.ATOMIC)
def arrive_after_copies(op: Op) -> None:
    op.call(finish_copies, op.warp.commits + 1)
    kind = op.modifiers["count"]
    if find_isa(op.isa).counts_bytes:
        perform(op, f"SYNCS.{kind}", 64, _arrival(kind or "ARVCNT"), Space.SHARED)
    else:
        perform(op, "ARRIVE.64", 64, arrive_before_hopper, Space.SHARED)


@emits("SYNCS", unit=Unit.ATOMIC)
def use_mbarrier(op: Op) -> None:
    operation = op.modifiers["op"]
    if operation == "ARRIVE":
        kind, drops, result = op.modifiers["count"], bool(op.modifiers["optout"]), op.modifiers["result"]
        update = _arrival(kind, drops=drops, masked=result == "TMASK")
        # Only an arrival with no result can go to another block.
        perform(op, f"SYNCS.{kind}.{drops}.{result}", 64, update, Space.SHARED, in_cluster=result == "RED")
    elif operation == "PHASECHK":
        addresses = addresses_of(op, Space.SHARED)
        op.call(_land_awaited, addresses.low + addresses.addend.to(U32), op.raw("data"))
        passed = perform(op, "PHASECHK", 64, lambda old, data, _: (old, old >> 63 ^ data >> 31), Space.SHARED)
        op.write("pd", passed != 0)
    elif operation == "EXCH":
        if not op.discards("d"):
            raise Unsupported("SYNCS.EXCH with a result")
        op.mask = op.mask & -op.mask  # a uniform instruction runs once for the warp
        perform(op, "INIT", 64, lambda old, data, _: (data, old), Space.SHARED, Touch.STORE)


def count_bytes(worker: Worker, transfer: Transfer) -> None:
    """Tell a copy's barrier that it has landed. Shared accesses must be going to the barrier's block."""
    atomic = Atomic("SYNCS.landed", Space.SHARED, 64, observed=False)
    perform_alone(worker, *transfer.names, atomic, _arrival("A0TX"), transfer.barrier, transfer.bytes.to(U64))


@ir.routine(U32, *HANDLER_PARAMETERS, WORDS, WORDS)
def _land_awaited(
    warp: Warp, worker: Worker, record: Record, mask: Value, addresses: Value, parities: Value
) -> int:
    """Comes before a test of phases. A wrong address is left for the test itself to report."""
    left = ir.Variable(mask)
    with ir.forever() as barriers:
        barriers.leave_if(left == 0)
        lane = ir.trailing_zeros(left)
        address, parity = addresses[lane], parities[lane] >> 31
        left.set(left & ~ir.mask_of((addresses == address) & (parities >> 31 == parity)))
        exists, pointer = resolve(worker, warp, Space.SHARED, address.to(U64), U64.size)
        with ir.when(exists):
            _land_if_complete(warp.block, worker, record, lane, address, ir.load(pointer, U64), parity)
    return Stop.CONTINUE


def _land_if_complete(
    block: Block, worker: Worker, record: Record, lane: Value, address: Value, word: Value, parity: Value
) -> None:
    queue, phase, coming = queue_of(worker, block), (word >> 63).to(U32), ir.Variable(0)

    def is_counted(_: Value, transfer: Transfer) -> Value:
        return (transfer.barrier ^ address) & ~worker.launch.rank_bits == 0

    for index in ir.counting(block.bulk_copies):
        transfer = queue.transfers[index]
        with ir.when(is_counted(index, transfer)):
            with ir.when(transfer.phase != phase, rare=True):
                worker.fault.warp = transfer.warp
                refuse(worker, transfer.record, transfer.lane, Misuse.UNEXPECTED_BYTES, transfer.bytes)
            coming.set(coming + transfer.bytes)
    with ir.when(phase != parity):
        queue.vain_tests = 0
    with ir.when((phase == parity) & (_count(word, _PENDING) == 0)):
        spare = 32 - _TRANSACTIONS[1]
        expected = (_count(word, _TRANSACTIONS).to(U32) << spare).bitcast(S32) >> spare
        surplus = coming.bitcast(S32) - expected
        with ir.when((surplus > 0) | ((surplus < 0) & (queue.vain_tests >= _PATIENCE)), rare=True):
            refuse(worker, record, lane, Misuse.WRONG_BYTES, pair(coming.get(), expected.bitcast(U32)))
        with ir.when(surplus == 0):
            land_those(worker, block, is_counted)
        with ir.when(surplus < 0):
            queue.vain_tests += 1
            worker.turn_yields += 1  # the rest may be another block's to send
