"""Turns the state in which native code stopped into a fault that a person can act on."""

from __future__ import annotations

import ctypes
from collections import Counter
from collections.abc import Mapping
from typing import Any

from wholeprog.device import RawFault
from wholeprog.encoding.targets import INSTRUCTION_BYTES, MAX_BARRIERS, STACK_POINTER, WARP_SIZE
from wholeprog.simulator.checks import races
from wholeprog.simulator.engine.divergence import WARPSYNC
from wholeprog.simulator.engine.faults import Kind, explain_misuse
from wholeprog.simulator.engine.launches import Scheduled, place
from wholeprog.simulator.engine.state import WARPS_AT, Block, Space, Stop, Touch, Warp
from wholeprog.simulator.jit.ir import ALL_LANES

_NOUNS = {Touch.LOAD: "load from", Touch.STORE: "store to", Touch.ATOMIC: "atomic on"}
_OUT_OF_BOUNDS = {
    Space.GLOBAL: Kind.OUT_OF_BOUNDS,
    Space.SHARED: Kind.SHARED_OUT_OF_BOUNDS,
    Space.LOCAL: Kind.LOCAL_OUT_OF_BOUNDS,
    Space.CONSTANT: Kind.CONSTANT_OUT_OF_BOUNDS,
}


def stopped_block(worker: Any) -> Any:
    return Block.host.from_address(Warp.host.from_address(worker.fault.warp).block)


def position_report(kind: Kind, detail: str, worker: Any, launch: Scheduled) -> RawFault:
    """Names the instruction that the warp which ran last would execute next, or has just waited at."""
    warp = Warp.host.from_address(worker.fault.warp)
    lane = _first(warp.group or warp.live or 1)
    pc = warp.pc if warp.group or not warp.live else warp.lane_pc[lane] - 1
    return _report(kind, detail, launch, pc, stopped_block(worker).number, warp.index * WARP_SIZE + lane)


def stop_report(stop: Stop, worker: Any, launch: Scheduled, recent: Mapping[int, Scheduled]) -> RawFault:
    """`recent` has earlier launches by serial number, to name the other party of a race."""
    if worker.suspect.warp and stop != Stop.RACE:  # whatever else went wrong may have come of it
        stop, worker.fault = Stop.UNINITIALISED, worker.suspect
    if stop == Stop.DEADLOCK:
        return _deadlock_report(worker, launch)
    fault, other, address = worker.fault, None, None
    if stop in (Stop.OUT_OF_BOUNDS, Stop.MISALIGNED, Stop.UNINITIALISED, Stop.RACE):
        address = fault.value if fault.space == Space.GLOBAL else None
        kind, detail, other = _explain_access(stop, worker, recent)
    else:
        kind, detail = _explain(stop, fault, launch)
    thread = Warp.host.from_address(fault.warp).index * WARP_SIZE + fault.lane
    return _report(
        kind, detail, launch, fault.pc, stopped_block(worker).number, thread, address=address, other=other
    )


def _explain(stop: Stop, fault: Any, launch: Scheduled) -> tuple[Kind, str]:
    match stop:
        case Stop.ILLEGAL_INSTRUCTION:
            return Kind.ILLEGAL_INSTRUCTION, launch.template.program.illegal[fault.pc]
        case Stop.MISUSE:
            return explain_misuse(fault.misuse, fault.value)
        case Stop.BAD_JUMP:
            return Kind.BAD_JUMP, f"a jump to offset {fault.value:#x}, which is no instruction of this kernel"
        case Stop.BAD_BARRIER:
            count = launch.template.descriptor.barriers
            return (
                Kind.BARRIER_COUNT,
                f"barrier {fault.value} is used, and the QMD's barrier count is {count}",
            )
        case Stop.BAD_BARRIER_THREADS:
            return (
                Kind.BAD_SYNC,
                f"a barrier for {fault.value} threads, which is not a multiple of {WARP_SIZE}",
            )
        case Stop.BARRIER_MISMATCH:
            earlier, threads = divmod(fault.value, 1 << 32)
            return Kind.BAD_SYNC, f"a barrier for {threads} threads, at which others wait for {earlier}"
        case Stop.BAD_MASK if fault.value == ALL_LANES:
            return (
                Kind.BAD_SYNC,
                "a matrix instruction needs all 32 lanes of the warp, and only some are active",
            )
        case Stop.BAD_MASK:
            return (
                Kind.BAD_SYNC,
                f"a warp-level sync whose mask, {fault.value:#010x}, leaves out the thread itself",
            )
    assert stop == Stop.TRAP, stop
    return Kind.TRAP, "a trap or failed assert"


