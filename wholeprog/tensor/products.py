"""Matrix products and Einstein summation. A transposed operand is read where it lies."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from math import prod
from string import ascii_letters
from typing import Any

from wholeprog import kernels
from wholeprog.dtypes import DType
from wholeprog.errors import PlanError
from wholeprog.kernels.dtypes import wide
from wholeprog.kernels.families.einsum import parse_subscripts
from wholeprog.kernels.strided import strides_of
from wholeprog.tensor.calls import from_catalog, summable, with_results
from wholeprog.tensor.conversion import arange, of_one_dtype
from wholeprog.tensor.dtypes import tensor_dtype
from wholeprog.tensor.elementwise import where
from wholeprog.tensor.graph import Lines, Product
from wholeprog.tensor.shapes import broadcast_to, common_shape, placement, restrided, transpose
from wholeprog.tensor.tape import Tensor, TensorLike, record, tensor_method, with_pullback


@tensor_method
def matmul(a: TensorLike, b: TensorLike, *, dtype: Any = None) -> Tensor:
    """`a @ b` as in numpy: vectors, matrices, and batches of matrices that broadcast.

    Args:
        dtype: float32 keeps the sums of 16-bit floats as they are, instead of rounding them.
    """
    left, right = (summable(each) for each in of_one_dtype("matmul", a, b))
    dtype = left.dtype if dtype is None else tensor_dtype("matmul", dtype)
    if dtype not in (left.dtype, wide(left.dtype)):
        raise PlanError(f"matmul: a product of {left.dtype} cannot be {dtype}; convert it with astype")
    shapes = f"matmul: the shapes {left.shape} and {right.shape}"
    if not left.ndim or not right.ndim:
        raise PlanError(f"{shapes} must each have an axis")
    k, other_k = left.shape[-1], right.shape[max(right.ndim - 2, 0)]
    if k != other_k:
        raise PlanError(f"{shapes} do not fit: {k} columns meet {other_k} rows")
    if right.ndim <= 2:
        rows = left.reshape(prod(left.shape[:-1]), k)
        # The catalog has its vector kernels for a product of one row.
        product = (
            _product(rows, right, dtype) if right.ndim == 2 else _product(right.reshape(1, k), rows.T, dtype)
        )
        return product.reshape(left.shape[:-1] + right.shape[1:])
    try:
        common_shape("matmul", left.shape[:-2], right.shape[:-2])
    except PlanError:
        raise PlanError(f"{shapes} have batches that do not broadcast") from None
    product = einsum("k,...kn->...n" if left.ndim == 1 else "...mk,...kn->...mn", left, right)
    if dtype == left.dtype:
        return product
    return with_pullback(
        _batched(left, right, dtype).reshape(product.shape), [product], lambda g: [g.astype(left.dtype)]
    )


def _batched(a: Tensor, b: Tensor, dtype: DType) -> Tensor:
    """Batches of products in a wider dtype than their operands', which einsum does not offer."""
    a = a.reshape(1, len(a)) if a.ndim == 1 else a
    batch = common_shape("matmul", a.shape[:-2], b.shape[:-2])
    operands = [broadcast_to(each, batch + each.shape[-2:]) for each in (a, b)]
    return with_results(
        kernels.batched_matmul, operands, [((*batch, a.shape[-2], b.shape[-1]), dtype)], None
    )[0]


def _product(a: Tensor, b: Tensor, dtype: DType) -> Tensor:
    (stored_a, order_a), (stored_b, order_b) = _as_stored(a), _as_stored(b)
    transpose_a, transpose_b, shape = order_a == [1, 0], order_b == [1, 0], (len(a), b.shape[1])
    function = partial(kernels.matmul, transpose_a=transpose_a, transpose_b=transpose_b)
    operation = Product(function, (stored_a.shape, stored_b.shape, shape), Lines(*shape, 1))

    def pullback(gradient: Tensor) -> list[Tensor]:
        # The gradient of a transposed operand is made transposed, so that it lies as the operand does.
        gradient, product = gradient.astype(a.dtype), partial(_product, dtype=a.dtype)
        return [
            product(b, gradient.T).T if transpose_a else product(gradient, b.T),
            product(gradient.T, a).T if transpose_b else product(a.T, gradient),
        ]

    return with_pullback(record(operation, [stored_a, stored_b], shape, dtype, None), [a, b], pullback)


def _as_stored(x: Tensor) -> tuple[Tensor, list[int]]:
    """`x` with its axes in the order in which they lie, if that makes it contiguous; and that order."""
    strides = placement(x).strides
    order = sorted(range(x.ndim), key=lambda axis: -strides[axis])
    wanted = strides_of([x.shape[axis] for axis in order])
    if any(strides[axis] != stride and x.shape[axis] > 1 for axis, stride in zip(order, wanted, strict=True)):
        order = list(range(x.ndim))
    return transpose(x, order), order


