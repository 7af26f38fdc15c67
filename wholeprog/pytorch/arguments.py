"""The arguments of an exported `forward`: their names, their named dimensions, and checks on later ones."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim
from torch.utils import _pytree as pytree

from wholeprog.errors import PlanError
from wholeprog.pytorch.sizes import Symbols

DimNames = Mapping[tuple[int, int], str]  # by an argument's position among all the leaves, and by axis


def sizes_of(example: Any) -> list[Any]:
    """A tensor's sizes. An argument that is a number counts as one."""
    return list(example.shape) if isinstance(example, torch.Tensor) else [example]


def dim_names(module: Any, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any) -> DimNames:
    """The names of the `Dim`s, which an ExportedProgram forgets."""
    if not isinstance(dynamic_shapes, dict | list | tuple):
        return {}
    leaves, structure = pytree.tree_flatten((args, kwargs))
    positions, by_keyword = pytree.tree_unflatten(range(len(leaves)), structure)
    bound = inspect.signature(module.forward).bind(*positions, **by_keyword).arguments
    by_name = isinstance(dynamic_shapes, dict)
    return dict(_named({**by_keyword, **bound} if by_name else list(bound.values()), dynamic_shapes))


def _named(argument: Any, dims: Any) -> Iterator[tuple[tuple[int, int], str]]:
    if not isinstance(dims, dict | list | tuple):
        return
    for key, each in dims.items() if isinstance(dims, dict) else enumerate(dims):
        if isinstance(argument, dict | list | tuple):
            yield from _named(argument[key], each)
        elif isinstance(argument, int) and isinstance(each, Dim):
            root: Any = getattr(each, "root", each)
            yield (argument, key), root.__name__


class Arguments:
    """The graph's placeholders for what the caller passes, in the structure that `forward` takes.

    Attributes:
        names: for each placeholder, `forward`'s own name; or torch.export's for one inside a list or dict.
    """

    def __init__(self, program: Any, nodes: Sequence[Any]) -> None:
        args, kwargs = pytree.tree_unflatten(nodes, program.call_spec.in_spec)
        known = dict(enumerate(program.module_call_graph[0].signature.forward_arg_names or []))
        self._by_name = {known.get(place, f"args_{place}"): each for place, each in enumerate(args)} | kwargs
        own = {id(each): name for name, each in self._by_name.items()}
        self.names: dict[Any, str] = {node: own.get(id(node), node.name) for node in nodes}
        self._ranges = program.range_constraints

    def matched(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], convert: Callable[[Any], Any]
    ) -> tuple[dict[Any, Any], Symbols]:
        """The tensors among a call's arguments, converted, by placeholder; and the sizes that they fix."""
        given = dict(zip(self._by_name, args, strict=False)) | dict(kwargs)
        leaves, structure = pytree.tree_flatten([given.get(name) for name in self._by_name])
        same_names = given.keys() == self._by_name.keys() and len(args) + len(kwargs) == len(given)
        if not same_names or structure != pytree.tree_structure(list(self._by_name.values())):
            raise PlanError(
                f"the model was exported with the arguments {self._by_name}, and needs the same ones"
            )
        sizes, tensors = Symbols(dict(self._ranges)), {}
        for (node, name), value in zip(self.names.items(), leaves, strict=True):
            example, found = node.meta["val"], (value,)
            if isinstance(example, torch.Tensor):
                tensors[node] = convert(value)
                found = tensors[node].shape
            if not sizes.match(sizes_of(example), found):
                shown = found if node in tensors else value
                raise PlanError(
                    f"the argument {name} is {shown}; the model takes {sizes.described(sizes_of(example))}"
                )
        return tensors, sizes
