"""Work grows with the job: it is counted in comparisons and in elements, never timed."""

import numpy as np
import pytest

import wholeprog as wp
import wholeprog.tensor as wt
from tests.support.tensors import buffer, evaluate, launches, normal, outputs_for
from wholeprog.tensor.graph import needed_nodes

# Each takes the i-th of many small pieces from an array of shape (n, n, 2).
PIECES = {
    "rows": lambda x, i: x[i],
    "columns": lambda x, i: x[:, i],
    "diagonal": lambda x, i: x[i, i],
    "sliding": lambda x, i: x[max(i - 2, 0) : i + 1],
    "repeated": lambda x, i: x[i // 3],
    "steps": lambda x, i: x[i, ::2],
    "gathers": lambda x, i: x[np.array([i, i // 2])],
}


def gradient_of_pieces(piece, n, as_tensor):
    whole = wp.Buffer("x", np.float32, (n, n, 2))
    x = wt.asarray(whole) if as_tensor else whole
    return wt.grad(sum(wt.sum(piece(x, i)) * (i + 1) for i in range(n)), whole)


@pytest.mark.parametrize(
    ("name", "as_tensor"),
    [
        *(pytest.param(name, True, marks=pytest.mark.long) for name in PIECES),
        ("rows", False),
        ("sliding", False),
    ],
)
def test_the_gradient_of_many_pieces_is_right_and_grows_with_the_whole(name, as_tensor):
    def elements_for_each(n):
        gradient = gradient_of_pieces(PIECES[name], n, as_tensor)
        return sum(node.size for node in needed_nodes([gradient._node])) / gradient.size

    assert elements_for_each(120) < 2.5 * elements_for_each(12)

    expected = np.zeros(7 * 7 * 2, np.float32)
    for i in range(7):
        np.add.at(expected, PIECES[name](np.arange(expected.size).reshape(7, 7, 2), i), i + 1)
    found = evaluate(gradient_of_pieces(PIECES[name], 7, as_tensor))[0]
    np.testing.assert_array_equal(found.reshape(-1), expected)


@pytest.mark.parametrize("moving", [False, True])
def test_views_of_one_buffer_are_not_compared_pair_by_pair(monkeypatch, moving):
    compared, compare = [], wp.View.may_overlap
    monkeypatch.setattr(wp.View, "may_overlap", lambda *pair: compared.append(pair) or compare(*pair))
    whole = wp.Buffer("x", np.float32, (2, 200, 8))
    rows = list(whole[wp.Scalar("half", np.int32) if moving else 0])
    gradients = wt.grad(sum(wt.asarray(row) ** 2 for row in rows).sum(), rows)
    wt.assign({row: row - gradient for row, gradient in zip(rows, gradients, strict=True)})
    assert len(compared) < 20 * len(rows)


@pytest.mark.long
def test_deep_and_shared_expressions():
    x = start = wt.asarray(buffer("x", normal(2, 2)))
    joined = scattered = x
    for _ in range(1200):
        x = x * x - x
        scattered = wt.scatter_add(scattered, 0, 1)
        joined = wt.concatenate([joined, start])
    assert launches(wt.grad(x.sum(), start)) < 1200
    assert launches(scattered) <= 3 * 1200 + 1
    assert wt.assign(outputs_for([joined])).launch_count <= 1201
    assert (wt.arange(3).astype("int64") ** 2**62).shape == (3,)
