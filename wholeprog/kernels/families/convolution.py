"""Convolution and its gradients, in PyTorch's layouts, as matrix products that read the image where it lies.

convolution.cuh explains the product. Here the *image* is the operand that the window slides over, and the
*features* have one position for each place of the window. A transposed convolution goes from features to
image.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from wholeprog.dsl.buffers import View, temporary
from wholeprog.dsl.schedule import Schedule
from wholeprog.encoding.targets import round_up
from wholeprog.kernels.dtypes import FLOATS, HALVES, DType, wide, with_wide
from wholeprog.kernels.families.epilogue import activation_code, call_with_residual
from wholeprog.kernels.families.matvec import VECMAT_FINISH
from wholeprog.kernels.families.windows import MOST_AXES, Padding, PerAxis, Sliding, slidings, spatial_axes
from wholeprog.kernels.operands import MAX_ELEMENTS, CatalogCall, Number, record
from wholeprog.kernels.selection import ENOUGH_BLOCKS, CatalogOperation, Entry, KernelRequest
from wholeprog.kernels.strided import strides_of
from wholeprog.kernels.variants import KernelTemplate, KernelVariant, blocks

_TILED = KernelTemplate("convolution.cu", "convolution_tiled")
_DIRECT = KernelTemplate("convolution.cu", "convolution_direct")
_DIRECT_ALONG_K = KernelTemplate("convolution.cu", "convolution_direct_along_k")

_INDICES = np.dtype(
    [
        ("extents", "i4", 1 + MOST_AXES),
        ("strides", "i4", 1 + MOST_AXES),
        ("image_stride", "i4"),
        ("moves", "i4", MOST_AXES),
    ]
)
_PRODUCT = np.dtype(
    [
        *((name, "i4") for name in ("rows", "columns_a_phase", "groups", "pieces", "piece_length")),
        *(
            (name, "i4")
            for name in ("dense_row", "out_row", "dense_group", "image_group", "out_group", "out_size")
        ),
        ("steps", _INDICES),
        ("columns", _INDICES),
        *((name, "i4", MOST_AXES) for name in ("origin", "bounds", "phases", "phase_strides", "tap_periods")),
    ]
)
_VECTORS = ("mean", "variance", "scale", "bias")
_THREADS = 128
_TILE_COLUMNS, _DIRECT_COLUMNS = 64, 9
_FEW_ROWS = 4  # With more in a group, a tile of 32 rows beats reading the image again for each row.
_LEAST_TILES = 48  # With fewer, the smaller tile keeps more SMs busy.
_LEAST_PIECE = 512  # steps
_TILE_ROWS = {"direct": 1, "tensor_64x64": 64, "tensor_32x64": 32, "tiled_64x64": 64, "tiled_32x64": 32}
_STILL = Sliding(taps=1, stride=1, dilation=1, before=0, after=0)  # along an axis that is not there


def _kernel(entry: str, dtype: DType, axes: int, along_k: bool) -> KernelVariant:
    dimensions = max(axes, 2)  # one axis runs as two, which costs little and saves compiling
    if entry == "direct":
        return (_DIRECT_ALONG_K if along_k else _DIRECT)(dtype, dimensions)
    return _TILED(dtype, dimensions, _TILE_ROWS[entry], along_k)


def _operation(name: str, along_k: bool = False) -> CatalogOperation:
    def entry(entry_name: str, rows: int) -> Entry:
        def variants(dtype: DType) -> list[KernelVariant]:
            kernels = [_kernel(entry_name, dtype, axes, along_k) for axes in (2, MOST_AXES)]
            return kernels + [VECMAT_FINISH(dtype)] * along_k

        def suits(request: KernelRequest) -> bool:
            if entry_name == "direct":
                return request["m"] <= _FEW_ROWS
            tiles = blocks(request["m"], rows) * blocks(request["n"], _TILE_COLUMNS) * request["groups"]
            return request["m"] > rows // 2 and (along_k or tiles >= _LEAST_TILES)

        dtypes, summary = {
            "direct": (FLOATS, "one channel a block, as for depthwise groups"),
            "tensor": (HALVES, "an implicit product on tensor cores"),
            "tiled": (tuple(t for t in FLOATS if t not in HALVES), "an implicit product in register tiles"),
        }[entry_name.partition("_")[0]]
        return Entry(entry_name, dtypes, summary, variants, suits=suits)

    return CatalogOperation(name, "m n k [groups]", *map(entry, _TILE_ROWS, _TILE_ROWS.values()))


_CONVOLUTION = _operation("convolution")
_INPUT_GRADIENT = _operation("convolution_input_gradient")
_WEIGHT_GRADIENT = _operation("convolution_weight_gradient", along_k=True)


def convolution(
    x: View,
    weight: View,
    out: View,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    transposed: bool = False,
    mean: View | None = None,
    variance: View | None = None,
    epsilon: Number = 1e-5,
    scale: View | None = None,
    bias: View | None = None,
    residual: View | None = None,
    activation: str | None = None,
    in_place: bool = False,
    using: str | None = None,
) -> Schedule:
    """out = activation((convolved - mean) / sqrt(variance + epsilon) * scale + bias + residual).

    `x` and `out` are (batch, channels, ...) with one to three spatial axes. `weight` is (out channels,
    in channels / groups, ...), or (in channels, out channels / groups, ...) if `transposed`; the shape of
    `out` then gives what PyTorch calls the output padding.

    Args:
        padding: zeros on both sides, or for each axis a number or a pair (before, after).
        mean: like `variance`, `scale` and `bias`, optional, with one value for each channel of `out`. They
            share a dtype, which may be float32 beside 16-bit operands.
        residual: has the shape of `out`. With `in_place` it may be `out` itself.
    """
    vectors = dict(zip(_VECTORS, (mean, variance, scale, bias), strict=True))
    call = call_with_residual("convolution", {"x": x, "weight": weight}, vectors, residual, out, in_place)
    geometry = _geometry(call, "x", "weight", "out", stride, padding, dilation, groups, transposed)
    given = [name for name in _VECTORS if name in call.views]
    for name in given:
        call.dtype_among(with_wide(x.dtype), name)
        call.dtype(given[0], name)
        call.shaped(name, out.shape[1:2])
    call.number("epsilon", epsilon, wide(x.dtype), negative=False)
    widened = any(call.views[name].dtype != x.dtype for name in given)
    options = epsilon, int(widened), activation_code(call, activation, x.dtype)
    product = geometry.to_image() if transposed else geometry.to_features()
    return _multiplied(_CONVOLUTION, call, product, weight, x, using, options)


def convolution_input_gradient(
    gradient: View,
    weight: View,
    out: View,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    transposed: bool = False,
    using: str | None = None,
) -> Schedule:
    """The gradient of the input of `convolution`, from that of its result. The options are that call's."""
    call = CatalogCall("convolution_input_gradient", {"gradient": gradient, "weight": weight}, {"out": out})
    geometry = _geometry(call, "out", "weight", "gradient", stride, padding, dilation, groups, transposed)
    product = geometry.to_features() if transposed else geometry.to_image()
    return _multiplied(_INPUT_GRADIENT, call, product, weight, gradient, using)


