"""Mistakes are refused while the schedule is built, before anything is compiled."""

import inspect

import numpy as np
import pytest

import wholeprog as wp
from tests.support.catalog import Out
from tests.support.catalog.cases import CASES, usual_case
from wholeprog import kernels


def buffer(*shape, dtype=np.float32):
    return wp.scratch(dtype, shape, "buffer")


def refused_with(operation, replace):
    """Call with each view in turn given to `replace`, which returns what takes its place, or None to skip."""
    case = usual_case(operation)
    operands, options, *_ = case.bound()
    arguments, given = dict(enumerate(operands)) | options, dict(enumerate(case.operands)) | case.options
    views = {key: view for key, view in arguments.items() if isinstance(view, wp.View)}
    for key, view in views.items():
        others = [other for other in views.values() if other is not view]
        if (wrong := replace(view, others, isinstance(given[key], Out))) is not None:
            changed = arguments | {key: wrong}
            positional = [changed.pop(position) for position in range(len(operands))]
            with pytest.raises(wp.PlanError, match=operation):
                getattr(kernels, operation)(*positional, **changed)


@pytest.mark.parametrize("operation", CASES)
def test_a_wrong_dtype(operation):
    refused_with(operation, lambda view, *_: buffer(*view.shape, dtype=np.complex64))


@pytest.mark.parametrize("operation", CASES)
def test_a_host_array(operation):
    refused_with(operation, lambda view, *_: np.zeros(view.shape, view.dtype))


@pytest.mark.parametrize("operation", CASES)
def test_a_wrong_shape(operation):
    def reshaped(view, others, is_output):
        free = not others or (operation == "histogram" and not is_output)
        return (
            None
            if free or (operation.startswith("filter") and not is_output)
            else buffer(2, 3, 5, 7, 11, dtype=view.dtype)
        )

    refused_with(operation, reshaped)


@pytest.mark.parametrize("operation", CASES)
def test_an_aliased_output(operation):
    def overlapping(view, others, is_output):
        if not is_output or not others:
            return None
        # A buffer is known by its name, so this one is the other operand's memory.
        return wp.Buffer(others[0].buffer.name, view.dtype, view.shape)

    refused_with(operation, overlapping)


@pytest.mark.parametrize(
    "wrong", ["N", b"8 bytes.", np.eye(2), buffer(1), 1j], ids=lambda x: type(x).__name__
)
@pytest.mark.parametrize("operation", CASES)
def test_an_option_of_the_wrong_kind(operation, wrong):
    """Every parameter that is not a view. None may be taken by its truth, or passed on as bytes."""
    function, (operands, options, *_) = getattr(kernels, operation), usual_case(operation).bound()
    signature = inspect.signature(function)
    arguments = signature.bind(*operands, **options).arguments
    for name, parameter in signature.parameters.items():
        if "View" not in parameter.annotation:
            with pytest.raises(wp.PlanError, match=operation):
                function(**arguments | {name: wrong})


def test_overlap_is_judged_on_every_pass():
    x = buffer(4, 8)
    assert wp.repeat(3, lambda i: kernels.relu(x[i], x[i + 1])).launch_count == 3
    with pytest.raises(wp.PlanError, match="the output out overlaps x"):
        wp.repeat(3, lambda i: kernels.relu(x[i], x[2 - i]))


def test_in_place_must_be_asked_for_and_exact():
    x, y = buffer(16), buffer(8)
    with pytest.raises(wp.PlanError, match="pass in_place=True"):
        kernels.add(x[:8], y, x[:8])
    with pytest.raises(wp.PlanError, match="overlaps a"):
        kernels.add(x[:8], y, x[4:12], in_place=True)
    with pytest.raises(wp.PlanError, match="the output total overlaps out"):
        kernels.residual_rms_norm(x[:8], x[8:], y, y, in_place=True)
    with pytest.raises(wp.PlanError, match="the output total overlaps weight"):
        kernels.residual_rms_norm(x[:8], x[8:], x[:8], y, weight=y, in_place=True)


def integers(*shape):
    return buffer(*shape, dtype=np.int32)


def pixels(*shape):
    return buffer(*shape, dtype=np.uint8)


def grid(**options):
    return kernels.uniform_grid(
        buffer(5, 2), integers(7), integers(5), **{"cells": (2, 3), "cell_size": 1} | options
    )


