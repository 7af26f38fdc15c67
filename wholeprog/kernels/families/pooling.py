"""Pooling and resampling of (batch, channels, ...) with one to three spatial axes, as PyTorch has them.

Each is one launch, and so is its gradient, which uses no atomics. A gradient takes its forward call's
options.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real

import numpy as np

from wholeprog.dsl.buffers import View
from wholeprog.dsl.schedule import Schedule
from wholeprog.encoding.targets import WARP_SIZE
from wholeprog.kernels.dtypes import FLOATS, I32, I64, NUMBERS, DType
from wholeprog.kernels.families.windows import MOST_AXES, Padding, PerAxis, per_axis, slidings, spatial_axes
from wholeprog.kernels.operands import MAX_ELEMENTS, CatalogCall, record
from wholeprog.kernels.selection import CatalogOperation, Entry
from wholeprog.kernels.variants import KernelTemplate, blocks

_WEIGH = KernelTemplate("pooling.cu", "weigh")
_WEIGH_GRADIENT = KernelTemplate("pooling.cu", "weigh_gradient")
_MAXIMA = KernelTemplate("pooling.cu", "max_pool")
_MAXIMA_GRADIENT = KernelTemplate("pooling.cu", "max_pool_gradient")

_WINDOW = np.dtype(
    [
        (name, "i4")
        for name in ("inputs", "outputs", "taps", "stride", "dilation", "before", "after", "count_padding")
    ]
)
_INTERPOLATION = np.dtype(
    [*((name, "i4") for name in ("inputs", "outputs", "align_corners", "unused")), ("step", "f8")]
)
_MODES = ("nearest", "nearest_exact", "linear", "cubic")  # in the order of the enum in pooling.cu
_INTERPOLATIONS = [f"Interpolation<{code}>" for code in range(len(_MODES))]
_COUNTS = list(range(1, MOST_AXES + 1))
_POSITIONS = (I32, I64)
_GROUPS = {"warp": WARP_SIZE, "thread": 1}
_WIDE_WINDOW = 16  # From this width on, a warp for each output reads whole sectors and keeps most lanes busy.
_PLAIN_SUM = -1  # for `count_padding`


def _by_thread(
    name: str, dtypes: tuple[DType, ...], each: str, template: KernelTemplate, *choices: object
) -> CatalogOperation:
    entry = Entry("thread", dtypes, f"a thread for each {each}", lambda t: template.each(t, *choices))
    return CatalogOperation(name, "inputs outputs [planes]", entry)


_MAX_POOL = _by_thread("max_pool", NUMBERS, "output", _MAXIMA, _POSITIONS, _COUNTS)
_MAX_POOL_GRADIENT = _by_thread("max_pool_gradient", FLOATS, "input", _MAXIMA_GRADIENT, _POSITIONS, _COUNTS)
_AVERAGE_POOL_GRADIENT = _by_thread(
    "average_pool_gradient", FLOATS, "input", _WEIGH_GRADIENT, "Window", _COUNTS
)
_RESAMPLE = _by_thread("resample", FLOATS, "output", _WEIGH, _INTERPOLATIONS, _COUNTS, 1)
_RESAMPLE_GRADIENT = _by_thread(
    "resample_gradient", FLOATS, "input", _WEIGH_GRADIENT, _INTERPOLATIONS, _COUNTS
)
_AVERAGE_POOL = CatalogOperation(
    "average_pool",
    "inputs outputs [planes] [width]",
    Entry(
        "warp",
        FLOATS,
        "a warp for each output",
        lambda t: _WEIGH.each(t, "Window", _COUNTS, WARP_SIZE),
        suits=lambda request: request["width"] >= _WIDE_WINDOW,
    ),
    Entry("thread", FLOATS, "a thread for each output", lambda t: _WEIGH.each(t, "Window", _COUNTS, 1)),
)


def max_pool(
    x: View,
    out: View,
    *,
    window: PerAxis | None = None,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    indices: View | None = None,
    using: str | None = None,
) -> Schedule:
    """The greatest element of each window. A NaN wins, and padding never does.

    Args:
        window: its size. With None the windows are adaptive: they divide each axis evenly among the outputs.
        stride: the window's size by default.
        ceil_mode: keeps a last window that overhangs the end.
        indices: int32 or int64, gets where in its plane each maximum lies, as a flat index.
    """
    call = CatalogCall("max_pool", {"x": x}, {"out": out, "indices": indices}, optional=["indices"])
    axes = _windows(call, "x", "out", window, stride, padding, dilation, ceil_mode)
    call.dtype_among(_POSITIONS, "indices")
    call.shaped("indices", out.shape)
    _MAX_POOL.choose(x.dtype, _sizes(x, out), using)
    if not out.size:
        return call.nothing()
    kernel = _MAXIMA(x.dtype, I32 if indices is None else indices.dtype, len(axes))
    return kernel.launch(x, out, indices, out.size, b"".join(axes), _plane(x), grid=blocks(out.size))


def max_pool_gradient(
    gradient: View,
    indices: View,
    out: View,
    *,
    window: PerAxis | None = None,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    using: str | None = None,
) -> Schedule:
    """The gradient of the input of `max_pool`, from that of its result and the indices that it gave."""
    call = CatalogCall("max_pool_gradient", {"gradient": gradient, "indices": indices}, {"out": out})
    axes = _windows(call, "out", "gradient", window, stride, padding, dilation, ceil_mode)
    call.dtype_among(_POSITIONS, "indices")
    call.shaped("indices", gradient.shape)
    _MAX_POOL_GRADIENT.choose(out.dtype, _sizes(out, gradient), using)
    if not out.size:
        return call.nothing()
    kernel = _MAXIMA_GRADIENT(out.dtype, indices.dtype, len(axes))
    return kernel.launch(gradient, indices, out, out.size, b"".join(axes), _plane(out), grid=blocks(out.size))


def average_pool(
    x: View,
    out: View,
    *,
    window: PerAxis | None = None,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
    using: str | None = None,
) -> Schedule:
    """The mean of each window. The windows are those of `max_pool`.

    Args:
        count_padding: whether the padding's zeros count in a mean.
        divisor: what each window's sum is divided by, instead of its number of elements.
    """
    call = CatalogCall("average_pool", {"x": x}, {"out": out})
    counting, factor = _averaging(call, window, count_padding, divisor)
    axes = _windows(call, "x", "out", window, stride, padding, 1, ceil_mode, counting)
    width = blocks(x.shape[-1], max(out.shape[-1], 1))
    if window is None and _plane(out) == 1:  # a whole plane is one run
        axes, width = [_adaptive(_plane(x), 1)], _plane(x)
    group = _GROUPS[_AVERAGE_POOL.choose(x.dtype, (*_sizes(x, out), width), using)]
    if not out.size:
        return call.nothing()
    kernel = _WEIGH(x.dtype, "Window", len(axes), group)
    return kernel.launch(x, out, out.size, b"".join(axes), factor, grid=blocks(out.size * group))


def average_pool_gradient(
    gradient: View,
    out: View,
    *,
    window: PerAxis | None = None,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
    using: str | None = None,
) -> Schedule:
    """The gradient of the input of `average_pool`, from that of its result."""
    call = CatalogCall("average_pool_gradient", {"gradient": gradient}, {"out": out})
    counting, factor = _averaging(call, window, count_padding, divisor)
    axes = _windows(call, "out", "gradient", window, stride, padding, 1, ceil_mode, counting)
    _AVERAGE_POOL_GRADIENT.choose(out.dtype, _sizes(out, gradient), using)
    if not out.size:
        return call.nothing()
    kernel = _WEIGH_GRADIENT(out.dtype, "Window", len(axes))
    return kernel.launch(gradient, out, out.size, b"".join(axes), factor, grid=blocks(out.size))


def resample(
    x: View,
    out: View,
    *,
    mode: str = "nearest",
    align_corners: bool = False,
    scale_factor: float | Sequence[float] | None = None,
    using: str | None = None,
) -> Schedule:
    """Interpolate `x` to the size of `out`, as torch.nn.functional.interpolate does, with no low-pass filter.

    Args:
        mode: "nearest", "nearest_exact", "linear" or "cubic", along every spatial axis.
        align_corners: for the last two, puts the first and last outputs on the first and last inputs.
        scale_factor: the outputs for each input, where that is not the ratio of the sizes because they are
            rounded.
    """
    call = CatalogCall("resample", {"x": x}, {"out": out})
    kind, axes = _interpolations(call, "x", "out", mode, align_corners, scale_factor)
    _RESAMPLE.choose(x.dtype, _sizes(x, out), using)
    if not out.size:
        return call.nothing()
    return _WEIGH(x.dtype, kind, len(axes), 1).launch(
        x, out, out.size, b"".join(axes), 1, grid=blocks(out.size)
    )


def resample_gradient(
    gradient: View,
    out: View,
    *,
    mode: str = "nearest",
    align_corners: bool = False,
    scale_factor: float | Sequence[float] | None = None,
    using: str | None = None,
) -> Schedule:
    """The gradient of the input of `resample`, from that of its result."""
    call = CatalogCall("resample_gradient", {"gradient": gradient}, {"out": out})
    kind, axes = _interpolations(call, "out", "gradient", mode, align_corners, scale_factor)
    _RESAMPLE_GRADIENT.choose(out.dtype, _sizes(out, gradient), using)
    if not out.size:
        return call.nothing()
    kernel = _WEIGH_GRADIENT(out.dtype, kind, len(axes))
    return kernel.launch(gradient, out, out.size, b"".join(axes), 1, grid=blocks(out.size))


def _plane(view: View) -> int:
    return math.prod(view.shape[2:])


def _sizes(source: View, result: View) -> tuple[int, int, int]:
    return _plane(source), _plane(result), math.prod(source.shape[:2])


def _extents(call: CatalogCall, source: str, result: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The spatial axes of the operands that have the shapes of the forward call's input and result."""
    call.dtype(source, result)
    spatial_axes(call, source, result)
    inputs, outputs = call.shapes[source][2:], call.shapes[result][2:]
    call.shaped(result, (*call.shapes[source][:2], *outputs))
    if 0 in inputs and 0 not in call.shapes[result]:
        call.refuse(f"{source} has shape {call.shapes[source]}, so nothing can fill {call.shapes[result]}")
    return inputs, outputs


