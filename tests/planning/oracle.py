"""The plan model, the slow and obvious way: every launch and every batch is a Python object.

Of the planner it uses only the plan's values, the QMD and header codecs (which the layout tests hold against
NVIDIA's tables), and the addresses in the image's layout. Method words are spelled out here.
"""

import struct
from dataclasses import dataclass
from itertools import pairwise

from wholeprog import plan as typed
from wholeprog.encoding.bank0 import header_bytes
from wholeprog.qmd.codec import encode_qmd
from wholeprog.qmd.descriptor import ConstantBank, Descriptor

SLOTS = {"sm_86": 256, "sm_121": 512}


def up(value, multiple):
    return (value + multiple - 1) // multiple * multiple


@dataclass
class Launch:
    template: typed.LaunchTemplate
    block: bytearray  # pointers are offsets in their buffers
    branches: tuple  # which branch it is in, of each Concurrent round it


def expand_launches(schedule, branches=()):
    match schedule:
        case typed.One(template=template):
            block = bytearray(template.bank_extent)
            start, data = template.parameters.start, template.parameters.data
            block[start : start + len(data)] = data
            return [Launch(template, block, branches)]
        case typed.Append():
            return [launch for part in schedule.parts for launch in expand_launches(part, branches)]
        case typed.Concurrent():
            this = object()
            return [
                launch
                for number, part in enumerate(schedule.parts)
                for launch in expand_launches(part, (*branches, (this, number)))
            ]
        case typed.Repeat():
            return [launch for i in range(schedule.count) for launch in one_pass(schedule, i, branches)]
    return []


