"""Convolution, pooling and resampling in numpy, a tap or an axis at a time.

tests/kernels/test_windows.py holds the kernels to PyTorch too.
"""

import numpy as np


def taps_of(window, positions, stride, dilation):
    """For each tap, its index in the window and the slices of the padded image that it meets."""
    for tap in np.ndindex(*window):
        axes = zip(tap, positions, stride, dilation, strict=True)
        yield (
            (..., *tap),
            (..., *(slice(at * gap, at * gap + count * step, step) for at, count, step, gap in axes)),
        )


def convolved(image, weights, features, *, stride, padding, dilation, groups):
    """The features of the image, and the gradients of the image and the weights if `features` is upstream."""
    padded = np.pad(image, [(0, 0), (0, 0), *padding])
    result, by_image, by_weights = np.zeros(features.shape), np.zeros(padded.shape), np.zeros(weights.shape)
    ins, outs, spatial = weights.shape[1], len(weights) // groups, "xyz"[: image.ndim - 2]
    for group in range(groups):
        read, made = np.s_[:, group * ins : (group + 1) * ins], np.s_[:, group * outs : (group + 1) * outs]
        for tap, met in taps_of(weights.shape[2:], features.shape[2:], stride, dilation):
            factors, values = weights[made[1]][tap], padded[read][met]
            result[made] += np.einsum("oi,ni...->no...", factors, values)
            by_image[read][met] += np.einsum("oi,no...->ni...", factors, features[made])
            by_weights[made[1]][tap] = np.einsum(f"no{spatial},ni{spatial}->oi", features[made], values)
    inside = (
        slice(before, before + extent) for (before, _), extent in zip(padding, image.shape[2:], strict=True)
    )
    return result, by_image[(..., *inside)], by_weights


def window_members(inputs, outputs, window=None, stride=None, padding=0, dilation=1):
    """For each output along an axis, the positions in its window, padding included."""
    if window is None:
        return [np.arange(at * inputs // outputs, -(-(at + 1) * inputs // outputs)) for at in range(outputs)]
    return [at * (stride or window) - padding + dilation * np.arange(window) for at in range(outputs)]


def averaging(inputs, outputs, count_padding=True, **options):
    """The (outputs, inputs) matrix that averages along an axis."""
    matrix, reach = np.zeros((outputs, inputs)), options.get("padding", 0) * count_padding
    for row, members in zip(matrix, window_members(inputs, outputs, **options), strict=True):
        row[members[(members >= 0) & (members < inputs)]] = 1 / np.sum(
            (members >= -reach) & (members < inputs + reach)
        )
    return matrix


def cubic(distance):
    """Keys's kernel with a = -0.75."""
    pieces = [1.25 * distance**3 - 2.25 * distance**2 + 1, -0.75 * (distance - 1) * (distance - 2) ** 2]
    return np.select([distance <= 1, distance < 2], pieces)


def interpolating(inputs, outputs, mode, align_corners=False):
    """The (outputs, inputs) matrix that resamples along an axis."""
    if mode.startswith("nearest"):
        centres = np.arange(outputs, dtype=np.float32) + (mode == "nearest_exact") / 2
        return np.eye(inputs)[
            np.minimum(centres * np.float32(inputs / max(outputs, 1)), inputs - 1).astype(int)
        ]
    centres = (
        np.linspace(0, inputs - 1, outputs)
        if align_corners
        else (np.arange(outputs) + 0.5) * inputs / outputs - 0.5
    )
    taps = np.arange(-2, inputs + 2)
    distances = np.abs(centres[:, None] - taps)
    return (cubic(distances) if mode == "cubic" else np.maximum(1 - distances, 0)) @ np.eye(inputs)[
        taps.clip(0, inputs - 1)
    ]


def along_axes(x, matrices):
    for axis, matrix in enumerate(matrices, start=2):
        x = np.moveaxis(np.tensordot(matrix, x, (1, axis)), 0, axis)
    return x


def maxima(x, outputs, **options):
    """Each window's greatest element, and its flat index in its plane."""
    axes = [window_members(*sizes, **options) for sizes in zip(x.shape[2:], outputs, strict=True)]
    flat = np.arange(np.prod(x.shape[2:])).reshape(x.shape[2:])
    planes, indices = x.reshape(*x.shape[:2], flat.size), np.zeros((*x.shape[:2], *outputs), int)
    for position in np.ndindex(*outputs):
        members = [axis[at] for axis, at in zip(axes, position, strict=True)]
        inside = flat[
            np.ix_(
                *(each[(each >= 0) & (each < size)] for each, size in zip(members, flat.shape, strict=True))
            )
        ].ravel()
        indices[(..., *position)] = inside[planes[..., inside].argmax(-1)]
    found = np.take_along_axis(planes, indices.reshape(*x.shape[:2], int(np.prod(outputs))), -1)
    return found.reshape(indices.shape), indices
