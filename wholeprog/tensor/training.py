"""SGD and Adam, and a whole training run as one repeat."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from math import inf
from typing import Any, TypeAlias

import numpy as np

from wholeprog.dsl.buffers import View, scratch
from wholeprog.dsl.schedule import Schedule, repeat, sequence
from wholeprog.dsl.transfers import fill
from wholeprog.dtypes import is_float
from wholeprog.errors import PlanError
from wholeprog.kernels.dtypes import wide
from wholeprog.plan.expressions import Expression, table
from wholeprog.tensor.assigning.assignment import assign
from wholeprog.tensor.conversion import asarray, operand, weak_kind
from wholeprog.tensor.elementwise import sqrt
from wholeprog.tensor.gradients import grad
from wholeprog.tensor.tape import Tensor, TensorLike

Parameters: TypeAlias = Iterable[View | Tensor] | Mapping[Any, View | Tensor]


@dataclass(frozen=True, eq=False)
class _Step:
    """One pass of the repeat."""

    index: Expression
    count: int

    def value(self, values: Any) -> TensorLike:
        """This step's entry of a list; anything else serves every step."""
        if isinstance(values, Tensor | View | Expression) or not np.ndim(values):
            return values
        if np.shape(values) != (self.count,):
            raise PlanError(f"train: there are {self.count} steps, and rates of shape {np.shape(values)}")
        return table(np.asarray(values, np.float64))[self.index] if self.count else 0

    def bias_correction(self, beta: float) -> TensorLike:
        return self.value(1 - beta ** np.arange(1, self.count + 1))


def _check_settings(optimizer: SGD | Adam, **limits: tuple[Any, float]) -> None:
    """Each setting, and the limit that it must stay below."""
    name, rate = type(optimizer).__name__, optimizer.rate
    if weak_kind(name, rate) or isinstance(rate, np.ndarray | np.generic):
        if not isinstance(rate, Expression) and not np.all(np.isfinite(rate) & (np.asarray(rate) >= 0)):
            raise PlanError(f"{name}: a rate must be finite and not negative, unlike {rate!r:.60}")
    elif operand(name, rate).shape:
        raise PlanError(f"{name}: a rate in a buffer or tensor is one number, not of shape {rate.shape}")
    for setting, (value, limit) in limits.items():
        if not isinstance(value, int | float | np.number) or not 0 <= value < limit:
            raise PlanError(f"{name}: {setting} is {value!r}; it must be a number from 0 and below {limit}")


@dataclass(frozen=True, eq=False)
class SGD:
    """Gradient descent, as `torch.optim.SGD` does it.

    Attributes:
        rate: a number, a list with one for each step, or a `wp.Scalar`.
    """

    rate: Any
    _: KW_ONLY
    momentum: float = 0.0
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        _check_settings(self, momentum=(self.momentum, 1), weight_decay=(self.weight_decay, inf))

    @property
    def _state(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def _updated(self, step: _Step, value: Tensor, gradient: Tensor, *state: Tensor) -> list[Tensor]:
        """The parameter after a step, then its state."""
        if self.weight_decay:
            gradient = gradient + value * self.weight_decay
        if not state:
            return [value - gradient * step.value(self.rate)]
        velocity = state[0] * self.momentum + gradient
        return [value - velocity * step.value(self.rate), velocity]


@dataclass(frozen=True, eq=False)
class Adam:
    """As `torch.optim.Adam`; with a weight decay, as `AdamW`.

    Attributes:
        rate: a number, a list with one for each step, or a `wp.Scalar`.
    """

    rate: Any = 1e-3
    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    epsilon: float = 1e-8
    weight_decay: float = 0.0

    _state = ("mean", "mean_square")

    def __post_init__(self) -> None:
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise PlanError(f"Adam: betas is {self.betas!r}; it must be two numbers")
        betas = {f"betas[{place}]": (beta, 1) for place, beta in enumerate(self.betas)}
        _check_settings(self, **betas, epsilon=(self.epsilon, inf), weight_decay=(self.weight_decay, inf))

    def _updated(self, step: _Step, value: Tensor, gradient: Tensor, *state: Tensor) -> list[Tensor]:
        first, second = self.betas
        mean = state[0] * first + gradient * (1 - first)
        mean_square = state[1] * second + gradient * gradient * (1 - second)
        spread = sqrt(mean_square / step.bias_correction(second)) + self.epsilon
        direction = mean / step.bias_correction(first) / spread
        if self.weight_decay:
            direction = direction + value * self.weight_decay
        return [value - direction * step.value(self.rate), mean, mean_square]


def _views(parameters: Parameters) -> list[View]:
    if isinstance(parameters, Tensor | View) or not isinstance(parameters, Iterable):
        raise PlanError(f"train: the parameters are a list or dict of buffers, not {parameters!r:.60}")
    views = []
    for each in parameters.values() if isinstance(parameters, Mapping) else parameters:
        view = each._view if isinstance(each, Tensor) else each
        if not isinstance(view, View) or not is_float(view.dtype):
            raise PlanError(f"train: a parameter is a buffer or view of floats, not {each!r:.60}")
        views.append(view)
    if not views:
        raise PlanError("train: there are no parameters")
    if len(set(views)) < len(views):
        raise PlanError("train: a parameter is listed twice")
    return views


def train(
    loss: Callable[[Expression], TensorLike], parameters: Parameters, optimizer: SGD | Adam, losses: View
) -> Schedule:
    """One repeat that takes a step for each element of `losses`, and leaves that step's loss there.

    Each run starts the optimizer afresh, from the parameters as they then are.

    Args:
        loss: is called once, with the step's index. `data[step % batches]` is that step's batch. It
            returns the loss; or the loss and a dict of what else each step assigns, such as running means.
        parameters: the buffers or views to change, in a list or as a dict's values.
    """
    views = _views(parameters)
    if not isinstance(optimizer, SGD | Adam):
        raise PlanError(f"train: the optimizer is SGD(...) or Adam(...), not {optimizer!r}")
    if not isinstance(losses, View) or losses.ndim != 1 or not is_float(losses.dtype):
        raise PlanError(f"train: losses is a buffer with a float for each step, not {losses!r}")
    if not callable(loss):
        raise PlanError(
            f"train: the loss is a function of the step, such as `lambda step: ...`, not {loss!r}"
        )
    states = [[scratch(wide(view.dtype), view.shape, name) for name in optimizer._state] for view in views]

    def one_step(index: Expression) -> Schedule:
        step, returned = _Step(index, len(losses)), loss(index)
        has_updates = isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], Mapping)
        given, others = returned if has_updates else (returned, {})
        value = operand("train", given)
        if value.size != 1:
            raise PlanError(f"train: the loss has the shape {value.shape}, and must be one number")
        updates = {losses[index]: value.reshape(()).astype(losses.dtype)}
        for view, gradient, state in zip(views, grad(value, views), states, strict=True):
            operands = (asarray(each, wide(view.dtype)) for each in (view, gradient, *state))
            for target, updated in zip([view, *state], optimizer._updated(step, *operands), strict=True):
                updates[target] = updated.astype(target.dtype)
        if twice := [key for key in others if isinstance(key, View) and key in updates]:
            raise PlanError(f"train: the optimizer assigns {twice[0]!r}, and so does the loss")
        return assign({**others, **updates})

    reset = sequence(fill(buffer, 0) for state in states for buffer in state)
    return reset + repeat(len(losses), one_step)
