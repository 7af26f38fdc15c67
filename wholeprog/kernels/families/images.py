"""Window stencils, and blurring and resizing of RGBA8 images. These are (..., height, width, 4)."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from wholeprog.dsl.buffers import View
from wholeprog.dsl.schedule import Schedule
from wholeprog.encoding.targets import KIB, WARP_SIZE
from wholeprog.kernels.dtypes import NUMBERS, U8, U32, DType, wide, wrapping
from wholeprog.kernels.operands import MAX_ELEMENTS, CatalogCall, record
from wholeprog.kernels.selection import ENOUGH_BLOCKS, CatalogOperation, Entry, KernelRequest
from wholeprog.kernels.variants import THREADS, KernelTemplate, KernelVariant, blocks

_WEIGH = KernelTemplate("images.cu", "stencil")
_BOX_BLUR = KernelTemplate("images.cu", "box_blur")(U32)
_BILINEAR = KernelTemplate("images.cu", "resize_bilinear")(U32)

_BORDERS = ("nearest", "constant", "wrap", "reflect")  # in the order of the enum in images.cu
_WINDOW = np.dtype([(name, "i4") for name in ("height", "width", "rows", "columns", "tile_height", "border")])
_ACROSS = 4  # outputs that a thread computes side by side
_SHARED_BYTES = 96 * KIB
_CHANNELS = 4
# For each entry, the height of its tile and the threads that lie along a row.
_TILES = {"line": (1, THREADS), "tall": (64, WARP_SIZE), "short": (16, WARP_SIZE)}


def _shared_bytes(request: KernelRequest, entry: str) -> int:
    height, along = _TILES[entry]
    pitch = _ACROSS * along + request["columns"] - 1
    cells = (height + request["rows"] - 1) * pitch
    if request.operation == "blur":  # the pixels, and the sums of their columns at twice the width
        return (cells + 2 * height * pitch) * _CHANNELS
    return (cells + request["rows"] * request["columns"]) * wide(request.dtype).itemsize


def _tiles(request: KernelRequest, entry: str) -> int:
    height, along = _TILES[entry]
    return request["batch"] * blocks(request["height"], height) * blocks(request["width"], _ACROSS * along)


def _windowed(
    name: str, dtypes: tuple[DType, ...], variants: Callable[[DType], list[KernelVariant]], *names: str
) -> CatalogOperation:
    def entry(entry_name: str) -> Entry:
        def limit(request: KernelRequest) -> str | None:
            size = _shared_bytes(request, entry_name)
            return (
                f"its tile needs {size:,} bytes and the limit is {_SHARED_BYTES:,}"
                if size > _SHARED_BYTES
                else None
            )

        def suits(request: KernelRequest) -> bool:
            if entry_name == "line":
                return request["height"] == 1
            return _tiles(request, entry_name) >= ENOUGH_BLOCKS // 2

        height, along = _TILES[entry_name]
        return Entry(
            entry_name,
            dtypes,
            f"tiles of {height} x {_ACROSS * along:,} in shared memory",
            variants,
            limit,
            suits,
        )

    return CatalogOperation(name, "height width rows columns [batch]", *map(entry, names))


_STENCIL = _windowed("stencil", NUMBERS, lambda t: [_WEIGH(wrapping(t)), _WEIGH(wrapping(t), True)], *_TILES)
_BLUR = _windowed("blur", (U8,), lambda _: [_BOX_BLUR], "short")
_RESIZE = CatalogOperation(
    "resize",
    "height width [batch]",
    Entry("bilinear", (U8,), "a thread for each pixel", lambda _: [_BILINEAR]),
)


def stencil(
    x: View, weights: View, out: View, *, border: str = "nearest", using: str | None = None
) -> Schedule:
    """out = scipy.ndimage.correlate(x, weights, mode=border), over the last one or two axes.

    `border` is "nearest", "constant" (zeros), "wrap" or "reflect". With "valid", `out` has only the positions
    at which the whole window fits.
    """
    call = CatalogCall("stencil", {"x": x, "weights": weights}, {"out": out})
    image, window = (
        ("*batch width", "columns") if len(weights.shape) == 1 else ("*batch height width", "rows columns")
    )
    sizes = {"height": 1, "rows": 1} | call.match(x=image, weights=window)
    if not weights.size:
        call.refuse(f"weights has shape {weights.shape}, which is an empty window")
    if call.among("border", border, (*_BORDERS, "valid")) < len(_BORDERS):
        call.match(x=image, out=image)
        return _over_windows(_STENCIL, call, sizes, border, using)
    for extent, taps in (("height", "rows"), ("width", "columns")):
        sizes[extent] = max(sizes[extent] - sizes[taps] + 1, 0)
    call.shaped("out", (*x.shape[: -weights.ndim], *(sizes["height"], sizes["width"])[-weights.ndim :]))
    return _over_windows(_STENCIL, call, sizes, "constant", using, valid=True)


def blur(
    image: View,
    out: View,
    *,
    radius: int = 1,
    axis: int | None = None,
    border: str = "nearest",
    using: str | None = None,
) -> Schedule:
    """The mean of the (2 * radius + 1) ** 2 pixels around each, rounded to nearest.

    With an `axis`, which must be the height's or the width's, it is the mean of 2 * radius + 1 pixels along
    that.
    """
    call = CatalogCall("blur", {"image": image}, {"out": out})
    sizes = _pixels(call, out="*batch height width channels")
    taps = 2 * call.integer("radius", radius, 0, MAX_ELEMENTS) + 1
    from_end = None if axis is None else call.axis(axis, image.ndim) - image.ndim
    if from_end not in (None, -3, -2):
        call.refuse(f"axis is {axis}; in an image of shape {image.shape} it must be the height or the width")
    sizes["rows"], sizes["columns"] = 1 if from_end == -2 else taps, 1 if from_end == -3 else taps
    return _over_windows(_BLUR, call, sizes, border, using)


def resize(image: View, out: View, *, using: str | None = None) -> Schedule:
    """Bilinear resampling to the size of `out`, between pixel centres and with no low-pass filter."""
    call = CatalogCall("resize", {"image": image}, {"out": out})
    batch, *source, _, height, width = _pixels(call, out="*batch new_height new_width channels").values()
    _RESIZE.choose(call.dtype(), (height, width, batch), using)
    if not out.size:
        return call.nothing()
    if not image.size:
        call.refuse(f"image has shape {image.shape}, so there is nothing to fill {out.shape} from")
    pixels = out.size // _CHANNELS
    return _BILINEAR.launch(image, out, pixels, *source, height, width, grid=blocks(pixels))


def _pixels(call: CatalogCall, out: str) -> dict[str, int]:
    sizes = call.match(image="*batch height width channels", out=out)
    if sizes["channels"] != _CHANNELS:
        call.refuse(
            f"image has shape {call.views['image'].shape}; its last axis must be the {_CHANNELS} channels"
        )
    for name, view in call.views.items():
        if view.alignment < _CHANNELS:
            call.refuse(f"{name} does not start on a multiple of {_CHANNELS} bytes")
    return sizes


def _over_windows(
    operation: CatalogOperation,
    call: CatalogCall,
    sizes: dict[str, int],
    border: str,
    using: str | None,
    valid: bool = False,
) -> Schedule:
    shape = tuple(sizes[axis] for axis in ("height", "width", "rows", "columns", "batch"))
    dtype = call.dtype()
    entry, request = operation.choose(dtype, shape, using), operation.request(dtype, shape)
    height, along = _TILES[entry]
    window = record(_WINDOW, *shape[:4], height, call.among("border", border, _BORDERS))
    if not call.views["out"].size:
        return call.nothing()
    kernel = _BOX_BLUR if operation is _BLUR else _WEIGH(wrapping(dtype), *[True] * valid)
    grid, shared = _tiles(request, entry), _shared_bytes(request, entry)
    return kernel.launch(
        *call.views.values(), window, grid=grid, block=(along, THREADS // along), shared=shared
    )
