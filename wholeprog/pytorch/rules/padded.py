"""Rules for the uses of an operator in which some size is known only at run time.

Such tensors are stored at their bounds. Most operators compute the padding along with the rest. One that
combines the elements of an axis first masks its padding, and one that moves them gathers by the true lengths.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sympy
import torch
from torch.utils import _pytree as pytree

import wholeprog.tensor as wt
from wholeprog.errors import PlanError
from wholeprog.kernels.dtypes import BOOL, I64
from wholeprog.pytorch.rules import indexing, reductions, views
from wholeprog.pytorch.rules.table import RULES, Function, Site, converted, operators
from wholeprog.pytorch.sizes import Dynamic, Length, actual
from wholeprog.tensor.reductions import identity_of
from wholeprog.tensor.shapes import along
from wholeprog.tensor.tape import Tensor

# Each gets the site, the operator's ordinary rule with the site already given, and the arguments.
_PADDED: dict[Any, Function] = {}
# Their ordinary rules serve: no true element depends on the padding, and they read no size but the site's.
INDIFFERENT = {
    *operators(
        "_to_copy prims.convert_element_type copy detach permute expand prims.broadcast_in_dim where.self "
        "empty.memory_format empty_strided empty_permuted empty_like new_empty full full_like fill.Scalar "
        "fill.Tensor scalar_tensor arange.start_step prims.iota rand rand_like randn randn_like bernoulli.p "
        "native_dropout embedding index_select gather cumsum cumprod _local_scalar_dense floor_divide "
        "_native_batch_norm_legit_no_training"
    ),
    torch.ops.higher_order.cond,
    torch.ops.higher_order.while_loop,
}


def padded_rule(operator: Any) -> Function:
    if operator in _PADDED:
        ordinary = RULES[operator].function
        return lambda at, *arguments: _PADDED[operator](
            at, lambda *given, **options: ordinary(at, *given, **options), *arguments
        )
    if operator in INDIFFERENT or torch.Tag.pointwise in getattr(operator, "tags", ()):
        return RULES[operator].function
    raise PlanError("it does not take a dynamic size")


def _padded(names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        _PADDED.update(dict.fromkeys(operators(names), function))
        return function

    return register


def _steps(x: Tensor | Sequence[int], axis: int) -> Tensor:
    """The positions along one axis, shaped to broadcast against the whole."""
    shape = x.shape if isinstance(x, Tensor) else x
    return wt.arange(shape[axis]).reshape((shape[axis],) + (1,) * (len(shape) - axis % len(shape) - 1))


def _masked(at: Site, x: Tensor, axes: Iterable[int], filler: Any = 0) -> Tensor:
    lengths, masked = at.lengths(x), x
    for axis in axes:
        if isinstance(lengths[axis], Dynamic):
            masked = wt.where(_steps(x, axis) < actual(lengths[axis]), masked, converted(filler, x.dtype))
    at.examples[masked] = at.examples[x]
    return masked


def _require_fixed(at: Site, x: Tensor, axes: Iterable[int]) -> None:
    for axis in axes:
        if isinstance(at.lengths(x)[axis], Dynamic):
            raise PlanError(f"its axis {axis % x.ndim} cannot have a dynamic size")


def _count(at: Site, x: Tensor, axes: Iterable[int]) -> Any:
    return math.prod(actual(at.lengths(x)[axis]) for axis in axes)


def _masking(function: str) -> Function:
    def reduce(at: Site, ordinary: Function, x: Tensor, *options: Any) -> Any:
        filler = identity_of(function, x.dtype).item()
        return ordinary(_masked(at, x, reductions.reduced_axes(x, *options), filler), *options)

    return reduce


_padded("sum sum.dim_IntList prims.sum any any.dim any.dims")(_masking("add"))
_padded("prod prod.dim_int")(_masking("multiply"))
_padded("amax max max.dim _softmax _log_softmax")(_masking("maximum"))
_padded("amin min min.dim")(_masking("minimum"))


@_padded("argmax argmin")
def position_of_extreme(at: Site, ordinary: Function, x: Tensor, axis: int | None, keep: bool) -> Any:
    _require_fixed(at, x, range(1, x.ndim) if axis is None else ())
    function = "maximum" if at.node.target is torch.ops.aten.argmax.default else "minimum"
    return _masking(function)(at, ordinary, x, axis, keep)


@_padded("mean mean.dim")
def mean(at: Site, _: Function, x: Tensor, *options: Any) -> Tensor:
    axes = reductions.reduced_axes(x, *options)
    return wt.asarray(wt.sum(at.computed(_masked(at, x, axes)), axes, keepdims=True) / _count(at, x, axes))


@_padded("var_mean.correction var.correction")
def variance(at: Site, ordinary: Function, x: Tensor, axes: Any, correction: Any, *_: Any) -> Any:
    centre, axes = mean(at, ordinary, x, axes), reductions.reduced_axes(x, axes)
    squares = (at.computed(x) - centre) ** 2
    at.examples[squares] = at.examples[x]
    count = wt.maximum(_count(at, x, axes) - (1 if correction is None else correction), 0)
    return [wt.sum(_masked(at, squares, axes), axes) / count, centre][: len(at.results)]


@_padded("sort topk")
def along_a_fixed_axis(at: Site, ordinary: Function, x: Tensor, *options: Any) -> Any:
    _require_fixed(at, x, [options[at.node.target is torch.ops.aten.topk.default]])
    return ordinary(x, *_fixed(options))


def _fixed(options: Any) -> Any:
    if any(isinstance(each, Dynamic) for each in pytree.tree_leaves(options)):
        raise PlanError("its options cannot be dynamic")
    return options


@_padded("mm bmm matmul mv dot")
def matmul(at: Site, ordinary: Function, a: Tensor, b: Tensor) -> Any:
    return ordinary(_masked(at, a, [-1]), _masked(at, b, [max(b.ndim - 2, 0)]))


@_padded("linear")
def linear(at: Site, ordinary: Function, x: Tensor, weight: Tensor, bias: Any) -> Any:
    return ordinary(_masked(at, x, [-1]), _masked(at, weight, [-1]), bias)


@_padded("addmm")
def addmm(at: Site, ordinary: Function, addend: Tensor, a: Tensor, b: Tensor, *factors: Any) -> Any:
    return ordinary(addend, _masked(at, a, [1]), _masked(at, b, [0]), *factors)


@_padded("native_layer_norm rms_norm _fused_rms_norm")
def norm(at: Site, ordinary: Function, x: Tensor, shape: list[Length], *options: Any) -> Any:
    return ordinary(x, _fixed(shape), *options)


@_padded("scaled_dot_product_attention")
def attention(at: Site, ordinary: Function, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Any:
    _require_fixed(at, q, [-1])
    keys = at.lengths(k)[-2]
    return ordinary(
        q, k, v, *_fixed(options), **({"length": keys.value} if isinstance(keys, Dynamic) else {})
    )


@_padded("convolution")
def convolution(at: Site, ordinary: Function, x: Tensor, weight: Tensor, *options: Any) -> Any:
    _require_fixed(at, weight, range(weight.ndim))
    return ordinary(_masked(at, x, range(2, x.ndim)), weight, *options)


@_padded("max_pool2d_with_indices max_pool3d_with_indices")
def max_pool(at: Site, ordinary: Function, x: Tensor, *options: Any) -> Any:
    axes = range(-2 if at.node.target is torch.ops.aten.max_pool2d_with_indices.default else -3, 0)
    values, indices = ordinary(_masked(at, x, axes, -math.inf), *options)
    # An index counts the elements of a plane, so it would count padding too.
    return [values, None if any(isinstance(at.lengths(x)[axis], Dynamic) for axis in axes) else indices]


def _of_fixed_planes(axes: int) -> Function:
    def pool(at: Site, ordinary: Function, x: Tensor, *options: Any) -> Any:
        _require_fixed(at, x, range(-axes, 0))
        return ordinary(x, *_fixed(options))

    return pool


_padded("upsample_nearest1d upsample_linear1d")(_of_fixed_planes(1))
_padded(
    "avg_pool2d _adaptive_avg_pool2d adaptive_max_pool2d "
    "upsample_nearest2d upsample_bilinear2d upsample_bicubic2d"
)(_of_fixed_planes(2))
_padded("avg_pool3d _adaptive_avg_pool3d adaptive_max_pool3d upsample_nearest3d upsample_trilinear3d")(
    _of_fixed_planes(3)
)


@_padded(views.RESHAPES)
def reshape(at: Site, _: Function, x: Tensor, *__: Any) -> Tensor:
    old, new = at.lengths(x), at.lengths()
    if _gaps(old) == _gaps(new) and x.size == math.prod(at.shape):
        return x
    position: Any = wt.asarray(0, I64)
    for axis, length in enumerate(new):
        position = position * actual(length) + _steps(at.shape, axis)
    coordinates: list[Tensor] = []
    for length in old[:0:-1]:
        position, coordinates = position // actual(length), [position % actual(length), *coordinates]
    return wt.broadcast_to(x[(position, *coordinates)], at.shape)


def _gaps(lengths: list[Length]) -> set[Any]:
    """After how many true elements there is padding. Shapes that agree in this are laid out alike."""
    sizes = [each.expression if isinstance(each, Dynamic) else sympy.Integer(each) for each in lengths]
    runs = {math.prod(sizes[axis:]) for axis, each in enumerate(lengths) if isinstance(each, Dynamic)}
    return runs - {math.prod(sizes)}


def _from_start(index: Any, length: Length) -> Any:
    """A position that may count from the end."""
    return wt.where(actual(index) < 0, actual(index) + wt.asarray(actual(length), I64), actual(index))


def _run_of(x: Tensor, axis: int, start: Any, count: int, step: int = 1) -> Tensor:
    """Elements past the end of the axis are zeros."""
    return wt.take(x, actual(start) + wt.arange(count) * step, axis)


@_padded("select.int")
def select(at: Site, ordinary: Function, x: Tensor, axis: int, index: Length) -> Any:
    length = at.lengths(x)[axis]
    if isinstance(index, int) and (index >= 0 or isinstance(length, int)):
        return ordinary(x, axis, index)
    return wt.take(x, _from_start(index, length), axis)


@_padded("slice.Tensor")
def slice_(at: Site, ordinary: Function, x: Tensor, axis: int, start: Any, end: Any, step: int) -> Any:
    count, first = at.shape[axis], start or 0
    if isinstance(first, int) and first >= 0 and first + (count - 1) * _fixed(step) < x.shape[axis]:
        return ordinary(x, axis, first, first + count * step, step)
    return _run_of(x, axis, wt.maximum(_from_start(first, at.lengths(x)[axis]), 0), count, _fixed(step))


@_padded("slice_scatter")
def slice_scatter(
    at: Site, _: Function, x: Tensor, new: Tensor, axis: int, start: Any, end: Any, step: int
) -> Tensor:
    first = wt.maximum(_from_start(start or 0, at.lengths(x)[axis]), 0)
    place, rest = (_steps(x, axis) - first) // _fixed(step), (_steps(x, axis) - first) % step
    inside = (place >= 0) & (rest == 0) & (place < actual(at.lengths(new)[axis]))
    return wt.where(inside, wt.take(new, place.reshape(-1), axis), x)


@_padded("split_with_sizes")
def split(at: Site, _: Function, x: Tensor, lengths: list[Length], axis: int) -> list[Tensor]:
    start, pieces = 0, []
    for length, result in zip(lengths, at.results, strict=True):
        count = at.sizes.shape(result)[axis]
        pieces.append(
            along(x, axis % x.ndim, start, count)
            if isinstance(start, int)
            else _run_of(x, axis, start, count)
        )
        start = start + actual(length)
    return pieces


@_padded("cat")
def concatenate(at: Site, ordinary: Function, pieces: list[Tensor], axis: int) -> Any:
    pieces = [piece for piece in pieces if piece.size]
    if not any(isinstance(at.lengths(piece)[axis], Dynamic) for piece in pieces[:-1]):
        return ordinary(pieces, axis)
    start, joined = 0, wt.zeros(at.shape, at.dtype)
    for piece in pieces:
        joined = wt.where(_steps(joined, axis) >= start, _run_of(piece, axis, -start, at.shape[axis]), joined)
        start = start + actual(at.lengths(piece)[axis])
    return joined


@_padded("flip")
def flip(at: Site, _: Function, x: Tensor, axes: list[int]) -> Tensor:
    flipped = x
    for axis in axes:
        flipped = _run_of(flipped, axis, actual(at.lengths(x)[axis]) - 1, x.shape[axis], -1)
    return flipped


@_padded("repeat")
def repeat(at: Site, _: Function, x: Tensor, counts: list[Length]) -> Tensor:
    repeated = x
    for axis, length in enumerate(at.lengths(x), start=-x.ndim):
        if counts[axis] != 1:
            repeated = wt.take(repeated, wt.arange(at.shape[axis]) % actual(length), axis)
    return wt.broadcast_to(repeated, at.shape)


@_padded("constant_pad_nd")
def pad(at: Site, _: Function, x: Tensor, widths: list[Length], value: Any) -> Tensor:
    padded = x
    for axis, before in zip(range(-1, -x.ndim - 1, -1), widths[::2], strict=False):
        padded = _run_of(padded, axis, -actual(before), at.shape[axis])
        place = _steps(padded, axis) - actual(before)
        padded = wt.where(
            (place >= 0) & (place < actual(at.lengths(x)[axis])), padded, converted(value, x.dtype)
        )
    return padded


def _nonzero(at: Site, x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The flat positions of the elements that are not zero, padded to `count`; and how many they are."""
    chosen = _masked(at, x, range(x.ndim)).astype(BOOL).reshape(-1)
    places = wt.where(chosen, wt.cumsum(chosen) - 1, -1)
    return wt.scatter(wt.zeros(count, I64), places, wt.arange(x.size, dtype=I64), unique=True), wt.sum(chosen)


