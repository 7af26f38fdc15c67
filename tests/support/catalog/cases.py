"""For every operation, a call of any dtype and shape with numpy's or SciPy's answer, and the shapes to try.

A shape is what `kernels.select` takes. The first is the quick suite's. The rest cover 0, 1, odd sizes, one
past each block, whole packs, and large. `flavour` counts through an operation's options.
"""

import itertools
from functools import partial

import ml_dtypes
import numpy as np
import scipy.ndimage
import scipy.sparse
import scipy.special

from tests.support.catalog import Case, Out, junk, windows
from tests.support.catalog.generators import GENERATORS
from wholeprog.dtypes import is_float
from wholeprog.kernels.dtypes import BF16, F16, wide

CASES = {}
SHAPES = {}
SIZES = [(4100,), (0,), (1,), (7,), (257,), (1025,), (2049,), (4097,), (100_003,)]
INDEX_DTYPES = (np.int32, np.int64, np.uint32, np.uint64)


def case(names, shapes):
    def register(function):
        for name in names.split():
            CASES[name], SHAPES[name] = function, shapes
        return function

    return register


def case_for(operation, dtype, shape, flavour=0):
    return CASES[operation](operation, Draw(dtype), flavour, *shape)


def usual_dtype(operation):
    return np.dtype(np.uint8 if operation in ("blur", "resize", "block_scaled_matmul") else np.float32)


def usual_case(operation):
    return case_for(operation, usual_dtype(operation), SHAPES[operation][0])


class Draw:
    """Random arrays of one dtype. Integers span their range, so that sums wrap."""

    def __init__(self, dtype):
        self.dtype, self.rng = np.dtype(dtype), np.random.default_rng(8)
        self.floating = is_float(self.dtype)

    def __call__(self, *shape):
        if self.floating:
            return self.rng.standard_normal(shape).astype(self.dtype)
        return self.bits(self.dtype, *shape)

    def bits(self, dtype, *shape):
        if dtype == np.bool:
            return self.rng.random(shape) < 0.5
        return (
            self.rng.integers(0, 256, (*shape, np.dtype(dtype).itemsize), np.uint8).view(dtype).reshape(shape)
        )

    def indices(self, flavour, rows, *shape):
        """With a few on either side of the range."""
        return self.rng.integers(-2, rows + 2, shape).astype(pick(INDEX_DTYPES, flavour))

    def out(self, expected, initial=None):
        return Out(self.dtype, np.asarray(expected), initial)


def pick(choices, flavour):
    return choices[flavour % len(choices)]


def exact(array):
    return array.astype(float) if is_float(array.dtype) else array


ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * scipy.special.ndtr(x),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: x * scipy.special.expit(x),
    "relu6": lambda x: np.clip(x, 0, 6),
    "sigmoid": scipy.special.expit,
    "tanh": np.tanh,
    "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
}


def activation_for(draw, flavour):
    names = ["gelu_tanh", None, "relu", "gelu", "silu", "relu6", "hardswish", "sigmoid", "tanh"]
    return pick(names, flavour) if draw.floating else None


MIXED_FLAVOURS = (21, 22)


def factors(draw, flavour, *shapes):
    """Beside a 16-bit factor, one may be float32."""
    widened = MIXED_FLAVOURS.index(flavour) if flavour in MIXED_FLAVOURS else None
    return [
        draw(*shape).astype(wide(draw.dtype) if at == widened else draw.dtype)
        for at, shape in enumerate(shapes)
    ]


def epilogue(draw, flavour, product):
    """Options that follow a product, and the result after them."""
    options = {"activation": activation_for(draw, flavour)}
    if flavour % 3 != 2:
        options["bias"] = draw(product.shape[-1]).astype(wide(draw.dtype) if flavour == 6 else draw.dtype)
    if flavour in (3, 5, 6, 22):
        options["residual"] = draw(*product.shape).astype(wide(draw.dtype) if flavour == 5 else draw.dtype)
    if (
        flavour in (4, 7, 8) and draw.floating
    ):  # which also keeps a long sum from swamping a bounded activation
        options["scale"] = 0.125
    terms = (exact(options[name]) for name in ("bias", "residual") if name in options)
    expected = ACTIVATIONS[options["activation"]](sum(terms, product * options.get("scale", 1)))
    return options, Out(wide(draw.dtype) if flavour in (4, 5, 21) else draw.dtype, expected)


@case("add multiply", SIZES)
def arithmetic(name, draw, flavour, size):
    a, b = draw(size), draw(size)
    return Case(a, b, draw.out(getattr(np, name)(a, b)))


@case("relu gelu silu reglu geglu swiglu", SIZES)
def activation(name, draw, flavour, size):
    plain = {"reglu": "relu", "geglu": "gelu", "swiglu": "silu"}.get(name, name)
    options = {"approximate": flavour % 2 == 1} if plain == "gelu" else {}
    gate, values = 3 * draw(size), [] if name == plain else [draw(size)]
    expected = ACTIVATIONS[plain + "_tanh" * options.get("approximate", False)](exact(gate))
    return Case(gate, *values, draw.out(expected * np.prod(values, 0)), ulps=4, **options)


