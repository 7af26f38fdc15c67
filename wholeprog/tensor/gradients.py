"""Reverse-mode differentiation. Gradients are tensors like any other, and can be differentiated again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from wholeprog.dsl.buffers import View
from wholeprog.dtypes import is_float
from wholeprog.errors import PlanError
from wholeprog.plan.algebra import Sum
from wholeprog.plan.expressions import as_sum, simplest
from wholeprog.tensor.accumulation import accumulated
from wholeprog.tensor.conversion import asarray, ones, operand
from wholeprog.tensor.graph import Offset, inputs_first
from wholeprog.tensor.names import current_name, recording_as
from wholeprog.tensor.overlaps import Overlaps
from wholeprog.tensor.tape import Inset, Part, Share, Tensor, TensorLike, with_pullback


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
    reads = Overlaps((tensor._view, tensor) for tensor in tape if tensor._view is not None)
    _require_recorded(targets, set(tape))
    # A buffer may have been read many times, whole or in part.
    uses = [[target] if target._view is None else list(reads.near(target._view)) for target in targets]
    parts = _propagated(tape, _seed(output, seed), {tensor for each in uses for tensor in each})

    def total(target: Tensor, used_as: list[Tensor]) -> Tensor:
        with recording_as(_gradient_name(target)):
            found = _of_target(target, {each: parts[each] for each in used_as if each in parts})
        # The plan keeps the buffers behind the result, even if this gradient reads none of them.
        return with_pullback(
            found, [found, stop_gradient(output), stop_gradient(target)], lambda g: [g, None, None]
        )

    return [total(target, used_as) for target, used_as in zip(targets, uses, strict=True)]


def stop_gradient(x: TensorLike) -> Tensor:
    """The same value, which passes no gradient back."""
    value = operand("stop_gradient", x)
    return with_pullback(value, [value], None)


def pulled_back(function: Callable[..., Tensor], inputs: Sequence[Tensor], gradient: Tensor) -> list[Tensor]:
    """The gradient for each of a function's inputs, given its result's. How they were made plays no part."""
    own = [with_pullback(each, [each], lambda gradient: [gradient]) for each in inputs]
    result, sources = function(*own), set(own)
    tape = inputs_first([result], lambda tensor: () if tensor in sources else tensor._inputs)
    parts = _propagated(tape, gradient.astype(result.dtype), sources)
    return [accumulated(parts[each], each.shape, each.dtype) for each in own]


def _target(value: Any) -> Tensor:
    if not isinstance(value, Tensor | View):
        raise PlanError(
            f"grad: it differentiates with respect to tensors, buffers and views, not {value!r:.60}"
        )
    if not is_float(value.dtype):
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
    if not is_float(output.dtype):
        raise PlanError(f"grad: the result is {output.dtype}, and only floats are differentiable")
    if seed is None and output.size != 1:
        raise PlanError(
            f"grad: the result has the shape {output.shape}; sum it, or pass a seed of that shape"
        )
    given = ones(output.shape, output.dtype) if seed is None else asarray(seed, output.dtype)
    if given.shape != output.shape:
        raise PlanError(f"grad: the result has the shape {output.shape}, and the seed {given.shape}")
    return given


def _propagated(tape: list[Tensor], seed: Tensor, sources: set[Tensor]) -> dict[Tensor, list[Part]]:
    """The parts of the gradient of every tensor between the sources and the tape's last."""
    affected = set(sources)
    for tensor in tape:
        if tensor._pullback and not affected.isdisjoint(tensor._inputs):
            affected.add(tensor)
    parts: dict[Tensor, list[Part]] = defaultdict(list, {tape[-1]: [seed]})
    for tensor in reversed(tape):
        if tensor not in parts or not tensor._pullback or affected.isdisjoint(tensor._inputs):
            continue
        with recording_as(_gradient_name(tensor)):
            gradient: Any = _by_result(parts[tensor])
            if not gradient:
                gradient = accumulated(parts[tensor], tensor.shape, tensor.dtype)
                parts[tensor] = [gradient]
            for source, part in zip(tensor._inputs, tensor._pullback(gradient), strict=True):
                if part is not None and source in affected:
                    parts[source].append(part)
    return parts


def _gradient_name(tensor: Tensor) -> str | None:
    return f"{name}/gradient" if (name := tensor._node.name) else current_name()


def _by_result(parts: list[Part]) -> dict[int, Tensor]:
    """For a call with several results, the gradient of each that has one. For a tensor, nothing."""
    return {part.position: part.values for part in parts if isinstance(part, Share)}


def _of_target(target: Tensor, uses: Mapping[Tensor, list[Part]]) -> Tensor:
    """The target's gradient, from those of the tensors that stand for it or for some of its elements."""
    whole: list[Part] = []
    runs: list[Part] = []
    for use, parts in uses.items():
        if use._view is None or target._view is None:
            whole += parts
            continue
        distance = as_sum(use._view.offset - target._view.offset)
        if use.dtype != target.dtype or distance.granule % use.dtype.itemsize:
            raise PlanError(
                f"grad: {target._view!r} is also read as {use._view!r}, which is not differentiable"
            )
        if use.shape == target.shape and not distance.granule:
            whole += parts
        else:
            runs.append(
                Inset(accumulated(parts, use.shape, use.dtype).reshape(-1), (_in_elements(distance, use),))
            )
    if runs:
        whole.append(accumulated(runs, (target.size,), target.dtype).reshape(target.shape))
    return accumulated(whole, target.shape, target.dtype)


def _in_elements(distance: Sum, tensor: Tensor) -> Offset:
    size = tensor.dtype.itemsize
    terms = {atom: factor // size for atom, factor in distance.terms.items()}
    return simplest(Sum(distance.constant // size, terms))
