"""Counter-based random numbers: `out` gets the 32-bit words of `counter`, `counter + 1` and so on.

An integer output is the words themselves. A floating-point one is uniform in [0, 1), from the top bits of one
word, or of two for a dtype of 64 bits.
"""

from __future__ import annotations

import numpy as np

from wholeprog.dsl.buffers import View
from wholeprog.dsl.schedule import Schedule
from wholeprog.kernels.dtypes import LONG_INTEGERS, NUMBERS, U64, DType, wrapping
from wholeprog.kernels.operands import CatalogCall, Number, number_or_view, width_for
from wholeprog.kernels.selection import CatalogOperation, Entry
from wholeprog.kernels.variants import THREADS, KernelTemplate, KernelVariant, blocks

_GENERATE = KernelTemplate("random.cu", "generate")
_THREAD_WORDS = 4
_LONG = 2**64
_USUAL_ROUNDS = {"philox": 10, "threefry": 20, "squares": 4}  # ROUNDS in generators.cuh
_MOST_ROUNDS = 72  # the most that Threefry's authors give any of its forms


def _generator(name: str, summary: str) -> CatalogOperation:
    def variants(dtype: DType) -> list[KernelVariant]:
        choices = wrapping(dtype), name.title(), (False, True)
        return [*_GENERATE.each(*choices), *_GENERATE.general.each(*choices)]

    return CatalogOperation(name, "size", Entry("packed", NUMBERS, summary, variants))


_PHILOX = _generator("philox", "Philox4x32")
_THREEFRY = _generator("threefry", "Threefry2x32")
_SQUARES = _generator("squares", "Squares")


def philox(
    out: View, key: Number | View, *, counter: Number | View = 0, rounds: int = 10, using: str | None = None
) -> Schedule:
    """Philox4x32: four words for each counter. The key has 64 bits, and a constant counter up to 128."""
    return _generate(_PHILOX, out, key, counter, _LONG**2, rounds, using)


def threefry(
    out: View, key: Number | View, *, counter: Number | View = 0, rounds: int = 20, using: str | None = None
) -> Schedule:
    """Threefry2x32: two words for each counter. The key and the counter have 64 bits."""
    return _generate(_THREEFRY, out, key, counter, _LONG, rounds, using)


def squares(
    out: View, key: Number | View, *, counter: Number | View = 0, rounds: int = 4, using: str | None = None
) -> Schedule:
    """Squares: one word for each counter. The 64-bit key must be odd and irregular: it is not a seed."""
    return _generate(_SQUARES, out, key, counter, _LONG, rounds, using)


def _generate(
    operation: CatalogOperation,
    out: View,
    key: Number | View,
    counter: Number | View,
    period: int,
    rounds: int,
    using: str | None,
) -> Schedule:
    (key, stored_key), (counter, stored_counter) = number_or_view(key), number_or_view(counter)
    stored = {"key": stored_key, "counter": stored_counter}
    call = CatalogCall(operation.name, stored, {"out": out}, optional=stored)
    call.dtype_among(LONG_INTEGERS, *stored)
    for name in stored:
        call.shaped(name, (), squeeze=True)
    operation.choose(out.dtype, (out.size,), using)
    rounds = call.integer("rounds", rounds, 1, _MOST_ROUNDS)
    if stored_key is None and isinstance(key, int | np.integer):
        key = call.integer("key", key, 0, _LONG - 1)
        if operation is _SQUARES and not (key % 2 and key >> 32):  # such keys give far from random words
            call.refuse(f"key is {key:#x}; it must be odd, with irregular bits, such as 0x548c9decbce65297")
    counter_high = 0
    if isinstance(counter, int | np.integer):
        counter_high, counter = divmod(call.integer("counter", counter, 0, period - 1), _LONG)
    call.number("key", key, U64)
    call.number("counter", counter, U64)
    if not out.size:
        return call.nothing()
    count = _THREAD_WORDS // 2 if out.dtype.itemsize == U64.itemsize else _THREAD_WORDS
    choices = wrapping(out.dtype), operation.name.title(), width_for(out.dtype, [out], most=count) > 1
    arguments, grid = (out, out.size, key, counter, counter_high), blocks(out.size, THREADS * count)
    if stored_key is stored_counter is None and rounds == _USUAL_ROUNDS[operation.name]:
        return _GENERATE(*choices).launch(*arguments, grid=grid)
    return _GENERATE.general(*choices).launch(*arguments, stored_key, stored_counter, rounds, grid=grid)