@dataclass(frozen=True, eq=False)
class _Term:
    """A tensor with an index for each axis."""

    tensor: Tensor
    indices: str

    @property
    def lengths(self) -> dict[str, int]:
        return dict(zip(self.indices, self.tensor.shape, strict=True))

    def summed_to(self, needed: str) -> _Term:
        lone = [axis for axis, index in enumerate(self.indices) if index not in needed]
        return _Term(self.tensor.sum(lone), _among(self.indices, needed))

    def spread(self, indices: str) -> Tensor:
        """With its axes in this order, and one of length 1 for each index that it lacks."""
        ordered = transpose(self.tensor, [self.indices.index(each) for each in _among(indices, self.indices)])
        return ordered.reshape([self.lengths.get(index, 1) for index in indices])


def _among(indices: str, others: str) -> str:
    """Those of `indices` that `others` has, once each."""
    return "".join(index for index in dict.fromkeys(indices) if index in others)


def einsum(subscripts: str, *operands: TensorLike) -> Tensor:
    """As numpy.einsum. More than two operands are contracted from left to right."""
    tensors = [summable(each) for each in of_one_dtype("einsum", *operands)]
    labels, result = parse_subscripts(subscripts, [tensor.shape for tensor in tensors])
    lengths = _lengths(subscripts, tensors, labels)
    first, *rest = (_term(tensor, indices, lengths) for tensor, indices in zip(tensors, labels, strict=True))
    for position, second in enumerate(rest, start=1):
        first = _contracted(first, second, result + "".join(term.indices for term in rest[position:]))
    return broadcast_to(first.summed_to(result).spread(result), [lengths[index] for index in result])


def _lengths(subscripts: str, tensors: list[Tensor], labels: list[str]) -> dict[str, int]:
    """Each index's length. An axis of one element broadcasts."""
    found: dict[str, tuple[int, Tensor]] = {}
    for tensor, indices in zip(tensors, labels, strict=True):
        for index, length in zip(indices, tensor.shape, strict=True):
            if length != tensor.shape[indices.index(index)]:
                raise PlanError(f"einsum: the shape {tensor.shape} has no diagonal for {subscripts!r}")
            known, source = found.get(index, (1, tensor))
            if known == 1:
                found[index] = length, tensor
            elif length not in (1, known):
                raise PlanError(
                    f"einsum: the shapes {source.shape} and {tensor.shape} do not fit {subscripts!r}: "
                    f"{index if index.isascii() else '...'} is both {known} and {length}"
                )
    return {index: length for index, (length, _) in found.items()}


def _term(x: Tensor, indices: str, lengths: dict[str, int]) -> _Term:
    """Without axes that broadcast, and with the diagonal of those that share an index."""
    kept = [(index, own) for index, own in zip(indices, x.shape, strict=True) if own == lengths[index] != 1]
    x, indices = x.reshape([length for _, length in kept]), "".join(index for index, _ in kept)
    distinct = _among(indices, indices)
    if distinct == indices:
        return _Term(x, indices)

    def pullback(gradient: Tensor) -> list[Tensor]:
        firsts = [lengths[index] if indices.index(index) == axis else 1 for axis, index in enumerate(indices)]
        positions = [arange(n).reshape((n,) + (1,) * (x.ndim - axis - 1)) for axis, n in enumerate(x.shape)]
        spread = gradient.reshape(firsts)
        for axis, index in enumerate(indices):
            if indices.index(index) != axis:
                spread = where(positions[axis] == positions[indices.index(index)], spread, 0)
        return [spread]

    own = list(zip(indices, placement(x).strides, strict=True))
    strides = (sum(stride for each, stride in own if each == index) for index in distinct)
    return _Term(restrided(x, tuple(lengths[index] for index in distinct), strides, pullback), distinct)


def _contracted(a: _Term, b: _Term, needed: str) -> _Term:
    """The product of two terms, summed over the indices that are not needed."""
    a, b = a.summed_to(b.indices + needed), b.summed_to(a.indices + needed)
    indices, lengths = _among(needed, a.indices + b.indices), a.lengths | b.lengths
    if len(indices) == len(lengths):
        return _Term(a.spread(indices) * b.spread(indices), indices)  # nothing is summed, so it can be fused

    def pullback(gradient: Tensor) -> list[Tensor]:
        upstream = _Term(gradient, indices)
        return [_contracted(upstream, b, a.indices).tensor, _contracted(upstream, a, b.indices).tensor]

    letters = dict(zip(lengths, ascii_letters, strict=False))  # the catalog takes no other names
    (stored_a, order_a), (stored_b, order_b) = _as_stored(a.tensor), _as_stored(b.tensor)
    left = "".join(letters[a.indices[axis]] for axis in order_a)
    right = "".join(letters[b.indices[axis]] for axis in order_b)
    function = partial(kernels.einsum, f"{left},{right}->{''.join(map(letters.__getitem__, indices))}")
    product = from_catalog(function, [stored_a, stored_b], tuple(map(lengths.__getitem__, indices)), pullback)
    return _Term(with_pullback(product, [a.tensor, b.tensor], pullback), indices)