def _adaptive(inputs: int, outputs: int) -> bytes:
    return record(_WINDOW, inputs, outputs, 0, 0, 1, 0, 0, 0)


def _windows(
    call: CatalogCall,
    source: str,
    result: str,
    window: PerAxis | None,
    stride: PerAxis | None,
    padding: Padding,
    dilation: PerAxis,
    ceil_mode: bool,
    counting: int = _PLAIN_SUM,
) -> list[bytes]:
    """Window in pooling.cu, for each axis."""
    call.flags(ceil_mode=ceil_mode)
    inputs, outputs = _extents(call, source, result)
    taps = 1 if window is None else window
    found = slidings(call, inputs, taps, taps if stride is None else stride, padding, dilation)
    if window is None:
        if (
            ceil_mode
            or stride is not None
            or any(each.before + each.after or each.dilation > 1 for each in found)
        ):
            call.refuse(
                "with no window= the windows are adaptive, and take no stride, padding, dilation or ceil_mode"
            )
        return list(map(_adaptive, inputs, outputs))
    if any(max(each.before, each.after) >= each.span for each in found):
        call.refuse(f"padding is {padding!r}, so that a window could hold nothing else")
    positions = [
        each.positions(extent, ceil_mode=bool(ceil_mode)) for each, extent in zip(found, inputs, strict=True)
    ]
    if min(positions) < 1:
        call.refuse(
            f"window is {window!r}, which does not fit in {source} {call.shapes[source]} with its padding"
        )
    call.shaped(result, (*call.shapes[source][:2], *positions))
    return [
        record(
            _WINDOW, extent, count, each.taps, each.stride, each.dilation, each.before, each.after, counting
        )
        for extent, count, each in zip(inputs, outputs, found, strict=True)
    ]


