"""Results that may differ from a GPU's stay within their bounds, and the code that refines them is exact."""

import numpy as np
import pytest

import wholeprog as wp
from tests.corpus.model import Expected
from tests.support.toolkit import MAIN_TARGETS, nvcc
from tests.support.warp import Warp
from wholeprog.encoding.sass import parse_instruction

# Each is applied to elements a and b of the type T.
EXPRESSIONS = {
    "reciprocal": "1 / a",
    "quotient": "a / b",
    "root": "sqrt(a)",
}
SOURCE = "".join(
    f"""extern "C" __global__ void {name}_{c_type}(const {c_type}* x, const {c_type}* y, {c_type}* out) {{
        int i = blockIdx.x * blockDim.x + threadIdx.x; {c_type} a = x[i], b = y[i]; out[i] = {expression};
    }}
    """
    for c_type, names in (
        ("float", EXPRESSIONS),
        ("double", EXPRESSIONS),
        ("unsigned", ["quotient"]),
        ("size_t", ["quotient"]),
    )
    for name, expression in EXPRESSIONS.items()
    if name in names
)


def apply(target, kernel, a, b):
    x, y, out = (wp.Buffer(name, a.dtype, len(a)) for name in ("x", "y", "out"))
    launch = wp.load(nvcc(SOURCE, target))[kernel].launch(x, y, out, grid=len(a) // 256, block=256)
    return wp.run(wp.Plan(launch).realize(target), {"x": a, "y": b})["out"]


def assert_exact(target, c_type, a, b):
    with np.errstate(all="ignore"):
        for name, wanted in (("reciprocal", 1 / a), ("quotient", a / b), ("root", np.sqrt(a))):
            found = apply(target, f"{name}_{c_type}", a, b)
            wrong = np.flatnonzero((found != wanted) & ~(np.isnan(found) & np.isnan(wanted)))
            assert not wrong.size, f"{name} of {a[wrong[0]].item().hex()} and {b[wrong[0]].item().hex()}"


def hard_floats(rng, dtype, count):
    """Any bits at all, half of them with a long run of ones or zeros in the fraction."""
    unsigned, digits = np.dtype(f"u{np.dtype(dtype).itemsize}"), np.finfo(dtype).nmant
    bits = np.frombuffer(rng.bytes(count * unsigned.itemsize), unsigned)
    high, low = (rng.choice((digits, 0, *range(digits)), count).astype(unsigned) for _ in range(2))
    run = ((1 << high) - 1) ^ ((1 << low) - 1)
    return np.choose(rng.integers(0, 4, count), (bits, bits, bits | run, bits & ~run)).view(dtype)


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize(("c_type", "dtype"), [("float", np.float32), ("double", np.float64)])
@pytest.mark.parametrize("count", [1 << 15, pytest.param(1 << 23, marks=pytest.mark.long)])
def test_division_and_square_root_are_correctly_rounded(target, c_type, dtype, count):
    rng = np.random.default_rng(count)
    assert_exact(target, c_type, hard_floats(rng, dtype, count), hard_floats(rng, dtype, count))


@pytest.mark.long
def test_every_single_precision_fraction_is_refined_exactly():
    """NVIDIA's Newton steps were tuned on the GPU's own first guesses, and ours differ."""
    one_to_four = np.arange(0x3F80_0000, 0x4080_0000, dtype=np.uint32).view(np.float32)
    assert_exact("sm_86", "float", one_to_four, one_to_four[::-1].copy())


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize(("c_type", "dtype"), [("unsigned", np.uint32), ("size_t", np.uint64)])
def test_integer_division_is_exact_beside_multiples(target, c_type, dtype):
    rng, count, bits = np.random.default_rng(0), 1 << 16, np.iinfo(dtype).bits
    a, b = (np.frombuffer(rng.bytes(count * bits // 8), dtype) for _ in range(2))
    b = np.maximum(b >> rng.integers(0, bits, count).astype(dtype), 1)
    a = a - a % b - rng.integers(0, 2, count).astype(dtype)
    assert (apply(target, f"quotient_{c_type}", a, b) == a // b).all()


def sine_of_turns(turns):
    halves = np.rint(2 * turns)
    return (-1) ** halves * np.sin(2 * np.pi * (turns - halves / 2))


@pytest.mark.parametrize(
    ("function", "reference", "low", "high", "ulps"),
    [
        ("RCP", np.reciprocal, -8, 8, 0),
        ("SQRT", np.sqrt, 0, 8, 0),
        ("RSQ", lambda x: x**-0.5, 0, 8, 1),
        ("EX2", np.exp2, -126, 128, 1),
        ("LG2", np.log2, 0, 4, 1),
        ("SIN", sine_of_turns, -3, 3, 1),
        ("COS", lambda x: sine_of_turns(x + 0.25), -3, 3, 1),
        ("TANH", np.tanh, -12, 12, 1),
    ],
)
def test_the_special_functions_are_within_their_documented_bounds(function, reference, low, high, ulps):
    rng, warp = np.random.default_rng(0), Warp()
    code = [parse_instruction(f"MUFU.{function} R{n}, R{n}", "sm_86") for n in range(250)]
    for scale in (1, 1, 1, 1e-2, 1e-6):
        x = (rng.uniform(low, high, (250, 32)) * scale).astype(np.float32)
        warp.r[:250] = x.view(np.uint32)
        warp.run(code, "sm_86")
        wanted = Expected(reference(x.astype(np.float64)).astype(np.float32), ulps=ulps)
        assert wanted.complaint(warp.r[:250].view(np.float32)) is None
