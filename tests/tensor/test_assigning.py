"""Fusion, dead work, temporaries, and assignments that overwrite what they read."""

import numpy as np
import pytest

import wholeprog as wp
import wholeprog.tensor as wt
from tests.support.tensor_cases import NUMPY
from tests.support.tensors import buffer, evaluate, launches, normal, outputs_for, run
from wholeprog.tensor.assigning import source


def tensor(name, *shape):
    return wt.asarray(buffer(name, normal(*shape, seed=sum(name.encode()))))


def values(x):
    return x._view.declaration.contents


def temporary_bytes(schedule):
    storages = wp.Plan(schedule).realize("sm_86").description.storages
    return sum(each.size for each in storages if each.name == "<temporaries>")


def temporaries(*tensors):
    return temporary_bytes(wt.assign(outputs_for(tensors)))


def test_a_chain_of_elementwise_operations_and_gathers_is_one_kernel():
    x, row, picks = tensor("x", 9, 5), tensor("row", 5), np.array([8, 0, 8, 3], np.int32)
    chosen = wt.exp(x)[wt.asarray(buffer("picks", picks))] * wt.tanh(row)
    result = wt.pad(chosen * wt.sigmoid(chosen), ((1, 0), (0, -1))).T + wt.arange(5)
    assert launches(result) == 1
    assert temporaries(result) == 0

    chosen = np.exp(values(x))[picks] * np.tanh(values(row))
    expected = np.pad(chosen / (1 + np.exp(-chosen)), ((1, 0), (0, 0)))[:, :-1].T + np.arange(5)
    np.testing.assert_allclose(evaluate(result)[0], expected, rtol=1e-5, atol=1e-6)


def test_results_that_share_work_or_memory_share_a_kernel():
    x = tensor("x", 6, 6)
    shared = wt.exp(x)
    assert launches(shared, shared + 1, shared * 2) == 1
    assert launches(*(x @ x)[:3]) == 2


def test_dead_work_is_dropped():
    x, unused = tensor("x", 6, 6), tensor("unused", 6, 6)
    loss = (x @ unused + x * x).sum()
    by_x, _ = wt.grad((x * x).sum() + wt.stop_gradient(loss), [x, unused])
    assert launches(by_x) == 1


def test_a_buffer_that_only_dead_work_reads_can_still_be_set():
    x, out = wp.Buffer("x", np.float32, 3, init=None), wp.Buffer("out", np.float32, 3)
    assert run(wt.assign({out: wt.grad(wt.sum(x), x)}), {"x": [4, 5, 6]})["out"].tolist() == [1, 1, 1]


def test_a_long_chain_needs_two_temporaries():
    expected = weights = normal(8, 8) / 2
    x = w = wt.asarray(buffer("w", weights))
    for _ in range(20):
        x, expected = wt.tanh(x @ w), np.tanh(expected @ weights)
    assert temporaries(x) == 2 * 8 * 8 * 4
    np.testing.assert_allclose(evaluate(x, check=True)[0], expected, atol=1e-5)


def test_assignments_share_their_temporaries():
    x, w = wp.Buffer("x", np.float32, (512, 512)), wp.Buffer("w", np.float32, (512, 512))
    steps = [wt.assign({x: wt.softmax(wt.matmul(x, w)) @ w}) for _ in range(24)]
    assert temporary_bytes(wp.sequence(steps)) == temporary_bytes(steps[0]) == 2 * x.nbytes
    chain = wt.asarray(x)
    for _ in range(10):
        chain = chain @ w
    step = wt.assign({x: chain})
    assert temporary_bytes(step + step) == 2 * x.nbytes


