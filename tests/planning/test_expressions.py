"""Index expressions and views against Python's own arithmetic and numpy's own indexing."""

import itertools
import operator
from functools import reduce
from math import prod

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import wholeprog as wp
from wholeprog import plan as typed

LOG = wp.Buffer("log", np.int64, 512)
VALUE_OFFSET = 0x168  # of record's second argument on sm_86
ENTRIES = [5, -3, 0, 2**40, 7, 1, -(2**33)]
OPERATORS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]

# A formula is a function of the indices and of a way to look a position up in ENTRIES.
leaves = st.one_of(
    st.integers(0, 2).map(lambda depth: lambda indices, _: indices[depth % len(indices)]),
    st.integers(0, 2).map(lambda depth: lambda indices, _: indices[depth % len(indices)]),
    st.sampled_from([2, 3, 1, -1, 4, -2, 7, 1000]).map(lambda number: lambda *_: number),
)
formulas = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.builds(
            lambda op, a, b: lambda *given: op(a(*given), b(*given)), st.sampled_from(OPERATORS), inner, inner
        ),
        st.builds(
            lambda op, a, n: lambda *given: op(a(*given), n),
            st.sampled_from(OPERATORS),
            inner,
            st.integers(2, 5),
        ),
        inner.map(lambda a: lambda indices, table: table[a(indices, table) % len(ENTRIES)]),
    ),
    max_leaves=6,
)


def nested(counts, body, indices=()):
    if not counts:
        return body(indices)
    return wp.repeat(counts[0], lambda i: nested(counts[1:], body, (*indices, i)))


@settings(max_examples=400)
@given(
    counts=st.lists(st.sampled_from([3, 2, 5, 1]), min_size=1, max_size=3), pair=st.tuples(formulas, formulas)
)
def test_every_launch_gets_the_value_that_python_computes(probes, counts, pair):
    def body(indices):
        values = (formula(indices, wp.table(ENTRIES)) for formula in pair)
        return wp.sequence(probes["record"].launch(LOG, value, grid=1, block=1) for value in values)

    try:
        expected = [formula(at, ENTRIES) for at in itertools.product(*map(range, counts)) for formula in pair]
    except ZeroDivisionError:
        with pytest.raises((wp.PlanError, ZeroDivisionError), match=r"zero|range|holds"):
            nested(counts, body)
        return
    if not all(-(2**63) <= value < 2**63 for value in expected):
        with pytest.raises(wp.PlanError, match=r"range|holds"):
            nested(counts, body)
        return
    image = wp.Plan(nested(counts, body)).realize("sm_86")
    assert image.parameter_words(VALUE_OFFSET).view(np.int64).tolist() == expected


@settings(max_examples=20)
@given(counts=st.lists(st.integers(2, 4), min_size=1, max_size=3), formula=formulas, chained=st.booleans())
def test_a_relocated_image_computes_the_same_results(probes, tmp_path_factory, counts, formula, chained):
    try:
        expected = [formula(at, ENTRIES) % 1009 for at in itertools.product(*map(range, counts))]
    except ZeroDivisionError:
        assume(False)
    schedule = nested(
        counts,
        lambda at: probes["record"].launch(LOG, formula(at, wp.table(ENTRIES)) % 1009, grid=1, block=1),
    )
    path = tmp_path_factory.mktemp("relocated") / "plan.wplan"
    wp.Plan(schedule).realize(
        "sm_121", wp.Layout(program_capacity=4096), "chained" if chained else None
    ).save(path)
    with wp.open_device("software") as device:
        programs = [device.load(wp.Image.load(path)) for _ in range(2)]
        assert programs[0]["log"].address != programs[1]["log"].address
        for program in programs:
            program.run()
        for program in programs:
            assert program["log"].get()[: 1 + prod(counts)].tolist() == [len(expected), *expected]


