"""Records one of PyTorch's functional graphs on the tape."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

import wholeprog.tensor as wt
from wholeprog.errors import PlanError
from wholeprog.kernels.dtypes import wide
from wholeprog.pytorch.arrays import DTYPES, as_numpy, numpy_dtype
from wholeprog.pytorch.rules.padded import padded_rule
from wholeprog.pytorch.rules.table import RULES, Draws, Rule, Site
from wholeprog.pytorch.sizes import SYMBOLIC, Symbols, actual
from wholeprog.tensor.graph import inputs_first
from wholeprog.tensor.tape import Tensor

# The arguments that a rule does not get, since they only describe the result.
_DESCRIPTIVE = {
    "dtype",
    "output_dtype",
    "layout",
    "device",
    "pin_memory",
    "memory_format",
    "non_blocking",
    "requires_grad",
}
_NUMBERS = (*SYMBOLIC, int, float)
_FRAME = re.compile(r'File "(?P<file>[^"]+)", line (?P<line>\d+), in .*\n(?: +(?P<code>(?!File ").*))?')


def decompositions() -> dict[Any, Any]:
    """PyTorch's own decompositions, of every operator that has no rule."""
    return {op: function for op, function in _all_decompositions().items() if op not in RULES}


@cache
def _all_decompositions() -> dict[Any, Any]:
    table = {**decomposition_table, **torch.export.default_decompositions().materialize()}
    return {op: function for op, function in table.items() if getattr(op, "namespace", "") != "prims"}


def require_supported(graph_module: Any) -> None:
    """Refuses every operator and dtype that cannot be recorded, in one message."""
    problems = dict(reversed(list(_unsupported(graph_module))))
    if problems:
        listed = "".join(f"\n  {problem}{_source(node)}" for problem, node in reversed(problems.items()))
        raise PlanError(f"the model uses what wholeprog cannot run:{listed}")


def _unsupported(graph_module: Any) -> Iterator[tuple[str, Node]]:
    for node in _needed(graph_module):
        examples = [
            each for each in pytree.tree_leaves(node.meta.get("val")) if isinstance(each, torch.Tensor)
        ]
        what = f"the input {node.name}" if node.op == "placeholder" else _name(node)
        if node.op == "get_attr" and isinstance(
            inner := _attribute(graph_module, node), torch.fx.GraphModule
        ):
            yield from _unsupported(inner)
        elif node.op == "call_function" and node.target not in RULES and not _is_bookkeeping(node):
            yield what, node
        elif strange := [
            each for each in examples if each.dtype not in DTYPES or each.layout != torch.strided
        ]:
            yield f"{what} of {strange[0].layout if strange[0].dtype in DTYPES else strange[0].dtype}", node


def _needed(graph_module: Any) -> list[Node]:
    """What the results need. That leaves out PyTorch's run-time assertions, which have no result."""
    needed = set(inputs_first([graph_module.graph.output_node()], lambda node: node.all_input_nodes))
    return [node for node in graph_module.graph.nodes if node in needed]


def _is_bookkeeping(node: Node) -> bool:
    """Whether it picks one of several results, or computes a size whose expression PyTorch has noted."""
    reads_values = getattr(node.target, "tags", None) and torch.Tag.data_dependent_output in node.target.tags
    return node.target is operator.getitem or (
        isinstance(node.meta.get("val"), _NUMBERS) and not reads_values
    )


def _attribute(graph_module: Any, node: Node) -> Any:
    return operator.attrgetter(node.target)(graph_module)


def _name(node: Node) -> str:
    if (
        node.target is torch.ops.higher_order.auto_functionalized
        or node.target is torch.ops.higher_order.auto_functionalized_v2
    ):
        return str(node.args[0])
    return (
        str(node.target)
        if hasattr(node.target, "namespace")
        else getattr(node.target, "__name__", str(node.target))
    )


def _source(node: Node) -> str:
    """The innermost line outside PyTorch itself that led to the node."""
    frames = list(_FRAME.finditer(node.meta.get("stack_trace") or ""))
    library = Path(torch.__file__).parent
    own = [frame for frame in frames if not Path(frame["file"]).is_relative_to(library)] or frames
    if not own:
        return ""
    return f", at {own[-1]['file']}:{own[-1]['line']}" + (f": {own[-1]['code']}" if own[-1]["code"] else "")


