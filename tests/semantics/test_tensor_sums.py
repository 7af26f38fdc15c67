"""Tensor cores add exactly as a plain model of the published rules does, and as GPUs were recorded to."""

import math
import subprocess
import sys
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from tests.corpus.ptx_warps import ELEMENT_TYPES, accumulator, fragment
from tests.support.ieee import F16, F32
from tests.support.toolkit import ROOT
from tests.support.warp import Warp
from wholeprog.encoding.sass import parse_instruction

# By target and input: the products in a step, the bits kept in each term, and those kept in an f32 sum.
RULES = {
    "sm_89": {"f16": (8, 24, 23), "bf16": (8, 24, 23), "tf32": (4, 24, 23), "e4m3": (16, 13, 13)},
    "sm_121": {"f16": (16, 25, 23), "bf16": (16, 25, 23), "tf32": (8, 25, 23), "e4m3": (32, 25, 23)},
}
FLOORS = {"sm_89": {F32: -132, F16: -20}, "sm_121": {F32: -133, F16: -21}}
CASES = {
    "HMMA.16816.F32": ("f16", 16, F32),
    "HMMA.16816.F32.BF16": ("bf16", 16, F32),
    "HMMA.16816.F16": ("f16", 16, F16),
    "HMMA.1688.F32": ("f16", 8, F32),
    "HMMA.1688.F32.TF32": ("tf32", 8, F32),
    "QMMA.16832.F32.E4M3.E4M3": ("e4m3", 32, F32),
    "QMMA.16832.F32.E5M2.E5M2": ("e5m2", 32, F32),
    "QMMA.16832.F16.E4M3.E4M3": ("e4m3", 32, F16),
}
RECORDINGS = ROOT.parent / "shared" / "reference" / "silicon"


def exponent(number, least):
    return max(math.frexp(number)[1] - 1, least)


def modelled(row, column, total, target, element, form):
    """The bits of one element of D."""
    n, kept, sum_bits = RULES[target][element.replace("e5m2", "e4m3")]
    least = ml_dtypes.finfo(ELEMENT_TYPES[element]).minexp
    for first in range(0, len(row), n):
        pairs = list(zip(row[first : first + n], column[first : first + n], strict=True))
        plain = total + sum(x * y for x, y in pairs)
        if not math.isfinite(plain):
            total = plain
            continue
        terms = [(Fraction(x) * Fraction(y), exponent(x, least) + exponent(y, least)) for x, y in pairs]
        terms.append((Fraction(total), exponent(total, form.least_exponent + form.fraction_bits)))
        unit = Fraction(2) ** (max([FLOORS[target][form], *(e for term, e in terms if term)]) - kept)
        exact = sum(math.trunc(term / unit) for term, _ in terms) * unit
        if form == F32:
            unit = Fraction(2) ** max(exponent(exact, -999) - sum_bits, F32.least_exponent)
            exact = math.trunc(exact / unit) * unit
        total = form.rounded(exact) + 0.0
    return form.bits(total)


def drawn(rng, dtype, shape, style):
    dtype = np.dtype(dtype)
    if style == "any bits":
        return rng.integers(0, 256, (*shape, dtype.itemsize), np.uint8).view(dtype)[..., 0]
    info, values = ml_dtypes.finfo(dtype), rng.standard_normal(shape)
    if style == "tiny":
        values *= 2.0 ** (info.minexp * rng.choice([0.5, 0.55, 1, 1.05], shape))
    elif style == "huge":
        values *= 2.0 ** (info.maxexp / 2 - rng.integers(0, 4, shape))
    elif style == "largest mantissas":
        values = np.full(shape, 2 - float(info.eps))
    elif style == "mostly zeros":
        values *= rng.random(shape) < 0.2
    return values.astype(dtype)


