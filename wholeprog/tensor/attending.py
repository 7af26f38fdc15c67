"""Attention and its gradient. The catalog computes both, and stores no scores."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from wholeprog import kernels
from wholeprog.dsl.buffers import View
from wholeprog.dsl.schedule import Schedule
from wholeprog.dtypes import DType
from wholeprog.errors import PlanError
from wholeprog.kernels.dtypes import BOOL, I32, I64, wide
from wholeprog.kernels.operands import Number
from wholeprog.plan.expressions import Expression, Scalar
from wholeprog.tensor.calls import with_results
from wholeprog.tensor.conversion import (
    arange,
    asarray,
    of_one_dtype,
    operand,
    require_flags,
    require_number,
    widened,
)
from wholeprog.tensor.elementwise import where
from wholeprog.tensor.gradients import pulled_back
from wholeprog.tensor.graph import Shape
from wholeprog.tensor.layers import softmax
from wholeprog.tensor.shapes import broadcast, moved, placement, summed_to
from wholeprog.tensor.tape import Tensor, TensorLike, with_pullback
from wholeprog.validation import checked_integer

_MOST_BATCH_AXES = 2  # with strides of their own, in the catalog


def attention(
    q: TensorLike,
    k: TensorLike,
    v: TensorLike,
    *,
    causal: bool = False,
    scale: Number | None = None,
    length: TensorLike = None,
    offset: TensorLike = 0,
    heads_first: bool = True,
    mask: TensorLike = None,
    bias: TensorLike = None,
) -> Tensor:
    """`softmax(scale * q @ k.T + bias) @ v` for each head, with the options of `kernels.attention`.

    Neither the result nor its gradient stores the scores, unless the gradient of `bias` is wanted.

    Args:
        length: how many keys are read. Like `offset`, it may be a tensor of one integer, or of one for each
            sequence of the batch.
        mask: booleans that broadcast to (..., heads, queries, keys), true where a query sees a key.
        bias: broadcasts likewise. Minus infinity hides a key.
    """
    q, k, v = of_one_dtype("attention", q, k, v, least="f")
    require_flags("attention", causal=causal, heads_first=heads_first)
    heads_first = heads_first or q.ndim == 2
    scores = _scores_shape(q, k, v, heads_first)
    kernels.select("attention", q.dtype, (1, 1, scores[-1], max(q.shape[-1], v.shape[-1])))  # too deep a head
    scale = 1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else require_number("attention: scale", scale)
    options: dict[str, Any] = {"causal": causal, "scale": scale, "heads_first": heads_first}
    tensors = {"q": q, "k": k, "v": v}
    for name, value, limits in (
        ("length", scores[-1] if length is None else length, (0, scores[-1])),
        ("offset", offset, ()),
    ):
        if isinstance(value, Tensor | View):
            tensors[name] = _stored_integers(name, operand("attention", value), scores[:-3])
        else:
            options[name] = _integer(f"attention: {name}", value, *limits)
    for name, value in (("mask", mask), ("bias", bias)):
        if value is not None:
            tensors[name] = _for_each_score(name, value, scores, q.dtype)
    return _Attention(tensors, options, scores).result()


def spelled_out(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: TensorLike,
    visible: Tensor,
    bias: Tensor | None,
    on_weights: Callable[[Tensor], Tensor] = lambda weights: weights,
) -> Tensor:
    """Attention from its parts, with the heads before the tokens. It stores the scores, and has no limits."""
    q, k, v = map(widened, (q, k, v))
    if q.ndim > 2 and k.shape[-3] != q.shape[-3]:
        k, v = (each[..., arange(q.shape[-3]) // (q.shape[-3] // each.shape[-3]), :, :] for each in (k, v))
    visible = visible if bias is None else visible & (bias != -math.inf)
    visible = broadcast("attention", visible, (*q.shape[:-1], k.shape[-2]))
    # Keys that no query sees may be anything, as in a cache that is partly filled, and 0 * NaN is NaN.
    k, v = (where(visible.sum(-2)[..., None] > 0, each, 0) for each in (k, v))
    scores = q @ moved(k, -1, -2) * asarray(scale, q.dtype)
    scores = where(visible, scores if bias is None else scores + bias.astype(q.dtype), -math.inf)
    return on_weights(where(visible, softmax(scores), 0)) @ v


@dataclass(frozen=True, eq=False)
class _Attention:
    """One call's tensors and other options, by the names that the catalog gives them."""

    tensors: Mapping[str, Tensor]
    options: Mapping[str, Any]
    scores: Shape

    def result(self) -> Tensor:
        q, v = self.tensors["q"], self.tensors["v"]
        (out,) = self._launched(kernels.attention, {}, {"out": (q.shape[:-1] + v.shape[-1:], q.dtype)})
        inputs = [self.tensors[name] for name in self._differentiable]
        result: Tensor = with_pullback(out, inputs, lambda gradient: self._gradients(result, gradient))
        return result

    @property
    def _differentiable(self) -> list[str]:
        return [name for name in ("q", "k", "v", "bias") if name in self.tensors]

    def _gradients(self, out: Tensor, gradient: Tensor) -> list[Tensor]:
        inputs, reads = (
            [self.tensors[name] for name in self._differentiable],
            {"out": out, "out_gradient": gradient},
        )
        writes = {
            f"{name}_gradient": (each.shape, each.dtype) for name, each in zip("qkv", inputs, strict=False)
        }
        found = list(self._launched(kernels.attention_gradient, reads, writes))
        if (bias := self.tensors.get("bias")) is not None:
            # This call is separate so that it is dead work, and no scores are stored, for a constant bias.
            writes = {**writes, "bias_gradient": (self.scores, bias.dtype)}
            found.append(summed_to(self._launched(kernels.attention_gradient, reads, writes)[-1], bias.shape))

        def first_order(position: int, gradient: Tensor, *inputs: Tensor) -> Tensor:
            return pulled_back(self._spelled_out, inputs, gradient)[position]

        def differentiable(position: int) -> Tensor:
            return with_pullback(
                found[position],
                [gradient, *inputs],
                lambda second: pulled_back(
                    lambda *each: first_order(position, *each), [gradient, *inputs], second
                ),
            )

        return list(map(differentiable, range(len(found))))

    def _launched(
        self,
        function: Callable[..., Schedule],
        reads: Mapping[str, Tensor],
        writes: Mapping[str, tuple[Shape, DType]],
    ) -> tuple[Tensor, ...]:
        stored = {name: _where_it_lies(name, each) for name, each in {**self.tensors, **reads}.items()}

        def launch(*views: View) -> Schedule:
            operands = {
                name: seen(view) for (name, (_, seen)), view in zip(stored.items(), views, strict=False)
            }
            return function(
                **operands, **dict(zip(writes, views[len(stored) :], strict=True)), **self.options
            )

        return with_results(launch, [tensor for tensor, _ in stored.values()], list(writes.values()), None)

    def _spelled_out(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        def turned(x: Tensor) -> Tensor:
            return x if self.options["heads_first"] else moved(x, -2, -3)

        def number(name: str) -> Tensor:
            value = asarray({**self.options, **self.tensors}[name], I64)
            return value[..., None, None, None] if value.ndim else value

        keys, queries = arange(self.scores[-1]), arange(self.scores[-2])[:, None]
        visible = (keys < number("length")) & self.tensors.get("mask", True)
        if self.options["causal"]:
            visible = visible & (keys - queries <= number("offset"))
        out = spelled_out(turned(q), turned(k), turned(v), self.options["scale"], visible, bias)
        return turned(out).astype(q.dtype)


def _where_it_lies(name: str, x: Tensor) -> tuple[Tensor, Callable[[View], Any]]:
    """What must be in memory for the catalog to read `x`, and the way from a view of that to its operand."""
    place = placement(x)
    strides = [stride * (length > 1) for stride, length in zip(place.strides, x.shape, strict=True)]
    if (
        name in ("length", "offset")
        or place.node is x._node
        or x.ndim > 3 + _MOST_BATCH_AXES
        or min(strides, default=0) < 0
        or (name not in ("mask", "bias") and strides[-1] > 1)
        or (name not in ("mask", "bias") and not strides[-1] and x.shape[-1] > 1)
    ):
        return x, lambda view: view
    reach = 1 + sum((length - 1) * stride for length, stride in zip(x.shape, strides, strict=True))
    whole = Tensor(place.node, (place.node.size,))
    return whole, lambda view: kernels.Strided(view[place.offset : place.offset + reach], x.shape, strides)


def _scores_shape(q: Tensor, k: Tensor, v: Tensor, heads_first: bool) -> Shape:
    def refuse(other: str, tensor: Tensor, problem: str) -> PlanError:
        return PlanError(f"attention: k of shape {k.shape} and {other} of shape {tensor.shape} {problem}")

    if k.ndim < 2 or q.ndim != k.ndim:
        raise refuse("q", q, "must have the same number of axes, and at least (tokens, depth)")
    if q.shape[:-3] != k.shape[:-3] or q.shape[-1] != k.shape[-1]:
        raise refuse("q", q, "must agree in batch and depth")
    if v.shape[:-1] != k.shape[:-1]:
        raise refuse("v", v, "must agree in all but depth")
    if k.ndim == 2:
        return q.shape[0], k.shape[0]
    head_axis, token_axis = (-3, -2) if heads_first else (-2, -3)
    if not k.shape[head_axis] or q.shape[head_axis] % k.shape[head_axis]:
        raise refuse("q", q, "do not fit: q's heads must be a multiple of k's")
    return *q.shape[:-3], q.shape[head_axis], q.shape[token_axis], k.shape[token_axis]


def _for_each_score(name: str, value: TensorLike, scores: Shape, dtype: DType) -> Tensor:
    tensor = operand("attention", value)
    if (tensor.dtype == BOOL) != (name == "mask"):
        raise PlanError(f"attention: the {name} is {tensor.dtype}; booleans are a mask=, and numbers a bias=")
    whole = broadcast(f"attention: the {name}", tensor, scores)
    tensor = whole if len(scores) > 3 + _MOST_BATCH_AXES else tensor
    return tensor if tensor.dtype in (BOOL, dtype) else tensor.astype(wide(dtype))


def _stored_integers(name: str, x: Tensor, batch: Sequence[int]) -> Tensor:
    if x.dtype.kind not in "iu" or (x.size != 1 and x.shape != batch):
        raise PlanError(
            f"attention: {name} is {x!r}; it must be one integer, or have the batch's shape {batch}"
        )
    return (x.reshape(()) if x.size == 1 else x).astype(I32 if x.dtype == I32 else I64)


def _integer(what: str, value: Any, least: int | None = None, most: int | None = None) -> Number:
    if isinstance(value, Scalar):
        return value + 0  # as an expression it suits an argument of any width
    return value if isinstance(value, Expression) else checked_integer(value, what, least, most)
