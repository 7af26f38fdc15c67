"""Calls of random shapes and options inside a repeat, each operand at a misalignment of its own."""

import math

import numpy as np
import pytest

import wholeprog as wp
from tests.support.catalog import Out, checking_device, junk
from tests.support.catalog.cases import CASES, SHAPES, case_for
from tests.support.toolkit import MAIN_TARGETS
from wholeprog import kernels

PASSES = 3
MOST_WORK = 300_000  # the product of a shape


def random_shape(operation, rng):
    """Each size is up to the largest that is listed for its axis, and often next to a power of two."""
    if operation in ("blur", "stencil"):
        window = 2 * int(rng.integers(6)) + 1
        return *rng.integers(1, 140, 2).tolist(), window, window, 2
    while True:
        shape = []
        for most in np.max(SHAPES[operation], 0).tolist():
            size = math.exp(rng.uniform(0, math.log(most + 1)))
            near_a_power = 2 ** round(math.log2(size)) + int(rng.integers(-1, 2))
            shape.append(min(max(rng.choice([int(size), near_a_power, int(size) // 8 * 8]).item(), 1), most))
        if operation == "block_scaled_matmul":  # its rows are whole blocks
            shape[2] = -(-shape[2] // 32) * 32
        if math.prod(shape) <= MOST_WORK and (operation != "top_k" or shape[1] <= shape[0]):
            return tuple(shape)


def verify_repeated(function, case, device, rng, **more):
    """Each pass has its own row of every buffer, with junk on both sides of the operand."""
    rows, outputs = {}, {}

    def view_of(name, value, i):
        if not isinstance(value, Out | np.ndarray):
            return value
        array = value.start() if isinstance(value, Out) else value
        packed = array.dtype == np.uint8 or array.dtype.name.startswith("float8")
        lead, tail = rng.choice([0, 0, 0, 1, 2, 4, 16], 2) * (4 if packed else 1)
        rows[name] = np.concatenate([junk(array.dtype, lead), array.ravel(), junk(array.dtype, tail)])
        span = slice(int(lead), int(lead) + array.size)
        if isinstance(value, Out):
            outputs[name] = span, np.ravel(value.expected)
        return wp.Buffer(name, array.dtype, (PASSES, rows[name].size), init=None)[i, span].reshape(
            array.shape
        )

    def one_pass(i):
        operands = [view_of(f"operand{n}", value, i) for n, value in enumerate(case.operands)]
        return function(
            *operands, **{name: view_of(name, each, i) for name, each in case.options.items()}, **more
        )

    image = wp.Plan(wp.repeat(PASSES, one_pass)).realize(device.target)
    result = wp.run(image, {name: np.tile(row, (PASSES, 1)) for name, row in rows.items()}, device)
    for name, before in rows.items():
        for after in result[name]:
            if name in outputs:
                span, expected = outputs[name]
                case.compare(after[span], expected)
                after[span] = before[span]
            assert after.tobytes() == before.tobytes(), f"{name} was overwritten"


def verify_random_call(operation, seed):
    rng = np.random.default_rng([seed, *operation.encode()])
    dtypes = [dtype for entry in kernels.entries(operation) for dtype in entry.dtypes]
    dtype, shape = dtypes[rng.integers(len(dtypes))], random_shape(operation, rng)
    able = [
        name for name, verdict in kernels.explain(operation, dtype, shape).items() if "refused" not in verdict
    ]
    flavour, entry = int(rng.integers(60)), str(rng.choice(able))
    print(operation, dtype, shape, entry, "flavour", flavour)
    with checking_device(MAIN_TARGETS[seed % 2]) as device:
        case = case_for(operation, dtype, shape, flavour)
        verify_repeated(getattr(kernels, operation), case, device, rng, using=entry)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("operation", CASES)
def test_a_random_call(operation, seed):
    verify_random_call(operation, seed)
