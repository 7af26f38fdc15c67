"""What the manual promises beyond each family's plain answer."""

import itertools

import numpy as np
import pytest
import scipy.special

import wholeprog as wp
from tests.support.catalog import Case, Out, holding, normal, run
from tests.support.catalog.cases import attended, resampled
from wholeprog import kernels

F32, I32 = np.dtype(np.float32), np.dtype(np.int32)


def test_layers_compose_with_repeat_and_run_in_place(device):
    weights, start = normal(3, 72, 72) / 8, normal(40, 72)
    w, x, hidden = holding("w", weights), holding("x", start), wp.scratch(F32, (40, 72))

    def layer(i):
        return kernels.matmul(x, w[i], hidden, activation="relu") + kernels.add(x, hidden, x, in_place=True)

    result = run(wp.repeat(3, layer) + kernels.softmax(x, x, in_place=True), device)
    for each in weights:
        start = start + np.maximum(start @ each, 0)
    np.testing.assert_allclose(result["x"], scipy.special.softmax(start, 1), atol=1e-5)


def test_a_pipeline_resets_its_scratch_on_every_pass(one_device):
    data = np.random.default_rng(8).integers(0, 100, (3, 4100), I32)
    x, out = holding("x", data), wp.Buffer("out", I32, data.shape)
    result = run(wp.repeat(3, lambda i: kernels.prefix_sum(x[i], out[i])), one_device)
    np.testing.assert_array_equal(result["out"], data.cumsum(1))


def test_rows_and_queries_that_vary_at_run_time(one_device):
    x, count = normal(3, 40, 64), wp.Scalar("count", np.int64)
    q, k, v = holding("x", x)
    normed, attending, decoding = wp.Buffer("out", F32, x.shape, init=7)
    steps = kernels.softmax(q, normed, rows=count) + kernels.attention(q, k, v, attending, queries=count)
    steps += kernels.attention(q, k, v, decoding, queries=count, using="rows")
    whole = np.stack([scipy.special.softmax(x[0], 1), *[attended(*x[:, None])[0]] * 2])
    for used in (33, 0, -1, 2**40):
        expected = np.where(np.arange(40)[:, None] < used, whole, 7)
        np.testing.assert_allclose(run(steps, one_device, count=used)["out"], expected, atol=1e-5)


def test_an_empty_call_launches_nothing_and_keeps_its_buffers(one_device):
    schedule = kernels.sort(wp.Buffer("keys", F32, 0), wp.Buffer("out", F32, 0))
    assert schedule.launch_count == 0
    assert run(schedule, one_device, keys=[])["out"].shape == (0,)


def test_decoding_reads_only_the_filled_part_of_a_cache(device):
    query, cache = normal(1, 3, 64), normal(2, 50, 3, 64, seed=9)
    stored, out = wp.Buffer("cache", F32, cache.shape), wp.Buffer("out", F32, query.shape)
    length = wp.Scalar("length", I32)
    step = kernels.attention(holding("q", query), stored[0], stored[1], out, length=length, heads_first=False)
    with device.load(wp.Plan(step).realize(device.target)) as program:
        for filled in (1, 33, 50, 0, -5, 2**31 - 1):  # one outside the cache is clamped
            valid = np.arange(50) < filled
            program.update({"cache": np.where(valid[:, None, None], cache, np.nan), "length": filled})
            program.run()
            expected = attended(*(each.swapaxes(0, 1) for each in (query, *cache[:, valid])))
            np.testing.assert_allclose(program["out"].get()[0], expected[:, 0], atol=1e-5)