def record(graph_module: Any, arguments: Sequence[Any], sizes: Symbols, draws: Draws) -> list[Any]:
    """What the graph returns: tensors in their own dtypes, numbers, `Dynamic`s and Nones."""
    values: dict[Node, Any] = {}
    for node, argument in zip(graph_module.graph.find_nodes(op="placeholder"), arguments, strict=True):
        values[node] = (
            _number(node.meta["val"], argument, sizes)
            if isinstance(node.meta.get("val"), SYMBOLIC)
            else argument
        )
    *nodes, output = _needed(graph_module)
    for node in nodes:
        try:
            if node.op == "get_attr":
                found = _attribute(graph_module, node)
                values[node] = wt.asarray(as_numpy(found)) if isinstance(found, torch.Tensor) else found
            elif node.op == "call_function":
                path = next(reversed(node.meta.get("nn_module_stack", {}).values()), [""])[0]
                with wt.named(path) if path else nullcontext():
                    values[node] = _called(node, values, sizes, draws)
        except PlanError as error:
            raise PlanError(f"{_name(node)}{_source(node)}\n  {error}") from None
    return list(
        pytree.tree_leaves(
            map_arg(output.args[0], lambda node: _rounded(values[node], node)), lambda x: x is None
        )
    )


def _called(node: Node, values: dict[Node, Any], sizes: Symbols, draws: Draws) -> Any:
    example = node.meta.get("val")
    if node.target is operator.getitem:
        found = values[node.args[0]][node.args[1]]
        if found is None and example is not None:
            raise PlanError(f"result {node.args[1]} of {_name(node.args[0])} is not available")
        return found
    if _is_bookkeeping(node):
        return sizes.value(example)
    rule = RULES[node.target]

    def subgraph(graph: Any, arguments: Sequence[Any], own: Symbols) -> list[Any]:
        return record(graph, arguments, own, Draws(_no_random_numbers))

    at = Site(node, sizes, draws, {}, subgraph)

    def operand(source: Node) -> Any:
        value = _rounded(values[source], source) if rule.rounded else values[source]
        if isinstance(value, Tensor):
            at.examples[value] = source.meta["val"]
        return value

    arguments = map_arg(_in_schema_order(node, rule), operand)
    described = [*at.results, *(source.meta.get("val") for source in node.all_input_nodes)]
    function = padded_rule(node.target) if any(map(sizes.varies, described)) else rule.function
    made = function(at, *arguments)
    results = made if isinstance(made, list | tuple) else [made]
    fitted = [_fitted(each, wanted, sizes) for each, wanted in zip(results, at.results, strict=True)]
    return fitted if isinstance(example, list | tuple) else fitted[0]


def _no_random_numbers() -> Tensor:
    raise PlanError("random numbers cannot be drawn inside cond or while_loop")


def _in_schema_order(node: Node, rule: Rule) -> list[Any]:
    if not hasattr(node.target, "_schema"):
        return list(node.args)
    return [
        node.args[place] if place < len(node.args) else node.kwargs.get(each.name, each.default_value)
        for place, each in enumerate(node.target._schema.arguments)
        if rule.every_argument or each.name not in _DESCRIPTIVE
    ]


def _fitted(value: Any, example: Any, sizes: Symbols) -> Any:
    """A rule's result as PyTorch describes it, except that a 16-bit float may stay in float32."""
    if value is None or example is None:
        return None
    if not isinstance(example, torch.Tensor):
        return _number(example, value, sizes)
    dtype = numpy_dtype(example.dtype)
    return (value if value.dtype == wide(dtype) else value.astype(dtype)).reshape(sizes.shape(example))


def _number(example: Any, value: Any, sizes: Symbols) -> Any:
    """A number that came from outside, or from a tensor. Its symbol stands for it from here on."""
    sizes.bind(example, actual(value))
    return sizes.value(example)


def _rounded(value: Any, node: Node) -> Any:
    return value.astype(numpy_dtype(node.meta["val"].dtype)) if isinstance(value, Tensor) else value