@pytest.mark.parametrize(
    "formula",
    [
        lambda i: 3 * i - 7,
        lambda i: i % 3 * 5 + i // 3,
        lambda i: (i + 1) % 2,
        lambda i: (6 * i + 4) // 2,
        lambda i: i % 4 + i % 5,
    ],
)
def test_what_a_delta_expresses_needs_no_table(probes, formula):
    plan = wp.Plan(wp.repeat(1000, lambda i: probes["record"].launch(LOG, formula(i), grid=1, block=1)))
    (repeat,) = plan.bind("sm_86").launches.parts
    assert not any(each.columns for each in repeat.iterations if isinstance(each, typed.Table))
    assert plan.realize("sm_86").parameter_words(VALUE_OFFSET).view(np.int64).tolist() == list(
        map(formula, range(1000))
    )


def test_one_argument_does_not_carry_into_its_neighbour(probes, target):
    out = wp.Buffer("out", np.int32, (4, 2))
    plan = wp.Plan(wp.repeat(4, lambda i: probes["store_pair"].launch(i - 2, 1 - i, out[i], grid=1, block=1)))
    assert wp.run(plan.realize(target))["out"].tolist() == [[-2, 1], [-1, 0], [0, -1], [1, -2]]


def test_floats_come_from_tables_and_from_indices(probes, target):
    out, rates = wp.Buffer("out", np.float32, (2, 3, 2)), np.geomspace(1, 1e-3, 6).reshape(2, 3)
    store, table = probes["store_float"].launch, wp.table(rates)
    schedule = nested(
        [2, 3],
        lambda at: (
            store(table[at], out[(*at, 0)], grid=1, block=1)
            + store(at[0] * 10 - at[1], out[(*at, 1)], grid=1, block=1)
        ),
    )
    found = wp.run(wp.Plan(schedule).realize(target))["out"]
    assert np.array_equal(found[..., 0], rates.astype(np.float32))
    assert found[..., 1].tolist() == [[0, -1, -2], [10, 9, 8]]


def test_one_launch_may_stand_in_several_places(probes):
    def body(i):
        launch = probes["record"].launch(LOG, i * i, grid=1, block=1)
        return launch + wp.repeat(2, lambda _: launch)

    image = wp.Plan(wp.repeat(3, body)).realize("sm_86")
    assert image.parameter_words(VALUE_OFFSET).tolist() == [0, 0, 0, 1, 1, 1, 4, 4, 4]


@pytest.mark.parametrize(
    "misuse",
    [
        bool,
        int,
        float,
        lambda i: i < 3,
        lambda i: i == 0,
        lambda i: i != 0,
        lambda i: [1, 2][i],
        range,
        lambda i: i / 2,
        lambda i: i * 0.5,
        lambda i: 2**i,
    ],
)
def test_an_index_has_no_one_value(misuse):
    with pytest.raises(wp.PlanError):
        wp.repeat(4, misuse)


@pytest.mark.parametrize(
    "misuse", [lambda i: i in {0, 1}, lambda i: {0: 1.0}.get(i + 1), lambda _: wp.Scalar("n", "int32") in {4}]
)
def test_an_expression_in_a_set_or_dict_gets_a_warning(misuse):
    with pytest.warns(wp.PlanWarning, match=r"matches no number.*id\(\)") as caught:
        wp.repeat(4, lambda i: (misuse(i), wp.sequence([]))[1])
    assert caught[0].filename == __file__


def squared_often(value, times):
    for _ in range(times):
        value = (value * value + 1) % 1009
    return value


def test_an_expression_may_reuse_its_parts(probes):
    """As a tree, this one has 2**400 leaves."""

    def body(i):
        value, twin = squared_often(i, 400), squared_often(i, 400)
        assert repr(value - twin) == "0" and len(repr(value)) < 1000
        return probes["record"].launch(LOG, value, grid=1, block=1)

    image = wp.Plan(wp.repeat(5, body)).realize("sm_86")
    assert image.parameter_words(VALUE_OFFSET).tolist() == [squared_often(i, 400) for i in range(5)]


