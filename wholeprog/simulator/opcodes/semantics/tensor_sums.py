"""How tensor cores add floats, bit for bit. docs/software-device.md has the rules and their sources.

An element of D is made in steps. A step takes some exact products and the sum so far, cuts each of them to a
fixed number of bits below the largest exponent among them, adds what is left exactly, and cuts or rounds
that. The work is done a row of D at a time, in vectors of its eight columns.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from wholeprog.encoding.targets import WARP_SIZE, TensorSums
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.ir import F32, F64, S32, U32, U64, WORDS, Value
from wholeprog.simulator.opcodes.semantics.formats import (
    DOUBLE,
    HALF,
    SINGLE,
    Format,
    bits_of,
    rounded,
    value_of,
)

ROWS, COLUMNS = 16, 8
_QUAD = 4  # the lanes that hold one row of A, or one column of B
# Exponents that stand for zero, which never counts, and for infinity and NaN, which outweigh even a zero.
_ZERO, _NOT_FINITE = -1000, 10_000
# Where a step's largest exponent lies in this range, f32 holds every product that matters, and its scale.
_ORDINARY = range(-90, 100)
_TERMS_A_WORD = 8  # so many cut products and the sum so far fit in an S32


@dataclass(frozen=True)
class SumRules:
    """How one kind of multiplication adds on one target.

    Attributes:
        products: how many one step takes.
        kept_bits: how many bits each term keeps below the largest exponent.
        sum_bits: the fraction bits that an f32 sum keeps.
        least_exponent: a floor under the largest exponent.
    """

    products: int
    kept_bits: int
    sum_bits: int
    least_exponent: int
    sum_format: Format


def rules_for(facts: TensorSums, element_bits: int, sum_format: Format) -> SumRules:
    """`element_bits` is the room that one element of A takes in a register."""
    short = facts.fp8_bits if element_bits <= 8 else None
    return SumRules(
        products=8 * facts.step_bytes // element_bits,
        kept_bits=short or facts.kept_bits,
        sum_bits=short or SINGLE.fraction_bits,
        least_exponent=facts.least_exponent_f16 if sum_format == HALF else facts.least_exponent_f32,
        sum_format=sum_format,
    )


def exponent_of(value: Value, form: Format) -> Value:
    """Of an f32 that holds a number of this format. A subnormal has the format's least normal exponent."""
    field = ((bits_of(value) >> SINGLE.fraction_bits) & 0xFF).bitcast(S32)
    finite = ir.select(value == 0.0, _ZERO, ir.maximum(field - SINGLE.bias, 1 - form.bias))
    return ir.select(field == 0xFF, _NOT_FINITE, finite)


class _Table:
    """Vectors of a warp's f32 values in memory, and beside them their exponents."""

    def __init__(self, vectors: Sequence[Value], form: Format) -> None:
        self._values, self._exponents = (ir.scratch(len(vectors) * WORDS.size) for _ in range(2))
        for place, vector in enumerate(vectors):
            ir.store(self._values + place * WORDS.size, vector)
            ir.store(self._exponents + place * WORDS.size, exponent_of(vector, form))

    def values(self, index: Value | int, lanes: int = 0) -> Value:
        return ir.load(ir.Elements(self._values, F32).at(index), F32.vector(lanes))

    def exponents(self, index: Value | int, lanes: int = 0) -> Value:
        return ir.load(ir.Elements(self._exponents, S32).at(index), S32.vector(lanes))


