"""A mistake is refused when it is recorded, by a message that names the operation and the shapes."""

import numpy as np
import pytest

import wholeprog as wp
import wholeprog.tensor as wt

A, B = wp.Buffer("a", np.float32, (3, 4)), wp.Buffer("b", np.float32, (5, 2))
LABELS, LOSSES = wp.Buffer("labels", np.int32, 7), wp.Buffer("losses", np.float32, 9)
a, b, labels = map(wt.asarray, (A, B, LABELS))
BOTH = ["(3, 4)", "(5, 2)"]


def total(_):
    return a.sum()


REFUSALS = [
    (lambda: a + b, ["add", *BOTH]),
    (lambda: a * B, ["multiply", *BOTH]),
    (lambda: a < b, ["less", *BOTH]),
    (lambda: a**b, ["power", *BOTH]),
    (lambda: wt.maximum(a, b), ["maximum", *BOTH]),
    (lambda: wt.clip(a, b), ["clip", *BOTH]),
    (lambda: wt.where(a > 0, b, 0), ["where", *BOTH]),
    (lambda: a @ b, ["matmul", *BOTH]),
    (lambda: wt.ones((2, 3, 4)) @ wt.ones((5, 4, 3)), ["matmul", "(2, 3, 4)", "(5, 4, 3)"]),
    (lambda: a @ 2, ["matmul", "(3, 4)", "()"]),
    (lambda: wt.einsum("ij,jk", a, b), ["einsum", *BOTH, "j is both 4 and 5"]),
    (lambda: wt.einsum("ijk", a), ["einsum", "(3, 4)"]),
    (lambda: wt.einsum("ii", a), ["einsum", "(3, 4)"]),
    (lambda: wt.einsum("ii", a[:1]), ["einsum", "(1, 4)"]),
    (lambda: wt.concatenate([a, b]), ["concatenate", *BOTH]),
    (lambda: wt.concatenate([]), ["concatenate"]),
    (lambda: wt.stack([a, b]), ["stack", *BOTH]),
    (lambda: a.reshape(5, 2), ["reshape", *BOTH]),
    (lambda: wt.broadcast_to(a, (5, 2)), ["broadcast_to", *BOTH]),
    (lambda: a.transpose(0, 0), ["transpose", "twice"]),
    (lambda: a.sum(2), ["sum", "(3, 4)", "axis 2"]),
    (lambda: a[:0].max(), ["max", "(0, 4)"]),
    (lambda: wt.pad(a, -2), ["pad", "(3, 4)", "(-1, 0)"]),
    (lambda: wt.pad(a, [1, 2, 3]), ["pad", "(3, 4)"]),
    (lambda: wt.layer_norm(a, b), ["layer_norm", *BOTH]),
    (lambda: wt.attention(a, b, b), ["attention", *BOTH]),
    (lambda: wt.attention(a, a, b), ["attention", *BOTH]),
    (lambda: wt.attention(a, a, a, length=4), ["attention", "length is 4", "3"]),
    (lambda: wt.attention(*[wt.ones((2, 300))] * 3), ["attention", "300", "256"]),
    (lambda: wt.cross_entropy(a, labels), ["cross_entropy", "(3, 4)", "(7,)"]),
    (lambda: wt.cross_entropy(a, [0, 4, 1]), ["cross_entropy", "index 4"]),
    (lambda: wt.cross_entropy(a, [0, -1, 1]), ["cross_entropy", "label -1"]),
    (lambda: wt.gelu(a, approximate="none"), ["gelu", "'none'", "True or False"]),
    (lambda: wt.attention(a, a, a, causal=a > 0), ["attention", "causal", "True or False"]),
    (lambda: wt.scatter_add(a, labels, b), ["scatter_add", "(5, 2)", "(7, 4)"]),
    (lambda: wt.scatter_add(a, 3, 1.0), ["scatter_add", "index 3", "3 elements"]),
    (lambda: a[3], ["(3, 4)", "index 3", "3 elements"]),
    (lambda: a[:, [0, -5]], ["(3, 4)", "index -5", "4 elements"]),
    (lambda: wt.take(a, 12), ["take", "index 12"]),
    (lambda: a[0, 0, 0], ["(3, 4)", "3 indices"]),
    (lambda: a[[0, 1], [0, 1, 2]], ["(2,)", "(3,)"]),
    (lambda: a[a > 0], ["bool", "where"]),
    (lambda: a[True], ["bool"]),
    (lambda: a[1.0], ["float"]),
    (lambda: a[::0], ["step"]),
    (lambda: a[labels:], ["slice"]),
    (lambda: a["row"], ["'row'"]),
    (lambda: wp.repeat(4, lambda i: a[i]), ["(3, 4)", "reaches 3"]),
    (lambda: wp.repeat(3, lambda i: a[i:]), ["constant length"]),
    (lambda: a + None, ["add", "None"]),
    (lambda: a + [a, a], ["add", "stack"]),  # noqa: RUF005
    (lambda: a & a, ["bitwise_and", "float32"]),
    (lambda: a << 1, ["left_shift", "float32"]),
    (lambda: labels**-1, ["power", "int32"]),
    (lambda: labels + 2**31, ["add", "2147483648"]),
    (lambda: labels.astype("uint64") + labels, ["add", "uint64", "int32"]),
    (lambda: a.astype(complex), ["complex128"]),
    (lambda: wt.zeros((2**16, 1)) + wt.zeros(2**16), ["4,294,967,296", "limit"]),
    (lambda: bool(a > 0), ["no value"]),
    (lambda: np.asarray(a), ["no value"]),
    (lambda: a.__setitem__(0, 1), ["never changes"]),
    (lambda: wt.grad(a[labels].sum(), labels), ["not differentiable"]),
    (lambda: wt.grad(labels.sum(), a), ["int32"]),
    (lambda: wt.grad(a.sum(), a[0]), ["grad", "not computed from"]),
    (lambda: wt.grad(a, a), ["(3, 4)", "seed"]),
    (lambda: wt.grad(a, a, b), ["grad", *BOTH]),
    (lambda: wt.grad(wt.sum(A.view(np.float16)), A), ["also read as"]),
    (lambda: wt.grad(wt.call(print, a).sum(), a), ["call of print", "no gradient"]),
    (lambda: wt.grad(wt.call(print, a, gradient=lambda *_: b).sum(), a), ["call of print", *BOTH]),
    (lambda: wt.assign({A: wt.call(lambda *_: None, b, shape=(3, 4))}), ["must return a schedule"]),
    (lambda: wt.assign({A: b}), ["assign to 'a'", *BOTH]),
    (lambda: wt.assign({LABELS: labels * 0.5}), ["int32", "float32", "astype"]),
    (lambda: wt.assign({LABELS: 0.5}), ["int32", "float32"]),
    (lambda: wt.assign({A: 0, A[1]: 1}), ["overlap"]),
    (lambda: wt.assign({a + 1: 0}), ["destination"]),
    (lambda: wt.assign(a), ["dict"]),
    (lambda: wt.train(lambda _: a, [A], wt.SGD(1), LOSSES), ["train", "(3, 4)"]),
    (lambda: wt.train(total, [LABELS], wt.SGD(1), LOSSES), ["floats"]),
    (lambda: wt.train(total, [A, A], wt.SGD(1), LOSSES), ["twice"]),
    (lambda: wt.train(total, [A], wt.SGD([1, 2]), LOSSES), ["9 steps", "(2,)"]),
    (lambda: wt.train(total, [A], wt.SGD(range(4)), LOSSES), ["9 steps", "(4,)"]),
    (lambda: wt.train(total, {"a": a + 1}, wt.SGD(1), LOSSES), ["a parameter is a buffer"]),
    (lambda: wt.train(total, A, wt.SGD(1), LOSSES), ["list or dict"]),
    (lambda: wt.train(total, [A], wt.SGD, LOSSES), ["optimizer"]),
    (lambda: wt.named(3), ["named", "3"]),
    (lambda: wt.SGD(-1), ["SGD", "-1"]),
    (lambda: wt.SGD("fast"), ["SGD", "'fast'"]),
    (lambda: wt.Adam(betas=(0.9, 1)), ["Adam", "betas[1] is 1"]),
]


@pytest.mark.parametrize(("mistake", "words"), REFUSALS, ids=[" ".join(words) for _, words in REFUSALS])
def test_refusal(mistake, words):
    with pytest.raises(wp.PlanError) as refusal:
        mistake()
    assert [word for word in words if word not in str(refusal.value)] == [], refusal.value
