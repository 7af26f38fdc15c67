"""Tensor copies (TMA): a box of a tensor that a map describes, to or from shared memory.

A copy reads its map when it starts. In shared memory the box's rows follow each other, and it is moved in
pieces of 16 bytes, which are also what a swizzle permutes. docs/bulk-copies.md has the rules.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from wholeprog.encoding.tensor_map import (
    GRANULE,
    MAX_RANK,
    TENSOR_MAP,
    TENSOR_MAP_ALIGNMENT,
    ElementType,
)
from wholeprog.simulator.engine.clusters import refuse
from wholeprog.simulator.engine.faults import Misuse
from wholeprog.simulator.engine.state import Record, Space, Stop, Touch, Warp, Worker
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import POINTER, S32, S64, U32, U64, Value
from wholeprog.simulator.opcodes import access
from wholeprog.simulator.opcodes.emitter import HANDLER_PARAMETERS, Op, Unit, Unsupported, emits, pair
from wholeprog.simulator.opcodes.instructions import transfers
from wholeprog.simulator.opcodes.instructions.bulk import each_receiver, run_of
from wholeprog.simulator.opcodes.instructions.deliveries import Delivery, move_some
from wholeprog.simulator.opcodes.instructions.mbarriers import count_bytes
from wholeprog.simulator.opcodes.instructions.transfers import PIECE, Transfer, in_block_of, move
from wholeprog.simulator.opcodes.semantics.formats import TENSOR_FLOAT, rounded

_TILE_ALIGNMENT = 128
_USED_MAP_BYTES = 64  # no field lies beyond these
_GATHERED_ROWS = 4
_FILLING_NAN = 0x7FF7_7FF7  # a NaN in each of the four float types
_QUAD = U32.vector(PIECE // U32.size)

# The atomic's name for each type that a reduction can take, and those that each operation takes.
_ATOMIC_TYPES = {
    ElementType.U32: "U32",
    ElementType.S32: "S32",
    ElementType.U64: "U64",
    ElementType.S64: "S64",
    ElementType.F16: "F16.RN",
    ElementType.BF16: "BF16.RN",
    ElementType.F32: "F32.RN",
    ElementType.F32_FTZ: "F32.FTZ.RN",
    ElementType.F64: "F64.RN",
}
_REDUCIBLE = {
    "ADD": "U32 S32 U64 F16 BF16 F32 F32_FTZ F64",
    **dict.fromkeys(("MIN", "MAX"), "U32 S32 U64 S64 F16 BF16"),
    **dict.fromkeys(("INC", "DEC"), "U32"),
    **dict.fromkeys(("AND", "OR", "XOR"), "U32 S32 U64 S64"),
}


@dataclass(frozen=True)
class _Piece:
    """Sixteen bytes of a box in shared memory, of which the tensor has the first `present` at `address`."""

    shared: Value
    address: Value
    present: Value


class _Box:
    """What a transfer's map and coordinates say. To gather is to take four rows of a matrix by number."""

    def __init__(self, transfer: Transfer, rank: int, gathers: bool) -> None:
        self.transfer, self.rank, self.gathers = transfer, rank, gathers
        self.type = self.field("type")
        self.bits, self.shared_bits = (
            ir.constant_vector(U32, [getattr(each, name) for each in ElementType] + [8, 8])[self.type]
            for name in ("bits", "shared_bits")
        )
        self.swizzle = (PIECE << self.field("swizzle")) & ~PIECE
        self.width = self.field("box_0") + 1
        self.row_bytes = self.width * self.shared_bits // 8
        self.pitch = ir.maximum(self.row_bytes, self.swizzle)
        # Dimension 0 takes every element, whatever its element stride.
        self.steps = [self.field(f"element_stride_{axis}") + 1 for axis in range(1, rank)]
        self.heights = [self.field(f"box_{axis}") // step + 1 for axis, step in enumerate(self.steps, 1)]
        self.rows = ir.constant(U64, _GATHERED_ROWS if gathers else 1)
        for height in () if gathers else self.heights:
            self.rows = self.rows * height.to(U64)

    def field(self, name: str) -> Value:
        """Any but the address."""
        field = TENSOR_MAP[name]
        words = ir.load(self.transfer.words.pointer + field.low // 8, U64)
        return ((words >> field.low % 8) & ((1 << field.width) - 1)).to(U32)

    @property
    def address(self) -> Value:
        return ir.load(self.transfer.words.pointer, U64)

    def is_of(self, *types: ElementType) -> Value:
        return (sum(1 << each for each in types) >> self.type) & 1 != 0

    def problems(self) -> Iterator[tuple[Value, Misuse, Value | int]]:
        """For each rule: whether it is broken, and what the message says."""
        rank = self.field("rank") + 1
        yield self.type >= len(ElementType), Misuse.MAP_TYPE, self.type
        yield rank != self.rank, Misuse.MAP_RANK, pair(ir.constant(U32, self.rank), rank)
        yield (self.address % GRANULE != 0) | (self.address == 0), Misuse.MAP_ADDRESS, self.address
        yield self.field("interleave") | self.field("swizzle_atom") != 0, Misuse.MAP_LAYOUT, 0
        yield self.width * self.shared_bits % (8 * PIECE) != 0, Misuse.MAP_ROW, self.row_bytes
        too_wide = (self.swizzle != 0) & (self.row_bytes > self.swizzle)
        yield too_wide, Misuse.MAP_SWIZZLE, pair(self.swizzle, self.row_bytes)
        is_float = self.is_of(*(each for each in ElementType if each.is_float))
        yield (self.field("nan_fill") != 0) & ~is_float, Misuse.MAP_FILL, 0
        column = self.transfer.coordinates[0]
        yield column * self.bits % (8 * GRANULE) != 0, Misuse.BOX_START, column

    def pieces(self) -> Iterator[_Piece]:
        """A loop at run time."""
        transfer, elements = self.transfer, ir.constant(U32, 8 * PIECE) // self.shared_bits
        for row in ir.counting(self.rows.to(U32)):
            start, inside, rest = self.address, ir.TRUE, row
            for axis, (step, height) in enumerate(zip(self.steps, self.heights, strict=True), 1):
                if self.gathers:
                    index = _signed(transfer.coordinates[1 + row])
                else:
                    index = _signed(transfer.coordinates[axis]) + (rest % height * step).to(S64)
                    rest = rest // height
                stride = pair(self.field(f"stride_low_{axis - 1}"), self.field(f"stride_high_{axis - 1}"))
                inside = inside & (index.bitcast(U64) <= self.field(f"size_{axis}").to(U64))
                start = start + index.bitcast(U64) * stride * GRANULE
            for piece in ir.counting(self.row_bytes // PIECE):
                column = _signed(transfer.coordinates[0]) + (piece * elements).to(S64)
                left = ir.maximum(self.field("size_0").to(S64) + 1 - column, 0)
                present = ir.select(inside & (column >= 0), ir.minimum(left, elements.to(S64)).to(U32), 0)
                shared = transfer.shared + row * self.pitch + piece * PIECE
                shared = shared ^ ((shared >> 3) & (ir.maximum(self.swizzle, PIECE) - PIECE))
                address = start + column.bitcast(U64) * self.bits.to(U64) // 8
                yield _Piece(shared, address, (present * self.bits + 7) // 8)


def _signed(coordinate: Value) -> Value:
    return coordinate.bitcast(S32).to(S64)


@dataclass(frozen=True)
class _TileCopy:
    """One kind of instruction. `to` is None for a prefetch, and `operation` is a reduction's."""

    to: Space | None
    rank: int
    gathers: bool
    operation: str
    multicast: bool

    def __str__(self) -> str:
        return f"{self.to}.{self.rank}.{self.gathers}.{self.operation}.{self.multicast}"

    @property
    def reducible(self) -> list[ElementType]:
        return [ElementType[name] for name in _REDUCIBLE[self.operation].split()]


@emits("UTMALDG", "UTMASTG", "UTMAREDG", "UTMAPF", unit=Unit.GLOBAL)
def copy_tile(op: Op) -> None:
    modifiers, mode = op.modifiers, op.modifiers.get("mode")
    if mode == "IM2COL":
        raise Unsupported(f"{op.opcode}.IM2COL: tensor maps for im2col")
    to, addresses = {"UTMALDG": (Space.SHARED, 2), "UTMAPF": (None, 0)}.get(op.opcode, (Space.GLOBAL, 1))
    rank = int(modifiers["rank"][0])
    kind = _TileCopy(to, rank, bool(mode), modifiers.get("op", ""), bool(modifiers.get("multicast")))
    words = run_of(op, "tile", addresses + (1 + _GATHERED_ROWS if mode else rank))
    given = ir.Elements(ir.scratch((2 + MAX_RANK) * U32.size), U32)  # shared address, barrier, coordinates
    for place, word in (*enumerate(words[:addresses]), *enumerate(words[addresses:], 2)):
        given[place] = word
    blocks = op.raw("extra") >> 16 if kind.multicast else 0
    op.call(_starter(kind), pair(*run_of(op, "map", 2)), given.pointer, blocks)


@cache
def _starter(kind: _TileCopy) -> ir.Routine:
    @ir.routine(U32, *HANDLER_PARAMETERS, U64, POINTER, U32, name=f"tile.start.{kind}")
    def write(
        warp: Warp, worker: Worker, record: Record, mask: Value, map_: Value, given: Value, blocks: Value
    ) -> Value | int:
        lane, words = ir.trailing_zeros(mask), ir.Elements(given, U32)
        lander = _storer(kind) if kind.to == Space.GLOBAL else _loader(kind.rank, kind.gathers)
        transfer = transfers.new_transfer(warp, record, lane, lander)
        for axis in range(1 + _GATHERED_ROWS if kind.gathers else kind.rank):
            transfer.coordinates[axis] = words[2 + axis]
        box = _read_map(worker, transfer, map_, kind)
        if kind.to is None:
            return Stop.CONTINUE
        transfer.shared = words[0]
        transfers.require_aligned(worker, transfer, Space.SHARED, transfer.shared, _TILE_ALIGNMENT)
        transfer.span = ir.minimum(box.rows * box.pitch.to(U64), 1 << 31).to(U32)
        if kind.to == Space.GLOBAL:
            return transfers.start_to_global(worker, transfer)
        transfer.barrier, transfer.bytes = words[1], box.rows.to(U32) * (box.width * box.bits // 8)
        for _ in each_receiver(transfer, blocks if kind.multicast else None):
            overwritten = ir.select(box.pitch == box.row_bytes, transfer.span, 0)
            access.pass_on(transfers.start_to_shared(worker, transfer, overwritten))
        return Stop.CONTINUE

    return write


def _read_map(worker: Worker, transfer: Transfer, address: Value, kind: _TileCopy) -> _Box:
    def require(broken: Value, misuse: Misuse, value: Value | int) -> None:
        with ir.when(broken, rare=True):
            refuse(worker, transfer.record, transfer.lane, misuse, value)

    require(address % TENSOR_MAP_ALIGNMENT != 0, Misuse.MAP_MISALIGNED, address)
    for piece in ir.counting(_USED_MAP_BYTES // PIECE):
        offset = (piece * PIECE).to(U64)
        move(
            worker,
            transfer,
            Space.GLOBAL,
            Touch.LOAD,
            PIECE,
            address + offset,
            transfer.words.pointer + offset,
        )
    box = _Box(transfer, kind.rank, kind.gathers)
    for problem in box.problems():
        require(*problem)
    if kind.to == Space.GLOBAL:
        require(box.bits != box.shared_bits, Misuse.MAP_LAYOUT, 0)
    if kind.operation:
        require(~box.is_of(*kind.reducible), Misuse.MAP_REDUCTION, box.type)
    return box


@cache
def _loader(rank: int, gathers: bool) -> ir.Routine:
    @ir.routine(U32, Worker, Transfer, name=f"tile.load.{rank}.{gathers}")
    def write(worker: Worker, transfer: Transfer) -> int:
        box, data = _Box(transfer, rank, gathers), ir.scratch(PIECE)
        filling = (box.field("nan_fill") * _FILLING_NAN).spread(_QUAD.lanes)
        for _ in in_block_of(worker, transfer, transfer.shared):
            for piece in box.pieces():
                ir.store(data, filling)
                move_some(worker, transfer, Space.GLOBAL, Touch.LOAD, piece.present, piece.address, data)
                with ir.when(box.field("tf32") != 0, rare=True):
                    ir.store(data, _as_tf32(ir.load(data, _QUAD)))
                move(worker, transfer, Space.SHARED, Touch.STORE, PIECE, piece.shared, data)
            count_bytes(worker, transfer)
        return Stop.CONTINUE

    return write


def _as_tf32(words: Value) -> Value:
    return rounded(words.bitcast(ir.F32), TENSOR_FLOAT).to(U32) << (23 - TENSOR_FLOAT.fraction_bits)


@cache
def _storer(kind: _TileCopy) -> ir.Routine:
    @ir.routine(U32, Worker, Transfer, name=f"tile.store.{kind}")
    def write(worker: Worker, transfer: Transfer) -> int:
        box, data = _Box(transfer, kind.rank, kind.gathers), ir.scratch(PIECE)
        for piece in box.pieces():
            with ir.when(piece.present != 0):
                move_some(worker, transfer, Space.SHARED, Touch.LOAD, piece.present, piece.shared, data)
                where = worker, transfer, piece.address, data, piece.present
                if not kind.operation:
                    Delivery(Space.GLOBAL).deliver(*where)
                for element in kind.reducible if kind.operation else ():
                    with ir.when(box.type == element):
                        Delivery(Space.GLOBAL, kind.operation, _ATOMIC_TYPES[element]).deliver(*where)
        return Stop.CONTINUE

    return write