@_padded("nonzero")
def nonzero(at: Site, _: Function, x: Tensor) -> Tensor:
    positions, count = _nonzero(at, x, _unknown_bound(at, 0, x.size))
    at.sizes.bind(at.results[0].shape[0], count)
    coordinates = [positions // math.prod(x.shape[axis + 1 :]) % x.shape[axis] for axis in range(x.ndim)]
    return wt.stack(coordinates, 1) if coordinates else wt.zeros(at.shape, I64)


def _unknown_bound(at: Site, axis: int, most: int) -> int:
    """The bound of the result's axis whose length the values decide. PyTorch may not know one."""
    at.sizes.limit(at.results[0].shape[axis], most)
    return at.shape[axis]


@_padded("index.Tensor _unsafe_index.Tensor")
def index(at: Site, ordinary: Function, x: Tensor, indices: list[Any]) -> Any:
    *skipped, mask = indices
    if not indexing.is_mask(mask) or any(each is not None for each in skipped):
        return ordinary(x, indices)
    axis = len(skipped)
    positions, count = _nonzero(at, mask, _unknown_bound(at, axis, mask.size))
    at.sizes.bind(at.results[0].shape[axis], count)
    return wt.take(x.reshape((*x.shape[:axis], mask.size, *x.shape[axis + mask.ndim :])), positions, axis)


@_padded("index_put index_copy scatter.src scatter.value scatter_add scatter_reduce.two")
def scatter(at: Site, ordinary: Function, x: Tensor, *arguments: Any) -> Any:
    """The padding of an index is made to point nowhere."""

    def hidden(index: Tensor) -> Tensor:
        return _masked(at, index, range(index.ndim), 0 if indexing.is_mask(index) else 2**31 - 1)

    if isinstance(arguments[0], list):
        return ordinary(x, pytree.tree_map_only(Tensor, hidden, arguments[0]), *arguments[1:])
    return ordinary(x, arguments[0], hidden(arguments[1]), *arguments[2:])