@pytest.mark.parametrize("target", RULES)
@pytest.mark.parametrize(
    ("mnemonic", "rounds"),
    [(each, 1) for each in list(CASES)[1:2]]
    + [pytest.param(each, 10, marks=pytest.mark.long) for each in CASES],
)
def test_random_sums_agree_with_a_plain_model(target, mnemonic, rounds):
    (element, k, form), rng, warp = CASES[mnemonic], np.random.default_rng(0), Warp()
    factors = "R0.ROW, R4.COL" if (mnemonic[0], target) == ("Q", "sm_89") else "R0, R4"
    instruction = parse_instruction(f"{mnemonic} R8, {factors}, R8", target)
    sum_type, bits_type = (np.float32, np.uint32) if form == F32 else (np.float16, np.uint16)
    for style in rounds * ("ordinary", "any bits", "tiny", "huge", "largest mantissas", "mostly zeros"):
        a, b = (drawn(rng, ELEMENT_TYPES[element], (rows, k), style) for rows in (16, 8))
        c = drawn(rng, sum_type, (16, 8), style)
        c[rng.random(c.shape) < 0.2] = 0
        for first, words in ((0, fragment(a, 0)), (4, fragment(b, 0)), (8, accumulator(c).view(np.uint32))):
            warp.r[first : first + words.shape[1]] = words.T
        warp.run([instruction], target)
        if element == "tf32":
            a, b = ((each.view(np.uint32) & 0xFFFF_E000).view(np.float32) for each in (a, b))
        with np.errstate(invalid="ignore"):
            rows, columns, addends = (each.astype(np.float64).tolist() for each in (a, b, c))
        expected = [
            [modelled(row, column, addends[i][j], target, element, form) for j, column in enumerate(columns)]
            for i, row in enumerate(rows)
        ]
        found = np.ascontiguousarray(warp.r[8 : 8 + c.itemsize].T).view(bits_type)
        np.testing.assert_array_equal(found, accumulator(np.array(expected, bits_type)), style)


def test_a_sum_that_a_gpu_gave():
    """Recorded on an A2 by Khattak and Mikaitis, for "Accurate Models of NVIDIA Tensor Cores"."""
    a, b, warp = np.zeros((16, 16), np.uint16), np.zeros((8, 16), np.uint16), Warp()
    a[0, :8] = 0x3BD5, 0x3C3E, 0xB534, 0x3DF8, 0xB9E8, 0x356E, 0x3C05, 0x3F47
    b[0, :8] = 0x38CA, 0xB935, 0x36BF, 0x34EC, 0xBF9A, 0x3797, 0xBE0B, 0xBC83
    warp.r[0:4], warp.r[4:6], warp.r[8, 0] = fragment(a, 0).T, fragment(b, 0).T, 0x3F11_8D60
    warp.run([parse_instruction("HMMA.16816.F32 R8, R0, R4, R8", "sm_86")], "sm_86")
    assert warp.r[8, 0] == 0xBF9C_2759


@pytest.mark.long
@pytest.mark.skipif(not RECORDINGS.exists(), reason="the recordings are not part of the repository")
def test_every_recorded_sum():
    subprocess.run(
        [sys.executable, RECORDINGS / "replay.py", *RECORDINGS.glob("*.tsv")], check=True, cwd=ROOT
    )


@pytest.mark.parametrize(
    ("text", "operand", "expected"),
    [
        ("F2F.F32.F64.RZ R0, R2", 0xFFF8_0000_0000_0000, 0xFFC0_0000),
        ("F2F.F16.F64 R0, R2", 0xFFF8_0000_0000_0000, 0xFE00),
        ("FRND.F64.FLOOR R0, -|R2|", 0x7FF8_0000_0000_0000, 0x7FF8_0000_0000_0000),
        ("MUFU.EX2.F16 R0, R2", 0x1200, 0x3C00),
        ("MUFU.EX2.BF16 R0, R2", 0x3BC0, 0x3F80),
    ],
)
def test_nans_and_powers_of_two_that_gpus_gave(text, operand, expected):
    """As the pantheonsim project recorded them on an RTX 3060, and the last on an H100."""
    warp = Warp()
    warp.r[3], warp.r[2] = divmod(operand, 1 << 32)
    warp.run([parse_instruction(text, "sm_90")], "sm_90")
    assert int(warp.r[1, 0]) << 32 | int(warp.r[0, 0]) == expected
