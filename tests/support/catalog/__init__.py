"""Runs catalog calls on the software device. `cases` has an example and a reference for every operation."""

from contextlib import contextmanager
from dataclasses import dataclass

import ml_dtypes
import numpy as np

import wholeprog as wp
from wholeprog import kernels
from wholeprog.dtypes import is_float
from wholeprog.kernels.dtypes import wide
from wholeprog.kernels.saved import launched_variants

JUNK = 0xA5  # in every byte that a kernel is not told about, or must overwrite


@dataclass
class Out:
    """An output, which must end up as `expected` rounded to `dtype`. It starts as `initial`, or as junk."""

    dtype: np.dtype
    expected: np.ndarray
    initial: np.ndarray | None = None

    def start(self):
        return junk(self.dtype, np.shape(self.expected)) if self.initial is None else self.initial


def junk(dtype, shape):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.full(size, 1 if dtype == np.bool else JUNK, np.uint8).view(dtype).reshape(shape)


class Case:
    """One call, with arrays for its inputs and `Out`s for its outputs.

    A floating-point result may differ from the reference by one rounding to its dtype, and by `ulps` of the
    accumulator at the size of the largest result. With no `ulps` it must have the same bits.
    """

    def __init__(self, *operands, ulps=None, **options):
        self.operands, self.options, self.ulps = operands, options, ulps

    def bound(self, shift=0):
        """The call's arguments as views, `shift` elements into their buffers, and what each buffer holds."""
        contents, outputs = {}, {}

        def view_of(name, value):
            if not isinstance(value, Out | np.ndarray):
                return value
            array = value.start() if isinstance(value, Out) else value
            lead = shift * (4 if array.itemsize == 1 else 1)  # a whole pixel, or whole pairs of bytes
            contents[name] = np.concatenate([junk(array.dtype, lead), array.ravel()])
            if isinstance(value, Out):
                outputs[name] = value
            return wp.Buffer(name, array.dtype, contents[name].size, init=None)[lead:].reshape(array.shape)

        operands = [view_of(f"operand{position}", value) for position, value in enumerate(self.operands)]
        return (
            operands,
            {name: view_of(name, value) for name, value in self.options.items()},
            contents,
            outputs,
        )

    def verify(self, function, device, *, shift=0, **more):
        """Make the call and check its image. Returns the schedule."""
        operands, options, *_ = self.bound(shift)
        schedule = function(*operands, **options, **more)
        self.verify_image(wp.Plan(schedule).realize(device.target), device, shift)
        return schedule

    def verify_image(self, image, device, shift=0):
        """Run it twice, the second time on stale temporaries, and check every buffer."""
        *_, contents, outputs = self.bound(shift)
        with device.load(image) as program:
            for _ in range(2):
                program.update(contents)
                program.run()
            for name, before in contents.items():
                after = program[name].get()
                untouched = after.size - (np.size(outputs[name].expected) if name in outputs else 0)
                assert after[:untouched].tobytes() == before[:untouched].tobytes(), f"{name} was overwritten"
                if name in outputs:
                    self.compare(after[untouched:], np.ravel(outputs[name].expected))

    def counters(self, function, device, **more):
        """The software device's counters for each launch of the call."""
        operands, options, contents, _ = self.bound()
        with device.load(wp.Plan(function(*operands, **options, **more)).realize(device.target)) as program:
            program.update(contents)
            return list(program.counters().values())

    def compare(self, found, expected):
        if self.ulps is None or not is_float(found.dtype):
            bits = f"u{found.itemsize}"
            np.testing.assert_array_equal(found.view(bits), expected.astype(found.dtype).view(bits))
            return
        accumulator = np.finfo(wide(found.dtype))
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        slack = float(self.ulps * accumulator.eps * scale)
        np.testing.assert_allclose(
            found.astype(float), expected, rtol=float(ml_dtypes.finfo(found.dtype).eps), atol=slack
        )


@contextmanager
def checking_device(target):
    with wp.open_device("software", target, check=True) as device:
        yield device


def verify_entry(entry, dtype, case, device, shift=0):
    """An entry gives the right answer, spills nothing, and launches only kernels that it would save."""
    schedule = case.verify(getattr(kernels, entry.operation), device, shift=shift, using=entry.name)
    for variant in launched_variants(schedule):
        assert variant in entry.variants(dtype)
        assert variant.kernel.image(device.target).stack == 0, f"{variant.name} spills"


def normal(*shape, seed=8):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def holding(name, array):
    return wp.Buffer(name, array.dtype, array.shape, init=array)


def run(schedule, device, **inputs):
    return wp.run(wp.Plan(schedule).realize(device.target), inputs, device)