def test_graph_dispatch_needs_no_other_promise():
    x = tensor("x", 4, 40, 40)
    rows = wp.sequence(wt.assign({x._view[n]: wt.tanh(x[n] @ x[n]).T + x[n].sum(0)}) for n in range(4))
    found = wp.run(wp.Plan(rows).realize("sm_86", dispatch="graph"), check=True)["x"]
    expected = np.tanh(values(x) @ values(x)).swapaxes(1, 2) + values(x).sum(1, keepdims=True)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_transposes_slices_and_epilogues_of_a_product_launch_nothing():
    a, b, bias = tensor("a", 7, 5), tensor("b", 3, 7), tensor("bias", 2, 3)
    product = a.T @ b.T + bias[1]
    assert launches(wt.gelu(product)) == 1
    assert launches(wt.gelu(product), product) == 2
    assert launches(wt.softmax(product[1:3])) == 2
    assert launches(wt.einsum("ij,jk", a.T, b.T)) == 1


def test_pieces_are_computed_where_they_are_joined():
    a, b = tensor("a", 3, 4), tensor("b", 5, 4)
    joined = wt.concatenate([a + 1, b + 1])
    assert (launches(joined), temporaries(joined)) == (2, 0)


def test_updates_happen_in_place_where_that_is_safe():
    table, rows = buffer("table", normal(5, 4)), buffer("rows", np.array([1, 1, 4], np.int32))
    assert wt.assign({table: wt.asarray(table) + 1}).launch_count == 1
    assert wt.assign({table[2]: wt.asarray(table)[2] + wt.asarray(table)[3]}).launch_count == 1
    assert wt.assign({table: wt.scatter_add(table, rows, buffer("addends", normal(3, 4)))}).launch_count == 1
    assert wt.assign({table: table}).launch_count == 0


OVERWRITES = {
    "swap": lambda m, a, b: (b, a),
    "transpose": lambda m, a, b: (a.T + 1, a + 1),
    "shift": lambda m, a, b: (m.concatenate([a[-1:], a[:-1]]), b),
    "product": lambda m, a, b: (a @ b, b @ a),
    "broadcast": lambda m, a, b: (a + a[0], m.flip(a)),
}


@pytest.mark.parametrize("name", OVERWRITES)
def test_every_tensor_reads_the_buffers_as_they_were(name):
    a, b = tensor("a", 20, 20), tensor("b", 20, 20)
    result = run(wt.assign(dict(zip((a, b), OVERWRITES[name](wt, a, b), strict=True))), check=True)
    for found, expected in zip("ab", OVERWRITES[name](np, values(a), values(b)), strict=True):
        np.testing.assert_allclose(result[found], expected, atol=1e-5)


def test_a_chain_too_long_for_one_kernel_is_cut():
    x = wt.asarray(buffer("x", np.arange(40, dtype=np.int32)))
    for step in range(3000):
        x = x + step
    assert 10 < launches(x) < 60
    assert evaluate(x)[0].tolist() == [first + sum(range(3000)) for first in range(40)]


def test_repeated_stencils_are_not_recomputed_without_limit():
    x = wt.arange(100)
    for _ in range(40):
        x = x[1:] + x[:-1]
    expected = np.arange(100, dtype=np.int32)
    for _ in range(40):
        expected = expected[1:] + expected[:-1]
    assert launches(x) <= 20
    np.testing.assert_array_equal(evaluate(x)[0], expected)


def test_one_compiled_kernel_serves_every_shape_value_and_name(monkeypatch):
    texts = []
    compiled = source._compiled
    monkeypatch.setattr(source, "_compiled", lambda text, name: texts.append(text) or compiled(text, name))
    hostile = 'x"); */ #error \\ <b>'
    for name, rows, columns, factor in [("x", 3, 5, 2.0), (hostile, 700, 33, -0.5)]:
        x, row = tensor(name, rows, columns), tensor("row", columns)
        np.testing.assert_array_equal(
            evaluate(x * factor + row)[0], values(x) * np.float32(factor) + values(row)
        )
    assert len(texts) == 2
    assert texts[0] == texts[1]


