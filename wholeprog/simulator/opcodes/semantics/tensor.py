"""The tensor cores: D = A x B + C, with the matrices spread over a warp's registers.

A is m x k, and B is k x 8. A register of A holds 8 rows, four lanes to a row, and a register of B holds
8 columns likewise. Each lane has two adjacent columns of D in each group of 8 rows.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import cache
from itertools import count, product
from typing import TypeAlias

from wholeprog.encoding.targets import WARP_SIZE, find_target
from wholeprog.simulator.engine.state import Stop
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import F32, F64, S32, U32, WORDS, Value
from wholeprog.simulator.opcodes.emitter import Op, Unit
from wholeprog.simulator.opcodes.semantics import directed
from wholeprog.simulator.opcodes.semantics.definition import computes, flag, joined, part_of
from wholeprog.simulator.opcodes.semantics.floats import INVALID_DOUBLE
from wholeprog.simulator.opcodes.semantics.formats import (
    BFLOAT,
    BYTE_FORMATS,
    FLOAT_FORMATS,
    HALF,
    SINGLE,
    TENSOR_FLOAT,
    bits_of,
    is_nan,
    rounded,
    value_of,
)
from wholeprog.simulator.opcodes.semantics.tensor_sums import COLUMNS, SumRules, add_products, rules_for

Matrix: TypeAlias = list[list[Value]]  # the elements in each register

ROWS = [lane // 4 for lane in range(WARP_SIZE)]  # the row of each lane, within a group of 8
ELEMENT_BITS = {"F16": 16, "BF16": 16, "TF32": 32, "F32": 32, "F64": 64} | dict.fromkeys(BYTE_FORMATS, 8)
ELEMENT_BITS |= {"B1": 1, "S4": 4, "U4": 4, "S8": 8, "U8": 8, "S32": 32}
PADDED_SIGN_BITS = {"E3M2": 5, "E2M3": 5, "E2M1": 5}
FACTOR_FORMATS = {"F16": HALF, "BF16": BFLOAT, "TF32": TENSOR_FLOAT} | BYTE_FORMATS
TF32_MASK = 0xFFFF_E000


@dataclass(frozen=True)
class Multiplication:
    m: int
    k: int
    a_type: str
    b_type: str
    sum_type: str
    rounding: str
    saturates: bool
    combine: str  # what takes the place of multiplication for single bits
    selector: int | None  # if A is sparse, which threads hold the metadata

    @property
    def types(self) -> dict[str, str]:
        return {"a": self.a_type, "b": self.b_type, "c": self.sum_type}

    def multiply_add(self, a: Value, b: Value, total: Value) -> Value:
        if self.combine:
            return total + ir.popcount(a & b if self.combine == "AND" else a ^ b)
        return directed.multiply_add(a, b, total, self.rounding) if total.type.is_float else a * b + total

    @property
    def registers(self) -> dict[str, int]:
        """How many each operand takes."""
        stored = self.k if self.selector is None else self.k // 2
        sizes = {"a": self.m * stored, "b": self.k * COLUMNS, "c": self.m * COLUMNS}
        return {
            role: size * ELEMENT_BITS[self.types[role]] // (32 * WARP_SIZE) for role, size in sizes.items()
        }


def elements(words: list[Value], name: str) -> list[list[Value]]:
    """The numbers in each register, or for doubles in each pair of them. Single bits stay together."""
    if name == "F64":
        pairs = zip(words[::2], words[1::2], strict=True)
        return [[(low.to(ir.U64) | high.to(ir.U64) << 32).bitcast(F64)] for low, high in pairs]
    if name in ("TF32", "F32"):
        return [[(word & TF32_MASK if name == "TF32" else word).bitcast(F32)] for word in words]
    if form := (FLOAT_FORMATS | BYTE_FORMATS).get(name):
        places = range(32 // form.storage.bits)
        words = [word >> 2 for word in words] if name == "E2M1" else words  # it stands in bits 2-5 of a byte
        return [[value_of(part_of(word, form.storage, place), form) for place in places] for word in words]
    type_, bits = S32 if name[0] == "S" else U32, 32 if name == "B1" else ELEMENT_BITS[name]
    return [
        [(word.bitcast(type_) << 32 - bits - low >> 32 - bits).bitcast(S32) for low in range(0, 32, bits)]
        for word in words
    ]


def result_words(sums: list[Value], kind: Multiplication) -> list[Value]:
    if kind.sum_type == "F16":
        halves = [rounded(total, HALF) for total in sums]
        return [joined(*halves[start : start + 2]) for start in range(0, len(halves), 2)]
    if kind.sum_type == "F64":
        doubles = [ir.select(is_nan(total), INVALID_DOUBLE, bits_of(total)) for total in sums]
        return [(double >> shift).to(U32) for double in doubles for shift in (0, 32)]
    return [rounded(total, SINGLE) if total.type.is_float else total.bitcast(U32) for total in sums]


def spread_from(registers: list[list[Value]], depth: int, lines: list[int]) -> Value:
    """In each lane, the element at `depth` along the row of A or the column of B that `lines` names."""
    position, place = divmod(depth, len(registers[0]))
    register, quarter = divmod(position, 4)
    return ir.shuffle(registers[register][place], [4 * line + quarter for line in lines])


def sparse_choice(kind: Multiplication, metadata: Value, group: int, depth: int) -> tuple[Value, list[int]]:
    """Two bits of metadata for a stored element of A, and the row of B that each of their values means.

    A keeps two of every four units, which are bytes, or 16 bits for wider types. A thread's
    metadata covers 8 such fours: of one row for bytes, and otherwise of two rows.
    """
    assert kind.selector is not None
    bits, unit_bits = ELEMENT_BITS[kind.a_type], 8 if ELEMENT_BITS[kind.a_type] <= 8 else 16
    unit, within = divmod(depth * bits, unit_bits)
    four, threads = unit // 2, kind.k * bits // unit_bits // 16
    if unit_bits == 8:
        thread, shift = four // 8 * 2 + group, 2 * (unit % 16)
    else:
        thread, shift = four // 4, 2 * (unit % 8) + 16 * group
    word = ir.shuffle(metadata, [4 * row + kind.selector * threads % 4 + thread for row in ROWS])
    return word >> shift & 3, [((4 * four + index) * unit_bits + within) // bits for index in range(4)]


def sums_in_turn(
    kind: Multiplication, a: Matrix, b: Matrix, addends: list[Value], metadata: Value | None
) -> list[Value]:
    """D by one multiply-add after another, which is exact for integers and how doubles are summed."""
    row_groups = kind.m // 8
    sums = [ir.constant(S32, 0)] * len(addends) if kind.saturates else list(addends)

    @cache
    def column(side: int, depth: int) -> Value:
        return spread_from(b, depth, [lane % 4 * 2 + side for lane in range(WARP_SIZE)])

    for depth, group in product(range(len(a) // row_groups * len(a[0]) * 4), range(row_groups)):
        row = spread_from(a[group::row_groups], depth, ROWS)
        for side in (0, 1):
            if metadata is None:
                factor = column(side, depth)
            else:
                index, depths = sparse_choice(kind, metadata, group, depth)
                factor = chosen(index, [column(side, each) for each in depths])
            sums[2 * group + side] = kind.multiply_add(row, factor, sums[2 * group + side])
    if kind.saturates:
        return [ir.intrinsic("sadd.sat", *pair) for pair in zip(sums, addends, strict=True)]
    return sums


def sums_as_on_the_card(
    kind: Multiplication, rules: SumRules, a: Matrix, b: Matrix, addends: list[Value], metadata: Value | None
) -> list[Value]:
    def sparse_depths(group: int, depth: int) -> Value:
        assert metadata is not None
        return chosen(*sparse_choice(kind, metadata, group, depth))

    formats = FACTOR_FORMATS[kind.a_type], FACTOR_FORMATS[kind.b_type]
    return add_products(rules, a, b, addends, formats, None if metadata is None else sparse_depths)


def chosen(index: Value, choices: Sequence[Value | int]) -> Value:
    value = ir.select(index == 1, choices[1], choices[0])
    for place in range(2, len(choices)):
        value = ir.select(index == place, choices[place], value)
    return value


@cache
def multiplier(kind: Multiplication, rules: SumRules | None) -> ir.Routine:
    """Takes the registers of A, B, C and any metadata in one array, and leaves D at its start."""
    name = ".".join(map(str, ("tensor", *astuple(kind), *(astuple(rules)[:-1] if rules else ()))))

    @ir.routine(None, ir.POINTER, name=name)
    def multiply(pointer: Value) -> None:
        registers, places = ir.Elements(pointer, WORDS), count()
        a, b, c = (
            elements([registers[next(places)] for _ in range(size)], kind.types[role])
            for role, size in kind.registers.items()
        )
        metadata = None if kind.selector is None else registers[next(places)]
        operands = a, b, [number for register in c for number in register], metadata
        sums = sums_as_on_the_card(kind, rules, *operands) if rules else sums_in_turn(kind, *operands)
        for place, word in enumerate(result_words(sums, kind)):
            registers[place] = word

    return multiply


def sum_rules(op: Op, kind: Multiplication) -> SumRules | None:
    """None for integers and doubles, whose sums have no rules of their own."""
    if kind.a_type not in FACTOR_FORMATS:
        return None
    return rules_for(find_target(op.isa).tensor_sums, ELEMENT_BITS[kind.a_type], FLOAT_FORMATS[kind.sum_type])


def operand_words(op: Op, role: str, kind: Multiplication) -> list[Value]:
    """A matrix's registers, with `|x|` and `-x` applied to each float in them."""
    name, source = kind.types[role], op.source(role)
    bits = ELEMENT_BITS[name]
    signs = sum(1 << place for place in range(PADDED_SIGN_BITS.get(name, bits - 1), 64, bits))
    words = []
    for part in range(kind.registers[role]):
        word, sign = op.raw(role, U32, part), signs >> part % 2 * 32
        word = word & ~sign if source.absolute else word
        words.append(word ^ sign if source.negate else word)
    return words


