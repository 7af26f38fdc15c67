import numpy as np
import pytest

import wholeprog as wp
from tests.support.catalog import Case, Out
from tests.support.catalog.generators import GENERATORS
from wholeprog import kernels

# Key, counter and output, as 32-bit words from the least significant. Philox's and Threefry's are Random123's
# kat_vectors. Squares' are the start of randomgen 2.5.1's two squares-32 test sets, with their seeds' keys.
VECTORS = [
    ("philox", "0 0", "0 0 0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    ("philox", "ffffffff " * 2, "ffffffff " * 4, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    (
        "philox",
        "a4093822 299f31d0",
        "243f6a88 85a308d3 13198a2e 03707344",
        "d16cfe09 94fdcceb 5001e420 24126ea1",
    ),
    ("threefry", "0 0", "0 0", "6b200159 99ba4efe"),
    ("threefry", "ffffffff " * 2, "ffffffff " * 2, "1cb996fc bb002be7"),
    ("threefry", "13198a2e 03707344", "243f6a88 85a308d3", "c4923a9c 483df7a0"),
    ("squares", "d301945b 3bc8bca4", "0", "5167ea8b 0e03102b e59f61d7 943ac4d0 55a66612 8de30538"),
    ("squares", "0d582acf 32d1638d", "0", "84ef8bb4 4666b593 366ada38 8788c4c4 e651d0b4 7c583714"),
]


def words(text):
    return np.array([int(word, 16) for word in text.split()], np.uint32)


def number(text):
    return int.from_bytes(words(text).tobytes(), "little")


@pytest.mark.parametrize(("name", "key", "counter", "output"), VECTORS)
def test_published_vectors(name, key, counter, output, device):
    expected = words(output)
    np.testing.assert_array_equal(GENERATORS[name](number(key), number(counter), expected.size), expected)
    Case(Out(np.uint32, expected), number(key), counter=number(counter)).verify(
        getattr(kernels, name), device
    )


@pytest.mark.parametrize(
    ("name", "rounds", "counter", "output"),
    [
        ("philox", 7, "243f6a88 85a308d3 13198a2e 03707344", "4dfccaba 190a87f0 c47362ba b6b5242a"),
        ("threefry", 13, "243f6a88 85a308d3", "ba3e4725 f27d669e"),
        ("threefry", 32, "243f6a88 85a308d3", "e2827716 c3c05cdf"),
    ],
)
def test_published_vectors_for_other_rounds(name, rounds, counter, output, one_device):
    key = number("a4093822 299f31d0" if name == "philox" else "13198a2e 03707344")
    case = Case(Out(np.uint32, words(output)), key, counter=number(counter), rounds=rounds)
    case.verify(getattr(kernels, name), one_device)


def test_a_repeat_continues_the_stream_from_a_run_time_key(one_device):
    out, key = wp.Buffer("out", np.uint32, (3, 40)), wp.Scalar("key", np.uint64)
    steps = wp.repeat(3, lambda i: kernels.philox(out[i], key, counter=10 * i))
    result = wp.run(wp.Plan(steps).realize("sm_86"), {"key": 2**63 + 9}, one_device)
    np.testing.assert_array_equal(result["out"].ravel(), GENERATORS["philox"](2**63 + 9, 0, 120))
