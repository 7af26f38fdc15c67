"""Turns the state in which native code stopped into a fault that a person can act on."""

from __future__ import annotations

import ctypes
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from wholeprog.device import RawFault
from wholeprog.encoding.targets import INSTRUCTION_BYTES, MAX_BARRIERS, STACK_POINTER, WARP_SIZE
from wholeprog.findings import SEVERITIES
from wholeprog.simulator.checks.findings import Suspicion
from wholeprog.simulator.engine.divergence import WARPSYNC
from wholeprog.simulator.engine.faults import Kind, explain_misuse
from wholeprog.simulator.engine.launches import Scheduled, place
from wholeprog.simulator.engine.state import UNIFORM_PREDICATES, WARPS_AT, Block, Space, Stop, Touch, Warp
from wholeprog.simulator.jit.ir import ALL_LANES
from wholeprog.simulator.jit.steps import Step
from wholeprog.simulator.opcodes.emitter import Unit

_NOUNS = {Touch.LOAD: "load from", Touch.STORE: "store to", Touch.ATOMIC: "atomic on"}
_OUT_OF_BOUNDS = {
    Space.GLOBAL: Kind.OUT_OF_BOUNDS,
    Space.SHARED: Kind.SHARED_OUT_OF_BOUNDS,
    Space.LOCAL: Kind.LOCAL_OUT_OF_BOUNDS,
    Space.CONSTANT: Kind.CONSTANT_OUT_OF_BOUNDS,
}
_MEMORY_UNITS = (Unit.GLOBAL, Unit.SHARED, Unit.LOCAL, Unit.ATOMIC)
_ASYNCHRONOUS = ("LDGSTS", "UBLK", "UTMA")
_RACE = "{access} races with a {what} by {whom}"
# The kind of each problem, and its words. A race's kind depends on where its two accesses were.
_PROBLEMS: dict[Suspicion, tuple[str, str]] = {
    Suspicion.UNORDERED: ("", _RACE),
    Suspicion.NARROW_SCOPE: (
        "",
        _RACE + ": both are atomic or volatile, but one only for its own block",
    ),
    Suspicion.UNFENCED_LOCK: (
        "",
        _RACE + ": both hold a lock, but one took it with no fence after, or too narrow a one",
    ),
    Suspicion.STALE_CACHE: (
        "",
        _RACE + ": this block read the word before that, and with no fence since, its cache may be stale",
    ),
    Suspicion.NEVER_WRITTEN: (Kind.UNINITIALISED_READ, "{access}, which was never written"),
    Suspicion.IN_FLIGHT: (Kind.UNINITIALISED_READ, "{access}, which awaits an asynchronous copy"),
    Suspicion.UNFENCED_READ: (
        "missing-fence",
        "{access}, which another block wrote, with no fence since the flag that announced it was read",
    ),
    Suspicion.UNWRITTEN_TEMPORARY: (
        "unwritten-temporary",
        "{access}, which is temporary memory that nothing has written",
    ),
    Suspicion.ABSENT_LANE: (
        "absent-lane",
        "a shuffle from lane {value}, which is outside the mask or has exited, so the value is undefined",
    ),
    Suspicion.SKIPPED_BARRIER: (
        "divergent-barrier",
        "a barrier in divergent code: this thread went past it while others of its warp waited there",
    ),
    Suspicion.DIFFERENT_BARRIERS: (
        "divergent-barrier",
        "a barrier in divergent code: other threads of the block wait at the one at {offset:#06x}",
    ),
    Suspicion.SHARED_FLAGS: (
        "weakened-check",
        "the kernel waits on shared memory, where SASS does not mark which stores are volatile, so each is "
        "taken to announce all that its thread has done",
    ),
    Suspicion.UNCHECKED_LOAD: (
        "weakened-check",
        "a load that may be volatile, or may seed a compare-and-swap, is let off an unordered write",
    ),
    Suspicion.FRAGMENT: (
        "weakened-check",
        "lanes share a word with no __syncwarp, which is let pass because one access may be a "
        "load_matrix_sync or a store_matrix_sync",
    ),
}


def stopped_block(worker: Any) -> Any:
    return Block.host.from_address(Warp.host.from_address(worker.fault.warp).block)


def position_report(kind: Kind, detail: str, worker: Any, launch: Scheduled) -> RawFault:
    """Names the instruction that the warp which ran last would execute next, or has just waited at."""
    warp = Warp.host.from_address(worker.fault.warp)
    lane = _first(warp.group or warp.live or 1)
    pc = warp.pc if warp.group or not warp.live else warp.lane_pc[lane] - 1
    return _report(kind, detail, launch, pc, stopped_block(worker).number, warp.index * WARP_SIZE + lane)