@pytest.mark.parametrize(
    ("step", "message"),
    [(lambda e: (3 * e + 1) % 97, "more than 1,000 operations deep"), (lambda e: e * e, "8,192 bits")],
)
def test_an_expression_past_a_limit_is_refused(step, message):
    with pytest.raises(wp.PlanError, match=message):
        wp.repeat(100, lambda i: reduce(lambda value, _: step(value), range(5000), i))


def test_an_index_cannot_leave_its_repeat(probes):
    kept = []
    inside = wp.repeat(2, lambda i: kept.append(i) or wp.sequence([]))
    with pytest.raises(wp.PlanError, match="outside that repeat"):
        wp.Plan(inside + probes["record"].launch(LOG, kept[0], grid=1, block=1)).realize("sm_86")


bounds = st.one_of(st.none(), st.integers(-5, 5))
keys = st.lists(
    st.one_of(st.integers(-5, 5), st.builds(slice, bounds, bounds, st.sampled_from([None, None, 1, 2]))),
    max_size=4,
)


@settings(max_examples=300)
@given(key=keys.map(tuple))
def test_a_view_is_numpys_or_is_refused(key):
    array, buffer = np.arange(60, dtype=np.int16).reshape(4, 5, 3), wp.Buffer("x", np.int16, (4, 5, 3))
    try:
        view = buffer[key]
    except wp.PlanError as error:
        if "not contiguous" in str(error) and "step" not in str(error):
            try:
                assert not array[key].flags.c_contiguous or not array[key].size
            except IndexError:
                return
        return
    assert view.shape == array[key].shape
    assert np.array_equal(array.reshape(-1)[view.offset // 2 :][: view.size], array[key].reshape(-1))


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (lambda x, i: x[i + 1], "index 0 of buffer 'x' reaches 12, and the range is 0 to 11"),
        (lambda x, i: x[i - 1], "reaches -1"),
        (lambda x, i: x[0, i], "index 1 of buffer 'x' reaches 11, and the range is 0 to 7"),
        (lambda x, i: x[i * i // 10], "reaches 12"),
        (lambda x, i: x[i : i + 2], "reaches 11, and the range is 0 to 10"),
        (lambda x, i: x[0:i], "shape must be constant"),
        (lambda x, i: x[:, 1], "not contiguous"),
        (lambda x, i: x[::2], "not contiguous"),
        (lambda x, i: x[wp.table(range(11))[i]], "index 0 of a table reaches 11"),
        (lambda x, i: x[4 // i], "divides by zero"),
        (lambda x, i: x[wp.Scalar("p", "float32") % 2], "only integer scalars"),
        (lambda x, i: x[wp.Scalar("p", "float32")], "only integer scalars"),
        (lambda x, i: x[1.0], "must be an integer"),
        (lambda x, i: x[0, 0, 0], "has 2 dimensions"),
    ],
)
def test_an_index_that_leaves_its_buffer_is_refused_where_it_is_written(index, message):
    with pytest.raises(wp.PlanError, match=message):
        wp.repeat(12, lambda i: index(wp.Buffer("x", np.float32, (12, 8)), i))


def test_ranges_are_exact_not_estimates():
    x = wp.Buffer("x", np.float32, 4)
    assert wp.repeat(8, lambda i: wp.declare(x[i - i // 4 * 4], x[(i * i) % 8 // 2])).launch_count == 0


def test_overlap_is_decided_over_every_pass():
    x, found = wp.Buffer("x", np.float32, (8, 4)), []

    def body(i):
        pairs = [(i, i), (i, i + 1), (i % 2, (i + 1) % 2), (i, 6 - i), (i, 7)]
        found.extend(x[a].may_overlap(x[b]) for a, b in pairs)
        found.extend([x[i].alignment, x[i, 1:].alignment, x[0].alignment])
        return wp.sequence([])

    wp.repeat(7, body)
    assert found == [True, False, False, True, False, 16, 4, 256]
