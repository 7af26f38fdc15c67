"""Einstein summation, by the role of each index.

For two operands an index is a batch index (in both and in the output), a row (in the first and the output),
a column (in the second and the output) or contracted (in both only). The sizes of those four groups say which
product it is. Operands are reordered only where no transposed operand would do.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from wholeprog.dsl.buffers import View, temporary
from wholeprog.dsl.schedule import Schedule, sequence
from wholeprog.errors import PlanError
from wholeprog.kernels.dtypes import NUMBERS
from wholeprog.kernels.families import reduce
from wholeprog.kernels.families.elementwise import multiply, outer
from wholeprog.kernels.families.matmul import batched_matmul, matmul
from wholeprog.kernels.families.matvec import matvec, vecmat
from wholeprog.kernels.families.transpose import copy_with_strides
from wholeprog.kernels.operands import CatalogCall
from wholeprog.kernels.strided import strides_of

_TERM = re.compile(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*")
_FIRST_HIDDEN_INDEX = 0x100  # the axes that "..." stands for get characters that no subscript can hold


def einsum(subscripts: str, *views: View) -> Schedule:
    """`einsum("ij,jk->ik", a, b, out)`: numpy.einsum of the operands, into the last view.

    More than two operands are contracted from left to right. Axes of one element are not broadcast.
    """
    inputs = {f"operand {position}": view for position, view in enumerate(views[:-1])}
    call = CatalogCall("einsum", inputs, {"out": views[-1] if views else None})
    terms, result = parse_subscripts(subscripts, [view.shape for view in inputs.values()])
    call.dtype()
    call.dtype_among(NUMBERS, "out")
    sizes = _sizes(call, dict(zip(inputs, terms, strict=True)))
    out = views[-1]
    call.shaped("out", tuple(sizes[index] for index in result), squeeze=not result)
    if not out.size:
        return call.nothing()

    builder = _Builder(call, sizes, [])
    first, *rest = (builder.term(view, indices) for view, indices in zip(inputs.values(), terms, strict=True))
    target = builder.term(out, result)
    if not rest:
        builder.reduced(first, target.indices, into=target)
    for position, second in enumerate(rest, start=1):
        needed = target.indices + "".join(term.indices for term in rest[position:])
        first = builder.contracted(first, second, needed, into=target if position == len(rest) else None)
    return sequence(builder.steps)


def parse_subscripts(subscripts: str, shapes: Sequence[tuple[int, ...]]) -> tuple[list[str], str]:
    """The indices of each operand and of the output, with "..." spelled out."""
    if not isinstance(subscripts, str):
        raise PlanError(
            f"einsum: subscripts must be text such as 'ij,jk->ik', not {type(subscripts).__name__}"
        )
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    if not all(_TERM.fullmatch(term) for term in [*terms, right]):
        raise PlanError(f"einsum: {subscripts!r} is not letters, commas, '...' and one '->'")
    if len(terms) != len(shapes):
        raise PlanError(f"einsum: {subscripts!r} needs {len(terms)} operands, and has {len(shapes)}")

    spare = [len(shape) - len(term.replace("...", "")) for term, shape in zip(terms, shapes, strict=True)]
    hidden = "".join(chr(_FIRST_HIDDEN_INDEX + axis) for axis in range(max(spare)))
    spelled = []
    for position, (term, count) in enumerate(zip(terms, spare, strict=True)):
        if count < 0 or (count and "..." not in term):
            raise PlanError(
                f"einsum: operand {position} has shape {shapes[position]}, which does not fit {term!r}"
            )
        spelled.append(term.replace("...", hidden[len(hidden) - count :]))
    if not arrow:
        right = "..." + "".join(sorted(i for i, uses in Counter(left).items() if uses == 1 and i.isalpha()))
    result = right.replace("...", hidden)
    if len(set(result)) < len(result) or not set(hidden) <= set(result) <= set("".join(spelled)):
        raise PlanError(
            f"einsum: the output of {subscripts!r} must name only the operands' indices, once each, and '...'"
        )
    return spelled, result


def _sizes(call: CatalogCall, terms: dict[str, str]) -> dict[str, int]:
    sources: dict[str, tuple[int, str]] = {}
    for name, indices in terms.items():
        for index, extent in zip(indices, call.views[name].shape, strict=True):
            size, source = sources.setdefault(index, (extent, name))
            if size != extent:
                shapes = f"{source} has shape {call.views[source].shape} and {name} {call.views[name].shape}"
                call.refuse(
                    f"index {index if index.isascii() else '...'} is both {size} and {extent}: {shapes}"
                )
    return {index: size for index, (size, _) in sources.items()}


@dataclass(frozen=True)
class _Term:
    view: View
    indices: str

    def among(self, *groups: str) -> str:
        """Those of its indices that every group has."""
        return "".join(
            index for index in dict.fromkeys(self.indices) if all(index in group for group in groups)
        )


@dataclass(frozen=True)
class _Builder:
    call: CatalogCall
    sizes: dict[str, int]
    steps: list[Schedule]

    def term(self, view: View, indices: str) -> _Term:
        """Without its axes of one element, which play no role."""
        indices = "".join(index for index in indices if self.sizes[index] != 1)
        return _Term(view.reshape(self._shape(*indices)), indices)

    def reduced(self, term: _Term, needed: str, into: _Term | None = None) -> _Term:
        """The term's diagonal in each repeated index, summed over the indices that are not needed."""
        kept = term.among(needed)
        if kept == term.among():
            return self._arranged(term, into.indices if into else kept, into)
        term = self._arranged(term, term.among())
        total = into if into and into.indices == kept else self._temporary(kept)
        axes = [axis for axis, index in enumerate(term.indices) if index not in kept]
        self.steps.append(reduce.sum(term.view, total.view, axis=axes))
        return self._arranged(total, into.indices, into) if into else total

    def contracted(self, a: _Term, b: _Term, needed: str, into: _Term | None) -> _Term:
        a, b = self.reduced(a, b.indices + needed), self.reduced(b, a.indices + needed)
        batch = (into or a).among(a.indices, b.indices, needed)
        rows, columns = (_without(term.among(needed), batch) for term in (a, b))
        if into and into.indices == batch + columns + rows != batch + rows + columns:
            a, b, rows, columns = b, a, columns, rows
        inner = _without(max(a, b, key=lambda term: term.view.size).among(a.indices, b.indices), batch)
        transpose_a = a.indices == batch + inner + rows != batch + rows + inner
        transpose_b = b.indices == batch + columns + inner != batch + inner + columns
        left = (batch, inner, rows) if transpose_a else (batch, rows, inner)
        right = (batch, columns, inner) if transpose_b else (batch, inner, columns)
        a, b = self._arranged(a, "".join(left)), self._arranged(b, "".join(right))
        natural = batch + rows + columns
        product = into if into and into.indices == natural else self._temporary(natural)
        operands = (a, left), (b, right), (product, (batch, rows, columns))
        views = (term.view.reshape(self._shape(*groups)) for term, groups in operands)
        self.steps.append(_multiplied(*views, transpose_a=transpose_a, transpose_b=transpose_b))
        return self._arranged(product, into.indices, into) if into else product

    def _arranged(self, term: _Term, indices: str, into: _Term | None = None) -> _Term:
        if term is into or (into is None and term.indices == indices):
            return term
        target = into or self._temporary(indices)
        own = list(zip(term.indices, strides_of(term.view.shape), strict=True))
        strides = [sum(stride for each, stride in own if each == index) for index in indices]
        self.steps.append(copy_with_strides(self.call, term.view, target.view, strides))
        return target

    def _temporary(self, indices: str) -> _Term:
        return _Term(temporary(self.call.dtype(), self._shape(*indices), "einsum"), indices)

    def _shape(self, *groups: str) -> tuple[int, ...]:
        return tuple(math.prod(self.sizes[index] for index in group) for group in groups)


def _without(indices: str, others: str) -> str:
    return "".join(index for index in indices if index not in others)


def _multiplied(a: View, b: View, out: View, *, transpose_a: bool, transpose_b: bool) -> Schedule:
    """The narrowest product that fits. Each view has three axes, of which the first is the batch."""
    batch, m, n = out.shape
    k = a.shape[1 if transpose_a else 2]
    if m == n == k == 1:
        return multiply(a, b, out)
    if m == n == 1:
        return reduce.dot(a.reshape(batch, k), b.reshape(batch, k), out)
    if batch != 1:
        return batched_matmul(a, b, out, transpose_a=transpose_a, transpose_b=transpose_b)
    if k == 1:
        return outer(a.reshape(m), b.reshape(n), out[0])
    if n == 1:
        vector, result = b.reshape(k), out.reshape(m)
        return vecmat(vector, a[0], result) if transpose_a else matvec(a[0], vector, result)
    return matmul(a[0], b[0], out[0], transpose_a=transpose_a, transpose_b=transpose_b)
