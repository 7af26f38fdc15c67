"""Block-scaled matrix products: MXFP8, MXFP6 and MXFP4 in QMMA.SF, and packed MXFP4 and NVFP4 in OMMA.SF.

Each block of a row of A and of a column of B has a scale. No recording shows how a GPU adds scaled products,
so here each element is scaled first, in f32, and they are then summed by the rules for unscaled ones.
"""

from __future__ import annotations

from dataclasses import astuple, dataclass
from functools import cache

from wholeprog.encoding.targets import find_target
from wholeprog.simulator.engine.state import Stop
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import F32, U8, U32, WORDS, Value
from wholeprog.simulator.opcodes.emitter import Op, Unit
from wholeprog.simulator.opcodes.semantics import tensor
from wholeprog.simulator.opcodes.semantics.definition import computes, flag
from wholeprog.simulator.opcodes.semantics.formats import BYTE_FORMATS, SINGLE, rounded, value_of
from wholeprog.simulator.opcodes.semantics.tensor_sums import SumRules, add_products, rules_for

_PACKED = "U4"  # stands for E2M1 in OMMA, where only the room that an element takes matters
_QUAD = 4  # the lanes that hold one row of A, or one column of B


@dataclass(frozen=True)
class _ScaledProduct:
    """`blocks` is how many scales a row has in one instruction, and `scale` is their type."""

    plain: tensor.Multiplication
    blocks: int
    scale: str
    rules: SumRules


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
        rounding="RN",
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
    rules = rules_for(find_target(op.isa).tensor_sums, tensor.ELEMENT_BITS[plain.a_type], SINGLE)
    kind = _ScaledProduct(plain, int(modifiers.get("blocks", "1")[0]), modifiers["scale"], rules)
    _multiplier(kind)(registers.pointer, op.raw("choice"))
    for part in range(plain.registers["c"]):
        op.write("d", registers[part], part)


def _elements(words: list[Value], name: str) -> tensor.Matrix:
    if name != _PACKED:
        return tensor.elements(words, name)
    nibbles = ([((word >> low) & 15).to(U8) for low in range(0, 32, 4)] for word in words)
    return [[value_of(each, BYTE_FORMATS["E2M1"]) for each in register] for register in nibbles]


def _scaled(kind: _ScaledProduct, words: list[Value], name: str, scales: Value, byte: Value) -> tensor.Matrix:
    """The registers that go along eight rows or columns, whose first scale is that byte of `scales`."""
    matrix = []
    for position, register in enumerate(_elements(words, name)):
        block = (ir.LANE_IDS % _QUAD + position * _QUAD) // (len(words) * _QUAD // kind.blocks)
        code = (scales >> 8 * ((byte + block) & 3)) & 0xFF
        if kind.scale == "UE4M3":
            scale = value_of((code & 0x7F).to(U8), BYTE_FORMATS["E4M3"])
        else:  # a bare exponent, whose least value is a subnormal in f32
            power = ir.select(code == 0, 1 << (SINGLE.fraction_bits - 1), code << SINGLE.fraction_bits)
            scale = ir.select(code == 0xFF, SINGLE.nan, power).bitcast(F32)
        matrix.append([each * scale for each in register])
    return matrix


@cache
def _multiplier(kind: _ScaledProduct) -> ir.Routine:
    """Takes A, B, C, both scales and the metadata in one array of registers, and leaves D at its start."""
    plain = kind.plain
    name = ".".join(map(str, ("scaled", *astuple(plain), kind.blocks, kind.scale, *astuple(kind.rules)[:-1])))

    @ir.routine(None, ir.POINTER, U32, name=name)
    def multiply(pointer: Value, choice: Value) -> None:
        registers = ir.Elements(pointer, WORDS)
        words = (registers[place] for place in range(sum(plain.registers.values()) + 3))
        a, b, c = ([next(words) for _ in range(count)] for count in plain.registers.values())
        scales_a, scales_b, metadata = words
        # Two of a row's four threads hold the scales of it and of the row 8 below. One holds a column's.
        quad = ir.LANE_IDS & -_QUAD
        upper, lower = (
            _scaled(
                kind,
                a[group::2],
                plain.a_type,
                ir.permute(scales_a, quad + ((choice >> 1) & 2) + group),
                choice,
            )
            for group in (0, 1)
        )
        rows = [register for both in zip(upper, lower, strict=True) for register in both]
        columns = _scaled(
            kind, b, plain.b_type, ir.permute(scales_b, quad + ((choice >> 5) & 3)), choice >> 3
        )

        def sparse_depths(group: int, depth: int) -> Value:
            return tensor.chosen(*tensor.sparse_choice(plain, metadata, group, depth))

        addends, depths = [word.bitcast(F32) for word in c], None if plain.selector is None else sparse_depths
        for place, total in enumerate(
            add_products(kind.rules, rows, columns, addends, (SINGLE, SINGLE), depths)
        ):
            registers[place] = rounded(total, SINGLE)

    return multiply