def stop_report(stop: Stop, worker: Any, launch: Scheduled) -> RawFault:
    if stop == Stop.DEADLOCK:
        return _deadlock_report(worker, launch)
    fault, warp = worker.fault, Warp.host.from_address(worker.fault.warp)
    more: dict[str, Any] = {}
    if stop in (Stop.OUT_OF_BOUNDS, Stop.MISALIGNED):
        more["address"] = fault.value if fault.space == Space.GLOBAL else None
        kind, detail = _explain_access(stop, worker)
    else:
        kind, detail = _explain(stop, fault, launch)
    # Compiled code may hold registers elsewhere when an instruction faults without calling a routine.
    step = launch.template.program.steps.get(fault.pc)
    if step and (step.handler.definition.branches or step.handler.definition.unit in _MEMORY_UNITS):
        count = launch.template.descriptor.registers
        registers = (ctypes.c_uint32 * WARP_SIZE * count).from_address(fault.warp + Warp.size)
        more["operands"] = _operands(step, warp, [words[fault.lane] for words in registers], fault.lane)
    thread = warp.index * WARP_SIZE + fault.lane
    return _report(kind, detail, launch, fault.pc, stopped_block(worker).number, thread, **more)


def finding_report(finding: Any, serial: int, launch: Scheduled, recent: Mapping[int, Scheduled]) -> RawFault:
    """`recent` has earlier launches by serial number, to name the other party of a race."""
    problem, other = Suspicion(finding.problem), None
    kind, words = _PROBLEMS[problem]
    what = "read" if finding.other_touch == Touch.LOAD else "write"
    whom = "another thread"
    if finding.other_serial not in (0, serial):
        whom = (
            "another launch: nothing orders the two" if problem == Suspicion.UNORDERED else "another launch"
        )
        kind = kind or Kind.LAUNCH_RACE
    elif (finding.other_block, finding.other_thread // WARP_SIZE) == (
        finding.block,
        finding.thread // WARP_SIZE,
    ):
        whom += " of its warp, with no __syncwarp between them" * (problem == Suspicion.UNORDERED)
    kind = kind or (Kind.SHARED_RACE if finding.space == Space.SHARED else Kind.GLOBAL_RACE)
    access = _access(finding) if finding.bytes else ""
    detail = words.format(
        access=access, what=what, whom=whom, value=finding.value, offset=finding.value * INSTRUCTION_BYTES
    )

    step, lane = launch.template.program.steps[finding.pc], finding.thread % WARP_SIZE
    if finding.other_serial and what == "read" and step.instruction.opcode.startswith(_ASYNCHRONOUS):
        detail += "; a read must be over before an asynchronous copy starts, or else wait for it"

    address = finding.value if finding.bytes and finding.space == Space.GLOBAL else None
    if earlier := recent.get(finding.other_serial):
        place_of_other = finding.other_pc, finding.other_block, finding.other_thread
        other = _report(kind, f"the {what}", earlier, *place_of_other, address=address)
    operands = _operands(step, finding, finding.registers, lane) if finding.bytes else ()
    where = finding.pc, finding.block, finding.thread
    return _report(
        kind,
        detail,
        launch,
        *where,
        address=address,
        other=other,
        operands=operands,
        severity=SEVERITIES[kind],
    )


def _operands(step: Step, files: Any, registers: Sequence[int], lane: int) -> tuple[tuple[str, int], ...]:
    """What an instruction reads. `files` has the warp's `uniform` registers and its `predicates`."""
    if step.instruction.opcode.startswith(_ASYNCHRONOUS):
        return ()  # a copy lands long after its instruction, when the registers hold other things
    values = {
        "R": registers,
        "UR": files.uniform,
        "P": [(mask >> lane) & 1 for mask in files.predicates],
        "UP": [mask & 1 for mask in files.predicates[UNIFORM_PREDICATES:]],
    }
    return tuple(
        (f"{file}{index}", values[file][index]) for file, index in sorted(step.locations(step.handler.reads))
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


def _access(fault: Any) -> str:
    """Of a `Fault` or a `RawFinding`."""
    space, (bank, offset) = Space(fault.space), divmod(fault.value, 1 << 32)
    where = {
        Space.GLOBAL: f"{fault.value:#x}",
        Space.SHARED: f"shared memory at {offset:#x}",
        Space.LOCAL: f"local memory at {offset:#x}",
        Space.CONSTANT: f"constant bank {bank} at {offset:#x}",
    }[space]
    return f"{fault.bytes}-byte {_NOUNS[Touch(fault.touch)]} {where}"


def _explain_access(stop: Stop, worker: Any) -> tuple[Kind, str]:
    fault, native = worker.fault, worker.launch
    access, space, (bank, offset) = _access(fault), Space(fault.space), divmod(fault.value, 1 << 32)
    if stop == Stop.MISALIGNED:
        return Kind.MISALIGNED, f"{access}, which is misaligned: not a multiple of {fault.bytes}"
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
    return _OUT_OF_BOUNDS[space], access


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
    kind: str, detail: str, launch: Scheduled, pc: int, block: int, thread: int, **more: Any
) -> RawFault:
    descriptor = launch.template.descriptor
    more |= place(launch.template.program, descriptor, pc)
    block_at, thread_at = _unravel(block, launch.grid), _unravel(thread, descriptor.block)
    return RawFault(str(kind), detail, qmd=launch.qmd, block=block_at, thread=thread_at, **more)


def _unravel(number: int, extents: tuple[int, int, int]) -> tuple[int, int, int]:
    return number % extents[0], number // extents[0] % extents[1], number // (extents[0] * extents[1])


def _first(mask: int) -> int:
    return (mask & -mask).bit_length() - 1
