"""What a kernel's code says about how its threads communicate through memory."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Mapping
from functools import reduce
from itertools import takewhile
from operator import or_

from wholeprog.encoding.sass.instruction import Instruction
from wholeprog.encoding.sass.operands import RZ, Immediate
from wholeprog.simulator.engine.state import Order, Space, Touch
from wholeprog.simulator.jit.steps import Step
from wholeprog.simulator.opcodes.emitter import Unit

_SPIN_LOOP_LENGTH, _BUSY_LOOP_LENGTH = 32, 256  # instructions, at most
_NEARBY = 64
_COPIES = ("MOV", "IMAD", "IADD", "IADD3", "PRMT", "LOP3", "SGXT")  # with which ptxas moves and widens values
_ARITHMETIC = re.compile(r"[FDH](ADD|MUL|FMA|MNMX)2?|IADD3?|IMAD")


def is_strong(step: Step) -> bool:
    return step.instruction.modifiers.get("order", "").startswith(("STRONG", "MMIO"))


def is_narrow(step: Step) -> bool:
    """Whether it is strong for its own block only, as `atomicAdd_block` is."""
    return step.instruction.modifiers.get("order", "").startswith(("STRONG.SM", "STRONG.CTA"))


def is_syncthreads(step: Step) -> bool:
    """Whether a BAR waits for the whole block at barrier 0. Warps may reach the others at different PCs."""
    instruction, zero = step.instruction, Immediate(0)
    operands = instruction.operands
    return instruction.modifiers["mode"] != "ARV" and operands.get("a") == operands.get("b") == zero


def blocks_are_independent(steps: Iterable[Step]) -> bool:
    return not any(_may_reach_other_blocks(step) for step in steps)


def _may_reach_other_blocks(step: Step) -> bool:
    if step.handler.definition.unit == Unit.ATOMIC:
        return step.instruction.opcode not in ("ATOMS", "SYNCS", "ARRIVES")
    # Code that only an indirect jump reaches has not been seen.
    opcode, operands = step.instruction.opcode, step.instruction.operands
    indirect = opcode in ("BRX", "BRXU", "CALL") and "a" in operands
    timed = any(
        str(operand).startswith(("SR_CLOCK", "SR_GLOBALTIMER"))
        for operand in operands.values()
        if opcode[:2] in ("S2", "CS")
    )
    return indirect or timed or is_strong(step)


def orders(steps: Mapping[int, Step]) -> dict[int, Order]:
    """How each instruction takes part in races.

    SASS does not mark a volatile shared access, nor the load that seeds a compare-and-swap loop, so those are
    inferred from the code around them.
    """
    plain = {pc for pc, step in steps.items() if not is_strong(step)}
    expanded = _expanded_atomics(steps)
    polls = {pc for loop in spin_loops(steps).values() for pc in loop} | set(_busy_polls(steps))
    phase_tests = set(_phase_tests(steps))
    polls -= {*expanded, *expanded.values(), *phase_tests}
    spinning = [pc for pc in polls & plain if _moves(steps[pc], Space.SHARED, Touch.LOAD)]
    peeled = [first for pc in spinning for first in _peeled(steps, pc)]
    marked = dict.fromkeys(
        (*spinning, *peeled, *_seeds(steps, {*expanded, *locks(steps)}), *phase_tests), Order.POLL
    )
    marked |= dict.fromkeys(expanded.values(), Order.SEED)
    swaps = [steps[pc].instruction for pc in polls if steps[pc].instruction.opcode == "ATOMS"]
    # A loop that drops what its atomic returns, as a histogram's does, waits for nothing.
    if spinning or any(swap.operands.get("d", RZ) != RZ for swap in swaps):
        marked |= {pc: Order.SIGNAL for pc in plain if _moves(steps[pc], Space.SHARED, Touch.STORE)}
    return {pc: marked.get(pc, Order.PLAIN) if pc in plain else Order.STRONG for pc in steps}


def _moves(step: Step, space: Space, touch: Touch) -> bool:
    moves = step.handler.moves
    return moves is not None and moves.touch == touch and moves.space in (space, Space.GENERIC)


def _loops(steps: Mapping[int, Step], longest: int) -> dict[int, dict[int, Step]]:
    """For each branch that goes back no further than this, the instructions that it repeats."""
    return {
        end: {pc: steps[pc] for pc in range(step.targets[0], end) if pc in steps}
        for end, step in steps.items()
        if step.instruction.opcode == "BRA" and 0 < end - step.targets[0] <= longest
    }


def spin_loops(steps: Mapping[int, Step]) -> dict[int, list[int]]:
    """The branches that close a short loop which only waits, each with the PCs that poll memory.

    ptxas marks a spin with YIELD only where lanes of one warp may wait for each other. But a loop that stores
    nothing and repeats one access must be waiting, or the compiler would have moved the access out.
    """
    loops = {}
    for end, body in _loops(steps, _SPIN_LOOP_LENGTH).items():
        opcodes = {each.instruction.opcode for each in body.values()}
        if opcodes & {"ST", "STG", "STS", "RED", "REDG"}:
            continue
        changed = {location for each in body.values() for location in each.locations(each.handler.writes)}
        yields = bool(opcodes & {"YIELD", "NANOSLEEP"})
        polls = [
            pc
            for pc, each in body.items()
            if is_strong(each)
            or ("BAR" not in opcodes and each.instruction.opcode in ("LD", "LDS", "ATOMS", "SYNCS"))
            if yields or not changed & each.locations(each.handler.reads)
        ]
        if polls:
            loops[end] = polls
    return loops


def _busy_polls(steps: Mapping[int, Step]) -> Iterable[int]:
    """Shared loads that a loop repeats and compares while it does other work, as a ring's consumer does.

    If the loop stores to shared memory a plain load would be repeated too, so it must also yield or fence.
    """
    compared = set(lookaheads(steps))
    for body in _loops(steps, _BUSY_LOOP_LENGTH).values():
        opcodes = {each.instruction.opcode for each in body.values()}
        stores = opcodes & {"ST", "STS", "ATOM", "ATOMS", "CALL", "WARPSYNC", "NOP"}
        if "BAR" in opcodes or (stores and not opcodes & {"YIELD", "MEMBAR"}):
            continue
        yield from compared & _steady(body)


def _steady(body: Mapping[int, Step]) -> set[int]:
    """The instructions of a loop whose inputs are alike in every pass, even if they are worked out afresh."""
    varying = {location for step in body.values() for location in step.locations(step.handler.writes)}
    steady = set()
    for pc, step in 2 * list(body.items()):  # the first pass finds what the second starts with
        if not varying & step.locations(step.handler.reads):
            steady.add(pc)
        if pc in steady and step.always and not step.handler.moves:
            varying -= step.locations(step.handler.writes)
        else:
            varying |= step.locations(step.handler.writes)
    return steady


def _before(steps: Mapping[int, Step], end: int) -> Iterable[int]:
    """The PCs shortly before one, the nearest first, back to a barrier."""
    nearby = reversed(range(end - _NEARBY, end))
    return takewhile(lambda pc: pc in steps and steps[pc].instruction.opcode != "BAR", nearby)


def _peeled(steps: Mapping[int, Step], poll: int) -> Iterable[int]:
    """The copies of a poll with which the compiler tests whether to enter its loop."""
    address = steps[poll].instruction.operands["address"]
    for pc in _before(steps, poll):
        if (
            _moves(steps[pc], Space.SHARED, Touch.LOAD)
            and steps[pc].instruction.operands["address"] == address
        ):
            yield pc


def _expanded_atomics(steps: Mapping[int, Step]) -> dict[int, int]:
    """ptxas makes some atomics, such as a shared float's, of a load and a CAST. Gives each CAST's load."""
    loads = {}
    for swap, step in steps.items():
        if step.instruction.modifiers.get("op", "").startswith("CAST"):
            pc = next(
                (pc for pc in _before(steps, swap) if _moves(steps[pc], Space.SHARED, Touch.LOAD)), None
            )
            if pc is not None and steps[pc].locations(steps[pc].handler.writes) & step.locations(
                step.handler.reads
            ):
                loads[swap] = pc
    return loads


def _seeds(steps: Mapping[int, Step], explained: Container[int]) -> Iterable[int]:
    """The loads shortly before a compare-and-swap in their space, or before a call that may lead to one."""
    calls = [pc for pc, step in steps.items() if step.instruction.opcode == "CALL"]
    first_callee = min((target for pc in calls for target in steps[pc].targets), default=None)
    for swap, step in steps.items():
        instruction = step.instruction
        if swap in explained or not instruction.modifiers.get("op", "").startswith("CAS"):
            continue
        spaces = {"ATOMS": [Space.SHARED], "ATOMG": [Space.GLOBAL]}.get(
            instruction.opcode, [Space.SHARED, Space.GLOBAL]
        )
        in_callee = first_callee is not None and swap >= first_callee
        for end in (swap, *calls) if in_callee else (swap,):
            for pc in _before(steps, end):
                if any(_moves(steps[pc], space, Touch.LOAD) for space in spaces):
                    yield pc


def _phase_tests(steps: Mapping[int, Step]) -> Iterable[int]:
    """Before sm_90, waiting on an mbarrier is a plain load whose top bit is then picked out."""
    if not any(step.instruction.modifiers.get("op") in ("ARRIVE", "LDGSTSBAR") for step in steps.values()):
        return
    for pc, readers in _shared_loads(steps):
        if any(Immediate(1 << 31) in reader.operands.values() for reader in readers):
            yield pc


def locks(steps: Mapping[int, Step]) -> Iterable[int]:
    """The swaps that a loop repeats unchanged until one succeeds, and copies of them before the loop."""
    for body in _loops(steps, _BUSY_LOOP_LENGTH).values():
        swaps = {pc for pc, step in body.items() if step.instruction.modifiers.get("op") in ("CAS", "EXCH")}
        for pc in swaps and swaps & _steady(body):
            swap = steps[pc].instruction
            if swap.operands.get("d") != RZ:
                yield pc
                yield from (
                    first
                    for first in _before(steps, min(body))
                    if steps[first].instruction.modifiers == swap.modifiers
                )


def computed_words(steps: Mapping[int, Step], pc: int) -> int:
    """A mask of a wide load's words that go into arithmetic, with no predicate nearby to discard them."""
    load = steps[pc]
    if len(load.handler.writes) < 2 or not any(
        _moves(load, space, Touch.LOAD) for space in (Space.SHARED, Space.LOCAL)
    ):
        return 0
    origins = {load.locate(place): 1 << place.part for place in load.handler.writes}
    computed = doubtful = 0
    for later in map(steps.get, range(pc + 1, pc + _NEARBY)):
        if later is None or later.handler.definition.branches:
            break
        reads, opcode = later.locations(later.handler.reads), later.instruction.opcode
        words = reduce(or_, (origins.get(location, 0) for location in reads), 0)
        writes = later.locations(later.handler.writes)
        if not later.always:
            doubtful |= reduce(or_, (origins.get(location, 0) for location in writes), words)
        elif opcode.endswith("SEL"):
            doubtful |= words
        elif _ARITHMETIC.fullmatch(opcode) and sum(file == "R" for file, _ in reads) > 1:
            computed |= words
        origins |= dict.fromkeys(writes, words)
    return computed & ~doubtful


def lookaheads(steps: Mapping[int, Step]) -> Iterable[int]:
    """Shared loads that may fetch the key after the last, as a merge does, to compare it and drop it."""
    for pc, readers in _shared_loads(steps):
        if any(reader.opcode.endswith(("SETP", "SETP2", "IMNMX")) for reader in readers):
            yield pc


def _shared_loads(steps: Mapping[int, Step]) -> Iterable[tuple[int, list[Instruction]]]:
    """Each with the instructions soon after it that read its result, or a copy of it."""
    for pc, step in steps.items():
        if _moves(step, Space.SHARED, Touch.LOAD):
            loaded, readers = step.locations(step.handler.writes), []
            for later in (steps[each] for each in range(pc + 1, pc + _NEARBY) if each in steps and loaded):
                reads = loaded & later.locations(later.handler.reads)
                readers += [later.instruction] if reads else []
                if reads and later.instruction.opcode in _COPIES:
                    loaded |= later.locations(later.handler.writes)
                elif later.always:
                    loaded -= later.locations(later.handler.writes)
            yield pc, readers
