"""One output for each input element. With `in_place=True` the output may be exactly one of the inputs."""

from __future__ import annotations

from wholeprog.dsl.buffers import View
from wholeprog.dsl.schedule import Schedule
from wholeprog.encoding.targets import WARP_SIZE
from wholeprog.kernels.dtypes import FLOATS, INDICES, NUMBERS, U8, widths, wrapping
from wholeprog.kernels.families.epilogue import ACTIVATIONS, activation_code
from wholeprog.kernels.operands import CatalogCall, Number, width_for
from wholeprog.kernels.selection import ENOUGH_BLOCKS, OPERATIONS, CatalogOperation, Entry
from wholeprog.kernels.variants import THREADS, KernelTemplate, blocks

_MAP = KernelTemplate("elementwise.cu", "map")
_FILL = KernelTemplate("elementwise.cu", "fill")
_ADD_BIAS = KernelTemplate("elementwise.cu", "add_bias")
_OUTER = KernelTemplate("elementwise.cu", "outer")

_SUMMARY = "16 bytes a thread where aligned"
_FILLED = (*FLOATS, *INDICES, U8)
_MOST_ROWS_A_THREAD = 16


def _functors(template: str, *activations: str) -> tuple[str, ...]:
    return tuple(f"{template}<{ACTIVATIONS.index(activation)}>" for activation in activations)


# For each operation, its functor in elementwise.cu. A second one is the tanh approximation.
_FUNCTORS = {
    "add": ("Add",),
    "multiply": ("Multiply",),
    "relu": _functors("Activate", "relu"),
    "gelu": _functors("Activate", "gelu", "gelu_tanh"),
    "silu": _functors("Activate", "silu"),
    "reglu": _functors("Gate", "relu"),
    "geglu": _functors("Gate", "gelu", "gelu_tanh"),
    "swiglu": _functors("Gate", "silu"),
}


def _register_map(name: str) -> None:
    dtypes = NUMBERS if name in ("add", "multiply") else FLOATS
    entry = Entry("packed", dtypes, _SUMMARY, lambda t: _MAP.each(wrapping(t), _FUNCTORS[name], widths(t)))
    CatalogOperation(name, "size", entry)


for _name in _FUNCTORS:
    _register_map(_name)

FILL = CatalogOperation(
    "fill", "size", Entry("packed", _FILLED, _SUMMARY, lambda t: _FILL.each(t, widths(t)))
)
_BIAS_ACTIVATION = CatalogOperation(
    "bias_activation",
    "rows columns",
    Entry(
        "packed",
        NUMBERS,
        "a thread keeps its part of the bias for several rows",
        lambda t: _ADD_BIAS.each(wrapping(t), list(range(len(ACTIVATIONS))) if t in FLOATS else 0, widths(t)),
    ),
)
OUTER = CatalogOperation(
    "outer",
    "m n",
    Entry("packed", NUMBERS, "a warp writes 32 rows", lambda t: _OUTER.each(wrapping(t), widths(t))),
)


def add(a: View, b: View, out: View, *, in_place: bool = False, using: str | None = None) -> Schedule:
    """out = a + b."""
    return _map("add", {"a": a, "b": b}, out, in_place, using)


def multiply(a: View, b: View, out: View, *, in_place: bool = False, using: str | None = None) -> Schedule:
    """out = a * b."""
    return _map("multiply", {"a": a, "b": b}, out, in_place, using)


def relu(x: View, out: View, *, in_place: bool = False, using: str | None = None) -> Schedule:
    """out = max(x, 0)."""
    return _map("relu", {"x": x}, out, in_place, using)


def gelu(
    x: View, out: View, *, approximate: bool = False, in_place: bool = False, using: str | None = None
) -> Schedule:
    """out = x * Phi(x), by erf, or with `approximate` by tanh as GPT-2 has it."""
    return _map("gelu", {"x": x}, out, in_place, using, approximate)


