"""Reverse-mode differentiation. Gradients are tensors like any other, and can be differentiated again."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any

from wholeprog.dsl.algebra import Sum
from wholeprog.dsl.buffers import View
from wholeprog.dsl.expressions import as_sum, simplest
from wholeprog.errors import PlanError
from wholeprog.tensor.conversion import asarray, ones, operand, zeros
from wholeprog.tensor.graph import Offset, inputs_first
from wholeprog.tensor.names import current_name, recording_as
from wholeprog.tensor.shapes import window
from wholeprog.tensor.tape import Tensor, TensorLike, with_pullback


def grad(result: TensorLike, wrt: Any, seed: TensorLike = None) -> Any:
    """The gradient of `result` with respect to a tensor, a buffer or a view; or a list or dict of gradients.

    A buffer that `result` does not depend on gets zeros. A computed tensor that it never used is refused.

    Args:
        seed: the gradient with respect to `result` itself. A result of one element needs none.
    """
    if isinstance(wrt, Mapping):
        return dict(zip(wrt, grad(result, list(wrt.values()), seed), strict=True))
    if isinstance(wrt, Tensor | View) or not isinstance(wrt, Iterable):
        return grad(result, [wrt], seed)[0]
    output, targets = operand("grad", result), [_target(each) for each in wrt]
    tape = inputs_first([output], lambda tensor: tensor._inputs)
    reads: dict[str, list[Tensor]] = {}
    for tensor in tape:
        if tensor._view is not None:
            reads.setdefault(tensor._view.buffer.name, []).append(tensor)
    _require_recorded(targets, set(tape))
    uses = [_uses(target, reads) for target in targets]
    gradients = _propagated(tape, _seed(output, seed), {tensor for each in uses for tensor in each})

    def total(target: Tensor, used_as: list[Tensor]) -> Tensor:
        parts = [_aligned(gradients[each], each, target) for each in used_as if each in gradients]
        found = reduce(Tensor.__add__, parts) if parts else zeros(target.shape, target.dtype)
        # The plan keeps the buffers behind the result, even if this gradient reads none of them.
        return with_pullback(
            found, [found, stop_gradient(output), stop_gradient(target)], lambda g: [g, None, None]
        )

    return [total(target, used_as) for target, used_as in zip(targets, uses, strict=True)]


def stop_gradient(x: TensorLike) -> Tensor:
    """The same value, which passes no gradient back."""
    value = operand("stop_gradient", x)
    return with_pullback(value, [value], None)


def _target(value: Any) -> Tensor:
    if not isinstance(value, Tensor | View):
        raise PlanError(
            f"grad: it differentiates with respect to tensors, buffers and views, not {value!r:.60}"
        )
    if value.dtype.kind != "f":
        raise PlanError(f"grad: {value!r} is not differentiable; only floats are, and indices never")
    return operand("grad", value)


def _require_recorded(targets: list[Tensor], tape: set[Tensor]) -> None:
    """Zeros would mislead: `x[0]` is a new tensor each time it is written, which no result has used."""
    for target in targets:
        if target._inputs and target not in tape:
            raise PlanError(
                f"grad: the result was not computed from this {target!r}; for a slice or transpose of a "
                "tensor, differentiate with respect to the whole, and slice or transpose the gradient"
            )


def _seed(output: Tensor, seed: TensorLike) -> Tensor:
    if output.dtype.kind != "f":
        raise PlanError(f"grad: the result is {output.dtype}, and only floats are differentiable")
    if seed is None and output.size != 1:
        raise PlanError(
            f"grad: the result has the shape {output.shape}; sum it, or pass a seed of that shape"
        )
    given = ones(output.shape, output.dtype) if seed is None else asarray(seed, output.dtype)
    if given.shape != output.shape:
        raise PlanError(f"grad: the result has the shape {output.shape}, and the seed {given.shape}")
    return given


def _uses(target: Tensor, reads: Mapping[str, list[Tensor]]) -> list[Tensor]:
    """The tensors that stand for the target. A buffer may have been read many times, whole or in part."""
    if (view := target._view) is None:
        return [target]
    candidates = reads.get(view.buffer.name, [])
    return [each for each in candidates if each._view is not None and view.may_overlap(each._view)]


def _propagated(tape: list[Tensor], seed: Tensor, sources: set[Tensor]) -> dict[Tensor, Tensor]:
    """The gradient of every tensor between the sources and the tape's last."""
    affected = set(sources)
    for tensor in tape:
        if tensor._pullback and not affected.isdisjoint(tensor._inputs):
            affected.add(tensor)
    gradients = {tape[-1]: seed}
    for tensor in reversed(tape):
        if tensor not in gradients or not tensor._pullback or affected.isdisjoint(tensor._inputs):
            continue
        with recording_as(f"{name}/gradient" if (name := tensor._node.name) else current_name()):
            for source, part in zip(tensor._inputs, tensor._pullback(gradients[tensor]), strict=True):
                if part is not None and source in affected:
                    gradients[source] = gradients[source] + part if source in gradients else part
    return gradients


def _aligned(gradient: Tensor, use: Tensor, target: Tensor) -> Tensor:
    """The gradient of one read of a buffer, moved to where its elements lie in the target."""
    if use._view is None or target._view is None:
        return gradient
    distance = as_sum(target._view.offset - use._view.offset)
    if use.dtype != target.dtype or distance.granule % use.dtype.itemsize:
        raise PlanError(f"grad: {target._view!r} is also read as {use._view!r}, which is not differentiable")
    return window(gradient.reshape(-1), [_in_elements(distance, use)], (target.size,)).reshape(target.shape)


def _in_elements(distance: Sum, tensor: Tensor) -> Offset:
    size = tensor.dtype.itemsize
    terms = {atom: factor // size for atom, factor in distance.terms.items()}
    return simplest(Sum(distance.constant // size, terms))