def _explain_access(
    stop: Stop, worker: Any, recent: Mapping[int, Scheduled]
) -> tuple[Kind, str, RawFault | None]:
    fault, native = worker.fault, worker.launch
    space, (bank, offset) = Space(fault.space), divmod(fault.value, 1 << 32)
    where = {
        Space.GLOBAL: f"{fault.value:#x}",
        Space.SHARED: f"shared memory at {offset:#x}",
        Space.LOCAL: f"local memory at {offset:#x}",
        Space.CONSTANT: f"constant bank {bank} at {offset:#x}",
    }[space]
    access = f"{fault.bytes}-byte {_NOUNS[Touch(fault.touch)]} {where}"
    if stop == Stop.MISALIGNED:
        return Kind.MISALIGNED, f"{access}, which is misaligned: not a multiple of {fault.bytes}", None
    if stop == Stop.UNINITIALISED:
        why = "awaits an asynchronous copy" if fault.in_flight else "was never written"
        return Kind.UNINITIALISED_READ, f"{access}, which {why}", None
    if stop == Stop.RACE:
        return _explain_race(access, worker, recent)
    if space == Space.SHARED and offset < native.shared_floor:
        access += f", and the kernel's data starts at {native.shared_floor:#x}"
    elif space == Space.SHARED:
        access += (
            f", and the QMD's shared size of {native.shared_size} bytes ends it at {native.shared_limit:#x}"
        )
    elif space == Space.LOCAL:
        stack = max(STACK_POINTER - native.local_high, 0)
        access += f", and the QMD's local size gives a stack of {stack} bytes below {STACK_POINTER:#x}"
    elif space == Space.CONSTANT:
        access += f", and the bank's size is {native.bank_sizes[bank]} bytes"
    return _OUT_OF_BOUNDS[space], access, None


def _explain_race(
    access: str, worker: Any, recent: Mapping[int, Scheduled]
) -> tuple[Kind, str, RawFault | None]:
    fault, earlier = worker.fault, worker.fault.other
    serial, what = (
        earlier.launch >> races.SERIAL_SHIFT,
        "read" if fault.other_touch == Touch.LOAD else "write",
    )
    pc, thread = divmod(earlier.place, 1 << races.THREAD_BITS)
    if serial != worker.serial:
        kind, detail = (
            Kind.LAUNCH_RACE,
            f"{access} races with a {what} by another launch: nothing orders the two",
        )
    else:
        kind = Kind.SHARED_RACE if fault.space == Space.SHARED else Kind.GLOBAL_RACE
        detail = f"{access} races with a {what} by another thread"
        if (earlier.block, thread // WARP_SIZE) == (
            stopped_block(worker).number,
            Warp.host.from_address(fault.warp).index,
        ):
            detail += " of its warp, with no __syncwarp between them"
    if serial not in recent:
        return kind, detail, None
    address = fault.value if fault.space == Space.GLOBAL else None
    return (
        kind,
        detail,
        _report(kind, f"the {what}", recent[serial], pc, earlier.block, thread, address=address),
    )


def _deadlock_report(worker: Any, launch: Scheduled) -> RawFault:
    """Every live thread of the block waits. Says where, and for what."""
    block, waits = stopped_block(worker), Counter[tuple[int, str]]()
    warps = ctypes.addressof(block) + WARPS_AT
    first = None
    for index in range(worker.launch.warps):
        warp = Warp.host.from_address(warps + index * worker.launch.warp_bytes)
        for lane in range(WARP_SIZE):
            if warp.live >> lane & 1:
                pc = (warp.pc if warp.group >> lane & 1 else warp.lane_pc[lane]) - 1
                first = first or (pc, index * WARP_SIZE + lane)
                syncing = warp.waiting >> lane & 1
                wanted = f"lanes {warp.members[WARPSYNC][lane]:#010x}" if syncing else _barrier_name(warp)
                waits[pc, wanted] += 1
    assert first is not None
    places = (
        f"{count} for {wanted} at {pc * INSTRUCTION_BYTES:#x}"
        for (pc, wanted), count in sorted(waits.items())
    )
    detail = f"barrier deadlock: every thread of the block waits ({', '.join(places)})"
    return _report(Kind.DEADLOCK, detail, launch, first[0], block.number, first[1])


def _barrier_name(warp: Any) -> str:
    if Block.host.from_address(warp.block).at_cluster_barrier >> warp.index & 1:
        return "the cluster's barrier"
    return f"barrier {warp.barrier}" if warp.barrier < MAX_BARRIERS else "a barrier other than their warp's"


def _report(
    kind: Kind, detail: str, launch: Scheduled, pc: int, block: int, thread: int, **more: Any
) -> RawFault:
    descriptor = launch.template.descriptor
    more |= place(launch.template.program, descriptor, pc)
    block_at, thread_at = _unravel(block, launch.grid), _unravel(thread, descriptor.block)
    return RawFault(kind.value, detail, qmd=launch.qmd, block=block_at, thread=thread_at, **more)


def _unravel(number: int, extents: tuple[int, int, int]) -> tuple[int, int, int]:
    return number % extents[0], number // extents[0] % extents[1], number // (extents[0] * extents[1])


def _first(mask: int) -> int:
    return (mask & -mask).bit_length() - 1
