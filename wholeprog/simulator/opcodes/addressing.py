"""From an instruction's address to the host's, in native code."""

from __future__ import annotations

from dataclasses import dataclass

from wholeprog.encoding.sass.operands import Address
from wholeprog.encoding.targets import ADDRESS_LIMIT, STACK_POINTER
from wholeprog.simulator.engine.state import (
    LIBRARY_SCRATCH,
    RECENT_MAPPINGS,
    Mapping,
    RecentMapping,
    Space,
    Warp,
    Worker,
)
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import POINTER, S32, U32, U64, Value
from wholeprog.simulator.jit.native.ramps import scaled
from wholeprog.simulator.jit.native.structs import advance
from wholeprog.simulator.opcodes.emitter import BASE, OFFSET, UNIFORM, Op, pair, whole_of

# The page table has two levels. Its root has one entry more, for every address beyond the limit.
PAGE_BITS, LEAF_BITS = 12, 12
PAGE_BYTES = 1 << PAGE_BITS
ROOT_ENTRIES = ADDRESS_LIMIT >> PAGE_BITS + LEAF_BITS


@dataclass(frozen=True)
class Addresses:
    """Each lane's address is `high:low + addend`. Shared and local ones wrap at 32 bits, and `high` is 0."""

    low: Value
    high: Value
    addend: Value

    def of_lane(self, lane: Value | int) -> Value:
        whole = whole_of(self.low, self.high)
        return (pair(self.low[lane], self.high[lane]) if whole is None else whole[lane]) + self.addend

    def of_all(self) -> Value:
        return ir.per_lane(pair(self.low, self.high) + self.addend)


def is_wide(space: Space) -> bool:
    return space in (Space.GLOBAL, Space.GENERIC)


def addresses_of(op: Op, space: Space, role: str = "address") -> Addresses:
    address = op.operand(role)
    assert isinstance(address, Address)
    zero = ir.constant(U32, 0)
    low = op.register(address.base, role, BASE)
    low = low if address.scale == 1 else scaled(low, address.scale)
    uniform, offset = op.register(address.uniform, role, UNIFORM), op.number(role, OFFSET)
    if not is_wide(space):
        return Addresses(low, zero, (uniform + offset).to(U64))
    high = op.register(address.base, role, BASE, part=1) if address.wide else zero
    uniform = pair(uniform, op.register(address.uniform, role, UNIFORM, part=1))
    return Addresses(low, high, uniform + offset.bitcast(S32).to(U64))


def mapping_at(worker: Worker, address: Value) -> Mapping:
    """The mapping that has the address's page, or an empty one."""
    leaf = ir.Elements(worker.pages, POINTER)[ir.minimum(address >> PAGE_BITS + LEAF_BITS, ROOT_ENTRIES)]
    return Mapping(ir.Elements(leaf, POINTER)[address >> PAGE_BITS & (1 << LEAF_BITS) - 1])


def recent_mapping_at(worker: Worker, address: Value, pc: Value) -> RecentMapping:
    """As `mapping_at`, without the page table's chain of loads if the instruction keeps to one mapping."""
    recent = worker.recent[pc % RECENT_MAPPINGS]
    with ir.when(address - recent.start >= recent.length, rare=True):
        mapping = mapping_at(worker, address)
        recent.start, recent.length, recent.data = mapping.start, mapping.length, mapping.data
    return recent


def resolve(
    worker: Worker, warp: Warp, space: Space, address: Value, span: Value | int, pc: Value | None = None
) -> tuple[Value, Value]:
    """Whether `span` bytes from a U64 address exist, and where the first lies in the host.

    Local memory keeps each word of the 32 lanes together, and the result is lane 0's. Compiled code
    gives its `pc`.
    """
    launch = worker.launch
    if space == Space.GLOBAL:
        mapping = mapping_at(worker, address) if pc is None else recent_mapping_at(worker, address, pc)
        offset, length = address - mapping.start, mapping.length
        return (offset < length) & (offset + span <= length), mapping.data + offset
    address = address & 0xFFFF_FFFF
    if space == Space.SHARED:
        address = address & ~launch.rank_bits.to(U64)
        limit = ir.select(address >= launch.shared_floor.to(U64), launch.shared_limit, LIBRARY_SCRATCH)
        return address + span <= limit.to(U64), warp.block.shared + warp.peer_offset + address
    low, high = launch.local_low.to(U64), launch.local_high.to(U64)
    in_low = address + span <= low
    offset = ir.select(in_low, address, address - high + low)
    base = advance(warp.block.pointer + launch.local_at, warp.index, launch.local_bytes)
    exists = in_low | (address >= high) & (address + span <= STACK_POINTER)
    return exists, base + ((offset >> 2) * ir.WORDS.size + (offset & 3))