def convolution_weight_gradient(
    x: View,
    gradient: View,
    out: View,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    transposed: bool = False,
    using: str | None = None,
) -> Schedule:
    """The gradient of the weight of `convolution`, from that of its result. The options are that call's."""
    call = CatalogCall("convolution_weight_gradient", {"x": x, "gradient": gradient}, {"out": out})
    geometry = _geometry(call, "x", "out", "gradient", stride, padding, dilation, groups, transposed)
    features, image = (x, gradient) if transposed else (gradient, x)
    return _multiplied(_WEIGHT_GRADIENT, call, geometry.to_weights(), features, image, using)


@dataclass(frozen=True)
class _Operand:
    """The shape of an operand, as (batch, groups, channels, ...) or, for weights, (groups, ..., ..., ...)."""

    shape: tuple[int, ...]

    def stride(self, axis: int) -> int:
        return strides_of(self.shape)[axis]

    def indices(self, outer_axis: int, image_stride: int, moves: Sequence[int]) -> tuple[Any, ...]:
        """Indices in convolution.cuh, over one of this operand's leading axes and its spatial ones."""
        axes = [outer_axis, *range(-MOST_AXES, 0)]
        return [self.shape[axis] for axis in axes], list(map(self.stride, axes)), image_stride, moves


@dataclass(frozen=True)
class _Product:
    """ImplicitProduct in convolution.cuh, less what depends on the entry."""

    rows: int
    groups: int
    strides: tuple[int, ...]
    steps: tuple[Any, ...]
    columns: tuple[Any, ...]
    origin: Sequence[int]
    bounds: Sequence[int]
    axes: int
    phase_strides: Sequence[int] = (1,) * MOST_AXES
    tap_periods: Sequence[int] = (1,) * MOST_AXES


