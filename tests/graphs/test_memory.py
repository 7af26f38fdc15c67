"""Copies, fills, and the memory that temporaries share."""

import numpy as np
import pytest

import wholeprog as wp
from tests.graphs.kit import graph, stages
from tests.support.toolkit import MAIN_TARGETS
from wholeprog.dtypes import checked_dtype
from wholeprog.encoding.targets import TARGETS, find_target
from wholeprog.realize import own_kernels
from wholeprog.regions import find_hazards

TRIPLE = np.dtype([("position", np.float32, 2), ("flag", np.int32)])
MIB = 1 << 20


@pytest.mark.parametrize("target", [*MAIN_TARGETS, "sm_90"])
def test_copies_and_fills_of_every_width_and_length(target):
    values = {
        "bool": True,
        "int8": -3,
        "bfloat16": 1.5,
        "float32": -0.0,
        "int64": -(1 << 62),
        "complex128": 1 - 2j,
    }
    elements = [np.array(value, checked_dtype(name, name)) for name, value in values.items()]
    steps, expected = [], {}
    for number, element in enumerate([*elements, np.array(((1, 2), 3), TRIPLE)]):
        for start, stop in ((0, 1024), (1, 2), (3, 700), (16, 16)):
            name = f"{number} {start}"
            filled, copied = (wp.Buffer(name + ending, element.dtype, 1030) for ending in ("", " copy"))
            steps += [
                wp.fill(filled[start:stop], element),
                wp.copy(filled[start:stop], copied[2 * start : start + stop]),
            ]
            expected[name], expected[name + " copy"] = np.zeros((2, 1030), element.dtype)
            expected[name][start:stop] = expected[name + " copy"][2 * start : start + stop] = element
    results = wp.run(graph(wp.sequence(steps), target=target), check=True)
    assert {name: results[name].tobytes() for name in expected} == {
        name: each.tobytes() for name, each in expected.items()
    }


def test_a_fill_takes_scalars_indices_and_tables():
    x = wp.Buffer("x", np.float32, (7, 5))
    schedule = wp.fill(x[0], wp.Scalar("rate", np.float32)) + wp.repeat(
        3, lambda i: wp.fill(x[1 + i], i * i) + wp.fill(x[4 + i], wp.table([0.5, -1.5, 8])[i])
    )
    found = wp.run(wp.Plan(schedule).realize("sm_121"), {"rate": -0.25})["x"]
    np.testing.assert_array_equal(found.T, [[-0.25, 0, 1, 4, 0.5, -1.5, 8]] * 5)


@pytest.mark.parametrize("target", TARGETS)
def test_the_planners_own_kernels_have_no_hazard(target):
    row = find_target(target)
    made = [
        make(row, unit) for make in (own_kernels.copy_kernel, own_kernels.fill_kernel) for unit in (1, 16)
    ]
    for kernel in (*made, own_kernels.gate_kernel(row, 8), own_kernels.resize_kernel(row)):
        assert not list(find_hazards(kernel))


X = wp.Buffer("x", np.float32, (4, 6))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda: wp.copy(X, wp.Buffer("y", np.int32, (4, 6))), "one dtype and shape"),
        (lambda: wp.copy(X, wp.Buffer("y", np.float32, (6, 4))), "one dtype and shape"),
        (lambda: wp.copy(X[0], X[1:3]), "one dtype and shape"),
        (lambda: wp.copy(np.zeros(3), X), "takes a View"),
        (lambda: graph(wp.copy(X[0:2], X[1:3])), "overlaps itself is 24"),
        (lambda: wp.fill(X.view(np.uint8), 256), "256"),
        (lambda: wp.fill(X.view(np.int32), 0.5), "is int32, and was given 0.5"),
        (lambda: wp.fill(X, [1, 2]), "one element"),
        (lambda: wp.fill(X, wp.Scalar("wide", np.float64)), "8 bytes"),
        (
            lambda: wp.Plan(wp.fill(wp.temporary("f4", 1, "t"), 0)).realize(
                "sm_86", wp.Layout(buffers={"t#1": 1 << 36})
            ),
            "a temporary",
        ),
    ],
)
def test_refusals(write, message):
    with pytest.raises(wp.PlanError, match=message):
        write()


def through_temporary(source, destination):
    passing = wp.temporary(source.dtype, source.shape)
    return wp.copy(source, passing) + wp.copy(passing, destination)


def temporary_bytes(image):
    return sum(each.size for each in image.description.storages if each.name == "<temporaries>")


def test_dependent_steps_share_one_temporarys_memory():
    x = wp.Buffer("x", np.uint8, (25, 2 * MIB))
    image = graph(wp.sequence([through_temporary(x[at], x[at + 1]) for at in range(24)]))
    assert temporary_bytes(image) == 2 * MIB


def test_independent_steps_keep_apart_while_memory_allows():
    for size, chains, total in ((1024, 8, 8 * 1024), (2 * MIB, 3, 6 * MIB), (64 * MIB, 1, 64 * MIB)):
        x = wp.Buffer("x", np.uint8, (8, 2, size))
        image = graph(wp.sequence([through_temporary(*pair) for pair in x]))
        assert temporary_bytes(image) == total
        assert [len(stage) for stage in stages(image)] == [chains]


def test_branches_never_share():
    x = wp.Buffer("x", np.uint8, (2, 3, 64 * MIB))
    branches = [through_temporary(a, b) + through_temporary(b, c) for a, b, c in x]
    assert temporary_bytes(graph(wp.concurrent(branches))) == 128 * MIB


def test_a_temporary_that_two_batches_use_is_never_shared():
    x, kept = (
        wp.Buffer("x", np.uint8, (4, 256), np.arange(1024).reshape(4, 256) // 256),
        wp.temporary("u1", 256),
    )
    schedule = wp.copy(x[1], kept) + wp.copy(kept, x[0]) + through_temporary(x[0:1].reshape(-1), x[3])
    schedule += through_temporary(x[2], x[0])
    batches = wp.batch("a", range(1)) + wp.batch("c", range(2, 6)) + wp.batch("b", range(1, 2))
    assert wp.run(graph(schedule, batches))["x"][:, 0].tolist() == [1, 1, 2, 0]
