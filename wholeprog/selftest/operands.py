"""The operands that probes are tried on: every edge of a format against every other, then random numbers."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from wholeprog.encoding.targets import WARP_SIZE
from wholeprog.selftest.probes import Probe

Words = NDArray[np.uint64]

THREADS = 4096
# The bits of each float format's exponent and fraction. A tf32 operand has a float32's bits.
FLOAT_FORMATS = {
    "f64": (11, 52),
    "f32": (8, 23),
    "tf32": (8, 23),
    "f16": (5, 10),
    "bf16": (8, 7),
    "e4m3": (4, 3),
    "e5m2": (5, 2),
}
# Powers of two near which conversions to integers and to narrower floats overflow, underflow or start to tie.
_EDGE_POWERS = (-149, -126, -25, -24, -14, -9, -1, 0, 1, 7, 8, 15, 16, 23, 31, 32, 63, 64, 127)


def float_edges(exponent_bits: int, fraction_bits: int) -> list[int]:
    """Zeros, the ends of the subnormals and the normals, infinities, NaNs, and small numbers that tie."""
    one, infinity = (1 << exponent_bits - 1) - 1 << fraction_bits, (1 << exponent_bits) - 1 << fraction_bits
    unit, half = 1 << fraction_bits, 1 << fraction_bits - 1
    positive = [0, 1, unit - 1, unit, one - unit, one - 1, one, one + 1, one + half, one + unit + half // 2]
    positive += [infinity - 1, infinity, infinity + 1, infinity + half, infinity + unit - 1]
    return [bits | sign << exponent_bits + fraction_bits for bits in positive for sign in (0, 1)]


def _floats(random: np.random.Generator, kind: str, styles: NDArray[np.int64]) -> Words:
    """Numbers in the style given for each: any bits, near 1, of wide range, tiny, or at a power's edge."""
    exponent_bits, fraction_bits = FLOAT_FORMATS[kind]
    bias, count = (1 << exponent_bits - 1) - 1, len(styles)
    exponents = np.choose(
        styles,
        [
            random.integers(0, 2 * bias + 2, count),
            bias + random.integers(-1, 2, count),
            np.clip(bias + random.integers(-12, 8, count), 0, 2 * bias),
            random.integers(0, 3, count),
            np.clip(bias + random.choice(_EDGE_POWERS, count) - random.integers(0, 2, count), 0, 2 * bias),
        ],
    ).astype(np.uint64)
    fractions = random.integers(0, 1 << fraction_bits, count, np.uint64)
    # A fraction that ends in a run of zeros or of ones lies on, or just under, a tie of a narrower format.
    runs = (np.uint64(1) << random.integers(0, fraction_bits + 1, count, np.uint64)) - np.uint64(1)
    fractions = np.choose(random.integers(0, 3, count), [fractions, fractions & ~runs, fractions | runs])
    signs = random.integers(0, 2, count, np.uint64)
    words: Words = (signs << np.uint64(exponent_bits) | exponents) << np.uint64(fraction_bits) | fractions
    return words


def _column(random: np.random.Generator, kind: str, styles: NDArray[np.int64], position: int | None) -> Words:
    """One operand of every thread. With a `position`, the first threads run through pairs of edges."""
    element, _, lanes = kind.partition("x")
    if kind == "small":
        return random.integers(0, 72, THREADS, np.uint64)
    if element in FLOAT_FORMATS:
        width, edges = 1 + sum(FLOAT_FORMATS[element]), float_edges(*FLOAT_FORMATS[element])
        parts = [_floats(random, element, styles) for _ in range(int(lanes or 1))]
    else:
        width = max(int(element[1:]), 16)
        edges = [(1 << power) + step for power in (0, 7, 8, 15, 24, 31, 32, 53, 63) for step in (-1, 0, 1)]
        edges = [value % (1 << width) for value in (*edges, -1, -2, -129)]
        bits = random.integers(0, 1 << width, THREADS, np.uint64)
        shifted = bits >> random.integers(0, width, THREADS, np.uint64)
        parts = [np.choose(styles % 3, [bits, shifted, ~shifted & np.uint64((1 << width) - 1)])]
    if position is not None:
        pairs = np.divmod(np.arange(len(edges) ** 2), len(edges))
        picks = pairs[position] if position < 2 else random.integers(0, len(edges), len(edges) ** 2)
        parts[0][: len(picks)] = np.array(edges, np.uint64)[picks]
    words: Words = np.bitwise_or.reduce([part << np.uint64(lane * width) for lane, part in enumerate(parts)])
    return words


def operand_words(probe: Probe) -> Words:
    """A row for each thread. They are the same in every run."""
    random = np.random.default_rng(list(probe.name.encode()))
    if probe.whole_warps:  # an infinity among every sum's terms would hide everything else
        styles = random.integers(0, 5, THREADS // WARP_SIZE).repeat(WARP_SIZE)
        words = np.stack([_column(random, kind, styles, None) for kind in probe.operands], axis=1)
        words[: THREADS // 4][random.random((THREADS // 4, len(probe.operands))) < 0.8] = 0  # short sums
        return words
    columns = [
        _column(random, kind, random.integers(0, 5, THREADS), position)
        for position, kind in enumerate(probe.operands)
    ]
    return np.stack(columns, axis=1)