_BATCH, _GROUP, _CHANNEL = range(3)  # the leading axes of the image and the features
_WEIGHT_GROUP, _FEATURE_CHANNEL, _IMAGE_CHANNEL = range(3)  # and of the weights


@dataclass(frozen=True)
class _Geometry:
    """The three operands of a convolution, with their groups split out and three spatial axes each."""

    image: _Operand
    weights: _Operand
    features: _Operand
    windows: list[Sliding]
    axes: int

    def _each(self, field: str, sign: int = 1) -> list[int]:
        return [sign * getattr(window, field) for window in self.windows]

    def to_features(self) -> _Product:
        image, weights, features = self.image, self.weights, self.features
        return _Product(
            rows=features.shape[_CHANNEL],
            groups=features.shape[_GROUP],
            strides=(
                weights.stride(_FEATURE_CHANNEL),
                features.stride(_CHANNEL),
                weights.stride(_WEIGHT_GROUP),
                image.stride(_GROUP),
                features.stride(_GROUP),
            ),
            steps=weights.indices(_IMAGE_CHANNEL, image.stride(_CHANNEL), self._each("dilation")),
            columns=features.indices(_BATCH, image.stride(_BATCH), self._each("stride")),
            origin=self._each("before", -1),
            bounds=image.shape[-MOST_AXES:],
            axes=self.axes,
        )

    def to_weights(self) -> _Product:
        """The same sum as `to_features`, over its columns instead of its steps."""
        forward = self.to_features()
        weights_row, features_row, weights_group, image_group, features_group = forward.strides
        strides = features_row, weights_row, features_group, image_group, weights_group
        return replace(forward, strides=strides, steps=forward.columns, columns=forward.steps)

    def to_image(self) -> _Product:
        image, weights, features = self.image, self.weights, self.features
        return _Product(
            rows=image.shape[_CHANNEL],
            groups=image.shape[_GROUP],
            strides=(
                weights.stride(_IMAGE_CHANNEL),
                image.stride(_CHANNEL),
                weights.stride(_WEIGHT_GROUP),
                features.stride(_GROUP),
                image.stride(_GROUP),
            ),
            steps=weights.indices(_FEATURE_CHANNEL, features.stride(_CHANNEL), self._each("dilation", -1)),
            columns=image.indices(_BATCH, features.stride(_BATCH), [1] * MOST_AXES),
            origin=self._each("before"),
            bounds=features.shape[-MOST_AXES:],
            axes=self.axes,
            phase_strides=self._each("stride"),
            tap_periods=[
                window.stride // math.gcd(window.stride, window.dilation) for window in self.windows
            ],
        )