def _averaging(
    call: CatalogCall, window: PerAxis | None, count_padding: bool, divisor: int | None
) -> tuple[int, float]:
    """`count_padding` as Window in pooling.cu has it, and the factor of every term."""
    call.flags(count_padding=count_padding)
    if divisor is None:
        return int(count_padding), 1
    if not call.integer("divisor", divisor, -MAX_ELEMENTS, MAX_ELEMENTS) or window is None:
        call.refuse(f"divisor is {divisor}; it must not be zero, and goes with a window=")
    return _PLAIN_SUM, 1 / int(divisor)


def _interpolations(
    call: CatalogCall, source: str, result: str, mode: str, align_corners: bool, scale_factor: object
) -> tuple[str, list[bytes]]:
    """Interpolation in pooling.cu: its type, and its value for each axis."""
    call.flags(align_corners=align_corners)
    code = call.among("mode", mode, _MODES)
    if align_corners and mode.startswith("nearest"):
        call.refuse(f"align_corners goes with the linear and cubic modes, not {mode!r}")
    inputs, outputs = _extents(call, source, result)

    def axis(size: int, new_size: int, factor: object) -> bytes:
        if factor is not None and not (isinstance(factor, Real) and 0 < float(factor) < math.inf):
            call.refuse(f"scale_factor is {scale_factor!r:.60}; it must be positive numbers")
        if align_corners:
            step = (size - 1) / (new_size - 1) if new_size > 1 else 0
        elif factor is None or (size == new_size and mode == "linear"):  # PyTorch copies such an axis
            step = size / max(new_size, 1)
        else:
            step = 1 / float(factor)
        if step * new_size > MAX_ELEMENTS:
            call.refuse(
                f"scale_factor is {scale_factor!r:.60}, which is far too small for {new_size:,} outputs"
            )
        return record(_INTERPOLATION, size, new_size, bool(align_corners), 0, step)

    factors = per_axis(call, "scale_factor", scale_factor, len(inputs))
    return _INTERPOLATIONS[code], list(map(axis, inputs, outputs, factors))