MISTAKES = {
    r"k does not agree: b \(k, n\) has shape \(4, 5\) and a \(m, k\) has shape \(2, 3\)": lambda: (
        kernels.matmul(buffer(2, 3), buffer(4, 5), buffer(2, 5))
    ),
    "b is float16 but a is float32": lambda: kernels.add(buffer(2), buffer(2, dtype=np.float16), buffer(2)),
    "softmax takes float16, float32, float64": lambda: kernels.softmax(integers(2), integers(2)),
    "the limit is 2,000,000,000": lambda: kernels.fill(buffer(2**31)),
    "activation is 'mish'; it must be one of": lambda: kernels.bias_activation(
        buffer(2), buffer(2), buffer(2), activation="mish"
    ),
    "'relu' needs floating-point": lambda: kernels.matvec(
        integers(2, 2), integers(2), integers(2), activation="relu"
    ),
    "axis is 2; it must be an integer from -2 to 1": lambda: kernels.sum(buffer(2, 3), buffer(2), axis=2),
    "names an axis twice": lambda: kernels.sum(buffer(2, 3), buffer(2), axis=(1, -1)),
    "an empty axis has no extreme": lambda: kernels.amax(buffer(0), buffer()),
    "must name each axis": lambda: kernels.transpose(buffer(2, 2), buffer(2, 2), axes=(0, 0)),
    "k is 5": lambda: kernels.top_k(buffer(4), buffer(5)),
    "k is 1,025 and its limit is 1,024": lambda: kernels.top_k(buffer(2000), buffer(1025)),
    "lanes_32: n is 33 and its limit is 32": lambda: kernels.inverse(buffer(33, 33), buffer(33, 33)),
    "depth is 257 and its limit is 256": lambda: kernels.attention(*(buffer(1, 257) for _ in "qkvo")),
    "length is 3": lambda: kernels.attention(*(buffer(2, 8) for _ in "qkvo"), length=3),
    "no multiple of the 2": lambda: kernels.attention(*(buffer(heads, 1, 8) for heads in (3, 2, 2, 3))),
    "need a range": lambda: kernels.histogram(buffer(4), integers(4)),
    "finite, rising bins": lambda: kernels.histogram(buffer(4), integers(4), range=(1, 1)),
    "key is -1": lambda: kernels.philox(buffer(4), -1),
    "counter is 18446744073709551616": lambda: kernels.threefry(buffer(4), 1, counter=2**64),
    "key is 0x2b; it must be odd, with irregular": lambda: kernels.squares(buffer(4), 43),
    "key is a Scalar of int32; it must be one of uint64": lambda: kernels.philox(
        buffer(4), wp.Scalar("seed", np.int32)
    ),
    "value is float16, which cannot hold": lambda: kernels.fill(buffer(4, dtype=np.float16), -1e9),
    "threshold is int32, and was given 0.5": lambda: kernels.filter_greater(
        integers(4), 0.5, integers(4), integers()
    ),
    "epsilon is -1; it must be zero or more": lambda: kernels.rms_norm(buffer(4), buffer(4), epsilon=-1),
    "pass causal=True": lambda: kernels.attention(*(buffer(2, 8) for _ in "qkvo"), offset=1),
    "range is '01'; it must be two numbers": lambda: kernels.histogram(buffer(4), integers(4), range="01"),
    "an empty window": lambda: kernels.stencil(buffer(4), buffer(0), buffer(4)),
    "border is 'mirror'": lambda: kernels.stencil(buffer(4), buffer(3), buffer(4), border="mirror"),
    "its tile needs": lambda: kernels.blur(pixels(4, 4, 4), pixels(4, 4, 4), radius=100),
    "must be the 4 channels": lambda: kernels.blur(pixels(4, 4, 3), pixels(4, 4, 3)),
    "multiple of 4 bytes": lambda: kernels.blur(pixels(5)[1:].reshape(1, 1, 4), pixels(1, 1, 4)),
    "nothing to fill": lambda: kernels.resize(pixels(0, 4, 4), pixels(4, 4, 4)),
    "cells is 6": lambda: grid(cells=6),
    r"cells is \(2, \(2, 3\)\)": lambda: grid(cells=(2, (2, 3))),
    "cell_size is '1'": lambda: grid(cell_size="1"),
    "cell_size 0 positive": lambda: grid(cell_size=0),
    "radius is -1": lambda: grid(radius=-1),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_the_message_names_the_cause(message):
    with pytest.raises(wp.PlanError, match=message):
        MISTAKES[message]()