def one_pass(repeat, i, branches):
    body = expand_launches(repeat.body, branches)

    def in_scope(scope):
        match scope:
            case typed.BlockAt():
                return [body[scope.ordinal]]
            case typed.CopiesOf():
                return [launch for launch in body if launch.template is scope.template]
        return body

    def store(launch, place, value):
        word = value % 2 ** (8 * place.size)
        launch.block[place.offset : place.offset + place.size] = word.to_bytes(place.size, "little")

    def add(adjustments, times):
        for place in adjustments:
            for launch in in_scope(place.scope):
                word = int.from_bytes(launch.block[place.offset : place.offset + place.size], "little")
                store(launch, place, word + times * place.value)

    tables = [each for each in repeat.iterations if isinstance(each, typed.Table)]
    for scope in (typed.EveryBlock, typed.CopiesOf, typed.BlockAt):
        for column in (each for table in tables for each in table.columns if isinstance(each.scope, scope)):
            rows = dict(zip(column.passes or range(len(column.values)), column.values, strict=True))
            for number, launch in enumerate(in_scope(column.scope) if i in rows else ()):
                store(launch, column, int(rows[i][number] if rows[i].ndim else rows[i]))
    for iteration in repeat.iterations:
        if isinstance(iteration, typed.Affine):
            add(iteration.deltas, i)
        elif isinstance(iteration, typed.QuotientRemainder):
            add(iteration.remainder, i % iteration.divisor)
            add(iteration.quotient, i // iteration.divisor)
    return body


@dataclass
class Batch:
    ordinals: list
    semaphore: int
    profile: int | None


def expand_batches(schedule, shift=0, semaphore=0, profile=None):
    match schedule:
        case typed.OneBatch(batch=batch):
            ordinals = [ordinal + shift for reference in batch.references for ordinal in reference]
            return [Batch(ordinals, batch.semaphore_offset + semaphore, profile)]
        case typed.AppendBatches():
            return [
                batch for part in schedule.parts for batch in expand_batches(part, shift, semaphore, profile)
            ]
        case typed.Profiled():
            return expand_batches(schedule.body, shift, semaphore, schedule.offset)
        case typed.RepeatBatches():
            return [
                batch
                for i in range(schedule.count)
                for batch in expand_batches(
                    schedule.body,
                    shift + i * schedule.reference_stride,
                    semaphore + i * schedule.semaphore_stride,
                    profile,
                )
            ]
    return []


def batches_of(plan):
    if plan.submissions is not None:
        return expand_batches(plan.submissions)
    return [Batch(list(range(plan.launches.launch_count)), 0, None)] if plan.launches.launch_count else []


def successors_of(batches):
    """Each submitted ordinal's set of successors."""
    found = {}
    for batch in batches:
        for ordinal, following in zip(batch.ordinals, [*batch.ordinals[1:], None], strict=False):
            found.setdefault(ordinal, set()).add(following)
    return found


def chain_links(batches):
    """Each launch's successor. A chain ends after 32 launches, and at the ends of any batch's ranges."""
    ends = set()
    for batch in batches:
        for before, after in pairwise([None, *batch.ordinals, None]):
            if before is None or after != before + 1:
                ends |= {after, None if before is None else before + 1}
    links, length = {}, 0
    for ordinal in sorted({ordinal for batch in batches for ordinal in batch.ordinals}):
        length = length + 1 if ordinal - 1 in links else 1
        if length < 32 and ordinal + 1 not in ends:
            links[ordinal] = ordinal + 1
    return links


def words(*values):
    return struct.pack(f"<{len(values)}I", *values)


def release(address, payload):
    return words(0x20050017, address & 0xFFFFFFFF, address >> 32, payload, 0, 0x02100001)


def set_up(target, layout):
    counters = [word for i in range(63, -1, -1) for word in (0x20012092, target.sm_count * 48 << 8 | i)]
    return words(
        0x20012000, layout.compute_class, 0x200220A8, 0x7294, 0, 0x200120C4, layout.spa_version, *counters,
        0x200221E4, 0, 0, 0x200120BA, 0, 0x200120BB, 0xFF, 0x200221EC, 0x7293, 0,
    )  # fmt: skip


def in_different_branches(one, other):
    return any(a[0] is b[0] and a[1] != b[1] for a, b in zip(one.branches, other.branches, strict=False))


def tables(plan, layout, dispatch):
    """Program, QMD, pushbuffer and GPFIFO bytes, for kernels with no stack and no module data."""
    target, slot = plan.target, SLOTS[plan.target.name]
    launches, batches = expand_launches(plan.launches), batches_of(plan)
    regions = [plan.placement.region_at(launch.template.region) for launch in launches]

    program, code = bytearray(), {}
    for region in plan.placement.regions:
        if region in regions and region.kernel not in code:
            program += bytes(up(len(program), layout.region_alignment) - len(program))
            code[region.kernel] = layout.program_base + len(program)
            program += region.kernel.code

    capacity = plan.layout.program_capacity
    qmds, spilled = bytearray(), bytearray()
    links = chain_links(batches) if dispatch == "chained" else {}
    for ordinal, (launch, region) in enumerate(zip(launches, regions, strict=True)):
        template, kernel = launch.template, region.kernel
        size = up(template.bank_extent, 256)
        spills = bool(spilled) or (capacity is not None and up(len(program), 256) + size > capacity)
        if spills:
            address = layout.qmd_base + len(launches) * slot + len(spilled)
        else:
            program += bytes(up(len(program), 256) - len(program))
            address = layout.program_base + len(program)
        shape = (region.block_x, *template.block_yz)
        block = launch.block + bytes(size - len(launch.block))
        block[: target.bank0.parameters] = header_bytes(
            target,
            block=shape,
            grid=template.grid,
            dynamic_shared=region.shared,
            grid_id=ordinal + 1,
            own_address=address + target.bank0.own_address_bias,
        )
        for offset, buffer in template.parameters.pointers:
            (start,) = struct.unpack_from("<Q", block, offset)
            struct.pack_into("<Q", block, offset, (start + layout.buffers[buffer]) % 2**64)
        (spilled if spills else program).extend(block)

        successor = links.get(ordinal)
        descriptor = Descriptor(
            program_address=code[kernel],
            grid=template.grid,
            block=shape,
            registers=kernel.registers,
            barriers=kernel.barriers,
            shared_bytes=up(1024 + region.shared, 128),
            prefetch_bytes=len(kernel.code),
            banks={0: ConstantBank(address, template.bank_extent)},
            invalidate_instructions=any(batch.ordinals[:1] == [ordinal] for batch in batches),
            successor=None if successor is None else layout.qmd_base + successor * slot,
        )
        qmds += encode_qmd(descriptor, target).ljust(slot, b"\0")
    program = program.ljust(capacity or 0, b"\0")

    pushbuffer, gpfifo = bytearray(), bytearray()
    for batch in batches:
        pushbuffer += bytes(up(len(pushbuffer), 256) - len(pushbuffer))
        segment = set_up(target, layout) + release(layout.semaphore_base + batch.semaphore, 1)
        sent = [ordinal for ordinal in batch.ordinals if ordinal - 1 not in links]
        for ordinal, following in zip(sent, [*sent[1:], None], strict=False):
            segment += words(0x200120AD, (layout.qmd_base + ordinal * slot) >> 8, 0x200120B0, 3)
            overlap = (
                dispatch == "v1"
                and following == ordinal + 1
                and in_different_branches(launches[ordinal], launches[following])
            )
            segment += words(0x200125A6, 0x1010) if overlap else words(0x20012087, 0x1014)
            if batch.profile is not None:
                segment += release(layout.semaphore_base + batch.profile + 16 * ordinal, ordinal)
        segment += release(layout.semaphore_base + batch.semaphore, 2)
        assert len(segment) == 628 + (24 if batch.profile is None else 48) * len(sent)
        gpfifo += struct.pack("<Q", layout.pushbuffer_base + len(pushbuffer) + (len(segment) // 4 << 42))
        pushbuffer += segment
    return bytes(program), bytes(qmds + spilled), bytes(pushbuffer), bytes(gpfifo)