def test_launches_carry_the_names_under_which_they_were_recorded():
    x, w = tensor("x", 6, 6), tensor("w", 6, 6)
    with wt.named("net"):
        with wt.named('"dense" */ <é>'):
            product = x @ w
        loss = wt.softmax(product).max()
    image = wp.Plan(wt.assign(outputs_for([loss, wt.grad(loss, w), x.max()]))).realize("sm_86")
    *names, unnamed = (image.description.label_of(n).source for n in range(image.launch_count))
    assert list(dict.fromkeys(names)) == [
        'net/"dense" */ <é>',
        "net",
        "net/gradient",
        'net/"dense" */ <é>/gradient',
    ]
    assert unnamed.startswith("reduce")


def test_the_same_recording_gives_the_same_image():
    def image():
        x, w = tensor("x", 6, 6), tensor("w", 6, 6)
        gradients = wt.grad(wt.softmax(wt.tanh(x @ w) * x).max(), [x, w])
        made = wp.Plan(wt.assign(outputs_for(gradients))).realize("sm_86")
        return bytes(made.program), bytes(made.qmd)

    assert image() == image()


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 641, 65537, 2**30 + 1, 2_000_000_000])
def test_division_by_multiplying_is_exact_up_to_the_largest_tensor(divisor):
    _, magic, shift = np.frombuffer(source._divisor(divisor), "<u4").astype(np.uint64)
    multiples = np.random.default_rng(0).integers(0, 2**31 // divisor + 1, 1000) * divisor
    positions = np.clip([multiples - 1, multiples], 0, 2**31 - 1).astype(np.uint64)
    np.testing.assert_array_equal(
        ((positions * magic >> 32) + positions) % 2**32 >> shift, positions // divisor
    )


# Each makes a (6, 6) array of int32 from two. Integers wrap, so results must match exactly.
MOVES = [
    lambda m, a, b: a + b,
    lambda m, a, b: a * b - 3,
    lambda m, a, b: m.where(a > b, a, b + 1),
    lambda m, a, b: a.T,
    lambda m, a, b: m.flip(a, 0),
    lambda m, a, b: a[2] + b,
    lambda m, a, b: a[:, 1:2] * b[3, 4] + b,
    lambda m, a, b: m.pad(a[1:, :-2], ((0, 1), (2, 0))),
    lambda m, a, b: m.concatenate([a[:2], b[1:5]]),
    lambda m, a, b: a[b[0] % 6],
    lambda m, a, b: a.reshape(-1)[b % 36],
    lambda m, a, b: a @ b,
    lambda m, a, b: a @ b + a[1],
    lambda m, a, b: b - a.sum(1, keepdims=True),
    lambda m, a, b: b * a.max(0) + a.min(),
    lambda m, a, b: a.sum(1) - (b * b).max(1, keepdims=True),
    lambda m, a, b: m.concatenate([a[:, :2], b[:, 1:5]], 1),
    lambda m, a, b: m.cumsum(a.reshape(-1)[6:30].reshape(4, 6), 1)[np.array([0, 3, 1, 1, 2, 0])],
    lambda m, a, b: m.scatter_add(a, b[1] % 6, b),
    lambda m, a, b: m.broadcast_to(m.arange(6), (6, 6)),
]


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.long] * (n >= 4)) for n in range(120)])
def test_random_graphs_that_overwrite_their_inputs(seed):
    random = np.random.default_rng(seed)
    before = random.integers(-9, 9, (6, 6, 6), np.int32)
    memory = buffer("memory", before)
    ours, theirs = list(wt.asarray(memory)[:3]), list(before[:3])
    for _ in range(random.integers(3, 25)):
        move = MOVES[random.integers(len(MOVES))]
        first, second = np.maximum(len(ours) - random.geometric(0.3, 2), 0)
        ours.append(move(wt, ours[first], ours[second]))
        theirs.append(move(NUMPY, theirs[first], theirs[second]).astype(np.int32))

    chosen = dict(
        zip(random.permutation(6).tolist(), [-1, *random.integers(len(ours), size=3)], strict=False)
    )
    expected = before.copy()
    for row, position in chosen.items():
        expected[row] = theirs[position]
    schedule = wt.assign({memory[row]: ours[position] for row, position in chosen.items()})
    np.testing.assert_array_equal(run(schedule, check=True)["memory"], expected)
