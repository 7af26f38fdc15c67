"""Block-scaled matrix products: MXFP8, MXFP6 and MXFP4 in QMMA.SF, and packed MXFP4 and NVFP4 in OMMA.SF.

Each block of a row of A and of a column of B has a scale. No recording shows how a GPU adds the scaled
products. Here they are added in f64, and the sum is cut toward zero, as the other tensor instructions do.
"""

from __future__ import annotations

from dataclasses import astuple, dataclass
from functools import cache

from wholeprog.encoding.targets import WARP_SIZE
from wholeprog.simulator.engine.state import Stop
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import F32, F64, U8, U32, U64, WORDS, Value
from wholeprog.simulator.opcodes.emitter import Op, Unit
from wholeprog.simulator.opcodes.semantics import tensor
from wholeprog.simulator.opcodes.semantics.definition import computes, flag
from wholeprog.simulator.opcodes.semantics.formats import BYTE_FORMATS, DOUBLE, SINGLE, rounded, value_of

_PACKED = "U4"  # stands for E2M1 in OMMA, where only the room that an element takes matters
_COLUMNS = [[lane % 4 * 2 + side for lane in range(WARP_SIZE)] for side in (0, 1)]


@dataclass(frozen=True)
class _ScaledProduct:
    """`blocks` is how many scales a row has in one instruction, and `scale` is their type."""

    plain: tensor.Multiplication
    blocks: int
    scale: str


@computes(
    "QMMA OMMA",
    Unit.TENSOR,
    "shape dtype atype btype sparse scaled scale blocks",
    swizzles="ab",
    flops=tensor.operations,
)
def multiply_small_floats(op: Op) -> None:
    if not flag(op, "scaled"):
        tensor.multiply_matrices(op)
        return
    modifiers, packed = op.modifiers, op.opcode == "OMMA"
    plain = tensor.Multiplication(
        *tensor.shape_of(modifiers),
        a_type=_PACKED if packed else modifiers["atype"],
        b_type=_PACKED if packed else modifiers["btype"],
        sum_type="F32",
        rounding="RZ",
        saturates=False,
        combine="",
        selector=op.literal("selector") if flag(op, "sparse") else None,
    )
    with ir.when((op.mask != ir.ALL_LANES) & (op.mask != 0), rare=True):
        op.fail(Stop.BAD_MASK, op.mask, ir.ALL_LANES)
    words = [word for role in "abc" for word in tensor.operand_words(op, role, plain)]
    words += [op.raw("scale_a", part=flag(op, "sparse")), op.raw("scale_b"), op.raw("scale_a")]
    registers = ir.Elements(ir.scratch(len(words) * WORDS.size), WORDS)
    for place, word in enumerate(words):
        registers[place] = word
    kind = _ScaledProduct(plain, int(modifiers.get("blocks", "1")[0]), modifiers["scale"])
    _multiplier(kind)(registers.pointer, op.raw("choice"))
    for part in range(plain.registers["c"]):
        op.write("d", registers[part], part)


def _factors(words: list[Value], name: str) -> tensor.Matrix:
    """In a type that holds a block's sum: exactly for E2M1, and to 53 bits otherwise."""
    if name != _PACKED:
        return [[each.to(F64) for each in register] for register in tensor.elements(words, name)]
    nibbles = ([((word >> low) & 15).to(U8) for low in range(0, 32, 4)] for word in words)
    return [[value_of(each, BYTE_FORMATS["E2M1"]) for each in register] for register in nibbles]


def _scale(words: Value, byte: Value, name: str) -> Value:
    code = (words >> 8 * (byte & 3)) & 0xFF
    if name == "UE4M3":
        return value_of((code & 0x7F).to(U8), BYTE_FORMATS["E4M3"]).to(F64)
    power = (code.to(U64) + (DOUBLE.bias - SINGLE.bias)) << DOUBLE.fraction_bits
    return ir.select(code == 0xFF, DOUBLE.nan, power).bitcast(F64)


@cache
def _multiplier(kind: _ScaledProduct) -> ir.Routine:
    """Takes A, B, C, both scales and the metadata in one array of registers, and leaves D at its start."""
    plain = kind.plain
    name = ".".join(map(str, ("scaled", *astuple(plain), kind.blocks, kind.scale)))

    @ir.routine(None, ir.POINTER, U32, name=name)
    def multiply(pointer: Value, choice: Value) -> None:
        registers = ir.Elements(pointer, WORDS)
        words = (registers[place] for place in range(sum(plain.registers.values()) + 3))
        a, b, c = ([next(words) for _ in range(count)] for count in plain.registers.values())
        scales_a, scales_b, metadata = words
        rows, columns = _factors(a, plain.a_type), _factors(b, plain.b_type)
        # Two of the four threads of a row hold the scales of it and of the row 8 below. One holds a column's.
        first_of_pair = (ir.LANE_IDS & ~3) + 2 * ((choice >> 2) & 1)
        of_rows = [ir.permute(scales_a, first_of_pair + group) for group in (0, 1)]
        holders = (4 * ir.constant_vector(U32, lines) + ((choice >> 5) & 3) for lines in _COLUMNS)
        of_columns = [ir.permute(scales_b, each) for each in holders]

        @cache
        def column(side: int, depth: int) -> Value:
            return tensor.spread_from(columns, depth, _COLUMNS[side])

        def partner(group: int, side: int, depth: int) -> Value:
            if plain.selector is None:
                return column(side, depth)
            index, depths = tensor.sparse_choice(plain, metadata, group, depth)
            return tensor.chosen(index, [column(side, each) for each in depths])

        totals = [word.bitcast(F32).to(F64) for word in c]
        length = plain.k // kind.blocks // (1 if plain.selector is None else 2)
        for block in range(kind.blocks):
            sums = [ir.constant(rows[0][0].type, 0)] * len(totals)
            for depth in range(block * length, (block + 1) * length):
                for group in (0, 1):
                    row = tensor.spread_from(rows[group::2], depth, tensor.ROWS)
                    for side in (0, 1):
                        sums[2 * group + side] += row * partner(group, side, depth)
            for place, each in enumerate(sums):
                scale = _scale(of_rows[place // 2], choice + block, kind.scale)
                scale = scale * _scale(of_columns[place % 2], (choice >> 3) + block, kind.scale)
                totals[place] += each.to(F64) * scale
        for place, total in enumerate(totals):
            too_large = abs(total) >= 2.0 ** (SINGLE.bias + 1)
            registers[place] = ir.select(
                too_large, rounded(total, SINGLE), rounded(total + 0.0, SINGLE, "RZ")
            )

    return multiply