@case("fill", SIZES)
def filling(name, draw, flavour, size):
    value = draw(1)[0].item()
    return Case(draw.out(np.full(size, value)), value)


@case("copy", SIZES)
def copying(name, draw, flavour, size):
    x = draw(size)
    return Case(x, draw.out(x))


MATRICES = [
    (37, 72),
    (0, 8),
    (8, 0),
    (1, 1),
    (7, 5),
    (9, 257),
    (33, 1025),
    (3, 4104),
    (1031, 264),
    (2, 30_011),
]


@case("bias_activation", MATRICES)
def biased(name, draw, flavour, rows, columns):
    x = draw(rows, columns)
    bias, name = draw(columns), activation_for(draw, flavour)
    return Case(x, bias, draw.out(ACTIVATIONS[name](exact(x) + exact(bias))), ulps=4, activation=name)


@case("outer", MATRICES)
def outer(name, draw, flavour, m, n):
    a, b = draw(m), draw(n)
    return Case(a, b, draw.out(np.outer(a, b)))


ROWS = [
    (17_000, 2),
    (0, 3),
    (5, 0),
    (1, 1),
    (7, 9),
    (33, 1),
    (257, 3),
    (1025, 9),
    (2048, 5),
    (4097, 2),
    (300_007, 1),
]
LINES = [(*shape, 1) for shape in ROWS] + [
    (301, 2, 12),
    (0, 2, 3),
    (1, 1, 2),
    (9, 3, 33),
    (129, 1, 264),
    (5003, 1, 3),
]


@case("sum amax amin", LINES)
def reduction(name, draw, flavour, length, outer, inner):
    x = draw(outer, length or int(name != "sum"), inner)
    return Case(x, draw.out(getattr(np, name)(exact(x), 1)), axis=1, ulps=200 if name == "sum" else None)


@case("dot", ROWS)
def dot(name, draw, flavour, length, rows):
    a, b = draw(rows, length), draw(rows, length)
    # Rounding errors add up as a random walk, and one warp may take a whole row.
    return Case(a, b, draw.out(np.vecdot(exact(a), exact(b))), ulps=200 + length**0.5)


@case("prefix_sum", LINES)
def prefix_sum(name, draw, flavour, length, outer, inner):
    x, exclusive = draw(outer, length, inner), flavour % 2 == 1
    sums = np.cumsum(x.astype(np.longdouble) if draw.floating else x, 1)
    expected = np.concatenate([np.zeros_like(sums[:, :1]), sums[:, :-1]], 1) if exclusive else sums
    return Case(x, draw.out(expected), exclusive=exclusive, axis=1, ulps=200)


@case(
    "transpose",
    [(37, 72, 2), (0, 8, 1), (1, 1, 1), (1, 9, 2), (7, 5, 1), (33, 33, 1), (3, 1025, 1), (520, 260, 3)],
)
def transposition(name, draw, flavour, rows, columns, batch):
    x = draw(batch, rows, columns)
    return Case(x, draw.out(x.transpose(0, 2, 1)), axes=(0, 2, 1))


PRODUCTS = [(136, 72, 40), (1, 136, 264), (0, 8, 8), (8, 0, 8), (8, 8, 0), (1, 1, 1), (1, 7, 5), (7, 5, 3)]
PRODUCTS += [(65, 65, 17), (129, 129, 33), (264, 200, 520)]


def product(draw, flavour, batch_a, batch_b, m, n, k):
    a, b = factors(draw, flavour, (*batch_a, m, k), (*batch_b, k, n))
    transpose_a, transpose_b = pick(list(itertools.product((False, True), repeat=2)), flavour)
    options, out = epilogue(draw, flavour, exact(a) @ exact(b))
    stored = a.mT if transpose_a else a, b.mT if transpose_b else b
    return Case(*stored, out, transpose_a=transpose_a, transpose_b=transpose_b, ulps=16, **options)


@case("matmul", PRODUCTS)
def matmul(name, draw, flavour, *sizes):
    return product(draw, flavour, (), (), *sizes)


@case(
    "batched_matmul",
    [(3, 40, 72, 24), (0, 8, 8, 8), (1, 1, 1, 1), (2, 8, 8, 0), (5, 7, 5, 3), (2, 129, 65, 33)],
)
def batched_matmul(name, draw, flavour, batch, *sizes):
    return product(
        draw, flavour, *pick([[(batch,), (batch,)], [(), (batch,)], [(batch,), ()]], flavour), *sizes
    )


@case(
    "matvec vecmat",
    [(300, 1032), (0, 8), (8, 0), (1, 1), (7, 5), (17, 129), (129, 17), (257, 33), (2056, 776)],
)
def vector_product(name, draw, flavour, rows, columns):
    shapes = [(rows, columns), (columns,)] if name == "matvec" else [(rows,), (rows, columns)]
    operands = factors(draw, flavour, *shapes)
    sums = np.matmul(*map(exact, operands))
    options, out = epilogue(draw, flavour, sums)
    # A bounded activation shrinks the results, and not the error of the sums before it.
    shrunk = np.abs(sums).max(initial=1) * options.get("scale", 1) / np.abs(out.expected).max(initial=1)
    return Case(*operands, out, ulps=32 * max(shrunk, 1), **options)