@pytest.mark.parametrize("dtype", [np.int32, pytest.param(np.int64, marks=pytest.mark.long)])
def test_extreme_indices_touch_nothing(dtype, device):
    limits = np.iinfo(dtype)
    indices = np.array([limits.min, limits.max, -1, 3, limits.max // 2 + 2, limits.min + 1, 1], dtype)
    table, values = normal(3, 8), normal(7, 8)
    gathered, written = np.zeros_like(values), table.copy()
    gathered[-1], written[1] = table[1], values[-1]
    Case(table, indices, Out(F32, gathered)).verify(kernels.gather, device)
    Case(values, indices, Out(F32, written, table)).verify(kernels.scatter, device)
    written[1] += table[1]
    Case(values, indices, Out(F32, written, table)).verify(kernels.scatter_add, device)
    Case(indices, Out(I32, np.array([0, 1, 0]))).verify(kernels.histogram, device)


def test_wild_offsets_touch_nothing(device):
    values, offsets = np.arange(1, 7, dtype=F32), np.array([0, 2, 1, 2**31 - 1, 3, -1, -(2**31), 6], I32)
    sums = Out(F32, np.array([3, 0, 20, 0, 15, 0, 0]))
    Case(values, offsets, sums).verify(kernels.segment_sum, device, using="warp")
    Case(offsets, np.zeros(6, I32), values, np.ones(1, F32), sums).verify(
        kernels.spmv_csr, device, using="warp"
    )
    rows = np.array([0, -1, 2, 2**31 - 1, 1, 1], I32)
    Case(rows, np.zeros(6, I32), values, np.ones(1, F32), Out(F32, np.array([1, 11]))).verify(
        kernels.spmv_coo, device
    )


def test_a_matrix_that_fails_is_nan_and_spoils_no_other(device):
    good = np.diag(np.full(7, 4, F32))
    a = np.stack([good, good * (np.arange(7) != 2), np.full_like(good, np.nan), good])
    info = Out(I32, np.array([0, 3, 1, 0]))
    for function, answer in ((kernels.cholesky, good / 2), (kernels.inverse, good / 16)):
        expected = np.stack([answer, answer * np.nan, answer * np.nan, answer])
        Case(a, Out(F32, expected), info=info, ulps=0).verify(function, device)


def test_half_precision_accumulates_in_single(one_device):
    ones = np.ones(4096, np.float16)  # a float16 total would stop at 2,048
    total = Out(ones.dtype, np.array([4096]), np.zeros(1, np.float16))
    Case(ones, total).verify(kernels.sum, one_device)
    Case(ones, np.zeros(4096, I32), total).verify(kernels.scatter_add, one_device)


def test_layer_norm_does_not_cancel(one_device):
    x = np.tile(np.array([4096.5, 4095.5], F32), (3, 36))
    Case(x, Out(F32, np.sign(x - 4096)), epsilon=0, ulps=4).verify(kernels.layer_norm, one_device)


@pytest.mark.parametrize(("columns", "using"), [(1000, "warp"), (3000, "block"), (30_012, "streaming")])
def test_layer_norm_of_a_constant_row_is_zero(columns, using, one_device):
    x = np.repeat(np.array([[1234], [40000.1], [-1000000.3], [1e-30], [3e38]], F32), columns, 1)
    Case(x, Out(F32, np.zeros(x.shape)), ulps=0).verify(kernels.layer_norm, one_device, using=using)


def test_layer_norm_resolves_rows_that_differ_in_their_last_bit(one_device):
    x = np.float32(1e6) + np.random.default_rng(8).integers(0, 2, (3, 1000)).astype(F32) / 16
    centred = x - x.mean(1, float, keepdims=True)
    expected = centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5)
    Case(x, Out(F32, expected), ulps=256).verify(kernels.layer_norm, one_device, using="warp")


def test_a_histogram_takes_its_range_from_scalars_or_from_memory(one_device):
    x, low = normal(3000), wp.Scalar("low", F32)
    values, limits = holding("x", x), wp.Buffer("limits", F32, 2)
    by_memory, by_scalar = wp.Buffer("counts", I32, (2, 37))
    steps = kernels.amin(values, limits[0]) + kernels.amax(values, limits[1])
    steps += kernels.histogram(values, by_memory, range=limits) + kernels.histogram(
        values, by_scalar, range=(low, 2)
    )
    for start, expected in {
        -1.25: np.histogram(x, 37, (-1.25, 2))[0],
        2: np.histogram(x, 37, (2, 2))[0],
        3: 0,
    }.items():
        counts = run(steps, one_device, low=start)["counts"]
        np.testing.assert_array_equal(counts[0], np.histogram(x, 37, (float(x.min()), float(x.max())))[0])
        np.testing.assert_array_equal(counts[1], expected)


def test_sampling_rows_with_no_distribution_and_draws_at_the_ends(one_device):
    inf, nan = np.inf, np.nan
    logits = np.array([[0, nan, inf, nan], [0, 1, inf, inf], [-inf] * 4, *[[-inf, 2, 2, -inf]] * 4], F32)
    uniform = np.array([0.5, 0.9, 0.5, 0, 1, nan, 0.5], F32)
    Case(logits, uniform, Out(I32, np.array([1, 2, 0, 1, 2, 1, 2]))).verify(kernels.sample, one_device)


def test_numpy_numbers_need_not_have_the_kernels_types(one_device):
    q, k, v = normal(3, 1, 3, 64)
    expected = attended(q, k, v, scale=0.5, length=2)
    options = {"scale": np.float64(0.5), "length": np.int64(2)}
    Case(q[0], k[0], v[0], Out(F32, expected[0]), ulps=32, **options).verify(kernels.attention, one_device)


def test_axes_may_be_an_array(one_device):
    x, axes = normal(2, 3, 4), np.argsort([2, 0, 1])
    Case(x, Out(F32, x.transpose(axes))).verify(kernels.transpose, one_device, axes=axes)
    Case(x, Out(F32, x.max((1, 2)))).verify(kernels.amax, one_device, axis=axes[:2])


def test_extremes_propagate_nan(one_device):
    x = np.array([[1, np.nan, 3, 0], [-np.inf] * 4], F32)
    Case(x, Out(F32, x.max(1)), axis=1, ulps=0).verify(kernels.amax, one_device)


def test_resizing_by_any_factor_rounds_to_nearest(one_device):
    image = np.random.default_rng(8).integers(0, 256, (1, 23, 41, 4), np.uint8)
    result = run(
        kernels.resize(holding("image", image), wp.Buffer("out", np.uint8, (1, 37, 19, 4))), one_device
    )
    assert np.abs(result["out"] - resampled(image, 37, 19)).max() < 0.501


@pytest.mark.long
def test_every_permutation_and_every_set_of_axes(device):
    x = np.random.default_rng(8).integers(0, 100, (3, 34, 1, 5, 12), I32)
    for axes in itertools.permutations(range(x.ndim)):
        Case(x, Out(I32, x.transpose(axes)), axes=axes).verify(kernels.transpose, device)
    for count in range(x.ndim + 1):
        for axes in itertools.combinations(range(x.ndim), count):
            Case(x, Out(I32, x.sum(axes, keepdims=count % 2)), axis=axes).verify(kernels.sum, device)


@pytest.mark.long
@pytest.mark.parametrize("cores", ["1", "2"])
def test_a_floating_point_scan_adds_its_tiles_in_order(cores, monkeypatch):
    """However blocks race, each tile starts from the serial sum of the totals before it."""
    monkeypatch.setenv("WHOLEPROG_CORES", cores)
    x = np.zeros((300, 4096), F32)
    x[:, 0] = normal(300) * 10.0 ** np.random.default_rng(8).integers(-3, 4, 300)
    with wp.open_device("software", "sm_86") as device:
        Case(x, Out(F32, x.cumsum().reshape(x.shape))).verify(kernels.prefix_sum, device)