def silu(x: View, out: View, *, in_place: bool = False, using: str | None = None) -> Schedule:
    """out = x / (1 + exp(-x))."""
    return _map("silu", {"x": x}, out, in_place, using)


def reglu(
    gate: View, value: View, out: View, *, in_place: bool = False, using: str | None = None
) -> Schedule:
    """out = relu(gate) * value."""
    return _map("reglu", {"gate": gate, "value": value}, out, in_place, using)


def geglu(
    gate: View,
    value: View,
    out: View,
    *,
    approximate: bool = False,
    in_place: bool = False,
    using: str | None = None,
) -> Schedule:
    """out = gelu(gate) * value."""
    return _map("geglu", {"gate": gate, "value": value}, out, in_place, using, approximate)


def swiglu(
    gate: View, value: View, out: View, *, in_place: bool = False, using: str | None = None
) -> Schedule:
    """out = silu(gate) * value."""
    return _map("swiglu", {"gate": gate, "value": value}, out, in_place, using)


def _map(
    name: str,
    inputs: dict[str, View],
    out: View,
    in_place: bool,
    using: str | None,
    approximate: bool = False,
) -> Schedule:
    call = CatalogCall(name, inputs, {"out": out}, in_place=in_place)
    call.flags(approximate=approximate)
    dtype = call.dtype()
    call.match(**dict.fromkeys(call.views, "*shape"))
    OPERATIONS[name].choose(dtype, (out.size,), using)
    if not out.size:
        return call.nothing()
    width = width_for(dtype, call.views.values())
    first, second, *_ = *inputs.values(), None
    kernel = _MAP(wrapping(dtype), _FUNCTORS[name][bool(approximate)], width)
    return kernel.launch(first, second, out, out.size, grid=blocks(out.size, THREADS * width))


def fill(out: View, value: Number = 0, *, using: str | None = None) -> Schedule:
    """Set every element. A Scalar for a float16 output is a float32."""
    call = CatalogCall("fill", {}, {"out": out})
    FILL.choose(out.dtype, (out.size,), using)
    call.number("value", value, out.dtype)
    if not out.size:
        return call.nothing()
    width = width_for(out.dtype, [out])
    return _FILL(out.dtype, width).launch(out, value, out.size, grid=blocks(out.size, THREADS * width))


def bias_activation(
    x: View,
    bias: View,
    out: View,
    *,
    activation: str | None = None,
    in_place: bool = False,
    using: str | None = None,
) -> Schedule:
    """out = activation(x + bias), with one bias for each element of the last axis."""
    call = CatalogCall("bias_activation", {"x": x, "bias": bias}, {"out": out}, in_place=in_place)
    dtype = call.dtype()
    rows, columns = call.match(x="*rows columns", bias="columns", out="*rows columns").values()
    _BIAS_ACTIVATION.choose(dtype, (rows, columns), using)
    code = activation_code(call, activation, dtype)
    if not out.size:
        return call.nothing()
    width = width_for(dtype, call.views.values(), columns)
    rows_a_thread = min(_MOST_ROWS_A_THREAD, blocks(out.size, width * THREADS * ENOUGH_BLOCKS // 4))
    step = blocks(rows, rows_a_thread)
    kernel = _ADD_BIAS(wrapping(dtype), code, width)
    return kernel.launch(x, bias, out, rows, columns, step, grid=blocks(step * columns // width))


def outer(a: View, b: View, out: View, *, using: str | None = None) -> Schedule:
    """out[i, j] = a[i] * b[j]."""
    call = CatalogCall("outer", {"a": a, "b": b}, {"out": out})
    dtype = call.dtype()
    m, n = call.match(a="m", b="n", out="m n").values()
    OUTER.choose(dtype, (m, n), using)
    if not out.size:
        return call.nothing()
    width = width_for(dtype, [b, out], n)
    warps = blocks(m, WARP_SIZE) * blocks(n, WARP_SIZE * width)
    return _OUTER(wrapping(dtype), width).launch(a, b, out, m, n, grid=blocks(warps * WARP_SIZE))