def add_products(
    rules: SumRules,
    a: list[list[Value]],
    b: list[list[Value]],
    c: list[Value],
    formats: tuple[Format, Format],
    sparse_depths: Callable[[int, int], Value] | None = None,
) -> list[Value]:
    """D for a matrix of 16 rows, laid out as `c` is: the two columns of the upper rows, then of the lower.

    `a` and `b` have each register's elements as f32, and `formats` says what they were. If A is sparse,
    `sparse_depths(group, depth)` gives, in each lane, the row of B that meets that stored element of its row.
    """
    places = len(a[0])
    depths = range(len(a) // 2 * places * _QUAD)
    # A is kept so that the 16 rows of one depth are four words apart, and B so that a row's columns adjoin.
    chunks = range(0, len(a), 2)
    left = _Table(
        [a[chunk + group][place] for chunk in chunks for place in range(places) for group in (0, 1)],
        formats[0],
    )
    by_row = [column * _QUAD + quarter for quarter in range(_QUAD) for column in range(COLUMNS)]
    right = _Table([ir.shuffle(vector, by_row) for register in b for vector in register], formats[1])

    def in_a(depth: int) -> int:
        return (depth // (places * _QUAD) * places + depth % places) * ROWS * _QUAD + depth // places % _QUAD

    def in_b(depth: Value | int) -> Value | int:
        vector = depth // (places * _QUAD) * places + depth % places
        return vector * WARP_SIZE + depth // places % _QUAD * COLUMNS

    if sparse_depths:
        partners = ir.Elements(ir.scratch(len(depths) * 2 * WORDS.size), WORDS)
        for depth in depths:
            for group in (0, 1):
                partners[2 * depth + group] = in_b(sparse_depths(group, depth))

    sums = ir.Elements(ir.scratch(ROWS * COLUMNS * F32.size), F32.vector(COLUMNS))
    interleaved = [side * WARP_SIZE + lane for lane in range(WARP_SIZE) for side in (0, 1)]
    for group in (0, 1):
        ir.store(sums.at(8 * group), ir.shuffle(c[2 * group], interleaved, c[2 * group + 1]))
    for row in ir.counting(ROWS):
        start, total = (row * _QUAD).to(U64), sums[row]
        for first in depths[:: rules.products]:
            pairs = [
                (
                    start + in_a(depth),
                    ir.Elements(partners.at(2 * depth), U32)[start] if sparse_depths else in_b(depth),
                )
                for depth in depths[first : first + rules.products]
            ]
            total = _step(rules, left, right, pairs, total)
        sums[row] = total
    halves = [ir.load(sums.at(8 * group), F32.vector(2 * WARP_SIZE)) for group in (0, 1)]
    return [ir.shuffle(half, range(side, 2 * WARP_SIZE, 2)) for half in halves for side in (0, 1)]


def _step(
    rules: SumRules, left: _Table, right: _Table, pairs: Sequence[tuple[Value, Value | int]], so_far: Value
) -> Value:
    """`pairs` has the places in the two tables of each product's factors."""
    largest = exponent_of(so_far, rules.sum_format)
    for i, j in pairs:
        largest = ir.maximum(largest, left.exponents(i) + right.exponents(j, COLUMNS))
    unusual = (largest >= _ORDINARY.stop) | ((largest < _ORDINARY.start) & (largest > _ZERO // 2))
    is_ordinary, total = unusual.bitcast(ir.U8) == 0, ir.Variable(ir.constant(F64.vector(COLUMNS), 0))

    with ir.when(is_ordinary):
        shift = rules.kept_bits - ir.maximum(largest, max(rules.least_exponent, _ORDINARY.start))
        scale = _power_of_two(shift, SINGLE)
        words = [_whole(so_far * scale)] + [ir.constant(S32, 0)] * ((len(pairs) - 1) // _TERMS_A_WORD)
        for place, (i, j) in enumerate(pairs):
            words[place // _TERMS_A_WORD] += _whole(left.values(i) * right.values(j, COLUMNS) * scale)
        total.set(sum((word.to(F64) for word in words[1:]), words[0].to(F64)) * _power_of_two(-shift, DOUBLE))
    with ir.when(~is_ordinary, rare=True):
        # In f64 nothing overflows, and infinities and NaNs add as IEEE 754 says.
        shift = rules.kept_bits - ir.minimum(ir.maximum(largest, rules.least_exponent), 2 * SINGLE.bias)
        scale = _power_of_two(shift, DOUBLE)
        wide = ir.intrinsic("trunc", so_far.to(F64) * scale)
        for i, j in pairs:
            wide += ir.intrinsic("trunc", left.values(i).to(F64) * right.values(j, COLUMNS).to(F64) * scale)
        wide *= _power_of_two(-shift, DOUBLE)
        least = 2.0 ** (1 - SINGLE.bias - SINGLE.fraction_bits)
        total.set(ir.intrinsic("trunc", wide / least) * least)

    if rules.sum_format == HALF:
        return value_of(rounded(total.get(), HALF), HALF) + 0.0
    cut = bits_of(total.get()) & -(1 << (DOUBLE.fraction_bits - rules.sum_bits))
    return cut.bitcast(F64).to(F32) + 0.0  # which makes every zero +0


def _whole(value: Value) -> Value:
    """Cut toward zero. `Value.to` would also saturate, which LLVM does a lane at a time."""
    result = S32.vector(value.type.lanes)
    return ir.compute(result, f"fptosi {value} to {result.text}")


def _power_of_two(exponent: Value, form: Format) -> Value:
    bits = (exponent + form.bias).bitcast(U32).to(form.storage) << form.fraction_bits
    return value_of(bits, form)
