"""Rules that users bring for their own operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils import _pytree as pytree

import wholeprog.tensor as wt
from wholeprog.errors import PlanError
from wholeprog.pytorch.rules.padded import INDIFFERENT
from wholeprog.pytorch.rules.table import RULES, Rule, Site
from wholeprog.pytorch.sizes import actual

_Function = TypeVar("_Function", bound=Callable[..., Any])


def implements(operator: Any, *, dynamic: bool = False) -> Callable[[_Function], _Function]:
    """Decorates the function that records an operator on the tape, for `export` and `torch.compile`.

    The function gets the operator's arguments in the order of its schema, with a `wt.Tensor` for each tensor.
    It returns a tensor, or a list of them, of the shapes that the operator's fake implementation gives.

    Args:
        operator: such as `torch.ops.mine.rotate.default`. It must not change its arguments.
        dynamic: promises that the padding of a dynamic axis reaches no true element of the result.
    """
    operator = getattr(operator, "default", operator)
    if not isinstance(operator, torch._ops.OpOverload) or operator._schema.is_mutable:
        raise PlanError(f"implements takes one of torch.ops that changes no argument, not {operator!r:.60}")

    def register(function: _Function) -> _Function:
        def checked(at: Site, *arguments: Any) -> list[Any]:
            made = list(map(wt.asarray, pytree.tree_leaves(function(*pytree.tree_map(actual, arguments)))))
            found, wanted = [each.shape for each in made], list(map(at.sizes.shape, at.results))
            if found != wanted:
                raise PlanError(f"its function returned the shapes {found}, and PyTorch expects {wanted}")
            return made

        RULES[operator] = Rule(checked, rounded=True, every_argument=True)
        (INDIFFERENT.add if dynamic else INDIFFERENT.discard)(operator)
        return function

    return register