@case(
    "block_scaled_matmul",
    [(136, 72, 160), (0, 8, 32), (8, 0, 32), (8, 8, 0), (1, 1, 32), (7, 5, 96), (129, 200, 544)],
)
def block_scaled_matmul(name, draw, flavour, m, n, k):
    packed = draw.dtype == np.uint8
    nvfp4 = packed and flavour % 2 == 0
    block, k = (16, k + flavour % 4 * 8 * bool(k)) if nvfp4 else (32, k)

    def operand(rows, dtype):
        scales = (2.0 ** draw.rng.uniform(-3, 1, (rows, k // block))).astype(
            "float8_e4m3fn" if nvfp4 else "float8_e8m0fnu"
        )
        elements = (2 * draw.rng.standard_normal((rows, k))).astype("float4_e2m1fn" if packed else dtype)
        codes = elements.view(np.uint8)
        stored = codes[:, ::2] | (codes[:, 1::2] << 4) if packed else elements
        return stored, scales, exact(elements) * exact(scales).repeat(block, 1)

    *left, a = operand(m, draw.dtype)
    *right, b = operand(n, pick(["float8_e4m3fn", "float8_e5m2"], flavour))
    options, out = epilogue(Draw(pick([BF16, F16], flavour // 2)), flavour, a @ b.T)
    return Case(*left, *right, out, ulps=32, **options)


def attention_weights(q, k, *, causal=False, scale=None, length=None, offset=0, mask=True, bias=0):
    """For operands of (heads, tokens, depth)."""
    k = np.repeat(exact(k), len(q) // max(len(k), 1), 0)
    scores = exact(q) @ k.mT * (scale or max(q.shape[-1], 1) ** -0.5) + exact(np.asarray(bias))
    queries, keys = np.ogrid[: scores.shape[1], : scores.shape[2]]
    seen = (
        mask & (keys < (np.inf if length is None else length)) & ((keys <= queries + offset) | (not causal))
    )
    scores = np.where(seen, scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=np.finfo(float).min))
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300)


def attended(q, k, v, **options):
    return attention_weights(q, k, **options) @ np.repeat(exact(v), len(q) // max(len(v), 1), 0)


def attention_gradients(q, k, v, upstream, result=None, **options):
    """Those of q, k, v and the scores. `result` is the rounded one, where the kernel is given that."""
    weights, sharing = attention_weights(q, k, **options), len(q) // max(len(k), 1)
    q, upstream = exact(q), exact(upstream)
    all_k, all_v = (np.repeat(exact(each), sharing, 0) for each in (k, v))
    slopes = upstream @ all_v.mT
    parts = weights * slopes if result is None else upstream * exact(result)
    by_score = weights * (slopes - parts.sum(-1, keepdims=True))
    by_dot = by_score * (options.get("scale") or max(q.shape[-1], 1) ** -0.5)
    by_k, by_v = (
        each.reshape(len(k), sharing, *each.shape[1:]).sum(1)
        for each in (by_dot.mT @ q, weights.mT @ upstream)
    )
    return by_dot @ all_k, by_k, by_v, by_score


HEADS = [
    (2, 37, 300, 64),
    (0, 3, 3, 8),
    (2, 0, 3, 8),
    (2, 3, 0, 8),
    (1, 1, 1, 1),
    (3, 7, 5, 3),
    (2, 33, 33, 33),
]
HEADS += [(2, 65, 65, 32), (4, 1, 1300, 64), (2, 70, 129, 128), (2, 9, 40, 200), (4, 200, 200, 40)]


@case("attention attention_gradient", HEADS)
def attention(name, draw, flavour, heads, queries, keys, depth):
    key_heads = heads // 2 if flavour % 3 == 1 and heads % 2 == 0 else heads
    value_depth = depth // 2 if flavour % 5 == 4 else depth
    q, k, v = draw(heads, queries, depth), draw(key_heads, keys, depth), draw(key_heads, keys, value_depth)
    bias = np.where(draw.rng.random((heads, 1, keys)) < 0.2, -np.inf, exact(draw(heads, 1, keys)))
    masks = [
        {"causal": True, "offset": keys - queries},
        {},
        {"causal": True},
        {"length": keys * 2 // 3, "scale": 0.3},
        {"mask": draw.bits(np.bool, queries, keys), "bias": bias.astype(draw.dtype)},
        {"causal": True, "offset": np.array([keys // 3], np.int64), "length": np.array(keys - 2, np.int32)},
        {"causal": True, "bias": draw(queries, keys).astype(wide(draw.dtype))},
    ]
    options, heads_first = pick(masks, flavour), flavour % 3 != 2

    def stored(*arrays):
        return [each if heads_first else each.swapaxes(0, 1) for each in arrays]

    expected = attended(q, k, v, **options)
    # Tensor cores take the weights as halves, and the gradient is given a result that was rounded.
    ulps = {F16: 4096, BF16: 32768}.get(draw.dtype, 32)
    if name == "attention":
        operands, results = (q, k, v), [expected]
    else:
        upstream = draw(*expected.shape)
        operands = q, k, v, expected.astype(draw.dtype), upstream
        *results, by_score = attention_gradients(q, k, v, upstream, operands[3], **options)
        ulps *= 2
        if "bias" in options:
            options = options | {"bias_gradient": Out(options["bias"].dtype, by_score)}
    unread = max(int(options.get("length", keys)), 0)
    k[:, unread:] = v[:, unread:] = np.nan
    return Case(
        *stored(*operands), *map(draw.out, stored(*results)), heads_first=heads_first, ulps=ulps, **options
    )


@case("softmax log_softmax", MATRICES)
def softmax(name, draw, flavour, rows, columns):
    x = 4 * draw(rows, columns) + 100
    x[:, 1::7] = -np.inf
    return Case(x, draw.out(getattr(scipy.special, name)(exact(x), 1) if x.size else x), ulps=8)


@case("layer_norm rms_norm residual_rms_norm", [*MATRICES, (4100, 24)])
def normalisation(name, draw, flavour, rows, columns):
    x, residual = draw(rows, columns) + 2, draw(rows, columns)
    options = {"weight": draw(columns)} if flavour % 2 == 0 else {"epsilon": 0.25}
    if name == "layer_norm" and flavour % 3 == 0:
        options["bias"] = draw(columns)
    total = x + residual if name == "residual_rms_norm" else x
    centred = exact(total) - (name == "layer_norm") * exact(total).sum(1, keepdims=True) / max(columns, 1)
    variance = (centred**2).sum(1, keepdims=True) / max(columns, 1)
    normal = centred / np.sqrt(variance + options.get("epsilon", 1e-5))
    out = draw.out(normal * options.get("weight", 1) + options.get("bias", 0))
    operands = (x, residual, out, draw.out(total)) if name == "residual_rms_norm" else (x, out)
    return Case(*operands, ulps=16, **options)


LOOKUPS = [
    (1500, 20, 8),
    (0, 5, 2),
    (5, 0, 2),
    (5, 3, 0),
    (1, 1, 1),
    (7, 5, 3),
    (257, 300, 1),
    (50_001, 1000, 2),
]


def inside(indices, rows):
    return (indices >= 0) & (indices < rows)


def along_axis(flavour):
    """The leading axes before the one that is indexed, and the option that names it."""
    return ((3,), {"axis": -2}) if flavour % 3 == 2 else ((), {})


@case("gather", LOOKUPS)
def gather(name, draw, flavour, count, rows, width):
    tables, options = along_axis(flavour)
    table, indices = draw(*tables, rows, width), draw.indices(flavour, rows, count)
    expected, valid = np.zeros((*tables, count, width), draw.dtype), inside(indices, rows)
    expected[..., valid, :] = table[..., indices[valid], :]
    return Case(table, indices, draw.out(expected), **options)


@case("scatter scatter_add", LOOKUPS)
def scatter(name, draw, flavour, count, rows, width):
    tables, options = along_axis(flavour)
    values, indices = draw(*tables, count, width), draw.indices(flavour, rows, count)
    before, valid = draw(*tables, rows, width), inside(indices, rows)
    expected, named = exact(before).copy(), np.s_[..., indices[valid], :]
    if name == "scatter":
        expected[named] = values[..., valid, :]
    else:
        np.add.at(expected, named, exact(values)[..., valid, :])
    return Case(
        values, indices, draw.out(expected, before), ulps=None if name == "scatter" else 32, **options
    )


@case("histogram", [(5000, 37), (0, 5), (5, 0), (1, 1), (7, 3), (1025, 257), (3000, 9000), (200_003, 100)])
def histogram(name, draw, flavour, size, bins):
    if not draw.floating and flavour % 2 == 0:
        values = draw.rng.integers(-2, bins + 2, size).astype(draw.dtype)
        counts = np.bincount(values[inside(values, bins)].astype(int), minlength=bins)
        return Case(values, Out(np.int32, counts))
    bins = min(bins, {F16: 257, BF16: 100}.get(draw.dtype, bins))
    bounds = (-1.3, 2.1) if draw.floating else (3, 113)
    edges = np.linspace(*bounds, bins + 1).astype(draw.dtype)
    values = draw(size) if draw.floating else draw.rng.integers(0, 120, size).astype(draw.dtype)
    values[::3] = draw.rng.choice(edges, len(values[::3]))
    if draw.floating:
        values[1::6], values[5::50] = np.nextafter(values[::6][: len(values[1::6])], -9), np.nan
    # numpy's shortcut for equal bins miscounts in float16, so it is given its own edges to search.
    if bins and draw.dtype != BF16:  # numpy has no edges for bfloat16
        edges = np.histogram_bin_edges(values, bins, bounds)
    counts = np.histogram(exact(values), exact(edges))[0] if bins else []
    return Case(values, Out(np.uint32, np.array(counts)), range=bounds)


@case("filter_nonzero filter_greater", SIZES)
def filtering(name, draw, flavour, size):
    x = np.where(draw.rng.random(size) < pick([0.5, 0.01, 1.0, 0.0], flavour), draw(size), 0)
    threshold = [] if name == "filter_nonzero" else [0.1 if draw.floating else 1 << 29]
    x[3::97] = np.nan if draw.floating else 1
    x[4::97] = threshold or 0
    (kept,) = np.nonzero(x > threshold[0] if threshold else x)
    out, indices = junk(draw.dtype, size), junk(np.int32, size)
    out[: kept.size], indices[: kept.size] = x[kept], kept
    return Case(
        x, *threshold, draw.out(out), Out(np.int32, np.array([kept.size])), indices=Out(np.int32, indices)
    )


def keys_and_order(draw, descending, rows, length):
    """Keys with many ties and every special value, and their stable order."""
    keys = draw(rows, length)
    if draw.floating:
        special = [
            np.nan,
            -np.nan,
            np.inf,
            -np.inf,
            0.0,
            -0.0,
            ml_dtypes.finfo(draw.dtype).smallest_subnormal,
            1.0,
        ]
    else:
        special = [np.iinfo(draw.dtype).min, np.iinfo(draw.dtype).max, 0, 1]
    keys[:, ::2] = draw.rng.choice(np.array(special, draw.dtype), keys[:, ::2].shape)
    if descending:
        return keys, length - 1 - np.argsort(keys[:, ::-1], stable=True)[:, ::-1]
    return keys, np.argsort(keys, stable=True)


SORTS = [(4100, 2), (100, 3), (0, 1), (5, 0), (1, 1), (7, 40), (257, 2), (2048, 1), (2049, 1), (70_001, 1)]


@case("sort argsort sort_pairs", SORTS)
def sorting(name, draw, flavour, length, rows):
    descending = flavour % 2 == 1
    keys, order = keys_and_order(draw, descending, rows, length)
    values = draw.bits(pick([np.float32, np.int64, np.uint8, np.float16, np.int32], flavour), rows, length)
    keys_out, values_out = (Out(each.dtype, np.take_along_axis(each, order, 1)) for each in (keys, values))
    operands = {
        "sort": (keys, keys_out),
        "argsort": (keys, Out(pick(INDEX_DTYPES[:3], flavour), order)),
        "sort_pairs": (keys, values, keys_out, values_out),
    }
    return Case(*operands[name], descending=descending)


@case(
    "top_k",
    [(3000, 300, 2), (0, 0, 2), (5, 0, 1), (5, 2, 0), (1, 1, 1), (7, 7, 3), (257, 1, 2), (50_257, 1024, 1)],
)
def top_k(name, draw, flavour, length, k, rows):
    largest = flavour % 2 == 0
    keys, order = keys_and_order(draw, largest, rows, length)
    indices = pick([Out(np.int32, order[:, :k]), Out(np.int64, order[:, :k]), None], flavour)
    options = {"largest": largest}
    if flavour % 4 > 1:
        payload = draw.bits(pick([np.int64, np.uint8, np.float32], flavour), rows, length)
        options |= {
            "payload": payload,
            "payload_out": Out(payload.dtype, np.take_along_axis(payload, order[:, :k], 1)),
        }
    return Case(keys, draw.out(np.take_along_axis(keys, order[:, :k], 1)), indices, **options)


def nucleus_weights(logits, temperature, top_p):
    weights = scipy.special.softmax(exact(logits) / temperature)
    order = np.argsort(-weights, stable=True)
    weights[order[np.searchsorted(weights[order].cumsum(), top_p) + 1 :]] = 0
    return weights / weights.sum()


@case("sample", [(3000, 9), (5, 0), (1, 1), (7, 40), (257, 20), (33, 20), (49_152, 3)])
def sample(name, draw, flavour, length, rows):
    logits, out = (
        (np.round(exact(draw(rows, length)) * 8) / 4).astype(draw.dtype),
        pick(INDEX_DTYPES, flavour),
    )
    logits[:, 1::5] = -np.inf
    temperature, top_p = pick([(0.8, 0.9), (0, 1), (1, 1), (3, 0.3), (1, 0)], flavour)
    if not temperature:
        return Case(logits, None, Out(out, exact(logits).argmax(1)), temperature=0)
    weights = np.reshape([nucleus_weights(row, temperature, top_p) for row in logits], logits.shape)
    # Each draw falls in the middle of its token's share, so that rounding cannot move it to a neighbour.
    tokens = np.array([draw.rng.choice(length, p=row) for row in weights], int)
    uniform = (weights.cumsum(1) - weights / 2)[np.arange(rows), tokens].astype(np.float32)
    return Case(logits, uniform, Out(out, tokens), temperature=temperature, top_p=top_p)


@case("philox threefry squares", SIZES)
def random(name, draw, flavour, size):
    key, counter = 0x548C9DECBCE65297, pick([5, 2**32 - 3, 2**64 - 3], flavour)
    options = {"rounds": 3 if name == "squares" else 13} if flavour % 4 == 1 else {}
    words = partial(GENERATORS[name], key, counter, **options)
    if flavour % 4 == 3:
        key, counter = np.array([key], np.uint64), np.array(counter, np.uint64)
    if draw.dtype == np.float64:
        expected = (words(2 * size).view(np.uint64) >> 11) * 2.0**-53
    elif draw.dtype.itemsize == 8:
        expected = words(2 * size).view(draw.dtype)
    else:
        expected = words(size)
        if draw.floating:
            digits = ml_dtypes.finfo(draw.dtype).nmant + 1
            expected = (expected >> (32 - digits)) * 2.0**-digits
    return Case(draw.out(expected), key, counter=counter, **options)


SPARSE = [(300, 5000), (0, 0), (5, 0), (1, 1), (7, 9), (33, 33), (257, 600), (3, 1025), (5003, 60_001)]
SPARSE_COLUMNS = 211


def sparse_matrix(draw, flavour, rows, entries):
    """CSR arrays with uneven and empty rows and repeated columns, and the matrix that they make in SciPy."""
    inner = np.sort(draw.rng.integers(0, entries + 1, max(rows - 1, 0)))
    offsets = np.concatenate([[0], inner, [entries]])[-rows - 1 :]
    columns, values = draw.indices(flavour, SPARSE_COLUMNS, entries), draw(entries)
    valid = inside(columns, SPARSE_COLUMNS)
    matrix = scipy.sparse.csr_array((exact(values) * valid, columns * valid, offsets), (rows, SPARSE_COLUMNS))
    return offsets.astype(columns.dtype), columns, values, matrix


def as_slices(offsets, columns, values, height):
    """Each run of `height` rows as padded (width, height) arrays of columns and values."""
    rows = list(itertools.pairwise(offsets.tolist()))
    for first in range(0, len(rows), height):
        run = rows[first : first + height]
        shape = max(end - begin for begin, end in run), height
        slice_columns, slice_values = np.full(shape, -1).astype(columns.dtype), junk(values.dtype, shape)
        for row, (begin, end) in enumerate(run):
            slice_columns[: end - begin, row] = columns[begin:end]
            slice_values[: end - begin, row] = values[begin:end]
        yield slice_columns, slice_values


@case("segment_sum", SPARSE)
def segment_sum(name, draw, flavour, rows, entries):
    offsets, _, values, _ = sparse_matrix(draw, flavour, rows, entries)
    sums = [exact(values)[begin:end].sum() for begin, end in itertools.pairwise(offsets)]
    return Case(values, offsets, draw.out(sums), ulps=64)


@case("spmv_csr spmv_coo spmv_ell spmv_sell", SPARSE)
def spmv(name, draw, flavour, rows, entries):
    offsets, columns, values, matrix = sparse_matrix(draw, flavour, rows, entries)
    x, options = draw(SPARSE_COLUMNS), {}
    arrays = offsets, columns, values
    if name == "spmv_coo":
        order = draw.rng.permutation(entries) if flavour % 2 else np.arange(entries)
        arrays = [each[order] for each in (matrix.tocoo().row.astype(columns.dtype), columns, values)]
    elif name == "spmv_ell":
        arrays = next(as_slices(*arrays, rows)) if rows else (columns.reshape(3, 0), values.reshape(3, 0))
    elif name == "spmv_sell":
        options["slice_height"] = pick([32, 5, 64], flavour)
        slices = [(columns[:0], values[:0]), *as_slices(*arrays, options["slice_height"])]
        starts = np.cumsum([each.size for each, _ in slices]).astype(columns.dtype)
        arrays = (
            starts,
            *(np.concatenate([each.ravel() for each in part]) for part in zip(*slices, strict=True)),
        )
    return Case(*arrays, x, draw.out(matrix @ exact(x)), ulps=64, **options)


@case(
    "spmm_csr",
    [(40, 900, 136), (0, 0, 4), (5, 0, 4), (5, 9, 0), (1, 1, 1), (7, 9, 5), (3, 99, 33), (1001, 9001, 264)],
)
def spmm(name, draw, flavour, rows, entries, n):
    *arrays, matrix = sparse_matrix(draw, flavour, rows, entries)
    dense = draw(SPARSE_COLUMNS, n)
    return Case(*arrays, dense, draw.out(matrix @ exact(dense)), ulps=64)


@case(
    "cholesky cholesky_solve solve inverse",
    [(7, 21), (3, 5), (0, 2), (3, 0), (1, 1), (4, 17), (5, 3), (9, 2), (17, 3), (32, 100)],
)
def factorisation(name, draw, flavour, n, batch):
    noise = exact(draw(batch, n, n))
    info = Out(np.int32, np.zeros(batch)) if flavour % 2 == 0 else None
    if name == "cholesky":
        a = (noise @ noise.mT + n * np.eye(n)).astype(draw.dtype)
        expected = np.linalg.cholesky(exact(a))
        return Case(np.where(np.tri(n, dtype=bool), a, np.nan), draw.out(expected), info=info, ulps=16)
    if name == "cholesky_solve":
        factor, b = (
            (np.tril(noise) + 3 * n * np.eye(n)).astype(draw.dtype),
            draw(batch, n, pick([3, 1, 37], flavour)),
        )
        expected = np.linalg.solve(exact(factor) @ exact(factor).mT, exact(b))
        vectors = np.s_[..., 0] if b.shape[-1] == 1 else ...
        factor[:, ~np.tri(n, dtype=bool)] = np.nan
        return Case(factor, b[vectors], draw.out(expected[vectors]), ulps=1)
    a = (noise + 3 * n * np.eye(n)[draw.rng.permutation(n)]).astype(draw.dtype)  # it needs pivoting
    a[:, :1, :1] *= np.abs(a[:, :1, :1]) > np.abs(a[:, :1]).max(2, keepdims=True, initial=0) / 2
    if name == "inverse":
        return Case(a, draw.out(np.linalg.inv(exact(a))), info=info, ulps=16)
    b = draw(batch, n, pick([3, 1, 37], flavour))
    expected = np.linalg.solve(exact(a), exact(b))
    vectors = np.s_[..., 0] if b.shape[-1] == 1 else ...
    return Case(a, b[vectors], draw.out(expected[vectors]), info=info, ulps=16)


BORDERS = ("nearest", "constant", "wrap", "reflect")
WINDOWS = [
    (37, 150, 3, 3, 2),
    (0, 5, 3, 3, 1),
    (5, 0, 3, 3, 1),
    (1, 1, 1, 1, 1),
    (2, 3, 7, 7, 1),
    (17, 129, 5, 5, 1),
]
WINDOWS += [(65, 7, 3, 3, 3), (300, 500, 9, 9, 1), (20, 200, 67, 67, 1)]


@case("stencil", [*WINDOWS, (1, 1025, 1, 5, 2), (9, 9, 2, 4, 1)])
def stencil(name, draw, flavour, height, width, rows, columns, batch):
    x, weights, border = draw(batch, height, width), draw(rows, columns), pick([*BORDERS, "valid"], flavour)
    if not draw.floating:  # SciPy adds in float64
        x, weights = (each >> (8 * each.itemsize - bits) for each, bits in ((x, 10), (weights, 7)))
    expected = scipy.ndimage.correlate(
        x.astype(float), weights[None].astype(float), mode=border.replace("valid", "wrap")
    )
    if border == "valid":
        expected = expected[:, rows // 2 :, columns // 2 :][
            :, : max(height - rows + 1, 0), : max(width - columns + 1, 0)
        ]
    return Case(x, weights[0] if height == rows == 1 else weights, draw.out(expected), border=border, ulps=32)


@case("blur", WINDOWS)
def blur(name, draw, flavour, height, width, rows, columns, batch):
    image, border = draw(batch, height, width, 4), pick(BORDERS, flavour)
    axis = pick([None, None, 1, None, -2], flavour)
    means = scipy.ndimage.uniform_filter(image.astype(float), rows, mode=border, axes=axis or (1, 2))
    return Case(image, draw.out(np.rint(means)), radius=rows // 2, axis=axis, border=border)


@case("resize", [(40, 72, 2), (0, 4, 1), (1, 1, 1), (7, 5, 1), (1, 257, 1), (300, 500, 1)])
def resize(name, draw, flavour, height, width, batch):
    # Whole factors of two keep every weight exact, so that even ties must round as numpy rounds them.
    factors = pick([(2, 0.5), (4, 1), (1, 2)], flavour) if width % 2 == 0 else (2, 4)
    image = draw(batch, max(int(height * factors[0]), 1), int(width * factors[1]), 4)
    return Case(image, draw.out(np.rint(resampled(image, height, width))))


def resampled(image, height, width):
    zoom = 1, height / image.shape[1], width / image.shape[2], 1
    return scipy.ndimage.zoom(image.astype(float), zoom, order=1, mode="nearest", grid_mode=True)


@case("uniform_grid", [(2100, 300), (0, 6), (1, 1), (7, 6), (257, 30), (2049, 3), (4001, 66_000)])
def uniform_grid(name, draw, flavour, count, cells):
    across, down = (cells // 3, 3) if cells % 3 == 0 else (cells, 1)
    size, origin = 0.3, np.array([-1.5, 0.25], draw.dtype)
    points = (draw.rng.uniform(-0.1, 1.1, (count, 2)) * [across, down] * size + origin).astype(draw.dtype)
    points[::5] = np.round(points[::5] / size) * size  # on cell borders, and at the very radius
    x, y = np.clip(np.floor((points - origin) / size), 0, [across - 1, down - 1]).astype(int).T
    cell_of, radius = y * across + x, pick([None, 0.7, 0.1], flavour)
    starts = np.searchsorted(np.sort(cell_of), np.arange(cells + 1))
    near = ((points[:, None] - points) ** 2).sum(-1) <= draw.dtype.type(radius or size) ** 2
    return Case(
        points,
        Out(np.int32, starts),
        Out(np.int32, np.argsort(cell_of, stable=True)),
        cells=(across, down),
        cell_size=size,
        origin=origin.tolist(),
        neighbours=Out(np.int32, near.sum(1) - 1),
        radius=radius,
    )


# The image's extents, the window's, the strides, the padding and the dilations.
GEOMETRIES = [
    ((9, 11), (3, 3), (2, 1), ((1, 1), (1, 1)), (1, 1)),
    ((8, 7), (3, 2), (3, 2), ((2, 0), (0, 1)), (2, 2)),
    ((41,), (5,), (4,), ((3, 3),), (6,)),
    ((4, 5, 6), (2, 3, 2), (1, 2, 3), ((0, 0), (1, 1), (1, 0)), (2, 1, 1)),
    ((2, 13), (1, 1), (3, 2), ((0, 0), (0, 0)), (1, 1)),
]
# These stand for the channels of a group on each side, the batch and the groups.
CONVOLUTIONS = [
    (40, 7, 13, 1),
    (0, 3, 2, 1),
    (3, 0, 2, 1),
    (3, 2, 0, 2),
    (1, 1, 1, 1),
    (1, 1, 30, 5),
    (65, 33, 2, 2),
]


@case("convolution convolution_input_gradient convolution_weight_gradient", CONVOLUTIONS)
def convolution(name, draw, flavour, outs, ins, batch, groups):
    extents, window, stride, padding, dilation = pick(GEOMETRIES, flavour)
    room = np.add(extents, np.sum(padding, 1)) - np.multiply(np.subtract(window, 1), dilation) - 1
    image, weights = draw(batch, groups * ins, *extents), draw(groups * outs, ins, *window)
    features = draw(batch, groups * outs, *(room // stride + 1))
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    to_features, to_image, to_weights = windows.convolved(*map(exact, (image, weights, features)), **options)
    options["transposed"] = transposed = flavour % 2 == 1
    if name == "convolution_weight_gradient":
        operands = (features, image) if transposed else (image, features)
        return Case(*operands, draw.out(to_weights), ulps=32, **options)
    source, result = (image, to_features) if transposed != (name == "convolution") else (features, to_image)
    if name == "convolution" and flavour % 3 != 2:
        vectors = np.abs(draw(4, result.shape[1])).astype(wide(draw.dtype) if flavour % 3 else draw.dtype) + 1
        options |= dict(zip(("mean", "variance", "scale", "bias"), vectors, strict=True))
        options |= {"residual": draw(*result.shape), "activation": "relu", "epsilon": 0.25}
        mean, variance, scale, bias = exact(vectors).reshape(4, -1, *[1] * len(extents))
        result = np.maximum(
            (result - mean) / np.sqrt(variance + 0.25) * scale + bias + exact(options["residual"]), 0
        )
    return Case(source, weights, draw.out(result), ulps=16, **options)


# These stand for the last axis of the input and of an adaptive output, and the planes.
PLANES = [(23, 7, 6), (9, 4, 0), (5, 1, 3), (4, 4, 1), (6, 17, 2), (40, 1, 300), (257, 100, 3)]


def plane_shapes(flavour, inputs, outputs, planes):
    """The leading axes, and the spatial ones of the input and of an adaptive output."""
    leading = pick([[(5, 3)], [], [(4, 5), (6, 2)]], flavour)
    before, after = zip(*leading, (inputs, outputs), strict=True)
    return (1, planes), before, (1,) * len(after) if outputs == 1 else after


@case("max_pool max_pool_gradient average_pool average_pool_gradient", PLANES)
def pooling(name, draw, flavour, *sizes):
    leading, inputs, outputs = plane_shapes(flavour, *sizes)
    options = pick(
        [{"window": 3, "stride": 2, "padding": 1}, {}, {"window": 2}, {"window": 3, "padding": 1}, {}],
        flavour,
    )
    if name.startswith("max") and flavour % 5 == 2:
        options = options | {"dilation": 2, "padding": 1}
    ceil_mode = flavour % 5 == 3
    if options:
        span, step = (
            (options["window"] - 1) * options.get("dilation", 1) + 1,
            options.get("stride", options["window"]),
        )
        places = (np.add(inputs, 2 * options.get("padding", 0)) - span) / step
        outputs = (np.ceil if ceil_mode else np.floor)(places).astype(int) + 1
        outputs -= (outputs - 1) * step >= np.add(inputs, options.get("padding", 0))
    x, upstream = draw(*leading, *inputs), draw(*leading, *outputs)
    if name.startswith("average"):
        options = options | {"count_padding": flavour % 2 == 1}
        matrices = [windows.averaging(*each, **options) for each in zip(inputs, outputs, strict=True)]
        return weighing(name, draw, x, upstream, matrices, ceil_mode=ceil_mode, **options)
    x[..., ::3] = x[..., :1]  # ties
    greatest, indices = windows.maxima(exact(x), outputs, **options)
    indices = indices.astype(pick([np.int64, np.int32], flavour))
    if name == "max_pool":
        return Case(
            x, draw.out(greatest), indices=Out(indices.dtype, indices), ceil_mode=ceil_mode, **options
        )
    by_x = np.zeros((sizes[2], np.prod(inputs)))
    for plane, *terms in zip(by_x, indices[0], exact(upstream)[0], strict=True):
        np.add.at(plane, *terms)
    return Case(upstream, indices, draw.out(by_x.reshape(x.shape)), ulps=8, ceil_mode=ceil_mode, **options)


def weighing(name, draw, x, upstream, matrices, ulps=16, **options):
    if name.endswith("gradient"):
        x, matrices = upstream, [matrix.T for matrix in matrices]
    return Case(x, draw.out(windows.along_axes(exact(x), matrices)), ulps=ulps, **options)


@case("resample resample_gradient", PLANES)
def resampling(name, draw, flavour, *sizes):
    leading, inputs, outputs = plane_shapes(flavour, *sizes)
    options = {"mode": pick(["linear", "cubic", "nearest", "nearest_exact"], flavour)}
    options["align_corners"] = flavour in (4, 5)
    matrices = [windows.interpolating(*each, **options) for each in zip(inputs, outputs, strict=True)]
    # A position is rounded like any number of its size, and the weights follow it.
    return weighing(
        name, draw, draw(*leading, *inputs), draw(*leading, *outputs), matrices, 16 + 2 * sizes[0], **options
    )