def _geometry(
    call: CatalogCall,
    source: str,
    weight: str,
    result: str,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    groups: int,
    transposed: bool,
) -> _Geometry:
    """Checks the operands that have the shapes of a convolution's input, weight and result."""
    call.flags(transposed=transposed)
    call.dtype(source, weight, result, "residual")
    axes, groups = spatial_axes(call, source, weight, result), call.integer("groups", groups, 1, MAX_ELEMENTS)
    image, features = (result, source) if transposed else (source, result)
    feature_channels, group_channels, *taps = call.shapes[weight]
    if feature_channels % groups:
        call.refuse(
            f"{weight} has shape {call.shapes[weight]}, whose first axis does not make {groups} groups"
        )
    if 0 in taps:
        call.refuse(f"{weight} has shape {call.shapes[weight]}, which is an empty window")
    batch, extents, positions = call.shapes[source][0], call.shapes[image][2:], call.shapes[features][2:]
    windows = slidings(call, extents, taps, stride, padding, dilation)
    if transposed:
        extents = tuple(map(_transposed_extent, windows, positions, extents))
    elif any(window.room(extent) < 0 for window, extent in zip(windows, extents, strict=True)):
        spans = tuple(window.span for window in windows)
        call.refuse(
            f"the window spans {spans}, which does not fit in {image} {call.shapes[image]} with its padding"
        )
    else:
        positions = tuple(map(Sliding.positions, windows, extents))
    call.shaped(image, (batch, groups * group_channels, *extents))
    call.shaped(features, (batch, feature_channels, *positions))

    absent = (1,) * (MOST_AXES - axes)
    return _Geometry(
        _Operand((batch, groups, group_channels, *absent, *extents)),
        _Operand((groups, feature_channels // groups, group_channels, *absent, *taps)),
        _Operand((batch, groups, feature_channels // groups, *absent, *positions)),
        [_STILL] * len(absent) + windows,
        axes,
    )


def _transposed_extent(window: Sliding, positions: int, given: int) -> int:
    """The given extent if some output padding that PyTorch allows leads to it, and otherwise the least."""
    least = (positions - 1) * window.stride + window.span - window.before - window.after
    return given if 0 <= given - least < max(window.stride, window.dilation) else least


def _multiplied(
    operation: CatalogOperation,
    call: CatalogCall,
    product: _Product,
    dense: View,
    image: View,
    using: str | None,
    options: tuple[Number, int, int] = (0, 0, 0),
) -> Schedule:
    """`options` are the epsilon, whether the vectors are widened, and the activation."""
    out, along_k = call.views["out"], operation is _WEIGHT_GRADIENT
    steps, (outer, *extents) = math.prod(product.steps[0]), product.columns[0]
    entry = operation.choose(
        out.dtype, (product.rows, outer * math.prod(extents), steps, product.groups), using
    )
    if not out.size:
        return call.nothing()
    phases = list(map(min, product.phase_strides, extents))
    columns = outer * math.prod(map(blocks, extents, product.phase_strides))
    tile_columns = _TILE_COLUMNS if entry != "direct" else _DIRECT_COLUMNS if along_k else _THREADS
    tiles = (
        blocks(columns, tile_columns)
        * blocks(product.rows, _TILE_ROWS[entry])
        * math.prod(phases)
        * product.groups
    )
    # A weight gradient has few outputs and long sums, so blocks share them.
    piece_length = round_up(blocks(steps, blocks(ENOUGH_BLOCKS, tiles)), _LEAST_PIECE) if along_k else steps
    pieces = blocks(steps, piece_length) if steps else 1
    partials = temporary(wide(out.dtype), (pieces, out.size), "convolution_partials") if pieces > 1 else None

    layout = record(
        _PRODUCT,
        *(product.rows, columns, product.groups, pieces, piece_length, *product.strides, out.size),
        *(product.steps, product.columns, product.origin, product.bounds),
        *(phases, product.phase_strides, product.tap_periods),
    )
    following = map(call.views.get, (*_VECTORS, "residual"))
    sums = _kernel(entry, out.dtype, product.axes, along_k).launch(
        dense, image, layout, *following, out, partials, *options, grid=tiles * pieces, block=_THREADS
    )
    if partials is None:
        return sums
    return sums + VECMAT_FINISH(out.dtype).launch(
        partials, None, out, out.size, pieces, 0, grid=blocks(out.size)
    )