def shape_of(modifiers: Mapping[str, str]) -> tuple[int, int]:
    """m and k, from a spelling such as 16816 or 8x8x4."""
    digits = modifiers["shape"].replace("x", "")
    return (16, int(digits[3:])) if digits.startswith("16") else (8, int(digits[2:]))


def operations(modifiers: Mapping[str, str]) -> int:
    m, k = shape_of(modifiers)
    return 2 * m * COLUMNS * k // WARP_SIZE


@computes("HMMA DMMA", Unit.TENSOR, "shape dtype atype btype round sparse", swizzles="ab", flops=operations)
@computes("IMMA BMMA", Unit.TENSOR, "shape dtype atype btype sat op popc sparse", swizzles="ab")
def multiply_matrices(op: Op) -> None:
    modifiers = op.modifiers
    kind = Multiplication(
        *shape_of(modifiers),
        a_type=modifiers["atype"],
        b_type=modifiers.get("btype", modifiers["atype"]),
        sum_type=modifiers["dtype"],
        rounding=modifiers.get("round", "RN"),
        saturates=flag(op, "sat"),
        combine=modifiers.get("op", ""),
        selector=op.literal("selector") if flag(op, "sparse") else None,
    )
    with ir.when((op.mask != ir.ALL_LANES) & (op.mask != 0), rare=True):
        op.fail(Stop.BAD_MASK, op.mask, ir.ALL_LANES)
    words = [word for role in "abc" for word in operand_words(op, role, kind)]
    words += [op.raw("metadata")] if flag(op, "sparse") else []
    registers = ir.Elements(ir.scratch(len(words) * WORDS.size), WORDS)
    for place, word in enumerate(words):
        registers[place] = word
    multiplier(kind, sum_rules(op, kind))(registers.pointer)
    for part in range(kind.registers["c"]):
        op.write("d", registers[part], part)
