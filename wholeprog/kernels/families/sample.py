"""Choosing a language model's next token."""

from __future__ import annotations

from wholeprog.dsl.buffers import View
from wholeprog.dsl.schedule import Schedule
from wholeprog.kernels.dtypes import F32, FLOATS, INDICES
from wholeprog.kernels.families.indexing import INDEX_TYPES, index_type
from wholeprog.kernels.operands import CatalogCall, Number
from wholeprog.kernels.selection import CatalogOperation, Entry
from wholeprog.kernels.variants import KernelTemplate
from wholeprog.plan.expressions import Expression

_DRAW = KernelTemplate("sample.cu", "sample")

_SAMPLE = CatalogOperation(
    "sample",
    "length [rows]",
    Entry("block", FLOATS, "a block for each row, with no sort", lambda t: _DRAW.each(t, INDEX_TYPES)),
)


def sample(
    logits: View,
    uniform: View | None,
    out: View,
    *,
    temperature: Number = 1.0,
    top_p: Number = 1.0,
    using: str | None = None,
) -> Schedule:
    """Draw an index from softmax(logits / temperature), along the last axis.

    Args:
        uniform: a float32 in [0, 1) for each row. It picks a token by cumulative weight, in order of index.
        temperature: 0 takes the first of the greatest logits, and `uniform` may then be None.
        top_p: keeps the fewest likeliest tokens that have this much probability. Ties go to the earlier.
    """
    call = CatalogCall("sample", {"logits": logits, "uniform": uniform}, {"out": out}, optional=["uniform"])
    call.dtype_among((F32,), "uniform")
    call.dtype_among(INDICES, "out")
    rows, length = call.match(logits="*rows length").values()
    for name in ("uniform", "out"):
        call.shaped(name, logits.shape[:-1], squeeze=True)
    _SAMPLE.choose(logits.dtype, (length, rows), using)
    call.number("temperature", temperature, F32, negative=False)
    call.number("top_p", top_p, F32, negative=False)
    if not isinstance(top_p, Expression) and top_p > 1:
        call.refuse(f"top_p is {top_p!r}; it must be from 0 to 1")
    if uniform is None and (isinstance(temperature, Expression) or temperature):
        call.refuse(
            f"temperature is {temperature!r}, so it needs uniform numbers; pass temperature=0 to be greedy"
        )
    if not rows:
        return call.nothing()
    if not length:
        call.refuse(f"logits has shape {logits.shape}, so there is nothing to draw from")
    return _DRAW(logits.dtype, index_type(out)).launch(
        logits, uniform, out, length, temperature, top_p, grid=rows
    )
